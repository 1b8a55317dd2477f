/* The part of CUDA's binary interface that we use. Declaring it here means that building needs no
   toolkit; a test compares it with NVIDIA's headers. */
#ifndef FI__ABI_H
#define FI__ABI_H

#include <stddef.h>
#include <stdint.h>

typedef unsigned long long fi__address; /* on the device */

/* Each is FI__ and NVIDIA's name. */
enum {
    FI__CUDA_ERROR_OUT_OF_MEMORY = 2,
    FI__CUDA_ERROR_INVALID_IMAGE = 200,
    FI__CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
    FI__CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
    FI__CU_DEVICE_ATTRIBUTE_CLOCK_RATE = 13,
    FI__CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    FI__CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE = 36,
    FI__CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH = 37,
    FI__CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38,
    FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    FI__CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    FI__CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    FI__CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    FI__CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    FI__CU_MEMORYTYPE_HOST = 1,
    FI__CU_MEMORYTYPE_DEVICE = 2,
    FI__CU_MEMORYTYPE_UNIFIED = 4,
    FI__CU_MEM_ALLOCATION_TYPE_PINNED = 1,
    FI__CU_MEM_LOCATION_TYPE_DEVICE = 1,
    FI__CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    FI__CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9,
    FI__CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14,
    FI__CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
    FI__CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    FI__CU_STREAM_NON_BLOCKING = 1,
    FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
    FI__CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    FI__CU_STREAM_CAPTURE_STATUS_NONE = 0,
    FI__CU_EVENT_RECORD_EXTERNAL = 1,
    FI__CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0,
    FI__CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1,
    FI__CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 = 11,
    FI__CU_TENSOR_MAP_SWIZZLE_32B = 1,
    FI__CU_TENSOR_MAP_SWIZZLE_64B = 2,
    FI__CU_TENSOR_MAP_SWIZZLE_128B = 3,
    FI__CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,

    FI__CUDA_R_32F = 0,
    FI__CUDA_R_64F = 1,
    FI__CUDA_R_16F = 2,
    FI__CUDA_R_8I = 3,
    FI__CUDA_R_32I = 10,
    FI__CUDA_R_16BF = 14,
    FI__CUDA_R_8F_E4M3 = 28,
    FI__CUDA_R_8F_E5M2 = 29,
    FI__CUBLAS_STATUS_NOT_SUPPORTED = 15,
    FI__CUBLAS_OP_T = 1,
    FI__CUBLAS_COMPUTE_32F = 68,
    FI__CUBLAS_COMPUTE_64F = 70,
    FI__CUBLAS_COMPUTE_32I = 72,
    FI__CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
    FI__CUBLASLT_MATMUL_DESC_TRANSA = 3,
    FI__CUBLASLT_MATMUL_DESC_TRANSB = 4,
    FI__CUBLASLT_MATMUL_DESC_EPILOGUE = 7,
    FI__CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
    FI__CUBLASLT_EPILOGUE_DEFAULT = 1,
    FI__CUBLASLT_EPILOGUE_RELU = 2,
    FI__CUBLASLT_EPILOGUE_BIAS = 4,
    FI__CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5,
    FI__CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6,
    FI__CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
    FI__CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
    FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
    FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6,
    FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7,
    FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8,
    FI__CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2
};

typedef struct fi__CUlaunchAttribute {
    int id, gap;
    int value[16];
} fi__CUlaunchAttribute;

typedef struct fi__CUlaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    fi__CUlaunchAttribute *attributes;
    unsigned attribute_count;
} fi__CUlaunchConfig;

typedef struct fi__CUmemPoolProps {
    int allocation_type, handle_types, location_type, location;
    void *security;
    uint64_t reserved[8];
} fi__CUmemPoolProps;

typedef struct fi__CUDA_MEMCPY2D_side {
    size_t x, y;
    int memory_type;
    void *host;
    fi__address device;
    void *array;
    size_t pitch;
} fi__CUDA_MEMCPY2D_side;

typedef struct fi__CUDA_MEMCPY2D {
    fi__CUDA_MEMCPY2D_side from, to;
    size_t bytes, rows;
} fi__CUDA_MEMCPY2D;

typedef struct fi__cublasLtMatmulHeuristicResult_t {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
} fi__cublasLtMatmulHeuristicResult_t;

/* X(exported symbol, parameters). All return an int, which is 0 on success. Handles are void *. */
/* clang-format off */
#define FI__DRIVER_FUNCTIONS(X) \
    X(cuDriverGetVersion, (int *version)) \
    X(cuInit, (unsigned flags)) \
    X(cuGetErrorString, (int status, const char **text)) \
    X(cuDeviceGetCount, (int *count)) \
    X(cuDeviceGet, (int *device, int ordinal)) \
    X(cuDeviceGetName, (char *name, int size, int device)) \
    X(cuDeviceGetAttribute, (int *value, int attribute, int device)) \
    X(cuDevicePrimaryCtxRetain, (void **context, int device)) \
    X(cuDevicePrimaryCtxRelease_v2, (int device)) \
    X(cuCtxGetId, (void *context, unsigned long long *id)) \
    X(cuCtxPushCurrent_v2, (void *context)) \
    X(cuCtxPopCurrent_v2, (void **context)) \
    X(cuMemAlloc_v2, (fi__address *address, size_t size)) \
    X(cuMemFree_v2, (fi__address address)) \
    X(cuMemPoolCreate, (void **pool, const fi__CUmemPoolProps *properties)) \
    X(cuMemPoolDestroy, (void *pool)) \
    X(cuMemAllocFromPoolAsync, (fi__address *address, size_t size, void *pool, void *stream)) \
    X(cuMemFreeAsync, (fi__address address, void *stream)) \
    X(cuMemAllocHost_v2, (void **memory, size_t size)) \
    X(cuMemFreeHost, (void *memory)) \
    X(cuPointerGetAttributes, (unsigned count, int *attributes, void **answers, \
                               fi__address address)) \
    X(cuMemcpyHtoDAsync_v2, (fi__address to, const void *from, size_t size, void *stream)) \
    X(cuMemcpyDtoHAsync_v2, (void *to, fi__address from, size_t size, void *stream)) \
    X(cuMemcpyDtoDAsync_v2, (fi__address to, fi__address from, size_t size, void *stream)) \
    X(cuMemcpy2DAsync_v2, (const fi__CUDA_MEMCPY2D *copy, void *stream)) \
    X(cuMemsetD32Async, (fi__address to, unsigned word, size_t count, void *stream)) \
    X(cuStreamCreate, (void **stream, unsigned flags)) \
    X(cuStreamDestroy_v2, (void *stream)) \
    X(cuStreamSynchronize, (void *stream)) \
    X(cuStreamWaitEvent, (void *stream, void *event, unsigned flags)) \
    X(cuThreadExchangeStreamCaptureMode, (int *mode)) \
    X(cuStreamIsCapturing, (void *stream, int *status)) \
    X(cuStreamBeginCapture_v2, (void *stream, int mode)) \
    X(cuStreamEndCapture, (void *stream, void **graph)) \
    X(cuGraphInstantiateWithFlags, (void **executable, void *graph, unsigned long long flags)) \
    X(cuGraphLaunch, (void *executable, void *stream)) \
    X(cuGraphExecDestroy, (void *executable)) \
    X(cuGraphDestroy, (void *graph)) \
    X(cuEventCreate, (void **event, unsigned flags)) \
    X(cuEventDestroy_v2, (void *event)) \
    X(cuEventRecordWithFlags, (void *event, void *stream, unsigned flags)) \
    X(cuEventElapsedTime, (float *ms, void *start, void *end)) \
    X(cuModuleLoadData, (void **module, const void *image)) \
    X(cuModuleUnload, (void *module)) \
    X(cuModuleGetFunction, (void **function, void *module, const char *name)) \
    X(cuFuncSetAttribute, (void *function, int attribute, int value)) \
    X(cuLaunchKernelEx, (const fi__CUlaunchConfig *config, void *function, void **parameters, \
                         void **extra)) \
    X(cuTensorMapEncodeTiled, (void *map, int type, uint32_t rank, void *base, \
                               const uint64_t *sizes, const uint64_t *strides, \
                               const uint32_t *box, const uint32_t *steps, int interleave, \
                               int swizzle, int promotion, int fill)) \
    X(cuTensorMapEncodeIm2col, (void *map, int type, uint32_t rank, void *base, \
                                const uint64_t *sizes, const uint64_t *strides, const int *lower, \
                                const int *upper, uint32_t channels, uint32_t pixels, \
                                const uint32_t *steps, int interleave, int swizzle, \
                                int promotion, int fill))

#define FI__NVRTC_FUNCTIONS(X) \
    X(nvrtcVersion, (int *major, int *minor)) \
    X(nvrtcCreateProgram, (void **program, const char *source, const char *name, \
                           int header_count, const char *const *headers, \
                           const char *const *header_names)) \
    X(nvrtcCompileProgram, (void *program, int option_count, const char *const *options)) \
    X(nvrtcGetProgramLogSize, (void *program, size_t *size)) \
    X(nvrtcGetProgramLog, (void *program, char *log)) \
    X(nvrtcGetCUBINSize, (void *program, size_t *size)) \
    X(nvrtcGetCUBIN, (void *program, char *cubin)) \
    X(nvrtcDestroyProgram, (void **program))

#define FI__NVRTC_ARCHITECTURE_FUNCTIONS(X) \
    X(nvrtcGetNumSupportedArchs, (int *count)) \
    X(nvrtcGetSupportedArchs, (int *capabilities))

#define FI__CUBLASLT_FUNCTIONS(X) \
    X(cublasLtCreate, (void **handle)) \
    X(cublasLtMatmulDescCreate, (void **operation, int compute_type, int scale_type)) \
    X(cublasLtMatmulDescSetAttribute, (void *operation, int attribute, const void *value, \
                                       size_t size)) \
    X(cublasLtMatmulDescDestroy, (void *operation)) \
    X(cublasLtMatrixLayoutCreate, (void **layout, int type, uint64_t rows, uint64_t columns, \
                                   int64_t leading)) \
    X(cublasLtMatrixLayoutSetAttribute, (void *layout, int attribute, const void *value, \
                                         size_t size)) \
    X(cublasLtMatrixLayoutDestroy, (void *layout)) \
    X(cublasLtMatmulPreferenceCreate, (void **preference)) \
    X(cublasLtMatmulPreferenceSetAttribute, (void *preference, int attribute, const void *value, \
                                             size_t size)) \
    X(cublasLtMatmulPreferenceDestroy, (void *preference)) \
    X(cublasLtMatmulAlgoGetHeuristic, (void *handle, void *operation, void *a, void *b, void *c, \
                                       void *d, void *preference, int wanted, \
                                       fi__cublasLtMatmulHeuristicResult_t *results, int *found)) \
    X(cublasLtMatmul, (void *handle, void *operation, const void *alpha, const void *a, \
                       void *a_layout, const void *b, void *b_layout, const void *beta, \
                       const void *c, void *c_layout, void *d, void *d_layout, \
                       const void *algorithm, void *workspace, size_t workspace_bytes, \
                       void *stream))
/* clang-format on */

typedef size_t fi__cublasLtGetVersion(void);

#endif
