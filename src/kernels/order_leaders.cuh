// Finds the position of the element that comes first in each stretch of a row. Up to a warp of
// threads, along threadIdx.x, share a stretch.
#include "order.cuh"

extern "C" __global__
__launch_bounds__(THREADS) void order_leaders(const __grid_constant__ Arguments a) {
    // Spare teams repeat the last stretch, since they must still take part in the shuffles.
    const Index team = Index(blockIdx.x) * Index(blockDim.y) + Index(threadIdx.y);
    const Index stretch = min(team, a.rows * a.stretches - 1), row = stretch / a.stretches;
    const Index first = (stretch - row * a.stretches) << a.stretch_bits;
    Entry leader = {LAST_KEY, LAST_POSITION};
    await_earlier_kernels();

#pragma unroll 4
    for (int step = 0; step < a.steps; step++) {
        const Entry entry = entry_at<Input>(a, row, first + Index(step * blockDim.x + threadIdx.x));
        if (entry < leader) leader = entry;
    }
    for (int distance = 1; distance < int(blockDim.x); distance *= 2) {
        const Entry other = leader.in_lane_xor(distance);
        if (other < leader) leader = other;
    }
    if (team == stretch && !threadIdx.x) ((i64 *)a.output)[stretch] = leader.position;
}
