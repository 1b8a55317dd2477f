/* cuBLASLt is column-major, so it is given every matrix transposed: its A is our right operand,
   and its B our left. */
#include "cuda/blas.h"

#include "base/os.h"

enum { FI__MOST_SUGGESTIONS = 8, FI__MOST_NOTED_ALGORITHMS = 1024, FI__MOST_GPUS = 64 };

static void fi__check_blas(fi__job *job, int status, const char *call) {
    if (status) fi__fail(job, FI_ERROR_CUDA, "%s failed with cuBLAS status %d", call, status);
}

#define FI__BLAS(job, blas, function, ...)                                                         \
    fi__check_blas(job, (blas)->function(__VA_ARGS__), #function)
#define FI__BLAS_SET(job, blas, kind, object, attribute, value)                                    \
    FI__BLAS(job, blas, cublasLt##kind##SetAttribute, object, attribute, &(value), sizeof(value))

/* Destroying a handle waits for the whole GPU, which ruins any capture on it. So all models share
   one for each CUDA context, and it is never destroyed. */
static struct {
    unsigned long long context_id;
    void *handle;
} fi__blas_handles[FI__MOST_GPUS];
static fi__mutex fi__blas_lock;

static void fi__init_blas_lock(void) { fi__mutex_init(&fi__blas_lock); }

void fi__open_blas(fi__job *job, fi__blas *blas) {
    static fi__once once = FI__NOT_YET;
    if (blas->handle) return;
    int gpu = blas->device->handle % FI__MOST_GPUS;
    unsigned long long context_id = 0;
    FI__CUDA(job, blas->device, cuCtxGetId, blas->device->context, &context_id);
    fi__load_cublaslt(job, blas);
    fi__cleanup locked;
    fi__call_once(&once, fi__init_blas_lock);
    fi__lock(job, &locked, &fi__blas_lock);
    void *handle = fi__blas_handles[gpu].handle;
    if (!handle || fi__blas_handles[gpu].context_id != context_id)
        FI__BLAS(job, blas, cublasLtCreate, &handle);
    fi__blas_handles[gpu].context_id = context_id;
    fi__blas_handles[gpu].handle = blas->handle = handle;
    fi__undo(job);
}

/* Descriptors are cheap to make, so none outlives a call. */
typedef struct fi__descriptors {
    const fi__blas *blas;
    void *operation, *preference, *layouts[FI__GEMM_RESULT + 1];
    fi__cleanup cleanup;
} fi__descriptors;

static void fi__drop_descriptors(void *data) {
    const fi__descriptors *d = (const fi__descriptors *)data;
    if (d->operation) d->blas->cublasLtMatmulDescDestroy(d->operation);
    if (d->preference) d->blas->cublasLtMatmulPreferenceDestroy(d->preference);
    for (int i = 0; i < FI__COUNT(d->layouts); i++)
        if (d->layouts[i]) d->blas->cublasLtMatrixLayoutDestroy(d->layouts[i]);
}

static int fi__blas_type(fi_type type) {
    return type == FI_F16    ? FI__CUDA_R_16F
           : type == FI_BF16 ? FI__CUDA_R_16BF
           : type == FI_F64  ? FI__CUDA_R_64F
                             : FI__CUDA_R_32F;
}

static void fi__describe_matrix(fi__job *job, fi__descriptors *d, const fi__gemm *gemm, int which) {
    const fi__matrix_layout *layout = &gemm->layouts[which];
    uint64_t rows = (uint64_t)(which == FI__GEMM_RIGHT ? gemm->depth : gemm->rows);
    uint64_t columns = (uint64_t)(which == FI__GEMM_LEFT ? gemm->depth : gemm->columns);
    int32_t batch = (int32_t)gemm->batch;
    FI__BLAS(job, d->blas, cublasLtMatrixLayoutCreate, &d->layouts[which],
             fi__blas_type(which <= FI__GEMM_RIGHT ? gemm->operand_type : gemm->result_type),
             layout->is_transposed ? rows : columns, layout->is_transposed ? columns : rows,
             layout->leading);
    if (batch == 1) return;
    FI__BLAS_SET(job, d->blas, MatrixLayout, d->layouts[which],
                 FI__CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    FI__BLAS_SET(job, d->blas, MatrixLayout, d->layouts[which],
                 FI__CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, layout->batch_stride);
}

static void fi__describe_gemm(fi__job *job, fi__descriptors *d, const fi__blas *blas,
                              const fi__gemm *gemm, fi__address bias) {
    memset(d, 0, sizeof *d);
    d->blas = blas;
    fi__defer(job, &d->cleanup, fi__drop_descriptors, d);
    bool is_double = gemm->operand_type == FI_F64;
    int compute = is_double           ? FI__CUBLAS_COMPUTE_64F
                  : gemm->allows_tf32 ? FI__CUBLAS_COMPUTE_32F_FAST_TF32
                                      : FI__CUBLAS_COMPUTE_32F;
    int32_t transposed = FI__CUBLAS_OP_T;
    uint32_t epilogue = (gemm->has_bias ? FI__CUBLASLT_EPILOGUE_BIAS : 0) |
                        (gemm->has_relu ? FI__CUBLASLT_EPILOGUE_RELU : 0);
    FI__BLAS(job, blas, cublasLtMatmulDescCreate, &d->operation, compute,
             is_double ? FI__CUDA_R_64F : FI__CUDA_R_32F);
    if (gemm->layouts[FI__GEMM_RIGHT].is_transposed)
        FI__BLAS_SET(job, blas, MatmulDesc, d->operation, FI__CUBLASLT_MATMUL_DESC_TRANSA,
                     transposed);
    if (gemm->layouts[FI__GEMM_LEFT].is_transposed)
        FI__BLAS_SET(job, blas, MatmulDesc, d->operation, FI__CUBLASLT_MATMUL_DESC_TRANSB,
                     transposed);
    if (epilogue)
        FI__BLAS_SET(job, blas, MatmulDesc, d->operation, FI__CUBLASLT_MATMUL_DESC_EPILOGUE,
                     epilogue);
    if (gemm->has_bias)
        FI__BLAS_SET(job, blas, MatmulDesc, d->operation, FI__CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                     bias);
    for (int which = 0; which < FI__COUNT(d->layouts); which++)
        fi__describe_matrix(job, d, gemm, which);
}

void fi__prepare_gemm(fi__job *job, fi__blas *blas, fi__gemm *gemm) {
    static const int alignment_of[] = {FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                                       FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                                       FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                                       FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    const fi__address any_aligned_bias = 256; /* the heuristic looks only at its alignment */
    fi__descriptors d;
    fi__open_blas(job, blas);
    fi__describe_gemm(job, &d, blas, gemm, any_aligned_bias);
    uint64_t workspace = gemm->workspace_bytes;
    uint32_t partial_sums = FI__CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* never in 16 bits */
    FI__BLAS(job, blas, cublasLtMatmulPreferenceCreate, &d.preference);
    FI__BLAS_SET(job, blas, MatmulPreference, d.preference,
                 FI__CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace);
    FI__BLAS_SET(job, blas, MatmulPreference, d.preference,
                 FI__CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, partial_sums);
    for (int which = 0; which < FI__COUNT(alignment_of); which++)
        FI__BLAS_SET(job, blas, MatmulPreference, d.preference, alignment_of[which],
                     gemm->layouts[which].alignment);

    fi__cublasLtMatmulHeuristicResult_t suggestions[FI__MOST_SUGGESTIONS];
    memset(suggestions, 0, sizeof suggestions);
    int found = 0;
    FI__BLAS(job, blas, cublasLtMatmulAlgoGetHeuristic, blas->handle, d.operation,
             d.layouts[FI__GEMM_RIGHT], d.layouts[FI__GEMM_LEFT], d.layouts[FI__GEMM_ADDEND],
             d.layouts[FI__GEMM_RESULT], d.preference,
             FI__MIN(gemm->choice + 1, FI__MOST_SUGGESTIONS), suggestions, &found);
    while (found && suggestions[found - 1].state) found--;
    if (!found)
        fi__fail(job, FI_ERROR_UNSUPPORTED,
                 "cuBLASLt cannot multiply %lldx%lld by %lldx%lld in %s on this GPU",
                 (long long)gemm->rows, (long long)gemm->depth, (long long)gemm->depth,
                 (long long)gemm->columns, fi_type_name(gemm->operand_type));
    memcpy(gemm->algorithm, suggestions[found - 1].algorithm, sizeof gemm->algorithm);
    gemm->blas = blas;
    /* They are opaque, so nothing says how many there can be. */
    if (blas->algorithms.count < FI__MOST_NOTED_ALGORITHMS)
        fi__table_put(job, blas->arena, &blas->algorithms,
                      fi__mix_bytes(0, gemm->algorithm, sizeof gemm->algorithm), blas);
    fi__undo(job);
}

void fi__issue_gemm(fi__job *job, const fi__gemm *gemm, const fi__address *operands, void *stream) {
    static const float singles[] = {0, 1};
    static const double doubles[] = {0, 1};
    bool is_double = gemm->operand_type == FI_F64;
    const void *one = is_double ? (const void *)&doubles[1] : &singles[1];
    const void *beta =
        is_double ? (const void *)&doubles[gemm->has_addend] : &singles[gemm->has_addend];
    void *at[FI__GEMM_OPERAND_COUNT];
    memcpy(at, operands, sizeof at);
    fi__descriptors d;
    fi__describe_gemm(job, &d, gemm->blas, gemm, operands[FI__GEMM_BIAS]);
    FI__BLAS(job, gemm->blas, cublasLtMatmul, gemm->blas->handle, d.operation, one,
             at[FI__GEMM_RIGHT], d.layouts[FI__GEMM_RIGHT], at[FI__GEMM_LEFT],
             d.layouts[FI__GEMM_LEFT], beta, at[FI__GEMM_ADDEND], d.layouts[FI__GEMM_ADDEND],
             at[FI__GEMM_RESULT], d.layouts[FI__GEMM_RESULT], gemm->algorithm,
             at[FI__GEMM_WORKSPACE], gemm->workspace_bytes, stream);
    fi__undo(job);
}
