/* Where one segment ends and the next begins. A bookmark holds the step at hand and what each live
   name means, in terms of slots and constants alone. It says nothing of how the importer got there,
   so a loop comes back to bookmarks, and to plans, that it has met before. */
#include "import/importer.h"

typedef struct fi__binding {
    int name;
    fi__meaning meaning;
} fi__binding;

typedef struct fi__bookmark {
    int position;
    FI__ARRAY(fi__binding) live;
    fi__values nodes; /* by id, all that the meanings consist of */
} fi__bookmark;

/* ---- Ending a segment ---- */

typedef struct fi__handover {
    fi__importer *im;
    fi__sequel *sequel;
    fi__graph *next;
    fi__table stored; /* a computed value's key, to the INPUT that stands for it */
    int *holders;     /* by slot, how many live sequences share that pile */
    bool *is_asked;   /* by slot */
    int free_slot;    /* none below it is */
} fi__handover;

/* Always the lowest, so that a loop's states alternate between the same few. */
static int fi__take_slot(fi__handover *h) {
    const fi__importer *im = h->im;
    while (h->free_slot < im->script->slot_count && im->is_slot_taken[h->free_slot]) h->free_slot++;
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

static void fi__ask(fi__handover *h, int slot, size_t bytes, bool is_height) {
    fi__question question = {slot, bytes, is_height};
    if (!h->is_asked[slot]) FI__PUSH(h->im->job, h->sequel->questions, question);
    h->is_asked[slot] = true;
}

/* Moves the like elements at a sequence's end to a pile, so that it stops looking longer. */
static fi__sequence fi__pile_up(fi__handover *h, fi__sequence sequence) {
    fi__job *job = h->im->job;
    fi__stretch pile = sequence.items[sequence.count - 1];
    int first = sequence.count;
    while (first && !sequence.items[first - 1].pile &&
           fi__are_alike(&sequence.items[first - 1], &pile))
        first--;
    fi__sequence tail = {sequence.items + first, sequence.count - first, 0, false};
    /* A slot has no shape. With no new axis, each element can be written straight into it. */
    h->im->g->shape_dependent = true;
    fi__value rows = fi__join_elements(h->im->g, tail.items, tail.count, 0, !pile.shape.rank);
    h->im->g->shape_dependent = false;
    const fi__stretch *before = first ? &sequence.items[first - 1] : NULL;
    bool is_first = !before || !fi__are_alike(before, &pile) || h->holders[before->pile] > 1;
    pile.value = NULL;
    pile.count = 1;
    pile.axis = 0;
    pile.pile = is_first ? fi__take_slot(h) : before->pile;
    fi__deposit deposit = {fi__store_in_slot(h, rows), pile.pile, fi__sequence_length(tail),
                           (size_t)fi__elements(&pile.shape) * fi_type_size(pile.type), is_first};
    FI__PUSH(job, h->sequel->deposits, deposit);
    sequence.count = first - !is_first;
    sequence = fi__extended(job, sequence, pile);
    sequence.has_grown = false;
    return sequence;
}

static fi__sequence fi__copy_sequence(fi__job *job, fi__arena *arena, fi__sequence sequence) {
    sequence.items = FI__COPY(job, arena, fi__stretch, sequence.items, sequence.count);
    sequence.capacity = sequence.count;
    return sequence;
}

static fi__meaning fi__hand_over_meaning(fi__handover *h, fi__meaning meaning) {
    fi__job *job = h->im->job;
    if (meaning.value) {
        fi__value x = meaning.value = fi__hand_over(h, meaning.value, meaning.becomes_data);
        if (meaning.is_asked) fi__ask(h, x->as.slot, fi__bytes(x), false);
        meaning.follows_shapes &= x->is_constant;
    }
    if (meaning.trim.length) {
        meaning.trim.length = fi__hand_over(h, meaning.trim.length, false);
        fi__ask(h, meaning.trim.length->as.slot, sizeof(int64_t), false);
    }
    if (meaning.becomes_data && meaning.sequence.has_grown)
        meaning.sequence = fi__pile_up(h, meaning.sequence);
    meaning.sequence = fi__copy_sequence(job, &job->scratch, meaning.sequence);
    FI__EACH (fi__stretch, stretch, meaning.sequence) {
        if (stretch->value) stretch->value = fi__hand_over(h, stretch->value, meaning.becomes_data);
        else if (meaning.is_asked) fi__ask(h, stretch->pile, sizeof(int64_t), true);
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
        int64_t form[] = {stretch->count, stretch->axis, stretch->pile, stretch->type};
        key = fi__mix_bytes(fi__mix_value(key, stretch->value), form, sizeof form);
        key =
            fi__mix_bytes(key, stretch->shape.dims, (size_t)stretch->shape.rank * sizeof(int64_t));
    }
    return key;
}

const fi__sequel *fi__set_bookmark(fi__importer *im) {
    fi__job *job = im->job;
    const fi__script *script = im->script;
    fi__sequel *sequel = FI__NEW(job, fi__sequel, 1);
    fi__bookmark *bookmark = FI__NEW(job, fi__bookmark, 1);
    fi__handover h = {im,
                      sequel,
                      fi__graph_create(job, 0),
                      FI__ZERO,
                      FI__NEW(job, int, script->slot_count),
                      FI__NEW(job, bool, script->slot_count),
                      fi__random_slot(script) + 1};
    for (int name = 0; name < script->names->count; name++) {
        const fi__name *life = &script->names->all[name];
        fi__binding binding = {name, im->meanings[name]};
        if (!binding.meaning.kind || life->producer >= im->position ||
            life->last_use < im->position)
            continue;
        FI__PUSH(job, bookmark->live, binding);
        FI__EACH (fi__stretch, stretch, binding.meaning.sequence) h.holders[stretch->pile]++;
    }
    sequel->key = fi__mix(1, (uint64_t)im->position);
    FI__EACH (fi__binding, binding, bookmark->live) {
        binding->meaning = fi__hand_over_meaning(&h, binding->meaning);
        sequel->key = fi__mix_binding(sequel->key, binding);
    }
    FI__EACH (fi__question, question, sequel->questions)
        sequel->key = fi__mix(sequel->key, (uint64_t)question->slot);
    bookmark->position = im->position;
    bookmark->nodes = h.next->nodes;
    sequel->bookmark = bookmark;
    return sequel;
}

/* ---- Keeping it ---- */

/* The step that made the node stays first. */
static const fi__origin *fi__keep_origin(fi__job *job, fi__arena *arena, const fi__origin *origin) {
    if (!origin) return NULL;
    const fi__origin *kept = FI__COPY(job, arena, fi__origin, fi__first_origin(origin), 1);
    fi__ints steps = fi__origin_steps(job, origin);
    for (int i = 0, maker = kept->step; i < steps.count; i++) {
        if (steps.items[i] == maker || (i && steps.items[i] == steps.items[i - 1])) continue;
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

static fi__values fi__keep_nodes(fi__job *job, fi__arena *arena, fi__values nodes) {
    fi__graph *spare = fi__graph_create(job, 0);
    fi__values kept = {FI__KEEP(job, arena, fi__value, nodes.count), nodes.count, nodes.count};
    FI__EACH (fi__value, old, nodes) {
        fi__value node = kept.items[(*old)->id] = fi__copy_node(job, arena, *old);
        node->inputs = FI__KEEP(job, arena, fi__value, node->input_count);
        for (int i = 0; i < node->input_count; i++)
            node->inputs[i] = kept.items[(*old)->inputs[i]->id];
        node->origin = fi__keep_origin(job, arena, node->origin);
        if (node->primitive == FI__CONSTANT && !fi__is_borrowed(spare, node))
            node->data =
                fi__bytes(node) ? FI__COPY(job, arena, char, node->data, fi__bytes(node)) : "";
    }
    return kept;
}

static void fi__point_into(const fi__values *nodes, fi__value *value) {
    if (*value) *value = nodes->items[(*value)->id];
}

#define FI__KEEP_ITEMS(job, arena, T, array)                                                       \
    ((array).items = FI__COPY(job, arena, T, (array).items, (array).count))

const fi__sequel *fi__keep_sequel(fi__job *job, fi__arena *arena, const fi__sequel *sequel) {
    if (!sequel) return NULL;
    fi__sequel *kept = FI__COPY(job, arena, fi__sequel, sequel, 1);
    fi__bookmark *bookmark = FI__COPY(job, arena, fi__bookmark, sequel->bookmark, 1);
    kept->bookmark = bookmark;
    FI__KEEP_ITEMS(job, arena, fi__deposit, kept->deposits);
    FI__KEEP_ITEMS(job, arena, fi__question, kept->questions);
    FI__KEEP_ITEMS(job, arena, fi__binding, bookmark->live);
    bookmark->nodes = fi__keep_nodes(job, arena, bookmark->nodes);
    FI__EACH (fi__binding, binding, bookmark->live) {
        fi__meaning *meaning = &binding->meaning;
        fi__point_into(&bookmark->nodes, &meaning->value);
        fi__point_into(&bookmark->nodes, &meaning->trim.length);
        meaning->sequence = fi__copy_sequence(job, arena, meaning->sequence);
        FI__EACH (fi__stretch, stretch, meaning->sequence)
            fi__point_into(&bookmark->nodes, &stretch->value);
    }
    return kept;
}

/* ---- Beginning the next ---- */

/* `answers` goes by slot. An answer may differ in the next plan, and so may `meaning` then. */
static fi__value fi__take_over(fi__importer *im, fi__value x, const char *const *answers,
                               fi__meaning *meaning) {
    if (x->primitive == FI__INPUT && answers[x->as.slot]) {
        meaning->follows_shapes = true;
        return fi__literal_like(im, x, answers[x->as.slot], true);
    }
    if (x->primitive == FI__INPUT) im->is_slot_taken[x->as.slot] = true;
    return fi__transplant(im->g, x);
}

/* Once its height is known, a pile is a tensor like any other. */
static void fi__take_over_pile(fi__importer *im, fi__stretch *pile, const char *height) {
    im->is_slot_taken[pile->pile] = true;
    if (!height) return;
    pile->count = fi__read_number(FI_I64, height, 0).integer;
    fi__shape shape = fi__stacked_shape(im->job, pile);
    pile->value = fi__slot_value(im->g, pile->pile, pile->type, &shape);
    pile->pile = 0;
}

void fi__resume(fi__importer *im, const fi__sequel *sequel, const char *answers) {
    fi__job *job = im->job;
    const char **by_slot = FI__NEW(job, const char *, im->script->slot_count);
    FI__EACH (fi__question, question, sequel->questions) {
        by_slot[question->slot] = answers;
        answers += question->bytes;
    }
    im->position = sequel->bookmark->position;
    FI__EACH (fi__binding, binding, sequel->bookmark->live) {
        fi__meaning meaning = binding->meaning;
        if (meaning.value) meaning.value = fi__take_over(im, meaning.value, by_slot, &meaning);
        if (meaning.trim.length) {
            meaning.trim.length = fi__take_over(im, meaning.trim.length, by_slot, &meaning);
            fi__apply_trim(im, &meaning);
        }
        meaning.sequence = fi__copy_sequence(job, &job->scratch, meaning.sequence);
        FI__EACH (fi__stretch, stretch, meaning.sequence) {
            if (stretch->value)
                stretch->value = fi__take_over(im, stretch->value, by_slot, &meaning);
            else fi__take_over_pile(im, stretch, by_slot[stretch->pile]);
        }
        fi__define(im, binding->name, meaning);
    }
}
