// Decides which candidates of one panel are kept. A block takes a row and a thread a candidate.
// The warps decide in turn, with the bits that they need waiting in registers.

constexpr int WARPS = THREADS / 32;

// Which of a warp's candidates stay, given the earlier lanes that each overlaps. Every round
// settles one more lane at least, and usually all.
DEVICE u32 survivors(bool is_free, u32 overlapped) {
    for (u32 guess = __ballot_sync(~0u, is_free);;) {
        const u32 better = __ballot_sync(~0u, is_free && !(overlapped & guess));
        if (better == guess) return guess;
        guess = better;
    }
}

extern "C" __global__
__launch_bounds__(THREADS) void suppress_sweep(const __grid_constant__ Arguments a) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const i64 row = blockIdx.x;
    const u32 *triangle = (const u32 *)a.triangle + row * (a.panel / 32) * a.panel;
    bool *is_covered = (bool *)a.is_covered + row * a.panel;
    i64 *kept = (i64 *)a.kept + row * a.most;
    u32 *chosen = (u32 *)shared_memory(); // a bit for each candidate
    await_earlier_kernels();
    const int candidates = min(((const int *)a.counts)[row] - a.first, a.panel);
    int count = a.first ? ((const int *)a.kept_counts)[row] : 0;
    if (a.first && (candidates <= 0 || count >= a.most)) return;
    for (int at = threadIdx.x; !a.first && at < a.most; at += THREADS) kept[at] = -1;

    for (int start = 0; start * 32 < candidates && count < a.most; start += WARPS) {
        const int candidate = start * 32 + threadIdx.x;
        const bool is_real = candidate < candidates;
        const u32 *column = triangle + candidate;
        u32 conflicts = !is_real || (a.first && is_covered[candidate]), overlapped[WARPS];
        if (is_real) is_covered[candidate] = false; // for the next panel
        for (int word = 0; is_real && word < start; word++, column += a.panel)
            conflicts |= *column & chosen[word];
        UNROLL for (int w = 0; w < WARPS; w++) overlapped[w] =
            is_real && w <= warp ? column[w * a.panel] : 0;

        int place = 0;
        UNROLL for (int w = 0; w < WARPS; w++) {
            if ((start + w) * 32 >= candidates) break;
            if (w == warp) {
                const u32 stay = survivors(!conflicts, overlapped[w]);
                if (!lane) chosen[start + w] = stay;
                place = count + __popc(stay & ((1u << lane) - 1));
            }
            __syncthreads();
            conflicts |= overlapped[w] & chosen[start + w];
            count += __popc(chosen[start + w]);
        }
        if (!conflicts && place < a.most)
            kept[place] = ((const i64 *)a.order)[row * a.length + a.first + candidate];
    }
    if (!threadIdx.x) ((int *)a.kept_counts)[row] = count;
}
