/* Ending a segment: all that is live goes into slots, and is listed in a checkpoint. */
#include "import/checkpoint.h"

#include "import/listing.h"
#include "reference/reference.h"

enum { FI__MOST_LISTED_NAMES = 64 }; /* before spilling begins */

typedef struct fi__handover {
    fi__importer *im;
    fi__continuation *continuation;
    fi__transfer transfer; /* to the checkpoint's nodes */
    fi__carrier carrier;
    fi__table wholes;    /* by a size's key, the variable that stands for all of it */
    fi__table stored;    /* a computed value's key, to the INPUT that stands for it */
    fi__table holders;   /* by slot, how many live sequences share that append buffer */
    fi__table read_back; /* by slot */
    int free_slot;       /* none below it is */
} fi__handover;

/* ---- Sizes and tensors ---- */

static fi__size fi__carry_whole(fi__handover *h, fi__size size) {
    fi__sizes *carried = &h->carrier.atoms;
    fi__size *variable = FI__TOUCH(h->im->job, fi__size, h->wholes, fi__mix_size(0, size));
    if (fi__is_fixed(*variable)) {
        fi__interval bounds = {fi__least(size), fi__most(size)};
        *variable = fi__new_variable(h->carrier.tape, carried->count, size.value, bounds);
        FI__PUSH(h->im->job, *carried, size);
    }
    return *variable;
}

/* In a loop each size is a variable of its own. One that grows would otherwise be t + 1, then
   t + 2, and so on, and no checkpoint would recur. */
static fi__size fi__hand_over_size(void *handover, fi__size size) {
    fi__handover *h = (fi__handover *)handover;
    if (fi__is_fixed(size)) return fi__simplified(size);
    return fi__is_in_loop(h->im) ? fi__carry_whole(h, size) : fi__carry(&h->carrier, size);
}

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
    if (x->primitive == FI__INPUT || fi__is_empty(x) || (x->is_constant && !becomes_data))
        return fi__transfer_value(&h->transfer, x);
    fi__value input = (fi__value)fi__table_get(&h->stored, x->key);
    if (input) return input;
    fi__shape shape = x->shape;
    fi__transfer_shape(&h->transfer, &shape);
    input = fi__slot_value(h->transfer.to, fi__store_in_slot(h, x), x->type, &shape);
    /* Constants that are equal now are unlikely to stay so. */
    if (!x->is_constant) fi__table_put(job, &job->scratch, &h->stored, x->key, input);
    return input;
}

/* ---- Readbacks ---- */

static void fi__add_readback(fi__handover *h, fi__readback readback, int name) {
    bool *is_listed = FI__TOUCH(h->im->job, bool, h->read_back, readback.slot);
    readback.tensor = h->im->script->names->all[name].text;
    if (!*is_listed) FI__PUSH(h->im->job, h->continuation->readbacks, readback);
    *is_listed = true;
}

/* As fi__hand_over, but the next segment will know its elements. Its shape is fixed. */
static fi__value fi__hand_over_known(fi__handover *h, fi__value x, int name) {
    fi__importer *im = h->im;
    fi__value input = fi__hand_over(h, x, true);
    fi__readback readback = {input->as.slot, x->type, fi__actual_bytes(x), 0, NULL, false};
    if (fi__may_hold_sizes(x)) readback.variable_count = (int)fi__actual_count(x);
    readback.waits = readback.slot >= fi__state_slot(im->script, 0) &&
                     !(fi__is_in_loop(im) && fi__host_can_compute(im, x));
    fi__add_readback(h, readback, name);
    return input;
}

/* ---- Sequences ---- */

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
    fi__value packed = fi__pack_elements(h->im->g, loose, &append.shapes);
    sequence.count = first - !append.starts_anew;
    const fi__stack *bottom = &sequence.items[sequence.count];
    fi__stack append_buffer = FI__ZERO;
    append_buffer.count = fi__fixed(1);
    append_buffer.type = bottom->type;
    append_buffer.is_ragged = bottom->is_ragged || append.shapes.count > 1 ||
                              !fi__surely_same_shape(&bottom->shape, &loose.items->shape);
    if (!append_buffer.is_ragged) append_buffer.shape = bottom->shape;
    append_buffer.append_buffer = append.starts_anew ? fi__take_slot(h) : bottom->append_buffer;
    append.append_buffer = append_buffer.append_buffer;
    append.from = fi__store_in_slot(h, packed);
    append.bytes = fi__bytes(packed);
    FI__PUSH(job, h->continuation->appends, append);
    sequence.has_grown = false;
    return fi__extended(job, sequence, append_buffer);
}

static fi__sequence fi__hand_over_sequence(fi__handover *h, const fi__binding *binding) {
    fi__job *job = h->im->job;
    fi__sequence sequence = binding->sequence;
    if (sequence.has_grown && (binding->becomes_data || fi__has_own_append_buffer(h, sequence)))
        sequence = fi__move_to_append_buffer(h, sequence);
    FI__KEEP_ITEMS(job, &job->scratch, fi__stack, sequence);
    FI__EACH (fi__stack, stack, sequence) {
        fi__transfer_stack(&h->transfer, stack);
        fi__readback shapes = {stack->append_buffer, stack->type, 0,
                               !stack->is_ragged,    NULL,        false};
        if (stack->value) stack->value = fi__hand_over(h, stack->value, binding->becomes_data);
        else if (binding->needs_readback) fi__add_readback(h, shapes, binding->name);
    }
    return sequence;
}

/* ---- Bindings ---- */

/* Or a sum of sizes would carry all its terms through every later segment. */
static fi__value fi__fold_short_constant(fi__importer *im, fi__value x) {
    if (!x->is_constant || !x->input_count) return x;
    if (x->is_symbolic) {
        const fi__size *elements = fi__short_elements(im, x);
        return elements ? fi__formula_list(im->g, x->type, &x->shape, elements) : x;
    }
    if (fi__actual_count(x) > (fi__is_float(x->type) ? 1 : FI_MAX_RANK) ||
        !fi__host_can_compute(im, x))
        return x;
    return fi__literal(im->g, x->type, &x->shape, fi__evaluate_constant(im->job, x));
}

static fi__binding fi__hand_over_binding(fi__handover *h, fi__binding binding) {
    if (binding.value)
        binding.value = binding.needs_readback
                            ? fi__hand_over_known(h, binding.value, binding.name)
                            : fi__hand_over(h, binding.value, binding.becomes_data);
    if (binding.trim.length)
        binding.trim.length = fi__hand_over_known(h, binding.trim.length, binding.name);
    binding.sequence = fi__hand_over_sequence(h, &binding);
    binding.needs_readback = binding.becomes_data = false;
    return binding;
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

static void fi__hand_over_live_names(fi__handover *h, fi__checkpoint *checkpoint) {
    fi__importer *im = h->im;
    fi__list_live_names(im, checkpoint);
    fi__ask_for_later_sizes(im, checkpoint->live.items, checkpoint->live.count);
    FI__EACH (fi__binding, binding, checkpoint->live)
        FI__EACH (fi__stack, stack, binding->sequence)
            ++*FI__TOUCH(im->job, int, h->holders, stack->append_buffer);
    bool spills = im->spilled.key || checkpoint->live.count > FI__MOST_LISTED_NAMES;
    int listed = 0;
    FI__EACH (fi__binding, binding, checkpoint->live) {
        if (binding->value) binding->value = fi__fold_short_constant(im, binding->value);
        if (spills && fi__try_spill(im, binding, h->continuation)) continue;
        checkpoint->live.items[listed++] = fi__hand_over_binding(h, *binding);
    }
    checkpoint->live.count = listed;
}

/* ---- The checkpoint ---- */

static fi__key fi__mix_value(fi__key key, fi__value x) { return fi__mix(key, x ? x->key : 0); }

static fi__key fi__mix_binding(fi__key key, const fi__binding *binding) {
    int facts[] = {binding->name, binding->kind, binding->trim.axis, binding->sequence.count,
                   binding->sequence.has_grown};
    key = fi__mix_bytes(key, facts, sizeof facts);
    key = fi__mix_value(fi__mix_value(key, binding->value), binding->trim.length);
    FI__EACH (fi__stack, stack, binding->sequence) {
        int form[] = {stack->axis, stack->append_buffer, stack->type, stack->shape.rank,
                      stack->is_ragged};
        key = fi__mix_bytes(fi__mix_value(key, stack->value), form, sizeof form);
        key = fi__mix_sizes(fi__mix_size(key, stack->count), stack->shape.dims, stack->shape.rank);
    }
    return key;
}

static fi__key fi__key_of_continuation(const fi__continuation *continuation) {
    const fi__checkpoint *checkpoint = continuation->checkpoint;
    fi__key key = fi__mix(fi__mix(1, (uint64_t)checkpoint->position), checkpoint->spilled.key);
    FI__EACH (fi__binding, binding, checkpoint->live) key = fi__mix_binding(key, binding);
    FI__EACH (fi__spilled_size, held, checkpoint->spilled.sizes)
        if (held->holders) key = fi__mix_size(key, held->size);
    FI__EACH (fi__readback, readback, continuation->readbacks)
        key = fi__mix(key, (uint64_t)readback->slot);
    return fi__mix(key, (uint64_t)continuation->carried.count);
}

const fi__continuation *fi__set_checkpoint(fi__importer *im) {
    fi__job *job = im->job;
    const fi__script *script = im->script;
    fi__continuation *continuation = FI__NEW(job, fi__continuation, 1);
    fi__checkpoint *checkpoint = FI__NEW(job, fi__checkpoint, 1);
    fi__handover h = FI__ZERO;
    fi__transfer transfer = {fi__graph_create(job, 0), fi__hand_over_size, &h, FI__ZERO};
    h.im = im;
    h.continuation = continuation;
    h.transfer = transfer;
    h.carrier.tape = fi__new_tape(job, &job->scratch);
    h.free_slot = fi__random_slot(script) + 1;
    fi__hand_over_live_names(&h, checkpoint);
    checkpoint->position = im->position;
    checkpoint->spilled = fi__transfer_spilled(job, &job->scratch, &h.transfer, im->spilled);
    checkpoint->nodes = h.transfer.to->nodes;
    continuation->node =
        im->position < script->step_count ? script->steps[im->position].node_index : -1;
    continuation->checkpoint = checkpoint;
    continuation->carried = h.carrier.atoms;
    continuation->key = fi__key_of_continuation(continuation);
    continuation->host = fi__finish_host_graph(im, &h.read_back);
    return continuation;
}
