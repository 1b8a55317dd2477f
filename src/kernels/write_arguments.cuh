// Copies its own arguments to the table from which later kernels take theirs.
#include "common.cuh"

extern "C" __global__
__launch_bounds__(256) void write_arguments(const __grid_constant__ Arguments a) {
    await_earlier_kernels();
    for (int i = threadIdx.x; i < a.count; i += blockDim.x) ((i64 *)a.table)[i] = a.entries[i];
}
