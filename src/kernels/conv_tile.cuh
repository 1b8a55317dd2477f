// What the convolution kernels share: finding pixels, and passing sums to the generated epilogue.
//
// A filter has a row for each output channel, which runs over taps and then input channels. Loads
// deal the rows to the tile's columns so that a thread's sums are LANES neighbours.
//
// Settings: the types Element, FilterElement and Sum, FETCH_AHEAD, FETCH_EARLY, HAS_GROUPS,
// FILLS_SLICES if the channels are a multiple of TILE_N, and IS_PADDED if the filter holds zeros
// that would spread a NaN or an infinity. With the macro FINDS_MOMENTS, no tile is ragged.
#pragma once
#include "common.cuh"

constexpr int VECTOR_BYTES = 16;
constexpr int STEP_BYTES = 32; // the depth of one tensor-core instruction

// Pixels numbered through the whole batch.
DEVICE Place numbered_pixel(const Arguments &a, int pixel) {
    const bool is_wanted = pixel < a.pixels;
    if (!is_wanted) pixel = a.pixels - 1;
    const int row = divide(pixel, a.by_width), n = divide(row, a.by_height);
    return {n, row - n * a.height, pixel - row * a.width, 0, is_wanted};
}

struct TileNumber {
    int pixel_tile, slice;
};

// Tiles that share the larger operand are neighbours, so that it crosses device memory once.
// The pixels are taken from either end.
DEVICE TileNumber split_tile_number(const Arguments &a, int number) {
    const int slow = divide(number, a.by_neighbours), fast = number - slow * a.neighbours;
    return {abs(a.first_pixel_tile - (a.shares_filter ? fast : slow)),
            a.shares_filter ? slow : fast};
}

// Where in a pixel the input channels of a slice's group start.
DEVICE int group_bytes(const Arguments &a, int slice) {
    return HAS_GROUPS ? divide(slice, a.by_group_slices) * a.channel_bytes : 0;
}

// The tensor cores give a thread two neighbouring columns out of every eight. A run of channels is
// dealt to its columns as a transposed matrix of eight rows.
constexpr int CHANNEL_RUN = LANES > 2 ? 4 * LANES : 1, HALF_LANES = (LANES + 1) / 2;
DEVICE constexpr int channel_in_column(int column) {
    const int in_run = column % CHANNEL_RUN;
    return column - in_run + in_run % 8 * HALF_LANES + in_run / 8;
}

// Of eight threads that are four apart, the one at place `i` gets every one's value(i).
template <class Value> DEVICE void transpose_rows(Value value) {
    UNROLL for (int bit = 1; bit < 8; bit *= 2) {
        const bool is_upper = threadIdx.x / 4 & bit;
        UNROLL for (int i = 0; i < 8; i++) {
            if (i & bit) continue;
            Sum &low = value(i), &high = value(i + bit);
            const Sum got = __shfl_xor_sync(~0u, is_upper ? low : high, 4 * bit);
            low = is_upper ? got : low, high = is_upper ? high : got;
        }
    }
}

#if FINDS_MOMENTS

// A thread's share of the sums and the summed squares of a warp's pixels, for one vector.
struct Moments {
    float *part; // the warp's: a row of sums, and a row of squares
    float sums[2][LANES];

    DEVICE void add(const float (&x)[LANES], bool is_first) {
        EACH_LANE (l) {
            sums[0][l] = is_first ? x[l] : sums[0][l] + x[l];
            sums[1][l] = is_first ? x[l] * x[l] : sums[1][l] + x[l] * x[l];
        }
    }

    // Eight threads, four apart, have the vector. Each ends up with the totals of one lane.
    DEVICE void store(const Arguments &a, int vector) {
        UNROLL for (int row = 0; row < 2; row++) {
            float(&own)[LANES] = sums[row];
            UNROLL for (int half = LANES / 2; half; half /= 2) {
                const bool is_upper = threadIdx.x / 4 & half;
                UNROLL for (int l = 0; l < half; l++) {
                    const float low = own[l], high = own[l + half];
                    own[l] = (is_upper ? high : low) +
                             __shfl_xor_sync(~0u, is_upper ? low : high, 4 * half);
                }
            }
            part[(row * a.vectors + vector) * LANES + threadIdx.x / 4 % LANES] = own[0];
        }
    }
};

#endif

// A warp's sums: BLOCKS of 16 pixels by COLUMNS channels, as the tensor cores leave them.
// `pixel_at(block, row)` gives the place of a row, 0 to 15, of a block. With one lane, the sums are
// first exchanged so that the warp writes 32 neighbouring channels at once.
//
// If PARTS warps have sums for the same places, each finishes every PARTS-th item, from `part` on.
template <int BLOCKS, int COLUMNS, class PixelAt, int PARTS = 1, bool CATCHES_UP = false>
struct Epilogue {
    static constexpr int ROWS = 2 * BLOCKS, ITEMS = ROWS * COLUMNS / (4 * LANES);
    static constexpr int TURNS = (ITEMS + PARTS - 1) / PARTS;
    static constexpr int AHEAD = FETCH_AHEAD < TURNS ? FETCH_AHEAD : TURNS;
    static constexpr int EARLY = FETCH_EARLY < AHEAD ? FETCH_EARLY : AHEAD;
    static constexpr int RUNS = (COLUMNS + 31) / 32;
    const Arguments &a;
    const PixelAt pixel_at;
    const int first_vector, part = 0;
    Fetched fetched[TURNS];
    u32 nan_turns = 0; // a bit for each, modulo 32
    Extremes extremes = {};
#if FINDS_MOMENTS
    Moments moments;
#endif

    DEVICE bool has_item(int turn) const {
        return (turn + 1) * PARTS <= ITEMS || part < ITEMS % PARTS;
    }
    DEVICE int item_of(int turn) const { return has_item(turn) ? turn * PARTS + part : ITEMS - 1; }

    DEVICE Place place(int turn) const {
        const int lane = threadIdx.x % 32, item = item_of(turn), row = item / RUNS;
        const int vector = first_vector + (LANES > 1 ? item / ROWS * 4 + lane % 4
                                                     : item % RUNS * 32 + lane / 8 * 8 +
                                                           lane % 4 * 2 + lane / 4 % 2);
        Place at = LANES > 1 ? pixel_at(item % ROWS / 2, item % 2 * 8 + lane / 4)
                             : pixel_at(row / 16, row % 16);
        at.vector = FILLS_SLICES ? vector : min(vector, a.vectors - 1);
        at.is_wanted &= (FILLS_SLICES || vector < a.vectors) && has_item(turn);
        return at;
    }

    template <int FIRST, int END> DEVICE void fetch_turns() {
        UNROLL for (int turn = FIRST; turn < END; turn++) fetch(a, place(turn), fetched[turn]);
    }

    // Before the main loop, which then hides the loads, as far as that has registers for them.
    DEVICE void start() { fetch_turns<0, EARLY>(); }

    // A product of bytes is soon done, and its epilogue would wait for each load. With CATCHES_UP,
    // the registers that finished sums leave take further loads. Each ROWS turns also load their
    // channels' scales.
    static DEVICE constexpr int fetched_after(int turns) {
        const int least = AHEAD + turns;
        if (!CATCHES_UP || sizeof(Element) > 1 || PARTS > 1 || LANES == 1) return least;
        const int by_pixels = least + turns * (LANES >= 8 ? 2 : 1);
        const int by_channels = ((least + ROWS - 1) / ROWS + turns / 4) * ROWS;
        return by_pixels < by_channels ? by_pixels : by_channels;
    }

    DEVICE void take_turn(int turn, const Sum (&total)[LANES]) {
        if (turn == 0) fetch_turns<EARLY, AHEAD>();
        if (IS_PADDED && has_nan(total)) nan_turns |= 1u << turn % 32;
#if FINDS_MOMENTS
        float stored[LANES];
        finish<false>(a, place(turn), fetched[turn], total, extremes, stored);
        moments.add(stored, turn % ROWS == 0);
        if (turn % ROWS == ROWS - 1) moments.store(a, place(turn).vector);
#else
        finish<false>(a, place(turn), fetched[turn], total, extremes);
#endif
        UNROLL for (int later = 0; later < TURNS;
                    later++) if (later >= fetched_after(turn) && later < fetched_after(turn + 1))
            fetch(a, place(later), fetched[later]);
    }

    // Stores those turns again, from their true terms. It comes last, when no sums fill registers.
    DEVICE void recompute_nans() {
        if (!nan_turns) return;
#pragma unroll 1
        for (int turn = 0; turn < TURNS; turn++) {
            const Place at = place(turn);
            if (!at.is_wanted || !(nan_turns >> turn % 32 & 1)) continue;
            Fetched again;
            fetch(a, at, again);
            const Sum total[LANES] = {reinterpret<Sum>(~0u)};
            finish<true>(a, at, again, total, extremes);
        }
    }

    DEVICE void end() {
        recompute_nans();
        publish(a, extremes);
    }

    // With several lanes.
    static DEVICE Sum sum_of(const Sum (&sums)[BLOCKS][COLUMNS / 2], int item, int l) {
        const int first = item / ROWS * 2 * LANES + item % 2 * 2;
        return sums[item % ROWS / 2][first + l % HALF_LANES * 4 + l / HALF_LANES];
    }

    DEVICE void store(Sum (&sums)[BLOCKS][COLUMNS / 2]) {
        // Sum `i` of eight that are in one of the thread's rows, and in one run of 32 columns.
        const auto in_run = [&](int row, int run, int i) -> Sum & {
            return sums[row / 2][run * 16 + i / 2 * 4 + row % 2 * 2 + i % 2];
        };
        UNROLL for (int at = 0; LANES == 1 && at < ROWS * RUNS; at++)
            transpose_rows([&](int i) -> Sum & { return in_run(at / RUNS, at % RUNS, i); });
        UNROLL for (int item = 0; item < ITEMS; item++) {
            Sum total[LANES];
            EACH_LANE (l)
                total[l] = LANES > 1 ? sum_of(sums, item, l)
                                     : in_run(item / RUNS / 8, item % RUNS, item / RUNS % 8);
            take_turn(item, total);
        }
        end();
    }
};
