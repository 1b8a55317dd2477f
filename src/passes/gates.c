/* Finds the maps that could run inside the product that they read: those that combine the two
   halves of its rows. With few rows, a block can take the same outputs of both halves. */
#include "passes/passes.h"

bool fi__is_half_of_row(fi__value view) {
    int last = fi__rank(view) - 1;
    if (view->primitive != FI__VIEW || last < 0 || fi__rank(view->inputs[0]) != last + 1)
        return false;
    const fi__view_rule *rule = &view->as.view;
    for (int axis = 0; axis <= last; axis++) {
        fi__size whole = fi__size_times(fi__dim(view, axis), axis == last ? 2 : 1);
        if (!fi__surely_equal(fi__dim(view->inputs[0], axis), whole) ||
            (!fi__is_unit(view, axis) && (rule->source[axis] != axis || rule->step[axis] != 1)))
            return false;
    }
    fi__size start = rule->start[last];
    return fi__surely_is(start, 0) || fi__surely_equal(start, fi__dim(view, last));
}

typedef struct fi__gate_search {
    fi__value whole; /* the product's result */
    fi__gate gate;
    fi__values visited;
    /* By node id: its uses on the way from the halves, or -1 if it is not on that way. */
    int *reads;
} fi__gate_search;

static bool fi__is_half_of(const fi__schedule *s, fi__value node, fi__value whole) {
    if (!fi__is_half_of_row(node)) return false;
    fi__value x = node->inputs[0];
    bool is_reshaped = x->primitive == FI__RESHAPE && x->inputs[0] == whole && !x->is_stored &&
                       s->uses[whole->id] == 1;
    return (x == whole || is_reshaped) && s->uses[x->id] == 2;
}

/* Whether `node` reads a half in step. A group's size bounds the depth. */
static bool fi__find_halves(const fi__schedule *s, fi__gate_search *search, fi__value node) {
    if (fi__is_half_of(s, node, search->whole)) {
        search->gate.halves[!fi__surely_is(node->as.view.start[fi__rank(node) - 1], 0)] = node;
        return true;
    }
    bool is_found = false;
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        int *reads = &search->reads[input->id];
        if (input->is_stored || !fi__reads_in_step(node, input) || *reads < 0) continue;
        if (!*reads) {
            FI__PUSH(s->graph->job, search->visited, input);
            if (!fi__find_halves(s, search, input)) *reads = -1;
        }
        if (*reads >= 0) ++*reads, is_found = true;
    }
    return is_found;
}

static bool fi__stores_one_tensor(const fi__schedule *s, const fi__group *group) {
    return group->stores.count == 1 && !s->placements[group->stores.items[0]->id].is_joined;
}

static bool fi__find_gate(const fi__schedule *s, const fi__group *product,
                          fi__gate_search *search) {
    const fi__gate candidate = {product[1], {NULL, NULL}};
    if (!product->anchor || !fi__has_few_rows(product->anchor) || candidate.maps.anchor ||
        !fi__stores_one_tensor(s, product) || !fi__stores_one_tensor(s, &candidate.maps))
        return false;
    search->gate = candidate;
    search->whole = product->stores.items[0];
    search->visited.count = 0;
    const fi__placement *placement = &s->placements[search->whole->id];
    bool is_private = placement->slot < 0 && !placement->parent &&
                      fi__find_halves(s, search, candidate.maps.stores.items[0]);
    FI__EACH (fi__value, node, search->visited) {
        int *reads = &search->reads[(*node)->id];
        is_private &= *reads < 0 || *reads == s->uses[(*node)->id];
        *reads = 0;
    }
    fi__value first = search->gate.halves[0];
    return is_private && first && search->gate.halves[1] &&
           fi__surely_equal(fi__size_times(fi__dim(first, fi__rank(first) - 1), 2),
                            fi__dim(product->anchor, 2));
}

void fi__attach_gates(fi__schedule *s) {
    fi__job *job = s->graph->job;
    fi__gate_search search = FI__ZERO;
    search.reads = FI__NEW(job, int, s->graph->nodes.count);
    for (int i = 0; i + 1 < s->groups.count; i++) {
        fi__group *group = &s->groups.items[i];
        if (!fi__find_gate(s, group, &search)) continue;
        group->gate = FI__COPY(job, &job->scratch, fi__gate, &search.gate, 1);
        group[1].stores.count = 0;
    }
    fi__drop_emptied_groups(s);
}
