// The loader with which one thread of conv_mma has TMA bring a whole stage, as on sm_120, which has
// no wgmma. The depth runs over taps, and then over chunks of a row. TMA rounds float32 to TF32.
#pragma once
#include "conv_stage.cuh"
#include "hopper.cuh"

struct Stage {
    int number;
    u32 to, barrier;
    bool is_wanted;
};

struct Loader {
    static constexpr int COPIES = 1, PERIOD = 8 * ROW_BYTES; // of the swizzle
    static constexpr int PIXEL_BYTES = (BOX + 7) / 8 * PERIOD;
    struct Pending {
        DEVICE void land() {}
    };
    int slice, n, x, y;

    static DEVICE u32 offset_of(int block, int pixel, int vector) {
        return swizzled(block * BLOCK_ROWS + pixel, vector);
    }

    // Each stage has a barrier that says "full". They come first in shared memory.
    static DEVICE u32 barrier(int place) { return shared_address(shared_memory()) + 8 * place; }
    static DEVICE u32 first_stage() { return (barrier(STAGES) + PERIOD - 1) & -PERIOD; }

    static DEVICE void set_up(const Arguments &a) {
        if (threadIdx.x == 0) prefetch_map(a.input), prefetch_map(a.filter_map);
        if (threadIdx.x < STAGES) init_barrier(barrier(threadIdx.x), 1);
        publish_shared_memory();
        __syncthreads();
    }

    template <int> static DEVICE void await_stage(int place, u32 phase) {
        await_phase(barrier(place), phase);
    }

    DEVICE Loader(const Arguments &a, const Tile &tile) : slice(tile.slice) {
        const Place at = tile.pixel(a, 0, 0);
        n = at.n, x = at.x * a.stride_x - a.pad_x, y = at.y * a.stride_y - a.pad_y;
    }

    DEVICE Stage aim(const Arguments &, int number, int place, u32 to, bool is_wanted) const {
        return {number, to, barrier(place), is_wanted};
    }

    DEVICE void start(const Arguments &a, Pending &, int, const Stage &stage) const {
        if (threadIdx.x || !stage.is_wanted) return;
        const int tap = HALO ? 0 : divide(stage.number * DEPTH, a.by_tap_vectors);
        const int bytes = (stage.number * DEPTH - tap * a.tap_vectors) * VECTOR_BYTES;
        const int channel = (group_bytes(a, slice) + bytes) / sizeof(Element);
        arrive_expecting(stage.barrier, (BOX + FILTER_ROWS) * ROW_BYTES);
        if (HALO) copy_box(stage.to, a.input, channel, x, y, n, stage.barrier);
        else
            copy_tap(stage.to, a.input, channel, x, y, n, tap % TAPS_X * a.dilation_x,
                     tap / TAPS_X * a.dilation_y, stage.barrier);
        copy_slabs<1>(stage.to + PIXEL_BYTES, a.filter_map, bytes / sizeof(Element),
                      slice * (TILE_N / CHANNEL_RUN), tap, stage.barrier);
    }
};
