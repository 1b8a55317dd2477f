#include "import/operators/operator.h"

#include "base/text.h"
#include "import/operators/codes.h"
#include "reference/reference.h"

/* ---- Tensors ---- */

fi_type fi__type_from_onnx(int64_t element_type) {
    bool is_ours = element_type >= 0 && element_type < 32 && fi_type_size((fi_type)element_type);
    return is_ours ? (fi_type)element_type : FI_NO_TYPE;
}

const char *fi__tensor_obstacle(fi__job *job, const onnx_tensor *tensor) {
    if (!tensor) return NULL;
    if (!tensor->data)
        fi__fail(job, FI_ERROR_FILE, "the data of \"%s\" is in \"%s\", which was not loaded",
                 tensor->name, tensor->location);
    if (!fi__type_from_onnx(tensor->element_type))
        return fi__format(job, "a tensor of type %s", onnx_element_name(tensor->element_type));
    if (tensor->rank > FI_MAX_RANK) return fi__format(job, "a tensor of rank %d", tensor->rank);
    return NULL;
}

fi__value fi__tensor_constant(fi__graph *g, const onnx_tensor *tensor) {
    fi__shape shape = fi__fixed_shape(g->job, tensor->rank, tensor->dims);
    fi_type type = (fi_type)tensor->element_type;
    if (onnx_element_bits(type) == 4) return fi__unpack_nibbles(g, type, &shape, tensor->data);
    return fi__constant(g, type, &shape, tensor->data);
}

/* ---- Checks ---- */

void fi__require_entries(const fi__onnx_call *call, const char *name, int count, int expected) {
    FI__REQUIRE(call, count == expected, "\"%s\" has %d entries, not %d", name, count, expected);
}

void fi__require_floats(const fi__onnx_call *call, fi__value x, bool fits, const char *wanted) {
    FI__REQUIRE(call, fi__is_float(x->type) && fits, "its input is %s of %s, not %s",
                fi_type_name(x->type), fi__dims_text(call, x), wanted);
}

void fi__require_sizes(const fi__onnx_call *call, int input, fi__value x, int rank,
                       const fi__size *dims) {
    fi__shape expected = fi__make_shape(call->job, rank, dims);
    FI__REQUIRE(call, fi__guard_same_shape(&x->shape, &expected),
                "input \"%s\" comes to %s, not %s", call->node->inputs[input],
                fi__dims_text(call, x), fi__shape_text(call->job, &expected));
}

fi__value fi__vector_input(const fi__onnx_call *call, int input, fi__size length) {
    fi__value x = call->in[input];
    if (x) fi__require_sizes(call, input, x, 1, &length);
    return x;
}

fi__value fi__integer_input(fi__graph *g, const fi__onnx_call *call, int input) {
    fi__value x = call->in[input];
    FI__REQUIRE(call, x->type == FI_I32 || x->type == FI_I64,
                "input \"%s\" is %s, not int32 or int64", call->node->inputs[input],
                fi_type_name(x->type));
    return fi__cast(g, x, FI_I64);
}

fi__size fi__last_dim(const fi__onnx_call *call, fi__value x) {
    fi__require_floats(call, x, fi__rank(x) > 0, "rows of floats");
    return fi__dim(x, fi__rank(x) - 1);
}

/* ---- Attributes and known inputs. Loading has checked each attribute's kind. ---- */

bool fi__is_annotation(const onnx_attribute *attribute) {
    return fi__starts_with(attribute->name, "__");
}

int64_t fi__int_attribute(const fi__onnx_call *call, const char *name, int64_t fallback) {
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    return attribute ? attribute->ints[0] : fallback;
}

fi_type fi__type_attribute(const fi__onnx_call *call, const char *name, fi_type fallback) {
    int64_t type = fi__int_attribute(call, name, 0);
    return type ? (fi_type)type : fallback;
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

fi__value fi__floats_attribute(fi__graph *g, const fi__onnx_call *call, const char *name,
                               fi_type type) {
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    if (!attribute) return NULL;
    if (attribute->kind == ONNX_ATTRIBUTE_FLOAT) return fi__scalar(g, type, attribute->floats[0]);
    fi__shape shape = {1, {fi__fixed(attribute->count)}};
    return fi__cast(g, fi__literal(g, FI_F32, &shape, attribute->floats), type);
}

static fi__value fi__sole_input(const fi__onnx_call *call, int input, const char *name) {
    if (input >= call->input_count) return NULL; /* a row that shares the lowering may lack it */
    FI__REQUIRE(call, !call->in[input] || !onnx_find_attribute(call->node, name),
                "\"%s\" is both an input and an attribute", name);
    return call->in[input];
}

fi__sizes fi__known_sizes(const fi__onnx_call *call, int input, const char *name) {
    fi__value x = fi__sole_input(call, input, name);
    fi__integers listed = fi__ints_attribute(call, name);
    fi__sizes sizes = FI__ZERO;
    if (!x && !listed.items) return sizes;
    FI__REQUIRE(call, !x || x->type == FI_I32 || x->type == FI_I64,
                "\"%s\" is %s, not int32 or int64", name, fi_type_name(x->type));
    const fi__size *elements = x ? fi__known_elements(call, input) : NULL;
    sizes.count = sizes.capacity = x ? (int)fi__pin(fi__count(x)) : listed.count;
    sizes.items = FI__NEW(call->job, fi__size, sizes.count);
    for (int i = 0; i < sizes.count; i++)
        sizes.items[i] = x ? elements[i] : fi__fixed(listed.items[i]);
    return sizes;
}

fi__integers fi__known_integers(const fi__onnx_call *call, int input, const char *name) {
    fi__sizes sizes = fi__known_sizes(call, input, name);
    int64_t *items = sizes.items ? FI__NEW(call->job, int64_t, sizes.count) : NULL;
    for (int i = 0; sizes.items && i < sizes.count; i++) items[i] = fi__pin(sizes.items[i]);
    fi__integers list = {items, sizes.count};
    return list;
}

fi__value fi__input_or_attribute(fi__graph *g, const fi__onnx_call *call, int input,
                                 const char *name, fi_type type) {
    fi__value x = fi__sole_input(call, input, name);
    return x ? x : fi__floats_attribute(g, call, name, type);
}

const fi__size *fi__known_elements(const fi__onnx_call *call, int input) {
    return fi__evaluate_sizes(call->job, call->in[input]);
}

fi__size fi__known_bits(const fi__onnx_call *call, int input, fi_type type) {
    fi__value x = call->in[input];
    FI__REQUIRE(call, fi__is_single(x), "input \"%s\" is %s, not a scalar",
                call->node->inputs[input], fi__dims_text(call, x));
    return fi__convert_bits(*fi__known_elements(call, input), x->type, type);
}

fi__size fi__known_size(const fi__onnx_call *call, int input) {
    return fi__known_bits(call, input, FI_I64);
}

fi__number fi__known_number(const fi__onnx_call *call, int input, fi_type type) {
    fi__number number;
    number.integer = fi__pin(fi__known_bits(call, input, type));
    return number;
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
    bool is_named[FI_MAX_RANK] = {false};
    for (int i = 0; i < (axes.items ? axes.count : rank); i++) {
        int axis = axes.items ? fi__resolve_axis(call, axes.items[i], rank) : i;
        FI__REQUIRE(call, !is_named[axis], "axis %d is named twice", axis);
        is_named[axis] = true;
        FI__PUSH(call->job, resolved, axis);
    }
    return resolved;
}

unsigned fi__axis_mask(const fi__onnx_call *call, fi__integers axes, int rank) {
    unsigned mask = 0;
    for (int i = 0; i < axes.count; i++) mask |= 1u << fi__resolve_axis(call, axes.items[i], rank);
    return mask;
}

fi__size fi__checked_product(const fi__onnx_call *call, fi__size a, fi__size b) {
    FI__REQUIRE(call,
                fi__guard_is(b, 0) ||
                    fi__guard_at_most(a, fi__size_div(fi__fixed(FI__MAX_ELEMENTS), b)),
                "a size of %lld times %lld is too large", (long long)a.value, (long long)b.value);
    return fi__size_mul(a, b);
}

/* ---- One operator as another ---- */

fi__value fi__lower_as(fi__graph *g, fi__onnx_call call, fi__rows_function *family,
                       const char *name) {
    int count;
    for (const fi__operator *row = family(&count); count--; row++) {
        call.opset = row->since;
        call.variant = row->variant;
        if (fi__equal_strings(row->name, name)) return row->lower(g, &call);
    }
    fi__fail(g->job, FI_ERROR_INTERNAL, "%s is not in its family", name);
}

fi__value fi__lower_on(fi__graph *g, fi__onnx_call call, fi__rows_function *family,
                       const char *name, fi__value a, fi__value b) {
    fi__value inputs[] = {a, b, NULL};
    call.in = inputs;
    call.input_count = b ? 2 : 1;
    return fi__lower_as(g, call, family, name);
}
