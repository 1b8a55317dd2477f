/* Lowers a script for concrete shapes, stopping wherever it needs a value that must be computed. */
#include "import/script.h"

#include "reference/reference.h"

/* Known inputs are shapes, axes and the like. The cap keeps planning independent of tensor sizes.
 */
enum { FI__MOST_KNOWN_ELEMENTS = 1 << 16 };

/* What a name stands for. */
typedef struct fi__meaning {
    fi__value value; /* perhaps of an earlier segment's graph; NULL for an untouched initializer */
    /* A constant that may differ in the next plan. The graph cannot tell, for a scalar. */
    bool follows_shapes;
    fi__trim trim; /* still to be applied */
} fi__meaning;

struct fi__importer {
    fi__job *job;
    const fi__script *script;
    fi__graph *g;
    fi__meaning *meanings;
    int next_step, next_slot;
    fi__values asked;       /* the INPUTs that the last segment asked about */
    fi__value *answers;     /* by slot, the literals that replace them */
    fi__value random_state; /* NULL until this segment draws */
    bool shapes_vary;
};

fi__importer *fi__importer_create(fi__job *job, const fi__script *script, const fi_tensor *inputs) {
    fi__importer *im = FI__NEW(job, fi__importer, 1);
    im->job = job;
    im->script = script;
    im->g = fi__graph_create(job);
    im->meanings = FI__NEW(job, fi__meaning, script->names->count);
    im->next_slot = fi__random_slot(script) + 1;
    im->answers = FI__NEW(job, fi__value, script->slot_count);
    im->shapes_vary = script->names->inputs_vary;
    for (int slot = 0; slot < script->input_count; slot++) {
        fi__shape shape = fi__make_shape(job, inputs[slot].rank, inputs[slot].shape);
        im->meanings[script->names->first_input + slot].value =
            fi__slot_value(im->g, slot, inputs[slot].type, &shape);
    }
    return im;
}

/* Brings a name's value into the current graph, so a segment holds only the constants it uses. */
static fi__meaning *fi__look_up(fi__importer *im, int name) {
    fi__meaning *meaning = &im->meanings[name];
    fi__value value = meaning->value;
    if (!value) value = fi__tensor_constant(im->g, im->script->names->all[name].initializer);
    if (value->primitive == FI__INPUT && im->answers[value->as.slot]) {
        value = im->answers[value->as.slot];
        meaning->follows_shapes = true;
    }
    meaning->value = fi__transplant(im->g, value);
    if (meaning->trim.length) {
        fi__number length =
            fi__read_number(FI_I64, im->answers[meaning->trim.length->as.slot]->data, 0);
        meaning->value = fi__slice(im->g, meaning->value, meaning->trim.axis, 0, length.integer, 1);
        meaning->trim.length = NULL;
    }
    return meaning;
}

/* ---- One step ---- */

static fi__value fi__literal_like(fi__importer *im, fi__value x, const void *data, bool varies) {
    im->g->shape_dependent = varies;
    fi__value literal = fi__literal(im->g, x->type, &x->shape, data);
    im->g->shape_dependent = false;
    return literal;
}

/* Turns the inputs that the step must know into literals. Returns the names that are computed. */
static fi__ints fi__settle_known_inputs(fi__importer *im, const fi__step *step) {
    fi__ints unknown = FI__ZERO;
    for (int i = 0; step->row->known && i < step->node->input_count; i++) {
        if (!(step->row->known & FI__KNOWN(i)) || step->inputs[i] == FI__OMITTED) continue;
        fi__meaning *meaning = fi__look_up(im, step->inputs[i]);
        fi__value x = meaning->value;
        if (fi__rank(x) > 1 || fi__count(x) > FI__MOST_KNOWN_ELEMENTS)
            fi__fail(im->job, FI_ERROR_MODEL, "input \"%s\" is %s, not a scalar or a short list",
                     step->node->inputs[i], fi__shape_text(im->job, &x->shape));
        if (!x->is_constant) FI__PUSH(im->job, unknown, step->inputs[i]);
        else if (x->primitive != FI__CONSTANT)
            meaning->value =
                fi__literal_like(im, x, fi__evaluate_constant(im->job, x), meaning->follows_shapes);
    }
    return unknown;
}

static fi__onnx_call fi__prepare_call(fi__importer *im, const fi__step *step) {
    const fi__operator *row = step->row;
    fi__onnx_call call = FI__ZERO;
    call.job = im->job;
    call.importer = im;
    call.node = step->node;
    call.position = im->next_step;
    call.opset = im->script->names->opset;
    call.variant = row->variant;
    call.input_count = step->node->input_count;
    call.output_count = FI__MIN(step->node->output_count, row->max_outputs);
    call.in = FI__NEW(im->job, fi__value,
                      row->max_inputs == FI__VARIADIC ? call.input_count : row->max_inputs);
    call.out = FI__NEW(im->job, fi__value,
                       row->max_outputs == FI__VARIADIC ? call.output_count : row->max_outputs);
    call.trims = FI__NEW(im->job, fi__trim,
                         row->max_outputs == FI__VARIADIC ? call.output_count : row->max_outputs);
    call.shapes_vary = im->shapes_vary;
    bool follows_shapes = false;
    for (int i = 0; i < call.input_count; i++) {
        if (step->inputs[i] == FI__OMITTED) continue;
        const fi__meaning *meaning = fi__look_up(im, step->inputs[i]);
        fi__value x = call.in[i] = meaning->value;
        follows_shapes |= x->is_constant && (meaning->follows_shapes || !x->is_weight);
    }
    im->g->shape_dependent = follows_shapes && im->shapes_vary;
    return call;
}

static bool fi__is_input_of(const fi__onnx_call *call, fi__value value) {
    for (int i = 0; i < call->input_count; i++)
        if (call->in[i] == value) return true;
    return false;
}

static void fi__lower_step(fi__importer *im, const fi__step *step) {
    fi__graph *g = im->g;
    fi__onnx_call call = fi__prepare_call(im, step);
    int first_new_id = g->nodes.count;
    g->origin = fi__origin_of_step(im->job, im->next_step, step->subject);
    call.out[0] = step->row->lower(g, &call);
    for (int i = 0; i < call.output_count; i++) {
        if (step->outputs[i] == FI__OMITTED) continue;
        fi__meaning meaning = {call.out[i], g->shape_dependent, call.trims[i]};
        im->meanings[step->outputs[i]] = meaning;
        bool lacks_origin = call.out[i]->id < first_new_id || call.out[i]->is_weight;
        if (lacks_origin && !fi__is_input_of(&call, call.out[i]))
            fi__credit(g, call.out[i], g->origin);
    }
    g->origin = NULL;
    g->shape_dependent = false;
}

/* ---- Segments ---- */

/* Every draw depends on the new state, so none can race with the write over the old one. */
fi__value fi__advanced_random_state(fi__importer *im) {
    fi__shape pair = {1, {2}};
    fi__value old = fi__slot_value(im->g, fi__random_slot(im->script), FI_U64, &pair);
    return im->random_state = fi__add(im->g, old, fi__iota(im->g, FI_U64, 2));
}

static fi__segment fi__with_random_state(fi__importer *im, fi__segment segment) {
    if (im->random_state)
        fi__add_output(segment.graph, im->random_state, fi__random_slot(im->script));
    im->random_state = NULL;
    return segment;
}

/* Moves on to a fresh graph, in which each computed tensor that is still needed is an INPUT. */
static void fi__carry_live_tensors(fi__importer *im) {
    const fi__names *names = im->script->names;
    fi__graph *next = fi__graph_create(im->job);
    fi__value *carried = FI__NEW(im->job, fi__value, im->g->nodes.count);
    for (int name = 0; name < names->count; name++) {
        fi__value x = im->meanings[name].value;
        if (!x || x->is_constant || x->primitive == FI__INPUT) continue;
        if (names->all[name].last_use < im->next_step) continue;
        if (!carried[x->id]) {
            fi__add_output(im->g, x, im->next_slot);
            carried[x->id] = fi__slot_value(next, im->next_slot++, x->type, &x->shape);
        }
        im->meanings[name].value = carried[x->id];
    }
    im->g = next;
}

static fi__segment fi__end_with_questions(fi__importer *im, fi__ints unknown) {
    fi__question *questions = FI__NEW(im->job, fi__question, unknown.count);
    fi__segment segment = {im->g, questions, 0};
    fi__carry_live_tensors(im);
    FI__EACH (int, name, unknown) {
        fi__value x = im->meanings[*name].value;
        fi__question question = {x->as.slot, fi__bytes(x)};
        questions[segment.question_count++] = question;
        FI__PUSH(im->job, im->asked, x);
    }
    return segment;
}

static fi__segment fi__end_with_lengths(fi__importer *im, const fi__step *step) {
    fi__question *questions = FI__NEW(im->job, fi__question, step->node->output_count);
    fi__segment segment = {im->g, questions, 0};
    for (int i = 0; i < step->node->output_count; i++) {
        fi__value *length =
            step->outputs[i] == FI__OMITTED ? NULL : &im->meanings[step->outputs[i]].trim.length;
        if (!length || !*length) continue;
        fi__question question = {im->next_slot++, sizeof(int64_t)};
        questions[segment.question_count++] = question;
        fi__add_output(im->g, *length, question.slot);
        *length = fi__slot_value(im->g, question.slot, FI_I64, &(*length)->shape);
        FI__PUSH(im->job, im->asked, *length);
    }
    if (segment.question_count) im->next_step++, fi__carry_live_tensors(im);
    return segment;
}

static void fi__take_answers(fi__importer *im, const char *bytes) {
    FI__EACH (fi__value, x, im->asked) {
        im->answers[(*x)->as.slot] = fi__literal_like(im, *x, bytes, true);
        im->shapes_vary = true;
        bytes += fi__bytes(*x);
    }
    im->asked.count = 0;
}

static fi__segment fi__end_with_outputs(fi__importer *im) {
    const fi__script *script = im->script;
    for (int i = 0; i < script->output_count; i++) {
        const fi_tensor_info *info = &script->outputs[i];
        fi__value x = fi__look_up(im, script->names->outputs[i])->value;
        if (info->type && info->type != x->type)
            fi__fail(im->job, FI_ERROR_MODEL,
                     "output \"%s\" is declared as %s, but comes out as %s", info->name,
                     fi_type_name(info->type), fi_type_name(x->type));
        fi__add_output(im->g, x, script->input_count + i);
    }
    fi__segment segment = {im->g, NULL, 0};
    return segment;
}

fi__segment fi__import_segment(fi__importer *im, const void *answers) {
    const char *outer_subject = im->job->subject;
    fi__take_answers(im, (const char *)answers);
    for (; im->next_step < im->script->step_count; im->next_step++) {
        const fi__step *step = &im->script->steps[im->next_step];
        if (!step->is_needed) continue;
        im->job->subject = step->subject;
        fi__ints unknown = fi__settle_known_inputs(im, step);
        if (!unknown.count) fi__lower_step(im, step);
        im->job->subject = outer_subject;
        if (unknown.count) return fi__with_random_state(im, fi__end_with_questions(im, unknown));
        fi__segment segment = fi__end_with_lengths(im, step);
        if (segment.question_count) return fi__with_random_state(im, segment);
    }
    return fi__with_random_state(im, fi__end_with_outputs(im));
}
