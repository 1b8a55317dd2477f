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
    cache->known.host.arena = arena;
    cache->known.host.reader.read = fi__read_slot;
    cache->known.host.reader.data = cache;
}

static void fi__record_outputs(fi__job *job, fi__slot_cache *cache, const fi__host_graph *host,
                               const int64_t *values) {
    fi__evaluate_on_host(job, &cache->known.host, host, 0, host->nodes.count, values);
    FI__EACH (fi__host_output, output, host->outputs) {
        fi__slot_record *record = fi__record_of(job, cache, output->slot);
        record->copied_in = 0;
        if (output->node < 0) continue;
        fi__blob elements = fi__host_elements(&cache->known.host, output->node);
        if (!elements.size) continue;
        memcpy(fi__room_for_copy(job, cache, record, elements.size), elements.bytes, elements.size);
    }
}

static fi__shape_run fi__shape_run_in(const int64_t *values, fi__shape_run run) {
    run.count = fi__fixed(fi__value_in(values, run.count));
    for (int axis = 0; axis < run.shape.rank; axis++)
        run.shape.dims[axis] = fi__fixed(fi__value_in(values, run.shape.dims[axis]));
    return run;
}

static void fi__do_append(fi__job *job, fi__slot_cache *cache, const fi__buffer_append *append,
                          const int64_t *values) {
    fi__slot_record *append_buffer = fi__record_of(job, cache, append->append_buffer);
    fi__shape_runs *shapes = &append_buffer->shapes;
    size_t bytes = (size_t)fi__value_in(values, append->bytes);
    if (append->starts_anew) shapes->count = 0, append_buffer->appended_bytes = 0;
    cache->access.append(job, cache->access.data, append, append_buffer->appended_bytes, bytes);
    append_buffer->appended_bytes += bytes;
    append_buffer->copied_in = 0;
    FI__EACH (fi__shape_run, planned, append->shapes) {
        fi__shape_run run = fi__shape_run_in(values, *planned);
        fi__shape_run *top = shapes->count ? &shapes->items[shapes->count - 1] : NULL;
        if (top && fi__surely_same_shape(&top->shape, &run.shape))
            top->count = fi__size_add(top->count, run.count);
        else FI__PUSH_IN(job, cache->arena, *shapes, run);
    }
}

/* Each of these two adds to what is known, which then points into the cache until the next
   continuation. What is no variable is mixed into the key. */
static fi__key fi__read_back_shapes(fi__job *job, fi__slot_cache *cache,
                                    const fi__readback *readback, fi__key key) {
    const fi__shape_runs *shapes = &fi__record_of(job, cache, readback->slot)->shapes;
    fi__blob value = {shapes->items, (size_t)shapes->count * sizeof *shapes->items};
    FI__PUSH_IN(job, cache->arena, cache->known.values, value);
    if (readback->variable_count) {
        FI__PUSH_IN(job, cache->arena, cache->known.variables, shapes->items->count.value);
        return key;
    }
    FI__EACH (fi__shape_run, run, *shapes) {
        key = fi__mix_size(fi__mix(key, (uint64_t)run->shape.rank), run->count);
        key = fi__mix_sizes(key, run->shape.dims, run->shape.rank);
    }
    return fi__mix(key, (uint64_t)shapes->count);
}

static fi__key fi__read_back_tensor(fi__job *job, fi__slot_cache *cache,
                                    const fi__readback *readback, fi__key key) {
    fi__blob value = {fi__read_slot(job, cache, readback->slot, readback->bytes, true),
                      readback->bytes};
    FI__PUSH_IN(job, cache->arena, cache->known.values, value);
    for (int i = 0; i < readback->variable_count; i++)
        FI__PUSH_IN(job, cache->arena, cache->known.variables,
                    fi__read_number(readback->type, value.bytes, i).integer);
    return readback->variable_count ? key : fi__mix_bytes(key, value.bytes, value.size);
}

fi__key fi__run_continuation(fi__job *job, fi__slot_cache *cache,
                             const fi__continuation *continuation, const int64_t *values) {
    fi__key key = continuation->key;
    fi__record_outputs(job, cache, &continuation->host, values);
    FI__EACH (fi__buffer_append, append, continuation->appends)
        fi__do_append(job, cache, append, values);
    FI__EACH (fi__spill, spill, continuation->spills)
        memcpy(fi__touch_item(job, cache->arena, &cache->known.spills, spill->name, sizeof *spill),
               spill, sizeof *spill);
    cache->known.values.count = cache->known.variables.count = 0;
    FI__EACH (fi__readback, readback, continuation->readbacks)
        key = readback->bytes ? fi__read_back_tensor(job, cache, readback, key)
                              : fi__read_back_shapes(job, cache, readback, key);
    return key;
}
