/* Rotary position embedding (RoPE). */
#ifndef FI__ROTARY_H
#define FI__ROTARY_H

#include "import/operators/kv_cache.h"
#include "import/operators/operator.h"

typedef struct fi__rope {
    int tables; /* the input that holds the cosines; the sines are the next */
    /* The rows of the tables to use: [batch or 1, position, pair or 1]. With NULL, the tables are
       themselves [batch or 1, position, pair]. */
    fi__value positions;
    int64_t width;    /* how many of each head's first elements turn */
    bool interleaves; /* a pair is two neighbours, and not one element from each half */
} fi__rope;

/* `x` has its positions along axis 1 or 2, and its heads along the other. */
FI__LIB fi__value fi__rotate(fi__graph *g, const fi__onnx_call *call, fi__value x,
                             int position_axis, const fi__rope *rotation);
/* How many elements the input `table`, which must be [position, pair], turns. */
FI__LIB int64_t fi__rotated_width(const fi__onnx_call *call, int table);
/* An input of [batch, position], as the positions of a rotation. */
FI__LIB fi__value fi__listed_positions(fi__graph *g, const fi__onnx_call *call, int input);
/* The same for `count` tokens in a row, from the first element of an input on. */
FI__LIB fi__value fi__positions_from_first(fi__graph *g, const fi__onnx_call *call, int input,
                                           fi__size count);

#endif
