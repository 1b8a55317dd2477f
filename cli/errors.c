#include "verify.h"

#include <math.h>
#include <string.h>

/* A sum of squares, in units of the largest term, since a double's square may not fit in one. */
typedef struct norm {
    double unit, squares;
} norm;

static void add_term(norm *n, double term) {
    term = fabs(term);
    if (term > n->unit) {
        n->squares *= (n->unit / term) * (n->unit / term);
        n->unit = term;
    }
    if (term > 0) n->squares += (term / n->unit) * (term / n->unit);
}

deviation deviation_of(const fi_tensor *actual, const fi_tensor *expected) {
    deviation d = {NULL, 0, 0, 0, 0, 0, 0, 0, actual->type == FI_F16};
    if (strcmp(tensor_text(actual), tensor_text(expected)) != 0) {
        d.misfit =
            format("is %s, but the reference is %s", tensor_text(actual), tensor_text(expected));
        return d;
    }
    norm half_errors = {0, 0}, truth = {0, 0}; /* a whole difference might overflow */
    for (size_t i = 0, count = element_count(actual); i < count; i++) {
        double ours = element_at(actual, i), theirs = element_at(expected, i);
        if (isfinite(theirs)) d.largest = fmax(d.largest, fabs(theirs));
        if (isnan(ours) || isnan(theirs)) {
            d.nans += isnan(ours) != 0;
            d.expected_nans += isnan(theirs) != 0;
        } else if (isinf(ours) || isinf(theirs)) {
            d.infinities += ours != theirs;
            d.shared_infinities += ours == theirs;
        } else {
            d.worst = fmax(d.worst, fabs(ours - theirs));
            add_term(&half_errors, ours / 2 - theirs / 2);
            add_term(&truth, theirs);
        }
    }
    if (truth.unit == 0) add_term(&truth, 1);
    d.relative_l2 = 2 * (half_errors.unit / truth.unit) * sqrt(half_errors.squares / truth.squares);
    return d;
}

bool has_overflowed(const deviation *d) { return d->is_float16 && d->shared_infinities; }

static bool is_broken(const deviation *d) {
    return d->misfit || d->nans || d->expected_nans || d->infinities || has_overflowed(d);
}

bool is_tolerable(const deviation *d, double tolerance) {
    return !is_broken(d) && d->relative_l2 <= tolerance;
}

const char *deviation_text(const deviation *d) {
    if (d->misfit) return d->misfit;
    if (d->expected_nans)
        return format("has NaN in %zu of its elements, and the reference in %zu", d->nans,
                      d->expected_nans);
    if (d->nans) return format("has NaN in %zu of its elements", d->nans);
    if (d->infinities) return format("differs by infinity in %zu of its elements", d->infinities);
    if (has_overflowed(d))
        return format("is infinite in %zu of its elements, as is the reference",
                      d->shared_infinities);
    return format("has a relative error of %.3g", d->relative_l2);
}
