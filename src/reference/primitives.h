/* The primitives one by one. `in` holds each input's elements. */
#ifndef FI__PRIMITIVES_H
#define FI__PRIMITIVES_H

#include "graph/graph.h"

/* Any primitive. Returns a block of scratch memory. */
FI__LIB const void *fi__reference_node(fi__job *job, fi__value node, const void *const *in);
/* The same into `out`. Maps and indexing allocate nothing. */
FI__LIB void fi__reference_into(fi__job *job, fi__value node, const void *const *in, void *out);

/* An index of a gather or a scatter as a coordinate. Fails if it is out of range. */
FI__LIB int64_t fi__checked_index(fi__job *job, fi__number index, int64_t size);

/* The elements of `x` as a tensor of `shape`, in scratch memory. */
FI__LIB void *fi__broadcast_copy(fi__job *job, fi__value x, const void *in, const fi__shape *shape);

FI__LIB void fi__reference_custom(fi__job *job, fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_regions(fi__job *job, fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_recurrence(fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_attention(fi__job *job, fi__value node, const void *const *in,
                                     void *out);
FI__LIB void fi__reference_order(fi__job *job, fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_suppress(fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_scan(fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_scatter(fi__job *job, fi__value node, const void *const *in, void *out);

#endif
