/* Beginning a segment at a checkpoint, with what has been read back since. */
#include "import/checkpoint.h"

/* One readback's result. */
typedef struct fi__fetched {
    fi__blob bytes;
    const fi__size *variables; /* NULL if it has none */
} fi__fetched;

typedef struct fi__takeover {
    fi__importer *im;
    fi__transfer transfer;
    fi__table fetched; /* by slot */
} fi__takeover;

static fi__size fi__take_over_size(void *variables, fi__size size) {
    return fi__restate(size, (const fi__size *)variables);
}

static fi__value fi__take_over(fi__takeover *t, fi__value x) {
    fi__importer *im = t->im;
    if (x->primitive != FI__INPUT) return fi__transfer_value(&t->transfer, x);
    const fi__fetched *fetched = (const fi__fetched *)fi__item_at(&t->fetched, x->as.slot);
    if (!fetched) {
        FI__TOUCH(im->job, bool, im->taken_slots, x->as.slot);
        return fi__transfer_value(&t->transfer, x);
    }
    fi__shape shape = x->shape;
    fi__transfer_shape(&t->transfer, &shape);
    return fetched->variables ? fi__formula_list(im->g, x->type, &shape, fetched->variables)
                              : fi__literal(im->g, x->type, &shape, fetched->bytes.bytes);
}

/* Once its shapes are known, an append buffer is tensors like any others. */
static fi__sequence fi__take_over_append_buffer(fi__takeover *t, fi__sequence sequence,
                                                const fi__stack *stack) {
    fi__importer *im = t->im;
    FI__TOUCH(im->job, bool, im->taken_slots, stack->append_buffer);
    const fi__fetched *fetched =
        (const fi__fetched *)fi__item_at(&t->fetched, stack->append_buffer);
    if (!fetched) return fi__extended(im->job, sequence, *stack);
    fi__shape_runs shapes = {(fi__shape_run *)fetched->bytes.bytes,
                             (int)(fetched->bytes.size / sizeof(fi__shape_run)), 0};
    fi__shape_run all = {fi__fixed(0), stack->shape};
    if (fetched->variables) {
        all.count = *fetched->variables;
        shapes.items = &all;
    }
    return fi__unpack_append_buffer(im->g, sequence, stack, shapes);
}

static fi__sequence fi__take_over_sequence(fi__takeover *t, fi__sequence kept) {
    fi__sequence sequence = {NULL, 0, 0, kept.has_grown};
    for (int i = 0; i < kept.count; i++) {
        fi__stack stack = kept.items[i];
        fi__transfer_stack(&t->transfer, &stack);
        if (stack.value) stack.value = fi__take_over(t, stack.value);
        sequence = stack.value ? fi__extended(t->im->job, sequence, stack)
                               : fi__take_over_append_buffer(t, sequence, &stack);
    }
    return sequence;
}

static void fi__take_over_binding(fi__takeover *t, fi__binding binding) {
    fi__importer *im = t->im;
    im->job->step = im->script->names->all[binding.name].producer + 1;
    if (binding.value) binding.value = fi__take_over(t, binding.value);
    if (binding.trim.length) binding.trim.length = fi__take_over(t, binding.trim.length);
    fi__apply_trim(im, &binding);
    binding.sequence = fi__take_over_sequence(t, binding.sequence);
    fi__define(im, binding.name, binding);
}

void fi__resume(fi__importer *im, const fi__continuation *continuation, const fi__run_state *known,
                const fi__size *variables) {
    fi__job *job = im->job;
    const fi__checkpoint *checkpoint = continuation->checkpoint;
    fi__takeover t = {im, {im->g, fi__take_over_size, (void *)variables, FI__ZERO}, FI__ZERO};
    for (int i = 0, used = continuation->carried.count; i < continuation->readbacks.count; i++) {
        const fi__readback *readback = &continuation->readbacks.items[i];
        fi__fetched *fetched = FI__TOUCH(job, fi__fetched, t.fetched, readback->slot);
        fetched->bytes = known->values.items[i];
        if (variables && readback->variable_count) fetched->variables = variables + used;
        used += readback->variable_count;
    }
    im->run = known;
    im->position = checkpoint->position;
    im->spilled = fi__transfer_spilled(job, &job->scratch, &t.transfer, checkpoint->spilled);
    FI__EACH (fi__binding, binding, checkpoint->live) fi__take_over_binding(&t, *binding);
}
