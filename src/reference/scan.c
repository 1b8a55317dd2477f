#include "reference/node.h"

void fi__reference_scan(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job;
    int64_t length = fi__actual_dim(node, node->as.scan.axis);
    int64_t width = fi__actual_span(node, node->as.scan.axis + 1, fi__rank(node));
    for (int64_t line = 0, lines = fi__actual_count(node) / length; line < lines; line++) {
        fi__number operands[] = {fi__reduce_identity(node->as.scan.op, node->type), {0}};
        for (int64_t step = 0; step < length; step++) {
            int64_t at = (line / width * length + step) * width + line % width;
            operands[1] = fi__read_number(node->type, in[0], at);
            operands[0] = fi__apply_op(node->as.scan.op, node->type, operands);
            fi__write_number(node->type, out, at, operands[0]);
        }
    }
}
