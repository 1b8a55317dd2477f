// Copies its own arguments to the table from which later kernels take theirs, and zeroes the
// counters at which their blocks meet and the extremes that they raise.
#include "common.cuh"

extern "C" __global__
__launch_bounds__(256) void write_arguments(const __grid_constant__ Arguments a) {
    await_earlier_kernels(false); // kernels read the table before they wait
    for (int i = threadIdx.x; i < a.count; i += blockDim.x) ((i64 *)a.table)[i] = a.entries[i];
    for (int i = threadIdx.x; i < a.counter_count; i += blockDim.x) ((u32 *)a.counters)[i] = 0;
    for (int i = threadIdx.x; i < a.extreme_count; i += blockDim.x) ((u32 *)a.extremes)[i] = 0;
}
