/* Convolution and pooling: operators that slide a window over the axes after batch and channel. */
#include "import/windows.h"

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
static fi__sliding fi__read_sliding(const fi__onnx_call *call, const fi__shape *image,
                                    const fi__shape *filter) {
    fi__sliding s = FI__ZERO;
    int spatial = s.spatial = image->rank - 2;
    FI__REQUIRE(call, spatial > 0, "its input is %s, which has no spatial axis",
                fi__shape_text(call->job, image));
    if (spatial > FI__MAX_SPATIAL)
        fi__fail(call->job, FI_ERROR_UNSUPPORTED, "it has more than %d spatial axes",
                 FI__MAX_SPATIAL);
    s.rule.groups = fi__int_attribute(call, "group", 1);
    bool is_automatic = fi__pads_to_same(call) || fi__attribute_is(call, "auto_pad", "VALID");
    for (int i = 0; i < spatial; i++) {
        int64_t in_filter = filter ? filter->dims[2 + i] : 0;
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

fi__sliding fi__forward_sliding(const fi__onnx_call *call, const fi__shape *image,
                                const fi__shape *filter) {
    fi__sliding s = fi__read_sliding(call, image, filter);
    bool rounds_up = fi__int_attribute(call, "ceil_mode", 0) != 0;
    for (int i = 0; i < s.spatial; i++) {
        int64_t size = image->dims[2 + i], stride = s.rule.stride[i];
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

static fi__sliding fi__transposed_sliding(const fi__onnx_call *call, const fi__shape *filter) {
    fi__sliding s = fi__read_sliding(call, &call->in[0]->shape, filter);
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

fi__value fi__add_channel_bias(fi__graph *g, const fi__onnx_call *call, fi__value y,
                               fi__value bias) {
    if (!bias) return y;
    FI__REQUIRE(call, fi__count(bias) == fi__dim(y, 1), "a bias of %s does not fit %lld channels",
                fi__shape_text(g->job, &bias->shape), (long long)fi__dim(y, 1));
    return fi__add(g, y, fi__along(g, bias, 1, fi__rank(y)));
}

/* The variant is true for ConvTranspose. */
static fi__value fi__import_conv(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], filter = call->in[1];
    fi__sliding s = call->variant ? fi__transposed_sliding(call, &filter->shape)
                                  : fi__forward_sliding(call, &x->shape, &filter->shape);
    return fi__add_channel_bias(g, call, fi__conv(g, x, filter, &s.rule, s.extents), call->in[2]);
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
    return fi__gather(g, table, fi__with_scalar(g, FI__MIN, indices, (double)fi__count(x) - 1), 0);
}

static fi__value fi__import_max_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__sliding s = fi__forward_sliding(call, &call->in[0]->shape, NULL);
    fi__value y = fi__pool(g, &s, FI__MAX, call->in[0]);
    if (call->output_count == 1) return y;
    call->out[1] = fi__peak_indices(g, &s, call->in[0]);
    if (fi__int_attribute(call, "storage_order", 0))
        call->out[1] = fi__column_major(g, call->in[0], call->out[1]);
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
    fi__sliding s = fi__forward_sliding(call, &call->in[0]->shape, NULL);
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
    fi__sliding s = fi__forward_sliding(call, &call->in[0]->shape, NULL);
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

/* ---- From windows back to an image ---- */

/* Indices count in the whole result, even with "output_shape", as MaxPool made them. */
static fi__value fi__import_max_unpool(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], indices = call->in[1];
    FI__REQUIRE(call, indices->type == FI_I64 && fi__same_shape(&indices->shape, &x->shape),
                "its indices must be int64, of %s", fi__shape_text(g->job, &x->shape));
    fi__sliding s = fi__transposed_sliding(call, NULL);
    fi__integers listed = fi__known_integers(call, 2, "output_shape");
    FI__REQUIRE(call, !listed.items || listed.count == fi__rank(x),
                "\"output_shape\" has %d entries, not %d", listed.count, fi__rank(x));
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        int64_t implied = axis < 2 ? fi__dim(x, axis) : s.extents[axis - 2];
        fi__append_dim(g->job, &shape, listed.items ? listed.items[axis] : implied);
    }
    FI__REQUIRE(call, fi__elements(&shape) || !fi__count(x), "its result is empty");
    fi__depend_on_shape(g, call, x);
    fi__shape column = {2, {fi__elements(&shape), 1}};
    fi__value zeros = fi__broadcast(g, fi__scalar(g, x->type, 0), &column);
    return fi__reshape(
        g, fi__scatter(g, FI__REPLACE, zeros, fi__along(g, indices, 0, 2), fi__along(g, x, 0, 2)),
        &shape);
}

/* The taps, and their windows, that may meet each pixel of one axis. */
typedef struct fi__meetings {
    fi__value taps, windows, is_real;
} fi__meetings;

/* Axis `i` runs over the meetings of the pixels `at`. */
static fi__meetings fi__find_meetings(fi__graph *g, const fi__sliding *s, int i, fi__value at) {
    double stride = (double)s->rule.stride[i], dilation = (double)s->rule.dilation[i];
    /* Without dilation, only every `stride`th tap can meet a given pixel. */
    int64_t step = dilation == 1 ? s->rule.stride[i] : 1;
    at = fi__plus(g, at, (double)s->rule.pad[i]);
    fi__value taps = fi__iota_along(g, at->type, fi__ceil_div(s->taps[i], step), i, fi__rank(at));
    if (step > 1)
        taps = fi__add(g, fi__times(g, taps, stride), fi__with_scalar(g, FI__REM, at, stride));
    fi__value windows = fi__over(g, fi__sub(g, at, fi__times(g, taps, dilation)), stride);
    fi__meetings m = {fi__with_scalar(g, FI__MIN, taps, (double)s->taps[i] - 1),
                      fi__clamp(g, windows, 0, (double)s->extents[i] - 1), NULL};
    fi__value met = fi__add(g, fi__times(g, m.windows, stride), fi__times(g, taps, dilation));
    m.is_real = fi__binary(g, FI__AND, fi__binary(g, FI__EQUAL, met, at),
                           fi__binary(g, FI__EQUAL, taps, m.taps));
    return m;
}

/* Each pixel gathers what falls on it, so that no two threads add to one place. */
static fi__value fi__sum_windows(fi__graph *g, const fi__sliding *s, fi__value x,
                                 const fi__shape *image) {
    int rank = s->spatial + image->rank;
    int64_t planes[] = {image->dims[0], image->dims[1], 1, 1, 1}, largest = 0;
    for (int i = 0; i < s->spatial; i++)
        largest += s->rule.pad[i] + image->dims[2 + i] + s->pad_end[i] + s->rule.stride[i];
    fi_type type = fi__index_type(FI__MAX(largest, fi__count(x)));
    fi__value tap = NULL, window = NULL, is_real = NULL;
    for (int i = 0; i < s->spatial; i++) {
        fi__value at = fi__iota_along(g, type, image->dims[2 + i], s->spatial + 2 + i, rank);
        fi__meetings m = fi__find_meetings(g, s, i, at);
        tap = i ? fi__add(g, fi__times(g, tap, (double)s->taps[i]), m.taps) : m.taps;
        window = i ? fi__add(g, fi__times(g, window, (double)s->extents[i]), m.windows) : m.windows;
        is_real = i ? fi__binary(g, FI__AND, is_real, m.is_real) : m.is_real;
    }
    planes[image->rank - 1] = fi__dim(x, 1) / image->dims[1] * fi__dim(x, 2);
    fi__value flat = fi__behind_axes(g, fi__reshape_to(g, x, image->rank, planes), s->spatial);
    fi__value index = fi__add(g, fi__times(g, tap, (double)fi__dim(x, 2)), window);
    fi__value terms = fi__zero_unless(g, is_real, fi__gather(g, flat, index, rank - 1));
    return fi__reduce_leading(g, x->type == FI_BOOL ? FI__MAX : FI__ADD, terms, s->spatial);
}

/* Behind a batch and a channel of size 1. */
static fi__shape fi__known_spatial_shape(const fi__onnx_call *call, int input, const char *name) {
    fi__integers sizes = fi__known_integers(call, input, name);
    fi__shape shape = {2, {1, 1}};
    for (int i = 0; i < sizes.count; i++) fi__append_dim(call->job, &shape, sizes.items[i]);
    return shape;
}

static fi__value fi__import_col2im(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__shape image = fi__known_spatial_shape(call, 1, "image_shape");
    fi__shape block = fi__known_spatial_shape(call, 2, "block_shape");
    FI__REQUIRE(call, block.rank == image.rank,
                "\"image_shape\" and \"block_shape\" differ in length");
    fi__sliding s = fi__forward_sliding(call, &image, &block);
    fi__shape windows = fi__make_shape(g->job, s.spatial, s.extents);
    FI__REQUIRE(call,
                fi__rank(x) == 3 && fi__dim(x, 1) % fi__elements(&block) == 0 &&
                    fi__dim(x, 2) == fi__elements(&windows),
                "an input of %s does not hold %lld blocks of %lld",
                fi__shape_text(g->job, &x->shape), (long long)fi__elements(&windows),
                (long long)fi__elements(&block));
    image.dims[0] = fi__dim(x, 0);
    image.dims[1] = fi__dim(x, 1) / fi__elements(&block);
    image = fi__make_shape(g->job, image.rank, image.dims);
    return fi__elements(&image) ? fi__sum_windows(g, &s, x, &image)
                                : fi__constant(g, x->type, &image, "");
}

#define FI__POOL_ATTRIBUTES FI__SLIDING_ATTRIBUTES "!kernel_shape:window ceil_mode=0|1"

const fi__operator *fi__window_operators(int *count) {
    static const fi__operator rows[] = {
        {"Conv", fi__import_conv, false, 1, 2, 3, 1, 0, FI__CONV_ATTRIBUTES},
        {"ConvTranspose", fi__import_conv, true, 1, 2, 3, 1, 0,
         FI__CONV_ATTRIBUTES " output_padding:margins output_shape:sizes"},
        {"MaxPool", fi__import_max_pool, 0, 1, 1, 1, 2, 0,
         FI__POOL_ATTRIBUTES " storage_order=0|1"},
        {"AveragePool", fi__import_average_pool, 0, 1, 1, 1, 1, 0,
         FI__POOL_ATTRIBUTES " count_include_pad=0|1"},
        {"LpPool", fi__import_lp_pool, 0, 2, 1, 1, 1, 0, FI__POOL_ATTRIBUTES " p:size"},
        {"GlobalMaxPool", fi__import_global_max_pool, 0, 1, 1, 1, 1, 0, ""},
        {"GlobalAveragePool", fi__import_global_average_pool, 0, 1, 1, 1, 1, 0, ""},
        {"GlobalLpPool", fi__import_global_lp_pool, 0, 2, 1, 1, 1, 0, "p:size"},
        {"MaxUnpool", fi__import_max_unpool, 0, 9, 2, 3, 1, FI__KNOWN(2),
         "!kernel_shape:window pads:margins strides:sizes"},
        {"Col2Im", fi__import_col2im, 0, 18, 3, 3, 1, FI__KNOWN(1) | FI__KNOWN(2),
         "dilations:sizes pads:margins strides:sizes"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
