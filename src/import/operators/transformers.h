/* What the operators of sequence models share. */
#ifndef FI__TRANSFORMERS_H
#define FI__TRANSFORMERS_H

#include "import/operators/operator.h"

/* An input of [batch, position, heads * width], as [batch, heads, position, width]. The attribute
   `heads` says how many there are. */
FI__LIB fi__value fi__split_heads(fi__graph *g, const fi__onnx_call *call, int input,
                                  const char *heads);
/* The same of `x`, which comes from that input, in `count` heads. `heads` only names the count. */
FI__LIB fi__value fi__as_heads(fi__graph *g, const fi__onnx_call *call, int input, fi__value x,
                               const char *heads, fi__size count);
/* As fi__split_heads, but the input may be split already. */
FI__LIB fi__value fi__input_by_heads(fi__graph *g, const fi__onnx_call *call, int input,
                                     const char *heads);
/* The reverse of those. */
FI__LIB fi__value fi__merge_heads(fi__graph *g, fi__value x);
/* Of [batch, heads, row, column]. In grouped-query attention (GQA) `b` has fewer heads: those of
   `a` that share one are more rows of one product, so `b` is not repeated. */
FI__LIB fi__value fi__grouped_product(fi__graph *g, fi__value a, fi__value b);
/* Fails unless `past`, from an input, is NULL or a cache to which `fresh` can be appended. */
FI__LIB void fi__require_past(const fi__onnx_call *call, int input, fi__value past,
                              fi__value fresh);

#endif
