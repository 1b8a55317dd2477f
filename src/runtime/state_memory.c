/* The memory of states, on a GPU and on the CPU reference alike. */
#include "runtime/state.h"

/* Those of `form` from `axis` on. */
static size_t fi__bytes_from(const fi_tensor *form, int axis) {
    size_t bytes = fi_type_size(form->type);
    while (axis < form->rank) bytes *= (size_t)form->shape[axis++];
    return bytes;
}

size_t fi__state_bytes(const fi_tensor *form, int axis, int64_t capacity) {
    fi_tensor whole = *form;
    if (capacity) whole.shape[axis] = capacity;
    return fi_tensor_bytes(&whole);
}

void fi__free_state(fi_context *context, fi__allocation *memory) {
    if (!fi__is_on_cpu(context->model)) fi__free_device(memory);
    else
        fi__release_block(&context->model->options, &context->memory,
                          fi__pointer_to(memory->address));
    memory->address = memory->bytes = 0;
}

void fi__reserve_state(fi__job *job, fi_context *context, fi__allocation *memory, size_t bytes) {
    bytes = (size_t)fi__round_up((int64_t)bytes, FI__BUFFER_ALIGNMENT);
    if (bytes <= memory->bytes) return;
    fi__free_state(context, memory);
    if (fi__is_on_cpu(context->model)) {
        memory->address = fi__address_of(fi__allocate_block(job, &context->memory, bytes));
        memory->bytes = bytes;
    } else {
        memory->stream = &context->stream;
        fi__reserve_device(job, memory, bytes);
    }
}

fi__stored_state fi__stored_in(const fi_context *context, const fi__allocation *memory,
                               int64_t capacity) {
    fi__stored_state stored = {memory->address,
                               fi__is_on_cpu(context->model) ? FI_MEMORY_HOST : FI_MEMORY_DEVICE,
                               capacity};
    return stored;
}

static fi__CUDA_MEMCPY2D_side fi__side_of_copy(fi__stored_state stored, size_t pitch) {
    fi__CUDA_MEMCPY2D_side side = FI__ZERO;
    side.memory_type =
        stored.memory == FI_MEMORY_HOST ? FI__CU_MEMORYTYPE_HOST : FI__CU_MEMORYTYPE_UNIFIED;
    side.host = fi__pointer_to(side.device = stored.address);
    side.pitch = pitch;
    return side;
}

void fi__copy_runs(fi__job *job, const fi_context *context, fi__stored_state to, size_t to_pitch,
                   fi__stored_state from, size_t from_pitch, size_t bytes, size_t runs) {
    const fi__stream *stream = &context->stream;
    /* The driver takes no longer pitch. */
    size_t together = stream->device && FI__MAX(to_pitch, from_pitch) <= INT32_MAX ? runs : 1;
    for (size_t done = 0; bytes && done < runs; done += together) {
        fi__CUDA_MEMCPY2D copy = {fi__side_of_copy(from, together > 1 ? from_pitch : bytes),
                                  fi__side_of_copy(to, together > 1 ? to_pitch : bytes), bytes,
                                  together};
        if (stream->device)
            FI__CUDA(job, stream->device, cuMemcpy2DAsync_v2, &copy, stream->handle);
        else memcpy(copy.to.host, copy.from.host, bytes);
        to.address += to_pitch;
        from.address += from_pitch;
    }
}

void fi__copy_state(fi__job *job, const fi_context *context, const fi_tensor *form, int axis,
                    fi__stored_state to, fi__stored_state from) {
    if (!fi_tensor_bytes(form)) return;
    if (!to.capacity && !from.capacity) axis = 0;
    size_t bytes = fi__bytes_from(form, axis), row = fi__bytes_from(form, axis + 1);
    fi__copy_runs(job, context, to, to.capacity ? (size_t)to.capacity * row : bytes, from,
                  from.capacity ? (size_t)from.capacity * row : bytes, bytes,
                  fi_tensor_bytes(form) / bytes);
}

void fi__swap_state_sides(fi__state *state) {
    fi__allocation front = state->front;
    state->front = state->back;
    state->back = front;
}

void fi__fill_state(fi__job *job, fi_context *context, int index, const fi_tensor *value) {
    fi__state *state = &context->states[index];
    const fi__stream *stream = &context->stream;
    size_t bytes = fi_tensor_bytes(value);
    if (bytes > state->front.bytes) {
        fi__reserve_state(job, context, &state->back, bytes);
        fi__swap_state_sides(state);
        fi__free_state(context, &state->back);
    }
    state->form = *value;
    state->form.data = NULL;
    state->capacity = 0;
    fi__stored_state given = {fi__address_of(value->data), value->memory, 0};
    if (value->data)
        fi__copy_state(job, context, value, 0, fi__stored_in(context, &state->front, 0), given);
    else if (bytes && stream->device)
        FI__CUDA(job, stream->device, cuMemsetD32Async, state->front.address, 0, (bytes + 3) / 4,
                 stream->handle);
    else if (bytes) memset(fi__pointer_to(state->front.address), 0, bytes);
}
