/* TensorRT's EfficientNMS_TRT plugin, which ends many exported detectors. Its results are padded
   with zeros to a fixed size, so unlike NonMaxSuppression it never makes the host wait. */
#include "import/operators/operator.h"

#include <math.h>

/* The plugin looks at no more of an image's best scores than this. */
enum { FI__MOST_DETECTION_CANDIDATES = 5000 };

/* The best pairs of a box and a class, best first. Each value starts with [batch, candidate]. */
typedef struct fi__candidates {
    fi__value scores; /* -infinity for one that takes no part */
    fi__value classes, corners;
} fi__candidates;

static void fi__require_detector_inputs(const fi__onnx_call *call) {
    fi__value boxes = call->in[0], scores = call->in[1], anchors = call->in[2];
    int rank = fi__rank(boxes);
    bool fits = (rank == 3 || rank == 4) && fi__guard_is(fi__dim(boxes, rank - 1), 4) &&
                (fi__rank(scores) == 3 || (fi__rank(scores) == 4 && fi__is_unit(scores, 3))) &&
                fi__guard_equal(fi__dim(boxes, 0), fi__dim(scores, 0)) &&
                fi__guard_equal(fi__dim(boxes, 1), fi__dim(scores, 1)) &&
                (rank == 3 || fi__is_unit(boxes, 2) ||
                 fi__guard_equal(fi__dim(boxes, 2), fi__dim(scores, 2)));
    FI__REQUIRE(call, fits && fi__is_float(boxes->type), "%s boxes of %s do not fit scores of %s",
                fi_type_name(boxes->type), fi__dims_text(call, boxes), fi__dims_text(call, scores));
    if (!anchors) return;
    FI__REQUIRE(
        call,
        fi__rank(anchors) == 3 && fi__guard_equal(fi__dim(anchors, 1), fi__dim(boxes, 1)) &&
            (fi__is_unit(anchors, 0) || fi__guard_equal(fi__dim(anchors, 0), fi__dim(boxes, 0))) &&
            fi__guard_is(fi__dim(anchors, 2), 4),
        "anchors of %s do not fit boxes of %s", fi__dims_text(call, anchors),
        fi__dims_text(call, boxes));
}

/* ---- Boxes, as [batch, box, 4] ---- */

static fi__value fi__boxes_at(fi__graph *g, fi__value boxes, fi__value positions) {
    fi__size dims[] = {fi__dim(boxes, 0), fi__span(&boxes->shape, 1, fi__rank(boxes) - 1),
                       fi__fixed(4)};
    boxes =
        fi__gather(g, fi__reshape_to(g, boxes, 3, dims), fi__with_unit_axis(g, positions, 2), 1);
    return fi__cast(g, boxes, FI_F32);
}

/* With `anchors`, the boxes are relative to them. */
static fi__value fi__decoded_corners(fi__graph *g, const fi__onnx_call *call, fi__value boxes,
                                     fi__value anchors) {
    if (!fi__int_attribute(call, "box_coding", 0))
        return anchors ? fi__add(g, fi__ordered_corners(g, boxes), fi__ordered_corners(g, anchors))
                       : boxes;
    fi__value centres = fi__box_half(g, boxes, 0), sizes = fi__box_half(g, boxes, 1);
    if (anchors) {
        fi__value units = fi__box_half(g, anchors, 1);
        centres = fi__add(g, fi__mul(g, centres, units), fi__box_half(g, anchors, 0));
        sizes = fi__mul(g, fi__exp(g, sizes), units);
    }
    return fi__corners_around(g, centres, sizes);
}

/* ---- Choosing ---- */

/* The threshold is a probability, even where the scores are logits. */
static double fi__lowest_score(const fi__onnx_call *call) {
    double threshold = fi__float_attribute(call, "score_threshold", 0.5);
    if (!fi__int_attribute(call, "score_activation", 0)) return threshold;
    return threshold > 0 ? log(threshold / (1 - threshold)) : -INFINITY;
}

/* [batch, boxes * classes], with -infinity for the background, for low scores and for NaN. */
static fi__value fi__eligible_scores(fi__graph *g, const fi__onnx_call *call) {
    const fi__shape *shape = &call->in[1]->shape;
    fi__value scores = fi__cast(g, fi__reshape_to(g, call->in[1], 3, shape->dims), FI_F32);
    fi__value passes =
        fi__binary(g, FI__LESS_EQUAL, fi__scalar(g, FI_F32, fi__lowest_score(call)), scores);
    fi__value is_background = fi__is_equal(g, fi__iota_along(g, FI_I64, shape->dims[2], 2, 3),
                                           (double)fi__int_attribute(call, "background_class", -1));
    passes = fi__binary(g, FI__AND, passes, fi__unary(g, FI__NOT, is_background));
    fi__size rows[] = {shape->dims[0], fi__span(shape, 1, 3)};
    return fi__reshape_to(g, fi__where(g, passes, scores, fi__scalar(g, FI_F32, -INFINITY)), 2,
                          rows);
}

static fi__candidates fi__best_candidates(fi__graph *g, const fi__onnx_call *call) {
    fi__value boxes = call->in[0], anchors = call->in[2], scores = fi__eligible_scores(g, call);
    fi__size classes = fi__dim(call->in[1], 2);
    fi__size count = fi__size_min(fi__dim(scores, 1), fi__fixed(FI__MOST_DETECTION_CANDIDATES));
    fi__value pairs = fi__order(g, scores, count, true), places = fi__over_size(g, pairs, classes);
    bool is_by_class = fi__rank(boxes) == 4 && !fi__is_unit(boxes, 2);
    boxes = fi__boxes_at(g, boxes, is_by_class ? pairs : places);
    if (anchors) anchors = fi__boxes_at(g, anchors, places);
    fi__candidates best;
    best.scores = fi__gather(g, scores, pairs, 1);
    best.classes = fi__cast(g, fi__with_size(g, FI__REM, pairs, classes), FI_I32);
    best.corners = fi__decoded_corners(g, call, boxes, anchors);
    return best;
}

/* For each image, how many of `values` exceed `floor`. */
static fi__value fi__count_above(fi__graph *g, fi__value values, double floor) {
    return fi__sum_over(g, fi__cast(g, fi__is_above(g, values, floor), FI_I32), 1u << 1);
}

/* For each image, up to `most` candidates and then -1. */
static fi__value fi__kept_candidates(fi__graph *g, const fi__onnx_call *call,
                                     const fi__candidates *best, fi__size most) {
    float overlap = (float)fi__float_attribute(call, "iou_threshold", 0.5);
    FI__REQUIRE(call, overlap > 0, "\"iou_threshold\" is %g, which is not positive", overlap);
    fi__size count = fi__dim(best->scores, 1);
    const fi__value inputs[] = {
        fi__ordered_corners(g, best->corners),
        fi__broadcast(g, fi__iota(g, FI_I64, count), &best->scores->shape),
        fi__count_above(g, best->scores, -INFINITY),
        fi__scalar(g, FI_F32, nextafterf(overlap, 0)), /* here, meeting the threshold suppresses */
        fi__int_attribute(call, "class_agnostic", 0) ? fi__scalar(g, FI_I32, 0) : best->classes};
    return fi__suppress(g, inputs, fi__size_min(most, count));
}

/* What `values` holds for the candidates that are kept, and then zeros up to `most`. */
static fi__value fi__detected(fi__graph *g, fi__value values, fi__value kept, fi__size most) {
    if (fi__rank(values) == 3) kept = fi__with_unit_axis(g, kept, 2);
    fi__value chosen = fi__gather(g, values, kept, 1);
    return fi__pad_to(g, fi__zero_unless(g, fi__is_above(g, kept, -1), chosen), 1, most);
}

static fi__value fi__import_efficient_nms(fi__graph *g, const fi__onnx_call *call) {
    fi__require_detector_inputs(call);
    fi_type type = call->in[0]->type;
    fi__size most = fi__fixed(fi__int_attribute(call, "max_output_boxes", 100));
    fi__candidates best = fi__best_candidates(g, call);
    fi__value kept = fi__kept_candidates(g, call, &best, most), scores = best.scores;
    if (fi__int_attribute(call, "score_activation", 0)) scores = fi__unary(g, FI__SIGMOID, scores);
    call->out[1] = fi__cast(g, fi__detected(g, best.corners, kept, most), type);
    call->out[2] = fi__cast(g, fi__detected(g, scores, kept, most), type);
    call->out[3] = fi__detected(g, best.classes, kept, most);
    return fi__count_above(g, kept, -1);
}

static const fi__operator fi__detection_rows[] = {
    {"EfficientNMS_TRT", fi__import_efficient_nms, 0, 1, 2, 3, 4, 0,
     "background_class:int box_coding=0|1 class_agnostic=0|1 iou_threshold:float "
     "max_output_boxes:size score_activation=0|1 score_threshold:float plugin_version:string "
     "plugin_namespace:string"},
};
FI__DEFINE_FAMILY(fi__detection_operators, fi__detection_rows)
