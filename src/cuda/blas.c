/* cuBLASLt is column-major, so it is given every matrix transposed: its A is our right operand,
   and its B our left. */
#include "cuda/blas.h"

#include "base/os.h"
#include "base/text.h"

enum { FI__MOST_SUGGESTIONS = 8, FI__MOST_HANDLES = 256 };

/* It guards the handles, and each model's refusals, which runs add to. */
static fi__mutex fi__blas_mutex = FI__UNLOCKED;

/* ---- Handles ---- */

typedef struct fi__blas_handle {
    int (*maker)(void **handle); /* it stands for the library: a process may hold several */
    unsigned long long context_id;
    void *handle;
} fi__blas_handle;

/* Destroying a handle waits for the whole GPU, which ruins any capture on it. So all models share
   one for each library and CUDA context, and it is never destroyed. */
static int fi__share_handle(fi__blas_handle *wanted) {
    static fi__blas_handle handles[FI__MOST_HANDLES];
    static unsigned count;
    for (const fi__blas_handle *known = handles; known < handles + FI__MOST_HANDLES; known++) {
        if (known->maker != wanted->maker || known->context_id != wanted->context_id) continue;
        *wanted = *known;
        return 0;
    }
    int status = wanted->maker(&wanted->handle);
    if (!status) handles[count++ % FI__MOST_HANDLES] = *wanted;
    return status;
}

/* Returns NULL, or why it cannot. */
static const char *fi__open_blas(fi__job *job, fi__blas *blas) {
    const char *fault = fi__load_cublaslt(job, blas, &blas->version);
    if (fault) return fault;
    fi__blas_handle shared = {blas->cublasLtCreate, 0, NULL};
    FI__CUDA(job, blas->device, cuCtxGetId, blas->device->context, &shared.context_id);
    fi__mutex_lock(&fi__blas_mutex);
    int status = fi__share_handle(&shared);
    fi__mutex_unlock(&fi__blas_mutex);
    if (status) return fi__format(job, "cublasLtCreate failed with cuBLAS status %d", status);
    blas->handle = shared.handle;
    return NULL;
}

int fi__blas_version(fi__job *job, fi__blas *blas) {
    if (blas->handle || blas->version == FI__NO_BLAS) return blas->version;
    const char *fault = fi__open_blas(job, blas);
    if (!fault) return blas->version;
    fi__log(job, "doing without cuBLASLt, which may be slower: %s", fault);
    return blas->version = FI__NO_BLAS;
}

/* ---- Refusals ---- */

bool fi__has_refused(const fi__blas *blas, fi__key tactic) {
    if (!blas) return false;
    fi__mutex_lock(&fi__blas_mutex);
    bool has_refused = blas->refusals[tactic % FI__REFUSAL_BITS / 8] >> tactic % 8 & 1;
    fi__mutex_unlock(&fi__blas_mutex);
    return has_refused || blas->version == FI__NO_BLAS;
}

/* One request to cuBLASLt. Descriptors are cheap to make, so none outlives it. */
typedef struct fi__blas_request {
    fi__blas *blas;
    const fi__gemm *gemm;
    const fi__gemm_sizes *sizes;
    void *operation, *preference, *layouts[FI__GEMM_RESULT + 1];
    int status;       /* of the first call that failed; no other follows it */
    const char *call; /* the latest */
} fi__blas_request;

#define FI__BLAS(r, function, ...)                                                                 \
    ((r)->status ? 0 : ((r)->call = #function, (r)->status = (r)->blas->function(__VA_ARGS__)))
#define FI__BLAS_SET(r, kind, object, attribute, value)                                            \
    FI__BLAS(r, cublasLt##kind##SetAttribute, object, attribute, &(value), sizeof(value))

static void fi__end_blas_request(const fi__blas_request *r) {
    if (r->operation) r->blas->cublasLtMatmulDescDestroy(r->operation);
    if (r->preference) r->blas->cublasLtMatmulPreferenceDestroy(r->preference);
    for (int i = 0; i < FI__COUNT(r->layouts); i++)
        if (r->layouts[i]) r->blas->cublasLtMatrixLayoutDestroy(r->layouts[i]);
}

/* Remembers a refusal. */
static bool fi__was_granted(const fi__job *job, const fi__blas_request *r) {
    const fi__gemm *gemm = r->gemm;
    const fi__gemm_sizes *sizes = r->sizes;
    if (!r->status) return true;
    fi__log(job, "cuBLASLt refused gemm.%d for %lldx%lld by %lldx%lld in %s: status %d from %s",
            gemm->choice, (long long)sizes->rows, (long long)sizes->depth, (long long)sizes->depth,
            (long long)sizes->columns, fi_type_name(gemm->operand_type), r->status, r->call);
    fi__mutex_lock(&fi__blas_mutex);
    r->blas->refusals[gemm->tactic % FI__REFUSAL_BITS / 8] |= (uint8_t)(1 << gemm->tactic % 8);
    fi__mutex_unlock(&fi__blas_mutex);
    return false;
}

/* ---- Sizes ---- */

/* An odd multiple of what is known to divide it. */
static int64_t fi__typical_size(fi__size size, int64_t at_least) {
    if (fi__is_fixed(size)) return fi__guess(size);
    int64_t divisor = fi__known_divisor(size);
    return (fi__ceil_div(FI__MAX(fi__guess(size), at_least), divisor) | 1) * divisor;
}

/* How many elements of that matrix lie together, or with `across` how many such runs it has. */
static int64_t fi__matrix_extent(const fi__gemm *gemm, const fi__gemm_sizes *sizes, int which,
                                 bool across) {
    if (gemm->layouts[which].is_transposed != across)
        return which == FI__GEMM_RIGHT ? sizes->depth : sizes->rows;
    return which == FI__GEMM_LEFT ? sizes->depth : sizes->columns;
}

fi__gemm_sizes fi__typical_gemm_sizes(const fi__gemm *gemm) {
    fi__gemm_sizes sizes = FI__ZERO;
    sizes.batch = fi__typical_size(gemm->batch, 0);
    sizes.rows = fi__typical_size(gemm->rows, 0);
    sizes.columns = fi__typical_size(gemm->columns, 0);
    sizes.depth = fi__typical_size(gemm->depth, 0);
    for (int which = 0; which <= FI__GEMM_RESULT; which++) {
        const fi__matrix_layout *layout = &gemm->layouts[which];
        int64_t length = fi__matrix_extent(gemm, &sizes, which, false);
        sizes.leading[which] = FI__MAX(fi__typical_size(layout->leading, length), length);
        sizes.batch_stride[which] =
            fi__typical_size(layout->batch_stride,
                             sizes.leading[which] * fi__matrix_extent(gemm, &sizes, which, true));
    }
    return sizes;
}

static fi__gemm_sizes fi__gemm_sizes_in(const int64_t *values, const fi__gemm *gemm) {
    fi__gemm_sizes sizes = FI__ZERO;
    sizes.batch = fi__value_in(values, gemm->batch);
    sizes.rows = fi__value_in(values, gemm->rows);
    sizes.columns = fi__value_in(values, gemm->columns);
    sizes.depth = fi__value_in(values, gemm->depth);
    for (int which = 0; which <= FI__GEMM_RESULT; which++) {
        sizes.leading[which] = fi__value_in(values, gemm->layouts[which].leading);
        sizes.batch_stride[which] = fi__value_in(values, gemm->layouts[which].batch_stride);
    }
    return sizes;
}

/* ---- Products ---- */

static int fi__blas_type(fi_type type) {
    switch (type) {
    case FI_F16: return FI__CUDA_R_16F;
    case FI_BF16: return FI__CUDA_R_16BF;
    case FI_F64: return FI__CUDA_R_64F;
    case FI_I8: return FI__CUDA_R_8I;
    case FI_I32: return FI__CUDA_R_32I;
    case FI_F8_E4M3FN: return FI__CUDA_R_8F_E4M3;
    case FI_F8_E5M2: return FI__CUDA_R_8F_E5M2;
    default: return FI__CUDA_R_32F;
    }
}

/* That of its sums, and of alpha and beta. */
static fi_type fi__sum_type(const fi__gemm *gemm) {
    return gemm->operand_type == FI_F64 ? FI_F64 : gemm->operand_type == FI_I8 ? FI_I32 : FI_F32;
}

static void fi__describe_matrix(fi__blas_request *r, int which) {
    const fi__gemm *gemm = r->gemm;
    const fi_type types[] = {gemm->operand_type, gemm->right_type, gemm->result_type,
                             gemm->result_type};
    int32_t batch = (int32_t)r->sizes->batch;
    FI__BLAS(r, cublasLtMatrixLayoutCreate, &r->layouts[which], fi__blas_type(types[which]),
             (uint64_t)fi__matrix_extent(gemm, r->sizes, which, false),
             (uint64_t)fi__matrix_extent(gemm, r->sizes, which, true), r->sizes->leading[which]);
    if (batch == 1) return;
    FI__BLAS_SET(r, MatrixLayout, r->layouts[which], FI__CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    FI__BLAS_SET(r, MatrixLayout, r->layouts[which],
                 FI__CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, r->sizes->batch_stride[which]);
}

static void fi__begin_blas_request(fi__blas_request *r, fi__blas *blas, const fi__gemm *gemm,
                                   const fi__gemm_sizes *sizes, fi__address bias) {
    memset(r, 0, sizeof *r);
    r->blas = blas;
    r->gemm = gemm;
    r->sizes = sizes;
    fi_type sums = fi__sum_type(gemm);
    int compute = sums == FI_F64      ? FI__CUBLAS_COMPUTE_64F
                  : sums == FI_I32    ? FI__CUBLAS_COMPUTE_32I
                  : gemm->allows_tf32 ? FI__CUBLAS_COMPUTE_32F_FAST_TF32
                                      : FI__CUBLAS_COMPUTE_32F;
    int32_t transposed = FI__CUBLAS_OP_T;
    uint32_t epilogue = (gemm->has_bias ? FI__CUBLASLT_EPILOGUE_BIAS : 0) |
                        (gemm->has_relu ? FI__CUBLASLT_EPILOGUE_RELU : 0);
    FI__BLAS(r, cublasLtMatmulDescCreate, &r->operation, compute, fi__blas_type(sums));
    if (gemm->layouts[FI__GEMM_RIGHT].is_transposed)
        FI__BLAS_SET(r, MatmulDesc, r->operation, FI__CUBLASLT_MATMUL_DESC_TRANSA, transposed);
    if (gemm->layouts[FI__GEMM_LEFT].is_transposed)
        FI__BLAS_SET(r, MatmulDesc, r->operation, FI__CUBLASLT_MATMUL_DESC_TRANSB, transposed);
    if (epilogue)
        FI__BLAS_SET(r, MatmulDesc, r->operation, FI__CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    if (gemm->has_bias)
        FI__BLAS_SET(r, MatmulDesc, r->operation, FI__CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    for (int which = 0; which < FI__COUNT(r->layouts); which++) fi__describe_matrix(r, which);
}

static void fi__state_preferences(fi__blas_request *r) {
    static const int alignment_of[] = {FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                                       FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                                       FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                                       FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    const fi__gemm *gemm = r->gemm;
    uint64_t workspace = gemm->workspace_bytes;
    uint32_t partial_sums = FI__CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* never in 16 bits */
    FI__BLAS(r, cublasLtMatmulPreferenceCreate, &r->preference);
    FI__BLAS_SET(r, MatmulPreference, r->preference, FI__CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                 workspace);
    FI__BLAS_SET(r, MatmulPreference, r->preference, FI__CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                 partial_sums);
    for (int which = 0; which < FI__COUNT(alignment_of); which++)
        FI__BLAS_SET(r, MatmulPreference, r->preference, alignment_of[which],
                     gemm->layouts[which].alignment);
}

static void fi__suggest_algorithm(fi__blas_request *r, uint64_t *algorithm) {
    fi__cublasLtMatmulHeuristicResult_t suggestions[FI__MOST_SUGGESTIONS];
    memset(suggestions, 0, sizeof suggestions);
    int found = 0;
    fi__state_preferences(r);
    FI__BLAS(r, cublasLtMatmulAlgoGetHeuristic, r->blas->handle, r->operation,
             r->layouts[FI__GEMM_RIGHT], r->layouts[FI__GEMM_LEFT], r->layouts[FI__GEMM_ADDEND],
             r->layouts[FI__GEMM_RESULT], r->preference,
             FI__MIN(r->gemm->choice + 1, FI__MOST_SUGGESTIONS), suggestions, &found);
    while (found && suggestions[found - 1].state) found--;
    if (found) memcpy(algorithm, suggestions[found - 1].algorithm, sizeof r->gemm->algorithm);
    else if (!r->status) r->status = FI__CUBLAS_STATUS_NOT_SUPPORTED;
}

static void fi__multiply_with(fi__blas_request *r, const uint64_t *algorithm,
                              const fi__address *operands, void *stream) {
    static const float singles[] = {0, 1};
    static const double doubles[] = {0, 1};
    static const int32_t integers[] = {0, 1};
    const fi__gemm *gemm = r->gemm;
    fi_type type = fi__sum_type(gemm);
    const char *zero = type == FI_F64   ? (const char *)doubles
                       : type == FI_I32 ? (const char *)integers
                                        : (const char *)singles;
    const char *one = zero + fi_type_size(type), *beta = gemm->has_addend ? one : zero;
    void *at[FI__GEMM_OPERAND_COUNT];
    memcpy(at, operands, sizeof at);
    FI__BLAS(r, cublasLtMatmul, r->blas->handle, r->operation, one, at[FI__GEMM_RIGHT],
             r->layouts[FI__GEMM_RIGHT], at[FI__GEMM_LEFT], r->layouts[FI__GEMM_LEFT], beta,
             at[FI__GEMM_ADDEND], r->layouts[FI__GEMM_ADDEND], at[FI__GEMM_RESULT],
             r->layouts[FI__GEMM_RESULT], algorithm, at[FI__GEMM_WORKSPACE], gemm->workspace_bytes,
             stream);
}

bool fi__prepare_gemm(fi__job *job, fi__blas *blas, fi__gemm *gemm) {
    const fi__address any_aligned_bias = 256; /* the heuristic looks only at its alignment */
    if (fi__blas_version(job, blas) == FI__NO_BLAS) return false;
    fi__blas_request r;
    fi__begin_blas_request(&r, blas, gemm, &gemm->typical, any_aligned_bias);
    fi__suggest_algorithm(&r, gemm->algorithm);
    fi__end_blas_request(&r);
    if (!r.status) gemm->blas = blas;
    return fi__was_granted(job, &r);
}

bool fi__issue_gemm(fi__job *job, const fi__gemm *gemm, const int64_t *values,
                    const fi__address *operands, void *stream) {
    const fi__gemm_sizes sizes = fi__gemm_sizes_in(values, gemm);
    fi__blas_request r;
    fi__begin_blas_request(&r, gemm->blas, gemm, &sizes, operands[FI__GEMM_BIAS]);
    bool is_described = !r.status;
    fi__multiply_with(&r, gemm->algorithm, operands, stream);
    /* Nothing promises that an algorithm takes other sizes than it was suggested for. */
    if (is_described && r.status && memcmp(&sizes, &gemm->typical, sizeof sizes) != 0) {
        uint64_t algorithm[FI__COUNT(gemm->algorithm)] = {0};
        r.status = 0;
        fi__suggest_algorithm(&r, algorithm);
        fi__multiply_with(&r, algorithm, operands, stream);
    }
    fi__end_blas_request(&r);
    return fi__was_granted(job, &r);
}
