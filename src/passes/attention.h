/* What the parts of the attention pass share. */
#ifndef FI__ATTENTION_PASS_H
#define FI__ATTENTION_PASS_H

#include "passes/quantization.h"

enum { FI__LONGEST_WALK = 12 }; /* keeps the pass linear */

/* A bias or a mask, and the shape that the scores had when they met it. */
typedef struct fi__score_mask {
    fi__value value;
    fi__shape scores;
} fi__score_mask;

typedef struct fi__attention_match {
    fi__rewriter *r;
    fi__graph *g;
    const fi__origin *origin; /* of all that is absorbed */
    fi__attention_rule rule;
    fi__value inputs[FI__MOST_ATTENTION_INPUTS];
    fi__size heads, queries, keys;
    fi__size columns; /* of the softmax: the keys, and a sink if there is one */
    bool is_step;     /* of a loop that holds state */
    bool is_capped;
    fi__value path[FI__LONGEST_WALK + 1]; /* from the softmax's input to the first product */
    fi__score_mask bias, mask, begins, ends, unmasked, sinks;
    /* The second product's right operand. Where it is zeroed past each row's count of keys,
       `counted` is the comparison that says so. */
    fi__value values, counted;
    fi__value row_scaling; /* of the bare scores, which moves to the queries */
    fi__score_clamp clamp; /* of the levels passed since the last bias, in the softmax's units */
} fi__attention_match;

/* Whether `x` has no more users than the `uses` that the match accounts for. */
static inline bool fi__absorb(fi__attention_match *m, fi__value x, int uses) {
    m->origin = fi__join_origins(m->g->job, m->origin, x->origin);
    return x->id >= m->r->uses.count || m->r->uses.items[x->id] <= uses;
}

/* Fused attention does not round its scores or its softmax to levels, as a quantized file has it.
   Exact precision does, and so leaves such attention unfused. */
static inline bool fi__drops_rounding(const fi__attention_match *m, fi__value x) {
    return m->r->schedule->precision != FI_PRECISION_EXACT && fi__is_round_trip(x);
}

/* Not once a score saturates after its bias: no key then has a weight of 0. */
static inline bool fi__can_hide_keys(const fi__attention_match *m) {
    return !fi__has_clamp(&m->rule, FI__BIAS_CLAMP);
}

/* ---- attention_softmax.c ---- */

/* The scores, if `x`, with up to `uses` users, is their softmax. `uses` becomes how often that
   reads them. */
FI__LIB fi__value fi__match_softmax(fi__attention_match *m, fi__value x, int *uses);

/* ---- attention_scores.c ---- */

/* If `x` is a tensor times a positive number, that tensor. */
FI__LIB fi__value fi__match_scaling(fi__value x, double *factor);
/* The comparison, [batch or 1, 1, 1, key], if the values are Where(that along their rows, x, 0). */
FI__LIB fi__value fi__match_counted_values(const fi__attention_match *m);
/* If `x` multiplies or divides whole rows by a tensor, that tensor. */
FI__LIB fi__value fi__row_factor(fi__value x);
/* Fills in the path from `step` on, and returns the product that ends it. */
FI__LIB fi__value fi__trace_scores(fi__attention_match *m, fi__value x, int uses, int step);
/* The mask in a form that broadcasts to `scores`. */
FI__LIB fi__value fi__mask_for(fi__graph *g, const fi__score_mask *mask, const fi__shape *scores);
/* Turns the path into the rule's scale and cap, and into masks. False if it has no such form. */
FI__LIB bool fi__take_path(fi__attention_match *m);

/* ---- repeats.c ---- */

/* Of two positive sizes: the greatest if they are numbers, or if only numbers set them apart. */
FI__LIB fi__size fi__common_divisor(fi__size a, fi__size b);
/* The length of the aligned runs along `axis` in which all slices are surely equal. */
FI__LIB fi__size fi__repeats_along(fi__value x, int axis);
static inline bool fi__is_constant_along(fi__value x, int axis) {
    return fi__surely_equal(fi__repeats_along(x, axis), fi__dim(x, axis));
}
/* The axis of a view's input that `axis` walks from its start, alone and in steps of 1; or -1. */
FI__LIB int fi__walked_axis(fi__value view, int axis);
/* The first of each run of `length` along `axis`. `depth` starts at 0. */
FI__LIB fi__value fi__first_of_runs(fi__graph *g, fi__value x, int axis, fi__size length,
                                    int depth);
/* With a size of 1 on each of the first `axes` along which it is constant. */
FI__LIB fi__value fi__without_repeats(fi__graph *g, fi__value x, int axes);

/* ---- mask_bounds.c ---- */

/* Gives the match the bounds that its mask turns out to have, if it has none and they may pay. */
FI__LIB void fi__bound_mask(fi__attention_match *m);

/* ---- key_ranges.c ---- */

/* A mask shows the keys from `begins` up to `ends`, where `rest` holds. Each broadcasts to the
   mask, or is NULL. The bounds are int32, and have one column. */
typedef struct fi__key_ranges {
    fi__value begins, ends, rest;
    bool holds_sought;        /* that comparison is among the ends, with no view between */
    const fi__origin *origin; /* of the nodes that were taken apart */
} fi__key_ranges;

FI__LIB fi__key_ranges fi__find_key_ranges(fi__graph *g, fi__value mask, bool hides_where,
                                           fi__value sought);

#endif
