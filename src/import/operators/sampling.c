/* Operators that read an image where their other inputs say. */
#include "import/operators/interpolation.h"
#include "import/operators/windows.h"

typedef enum fi__border { FI__ZERO_BORDER, FI__EDGE_BORDER, FI__MIRRORED_BORDER } fi__border;

typedef struct fi__sampler {
    fi__interpolator kernel;
    fi__border border;
    bool aligns_corners; /* the image ends at the centres of its outer pixels, not at their edges */
} fi__sampler;

static fi__value fi__mirrored_pixels(fi__graph *g, const fi__sampler *s, fi__value pixels,
                                     fi__size size) {
    /* Whether the outer pixel comes twice. */
    int repeated = !s->aligns_corners || fi__guard_is(size, 1);
    fi__size period = fi__size_times(fi__size_plus(size, repeated - 1), 2);
    fi__value image = fi__plus(g, fi__neg(g, pixels), -repeated);
    pixels = fi__with_size(g, FI__REM, fi__binary(g, FI__MAX, pixels, image), period);
    image = fi__sub(g, fi__size_value(g, pixels->type, fi__size_plus(period, -repeated)), pixels);
    return fi__binary(g, FI__MIN, pixels, image);
}

/* The last `spatial` axes of `x` become one axis of points. Each of `positions` gives one
   coordinate of those, in pixels, and broadcasts to the result. */
static fi__value fi__sample_points(fi__graph *g, const fi__sampler *s, fi__value x, int spatial,
                                   const fi__value *positions) {
    int first = fi__rank(x) - spatial;
    fi__shape flat = fi__make_shape(g->job, first, x->shape.dims);
    fi__append_dim(g->job, &flat, fi__span(&x->shape, first, fi__rank(x)));
    fi_type type = fi__index_type(flat.dims[first]);
    fi__value index = NULL, product = NULL;
    for (int i = 0; i < spatial; i++) {
        fi__size size = fi__dim(x, first + i);
        fi__value at = fi__with_rank(g, positions[i], spatial + fi__rank(positions[i]));
        fi__value pixels = fi__tap_pixels(g, &s->kernel, at, i, type);
        pixels = s->border == FI__MIRRORED_BORDER ? fi__mirrored_pixels(g, s, pixels, size)
                                                  : fi__clamp_to_axis(g, pixels, size);
        fi__size weighted = s->border == FI__ZERO_BORDER ? size : fi__fixed(0);
        fi__value weights = fi__tap_weights(g, &s->kernel, at, i, weighted, x->type);
        index = i ? fi__add(g, fi__times_size(g, index, size), pixels) : pixels;
        product = i ? fi__mul(g, product, weights) : weights;
    }
    fi__value pixels = fi__with_rank(g, fi__reshape(g, x, &flat), spatial + flat.rank);
    fi__value values = fi__gather(g, pixels, index, spatial + first);
    return fi__reduce_leading(g, FI__ADD, fi__weigh(g, values, product), spatial);
}

/* ---- GridSample and AffineGrid. Coordinates run from -1 to 1, the last axis first. ---- */

static fi__sampler fi__read_sampler(const fi__onnx_call *call) {
    fi__sampler s = {{1, -0.75, false, FI__ZERO},
                     FI__ZERO_BORDER,
                     fi__int_attribute(call, "align_corners", 0) != 0};
    if (fi__attribute_is(call, "mode", "nearest")) s.kernel.radius = 0;
    if (strstr(fi__string_attribute(call, "mode", ""), "cubic")) s.kernel.radius = 2;
    if (fi__attribute_is(call, "padding_mode", "border")) s.border = FI__EDGE_BORDER;
    if (fi__attribute_is(call, "padding_mode", "reflection")) s.border = FI__MIRRORED_BORDER;
    return s;
}

static fi__value fi__grid_to_pixels(fi__graph *g, const fi__sampler *s, fi__value at,
                                    fi__size size) {
    fi__size extent = fi__size_plus(size, -s->aligns_corners);
    at = fi__times_real(g, fi__plus(g, at, 1), fi__ratio(extent, fi__fixed(2)));
    return s->aligns_corners ? at : fi__plus(g, at, -0.5);
}

static fi__value fi__import_grid_sample(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], grid = call->in[1], positions[FI_MAX_RANK];
    int spatial = fi__rank(x) - 2;
    FI__REQUIRE(call,
                spatial > 0 && fi__is_float(grid->type) && fi__rank(grid) == fi__rank(x) &&
                    fi__guard_equal(fi__dim(grid, 0), fi__dim(x, 0)) &&
                    fi__guard_is(fi__dim(grid, spatial + 1), spatial),
                "a %s grid of %s does not fit input of %s", fi_type_name(grid->type),
                fi__dims_text(call, grid), fi__dims_text(call, x));
    fi__sampler s = fi__read_sampler(call);
    fi__size points[] = {fi__dim(x, 0), fi__fixed(1), fi__span(&grid->shape, 1, spatial + 1)};
    fi__shape shape = fi__make_shape(g->job, 2, x->shape.dims);
    for (int i = 0; i < spatial; i++) {
        fi__value at = fi__fixed_slice(g, grid, spatial + 1, spatial - 1 - i, 1);
        at = fi__widened(g, fi__reshape_to(g, at, 3, points));
        positions[i] = fi__grid_to_pixels(g, &s, at, fi__dim(x, 2 + i));
        fi__append_dim(g->job, &shape, fi__dim(grid, 1 + i));
    }
    fi__value y = fi__sample_points(g, &s, fi__widened(g, x), spatial, positions);
    return fi__reshape(g, fi__cast(g, y, x->type), &shape);
}

/* The coordinate of each pixel along `axis` of `rank` axes. */
static fi__value fi__pixels_to_grid(fi__graph *g, fi_type type, fi__size size, bool aligns_corners,
                                    int axis, int rank) {
    fi__size extent = fi__size_max(fi__size_plus(size, -aligns_corners), fi__fixed(1));
    fi__value at = fi__iota_along(g, type, size, axis, rank);
    at = fi__times_real(g, at, fi__ratio(fi__fixed(2), extent));
    return aligns_corners
               ? fi__plus(g, at, -1)
               : fi__plus_real(g, at, fi__ratio(fi__size_sub(fi__fixed(1), extent), extent));
}

/* Sums of products rather than a MATMUL, whose rounded operands would move the points. */
static fi__value fi__import_affine_grid(fi__graph *g, const fi__onnx_call *call) {
    fi__value theta = call->in[0];
    fi__sizes sizes = fi__known_sizes(call, 1, "size");
    fi__shape image = fi__make_shape(g->job, sizes.count, sizes.items);
    int spatial = image.rank - 2;
    bool aligns_corners = fi__int_attribute(call, "align_corners", 0) != 0;
    fi__shape expected = {3, {image.dims[0], fi__fixed(spatial), fi__fixed(spatial + 1)}};
    FI__REQUIRE(call,
                spatial > 0 && fi__is_float(theta->type) &&
                    fi__guard_same_shape(&theta->shape, &expected),
                "%s matrices of %s do not fit a size of %s", fi_type_name(theta->type),
                fi__dims_text(call, theta), fi__shape_text(g->job, &image));
    fi__shape column = image;
    for (int axis = 1; axis < image.rank; axis++)
        column.dims[axis] = fi__fixed(axis > spatial ? spatial : 1);
    fi__value wide = fi__widened(g, theta);
    fi__value y = fi__reshape(g, fi__fixed_slice(g, wide, 2, spatial, 1), &column);
    for (int i = 0; i < spatial; i++) {
        fi__value at =
            fi__pixels_to_grid(g, wide->type, image.dims[2 + i], aligns_corners, 1 + i, image.rank);
        fi__value factors =
            fi__reshape(g, fi__fixed_slice(g, wide, 2, spatial - 1 - i, 1), &column);
        y = fi__add(g, y, fi__mul(g, factors, at));
    }
    return fi__cast(g, y, theta->type);
}

/* ---- DeformConv ---- */

/* Input `input`, with `each` numbers for a tap, as [N, offset group, tap, each, window]. */
static fi__value fi__per_tap_input(fi__graph *g, const fi__onnx_call *call, const fi__sliding *s,
                                   int input, int64_t each) {
    fi__value x = call->in[input], filter = call->in[1];
    fi__size dims[] = {fi__dim(call->in[0], 0),
                       fi__fixed(fi__int_attribute(call, "offset_group", 1)),
                       fi__span(&filter->shape, 2, fi__rank(filter)), fi__fixed(each),
                       fi__span(&x->shape, 2, fi__rank(x))};
    fi__shape split = fi__make_shape(g->job, 5, dims),
              expected = {2, {dims[0], fi__span(&split, 1, 4)}};
    for (int i = 0; i < s->spatial; i++) fi__append_dim(g->job, &expected, s->extents[i]);
    FI__REQUIRE(call, x->type == filter->type && fi__guard_same_shape(&x->shape, &expected),
                "input \"%s\" is %s of %s, not %s of %s", call->node->inputs[input],
                fi_type_name(x->type), fi__dims_text(call, x), fi_type_name(filter->type),
                fi__shape_text(g->job, &expected));
    return fi__widened(g, fi__reshape(g, x, &split));
}

/* [N, offset group, 1, taps and windows] */
static fi__value fi__per_tap_points(fi__graph *g, fi__value x) {
    fi__size dims[] = {fi__dim(x, 0), fi__dim(x, 1), fi__fixed(1),
                       fi__size_mul(fi__dim(x, 2), fi__dim(x, 4))};
    return fi__reshape_to(g, x, 4, dims);
}

/* Coordinate `i` of each tap of each window before its offset, as [tap, 1, window]. */
static fi__value fi__regular_positions(fi__graph *g, const fi__sliding *s, int i, fi_type type) {
    int rank = 2 * s->spatial;
    fi__value tap = fi__iota_along(g, type, s->taps[i], i, rank);
    fi__value window = fi__iota_along(g, type, s->extents[i], s->spatial + i, rank);
    fi__value at = fi__add(g, fi__times(g, tap, (double)s->rule.dilation[i]),
                           fi__times(g, window, (double)s->rule.stride[i]));
    fi__shape all = fi__make_shape(g->job, s->spatial, s->taps);
    for (int axis = 0; axis < s->spatial; axis++) fi__append_dim(g->job, &all, s->extents[axis]);
    fi__size dims[] = {fi__span(&all, 0, s->spatial), fi__fixed(1),
                       fi__span(&all, s->spatial, rank)};
    return fi__reshape_to(g, fi__broadcast(g, fi__minus_size(g, at, s->rule.pad[i]), &all), 3,
                          dims);
}

/* What the taps meet, as [N, offset group, channel, taps and windows]. */
static fi__value fi__deformed_windows(fi__graph *g, const fi__onnx_call *call,
                                      const fi__sliding *s) {
    static const fi__sampler linear = {{1, 0, false, FI__ZERO}, FI__ZERO_BORDER, false};
    fi__value x = call->in[0], positions[FI__MAX_SPATIAL];
    fi__size groups = fi__fixed(fi__int_attribute(call, "offset_group", 1));
    FI__REQUIRE(call, fi__guard_multiple(fi__dim(x, 1), groups),
                "%lld channels do not make %lld offset groups", (long long)fi__actual_dim(x, 1),
                (long long)groups.value);
    fi__value offsets = fi__per_tap_input(g, call, s, 2, s->spatial);
    fi__shape grouped = {3, {fi__dim(x, 0), groups, fi__size_div(fi__dim(x, 1), groups)}};
    for (int i = 0; i < s->spatial; i++) {
        fi__value regular = fi__regular_positions(g, s, i, offsets->type);
        positions[i] =
            fi__per_tap_points(g, fi__add(g, regular, fi__fixed_slice(g, offsets, 3, i, 1)));
        fi__append_dim(g->job, &grouped, fi__dim(x, 2 + i));
    }
    fi__value image = fi__reshape(g, fi__widened(g, x), &grouped);
    fi__value y = fi__sample_points(g, &linear, image, s->spatial, positions);
    if (call->in[4]) y = fi__mul(g, y, fi__per_tap_points(g, fi__per_tap_input(g, call, s, 4, 1)));
    return fi__cast(g, y, x->type);
}

/* Deformable im2col: the samples make an image with a row for each tap, which a CONV then sums. */
static fi__value fi__import_deform_conv(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], filter = call->in[1];
    FI__REQUIRE(call, fi__is_float(x->type) && fi__rank(filter) == fi__rank(x),
                "a filter of %s does not fit %s input of %s", fi__dims_text(call, filter),
                fi_type_name(x->type), fi__dims_text(call, x));
    fi__sliding s = fi__forward_sliding(call, &x->shape, &filter->shape);
    fi__size taps = fi__span(&filter->shape, 2, fi__rank(filter));
    fi__size upright[] = {fi__dim(filter, 0), fi__dim(filter, 1), taps, fi__fixed(1)};
    fi__shape shape = {2, {fi__dim(x, 0), fi__dim(filter, 0)}};
    for (int i = 0; i < s.spatial; i++) fi__append_dim(g->job, &shape, s.extents[i]);
    fi__size extents[] = {fi__fixed(1), fi__span(&shape, 2, shape.rank)};
    fi__size rows[] = {fi__dim(x, 0), fi__dim(x, 1), taps, extents[1]};
    fi__conv_rule rule = {{fi__fixed(0)}, {1, 1}, {1, 1}, s.rule.groups, false};
    fi__value windows = fi__reshape_to(g, fi__deformed_windows(g, call, &s), 4, rows);
    fi__value y = fi__conv(g, windows, fi__reshape_to(g, filter, 4, upright), &rule, extents);
    return fi__reshape(g, fi__add_channel_bias(g, call, y, call->in[3]), &shape);
}

static const fi__operator fi__sampling_rows[] = {
    {"GridSample", fi__import_grid_sample, 0, 16, 2, 2, 1, 0,
     "align_corners=0|1 padding_mode=zeros|border|reflection "
     "mode=nearest|linear|cubic|bilinear|bicubic"},
    {"AffineGrid", fi__import_affine_grid, 0, 20, 2, 2, 1, FI__KNOWN(1), "align_corners=0|1"},
    {"DeformConv", fi__import_deform_conv, 0, 19, 3, 5, 1, 0,
     "dilations:sizes group:size kernel_shape:window offset_group:size pads:margins "
     "strides:sizes"},
};
FI__DEFINE_FAMILY(fi__sampling_operators, fi__sampling_rows)
