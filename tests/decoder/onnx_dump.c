/* Drives onnx_mini.h for test_onnx_mini.py, and prints what it finds as a Python literal.

       onnx_dump dump|fuzz|starve MODEL [EXTERNAL_FILE...]

   Inputs get buffers of their exact size, so that AddressSanitizer sees any read past the end. */
#define ONNX_MINI_IMPLEMENTATION
#include "onnx_mini.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILES = 8, MUTANT_COUNT = 2000 };

typedef struct file {
    const char *path;
    uint8_t *bytes;
    size_t size;
    int requests;
} file;

typedef struct heap {
    long calls, live, failing_call;
    size_t bytes;
} heap;

static file files[MAX_FILES]; /* the model, then its external data */
static int file_count;
static FILE *out;

static void *allocate(void *user, size_t size) {
    heap *h = (heap *)user;
    if (++h->calls == h->failing_call) return NULL;
    h->live++;
    h->bytes += size;
    return malloc(size);
}

static void release(void *user, void *memory) {
    ((heap *)user)->live--;
    free(memory);
}

static file read_file(const char *path) {
    FILE *stream = fopen(path, "rb");
    assert(stream);
    fseek(stream, 0, SEEK_END);
    file f = {path, NULL, (size_t)ftell(stream), 0};
    rewind(stream);
    f.bytes = (uint8_t *)malloc(f.size);
    f.size = fread(f.bytes, 1, f.size, stream);
    fclose(stream);
    return f;
}

static const void *get_file(void *user, const char *location, size_t *size) {
    for (file *f = (file *)user; f < files + file_count; f++) {
        if (strcmp(f->path, location) != 0) continue;
        f->requests++;
        *size = f->size;
        return f->bytes;
    }
    return NULL;
}

#define FIELD(key, put) (fputs("'" key "':", out), put, fputc(',', out))
#define LIST(key, put, items, count)                                                               \
    do {                                                                                           \
        fputs("'" key "':[", out);                                                                 \
        for (long i = 0; i < (long)(count); i++) put((items)[i]), fputc(',', out);                 \
        fputs("],", out);                                                                          \
    } while (0)

static void put_bytes(const void *data, size_t size) {
    assert(data);
    fputs("b'", out);
    for (const uint8_t *byte = (const uint8_t *)data; size > 0; size--, byte++) {
        if (*byte >= ' ' && *byte <= '~' && *byte != '\'' && *byte != '\\') fputc(*byte, out);
        else fprintf(out, "\\x%02x", *byte);
    }
    fputc('\'', out);
}

static void put_int(int64_t number) { fprintf(out, "%lld", (long long)number); }
static void put_float(float number) { fprintf(out, "%.17g", number); }
static void put_name(const char *name) { put_bytes(name, strlen(name)); }

static void put_string(onnx_string string) {
    assert(string.data[string.size] == '\0');
    put_bytes(string.data, string.size);
}

static int is_in_a_file(const void *data) {
    for (int i = 0; i < file_count; i++)
        if ((uintptr_t)data - (uintptr_t)files[i].bytes < files[i].size) return 1;
    return 0;
}

static void put_tensor(onnx_tensor tensor) {
    fputc('{', out);
    FIELD("name", put_name(tensor.name));
    FIELD("type", put_int(tensor.element_type));
    FIELD("type_name", put_name(onnx_element_name(tensor.element_type)));
    LIST("dims", put_int, tensor.dims, tensor.rank);
    FIELD("count", put_int((int64_t)tensor.element_count));
    FIELD("data", put_bytes(tensor.data, tensor.size));
    LIST("strings", put_string, tensor.strings, tensor.strings ? tensor.element_count : 0);
    FIELD("location", put_name(tensor.location));
    FIELD("is_copy", put_int(tensor.size > 0 && !is_in_a_file(tensor.data)));
    assert(tensor.size == (tensor.element_count * onnx_element_bits(tensor.element_type) + 7) / 8);
    fputc('}', out);
}

static void put_sparse_tensor(onnx_sparse_tensor sparse) {
    fputc('{', out);
    FIELD("values", put_tensor(sparse.values));
    FIELD("indices", put_tensor(sparse.indices));
    LIST("dims", put_int, sparse.dims, sparse.rank);
    FIELD("count", put_int((int64_t)sparse.element_count));
    fputc('}', out);
}

static void put_dim(onnx_dim dim) {
    assert(dim.value == -1 || !dim.symbol[0]);
    if (dim.symbol[0]) put_name(dim.symbol);
    else put_int(dim.value);
}

static void put_type(onnx_type type) {
    fputc('{', out);
    FIELD("kind", put_int(type.kind));
    FIELD("element", put_int(type.element_type));
    if (type.rank >= 0) LIST("dims", put_dim, type.dims, type.rank);
    if (type.inner) FIELD("inner", put_type(*type.inner));
    fputc('}', out);
}

static void put_value_info(onnx_value_info info) {
    fputc('{', out);
    FIELD("name", put_name(info.name));
    FIELD("type", put_type(info.type));
    fputc('}', out);
}

static void put_graph(onnx_graph graph);

static void put_attribute(onnx_attribute a) {
    fputc('{', out);
    FIELD("name", put_name(a.name));
    FIELD("reference", put_name(a.ref_attr_name));
    FIELD("kind", put_int(a.kind));
    FIELD("count", put_int(a.count));
    if (a.floats) LIST("values", put_float, a.floats, a.count);
    if (a.ints) LIST("values", put_int, a.ints, a.count);
    if (a.strings) LIST("values", put_string, a.strings, a.count);
    if (a.tensors) LIST("values", put_tensor, a.tensors, a.count);
    if (a.graphs) LIST("values", put_graph, a.graphs, a.count);
    if (a.sparse_tensors) LIST("values", put_sparse_tensor, a.sparse_tensors, a.count);
    if (a.types) LIST("values", put_type, a.types, a.count);
    fputc('}', out);
}

static void put_node(onnx_node node) {
    fputc('{', out);
    FIELD("name", put_name(node.name));
    FIELD("op_type", put_name(node.op_type));
    FIELD("domain", put_name(node.domain));
    FIELD("overload", put_name(node.overload));
    LIST("inputs", put_name, node.inputs, node.input_count);
    LIST("outputs", put_name, node.outputs, node.output_count);
    LIST("attributes", put_attribute, node.attributes, node.attribute_count);
    const onnx_attribute *axis = onnx_find_attribute(&node, "axis");
    FIELD("axis_position", put_int(axis ? axis - node.attributes : -1));
    fputc('}', out);
}

static void put_graph(onnx_graph g) {
    fputc('{', out);
    FIELD("name", put_name(g.name));
    LIST("nodes", put_node, g.nodes, g.node_count);
    LIST("initializers", put_tensor, g.initializers, g.initializer_count);
    LIST("sparse", put_sparse_tensor, g.sparse_initializers, g.sparse_initializer_count);
    LIST("inputs", put_value_info, g.inputs, g.input_count);
    LIST("outputs", put_value_info, g.outputs, g.output_count);
    LIST("value_infos", put_value_info, g.value_infos, g.value_info_count);
    fputc('}', out);
}

static void put_opset(onnx_opset opset) {
    put_name(opset.domain);
    fputc(',', out);
    put_int(opset.version);
}

static void put_metadata(onnx_metadata entry) {
    put_name(entry.key);
    fputc(',', out);
    put_string(entry.value);
}

static void put_function(onnx_function f) {
    fputc('{', out);
    FIELD("name", put_name(f.name));
    FIELD("domain", put_name(f.domain));
    FIELD("overload", put_name(f.overload));
    LIST("inputs", put_name, f.inputs, f.input_count);
    LIST("outputs", put_name, f.outputs, f.output_count);
    LIST("attribute_names", put_name, f.attribute_names, f.attribute_name_count);
    LIST("defaults", put_attribute, f.defaults, f.default_count);
    LIST("nodes", put_node, f.nodes, f.node_count);
    LIST("value_infos", put_value_info, f.value_infos, f.value_info_count);
    LIST("opsets", put_opset, f.opsets, f.opset_count);
    const onnx_attribute *axis = onnx_find_default(&f, "axis");
    FIELD("axis_position", put_int(axis ? axis - f.defaults : -1));
    fputc('}', out);
}

static void put_model(const onnx_model *model) {
    fputc('{', out);
    FIELD("ir_version", put_int(model->ir_version));
    FIELD("model_version", put_int(model->model_version));
    FIELD("producer_name", put_name(model->producer_name));
    FIELD("producer_version", put_name(model->producer_version));
    FIELD("domain", put_name(model->domain));
    LIST("opsets", put_opset, model->opsets, model->opset_count);
    LIST("metadata", put_metadata, model->metadata, model->metadata_count);
    LIST("functions", put_function, model->functions, model->function_count);
    FIELD("graph", put_graph(model->graph));
    fputc('}', out);
}

/* Printing the model reads all of it, which puts every pointer before the sanitizers. */
static onnx_result decode(const uint8_t *bytes, size_t size, heap *h) {
    onnx_options options = {allocate, release, h};
    onnx_model *model;
    onnx_error error;
    onnx_result result = onnx_parse(bytes, size, &options, &model, &error);
    assert((result == ONNX_OK) == (model != NULL));
    if (model) result = onnx_load_external(model, get_file, files + 1, &error);
    assert((result == ONNX_OK) == (error.message[0] == '\0'));
    FIELD("result", put_int(result));
    FIELD("message", put_name(error.message));
    if (result == ONNX_OK) FIELD("model", put_model(model));
    onnx_free(model);
    assert(h->live == 0);
    return result;
}

static void put_requests(file f) { put_int(f.requests); }

static void dump(void) {
    heap h = {0, 0, 0, 0};
    decode(files[0].bytes, files[0].size, &h);
    FIELD("allocated", put_int((int64_t)h.bytes));
    LIST("requests", put_requests, files + 1, file_count - 1);
}

static uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1;
    return (uint32_t)(*state >> 33);
}

static onnx_result decode_damaged(size_t size, int edits, uint64_t *seed) {
    uint8_t *bytes = (uint8_t *)memcpy(malloc(size ? size : 1), files[0].bytes, size);
    for (int i = 0; size && i < edits; i++) {
        uint8_t *byte = bytes + next_random(seed) % size;
        uint32_t noise = next_random(seed);
        *byte ^= (uint8_t)(noise & 256 ? noise : 1u << noise % 8);
    }
    heap h = {0, 0, 0, 0};
    onnx_result result = decode(bytes, size, &h);
    free(bytes);
    return result;
}

/* Prints how many truncations and mutants ended with each onnx_result. */
static void fuzz(void) {
    int truncations[4] = {0}, mutants[4] = {0};
    uint64_t seed = 1;
    out = fopen("/dev/null", "w");
    for (size_t size = 0; size < files[0].size; size++)
        truncations[decode_damaged(size, 0, &seed)]++;
    for (int i = 0; i < MUTANT_COUNT; i++)
        mutants[decode_damaged(files[0].size, 1 + i % 3, &seed)]++;
    fclose(out);
    out = stdout;
    LIST("truncations", put_int, truncations, 4);
    LIST("mutants", put_int, mutants, 4);
}

/* Fails the first allocation, then the second, and so on until a run no longer gets that far. */
static void starve(void) {
    fputs("'runs':[", out);
    for (long call = 1, calls = 1; call <= calls + 1; call++) {
        heap h = {0, 0, call, 0};
        fputc('{', out);
        decode(files[0].bytes, files[0].size, &h);
        fputs("},", out);
        calls = h.calls;
    }
    fputc(']', out);
}

int main(int argc, char **argv) {
    assert(argc >= 3 && argc - 2 <= MAX_FILES);
    for (int i = 2; i < argc; i++) files[file_count++] = read_file(argv[i]);
    out = stdout;
    fputc('{', out);
    if (strcmp(argv[1], "fuzz") == 0) fuzz();
    else if (strcmp(argv[1], "starve") == 0) starve();
    else dump();
    fputs("}\n", out);
    for (int i = 0; i < file_count; i++) free(files[i].bytes);
    return 0;
}
