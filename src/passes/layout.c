/* Chooses each value's contiguous axis. Convolutions want channels last (NHWC), and other nodes
   follow their inputs, so that a conversion happens only inside a kernel that runs anyway. */
#include "passes/rewrite.h"

/* The result axis of a reshape along which its input's axis `inner` runs. */
static int fi__inner_after_reshape(fi__value node, int inner) {
    fi__size stride = fi__stride_of(node->inputs[0], inner);
    for (int axis = 0; !fi__surely_is(stride, 1) && axis < fi__rank(node); axis++)
        if (!fi__is_unit(node, axis) && fi__surely_equal(fi__stride_of(node, axis), stride))
            return axis;
    return fi__rank(node) - 1;
}

static int fi__inner_after_view(fi__value node, int inner) {
    int axis = fi__axis_in_view(node, inner);
    return axis < 0 ? fi__rank(node) - 1 : axis;
}

static int fi__inherited_inner(const int *inners, fi__value node) {
    int last = fi__rank(node) - 1;
    if (node->primitive == FI__CONV) return 1;
    if (node->primitive == FI__FENCE) return inners[node->inputs[0]->id];
    if (node->primitive == FI__MATMUL || fi__stands_alone(node) || node->is_constant) return last;
    if (node->primitive == FI__RESHAPE)
        return fi__inner_after_reshape(node, inners[node->inputs[0]->id]);
    if (node->primitive == FI__VIEW) return fi__inner_after_view(node, inners[node->inputs[0]->id]);
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        int inner = inners[input->id];
        /* Indices and broadcast operands are too small to have a say. */
        bool is_minor = node->primitive == FI__MAP ? fi__broadcasts(node, input)
                                                   : node->primitive != FI__CONCAT && i > 0;
        if (!is_minor && inner != fi__rank(input) - 1 && !fi__is_unit(input, inner)) return inner;
    }
    return last;
}

int fi__inner_so_far(fi__rewriter *r, fi__value node) {
    while (r->inners.count <= node->id) {
        int inner = fi__inherited_inner(r->inners.items, r->g->nodes.items[r->inners.count]);
        FI__PUSH(r->g->job, r->inners, inner);
    }
    return r->inners.items[node->id];
}

/* ---- Views that strides cannot describe ---- */

/* How far apart the elements along each axis lie in memory. */
typedef struct fi__strides {
    fi__size along[FI_MAX_RANK];
} fi__strides;

static fi__strides fi__stored_strides(fi__value x, int inner) {
    fi__strides strides = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        fi__size stride = fi__stride_of(x, axis);
        strides.along[axis] = axis == inner  ? fi__fixed(1)
                              : axis > inner ? fi__size_mul(stride, fi__dim(x, inner))
                                             : stride;
    }
    return strides;
}

/* False if it merges axes that do not follow one another in memory. */
static bool fi__reshape_strides(fi__value reshape, fi__strides *strides) {
    const fi__strides given = *strides;
    fi__value x = reshape->inputs[0];
    fi__size next = fi__fixed(1), taken = next; /* in memory, and of the axes of `x` */
    for (int axis = fi__rank(reshape) - 1, source = fi__rank(x); axis >= 0; axis--) {
        fi__size start = fi__stride_of(reshape, axis),
                 end = fi__size_mul(start, fi__dim(reshape, axis));
        strides->along[axis] = next;
        while (source && !fi__surely_multiple(taken, end)) {
            if (fi__is_unit(x, --source)) continue;
            fi__size expected = fi__size_mul(strides->along[axis], fi__size_div(taken, start));
            if (fi__surely_equal(taken, start)) strides->along[axis] = given.along[source];
            else if (!fi__surely_equal(given.along[source], expected)) return false;
            taken = fi__size_mul(taken, fi__dim(x, source));
        }
        next = fi__size_mul(strides->along[axis], fi__dim(reshape, axis));
    }
    return true;
}

bool fi__scrambles(const fi__schedule *s, fi__value view) {
    enum { MOST_VIEWS = 4 };
    fi__value chain[MOST_VIEWS], x = view;
    int count = 0;
    for (; fi__is_view(x); x = x->inputs[0]) {
        if (count == MOST_VIEWS || s->uses[x->id] > 1) return false;
        chain[count++] = x;
    }
    fi__strides strides = fi__stored_strides(x, s->placements[x->id].inner);
    while (count) {
        const fi__strides given = strides;
        x = chain[--count];
        if (x->primitive == FI__RESHAPE && !fi__reshape_strides(x, &strides)) return true;
        for (int axis = 0; x->primitive == FI__VIEW && axis < fi__rank(x); axis++)
            strides.along[axis] =
                fi__size_times(given.along[x->as.view.source[axis]], x->as.view.step[axis]);
    }
    return false;
}

/* ---- The pass ---- */

static fi__value fi__unfenced(fi__value x) {
    while (x->primitive == FI__FENCE) x = x->inputs[0];
    return x;
}

void fi__choose_layout(fi__schedule *s) {
    int *inners = FI__NEW(s->graph->job, int, s->graph->nodes.count);
    const fi__values *nodes = &s->graph->nodes;
    bool *is_convolved = FI__NEW(s->graph->job, bool, nodes->count);
    FI__EACH (fi__value, node, *nodes)
        if (s->uses[(*node)->id] && (*node)->primitive == FI__CONV)
            is_convolved[fi__unfenced((*node)->inputs[0])->id] = true;
    for (int id = 0; id < nodes->count; id++) {
        fi__value node = nodes->items[id];
        if (!node->input_count || s->placements[id].slot >= 0) inners[id] = fi__rank(node) - 1;
        else if (is_convolved[id] && !fi__stands_alone(node)) inners[id] = 1;
        else inners[id] = fi__inherited_inner(inners, node);
        s->placements[id].inner = inners[id];
    }
}
