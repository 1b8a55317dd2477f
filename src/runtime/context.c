/* The life of a context. */
#include "runtime/state.h"

/* Runs `work` with the model's GPU current. */
typedef struct fi__model_call {
    const fi_model *model;
    void (*work)(fi__job *job, void *data);
    void *data;
} fi__model_call;

static void fi__run_model_call(fi__job *job, void *data) {
    const fi__model_call *call = (const fi__model_call *)data;
    fi__device_scope scope;
    if (!call->model) fi__fail(job, FI_ERROR_ARGUMENT, "the model or context is NULL");
    if (!fi__is_on_cpu(call->model)) fi__enter_device(job, &scope, &call->model->planner.device);
    call->work(job, call->data);
    while (job->cleanups) fi__undo(job);
}

static fi_status fi__with_model(const fi_model *model, fi_error *error,
                                void (*work)(fi__job *job, void *data), void *data) {
    fi__model_call call = {model, work, data};
    return fi__attempt(model ? &model->options : NULL, error, fi__run_model_call, &call);
}

fi_status fi__with_context(fi_context *context, fi_error *error,
                           void (*work)(fi__job *job, void *data), void *data) {
    if (context) context->may_be_busy = true;
    return fi__with_model(context ? context->model : NULL, error, work, data);
}

typedef struct fi__creation {
    fi_model *model;
    fi_context_options options;
    fi_context *context;
} fi__creation;

static void fi__create_context(fi__job *job, void *data) {
    fi__creation *creation = (fi__creation *)data;
    const fi__device *device = &creation->model->planner.device;
    int slot_count = creation->model->script->slot_count;
    fi__arena memory = FI__ZERO;
    fi_context *context = creation->context = FI__KEEP(job, &memory, fi_context, 1);
    context->memory = memory;
    context->model = creation->model;
    context->slots = FI__KEEP(job, &context->memory, fi__slot, slot_count);
    context->bases = FI__KEEP(job, &context->memory, fi__address, FI__FIRST_SLOT + slot_count);
    context->states =
        FI__KEEP(job, &context->memory, fi__state, creation->model->script->state_count);
    fi__list_output_buffers(job, context);
    context->random_state[0] = fi__mix(1, creation->options.seed);
    if (fi__is_on_cpu(context->model)) return;
    context->own_stream.device = device;
    context->own_stream.pool = &creation->model->planner.pool;
    FI__CUDA(job, device, cuStreamCreate, &context->own_stream.handle, FI__CU_STREAM_NON_BLOCKING);
    context->stream = context->own_stream;
    if (creation->options.stream) context->stream.handle = creation->options.stream;
    context->fault = fi__take_pinned(job, context->stream.pool, sizeof(int32_t));
    if (!context->fault.data) fi__fail(job, FI_ERROR_MEMORY, "out of pinned host memory");
    context->stream.fault = context->own_stream.fault =
        (int32_t *)memset(context->fault.data, 0, sizeof(int32_t));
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

typedef struct fi__stream_change {
    fi_context *context;
    void *handle;
} fi__stream_change;

static void fi__follow_stream(fi__job *job, void *data) {
    const fi__stream_change *change = (const fi__stream_change *)data;
    fi_context *context = change->context;
    fi__stream next = context->stream;
    next.handle = change->handle;
    /* An event would draw one stream into the other's capture, or ruin that. */
    if (fi__is_capturing(job, &next) || fi__is_capturing(job, &context->stream)) return;
    if (!context->handover) FI__CUDA(job, next.device, cuEventCreate, &context->handover, 0);
    FI__CUDA(job, next.device, cuEventRecordWithFlags, context->handover, context->stream.handle,
             0);
    FI__CUDA(job, next.device, cuStreamWaitEvent, next.handle, context->handover, 0);
}

static void fi__do_nothing(fi__job *job, void *data) { (void)job, (void)data; }

fi_status fi_set_stream(fi_context *context, void *stream, fi_error *error) {
    fi__stream_change change = {context, stream || !context ? stream : context->own_stream.handle};
    bool hands_over = !context || (context->may_be_busy && context->stream.device &&
                                   change.handle != context->stream.handle);
    fi_status status = hands_over ? fi__with_context(context, error, fi__follow_stream, &change)
                                  : fi__attempt(NULL, error, fi__do_nothing, NULL);
    if (context && status == FI_OK) context->stream.handle = change.handle;
    return status;
}

void fi_set_output_allocator(fi_context *context, fi_output_allocator *allocate, void *user) {
    if (!context) return;
    context->allocate_outputs = allocate;
    context->allocator_user = user;
}

static void fi__trim_context(fi__job *job, void *data) {
    fi_context *context = (fi_context *)data;
    const fi__stream *stream = &context->stream;
    if (stream->device) fi__forbid_capture(job, stream, "memory cannot be given back");
    fi__release_memory(context, true);
    if (stream->device) fi__free_spare_pinned(stream->pool);
}

fi_status fi_trim(fi_context *context, fi_error *error) {
    return fi__with_context(context, error, fi__trim_context, context);
}

static void fi__release_gpu(fi__job *job, void *data) {
    fi_context *context = (fi_context *)data;
    (void)job;
    fi__release_memory(context, false);
    fi__return_pinned(context->stream.pool, context->fault);
    if (context->handover) context->stream.device->cuEventDestroy_v2(context->handover);
    context->stream.device->cuStreamDestroy_v2(context->own_stream.handle);
}

void fi_context_free(fi_context *context) {
    if (!context) return;
    if (context->own_stream.handle) fi__with_context(context, NULL, fi__release_gpu, context);
    fi__arena_free(&context->model->options, &context->report);
    fi__arena_free(&context->model->options, &context->memory);
}
