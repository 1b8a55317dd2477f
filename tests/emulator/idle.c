/* A stand-in for all three of CUDA's libraries that claims to be an H100, and does nothing. It
   computes no results, but lets the host's side run at full speed: for counting what is compiled
   and allocated. It takes no lock, and so hides no race from ThreadSanitizer. */
#include "../../src/cuda/abi.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#ifdef DEFAULTS

#define SUCCEED(name, parameters)                                                                  \
    __attribute__((weak)) int name(void) { return 0; }
FI__DRIVER_FUNCTIONS(SUCCEED)
FI__NVRTC_FUNCTIONS(SUCCEED)
FI__CUBLASLT_FUNCTIONS(SUCCEED)

#else

/* Parameters past the last that matters are left out, as the calling convention allows. */

#define GIVE(name, Type, value)                                                                    \
    int name(Type(*result)) { return *result = (value), 0; }

static char handle;

GIVE(cuDriverGetVersion, int, 13000)
GIVE(cuDeviceGetCount, int, 1)
GIVE(cuDevicePrimaryCtxRetain, void *, &handle)
GIVE(cuCtxPopCurrent_v2, void *, &handle)
GIVE(cuMemPoolCreate, void *, &handle)
GIVE(cuStreamCreate, void *, &handle)
GIVE(cuGraphInstantiateWithFlags, void *, &handle)
GIVE(cuModuleLoadData, void *, &handle)
GIVE(cuModuleGetFunction, void *, &handle)
GIVE(cublasLtCreate, void *, &handle)
GIVE(nvrtcVersion, int, 13)

int cuDeviceGetName(char *name) { return memcpy(name, "Idle", sizeof "Idle"), 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) {
    case FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = 9, 0;
    case FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = 0, 0;
    case FI__CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 132, 0;
    case FI__CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = 227 << 10, 0;
    case FI__CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return *value = 50 << 20, 0;
    case FI__CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return *value = 1980000, 0;
    case FI__CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return *value = 2619000, 0;
    case FI__CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return *value = 5120, 0;
    default: return *value = 1000, 0;
    }
}

#define FIRST_DEVICE_ADDRESS (1ull << 56)

/* A program may set these. The first lets host memory stand for the GPU's. The second, unless it is
   0, is any one number that a kernel has left, for sizes that depend on values. */
bool idle_takes_any_pointer;
int64_t idle_readback;

/* And may read this, which counts those that are captured too. */
int64_t idle_kernels;

int cuLaunchKernelEx(void) { return __atomic_fetch_add(&idle_kernels, 1, __ATOMIC_RELAXED), 0; }

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size) {
    if ((uintptr_t)from < FIRST_DEVICE_ADDRESS) memcpy(to, from, size);
    else if (idle_readback && size <= sizeof idle_readback) memcpy(to, &idle_readback, size);
    return 0;
}

int cuMemAllocFromPoolAsync(fi__address *address, size_t size) {
    static fi__address next = FIRST_DEVICE_ADDRESS;
    *address = __atomic_fetch_add(&next, (size / 256 + 1) * 256, __ATOMIC_RELAXED);
    return 0;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **answers, fi__address address) {
    (void)count, (void)attributes;
    bool is_on_device = idle_takes_any_pointer || address >= FIRST_DEVICE_ADDRESS;
    return *(unsigned *)*answers = is_on_device ? 2 : 0, 0;
}

int cuMemAllocHost_v2(void **memory, size_t size) { return *memory = calloc(1, size), 0; }
int cuMemFreeHost(void *memory) { return free(memory), 0; }

/* Seeded noise, so that any tactic may win. */
int cuEventElapsedTime(float *ms) {
    static __thread unsigned state;
    state = state * 1664525u + 1013904223u;
    return *ms = 1 + (float)(state >> 24) / 256, 0;
}

int nvrtcGetCUBINSize(void *program, size_t *size) { return (void)program, *size = 1, 0; }

int cublasLtMatmulAlgoGetHeuristic(void *blas, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted,
                                   fi__cublasLtMatmulHeuristicResult_t *results, int *found) {
    (void)blas, (void)operation, (void)a, (void)b, (void)c, (void)d, (void)preference;
    memset(results, 0, (size_t)wanted * sizeof *results);
    return *found = wanted, 0;
}

#endif
