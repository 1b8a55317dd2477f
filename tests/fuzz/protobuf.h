/* An ONNX file as a tree of protobuf fields, which can be changed and written again. */
#ifndef PROTOBUF_H
#define PROTOBUF_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What a field means to the mutator. Those from MODEL on are messages. */
typedef enum role {
    OTHER,
    TENSOR_NAME,
    OPERATOR,
    INTEGER, /* of an attribute */
    SIZE,
    ELEMENT_TYPE,
    REAL, /* of an attribute */
    RAW_DATA,
    MODEL,
    OPSET,
    FUNCTION,
    GRAPH,
    NODE,
    ATTRIBUTE,
    TENSOR,
    VALUE_INFO,
    TYPE,
    TENSOR_TYPE,
    SHAPE,
    DIMENSION
} role;

enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 }; /* wire types */

typedef struct field {
    role role;
    uint64_t tag, value; /* the value of a VARINT */
    uint8_t *bytes;      /* of any other that is no message */
    size_t size;
    struct field *first, *next; /* of its own fields, and of its parent's */
} field;

/* Trees live until this is called. */
void forget_trees(void);
uint8_t *tree_bytes(size_t size);
field *copy_of(const field *original); /* with no `next` */

field *decode_model(const uint8_t *bytes, size_t size); /* NULL if it is malformed */
/* Returns 0, and writes nothing, if there is no room. */
size_t encode_model(field *model, uint8_t *bytes, size_t room);

#endif
