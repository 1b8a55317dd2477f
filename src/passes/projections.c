/* A projection is a matmul by a weight, with its bias. Those of one input whose results are only
   viewed, as queries, keys and values are, become one wider product: horizontal fusion. One whose
   halves gate each other, as in SwiGLU, becomes two, so that the gate is the second's epilogue.
   With few rows a launch costs more than an epilogue saves, so there all of one input are merged.
 */
#include "passes/rewrite.h"

typedef struct fi__projection {
    fi__value matmul, bias, result;
} fi__projection;

/* Projections of one input, in the old graph. */
typedef struct fi__siblings {
    FI__ARRAY(fi__projection) members;
    fi__value merged; /* in the new graph */
    int met;          /* how many the rule has come to, which it does in their order */
    fi__size columns; /* of those */
} fi__siblings;

static fi__value fi__without_reshape(fi__value x) {
    return x->primitive == FI__RESHAPE ? x->inputs[0] : x;
}

static bool fi__match_projection(fi__value result, fi__projection *found) {
    fi__value product = fi__without_reshape(result);
    if (!fi__rank(result)) return false;
    fi__size columns = fi__dim(result, fi__rank(result) - 1);
    found->result = result;
    found->bias = NULL;
    if (fi__is_map(product, FI__ADD)) {
        int side = product->inputs[0]->is_weight, last = fi__rank(product) - 1;
        found->bias = product->inputs[1 - side];
        if (!found->bias->is_weight || last < 0 ||
            !fi__surely_equal(fi__count(found->bias), columns) ||
            !fi__surely_equal(fi__dim(found->bias, last), columns))
            return false;
        product = fi__without_reshape(product->inputs[side]);
    }
    found->matmul = product;
    return product->primitive == FI__MATMUL && product->inputs[1]->is_weight &&
           !product->is_constant && fi__is_unit(product, 0) &&
           fi__surely_equal(fi__dim(product, 2), columns) &&
           fi__surely_equal(fi__count(product), fi__count(result));
}

/* The ONNX nodes from the matmul to the result. */
static const fi__origin *fi__projection_origin(fi__job *job, const fi__projection *projection) {
    const fi__origin *origin = projection->matmul->origin;
    for (fi__value node = projection->result; node != projection->matmul;
         node = node->inputs[node->inputs[0]->is_weight])
        origin = fi__join_origins(job, origin, node->origin);
    return origin;
}

static fi__value fi__project(fi__graph *g, fi__value x, fi__value weight, fi__value bias) {
    fi__value product = fi__matmul(g, x, weight);
    return bias ? fi__add(g, product, bias) : product;
}

/* ---- Merging ---- */

/* By node id: whether anything but a view reads it, directly or through reshapes of whole rows. */
static bool *fi__find_computed_with(const fi__graph *old, const int *uses) {
    bool *found = FI__NEW(old->job, bool, old->nodes.count);
    FI__EACH (fi__output, output, old->outputs) found[output->value->id] = true;
    for (int id = old->nodes.count - 1; id >= 0; id--) {
        fi__value node = old->nodes.items[id];
        for (int i = 0; uses[id] && i < node->input_count; i++) {
            bool computes = node->primitive == FI__MAP && !fi__broadcasts(node, node->inputs[i]);
            bool keeps_rows = node->primitive == FI__RESHAPE && !fi__splits_rows(node);
            found[node->inputs[i]->id] |= computes || (keeps_rows && found[id]);
        }
    }
    return found;
}

/* By node id: whether it is an output, or only a step on the way to a projection's result. */
static bool *fi__find_unfinished(const fi__graph *old, const int *uses) {
    bool *found = FI__NEW(old->job, bool, old->nodes.count);
    FI__EACH (fi__output, output, old->outputs) found[output->value->id] = true;
    FI__EACH (fi__value, node, old->nodes) {
        fi__projection whole;
        if (!uses[(*node)->id] || !fi__match_projection(*node, &whole) || *node == whole.matmul)
            continue;
        fi__value step = (*node)->inputs[(*node)->inputs[0]->is_weight];
        found[step->id] |= uses[step->id] == 1;
    }
    return found;
}

/* By node id, the results that must not be merged. */
typedef bool *fi__exclusion(const fi__graph *old, const int *uses);

static bool fi__is_private(const fi__projection *projection, const int *uses) {
    for (fi__value node = projection->result; node != projection->matmul;) {
        node = node->inputs[node->inputs[0]->is_weight];
        if (uses[node->id] > 1) return false;
    }
    return true;
}

/* Notes each mergeable result with its siblings. */
static void fi__find_siblings(fi__rewriter *r, fi__exclusion *exclude) {
    fi__job *job = r->g->job;
    const int *uses = fi__count_uses(r->old);
    const bool *is_excluded = exclude(r->old, uses);
    fi__table by_input = FI__ZERO, taken = FI__ZERO;
    fi__table_put(job, &job->scratch, &r->notes, 0, r); /* even if there are none */
    FI__EACH (fi__value, node, r->old->nodes) {
        fi__projection found;
        if (!uses[(*node)->id] || is_excluded[(*node)->id] ||
            !fi__match_projection(*node, &found) || !fi__is_private(&found, uses) ||
            fi__table_get(&taken, found.matmul->key) ||
            !fi__is_whole_vectors(fi__dim(found.matmul, 2)))
            continue;
        fi__siblings *siblings =
            FI__TOUCH(job, fi__siblings, by_input, found.matmul->inputs[0]->key);
        FI__PUSH(job, siblings->members, found);
        fi__table_put(job, &job->scratch, &taken, found.matmul->key, siblings);
        fi__table_put(job, &job->scratch, &r->notes, (*node)->key, siblings);
    }
}

static fi__value fi__merge(fi__graph *g, fi__value x, const fi__siblings *siblings) {
    fi__values weights = FI__ZERO, biases = FI__ZERO;
    bool has_bias = false;
    FI__EACH (fi__projection, member, siblings->members) {
        fi__shape row = fi__make_shape(g->job, 1, &member->matmul->inputs[1]->shape.dims[2]);
        fi__value bias = member->bias ? fi__reshape(g, fi__transplant(g, member->bias), &row)
                                      : fi__broadcast(g, fi__scalar(g, x->type, 0), &row);
        FI__PUSH(g->job, weights, fi__transplant(g, member->matmul->inputs[1]));
        FI__PUSH(g->job, biases, bias);
        has_bias |= member->bias != NULL;
        g->origin = fi__join_origins(g->job, g->origin, fi__projection_origin(g->job, member));
    }
    return fi__project(g, x, fi__concat(g, weights.items, weights.count, 2),
                       has_bias ? fi__concat(g, biases.items, biases.count, 0) : NULL);
}

static fi__value fi__merge_siblings(fi__rewriter *r, fi__value node, fi__exclusion *exclude) {
    if (!r->notes.count) fi__find_siblings(r, exclude);
    fi__siblings *siblings = (fi__siblings *)fi__table_get(&r->notes, r->original->key);
    if (!siblings || siblings->members.count < 2) return node;
    fi__size start = siblings->columns;
    siblings->columns =
        fi__size_add(start, fi__dim(siblings->members.items[siblings->met++].matmul, 2));
    fi__projection own;
    if (!fi__match_projection(node, &own)) return node;
    if (!siblings->merged) siblings->merged = fi__merge(r->g, own.matmul->inputs[0], siblings);
    r->g->origin = NULL; /* the product has it, and the views do none of its work */
    return fi__reshape(r->g, fi__slice(r->g, siblings->merged, 2, start, fi__dim(own.matmul, 2), 1),
                       &node->shape);
}

fi__value fi__merge_projections(fi__rewriter *r, fi__value node) {
    return fi__merge_siblings(r, node, fi__find_computed_with);
}

/* It takes no account of the rows, so that a prompt and a step read the same weight. */
fi__value fi__merge_all_projections(fi__rewriter *r, fi__value node) {
    return fi__merge_siblings(r, node, fi__find_unfinished);
}

/* ---- Splitting ---- */

/* Whether its two halves are all that reads `whole`, of the old graph. */
static bool fi__is_only_halved(fi__rewriter *r, fi__value whole) {
    int *others = (int *)fi__table_get(&r->notes, 1);
    if (!others) {
        const int *uses = fi__count_uses(r->old);
        others = FI__COPY(r->g->job, &r->g->job->scratch, int, uses, r->old->nodes.count);
        FI__EACH (fi__value, node, r->old->nodes)
            if (uses[(*node)->id] && fi__is_half_of_row(*node)) others[(*node)->inputs[0]->id]--;
        fi__table_put(r->g->job, &r->g->job->scratch, &r->notes, 1, others);
    }
    return !others[whole->id];
}

fi__value fi__split_gates(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    fi__projection whole;
    if (!fi__is_half_of_row(node) || r->uses.items[node->inputs[0]->id] != 2 ||
        !fi__match_projection(node->inputs[0], &whole) ||
        !fi__is_only_halved(r, r->original->inputs[0]))
        return node;
    fi__size start = fi__simplified(node->as.view.start[fi__rank(node) - 1]);
    fi__size half = fi__size_over(fi__dim(whole.matmul->inputs[1], 2), 2);
    g->origin = fi__join_origins(g->job, g->origin, fi__projection_origin(g->job, &whole));
    fi__value bias =
        whole.bias ? fi__slice(g, fi__along(g, whole.bias, 0, 1), 0, start, half, 1) : NULL;
    fi__value weight = fi__slice(g, whole.matmul->inputs[1], 2, start, half, 1);
    return fi__reshape(g, fi__project(g, whole.matmul->inputs[0], weight, bias), &node->shape);
}
