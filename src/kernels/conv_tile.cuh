// What the convolution kernels share: finding pixels, and passing sums to the generated epilogue.
//
// Filters are packed in 16-byte vectors of input channels, each followed by the same vector of the
// tile's other output channels. Those are ordered so that a thread's sums are LANES neighbours.
//
// Settings: FETCH_AHEAD, HAS_GROUPS, and FILLS_SLICES if the channels are a multiple of TILE_N.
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

// Where in a pixel the input channels of a slice's group start.
DEVICE int group_bytes(const Arguments &a, int slice) {
    return HAS_GROUPS ? divide(slice, a.by_group_slices) * a.channel_bytes : 0;
}

// A warp's sums: BLOCKS of 16 pixels by COLUMNS channels, as the tensor cores leave them.
// `pixel_at(block, row)` gives the place of a row, 0 to 15, of a block.
template <int BLOCKS, int COLUMNS, class PixelAt> struct Epilogue {
    static constexpr int ROWS = 2 * BLOCKS, ITEMS = ROWS * COLUMNS / (4 * LANES);
    const Arguments &a;
    const PixelAt pixel_at;
    const int first_vector;
    Fetched fetched[FETCH_AHEAD];

    DEVICE Place place(int item) const {
        const int lane = threadIdx.x % 32, vector = first_vector + item / ROWS * 4 + lane % 4;
        Place at = pixel_at(item % ROWS / 2, item % 2 * 8 + lane / 4);
        at.vector = FILLS_SLICES ? vector : min(vector, a.vectors - 1);
        at.is_wanted &= FILLS_SLICES || vector < a.vectors;
        return at;
    }

    // Before the main loop, which then hides the loads.
    DEVICE void start() {
        UNROLL for (int item = 0; item < FETCH_AHEAD; item++) fetch(a, place(item), fetched[item]);
    }

    DEVICE void store(const float (&sums)[BLOCKS][COLUMNS / 2]) {
        UNROLL for (int item = 0; item < ITEMS; item++) {
            const float *from = sums[item % ROWS / 2] + item / ROWS * 2 * LANES + item % 2 * 2;
            float total[LANES];
            EACH_LANE (l) total[l] = from[l / 2 * 4 + l % 2];
            finish(a, place(item), fetched[item % FETCH_AHEAD], total);
            if (item + FETCH_AHEAD < ITEMS)
                fetch(a, place(item + FETCH_AHEAD), fetched[item % FETCH_AHEAD]);
        }
    }
};
