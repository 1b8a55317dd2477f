// The loader with which each thread of conv_mma copies its share of a stage, a vector at a time.
//
// `offset_of` says where in a stage a pixel lies, as one of a block of 16. Blocks and pixels go on
// into the halo.
#pragma once
#include "conv_stage.cuh"

constexpr int ROWS_AT_ONCE = THREADS / DEPTH;
static_assert(ROWS_AT_ONCE % 8 == 0, "all the rows of a thread must have one swizzle");

DEVICE int own_row() { return threadIdx.x / DEPTH; }
DEVICE int own_vector() { return threadIdx.x % DEPTH; }

// What a thread's copies of one stage have in common.
struct Stage {
    u32 pixels_to, filter_to;
    const char *pixels, *filter;
    int down, across; // of the tap
    int bytes;        // of the vector; what follows the last channel is not ours, and may be NaN
    bool is_wanted;
};

// A row for each of the stage's taps and each of the tile's columns.
struct FilterLoader {
    static constexpr int COPIES = (FILTER_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
    int channel;
    const char *row;

    DEVICE FilterLoader(const Arguments &a, const Tile &tile)
        : channel(tile.slice * TILE_N + channel_in_column(own_row() % TILE_N)),
          row(settled(a.filter + channel * a.filter_pitch + own_row() / TILE_N * a.tap_bytes +
                      (IS_BATCHED ? tile.n * a.filter_bytes : 0))) {}

    // Dealing columns permutes bits, so it may be done to each term of a row's number.
    template <class Pending> DEVICE void start(const Arguments &a, Pending &copies, int first_copy,
                                               int i, const Stage &stage) const {
        const int first = i * ROWS_AT_ONCE, further = channel_in_column(first % TILE_N);
        const bool exists = FILLS_SLICES || channel + further < a.outputs;
        const bool has_row = first + ROWS_AT_ONCE <= FILTER_ROWS || first + own_row() < FILTER_ROWS;
        copies.template start<false>(first_copy + i, stage.filter_to + first * ROW_BYTES,
                                     stage.filter +
                                         (further * a.filter_pitch + first / TILE_N * a.tap_bytes),
                                     exists ? stage.bytes : 0, stage.is_wanted && has_row);
    }
};

// The depth runs over taps and then vectors of channels, so that few channels waste little.
struct GatherLoader {
    static constexpr int PIXEL_BYTES = TILE_M * ROW_BYTES, COPIES = TILE_M / ROWS_AT_ONCE;
    i64 corners[COPIES]; // the byte offset of each pixel's first tap
    int top[COPIES], left[COPIES];

    static DEVICE u32 offset_of(int block, int pixel, int vector) {
        return block * 16 * ROW_BYTES + swizzled(pixel, vector);
    }

    DEVICE GatherLoader(const Arguments &a, const Tile &tile) {
        UNROLL for (int i = 0; i < COPIES; i++) {
            const Place at = tile.pixel(a, 0, i * ROWS_AT_ONCE + own_row());
            top[i] = at.y * a.stride_y - a.pad_y;
            left[i] = at.x * a.stride_x - a.pad_x;
            corners[i] = at.n * a.image_bytes + top[i] * a.row_bytes + left[i] * a.pixel_bytes +
                         group_bytes(a, tile.slice);
        }
    }

    DEVICE const char *origin(const Arguments &a) const { return a.input; }

    template <class Pending>
    DEVICE void start(const Arguments &a, Pending &copies, int i, const Stage &stage) const {
        const bool is_inside = u32(top[i] + stage.down) < u32(a.input_height) &
                               u32(left[i] + stage.across) < u32(a.input_width);
        copies.template start<(TAPS > 1)>(i, stage.pixels_to + i * ROWS_AT_ONCE * ROW_BYTES,
                                          stage.pixels + corners[i], is_inside ? stage.bytes : 0,
                                          stage.is_wanted);
    }
};

// Each vector of channels has a plane, so that a tap only adds a constant to an address. The planes
// start in different banks.
struct HaloLoader {
    static constexpr int PLANE_BYTES = ((BOX + 7) / 8 * 8 + 8 / DEPTH) * VECTOR_BYTES;
    static constexpr int PIXEL_BYTES = DEPTH * PLANE_BYTES;
    static constexpr int COPIES = (BOX + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
    static constexpr u32 OUTSIDE = ~0u;
    const char *image;
    u32 pixels[COPIES]; // in vectors, from the start of the image

    static DEVICE u32 offset_of(int block, int pixel, int vector) {
        return vector * PLANE_BYTES + (block * BLOCK_ROWS + pixel) * VECTOR_BYTES;
    }

    DEVICE HaloLoader(const Arguments &a, const Tile &tile)
        : image(a.input + tile.n * a.image_bytes + group_bytes(a, tile.slice)) {
        const u32 row_vectors = u64(a.row_bytes) / VECTOR_BYTES,
                  pixel_vectors = u64(a.pixel_bytes) / VECTOR_BYTES;
        UNROLL for (int i = 0; i < COPIES; i++) {
            const u32 at = i * ROWS_AT_ONCE + own_row();
            const u32 y = tile.top - a.pad_y + at / BOX_WIDTH,
                      x = tile.left - a.pad_x + at % BOX_WIDTH;
            const u32 offset = y * row_vectors + x * pixel_vectors;
            pixels[i] = y < u32(a.input_height) && x < u32(a.input_width) ? offset : OUTSIDE;
        }
    }

    DEVICE const char *origin(const Arguments &) const { return image; }

    template <class Pending>
    DEVICE void start(const Arguments &, Pending &copies, int i, const Stage &stage) const {
        const bool has_row = i + 1 < COPIES || i * ROWS_AT_ONCE + own_row() < BOX;
        copies.template start<false>(i, stage.pixels_to + i * ROWS_AT_ONCE * VECTOR_BYTES,
                                     (const char *)((const uint4 *)stage.pixels + pixels[i]),
                                     pixels[i] != OUTSIDE ? stage.bytes : 0,
                                     stage.is_wanted && has_row);
    }
};

// The pixels come first, since they have the furthest to go.
template <class Pixels> struct VectorLoader : Pixels {
    static constexpr int COPIES = Pixels::COPIES + FilterLoader::COPIES;
    typedef Copies<COPIES, HAS_SHORT_VECTORS, (DEPTH < 8)> Pending;
    FilterLoader filter;
    int n;
    u32 pixels_to = settled(Pixels::offset_of(0, own_row(), own_vector()));
    u32 filter_to = settled(Pixels::PIXEL_BYTES + swizzled(own_row(), own_vector()));

    static DEVICE u32 first_stage() { return shared_address(shared_memory()); }
    static DEVICE void set_up(const Arguments &) {}
    template <int LATER_STAGES> static DEVICE void await_stage(int, u32) {
        await_copies<LATER_STAGES>();
    }

    DEVICE VectorLoader(const Arguments &a, const Tile &tile)
        : Pixels(a, tile), filter(a, tile), n(tile.n) {}

    DEVICE Stage aim(const Arguments &a, int number, int, u32 to, bool is_wanted) const {
        const u32 vector = number * DEPTH + own_vector();
        const u32 tap = HALO || TAPS == 1 ? 0 : divide(vector, a.by_tap_vectors);
        const u32 channel_bytes = (vector - tap * a.tap_vectors) * VECTOR_BYTES;
        const u32 down = TAPS > TAPS_X ? tap / TAPS_X * a.dilation_y : 0,
                  across = tap % TAPS_X * a.dilation_x;
        const Source from = source_of(a, n, channel_bytes);
        const int rest = tap < TAPS && from.is_inside ? a.channel_bytes - int(channel_bytes) : 0;
        return {to + pixels_to,
                to + filter_to,
                settled(Pixels::origin(a) + down * a.row_bytes + across * a.pixel_bytes +
                        (from.image - n) * a.image_bytes + u32(from.bytes)),
                settled(filter.row + (tap * a.tap_bytes + channel_bytes)),
                int(down),
                int(across),
                rest <= 0           ? 0
                : HAS_SHORT_VECTORS ? min(rest, VECTOR_BYTES)
                                    : VECTOR_BYTES,
                is_wanted};
    }

    DEVICE void start(const Arguments &a, Pending &copies, int i, const Stage &stage) const {
        if (i < Pixels::COPIES) Pixels::start(a, copies, i, stage);
        else filter.start(a, copies, Pixels::COPIES, i - Pixels::COPIES, stage);
    }
};

template <bool> struct PixelsFor { typedef GatherLoader Type; };
template <> struct PixelsFor<true> { typedef HaloLoader Type; };
typedef VectorLoader<PixelsFor<HALO>::Type> Loader;
