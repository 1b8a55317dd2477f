/* What a model says of itself: its inputs, outputs, nodes and metadata. */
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

int fi_state_count(const fi_model *model) { return model->script->state_count; }

const fi_tensor_info *fi_state_info(const fi_model *model, int index) {
    if (index < 0 || index >= fi_state_count(model)) return NULL;
    return &model->script->inputs[fi__state_slot(model->script, index)];
}

int fi_node_count(const fi_model *model) { return model->script->node_count; }

const fi_node_info *fi_node(const fi_model *model, int index) {
    return index >= 0 && index < fi_node_count(model) ? &model->script->nodes[index] : NULL;
}

fi_model_info fi_describe(const fi_model *model) {
    const onnx_model *onnx = model->onnx;
    fi_model_info info = {onnx->producer_name, onnx->domain, onnx->graph.name, onnx->model_version,
                          onnx->metadata_count};
    return info;
}

fi_metadata_entry fi_metadata(const fi_model *model, int index) {
    fi_metadata_entry entry = FI__ZERO;
    if (index < 0 || index >= model->onnx->metadata_count) return entry;
    const onnx_metadata *found = &model->onnx->metadata[index];
    entry.key = found->key;
    entry.value = found->value.data;
    entry.size = found->value.size;
    return entry;
}
