/* Convolution and pooling: operators that slide a window over the axes after batch and channel. */
#include "import/operator.h"

typedef struct fi__sliding {
    int spatial;
    fi__conv_rule rule;
    int64_t taps[FI__MAX_SPATIAL];
    int64_t reach[FI__MAX_SPATIAL];   /* of one window, from its first tap through its last */
    int64_t pad_end[FI__MAX_SPATIAL]; /* the counterpart of rule.pad */
    int64_t extents[FI__MAX_SPATIAL]; /* of the result */
} fi__sliding;

/* ---- Geometry ---- */

/* Element `index` of an attribute that holds `count` of them. */
static int64_t fi__listed_size(const fi__onnx_call *call, const char *name, int index, int count,
                               int64_t fallback) {
    fi__integers list = fi__ints_attribute(call, name);
    FI__REQUIRE(call, !list.count || list.count == count, "\"%s\" has %d entries, not %d", name,
                list.count, count);
    return list.count ? list.items[index] : fallback;
}

static bool fi__pads_to_same(const fi__onnx_call *call) {
    return fi__attribute_is(call, "auto_pad", "SAME_UPPER") ||
           fi__attribute_is(call, "auto_pad", "SAME_LOWER");
}

static void fi__share_padding(const fi__onnx_call *call, fi__sliding *s, int i, int64_t total) {
    total = FI__MAX(total, 0);
    s->rule.pad[i] = (total + !fi__attribute_is(call, "auto_pad", "SAME_UPPER")) / 2;
    s->pad_end[i] = total - s->rule.pad[i];
}

/* All but the extents. `filter` is NULL for a pooling. */
static fi__sliding fi__read_sliding(const fi__onnx_call *call, fi__value filter) {
    fi__sliding s = FI__ZERO;
    int spatial = s.spatial = fi__rank(call->in[0]) - 2;
    FI__REQUIRE(call, spatial > 0, "its input is %s, which has no spatial axis",
                fi__shape_text(call->job, &call->in[0]->shape));
    if (spatial > FI__MAX_SPATIAL)
        fi__fail(call->job, FI_ERROR_UNSUPPORTED, "it has more than %d spatial axes",
                 FI__MAX_SPATIAL);
    s.rule.groups = fi__int_attribute(call, "group", 1);
    bool is_automatic = fi__pads_to_same(call) || fi__attribute_is(call, "auto_pad", "VALID");
    for (int i = 0; i < spatial; i++) {
        int64_t in_filter = filter ? fi__dim(filter, 2 + i) : 0;
        s.taps[i] = fi__listed_size(call, "kernel_shape", i, spatial, in_filter);
        FI__REQUIRE(call, s.taps[i] && (!filter || s.taps[i] == in_filter),
                    "the kernel's shape does not fit its input or its filter");
        s.rule.stride[i] = fi__listed_size(call, "strides", i, spatial, 1);
        s.rule.dilation[i] = fi__listed_size(call, "dilations", i, spatial, 1);
        s.reach[i] = fi__checked_product(call, s.taps[i] - 1, s.rule.dilation[i]) + 1;
        s.rule.pad[i] = fi__listed_size(call, "pads", i, 2 * spatial, 0);
        s.pad_end[i] = fi__listed_size(call, "pads", spatial + i, 2 * spatial, 0);
        FI__REQUIRE(call, !is_automatic || s.rule.pad[i] + s.pad_end[i] == 0,
                    "it has both \"pads\" and \"auto_pad\"");
    }
    return s;
}

static fi__sliding fi__forward_sliding(const fi__onnx_call *call, fi__value filter) {
    fi__sliding s = fi__read_sliding(call, filter);
    bool rounds_up = fi__int_attribute(call, "ceil_mode", 0) != 0;
    for (int i = 0; i < s.spatial; i++) {
        int64_t size = fi__dim(call->in[0], 2 + i), stride = s.rule.stride[i];
        if (fi__pads_to_same(call))
            fi__share_padding(call, &s, i, fi__round_up(size, stride) - stride + s.reach[i] - size);
        int64_t padded = s.rule.pad[i] + size + s.pad_end[i];
        int64_t travel = padded - s.reach[i] + (rounds_up ? stride - 1 : 0);
        FI__REQUIRE(call, travel >= 0,
                    "a window of %lld does not fit axis %d, of %lld with padding",
                    (long long)s.reach[i], 2 + i, (long long)padded);
        s.extents[i] = travel / stride + 1;
        /* Rounding up adds no window that would start past the input. */
        if (rounds_up && (s.extents[i] - 1) * stride >= s.rule.pad[i] + size) s.extents[i]--;
    }
    return s;
}

static fi__sliding fi__transposed_sliding(const fi__onnx_call *call, fi__value filter) {
    fi__sliding s = fi__read_sliding(call, filter);
    s.rule.transposed = true;
    /* Some exporters put the batch and the channels before the spatial sizes. */
    int listed = fi__ints_attribute(call, "output_shape").count;
    int skipped = listed == s.spatial + 2 ? 2 : 0;
    for (int i = 0; i < s.spatial; i++) {
        int64_t spread = fi__checked_product(call, fi__dim(call->in[0], 2 + i), s.rule.stride[i]);
        int64_t full = spread - s.rule.stride[i] + s.reach[i] +
                       fi__listed_size(call, "output_padding", i, s.spatial, 0);
        int64_t wanted =
            fi__listed_size(call, "output_shape", skipped + i, skipped + s.spatial, spread);
        if (listed || fi__pads_to_same(call)) fi__share_padding(call, &s, i, full - wanted);
        s.extents[i] = listed ? wanted : full - s.rule.pad[i] - s.pad_end[i];
    }
    return s;
}

/* ---- Convolution ---- */

/* The variant is true for ConvTranspose. */
static fi__value fi__import_conv(fi__graph *g, const fi__onnx_call *call) {
    fi__value filter = call->in[1], bias = call->in[2];
    fi__sliding s =
        call->variant ? fi__transposed_sliding(call, filter) : fi__forward_sliding(call, filter);
    fi__value y = fi__conv(g, call->in[0], filter, &s.rule, s.extents);
    if (!bias) return y;
    FI__REQUIRE(call, fi__count(bias) == fi__dim(y, 1), "a bias of %s does not fit %lld channels",
                fi__shape_text(g->job, &bias->shape), (long long)fi__dim(y, 1));
    return fi__add(g, y, fi__along(g, bias, 1, fi__rank(y)));
}

/* ---- Pooling ---- */

static unsigned fi__tap_axes(const fi__sliding *s) {
    return fi__axes_from(2 + s->spatial, 2 + 2 * s->spatial);
}

/* Padded with what `op` ignores. */
static fi__value fi__pool_windows(fi__graph *g, const fi__sliding *s, fi__op op, fi__value x) {
    fi__value fill = fi__number_value(g, x->type, fi__reduce_identity(op, x->type));
    return fi__windows(g, x, &s->rule, s->extents, s->taps, fill);
}

static fi__value fi__pool(fi__graph *g, const fi__sliding *s, fi__op op, fi__value x) {
    fi__value pooled = fi__reduce(g, op, fi__pool_windows(g, s, op, x), fi__tap_axes(s));
    return fi__drop_axes(g, pooled, fi__tap_axes(s));
}

/* The index in the whole input of the first maximum of each window. */
static fi__value fi__peak_indices(fi__graph *g, const fi__sliding *s, fi__value x) {
    fi__value values = fi__pool_windows(g, s, FI__MAX, x);
    fi__value indices = fi__reshape(g, fi__iota(g, FI_I64, fi__count(x)), &x->shape);
    fi__value is_peak =
        fi__binary(g, FI__EQUAL, values, fi__reduce(g, FI__MAX, values, fi__tap_axes(s)));
    is_peak = fi__binary(g, FI__OR, is_peak, fi__is_nan(g, values));
    fi__value candidates = fi__where(g, is_peak, fi__pool_windows(g, s, FI__MIN, indices),
                                     fi__scalar(g, FI_I64, (double)fi__count(x)));
    return fi__drop_axes(g, fi__reduce(g, FI__MIN, candidates, fi__tap_axes(s)), fi__tap_axes(s));
}

static fi__value fi__import_max_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__sliding s = fi__forward_sliding(call, NULL);
    fi__value y = fi__pool(g, &s, FI__MAX, call->in[0]);
    if (call->output_count > 1) call->out[1] = fi__peak_indices(g, &s, call->in[0]);
    return y;
}

/* How many taps, `dilation` apart, lie in a stretch of `length`, which may be negative. */
static fi__value fi__taps_within(fi__graph *g, fi__value length, int64_t dilation) {
    length = fi__with_scalar(g, FI__MAX, length, 0);
    return fi__over(g, fi__plus(g, length, (double)dilation - 1), (double)dilation);
}

/* How many taps of each window count, along spatial axis `i`. NULL if they all do. */
static fi__value fi__counted_taps(fi__graph *g, const fi__onnx_call *call, const fi__sliding *s,
                                  int i) {
    /* The stretch that counts, measured from the start of the padding. */
    int64_t begin = s->rule.pad[i], end = begin + fi__dim(call->in[0], 2 + i);
    if (fi__int_attribute(call, "count_include_pad", 0)) begin = 0, end += s->pad_end[i];
    int64_t stride = s->rule.stride[i], dilation = s->rule.dilation[i];
    if (!begin && (s->extents[i] - 1) * stride + s->reach[i] <= end) return NULL;
    fi_type type = fi__index_type(end + s->pad_end[i] + stride + dilation + s->reach[i]);
    fi__value window = fi__iota_along(g, type, s->extents[i], 2 + i, 2 + s->spatial);
    fi__value start = fi__times(g, window, (double)stride);
    fi__value early = fi__sub(g, fi__scalar(g, type, (double)begin), start);
    fi__value late = fi__plus(g, start, (double)(s->reach[i] - end));
    fi__value lost =
        fi__add(g, fi__taps_within(g, early, dilation), fi__taps_within(g, late, dilation));
    return fi__sub(g, fi__scalar(g, type, (double)s->taps[i]), lost);
}

static fi__value fi__import_average_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__sliding s = fi__forward_sliding(call, NULL);
    fi__value sum = fi__pool(g, &s, FI__ADD, fi__widened(g, call->in[0])), varying = NULL;
    double uniform = 1;
    for (int i = 0; i < s.spatial; i++) {
        fi__value counted = fi__counted_taps(g, call, &s, i);
        if (!counted) {
            uniform *= (double)s.taps[i];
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
    fi__sliding s = fi__forward_sliding(call, NULL);
    fi__value windows = fi__pool_windows(g, &s, FI__ADD, fi__widened(g, call->in[0]));
    fi__value y =
        fi__lp_norm(g, windows, fi__tap_axes(&s), (double)fi__int_attribute(call, "p", 2));
    return fi__cast(g, fi__drop_axes(g, y, fi__tap_axes(&s)), call->in[0]->type);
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

#define FI__SLIDING_ATTRIBUTES                                                                     \
    "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations:sizes pads:margins strides:sizes "
#define FI__CONV_ATTRIBUTES FI__SLIDING_ATTRIBUTES "kernel_shape:sizes group:size"
#define FI__POOL_ATTRIBUTES FI__SLIDING_ATTRIBUTES "!kernel_shape:sizes ceil_mode=0|1"

const fi__operator *fi__window_operators(int *count) {
    static const fi__operator rows[] = {
        {"Conv", fi__import_conv, false, 1, 2, 3, 1, 0, FI__CONV_ATTRIBUTES},
        {"ConvTranspose", fi__import_conv, true, 1, 2, 3, 1, 0,
         FI__CONV_ATTRIBUTES " output_padding:margins output_shape:sizes"},
        {"MaxPool", fi__import_max_pool, 0, 1, 1, 1, 2, 0, FI__POOL_ATTRIBUTES " storage_order=0"},
        {"AveragePool", fi__import_average_pool, 0, 1, 1, 1, 1, 0,
         FI__POOL_ATTRIBUTES " count_include_pad=0|1"},
        {"LpPool", fi__import_lp_pool, 0, 2, 1, 1, 1, 0, FI__POOL_ATTRIBUTES " p:size"},
        {"GlobalMaxPool", fi__import_global_max_pool, 0, 1, 1, 1, 1, 0, ""},
        {"GlobalAveragePool", fi__import_global_average_pool, 0, 1, 1, 1, 1, 0, ""},
        {"GlobalLpPool", fi__import_global_lp_pool, 0, 2, 1, 1, 1, 0, "p:size"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
