/* A custom operator on the CPU, through the user's own reference. */
#include "reference/node.h"

/* The elements of `x` as a tensor of the shape of `like`, in scratch memory. */
static void *fi__broadcast_copy(fi__job *job, fi__value x, const void *in, fi__value like) {
    int64_t count = fi__actual_count(like);
    size_t width = fi_type_size(x->type);
    void *copy = fi__allocate(job, &job->scratch, (size_t)count, width);
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &like->shape))
        fi__copy_element(width, copy, p.index, in, fi__element_index(x, p.at));
    return copy;
}

void fi__reference_custom(fi__job *job, fi__value node, const void *const *in, void *out) {
    const fi__custom *custom = node->custom;
    if (!custom->definition->reference)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "this custom operator has no reference for the CPU");
    fi__scratch_scope scratch_scope;
    fi__begin_scratch_scope(job, &scratch_scope);
    fi_custom_call call = custom->call;
    fi_tensor *inputs = FI__COPY(job, &job->scratch, fi_tensor, call.inputs, call.input_count);
    call.inputs = inputs;
    call.outputs = FI__COPY(job, &job->scratch, fi_tensor, call.outputs, call.output_count);
    for (int i = 0, taken = 0; i < call.input_count; i++) {
        if (!fi_tensor_bytes(&inputs[i])) continue;
        /* A copy, since weights may be misaligned. */
        fi__value x = node->inputs[taken];
        fi__value like = node->primitive == FI__MAP ? node : x;
        inputs[i].data = fi__broadcast_copy(job, x, in[taken++], like);
        inputs[i].rank = fi__rank(like);
        for (int axis = 0; axis < FI_MAX_RANK; axis++)
            inputs[i].shape[axis] = fi__actual_dim(like, axis);
    }
    int own = node->primitive == FI__CALL ? node->as.output : 0;
    for (int i = 0; i < call.output_count; i++)
        call.outputs[i].data =
            i == own ? out : FI__NEW(job, char, fi_tensor_bytes(&call.outputs[i]));
    call.workspace = FI__NEW(job, char, call.workspace_bytes);
    const char *fault = custom->definition->reference(&call);
    if (fault) fi__fail(job, FI_ERROR_INPUT, "%s", fault);
    fi__undo(job);
}
