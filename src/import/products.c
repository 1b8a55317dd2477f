/* Matrix products. Each is one MATMUL, of rank 3, between views. */
#include "import/operator.h"

#include <math.h>

static fi__value fi__as_matrices(fi__graph *g, fi__value x, int64_t batch, int64_t rows,
                                 int64_t columns) {
    int64_t dims[] = {batch, rows, columns};
    fi__shape shape = fi__make_shape(g->job, 3, dims);
    return fi__reshape(g, x, &shape);
}

/* `x`, a stack of matrices, repeated to fill `batch`. */
static fi__value fi__batched_matrices(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                      fi__value other, fi__shape batch) {
    int64_t count = fi__elements(&batch);
    int64_t rows = fi__dim(x, fi__rank(x) - 2), columns = fi__dim(x, fi__rank(x) - 1);
    fi__append_dim(g->job, &batch, rows);
    fi__append_dim(g->job, &batch, columns);
    if (fi__elements(&batch) != fi__count(x)) {
        fi__depend_on_shape(g, call, other);
        x = fi__broadcast(g, x, &batch);
    }
    return fi__as_matrices(g, x, count, rows, columns);
}

static fi__value fi__import_matmul(fi__graph *g, const fi__onnx_call *call) {
    fi__value a = call->in[0], b = call->in[1];
    FI__REQUIRE(call, fi__rank(a) && fi__rank(b), "an operand is a scalar");
    /* A vector is a row on the left and a column on the right. The result lacks that axis. */
    if (fi__rank(a) == 1) a = fi__along(g, a, 1, 2);
    if (fi__rank(b) == 1) b = fi__along(g, b, 0, 2);
    fi__shape a_batch = fi__make_shape(g->job, fi__rank(a) - 2, a->shape.dims);
    fi__shape b_batch = fi__make_shape(g->job, fi__rank(b) - 2, b->shape.dims);
    int64_t rows = fi__dim(a, a_batch.rank), depth = fi__dim(a, a_batch.rank + 1);
    int64_t columns = fi__dim(b, b_batch.rank + 1);
    FI__REQUIRE(call, depth == fi__dim(b, b_batch.rank), "cannot multiply %s by %s",
                fi__shape_text(g->job, &a->shape), fi__shape_text(g->job, &b->shape));
    fi__shape shape = fi__broadcast_shapes(g->job, &a_batch, &b_batch);
    fi__value left, right;
    if (fi__elements(&b_batch) == 1) {
        left = fi__as_matrices(g, a, 1, fi__elements(&a_batch) * rows, depth);
        right = fi__as_matrices(g, b, 1, depth, columns);
    } else {
        left = fi__batched_matrices(g, call, a, b, shape);
        right = fi__batched_matrices(g, call, b, a, shape);
    }
    if (fi__rank(call->in[0]) > 1) fi__append_dim(g->job, &shape, rows);
    if (fi__rank(call->in[1]) > 1) fi__append_dim(g->job, &shape, columns);
    return fi__reshape(g, fi__matmul(g, left, right), &shape);
}

static fi__value fi__gemm_operand(fi__graph *g, const fi__onnx_call *call, int input,
                                  const char *transposed) {
    static const int swapped[] = {0, 2, 1};
    fi__value x = call->in[input];
    FI__REQUIRE(call, fi__rank(x) == 2, "input \"%s\" is %s, not a matrix",
                call->node->inputs[input], fi__shape_text(g->job, &x->shape));
    x = fi__as_matrices(g, x, 1, fi__dim(x, 0), fi__dim(x, 1));
    return fi__int_attribute(call, transposed, 0) ? fi__transpose(g, x, swapped) : x;
}

static fi__value fi__import_gemm(fi__graph *g, const fi__onnx_call *call) {
    double alpha = fi__float_attribute(call, "alpha", 1),
           beta = fi__float_attribute(call, "beta", 1);
    fi__value a = fi__gemm_operand(g, call, 0, "transA"),
              b = fi__gemm_operand(g, call, 1, "transB");
    if (!fi__is_float(a->type) && (alpha != floor(alpha) || beta != floor(beta)))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED, "integers need a whole alpha and beta");
    fi__value product = fi__drop_axes(g, fi__matmul(g, a, b), 1u << 0);
    fi__value y = fi__times(g, product, alpha), bias = call->in[2];
    if (!bias || beta == 0) return y;
    y = fi__add(g, y, fi__times(g, bias, beta));
    FI__REQUIRE(call, fi__same_shape(&y->shape, &product->shape),
                "cannot add %s to a product of %s", fi__shape_text(g->job, &bias->shape),
                fi__shape_text(g->job, &product->shape));
    return y;
}

const fi__operator *fi__product_operators(int *count) {
    static const fi__operator rows[] = {
        {"MatMul", fi__import_matmul, 0, 1, 2, 2, 1, 0, ""},
        {"Gemm", fi__import_gemm, 0, 7, 2, 3, 1, 0, "alpha:float beta:float transA:int transB:int"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
