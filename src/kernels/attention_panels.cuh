// The two products of flash attention on wgmma, in 16 bits, and their operands in shared memory.
//
// BLOCKS is 1. Macros: SCORE_COLUMNS, which is KEYS, and SCORE_SUMS.
#pragma once
#include "attention.cuh"
#include "hopper.cuh"

// clang-format off
DEFINE_WGMMA(SCORE_COLUMNS, SCORE_SUMS)
WGMMA_BY_ROWS(8, 4, "{%7, %8, %9, %10}") WGMMA_BY_ROWS(16, 8, "{%11, %12, %13, %14}")
WGMMA_BY_ROWS(24, 12, "{%15, %16, %17, %18}") WGMMA_BY_ROWS(32, 16, "{%19, %20, %21, %22}")
WGMMA_BY_ROWS(40, 20, "{%23, %24, %25, %26}") WGMMA_BY_ROWS(48, 24, "{%27, %28, %29, %30}")
WGMMA_BY_ROWS(56, 28, "{%31, %32, %33, %34}") WGMMA_BY_ROWS(64, 32, "{%35, %36, %37, %38}")

constexpr int PANEL = 64, PANEL_BYTES = 128; // of a row
// clang-format on

// Rows padded with zeros to a multiple of DEPTH, and cut into swizzled panels.
template <int COLUMNS, int DEPTH> struct Panels {
    static constexpr int BYTES = 2 * COLUMNS, VECTORS = (COLUMNS + DEPTH - 1) / DEPTH * DEPTH / 8;
    static constexpr int PITCH = (COLUMNS + PANEL - 1) / PANEL * PANEL_BYTES;

    static DEVICE int offset(int row, int vector, int rows) {
        return (vector / 8 * rows + row) * PANEL_BYTES + (vector ^ row) % 8 * 16;
    }
};

typedef Panels<WIDTH, 16> KeyPanels; // queries too
typedef Panels<VALUE_WIDTH, 8> ValuePanels;

typedef u32 Weights[KEYS / 16][4];

DEVICE u64 panel_at(u32 address) {
    return descriptor(address, 8 * PANEL_BYTES, 8 * PANEL_BYTES, PANEL_BYTES);
}

template <int FIRST, int COUNT, int TILES> DEVICE auto &tiles_of(Sums<TILES> &sums) {
    return (float(&)[4 * COUNT]) sums.tiles[0][FIRST];
}

template <int TILES> DEVICE void pin(Sums<TILES> &sums) {
    UNROLL for (int i = 0; i < 4 * TILES; i++) pin(sums.tiles[0][i / 4][i % 4]);
}

DEVICE void score_keys(Scores &scores, u64 queries, u64 keys) {
    UNROLL for (int vector = 0; vector < KeyPanels::VECTORS; vector += 2) wgmma<Element>(
        tiles_of<0, KEYS / 8>(scores), queries + KeyPanels::offset(0, vector, QUERIES) / 16,
        keys + KeyPanels::offset(0, vector, KEYS) / 16, vector > 0);
    commit_products();
}

template <int FIRST = 0>
DEVICE void add_values(Totals &totals, const Weights &weights, u64 values, bool keeps_totals) {
    constexpr int COUNT = VALUE_TILES - FIRST < PANEL / 8 ? VALUE_TILES - FIRST : PANEL / 8;
    UNROLL for (int key = 0; key < KEYS; key += 16) wgmma_by_rows<Element>(
        tiles_of<FIRST, COUNT>(totals), weights[key / 16],
        values + ValuePanels::offset(key, FIRST, KEYS) / 16, keeps_totals || key);
    if constexpr (FIRST + COUNT == VALUE_TILES) commit_products();
    else add_values<FIRST + COUNT>(totals, weights, values, keeps_totals);
}

// Once the last values have been added, makes ready for the next.
DEVICE void carry_over(Weights &weights, Scores &scores, Totals &totals, const Softmax &softmax) {
    pin(totals);
    softmax.rescale(totals);
    UNROLL for (int i = 0; i < KEYS / 16; i++) pack_weights<Element>(weights[i], scores, 0, 16 * i);
    pin(totals);
    UNROLL for (int i = 0; i < KEYS / 4; i++) pin(weights[i / 4][i % 4]);
}
