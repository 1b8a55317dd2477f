/* A mask that arrives as data says only at run time which keys it hides. Reductions of its rows
   find their bounds, once for all the heads and layers that share it. */
#include "passes/attention.h"

#include <math.h>

enum {
    FI__FEWEST_BOUNDED_KEYS = 256, /* fewer would not repay the launch */
    FI__FEWEST_BOUNDED_QUERIES = 64,
    /* A key whose bias is this far below the highest of its row is taken to have no weight. */
    FI__HIDING_GAP = 60000
};

/* What the bias or the mask adds to the scores, if there is only one, and it can hide keys. */
static fi__score_mask fi__hiding_term(const fi__attention_match *m) {
    fi__graph *g = m->g;
    fi__score_mask none = FI__ZERO, term = m->mask;
    if (!term.value) return m->bias;
    if (m->bias.value || m->rule.fill >= -FI__HIDING_GAP) return none;
    fi__value fill = fi__scalar(g, FI_F32, m->rule.fill), zero = fi__scalar(g, FI_F32, 0);
    term.value = m->rule.fills_where ? fi__where(g, term.value, fill, zero)
                                     : fi__where(g, term.value, zero, fill);
    return term;
}

static bool fi__is_worth_bounding(const fi__attention_match *m, const fi__score_mask *term) {
    int rank = term->scores.rank;
    if (!term->value || rank < 3 || fi__rank(term->value) != rank ||
        !fi__surely_equal(term->scores.dims[rank - 2], m->queries) ||
        !fi__surely_equal(fi__dim(term->value, rank - 1), m->keys))
        return false;
    return !fi__surely_is(term->scores.dims[rank - 3], 1) &&
           fi__is_constant_along(term->value, rank - 3);
}

static fi__value fi__over_shown_keys(fi__graph *g, fi__op op, fi__value is_shown, fi__value x,
                                     fi__value otherwise) {
    fi__value terms = fi__where(g, is_shown, x, otherwise);
    return fi__reduce(g, op, terms, 1u << (fi__rank(terms) - 1));
}

void fi__bound_mask(fi__attention_match *m) {
    if (m->begins.value || m->ends.value || fi__guess(m->keys) < FI__FEWEST_BOUNDED_KEYS ||
        fi__guess(m->queries) < FI__FEWEST_BOUNDED_QUERIES)
        return;
    fi__graph *g = m->g;
    fi__score_mask term = fi__hiding_term(m);
    if (!fi__is_worth_bounding(m, &term)) return;
    int rank = term.scores.rank;
    g->origin = term.value->origin;
    fi__value bias = fi__cast(g, fi__without_repeats(g, term.value, rank - 1), FI_F32);
    fi__value peak = fi__reduce(g, FI__MAX, bias, 1u << (rank - 1));
    fi__value is_far =
        fi__binary(g, FI__LESS, bias, fi__sub(g, peak, fi__scalar(g, FI_F32, FI__HIDING_GAP)));
    fi__value is_never = fi__binary(g, FI__EQUAL, bias, fi__scalar(g, FI_F32, -INFINITY));
    fi__value is_shown = fi__unary(g, FI__NOT, fi__binary(g, FI__OR, is_far, is_never));
    fi__value is_zero = fi__binary(g, FI__EQUAL, bias, fi__scalar(g, FI_F32, 0));

    fi__value key = fi__along(g, fi__iota(g, FI_I32, m->keys), rank - 1, rank);
    fi__value none = fi__scalar(g, FI_I32, 0), next = fi__add(g, key, fi__scalar(g, FI_I32, 1));
    m->begins = m->ends = term;
    m->begins.value =
        fi__over_shown_keys(g, FI__MIN, is_shown, key, fi__size_value(g, FI_I32, m->keys));
    m->ends.value = fi__over_shown_keys(g, FI__MAX, is_shown, next, none);
    if (!m->is_capped && !m->sinks.value) {
        fi__value zeros =
            fi__over_shown_keys(g, FI__ADD, is_shown, fi__cast(g, is_zero, FI_I32), none);
        m->unmasked = term;
        m->unmasked.value =
            fi__binary(g, FI__LESS_EQUAL, fi__sub(g, m->ends.value, m->begins.value), zeros);
    }
}
