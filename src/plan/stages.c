/* The graph after each pass, as text. */
#include "plan/plan.h"

#include "base/text.h"
#include "import/listing.h"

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
