/* Matrix products through cuBLASLt, which is large and so is loaded only when one is needed. */
#ifndef FI__BLAS_H
#define FI__BLAS_H

#include "base/size.h"
#include "cuda/device.h"

enum { FI__NO_BLAS = -1, FI__REFUSAL_BITS = 1 << 15 };

typedef struct fi__blas {
    FI__CUBLASLT_FUNCTIONS(FI__FUNCTION_POINTER)
    const fi__device *device;
    void *handle; /* NULL until it is loaded */
    int version;  /* FI__NO_BLAS if it cannot be */
    /* A bit for each tactic. Two may share one, which at worst costs a candidate. */
    uint8_t refusals[FI__REFUSAL_BITS / 8];
} fi__blas;

/* In elements. Rows are `leading` apart, or with `is_transposed` columns are. */
typedef struct fi__matrix_layout {
    fi__size leading, batch_stride;
    bool is_transposed;
    uint32_t alignment; /* of each row, in bytes, at any size */
} fi__matrix_layout;

/* The addresses that a product takes, in order. */
enum {
    FI__GEMM_LEFT,
    FI__GEMM_RIGHT,
    FI__GEMM_ADDEND,
    FI__GEMM_RESULT,
    FI__GEMM_BIAS,
    FI__GEMM_WORKSPACE,
    FI__GEMM_OPERAND_COUNT
};

/* A product's sizes at one shape. */
typedef struct fi__gemm_sizes {
    int64_t batch, rows, columns, depth;
    int64_t leading[FI__GEMM_RESULT + 1], batch_stride[FI__GEMM_RESULT + 1];
} fi__gemm_sizes;

/* result = relu(left * right + addend + bias), with the last three optional. */
typedef struct fi__gemm {
    fi_type operand_type, result_type;
    fi_type right_type; /* only operands of 8 bits may differ */
    fi__size batch, rows, columns, depth;
    fi__matrix_layout layouts[FI__GEMM_RESULT + 1];
    fi__gemm_sizes typical; /* those that its algorithm is chosen for */
    bool allows_tf32, has_addend, has_bias, has_relu;
    int choice; /* among cuBLASLt's suggestions, from its first */
    size_t workspace_bytes;
    fi__key tactic; /* for a bucket of problems; a refusal counts against it */
    fi__blas *blas; /* NULL until it is prepared */
    uint64_t algorithm[8];
} fi__gemm;

/* Loads it if need be. FI__NO_BLAS if it is missing or will not start. */
FI__LIB int fi__blas_version(fi__job *job, fi__blas *blas);
/* Where cuBLASLt is missing, it has refused every tactic. `blas` may be NULL. */
FI__LIB bool fi__has_refused(const fi__blas *blas, fi__key tactic);

/* In the middle of their bounds, and no better aligned than all sizes are, so that an algorithm
   that suits these suits the others. */
FI__LIB fi__gemm_sizes fi__typical_gemm_sizes(const fi__gemm *gemm);

/* Each returns false if cuBLASLt refuses, and then remembers that. */
FI__LIB bool fi__prepare_gemm(fi__job *job, fi__blas *blas, fi__gemm *gemm);
FI__LIB bool fi__issue_gemm(fi__job *job, const fi__gemm *gemm, const int64_t *values,
                            const fi__address *operands, void *stream);

#endif
