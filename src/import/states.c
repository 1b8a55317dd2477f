/* States: inputs that the context feeds with an output of the run before. They leave the model's
   public inputs and outputs, and take the last slots of each kind. */
#include "import/script.h"

#include "base/text.h"

static const fi_state_binding fi__kv_cache_bindings[] = {{"past_key_values*", "present*"},
                                                         {"past*", "present*"}};

/* ---- Pairing ---- */

typedef struct fi__state_pairing {
    fi__job *job;
    const fi__script *script;
    const fi_tensor_info *inputs, *outputs;
    fi__table outputs_by_name;
    int *partners; /* by required input: its output, or -1 */
    bool *is_fed_back;
} fi__state_pairing;

/* The binding's output, with `*` standing for what it does in `input`. NULL if that is no match. */
static const char *fi__bound_name(fi__job *job, const fi_state_binding *binding,
                                  const char *input) {
    if (!fi__matches(input, binding->input)) return NULL;
    const char *star = strchr(binding->output, '*');
    if (!star) return binding->output;
    int length = (int)(strlen(input) + 1 - strlen(binding->input));
    return fi__format(job, "%.*s%.*s%s", (int)(star - binding->output), binding->output, length,
                      input + strcspn(binding->input, "*"), star + 1);
}

/* -1 if the binding gives that input none. */
static int fi__bound_output(const fi__state_pairing *p, const fi_state_binding *binding,
                            int input) {
    const char *name = fi__bound_name(p->job, binding, p->inputs[input].name);
    const void *found = name ? fi__table_get(&p->outputs_by_name, fi__mix_string(0, name)) : NULL;
    return found ? (int)((const fi_tensor_info *)found - p->outputs) : -1;
}

static void fi__check_pair(const fi__state_pairing *p, int input, int output) {
    const fi_tensor_info *in = &p->inputs[input], *out = &p->outputs[output];
    const char *fault = p->is_fed_back[output]               ? "that output feeds another input"
                        : out->type && out->type != in->type ? "their types differ"
                        : in->rank < 0 ? "the model does not declare the input's rank"
                                       : NULL;
    if (fault)
        fi__fail(p->job, FI_ERROR_ARGUMENT, "\"%.300s\" and \"%.300s\" cannot be a state: %s",
                 in->name, out->name, fault);
}

/* Returns whether it has found any pair, even one that an earlier binding has made. */
static bool fi__pair_by(fi__state_pairing *p, const fi_state_binding *binding) {
    bool is_used = false;
    for (int input = 0; input < p->script->input_count; input++) {
        int output = fi__bound_output(p, binding, input);
        is_used |= output >= 0;
        if (output < 0 || p->partners[input] >= 0) continue;
        fi__check_pair(p, input, output);
        p->partners[input] = output;
        p->is_fed_back[output] = true;
    }
    return is_used;
}

static int fi__count_stars(const char *pattern) {
    const char *star = strchr(pattern, '*');
    return star ? 1 + (strchr(star + 1, '*') != NULL) : 0;
}

static void fi__pair_all(fi__state_pairing *p) {
    const fi_options *options = p->job->options;
    for (int i = 0; i < options->state_binding_count; i++) {
        const fi_state_binding *binding = &options->state_bindings[i];
        int stars = fi__count_stars(binding->input);
        const char *fault = stars > 1 || stars != fi__count_stars(binding->output)
                                ? "must have one * in each name, or none"
                            : fi__pair_by(p, binding) ? NULL
                                                      : "matches no required input with an output";
        if (fault)
            fi__fail(p->job, FI_ERROR_ARGUMENT, "the state \"%.300s\" from \"%.300s\" %s",
                     binding->input, binding->output, fault);
    }
    bool has_cache = false;
    for (int i = 0; options->holds_kv_cache && i < FI__COUNT(fi__kv_cache_bindings); i++)
        has_cache |= fi__pair_by(p, &fi__kv_cache_bindings[i]);
    if (options->holds_kv_cache && !has_cache)
        fi__fail(p->job, FI_ERROR_ARGUMENT,
                 "the model has no KV cache to hold: no input such as \"past_key_values.0.key\" "
                 "has an output such as \"present.0.key\"");
}

/* Such a model runs as a loop, even if the caller feeds the cache back. */
static bool fi__has_kv_cache(const fi__state_pairing *p) {
    for (int input = 0; input < p->script->input_count; input++)
        for (int i = 0; i < FI__COUNT(fi__kv_cache_bindings); i++)
            if (fi__bound_output(p, &fi__kv_cache_bindings[i], input) >= 0) return true;
    return false;
}

/* ---- Axes ---- */

static bool fi__share_symbol(const fi_tensor_info *a, int axis, const fi_tensor_info *b,
                             int other) {
    return other < b->rank && fi__is_letter(a->symbols[axis][0]) &&
           fi__equal_strings(a->symbols[axis], b->symbols[other]);
}

/* The first axis that is named as one of an input's is. Failing that, the first that is declared
   like the first input's first. */
static void fi__find_batch(const fi__script *script, const fi_tensor_info *info,
                           fi__state_axes *axes) {
    for (axes->batch = 0; axes->batch < info->rank; axes->batch++)
        for (axes->input = 0; axes->input < script->input_count; axes->input++)
            for (axes->input_axis = 0; axes->input_axis < FI_MAX_RANK; axes->input_axis++)
                if (fi__share_symbol(info, axes->batch, &script->inputs[axes->input],
                                     axes->input_axis))
                    return;
    axes->input = axes->input_axis = 0;
    const fi_tensor_info *first = script->inputs;
    for (axes->batch = 0; script->input_count && first->rank > 0 && axes->batch < info->rank;
         axes->batch++)
        if (info->shape[axes->batch] == first->shape[0]) return;
    axes->batch = -1;
}

static int fi__first_open_axis(const fi_tensor_info *info, int batch) {
    for (int axis = 0; axis < info->rank; axis++)
        if (axis != batch && info->shape[axis] < 0) return axis;
    return -1;
}

/* A length with one name in the input and the output does not grow, as a cross-attention cache's
   does not. But some exporters name every length so. */
static const fi__state_axes *fi__find_state_axes(fi__job *job, fi__arena *arena,
                                                 const fi__script *script) {
    fi__state_axes *all = FI__KEEP(job, arena, fi__state_axes, script->state_count);
    bool any_grows = false;
    for (int i = 0; i < script->state_count; i++) {
        const fi_tensor_info *info = &script->inputs[fi__state_slot(script, i)];
        fi__find_batch(script, info, &all[i]);
        int axis = all[i].sequence = fi__first_open_axis(info, all[i].batch);
        all[i].is_settled =
            axis >= 0 &&
            fi__share_symbol(info, axis, &script->outputs[script->output_count + i], axis);
        any_grows |= axis >= 0 && !all[i].is_settled;
    }
    for (fi__state_axes *axes = all; axes < all + script->state_count; axes++) {
        axes->is_settled &= any_grows;
        if (axes->is_settled) axes->sequence = -1;
    }
    return all;
}

/* ---- Slots ---- */

/* By slot, the one that its tensor had before. */
static fi__ints fi__order_of_slots(const fi__state_pairing *p) {
    const fi__script *script = p->script;
    fi__ints order = FI__ZERO;
    for (int slot = 0; slot < fi__input_slot_count(script); slot++)
        if (slot >= script->input_count || p->partners[slot] < 0) FI__PUSH(p->job, order, slot);
    for (int slot = 0; slot < script->input_count; slot++)
        if (p->partners[slot] >= 0) FI__PUSH(p->job, order, slot);
    for (int i = 0; i < script->output_count; i++)
        if (!p->is_fed_back[i]) FI__PUSH(p->job, order, fi__output_slot(script, i));
    for (int slot = 0; slot < script->input_count; slot++)
        if (p->partners[slot] >= 0)
            FI__PUSH(p->job, order, fi__output_slot(script, p->partners[slot]));
    return order;
}

static void fi__move_slots(const fi__state_pairing *p, fi__arena *arena, const fi__flat_model *flat,
                           fi_tensor_info *infos) {
    fi__script *script = flat->script;
    fi__ints order = fi__order_of_slots(p);
    int inputs = fi__input_slot_count(script);
    const fi_tensor_info *old =
        FI__COPY(p->job, &p->job->scratch, fi_tensor_info, infos, order.count);
    int *names = FI__KEEP(p->job, arena, int, order.count);
    for (int slot = 0; slot < order.count; slot++) {
        int from = order.items[slot];
        infos[slot] = old[from];
        names[slot] =
            from < inputs ? flat->names->inputs[from] : flat->names->outputs[from - inputs];
    }
    flat->names->inputs = names;
    flat->names->outputs = names + inputs;
    script->input_ordinals = FI__COPY(p->job, arena, int, order.items, inputs);
    for (int i = script->output_count - 1; i >= 0; i--) {
        script->own_output_count -= p->is_fed_back[i] && i < script->own_output_count;
        script->state_count += p->is_fed_back[i];
    }
    script->input_count -= script->state_count;
    script->output_count -= script->state_count;
}

void fi__bind_states(fi__job *job, fi__arena *arena, const fi__flat_model *flat,
                     fi_tensor_info *infos) {
    fi__script *script = flat->script;
    fi__state_pairing p = {job,
                           script,
                           script->inputs,
                           script->outputs,
                           FI__ZERO,
                           FI__NEW(job, int, script->input_count),
                           FI__NEW(job, bool, script->output_count)};
    for (int i = 0; i < script->input_count; i++) p.partners[i] = -1;
    for (int i = 0; i < script->output_count; i++)
        fi__table_put(job, &job->scratch, &p.outputs_by_name, fi__mix_string(0, p.outputs[i].name),
                      (void *)&p.outputs[i]);
    fi__pair_all(&p);
    bool has_kv_cache = fi__has_kv_cache(&p);
    fi__move_slots(&p, arena, flat, infos);
    script->states = fi__find_state_axes(job, arena, script);
    script->runs_in_steps = has_kv_cache || script->state_count > 0;
}
