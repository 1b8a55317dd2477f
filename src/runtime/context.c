/* Contexts, and the checks and output buffers that every run shares. */
#include "runtime/runtime.h"

/* Runs `work` with the model's GPU current. */
typedef struct fi__errand {
    const fi_model *model;
    void (*work)(fi__job *job, void *data);
    void *data;
} fi__errand;

static void fi__run_errand(fi__job *job, void *data) {
    const fi__errand *errand = (const fi__errand *)data;
    fi__cleanup entered;
    if (!errand->model) fi__fail(job, FI_ERROR_ARGUMENT, "the model or context is NULL");
    if (!fi__is_on_cpu(errand->model)) fi__enter_device(job, &entered, &errand->model->shop.device);
    errand->work(job, errand->data);
    while (job->cleanups) fi__undo(job);
}

static fi_status fi__with_model(const fi_model *model, fi_error *error,
                                void (*work)(fi__job *job, void *data), void *data) {
    const fi_options defaults = FI__ZERO;
    fi__errand errand = {model, work, data};
    return fi__attempt(model ? &model->options : &defaults, error, fi__run_errand, &errand);
}

fi_status fi__with_context(fi_context *context, fi_error *error,
                           void (*work)(fi__job *job, void *data), void *data) {
    return fi__with_model(context ? context->model : NULL, error, work, data);
}

/* ---- Life ---- */

typedef struct fi__creation {
    fi_model *model;
    fi_context_options options;
    fi_context *context;
} fi__creation;

static void fi__create_context(fi__job *job, void *data) {
    fi__creation *creation = (fi__creation *)data;
    const fi__device *device = &creation->model->shop.device;
    int slot_count = creation->model->script->slot_count;
    fi__arena memory = FI__ZERO;
    fi_context *context = creation->context = FI__KEEP(job, &memory, fi_context, 1);
    context->memory = memory;
    context->model = creation->model;
    context->slots = FI__KEEP(job, &context->memory, fi__slot, slot_count);
    context->bases = FI__KEEP(job, &context->memory, fi__address, FI__FIRST_SLOT + slot_count);
    context->random_state[0] = fi__mix(1, creation->options.seed);
    if (fi__is_on_cpu(context->model)) return;
    context->stream.device = context->own_stream.device = device;
    FI__CUDA(job, device, cuStreamCreate, &context->own_stream.handle, FI__CU_STREAM_NON_BLOCKING);
    void *fault;
    FI__CUDA(job, device, cuMemAllocHost_v2, &fault, sizeof(int32_t));
    context->stream.fault = context->own_stream.fault =
        (int32_t *)memset(fault, 0, sizeof(int32_t));
    context->stream.handle =
        creation->options.stream ? creation->options.stream : context->own_stream.handle;
    context->arena.stream = context->workspace.stream = &context->stream;
    for (int slot = 0; slot < slot_count; slot++)
        context->slots[slot].device.stream = &context->stream;
}

fi_context *fi_context_create(fi_model *model, const fi_context_options *options, fi_error *error) {
    fi__creation creation = {model, FI__ZERO, NULL};
    if (options) creation.options = *options;
    if (fi__with_model(model, error, fi__create_context, &creation) == FI_OK)
        return creation.context;
    fi_context_free(creation.context);
    return NULL;
}

static void fi__release_gpu(fi__job *job, void *data) {
    fi_context *context = (fi_context *)data;
    const fi__device *device = context->stream.device;
    device->cuStreamSynchronize(context->stream.handle);
    FI__EACH (fi__cached_plan, cached, context->plans)
        fi__free_plan(job->options, device, cached->plan);
    for (int slot = 0; slot < context->model->script->slot_count; slot++)
        fi__free_device(&context->slots[slot].device);
    fi__free_device(&context->arena);
    fi__free_device(&context->workspace);
    if (context->stream.fault) device->cuMemFreeHost(context->stream.fault);
    device->cuStreamDestroy_v2(context->own_stream.handle);
}

void fi_context_free(fi_context *context) {
    if (!context) return;
    if (context->own_stream.handle) fi__with_context(context, NULL, fi__release_gpu, context);
    fi__arena_free(&context->model->options, &context->report);
    fi__arena_free(&context->model->options, &context->memory);
}

/* ---- Tensors ---- */

static void fi__check_count(fi__job *job, const char *what, const fi_tensor *tensors, int given,
                            int expected) {
    if (given != expected)
        fi__fail(job, FI_ERROR_INPUT, "the model has %d %s, but %d were given", expected, what,
                 given);
    if (given && !tensors) fi__fail(job, FI_ERROR_ARGUMENT, "the array of %s is NULL", what);
}

static void fi__check_memory(fi__job *job, const fi_model *model, const fi_tensor *tensor,
                             const char *name) {
    if (tensor->memory != FI_MEMORY_HOST &&
        (tensor->memory != FI_MEMORY_DEVICE || fi__is_on_cpu(model)))
        fi__fail(job, FI_ERROR_INPUT, "\"%s\" is in a kind of memory that %s cannot use", name,
                 fi_device_name(model));
}

void fi__check_request_inputs(fi__job *job, const fi__request *request, bool needs_data) {
    const fi_model *model = request->context->model;
    const fi__script *script = model->script;
    fi__check_count(job, "input(s)", request->inputs, request->input_count, script->input_count);
    fi__check_inputs(job, script, request->inputs);
    for (int i = 0; i < script->input_count; i++) {
        const fi_tensor *input = &request->inputs[i];
        fi__check_memory(job, model, input, script->inputs[i].name);
        if (needs_data && !input->data && fi_tensor_bytes(input))
            fi__fail(job, FI_ERROR_INPUT, "input \"%s\" has no data", script->inputs[i].name);
    }
}

bool fi__is_lent(const fi_context *context, const void *data) {
    const fi__script *script = context->model->script;
    for (int i = 0; i < script->output_count; i++) {
        const fi__slot *slot = &context->slots[script->input_count + i];
        if (fi__address_of(data) - slot->device.address < slot->device.bytes ||
            fi__address_of(data) - fi__address_of(slot->host) < slot->host_bytes)
            return true;
    }
    return false;
}

static void *fi__lend(fi__job *job, fi_context *context, fi__slot *slot, fi_memory memory,
                      size_t bytes) {
    bytes = FI__MAX(bytes, 1); /* so that it can be recognised when it comes back */
    if (memory == FI_MEMORY_DEVICE) {
        fi__reserve_device(job, &slot->device, bytes);
        return fi__pointer_to(slot->device.address);
    }
    if (bytes > slot->host_bytes) {
        if (context->stream.device)
            fi__forbid_capture(job, &context->stream, "an output's buffer cannot grow");
        void *larger = fi__allocate_block(job, &context->memory, bytes);
        /* A copy may still be using the old one. */
        if (slot->host && context->stream.device)
            context->stream.device->cuStreamSynchronize(context->stream.handle);
        fi__release_block(job->options, &context->memory, slot->host);
        slot->host = larger;
        slot->host_bytes = bytes;
    }
    return slot->host;
}

void fi__prepare_output(fi__job *job, const fi__request *request, int index, fi_type type,
                        const fi__shape *shape) {
    fi_context *context = request->context;
    const fi__script *script = context->model->script;
    fi_tensor *output = &request->outputs[index];
    size_t bytes = (size_t)fi__elements(shape) * fi_type_size(type);
    size_t room = output->capacity ? output->capacity : fi_tensor_bytes(output);
    if (!output->data)
        output->data = fi__lend(job, context, &context->slots[script->input_count + index],
                                output->memory, bytes);
    else if (bytes > room)
        fi__fail(job, FI_ERROR_INPUT,
                 "output \"%s\" is %s %s and needs %zu bytes, but its buffer has %zu",
                 script->outputs[index].name, fi__shape_text(job, shape), fi_type_name(type), bytes,
                 room);
    else output->capacity = room;
    output->type = type;
    output->rank = shape->rank;
    memcpy(output->shape, shape->dims, sizeof output->shape);
}

/* ---- Running ---- */

static void fi__enqueue_request(fi__job *job, void *data) {
    const fi__request *request = (const fi__request *)data;
    const fi_model *model = request->context->model;
    fi__check_request_inputs(job, request, true);
    fi__check_count(job, "output(s)", request->outputs, request->output_count,
                    model->script->output_count);
    for (int i = 0; i < request->output_count; i++) {
        fi_tensor *output = &request->outputs[i];
        fi__check_memory(job, model, output, model->script->outputs[i].name);
        if (fi__is_lent(request->context, output->data)) output->data = NULL;
    }
    if (fi__is_on_cpu(model)) fi__run_on_cpu(job, request, NULL);
    else fi__run_on_gpu(job, request);
}

static void fi__wait_for_stream(fi__job *job, void *context) {
    const fi__stream *stream = &((const fi_context *)context)->stream;
    if (!stream->device) return;
    fi__forbid_capture(job, stream, "nothing can be waited for");
    fi__await_stream(job, &((const fi_context *)context)->model->shop, stream);
}

fi_status fi_enqueue(fi_context *context, const fi_tensor *inputs, int input_count,
                     fi_tensor *outputs, int output_count, fi_error *error) {
    fi__request request = {context, inputs, input_count, outputs, output_count, false};
    return fi__with_context(context, error, fi__enqueue_request, &request);
}

fi_status fi_wait(fi_context *context, fi_error *error) {
    return fi__with_context(context, error, fi__wait_for_stream, context);
}

fi_status fi_run(fi_context *context, const fi_tensor *inputs, int input_count, fi_tensor *outputs,
                 int output_count, fi_error *error) {
    fi_status status = fi_enqueue(context, inputs, input_count, outputs, output_count, error);
    /* After a failure too, nothing may go on reading the caller's tensors. */
    fi_status waited = fi_wait(context, status == FI_OK ? error : NULL);
    return status == FI_OK ? waited : status;
}
