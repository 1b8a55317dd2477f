/* Linear quantization, per tensor, per channel or per block. Each operator is its float form
   between the maps DEQUANTIZE and QUANTIZE, which the passes move into products. */
#include "import/operators/quantization.h"

#include "base/snapshot.h"
#include "base/text.h"
#include "import/operators/codes.h"
#include "import/operators/windows.h"

/* ---- Scales and zero points ---- */

/* Quantizers write a zero point for each channel even where all are 0. */
static bool fi__is_one_number(fi__job *job, fi__value x, fi__number *number) {
    if (x->primitive != FI__CONSTANT || fi__is_empty(x) || fi__actual_bytes(x) > FI__CHUNK_BYTES)
        return false;
    size_t bytes = fi__actual_bytes(x), width = fi_type_size(x->type);
    const char *data = (const char *)fi__page_in(job, x->data, bytes);
    *number = fi__read_number(x->type, data, 0);
    return memcmp(data, data + width, bytes - width) == 0;
}

fi__value fi__zero_point(fi__graph *g, const fi__onnx_call *call, int input, fi_type quantized,
                         fi_type type) {
    fi__value zero = input < 0 ? NULL : call->in[input];
    fi__number number;
    if (!zero) return NULL;
    FI__REQUIRE(call, zero->type == quantized, "zero point \"%s\" is %s, not %s",
                call->node->inputs[input], fi_type_name(zero->type), fi_type_name(quantized));
    if (fi__is_one_number(g->job, zero, &number))
        return fi__full(g, type, &zero->shape, fi__decoded_number(quantized, number));
    return fi__cast(g, fi__decoded(g, zero), type);
}

/* A parameter whose shape has been checked, as one number if that is all that it holds. */
static fi__value fi__shortest(fi__graph *g, fi__value parameter) {
    fi__number number;
    return fi__is_uniform(parameter, &number) ? fi__number_value(g, parameter->type, number)
                                              : parameter;
}

fi__value fi__single_parameter(fi__graph *g, const fi__onnx_call *call, fi__value parameter) {
    if (!parameter) return NULL;
    FI__REQUIRE(call, fi__is_single(parameter), "a scale or zero point is %s, not a scalar",
                fi__dims_text(call, parameter));
    return fi__reshape_to(g, parameter, 0, NULL);
}

/* One number, or one for each position on `axis` of `x`, made to broadcast against `x`. */
static fi__value fi__axis_parameter(fi__graph *g, const fi__onnx_call *call, fi__value parameter,
                                    fi__value x, int64_t axis) {
    if (!parameter || fi__is_single(parameter)) return fi__single_parameter(g, call, parameter);
    int along = fi__resolve_axis(call, axis, fi__rank(x));
    FI__REQUIRE(
        call, fi__rank(parameter) == 1 && fi__guard_equal(fi__count(parameter), fi__dim(x, along)),
        "a scale or zero point of %s does not fit axis %d of %s", fi__dims_text(call, parameter),
        along, fi__dims_text(call, x));
    return fi__shortest(g, fi__along(g, parameter, along, fi__rank(x)));
}

static fi__value fi__operand_parameter(fi__graph *g, const fi__onnx_call *call, fi__value parameter,
                                       fi__value x, fi__operand_role role) {
    if (!parameter || fi__is_single(parameter) || role == FI__WHOLE || fi__rank(x) < 2)
        return fi__single_parameter(g, call, parameter);
    if (role == FI__FILTER) return fi__axis_parameter(g, call, parameter, x, 0);
    if (fi__rank(parameter) == 1)
        return fi__axis_parameter(g, call, parameter, x, role == FI__RIGHT ? -1 : -2);
    fi__shape lines = x->shape;
    lines.dims[lines.rank - (role == FI__RIGHT ? 2 : 1)] = fi__fixed(1);
    fi__shape joint = fi__broadcast_shapes(g->job, &parameter->shape, &lines);
    FI__REQUIRE(call, fi__guard_same_shape(&joint, &lines),
                "a scale or zero point of %s does not fit %s", fi__dims_text(call, parameter),
                fi__dims_text(call, x));
    return fi__shortest(g, parameter);
}

static void fi__require_bytes(const fi__onnx_call *call, fi_type type) {
    const fi__grid *grid = fi__grid_of(type);
    FI__REQUIRE(call, grid && grid->bits == 8, "an operand or the result is %s, not 8-bit",
                fi_type_name(type));
}

static fi__value fi__scale_input(fi__graph *g, const fi__onnx_call *call, int input, fi_type type) {
    if (input < 0) return NULL;
    FI__REQUIRE(call, call->in[input], "input %d, a scale, is left out", input);
    return fi__cast(g, call->in[input], type);
}

fi__value fi__dequantize_as(fi__graph *g, const fi__onnx_call *call, fi__value levels,
                            fi__quantized_input at, fi__operand_role role, fi_type type) {
    FI__REQUIRE(call, levels, "input %d is left out", at.levels);
    fi__require_bytes(call, levels->type);
    fi__value scale = fi__scale_input(g, call, at.scale, type);
    fi__value zero = fi__zero_point(g, call, at.zero, levels->type, type);
    scale = fi__operand_parameter(g, call, scale, levels, role);
    zero = fi__operand_parameter(g, call, zero, levels, role);
    return fi__dequantize(g, levels, scale, zero, type);
}

fi__value fi__quantize_result(fi__graph *g, const fi__onnx_call *call, fi__value y, int scale,
                              fi_type type) {
    if (call->in[scale + 1]) type = call->in[scale + 1]->type;
    fi__require_bytes(call, type);
    fi__value step = fi__single_parameter(g, call, fi__scale_input(g, call, scale, y->type));
    fi__value zero = fi__zero_point(g, call, scale + 1, type, y->type);
    return fi__quantize(g, y, step, fi__single_parameter(g, call, zero), type);
}

fi__value fi__real_bias(fi__graph *g, const fi__onnx_call *call, int input, int left_scale,
                        int right_scale) {
    fi__value bias = call->in[input];
    if (!bias) return NULL;
    FI__REQUIRE(call, bias->type == FI_I32, "its bias is %s, not int32", fi_type_name(bias->type));
    fi__value left = fi__single_parameter(g, call, fi__scale_input(g, call, left_scale, FI_F32));
    fi__value scale = fi__mul(g, fi__scale_input(g, call, right_scale, FI_F32), left);
    return fi__dequantize(g, bias, scale, NULL, FI_F32);
}

/* ---- QuantizeLinear and DequantizeLinear ---- */

/* The parameters of the node's first input. With blocks, there is one for each. */
typedef struct fi__granularity {
    fi__value scale, zero;
    int axis;
    int64_t block; /* or 0 */
} fi__granularity;

static fi__value fi__checked_parameter(fi__graph *g, const fi__onnx_call *call,
                                       const fi__granularity *how, fi__value parameter) {
    fi__value x = call->in[0];
    if (!parameter || !how->block || fi__is_single(parameter))
        return fi__axis_parameter(g, call, parameter, x, fi__int_attribute(call, "axis", 1));
    fi__shape blocks = x->shape;
    blocks.dims[how->axis] = fi__size_ceil_over(fi__dim(x, how->axis), how->block);
    FI__REQUIRE(call, fi__guard_same_shape(&parameter->shape, &blocks),
                "a scale or zero point is %s, but its blocks need %s",
                fi__dims_text(call, parameter), fi__shape_text(g->job, &blocks));
    return fi__shortest(g, parameter);
}

static fi__granularity fi__read_granularity(fi__graph *g, const fi__onnx_call *call,
                                            fi__value scale, fi__value zero) {
    fi__value x = call->in[0];
    fi__granularity how = {NULL, NULL, 0, fi__int_attribute(call, "block_size", 0)};
    FI__REQUIRE(call, how.block >= 0, "its block size is negative");
    if (fi__is_single(scale) && (!zero || fi__is_single(zero))) how.block = 0;
    if (how.block) {
        how.axis = fi__axis_attribute(call, 1, fi__rank(x));
        how.block = FI__MIN(how.block, FI__MAX(fi__most(fi__dim(x, how.axis)), 1));
    }
    how.zero = fi__checked_parameter(g, call, &how, zero);
    how.scale = fi__checked_parameter(g, call, &how, scale);
    return how;
}

/* So that it broadcasts against `x`. */
static fi__value fi__spread_blocks_over(fi__graph *g, const fi__granularity *how,
                                        fi__value parameter, fi__value x) {
    if (!parameter || !how->block || fi__is_single(parameter)) return parameter;
    fi__size repeats[FI_MAX_RANK];
    for (int i = 0; i < FI_MAX_RANK; i++) repeats[i] = fi__fixed(i == how->axis ? how->block : 1);
    fi__value whole_blocks = fi__repeat(g, parameter, repeats, true);
    return fi__slice(g, whole_blocks, how->axis, fi__fixed(0), fi__dim(x, how->axis), 1);
}

static bool fi__has_few_bits(fi_type type) { return fi__grid_of(type) && fi_type_size(type) == 1; }

/* A half holds every level of a byte, and widening it would end a fused epilogue. */
static fi_type fi__counting_type(fi_type real, fi_type quantized) {
    return real == FI_F64 || fi__has_few_bits(quantized) ? real : FI_F32;
}

static fi__value fi__import_quantize(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi_type type =
        fi__type_attribute(call, "output_dtype", call->in[2] ? call->in[2]->type : FI_U8);
    FI__REQUIRE(call, fi__grid_of(type), "cannot quantize to %s", fi_type_name(type));
    fi_type precision = fi__type_attribute(call, "precision", call->in[1]->type);
    if (!fi__is_float(precision)) precision = FI_F64;
    fi_type counting = fi__counting_type(precision, type);
    fi__value zero = fi__zero_point(g, call, 2, type, counting);
    fi__granularity how = fi__read_granularity(g, call, fi__cast(g, call->in[1], precision), zero);
    fi__value scale = fi__spread_blocks_over(g, &how, how.scale, x);
    zero = fi__spread_blocks_over(g, &how, how.zero, x);
    x = fi__cast(g, x, precision);
    if (fi__is_small_float(type) && !fi__int_attribute(call, "saturate", 1)) {
        x = fi__div(g, x, scale);
        return fi__convert(g, zero && !fi__is_filled_with(zero, 0) ? fi__add(g, x, zero) : x, type,
                           false);
    }
    if (counting == precision) return fi__quantize(g, x, scale, zero, type);
    return fi__quantize(g, fi__cast(g, fi__div(g, x, scale), counting), NULL, zero, type);
}

static bool fi__stays_packed(fi__value x, const fi__granularity *how) {
    bool has_zero = how->zero && !fi__is_filled_with(how->zero, 0);
    return how->block && how->block <= INT32_MAX && x->is_weight && fi__rank(x) == 2 &&
           !fi__is_empty(x) && fi__has_few_bits(x->type) &&
           !(has_zero && fi__is_small_float(x->type));
}

static fi__value fi__packed_matrix(fi__graph *g, fi__value x, const fi__granularity *how) {
    fi__value parts[] = {x, how->scale, how->zero};
    for (int i = 0; i < FI__COUNT(parts) && parts[i]; i++)
        parts[i] = fi__swap_axes(g, fi__with_rank(g, parts[i], 2), how->axis, 1);
    fi__value rows = fi__pack_levels(g, parts[0], parts[1], parts[2], how->block);
    return fi__swap_axes(g, rows, how->axis, 1);
}

static fi__value fi__import_dequantize(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], scale = call->in[1];
    fi_type type = fi__type_attribute(call, "output_dtype", scale->type);
    FI__REQUIRE(call, (fi__grid_of(x->type) || x->type == FI_I32) && fi__is_float(type),
                "cannot dequantize %s to %s", fi_type_name(x->type), fi_type_name(type));
    fi_type counting = scale->type == type ? fi__counting_type(type, x->type) : FI_F32;
    fi__value zero = fi__zero_point(g, call, 2, x->type, counting);
    fi__granularity how = fi__read_granularity(g, call, fi__cast(g, scale, counting), zero);
    if (fi__stays_packed(x, &how)) return fi__cast(g, fi__packed_matrix(g, x, &how), type);
    scale = fi__spread_blocks_over(g, &how, how.scale, x);
    zero = fi__spread_blocks_over(g, &how, how.zero, x);
    return fi__cast(g, fi__dequantize(g, x, scale, zero, counting), type);
}

/* ---- Dynamic quantization ---- */

static fi__value fi__extreme(fi__graph *g, fi__op op, fi__value x, unsigned axes) {
    return fi__with_scalar(g, op, fi__reduce(g, op, x, axes), 0);
}

fi__dynamic_levels fi__dynamic_levels_of(fi__graph *g, fi__value x) {
    unsigned axes = fi__axes_from(0, fi__rank(x));
    fi__value low = fi__extreme(g, FI__MIN, x, axes), high = fi__extreme(g, FI__MAX, x, axes);
    fi__value is_flat = fi__binary(g, FI__EQUAL, low, high);
    fi__dynamic_levels q;
    q.scale = fi__masked_fill(g, fi__over(g, fi__sub(g, high, low), UINT8_MAX), is_flat, 1);
    q.zero = fi__unary(g, FI__ROUND, fi__div(g, fi__abs(g, low), q.scale));
    q.zero = fi__with_scalar(g, FI__MIN, q.zero, UINT8_MAX);
    q.levels = fi__quantize(g, x, q.scale, q.zero, FI_U8);
    return q;
}

fi__dynamic_levels fi__quantize_dynamically(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    FI__REQUIRE(call, x->type == FI_F32, "its input is %s, not float32", fi_type_name(x->type));
    return fi__dynamic_levels_of(g, x);
}

static fi__value fi__import_dynamic_quantize(fi__graph *g, const fi__onnx_call *call) {
    fi__dynamic_levels q = fi__quantize_dynamically(g, call, call->in[0]);
    call->out[1] = fi__reshape_to(g, q.scale, 0, NULL);
    call->out[2] = fi__reshape_to(g, fi__cast(g, q.zero, FI_U8), 0, NULL);
    return q.levels;
}

/* ---- Products. The variant is true for a convolution. ---- */

static fi__value fi__product_of_levels(fi__graph *g, const fi__onnx_call *call,
                                       fi__quantized_input left, fi__quantized_input right,
                                       fi_type type) {
    fi__value a = fi__dequantize_as(g, call, call->in[left.levels], left,
                                    call->variant ? FI__WHOLE : FI__LEFT, type);
    fi__value b = fi__dequantize_as(g, call, call->in[right.levels], right,
                                    call->variant ? FI__FILTER : FI__RIGHT, type);
    return call->variant ? fi__lower_on(g, *call, fi__window_operators, "Conv", a, b)
                         : fi__lower_on(g, *call, fi__product_operators, "MatMul", a, b);
}

static fi__value fi__import_integer_product(fi__graph *g, const fi__onnx_call *call) {
    const fi__quantized_input left = {0, -1, 2}, right = {1, -1, 3};
    for (int i = 0; i < 2; i++)
        FI__REQUIRE(call, fi__is_byte_integer(call->in[i]->type), "an operand is %s, not 8-bit",
                    fi_type_name(call->in[i]->type));
    return fi__product_of_levels(g, call, left, right, FI_I32);
}

static fi__value fi__import_linear_product(fi__graph *g, const fi__onnx_call *call) {
    enum { LEFT = 0, RIGHT = 3, RESULT_SCALE = 6, BIAS = 8 };
    fi__value y =
        fi__product_of_levels(g, call, fi__inputs_from(LEFT), fi__inputs_from(RIGHT), FI_F32);
    if (call->variant)
        y = fi__add_channel_bias(g, call, y, fi__real_bias(g, call, BIAS, LEFT + 1, RIGHT + 1));
    return fi__quantize_result(g, call, y, RESULT_SCALE, FI_U8);
}

#define FI__GRANULARITY_ATTRIBUTES "axis:int block_size:int "

/* Types are listed by number, since "type" would refuse the 0 that stands for the default. */
static const fi__operator fi__quantization_rows[] = {
    {"QuantizeLinear", fi__import_quantize, 0, 10, 2, 3, 1, 0,
     FI__GRANULARITY_ATTRIBUTES "saturate=0|1 precision=0|1|10|11|16 "
                                "output_dtype=0|2|3|4|5|17|18|19|20|21|22|23"},
    {"DequantizeLinear", fi__import_dequantize, 0, 10, 2, 3, 1, 0,
     FI__GRANULARITY_ATTRIBUTES "output_dtype=0|1|10|16"},
    {"DynamicQuantizeLinear", fi__import_dynamic_quantize, 0, 11, 1, 1, 3, 0, ""},
    {"MatMulInteger", fi__import_integer_product, false, 10, 2, 4, 1, 0, ""},
    {"ConvInteger", fi__import_integer_product, true, 10, 2, 4, 1, 0, FI__CONV_ATTRIBUTES},
    {"QLinearMatMul", fi__import_linear_product, false, 10, 8, 8, 1, 0, ""},
    {"QLinearConv", fi__import_linear_product, true, 10, 8, 9, 1, 0, FI__CONV_ATTRIBUTES},
};
FI__DEFINE_FAMILY(fi__quantization_operators, fi__quantization_rows)
