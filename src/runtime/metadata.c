/* What a model's file says about itself. */
#include "runtime/runtime.h"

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
