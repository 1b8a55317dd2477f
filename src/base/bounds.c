/* What is certain of a size: its bounds, and its simplest form under the guards so far. */
#include "base/formula.h"

#include <math.h>

/* How many quotients and minima are looked into, for one bound. */
enum { FI__MOST_RELATIONS = 4 };

/* ---- The least value of a polynomial ---- */

static bool fi__may_overflow(const fi__polynomial *p) {
    double magnitude = 0;
    for (const fi__monomial *term = p->terms; term < p->terms + p->count; term++) {
        double product = fabs((double)term->factor);
        for (int i = 0; i < term->degree; i++) {
            const fi__interval *known = &term->atoms[i]->known;
            product *= 1 + fabs((double)known->least) + (double)known->most - (double)known->least;
        }
        magnitude += product;
    }
    return p->is_too_large || magnitude > (double)FI__TAME / 2;
}

/* With each atom counted from its least value, or as it is. */
static void fi__shift_atoms(const fi__polynomial *p, fi__polynomial *shifted) {
    fi__expand(fi__fixed(0), shifted);
    for (const fi__monomial *term = p->terms; term < p->terms + p->count; term++) {
        for (unsigned kept = 0; kept < 1u << term->degree; kept++) {
            fi__monomial part = {term->factor, 0, {NULL}};
            for (int i = 0; i < term->degree; i++) {
                if (kept >> i & 1) part.atoms[part.degree++] = term->atoms[i];
                else part.factor *= term->atoms[i]->known.least;
            }
            fi__add_monomial(shifted, &part);
        }
    }
}

static int64_t fi__lowest_by_terms(const fi__polynomial *p, bool is_shifted) {
    int64_t sum = 0;
    for (const fi__monomial *term = p->terms; term < p->terms + p->count; term++) {
        int64_t low = term->factor, high = low;
        for (int i = 0; i < term->degree; i++) {
            fi__interval x = term->atoms[i]->known;
            if (is_shifted) x.most -= x.least, x.least = 0;
            const int64_t a = low * x.least, b = low * x.most, c = high * x.least,
                          d = high * x.most;
            low = FI__MIN(FI__MIN(a, b), FI__MIN(c, d));
            high = FI__MAX(FI__MAX(a, b), FI__MAX(c, d));
        }
        sum += low;
    }
    return sum;
}

/* Shifting lets terms cancel: b * t - t is seen to be positive, which it is not term by term. */
static int64_t fi__lowest_by_intervals(const fi__polynomial *p) {
    fi__polynomial shifted;
    fi__shift_atoms(p, &shifted);
    int64_t lowest = fi__lowest_by_terms(p, false);
    return shifted.is_too_large ? lowest : FI__MAX(lowest, fi__lowest_by_terms(&shifted, true));
}

static bool fi__has_relation(const fi__formula *atom) {
    return atom->kind == FI__LESSER_ATOM ||
           (atom->kind == FI__QUOTIENT_ATOM && !atom->operands[1].formula);
}

/* The latest atom that is tied to others, in a term whose other atoms are not negative. */
static fi__formula *fi__find_relation(const fi__polynomial *p, int *place) {
    fi__formula *latest = NULL;
    for (int at = 0; at < p->count; at++) {
        const fi__monomial *term = &p->terms[at];
        int negatives = 0;
        for (int i = 0; i < term->degree; i++) negatives += term->atoms[i]->known.least < 0;
        for (int i = 0; i < term->degree; i++) {
            fi__formula *atom = term->atoms[i];
            if (fi__has_relation(atom) && negatives == (atom->known.least < 0) &&
                (!latest || atom->id > latest->id))
                latest = atom, *place = at;
        }
    }
    return latest;
}

static int64_t fi__lowest(const fi__polynomial *p, int relations);

/* Of scale * p, but with `stand_in` + `shift` for scale * `atom` in the term at `place`. */
static int64_t fi__lowest_with(const fi__polynomial *p, int place, fi__formula *atom, int64_t scale,
                               fi__size stand_in, int64_t shift, int relations) {
    const fi__monomial only_atom = {1, 1, {atom}}, shifting = {shift, 0, {NULL}};
    fi__monomial cofactor;
    fi__polynomial changed, other;
    if (!fi__is_tame(fi__bounds_of(stand_in))) return INT64_MIN;
    fi__expand(fi__fixed(0), &changed);
    for (int at = 0; at < p->count; at++) {
        fi__monomial term = p->terms[at];
        if (fabs((double)term.factor) * (double)scale > (double)FI__TAME) return INT64_MIN;
        term.factor *= scale;
        if (at != place) fi__add_monomial(&changed, &term);
    }
    fi__divide_monomial(&p->terms[place], &only_atom, &cofactor);
    fi__expand(stand_in, &other);
    fi__add_monomial(&other, &shifting);
    for (int at = 0; at < other.count; at++)
        if (fabs((double)cofactor.factor * (double)other.terms[at].factor) > (double)FI__TAME)
            return INT64_MIN;
    fi__add_multiple(&changed, &cofactor, &other);
    int64_t lowest = fi__lowest(&changed, relations - 1);
    return lowest == INT64_MIN ? lowest : -fi__round_down_div(-lowest, scale);
}

/* INT64_MIN if none is known. It uses n - d < d * (n / d) <= n, and that min(a, b) is one of the
   two and no more than either: so 8 * ((t + 7) / 8) - t is not negative. */
static int64_t fi__lowest(const fi__polynomial *p, int relations) {
    if (fi__may_overflow(p)) return INT64_MIN;
    int64_t lowest = fi__lowest_by_intervals(p), other;
    int place = 0;
    bool has_several_terms = p->count > 1 && p->terms[1].degree;
    fi__formula *atom = relations && has_several_terms ? fi__find_relation(p, &place) : NULL;
    if (!atom) return lowest;
    const fi__size *operands = atom->operands;
    bool rises = p->terms[place].factor > 0;
    if (atom->kind == FI__QUOTIENT_ATOM) {
        int64_t divisor = operands[1].value;
        other = fi__lowest_with(p, place, atom, divisor, operands[0], rises ? 1 - divisor : 0,
                                relations);
    } else {
        int64_t a = fi__lowest_with(p, place, atom, 1, operands[0], 0, relations),
                b = fi__lowest_with(p, place, atom, 1, operands[1], 0, relations);
        other = rises ? FI__MIN(a, b) : FI__MAX(a, b);
    }
    return FI__MAX(lowest, other);
}

/* ---- Bounds, and the simplest form ---- */

static fi__interval fi__intersection(fi__interval a, fi__interval b) {
    fi__interval both = {FI__MAX(a.least, b.least), FI__MIN(a.most, b.most)};
    return both;
}

fi__affine_form fi__affine_form_of(fi__formula *formula) {
    fi__affine_form form = {formula, 1, 0};
    fi__polynomial p;
    fi__expand(fi__size_of(formula), &p);
    if (formula->kind != FI__POLYNOMIAL || fi__may_overflow(&p)) return form;
    if (!p.terms[p.count - 1].degree) form.offset = p.terms[--p.count].factor;
    form.scale = p.terms->factor < 0 ? -fi__content(&p, 0) : fi__content(&p, 0);
    for (int i = 0; i < p.count; i++) p.terms[i].factor /= form.scale;
    form.core = fi__intern_polynomial(&p).formula;
    return form;
}

static fi__interval fi__find_bounds(fi__formula *formula) {
    fi__polynomial p;
    fi__expand(fi__size_of(formula), &p);
    if (formula->kind != FI__POLYNOMIAL || fi__may_overflow(&p)) return formula->known;
    fi__affine_form form = fi__affine_form_of(formula);
    fi__interval bounds, core = fi__bounds_of(fi__size_of(form.core));
    /* A core that is itself being looked into has no bounds yet. */
    if (form.core == formula ||
        fabs((double)form.scale) * ((double)core.most - (double)core.least) > (double)FI__TAME) {
        bounds.least = fi__lowest(&p, FI__MOST_RELATIONS);
        for (int i = 0; i < p.count; i++) p.terms[i].factor = -p.terms[i].factor;
        bounds.most = -fi__lowest(&p, FI__MOST_RELATIONS);
    } else {
        bounds.least = form.scale * (form.scale > 0 ? core.least : core.most) + form.offset;
        bounds.most = form.scale * (form.scale > 0 ? core.most : core.least) + form.offset;
    }
    return fi__intersection(bounds, formula->known);
}

static fi__size fi__simplified_atom(void *unused, fi__formula *atom) {
    (void)unused;
    return fi__simplified(fi__size_of(atom));
}

static fi__size fi__substituted(fi__formula *formula) {
    if (formula->replacement.formula != formula) return fi__simplified(formula->replacement);
    for (int at = 0; formula->kind == FI__POLYNOMIAL && at < formula->count; at++)
        for (int i = 0; i < formula->terms[at].degree; i++)
            if (fi__simplified_atom(NULL, formula->terms[at].atoms[i]).formula !=
                formula->terms[at].atoms[i])
                return fi__simplified(
                    fi__change_atoms(fi__size_of(formula), fi__simplified_atom, NULL));
    return fi__size_of(formula);
}

/* Meanwhile it stands as it is, since a quotient's operand may have been replaced by a multiple of
   that quotient. */
static void fi__refresh(fi__formula *formula) {
    formula->epoch = formula->tape->epoch;
    formula->simplest = fi__size_of(formula);
    formula->bounds = formula->known;
    fi__size simplest = fi__substituted(formula);
    formula->bounds = simplest.formula == formula
                          ? fi__find_bounds(formula)
                          : fi__intersection(fi__bounds_of(simplest), formula->known);
    formula->simplest =
        formula->bounds.least == formula->bounds.most ? fi__fixed(formula->value) : simplest;
}

fi__size fi__simplified(fi__size size) {
    if (!size.formula || !size.formula->tape) return size;
    if (size.formula->epoch != size.formula->tape->epoch) fi__refresh(size.formula);
    return size.formula->simplest;
}

fi__interval fi__bounds_of(fi__size size) {
    fi__interval only = {size.value, size.value};
    return fi__simplified(size).formula ? size.formula->bounds : only;
}

void fi__note_bounds(fi__size size, fi__interval bounds) {
    fi__interval old = fi__bounds_of(size = fi__simplified(size));
    if (!size.formula || (old.least >= bounds.least && old.most <= bounds.most)) return;
    bounds = fi__intersection(bounds, old);
    fi__affine_form form = fi__affine_form_of(size.formula);
    if (form.core != size.formula) {
        int64_t low = (form.scale > 0 ? bounds.least : bounds.most) - form.offset;
        int64_t high = (form.scale > 0 ? bounds.most : bounds.least) - form.offset;
        bounds.least = -fi__round_down_div(-low, form.scale);
        bounds.most = fi__round_down_div(high, form.scale);
    }
    form.core->known = fi__intersection(form.core->known, bounds);
    form.core->tape->epoch++;
}

/* ---- Questions ---- */

int64_t fi__least(fi__size size) { return fi__bounds_of(size).least; }
int64_t fi__most(fi__size size) { return fi__bounds_of(size).most; }

static bool fi__are_same_polynomial(fi__size a, fi__size b) {
    return a.value == b.value && (a.formula == b.formula || fi__is_fixed(fi__size_sub(a, b)));
}

/* A call keeps its operands as they were, so one made after a substitution is another atom. */
static bool fi__are_same_call(const fi__formula *a, const fi__formula *b) {
    if (!a || !b || a->kind != FI__CALL_ATOM || a->function != b->function || a->count != b->count)
        return false;
    for (int i = 0; i < a->count; i++)
        if (!fi__are_same_polynomial(a->operands[i], b->operands[i])) return false;
    return true;
}

bool fi__surely_equal(fi__size a, fi__size b) {
    return fi__are_same_polynomial(a, b) || fi__are_same_call(a.formula, b.formula);
}

/* Whether b - a is at least `gap`, which is 0 or 1. */
static bool fi__surely_apart(fi__size a, fi__size b, int gap) {
    if (a.value > b.value || (gap && a.value == b.value)) return false;
    fi__interval x = fi__bounds_of(a), y = fi__bounds_of(b);
    if (gap ? x.most < y.least : x.most <= y.least) return true;
    if (!fi__is_tame(x) || !fi__is_tame(y)) return !gap && fi__surely_equal(a, b);
    return fi__least(fi__size_sub(b, a)) >= gap;
}

bool fi__surely_at_most(fi__size a, fi__size b) { return fi__surely_apart(a, b, 0); }
bool fi__surely_less(fi__size a, fi__size b) { return fi__surely_apart(a, b, 1); }

bool fi__surely_multiple(fi__size a, fi__size b) {
    if (fi__size_mod(fi__fixed(a.value), fi__fixed(b.value)).value) return false;
    return fi__is_fixed(fi__size_mod(a, b));
}

int64_t fi__known_divisor(fi__size size) {
    fi__polynomial p;
    fi__expand(fi__simplified(size), &p);
    if (size.formula && fi__may_overflow(&p)) return 1;
    bool has_constant = p.count && !p.terms[p.count - 1].degree;
    return fi__content(&p, has_constant ? p.terms[p.count - 1].factor : 0);
}
