#include "reference/primitives.h"

void fi__reference_attention(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job, (void)node, (void)in, (void)out;
}
