/* Element types, single values and shapes. */
#ifndef FI__TYPES_H
#define FI__TYPES_H

#include "base/text.h"

static inline bool fi__is_half(fi_type type) { return type == FI_F16 || type == FI_BF16; }
static inline bool fi__is_float(fi_type type) {
    return type == FI_F32 || type == FI_F64 || fi__is_half(type);
}
/* The 8-bit floats and the 4-bit types: a byte each, which can be moved but not computed with. */
static inline bool fi__is_code(fi_type type) { return type > FI_BF16; }
static inline bool fi__is_signed_integer(fi_type type) {
    return type == FI_I8 || type == FI_I16 || type == FI_I32 || type == FI_I64;
}

/* Its name in kernels, where a value with no type is an index. */
FI__LIB const char *fi__stored_type(fi_type type);

/* One element: `real` for float types, otherwise `integer` (uint64 and codes as bit patterns). */
typedef union fi__number {
    double real;
    int64_t integer;
} fi__number;

static inline fi__number fi__integer(int64_t integer) {
    fi__number number;
    number.integer = integer;
    return number;
}

/* `data` need not be aligned. Writing rounds floats to nearest even, and wraps integers. */
FI__LIB fi__number fi__read_number(fi_type type, const void *data, int64_t index);
FI__LIB void fi__write_number(fi_type type, void *data, int64_t index, fi__number number);
/* ONNX's Cast. Floats become integers by truncation; NaN gives 0, and the int64 range saturates. */
FI__LIB fi__number fi__convert_number(fi__number number, fi_type from, fi_type to);

/* Sizes past `rank` are 0. */
typedef struct fi__shape {
    int rank;
    int64_t dims[FI_MAX_RANK];
} fi__shape;

/* Keeps every byte count and address far inside int64. */
#define FI__MAX_ELEMENTS ((int64_t)1 << 48)

/* Fails on a negative size, or past FI_MAX_RANK or FI__MAX_ELEMENTS. */
FI__LIB fi__shape fi__make_shape(fi__job *job, int rank, const int64_t *dims);
FI__LIB void fi__append_dim(fi__job *job, fi__shape *shape, int64_t size);
/* The product of the sizes from `begin` up to `end`. */
static inline int64_t fi__span(const fi__shape *shape, int begin, int end) {
    int64_t product = 1;
    for (int axis = begin; axis < end; axis++) product *= shape->dims[axis];
    return product;
}
static inline int64_t fi__elements(const fi__shape *shape) {
    return fi__span(shape, 0, shape->rank);
}
FI__LIB bool fi__same_shape(const fi__shape *a, const fi__shape *b);
/* Such as "1x3x224x224" or "scalar". */
FI__LIB const char *fi__shape_text(fi__job *job, const fi__shape *shape);
FI__LIB void fi__append_shape(fi__job *job, fi__text *text, const fi__shape *shape);

#endif
