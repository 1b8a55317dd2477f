/* Where one segment ends and the next begins. A checkpoint holds the step at hand and what each
   live name means, in terms of slots and constants alone. It says nothing of how the importer got
   there, so a loop comes back to checkpoints, and to plans, that it has met before. */
#include "import/importer.h"

#include "import/listing.h"
#include "reference/reference.h"

#include <stdlib.h>

typedef struct fi__checkpoint {
    int position;
    FI__ARRAY(fi__binding) live;
    fi__values nodes; /* by id, all that the meanings consist of */
} fi__checkpoint;

/* ---- Ending a segment ---- */

typedef struct fi__handover {
    fi__importer *im;
    fi__continuation *continuation;
    fi__graph *next;
    fi__table stored;  /* a computed value's key, to the INPUT that stands for it */
    fi__table holders; /* by slot, how many live sequences share that append buffer */
    fi__table asked;   /* by slot */
    int free_slot;     /* none below it is */
} fi__handover;

/* Always the lowest, so that a loop's states alternate between the same few. */
static int fi__take_slot(fi__handover *h) {
    const fi__importer *im = h->im;
    while (fi__item_at(&im->taken_slots, h->free_slot)) h->free_slot++;
    if (h->free_slot == im->script->slot_count)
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

static void fi__ask(fi__handover *h, int slot, size_t bytes, bool is_of_append_buffer) {
    fi__question question = {slot, bytes, is_of_append_buffer};
    bool *is_asked = FI__TOUCH(h->im->job, bool, h->asked, slot);
    if (!*is_asked) FI__PUSH(h->im->job, h->continuation->questions, question);
    *is_asked = true;
}

/* Whether its last append buffer is there, and is no other sequence's too. */
static bool fi__has_own_append_buffer(fi__handover *h, fi__sequence sequence) {
    int at = fi__last_append_buffer(sequence);
    return at >= 0 &&
           *FI__TOUCH(h->im->job, int, h->holders, sequence.items[at].append_buffer) == 1;
}

/* Moves the elements at a sequence's end to an append buffer, so that it stops looking longer. */
static fi__sequence fi__append_buffer_up(fi__handover *h, fi__sequence sequence) {
    fi__job *job = h->im->job;
    int first = fi__last_append_buffer(sequence) + 1;
    fi__sequence loose = {sequence.items + first, sequence.count - first, 0, false};
    fi__deposit deposit = FI__ZERO;
    deposit.is_first = !fi__has_own_append_buffer(h, sequence);
    h->im->g->shape_dependent = true;
    fi__value packed = fi__pack_tiers(h->im->g, loose, &deposit.tiers);
    h->im->g->shape_dependent = false;
    sequence.count = first - !deposit.is_first;
    const fi__stretch *bottom = &sequence.items[sequence.count];
    fi__stretch append_buffer = {NULL, 1, 0, bottom->append_buffer, bottom->type, FI__ZERO};
    if (deposit.tiers.count == 1 && fi__same_shape(&bottom->shape, &loose.items->shape))
        append_buffer.shape = bottom->shape;
    if (deposit.is_first) append_buffer.append_buffer = fi__take_slot(h);
    deposit.append_buffer = append_buffer.append_buffer;
    deposit.from = fi__store_in_slot(h, packed);
    deposit.bytes = fi__bytes(packed);
    FI__PUSH(job, h->continuation->deposits, deposit);
    sequence.has_grown = false;
    return fi__extended(job, sequence, append_buffer);
}

static fi__sequence fi__copy_sequence(fi__job *job, fi__arena *arena, fi__sequence sequence) {
    sequence.items = FI__COPY(job, arena, fi__stretch, sequence.items, sequence.count);
    sequence.capacity = sequence.count;
    return sequence;
}

/* Or a sum of sizes would carry all its terms through every later segment. */
static void fi__fold_shape_arithmetic(fi__importer *im, fi__meaning *meaning) {
    fi__value x = meaning->value;
    if (!x->is_constant || !x->input_count ||
        fi__count(x) > (fi__is_float(x->type) ? 1 : FI_MAX_RANK) || !fi__can_follow(im, x))
        return;
    meaning->follows_shapes |= !x->is_weight;
    meaning->value = fi__literal_like(im, x, fi__evaluate_constant(im->job, x), !x->is_weight);
}

static fi__meaning fi__hand_over_meaning(fi__handover *h, fi__meaning meaning) {
    fi__job *job = h->im->job;
    if (meaning.value) {
        fi__fold_shape_arithmetic(h->im, &meaning);
        fi__value x = meaning.value = fi__hand_over(h, meaning.value, meaning.becomes_data);
        if (meaning.is_asked) fi__ask(h, x->as.slot, fi__bytes(x), false);
        meaning.follows_shapes &= x->is_constant;
    }
    if (meaning.trim.length) {
        meaning.trim.length = fi__hand_over(h, meaning.trim.length, false);
        fi__ask(h, meaning.trim.length->as.slot, sizeof(int64_t), false);
    }
    if (meaning.sequence.has_grown &&
        (meaning.becomes_data || fi__has_own_append_buffer(h, meaning.sequence)))
        meaning.sequence = fi__append_buffer_up(h, meaning.sequence);
    meaning.sequence = fi__copy_sequence(job, &job->scratch, meaning.sequence);
    FI__EACH (fi__stretch, stretch, meaning.sequence) {
        if (stretch->value) stretch->value = fi__hand_over(h, stretch->value, meaning.becomes_data);
        else if (meaning.is_asked) fi__ask(h, stretch->append_buffer, 0, true);
    }
    meaning.is_asked = meaning.becomes_data = false;
    return meaning;
}

static fi__key fi__mix_value(fi__key key, fi__value x) {
    return x ? fi__mix(fi__mix(key, x->key), x->is_weight) : fi__mix(key, 0);
}

static fi__key fi__mix_binding(fi__key key, const fi__binding *binding) {
    const fi__meaning *meaning = &binding->meaning;
    int facts[] = {binding->name,      meaning->kind,           meaning->follows_shapes,
                   meaning->trim.axis, meaning->sequence.count, meaning->sequence.has_grown};
    key = fi__mix_bytes(key, facts, sizeof facts);
    key = fi__mix_value(fi__mix_value(key, meaning->value), meaning->trim.length);
    FI__EACH (fi__stretch, stretch, meaning->sequence) {
        int64_t form[] = {stretch->count, stretch->axis, stretch->append_buffer, stretch->type};
        key = fi__mix_bytes(fi__mix_value(key, stretch->value), form, sizeof form);
        key =
            fi__mix_bytes(key, stretch->shape.dims, (size_t)stretch->shape.rank * sizeof(int64_t));
    }
    return key;
}

static int fi__compare_names(const void *a, const void *b) {
    return ((const fi__binding *)a)->name - ((const fi__binding *)b)->name;
}

static void fi__list_live_names(fi__importer *im, fi__checkpoint *checkpoint) {
    for (size_t i = 0; i < im->bindings.capacity; i++) {
        const fi__binding *binding = (const fi__binding *)im->bindings.entries[i].item;
        if (!binding || !binding->meaning.kind) continue;
        const fi__name *life = &im->script->names->all[binding->name];
        if (life->producer < im->position && life->last_use >= im->position)
            FI__PUSH(im->job, checkpoint->live, *binding);
    }
    if (checkpoint->live.count)
        qsort(checkpoint->live.items, (size_t)checkpoint->live.count, sizeof(fi__binding),
              fi__compare_names);
}

const fi__continuation *fi__set_checkpoint(fi__importer *im) {
    fi__job *job = im->job;
    fi__continuation *continuation = FI__NEW(job, fi__continuation, 1);
    fi__checkpoint *checkpoint = FI__NEW(job, fi__checkpoint, 1);
    fi__handover h = FI__ZERO;
    h.im = im;
    h.continuation = continuation;
    h.next = fi__graph_create(job, 0);
    h.free_slot = fi__random_slot(im->script) + 1;
    fi__list_live_names(im, checkpoint);
    FI__EACH (fi__binding, binding, checkpoint->live)
        FI__EACH (fi__stretch, stretch, binding->meaning.sequence)
            ++*FI__TOUCH(job, int, h.holders, stretch->append_buffer);
    continuation->key = fi__mix(1, (uint64_t)im->position);
    FI__EACH (fi__binding, binding, checkpoint->live) {
        binding->meaning = fi__hand_over_meaning(&h, binding->meaning);
        continuation->key = fi__mix_binding(continuation->key, binding);
    }
    FI__EACH (fi__question, question, continuation->questions)
        continuation->key = fi__mix(continuation->key, (uint64_t)question->slot);
    checkpoint->position = im->position;
    checkpoint->nodes = h.next->nodes;
    continuation->checkpoint = checkpoint;
    continuation->shadow = fi__finish_shadow(im, &h.asked);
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

#define FI__KEEP_ITEMS(job, arena, T, array)                                                       \
    ((array).items = FI__COPY(job, arena, T, (array).items, (array).count))

static void fi__keep_shadow(fi__job *job, fi__arena *arena, fi__shadow *shadow) {
    fi__values nodes = FI__ZERO;
    FI__EACH (fi__shadow_node, node, shadow->nodes) FI__PUSH(job, nodes, node->value);
    nodes = fi__keep_nodes(job, arena, nodes);
    FI__KEEP_ITEMS(job, arena, fi__shadow_node, shadow->nodes);
    FI__KEEP_ITEMS(job, arena, fi__guard, shadow->guards);
    FI__KEEP_ITEMS(job, arena, fi__shadow_output, shadow->outputs);
    for (int id = 0; id < nodes.count; id++)
        shadow->nodes.items[id] = fi__shadow_node_for(job, arena, nodes.items[id]);
}

const fi__continuation *fi__keep_continuation(fi__job *job, fi__arena *arena,
                                              const fi__continuation *continuation) {
    if (!continuation) return NULL;
    fi__continuation *kept = FI__COPY(job, arena, fi__continuation, continuation, 1);
    fi__checkpoint *checkpoint = FI__COPY(job, arena, fi__checkpoint, continuation->checkpoint, 1);
    kept->checkpoint = checkpoint;
    FI__KEEP_ITEMS(job, arena, fi__deposit, kept->deposits);
    FI__EACH (fi__deposit, deposit, kept->deposits)
        FI__KEEP_ITEMS(job, arena, fi__tier, deposit->tiers);
    fi__keep_shadow(job, arena, &kept->shadow);
    FI__KEEP_ITEMS(job, arena, fi__question, kept->questions);
    FI__KEEP_ITEMS(job, arena, fi__binding, checkpoint->live);
    checkpoint->nodes = fi__keep_nodes(job, arena, checkpoint->nodes);
    FI__EACH (fi__binding, binding, checkpoint->live) {
        fi__meaning *meaning = &binding->meaning;
        fi__point_into(&checkpoint->nodes, &meaning->value);
        fi__point_into(&checkpoint->nodes, &meaning->trim.length);
        meaning->sequence = fi__copy_sequence(job, arena, meaning->sequence);
        FI__EACH (fi__stretch, stretch, meaning->sequence)
            fi__point_into(&checkpoint->nodes, &stretch->value);
    }
    return kept;
}

/* ---- Beginning the next ---- */

static const char *fi__answer_for(const fi__table *answers, int slot) {
    const char *const *answer = (const char *const *)fi__item_at(answers, slot);
    return answer ? *answer : NULL;
}

/* An answer may differ in the next plan, and so may `meaning` then. */
static fi__value fi__take_over(fi__importer *im, fi__value x, const fi__table *answers,
                               fi__meaning *meaning) {
    const char *answer = x->primitive == FI__INPUT ? fi__answer_for(answers, x->as.slot) : NULL;
    if (answer) {
        meaning->follows_shapes = true;
        return fi__literal_like(im, x, answer, true);
    }
    if (x->primitive == FI__INPUT) FI__TOUCH(im->job, bool, im->taken_slots, x->as.slot);
    return fi__transplant(im->g, x);
}

/* Once its tiers are known, an append buffer is tensors like any others. */
static void fi__take_over_sequence(fi__importer *im, const fi__table *answers,
                                   fi__meaning *meaning) {
    fi__sequence sequence = {NULL, 0, 0, meaning->sequence.has_grown};
    FI__EACH (fi__stretch, kept, meaning->sequence) {
        fi__stretch stretch = *kept;
        const char *tiers =
            stretch.append_buffer ? fi__answer_for(answers, stretch.append_buffer) : NULL;
        if (stretch.append_buffer) FI__TOUCH(im->job, bool, im->taken_slots, stretch.append_buffer);
        else stretch.value = fi__take_over(im, stretch.value, answers, meaning);
        sequence = tiers ? fi__unpack_append_buffer(im->g, sequence, &stretch, tiers)
                         : fi__extended(im->job, sequence, stretch);
    }
    meaning->sequence = sequence;
}

void fi__resume(fi__importer *im, const fi__continuation *continuation, const char *answers) {
    fi__table by_slot = FI__ZERO;
    FI__EACH (fi__question, question, continuation->questions) {
        *FI__TOUCH(im->job, const char *, by_slot, question->slot) = answers;
        answers += fi__answer_bytes(question, answers);
    }
    im->position = continuation->checkpoint->position;
    FI__EACH (fi__binding, binding, continuation->checkpoint->live) {
        fi__meaning meaning = binding->meaning;
        if (meaning.value) meaning.value = fi__take_over(im, meaning.value, &by_slot, &meaning);
        if (meaning.trim.length) {
            meaning.trim.length = fi__take_over(im, meaning.trim.length, &by_slot, &meaning);
            fi__apply_trim(im, &meaning);
        }
        fi__take_over_sequence(im, &by_slot, &meaning);
        fi__define(im, binding->name, meaning);
    }
}
