/* Copying a continuation out of scratch memory, for a plan to keep. */
#include "import/checkpoint.h"

#include "import/listing.h"

typedef struct fi__keeper {
    fi__job *job;
    fi__recording *recording;
} fi__keeper;

static fi__size fi__kept_size(void *keeper, fi__size size) {
    const fi__keeper *k = (const fi__keeper *)keeper;
    return fi__keep_size(k->job, k->recording, size);
}

/* The step that made the node stays first. */
static const fi__origin *fi__keep_origin(fi__job *job, fi__arena *arena, const fi__origin *origin,
                                         fi__table *listed) {
    if (!origin) return NULL;
    const fi__origin *kept = FI__COPY(job, arena, fi__origin, fi__first_origin(origin), 1);
    fi__ints steps = fi__list_steps(job, origin, listed);
    for (int i = 0, maker = kept->step; i < steps.count; i++) {
        if (steps.items[i] == maker) continue;
        fi__origin one = {steps.items[i], NULL, NULL, NULL, NULL};
        fi__origin both = {-1, kept, FI__COPY(job, arena, fi__origin, &one, 1), NULL,
                           fi__first_origin(kept)};
        kept = FI__COPY(job, arena, fi__origin, &both, 1);
    }
    return kept;
}

/* A long constant that points into the model has the key of its address, and a literal has not. */
static bool fi__is_borrowed(fi__graph *spare, fi__value constant) {
    return fi__actual_count(constant) > FI_MAX_RANK &&
           fi__constant(spare, constant->type, &constant->shape, constant->data)->key ==
               constant->key;
}

static void fi__point_into(const fi__values *nodes, fi__value *value) {
    if (*value) *value = nodes->items[(*value)->id];
}

static fi__values fi__keep_nodes(fi__keeper *k, fi__values nodes) {
    fi__job *job = k->job;
    fi__arena *arena = k->recording->arena;
    fi__table listed = FI__ZERO;
    fi__graph *spare = fi__graph_create(job, 0);
    fi__values kept = {FI__KEEP(job, arena, fi__value, nodes.count), nodes.count, nodes.count};
    FI__EACH (fi__value, old, nodes) {
        fi__value node = kept.items[(*old)->id] = fi__copy_node(job, arena, *old);
        node->inputs = FI__KEEP(job, arena, fi__value, node->input_count);
        for (int i = 0; i < node->input_count; i++)
            node->inputs[i] = kept.items[(*old)->inputs[i]->id];
        node->origin = fi__keep_origin(job, arena, node->origin, &listed);
        fi__point_into(&kept, &node->base);
        size_t bytes = fi__actual_bytes(node);
        if (node->primitive == FI__CONSTANT && !fi__is_borrowed(spare, node))
            node->data = bytes ? FI__COPY(job, arena, char, node->data, bytes) : "";
        if (node->has_formulas) fi__change_sizes(node, fi__kept_size, k);
    }
    return kept;
}

/* No run evaluates its sizes, so they have a recording of their own. */
static const fi__checkpoint *fi__keep_checkpoint(fi__job *job, fi__arena *arena,
                                                 const fi__checkpoint *checkpoint) {
    fi__recording recording = {arena, FI__ZERO, FI__ZERO};
    fi__keeper keeper = {job, &recording};
    fi__transfer sizes = {NULL, fi__kept_size, &keeper, FI__ZERO};
    fi__checkpoint *kept = FI__COPY(job, arena, fi__checkpoint, checkpoint, 1);
    kept->spilled = fi__transfer_spilled(job, arena, &sizes, kept->spilled);
    kept->nodes = fi__keep_nodes(&keeper, kept->nodes);
    FI__KEEP_ITEMS(job, arena, fi__binding, kept->live);
    FI__EACH (fi__binding, binding, kept->live) {
        fi__point_into(&kept->nodes, &binding->value);
        fi__point_into(&kept->nodes, &binding->trim.length);
        FI__KEEP_ITEMS(job, arena, fi__stack, binding->sequence);
        FI__EACH (fi__stack, stack, binding->sequence) {
            fi__point_into(&kept->nodes, &stack->value);
            fi__transfer_stack(&sizes, stack);
        }
    }
    return kept;
}

static void fi__keep_append(fi__keeper *k, fi__buffer_append *append) {
    fi__transfer sizes = {NULL, fi__kept_size, k, FI__ZERO};
    append->bytes = fi__kept_size(k, append->bytes);
    FI__KEEP_ITEMS(k->job, k->recording->arena, fi__shape_run, append->shapes);
    FI__EACH (fi__shape_run, run, append->shapes) {
        run->count = fi__kept_size(k, run->count);
        fi__transfer_shape(&sizes, &run->shape);
    }
}

const fi__continuation *fi__keep_continuation(fi__job *job, fi__recording *recording,
                                              const fi__continuation *continuation) {
    if (!continuation) return NULL;
    fi__arena *arena = recording->arena;
    fi__keeper keeper = {job, recording};
    fi__continuation *kept = FI__COPY(job, arena, fi__continuation, continuation, 1);
    kept->host.nodes = fi__keep_nodes(&keeper, kept->host.nodes);
    FI__KEEP_ITEMS(job, arena, fi__guard, kept->host.guards);
    FI__KEEP_ITEMS(job, arena, fi__host_output, kept->host.outputs);
    FI__KEEP_ITEMS(job, arena, fi__buffer_append, kept->appends);
    FI__EACH (fi__buffer_append, append, kept->appends) fi__keep_append(&keeper, append);
    FI__KEEP_ITEMS(job, arena, fi__readback, kept->readbacks);
    FI__KEEP_ITEMS(job, arena, fi__spill, kept->spills);
    FI__KEEP_ITEMS(job, arena, fi__size, kept->carried);
    FI__EACH (fi__size, size, kept->carried) *size = fi__kept_size(&keeper, *size);
    kept->checkpoint = fi__keep_checkpoint(job, arena, kept->checkpoint);
    return kept;
}
