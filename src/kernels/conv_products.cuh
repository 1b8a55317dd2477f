// How conv_mma multiplies a stage. ARITHMETIC is one of these, in the order of fi__arithmetic.
#pragma once
#include "conv_stage.cuh"
#include "fma.cuh"

enum {
    BY_MMA,
    BY_SHORT_SUMS, // mma.sync adds a column of the stage's taps in float16
    BY_SPLIT_TF32, // each float32 is the sum of two in TF32
    BY_FMA
};

constexpr int BLOCKS = TILE_M / WARPS_M / 16, COLUMNS = TILE_N / WARPS_N;
constexpr int STEP_VECTORS = STEP_BYTES / VECTOR_BYTES, STEPS = DEPTH / STEP_VECTORS;

// Overlapped, a halo's steps would spill their runs, or the operands that they round.
constexpr bool HOLDS_MORE =
    ARITHMETIC == BY_SHORT_SUMS || (IS_SAME<Element, float> && !USES_TMA && STEPS > 1);
constexpr bool UNROLLS_STEPS = ARITHMETIC != BY_FMA && !(HALO && HOLDS_MORE);
constexpr bool UNROLLS_TAPS = !HALO || (TAPS <= 11 && ARITHMETIC != BY_SPLIT_TF32);
// How often a stage gives its caller a turn: once at first, or if no loop is left, after each load
// of the filter's fragments.
constexpr bool IS_STRAIGHT = UNROLLS_STEPS && UNROLLS_TAPS;
constexpr int STEP_PAUSES = STAGE_TAPS_Y * COLUMNS / 16;
constexpr int PAUSES = IS_STRAIGHT ? STAGE_TAPS_X * STEPS * STEP_PAUSES : 1;

// Registers for the tensor cores.
template <class T, int COUNT = 4> struct Fragments {
    u32 high[COUNT], low[COUNT];

    DEVICE void load(u32 row) {
        load_matrices(high, row);
        UNROLL for (int i = 0; i < COUNT; i++) {
            // The tensor cores drop the low 13 bits, which is safe where rounding might overflow.
            if constexpr (ARITHMETIC == BY_SPLIT_TF32)
                low[i] =
                    __float_as_uint(__uint_as_float(high[i]) - __uint_as_float(high[i] & ~0x1fffu));
            else if constexpr (IS_SAME<T, float> && !USES_TMA) high[i] = round_to_tf32(high[i]);
        }
    }
};

// A warp's part of the tile. It is a template so that only its own arithmetic has to compile.
template <class Loader, class T = Element, class F = FilterElement> struct Products {
    const int first_block = threadIdx.x / 32 / WARPS_N * BLOCKS;
    const int first_column = threadIdx.x / 32 % WARPS_N * COLUMNS;
    Sum sums[BLOCKS][COLUMNS / 2] = {};
    float rests[BLOCKS][COLUMNS / 2] = {}; // what the low parts add
    u32 runs[BLOCKS][COLUMNS / 4] = {};    // pairs of float16

    // For the 8 columns that start at `column`, whose pair of `filter` starts at `at`.
    DEVICE void add(int block, int column, const Fragments<T> &pixels, const Fragments<F> &filter,
                    int at) {
        const u32 b0 = filter.high[at], b1 = filter.high[at + 1];
        if constexpr (ARITHMETIC == BY_SHORT_SUMS) {
            mma_in_halves(T{}, runs[block] + column / 4, pixels.high, b0, b1);
        } else if constexpr (ARITHMETIC == BY_SPLIT_TF32) {
            // The tensor cores truncate their sums, which would bias a long one.
            float part[4] = {}, *rest = rests[block] + column / 2;
            mma(T{}, F{}, part, pixels.high, b0, b1);
            mma(T{}, F{}, rest, pixels.low, b0, b1);
            mma(T{}, F{}, rest, pixels.high, filter.low[at], filter.low[at + 1]);
            UNROLL for (int i = 0; i < 4; i++) sums[block][column / 2 + i] += part[i];
        } else {
            mma(T{}, F{}, sums[block] + column / 2, pixels.high, b0, b1);
        }
    }

    DEVICE void end_runs() {
        UNROLL for (int i = 0; ARITHMETIC == BY_SHORT_SUMS && i < BLOCKS * COLUMNS / 4; i++) {
            u32 &run = runs[i / (COLUMNS / 4)][i % (COLUMNS / 4)];
            Sum *pair = sums[i / (COLUMNS / 4)] + i % (COLUMNS / 4) * 2;
            pair[0] += widen(f16{u16(run)}), pair[1] += widen(f16{u16(run >> 16)});
            run = 0;
        }
    }

    // One step deep, for a column of taps. Each row of pixels is loaded once for all of them.
    template <class Pause> DEVICE void multiply_step(u32 stage, int tap_x, int step, Pause pause) {
        const int lane = threadIdx.x % 32, vector = step * STEP_VECTORS;
        Fragments<T> pixels[BLOCKS + (STAGE_TAPS_Y - 1) * DILATION_Y];
        UNROLL for (int tap_y = 0; tap_y < STAGE_TAPS_Y; tap_y++) {
            const int down = tap_y * DILATION_Y;
            UNROLL for (int block = 0; block < BLOCKS; block++) {
                if (tap_y && block + DILATION_Y < BLOCKS) continue;
                pixels[down + block].load(stage + Loader::offset_of(first_block + down + block,
                                                                    tap_x * DILATION_X + lane % 16,
                                                                    vector + lane / 16));
            }
            const u32 rows =
                stage + Loader::PIXEL_BYTES + (tap_y * STAGE_TAPS_X + tap_x) * TILE_N * ROW_BYTES;
            UNROLL for (int column = 0; column < COLUMNS; column += 16) {
                Fragments<F> filter;
                filter.load(rows + (first_column + column) * ROW_BYTES +
                            swizzled(lane / 16 * 8 + lane % 8, vector + lane / 8 % 2));
                if (IS_STRAIGHT)
                    pause((tap_x * STEPS + step) * STEP_PAUSES + (tap_y * COLUMNS + column) / 16);
                UNROLL for (int i = 0; i < 2 * BLOCKS; i++)
                    add(i / 2, column + i % 2 * 8, pixels[down + i / 2], filter, i % 2 * 2);
            }
        }
    }

    template <class Pause> DEVICE void multiply(u32 stage, Pause pause) {
        if (!IS_STRAIGHT) pause(0);
        if constexpr (ARITHMETIC == BY_FMA) {
#pragma unroll 1
            for (int vector = 0; vector < DEPTH; vector++)
                multiply_vectors<T, 2 * BLOCKS, COLUMNS / 4>(
                    [&](int row) {
                        return stage + Loader::offset_of(first_block + row / 16, row % 16, vector);
                    },
                    [&](int column) {
                        return stage + Loader::PIXEL_BYTES +
                               swizzled(first_column + column, vector);
                    },
                    [&](int row, int column) -> Sum & {
                        return sums[row / 2][column / 2 * 4 + row % 2 * 2 + column % 2];
                    });
        } else {
            constexpr int STEPS_UNROLLED = UNROLLS_STEPS ? STEPS : 1;
            constexpr int TAPS_UNROLLED = UNROLLS_TAPS ? STAGE_TAPS_X : 1;
#pragma unroll TAPS_UNROLLED
            for (int tap_x = 0; tap_x < STAGE_TAPS_X; tap_x++) {
#pragma unroll STEPS_UNROLLED
                for (int step = 0; step < STEPS; step++) multiply_step(stage, tap_x, step, pause);
                end_runs();
            }
        }
    }

    // An infinite operand has a low part of NaN, which must not reach the sum.
    DEVICE void add_rests() {
        UNROLL for (int i = 0; ARITHMETIC == BY_SPLIT_TF32 && i < BLOCKS * COLUMNS / 2; i++) {
            Sum &sum = sums[i / (COLUMNS / 2)][i % (COLUMNS / 2)];
            if (sum - sum == 0) sum += rests[i / (COLUMNS / 2)][i % (COLUMNS / 2)];
        }
    }
};
