/* onnx_mini.h - decodes an ONNX file into plain C structs. C99 or C++11, with no dependencies.

   In one source file, define ONNX_MINI_IMPLEMENTATION before including this header. Then:

       onnx_model *model;
       onnx_error error;
       if (onnx_parse(bytes, size, NULL, &model, &error) != ONNX_OK ||
           onnx_load_external(model, map_file, folder, &error) != ONNX_OK) {
           fprintf(stderr, "%s\n", error.message);
       } else {
           for (int i = 0; i < model->graph.node_count; i++) puts(model->graph.nodes[i].op_type);
       }
       onnx_free(model);

   OWNERSHIP
     Weights are not copied. Tensors point into the bytes given to onnx_parse and into those that
     the file callback returns, so keep both for as long as you read tensor data. Everything else
     belongs to the model and lasts until onnx_free. There is no global state.

   CONVENTIONS
     - The structs follow onnx.proto, without documentation, training and device fields.
     - A name is never NULL: an absent one is "". The domain "ai.onnx" is always spelt "".
     - A list is a pointer and an int count. Counts of bytes and tensor elements are size_t.
     - Tensor data has the layout of raw_data whichever field held it: little-endian, with types
       narrower than a byte packed from the lowest bit up. It may be unaligned: use memcpy.

   UNTRUSTED FILES
     Every length is checked, nesting is limited to 100 messages, and parsing takes time and memory
     linear in the file size. A tensor's size always agrees with its shape and type. What a graph
     means is not checked: whether names resolve, nodes are sorted or sparse indices are in range.
*/
#ifndef ONNX_MINI_H
#define ONNX_MINI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum onnx_result {
    ONNX_OK,
    ONNX_ERROR_INVALID, /* not an ONNX model, or a damaged one */
    ONNX_ERROR_MEMORY,  /* the allocator returned NULL */
    ONNX_ERROR_FILE     /* the file callback returned NULL */
} onnx_result;

typedef struct onnx_error {
    char message[512]; /* the cause and its place in the file; "" after success */
} onnx_error;

/* Set both functions, or neither for malloc and free. Memory must be aligned to 8 bytes. */
typedef struct onnx_options {
    void *(*allocate)(void *user, size_t size);
    void (*release)(void *user, void *memory);
    void *user;
} onnx_options;

/* The values are the codes of TensorProto.DataType, as in the "to" attribute of Cast. */
typedef enum onnx_element_type {
    ONNX_UNDEFINED = 0,
    ONNX_FLOAT = 1,
    ONNX_UINT8 = 2,
    ONNX_INT8 = 3,
    ONNX_UINT16 = 4,
    ONNX_INT16 = 5,
    ONNX_INT32 = 6,
    ONNX_INT64 = 7,
    ONNX_STRING = 8,
    ONNX_BOOL = 9,
    ONNX_FLOAT16 = 10,
    ONNX_DOUBLE = 11,
    ONNX_UINT32 = 12,
    ONNX_UINT64 = 13,
    ONNX_COMPLEX64 = 14,
    ONNX_COMPLEX128 = 15,
    ONNX_BFLOAT16 = 16,
    ONNX_FLOAT8E4M3FN = 17,
    ONNX_FLOAT8E4M3FNUZ = 18,
    ONNX_FLOAT8E5M2 = 19,
    ONNX_FLOAT8E5M2FNUZ = 20,
    ONNX_UINT4 = 21,
    ONNX_INT4 = 22,
    ONNX_FLOAT4E2M1 = 23,
    ONNX_FLOAT8E8M0 = 24,
    ONNX_UINT2 = 25,
    ONNX_INT2 = 26,
    ONNX_FLOAT6E2M3 = 27,
    ONNX_FLOAT6E3M2 = 28,
    ONNX_ELEMENT_TYPE_COUNT
} onnx_element_type;

/* Bytes that may include NUL. One more NUL follows them. */
typedef struct onnx_string {
    const char *data;
    size_t size;
} onnx_string;

typedef struct onnx_tensor {
    const char *name;
    onnx_element_type element_type; /* never ONNX_UNDEFINED */
    int rank;
    const int64_t *dims; /* none is negative */
    size_t element_count;
    const void *data;           /* NULL only while it awaits onnx_load_external */
    size_t size;                /* of data, in bytes; 0 for ONNX_STRING */
    const onnx_string *strings; /* the elements of an ONNX_STRING tensor */
    const char *location;       /* the file that holds external data, otherwise "" */
} onnx_tensor;

typedef struct onnx_sparse_tensor {
    onnx_tensor values;  /* shape [n]; its name is the sparse tensor's */
    onnx_tensor indices; /* signed: flat positions of shape [n], or coordinates of [n, rank] */
    int rank;
    const int64_t *dims; /* of the dense tensor; none is negative */
    size_t element_count;
} onnx_sparse_tensor;

/* A number, a symbol, or neither when nothing is known. */
typedef struct onnx_dim {
    int64_t value;      /* -1 unless it is a number */
    const char *symbol; /* "" unless it is a symbol */
} onnx_dim;

typedef enum onnx_type_kind {
    ONNX_TYPE_UNKNOWN,
    ONNX_TYPE_TENSOR,
    ONNX_TYPE_SPARSE_TENSOR,
    ONNX_TYPE_SEQUENCE,
    ONNX_TYPE_OPTIONAL,
    ONNX_TYPE_MAP,
    ONNX_TYPE_OPAQUE
} onnx_type_kind;

typedef struct onnx_type {
    onnx_type_kind kind;
    onnx_element_type element_type; /* of a tensor or a map's keys; may be ONNX_UNDEFINED */
    int rank;                       /* -1 when unknown */
    const onnx_dim *dims;
    const struct onnx_type *inner; /* what a sequence, optional or map holds, otherwise NULL */
} onnx_type;

typedef struct onnx_value_info {
    const char *name;
    onnx_type type;
} onnx_value_info;

/* The values are the codes of AttributeProto.AttributeType. */
typedef enum onnx_attribute_kind {
    ONNX_ATTRIBUTE_UNDEFINED = 0, /* the file gives neither a kind nor a value */
    ONNX_ATTRIBUTE_FLOAT = 1,
    ONNX_ATTRIBUTE_INT = 2,
    ONNX_ATTRIBUTE_STRING = 3,
    ONNX_ATTRIBUTE_TENSOR = 4,
    ONNX_ATTRIBUTE_GRAPH = 5,
    ONNX_ATTRIBUTE_FLOATS = 6,
    ONNX_ATTRIBUTE_INTS = 7,
    ONNX_ATTRIBUTE_STRINGS = 8,
    ONNX_ATTRIBUTE_TENSORS = 9,
    ONNX_ATTRIBUTE_GRAPHS = 10,
    ONNX_ATTRIBUTE_SPARSE_TENSOR = 11,
    ONNX_ATTRIBUTE_SPARSE_TENSORS = 12,
    ONNX_ATTRIBUTE_TYPE = 13,
    ONNX_ATTRIBUTE_TYPES = 14
} onnx_attribute_kind;

/* A single value is a list of one, so an ONNX_ATTRIBUTE_INT is ints[0]. The list that matches the
   kind has count items. The other lists, and an empty one, are NULL. */
typedef struct onnx_attribute {
    const char *name;
    const char *ref_attr_name; /* unless "", count is 0 and the function's caller has the value */
    onnx_attribute_kind kind;
    int count;
    const float *floats;
    const int64_t *ints;
    const onnx_string *strings;
    const onnx_tensor *tensors;
    const struct onnx_graph *graphs;
    const onnx_sparse_tensor *sparse_tensors;
    const onnx_type *types;
} onnx_attribute;

typedef struct onnx_node {
    const char *name, *op_type, *domain, *overload;
    const char *const *inputs, *const *outputs; /* "" marks an omitted optional one */
    const onnx_attribute *attributes;
    int input_count, output_count, attribute_count;
} onnx_node;

typedef struct onnx_graph {
    const char *name;
    const onnx_node *nodes;
    const onnx_tensor *initializers;
    const onnx_sparse_tensor *sparse_initializers;
    const onnx_value_info *inputs, *outputs, *value_infos;
    int node_count, initializer_count, sparse_initializer_count;
    int input_count, output_count, value_info_count;
} onnx_graph;

typedef struct onnx_opset {
    const char *domain;
    int64_t version;
} onnx_opset;

/* A node calls the function whose name, domain and overload equal its op_type, domain and
   overload. */
typedef struct onnx_function {
    const char *name, *domain, *overload;
    const char *const *inputs, *const *outputs;
    const char *const *attribute_names; /* the attributes that have no default */
    const onnx_attribute *defaults;     /* those that have one */
    const onnx_node *nodes;
    const onnx_value_info *value_infos;
    const onnx_opset *opsets;
    int input_count, output_count, attribute_name_count, default_count;
    int node_count, value_info_count, opset_count;
} onnx_function;

typedef struct onnx_metadata {
    const char *key;
    onnx_string value;
} onnx_metadata;

typedef struct onnx_model {
    int64_t ir_version, model_version;
    const char *producer_name, *producer_version, *domain;
    onnx_graph graph;
    const onnx_opset *opsets;
    const onnx_metadata *metadata;
    const onnx_function *functions;
    int opset_count, metadata_count, function_count;
} onnx_model;

/* Decodes and checks a whole file. On failure *model is NULL. options and error may be NULL. */
onnx_result onnx_parse(const void *bytes, size_t size, const onnx_options *options,
                       onnx_model **model, onnx_error *error);

/* Returns the contents of a file and sets *size, or returns NULL. location is relative to the
   model's folder and has no ".." part. Only the callback can see where symbolic links lead. */
typedef const void *onnx_file_callback(void *user, const char *location, size_t *size);

/* Gives every external tensor its data, in subgraphs, attributes and functions too, with one call
   of get_file for each distinct location. After a failure the model can still be read or freed,
   and the call repeated. error may be NULL. */
onnx_result onnx_load_external(onnx_model *model, onnx_file_callback *get_file, void *user,
                               onnx_error *error);

/* Releases all that the model owns. NULL is allowed. */
void onnx_free(onnx_model *model);

/* Both return NULL when nothing has that name. */
const onnx_attribute *onnx_find_attribute(const onnx_node *node, const char *name);
const onnx_attribute *onnx_find_default(const onnx_function *function, const char *name);

/* Both take any code, such as an attribute's value. An unknown one is "undefined", with 0 bits. */
const char *onnx_element_name(int64_t element_type); /* as ONNX spells it: "float", "int4" */
int onnx_element_bits(int64_t element_type);         /* 8 for bool, 0 for string */

#ifdef __cplusplus
}
#endif

#endif /* ONNX_MINI_H */

#if defined(ONNX_MINI_IMPLEMENTATION) && !defined(ONNX__IMPLEMENTED)
#define ONNX__IMPLEMENTED

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Small allocations share blocks of this size. 0 keeps them apart, for memory checkers. */
#ifndef ONNX_MINI_BLOCK_SIZE
#define ONNX_MINI_BLOCK_SIZE 65536
#endif

#define ONNX__MAX_DEPTH 100
#define ONNX__MAX_ELEMENTS (UINT64_C(1) << 56) /* at 128 bits each, the bit count still fits */
#define ONNX__COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define ONNX__NAME "\"%.120s\"" /* cut short, so that a long name leaves room for the cause */
#define ONNX__TENSOR "tensor " ONNX__NAME

#if defined(__GNUC__) && !defined(_WIN32) /* where it would check for a printf older than C99 */
#define ONNX__CHECK_FORMAT __attribute__((format(printf, 3, 4)))
#else
#define ONNX__CHECK_FORMAT
#endif

/* ---- Errors and memory ---------------------------------------------------------------------- */

typedef union onnx__block {
    union onnx__block *previous;
    uint64_t alignment;
} onnx__block;

typedef struct onnx__external {
    struct onnx__external *previous;
    onnx_tensor *tensor;
    onnx_string location, offset, length; /* data is NULL where the file has no such entry */
} onnx__external;

typedef struct onnx__decoder {
    onnx_model model; /* first, so that the caller's pointer leads back here */
    onnx_options options;
    onnx__block *last_block;
    char *spare;
    size_t spare_size;
    onnx__external *last_external;
    size_t external_count;
    const onnx_node *node; /* the one being read, for messages */
    onnx_result result;
    onnx_error error;
} onnx__decoder;

/* The first failure sticks. From then on every field reads as absent and every list as empty,
   which lets the readers run to their end without a check on each line. */
ONNX__CHECK_FORMAT
static void onnx__fail(onnx__decoder *d, onnx_result result, const char *format, ...) {
    if (d->result != ONNX_OK) return;
    d->result = result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(d->error.message, sizeof d->error.message, format, arguments);
    va_end(arguments);
    if (!d->node) return;
    size_t used = strlen(d->error.message);
    snprintf(d->error.message + used, sizeof d->error.message - used,
             " (in %.60s node " ONNX__NAME ")", d->node->op_type, d->node->name);
}

#define ONNX__REJECT(d, ...) onnx__fail(d, ONNX_ERROR_INVALID, __VA_ARGS__)

static void *onnx__malloc(void *user, size_t size) {
    (void)user;
    return malloc(size);
}

static void onnx__free(void *user, void *memory) {
    (void)user;
    free(memory);
}

/* Zeroed memory that lasts as long as the model. NULL for no items, and after any failure. */
static void *onnx__allocate(onnx__decoder *d, size_t count, size_t item_size) {
    if (count == 0 || d->result != ONNX_OK) return NULL;
    size_t size = (count * item_size + 7) / 8 * 8;
    int is_too_large = count > SIZE_MAX / 2 / item_size;
    if (is_too_large || size > d->spare_size) {
        size_t capacity = size > ONNX_MINI_BLOCK_SIZE ? size : ONNX_MINI_BLOCK_SIZE;
        onnx__block *block = NULL;
        if (!is_too_large)
            block = (onnx__block *)d->options.allocate(d->options.user, sizeof *block + capacity);
        if (!block) {
            onnx__fail(d, ONNX_ERROR_MEMORY, "out of memory");
            return NULL;
        }
        block->previous = d->last_block;
        d->last_block = block;
        d->spare = (char *)(block + 1);
        d->spare_size = capacity;
    }
    void *memory = d->spare;
    d->spare += size;
    d->spare_size -= size;
    return memset(memory, 0, size);
}

#define ONNX__NEW(d, type, count) ((type *)onnx__allocate(d, (size_t)(count), sizeof(type)))

/* ---- Protocol buffers -----------------------------------------------------------------------
   A reader asks for fields by number, and each request scans the message, stepping over nested
   ones. So the order of fields never matters, and a list's size is known before it is filled.
   Each reader makes a fixed number of requests, which keeps the total time linear. */

enum { ONNX__VARINT = 0, ONNX__FIXED64 = 1, ONNX__BYTES = 2, ONNX__FIXED32 = 5 };

typedef struct onnx__span {
    const uint8_t *data;
    size_t size;
    size_t offset; /* in the file, for messages */
} onnx__span;

typedef struct onnx__field {
    uint64_t number;
    int wire;
    size_t offset;
    onnx__span payload;
} onnx__field;

typedef struct onnx__message {
    onnx__decoder *decoder;
    onnx__span bytes;
    uint32_t present; /* a bit for each field number; onnx.proto has none above 31 */
    int depth;
} onnx__message;

/* The values of one field, which onnx__take hands out in order. */
typedef struct onnx__values {
    const onnx__message *message;
    int number, wire, is_single;
    size_t count;
    onnx__span unscanned; /* what is left of the message */
    onnx__span run;       /* what is left of a packed run, or the single value */
} onnx__values;

static onnx__span onnx__cut(onnx__decoder *d, onnx__span *from, uint64_t size) {
    if (size > from->size)
        ONNX__REJECT(d, "truncated or damaged: the value at byte %zu has %zu of its %llu bytes",
                     from->offset, from->size, (unsigned long long)size);
    if (d->result != ONNX_OK) size = from->size = 0;
    onnx__span part = {from->data, (size_t)size, from->offset};
    from->data += part.size;
    from->size -= part.size;
    from->offset += part.size;
    return part;
}

static uint64_t onnx__decode_number(onnx__span bytes, int wire) {
    unsigned bits = wire == ONNX__VARINT ? 7 : 8, mask = (1u << bits) - 1;
    uint64_t number = 0;
    for (size_t i = bytes.size; i > 0; i--) number = number << bits | (bytes.data[i - 1] & mask);
    return number;
}

static size_t onnx__fixed_size(int wire) { return wire == ONNX__FIXED32 ? 4 : 8; }

static onnx__span onnx__cut_value(onnx__decoder *d, onnx__span *from, int wire) {
    if (wire == ONNX__FIXED32 || wire == ONNX__FIXED64)
        return onnx__cut(d, from, onnx__fixed_size(wire));
    size_t size = 1;
    while (size <= 10 && size <= from->size && from->data[size - 1] >= 0x80) size++;
    if (size > 10) ONNX__REJECT(d, "damaged: the number at byte %zu is too long", from->offset);
    onnx__span varint = onnx__cut(d, from, size);
    if (wire == ONNX__VARINT) return varint;
    return onnx__cut(d, from, onnx__decode_number(varint, ONNX__VARINT));
}

static int onnx__next_field(onnx__decoder *d, onnx__span *from, onnx__field *field) {
    if (from->size == 0) return 0;
    field->offset = from->offset;
    uint64_t tag = onnx__decode_number(onnx__cut_value(d, from, ONNX__VARINT), ONNX__VARINT);
    field->number = tag >> 3;
    field->wire = (int)(tag & 7);
    if (field->number == 0 || (field->wire > ONNX__BYTES && field->wire != ONNX__FIXED32))
        ONNX__REJECT(d, "damaged, or not ONNX: no field can start as byte %zu does", field->offset);
    field->payload = onnx__cut_value(d, from, field->wire);
    return d->result == ONNX_OK;
}

static onnx__message onnx__open(onnx__decoder *d, onnx__span bytes, int depth) {
    onnx__message m = {d, bytes, 0, depth};
    if (depth > ONNX__MAX_DEPTH)
        ONNX__REJECT(d, "the message at byte %zu is nested more than %d deep", bytes.offset,
                     ONNX__MAX_DEPTH);
    for (onnx__field field; onnx__next_field(d, &bytes, &field);)
        if (field.number < 32) m.present |= UINT32_C(1) << field.number;
    return m;
}

static int onnx__has(const onnx__message *m, int number) { return m->present >> number & 1; }

/* Which alternative of a oneof is set: the index in numbers of the last to occur. Index 0 is left
   for none. */
static int onnx__which(const onnx__message *m, const uint8_t *numbers, int count) {
    int which = 0;
    onnx__span rest = m->bytes;
    for (onnx__field field; onnx__next_field(m->decoder, &rest, &field);)
        for (int i = 1; i < count; i++)
            if (field.number == numbers[i]) which = i;
    return which;
}

/* Moves to the field's next occurrence. An unpacked number counts as a packed run of one. */
static int onnx__next_run(onnx__values *values) {
    onnx__decoder *d = values->message->decoder;
    values->run.size = 0; /* after a failure, the previous run must not be handed out again */
    for (onnx__field field; onnx__next_field(d, &values->unscanned, &field);) {
        if (field.number != (uint64_t)values->number) continue;
        if (field.wire != values->wire && field.wire != ONNX__BYTES) {
            ONNX__REJECT(d, "damaged, or not ONNX: field %d at byte %zu has wire type %d, not %d",
                         values->number, field.offset, field.wire, values->wire);
            return 0;
        }
        values->run = field.payload;
        return 1;
    }
    return 0;
}

static onnx__span onnx__take(onnx__values *values) {
    if (values->is_single) return values->run;
    if (values->wire == ONNX__BYTES) {
        onnx__next_run(values);
        return values->run;
    }
    while (values->run.size == 0 && onnx__next_run(values)) continue;
    return onnx__cut_value(values->message->decoder, &values->run, values->wire);
}

static uint64_t onnx__take_number(onnx__values *values) {
    return onnx__decode_number(onnx__take(values), values->wire);
}

static onnx__message onnx__take_message(onnx__values *values) {
    return onnx__open(values->message->decoder, onnx__take(values), values->message->depth + 1);
}

static onnx__values onnx__repeated(const onnx__message *m, int number, int wire) {
    onnx__span nothing = {m->bytes.data, 0, m->bytes.offset};
    onnx__values values = {m, number, wire, 0, 0, nothing, nothing};
    if (onnx__has(m, number)) values.unscanned = m->bytes;
    for (onnx__values scan = values; onnx__next_run(&scan);) {
        if (wire == ONNX__BYTES) {
            values.count++;
        } else if (wire != ONNX__VARINT && scan.run.size % onnx__fixed_size(wire) == 0) {
            values.count += scan.run.size / onnx__fixed_size(wire); /* weights stay untouched */
        } else {
            for (; scan.run.size > 0; values.count++) onnx__cut_value(m->decoder, &scan.run, wire);
        }
    }
    return values;
}

/* An absent field is given no bytes, which decode as 0, "" or an empty message. */
static onnx__values onnx__as_single(onnx__values values, onnx__span value) {
    values.is_single = 1;
    values.count = 1;
    values.run = value;
    return values;
}

/* Of several occurrences of a number or string, the last wins. */
static onnx__values onnx__single(const onnx__message *m, int number, int wire) {
    onnx__values values = onnx__repeated(m, number, wire);
    onnx__span last = values.run;
    for (size_t i = 0; i < values.count; i++) last = onnx__take(&values);
    return onnx__as_single(values, last);
}

static onnx__values onnx__each(const onnx__message *m, int number) {
    return onnx__repeated(m, number, ONNX__BYTES);
}

/* Several occurrences of a message merge, which is the same as joining their bytes. This is the
   one case in which weights are copied, and in which reported offsets are approximate. */
static onnx__values onnx__merged(const onnx__message *m, int number) {
    onnx__values parts = onnx__each(m, number);
    if (parts.count < 2) return onnx__single(m, number, ONNX__BYTES);
    onnx__span joined = parts.run;
    uint8_t *copy = ONNX__NEW(m->decoder, uint8_t, m->bytes.size);
    for (size_t i = 0; copy && i < parts.count; i++) {
        onnx__span part = onnx__take_message(&parts).bytes;
        if (i == 0) joined.offset = part.offset;
        memcpy(copy + joined.size, part.data, part.size);
        joined.data = copy;
        joined.size += part.size;
    }
    return onnx__as_single(parts, joined);
}

/* ---- Fields and lists ----------------------------------------------------------------------- */

static onnx_string onnx__copy_string(onnx__decoder *d, onnx__span bytes) {
    onnx_string string = {"", 0};
    char *copy = bytes.size > 0 ? ONNX__NEW(d, char, bytes.size + 1) : NULL;
    if (copy) {
        string.data = (const char *)memcpy(copy, bytes.data, bytes.size);
        string.size = bytes.size;
    }
    return string;
}

static onnx_string onnx__take_string(onnx__values *values) {
    return onnx__copy_string(values->message->decoder, onnx__take(values));
}

/* As C strings, two names that differ only after a NUL would become one. */
static const char *onnx__take_name(onnx__values *values) {
    onnx__decoder *d = values->message->decoder;
    onnx__span bytes = onnx__take(values);
    if (memchr(bytes.data, 0, bytes.size))
        ONNX__REJECT(d, "the name at byte %zu contains a NUL", bytes.offset);
    return onnx__copy_string(d, bytes).data;
}

static int64_t onnx__take_int(onnx__values *values) { return (int64_t)onnx__take_number(values); }

static float onnx__take_float(onnx__values *values) {
    uint32_t bits = (uint32_t)onnx__take_number(values);
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

static int64_t onnx__int(const onnx__message *m, int number) {
    onnx__values value = onnx__single(m, number, ONNX__VARINT);
    return onnx__take_int(&value);
}

static const char *onnx__name(const onnx__message *m, int number) {
    onnx__values value = onnx__single(m, number, ONNX__BYTES);
    return onnx__take_name(&value);
}

/* A name that nothing refers to, and that may therefore end at a NUL. */
static const char *onnx__label(const onnx__message *m, int number) {
    return onnx__copy_string(m->decoder, onnx__single(m, number, ONNX__BYTES).run).data;
}

static const char *onnx__domain(const onnx__message *m, int number) {
    const char *domain = onnx__name(m, number);
    return strcmp(domain, "ai.onnx") == 0 ? "" : domain;
}

static onnx__message onnx__child(const onnx__message *m, int number) {
    onnx__values value = onnx__merged(m, number);
    return onnx__take_message(&value);
}

static void *onnx__allocate_list(const onnx__values *values, size_t item_size, int *count) {
    const onnx__message *m = values->message;
    if (values->count > INT_MAX)
        ONNX__REJECT(m->decoder, "the message at byte %zu has too long a list", m->bytes.offset);
    void *items = onnx__allocate(m->decoder, values->count, item_size);
    *count = items ? (int)values->count : 0;
    return items;
}

/* Defines onnx__NAME_list, which makes an array of all the values with onnx__take_NAME. */
#define ONNX__VALUE_LIST(name, type)                                                               \
    static type *onnx__##name##_list(onnx__values values, int *count) {                            \
        type *items = (type *)onnx__allocate_list(&values, sizeof(type), count);                   \
        for (int i = 0; i < *count; i++) items[i] = onnx__take_##name(&values);                    \
        return items;                                                                              \
    }

/* Likewise with onnx__read_NAME, which fills a zeroed struct that never moves afterwards. */
#define ONNX__MESSAGE_LIST(name)                                                                   \
    static void onnx__read_##name(onnx__message m, onnx_##name *item);                             \
    static onnx_##name *onnx__##name##_list(onnx__values values, int *count) {                     \
        onnx_##name *items = (onnx_##name *)onnx__allocate_list(&values, sizeof *items, count);    \
        for (int i = 0; i < *count; i++)                                                           \
            onnx__read_##name(onnx__take_message(&values), &items[i]);                             \
        return items;                                                                              \
    }

ONNX__VALUE_LIST(int, int64_t)
ONNX__VALUE_LIST(float, float)
ONNX__VALUE_LIST(name, const char *)
ONNX__VALUE_LIST(string, onnx_string)
ONNX__MESSAGE_LIST(metadata)
ONNX__MESSAGE_LIST(tensor)
ONNX__MESSAGE_LIST(sparse_tensor)
ONNX__MESSAGE_LIST(dim)
ONNX__MESSAGE_LIST(type)
ONNX__MESSAGE_LIST(value_info)
ONNX__MESSAGE_LIST(attribute)
ONNX__MESSAGE_LIST(node)
ONNX__MESSAGE_LIST(graph)
ONNX__MESSAGE_LIST(opset)
ONNX__MESSAGE_LIST(function)

/* ---- Tensors --------------------------------------------------------------------------------
   From here on, a bare number after a message is a field number from onnx.proto. */

enum {
    ONNX__FLOAT_DATA = 4,
    ONNX__INT32_DATA = 5,
    ONNX__STRING_DATA = 6,
    ONNX__INT64_DATA = 7,
    ONNX__RAW_DATA = 9,
    ONNX__DOUBLE_DATA = 10,
    ONNX__UINT64_DATA = 11
};

/* Without raw_data the elements are in a typed field, one entry of which may hold several narrow
   elements or half of a complex one. */
typedef struct onnx__element {
    const char *name;
    uint8_t bits, field, entry_bits;
} onnx__element;

static const onnx__element onnx__elements[ONNX_ELEMENT_TYPE_COUNT] = {
    {"undefined", 0, 0, 0},
    {"float", 32, ONNX__FLOAT_DATA, 32},
    {"uint8", 8, ONNX__INT32_DATA, 8},
    {"int8", 8, ONNX__INT32_DATA, 8},
    {"uint16", 16, ONNX__INT32_DATA, 16},
    {"int16", 16, ONNX__INT32_DATA, 16},
    {"int32", 32, ONNX__INT32_DATA, 32},
    {"int64", 64, ONNX__INT64_DATA, 64},
    {"string", 0, ONNX__STRING_DATA, 0},
    {"bool", 8, ONNX__INT32_DATA, 8},
    {"float16", 16, ONNX__INT32_DATA, 16},
    {"double", 64, ONNX__DOUBLE_DATA, 64},
    {"uint32", 32, ONNX__UINT64_DATA, 32},
    {"uint64", 64, ONNX__UINT64_DATA, 64},
    {"complex64", 64, ONNX__FLOAT_DATA, 32},
    {"complex128", 128, ONNX__DOUBLE_DATA, 64},
    {"bfloat16", 16, ONNX__INT32_DATA, 16},
    {"float8e4m3fn", 8, ONNX__INT32_DATA, 8},
    {"float8e4m3fnuz", 8, ONNX__INT32_DATA, 8},
    {"float8e5m2", 8, ONNX__INT32_DATA, 8},
    {"float8e5m2fnuz", 8, ONNX__INT32_DATA, 8},
    {"uint4", 4, ONNX__INT32_DATA, 8},
    {"int4", 4, ONNX__INT32_DATA, 8},
    {"float4e2m1", 4, ONNX__INT32_DATA, 8},
    {"float8e8m0", 8, ONNX__INT32_DATA, 8},
    {"uint2", 2, ONNX__INT32_DATA, 8},
    {"int2", 2, ONNX__INT32_DATA, 8},
    {"float6e2m3", 6, ONNX__INT32_DATA, 6},
    {"float6e3m2", 6, ONNX__INT32_DATA, 6},
};

static onnx_element_type onnx__known_element_type(int64_t code) {
    return code > 0 && code < ONNX_ELEMENT_TYPE_COUNT ? (onnx_element_type)code : ONNX_UNDEFINED;
}

#define ONNX__REJECT_TENSOR(m, tensor, format, ...)                                                \
    ONNX__REJECT((m)->decoder, ONNX__TENSOR " at byte %zu " format, (tensor)->name,                \
                 (m)->bytes.offset, __VA_ARGS__)

/* A zero does not excuse the other dims, so that every stride is in range too. */
static size_t onnx__count_elements(const onnx__message *m, const onnx_tensor *tensor,
                                   const int64_t *dims, int rank) {
    uint64_t limit = SIZE_MAX / (size_t)(onnx__elements[tensor->element_type].bits / 8 + 1);
    if (limit > ONNX__MAX_ELEMENTS) limit = ONNX__MAX_ELEMENTS;
    uint64_t product = 1;
    int is_empty = 0;
    for (int i = 0; i < rank; i++) {
        if (dims[i] < 0 || (uint64_t)dims[i] > limit / product) {
            ONNX__REJECT_TENSOR(m, tensor, "has an impossible shape: dim %d is %lld", i,
                                (long long)dims[i]);
            return 0;
        }
        if (dims[i] == 0) is_empty = 1;
        else product *= (uint64_t)dims[i];
    }
    return is_empty ? 0 : (size_t)product;
}

static int onnx__check_count(const onnx__message *m, const onnx_tensor *tensor, const char *unit,
                             size_t count, size_t needed) {
    if (count != needed)
        ONNX__REJECT_TENSOR(m, tensor, "has %zu %s, but its %zu %s elements need %zu", count, unit,
                            tensor->element_count, onnx__elements[tensor->element_type].name,
                            needed);
    return m->decoder->result == ONNX_OK;
}

static void onnx__read_raw_data(const onnx__message *m, onnx_tensor *tensor) {
    onnx__span bytes = onnx__single(m, ONNX__RAW_DATA, ONNX__BYTES).run;
    if (onnx__check_count(m, tensor, "bytes", bytes.size, tensor->size)) tensor->data = bytes.data;
}

static void onnx__read_string_data(const onnx__message *m, onnx_tensor *tensor) {
    int count;
    tensor->strings = onnx__string_list(onnx__each(m, ONNX__STRING_DATA), &count);
    onnx__check_count(m, tensor, "values", (size_t)count, tensor->element_count);
}

static void onnx__read_typed_data(const onnx__message *m, onnx_tensor *tensor) {
    const onnx__element *element = &onnx__elements[tensor->element_type];
    int wire = element->field == ONNX__FLOAT_DATA    ? ONNX__FIXED32
               : element->field == ONNX__DOUBLE_DATA ? ONNX__FIXED64
                                                     : ONNX__VARINT;
    onnx__values entries = onnx__repeated(m, element->field, wire);
    uint64_t bits = (uint64_t)tensor->element_count * element->bits;
    size_t needed = (size_t)((bits + element->entry_bits - 1) / element->entry_bits);
    if (!onnx__check_count(m, tensor, "values", entries.count, needed)) return;

    /* One packed run of floats or doubles already has the layout of raw_data. */
    if (wire != ONNX__VARINT && onnx__next_run(&entries) && entries.run.size == tensor->size) {
        tensor->data = entries.run.data;
        return;
    }
    uint8_t *packed = ONNX__NEW(m->decoder, uint8_t, tensor->size);
    uint64_t mask = UINT64_MAX >> (64 - element->entry_bits);
    for (uint64_t bit = 0; packed && bit < bits; bit += element->entry_bits) {
        uint64_t entry = (onnx__take_number(&entries) & mask) << bit % 8;
        for (uint8_t *byte = packed + bit / 8; entry != 0; entry >>= 8) *byte++ |= (uint8_t)entry;
    }
    tensor->data = packed;
}

static void onnx__read_metadata(onnx__message m, onnx_metadata *entry) {
    entry->key = onnx__name(&m, 1);
    entry->value = onnx__copy_string(m.decoder, onnx__single(&m, 2, ONNX__BYTES).run);
}

/* Listing external tensors as they are read saves onnx_load_external a walk of the model. */
static void onnx__read_external_data(const onnx__message *m, onnx_tensor *tensor) {
    onnx__decoder *d = m->decoder;
    int count;
    const onnx_metadata *entries = onnx__metadata_list(onnx__each(m, 13), &count);
    onnx__external *external = ONNX__NEW(d, onnx__external, 1);
    if (!external) return;
    for (int i = 0; i < count; i++) {
        if (strcmp(entries[i].key, "location") == 0) external->location = entries[i].value;
        if (strcmp(entries[i].key, "offset") == 0) external->offset = entries[i].value;
        if (strcmp(entries[i].key, "length") == 0) external->length = entries[i].value;
    }
    if (external->location.size == 0) ONNX__REJECT_TENSOR(m, tensor, "%s", "has no location");
    tensor->data = NULL;
    tensor->location = external->location.data;
    external->tensor = tensor;
    external->previous = d->last_external;
    d->last_external = external;
    d->external_count++;
}

static void onnx__read_tensor(onnx__message m, onnx_tensor *tensor) {
    int64_t code = onnx__int(&m, 2);
    int is_external = onnx__int(&m, 14) == 1;
    tensor->name = onnx__name(&m, 8);
    tensor->element_type = onnx__known_element_type(code);
    if (tensor->element_type == ONNX_UNDEFINED) {
        ONNX__REJECT_TENSOR(&m, tensor, "has unknown element type %lld", (long long)code);
        return;
    }
    tensor->dims = onnx__int_list(onnx__repeated(&m, 1, ONNX__VARINT), &tensor->rank);
    tensor->element_count = onnx__count_elements(&m, tensor, tensor->dims, tensor->rank);
    tensor->size = (size_t)(((uint64_t)tensor->element_count * onnx__elements[code].bits + 7) / 8);
    tensor->data = tensor->location = ""; /* memcpy wants a real pointer even for no bytes */

    if (tensor->element_count == 0) return; /* whatever data it has */
    if (tensor->element_type == ONNX_STRING) onnx__read_string_data(&m, tensor);
    else if (is_external) onnx__read_external_data(&m, tensor);
    else if (onnx__has(&m, ONNX__RAW_DATA)) onnx__read_raw_data(&m, tensor);
    else onnx__read_typed_data(&m, tensor);
}

static void onnx__read_sparse_tensor(onnx__message m, onnx_sparse_tensor *sparse) {
    onnx_tensor *values = &sparse->values, *indices = &sparse->indices;
    onnx__read_tensor(onnx__child(&m, 1), values);
    if (onnx__has(&m, 2) || values->element_count > 0) {
        onnx__read_tensor(onnx__child(&m, 2), indices);
    } else { /* with no values, the indices may be left out */
        *indices = *values;
        indices->name = "";
        indices->element_type = ONNX_INT64;
    }
    sparse->dims = onnx__int_list(onnx__repeated(&m, 3, ONNX__VARINT), &sparse->rank);
    sparse->element_count = onnx__count_elements(&m, values, sparse->dims, sparse->rank);
    onnx_element_type type = indices->element_type;
    int is_index =
        (type == ONNX_INT64 || type == ONNX_INT32 || type == ONNX_INT16 || type == ONNX_INT8) &&
        (indices->rank == 1 || (indices->rank == 2 && indices->dims[1] == sparse->rank));
    if (!is_index || values->rank != 1 || values->dims[0] != indices->dims[0])
        ONNX__REJECT_TENSOR(&m, values, "needs [n] sparse values and [n] or [n, %d] signed indices",
                            sparse->rank);
}

/* ---- Types ---------------------------------------------------------------------------------- */

static void onnx__read_dim(onnx__message m, onnx_dim *dim) {
    static const uint8_t fields[] = {0, 1, 2};
    int field = onnx__which(&m, fields, ONNX__COUNT(fields));
    dim->value = field == 1 ? onnx__int(&m, 1) : -1;
    dim->symbol = field == 2 ? onnx__name(&m, 2) : "";
    if (dim->value < 0) dim->value = -1; /* some exporters mark a free dim by a negative number */
}

static void onnx__read_type(onnx__message m, onnx_type *type) {
    static const uint8_t field_of_kind[] = {0, 1, 8, 4, 9, 5, 7};
    type->kind = (onnx_type_kind)onnx__which(&m, field_of_kind, ONNX__COUNT(field_of_kind));
    type->rank = -1;
    onnx__message details = onnx__child(&m, field_of_kind[type->kind]);
    int one;
    switch (type->kind) {
    case ONNX_TYPE_TENSOR:
    case ONNX_TYPE_SPARSE_TENSOR:
        type->element_type = onnx__known_element_type(onnx__int(&details, 1));
        if (onnx__has(&details, 2)) {
            onnx__message shape = onnx__child(&details, 2);
            type->dims = onnx__dim_list(onnx__each(&shape, 1), &type->rank);
        }
        break;
    case ONNX_TYPE_SEQUENCE:
    case ONNX_TYPE_OPTIONAL: type->inner = onnx__type_list(onnx__merged(&details, 1), &one); break;
    case ONNX_TYPE_MAP:
        type->element_type = onnx__known_element_type(onnx__int(&details, 1));
        type->inner = onnx__type_list(onnx__merged(&details, 2), &one);
        break;
    case ONNX_TYPE_UNKNOWN:
    case ONNX_TYPE_OPAQUE: break;
    }
}

static void onnx__read_value_info(onnx__message m, onnx_value_info *info) {
    info->name = onnx__name(&m, 1);
    onnx__read_type(onnx__child(&m, 2), &info->type);
}

/* ---- Graphs --------------------------------------------------------------------------------- */

static void onnx__read_attribute_values(const onnx__message *m, int field, onnx_attribute *a) {
    switch (a->kind) {
    case ONNX_ATTRIBUTE_UNDEFINED: break;
    case ONNX_ATTRIBUTE_FLOAT:
        a->floats = onnx__float_list(onnx__single(m, field, ONNX__FIXED32), &a->count);
        break;
    case ONNX_ATTRIBUTE_FLOATS:
        a->floats = onnx__float_list(onnx__repeated(m, field, ONNX__FIXED32), &a->count);
        break;
    case ONNX_ATTRIBUTE_INT:
        a->ints = onnx__int_list(onnx__single(m, field, ONNX__VARINT), &a->count);
        break;
    case ONNX_ATTRIBUTE_INTS:
        a->ints = onnx__int_list(onnx__repeated(m, field, ONNX__VARINT), &a->count);
        break;
    case ONNX_ATTRIBUTE_STRING:
        a->strings = onnx__string_list(onnx__single(m, field, ONNX__BYTES), &a->count);
        break;
    case ONNX_ATTRIBUTE_STRINGS:
        a->strings = onnx__string_list(onnx__each(m, field), &a->count);
        break;
    case ONNX_ATTRIBUTE_TENSOR:
        a->tensors = onnx__tensor_list(onnx__merged(m, field), &a->count);
        break;
    case ONNX_ATTRIBUTE_TENSORS:
        a->tensors = onnx__tensor_list(onnx__each(m, field), &a->count);
        break;
    case ONNX_ATTRIBUTE_GRAPH:
        a->graphs = onnx__graph_list(onnx__merged(m, field), &a->count);
        break;
    case ONNX_ATTRIBUTE_GRAPHS:
        a->graphs = onnx__graph_list(onnx__each(m, field), &a->count);
        break;
    case ONNX_ATTRIBUTE_SPARSE_TENSOR:
        a->sparse_tensors = onnx__sparse_tensor_list(onnx__merged(m, field), &a->count);
        break;
    case ONNX_ATTRIBUTE_SPARSE_TENSORS:
        a->sparse_tensors = onnx__sparse_tensor_list(onnx__each(m, field), &a->count);
        break;
    case ONNX_ATTRIBUTE_TYPE: a->types = onnx__type_list(onnx__merged(m, field), &a->count); break;
    case ONNX_ATTRIBUTE_TYPES: a->types = onnx__type_list(onnx__each(m, field), &a->count); break;
    }
}

static void onnx__read_attribute(onnx__message m, onnx_attribute *attribute) {
    static const uint8_t field_of_kind[] = {0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 22, 23, 14, 15};
    attribute->name = onnx__name(&m, 1);
    attribute->ref_attr_name = onnx__name(&m, 21);
    /* The stated kind comes first, as proto3 writers omit a zero value. Old files state none. */
    int64_t kind = onnx__int(&m, 20);
    if (kind == 0) kind = onnx__which(&m, field_of_kind, ONNX__COUNT(field_of_kind));
    if (kind < 0 || kind >= ONNX__COUNT(field_of_kind)) {
        ONNX__REJECT(m.decoder, "attribute " ONNX__NAME " at byte %zu has unknown kind %lld",
                     attribute->name, m.bytes.offset, (long long)kind);
        return;
    }
    attribute->kind = (onnx_attribute_kind)kind;
    if (!attribute->ref_attr_name[0])
        onnx__read_attribute_values(&m, field_of_kind[kind], attribute);
}

static void onnx__read_node(onnx__message m, onnx_node *node) {
    const onnx_node *outer = m.decoder->node;
    node->name = onnx__label(&m, 3);
    node->op_type = onnx__name(&m, 4);
    m.decoder->node = node;
    node->domain = onnx__domain(&m, 7);
    node->overload = onnx__name(&m, 8);
    node->inputs = onnx__name_list(onnx__each(&m, 1), &node->input_count);
    node->outputs = onnx__name_list(onnx__each(&m, 2), &node->output_count);
    node->attributes = onnx__attribute_list(onnx__each(&m, 5), &node->attribute_count);
    m.decoder->node = outer;
}

static void onnx__read_graph(onnx__message m, onnx_graph *graph) {
    graph->name = onnx__label(&m, 2);
    graph->nodes = onnx__node_list(onnx__each(&m, 1), &graph->node_count);
    graph->initializers = onnx__tensor_list(onnx__each(&m, 5), &graph->initializer_count);
    graph->sparse_initializers =
        onnx__sparse_tensor_list(onnx__each(&m, 15), &graph->sparse_initializer_count);
    graph->inputs = onnx__value_info_list(onnx__each(&m, 11), &graph->input_count);
    graph->outputs = onnx__value_info_list(onnx__each(&m, 12), &graph->output_count);
    graph->value_infos = onnx__value_info_list(onnx__each(&m, 13), &graph->value_info_count);
}

static void onnx__read_opset(onnx__message m, onnx_opset *opset) {
    opset->domain = onnx__domain(&m, 1);
    opset->version = onnx__int(&m, 2);
}

static void onnx__read_function(onnx__message m, onnx_function *function) {
    function->name = onnx__name(&m, 1);
    function->domain = onnx__domain(&m, 10);
    function->overload = onnx__name(&m, 13);
    function->inputs = onnx__name_list(onnx__each(&m, 4), &function->input_count);
    function->outputs = onnx__name_list(onnx__each(&m, 5), &function->output_count);
    function->attribute_names = onnx__name_list(onnx__each(&m, 6), &function->attribute_name_count);
    function->defaults = onnx__attribute_list(onnx__each(&m, 11), &function->default_count);
    function->nodes = onnx__node_list(onnx__each(&m, 7), &function->node_count);
    function->value_infos = onnx__value_info_list(onnx__each(&m, 12), &function->value_info_count);
    function->opsets = onnx__opset_list(onnx__each(&m, 9), &function->opset_count);
}

static void onnx__read_model(onnx__message m, onnx_model *model) {
    if (!onnx__has(&m, 7))
        ONNX__REJECT(m.decoder, "the file has no graph: it is not an ONNX model");
    model->ir_version = onnx__int(&m, 1);
    model->model_version = onnx__int(&m, 5);
    model->producer_name = onnx__label(&m, 2);
    model->producer_version = onnx__label(&m, 3);
    model->domain = onnx__domain(&m, 4);
    model->opsets = onnx__opset_list(onnx__each(&m, 8), &model->opset_count);
    model->metadata = onnx__metadata_list(onnx__each(&m, 14), &model->metadata_count);
    model->functions = onnx__function_list(onnx__each(&m, 25), &model->function_count);
    onnx__read_graph(onnx__child(&m, 7), &model->graph);
}

/* Names what a failed download or a mix-up leaves behind. No model starts as these do. */
static void onnx__reject_other_formats(onnx__decoder *d, const void *bytes, size_t size) {
    static const char *const formats[][2] = {
        {"version https://git-lfs", "a Git LFS pointer, not a model: run \"git lfs pull\""},
        {"<", "an HTML or XML page, not a model: download the raw file"},
        {"PK\3\4", "a ZIP archive or a PyTorch checkpoint, not a model: unpack or export it"},
    };
    char start[64] = "";
    if (size == 0) ONNX__REJECT(d, "the file is empty");
    else memcpy(start, bytes, size < sizeof start ? size : sizeof start - 1);
    const char *text = start + strspn(start, "\xEF\xBB\xBF\t\r\n "); /* byte order mark, blanks */
    for (int i = 0; i < ONNX__COUNT(formats); i++)
        if (strncmp(text, formats[i][0], strlen(formats[i][0])) == 0)
            ONNX__REJECT(d, "the file is %s", formats[i][1]);
}

/* ---- External data -------------------------------------------------------------------------- */

/* Windows rules apply everywhere, so that a model is judged alike on every system. */
static const char *onnx__location_fault(onnx_string location) {
    const char *path = location.data;
    if (strlen(path) != location.size) return "contains a NUL";
    if (path[0] == '/' || path[0] == '\\' || path[1] == ':') return "is an absolute path";
    while (*path) {
        size_t part = strcspn(path, "/\\");
        if (part == 2 && path[0] == '.' && path[1] == '.') return "has a \"..\" part";
        path += part + strspn(path + part, "/\\");
    }
    return NULL;
}

/* 0 if it is absent. */
static uint64_t onnx__decimal(onnx__decoder *d, const onnx_tensor *tensor, const char *key,
                              onnx_string text) {
    if (!text.data) return 0;
    /* Any 19 digits fit in 64 bits. */
    if (text.size == 0 || text.size > 19 || strspn(text.data, "0123456789") != text.size)
        ONNX__REJECT(d, ONNX__TENSOR " has external %s " ONNX__NAME ", not a byte count",
                     tensor->name, key, text.data);
    return strtoull(text.data, NULL, 10);
}

static void onnx__attach(onnx__decoder *d, const onnx__external *external, const void *file,
                         size_t file_size) {
    onnx_tensor *tensor = external->tensor;
    unsigned long long offset = onnx__decimal(d, tensor, "offset", external->offset);
    unsigned long long length = onnx__decimal(d, tensor, "length", external->length);
    if (length == 0) length = tensor->size; /* some writers put 0 for "all that it needs" */
    if (!file)
        onnx__fail(d, ONNX_ERROR_FILE, "cannot read " ONNX__NAME ", which holds " ONNX__TENSOR,
                   tensor->location, tensor->name);
    if (length != tensor->size)
        ONNX__REJECT(d, ONNX__TENSOR " has external length %llu, but needs %zu bytes", tensor->name,
                     length, tensor->size);
    if (offset > file_size || length > file_size - offset)
        ONNX__REJECT(d, ONNX__TENSOR " needs %llu bytes at offset %llu, but " ONNX__NAME " has %zu",
                     tensor->name, length, offset, tensor->location, file_size);
    if (d->result == ONNX_OK) tensor->data = (const uint8_t *)file + offset;
}

static int onnx__compare_locations(const void *a, const void *b) {
    return strcmp(((const onnx__external *)a)->location.data,
                  ((const onnx__external *)b)->location.data);
}

static void onnx__load_external(onnx__decoder *d, onnx_file_callback *get_file, void *user) {
    onnx__external *sorted = ONNX__NEW(d, onnx__external, d->external_count);
    if (!sorted) return;
    size_t count = 0;
    for (const onnx__external *entry = d->last_external; entry; entry = entry->previous) {
        const char *fault = onnx__location_fault(entry->location);
        if (fault)
            ONNX__REJECT(d, ONNX__TENSOR " is stored in " ONNX__NAME ", which %s",
                         entry->tensor->name, entry->location.data, fault);
        sorted[count++] = *entry;
    }
    qsort(sorted, count, sizeof *sorted, onnx__compare_locations);
    const void *file = NULL;
    size_t file_size = 0;
    for (size_t i = 0; i < count && d->result == ONNX_OK; i++) {
        if (i == 0 || onnx__compare_locations(&sorted[i - 1], &sorted[i]) != 0)
            file = get_file(user, sorted[i].location.data, &file_size);
        onnx__attach(d, &sorted[i], file, file_size);
    }
}

/* ---- Public functions ----------------------------------------------------------------------- */

static onnx_result onnx__report(const onnx__decoder *d, onnx_error *error) {
    if (error) *error = d->error;
    return d->result;
}

onnx_result onnx_parse(const void *bytes, size_t size, const onnx_options *options,
                       onnx_model **model, onnx_error *error) {
    static const onnx_options standard = {onnx__malloc, onnx__free, NULL};
    onnx__decoder decoder;
    memset(&decoder, 0, sizeof decoder);
    decoder.options = options && options->allocate ? *options : standard;
    onnx__reject_other_formats(&decoder, bytes, size);
    /* The model keeps its decoder in its own memory, for onnx_load_external and onnx_free. */
    onnx__decoder *kept = ONNX__NEW(&decoder, onnx__decoder, 1);
    onnx__span file = {(const uint8_t *)bytes, size, 0};
    if (kept) onnx__read_model(onnx__open(&decoder, file, 1), &decoder.model);
    *model = NULL;
    if (kept && decoder.result == ONNX_OK) {
        *kept = decoder;
        *model = &kept->model;
    } else {
        onnx_free(&decoder.model);
    }
    return onnx__report(&decoder, error);
}

onnx_result onnx_load_external(onnx_model *model, onnx_file_callback *get_file, void *user,
                               onnx_error *error) {
    onnx__decoder *d = (onnx__decoder *)model;
    d->result = ONNX_OK;
    d->error.message[0] = '\0';
    onnx__load_external(d, get_file, user);
    return onnx__report(d, error);
}

void onnx_free(onnx_model *model) {
    if (!model) return;
    const onnx__decoder *d = (const onnx__decoder *)model;
    onnx_options options = d->options; /* d itself is in one of the blocks */
    for (onnx__block *block = d->last_block, *previous; block; block = previous) {
        previous = block->previous;
        options.release(options.user, block);
    }
}

static const onnx_attribute *onnx__find(const onnx_attribute *list, int count, const char *name) {
    for (int i = 0; i < count; i++)
        if (strcmp(list[i].name, name) == 0) return &list[i];
    return NULL;
}

const onnx_attribute *onnx_find_attribute(const onnx_node *node, const char *name) {
    return onnx__find(node->attributes, node->attribute_count, name);
}

const onnx_attribute *onnx_find_default(const onnx_function *function, const char *name) {
    return onnx__find(function->defaults, function->default_count, name);
}

const char *onnx_element_name(int64_t element_type) {
    return onnx__elements[onnx__known_element_type(element_type)].name;
}

int onnx_element_bits(int64_t element_type) {
    return onnx__elements[onnx__known_element_type(element_type)].bits;
}

#endif /* ONNX_MINI_IMPLEMENTATION */
