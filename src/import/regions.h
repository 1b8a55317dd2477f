/* Pooling over boxes. The rows of these operators are in sampling.c. */
#ifndef FI__REGIONS_H
#define FI__REGIONS_H

#include "import/operator.h"

FI__LIB fi__value fi__import_roi_align(fi__graph *g, const fi__onnx_call *call);
FI__LIB fi__value fi__import_max_roi_pool(fi__graph *g, const fi__onnx_call *call);

#endif
