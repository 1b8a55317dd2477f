/* The norms that other operators have built in. They compute in the type of `x`. */
#ifndef FI__NORMALIZATION_H
#define FI__NORMALIZATION_H

#include "import/operators/operator.h"

typedef struct fi__norm_rule {
    unsigned axes;
    double epsilon;
    bool centres;          /* as LayerNorm does, and RMSNorm does not */
    fi__value scale, bias; /* either may be NULL */
} fi__norm_rule;

typedef struct fi__normalized {
    fi__value y;
    fi__value mean;    /* NULL unless the norm centres */
    fi__value inverse; /* of the deviation */
} fi__normalized;

FI__LIB fi__normalized fi__normalize(fi__graph *g, fi__value x, const fi__norm_rule *norm);
/* Of `x`, with channels on axis 1, in `count` groups. The call gives "epsilon", and as inputs 1 and
   2 a scale and a bias for each channel, or else for each group. */
FI__LIB fi__value fi__group_norm(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                 int64_t count, bool scales_groups);

#endif
