// What the flash attention kernels share: all of an online softmax but its two products.
//
// A warp has BLOCKS of 16 queries of one head, and takes the keys RUNS runs at a time while the
// next ones are copied in. A run's keys are dealt to the rows of shared memory so that a thread's
// scores belong to LANES neighbouring keys, whose masks it can load at once.
//
// With the macro CLAMPS_WEIGHTS, the softmax saturates. A weight's share of its row is known only
// at the end, so if one is then too high, the block walks its keys again. The two walks are
// unrolled, so that the first pays nothing for the second.
//
// Settings: the types Element and Output; WIDTH, VALUE_WIDTH, WARPS, BLOCKS, RUNS, STAGES,
// OCCUPANCY; HAS_PRODUCER, a further warpgroup that does the copying; and the macro QUANTIZES, if
// Output has 8 bits.
#pragma once
#include "attention_masks.cuh"
#include "copies.cuh"
#if QUANTIZES
#include "quantize.cuh"
#endif
#ifndef CLAMPS_WEIGHTS
#define CLAMPS_WEIGHTS 0
#endif

constexpr int THREADS = 32 * WARPS, COPIERS = HAS_PRODUCER ? 128 : THREADS;
constexpr int QUERIES = 16 * BLOCKS * WARPS;
constexpr int VALUE_TILES = (VALUE_WIDTH + 7) / 8; // of 8 columns

// ---- Shared memory ----

// Rows of COLUMNS elements, padded with zeros to a multiple of 8.
template <class T, int COLUMNS> struct Rows {
    static constexpr int BYTES = COLUMNS * sizeof(T), VECTORS = (COLUMNS + 7) / 8 * sizeof(T) / 2;
    static constexpr int PITCH = (VECTORS | 1) * 16; // odd, so that eight rows cover all the banks

    static DEVICE int offset(int row, int vector, int) { return row * PITCH + vector * 16; }
};

typedef Rows<Output, VALUE_WIDTH> OutputRows;

// The tensor cores give a thread two neighbouring columns out of every eight.
DEVICE int key_in_row(int row) {
    return row / RUN * RUN + row % 8 / 2 * LANES + row % RUN / 8 * 2 + row % 2;
}

// Brings in a matrix COUNT rows at a time, and zeros past its end.
template <class Layout, int COUNT, bool DEALS_KEYS> struct Copier {
    static constexpr int VECTORS = Layout::VECTORS, BYTES = Layout::BYTES;
    static constexpr int ACROSS = VECTORS > 4   ? 8
                                  : VECTORS > 2 ? 4
                                                : VECTORS,
                         DOWN = COPIERS / ACROSS;
    static constexpr int IN_ROW = (VECTORS + ACROSS - 1) / ACROSS;
    static constexpr int EACH = (COUNT + DOWN - 1) / DOWN * IN_ROW; // a thread's copies
    static constexpr bool MAY_BE_SHORT = BYTES % 16 != 0;
    const int row = (threadIdx.x - HAS_PRODUCER * THREADS) / ACROSS, column = threadIdx.x % ACROSS;
    const u32 stride;
    const char *from;
    int rows_left;

    // It permutes bits, so it may be taken of each term of a row's number.
    static DEVICE int order(int row) { return DEALS_KEYS ? key_in_row(row) : row; }

    DEVICE Copier(const char *matrix, u32 stride, int rows)
        : stride(stride), from(matrix + order(row) * stride + column * 16),
          rows_left(rows - order(row)) {}

    // Leaves out the rows before `range`, and takes those after it for zeros.
    DEVICE void keep_to(KeyRange range) {
        from += i64(range.begin) * stride, rows_left = range.end - range.begin - order(row);
    }

    // The DOWN rows from `down` on. Their copies are numbered from `first`.
    template <class Pending> DEVICE void start_rows(Pending &copies, int first, u32 to, int down) {
        UNROLL for (int across = 0; across < VECTORS; across += ACROSS) {
            const bool is_wanted = (DOWN <= COUNT || row < COUNT) &&
                                   (across + ACROSS <= VECTORS || across + column < VECTORS);
            const u32 place =
                to + Layout::offset(row, column, COUNT) + Layout::offset(down, across, COUNT);
            const char *source = from + order(down) * stride + across * 16;
            const int bytes_left = BYTES - (across + column) * 16;
            const bool exists =
                order(down) < rows_left && (BYTES == VECTORS * 16 || bytes_left > 0);
            const int bytes = !exists ? 0 : MAY_BE_SHORT ? min(bytes_left, 16) : 16;
            copies.template start<false>(first + across / ACROSS, place, source, bytes, is_wanted);
        }
    }

    DEVICE void advance() { from += COUNT * stride, rows_left -= COUNT; }

    template <class Pending> DEVICE void start_next(Pending &copies, u32 to) {
        UNROLL for (int down = 0; down < COUNT; down += DOWN)
            start_rows(copies, down / DOWN * IN_ROW, to, down);
        advance();
    }

    DEVICE void copy_next(u32 to) {
        if constexpr (HAS_COPY_ASYNC || EACH <= 8) {
            Copies<4, MAY_BE_SHORT> copies;
            start_next(copies, to);
            copies.land();
        } else {
            // Unrolled, so many addresses would spill.
#pragma unroll 1
            for (int down = 0; down < COUNT; down += DOWN) {
                Copies<4, MAY_BE_SHORT> copies;
                start_rows(copies, 0, to, down);
                copies.land();
            }
            advance();
        }
    }
};

typedef Sums<VALUE_TILES> Totals;

// The weights of 16 keys as the left operand of a product.
template <class T>
DEVICE void pack_weights(u32 (&to)[4], const Scores &weights, int block, int first) {
    UNROLL for (int i = 0; i < 4; i++) {
        const float *pair = weights.tiles[block][first / 8 + i / 2] + i % 2 * 2;
        to[i] = pack_pair(T{}, pair[0], pair[1]);
    }
}

// ---- The softmax ----

// The four threads that share a row.
template <class Join> DEVICE float across_row(float x, Join join) {
    x = join(x, __shfl_xor_sync(~0u, x, 1));
    return join(x, __shfl_xor_sync(~0u, x, 2));
}

struct Softmax {
    float peaks[ROWS], decays[ROWS] = {}, sums[ROWS] = {}; // the sums are of this thread's keys
    bool is_final = false; // the peaks and sums are of all keys, which are being weighed again
    float highest = 0;     // the share at which a weight then saturates

    DEVICE Softmax() {
        UNROLL for (int row = 0; row < ROWS; row++) peaks[row] = negative_infinity();
    }

    // Turns scores into weights, relative to the peak so far. Unless ARE_SCALED, they are still
    // bare products.
    template <bool ARE_SCALED> DEVICE void weigh(Scores &scores, float scale) {
        const float before = ARE_SCALED ? 1 : scale * LOG2_E, after = ARE_SCALED ? LOG2_E : 1;
        if (is_final) return weigh_again(scores, before, after);
        UNROLL for (int row = 0; row < ROWS; row++) {
            float peak = scores.at(row, 0);
            UNROLL for (int i = 1; i < RUNS * LANES; i++) peak = fmaxf(peak, scores.at(row, i));
            peak = across_row(peak, [](float x, float y) { return fmaxf(x, y); });
            peak = fmaxf(peak * before, peaks[row]);
            const float shift = shift_for(peak);
            decays[row] = power_of_two((peaks[row] - shift) * after);
            peaks[row] = peak;
            sums[row] *= decays[row];
            UNROLL for (int i = 0; i < RUNS * LANES; i++) {
                float &score = scores.at(row, i);
                sums[row] += score = power_of_two(fmaf(score, before, -shift) * after);
            }
        }
    }

    DEVICE void weigh_again(Scores &scores, float before, float after) const {
        UNROLL for (int row = 0; row < ROWS; row++) {
            const float shift = shift_for(peaks[row]), limit = 4 * highest * sums[row];
            UNROLL for (int i = 0; i < RUNS * LANES; i++) {
                float &score = scores.at(row, i);
                score = fminf(power_of_two(fmaf(score, before, -shift) * after), limit);
            }
        }
    }

    // Once all keys and sinks are counted. Returns whether any key of the block has a share above
    // `share`, and leaves each thread a quarter of its rows' sums.
    DEVICE bool saturates_at(float share) {
        bool exceeds = false;
        UNROLL for (int row = 0; row < ROWS; row++) {
            const float sum = across_row(sums[row], [](float x, float y) { return x + y; });
            const float largest = HAS_SINKS ? decays[row] : 1;
            exceeds |= sum > 0 && largest > share * sum;
            sums[row] = sum / 4, decays[row] = 1;
        }
        is_final = true, highest = share;
        return __syncthreads_or(exceeds);
    }

    // Each thread of a row counts a quarter of its sink.
    template <class Sink> DEVICE void add_sinks(Sink sink_in) {
        UNROLL for (int row = 0; row < ROWS; row++) {
            float sum = 4 * sums[row];
            decays[row] = add_sink(sink_in(row), peaks[row], sum);
            sums[row] = sum / 4;
        }
    }

    // Makes them relative to the same peak.
    DEVICE void rescale(Totals &totals) const {
        UNROLL for (int row = 0; row < ROWS; row++) {
            UNROLL for (int i = 0; i < 2 * VALUE_TILES; i++) totals.at(row, i) *= decays[row];
        }
    }
};

// ---- The result ----

// A byte of a query's result, in shared memory.
template <class Layout> DEVICE char *result_at(char *rows, int query, u32 byte) {
    return rows + Layout::offset(query, byte / 16, QUERIES) + byte % 16;
}

// From there, whole vectors can be stored. The warp starts at `first`, and has `queries` real ones.
template <class T, class Layout> DEVICE void stage_results(const Arguments &a, Totals &totals,
                                                           const Softmax &softmax, char *rows,
                                                           int first, int queries) {
    Extremes extremes;
    UNROLL for (int row = 0; row < ROWS; row++) {
        const float sum = across_row(softmax.sums[row], [](float x, float y) { return x + y; });
        const float inverse = __fdividef(1, sum);
        const bool is_zero = a.zeroes_nan_rows && !(sum > 0);
        UNROLL for (int tile = 0; tile < VALUE_TILES; tile++) {
            const float x = is_zero ? 0 : totals.at(row, 2 * tile) * inverse,
                        y = is_zero ? 0 : totals.at(row, 2 * tile + 1) * inverse;
            const bool is_real = query_in_warp(row) < queries;
            const int columns = OutputRows::BYTES / int(sizeof(T)) - tile * 8,
                      own = threadIdx.x % 4 * 2;
            char *to =
                result_at<Layout>(rows, first + query_in_warp(row), (tile * 8 + own) * sizeof(T));
            extremes.join(x, is_real && own < columns);
            extremes.join(y, is_real && own + 1 < columns);
#if QUANTIZES
            *(u16 *)to = two_levels<T>(x, y, a.output_scale, a.output_zero);
#else
            if constexpr (IS_HALF<T>) *(u32 *)to = pack_pair(T{}, x, y);
            else *(uint2 *)to = {__float_as_uint(x), __float_as_uint(y)};
#endif
        }
    }
#if FINDS_EXTREMES
    extremes.publish(a.extremes);
#endif
}

// By TEAM neighbouring threads.
template <class Layout, int TEAM>
DEVICE void store_results(char *to, i64 stride, char *rows, int first, int count) {
    typedef UnitOf<OutputRows::BYTES % 16 ? sizeof(Output) : 16>::Type Unit;
    constexpr int UNITS = OutputRows::BYTES / sizeof(Unit);
#pragma unroll 4
    for (u32 i = TEAM < THREADS ? threadIdx.x % TEAM : threadIdx.x; i < count * UNITS; i += TEAM)
        ((Unit *)(to + i / UNITS * stride))[i % UNITS] =
            *(const Unit *)result_at<Layout>(rows, first + i / UNITS, i % UNITS * sizeof(Unit));
}

// ---- A tile of queries ----

struct Tile {
    int head, first_query;
};

// The last queries may have the most keys to attend to, so they start first.
DEVICE Tile own_tile(const Arguments &a) {
    const int head = divide(blockIdx.x, a.by_tiles);
    return {head, int((head + 1) * a.tiles - 1 - blockIdx.x) * QUERIES};
}

// The keys that a tile's queries see.
struct Sight {
    KeyRange any, common;
    bool is_unmasked;

    DEVICE void join(const Sight &other) {
        any = {min(any.begin, other.any.begin), max(any.end, other.any.end)};
        common = {max(common.begin, other.common.begin), min(common.end, other.common.end)};
        is_unmasked &= other.is_unmasked;
    }

    template <class Shuffle> DEVICE Sight shuffled(Shuffle shuffle) const {
        return {{shuffle(any.begin), shuffle(any.end)},
                {shuffle(common.begin), shuffle(common.end)},
                HAS_UNMASKED && shuffle(is_unmasked)};
    }
};

// Each warp works it out for itself.
DEVICE Sight find_sight(const Arguments &a, Tile tile) {
    Sight sight = {{a.keys, 0}, {0, a.keys}, true};
    UNROLL for (int first = 0; first < QUERIES; first += 32) {
        const int head = tile.head;
        const int query = min(tile.first_query + first + int(threadIdx.x % 32), a.queries - 1);
        const KeyRange range = RowInputs(a, head, query).key_range();
        sight.join({range, range, true});
#if HAS_UNMASKED
        sight.is_unmasked &= *ROW(unmasked) != 0;
#endif
    }
    UNROLL for (int distance = 1; distance < 32; distance *= 2)
        sight.join(sight.shuffled([&](int x) { return __shfl_xor_sync(~0u, x, distance); }));
    sight.any.begin = min(sight.any.begin, a.keys - 1) / RUN * RUN;
    return sight;
}

// A block's queries, with the keys and masks of their head.
template <class KeyLayout, class ValueLayout> struct Block {
    const Arguments &a;
    const Tile tile = own_tile(a);
    const int head = tile.head, first_query = tile.first_query;
    // Steps count from key `begin`, and go on to `end`.
    int begin = 0;
    int end = (BIAS_IS_SPLIT || MASK_IS_SPLIT) && a.ends_at_diagonal
                  ? min(max(first_query + QUERIES + a.diagonal, 1), a.keys)
                  : a.keys;
    const int warp_row = threadIdx.x / 32 * 16 * BLOCKS;
    Copier<KeyLayout, KEYS, true> keys{MATRIX(key), u32(a.key_stride), a.keys};
    Copier<ValueLayout, KEYS, true> values{MATRIX(value), u32(a.value_stride), a.keys};
    Masks masks{a, head, first_query + warp_row};

    KeyRange ranges[HAS_RANGES ? ROWS : 1] = {}; // of this thread's rows
    Sight sight = {};

    DEVICE RowInputs inputs_of(int row) const {
        return {a, head, min(first_query + warp_row + query_in_warp(row), a.queries - 1)};
    }

    // Narrows the steps to the keys that some query sees. One is taken even if there are none.
    DEVICE void keep_to(const Sight &found) {
        // The shuffles tell the compiler that a warp agrees.
        sight = found.shuffled([](int x) { return __shfl_sync(~0u, x, 0); });
        keys.keep_to(sight.any), values.keep_to(sight.any);
        begin = sight.any.begin, end = max(min(end, sight.any.end) - begin, 1);
    }

    DEVICE void load_ranges() {
        UNROLL for (int row = 0; HAS_RANGES && row < ROWS; row++) ranges[row] =
            inputs_of(row).key_range();
    }

    DEVICE void find_ranges() {
        if constexpr (HAS_RANGES) keep_to(find_sight(a, tile)), load_ranges();
    }

    DEVICE void copy_queries(u32 to) const {
        Copier<KeyLayout, QUERIES, false>(MATRIX(query) + first_query * a.query_stride,
                                          a.query_stride, a.queries - first_query)
            .copy_next(to);
    }

    // Those of the next step, with their values after them.
    DEVICE void copy_keys(u32 to) {
        keys.copy_next(to);
        values.copy_next(to + KEYS * KeyLayout::PITCH);
    }

    DEVICE void fetch_masks(int first) {
        if (!sight.is_unmasked) masks.fetch(begin + first);
    }

    // Those beyond their rows' ranges, or past the last.
    DEVICE void hide_keys(Scores &scores, int first_key) const {
        if (HAS_RANGES ? first_key >= sight.common.begin && first_key + KEYS <= sight.common.end
                       : first_key + KEYS <= a.keys)
            return;
        const int key = first_key + threadIdx.x % 4 * LANES;
        UNROLL for (int row = 0; row < ROWS; row++) {
            const KeyRange range = HAS_RANGES ? ranges[HAS_RANGES * row] : KeyRange{0, a.keys};
            const KeyRange own = {range.begin - key, range.end - key};
            UNROLL for (int i = 0; i < RUNS * LANES;
                        i++) if (!own.holds(i / LANES * RUN + i % LANES)) scores.at(row, i) =
                negative_infinity();
        }
    }

    // Turns a step's products into weights, and fetches the next step's masks.
    DEVICE void weigh(Scores &scores, Softmax &softmax, int first) {
        if (!IS_MASKED || sight.is_unmasked) {
            hide_keys(scores, begin + first);
            softmax.weigh<false>(scores, a.scale);
        } else {
            masks.apply(scores, begin + first);
            hide_keys(scores, begin + first);
            if (end - first > KEYS) masks.fetch(begin + first + KEYS);
            softmax.weigh<true>(scores, a.scale);
        }
    }

    // Through shared memory from `rows` on. With a producer, each warp stores its own queries.
    // If weights turn out to saturate, it stores nothing and returns false.
    template <class Layout = OutputRows>
    DEVICE bool store(Totals &totals, Softmax &softmax, char *rows = shared_memory()) const {
        if (HAS_SINKS && !softmax.is_final) {
            softmax.add_sinks([&](int row) { return inputs_of(row).sink(); });
            softmax.rescale(totals);
        }
#if CLAMPS_WEIGHTS
        if (!softmax.is_final && softmax.saturates_at(a.highest_weight)) return false;
#endif
        constexpr int TEAM = HAS_PRODUCER ? 32 : THREADS;
        const auto meet = [] { HAS_PRODUCER ? synchronize_warp() : __syncthreads(); };
        const int row = HAS_PRODUCER ? warp_row : 0, query = first_query + row;
        meet();
        stage_results<Output, Layout>(a, totals, softmax, rows, warp_row,
                                      a.queries - first_query - warp_row);
        meet();
        store_results<Layout, TEAM>(MATRIX(output) + query * a.output_stride, a.output_stride, rows,
                                    row, min(a.queries - query, TEAM / 2 * BLOCKS));
        return true;
    }
};
