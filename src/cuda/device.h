/* One GPU, through the driver API and its primary context. */
#ifndef FI__DEVICE_H
#define FI__DEVICE_H

#include "cuda/card.h"
#include "cuda/library.h"

typedef struct fi__device {
    FI__DRIVER_FUNCTIONS(FI__FUNCTION_POINTER)
    int driver_version; /* such as 1203 for CUDA 12.3 */
    int handle;
    void *context;      /* NULL until it is open */
    fi__card card;      /* what plans are made for */
    fi__card real_card; /* the same, unless it runs as another architecture */
    char name[256];
} fi__device;

FI__LIB void fi__check_cuda(fi__job *job, const fi__device *device, int status, const char *call);
#define FI__CUDA(job, device, function, ...)                                                       \
    fi__check_cuda(job, device, (device)->function(__VA_ARGS__), #function)

/* Loads the driver into `device`, and fails if that has no GPU. */
FI__LIB int fi__count_devices(fi__job *job, fi__device *device);
FI__LIB void fi__open_device(fi__job *job, fi__device *device, int ordinal);
/* Makes an open device pass for one such as "sm_86", and adds that to its name. */
FI__LIB void fi__run_as(fi__job *job, fi__device *device, const char *architecture);
FI__LIB void fi__close_device(fi__device *device);

typedef struct fi__device_scope {
    const fi__device *device;
    int capture_mode; /* the caller's */
    fi__cleanup cleanup;
} fi__device_scope;

/* Makes the device current on this thread, until `cleanup` is undone. */
FI__LIB void fi__enter_device(fi__job *job, fi__device_scope *scope, const fi__device *device);

typedef struct fi__memory_pool fi__memory_pool;

typedef struct fi__stream {
    const fi__device *device;
    fi__memory_pool *pool;
    void *handle;
    /* Pinned. A kernel that meets an index out of range sets it to its step plus 1, or to -1. */
    int32_t *fault;
} fi__stream;

FI__LIB bool fi__is_capturing(fi__job *job, const fi__stream *stream);
/* Comes before what CUDA forbids in a capture, which would ruin it. `problem` opens the message. */
FI__LIB void fi__forbid_capture(fi__job *job, const fi__stream *stream, const char *problem);

typedef void fi__issuer(fi__job *job, const fi__stream *stream, void *data);

/* Captures what `issue` puts on `stream`, and returns it as an executable graph. */
FI__LIB void *fi__capture(fi__job *job, const fi__stream *stream, fi__issuer *issue, void *data);

/* A row of events, and graphs that are timed with them, all freed when `cleanup` is undone. */
typedef struct fi__stopwatch {
    const fi__stream *stream;
    FI__ARRAY(void *) events, graphs;
    fi__cleanup cleanup;
} fi__stopwatch;

FI__LIB void fi__start_stopwatch(fi__job *job, fi__stopwatch *watch, const fi__stream *stream,
                                 int events);
/* As fi__capture, but the stopwatch owns the graph. */
FI__LIB void *fi__capture_timed(fi__job *job, fi__stopwatch *watch, fi__issuer *issue, void *data);
FI__LIB void fi__mark_time(fi__job *job, const fi__stopwatch *watch, int event, bool is_captured);
/* From one event to the next. The stream has passed both. */
FI__LIB double fi__lap_ms(fi__job *job, const fi__stopwatch *watch, int event);

#endif
