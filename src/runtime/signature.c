/* What a model says of its inputs, outputs and nodes. */
#include "runtime/runtime.h"

int fi_input_count(const fi_model *model) { return model->script->input_count; }
int fi_output_count(const fi_model *model) { return model->script->output_count; }

const fi_tensor_info *fi_input_info(const fi_model *model, int index) {
    return index >= 0 && index < fi_input_count(model) ? &model->script->inputs[index] : NULL;
}

int fi_optional_input_count(const fi_model *model) { return model->script->optional_input_count; }

const fi_tensor_info *fi_optional_input_info(const fi_model *model, int index) {
    if (index < 0 || index >= fi_optional_input_count(model)) return NULL;
    return &model->script->inputs[fi_input_count(model) + index];
}

const fi_tensor_info *fi_output_info(const fi_model *model, int index) {
    return index >= 0 && index < fi_output_count(model) ? &model->script->outputs[index] : NULL;
}

int fi_node_count(const fi_model *model) { return model->script->node_count; }

const fi_node_info *fi_node(const fi_model *model, int index) {
    return index >= 0 && index < fi_node_count(model) ? &model->script->nodes[index] : NULL;
}
