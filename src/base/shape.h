/* Shapes, whose sizes may be symbolic. */
#ifndef FI__SHAPE_H
#define FI__SHAPE_H

#include "base/size.h"
#include "base/text.h"

/* Sizes past `rank` are 0. */
typedef struct fi__shape {
    int rank;
    fi__size dims[FI_MAX_RANK];
} fi__shape;

/* Keeps every byte count and address far inside int64. */
#define FI__MAX_ELEMENTS ((int64_t)1 << 48)

/* These three fail on a negative size, or past FI_MAX_RANK or FI__MAX_ELEMENTS. */
FI__LIB fi__shape fi__make_shape(fi__job *job, int rank, const fi__size *dims);
FI__LIB fi__shape fi__fixed_shape(fi__job *job, int rank, const int64_t *dims);
FI__LIB void fi__append_dim(fi__job *job, fi__shape *shape, fi__size size);

/* The product of the sizes from `begin` up to `end`. */
FI__LIB fi__size fi__span(const fi__shape *shape, int begin, int end);
static inline fi__size fi__elements(const fi__shape *shape) {
    return fi__span(shape, 0, shape->rank);
}

/* As fi__guard_equal and fi__surely_equal. */
FI__LIB bool fi__guard_same_shape(const fi__shape *a, const fi__shape *b);
FI__LIB bool fi__surely_same_shape(const fi__shape *a, const fi__shape *b);

/* Sets its type, rank and sizes, which are their values. */
FI__LIB void fi__set_tensor_shape(fi_tensor *tensor, fi_type type, const fi__shape *shape);

/* Such as "1x3x224x224" or "scalar". */
FI__LIB const char *fi__shape_text(fi__job *job, const fi__shape *shape);
FI__LIB void fi__append_shape(fi__job *job, fi__text *text, const fi__shape *shape);

#endif
