#include "cuda/library.h"

#include "base/os.h"
#include "base/text.h"

#define FI__FUNCTION_NAME(name, parameters) #name,

/* Opens the first of `files` that is there, and fills a struct of function pointers in the order
   of `names`. Both lists end with NULL. `remedy` says what to install. */
static void fi__load_library(fi__job *job, const char *const *files, const char *const *names,
                             void *functions, const char *remedy) {
    void *library = NULL;
    fi__text tried = FI__ZERO;
    for (; *files && !(library = fi__open_library(*files)); files++)
        fi__append(job, &tried, "%s%s", tried.count ? " or " : "", *files);
    if (!library) fi__fail(job, FI_ERROR_NO_GPU, "cannot load %s: %s", tried.items, remedy);
    for (int i = 0; names[i]; i++)
        if (!fi__find_function(library, names[i],
                               (char *)functions + (size_t)i * sizeof(void (*)(void))))
            fi__fail(job, FI_ERROR_NO_GPU, "%s is too old, as it lacks %s: %s", *files, names[i],
                     remedy);
}

void fi__load_driver(fi__job *job, void *functions) {
    static const char *const files[] = {"libcuda.so.1", NULL};
    static const char *const names[] = {FI__DRIVER_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    fi__load_library(job, files, names, functions,
                     "a GPU needs an NVIDIA driver for CUDA 12 or later");
}

void fi__load_compiler(fi__job *job, void *functions) {
    static const char *const files[] = {"libnvrtc.so.13", "libnvrtc.so.12", NULL};
    static const char *const names[] = {FI__NVRTC_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    fi__load_library(job, files, names, functions,
                     "install the CUDA Toolkit, and put its libraries on the library path");
}

void fi__load_cublaslt(fi__job *job, void *functions) {
    static const char *const files[] = {"libcublasLt.so.13", "libcublasLt.so.12", NULL};
    static const char *const names[] = {FI__CUBLASLT_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    fi__load_library(job, files, names, functions,
                     "install the CUDA Toolkit, and put its libraries on the library path");
}
