/* The calls that change or read a context's states between runs. */
#include "runtime/state.h"

typedef struct fi__state_call {
    fi_context *context;
    int64_t number; /* a state, a length or a count of rows */
    const void *given;
    fi_tensor *wanted;
} fi__state_call;

static const fi__script *fi__begin_state_call(fi__job *job, const fi__state_call *call) {
    const fi__script *script = call->context->model->script;
    if (!script->state_count)
        fi__fail(job, FI_ERROR_ARGUMENT,
                 "the model holds no state: load it with state_bindings or holds_kv_cache");
    if (call->context->stream.device)
        fi__forbid_capture(job, &call->context->stream, "state cannot be changed or read");
    return script;
}

static const char *fi__state_name(const fi__script *script, int state) {
    return script->inputs[fi__state_slot(script, state)].name;
}

/* ---- Resetting and cutting back ---- */

static void fi__reset_states(fi__job *job, void *data) {
    const fi__state_call *call = (const fi__state_call *)data;
    const fi__script *script = fi__begin_state_call(job, call);
    for (int i = 0; i < script->state_count; i++) call->context->states[i].form.type = FI_NO_TYPE;
}

fi_status fi_reset_state(fi_context *context, fi_error *error) {
    fi__state_call call = {context, 0, NULL, NULL};
    return fi__with_context(context, error, fi__reset_states, &call);
}

/* The length that it is cut back from, or NULL if cutting back leaves it alone. */
static int64_t *fi__length_to_cut(fi__job *job, const fi_context *context, int index) {
    const fi__script *script = context->model->script;
    fi__state *state = &context->states[index];
    const fi__state_axes *axes = &script->states[index];
    if (!fi__is_given(&state->form) || state->was_kept || axes->is_settled) return NULL;
    if (axes->sequence < 0)
        fi__fail(job, FI_ERROR_ARGUMENT,
                 "state \"%s\" has no axis that grows, so it cannot be cut back",
                 fi__state_name(script, index));
    return &state->form.shape[axes->sequence];
}

static void fi__truncate_states(fi__job *job, void *data) {
    const fi__state_call *call = (const fi__state_call *)data;
    const fi__script *script = fi__begin_state_call(job, call);
    int64_t shared = 0;
    for (int i = 0, count = 0; i < script->state_count; i++) {
        const int64_t *length = fi__length_to_cut(job, call->context, i);
        if (length && count++ && *length != shared)
            fi__fail(
                job, FI_ERROR_ARGUMENT,
                "state \"%s\" has a length of %lld, and an earlier one %lld, so they cannot be "
                "cut back together",
                fi__state_name(script, i), (long long)*length, (long long)shared);
        if (length) shared = *length;
    }
    if (call->number < 0 || call->number > shared)
        fi__fail(job, FI_ERROR_ARGUMENT,
                 "the state has a length of %lld, so it cannot be cut back to %lld",
                 (long long)shared, (long long)call->number);
    for (int i = 0; i < script->state_count; i++) {
        int64_t *length = fi__length_to_cut(job, call->context, i);
        if (!length) continue;
        int64_t *capacity = &call->context->states[i].capacity;
        *capacity = !call->number ? 0 : *capacity ? *capacity : *length;
        *length = call->number;
    }
}

fi_status fi_truncate_state(fi_context *context, int64_t length, fi_error *error) {
    fi__state_call call = {context, length, NULL, NULL};
    return fi__with_context(context, error, fi__truncate_states, &call);
}

/* ---- Reordering ---- */

static fi_tensor fi__reordered_form(fi__job *job, const fi__state_call *call, int index) {
    const fi__script *script = call->context->model->script;
    const int32_t *rows = (const int32_t *)call->given;
    fi_tensor form = call->context->states[index].form;
    int batch = script->states[index].batch;
    if (batch < 0)
        fi__fail(job, FI_ERROR_ARGUMENT,
                 "state \"%s\" has no batch axis, so it cannot be reordered",
                 fi__state_name(script, index));
    for (int i = 0; i < call->number; i++)
        if (rows[i] < 0 || rows[i] >= form.shape[batch])
            fi__fail(job, FI_ERROR_ARGUMENT, "state \"%s\" has a batch of %lld, and so no row %d",
                     fi__state_name(script, index), (long long)form.shape[batch], (int)rows[i]);
    form.shape[batch] = call->number;
    fi__check_next_state(job, script, index, &form);
    return form;
}

/* Rows are copied with their spare room, which makes each one run for each place before it. */
static void fi__gather_state_rows(fi__job *job, const fi__state_call *call, int index) {
    const fi__state_axes *axes = &call->context->model->script->states[index];
    fi__state *state = &call->context->states[index];
    size_t all = fi__state_bytes(&state->form, axes->sequence, state->capacity), places = 1;
    if (!all) return;
    for (int axis = 0; axis < axes->batch; axis++)
        places *= (size_t)(axis == axes->sequence && state->capacity ? state->capacity
                                                                     : state->form.shape[axis]);
    size_t row = all / places / (size_t)state->form.shape[axes->batch];
    for (int i = 0; i < call->number; i++) {
        fi__stored_state to = fi__stored_in(call->context, &state->back, 0),
                         from = fi__stored_in(call->context, &state->front, 0);
        to.address += (size_t)i * row;
        from.address += (size_t)((const int32_t *)call->given)[i] * row;
        fi__copy_runs(job, call->context, to, (size_t)call->number * row, from, all / places, row,
                      places);
    }
}

static void fi__reorder_states(fi__job *job, void *data) {
    const fi__state_call *call = (const fi__state_call *)data;
    const fi__script *script = fi__begin_state_call(job, call);
    fi__state *states = call->context->states;
    if (!call->given || call->number < 1) fi__fail(job, FI_ERROR_ARGUMENT, "no rows were given");
    for (int i = 0; i < script->state_count; i++) {
        if (!fi__is_given(&states[i].form)) continue;
        states[i].next = fi__reordered_form(job, call, i);
        fi__reserve_state(
            job, call->context, &states[i].back,
            fi__state_bytes(&states[i].next, script->states[i].sequence, states[i].capacity));
        fi__gather_state_rows(job, call, i);
    }
    for (int i = 0; i < script->state_count; i++) {
        if (!fi__is_given(&states[i].form)) continue;
        fi__swap_state_sides(&states[i]);
        states[i].form = states[i].next;
    }
}

fi_status fi_reorder_state(fi_context *context, const int32_t *rows, int count, fi_error *error) {
    fi__state_call call = {context, count, rows, NULL};
    return fi__with_context(context, error, fi__reorder_states, &call);
}

/* ---- Reading and setting ---- */

static int fi__chosen_state(fi__job *job, const fi__state_call *call, const fi_tensor *tensor) {
    const fi__script *script = fi__begin_state_call(job, call);
    if (call->number < 0 || call->number >= script->state_count)
        fi__fail(job, FI_ERROR_ARGUMENT, "the model has %d states, and so no state %d",
                 script->state_count, (int)call->number);
    if (!tensor) fi__fail(job, FI_ERROR_ARGUMENT, "the tensor is NULL");
    fi__check_memory(job, call->context, tensor, fi__state_name(script, (int)call->number));
    return (int)call->number;
}

static void fi__finish_copy(fi__job *job, const fi_context *context) {
    if (context->stream.device) fi__await_stream(job, &context->model->planner, &context->stream);
}

static void fi__get_state(fi__job *job, void *data) {
    const fi__state_call *call = (const fi__state_call *)data;
    fi_tensor *tensor = call->wanted;
    int index = fi__chosen_state(job, call, tensor);
    const fi__script *script = call->context->model->script;
    const fi__state *state = &call->context->states[index];
    size_t bytes = fi_tensor_bytes(&state->form);
    size_t room = tensor->capacity ? tensor->capacity : fi_tensor_bytes(tensor);
    if (tensor->data && bytes > room)
        fi__fail(job, FI_ERROR_INPUT, "state \"%s\" needs %zu bytes, but the buffer has %zu",
                 fi__state_name(script, index), bytes, room);
    tensor->type = state->form.type;
    tensor->rank = state->form.rank;
    memcpy(tensor->shape, state->form.shape, sizeof tensor->shape);
    if (!tensor->data) return;
    tensor->capacity = room;
    fi__stored_state to = {fi__address_of(tensor->data), tensor->memory, 0};
    fi__copy_state(job, call->context, &state->form, script->states[index].sequence, to,
                   fi__stored_in(call->context, &state->front, state->capacity));
    fi__finish_copy(job, call->context);
}

fi_status fi_get_state(fi_context *context, int index, fi_tensor *tensor, fi_error *error) {
    fi__state_call call = {context, index, NULL, tensor};
    return fi__with_context(context, error, fi__get_state, &call);
}

static void fi__set_state(fi__job *job, void *data) {
    const fi__state_call *call = (const fi__state_call *)data;
    const fi_tensor *value = (const fi_tensor *)call->given;
    int index = fi__chosen_state(job, call, value);
    const fi__script *script = call->context->model->script;
    fi__check_input(job, value, &script->inputs[fi__state_slot(script, index)]);
    fi__fill_state(job, call->context, index, value);
    call->context->states[index].was_kept = false;
    fi__finish_copy(job, call->context);
}

fi_status fi_set_state(fi_context *context, int index, const fi_tensor *value, fi_error *error) {
    fi__state_call call = {context, index, value, NULL};
    return fi__with_context(context, error, fi__set_state, &call);
}
