/* Arithmetic on symbolic sizes. */
#include "base/formula.h"

static int64_t fi__call_add(const int64_t *x) { return fi__wrapping_add(x[0], x[1]); }
static int64_t fi__call_mul(const int64_t *x) { return fi__wrapping_mul(x[0], x[1]); }
static int64_t fi__call_div(const int64_t *x) { return fi__round_down_div(x[0], x[1]); }
static int64_t fi__call_min(const int64_t *x) { return FI__MIN(x[0], x[1]); }
static int64_t fi__call_max(const int64_t *x) { return FI__MAX(x[0], x[1]); }

/* ---- Atoms ---- */

static fi__size fi__make_atom(fi__formula_kind kind, fi__size_function *function,
                              const fi__size *arguments, int count, fi__interval bounds) {
    fi__size operands[FI__MOST_CALL_ARGUMENTS];
    int64_t values[FI__MOST_CALL_ARGUMENTS];
    fi__tape *tape = NULL;
    for (int i = 0; i < count; i++) {
        operands[i] = fi__simplified(arguments[i]);
        values[i] = operands[i].value;
        if (operands[i].formula) tape = operands[i].formula->tape;
    }
    if (!tape) return fi__fixed(function(values));
    fi__formula draft = FI__ZERO;
    draft.kind = kind;
    draft.count = count;
    draft.operands = operands;
    draft.function = function;
    draft.key = fi__mix_sizes(fi__mix_bytes(kind, &function, sizeof function), operands, count);
    draft.value = function(values);
    draft.known = bounds;
    return fi__simplified(fi__size_of(fi__intern_formula(tape, &draft)));
}

fi__size fi__size_call(fi__size_function *function, const fi__size *arguments, int count) {
    return fi__make_atom(FI__CALL_ATOM, function, arguments, count, fi__any_size());
}

static fi__size fi__call_on_pair(fi__size_function *function, fi__size a, fi__size b,
                                 fi__interval bounds) {
    const fi__size pair[] = {a, b};
    return fi__make_atom(FI__CALL_ATOM, function, pair, 2, bounds);
}

/* ---- Sums and products ---- */

fi__size fi__size_add(fi__size a, fi__size b) {
    if (!a.formula && !b.formula) return fi__fixed(fi__wrapping_add(a.value, b.value));
    if (!a.formula && !a.value) return b;
    if (!b.formula && !b.value) return a;
    const fi__monomial once = {1, 0, {NULL}};
    fi__polynomial sum, other;
    fi__expand(fi__simplified(a), &sum);
    fi__expand(fi__simplified(b), &other);
    fi__add_multiple(&sum, &once, &other);
    if (!sum.is_too_large) return fi__intern_polynomial(&sum);
    fi__interval x = fi__bounds_of(a), y = fi__bounds_of(b), bounds = fi__any_size();
    if (fi__is_tame(x) && fi__is_tame(y))
        bounds.least = x.least + y.least, bounds.most = x.most + y.most;
    return fi__call_on_pair(fi__call_add, a, b, bounds);
}

fi__size fi__size_sub(fi__size a, fi__size b) { return fi__size_add(a, fi__size_times(b, -1)); }

fi__size fi__size_mul(fi__size a, fi__size b) {
    if (!a.formula && !b.formula) return fi__fixed(fi__wrapping_mul(a.value, b.value));
    if (!a.formula && a.value == 1) return b;
    if (!b.formula && b.value == 1) return a;
    fi__polynomial product, left, right;
    fi__expand(fi__fixed(0), &product);
    fi__expand(fi__simplified(a), &left);
    fi__expand(fi__simplified(b), &right);
    for (int i = 0; i < left.count; i++) fi__add_multiple(&product, &left.terms[i], &right);
    if (!product.is_too_large) return fi__intern_polynomial(&product);
    fi__interval x = fi__bounds_of(a), y = fi__bounds_of(b), bounds = fi__any_size();
    if (x.least >= 0 && y.least >= 0 && (double)x.most * (double)y.most < (double)FI__TAME)
        bounds.least = x.least * y.least, bounds.most = x.most * y.most;
    return fi__call_on_pair(fi__call_mul, a, b, bounds);
}

/* ---- Quotients ---- */

/* Long division: rest becomes rest - whole * divisor, with as little left as whole terms allow. */
static void fi__take_multiples(fi__polynomial *rest, const fi__polynomial *divisor,
                               fi__polynomial *whole) {
    fi__expand(fi__fixed(0), whole);
    for (int at = 0; at < rest->count && !rest->is_too_large && !whole->is_too_large;) {
        fi__monomial part;
        bool is_exact = fi__divide_monomial(&rest->terms[at], divisor->terms, &part);
        bool are_numbers = !rest->terms[at].degree && !divisor->terms->degree;
        if (!is_exact && !(are_numbers && part.factor)) {
            at++;
            continue;
        }
        fi__add_monomial(whole, &part);
        part.factor = fi__wrapping_mul(part.factor, -1);
        fi__add_multiple(rest, &part, divisor);
    }
}

/* (6 * x + 4) / 9 is (2 * x + 1) / 3. */
static void fi__cancel_content(fi__polynomial *rest, fi__size *divisor) {
    if (divisor->formula) return;
    int64_t common = fi__content(rest, divisor->value);
    for (int i = 0; i < rest->count; i++) rest->terms[i].factor /= common;
    if (rest->count && !rest->terms[rest->count - 1].factor) rest->count--;
    divisor->value /= common;
}

static fi__size fi__quotient_atom(fi__size a, fi__size b) {
    fi__interval x = fi__bounds_of(a), y = fi__bounds_of(b);
    if (x.least >= 0 && fi__surely_less(a, b)) return fi__fixed(0);
    const fi__size pair[] = {a, b};
    fi__interval bounds = {fi__round_down_div(x.least, x.least < 0 ? y.least : y.most),
                           fi__round_down_div(x.most, x.most < 0 ? y.most : y.least)};
    return fi__make_atom(FI__QUOTIENT_ATOM, fi__call_div, pair, 2, bounds);
}

static double fi__magnitude(fi__size size) {
    return FI__MAX(-(double)fi__least(size), (double)fi__most(size));
}

fi__size fi__size_div(fi__size a, fi__size b) {
    a = fi__simplified(a), b = fi__simplified(b);
    if (!a.formula && !b.formula) return fi__fixed(fi__round_down_div(a.value, b.value));
    bool are_tame = fi__is_tame(fi__bounds_of(a)) && fi__is_tame(fi__bounds_of(b));
    if (are_tame && fi__most(b) < 0)
        return fi__size_div(fi__size_times(a, -1), fi__size_times(b, -1));
    if (fi__least(b) <= 0) return fi__call_on_pair(fi__call_div, a, b, fi__any_size());
    if (!are_tame) return fi__quotient_atom(a, b);
    fi__polynomial rest, divisor, whole;
    fi__expand(a, &rest);
    fi__expand(b, &divisor);
    fi__take_multiples(&rest, &divisor, &whole);
    /* The division is exact only modulo 2^64, unless nothing in it overflows. */
    if (rest.is_too_large || whole.is_too_large ||
        fi__magnitude(fi__intern_polynomial(&whole)) * fi__magnitude(b) +
                fi__magnitude(fi__intern_polynomial(&rest)) >
            (double)FI__TAME)
        return fi__quotient_atom(a, b);
    fi__cancel_content(&rest, &b);
    return fi__size_add(fi__intern_polynomial(&whole),
                        fi__quotient_atom(fi__intern_polynomial(&rest), b));
}

fi__size fi__size_mod(fi__size a, fi__size b) {
    fi__size rest = fi__size_sub(a, fi__size_mul(b, fi__size_div(a, b)));
    if (!rest.formula || fi__least(b) <= 0) return rest;
    fi__interval bounds = {0, fi__most(b) - 1};
    fi__note_bounds(rest, bounds);
    return fi__simplified(rest);
}

/* ---- The lesser and the greater ---- */

fi__size fi__size_min(fi__size a, fi__size b) {
    if (fi__surely_at_most(a, b)) return a;
    if (fi__surely_at_most(b, a)) return b;
    fi__interval x = fi__bounds_of(a), y = fi__bounds_of(b);
    fi__interval bounds = {FI__MIN(x.least, y.least), FI__MIN(x.most, y.most)};
    bool swaps = fi__mix_size(0, a) > fi__mix_size(0, b);
    const fi__size pair[] = {swaps ? b : a, swaps ? a : b};
    return fi__make_atom(FI__LESSER_ATOM, fi__call_min, pair, 2, bounds);
}

fi__size fi__size_max(fi__size a, fi__size b) {
    if (fi__surely_at_most(b, a)) return a;
    if (fi__surely_at_most(a, b)) return b;
    fi__interval x = fi__bounds_of(a), y = fi__bounds_of(b);
    fi__interval bounds = {FI__MAX(x.least, y.least), FI__MAX(x.most, y.most)};
    if (!fi__is_tame(x) || !fi__is_tame(y)) return fi__call_on_pair(fi__call_max, a, b, bounds);
    return fi__size_times(fi__size_min(fi__size_times(a, -1), fi__size_times(b, -1)), -1);
}

/* ---- Substitution and keys ---- */

fi__size fi__change_atoms(fi__size size, fi__size (*change)(void *data, fi__formula *atom),
                          void *data) {
    const fi__formula *formula = size.formula;
    if (!formula) return size;
    if (formula->kind != FI__POLYNOMIAL) return change(data, size.formula);
    fi__size sum = fi__fixed(0);
    for (int at = 0; at < formula->count; at++) {
        const fi__monomial *term = &formula->terms[at];
        fi__size product = fi__fixed(term->factor);
        for (int i = 0; i < term->degree; i++)
            product = fi__size_mul(product, change(data, term->atoms[i]));
        sum = fi__size_add(sum, product);
    }
    return sum;
}

fi__key fi__mix_size(fi__key key, fi__size size) {
    size = fi__simplified(size);
    return fi__mix(key, size.formula ? size.formula->key : (uint64_t)size.value);
}

fi__key fi__mix_sizes(fi__key key, const fi__size *sizes, int count) {
    for (int i = 0; i < count; i++) key = fi__mix_size(key, sizes[i]);
    return key;
}
