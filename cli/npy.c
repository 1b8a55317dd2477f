/* A file is MAGIC, a version, the header's length, a header such as
   {'descr': '<f4', 'fortran_order': False, 'shape': (1, 3), }, and then the elements. */
#include "cli.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "\x93NUMPY"

enum { VERSION_AT = 6, LENGTH_AT = 8, DATA_ALIGNMENT = 64 };

/* NumPy has no bfloat16; ml_dtypes saves it as two opaque bytes. It saves the 8-bit floats and the
   4-bit types as one, so that only the model can tell them apart. */
#define OPAQUE_BYTE "V1"

static bool is_opaque_byte(fi_type type) { return type > FI_BF16; }

static const struct {
    fi_type type;
    const char *code;
} type_table[] = {
    {FI_F16, "f2"}, {FI_F32, "f4"}, {FI_F64, "f8"},  {FI_BF16, "V2"}, {FI_I8, "i1"},
    {FI_I16, "i2"}, {FI_I32, "i4"}, {FI_I64, "i8"},  {FI_U8, "u1"},   {FI_U16, "u2"},
    {FI_U32, "u4"}, {FI_U64, "u8"}, {FI_BOOL, "b1"},
};

typedef struct npy_reader {
    const char *path;
    const char *next; /* in the header, which ends with a zero */
    fi_type declared;
    fi_tensor tensor;
    bool big_endian, fortran_order;
} npy_reader;

static NO_RETURN void fail_header(const npy_reader *reader) {
    fail("%s has a malformed .npy header", reader->path);
}

static bool take(npy_reader *reader, const char *token) {
    reader->next += strspn(reader->next, " \t\r\n");
    bool found = strncmp(reader->next, token, strlen(token)) == 0;
    if (found) reader->next += strlen(token);
    return found;
}

static void expect(npy_reader *reader, const char *token) {
    if (!take(reader, token)) fail_header(reader);
}

/* After an item of a tuple or a dictionary, in which the last comma is optional. */
static void end_item(npy_reader *reader, char closer) {
    if (!take(reader, ",") && *reader->next != closer) fail_header(reader);
}

static const char *parse_string(npy_reader *reader) {
    if (!take(reader, "'")) expect(reader, "\"");
    const char *start = reader->next, *end = strchr(start, start[-1]);
    if (!end) fail_header(reader);
    reader->next = end + 1;
    return format("%.*s", (int)(end - start), start);
}

static void parse_type(npy_reader *reader) {
    if (take(reader, "[")) fail("%s holds records, not numbers", reader->path);
    const char *description = parse_string(reader);
    reader->big_endian = *description == '>';
    const char *code = description + strspn(description, "<>|=");
    for (int i = 0; i < COUNT(type_table); i++) {
        if (strcmp(code, type_table[i].code) != 0) continue;
        reader->tensor.type = type_table[i].type;
        return;
    }
    /* float8e5m2 alone is also saved as "f1", which NumPy itself cannot load. */
    bool is_e5m2 = strcmp(code, "f1") == 0;
    if (!is_e5m2 && strcmp(code, OPAQUE_BYTE) != 0)
        fail("%s holds the unsupported type '%s'", reader->path, description);
    if (!is_opaque_byte(reader->declared))
        fail("%s holds an 8-bit float or a 4-bit type, but the model takes %s", reader->path,
             fi_type_name(reader->declared));
    reader->tensor.type = is_e5m2 ? FI_F8_E5M2 : reader->declared;
}

static void parse_order(npy_reader *reader) {
    reader->fortran_order = take(reader, "True");
    if (!reader->fortran_order) expect(reader, "False");
}

static void parse_shape(npy_reader *reader) {
    fi_tensor *tensor = &reader->tensor;
    expect(reader, "(");
    for (tensor->rank = 0; !take(reader, ")"); end_item(reader, ')')) {
        if (tensor->rank == FI_MAX_RANK) fail("%s has over %d axes", reader->path, FI_MAX_RANK);
        char *end;
        errno = 0;
        tensor->shape[tensor->rank++] = strtoll(reader->next, &end, 10);
        if (!isdigit((unsigned char)*reader->next) || errno) fail_header(reader);
        reader->next = end;
    }
}

static void parse_header(npy_reader *reader) {
    reader->tensor.rank = -1;
    expect(reader, "{");
    for (; !take(reader, "}"); end_item(reader, '}')) {
        const char *key = parse_string(reader);
        expect(reader, ":");
        if (strcmp(key, "descr") == 0) parse_type(reader);
        else if (strcmp(key, "fortran_order") == 0) parse_order(reader);
        else if (strcmp(key, "shape") == 0) parse_shape(reader);
        else fail_header(reader);
    }
    if (reader->tensor.type == FI_NO_TYPE || reader->tensor.rank < 0) fail_header(reader);
}

/* Where the element at `index` in row-major order lies in column-major order. */
static size_t fortran_position(const fi_tensor *tensor, size_t index) {
    size_t position = 0;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        size_t size = (size_t)tensor->shape[axis];
        position = position * size + index % size;
        index /= size;
    }
    return position;
}

static void copy_elements(npy_reader *reader, const char *data, size_t bytes) {
    char *out = (char *)allocate(bytes, 1);
    reader->tensor.data = out;
    if (!reader->fortran_order && !reader->big_endian) {
        memcpy(out, data, bytes);
        return;
    }
    size_t size = fi_type_size(reader->tensor.type);
    for (size_t i = 0; i < bytes / size; i++) {
        size_t position = reader->fortran_order ? fortran_position(&reader->tensor, i) : i;
        for (size_t byte = 0; byte < size; byte++)
            *out++ = data[position * size + (reader->big_endian ? size - 1 - byte : byte)];
    }
}

fi_tensor read_npy(const char *path, fi_type declared) {
    size_t size;
    const char *file = read_file(path, &size);
    if (size < LENGTH_AT || memcmp(file, MAGIC, VERSION_AT) != 0) fail("%s is no .npy file", path);
    int version = (unsigned char)file[VERSION_AT];
    if (version < 1 || version > 3) fail("%s has the unknown .npy version %d", path, version);

    size_t header_at = LENGTH_AT + (version == 1 ? 2 : 4), header_size = 0;
    if (size >= header_at) memcpy(&header_size, file + LENGTH_AT, header_at - LENGTH_AT);
    size_t data_at = header_at + header_size;
    if (size < data_at) fail("%s is truncated in its header", path);

    npy_reader reader;
    memset(&reader, 0, sizeof reader);
    reader.path = path;
    reader.declared = declared;
    reader.next = (char *)memcpy(allocate(header_size + 1, 1), file + header_at, header_size);
    parse_header(&reader);

    size_t needed = checked_bytes(&reader.tensor, path), held = size - data_at;
    if (held != needed)
        fail("%s is %s: its shape takes %zu bytes, but it holds %zu", path,
             held < needed ? "truncated" : "too long", needed, held);
    copy_elements(&reader, file + data_at, needed);
    return reader.tensor;
}

void write_npy(const char *path, const fi_tensor *tensor) {
    const char *code = OPAQUE_BYTE, *shape = "";
    for (int i = 0; i < COUNT(type_table); i++)
        if (type_table[i].type == tensor->type) code = type_table[i].code;
    for (int axis = 0; axis < tensor->rank; axis++)
        shape = format("%s%" PRId64 ",", shape, tensor->shape[axis]);
    const char *header = format("{'descr': '%c%s', 'fortran_order': False, 'shape': (%s)}",
                                fi_type_size(tensor->type) == 1 ? '|' : '<', code, shape);
    int header_at = LENGTH_AT + 2, length = (int)strlen(header) + 1;
    while ((header_at + length) % DATA_ALIGNMENT) length++;

    FILE *file = create_file(path);
    fprintf(file, MAGIC "%c%c%c%c%-*s\n", 1, 0, length & 0xff, length >> 8, length - 1, header);
    if (fi_tensor_bytes(tensor)) fwrite(tensor->data, 1, fi_tensor_bytes(tensor), file);
    close_file(file, path);
}
