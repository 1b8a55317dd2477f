/* What follows from positions alone, such as a window's mask or a table of relative positions, is
   no weight, as each shape would leave its own. A model that has only one shape can keep it. */
#include "passes/passes.h"

enum { FI__MOST_HOISTED_BYTES = 16 << 20 };

static bool fi__has_one_shape(const fi__script *script) {
    for (int slot = 0; slot < fi__input_slot_count(script); slot++) {
        const fi_tensor_info *input = &script->inputs[slot];
        if (input->rank < 0) return false;
        for (int axis = 0; axis < input->rank; axis++)
            if (input->shape[axis] < 0) return false;
    }
    return true;
}

static bool fi__can_be_weight(const fi__schedule *s, fi__value node) {
    const fi__placement *placement = &s->placements[node->id];
    if (!node->is_constant || node->is_symbolic || node->partition || fi__matrix_operands(node) ||
        node->primitive == FI__FENCE || placement->slot >= 0 || placement->parent ||
        placement->is_joined)
        return false;
    return !node->is_stored || fi__most(fi__bytes(node)) <= FI__MOST_HOISTED_BYTES;
}

/* `ready` has, by node id, the latest group that was found to compute it from weights alone. A
   group's size bounds the depth. */
static bool fi__follows_from_weights(const fi__schedule *s, const fi__group **ready,
                                     const fi__group *group, fi__value node) {
    if (!fi__can_be_weight(s, node)) return false;
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        if (input->is_weight || ready[input->id] == group) continue;
        if (input->is_stored || !fi__follows_from_weights(s, ready, group, input)) return false;
    }
    ready[node->id] = group;
    return true;
}

/* With what it is computed from, since a lowering may store that on the way. */
static void fi__make_weight(fi__value node) {
    if (node->is_weight) return;
    node->is_weight = true;
    for (int i = 0; i < node->input_count; i++) fi__make_weight(node->inputs[i]);
}

void fi__hoist_constants(fi__schedule *s) {
    if (!fi__has_one_shape(s->script)) return;
    const fi__group **ready = FI__NEW(s->graph->job, const fi__group *, s->graph->nodes.count);
    FI__EACH (fi__group, group, s->groups) {
        int left = group->stores.count;
        while (left && fi__follows_from_weights(s, ready, group, group->stores.items[left - 1]))
            left--;
        if (left) continue;
        FI__EACH (fi__value, stored, group->stores) fi__make_weight(*stored);
    }
}
