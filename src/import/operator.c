#include "import/operator.h"

#include "base/text.h"
#include "import/codes.h"

/* ---- Attributes and known inputs. Loading has checked each attribute's kind. ---- */

int64_t fi__int_attribute(const fi__onnx_call *call, const char *name, int64_t fallback) {
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    return attribute ? attribute->ints[0] : fallback;
}

double fi__float_attribute(const fi__onnx_call *call, const char *name, double fallback) {
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    return attribute ? attribute->floats[0] : fallback;
}

const char *fi__string_attribute(const fi__onnx_call *call, const char *name,
                                 const char *fallback) {
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    return attribute ? attribute->strings[0].data : fallback;
}

bool fi__attribute_is(const fi__onnx_call *call, const char *name, const char *string) {
    return fi__equal_strings(fi__string_attribute(call, name, ""), string);
}

fi__integers fi__ints_attribute(const fi__onnx_call *call, const char *name) {
    static const int64_t nothing = 0;
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    fi__integers list = FI__ZERO;
    if (!attribute) return list;
    list.items = attribute->count ? attribute->ints : &nothing;
    list.count = attribute->count;
    return list;
}

static fi__value fi__sole_input(const fi__onnx_call *call, int input, const char *name) {
    FI__REQUIRE(call, !call->in[input] || !onnx_find_attribute(call->node, name),
                "\"%s\" is both an input and an attribute", name);
    return call->in[input];
}

fi__integers fi__known_integers(const fi__onnx_call *call, int input, const char *name) {
    fi__value x = fi__sole_input(call, input, name);
    if (!x) return fi__ints_attribute(call, name);
    FI__REQUIRE(call, x->type == FI_I32 || x->type == FI_I64, "\"%s\" is %s, not int32 or int64",
                name, fi_type_name(x->type));
    int64_t *items = FI__NEW(call->job, int64_t, fi__count(x));
    fi__integers list = {items, (int)fi__count(x)};
    for (int i = 0; i < list.count; i++) items[i] = fi__read_number(x->type, x->data, i).integer;
    return list;
}

fi__value fi__input_or_attribute(fi__graph *g, const fi__onnx_call *call, int input,
                                 const char *name, fi_type type) {
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    if (fi__sole_input(call, input, name) || !attribute) return call->in[input];
    if (attribute->kind == ONNX_ATTRIBUTE_FLOAT) return fi__scalar(g, type, attribute->floats[0]);
    fi__shape shape = {1, {attribute->count}};
    return fi__cast(g, fi__literal(g, FI_F32, &shape, attribute->floats), type);
}

fi__number fi__known_number(const fi__onnx_call *call, int input, fi_type type) {
    fi__value x = call->in[input];
    FI__REQUIRE(call, fi__count(x) == 1, "input \"%s\" is %s, not a scalar",
                call->node->inputs[input], fi__shape_text(call->job, &x->shape));
    return fi__convert_number(fi__read_number(x->type, x->data, 0), x->type, type);
}

int fi__resolve_axis(const fi__onnx_call *call, int64_t axis, int rank) {
    FI__REQUIRE(call, axis >= -rank && axis < rank, "axis %lld is out of range for rank %d",
                (long long)axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

int fi__axis_attribute(const fi__onnx_call *call, int64_t fallback, int rank) {
    return fi__resolve_axis(call, fi__int_attribute(call, "axis", fallback), rank);
}

fi__ints fi__resolve_axes(const fi__onnx_call *call, fi__integers axes, int rank) {
    fi__ints resolved = FI__ZERO;
    for (int i = 0; i < (axes.items ? axes.count : rank); i++) {
        int axis = axes.items ? fi__resolve_axis(call, axes.items[i], rank) : i;
        FI__REQUIRE(call, !(fi__axis_mask(resolved) >> axis & 1), "axis %d is named twice", axis);
        FI__PUSH(call->job, resolved, axis);
    }
    return resolved;
}

unsigned fi__axis_mask(fi__ints axes) {
    unsigned mask = 0;
    FI__EACH (int, axis, axes) mask |= 1u << *axis;
    return mask;
}

int64_t fi__checked_product(const fi__onnx_call *call, int64_t a, int64_t b) {
    FI__REQUIRE(call, b == 0 || a <= FI__MAX_ELEMENTS / b, "a size of %lld times %lld is too large",
                (long long)a, (long long)b);
    return a * b;
}

void fi__depend_on_shape(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    g->shape_dependent |= call->shapes_vary && !x->is_weight;
}

/* ---- Shared expressions ---- */

fi__value fi__tensor_constant(fi__graph *g, const onnx_tensor *tensor) {
    fi__shape shape = fi__make_shape(g->job, tensor->rank, tensor->dims);
    fi_type type = (fi_type)tensor->element_type;
    if (onnx_element_bits(type) == 4) return fi__unpack_nibbles(g, type, &shape, tensor->data);
    return fi__constant(g, type, &shape, tensor->data);
}

fi__value fi__widened(fi__graph *g, fi__value x) {
    return fi__cast(g, x, x->type == FI_F32 || fi__is_half(x->type) ? FI_F32 : FI_F64);
}

fi__value fi__power(fi__graph *g, fi__value x, double exponent) {
    if (exponent == 1) return x;
    if (exponent == 2) return fi__mul(g, x, x);
    if (exponent == 3) return fi__mul(g, fi__mul(g, x, x), x);
    if (exponent == 0.5) return fi__unary(g, FI__SQRT, x);
    if (exponent == -0.5 || exponent == -1) return fi__reciprocal(g, fi__power(g, x, -exponent));
    return fi__with_scalar(g, FI__POW, x, exponent);
}

fi__value fi__mean_over(fi__graph *g, fi__value x, unsigned axes) {
    double count = 1;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (axes >> axis & 1) count *= (double)fi__dim(x, axis);
    return fi__over(g, fi__reduce(g, FI__ADD, x, axes), count);
}

fi__value fi__lp_norm(fi__graph *g, fi__value x, unsigned axes, double p) {
    fi__value magnitude = p == 2 ? x : fi__unary(g, FI__ABS, x);
    return fi__power(g, fi__reduce(g, FI__ADD, fi__power(g, magnitude, p), axes), 1 / p);
}

fi__value fi__drop_axes(fi__graph *g, fi__value x, unsigned axes) {
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (!(axes >> axis & 1)) shape.dims[shape.rank++] = fi__dim(x, axis);
    return fi__reshape(g, x, &shape);
}

fi__value fi__iota_along(fi__graph *g, fi_type type, int64_t count, int axis, int rank) {
    return fi__along(g, fi__iota(g, type, count), axis, rank);
}

fi__value fi__index_below(fi__graph *g, fi__value index, int64_t count) {
    fi__value beyond = fi__scalar(g, FI_I64, (double)FI__NEGATIVE_INDEX),
              at = fi__cast(g, index, FI_I64);
    if (!fi__rank(at)) at = fi__along(g, at, 0, 1);
    at = fi__where(g, fi__is_below(g, at, 0), beyond, at);
    fi__value range = fi__iota_along(g, index->type, count, 0, fi__rank(at));
    return fi__reshape(g, fi__gather(g, range, at, 0), &index->shape);
}

fi__value fi__lower_as(fi__graph *g, fi__onnx_call call, const fi__operator *(*family)(int *count),
                       const char *name) {
    int count;
    for (const fi__operator *row = family(&count); count--; row++) {
        call.variant = row->variant;
        if (fi__equal_strings(row->name, name)) return row->lower(g, &call);
    }
    fi__fail(g->job, FI_ERROR_INTERNAL, "%s is not in its family", name);
}

fi__value fi__repeat(fi__graph *g, fi__value x, const int64_t *counts, bool each_element) {
    int64_t now[FI_MAX_RANK] = {0}, later[FI_MAX_RANK] = {0};
    int room = FI__MAX(FI_MAX_RANK - fi__rank(x), 1); /* each repeated axis takes one more */
    for (int axis = 0; axis < fi__rank(x); axis++) {
        room -= counts[axis] != 1;
        now[axis] = room < 0 ? 1 : counts[axis];
        later[axis] = room < 0 ? counts[axis] : 1;
    }
    if (room < 0) return fi__repeat(g, fi__repeat(g, x, now, each_element), later, each_element);
    fi__shape split = FI__ZERO, merged = x->shape;
    fi__view_rule rule = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        if (counts[axis] != 1 && !each_element) fi__append_dim(g->job, &split, counts[axis]);
        fi__append_dim(g->job, &split, fi__dim(x, axis));
        rule.source[split.rank - 1] = axis;
        rule.step[split.rank - 1] = 1;
        if (counts[axis] != 1 && each_element) fi__append_dim(g->job, &split, counts[axis]);
        merged.dims[axis] *= counts[axis];
    }
    return fi__reshape(g, fi__view(g, x, &split, &rule), &merged);
}
