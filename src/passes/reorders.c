/* A map that reads an anchor's result in another order, as after a transposition or a sub-pixel
   convolution, needs no launch. The anchor's kernel can work out where each element goes, and
   compute the map there, as long as its vectors stay whole. */
#include "passes/rewrite.h"

/* With a shorter run, stores would not fill a sector. */
enum { FI__SHORTEST_REORDERED_RUN = 16 };

/* What one group of maps does with a node. */
typedef struct fi__reading {
    const fi__group *group; /* the rest holds only for this one */
    int reads;
    fi__value reader;
    bool follows; /* from the reordered value */
} fi__reading;

typedef struct fi__reorder_search {
    fi__schedule *s;
    fi__group **producers; /* by node id, as is the next */
    fi__reading *readings;
    const fi__group *maps;
    fi__values computed, loaded; /* by those; inputs first */
} fi__reorder_search;

/* A group's size bounds the depth. */
static void fi__visit_member(fi__reorder_search *search, fi__value node) {
    fi__job *job = search->s->graph->job;
    const fi__reading fresh = {search->maps, 0, NULL, false};
    if (search->readings[node->id].group == search->maps) return;
    search->readings[node->id] = fresh;
    if (node->is_stored && search->producers[node->id] != search->maps) {
        FI__PUSH(job, search->loaded, node);
        return;
    }
    for (int i = 0; i < node->input_count; i++) {
        fi__visit_member(search, node->inputs[i]);
        search->readings[node->inputs[i]->id].reads++;
        search->readings[node->inputs[i]->id].reader = node;
    }
    FI__PUSH(job, search->computed, node);
}

/* Whether it is a reshape, or a transposition that may crop. */
static bool fi__is_reordering(fi__value x) {
    if (x->primitive != FI__VIEW) return x->primitive == FI__RESHAPE;
    unsigned sources = 0;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        if (fi__is_unit(x, axis)) continue;
        unsigned source = 1u << x->as.view.source[axis];
        if (x->as.view.step[axis] != 1 || sources & source) return false;
        sources |= source;
    }
    return true;
}

static bool fi__is_long_run(fi__value x, int axis) {
    return fi__is_whole_vectors(fi__dim(x, axis)) &&
           fi__least(fi__dim(x, axis)) >= FI__SHORTEST_REORDERED_RUN;
}

/* The axis of `to` that holds whole the vectors along `axis` of `from`, or -1. Unless it is a view
   of that, the two are in step. */
static int fi__axis_of_vectors(fi__value from, int axis, fi__value to, bool is_view) {
    for (int at = 0; at < fi__rank(to); at++) {
        bool is_same = is_view ? to->as.view.source[at] == axis &&
                                     fi__surely_equal(fi__dim(to, at), fi__dim(from, axis))
                               : fi__surely_equal(fi__stride_of(to, at), fi__stride_of(from, axis));
        if (is_same && fi__is_long_run(to, at)) return at;
    }
    return -1;
}

/* The last of the views through which the maps read `source`, if they keep its vectors; or NULL. */
static fi__value fi__last_reordering(const fi__reorder_search *search, fi__value source, int axis) {
    const fi__schedule *s = search->s;
    fi__value x = source;
    bool is_moved = false;
    while (axis >= 0 && s->uses[x->id] == 1 && (x == source || !x->is_stored) &&
           fi__is_reordering(search->readings[x->id].reader)) {
        fi__value view = search->readings[x->id].reader;
        is_moved |= view->primitive == FI__VIEW;
        axis = fi__axis_of_vectors(x, axis, view, view->primitive == FI__VIEW);
        x = view;
    }
    if (axis < 0 || !is_moved) return NULL;
    FI__EACH (fi__value, stored, search->maps->stores)
        if (fi__axis_of_vectors(x, axis, *stored, false) != s->placements[(*stored)->id].inner)
            return NULL;
    return x;
}

/* Whether all that follows from `x` does so in step, and is either stored or read only here. */
static bool fi__is_followed_in_step(fi__reorder_search *search, fi__value x) {
    FI__EACH (fi__value, each, search->computed) {
        fi__value node = *each;
        fi__reading *own = &search->readings[node->id];
        own->follows = node == x;
        for (int i = 0; i < node->input_count; i++) {
            if (!search->readings[node->inputs[i]->id].follows) continue;
            if (!fi__reads_in_step(node, node->inputs[i])) return false;
            own->follows = true;
        }
        if (own->follows && !node->is_stored && own->reads != search->s->uses[node->id])
            return false;
    }
    return true;
}

/* The axis of its one result along which the lanes of its kernel lie, or -1 if it does not suit. A
   batch of products is fast only in cuBLASLt, which takes no such epilogue. */
static int fi__axis_of_lanes(const fi__schedule *s, const fi__group *group) {
    fi__value anchor = group->anchor, result = group->stores.items[0];
    const fi__placement *placement = &s->placements[result->id];
    if (!anchor || !fi__is_anchor(anchor) || group->stores.count > 1 || group->reordered ||
        result->is_weight || placement->slot >= 0 || placement->parent ||
        (anchor->primitive == FI__MATMUL && !fi__is_unit(anchor, 0)))
        return -1;
    fi__value walked = anchor->primitive == FI__REDUCE ? anchor->inputs[0] : anchor;
    if (!fi__surely_equal(fi__count(walked), fi__count(result))) return -1;
    int axis = anchor->primitive == FI__CONV     ? 1
               : anchor->primitive == FI__MATMUL ? 2
                                                 : s->placements[walked->id].inner;
    return fi__is_long_run(walked, axis) ? fi__axis_of_vectors(walked, axis, result, false) : -1;
}

/* Nothing else reads the producer's result, so it can run as late as the maps would. */
static bool fi__absorb_producer(fi__reorder_search *search, fi__group *maps, fi__value source) {
    fi__group *producer = search->producers[source->id];
    if (!producer || producer->size + maps->size > FI__LARGEST_GROUP) return false;
    fi__value x = fi__last_reordering(search, source, fi__axis_of_lanes(search->s, producer));
    if (!x || !fi__is_followed_in_step(search, x)) return false;
    source->is_stored = false;
    maps->anchor = producer->anchor;
    maps->reductions = producer->reductions;
    maps->size += producer->size;
    maps->origin = fi__join_origins(search->s->graph->job, producer->origin, maps->origin);
    maps->unordered = source;
    maps->reordered = x;
    producer->stores.count = 0;
    return true;
}

static bool fi__is_only_maps(const fi__schedule *s, const fi__group *group) {
    fi__value last = group->stores.items[0];
    return !group->anchor && !last->is_weight && !s->placements[last->id].is_joined;
}

void fi__attach_reorders(fi__schedule *s) {
    fi__job *job = s->graph->job;
    fi__reorder_search search = FI__ZERO;
    search.s = s;
    search.producers = FI__NEW(job, fi__group *, s->graph->nodes.count);
    search.readings = FI__NEW(job, fi__reading, s->graph->nodes.count);
    FI__EACH (fi__group, group, s->groups) {
        FI__EACH (fi__value, stored, group->stores) search.producers[(*stored)->id] = group;
        if (!fi__is_only_maps(s, group)) continue;
        search.maps = group;
        search.computed.count = search.loaded.count = 0;
        FI__EACH (fi__value, stored, group->stores) fi__visit_member(&search, *stored);
        FI__EACH (fi__value, source, search.loaded)
            if (fi__absorb_producer(&search, group, *source)) break;
    }
    fi__drop_emptied_groups(s);
}
