/* Where one segment ends and the next begins. A checkpoint holds the current step and the binding
   of each live name, in terms of slots and constants alone. It says nothing of how the importer got
   there, so a loop comes back to checkpoints, and to plans, that it has met before. */
#include "import/importer.h"

#include "import/listing.h"
#include "reference/reference.h"

enum { FI__MOST_LISTED_NAMES = 64 }; /* before spilling begins */

typedef struct fi__checkpoint {
    int position;
    fi__key spilled_key;
    FI__ARRAY(fi__binding) live;
    fi__values nodes; /* by id, all that the bindings consist of */
} fi__checkpoint;

/* ---- Ending a segment ---- */

typedef struct fi__handover {
    fi__importer *im;
    fi__continuation *continuation;
    fi__graph *next;
    fi__table stored;    /* a computed value's key, to the INPUT that stands for it */
    fi__table holders;   /* by slot, how many live sequences share that append buffer */
    fi__table read_back; /* by slot */
    int free_slot;       /* none below it is */
} fi__handover;

/* Always the lowest, so that a loop's states alternate between the same few. */
static int fi__take_slot(fi__handover *h) {
    const fi__importer *im = h->im;
    while (fi__item_at(&im->taken_slots, h->free_slot)) h->free_slot++;
    if (h->free_slot == im->script->first_spill_slot)
        fi__fail(im->job, FI_ERROR_UNSUPPORTED,
                 "sequences hold more than %d separate tensors while the run waits for a value",
                 FI__SEQUENCE_SLOTS / 2);
    return h->free_slot++;
}

static int fi__store_in_slot(fi__handover *h, fi__value x) {
    int slot = fi__take_slot(h);
    fi__add_output(h->im->g, x, slot);
    return slot;
}

/* What stands for `x` in later segments. */
static fi__value fi__hand_over(fi__handover *h, fi__value x, bool becomes_data) {
    fi__job *job = h->im->job;
    if (x->primitive == FI__INPUT || !fi__count(x) || (x->is_constant && !becomes_data))
        return fi__transplant(h->next, x);
    fi__value input = (fi__value)fi__table_get(&h->stored, x->key);
    if (!input) input = fi__slot_value(h->next, fi__store_in_slot(h, x), x->type, &x->shape);
    /* Constants that are equal now are unlikely to stay so. */
    if (!x->is_constant) fi__table_put(job, &job->scratch, &h->stored, x->key, input);
    return input;
}

static void fi__add_readback(fi__handover *h, int slot, size_t bytes) {
    fi__readback readback = {slot, bytes};
    bool *needs_readback = FI__TOUCH(h->im->job, bool, h->read_back, slot);
    if (!*needs_readback) FI__PUSH(h->im->job, h->continuation->readbacks, readback);
    *needs_readback = true;
}

/* Whether its last append buffer is there, and is no other sequence's too. */
static bool fi__has_own_append_buffer(fi__handover *h, fi__sequence sequence) {
    int at = fi__last_append_buffer(sequence);
    return at >= 0 &&
           *FI__TOUCH(h->im->job, int, h->holders, sequence.items[at].append_buffer) == 1;
}

/* Moves the elements at a sequence's end to an append buffer, so that it stops looking longer. */
static fi__sequence fi__move_to_append_buffer(fi__handover *h, fi__sequence sequence) {
    fi__job *job = h->im->job;
    int first = fi__last_append_buffer(sequence) + 1;
    fi__sequence loose = {sequence.items + first, sequence.count - first, 0, false};
    fi__buffer_append append = FI__ZERO;
    append.starts_anew = !fi__has_own_append_buffer(h, sequence);
    h->im->g->shape_dependent = true;
    fi__value packed = fi__pack_elements(h->im->g, loose, &append.shapes);
    h->im->g->shape_dependent = false;
    sequence.count = first - !append.starts_anew;
    const fi__stack *bottom = &sequence.items[sequence.count];
    fi__stack append_buffer = {NULL, 1, 0, bottom->append_buffer, bottom->type, FI__ZERO};
    if (append.shapes.count == 1 && fi__same_shape(&bottom->shape, &loose.items->shape))
        append_buffer.shape = bottom->shape;
    if (append.starts_anew) append_buffer.append_buffer = fi__take_slot(h);
    append.append_buffer = append_buffer.append_buffer;
    append.from = fi__store_in_slot(h, packed);
    append.bytes = fi__bytes(packed);
    FI__PUSH(job, h->continuation->appends, append);
    sequence.has_grown = false;
    return fi__extended(job, sequence, append_buffer);
}

static fi__sequence fi__copy_sequence(fi__job *job, fi__arena *arena, fi__sequence sequence) {
    sequence.items = FI__COPY(job, arena, fi__stack, sequence.items, sequence.count);
    sequence.capacity = sequence.count;
    return sequence;
}

/* Or a sum of sizes would carry all its terms through every later segment. */
static void fi__fold_shape_arithmetic(fi__importer *im, fi__binding *binding) {
    fi__value x = binding->value;
    if (!x->is_constant || !x->input_count ||
        fi__count(x) > (fi__is_float(x->type) ? 1 : FI_MAX_RANK) || !fi__host_can_compute(im, x))
        return;
    binding->shape_dependent |= !x->is_weight;
    binding->value = fi__literal_like(im, x, fi__evaluate_constant(im->job, x), !x->is_weight);
}

static fi__binding fi__hand_over_binding(fi__handover *h, fi__binding binding) {
    fi__job *job = h->im->job;
    if (binding.value) {
        fi__value x = binding.value = fi__hand_over(h, binding.value, binding.becomes_data);
        if (binding.needs_readback) fi__add_readback(h, x->as.slot, fi__bytes(x));
        binding.shape_dependent &= x->is_constant;
    }
    if (binding.trim.length) {
        binding.trim.length = fi__hand_over(h, binding.trim.length, false);
        fi__add_readback(h, binding.trim.length->as.slot, sizeof(int64_t));
    }
    if (binding.sequence.has_grown &&
        (binding.becomes_data || fi__has_own_append_buffer(h, binding.sequence)))
        binding.sequence = fi__move_to_append_buffer(h, binding.sequence);
    binding.sequence = fi__copy_sequence(job, &job->scratch, binding.sequence);
    FI__EACH (fi__stack, stack, binding.sequence) {
        if (stack->value) stack->value = fi__hand_over(h, stack->value, binding.becomes_data);
        else if (binding.needs_readback) fi__add_readback(h, stack->append_buffer, 0);
    }
    binding.needs_readback = binding.becomes_data = false;
    return binding;
}

static fi__key fi__mix_value(fi__key key, fi__value x) {
    return x ? fi__mix(fi__mix(key, x->key), x->is_weight) : fi__mix(key, 0);
}

static fi__key fi__mix_binding(fi__key key, const fi__binding *binding) {
    int facts[] = {binding->name,      binding->kind,           binding->shape_dependent,
                   binding->trim.axis, binding->sequence.count, binding->sequence.has_grown};
    key = fi__mix_bytes(key, facts, sizeof facts);
    key = fi__mix_value(fi__mix_value(key, binding->value), binding->trim.length);
    FI__EACH (fi__stack, stack, binding->sequence) {
        int64_t form[] = {stack->count, stack->axis, stack->append_buffer, stack->type};
        key = fi__mix_bytes(fi__mix_value(key, stack->value), form, sizeof form);
        key = fi__mix_bytes(key, stack->shape.dims, (size_t)stack->shape.rank * sizeof(int64_t));
    }
    return key;
}

static void fi__list_live_names(fi__importer *im, fi__checkpoint *checkpoint) {
    for (size_t i = 0; i < im->bindings.capacity; i++) {
        const fi__binding *binding = (const fi__binding *)im->bindings.entries[i].item;
        if (!binding || !binding->kind) continue;
        const fi__name *life = &im->script->names->all[binding->name];
        if (life->producer < im->position && life->last_use >= im->position)
            FI__PUSH(im->job, checkpoint->live, *binding);
    }
    FI__SORT(checkpoint->live, fi__compare_ints);
}

const fi__continuation *fi__set_checkpoint(fi__importer *im) {
    fi__job *job = im->job;
    fi__continuation *continuation = FI__NEW(job, fi__continuation, 1);
    fi__checkpoint *checkpoint = FI__NEW(job, fi__checkpoint, 1);
    fi__handover h = {im, continuation, fi__graph_create(job, 0), FI__ZERO, FI__ZERO, FI__ZERO, 0};
    h.free_slot = fi__random_slot(im->script) + 1;
    fi__list_live_names(im, checkpoint);
    FI__EACH (fi__binding, binding, checkpoint->live)
        FI__EACH (fi__stack, stack, binding->sequence)
            ++*FI__TOUCH(job, int, h.holders, stack->append_buffer);
    continuation->key = fi__mix(1, (uint64_t)im->position);
    bool spills = im->spilled_key || checkpoint->live.count > FI__MOST_LISTED_NAMES;
    int listed = 0;
    FI__EACH (fi__binding, binding, checkpoint->live) {
        if (binding->value) fi__fold_shape_arithmetic(im, binding);
        if (spills && fi__try_spill(im, binding, continuation)) continue;
        checkpoint->live.items[listed] = fi__hand_over_binding(&h, *binding);
        continuation->key = fi__mix_binding(continuation->key, &checkpoint->live.items[listed++]);
    }
    checkpoint->live.count = listed;
    checkpoint->spilled_key = im->spilled_key;
    continuation->key = fi__mix(continuation->key, im->spilled_key);
    FI__EACH (fi__readback, readback, continuation->readbacks)
        continuation->key = fi__mix(continuation->key, (uint64_t)readback->slot);
    checkpoint->position = im->position;
    checkpoint->nodes = h.next->nodes;
    continuation->checkpoint = checkpoint;
    continuation->host = fi__finish_host_graph(im, &h.read_back);
    return continuation;
}

/* ---- Keeping it ---- */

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
    return fi__count(constant) > FI_MAX_RANK &&
           fi__constant(spare, constant->type, &constant->shape, constant->data)->key ==
               constant->key;
}

static void fi__point_into(const fi__values *nodes, fi__value *value) {
    if (*value) *value = nodes->items[(*value)->id];
}

static fi__values fi__keep_nodes(fi__job *job, fi__arena *arena, fi__values nodes) {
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
        if (node->primitive == FI__CONSTANT && !fi__is_borrowed(spare, node))
            node->data =
                fi__bytes(node) ? FI__COPY(job, arena, char, node->data, fi__bytes(node)) : "";
    }
    return kept;
}

static void fi__keep_host_graph(fi__job *job, fi__arena *arena, fi__host_graph *host) {
    fi__values nodes = FI__ZERO;
    FI__EACH (fi__host_node, node, host->nodes) FI__PUSH(job, nodes, node->value);
    nodes = fi__keep_nodes(job, arena, nodes);
    FI__KEEP_ITEMS(job, arena, fi__host_node, host->nodes);
    FI__KEEP_ITEMS(job, arena, fi__guard, host->guards);
    FI__KEEP_ITEMS(job, arena, fi__host_output, host->outputs);
    for (int id = 0; id < nodes.count; id++)
        host->nodes.items[id] = fi__host_node_for(job, arena, nodes.items[id]);
}

const fi__continuation *fi__keep_continuation(fi__job *job, fi__arena *arena,
                                              const fi__continuation *continuation) {
    if (!continuation) return NULL;
    fi__continuation *kept = FI__COPY(job, arena, fi__continuation, continuation, 1);
    fi__checkpoint *checkpoint = FI__COPY(job, arena, fi__checkpoint, continuation->checkpoint, 1);
    kept->checkpoint = checkpoint;
    FI__KEEP_ITEMS(job, arena, fi__buffer_append, kept->appends);
    FI__EACH (fi__buffer_append, append, kept->appends)
        FI__KEEP_ITEMS(job, arena, fi__shape_run, append->shapes);
    fi__keep_host_graph(job, arena, &kept->host);
    FI__KEEP_ITEMS(job, arena, fi__readback, kept->readbacks);
    FI__KEEP_ITEMS(job, arena, fi__spill, kept->spills);
    FI__KEEP_ITEMS(job, arena, fi__binding, checkpoint->live);
    checkpoint->nodes = fi__keep_nodes(job, arena, checkpoint->nodes);
    FI__EACH (fi__binding, binding, checkpoint->live) {
        fi__point_into(&checkpoint->nodes, &binding->value);
        fi__point_into(&checkpoint->nodes, &binding->trim.length);
        binding->sequence = fi__copy_sequence(job, arena, binding->sequence);
        FI__EACH (fi__stack, stack, binding->sequence)
            fi__point_into(&checkpoint->nodes, &stack->value);
    }
    return kept;
}

/* ---- Beginning the next ---- */

/* A value that was read back may differ in the next plan, and so may `binding` then. */
static fi__value fi__take_over(fi__importer *im, fi__value x, const fi__table *known,
                               fi__binding *binding) {
    const fi__blob *value =
        x->primitive == FI__INPUT ? (const fi__blob *)fi__item_at(known, x->as.slot) : NULL;
    if (value) {
        binding->shape_dependent = true;
        return fi__literal_like(im, x, value->bytes, true);
    }
    if (x->primitive == FI__INPUT) FI__TOUCH(im->job, bool, im->taken_slots, x->as.slot);
    return fi__transplant(im->g, x);
}

/* Once its shapes are known, an append buffer is tensors like any others. */
static void fi__take_over_sequence(fi__importer *im, const fi__table *known, fi__binding *binding) {
    fi__sequence sequence = {NULL, 0, 0, binding->sequence.has_grown};
    FI__EACH (fi__stack, kept, binding->sequence) {
        fi__stack stack = *kept;
        const fi__blob *shapes =
            stack.append_buffer ? (const fi__blob *)fi__item_at(known, stack.append_buffer) : NULL;
        if (stack.append_buffer) FI__TOUCH(im->job, bool, im->taken_slots, stack.append_buffer);
        else stack.value = fi__take_over(im, stack.value, known, binding);
        sequence = shapes ? fi__unpack_append_buffer(im->g, sequence, &stack, *shapes)
                          : fi__extended(im->job, sequence, stack);
    }
    binding->sequence = sequence;
}

void fi__resume(fi__importer *im, const fi__continuation *continuation,
                const fi__run_state *known) {
    fi__table by_slot = FI__ZERO;
    for (int i = 0; i < continuation->readbacks.count; i++)
        *FI__TOUCH(im->job, fi__blob, by_slot, continuation->readbacks.items[i].slot) =
            known->values.items[i];
    im->run = known;
    im->spilled_key = continuation->checkpoint->spilled_key;
    im->shapes_vary = true;
    im->position = continuation->checkpoint->position;
    FI__EACH (fi__binding, kept, continuation->checkpoint->live) {
        fi__binding binding = *kept;
        if (binding.value) binding.value = fi__take_over(im, binding.value, &by_slot, &binding);
        if (binding.trim.length) {
            binding.trim.length = fi__take_over(im, binding.trim.length, &by_slot, &binding);
            fi__apply_trim(im, &binding);
        }
        fi__take_over_sequence(im, &by_slot, &binding);
        fi__define(im, kept->name, binding);
    }
}
