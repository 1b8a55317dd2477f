/* CUDA for the C test programs, opened at run time so that one binary suits the emulator and a
   real GPU. */
#ifndef CUDA_LOADER_H
#define CUDA_LOADER_H

#include "../../src/cuda/abi.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

/* Aborts, since exit handlers would bury the message under reports of leaks. */
#define CHECK(condition)                                                                           \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), abort()))
#define CUDA(call) CHECK(cuda.call == 0)

/* NOLINTNEXTLINE(bugprone-macro-parentheses): this is a declaration. */
#define DECLARE_POINTER(name, parameters) int(*name) parameters;
#define LOAD_POINTER(name, parameters) CHECK((*(void **)&cuda.name = dlsym(library, #name)));

struct cuda_functions {
    FI__DRIVER_FUNCTIONS(DECLARE_POINTER)
    FI__NVRTC_FUNCTIONS(DECLARE_POINTER)
    void *context;
};

#ifndef CUDA_LOADER_IMPLEMENTATION
extern
#endif
    struct cuda_functions cuda;

static inline void load_nvrtc(void) {
    void *library = dlopen("libnvrtc.so.13", RTLD_NOW);
    if (!library) library = dlopen("libnvrtc.so.12", RTLD_NOW);
    CHECK(library);
    FI__NVRTC_FUNCTIONS(LOAD_POINTER)
}

/* Makes the primary context of device 0 current. */
static inline void start_cuda(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(library);
    FI__DRIVER_FUNCTIONS(LOAD_POINTER)
    CUDA(cuInit(0));
    CUDA(cuDevicePrimaryCtxRetain(&cuda.context, 0));
    CUDA(cuCtxPushCurrent_v2(cuda.context));
}

static inline void stop_cuda(void) {
    void *popped;
    CUDA(cuCtxPopCurrent_v2(&popped));
    CHECK(popped == cuda.context);
    CUDA(cuDevicePrimaryCtxRelease_v2(0));
}

#endif
