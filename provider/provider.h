/* fastinfer as a plugin execution provider of ONNX Runtime. It uses only the public API.

   ONNX Runtime makes one *factory* for the library, and from it a *provider* for each session. That
   claims groups of nodes, and compiles each into a *partition*: an fi_model that runs in their
   place. Each run of a partition, and each copy, waits for the GPU. */
#ifndef PROVIDER_H
#define PROVIDER_H

#include "abi.h"
#include "fastinfer.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
typedef void *mutex;
#define PATH_SEPARATORS "/\\:"
#define EXPORTED __declspec(dllexport)
#define PRINTF(format_at)
#else
#include <pthread.h>
typedef pthread_mutex_t mutex;
#define PATH_SEPARATORS "/"
#define EXPORTED __attribute__((visibility("default")))
#define PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
/* The library exports none of these names. */
#pragma GCC visibility push(hidden)
#endif

#ifdef __GNUC__
#define NO_RETURN __attribute__((noreturn))
#else
#define NO_RETURN __declspec(noreturn)
#endif

#define PROVIDER_NAME "FastinferExecutionProvider"
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { NVIDIA = 0x10de }; /* its PCI vendor */

#define FUNCTION_POINTER(position, Result, name, parameters) Result(*name) parameters;
typedef struct ort_functions {
    ORT_FUNCTIONS(FUNCTION_POINTER)
    ORT_EP_FUNCTIONS(FUNCTION_POINTER)
    ORT_EDITOR_FUNCTIONS(FUNCTION_POINTER)
    long version; /* such as 12404 for 1.24.4 */
} ort_functions;

extern ort_functions ort;

/* ---- job.c: each call from ONNX Runtime is a job, which a failure leaves at once ---- */

typedef struct job {
    struct cleanup *cleanups;
    OrtStatus *status;
    jmp_buf escape;
} job;

/* Returns NULL, or a status that the caller owns. */
OrtStatus *attempt(void (*work)(job *j, void *data), void *data);
NO_RETURN PRINTF(3) void fail(job *j, int code, const char *format, ...);
void check(job *j, OrtStatus *status);
#define ORT(function, ...) check(j, ort.function(__VA_ARGS__))
OrtStatus *status_of(const fi_error *error); /* NULL if it is none */

/* Has `undo` called when the job ends, however it does. */
void defer(job *j, void (*undo)(void *data), void *data);
void release_value(void *value); /* an OrtValue, for defer */
/* Zeroed. The first lasts until the job ends, and the second until free(). */
void *scratch(job *j, size_t count, size_t size);
void *lasting(job *j, size_t count, size_t size);
#define NEW(T, count) ((T *)scratch(j, count, sizeof(T)))
PRINTF(2) char *format(job *j, const char *format, ...);
char *lasting_string(job *j, const char *text);
void log_line(const OrtLogger *logger, int level, const char *line);

/* ---- system.c ---- */

void init_mutex(mutex *m);
void destroy_mutex(mutex *m);
void lock(mutex *m);
void unlock(mutex *m);
const char *utf8_of(job *j, const ort_char *path);
/* A new, empty file, which is removed when the job ends. */
const char *temporary_file(job *j);
/* NULL if it has 2 GiB or more. */
const char *read_file(job *j, const char *path, size_t *size);

/* ---- devices.c: device memory, copies and streams ---- */

typedef struct device {
    OrtAllocator allocator;
    struct factory *factory;
    int number; /* or FI_DEVICE_CPU */
    OrtHardwareDevice *hardware;
    OrtMemoryInfo *memory;
    fi_gpu *gpu; /* opened when first needed, since that takes memory on it */
    int sessions;
} device;

typedef struct factory {
    OrtEpFactory base;
    OrtDataTransferImpl transfer;
    const OrtLogger *logger;
    mutex lock; /* of each device's `gpu` and `sessions`, and the providers' warnings */
    size_t device_count;
    device devices[];
} factory;

void offer_devices(factory *f);
fi_gpu *gpu_of(device *d, fi_error *error);
OrtStatus *create_stream(device *d, void *callers_stream, OrtSyncStreamImpl **made);
/* Of a value that is being run on. Returns NULL, or a status. */
OrtStatus *view_tensor(const OrtValue *value, fi_tensor *tensor);

/* ---- options.c ---- */

typedef struct settings {
    OrtSessionOptions *session; /* a copy */
    OrtKeyValuePairs *entries;  /* the session's, which own the strings */
    fi_options options;         /* with no lists */
    uint64_t seed;
    void *stream;
    const char *fp32_nodes, *min_shapes, *max_shapes; /* or NULL */
    bool saves_engines, embeds_engines;
    const char *context_path;
} settings;

void read_settings(job *j, settings *s, const OrtSessionOptions *session,
                   const char *provider_name);
void free_settings(settings *s);
/* Whether the session was given a weight of this name by AddInitializer. */
bool is_replaced(job *j, const settings *s, const char *name);
fi_names split_at_commas(job *j, const char *text); /* which may be NULL */
/* Looks an input up in a list such as "x:1x3,y:8". */
bool find_shape(job *j, const char *list, const char *name, fi_tensor *tensor);

typedef struct provider {
    OrtEp base;
    device *device;
    const OrtLogger *logger;
    settings settings;
    char **model_inputs; /* their names; only their declared shapes can be trusted */
    size_t model_input_count;
    char *pending_warning, *latest_warning; /* of the nodes that are left; or NULL */
    bool has_compiled;
    int engine_count; /* that it has saved */
} provider;

/* ---- graphs.c: reading ONNX Runtime's graphs. Lists lie in the job's memory. ---- */

typedef struct values {
    const OrtValueInfo **items; /* NULL stands for one that is left out */
    size_t count;
} values;

typedef struct nodes {
    const OrtNode **items;
    size_t count;
} nodes;

typedef struct subgraphs {
    const OrtGraph **items;
    const char **attributes;
    size_t count;
} subgraphs;

typedef struct attribute {
    const OrtOpAttr *handle;
    const char *name;
    int kind;
} attribute;

typedef struct attributes {
    attribute *items;
    size_t count;
} attributes;

typedef struct value_type {
    int kind, element; /* the latter of a tensor, or of those in a sequence */
    bool has_shape;
    size_t rank;
    const OrtTensorTypeAndShapeInfo *tensor;
} value_type;

nodes graph_nodes(job *j, const OrtGraph *graph); /* each after those that it reads */
values graph_inputs(job *j, const OrtGraph *graph);
values graph_outputs(job *j, const OrtGraph *graph);
values graph_initializers(job *j, const OrtGraph *graph);
const char *model_path_of(job *j, const OrtGraph *graph); /* "" if it came as bytes */
values node_inputs(job *j, const OrtNode *node);
values node_outputs(job *j, const OrtNode *node);
values node_captures(job *j, const OrtNode *node); /* what its subgraphs read from outside */
values node_reads(job *j, const OrtNode *node);    /* its inputs and captures, with no NULL */
subgraphs node_subgraphs(job *j, const OrtNode *node);
attributes node_attributes(job *j, const OrtNode *node);
/* Numbers or text, with a zero after them. */
const char *read_attribute(job *j, const attribute *a, size_t *bytes);
size_t node_id(job *j, const OrtNode *node);
const char *node_name(job *j, const OrtNode *node);
const char *node_operator(job *j, const OrtNode *node);
const char *value_name(job *j, const OrtValueInfo *value); /* "" for NULL */
bool is_surely_computed(const OrtValueInfo *value);
bool is_constant(job *j, const OrtValueInfo *value);
value_type type_of(job *j, const OrtValueInfo *value);

/* ---- protobuf.c ---- */

/* All zeros is empty. Its owner frees `bytes`. */
typedef struct message {
    char *bytes;
    size_t size, capacity;
} message;

void put_number(job *j, message *m, int field, int64_t number);
void put_float(job *j, message *m, int field, const void *number);
void put_bytes(job *j, message *m, int field, const void *bytes, size_t size);
void put_text(job *j, message *m, int field, const char *text);
/* What is put between these two calls is a message of its own. */
size_t open_field(job *j, message *m, int field);
void close_field(message *m, size_t opened);

/* ---- models.c: nodes as an ONNX file ---- */

/* With no weights, for fi_check_support. */
void write_outline(job *j, message *m, const OrtGraph *graph, nodes some);
/* It takes and gives what the fused node does, and refers to external weights where they are. */
void write_partition(job *j, message *m, const provider *p, const OrtGraph *graph,
                     const OrtNode *fused);

/* ---- claims.c ---- */

OrtStatus *claim_nodes(OrtEp *self, const OrtGraph *graph, OrtEpGraphSupportInfo *claims);
/* Logs which nodes the latest claim has left, unless that is no news. */
void warn_of_the_rest(provider *p);

/* ---- compile.c and run.c ---- */

typedef struct partition {
    OrtNodeComputeInfo base;
    message source; /* which the model borrows */
    fi_model *model;
    /* For each of the model's inputs and outputs, its position in the fused node; or -1. */
    int *inputs, *outputs;
    mutex lock;
    struct worker *idle;
    uint64_t next_seed;
} partition;

OrtStatus *compile_partitions(OrtEp *self, const OrtGraph **graphs, const OrtNode **fused,
                              size_t count, OrtNodeComputeInfo **made, OrtNode **context_nodes);
void release_partitions(OrtEp *self, OrtNodeComputeInfo **made, size_t count);
OrtStatus *run_partition(OrtNodeComputeInfo *self, void *state, OrtKernelContext *kernel);
/* Covers the shapes from the one set to the other, or only `largest` if `smallest` is NULL. */
void prepare_partition(job *j, partition *part, const fi_tensor *smallest,
                       const fi_tensor *largest);
void free_workers(partition *part);

/* ---- engines.c: EPContext nodes, each of which stands for an engine ---- */

bool is_engine_node(job *j, const OrtNode *node);
void load_engine(job *j, const provider *p, partition *part, const OrtGraph *graph,
                 const fi_options *options);
OrtNode *save_engine(job *j, provider *p, const partition *part, const OrtGraph *graph,
                     const OrtNode *fused);

#ifndef _WIN32
#pragma GCC visibility pop
#endif
#endif
