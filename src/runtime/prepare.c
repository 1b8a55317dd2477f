/* Warming up for a range of dynamic shapes, like an optimization profile in TensorRT. Kernels take
   sizes as arguments, but some have variants: for a row that is no multiple of a vector, say, or
   one that fits in registers. No rule could list those for every model, so shapes from within the
   range are run until none brings anything new. */
#include "runtime/runtime.h"

#include <math.h>

enum { FI__QUIET_SAMPLES = 64, FI__MOST_SAMPLES = 512, FI__ALIGNMENTS = 7 };

/* After a failure too, nothing may go on reading the zeros. */
static void fi__end_warm_up(void *data) {
    const fi__request *request = (const fi__request *)data;
    const fi__stream *stream = &request->context->stream;
    stream->device->cuStreamSynchronize(stream->handle);
    *stream->fault = 0;
    fi__recall_loans(request);
}

/* Zeros stand for missing data, and the outputs go where the inputs come from. */
static void fi__warm_up(fi__job *job, void *data) {
    fi__request request = *(const fi__request *)data;
    fi_tensor *inputs =
        FI__COPY(job, &job->scratch, fi_tensor, request.inputs, request.input_count);
    fi_memory memory = FI_MEMORY_DEVICE;
    fi__check_request_inputs(job, &request, false);
    for (fi_tensor *input = inputs; input < inputs + request.input_count; input++) {
        if (!fi__is_given(input)) continue;
        if (input->memory == FI_MEMORY_HOST) memory = FI_MEMORY_HOST;
        if (input->data) continue;
        input->data = FI__NEW(job, char, fi_tensor_bytes(input));
        input->memory = FI_MEMORY_HOST;
    }
    request.inputs = inputs;
    request.output_count = fi_output_count(request.context->model);
    request.outputs = FI__NEW(job, fi_tensor, request.output_count);
    for (int i = 0; i < request.output_count; i++) request.outputs[i].memory = memory;
    fi__cleanup loans;
    fi__defer(job, &loans, fi__end_warm_up, &request);
    fi__run_request(job, &request);
    fi__undo(job);
}

typedef struct fi__range {
    fi_tensor *smallest, *largest;
    bool varies, has_widened;
} fi__range;

/* An input of another rank starts its range anew. */
static fi__range fi__widen_range(fi__job *job, const fi__request *request) {
    fi_model *model = request->context->model;
    const fi_tensor *inputs = request->inputs;
    int count = fi__input_slot_count(model->script);
    fi__range range = FI__ZERO;
    fi__cleanup locked;
    fi__lock(job, &locked, &model->lock);
    if (!model->largest) {
        model->smallest = FI__KEEP(job, &model->memory, fi_tensor, count);
        model->largest = FI__KEEP(job, &model->memory, fi_tensor, count);
        for (int i = 0; i < count; i++) model->largest[i].rank = -1;
    }
    for (int i = 0; i < request->input_count; i++) {
        if (!fi__is_given(&inputs[i])) continue;
        fi_tensor *smallest = &model->smallest[i], *largest = &model->largest[i];
        if (largest->rank != inputs[i].rank) {
            *smallest = *largest = inputs[i];
            largest->capacity = 0;
        }
        largest->capacity = FI__MAX(largest->capacity, fi_tensor_bytes(&inputs[i]));
        for (int axis = 0; axis < inputs[i].rank; axis++) {
            range.has_widened |= inputs[i].shape[axis] < smallest->shape[axis] ||
                                 inputs[i].shape[axis] > largest->shape[axis];
            smallest->shape[axis] = FI__MIN(smallest->shape[axis], inputs[i].shape[axis]);
            largest->shape[axis] = FI__MAX(largest->shape[axis], inputs[i].shape[axis]);
            range.varies |= smallest->shape[axis] != largest->shape[axis];
        }
    }
    range.smallest = FI__COPY(job, &job->scratch, fi_tensor, model->smallest, count);
    range.largest = FI__COPY(job, &job->scratch, fi_tensor, model->largest, count);
    fi__undo(job);
    return range;
}

/* Even on a linear scale or on a logarithmic one, and half of the time a multiple of 2 to 128. */
static int64_t fi__sample_size(int64_t least, int64_t most, fi__key draw) {
    double fraction = ldexp((double)(draw >> 32), -32), span = (double)(most - least + 1);
    int64_t size = least + (int64_t)(draw & 1 ? fraction * span : pow(span + 1, fraction) - 1);
    int64_t step = draw & 2 ? 1 : (int64_t)2 << (draw >> 2) % FI__ALIGNMENTS;
    while (step > 1 && (step > size || fi__round_up(size, step) > most)) step /= 2;
    return fi__round_up(size, step);
}

/* Axes with one name and range take one size. Models often leave such a tie unnamed, so in every
   other sample all axes with one range do. False if an input would be larger than any that was
   prepared, as a square is between a tall picture and a wide one. */
static bool fi__sample_inputs(const fi__request *given, const fi__range *range, int sample,
                              fi_tensor *inputs) {
    for (int i = 0; i < given->input_count; i++) {
        const fi_tensor_info *info = &given->context->model->script->inputs[i];
        inputs[i] = given->inputs[i];
        if (!fi__is_given(&inputs[i])) continue;
        for (int axis = 0; axis < inputs[i].rank; axis++) {
            int64_t least = range->smallest[i].shape[axis], most = range->largest[i].shape[axis];
            if (least == most) continue;
            const char *symbol = axis < info->rank ? info->symbols[axis] : "";
            fi__key tie = sample % 2 ? (uint64_t)(most - least)
                          : *symbol  ? fi__mix_string(0, symbol)
                                     : fi__mix((uint64_t)i, (uint64_t)axis);
            inputs[i].shape[axis] = fi__sample_size(least, most, fi__mix(tie, (uint64_t)sample));
            inputs[i].data = NULL;
        }
        if (fi_tensor_bytes(&inputs[i]) > range->largest[i].capacity) return false;
    }
    return true;
}

/* Kernels, packed weights and cuBLASLt algorithms. */
static size_t fi__count_cached(fi_model *model) {
    fi__mutex_lock(&model->lock);
    const fi__planner *planner = &model->planner;
    size_t count =
        planner->jit.by_source.count + planner->weights.count + planner->blas.algorithms.count;
    fi__mutex_unlock(&model->lock);
    return count;
}

static void fi__sweep_range(fi__job *job, const fi__request *given, const fi__range *range) {
    fi_model *model = given->context->model;
    fi_tensor *inputs = FI__NEW(job, fi_tensor, given->input_count);
    fi__request request = *given;
    request.inputs = inputs;
    request.purpose = FI__FOR_A_RUN;
    for (int sample = 0, end = FI__QUIET_SAMPLES; sample < end; sample++) {
        fi_error error;
        size_t cached = fi__count_cached(model);
        fi__progress(job, "preparing", sample, end);
        if (!fi__sample_inputs(given, range, sample, inputs)) continue;
        /* The model need not accept every shape in between, nor need each fit. */
        if (fi__attempt(job->options, &error, fi__warm_up, &request) == FI_ERROR_CUDA)
            fi__fail(job, error.status, "%s", error.message);
        if (fi__count_cached(model) > cached)
            end = FI__MIN(sample + 1 + FI__QUIET_SAMPLES, (int)FI__MOST_SAMPLES);
    }
    fi__progress(job, "preparing", 1, 1);
}

/* Warm-up runs have their own random state, so that they do not disturb a seed's sequence. */
typedef struct fi__kept_randomness {
    fi_context *context;
    fi__allocation state;
    fi__cleanup cleanup;
} fi__kept_randomness;

static void fi__restore_randomness(void *data) {
    const fi__kept_randomness *kept = (const fi__kept_randomness *)data;
    int slot = fi__random_slot(kept->context->model->script);
    fi__free_device(&kept->context->slots[slot].device);
    kept->context->slots[slot].device = kept->state;
    kept->context->bases[FI__FIRST_SLOT + slot] = kept->state.address;
}

static void fi__prepare_on_gpu(fi__job *job, fi__request *request) {
    fi_context *context = request->context;
    fi_model *model = context->model;
    fi__forbid_capture(job, &context->stream, "nothing can be prepared");
    fi__allocation *state = &context->slots[fi__random_slot(model->script)].device;
    fi__kept_randomness kept = {context, *state, FI__ZERO};
    state->address = state->bytes = 0;
    fi__defer(job, &kept.cleanup, fi__restore_randomness, &kept);

    size_t cached = fi__count_cached(model);
    fi__warm_up(job, request);
    fi__range range = fi__widen_range(job, request);
    if (range.varies && (range.has_widened || fi__count_cached(model) > cached)) {
        fi__sweep_range(job, request, &range);
        fi__warm_up(job, request); /* the samples have pushed its plan out */
    }
    fi__undo(job);
}

static void fi__prepare_request(fi__job *job, void *data) {
    fi__request *request = (fi__request *)data;
    fi__check_request_inputs(job, request, false);
    if (!fi__is_on_cpu(request->context->model)) fi__prepare_on_gpu(job, request);
    fi__note_shapes(job, request->context->model, request->inputs);
}

fi_status fi_prepare(fi_context *context, const fi_tensor *inputs, int input_count,
                     fi_error *error) {
    fi__request request = {context, inputs, input_count, NULL, 0, FI__FOR_PREPARATION, true, false};
    return fi__serve(&request, error, fi__prepare_request);
}
