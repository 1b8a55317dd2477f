/* Checks what the builders take on trust, and what would otherwise be a stray read on the GPU.
   It checks the sizes at hand, and records no guard. */
#include "graph/graph.h"

static bool fi__view_stays_inside(fi__value node) {
    const fi__view_rule *rule = &node->as.view;
    fi__value x = node->inputs[0];
    for (int source = 0; source < fi__rank(x); source++) {
        int64_t low = rule->start[source].value, high = low;
        for (int axis = 0; axis < fi__rank(node); axis++) {
            int64_t reach = rule->source[axis] == source
                                ? rule->step[axis] * (fi__actual_dim(node, axis) - 1)
                                : 0;
            low += FI__MIN(reach, 0);
            high += FI__MAX(reach, 0);
        }
        if (low < 0 || high >= fi__actual_dim(x, source)) return false;
    }
    return true;
}

static bool fi__broadcasts_to(fi__value input, fi__value node) {
    for (int axis = 0; axis < fi__rank(node); axis++)
        if (fi__actual_dim(input, axis) != 1 &&
            fi__actual_dim(input, axis) != fi__actual_dim(node, axis))
            return false;
    return fi__rank(input) == fi__rank(node);
}

static const char *fi__broken_rule(const fi__graph *g, fi__value node) {
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        if (input->id >= node->id || g->nodes.items[input->id] != input)
            return "has an input that does not come before it";
        if (!fi__actual_count(input)) return "has an empty input";
        if (node->primitive == FI__MAP && !fi__broadcasts_to(input, node))
            return "has an input that does not broadcast";
    }
    if (node->primitive == FI__RESHAPE &&
        fi__actual_count(node) != fi__actual_count(node->inputs[0]))
        return "changes the number of elements";
    if (node->primitive == FI__VIEW && !fi__view_stays_inside(node))
        return "reads outside its input";
    return NULL;
}

void fi__verify(const fi__graph *g, const char *after_pass) {
    FI__EACH (fi__value, node, g->nodes) {
        const char *fault = fi__broken_rule(g, *node);
        if (fault)
            fi__fail(g->job, FI_ERROR_INTERNAL, "after the pass \"%s\", %s %s", after_pass,
                     fi__node_text(g->job, *node), fault);
    }
}
