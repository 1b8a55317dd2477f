#include "import/operator.h"

const fi__operator *fi__quantization_operators(int *count) {
    *count = 0;
    return NULL;
}
