// Convolution as an implicit GEMM on mma.sync, for sm_80 and later.
//
// A block computes TILE_M pixels by TILE_N channels. The depth runs over taps and, within a tap,
// over 16-byte vectors of input channels, so that few channels waste little. Each stage of the
// pipeline gathers DEPTH vectors for every pixel.
//
// Settings: TILE_M, TILE_N, WARPS_M, WARPS_N, DEPTH, STAGES, TAPS_X, TAPS, OCCUPANCY.
#include "conv_tile.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N;
constexpr int BLOCKS = TILE_M / WARPS_M / 16, COLUMNS = TILE_N / WARPS_N;
constexpr int ROW_BYTES = DEPTH * VECTOR_BYTES, PIXEL_BYTES = TILE_M * ROW_BYTES;
constexpr int FILTER_BYTES = TILE_N * ROW_BYTES, STAGE_BYTES = PIXEL_BYTES + FILTER_BYTES;
constexpr int ROWS_AT_ONCE = THREADS / DEPTH, ROWS_EACH = TILE_M / ROWS_AT_ONCE;

// Spreads the same vector of eight neighbouring rows over all the banks.
DEVICE u32 swizzled(int row, int vector) {
    return row * ROW_BYTES + (vector ^ row * ROW_BYTES / 128 % DEPTH) * VECTOR_BYTES;
}

// One thread's share of the copies into shared memory.
struct Loader {
    const Arguments &a;
    const int slice;
    i64 corners[ROWS_EACH]; // the byte offset of each pixel's first tap
    int top[ROWS_EACH], left[ROWS_EACH];

    DEVICE Loader(const Arguments &arguments, int first_pixel, int own_slice)
        : a(arguments), slice(own_slice) {
        UNROLL for (int i = 0; i < ROWS_EACH; i++) {
            const Place at =
                numbered_pixel(a, first_pixel + i * ROWS_AT_ONCE + threadIdx.x / DEPTH);
            top[i] = at.y * a.stride_y - a.pad_y;
            left[i] = at.x * a.stride_x - a.pad_x;
            corners[i] = at.n * a.image_bytes + top[i] * a.row_bytes + left[i] * a.pixel_bytes +
                         group_bytes(a, slice);
        }
    }

    DEVICE void load(int stage, u32 to) const {
        const int depth = stage * DEPTH + threadIdx.x % DEPTH,
                  tap = divide(depth, a.by_tap_vectors);
        const int channel_bytes = (depth - tap * a.tap_vectors) * VECTOR_BYTES;
        const int down = tap / TAPS_X * a.dilation_y, across = tap % TAPS_X * a.dilation_x;
        // What follows the last channel is not ours, and may be NaN.
        const int bytes = tap < TAPS ? min(VECTOR_BYTES, a.channel_bytes - channel_bytes) : 0;
        const i64 offset = down * a.row_bytes + across * a.pixel_bytes + channel_bytes;
        UNROLL for (int i = 0; i < ROWS_EACH; i++) {
            const bool is_inside = bytes && u32(top[i] + down) < u32(a.input_height) &&
                                   u32(left[i] + across) < u32(a.input_width);
            copy_async<(TAPS > 1)>(
                to + swizzled(i * ROWS_AT_ONCE + threadIdx.x / DEPTH, threadIdx.x % DEPTH),
                a.input + (is_inside ? corners[i] + offset : 0), is_inside ? bytes : 0);
        }
        load_filter(to + PIXEL_BYTES, tap * a.tap_bytes + channel_bytes, bytes);
    }

    DEVICE void load_filter(u32 to, int offset, int bytes) const {
        UNROLL for (int first = 0; first < TILE_N; first += ROWS_AT_ONCE) {
            const int column = first + threadIdx.x / DEPTH;
            const int channel = slice * TILE_N + channel_in_column(column);
            const bool is_inside = bytes && channel < a.outputs;
            if (column < TILE_N)
                copy_async<false>(to + swizzled(column, threadIdx.x % DEPTH),
                                  a.filter + (is_inside ? channel * a.filter_pitch + offset : 0),
                                  is_inside ? bytes : 0);
        }
    }
};

DEVICE void load_rounded(u32 (&fragments)[4], u32 row) {
    load_matrices(fragments, row);
    if constexpr (IS_SAME<Element, float>) {
        UNROLL for (int i = 0; i < 4; i++) fragments[i] = round_to_tf32(fragments[i]);
    }
}

DEVICE void multiply_stage(Sum (&sums)[BLOCKS][COLUMNS / 2], u32 stage, int first_row,
                           int first_column) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int vector = 0; vector < DEPTH; vector += STEP_BYTES / VECTOR_BYTES) {
        u32 pixels[BLOCKS][4];
        UNROLL for (int block = 0; block < BLOCKS; block++)
            load_rounded(pixels[block],
                         stage + swizzled(first_row + block * 16 + lane % 16, vector + lane / 16));
        UNROLL for (int column = 0; column < COLUMNS; column += 16) {
            const int channel = first_column + column + lane / 16 * 8 + lane % 8;
            u32 filter[4];
            load_rounded(filter, stage + PIXEL_BYTES + swizzled(channel, vector + lane / 8 % 2));
            UNROLL for (int block = 0; block < BLOCKS; block++) {
                mma(Element{}, FilterElement{}, sums[block] + column / 2, pixels[block], filter[0],
                    filter[1]);
                mma(Element{}, FilterElement{}, sums[block] + column / 2 + 4, pixels[block],
                    filter[2], filter[3]);
            }
        }
    }
}

extern "C" __global__
__launch_bounds__(THREADS, OCCUPANCY) void conv_mma(const __grid_constant__ Arguments a) {
    const u32 stages = shared_address(shared_memory());
    const TileNumber tile = split_tile_number(a, blockIdx.x);
    const int pixel_tile = tile.pixel_tile, slice = tile.slice;
    const int warp = threadIdx.x / 32;
    const int first_row = warp / WARPS_N * BLOCKS * 16, first_column = warp % WARPS_N * COLUMNS;
    const Loader loader(a, pixel_tile * TILE_M, slice);
    const auto pixel_at = [&](int block, int row) {
        return numbered_pixel(a, pixel_tile * TILE_M + first_row + block * 16 + row);
    };
    Epilogue<BLOCKS, COLUMNS, decltype(pixel_at)> epilogue{a, pixel_at,
                                                           (slice * TILE_N + first_column) / LANES};

    await_earlier_kernels();
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) {
        if (stage < a.stage_count) loader.load(stage, stages + stage * STAGE_BYTES);
        commit_copies();
    }
    epilogue.start();

    Sum sums[BLOCKS][COLUMNS / 2] = {};
    int ready = 0, spent = STAGES - 1;
#pragma unroll 1
    for (int stage = 0; stage < a.stage_count; stage++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        if (stage + STAGES - 1 < a.stage_count)
            loader.load(stage + STAGES - 1, stages + spent * STAGE_BYTES);
        commit_copies();
        multiply_stage(sums, stages + ready * STAGE_BYTES, first_row, first_column);
        spent = ready;
        ready = ready + 1 == STAGES ? 0 : ready + 1;
    }
    epilogue.store(sums);
}
