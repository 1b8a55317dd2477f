// Compares the candidates of one panel with the boxes kept before it, which marks some as covered,
// and with the earlier candidates of the panel, which fills a triangle of bits. A lane holds one
// candidate, and the `sharers` warps that hold the same 32 divide the other boxes among them.

struct alignas(16) Box {
    float low[2], high[2];

    // Products are rounded by themselves, so that a ratio at the threshold falls as on the CPU.
    DEVICE float area() const { return __fmul_rn(high[0] - low[0], high[1] - low[1]); }

    DEVICE Box in_lane(int lane) const {
        return {{__shfl_sync(~0u, low[0], lane), __shfl_sync(~0u, low[1], lane)},
                {__shfl_sync(~0u, high[0], lane), __shfl_sync(~0u, high[1], lane)}};
    }

    DEVICE bool overlaps(const Box &other, float most) const {
        const Box common = {{fmaxf(low[0], other.low[0]), fmaxf(low[1], other.low[1])},
                            {fminf(high[0], other.high[0]), fminf(high[1], other.high[1])}};
        const float shared = common.area();
        return common.high[0] > common.low[0] && shared > 0 &&
               shared / (area() + other.area() - shared) > most;
    }
};

extern "C" __global__
__launch_bounds__(THREADS) void suppress_overlaps(const __grid_constant__ Arguments a) {
    const int lane = threadIdx.x % 32, blocks = a.sharers / (THREADS / 32), words = a.panel / 32;
    const int sharer = blockIdx.x % blocks * (THREADS / 32) + threadIdx.x / 32;
    const int word = blockIdx.x / blocks % words, candidate = word * 32 + lane;
    const i64 row = blockIdx.x / blocks / words;
    await_earlier_kernels();
    const int candidates = ((const int *)a.counts)[row] - a.first;
    const int kept = a.first ? ((const int *)a.kept_counts)[row] : 0;
    if (word * 32 >= candidates || kept >= a.most) return;

    const Box *boxes = (const Box *)a.boxes + row / a.rows_in_batch * a.length;
    const i64 *panel = (const i64 *)a.order + row * a.length + a.first;
    // An empty box overlaps nothing.
    const auto box_at = [&](const i64 *list, int at, int count) {
        return at < count ? boxes[list[at]] : Box{};
    };
    const int *classes = (const int *)a.classes + HAS_CLASSES * (row / a.rows_in_batch * a.length);
    const auto class_at = [&](const i64 *list, int at, int count) {
        return HAS_CLASSES && at < count ? classes[list[at]] : 0;
    };
    const Box own = box_at(panel, candidate, candidates);
    const int own_class = class_at(panel, candidate, candidates);
    const float most_overlap = *(const float *)a.most_overlap;

    // The words of the panel, and after them those of the boxes kept.
    for (int other = sharer; other <= word + (kept + 31) / 32; other += a.sharers) {
        const bool is_kept = other > word;
        const i64 *list = is_kept ? (const i64 *)a.kept + row * a.most : panel;
        const int at = (is_kept ? other - word - 1 : other) * 32 + lane;
        const Box others = box_at(list, at, is_kept ? kept : candidates);
        const int others_class = class_at(list, at, is_kept ? kept : candidates);
        u32 bits = 0;
#pragma unroll 8
        for (int i = 0; i < 32; i++) {
            const bool is_rival = !HAS_CLASSES || __shfl_sync(~0u, others_class, i) == own_class;
            bits |= u32(own.overlaps(others.in_lane(i), most_overlap) && is_rival) << i;
        }
        if (other == word) bits &= (1u << lane) - 1;
        if (other <= word) ((u32 *)a.triangle)[(row * words + other) * a.panel + candidate] = bits;
        else if (bits) ((bool *)a.is_covered)[row * a.panel + candidate] = true;
    }
}
