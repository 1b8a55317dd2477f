/* What the operators of sequence models share. */
#ifndef FI__TRANSFORMERS_H
#define FI__TRANSFORMERS_H

#include "import/operators/operator.h"

/* An input of [batch, position, heads * width], as [batch, heads, position, width]. The attribute
   `heads` says how many there are. */
FI__LIB fi__value fi__split_heads(fi__graph *g, const fi__onnx_call *call, int input,
                                  const char *heads);
/* The reverse. */
FI__LIB fi__value fi__merge_heads(fi__graph *g, fi__value x);
/* Of [batch, heads, row, column]. In grouped-query attention (GQA) `b` has fewer heads: those of
   `a` that share one are more rows of one product, so `b` is not repeated. */
FI__LIB fi__value fi__grouped_product(fi__graph *g, fi__value a, fi__value b);
/* Fails unless `x`, which is or comes from an input, has these sizes. */
FI__LIB void fi__require_sizes(const fi__onnx_call *call, int input, fi__value x, int rank,
                               const fi__size *dims);

#endif
