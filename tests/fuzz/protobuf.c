#include "protobuf.h"

#include "fuzz.h"

#include <stdlib.h>
#include <string.h>

enum { DEEPEST = 64 };

/* From onnx.proto. */
static const struct {
    role parent;
    unsigned number;
    role role;
} schema[] = {
    /* clang-format off */
    {MODEL, 7, GRAPH}, {MODEL, 8, OPSET}, {MODEL, 25, FUNCTION},
    {FUNCTION, 4, TENSOR_NAME}, {FUNCTION, 5, TENSOR_NAME}, {FUNCTION, 7, NODE},
    {GRAPH, 1, NODE}, {GRAPH, 5, TENSOR}, {GRAPH, 11, VALUE_INFO}, {GRAPH, 12, VALUE_INFO},
    {NODE, 1, TENSOR_NAME}, {NODE, 2, TENSOR_NAME}, {NODE, 4, OPERATOR}, {NODE, 5, ATTRIBUTE},
    {ATTRIBUTE, 3, INTEGER}, {ATTRIBUTE, 8, INTEGER}, {ATTRIBUTE, 2, REAL}, {ATTRIBUTE, 7, REAL},
    {ATTRIBUTE, 5, TENSOR}, {ATTRIBUTE, 6, GRAPH},
    {TENSOR, 1, SIZE}, {TENSOR, 2, ELEMENT_TYPE}, {TENSOR, 9, RAW_DATA},
    {VALUE_INFO, 1, TENSOR_NAME}, {VALUE_INFO, 2, TYPE}, {TYPE, 1, TENSOR_TYPE},
    {TENSOR_TYPE, 1, ELEMENT_TYPE}, {TENSOR_TYPE, 2, SHAPE}, {SHAPE, 1, DIMENSION},
    {DIMENSION, 1, SIZE},
    /* clang-format on */
};

static uint64_t wire_type_of(role r) {
    return r == REAL ? FIXED32 : r >= INTEGER && r <= ELEMENT_TYPE ? VARINT : DELIMITED;
}

static role role_of(role parent, uint64_t tag) {
    for (int i = 0; i < COUNT(schema); i++)
        if (schema[i].parent == parent &&
            tag == (schema[i].number << 3 | wire_type_of(schema[i].role)))
            return schema[i].role;
    return OTHER;
}

/* ---- Memory ---- */

static uint64_t pool[1 << 23];
static size_t used_words;

void forget_trees(void) { used_words = 0; }

uint8_t *tree_bytes(size_t size) {
    uint64_t *words = pool + used_words;
    used_words += size / sizeof *pool + 1;
    if (used_words > COUNT(pool)) abort();
    return (uint8_t *)memset(words, 0, size);
}

field *copy_of(const field *original) {
    field *copy = (field *)memcpy(tree_bytes(sizeof *copy), original, sizeof *copy);
    if (copy->bytes)
        copy->bytes = (uint8_t *)memcpy(tree_bytes(copy->size), copy->bytes, copy->size);
    for (field **link = &copy->first; *link; link = &(*link)->next) {
        field *next = (*link)->next;
        *link = copy_of(*link);
        (*link)->next = next;
    }
    copy->next = NULL;
    return copy;
}

/* ---- Decoding ---- */

static bool decode_varint(uint8_t **at, const uint8_t *end, uint64_t *value) {
    for (int shift = 0; shift < 64 && *at < end; shift += 7) {
        *value |= (uint64_t)(**at & 0x7f) << shift;
        if (*(*at)++ < 0x80) return true;
    }
    return false;
}

static bool decode_fields(field *message, uint8_t *at, size_t size, int depth) {
    const uint8_t *end = at + size;
    for (field **link = &message->first; at < end; link = &(*link)->next) {
        field *f = *link = (field *)(void *)tree_bytes(sizeof *f);
        if (!decode_varint(&at, end, &f->tag)) return false;
        uint64_t wire = f->tag % 8;
        if ((wire == VARINT || wire == DELIMITED) && !decode_varint(&at, end, &f->value))
            return false;
        f->role = role_of(message->role, f->tag);
        f->size = wire == VARINT ? 0 : wire == DELIMITED ? f->value : wire == FIXED32 ? 4 : 8;
        if (f->size > (size_t)(end - at) || depth > DEEPEST) return false;
        if (f->role < MODEL) f->bytes = at;
        else if (!decode_fields(f, at, f->size, depth + 1)) return false;
        at += f->size;
    }
    return true;
}

field *decode_model(const uint8_t *bytes, size_t size) {
    field *model = (field *)(void *)tree_bytes(sizeof *model);
    model->role = MODEL;
    uint8_t *copy = (uint8_t *)memcpy(tree_bytes(size), bytes, size);
    return decode_fields(model, copy, size, 0) ? model : NULL;
}

/* ---- Encoding ---- */

static size_t varint_size(uint64_t value) { return value < 0x80 ? 1 : 1 + varint_size(value >> 7); }

static uint8_t *encode_varint(uint8_t *at, uint64_t value) {
    for (; value >= 0x80; value >>= 7) *at++ = (uint8_t)(value | 0x80);
    *at++ = (uint8_t)value;
    return at;
}

static void measure(field *message) {
    message->size = 0;
    for (field *f = message->first; f; f = f->next) {
        if (f->role >= MODEL) measure(f);
        if (f->tag % 8 == DELIMITED) f->value = f->size;
        bool has_value = f->tag % 8 == VARINT || f->tag % 8 == DELIMITED;
        message->size += varint_size(f->tag) + (has_value ? varint_size(f->value) : 0) + f->size;
    }
}

static void encode_fields(const field *message, uint8_t *at) {
    for (const field *f = message->first; f; at += f->size, f = f->next) {
        at = encode_varint(at, f->tag);
        if (f->tag % 8 == VARINT || f->tag % 8 == DELIMITED) at = encode_varint(at, f->value);
        if (f->role >= MODEL) encode_fields(f, at);
        else memcpy(at, f->bytes, f->size);
    }
}

size_t encode_model(field *model, uint8_t *bytes, size_t room) {
    measure(model);
    if (model->size > room) return 0;
    encode_fields(model, bytes);
    return model->size;
}
