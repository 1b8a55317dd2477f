// A step's scores in flash attention, and their bias and mask. See attention.cuh for their layout.
//
// Settings: the type Bias; BIAS_ROWS and MASK_ROWS (0 if absent, 1 if all queries share it, or else
// a thread's rows); BIAS_IS_SPLIT and MASK_IS_SPLIT, with a row for each side of the diagonal;
// MASKS_ARE_DENSE along the keys; FILLS_WHERE and FILLS_LAST as in fi__attention_rule; FETCHES_LATE
// if no registers can hold a step's masks; and the macro COMPUTES_BIAS, by generated code.
#pragma once
#include "attention_scores.cuh"

constexpr int RUN = 4 * LANES, KEYS = RUNS * RUN;
constexpr int ROWS = 2 * BLOCKS; // a thread's queries
// Whether scores reach the softmax in the model's units, and not as bare products.
constexpr bool IS_MASKED = BIAS_ROWS || MASK_ROWS || CLAMPS_PRODUCT || HAS_CAP || HAS_SINKS;

#if !ADDS_MASK
typedef u8 MaskElement;
#endif

// A thread's part of a warp's matrix, as the tensor cores leave it.
template <int TILES> struct Sums {
    float tiles[BLOCKS][TILES][4] = {};
    DEVICE float &at(int row, int column) {
        return tiles[row / 2][column / 2][row % 2 * 2 + column % 2];
    }
};
typedef Sums<KEYS / 8> Scores;

// Which of its warp's queries a thread's `row` is.
DEVICE int query_in_warp(int row) { return row * 8 + threadIdx.x % 32 / 4; }

// A thread's part of a stored bias or mask. `key` is that of its first lane.
template <class T, int COUNT, bool IS_SPLIT> struct Mask {
    const char *const matrix;
    const i64 row_stride, key_stride; // bytes
    const bool is_aligned;
    Packed<T> runs[RUNS][COUNT ? COUNT : 1];

    DEVICE void fetch_run(const Arguments &a, int run, int first_query, int key) {
        typedef typename Packed<T>::Unit Unit;
        Packed<T> *const rows = runs[run];
        const auto row_at = [&](int row) {
            return COUNT == 1 || IS_SPLIT
                       ? matrix + row * row_stride
                       : matrix + min(first_query + query_in_warp(row), a.queries - 1) * row_stride;
        };
        if (is_aligned && key + LANES <= a.keys) {
            UNROLL for (int row = 0; row < COUNT; row++) {
                UNROLL for (int i = 0; i < Packed<T>::UNITS; i++) {
                    const Unit unit = ((const Unit *)((const T *)row_at(row) + key))[i];
                    memcpy(rows[row].words + i * Packed<T>::UNIT_WORDS, &unit, sizeof unit);
                }
            }
        } else {
            UNROLL for (int row = 0; row < COUNT; row++) {
                const i64 step = MASKS_ARE_DENSE ? sizeof(T) : key_stride;
                const char *from = row_at(row) + key * step;
                rows[row] = {};
                EACH_LANE (l)
                    if (l < a.keys - key) rows[row].set(l, *(const T *)(from + l * step));
            }
        }
    }

    DEVICE auto at(int run, int row, int l, bool is_beyond) const {
        if constexpr (IS_SPLIT) return is_beyond ? runs[run][1][l] : runs[run][0][l];
        else return runs[run][COUNT > 1 ? row : 0][l];
    }
};

// A warp's bias and mask. They are fetched a step ahead, and wait in registers.
struct Masks {
    const Arguments &a;
    const int head, first_query;
    Mask<MaskElement, MASK_ROWS, MASK_IS_SPLIT> mask{MATRIX(mask), a.mask_stride, a.mask_key_stride,
                                                     a.mask_is_aligned != 0};
#if COMPUTES_BIAS
    Fetched fetched[RUNS][ROWS];

    DEVICE Place place(int row, int key) const {
        return {head, 0, min(first_query + query_in_warp(row), a.queries - 1),
                int(u32(min(key, a.keys - 1)) / LANES), true};
    }

    DEVICE void fetch_bias(int run, int key) {
        UNROLL for (int row = 0; row < ROWS; row++)::fetch(a, place(row, key), fetched[run][row]);
    }

    DEVICE void get_bias(float *lanes, int run, int row, int key, int) const {
        compute(a, place(row, key), fetched[run][row], lanes);
    }
#else
    Mask<Bias, BIAS_ROWS, BIAS_IS_SPLIT> bias{MATRIX(bias), a.bias_stride, a.bias_key_stride,
                                              a.bias_is_aligned != 0};

    DEVICE void fetch_bias(int run, int key) { bias.fetch_run(a, run, first_query, key); }

    DEVICE void get_bias(float *lanes, int run, int row, int, int last_lane) const {
        EACH_LANE (l) lanes[l] = BIAS_ROWS ? bias.at(run, row, l, l > last_lane) : 0;
    }
#endif

    static DEVICE int own_key(int first_key, int run) {
        return first_key + run * RUN + threadIdx.x % 4 * LANES;
    }

    DEVICE void fetch_run(int run, int key) {
        fetch_bias(run, key);
        mask.fetch_run(a, run, first_query, key);
    }

    DEVICE void fetch(int first_key) {
        UNROLL for (int run = 0; !FETCHES_LATE && run < RUNS; run++)
            fetch_run(run, own_key(first_key, run));
    }

    // In the model's own order and units: a finite mask must swallow the product exactly as it does
    // there, and times log2(e) it would no longer be finite.
    DEVICE void apply_to_row(Scores &scores, int run, int row, int key) const {
        const int last_lane = first_query + query_in_warp(row) + a.diagonal - key;
        float biases[LANES];
        get_bias(biases, run, row, key, last_lane);
        EACH_LANE (l) {
            float &score = scores.at(row, run * LANES + l), fill = a.fill;
#if CLAMPS_PRODUCT || HAS_CAP
            score = scaled<IS_HALF<Element>>(a, score) + biases[l];
#else
            score = BIAS_ROWS ? fmaf(score, a.scale, biases[l]) : score * a.scale;
#endif
            score = saturated(a, score);
            if (BIAS_ROWS && !FILLS_LAST) fill = saturated(a, fill + biases[l]);
            if (!MASK_ROWS) continue;
            const MaskValue own = mask.at(run, row, l, l > last_lane);
            score = !ADDS_MASK && own == FILLS_WHERE ? fill : plus_mask(a, score, own);
        }
    }

    DEVICE void apply(Scores &scores, int first_key) {
        UNROLL for (int run = 0; run < RUNS; run++) {
            const int key = own_key(first_key, run);
            if (FETCHES_LATE) fetch_run(run, key);
            UNROLL for (int row = 0; row < ROWS; row++) apply_to_row(scores, run, row, key);
        }
    }
};
