/* Passes follow the order of ids, which is at first the order in which nodes were made. But C
   leaves the order of a call's arguments to the compiler, so fi__add(g, fi__mul(...), fi__mul(...))
   gives other ids under gcc than under clang, and with them other groups and kernels. So only the
   order of the steps is kept. Within a step, the graph itself decides. */
#include "graph/graph.h"

void fi__mark_step(fi__graph *g) { FI__PUSH(g->job, g->step_ends, g->nodes.count); }

/* By id, the lowest id that the node's step and inputs would allow. */
static int *fi__find_levels(const fi__graph *g) {
    int *levels = FI__NEW(g->job, int, g->nodes.count), id = 0;
    FI__EACH (int, end, g->step_ends) {
        for (int first = id; id < *end; id++) {
            fi__value node = g->nodes.items[id];
            levels[id] = first;
            for (int i = 0; i < node->input_count; i++)
                levels[id] = FI__MAX(levels[id], levels[node->inputs[i]->id] + 1);
        }
    }
    return levels;
}

/* The live nodes, depth first from the last output and the last input, and then the dead ones. */
static fi__values fi__walk_from_outputs(const fi__graph *g) {
    fi__job *job = g->job;
    fi__values met = FI__ZERO, pending = FI__ZERO;
    bool *is_met = FI__NEW(job, bool, g->nodes.count);
    FI__RESERVE(job, &job->scratch, met, g->nodes.count);
    FI__EACH (fi__output, output, g->outputs) FI__PUSH(job, pending, output->value);
    while (pending.count) {
        fi__value node = pending.items[--pending.count];
        if (is_met[node->id]) continue;
        is_met[node->id] = true;
        FI__PUSH(job, met, node);
        for (int i = 0; i < node->input_count; i++) FI__PUSH(job, pending, node->inputs[i]);
    }
    for (int id = 0; id < g->nodes.count; id++)
        if (!is_met[id]) FI__PUSH(job, met, g->nodes.items[id]);
    return met;
}

/* A counting sort of the walk, by level. */
void fi__renumber(fi__graph *g) {
    fi__mark_step(g);
    const int *levels = fi__find_levels(g);
    int *next_id = FI__NEW(g->job, int, g->nodes.count + 1);
    for (int id = 0; id < g->nodes.count; id++) next_id[levels[id] + 1]++;
    for (int level = 0; level < g->nodes.count; level++) next_id[level + 1] += next_id[level];
    fi__values walk = fi__walk_from_outputs(g);
    FI__EACH (fi__value, node, walk) {
        (*node)->id = next_id[levels[(*node)->id]]++;
        g->nodes.items[(*node)->id] = *node;
    }
}
