#include "passes/rewrite.h"

static void fi__reach_stage(fi__schedule *s, fi__graph *graph, const char *pass) {
    fi__stage stage = {pass, graph};
    FI__PUSH(graph->job, s->stages, stage);
    s->graph = graph;
}

static void fi__apply_to_copy(fi__schedule *s, fi__rule *rule, const char *pass) {
    fi__reach_stage(s, fi__rewrite(s, rule), pass);
    fi__verify(s->graph, pass);
}

/* Copying the graph is most of a pass's cost. Every pattern of the rule holds `needed`. */
static void fi__run_rule_on(fi__schedule *s, fi__primitive needed, fi__rule *rule,
                            const char *pass) {
    if (s->graph->primitives >> needed & 1 && fi__rule_applies(s, rule))
        fi__apply_to_copy(s, rule, pass);
    else fi__reach_stage(s, s->graph, pass);
}

static bool fi__has_quantized_values(const fi__graph *graph) {
    FI__EACH (fi__value, node, graph->nodes)
        if (fi__is_linear_map(*node) || (*node)->primitive == FI__PACKED) return true;
    return false;
}

/* A slot has no shape, so work that stands alone can write straight into that of its reshape. */
static void fi__drop_closing_reshapes(const fi__script *script, fi__graph *graph) {
    FI__EACH (fi__output, output, graph->outputs) {
        fi__value reshape = output->value;
        if (reshape->primitive != FI__RESHAPE || !fi__stands_alone(reshape->inputs[0]) ||
            reshape->inputs[0]->primitive == FI__FENCE ||
            fi__next_state_in(script, output->slot) >= 0)
            continue;
        output->value = reshape->inputs[0];
        fi__credit(graph, output->value, reshape->origin);
    }
}

static void fi__start_placements(fi__schedule *s) {
    const fi__graph *graph = s->graph;
    s->node_count = graph->nodes.count;
    s->uses = fi__count_uses(graph);
    s->placements = FI__NEW(graph->job, fi__placement, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++) s->placements[id].slot = -1;
    /* Any other output is copied to its slot at the end. */
    FI__EACH (fi__output, output, graph->outputs)
        if (output->value->input_count && !output->value->is_weight &&
            output->value->primitive != FI__FENCE)
            s->placements[output->value->id].slot = output->slot;
}

fi__schedule fi__run_passes(const fi__script *script, fi__graph *graph, fi_precision precision,
                            const fi__card *card) {
    fi__schedule s = FI__ZERO;
    s.script = script;
    s.card = card;
    s.precision = precision;
    fi__reach_stage(&s, graph, "import");
    fi__apply_to_copy(&s, fi__fold, "fold"); /* the imported graph is not ours to change */
    bool is_quantized = fi__has_quantized_values(s.graph);
    if (is_quantized) fi__apply_to_copy(&s, fi__move_quantizers, "move quantizers");
    fi__run_rule_on(&s, FI__MATMUL, fi__recognize_attention, "attention");
    fi__run_rule_on(&s, FI__MATMUL, fi__split_queries, "query blocks");
    if (is_quantized)
        fi__run_rule_on(&s, FI__ATTENTION, fi__merge_rounded_projections, "rounded projections");
    if (fi__runs_in_steps(&s)) {
        fi__run_rule_on(&s, FI__MATMUL, fi__merge_all_projections, "merge projections");
    } else {
        fi__run_rule_on(&s, FI__MATMUL, fi__split_gates, "split gates");
        fi__run_rule_on(&s, FI__MATMUL, fi__merge_projections, "merge projections");
    }
    fi__run_rule_on(&s, FI__REDUCE, fi__split_image_norm, "image norms");
    fi__run_rule_on(&s, FI__CONV, fi__split_upsampled_conv, "upsampling");
    fi__run_rule_on(&s, FI__CONV, fi__remove_strides, "remove strides");
    if (is_quantized) fi__apply_to_copy(&s, fi__quantize_products, "quantized products");
    if (is_quantized) fi__run_rule_on(&s, FI__REDUCE, fi__recognize_extremes, "extremes");
    fi__run_rule_on(&s, FI__REDUCE, fi__split_long_reduction, "split reductions");
    fi__drop_closing_reshapes(script, s.graph);
    fi__start_placements(&s);
    fi__place_states(&s);
    fi__choose_layout(&s);
    fi__choose_precision(&s);
    fi__join_in_place(&s);
    fi__fuse(&s);
    if (fi__runs_in_steps(&s)) {
        fi__attach_gates(&s);
        fi__attach_prologues(&s);
        fi__merge_short_maps(&s);
    } else {
        fi__hoist_constants(&s);
        fi__attach_reorders(&s);
    }
    if (s.graph->primitives >> FI__EXTREMES & 1) fi__attach_extremes(&s);
    if (card->features & FI__HAS_WGMMA && !fi__runs_in_steps(&s)) fi__attach_moments(&s);
    return s;
}
