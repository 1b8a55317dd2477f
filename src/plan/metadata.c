/* A plan's metadata, for reports and profiles: the nodes and the work of each launch, what became
   of the nodes that are in none, and what each pass did. */
#include "plan/plan.h"

#include "base/text.h"
#include "cuda/nvtx.h"
#include "import/listing.h"

enum { FI__OPERATORS_IN_A_NAME = 6 };

/* ---- Nodes ---- */

void fi__raise_fate(fi_fate *fate, fi_fate evidence) {
    static const int ranks[] = {3, 1, 2, 0}; /* in the order of fi_fate */
    if (ranks[evidence] > ranks[*fate]) *fate = evidence;
}

static fi_fate fi__fate_of_output(const fi__segment *segment, fi__value output, const int *uses) {
    if (output->is_constant) return FI_FATE_FOLDED;
    /* A view may have been merged with the next one. */
    if (uses[fi__view_base(output)->id]) return FI_FATE_VIEW;
    return fi__table_get(&segment->on_host, output->key) ? FI_FATE_FOLDED : FI_FATE_DEAD;
}

fi__fates fi__fates_at_import(fi__job *job, fi__arena *arena, const fi__script *script,
                              const fi__segment *segment) {
    const int *uses = fi__count_uses(segment->graph);
    fi__fates fates = FI__ZERO;
    FI__RESERVE(job, arena, fates, FI__MIN(segment->traces.count, script->node_count));
    FI__EACH (fi__trace, trace, segment->traces) {
        fi__node_fate entry = {trace->node, FI_FATE_DEAD};
        bool gives_tensors = false;
        for (int i = 0; i < trace->output_count; i++) {
            if (!trace->outputs[i]) continue;
            gives_tensors = true;
            fi__raise_fate(&entry.fate, fi__fate_of_output(segment, trace->outputs[i], uses));
        }
        /* Branches, loops and sequences hand on tensors that lie elsewhere. */
        if (!gives_tensors) entry.fate = FI_FATE_VIEW;
        FI__PUSH_IN(job, arena, fates, entry);
    }
    return fates;
}

/* ---- Launches ---- */

/* A quantized file has several around each operator, and they would crowd it out of a name. */
static bool fi__is_quantizer(const char *op_type) {
    return fi__equal_strings(op_type, "QuantizeLinear") ||
           fi__equal_strings(op_type, "DequantizeLinear");
}

const char *fi__launch_name(fi__job *job, const fi__script *script, const fi__ints *nodes) {
    fi__text name = FI__ZERO;
    bool has_others = false;
    int named = 0;
    FI__EACH (int, node, *nodes) has_others |= !fi__is_quantizer(script->nodes[*node].op_type);
    for (int i = 0; i < nodes->count && named <= FI__OPERATORS_IN_A_NAME; i++) {
        const char *op_type = script->nodes[nodes->items[i]].op_type;
        if (has_others && fi__is_quantizer(op_type)) continue;
        fi__append(job, &name, "%s%s", named ? "+" : "",
                   named < FI__OPERATORS_IN_A_NAME ? op_type : "...");
        named++;
    }
    return nodes->count ? name.items : "copy";
}

/* Such as "Conv+Relu: /stem/conv, /stem/relu". */
static const char *fi__range_label(fi__job *job, const fi__script *script, const fi__ints *nodes) {
    return fi__format(job, "%s%s%s", fi__launch_name(job, script, nodes), nodes->count ? ": " : "",
                      fi__node_list(job, script, nodes));
}

const fi_candidate_info *fi__keep_candidates(fi__job *job, fi__arena *arena, fi__table *kept,
                                             const fi__launch *launch) {
    fi__key key = fi__mix(0, (uintptr_t)launch->candidates);
    fi_candidate_info *copy = (fi_candidate_info *)fi__table_get(kept, key);
    if (copy || !launch->candidate_count) return copy;
    copy = FI__COPY(job, arena, fi_candidate_info, launch->candidates, launch->candidate_count);
    fi__table_put(job, &job->scratch, kept, key, copy);
    return copy;
}

void fi__keep_metadata(fi__job *job, const fi__script *script, const fi__segment *segment,
                       const fi__launches *launches, fi__plan *plan) {
    fi__arena *arena = &plan->memory;
    fi__table candidates = FI__ZERO, node_lists = FI__ZERO;
    plan->fates = fi__fates_at_import(job, arena, script, segment);
    plan->nodes = FI__KEEP(job, arena, fi__ints, launches->count);
    for (int at = 0; at < launches->count; at++) {
        fi__launch *launch = &plan->launches.items[at];
        fi__ints nodes = fi__list_nodes(job, script, launches->items[at].origin, &node_lists);
        FI__KEEP_ITEMS(job, arena, int, nodes);
        plan->nodes[at] = nodes;
        launch->tactic = fi__keep_string(job, arena, launch->tactic);
        launch->candidates = fi__keep_candidates(job, arena, &candidates, launch);
        FI__KEEP_ITEMS(job, arena, fi__touched, launch->work.operands);
        if (fi__wants_ranges())
            launch->label = fi__keep_string(job, arena, fi__range_label(job, script, &nodes));
    }
}

/* ---- The graph after each pass, as text ---- */

static void fi__append_placement(fi__job *job, fi__text *text, const fi__schedule *s,
                                 fi__value node) {
    const fi__placement *placement = &s->placements[node->id];
    if (!node->is_stored || node->primitive == FI__FENCE) return;
    fi__append(job, text, ", stored as %s", fi_type_name(placement->type));
    if (placement->inner != fi__rank(node) - 1)
        fi__append(job, text, " with axis %d last", placement->inner);
    if (placement->parent) fi__append(job, text, " in %%%d", placement->parent->id);
}

/* `s` is NULL unless the graph is its own. */
static fi_stage_info fi__stage_text(fi__job *job, fi__arena *arena, const fi__script *script,
                                    const fi__stage *stage, const fi__schedule *s) {
    fi__scratch_scope printing;
    fi__begin_scratch_scope(job, &printing);
    const int *uses = fi__count_uses(stage->graph);
    fi__text text = FI__ZERO;
    fi__table node_lists = FI__ZERO;
    FI__EACH (fi__value, node, stage->graph->nodes) {
        if (!uses[(*node)->id]) continue;
        fi__append(job, &text, "%s", fi__node_text(job, *node));
        if (s) fi__append_placement(job, &text, s, *node);
        fi__ints origin = fi__list_nodes(job, script, (*node)->origin, &node_lists);
        fi__append(job, &text, "%s%s\n", origin.count ? "  # " : "",
                   fi__node_list(job, script, &origin));
    }
    fi__append(job, &text, "return");
    FI__EACH (fi__output, output, stage->graph->outputs)
        fi__append(job, &text, " %%%d", output->value->id);
    fi__append(job, &text, "\n");
    fi_stage_info info = {stage->pass, fi__keep_string(job, arena, text.items)};
    fi__undo(job);
    return info;
}

void fi__keep_stages(fi__job *job, const fi__script *script, const fi__schedule *schedule,
                     fi__plan *plan) {
    const fi__stage last = {"fuse", schedule->graph};
    fi_stage_info info = FI__ZERO;
    FI__EACH (fi__stage, stage, schedule->stages) {
        if (info.graph && stage->graph == stage[-1].graph) info.pass = stage->pass;
        else info = fi__stage_text(job, &plan->memory, script, stage, NULL);
        FI__PUSH_IN(job, &plan->memory, plan->stages, info);
    }
    FI__PUSH_IN(job, &plan->memory, plan->stages,
                fi__stage_text(job, &plan->memory, script, &last, schedule));
}
