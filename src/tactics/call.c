/* A custom operator that launches its own work. The first of its outputs to be lowered makes the
   launch, and any other is copied from where that left it. */
#include "tactics/tactics.h"

static void fi__add_operand(fi__lowering *l, fi__launch *launch, int position,
                            const fi__memref *memref, bool is_written) {
    fi__reference reference = {position * (int)sizeof(fi__address), is_written, memref->buffer, 0,
                               fi__size_times(memref->offset, (int64_t)fi_type_size(memref->type))};
    FI__PUSH(l->job, launch->references, reference);
    fi__count_operand(l->job, &launch->work, memref, (double)memref->reach, is_written);
}

/* Returns the memrefs of its outputs. */
static fi__memref *fi__add_call(fi__lowering *l, fi__value node) {
    const fi__custom *custom = node->custom;
    const fi_custom_call *call = &custom->call;
    int count = call->input_count + call->output_count;
    fi__launch launch = FI__ZERO;
    launch.custom = (fi__custom *)custom;
    launch.origin = node->origin;
    launch.tactic = "custom";
    launch.argument_bytes = (size_t)(count + 1) * sizeof(fi__address);
    launch.arguments = FI__NEW(l->job, char, launch.argument_bytes);
    for (int i = 0, taken = 0; i < call->input_count; i++) {
        if (!fi_tensor_bytes(&call->inputs[i])) continue;
        fi__value x = node->inputs[taken++];
        fi__memref memref = fi__dense_operand(l, x, x->type, &launch.origin);
        fi__add_operand(l, &launch, i, &memref, false);
    }
    fi__memref *memrefs = FI__NEW(l->job, fi__memref, call->output_count);
    for (int i = 0; i < call->output_count; i++) {
        if (!fi_tensor_bytes(&call->outputs[i])) continue;
        fi__value sibling = fi__copy_node(l->job, &l->job->scratch, node);
        sibling->type = call->outputs[i].type;
        sibling->shape = fi__fixed_shape(l->job, call->outputs[i].rank, call->outputs[i].shape);
        memrefs[i] = i == node->as.output
                         ? *fi__destination(l, node)
                         : fi__new_memref(l->job, sibling, sibling->type, fi__rank(sibling) - 1);
        fi__add_operand(l, &launch, call->input_count + i, &memrefs[i], true);
    }
    if (call->workspace_bytes) {
        fi__memref workspace = fi__scratch_memref(
            l, node, fi__fixed((int64_t)FI__MIN(call->workspace_bytes, (size_t)FI__MAX_ELEMENTS)));
        fi__add_operand(l, &launch, count, &workspace, true);
    }
    FI__PUSH(l->job, l->launches, launch);
    return memrefs;
}

void fi__lower_call(fi__lowering *l, const fi__group *group) {
    fi__value node = group->anchor;
    fi__memref **outputs = FI__TOUCH(l->job, fi__memref *, l->calls, (uintptr_t)node->custom);
    if (!*outputs) {
        *outputs = fi__add_call(l, node);
        return;
    }
    fi__set_memref(&l->memrefs, node, *outputs + node->as.output);
    fi__copy_into(l, node, fi__destination(l, node));
    fi__last_launch(l)->origin = node->origin;
}
