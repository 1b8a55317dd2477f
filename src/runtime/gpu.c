/* A run on the GPU: segment after segment, each with an instance of a plan. */
#include "runtime/planning.h"
#include "runtime/state.h"

/* ---- Tensors ---- */

/* Kernels can use the caller's memory as it is. */
static bool fi__is_usable(const fi_tensor *tensor) {
    return tensor->memory == FI_MEMORY_DEVICE &&
           fi__address_of(tensor->data) % FI__SLOT_ALIGNMENT == 0;
}

static fi__address fi__use_own_slot(fi__job *job, fi_context *context, int slot, size_t bytes) {
    fi__reserve_device(job, &context->slots[slot].device, bytes);
    return context->bases[FI__FIRST_SLOT + slot] = context->slots[slot].device.address;
}

static void fi__bind_input(fi__job *job, const fi__request *request, int slot) {
    fi_context *context = request->context;
    const fi_tensor *input = &request->inputs[slot];
    const fi__stream *stream = &context->stream;
    size_t bytes = fi_tensor_bytes(input);
    /* An input that is a lent output is copied, since this run overwrites it. */
    if (!bytes || (fi__is_usable(input) && !fi__is_lent(context, input->data))) {
        context->bases[FI__FIRST_SLOT + slot] = fi__address_of(input->data);
        return;
    }
    fi__address own = fi__use_own_slot(job, context, slot, bytes);
    if (input->memory == FI_MEMORY_DEVICE) {
        FI__CUDA(job, stream->device, cuMemcpyDtoDAsync_v2, own, fi__address_of(input->data), bytes,
                 stream->handle);
        return;
    }
    void *staging = fi__staging_for(job, request, slot, input);
    FI__CUDA(job, stream->device, cuMemcpyHtoDAsync_v2, own,
             staging ? memcpy(staging, input->data, bytes) : input->data, bytes, stream->handle);
}

/* Not on the caller's stream, where a capture would start every replay from the seed again. */
void fi__seed_on_first_use(fi__job *job, fi_context *context) {
    int slot = fi__random_slot(context->model->script);
    if (context->slots[slot].device.bytes) return;
    const fi__stream *stream = &context->own_stream;
    fi__address own = fi__use_own_slot(job, context, slot, sizeof context->random_state);
    FI__CUDA(job, stream->device, cuMemcpyHtoDAsync_v2, own, context->random_state,
             sizeof context->random_state, stream->handle);
    FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
}

static fi__shape fi__shape_of_result(const fi__result *result, const int64_t *values) {
    fi__shape shape = FI__ZERO;
    shape.rank = result->shape.rank;
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis].value = fi__value_in(values, result->shape.dims[axis]);
    return shape;
}

static void fi__bind_next_state(fi__job *job, fi_context *context, const fi__plan *plan,
                                const fi__result *result, const fi__shape *shape) {
    int state = fi__next_state_in(context->model->script, result->slot);
    fi_tensor next = FI__ZERO;
    fi__set_tensor_shape(&next, result->type, shape);
    context->bases[FI__FIRST_SLOT + result->slot] =
        fi__expect_state(job, context, state, &plan->states[state], &next);
}

/* A capacity of 0 means that the plan does not mind. */
static void fi__bind_states_for(fi__job *job, fi_context *context, const fi__plan *plan) {
    const fi__script *script = context->model->script;
    for (int i = 0; i < script->state_count; i++) {
        int64_t capacity = plan->states[i].capacity;
        context->bases[FI__FIRST_SLOT + fi__state_slot(script, i)] =
            fi__lay_out_state(job, context, i, capacity ? capacity : context->states[i].capacity);
    }
}

static void fi__describe_outputs(const fi__request *request, const fi__instance *last) {
    for (int i = 0; i < request->output_count; i++) {
        const fi__result *result = &last->plan->results.items[i];
        fi__shape shape = fi__shape_of_result(result, last->values);
        fi__set_tensor_shape(&request->outputs[i], result->type, &shape);
    }
}

static bool fi__is_written_in_place(const fi__request *request, int index) {
    const fi_context *context = request->context;
    return fi__is_usable(&request->outputs[index]) &&
           !context->slots[fi__output_slot(context->model->script, index)].overlaps_input;
}

static void fi__bind_results(fi__job *job, const fi__request *request,
                             const fi__instance *instance) {
    fi_context *context = request->context;
    if (context->lacks_outputs && !instance->plan->continuation) {
        fi__describe_outputs(request, instance);
        fi__allocate_outputs(job, request);
    }
    int random_slot = fi__random_slot(context->model->script);
    for (int i = 0; i < instance->plan->results.count; i++) {
        const fi__result *result = &instance->plan->results.items[i];
        fi__shape shape = fi__shape_of_result(result, instance->values);
        if (fi__next_state_in(context->model->script, result->slot) >= 0) {
            fi__bind_next_state(job, context, instance->plan, result, &shape);
            continue;
        }
        if (result->slot == random_slot) fi__seed_on_first_use(job, context);
        bool is_output = result->slot < random_slot;
        if (is_output) fi__prepare_output(job, request, i, result->type, &shape);
        if (is_output && fi__is_written_in_place(request, i))
            context->bases[FI__FIRST_SLOT + result->slot] =
                fi__address_of(request->outputs[i].data);
        else
            fi__use_own_slot(job, context, result->slot,
                             (size_t)fi__elements(&shape).value * fi_type_size(result->type));
    }
}

void fi__deliver(fi__job *job, const fi__request *request, int index) {
    fi_context *context = request->context;
    const fi__stream *stream = &context->stream;
    const fi_tensor *output = &request->outputs[index];
    int slot = fi__output_slot(context->model->script, index);
    fi__address from = context->bases[FI__FIRST_SLOT + slot];
    size_t bytes = fi_tensor_bytes(output);
    context->slots[slot].staged = NULL;
    if (!bytes || fi__is_written_in_place(request, index)) return;
    if (output->memory == FI_MEMORY_DEVICE) {
        FI__CUDA(job, stream->device, cuMemcpyDtoDAsync_v2, fi__address_of(output->data), from,
                 bytes, stream->handle);
        return;
    }
    void *staging = fi__staging_for(job, request, slot, output);
    context->slots[slot].staged = staging;
    FI__CUDA(job, stream->device, cuMemcpyDtoHAsync_v2, staging ? staging : output->data, from,
             bytes, stream->handle);
}

/* ---- Between segments ---- */

static void fi__grow_append_buffer(fi__job *job, fi__allocation *append_buffer, size_t kept,
                                   size_t bytes) {
    const fi__stream *stream = append_buffer->stream;
    fi__allocation other = {stream, 0, 0}, old = *append_buffer;
    fi__cleanup allocated;
    fi__defer(job, &allocated, fi__free_device, &other);
    fi__reserve_device(job, &other, bytes + bytes / 2);
    if (kept)
        FI__CUDA(job, stream->device, cuMemcpyDtoDAsync_v2, other.address, old.address, kept,
                 stream->handle);
    *append_buffer = other;
    other = old;
    fi__undo(job);
}

static void fi__append_on_gpu(fi__job *job, void *data, const fi__buffer_append *append,
                              size_t offset, size_t bytes) {
    fi_context *context = (fi_context *)data;
    fi__allocation *append_buffer = &context->slots[append->append_buffer].device;
    size_t end = offset + bytes;
    if (end > append_buffer->bytes) fi__grow_append_buffer(job, append_buffer, offset, end);
    context->bases[FI__FIRST_SLOT + append->append_buffer] = append_buffer->address;
    if (bytes)
        FI__CUDA(job, context->stream.device, cuMemcpyDtoDAsync_v2, append_buffer->address + offset,
                 context->bases[FI__FIRST_SLOT + append->from], bytes, context->stream.handle);
}

static void fi__fetch_from_gpu(fi__job *job, void *data, int slot, size_t bytes, void *to) {
    fi_context *context = (fi_context *)data;
    const fi__stream *stream = &context->stream;
    if (fi__is_capturing(job, stream))
        fi__fail(job, FI_ERROR_UNSUPPORTED,
                 "this run cannot be captured: its shapes, branches or loops depend on values on "
                 "the device");
    int state = fi__state_in(context->model->script, slot);
    if (state >= 0)
        context->bases[FI__FIRST_SLOT + slot] = fi__lay_out_state(job, context, state, 0);
    FI__CUDA(job, stream->device, cuMemcpyDtoHAsync_v2, to, context->bases[FI__FIRST_SLOT + slot],
             bytes, stream->handle);
    fi__await_stream(job, &context->model->planner, stream);
}

static fi__site fi__continue_on_gpu(fi__job *job, const fi__site *site,
                                    const fi__instance *instance) {
    fi_context *context = site->request->context;
    fi__slot_access access = {fi__fetch_from_gpu, fi__append_on_gpu, context};
    if (!site->continuation)
        fi__start_slot_cache(&context->cache, &context->memory, site->request, access);
    return fi__next_site(job, site->request, &context->cache, instance->plan->continuation,
                         instance->values);
}

/* ---- Runs ---- */

static fi__site fi__start_run(fi__job *job, const fi__request *request) {
    job->snapshot = &request->context->model->snapshot;
    request->context->latest_instances = 0;
    return fi__first_site(job, request);
}

static void fi__bind_inputs(fi__job *job, const fi__request *request) {
    for (int i = 0; i < fi__count_without_states(request); i++)
        if (fi__is_given(&request->inputs[i])) fi__bind_input(job, request, i);
    fi__ready_states(job, request);
}

/* False if cuBLASLt refuses a product. */
static bool fi__start_segment(fi__job *job, const fi__request *request, fi__instance *instance) {
    fi_context *context = request->context;
    fi__bind_states_for(job, context, instance->plan);
    fi__bind_results(job, request, instance);
    fi__reserve_device(job, &context->arena,
                       (size_t)fi__value_in(instance->values, instance->plan->arena_bytes));
    fi__reserve_device(job, &context->workspace, instance->plan->workspace_bytes);
    context->bases[FI__ARENA_BASE] = context->arena.address;
    context->bases[FI__WORKSPACE_BASE] = context->workspace.address;
    const fi__stream *spare = request->no_graph ? NULL : &context->own_stream;
    return fi__run_instance(job, instance, &context->stream, spare, context->bases);
}

static void fi__give_up_plan(fi__job *job, const fi__request *request, fi__shared_plan *shared) {
    fi_context *context = request->context;
    fi__forbid_capture(job, &context->stream, "cuBLASLt's refusal cannot be worked around");
    fi__withdraw_plan(shared);
    if (request->covering) fi__fail(job, FI_ERROR_UNSUPPORTED, "cuBLASLt refuses a product");
    FI__CUDA(job, context->stream.device, cuStreamSynchronize, context->stream.handle);
    fi__drop_instances(context, context->instances.count - 1);
}

/* A preparation's readbacks widen its range even where an earlier plan serves them. */
static void fi__note_prepared_readbacks(fi__job *job, const fi__site *site) {
    const fi__request *request = site->request;
    if (!site->continuation || request->purpose < FI__FOR_COVERAGE || request->covering) return;
    fi__cleanup locked;
    fi__lock(job, &locked, &fi__model_at(site)->lock);
    fi__note_sighting(job, site);
    fi__undo(job);
}

static const fi__instance *fi__run_segment(fi__job *job, const fi__site *site) {
    for (;;) {
        fi__cached_instance *cached = fi__instance_for(job, site);
        fi__note_prepared_readbacks(job, site);
        if (fi__start_segment(job, site->request, &cached->instance)) return &cached->instance;
        fi__give_up_plan(job, site->request, cached->shared);
    }
}

void fi__run_on_gpu(fi__job *job, void *data) {
    const fi__request *request = (const fi__request *)data;
    fi__site site = fi__start_run(job, request);
    fi__bind_inputs(job, request);
    for (const fi__instance *instance;
         (instance = fi__run_segment(job, &site))->plan->continuation;) {
        site = fi__continue_on_gpu(job, &site, instance);
        if (request->covering) fi__cover_range(job, &site, request->covering);
    }
    for (int i = 0; i < request->output_count; i++) fi__deliver(job, request, i);
}

void fi__follow_on_gpu(fi__job *job, const fi__request *request, fi__site_check *goes_on,
                       void *data) {
    fi__site site = fi__start_run(job, request);
    while (goes_on(job, &site, data)) {
        if (!site.continuation) fi__bind_inputs(job, request);
        site = fi__continue_on_gpu(job, &site, fi__run_segment(job, &site));
    }
    fi__await_stream(job, &request->context->model->planner, &request->context->stream);
}

bool fi__foresee_outputs(fi__job *job, const fi__request *request) {
    fi__site site = fi__start_run(job, request);
    const fi__instance *instance = &fi__instance_for(job, &site)->instance;
    while (instance->plan->continuation) {
        if (instance->plan->launches.count || instance->plan->continuation->appends.count)
            return false;
        if (!site.continuation) fi__bind_inputs(job, request);
        site = fi__continue_on_gpu(job, &site, instance);
        instance = &fi__instance_for(job, &site)->instance;
    }
    fi__describe_outputs(request, instance);
    return true;
}
