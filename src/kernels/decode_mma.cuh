// Flash decoding's walk over the keys, on the tensor cores.
//
// Each warp has all the block's rows, and takes DEPTH tiles of 16 keys in a step. A team of four
// threads has a row's scores. The tensor cores take the registers as they are loaded: that permutes
// the columns, but alike in queries and keys.
//
// With LOADS_EARLY, the first step's tiles are loaded before the wait, and after it only those are
// loaded again that this run has written to. A cluster's share of L2 would otherwise hold it back.
#pragma once
#include "decode_row.cuh"

// Tiles are dealt in turn to the splits, and then to their warps, each of which leaves a partial.
constexpr int DEALT_KEYS = 16, PARTS = WARPS;
// Of a tile's keys, those whose scores and values a thread has.
constexpr int OWN_KEYS = 4;
// A warp reads a row of values in runs of a vector for each team.
constexpr int VALUE_RUNS = (VALUE_WIDTH - 1) / (TEAMS * LANES) + 1;

DEVICE int own_team() { return threadIdx.x % 32 / TEAM; }
DEVICE int own_key(int first, int i) { return first + i / 2 * 8 + threadIdx.x % TEAM * 2 + i % 2; }
DEVICE int value_column(int run) { return (run * TEAMS + own_team()) * LANES; }
DEVICE bool has_column(int run) {
    return VALUE_WIDTH % (TEAMS * LANES) == 0 || value_column(run) < VALUE_WIDTH;
}

// A warp's online softmax. A thread has the peak of its team's row, a part of its sum, and its
// team's columns of the totals of two other rows.
struct WarpSoftmax {
    float totals[VALUE_RUNS][2 * LANES] = {}, peak = negative_infinity(), sum = 0;

    static DEVICE int row_of_totals(int i) { return threadIdx.x % TEAM * 2 + i; }

    // Takes the thread's highest score, and returns the new shift.
    DEVICE float raise_peak(float higher) {
        UNROLL for (int distance = 1; distance < TEAM; distance *= 2) higher =
            fmaxf(higher, __shfl_xor_sync(~0u, higher, distance));
        const float shift = shift_for(higher), decay = relative_weight(peak, shift);
        peak = higher, sum *= decay;
        UNROLL for (int i = 0; i < 2; i++) {
            const float of_row = __shfl_sync(~0u, decay, row_of_totals(i) * TEAM);
            UNROLL for (int run = 0; run < VALUE_RUNS; run++) EACH_LANE (l)
                totals[run][2 * l + i] *= of_row;
        }
        return shift;
    }

    // Each row's partial is PARTS after that of the one before.
    DEVICE void store(Partial *first) {
        UNROLL for (int i = 0; i < 2; i++) UNROLL for (int run = 0; run < VALUE_RUNS; run++)
            store_lanes<float>((char *)(first + row_of_totals(i) * PARTS), value_column(run),
                               row_of_totals(i) < ROWS && has_column(run), LANES,
                               [&](int l) { return totals[run][2 * l + i]; });
        UNROLL for (int distance = 1; distance < TEAM; distance *= 2) sum +=
            __shfl_xor_sync(~0u, sum, distance);
        if (own_team() < ROWS && threadIdx.x % TEAM == 0)
            first[own_team() * PARTS].peak = peak, first[own_team() * PARTS].sum = sum;
    }
};

// A left operand for each vector. Its upper rows have the vector's first half, and its lower rows
// the second.
struct Queries {
    u32 operands[QueryPart::VECTORS][4];

    DEVICE explicit Queries(const QueryPart &part) {
        UNROLL for (int i = 0; i < QueryPart::COUNT / 2; i++)
            operands[i / 4][i % 2 * 2 + i / 2 % 2] =
                IS_SAME<Query, Key> ? part.vectors[i / 4].words[i % 4]
                                    : pack_pair(Key{}, part[2 * i], part[2 * i + 1]);
    }
};

template <class T> DEVICE Packed<T> load_vector(const char *row, int column, bool exists) {
    return reinterpret<Packed<T>>(load_current((const T *)row + column, exists));
}

struct Tile {
    int first;
    KeyPart keys[2];
    Packed<Value> values[OWN_KEYS][VALUE_RUNS];
    Masks masks[OWN_KEYS];
    float scores[OWN_KEYS];

    // Keys past the `last` repeat it.
    DEVICE void load(const Cache &cache, int last) {
        UNROLL for (int half = 0; half < 2; half++) {
            const char *from =
                cache.keys + min(first + half * 8 + own_team(), last) * cache.key_stride;
            UNROLL for (int i = 0; i < KeyPart::VECTORS; i++) keys[half].vectors[i] =
                load_vector<Key>(from, KeyPart::column(i), KeyPart::exists(i));
        }
        UNROLL for (int i = 0; i < OWN_KEYS; i++) {
            const char *from = cache.values + min(own_key(first, i), last) * cache.value_stride;
            UNROLL for (int run = 0; run < VALUE_RUNS; run++) values[i][run] =
                load_vector<Value>(from, value_column(run), has_column(run));
        }
    }

    DEVICE void load_masks(const Operands &row, int last) {
        UNROLL for (int i = 0; i < OWN_KEYS; i++) masks[i] =
            row.masks_at(min(own_key(first, i), last), true);
    }

    // Returns the thread's highest.
    DEVICE float score(const Operands &row, const Queries &queries, KeyRange range) {
        float upper[2][4] = {}, lower[2][4] = {}, highest = negative_infinity();
        UNROLL for (int at = 0; at < KeyPart::VECTORS; at++) {
            UNROLL for (int half = 0; half < 2; half++) {
                const u32 *key = keys[half].vectors[at].words;
                mma(Key{}, upper[half], queries.operands[at], key[0], key[1]);
                mma(Key{}, lower[half], queries.operands[at], key[2], key[3]);
            }
        }
        UNROLL for (int i = 0; i < OWN_KEYS; i++) {
            const float product = upper[i / 2][i % 2] + lower[i / 2][2 + i % 2];
            const bool is_seen = range.holds(own_key(first, i));
            scores[i] = is_seen ? row.score_of(product, masks[i]) : negative_infinity();
            if (is_seen) row.keep_score(own_key(first, i), scores[i]);
            highest = fmaxf(highest, scores[i]);
        }
        return highest;
    }

    // A value that no row sees may be NaN.
    DEVICE void clear_values_outside(KeyRange seen) {
        if (seen.holds(first) && seen.holds(first + DEALT_KEYS - 1)) return;
        UNROLL for (int i = 0; i < OWN_KEYS * VALUE_RUNS;
                    i++) if (!seen.holds(own_key(first, i % OWN_KEYS)))
            values[i % OWN_KEYS][i / OWN_KEYS] = {};
    }

    // The values are the left operand, transposed.
    DEVICE void add_to(WarpSoftmax &softmax, float shift) const {
        u32 weights[2];
        UNROLL for (int half = 0; half < 2; half++) {
            const float low = relative_weight(scores[2 * half], shift),
                        high = relative_weight(scores[2 * half + 1], shift);
            softmax.sum += low + high;
            weights[half] = pack_pair(Value{}, low, high);
        }
        UNROLL for (int run = 0; run < VALUE_RUNS; run++)
            UNROLL for (int word = 0; word < 4; word++) {
            u32 columns[4];
            UNROLL for (int i = 0; i < 4; i++) columns[i] =
                __byte_perm(values[i / 2 * 2][run].words[word],
                            values[i / 2 * 2 + 1][run].words[word], i % 2 ? 0x7632 : 0x5410);
            mma(Value{}, softmax.totals[run] + 4 * word, columns, weights[0], weights[1]);
        }
    }
};

// The least that holds the ranges of all the rows.
DEVICE KeyRange joined_over_rows(KeyRange range) {
    UNROLL for (int distance = TEAM; distance < 32; distance *= 2) {
        if (HAS_BEGINS) range.begin = min(range.begin, __shfl_xor_sync(~0u, range.begin, distance));
        range.end = max(range.end, __shfl_xor_sync(~0u, range.end, distance));
    }
    return range;
}

struct Step {
    int first, stride, end;
    Tile tiles[DEPTH];

    template <class Take> DEVICE void each_tile(Take take) {
        UNROLL for (int i = 0; i < DEPTH; i++) {
            tiles[i].first = first + i * stride;
            if (i && tiles[i].first >= end) return;
            take(tiles[i]);
        }
    }
};

// From one of a warp's tiles to the next.
DEVICE int tile_stride(const Arguments &a) { return WARPS * a.splits * DEALT_KEYS; }

DEVICE int first_key(const Row &row, int warp) {
    return (warp * row.a.splits + row.split) * DEALT_KEYS;
}

// Half of the warp has the keys, and half the values.
DEVICE void prefetch(const Cache &cache, int first, int end) {
    constexpr int LINE = 128 / sizeof(Key);
    const bool has_values = threadIdx.x & DEALT_KEYS;
    UNROLL for (int depth = 0; depth < DEPTH; depth++) {
        const int key = first + depth * tile_stride(cache.a) + threadIdx.x % DEALT_KEYS;
        const char *from = has_values ? cache.values + key * cache.value_stride
                                      : cache.keys + key * cache.key_stride;
        UNROLL for (int at = 0; at < WIDTH || at < VALUE_WIDTH;
                    at += LINE) if (key < end && at < (has_values ? VALUE_WIDTH : WIDTH))
            prefetch_to_l2((const Key *)from + at);
    }
}

DEVICE void prefetch_step(const Cache &cache, int step) {
    if (LOADS_EARLY && !step) return;
    prefetch(cache, first_key(cache, threadIdx.x / 32) + step * DEPTH * tile_stride(cache.a),
             cache.a.keys);
}

struct Walk {
    const Arguments &a;
    const Operands row{{{a, own_team()}}};
    // The shuffle tells the compiler that a warp agrees on its tiles.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), stride = tile_stride(a);
    Step step{first_key(row, warp), stride, a.keys};
    int held = LOADS_EARLY ? a.held_keys : 0; // of the keys, those that the tiles have right

    DEVICE void start() {
        if (LOADS_EARLY) step.each_tile([&](Tile &tile) { tile.load(row, step.end - 1); });
    }

    // Where a row's own update starts is known a load later, and is seldom before the others'.
    DEVICE void complete_tiles() {
        const int updated = row.updated();
#pragma unroll 1
        for (int from = held;; from = updated) {
            step.each_tile([&](Tile &tile) {
                if (!LOADS_EARLY || tile.first + DEALT_KEYS > from) tile.load(row, step.end - 1);
            });
            if (!LOADS_EARLY || !HAS_UPDATED || !from || from <= updated) break;
        }
        held = 0;
    }

    // All loads come first, so that a step waits for memory once.
    DEVICE void take_step(WarpSoftmax &softmax) {
        QueryPart query_part;
        query_part.load(row.asked, true);
        const KeyRange range = row.find_range();
        step.each_tile([&](Tile &tile) { tile.load_masks(row, step.end - 1); });
        complete_tiles();
        const int later = step.first + 2 * DEPTH * stride;
        if (later < step.end) prefetch(row, later, step.end);

        const KeyRange seen = joined_over_rows(range);
        const Queries queries(query_part);
        float highest = softmax.peak;
        step.each_tile(
            [&](Tile &tile) { highest = fmaxf(highest, tile.score(row, queries, range)); });
        const float shift = softmax.raise_peak(highest);
        step.each_tile(
            [&](Tile &tile) { tile.clear_values_outside(seen), tile.add_to(softmax, shift); });
        step.first += DEPTH * stride, step.end = seen.end;
    }

    DEVICE Merged<PARTS> attend() {
        // Unless there is a window, the first keys are loaded without waiting for the ends.
        if (HAS_BEGINS) {
            const auto [begin, end] = joined_over_rows(row.find_range());
            if (begin >= step.first + DEALT_KEYS)
                step.first += ((begin - step.first - DEALT_KEYS) / stride + 1) * stride;
            step.end = end;
        }
        WarpSoftmax softmax;
#pragma unroll 1
        while (step.first < step.end) take_step(softmax);
        Partial *const parts = (Partial *)shared_memory();
        softmax.store(parts + warp);
        __syncthreads();
        return Merged<PARTS>(parts + own_row() * PARTS);
    }
};
