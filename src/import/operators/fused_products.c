/* ONNX Runtime's convolutions and matrix products: ONNX's own, with views before them and an
   activation after. */
#include "import/operators/activations.h"
#include "import/operators/windows.h"

/* ---- Convolutions ---- */

static fi__value fi__conv_activation(fi__graph *g, const fi__onnx_call *call, fi__value y) {
    const char *name = fi__string_attribute(call, "activation", NULL);
    if (!name) return y;
    bool clips = fi__attribute_is(call, "activation", "Clip");
    int wanted = clips || fi__attribute_is(call, "activation", "HardSigmoid")
                     ? 2
                     : fi__attribute_is(call, "activation", "LeakyRelu");
    const onnx_attribute *list = onnx_find_attribute(call->node, "activation_params");
    FI__REQUIRE(call, !wanted || (list && list->count == wanted),
                "%s needs %d \"activation_params\"", name, wanted);
    fi__activation_parameters parameters = FI__ZERO;
    for (int i = 0; i < wanted; i++) parameters.items[i] = &list->floats[i];
    return clips ? fi__clamp(g, y, list->floats[0], list->floats[1])
                 : fi__activate(g, call, name, &parameters, y);
}

static fi__value fi__import_fused_conv(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = fi__lower_as(g, *call, fi__window_operators, "Conv"), residual = call->in[3];
    if (residual) {
        fi__require_sizes(call, 3, residual, fi__rank(y), y->shape.dims);
        y = fi__add(g, y, residual);
    }
    return fi__conv_activation(g, call, y);
}

/* The filter has its channels last too, though the schema says otherwise. */
static fi__value fi__import_nhwc_conv(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], filter = call->in[1];
    FI__REQUIRE(call, fi__rank(x) > 2 && fi__rank(filter) == fi__rank(x),
                "a filter of %s does not fit images of %s", fi__dims_text(call, filter),
                fi__dims_text(call, x));
    int last = fi__rank(x) - 1;
    x = fi__move_axis(g, x, last, 1), filter = fi__move_axis(g, filter, last, 1);
    fi__value y = fi__lower_on(g, *call, fi__window_operators, "Conv", x, filter);
    return fi__move_axis(g, fi__add_channel_bias(g, call, y, call->in[2]), 1, last);
}

/* ---- Matrix products ---- */

static fi__value fi__import_fused_gemm(fi__graph *g, const fi__onnx_call *call) {
    static const char *const names[] = {"activation_alpha", "activation_beta", "activation_gamma"};
    fi__activation_parameters parameters = FI__ZERO;
    for (int i = 0; i < FI__COUNT(names); i++) {
        const onnx_attribute *attribute = onnx_find_attribute(call->node, names[i]);
        if (attribute) parameters.items[i] = attribute->floats;
    }
    fi__value y = fi__lower_as(g, *call, fi__product_operators, "Gemm");
    const char *name = fi__string_attribute(call, "activation", NULL);
    return name ? fi__activate(g, call, name, &parameters, y) : y;
}

/* A vector is never transposed. */
static fi__value fi__transposed_operand(fi__graph *g, const fi__onnx_call *call, int input) {
    fi__value x = call->in[input];
    if (fi__int_attribute(call, input ? "transBatchB" : "transBatchA", 0)) {
        FI__REQUIRE(call, fi__rank(x) > 2, "input \"%s\" is %s, which has no batch to transpose",
                    call->node->inputs[input], fi__dims_text(call, x));
        x = fi__move_axis(g, x, 0, fi__rank(x) - 2);
    }
    bool transposes = fi__int_attribute(call, input ? "transB" : "transA", 0) && fi__rank(x) > 1;
    return transposes ? fi__swap_last_axes(g, x) : x;
}

static fi__value fi__import_fused_matmul(fi__graph *g, const fi__onnx_call *call) {
    fi__require_floats(call, call->in[0], true, "floats");
    fi__value a = fi__transposed_operand(g, call, 0), b = fi__transposed_operand(g, call, 1);
    fi__value y = fi__lower_on(g, *call, fi__product_operators, "MatMul", a, b);
    return fi__times(g, y, fi__float_attribute(call, "alpha", 1));
}

static fi__value fi__import_gemm_fast_gelu(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = fi__lower_as(g, *call, fi__product_operators, "MatMul");
    fi__value bias = fi__vector_input(call, 2, fi__last_dim(call, y));
    return fi__gelu(g, bias ? fi__add(g, y, bias) : y, true);
}

#define FI__TRANSPOSED_ATTRIBUTES "alpha:float transA:int transB:int"

static const fi__operator fi__fused_product_rows[] = {
    {"FusedConv", fi__import_fused_conv, 0, 1, 2, 4, 1, 0,
     FI__CONV_ATTRIBUTES " activation_params:floats "
                         "activation=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid|HardSwish|Clip"},
    {"NhwcConv", fi__import_nhwc_conv, 0, 1, 2, 3, 1, 0, FI__CONV_ATTRIBUTES},
    {"FusedGemm", fi__import_fused_gemm, 0, 1, 2, 3, 1, 0,
     FI__TRANSPOSED_ATTRIBUTES
     " beta:float activation_alpha:float activation_beta:float activation_gamma:float "
     "activation=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid|Elu|Selu|Softplus|Softsign|"
     "ThresholdedRelu|ScaledTanh|ParametricSoftplus"},
    {"FusedMatMul", fi__import_fused_matmul, 0, 1, 2, 2, 1, 0,
     FI__TRANSPOSED_ATTRIBUTES " transBatchA:int transBatchB:int"},
    {"TransposeMatMul", fi__import_fused_matmul, 0, 1, 2, 2, 1, 0, FI__TRANSPOSED_ATTRIBUTES},
    {"GemmFastGelu", fi__import_gemm_fast_gelu, 0, 1, 2, 3, 1, 0, ""},
};
FI__DEFINE_FAMILY(fi__fused_product_operators, fi__fused_product_rows)
