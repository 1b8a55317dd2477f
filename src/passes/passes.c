#include "passes/passes.h"

static fi__graph *fi__run_rule(const fi__graph *graph, fi__rule *rule, const char *name) {
    fi__graph *rewritten = fi__rewrite(graph, rule);
    fi__verify(rewritten, name);
    return rewritten;
}

/* A slot has no shape, so work that stands alone can write straight into that of its reshape. */
static void fi__drop_closing_reshapes(fi__graph *graph) {
    FI__EACH (fi__output, output, graph->outputs) {
        fi__value reshape = output->value;
        if (reshape->primitive != FI__RESHAPE || !fi__stands_alone(reshape->inputs[0]) ||
            reshape->inputs[0]->primitive == FI__FENCE)
            continue;
        output->value = reshape->inputs[0];
        fi__credit(graph, output->value, reshape->origin);
    }
}

static fi__schedule fi__start_schedule(fi__graph *graph, fi_precision precision) {
    fi__schedule s = FI__ZERO;
    s.graph = graph;
    s.precision = precision;
    s.uses = fi__count_uses(graph);
    s.placements = FI__NEW(graph->job, fi__placement, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++) s.placements[id].slot = -1;
    /* Any other output is copied to its slot at the end. */
    FI__EACH (fi__output, output, graph->outputs)
        if (output->value->input_count && !output->value->is_weight &&
            output->value->primitive != FI__FENCE)
            s.placements[output->value->id].slot = output->slot;
    return s;
}

fi__schedule fi__run_passes(fi__graph *graph, fi_precision precision, int capability) {
    graph = fi__run_rule(graph, fi__fold, "fold");
    if (capability >= 80) graph = fi__run_rule(graph, fi__recognize_attention, "attention");
    graph = fi__run_rule(graph, fi__split_gates, "split gates");
    graph = fi__run_rule(graph, fi__merge_projections, "merge projections");
    graph = fi__run_rule(graph, fi__split_image_norm, "image norms");
    graph = fi__run_rule(graph, fi__remove_strides, "remove strides");
    graph = fi__run_rule(graph, fi__split_long_reduction, "split reductions");
    fi__drop_closing_reshapes(graph);
    fi__schedule s = fi__start_schedule(graph, precision);
    fi__choose_layout(&s);
    fi__choose_precision(&s);
    fi__widen_realms(&s);
    fi__join_in_place(&s);
    fi__fuse(&s);
    return s;
}
