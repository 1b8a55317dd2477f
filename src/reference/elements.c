#include "reference/elements.h"

#include "reference/node.h"

#include <math.h>

static bool fi__stays_under(fi__size size, int64_t limit) {
    return fi__least(size) > -limit && fi__most(size) < limit;
}

/* ---- Integers ---- */

/* Whether it orders and divides as its formula does: it cannot have wrapped, nor be an unsigned
   number that looks negative. */
static bool fi__cannot_wrap(fi_type type, fi__size size) {
    return fi__surely_fits(size, type) &&
           (fi__is_fixed(size) || fi__stays_under(size, (int64_t)1 << 62));
}

static fi__size fi__negated_size(fi__size size) { return fi__size_times(size, -1); }

/* Rounded toward 0. `b` is positive. */
static fi__size fi__truncated_quotient(fi__size a, fi__size b) {
    fi__size above = fi__size_max(a, fi__fixed(0));
    fi__size below = fi__size_max(fi__negated_size(a), fi__fixed(0));
    return fi__size_sub(fi__size_div(above, b), fi__size_div(below, b));
}

static bool fi__divide_sizes(fi__op op, fi__size a, fi__size b, fi__size *result) {
    if (fi__least(a) == INT64_MIN || fi__least(b) == INT64_MIN) return false;
    if (fi__most(b) < 0)
        return fi__divide_sizes(op, fi__size_times(a, op == FI__DIV ? -1 : 1), fi__negated_size(b),
                                result);
    if (fi__least(b) <= 0) return false;
    if (op == FI__DIV) *result = fi__truncated_quotient(a, b);
    else if (fi__least(a) >= 0) *result = fi__size_mod(a, b);
    else *result = fi__size_sub(a, fi__size_mul(b, fi__truncated_quotient(a, b)));
    return true;
}

/* In 64 bits. Returns false if no polynomial says it. */
static bool fi__apply_to_sizes(fi__op op, fi_type type, fi__size a, fi__size b, fi__size *result) {
    switch (op) {
    case FI__NEG: *result = fi__negated_size(a); return true;
    case FI__ADD: *result = fi__size_add(a, b); return true;
    case FI__SUB: *result = fi__size_sub(a, b); return true;
    case FI__MUL: *result = fi__size_mul(a, b); return true;
    default: break;
    }
    if (!fi__cannot_wrap(type, a) || !fi__cannot_wrap(type, b)) return false;
    switch (op) {
    case FI__ABS: *result = fi__size_max(a, fi__negated_size(a)); return true;
    case FI__MIN: *result = fi__size_min(a, b); return true;
    case FI__MAX: *result = fi__size_max(a, b); return true;
    case FI__DIV:
    case FI__REM: return fi__divide_sizes(op, a, b, result);
    default: return false;
    }
}

/* ---- Floats, as far as they are fractions ---- */

/* Smaller whole numbers are exact in `type`, and a product of two is exact in int64. */
static int64_t fi__exact_limit(fi_type type) {
    return (int64_t)1 << (type == FI_BF16 ? 8 : type == FI_F16 ? 11 : type == FI_F32 ? 24 : 30);
}

static fi__rational fi__make_fraction(fi_type type, fi__size numerator, int64_t denominator) {
    int64_t limit = fi__exact_limit(type);
    fi__rational fraction = {numerator, denominator}, unknown = FI__ZERO;
    return denominator < limit && fi__stays_under(numerator, limit) ? fraction : unknown;
}

static bool fi__is_exact_fraction(fi__rational x) {
    return x.denominator && !(x.denominator & (x.denominator - 1));
}

static fi__rational fi__fraction_of(fi_type type, double real) {
    int64_t limit = fi__exact_limit(type), denominator = 1;
    for (; denominator < limit && fabs(real) < (double)limit; denominator *= 2, real *= 2)
        if (real == floor(real))
            return fi__make_fraction(type, fi__fixed((int64_t)real), denominator);
    fi__rational unknown = FI__ZERO;
    return unknown;
}

/* The numerator of `a` over the larger of the two denominators. Both are exact. */
static fi__size fi__common_numerator(fi__rational a, fi__rational b) {
    return fi__size_times(a.numerator, FI__MAX(b.denominator / a.denominator, 1));
}

static fi__rational fi__apply_to_fractions(fi__op op, fi_type type, fi__rational a,
                                           fi__rational b) {
    fi__rational unknown = FI__ZERO;
    if (op == FI__FLOOR && a.denominator)
        return fi__make_fraction(type, fi__size_over(a.numerator, a.denominator), 1);
    if (op == FI__CEIL && a.denominator)
        return fi__make_fraction(type, fi__size_ceil_over(a.numerator, a.denominator), 1);
    if (!fi__is_exact_fraction(a) || !fi__is_exact_fraction(b)) return unknown;
    if (op == FI__MUL)
        return fi__make_fraction(type, fi__size_mul(a.numerator, b.numerator),
                                 a.denominator * b.denominator);
    fi__size left = fi__common_numerator(a, b), right = fi__common_numerator(b, a), result;
    if (op == FI__DIV)
        return fi__is_fixed(right) && fi__least(right) > 0
                   ? fi__make_fraction(type, left, fi__least(right))
                   : unknown;
    if (!fi__apply_to_sizes(op, FI_I64, left, right, &result)) return unknown;
    return fi__make_fraction(type, result, FI__MAX(a.denominator, b.denominator));
}

/* ---- Bools ---- */

static fi__element fi__compare_sizes(fi__op op, fi__size a, fi__size b) {
    bool is_true = op == FI__EQUAL  ? fi__surely_equal(a, b)
                   : op == FI__LESS ? fi__surely_less(a, b)
                                    : fi__surely_at_most(a, b);
    bool is_false = op == FI__LESS
                        ? fi__surely_at_most(b, a)
                        : fi__surely_less(b, a) || (op == FI__EQUAL && fi__surely_less(a, b));
    fi__element result = fi__make_element(FI_BOOL, fi__fixed(is_true));
    fi__open_question comparison = {op == FI__EQUAL  ? fi__guard_equal
                                    : op == FI__LESS ? fi__guard_less
                                                     : fi__guard_at_most,
                                    a, b};
    if (!is_true && !is_false) result.comparison = comparison;
    return result;
}

static fi__element fi__opposite_of(const fi__element *x) {
    fi__element opposite = *x;
    opposite.bits = fi__size_sub(fi__fixed(1), x->bits);
    return opposite;
}

/* With one operand known, the result is known too, or is the other one or its opposite. */
static fi__element fi__apply_to_bools(fi__op op, const fi__element *a, const fi__element *b) {
    if (op == FI__NOT) return fi__opposite_of(a);
    int side = fi__is_known_element(b);
    const fi__element *other = side ? a : b;
    fi__number operands[2];
    operands[side] = fi__integer(!fi__guard_is(fi__element_bits(side ? b : a), 0));
    operands[!side] = fi__integer(0);
    int64_t if_false = fi__apply_op(op, FI_BOOL, operands).integer != 0;
    operands[!side] = fi__integer(1);
    int64_t if_true = fi__apply_op(op, FI_BOOL, operands).integer != 0;
    if (if_true == if_false) return fi__make_element(FI_BOOL, fi__fixed(if_true));
    return if_true ? *other : fi__opposite_of(other);
}

/* ---- Any element ---- */

fi__element fi__make_element(fi_type type, fi__size bits) {
    fi__element element;
    memset(&element, 0, sizeof element);
    element.type = type, element.bits = bits;
    if (fi__is_float(type) && fi__is_fixed(bits))
        element.fraction = fi__fraction_of(type, fi__real_of(fi__least(bits)));
    return element;
}

fi__size fi__element_bits(const fi__element *x) {
    const fi__open_question *comparison = &x->comparison;
    bool holds = comparison->guard && comparison->guard(comparison->left, comparison->right);
    return holds ? fi__opposite_of(x).bits : x->bits;
}

fi__element fi__cast_element(const fi__element *x, fi_type type) {
    fi__size bits = fi__element_bits(x);
    fi__rational known = x->fraction;
    if (!fi__is_float(x->type) && fi__cannot_wrap(x->type, bits))
        known.numerator = bits, known.denominator = 1;
    if (known.denominator && type == FI_BOOL) {
        fi__element is_zero = fi__compare_sizes(FI__EQUAL, known.numerator, fi__fixed(0));
        return fi__opposite_of(&is_zero);
    }
    if (x->fraction.denominator && !fi__is_float(type)) {
        fi__size whole = fi__truncated_quotient(known.numerator, fi__fixed(known.denominator));
        return fi__make_element(type, fi__convert_bits(whole, FI_I64, type));
    }
    fi__element result = fi__make_element(type, fi__convert_bits(bits, x->type, type));
    if (fi__is_float(type) && fi__is_exact_fraction(known) && !fi__is_fixed(bits))
        result.fraction = fi__make_fraction(type, known.numerator, known.denominator);
    return result;
}

/* The arguments are two operands, the op, their type and that of the result. */
static int64_t fi__bits_after_op(const int64_t *arguments) {
    fi__number operands[] = {fi__integer(arguments[0]), fi__integer(arguments[1])};
    fi__op op = (fi__op)arguments[2];
    fi_type from = (fi_type)arguments[3], to = (fi_type)arguments[4];
    uint64_t stored = 0;
    if (op == FI__BITCAST) fi__write_number(from, &stored, 0, operands[0]);
    else fi__write_number(to, &stored, 0, fi__apply_op(op, from, operands));
    return fi__read_number(to, &stored, 0).integer;
}

static fi__element fi__call_op(fi__op op, fi_type type, const fi__element *a,
                               const fi__element *b) {
    fi__size arguments[] = {fi__element_bits(a), fi__element_bits(b), fi__fixed(op),
                            fi__fixed(a->type), fi__fixed(type)};
    return fi__make_element(type,
                            fi__size_call(fi__bits_after_op, arguments, FI__COUNT(arguments)));
}

static fi__element fi__compare_numbers(fi__op op, const fi__element *a, const fi__element *b) {
    if (fi__cannot_wrap(a->type, a->bits) && fi__cannot_wrap(b->type, b->bits))
        return fi__compare_sizes(op, a->bits, b->bits);
    if (fi__is_exact_fraction(a->fraction) && fi__is_exact_fraction(b->fraction))
        return fi__compare_sizes(op, fi__common_numerator(a->fraction, b->fraction),
                                 fi__common_numerator(b->fraction, a->fraction));
    return fi__call_op(op, FI_BOOL, a, b);
}

fi__element fi__apply_to_elements(fi__op op, fi_type type, const fi__element *a,
                                  const fi__element *b) {
    if (op == FI__CAST) return fi__cast_element(a, type);
    if (op == FI__BITCAST || (fi__is_known_element(a) && fi__is_known_element(b)))
        return fi__call_op(op, type, a, b);
    if (a->type == FI_BOOL) return fi__apply_to_bools(op, a, b);
    if (type == FI_BOOL) return fi__compare_numbers(op, a, b);
    fi__size wide;
    if (!fi__is_float(type) && fi__apply_to_sizes(op, type, a->bits, b->bits, &wide))
        return fi__make_element(type, fi__convert_bits(wide, FI_I64, type));
    /* A float's bits come from the call even so, since a fraction has no sign for 0. */
    fi__element result = fi__call_op(op, type, a, b);
    result.fraction = fi__apply_to_fractions(op, type, a->fraction, b->fraction);
    return result;
}
