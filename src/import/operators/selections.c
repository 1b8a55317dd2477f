/* Operators that cut, join, pad and index. */
#include "import/operators/operator.h"

static int64_t fi__limit(int64_t value, int64_t low, int64_t high) {
    return FI__MIN(FI__MAX(value, low), high);
}

/* ---- Cutting and joining ---- */

static fi__value fi__slice_between(fi__graph *g, fi__value x, int axis, int64_t start, int64_t end,
                                   int64_t step) {
    int64_t size = fi__dim(x, axis), is_reversed = step < 0;
    if (!size) return x;
    step = fi__limit(step, -size, size);
    start = fi__limit(start < 0 ? start + size : start, 0, size - is_reversed);
    end = fi__limit(end < 0 ? end + size : end, -is_reversed, size - is_reversed);
    int64_t count =
        is_reversed ? fi__ceil_div(start - end, -step) : fi__ceil_div(end - start, step);
    return fi__slice(g, x, axis, start, FI__MAX(count, 0), step);
}

static fi__value fi__import_slice(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = call->in[0];
    fi__integers starts = fi__known_integers(call, 1, "starts"),
                 ends = fi__known_integers(call, 2, "ends");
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
        bool is_open = ends.items[i] == INT64_MAX || ends.items[i] == INT32_MAX;
        int64_t end = is_open && step < 0 ? INT64_MIN : ends.items[i];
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
        int64_t start = border.items[3 - axis], room = fi__dim(y, axis) - start;
        int64_t size = sizes.count ? sizes.items[axis - 2] : room - border.items[5 - axis];
        FI__REQUIRE(call, size >= 0 && size <= room, "the crop does not fit axis %d of %s", axis,
                    fi__dims_text(call, call->in[0]));
        y = fi__slice(g, y, axis, start, size, 1);
    }
    return y;
}

static fi__value fi__import_split(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int axis = fi__axis_attribute(call, 0, fi__rank(x)), count = call->output_count;
    fi__integers sizes = fi__known_integers(call, 1, "split");
    int64_t parts = sizes.count ? sizes.count : fi__int_attribute(call, "num_outputs", count);
    FI__REQUIRE(call, parts == count, "it has %d outputs for %lld parts", count, (long long)parts);
    int64_t total = fi__dim(x, axis), left = total;
    for (int i = 0; i < count; i++) {
        int64_t size = sizes.count ? sizes.items[i] : FI__MIN(fi__ceil_div(total, count), left);
        FI__REQUIRE(call, size >= 0 && (i == count - 1 ? size == left : size <= left),
                    "the parts do not add up to %lld", (long long)total);
        call->out[i] = fi__slice(g, x, axis, total - left, size, 1);
        left -= size;
    }
    return call->out[0];
}

/* An operand that adds nothing, such as a cache before the first step, may have any shape. */
static fi__value fi__import_concat(fi__graph *g, const fi__onnx_call *call) {
    fi__value pattern = call->in[0];
    for (int i = 1; i < call->input_count && !fi__count(pattern); i++)
        if (fi__count(call->in[i]) || fi__rank(call->in[i]) > fi__rank(pattern))
            pattern = call->in[i];
    int axis = fi__axis_attribute(call, 0, fi__rank(pattern));
    fi__values pieces = FI__ZERO;
    for (int i = 0; i < call->input_count; i++) {
        fi__value x = call->in[i];
        bool adds_nothing = fi__rank(x) == fi__rank(pattern) ? !fi__dim(x, axis) : !fi__count(x);
        if (x == pattern || !adds_nothing) FI__PUSH(g->job, pieces, x);
    }
    return fi__concat(g, pieces.items, pieces.count, axis);
}

/* ---- Padding ---- */

/* For each coordinate along a padded axis, which one of the `size` original ones it copies. */
static fi__value fi__padding_sources(fi__graph *g, const fi__onnx_call *call, int64_t before,
                                     int64_t size, int64_t after) {
    int64_t padded = before + size + after;
    fi__value at = fi__iota(g, fi__index_type(padded), padded);
    if (size == 1 || fi__attribute_is(call, "mode", "edge"))
        return fi__clamp(g, fi__plus(g, at, (double)-before), 0, (double)size - 1);
    bool wraps = fi__attribute_is(call, "mode", "wrap");
    int64_t period = wraps ? size : 2 * (size - 1);
    at = fi__plus(g, at, (double)(fi__round_up(before, period) - before));
    at = fi__with_scalar(g, FI__REM, at, (double)period);
    if (wraps) return at;
    return fi__binary(g, FI__MIN, at, fi__sub(g, fi__scalar(g, at->type, (double)period), at));
}

static fi__value fi__pad_with_copies(fi__graph *g, const fi__onnx_call *call, fi__value x, int axis,
                                     int64_t before, int64_t after) {
    int64_t size = fi__dim(x, axis) + FI__MIN(before, 0) + FI__MIN(after, 0);
    bool grows = before > 0 || after > 0;
    FI__REQUIRE(call, size >= grows, "nothing is left of axis %d to pad with", axis);
    x = fi__slice(g, x, axis, FI__MAX(-before, 0), size, 1);
    if (!grows) return x;
    fi__value sources = fi__padding_sources(g, call, FI__MAX(before, 0), size, FI__MAX(after, 0));
    return fi__slices_at(g, x, sources, axis);
}

static fi__value fi__import_pad(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], fill = fi__input_or_attribute(g, call, 2, "value", x->type);
    fi__integers pads = fi__known_integers(call, 1, "pads");
    fi__ints axes = fi__resolve_axes(call, fi__known_integers(call, 3, "axes"), fi__rank(x));
    fi__require_entries(call, "pads", pads.count, 2 * axes.count);
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    for (int i = 0; i < pads.count; i++) {
        int64_t amount = pads.items[i];
        FI__REQUIRE(call, amount == fi__limit(amount, -FI__MAX_ELEMENTS, FI__MAX_ELEMENTS),
                    "padding of %lld is too large", (long long)amount);
        (i < axes.count ? before : after)[axes.items[i % axes.count]] = amount;
    }
    if (!onnx_find_attribute(call->node, "mode") || fi__attribute_is(call, "mode", "constant"))
        return fi__pad(g, x, before, after,
                       fill && fi__count(fill) ? fill : fi__scalar(g, x->type, 0));
    FI__EACH (int, axis, axes)
        x = fi__pad_with_copies(g, call, x, *axis, before[*axis], after[*axis]);
    return x;
}

static fi__value fi__import_center_crop_pad(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__integers sizes = fi__known_integers(call, 1, "shape");
    fi__shape wanted = fi__make_shape(g->job, sizes.count, sizes.items);
    fi__ints axes = fi__resolve_axes(call, fi__ints_attribute(call, "axes"), fi__rank(x));
    fi__require_entries(call, "shape", sizes.count, axes.count);
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    for (int i = 0; i < axes.count; i++) {
        int64_t growth = wanted.dims[i] - fi__dim(x, axes.items[i]);
        before[axes.items[i]] = growth / 2;
        after[axes.items[i]] = growth - growth / 2;
    }
    return fi__pad(g, x, before, after, fi__scalar(g, x->type, 0));
}

/* ---- Indexing ---- */

/* Takes whole slices of `x` along `axis`, one for each element of `indices`. */
static fi__value fi__take_slices(fi__graph *g, fi__value x, fi__value indices, int axis) {
    int64_t size = fi__dim(x, axis);
    fi__number index;
    /* An index that is out of range is left for the gather to report. */
    if (fi__count(indices) == 1 && indices->type == FI_I64 && fi__is_uniform(indices, &index) &&
        index.integer >= -size && index.integer < size)
        return fi__slice(g, x, axis, (index.integer + size) % size, 1, 1);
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
        FI__REQUIRE(call, fi__dim(indices, other) <= fi__dim(x, other),
                    "indices of %s do not fit data of %s", fi__dims_text(call, indices),
                    fi__dims_text(call, call->in[0]));
        x = fi__slice(g, x, other, 0, fi__dim(indices, other), 1);
    }
    return fi__gather(g, x, indices, axis);
}

static fi__value fi__import_gather_elements(fi__graph *g, const fi__onnx_call *call) {
    return fi__gather_elements(g, call, call->in[0]);
}

static void fi__require_updates(const fi__onnx_call *call, const fi__shape *shape) {
    FI__REQUIRE(call, fi__same_shape(&call->in[2]->shape, shape), "its updates are %s, not %s",
                fi__dims_text(call, call->in[2]), fi__shape_text(call->job, shape));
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
        tuples->input_count != fi__dim(tuples, last))
        return fi__slice(g, tuples, last, i, 1, 1);
    g->origin = fi__join_origins(g->job, g->origin, tuples->origin);
    return tuples->inputs[i];
}

/* The index tuples of GatherND and ScatterND, which pick rows of data seen as a matrix. */
typedef struct fi__picked_rows {
    fi__value data;  /* [batch, rows, width] */
    fi__value rows;  /* [batch, count, 1] */
    fi__shape shape; /* of what is picked, as ONNX sees it */
} fi__picked_rows;

static fi__picked_rows fi__pick_rows(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], tuples = call->in[1];
    int last = fi__rank(tuples) - 1;
    int64_t batch_axes = fi__int_attribute(call, "batch_dims", 0);
    FI__REQUIRE(
        call,
        batch_axes >= 0 && batch_axes <= last &&
            fi__dim(tuples, last) <= fi__rank(x) - batch_axes &&
            !memcmp(x->shape.dims, tuples->shape.dims, (size_t)batch_axes * sizeof(int64_t)),
        "indices of %s do not fit data of %s", fi__dims_text(call, tuples), fi__dims_text(call, x));
    int first = (int)batch_axes, end = first + (int)fi__dim(tuples, last);
    int64_t dims[] = {fi__span(&x->shape, 0, first), fi__span(&x->shape, first, end),
                      fi__span(&x->shape, end, fi__rank(x))};
    fi__shape list = {3, {dims[0], fi__span(&tuples->shape, first, last), 1}};
    fi__picked_rows picked = {fi__reshape_to(g, x, 3, dims),
                              fi__full(g, fi__index_type(dims[1]), &list, 0),
                              fi__make_shape(g->job, last, tuples->shape.dims)};
    for (int axis = first; axis < end; axis++) {
        /* Gathering from 0, 1, 2... checks each coordinate, and wraps the negative ones. */
        fi__value range = fi__iota_along(g, picked.rows->type, fi__dim(x, axis), 1, 3);
        fi__value at = fi__reshape(g, fi__tuple_member(g, tuples, axis - first), &list);
        picked.rows = fi__add(
            g, picked.rows,
            fi__times(g, fi__gather(g, range, at, 1), (double)fi__span(&x->shape, axis + 1, end)));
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
    int64_t dims[] = {fi__count(picked.rows), fi__dim(picked.data, 2)};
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
    FI__REQUIRE(
        call, fi__rank(x) >= 2 && fi__rank(lengths) == 1 && fi__count(lengths) == fi__dim(x, batch),
        "lengths of %s do not fit data of %s", fi__dims_text(call, lengths),
        fi__dims_text(call, x));
    fi__depend_on_shape(g, call, x);
    lengths = fi__index_below(g, lengths, fi__dim(x, time) + 1);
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
