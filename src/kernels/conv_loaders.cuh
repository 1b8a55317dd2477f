// How conv_mma fills a stage of shared memory: DEPTH vectors of channels, of pixels and then of the
// filter. A loader is one thread's share of the copies.
#pragma once
#include "conv_tile.cuh"
#include "copies.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N;
constexpr int ROW_BYTES = DEPTH * VECTOR_BYTES, ROWS_AT_ONCE = THREADS / DEPTH;
// The taps in a stage.
constexpr int STAGE_TAPS_X = HALO ? TAPS_X : 1, STAGE_TAPS_Y = HALO ? TAPS / TAPS_X : 1;
constexpr int FILTER_ROWS = STAGE_TAPS_X * STAGE_TAPS_Y * TILE_N;
constexpr int FILTER_COPIES = (FILTER_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;

DEVICE int own_row() { return threadIdx.x / DEPTH; }
DEVICE int own_vector() { return threadIdx.x % DEPTH; }

// Spreads the same vector of eight neighbouring rows over all the banks.
DEVICE u32 swizzled(int row, int vector) {
    return row * ROW_BYTES + (vector ^ row * ROW_BYTES / 128 % DEPTH) * VECTOR_BYTES;
}

// A row for each of the stage's taps and each of the tile's columns.
struct FilterLoader {
    const Arguments &a;
    const int channel;
    const char *const row;

    DEVICE FilterLoader(const Arguments &arguments, int slice)
        : a(arguments), channel(slice * TILE_N + channel_in_column(own_row() % TILE_N)),
          row(a.filter + channel * a.filter_pitch + own_row() / TILE_N * a.tap_bytes) {}

    // Dealing columns permutes bits, so it may be done to each term of a row's number.
    template <class Pending>
    DEVICE void start(Pending &copies, int number, u32 to, int offset, int bytes) const {
        UNROLL for (int first = 0; first < FILTER_ROWS; first += ROWS_AT_ONCE) {
            const int further = channel_in_column(first % TILE_N);
            const bool exists = FILLS_SLICES || channel + further < a.outputs;
            copies.template start<false>(
                number + first / ROWS_AT_ONCE,
                to + first * ROW_BYTES + swizzled(own_row(), own_vector()),
                row + offset + (further * a.filter_pitch + first / TILE_N * a.tap_bytes),
                exists ? bytes : 0,
                first + ROWS_AT_ONCE <= FILTER_ROWS || first + own_row() < FILTER_ROWS);
        }
    }
};

// A tile is a run of pixels, numbered through the batch, which are gathered anew for each tap. The
// depth runs over taps and then vectors of channels, so that few channels waste little.
struct GatherLoader {
    static constexpr int PIXEL_BYTES = TILE_M * ROW_BYTES, ROWS_EACH = TILE_M / ROWS_AT_ONCE;
    static constexpr int COPIES = ROWS_EACH + FILTER_COPIES;
    const Arguments &a;
    const int first_pixel;
    const FilterLoader filter;
    i64 corners[ROWS_EACH]; // the byte offset of each pixel's first tap
    int top[ROWS_EACH], left[ROWS_EACH];

    // In a stage, of a pixel in a block of 16.
    static DEVICE u32 offset_of(int block, int pixel, int vector) {
        return block * 16 * ROW_BYTES + swizzled(pixel, vector);
    }

    DEVICE Place place_of(int block, int pixel) const {
        return numbered_pixel(a, first_pixel + block * 16 + pixel);
    }

    DEVICE GatherLoader(const Arguments &arguments, TileNumber tile)
        : a(arguments), first_pixel(tile.pixel_tile * TILE_M), filter(a, tile.slice) {
        UNROLL for (int i = 0; i < ROWS_EACH; i++) {
            const Place at = place_of(0, i * ROWS_AT_ONCE + own_row());
            top[i] = at.y * a.stride_y - a.pad_y;
            left[i] = at.x * a.stride_x - a.pad_x;
            corners[i] = at.n * a.image_bytes + top[i] * a.row_bytes + left[i] * a.pixel_bytes +
                         group_bytes(a, tile.slice);
        }
    }

    template <class Pending> DEVICE void start(Pending &copies, int stage, u32 to) const {
        const int depth = stage * DEPTH + own_vector(), tap = divide(depth, a.by_tap_vectors);
        const int channel_bytes = (depth - tap * a.tap_vectors) * VECTOR_BYTES;
        const int down = tap / TAPS_X * a.dilation_y, across = tap % TAPS_X * a.dilation_x;
        // What follows the last channel is not ours, and may be NaN.
        const int bytes = tap < TAPS ? min(VECTOR_BYTES, a.channel_bytes - channel_bytes) : 0;
        const i64 offset = down * a.row_bytes + across * a.pixel_bytes + channel_bytes;
        UNROLL for (int i = 0; i < ROWS_EACH; i++) {
            const bool is_inside = u32(top[i] + down) < u32(a.input_height) &&
                                   u32(left[i] + across) < u32(a.input_width);
            copies.template start<(TAPS > 1)>(
                i, to + swizzled(i * ROWS_AT_ONCE + own_row(), own_vector()),
                a.input + (is_inside && bytes ? corners[i] + offset : 0), is_inside ? bytes : 0,
                true);
        }
        filter.start(copies, ROWS_EACH, to + PIXEL_BYTES,
                     min(tap, TAPS - 1) * a.tap_bytes + channel_bytes, bytes);
    }
};

// A tile is rows of 16 pixels, or with IS_LINE one row. They are loaded with their halo, once for
// all taps, and the depth runs over channels alone. The stride is 1.
struct HaloLoader {
    static constexpr int WIDTH = IS_LINE ? TILE_M : 16, HEIGHT = TILE_M / WIDTH;
    static constexpr int BOX_WIDTH = WIDTH + (STAGE_TAPS_X - 1) * DILATION_X;
    static constexpr int BOX = BOX_WIDTH * (HEIGHT + (STAGE_TAPS_Y - 1) * DILATION_Y);
    // Each vector of channels has a plane, so that a tap only adds a constant to an address. The
    // planes start in different banks.
    static constexpr int PLANE_BYTES = ((BOX + 7) / 8 * 8 + 8 / DEPTH) * VECTOR_BYTES;
    static constexpr int PIXEL_BYTES = DEPTH * PLANE_BYTES;
    static constexpr int ROWS_EACH = (BOX + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
    static constexpr int COPIES = ROWS_EACH + FILTER_COPIES;
    static constexpr u32 OUTSIDE = ~0u;
    const Arguments &a;
    const FilterLoader filter;
    int n, top, left;
    const char *image;
    u32 pixels[ROWS_EACH]; // in vectors, from the start of the image

    // Blocks and pixels go on into the halo.
    static DEVICE u32 offset_of(int block, int pixel, int vector) {
        return vector * PLANE_BYTES + (block * (IS_LINE ? 16 : BOX_WIDTH) + pixel) * VECTOR_BYTES;
    }

    DEVICE Place place_of(int block, int pixel) const {
        const int y = top + (IS_LINE ? 0 : block), x = left + (IS_LINE ? block * 16 : 0) + pixel;
        return {n, min(y, a.height - 1), min(x, a.width - 1), 0, y < a.height && x < a.width};
    }

    DEVICE HaloLoader(const Arguments &arguments, TileNumber tile)
        : a(arguments), filter(a, tile.slice) {
        const int row = divide(tile.pixel_tile, a.by_tiles_across);
        n = divide(row, a.by_tiles_down);
        top = (row - n * a.tiles_down) * HEIGHT;
        left = (tile.pixel_tile - row * a.tiles_across) * WIDTH;
        image = a.input + n * a.image_bytes + group_bytes(a, tile.slice);
        const u32 row_vectors = u64(a.row_bytes) / VECTOR_BYTES,
                  pixel_vectors = u64(a.pixel_bytes) / VECTOR_BYTES;
        UNROLL for (int i = 0; i < ROWS_EACH; i++) {
            const u32 at = i * ROWS_AT_ONCE + own_row();
            const u32 y = top - a.pad_y + at / BOX_WIDTH, x = left - a.pad_x + at % BOX_WIDTH;
            const u32 offset = y * row_vectors + x * pixel_vectors;
            pixels[i] = y < u32(a.input_height) && x < u32(a.input_width) ? offset : OUTSIDE;
        }
    }

    template <class Pending> DEVICE void start(Pending &copies, int stage, u32 to) const {
        const int channel_bytes = (stage * DEPTH + own_vector()) * VECTOR_BYTES;
        const int bytes = max(min(VECTOR_BYTES, a.channel_bytes - channel_bytes), 0);
        const uint4 *from = (const uint4 *)(image + channel_bytes);
        UNROLL for (int i = 0; i < ROWS_EACH; i++) {
            const int at = i * ROWS_AT_ONCE + own_row();
            copies.template start<false>(
                i, to + offset_of(0, at, own_vector()), (const char *)(from + pixels[i]),
                pixels[i] != OUTSIDE ? bytes : 0, i + 1 < ROWS_EACH || at < BOX);
        }
        filter.start(copies, ROWS_EACH, to + PIXEL_BYTES, channel_bytes, bytes);
    }
};
