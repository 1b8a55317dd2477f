/* The passes that rewrite the graph. Each is a rule that matches a pattern ending at a node. */
#ifndef FI__REWRITE_H
#define FI__REWRITE_H

#include "passes/passes.h"

typedef struct fi__rewriter {
    const fi__schedule *schedule;
    fi__graph *g;
    const fi__graph *old; /* under fi__rule_applies it is `g`, and so grows */
    fi__value original;   /* in `old`, of the node at hand */
    fi__ints uses;        /* by node id in `g` */
    fi__ints inners;      /* the same; see fi__inner_so_far */
    fi__table notes;      /* what the rule remembers from node to node */
    fi__table outputs;    /* by 1 + their index: values that a rule has put in their place */
} fi__rewriter;

/* Given a node whose inputs are already rewritten, returns it or an equal value. */
typedef fi__value fi__rule(fi__rewriter *r, fi__value node);

/* Whether `rule` would change any node. What it builds on the way is left in the graph, dead. */
FI__LIB bool fi__rule_applies(const fi__schedule *s, fi__rule *rule);
/* A new graph in which `rule` has seen each live node. This is dead code elimination too. */
FI__LIB fi__graph *fi__rewrite(const fi__schedule *s, fi__rule *rule);
FI__LIB bool fi__has_one_use(const fi__rewriter *r, fi__value node);

static inline bool fi__is_float_cast(fi__value x) {
    return fi__is_map(x, FI__CAST) && fi__is_float(x->type) && fi__is_float(x->inputs[0]->type);
}

/* How far apart neighbours along `axis` are, in row-major order. */
static inline fi__size fi__stride_of(fi__value x, int axis) {
    return fi__span(&x->shape, axis + 1, fi__rank(x));
}

/* The contiguous axis that the layout pass is likely to choose. */
FI__LIB int fi__inner_so_far(fi__rewriter *r, fi__value node);

/* Matrices that equal sides[0] where column - row is at most `diagonal`, and elsewhere sides[1]. */
typedef struct fi__diagonal_split {
    fi__value sides[2];
    fi__size diagonal;
    const fi__origin *origin; /* of the nodes that were taken apart */
} fi__diagonal_split;

FI__LIB bool fi__split_at_diagonal(fi__graph *g, fi__value x, fi__diagonal_split *split);
/* Whether `x` surely rises by one number from each column to the next. */
FI__LIB bool fi__find_column_slope(fi__graph *g, fi__value x, int64_t *slope);

FI__LIB fi__value fi__fold(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__move_quantizers(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__recognize_attention(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__split_queries(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__merge_rounded_projections(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__split_gates(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__merge_projections(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__merge_all_projections(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__split_image_norm(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__split_upsampled_conv(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__remove_strides(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__quantize_products(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__recognize_extremes(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__split_long_reduction(fi__rewriter *r, fi__value node);

/* Whether each axis of a VIEW walks an axis of its own: it neither broadcasts nor slides a window.
 */
static inline bool fi__walks_distinct_axes(fi__value view) {
    unsigned sources = 0;
    for (int axis = 0; axis < fi__rank(view); axis++) {
        if (fi__is_unit(view, axis)) continue;
        unsigned source = 1u << view->as.view.source[axis];
        if (!view->as.view.step[axis] || sources & source) return false;
        sources |= source;
    }
    return true;
}

#endif
