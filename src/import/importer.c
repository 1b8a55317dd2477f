/* Lowers a script to a graph, stopping wherever it needs a value that must be computed. */
#include "import/importer.h"

/* Known inputs are shapes, axes and the like. The cap keeps planning cheap. */
enum { FI__MOST_KNOWN_ELEMENTS = 1 << 16 };

/* Readies the names that are about to be read. A segment goes on until a length is needed, so that
   one wait may bring several. */
static void fi__ready_operands(fi__importer *im, const int *names, int count) {
    for (int i = 0; i < count; i++) {
        fi__reload(im, names[i]);
        const fi__binding *binding = (const fi__binding *)fi__item_at(&im->bindings, names[i]);
        im->is_waiting |= binding && binding->trim.length;
    }
}

static void fi__learn_known_inputs(fi__importer *im, const fi__step *step) {
    for (int i = 0; i < step->input_count; i++) {
        if (!fi__must_know(step->row, i) || step->inputs[i] == FI__OMITTED) continue;
        fi__value x = fi__look_up_as(im, step->inputs[i], FI__TENSOR).value;
        if (fi__guard_above(fi__count(x), FI__MOST_KNOWN_ELEMENTS))
            fi__fail(im->job, FI_ERROR_MODEL, "input \"%s\" is %s, not a scalar or a short list",
                     step->node->inputs[i], fi__shape_text(im->job, &x->shape));
        if (!step->row_rule) fi__learn(im, step->inputs[i]);
    }
}

/* ---- One step ---- */

static fi__onnx_call fi__prepare_call(fi__importer *im, const fi__step *step) {
    const fi__operator *row = step->row;
    fi__onnx_call call = FI__ZERO;
    call.job = im->job;
    call.importer = im;
    call.node = step->node;
    call.position =
        (int)((im->position + (int64_t)im->repeats * im->script->step_count) % INT32_MAX);
    call.opset = step->opset;
    call.variant = row->variant;
    call.input_count = FI__MIN(step->input_count, row->max_inputs);
    call.output_count = FI__MIN(step->output_count, row->max_outputs);
    int most_outputs = row->max_outputs == FI__VARIADIC ? call.output_count + 1 : row->max_outputs;
    call.in = FI__NEW(im->job, fi__value,
                      row->max_inputs == FI__VARIADIC ? call.input_count : row->max_inputs);
    call.out = FI__NEW(im->job, fi__value, most_outputs);
    call.trims = FI__NEW(im->job, fi__trim, most_outputs);
    for (int i = 0; i < call.input_count; i++) {
        if (step->inputs[i] == FI__OMITTED) continue;
        fi__binding binding = row->variant == FI__TAKES_ANY_VALUE
                                  ? fi__look_up(im, step->inputs[i])
                                  : fi__look_up_as(im, step->inputs[i], FI__TENSOR);
        call.in[i] = binding.value ? fi__fence(im->g, binding.value) : NULL;
    }
    return call;
}

static bool fi__is_input_of(const fi__onnx_call *call, fi__value value) {
    for (int i = 0; i < call->input_count; i++)
        if (call->in[i] == value) return true;
    return false;
}

/* Outputs that a lowering leaves NULL, it has defined itself. */
static void fi__lower_step(fi__importer *im, const fi__step *step) {
    fi__graph *g = im->g;
    g->partition = im->script->partitions[step->node_index];
    fi__onnx_call call = fi__prepare_call(im, step);
    fi__mark_step(g);
    int first_new_id = g->nodes.count;
    g->origin = fi__origin_of_step(im->job, step->first, step->subject);
    call.out[0] = (step->row_rule ? fi__lower_at_capacity : step->row->lower)(g, &call);
    for (int i = 0; i < call.output_count; i++) {
        if (step->outputs[i] == FI__OMITTED || !call.out[i]) continue;
        call.out[i] = fi__fold_sizes(im, call.out[i]);
        if (step->loop) call.out[i] = fi__merge_increments(g, call.out[i]);
        bool lacks_origin = call.out[i]->id < first_new_id || call.out[i]->is_weight;
        if (lacks_origin && !fi__is_input_of(&call, call.out[i]))
            fi__credit(g, call.out[i], g->origin);
        fi__binding binding = fi__of_tensor(call.out[i]);
        binding.trim = call.trims[i];
        fi__apply_trim(im, &binding);
        fi__define(im, step->outputs[i], binding);
    }
    fi__mark_step(g);
    fi__trace trace = {step->node_index,  call.in,      call.out,      call.input_count,
                       call.output_count, first_new_id, g->nodes.count};
    if (!im->is_waiting) FI__PUSH(im->job, im->traces, trace);
    g->origin = NULL;
    g->partition = 0;
}

/* From here on, failures and guards name the current step, if there is one. */
static void fi__name_current_step(const fi__importer *im) {
    bool is_at_a_step = im->position < im->script->step_count;
    im->job->subject = is_at_a_step ? im->script->steps[im->position].subject : NULL;
    im->job->step = is_at_a_step ? im->position + 1 : 0;
}

static void fi__take_step(fi__importer *im, const fi__step *step) {
    fi__name_current_step(im);
    im->looped_steps += step->loop != NULL;
    fi__ready_operands(im, step->inputs, step->input_count);
    if (step->row_rule) im->is_waiting = false; /* its rule decides */
    if (!im->is_waiting) fi__learn_known_inputs(im, step);
    if (!im->is_waiting) fi__lower_step(im, step);
}

/* ---- Segments ---- */

static fi__segment fi__lower_segment(fi__importer *im) {
    const fi__script *script = im->script;
    while (im->position < script->step_count) {
        const fi__step *step = &script->steps[im->position];
        im->next_position = im->position + 1;
        if (step->is_needed) fi__take_step(im, step);
        if (im->is_waiting) break;
        im->position = im->next_position;
    }
    fi__name_current_step(im);
    if (!im->is_waiting)
        fi__ready_operands(im, script->names->outputs, fi__output_slot_count(script));
    fi__segment segment = {im->g, NULL, im->traces, FI__ZERO};
    if (im->is_waiting) segment.continuation = fi__set_checkpoint(im);
    else fi__add_model_outputs(im);
    segment.on_host = im->host_builder.copies;
    im->job->subject = NULL;
    im->job->step = 0;
    if (im->random_state) fi__add_output(im->g, im->random_state, fi__random_slot(script));
    fi__renumber(im->g);
    return segment;
}

fi__segment fi__import_segment(fi__job *job, const fi__script *script, const fi_tensor *inputs,
                               int count, const fi__continuation *continuation,
                               const fi__run_state *known, const fi__size *variables) {
    fi__given_inputs given = {script, inputs, count, job->error};
    fi__cleanup on_failure;
    fi__defer(job, &on_failure, fi__blame_inputs, &given);
    int expected_steps = continuation ? 0 : script->step_count;
    fi__importer im = FI__ZERO;
    im.job = job;
    im.script = script;
    im.g = fi__graph_create(job, expected_steps);
    FI__RESERVE(job, &job->scratch, im.traces, expected_steps);
    fi__table_reserve(job, &job->scratch, &im.bindings, (size_t)expected_steps);
    if (continuation) fi__resume(&im, continuation, known, variables);
    else fi__define_model_inputs(&im, inputs, count, variables);
    fi__segment segment = fi__lower_segment(&im);
    fi__dismiss(job);
    return segment;
}
