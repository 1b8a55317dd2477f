// Sorts tiles of a row with a bitonic network. A team of threads along threadIdx.x shares a tile,
// and each holds HELD neighbouring ranks in registers.
//
// It sorts either the row itself, or the stretches in which some listed positions lie.
#include "order.cuh"

// Puts in order each pair of a thread's own entries whose numbers differ by the bits `flipped`.
DEVICE void order_own(Entry (&held)[HELD], int flipped) {
    UNROLL for (int i = 0; i < HELD; i++) {
        if ((i ^ flipped) < i) continue;
        const Entry low = held[i], high = held[i ^ flipped];
        const bool swaps = high < low;
        held[i] = swaps ? high : low;
        held[i ^ flipped] = swaps ? low : high;
    }
}

// The same between threads. With IS_MIRRORED, one's first entry meets the other's last.
template <bool IS_MIRRORED> DEVICE void order_across(Entry (&held)[HELD], int flipped) {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, partner = thread ^ flipped;
    Entry theirs[HELD];
    if (flipped < 32) {
        UNROLL for (int i = 0; i < HELD; i++) theirs[i] = held[i].in_lane_xor(flipped);
    } else {
        Entry *exchange = (Entry *)shared_memory();
        UNROLL for (int i = 0; i < HELD; i++) exchange[i * THREADS + thread] = held[i];
        __syncthreads();
        UNROLL for (int i = 0; i < HELD; i++) theirs[i] = exchange[i * THREADS + partner];
        __syncthreads();
    }
    UNROLL for (int i = 0; i < HELD; i++) {
        const Entry other = theirs[IS_MIRRORED ? HELD - 1 - i : i];
        if ((other < held[i]) == (thread < partner)) held[i] = other;
    }
}

DEVICE void sort_tile(Entry (&held)[HELD]) {
    UNROLL for (int size = 2; size <= HELD; size *= 2) {
        order_own(held, size - 1);
        UNROLL for (int distance = HELD / 4; distance; distance /= 2) {
            if (distance <= size / 4) order_own(held, distance);
        }
    }
    for (int members = 2; members <= int(blockDim.x); members *= 2) {
        order_across<true>(held, members - 1);
        for (int distance = members / 4; distance; distance /= 2)
            order_across<false>(held, distance);
        UNROLL for (int distance = HELD / 2; distance; distance /= 2) order_own(held, distance);
    }
}

extern "C" __global__
__launch_bounds__(THREADS) void order_tiles(const __grid_constant__ Arguments a) {
    const int member = threadIdx.x, members = blockDim.x;
    // Spare teams repeat the last tile, since they must still reach the barriers.
    const Index team = Index(blockIdx.x) * Index(blockDim.y) + Index(threadIdx.y);
    const Index number = min(team, a.rows * a.tiles - 1), row = number / a.tiles,
                tile = number % a.tiles;
    const i64 *list = (const i64 *)a.list + row * (a.count >> a.stretch_bits);
    const Index within = (Index(1) << a.stretch_bits) - 1;
    await_earlier_kernels();

    const auto place = [&](int i) { return (tile * HELD + i) * members + member; };
    Index listed[HELD];
    UNROLL for (int i = 0; i < HELD; i++) listed[i] = place(i);
    if (a.is_listed) {
        UNROLL for (int i = 0; i < HELD; i++) listed[i] =
            Index(list[min(place(i), a.count - 1) >> a.stretch_bits]);
    }
    Entry held[HELD];
    UNROLL for (int i = 0; i < HELD; i++) {
        const Index position = (listed[i] & ~within) | (place(i) & within);
        held[i] = entry_at<Input>(a, row, place(i) < a.count ? position : LAST_POSITION);
    }
    sort_tile(held);
    if (team != number) return;
    UNROLL for (int i = 0; i < HELD; i++) put_in_run(a, row, tile, member * HELD + i, held[i]);
}
