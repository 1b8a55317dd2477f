/* Pooling, as reductions over windows. */
#include "import/operators/windows.h"

/* ---- Windows ---- */

/* Padding up to this, or up to the size of the input, is cheaper to read than to avoid. */
enum { FI__CHEAP_PADDING = 16 };

/* Whether the windows reach so far outside the input that they must be clipped to it. */
static bool fi__needs_clipping(const fi__sliding *s, const fi__shape *image) {
    for (int i = 0; i < s->spatial; i++) {
        int64_t size = fi__guess(image->dims[2 + i]), before = fi__guess(s->rule.pad[i]);
        int64_t after = fi__guess(fi__swept_length(s, i)) - before - size;
        if (FI__MAX(before, after) > FI__MAX(size, (int64_t)FI__CHEAP_PADDING)) return true;
    }
    return false;
}

/* A pooling takes one pass over all its axes, or else a clipped pass over each. */
typedef struct fi__pooler {
    fi__sliding s;
    bool is_clipped;
    int passes;
    unsigned tap_axes; /* of the windows of a pass */
} fi__pooler;

static fi__pooler fi__make_pooler(const fi__onnx_call *call) {
    const fi__shape *image = &call->in[0]->shape;
    fi__pooler p;
    p.s = fi__forward_sliding(call, image, NULL);
    p.is_clipped = fi__needs_clipping(&p.s, image);
    p.passes = p.is_clipped ? p.s.spatial : 1;
    p.tap_axes = fi__axes_from(image->rank, image->rank + (p.is_clipped ? 1 : p.s.spatial));
    return p;
}

/* For coordinates along spatial axis `i`, of `size`, which may lie a window outside its padding. */
static fi_type fi__window_index_type(const fi__sliding *s, int i, fi__size size) {
    fi__size margin = fi__size_plus(s->reach[i], s->rule.stride[i] + s->rule.dilation[i]);
    return fi__index_type(fi__size_add(fi__padded_length(s, i, size), margin));
}

/* How many taps, `dilation` apart, lie in a stretch of `length`, which may be negative. */
static fi__value fi__taps_within(fi__graph *g, fi__value length, int64_t dilation) {
    length = fi__with_scalar(g, FI__MAX, length, 0);
    return fi__over(g, fi__plus(g, length, (double)dilation - 1), (double)dilation);
}

/* Along spatial axis `i`. Each window starts at its first tap inside `x`, and has no more taps
   than can fit there. */
static fi__value fi__clipped_windows(fi__graph *g, const fi__sliding *s, int i, fi__value x,
                                     fi__value fill) {
    int axis = 2 + i, rank = fi__rank(x) + 1;
    int64_t stride = s->rule.stride[i], dilation = s->rule.dilation[i];
    fi__size size = fi__dim(x, axis);
    fi_type type = fi__window_index_type(s, i, size);
    fi__value window = fi__iota_along(g, type, s->extents[i], axis, rank);
    fi__value start = fi__minus_size(g, fi__times(g, window, (double)stride), s->rule.pad[i]);
    fi__value first = fi__taps_within(g, fi__neg(g, start), dilation);
    fi__size count = fi__size_min(s->taps[i], fi__size_ceil_over(size, dilation));
    fi__value taps = fi__add(g, first, fi__iota_along(g, type, count, rank - 1, rank));
    fi__value at = fi__add(g, start, fi__times(g, taps, (double)dilation));
    fi__value is_real = fi__is_below_size(g, taps, s->taps[i]);
    is_real = fi__binary(g, FI__AND, is_real, fi__is_below_size(g, at, size));
    at = fi__with_size(g, FI__MIN, at, fi__size_plus(size, -1));
    return fi__where(g, is_real, fi__gather(g, fi__with_unit_axis(g, x, rank - 1), at, axis), fill);
}

/* Padded with what `op` ignores. */
static fi__value fi__pool_windows(fi__graph *g, const fi__pooler *p, int pass, fi__op op,
                                  fi__value x) {
    fi__value fill = fi__number_value(g, x->type, fi__reduce_identity(op, x->type));
    if (p->is_clipped) return fi__clipped_windows(g, &p->s, pass, x, fill);
    return fi__windows(g, x, &p->s.rule, p->s.extents, p->s.taps, fill);
}

static fi__value fi__reduce_taps(fi__graph *g, const fi__pooler *p, fi__op op, fi__value windows) {
    return fi__drop_axes(g, fi__reduce(g, op, windows, p->tap_axes), p->tap_axes);
}

static fi__value fi__pool(fi__graph *g, const fi__pooler *p, fi__op op, fi__value x) {
    for (int pass = 0; pass < p->passes; pass++)
        x = fi__reduce_taps(g, p, op, fi__pool_windows(g, p, pass, op, x));
    return x;
}

/* ---- Operators ---- */

/* The index in the whole input of the first maximum of each window. */
static fi__value fi__peak_indices(fi__graph *g, const fi__pooler *p, fi__value x) {
    fi__value indices = fi__reshape(g, fi__iota(g, FI_I64, fi__count(x)), &x->shape);
    fi__value beyond = fi__size_value(g, FI_I64, fi__count(x));
    for (int pass = 0; pass < p->passes; pass++) {
        fi__value values = fi__pool_windows(g, p, pass, FI__MAX, x);
        fi__value peaks = fi__reduce(g, FI__MAX, values, p->tap_axes);
        fi__value is_peak = fi__binary(g, FI__EQUAL, values, peaks);
        is_peak = fi__binary(g, FI__OR, is_peak, fi__is_nan(g, values));
        fi__value places = fi__pool_windows(g, p, pass, FI__MIN, indices);
        indices = fi__reduce_taps(g, p, FI__MIN, fi__where(g, is_peak, places, beyond));
        x = fi__drop_axes(g, peaks, p->tap_axes);
    }
    return indices;
}

/* Indices into `x` as they would be with its spatial axes in reverse order. */
static fi__value fi__column_major(fi__graph *g, fi__value x, fi__value indices) {
    fi__shape reversed = x->shape;
    int order[FI_MAX_RANK] = {0, 1};
    for (int axis = 2; axis < fi__rank(x); axis++) {
        order[axis] = fi__rank(x) + 1 - axis;
        reversed.dims[axis] = fi__dim(x, order[axis]);
    }
    fi__value table = fi__reshape(g, fi__iota(g, FI_I64, fi__count(x)), &reversed);
    table = fi__along(g, fi__transpose(g, table, order), 0, fi__rank(x));
    return fi__gather(g, table, fi__with_size(g, FI__MIN, indices, fi__size_plus(fi__count(x), -1)),
                      0);
}

static fi__value fi__import_max_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__pooler p = fi__make_pooler(call);
    fi__value y = fi__pool(g, &p, FI__MAX, call->in[0]);
    if (call->output_count == 1) return y;
    call->out[1] = fi__peak_indices(g, &p, call->in[0]);
    if (fi__int_attribute(call, "storage_order", 0))
        call->out[1] = fi__column_major(g, call->in[0], call->out[1]);
    return y;
}

/* How many taps of each window count, along spatial axis `i`. NULL if they all do. */
static fi__value fi__counted_taps(fi__graph *g, const fi__onnx_call *call, const fi__sliding *s,
                                  int i) {
    /* The stretch that counts, measured from the start of the padding. */
    fi__size size = fi__dim(call->in[0], 2 + i), begin = s->rule.pad[i],
             end = fi__size_add(begin, size);
    if (fi__int_attribute(call, "count_include_pad", 0)) {
        /* ONNX Runtime then counts even the part of a window that is larger than the input. */
        if (call->opset < 19 && !fi__int_attribute(call, "ceil_mode", 0)) return NULL;
        begin = fi__fixed(0), end = fi__padded_length(s, i, size);
    }
    int64_t stride = s->rule.stride[i], dilation = s->rule.dilation[i];
    if (fi__surely_is(begin, 0) && fi__surely_at_most(fi__swept_length(s, i), end)) return NULL;
    fi_type type = fi__window_index_type(s, i, size);
    fi__value window = fi__iota_along(g, type, s->extents[i], 2 + i, 2 + s->spatial);
    fi__value start = fi__times(g, window, (double)stride);
    fi__value early = fi__sub(g, fi__size_value(g, type, begin), start);
    fi__value late = fi__plus_size(g, start, fi__size_sub(s->reach[i], end));
    fi__value lost =
        fi__add(g, fi__taps_within(g, early, dilation), fi__taps_within(g, late, dilation));
    return fi__sub(g, fi__size_value(g, type, s->taps[i]), lost);
}

static fi__value fi__import_average_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__pooler p = fi__make_pooler(call);
    fi__value sum = fi__pool(g, &p, FI__ADD, fi__widened(g, call->in[0])), varying = NULL;
    double uniform = 1;
    for (int i = 0; i < p.s.spatial; i++) {
        fi__value counted = fi__counted_taps(g, call, &p.s, i);
        if (!counted) {
            uniform *= (double)fi__pin(p.s.taps[i]);
            continue;
        }
        /* A window that holds only padding gives 0. */
        counted = fi__cast(g, fi__with_scalar(g, FI__MAX, counted, 1), sum->type);
        varying = varying ? fi__mul(g, varying, counted) : counted;
    }
    fi__value y =
        varying ? fi__div(g, sum, fi__times(g, varying, uniform)) : fi__over(g, sum, uniform);
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_lp_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__pooler p = fi__make_pooler(call);
    fi__value y = fi__widened(g, call->in[0]);
    for (int pass = 0; pass < p.passes; pass++) {
        fi__value windows = fi__pool_windows(g, &p, pass, FI__ADD, y);
        y = fi__lp_norm(g, windows, p.tap_axes, (double)fi__int_attribute(call, "p", 2));
        y = fi__drop_axes(g, y, p.tap_axes);
    }
    return fi__cast(g, y, call->in[0]->type);
}

static unsigned fi__spatial_axes(fi__value x) { return fi__axes_from(0, fi__rank(x)) & ~3u; }

static fi__value fi__import_global_max_pool(fi__graph *g, const fi__onnx_call *call) {
    return fi__reduce(g, FI__MAX, call->in[0], fi__spatial_axes(call->in[0]));
}

static fi__value fi__import_global_average_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    return fi__cast(g, fi__mean_over(g, fi__widened(g, x), fi__spatial_axes(x)), x->type);
}

static fi__value fi__import_global_lp_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    double p = (double)fi__int_attribute(call, "p", 2);
    return fi__cast(g, fi__lp_norm(g, fi__widened(g, x), fi__spatial_axes(x), p), x->type);
}

#define FI__POOL_ATTRIBUTES FI__SLIDING_ATTRIBUTES "pads:margins !kernel_shape:window ceil_mode=0|1"

static const fi__operator fi__pooling_rows[] = {
    {"MaxPool", fi__import_max_pool, 0, 1, 1, 1, 2, 0, FI__POOL_ATTRIBUTES " storage_order=0|1"},
    {"AveragePool", fi__import_average_pool, 0, 1, 1, 1, 1, 0,
     FI__POOL_ATTRIBUTES " count_include_pad=0|1"},
    {"LpPool", fi__import_lp_pool, 0, 2, 1, 1, 1, 0, FI__POOL_ATTRIBUTES " p:size"},
    {"GlobalMaxPool", fi__import_global_max_pool, 0, 1, 1, 1, 1, 0, ""},
    {"GlobalAveragePool", fi__import_global_average_pool, 0, 1, 1, 1, 1, 0, ""},
    {"GlobalLpPool", fi__import_global_lp_pool, 0, 2, 1, 1, 1, 0, "p:size"},
};
FI__DEFINE_FAMILY(fi__pooling_operators, fi__pooling_rows)
