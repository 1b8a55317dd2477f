#include "import/operator.h"

const fi__operator *fi__ordering_operators(int *count) {
    *count = 0;
    return NULL;
}
