/* Resize and Upsample: one axis at a time, as index arithmetic and gathers. Coordinates are worked
   out in float32, in the order that ONNX Runtime uses, so that ties fall on the same pixel. */
#include "import/operator.h"

#include "base/text.h"

#include <math.h>

typedef struct fi__resizing {
    const fi__onnx_call *call;
    const char *transform, *rounding;
    float scales[FI_MAX_RANK];
    int64_t sizes[FI_MAX_RANK]; /* of the result */
} fi__resizing;

static bool fi__transform_is(const fi__resizing *r, const char *name) {
    return fi__equal_strings(r->transform, name);
}

/* ---- Sizes ---- */

static int64_t fi__scaled_size(const fi__onnx_call *call, float size) {
    FI__REQUIRE(call, size <= (float)FI__MAX_ELEMENTS, "a size of %g is too large", size);
    return (int64_t)size;
}

static void fi__resize_by_scales(fi__resizing *r, fi__ints axes, fi__value scales) {
    const fi__onnx_call *call = r->call;
    FI__REQUIRE(call, scales->type == FI_F32 && fi__count(scales) == axes.count,
                "\"scales\" must hold %d float32 numbers", axes.count);
    for (int i = 0; i < axes.count; i++) {
        int axis = axes.items[i];
        float scale = r->scales[axis] = (float)fi__read_number(FI_F32, scales->data, i).real;
        FI__REQUIRE(call, scale > 0, "a scale of %g is not positive", scale);
        if (scale != 1) r->sizes[axis] = fi__scaled_size(call, scale * (float)r->sizes[axis]);
    }
}

static void fi__resize_to_sizes(fi__resizing *r, fi__ints axes, fi__integers sizes) {
    const fi__onnx_call *call = r->call;
    FI__REQUIRE(call, sizes.count == axes.count, "\"sizes\" has %d entries, not %d", sizes.count,
                axes.count);
    fi__shape wanted = fi__make_shape(call->job, sizes.count, sizes.items);
    float least = INFINITY, most = 0;
    for (int i = 0; i < axes.count; i++) {
        int axis = axes.items[i];
        FI__REQUIRE(call, r->sizes[axis] || !wanted.dims[i], "axis %d is empty", axis);
        r->scales[axis] = r->sizes[axis] ? (float)wanted.dims[i] / (float)r->sizes[axis] : 1;
        r->sizes[axis] = wanted.dims[i];
        least = FI__MIN(least, r->scales[axis]);
        most = FI__MAX(most, r->scales[axis]);
    }
    bool fits_inside = fi__attribute_is(call, "keep_aspect_ratio_policy", "not_larger");
    if (!fits_inside && !fi__attribute_is(call, "keep_aspect_ratio_policy", "not_smaller")) return;
    FI__EACH (int, axis, axes) {
        float scale = r->scales[*axis] = fits_inside ? least : most;
        r->sizes[*axis] = fi__scaled_size(call, roundf(scale * (float)fi__dim(call->in[0], *axis)));
    }
}

/* ---- Sampling ---- */

/* Where each coordinate of the result falls in the input. */
static fi__value fi__source_positions(fi__graph *g, const fi__resizing *r, fi__value x, int axis) {
    float from = (float)fi__dim(x, axis), to = (float)r->sizes[axis], scale = r->scales[axis];
    fi__value at = fi__iota_along(g, FI_F32, r->sizes[axis], axis, fi__rank(x));
    if (fi__transform_is(r, "asymmetric")) return fi__over(g, at, scale);
    if (fi__transform_is(r, "align_corners"))
        return to == 1 ? at : fi__over(g, fi__times(g, at, from - 1), to - 1);
    if (fi__transform_is(r, "pytorch_half_pixel") && to == 1) return at;
    if (fi__transform_is(r, "half_pixel_symmetric")) {
        float offset = from / 2 * (1 - to / (scale * from));
        fi__value centre = fi__over(g, fi__plus(g, fi__cast(g, at, FI_F64), 0.5), scale);
        return fi__cast(g, fi__plus(g, fi__plus(g, centre, offset), -0.5), FI_F32);
    }
    fi__value centre = fi__over(g, fi__plus(g, at, 0.5), scale);
    return fi__transform_is(r, "tf_half_pixel_for_nn") ? centre : fi__plus(g, centre, -0.5);
}

/* `at` holds whole floats. Those outside the input get its edge. */
static fi__value fi__pixels_at(fi__graph *g, fi__value x, fi__value at, int axis) {
    fi__value indices = fi__cast(g, at, fi__index_type(fi__dim(x, axis)));
    return fi__gather(g, x, fi__clamp(g, indices, 0, (double)fi__dim(x, axis) - 1), axis);
}

static fi__value fi__sample_nearest(fi__graph *g, const fi__resizing *r, fi__value x, int axis) {
    fi__value at = fi__source_positions(g, r, x, axis), below = fi__unary(g, FI__FLOOR, at);
    /* Before opset 11, shrinking rounds up. */
    if (fi__equal_strings(r->rounding, "ceil") || (r->call->opset < 11 && r->scales[axis] < 1))
        return fi__pixels_at(g, x, fi__unary(g, FI__CEIL, at), axis);
    if (fi__equal_strings(r->rounding, "floor")) return fi__pixels_at(g, x, below, axis);
    /* A position this near the middle is a tie that rounding has nudged. */
    double slack = fi__equal_strings(r->rounding, "round_prefer_ceil") ? -1e-6 : 1e-6;
    fi__value is_low = fi__is_below(g, fi__sub(g, at, below), 0.5 + slack);
    return fi__pixels_at(g, x, fi__where(g, is_low, below, fi__plus(g, below, 1)), axis);
}

static fi__value fi__sample_linear(fi__graph *g, const fi__resizing *r, fi__value x, int axis) {
    fi__value at =
        fi__clamp(g, fi__source_positions(g, r, x, axis), 0, (double)fi__dim(x, axis) - 1);
    fi__value below = fi__unary(g, FI__FLOOR, at);
    fi__value share = fi__cast(g, fi__sub(g, at, below), x->type);
    fi__value rest = fi__sub(g, fi__scalar(g, x->type, 1), share);
    fi__value low = fi__mul(g, fi__pixels_at(g, x, below, axis), rest);
    return fi__add(g, low, fi__mul(g, fi__pixels_at(g, x, fi__plus(g, below, 1), axis), share));
}

/* Keys' cubic kernel at distance `d`, which is at most 1 if `is_inner`, and from 1 to 2 if not. */
static fi__value fi__cubic_weight(fi__graph *g, fi__value d, double a, bool is_inner) {
    const double inner[] = {a + 2, -(a + 3), 0, 1}, outer[] = {a, -5 * a, 8 * a, -4 * a};
    const double *coefficients = is_inner ? inner : outer;
    fi__value weight = fi__scalar(g, d->type, coefficients[0]);
    for (int i = 1; i < 4; i++) weight = fi__plus(g, fi__mul(g, weight, d), coefficients[i]);
    return weight;
}

static fi__value fi__sample_cubic(fi__graph *g, const fi__resizing *r, fi__value x, int axis) {
    double a = fi__float_attribute(r->call, "cubic_coeff_a", -0.75);
    bool excludes_outside = fi__int_attribute(r->call, "exclude_outside", 0) != 0;
    fi__value at = fi__source_positions(g, r, x, axis), below = fi__unary(g, FI__FLOOR, at);
    fi__value sum = NULL, total_weight = NULL;
    for (int tap = -1; tap <= 2; tap++) {
        fi__value pixel = fi__plus(g, below, tap);
        fi__value distance = fi__cast(g, fi__unary(g, FI__ABS, fi__sub(g, at, pixel)), x->type);
        fi__value weight = fi__cubic_weight(g, distance, a, tap == 0 || tap == 1);
        if (excludes_outside) {
            fi__value inside = fi__clamp(g, pixel, 0, (double)fi__dim(x, axis) - 1);
            weight =
                fi__mul(g, weight, fi__cast(g, fi__binary(g, FI__EQUAL, pixel, inside), x->type));
            total_weight = sum ? fi__add(g, total_weight, weight) : weight;
        }
        fi__value term = fi__mul(g, fi__pixels_at(g, x, pixel, axis), weight);
        sum = sum ? fi__add(g, sum, term) : term;
    }
    return excludes_outside ? fi__div(g, sum, total_weight) : sum;
}

/* Whether nearest sampling merely repeats each pixel of this axis. */
static bool fi__resize_repeats(const fi__resizing *r, int axis) {
    float scale = r->scales[axis];
    if (scale != floorf(scale) || fi__transform_is(r, "align_corners")) return false;
    if ((double)r->sizes[axis] != scale * (double)fi__dim(r->call->in[0], axis)) return false;
    if (fi__transform_is(r, "asymmetric") || fi__transform_is(r, "tf_half_pixel_for_nn"))
        return fi__equal_strings(r->rounding, "floor");
    return fi__starts_with(r->rounding, "round");
}

static fi__value fi__resample(fi__graph *g, const fi__resizing *r) {
    fi__value x = r->call->in[0];
    fi__shape shape = fi__make_shape(g->job, fi__rank(x), r->sizes);
    if (fi__same_shape(&shape, &x->shape)) return x;
    if (!fi__elements(&shape)) return fi__constant(g, x->type, &shape, "");
    bool is_linear = fi__attribute_is(r->call, "mode", "linear");
    bool is_cubic = fi__attribute_is(r->call, "mode", "cubic");
    if (is_cubic && !fi__is_float(x->type))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED, "cubic mode does not take %s",
                 fi_type_name(x->type));
    fi__value y = is_linear || is_cubic ? fi__widened(g, x) : x;
    int64_t repeats[FI_MAX_RANK];
    for (int axis = 0; axis < fi__rank(x); axis++) {
        repeats[axis] = 1;
        if (r->scales[axis] == 1 && r->sizes[axis] == fi__dim(x, axis)) continue;
        if (is_linear) y = fi__sample_linear(g, r, y, axis);
        else if (is_cubic) y = fi__sample_cubic(g, r, y, axis);
        else if (fi__resize_repeats(r, axis)) repeats[axis] = (int64_t)r->scales[axis];
        else y = fi__sample_nearest(g, r, y, axis);
    }
    return fi__repeat(g, fi__cast(g, y, x->type), repeats, true);
}

/* ---- Operators ---- */

static fi__resizing fi__unchanged_sizes(const fi__onnx_call *call, const char *transform,
                                        const char *rounding) {
    fi__resizing r = {call, transform, rounding, FI__ZERO, FI__ZERO};
    for (int axis = 0; axis < fi__rank(call->in[0]); axis++) {
        r.scales[axis] = 1;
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
    fi__ints axes = fi__resolve_axes(call, fi__ints_attribute(call, "axes"), fi__rank(call->in[0]));
    fi__integers sizes = fi__known_integers(call, 3, "sizes");
    bool has_scales = call->in[2] && fi__count(call->in[2]);
    FI__REQUIRE(call, has_scales != (sizes.count > 0), "it needs either \"scales\" or \"sizes\"");
    if (has_scales) fi__resize_by_scales(&r, axes, call->in[2]);
    else fi__resize_to_sizes(&r, axes, sizes);
    return fi__resample(g, &r);
}

const fi__operator *fi__resize_operators(int *count) {
    /* Only tf_crop_and_resize, which is refused, reads input 1 and the extrapolation value. */
    static const fi__operator rows[] = {
        {"Upsample", fi__import_upsample, 0, 7, 1, 2, 1, FI__KNOWN(1),
         "mode=nearest|linear scales:floats"},
        {"Resize", fi__import_upsample, 0, 10, 2, 2, 1, FI__KNOWN(1), "mode=nearest|linear"},
        {"Resize", fi__import_resize, 0, 11, 1, 4, 1, FI__KNOWN(2) | FI__KNOWN(3),
         "mode=nearest|linear|cubic nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
         "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|"
         "align_corners|asymmetric|tf_half_pixel_for_nn "
         "keep_aspect_ratio_policy=stretch|not_larger|not_smaller axes:ints antialias=0 "
         "cubic_coeff_a:float exclude_outside=0|1 extrapolation_value:float"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
