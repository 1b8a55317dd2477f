#include "passes/passes.h"

fi__value fi__recognize_attention(fi__rewriter *r, fi__value node) {
    (void)r;
    return node;
}
