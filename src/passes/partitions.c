/* Overrules the choice of precision where the options have set nodes apart. */
#include "passes/passes.h"

void fi__widen_partitions(fi__schedule *s) {
    const fi__values *nodes = &s->graph->nodes;
    bool *is_read_wide = FI__NEW(s->graph->job, bool, nodes->count);
    for (int id = nodes->count - 1; id >= 0; id--) {
        fi__value node = nodes->items[id];
        bool is_fence = node->primitive == FI__FENCE;
        if (!s->uses[id] || !(node->partition || is_fence || is_read_wide[id])) continue;
        s->placements[id].type = node->type;
        node->is_rough = false;
        /* Constants cross into a partition with no fence. */
        for (int i = 0; i < node->input_count; i++)
            is_read_wide[node->inputs[i]->id] |= is_fence || node->inputs[i]->is_constant;
    }
}
