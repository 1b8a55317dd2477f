/* A map that reads an anchor's result in another order, as after a transposition or a sub-pixel
   convolution, needs no launch. The anchor's kernel can work out where each element goes, and
   compute the map there, as long as its vectors stay whole. */
#include "passes/rewrite.h"

/* With a shorter run, stores would not fill a sector. */
enum { FI__SHORTEST_REORDERED_RUN = 16 };

/* What some maps do with a node. */
typedef struct fi__reading {
    int search; /* the rest holds only for this one */
    int reads;
    fi__value reader;
    bool is_result; /* of the maps */
    bool follows;   /* from the reordered value */
} fi__reading;

typedef struct fi__reorder_search {
    fi__schedule *s;
    int *producers; /* by node id, 1 + the number of its group; as is the next */
    fi__reading *readings;
    int number;
    fi__group maps;
    fi__values computed, loaded; /* by those; inputs first */
} fi__reorder_search;

static fi__reading *fi__start_reading(fi__reorder_search *search, fi__value node) {
    const fi__reading fresh = {search->number, 0, NULL, false, false};
    search->readings[node->id] = fresh;
    return &search->readings[node->id];
}

/* False if it needs an anchor, or what is not stored yet. A group's size bounds the depth. */
static bool fi__visit_inputs(fi__reorder_search *search, fi__value node) {
    fi__job *job = search->s->graph->job;
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        fi__reading *reading = &search->readings[input->id];
        if (reading->search != search->number) {
            fi__start_reading(search, input);
            if (input->is_stored) FI__PUSH(job, search->loaded, input);
            if (input->is_stored ? !search->producers[input->id] : !fi__visit_inputs(search, input))
                return false;
        }
        reading->reads++;
        reading->reader = node;
    }
    FI__PUSH(job, search->computed, node);
    return !fi__is_anchor(node);
}

static bool fi__visit_maps(fi__reorder_search *search) {
    search->number++;
    search->computed.count = search->loaded.count = 0;
    for (int i = search->maps.stores.count - 1; i >= 0; i--) {
        fi__value stored = search->maps.stores.items[i];
        fi__start_reading(search, stored)->is_result = true;
        if (!fi__visit_inputs(search, stored)) return false;
    }
    return true;
}

/* Whether it is a reshape, or a transposition that may crop. */
static bool fi__is_reordering(fi__value x) {
    if (x->primitive != FI__VIEW) return x->primitive == FI__RESHAPE;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (!fi__is_unit(x, axis) && x->as.view.step[axis] != 1) return false;
    return fi__walks_distinct_axes(x);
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
    while (axis >= 0 && search->readings[x->id].reads == 1 &&
           (x == source || (!x->is_stored && s->uses[x->id] == 1)) &&
           fi__is_reordering(search->readings[x->id].reader)) {
        fi__value view = search->readings[x->id].reader;
        is_moved |= view->primitive == FI__VIEW;
        axis = fi__axis_of_vectors(x, axis, view, view->primitive == FI__VIEW);
        x = view;
    }
    if (axis < 0 || !is_moved) return NULL;
    FI__EACH (fi__value, stored, search->maps.stores)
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
        if (own->follows && !own->is_result && own->reads != search->s->uses[node->id])
            return false;
    }
    return true;
}

/* The axis of `result` along which the lanes of its group's kernel lie, or -1 if that does not
   suit. A batch of products is fast only in cuBLASLt, which takes no such epilogue. */
static int fi__axis_of_lanes(const fi__schedule *s, const fi__group *group, fi__value result) {
    fi__value anchor = group->anchor;
    if (!anchor || !fi__is_anchor(anchor) || group->reordered || result->is_weight ||
        (anchor->primitive == FI__MATMUL && !fi__is_unit(anchor, 0)))
        return -1;
    fi__value walked = anchor->primitive == FI__REDUCE ? anchor->inputs[0] : anchor;
    if (!fi__surely_equal(fi__count(walked), fi__count(result))) return -1;
    int axis = anchor->primitive == FI__CONV     ? 1
               : anchor->primitive == FI__MATMUL ? 2
                                                 : s->placements[walked->id].inner;
    return fi__is_long_run(walked, axis) ? fi__axis_of_vectors(walked, axis, result, false) : -1;
}

static void fi__append_group(fi__reorder_search *search, fi__group group) {
    FI__PUSH(search->s->graph->job, search->s->groups, group);
    FI__EACH (fi__value, stored, group.stores)
        search->producers[(*stored)->id] = search->s->groups.count;
}

static bool fi__is_loaded_last(const fi__reorder_search *search, fi__value source) {
    FI__EACH (fi__value, other, search->loaded)
        if (*other != source && search->producers[(*other)->id] >= search->producers[source->id])
            return false;
    return true;
}

/* The maps join the group that computes `source`. If that is for them alone, it runs as late as
   they would. Otherwise they must be ready to run as early as it does. */
static bool fi__join_producer(fi__reorder_search *search, fi__value source) {
    fi__schedule *s = search->s;
    fi__group *producer = &s->groups.items[search->producers[source->id] - 1], both = *producer;
    bool is_private = s->uses[source->id] == 1 && !s->placements[source->id].parent;
    bool can_wait = is_private && both.stores.count == 1;
    both.size += search->computed.count;
    if (both.size > FI__LARGEST_GROUP || !(can_wait || fi__is_loaded_last(search, source)))
        return false;
    both.reordered = fi__last_reordering(search, source, fi__axis_of_lanes(s, producer, source));
    if (!both.reordered || !fi__is_followed_in_step(search, both.reordered)) return false;
    both.unordered = source;
    both.boundary = search->maps.boundary;
    both.reordered_stores = search->maps.stores.count;
    memset(&both.stores, 0, sizeof both.stores);
    FI__EACH (fi__value, stored, search->maps.stores) FI__PUSH(s->graph->job, both.stores, *stored);
    source->is_stored = !is_private;
    FI__EACH (fi__value, stored, producer->stores)
        if ((*stored)->is_stored) FI__PUSH(s->graph->job, both.stores, *stored);
    FI__EACH (fi__value, stored, both.stores)
        search->producers[(*stored)->id] = search->producers[source->id];
    *producer = both;
    if (!can_wait) return true;
    producer->stores.count = 0;
    fi__append_group(search, both);
    return true;
}

/* Returns whether another group now computes these results of maps. */
static bool fi__pass_maps_back(fi__reorder_search *search, fi__value *results, int count,
                               const char *boundary) {
    if ((*results)->is_weight || search->s->placements[(*results)->id].is_joined) return false;
    search->maps.stores.items = results;
    search->maps.stores.count = count;
    search->maps.boundary = boundary;
    if (!fi__visit_maps(search)) return false;
    FI__EACH (fi__value, source, search->loaded)
        if (fi__join_producer(search, *source)) return true;
    return false;
}

void fi__attach_reorders(fi__schedule *s) {
    fi__job *job = s->graph->job;
    fi__reorder_search search = FI__ZERO;
    search.s = s;
    search.producers = FI__NEW(job, int, s->graph->nodes.count);
    search.readings = FI__NEW(job, fi__reading, s->graph->nodes.count);
    int count = s->groups.count;
    fi__group *given = FI__COPY(job, &job->scratch, fi__group, s->groups.items, count);
    s->groups.count = 0;
    for (fi__group *group = given; group < given + count; group++) {
        fi__values *stores = &group->stores;
        if (!group->anchor &&
            fi__pass_maps_back(&search, stores->items, stores->count, group->boundary))
            continue;
        /* A norm's first result may be the sum that it reads. */
        if (group->reductions.count && stores->count > 1 &&
            fi__pass_maps_back(&search, &stores->items[stores->count - 1], 1, "a norm reads it"))
            stores->count--;
        fi__append_group(&search, *group);
    }
    fi__drop_emptied_groups(s);
}
