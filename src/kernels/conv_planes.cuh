// A convolution of a volume takes its planes as images, and its taps in depth as channels. With the
// macro READS_PLANES no copy has stacked those taps, so a loader finds each in its own plane.
#pragma once
#include "common.cuh"

struct Source {
    int image, bytes; // in a pixel
    bool is_inside;   // or else `image` is just past the last, where TMA reads zeros
};

// Of the channels from `bytes` on, for image `n` of the result.
DEVICE Source source_of(const Arguments &a, int n, int bytes) {
#if READS_PLANES
    const int volume = divide(n, a.by_planes), tap = divide(bytes, a.by_plane_bytes);
    const int z = (n - volume * a.planes) * a.stride_z - a.pad_z + tap * a.dilation_z;
    const bool is_inside = u32(z) < u32(a.input_planes);
    return {is_inside ? volume * a.input_planes + z : a.input_images, bytes - tap * a.plane_bytes,
            is_inside};
#else
    return {n, bytes, true};
#endif
}
