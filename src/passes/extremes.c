/* Dynamic quantization needs a tensor's least and greatest elements before it can round any. The
   kernel that computes the tensor finds them as it stores it, so quantizing is one more map. */
#include "passes/quantization.h"

/* One block reduces and quantizes so many in a single launch. */
enum { FI__MOST_REDUCED_WHOLE = 8192 };

/* ---- In the graph ---- */

static bool fi__only_reorders(fi__value x) {
    if (x->primitive != FI__VIEW) return x->primitive == FI__RESHAPE;
    return fi__walks_distinct_axes(x) && fi__surely_equal(fi__count(x), fi__count(x->inputs[0]));
}

/* How far `x` reaches below zero, or above it. */
static fi__value fi__reach_of(fi__graph *g, fi__value x, bool is_above) {
    while (fi__only_reorders(x)) x = x->inputs[0];
    fi__shape shape = {2, {fi__fixed(FI__EXTREME_ROWS), fi__fixed(2)}};
    fi__node draft = fi__draft(FI__EXTREMES, FI_F32, &shape, &x, 1);
    fi__value column = fi__fixed_slice(g, fi__finish(g, &draft), 1, is_above, 1);
    fi__value reach = fi__fixed_slice(g, column, 0, 0, 1);
    for (int row = 1; row < FI__EXTREME_ROWS; row++)
        reach = fi__binary(g, FI__MAX, reach, fi__fixed_slice(g, column, 0, row, 1));
    return reach;
}

/* The least or the greatest of zero and all of a tensor. */
fi__value fi__recognize_extremes(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    if (!fi__is_map_with(node, FI__CLAMPS) || node->type != FI_F32 || node->is_constant ||
        !fi__is_single(node) || !fi__is_filled_with(node->inputs[1], 0))
        return node;
    fi__value reduce = node->inputs[0];
    if (reduce->primitive != FI__REDUCE || reduce->as.reduce.op != node->as.op ||
        fi__guess(fi__count(reduce->inputs[0])) <= FI__MOST_REDUCED_WHOLE)
        return node;
    g->origin = fi__join_origins(g->job, g->origin, reduce->origin);
    fi__value reach = fi__reach_of(g, reduce->inputs[0], node->as.op == FI__MAX);
    if (node->as.op == FI__MIN) reach = fi__sub(g, fi__scalar(g, FI_F32, 0), reach);
    return fi__reshape(g, reach, &node->shape);
}

/* ---- In the schedule ---- */

static bool fi__is_plain_map(const fi__schedule *s, const fi__group *group) {
    return !group->anchor && !group->mixes_shapes &&
           !s->placements[group->stores.items[0]->id].is_joined;
}

/* A padded filter's first results may be NaNs that it then corrects. A batch of products is fast
   only in cuBLASLt, which takes no such epilogue. */
static bool fi__can_find_extremes(const fi__schedule *s, const fi__group *group) {
    fi__value anchor = group->anchor;
    if (group->extremes || group->gate) return false;
    if (!anchor) return fi__is_plain_map(s, group);
    switch (anchor->primitive) {
    case FI__REDUCE: return true;
    case FI__MATMUL: return fi__is_unit(anchor, 0);
    case FI__CONV: return !fi__filter_mask(anchor);
    case FI__ATTENTION: return !fi__is_decoding(anchor) && !anchor->as.attention.is_weights;
    default: return false;
    }
}

static void fi__move_to_producers(fi__schedule *s) {
    fi__job *job = s->graph->job;
    fi__group **producers = FI__NEW(job, fi__group *, s->graph->nodes.count);
    FI__EACH (fi__group, group, s->groups) {
        FI__EACH (fi__value, stored, group->stores) producers[(*stored)->id] = group;
        if (!group->anchor || group->anchor->primitive != FI__EXTREMES) continue;
        fi__group *producer = producers[group->anchor->inputs[0]->id];
        if (!producer || !fi__can_find_extremes(s, producer)) continue;
        producer->extremes = group->anchor;
        producer->origin = fi__join_origins(job, producer->origin, group->origin);
        producer->size++;
        group->stores.count = 0;
    }
    fi__drop_emptied_groups(s);
}

static bool fi__maps_only_scalars(const fi__schedule *s, const fi__group *group) {
    FI__EACH (fi__value, stored, group->stores)
        if (!fi__is_single(*stored)) return false;
    return fi__is_plain_map(s, group) && !group->extremes;
}

static bool fi__can_carry_scalars(const fi__schedule *s, const fi__group *group) {
    if (!group->anchor) return fi__is_plain_map(s, group);
    return group->anchor->primitive == FI__REDUCE || group->anchor->primitive == FI__EXTREMES;
}

/* A scale and a zero point need no launch of their own. The threads of the next kernel, which
   quantizes, each work them out. */
static void fi__carry_scalars(fi__schedule *s) {
    fi__job *job = s->graph->job;
    fi__group *carrier = NULL;
    for (int at = s->groups.count - 1; at >= 0; at--) {
        fi__group *group = &s->groups.items[at];
        if (group->stores.items[0]->is_weight) continue;
        if (!carrier || !fi__maps_only_scalars(s, group) ||
            carrier->size + group->size > 2 * FI__LARGEST_GROUP) {
            carrier = fi__can_carry_scalars(s, group) ? group : NULL;
            continue;
        }
        FI__EACH (fi__value, stored, group->stores) FI__PUSH(job, carrier->scalars, *stored);
        carrier->origin = fi__join_origins(job, carrier->origin, group->origin);
        carrier->size += group->size;
        group->stores.count = 0;
    }
    fi__drop_emptied_groups(s);
}

void fi__attach_extremes(fi__schedule *s) {
    fi__move_to_producers(s);
    fi__carry_scalars(s);
}
