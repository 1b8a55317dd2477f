/* Lowers a script for concrete shapes, stopping wherever it needs a value that must be computed. */
#include "import/importer.h"

#include "base/snapshot.h"
#include "reference/reference.h"

/* Known inputs are shapes, axes and the like. The cap keeps planning cheap. */
enum { FI__MOST_KNOWN_ELEMENTS = 1 << 16, FI__KNOWN_INPUT_BITS = 32 };

/* ---- Names ---- */

fi__meaning *fi__meaning_of(fi__importer *im, int name) {
    fi__binding *binding = FI__TOUCH(im->job, fi__binding, im->bindings, name);
    binding->name = name;
    return &binding->meaning;
}

fi__meaning fi__look_up(fi__importer *im, int name) {
    const onnx_tensor *initializer = im->script->names->all[name].initializer;
    if (!initializer || fi__item_at(&im->bindings, name)) return *fi__meaning_of(im, name);
    /* It is a weight, whatever the step that reads it builds on. */
    bool shape_dependent = im->g->shape_dependent;
    im->g->shape_dependent = false;
    fi__value weight = fi__tensor_constant(im->g, initializer);
    im->g->shape_dependent = shape_dependent;
    return fi__tensor_meaning(weight, false);
}

const char *fi__kind_text(fi__kind kind) {
    return kind == FI__TENSOR     ? "a tensor"
           : kind == FI__SEQUENCE ? "a sequence"
                                  : "an empty optional";
}

fi__meaning fi__look_up_as(fi__importer *im, int name, fi__kind kind) {
    fi__meaning meaning = fi__look_up(im, name);
    if (meaning.kind != kind)
        fi__fail(im->job, FI_ERROR_MODEL, "\"%s\" is %s, not %s", im->script->names->all[name].text,
                 fi__kind_text(meaning.kind), fi__kind_text(kind));
    return meaning;
}

void fi__define(fi__importer *im, int name, fi__meaning meaning) {
    if (name != FI__OMITTED) *fi__meaning_of(im, name) = meaning;
}

bool fi__varies(const fi__importer *im, const fi__meaning *meaning) {
    fi__value x = meaning->value;
    if (!x) return im->shapes_vary && meaning->follows_shapes;
    /* The graph takes every empty tensor for a weight, even an input. */
    return im->shapes_vary && x->is_constant &&
           (meaning->follows_shapes || !x->is_weight || !fi__count(x));
}

/* ---- What must be known ---- */

fi__value fi__literal_like(fi__importer *im, fi__value x, const void *data, bool varies) {
    bool shape_dependent = im->g->shape_dependent;
    im->g->shape_dependent = varies;
    fi__value literal = fi__literal(im->g, x->type, &x->shape, data);
    im->g->shape_dependent = shape_dependent;
    return literal;
}

bool fi__learn(fi__importer *im, int name) {
    fi__meaning meaning = fi__look_up(im, name);
    fi__value x = meaning.value;
    bool is_known = !x || x->is_constant;
    FI__EACH (fi__stretch, stretch, meaning.sequence) is_known &= !stretch->append_buffer;
    if (!is_known) {
        fi__meaning_of(im, name)->is_asked = im->is_waiting = true;
    } else if (x && x->primitive != FI__CONSTANT) {
        meaning.value =
            fi__literal_like(im, x, fi__evaluate_constant(im->job, x), meaning.follows_shapes);
        fi__define(im, name, meaning);
    } else if (x) {
        fi__page_in(im->job, x->data, fi__bytes(x));
    }
    return is_known;
}

void fi__apply_trim(fi__importer *im, fi__meaning *meaning) {
    fi__graph *g = im->g;
    fi__trim trim = meaning->trim;
    int64_t length =
        fi__read_number(FI_I64, fi__evaluate_constant(im->job, trim.length), 0).integer;
    if (length < 0 || length > fi__dim(meaning->value, trim.axis))
        fi__fail(im->job, FI_ERROR_INTERNAL, "a computed length of %lld does not fit %s",
                 (long long)length, fi__shape_text(im->job, &meaning->value->shape));
    bool shape_dependent = g->shape_dependent;
    g->shape_dependent = meaning->follows_shapes;
    meaning->value = fi__slice(g, meaning->value, trim.axis, 0, length, 1);
    meaning->trim.length = NULL;
    g->shape_dependent = shape_dependent;
}

/* A segment goes on until a length is needed, so that one wait may bring several. */
static void fi__wait_for_lengths(fi__importer *im, const int *names, int count) {
    for (int i = 0; i < count; i++) {
        const fi__binding *binding = (const fi__binding *)fi__item_at(&im->bindings, names[i]);
        im->is_waiting |= binding && binding->meaning.trim.length;
    }
}

static void fi__learn_known_inputs(fi__importer *im, const fi__step *step) {
    for (int i = 0; i < FI__MIN(step->input_count, (int)FI__KNOWN_INPUT_BITS); i++) {
        if (!(step->row->known & FI__KNOWN(i)) || step->inputs[i] == FI__OMITTED) continue;
        fi__value x = fi__look_up_as(im, step->inputs[i], FI__TENSOR).value;
        if (fi__count(x) > FI__MOST_KNOWN_ELEMENTS)
            fi__fail(im->job, FI_ERROR_MODEL, "input \"%s\" is %s, not a scalar or a short list",
                     step->node->inputs[i], fi__shape_text(im->job, &x->shape));
        fi__learn(im, step->inputs[i]);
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
    call.input_count = step->input_count;
    call.output_count = FI__MIN(step->output_count, row->max_outputs);
    int most_outputs = row->max_outputs == FI__VARIADIC ? call.output_count + 1 : row->max_outputs;
    call.in = FI__NEW(im->job, fi__value,
                      row->max_inputs == FI__VARIADIC ? call.input_count : row->max_inputs);
    call.out = FI__NEW(im->job, fi__value, most_outputs);
    call.trims = FI__NEW(im->job, fi__trim, most_outputs);
    call.shapes_vary = im->shapes_vary;
    for (int i = 0; i < call.input_count; i++) {
        if (step->inputs[i] == FI__OMITTED) continue;
        fi__meaning meaning = row->variant == FI__TAKES_ANY_VALUE
                                  ? fi__look_up(im, step->inputs[i])
                                  : fi__look_up_as(im, step->inputs[i], FI__TENSOR);
        call.in[i] = meaning.value ? fi__fence(im->g, meaning.value) : NULL;
        im->g->shape_dependent |= fi__varies(im, &meaning);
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
    call.out[0] = step->row->lower(g, &call);
    for (int i = 0; i < call.output_count; i++) {
        if (step->outputs[i] == FI__OMITTED || !call.out[i]) continue;
        if (step->loop) call.out[i] = fi__merge_increments(g, call.out[i]);
        bool lacks_origin = call.out[i]->id < first_new_id || call.out[i]->is_weight;
        if (lacks_origin && !fi__is_input_of(&call, call.out[i]))
            fi__credit(g, call.out[i], g->origin);
        fi__meaning meaning = fi__tensor_meaning(call.out[i], g->shape_dependent);
        meaning.trim = call.trims[i];
        if (meaning.trim.length && meaning.trim.length->is_constant) fi__apply_trim(im, &meaning);
        fi__define(im, step->outputs[i], meaning);
    }
    fi__mark_step(g);
    fi__trace trace = {step->node_index,  call.in,      call.out,      call.input_count,
                       call.output_count, first_new_id, g->nodes.count};
    if (!im->is_waiting) FI__PUSH(im->job, im->traces, trace);
    g->origin = NULL;
    g->partition = 0;
    g->shape_dependent = false;
}

static void fi__take_step(fi__importer *im, const fi__step *step) {
    const char *outer_subject = im->job->subject;
    im->job->subject = step->subject;
    im->looped_steps += step->loop != NULL;
    fi__wait_for_lengths(im, step->inputs, step->input_count);
    if (!im->is_waiting) fi__learn_known_inputs(im, step);
    if (!im->is_waiting) fi__lower_step(im, step);
    im->job->subject = outer_subject;
}

/* ---- Segments ---- */

/* Every draw depends on the new state, so none can race with the write over the old one. */
fi__value fi__advanced_random_state(fi__importer *im) {
    fi__shape pair = {1, {2}};
    fi__value old = fi__slot_value(im->g, fi__random_slot(im->script), FI_U64, &pair);
    return im->random_state = fi__add(im->g, old, fi__iota(im->g, FI_U64, 2));
}

static fi__segment fi__lower_segment(fi__importer *im) {
    const fi__script *script = im->script;
    while (im->position < script->step_count) {
        const fi__step *step = &script->steps[im->position];
        im->next_position = im->position + 1;
        if (step->is_needed) fi__take_step(im, step);
        if (im->is_waiting) break;
        im->position = im->next_position;
    }
    fi__wait_for_lengths(im, script->names->outputs, script->output_count);
    fi__segment segment = {im->g, NULL, im->traces, FI__ZERO};
    bool is_at_a_step = im->position < script->step_count;
    im->job->subject = is_at_a_step ? script->steps[im->position].subject : NULL;
    if (im->is_waiting) segment.continuation = fi__set_checkpoint(im);
    else fi__add_model_outputs(im);
    segment.followed = im->follower.copies;
    im->job->subject = NULL;
    if (im->random_state) fi__add_output(im->g, im->random_state, fi__random_slot(script));
    fi__renumber(im->g);
    return segment;
}

static fi__importer fi__new_importer(fi__job *job, const fi__script *script, int expected_steps) {
    fi__importer im = FI__ZERO;
    im.job = job;
    im.script = script;
    im.g = fi__graph_create(job, expected_steps);
    FI__RESERVE(job, &job->scratch, im.traces, expected_steps);
    fi__table_reserve(job, &job->scratch, &im.bindings, (size_t)expected_steps);
    return im;
}

fi__segment fi__import_first(fi__job *job, const fi__script *script, const fi_tensor *inputs) {
    fi__importer im = fi__new_importer(job, script, script->step_count);
    fi__define_model_inputs(&im, inputs);
    return fi__lower_segment(&im);
}

fi__segment fi__import_next(fi__job *job, const fi__script *script,
                            const fi__continuation *continuation, const fi__answers *answers) {
    fi__importer im = fi__new_importer(job, script, 0);
    im.reader = &answers->reader;
    im.shapes_vary = true;
    fi__resume(&im, continuation, answers->bytes.items);
    return fi__lower_segment(&im);
}
