// What the flash attention kernels share: all of an online softmax but its two products.
//
// A warp has BLOCKS of 16 queries of one head, and takes the keys 4 * LANES at a time while the
// next ones are copied in. Keys are dealt to the rows of shared memory so that a thread's scores
// belong to LANES neighbouring keys, whose masks it can load at once.
//
// Settings: the types Element, Bias and Output; WIDTH, VALUE_WIDTH, WARPS, BLOCKS,
// STAGES, OCCUPANCY; BIAS_ROWS and MASK_ROWS (0 if absent, 1 if all queries share it, or
// else a thread's rows); BIAS_IS_SPLIT and MASK_IS_SPLIT, with a row for each side of the
// diagonal; MASKS_ARE_DENSE along the keys; FILLS_WHERE and FILLS_LAST as in
// fi__attention_rule; and the macro QUANTIZES, if Output has 8 bits.
#pragma once
#include "attention_scores.cuh"
#include "copies.cuh"
#if QUANTIZES
#include "quantize.cuh"
#endif

constexpr int THREADS = 32 * WARPS, QUERIES = 16 * BLOCKS * WARPS, KEYS = 4 * LANES;
constexpr int ROWS = 2 * BLOCKS;                   // a thread's queries
constexpr int VALUE_TILES = (VALUE_WIDTH + 7) / 8; // of 8 columns
// Whether scores reach the softmax in the model's units, and not as bare products.
constexpr bool IS_MASKED = BIAS_ROWS || MASK_ROWS || HAS_CAP || HAS_SINKS;

// ---- Shared memory ----

// Rows of COLUMNS elements, padded with zeros to a multiple of 8.
template <class T, int COLUMNS> struct Rows {
    static constexpr int BYTES = COLUMNS * sizeof(T), VECTORS = (COLUMNS + 7) / 8 * sizeof(T) / 2;
    static constexpr int PITCH = (VECTORS | 1) * 16; // odd, so that eight rows cover all the banks

    static DEVICE int offset(int row, int vector, int) { return row * PITCH + vector * 16; }
};

typedef Rows<Output, VALUE_WIDTH> OutputRows;

// The tensor cores give a thread two neighbouring columns out of every eight.
DEVICE int key_in_row(int row) { return row % 8 / 2 * LANES + row / 8 * 2 + row % 2; }

// Brings in a matrix COUNT rows at a time, and zeros past its end.
template <class Layout, int COUNT, bool DEALS_KEYS> struct Copier {
    static constexpr int VECTORS = Layout::VECTORS, BYTES = Layout::BYTES;
    static constexpr int ACROSS = VECTORS > 4   ? 8
                                  : VECTORS > 2 ? 4
                                                : VECTORS,
                         DOWN = THREADS / ACROSS;
    static constexpr int RUNS = (VECTORS + ACROSS - 1) / ACROSS;  // in a row
    static constexpr int EACH = (COUNT + DOWN - 1) / DOWN * RUNS; // a thread's copies
    static constexpr bool MAY_BE_SHORT = BYTES % 16 != 0;
    const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS;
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
            start_rows(copies, down / DOWN * RUNS, to, down);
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

// A thread's part of a warp's matrix, as the tensor cores leave it.
template <int TILES> struct Sums {
    float tiles[BLOCKS][TILES][4] = {};
    DEVICE float &at(int row, int column) {
        return tiles[row / 2][column / 2][row % 2 * 2 + column % 2];
    }
};
typedef Sums<KEYS / 8> Scores;
typedef Sums<VALUE_TILES> Totals;

// The weights of 16 keys as the left operand of a product.
template <class T>
DEVICE void pack_weights(u32 (&to)[4], const Scores &weights, int block, int first) {
    UNROLL for (int i = 0; i < 4; i++) {
        const float *pair = weights.tiles[block][first / 8 + i / 2] + i % 2 * 2;
        to[i] = pack_pair(T{}, pair[0], pair[1]);
    }
}

// Which of its warp's queries a thread's `row` is.
DEVICE int query_in_warp(int row) { return row * 8 + threadIdx.x % 32 / 4; }

// ---- Masks and the softmax ----

// A thread's part of a bias or a mask. It is loaded a step ahead, and waits in registers.
template <class T, int COUNT, bool IS_SPLIT> struct Mask {
    const char *const matrix;
    const i64 row_stride, key_stride; // bytes
    const bool is_aligned;
    Packed<T> rows[COUNT ? COUNT : 1];

    DEVICE void load(const Arguments &a, int first_query, int first_key) {
        typedef typename Packed<T>::Unit Unit;
        const int key = first_key + threadIdx.x % 4 * LANES;
        const auto row_at = [&](int row) {
            return COUNT == 1 || IS_SPLIT
                       ? matrix + row * row_stride
                       : matrix + min(first_query + query_in_warp(row), a.queries - 1) * row_stride;
        };
        if (is_aligned && key + LANES <= a.keys) {
            UNROLL for (int row = 0; row < COUNT; row++) {
                UNROLL for (int i = 0; i < Packed<T>::UNITS; i++) {
                    const Unit unit = ((const Unit *)((const T *)row_at(row) + key))[i];
                    memcpy(rows[row].words + i * Packed<T>::UNIT_WORDS, &unit, sizeof unit);
                }
            }
        } else {
            UNROLL for (int row = 0; row < COUNT; row++) {
                const i64 step = MASKS_ARE_DENSE ? sizeof(T) : key_stride;
                const char *from = row_at(row) + key * step;
                rows[row] = {};
                EACH_LANE (l)
                    if (l < a.keys - key) rows[row].set(l, *(const T *)(from + l * step));
            }
        }
    }

    DEVICE auto at(int row, int l, bool is_beyond) const {
        if constexpr (IS_SPLIT) return is_beyond ? rows[1][l] : rows[0][l];
        else return rows[COUNT > 1 ? row : 0][l];
    }
};

typedef Mask<Bias, BIAS_ROWS, BIAS_IS_SPLIT> BiasPart;
typedef Mask<u8, MASK_ROWS, MASK_IS_SPLIT> MaskPart;

// In the model's own order and units: a finite mask must swallow the product exactly as it does
// there, and times log2(e) it would no longer be finite.
DEVICE void mask_scores(Scores &scores, const Arguments &a, const BiasPart &bias,
                        const MaskPart &mask, int first_query, int first_key) {
    UNROLL for (int row = 0; row < ROWS; row++) {
        const int last_lane = first_query + query_in_warp(row) + a.diagonal - first_key -
                              int(threadIdx.x % 4) * LANES;
        EACH_LANE (l) {
            float &score = scores.at(row, l), fill = a.fill;
#if HAS_CAP
            score = scaled<IS_HALF<Element>>(a, score) +
                    (BIAS_ROWS ? bias.at(row, l, l > last_lane) : 0);
#else
            score =
                BIAS_ROWS ? fmaf(score, a.scale, bias.at(row, l, l > last_lane)) : score * a.scale;
#endif
            if (BIAS_ROWS && !FILLS_LAST) fill += bias.at(row, l, l > last_lane);
            if (MASK_ROWS && (mask.at(row, l, l > last_lane) != 0) == FILLS_WHERE) score = fill;
        }
    }
}

// The four threads that share a row.
template <class Join> DEVICE float across_row(float x, Join join) {
    x = join(x, __shfl_xor_sync(~0u, x, 1));
    return join(x, __shfl_xor_sync(~0u, x, 2));
}

struct Softmax {
    float peaks[ROWS], decays[ROWS], sums[ROWS] = {}; // the sums are of this thread's keys

    DEVICE Softmax() {
        UNROLL for (int row = 0; row < ROWS; row++) peaks[row] = negative_infinity();
    }

    // Turns scores into weights, relative to the peak so far.
    DEVICE void weigh(Scores &scores, float scale) {
        const float before = IS_MASKED ? 1 : scale * LOG2_E, after = IS_MASKED ? LOG2_E : 1;
        UNROLL for (int row = 0; row < ROWS; row++) {
            float peak = scores.at(row, 0);
            EACH_LANE (l) peak = l ? fmaxf(peak, scores.at(row, l)) : peak;
            peak = across_row(peak, [](float x, float y) { return fmaxf(x, y); });
            peak = fmaxf(peak * before, peaks[row]);
            const float shift = shift_for(peak);
            decays[row] = power_of_two((peaks[row] - shift) * after);
            peaks[row] = peak;
            sums[row] *= decays[row];
            EACH_LANE (l) {
                float &score = scores.at(row, l);
                sums[row] += score = power_of_two(fmaf(score, before, -shift) * after);
            }
        }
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

// Into shared memory, from where whole vectors can be stored. The warp has `queries` real ones.
template <class T> DEVICE void stage_results(const Arguments &a, Totals &totals,
                                             const Softmax &softmax, char *rows, int queries) {
    Extremes extremes;
    UNROLL for (int row = 0; row < ROWS; row++) {
        const float sum = across_row(softmax.sums[row], [](float x, float y) { return x + y; });
        const float inverse = __fdividef(1, sum);
        const bool is_zero = a.zeroes_nan_rows && !(sum > 0);
        T *to = (T *)(rows + query_in_warp(row) * OutputRows::PITCH) + threadIdx.x % 4 * 2;
        UNROLL for (int tile = 0; tile < VALUE_TILES; tile++) {
            const float x = is_zero ? 0 : totals.at(row, 2 * tile) * inverse,
                        y = is_zero ? 0 : totals.at(row, 2 * tile + 1) * inverse;
            const bool is_real = query_in_warp(row) < queries;
            const int columns = OutputRows::BYTES / int(sizeof(T)) - tile * 8,
                      own = threadIdx.x % 4 * 2;
            extremes.join(x, is_real && own < columns);
            extremes.join(y, is_real && own + 1 < columns);
#if QUANTIZES
            *(u16 *)(to + tile * 8) = two_levels<T>(x, y, a.output_scale, a.output_zero);
#else
            if constexpr (IS_HALF<T>) *(u32 *)(to + tile * 8) = pack_pair(T{}, x, y);
            else *(uint2 *)(to + tile * 8) = {__float_as_uint(x), __float_as_uint(y)};
#endif
        }
    }
#if FINDS_EXTREMES
    extremes.publish(a.extremes);
#endif
}

DEVICE void store_results(char *to, i64 stride, int count) {
    typedef UnitOf<OutputRows::BYTES % 16 ? sizeof(Output) : 16>::Type Unit;
    constexpr int UNITS = OutputRows::BYTES / sizeof(Unit);
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count * UNITS; i += THREADS)
        ((Unit *)(to + i / UNITS * stride))[i % UNITS] =
            ((const Unit *)(shared_memory() + i / UNITS * OutputRows::PITCH))[i % UNITS];
}

DEVICE KeyRange exchanged(KeyRange range, int distance) {
    return {__shfl_xor_sync(~0u, range.begin, distance), __shfl_xor_sync(~0u, range.end, distance)};
}

// A block's queries, with the keys and masks of their head.
template <class KeyLayout, class ValueLayout> struct Block {
    const Arguments &a;
    const int head = divide(blockIdx.x, a.by_tiles);
    // The last queries may have the most keys to attend to, so they start first.
    const int first_query = ((head + 1) * a.tiles - 1 - blockIdx.x) * QUERIES;
    // Steps count from key `begin`, and go on to `end`.
    int begin = 0;
    int end = (BIAS_IS_SPLIT || MASK_IS_SPLIT) && a.ends_at_diagonal
                  ? min(max(first_query + QUERIES + a.diagonal, 1), a.keys)
                  : a.keys;
    const int warp_row = threadIdx.x / 32 * 16 * BLOCKS;
    Copier<KeyLayout, KEYS, true> keys{MATRIX(key), u32(a.key_stride), a.keys};
    Copier<ValueLayout, KEYS, true> values{MATRIX(value), u32(a.value_stride), a.keys};
    BiasPart bias{MATRIX(bias), a.bias_stride, a.bias_key_stride, a.bias_is_aligned != 0};
    MaskPart mask{MATRIX(mask), a.mask_stride, a.mask_key_stride, a.mask_is_aligned != 0};

    KeyRange ranges[HAS_RANGES ? ROWS : 1] = {}; // of this thread's rows
    KeyRange common = {};                        // to the block's queries

    DEVICE RowInputs inputs_of(int row) const {
        return {a, head, min(first_query + warp_row + query_in_warp(row), a.queries - 1)};
    }

    // Narrows the steps to the keys that some query sees. Each warp works that out for itself.
    DEVICE void find_ranges() {
        if constexpr (HAS_RANGES) {
            KeyRange any = {a.keys, 0};
            common = {0, a.keys};
            const auto join = [&](KeyRange wide, KeyRange narrow) {
                any = {min(any.begin, wide.begin), max(any.end, wide.end)};
                common = {max(common.begin, narrow.begin), min(common.end, narrow.end)};
            };
            UNROLL for (int first = 0; first < QUERIES; first += 32) {
                const int query = min(first_query + first + int(threadIdx.x % 32), a.queries - 1);
                const KeyRange range = RowInputs(a, head, query).key_range();
                join(range, range);
            }
            UNROLL for (int distance = 1; distance < 32; distance *= 2)
                join(exchanged(any, distance), exchanged(common, distance));
            // The shuffles tell the compiler that a warp agrees.
            keep_to({__shfl_sync(~0u, min(any.begin, a.keys - 1) / KEYS * KEYS, 0),
                     __shfl_sync(~0u, any.end, 0)});
            UNROLL for (int row = 0; row < ROWS; row++) ranges[row] = inputs_of(row).key_range();
        }
    }

    // One step is taken even if the range is empty.
    DEVICE void keep_to(KeyRange range) {
        keys.keep_to(range), values.keep_to(range);
        begin = range.begin, end = max(min(end, range.end) - begin, 1);
    }

    DEVICE void hide_beyond_ranges(Scores &scores, int first_key) const {
        if (first_key >= common.begin && first_key + KEYS <= common.end) return;
        const int key = first_key + threadIdx.x % 4 * LANES;
        UNROLL for (int i = 0; i < ROWS * LANES; i++) if (!ranges[i / LANES].holds(key + i % LANES))
            scores.at(i / LANES, i % LANES) = negative_infinity();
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

    DEVICE void load_masks(int first) {
        if constexpr (HAS_RANGES) first += begin;
        bias.load(a, first_query + warp_row, first);
        mask.load(a, first_query + warp_row, first);
    }

    // Also hides the keys past the last, or else loads the next step's masks.
    DEVICE void apply_masks(Scores &scores, int first) {
        if constexpr (IS_MASKED)
            mask_scores(scores, a, bias, mask, first_query + warp_row,
                        HAS_RANGES ? begin + first : first);
        if constexpr (HAS_RANGES) hide_beyond_ranges(scores, begin + first);
        if (end - first > KEYS) {
            load_masks(first + KEYS);
        } else if (!HAS_RANGES && a.keys - first < KEYS) {
            const int real = a.keys - first - threadIdx.x % 4 * LANES;
            UNROLL for (int i = 0; i < ROWS * LANES; i++) if (i % LANES >= real)
                scores.at(i / LANES, i % LANES) = negative_infinity();
        }
    }

    DEVICE void store(Totals &totals, Softmax &softmax) const {
        if constexpr (HAS_SINKS) {
            softmax.add_sinks([&](int row) { return inputs_of(row).sink(); });
            softmax.rescale(totals);
        }
        __syncthreads();
        stage_results<Output>(a, totals, softmax, shared_memory() + warp_row * OutputRows::PITCH,
                              a.queries - first_query - warp_row);
        __syncthreads();
        store_results(MATRIX(output) + first_query * a.output_stride, a.output_stride,
                      min(a.queries - first_query, QUERIES));
    }
};
