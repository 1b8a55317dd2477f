/* Polynomials in normal form, and their one copy on a tape (hash consing). */
#include "base/formula.h"

void fi__expand(fi__size size, fi__polynomial *p) {
    const fi__formula *formula = size.formula;
    p->is_too_large = false;
    if (formula && formula->kind == FI__POLYNOMIAL) {
        p->count = formula->count;
        memcpy(p->terms, formula->terms, (size_t)p->count * sizeof *p->terms);
        return;
    }
    fi__monomial only = {formula ? 1 : size.value, formula != NULL, {size.formula}};
    p->terms[0] = only;
    p->count = only.factor != 0;
}

static int fi__compare_monomials(const fi__monomial *a, const fi__monomial *b) {
    if (a->degree != b->degree) return b->degree - a->degree;
    for (int i = 0; i < a->degree; i++)
        if (a->atoms[i] != b->atoms[i]) return a->atoms[i]->key < b->atoms[i]->key ? -1 : 1;
    return 0;
}

void fi__add_monomial(fi__polynomial *p, const fi__monomial *term) {
    int at = 0, order = 1;
    while (at < p->count && (order = fi__compare_monomials(&p->terms[at], term)) < 0) at++;
    fi__monomial *place = &p->terms[at];
    if (at < p->count && !order) {
        place->factor = fi__wrapping_add(place->factor, term->factor);
        if (!place->factor) memmove(place, place + 1, (size_t)(--p->count - at) * sizeof *place);
    } else if (term->factor && p->count == FI__MOST_MONOMIALS) {
        p->is_too_large = true;
    } else if (term->factor) {
        memmove(place + 1, place, (size_t)(p->count++ - at) * sizeof *place);
        *place = *term;
    }
}

void fi__add_multiple(fi__polynomial *p, const fi__monomial *term, const fi__polynomial *q) {
    p->is_too_large |= q->is_too_large;
    for (const fi__monomial *other = q->terms; other < q->terms + q->count; other++) {
        fi__monomial product = {fi__wrapping_mul(term->factor, other->factor), 0, {NULL}};
        p->is_too_large |= term->degree + other->degree > FI__HIGHEST_DEGREE;
        if (p->is_too_large) return;
        for (int i = 0, j = 0; i < term->degree || j < other->degree;) {
            bool is_ours = j == other->degree ||
                           (i < term->degree && term->atoms[i]->key < other->atoms[j]->key);
            product.atoms[product.degree++] = is_ours ? term->atoms[i++] : other->atoms[j++];
        }
        fi__add_monomial(p, &product);
    }
}

bool fi__divide_monomial(const fi__monomial *term, const fi__monomial *divisor,
                         fi__monomial *quotient) {
    int matched = 0;
    quotient->factor = fi__round_down_div(term->factor, divisor->factor);
    quotient->degree = 0;
    for (int i = 0; i < term->degree; i++) {
        if (matched < divisor->degree && term->atoms[i] == divisor->atoms[matched]) matched++;
        else quotient->atoms[quotient->degree++] = term->atoms[i];
    }
    return matched == divisor->degree &&
           fi__wrapping_mul(quotient->factor, divisor->factor) == term->factor;
}

int64_t fi__content(const fi__polynomial *p, int64_t start) {
    uint64_t common = start < 0 ? 0 - (uint64_t)start : (uint64_t)start;
    for (const fi__monomial *term = p->terms; term < p->terms + p->count && term->degree; term++) {
        uint64_t next = term->factor < 0 ? 0 - (uint64_t)term->factor : (uint64_t)term->factor;
        for (uint64_t rest; next; common = next, next = rest) rest = common % next;
    }
    return common > INT64_MAX ? 1 : (int64_t)common;
}

fi__formula *fi__intern_formula(fi__tape *tape, const fi__formula *draft) {
    fi__job *job = tape->job;
    fi__formula *formula = (fi__formula *)fi__table_get(&tape->by_key, draft->key);
    if (formula) return formula;
    formula = FI__COPY(job, tape->arena, fi__formula, draft, 1);
    if (draft->terms)
        formula->terms = FI__COPY(job, tape->arena, fi__monomial, draft->terms, draft->count);
    if (draft->operands)
        formula->operands = FI__COPY(job, tape->arena, fi__size, draft->operands, draft->count);
    formula->id = (int)tape->by_key.count;
    formula->tape = tape;
    formula->replacement = fi__size_of(formula);
    fi__table_put(job, tape->arena, &tape->by_key, draft->key, formula);
    return formula;
}

fi__size fi__intern_polynomial(const fi__polynomial *p) {
    const fi__monomial *first = p->terms;
    if (!p->count || !first->degree) return fi__fixed(p->count ? first->factor : 0);
    if (p->count == 1 && first->degree == 1 && first->factor == 1)
        return fi__size_of(first->atoms[0]);
    fi__formula draft = FI__ZERO;
    for (const fi__monomial *term = first; term < first + p->count; term++) {
        int64_t value = term->factor;
        draft.key = fi__mix(draft.key + (fi__key)term->degree, (uint64_t)term->factor);
        for (int i = 0; i < term->degree; i++) {
            draft.key = fi__mix(draft.key, term->atoms[i]->key);
            value = fi__wrapping_mul(value, term->atoms[i]->value);
        }
        draft.value = fi__wrapping_add(draft.value, value);
    }
    draft.count = p->count;
    draft.terms = (fi__monomial *)first;
    draft.known = fi__any_size();
    return fi__size_of(fi__intern_formula(first->atoms[0]->tape, &draft));
}
