/* The primitives that have a file of their own. `in` holds each input's elements. */
#ifndef FI__PRIMITIVES_H
#define FI__PRIMITIVES_H

#include "graph/graph.h"

FI__LIB void fi__reference_attention(fi__job *job, fi__value node, const void *const *in,
                                     void *out);
FI__LIB void fi__reference_scan(fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_scatter(fi__job *job, fi__value node, const void *const *in, void *out);

#endif
