/* A formula means nothing on another tape, and nor does a key that was made from it. So what enters
   or leaves a checkpoint is made anew, with other sizes. */
#include "import/checkpoint.h"

static fi__value fi__transferred(const fi__transfer *t, fi__value x) {
    return (fi__value)fi__table_get(&t->copies, x->key);
}

static bool fi__was_transferred(fi__value x, const void *transfer) {
    return fi__transferred((const fi__transfer *)transfer, x) != NULL;
}

static fi__value fi__with_other_sizes(const fi__transfer *t, fi__value x, fi__value *inputs) {
    fi__graph *g = t->to;
    fi__value draft = fi__copy_node(g->job, &g->job->scratch, x);
    draft->inputs = inputs;
    fi__change_sizes(draft, t->change, t->data);
    if (x->primitive == FI__FORMULA) return fi__formula_value(g, x->type, draft->as.formula);
    return fi__finish(g, draft);
}

/* Of a node whose inputs have been. */
static fi__value fi__transfer_node(const fi__transfer *t, fi__value x) {
    fi__graph *g = t->to;
    fi__value *inputs = FI__NEW(g->job, fi__value, x->input_count);
    for (int i = 0; i < x->input_count; i++) inputs[i] = fi__transferred(t, x->inputs[i]);
    int fresh_id = g->nodes.count;
    g->partition = x->partition;
    fi__value copy = x->has_formulas ? fi__with_other_sizes(t, x, inputs) : fi__clone(g, x, inputs);
    g->partition = 0;
    if (copy->id == fresh_id) copy->origin = x->origin;
    return copy;
}

fi__value fi__transfer_value(fi__transfer *t, fi__value x) {
    fi__job *job = t->to->job;
    if (fi__transferred(t, x)) return fi__transferred(t, x);
    fi__values nodes = fi__dependencies(job, x, fi__was_transferred, t);
    FI__EACH (fi__value, node, nodes)
        fi__table_put(job, &job->scratch, &t->copies, (*node)->key, fi__transfer_node(t, *node));
    return fi__transferred(t, x);
}

void fi__transfer_shape(const fi__transfer *t, fi__shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        shape->dims[axis] = t->change(t->data, shape->dims[axis]);
}

void fi__transfer_stack(const fi__transfer *t, fi__stack *stack) {
    stack->count = t->change(t->data, stack->count);
    fi__transfer_shape(t, &stack->shape);
}

fi__spilled fi__transfer_spilled(fi__job *job, fi__arena *arena, const fi__transfer *t,
                                 fi__spilled spilled) {
    FI__KEEP_ITEMS(job, arena, fi__spilled_size, spilled.sizes);
    spilled.sizes.capacity = spilled.sizes.count;
    FI__EACH (fi__spilled_size, held, spilled.sizes) held->size = t->change(t->data, held->size);
    return spilled;
}
