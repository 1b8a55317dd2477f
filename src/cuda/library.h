/* NVIDIA's libraries, found and opened at run time. */
#ifndef FI__LIBRARY_H
#define FI__LIBRARY_H

#include "base/job.h"
#include "cuda/abi.h"

#define FI__FUNCTION_POINTER(name, parameters) int(*name) parameters;

#define FI__FAIL_WITHOUT_GPU(job, format, ...)                                                     \
    fi__fail(job, FI_ERROR_NO_GPU,                                                                 \
             format ". The CPU device needs no GPU, but is slow: choose it with --device=cpu, "    \
                    "device=\"cpu\" in Python or FI_DEVICE_CPU in C",                              \
             __VA_ARGS__)

/* Versions of CUDA and NVRTC are numbers such as 1203 for 12.3. */
typedef struct fi__compiler_needs {
    int capability;      /* of the GPU */
    int refused_version; /* the driver cannot load what it makes, nor what later ones do; or 0 */
} fi__compiler_needs;

/* Each fills a struct that opens with the function pointers of its list in abi.h. These two return
   the library's version. */
FI__LIB int fi__load_driver(fi__job *job, void *functions);
FI__LIB int fi__load_compiler(fi__job *job, void *functions, fi__compiler_needs needs);
/* Returns NULL, or why it cannot. `version` is cuBLASLt's own, such as 130100. */
FI__LIB const char *fi__load_cublaslt(fi__job *job, void *functions, int *version);

#endif
