/* Operators that sort, and those that keep as many elements as the data decide. */
#include "import/operators/operator.h"

#include <math.h>

static fi__value fi__flattened(fi__graph *g, fi__value x) { return fi__along(g, x, 0, 1); }

/* Moves the elements `by` places along the last axis, and fills the gap with zeros. */
static fi__value fi__shifted_along(fi__graph *g, fi__value x, int64_t by) {
    int last = fi__rank(x) - 1;
    fi__size before = fi__fixed(FI__MAX(by, 0)), after = fi__fixed(FI__MAX(-by, 0));
    /* Cropping first could leave one element, which would need a plan of its own. */
    return fi__slice(g, fi__pad_axis(g, x, last, before, after, 0), last, after, fi__dim(x, last),
                     1);
}

/* Puts each element of `x` at its row-major position in `places`, which has every one once. */
static fi__value fi__permuted(fi__graph *g, fi__value x, fi__value places) {
    return fi__scatter_flat(g, FI__REPLACE, fi__full(g, x->type, &x->shape, 0), places, x);
}

/* A matrix with a row for each line of `x` along `axis`. */
static fi__value fi__lines_along(fi__graph *g, fi__value x, int axis) {
    fi__size split[] = {fi__span(&x->shape, 0, axis), fi__dim(x, axis),
                        fi__span(&x->shape, axis + 1, fi__rank(x))};
    fi__size lines[] = {fi__size_mul(split[0], split[2]), split[1]};
    if (!fi__surely_is(split[2], 1)) x = fi__swap_last_axes(g, fi__reshape_to(g, x, 3, split));
    return fi__reshape_to(g, x, 2, lines);
}

/* The opposite, for a tensor of `shape`. */
static fi__value fi__from_lines(fi__graph *g, fi__value lines, const fi__shape *shape, int axis) {
    fi__size split[] = {fi__span(shape, 0, axis), fi__span(shape, axis + 1, shape->rank),
                        shape->dims[axis]};
    if (!fi__surely_is(split[1], 1))
        lines = fi__swap_last_axes(g, fi__reshape_to(g, lines, 3, split));
    return fi__reshape(g, lines, shape);
}

/* ---- Stream compaction, by a prefix sum ---- */

typedef struct fi__true_positions {
    fi__value positions; /* row-major. The false ones follow, so all are safe to gather by. */
    fi__value count;     /* one int64 */
} fi__true_positions;

static fi__true_positions fi__find_true(fi__graph *g, fi__value mask) {
    fi__size size = fi__count(mask), last = fi__size_plus(size, -1);
    fi__value at = fi__iota(g, fi__index_type(size), size);
    fi__true_positions found = {at, fi__scalar(g, FI_I64, 0)};
    if (fi__is_empty(mask)) return found;
    fi__value so_far = fi__scan(g, FI__ADD, fi__cast(g, fi__flattened(g, mask), at->type), 0);
    /* Reading the mask again would have it stored. */
    fi__value before = fi__shifted_along(g, so_far, 1),
              is_true = fi__binary(g, FI__LESS, before, so_far);
    fi__value from_end = fi__plus_size(g, fi__sub(g, before, at), last);
    found.positions = fi__permuted(g, at, fi__where(g, is_true, before, from_end));
    found.count = fi__cast(g, fi__slice(g, so_far, 0, last, fi__fixed(1), 1), FI_I64);
    return found;
}

static fi__value fi__trimmed(const fi__onnx_call *call, int output, fi__value longest, int axis,
                             fi__value length) {
    fi__trim trim = {length, axis};
    if (fi__guard_above(fi__dim(longest, axis), 0)) call->trims[output] = trim;
    return call->out[output] = longest;
}

/* Coordinate `axis` of row-major `positions` in `shape`, as int64. */
static fi__value fi__coordinate_of(fi__graph *g, fi__value positions, const fi__shape *shape,
                                   int axis) {
    fi__value at = fi__over_size(g, positions, fi__span(shape, axis + 1, shape->rank));
    if (axis) at = fi__with_size(g, FI__REM, at, shape->dims[axis]);
    return fi__cast(g, at, FI_I64);
}

static fi__value fi__import_non_zero(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], rows[FI_MAX_RANK];
    fi__true_positions found = fi__find_true(g, fi__cast(g, x, FI_BOOL));
    fi__shape no_rows = {2, {fi__fixed(0), fi__fixed(1)}};
    for (int axis = 0; axis < fi__rank(x); axis++)
        rows[axis] = fi__along(g, fi__coordinate_of(g, found.positions, &x->shape, axis), 1, 2);
    fi__value y =
        fi__rank(x) ? fi__concat(g, rows, fi__rank(x), 0) : fi__constant(g, FI_I64, &no_rows, "");
    return fi__trimmed(call, 0, y, 1, found.count);
}

/* Compress and Unique flatten their input unless they are given an axis. */
static fi__value fi__input_with_axis(fi__graph *g, const fi__onnx_call *call, int *axis) {
    fi__value x =
        onnx_find_attribute(call->node, "axis") ? call->in[0] : fi__flattened(g, call->in[0]);
    *axis = fi__axis_attribute(call, 0, fi__rank(x));
    return x;
}

static fi__value fi__import_compress(fi__graph *g, const fi__onnx_call *call) {
    int axis;
    fi__value x = fi__input_with_axis(g, call, &axis), mask = fi__flattened(g, call->in[1]);
    FI__REQUIRE(call, mask->type == FI_BOOL, "its condition is %s, not bool",
                fi_type_name(mask->type));
    mask = fi__slice(g, mask, 0, fi__fixed(0), fi__size_min(fi__count(mask), fi__dim(x, axis)), 1);
    fi__true_positions found = fi__find_true(g, mask);
    return fi__trimmed(call, 0, fi__slices_at(g, x, found.positions, axis), axis, found.count);
}

/* ---- TopK ---- */

static fi__value fi__import_top_k(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int axis = fi__axis_attribute(call, -1, fi__rank(x));
    fi__size k =
        call->opset < 10 ? fi__fixed(fi__int_attribute(call, "k", 0)) : fi__known_size(call, 1);
    FI__REQUIRE(call, !fi__guard_below(k, 0) && fi__guard_at_most(k, fi__dim(x, axis)),
                "K is %lld, but axis %d has size %lld", (long long)k.value, axis,
                (long long)fi__actual_dim(x, axis));
    fi__shape shape = x->shape;
    shape.dims[axis] = k;
    fi__value order =
        fi__order(g, fi__lines_along(g, x, axis), k, fi__int_attribute(call, "largest", 1) != 0);
    call->out[1] = fi__from_lines(g, order, &shape, axis);
    return fi__gather(g, x, call->out[1], axis);
}

/* ---- Unique ---- */

/* The rows of a matrix, each sorted by itself. */
typedef struct fi__ranking {
    fi__value order;
    fi__value is_new; /* in that order: whether an element differs from the one before */
    fi__value ranks;  /* in the original order: how many distinct values are smaller */
} fi__ranking;

static fi__ranking fi__rank_rows(fi__graph *g, fi__value x) {
    fi__size rows = fi__dim(x, 0), length = fi__dim(x, 1);
    fi__ranking r = {fi__order(g, x, length, false), NULL, NULL};
    fi__value sorted = fi__gather(g, x, r.order, 1), previous = fi__shifted_along(g, sorted, 1);
    fi__value repeats = fi__binary(g, FI__EQUAL, sorted, previous);
    if (fi__is_float(x->type)) repeats = fi__binary(g, FI__OR, repeats, fi__is_nan(g, previous));
    fi__value at = fi__iota_along(g, fi__index_type(length), length, 1, 2);
    r.is_new = fi__binary(g, FI__OR, fi__unary(g, FI__NOT, repeats), fi__is_below(g, at, 1));
    fi__value ranks = fi__plus(g, fi__scan(g, FI__ADD, fi__cast(g, r.is_new, at->type), 1), -1);
    fi__value row_starts = fi__times_size(g, fi__iota_along(g, FI_I64, rows, 0, 2), length);
    r.ranks = fi__permuted(g, ranks, fi__is_unit(x, 0) ? r.order : fi__add(g, row_starts, r.order));
    return r;
}

/* Ranks the columns of a matrix in lexicographic order, in one row. The ranks in two rows make one
   number, so each round halves the rows. */
static fi__ranking fi__rank_columns(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    fi__size length = fi__dim(x, 1), one = fi__fixed(1);
    fi__ranking r = fi__rank_rows(g, fi__pad_to(g, x, 0, fi__size_max(fi__dim(x, 0), one)));
    while (!fi__is_unit(r.ranks, 0)) {
        FI__REQUIRE(call, !fi__guard_above(length, INT32_MAX), "%lld slices are too many",
                    (long long)length.value);
        fi__size pairs = fi__size_ceil_over(fi__dim(r.ranks, 0), 2);
        fi__value ranks = fi__cast(g, r.ranks, fi__index_type(fi__size_mul(length, length)));
        ranks = fi__pad_to(g, ranks, 0, fi__size_times(pairs, 2));
        fi__value major = fi__times_size(g, fi__slice(g, ranks, 0, fi__fixed(0), pairs, 2), length);
        r = fi__rank_rows(g, fi__add(g, major, fi__slice(g, ranks, 0, one, pairs, 2)));
    }
    return r;
}

static fi__value fi__import_unique(fi__graph *g, const fi__onnx_call *call) {
    int axis;
    fi__value x = fi__input_with_axis(g, call, &axis);
    fi__ranking r = fi__rank_columns(g, call, fi__lines_along(g, x, axis));
    fi__true_positions starts = fi__find_true(g, r.is_new);
    fi__size length = fi__dim(x, axis);
    fi__value at = fi__iota(g, FI_I64, length), end = fi__size_value(g, FI_I64, length);
    fi__value begins = fi__cast(g, starts.positions, FI_I64);
    fi__value has_next = fi__binary(g, FI__LESS, fi__plus(g, at, 1), starts.count);
    fi__value counts =
        fi__sub(g, fi__where(g, has_next, fi__shifted_along(g, begins, -1), end), begins);
    fi__value firsts = fi__gather(g, fi__flattened(g, r.order), begins, 0);
    fi__value inverse = fi__cast(g, fi__flattened(g, r.ranks), FI_I64);
    if (!fi__int_attribute(call, "sorted", 1)) {
        fi__value keys = fi__where(g, fi__binary(g, FI__LESS, at, starts.count), firsts, end);
        fi__value order = fi__flattened(g, fi__order(g, fi__along(g, keys, 1, 2), length, false));
        firsts = fi__gather(g, firsts, order, 0);
        counts = fi__gather(g, counts, order, 0);
        inverse = fi__gather(g, fi__permuted(g, at, order), inverse, 0);
    }
    fi__trimmed(call, 1, firsts, 0, starts.count);
    call->out[2] = inverse;
    fi__trimmed(call, 3, counts, 0, starts.count);
    return fi__trimmed(call, 0, fi__slices_at(g, x, firsts, axis), axis, starts.count);
}

/* ---- NonMaxSuppression (NMS) ---- */

static fi__value fi__box_corners(fi__graph *g, const fi__onnx_call *call, fi__value boxes) {
    if (!fi__int_attribute(call, "center_point_box", 0)) return fi__ordered_corners(g, boxes);
    fi__value centres = fi__box_half(g, boxes, 0);
    return fi__corners_around(g, centres, fi__box_half(g, boxes, 1));
}

/* As a float32 scalar, or NULL if it is left out or empty. */
static fi__value fi__optional_threshold(fi__graph *g, const fi__onnx_call *call, int input) {
    fi__value x = call->in[input];
    if (!x || fi__is_empty(x)) return NULL;
    FI__REQUIRE(call, fi__is_single(x), "input \"%s\" is %s, not a scalar",
                call->node->inputs[input], fi__dims_text(call, x));
    return fi__cast(g, fi__reshape_to(g, x, 0, NULL), FI_F32);
}

/* For each batch and class, up to `most` boxes and then -1. */
static fi__value fi__kept_boxes(fi__graph *g, const fi__onnx_call *call, fi__size most) {
    fi__value scores = fi__lines_along(g, fi__cast(g, call->in[1], FI_F32), 2);
    fi__value overlap = fi__optional_threshold(g, call, 3),
              floor = fi__optional_threshold(g, call, 4);
    fi__size length = fi__dim(scores, 1);
    fi__shape column = {2, {fi__dim(scores, 0), fi__fixed(1)}};
    fi__value count = fi__broadcast(g, fi__size_value(g, FI_I32, length), &column);
    if (floor) {
        fi__value passes = fi__binary(g, FI__LESS, floor, scores);
        count = fi__sum_over(g, fi__cast(g, passes, FI_I32), 1u << 1);
        /* NaN does not pass, and so must not come first. */
        scores = fi__where(g, passes, scores, fi__scalar(g, FI_F32, -INFINITY));
    }
    fi__value inputs[] = {fi__box_corners(g, call, fi__cast(g, call->in[0], FI_F32)),
                          fi__order(g, scores, length, true), count,
                          overlap ? overlap : fi__scalar(g, FI_F32, 0), fi__scalar(g, FI_I32, 0)};
    return fi__suppress(g, inputs, fi__size_min(fi__size_max(most, fi__fixed(0)), length));
}

static fi__value fi__import_non_max_suppression(fi__graph *g, const fi__onnx_call *call) {
    fi__value boxes = call->in[0], scores = call->in[1];
    FI__REQUIRE(call,
                fi__rank(boxes) == 3 && fi__rank(scores) == 3 &&
                    fi__guard_is(fi__dim(boxes, 2), 4) &&
                    fi__guard_equal(fi__dim(boxes, 0), fi__dim(scores, 0)) &&
                    fi__guard_equal(fi__dim(boxes, 1), fi__dim(scores, 2)),
                "boxes of %s do not fit scores of %s", fi__dims_text(call, boxes),
                fi__dims_text(call, scores));
    bool has_most = call->in[2] && !fi__is_empty(call->in[2]);
    fi__value kept = fi__kept_boxes(g, call, has_most ? fi__known_size(call, 2) : fi__fixed(0));
    fi__true_positions found = fi__find_true(g, fi__is_above(g, kept, -1));
    fi__shape places = {3, {fi__dim(scores, 0), fi__dim(scores, 1), fi__dim(kept, 1)}};
    fi__value at = fi__along(g, found.positions, 0, 2);
    fi__value columns[] = {fi__coordinate_of(g, at, &places, 0),
                           fi__coordinate_of(g, at, &places, 1),
                           fi__gather(g, fi__along(g, kept, 0, 2), at, 0)};
    return fi__trimmed(call, 0, fi__concat(g, columns, 3, 1), 0, found.count);
}

static const fi__operator fi__ordering_rows[] = {
    {"TopK", fi__import_top_k, 0, 1, 1, 1, 2, 0, "axis:int !k:int"},
    {"TopK", fi__import_top_k, 0, 10, 2, 2, 2, FI__KNOWN(1), "axis:int largest=0|1 sorted=0|1"},
    {"Unique", fi__import_unique, 0, 11, 1, 1, 4, 0, "axis:int sorted=0|1"},
    {"NonZero", fi__import_non_zero, 0, 9, 1, 1, 1, 0, ""},
    {"Compress", fi__import_compress, 0, 9, 2, 2, 1, 0, "axis:int"},
    {"NonMaxSuppression", fi__import_non_max_suppression, 0, 10, 2, 5, 1, FI__KNOWN(2),
     "center_point_box=0|1"},
};
FI__DEFINE_FAMILY(fi__ordering_operators, fi__ordering_rows)
