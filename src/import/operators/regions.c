/* RoiAlign and MaxRoiPool: each box is cut into bins, for FI__REGIONS to pool. */
#include "import/operators/operator.h"

typedef struct fi__boxes {
    const fi__onnx_call *call;
    fi__value corners; /* [box, 4]: x1, y1, x2, y2 */
    fi__value images;
    const int64_t *bin_counts; /* down and across */
} fi__boxes;

/* One axis of the boxes. Its values are [box, bin or 1, 1], in pixels. */
typedef struct fi__box_axis {
    fi__value lower, upper, bin;
    int64_t bin_count;
    fi__size size;
} fi__box_axis;

typedef struct fi__bins {
    fi__value start, length, samples;
} fi__bins;

typedef fi__bins fi__cutter(fi__graph *g, const fi__onnx_call *call, const fi__box_axis *axis);

static void fi__require_boxes(const fi__onnx_call *call, int width) {
    fi__value x = call->in[0], boxes = call->in[1];
    fi__require_floats(call, x, fi__rank(x) == 4, "images of floats");
    FI__REQUIRE(call,
                boxes->type == x->type && fi__rank(boxes) == 2 &&
                    fi__guard_is(fi__dim(boxes, 1), width),
                "its boxes are %s of %s, not rows of %d %s", fi_type_name(boxes->type),
                fi__dims_text(call, boxes), width, fi_type_name(x->type));
    FI__REQUIRE(call, !fi__is_empty(x) || fi__guard_is(fi__dim(x, 1), 0) || fi__is_empty(boxes),
                "its images are empty");
}

/* `down` is 1 for rows, and 0 for columns. */
static fi__value fi__cut_boxes(fi__graph *g, const fi__boxes *b, fi__cutter *cut, int down) {
    fi__value corners =
        fi__times(g, fi__widened(g, b->corners), fi__float_attribute(b->call, "spatial_scale", 1));
    int64_t count = b->bin_counts[!down];
    fi__box_axis axis = {fi__along(g, fi__fixed_slice(g, corners, 1, down, 1), 0, 3),
                         fi__along(g, fi__fixed_slice(g, corners, 1, 2 + down, 1), 0, 3),
                         fi__iota_along(g, corners->type, fi__fixed(count), 1, 3), count,
                         fi__dim(b->call->in[0], 3 - down)};
    fi__bins bins = cut(g, b->call, &axis);
    fi__shape shape = {3, {fi__dim(corners, 0), fi__fixed(count), fi__fixed(1)}};
    const fi__value columns[] = {fi__broadcast(g, bins.start, &shape),
                                 fi__broadcast(g, bins.length, &shape),
                                 fi__broadcast(g, bins.samples, &shape)};
    return fi__concat(g, columns, FI__COUNT(columns), 2);
}

static fi__value fi__pool_boxes(fi__graph *g, const fi__boxes *b, fi__cutter *cut,
                                fi__pooling pooling) {
    static const int channels_last[] = {0, 2, 3, 1}, channels_first[] = {0, 3, 1, 2};
    fi__value x = b->call->in[0];
    const fi__value inputs[] = {
        fi__transpose(g, x, channels_last),
        fi__cast(g, fi__index_below(g, fi__along(g, b->images, 0, 1), fi__dim(x, 0)), FI_I32),
        fi__cut_boxes(g, b, cut, 1), fi__cut_boxes(g, b, cut, 0)};
    fi__size dims[] = {fi__dim(b->corners, 0), fi__fixed(b->bin_counts[0]),
                       fi__fixed(b->bin_counts[1]), fi__dim(x, 1)};
    fi__shape shape = fi__make_shape(g->job, 4, dims);
    fi__node draft = fi__draft(FI__REGIONS, x->type, &shape, inputs, FI__REGIONS_INPUTS);
    draft.as.pooling = pooling;
    return fi__transpose(g, fi__finish(g, &draft), channels_first);
}

/* ---- RoiAlign ---- */

static fi__bins fi__aligned_bins(fi__graph *g, const fi__onnx_call *call,
                                 const fi__box_axis *axis) {
    const char *transform = "coordinate_transformation_mode";
    bool is_shifted = call->opset < 16 ? fi__attribute_is(call, transform, "half_pixel")
                                       : !fi__attribute_is(call, transform, "output_half_pixel");
    fi__value start = fi__plus(g, axis->lower, -0.5 * is_shifted);
    fi__value extent = fi__sub(g, fi__plus(g, axis->upper, -0.5 * is_shifted), start);
    if (!is_shifted) extent = fi__with_scalar(g, FI__MAX, extent, 1);
    int64_t ratio = fi__int_attribute(call, "sampling_ratio", 0);
    fi__value length = fi__over(g, extent, (double)axis->bin_count);
    fi__bins bins = {fi__add(g, start, fi__mul(g, axis->bin, length)), length,
                     ratio ? fi__scalar(g, start->type, (double)ratio)
                           : fi__unary(g, FI__CEIL, length)};
    return bins;
}

static fi__value fi__import_roi_align(fi__graph *g, const fi__onnx_call *call) {
    int64_t ratio = fi__int_attribute(call, "sampling_ratio", 0);
    int64_t bins[] = {fi__int_attribute(call, "output_height", 1),
                      fi__int_attribute(call, "output_width", 1)};
    fi__boxes b = {call, call->in[1], call->in[2], bins};
    fi__require_boxes(call, 4);
    FI__REQUIRE(call, ratio >= 0 && ratio <= FI__MOST_CLOSE_SAMPLES,
                "\"sampling_ratio\" is negative or too large");
    FI__REQUIRE(call,
                fi__rank(b.images) == 1 &&
                    fi__guard_equal(fi__count(b.images), fi__dim(b.corners, 0)),
                "batch indices of %s do not fit %lld boxes", fi__dims_text(call, b.images),
                (long long)fi__actual_dim(b.corners, 0));
    bool is_max = fi__attribute_is(call, "mode", "max");
    return fi__pool_boxes(g, &b, fi__aligned_bins, is_max ? FI__LARGEST_TERM : FI__MEAN_OF_SAMPLES);
}

/* ---- MaxRoiPool ---- */

/* Ties go away from 0. */
static fi__value fi__rounded_edge(fi__graph *g, fi__value edge) {
    return fi__where(g, fi__is_below(g, edge, 0), fi__unary(g, FI__CEIL, fi__plus(g, edge, -0.5)),
                     fi__unary(g, FI__FLOOR, fi__plus(g, edge, 0.5)));
}

/* With a sample on each pixel. */
static fi__bins fi__whole_pixel_bins(fi__graph *g, const fi__onnx_call *call,
                                     const fi__box_axis *axis) {
    (void)call;
    fi__value lower = fi__rounded_edge(g, axis->lower);
    fi__value extent = fi__plus(g, fi__sub(g, fi__rounded_edge(g, axis->upper), lower), 1);
    fi__value length = fi__over(g, fi__with_scalar(g, FI__MAX, extent, 1), (double)axis->bin_count);
    fi__value start = fi__unary(g, FI__FLOOR, fi__mul(g, axis->bin, length));
    fi__value end = fi__unary(g, FI__CEIL, fi__mul(g, fi__plus(g, axis->bin, 1), length));
    fi__size edges = fi__size_plus(axis->size, 1);
    start = fi__clamp_to_axis(g, fi__add(g, lower, start), edges);
    end = fi__clamp_to_axis(g, fi__add(g, lower, end), edges);
    fi__bins bins = {fi__plus(g, start, -0.5), fi__sub(g, end, start), fi__sub(g, end, start)};
    return bins;
}

static fi__value fi__import_max_roi_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__integers bins = fi__ints_attribute(call, "pooled_shape");
    fi__require_boxes(call, 5);
    fi__require_entries(call, "pooled_shape", bins.count, 2);
    fi__boxes b = {call, fi__fixed_slice(g, call->in[1], 1, 1, 4),
                   fi__cast(g, fi__fixed_slice(g, call->in[1], 1, 0, 1), FI_I64), bins.items};
    return fi__pool_boxes(g, &b, fi__whole_pixel_bins, FI__LARGEST_PIXEL);
}

static const fi__operator fi__region_rows[] = {
    {"RoiAlign", fi__import_roi_align, 0, 10, 3, 3, 1, 0,
     "mode=avg|max output_height:size output_width:size sampling_ratio:int spatial_scale:float "
     "coordinate_transformation_mode=half_pixel|output_half_pixel"},
    {"MaxRoiPool", fi__import_max_roi_pool, 0, 1, 2, 2, 1, 0,
     "!pooled_shape:sizes spatial_scale:float"},
};
FI__DEFINE_FAMILY(fi__region_operators, fi__region_rows)
