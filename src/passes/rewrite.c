#include "passes/passes.h"

bool fi__has_one_use(const fi__rewriter *r, fi__value node) {
    return node->id >= r->uses.count || r->uses.items[node->id] <= 1;
}

/* A rule may have ended in a view, which the next view should merge with. */
static fi__value fi__rebuild(fi__graph *g, fi__value node, const fi__value *inputs) {
    if (node->primitive == FI__RESHAPE) return fi__reshape(g, inputs[0], &node->shape);
    if (node->primitive == FI__VIEW) return fi__view(g, inputs[0], &node->shape, &node->as.view);
    return fi__clone(g, node, inputs);
}

fi__graph *fi__rewrite(const fi__graph *old, fi__rule *rule) {
    fi__job *job = old->job;
    const int *old_uses = fi__count_uses(old);
    fi__value *renamed = FI__NEW(job, fi__value, old->nodes.count);

    fi__rewriter r = FI__ZERO;
    r.g = fi__graph_create(job);
    r.old = old;
    for (int id = 0; id < old->nodes.count; id++) {
        if (!old_uses[id]) continue;
        fi__value node = r.original = old->nodes.items[id];
        fi__value *inputs = FI__NEW(job, fi__value, node->input_count);
        for (int i = 0; i < node->input_count; i++) inputs[i] = renamed[node->inputs[i]->id];
        r.g->origin = node->origin;
        r.g->realm = node->realm;
        r.g->shape_dependent = node->is_constant && !node->is_weight;
        fi__value result = renamed[id] = rule(&r, fi__rebuild(r.g, node, inputs));
        fi__credit(r.g, result, r.g->origin);

        while (r.uses.count < r.g->nodes.count) FI__PUSH(job, r.uses, 0);
        r.uses.items[result->id] += old_uses[id];
        /* A node that gives way to its own input no longer uses it. */
        for (int i = 0; i < node->input_count; i++) r.uses.items[result->id] -= inputs[i] == result;
    }
    r.g->origin = NULL;
    r.g->realm = 0;
    r.g->shape_dependent = false;
    FI__EACH (fi__output, output, old->outputs)
        fi__add_output(r.g, renamed[output->value->id], output->slot);
    return r.g;
}
