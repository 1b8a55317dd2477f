/* A script as a whole: its making, the model's interface, and checking inputs against that. */
#include "import/script.h"

#include "base/text.h"

/* ---- The interface ---- */

/* An output need not declare its type, and then has FI_NO_TYPE. */
static fi_tensor_info fi__describe_tensor(fi__job *job, const onnx_value_info *declared,
                                          bool is_input) {
    const onnx_type *type = &declared->type;
    fi_tensor_info info = {declared->name, fi__type_from_onnx(type->element_type), type->rank,
                           FI__ZERO, FI__ZERO};
    job->subject = fi__format(job, "%s \"%s\"", is_input ? "input" : "output", declared->name);
    if (type->kind != ONNX_TYPE_TENSOR && type->kind != ONNX_TYPE_UNKNOWN)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "only dense tensors are supported");
    if (is_input && !type->element_type) fi__fail(job, FI_ERROR_MODEL, "it has no type");
    if (type->element_type && !info.type)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "type %s is not supported",
                 onnx_element_name(type->element_type));
    if (type->rank > FI_MAX_RANK)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "it has more than %d axes", FI_MAX_RANK);
    for (int axis = 0; axis < FI_MAX_RANK; axis++) {
        info.shape[axis] = axis < type->rank ? type->dims[axis].value : 0;
        info.symbols[axis] = axis < type->rank ? type->dims[axis].symbol : "";
    }
    job->subject = NULL;
    return info;
}

static void fi__link_symbols(fi__job *job, fi__arena *arena, fi__names *names,
                             const fi_tensor_info *inputs, int count) {
    fi__table first_uses = FI__ZERO;
    names->namesakes = FI__KEEP(job, arena, fi__input_axis, (size_t)count * FI_MAX_RANK);
    for (int i = 0; i < count; i++) {
        for (int axis = 0; axis < inputs[i].rank; axis++) {
            fi__input_axis here = {i, axis}, *namesake = &names->namesakes[i * FI_MAX_RANK + axis];
            fi__key key = fi__mix_string(0, inputs[i].symbols[axis]);
            const fi__input_axis *first = (const fi__input_axis *)fi__table_get(&first_uses, key);
            *namesake = first ? *first : here;
            /* Some converters write "?" for every unknown size, which promises nothing. */
            if (fi__is_letter(inputs[i].symbols[axis][0]))
                fi__table_put(job, &job->scratch, &first_uses, key, namesake);
        }
    }
}

static void fi__describe_interface(fi__job *job, fi__arena *arena, const onnx_graph *graph,
                                   const fi__flat_model *flat, const fi__tensor_names *extras,
                                   fi__script *script) {
    fi__ints supplied = flat->supplied;
    int own_count = supplied.count + graph->output_count;
    fi_tensor_info *inputs = FI__KEEP(job, arena, fi_tensor_info, own_count + extras->count);
    fi_tensor_info *outputs = inputs + supplied.count;
    for (int i = 0; i < supplied.count; i++)
        inputs[i] = fi__describe_tensor(job, &graph->inputs[supplied.items[i]], true);
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] = fi__describe_tensor(job, &graph->outputs[i], false);
    /* What a file says of its inner tensors is often missing or stale, so only a run tells. */
    for (int i = 0; i < extras->count; i++) {
        onnx_value_info undeclared = FI__ZERO;
        undeclared.name = extras->items[i].text;
        undeclared.type.kind = ONNX_TYPE_UNKNOWN;
        undeclared.type.rank = -1;
        outputs[graph->output_count + i] = fi__describe_tensor(job, &undeclared, false);
    }
    flat->names->pixels = fi__bind_pixels(job, arena, inputs, own_count, own_count + extras->count);
    fi__link_symbols(job, arena, flat->names, inputs, supplied.count);
    for (int i = 0; i < supplied.count; i++) {
        script->inputs_vary |= inputs[i].rank < 0;
        for (int axis = 0; axis < inputs[i].rank; axis++)
            script->inputs_vary |= inputs[i].shape[axis] < 0;
    }
    script->inputs = inputs;
    script->input_count = supplied.count;
    script->outputs = outputs;
    script->own_output_count = graph->output_count;
    script->output_count = graph->output_count + extras->count;
}

/* Whatever a step writes may have to be handed to a later segment, with its length. */
static int fi__count_slots(const fi__script *script) {
    bool has_sequences = script->names->loop_count > 0;
    for (int i = 0; i < script->step_count; i++)
        has_sequences |= strstr(script->steps[i].node->op_type, "Sequence") != NULL;
    return fi__random_slot(script) + 1 + 2 * (script->names->count - script->names->first_input) +
           (has_sequences ? FI__SEQUENCE_SLOTS : 0);
}

const fi__script *fi__script_create(fi__job *job, fi__arena *arena, const onnx_model *model) {
    const char *outer_subject = job->subject;
    fi__flat_model flat = fi__flatten(job, arena, model);
    fi__tensor_names extras = fi__add_extra_outputs(job, arena, &flat, &model->graph);
    fi__match_operators(job, flat.names, flat.steps, flat.step_count);
    fi__script *script = FI__KEEP(job, arena, fi__script, 1);
    fi__describe_interface(job, arena, &model->graph, &flat, &extras, script);
    job->subject = outer_subject;
    script->steps = flat.steps;
    script->step_count = flat.step_count;
    script->nodes = flat.nodes;
    script->node_count = flat.node_count;
    script->realms = fi__assign_realms(job, arena, script);
    script->names = flat.names;
    script->slot_count = fi__count_slots(script);
    return script;
}

const char *fi__step_name(const fi__script *script, int step) { return script->steps[step].name; }

const char *fi__step_operator(const fi__script *script, int step) {
    return script->steps[step].node->op_type;
}

fi__ints fi__origin_nodes(fi__job *job, const fi__script *script, const fi__origin *origin) {
    fi__ints nodes = fi__origin_steps(job, origin);
    int count = 0;
    /* An origin names a node's first step, perhaps once for each iteration of a loop. */
    FI__EACH (int, step, nodes) {
        int node = script->steps[*step].node_index;
        if (!count || nodes.items[count - 1] != node) nodes.items[count++] = node;
    }
    nodes.count = count;
    return nodes;
}

const char *fi__node_list(fi__job *job, const fi__script *script, const fi__ints *nodes) {
    const int most = 6;
    fi__text list = FI__ZERO;
    for (int i = 0; i < FI__MIN(nodes->count, most); i++) {
        const char *name = script->nodes[nodes->items[i]].name;
        if (i) fi__append_bytes(job, &list, ", ", 2);
        fi__append_bytes(job, &list, name, strlen(name));
    }
    if (nodes->count > most) fi__append(job, &list, " and %d more", nodes->count - most);
    FI__EACH (char, c, list)
        if ((unsigned char)*c < ' ') *c = '?';
    return nodes->count ? list.items : "";
}

/* ---- Checking inputs ---- */

static const char *fi__given_shape_text(fi__job *job, const fi_tensor *tensor) {
    fi__shape shape = {tensor->rank, FI__ZERO};
    memcpy(shape.dims, tensor->shape, sizeof shape.dims);
    return fi__shape_text(job, &shape);
}

static const char *fi__declared_shape_text(fi__job *job, const fi_tensor_info *info) {
    fi__text text = FI__ZERO;
    for (int axis = 0; axis < info->rank; axis++) {
        const char *symbol = *info->symbols[axis] ? info->symbols[axis] : "?";
        if (axis) fi__append(job, &text, ", ");
        if (info->shape[axis] < 0) fi__append(job, &text, "%s", symbol);
        else fi__append(job, &text, "%lld", (long long)info->shape[axis]);
    }
    return info->rank ? fi__format(job, "[%s]", text.items) : "a scalar";
}

static bool fi__is_possible_shape(const fi_tensor *tensor) {
    int64_t room = FI__MAX_ELEMENTS;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] < 0 || tensor->shape[axis] > room) return false;
        room /= FI__MAX(tensor->shape[axis], 1);
    }
    return true;
}

static bool fi__is_declared_shape(const fi_tensor *tensor, const fi_tensor_info *info) {
    if (info->rank >= 0 && tensor->rank != info->rank) return false;
    for (int axis = 0; axis < info->rank; axis++)
        if (info->shape[axis] >= 0 && tensor->shape[axis] != info->shape[axis]) return false;
    return true;
}

static void fi__check_one_input(fi__job *job, const fi_tensor *tensor, const fi_tensor_info *info) {
    if (tensor->type != info->type)
        fi__fail(job, FI_ERROR_INPUT, "input \"%s\" is %s, but the model takes %s", info->name,
                 fi_type_name(tensor->type), fi_type_name(info->type));
    if (tensor->rank < 0 || tensor->rank > FI_MAX_RANK)
        fi__fail(job, FI_ERROR_INPUT, "input \"%s\" has rank %d, which is not from 0 to %d",
                 info->name, tensor->rank, FI_MAX_RANK);
    if (!fi__is_possible_shape(tensor))
        fi__fail(job, FI_ERROR_INPUT, "input \"%s\" has shape %s, which is negative or too large",
                 info->name, fi__given_shape_text(job, tensor));
    if (!fi__is_declared_shape(tensor, info))
        fi__fail(job, FI_ERROR_INPUT, "input \"%s\" has shape %s, but the model takes %s",
                 info->name, fi__given_shape_text(job, tensor), fi__declared_shape_text(job, info));
}

void fi__check_inputs(fi__job *job, const fi__script *script, const fi_tensor *inputs) {
    for (int i = 0; i < script->input_count; i++) {
        const fi_tensor_info *info = &script->inputs[i];
        fi__check_one_input(job, &inputs[i], info);
        for (int axis = 0; axis < info->rank; axis++) {
            fi__input_axis first = script->names->namesakes[i * FI_MAX_RANK + axis];
            int64_t size = inputs[first.input].shape[first.axis];
            if (inputs[i].shape[axis] != size)
                fi__fail(job, FI_ERROR_INPUT,
                         "input \"%s\" has shape %s, but \"%s\" is %lld in input \"%s\"",
                         info->name, fi__given_shape_text(job, &inputs[i]), info->symbols[axis],
                         (long long)size, script->inputs[first.input].name);
        }
    }
}
