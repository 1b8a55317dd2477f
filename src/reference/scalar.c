/* What each op of a MAP does to one element. */
#include "reference/node.h"

#include <math.h>

double fi__logistic(double x) { return 1 / (1 + exp(-x)); }

static double fi__apply_to_reals(fi__op op, double a, double b) {
#define FI__REAL_CASE(name, takes, real, ...)                                                      \
    case FI__##name: return real;
    switch (op) {
        FI__OPS(FI__REAL_CASE) /* NOLINT(bugprone-branch-clone): several rows say NAN */
    default: return NAN;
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
    fi__number a = operands[0], b = operands[1], result;
    if (!fi__is_float(type))
        result.integer =
            (int64_t)fi__apply_to_integers(op, type, (uint64_t)a.integer, (uint64_t)b.integer);
    else if (fi__describe_op(op)->traits & FI__COMPARES)
        result.integer = fi__apply_to_reals(op, a.real, b.real) != 0;
    else result.real = fi__apply_to_reals(op, a.real, b.real);
    return result;
}
