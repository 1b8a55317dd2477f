/* Device memory and pinned memory. Neither is freed by a call that would wait for the whole GPU,
   except when the user gives memory back. */
#ifndef FI__MEMORY_H
#define FI__MEMORY_H

#include "base/os.h"
#include "cuda/device.h"

typedef struct fi__pinned {
    void *data; /* NULL if it is empty */
    size_t bytes;
} fi__pinned;

/* What a model and its contexts hold. Any thread may use it. */
struct fi__memory_pool {
    const fi__device *device;
    /* The driver's pool, and the stream that orders its use; NULL if the GPU has none. Sharing the
       program's pool would make us wait for its streams, and keep what we give back. */
    void *handle, *stream;
    size_t limit;
    fi__mutex lock;
    fi_footprint held;
    fi__pinned spare; /* each opens with the next */
};

FI__LIB void fi__open_pool(fi__job *job, fi__memory_pool *pool, const fi__device *device);
FI__LIB void fi__close_pool(fi__memory_pool *pool);

/* Device memory that is used on one stream. */
typedef struct fi__allocation {
    const fi__stream *stream;
    fi__address address;
    size_t bytes;
} fi__allocation;

/* Grows it to at least `bytes`, losing its contents if it has to. If the device or the limit leaves
   too little room, it is left empty and the result is false. */
FI__LIB bool fi__try_reserving(fi__job *job, fi__allocation *allocation, size_t bytes);
/* The same, but too little memory fails the job. */
FI__LIB void fi__reserve_device(fi__job *job, fi__allocation *allocation, size_t bytes);
/* Waits for the stream first. */
FI__LIB void fi__free_device(void *allocation);
/* Moves it to an allocation that has no stream, and so may outlive that. */
FI__LIB fi__allocation fi__count_as_weights(fi__allocation *allocation);
/* No stream may still be using them. */
FI__LIB void fi__free_weights(fi__memory_pool *pool, const fi__allocation *weights);

/* At least `bytes`, or empty if that much cannot be pinned. */
FI__LIB fi__pinned fi__take_pinned(fi__job *job, fi__memory_pool *pool, size_t bytes);
/* Keeps it for another taker. No copy may still be using it. */
FI__LIB void fi__return_pinned(fi__memory_pool *pool, fi__pinned pinned);
FI__LIB void fi__free_spare_pinned(fi__memory_pool *pool);

typedef enum fi__pointer_kind {
    FI__UNKNOWN_TO_CUDA,
    FI__ACCESSIBLE, /* pinned, managed, or on this GPU */
    FI__ON_ANOTHER_GPU
} fi__pointer_kind;

FI__LIB fi__pointer_kind fi__pointer_kind_of(fi__job *job, const fi__device *device,
                                             const void *data);

#endif
