/* A model's kernels: registered by their text, and compiled just in time with NVRTC. */
#ifndef FI__JIT_H
#define FI__JIT_H

#include "cuda/cache.h"
#include "cuda/device.h"

typedef struct fi__kernel {
    const char *name, *source;
    void *module, *function; /* NULL until it is loaded */
    bool is_quick;           /* to compile */
    bool is_wanted;          /* a plan that is being made counts on it, and will have it loaded */
    bool prefers_shared_memory; /* over L1, so that the next kernel finds room to start */
    bool has_large_clusters;    /* of more blocks than every card allows */
} fi__kernel;

typedef FI__ARRAY(fi__kernel *) fi__kernel_list;

typedef struct fi__nvrtc {
    FI__NVRTC_FUNCTIONS(FI__FUNCTION_POINTER)
    int version; /* such as 1300; 0 until it is loaded */
    fi__compiler_needs needs;
} fi__nvrtc;

typedef struct fi__jit {
    fi__arena *arena;
    fi__table by_source;
    fi__table by_structure; /* for those who would rather not write a text to find it */
    fi__records records;    /* the model's tuning too */
    fi__nvrtc nvrtc;
    fi__key library_key; /* 0 until it is asked for */
} fi__jit;

/* Needs no GPU. */
FI__LIB fi__kernel *fi__register_kernel(fi__job *job, fi__jit *jit, const char *name,
                                        const char *source);
/* Loads those that are not loaded, from their records or else by compiling on all processors. */
FI__LIB void fi__load_kernels(fi__job *job, fi__jit *jit, const fi__device *device,
                              const fi__kernel_list *kernels);
/* The same in three steps, so that kernels compile while the caller finds more. The batch is the
   job's latest cleanup until it is finished. */
typedef struct fi__batch fi__batch;
FI__LIB fi__batch *fi__open_batch(fi__job *job, fi__jit *jit, const fi__device *device);
FI__LIB void fi__add_to_batch(fi__job *job, fi__batch *batch, const fi__kernel_list *kernels);
FI__LIB void fi__finish_batch(fi__job *job, fi__batch *batch);
/* Whether loading it needs no compiler. The disk counts only if NVRTC has been loaded. */
FI__LIB bool fi__is_compiled(fi__job *job, fi__jit *jit, const fi__device *device,
                             const fi__kernel *kernel, bool looks_on_disk);
/* Loads NVRTC if need be. */
FI__LIB bool fi__can_compile(const fi__job *job, fi__jit *jit, const fi__device *device);
FI__LIB void fi__unload_kernels(const fi__jit *jit, const fi__device *device);
/* Stands for the version of the library and all of its device source. */
FI__LIB fi__key fi__library_key(fi__jit *jit);

#endif
