/* Linear quantization: QDQ pairs and the integer operators, per tensor, per channel or per block.
   A level is a stored value q, and its steps are q - zero point, so that real = steps * scale. All
   arithmetic is in floats, which hold such counts exactly. */
#include "import/operators/operator.h"

#include "base/text.h"
#include "import/operators/codes.h"
#include "import/operators/windows.h"

#include <math.h>

/* ---- Levels ---- */

typedef struct fi__levels {
    fi_type type;
    double lowest, highest;
} fi__levels;

/* NULL unless `type` is an integer type that values are quantized to. */
static const fi__levels *fi__levels_of(fi_type type) {
    static const fi__levels rows[] = {{FI_U8, 0, UINT8_MAX},   {FI_I8, INT8_MIN, INT8_MAX},
                                      {FI_U16, 0, UINT16_MAX}, {FI_I16, INT16_MIN, INT16_MAX},
                                      {FI_U4, 0, 15},          {FI_I4, -8, 7}};
    for (int i = 0; i < FI__COUNT(rows); i++)
        if (rows[i].type == type) return &rows[i];
    return NULL;
}

static bool fi__is_byte_integer(fi_type type) { return type == FI_U8 || type == FI_I8; }
static bool fi__is_quantized(fi_type type) { return fi__levels_of(type) || fi__is_code(type); }

static fi__value fi__as_number(fi__graph *g, fi__value x, fi_type type) {
    return fi__cast(g, fi__decoded(g, x), type);
}

/* The float type in which to count steps. A half holds all of a byte's, and widening it would end
   a fused epilogue. */
static fi_type fi__counting_type(fi_type real, fi_type quantized) {
    return fi__is_half(real) && fi__is_byte_integer(quantized) ? real : FI_F32;
}

/* The zero point is added last, so that a reader who takes it off again can do without both. */
static fi__value fi__whole_steps(fi__graph *g, fi__value steps, fi__value zero,
                                 const fi__levels *levels) {
    fi__value fewest = fi__sub(g, fi__scalar(g, zero->type, levels->lowest), zero);
    fi__value most = fi__sub(g, fi__scalar(g, zero->type, levels->highest), zero);
    return fi__unary(g, FI__ROUND,
                     fi__binary(g, FI__MIN, fi__binary(g, FI__MAX, steps, fewest), most));
}

static fi__value fi__nearest_level(fi__graph *g, fi__value steps, fi__value zero, fi_type type,
                                   bool saturates) {
    const fi__levels *levels = fi__levels_of(type);
    if (!levels) return fi__convert(g, fi__add(g, steps, zero), type, saturates);
    fi__value level = fi__add(g, fi__whole_steps(g, steps, zero, levels), zero);
    return fi__convert(g, fi__cast(g, level, fi__is_code(type) ? FI_I8 : type), type, saturates);
}

/* If `level` came from fi__nearest_level with this zero point, the steps that went in, or NULL.
   Equal expressions are one node, so a guess is easily checked. */
static fi__value fi__steps_before_rounding(fi__graph *g, fi__value level, fi__value zero) {
    enum { INTEGER_DEPTH = 5, NIBBLE_DEPTH = 7 };
    if (!fi__levels_of(level->type)) return NULL;
    fi__value guess = level;
    for (int left = fi__is_code(level->type) ? NIBBLE_DEPTH : INTEGER_DEPTH; left; left--)
        if (guess->primitive == FI__MAP) guess = guess->inputs[0];
    bool fits = guess->type == zero->type && fi__surely_same_shape(&guess->shape, &level->shape);
    return fits && fi__nearest_level(g, guess, zero, level->type, true) == level ? guess : NULL;
}

/* A level that has just been computed is never turned into an integer and back. */
static fi__value fi__steps_to(fi__graph *g, fi__value level, fi__value zero) {
    fi__value steps = fi__steps_before_rounding(g, level, zero);
    if (steps) return fi__whole_steps(g, steps, zero, fi__levels_of(level->type));
    return fi__sub(g, fi__as_number(g, level, zero->type), zero);
}

/* ---- Scales and zero points ---- */

/* Input `input`, the zero point of `quantized` values, as numbers of `type`. */
static fi__value fi__zero_point(fi__graph *g, const fi__onnx_call *call, int input,
                                fi_type quantized, fi_type type) {
    fi__value zero = call->in[input];
    if (!zero) return fi__scalar(g, type, 0);
    FI__REQUIRE(call, zero->type == quantized, "zero point \"%s\" is %s, not %s",
                call->node->inputs[input], fi_type_name(zero->type), fi_type_name(quantized));
    return fi__as_number(g, zero, type);
}

static fi__value fi__single_parameter(fi__graph *g, const fi__onnx_call *call,
                                      fi__value parameter) {
    FI__REQUIRE(call, fi__is_single(parameter), "a scale or zero point is %s, not a scalar",
                fi__dims_text(call, parameter));
    return fi__reshape_to(g, parameter, 0, NULL);
}

/* One number, or one for each position on `axis` of `x`, made to broadcast against `x`. */
static fi__value fi__axis_parameter(fi__graph *g, const fi__onnx_call *call, fi__value parameter,
                                    fi__value x, int64_t axis) {
    if (fi__is_single(parameter)) return fi__single_parameter(g, call, parameter);
    int along = fi__resolve_axis(call, axis, fi__rank(x));
    FI__REQUIRE(
        call, fi__rank(parameter) == 1 && fi__guard_equal(fi__count(parameter), fi__dim(x, along)),
        "a scale or zero point of %s does not fit axis %d of %s", fi__dims_text(call, parameter),
        along, fi__dims_text(call, x));
    return fi__along(g, parameter, along, fi__rank(x));
}

/* The same for the node's first input, which may also have one number for each block. */
static fi__value fi__spread_parameter(fi__graph *g, const fi__onnx_call *call,
                                      fi__value parameter) {
    fi__value x = call->in[0];
    int64_t block = fi__int_attribute(call, "block_size", 0);
    FI__REQUIRE(call, block >= 0, "its block size is negative");
    if (!block || fi__is_single(parameter))
        return fi__axis_parameter(g, call, parameter, x, fi__int_attribute(call, "axis", 1));
    int axis = fi__axis_attribute(call, 1, fi__rank(x));
    block = FI__MIN(block, FI__MAX(fi__most(fi__dim(x, axis)), 1));
    fi__shape blocks = x->shape;
    blocks.dims[axis] = fi__size_ceil_over(fi__dim(x, axis), block);
    FI__REQUIRE(call, fi__guard_same_shape(&parameter->shape, &blocks),
                "a scale or zero point is %s, but its blocks need %s",
                fi__dims_text(call, parameter), fi__shape_text(g->job, &blocks));
    fi__size repeats[FI_MAX_RANK];
    for (int i = 0; i < FI_MAX_RANK; i++) repeats[i] = fi__fixed(i == axis ? block : 1);
    fi__value whole_blocks = fi__repeat(g, parameter, repeats, true);
    return fi__slice(g, whole_blocks, axis, fi__fixed(0), fi__dim(x, axis), 1);
}

/* ---- QuantizeLinear and DequantizeLinear ---- */

static fi__value fi__import_quantize(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], scale = call->in[1];
    fi_type type =
        fi__type_attribute(call, "output_dtype", call->in[2] ? call->in[2]->type : FI_U8);
    FI__REQUIRE(call, fi__is_quantized(type), "cannot quantise to %s", fi_type_name(type));
    fi_type precision = fi__type_attribute(call, "precision", scale->type);
    if (!fi__is_float(precision)) precision = FI_F64;
    fi_type counting = fi__counting_type(precision, type);
    fi__value zero = fi__spread_parameter(g, call, fi__zero_point(g, call, 2, type, counting));
    scale = fi__spread_parameter(g, call, fi__cast(g, scale, precision));
    fi__value steps = fi__cast(g, fi__div(g, fi__cast(g, x, precision), scale), counting);
    return fi__nearest_level(g, steps, zero, type, fi__int_attribute(call, "saturate", 1) != 0);
}

static fi__value fi__import_dequantize(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], scale = call->in[1];
    fi_type type = fi__type_attribute(call, "output_dtype", scale->type);
    FI__REQUIRE(call, (fi__is_quantized(x->type) || x->type == FI_I32) && fi__is_float(type),
                "cannot dequantise %s to %s", fi_type_name(x->type), fi_type_name(type));
    fi_type counting = scale->type == type ? fi__counting_type(type, x->type) : FI_F32;
    fi__value zero = fi__spread_parameter(g, call, fi__zero_point(g, call, 2, x->type, counting));
    scale = fi__spread_parameter(g, call, fi__cast(g, scale, counting));
    return fi__cast(g, fi__mul(g, fi__steps_to(g, x, zero), scale), type);
}

static fi__value fi__import_dynamic_quantize(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    FI__REQUIRE(call, x->type == FI_F32, "its input is %s, not float32", fi_type_name(x->type));
    unsigned all = fi__axes_from(0, fi__rank(x));
    fi__value low = fi__with_scalar(g, FI__MIN, fi__reduce(g, FI__MIN, x, all), 0);
    fi__value high = fi__with_scalar(g, FI__MAX, fi__reduce(g, FI__MAX, x, all), 0);
    fi__value scale = fi__where(g, fi__binary(g, FI__EQUAL, low, high), fi__scalar(g, FI_F32, 1),
                                fi__over(g, fi__sub(g, high, low), UINT8_MAX));
    fi__value zero = fi__nearest_level(g, fi__div(g, fi__neg(g, low), scale),
                                       fi__scalar(g, FI_F32, 0), FI_U8, true);
    scale = call->out[1] = fi__drop_axes(g, scale, all);
    zero = call->out[2] = fi__drop_axes(g, zero, all);
    return fi__nearest_level(g, fi__div(g, x, scale), fi__cast(g, zero, FI_F32), FI_U8, true);
}

/* ---- Products. The variant is true for a convolution. ---- */

/* A byte's steps are exact in TF32, float16 and bfloat16 alike, so any mode may multiply them.
   Their sums are exact in float32 up to this. */
#define FI__LARGEST_EXACT_SUM 16777216.0

/* What Conv or MatMul, with this node's attributes, makes of `a` and `b`. */
static fi__value fi__plain_product(fi__graph *g, const fi__onnx_call *call, fi__value a,
                                   fi__value b) {
    return call->variant ? fi__lower_on(g, *call, fi__window_operators, "Conv", a, b)
                         : fi__lower_on(g, *call, fi__product_operators, "MatMul", a, b);
}

/* A parameter of the left or right operand `x` may vary along the axes that are not summed. */
static fi__value fi__operand_parameter(fi__graph *g, const fi__onnx_call *call, fi__value parameter,
                                       fi__value x, bool is_right) {
    if (fi__is_single(parameter) || (call->variant && !is_right) || fi__rank(x) < 2)
        return fi__single_parameter(g, call, parameter);
    if (call->variant) return fi__axis_parameter(g, call, parameter, x, 0);
    if (fi__rank(parameter) == 1)
        return fi__axis_parameter(g, call, parameter, x, is_right ? -1 : -2);
    fi__shape lines = x->shape;
    lines.dims[lines.rank - (is_right ? 2 : 1)] = fi__fixed(1);
    fi__shape joint = fi__broadcast_shapes(g->job, &parameter->shape, &lines);
    FI__REQUIRE(call, fi__guard_same_shape(&joint, &lines),
                "a scale or zero point of %s does not fit %s", fi__dims_text(call, parameter),
                fi__dims_text(call, x));
    return parameter;
}

static fi__value fi__operand_steps(fi__graph *g, const fi__onnx_call *call, int input,
                                   int zero_input) {
    fi__value x = call->in[input], zero = fi__zero_point(g, call, zero_input, x->type, FI_F32);
    return fi__steps_to(g, x, fi__operand_parameter(g, call, zero, x, input > 0));
}

/* How far from their zero point bytes of `type` can lie. */
static double fi__most_steps(fi_type type, fi__value zero) {
    enum { MOST_INSPECTED = 1 << 14 };
    if (!zero) return type == FI_I8 ? -INT8_MIN : UINT8_MAX;
    if (zero->primitive != FI__CONSTANT || fi__guard_above(fi__count(zero), MOST_INSPECTED))
        return UINT8_MAX;
    int most = 1;
    for (int64_t i = 0, count = fi__pin(fi__count(zero)); i < count; i++) {
        int above_lowest = ((const uint8_t *)zero->data)[i] ^ (type == FI_I8 ? 0x80 : 0);
        most = FI__MAX(most, FI__MAX(above_lowest, UINT8_MAX - above_lowest));
    }
    return most;
}

/* Where sums could grow inexact, the right operand is split into digits with a product each. */
static fi__value fi__import_integer_product(fi__graph *g, const fi__onnx_call *call) {
    for (int i = 0; i < 2; i++)
        FI__REQUIRE(call, fi__is_byte_integer(call->in[i]->type), "an operand is %s, not 8-bit",
                    fi_type_name(call->in[i]->type));
    fi__value a = fi__operand_steps(g, call, 0, 2), b = fi__operand_steps(g, call, 1, 3);
    fi__size depth = call->variant ? fi__span(&b->shape, 1, fi__rank(b))
                     : fi__rank(a) ? fi__dim(a, fi__rank(a) - 1)
                                   : fi__fixed(1);
    double largest_digit = FI__LARGEST_EXACT_SUM / (double)FI__MAX(fi__most(depth), 1) /
                           fi__most_steps(call->in[0]->type, call->in[2]);
    if (largest_digit < 1) {
        fi__value y = fi__plain_product(g, call, fi__cast(g, a, FI_F64), fi__cast(g, b, FI_F64));
        return fi__cast(g, fi__cast(g, y, FI_I64), FI_I32);
    }
    /* Digits of either sign reach only half of their base. */
    int64_t base = (int64_t)2 << ilogb(largest_digit);
    fi__values digits = FI__ZERO;
    for (int64_t reach = (int64_t)fi__most_steps(call->in[1]->type, call->in[3]);
         (double)reach > largest_digit; reach = fi__ceil_div(reach, base)) {
        fi__value higher = fi__unary(g, FI__ROUND, fi__times(g, b, 1 / (double)base));
        FI__PUSH(g->job, digits, fi__sub(g, b, fi__times(g, higher, (double)base)));
        b = higher;
    }
    fi__value y = fi__cast(g, fi__plain_product(g, call, a, b), FI_I32);
    while (digits.count) {
        fi__value lower = fi__plain_product(g, call, a, digits.items[--digits.count]);
        y = fi__add(g, fi__times(g, y, (double)base), fi__cast(g, lower, FI_I32));
    }
    return y;
}

/* The scale in `input`, of the operand before it, made to broadcast against the product `y`. */
static fi__value fi__product_scale(fi__graph *g, const fi__onnx_call *call, int input,
                                   fi__value y) {
    bool is_right = input > 1;
    fi__value other = call->in[is_right ? 0 : 3], scale = fi__cast(g, call->in[input], FI_F32);
    scale = fi__operand_parameter(g, call, scale, call->in[input - 1], is_right);
    if (!fi__rank(scale)) return scale;
    if (call->variant) return fi__along(g, scale, 1, fi__rank(y));
    /* The product with a vector lacks an axis. */
    unsigned summed = 1u << (fi__rank(scale) - (is_right ? 2 : 1));
    return fi__rank(other) == 1 ? fi__drop_axes(g, scale, summed) : scale;
}

/* The result is rounded to 8 bits, so sums need not be exact past 24. */
static fi__value fi__import_linear_product(fi__graph *g, const fi__onnx_call *call) {
    enum { LEFT = 0, RIGHT = 3, RESULT_SCALE = 6, RESULT_ZERO = 7, BIAS = 8 };
    fi_type type = call->in[RESULT_ZERO]->type;
    const fi_type types[] = {call->in[LEFT]->type, call->in[RIGHT]->type, type};
    for (int i = 0; i < FI__COUNT(types); i++)
        FI__REQUIRE(call, fi__is_quantized(types[i]) && onnx_element_bits(types[i]) == 8,
                    "an operand or the result is %s, not 8-bit", fi_type_name(types[i]));
    fi__value a = fi__operand_steps(g, call, LEFT, LEFT + 2);
    fi__value y = fi__plain_product(g, call, a, fi__operand_steps(g, call, RIGHT, RIGHT + 2));
    if (call->variant && call->in[BIAS])
        y = fi__add(g, y, fi__axis_parameter(g, call, fi__cast(g, call->in[BIAS], FI_F32), y, 1));
    fi__value scale = fi__product_scale(g, call, LEFT + 1, y);
    scale = fi__mul(g, scale, fi__product_scale(g, call, RIGHT + 1, y));
    scale = fi__div(g, scale,
                    fi__single_parameter(g, call, fi__cast(g, call->in[RESULT_SCALE], FI_F32)));
    fi__value zero = fi__single_parameter(g, call, fi__as_number(g, call->in[RESULT_ZERO], FI_F32));
    return fi__nearest_level(g, fi__mul(g, y, scale), zero, type, true);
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
