#include "import/operator.h"

const fi__operator *fi__transformer_operators(int *count) {
    *count = 0;
    return NULL;
}
