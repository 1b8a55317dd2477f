/* The host keeps each slot that it has fetched or computed, until a segment writes that slot again.
   So what a loop does not change is waited for once at most. */
#include "runtime/runtime.h"

typedef struct fi__slot_record {
    fi__text copy;
    uint64_t copied_in;    /* the number of a run; any other's copy is stale */
    fi__shape_runs shapes; /* while it is an append buffer */
    size_t appended_bytes;
} fi__slot_record;

static fi__slot_record *fi__record_of(fi__job *job, fi__slot_cache *cache, int slot) {
    return (fi__slot_record *)fi__touch_item(job, cache->arena, &cache->slots, slot,
                                             sizeof(fi__slot_record));
}

static char *fi__room_for_copy(fi__job *job, fi__slot_cache *cache, fi__slot_record *record,
                               size_t bytes) {
    FI__RESERVE(job, cache->arena, record->copy, (int)bytes);
    record->copied_in = cache->run_number;
    return record->copy.items;
}

static const void *fi__read_slot(fi__job *job, void *data, int slot, size_t bytes, bool may_wait) {
    fi__slot_cache *cache = (fi__slot_cache *)data;
    const fi__request *request = cache->request;
    const fi_tensor *input = slot < request->input_count ? &request->inputs[slot] : NULL;
    /* A loan may still be on its way. */
    if (input && input->data && input->memory == FI_MEMORY_HOST &&
        !fi__is_lent(request->context, input->data))
        return input->data;
    fi__slot_record *record = fi__record_of(job, cache, slot);
    if (record->copied_in == cache->run_number) return record->copy.items;
    if (!may_wait) return NULL;
    cache->access.fetch(job, cache->access.data, slot, bytes,
                        fi__room_for_copy(job, cache, record, bytes));
    return record->copy.items;
}

void fi__start_slot_cache(fi__slot_cache *cache, fi__arena *arena, const fi__request *request,
                          fi__slot_access access) {
    cache->arena = arena;
    cache->request = request;
    cache->access = access;
    cache->run_number++;
    cache->known.reader.read = fi__read_slot;
    cache->known.reader.data = cache;
}

static void fi__record_outputs(fi__job *job, fi__slot_cache *cache, const fi__host_graph *host) {
    fi__evaluate_on_host(job, host, 0, host->nodes.count, &cache->known.reader);
    FI__EACH (fi__host_output, output, host->outputs) {
        fi__slot_record *record = fi__record_of(job, cache, output->slot);
        const fi__host_node *node = output->node < 0 ? NULL : &host->nodes.items[output->node];
        record->copied_in = 0;
        if (!node || !node->elements) continue;
        size_t bytes = fi__bytes(node->value);
        memcpy(fi__room_for_copy(job, cache, record, bytes), node->elements, bytes);
    }
}

static void fi__do_append(fi__job *job, fi__slot_cache *cache, const fi__buffer_append *append) {
    fi__slot_record *append_buffer = fi__record_of(job, cache, append->append_buffer);
    fi__shape_runs *shapes = &append_buffer->shapes;
    if (append->starts_anew) shapes->count = 0, append_buffer->appended_bytes = 0;
    cache->access.append(job, cache->access.data, append, append_buffer->appended_bytes);
    append_buffer->appended_bytes += append->bytes;
    append_buffer->copied_in = 0;
    FI__EACH (fi__shape_run, run, append->shapes) {
        fi__shape_run *top = shapes->count ? &shapes->items[shapes->count - 1] : NULL;
        if (top && top->rank == run->rank && !memcmp(top->dims, run->dims, sizeof top->dims))
            top->count += run->count;
        else FI__PUSH_IN(job, cache->arena, *shapes, *run);
    }
}

/* It points into the cache, and lasts until the next continuation. */
static fi__blob fi__read_back(fi__job *job, fi__slot_cache *cache, const fi__readback *readback) {
    const fi__shape_runs *shapes = &fi__record_of(job, cache, readback->slot)->shapes;
    fi__blob value = {shapes->items, (size_t)shapes->count * sizeof *shapes->items};
    if (!readback->bytes) return value;
    value.size = readback->bytes;
    value.bytes = fi__read_slot(job, cache, readback->slot, value.size, true);
    return value;
}

fi__key fi__run_continuation(fi__job *job, fi__slot_cache *cache,
                             const fi__continuation *continuation) {
    fi__key key = continuation->key;
    fi__record_outputs(job, cache, &continuation->host);
    FI__EACH (fi__buffer_append, append, continuation->appends) fi__do_append(job, cache, append);
    FI__EACH (fi__spill, spill, continuation->spills)
        memcpy(fi__touch_item(job, cache->arena, &cache->known.spills, spill->name, sizeof *spill),
               spill, sizeof *spill);
    cache->known.values.count = 0;
    FI__EACH (fi__readback, readback, continuation->readbacks) {
        fi__blob value = fi__read_back(job, cache, readback);
        FI__PUSH_IN(job, cache->arena, cache->known.values, value);
        key = fi__mix_bytes(key, value.bytes, value.size);
    }
    return key;
}
