// Flash decoding's walk over the keys, on the tensor cores.
//
// Each warp has all the block's rows, one to a team of four threads, and takes DEPTH tiles of 16
// keys in a step. The tensor cores take the registers as they are loaded: that permutes the
// columns, but alike in queries and keys.
#pragma once
#include "decode_row.cuh"

// Tiles are dealt in turn to the splits, and then to their warps, each of which leaves a partial.
constexpr int DEALT_KEYS = 16, PARTS = WARPS;
// Of a tile's keys, those whose scores and values a thread has.
constexpr int OWN_KEYS = 4;
// A warp reads a row of values in runs of eight vectors.
constexpr int VALUE_RUNS = (TotalsPart::VECTORS + 1) / 2;

DEVICE int own_team() { return threadIdx.x % 32 / TEAM; }
DEVICE int own_key(int first, int i) { return first + i / 2 * 8 + threadIdx.x % TEAM * 2 + i % 2; }

// The products then leave each thread the columns of its TotalsPart.
DEVICE int value_column(int run) { return (run * 8 + own_team() % 2 * 4 + own_team() / 2) * LANES; }

// The rows are the upper half of the left operand.
DEVICE void multiply(float *two_sums, u32 left, u32 later_left, u32 right, u32 later_right) {
    float sums[4] = {two_sums[0], two_sums[1]};
    const u32 rows[] = {left, 0, later_left, 0};
    mma(Key{}, sums, rows, right, later_right);
    two_sums[0] = sums[0], two_sums[1] = sums[1];
}

struct Queries {
    u32 words[QueryPart::COUNT / 2];

    DEVICE explicit Queries(const QueryPart &part) {
        UNROLL for (int i = 0; i < QueryPart::COUNT / 2; i++) words[i] =
            IS_SAME<Query, Key> ? part.vectors[i / 4].words[i % 4]
                                : pack_pair(Key{}, part[2 * i], part[2 * i + 1]);
    }
};

struct Tile {
    KeyPart keys[2];
    Packed<Value> values[OWN_KEYS][VALUE_RUNS];
    Masks masks[OWN_KEYS];
    float scores[OWN_KEYS];

    DEVICE void load(const Operands &row, int first, KeyRange readable) {
        UNROLL for (int half = 0; half < 2; half++) {
            const int key = first + half * 8 + own_team();
            keys[half].load(KeyPart::start_in(row.keys) + key * row.key_stride,
                            readable.holds(key));
        }
        UNROLL for (int i = 0; i < OWN_KEYS; i++) {
            const int key = own_key(first, i);
            masks[i] = row.masks_at(key, readable.holds(key));
            UNROLL for (int run = 0; run < VALUE_RUNS; run++) values[i][run] =
                load_lanes<Value>(row.values + key * row.value_stride, value_column(run),
                                  readable.holds(key) && value_column(run) < VALUE_WIDTH, LANES);
        }
    }

    // Returns the thread's highest.
    DEVICE float score(const Operands &row, const Queries &queries, int first, KeyRange range) {
        float products[OWN_KEYS] = {}, highest = negative_infinity();
        UNROLL for (int at = 0; at < KeyPart::COUNT / 2; at += 2) {
            UNROLL for (int half = 0; half < 2; half++) {
                const u32 *key = keys[half].vectors[at / 4].words + at % 4;
                multiply(products + 2 * half, queries.words[at], queries.words[at + 1], key[0],
                         key[1]);
            }
        }
        UNROLL for (int i = 0; i < OWN_KEYS; i++) {
            const bool is_seen = range.holds(own_key(first, i));
            scores[i] = is_seen ? row.score_of(products[i], masks[i]) : negative_infinity();
            if (is_seen) row.keep_score(own_key(first, i), scores[i]);
            highest = fmaxf(highest, scores[i]);
        }
        return highest;
    }

    // A value that no row sees may be NaN.
    DEVICE void add_to(Softmax &softmax, float shift, int first, KeyRange seen) const {
        u32 weights[2], kept[2];
        UNROLL for (int half = 0; half < 2; half++) {
            const float low = relative_weight(scores[2 * half], shift),
                        high = relative_weight(scores[2 * half + 1], shift);
            const int key = own_key(first, 2 * half);
            softmax.sum += low + high;
            weights[half] = pack_pair(Value{}, low, high);
            kept[half] = (seen.holds(key) ? 0xffff : 0) | (seen.holds(key + 1) ? 0xffff0000 : 0);
        }
        UNROLL for (int run = 0; run < VALUE_RUNS; run++) EACH_LANE (l) {
            const auto pair = [&](int half) {
                return kept[half] & __byte_perm(values[2 * half][run].words[l / 2],
                                                values[2 * half + 1][run].words[l / 2],
                                                l % 2 ? 0x7632 : 0x5410);
            };
            const int low = 2 * run * LANES + l,
                      high = low + LANES < TotalsPart::COUNT ? low + LANES : low;
            float totals[] = {softmax.totals[low], softmax.totals[high]};
            multiply(totals, weights[0], weights[1], pair(0), pair(1));
            softmax.totals[high] = totals[1], softmax.totals[low] = totals[0];
        }
    }
};

// The least that holds the ranges of all the rows.
DEVICE KeyRange joined_over_rows(KeyRange range) {
    UNROLL for (int distance = TEAM; distance < TEAM * ROWS; distance *= 2) {
        if (HAS_BEGINS) range.begin = min(range.begin, __shfl_xor_sync(~0u, range.begin, distance));
        range.end = max(range.end, __shfl_xor_sync(~0u, range.end, distance));
    }
    return {HAS_BEGINS ? __shfl_sync(~0u, range.begin, 0) : 0, __shfl_sync(~0u, range.end, 0)};
}

struct Walk {
    const Arguments &a;
    const Operands row{{a, own_team()}};
    const int start = (threadIdx.x / 32 * a.splits + row.split) * DEALT_KEYS;
    const int stride = WARPS * a.splits * DEALT_KEYS;

    // Half of the warp has the keys, and half the values.
    DEVICE void prefetch(int first, int end) const {
        constexpr int LINE = 128;
        const bool has_values = threadIdx.x & DEALT_KEYS;
        const int bytes = (has_values ? VALUE_WIDTH : WIDTH) * sizeof(Key);
        UNROLL for (int depth = 0; depth < DEPTH; depth++) {
            const int key = first + depth * stride + threadIdx.x % DEALT_KEYS;
            const char *from =
                has_values ? row.values + key * row.value_stride : row.keys + key * row.key_stride;
            UNROLL for (int at = 0; at < (WIDTH > VALUE_WIDTH ? WIDTH : VALUE_WIDTH) * sizeof(Key);
                        at += LINE) if (key < end && at < bytes) prefetch_to_l2(from + at);
        }
    }

    DEVICE void prefetch_step(int step) const { prefetch(start + step * DEPTH * stride, a.keys); }

    // Returns what the rows see. All loads come first, so that a step waits for memory once.
    DEVICE KeyRange take_step(Softmax &softmax, int first, KeyRange readable) const {
        QueryPart query_part;
        Tile tiles[DEPTH];
        query_part.load(row.asked, true);
        UNROLL for (int i = 0; i < DEPTH; i++) tiles[i].load(row, first + i * stride, readable);
        const KeyRange range = row.find_range(), seen = joined_over_rows(range);
        prefetch(first + 2 * DEPTH * stride, seen.end);

        const Queries queries(query_part);
        float highest = softmax.peak;
        UNROLL for (int i = 0; i < DEPTH; i++) highest =
            fmaxf(highest, tiles[i].score(row, queries, first + i * stride, range));
        UNROLL for (int distance = 1; distance < TEAM; distance *= 2) highest =
            fmaxf(highest, __shfl_xor_sync(~0u, highest, distance));
        const float shift = softmax.raise_peak(highest);
        UNROLL for (int i = 0; i < DEPTH; i++) if (!i || first + i * stride < seen.end) tiles[i]
            .add_to(softmax, shift, first + i * stride, seen);
        return seen;
    }

    DEVICE Merged<PARTS> attend() const {
        // Unless there is a window, the first keys are loaded without waiting for the ends.
        KeyRange readable = HAS_BEGINS ? joined_over_rows(row.find_range()) : KeyRange{0, a.keys};
        int first = start;
        if (readable.begin >= first + DEALT_KEYS)
            first += ((readable.begin - first - DEALT_KEYS) / stride + 1) * stride;
        Softmax softmax;
#pragma unroll 1
        for (; first < readable.end; first += DEPTH * stride)
            readable = take_step(softmax, first, readable);

        Partial *const parts = (Partial *)shared_memory();
        UNROLL for (int distance = 1; distance < TEAM; distance *= 2) softmax.sum +=
            __shfl_xor_sync(~0u, softmax.sum, distance);
        if (own_team() < ROWS) softmax.store(parts[own_team() * PARTS + threadIdx.x / 32]);
        __syncthreads();
        return Merged<PARTS>(parts + own_row() * PARTS);
    }
};
