/* A run on the GPU: segment after segment, each with a plan that is looked up or made. */
#include "runtime/runtime.h"

/* The plan cache is LRU. Entry plans, which start a run, have a limit of their own, so that plans
   for many readback values cannot evict them. */
enum { FI__MOST_ENTRY_PLANS = 64, FI__MOST_LATER_PLANS = 512, FI__RECENT_PLANS = 64 };
enum { FI__LARGEST_PLANNING_ARENA = 32 << 20 };

typedef struct fi__run {
    fi__job *job;
    const fi__request *request;
    fi_context *context;
    fi__key key;                          /* of the next plan */
    const fi__continuation *continuation; /* of the previous plan; NULL at first */
    fi__plan *new_plan;
} fi__run;

/* ---- Plans ---- */

/* It is sized by the previous planning, so a context that meets only one shape never has one. */
static void fi__use_planning_arena(fi__job *job, fi_context *context) {
    fi__planning_arena *arena = &context->planning_arena;
    if (arena->wanted_bytes > arena->bytes) {
        size_t bytes = arena->wanted_bytes + arena->wanted_bytes / 4;
        fi__drop_planning_arena(context);
        arena->memory = (char *)fi__allocate_block(job, &context->memory, bytes);
        arena->bytes = bytes;
    }
    if (!arena->memory) return;
    job->scratch.next = arena->memory;
    job->scratch.end = arena->memory + arena->bytes;
}

static void fi__plan_segment(fi__job *job, void *data) {
    fi__run *run = (fi__run *)data;
    fi_model *model = run->context->model;
    job->snapshot = &model->snapshot;
    fi__use_planning_arena(job, run->context);
    fi__segment segment =
        fi__import_segment(job, model->script, run->request->inputs, run->request->input_count,
                           run->continuation, &run->context->cache.known);
    if (!run->continuation) fi__note_shapes(job, model, run->request->inputs);
    fi__schedule schedule =
        fi__run_passes(segment.graph, job->options->precision, &model->planner.device.card);
    fi__cleanup locked;
    fi__lock(job, &locked, &model->lock);
    run->new_plan = fi__make_plan(job, &model->planner, &run->context->own_stream, &segment,
                                  &schedule, run->request->purpose);
    fi__undo(job);
    run->context->planning_arena.wanted_bytes =
        FI__MIN(job->scratch.bytes, (size_t)FI__LARGEST_PLANNING_ARENA);
    if (!run->new_plan->continuation)
        fi__evict_snapshot(job); /* the weights have reached the GPU */
}

/* Once a file is known to have changed, a second try keeps to the weights that are on the GPU. */
static fi__plan *fi__plan_anew(fi__run *run) {
    fi_error error;
    run->new_plan = NULL;
    if (fi__attempt(run->job->options, &error, fi__plan_segment, run) == FI_ERROR_FILE)
        fi__attempt(run->job->options, &error, fi__plan_segment, run);
    if (!run->new_plan) fi__fail(run->job, error.status, "%s", error.message);
    return run->new_plan;
}

static fi__cached_plan fi__take_plan(fi_context *context, int at) {
    fi__cached_plan cached = context->plans.items[at];
    if (at >= context->plans.count - context->latest_plans) context->latest_plans--;
    context->plans.count--;
    memmove(&context->plans.items[at], &context->plans.items[at + 1],
            (size_t)(context->plans.count - at) * sizeof cached);
    return cached;
}

static void fi__drop_plan(fi__job *job, fi_context *context, int at) {
    FI__CUDA(job, context->stream.device, cuStreamSynchronize, context->stream.handle);
    fi__free_plan(fi__take_plan(context, at).plan);
}

/* Drops the oldest of a kind, if need be. A run that fills the cache by itself keeps its earliest
   plans for the next run, and its most recent for the loop that it may be in. */
static void fi__make_room_for_plan(fi__job *job, fi_context *context, bool is_entry) {
    int count = context->plans.count, of_its_kind = 0, victim = 0;
    for (int at = count - 1; at >= 0; at--)
        if (context->plans.items[at].is_entry == is_entry) of_its_kind++, victim = at;
    FI__RESERVE(job, &context->memory, context->plans, count + 1);
    if (of_its_kind < (is_entry ? FI__MOST_ENTRY_PLANS : FI__MOST_LATER_PLANS)) return;
    if (victim >= count - context->latest_plans) victim = count - FI__RECENT_PLANS;
    fi__drop_plan(job, context, victim);
}

static bool fi__plan_serves(const fi__cached_plan *cached, const fi__run *run) {
    const fi__plan *plan = cached->plan;
    if (cached->key != run->key) return false;
    if (!plan->fates.items && run->request->purpose == FI__FOR_A_REPORT) return false;
    return !run->continuation || !plan->continuation ||
           fi__passes_guards(run->job, &plan->continuation->host,
                             &run->context->cache.known.reader);
}

static fi__plan *fi__next_plan(fi__run *run) {
    fi_context *context = run->context;
    int at = context->plans.count - 1;
    while (at >= 0 && !fi__plan_serves(&context->plans.items[at], run)) at--;
    fi__cached_plan cached = {run->key, NULL, !run->continuation,
                              run->request->purpose == FI__FOR_PREPARATION, 1};
    /* Preparing replaces a plan made for a run, which may have taken another size's tactics. */
    if (at >= 0 && cached.is_prepared && !context->plans.items[at].is_prepared) {
        fi__drop_plan(run->job, context, at);
        at = -1;
    }
    if (at >= 0) {
        bool recurs = at >= context->plans.count - context->latest_plans;
        cached = fi__take_plan(context, at);
        cached.calls = recurs ? cached.calls + 1 : 1;
    } else {
        fi__forbid_capture(run->job, &context->stream, "a new shape cannot be planned");
        /* Room first, so that a finished plan cannot be lost. */
        fi__make_room_for_plan(run->job, context, cached.is_entry);
        cached.plan = fi__plan_anew(run);
    }
    context->plans.items[context->plans.count++] = cached;
    context->latest_plans++;
    return cached.plan;
}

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
static void fi__seed_on_first_use(fi__job *job, fi_context *context, int slot) {
    if (context->slots[slot].device.bytes) return;
    const fi__stream *stream = &context->own_stream;
    fi__address own = fi__use_own_slot(job, context, slot, sizeof context->random_state);
    FI__CUDA(job, stream->device, cuMemcpyHtoDAsync_v2, own, context->random_state,
             sizeof context->random_state, stream->handle);
    FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
}

static void fi__bind_results(fi__run *run, const fi__plan *plan) {
    for (int i = 0; i < plan->results.count; i++) {
        const fi__result *result = &plan->results.items[i];
        int random_slot = fi__random_slot(run->context->model->script);
        if (result->slot == random_slot) fi__seed_on_first_use(run->job, run->context, random_slot);
        bool is_output = result->slot < random_slot;
        if (is_output) fi__prepare_output(run->job, run->request, i, result->type, &result->shape);
        if (is_output && fi__is_usable(&run->request->outputs[i]))
            run->context->bases[FI__FIRST_SLOT + result->slot] =
                fi__address_of(run->request->outputs[i].data);
        else
            fi__use_own_slot(run->job, run->context, result->slot,
                             (size_t)fi__elements(&result->shape) * fi_type_size(result->type));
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
    if (!bytes || fi__is_usable(output)) return;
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
                              size_t offset) {
    fi_context *context = (fi_context *)data;
    fi__allocation *append_buffer = &context->slots[append->append_buffer].device;
    size_t end = offset + append->bytes;
    if (end > append_buffer->bytes) fi__grow_append_buffer(job, append_buffer, offset, end);
    context->bases[FI__FIRST_SLOT + append->append_buffer] = append_buffer->address;
    if (append->bytes)
        FI__CUDA(job, context->stream.device, cuMemcpyDtoDAsync_v2, append_buffer->address + offset,
                 context->bases[FI__FIRST_SLOT + append->from], append->bytes,
                 context->stream.handle);
}

static void fi__fetch_from_gpu(fi__job *job, void *data, int slot, size_t bytes, void *to) {
    fi_context *context = (fi_context *)data;
    const fi__stream *stream = &context->stream;
    if (fi__is_capturing(job, stream))
        fi__fail(job, FI_ERROR_UNSUPPORTED,
                 "this run cannot be captured: its shapes, branches or loops depend on values on "
                 "the device");
    FI__CUDA(job, stream->device, cuMemcpyDtoHAsync_v2, to, context->bases[FI__FIRST_SLOT + slot],
             bytes, stream->handle);
    fi__await_stream(job, &context->model->planner, stream);
}

static void fi__continue_on_gpu(fi__run *run, const fi__continuation *continuation) {
    fi_context *context = run->context;
    fi__slot_access access = {fi__fetch_from_gpu, fi__append_on_gpu, context};
    if (!run->continuation)
        fi__start_slot_cache(&context->cache, &context->memory, run->request, access);
    run->continuation = continuation;
    run->key = fi__run_continuation(run->job, &context->cache, continuation);
}

void fi__run_on_gpu(fi__job *job, void *data) {
    const fi__request *request = (const fi__request *)data;
    fi_context *context = request->context;
    job->snapshot = &context->model->snapshot;
    fi__run run = {job, request, context, 0, NULL, NULL};
    context->latest_plans = 0;
    for (int i = 0; i < request->input_count; i++) {
        const fi_tensor *input = &request->inputs[i];
        if (!fi__is_given(input)) continue;
        run.key = fi__mix_bytes(fi__mix(run.key, (uint64_t)i), input->shape,
                                (size_t)input->rank * sizeof *input->shape);
        fi__bind_input(job, request, i);
    }
    for (;;) {
        fi__plan *plan = fi__next_plan(&run);
        fi__bind_results(&run, plan);
        fi__reserve_device(job, &context->arena, plan->arena_bytes);
        fi__reserve_device(job, &context->workspace, plan->workspace_bytes);
        context->bases[FI__ARENA_BASE] = context->arena.address;
        context->bases[FI__WORKSPACE_BASE] = context->workspace.address;
        const fi__stream *spare = request->no_graph ? NULL : &context->own_stream;
        if (!fi__run_plan(job, plan, &context->stream, spare, context->bases)) {
            fi__forbid_capture(job, &context->stream, "cuBLASLt's refusal cannot be worked around");
            fi__drop_plan(job, context, context->plans.count - 1);
            continue;
        }
        if (!plan->continuation) break;
        fi__continue_on_gpu(&run, plan->continuation);
    }
    for (int i = 0; i < request->output_count; i++) fi__deliver(job, request, i);
}
