// The part of packed_product.cuh that makes it a convolution. A row is a pixel of the result, and
// its depth runs over the taps of its window, and then over channels.
//
// Settings: TAPS, TAPS_X, and HAS_SHORT_VECTORS if the channels end inside one.
#pragma once
#include "copies.cuh"

// As Copier, for windows.
template <int LINES, int VECTORS> struct WindowCopier {
    static constexpr int AT_ONCE = THREADS / VECTORS, COUNT = LINES / AT_ONCE;
    typedef Copies<COUNT, HAS_SHORT_VECTORS> Pending;
    const Arguments &a;
    u32 corners[COUNT];     // in vectors, modulo 2^32
    u32 taps_inside[COUNT]; // a bit for each

    static DEVICE u32 line(int i) { return i * AT_ONCE + threadIdx.x / VECTORS; }
    static DEVICE u32 vector() { return threadIdx.x % VECTORS; }

    DEVICE WindowCopier(const Arguments &arguments, int first_pixel) : a(arguments) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            const int pixel = min(first_pixel + int(line(i)), a.rows - 1);
            const int row = divide(pixel, a.by_width), n = divide(row, a.by_height);
            const u32 top = (row - n * a.height) * a.stride_y - a.pad_y;
            const u32 left = (pixel - row * a.width) * a.stride_x - a.pad_x;
            corners[i] =
                n * u32(a.image_vectors) + top * u32(a.row_vectors) + left * u32(a.pixel_vectors);
            taps_inside[i] = 0;
            UNROLL for (int tap = 0; tap < TAPS; tap++) taps_inside[i] |=
                u32(top + tap / TAPS_X * a.dilation_y < u32(a.input_height) &&
                    left + tap % TAPS_X * a.dilation_x < u32(a.input_width))
                << tap;
        }
    }

    template <class To> DEVICE Pending copy(u32 first_byte, To place_of) const {
        const int depth = first_byte / 16 + vector();
        const u32 tap = TAPS > 1 ? divide(depth, a.by_tap_vectors) : 0;
        const int channels = depth - tap * a.tap_vectors;
        // What follows the last channel is not ours, and may be NaN.
        const int bytes = min(a.channel_bytes - 16 * channels, 16);
        const u32 tap_bit = tap < TAPS && bytes > 0 ? 1u << tap : 0;
        const u32 offset = tap / TAPS_X * a.dilation_y * u32(a.row_vectors) +
                           tap % TAPS_X * a.dilation_x * u32(a.pixel_vectors) + channels;
        Pending copies;
        UNROLL for (int i = 0; i < COUNT; i++) copies.template start<(TAPS > 1)>(
            i, place_of(line(i), vector()),
            (const char *)((const uint4 *)a.left + (corners[i] + offset)),
            taps_inside[i] & tap_bit ? bytes : 0, true);
        return copies;
    }
};
