// Flash attention on mma.sync.
//
// Settings: HOLDS_QUERIES (in registers), IS_EXACT.
#include "attention_steps.cuh"

// Registers for the tensor cores. An exact product takes each float as the sum of two in TF32.
template <int COUNT> struct Fragments {
    u32 high[COUNT], low[COUNT];

    DEVICE void round() {
        if constexpr (!IS_HALF<Element>) {
            UNROLL for (int i = 0; i < COUNT; i++) {
                const float whole = __uint_as_float(high[i]);
                high[i] = round_to_tf32(high[i]);
                if (IS_EXACT) low[i] = __float_as_uint(whole - __uint_as_float(high[i]));
            }
        }
    }
};

DEVICE Fragments<4> load_fragments(u32 row) {
    Fragments<4> loaded;
    load_matrices(loaded.high, row);
    loaded.round();
    return loaded;
}

// By the pair of `b` that starts at `at`.
template <int COUNT>
DEVICE void multiply(float *sum, const Fragments<4> &a, const Fragments<COUNT> &b, int at) {
    if constexpr (IS_EXACT) {
        // The tensor cores truncate their sums, which would bias a long one.
        float part[4] = {};
        mma(Element{}, part, a.low, b.high[at], b.high[at + 1]);
        mma(Element{}, part, a.high, b.low[at], b.low[at + 1]);
        mma(Element{}, part, a.high, b.high[at], b.high[at + 1]);
        UNROLL for (int i = 0; i < 4; i++) sum[i] += part[i];
    } else {
        mma(Element{}, sum, a.high, b.high[at], b.high[at + 1]);
    }
}

// Unrolled, the parts of exact sums would all be started at once, and spill.
constexpr int STEPS_UNROLLED = IS_EXACT ? 1 : 64;

// A warp's queries, in steps of two vectors.
struct Queries {
    static constexpr int STEPS = (KeyRows::VECTORS + 1) / 2;
    const u32 rows;
    Fragments<4> held[HOLDS_QUERIES ? STEPS : 1][BLOCKS];

    DEVICE Queries(u32 first_row) : rows(first_row) {
        UNROLL for (int i = 0; HOLDS_QUERIES && i < STEPS * BLOCKS; i++)
            held[i / BLOCKS][i % BLOCKS] = load(i / BLOCKS, i % BLOCKS);
    }

    DEVICE Fragments<4> load(int step, int block) const {
        const int lane = threadIdx.x % 32, second = 2 * step + 1 < KeyRows::VECTORS ? lane / 16 : 0;
        return load_fragments(rows + (block * 16 + lane % 16) * KeyRows::PITCH +
                              (2 * step + second) * 16);
    }
};

// These two are templates so that only the branch for their type has to compile.
template <class T> DEVICE void score_keys(Scores &scores, const Queries &queries, u32 keys) {
    const int lane = threadIdx.x % 32;

#pragma unroll STEPS_UNROLLED
    for (int step = 0; step < Queries::STEPS; step++) {
        Fragments<4> left[BLOCKS];
        UNROLL for (int block = 0; block < BLOCKS; block++) left[block] =
            HOLDS_QUERIES ? queries.held[step][block] : queries.load(step, block);
        if (!IS_HALF<T> || 2 * step + 1 < KeyRows::VECTORS) {
            UNROLL for (int tile = 0; tile < KEYS / 8; tile += 2) {
                const int row = (tile + lane / 16) * 8 + lane % 8, vector = 2 * step + lane / 8 % 2;
                const Fragments<4> right =
                    load_fragments(keys + row * KeyRows::PITCH + vector * 16);
                UNROLL for (int i = 0; i < 2 * BLOCKS; i++)
                    multiply(scores.tiles[i / 2][tile + i % 2], left[i / 2], right, i % 2 * 2);
            }
        } else if constexpr (IS_HALF<T>) {
            UNROLL for (int tile = 0; tile < KEYS / 8; tile += 4) {
                u32 right[4];
                load_matrices(right, keys + (tile * 8 + lane) * KeyRows::PITCH + 2 * step * 16);
                UNROLL for (int i = 0; i < 4 * BLOCKS; i++)
                    shallow_mma(T{}, scores.tiles[i / 4][tile + i % 4], left[i / 4].high[0],
                                left[i / 4].high[1], right[i % 4]);
            }
        }
    }
}

template <class T> DEVICE void add_values(Totals &totals, Scores &weights, int values) {
    const int lane = threadIdx.x % 32;
    if constexpr (IS_HALF<T>) {
        UNROLL for (int first = 0; first < KEYS; first += 32) {
            const u32 rows = shared_address(shared_memory()) + values + first * ValueRows::PITCH;
            u32 left[2][BLOCKS][4], right[4];
            UNROLL for (int half = 0; half < 2; half++) {
                UNROLL for (int block = 0; block < BLOCKS; block++)
                    pack_weights<T>(left[half][block], weights, block, first + half * 16);
                UNROLL for (int tile = 0; tile + 1 < VALUE_TILES; tile += 2) {
                    load_transposed_matrices(right, rows +
                                                        (half * 16 + lane % 16) * ValueRows::PITCH +
                                                        (tile + lane / 16) * 16);
                    UNROLL for (int i = 0; i < 2 * BLOCKS; i++)
                        mma(T{}, totals.tiles[i / 2][tile + i % 2], left[half][i / 2],
                            right[i % 2 * 2], right[i % 2 * 2 + 1]);
                }
            }
            if (VALUE_TILES % 2 == 0) continue;
            load_transposed_matrices(right,
                                     rows + lane * ValueRows::PITCH + (VALUE_TILES - 1) * 16);
            UNROLL for (int i = 0; i < 2 * BLOCKS; i++)
                mma(T{}, totals.tiles[i % BLOCKS][VALUE_TILES - 1], left[i / BLOCKS][i % BLOCKS],
                    right[i / BLOCKS * 2], right[i / BLOCKS * 2 + 1]);
        }
    } else {
        // A thread's two weights stand four apart in the depth, and the values are read to match.
        constexpr int PITCH = ValueRows::PITCH / 4;
        const u32 *column =
            (const u32 *)(shared_memory() + values) + lane % 4 * 2 * PITCH + lane / 4;
#pragma unroll STEPS_UNROLLED
        for (int step = 0; step < KEYS / 8; step++, column += 8 * PITCH) {
            Fragments<4> left[BLOCKS];
            UNROLL for (int block = 0; block < BLOCKS; block++) {
                UNROLL for (int i = 0; i < 4; i++) left[block].high[i] =
                    __float_as_uint(weights.tiles[block][0][i % 2 * 2 + i / 2]);
                left[block].round();
                // Registers cannot be indexed in a loop that stays one.
                UNROLL for (int i = 0; i < KEYS / 2 - 4; i++) weights.tiles[block][i / 4][i % 4] =
                    weights.tiles[block][i / 4 + 1][i % 4];
            }
            UNROLL for (int tile = 0; tile < VALUE_TILES; tile++) {
                Fragments<2> right = {{column[tile * 8], column[tile * 8 + PITCH]}};
                right.round();
                UNROLL for (int block = 0; block < BLOCKS; block++)
                    multiply(totals.tiles[block][tile], left[block], right, 0);
            }
        }
    }
}

extern "C" __global__
__launch_bounds__(THREADS, OCCUPANCY) void attention_mma(const __grid_constant__ Arguments a) {
    attend<Queries, score_keys<Element>, add_values<Element>>(a);
}
