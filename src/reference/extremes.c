#include "reference/node.h"

#include <math.h>

void fi__reference_extremes(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job;
    fi__value x = node->inputs[0];
    fi__number reaches[2] = {{0}, {0}};
    for (int64_t at = 0, count = fi__actual_count(x); at < count; at++) {
        double element = fi__read_number(x->type, in[0], at).real;
        double *reach = &reaches[element > 0].real;
        if (fabs(element) > *reach || isnan(element)) *reach = fabs(element);
    }
    for (int64_t at = 0; at < fi__actual_count(node); at++)
        fi__write_number(node->type, out, at, reaches[at % 2]);
}
