/* ONNX Runtime's activations, most of them fused with the bias before them. */
#include "import/operators/activations.h"

/* The first input plus the second, a vector that may be left out. */
static fi__value fi__biased_input(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    if (call->input_count < 2 || !call->in[1]) return x;
    return fi__add(g, x, fi__vector_input(call, 1, fi__last_dim(call, x)));
}

/* The variant is true for the approximation by tanh. */
static fi__value fi__import_bias_gelu(fi__graph *g, const fi__onnx_call *call) {
    fi__require_floats(call, call->in[0], true, "floats");
    return fi__gelu(g, fi__biased_input(g, call), call->variant != 0);
}

static fi__value fi__import_quick_gelu(fi__graph *g, const fi__onnx_call *call) {
    return fi__swish(g, call->in[0], fi__float_attribute(call, "alpha", 1.702f));
}

/* GEGLU: the second half of each row gates the first. */
static fi__value fi__import_bias_split_gelu(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__biased_input(g, call);
    fi__size width = fi__last_dim(call, x), half = fi__size_over(width, 2);
    fi__require_floats(call, x, fi__guard_multiple(width, fi__fixed(2)), "rows of even length");
    int last = fi__rank(x) - 1;
    fi__value gate = fi__gelu(g, fi__slice(g, x, last, half, half, 1), false);
    return fi__mul(g, fi__slice(g, x, last, fi__fixed(0), half, 1), gate);
}

static fi__value fi__import_bias_add(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__biased_input(g, call);
    fi__require_sizes(call, 2, call->in[2], fi__rank(x), x->shape.dims);
    return fi__add(g, x, call->in[2]);
}

static fi__value fi__import_gated_add(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__require_floats(call, x, fi__rank(x) > 0, "rows of floats");
    fi__shape rows = x->shape;
    rows.dims[rows.rank - 1] = fi__fixed(1);
    fi__require_sizes(call, 1, call->in[1], rows.rank, x->shape.dims);
    fi__require_sizes(call, 2, call->in[2], rows.rank, rows.dims);
    return fi__add(g, x, fi__mul(g, call->in[1], call->in[2]));
}

/* The bias has fewer rows than the input. Each serves a run of rows, or else they take turns. */
static fi__value fi__import_bias_softmax(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], bias = call->in[1];
    int axis = fi__axis_attribute(call, 1, fi__rank(x));
    if (fi__is_empty(x)) return x;
    fi__size width = fi__span(&x->shape, axis, fi__rank(x)), one = fi__fixed(1);
    FI__REQUIRE(call,
                !fi__is_empty(bias) && fi__guard_multiple(fi__count(bias), width) &&
                    fi__guard_multiple(fi__count(x), fi__count(bias)),
                "a bias of %s does not fit an input of %s", fi__dims_text(call, bias),
                fi__dims_text(call, x));
    int shared_axis = (int)fi__int_attribute(call, "is_inner_broadcast", 0);
    fi__size dims[] = {one, one, width};
    dims[1 - shared_axis] = fi__size_div(fi__count(bias), width);
    bias = fi__reshape_to(g, bias, 3, dims);
    dims[shared_axis] = fi__size_div(fi__count(x), fi__count(bias));
    fi__value sum = fi__reshape(g, fi__add(g, fi__reshape_to(g, x, 3, dims), bias), &x->shape);
    return fi__lower_on(g, *call, fi__reduction_operators, "Softmax", sum, NULL);
}

static const fi__operator fi__fused_activation_rows[] = {
    {"Gelu", fi__import_bias_gelu, false, 1, 1, 1, 1, 0, ""},
    {"BiasGelu", fi__import_bias_gelu, false, 1, 2, 2, 1, 0, ""},
    {"FastGelu", fi__import_bias_gelu, true, 1, 1, 2, 1, 0, ""},
    {"QuickGelu", fi__import_quick_gelu, 0, 1, 1, 1, 1, 0, "alpha:float"},
    {"BiasSplitGelu", fi__import_bias_split_gelu, 0, 1, 2, 2, 1, 0, ""},
    {"BiasAdd", fi__import_bias_add, 0, 1, 3, 3, 1, 0, ""},
    {"GatedAdd", fi__import_gated_add, 0, 1, 3, 3, 1, 0, ""},
    {"BiasSoftmax", fi__import_bias_softmax, 0, 1, 2, 2, 1, 0, "axis:int !is_inner_broadcast=0|1"},
};
FI__DEFINE_FAMILY(fi__fused_activation_operators, fi__fused_activation_rows)
