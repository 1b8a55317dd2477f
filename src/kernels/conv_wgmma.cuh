// Convolution as an implicit GEMM on TMA and wgmma, for sm_90a.
//
// The kernel is persistent, so a block takes tile after tile, and warp-specialized: one warp loads
// pixels and one loads filters, each into its own ring of stages, while GROUPS warpgroups multiply
// BLOCKS times 64 pixels each by TILE_N channels. The depth, K, runs over chunks of ROW_BYTES of
// input channels, then over taps.
//
// With HALO, one copy brings a chunk of the tile with its border, and a tap is only another start
// address in it: swizzling goes by address, so an operand may start at any row. Each input pixel
// then crosses L2 once rather than once for each tap. Otherwise TMA's im2col gathers each tap's
// pixels, which also serves strides, and images too small to fill rectangular tiles.
//
// With REALLOCATES, the loading warps are half of a warpgroup, which gives most of its registers to
// the others. There may then be two TEAMS of GROUPS warpgroups, which take alternate tiles and
// turns at the tensor cores (ping-pong), so that one's epilogue runs during the other's main loop.
//
// Blocks may form clusters. With multicast, SHARERS of them have
// neighbouring tiles of one slice, and they take turns to load the filter for all. With split-K,
// SPLITS of them divide their only tile's chunks, and add up their sums through shared memory.
//
// Settings: SHARERS, SPLITS, HALO, IS_LINE, REALLOCATES, TEAMS, GROUPS, BLOCKS, TILE_N, ROW_BYTES,
// LAST_STEPS, TAPS_X, TAPS, STAGE_TAPS, DILATION_X, DILATION_Y, OCCUPANCY; and as macros,
// WGMMA_COLUMNS, WGMMA_SUMS, HAS_INTEGERS, HAS_FP8 and READS_PLANES.
#include "conv_planes.cuh"
#include "conv_tile.cuh"
#include "pipeline.cuh"

#if HAS_INTEGERS
DEFINE_INTEGER_WGMMA(WGMMA_COLUMNS, WGMMA_SUMS)
#elif HAS_FP8
DEFINE_FP8_WGMMA(WGMMA_COLUMNS, WGMMA_SUMS)
#else
DEFINE_WGMMA(WGMMA_COLUMNS, WGMMA_SUMS)
#endif

constexpr int TILE_M = 64 * BLOCKS * GROUPS, CONSUMERS = TEAMS * GROUPS;
constexpr int FIRST_LOADER = 128 * CONSUMERS, THREADS = FIRST_LOADER + (REALLOCATES ? 128 : 64);
constexpr int CLUSTER = SHARERS * SPLITS;
constexpr int STEPS = ROW_BYTES / STEP_BYTES, TAP_GROUPS = TAPS / STAGE_TAPS;

// With HALO, 64 pixels are a square of 8 by 8, or a stretch of a line.
constexpr int TILE_WIDTH = IS_LINE ? TILE_M : 8 * BLOCKS, TILE_HEIGHT = TILE_M / TILE_WIDTH;
constexpr int HALO_WIDTH = TILE_WIDTH + (TAPS_X - 1) * DILATION_X;
constexpr int HALO_HEIGHT = TILE_HEIGHT + (TAPS / TAPS_X - 1) * DILATION_Y;
constexpr bool IS_SQUARE = HALO && !IS_LINE;

constexpr int PIXEL_BYTES = (HALO ? HALO_WIDTH * HALO_HEIGHT : STAGE_TAPS * TILE_M) * ROW_BYTES;
constexpr int PIXEL_PITCH = (PIXEL_BYTES + 1023) / 1024 * 1024;
// A stage of the filter holds a slab for each of its taps.
constexpr int SLAB_BYTES = TILE_N * ROW_BYTES, FILTER_BYTES = STAGE_TAPS * SLAB_BYTES;

// The row of a pixel stage at which a warpgroup's block, or a tap, starts.
DEVICE constexpr int block_row(int group, int block) {
    return IS_SQUARE ? 8 * (group * HALO_WIDTH + block) : 64 * (group * BLOCKS + block);
}
DEVICE constexpr int tap_row(int tap) {
    return HALO ? tap / TAPS_X * DILATION_Y * HALO_WIDTH + tap % TAPS_X * DILATION_X
                : tap % STAGE_TAPS * TILE_M;
}

DEVICE int own_rank() { return blockIdx.x % CLUSTER; }

// Where the share of the block of that rank starts.
DEVICE int first_chunk(const Arguments &a, int rank) {
    return SPLITS > 1 ? rank * a.chunks / SPLITS : 0;
}
DEVICE int end_chunk(const Arguments &a) {
    return SPLITS > 1 ? first_chunk(a, own_rank() + 1) : a.chunks;
}

// Of the block's tiles, every `step`-th from `first` on.
#define SOME_TILES(number, first, step)                                                            \
    for (int number = blockIdx.x / CLUSTER + first * (gridDim.x / CLUSTER); number < a.tiles;      \
         number += step * (gridDim.x / CLUSTER))
#define EACH_TILE(number) SOME_TILES(number, 0, 1)

typedef Ring<PIXEL_PITCH> PixelRing;
typedef Ring<FILTER_BYTES> FilterRing;

struct Tile {
    int slice, first_pixel;
    bool is_spare = false; // past the last, and only there to share the filter
    Place corner;

    DEVICE Tile(const Arguments &a, int number) {
        auto [pixel_tile, own_slice] = split_tile_number(a, number);
        if (SHARERS > 1) {
            pixel_tile = pixel_tile * SHARERS + own_rank();
            is_spare = pixel_tile >= a.pixel_tiles;
            pixel_tile = min(pixel_tile, a.pixel_tiles - 1);
        }
        slice = own_slice;
        first_pixel = pixel_tile * TILE_M;
        if (READS_PLANES && !HALO) { // each plane starts a tile
            const int n = divide(pixel_tile, a.by_tiles_across);
            first_pixel = n * a.width * a.height + (pixel_tile - n * a.tiles_across) * TILE_M;
        }
        if (HALO) {
            const int row = divide(pixel_tile, a.by_tiles_across), n = divide(row, a.by_tiles_down);
            corner = {n, (row - n * a.tiles_down) * TILE_HEIGHT,
                      (pixel_tile - row * a.tiles_across) * TILE_WIDTH, 0, true};
        } else {
            corner = numbered_pixel(a, first_pixel);
        }
    }

    DEVICE Place pixel(const Arguments &a, int group, int block, int row) const {
        if (!HALO) {
            Place at = numbered_pixel(a, first_pixel + block_row(group, block) + row);
            if (READS_PLANES) at.is_wanted &= at.n == corner.n;
            return at;
        }
        const int y = corner.y + (IS_LINE ? 0 : 8 * group + row / 8);
        const int x = corner.x + (IS_LINE ? block_row(group, block) + row : 8 * block + row % 8);
        return {corner.n, min(y, a.height - 1), min(x, a.width - 1), 0,
                y < a.height && x < a.width};
    }
};

DEVICE void load_pixels(const Arguments &a, PixelRing ring) {
    await_earlier_kernels();
    EACH_TILE (number) {
        const Tile tile(a, number);
        const Place at = tile.corner;
        const int x = at.x * a.stride_x - a.pad_x, y = at.y * a.stride_y - a.pad_y;
        for (int chunk = first_chunk(a, own_rank()); chunk < end_chunk(a); chunk++) {
            const Source from = source_of(a, at.n, group_bytes(a, tile.slice) + chunk * ROW_BYTES);
            const int channel = from.bytes / sizeof(Element), n = from.image;
#pragma unroll 1
            for (int first = 0; first < (HALO ? 1 : TAPS); first += STAGE_TAPS, ring.advance()) {
                ring.refill(PIXEL_BYTES);
                if (HALO) copy_box(ring.data(), a.input, channel, x, y, n, ring.full());
                UNROLL for (int i = 0; i < (HALO ? 0 : STAGE_TAPS); i++)
                    copy_tap(ring.data() + tap_row(i) * ROW_BYTES, a.input, channel, x, y, n,
                             (first + i) % TAPS_X * DILATION_X, (first + i) / TAPS_X * DILATION_Y,
                             ring.full());
            }
        }
    }
}

// A constant filter does not wait for the kernel before, and one that fits is loaded only once.
DEVICE void load_filters(const Arguments &a, FilterRing ring) {
    if (!a.filter_is_constant) await_earlier_kernels();
    int turn = own_rank();
    EACH_TILE (number) {
        const int run = Tile(a, number).slice * (TILE_N / CHANNEL_RUN);
        for (int chunk = first_chunk(a, own_rank()); chunk < end_chunk(a); chunk++) {
#pragma unroll 1
            for (int first = 0; first < TAPS; first += STAGE_TAPS, ring.advance()) {
                ring.refill(FILTER_BYTES);
                if (turn++ % SHARERS == 0)
                    copy_slabs<SHARERS>(ring.data(), a.filter_map,
                                        chunk * (ROW_BYTES / sizeof(Element)), run, first,
                                        ring.full());
            }
        }
        if (a.filter_stays) return;
    }
    // The block must last until the others have handed back every stage.
    for (int i = 0; SHARERS > 1 && i < ring.count; i++, ring.advance()) ring.await_empty();
}

// One warpgroup's main loop. A stage is handed back one round late, when its products are done.
struct Multiplier {
    PixelRing pixels;
    FilterRing filters;
    Turns<TEAMS> turns;
    const int group;
    u32 spent_pixels = 0, spent_filters = 0;

    DEVICE void hand_back() {
        if (threadIdx.x % 128 == 0 && spent_pixels) arrive(spent_pixels);
        if (threadIdx.x % 128 < SHARERS && spent_filters) {
            if (SHARERS == 1) arrive(spent_filters);
            else arrive_in_cluster(in_block(threadIdx.x % 128, spent_filters));
        }
        spent_pixels = spent_filters = 0;
    }

    template <int STEP_COUNT>
    DEVICE void add_chunk(const Arguments &a, Sum (&sums)[BLOCKS][TILE_N / 2], bool is_first) {
        // Unrolling this loop as well would take NVRTC from under a second to a minute.
#pragma unroll 1
        for (int tap = 0; tap < TAPS; tap += STAGE_TAPS) {
            await_phase(filters.full(), a.filter_stays ? 0 : filters.phase);
            if (!HALO || tap == 0) await_phase(pixels.full(), pixels.phase);
            const u64 rows =
                descriptor(pixels.data() + (block_row(group, 0) + tap_row(tap)) * ROW_BYTES,
                           VECTOR_BYTES, (IS_SQUARE ? HALO_WIDTH : 8) * ROW_BYTES, ROW_BYTES);
            const u64 columns = descriptor(filters.data(), VECTOR_BYTES, 8 * ROW_BYTES, ROW_BYTES);
            begin_products();
            UNROLL for (int i = 0; i < STAGE_TAPS; i++) UNROLL for (int step = 0; step < STEP_COUNT;
                                                                    step++)
                UNROLL for (int block = 0; block < BLOCKS; block++) wgmma<Element, FilterElement>(
                    sums[block],
                    rows +
                        ((block_row(0, block) + tap_row(i)) * ROW_BYTES + step * STEP_BYTES) / 16,
                    columns + (i * SLAB_BYTES + step * STEP_BYTES) / 16,
                    !is_first || tap || i || step);
            commit_products();
            await_products<1>();
            hand_back();
            if (!a.filter_stays) spent_filters = filters.empty();
            filters.advance();
            if (!HALO || tap + STAGE_TAPS == TAPS) spent_pixels = pixels.empty(), pixels.advance();
        }
    }

    DEVICE void pass_over_tile(const Arguments &a) {
        filters.skip(a.chunks * TAP_GROUPS);
        pixels.skip(a.chunks * (HALO ? 1 : TAP_GROUPS));
    }

    DEVICE void multiply(const Arguments &a, Sum (&sums)[BLOCKS][TILE_N / 2]) {
        const bool ends_short = LAST_STEPS != STEPS && end_chunk(a) == a.chunks;
        const int whole_chunks = end_chunk(a) - first_chunk(a, own_rank()) - ends_short;
        if (TEAMS > 1) turns.await();
#pragma unroll 1
        for (int chunk = 0; chunk < whole_chunks; chunk++) add_chunk<STEPS>(a, sums, chunk == 0);
        if constexpr (LAST_STEPS != STEPS)
            if (ends_short) add_chunk<LAST_STEPS>(a, sums, whole_chunks == 0);
        if (TEAMS > 1) turns.pass_on(), pass_over_tile(a);
        await_products<0>();
        hand_back();
        UNROLL for (int i = 0; i < BLOCKS * TILE_N / 2; i++) pin(sums[i % BLOCKS][i / BLOCKS]);
    }
};

// Each block lays its sums where its stages were, and finishes its share of the items.
template <class Shared> DEVICE void join_splits(Shared &epilogue, Sum (&sums)[BLOCKS][TILE_N / 2]) {
    constexpr int QUADS = LANES / 4, THREADS_ACROSS = 128 * GROUPS;
    uint4 *const own = (uint4 *)__cvta_shared_to_generic(aligned_shared_memory()) + threadIdx.x;
    synchronize<THREADS_ACROSS>();
    UNROLL for (int quad = 0; quad < Shared::ITEMS * QUADS; quad++) {
        const auto sum = [&](int i) {
            return reinterpret<u32>(Shared::sum_of(sums, quad / QUADS, quad % QUADS * 4 + i));
        };
        own[quad * THREADS_ACROSS] = {sum(0), sum(1), sum(2), sum(3)};
    }
    synchronize_cluster();
    Sum totals[Shared::TURNS][LANES] = {};
    UNROLL for (int other = SPLITS - 1; other >= 0; other--) {
        UNROLL for (int i = 0; i < Shared::TURNS * QUADS; i++) {
            const uint4 *place =
                own + (epilogue.item_of(i / QUADS) * QUADS + i % QUADS) * THREADS_ACROSS;
            const uint4 part =
                other ? load_from_cluster(in_block(own_rank() ^ other, shared_address(place)))
                      : *place;
            Sum *total = totals[i / QUADS] + i % QUADS * 4;
            total[0] += reinterpret<Sum>(part.x), total[1] += reinterpret<Sum>(part.y),
                total[2] += reinterpret<Sum>(part.z), total[3] += reinterpret<Sum>(part.w);
        }
    }
    UNROLL for (int turn = 0; turn < Shared::TURNS; turn++) epilogue.take_turn(turn, totals[turn]);
    epilogue.end();
    meet_cluster(); // the others may still be reading
}

// Blocks that share a slice all wait for the same few stages, which leaves device memory idle. So
// the grid first asks for the whole filter, a piece to each thread of a warp.
DEVICE void prefetch_filter(const Arguments &a) {
    constexpr int PIECE = 4096;
    for (int at = (threadIdx.x % 32 * gridDim.x + blockIdx.x) * PIECE; at < a.prefetched_bytes;
         at += 32 * gridDim.x * PIECE)
        prefetch_bytes(a.filter + at, min(PIECE, a.prefetched_bytes - at));
}

extern "C" __global__
__launch_bounds__(THREADS, OCCUPANCY) void conv_wgmma(const __grid_constant__ Arguments a) {
    if (threadIdx.x == FIRST_LOADER) prefetch_map(a.filter_map), prefetch_map(a.input);
    const u32 first_pixels = aligned_shared_memory();
    const u32 first_filters = first_pixels + a.pixel_stages * PIXEL_PITCH;
    const u32 barriers = first_pixels + a.data_bytes;
    const PixelRing pixels{first_pixels, barriers, a.pixel_stages};
    const FilterRing filters{first_filters, barriers + 16 * a.pixel_stages, a.filter_stages};
    const int readers = threadIdx.x < 2 * a.pixel_stages ? GROUPS : GROUPS * SHARERS;
    if (threadIdx.x < 2 * (a.pixel_stages + a.filter_stages))
        init_barrier(barriers + 8 * threadIdx.x, threadIdx.x % 2 ? readers : 1);
    const u32 turns = filters.barriers + 16 * a.filter_stages;
    if (TEAMS > 1 && threadIdx.x < TEAMS)
        init_barrier(turns + 8 * threadIdx.x, GROUPS * Turns<TEAMS>::ARRIVALS);
    publish_shared_memory();
    if (SHARERS > 1) publish_barriers();
    __syncthreads();
    if (SHARERS > 1) meet_cluster();

    // The shuffle tells the compiler that a warp agrees on its role.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp >= 4 * CONSUMERS) {
        if constexpr (REALLOCATES) give_up_registers<CONSUMERS == 2 ? 40 : 32>();
        if (warp == 4 * CONSUMERS) prefetch_filter(a);
        if (threadIdx.x == FIRST_LOADER) load_pixels(a, pixels);
        if (threadIdx.x == FIRST_LOADER + 32) load_filters(a, filters);
        return;
    }
    if constexpr (REALLOCATES) take_registers<CONSUMERS == 2 ? 232 : 160>();
    const int team = TEAMS > 1 ? warp / 4 / GROUPS : 0, group = warp / 4 - team * GROUPS;
    Multiplier multiplier{pixels, filters, {turns, team}, group};
    if (team) multiplier.pass_over_tile(a);
    await_earlier_kernels();
    SOME_TILES(number, team, TEAMS) {
        const Tile tile(a, number);
        const auto pixel_at = [&](int block, int row) {
            return tile.pixel(a, group, block, warp % 4 * 16 + row);
        };
        Epilogue<BLOCKS, TILE_N, decltype(pixel_at), SPLITS, true> epilogue{
            a, pixel_at, tile.slice * TILE_N / LANES, own_rank() % SPLITS};
        Sum sums[BLOCKS][TILE_N / 2] = {}; // or NVRTC before 12.9 serialises the products
#if FINDS_MOMENTS
        const int part = tile.first_pixel / (16 * BLOCKS) + 4 * group + warp % 4;
        epilogue.moments.part = (float *)a.moments + i64(part) * (2 * LANES * a.vectors);
#endif
        epilogue.start();
        multiplier.multiply(a, sums);
        if constexpr (SPLITS > 1) join_splits(epilogue, sums);
        else if (!tile.is_spare) epilogue.store(sums);
    }
}
