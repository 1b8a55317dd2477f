/* The host remembers each slot that it has fetched, or computed in a shadow, until a segment writes
   that slot again. So what a loop does not change is waited for once at most. */
#include "runtime/relay.h"

typedef struct fi__slot_record {
    fi__text copy;
    uint64_t copied_in; /* the number of a run; any other's copy is stale */
    fi__tiers tiers;    /* while it is an append buffer */
    size_t piled_bytes;
} fi__slot_record;

static fi__slot_record *fi__record_of(fi__job *job, fi__relay *relay, int slot) {
    return (fi__slot_record *)fi__touch_item(job, relay->arena, &relay->slots, slot,
                                             sizeof(fi__slot_record));
}

static char *fi__room_for_copy(fi__job *job, fi__relay *relay, fi__slot_record *record,
                               size_t bytes) {
    FI__RESERVE(job, relay->arena, record->copy, (int)bytes);
    record->copied_in = relay->run_number;
    return record->copy.items;
}

static const void *fi__read_slot(fi__job *job, void *data, int slot, size_t bytes, bool may_wait) {
    fi__relay *relay = (fi__relay *)data;
    const fi__request *request = relay->request;
    const fi_tensor *input = slot < request->input_count ? &request->inputs[slot] : NULL;
    /* A loan may still be on its way. */
    if (input && input->data && input->memory == FI_MEMORY_HOST &&
        !fi__is_lent(request->context, input->data))
        return input->data;
    fi__slot_record *record = fi__record_of(job, relay, slot);
    if (record->copied_in == relay->run_number) return record->copy.items;
    if (!may_wait) return NULL;
    relay->access.fetch(job, relay->access.data, slot, bytes,
                        fi__room_for_copy(job, relay, record, bytes));
    return record->copy.items;
}

void fi__start_relay(fi__relay *relay, fi__arena *arena, const fi__request *request,
                     fi__slot_access access) {
    relay->arena = arena;
    relay->request = request;
    relay->access = access;
    relay->run_number++;
    relay->answers.reader.read = fi__read_slot;
    relay->answers.reader.data = relay;
}

static void fi__record_outputs(fi__job *job, fi__relay *relay, const fi__shadow *shadow) {
    fi__evaluate_shadow(job, shadow, &relay->answers.reader);
    FI__EACH (fi__shadow_output, output, shadow->outputs) {
        fi__slot_record *record = fi__record_of(job, relay, output->slot);
        const fi__shadow_node *node = output->node < 0 ? NULL : &shadow->nodes.items[output->node];
        record->copied_in = 0;
        if (!node || !node->elements) continue;
        size_t bytes = fi__bytes(node->value);
        memcpy(fi__room_for_copy(job, relay, record, bytes), node->elements, bytes);
    }
}

static void fi__make_deposit(fi__job *job, fi__relay *relay, const fi__deposit *deposit) {
    fi__slot_record *append_buffer = fi__record_of(job, relay, deposit->append_buffer);
    fi__tiers *tiers = &append_buffer->tiers;
    if (deposit->is_first) tiers->count = 0, append_buffer->piled_bytes = 0;
    relay->access.deposit(job, relay->access.data, deposit, append_buffer->piled_bytes);
    append_buffer->piled_bytes += deposit->bytes;
    append_buffer->copied_in = 0;
    FI__EACH (fi__tier, tier, deposit->tiers) {
        fi__tier *top = tiers->count ? &tiers->items[tiers->count - 1] : NULL;
        if (top && top->rank == tier->rank && !memcmp(top->dims, tier->dims, sizeof top->dims))
            top->count += tier->count;
        else FI__PUSH_IN(job, relay->arena, *tiers, *tier);
    }
}

static void fi__add_answer(fi__job *job, fi__relay *relay, const void *answer, size_t bytes) {
    fi__text *all = &relay->answers.bytes;
    if (bytes > (size_t)(INT32_MAX / 2 - all->count))
        fi__fail(job, FI_ERROR_UNSUPPORTED, "a sequence changes its shape too many times");
    FI__RESERVE(job, relay->arena, *all, all->count + (int)bytes);
    memcpy(all->items + all->count, answer, bytes);
    all->count += (int)bytes;
}

static void fi__answer_question(fi__job *job, fi__relay *relay, const fi__question *question) {
    if (!question->is_of_append_buffer) {
        fi__add_answer(job, relay, fi__read_slot(job, relay, question->slot, question->bytes, true),
                       question->bytes);
        return;
    }
    const fi__tiers *tiers = &fi__record_of(job, relay, question->slot)->tiers;
    int64_t count = tiers->count;
    fi__add_answer(job, relay, &count, sizeof count);
    fi__add_answer(job, relay, tiers->items, (size_t)count * sizeof *tiers->items);
}

fi__key fi__follow_continuation(fi__job *job, fi__relay *relay,
                                const fi__continuation *continuation) {
    fi__text *answers = &relay->answers.bytes;
    fi__record_outputs(job, relay, &continuation->shadow);
    FI__EACH (fi__deposit, deposit, continuation->deposits) fi__make_deposit(job, relay, deposit);
    answers->count = 0;
    FI__EACH (fi__question, question, continuation->questions)
        fi__answer_question(job, relay, question);
    return fi__mix_bytes(continuation->key, answers->items, (size_t)answers->count);
}
