// Flash decoding: attention for a few queries, whose parallelism has to come from the keys.
//
// A row is one query of one head. A block has ROWS of those that share a key head, and SLICES warps
// for each. The keys are split among `splits` blocks, and go straight from memory to registers. The
// parts of the online softmax are merged in a fixed order: within each block, and then by the last
// block to finish. If the splits are a CLUSTER, each merges some of the rows instead, through
// shared memory.
//
// Settings: the types Query, Key, Value, Bias, Output and Weight; WIDTH and VALUE_WIDTH, in
// multiples of 8, and OUTPUT_WIDTH; KEY_STRIDE and VALUE_STRIDE, in bytes, or 0 if they vary;
// GROUP, the heads that share a key head; TEAM and DEPTH, which each walk explains; USES_MMA,
// LOADS_EARLY, HAS_BIAS, HAS_MASK and STORES_WEIGHTS; and BIAS_IS_SPLIT, MASK_IS_SPLIT, FILLS_WHERE
// and FILLS_LAST as in attention.cuh.
#if USES_MMA
#include "decode_mma.cuh"
#else
#include "decode_fma.cuh"
#endif
#if CLUSTER > 1
#include "hopper.cuh"
#endif

// The shared memory after that of the walk.
DEVICE Partial *spare_partials() { return (Partial *)shared_memory() + ROWS * PARTS; }

struct Result : Row {
    char *const output = settled(ROW(output));
    const RowInputs inputs{a, head, query};

    template <class Finish> DEVICE void store_weights(float shift, Finish finish) const {
        constexpr int COUNT = 16; // loads in flight
        const KeyRange range = Operands{{*this}}.find_range();
        const float *scores = (const float *)a.scores + first_weight();
#pragma unroll 1
        for (int first = threadIdx.x % ROW_THREADS; first < a.keys; first += COUNT * ROW_THREADS) {
            float loaded[COUNT];
            UNROLL for (int i = 0, key = first; i < COUNT; i++, key += ROW_THREADS) loaded[i] =
                range.holds(key) ? scores[key] : negative_infinity();
            UNROLL for (int i = 0, key = first; i < COUNT; i++, key += ROW_THREADS)
                store<Weight>(a.weights + first_weight() * sizeof(Weight), key, key < a.keys,
                              finish(relative_weight(loaded[i], shift)));
        }
    }

    template <int COUNT> DEVICE void finish_row(const Merged<COUNT> &merged, float sink) const {
        if (!is_real) return;
        float peak = merged.peak, sum = merged.sum;
        const float decay = add_sink(sink, peak, sum), inverse = __fdividef(1, sum);
        const bool is_zero = a.zeroes_nan_rows && !(sum > 0);
        const auto finish = [&](float x) { return is_zero ? 0 : x * inverse; };
        merged.template each_column<OUTPUT_WIDTH>(
            [&](int at, float total) { store<Output>(output, at, true, finish(total * decay)); });
        if constexpr (STORES_WEIGHTS) store_weights(shift_for(peak), finish);
    }
};

#if CLUSTER > 1

struct Splits {
    static constexpr int TURNS = (ROWS - 1) / CLUSTER + 1; // rows are dealt to the blocks
    const Result &row;
    const u32 barrier = shared_address(spare_partials() + TURNS * CLUSTER);

    static DEVICE bool has_work(const Row &) { return true; }

    // A block's memory exists only once it has started.
    DEVICE void prepare() const {
        if (threadIdx.x == 0) {
            init_barrier(barrier, 1);
            const int rows = (ROWS - row.split + CLUSTER - 1) / CLUSTER;
            arrive_expecting(barrier, rows * CLUSTER * (VALUE_WIDTH + 2) * sizeof(float));
            publish_barriers();
        }
        __syncthreads();
        meet_cluster();
    }

    DEVICE void merge(const Merged<PARTS> &merged, float sink) const {
        if (STORES_WEIGHTS) synchronize_cluster(); // for the others' scores
        const int rank = own_row() % CLUSTER;
        Partial *const parts = spare_partials() + own_row() / CLUSTER * CLUSTER;
        const auto send = [&](float &to, float x) {
            send_in_cluster(in_block(rank, shared_address(&to)), x, in_block(rank, barrier));
        };
        Partial &own = parts[row.split];
        merged.each_column<VALUE_WIDTH>([&](int at, float total) { send(own.totals[at], total); });
        if (threadIdx.x % ROW_THREADS == 0) send(own.peak, merged.peak), send(own.sum, merged.sum);
        if (rank != row.split) return;
        await_phase(barrier, 0);
        row.finish_row(Merged<CLUSTER>(parts), sink);
    }
};

#else

struct Splits {
    const Result &row;
    const Arguments &a = row.a;
    const int busy_splits = min(a.splits, (a.keys + DEALT_KEYS - 1) / DEALT_KEYS);

    static DEVICE bool has_work(const Row &row) { return row.split * DEALT_KEYS < row.a.keys; }
    DEVICE void prepare() const {}

    DEVICE Partial *partials() const {
        return (Partial *)a.partials + (row.tile * ROWS + own_row()) * a.splits;
    }

    // Returns whether this block is the last of its rows to do so.
    DEVICE bool hand_in(const Merged<PARTS> &merged) const {
        Partial &own = partials()[row.split];
        merged.each_column<VALUE_WIDTH>([&](int at, float total) { own.totals[at] = total; });
        if (threadIdx.x % ROW_THREADS == 0) own.peak = merged.peak, own.sum = merged.sum;
        bool &is_last = *(bool *)spare_partials();
        __syncthreads();
        if (threadIdx.x == 0) is_last = arrives_last((u32 *)a.counters + row.tile, busy_splits);
        __syncthreads();
        return is_last;
    }

    DEVICE Softmax collect() const {
        constexpr int COUNT = 48 / TotalsPart::COUNT < 8 ? 48 / TotalsPart::COUNT : 8;
        Softmax softmax;
#pragma unroll 1
        for (int first = team_in_row(); first < busy_splits; first += COUNT * ROW_TEAMS) {
            TotalsPart totals[COUNT];
            float peaks[COUNT], sums[COUNT];
            UNROLL for (int i = 0; i < COUNT; i++) {
                const int from = first + i * ROW_TEAMS;
                const Partial &partial = partials()[min(from, busy_splits - 1)];
                totals[i].load(TotalsPart::start_in((const char *)partial.totals),
                               from < busy_splits);
                peaks[i] = partial.peak, sums[i] = partial.sum;
                if (from >= busy_splits) peaks[i] = negative_infinity();
            }
            softmax.add(peaks, totals, [&](int i) { return sums[i]; });
        }
        return softmax;
    }

    DEVICE void merge(const Merged<PARTS> &merged, float sink) const {
        if (busy_splits == 1) return row.finish_row(merged, sink);
        if (!hand_in(merged)) return;
        Softmax softmax = collect();
        row.finish_row(merge_teams(softmax), sink);
    }
};

#endif

extern "C" __global__
__launch_bounds__(THREADS) void attention_decode(const __grid_constant__ Arguments given) {
    admit_later_kernel();
    const Arguments a = resolved(given);
    const Cache cache{{a, own_row()}};
    if (cache.group >= a.groups || !Splits::has_work(cache)) return;
        // Every kernel's writes go through L2, so this is safe before the wait. Under a window, the
        // first keys are likely to lie before it. Unrolled, the loop would sink below what follows.
#pragma unroll 1
    for (int step = 0; step < 2 * !HAS_BEGINS; step++) prefetch_step(cache, step);
    const Result row{cache};
    const Splits splits{row};
    Walk walk{a};
    walk.start();
    splits.prepare();

    await_earlier_kernels();
    const float sink = row.inputs.sink();
    splits.merge(walk.attend(), sink);
}
