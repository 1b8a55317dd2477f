/* Codes are the FP8, FP4 and INT4 types, which kernels store but cannot compute with. */
#ifndef FI__CODES_H
#define FI__CODES_H

#include "graph/quantized.h"

/* A code as float32. Any other value is returned as it is. */
FI__LIB fi__value fi__decoded(fi__graph *g, fi__value x);
/* ONNX's Cast, between any two types. `saturates` only concerns a result that is an 8-bit float. */
FI__LIB fi__value fi__convert(fi__graph *g, fi__value x, fi_type type, bool saturates);
/* Borrows `data`, which holds two elements in each byte, the first in the low half. */
FI__LIB fi__value fi__unpack_nibbles(fi__graph *g, fi_type type, const fi__shape *shape,
                                     const void *data);

#endif
