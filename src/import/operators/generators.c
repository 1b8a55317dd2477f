/* Operators that make tensors from attributes, shapes and counts. */
#include "import/operators/operator.h"

#include "reference/elements.h"

#include <math.h>

static const onnx_attribute *fi__sole_attribute(const fi__onnx_call *call) {
    const onnx_attribute *sole = NULL;
    for (int i = 0; i < call->node->attribute_count; i++) {
        if (fi__is_annotation(&call->node->attributes[i])) continue;
        FI__REQUIRE(call, !sole, "it has more than one value");
        sole = &call->node->attributes[i];
    }
    FI__REQUIRE(call, sole, "it has no value");
    return sole;
}

static fi__value fi__import_constant(fi__graph *g, const fi__onnx_call *call) {
    const onnx_attribute *value = fi__sole_attribute(call);
    if (value->tensors) return fi__tensor_constant(g, value->tensors);
    fi__shape shape = FI__ZERO;
    if (value->kind == ONNX_ATTRIBUTE_INTS || value->kind == ONNX_ATTRIBUTE_FLOATS)
        fi__append_dim(g->job, &shape, fi__fixed(value->count));
    bool is_integer = value->kind == ONNX_ATTRIBUTE_INT || value->kind == ONNX_ATTRIBUTE_INTS;
    const void *data = is_integer ? (const void *)value->ints : (const void *)value->floats;
    return fi__constant(g, is_integer ? FI_I64 : FI_F32, &shape, data ? data : "");
}

static fi__value fi__import_constant_of_shape(fi__graph *g, const fi__onnx_call *call) {
    const onnx_attribute *value = onnx_find_attribute(call->node, "value");
    fi__sizes sizes = fi__known_sizes(call, 0, "shape");
    fi__shape shape = fi__make_shape(g->job, sizes.count, sizes.items), scalar = FI__ZERO;
    fi__value fill = value ? fi__tensor_constant(g, value->tensors) : fi__scalar(g, FI_F32, 0);
    return fi__broadcast(g, fi__reshape(g, fill, &scalar), &shape);
}

static int64_t fi__clamped_axis(int64_t axis, int rank) {
    return axis < 0 ? FI__MAX(axis + rank, 0) : FI__MIN(axis, rank);
}

static fi__value fi__import_shape(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int64_t start = fi__clamped_axis(fi__int_attribute(call, "start", 0), fi__rank(x));
    int64_t end = fi__clamped_axis(fi__int_attribute(call, "end", FI_MAX_RANK), fi__rank(x));
    fi__shape shape = {1, {fi__fixed(FI__MAX(end - start, 0))}};
    return fi__formula_list(g, FI_I64, &shape, x->shape.dims + start);
}

static fi__value fi__import_size(fi__graph *g, const fi__onnx_call *call) {
    return fi__size_value(g, FI_I64, fi__count(call->in[0]));
}

/* Counts in unsigned arithmetic, where the distance between any two int64 fits. */
static double fi__integer_range_length(int64_t start, int64_t limit, int64_t delta) {
    if (delta > 0 ? limit <= start : limit >= start) return 0;
    uint64_t distance = (uint64_t)FI__MAX(start, limit) - (uint64_t)FI__MIN(start, limit);
    uint64_t whole_steps = (distance - 1) / (delta > 0 ? (uint64_t)delta : 0 - (uint64_t)delta);
    return (double)whole_steps + 1;
}

/* Of a start, a limit, a delta, and whether they are floats. */
static double fi__any_range_length(const int64_t *arguments) {
    if (!arguments[3]) return fi__integer_range_length(arguments[0], arguments[1], arguments[2]);
    return ceil((fi__real_of(arguments[1]) - fi__real_of(arguments[0])) /
                fi__real_of(arguments[2]));
}

static int64_t fi__saturated_range_length(const int64_t *arguments) {
    double length = fi__any_range_length(arguments);
    return length <= (double)FI__MAX_ELEMENTS ? (int64_t)FI__MAX(length, 0) : FI__MAX_ELEMENTS + 1;
}

/* Whether an input is surely a whole number, such as a size cast to float, and far from overflow.
 */
static bool fi__is_modest_whole(const fi__onnx_call *call, int input, fi__size *whole) {
    if (fi__is_float(call->in[input]->type)) {
        const fi__element *real = fi__try_evaluate_elements(call->job, call->in[input]);
        if (!real || real->fraction.denominator != 1) return false;
        *whole = real->fraction.numerator;
    } else {
        *whole = fi__known_size(call, input);
    }
    return fi__least(*whole) > -FI__MAX_ELEMENTS / 2 && fi__most(*whole) < FI__MAX_ELEMENTS / 2;
}

static fi__size fi__whole_range_length(fi__size start, fi__size limit, fi__size delta) {
    int64_t sign = fi__guard_below(delta, 0) ? -1 : 1;
    fi__size distance = fi__size_times(fi__size_sub(limit, start), sign);
    return fi__size_max(fi__size_ceil_div(distance, fi__size_times(delta, sign)), fi__fixed(0));
}

static fi__size fi__range_length(const fi__onnx_call *call) {
    for (int i = 1; i < 3; i++)
        FI__REQUIRE(call, call->in[i]->type == call->in[0]->type,
                    "operands have different types, %s and %s", fi_type_name(call->in[0]->type),
                    fi_type_name(call->in[i]->type));
    bool is_real = fi__is_float(call->in[0]->type), are_whole = true;
    fi__size terms[4], wholes[3];
    for (int i = 0; i < 3; i++) {
        terms[i] = fi__known_bits(call, i, is_real ? FI_F64 : FI_I64);
        are_whole &= fi__is_modest_whole(call, i, &wholes[i]);
    }
    fi__size delta = are_whole ? wholes[2] : fi__known_bits(call, 2, FI_BOOL);
    FI__REQUIRE(call, !fi__guard_is(delta, 0), "its delta is 0");
    if (are_whole) return fi__whole_range_length(wholes[0], wholes[1], delta);
    terms[3] = fi__fixed(is_real);
    fi__size length = fi__size_call(fi__saturated_range_length, terms, 4);
    int64_t actual[] = {terms[0].value, terms[1].value, terms[2].value, is_real};
    FI__REQUIRE(call, !fi__guard_above(length, FI__MAX_ELEMENTS),
                "a range of %g elements is too long", fi__any_range_length(actual));
    return fi__bounded(length);
}

static fi__value fi__import_range(fi__graph *g, const fi__onnx_call *call) {
    fi__value start = call->in[0], delta = call->in[2];
    fi_type stash = fi__int_attribute(call, "stash_type", FI_F32) == FI_F64 ? FI_F64 : FI_F32;
    fi_type type = fi__is_half(start->type) ? stash : start->type;
    fi__value y = fi__iota(g, type, fi__range_length(call));
    if (!fi__is_filled_with(delta, 1)) y = fi__mul(g, y, fi__cast(g, delta, type));
    if (!fi__is_filled_with(start, 0)) y = fi__add(g, y, fi__cast(g, start, type));
    return fi__cast(g, y, start->type);
}

/* For each element of the last two axes of `x`, how far right of diagonal `k` it lies. */
static fi__value fi__diagonal_offsets(fi__graph *g, const fi__onnx_call *call, fi__size k) {
    fi__value x = call->in[0];
    FI__REQUIRE(call, fi__rank(x) >= 2, "its input is %s, not a matrix", fi__dims_text(call, x));
    fi__size rows = fi__dim(x, fi__rank(x) - 2), columns = fi__dim(x, fi__rank(x) - 1);
    fi_type type = fi__index_type(fi__size_add(rows, columns));
    k = fi__size_clamp(k, fi__size_times(rows, -1), columns);
    fi__value diagonal = fi__plus_size(g, fi__iota_along(g, type, rows, 0, 2), k);
    return fi__sub(g, fi__iota_along(g, type, columns, 1, 2), diagonal);
}

static fi__value fi__import_eye_like(fi__graph *g, const fi__onnx_call *call) {
    fi__value offsets = fi__diagonal_offsets(g, call, fi__fixed(fi__int_attribute(call, "k", 0)));
    fi_type type = fi__type_attribute(call, "dtype", call->in[0]->type);
    return fi__cast(g, fi__is_equal(g, offsets, 0), type);
}

static fi__value fi__import_trilu(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__size k = call->in[1] ? fi__known_size(call, 1) : fi__fixed(0);
    fi__value offsets = fi__diagonal_offsets(g, call, k);
    fi__value is_dropped = fi__int_attribute(call, "upper", 1) ? fi__is_below(g, offsets, 0)
                                                               : fi__is_above(g, offsets, 0);
    return fi__masked_fill(g, x, is_dropped, 0);
}

static fi__value fi__import_one_hot(fi__graph *g, const fi__onnx_call *call) {
    fi__value indices = fi__cast(g, call->in[0], FI_I64), values = call->in[2];
    FI__REQUIRE(call, fi__rank(values) == 1 && fi__guard_is(fi__count(values), 2),
                "it needs exactly two values");
    fi__size depth = fi__known_size(call, 1);
    int rank = fi__rank(indices) + 1, axis = fi__axis_attribute(call, -1, rank);
    indices = fi__with_unit_axis(g, indices, axis);
    indices = fi__where(g, fi__is_below(g, indices, 0), fi__plus_size(g, indices, depth), indices);
    fi__value is_hot =
        fi__binary(g, FI__EQUAL, indices, fi__iota_along(g, FI_I64, depth, axis, rank));
    return fi__where(g, is_hot, fi__fixed_slice(g, values, 0, 1, 1),
                     fi__fixed_slice(g, values, 0, 0, 1));
}

static const fi__operator fi__generator_rows[] = {
    {"Constant", fi__import_constant, 0, 1, 0, 0, 1, 0,
     "value:tensor value_float:float value_floats:floats value_int:int value_ints:ints"},
    {"ConstantOfShape", fi__import_constant_of_shape, 0, 9, 1, 1, 1, FI__KNOWN(0), "value:tensor"},
    {"Shape", fi__import_shape, 0, 1, 1, 1, 1, 0, "start:int end:int"},
    {"Size", fi__import_size, 0, 1, 1, 1, 1, 0, ""},
    {"Range", fi__import_range, 0, 11, 3, 3, 1, FI__KNOWN(0) | FI__KNOWN(1) | FI__KNOWN(2),
     "stash_type=0|1|10|11|16"},
    {"EyeLike", fi__import_eye_like, 0, 9, 1, 1, 1, 0, "dtype:type k:int"},
    {"Trilu", fi__import_trilu, 0, 14, 1, 2, 1, FI__KNOWN(1), "upper:int"},
    {"OneHot", fi__import_one_hot, 0, 9, 3, 3, 1, FI__KNOWN(1), "axis:int"},
};
FI__DEFINE_FAMILY(fi__generator_operators, fi__generator_rows)
