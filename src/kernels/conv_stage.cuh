// What conv_mma's loaders share: the pixels of a tile, and the shape of a stage of shared memory. A
// stage holds DEPTH vectors of channels, of pixels and then of the filter.
#pragma once
#include "conv_planes.cuh"
#include "conv_tile.cuh"
#include "copies.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N, ROW_BYTES = DEPTH * VECTOR_BYTES;

// With HALO, pixels are loaded with their border, once for all taps, and the depth runs over
// channels alone. The stride is then 1. Otherwise they are gathered anew for each tap.
constexpr int STAGE_TAPS_X = HALO ? TAPS_X : 1, STAGE_TAPS_Y = HALO ? TAPS / TAPS_X : 1;
constexpr int FILTER_ROWS = STAGE_TAPS_X * STAGE_TAPS_Y * TILE_N;
constexpr int TILE_WIDTH = IS_LINE ? TILE_M : 16, TILE_HEIGHT = TILE_M / TILE_WIDTH;
constexpr int BOX_WIDTH = TILE_WIDTH + (STAGE_TAPS_X - 1) * DILATION_X;
constexpr int BOX = BOX_WIDTH * (TILE_HEIGHT + (STAGE_TAPS_Y - 1) * DILATION_Y);
// The rows of a stage from one block of 16 pixels to the next.
constexpr int BLOCK_ROWS = IS_LINE ? 16 : BOX_WIDTH;

// Spreads the same vector of eight neighbouring rows over all the banks, as TMA does.
DEVICE u32 swizzled(int row, int vector) {
    constexpr int ROWS_IN_A_LINE = DEPTH < 8 ? 8 / DEPTH : 1;
    return row * ROW_BYTES + (vector ^ row % 8 / ROWS_IN_A_LINE) * VECTOR_BYTES;
}

// Rows of 16 pixels in one image, or with IS_LINE one row. With neither a halo nor a filter for
// each image, it is a run of pixels that are numbered through the batch.
struct Tile {
    static constexpr bool IS_RUN = !HALO && !IS_BATCHED;
    int slice, n = 0, top = 0, left;

    DEVICE Tile(const Arguments &a, int number) {
        const TileNumber own = split_tile_number(a, number);
        slice = own.slice;
        left = own.pixel_tile * TILE_M;
        if (IS_RUN) return;
        const int row = divide(own.pixel_tile, a.by_tiles_across);
        n = divide(row, a.by_tiles_down);
        top = (row - n * a.tiles_down) * TILE_HEIGHT;
        left = (own.pixel_tile - row * a.tiles_across) * TILE_WIDTH;
    }

    DEVICE Place pixel(const Arguments &a, int block, int row) const {
        if (IS_RUN) return numbered_pixel(a, left + block * 16 + row);
        const int y = top + (IS_LINE ? 0 : block), x = left + (IS_LINE ? block * 16 : 0) + row;
        return {n, min(y, a.height - 1), min(x, a.width - 1), 0, y < a.height && x < a.width};
    }
};
