// Convolution as an implicit GEMM on a warp's own instructions: mma.sync, or plain arithmetic.
//
// A block computes TILE_M pixels by TILE_N channels, through a pipeline of STAGES in shared memory.
// With the macro IS_SPLIT, `splits` blocks each take a part of the depth.
//
// Settings: TILE_M, TILE_N, WARPS_M, WARPS_N, DEPTH, STAGES, TAPS_X, TAPS, OCCUPANCY, ARITHMETIC,
// HAS_SHORT_VECTORS if the channels end inside one, and HALO with IS_LINE, DILATION_X and
// DILATION_Y.
#include "conv_products.cuh"

template <bool> struct LoaderFor { typedef GatherLoader Type; };
template <> struct LoaderFor<true> { typedef HaloLoader Type; };
typedef LoaderFor<HALO>::Type Loader;

constexpr int STAGE_BYTES = Loader::PIXEL_BYTES + FILTER_ROWS * ROW_BYTES;
constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1; // on Turing, the next stage waits in registers

#if IS_SPLIT

// Leaves a block's sums in device memory. The last of its tile to do so gets true, and their total
// in a fixed order.
DEVICE bool join_splits(const Arguments &a, Sum (&sums)[BLOCKS][COLUMNS / 2], int tile, int split) {
    struct alignas(16) Four {
        Sum at[4];
    };
    constexpr int EACH = COLUMNS / 8, FOURS = BLOCKS * EACH;
    const auto four = [&](int i) { return sums[i / EACH] + i % EACH * 4; };
    Four *parts = (Four *)a.partials + tile * a.splits * FOURS * THREADS + threadIdx.x;
    UNROLL for (int i = 0; i < FOURS; i++)
        parts[(split * FOURS + i) * THREADS] = {four(i)[0], four(i)[1], four(i)[2], four(i)[3]};
    bool &is_last = *(bool *)shared_memory();
    await_copies<0>();
    __syncthreads();
    if (threadIdx.x == 0) is_last = arrives_last((u32 *)a.counters + tile, a.splits);
    __syncthreads();
    if (!is_last) return false;
    UNROLL for (int i = 0; i < 4 * FOURS; i++) four(i / 4)[i % 4] = 0;
#pragma unroll 2
    for (int other = 0; other < a.splits; other++) {
        UNROLL for (int i = 0; i < FOURS; i++) {
            const Four part = parts[(other * FOURS + i) * THREADS];
            UNROLL for (int j = 0; j < 4; j++) four(i)[j] += part.at[j];
        }
    }
    return true;
}

#endif

extern "C" __global__
__launch_bounds__(THREADS, OCCUPANCY) void conv_mma(const __grid_constant__ Arguments a) {
    typedef Copies<Loader::COPIES, HAS_SHORT_VECTORS> Pending;
    const u32 stages = shared_address(shared_memory());
#if IS_SPLIT
    const int number = divide(blockIdx.x, a.by_splits), split = blockIdx.x - number * a.splits;
    const int first = divide(split * a.stage_count, a.by_splits);
    const int end = divide((split + 1) * a.stage_count, a.by_splits);
#else
    const int number = blockIdx.x, first = 0, end = a.stage_count;
#endif
    const TileNumber tile = split_tile_number(a, number);
    const Loader loader(a, tile);
    Products<Loader> products;
    const auto pixel_at = [&](int block, int row) {
        return loader.place_of(products.first_block + block, row);
    };
    Epilogue<BLOCKS, COLUMNS, decltype(pixel_at)> epilogue{
        a, pixel_at, (tile.slice * TILE_N + products.first_column) / LANES};

    await_earlier_kernels();
    UNROLL for (int i = 0; i < AHEAD; i++) {
        Pending copies;
        if (!HAS_COPY_ASYNC || first + i < end)
            loader.start(copies, first + i, stages + i * STAGE_BYTES);
        copies.land();
        commit_copies();
    }
    epilogue.start();

    int ready = 0, spent = STAGES - 1;
#pragma unroll 1
    for (int stage = first; stage < end; stage++) {
        await_copies<AHEAD - 1>();
        __syncthreads();
        Pending copies;
        if (!HAS_COPY_ASYNC || stage + AHEAD < end)
            loader.start(copies, stage + AHEAD, stages + spent * STAGE_BYTES);
        commit_copies();
        products.multiply(stages + ready * STAGE_BYTES);
        if (STAGES == 1) __syncthreads();
        copies.land();
        spent = ready;
        ready = ready + 1 == STAGES ? 0 : ready + 1;
    }
    products.add_rests();
#if IS_SPLIT
    if (a.splits > 1 && !join_splits(a, products.sums, number, split)) return;
#endif
    epilogue.store(products.sums);
}
