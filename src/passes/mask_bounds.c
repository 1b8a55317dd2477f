/* A mask that arrives as data says only at run time which keys it hides. Reductions of its rows
   find their bounds, once for all the heads and layers that share it. */
#include "passes/attention.h"

#include <float.h>

enum {
    FI__FEWEST_BOUNDED_KEYS = 256,
    FI__FEWEST_BOUNDED_QUERIES = 64,
    FI__LONG_ROW = 1024,
    FI__MANY_SCORES = 1 << 17, /* for each multiprocessor */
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

/* Bounds cost a launch, and a load before each tile can start, which only long work repays. */
static bool fi__is_long_work(const fi__attention_match *m) {
    int64_t queries = fi__guess(m->queries), keys = fi__guess(m->keys);
    double scores = (double)fi__guess(m->heads) * (double)queries * (double)keys;
    return queries >= FI__FEWEST_BOUNDED_QUERIES && keys >= FI__FEWEST_BOUNDED_KEYS &&
           (keys > FI__LONG_ROW ||
            scores >= (double)FI__MANY_SCORES * m->r->schedule->card->multiprocessors);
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

static fi__value fi__over_keys(fi__graph *g, fi__op op, fi__value x) {
    return fi__reduce(g, op, x, 1u << (fi__rank(x) - 1));
}

/* For each row, the bias below which a key is hidden. That of -infinity always is. */
static fi__value fi__hiding_threshold(fi__graph *g, fi__value bias) {
    fi__value peak = fi__over_keys(g, FI__MAX, bias);
    fi__value below = fi__sub(g, peak, fi__scalar(g, FI_F32, FI__HIDING_GAP));
    return fi__binary(g, FI__MAX, below, fi__scalar(g, FI_F32, -FLT_MAX));
}

/* Whether each row's zeros are shown, and fill its bounds. */
static fi__value fi__is_unmasked(const fi__attention_match *m, fi__value bias,
                                 fi__value threshold) {
    fi__graph *g = m->g;
    fi__value zero = fi__scalar(g, FI_F32, 0), is_zero = fi__binary(g, FI__EQUAL, bias, zero);
    fi__value zeros = fi__over_keys(g, FI__ADD, fi__cast(g, is_zero, FI_I32));
    fi__value is_filled =
        fi__binary(g, FI__LESS_EQUAL, fi__sub(g, m->ends.value, m->begins.value), zeros);
    return fi__binary(g, FI__AND, is_filled, fi__binary(g, FI__LESS_EQUAL, threshold, zero));
}

void fi__bound_mask(fi__attention_match *m) {
    bool is_bounded = m->begins.value || m->ends.value || m->rule.ends_at_diagonal;
    if (is_bounded || !fi__can_hide_keys(m) || !fi__is_long_work(m)) return;
    fi__graph *g = m->g;
    fi__score_mask term = fi__hiding_term(m);
    if (!fi__is_worth_bounding(m, &term)) return;
    int rank = term.scores.rank;
    g->origin = term.value->origin;
    fi__value bias = fi__cast(g, fi__without_repeats(g, term.value, rank - 1), FI_F32);
    fi__value threshold = fi__hiding_threshold(g, bias);
    fi__value is_hidden = fi__binary(g, FI__LESS, bias, threshold);
    fi__value key = fi__along(g, fi__iota(g, FI_I32, m->keys), rank - 1, rank);
    fi__value first =
        fi__over_keys(g, FI__MIN, fi__where(g, is_hidden, fi__size_value(g, FI_I32, m->keys), key));
    fi__value last =
        fi__over_keys(g, FI__MAX, fi__where(g, is_hidden, fi__scalar(g, FI_I32, -1), key));
    m->begins = m->ends = term;
    m->begins.value = first;
    m->ends.value = fi__add(g, last, fi__scalar(g, FI_I32, 1));
    if (fi__bends_scores(&m->rule) || m->sinks.value) return;
    m->unmasked = term;
    m->unmasked.value = fi__is_unmasked(m, bias, threshold);
}
