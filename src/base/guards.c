/* Guards. Each says that a formula lies in an interval. */
#include "base/formula.h"

enum { FI__FIRST_BUCKET_END = 4 };

/* An atom that the equation `formula` = constant can be solved for. The best is alone on its side,
   as the total is in total = past + new; and then the latest. */
static const fi__monomial *fi__term_to_solve_for(const fi__polynomial *p) {
    const fi__monomial *best = NULL;
    int64_t best_rank = -1;
    for (const fi__monomial *term = p->terms; term < p->terms + p->count; term++) {
        if (term->degree != 1 || (term->factor != 1 && term->factor != -1)) continue;
        int uses = 0, on_its_side = 0;
        for (const fi__monomial *other = p->terms; other < p->terms + p->count; other++) {
            for (int i = 0; i < other->degree; i++) uses += other->atoms[i] == term->atoms[0];
            on_its_side += (other->factor > 0) == (term->factor > 0);
        }
        int64_t rank = (int64_t)(on_its_side == 1) << 32 | term->atoms[0]->id;
        if (uses == 1 && rank > best_rank) best = term, best_rank = rank;
    }
    return best;
}

/* So that all which follows from an equation is plain from the normal form. */
static void fi__solve(fi__size size) {
    fi__polynomial p;
    const fi__monomial minus_value = {fi__wrapping_mul(size.value, -1), 0, {NULL}};
    fi__expand(size, &p);
    fi__add_monomial(&p, &minus_value);
    fi__monomial *solved = (fi__monomial *)fi__term_to_solve_for(&p);
    if (!solved || p.is_too_large) return;
    fi__formula *atom = solved->atoms[0];
    const fi__monomial term = *solved, opposite = {-term.factor, 1, {atom}};
    fi__add_monomial(&p, &opposite);
    for (int i = 0; i < p.count; i++)
        p.terms[i].factor = fi__wrapping_mul(p.terms[i].factor, -term.factor);
    atom->replacement = fi__intern_polynomial(&p);
    atom->tape->epoch++;
    fi__note_bounds(atom->replacement, atom->known);
}

/* Its value lies within the bounds. */
static void fi__add_guard(fi__size size, int64_t least, int64_t most, bool is_pin) {
    fi__interval old = fi__bounds_of(size = fi__simplified(size)), bounds = {least, most};
    if (old.least >= least && old.most <= most) return;
    fi__tape *tape = size.formula->tape;
    fi__size_guard guard = {size, bounds, tape->job->step, is_pin, 0};
    FI__PUSH_IN(tape->job, tape->arena, tape->guards, guard);
    fi__note_bounds(size, bounds);
    fi__affine_form form = fi__affine_form_of(size.formula);
    if (FI__MAX(least, old.least) == FI__MIN(most, old.most)) fi__solve(fi__size_of(form.core));
}

static int64_t fi__call_compare(const int64_t *x) { return (x[0] > x[1]) - (x[0] < x[1]); }

/* Guards that `a` stays on its side of `b`: with `holds_equal` the sides are below, equal and
   above, and otherwise equal goes with below. */
static void fi__guard_order(fi__size a, fi__size b, bool holds_equal) {
    const fi__size pair[] = {a, b};
    if (!fi__is_fixed(b)) {
        bool are_tame = fi__is_tame(fi__bounds_of(a)) && fi__is_tame(fi__bounds_of(b));
        a = are_tame ? fi__size_sub(a, b) : fi__size_call(fi__call_compare, pair, 2);
        b = fi__fixed(0);
    }
    if (a.value > b.value) fi__add_guard(a, b.value + 1, INT64_MAX, false);
    else if (!holds_equal) fi__add_guard(a, INT64_MIN, b.value, false);
    else if (a.value < b.value) fi__add_guard(a, INT64_MIN, b.value - 1, false);
    else fi__add_guard(a, b.value, b.value, false);
}

bool fi__guard_equal(fi__size a, fi__size b) {
    if (a.formula != b.formula) fi__guard_order(a.formula ? a : b, a.formula ? b : a, true);
    return a.value == b.value;
}

bool fi__guard_at_most(fi__size a, fi__size b) {
    if (!a.formula && b.formula && a.value > INT64_MIN)
        fi__guard_order(b, fi__fixed(a.value - 1), false);
    else if (a.formula && a.formula != b.formula) fi__guard_order(a, b, false);
    return a.value <= b.value;
}

int64_t fi__pin(fi__size size) {
    if (size.formula) fi__add_guard(size, size.value, size.value, true);
    return size.value;
}

fi__interval fi__bucket_of(int64_t value) {
    fi__interval bucket = {value, value};
    if (value >= -1 && value <= 1) return bucket;
    /* The bits of nearly every double lie in these two. */
    const fi__interval highest = {FI__TAME / 2 + 2, INT64_MAX},
                       lowest = {INT64_MIN, -highest.least};
    if (value >= highest.least) return highest;
    if (value <= lowest.most) return lowest;
    if (value < 0) {
        fi__interval mirrored = fi__bucket_of(-value);
        bucket.least = -mirrored.most, bucket.most = -mirrored.least;
        return bucket;
    }
    for (bucket.least = 2, bucket.most = FI__FIRST_BUCKET_END; bucket.most < value;
         bucket.most *= 2)
        bucket.least = bucket.most + 1;
    return bucket;
}

static fi__size fi__bounded_atom(void *unused, fi__formula *atom) {
    const int64_t farthest = (int64_t)1 << 56;
    fi__interval bucket = fi__bucket_of(atom->value);
    (void)unused;
    if (atom->known.least < -farthest || atom->known.most > farthest)
        fi__add_guard(fi__size_of(atom), bucket.least, bucket.most, false);
    return fi__size_of(atom);
}

fi__size fi__bounded(fi__size size) {
    if (!fi__is_tame(fi__bounds_of(size)))
        fi__change_atoms(fi__simplified(size), fi__bounded_atom, NULL);
    return fi__simplified(size);
}
