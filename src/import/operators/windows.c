/* Windows that slide over the axes after batch and channel: their geometry, and convolution. */
#include "import/operators/windows.h"

/* ---- Geometry ---- */

/* Element `index` of an attribute that holds `count` of them. */
static int64_t fi__listed_size(const fi__onnx_call *call, const char *name, int index, int count,
                               int64_t fallback) {
    fi__integers list = fi__ints_attribute(call, name);
    if (list.count) fi__require_entries(call, name, list.count, count);
    return list.count ? list.items[index] : fallback;
}

static bool fi__pads_to_same(const fi__onnx_call *call) {
    return fi__attribute_is(call, "auto_pad", "SAME_UPPER") ||
           fi__attribute_is(call, "auto_pad", "SAME_LOWER");
}

static void fi__share_padding(const fi__onnx_call *call, fi__sliding *s, int i, fi__size total) {
    bool is_upper = fi__attribute_is(call, "auto_pad", "SAME_UPPER");
    total = fi__size_max(total, fi__fixed(0));
    fi__size less = fi__size_over(total, 2), more = fi__size_ceil_over(total, 2);
    s->rule.pad[i] = is_upper ? less : more;
    s->pad_end[i] = is_upper ? more : less;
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
        int64_t listed = fi__listed_size(call, "kernel_shape", i, spatial, 0);
        s.taps[i] = filter ? filter->dims[2 + i] : fi__fixed(listed);
        FI__REQUIRE(call, listed ? fi__guard_is(s.taps[i], listed) : fi__guard_above(s.taps[i], 0),
                    "the kernel's shape does not fit its input or its filter");
        s.rule.stride[i] = fi__listed_size(call, "strides", i, spatial, 1);
        s.rule.dilation[i] = fi__listed_size(call, "dilations", i, spatial, 1);
        fi__size gaps = fi__size_plus(s.taps[i], -1);
        s.reach[i] =
            fi__size_plus(fi__checked_product(call, gaps, fi__fixed(s.rule.dilation[i])), 1);
        if (is_automatic && !filter) continue; /* ONNX Runtime ignores a pooling's "pads" then */
        int64_t before = fi__listed_size(call, "pads", i, 2 * spatial, 0);
        int64_t after = fi__listed_size(call, "pads", spatial + i, 2 * spatial, 0);
        FI__REQUIRE(call, !is_automatic || (!before && !after),
                    "it has both \"pads\" and \"auto_pad\"");
        s.rule.pad[i] = fi__fixed(before);
        s.pad_end[i] = fi__fixed(after);
    }
    return s;
}

/* Rounding up adds no window that would start past the input. */
static fi__size fi__without_idle_window(const fi__sliding *s, int i, fi__size size,
                                        fi__size count) {
    int64_t stride = s->rule.stride[i];
    if (fi__surely_at_most(fi__size_plus(s->pad_end[i], stride), s->reach[i])) return count;
    fi__size starts = fi__size_ceil_over(fi__size_add(s->rule.pad[i], size), stride);
    return fi__size_clamp(starts, fi__size_plus(count, -1), count);
}

/* Along spatial axis `i`, of `size` without its padding. */
static fi__size fi__window_count(const fi__onnx_call *call, const fi__sliding *s, int i,
                                 fi__size size, bool is_pooling) {
    int64_t stride = s->rule.stride[i];
    if (fi__pads_to_same(call) && fi__guard_above(size, 0)) return fi__size_ceil_over(size, stride);
    bool rounds_up = fi__int_attribute(call, "ceil_mode", 0) != 0;
    fi__size padded = fi__padded_length(s, i, size), travel = fi__size_sub(padded, s->reach[i]);
    /* A pooling's window may be larger than its input. The division truncates, as ONNX's shape
       inference has it, so that leaves one window or none. */
    bool overhangs = !rounds_up && fi__guard_below(travel, 0);
    fi__size steps =
        rounds_up || overhangs ? fi__size_ceil_over(travel, stride) : fi__size_over(travel, stride);
    FI__REQUIRE(call, is_pooling ? !fi__guard_below(steps, -1) : !overhangs,
                "a window of %lld does not fit axis %d, of %lld with padding",
                (long long)s->reach[i].value, 2 + i, (long long)padded.value);
    fi__size count = fi__size_plus(steps, 1);
    return rounds_up ? fi__without_idle_window(s, i, size, count) : count;
}

fi__sliding fi__forward_sliding(const fi__onnx_call *call, const fi__shape *image,
                                const fi__shape *filter) {
    fi__sliding s = fi__read_sliding(call, image, filter);
    for (int i = 0; i < s.spatial; i++) {
        fi__size size = image->dims[2 + i];
        if (fi__pads_to_same(call)) {
            /* The pixels that follow the last window's first. */
            fi__size rest = fi__size_mod(fi__size_plus(size, -1), fi__fixed(s.rule.stride[i]));
            fi__share_padding(call, &s, i, fi__size_sub(fi__size_plus(s.reach[i], -1), rest));
        }
        s.extents[i] = fi__window_count(call, &s, i, size, !filter);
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
        int64_t stride = s.rule.stride[i];
        int64_t extra = fi__listed_size(call, "output_padding", i, s.spatial, 0);
        fi__size spread = fi__checked_product(call, fi__dim(call->in[0], 2 + i), fi__fixed(stride));
        fi__size full = fi__size_add(spread, fi__size_plus(s.reach[i], extra - stride));
        fi__size wanted = listed ? fi__fixed(fi__listed_size(call, "output_shape", skipped + i,
                                                             skipped + s.spatial, 0))
                                 : spread;
        if (listed || fi__pads_to_same(call))
            fi__share_padding(call, &s, i, fi__size_sub(full, wanted));
        s.extents[i] =
            listed ? wanted : fi__size_sub(full, fi__size_add(s.rule.pad[i], s.pad_end[i]));
    }
    return s;
}

/* ---- Convolution ---- */

fi__value fi__add_channel_bias(fi__graph *g, const fi__onnx_call *call, fi__value y,
                               fi__value bias) {
    if (!bias) return y;
    FI__REQUIRE(call, fi__guard_equal(fi__count(bias), fi__dim(y, 1)),
                "a bias of %s does not fit %lld channels", fi__dims_text(call, bias),
                (long long)fi__dim(y, 1).value);
    return fi__add(g, y, fi__along(g, bias, 1, fi__rank(y)));
}

/* Negative padding crops the input of a convolution, and extends the result of a transposed one. */
static fi__value fi__convolve(fi__graph *g, const fi__sliding *s, fi__value x, fi__value filter) {
    fi__sliding core = *s;
    fi__size before[FI_MAX_RANK] = {FI__ZERO}, after[FI_MAX_RANK] = {FI__ZERO}, zero = fi__fixed(0);
    int64_t sign = s->rule.transposed ? -1 : 1;
    bool has_any = false;
    for (int i = 0; i < s->spatial; i++) {
        core.rule.pad[i] = fi__size_max(s->rule.pad[i], zero);
        before[2 + i] = fi__size_times(fi__size_min(s->rule.pad[i], zero), sign);
        after[2 + i] = fi__size_times(fi__size_min(s->pad_end[i], zero), sign);
        fi__size both = fi__size_add(before[2 + i], after[2 + i]);
        if (s->rule.transposed) core.extents[i] = fi__size_sub(s->extents[i], both);
        has_any |= !fi__surely_is(both, 0);
    }
    if (!has_any) return fi__conv(g, x, filter, &core.rule, core.extents);
    fi__value fill = fi__scalar(g, x->type, 0);
    if (!s->rule.transposed) x = fi__pad(g, x, before, after, fill);
    fi__value y = fi__conv(g, x, filter, &core.rule, core.extents);
    return s->rule.transposed ? fi__pad(g, y, before, after, fill) : y;
}

/* The variant is true for ConvTranspose. */
static fi__value fi__import_conv(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], filter = call->in[1];
    fi__sliding s = call->variant ? fi__transposed_sliding(call, &filter->shape)
                                  : fi__forward_sliding(call, &x->shape, &filter->shape);
    return fi__add_channel_bias(g, call, fi__convolve(g, &s, x, filter), call->in[2]);
}

/* ---- From windows back to an image ---- */

/* Indices count in the whole result, even with "output_shape", as MaxPool made them. */
static fi__value fi__import_max_unpool(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], indices = call->in[1];
    FI__REQUIRE(call, indices->type == FI_I64 && fi__guard_same_shape(&indices->shape, &x->shape),
                "its indices must be int64, of %s", fi__dims_text(call, x));
    fi__sliding s = fi__transposed_sliding(call, NULL);
    fi__sizes listed = fi__known_sizes(call, 2, "output_shape");
    if (listed.items) fi__require_entries(call, "output_shape", listed.count, fi__rank(x));
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        fi__size implied = axis < 2 ? fi__dim(x, axis) : s.extents[axis - 2];
        fi__append_dim(g->job, &shape, listed.items ? listed.items[axis] : implied);
    }
    FI__REQUIRE(call, fi__is_empty(x) || fi__guard_above(fi__elements(&shape), 0),
                "its result is empty");
    return fi__scatter_flat(g, FI__REPLACE, fi__full(g, x->type, &shape, 0), indices, x);
}

/* The taps, and their windows, that may cover each pixel of one axis. */
typedef struct fi__covering_taps {
    fi__value taps, windows, is_real;
} fi__covering_taps;

/* For the pixels `at`. Axis `i` runs over the taps that may cover each. */
static fi__covering_taps fi__find_covering(fi__graph *g, const fi__sliding *s, int i,
                                           fi__value at) {
    double stride = (double)s->rule.stride[i], dilation = (double)s->rule.dilation[i];
    /* Without dilation, only every `stride`th tap can cover a given pixel. */
    int64_t step = dilation == 1 ? s->rule.stride[i] : 1;
    at = fi__plus_size(g, at, s->rule.pad[i]);
    fi__value taps =
        fi__iota_along(g, at->type, fi__size_ceil_over(s->taps[i], step), i, fi__rank(at));
    if (step > 1)
        taps = fi__add(g, fi__times(g, taps, stride), fi__with_scalar(g, FI__REM, at, stride));
    fi__value windows = fi__over(g, fi__sub(g, at, fi__times(g, taps, dilation)), stride);
    fi__covering_taps m = {fi__with_size(g, FI__MIN, taps, fi__size_plus(s->taps[i], -1)),
                           fi__clamp_to_axis(g, windows, s->extents[i]), NULL};
    fi__value met = fi__add(g, fi__times(g, m.windows, stride), fi__times(g, taps, dilation));
    m.is_real = fi__binary(g, FI__AND, fi__binary(g, FI__EQUAL, met, at),
                           fi__binary(g, FI__EQUAL, taps, m.taps));
    return m;
}

/* col2im as a gather: each pixel sums what falls on it, so that no atomic add is needed. */
static fi__value fi__sum_windows(fi__graph *g, const fi__sliding *s, fi__value x,
                                 const fi__shape *image) {
    int rank = s->spatial + image->rank;
    fi__size one = fi__fixed(1), largest = fi__fixed(0);
    fi__size planes[] = {image->dims[0], image->dims[1], one, one, one};
    for (int i = 0; i < s->spatial; i++) {
        fi__size padded = fi__padded_length(s, i, image->dims[2 + i]);
        largest = fi__size_add(largest, fi__size_plus(padded, s->rule.stride[i]));
    }
    fi_type type = fi__index_type(fi__size_max(largest, fi__count(x)));
    fi__value tap = NULL, window = NULL, is_real = NULL;
    for (int i = 0; i < s->spatial; i++) {
        fi__value at = fi__iota_along(g, type, image->dims[2 + i], s->spatial + 2 + i, rank);
        fi__covering_taps m = fi__find_covering(g, s, i, at);
        tap = i ? fi__add(g, fi__times_size(g, tap, s->taps[i]), m.taps) : m.taps;
        window = i ? fi__add(g, fi__times_size(g, window, s->extents[i]), m.windows) : m.windows;
        is_real = i ? fi__binary(g, FI__AND, is_real, m.is_real) : m.is_real;
    }
    planes[image->rank - 1] =
        fi__size_mul(fi__size_div(fi__dim(x, 1), image->dims[1]), fi__dim(x, 2));
    fi__value flat = fi__with_rank(g, fi__reshape_to(g, x, image->rank, planes), rank);
    fi__value index = fi__add(g, fi__times_size(g, tap, fi__dim(x, 2)), window);
    fi__value terms = fi__zero_unless(g, is_real, fi__gather(g, flat, index, rank - 1));
    return fi__reduce_leading(g, x->type == FI_BOOL ? FI__MAX : FI__ADD, terms, s->spatial);
}

/* Behind a batch and a channel of size 1. */
static fi__shape fi__known_spatial_shape(const fi__onnx_call *call, int input, const char *name) {
    fi__sizes sizes = fi__known_sizes(call, input, name);
    fi__shape shape = {2, {fi__fixed(1), fi__fixed(1)}};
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
    fi__size area = fi__elements(&block), count = fi__elements(&windows);
    FI__REQUIRE(call,
                fi__rank(x) == 3 && fi__guard_multiple(fi__dim(x, 1), area) &&
                    fi__guard_equal(fi__dim(x, 2), count),
                "an input of %s does not hold %lld blocks of %lld", fi__dims_text(call, x),
                (long long)count.value, (long long)area.value);
    image.dims[0] = fi__dim(x, 0);
    image.dims[1] = fi__size_div(fi__dim(x, 1), area);
    image = fi__make_shape(g->job, image.rank, image.dims);
    if (fi__guard_is(fi__elements(&image), 0)) return fi__constant(g, x->type, &image, "");
    return fi__sum_windows(g, &s, x, &image);
}

static const fi__operator fi__window_rows[] = {
    {"Conv", fi__import_conv, false, 1, 2, 3, 1, 0, FI__CONV_ATTRIBUTES},
    {"ConvTranspose", fi__import_conv, true, 1, 2, 3, 1, 0,
     FI__CONV_ATTRIBUTES " output_padding:margins output_shape:sizes"},
    {"MaxUnpool", fi__import_max_unpool, 0, 9, 2, 3, 1, FI__KNOWN(2),
     "!kernel_shape:window pads:margins strides:sizes"},
    {"Col2Im", fi__import_col2im, 0, 18, 3, 3, 1, FI__KNOWN(1) | FI__KNOWN(2),
     "dilations:sizes pads:margins strides:sizes"},
};
FI__DEFINE_FAMILY(fi__window_operators, fi__window_rows)
