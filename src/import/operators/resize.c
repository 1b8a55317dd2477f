/* Resize and Upsample, as index arithmetic and gathers. Coordinates are worked out in float32, in
   the order that ONNX Runtime uses, so that ties fall on the same pixel. */
#include "import/operators/operator.h"

#include "base/text.h"
#include "import/operators/interpolation.h"
#include "reference/reference.h"

#include <float.h>
#include <math.h>

/* Axes share a kernel up to this many taps in all. With more, a second pass reads less. */
enum { FI__MOST_JOINT_TAPS = 16 };

typedef struct fi__resizing {
    const fi__onnx_call *call;
    const char *transform, *rounding;
    fi__size scales[FI_MAX_RANK]; /* each a float, as a double's bits, which keep its order */
    fi__size sizes[FI_MAX_RANK];  /* of the result */
    fi__value crop_starts[FI_MAX_RANK], crop_ends[FI_MAX_RANK]; /* NULL for a whole axis */
} fi__resizing;

static bool fi__transform_is(const fi__resizing *r, const char *name) {
    return fi__equal_strings(r->transform, name);
}

/* ---- Sizes ---- */

static bool fi__fits_float(fi__size size, int64_t factor) {
    return fi__most(size) <= ((int64_t)1 << FLT_MANT_DIG) / factor;
}

/* The next three take a scale and a size. */
static float fi__float_product(const int64_t *arguments) {
    return (float)fi__real_of(arguments[0]) * (float)arguments[1];
}

static int64_t fi__truncated_product(const int64_t *arguments) {
    float product = fi__float_product(arguments);
    return product <= (float)FI__MAX_ELEMENTS ? (int64_t)product : FI__MAX_ELEMENTS + 1;
}

static int64_t fi__rounded_product(const int64_t *arguments) {
    float product = roundf(fi__float_product(arguments));
    return product <= (float)FI__MAX_ELEMENTS ? (int64_t)product : FI__MAX_ELEMENTS + 1;
}

static fi__size fi__scaled_size(const fi__onnx_call *call, fi__size_function *product,
                                fi__size scale, fi__size size) {
    fi__size scaled = fi__monotone_call(product, scale, size);
    int64_t actual[] = {scale.value, size.value};
    FI__REQUIRE(call, !fi__guard_above(scaled, FI__MAX_ELEMENTS), "a size of %g is too large",
                fi__float_product(actual));
    return fi__bounded(scaled);
}

/* Where float32 is exact, as with 2, 0.5 or 1.5, it is a formula from which more can be proved. */
static fi__size fi__size_by_scale(const fi__onnx_call *call, fi__size scale, fi__size size) {
    const int64_t unit = 1 << 10;
    double units = fi__is_fixed(scale) ? fi__real_of(fi__pin(scale)) * (double)unit : NAN;
    if (units == floor(units) && units <= INT32_MAX) {
        int64_t whole = (int64_t)units, twos = whole & -whole, common = FI__MIN(twos, unit);
        if (fi__fits_float(size, whole / twos))
            return fi__size_over(fi__size_times(size, whole / common), unit / common);
    }
    if (fi__guard_is(scale, fi__bits_of(1))) return size;
    return fi__scaled_size(call, fi__truncated_product, scale, size);
}

static void fi__resize_by_scales(fi__resizing *r, fi__ints axes, fi__value scales) {
    const fi__onnx_call *call = r->call;
    FI__REQUIRE(call, scales->type == FI_F32 && fi__guard_is(fi__count(scales), axes.count),
                "\"scales\" must hold %d float32 numbers", axes.count);
    const fi__size *listed = fi__evaluate_sizes(call->job, scales);
    for (int i = 0; i < axes.count; i++) {
        int axis = axes.items[i];
        fi__size scale = r->scales[axis] = listed[i];
        FI__REQUIRE(call,
                    fi__guard_above(scale, 0) && !fi__guard_above(scale, fi__bits_of(INFINITY)),
                    "a scale of %g is not positive", fi__real_of(scale.value));
        r->sizes[axis] = fi__size_by_scale(call, scale, r->sizes[axis]);
    }
}

static int64_t fi__float_quotient(const int64_t *arguments) {
    return fi__bits_of((float)arguments[0] / (float)FI__MAX(arguments[1], 1));
}

/* Common factors are cancelled first, so that twice any size has a plain scale of 2. */
static fi__size fi__scale_between(fi__size from, fi__size to) {
    if (fi__guard_equal(from, to)) return fi__fixed_real(1);
    if (fi__fits_float(from, 1) && fi__fits_float(to, 1)) {
        fi__size common = fi__size_over(from, fi__known_divisor(from));
        if (fi__surely_multiple(to, common))
            from = fi__size_div(from, common), to = fi__size_div(to, common);
    }
    return fi__monotone_call(fi__float_quotient, to, from);
}

/* Bits are too large for fi__size_max to keep their bounds. */
static int64_t fi__greater_scale(const int64_t *scales) { return FI__MAX(scales[0], scales[1]); }

static void fi__resize_to_sizes(fi__resizing *r, fi__ints axes, fi__sizes sizes) {
    const fi__onnx_call *call = r->call;
    fi__require_entries(call, "sizes", sizes.count, axes.count);
    fi__shape wanted = fi__make_shape(call->job, sizes.count, sizes.items);
    for (int i = 0; i < axes.count; i++) {
        int axis = axes.items[i];
        FI__REQUIRE(call, fi__guard_above(r->sizes[axis], 0) || fi__guard_is(wanted.dims[i], 0),
                    "axis %d is empty", axis);
        r->scales[axis] = fi__scale_between(r->sizes[axis], wanted.dims[i]);
        r->sizes[axis] = wanted.dims[i];
    }
    bool fits_inside = fi__attribute_is(call, "keep_aspect_ratio_policy", "not_larger");
    if (!fits_inside && !fi__attribute_is(call, "keep_aspect_ratio_policy", "not_smaller")) return;
    fi__size scale = r->scales[axes.items[0]];
    FI__EACH (int, axis, axes)
        scale = fits_inside ? fi__size_min(scale, r->scales[*axis])
                            : fi__monotone_call(fi__greater_scale, scale, r->scales[*axis]);
    FI__EACH (int, axis, axes) {
        r->scales[*axis] = scale;
        r->sizes[*axis] =
            fi__scaled_size(call, fi__rounded_product, scale, fi__dim(call->in[0], *axis));
    }
}

/* Starts of 0, and then ends of 1. */
static fi__value fi__whole_roi(fi__graph *g, int axes) {
    float bounds[2 * FI_MAX_RANK];
    for (int i = 0; i < 2 * axes; i++) bounds[i] = i < axes ? 0.0f : 1.0f;
    fi__shape shape = {1, {fi__fixed(2 * (int64_t)axes)}};
    return fi__literal(g, FI_F32, &shape, bounds);
}

static void fi__read_crop(fi__graph *g, fi__resizing *r, fi__ints axes) {
    fi__value roi = r->call->in[1] ? r->call->in[1] : fi__whole_roi(g, axes.count);
    FI__REQUIRE(r->call,
                fi__is_float(roi->type) && fi__rank(roi) == 1 &&
                    fi__guard_is(fi__count(roi), 2 * (int64_t)axes.count),
                "\"roi\" must hold %d floats", 2 * axes.count);
    for (int i = 0; i < axes.count; i++) {
        int axis = axes.items[i], end = axes.count + i;
        bool is_whole = roi->primitive == FI__CONSTANT &&
                        fi__read_number(roi->type, roi->data, i).real == 0 &&
                        fi__read_number(roi->type, roi->data, end).real == 1;
        fi__value x = r->call->in[0];
        if ((is_whole || fi__is_unit(x, axis)) && fi__guard_equal(r->sizes[axis], fi__dim(x, axis)))
            continue;
        r->crop_starts[axis] = fi__cast(g, fi__fixed_slice(g, roi, 0, i, 1), FI_F32);
        r->crop_ends[axis] = fi__cast(g, fi__fixed_slice(g, roi, 0, end, 1), FI_F32);
    }
}

/* ---- Sampling ---- */

static fi__value fi__cropped_positions(fi__graph *g, const fi__resizing *r, fi__value at,
                                       int axis) {
    fi__size last = fi__size_plus(fi__dim(r->call->in[0], axis), -1);
    fi__size steps = fi__size_plus(r->sizes[axis], -1);
    fi__value start = r->crop_starts[axis], end = r->crop_ends[axis];
    if (fi__guard_is(steps, 0))
        return fi__add(g, at, fi__times_size(g, fi__times(g, fi__add(g, start, end), 0.5), last));
    fi__value travel = fi__times_size(g, fi__mul(g, at, fi__sub(g, end, start)), last);
    return fi__add(g, fi__times_size(g, start, last), fi__over_size(g, travel, steps));
}

static int64_t fi__float_less_one(const int64_t *size) { return fi__bits_of((float)*size - 1); }

/* Of the sizes before and after, and the scale. */
static int64_t fi__symmetric_offset(const int64_t *arguments) {
    float from = (float)arguments[0], to = (float)arguments[1],
          scale = (float)fi__real_of(arguments[2]);
    return fi__bits_of(from / 2 * (1 - to / (scale * from)));
}

/* Where each coordinate of the result falls in the input. */
static fi__value fi__source_positions(fi__graph *g, const fi__resizing *r, int axis) {
    fi__value x = r->call->in[0];
    fi__size from = fi__dim(x, axis), to = r->sizes[axis], scale = r->scales[axis];
    fi__value at = fi__iota_along(g, FI_F32, to, axis, fi__rank(x));
    if (r->crop_starts[axis]) return fi__cropped_positions(g, r, at, axis);
    if (fi__transform_is(r, "asymmetric")) return fi__over_real(g, at, scale);
    if (fi__transform_is(r, "align_corners")) {
        if (fi__is_single(at)) return at;
        at = fi__times_real(g, at, fi__size_call(fi__float_less_one, &from, 1));
        return fi__over_real(g, at, fi__size_call(fi__float_less_one, &to, 1));
    }
    if (fi__transform_is(r, "pytorch_half_pixel") && fi__is_single(at)) return at;
    if (fi__transform_is(r, "half_pixel_symmetric")) {
        fi__size terms[] = {from, to, scale},
                 offset = fi__size_call(fi__symmetric_offset, terms, 3);
        fi__value centre = fi__over_real(g, fi__plus(g, fi__cast(g, at, FI_F64), 0.5), scale);
        return fi__cast(g, fi__plus(g, fi__plus_real(g, centre, offset), -0.5), FI_F32);
    }
    fi__value centre = fi__over_real(g, fi__plus(g, at, 0.5), scale);
    return fi__transform_is(r, "tf_half_pixel_for_nn") ? centre : fi__plus(g, centre, -0.5);
}

static bool fi__shrinks(const fi__resizing *r, int axis) {
    return fi__guard_below(r->scales[axis], fi__bits_of(1));
}

/* `at` holds whole floats. Those outside the input get its edge. */
static fi__value fi__pixels_at(fi__graph *g, fi__value x, fi__value at, int axis) {
    fi__value indices = fi__cast(g, at, fi__index_type(fi__dim(x, axis)));
    return fi__gather(g, x, fi__clamp_to_axis(g, indices, fi__dim(x, axis)), axis);
}

static fi__value fi__sample_nearest(fi__graph *g, const fi__resizing *r, fi__value x, int axis) {
    fi__value at = fi__source_positions(g, r, axis), below = fi__unary(g, FI__FLOOR, at);
    /* Before opset 11, shrinking rounds up. */
    if (fi__equal_strings(r->rounding, "ceil") || (r->call->opset < 11 && fi__shrinks(r, axis)))
        return fi__pixels_at(g, x, fi__unary(g, FI__CEIL, at), axis);
    if (fi__equal_strings(r->rounding, "floor")) return fi__pixels_at(g, x, below, axis);
    /* A position this near the middle is a tie that rounding has nudged. */
    double slack = fi__equal_strings(r->rounding, "round_prefer_ceil") ? -1e-6 : 1e-6;
    fi__value is_low = fi__is_below(g, fi__sub(g, at, below), 0.5 + slack);
    return fi__pixels_at(g, x, fi__where(g, is_low, below, fi__plus(g, below, 1)), axis);
}

static fi__interpolator fi__resize_kernel(const fi__resizing *r, int axis) {
    fi__interpolator kernel = {fi__attribute_is(r->call, "mode", "cubic") ? 2 : 1,
                               fi__float_attribute(r->call, "cubic_coeff_a", -0.75),
                               fi__int_attribute(r->call, "antialias", 0) && fi__shrinks(r, axis),
                               r->scales[axis]};
    return kernel;
}

/* Along all of `axes` at once. */
static fi__value fi__interpolate_axes(fi__graph *g, const fi__resizing *r, fi__value x,
                                      const int *axes, int count) {
    bool excludes_outside = fi__int_attribute(r->call, "exclude_outside", 0) != 0;
    bool has_spare_taps = false;    /* of no weight, as a stretched kernel's count is rounded up */
    int rank = count + fi__rank(x); /* the taps come first */
    fi__value values = fi__with_rank(g, x, rank), product = NULL;
    for (int i = 0; i < count; i++) {
        fi__interpolator kernel = fi__resize_kernel(r, axes[i]);
        fi__size size = fi__dim(x, axes[i]);
        fi__value at = fi__with_rank(g, fi__source_positions(g, r, axes[i]), rank);
        fi__value pixels = fi__tap_pixels(g, &kernel, at, i, fi__index_type(size));
        values = fi__gather(g, values, fi__clamp_to_axis(g, pixels, size), count + axes[i]);
        fi__value weights =
            fi__tap_weights(g, &kernel, at, i, excludes_outside ? size : fi__fixed(0), x->type);
        if (excludes_outside || kernel.is_stretched)
            weights = fi__div(g, weights, fi__sum_over(g, weights, 1u << i));
        product = product ? fi__mul(g, product, weights) : weights;
        has_spare_taps |= kernel.is_stretched;
    }
    fi__value terms = has_spare_taps ? fi__weigh(g, values, product) : fi__mul(g, values, product);
    return fi__reduce_leading(g, FI__ADD, terms, count);
}

/* As in ONNX Runtime, plain linear sampling truncates integers. Other kernels round them. */
static fi__value fi__as_pixel_type(fi__graph *g, const fi__resizing *r, fi__value y) {
    fi_type type = r->call->in[0]->type;
    bool is_plain =
        fi__attribute_is(r->call, "mode", "linear") && !fi__int_attribute(r->call, "antialias", 0);
    if (fi__is_float(type) || is_plain) return fi__cast(g, y, type);
    double lowest = fi__convert_number(fi__reduce_identity(FI__MAX, type), type, FI_F64).real;
    double highest = fi__convert_number(fi__reduce_identity(FI__MIN, type), type, FI_F64).real;
    return fi__cast(g, fi__clamp(g, fi__unary(g, FI__ROUND, y), lowest, highest), type);
}

static fi__value fi__resize_smoothly(fi__graph *g, const fi__resizing *r, fi__ints axes) {
    fi__value x = r->call->in[0], y = fi__widened(g, x);
    /* A product of weights is inexact, and would truncate an even patch to one less. */
    int64_t most_taps = fi__is_float(x->type) ? FI__MOST_JOINT_TAPS : 1;
    for (int first = 0, end = 0; first < axes.count; first = end) {
        for (double taps = 1; end < axes.count; end++) {
            fi__interpolator kernel = fi__resize_kernel(r, axes.items[end]);
            taps *= (double)fi__guess(fi__tap_count(&kernel));
            if (taps > (double)most_taps && end > first) break;
        }
        y = fi__interpolate_axes(g, r, y, axes.items + first, end - first);
    }
    return fi__as_pixel_type(g, r, y);
}

/* Whether nearest sampling merely repeats each pixel of this axis. */
static bool fi__resize_repeats(const fi__resizing *r, int axis) {
    fi__size from = fi__dim(r->call->in[0], axis), to = r->sizes[axis];
    if (fi__transform_is(r, "align_corners") || r->crop_starts[axis]) return false;
    if (!fi__surely_multiple(to, from)) return false;
    fi__size copies = fi__monotone_call(fi__float_quotient, fi__size_div(to, from), fi__fixed(1));
    if (!fi__surely_equal(r->scales[axis], copies)) return false;
    if (fi__transform_is(r, "asymmetric") || fi__transform_is(r, "tf_half_pixel_for_nn"))
        return fi__equal_strings(r->rounding, "floor");
    return fi__starts_with(r->rounding, "round");
}

static fi__value fi__resize_nearest(fi__graph *g, const fi__resizing *r, fi__ints axes) {
    fi__value y = r->call->in[0];
    fi__size repeats[FI_MAX_RANK];
    for (int axis = 0; axis < FI_MAX_RANK; axis++) repeats[axis] = fi__fixed(1);
    FI__EACH (int, axis, axes) {
        if (fi__resize_repeats(r, *axis))
            repeats[*axis] = fi__size_div(r->sizes[*axis], fi__dim(y, *axis));
        else y = fi__sample_nearest(g, r, y, *axis);
    }
    return fi__repeat(g, y, repeats, true);
}

static fi__value fi__extrapolate(fi__graph *g, const fi__resizing *r, fi__value y, int axis) {
    fi__value at = fi__source_positions(g, r, axis);
    fi__value fill = fi__scalar(g, y->type, fi__float_attribute(r->call, "extrapolation_value", 0));
    return fi__where(g, fi__lies_on_axis(g, at, fi__dim(r->call->in[0], axis)), y, fill);
}

static fi__value fi__resample(fi__graph *g, const fi__resizing *r) {
    fi__value x = r->call->in[0];
    fi__shape shape = fi__make_shape(g->job, fi__rank(x), r->sizes);
    if (fi__guard_is(fi__elements(&shape), 0)) return fi__constant(g, x->type, &shape, "");
    bool keeps_shape = fi__guard_same_shape(&shape, &x->shape);
    fi__ints axes = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        bool is_scaled = !fi__guard_is(r->scales[axis], fi__bits_of(1)) ||
                         !fi__guard_equal(r->sizes[axis], fi__dim(x, axis));
        if (r->crop_starts[axis] || (is_scaled && !keeps_shape)) FI__PUSH(g->job, axes, axis);
    }
    if (!axes.count) return x;
    bool is_nearest =
        fi__equal_strings(fi__string_attribute(r->call, "mode", "nearest"), "nearest");
    fi__value y = is_nearest ? fi__resize_nearest(g, r, axes) : fi__resize_smoothly(g, r, axes);
    FI__EACH (int, axis, axes)
        if (r->crop_starts[*axis]) y = fi__extrapolate(g, r, y, *axis);
    return y;
}

/* ---- Operators ---- */

static fi__resizing fi__unchanged_sizes(const fi__onnx_call *call, const char *transform,
                                        const char *rounding) {
    fi__resizing r = {call, transform, rounding, {FI__ZERO}, {FI__ZERO}, FI__ZERO, FI__ZERO};
    for (int axis = 0; axis < fi__rank(call->in[0]); axis++) {
        r.scales[axis] = fi__fixed_real(1);
        r.sizes[axis] = fi__dim(call->in[0], axis);
    }
    return r;
}

/* Also the Resize of opset 10. */
static fi__value fi__import_upsample(fi__graph *g, const fi__onnx_call *call) {
    fi__resizing r = fi__unchanged_sizes(call, "asymmetric", "floor");
    fi__value scales = fi__input_or_attribute(g, call, 1, "scales", FI_F32);
    fi__integers all = FI__ZERO;
    FI__REQUIRE(call, scales, "\"scales\" is missing");
    fi__resize_by_scales(&r, fi__resolve_axes(call, all, fi__rank(call->in[0])), scales);
    return fi__resample(g, &r);
}

static fi__value fi__import_resize(fi__graph *g, const fi__onnx_call *call) {
    fi__resizing r = fi__unchanged_sizes(
        call, fi__string_attribute(call, "coordinate_transformation_mode", "half_pixel"),
        fi__string_attribute(call, "nearest_mode", "round_prefer_floor"));
    fi__integers listed = fi__ints_attribute(call, "axes"), all = FI__ZERO;
    fi__ints axes = fi__resolve_axes(call, listed.count ? listed : all, fi__rank(call->in[0]));
    fi__sizes sizes = fi__known_sizes(call, 3, "sizes");
    bool has_scales = call->in[2] && !fi__is_empty(call->in[2]);
    FI__REQUIRE(call, has_scales != (sizes.count > 0), "it needs either \"scales\" or \"sizes\"");
    if (has_scales) fi__resize_by_scales(&r, axes, call->in[2]);
    else fi__resize_to_sizes(&r, axes, sizes);
    if (fi__transform_is(&r, "tf_crop_and_resize")) fi__read_crop(g, &r, axes);
    return fi__resample(g, &r);
}

static const fi__operator fi__resize_rows[] = {
    {"Upsample", fi__import_upsample, 0, 7, 1, 2, 1, FI__KNOWN(1),
     "mode=nearest|linear|cubic scales:floats"},
    {"Resize", fi__import_upsample, 0, 10, 2, 2, 1, FI__KNOWN(1), "mode=nearest|linear|cubic"},
    {"Resize", fi__import_resize, 0, 11, 1, 4, 1, FI__KNOWN(2) | FI__KNOWN(3),
     "mode=nearest|linear|cubic nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
     "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|"
     "align_corners|asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize "
     "keep_aspect_ratio_policy=stretch|not_larger|not_smaller axes:ints antialias=0|1 "
     "cubic_coeff_a:float exclude_outside=0|1 extrapolation_value:float"},
};
FI__DEFINE_FAMILY(fi__resize_operators, fi__resize_rows)
