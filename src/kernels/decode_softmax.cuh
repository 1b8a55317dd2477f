// The online softmax of flash decoding, and the merging of its parts.
#pragma once
#include "attention_scores.cuh"

constexpr int ROW_THREADS = 32 * SLICES, WARPS = ROWS * SLICES, THREADS = 32 * WARPS;
constexpr int TEAMS = 32 / TEAM, ROW_TEAMS = SLICES * TEAMS;

DEVICE int own_row() { return threadIdx.x / ROW_THREADS; }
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

// Where all the teams of a warp have one row.
DEVICE Merged<SLICES> merge_teams(Softmax &softmax) {
    Partial *const slices = (Partial *)shared_memory();
    softmax.merge_warp();
    if (threadIdx.x % 32 < TEAM) softmax.store(slices[threadIdx.x / 32]);
    __syncthreads();
    return Merged<SLICES>(slices + own_row() * SLICES);
}
