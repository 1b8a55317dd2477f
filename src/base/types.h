/* Element types and single values. */
#ifndef FI__TYPES_H
#define FI__TYPES_H

#include "base/job.h"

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

#endif
