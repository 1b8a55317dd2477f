/* Attention that no kernel fuses stores its scores, which grow with the square of the length. Where
   they are large it is computed for a block of queries at a time, so that memory stays linear. That
   holds for any work on rows between two products. */
#include "passes/rewrite.h"

enum {
    FI__MOST_SCORE_BYTES = 256 << 20,
    FI__SHARES_OF_THE_LIMIT = 16, /* the scores take one, at the most */
    FI__FEWEST_BLOCK_QUERIES = 16,
    FI__MOST_QUERY_BLOCKS = 1024,
    FI__MOST_ROW_NODES = 64 /* keeps the pass linear */
};

typedef struct fi__row_node {
    fi__value node;
    int uses;        /* by the others, and by the last product */
    bool has_scores; /* it is a product, or is computed from one */
} fi__row_node;

/* The nodes that compute each row of the weights from that row alone. Inputs come first. */
typedef struct fi__row_work {
    fi__size queries, keys;
    fi__row_node nodes[FI__MOST_ROW_NODES];
    int count, visits;
} fi__row_work;

static fi__size fi__from_last(fi__value x, int distance) {
    return fi__rank(x) > distance ? fi__dim(x, fi__rank(x) - 1 - distance) : fi__fixed(1);
}

static bool fi__has_score_shape(const fi__row_work *w, fi__value x) {
    return fi__surely_equal(fi__from_last(x, 1), w->queries) &&
           (fi__surely_equal(fi__from_last(x, 0), w->keys) ||
            fi__surely_is(fi__from_last(x, 0), 1));
}

static bool fi__works_on_rows(const fi__row_work *w, fi__value x) {
    if (x->is_weight || !fi__has_score_shape(w, x)) return false;
    switch (x->primitive) {
    case FI__MAP: return true;
    case FI__MATMUL: return x->input_count == 2 && !x->inputs[1]->is_weight;
    case FI__RESHAPE: return fi__has_score_shape(w, x->inputs[0]);
    case FI__REDUCE:
        return x->as.reduce.axes == 1u << (fi__rank(x) - 1) && fi__has_score_shape(w, x->inputs[0]);
    default: return false;
    }
}

static int fi__row_node_of(const fi__row_work *w, fi__value x) {
    for (int i = 0; i < w->count; i++)
        if (w->nodes[i].node == x) return i;
    return -1;
}

/* Counts a use of `x`, and returns whether it has scores. */
static bool fi__trace_rows(fi__row_work *w, fi__value x) {
    int at = fi__row_node_of(w, x);
    if (at < 0) {
        if (w->visits == FI__MOST_ROW_NODES || !fi__works_on_rows(w, x)) return false;
        w->visits++;
        fi__row_node found = {x, 0, x->primitive == FI__MATMUL};
        for (int i = 0; x->primitive != FI__MATMUL && i < x->input_count; i++)
            found.has_scores |= fi__trace_rows(w, x->inputs[i]);
        w->nodes[at = w->count++] = found;
    }
    w->nodes[at].uses++;
    return w->nodes[at].has_scores;
}

/* If they are, they must be stored whole anyway. */
static bool fi__are_scores_used_elsewhere(const fi__rewriter *r, const fi__row_work *w) {
    for (const fi__row_node *each = w->nodes; each < w->nodes + w->count; each++)
        if (each->has_scores && each->node->id < r->uses.count &&
            r->uses.items[each->node->id] > each->uses)
            return true;
    return false;
}

typedef struct fi__query_block {
    fi__size first, count;
    fi__value parts[FI__MOST_ROW_NODES]; /* of the nodes */
} fi__query_block;

static fi__value fi__rows_in_block(fi__graph *g, const fi__row_work *w,
                                   const fi__query_block *block, fi__value x) {
    int at = fi__row_node_of(w, x);
    if (at >= 0) return block->parts[at];
    if (fi__surely_is(fi__from_last(x, 1), 1)) return x; /* it is broadcast */
    return fi__slice(g, x, fi__rank(x) - 2, block->first, block->count, 1);
}

static fi__value fi__node_in_block(fi__graph *g, const fi__row_work *w,
                                   const fi__query_block *block, fi__value x) {
    fi__value *inputs = FI__NEW(g->job, fi__value, FI__MAX(x->input_count, 3));
    for (int i = 0; i < (x->primitive == FI__MATMUL ? 1 : x->input_count); i++)
        inputs[i] = fi__rows_in_block(g, w, block, x->inputs[i]);
    fi__shape shape = x->shape;
    shape.dims[shape.rank - 2] = block->count;
    g->origin = x->origin;
    switch (x->primitive) {
    case FI__MATMUL: return fi__matmul(g, inputs[0], x->inputs[1]);
    case FI__RESHAPE: return fi__reshape(g, inputs[0], &shape);
    case FI__REDUCE: return fi__reduce(g, x->as.reduce.op, inputs[0], x->as.reduce.axes);
    default: return fi__same_map_of(g, x, inputs);
    }
}

static int64_t fi__query_block_count(const fi__job *job, fi__value weights) {
    int64_t room = FI__MOST_SCORE_BYTES;
    size_t share = job->options->memory_limit / FI__SHARES_OF_THE_LIMIT;
    if (share && share < (size_t)room) room = (int64_t)share;
    int64_t most = FI__MIN(fi__least(fi__dim(weights, 1)) / FI__FEWEST_BLOCK_QUERIES,
                           (int64_t)FI__MOST_QUERY_BLOCKS);
    int64_t needed = fi__ceil_div(fi__most(fi__bytes(weights)), room);
    return FI__MIN(needed, most);
}

fi__value fi__split_queries(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    if (node->primitive != FI__MATMUL || node->input_count != 2 || node->inputs[1]->is_weight)
        return node;
    fi__value weights = node->inputs[0];
    int count = (int)fi__query_block_count(g->job, weights);
    if (count < 2) return node;
    fi__row_work w = FI__ZERO;
    w.queries = fi__dim(weights, 1);
    w.keys = fi__dim(weights, 2);
    if (!fi__trace_rows(&w, weights) || fi__are_scores_used_elsewhere(r, &w)) return node;

    fi__value *results = FI__NEW(g->job, fi__value, count);
    const fi__size each = fi__size_over(w.queries, count);
    for (int i = 0; i < count; i++) {
        fi__query_block block = FI__ZERO;
        block.first = fi__size_times(each, i);
        block.count = i < count - 1 ? each : fi__size_sub(w.queries, block.first);
        for (int at = 0; at < w.count; at++)
            block.parts[at] = fi__node_in_block(g, &w, &block, w.nodes[at].node);
        results[i] = fi__node_in_block(g, &w, &block, node);
        fi__mark_step(g); /* so that each block is over before the next begins */
    }
    return fi__concat(g, results, count, 1);
}
