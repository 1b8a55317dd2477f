// Flash attention on wgmma, in 16 bits, for sm_90a. The tensor cores add one step's values while
// the softmax of the next is taken.
#include "attention_panels.cuh"

constexpr int KEY_BYTES = KEYS * KeyPanels::PITCH,
              STAGE_BYTES = KEY_BYTES + KEYS * ValuePanels::PITCH;
// One stage is being scored, and the values of the one before are being added.
constexpr int STAGES_AHEAD = STAGES - 2;

extern "C" __global__
__launch_bounds__(THREADS, OCCUPANCY) void attention_wgmma(const __grid_constant__ Arguments a) {
    Softmax whole; // as the first walk leaves it
    UNROLL for (int walk = 0; walk <= CLAMPS_WEIGHTS; walk++) {
        Block<KeyPanels, ValuePanels> block{a};
        const u32 shared = aligned_shared_memory();
        const auto stage_of = [&](u32 step) {
            return shared + QUERIES * KeyPanels::PITCH + step % STAGES * STAGE_BYTES;
        };
        const auto values_before = [&](int step) {
            return panel_at(stage_of(step + STAGES - 1) + KEY_BYTES);
        };
        const auto copy_keys = [&](int step) {
            if (step * KEYS < block.end) block.copy_keys(stage_of(step));
            commit_copies();
        };
        // The shuffle tells the compiler that a warp agrees on it.
        const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
        const u64 queries = panel_at(shared + group * 64 * PANEL_BYTES);

        await_earlier_kernels();
        block.copy_queries(shared);
        block.find_ranges();
#pragma unroll 1
        for (int step = 0; step < STAGES_AHEAD; step++) copy_keys(step);
        block.fetch_masks(0);

        Scores scores;
        Totals totals;
        Softmax softmax;
        if (walk) softmax = whole;
        Weights weights = {};
        int step = 0;
#pragma unroll 1
        for (; step * KEYS < block.end; step++) {
            await_copies<STAGES_AHEAD - 1>();
            publish_shared_memory();
            __syncthreads();
            begin_products();
            score_keys(scores, queries, panel_at(stage_of(step)));
            // Step 0 adds whatever lies there, NaNs perhaps, and step 1 starts the totals afresh.
            add_values(totals, weights, values_before(step), step > 1);
            copy_keys(step + STAGES_AHEAD);

            await_products<1>();
            pin(scores);
            block.weigh(scores, softmax, step * KEYS);
            pin(scores);
            await_products<0>();
            carry_over(weights, scores, totals, softmax);
        }
        begin_products();
        add_values(totals, weights, values_before(step), step > 1);
        await_products<0>();
        pin(totals);
        if (block.store(totals, softmax)) return;
        whole = softmax;
    }
}
