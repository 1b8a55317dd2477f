/* What is done once, at load: names become numbers, and the model's interface is read. */
#include "import/script.h"

#include "base/text.h"

#include <ctype.h>

typedef struct fi__loader {
    fi__job *job;
    fi__arena *arena;
    const onnx_graph *graph;
    fi__step *steps;
    fi__names *names;
    fi__table by_text; /* points into names->all, which never moves */
} fi__loader;

/* ---- Names ---- */

static int fi__find_name(const fi__loader *loader, const char *text) {
    fi__name *name = (fi__name *)fi__table_get(&loader->by_text, fi__mix_string(0, text));
    return name ? (int)(name - loader->names->all) : FI__OMITTED;
}

static fi__name *fi__define_name(fi__loader *loader, const char *text, int producer) {
    fi__job *job = loader->job;
    if (!*text) fi__fail(job, FI_ERROR_MODEL, "an input or initializer has no name");
    if (fi__find_name(loader, text) != FI__OMITTED)
        fi__fail(job, FI_ERROR_MODEL, "tensor \"%s\" is defined twice", text);
    fi__name *name = &loader->names->all[loader->names->count++];
    name->text = text;
    name->producer = producer;
    name->last_use = -1;
    fi__table_put(job, &job->scratch, &loader->by_text, fi__mix_string(0, text), name);
    return name;
}

static void fi__reserve_names(fi__loader *loader) {
    const onnx_graph *graph = loader->graph;
    size_t count = (size_t)graph->input_count + (size_t)graph->initializer_count +
                   (size_t)graph->sparse_initializer_count;
    for (int i = 0; i < graph->node_count; i++) count += (size_t)graph->nodes[i].output_count;
    loader->names->all = FI__KEEP(loader->job, loader->arena, fi__name, count);
}

static void fi__define_initializers(fi__loader *loader) {
    const onnx_graph *graph = loader->graph;
    for (int i = 0; i < graph->initializer_count; i++)
        fi__define_name(loader, graph->initializers[i].name, -1)->initializer =
            &graph->initializers[i];
    for (int i = 0; i < graph->sparse_initializer_count; i++)
        fi__define_name(loader, graph->sparse_initializers[i].values.name, -1)->is_sparse = true;
}

/* Returns those that the caller must supply: one with an initializer is a constant. */
static fi__ints fi__define_inputs(fi__loader *loader) {
    fi__ints positions = FI__ZERO;
    int initializer_count = loader->names->count;
    for (int i = 0; i < loader->graph->input_count; i++) {
        const char *text = loader->graph->inputs[i].name;
        int number = fi__find_name(loader, text);
        if (number != FI__OMITTED && number < initializer_count) continue;
        fi__define_name(loader, text, -1);
        FI__PUSH(loader->job, positions, i);
    }
    loader->names->first_input = initializer_count;
    return positions;
}

/* ---- Steps ---- */

static void fi__define_step(fi__loader *loader, int position) {
    fi__job *job = loader->job;
    fi__step *step = &loader->steps[position];
    const onnx_node *node = step->node = &loader->graph->nodes[position];
    step->name = *node->name ? node->name
                             : fi__keep_string(job, loader->arena,
                                               fi__format(job, "%s_%d", node->op_type, position));
    job->subject = step->subject = fi__keep_string(
        job, loader->arena, fi__format(job, "node \"%.300s\" (%.80s)", step->name, node->op_type));
    step->outputs = FI__KEEP(job, loader->arena, int, node->output_count);
    for (int i = 0; i < node->output_count; i++) {
        step->outputs[i] = *node->outputs[i] ? loader->names->count : FI__OMITTED;
        if (*node->outputs[i]) fi__define_name(loader, node->outputs[i], position);
    }
}

static void fi__resolve_step_inputs(fi__loader *loader, int position) {
    fi__job *job = loader->job;
    fi__step *step = &loader->steps[position];
    job->subject = step->subject;
    step->inputs = FI__KEEP(job, loader->arena, int, step->node->input_count);
    for (int i = 0; i < step->node->input_count; i++) {
        const char *text = step->node->inputs[i];
        step->inputs[i] = fi__find_name(loader, text);
        if (!*text) continue;
        if (step->inputs[i] == FI__OMITTED)
            fi__fail(job, FI_ERROR_MODEL, "nothing defines its input \"%s\"", text);
        int producer = loader->names->all[step->inputs[i]].producer;
        if (producer >= position)
            fi__fail(job, FI_ERROR_MODEL,
                     "the nodes are not sorted, or form a cycle: it reads \"%.200s\" before %s "
                     "has written it",
                     text, loader->steps[producer].subject);
    }
}

static void fi__resolve_outputs(fi__loader *loader) {
    const onnx_graph *graph = loader->graph;
    fi__job *job = loader->job;
    if (!graph->output_count) fi__fail(job, FI_ERROR_MODEL, "the model has no outputs");
    loader->names->outputs = FI__KEEP(job, loader->arena, int, graph->output_count);
    for (int i = 0; i < graph->output_count; i++) {
        const char *text = graph->outputs[i].name;
        int number = loader->names->outputs[i] = fi__find_name(loader, text);
        if (number == FI__OMITTED)
            fi__fail(job, FI_ERROR_MODEL, "nothing defines output \"%s\"", text);
        fi__name *name = &loader->names->all[number];
        const char *obstacle = fi__initializer_obstacle(job, name);
        if (obstacle) fi__fail(job, FI_ERROR_UNSUPPORTED, "output \"%s\" is %s", text, obstacle);
        name->last_use = graph->node_count;
    }
}

static void fi__mark_needed_steps(fi__loader *loader) {
    fi__name *names = loader->names->all;
    for (int position = loader->graph->node_count - 1; position >= 0; position--) {
        fi__step *step = &loader->steps[position];
        for (int i = 0; i < step->node->output_count; i++)
            if (step->outputs[i] != FI__OMITTED && names[step->outputs[i]].last_use >= 0)
                step->is_needed = true;
        for (int i = 0; step->is_needed && i < step->node->input_count; i++)
            if (step->inputs[i] != FI__OMITTED && names[step->inputs[i]].last_use < 0)
                names[step->inputs[i]].last_use = position;
    }
}

/* ---- The interface ---- */

static int fi__default_opset(fi__job *job, const onnx_model *model) {
    for (int i = 0; i < model->opset_count; i++) {
        int64_t version = model->opsets[i].version;
        if (*model->opsets[i].domain) continue;
        if (version < 1 || version > FI__NEWEST_OPSET)
            fi__fail(job, FI_ERROR_UNSUPPORTED,
                     "the model uses opset %lld, and the newest that is supported is %d",
                     (long long)version, FI__NEWEST_OPSET);
        return (int)version;
    }
    return 0;
}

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

static void fi__link_symbols(fi__loader *loader, const fi_tensor_info *inputs, int count) {
    fi__job *job = loader->job;
    fi__names *names = loader->names;
    fi__table first_uses = FI__ZERO;
    names->namesakes = FI__KEEP(job, loader->arena, fi__input_axis, (size_t)count * FI_MAX_RANK);
    for (int i = 0; i < count; i++) {
        names->inputs_vary |= inputs[i].rank < 0;
        for (int axis = 0; axis < inputs[i].rank; axis++) {
            fi__input_axis here = {i, axis}, *namesake = &names->namesakes[i * FI_MAX_RANK + axis];
            fi__key key = fi__mix_string(0, inputs[i].symbols[axis]);
            const fi__input_axis *first = (const fi__input_axis *)fi__table_get(&first_uses, key);
            *namesake = first ? *first : here;
            /* Some converters write "?" for every unknown size, which promises nothing. */
            if (isalpha((unsigned char)inputs[i].symbols[axis][0]))
                fi__table_put(job, &job->scratch, &first_uses, key, namesake);
            names->inputs_vary |= inputs[i].shape[axis] < 0;
        }
    }
}

static void fi__describe_interface(fi__loader *loader, fi__ints supplied, fi__script *script) {
    fi__job *job = loader->job;
    const onnx_graph *graph = loader->graph;
    fi_tensor_info *inputs = FI__KEEP(job, loader->arena, fi_tensor_info, supplied.count);
    fi_tensor_info *outputs = FI__KEEP(job, loader->arena, fi_tensor_info, graph->output_count);
    for (int i = 0; i < supplied.count; i++)
        inputs[i] = fi__describe_tensor(job, &graph->inputs[supplied.items[i]], true);
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] = fi__describe_tensor(job, &graph->outputs[i], false);
    fi__link_symbols(loader, inputs, supplied.count);
    script->inputs = inputs;
    script->input_count = supplied.count;
    script->outputs = outputs;
    script->output_count = graph->output_count;
}

const fi__script *fi__script_create(fi__job *job, fi__arena *arena, const onnx_model *model) {
    const onnx_graph *graph = &model->graph;
    const char *outer_subject = job->subject;
    fi__step *steps = FI__KEEP(job, arena, fi__step, graph->node_count);
    fi__names *names = FI__KEEP(job, arena, fi__names, 1);
    fi__loader loader = {job, arena, graph, steps, names, FI__ZERO};
    names->opset = fi__default_opset(job, model);

    fi__reserve_names(&loader);
    fi__define_initializers(&loader);
    fi__ints supplied = fi__define_inputs(&loader);
    for (int i = 0; i < graph->node_count; i++) fi__define_step(&loader, i);
    for (int i = 0; i < graph->node_count; i++) fi__resolve_step_inputs(&loader, i);
    job->subject = outer_subject;
    fi__resolve_outputs(&loader);
    fi__mark_needed_steps(&loader);
    fi__match_operators(job, names, steps, graph->node_count);

    fi__script *script = FI__KEEP(job, arena, fi__script, 1);
    fi__describe_interface(&loader, supplied, script);
    job->subject = outer_subject;
    script->steps = steps;
    script->step_count = graph->node_count;
    script->names = names;
    script->slot_count = fi__random_slot(script) + 1;
    /* Whatever a node writes may have to be handed to a later segment. */
    script->slot_count += 2 * (names->count - names->first_input - script->input_count);
    return script;
}

const char *fi__step_name(const fi__script *script, int step) { return script->steps[step].name; }

const char *fi__step_operator(const fi__script *script, int step) {
    return script->steps[step].node->op_type;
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
