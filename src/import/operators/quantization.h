/* Scales and zero points as a node's inputs give them. A level is a stored value q, and its steps
   are q - zero point, so that real = steps * scale. */
#ifndef FI__QUANTIZATION_H
#define FI__QUANTIZATION_H

#include "graph/quantized.h"
#include "import/operators/operator.h"

/* Where a quantized tensor and its parameters are among a node's inputs. -1 stands for none. */
typedef struct fi__quantized_input {
    int levels, scale, zero;
} fi__quantized_input;

/* The usual order. */
static inline fi__quantized_input fi__inputs_from(int first) {
    fi__quantized_input at = {first, first + 1, first + 2};
    return at;
}

/* What a product's operand is to it. Its parameters may vary along the axes that are not summed. */
typedef enum fi__operand_role { FI__WHOLE, FI__LEFT, FI__RIGHT, FI__FILTER } fi__operand_role;

/* Input `input`, the zero point of `quantized` values, as numbers of `type`; or NULL. */
FI__LIB fi__value fi__zero_point(fi__graph *g, const fi__onnx_call *call, int input,
                                 fi_type quantized, fi_type type);
/* It must be one number, or NULL. */
FI__LIB fi__value fi__single_parameter(fi__graph *g, const fi__onnx_call *call,
                                       fi__value parameter);
/* `levels`, which must have 8 bits, as `type`. The node's inputs give its parameters. */
FI__LIB fi__value fi__dequantize_as(fi__graph *g, const fi__onnx_call *call, fi__value levels,
                                    fi__quantized_input at, fi__operand_role role, fi_type type);
static inline fi__value fi__real_input(fi__graph *g, const fi__onnx_call *call,
                                       fi__quantized_input at, fi__operand_role role) {
    return fi__dequantize_as(g, call, call->in[at.levels], at, role, FI_F32);
}
/* `y` by the scale in input `scale` and the zero point after it, whose type it takes if given. */
FI__LIB fi__value fi__quantize_result(fi__graph *g, const fi__onnx_call *call, fi__value y,
                                      int scale, fi_type type);
/* The int32 bias in `input`, which counts in the product of the two scales, as float32. */
FI__LIB fi__value fi__real_bias(fi__graph *g, const fi__onnx_call *call, int input, int left_scale,
                                int right_scale);

typedef struct fi__dynamic_levels {
    fi__value levels, scale, zero; /* uint8, and two single float32 */
} fi__dynamic_levels;

/* DynamicQuantizeLinear, of float32. */
FI__LIB fi__dynamic_levels fi__dynamic_levels_of(fi__graph *g, fi__value x);
/* The same, of a node's input, whose type it checks. */
FI__LIB fi__dynamic_levels fi__quantize_dynamically(fi__graph *g, const fi__onnx_call *call,
                                                    fi__value x);

#endif
