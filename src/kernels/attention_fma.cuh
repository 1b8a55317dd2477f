// Flash attention in float32 arithmetic, for types that the card's tensor cores lack.
#include "attention_steps.cuh"
#include "fma.cuh"

DEVICE void score_keys(Scores &scores, u32 queries, u32 keys) {
#pragma unroll 2
    for (int at = 0; at < KeyRows::VECTORS * 16; at += 16)
        multiply_vectors<Element, ROWS, LANES>(
            [&](int query) { return queries + query * KeyRows::PITCH + at; },
            [&](int key) { return keys + key * KeyRows::PITCH + at; },
            [&](int row, int l) -> float & { return scores.at(row, l); });
}

// The four threads of a row take turns to hand out their weights.
DEVICE void add_values(Totals &totals, Scores &weights, int values) {
    struct alignas(2 * sizeof(Element)) Pair {
        Element first, second;
    };
#pragma unroll 1
    for (int turn = 0; turn < 4; turn++) {
        EACH_LANE (l) {
            const int key = l / 2 * 8 + turn * 2 + l % 2;
            const Pair *pairs =
                (const Pair *)(shared_memory() + values + key * ValueRows::PITCH) + threadIdx.x % 4;
            float weight[ROWS];
            UNROLL for (int row = 0; row < ROWS; row++) weight[row] =
                __shfl_sync(~0u, weights.at(row, l), turn, 4);
            UNROLL for (int tile = 0; tile < VALUE_TILES; tile++) {
                const Pair pair = pairs[tile * 4];
                UNROLL for (int row = 0; row < ROWS; row++) {
                    float &first = totals.at(row, 2 * tile), &second = totals.at(row, 2 * tile + 1);
                    first = fmaf(weight[row], widen(pair.first), first);
                    second = fmaf(weight[row], widen(pair.second), second);
                }
            }
        }
    }
}

extern "C" __global__
__launch_bounds__(THREADS, OCCUPANCY) void attention_fma(const __grid_constant__ Arguments a) {
    attend<u32, score_keys, add_values>(a);
}
