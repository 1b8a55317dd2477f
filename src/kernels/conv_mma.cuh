// Convolution as an implicit GEMM on a warp's own instructions: mma.sync, or plain arithmetic.
//
// A block computes TILE_M pixels by TILE_N channels, through a pipeline of STAGES in shared memory.
// With IS_PERSISTENT it takes tile after tile, and the next one's stages load during an epilogue.
// With the macro IS_SPLIT, `splits` blocks each take a part of one tile's depth.
//
// Settings: TILE_M, TILE_N, WARPS_M, WARPS_N, DEPTH, STAGES, TAPS_X, TAPS, OCCUPANCY, ARITHMETIC,
// HAS_SHORT_VECTORS if the channels end inside one, IS_BATCHED if each image has its own filter,
// IS_LINE, HALO with DILATION_X and DILATION_Y, and the macro USES_TMA.
#if USES_TMA
#include "conv_tma_loader.cuh"
#else
#include "conv_vector_loader.cuh"
#endif
#include "conv_products.cuh"

constexpr int STAGE_BYTES = Loader::PIXEL_BYTES + FILTER_ROWS * ROW_BYTES;
constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1; // on Turing, the next stage waits in registers

// A block's first tile, and its stages of that tile's depth.
struct Share {
    int tile = blockIdx.x, split = 0, first = 0, end;

    DEVICE Share(const Arguments &a) : end(a.stage_count) {
#if IS_SPLIT
        tile = divide(blockIdx.x, a.by_splits), split = blockIdx.x - tile * a.splits;
        first = divide(split * a.stage_count, a.by_splits);
        end = divide((split + 1) * a.stage_count, a.by_splits);
#endif
    }
};

// Fills the places in shared memory in turn, AHEAD of the products and on into the next tile.
struct Feed {
    const Arguments &a;
    Loader loader;
    int tile, stage, end, place = 0;

    DEVICE Feed(const Arguments &arguments, const Share &share)
        : a(arguments), loader(a, Tile(a, share.tile)), tile(share.tile), stage(share.first),
          end(share.end) {}

    DEVICE Stage aim() const {
        return loader.aim(a, stage, place, Loader::first_stage() + place * STAGE_BYTES,
                          stage < end);
    }

    // The copies from `first` to before `last`.
    DEVICE void start(Loader::Pending &copies, const Stage &next, int first, int last) const {
        UNROLL for (int i = 0; i < Loader::COPIES; i++) if (i >= first && i < last)
            loader.start(a, copies, i, next);
    }

    DEVICE void advance(Loader::Pending &copies) {
        copies.land();
        commit_copies();
        place = place + 1 == STAGES ? 0 : place + 1;
        if (++stage == end && IS_PERSISTENT && (tile += gridDim.x) < a.tiles)
            stage = 0, loader = Loader(a, Tile(a, tile));
    }
};

// Copies and ldmatrix share one queue, so a burst of copies would starve the tensor cores. They are
// spread among the products, and leave the second half of a stage to those that must land in it.
DEVICE constexpr int copies_before(int pause) {
    constexpr int PARTS = AHEAD > 1 ? PAUSES : (PAUSES + 1) / 2, TOGETHER = 2;
    return (pause * Loader::COPIES + PARTS * TOGETHER - 1) / (PARTS * TOGETHER) * TOGETHER;
}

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
    Loader::set_up(a);
    const Share share(a);
    Feed feed(a, share);
    await_earlier_kernels();
#pragma unroll 1
    for (int i = 0; i < AHEAD; i++) {
        Loader::Pending copies;
        feed.start(copies, feed.aim(), 0, Loader::COPIES);
        feed.advance(copies);
    }

    int number = share.tile, place = 0;
    u32 phase = 0;
    do {
        const Tile tile(a, number);
        Products<Loader> products;
        const auto pixel_at = [&](int block, int row) {
            return tile.pixel(a, products.first_block + block, row);
        };
        Epilogue<BLOCKS, COLUMNS, decltype(pixel_at)> epilogue{
            a, pixel_at, (tile.slice * TILE_N + products.first_column) / LANES};
        epilogue.start();
#pragma unroll 1
        for (int stage = share.first; stage < share.end; stage++) {
            const Stage next = feed.aim();
            Loader::await_stage<AHEAD - 1>(place, phase);
            __syncthreads();
            Loader::Pending copies;
            products.multiply(Loader::first_stage() + place * STAGE_BYTES, [&](int pause) {
                feed.start(copies, next, copies_before(pause), copies_before(pause + 1));
            });
            if (STAGES == 1) __syncthreads();
            feed.advance(copies);
            if (++place == STAGES) place = 0, phase ^= 1;
        }
        products.add_rests();
#if IS_SPLIT
        if (a.splits > 1 && !join_splits(a, products.sums, number, share.split)) return;
#endif
        epilogue.store(products.sums);
    } while (IS_PERSISTENT && (number += gridDim.x) < a.tiles);
}
