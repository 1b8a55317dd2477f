/* Warming up for a range of dynamic shapes, like an optimization profile in TensorRT. */
#include "runtime/planning.h"
#include "runtime/state.h"

/* After a failure too, nothing may go on reading the zeros. */
static void fi__end_warm_up(void *data) {
    const fi__request *request = (const fi__request *)data;
    const fi__stream *stream = &request->context->stream;
    stream->device->cuStreamSynchronize(stream->handle);
    *stream->fault = 0;
    fi__recall_loans(request);
}

/* Outputs go where the inputs come from. */
static fi_memory fi__output_memory(const fi__request *request) {
    for (int i = 0; i < fi__count_without_states(request); i++)
        if (fi__is_given(&request->inputs[i]) && request->inputs[i].memory == FI_MEMORY_HOST)
            return FI_MEMORY_HOST;
    return FI_MEMORY_DEVICE;
}

/* Zeros stand for missing data. */
static void fi__warm_up(fi__job *job, void *data) {
    fi__request request = *(const fi__request *)data;
    fi__admit_inputs(job, &request, false);
    fi_tensor *inputs =
        FI__COPY(job, &job->scratch, fi_tensor, request.inputs, request.input_count);
    fi_memory memory = fi__output_memory(&request);
    for (fi_tensor *input = inputs; input < inputs + fi__count_without_states(&request); input++) {
        if (!fi__is_given(input) || input->data) continue;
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

/* ---- The range ---- */

typedef struct fi__reservation {
    fi_context *context;
    const fi__plan *plan;
    fi_memory memory; /* of the outputs */
} fi__reservation;

static void fi__reserve_for_plan(fi__job *job, void *data) {
    const fi__reservation *r = (const fi__reservation *)data;
    fi_context *context = r->context;
    int random_slot = fi__random_slot(context->model->script);
    fi__reserve_device(job, &context->arena, (size_t)r->plan->most_arena_bytes);
    fi__reserve_device(job, &context->workspace, r->plan->workspace_bytes);
    FI__EACH (fi__result, result, r->plan->results)
        if (result->slot != random_slot &&
            fi__next_state_in(context->model->script, result->slot) < 0)
            fi__reserve_slot(job, context, result->slot,
                             result->slot < random_slot ? r->memory : FI_MEMORY_DEVICE,
                             (size_t)result->most_bytes);
}

/* Not every shape in the range need fit in memory, nor need the model take zeros at each. */
static void fi__try_part(fi__job *job, void (*work)(fi__job *job, void *data), void *data) {
    fi_error error;
    fi_status status = fi__attempt(job->options, &error, work, data);
    if (status == FI_ERROR_CUDA || status == FI_ERROR_INTERNAL)
        fi__fail(job, status, "%s", error.message);
}

/* A run at the plan's own sizes has cuBLASLt load its kernels, and reaches the later segments. */
static void fi__run_covering_plan(fi__job *job, const fi__request *given, const fi__plan *plan,
                                  fi__cover *later) {
    fi__request request = *given;
    fi_tensor *inputs = FI__COPY(job, &job->scratch, fi_tensor, given->inputs, given->input_count);
    const fi__unknown *size = plan->domain.unknowns.items;
    for (fi_tensor *input = inputs; input < inputs + given->input_count; input++) {
        for (int axis = 0; fi__is_given(input) && axis < input->rank; axis++, size++) {
            if (input->shape[axis] != size->value) input->data = NULL;
            input->shape[axis] = size->value;
        }
    }
    request.inputs = inputs;
    request.purpose = FI__FOR_COVERAGE;
    later->entry = plan;
    request.covering = later;
    fi__try_part(job, fi__warm_up, &request);
}

static void fi__note_prepared_sizes(fi__job *job, const fi__request *request) {
    fi_model *model = request->context->model;
    fi__cleanup locked;
    fi__lock(job, &locked, &model->lock);
    if (!model->most_elements)
        model->most_elements =
            FI__KEEP(job, &model->memory, int64_t, fi__input_slot_count(model->script) + 1);
    for (int i = 0; i < request->input_count; i++) {
        const fi_tensor *input = &request->inputs[i];
        if (!fi__is_given(input)) continue;
        int64_t elements = (int64_t)(fi_tensor_bytes(input) / fi_type_size(input->type));
        model->most_elements[i] = FI__MAX(model->most_elements[i], elements);
    }
    fi__undo(job);
}

/* Whether some shape that it serves is no larger than the site's on any axis. */
static bool fi__starts_below(const fi__plan *plan, const int64_t *variables) {
    for (int i = 0; i < plan->domain.unknowns.count; i++) {
        const fi__unknown *unknown = &plan->domain.unknowns.items[i];
        if (fi__is_free(unknown) && unknown->bounds.least > variables[i]) return false;
    }
    return true;
}

/* A call for one shape has done what it is for. */
static void fi__report_partial_cover(fi__job *job, const fi__request *request) {
    const char *text = fi__format(job,
                                  "only part of the range is prepared: all of it takes over %d "
                                  "plans, or has over %d sizes to check",
                                  FI__MOST_COVERING_PLANS, FI__MOST_COVERED_POINTS);
    if (request->purpose == FI__FOR_RANGE) fi__fail(job, FI_ERROR_UNSUPPORTED, "%s", text);
    fi__log(job, "%s", text);
}

/* The context gets the memory for every plan that is new, or starts below this request's shapes.
   False if there is no range. */
static bool fi__cover_inputs(fi__job *job, const fi__request *request) {
    fi__site site = fi__first_site(job, request);
    const int64_t *own = FI__COPY(job, &job->scratch, int64_t, site.variables, site.count + 1);
    fi__cover covering = {&job->scratch, FI__ZERO, false, false, NULL}, reached = covering;
    fi__cover_range(job, &site, &covering);
    fi__list_prepared_plans(job, &site, &covering);
    FI__EACH (const fi__plan *, plan, covering.plans) {
        if (!covering.has_new && !fi__starts_below(*plan, own)) continue;
        fi__run_covering_plan(job, request, *plan, &reached);
        FI__PUSH(job, reached.plans, *plan);
    }
    FI__EACH (const fi__plan *, plan, reached.plans) {
        fi__reservation reservation = {request->context, *plan, fi__output_memory(request)};
        fi__try_part(job, fi__reserve_for_plan, &reservation);
    }
    if (covering.is_partial || reached.is_partial) fi__report_partial_cover(job, request);
    return reached.plans.count > 0;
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

/* ---- The calls ---- */

/* The request comes first, as fi__serve needs. */
typedef struct fi__preparation {
    fi__request request;
    const fi_tensor *smallest; /* of a range whose largest are the request's; or NULL */
} fi__preparation;

static fi__key fi__note_end_of_range(fi__job *job, const fi__request *request, fi__key *ranks) {
    fi__site site = fi__first_site(job, request);
    fi__cleanup locked;
    fi__lock(job, &locked, &request->context->model->lock);
    fi__note_sighting(job, &site);
    fi__undo(job);
    fi__note_prepared_sizes(job, request);
    *ranks = site.key;
    return fi__key_with_variables(&site);
}

/* With both ends known from the start, no plan is made for one size alone, and one is tuned. */
static void fi__warm_up_ends(fi__job *job, fi__request *largest, const fi_tensor *inputs) {
    fi__request smallest = *largest;
    smallest.inputs = inputs;
    smallest.purpose = FI__FOR_COVERAGE;
    fi__key ranks[2];
    bool varies = fi__note_end_of_range(job, &smallest, &ranks[0]) !=
                  fi__note_end_of_range(job, largest, &ranks[1]);
    if (ranks[0] != ranks[1])
        fi__fail(job, FI_ERROR_INPUT,
                 "the two ends of a range must give the same inputs, with the same ranks");
    if (!varies) largest->purpose = FI__FOR_PREPARATION;
    fi__warm_up(job, largest);
    /* Only a run shows what its data make of later segments. */
    if (largest->context->latest_instances > 1) fi__warm_up(job, &smallest);
}

static void fi__prepare_on_gpu(fi__job *job, fi__preparation *preparation) {
    fi__request *request = &preparation->request;
    fi_context *context = request->context;
    int random_slot = fi__random_slot(context->model->script);
    fi__forbid_capture(job, &context->stream, "nothing can be prepared");
    fi__allocation *state = &context->slots[random_slot].device;
    fi__kept_randomness kept = {context, *state, FI__ZERO};
    state->address = state->bytes = 0;
    fi__defer(job, &kept.cleanup, fi__restore_randomness, &kept);

    if (preparation->smallest) fi__warm_up_ends(job, request, preparation->smallest);
    else fi__warm_up(job, request);
    fi__note_prepared_sizes(job, request);
    if (fi__cover_inputs(job, request)) {
        fi__reserve_instances(job, context);
        fi__warm_up(job, request); /* that has dropped its instance */
    }
    bool draws = state->bytes != 0;
    fi__undo(job);
    if (draws) fi__seed_on_first_use(job, context);
}

static void fi__prepare_request(fi__job *job, void *data) {
    fi__preparation *preparation = (fi__preparation *)data;
    fi__request *request = &preparation->request, smallest = *request;
    smallest.inputs = preparation->smallest;
    if (request->purpose == FI__FOR_RANGE) fi__admit_inputs(job, &smallest, false);
    if (request->purpose == FI__FOR_RANGE) preparation->smallest = smallest.inputs;
    fi__admit_inputs(job, request, false);
    fi__states_aside aside;
    fi__set_states_aside(job, request->context, &aside);
    if (!fi__is_on_cpu(request->context->model)) fi__prepare_on_gpu(job, preparation);
    fi__undo(job);
    fi__note_shapes(request->context->model, request->inputs);
}

fi_status fi_prepare(fi_context *context, const fi_tensor *inputs, int input_count,
                     fi_error *error) {
    fi__preparation preparation = {
        {context, inputs, input_count, NULL, 0, FI__FOR_PREPARATION, true, false, NULL}, NULL};
    return fi__serve(&preparation.request, error, fi__prepare_request);
}

fi_status fi_prepare_range(fi_context *context, const fi_tensor *smallest, const fi_tensor *largest,
                           int input_count, fi_error *error) {
    fi__preparation preparation = {
        {context, largest, input_count, NULL, 0, FI__FOR_RANGE, true, false, NULL}, smallest};
    return fi__serve(&preparation.request, error, fi__prepare_request);
}
