/* A run on the GPU: segment after segment, each with a plan that is looked up or made. */
#include "runtime/runtime.h"

enum { FI__MOST_PLANS = 64 };

typedef struct fi__run {
    fi__job *job;
    const fi__request *request;
    fi_context *context;
    fi__key key;               /* of the input shapes, and of all answers so far */
    FI__ARRAY(char *) answers; /* by segment */
    fi__importer *importer;    /* made only if a plan is missing */
    int imported;
} fi__run;

/* ---- Plans ---- */

static fi__plan *fi__plan_anew(fi__run *run) {
    fi_context *context = run->context;
    fi_model *model = context->model;
    fi__forbid_capture(run->job, &context->stream, "a new shape cannot be planned");
    if (!run->importer)
        run->importer = fi__importer_create(run->job, model->script, run->request->inputs);
    fi__segment segment = FI__ZERO;
    for (; run->imported <= run->answers.count; run->imported++)
        segment = fi__import_segment(run->importer,
                                     run->imported ? run->answers.items[run->imported - 1] : NULL);
    fi__cleanup locked;
    fi__lock(run->job, &locked, &model->lock);
    fi__plan *plan = fi__make_plan(run->job, &model->shop, &context->own_stream, &segment);
    fi__undo(run->job);
    return plan;
}

static fi__plan *fi__next_plan(fi__run *run) {
    fi_context *context = run->context;
    int at = context->plans.count - 1;
    while (at >= 0 && context->plans.items[at].key != run->key) at--;
    fi__cached_plan cached = {run->key, NULL};
    if (at >= 0) {
        cached = context->plans.items[at];
        context->plans.count--;
        memmove(&context->plans.items[at], &context->plans.items[at + 1],
                (size_t)(context->plans.count - at) * sizeof cached);
    } else {
        /* Room first, so that a finished plan cannot be lost. */
        fi__reserve(run->job, &context->memory, &context->plans.items, &context->plans.capacity,
                    context->plans.count + 1, sizeof cached);
        cached.plan = fi__plan_anew(run);
    }
    context->plans.items[context->plans.count++] = cached;
    context->latest_plans++;
    return cached.plan;
}

static void fi__drop_old_plans(fi__job *job, fi_context *context) {
    int excess = context->plans.count - FI__MAX(FI__MOST_PLANS, context->latest_plans);
    if (excess <= 0 || fi__is_capturing(job, &context->stream)) return;
    FI__CUDA(job, context->stream.device, cuStreamSynchronize, context->stream.handle);
    for (int i = 0; i < excess; i++)
        fi__free_plan(job->options, context->stream.device, context->plans.items[i].plan);
    context->plans.count -= excess;
    memmove(context->plans.items, context->plans.items + excess,
            (size_t)context->plans.count * sizeof(fi__cached_plan));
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

static void fi__bind_input(fi__job *job, fi_context *context, int slot, const fi_tensor *input) {
    const fi__stream *stream = &context->stream;
    size_t bytes = fi_tensor_bytes(input);
    /* An earlier output is about to be overwritten. */
    if (!bytes || (fi__is_usable(input) && !fi__is_lent(context, input->data))) {
        context->bases[FI__FIRST_SLOT + slot] = fi__address_of(input->data);
        return;
    }
    fi__address own = fi__use_own_slot(job, context, slot, bytes);
    if (input->memory == FI_MEMORY_HOST)
        FI__CUDA(job, stream->device, cuMemcpyHtoDAsync_v2, own, input->data, bytes,
                 stream->handle);
    else
        FI__CUDA(job, stream->device, cuMemcpyDtoDAsync_v2, own, fi__address_of(input->data), bytes,
                 stream->handle);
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

static void fi__deliver(fi__job *job, const fi_context *context, int slot,
                        const fi_tensor *output) {
    const fi__stream *stream = &context->stream;
    fi__address from = context->bases[FI__FIRST_SLOT + slot];
    size_t bytes = fi_tensor_bytes(output);
    if (!bytes || fi__is_usable(output)) return;
    if (output->memory == FI_MEMORY_HOST)
        FI__CUDA(job, stream->device, cuMemcpyDtoHAsync_v2, output->data, from, bytes,
                 stream->handle);
    else
        FI__CUDA(job, stream->device, cuMemcpyDtoDAsync_v2, fi__address_of(output->data), from,
                 bytes, stream->handle);
}

static void fi__read_answers(fi__run *run, const fi__plan *plan) {
    fi__job *job = run->job;
    const fi__stream *stream = &run->context->stream;
    size_t total = 0;
    FI__EACH (fi__question, question, plan->questions) total += question->bytes;
    char *answers = FI__NEW(job, char, total), *next = answers;
    FI__EACH (fi__question, question, plan->questions) {
        const fi_tensor *input = question->slot < run->request->input_count
                                     ? &run->request->inputs[question->slot]
                                     : NULL;
        if (!question->bytes) continue;
        if (input && input->memory == FI_MEMORY_HOST) {
            memcpy(next, input->data, question->bytes);
        } else {
            if (fi__is_capturing(job, stream))
                fi__fail(job, FI_ERROR_UNSUPPORTED,
                         "this run cannot be captured: its shapes depend on values on the device");
            FI__CUDA(job, stream->device, cuMemcpyDtoHAsync_v2, next,
                     run->context->bases[FI__FIRST_SLOT + question->slot], question->bytes,
                     stream->handle);
            fi__await_stream(job, &run->context->model->shop, stream);
        }
        next += question->bytes;
    }
    run->key = fi__mix_bytes(run->key, answers, total);
    FI__PUSH(job, run->answers, answers);
}

void fi__run_on_gpu(fi__job *job, const fi__request *request) {
    fi_context *context = request->context;
    fi__run run = FI__ZERO;
    run.job = job;
    run.request = request;
    run.context = context;
    fi__drop_old_plans(job, context);
    context->latest_plans = 0;
    for (int i = 0; i < request->input_count; i++) {
        const fi_tensor *input = &request->inputs[i];
        run.key = fi__mix_bytes(run.key, input->shape, (size_t)input->rank * sizeof *input->shape);
        fi__bind_input(job, context, i, input);
    }
    for (;;) {
        fi__plan *plan = fi__next_plan(&run);
        fi__bind_results(&run, plan);
        fi__reserve_device(job, &context->arena, plan->arena_bytes);
        fi__reserve_device(job, &context->workspace, plan->workspace_bytes);
        context->bases[FI__ARENA_BASE] = context->arena.address;
        context->bases[FI__WORKSPACE_BASE] = context->workspace.address;
        fi__run_plan(job, plan, &context->stream, &context->own_stream, context->bases);
        if (!plan->questions.count) break;
        fi__read_answers(&run, plan);
    }
    for (int i = 0; i < request->output_count; i++)
        fi__deliver(job, context, request->input_count + i, &request->outputs[i]);
}
