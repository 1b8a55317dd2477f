/* The calls that run a model, and the checks that come first. */
#include "runtime/state.h"

static void fi__check_count(fi__job *job, const char *what, const fi_tensor *tensors, int given,
                            int required, int optional) {
    if (given < required || given > required + optional)
        fi__fail(job, FI_ERROR_INPUT, "the model has %d %s%s, but %d were given", required, what,
                 optional ? fi__format(job, " and %d optional", optional) : "", given);
    if (given && !tensors) fi__fail(job, FI_ERROR_ARGUMENT, "the array of %s is NULL", what);
}

void fi__check_memory(fi__job *job, const fi_context *context, const fi_tensor *tensor,
                      const char *name) {
    if (tensor->memory == FI_MEMORY_HOST) return;
    if (tensor->memory != FI_MEMORY_DEVICE || fi__is_on_cpu(context->model))
        fi__fail(job, FI_ERROR_INPUT, "\"%s\" is in a kind of memory that %s cannot use", name,
                 fi_device_name(context->model));
    if (!tensor->data || !fi_tensor_bytes(tensor)) return;
    /* A kernel that touched it would end CUDA for the whole process. What a capture allocates does
       not exist yet. */
    fi__pointer_kind kind = fi__pointer_kind_of(job, context->stream.device, tensor->data);
    if (kind != FI__ACCESSIBLE && !fi__is_capturing(job, &context->stream))
        fi__fail(job, FI_ERROR_INPUT, "\"%s\" is marked FI_MEMORY_DEVICE, but its data is %s", name,
                 kind == FI__ON_ANOTHER_GPU ? "on another GPU" : "not in CUDA's memory");
}

void fi__admit_inputs(fi__job *job, fi__request *request, bool needs_data) {
    const fi__script *script = request->context->model->script;
    int stand_ins = request->purpose == FI__FOR_A_RUN ? 0 : script->state_count;
    fi__check_count(job, "input(s)", request->inputs, request->input_count, script->input_count,
                    script->optional_input_count + stand_ins);
    fi__check_inputs(job, script, request->inputs, request->input_count);
    for (int i = 0; i < request->input_count; i++) {
        const fi_tensor *input = &request->inputs[i];
        if (!fi__is_given(input)) continue;
        fi__check_memory(job, request->context, input, script->inputs[i].name);
        if (needs_data && !input->data && fi_tensor_bytes(input) && fi__state_in(script, i) < 0)
            fi__fail(job, FI_ERROR_INPUT, "input \"%s\" has no data", script->inputs[i].name);
    }
    fi__add_state_inputs(job, request);
}

static void fi__check_request(fi__job *job, fi__request *request) {
    const fi__script *script = request->context->model->script;
    fi__admit_inputs(job, request, true);
    fi__check_count(job, "output(s)", request->outputs, request->output_count, script->output_count,
                    0);
    fi_context *context = request->context;
    context->lacks_outputs = context->allocate_outputs && request->purpose == FI__FOR_A_RUN;
    for (int i = 0; i < request->output_count; i++) {
        context->slots[fi__output_slot(script, i)].overlaps_input = false;
        if (context->lacks_outputs) request->outputs[i].data = NULL;
        fi__check_memory(job, context, &request->outputs[i], script->outputs[i].name);
    }
}

/* ---- Running ---- */

static void fi__wait_for_stream(fi__job *job, void *data) {
    fi_context *context = (fi_context *)data;
    if (!context->stream.device) return;
    fi__forbid_capture(job, &context->stream, "nothing can be waited for");
    fi__await_stream(job, &context->model->planner, &context->stream);
    context->may_be_busy = false;
}

/* Whether a run that finds no room can start again, with what earlier runs left given back. */
static bool fi__can_make_room(fi__job *job, const fi__request *request) {
    for (int i = 0; i < request->input_count; i++)
        if (fi__is_given(&request->inputs[i]) &&
            fi__is_lent(request->context, request->inputs[i].data))
            return false;
    return !fi__is_capturing(job, &request->context->stream);
}

/* A run that still fails leaves nothing behind to crowd out the next. */
static void fi__run_making_room(fi__job *job, fi__request *request) {
    if (!fi__can_make_room(job, request)) {
        fi__run_on_gpu(job, request);
        return;
    }
    fi_error error;
    for (int tries = 0; tries < 2; tries++) {
        if (fi__attempt(job->options, &error, fi__run_on_gpu, request) == FI_OK) return;
        if (error.status != FI_ERROR_MEMORY) break;
        fi__log(job, "%s: giving back the context's memory", error.message);
        fi__recall_loans(request);
        fi__release_memory(request->context, true);
    }
    fi__fail(job, error.status, "%s", error.message);
}

void fi__run_request(fi__job *job, void *data) {
    fi__request *request = (fi__request *)data;
    fi_context *context = request->context;
    fi__check_request(job, request);
    if (request->waits && context->stream.device)
        fi__forbid_capture(job, &context->stream, "nothing can be waited for");
    fi__recall_loans(request);
    if (fi__is_on_cpu(context->model)) fi__run_on_cpu(job, request, NULL);
    else fi__run_making_room(job, request);
    if (!request->waits || fi__is_on_cpu(context->model)) return;
    fi__await_stream(job, &context->model->planner, &context->stream);
    context->may_be_busy = false;
    for (int i = 0; i < request->output_count; i++) {
        const fi_tensor *output = &request->outputs[i];
        const void *staged = context->slots[fi__output_slot(context->model->script, i)].staged;
        if (staged) memcpy(output->data, staged, fi_tensor_bytes(output));
    }
}

fi_status fi__serve(fi__request *request, fi_error *error, void (*work)(fi__job *job, void *data)) {
    fi_status status = fi__with_context(request->context, error, work, request);
    if (!request->context) return status;
    request->context->lacks_outputs = false;
    fi__settle_states(request->context, status == FI_OK && work == fi__run_request);
    /* After a failure too, nothing may go on reading the caller's tensors. */
    if (status != FI_OK && request->waits) fi_wait(request->context, NULL);
    return status;
}

fi_status fi_enqueue(fi_context *context, const fi_tensor *inputs, int input_count,
                     fi_tensor *outputs, int output_count, fi_error *error) {
    fi__request request = {context,       inputs, input_count, outputs, output_count,
                           FI__FOR_A_RUN, false,  false,       NULL};
    return fi__serve(&request, error, fi__run_request);
}

fi_status fi_run(fi_context *context, const fi_tensor *inputs, int input_count, fi_tensor *outputs,
                 int output_count, fi_error *error) {
    fi__request request = {context,       inputs, input_count, outputs, output_count,
                           FI__FOR_A_RUN, true,   false,       NULL};
    return fi__serve(&request, error, fi__run_request);
}

static void fi__foresee_or_clear(fi__job *job, void *data) {
    const fi__request *request = (const fi__request *)data;
    if (!fi__is_on_cpu(request->context->model) && fi__foresee_outputs(job, request)) return;
    for (int i = 0; i < request->output_count; i++) request->outputs[i].type = FI_NO_TYPE;
}

/* It may plan, and so makes room as a run does. The latest run's loans stay. */
static void fi__tell_output_shapes(fi__job *job, void *data) {
    fi__request *request = (fi__request *)data;
    const fi_model *model = request->context->model;
    fi__admit_inputs(job, request, true);
    fi__check_count(job, "output(s)", request->outputs, request->output_count,
                    model->script->output_count, 0);
    fi_error error;
    if (fi__attempt(job->options, &error, fi__foresee_or_clear, data) == FI_OK) return;
    if (error.status != FI_ERROR_MEMORY || !fi__can_make_room(job, request))
        fi__fail(job, error.status, "%s", error.message);
    fi__log(job, "%s: giving back the context's memory", error.message);
    fi__release_memory(request->context, true);
    fi__foresee_or_clear(job, data);
}

fi_status fi_output_shapes(fi_context *context, const fi_tensor *inputs, int input_count,
                           fi_tensor *outputs, int output_count, fi_error *error) {
    fi__request request = {context,       inputs, input_count, outputs, output_count,
                           FI__FOR_A_RUN, false,  false,       NULL};
    return fi__serve(&request, error, fi__tell_output_shapes);
}

fi_status fi_wait(fi_context *context, fi_error *error) {
    return fi__with_context(context, error, fi__wait_for_stream, context);
}
