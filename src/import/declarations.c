/* What a model declares of its inputs and outputs, and checking a run's inputs against that. */
#include "import/script.h"

#include "base/text.h"

/* ---- Describing ---- */

/* A shape that no tensor of ours could have is left unknown. `declared` may be NULL. */
static fi_tensor_info fi__tensor_info(const char *name, fi_type type, const onnx_type *declared) {
    int rank = declared && declared->rank <= FI_MAX_RANK ? declared->rank : -1;
    fi_tensor_info info = {name, type, rank, FI__ZERO, FI__ZERO};
    for (int axis = 0; axis < FI_MAX_RANK; axis++) {
        info.shape[axis] = axis < rank ? declared->dims[axis].value : 0;
        info.symbols[axis] = axis < rank ? declared->dims[axis].symbol : "";
    }
    return info;
}

/* An output need not declare its type, and then has FI_NO_TYPE. */
static fi_tensor_info fi__describe_tensor(fi__job *job, const onnx_value_info *declared,
                                          bool is_input) {
    /* An optional that has an element is just that element. */
    const onnx_type *type =
        declared->type.kind == ONNX_TYPE_OPTIONAL ? declared->type.inner : &declared->type;
    fi_tensor_info info =
        fi__tensor_info(declared->name, fi__type_from_onnx(type->element_type), type);
    job->subject = fi__format(job, "%s \"%s\"", is_input ? "input" : "output", declared->name);
    if (type->kind != ONNX_TYPE_TENSOR && type->kind != ONNX_TYPE_UNKNOWN)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "only dense tensors are supported");
    if (is_input && !type->element_type) fi__fail(job, FI_ERROR_MODEL, "it has no known type");
    if (type->element_type && !info.type)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "type %s is not supported",
                 onnx_element_name(type->element_type));
    if (is_input && type->rank > FI_MAX_RANK)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "it has more than %d axes", FI_MAX_RANK);
    job->subject = NULL;
    return info;
}

/* A declaration does not change a type that is settled: that of a weight, or of a tensor that was
   declared before. Converters to float16 leave such outputs behind. `types` goes by name. */
static fi_tensor_info fi__describe_name(fi__job *job, const fi__flat_model *flat, fi_type *types,
                                        int name, const onnx_value_info *declared, bool is_input) {
    const onnx_tensor *weight = fi__stored_tensor(job, &flat->names->all[name], flat->steps);
    if (weight) types[name] = fi__type_from_onnx(weight->element_type);
    fi_tensor_info info = types[name]
                              ? fi__tensor_info(declared->name, types[name], &declared->type)
                              : fi__describe_tensor(job, declared, is_input);
    types[name] = info.type;
    return info;
}

/* An input with no type of its own may have one among the graph's other values. */
static const onnx_value_info *fi__input_declaration(const fi__table *values,
                                                    const onnx_value_info *input) {
    const void *other =
        input->type.kind ? NULL : fi__table_get(values, fi__mix_string(0, input->name));
    return other ? (const onnx_value_info *)other : input;
}

static fi__table fi__declared_values(fi__job *job, const onnx_graph *graph) {
    fi__table values = FI__ZERO;
    for (int i = 0; i < graph->value_info_count; i++)
        fi__table_put(job, &job->scratch, &values, fi__mix_string(0, graph->value_infos[i].name),
                      (void *)&graph->value_infos[i]);
    return values;
}

static const fi__input_axis *fi__link_symbols(fi__job *job, fi__arena *arena,
                                              const fi_tensor_info *inputs, int count) {
    fi__table first_uses = FI__ZERO;
    fi__input_axis *symbol_axes = FI__KEEP(job, arena, fi__input_axis, (size_t)count * FI_MAX_RANK);
    for (int i = 0; i < count; i++) {
        for (int axis = 0; axis < inputs[i].rank; axis++) {
            fi__input_axis here = {i, axis}, *link = &symbol_axes[i * FI_MAX_RANK + axis];
            fi__key key = fi__mix_string(0, inputs[i].symbols[axis]);
            const fi__input_axis *first = (const fi__input_axis *)fi__table_get(&first_uses, key);
            *link = first ? *first : here;
            /* Some converters write "?" for every unknown size. */
            if (fi__is_letter(inputs[i].symbols[axis][0]))
                fi__table_put(job, &job->scratch, &first_uses, key, link);
        }
    }
    return symbol_axes;
}

void fi__describe_interface(fi__job *job, fi__arena *arena, const onnx_graph *graph,
                            const fi__flat_model *flat, const fi__tensor_names *extras) {
    fi__names *names = flat->names;
    fi__script *script = flat->script;
    script->own_output_count = graph->output_count;
    script->output_count = graph->output_count + extras->count;
    fi_tensor_info *inputs = FI__KEEP(job, arena, fi_tensor_info, fi__random_slot(script));
    fi_tensor_info *outputs = inputs + flat->inputs.count;
    fi_type *types = FI__NEW(job, fi_type, names->count);
    fi__table values = fi__declared_values(job, graph);
    for (int i = 0; i < flat->inputs.count; i++) {
        const onnx_value_info *declared =
            fi__input_declaration(&values, &graph->inputs[flat->inputs.items[i]]);
        inputs[i] = fi__describe_name(job, flat, types, names->inputs[i], declared, true);
    }
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] =
            fi__describe_name(job, flat, types, names->outputs[i], &graph->outputs[i], false);
    /* What a file says of its inner tensors is often missing or stale, so only a run tells. */
    for (int i = 0; i < extras->count; i++)
        outputs[graph->output_count + i] = fi__tensor_info(extras->items[i].text, FI_NO_TYPE, NULL);
    script->inputs = inputs;
    script->outputs = outputs;
    fi__bind_states(job, arena, flat, inputs);
    names->pixels = fi__bind_pixels(job, arena, script, inputs);
    names->symbol_axes = fi__link_symbols(job, arena, inputs, flat->inputs.count);
}

/* ---- Checking inputs ---- */

static const char *fi__given_shape_text(fi__job *job, const fi_tensor *tensor) {
    fi__shape shape = FI__ZERO;
    shape.rank = tensor->rank;
    for (int axis = 0; axis < shape.rank; axis++) shape.dims[axis] = fi__fixed(tensor->shape[axis]);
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
    return fi__format(job, "[%s]", text.count ? text.items : "");
}

static bool fi__is_possible_shape(const fi_tensor *tensor) {
    int64_t room = FI__MAX_ELEMENTS;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] < 0 || tensor->shape[axis] > room) return false;
        room /= FI__MAX(tensor->shape[axis], 1);
    }
    return true;
}

/* Converters also write an empty shape where they know none, so that promises nothing. */
static bool fi__is_declared_shape(const fi_tensor *tensor, const fi_tensor_info *info) {
    if (info->rank > 0 && tensor->rank != info->rank) return false;
    for (int axis = 0; axis < info->rank; axis++)
        if (info->shape[axis] >= 0 && tensor->shape[axis] != info->shape[axis]) return false;
    return true;
}

void fi__check_input(fi__job *job, const fi_tensor *tensor, const fi_tensor_info *info) {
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

void fi__check_inputs(fi__job *job, const fi__script *script, const fi_tensor *inputs, int count) {
    for (int i = 0; i < count; i++)
        if (i < script->input_count || fi__is_given(&inputs[i]))
            fi__check_input(job, &inputs[i], &script->inputs[i]);
}

void fi__check_next_state(fi__job *job, const fi__script *script, int state,
                          const fi_tensor *next) {
    const fi_tensor_info *info = &script->inputs[fi__state_slot(script, state)];
    if (next->type != info->type || next->rank != info->rank || !fi__is_declared_shape(next, info))
        fi__fail(job, FI_ERROR_INPUT, "state \"%s\" would become %s %s, but the model takes %s %s",
                 info->name, fi__given_shape_text(job, next), fi_type_name(next->type),
                 fi__declared_shape_text(job, info), fi_type_name(info->type));
}
