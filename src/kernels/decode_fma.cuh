// Flash decoding's walk over the keys, in float32 arithmetic.
//
// A row has SLICES warps, a warp has teams of TEAM threads, and a team takes DEPTH keys in a step.
// The rows of a block walk together, so that L1 serves all but the first.
#pragma once
#include "decode_row.cuh"

// Steps are dealt in turn to the splits. A block leaves PARTS partials of each row.
constexpr int STEP = ROW_TEAMS * DEPTH, DEALT_KEYS = STEP, PARTS = SLICES;

// Sums each of `terms` over the team, and gives member `m` sum m % DEPTH. Each round of shuffles
// halves the terms that a thread holds.
DEVICE float reduce_scatter(float (&terms)[DEPTH]) {
    UNROLL for (int half = DEPTH / 2; half; half /= 2) {
        const bool is_upper = threadIdx.x & half;
        UNROLL for (int i = 0; i < DEPTH / 2; i++) {
            if (i >= half) continue;
            const float low = terms[i], high = terms[i + half];
            terms[i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, half);
        }
    }
    UNROLL for (int distance = DEPTH; distance < TEAM; distance *= 2) terms[0] +=
        __shfl_xor_sync(~0u, terms[0], distance);
    return terms[0];
}

// Calls `take` with each of a team's keys in the step that starts at `first`, and its key and value
// in memory. One load of a warp covers neighbouring keys.
template <class Take> DEVICE void each_key(const Cache &cache, int first, Take take) {
    const int key = first + team_in_row();
    const char *key_at = settled(KeyPart::start_in(cache.keys) + key * cache.key_stride),
               *value_at = settled(ValuePart::start_in(cache.values) + key * cache.value_stride);
    UNROLL for (int depth = 0; depth < DEPTH; depth++) {
        const int ahead = depth * ROW_TEAMS;
        take(depth, key + ahead, key_at + ahead * cache.key_stride,
             value_at + ahead * cache.value_stride);
    }
}

DEVICE void prefetch(const Cache &cache, int first, int end) {
    if (cache.row_in_block || first >= end) return;
    each_key(cache, first, [&](int, int key, const char *key_at, const char *value_at) {
        if (key < end) KeyPart::prefetch(key_at), ValuePart::prefetch(value_at);
    });
}

DEVICE void prefetch_step(const Cache &cache, int step) {
    prefetch(cache, (cache.split + step * cache.a.splits) * STEP, cache.a.keys);
}

struct Walk {
    const Arguments &a;
    const Operands row{{{a, own_row()}}};

    DEVICE void start() const {}

    // All loads come first, so that a step waits for memory once.
    DEVICE void take_step(Softmax &softmax, KeyRange range, int first) const {
        QueryPart query_part;
        KeyPart key_parts[DEPTH];
        ValuePart value_parts[DEPTH];
        query_part.load(row.asked, true);
        each_key(row, first, [&](int depth, int key, const char *key_at, const char *value_at) {
            key_parts[depth].load(key_at, range.holds(key));
            value_parts[depth].load(value_at, range.holds(key));
        });
        const int own = first + threadIdx.x % DEPTH * ROW_TEAMS + team_in_row();
        const bool is_seen = range.holds(own);
        const Masks masks = row.masks_at(own, is_seen);
        prefetch(row, first + 2 * a.splits * STEP, range.end);

        float products[DEPTH] = {}, scores[DEPTH];
        UNROLL for (int i = 0; i < KeyPart::COUNT; i++) {
            UNROLL for (int depth = 0; depth < DEPTH; depth++) products[depth] =
                fmaf(query_part[i], key_parts[depth][i], products[depth]);
        }
        float score = row.score_of(reduce_scatter(products), masks);
        if (!is_seen) score = negative_infinity();
        if (is_seen && threadIdx.x % TEAM < DEPTH) row.keep_score(own, score);
        UNROLL for (int depth = 0; depth < DEPTH; depth++) scores[depth] =
            __shfl_sync(~0u, score, depth, TEAM);
        softmax.add(scores, value_parts, [](int) { return 1.0f; });
    }

    DEVICE Merged<PARTS> attend() const {
        const KeyRange range = row.find_range();
        const int stride = a.splits * STEP;
        int first = row.split * STEP;
        if (HAS_BEGINS && range.begin >= first + STEP)
            first += ((range.begin - first - STEP) / stride + 1) * stride;
        Softmax softmax;
        // A warp stops once its first team has no key left.
        const int end = range.end - int(threadIdx.x % ROW_THREADS / 32) * TEAMS;
#pragma unroll 1
        for (; first < end; first += stride) take_step(softmax, range, first);
        return merge_teams(softmax);
    }
};
