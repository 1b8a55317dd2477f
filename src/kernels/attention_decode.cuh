// Flash decoding: attention for a few queries, whose parallelism has to come from the keys.
//
// A row is one query of one head. A block has ROWS of those that share a key head, and they walk
// the keys together, so that L1 serves all but the first. A row has SLICES warps, a warp has teams
// of TEAM threads, and a team takes DEPTH keys in a step, straight from memory to registers. Steps
// are dealt in turn to the `splits` blocks of the same rows. Each team has an online softmax of its
// own. Those are merged in a fixed order: within each block, and then by the last block to finish.
// If the splits are a CLUSTER, its first block does that instead, through shared memory.
//
// Settings: the types Query, Key, Value, Bias, Output and Weight; WIDTH and VALUE_WIDTH, in
// multiples of 8, and OUTPUT_WIDTH; KEY_STRIDE and VALUE_STRIDE, in bytes, or 0 if they vary;
// GROUP, the heads that share a key head; HAS_BIAS, HAS_MASK and STORES_WEIGHTS; and BIAS_IS_SPLIT,
// MASK_IS_SPLIT, FILLS_WHERE and FILLS_LAST as in attention.cuh.
#include "attention_scores.cuh"
#if CLUSTER > 1
#include "hopper.cuh"
#endif

constexpr int ROW_THREADS = 32 * SLICES, THREADS = ROWS * ROW_THREADS, TEAMS = 32 / TEAM;
constexpr int ROW_TEAMS = SLICES * TEAMS, STEP = ROW_TEAMS * DEPTH;

DEVICE int team_in_row() { return threadIdx.x % ROW_THREADS / TEAM; }

// A thread's part of a row that its team holds.
template <class T, int COLUMNS> struct Part {
    static constexpr int VECTORS = (COLUMNS - 1) / (TEAM * LANES) + 1, COUNT = VECTORS * LANES;
    Packed<T> vectors[VECTORS];

    static DEVICE int column(int vector) { return (vector * TEAM + threadIdx.x % TEAM) * LANES; }
    static DEVICE bool exists(int vector) {
        return COLUMNS == COUNT * TEAM || column(vector) < COLUMNS;
    }

    // The other functions take this.
    static DEVICE const char *start_in(const char *row) { return row + column(0) * sizeof(T); }

    // Zeros, unless it is wanted.
    DEVICE void load(const char *start, bool is_wanted) {
        UNROLL for (int i = 0; i < VECTORS; i++) vectors[i] =
            load_lanes<T>(start, i * TEAM * LANES, is_wanted && exists(i), LANES);
    }

    static DEVICE void prefetch(const char *start) {
        UNROLL for (int i = 0; i < VECTORS; i++) if (exists(i))
            prefetch_to_l2((const T *)start + i * TEAM * LANES);
    }

    DEVICE float operator[](int i) const { return vectors[i / LANES][i % LANES]; }
};

typedef Part<Query, WIDTH> QueryPart;
typedef Part<Key, WIDTH> KeyPart;
typedef Part<Value, VALUE_WIDTH> ValuePart;
typedef Part<float, VALUE_WIDTH> TotalsPart;

// ---- The online softmax ----

// What some keys come to, with weights relative to their peak.
struct alignas(16) Partial {
    float totals[VALUE_WIDTH], peak, sum;
};

// A team's Partial, in registers.
struct Softmax {
    float totals[TotalsPart::COUNT] = {}, peak = negative_infinity(), sum = 0;

    // Returns the new shift.
    DEVICE float raise_peak(float higher) {
        const float shift = shift_for(higher), decay = relative_weight(peak, shift);
        peak = higher, sum *= decay;
        UNROLL for (int i = 0; i < TotalsPart::COUNT; i++) totals[i] *= decay;
        return shift;
    }

    // Partials, or keys: a key is a partial whose peak is its score, and whose sum is 1.
    template <int COUNT, class Values, class Sum>
    DEVICE void add(const float (&peaks)[COUNT], const Values (&values)[COUNT], Sum sum_of) {
        float highest = peak;
        UNROLL for (int at = 0; at < COUNT; at++) highest = fmaxf(highest, peaks[at]);
        const float shift = raise_peak(highest);
        UNROLL for (int at = 0; at < COUNT; at++) {
            const float weight = relative_weight(peaks[at], shift);
            sum = fmaf(weight, sum_of(at), sum);
            UNROLL for (int i = 0; i < TotalsPart::COUNT; i++) totals[i] =
                fmaf(weight, values[at][i], totals[i]);
        }
    }

    DEVICE void merge_warp() {
        float highest = peak;
        UNROLL for (int distance = TEAM; distance < 32; distance *= 2) highest =
            fmaxf(highest, __shfl_xor_sync(~0u, highest, distance));
        raise_peak(highest);
        UNROLL for (int distance = TEAM; distance < 32; distance *= 2) {
            sum += __shfl_xor_sync(~0u, sum, distance);
            UNROLL for (int i = 0; i < TotalsPart::COUNT; i++) totals[i] +=
                __shfl_xor_sync(~0u, totals[i], distance);
        }
    }

    DEVICE void store(Partial &to) const {
        UNROLL for (int i = 0; i < TotalsPart::VECTORS; i++)
            store_lanes<float>((char *)to.totals, TotalsPart::column(i), TotalsPart::exists(i),
                               LANES, [&](int l) { return totals[i * LANES + l]; });
        if (threadIdx.x % TEAM == 0) to.peak = peak, to.sum = sum;
    }
};

// Partials of one row as one. Their totals wait in shared memory.
template <int COUNT> struct Merged {
    const Partial *const parts;
    float weights[COUNT], peak = negative_infinity(), sum = 0;

    DEVICE explicit Merged(const Partial *first) : parts(first) {
        UNROLL for (int i = 0; i < COUNT; i++) peak = fmaxf(peak, parts[i].peak);
        UNROLL for (int i = 0; i < COUNT; i++) {
            weights[i] = relative_weight(parts[i].peak, shift_for(peak));
            sum = fmaf(weights[i], parts[i].sum, sum);
        }
    }

    // Calls `take` with each of this thread's columns, and its total.
    template <int COLUMNS, class Take> DEVICE void each_column(Take take) const {
        UNROLL for (int first = 0; first < COLUMNS; first += ROW_THREADS) {
            const int column = first + threadIdx.x % ROW_THREADS;
            if (column >= COLUMNS) continue;
            float total = 0;
            UNROLL for (int i = 0; i < COUNT; i++) total =
                fmaf(weights[i], parts[i].totals[column], total);
            take(column, total);
        }
    }
};

DEVICE Merged<SLICES> merge_teams(Softmax &softmax) {
    Partial *const slices = (Partial *)shared_memory();
    softmax.merge_warp();
    if (threadIdx.x % 32 < TEAM) softmax.store(slices[threadIdx.x / 32]);
    __syncthreads();
    return Merged<SLICES>(slices + threadIdx.x / ROW_THREADS * SLICES);
}

// ---- A row and its keys ----

// Sums each of `terms` over the team, and gives member `m` sum m % DEPTH. Each round of shuffles
// halves the terms that a thread holds.
DEVICE float reduce_scatter(float (&terms)[DEPTH]) {
    UNROLL for (int half = DEPTH / 2; half; half /= 2) {
        const bool is_upper = threadIdx.x & half;
        UNROLL for (int i = 0; i < DEPTH / 2; i++) {
            if (i >= half) continue;
            const float low = terms[i], high = terms[i + half];
            terms[i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, half);
        }
    }
    UNROLL for (int distance = DEPTH; distance < TEAM; distance *= 2) terms[0] +=
        __shfl_xor_sync(~0u, terms[0], distance);
    return terms[0];
}

struct Row {
    const Arguments &a;
    const int tile = divide(blockIdx.x, a.by_splits), split = blockIdx.x - tile * a.splits;
    const int group = divide(tile, a.by_tiles), row_in_block = threadIdx.x / ROW_THREADS;
    const int in_group = (tile - group * a.tiles) * ROWS + row_in_block;
    // A spare row sees no keys and stores nothing, but must still reach the barriers.
    const bool is_real = in_group < GROUP * a.queries;
    const int head = group * GROUP + in_group % GROUP, query = is_real ? in_group / GROUP : 0;
    const int busy_splits = min(a.splits, (a.keys + STEP - 1) / STEP);
    // Addresses are ready before the wait, so that loads follow it at once.
    const char *const asked = settled(QueryPart::start_in(ROW(query)));
    const char *const keys = settled(KeyPart::start_in(MATRIX(key)));
    const char *const values = settled(ValuePart::start_in(MATRIX(value)));
    const char *const biases =
        HAS_BIAS ? settled(BIAS_IS_SPLIT ? MATRIX(bias) : ROW(bias)) : nullptr;
    const char *const masks =
        HAS_MASK ? settled(MASK_IS_SPLIT ? MATRIX(mask) : ROW(mask)) : nullptr;
    char *const output = settled(ROW(output));
    const RowInputs inputs{a, head, query};
    KeyRange range = {};

    DEVICE i64 first_weight() const { return i64(head * a.queries + query) * a.keys; }

    // Calls `take` with each of a team's keys in the step that starts at `first`, and its key and
    // value in memory. One load of a warp covers neighbouring keys.
    template <class Take> DEVICE void each_key(int first, Take take) const {
        const i64 key_stride = KEY_STRIDE ? KEY_STRIDE : a.key_stride;
        const i64 value_stride = VALUE_STRIDE ? VALUE_STRIDE : a.value_stride;
        const int key = first + team_in_row();
        const char *key_at = settled(keys + key * key_stride),
                   *value_at = settled(values + key * value_stride);
        UNROLL for (int depth = 0; depth < DEPTH; depth++) {
            const int ahead = depth * ROW_TEAMS;
            take(depth, key + ahead, key_at + ahead * key_stride, value_at + ahead * value_stride);
        }
    }

    // Every kernel's writes go through L2, so this is safe even before the wait.
    DEVICE void prefetch(int first, int end) const {
        if (row_in_block || first >= end) return;
        each_key(first, [&](int, int key, const char *key_at, const char *value_at) {
            if (key < end) KeyPart::prefetch(key_at), ValuePart::prefetch(value_at);
        });
    }

    DEVICE void find_range() {
        range = inputs.key_range();
        if ((BIAS_IS_SPLIT || MASK_IS_SPLIT) && a.ends_at_diagonal)
            range.end = min(range.end, query + a.diagonal + 1);
        if (!is_real) range.end = 0;
    }

    template <class T, bool IS_SPLIT> DEVICE auto
    mask_at(const char *row, i64 stride, i64 key_stride, int key, bool is_wanted) const {
        if (IS_SPLIT && key - query > a.diagonal) row += stride;
        return load<T>(row + key * key_stride, 0, is_wanted);
    }

    // In the model's own order and units, so that a finite mask swallows the product as it does
    // there.
    DEVICE float score_of(float product, float bias, bool mask) const {
        if (HAS_MASK && mask == FILLS_WHERE) return FILLS_LAST ? a.fill : a.fill + bias;
        return scaled<false>(a, product) + bias;
    }

    // All loads come first, so that a step waits for memory once.
    DEVICE void take_step(Softmax &softmax, int first) const {
        QueryPart query_part;
        KeyPart key_parts[DEPTH];
        ValuePart value_parts[DEPTH];
        query_part.load(asked, true);
        each_key(first, [&](int depth, int key, const char *key_at, const char *value_at) {
            key_parts[depth].load(key_at, range.holds(key));
            value_parts[depth].load(value_at, range.holds(key));
        });
        const int own = first + threadIdx.x % DEPTH * ROW_TEAMS + team_in_row();
        const bool is_seen = range.holds(own);
        const float bias = mask_at<Bias, BIAS_IS_SPLIT>(biases, a.bias_stride, a.bias_key_stride,
                                                        own, HAS_BIAS && is_seen);
        const bool mask = mask_at<bool, MASK_IS_SPLIT>(masks, a.mask_stride, a.mask_key_stride, own,
                                                       HAS_MASK && is_seen);
        prefetch(first + 2 * a.splits * STEP, range.end);

        float products[DEPTH] = {}, scores[DEPTH];
        UNROLL for (int i = 0; i < KeyPart::COUNT; i++) {
            UNROLL for (int depth = 0; depth < DEPTH; depth++) products[depth] =
                fmaf(query_part[i], key_parts[depth][i], products[depth]);
        }
        float score = score_of(reduce_scatter(products), bias, mask);
        if (!is_seen) score = negative_infinity();
        if (STORES_WEIGHTS && is_seen && threadIdx.x % TEAM < DEPTH)
            ((float *)a.scores)[first_weight() + own] = score;
        UNROLL for (int depth = 0; depth < DEPTH; depth++) scores[depth] =
            __shfl_sync(~0u, score, depth, TEAM);
        softmax.add(scores, value_parts, [](int) { return 1.0f; });
    }

    DEVICE Softmax attend() const {
        const int stride = a.splits * STEP;
        int first = split * STEP;
        if (HAS_BEGINS && range.begin >= first + STEP)
            first += ((range.begin - first - STEP) / stride + 1) * stride;
        Softmax softmax;
        // A warp stops once its first team has no key left.
        const int end = range.end - int(threadIdx.x % ROW_THREADS / 32) * TEAMS;
#pragma unroll 1
        for (; first < end; first += stride) take_step(softmax, first);
        return softmax;
    }

    // ---- Between blocks ----

    DEVICE Partial *partials() const {
        return (Partial *)a.partials + (tile * ROWS + row_in_block) * a.splits;
    }

    // Returns whether this block is the last of its rows to do so.
    DEVICE bool hand_in(const Merged<SLICES> &merged) const {
        Partial &own = partials()[split];
        merged.each_column<VALUE_WIDTH>([&](int at, float total) { own.totals[at] = total; });
        if (threadIdx.x % ROW_THREADS == 0) own.peak = merged.peak, own.sum = merged.sum;
        bool &is_last = *(bool *)((Partial *)shared_memory() + ROWS * SLICES);
        __syncthreads();
        if (threadIdx.x == 0) is_last = arrives_last((u32 *)a.counters + tile, busy_splits);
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

#if CLUSTER > 1
    // Returns the row's partials, which only the first block then has.
    DEVICE const Partial *send_to_first(const Merged<SLICES> &merged) const {
        Partial *const all = (Partial *)shared_memory() + ROWS * SLICES + row_in_block * CLUSTER;
        const auto send = [](float &to, float x) {
            store_in_cluster(in_block(0, shared_address(&to)), x);
        };
        Partial &own = all[split];
        merged.each_column<VALUE_WIDTH>([&](int at, float total) { send(own.totals[at], total); });
        if (threadIdx.x % ROW_THREADS == 0) send(own.peak, merged.peak), send(own.sum, merged.sum);
        synchronize_cluster();
        return all;
    }
#endif

    // ---- The results ----

    template <class Finish> DEVICE void store_weights(float shift, Finish finish) const {
        constexpr int COUNT = 16; // loads in flight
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

    template <int COUNT> DEVICE void store_results(const Merged<COUNT> &merged, float sink) const {
        float peak = merged.peak, sum = merged.sum;
        const float decay = add_sink(sink, peak, sum), inverse = __fdividef(1, sum);
        const bool is_zero = a.zeroes_nan_rows && !(sum > 0);
        const auto finish = [&](float x) { return is_zero ? 0 : x * inverse; };
        merged.template each_column<OUTPUT_WIDTH>(
            [&](int at, float total) { store<Output>(output, at, true, finish(total * decay)); });
        if constexpr (STORES_WEIGHTS) store_weights(shift_for(peak), finish);
    }
};

extern "C" __global__
__launch_bounds__(THREADS) void attention_decode(const __grid_constant__ Arguments given) {
    admit_later_kernel();
    const Arguments a = resolved(given);
    Row row{a};
    if (row.group >= a.groups || (CLUSTER == 1 && row.split >= row.busy_splits)) return;
    // Under a window, the first keys are likely to lie before it.
    UNROLL for (int step = 0; step < 2 * !HAS_BEGINS; step++)
        row.prefetch((row.split + step * a.splits) * STEP, a.keys);
#if CLUSTER > 1
    meet_cluster(); // a block's memory exists only once it has started
#endif

    await_earlier_kernels();
    row.find_range();
    const float sink = row.inputs.sink();
    Softmax softmax = row.attend();
#if CLUSTER > 1
    const Partial *const splits = row.send_to_first(merge_teams(softmax));
    if (!row.split && row.is_real) row.store_results(Merged<CLUSTER>(splits), sink);
#else
#pragma unroll 1
    for (bool is_whole = row.busy_splits == 1;; is_whole = true) {
        const auto merged = merge_teams(softmax);
        if (is_whole && row.is_real) row.store_results(merged, sink);
        if (is_whole || !row.hand_in(merged)) return;
        softmax = row.collect();
    }
#endif
}
