// The main loop of flash attention on one warp's own instructions, which supply its two products.
//
// STAGES is 2, or 1 on Turing. There the next keys wait in registers if HOLDS_KEYS, and are
// otherwise loaded once the last have been used.
#pragma once
#include "attention.cuh"

typedef Rows<Element, WIDTH> KeyRows; // queries too
typedef Rows<Element, VALUE_WIDTH> ValueRows;
constexpr int QUERY_BYTES = QUERIES * KeyRows::PITCH, KEY_BYTES = KEYS * KeyRows::PITCH;
constexpr int STAGE_BYTES = KEY_BYTES + KEYS * ValueRows::PITCH;

// `Queries` is made of the shared address of a warp's first. `score_keys` takes that of the keys,
// and `add_values` the offset of the values.
template <class Queries, auto score_keys, auto add_values> DEVICE void attend(const Arguments &a) {
    typedef Block<KeyRows, ValueRows> Own;
    Softmax whole; // as the first walk leaves it
    UNROLL for (int walk = 0; walk <= CLAMPS_WEIGHTS; walk++) {
        Own block{a};
        const u32 shared = shared_address(shared_memory());

        await_earlier_kernels();
        block.copy_queries(shared);
        block.find_ranges();
        commit_copies();
        block.copy_keys(shared + QUERY_BYTES);
        commit_copies();
        block.fetch_masks(0);
        await_copies<1>();
        __syncthreads();
        const Queries queries(shared + block.warp_row * KeyRows::PITCH);

        Totals totals;
        Softmax softmax;
        if (walk) softmax = whole;
#pragma unroll 1
        for (int first = 0; first < block.end; first += KEYS) {
            const int parity = first / KEYS & STAGES - 1,
                      stage = QUERY_BYTES + parity * STAGE_BYTES;
            const u32 next = shared + QUERY_BYTES + (STAGES - 1 - parity) * STAGE_BYTES;
            const bool has_next = block.end - first > KEYS;
            await_copies<0>();
            __syncthreads();
            Copies<decltype(Own::keys)::EACH, decltype(Own::keys)::MAY_BE_SHORT> keys;
            Copies<decltype(Own::values)::EACH, decltype(Own::values)::MAY_BE_SHORT> values;
            if (STAGES > 1 ? has_next : HOLDS_KEYS) {
                block.keys.start_next(keys, next);
                block.values.start_next(values, next + KEY_BYTES);
                commit_copies();
            }

            Scores scores;
            score_keys(scores, queries, shared + stage);
            block.weigh(scores, softmax, first);
            softmax.rescale(totals);
            // Always true. The branch keeps ptxas from loading values so early that a wide head
            // spills.
            if (STAGES > 1 || HOLDS_KEYS || a.queries)
                add_values(totals, scores, stage + KEY_BYTES);

            if (STAGES > 1 || !has_next) continue;
            __syncthreads();
            if (HOLDS_KEYS) keys.land(), values.land();
            else block.copy_keys(next);
        }
        if (block.store(totals, softmax)) return;
        whole = softmax;
    }
}
