#include "reference/node.h"

static int64_t fi__scattered_row(fi__job *job, fi__value node, const void *indices, int64_t i) {
    fi__number index = fi__read_number(node->inputs[1]->type, indices, i);
    return fi__checked_index(job, index, fi__actual_dim(node, 0));
}

static void fi__replace_rows(fi__job *job, fi__value node, const void *const *in, void *out) {
    size_t row_bytes = (size_t)fi__actual_dim(node, 1) * fi_type_size(node->type);
    memcpy(out, in[0], fi__actual_bytes(node));
    for (int64_t i = 0; i < fi__actual_dim(node->inputs[1], 0); i++)
        memcpy((char *)out + (size_t)fi__scattered_row(job, node, in[1], i) * row_bytes,
               (const char *)in[2] + (size_t)i * row_bytes, row_bytes);
}

/* The totals are rounded only once. */
static void fi__join_rows(fi__job *job, fi__value node, const void *const *in, void *out) {
    int64_t count = fi__actual_count(node), width = fi__actual_dim(node, 1);
    fi__number *totals =
        (fi__number *)fi__allocate_block(job, &job->scratch, (size_t)count * sizeof *totals);
    for (int64_t i = 0; i < count; i++) totals[i] = fi__read_number(node->type, in[0], i);
    for (int64_t i = 0, updates = fi__actual_count(node->inputs[2]); i < updates; i++) {
        fi__number *total =
            &totals[fi__scattered_row(job, node, in[1], i / width) * width + i % width];
        fi__number operands[] = {*total, fi__read_number(node->type, in[2], i)};
        *total = fi__apply_op(node->as.op, node->type, operands);
    }
    for (int64_t i = 0; i < count; i++) fi__write_number(node->type, out, i, totals[i]);
    fi__release_block(job->options, &job->scratch, totals);
}

void fi__reference_scatter(fi__job *job, fi__value node, const void *const *in, void *out) {
    if (node->as.op == FI__REPLACE) fi__replace_rows(job, node, in, out);
    else fi__join_rows(job, node, in, out);
}
