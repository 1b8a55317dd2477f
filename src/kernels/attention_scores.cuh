// What all attention kernels share. See fi__attention_rule for the meaning of a score.
//
// Macros, each set only where it holds: CLAMPS_PRODUCT, CLAMPS_BIAS, ADDS_MASK, HAS_CAP, HAS_SINKS,
// HAS_BEGINS, HAS_ENDS, HAS_UNMASKED and HAS_UPDATED. With ADDS_MASK comes the type MaskElement.
#pragma once
#include "common.cuh"

#ifndef CLAMPS_PRODUCT
#define CLAMPS_PRODUCT 0
#endif
#ifndef CLAMPS_BIAS
#define CLAMPS_BIAS 0
#endif
#ifndef ADDS_MASK
#define ADDS_MASK 0
#endif
#ifndef HAS_CAP
#define HAS_CAP 0
#endif
#ifndef HAS_SINKS
#define HAS_SINKS 0
#endif
#ifndef HAS_BEGINS
#define HAS_BEGINS 0
#endif
#ifndef HAS_ENDS
#define HAS_ENDS 0
#endif
#ifndef HAS_UNMASKED
#define HAS_UNMASKED 0
#endif
#ifndef HAS_UPDATED
#define HAS_UPDATED 0
#endif
#define HAS_RANGES (HAS_BEGINS || HAS_ENDS)

constexpr float LOG2_E = 1.44269504f;

DEVICE float negative_infinity() { return __uint_as_float(0xff800000); }

// Where a head's matrix of a tensor starts; see fi__pass_matrices.
#define MATRIX(x)                                                                                  \
    (a.x + divide(head, a.x##_by0) * a.x##_step0 + divide(head, a.x##_by1) * a.x##_step1 +         \
     divide(head, a.x##_by2) * a.x##_step2)
#define ROW(x) (MATRIX(x) + query * a.x##_stride)

// What scores are taken relative to. The first keys may all be masked, and later ones not.
DEVICE float shift_for(float peak) { return peak == negative_infinity() ? 0 : peak; }

DEVICE float relative_weight(float score, float shift) {
    return power_of_two((score - shift) * LOG2_E);
}

// The score of a product, before any mask.
template <bool IS_ROUGH> DEVICE float scaled(const Arguments &a, float product) {
#if CLAMPS_PRODUCT
    product = fminf(fmaxf(product, a.product_least), a.product_most);
#endif
#if HAS_CAP
    const float x = product * a.scale_over_cap;
    return a.cap * (IS_ROUGH ? rough_tanh(x) : tanhf(x));
#else
    return product * a.scale;
#endif
}

// Of a score or a fill, once it has its bias.
DEVICE float saturated(const Arguments &a, float score) {
#if CLAMPS_BIAS
    score = fminf(fmaxf(score, a.bias_least), a.bias_most);
#endif
    return score;
}

// Of a score that has its bias.
DEVICE float plus_mask(const Arguments &a, float score, float mask) {
#if ADDS_MASK
    score = fminf(fmaxf(score + mask, a.mask_least), a.mask_most);
#endif
    return score;
}

#if ADDS_MASK
typedef float MaskValue;
#else
typedef bool MaskValue;
#endif

struct KeyRange {
    int begin, end;
    DEVICE bool holds(int key) const { return (!HAS_BEGINS || key >= begin) && key < end; }
};

// The inputs that have one number for each query.
struct RowInputs {
    const int keys;
    const char *begin_at = nullptr, *end_at = nullptr, *sink_at = nullptr;

    DEVICE RowInputs(const Arguments &a, int head, int query) : keys(a.keys) {
#if HAS_BEGINS
        begin_at = settled(ROW(begin));
#endif
#if HAS_ENDS
        end_at = settled(ROW(end));
#endif
#if HAS_SINKS
        sink_at = settled(ROW(sink));
#endif
    }

    // Whatever an input holds, the keys lie within their tensor.
    DEVICE int bound(int key) const { return min(max(key, 0), keys); }
    DEVICE KeyRange key_range() const {
        return {HAS_BEGINS ? bound(-*(const int *)begin_at) : 0,
                HAS_ENDS ? bound(*(const int *)end_at) : keys};
    }
    DEVICE float sink() const { return HAS_SINKS ? *(const float *)sink_at : negative_infinity(); }
};

// Counts a sink into a row's sum of weights. Returns the factor by which the others have shrunk.
DEVICE float add_sink(float sink, float &peak, float &sum) {
    const float before = peak, shift = shift_for(peak = fmaxf(peak, sink));
    const float decay = relative_weight(before, shift);
    sum = fmaf(sum, decay, relative_weight(sink, shift));
    return decay;
}
