#ifndef FI__SCALAR_H
#define FI__SCALAR_H

#include "graph/graph.h"

/* Any op but CAST and BITCAST, on operands of `type`. The result is still 64 bits wide: storing it
   is what rounds or wraps it. */
FI__LIB fi__number fi__apply_op(fi__op op, fi_type type, const fi__number *operands);

#endif
