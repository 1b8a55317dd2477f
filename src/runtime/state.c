/* States in a run. A run only writes past a state's end, or into its back, and the state changes
   when the run has succeeded. */
#include "runtime/state.h"

/* ---- Before it ---- */

/* What stands for a state that has no value: the batch of the inputs, and a length of 0. */
static fi_tensor fi__first_form(const fi__request *request, int index) {
    const fi__script *script = request->context->model->script;
    const fi_tensor_info *info = &script->inputs[fi__state_slot(script, index)];
    const fi__state_axes *axes = &script->states[index];
    fi_tensor form = FI__ZERO;
    form.type = info->type;
    form.rank = info->rank;
    for (int axis = 0; axis < form.rank; axis++)
        form.shape[axis] = info->shape[axis] >= 0 ? info->shape[axis]
                           : axis == axes->batch
                               ? request->inputs[axes->input].shape[axes->input_axis]
                               : 0;
    return form;
}

void fi__add_state_inputs(fi__job *job, fi__request *request) {
    const fi_context *context = request->context;
    const fi__script *script = context->model->script;
    if (!script->state_count) return;
    fi_tensor *inputs = FI__NEW(job, fi_tensor, fi__input_slot_count(script));
    for (int i = 0; i < request->input_count; i++) inputs[i] = request->inputs[i];
    for (int i = 0; i < script->state_count; i++) {
        fi_tensor *input = &inputs[fi__state_slot(script, i)];
        if (fi__is_given(input)) continue;
        const fi_tensor *held = &context->states[i].form;
        *input = fi__is_given(held) ? *held : fi__first_form(request, i);
        bool is_on_gpu = request->purpose == FI__FOR_A_RUN && context->stream.device;
        input->memory = is_on_gpu ? FI_MEMORY_DEVICE : FI_MEMORY_HOST;
    }
    request->inputs = inputs;
    request->input_count = fi__input_slot_count(script);
}

static bool fi__have_one_form(const fi_tensor *a, const fi_tensor *b) {
    return a->type == b->type && a->rank == b->rank &&
           !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape);
}

void fi__ready_states(fi__job *job, const fi__request *request) {
    fi_context *context = request->context;
    const fi__script *script = context->model->script;
    if (script->state_count && context->stream.device)
        fi__forbid_capture(job, &context->stream, "a model that holds state cannot run");
    for (int i = 0; i < script->state_count; i++) {
        fi__state *state = &context->states[i];
        const fi_tensor *input = &request->inputs[fi__state_slot(script, i)];
        state->change = FI__KEPT;
        if (fi__have_one_form(&state->form, input)) continue;
        state->is_provisional = request->purpose == FI__FOR_A_RUN;
        fi__fill_state(job, context, i, input);
    }
}

fi__address fi__lay_out_state(fi__job *job, fi_context *context, int index, int64_t capacity) {
    fi__state *state = &context->states[index];
    int axis = context->model->script->states[index].sequence;
    if (capacity == state->capacity) return state->front.address;
    fi__reserve_state(job, context, &state->back, fi__state_bytes(&state->form, axis, capacity));
    fi__copy_state(job, context, &state->form, axis, fi__stored_in(context, &state->back, capacity),
                   fi__stored_in(context, &state->front, state->capacity));
    fi__swap_state_sides(state);
    fi__free_state(context, &state->back);
    state->capacity = capacity;
    return state->front.address;
}

/* ---- What it makes of them ---- */

fi__address fi__expect_state(fi__job *job, fi_context *context, int index, const fi__state_use *use,
                             const fi_tensor *next) {
    const fi__script *script = context->model->script;
    fi__state *state = &context->states[index];
    if (use->change == FI__KEPT) return 0;
    fi__check_next_state(job, script, index, next);
    state->next = *next;
    state->next_capacity = use->next_capacity;
    state->change = use->change;
    if (use->change == FI__EXTENDED) return 0;
    /* An empty one gives up its memory, so that a cache takes one allocation. */
    if (!fi_tensor_bytes(&state->form) && state->front.bytes > state->back.bytes)
        fi__swap_state_sides(state);
    fi__reserve_state(job, context, &state->back,
                      fi__state_bytes(next, script->states[index].sequence, use->next_capacity));
    return state->back.address;
}

void fi__settle_states(fi_context *context, bool succeeded) {
    for (int i = 0; i < context->model->script->state_count; i++) {
        fi__state *state = &context->states[i];
        if (succeeded) state->was_kept = state->change == FI__KEPT;
        if (succeeded && !state->was_kept) {
            if (state->change == FI__REPLACED) fi__swap_state_sides(state);
            state->form = state->next;
            state->capacity = state->next_capacity;
        } else if (state->is_provisional) {
            state->form.type = FI_NO_TYPE;
        }
        state->is_provisional = false;
        state->change = FI__KEPT;
    }
}

/* ---- Other calls than runs ---- */

void fi__free_states(fi_context *context, bool keeps_values) {
    for (int i = 0; context->states && i < context->model->script->state_count; i++) {
        fi__state *state = &context->states[i];
        fi__free_state(context, &state->back);
        if (!keeps_values || !fi_tensor_bytes(&state->form)) fi__free_state(context, &state->front);
    }
}

static void fi__restore_states(void *data) {
    const fi__states_aside *aside = (const fi__states_aside *)data;
    fi__free_states(aside->context, false);
    aside->context->states = aside->states;
}

void fi__set_states_aside(fi__job *job, fi_context *context, fi__states_aside *aside) {
    aside->context = context;
    aside->states = context->states;
    context->states = FI__NEW(job, fi__state, context->model->script->state_count);
    fi__defer(job, &aside->cleanup, fi__restore_states, aside);
}
