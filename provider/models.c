/* Writes nodes as an ONNX file, since ONNX Runtime gives a provider none. */
#include "provider.h"

/* Fields and constants of onnx.proto. */
enum { MODEL_IR_VERSION = 1, MODEL_GRAPH = 7, MODEL_OPSET = 8, IR_VERSION = 10 };
enum { OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_INPUT = 1, NODE_OUTPUT, NODE_NAME, NODE_OPERATOR, NODE_ATTRIBUTE, NODE_DOMAIN = 7 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_KIND = 20 };
enum { TENSOR_SIZE = 1, TENSOR_TYPE = 2, TENSOR_NAME = 8, TENSOR_DATA = 9 };
enum { TENSOR_EXTERNAL_ENTRY = 13, TENSOR_LOCATION = 14, EXTERNAL = 1 };
enum { ENTRY_KEY = 1, ENTRY_VALUE = 2 };
enum { VALUE_NAME = 1, VALUE_TYPE = 2, TYPE_TENSOR = 1, TYPE_ELEMENT = 1, TYPE_SHAPE = 2 };
enum { SHAPE_AXIS = 1, AXIS_SIZE = 1, AXIS_SYMBOL = 2 };

/* By ORT_OP_ATTR_*, the field of an attribute's value. Its kind is one less. */
static const int attribute_fields[] = {0, 3, 8, 2, 7, 4, 9, 6, 5};

typedef struct writer {
    message *m;
    bool is_outline;
    bool can_refer; /* to the model's external files */
} writer;

static void put_nodes(job *j, const writer *w, nodes list);

/* ---- Values ---- */

static void put_shape(job *j, message *m, value_type type) {
    int64_t *sizes = NEW(int64_t, type.rank);
    const char **symbols = NEW(const char *, type.rank);
    ORT(GetDimensions, type.tensor, sizes, type.rank);
    ORT(GetSymbolicDimensions, type.tensor, symbols, type.rank);
    size_t shape = open_field(j, m, TYPE_SHAPE);
    for (size_t i = 0; i < type.rank; i++) {
        size_t axis = open_field(j, m, SHAPE_AXIS);
        if (sizes[i] >= 0) put_number(j, m, AXIS_SIZE, sizes[i]);
        else if (symbols[i]) put_text(j, m, AXIS_SYMBOL, symbols[i]);
        close_field(m, axis);
    }
    close_field(m, shape);
}

static void put_value(job *j, message *m, int field, const OrtValueInfo *value, bool with_shape) {
    value_type type = type_of(j, value);
    size_t info = open_field(j, m, field);
    put_text(j, m, VALUE_NAME, value_name(j, value));
    if (type.kind == ONNX_TYPE_TENSOR) {
        size_t outer = open_field(j, m, VALUE_TYPE), inner = open_field(j, m, TYPE_TENSOR);
        put_number(j, m, TYPE_ELEMENT, type.element);
        if (with_shape && type.has_shape) put_shape(j, m, type);
        close_field(m, inner);
        close_field(m, outer);
    }
    close_field(m, info);
}

static void put_values(job *j, message *m, int field, values list, bool with_shapes) {
    for (size_t i = 0; i < list.count; i++)
        if (list.items[i]) put_value(j, m, field, list.items[i], with_shapes);
}

/* ---- Tensors ---- */

static void put_type_and_sizes(job *j, message *m, const OrtValue *tensor) {
    int element = 0;
    const int64_t *sizes = NULL;
    size_t rank = 0;
    ORT(GetTensorElementTypeAndShapeDataReference, tensor, &element, &sizes, &rank);
    put_number(j, m, TENSOR_TYPE, element);
    for (size_t axis = 0; axis < rank; axis++) put_number(j, m, TENSOR_SIZE, sizes[axis]);
}

static void put_data(job *j, message *m, const OrtValue *tensor) {
    const void *data = NULL;
    size_t bytes = 0;
    ORT(GetTensorSizeInBytes, tensor, &bytes);
    ORT(GetTensorData, tensor, &data);
    put_bytes(j, m, TENSOR_DATA, data, bytes);
}

static void put_entry(job *j, message *m, const char *key, const char *value) {
    size_t entry = open_field(j, m, TENSOR_EXTERNAL_ENTRY);
    put_text(j, m, ENTRY_KEY, key);
    put_text(j, m, ENTRY_VALUE, value);
    close_field(m, entry);
}

static void release_place(void *place) {
    ort.ReleaseExternalInitializerInfo((OrtExternalInitializerInfo *)place);
}

/* ONNX Runtime has only mapped such a weight, so neither it nor we hold a copy on the host. */
static bool put_reference(job *j, message *m, const OrtValueInfo *value, const OrtValue *tensor) {
    OrtExternalInitializerInfo *place = NULL;
    ORT(ValueInfo_GetExternalInitializerInfo, value, &place);
    if (!place) return false;
    defer(j, release_place, place);
    size_t bytes = 0;
    ORT(GetTensorSizeInBytes, tensor, &bytes);
    long long offset = ort.ExternalInitializerInfo_GetFileOffset(place);
    put_entry(j, m, "location", utf8_of(j, ort.ExternalInitializerInfo_GetFilePath(place)));
    put_entry(j, m, "offset", format(j, "%lld", offset));
    put_entry(j, m, "length", format(j, "%llu", (unsigned long long)bytes));
    put_number(j, m, TENSOR_LOCATION, EXTERNAL);
    return true;
}

static void put_initializer(job *j, const writer *w, const OrtValueInfo *value) {
    size_t opened = open_field(j, w->m, GRAPH_INITIALIZER);
    put_text(j, w->m, TENSOR_NAME, value_name(j, value));
    if (w->is_outline) {
        put_number(j, w->m, TENSOR_TYPE, type_of(j, value).element);
        put_number(j, w->m, TENSOR_SIZE, 0);
    } else {
        const OrtValue *tensor = NULL;
        ORT(ValueInfo_GetInitializerValue, value, &tensor);
        put_type_and_sizes(j, w->m, tensor);
        if (!w->can_refer || !put_reference(j, w->m, value, tensor)) put_data(j, w->m, tensor);
    }
    close_field(w->m, opened);
}

/* ---- Nodes ---- */

static void put_tensor_attribute(job *j, message *m, const attribute *a) {
    OrtValue *tensor = NULL;
    ORT(OpAttr_GetTensorAttributeAsOrtValue, a->handle, &tensor);
    defer(j, release_value, tensor);
    size_t opened = open_field(j, m, attribute_fields[a->kind]);
    put_type_and_sizes(j, m, tensor);
    put_data(j, m, tensor);
    close_field(m, opened);
}

static void put_plain_attribute(job *j, message *m, const attribute *a) {
    int field = attribute_fields[a->kind];
    size_t bytes;
    const char *at = read_attribute(j, a, &bytes), *end = at + bytes;
    if (a->kind == ORT_OP_ATTR_STRING) put_bytes(j, m, field, at, bytes);
    else if (a->kind == ORT_OP_ATTR_STRINGS)
        for (; at < end; at += strlen(at) + 1) put_text(j, m, field, at);
    else if (a->kind == ORT_OP_ATTR_FLOAT || a->kind == ORT_OP_ATTR_FLOATS)
        for (; at < end; at += sizeof(float)) put_float(j, m, field, at);
    else
        for (; at < end; at += sizeof(int64_t)) put_number(j, m, field, *(const int64_t *)at);
}

static void put_subgraph(job *j, const writer *w, subgraphs all, const char *name) {
    for (size_t at = 0; at < all.count; at++) {
        if (strcmp(all.attributes[at], name) != 0) continue;
        const OrtGraph *graph = all.items[at];
        size_t opened = open_field(j, w->m, attribute_fields[ORT_OP_ATTR_GRAPH]);
        values initializers = graph_initializers(j, graph);
        for (size_t i = 0; i < initializers.count; i++)
            put_initializer(j, w, initializers.items[i]);
        put_values(j, w->m, GRAPH_INPUT, graph_inputs(j, graph), true);
        put_values(j, w->m, GRAPH_OUTPUT, graph_outputs(j, graph), true);
        put_nodes(j, w, graph_nodes(j, graph));
        close_field(w->m, opened);
    }
}

static void put_attributes(job *j, const writer *w, const OrtNode *node) {
    attributes all = node_attributes(j, node);
    for (const attribute *a = all.items; all.count--; a++) {
        if (a->kind < ORT_OP_ATTR_INT || a->kind > ORT_OP_ATTR_TENSOR)
            fail(j, ORT_NOT_IMPLEMENTED, "the kind of attribute %s is not supported", a->name);
        size_t opened = open_field(j, w->m, NODE_ATTRIBUTE);
        put_text(j, w->m, ATTRIBUTE_NAME, a->name);
        put_number(j, w->m, ATTRIBUTE_KIND, attribute_fields[a->kind] - 1);
        if (a->kind == ORT_OP_ATTR_GRAPH) put_subgraph(j, w, node_subgraphs(j, node), a->name);
        else if (a->kind == ORT_OP_ATTR_TENSOR) put_tensor_attribute(j, w->m, a);
        else put_plain_attribute(j, w->m, a);
        close_field(w->m, opened);
    }
}

static void put_names(job *j, message *m, int field, values list) {
    for (size_t i = 0; i < list.count; i++) put_text(j, m, field, value_name(j, list.items[i]));
}

static void put_nodes(job *j, const writer *w, nodes list) {
    for (size_t i = 0; i < list.count; i++) {
        const OrtNode *node = list.items[i];
        const char *domain = "";
        ORT(Node_GetDomain, node, &domain);
        size_t opened = open_field(j, w->m, GRAPH_NODE);
        put_text(j, w->m, NODE_NAME, node_name(j, node));
        put_text(j, w->m, NODE_OPERATOR, node_operator(j, node));
        put_text(j, w->m, NODE_DOMAIN, domain);
        put_names(j, w->m, NODE_INPUT, node_inputs(j, node));
        put_names(j, w->m, NODE_OUTPUT, node_outputs(j, node));
        put_attributes(j, w, node);
        close_field(w->m, opened);
    }
}

/* ---- Models ---- */

typedef struct named_value {
    const char *name;
    const OrtValueInfo *value;
    bool is_written;
} named_value;

/* By name, and a write before the reads. */
static int compare_values(const void *left, const void *right) {
    const named_value *a = (const named_value *)left, *b = (const named_value *)right;
    int order = strcmp(a->name, b->name);
    return order ? order : b->is_written - a->is_written;
}

/* What the nodes read and do not write, once each. */
static values free_values(job *j, nodes list) {
    values *operands = NEW(values, 2 * list.count);
    size_t count = 0;
    for (size_t i = 0; i < 2 * list.count; i++) {
        operands[i] = (i % 2 ? node_outputs : node_reads)(j, list.items[i / 2]);
        count += operands[i].count;
    }
    named_value *all = NEW(named_value, count), *next = all;
    for (size_t i = 0; i < 2 * list.count; i++) {
        for (size_t at = 0; at < operands[i].count; at++) {
            named_value use = {value_name(j, operands[i].items[at]), operands[i].items[at], i % 2};
            *next++ = use;
        }
    }
    qsort(all, count, sizeof *all, compare_values);
    values found = {NEW(const OrtValueInfo *, count), 0};
    for (size_t i = 0; i < count; i++)
        if (!all[i].is_written && (!i || strcmp(all[i].name, all[i - 1].name) != 0))
            found.items[found.count++] = all[i].value;
    return found;
}

/* Leaves the graph open, for its inputs and outputs. */
static size_t open_model(job *j, const writer *w, const OrtGraph *graph, nodes list) {
    size_t count = 0;
    ORT(Graph_GetNumOperatorSets, graph, &count);
    const char **domains = NEW(const char *, count);
    int64_t *versions = NEW(int64_t, count);
    ORT(Graph_GetOperatorSets, graph, domains, versions, count);
    put_number(j, w->m, MODEL_IR_VERSION, IR_VERSION);
    for (size_t i = 0; i < count; i++) {
        size_t opset = open_field(j, w->m, MODEL_OPSET);
        put_text(j, w->m, OPSET_DOMAIN, domains[i]);
        put_number(j, w->m, OPSET_VERSION, versions[i]);
        close_field(w->m, opset);
    }
    size_t opened = open_field(j, w->m, MODEL_GRAPH);
    put_nodes(j, w, list);
    values read = free_values(j, list);
    for (size_t i = 0; i < read.count; i++)
        if (is_constant(j, read.items[i])) put_initializer(j, w, read.items[i]);
        else if (w->is_outline) put_value(j, w->m, GRAPH_INPUT, read.items[i], false);
    return opened;
}

void write_outline(job *j, message *m, const OrtGraph *graph, nodes some) {
    writer w = {m, true, false};
    size_t opened = open_model(j, &w, graph, some);
    for (size_t i = 0; i < some.count; i++)
        put_values(j, m, GRAPH_OUTPUT, node_outputs(j, some.items[i]), false);
    close_field(m, opened);
}

static bool is_model_input(const provider *p, const char *name) {
    for (size_t i = 0; i < p->model_input_count; i++)
        if (strcmp(p->model_inputs[i], name) == 0) return true;
    return false;
}

typedef struct numbered_node {
    size_t id;
    const OrtNode *node;
} numbered_node;

static int compare_ids(const void *left, const void *right) {
    size_t a = ((const numbered_node *)left)->id, b = ((const numbered_node *)right)->id;
    return (a > b) - (a < b);
}

/* Ids follow the model's file, so that it gets the plan that it would outside ONNX Runtime. */
static nodes by_id(job *j, nodes list) {
    numbered_node *all = NEW(numbered_node, list.count);
    for (size_t i = 0; i < list.count; i++) {
        all[i].node = list.items[i];
        all[i].id = node_id(j, list.items[i]);
    }
    qsort(all, list.count, sizeof *all, compare_ids);
    for (size_t i = 0; i < list.count; i++) list.items[i] = all[i].node;
    return list;
}

void write_partition(job *j, message *m, const provider *p, const OrtGraph *graph,
                     const OrtNode *fused) {
    writer w = {m, false, *model_path_of(j, graph) != 0};
    size_t opened = open_model(j, &w, graph, by_id(j, graph_nodes(j, graph)));
    values inputs = node_inputs(j, fused);
    for (size_t i = 0; i < inputs.count; i++)
        put_value(j, m, GRAPH_INPUT, inputs.items[i],
                  is_model_input(p, value_name(j, inputs.items[i])));
    put_values(j, m, GRAPH_OUTPUT, node_outputs(j, fused), false);
    close_field(m, opened);
}
