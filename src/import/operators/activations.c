/* Activations that take more than one op. */
#include "import/operators/activations.h"

#include "base/text.h"

#include <math.h>

static fi__value fi__import_relu(fi__graph *g, const fi__onnx_call *call) {
    return fi__with_scalar(g, FI__MAX, call->in[0], 0);
}

static fi__value fi__import_leaky_relu(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    double alpha = fi__float_attribute(call, "alpha", 0.01f);
    return fi__where(g, fi__is_below(g, x, 0), fi__times(g, x, alpha), x);
}

static fi__value fi__import_prelu(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    return fi__where(g, fi__is_below(g, x, 0), fi__mul(g, x, call->in[1]), x);
}

static fi__value fi__import_thresholded_relu(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    double alpha = fi__float_attribute(call, "alpha", 1);
    return fi__zero_unless(g, fi__is_above(g, x, alpha), x);
}

static fi__value fi__import_shrink(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    double bias = fi__float_attribute(call, "bias", 0),
           edge = fi__float_attribute(call, "lambd", 0.5);
    fi__value y = fi__zero_unless(g, fi__is_above(g, x, edge), fi__plus(g, x, -bias));
    y = fi__where(g, fi__is_below(g, x, -edge), fi__plus(g, x, bias), y);
    return fi__cast(g, y, call->in[0]->type);
}

/* x, but alpha * (exp(x / width) - 1) below 0. */
static fi__value fi__exponential_unit(fi__graph *g, fi__value x, double alpha, double width) {
    fi__value tail = fi__times(g, fi__unary(g, FI__EXPM1, fi__over(g, x, width)), alpha);
    return fi__where(g, fi__is_below(g, x, 0), tail, x);
}

static fi__value fi__import_elu(fi__graph *g, const fi__onnx_call *call) {
    return fi__exponential_unit(g, call->in[0], fi__float_attribute(call, "alpha", 1), 1);
}

static fi__value fi__import_celu(fi__graph *g, const fi__onnx_call *call) {
    double alpha = fi__float_attribute(call, "alpha", 1);
    return fi__exponential_unit(g, call->in[0], alpha, alpha);
}

static fi__value fi__import_selu(fi__graph *g, const fi__onnx_call *call) {
    double alpha = fi__float_attribute(call, "alpha", 1.6732632423543772);
    double gamma = fi__float_attribute(call, "gamma", 1.0507009873554805);
    return fi__times(g, fi__exponential_unit(g, call->in[0], alpha, 1), gamma);
}

static fi__value fi__hard_sigmoid(fi__graph *g, fi__value x, double alpha, double beta) {
    return fi__clamp(g, fi__plus(g, fi__times(g, x, alpha), beta), 0, 1);
}

static fi__value fi__import_hard_sigmoid(fi__graph *g, const fi__onnx_call *call) {
    return fi__hard_sigmoid(g, call->in[0], fi__float_attribute(call, "alpha", 0.2f),
                            fi__float_attribute(call, "beta", 0.5));
}

static fi__value fi__import_hard_swish(fi__graph *g, const fi__onnx_call *call) {
    return fi__mul(g, call->in[0], fi__hard_sigmoid(g, call->in[0], 1.0 / 6, 0.5));
}

fi__value fi__swish(fi__graph *g, fi__value x, double alpha) {
    return fi__mul(g, x, fi__unary(g, FI__SIGMOID, fi__times(g, x, alpha)));
}

static fi__value fi__import_swish(fi__graph *g, const fi__onnx_call *call) {
    return fi__swish(g, call->in[0], fi__float_attribute(call, "alpha", 1));
}

static fi__value fi__import_swiglu(fi__graph *g, const fi__onnx_call *call) {
    return fi__mul(g, fi__import_swish(g, call), call->in[1]);
}

static fi__value fi__import_softsign(fi__graph *g, const fi__onnx_call *call) {
    return fi__div(g, call->in[0], fi__plus(g, fi__abs(g, call->in[0]), 1));
}

fi__value fi__softplus(fi__graph *g, fi__value x) {
    /* exp(x) overflows above 88; this form never exceeds exp(0). */
    fi__value decay = fi__exp(g, fi__neg(g, fi__abs(g, x)));
    fi__value tail = fi__log1p(g, decay);
    return fi__add(g, fi__with_scalar(g, FI__MAX, x, 0), tail);
}

/* ParametricSoftplus adds the attributes. */
static fi__value fi__import_softplus(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = fi__softplus(g, fi__times(g, call->in[0], fi__float_attribute(call, "beta", 1)));
    return fi__times(g, y, fi__float_attribute(call, "alpha", 1));
}

static fi__value fi__import_mish(fi__graph *g, const fi__onnx_call *call) {
    return fi__mul(g, call->in[0], fi__unary(g, FI__TANH, fi__softplus(g, call->in[0])));
}

static fi__value fi__import_scaled_tanh(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__times(g, call->in[0], fi__float_attribute(call, "beta", 1));
    return fi__times(g, fi__unary(g, FI__TANH, x), fi__float_attribute(call, "alpha", 1));
}

static fi__value fi__import_affine(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = fi__times(g, call->in[0], fi__float_attribute(call, "alpha", 1));
    return fi__plus(g, y, fi__float_attribute(call, "beta", 0));
}

static fi__value fi__import_scale(fi__graph *g, const fi__onnx_call *call) {
    return fi__times(g, call->in[0], fi__float_attribute(call, "scale", 1));
}

fi__value fi__gelu(fi__graph *g, fi__value input, bool by_tanh) {
    const double pi = 3.141592653589793;
    fi__value x = fi__widened(g, input), curve;
    if (by_tanh) {
        fi__value cubic = fi__add(g, x, fi__times(g, fi__power(g, x, 3), 0.044715));
        curve = fi__unary(g, FI__TANH, fi__times(g, cubic, sqrt(2 / pi)));
    } else {
        curve = fi__unary(g, FI__ERF, fi__times(g, x, sqrt(0.5)));
    }
    return fi__cast(g, fi__mul(g, fi__times(g, x, 0.5), fi__plus(g, curve, 1)), input->type);
}

static fi__value fi__import_gelu(fi__graph *g, const fi__onnx_call *call) {
    return fi__gelu(g, call->in[0], fi__attribute_is(call, "approximate", "tanh"));
}

fi__value fi__activate(fi__graph *g, const fi__onnx_call *call, const char *name,
                       const fi__activation_parameters *parameters, fi__value x) {
    static const char *const names[] = {"alpha", "beta", "gamma"};
    if (fi__equal_strings(name, "Sigmoid")) return fi__unary(g, FI__SIGMOID, x);
    if (fi__equal_strings(name, "Tanh")) return fi__unary(g, FI__TANH, x);
    onnx_attribute attributes[FI__COUNT(names)] = {FI__ZERO};
    onnx_node node = FI__ZERO;
    node.attributes = attributes;
    for (int i = 0; i < FI__COUNT(names); i++) {
        if (!parameters->items[i]) continue;
        attributes[node.attribute_count].name = names[i];
        attributes[node.attribute_count++].floats = parameters->items[i];
    }
    fi__onnx_call own = *call;
    own.node = &node;
    return fi__lower_on(g, own, fi__activation_operators, name, x, NULL);
}

static const fi__operator fi__activation_rows[] = {
    {"Relu", fi__import_relu, 0, 1, 1, 1, 1, 0, ""},
    {"LeakyRelu", fi__import_leaky_relu, 0, 1, 1, 1, 1, 0, "alpha:float"},
    {"PRelu", fi__import_prelu, 0, 7, 2, 2, 1, 0, ""},
    {"ThresholdedRelu", fi__import_thresholded_relu, 0, 1, 1, 1, 1, 0, "alpha:float"},
    {"Shrink", fi__import_shrink, 0, 9, 1, 1, 1, 0, "bias:float lambd:float"},
    {"Elu", fi__import_elu, 0, 1, 1, 1, 1, 0, "alpha:float"},
    {"Celu", fi__import_celu, 0, 12, 1, 1, 1, 0, "alpha:float"},
    {"Selu", fi__import_selu, 0, 6, 1, 1, 1, 0, "alpha:float gamma:float"},
    {"HardSigmoid", fi__import_hard_sigmoid, 0, 1, 1, 1, 1, 0, "alpha:float beta:float"},
    {"HardSwish", fi__import_hard_swish, 0, 14, 1, 1, 1, 0, ""},
    {"Swish", fi__import_swish, 0, 24, 1, 1, 1, 0, "alpha:float"},
    {"SwiGLU", fi__import_swiglu, 0, 28, 2, 2, 1, 0, "alpha:float"},
    {"Softsign", fi__import_softsign, 0, 1, 1, 1, 1, 0, ""},
    {"Softplus", fi__import_softplus, 0, 1, 1, 1, 1, 0, ""},
    {"Mish", fi__import_mish, 0, 18, 1, 1, 1, 0, ""},
    {"Gelu", fi__import_gelu, 0, 20, 1, 1, 1, 0, "approximate=none|tanh"},
    /* ONNX has retired these. */
    {"ParametricSoftplus", fi__import_softplus, 0, 1, 1, 1, 1, 0, "!alpha:float !beta:float"},
    {"ScaledTanh", fi__import_scaled_tanh, 0, 1, 1, 1, 1, 0, "!alpha:float !beta:float"},
    {"Affine", fi__import_affine, 0, 1, 1, 1, 1, 0, "alpha:float beta:float"},
    {"Scale", fi__import_scale, 0, 1, 1, 1, 1, 0, "scale:float"},
};
FI__DEFINE_FAMILY(fi__activation_operators, fi__activation_rows)
