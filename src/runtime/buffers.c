/* A context's own memory for inputs and outputs: the buffers that it lends to the caller as outputs
   (loans), pinned staging buffers, and giving it all back. */
#include "runtime/planning.h"
#include "runtime/state.h"

#include <stdlib.h>

static void fi__drop_host_buffer(fi_context *context, fi__slot *slot) {
    if (slot->pinned.data) fi__return_pinned(context->stream.pool, slot->pinned);
    else fi__release_block(&context->model->options, &context->memory, slot->host);
    memset(&slot->pinned, 0, sizeof slot->pinned);
    slot->host = NULL;
    slot->host_bytes = 0;
}

/* False if it is left empty, as that much cannot be pinned. */
static bool fi__reserve_pinned(fi__job *job, fi_context *context, fi__slot *slot, size_t bytes) {
    const fi__stream *stream = &context->stream;
    if (bytes <= slot->host_bytes) return true;
    if (stream->device) fi__forbid_capture(job, stream, "an output's buffer cannot grow");
    /* A copy may still be using the old one. */
    if (stream->device && slot->host)
        FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
    fi__drop_host_buffer(context, slot);
    if (stream->device) slot->pinned = fi__take_pinned(job, stream->pool, bytes);
    slot->host = slot->pinned.data;
    slot->host_bytes = slot->pinned.bytes;
    return slot->host != NULL;
}

void *fi__staging_for(fi__job *job, const fi__request *request, int slot, const fi_tensor *tensor) {
    fi_context *context = request->context;
    fi__slot *own = &context->slots[slot];
    bool is_staged =
        request->waits && tensor->data != own->lent &&
        fi__pointer_kind_of(job, context->stream.device, tensor->data) == FI__UNKNOWN_TO_CUDA &&
        fi__reserve_pinned(job, context, own, fi_tensor_bytes(tensor));
    return is_staged ? own->pinned.data : NULL;
}

void fi__reserve_slot(fi__job *job, fi_context *context, int slot, fi_memory memory, size_t bytes) {
    bytes = FI__MAX(bytes, 1);
    fi__reserve_device(job, &context->slots[slot].device, bytes);
    if (memory == FI_MEMORY_HOST) fi__reserve_pinned(job, context, &context->slots[slot], bytes);
}

/* ---- Lending ---- */

/* One of an output's two buffers. Every tensor of a request is sought among them, so they are
   put in order of address when a run begins. */
typedef struct fi__output_buffer {
    const fi__slot *slot;
    bool is_on_host;
} fi__output_buffer;

static fi__address fi__start_of(const fi__output_buffer *buffer) {
    return buffer->is_on_host ? fi__address_of(buffer->slot->host) : buffer->slot->device.address;
}

static int fi__compare_starts(const void *left, const void *right) {
    fi__address a = fi__start_of((const fi__output_buffer *)left);
    fi__address b = fi__start_of((const fi__output_buffer *)right);
    return (a > b) - (a < b);
}

void fi__list_output_buffers(fi__job *job, fi_context *context) {
    const fi__script *script = context->model->script;
    context->output_buffers =
        FI__KEEP(job, &context->memory, fi__output_buffer, 2 * script->output_count);
    for (int i = 0; i < 2 * script->output_count; i++) {
        context->output_buffers[i].slot = &context->slots[fi__output_slot(script, i / 2)];
        context->output_buffers[i].is_on_host = i % 2;
    }
}

static void fi__sort_output_buffers(fi_context *context) {
    fi__output_buffer *all = context->output_buffers;
    int count = 2 * context->model->script->output_count, sorted = 1;
    while (sorted < count && fi__start_of(&all[sorted - 1]) <= fi__start_of(&all[sorted])) sorted++;
    if (sorted < count) qsort(all, (size_t)count, sizeof *all, fi__compare_starts);
}

bool fi__is_lent(const fi_context *context, const void *data) {
    const fi__output_buffer *nearest = NULL;
    int low = 0, high = 2 * context->model->script->output_count;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (fi__start_of(&context->output_buffers[middle]) > fi__address_of(data)) high = middle;
        else nearest = &context->output_buffers[middle], low = middle + 1;
    }
    return nearest &&
           fi__address_of(data) - fi__start_of(nearest) <
               (nearest->is_on_host ? nearest->slot->host_bytes : nearest->slot->device.bytes);
}

void fi__recall_loans(const fi__request *request) {
    fi__sort_output_buffers(request->context);
    for (int i = 0; i < request->output_count; i++) {
        /* The buffer of an older loan may have moved since. */
        fi_tensor *output = &request->outputs[i];
        if (output->data == output->loan || fi__is_lent(request->context, output->data))
            output->data = NULL;
        output->loan = NULL;
        request->context->slots[fi__output_slot(request->context->model->script, i)].lent = NULL;
    }
}

static void *fi__lend(fi__job *job, fi_context *context, fi__slot *slot, fi_memory memory,
                      size_t bytes) {
    bytes = FI__MAX(bytes, 1); /* so that it can be recognised when it comes back */
    if (memory == FI_MEMORY_DEVICE) {
        fi__reserve_device(job, &slot->device, bytes);
        return slot->lent = fi__pointer_to(slot->device.address);
    }
    if (!fi__reserve_pinned(job, context, slot, bytes)) {
        slot->host = fi__allocate_block(job, &context->memory, bytes);
        slot->host_bytes = bytes;
    }
    return slot->lent = slot->host;
}

void fi__prepare_output(fi__job *job, const fi__request *request, int index, fi_type type,
                        const fi__shape *shape) {
    fi_context *context = request->context;
    const fi__script *script = context->model->script;
    fi_tensor *output = &request->outputs[index];
    size_t bytes = (size_t)fi__elements(shape).value * fi_type_size(type);
    size_t room = output->capacity ? output->capacity : fi_tensor_bytes(output);
    /* Both are NULL, or it has a loan already because the last segment was planned again. */
    if (output->data == output->loan)
        output->loan = output->data = fi__lend(
            job, context, &context->slots[fi__output_slot(script, index)], output->memory, bytes);
    else if (bytes > room)
        fi__fail(job, FI_ERROR_INPUT,
                 "output \"%s\" is %s %s and needs %zu bytes, but its buffer has %zu",
                 script->outputs[index].name, fi__shape_text(job, shape), fi_type_name(type), bytes,
                 room);
    else output->capacity = room;
    fi__set_tensor_shape(output, type, shape);
}

/* ---- The caller's allocator ---- */

/* As ONNX Runtime's programs do with the past and the present of a KV cache. */
static void fi__note_overlaps(const fi__request *request) {
    fi__slot *slots = &request->context->slots[fi__output_slot(request->context->model->script, 0)];
    const fi_tensor *outputs = request->outputs;
    int output_count = request->output_count;
    for (int slot = 0; slot < fi__count_without_states(request); slot++) {
        const fi_tensor *input = &request->inputs[slot];
        if (!fi__is_given(input)) continue;
        fi__address start = fi__address_of(input->data), end = start + fi_tensor_bytes(input);
        for (int i = 0; i < output_count; i++) {
            /* One comparison, which is nearly always false, so that it is predicted. */
            size_t bytes = outputs[i].capacity;
            if (end - 1 - fi__address_of(outputs[i].data) < end - start + bytes - 1 && bytes &&
                end > start)
                slots[i].overlaps_input = true;
        }
    }
}

void fi__allocate_outputs(fi__job *job, const fi__request *request) {
    fi_context *context = request->context;
    context->lacks_outputs = false;
    if (!context->allocate_outputs(context->allocator_user, request->outputs,
                                   request->output_count))
        fi__fail(job, FI_ERROR_ARGUMENT, "the output allocator has failed");
    for (int i = 0; i < request->output_count; i++) {
        fi_tensor *output = &request->outputs[i];
        output->capacity = output->data ? fi_tensor_bytes(output) : 0;
        fi__check_memory(job, context, output, context->model->script->outputs[i].name);
    }
    fi__note_overlaps(request);
}

/* ---- Giving back ---- */

void fi__release_memory(fi_context *context, bool keeps_state) {
    const fi_model *model = context->model;
    const fi__device *device = context->stream.device;
    if (device) device->cuStreamSynchronize(context->stream.handle);
    fi__drop_instances(context, 0);
    fi__free_spare_instances(context);
    if (keeps_state) fi__shed_plans(context->model);
    fi__free_states(context, keeps_state);
    fi__free_device(&context->arena);
    fi__free_device(&context->workspace);
    for (int at = 0; at < model->script->slot_count; at++) {
        fi__slot *slot = &context->slots[at];
        if (!keeps_state) slot->lent = NULL;
        else if (at == fi__random_slot(model->script)) continue;
        if (slot->device.address != fi__address_of(slot->lent)) fi__free_device(&slot->device);
        if (slot->host != slot->lent) fi__drop_host_buffer(context, slot);
    }
}

fi_footprint fi_memory_held(fi_model *model) {
    fi_footprint held = FI__ZERO;
    if (fi__is_on_cpu(model)) return held;
    fi__mutex_lock(&model->planner.pool.lock);
    held = model->planner.pool.held;
    fi__mutex_unlock(&model->planner.pool.lock);
    return held;
}
