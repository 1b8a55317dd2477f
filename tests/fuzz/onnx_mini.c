/* Fuzzes the decoder, and reads all that it claims to have decoded. */
#include "onnx_mini.h"

#include "fuzz.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>

#define VISIT_EACH(visit, items, count)                                                            \
    for (size_t i = 0; (items) && i < (size_t)(count); i++) visit(&(items)[i])

static void visit_graph(const onnx_graph *graph);

static void visit_bytes(const void *bytes, size_t size) {
    if (size && (!bytes || __asan_region_is_poisoned((void *)bytes, size))) abort();
}

static void visit_name(const char *const *name) { visit_bytes(*name, strlen(*name) + 1); }

static void visit_string(const onnx_string *string) {
    visit_bytes(string->data, string->size);
    if (string->data[string->size]) abort();
}

static void visit_tensor(const onnx_tensor *tensor) {
    size_t count = 1, bits = (size_t)onnx_element_bits(tensor->element_type);
    for (int axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->dims[axis];
    if (tensor->element_count != count || tensor->size != (count * bits + 7) / 8) abort();
    visit_name(&tensor->name);
    visit_name(&tensor->location);
    visit_bytes(tensor->data, tensor->size);
    VISIT_EACH(visit_string, tensor->strings, count);
}

static void visit_sparse_tensor(const onnx_sparse_tensor *tensor) {
    visit_tensor(&tensor->values);
    visit_tensor(&tensor->indices);
    visit_bytes(tensor->dims, (size_t)tensor->rank * sizeof *tensor->dims);
}

static void visit_type(const onnx_type *type) {
    for (int axis = 0; axis < type->rank; axis++) visit_name(&type->dims[axis].symbol);
    if (type->inner) visit_type(type->inner);
}

static void visit_value_info(const onnx_value_info *info) {
    visit_name(&info->name);
    visit_type(&info->type);
}

static void visit_attribute(const onnx_attribute *a) {
    visit_name(&a->name);
    visit_name(&a->ref_attr_name);
    if (a->floats) visit_bytes(a->floats, (size_t)a->count * sizeof *a->floats);
    if (a->ints) visit_bytes(a->ints, (size_t)a->count * sizeof *a->ints);
    VISIT_EACH(visit_string, a->strings, a->count);
    VISIT_EACH(visit_tensor, a->tensors, a->count);
    VISIT_EACH(visit_graph, a->graphs, a->count);
    VISIT_EACH(visit_sparse_tensor, a->sparse_tensors, a->count);
    VISIT_EACH(visit_type, a->types, a->count);
}

static void visit_node(const onnx_node *node) {
    const char *names[] = {node->name, node->op_type, node->domain, node->overload};
    for (int i = 0; i < COUNT(names); i++) visit_name(&names[i]);
    VISIT_EACH(visit_name, node->inputs, node->input_count);
    VISIT_EACH(visit_name, node->outputs, node->output_count);
    VISIT_EACH(visit_attribute, node->attributes, node->attribute_count);
}

static void visit_graph(const onnx_graph *graph) {
    VISIT_EACH(visit_node, graph->nodes, graph->node_count);
    VISIT_EACH(visit_tensor, graph->initializers, graph->initializer_count);
    VISIT_EACH(visit_sparse_tensor, graph->sparse_initializers, graph->sparse_initializer_count);
    VISIT_EACH(visit_value_info, graph->inputs, graph->input_count);
    VISIT_EACH(visit_value_info, graph->outputs, graph->output_count);
    VISIT_EACH(visit_value_info, graph->value_infos, graph->value_info_count);
}

static void visit_function(const onnx_function *function) {
    VISIT_EACH(visit_name, function->inputs, function->input_count);
    VISIT_EACH(visit_name, function->outputs, function->output_count);
    VISIT_EACH(visit_name, function->attribute_names, function->attribute_name_count);
    VISIT_EACH(visit_attribute, function->defaults, function->default_count);
    VISIT_EACH(visit_node, function->nodes, function->node_count);
    VISIT_EACH(visit_value_info, function->value_infos, function->value_info_count);
}

static const void *weights_file(void *user, const char *location, size_t *size) {
    static const char weights[256] = {0};
    (void)user;
    if (*location == '/' || strncmp(location, "../", 3) == 0 || strstr(location, "/../")) abort();
    *size = sizeof weights;
    return strstr(location, ".bin") ? weights : NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    onnx_model *model;
    onnx_error error;
    if (onnx_parse(data, size, NULL, &model, &error) == ONNX_OK &&
        onnx_load_external(model, weights_file, NULL, &error) == ONNX_OK) {
        visit_graph(&model->graph);
        VISIT_EACH(visit_function, model->functions, model->function_count);
        for (int i = 0; i < model->opset_count; i++) visit_name(&model->opsets[i].domain);
        for (int i = 0; i < model->metadata_count; i++) visit_string(&model->metadata[i].value);
    } else if (!*error.message) {
        abort();
    }
    onnx_free(model);
    return 0;
}
