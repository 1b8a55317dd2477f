#include "passes/rewrite.h"

bool fi__has_one_use(const fi__rewriter *r, fi__value node) {
    return node->id >= r->uses.count || r->uses.items[node->id] <= 1;
}

/* A rule may have ended in a view, which the next view should merge with. */
static fi__value fi__rebuild(fi__graph *g, fi__value node, const fi__value *inputs) {
    bool merges = fi__is_view(node) && inputs[0]->primitive == node->primitive;
    return merges ? fi__same_view_of(g, node, inputs[0]) : fi__clone(g, node, inputs);
}

/* What is built from now on stands in for `node`, or with NULL for nothing. */
static void fi__build_for(fi__graph *g, fi__value node) {
    g->origin = node ? node->origin : NULL;
    g->partition = node ? node->partition : 0;
    const fi__origin *first = fi__first_origin(g->origin);
    g->job->step = first ? first->step + 1 : 0;
}

bool fi__rule_applies(const fi__schedule *s, fi__rule *rule) {
    fi__graph *g = s->graph;
    fi__rewriter r = FI__ZERO;
    r.schedule = s;
    r.old = r.g = g;
    r.uses.items = fi__count_uses(g);
    r.uses.count = g->nodes.count;
    bool applies = false;
    for (int id = 0; id < r.uses.count && !applies; id++) {
        if (!r.uses.items[id]) continue;
        fi__build_for(g, r.original = g->nodes.items[id]);
        applies = rule(&r, r.original) != r.original;
    }
    fi__build_for(g, NULL);
    return applies;
}

fi__graph *fi__rewrite(const fi__schedule *s, fi__rule *rule) {
    const fi__graph *old = s->graph;
    fi__job *job = old->job;
    fi__value *renamed = FI__NEW(job, fi__value, old->nodes.count);
    fi__values inputs = FI__ZERO;
    FI__RESERVE(job, &job->scratch, inputs, 1);

    fi__rewriter r = FI__ZERO;
    r.g = fi__graph_create(job, old->nodes.count);
    FI__RESERVE(job, &job->scratch, r.uses, old->nodes.count);
    r.schedule = s;
    r.old = old;
    const int *old_uses = fi__count_uses(old);
    for (int id = 0; id < old->nodes.count; id++) {
        if (!old_uses[id]) continue;
        fi__value node = r.original = old->nodes.items[id];
        for (inputs.count = 0; inputs.count < node->input_count;)
            FI__PUSH(job, inputs, renamed[node->inputs[inputs.count]->id]);
        fi__build_for(r.g, node);
        fi__value result = renamed[id] = rule(&r, fi__rebuild(r.g, node, inputs.items));
        fi__credit(r.g, result, r.g->origin);
        fi__mark_step(r.g);

        while (r.uses.count < r.g->nodes.count) FI__PUSH(job, r.uses, 0);
        r.uses.items[result->id] += old_uses[id];
        /* A node that gives way to its own input no longer uses it. */
        FI__EACH (fi__value, input, inputs) r.uses.items[result->id] -= *input == result;
    }
    fi__build_for(r.g, NULL);
    FI__EACH (fi__output, output, old->outputs) {
        fi__value given = (fi__value)fi__table_get(&r.outputs, (fi__key)r.g->outputs.count + 1);
        fi__add_output(r.g, given ? given : renamed[output->value->id], output->slot);
    }
    fi__renumber(r.g);
    return r.g;
}
