/* The activations that other operators have built in. */
#ifndef FI__ACTIVATIONS_H
#define FI__ACTIVATIONS_H

#include "import/operators/operator.h"

/* x * sigmoid(alpha * x), which for an `alpha` of 1 is SiLU. */
FI__LIB fi__value fi__swish(fi__graph *g, fi__value x, double alpha);
FI__LIB fi__value fi__softplus(fi__graph *g, fi__value x);
FI__LIB fi__value fi__gelu(fi__graph *g, fi__value input, bool by_tanh);

/* Alpha, beta and gamma. NULL leaves one at its operator's default. */
typedef struct fi__activation_parameters {
    const float *items[3];
} fi__activation_parameters;

/* What ONNX's operator `name`, which is Sigmoid, Tanh or in this family, makes of `x`. */
FI__LIB fi__value fi__activate(fi__graph *g, const fi__onnx_call *call, const char *name,
                               const fi__activation_parameters *parameters, fi__value x);

#endif
