// Merges every WAYS sorted runs into one. A thread takes one entry, whose rank is the number of
// entries before it in all of those runs. The searches go side by side to share their waiting.
#include "order.cuh"

extern "C" __global__
__launch_bounds__(THREADS) void order_merge(const __grid_constant__ Arguments a) {
    const Index item = Index(blockIdx.x) * THREADS + Index(threadIdx.x);
    const Index row = item / a.count, at = item % a.count, run = at / a.run_length;
    const Entry *entries = (const Entry *)a.input + row * a.count;
    await_earlier_kernels();
    if (row >= a.rows) return;

    const Entry own = entries[at];
    Index rank = at - run * a.run_length, next[WAYS], end[WAYS];
    UNROLL for (int way = 1; way < WAYS; way++) {
        next[way] = min((run ^ way) * a.run_length, a.count);
        end[way] = min(next[way] + a.run_length, a.count);
        rank -= next[way];
    }
    for (Index step = a.first_step; step; step >>= 1) {
        Entry probed[WAYS];
        UNROLL for (int way = 1; way < WAYS; way++) probed[way] =
            entries[min(next[way] + step, end[way]) - 1];
        UNROLL for (int way = 1; way < WAYS; way++) {
            if (probed[way] < own) next[way] = min(next[way] + step, end[way]);
        }
    }
    UNROLL for (int way = 1; way < WAYS; way++) rank += next[way];
    put_in_run(a, row, run / WAYS, rank, own);
}
