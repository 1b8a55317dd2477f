/* The two objects of the API, and what its entry points share. */
#ifndef FI__RUNTIME_H
#define FI__RUNTIME_H

#include "base/os.h"
#include "base/text.h"
#include "plan/plan.h"
#include "runtime/engine.h"
#include "runtime/slot_cache.h"

/* A plan in the model's cache. */
typedef struct fi__shared_plan {
    struct fi__plan_cache *cache;
    fi__key key; /* of its site */
    fi__plan *plan;
    fi__purpose purpose;
    int holders;
    uint64_t last_use;
    bool is_withdrawn;
} fi__shared_plan;

typedef struct fi__plan_cache {
    fi__mutex lock; /* apart from the model's, so that no run waits for another's planning */
    FI__ARRAY(fi__shared_plan *) all;
    int most_formulas;
    bool has_later_plans;
    uint64_t clock;
} fi__plan_cache;

/* The values that an axis, or a number that is read back, has been planned with. Either interval
   may be empty. */
typedef struct fi__sightings {
    fi__interval seen, prepared;
} fi__sightings;

struct fi_model {
    fi_options options;
    fi__arena memory; /* holds the model itself */
    fi__snapshot snapshot;
    FI__ARRAY(const char *) weights_paths;
    fi__sections sources;    /* the ONNX file and its weights files, as an engine holds them */
    fi__table weights_files; /* a location, to its fi__blob */
    fi__sections saved_shapes;
    fi_tensor *latest_inputs; /* only their shapes count; the lock of `plans` guards them */
    fi__table sightings;
    int64_t *most_elements; /* by input, of any that was prepared; or NULL */
    onnx_model *onnx;
    const fi__script *script;
    fi__mutex lock; /* held while planning */
    fi__planner planner;
    fi__plan_cache plans;
    bool checks_plans; /* see plan/check.c */
};

/* The context's own memory for a slot. */
typedef struct fi__slot {
    fi__allocation device;
    void *host;
    size_t host_bytes;
    fi__pinned pinned;   /* `host`, unless that is ordinary memory */
    void *lent;          /* as an output of the latest run */
    bool overlaps_input; /* so the kernels cannot write this output in place */
    const void *staged;  /* where an output waits to be copied to the caller's memory */
} fi__slot;

typedef struct fi__cached_instance {
    fi__key key; /* of its site and variables */
    fi__shared_plan *shared;
    bool is_entry; /* it is for the first segment of a run */
    int calls;     /* in the last run that used it */
    int room;      /* for values */
    struct fi__cached_instance *next_spare;
    fi__instance instance;
} fi__cached_instance;

struct fi_context {
    fi_model *model;
    fi__arena memory; /* holds the context itself */
    fi__stream stream;
    fi__stream own_stream; /* for planning and capturing; also `stream`, unless the user gave one */
    void *handover;        /* the event by which a new `stream` follows the last; or NULL */
    bool may_be_busy;      /* `stream` has not been waited for since it was last used */
    fi_output_allocator *allocate_outputs;
    void *allocator_user;
    bool lacks_outputs; /* this run has yet to call `allocate_outputs` */
    fi__allocation arena, workspace;
    fi__slot *slots;
    struct fi__state *states;
    struct fi__output_buffer *output_buffers;
    fi__address *bases;
    uint64_t random_state[2];                   /* on a GPU, only what its slot starts from */
    FI__ARRAY(fi__cached_instance *) instances; /* the most recently used last */
    int latest_instances;                       /* how many of those the last run used */
    fi__cached_instance *spare_instances;
    FI__ARRAY(int64_t) variables, values; /* room for those of a site, and of a recording */
    fi__slot_cache cache;
    fi__pinned fault;
    fi__arena report;
};

static inline bool fi__is_on_cpu(const fi_model *model) {
    return model->options.device == FI_DEVICE_CPU;
}

/* Plans that cover prepared ranges. They last as long as the model. */
typedef struct fi__cover {
    fi__arena *arena; /* of the list */
    FI__ARRAY(const fi__plan *) plans;
    bool has_new, is_partial;
    const fi__plan *entry; /* the one that is being run */
} fi__cover;

/* One call's tensors. */
typedef struct fi__request {
    fi_context *context;
    const fi_tensor *inputs;
    int input_count;
    fi_tensor *outputs;
    int output_count;
    fi__purpose purpose;
    bool waits, no_graph;
    fi__cover *covering; /* if set, it starts with that plan, and covers each later segment */
} fi__request;

static inline int fi__count_without_states(const fi__request *request) {
    return FI__MIN(request->input_count, fi__state_slot(request->context->model->script, 0));
}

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

/* ---- sites.c ---- */

/* The caller holds the model's lock. */
FI__LIB fi__sightings *fi__sightings_of(fi__job *job, fi_model *model, fi__key key);

/* ---- context.c ---- */

/* Runs `work` as a job with the context's options and, if it has one, its GPU current. */
FI__LIB fi_status fi__with_context(fi_context *context, fi_error *error,
                                   void (*work)(fi__job *job, void *data), void *data);

/* ---- run.c ---- */

FI__LIB void fi__check_memory(fi__job *job, const fi_context *context, const fi_tensor *tensor,
                              const char *name);
/* Checks them, and adds the states. */
FI__LIB void fi__admit_inputs(fi__job *job, fi__request *request, bool needs_data);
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
/* Grows the context's own memory for a slot, and what an output in `memory` would pass through. */
FI__LIB void fi__reserve_slot(fi__job *job, fi_context *context, int slot, fi_memory memory,
                              size_t bytes);
/* Waits, and frees the instances and buffers. `keeps_state` spares states, the random one too, and
 * loans. */
FI__LIB void fi__release_memory(fi_context *context, bool keeps_state);
/* Whether `data` lies in a buffer that the context lends as an output. */
FI__LIB bool fi__is_lent(const fi_context *context, const void *data);
/* Calls the context's allocator. The outputs have their types and shapes. */
FI__LIB void fi__allocate_outputs(fi__job *job, const fi__request *request);
/* Gives output `index` its type and shape, and checks or supplies its memory. */
FI__LIB void fi__prepare_output(fi__job *job, const fi__request *request, int index, fi_type type,
                                const fi__shape *shape);

/* ---- cpu.c, gpu.c: a checked request from start to end ---- */

struct fi__site;
/* Is asked before each segment. False ends the run there. */
typedef bool fi__site_check(fi__job *job, const struct fi__site *site, void *data);

typedef struct fi__cpu_observer {
    /* If set, sees each distinct segment before it first runs. */
    void (*visit)(fi__job *job, const fi__segment *segment, void *data);
    void *data;
    double *node_seconds;    /* if set, each ONNX node's time is added to it */
    fi__site_check *goes_on; /* or NULL */
} fi__cpu_observer;

/* With no outputs in the request, the last segment is visited but not run. */
FI__LIB void fi__run_on_cpu(fi__job *job, const fi__request *request,
                            const fi__cpu_observer *observer);
/* Takes a fi__request. Does not wait for the last segment. */
FI__LIB void fi__run_on_gpu(fi__job *job, void *data);
/* `goes_on` must refuse the last segment. It waits for those before. */
FI__LIB void fi__follow_on_gpu(fi__job *job, const fi__request *request, fi__site_check *goes_on,
                               void *data);
/* Gives the outputs their types and shapes. False if those depend on what a
   launch computes. */
FI__LIB bool fi__foresee_outputs(fi__job *job, const fi__request *request);
/* Gives the random state its memory on the GPU, and its seed, unless it has them. */
FI__LIB void fi__seed_on_first_use(fi__job *job, fi_context *context);
/* Starts the copy to an output, or to its staging, unless the kernels wrote that in place. */
FI__LIB void fi__deliver(fi__job *job, const fi__request *request, int index);

static inline fi__address fi__address_of(const void *data) { return (uintptr_t)data; }
static inline void *fi__pointer_to(fi__address address) { return (void *)(uintptr_t)address; }

#endif
