#include "reference/primitives.h"

#include "reference/scalar.h"

void fi__reference_scan(fi__value node, const void *const *in, void *out) {
    int64_t length = fi__dim(node, node->as.axis);
    int64_t width = fi__span(&node->shape, node->as.axis + 1, fi__rank(node));
    for (int64_t line = 0, lines = fi__count(node) / length; line < lines; line++) {
        fi__number operands[] = {fi__reduce_identity(FI__ADD, node->type), {0}};
        for (int64_t step = 0; step < length; step++) {
            int64_t at = (line / width * length + step) * width + line % width;
            operands[1] = fi__read_number(node->type, in[0], at);
            operands[0] = fi__apply_op(FI__ADD, node->type, operands);
            fi__write_number(node->type, out, at, operands[0]);
        }
    }
}

void fi__reference_scatter(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__value indices = node->inputs[1];
    size_t row_bytes = (size_t)fi__dim(node, 1) * fi_type_size(node->type);
    memcpy(out, in[0], fi__bytes(node));
    for (int64_t i = 0; i < fi__dim(indices, 0); i++) {
        int64_t row =
            fi__checked_index(job, fi__read_number(indices->type, in[1], i), fi__dim(node, 0));
        memcpy((char *)out + (size_t)row * row_bytes, (const char *)in[2] + (size_t)i * row_bytes,
               row_bytes);
    }
}
