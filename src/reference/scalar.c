/* What each op of a MAP does to one element. */
#include "reference/scalar.h"

#include <math.h>

static double fi__apply_to_reals(fi__op op, double a, double b) {
    switch (op) {
    case FI__NEG: return -a;
    case FI__ABS: return fabs(a);
    case FI__FLOOR: return floor(a);
    case FI__CEIL: return ceil(a);
    case FI__ROUND: return nearbyint(a);
    case FI__ROUND_TF32:
        return isnormal(a) ? ldexp(round(ldexp(a, 10 - ilogb(a))), ilogb(a) - 10) : a;
    case FI__SQRT: return sqrt(a);
    case FI__EXP: return exp(a);
    case FI__EXPM1: return expm1(a);
    case FI__LOG: return log(a);
    case FI__LOG1P: return log1p(a);
    case FI__SIN: return sin(a);
    case FI__COS: return cos(a);
    case FI__ASIN: return asin(a);
    case FI__ACOS: return acos(a);
    case FI__ATAN: return atan(a);
    case FI__TANH: return tanh(a);
    case FI__SIGMOID: return 1 / (1 + exp(-a));
    case FI__ERF: return erf(a);
    case FI__ADD: return a + b;
    case FI__SUB: return a - b;
    case FI__MUL: return a * b;
    case FI__DIV: return a / b;
    case FI__REM: return fmod(a, b);
    case FI__POW: return pow(a, b);
    case FI__MIN: return a < b || isnan(a) ? a : b;
    case FI__MAX: return a > b || isnan(a) ? a : b;
    case FI__EQUAL: return a == b;
    case FI__LESS: return a < b;
    case FI__LESS_EQUAL: return a <= b;
    default: return NAN; /* fi__map lets no other op take floats */
    }
}

/* Half of the result of Philox 4x32 with ten rounds (Salmon et al., 2011). */
static uint64_t fi__random_bits(uint64_t key, uint64_t counter) {
    uint32_t a = (uint32_t)counter, b = (uint32_t)(counter >> 32), c = 0, d = 0;
    uint32_t k0 = (uint32_t)key, k1 = (uint32_t)(key >> 32);
    for (int round = 0; round < 10; round++, k0 += 0x9e3779b9u, k1 += 0xbb67ae85u) {
        uint64_t first = (uint64_t)a * 0xd2511f53u, second = (uint64_t)c * 0xcd9e8d57u;
        a = (uint32_t)(second >> 32) ^ b ^ k0;
        b = (uint32_t)second;
        c = (uint32_t)(first >> 32) ^ d ^ k1;
        d = (uint32_t)first;
    }
    return a | (uint64_t)b << 32;
}

/* On bit patterns, since unsigned arithmetic wraps where signed arithmetic is undefined. */
static uint64_t fi__apply_to_integers(fi__op op, fi_type type, uint64_t a, uint64_t b) {
    bool is_signed = fi__is_signed_integer(type);
    bool a_negative = is_signed && (int64_t)a < 0, b_negative = is_signed && (int64_t)b < 0;
    bool is_less = a_negative == b_negative ? a < b : a_negative;
    uint64_t a_size = a_negative ? 0 - a : a, b_size = b_negative ? 0 - b : b;
    uint64_t sign_fill = a_negative ? UINT64_MAX : 0;
    switch (op) {
    case FI__NEG: return 0 - a;
    case FI__ABS: return a_size;
    case FI__NOT: return type == FI_BOOL ? !a : ~a;
    case FI__ADD: return a + b;
    case FI__SUB: return a - b;
    case FI__MUL: return a * b;
    case FI__DIV: return !b ? 0 : a_negative == b_negative ? a_size / b_size : 0 - a_size / b_size;
    case FI__REM: return !b ? 0 : a_negative ? 0 - a_size % b_size : a_size % b_size;
    case FI__MIN: return is_less ? a : b;
    case FI__MAX: return is_less ? b : a;
    case FI__AND: return a & b;
    case FI__OR: return a | b;
    case FI__XOR: return a ^ b;
    case FI__SHIFT_LEFT: return b < 64 ? a << b : 0;
    case FI__SHIFT_RIGHT: return (b < 64 ? (a ^ sign_fill) >> b : 0) ^ sign_fill;
    case FI__RANDOM: return fi__random_bits(a, b);
    case FI__EQUAL: return a == b;
    case FI__LESS: return is_less;
    case FI__LESS_EQUAL: return is_less || a == b;
    default: return 0; /* fi__map lets no other op take integers */
    }
}

fi__number fi__apply_op(fi__op op, fi_type type, const fi__number *operands) {
    if (op == FI__WHERE) return operands[operands[0].integer ? 1 : 2];
    const fi__op_info *info = fi__describe_op(op);
    fi__number a = operands[0], b = operands[info->operands - 1], result;
    if (!fi__is_float(type))
        result.integer =
            (int64_t)fi__apply_to_integers(op, type, (uint64_t)a.integer, (uint64_t)b.integer);
    else if (info->traits & FI__COMPARES)
        result.integer = fi__apply_to_reals(op, a.real, b.real) != 0;
    else result.real = fi__apply_to_reals(op, a.real, b.real);
    return result;
}
