/* The primitives one by one. `in` holds each input's elements, which may be unaligned. */
#ifndef FI__NODE_H
#define FI__NODE_H

#include "graph/graph.h"

/* Any op that does not retype, on operands of `type`, of which there are at least two. The result
   is still 64 bits wide: storing it is what rounds or wraps it. */
FI__LIB fi__number fi__apply_op(fi__op op, fi_type type, const fi__number *operands);
/* QUANTIZE or DEQUANTIZE. */
FI__LIB fi__number fi__apply_linear_map(fi__value map, const fi__number *operands);
FI__LIB double fi__logistic(double x);
/* An index of a gather or a scatter as a coordinate. Fails if it is out of range. */
FI__LIB int64_t fi__checked_index(fi__job *job, fi__number index, int64_t size);
/* As fi__evaluate_constant, node by node, with every size in the expression pinned. */
FI__LIB const void *fi__fold_whole(fi__job *job, fi__value value);

#define FI__DECLARE_REFERENCE(name, rule, traits, operands, wide, reference, ...)                  \
    FI__LIB void fi__reference_##reference(fi__job *job, fi__value node, const void *const *in,    \
                                           void *out);
FI__PRIMITIVES(FI__DECLARE_REFERENCE)

/* A place in a row-major tensor. All zeros is its first element. */
typedef struct fi__position {
    int64_t index, at[FI_MAX_RANK];
} fi__position;

static inline void fi__next_position(fi__position *p, const fi__shape *shape) {
    p->index++;
    for (int axis = shape->rank - 1; axis >= 0 && ++p->at[axis] == shape->dims[axis].value; axis--)
        p->at[axis] = 0;
}

/* The index of the element at coordinates `at`. Sizes of 1 broadcast. */
static inline int64_t fi__element_index(fi__value x, const int64_t *at) {
    int64_t index = 0;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (fi__actual_dim(x, axis) != 1) index = index * fi__actual_dim(x, axis) + at[axis];
    return index;
}

static inline void fi__copy_element(size_t size, void *to, int64_t to_index, const void *from,
                                    int64_t from_index) {
    memcpy((char *)to + (size_t)to_index * size, (const char *)from + (size_t)from_index * size,
           size);
}

#endif
