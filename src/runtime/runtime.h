/* The two objects of the API, and what its entry points share. */
#ifndef FI__RUNTIME_H
#define FI__RUNTIME_H

#include "base/os.h"
#include "base/text.h"
#include "plan/plan.h"
#include "runtime/engine.h"
#include "runtime/slot_cache.h"

struct fi_model {
    fi_options options;
    fi__arena memory; /* holds the model itself */
    fi__snapshot snapshot;
    FI__ARRAY(const char *) weights_paths;
    fi__sections sources;    /* the ONNX file and its weights files, as an engine holds them */
    fi__table weights_files; /* a location, to its fi__blob */
    fi__sections saved_shapes;
    fi_tensor *planned_inputs; /* the latest, or NULL; only their shapes count */
    /* The prepared range, axis by axis, or NULL. `capacity` is the most bytes of any input. */
    fi_tensor *smallest, *largest;
    onnx_model *onnx;
    const fi__script *script;
    fi__mutex lock; /* held while planning */
    fi__planner planner;
};

/* The context's own memory for a slot. */
typedef struct fi__slot {
    fi__allocation device;
    void *host;
    size_t host_bytes;
    fi__pinned pinned;  /* `host`, unless that is ordinary memory */
    void *lent;         /* as an output of the latest run */
    const void *staged; /* where an output waits to be copied to the caller's memory */
} fi__slot;

typedef struct fi__cached_plan {
    fi__key key;
    fi__plan *plan;
    bool is_entry; /* it is for the first segment of a run */
    bool is_prepared;
    int calls; /* in the last run that used it */
} fi__cached_plan;

/* Planning's scratch memory is kept, since fresh pages would cost as much as the planning. */
typedef struct fi__planning_arena {
    char *memory;
    size_t bytes, wanted_bytes;
} fi__planning_arena;

struct fi_context {
    fi_model *model;
    fi__arena memory; /* holds the context itself */
    fi__stream stream;
    fi__stream own_stream; /* for planning and capturing; also `stream`, unless the user gave one */
    fi__allocation arena, workspace;
    fi__slot *slots;
    struct fi__output_buffer *output_buffers;
    fi__address *bases;
    uint64_t random_state[2];         /* on a GPU, only what its slot starts from */
    FI__ARRAY(fi__cached_plan) plans; /* the most recently used last */
    int latest_plans;                 /* how many of those the last run used */
    fi__planning_arena planning_arena;
    fi__slot_cache cache;
    fi__pinned fault;
    fi__arena report;
};

static inline bool fi__is_on_cpu(const fi_model *model) {
    return model->options.device == FI_DEVICE_CPU;
}

/* One call's tensors. */
typedef struct fi__request {
    fi_context *context;
    const fi_tensor *inputs;
    int input_count;
    fi_tensor *outputs;
    int output_count;
    fi__purpose purpose;
    bool waits, no_graph;
} fi__request;

/* ---- options.c ---- */

/* Checks the strings and lists, and replaces them with copies in `arena`. */
FI__LIB void fi__keep_options(fi__job *job, fi__arena *arena, fi_options *options);

/* ---- short_constants.c ---- */

/* Fetches the tensors that are short enough for planning to read them without asking. */
FI__LIB void fi__fetch_short_constants(fi__job *job, const onnx_model *model);

/* ---- paths.c ---- */

typedef struct fi__weights_path {
    const char *given; /* as the user knows it */
    const char *real;  /* with links followed */
} fi__weights_path;

/* Fails if the file lies where a model may not read. `model_path` may be NULL. */
FI__LIB fi__weights_path fi__locate_weights(fi__job *job, const char *model_path,
                                            const char *location);

/* ---- context.c ---- */

/* Runs `work` as a job with the context's options and, if it has one, its GPU current. */
FI__LIB fi_status fi__with_context(fi_context *context, fi_error *error,
                                   void (*work)(fi__job *job, void *data), void *data);

/* ---- run.c ---- */

FI__LIB void fi__check_request_inputs(fi__job *job, const fi__request *request, bool needs_data);
/* Checks a fi__request, and runs it. */
FI__LIB void fi__run_request(fi__job *job, void *data);
/* Runs `work` on the request as a job. If the request waits, it does so after a failure too. */
FI__LIB fi_status fi__serve(fi__request *request, fi_error *error,
                            void (*work)(fi__job *job, void *data));

/* ---- buffers.c ---- */

/* Pinned memory for a host tensor to pass through, or NULL if the driver should copy it. */
FI__LIB void *fi__staging_for(fi__job *job, const fi__request *request, int slot,
                              const fi_tensor *tensor);
FI__LIB void fi__list_output_buffers(fi__job *job, fi_context *context);
/* Empties the outputs that still point to the context's buffers. */
FI__LIB void fi__recall_loans(const fi__request *request);
FI__LIB void fi__drop_planning_arena(fi_context *context);
/* Waits, and frees the plans and buffers. `keeps_state` spares the random state and loans. */
FI__LIB void fi__release_memory(fi_context *context, bool keeps_state);
/* Whether `data` lies in a buffer that the context lends as an output. */
FI__LIB bool fi__is_lent(const fi_context *context, const void *data);
/* Gives output `index` its type and shape, and checks or supplies its memory. */
FI__LIB void fi__prepare_output(fi__job *job, const fi__request *request, int index, fi_type type,
                                const fi__shape *shape);

/* ---- cpu.c, gpu.c: a checked request from start to end ---- */

typedef struct fi__cpu_observer {
    /* If set, sees each distinct segment before it first runs. */
    void (*visit)(fi__job *job, const fi__segment *segment, void *data);
    void *data;
    double *node_seconds; /* if set, each ONNX node's time is added to it */
} fi__cpu_observer;

/* With no outputs in the request, the last segment is visited but not run. */
FI__LIB void fi__run_on_cpu(fi__job *job, const fi__request *request,
                            const fi__cpu_observer *observer);
/* Takes a fi__request. Does not wait for the last segment. */
FI__LIB void fi__run_on_gpu(fi__job *job, void *data);
/* Starts the copy to an output, or to its staging, unless the kernels wrote that in place. */
FI__LIB void fi__deliver(fi__job *job, const fi__request *request, int index);

static inline fi__address fi__address_of(const void *data) { return (uintptr_t)data; }
static inline void *fi__pointer_to(fi__address address) { return (void *)(uintptr_t)address; }

#endif
