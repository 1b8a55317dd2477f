/* Arithmetic, comparison, logic and casts. */
#include "import/operators/operator.h"

#include "import/operators/codes.h"
#include "reference/reference.h"

#include <float.h>
#include <math.h>

/* ---- One op of a MAP, which is the variant ---- */

static fi__value fi__import_unary(fi__graph *g, const fi__onnx_call *call) {
    return fi__unary(g, (fi__op)call->variant, call->in[0]);
}

/* Binary operators, and the variadic ones. */
static fi__value fi__import_chain(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = call->in[0];
    for (int i = 1; i < call->input_count; i++)
        y = fi__binary(g, (fi__op)call->variant, y, call->in[i]);
    return y;
}

static fi__value fi__import_swapped(fi__graph *g, const fi__onnx_call *call) {
    return fi__binary(g, (fi__op)call->variant, call->in[1], call->in[0]);
}

static fi__value fi__import_where(fi__graph *g, const fi__onnx_call *call) {
    return fi__where(g, call->in[0], call->in[1], call->in[2]);
}

static fi__value fi__import_bit_shift(fi__graph *g, const fi__onnx_call *call) {
    FI__REQUIRE(call, call->in[0]->type != FI_BOOL, "cannot shift bool");
    fi__op op = fi__attribute_is(call, "direction", "LEFT") ? FI__SHIFT_LEFT : FI__SHIFT_RIGHT;
    return fi__binary(g, op, call->in[0], call->in[1]);
}

/* ---- Casts ---- */

/* The variant is true for CastLike. */
static fi__value fi__import_cast(fi__graph *g, const fi__onnx_call *call) {
    fi_type type = call->variant ? call->in[1]->type : fi__type_attribute(call, "to", FI_NO_TYPE);
    return fi__convert(g, call->in[0], type, fi__int_attribute(call, "saturate", 1) != 0);
}

static fi__value fi__import_bit_cast(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi_type type = fi__type_attribute(call, "to", FI_NO_TYPE);
    FI__REQUIRE(call, onnx_element_bits(x->type) == onnx_element_bits(type),
                "%s and %s differ in width", fi_type_name(x->type), fi_type_name(type));
    /* A kernel may hold a half as float32. The cast back tells it which half that was. */
    if (fi__is_half(x->type)) x = fi__cast(g, fi__cast(g, x, FI_F32), x->type);
    return fi__bitcast(g, x, type);
}

/* ---- Arithmetic ---- */

/* Each term is divided first, since their sum may overflow. */
static fi__value fi__import_mean(fi__graph *g, const fi__onnx_call *call) {
    fi__value sum = NULL;
    for (int i = 0; i < call->input_count; i++) {
        fi__value share = fi__over(g, fi__widened(g, call->in[i]), call->input_count);
        sum = sum ? fi__add(g, sum, share) : share;
    }
    return fi__cast(g, sum, call->in[0]->type);
}

static fi__value fi__import_reciprocal(fi__graph *g, const fi__onnx_call *call) {
    return fi__reciprocal(g, call->in[0]);
}

static fi__value fi__import_sign(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__value otherwise = fi__masked_fill(g, x, fi__is_below(g, x, 0), -1);
    return fi__masked_fill(g, otherwise, fi__is_above(g, x, 0), 1);
}

/* Of two sizes, as in padding to a multiple. The choices below would guard on whether it is 0. */
static fi__value fi__modulus_of_sizes(fi__graph *g, const fi__onnx_call *call, fi__value rest) {
    if (!rest->is_symbolic || !fi__is_single(rest) || !fi__is_signed_integer(rest->type))
        return NULL;
    const fi__size *a = fi__try_evaluate_sizes(g->job, call->in[0]);
    const fi__size *b = fi__try_evaluate_sizes(g->job, call->in[1]);
    if (!a || !b || fi__least(*b) <= 0) return NULL;
    return fi__reshape(g, fi__size_value(g, rest->type, fi__size_mod(*a, *b)), &rest->shape);
}

static fi__value fi__import_mod(fi__graph *g, const fi__onnx_call *call) {
    fi__value divisor = call->in[1], rest = fi__binary(g, FI__REM, call->in[0], divisor);
    if (fi__int_attribute(call, "fmod", 0)) return rest;
    fi__value known = fi__modulus_of_sizes(g, call, rest);
    if (known) return known;
    /* The result takes the sign of the divisor, even where it is zero. */
    fi__value is_negative = fi__is_below(g, divisor, 0), size = fi__abs(g, rest);
    fi__value opposes =
        fi__where(g, is_negative, fi__is_above(g, rest, 0), fi__is_below(g, rest, 0));
    fi__value agreeing = fi__where(g, is_negative, fi__neg(g, size), size);
    return fi__where(g, opposes, fi__add(g, rest, divisor), agreeing);
}

/* The one number that fills `x`, or NaN. Exporters often put a Cast after such a constant. */
static double fi__uniform_exponent(fi__job *job, fi__value x) {
    while (fi__is_view(x)) x = x->inputs[0];
    fi__value source = fi__is_map(x, FI__CAST) ? x->inputs[0] : x;
    if (source->primitive != FI__CONSTANT || !fi__is_single(x)) return NAN;
    fi__number number = fi__read_number(x->type, fi__evaluate_constant(job, x), 0);
    return fi__convert_number(number, x->type, FI_F64).real;
}

static fi__value fi__import_pow(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], exponent = call->in[1];
    fi__shape shape = fi__broadcast_shapes(g->job, &x->shape, &exponent->shape);
    double uniform = fi__uniform_exponent(g->job, exponent);
    if (uniform == 2 || uniform == 3) return fi__broadcast(g, fi__power(g, x, uniform), &shape);
    /* In float32, a large odd exponent would become even. */
    bool is_exact = fi__is_float(exponent->type) || fabs(uniform) <= 1 << FLT_MANT_DIG;
    fi__value base = is_exact ? fi__widened(g, x) : fi__cast(g, x, FI_F64);
    fi__value y = isnan(uniform) ? fi__binary(g, FI__POW, base, fi__cast(g, exponent, base->type))
                                 : fi__broadcast(g, fi__power(g, base, uniform), &shape);
    /* POW may fall just short of a whole result, which the cast would then truncate. */
    if (!fi__is_float(x->type) && !fi__is_float(exponent->type)) y = fi__unary(g, FI__ROUND, y);
    return fi__cast(g, y, x->type);
}

/* A bound of one element adds no axes to the result. */
static fi__value fi__clip_bound(fi__graph *g, const fi__onnx_call *call, int input,
                                const char *name) {
    fi__value bound = fi__input_or_attribute(g, call, input, name, call->in[0]->type);
    return bound && fi__is_single(bound) ? fi__reshape_to(g, bound, 0, NULL) : bound;
}

static fi__value fi__import_clip(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = call->in[0];
    fi__value low = fi__clip_bound(g, call, 1, "min"), high = fi__clip_bound(g, call, 2, "max");
    if (low) y = fi__binary(g, FI__MAX, y, low);
    return high ? fi__binary(g, FI__MIN, y, high) : y;
}

static fi__value fi__import_is_nan(fi__graph *g, const fi__onnx_call *call) {
    return fi__is_nan(g, fi__decoded(g, call->in[0]));
}

static fi__value fi__import_is_inf(fi__graph *g, const fi__onnx_call *call) {
    /* Nothing equals NaN. */
    double high = fi__int_attribute(call, "detect_positive", 1) ? INFINITY : NAN;
    double low = fi__int_attribute(call, "detect_negative", 1) ? -INFINITY : NAN;
    fi__value x = fi__decoded(g, call->in[0]);
    return fi__binary(g, FI__OR, fi__is_equal(g, x, high), fi__is_equal(g, x, low));
}

/* ---- Trigonometry, in forms that stay accurate near 0 and never overflow needlessly ---- */

static fi__value fi__import_tan(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    fi__value y = fi__div(g, fi__unary(g, FI__SIN, x), fi__unary(g, FI__COS, x));
    return fi__cast(g, y, call->in[0]->type);
}

/* 2 sinh(x / 2) cosh(x / 2) */
static fi__value fi__import_sinh(fi__graph *g, const fi__onnx_call *call) {
    fi__value half = fi__times(g, fi__widened(g, call->in[0]), 0.5);
    fi__value up = fi__unary(g, FI__EXPM1, half);
    fi__value down = fi__unary(g, FI__EXPM1, fi__neg(g, half));
    fi__value even = fi__plus(g, fi__times(g, fi__add(g, up, down), 0.5), 1);
    return fi__cast(g, fi__mul(g, fi__sub(g, up, down), even), call->in[0]->type);
}

static fi__value fi__import_cosh(fi__graph *g, const fi__onnx_call *call) {
    fi__value size = fi__abs(g, fi__widened(g, call->in[0]));
    fi__value root = fi__exp(g, fi__times(g, size, 0.5));
    fi__value growth = fi__mul(g, fi__times(g, root, 0.5), root);
    fi__value y = fi__add(g, growth, fi__times(g, fi__reciprocal(g, growth), 0.25));
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_asinh(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]), size = fi__abs(g, x);
    /* log(|x| + sqrt(x^2 + 1)) - log(1 + |x|), in terms of 1 / |x| so that nothing overflows. */
    fi__value inverse = fi__reciprocal(g, size);
    fi__value root = fi__sqrt(g, fi__plus(g, fi__mul(g, inverse, inverse), 1));
    fi__value rest =
        fi__reciprocal(g, fi__mul(g, fi__add(g, root, inverse), fi__plus(g, inverse, 1)));
    fi__value y = fi__add(g, fi__log1p(g, size), fi__log1p(g, rest));
    y = fi__where(g, fi__is_below(g, x, 0), fi__neg(g, y), y);
    return fi__cast(g, y, call->in[0]->type);
}

/* log(x) + log(1 + sqrt(1 - 1 / x^2)), where that root is sqrt(t (2 - t)) for t = (x - 1) / x. */
static fi__value fi__import_acosh(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]), excess = fi__plus(g, x, -1);
    fi__value bounded = fi__with_scalar(g, FI__MIN, x, 1 / DBL_EPSILON); /* inf / inf is NaN */
    fi__value t = fi__div(g, fi__plus(g, bounded, -1), bounded);
    fi__value root = fi__sqrt(g, fi__mul(g, t, fi__plus(g, fi__neg(g, t), 2)));
    fi__value y = fi__log1p(g, excess);
    return fi__cast(g, fi__add(g, y, fi__log1p(g, root)), call->in[0]->type);
}

static fi__value fi__import_atanh(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    fi__value twice = fi__sub(g, fi__log1p(g, x), fi__log1p(g, fi__neg(g, x)));
    return fi__cast(g, fi__times(g, twice, 0.5), call->in[0]->type);
}

/* round_mode only concerns float8e8m0, which is refused wherever it appears. */
#define FI__FLOAT8_ATTRIBUTES "saturate=0|1 round_mode=up|down|nearest"

static const fi__operator fi__arithmetic_rows[] = {
    {"Abs", fi__import_unary, FI__ABS, 1, 1, 1, 1, 0, ""},
    {"Neg", fi__import_unary, FI__NEG, 1, 1, 1, 1, 0, ""},
    {"Floor", fi__import_unary, FI__FLOOR, 1, 1, 1, 1, 0, ""},
    {"Ceil", fi__import_unary, FI__CEIL, 1, 1, 1, 1, 0, ""},
    {"Round", fi__import_unary, FI__ROUND, 11, 1, 1, 1, 0, ""},
    {"Sqrt", fi__import_unary, FI__SQRT, 1, 1, 1, 1, 0, ""},
    {"Exp", fi__import_unary, FI__EXP, 1, 1, 1, 1, 0, ""},
    {"Log", fi__import_unary, FI__LOG, 1, 1, 1, 1, 0, ""},
    {"Sin", fi__import_unary, FI__SIN, 7, 1, 1, 1, 0, ""},
    {"Cos", fi__import_unary, FI__COS, 7, 1, 1, 1, 0, ""},
    {"Asin", fi__import_unary, FI__ASIN, 7, 1, 1, 1, 0, ""},
    {"Acos", fi__import_unary, FI__ACOS, 7, 1, 1, 1, 0, ""},
    {"Atan", fi__import_unary, FI__ATAN, 7, 1, 1, 1, 0, ""},
    {"Tanh", fi__import_unary, FI__TANH, 1, 1, 1, 1, 0, ""},
    {"Sigmoid", fi__import_unary, FI__SIGMOID, 1, 1, 1, 1, 0, ""},
    {"Erf", fi__import_unary, FI__ERF, 9, 1, 1, 1, 0, ""},
    {"Not", fi__import_unary, FI__NOT, 1, 1, 1, 1, 0, ""},
    {"BitwiseNot", fi__import_unary, FI__NOT, 18, 1, 1, 1, 0, ""},
    {"Add", fi__import_chain, FI__ADD, 7, 2, 2, 1, 0, ""},
    {"Sub", fi__import_chain, FI__SUB, 7, 2, 2, 1, 0, ""},
    {"Mul", fi__import_chain, FI__MUL, 7, 2, 2, 1, 0, ""},
    {"Div", fi__import_chain, FI__DIV, 7, 2, 2, 1, 0, ""},
    {"And", fi__import_chain, FI__AND, 7, 2, 2, 1, 0, ""},
    {"Or", fi__import_chain, FI__OR, 7, 2, 2, 1, 0, ""},
    {"Xor", fi__import_chain, FI__XOR, 7, 2, 2, 1, 0, ""},
    {"BitwiseAnd", fi__import_chain, FI__AND, 18, 2, 2, 1, 0, ""},
    {"BitwiseOr", fi__import_chain, FI__OR, 18, 2, 2, 1, 0, ""},
    {"BitwiseXor", fi__import_chain, FI__XOR, 18, 2, 2, 1, 0, ""},
    {"Equal", fi__import_chain, FI__EQUAL, 7, 2, 2, 1, 0, ""},
    {"Less", fi__import_chain, FI__LESS, 7, 2, 2, 1, 0, ""},
    {"LessOrEqual", fi__import_chain, FI__LESS_EQUAL, 12, 2, 2, 1, 0, ""},
    {"Greater", fi__import_swapped, FI__LESS, 7, 2, 2, 1, 0, ""},
    {"GreaterOrEqual", fi__import_swapped, FI__LESS_EQUAL, 12, 2, 2, 1, 0, ""},
    {"Sum", fi__import_chain, FI__ADD, 1, 1, FI__VARIADIC, 1, 0, ""},
    {"Min", fi__import_chain, FI__MIN, 1, 1, FI__VARIADIC, 1, 0, ""},
    {"Max", fi__import_chain, FI__MAX, 1, 1, FI__VARIADIC, 1, 0, ""},
    {"Mean", fi__import_mean, 0, 1, 1, FI__VARIADIC, 1, 0, ""},
    {"Where", fi__import_where, 0, 9, 3, 3, 1, 0, ""},
    {"BitShift", fi__import_bit_shift, 0, 11, 2, 2, 1, 0, "!direction=LEFT|RIGHT"},
    {"BitCast", fi__import_bit_cast, 0, 26, 1, 1, 1, 0, "!to:type"},
    {"Cast", fi__import_cast, false, 6, 1, 1, 1, 0, "!to:type " FI__FLOAT8_ATTRIBUTES},
    {"CastLike", fi__import_cast, true, 15, 2, 2, 1, 0, FI__FLOAT8_ATTRIBUTES},
    {"Reciprocal", fi__import_reciprocal, 0, 1, 1, 1, 1, 0, ""},
    {"Sign", fi__import_sign, 0, 9, 1, 1, 1, 0, ""},
    {"Mod", fi__import_mod, 0, 10, 2, 2, 1, 0, "fmod=0|1"},
    {"Pow", fi__import_pow, 0, 7, 2, 2, 1, 0, ""},
    {"Clip", fi__import_clip, 0, 1, 1, 3, 1, 0, "min:float max:float"},
    {"IsNaN", fi__import_is_nan, 0, 9, 1, 1, 1, 0, ""},
    {"IsInf", fi__import_is_inf, 0, 10, 1, 1, 1, 0, "detect_negative:int detect_positive:int"},
    {"Tan", fi__import_tan, 0, 7, 1, 1, 1, 0, ""},
    {"Sinh", fi__import_sinh, 0, 9, 1, 1, 1, 0, ""},
    {"Cosh", fi__import_cosh, 0, 9, 1, 1, 1, 0, ""},
    {"Asinh", fi__import_asinh, 0, 9, 1, 1, 1, 0, ""},
    {"Acosh", fi__import_acosh, 0, 9, 1, 1, 1, 0, ""},
    {"Atanh", fi__import_atanh, 0, 9, 1, 1, 1, 0, ""},
};
FI__DEFINE_FAMILY(fi__arithmetic_operators, fi__arithmetic_rows)
