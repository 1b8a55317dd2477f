/* ONNX Runtime's graphs, as lists and plain values. */
#include "provider.h"

/* It gives each list by two calls, one for the count and one for the items. */
#define DEFINE_LIST(List, Item, name, Owner, get_count, get_items)                                 \
    List name(job *j, const Owner *owner) {                                                        \
        List list = {NULL, 0};                                                                     \
        ORT(get_count, owner, &list.count);                                                        \
        list.items = NEW(const Item *, list.count);                                                \
        if (list.count) ORT(get_items, owner, list.items, list.count);                             \
        return list;                                                                               \
    }

DEFINE_LIST(nodes, OrtNode, graph_nodes, OrtGraph, Graph_GetNumNodes, Graph_GetNodes)
DEFINE_LIST(values, OrtValueInfo, graph_inputs, OrtGraph, Graph_GetNumInputs, Graph_GetInputs)
DEFINE_LIST(values, OrtValueInfo, graph_outputs, OrtGraph, Graph_GetNumOutputs, Graph_GetOutputs)
DEFINE_LIST(values, OrtValueInfo, graph_initializers, OrtGraph, Graph_GetNumInitializers,
            Graph_GetInitializers)
DEFINE_LIST(values, OrtValueInfo, node_inputs, OrtNode, Node_GetNumInputs, Node_GetInputs)
DEFINE_LIST(values, OrtValueInfo, node_outputs, OrtNode, Node_GetNumOutputs, Node_GetOutputs)
DEFINE_LIST(values, OrtValueInfo, node_captures, OrtNode, Node_GetNumImplicitInputs,
            Node_GetImplicitInputs)

const char *model_path_of(job *j, const OrtGraph *graph) {
    const ort_char *path = NULL;
    ORT(Graph_GetModelPath, graph, &path);
    return path ? utf8_of(j, path) : "";
}

/* ---- Nodes ---- */

values node_reads(job *j, const OrtNode *node) {
    values both[] = {node_inputs(j, node), node_captures(j, node)};
    values reads = {NEW(const OrtValueInfo *, both[0].count + both[1].count), 0};
    for (size_t list = 0; list < COUNT(both); list++)
        for (size_t i = 0; i < both[list].count; i++)
            if (both[list].items[i]) reads.items[reads.count++] = both[list].items[i];
    return reads;
}

subgraphs node_subgraphs(job *j, const OrtNode *node) {
    subgraphs list = {NULL, NULL, 0};
    ORT(Node_GetNumSubgraphs, node, &list.count);
    if (!list.count) return list;
    list.items = NEW(const OrtGraph *, list.count);
    list.attributes = NEW(const char *, list.count);
    ORT(Node_GetSubgraphs, node, list.items, list.count, list.attributes);
    return list;
}

attributes node_attributes(job *j, const OrtNode *node) {
    attributes list = {NULL, 0};
    ORT(Node_GetNumAttributes, node, &list.count);
    if (!list.count) return list;
    const OrtOpAttr **handles = NEW(const OrtOpAttr *, list.count);
    ORT(Node_GetAttributes, node, handles, list.count);
    list.items = NEW(attribute, list.count);
    for (size_t i = 0; i < list.count; i++) {
        list.items[i].handle = handles[i];
        ORT(OpAttr_GetName, handles[i], &list.items[i].name);
        ORT(OpAttr_GetType, handles[i], &list.items[i].kind);
    }
    return list;
}

const char *read_attribute(job *j, const attribute *a, size_t *bytes) {
    *bytes = 0;
    /* It fails for want of room, and says how much it needs. */
    ort.ReleaseStatus(ort.ReadOpAttr(a->handle, a->kind, NULL, 0, bytes));
    char *data = NEW(char, *bytes + 1);
    if (*bytes) ORT(ReadOpAttr, a->handle, a->kind, data, *bytes, bytes);
    return data;
}

size_t node_id(job *j, const OrtNode *node) {
    size_t id = 0;
    ORT(Node_GetId, node, &id);
    return id;
}

const char *node_name(job *j, const OrtNode *node) {
    const char *name = "";
    ORT(Node_GetName, node, &name);
    return name;
}

const char *node_operator(job *j, const OrtNode *node) {
    const char *name = "";
    ORT(Node_GetOperatorType, node, &name);
    return name;
}

/* ---- Values ---- */

const char *value_name(job *j, const OrtValueInfo *value) {
    const char *name = "";
    if (value) ORT(GetValueInfoName, value, &name);
    return name;
}

/* ONNX Runtime has no answer for the operands of a subgraph's parent. */
bool is_surely_computed(const OrtValueInfo *value) {
    const OrtNode *producer = NULL;
    ort.ReleaseStatus(ort.ValueInfo_GetValueProducer(value, &producer, NULL));
    return producer != NULL;
}

bool is_constant(job *j, const OrtValueInfo *value) {
    bool answer = false;
    ORT(ValueInfo_IsConstantInitializer, value, &answer);
    return answer;
}

static void release_type(void *type) { ort.ReleaseTypeInfo((OrtTypeInfo *)type); }

static value_type describe_type(job *j, const OrtTypeInfo *info) {
    value_type type = {ONNX_TYPE_UNKNOWN, 0, false, 0, NULL};
    if (info) ORT(GetOnnxTypeFromTypeInfo, info, &type.kind);
    if (type.kind == ONNX_TYPE_SEQUENCE) {
        const OrtSequenceTypeInfo *sequence = NULL;
        OrtTypeInfo *inner = NULL;
        ORT(CastTypeInfoToSequenceTypeInfo, info, &sequence);
        ORT(GetSequenceElementType, sequence, &inner);
        defer(j, release_type, inner);
        type.element = describe_type(j, inner).element;
    }
    if (type.kind != ONNX_TYPE_TENSOR) return type;
    ORT(CastTypeInfoToTensorInfo, info, &type.tensor);
    ORT(GetTensorElementType, type.tensor, &type.element);
    type.has_shape = ort.TensorTypeAndShape_HasShape(type.tensor);
    if (type.has_shape) ORT(GetDimensionsCount, type.tensor, &type.rank);
    return type;
}

value_type type_of(job *j, const OrtValueInfo *value) {
    const OrtTypeInfo *info = NULL;
    ort.ReleaseStatus(ort.GetValueInfoTypeInfo(value, &info)); /* it may have none */
    return describe_type(j, info);
}
