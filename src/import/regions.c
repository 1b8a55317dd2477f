/* Each box is cut into bins, whose size only a run can tell. No primitive loops for a number of
   times that data decide, so each method here does the same work for a bin of any size. */
#include "import/regions.h"

#include "import/interpolation.h"

/* Tensors have the axes of the result, [box, channel, row, column], perhaps behind others. */
enum { FI__BOX_ROWS = 2, FI__BOX_COLUMNS = 3 };

typedef struct fi__boxes {
    const fi__onnx_call *call;
    fi__value x;
    fi__value corners; /* [box, 4]: x1, y1, x2, y2, in pixels */
    fi__value images;  /* [box, 1, 1, 1]: which of the batch */
    fi__shape result;
} fi__boxes;

static void fi__require_boxes(const fi__onnx_call *call, int width) {
    fi__value x = call->in[0], boxes = call->in[1];
    FI__REQUIRE(call, fi__is_float(x->type) && fi__rank(x) == 4,
                "its input is %s of %s, not images of floats", fi_type_name(x->type),
                fi__shape_text(call->job, &x->shape));
    FI__REQUIRE(call, boxes->type == x->type && fi__rank(boxes) == 2 && fi__dim(boxes, 1) == width,
                "its boxes are %s of %s, not rows of %d %s", fi_type_name(boxes->type),
                fi__shape_text(call->job, &boxes->shape), width, fi_type_name(x->type));
    FI__REQUIRE(call, fi__count(x) || !fi__dim(x, 1) || !fi__count(boxes), "its images are empty");
}

static fi__boxes fi__read_boxes(fi__graph *g, const fi__onnx_call *call, fi__value corners,
                                fi__value images, const int64_t *bins) {
    fi__value x = call->in[0];
    int64_t dims[] = {fi__dim(corners, 0), fi__dim(x, 1), bins[0], bins[1]};
    double scale = fi__float_attribute(call, "spatial_scale", 1);
    fi__depend_on_shape(g, call, x);
    /* Gathering from 0, 1, 2... checks the indices. */
    fi__value batch = fi__iota_along(g, FI_I32, fi__dim(x, 0), 0, 4);
    fi__boxes b = {call, x, fi__times(g, fi__widened(g, corners), scale),
                   fi__gather(g, batch, fi__along(g, images, 0, 4), 0),
                   fi__make_shape(g->job, 4, dims)};
    return b;
}

static fi__value fi__box_edge(fi__graph *g, const fi__boxes *b, int axis, bool is_far) {
    return fi__along(g, fi__slice(g, b->corners, 1, 2 * is_far + (axis == FI__BOX_ROWS), 1, 1), 0,
                     4);
}

/* Reads `planes`, [planes, channel, row, column], at the given coordinates. */
static fi__value fi__read_planes(fi__graph *g, fi__value planes, fi__value plane, fi__value row,
                                 fi__value column) {
    static const int channels_first[] = {1, 0, 2, 3};
    int64_t flat[] = {1, fi__dim(planes, 1), 1, fi__count(planes) / fi__dim(planes, 1)};
    const fi__value coordinates[] = {plane, NULL, row, column};
    fi__value index = fi__cast(g, plane, fi__index_type(flat[3]));
    for (int axis = FI__BOX_ROWS; axis <= FI__BOX_COLUMNS; axis++)
        index = fi__add(g, fi__times(g, index, (double)fi__dim(planes, axis)),
                        fi__cast(g, coordinates[axis], index->type));
    fi__value pixels = fi__reshape_to(g, fi__transpose(g, planes, channels_first), 4, flat);
    return fi__gather(g, fi__behind_axes(g, pixels, fi__rank(index) - 4), index,
                      fi__rank(index) - 1);
}

/* ---- RoiAlign: evenly spaced linear samples ---- */

/* Along one axis. */
typedef struct fi__bins {
    int64_t size; /* of the image */
    fi__value starts, length;
    fi__value samples; /* how many each has, as a float */
} fi__bins;

static fi__bins fi__aligned_bins(fi__graph *g, const fi__boxes *b, int axis) {
    const char *transform = "coordinate_transformation_mode";
    bool is_shifted = b->call->opset < 16
                          ? fi__attribute_is(b->call, transform, "half_pixel")
                          : !fi__attribute_is(b->call, transform, "output_half_pixel");
    fi__value start = fi__plus(g, fi__box_edge(g, b, axis, false), -0.5 * is_shifted);
    fi__value extent =
        fi__sub(g, fi__plus(g, fi__box_edge(g, b, axis, true), -0.5 * is_shifted), start);
    if (!is_shifted) extent = fi__with_scalar(g, FI__MAX, extent, 1);
    int64_t count = b->result.dims[axis], ratio = fi__int_attribute(b->call, "sampling_ratio", 0);
    fi__value length = fi__over(g, extent, (double)count);
    fi__bins bins = {
        fi__dim(b->x, axis),
        fi__add(g, start, fi__mul(g, fi__iota_along(g, start->type, count, axis, 4), length)),
        length, ratio ? fi__scalar(g, start->type, (double)ratio) : fi__unary(g, FI__CEIL, length)};
    return bins;
}

static fi__value fi__sample_position(fi__graph *g, const fi__bins *bins, fi__value sample) {
    fi__value offset = fi__mul(g, fi__plus(g, sample, 0.5), bins->length);
    return fi__add(g, bins->starts, fi__div(g, offset, bins->samples));
}

/* The last sample that is not past `position`, or else the first. */
static fi__value fi__sample_before(fi__graph *g, const fi__bins *bins, fi__value position) {
    fi__value spacing = fi__div(g, bins->length, bins->samples);
    fi__value sample = fi__plus(g, fi__div(g, fi__sub(g, position, bins->starts), spacing), -0.5);
    return fi__with_scalar(g, FI__MAX, fi__unary(g, FI__FLOOR, sample), 0);
}

/* A sample up to one pixel outside the image takes the edge, and any other is 0. */
static fi__value fi__sample_counts(fi__graph *g, const fi__bins *bins, fi__value at) {
    return fi__lies_within(g, at, -1, (double)bins->size);
}

typedef struct fi__bin_taps {
    fi__value pixels, weights;
} fi__bin_taps;

static fi__bin_taps fi__taps_of_samples(fi__graph *g, const fi__bins *bins, fi__value samples,
                                        int tap_axis) {
    static const fi__interpolator linear = {1, 0, 1};
    double last = (double)bins->size - 1;
    fi__value at = fi__sample_position(g, bins, samples), inside = fi__clamp(g, at, 0, last);
    fi__value pixels = fi__tap_pixels(g, &linear, inside, tap_axis, fi__index_type(bins->size));
    fi__value weights = fi__tap_weights(g, &linear, inside, tap_axis, 0, at->type);
    fi__bin_taps taps = {fi__clamp(g, pixels, 0, last),
                         fi__zero_unless(g, fi__sample_counts(g, bins, at), weights)};
    return taps;
}

/* With `ratio` samples each way. As in ONNX, the maximum is that of the weighted pixels. */
static fi__value fi__pool_fixed_samples(fi__graph *g, const fi__boxes *b, fi__op op,
                                        int64_t ratio) {
    fi__bin_taps taps[2];
    for (int i = 0; i < 2; i++) {
        fi__bins bins = fi__aligned_bins(g, b, FI__BOX_ROWS + i);
        fi__value samples = fi__iota_along(g, b->corners->type, ratio, 2 * i, 8);
        taps[i] = fi__taps_of_samples(g, &bins, samples, 2 * i + 1);
    }
    fi__value values = fi__read_planes(g, b->x, b->images, taps[0].pixels, taps[1].pixels);
    fi__value terms =
        fi__weigh(g, fi__widened(g, values), fi__mul(g, taps[0].weights, taps[1].weights));
    fi__value y = fi__reduce_leading(g, op, terms, 4);
    return op == FI__ADD ? fi__over(g, y, (double)ratio * (double)ratio) : y;
}

/* With no sampling ratio, samples are over half a pixel apart. So the maximum is found among as
   many as fit in the image and one on each side, of which the last is repeated if need be. */
static fi__bin_taps fi__taps_of_all_samples(fi__graph *g, const fi__bins *bins) {
    fi_type type = bins->starts->type;
    fi__value first = fi__sample_before(g, bins, fi__scalar(g, type, -2));
    fi__value samples = fi__add(g, first, fi__iota_along(g, type, 2 * bins->size + 8, 0, 6));
    samples = fi__binary(g, FI__MIN, samples, fi__plus(g, bins->samples, -1));
    fi__bin_taps taps = fi__taps_of_samples(g, bins, samples, 1);
    taps.weights = fi__zero_unless(g, fi__is_above(g, bins->samples, 0), taps.weights);
    return taps;
}

/* Weights are not negative, so the maximum can be taken along one axis after the other. */
static fi__value fi__largest_of_all_samples(fi__graph *g, const fi__boxes *b) {
    fi__bins rows = fi__aligned_bins(g, b, FI__BOX_ROWS),
             columns = fi__aligned_bins(g, b, FI__BOX_COLUMNS);
    fi__bin_taps down = fi__taps_of_all_samples(g, &rows),
                 across = fi__taps_of_all_samples(g, &columns);
    fi__value every_row = fi__iota_along(g, down.pixels->type, rows.size, FI__BOX_ROWS, 4);
    fi__value y = fi__widened(g, fi__read_planes(g, b->x, b->images, every_row, across.pixels));
    y = fi__reduce(g, FI__MAX, fi__weigh(g, y, across.weights), fi__axes_from(0, 2));
    y = fi__gather(g, y, down.pixels, 2 + FI__BOX_ROWS);
    return fi__reduce_leading(g, FI__MAX, fi__weigh(g, y, down.weights), 2);
}

/* Each pixel's share in the mean of each bin, as [box, bin, pixel], padded for the tensor cores.
   Samples are over half a pixel apart, so five in a row include all that touch a pixel. */
static fi__value fi__pixel_shares(fi__graph *g, const fi__boxes *b, int axis) {
    fi__bins bins = fi__aligned_bins(g, b, axis);
    fi_type type = bins.starts->type;
    int64_t padded = fi__round_up(bins.size, 8),
            upright[] = {b->result.dims[0], b->result.dims[axis], 1};
    bins.starts = fi__reshape_to(g, bins.starts, 3, upright);
    bins.length = fi__along(g, bins.length, 0, 3);
    bins.samples = fi__along(g, bins.samples, 0, 3);
    fi__value pixels = fi__iota(g, type, padded), one = fi__scalar(g, type, 1);
    fi__value first = fi__sample_before(g, &bins, fi__sub(g, pixels, one));
    fi__value samples = fi__add(g, first, fi__iota_along(g, type, 5, 0, 4));
    fi__value at = fi__sample_position(g, &bins, samples);
    fi__value distance =
        fi__unary(g, FI__ABS, fi__sub(g, fi__clamp(g, at, 0, (double)bins.size - 1), pixels));
    fi__value weights = fi__with_scalar(g, FI__MAX, fi__sub(g, one, distance), 0);
    fi__value counts = fi__binary(g, FI__AND, fi__binary(g, FI__LESS, samples, bins.samples),
                                  fi__sample_counts(g, &bins, at));
    weights = fi__zero_unless(g, counts, fi__div(g, weights, bins.samples));
    return fi__cast(g, fi__reduce_leading(g, FI__ADD, weights, 1), b->x->type);
}

/* `pixels` is [1, image and column, channel and row]. Gives [box, row, column and channel]. */
static fi__value fi__apply_shares(fi__graph *g, fi__value pixels, fi__value down,
                                  fi__value across) {
    static const int swapped[] = {0, 2, 1};
    int64_t boxes = fi__dim(down, 0), height = fi__dim(down, 2), columns = fi__dim(across, 1);
    int64_t stacked[] = {1, boxes * columns, fi__dim(pixels, 1)};
    int64_t by_box[] = {boxes, columns * (fi__dim(pixels, 2) / height), height};
    fi__value strips = fi__matmul(g, fi__reshape_to(g, across, 3, stacked), pixels);
    return fi__matmul(g, down, fi__transpose(g, fi__reshape_to(g, strips, 3, by_box), swapped));
}

/* The mean is linear in the pixels and separable, so it is a product for each axis. */
static fi__value fi__mean_of_all_samples(fi__graph *g, const fi__boxes *b) {
    static const int rows_together[] = {1, 2, 0, 3}, swapped[] = {0, 2, 1},
                     channels_first[] = {0, 3, 1, 2};
    const int64_t most_strip_elements = 1 << 27, most_parts = 64;
    const int64_t *dims = b->result.dims, boxes = dims[0], batch = fi__dim(b->x, 0);
    fi__value down = fi__pixel_shares(g, b, FI__BOX_ROWS),
              across = fi__pixel_shares(g, b, FI__BOX_COLUMNS);
    int64_t height = fi__dim(down, 2), width = fi__dim(across, 2);

    /* The images lie side by side, and a box has no share in the others. */
    int64_t by_image[] = {boxes, dims[3], 1, width};
    fi__value is_own = fi__binary(g, FI__EQUAL, b->images, fi__iota_along(g, FI_I32, batch, 2, 4));
    across = fi__zero_unless(g, is_own, fi__reshape_to(g, across, 4, by_image));
    fi__value x = fi__pad_to(g, fi__pad_to(g, b->x, FI__BOX_ROWS, height), FI__BOX_COLUMNS, width);
    int64_t matrix[] = {1, dims[1] * height, batch * width};
    x = fi__transpose(g, fi__reshape_to(g, fi__transpose(g, x, rows_together), 3, matrix), swapped);

    int64_t strips = fi__checked_product(b->call, boxes * dims[3], matrix[1]);
    int64_t each =
        fi__ceil_div(boxes, FI__MIN(fi__ceil_div(strips, most_strip_elements), most_parts));
    fi__values parts = FI__ZERO;
    for (int64_t first = 0; first < boxes; first += each) {
        int64_t count = FI__MIN(each, boxes - first),
                channels_last[] = {count, dims[2], dims[3], dims[1]};
        fi__value part = fi__apply_shares(g, x, fi__slice(g, down, 0, first, count, 1),
                                          fi__slice(g, across, 0, first, count, 1));
        FI__PUSH(g->job, parts, fi__reshape_to(g, part, 4, channels_last));
    }
    return fi__transpose(g, fi__concat(g, parts.items, parts.count, 0), channels_first);
}

fi__value fi__import_roi_align(fi__graph *g, const fi__onnx_call *call) {
    fi__value corners = call->in[1], images = call->in[2];
    int64_t ratio = fi__int_attribute(call, "sampling_ratio", 0);
    int64_t bins[] = {fi__int_attribute(call, "output_height", 1),
                      fi__int_attribute(call, "output_width", 1)};
    fi__require_boxes(call, 4);
    FI__REQUIRE(call, ratio >= 0, "\"sampling_ratio\" is negative");
    FI__REQUIRE(call, fi__rank(images) == 1 && fi__count(images) == fi__dim(corners, 0),
                "batch indices of %s do not fit %lld boxes", fi__shape_text(g->job, &images->shape),
                (long long)fi__dim(corners, 0));
    fi__boxes b = fi__read_boxes(g, call, corners, images, bins);
    if (!fi__elements(&b.result)) return fi__constant(g, b.x->type, &b.result, "");
    fi__op op = fi__attribute_is(call, "mode", "max") ? FI__MAX : FI__ADD;
    fi__value y = ratio           ? fi__pool_fixed_samples(g, &b, op, ratio)
                  : op == FI__MAX ? fi__largest_of_all_samples(g, &b)
                                  : fi__mean_of_all_samples(g, &b);
    return fi__cast(g, y, b.x->type);
}

/* ---- MaxRoiPool: level `k` of an axis holds the maxima of runs of 4^k pixels, and four runs of
   the right level cover a bin. ---- */

enum { FI__RUNS_IN_A_BIN = 4 };

typedef struct fi__bin_cover {
    fi__value level, starts, is_empty;
} fi__bin_cover;

/* The levels of `x`, one after another along its first axis. */
static fi__value fi__running_maxima(fi__graph *g, fi__value x, int axis) {
    fi__values levels = FI__ZERO;
    int64_t size = fi__dim(x, axis);
    FI__PUSH(g->job, levels, x);
    for (int64_t run = 1; run * FI__RUNS_IN_A_BIN < size; run *= FI__RUNS_IN_A_BIN) {
        fi_type type = fi__index_type(size);
        fi__value starts =
            fi__add(g, fi__iota_along(g, type, size, 1 + axis, 5),
                    fi__times(g, fi__iota_along(g, type, FI__RUNS_IN_A_BIN, 0, 5), (double)run));
        starts = fi__with_scalar(g, FI__MIN, starts, (double)size - 1);
        x = fi__reduce_leading(g, FI__MAX,
                               fi__gather(g, fi__behind_axes(g, x, 1), starts, 1 + axis), 1);
        FI__PUSH(g->job, levels, x);
    }
    return fi__concat(g, levels.items, levels.count, 0);
}

/* Ties go away from 0. */
static fi__value fi__rounded_edge(fi__graph *g, const fi__boxes *b, int axis, bool is_far) {
    fi__value edge = fi__box_edge(g, b, axis, is_far);
    return fi__where(g, fi__is_below(g, edge, 0), fi__unary(g, FI__CEIL, fi__plus(g, edge, -0.5)),
                     fi__unary(g, FI__FLOOR, fi__plus(g, edge, 0.5)));
}

static fi__bin_cover fi__cover_bins(fi__graph *g, const fi__boxes *b, int axis) {
    int64_t size = fi__dim(b->x, axis), count = b->result.dims[axis];
    fi_type type = fi__index_type(size);
    fi__value near = fi__rounded_edge(g, b, axis, false);
    fi__value extent = fi__plus(g, fi__sub(g, fi__rounded_edge(g, b, axis, true), near), 1);
    fi__value length = fi__over(g, fi__with_scalar(g, FI__MAX, extent, 1), (double)count);
    fi__value bin = fi__iota_along(g, near->type, count, axis, 4);
    fi__value start = fi__unary(g, FI__FLOOR, fi__mul(g, bin, length));
    fi__value end = fi__unary(g, FI__CEIL, fi__mul(g, fi__plus(g, bin, 1), length));
    start = fi__cast(g, fi__clamp(g, fi__add(g, near, start), 0, (double)size), type);
    end = fi__cast(g, fi__clamp(g, fi__add(g, near, end), 0, (double)size), type);

    fi__value level = fi__scalar(g, type, 0), run = fi__scalar(g, type, 1);
    for (int64_t longer = FI__RUNS_IN_A_BIN; longer < size; longer *= FI__RUNS_IN_A_BIN) {
        fi__value needs_it = fi__is_above(g, fi__sub(g, end, start), (double)longer);
        level = fi__add(g, level, fi__cast(g, needs_it, type));
        run = fi__where(g, needs_it, fi__scalar(g, type, (double)longer), run);
    }
    fi__value runs = fi__iota_along(g, type, FI__RUNS_IN_A_BIN, axis - FI__BOX_ROWS, 6);
    fi__value starts =
        fi__binary(g, FI__MIN, fi__add(g, start, fi__mul(g, runs, run)), fi__sub(g, end, run));
    fi__bin_cover cover = {level, fi__with_scalar(g, FI__MAX, starts, 0),
                           fi__binary(g, FI__LESS_EQUAL, end, start)};
    return cover;
}

fi__value fi__import_max_roi_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], boxes = call->in[1];
    fi__integers bins = fi__ints_attribute(call, "pooled_shape");
    fi__require_boxes(call, 5);
    FI__REQUIRE(call, bins.count == 2, "\"pooled_shape\" has %d entries, not 2", bins.count);
    fi__boxes b = fi__read_boxes(g, call, fi__slice(g, boxes, 1, 1, 4, 1),
                                 fi__cast(g, fi__slice(g, boxes, 1, 0, 1, 1), FI_I64), bins.items);
    if (!fi__elements(&b.result)) return fi__constant(g, x->type, &b.result, "");
    fi__value tall = fi__running_maxima(g, x, FI__BOX_ROWS);
    fi__bin_cover down = fi__cover_bins(g, &b, FI__BOX_ROWS),
                  across = fi__cover_bins(g, &b, FI__BOX_COLUMNS);
    fi__value plane =
        fi__add(g, fi__times(g, fi__cast(g, across.level, FI_I32), (double)fi__dim(tall, 0)),
                fi__times(g, fi__cast(g, down.level, FI_I32), (double)fi__dim(x, 0)));
    fi__value runs = fi__read_planes(g, fi__running_maxima(g, tall, FI__BOX_COLUMNS),
                                     fi__add(g, plane, b.images), down.starts, across.starts);
    return fi__where(g, fi__binary(g, FI__OR, down.is_empty, across.is_empty),
                     fi__scalar(g, x->type, 0), fi__reduce_leading(g, FI__MAX, runs, 2));
}
