/* Operators that cut, join, pad and index. */
#include "import/operators/operator.h"

/* ---- Cutting and joining ---- */

/* A start or an end, which counts from the end of an axis of `size` if it is negative. */
static fi__size fi__slice_edge(fi__size edge, fi__size size, int64_t first, fi__size last) {
    if (fi__least(edge) >= FI__MAX_ELEMENTS) return last;
    if (fi__most(edge) < -FI__MAX_ELEMENTS) return fi__fixed(first);
    if (fi__guard_below(edge, 0)) return fi__size_max(fi__size_add(edge, size), fi__fixed(first));
    return fi__size_min(edge, last);
}

static fi__value fi__slice_between(fi__graph *g, fi__value x, int axis, fi__size start,
                                   fi__size end, int64_t step) {
    fi__size size = fi__dim(x, axis);
    if (fi__guard_is(size, 0)) return x;
    int64_t is_reversed = step < 0, longest = FI__MIN(fi__most(size), FI__MAX_ELEMENTS);
    step = FI__MIN(FI__MAX(step, -longest), longest);
    fi__size last = fi__size_plus(size, -is_reversed);
    start = fi__slice_edge(start, size, 0, last);
    end = fi__slice_edge(end, size, -is_reversed, last);
    fi__size distance = is_reversed ? fi__size_sub(start, end) : fi__size_sub(end, start);
    fi__size count = fi__size_ceil_over(distance, is_reversed ? -step : step);
    return fi__slice(g, x, axis, start, fi__size_max(count, fi__fixed(0)), step);
}

static fi__value fi__import_slice(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = call->in[0];
    fi__sizes starts = fi__known_sizes(call, 1, "starts"), ends = fi__known_sizes(call, 2, "ends");
    fi__integers listed = fi__known_integers(call, 3, "axes"),
                 steps = fi__known_integers(call, 4, "steps");
    fi__ints axes = fi__resolve_axes(call, listed, fi__rank(y));
    if (!listed.items) axes.count = FI__MIN(axes.count, starts.count);
    FI__REQUIRE(call, starts.items && ends.items, "\"starts\" or \"ends\" is missing");
    FI__REQUIRE(call,
                starts.count == axes.count && ends.count == axes.count &&
                    (!steps.items || steps.count == axes.count),
                "\"starts\", \"ends\", \"axes\" and \"steps\" differ in length");
    for (int i = 0; i < axes.count; i++) {
        int64_t step = steps.items ? steps.items[i] : 1;
        FI__REQUIRE(call, step, "a step is 0");
        /* Converters write the largest integer for "to the end", whichever way that is. */
        fi__size end = ends.items[i];
        if (step < 0 && (fi__guard_is(end, INT64_MAX) || fi__guard_is(end, INT32_MAX)))
            end = fi__fixed(INT64_MIN);
        y = fi__slice_between(g, y, axes.items[i], starts.items[i], end, step);
    }
    return y;
}

/* "border" is left, top, right and bottom. "scale", a height and width, overrides the last two. */
static fi__value fi__import_crop(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = call->in[0];
    fi__integers border = fi__ints_attribute(call, "border"),
                 sizes = fi__ints_attribute(call, "scale");
    FI__REQUIRE(call, fi__rank(y) == 4 && border.count == 4 && (!sizes.count || sizes.count == 2),
                "it needs an input of rank 4, 4 entries in \"border\", and 2 in any \"scale\"");
    for (int axis = 2; axis < 4; axis++) {
        fi__size start = fi__fixed(border.items[3 - axis]),
                 room = fi__size_sub(fi__dim(y, axis), start);
        fi__size size = sizes.count ? fi__fixed(sizes.items[axis - 2])
                                    : fi__size_plus(room, -border.items[5 - axis]);
        FI__REQUIRE(call, !fi__guard_below(size, 0) && fi__guard_at_most(size, room),
                    "the crop does not fit axis %d of %s", axis, fi__dims_text(call, call->in[0]));
        y = fi__slice(g, y, axis, start, size, 1);
    }
    return y;
}

static fi__value fi__import_split(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int axis = fi__axis_attribute(call, 0, fi__rank(x)), count = call->output_count;
    fi__sizes sizes = fi__known_sizes(call, 1, "split");
    int64_t parts = sizes.count ? sizes.count : fi__int_attribute(call, "num_outputs", count);
    FI__REQUIRE(call, parts == count, "it has %d outputs for %lld parts", count, (long long)parts);
    fi__size total = fi__dim(x, axis), left = total;
    for (int i = 0; i < count; i++) {
        bool is_last = i == count - 1;
        fi__size size = is_last ? left : fi__size_min(fi__size_ceil_over(total, count), left);
        if (sizes.count) {
            size = sizes.items[i];
            bool fits = is_last ? fi__guard_equal(size, left) : fi__guard_at_most(size, left);
            FI__REQUIRE(call, fits && !fi__guard_below(size, 0), "the parts do not add up to %lld",
                        (long long)total.value);
        }
        call->out[i] = fi__slice(g, x, axis, fi__size_sub(total, left), size, 1);
        left = fi__size_sub(left, size);
    }
    return call->out[0];
}

/* An operand that adds nothing, such as a cache before the first step, may have any shape. */
static fi__value fi__import_concat(fi__graph *g, const fi__onnx_call *call) {
    fi__value pattern = call->in[0];
    for (int i = 1; i < call->input_count && fi__is_empty(pattern); i++)
        if (!fi__is_empty(call->in[i]) || fi__rank(call->in[i]) > fi__rank(pattern))
            pattern = call->in[i];
    int axis = fi__axis_attribute(call, 0, fi__rank(pattern));
    fi__values pieces = FI__ZERO;
    for (int i = 0; i < call->input_count; i++) {
        fi__value x = call->in[i];
        bool adds_nothing =
            fi__rank(x) == fi__rank(pattern) ? fi__guard_is(fi__dim(x, axis), 0) : fi__is_empty(x);
        if (x == pattern || !adds_nothing) FI__PUSH(g->job, pieces, x);
    }
    return fi__concat(g, pieces.items, pieces.count, axis);
}

/* ---- Padding ---- */

/* For each coordinate along a padded axis, which one of the `size` original ones it copies. */
static fi__value fi__padding_sources(fi__graph *g, const fi__onnx_call *call, fi__size before,
                                     fi__size size, fi__size after) {
    fi__size padded = fi__size_add(fi__size_add(before, size), after);
    fi__value at = fi__iota(g, fi__index_type(padded), padded);
    if (fi__guard_is(size, 1) || fi__attribute_is(call, "mode", "edge"))
        return fi__clamp_to_axis(g, fi__minus_size(g, at, before), size);
    bool wraps = fi__attribute_is(call, "mode", "wrap");
    fi__size period = wraps ? size : fi__size_times(fi__size_plus(size, -1), 2);
    fi__size phase = fi__size_mod(fi__size_times(before, -1), period);
    at = fi__with_size(g, FI__REM, fi__plus_size(g, at, phase), period);
    if (wraps) return at;
    return fi__binary(g, FI__MIN, at, fi__sub(g, fi__size_value(g, at->type, period), at));
}

static fi__value fi__pad_with_copies(fi__graph *g, const fi__onnx_call *call, fi__value x, int axis,
                                     fi__size before, fi__size after) {
    fi__size zero = fi__fixed(0);
    fi__size ahead = fi__size_max(before, zero), behind = fi__size_max(after, zero);
    fi__size added = fi__size_add(ahead, behind);
    fi__size kept =
        fi__size_add(fi__dim(x, axis), fi__size_sub(fi__size_add(before, after), added));
    FI__REQUIRE(call, fi__guard_above(kept, 0) || (fi__guard_is(kept, 0) && fi__guard_is(added, 0)),
                "nothing is left of axis %d to pad with", axis);
    x = fi__slice(g, x, axis, fi__size_sub(ahead, before), kept, 1);
    if (fi__surely_is(added, 0) || fi__guard_is(kept, 0)) return x;
    return fi__slices_at(g, x, fi__padding_sources(g, call, ahead, kept, behind), axis);
}

static fi__value fi__import_pad(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], fill = fi__input_or_attribute(g, call, 2, "value", x->type);
    fi__sizes pads = fi__known_sizes(call, 1, "pads");
    fi__ints axes = fi__resolve_axes(call, fi__known_integers(call, 3, "axes"), fi__rank(x));
    fi__require_entries(call, "pads", pads.count, 2 * axes.count);
    fi__size before[FI_MAX_RANK] = {FI__ZERO}, after[FI_MAX_RANK] = {FI__ZERO};
    for (int i = 0; i < pads.count; i++) {
        fi__size amount = pads.items[i];
        FI__REQUIRE(call,
                    !fi__guard_below(amount, -FI__MAX_ELEMENTS) &&
                        !fi__guard_above(amount, FI__MAX_ELEMENTS),
                    "padding of %lld is too large", (long long)amount.value);
        (i < axes.count ? before : after)[axes.items[i % axes.count]] = amount;
    }
    if (!onnx_find_attribute(call->node, "mode") || fi__attribute_is(call, "mode", "constant"))
        return fi__pad(g, x, before, after,
                       fill && !fi__is_empty(fill) ? fill : fi__scalar(g, x->type, 0));
    FI__EACH (int, axis, axes)
        x = fi__pad_with_copies(g, call, x, *axis, before[*axis], after[*axis]);
    return x;
}

static fi__value fi__import_center_crop_pad(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__sizes sizes = fi__known_sizes(call, 1, "shape");
    fi__shape wanted = fi__make_shape(g->job, sizes.count, sizes.items);
    fi__ints axes = fi__resolve_axes(call, fi__ints_attribute(call, "axes"), fi__rank(x));
    fi__require_entries(call, "shape", sizes.count, axes.count);
    fi__size before[FI_MAX_RANK] = {FI__ZERO}, after[FI_MAX_RANK] = {FI__ZERO};
    for (int i = 0; i < axes.count; i++) {
        int axis = axes.items[i];
        fi__size change = fi__size_sub(wanted.dims[i], fi__dim(x, axis));
        fi__size gain = fi__size_max(change, fi__fixed(0)), loss = fi__size_sub(gain, change);
        before[axis] = fi__size_sub(fi__size_over(gain, 2), fi__size_over(loss, 2));
        after[axis] = fi__size_sub(change, before[axis]);
    }
    return fi__pad(g, x, before, after, fi__scalar(g, x->type, 0));
}

/* ---- Indexing ---- */

/* Whether `indices` hold one index that planning knows. */
static bool fi__is_known_index(fi__value indices, fi__size *index) {
    if (!fi__is_single(indices) || indices->type != FI_I64) return false;
    fi__number number;
    if (fi__is_uniform(indices, &number)) *index = fi__fixed(number.integer);
    else if (fi__view_base(indices)->primitive == FI__FORMULA)
        *index = fi__view_base(indices)->as.formula;
    else return false;
    return true;
}

/* Takes whole slices of `x` along `axis`, one for each element of `indices`. */
static fi__value fi__take_slices(fi__graph *g, fi__value x, fi__value indices, int axis) {
    fi__size size = fi__dim(x, axis), index;
    if (fi__is_known_index(indices, &index)) {
        if (fi__most(index) < 0) index = fi__size_add(index, size);
        /* An index that may be out of range is left for the gather to report. */
        if (fi__least(index) >= 0 && fi__surely_less(index, size))
            return fi__slice(g, x, axis, index, fi__fixed(1), 1);
    }
    return fi__slices_at(g, x, indices, axis);
}

static fi__value fi__import_gather(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], indices = call->in[1];
    int axis = fi__axis_attribute(call, 0, fi__rank(x));
    fi__shape shape = fi__make_shape(g->job, axis, x->shape.dims);
    for (int i = 0; i < fi__rank(indices); i++) fi__append_dim(g->job, &shape, fi__dim(indices, i));
    for (int i = axis + 1; i < fi__rank(x); i++) fi__append_dim(g->job, &shape, fi__dim(x, i));
    return fi__reshape(g, fi__take_slices(g, x, indices, axis), &shape);
}

static fi__value fi__gather_elements(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    fi__value indices = call->in[1];
    int axis = fi__axis_attribute(call, 0, fi__rank(x));
    for (int other = 0; other < fi__rank(x); other++) {
        if (other == axis) continue;
        FI__REQUIRE(call, fi__guard_at_most(fi__dim(indices, other), fi__dim(x, other)),
                    "indices of %s do not fit data of %s", fi__dims_text(call, indices),
                    fi__dims_text(call, call->in[0]));
        x = fi__slice(g, x, other, fi__fixed(0), fi__dim(indices, other), 1);
    }
    return fi__gather(g, x, indices, axis);
}

static fi__value fi__import_gather_elements(fi__graph *g, const fi__onnx_call *call) {
    return fi__gather_elements(g, call, call->in[0]);
}

static void fi__require_updates(const fi__onnx_call *call, const fi__shape *shape) {
    FI__REQUIRE(call, fi__guard_same_shape(&call->in[2]->shape, shape),
                "its updates are %s, not %s", fi__dims_text(call, call->in[2]),
                fi__shape_text(call->job, shape));
}

static fi__op fi__scatter_reduction(const fi__onnx_call *call) {
    if (fi__attribute_is(call, "reduction", "add")) return FI__ADD;
    if (fi__attribute_is(call, "reduction", "mul")) return FI__MUL;
    if (fi__attribute_is(call, "reduction", "min")) return FI__MIN;
    return fi__attribute_is(call, "reduction", "max") ? FI__MAX : FI__REPLACE;
}

/* Gathering each element's own position finds where its update goes. */
static fi__value fi__import_scatter_elements(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], indices = call->in[1];
    fi__require_updates(call, &indices->shape);
    fi__value positions =
        fi__reshape(g, fi__iota(g, fi__index_type(fi__count(x)), fi__count(x)), &x->shape);
    fi__value rows = fi__gather_elements(g, call, positions);
    return fi__scatter_flat(g, fi__scatter_reduction(call), x, rows, call->in[2]);
}

/* Coordinate `i` of each tuple. Exporters join the coordinates just before, which this undoes. */
static fi__value fi__tuple_member(fi__graph *g, fi__value tuples, int i) {
    int last = fi__rank(tuples) - 1;
    if (tuples->primitive != FI__CONCAT || tuples->as.axis != last ||
        !fi__surely_is(fi__dim(tuples, last), tuples->input_count))
        return fi__fixed_slice(g, tuples, last, i, 1);
    g->origin = fi__join_origins(g->job, g->origin, tuples->origin);
    return tuples->inputs[i];
}

/* The index tuples of GatherND and ScatterND, which pick rows of data seen as a matrix. */
typedef struct fi__picked_rows {
    fi__value data;  /* [batch, rows, width] */
    fi__value rows;  /* [batch, count, 1] */
    fi__shape shape; /* of what is picked, as ONNX sees it */
} fi__picked_rows;

/* How many leading axes the data and the tuples share. */
static int fi__batch_axes(const fi__onnx_call *call) {
    fi__value x = call->in[0], tuples = call->in[1];
    int last = fi__rank(tuples) - 1;
    int64_t count = fi__int_attribute(call, "batch_dims", 0);
    bool fits =
        count >= 0 && count <= last && !fi__guard_above(fi__dim(tuples, last), fi__rank(x) - count);
    for (int axis = 0; fits && axis < count; axis++)
        fits = fi__guard_equal(fi__dim(x, axis), fi__dim(tuples, axis));
    FI__REQUIRE(call, fits, "indices of %s do not fit data of %s", fi__dims_text(call, tuples),
                fi__dims_text(call, x));
    return (int)count;
}

static fi__picked_rows fi__pick_rows(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], tuples = call->in[1];
    int first = fi__batch_axes(call), last = fi__rank(tuples) - 1;
    int end = first + (int)fi__pin(fi__dim(tuples, last));
    fi__size dims[] = {fi__span(&x->shape, 0, first), fi__span(&x->shape, first, end),
                       fi__span(&x->shape, end, fi__rank(x))};
    fi__shape list = {3, {dims[0], fi__span(&tuples->shape, first, last), fi__fixed(1)}};
    fi__picked_rows picked = {fi__reshape_to(g, x, 3, dims),
                              fi__full(g, fi__index_type(dims[1]), &list, 0),
                              fi__make_shape(g->job, last, tuples->shape.dims)};
    for (int axis = first; axis < end; axis++) {
        /* Gathering from 0, 1, 2... checks each coordinate, and wraps the negative ones. */
        fi__value range = fi__iota_along(g, picked.rows->type, fi__dim(x, axis), 1, 3);
        fi__value at = fi__reshape(g, fi__tuple_member(g, tuples, axis - first), &list);
        fi__size stride = fi__span(&x->shape, axis + 1, end);
        picked.rows =
            fi__add(g, picked.rows, fi__times_size(g, fi__gather(g, range, at, 1), stride));
    }
    for (int axis = end; axis < fi__rank(x); axis++)
        fi__append_dim(g->job, &picked.shape, fi__dim(x, axis));
    return picked;
}

static fi__value fi__import_gather_nd(fi__graph *g, const fi__onnx_call *call) {
    fi__picked_rows picked = fi__pick_rows(g, call);
    return fi__reshape(g, fi__gather(g, picked.data, picked.rows, 1), &picked.shape);
}

static fi__value fi__import_scatter_nd(fi__graph *g, const fi__onnx_call *call) {
    fi__picked_rows picked = fi__pick_rows(g, call);
    fi__value updates = call->in[2];
    fi__require_updates(call, &picked.shape);
    fi__size dims[] = {fi__count(picked.rows), fi__dim(picked.data, 2)};
    fi__value y =
        fi__scatter(g, fi__scatter_reduction(call), fi__drop_axes(g, picked.data, 1),
                    fi__drop_axes(g, picked.rows, 1), fi__reshape_to(g, updates, 2, dims));
    return fi__reshape(g, y, &call->in[0]->shape);
}

static fi__value fi__import_reverse_sequence(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], lengths = call->in[1];
    int batch = (int)fi__int_attribute(call, "batch_axis", 1);
    int time = (int)fi__int_attribute(call, "time_axis", 0);
    FI__REQUIRE(call, batch != time, "\"batch_axis\" and \"time_axis\" are both %d", time);
    FI__REQUIRE(call,
                fi__rank(x) >= 2 && fi__rank(lengths) == 1 &&
                    fi__guard_equal(fi__count(lengths), fi__dim(x, batch)),
                "lengths of %s do not fit data of %s", fi__dims_text(call, lengths),
                fi__dims_text(call, x));
    lengths = fi__index_below(g, lengths, fi__size_plus(fi__dim(x, time), 1));
    fi__value at = fi__iota_along(g, FI_I64, fi__dim(x, time), time, fi__rank(x));
    fi__value mirrored = fi__sub(g, fi__plus(g, fi__along(g, lengths, batch, fi__rank(x)), -1), at);
    return fi__gather(g, x, fi__where(g, fi__is_below(g, mirrored, 0), at, mirrored), time);
}

static const fi__operator fi__selection_rows[] = {
    {"Slice", fi__import_slice, 0, 1, 1, 5, 1, ~FI__KNOWN(0), "starts:ints ends:ints axes:ints"},
    {"Split", fi__import_split, 0, 2, 1, 2, FI__VARIADIC, FI__KNOWN(1),
     "axis:int split:ints num_outputs:size"},
    {"Concat", fi__import_concat, 0, 4, 1, FI__VARIADIC, 1, 0, "!axis:int"},
    {"Pad", fi__import_pad, 0, 2, 1, 4, 1, FI__KNOWN(1) | FI__KNOWN(3),
     "mode=constant|edge|reflect|wrap pads:ints value:float"},
    {"CenterCropPad", fi__import_center_crop_pad, 0, 18, 2, 2, 1, FI__KNOWN(1), "axes:ints"},
    {"Gather", fi__import_gather, 0, 1, 2, 2, 1, 0, "axis:int"},
    {"GatherElements", fi__import_gather_elements, 0, 11, 2, 2, 1, 0, "axis:int"},
    {"GatherND", fi__import_gather_nd, 0, 11, 2, 2, 1, 0, "batch_dims:int"},
    {"Scatter", fi__import_scatter_elements, 0, 9, 3, 3, 1, 0, "axis:int"},
    {"ScatterElements", fi__import_scatter_elements, 0, 11, 3, 3, 1, 0,
     "axis:int reduction=none|add|mul|min|max"},
    {"ScatterND", fi__import_scatter_nd, 0, 11, 3, 3, 1, 0, "reduction=none|add|mul|min|max"},
    {"ReverseSequence", fi__import_reverse_sequence, 0, 10, 2, 2, 1, 0,
     "batch_axis=0|1 time_axis=0|1"},
    /* ONNX has retired these. */
    {"DynamicSlice", fi__import_slice, 0, 1, 3, 4, 1, ~FI__KNOWN(0), ""},
    {"Crop", fi__import_crop, 0, 1, 1, 1, 1, 0, "!border:margins scale:margins"},
};
FI__DEFINE_FAMILY(fi__selection_operators, fi__selection_rows)
