/* What ONNX Runtime's quantizer writes in its own domain, and TensorRT's quantizers. Each is a
   float operator, between DEQUANTIZE and QUANTIZE. */
#include "import/operators/quantization.h"

#include "import/operators/windows.h"

/* What the operator `name` makes of these inputs, with this node's attributes. */
static fi__value fi__lower_with(fi__graph *g, fi__onnx_call call, fi__rows_function *family,
                                const char *name, fi__value *inputs, int count) {
    call.in = inputs;
    call.input_count = count;
    return fi__lower_as(g, call, family, name);
}

static fi__value fi__real_tensor(fi__graph *g, const fi__onnx_call *call, int first) {
    return fi__real_input(g, call, fi__inputs_from(first), FI__WHOLE);
}

/* ---- QuantizeLinear and DequantizeLinear ---- */

static fi__value fi__import_contrib_quantizer(fi__graph *g, const fi__onnx_call *call) {
    return fi__lower_as(g, *call, fi__quantization_operators, call->node->op_type);
}

/* TensorRT's files declare the levels as uint8. */
static fi__value fi__import_fp8_quantize(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__require_floats(call, x, true, "floats");
    fi__value scale = fi__single_parameter(g, call, fi__cast(g, call->in[1], x->type));
    return fi__bitcast(g, fi__quantize(g, x, scale, NULL, FI_F8_E4M3FN), FI_U8);
}

static fi__value fi__import_fp8_dequantize(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], scale = fi__single_parameter(g, call, call->in[1]);
    FI__REQUIRE(call, (x->type == FI_U8 || x->type == FI_F8_E4M3FN) && fi__is_float(scale->type),
                "cannot dequantize %s to %s", fi_type_name(x->type), fi_type_name(scale->type));
    if (fi__is_map(x, FI__BITCAST) && x->inputs[0]->type == FI_F8_E4M3FN) x = x->inputs[0];
    return fi__dequantize(g, fi__bitcast(g, x, FI_F8_E4M3FN), scale, NULL, scale->type);
}

/* ---- The QLinear operators ---- */

static fi__value fi__import_linear_binary(fi__graph *g, const fi__onnx_call *call) {
    fi__value a = fi__real_tensor(g, call, 0), b = fi__real_tensor(g, call, 3);
    return fi__quantize_result(g, call, fi__binary(g, (fi__op)call->variant, a, b), 6,
                               call->in[0]->type);
}

/* The float operator has this one's name, without "QLinear". */
static fi__value fi__linear_unary(fi__graph *g, const fi__onnx_call *call,
                                  fi__rows_function *family) {
    fi__value x = fi__real_tensor(g, call, 0);
    int last = fi__rank(x) - 1;
    bool moves = fi__int_attribute(call, "channels_last", 0) && last > 1;
    if (moves) x = fi__move_axis(g, x, last, 1);
    x = fi__lower_on(g, *call, family, call->node->op_type + strlen("QLinear"), x, NULL);
    return fi__quantize_result(g, call, moves ? fi__move_axis(g, x, 1, last) : x, 3,
                               call->in[0]->type);
}

static fi__value fi__import_linear_sigmoid(fi__graph *g, const fi__onnx_call *call) {
    return fi__linear_unary(g, call, fi__arithmetic_operators);
}

static fi__value fi__import_linear_leaky_relu(fi__graph *g, const fi__onnx_call *call) {
    return fi__linear_unary(g, call, fi__activation_operators);
}

static fi__value fi__import_linear_pool(fi__graph *g, const fi__onnx_call *call) {
    return fi__linear_unary(g, call, fi__pooling_operators);
}

/* Before opset 13, all the axes from its own on act as one. */
static fi__value fi__import_linear_softmax(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__real_tensor(g, call, 0);
    bool flattens = fi__int_attribute(call, "opset", 0) < 13;
    int axis = fi__axis_attribute(call, -1, fi__rank(x));
    unsigned axes = flattens ? fi__axes_from(axis, fi__rank(x)) : 1u << axis;
    fi__value weights = fi__exp(g, fi__sub(g, x, fi__reduce(g, FI__MAX, x, axes)));
    fi__value y = fi__div(g, weights, fi__sum_over(g, weights, axes));
    return fi__quantize_result(g, call, y, 3, call->in[0]->type);
}

static fi__value fi__import_linear_where(fi__graph *g, const fi__onnx_call *call) {
    fi__value a = fi__real_tensor(g, call, 1), b = fi__real_tensor(g, call, 4);
    return fi__quantize_result(g, call, fi__where(g, call->in[0], a, b), 7, FI_U8);
}

static fi__value fi__import_linear_concat(fi__graph *g, const fi__onnx_call *call) {
    int count = (call->input_count - 2) / 3;
    FI__REQUIRE(call, call->input_count == 2 + 3 * count,
                "each piece needs a scale and a zero point");
    fi__value *pieces = FI__NEW(g->job, fi__value, count);
    for (int i = 0; i < count; i++) pieces[i] = fi__real_tensor(g, call, 2 + 3 * i);
    fi__value y = fi__lower_with(g, *call, fi__selection_operators, "Concat", pieces, count);
    return fi__quantize_result(g, call, y, 0, FI_U8);
}

/* ---- Products ---- */

static fi__value fi__gemm_levels(fi__graph *g, const fi__onnx_call *call, int input,
                                 const char *transposed) {
    fi__value x = call->in[input];
    FI__REQUIRE(call, fi__rank(x) == 2, "input \"%s\" is %s, not a matrix",
                call->node->inputs[input], fi__dims_text(call, x));
    if (fi__int_attribute(call, transposed, 0)) x = fi__swap_last_axes(g, x);
    return fi__dequantize_as(g, call, x, fi__inputs_from(input), input ? FI__RIGHT : FI__WHOLE,
                             FI_F32);
}

static fi__value fi__import_quantized_gemm(fi__graph *g, const fi__onnx_call *call) {
    enum { RIGHT = 3, BIAS = 6, RESULT_SCALE = 7 };
    fi__value a = fi__gemm_levels(g, call, 0, "transA");
    fi__value b = fi__gemm_levels(g, call, RIGHT, "transB");
    fi__value y = fi__lower_on(g, *call, fi__product_operators, "MatMul", a, b);
    fi__value bias = fi__real_bias(g, call, BIAS, 1, RIGHT + 1);
    if (bias) {
        fi__value sum = fi__add(g, y, bias);
        fi__require_sizes(call, BIAS, sum, 2, y->shape.dims);
        y = sum;
    }
    y = fi__times(g, y, fi__float_attribute(call, "alpha", 1));
    return call->in[RESULT_SCALE] ? fi__quantize_result(g, call, y, RESULT_SCALE, FI_U8) : y;
}

static fi__value fi__biased_product(fi__graph *g, const fi__onnx_call *call, fi__value a,
                                    fi__quantized_input right, int bias) {
    fi__value b = fi__real_input(g, call, right, FI__RIGHT);
    fi__value y = fi__lower_on(g, *call, fi__product_operators, "MatMul", a, b);
    if (!call->in[bias]) return y;
    return fi__add(g, y, fi__cast(g, fi__vector_input(call, bias, fi__last_dim(call, y)), FI_F32));
}

static fi__value fi__import_dynamic_matmul(fi__graph *g, const fi__onnx_call *call) {
    fi__dynamic_levels q = fi__quantize_dynamically(g, call, call->in[0]);
    fi__value a = fi__dequantize(g, q.levels, q.scale, q.zero, FI_F32);
    return fi__biased_product(g, call, a, fi__inputs_from(1), 4);
}

static fi__value fi__import_integer_to_float(fi__graph *g, const fi__onnx_call *call) {
    const fi__quantized_input left = {0, 2, 4}, right = {1, 3, 5};
    fi_type type = call->in[left.scale]->type;
    FI__REQUIRE(call, fi__is_float(type), "its scales are %s, not floats", fi_type_name(type));
    fi__value a = fi__real_input(g, call, left, FI__LEFT);
    return fi__cast(g, fi__biased_product(g, call, a, right, 6), type);
}

/* ---- Whole layers ---- */

/* A node with inputs in another order, whose messages name the right ones. `from` has each
   input's place in the node, or -1. */
static fi__onnx_call fi__reordered_call(const fi__onnx_call *call, const int *from, int count) {
    fi__onnx_call other = *call;
    onnx_node *node = FI__COPY(call->job, &call->job->scratch, onnx_node, call->node, 1);
    const char **names = FI__NEW(call->job, const char *, count);
    other.in = FI__NEW(call->job, fi__value, count);
    for (int i = 0; i < count; i++) {
        other.in[i] = from[i] < 0 ? NULL : call->in[from[i]];
        names[i] = other.in[i] ? call->node->inputs[from[i]] : "";
    }
    node->inputs = names;
    other.input_count = node->input_count = count;
    other.node = node;
    return other;
}

static fi__value fi__import_quantized_attention(fi__graph *g, const fi__onnx_call *call) {
    static const int from[] = {0, 1, 2, 5, 8, -1, -1};
    const fi__quantized_input input = {0, 3, 6}, weights = {1, 4, 7};
    fi__onnx_call plain = fi__reordered_call(call, from, FI__COUNT(from));
    fi_type type = call->in[2]->type;
    FI__REQUIRE(call, fi__is_float(type), "its bias is %s, not floats", fi_type_name(type));
    plain.in[0] = fi__dequantize_as(g, call, call->in[0], input, FI__WHOLE, type);
    plain.in[1] = fi__dequantize_as(g, call, call->in[1], weights, FI__RIGHT, type);
    return fi__lower_as(g, plain, fi__multi_head_operators, "Attention");
}

static fi__value fi__import_quantized_embedding(fi__graph *g, const fi__onnx_call *call) {
    enum { FIRST_TABLE = 2, TABLES = 5, TO_SCALE = 6, TO_ZERO = 11 };
    static const int from[] = {0, 1, 2, 3, 4, 5, 6, 7, -1};
    fi__onnx_call plain = fi__reordered_call(call, from, FI__COUNT(from));
    for (int i = FIRST_TABLE; i < FIRST_TABLE + TABLES; i++) {
        const fi__quantized_input table = {i, i + TO_SCALE, i + TO_ZERO};
        if (call->in[i]) plain.in[i] = fi__real_input(g, call, table, FI__WHOLE);
    }
    plain.out = FI__NEW(g->job, fi__value, 3);
    fi__value y = fi__lower_as(g, plain, fi__fused_norm_operators, "EmbedLayerNormalization");
    call->out[1] = plain.out[1];
    return y;
}

/* They come as [directions, depth, outputs], with parameters for each direction or each output. */
static fi__value fi__lstm_weights(fi__graph *g, const fi__onnx_call *call, int input, int scale) {
    fi__value levels = call->in[input];
    FI__REQUIRE(call, fi__rank(levels) == 3 && call->in[scale] && call->in[scale + 1],
                "input \"%s\" needs three axes, a scale and a zero point",
                call->node->inputs[input]);
    const int from[] = {input, scale, scale + 1};
    fi__onnx_call own = fi__reordered_call(call, from, FI__COUNT(from));
    for (int i = 1; i < FI__COUNT(from); i++)
        own.in[i] = fi__rank(own.in[i]) == 2 ? fi__with_unit_axis(g, own.in[i], 1)
                                             : fi__along(g, own.in[i], 0, 3);
    return fi__swap_last_axes(g, fi__real_input(g, &own, fi__inputs_from(0), FI__RIGHT));
}

/* Only its weights are quantized. Rounding the state at each step would be slower, and no closer to
   the float model. */
static fi__value fi__import_dynamic_lstm(fi__graph *g, const fi__onnx_call *call) {
    static const int from[] = {0, 1, 2, 3, 4, 5, 6, 7};
    fi__onnx_call plain = fi__reordered_call(call, from, FI__COUNT(from));
    for (int i = 1; i <= 2; i++) plain.in[i] = fi__lstm_weights(g, call, i, 6 + 2 * i);
    return fi__lower_as(g, plain, fi__recurrent_operators, "LSTM");
}

#define FI__LINEAR_POOL_ATTRIBUTES                                                                 \
    "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER strides:sizes pads:margins !kernel_shape:window " \
    "ceil_mode=0|1 count_include_pad=0|1 channels_last=0|1"

static const fi__operator fi__quantized_rows[] = {
    {"QuantizeLinear", fi__import_contrib_quantizer, 0, 1, 2, 3, 1, 0, "axis:int"},
    {"DequantizeLinear", fi__import_contrib_quantizer, 0, 1, 2, 3, 1, 0, "axis:int"},
    {"QLinearAdd", fi__import_linear_binary, FI__ADD, 1, 2, 8, 1, 0, ""},
    {"QLinearMul", fi__import_linear_binary, FI__MUL, 1, 2, 8, 1, 0, ""},
    {"QLinearSigmoid", fi__import_linear_sigmoid, 0, 1, 2, 5, 1, 0, ""},
    {"QLinearLeakyRelu", fi__import_linear_leaky_relu, 0, 1, 2, 5, 1, 0, "alpha:float"},
    {"QLinearAveragePool", fi__import_linear_pool, 0, 1, 2, 5, 1, 0, FI__LINEAR_POOL_ATTRIBUTES},
    {"QLinearGlobalAveragePool", fi__import_linear_pool, 0, 1, 5, 5, 1, 0, "channels_last=0|1"},
    {"QLinearSoftmax", fi__import_linear_softmax, 0, 1, 2, 5, 1, 0, "axis:int !opset:int"},
    {"QLinearWhere", fi__import_linear_where, 0, 1, 9, 9, 1, 0, ""},
    {"QLinearConcat", fi__import_linear_concat, 0, 1, 5, FI__VARIADIC, 1, 0, "!axis:int"},
    {"QGemm", fi__import_quantized_gemm, 0, 1, 6, 9, 1, 0, "alpha:float transA:int transB:int"},
    {"DynamicQuantizeMatMul", fi__import_dynamic_matmul, 0, 1, 3, 5, 1, 0, ""},
    {"MatMulIntegerToFloat", fi__import_integer_to_float, 0, 1, 4, 7, 1, 0, ""},
    {"QAttention", fi__import_quantized_attention, 0, 1, 5, 9, 2, 0,
     "!num_heads:size scale:float mask_filter_value:float unidirectional=0|1 do_rotary=0 "
     "past_present_share_buffer=0"},
    {"QEmbedLayerNormalization", fi__import_quantized_embedding, 0, 1, 1, 18, 2, 0,
     "epsilon:float"},
    {"DynamicQuantizeLSTM", fi__import_dynamic_lstm, 0, 1, 3, 12, 3, 0,
     "activations:strings activation_alpha:floats activation_beta:floats clip:float "
     "direction=forward|reverse|bidirectional hidden_size:size input_forget=0|1"},
};
FI__DEFINE_FAMILY(fi__contrib_quantized_operators, fi__quantized_rows)

static const fi__operator fi__fp8_rows[] = {
    {"TRT_FP8QuantizeLinear", fi__import_fp8_quantize, 0, 1, 2, 2, 1, 0, ""},
    {"TRT_FP8DequantizeLinear", fi__import_fp8_dequantize, 0, 1, 2, 2, 1, 0, ""},
};
FI__DEFINE_FAMILY(fi__tensorrt_fp8_operators, fi__fp8_rows)
