/* Generated from src/ by `make`. Edit those files, not this one. */
/* fastinfer: runs ONNX models on NVIDIA GPUs. MIT licence.

   Copy fastinfer.h, fastinfer_kernels.cuh and onnx_mini.h into your project. In one C or C++ file,
   define FASTINFER_IMPLEMENTATION before including fastinfer.h. Link with -lm (and -ldl -lpthread
   before glibc 2.34). The CUDA driver, NVRTC and cuBLASLt are opened at run time, when first
   needed, so building takes no CUDA Toolkit.

       fi_error error;
       fi_options options = {0};
       options.precision = FI_PRECISION_FP16;
       fi_model *model = fi_load_file("model.onnx", &options, &error);
       fi_context *context = model ? fi_context_create(model, NULL, &error) : NULL;
       fi_tensor in = {FI_F32, 4, {1, 3, 224, 224}, pixels}, out = {0};
       if (!context || fi_run(context, &in, 1, &out, 1, &error) != FI_OK) puts(error.message);
       fi_context_free(context);
       fi_model_free(model);

   A model holds weights, kernels and tuning, and may be shared between threads. A context holds a
   stream, working memory and plans, and belongs to one thread at a time.

   Inputs may have any shape that the model allows. The first run of a shape plans it, and compiles
   and tunes what the model and the disk cache do not hold yet. A shape that recurs is replayed as
   a CUDA graph.

   Zero is the default in every struct, and NULL stands for default options. `error` may be NULL.
   The library never prints, exits or aborts. */
#ifndef FASTINFER_H
#define FASTINFER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FI_VERSION "0.1.0"
#define FI_MAX_RANK 12

/* ---- Errors ---- */

typedef enum fi_status {
    FI_OK,
    FI_ERROR_ARGUMENT,    /* the call itself is wrong */
    FI_ERROR_FILE,        /* a file cannot be read */
    FI_ERROR_MODEL,       /* the model is malformed, or its shapes do not fit together */
    FI_ERROR_UNSUPPORTED, /* the model is valid, but uses something that fastinfer lacks */
    FI_ERROR_INPUT,       /* a tensor does not match the model */
    FI_ERROR_MEMORY,      /* host or device memory ran out */
    FI_ERROR_NO_GPU,      /* the GPU, its driver or a CUDA library is missing */
    FI_ERROR_CUDA,        /* a CUDA call failed */
    FI_ERROR_INTERNAL     /* a fault in fastinfer */
} fi_status;

typedef struct fi_error {
    fi_status status;
    char message[1024]; /* what failed and where; empty on success */
} fi_error;

/* ---- Tensors ---- */

/* The values are ONNX's own codes. */
typedef enum fi_type {
    FI_NO_TYPE = 0,
    FI_F32 = 1,
    FI_U8 = 2,
    FI_I8 = 3,
    FI_U16 = 4,
    FI_I16 = 5,
    FI_I32 = 6,
    FI_I64 = 7,
    FI_BOOL = 9,
    FI_F16 = 10,
    FI_F64 = 11,
    FI_U32 = 12,
    FI_U64 = 13,
    FI_BF16 = 16,
    FI_F8_E4M3FN = 17,
    FI_F8_E4M3FNUZ = 18,
    FI_F8_E5M2 = 19,
    FI_F8_E5M2FNUZ = 20,
    /* These are not packed: each element is the low half of a byte, whose high half is 0. */
    FI_U4 = 21,
    FI_I4 = 22,
    FI_F4_E2M1 = 23
} fi_type;

typedef enum fi_memory { FI_MEMORY_HOST, FI_MEMORY_DEVICE } fi_memory;

/* Dense and row-major, as ONNX defines it. */
typedef struct fi_tensor {
    fi_type type;
    int rank;
    int64_t shape[FI_MAX_RANK];
    void *data;
    fi_memory memory; /* where `data` points */
    size_t capacity;  /* outputs only: the bytes at `data`; see fi_run */
} fi_tensor;

/* An input or output as the model declares it. Its strings live as long as the model. */
typedef struct fi_tensor_info {
    const char *name;
    fi_type type;
    int rank;                         /* -1 if the model does not say */
    int64_t shape[FI_MAX_RANK];       /* -1 where the size may vary */
    const char *symbols[FI_MAX_RANK]; /* the name of each varying size, or "" */
} fi_tensor_info;

const char *fi_type_name(fi_type type); /* such as "float32"; "unknown" if it is no fi_type */
size_t fi_type_size(fi_type type);      /* 0 if it is no fi_type */
size_t fi_tensor_bytes(const fi_tensor *tensor);

/* ---- Models ---- */

typedef enum fi_precision {
    FI_PRECISION_DEFAULT, /* the model's types, with TF32 in float32 matrix work */
    FI_PRECISION_EXACT,   /* the model's types, with no TF32 */
    FI_PRECISION_FP16,    /* matrix operands, and the tensors between matrix work, in float16 */
    FI_PRECISION_BF16     /* the same in bfloat16 */
} fi_precision;

/* The plain CPU evaluator, in place of a GPU. It is slow, and keeps the model's own types. */
#define FI_DEVICE_CPU (-1)

/* Both functions or neither. `allocate` aligns as malloc does, and may return NULL. */
typedef struct fi_allocator {
    void *(*allocate)(void *user, size_t size);
    void (*release)(void *user, void *memory);
    void *user;
} fi_allocator;

/* Strings are copied. Callbacks run on the thread that called the library. */
typedef struct fi_options {
    int device;             /* a CUDA device number, or FI_DEVICE_CPU */
    fi_precision precision; /* the types of the model's inputs and outputs never change */
    bool no_tuning;         /* take the cost model's first choice, and time nothing */
    bool portable;          /* leave out the tactics that need one particular architecture */
    const char *tactic;     /* where tactics whose names begin with this apply, use only those */
    /* Compiled kernels and tuning are kept here. NULL means $FASTINFER_CACHE_DIR, or else
       fastinfer/ in the user's cache folder; "" means no disk cache. */
    const char *cache_dir;
    const char *data_dir; /* where external weights are; fi_load_file defaults to the model's */
    fi_allocator allocator;
    void (*log)(void *user, const char *line); /* what is compiled, timed and chosen */
    void (*progress)(void *user, const char *stage, int done, int total);
    void *user; /* passed to `log` and `progress` */
} fi_options;

typedef struct fi_model fi_model;

/* Both return NULL on failure. The file is mapped, and the bytes are borrowed: neither may change
   or go away before fi_model_free. */
fi_model *fi_load_file(const char *path, const fi_options *options, fi_error *error);
fi_model *fi_load_memory(const void *bytes, size_t size, const fi_options *options,
                         fi_error *error);
/* Free the model's contexts first. NULL is allowed. */
void fi_model_free(fi_model *model);

int fi_input_count(const fi_model *model);
int fi_output_count(const fi_model *model);
/* NULL if `index` is out of range. */
const fi_tensor_info *fi_input_info(const fi_model *model, int index);
const fi_tensor_info *fi_output_info(const fi_model *model, int index);
/* Such as "NVIDIA H100 80GB HBM3" or "CPU reference". */
const char *fi_device_name(const fi_model *model);

/* ---- Running ---- */

typedef struct fi_context_options {
    /* A CUstream or cudaStream_t of the device's primary context; cudaStreamLegacy names the
       default stream. NULL gives the context a non-blocking stream of its own, which waits for no
       other, not even the default stream: finish writing device inputs before a run, or name here
       the stream that writes them. */
    void *stream;
    /* Random nodes draw fresh numbers in each run, also when it is replayed from a CUDA graph. A
       new context with the same seed repeats the sequence. A node's own `seed` overrides this one.
     */
    uint64_t seed;
} fi_context_options;

typedef struct fi_context fi_context;

fi_context *fi_context_create(fi_model *model, const fi_context_options *options, fi_error *error);
/* Waits for the context's work. NULL is allowed. */
void fi_context_free(fi_context *context);

/* Runs the model and waits for it. Tensors are in the model's order.

   An output whose `data` is NULL gets a buffer of the context's, in the memory that it names,
   valid until the next run; such a tensor may be passed again as it is, or as an input. Otherwise
   `data` is yours: `capacity` gives its size or, if 0, `type` and `shape` do. Your outputs must not
   overlap the inputs. On success every output's `type`, `rank` and `shape` are set.

   An index out of range, as in a Gather, touches no memory. It fails the run, or after fi_enqueue
   the next wait, with FI_ERROR_INPUT and the node's name. The context stays usable. */
fi_status fi_run(fi_context *context, const fi_tensor *inputs, int input_count, fi_tensor *outputs,
                 int output_count, fi_error *error);

/* The same without the wait: the work is on the context's stream when this returns. Keep every
   tensor alive, and read no output, until the stream has passed it or fi_wait has returned.

   This call, and no other on the context, may be captured into your own CUDA graph. Run the same
   shapes, in the same kinds of memory, once first: during a capture, a call that would have to
   plan, allocate or wait is refused, and leaves the capture open. A run whose shapes, branches
   or loops depend on values on the device cannot be captured. Your graph points into the context's
   memory, so launch it only while the context lives and has run no new shape since. */
fi_status fi_enqueue(fi_context *context, const fi_tensor *inputs, int input_count,
                     fi_tensor *outputs, int output_count, fi_error *error);
fi_status fi_wait(fi_context *context, fi_error *error);

/* ---- Looking inside ---- */

typedef struct fi_launch_info {
    const char *name;   /* its ONNX operators, such as "Conv+Add+Relu" */
    const char *tactic; /* how it runs, such as "mma.128x64" */
    const char *source; /* its CUDA text, which includes files of src/kernels/; "" for cuBLASLt */
    /* The ONNX nodes that it computes, in the model's order, with those folded into its weights.
       A node with no name is called after its operator and position, as in "Relu_7". */
    const char *const *nodes;
    int node_count;
    const char *const *candidates; /* every tactic that was open to it, the likeliest first */
    int candidate_count;
    double median_ms; /* fi_profile only */
} fi_launch_info;

/* What a report points to belongs to the context, until its next report. */
typedef struct fi_report {
    const fi_launch_info *launches; /* in the order in which they run */
    int launch_count;
    size_t activation_bytes; /* working memory, less inputs, outputs and cuBLASLt's workspace */
    double median_ms;        /* a whole run, with inputs and outputs on the device */
    int run_count;           /* how many runs that is the median of */
} fi_report;

/* Reports the untuned plan for a GPU such as "sm_90", and needs no GPU: the model may be on
   FI_DEVICE_CPU. Inputs must be on the host; `data` may be NULL where no shape depends on it. */
fi_status fi_inspect(fi_context *context, const fi_tensor *inputs, int input_count,
                     const char *architecture, fi_report *report, fi_error *error);

/* Times whole runs between CUDA events for about `seconds`, after warming up. */
fi_status fi_benchmark(fi_context *context, const fi_tensor *inputs, int input_count,
                       double seconds, fi_report *report, fi_error *error);

/* As fi_benchmark, and also times each launch, in order and with no overlap. On FI_DEVICE_CPU the
   report has one entry for each ONNX node that computes something. */
fi_status fi_profile(fi_context *context, const fi_tensor *inputs, int input_count, double seconds,
                     fi_report *report, fi_error *error);

#ifdef __cplusplus
}
#endif
#endif

#if defined(FASTINFER_IMPLEMENTATION) && !defined(FI__IMPLEMENTED)
#define FI__IMPLEMENTED
#define FI__LIB static
#define ONNX_MINI_IMPLEMENTATION
#include "onnx_mini.h"
#include "fastinfer_kernels.cuh"
#line 1 "src/base/hash.c"
#line 1 "src/base/hash.h"
/* Keys and tables. A key is a 64-bit digest, and stands for what it was made from. */
#ifndef FI__HASH_H
#define FI__HASH_H

#line 1 "src/base/job.h"
/* Memory and failure. Every API call is one job. A failure anywhere leaves the job at once and
   frees its scratch memory, so no line needs an error check of its own. */
#ifndef FI__JOB_H
#define FI__JOB_H



#include <setjmp.h>
#include <string.h>

/* Marks what crosses files. The joined header makes it static. */
#ifndef FI__LIB
#define FI__LIB
#endif

#ifdef __GNUC__
#define FI__NO_RETURN __attribute__((noreturn))
#define FI__PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#else
#define FI__NO_RETURN __declspec(noreturn)
#define FI__PRINTF(format_at)
#endif

/* C and C++ have no zero initialiser that both accept without a warning. */
/* clang-format off */
#ifdef __cplusplus
#define FI__ZERO {}
#else
#define FI__ZERO {0}
#endif
/* clang-format on */

#define FI__COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define FI__MIN(a, b) ((a) < (b) ? (a) : (b))
#define FI__MAX(a, b) ((a) > (b) ? (a) : (b))

static inline int64_t fi__ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t fi__round_up(int64_t a, int64_t b) { return fi__ceil_div(a, b) * b; }

typedef struct fi__block fi__block;

/* Allocations that are freed together. All zeros is an empty arena. */
typedef struct fi__arena {
    fi__block *blocks;
    char *next, *end;
    size_t bytes;
} fi__arena;

typedef struct fi__cleanup fi__cleanup;

typedef struct fi__job {
    const fi_options *options;
    fi__arena scratch;
    const char *subject; /* if set, put before the message of a failure */
    fi_error *error;
    fi__cleanup *cleanups;
    jmp_buf escape;
} fi__job;

/* Runs `work` as a job. `error` may be NULL. */
FI__LIB fi_status fi__attempt(const fi_options *options, fi_error *error,
                              void (*work)(fi__job *job, void *data), void *data);
FI__LIB FI__NO_RETURN FI__PRINTF(3) void fi__fail(fi__job *job, fi_status status,
                                                  const char *format, ...);
FI__LIB FI__PRINTF(2) void fi__log(const fi__job *job, const char *format, ...);
FI__LIB void fi__progress(const fi__job *job, const char *stage, int done, int total);

/* Something to undo, however the job ends. It may live on the stack, since a failure runs the
   cleanups before it leaves. `undo` must not fail. */
struct fi__cleanup {
    void (*undo)(void *data);
    void *data;
    fi__cleanup *outer;
};

FI__LIB void fi__defer(fi__job *job, fi__cleanup *cleanup, void (*undo)(void *data), void *data);
FI__LIB void fi__undo(fi__job *job);    /* runs the latest cleanup now */
FI__LIB void fi__dismiss(fi__job *job); /* forgets the latest cleanup */

/* Gives the job fresh scratch memory, which is freed when `cleanup` is undone. */
typedef struct fi__interlude {
    fi__job *job;
    fi__arena outer;
    fi__cleanup cleanup;
} fi__interlude;

FI__LIB void fi__begin_interlude(fi__job *job, fi__interlude *interlude);

/* Zeroed, and aligned to 16 bytes. */
FI__LIB void *fi__allocate(fi__job *job, fi__arena *arena, size_t count, size_t size);
FI__LIB void *fi__duplicate(fi__job *job, fi__arena *arena, const void *items, size_t count,
                            size_t size);
/* For large buffers: not zeroed, and fi__release_block may free one before its arena. */
FI__LIB void *fi__allocate_block(fi__job *job, fi__arena *arena, size_t size);
FI__LIB void fi__release_block(const fi_options *options, fi__arena *arena, void *memory);
/* The arena may itself lie in memory that it owns. */
FI__LIB void fi__arena_free(const fi_options *options, fi__arena *arena);

#define FI__KEEP(job, arena, T, count) ((T *)fi__allocate(job, arena, (size_t)(count), sizeof(T)))
#define FI__NEW(job, T, count) FI__KEEP(job, &(job)->scratch, T, count)
#define FI__COPY(job, arena, T, items, count)                                                      \
    ((T *)fi__duplicate(job, arena, items, (size_t)(count), sizeof(T)))

/* A growing array. All zeros is empty. */
#define FI__ARRAY(T)                                                                               \
    struct {                                                                                       \
        T *items;                                                                                  \
        int count, capacity;                                                                       \
    }

FI__LIB void fi__reserve(fi__job *job, fi__arena *arena, void *items_field, int *capacity,
                         int needed, size_t size);

/* `item` must not itself push to the array. */
#define FI__PUSH_IN(job, arena, array, item)                                                       \
    (fi__reserve(job, arena, &(array).items, &(array).capacity, (array).count + 1,                 \
                 sizeof *(array).items),                                                           \
     (array).items[(array).count] = (item), (void)(array).count++)
#define FI__PUSH(job, array, item) FI__PUSH_IN(job, &(job)->scratch, array, item)
#define FI__EACH(T, item, array)                                                                   \
    for (T *item = (array).items; (item) && (item) != (array).items + (array).count; (item)++)

typedef FI__ARRAY(int) fi__ints;

#endif
#line 6 "src/base/hash.h"

typedef uint64_t fi__key;

static inline fi__key fi__mix(fi__key key, uint64_t word) {
    uint64_t x = (key ^ (key >> 29)) * 0x9e3779b97f4a7c15u + word + 0x632be59bd9b4e019u;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93u;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93u;
    return x ^ (x >> 32);
}

FI__LIB fi__key fi__mix_bytes(fi__key key, const void *bytes, size_t size);

static inline fi__key fi__mix_string(fi__key key, const char *string) {
    return fi__mix_bytes(key, string, strlen(string));
}

typedef struct fi__entry {
    fi__key key;
    void *item; /* NULL in a free entry */
} fi__entry;

/* Keys to pointers. All zeros is empty. */
typedef struct fi__table {
    fi__entry *entries;
    size_t count, capacity;
} fi__table;

FI__LIB void *fi__table_get(const fi__table *table, fi__key key); /* NULL if absent */
/* Adds or replaces. `item` is not NULL. */
FI__LIB void fi__table_put(fi__job *job, fi__arena *arena, fi__table *table, fi__key key,
                           void *item);

#endif
#line 2 "src/base/hash.c"

fi__key fi__mix_bytes(fi__key key, const void *bytes, size_t size) {
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + at, FI__MIN(sizeof word, size - at));
        key = fi__mix(key, word);
    }
    return fi__mix(key, size);
}

static fi__entry *fi__table_entry(const fi__table *table, fi__key key) {
    size_t mask = table->capacity - 1, at = (size_t)key & mask;
    while (table->entries[at].item && table->entries[at].key != key) at = (at + 1) & mask;
    return &table->entries[at];
}

void *fi__table_get(const fi__table *table, fi__key key) {
    return table->capacity ? fi__table_entry(table, key)->item : NULL;
}

void fi__table_put(fi__job *job, fi__arena *arena, fi__table *table, fi__key key, void *item) {
    if (2 * table->count >= table->capacity) {
        fi__table grown = *table;
        grown.capacity = FI__MAX(16, 2 * table->capacity);
        grown.entries = FI__KEEP(job, arena, fi__entry, grown.capacity);
        for (size_t i = 0; i < table->capacity; i++)
            if (table->entries[i].item)
                *fi__table_entry(&grown, table->entries[i].key) = table->entries[i];
        *table = grown;
    }
    fi__entry *entry = fi__table_entry(table, key);
    table->count += !entry->item;
    entry->key = key;
    entry->item = item;
}
#line 1 "src/base/job.c"


#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct fi__block {
    fi__block *next, *previous;
};

enum { FI__ALIGNMENT = 16, FI__SMALLEST_BLOCK = 4096, FI__LARGEST_SHARED_BLOCK = 1 << 20 };

/* Apart from fi__attempt, so that no local of the function that calls setjmp changes. */
static void fi__run_job(fi__job *job, void (*work)(fi__job *job, void *data), void *data) {
    if (!setjmp(job->escape)) work(job, data);
}

fi_status fi__attempt(const fi_options *options, fi_error *error,
                      void (*work)(fi__job *job, void *data), void *data) {
    fi_error unwanted;
    fi__job job = FI__ZERO;
    job.options = options;
    job.error = error ? error : &unwanted;
    job.error->status = FI_OK;
    job.error->message[0] = 0;
    fi__run_job(&job, work, data);
    fi__arena_free(options, &job.scratch);
    return job.error->status;
}

void fi__fail(fi__job *job, fi_status status, const char *format, ...) {
    char *message = job->error->message;
    size_t room = sizeof job->error->message;
    size_t used = job->subject ? (size_t)snprintf(message, room, "%.400s: ", job->subject) : 0;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, room - used, format, arguments);
    va_end(arguments);
    job->error->status = status;
    while (job->cleanups) fi__undo(job);
    longjmp(job->escape, 1);
}

void fi__log(const fi__job *job, const char *format, ...) {
    if (!job->options->log) return;
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    job->options->log(job->options->user, line);
}

void fi__progress(const fi__job *job, const char *stage, int done, int total) {
    if (job->options->progress) job->options->progress(job->options->user, stage, done, total);
}

void fi__defer(fi__job *job, fi__cleanup *cleanup, void (*undo)(void *data), void *data) {
    cleanup->undo = undo;
    cleanup->data = data;
    cleanup->outer = job->cleanups;
    job->cleanups = cleanup;
}

void fi__undo(fi__job *job) {
    const fi__cleanup *cleanup = job->cleanups;
    fi__dismiss(job);
    cleanup->undo(cleanup->data);
}

void fi__dismiss(fi__job *job) { job->cleanups = job->cleanups->outer; }

static void fi__end_interlude(void *data) {
    const fi__interlude *interlude = (const fi__interlude *)data;
    fi__arena_free(interlude->job->options, &interlude->job->scratch);
    interlude->job->scratch = interlude->outer;
}

void fi__begin_interlude(fi__job *job, fi__interlude *interlude) {
    interlude->job = job;
    interlude->outer = job->scratch;
    memset(&job->scratch, 0, sizeof job->scratch);
    fi__defer(job, &interlude->cleanup, fi__end_interlude, interlude);
}

void *fi__allocate_block(fi__job *job, fi__arena *arena, size_t size) {
    const fi_allocator *allocator = &job->options->allocator;
    void *memory = NULL;
    if (size < SIZE_MAX / 2)
        memory = allocator->allocate ? allocator->allocate(allocator->user, FI__ALIGNMENT + size)
                                     : malloc(FI__ALIGNMENT + size);
    if (!memory) fi__fail(job, FI_ERROR_MEMORY, "out of host memory, asking for %zu bytes", size);
    fi__block *block = (fi__block *)memory;
    block->previous = NULL;
    block->next = arena->blocks;
    if (block->next) block->next->previous = block;
    arena->blocks = block;
    return (char *)memory + FI__ALIGNMENT;
}

void fi__release_block(const fi_options *options, fi__arena *arena, void *memory) {
    if (!memory) return;
    fi__block *block = (fi__block *)(void *)((char *)memory - FI__ALIGNMENT);
    if (block->next) block->next->previous = block->previous;
    if (block == arena->blocks) arena->blocks = block->next;
    else block->previous->next = block->next;
    if (options->allocator.release) options->allocator.release(options->allocator.user, block);
    else free(block);
}

void fi__arena_free(const fi_options *options, fi__arena *arena) {
    const fi_options kept_options = *options;
    fi__arena doomed = *arena;
    memset(arena, 0, sizeof *arena);
    while (doomed.blocks)
        fi__release_block(&kept_options, &doomed, (char *)doomed.blocks + FI__ALIGNMENT);
}

void *fi__allocate(fi__job *job, fi__arena *arena, size_t count, size_t size) {
    if (size && count > SIZE_MAX / 4 / size)
        fi__fail(job, FI_ERROR_MEMORY, "out of host memory, asking for %zu items", count);
    size_t bytes = (count * size + FI__ALIGNMENT - 1) / FI__ALIGNMENT * FI__ALIGNMENT;
    size_t block_size =
        FI__MIN(FI__SMALLEST_BLOCK + arena->bytes, (size_t)FI__LARGEST_SHARED_BLOCK);
    arena->bytes += bytes;
    if (bytes > block_size / 2) return memset(fi__allocate_block(job, arena, bytes), 0, bytes);
    if (!arena->next || bytes > (size_t)(arena->end - arena->next)) {
        arena->next = (char *)fi__allocate_block(job, arena, block_size);
        arena->end = arena->next + block_size;
    }
    arena->next += bytes;
    return memset(arena->next - bytes, 0, bytes);
}

void *fi__duplicate(fi__job *job, fi__arena *arena, const void *items, size_t count, size_t size) {
    void *copy = fi__allocate(job, arena, count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

void fi__reserve(fi__job *job, fi__arena *arena, void *items_field, int *capacity, int needed,
                 size_t size) {
    if (needed <= *capacity) return;
    if (needed > INT_MAX / 2) fi__fail(job, FI_ERROR_MEMORY, "a list is too long");
    int grown = FI__MAX(needed, FI__MAX(4, 2 * *capacity));
    void *old, *items = fi__allocate(job, arena, (size_t)grown, size);
    memcpy(&old, items_field, sizeof old);
    if (*capacity) memcpy(items, old, (size_t)*capacity * size);
    memcpy(items_field, &items, sizeof items);
    *capacity = grown;
}
#line 1 "src/base/os.c"
#line 1 "src/base/os.h"
/* All that the library asks of the operating system. */
#ifndef FI__OS_H
#define FI__OS_H



#include <pthread.h>

typedef struct fi__mapping {
    const void *bytes;
    size_t size;
} fi__mapping;

/* Maps a regular file. Returns NULL, or why it cannot. */
FI__LIB const char *fi__map_file(const char *path, fi__mapping *mapping);
FI__LIB void fi__unmap_file(void *mapping);
/* With every link followed, or NULL if there is no such file. */
FI__LIB const char *fi__real_path(fi__job *job, const char *path);
FI__LIB const char *fi__folder_of(fi__job *job, const char *path);
FI__LIB const char *fi__user_cache_folder(fi__job *job); /* NULL if there is none */
/* Readers see the old file or the whole new one. Missing folders are made, private to the user. */
FI__LIB bool fi__replace_file(fi__job *job, const char *path, const void *bytes, size_t size);

/* NULL if it is not there. It stays loaded. */
FI__LIB void *fi__open_library(const char *name);
/* Sets the function pointer at `function`, to NULL if the symbol is missing. */
FI__LIB bool fi__find_function(void *library, const char *name, void *function);

typedef pthread_mutex_t fi__mutex;
FI__LIB void fi__mutex_init(fi__mutex *mutex);
FI__LIB void fi__mutex_destroy(fi__mutex *mutex);
/* Held until `cleanup` is undone. */
FI__LIB void fi__lock(fi__job *job, fi__cleanup *cleanup, fi__mutex *mutex);

/* Calls `work` for each index below `count`, on all processors. `work` must not use the job. */
FI__LIB void fi__in_parallel(const fi__job *job, const char *stage, int count,
                             void (*work)(void *data, int index), void *data);

#endif
#line 2 "src/base/os.c"

#line 1 "src/base/text.h"
#ifndef FI__TEXT_H
#define FI__TEXT_H



/* A growing string in scratch memory. `items` is NUL-terminated once anything was appended. */
typedef FI__ARRAY(char) fi__text;

FI__LIB void fi__append_bytes(fi__job *job, fi__text *text, const char *bytes, size_t size);
FI__LIB FI__PRINTF(3) void fi__append(fi__job *job, fi__text *text, const char *format, ...);
FI__LIB FI__PRINTF(2) const char *fi__format(fi__job *job, const char *format, ...);
FI__LIB const char *fi__keep_string(fi__job *job, fi__arena *arena, const char *string);

static inline bool fi__equal_strings(const char *a, const char *b) { return strcmp(a, b) == 0; }
static inline bool fi__starts_with(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

#endif
#line 4 "src/base/os.c"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Strict C hides it, and a feature macro would come too late after the user's own includes. */
#ifndef __cplusplus
extern char *realpath(const char *path, char *resolved);
#endif

enum { FI__LONGEST_PATH = 4096, FI__MOST_THREADS = 64, FI__THREAD_STACK_BYTES = 64 << 20 };

static const char *fi__map_descriptor(int file, fi__mapping *mapping) {
    struct stat status;
    if (fstat(file, &status)) return strerror(errno);
    if (!S_ISREG(status.st_mode)) return "it is not a regular file";
    size_t size = (size_t)status.st_size;
    const void *bytes = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0) : "";
    if (bytes == MAP_FAILED) return strerror(errno);
    mapping->bytes = bytes;
    mapping->size = size;
    return NULL;
}

const char *fi__map_file(const char *path, fi__mapping *mapping) {
    int file = open(path, O_RDONLY | O_NONBLOCK); /* a named pipe would block */
    if (file < 0) return strerror(errno);
    const char *fault = fi__map_descriptor(file, mapping);
    close(file);
    return fault;
}

void fi__unmap_file(void *mapping) {
    const fi__mapping *mapped = (const fi__mapping *)mapping;
    if (mapped->size) munmap((void *)mapped->bytes, mapped->size);
}

const char *fi__real_path(fi__job *job, const char *path) {
    return realpath(path, FI__NEW(job, char, FI__LONGEST_PATH));
}

const char *fi__folder_of(fi__job *job, const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? fi__format(job, "%.*s", (int)FI__MAX(slash - path, 1), path) : ".";
}

const char *fi__user_cache_folder(fi__job *job) {
    const char *chosen = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (chosen && *chosen == '/') return chosen;
    return home && *home ? fi__format(job, "%s/.cache", home) : NULL;
}

bool fi__replace_file(fi__job *job, const char *path, const void *bytes, size_t size) {
    /* The process and the job's address make the name unique among writers. */
    char *draft = (char *)fi__format(job, "%s.%ld.%p", path, (long)getpid(), (void *)job);
    for (char *slash = strchr(draft + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(draft, 0700);
        *slash = '/';
    }
    FILE *file = fopen(draft, "wb");
    if (!file) return false;
    bool is_written = fwrite(bytes, 1, size, file) == size;
    if (fclose(file) == 0 && is_written && rename(draft, path) == 0) return true;
    remove(draft);
    return false;
}

void *fi__open_library(const char *name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }

bool fi__find_function(void *library, const char *name, void *function) {
    void *symbol = dlsym(library, name);
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

void fi__mutex_init(fi__mutex *mutex) { pthread_mutex_init(mutex, NULL); }
void fi__mutex_destroy(fi__mutex *mutex) { pthread_mutex_destroy(mutex); }
static void fi__unlock(void *mutex) { pthread_mutex_unlock((fi__mutex *)mutex); }

void fi__lock(fi__job *job, fi__cleanup *cleanup, fi__mutex *mutex) {
    pthread_mutex_lock(mutex);
    fi__defer(job, cleanup, fi__unlock, mutex);
}

typedef struct fi__queue {
    void (*work)(void *data, int index);
    void *data;
    int next, count;
    fi__mutex mutex;
} fi__queue;

/* Returns the index that it did, or -1 if none was left. */
static int fi__work_once(fi__queue *queue) {
    pthread_mutex_lock(&queue->mutex);
    int index = queue->next < queue->count ? queue->next++ : -1;
    pthread_mutex_unlock(&queue->mutex);
    if (index >= 0) queue->work(queue->data, index);
    return index;
}

static void *fi__work_until_done(void *queue) {
    while (fi__work_once((fi__queue *)queue) >= 0) continue;
    return NULL;
}

void fi__in_parallel(const fi__job *job, const char *stage, int count,
                     void (*work)(void *data, int index), void *data) {
    fi__queue queue = {work, data, 0, count, PTHREAD_MUTEX_INITIALIZER};
    pthread_t helpers[FI__MOST_THREADS];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, FI__THREAD_STACK_BYTES); /* compilers recurse deeply */
    long processors = sysconf(_SC_NPROCESSORS_ONLN);
    int started = 0, wanted = (int)FI__MIN(FI__MIN(processors, count), FI__COUNT(helpers)) - 1;
    while (started < wanted &&
           !pthread_create(&helpers[started], &attributes, fi__work_until_done, &queue))
        started++;
    for (int index; (index = fi__work_once(&queue)) >= 0;) fi__progress(job, stage, index, count);
    while (started) pthread_join(helpers[--started], NULL);
    pthread_attr_destroy(&attributes);
    fi__progress(job, stage, count, count);
}
#line 1 "src/base/text.c"


#include <limits.h>
#include <stdarg.h>
#include <stdio.h>

static char *fi__extend(fi__job *job, fi__text *text, size_t size) {
    if (size >= (size_t)(INT_MAX - text->count)) fi__fail(job, FI_ERROR_MEMORY, "text is too long");
    fi__reserve(job, &job->scratch, &text->items, &text->capacity, text->count + (int)size + 1, 1);
    text->count += (int)size;
    return text->items + text->count - size;
}

void fi__append_bytes(fi__job *job, fi__text *text, const char *bytes, size_t size) {
    memcpy(fi__extend(job, text, size), bytes, size);
}

static void fi__append_list(fi__job *job, fi__text *text, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t size = (size_t)vsnprintf(NULL, 0, format, again);
    va_end(again);
    vsnprintf(fi__extend(job, text, size), size + 1, format, arguments);
}

void fi__append(fi__job *job, fi__text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fi__append_list(job, text, format, arguments);
    va_end(arguments);
}

const char *fi__format(fi__job *job, const char *format, ...) {
    fi__text text = FI__ZERO;
    va_list arguments;
    va_start(arguments, format);
    fi__append_list(job, &text, format, arguments);
    va_end(arguments);
    return text.items;
}

const char *fi__keep_string(fi__job *job, fi__arena *arena, const char *string) {
    return string ? FI__COPY(job, arena, char, string, strlen(string) + 1) : NULL;
}
#line 1 "src/graph/build.c"
#line 1 "src/graph/graph.h"
/* The graph of primitives. Shapes are concrete, a node has one result, and nodes never change once
   made. The functions that make nodes check their operands, drop what does nothing, and return the
   existing node when asked for the same one twice. */
#ifndef FI__GRAPH_H
#define FI__GRAPH_H


#line 1 "src/graph/types.h"
/* Element types, single values and shapes. */
#ifndef FI__TYPES_H
#define FI__TYPES_H



static inline bool fi__is_half(fi_type type) { return type == FI_F16 || type == FI_BF16; }
static inline bool fi__is_float(fi_type type) {
    return type == FI_F32 || type == FI_F64 || fi__is_half(type);
}
/* The 8-bit floats and the 4-bit types: a byte each, which can be moved but not computed with. */
static inline bool fi__is_code(fi_type type) { return type > FI_BF16; }
static inline bool fi__is_signed_integer(fi_type type) {
    return type == FI_I8 || type == FI_I16 || type == FI_I32 || type == FI_I64;
}

/* One element: `real` for float types, otherwise `integer` (uint64 and codes as bit patterns). */
typedef union fi__number {
    double real;
    int64_t integer;
} fi__number;

/* `data` need not be aligned. Writing rounds floats to nearest even, and wraps integers. */
FI__LIB fi__number fi__read_number(fi_type type, const void *data, int64_t index);
FI__LIB void fi__write_number(fi_type type, void *data, int64_t index, fi__number number);
/* ONNX's Cast. Floats become integers by truncation; NaN gives 0, and the int64 range saturates. */
FI__LIB fi__number fi__convert_number(fi__number number, fi_type from, fi_type to);

/* Sizes past `rank` are 0. */
typedef struct fi__shape {
    int rank;
    int64_t dims[FI_MAX_RANK];
} fi__shape;

/* Keeps every byte count and address far inside int64. */
#define FI__MAX_ELEMENTS ((int64_t)1 << 48)

/* Fails on a negative size, or past FI_MAX_RANK or FI__MAX_ELEMENTS. */
FI__LIB fi__shape fi__make_shape(fi__job *job, int rank, const int64_t *dims);
FI__LIB void fi__append_dim(fi__job *job, fi__shape *shape, int64_t size);
/* The product of the sizes from `begin` up to `end`. */
FI__LIB int64_t fi__span(const fi__shape *shape, int begin, int end);
static inline int64_t fi__elements(const fi__shape *shape) {
    return fi__span(shape, 0, shape->rank);
}
FI__LIB bool fi__same_shape(const fi__shape *a, const fi__shape *b);
/* Such as "1x3x224x224" or "scalar". */
FI__LIB const char *fi__shape_text(fi__job *job, const fi__shape *shape);

#endif
#line 9 "src/graph/graph.h"

typedef enum fi__primitive {
    FI__INPUT,    /* the tensor in slot `as.slot` */
    FI__CONSTANT, /* `data`, row-major on the host and perhaps unaligned */
    FI__IOTA,     /* 0, 1, 2... along its one axis */
    FI__MAP,      /* `as.op` on each element; inputs have its rank, and sizes of 1 broadcast */
    FI__RESHAPE,  /* the same elements in row-major order */
    FI__VIEW,     /* see fi__view_rule */
    FI__PAD,      /* input 0, `as.before` elements in, surrounded by input 1, a scalar */
    FI__CONCAT,   /* its inputs, joined on `as.axis` */
    /* Input 0, with its coordinate on `as.axis` taken from input 1; negative ones count from the
       end. Both have the result's rank, and sizes of 1 broadcast. */
    FI__GATHER,
    FI__REDUCE,    /* see fi__reduce_rule; reduced axes stay, with size 1 */
    FI__MATMUL,    /* [batch, M, K] by [batch, K, N] */
    FI__CONV,      /* input and filter in ONNX's axis orders; see fi__conv_rule */
    FI__ATTENTION, /* see fi__attention_rule */
    /* A layer of RNN, GRU or LSTM cells with their default activations, in float32. Inputs: the
       sums from the layer's input, [steps, batch, directions, gates * units]; weights and bias of
       the hidden state's sums, [directions, gates * units, units] and without the last axis; the
       first hidden state and memory, [2, batch, directions, units]; and int64 lengths, [batch]. The
       result is the hidden state at each step, 0 past the length, followed by the last state. A
       second direction runs backwards, and so does the first if `as.is_reversed`. */
    FI__RECURRENCE,
    FI__SCAN, /* see fi__scan_rule */
    /* Input 0, [rows, width], with row `i` of input 2 joined to row indices[i] by `as.op`: ADD,
       MUL, MIN, MAX or FI__REPLACE. The indices are input 1, [count, 1], and negative ones count
       from the end. */
    FI__SCATTER,
    /* For each row of a matrix, the int64 positions of its first elements in rising order, or with
       `as.descends` in falling order. NaN is the largest, and ties go to the lower position. */
    FI__ORDER,
    FI__SUPPRESS /* see FI__BOXES */
} fi__primitive;

/* X(name, operands, gives bool). Operands share one type, but for WHERE's first.
   DIV and REM truncate as in C, but integers give 0 for a divisor of 0. ROUND takes ties to even.
   ROUND_TF32 keeps 10 bits of fraction. MIN and MAX pass NaN on. NOT, AND, OR and XOR are bitwise,
   and logical on bool. Integers wrap. Shifts are as ONNX's BitShift. RANDOM gives 64 random bits
   for a uint64 key and counter. */
/* clang-format off */
#define FI__OPS(X) \
    X(CAST, 1, false) X(BITCAST, 1, false) X(NEG, 1, false) X(ABS, 1, false) X(FLOOR, 1, false) X(CEIL, 1, false) \
    X(ROUND, 1, false) X(ROUND_TF32, 1, false) X(SQRT, 1, false) X(EXP, 1, false) \
    X(EXPM1, 1, false) X(LOG, 1, false) X(LOG1P, 1, false) X(SIN, 1, false) X(COS, 1, false) \
    X(ASIN, 1, false) X(ACOS, 1, false) X(ATAN, 1, false) \
    X(TANH, 1, false) X(SIGMOID, 1, false) X(ERF, 1, false) X(NOT, 1, false) X(ADD, 2, false) \
    X(SUB, 2, false) X(MUL, 2, false) X(DIV, 2, false) X(REM, 2, false) X(POW, 2, false) \
    X(MIN, 2, false) X(MAX, 2, false) X(AND, 2, false) X(OR, 2, false) X(XOR, 2, false) \
    X(SHIFT_LEFT, 2, false) X(SHIFT_RIGHT, 2, false) \
    X(RANDOM, 2, false) X(EQUAL, 2, true) X(LESS, 2, true) X(LESS_EQUAL, 2, true) X(WHERE, 3, false)
/* clang-format on */

#define FI__OP_ENUMERATOR(name, operands, gives_bool) FI__##name,
typedef enum fi__op { FI__OPS(FI__OP_ENUMERATOR) FI__OP_COUNT } fi__op;
/* In place of an op that joins an old value and a new one. */
#define FI__REPLACE FI__CAST

typedef struct fi__op_info {
    const char *name;
    int operands;
    bool gives_bool;
} fi__op_info;

FI__LIB const fi__op_info *fi__describe_op(fi__op op);

/* Transposes, slices, flips, broadcasts and sliding windows. Input coordinate `a` is start[a] plus
   step[j] times result coordinate `j`, for every `j` whose source[j] is `a`. A step of 0 repeats.
 */
typedef struct fi__view_rule {
    int64_t start[FI_MAX_RANK];
    int64_t step[FI_MAX_RANK];
    int source[FI_MAX_RANK];
} fi__view_rule;

typedef struct fi__reduce_rule {
    fi__op op;     /* ADD, MUL, MIN or MAX */
    unsigned axes; /* one bit for each */
} fi__reduce_rule;

/* Running totals, each including its own element. */
typedef struct fi__scan_rule {
    fi__op op; /* ADD or MUL */
    int axis;
} fi__scan_rule;

/* The inputs of SUPPRESS. Each row goes through its candidates in order, and keeps those whose
   intersection over union with every box kept so far does not pass the threshold. The result, int64
   [rows, most], lists the boxes kept and then -1. The rows are divided evenly among the batch. */
enum {
    FI__BOXES,           /* float32 [batch, boxes, 4]: the low corner, then the high one */
    FI__CANDIDATES,      /* int64 [rows, boxes]: an ORDER */
    FI__CANDIDATE_COUNT, /* int32 [rows, 1]: how many of them take part */
    FI__MOST_OVERLAP,    /* float32, a scalar */
    FI__SUPPRESS_INPUTS
};

#define FI__MAX_SPATIAL 3

/* Result position `o` and tap `k` meet input position o * stride + k * dilation - pad, and what
   lies outside the input is 0. Transposed, the input and the result swap roles in that rule. The
   result's shape implies the padding at the far end. Unused entries are 0. */
typedef struct fi__conv_rule {
    int64_t stride[FI__MAX_SPATIAL], dilation[FI__MAX_SPATIAL], pad[FI__MAX_SPATIAL];
    int64_t groups;
    int64_t transposed;
} fi__conv_rule;

enum { FI__QUERIES, FI__KEYS, FI__VALUES, FI__MOST_ATTENTION_INPUTS = 5 };

/* For each head, softmax(scores) times values. A score is scale * query . key, or `fill` where the
   mask says so, plus the bias. The heads of a whole batch are numbered together.

   Queries, keys and values are [matrices, position, width]. The bias and the mask, which follow
   them if they exist, are [matrices, query or 1, key or 1]. Head `h` reads matrix
   h / sharing % matrices of each input, and has queries of its own. Whatever its shape, the result
   holds [heads / merged_heads, query, merged_heads, width]. */
typedef struct fi__attention_rule {
    double scale, fill; /* the scale is positive */
    int64_t sharing[FI__MOST_ATTENTION_INPUTS], merged_heads;
    int bias, mask;      /* which input each is, or 0 */
    int fills_where;     /* the value of the mask that selects `fill` */
    int fills_last;      /* `fill` replaces the bias too */
    int zeroes_nan_rows; /* a row whose softmax is NaN gives 0 */
    /* The bias or the mask, or 0, that has just two rows: the first serves where key - query is at
       most `diagonal`. */
    int split;
    int diagonal;
    int ends_at_diagonal; /* every score beyond it is -infinity */
} fi__attention_rule;

enum { FI__GRU_GATES = 3, FI__LSTM_GATES = 4, FI__MOST_RECURRENT_SUMS = 1024 };

/* A set of ONNX nodes, by position in the model. NULL is empty. */
typedef struct fi__origin {
    int step; /* -1 in a union */
    const struct fi__origin *left, *right;
    const char *subject; /* of a step's messages */
} fi__origin;

typedef struct fi__node *fi__value;
typedef FI__ARRAY(fi__value) fi__values;

typedef struct fi__node {
    int id; /* its position in the graph, after all of its inputs */
    fi__primitive primitive;
    fi_type type;
    fi__shape shape;
    int input_count;
    fi__value *inputs;
    union {
        int slot, axis, descends;
        bool is_reversed;
        fi__op op;
        fi__view_rule view;
        int64_t before[FI_MAX_RANK];
        fi__reduce_rule reduce;
        fi__scan_rule scan;
        fi__conv_rule conv;
        fi__attention_rule attention;
    } as;
    const void *data;
    fi__key key;      /* of the whole expression; a weight has the same key in every plan */
    bool is_constant; /* depends on no input's values */
    bool is_weight;   /* nor on any input's shape */
    const fi__origin *origin;

    /* Set by the passes that fill in a schedule. */
    bool is_stored;    /* so a view of it must not be merged with it */
    bool is_unrounded; /* a cast to 16 bits that keeps its float32 value */
    bool is_rough; /* it is rounded to 16 bits before it matters, so its last bits may be wrong */
} fi__node;

typedef struct fi__output {
    fi__value value;
    int slot;
} fi__output;

/* Lives in the job's scratch memory. */
typedef struct fi__graph {
    fi__job *job;
    fi__values nodes;
    FI__ARRAY(fi__output) outputs;
    fi__table by_key;
    const fi__origin *origin; /* given to new nodes */
    bool shape_dependent;     /* while set, new nodes other than scalars are not weights */
} fi__graph;

/* ---- graph.c: nodes, provenance and walks ---- */

FI__LIB fi__graph *fi__graph_create(fi__job *job);
/* Adds a copy of `draft`, of which the fields from `primitive` to `data` count. */
FI__LIB fi__value fi__intern(fi__graph *g, const fi__node *draft);
/* `node`, perhaps of another graph, on other inputs of the same types and shapes. */
FI__LIB fi__value fi__clone(fi__graph *g, fi__value node, const fi__value *inputs);
/* The whole expression `value`, of another graph, with its origins and its weights as they are. */
FI__LIB fi__value fi__transplant(fi__graph *g, fi__value value);
FI__LIB void fi__add_output(fi__graph *g, fi__value value, int slot);

FI__LIB const fi__origin *fi__origin_of_step(fi__job *job, int step, const char *subject);
/* The step that made a node, before it was credited with others. NULL if there is none. */
FI__LIB const fi__origin *fi__first_origin(const fi__origin *origin);
FI__LIB const fi__origin *fi__join_origins(fi__job *job, const fi__origin *a, const fi__origin *b);
/* Records that `value` also does the work of `origin`. */
FI__LIB void fi__credit(fi__graph *g, fi__value value, const fi__origin *origin);
FI__LIB fi__ints fi__origin_steps(fi__job *job, const fi__origin *origin); /* ascending */

/* By node id, how often live nodes and outputs use it: 0 for a dead node. */
FI__LIB int *fi__count_uses(const fi__graph *g);
/* `value` and all that it depends on, inputs first. */
FI__LIB fi__values fi__dependencies(fi__job *job, fi__value value);

static inline int fi__rank(fi__value x) { return x->shape.rank; }
static inline int64_t fi__dim(fi__value x, int axis) { return x->shape.dims[axis]; }
static inline int64_t fi__count(fi__value x) { return fi__elements(&x->shape); }
static inline size_t fi__bytes(fi__value x) { return (size_t)fi__count(x) * fi_type_size(x->type); }
static inline bool fi__is_map(fi__value x, fi__op op) {
    return x->primitive == FI__MAP && x->as.op == op;
}
static inline bool fi__is_view(fi__value x) {
    return x->primitive == FI__VIEW || x->primitive == FI__RESHAPE;
}
static inline bool fi__is_matrix_work(fi__value x) {
    return x->primitive == FI__CONV || x->primitive == FI__MATMUL;
}
/* Whether every element is one known number, which then goes to `number`. */
FI__LIB bool fi__is_uniform(fi__value x, fi__number *number);
FI__LIB bool fi__is_filled_with(fi__value x, double value);

/* ---- build.c: the primitives. Axes are never negative here. ---- */

FI__LIB fi__value fi__slot_value(fi__graph *g, int slot, fi_type type, const fi__shape *shape);
/* Borrows `data`, which outlives the model's plans. */
FI__LIB fi__value fi__constant(fi__graph *g, fi_type type, const fi__shape *shape,
                               const void *data);
/* Copies `data`. */
FI__LIB fi__value fi__literal(fi__graph *g, fi_type type, const fi__shape *shape, const void *data);
FI__LIB fi__value fi__number_value(fi__graph *g, fi_type type, fi__number number);
FI__LIB fi__value fi__scalar(fi__graph *g, fi_type type, double value);
FI__LIB fi__value fi__iota(fi__graph *g, fi_type type, int64_t count);

/* Operands broadcast as in ONNX; those that `op` does not take are NULL. */
FI__LIB fi__value fi__map(fi__graph *g, fi__op op, fi__value a, fi__value b, fi__value c);
/* The same bits, as another type of the same size. */
FI__LIB fi__value fi__bitcast(fi__graph *g, fi__value x, fi_type type);
FI__LIB fi__value fi__cast(fi__graph *g, fi__value x, fi_type type);

FI__LIB fi__value fi__reshape(fi__graph *g, fi__value x, const fi__shape *shape);
FI__LIB fi__value fi__reshape_to(fi__graph *g, fi__value x, int rank, const int64_t *dims);
FI__LIB fi__value fi__view(fi__graph *g, fi__value x, const fi__shape *shape,
                           const fi__view_rule *rule);
FI__LIB fi__view_rule fi__identity_view(int rank);
/* Result axis `j` is axis order[j] of `x`. */
FI__LIB fi__value fi__transpose(fi__graph *g, fi__value x, const int *order);
FI__LIB fi__value fi__slice(fi__graph *g, fi__value x, int axis, int64_t start, int64_t count,
                            int64_t step);
FI__LIB fi__shape fi__broadcast_shapes(fi__job *job, const fi__shape *a, const fi__shape *b);
FI__LIB fi__value fi__broadcast(fi__graph *g, fi__value x, const fi__shape *shape);
/* A vector as a tensor of `rank` axes, all of size 1 but `axis`. */
FI__LIB fi__value fi__along(fi__graph *g, fi__value vector, int axis, int rank);

/* Negative amounts crop. */
FI__LIB fi__value fi__pad(fi__graph *g, fi__value x, const int64_t *before, const int64_t *after,
                          fi__value fill);
/* With zeros, at the end of `axis`, up to `size`. */
FI__LIB fi__value fi__pad_to(fi__graph *g, fi__value x, int axis, int64_t size);
FI__LIB fi__value fi__concat(fi__graph *g, const fi__value *pieces, int count, int axis);
FI__LIB fi__value fi__gather(fi__graph *g, fi__value x, fi__value indices, int axis);
FI__LIB fi__value fi__scatter(fi__graph *g, fi__op op, fi__value x, fi__value indices,
                              fi__value updates);
/* The first `count` positions for each row. */
FI__LIB fi__value fi__order(fi__graph *g, fi__value x, int64_t count, bool descends);
FI__LIB fi__value fi__suppress(fi__graph *g, const fi__value *inputs, int64_t most);

FI__LIB fi__value fi__scan(fi__graph *g, fi__op op, fi__value x, int axis);
FI__LIB fi__value fi__reduce(fi__graph *g, fi__op op, fi__value x, unsigned axes);
/* What reducing no elements gives. */
FI__LIB fi__number fi__reduce_identity(fi__op op, fi_type type);
FI__LIB fi__value fi__recurrence(fi__graph *g, const fi__value *inputs, bool is_reversed);
FI__LIB fi__value fi__matmul(fi__graph *g, fi__value a, fi__value b);
/* `extents` are the result's spatial sizes. */
FI__LIB fi__value fi__conv(fi__graph *g, fi__value x, fi__value filter, const fi__conv_rule *rule,
                           const int64_t *extents);
FI__LIB fi__value fi__attention(fi__graph *g, const fi__value *inputs,
                                const fi__attention_rule *rule, const fi__shape *shape);
/* What a convolution or a pooling reads: [N, C, extents..., taps...], with `fill` outside `x`. */
FI__LIB fi__value fi__windows(fi__graph *g, fi__value x, const fi__conv_rule *rule,
                              const int64_t *extents, const int64_t *taps, fi__value fill);

static inline fi__value fi__unary(fi__graph *g, fi__op op, fi__value x) {
    return fi__map(g, op, x, NULL, NULL);
}
static inline fi__value fi__binary(fi__graph *g, fi__op op, fi__value a, fi__value b) {
    return fi__map(g, op, a, b, NULL);
}
static inline fi__value fi__add(fi__graph *g, fi__value a, fi__value b) {
    return fi__binary(g, FI__ADD, a, b);
}
static inline fi__value fi__sub(fi__graph *g, fi__value a, fi__value b) {
    return fi__binary(g, FI__SUB, a, b);
}
static inline fi__value fi__mul(fi__graph *g, fi__value a, fi__value b) {
    return fi__binary(g, FI__MUL, a, b);
}
static inline fi__value fi__div(fi__graph *g, fi__value a, fi__value b) {
    return fi__binary(g, FI__DIV, a, b);
}
static inline fi__value fi__where(fi__graph *g, fi__value condition, fi__value a, fi__value b) {
    return fi__map(g, FI__WHERE, condition, a, b);
}

/* ---- print.c, verify.c ---- */

/* Such as "%7 = float32[1x64] ADD %5 %6". */
FI__LIB const char *fi__node_text(fi__job *job, fi__value node);
/* Fails with FI_ERROR_INTERNAL if the graph breaks a rule above. */
FI__LIB void fi__verify(const fi__graph *g, const char *after_pass);

#endif
#line 2 "src/graph/build.c"

#include <math.h>

#define FI__SHAPE_OF(g, x) fi__shape_text((g)->job, &(x)->shape)

static fi__node fi__draft(fi__primitive primitive, fi_type type, const fi__shape *shape,
                          const fi__value *inputs, int input_count) {
    fi__node draft;
    memset(&draft, 0, sizeof draft); /* every byte of the union is hashed */
    draft.primitive = primitive;
    draft.type = type;
    draft.shape = *shape;
    draft.inputs = (fi__value *)inputs;
    draft.input_count = input_count;
    return draft;
}

/* An empty result needs nothing computed, so no primitive ever sees one. */
static fi__value fi__finish(fi__graph *g, const fi__node *draft) {
    if (fi__elements(&draft->shape)) return fi__intern(g, draft);
    return fi__constant(g, draft->type, &draft->shape, "");
}

static void fi__check_same_type(fi__graph *g, fi__value a, fi__value b) {
    if (a->type != b->type)
        fi__fail(g->job, FI_ERROR_MODEL, "operands have different types, %s and %s",
                 fi_type_name(a->type), fi_type_name(b->type));
}

static fi__value fi__filled(fi__graph *g, fi_type type, const fi__shape *shape, fi__number number) {
    return fi__broadcast(g, fi__number_value(g, type, number), shape);
}

/* ---- Leaves ---- */

fi__value fi__slot_value(fi__graph *g, int slot, fi_type type, const fi__shape *shape) {
    fi__node draft = fi__draft(FI__INPUT, type, shape, NULL, 0);
    draft.as.slot = slot;
    return fi__finish(g, &draft);
}

static fi__value fi__keyed_constant(fi__graph *g, fi_type type, const fi__shape *shape,
                                    const void *data, bool by_content) {
    fi__node draft = fi__draft(FI__CONSTANT, type, shape, NULL, 0);
    draft.data = data;
    draft.key =
        by_content ? fi__mix_bytes(0, data, fi__bytes(&draft)) : fi__mix(1, (uintptr_t)data);
    return fi__intern(g, &draft);
}

fi__value fi__constant(fi__graph *g, fi_type type, const fi__shape *shape, const void *data) {
    /* Exporters repeat small constants, and what is built on them should be seen as repeated. */
    return fi__keyed_constant(g, type, shape, data, fi__elements(shape) <= FI_MAX_RANK);
}

fi__value fi__literal(fi__graph *g, fi_type type, const fi__shape *shape, const void *data) {
    const void *copy = fi__duplicate(g->job, &g->job->scratch, data, (size_t)fi__elements(shape),
                                     fi_type_size(type));
    return fi__keyed_constant(g, type, shape, copy, true);
}

fi__value fi__number_value(fi__graph *g, fi_type type, fi__number number) {
    fi__shape scalar = FI__ZERO;
    uint64_t stored = 0;
    fi__write_number(type, &stored, 0, number);
    return fi__literal(g, type, &scalar, &stored);
}

fi__value fi__scalar(fi__graph *g, fi_type type, double value) {
    fi__number number = {value};
    return fi__number_value(g, type, fi__convert_number(number, FI_F64, type));
}

fi__value fi__iota(fi__graph *g, fi_type type, int64_t count) {
    fi__shape shape = fi__make_shape(g->job, 1, &count);
    fi__node draft = fi__draft(FI__IOTA, type, &shape, NULL, 0);
    return fi__finish(g, &draft);
}

/* ---- Maps ---- */

static fi__value fi__with_rank(fi__graph *g, fi__value x, int rank) {
    fi__shape shape = FI__ZERO;
    for (int axis = fi__rank(x) - rank; axis < fi__rank(x); axis++)
        shape.dims[shape.rank++] = axis < 0 ? 1 : fi__dim(x, axis);
    return fi__reshape(g, x, &shape);
}

fi__shape fi__broadcast_shapes(fi__job *job, const fi__shape *a, const fi__shape *b) {
    fi__shape shape = FI__ZERO;
    for (int back = FI__MAX(a->rank, b->rank); back > 0; back--) {
        int64_t in_a = back <= a->rank ? a->dims[a->rank - back] : 1;
        int64_t in_b = back <= b->rank ? b->dims[b->rank - back] : 1;
        if (in_a != in_b && in_a != 1 && in_b != 1)
            fi__fail(job, FI_ERROR_MODEL, "shapes %s and %s do not broadcast",
                     fi__shape_text(job, a), fi__shape_text(job, b));
        fi__append_dim(job, &shape, in_a == 1 ? in_b : in_a);
    }
    return shape;
}

static bool fi__op_takes(fi__op op, fi_type type) {
    if (fi__is_code(type)) return op == FI__WHERE;
    if (op == FI__NOT || (op >= FI__AND && op <= FI__SHIFT_RIGHT)) return !fi__is_float(type);
    if ((op >= FI__FLOOR && op <= FI__ERF) || op == FI__POW) return fi__is_float(type);
    return type != FI_BOOL || op >= FI__MIN;
}

static void fi__check_op_takes(fi__graph *g, fi__op op, fi_type type) {
    if (!fi__op_takes(op, type))
        fi__fail(g->job, FI_ERROR_MODEL, "%s does not take %s", fi__describe_op(op)->name,
                 fi_type_name(type));
}

fi__value fi__map(fi__graph *g, fi__op op, fi__value a, fi__value b, fi__value c) {
    const fi__op_info *info = fi__describe_op(op);
    fi__value inputs[] = {a, b, c}, last = c ? c : b ? b : a;
    int count = c ? 3 : b ? 2 : 1;
    if (op == FI__WHERE && a->type != FI_BOOL)
        fi__fail(g->job, FI_ERROR_MODEL, "a condition is %s, not bool", fi_type_name(a->type));
    fi__check_same_type(g, c ? b : a, last);
    fi__check_op_takes(g, op, last->type);
    fi__shape shape = a->shape;
    for (int i = 1; i < count; i++) shape = fi__broadcast_shapes(g->job, &shape, &inputs[i]->shape);
    for (int i = 0; i < count; i++) inputs[i] = fi__with_rank(g, inputs[i], shape.rank);
    fi__node draft =
        fi__draft(FI__MAP, info->gives_bool ? FI_BOOL : last->type, &shape, inputs, count);
    draft.as.op = op;
    return fi__finish(g, &draft);
}

static fi__value fi__retype(fi__graph *g, fi__op op, fi__value x, fi_type type) {
    if (x->type == type) return x;
    bool is_possible = op == FI__CAST ? !fi__is_code(x->type) && !fi__is_code(type)
                                      : fi_type_size(x->type) == fi_type_size(type);
    if (!is_possible)
        fi__fail(g->job, FI_ERROR_MODEL, "cannot take %s as %s", fi_type_name(x->type),
                 fi_type_name(type));
    fi__node draft = fi__draft(FI__MAP, type, &x->shape, &x, 1);
    draft.as.op = op;
    return fi__finish(g, &draft);
}

fi__value fi__bitcast(fi__graph *g, fi__value x, fi_type type) {
    return fi__retype(g, FI__BITCAST, x, type);
}

fi__value fi__cast(fi__graph *g, fi__value x, fi_type type) {
    return fi__retype(g, FI__CAST, x, type);
}

/* ---- Views ---- */

/* `result` takes the place of two views, of which `inner` was the first. */
static fi__value fi__merged_view(fi__graph *g, fi__value inner, fi__value result) {
    if (result != inner->inputs[0]) fi__credit(g, result, inner->origin);
    return result;
}

fi__value fi__reshape(fi__graph *g, fi__value x, const fi__shape *shape) {
    if (fi__same_shape(&x->shape, shape)) return x;
    if (fi__elements(shape) != fi__count(x))
        fi__fail(g->job, FI_ERROR_MODEL, "cannot reshape %s to %s", FI__SHAPE_OF(g, x),
                 fi__shape_text(g->job, shape));
    if (x->primitive == FI__RESHAPE && !x->is_stored)
        return fi__merged_view(g, x, fi__reshape(g, x->inputs[0], shape));
    fi__node draft = fi__draft(FI__RESHAPE, x->type, shape, &x, 1);
    return fi__finish(g, &draft);
}

fi__value fi__reshape_to(fi__graph *g, fi__value x, int rank, const int64_t *dims) {
    fi__shape shape = fi__make_shape(g->job, rank, dims);
    return fi__reshape(g, x, &shape);
}

fi__view_rule fi__identity_view(int rank) {
    fi__view_rule rule = FI__ZERO;
    for (int axis = 0; axis < rank; axis++) rule.source[axis] = axis, rule.step[axis] = 1;
    return rule;
}

static fi__view_rule fi__compose_views(fi__value inner, const fi__view_rule *outer, int rank) {
    const fi__view_rule *first = &inner->as.view;
    fi__view_rule rule = FI__ZERO;
    memcpy(rule.start, first->start, sizeof rule.start);
    for (int axis = 0; axis < fi__rank(inner); axis++)
        rule.start[first->source[axis]] += first->step[axis] * outer->start[axis];
    for (int axis = 0; axis < rank; axis++) {
        rule.source[axis] = first->source[outer->source[axis]];
        rule.step[axis] = first->step[outer->source[axis]] * outer->step[axis];
    }
    return rule;
}

fi__value fi__view(fi__graph *g, fi__value x, const fi__shape *shape, const fi__view_rule *rule) {
    fi__node draft = fi__draft(FI__VIEW, x->type, shape, &x, 1);
    fi__view_rule *normal = &draft.as.view;
    bool is_identity = fi__same_shape(shape, &x->shape);
    for (int axis = 0; axis < fi__rank(x); axis++) {
        normal->start[axis] = rule->start[axis];
        is_identity &= rule->start[axis] == 0;
    }
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->dims[axis] == 1) continue;
        normal->step[axis] = rule->step[axis];
        normal->source[axis] = rule->step[axis] ? rule->source[axis] : 0;
        is_identity &= rule->step[axis] == 1 && rule->source[axis] == axis;
    }
    if (is_identity) return x;
    if (x->primitive != FI__VIEW || x->is_stored || !fi__elements(shape))
        return fi__finish(g, &draft);
    fi__view_rule both = fi__compose_views(x, normal, shape->rank);
    return fi__merged_view(g, x, fi__view(g, x->inputs[0], shape, &both));
}

fi__value fi__transpose(fi__graph *g, fi__value x, const int *order) {
    fi__shape shape = x->shape;
    fi__view_rule rule = fi__identity_view(shape.rank);
    for (int axis = 0; axis < shape.rank; axis++) {
        rule.source[axis] = order[axis];
        shape.dims[axis] = fi__dim(x, order[axis]);
    }
    return fi__view(g, x, &shape, &rule);
}

fi__value fi__slice(fi__graph *g, fi__value x, int axis, int64_t start, int64_t count,
                    int64_t step) {
    fi__shape shape = x->shape;
    fi__view_rule rule = fi__identity_view(shape.rank);
    shape.dims[axis] = count;
    rule.start[axis] = start;
    rule.step[axis] = step;
    return fi__view(g, x, &shape, &rule);
}

fi__value fi__broadcast(fi__graph *g, fi__value x, const fi__shape *shape) {
    fi__shape joint = fi__broadcast_shapes(g->job, &x->shape, shape);
    if (!fi__same_shape(&joint, shape))
        fi__fail(g->job, FI_ERROR_MODEL, "cannot broadcast %s to %s", FI__SHAPE_OF(g, x),
                 fi__shape_text(g->job, shape));
    fi__view_rule rule = FI__ZERO;
    for (int axis = 0, added = shape->rank - fi__rank(x); axis < fi__rank(x); axis++) {
        rule.source[added + axis] = axis;
        rule.step[added + axis] = fi__dim(x, axis) != 1;
    }
    return fi__view(g, x, shape, &rule);
}

fi__value fi__along(fi__graph *g, fi__value vector, int axis, int rank) {
    fi__shape shape = FI__ZERO;
    for (int i = 0; i < rank; i++)
        fi__append_dim(g->job, &shape, i == axis ? fi__count(vector) : 1);
    return fi__reshape(g, vector, &shape);
}

/* ---- Selections ---- */

fi__value fi__pad(fi__graph *g, fi__value x, const int64_t *before, const int64_t *after,
                  fi__value fill) {
    fi__shape shape = FI__ZERO, scalar = FI__ZERO;
    fi__check_same_type(g, x, fill);
    for (int axis = 0; axis < fi__rank(x); axis++) {
        if (FI__MAX(before[axis], after[axis]) > FI__MAX_ELEMENTS ||
            FI__MIN(before[axis], after[axis]) < -FI__MAX_ELEMENTS)
            fi__fail(g->job, FI_ERROR_MODEL, "the padding of axis %d is too large", axis);
        fi__append_dim(g->job, &shape, before[axis] + fi__dim(x, axis) + after[axis]);
        int64_t start = FI__MAX(-before[axis], 0), end = fi__dim(x, axis) + FI__MIN(after[axis], 0);
        x = fi__slice(g, x, axis, start, FI__MAX(end - start, 0), 1);
    }
    if (fi__same_shape(&shape, &x->shape)) return x;
    fi__value inputs[] = {x, fi__reshape(g, fill, &scalar)};
    if (!fi__count(x)) return fi__broadcast(g, inputs[1], &shape);
    fi__node draft = fi__draft(FI__PAD, x->type, &shape, inputs, 2);
    for (int axis = 0; axis < shape.rank; axis++) draft.as.before[axis] = FI__MAX(before[axis], 0);
    return fi__finish(g, &draft);
}

fi__value fi__pad_to(fi__graph *g, fi__value x, int axis, int64_t size) {
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    after[axis] = size - fi__dim(x, axis);
    return fi__pad(g, x, before, after, fi__scalar(g, x->type, 0));
}

fi__value fi__concat(fi__graph *g, const fi__value *pieces, int count, int axis) {
    fi__values kept = FI__ZERO;
    fi__shape shape = pieces[0]->shape;
    shape.dims[axis] = 0;
    for (int i = 0; i < count; i++) {
        fi__shape expected = shape;
        expected.dims[axis] = fi__dim(pieces[i], axis);
        fi__check_same_type(g, pieces[0], pieces[i]);
        if (!fi__same_shape(&expected, &pieces[i]->shape))
            fi__fail(g->job, FI_ERROR_MODEL, "cannot join %s and %s on axis %d",
                     FI__SHAPE_OF(g, pieces[0]), FI__SHAPE_OF(g, pieces[i]), axis);
        expected.dims[axis] += shape.dims[axis];
        shape = fi__make_shape(g->job, expected.rank, expected.dims);
        if (fi__count(pieces[i])) FI__PUSH(g->job, kept, pieces[i]);
    }
    if (kept.count == 1) return kept.items[0];
    fi__node draft = fi__draft(FI__CONCAT, pieces[0]->type, &shape, kept.items, kept.count);
    draft.as.axis = axis;
    return fi__finish(g, &draft);
}

fi__value fi__gather(fi__graph *g, fi__value x, fi__value indices, int axis) {
    if (indices->type != FI_I32 && indices->type != FI_I64)
        fi__fail(g->job, FI_ERROR_MODEL, "indices are %s, not int32 or int64",
                 fi_type_name(indices->type));
    if (fi__rank(x) != fi__rank(indices))
        fi__fail(g->job, FI_ERROR_MODEL, "indices of %s do not fit data of %s",
                 FI__SHAPE_OF(g, indices), FI__SHAPE_OF(g, x));
    fi__shape others = x->shape;
    others.dims[axis] = 1;
    fi__shape shape = fi__broadcast_shapes(g->job, &others, &indices->shape);
    if (fi__elements(&shape) && !fi__dim(x, axis))
        fi__fail(g->job, FI_ERROR_MODEL, "cannot gather from an empty axis");
    fi__value inputs[] = {x, indices};
    fi__node draft = fi__draft(FI__GATHER, x->type, &shape, inputs, 2);
    draft.as.axis = axis;
    return fi__finish(g, &draft);
}

fi__value fi__scatter(fi__graph *g, fi__op op, fi__value x, fi__value indices, fi__value updates) {
    fi__check_same_type(g, x, updates);
    if (x->type == FI_BOOL) op = op == FI__ADD ? FI__MAX : op == FI__MUL ? FI__MIN : op;
    if (op != FI__REPLACE) fi__check_op_takes(g, op, x->type);
    if (!fi__count(updates)) return x;
    fi__value inputs[] = {x, indices, updates};
    fi__node draft = fi__draft(FI__SCATTER, x->type, &x->shape, inputs, 3);
    draft.as.op = op;
    return fi__finish(g, &draft);
}

fi__value fi__order(fi__graph *g, fi__value x, int64_t count, bool descends) {
    fi__check_op_takes(g, FI__LESS, x->type);
    fi__shape shape = {2, {fi__dim(x, 0), count}};
    fi__node draft = fi__draft(FI__ORDER, FI_I64, &shape, &x, 1);
    draft.as.descends = descends;
    return fi__finish(g, &draft);
}

fi__value fi__suppress(fi__graph *g, const fi__value *inputs, int64_t most) {
    fi__shape shape = {2, {fi__dim(inputs[FI__CANDIDATES], 0), most}};
    fi__node draft = fi__draft(FI__SUPPRESS, FI_I64, &shape, inputs, FI__SUPPRESS_INPUTS);
    return fi__finish(g, &draft);
}

/* ---- Reductions and matrix work ---- */

fi__value fi__scan(fi__graph *g, fi__op op, fi__value x, int axis) {
    fi__check_op_takes(g, op, x->type);
    if (fi__dim(x, axis) == 1) return x;
    fi__node draft = fi__draft(FI__SCAN, x->type, &x->shape, &x, 1);
    draft.as.scan.op = op;
    draft.as.scan.axis = axis;
    return fi__finish(g, &draft);
}

fi__number fi__reduce_identity(fi__op op, fi_type type) {
    fi__number number;
    if (fi__is_float(type)) {
        number.real = op == FI__MAX   ? -INFINITY
                      : op == FI__MIN ? INFINITY
                                      : (double)(op == FI__MUL);
        return number;
    }
    bool is_signed = fi__is_signed_integer(type);
    int value_bits = type == FI_BOOL ? 1 : 8 * (int)fi_type_size(type) - is_signed;
    int64_t largest = (int64_t)(UINT64_MAX >> (64 - value_bits));
    number.integer = op == FI__MIN                ? largest
                     : op == FI__MAX && is_signed ? ~largest
                                                  : op == FI__MUL;
    return number;
}

fi__value fi__reduce(fi__graph *g, fi__op op, fi__value x, unsigned axes) {
    if (!fi__op_takes(op, x->type)) fi__fail(g->job, FI_ERROR_MODEL, "cannot add or multiply bool");
    fi__node draft = fi__draft(FI__REDUCE, x->type, &x->shape, &x, 1);
    draft.as.reduce.op = op;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        if (!(axes >> axis & 1) || fi__dim(x, axis) == 1) continue;
        draft.as.reduce.axes |= 1u << axis;
        draft.shape.dims[axis] = 1;
    }
    if (!draft.as.reduce.axes) return x;
    if (!fi__count(x))
        return fi__filled(g, x->type, &draft.shape, fi__reduce_identity(op, x->type));
    return fi__finish(g, &draft);
}

static fi__value fi__finish_product(fi__graph *g, const fi__node *draft) {
    fi__value a = draft->inputs[0], b = draft->inputs[1];
    fi__check_same_type(g, a, b);
    if (a->type == FI_BOOL || fi__is_code(a->type))
        fi__fail(g->job, FI_ERROR_MODEL, "cannot multiply %s", fi_type_name(a->type));
    if (fi__count(a) && fi__count(b)) return fi__finish(g, draft);
    return fi__filled(g, a->type, &draft->shape, fi__reduce_identity(FI__ADD, a->type));
}

fi__value fi__matmul(fi__graph *g, fi__value a, fi__value b) {
    if (fi__dim(a, 0) != fi__dim(b, 0) || fi__dim(a, 2) != fi__dim(b, 1))
        fi__fail(g->job, FI_ERROR_MODEL, "cannot multiply %s by %s", FI__SHAPE_OF(g, a),
                 FI__SHAPE_OF(g, b));
    /* With nothing to sum, rounding the operands for the tensor cores would be pure loss. */
    if (fi__dim(a, 2) == 1) return fi__mul(g, a, b);
    int64_t dims[] = {fi__dim(a, 0), fi__dim(a, 1), fi__dim(b, 2)};
    fi__shape shape = fi__make_shape(g->job, 3, dims);
    fi__value inputs[] = {a, b};
    fi__node draft = fi__draft(FI__MATMUL, a->type, &shape, inputs, 2);
    return fi__finish_product(g, &draft);
}

fi__value fi__conv(fi__graph *g, fi__value x, fi__value filter, const fi__conv_rule *rule,
                   const int64_t *extents) {
    int64_t groups = rule->groups, channels = fi__dim(x, 1);
    if (fi__rank(filter) != fi__rank(x) || groups < 1 || channels % groups ||
        fi__dim(filter, 0) % groups ||
        channels != (rule->transposed ? fi__dim(filter, 0) : fi__dim(filter, 1) * groups))
        fi__fail(g->job, FI_ERROR_MODEL, "a filter of %s in %lld group(s) does not fit input of %s",
                 FI__SHAPE_OF(g, filter), (long long)groups, FI__SHAPE_OF(g, x));
    int64_t leading[] = {fi__dim(x, 0),
                         rule->transposed ? fi__dim(filter, 1) * groups : fi__dim(filter, 0)};
    fi__shape shape = fi__make_shape(g->job, 2, leading);
    for (int i = 0; i < fi__rank(x) - 2; i++) fi__append_dim(g->job, &shape, extents[i]);
    fi__value inputs[] = {x, filter};
    fi__node draft = fi__draft(FI__CONV, x->type, &shape, inputs, 2);
    draft.as.conv = *rule;
    return fi__finish_product(g, &draft);
}

fi__value fi__attention(fi__graph *g, const fi__value *inputs, const fi__attention_rule *rule,
                        const fi__shape *shape) {
    fi__check_same_type(g, inputs[FI__QUERIES], inputs[FI__KEYS]);
    fi__check_same_type(g, inputs[FI__QUERIES], inputs[FI__VALUES]);
    int count = 1 + FI__MAX(FI__MAX(rule->bias, rule->mask), (int)FI__VALUES);
    fi__node draft = fi__draft(FI__ATTENTION, inputs[FI__VALUES]->type, shape, inputs, count);
    draft.as.attention = *rule;
    return fi__finish(g, &draft);
}

fi__value fi__recurrence(fi__graph *g, const fi__value *inputs, bool is_reversed) {
    fi__node draft = fi__draft(FI__RECURRENCE, FI_F32, &inputs[3]->shape, inputs, 5);
    draft.shape.dims[0] += fi__dim(inputs[0], 0);
    draft.as.is_reversed = is_reversed;
    return fi__finish(g, &draft);
}

fi__value fi__windows(fi__graph *g, fi__value x, const fi__conv_rule *rule, const int64_t *extents,
                      const int64_t *taps, fi__value fill) {
    int spatial = fi__rank(x) - 2;
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    fi__shape shape = fi__make_shape(g->job, 2, x->shape.dims);
    fi__view_rule view = fi__identity_view(fi__rank(x));
    for (int i = 0; i < spatial; i++) {
        int64_t reach = (extents[i] - 1) * rule->stride[i] + (taps[i] - 1) * rule->dilation[i] + 1;
        before[2 + i] = rule->pad[i];
        after[2 + i] = FI__MAX(reach - rule->pad[i] - fi__dim(x, 2 + i), 0);
        view.step[2 + i] = rule->stride[i];
        view.step[2 + spatial + i] = rule->dilation[i];
        view.source[2 + spatial + i] = 2 + i;
        fi__append_dim(g->job, &shape, extents[i]);
    }
    for (int i = 0; i < spatial; i++) fi__append_dim(g->job, &shape, taps[i]);
    return fi__view(g, fi__pad(g, x, before, after, fill), &shape, &view);
}
#line 1 "src/graph/graph.c"


#include <stdlib.h>

const fi__op_info *fi__describe_op(fi__op op) {
#define FI__OP_ROW(name, operands, gives_bool) {#name, operands, gives_bool},
    static const fi__op_info rows[] = {FI__OPS(FI__OP_ROW)};
    return &rows[op];
}

fi__graph *fi__graph_create(fi__job *job) {
    fi__graph *g = FI__NEW(job, fi__graph, 1);
    g->job = job;
    return g;
}

static fi__key fi__node_key(const fi__node *node) {
    fi__key key = fi__mix(node->primitive, node->type);
    key = fi__mix_bytes(key, node->shape.dims, (size_t)node->shape.rank * sizeof(int64_t));
    /* A constant brings the key of its contents. */
    if (node->primitive == FI__CONSTANT) return fi__mix(key, node->key);
    key = fi__mix_bytes(key, &node->as, sizeof node->as);
    for (int i = 0; i < node->input_count; i++) key = fi__mix(key, node->inputs[i]->key);
    return key;
}

static fi__value fi__add_node(fi__graph *g, const fi__node *draft, fi__key key) {
    fi__job *job = g->job;
    fi__value node = (fi__value)fi__table_get(&g->by_key, key);
    if (node) return node;
    node = FI__COPY(job, &job->scratch, fi__node, draft, 1);
    node->id = g->nodes.count;
    node->key = key;
    node->is_stored = node->is_unrounded = node->is_rough = false;
    node->inputs = FI__COPY(job, &job->scratch, fi__value, draft->inputs, draft->input_count);
    node->is_constant = node->primitive != FI__INPUT;
    node->is_weight = node->is_constant && node->primitive != FI__IOTA &&
                      (!g->shape_dependent || fi__count(node) == 1);
    for (int i = 0; i < node->input_count; i++) {
        node->is_constant &= node->inputs[i]->is_constant;
        node->is_weight &= node->inputs[i]->is_weight;
    }
    /* Unrelated ONNX nodes share leaves and weights, so a weight is only credited by name. */
    node->origin = node->input_count && !node->is_weight ? g->origin : NULL;
    /* An operator's closing reshape may end up inside its users, which do none of its work. */
    if (node->primitive == FI__RESHAPE && node->inputs[0]->origin == g->origin) node->origin = NULL;
    FI__PUSH(job, g->nodes, node);
    fi__table_put(job, &job->scratch, &g->by_key, key, node);
    return node;
}

fi__value fi__intern(fi__graph *g, const fi__node *draft) {
    return fi__add_node(g, draft, fi__node_key(draft));
}

fi__value fi__clone(fi__graph *g, fi__value node, const fi__value *inputs) {
    if (!node->input_count) return fi__add_node(g, node, node->key);
    fi__node draft = *node;
    draft.inputs = (fi__value *)inputs;
    return fi__intern(g, &draft);
}

fi__value fi__transplant(fi__graph *g, fi__value value) {
    fi__value copy = (fi__value)fi__table_get(&g->by_key, value->key);
    if (copy) return copy;
    fi__values nodes = fi__dependencies(g->job, value);
    FI__EACH (fi__value, node, nodes) {
        int fresh_id = g->nodes.count;
        copy = fi__add_node(g, *node, (*node)->key);
        if (copy->id != fresh_id) continue;
        for (int i = 0; i < copy->input_count; i++)
            copy->inputs[i] = (fi__value)fi__table_get(&g->by_key, copy->inputs[i]->key);
        copy->origin = (*node)->origin;
        copy->is_weight = (*node)->is_weight;
    }
    return copy;
}

void fi__add_output(fi__graph *g, fi__value value, int slot) {
    fi__output output = {value, slot};
    FI__PUSH(g->job, g->outputs, output);
}

const fi__origin *fi__origin_of_step(fi__job *job, int step, const char *subject) {
    fi__origin *origin = FI__NEW(job, fi__origin, 1);
    origin->step = step;
    origin->subject = subject;
    return origin;
}

const fi__origin *fi__first_origin(const fi__origin *origin) {
    while (origin && origin->left) origin = origin->left;
    return origin;
}

const fi__origin *fi__join_origins(fi__job *job, const fi__origin *a, const fi__origin *b) {
    if (!a || !b || a == b) return a ? a : b;
    fi__origin both = {-1, a, b, NULL};
    return FI__COPY(job, &job->scratch, fi__origin, &both, 1);
}

void fi__credit(fi__graph *g, fi__value value, const fi__origin *origin) {
    if (value->primitive == FI__RESHAPE && !value->origin && !value->is_weight)
        value = value->inputs[0];
    if (value->input_count) value->origin = fi__join_origins(g->job, value->origin, origin);
}

/* True the first time that `seen` meets `item`. */
static bool fi__first_visit(fi__job *job, fi__table *seen, const void *item) {
    fi__key key = fi__mix(0, (uintptr_t)item);
    if (fi__table_get(seen, key)) return false;
    fi__table_put(job, &job->scratch, seen, key, seen);
    return true;
}

static int fi__compare_ints(const void *a, const void *b) {
    return *(const int *)a - *(const int *)b;
}

fi__ints fi__origin_steps(fi__job *job, const fi__origin *origin) {
    fi__ints steps = FI__ZERO;
    fi__table seen = FI__ZERO;
    FI__ARRAY(const fi__origin *) pending = FI__ZERO;
    if (origin) FI__PUSH(job, pending, origin);
    while (pending.count) {
        const fi__origin *next = pending.items[--pending.count];
        if (!fi__first_visit(job, &seen, next)) continue;
        if (next->step >= 0) FI__PUSH(job, steps, next->step);
        else FI__PUSH(job, pending, next->left), FI__PUSH(job, pending, next->right);
    }
    if (steps.count) qsort(steps.items, (size_t)steps.count, sizeof(int), fi__compare_ints);
    return steps;
}

int *fi__count_uses(const fi__graph *g) {
    int *uses = FI__NEW(g->job, int, g->nodes.count);
    FI__EACH (fi__output, output, g->outputs) uses[output->value->id]++;
    for (int id = g->nodes.count - 1; id >= 0; id--) {
        fi__value node = g->nodes.items[id];
        for (int i = 0; uses[id] && i < node->input_count; i++) uses[node->inputs[i]->id]++;
    }
    return uses;
}

static int fi__compare_ids(const void *a, const void *b) {
    return (*(const fi__value *)a)->id - (*(const fi__value *)b)->id;
}

fi__values fi__dependencies(fi__job *job, fi__value value) {
    fi__values found = FI__ZERO;
    fi__table seen = FI__ZERO;
    FI__PUSH(job, found, value);
    for (int next = 0; next < found.count; next++) {
        fi__value node = found.items[next];
        for (int i = 0; i < node->input_count; i++)
            if (fi__first_visit(job, &seen, node->inputs[i])) FI__PUSH(job, found, node->inputs[i]);
    }
    qsort(found.items, (size_t)found.count, sizeof(fi__value), fi__compare_ids);
    return found;
}

bool fi__is_uniform(fi__value x, fi__number *number) {
    while (fi__is_view(x)) x = x->inputs[0];
    if (x->primitive != FI__CONSTANT || fi__count(x) != 1) return false;
    *number = fi__read_number(x->type, x->data, 0);
    return true;
}

bool fi__is_filled_with(fi__value x, double value) {
    fi__number number;
    return fi__is_uniform(x, &number) && fi__convert_number(number, x->type, FI_F64).real == value;
}
#line 1 "src/graph/print.c"



const char *fi__node_text(fi__job *job, fi__value node) {
    static const char *const names[] = {"INPUT",  "CONSTANT", "IOTA",      "MAP",    "RESHAPE",
                                        "VIEW",   "PAD",      "CONCAT",    "GATHER", "REDUCE",
                                        "MATMUL", "CONV",     "ATTENTION", "RECURRENCE", "SCAN",   "SCATTER",
                                        "ORDER",  "SUPPRESS"};
    fi__text text = FI__ZERO;
    fi__append(job, &text, "%%%d = %s[%s] %s", node->id, fi_type_name(node->type),
               fi__shape_text(job, &node->shape),
               node->primitive == FI__MAP ? fi__describe_op(node->as.op)->name
                                          : names[node->primitive]);
    for (int i = 0; i < node->input_count; i++)
        fi__append(job, &text, " %%%d", node->inputs[i]->id);
    return text.items;
}
#line 1 "src/graph/types.c"




#include <math.h>

typedef struct fi__type_row {
    fi_type type;
    const char *name;
    size_t size;
} fi__type_row;

static const fi__type_row *fi__type_row_of(fi_type type) {
    /* clang-format off */
    static const fi__type_row rows[] = {
        {FI_F32, "float32", 4}, {FI_F16, "float16", 2}, {FI_BF16, "bfloat16", 2},
        {FI_I64, "int64", 8}, {FI_I32, "int32", 4}, {FI_I16, "int16", 2}, {FI_I8, "int8", 1},
        {FI_U64, "uint64", 8}, {FI_U32, "uint32", 4}, {FI_U16, "uint16", 2}, {FI_U8, "uint8", 1},
        {FI_BOOL, "bool", 1}, {FI_F64, "float64", 8},
        {FI_F8_E4M3FN, "float8e4m3fn", 1}, {FI_F8_E4M3FNUZ, "float8e4m3fnuz", 1},
        {FI_F8_E5M2, "float8e5m2", 1}, {FI_F8_E5M2FNUZ, "float8e5m2fnuz", 1},
        {FI_U4, "uint4", 1}, {FI_I4, "int4", 1}, {FI_F4_E2M1, "float4e2m1", 1},
        {FI_NO_TYPE, "unknown", 0}};
    /* clang-format on */
    const fi__type_row *row = rows;
    while (row->size && row->type != type) row++;
    return row;
}

const char *fi_type_name(fi_type type) { return fi__type_row_of(type)->name; }
size_t fi_type_size(fi_type type) { return fi__type_row_of(type)->size; }

size_t fi_tensor_bytes(const fi_tensor *tensor) {
    size_t bytes = fi_type_size(tensor->type);
    for (int axis = 0; axis < FI__MIN(tensor->rank, FI_MAX_RANK); axis++)
        bytes *= (size_t)tensor->shape[axis];
    return bytes;
}

/* float16 and bfloat16 differ only in how many of their bits are fraction. */
static int fi__fraction_bits(fi_type type) { return type == FI_F16 ? 10 : 7; }

static double fi__decode_half(unsigned bits, int fraction_bits) {
    int all_ones = 0x7fff >> fraction_bits, exponent = (int)(bits & 0x7fff) >> fraction_bits;
    unsigned hidden = 1u << fraction_bits, fraction = bits & (hidden - 1);
    double magnitude = exponent == all_ones
                           ? (fraction ? NAN : INFINITY)
                           : ldexp(exponent ? hidden + fraction : fraction,
                                   FI__MAX(exponent, 1) - all_ones / 2 - fraction_bits);
    return bits & 0x8000 ? -magnitude : magnitude;
}

static unsigned fi__encode_half(double value, int fraction_bits) {
    int all_ones = 0x7fff >> fraction_bits, bias = all_ones / 2;
    unsigned sign = signbit(value) ? 0x8000 : 0, infinity = (unsigned)all_ones << fraction_bits;
    if (isnan(value)) return 0x7fff;
    if (value == 0) return sign;
    if (fabs(value) >= ldexp(1, bias + 1)) return sign | infinity;
    int exponent = FI__MAX(ilogb(value), 1 - bias);
    /* The hidden bit, and any carry from rounding, add to the exponent field. */
    unsigned significand = (unsigned)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
    return sign | (((unsigned)(exponent + bias - 1) << fraction_bits) + significand);
}

fi__number fi__read_number(fi_type type, const void *data, int64_t index) {
    size_t size = fi_type_size(type);
    uint64_t bits = 0;
    memcpy(&bits, (const char *)data + (size_t)index * size, size);
    fi__number number;
    number.integer = (int64_t)bits;
    if (type == FI_F32) {
        float single;
        memcpy(&single, &bits, sizeof single);
        number.real = single;
    } else if (fi__is_half(type)) {
        number.real = fi__decode_half((unsigned)bits, fi__fraction_bits(type));
    } else if (fi__is_signed_integer(type)) {
        uint64_t sign = (uint64_t)1 << (8 * size - 1);
        number.integer = (int64_t)((bits ^ sign) - sign);
    } else if (type == FI_BOOL) {
        number.integer = bits != 0;
    }
    return number;
}

void fi__write_number(fi_type type, void *data, int64_t index, fi__number number) {
    size_t size = fi_type_size(type);
    if (type == FI_F32) {
        float single = (float)number.real;
        memcpy(&number, &single, sizeof single);
    } else if (fi__is_half(type)) {
        number.integer = fi__encode_half(number.real, fi__fraction_bits(type));
    }
    memcpy((char *)data + (size_t)index * size, &number, size);
}

static int64_t fi__truncate(double real, fi_type to) {
    const double limit = ldexp(1, 63);
    if (isnan(real)) return 0;
    if (to == FI_U64 && real >= limit) return real >= 2 * limit ? -1 : (int64_t)(uint64_t)real;
    return real >= limit ? INT64_MAX : real < -limit ? INT64_MIN : (int64_t)real;
}

fi__number fi__convert_number(fi__number number, fi_type from, fi_type to) {
    if (to == FI_BOOL) number.integer = fi__is_float(from) ? number.real != 0 : number.integer != 0;
    else if (fi__is_float(from) && !fi__is_float(to))
        number.integer = fi__truncate(number.real, to);
    else if (!fi__is_float(from) && fi__is_float(to))
        number.real = from == FI_U64 ? (double)(uint64_t)number.integer : (double)number.integer;
    uint64_t stored;
    fi__write_number(to, &stored, 0, number);
    return fi__read_number(to, &stored, 0);
}

void fi__append_dim(fi__job *job, fi__shape *shape, int64_t size) {
    if (shape->rank == FI_MAX_RANK)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "a tensor has more than %d axes", FI_MAX_RANK);
    if (size < 0) fi__fail(job, FI_ERROR_MODEL, "a size is negative: %lld", (long long)size);
    /* Empty axes count as 1, so that no partial product of the sizes can overflow. */
    int64_t room = FI__MAX_ELEMENTS;
    for (int axis = 0; axis < shape->rank; axis++) room /= FI__MAX(shape->dims[axis], 1);
    shape->dims[shape->rank++] = size;
    if (size > room)
        fi__fail(job, FI_ERROR_MODEL, "a tensor of %s is too large", fi__shape_text(job, shape));
}

fi__shape fi__make_shape(fi__job *job, int rank, const int64_t *dims) {
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < rank; axis++) fi__append_dim(job, &shape, dims[axis]);
    return shape;
}

int64_t fi__span(const fi__shape *shape, int begin, int end) {
    int64_t product = 1;
    for (int axis = begin; axis < end; axis++) product *= shape->dims[axis];
    return product;
}

bool fi__same_shape(const fi__shape *a, const fi__shape *b) {
    return a->rank == b->rank && memcmp(a->dims, b->dims, (size_t)a->rank * sizeof *a->dims) == 0;
}

const char *fi__shape_text(fi__job *job, const fi__shape *shape) {
    fi__text text = FI__ZERO;
    for (int axis = 0; axis < shape->rank; axis++)
        fi__append(job, &text, "%s%lld", axis ? "x" : "", (long long)shape->dims[axis]);
    return shape->rank ? text.items : "scalar";
}
#line 1 "src/graph/verify.c"
/* Checks what the builders take on trust, and what would otherwise be a stray read on the GPU. */


static bool fi__view_stays_inside(fi__value node) {
    const fi__view_rule *rule = &node->as.view;
    fi__value x = node->inputs[0];
    for (int source = 0; source < fi__rank(x); source++) {
        int64_t low = rule->start[source], high = low;
        for (int axis = 0; axis < fi__rank(node); axis++) {
            int64_t reach =
                rule->source[axis] == source ? rule->step[axis] * (fi__dim(node, axis) - 1) : 0;
            low += FI__MIN(reach, 0);
            high += FI__MAX(reach, 0);
        }
        if (low < 0 || high >= fi__dim(x, source)) return false;
    }
    return true;
}

static bool fi__broadcasts_to(fi__value input, fi__value node) {
    for (int axis = 0; axis < fi__rank(node); axis++)
        if (fi__dim(input, axis) != 1 && fi__dim(input, axis) != fi__dim(node, axis)) return false;
    return fi__rank(input) == fi__rank(node);
}

static const char *fi__broken_rule(const fi__graph *g, fi__value node) {
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        if (input->id >= node->id || g->nodes.items[input->id] != input)
            return "has an input that does not come before it";
        if (!fi__count(input)) return "has an empty input";
        if (node->primitive == FI__MAP && !fi__broadcasts_to(input, node))
            return "has an input that does not broadcast";
    }
    if (node->primitive == FI__RESHAPE && fi__count(node) != fi__count(node->inputs[0]))
        return "changes the number of elements";
    if (node->primitive == FI__VIEW && !fi__view_stays_inside(node))
        return "reads outside its input";
    return NULL;
}

void fi__verify(const fi__graph *g, const char *after_pass) {
    FI__EACH (fi__value, node, g->nodes) {
        const char *fault = fi__broken_rule(g, *node);
        if (fault)
            fi__fail(g->job, FI_ERROR_INTERNAL, "after the pass \"%s\", %s %s", after_pass,
                     fi__node_text(g->job, *node), fault);
    }
}
#line 1 "src/reference/attention.c"
#line 1 "src/reference/primitives.h"
/* The primitives that have a file of their own. `in` holds each input's elements. */
#ifndef FI__PRIMITIVES_H
#define FI__PRIMITIVES_H



/* An index of a gather or a scatter as a coordinate. Fails if it is out of range. */
FI__LIB int64_t fi__checked_index(fi__job *job, fi__number index, int64_t size);

FI__LIB void fi__reference_recurrence(fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_attention(fi__job *job, fi__value node, const void *const *in,
                                     void *out);
FI__LIB void fi__reference_order(fi__job *job, fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_suppress(fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_scan(fi__value node, const void *const *in, void *out);
FI__LIB void fi__reference_scatter(fi__job *job, fi__value node, const void *const *in, void *out);

#endif
#line 2 "src/reference/attention.c"

#include <math.h>

/* One query of one head. */
typedef struct fi__attending {
    fi__value node;
    const void *const *in;
    int64_t head, query;
} fi__attending;

/* From the head's matrix of an input. Sizes of 1 broadcast. */
static fi__number fi__attended(const fi__attending *at, int input, int64_t row, int64_t column) {
    fi__value x = at->node->inputs[input];
    int64_t matrix = at->head / at->node->as.attention.sharing[input] % fi__dim(x, 0);
    if (input && input == at->node->as.attention.split)
        row = column - row > at->node->as.attention.diagonal;
    int64_t line = matrix * fi__dim(x, 1) + row % fi__dim(x, 1);
    return fi__read_number(x->type, at->in[input], line * fi__dim(x, 2) + column % fi__dim(x, 2));
}

/* In float32, since a mask counts on swallowing the product, and two masks on overflowing. */
static float fi__attention_score(const fi__attending *at, int64_t key) {
    const fi__attention_rule *rule = &at->node->as.attention;
    float bias = rule->bias ? (float)fi__attended(at, rule->bias, at->query, key).real : 0;
    if (rule->mask &&
        (fi__attended(at, rule->mask, at->query, key).integer != 0) == rule->fills_where)
        return (float)rule->fill + (rule->fills_last ? 0 : bias);
    double product = 0;
    for (int64_t i = 0; i < fi__dim(at->node->inputs[FI__KEYS], 2); i++)
        product += fi__attended(at, FI__QUERIES, at->query, i).real *
                   fi__attended(at, FI__KEYS, key, i).real;
    return (float)(product * rule->scale) + bias;
}

/* Returns the sum of the weights. */
static double fi__weigh_keys(const fi__attending *at, double *weights, int64_t keys) {
    double peak = -INFINITY, sum = 0;
    for (int64_t key = 0; key < keys; key++) {
        weights[key] = fi__attention_score(at, key);
        peak = fmax(peak, weights[key]);
    }
    for (int64_t key = 0; key < keys; key++) sum += weights[key] = exp(weights[key] - peak);
    return sum;
}

void fi__reference_attention(fi__job *job, fi__value node, const void *const *in, void *out) {
    const fi__attention_rule *rule = &node->as.attention;
    int64_t queries = fi__dim(node->inputs[FI__QUERIES], 1), merged = rule->merged_heads;
    int64_t keys = fi__dim(node->inputs[FI__VALUES], 1),
            width = fi__dim(node->inputs[FI__VALUES], 2);
    double *weights = FI__NEW(job, double, keys);
    for (int64_t row = 0, rows = fi__count(node) / width; row < rows; row++) {
        fi__attending at = {node, in, row / merged / queries * merged + row % merged,
                            row / merged % queries};
        double sum = fi__weigh_keys(&at, weights, keys);
        for (int64_t i = 0; i < width; i++) {
            fi__number result = {0};
            for (int64_t key = 0; key < keys; key++)
                result.real += weights[key] * fi__attended(&at, FI__VALUES, key, i).real;
            result.real = rule->zeroes_nan_rows && isnan(sum) ? 0 : result.real / sum;
            fi__write_number(node->type, out, row * width + i, result);
        }
    }
}
#line 1 "src/reference/ordering.c"


#line 1 "src/reference/scalar.h"
#ifndef FI__SCALAR_H
#define FI__SCALAR_H



/* Any op but CAST and BITCAST, on operands of `type`. The result is still 64 bits wide: storing it
   is what rounds or wraps it. */
FI__LIB fi__number fi__apply_op(fi__op op, fi_type type, const fi__number *operands);

#endif
#line 4 "src/reference/ordering.c"

#include <math.h>
#include <stdlib.h>

/* ---- ORDER ---- */

typedef struct fi__sorted_element {
    fi__value order; /* qsort passes no context */
    fi__number value;
    int64_t position;
} fi__sorted_element;

static bool fi__ranks_below(fi_type type, fi__number a, fi__number b) {
    if (fi__is_float(type) && isnan(b.real)) return !isnan(a.real);
    fi__number operands[] = {a, b};
    return fi__apply_op(FI__LESS, type, operands).integer != 0;
}

static int fi__compare_elements(const void *left, const void *right) {
    const fi__sorted_element *a = (const fi__sorted_element *)left;
    const fi__sorted_element *b = (const fi__sorted_element *)right;
    fi_type type = a->order->inputs[0]->type;
    int sign =
        fi__ranks_below(type, b->value, a->value) - fi__ranks_below(type, a->value, b->value);
    if (sign) return a->order->as.descends ? -sign : sign;
    return (a->position > b->position) - (a->position < b->position);
}

void fi__reference_order(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__value x = node->inputs[0];
    int64_t length = fi__dim(x, 1), wanted = fi__dim(node, 1), *positions = (int64_t *)out;
    fi__sorted_element *elements = (fi__sorted_element *)fi__allocate_block(
        job, &job->scratch, (size_t)length * sizeof *elements);
    for (int64_t row = 0; row < fi__dim(x, 0); row++) {
        for (int64_t i = 0; i < length; i++) {
            fi__sorted_element element = {node, fi__read_number(x->type, in[0], row * length + i),
                                          i};
            elements[i] = element;
        }
        qsort(elements, (size_t)length, sizeof *elements, fi__compare_elements);
        for (int64_t i = 0; i < wanted; i++) positions[row * wanted + i] = elements[i].position;
    }
    fi__release_block(job->options, &job->scratch, elements);
}

/* ---- SUPPRESS, in float32 throughout: rounding decides a ratio at the threshold ---- */

typedef struct fi__corners {
    float low[2], high[2];
} fi__corners;

static fi__corners fi__read_corners(const void *boxes, int64_t index) {
    fi__corners box;
    memcpy(&box, (const char *)boxes + (size_t)index * sizeof box, sizeof box);
    return box;
}

static float fi__box_area(fi__corners box) {
    return (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
}

static bool fi__boxes_overlap(fi__corners a, fi__corners b, float most) {
    fi__corners common = {{fmaxf(a.low[0], b.low[0]), fmaxf(a.low[1], b.low[1])},
                          {fminf(a.high[0], b.high[0]), fminf(a.high[1], b.high[1])}};
    float shared = fi__box_area(common);
    return common.high[0] > common.low[0] && shared > 0 &&
           shared / (fi__box_area(a) + fi__box_area(b) - shared) > most;
}

void fi__reference_suppress(fi__value node, const void *const *in, void *out) {
    fi__value boxes = node->inputs[FI__BOXES];
    int64_t rows = fi__dim(node, 0), most = fi__dim(node, 1), length = fi__dim(boxes, 1);
    float most_overlap = (float)fi__read_number(FI_F32, in[FI__MOST_OVERLAP], 0).real;
    for (int64_t row = 0; row < rows; row++) {
        int64_t first_box = row / (rows / fi__dim(boxes, 0)) * length;
        int64_t candidates = fi__read_number(FI_I32, in[FI__CANDIDATE_COUNT], row).integer;
        int64_t *kept = (int64_t *)out + row * most, count = 0;
        for (int64_t i = 0; i < candidates && count < most; i++) {
            int64_t candidate =
                fi__read_number(FI_I64, in[FI__CANDIDATES], row * length + i).integer;
            fi__corners box = fi__read_corners(in[FI__BOXES], first_box + candidate);
            bool is_free = true;
            for (int64_t k = 0; is_free && k < count; k++)
                is_free = !fi__boxes_overlap(
                    box, fi__read_corners(in[FI__BOXES], first_box + kept[k]), most_overlap);
            if (is_free) kept[count++] = candidate;
        }
        while (count < most) kept[count++] = -1;
    }
}
#line 1 "src/reference/recurrence.c"


#include <math.h>

static double fi__logistic(double x) { return 1 / (1 + exp(-x)); }

/* `inputs` and `sums` hold one unit's gates: the input's share, and that of the hidden state. */
static void fi__update_unit(int64_t gates, const double *inputs, const double *sums, double *hidden,
                            double *memory) {
    if (gates == FI__LSTM_GATES) {
        *memory = fi__logistic(inputs[2] + sums[2]) * *memory +
                  fi__logistic(inputs[0] + sums[0]) * tanh(inputs[3] + sums[3]);
        *hidden = fi__logistic(inputs[1] + sums[1]) * tanh(*memory);
    } else if (gates == FI__GRU_GATES) {
        double fresh = tanh(inputs[2] + fi__logistic(inputs[1] + sums[1]) * sums[2]);
        *hidden = fresh + fi__logistic(inputs[0] + sums[0]) * (*hidden - fresh);
    } else {
        *hidden = tanh(inputs[0] + sums[0]);
    }
}

static double fi__single_at(const void *data, int64_t index) {
    return fi__read_number(FI_F32, data, index).real;
}

static void fi__set_single(void *data, int64_t index, double value) {
    fi__number number = {value};
    fi__write_number(FI_F32, data, index, number);
}

void fi__reference_recurrence(fi__value node, const void *const *in, void *out) {
    int64_t steps = fi__dim(node, 0) - 2, directions = fi__dim(node, 2), units = fi__dim(node, 3);
    int64_t chains = fi__dim(node, 1) * directions, width = fi__dim(node->inputs[0], 3);
    /* The last two rows of the result hold the state meanwhile. */
    int64_t hidden_row = steps * chains * units, memory_row = hidden_row + chains * units;
    memset(out, 0, fi__bytes(node));
    memcpy((float *)out + hidden_row, in[3], fi__bytes(node->inputs[3]));
    for (int64_t chain = 0; chain < chains; chain++) {
        int64_t direction = chain % directions, own = chain * units;
        int64_t length = FI__MIN(fi__read_number(FI_I64, in[4], chain / directions).integer, steps);
        for (int64_t count = 0; count < length; count++) {
            int64_t row =
                (direction || node->as.is_reversed ? length - 1 - count : count) * chains + chain;
            for (int64_t unit = 0; unit < units; unit++) {
                double inputs[FI__LSTM_GATES] = {0}, sums[FI__LSTM_GATES] = {0};
                for (int64_t gate = 0; gate < width / units; gate++) {
                    int64_t column = direction * width + gate * units + unit;
                    inputs[gate] = fi__single_at(in[0], row * width + gate * units + unit);
                    sums[gate] = fi__single_at(in[2], column);
                    for (int64_t k = 0; k < units; k++)
                        sums[gate] += fi__single_at(in[1], column * units + k) *
                                      fi__single_at(out, hidden_row + own + k);
                }
                double hidden = fi__single_at(out, hidden_row + own + unit),
                       memory = fi__single_at(out, memory_row + own + unit);
                fi__update_unit(width / units, inputs, sums, &hidden, &memory);
                fi__set_single(out, row * units + unit, hidden);
                fi__set_single(out, memory_row + own + unit, memory);
            }
            memcpy((float *)out + hidden_row + own, (float *)out + row * units,
                   (size_t)units * sizeof(float));
        }
    }
}
#line 1 "src/reference/reference.c"
#line 1 "src/reference/reference.h"
/* Each primitive on the CPU. It is the oracle and the constant folder, so it stays plain: every
   node is computed whole, row-major, in its own type, with float64 for sums. */
#ifndef FI__REFERENCE_H
#define FI__REFERENCE_H



/* The elements of a value that `is_constant`, valid until the job ends and perhaps unaligned. */
FI__LIB const void *fi__evaluate_constant(fi__job *job, fi__value value);

/* Reads each INPUT from slots[its slot], and points slots[each output's slot] at a copy in scratch
   memory. Skips dead nodes, and frees each tensor after its last use. If `seconds` is not NULL,
   each node's processor time is added to seconds[its id]. */
FI__LIB void fi__evaluate_graph(const fi__graph *g, const void **slots, double *seconds);

#endif
#line 2 "src/reference/reference.c"




#include <time.h>

/* ---- Walking over tensors ---- */

/* A place in a row-major tensor. All zeros is its first element. */
typedef struct fi__position {
    int64_t index, at[FI_MAX_RANK];
} fi__position;

static void fi__next_position(fi__position *p, const fi__shape *shape) {
    p->index++;
    for (int axis = shape->rank - 1; axis >= 0 && ++p->at[axis] == shape->dims[axis]; axis--)
        p->at[axis] = 0;
}

/* The index of the element at coordinates `at`. Sizes of 1 broadcast. */
static int64_t fi__element_index(fi__value x, const int64_t *at) {
    int64_t index = 0;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (fi__dim(x, axis) != 1) index = index * fi__dim(x, axis) + at[axis];
    return index;
}

static void fi__copy_element(fi_type type, void *to, int64_t to_index, const void *from,
                             int64_t from_index) {
    size_t size = fi_type_size(type);
    memcpy((char *)to + (size_t)to_index * size, (const char *)from + (size_t)from_index * size,
           size);
}

/* Writes all of `x` into the larger `node`, with its first element at coordinates `corner`. */
static void fi__paste(fi__value node, void *out, fi__value x, const void *in,
                      const int64_t *corner) {
    int64_t first = fi__element_index(node, corner), count = fi__count(x);
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &x->shape))
        fi__copy_element(x->type, out, first + fi__element_index(node, p.at), in, p.index);
}

/* ---- Maps and selections ---- */

static void fi__reference_iota(fi__value node, void *out) {
    fi__number index;
    for (index.integer = 0; index.integer < fi__dim(node, 0); index.integer++)
        fi__write_number(node->type, out, index.integer,
                         fi__convert_number(index, FI_I64, node->type));
}

static void fi__reference_map(fi__value node, const void *const *in, void *out) {
    fi_type type = node->inputs[node->input_count - 1]->type;
    int64_t count = fi__count(node);
    fi__number operands[3] = {{0}, {0}, {0}};
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &node->shape)) {
        for (int i = 0; i < node->input_count; i++) {
            fi__value x = node->inputs[i];
            operands[i] = fi__read_number(x->type, in[i], fi__element_index(x, p.at));
        }
        fi__write_number(node->type, out, p.index,
                         node->as.op == FI__CAST ? fi__convert_number(operands[0], type, node->type)
                                                 : fi__apply_op(node->as.op, type, operands));
    }
}

static void fi__reference_view(fi__value node, const void *const *in, void *out) {
    const fi__view_rule *rule = &node->as.view;
    int64_t count = fi__count(node), at[FI_MAX_RANK];
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &node->shape)) {
        memcpy(at, rule->start, sizeof at);
        for (int axis = 0; axis < fi__rank(node); axis++)
            at[rule->source[axis]] += rule->step[axis] * p.at[axis];
        fi__copy_element(node->type, out, p.index, in[0], fi__element_index(node->inputs[0], at));
    }
}

static void fi__reference_pad(fi__value node, const void *const *in, void *out) {
    for (int64_t i = 0, count = fi__count(node); i < count; i++)
        fi__copy_element(node->type, out, i, in[1], 0);
    fi__paste(node, out, node->inputs[0], in[0], node->as.before);
}

static void fi__reference_concat(fi__value node, const void *const *in, void *out) {
    int64_t corner[FI_MAX_RANK] = {0};
    for (int i = 0; i < node->input_count; i++) {
        fi__paste(node, out, node->inputs[i], in[i], corner);
        corner[node->as.axis] += fi__dim(node->inputs[i], node->as.axis);
    }
}

int64_t fi__checked_index(fi__job *job, fi__number index, int64_t size) {
    if (index.integer < -size || index.integer >= size)
        fi__fail(job, FI_ERROR_INPUT, "index %lld is out of range for an axis of size %lld",
                 (long long)index.integer, (long long)size);
    return index.integer < 0 ? index.integer + size : index.integer;
}

static void fi__reference_gather(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__value x = node->inputs[0], indices = node->inputs[1];
    int64_t count = fi__count(node), size = fi__dim(x, node->as.axis), at[FI_MAX_RANK];
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &node->shape)) {
        fi__number index = fi__read_number(indices->type, in[1], fi__element_index(indices, p.at));
        memcpy(at, p.at, sizeof at);
        at[node->as.axis] = fi__checked_index(job, index, size);
        fi__copy_element(node->type, out, p.index, in[0], fi__element_index(x, at));
    }
}

/* ---- Reductions and matrix work, on tensors of 64-bit numbers ---- */

static void fi__reference_reduce(fi__value node, const fi__number *in, fi__number *out) {
    fi__value x = node->inputs[0];
    fi__op op = node->as.reduce.op;
    fi__number identity = fi__reduce_identity(op, x->type);
    for (int64_t i = 0, count = fi__count(node); i < count; i++) out[i] = identity;
    int64_t count = fi__count(x);
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &x->shape)) {
        fi__number *total = &out[fi__element_index(node, p.at)], operands[] = {*total, in[p.index]};
        *total = fi__apply_op(op, x->type, operands);
    }
}

/* Adds `factor` times `count` numbers to as many sums. */
static inline void fi__add_multiple(fi_type type, fi__number *sums, int64_t sum_step,
                                    const fi__number *in, int64_t in_step, fi__number factor,
                                    int64_t count) {
    if (fi__is_float(type)) {
        for (int64_t i = 0; i < count; i++)
            sums[i * sum_step].real += factor.real * in[i * in_step].real;
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        uint64_t product = (uint64_t)factor.integer * (uint64_t)in[i * in_step].integer;
        sums[i * sum_step].integer = (int64_t)((uint64_t)sums[i * sum_step].integer + product);
    }
}

static void fi__reference_matmul(fi__value node, const fi__number *a, const fi__number *b,
                                 fi__number *out) {
    int64_t rows = fi__dim(node, 1), columns = fi__dim(node, 2);
    int64_t depth = fi__dim(node->inputs[0], 2);
    for (int64_t row = 0; row < fi__dim(node, 0) * rows; row++) {
        const fi__number *matrix = b + row / rows * depth * columns;
        for (int64_t k = 0; k < depth; k++)
            fi__add_multiple(node->type, out + row * columns, 1, matrix + k * columns, 1,
                             a[row * depth + k], columns);
    }
}

/* A convolution links a coarse grid (its result) to a fine one (its input), or the other way round
   if transposed. Under one tap, `count` neighbours in a coarse row meet points of a fine row. */
typedef struct fi__tap_run {
    int64_t tap, coarse, fine, count; /* the first three are indices within one channel */
} fi__tap_run;

typedef FI__ARRAY(fi__tap_run) fi__tap_runs;

/* Lists the runs from `axis` inwards. `outer` has the indices of the axes before it. */
static void fi__list_tap_runs(fi__job *job, fi__arena *arena, fi__tap_runs *runs, fi__value node,
                              int axis, fi__tap_run outer) {
    const fi__conv_rule *rule = &node->as.conv;
    int64_t coarse_size = fi__dim(rule->transposed ? node->inputs[0] : node, axis);
    int64_t fine_size = fi__dim(rule->transposed ? node : node->inputs[0], axis);
    int64_t taps = fi__dim(node->inputs[1], axis), stride = rule->stride[axis - 2];
    for (int64_t tap = 0; tap < taps; tap++) {
        int64_t shift = tap * rule->dilation[axis - 2] - rule->pad[axis - 2];
        int64_t end = FI__MIN(fi__ceil_div(fine_size - shift, stride), coarse_size);
        for (int64_t at = fi__ceil_div(FI__MAX(-shift, 0), stride); at < end; at++) {
            fi__tap_run run = {outer.tap * taps + tap, outer.coarse * coarse_size + at,
                               outer.fine * fine_size + at * stride + shift, end - at};
            if (axis == fi__rank(node) - 1) {
                FI__PUSH_IN(job, arena, *runs, run);
                break;
            }
            fi__list_tap_runs(job, arena, runs, node, axis + 1, run);
        }
    }
}

/* Adds what one channel of the input gives to one channel of the result. */
static void fi__convolve_channel(fi__value node, const fi__tap_runs *runs, const fi__number *in,
                                 const fi__number *taps, fi__number *out) {
    int64_t stride = node->as.conv.stride[fi__rank(node) - 3];
    FI__EACH (fi__tap_run, run, *runs) {
        if (node->as.conv.transposed)
            fi__add_multiple(node->type, out + run->fine, stride, in + run->coarse, 1,
                             taps[run->tap], run->count);
        else
            fi__add_multiple(node->type, out + run->coarse, 1, in + run->fine, stride,
                             taps[run->tap], run->count);
    }
}

static void fi__reference_conv(fi__job *job, fi__arena *arena, fi__value node, const fi__number *in,
                               const fi__number *filter, fi__number *out) {
    fi__value x = node->inputs[0];
    fi__tap_runs runs = FI__ZERO;
    fi__tap_run whole = FI__ZERO;
    fi__list_tap_runs(job, arena, &runs, node, 2, whole);
    int rank = fi__rank(x);
    int64_t groups = node->as.conv.groups, taps = fi__span(&node->inputs[1]->shape, 2, rank);
    int64_t sources = fi__dim(x, 1) / groups, in_area = fi__span(&x->shape, 2, rank);
    int64_t targets = fi__dim(node, 1) / groups, out_area = fi__span(&node->shape, 2, rank);
    for (int64_t group = 0; group < fi__dim(x, 0) * groups; group++) {
        const fi__number *bank = filter + group % groups * sources * targets * taps;
        for (int64_t to = 0; to < targets; to++) {
            for (int64_t from = 0; from < sources; from++) {
                int64_t pair = node->as.conv.transposed ? from * targets + to : to * sources + from;
                fi__convolve_channel(node, &runs, in + (group * sources + from) * in_area,
                                     bank + pair * taps, out + (group * targets + to) * out_area);
            }
        }
    }
}

/* Memory that lasts for one node. */
typedef struct fi__workbench {
    const fi_options *options;
    fi__arena arena;
} fi__workbench;

static void fi__clear_workbench(void *data) {
    fi__workbench *bench = (fi__workbench *)data;
    fi__arena_free(bench->options, &bench->arena);
}

static fi__number *fi__decode_numbers(fi__job *job, fi__arena *arena, fi__value x, const void *in) {
    int64_t count = fi__count(x);
    fi__number *numbers = FI__KEEP(job, arena, fi__number, count);
    for (int64_t i = 0; i < count; i++) numbers[i] = fi__read_number(x->type, in, i);
    return numbers;
}

/* Decodes the operands once, so that inner loops meet neither narrow types nor misalignment. */
static void fi__reference_decoded(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__workbench bench = {job->options, FI__ZERO};
    fi__cleanup cleanup;
    fi__defer(job, &cleanup, fi__clear_workbench, &bench);
    int64_t count = fi__count(node);
    fi__number *sums = FI__KEEP(job, &bench.arena, fi__number, count);
    const fi__number *a = fi__decode_numbers(job, &bench.arena, node->inputs[0], in[0]);
    if (node->primitive == FI__REDUCE) {
        fi__reference_reduce(node, a, sums);
    } else {
        const fi__number *b = fi__decode_numbers(job, &bench.arena, node->inputs[1], in[1]);
        if (node->primitive == FI__MATMUL) fi__reference_matmul(node, a, b, sums);
        else fi__reference_conv(job, &bench.arena, node, a, b, sums);
    }
    for (int64_t i = 0; i < count; i++) fi__write_number(node->type, out, i, sums[i]);
    fi__undo(job);
}

/* ---- Graphs ---- */

static bool fi__is_given(fi__value node) {
    return node->primitive == FI__INPUT || node->primitive == FI__CONSTANT;
}

/* Returns a block of scratch memory. */
static const void *fi__reference_node(fi__job *job, fi__value node, const void *const *in) {
    void *out = fi__allocate_block(job, &job->scratch, fi__bytes(node));
    switch (node->primitive) {
    case FI__INPUT:
    case FI__CONSTANT: break;
    case FI__IOTA: fi__reference_iota(node, out); break;
    case FI__MAP:
        if (node->as.op == FI__BITCAST) memcpy(out, in[0], fi__bytes(node));
        else fi__reference_map(node, in, out);
        break;
    case FI__RESHAPE: memcpy(out, in[0], fi__bytes(node)); break;
    case FI__VIEW: fi__reference_view(node, in, out); break;
    case FI__PAD: fi__reference_pad(node, in, out); break;
    case FI__CONCAT: fi__reference_concat(node, in, out); break;
    case FI__GATHER: fi__reference_gather(job, node, in, out); break;
    case FI__RECURRENCE: fi__reference_recurrence(node, in, out); break;
    case FI__ATTENTION: fi__reference_attention(job, node, in, out); break;
    case FI__SCAN: fi__reference_scan(node, in, out); break;
    case FI__SCATTER: fi__reference_scatter(job, node, in, out); break;
    case FI__ORDER: fi__reference_order(job, node, in, out); break;
    case FI__SUPPRESS: fi__reference_suppress(node, in, out); break;
    case FI__REDUCE:
    case FI__MATMUL:
    case FI__CONV: fi__reference_decoded(job, node, in, out); break;
    }
    return out;
}

static void fi__drop_use(fi__job *job, fi__value node, int *uses, const void **tensors) {
    if (!--uses[node->id] && !fi__is_given(node))
        fi__release_block(job->options, &job->scratch, (void *)tensors[node->id]);
}

void fi__evaluate_graph(const fi__graph *g, const void **slots, double *seconds) {
    fi__job *job = g->job;
    int *uses = fi__count_uses(g);
    const void **tensors = FI__NEW(job, const void *, g->nodes.count);
    for (int id = 0; id < g->nodes.count; id++) {
        fi__value node = g->nodes.items[id];
        if (!uses[id]) continue;
        if (fi__is_given(node)) {
            tensors[id] = node->primitive == FI__INPUT ? slots[node->as.slot] : node->data;
            continue;
        }
        const void **in = FI__NEW(job, const void *, node->input_count);
        for (int i = 0; i < node->input_count; i++) in[i] = tensors[node->inputs[i]->id];
        clock_t start = seconds ? clock() : 0;
        const char *outer_subject = job->subject;
        if (node->origin) job->subject = fi__first_origin(node->origin)->subject;
        tensors[id] = fi__reference_node(job, node, in);
        job->subject = outer_subject;
        if (seconds) seconds[id] += (double)(clock() - start) / CLOCKS_PER_SEC;
        for (int i = 0; i < node->input_count; i++)
            fi__drop_use(job, node->inputs[i], uses, tensors);
    }
    FI__EACH (fi__output, output, g->outputs) {
        fi__value node = output->value;
        slots[output->slot] =
            FI__COPY(job, &job->scratch, char, tensors[node->id], fi__bytes(node));
        fi__drop_use(job, node, uses, tensors);
    }
}

const void *fi__evaluate_constant(fi__job *job, fi__value value) {
    if (value->primitive == FI__CONSTANT) return value->data;
    /* In a graph of its own, the cost is that of the expression, however large its home is. */
    fi__graph *g = fi__graph_create(job);
    const void *result = NULL;
    fi__add_output(g, fi__transplant(g, value), 0);
    fi__evaluate_graph(g, &result, NULL);
    return result;
}
#line 1 "src/reference/scalar.c"
/* What each op of a MAP does to one element. */


#include <math.h>

static double fi__apply_to_reals(fi__op op, double a, double b) {
    switch (op) {
    case FI__NEG: return -a;
    case FI__ABS: return fabs(a);
    case FI__FLOOR: return floor(a);
    case FI__CEIL: return ceil(a);
    case FI__ROUND: return nearbyint(a);
    case FI__ROUND_TF32:
        return isnormal(a) ? ldexp(round(ldexp(a, 10 - ilogb(a))), ilogb(a) - 10) : a;
    case FI__SQRT: return sqrt(a);
    case FI__EXP: return exp(a);
    case FI__EXPM1: return expm1(a);
    case FI__LOG: return log(a);
    case FI__LOG1P: return log1p(a);
    case FI__SIN: return sin(a);
    case FI__COS: return cos(a);
    case FI__ASIN: return asin(a);
    case FI__ACOS: return acos(a);
    case FI__ATAN: return atan(a);
    case FI__TANH: return tanh(a);
    case FI__SIGMOID: return 1 / (1 + exp(-a));
    case FI__ERF: return erf(a);
    case FI__ADD: return a + b;
    case FI__SUB: return a - b;
    case FI__MUL: return a * b;
    case FI__DIV: return a / b;
    case FI__REM: return fmod(a, b);
    case FI__POW: return pow(a, b);
    case FI__MIN: return a < b || isnan(a) ? a : b;
    case FI__MAX: return a > b || isnan(a) ? a : b;
    case FI__EQUAL: return a == b;
    case FI__LESS: return a < b;
    case FI__LESS_EQUAL: return a <= b;
    default: return NAN; /* fi__map lets no other op take floats */
    }
}

/* Half of the result of Philox 4x32 with ten rounds (Salmon et al., 2011). */
static uint64_t fi__random_bits(uint64_t key, uint64_t counter) {
    uint32_t a = (uint32_t)counter, b = (uint32_t)(counter >> 32), c = 0, d = 0;
    uint32_t k0 = (uint32_t)key, k1 = (uint32_t)(key >> 32);
    for (int round = 0; round < 10; round++, k0 += 0x9e3779b9u, k1 += 0xbb67ae85u) {
        uint64_t first = (uint64_t)a * 0xd2511f53u, second = (uint64_t)c * 0xcd9e8d57u;
        a = (uint32_t)(second >> 32) ^ b ^ k0;
        b = (uint32_t)second;
        c = (uint32_t)(first >> 32) ^ d ^ k1;
        d = (uint32_t)first;
    }
    return a | (uint64_t)b << 32;
}

/* On bit patterns, since unsigned arithmetic wraps where signed arithmetic is undefined. */
static uint64_t fi__apply_to_integers(fi__op op, fi_type type, uint64_t a, uint64_t b) {
    bool is_signed = fi__is_signed_integer(type);
    bool a_negative = is_signed && (int64_t)a < 0, b_negative = is_signed && (int64_t)b < 0;
    bool is_less = a_negative == b_negative ? a < b : a_negative;
    uint64_t a_size = a_negative ? 0 - a : a, b_size = b_negative ? 0 - b : b;
    uint64_t sign_fill = a_negative ? UINT64_MAX : 0;
    switch (op) {
    case FI__NEG: return 0 - a;
    case FI__ABS: return a_size;
    case FI__NOT: return type == FI_BOOL ? !a : ~a;
    case FI__ADD: return a + b;
    case FI__SUB: return a - b;
    case FI__MUL: return a * b;
    case FI__DIV: return !b ? 0 : a_negative == b_negative ? a_size / b_size : 0 - a_size / b_size;
    case FI__REM: return !b ? 0 : a_negative ? 0 - a_size % b_size : a_size % b_size;
    case FI__MIN: return is_less ? a : b;
    case FI__MAX: return is_less ? b : a;
    case FI__AND: return a & b;
    case FI__OR: return a | b;
    case FI__XOR: return a ^ b;
    case FI__SHIFT_LEFT: return b < 64 ? a << b : 0;
    case FI__SHIFT_RIGHT: return (b < 64 ? (a ^ sign_fill) >> b : 0) ^ sign_fill;
    case FI__RANDOM: return fi__random_bits(a, b);
    case FI__EQUAL: return a == b;
    case FI__LESS: return is_less;
    case FI__LESS_EQUAL: return is_less || a == b;
    default: return 0; /* fi__map lets no other op take integers */
    }
}

fi__number fi__apply_op(fi__op op, fi_type type, const fi__number *operands) {
    if (op == FI__WHERE) return operands[operands[0].integer ? 1 : 2];
    const fi__op_info *info = fi__describe_op(op);
    fi__number a = operands[0], b = operands[info->operands - 1], result;
    if (!fi__is_float(type))
        result.integer =
            (int64_t)fi__apply_to_integers(op, type, (uint64_t)a.integer, (uint64_t)b.integer);
    else if (info->gives_bool) result.integer = fi__apply_to_reals(op, a.real, b.real) != 0;
    else result.real = fi__apply_to_reals(op, a.real, b.real);
    return result;
}
#line 1 "src/reference/sequences.c"




void fi__reference_scan(fi__value node, const void *const *in, void *out) {
    int64_t length = fi__dim(node, node->as.scan.axis);
    int64_t width = fi__span(&node->shape, node->as.scan.axis + 1, fi__rank(node));
    for (int64_t line = 0, lines = fi__count(node) / length; line < lines; line++) {
        fi__number operands[] = {fi__reduce_identity(node->as.scan.op, node->type), {0}};
        for (int64_t step = 0; step < length; step++) {
            int64_t at = (line / width * length + step) * width + line % width;
            operands[1] = fi__read_number(node->type, in[0], at);
            operands[0] = fi__apply_op(node->as.scan.op, node->type, operands);
            fi__write_number(node->type, out, at, operands[0]);
        }
    }
}

static int64_t fi__scattered_row(fi__job *job, fi__value node, const void *indices, int64_t i) {
    fi__number index = fi__read_number(node->inputs[1]->type, indices, i);
    return fi__checked_index(job, index, fi__dim(node, 0));
}

static void fi__replace_rows(fi__job *job, fi__value node, const void *const *in, void *out) {
    size_t row_bytes = (size_t)fi__dim(node, 1) * fi_type_size(node->type);
    memcpy(out, in[0], fi__bytes(node));
    for (int64_t i = 0; i < fi__dim(node->inputs[1], 0); i++)
        memcpy((char *)out + (size_t)fi__scattered_row(job, node, in[1], i) * row_bytes,
               (const char *)in[2] + (size_t)i * row_bytes, row_bytes);
}

/* The totals are rounded only once. */
static void fi__join_rows(fi__job *job, fi__value node, const void *const *in, void *out) {
    int64_t count = fi__count(node), width = fi__dim(node, 1);
    fi__number *totals =
        (fi__number *)fi__allocate_block(job, &job->scratch, (size_t)count * sizeof *totals);
    for (int64_t i = 0; i < count; i++) totals[i] = fi__read_number(node->type, in[0], i);
    for (int64_t i = 0, updates = fi__count(node->inputs[2]); i < updates; i++) {
        fi__number *total =
            &totals[fi__scattered_row(job, node, in[1], i / width) * width + i % width];
        fi__number operands[] = {*total, fi__read_number(node->type, in[2], i)};
        *total = fi__apply_op(node->as.op, node->type, operands);
    }
    for (int64_t i = 0; i < count; i++) fi__write_number(node->type, out, i, totals[i]);
    fi__release_block(job->options, &job->scratch, totals);
}

void fi__reference_scatter(fi__job *job, fi__value node, const void *const *in, void *out) {
    if (node->as.op == FI__REPLACE) fi__replace_rows(job, node, in, out);
    else fi__join_rows(job, node, in, out);
}
#line 1 "src/import/activations.c"
/* Activations that take more than one op. */
#line 1 "src/import/operator.h"
/* What an ONNX operator is to the importer: a row in its family's table, and a lowering. */
#ifndef FI__OPERATOR_H
#define FI__OPERATOR_H




typedef struct fi__trim {
    fi__value length; /* one int64: how much of `axis` is real; NULL for all */
    int axis;
} fi__trim;

/* One ONNX node, as its lowering sees it. */
typedef struct fi__onnx_call {
    fi__job *job;
    struct fi__importer *importer;
    const onnx_node *node;
    int position; /* tells apart the nodes of a segment, and the iterations of each */
    int opset, variant;
    fi__value *in;  /* NULL for each optional input that is left out */
    fi__value *out; /* a lowering returns the first, and sets the rest here */
    /* By output. Where the data decide a size, give the longest result and set this. */
    fi__trim *trims;
    int input_count, output_count;
    bool shapes_vary; /* the model may be lowered again, for other shapes */
} fi__onnx_call;

#define FI__NEWEST_OPSET 28
#define FI__VARIADIC INT32_MAX
#define FI__KNOWN(input) (1u << (input))

typedef struct fi__operator {
    const char *name;
    fi__value (*lower)(fi__graph *g, const fi__onnx_call *call);
    int variant; /* tells apart the operators that share a lowering */
    int since;   /* the first opset that it covers; a later row of the same name takes over */
    int min_inputs, max_inputs, max_outputs;
    /* The inputs whose values decide shapes. The lowering gets each as a small CONSTANT. */
    unsigned known;
    /* Every attribute that we implement, with spaces between. Loading checks nodes against it.
         name:int   name:float   name:string   name:tensor   name:ints   name:floats
         name:size  name:sizes   at least 1, and at most FI__MAX_ELEMENTS
         name:margins            the same, but from 0
         name:type               an fi_type
         name:graph  name:type_proto
         name=a|b                one of these strings or integers
       A leading ! marks a required one. */
    const char *attributes;
} fi__operator;

/* ---- The families. Each stores the length of its table in `count`. ---- */

FI__LIB const fi__operator *fi__arithmetic_operators(int *count);
FI__LIB const fi__operator *fi__activation_operators(int *count);
FI__LIB const fi__operator *fi__reduction_operators(int *count);
FI__LIB const fi__operator *fi__normalization_operators(int *count);
FI__LIB const fi__operator *fi__product_operators(int *count);
FI__LIB const fi__operator *fi__window_operators(int *count);
FI__LIB const fi__operator *fi__generator_operators(int *count);
FI__LIB const fi__operator *fi__shape_operators(int *count);
FI__LIB const fi__operator *fi__selection_operators(int *count);
FI__LIB const fi__operator *fi__resize_operators(int *count);
FI__LIB const fi__operator *fi__random_operators(int *count);
FI__LIB const fi__operator *fi__quantization_operators(int *count);
FI__LIB const fi__operator *fi__signal_operators(int *count);
FI__LIB const fi__operator *fi__sampling_operators(int *count);
FI__LIB const fi__operator *fi__transformer_operators(int *count);
FI__LIB const fi__operator *fi__loss_operators(int *count);
FI__LIB const fi__operator *fi__ngram_operators(int *count);
FI__LIB const fi__operator *fi__ordering_operators(int *count);
FI__LIB const fi__operator *fi__recurrent_operators(int *count);
FI__LIB const fi__operator *fi__sequence_operators(int *count);
FI__LIB const fi__operator *fi__control_operators(int *count);
/* Each of those by number, and then NULL. */
FI__LIB const fi__operator *fi__operator_family(int family, int *count);

/* ---- importer.c ---- */

/* The random state (see import.h) with its count raised, which the segment also writes back. */
FI__LIB fi__value fi__advanced_random_state(struct fi__importer *im);

/* ---- operator.c: reading a node's attributes and known inputs ---- */

/* Fails with FI_ERROR_MODEL. */
#define FI__REQUIRE(call, condition, ...)                                                          \
    ((condition) ? (void)0 : fi__fail((call)->job, FI_ERROR_MODEL, __VA_ARGS__))

typedef struct fi__integers {
    const int64_t *items; /* NULL if the node gives no list at all */
    int count;
} fi__integers;

FI__LIB int64_t fi__int_attribute(const fi__onnx_call *call, const char *name, int64_t fallback);
FI__LIB double fi__float_attribute(const fi__onnx_call *call, const char *name, double fallback);
FI__LIB const char *fi__string_attribute(const fi__onnx_call *call, const char *name,
                                         const char *fallback);
FI__LIB bool fi__attribute_is(const fi__onnx_call *call, const char *name, const char *string);
FI__LIB fi__integers fi__ints_attribute(const fi__onnx_call *call, const char *name);

/* Later opsets turned many attributes into inputs. These two take whichever the node has. */
FI__LIB fi__integers fi__known_integers(const fi__onnx_call *call, int input, const char *name);
/* NULL if it has neither. The floats of an attribute are cast to `type`. */
FI__LIB fi__value fi__input_or_attribute(fi__graph *g, const fi__onnx_call *call, int input,
                                         const char *name, fi_type type);
/* The only element of a known input, cast to `type`. */
FI__LIB fi__number fi__known_number(const fi__onnx_call *call, int input, fi_type type);

/* All three check the range, and count negative axes from the end. */
FI__LIB int fi__resolve_axis(const fi__onnx_call *call, int64_t axis, int rank);
FI__LIB int fi__axis_attribute(const fi__onnx_call *call, int64_t fallback, int rank);
/* Distinct axes, in the order given. With no list at all, every axis. */
FI__LIB fi__ints fi__resolve_axes(const fi__onnx_call *call, fi__integers axes, int rank);

FI__LIB unsigned fi__axis_mask(fi__ints axes);
static inline unsigned fi__axes_from(int first, int rank) { return (1u << rank) - (1u << first); }

/* Of two sizes. Fails past FI__MAX_ELEMENTS. */
FI__LIB int64_t fi__checked_product(const fi__onnx_call *call, int64_t a, int64_t b);
/* Declares that the rest of this lowering builds on the shape of `x`, and so makes no weights. */
FI__LIB void fi__depend_on_shape(fi__graph *g, const fi__onnx_call *call, fi__value x);

/* ---- operator.c: expressions that the families share ---- */

static inline fi__value fi__with_scalar(fi__graph *g, fi__op op, fi__value x, double value) {
    return fi__binary(g, op, x, fi__scalar(g, x->type, value));
}
static inline fi__value fi__plus(fi__graph *g, fi__value x, double term) {
    return term == 0 ? x : fi__with_scalar(g, FI__ADD, x, term);
}
static inline fi__value fi__times(fi__graph *g, fi__value x, double factor) {
    return factor == 1 ? x : fi__with_scalar(g, FI__MUL, x, factor);
}
static inline fi__value fi__over(fi__graph *g, fi__value x, double divisor) {
    return divisor == 1 ? x : fi__with_scalar(g, FI__DIV, x, divisor);
}
static inline fi__value fi__clamp(fi__graph *g, fi__value x, double low, double high) {
    return fi__with_scalar(g, FI__MIN, fi__with_scalar(g, FI__MAX, x, low), high);
}
static inline fi__value fi__reciprocal(fi__graph *g, fi__value x) {
    return fi__div(g, fi__scalar(g, x->type, 1), x);
}
static inline fi__value fi__is_below(fi__graph *g, fi__value x, double value) {
    return fi__with_scalar(g, FI__LESS, x, value);
}
static inline fi__value fi__is_above(fi__graph *g, fi__value x, double value) {
    return fi__binary(g, FI__LESS, fi__scalar(g, x->type, value), x);
}
static inline fi__value fi__is_nan(fi__graph *g, fi__value x) {
    return fi__unary(g, FI__NOT, fi__binary(g, FI__EQUAL, x, x));
}

/* Borrows the data of an initializer or an attribute. */
FI__LIB fi__value fi__tensor_constant(fi__graph *g, const onnx_tensor *tensor);
/* `x` in a type fit for statistics: halves as float32, and integers as float64. */
FI__LIB fi__value fi__widened(fi__graph *g, fi__value x);
/* Uses POW only where products and square roots will not do. */
FI__LIB fi__value fi__power(fi__graph *g, fi__value x, double exponent);
FI__LIB fi__value fi__mean_over(fi__graph *g, fi__value x, unsigned axes);
/* The p-th root of the sum of the p-th powers of the magnitudes. */
FI__LIB fi__value fi__lp_norm(fi__graph *g, fi__value x, unsigned axes, double p);
FI__LIB fi__value fi__drop_axes(fi__graph *g, fi__value x, unsigned axes);

/* The cheaper of int32 and int64 that leaves room for sums of a few numbers up to `limit`. */
static inline fi_type fi__index_type(int64_t limit) { return limit < 1 << 28 ? FI_I32 : FI_I64; }
/* 0, 1, 2... along `axis` of a tensor of `rank` axes. */
FI__LIB fi__value fi__iota_along(fi__graph *g, fi_type type, int64_t count, int axis, int rank);
/* Makes each axis counts[axis] times as long, by repeating each element or else the whole axis. */
FI__LIB fi__value fi__repeat(fi__graph *g, fi__value x, const int64_t *counts, bool each_element);

#endif
#line 3 "src/import/activations.c"

#include <math.h>

static fi__value fi__import_relu(fi__graph *g, const fi__onnx_call *call) {
    return fi__with_scalar(g, FI__MAX, call->in[0], 0);
}

static fi__value fi__import_leaky_relu(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    double alpha = fi__float_attribute(call, "alpha", 0.01f);
    return fi__where(g, fi__is_below(g, x, 0), fi__times(g, x, alpha), x);
}

static fi__value fi__import_prelu(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    return fi__where(g, fi__is_below(g, x, 0), fi__mul(g, x, call->in[1]), x);
}

static fi__value fi__import_thresholded_relu(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    double alpha = fi__float_attribute(call, "alpha", 1);
    return fi__where(g, fi__is_above(g, x, alpha), x, fi__scalar(g, x->type, 0));
}

static fi__value fi__import_shrink(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    double bias = fi__float_attribute(call, "bias", 0),
           edge = fi__float_attribute(call, "lambd", 0.5);
    fi__value y =
        fi__where(g, fi__is_above(g, x, edge), fi__plus(g, x, -bias), fi__scalar(g, x->type, 0));
    y = fi__where(g, fi__is_below(g, x, -edge), fi__plus(g, x, bias), y);
    return fi__cast(g, y, call->in[0]->type);
}

/* x, but alpha * (exp(x / width) - 1) below 0. */
static fi__value fi__exponential_unit(fi__graph *g, fi__value x, double alpha, double width) {
    fi__value tail = fi__times(g, fi__unary(g, FI__EXPM1, fi__over(g, x, width)), alpha);
    return fi__where(g, fi__is_below(g, x, 0), tail, x);
}

static fi__value fi__import_elu(fi__graph *g, const fi__onnx_call *call) {
    return fi__exponential_unit(g, call->in[0], fi__float_attribute(call, "alpha", 1), 1);
}

static fi__value fi__import_celu(fi__graph *g, const fi__onnx_call *call) {
    double alpha = fi__float_attribute(call, "alpha", 1);
    return fi__exponential_unit(g, call->in[0], alpha, alpha);
}

static fi__value fi__import_selu(fi__graph *g, const fi__onnx_call *call) {
    double alpha = fi__float_attribute(call, "alpha", 1.6732632423543772);
    double gamma = fi__float_attribute(call, "gamma", 1.0507009873554805);
    return fi__times(g, fi__exponential_unit(g, call->in[0], alpha, 1), gamma);
}

static fi__value fi__hard_sigmoid(fi__graph *g, fi__value x, double alpha, double beta) {
    return fi__clamp(g, fi__plus(g, fi__times(g, x, alpha), beta), 0, 1);
}

static fi__value fi__import_hard_sigmoid(fi__graph *g, const fi__onnx_call *call) {
    return fi__hard_sigmoid(g, call->in[0], fi__float_attribute(call, "alpha", 0.2f),
                            fi__float_attribute(call, "beta", 0.5));
}

static fi__value fi__import_hard_swish(fi__graph *g, const fi__onnx_call *call) {
    return fi__mul(g, call->in[0], fi__hard_sigmoid(g, call->in[0], 1.0 / 6, 0.5));
}

static fi__value fi__import_swish(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    double alpha = fi__float_attribute(call, "alpha", 1);
    return fi__mul(g, x, fi__unary(g, FI__SIGMOID, fi__times(g, x, alpha)));
}

static fi__value fi__import_swiglu(fi__graph *g, const fi__onnx_call *call) {
    return fi__mul(g, fi__import_swish(g, call), call->in[1]);
}

static fi__value fi__import_softsign(fi__graph *g, const fi__onnx_call *call) {
    return fi__div(g, call->in[0], fi__plus(g, fi__unary(g, FI__ABS, call->in[0]), 1));
}

static fi__value fi__import_softplus(fi__graph *g, const fi__onnx_call *call) {
    /* exp(x) overflows above 88; this form never exceeds exp(0). */
    fi__value decay =
        fi__unary(g, FI__EXP, fi__unary(g, FI__NEG, fi__unary(g, FI__ABS, call->in[0])));
    return fi__add(g, fi__import_relu(g, call), fi__unary(g, FI__LOG1P, decay));
}

static fi__value fi__import_mish(fi__graph *g, const fi__onnx_call *call) {
    return fi__mul(g, call->in[0], fi__unary(g, FI__TANH, fi__import_softplus(g, call)));
}

static fi__value fi__import_gelu(fi__graph *g, const fi__onnx_call *call) {
    const double pi = 3.141592653589793;
    fi__value x = fi__widened(g, call->in[0]), curve;
    if (fi__attribute_is(call, "approximate", "tanh")) {
        fi__value cubic = fi__add(g, x, fi__times(g, fi__power(g, x, 3), 0.044715));
        curve = fi__unary(g, FI__TANH, fi__times(g, cubic, sqrt(2 / pi)));
    } else {
        curve = fi__unary(g, FI__ERF, fi__times(g, x, sqrt(0.5)));
    }
    return fi__cast(g, fi__mul(g, fi__times(g, x, 0.5), fi__plus(g, curve, 1)), call->in[0]->type);
}

const fi__operator *fi__activation_operators(int *count) {
    static const fi__operator rows[] = {
        {"Relu", fi__import_relu, 0, 1, 1, 1, 1, 0, ""},
        {"LeakyRelu", fi__import_leaky_relu, 0, 1, 1, 1, 1, 0, "alpha:float"},
        {"PRelu", fi__import_prelu, 0, 7, 2, 2, 1, 0, ""},
        {"ThresholdedRelu", fi__import_thresholded_relu, 0, 1, 1, 1, 1, 0, "alpha:float"},
        {"Shrink", fi__import_shrink, 0, 9, 1, 1, 1, 0, "bias:float lambd:float"},
        {"Elu", fi__import_elu, 0, 1, 1, 1, 1, 0, "alpha:float"},
        {"Celu", fi__import_celu, 0, 12, 1, 1, 1, 0, "alpha:float"},
        {"Selu", fi__import_selu, 0, 6, 1, 1, 1, 0, "alpha:float gamma:float"},
        {"HardSigmoid", fi__import_hard_sigmoid, 0, 1, 1, 1, 1, 0, "alpha:float beta:float"},
        {"HardSwish", fi__import_hard_swish, 0, 14, 1, 1, 1, 0, ""},
        {"Swish", fi__import_swish, 0, 24, 1, 1, 1, 0, "alpha:float"},
        {"SwiGLU", fi__import_swiglu, 0, 28, 2, 2, 1, 0, "alpha:float"},
        {"Softsign", fi__import_softsign, 0, 1, 1, 1, 1, 0, ""},
        {"Softplus", fi__import_softplus, 0, 1, 1, 1, 1, 0, ""},
        {"Mish", fi__import_mish, 0, 18, 1, 1, 1, 0, ""},
        {"Gelu", fi__import_gelu, 0, 20, 1, 1, 1, 0, "approximate=none|tanh"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/arithmetic.c"
/* Arithmetic, comparison, logic and casts. */


#line 1 "src/import/codes.h"
/* The 8-bit floats and the 4-bit types, to and from numbers that kernels can compute with. */
#ifndef FI__CODES_H
#define FI__CODES_H



/* A code as float32. Any other value is returned as it is. */
FI__LIB fi__value fi__decoded(fi__graph *g, fi__value x);
/* ONNX's Cast, between any two types. `saturates` only concerns a result that is an 8-bit float. */
FI__LIB fi__value fi__convert(fi__graph *g, fi__value x, fi_type type, bool saturates);
/* Borrows `data`, which holds two elements in each byte, the first in the low half. */
FI__LIB fi__value fi__unpack_nibbles(fi__graph *g, fi_type type, const fi__shape *shape,
                                     const void *data);

#endif
#line 5 "src/import/arithmetic.c"


#include <math.h>

/* ---- One op of a MAP, which is the variant ---- */

static fi__value fi__import_unary(fi__graph *g, const fi__onnx_call *call) {
    return fi__unary(g, (fi__op)call->variant, call->in[0]);
}

/* Binary operators, and the variadic ones. */
static fi__value fi__import_chain(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = call->in[0];
    for (int i = 1; i < call->input_count; i++)
        y = fi__binary(g, (fi__op)call->variant, y, call->in[i]);
    return y;
}

static fi__value fi__import_swapped(fi__graph *g, const fi__onnx_call *call) {
    return fi__binary(g, (fi__op)call->variant, call->in[1], call->in[0]);
}

static fi__value fi__import_where(fi__graph *g, const fi__onnx_call *call) {
    return fi__where(g, call->in[0], call->in[1], call->in[2]);
}

static fi__value fi__import_bit_shift(fi__graph *g, const fi__onnx_call *call) {
    FI__REQUIRE(call, call->in[0]->type != FI_BOOL, "cannot shift bool");
    fi__op op = fi__attribute_is(call, "direction", "LEFT") ? FI__SHIFT_LEFT : FI__SHIFT_RIGHT;
    return fi__binary(g, op, call->in[0], call->in[1]);
}

/* ---- Casts ---- */

/* The variant is true for CastLike. */
static fi__value fi__import_cast(fi__graph *g, const fi__onnx_call *call) {
    fi_type type =
        call->variant ? call->in[1]->type : (fi_type)fi__int_attribute(call, "to", FI_NO_TYPE);
    return fi__convert(g, call->in[0], type, fi__int_attribute(call, "saturate", 1) != 0);
}

static fi__value fi__import_bit_cast(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi_type type = (fi_type)fi__int_attribute(call, "to", FI_NO_TYPE);
    FI__REQUIRE(call, onnx_element_bits(x->type) == onnx_element_bits(type),
                "%s and %s differ in width", fi_type_name(x->type), fi_type_name(type));
    /* A kernel may hold a half as float32. The cast back tells it which half that was. */
    if (fi__is_half(x->type)) x = fi__cast(g, fi__cast(g, x, FI_F32), x->type);
    return fi__bitcast(g, x, type);
}

/* ---- Arithmetic ---- */

static fi__value fi__import_mean(fi__graph *g, const fi__onnx_call *call) {
    fi__value sum = fi__widened(g, call->in[0]);
    for (int i = 1; i < call->input_count; i++) sum = fi__add(g, sum, fi__widened(g, call->in[i]));
    return fi__cast(g, fi__over(g, sum, call->input_count), call->in[0]->type);
}

static fi__value fi__import_reciprocal(fi__graph *g, const fi__onnx_call *call) {
    return fi__reciprocal(g, call->in[0]);
}

static fi__value fi__import_sign(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__value otherwise = fi__where(g, fi__is_below(g, x, 0), fi__scalar(g, x->type, -1), x);
    return fi__where(g, fi__is_above(g, x, 0), fi__scalar(g, x->type, 1), otherwise);
}

static fi__value fi__import_mod(fi__graph *g, const fi__onnx_call *call) {
    fi__value divisor = call->in[1], rest = fi__binary(g, FI__REM, call->in[0], divisor);
    if (fi__int_attribute(call, "fmod", 0)) return rest;
    /* The result takes the sign of the divisor, even where it is zero. */
    fi__value is_negative = fi__is_below(g, divisor, 0), size = fi__unary(g, FI__ABS, rest);
    fi__value opposes =
        fi__where(g, is_negative, fi__is_above(g, rest, 0), fi__is_below(g, rest, 0));
    fi__value agreeing = fi__where(g, is_negative, fi__unary(g, FI__NEG, size), size);
    return fi__where(g, opposes, fi__add(g, rest, divisor), agreeing);
}

/* The one number that fills `x`, or NaN. Exporters often put a Cast after such a constant. */
static double fi__uniform_exponent(fi__job *job, fi__value x) {
    while (fi__is_view(x)) x = x->inputs[0];
    fi__value source = fi__is_map(x, FI__CAST) ? x->inputs[0] : x;
    if (source->primitive != FI__CONSTANT || fi__count(x) != 1) return NAN;
    fi__number number = fi__read_number(x->type, fi__evaluate_constant(job, x), 0);
    return fi__convert_number(number, x->type, FI_F64).real;
}

static fi__value fi__import_pow(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], exponent = call->in[1];
    fi__shape shape = fi__broadcast_shapes(g->job, &x->shape, &exponent->shape);
    double uniform = fi__uniform_exponent(g->job, exponent);
    if (uniform == 2 || uniform == 3) return fi__broadcast(g, fi__power(g, x, uniform), &shape);
    fi__value base = fi__widened(g, x);
    fi__value y = isnan(uniform) ? fi__binary(g, FI__POW, base, fi__cast(g, exponent, base->type))
                                 : fi__broadcast(g, fi__power(g, base, uniform), &shape);
    /* POW may fall just short of a whole result, which the cast would then truncate. */
    if (!fi__is_float(x->type) && !fi__is_float(exponent->type)) y = fi__unary(g, FI__ROUND, y);
    return fi__cast(g, y, x->type);
}

static fi__value fi__import_clip(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = call->in[0];
    fi__value low = fi__input_or_attribute(g, call, 1, "min", y->type);
    fi__value high = fi__input_or_attribute(g, call, 2, "max", y->type);
    if (low) y = fi__binary(g, FI__MAX, y, low);
    return high ? fi__binary(g, FI__MIN, y, high) : y;
}

static fi__value fi__import_is_nan(fi__graph *g, const fi__onnx_call *call) {
    return fi__is_nan(g, fi__decoded(g, call->in[0]));
}

static fi__value fi__import_is_inf(fi__graph *g, const fi__onnx_call *call) {
    /* Nothing equals NaN. */
    double high = fi__int_attribute(call, "detect_positive", 1) ? INFINITY : NAN;
    double low = fi__int_attribute(call, "detect_negative", 1) ? -INFINITY : NAN;
    fi__value x = fi__decoded(g, call->in[0]);
    return fi__binary(g, FI__OR, fi__with_scalar(g, FI__EQUAL, x, high),
                      fi__with_scalar(g, FI__EQUAL, x, low));
}

/* ---- Trigonometry, in forms that stay accurate near 0 ---- */

static fi__value fi__import_tan(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    fi__value y = fi__div(g, fi__unary(g, FI__SIN, x), fi__unary(g, FI__COS, x));
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_sinh(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    fi__value twice =
        fi__sub(g, fi__unary(g, FI__EXPM1, x), fi__unary(g, FI__EXPM1, fi__unary(g, FI__NEG, x)));
    return fi__cast(g, fi__times(g, twice, 0.5), call->in[0]->type);
}

static fi__value fi__import_cosh(fi__graph *g, const fi__onnx_call *call) {
    fi__value growth = fi__unary(g, FI__EXP, fi__unary(g, FI__ABS, fi__widened(g, call->in[0])));
    fi__value twice = fi__add(g, growth, fi__reciprocal(g, growth));
    return fi__cast(g, fi__times(g, twice, 0.5), call->in[0]->type);
}

static fi__value fi__import_asinh(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]), size = fi__unary(g, FI__ABS, x);
    /* log(|x| + sqrt(x^2 + 1)), less log(1 + |x|), in terms of 1 / |x| so that nothing overflows.
     */
    fi__value inverse = fi__reciprocal(g, size);
    fi__value root = fi__unary(g, FI__SQRT, fi__plus(g, fi__mul(g, inverse, inverse), 1));
    fi__value rest =
        fi__reciprocal(g, fi__mul(g, fi__add(g, root, inverse), fi__plus(g, inverse, 1)));
    fi__value y = fi__add(g, fi__unary(g, FI__LOG1P, size), fi__unary(g, FI__LOG1P, rest));
    y = fi__where(g, fi__is_below(g, x, 0), fi__unary(g, FI__NEG, y), y);
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_acosh(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]), excess = fi__plus(g, x, -1);
    fi__value root =
        fi__mul(g, fi__unary(g, FI__SQRT, excess), fi__unary(g, FI__SQRT, fi__plus(g, x, 1)));
    return fi__cast(g, fi__unary(g, FI__LOG1P, fi__add(g, excess, root)), call->in[0]->type);
}

static fi__value fi__import_atanh(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    fi__value twice =
        fi__sub(g, fi__unary(g, FI__LOG1P, x), fi__unary(g, FI__LOG1P, fi__unary(g, FI__NEG, x)));
    return fi__cast(g, fi__times(g, twice, 0.5), call->in[0]->type);
}

/* round_mode only concerns float8e8m0, which is refused wherever it appears. */
#define FI__FLOAT8_ATTRIBUTES "saturate=0|1 round_mode=up|down|nearest"

const fi__operator *fi__arithmetic_operators(int *count) {
    static const fi__operator rows[] = {
        {"Abs", fi__import_unary, FI__ABS, 1, 1, 1, 1, 0, ""},
        {"Neg", fi__import_unary, FI__NEG, 1, 1, 1, 1, 0, ""},
        {"Floor", fi__import_unary, FI__FLOOR, 1, 1, 1, 1, 0, ""},
        {"Ceil", fi__import_unary, FI__CEIL, 1, 1, 1, 1, 0, ""},
        {"Round", fi__import_unary, FI__ROUND, 11, 1, 1, 1, 0, ""},
        {"Sqrt", fi__import_unary, FI__SQRT, 1, 1, 1, 1, 0, ""},
        {"Exp", fi__import_unary, FI__EXP, 1, 1, 1, 1, 0, ""},
        {"Log", fi__import_unary, FI__LOG, 1, 1, 1, 1, 0, ""},
        {"Sin", fi__import_unary, FI__SIN, 7, 1, 1, 1, 0, ""},
        {"Cos", fi__import_unary, FI__COS, 7, 1, 1, 1, 0, ""},
        {"Asin", fi__import_unary, FI__ASIN, 7, 1, 1, 1, 0, ""},
        {"Acos", fi__import_unary, FI__ACOS, 7, 1, 1, 1, 0, ""},
        {"Atan", fi__import_unary, FI__ATAN, 7, 1, 1, 1, 0, ""},
        {"Tanh", fi__import_unary, FI__TANH, 1, 1, 1, 1, 0, ""},
        {"Sigmoid", fi__import_unary, FI__SIGMOID, 1, 1, 1, 1, 0, ""},
        {"Erf", fi__import_unary, FI__ERF, 9, 1, 1, 1, 0, ""},
        {"Not", fi__import_unary, FI__NOT, 1, 1, 1, 1, 0, ""},
        {"BitwiseNot", fi__import_unary, FI__NOT, 18, 1, 1, 1, 0, ""},
        {"Add", fi__import_chain, FI__ADD, 7, 2, 2, 1, 0, ""},
        {"Sub", fi__import_chain, FI__SUB, 7, 2, 2, 1, 0, ""},
        {"Mul", fi__import_chain, FI__MUL, 7, 2, 2, 1, 0, ""},
        {"Div", fi__import_chain, FI__DIV, 7, 2, 2, 1, 0, ""},
        {"And", fi__import_chain, FI__AND, 7, 2, 2, 1, 0, ""},
        {"Or", fi__import_chain, FI__OR, 7, 2, 2, 1, 0, ""},
        {"Xor", fi__import_chain, FI__XOR, 7, 2, 2, 1, 0, ""},
        {"BitwiseAnd", fi__import_chain, FI__AND, 18, 2, 2, 1, 0, ""},
        {"BitwiseOr", fi__import_chain, FI__OR, 18, 2, 2, 1, 0, ""},
        {"BitwiseXor", fi__import_chain, FI__XOR, 18, 2, 2, 1, 0, ""},
        {"Equal", fi__import_chain, FI__EQUAL, 7, 2, 2, 1, 0, ""},
        {"Less", fi__import_chain, FI__LESS, 7, 2, 2, 1, 0, ""},
        {"LessOrEqual", fi__import_chain, FI__LESS_EQUAL, 12, 2, 2, 1, 0, ""},
        {"Greater", fi__import_swapped, FI__LESS, 7, 2, 2, 1, 0, ""},
        {"GreaterOrEqual", fi__import_swapped, FI__LESS_EQUAL, 12, 2, 2, 1, 0, ""},
        {"Sum", fi__import_chain, FI__ADD, 1, 1, FI__VARIADIC, 1, 0, ""},
        {"Min", fi__import_chain, FI__MIN, 1, 1, FI__VARIADIC, 1, 0, ""},
        {"Max", fi__import_chain, FI__MAX, 1, 1, FI__VARIADIC, 1, 0, ""},
        {"Mean", fi__import_mean, 0, 1, 1, FI__VARIADIC, 1, 0, ""},
        {"Where", fi__import_where, 0, 9, 3, 3, 1, 0, ""},
        {"BitShift", fi__import_bit_shift, 0, 11, 2, 2, 1, 0, "!direction=LEFT|RIGHT"},
        {"BitCast", fi__import_bit_cast, 0, 26, 1, 1, 1, 0, "!to:type"},
        {"Cast", fi__import_cast, false, 6, 1, 1, 1, 0, "!to:type " FI__FLOAT8_ATTRIBUTES},
        {"CastLike", fi__import_cast, true, 15, 2, 2, 1, 0, FI__FLOAT8_ATTRIBUTES},
        {"Reciprocal", fi__import_reciprocal, 0, 1, 1, 1, 1, 0, ""},
        {"Sign", fi__import_sign, 0, 9, 1, 1, 1, 0, ""},
        {"Mod", fi__import_mod, 0, 10, 2, 2, 1, 0, "fmod=0|1"},
        {"Pow", fi__import_pow, 0, 7, 2, 2, 1, 0, ""},
        {"Clip", fi__import_clip, 0, 1, 1, 3, 1, 0, "min:float max:float"},
        {"IsNaN", fi__import_is_nan, 0, 9, 1, 1, 1, 0, ""},
        {"IsInf", fi__import_is_inf, 0, 10, 1, 1, 1, 0, "detect_negative:int detect_positive:int"},
        {"Tan", fi__import_tan, 0, 7, 1, 1, 1, 0, ""},
        {"Sinh", fi__import_sinh, 0, 9, 1, 1, 1, 0, ""},
        {"Cosh", fi__import_cosh, 0, 9, 1, 1, 1, 0, ""},
        {"Asinh", fi__import_asinh, 0, 9, 1, 1, 1, 0, ""},
        {"Acosh", fi__import_acosh, 0, 9, 1, 1, 1, 0, ""},
        {"Atanh", fi__import_atanh, 0, 9, 1, 1, 1, 0, ""},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/bookmark.c"
/* Where one segment ends and the next begins. A bookmark holds the step at hand and what each live
   name means, in terms of slots and constants alone. It says nothing of how the importer got there,
   so a loop comes back to bookmarks, and to plans, that it has met before. */
#line 1 "src/import/importer.h"
/* The importer's state, shared by the files that lower steps and the one that keeps its place. */
#ifndef FI__IMPORTER_H
#define FI__IMPORTER_H

#line 1 "src/import/script.h"
/* The insides of a script, shared by the files that make it and those that lower it. A script is
   one flat list of steps: functions are inlined, and subgraphs lie between steps that jump. */
#ifndef FI__SCRIPT_H
#define FI__SCRIPT_H

#line 1 "src/import/import.h"
/* From ONNX to primitives, in two stages. At load, a script resolves names and operators and makes
   every check that needs no shapes. For each new input shape, an importer lowers the script. */
#ifndef FI__IMPORT_H
#define FI__IMPORT_H




typedef struct fi__step fi__step;   /* one ONNX node, or a part of one that has subgraphs */
typedef struct fi__names fi__names; /* the model's tensors */

/* Tensors enter and leave graphs through numbered slots: first the model's inputs, then its
   outputs, then the random state, then whatever one segment hands to a later one. */
typedef struct fi__script {
    const fi_tensor_info *inputs, *outputs; /* an input with an initialiser is not among them */
    int input_count, output_count, slot_count, step_count;
    const fi__step *steps;
    const fi__names *names;
} fi__script;

/* The random state outlives a run. It is two uint64: a digest of the seed, and a count that each
   segment with random nodes raises before it draws. */
static inline int fi__random_slot(const fi__script *script) {
    return script->input_count + script->output_count;
}

/* Everything is kept in `arena`, and may point into `model`. */
FI__LIB const fi__script *fi__script_create(fi__job *job, fi__arena *arena,
                                            const onnx_model *model);
/* Both live as long as the script. A node with no name is called such as "Relu_7", or in a subgraph
   "Loop_2/body/Relu_7". In a function, every name starts with that of the call. */
FI__LIB const char *fi__step_name(const fi__script *script, int step);
FI__LIB const char *fi__step_operator(const fi__script *script, int step);

/* Fails with FI_ERROR_INPUT unless types, ranks and sizes are what the model declares. It does not
   look at `data`. */
FI__LIB void fi__check_inputs(fi__job *job, const fi__script *script, const fi_tensor *inputs);

/* What the importer must know before it can go on: the values of a tensor, such as a Reshape's
   shape, or the int64 number of rows in a pile. */
typedef struct fi__question {
    int slot;
    size_t bytes;
    bool is_height;
} fi__question;

/* A pile is a slot in which a long loop collects rows. Only the run knows how many there are, so
   the same plan can serve every iteration. A deposit copies rows from a slot to the pile's end. */
typedef struct fi__deposit {
    int from, pile;
    int64_t rows;
    size_t row_bytes;
    bool is_first; /* the pile starts anew */
} fi__deposit;

/* What follows a segment: the run makes the deposits, and then answers the questions. */
typedef struct fi__sequel {
    FI__ARRAY(fi__deposit) deposits;
    FI__ARRAY(fi__question) questions;
    const struct fi__bookmark *bookmark; /* all that the importer needs to go on */
    fi__key key;                         /* equal keys and equal answers lead to equal segments */
} fi__sequel;

/* A stretch of a run that needs no computed value to fix its shapes and its course. */
typedef struct fi__segment {
    /* Its outputs are the tensors that later segments need; in the last segment, exactly the
       model's outputs, in order. The random state follows them if the segment draws. No other slot
       is both read and written by one segment. It may hold dead nodes, and may have no outputs. */
    fi__graph *graph;
    const fi__sequel *sequel; /* NULL in the last segment */
} fi__segment;

/* Segments live in scratch memory. The first takes checked inputs, and ignores their `data`. */
FI__LIB fi__segment fi__import_first(fi__job *job, const fi__script *script,
                                     const fi_tensor *inputs);
/* `answers` holds what the sequel asks for, one question after another with no gaps. The segment
   points into the sequel. */
FI__LIB fi__segment fi__import_next(fi__job *job, const fi__script *script,
                                    const fi__sequel *sequel, const void *answers);
/* A copy that points into nothing but `arena` and the model. NULL is allowed. */
FI__LIB const fi__sequel *fi__keep_sequel(fi__job *job, fi__arena *arena, const fi__sequel *sequel);

#endif
#line 7 "src/import/script.h"


enum { FI__OMITTED = -1 }; /* in place of the number of an optional input or output */

/* The variant of a row whose inputs may be sequences or optionals. */
#define FI__TAKES_ANY_VALUE INT32_MIN

/* Slots beyond two for each name, for the tensors of sequences that outlast a segment. */
enum { FI__SEQUENCE_SLOTS = 8192 };

/* Loop, Scan and SequenceMap are each laid out as: start, test, enter, the body, repeat, leave. */
typedef struct fi__onnx_loop {
    const struct fi__onnx_loop *outer;
    const onnx_graph *body; /* for what it declares; NULL for the batch of a Scan of opset 8 */
    int number;
    int test, leave; /* steps */
    bool
        is_counted; /* a Loop: its body takes the counter and the condition, and gives the latter */
    bool is_map;    /* a SequenceMap: it picks from sequences, and collects sequences */
    /* Of the start's inputs, those from `first_initial` on are the states and then the sources,
       from which each iteration picks. The body gives the states, and then what is collected. */
    int first_initial, state_count, source_count, collected_count;
    /* By source and by what is collected. NULL stands for all zeros. */
    const int64_t *source_axes, *source_directions, *collected_axes, *collected_directions;
    /* Names of its own. The states and then the collections follow one another. */
    int limit, counter, condition, allowance, first_state;
} fi__onnx_loop;

struct fi__step {
    const onnx_node *node; /* with no attribute that refers to a function's caller */
    bool is_needed;        /* by an output of the model; other steps are skipped */
    bool is_part;          /* not its node's main step, so its row and operands are our own */
    const fi__operator *row;
    int opset;
    const char *name;
    const char *subject;  /* of its messages */
    const char *obstacle; /* one that its row cannot express, or NULL */
    int *inputs, *outputs;
    int input_count, output_count;
    int first, last;           /* of its node's steps */
    int otherwise;             /* where an If goes if its condition is false */
    const fi__onnx_loop *loop; /* the innermost that it lies in, or is a step of */
};

typedef struct fi__name {
    const char *text;
    const onnx_tensor *initializer;
    bool is_sparse;
    int producer; /* a step, or -1 */
    /* A step; step_count for an output of the model; -1 if nothing needs it. What a loop reads from
       outside is used until the loop ends. */
    int last_use;
} fi__name;

/* One axis of one of the model's inputs. */
typedef struct fi__input_axis {
    int input, axis;
} fi__input_axis;

struct fi__names {
    fi__name *all; /* by number: initializers, the model's inputs, then the rest */
    int count, first_input, loop_count;
    int *outputs;
    fi__input_axis *namesakes; /* at [input * FI_MAX_RANK + axis], the first axis with its symbol */
    bool inputs_vary;
};

/* ---- flatten.c ---- */

typedef struct fi__flat_model {
    fi__step *steps; /* only parts have their rows yet */
    int step_count;
    fi__names *names;
    fi__ints supplied; /* the graph's inputs that have no initializer; in scratch memory */
} fi__flat_model;

FI__LIB fi__flat_model fi__flatten(fi__job *job, fi__arena *arena, const onnx_model *model);

/* ---- control.c ---- */

typedef enum fi__part {
    FI__END_BRANCH,
    FI__START_LOOP,
    FI__TEST_LOOP,
    FI__ENTER_BODY,
    FI__REPEAT_LOOP,
    FI__LEAVE_LOOP,
    FI__PLACE_SLICE
} fi__part;

FI__LIB const fi__operator *fi__row_of_part(fi__part part);

/* ---- support.c: what we can run ---- */

/* Gives each needed step its row, or fails with one message that lists all that have none. */
FI__LIB void fi__match_operators(fi__job *job, const fi__names *names, fi__step *steps, int count);
/* Takes any of ONNX's codes. FI_NO_TYPE if we lack that type. */
FI__LIB fi_type fi__type_from_onnx(int64_t element_type);
/* Why an initializer cannot be used, such as "a string tensor", or NULL. */
FI__LIB const char *fi__initializer_obstacle(fi__job *job, const fi__name *name);

#endif
#line 6 "src/import/importer.h"

/* Neighbours in a sequence that have one type and shape. Keeping them in one tensor makes the cost
   of planning independent of their number. */
typedef struct fi__stretch {
    fi__value value; /* `count` equal parts along `axis`; NULL while they are in a pile */
    int64_t count;   /* never 0, and 1 for a pile, whose height is not known */
    int axis, pile;
    fi_type type;
    fi__shape shape; /* of each element */
} fi__stretch;

typedef struct fi__sequence {
    fi__stretch *items; /* shared with the sequences that it was made from, and so never changed */
    int count, capacity;
    bool has_grown; /* at its end, since it was last piled up */
} fi__sequence;

/* An optional that has an element is just that element. */
typedef enum fi__kind { FI__UNSET, FI__TENSOR, FI__SEQUENCE, FI__EMPTY_OPTIONAL } fi__kind;

/* What a name stands for. */
typedef struct fi__meaning {
    fi__kind kind;
    fi__value value;
    fi__sequence sequence;
    fi__trim trim; /* waits for its length */
    /* A constant that may differ in the next plan. The graph cannot tell, for a scalar. */
    bool follows_shapes;
    /* Two requests, for when the segment ends. */
    bool is_asked;     /* the next one must know its values, or a sequence's length */
    bool becomes_data; /* the next one must not, so that a loop's iterations look alike */
} fi__meaning;

/* What one segment knows of a loop. */
typedef struct fi__lap {
    int began_at; /* the count of looped steps when this iteration began; 0 if it was earlier */
    int64_t remaining; /* iterations that the loop's limit is known to allow */
} fi__lap;

/* Lowers one segment. */
typedef struct fi__importer {
    fi__job *job;
    const fi__script *script;
    fi__graph *g;
    fi__meaning *meanings;
    bool *is_slot_taken;
    int position, next_position;
    bool is_waiting; /* the segment ends here, and the next one takes the step at hand again */
    bool shapes_vary;
    fi__value random_state; /* NULL until this segment draws */
    fi__lap *laps;
    int looped_steps, repeats;
} fi__importer;

static inline const fi__step *fi__step_at_hand(const fi__onnx_call *call) {
    return &call->importer->script->steps[call->importer->position];
}

static inline fi__meaning fi__tensor_meaning(fi__value value, bool follows_shapes) {
    fi__meaning meaning = {FI__TENSOR, value, FI__ZERO, FI__ZERO, follows_shapes, false, false};
    return meaning;
}

static inline fi__meaning fi__sequence_meaning(fi__sequence sequence, bool follows_shapes) {
    fi__meaning meaning = {FI__SEQUENCE, NULL, sequence, FI__ZERO, follows_shapes, false, false};
    return meaning;
}

/* ---- importer.c ---- */

FI__LIB fi__meaning fi__look_up(fi__importer *im, int name);
/* Fails if the name stands for another kind of value. */
FI__LIB fi__meaning fi__look_up_as(fi__importer *im, int name, fi__kind kind);
/* Does nothing if `name` is FI__OMITTED. */
FI__LIB void fi__define(fi__importer *im, int name, fi__meaning meaning);
/* Whether what is built on it may differ in the next plan, and so is no weight. */
FI__LIB bool fi__varies(const fi__importer *im, const fi__meaning *meaning);
/* Makes a short tensor a CONSTANT, or a sequence's length known. If only a run can tell, it asks
   and returns false, and the lowering must return at once, having defined no output. */
FI__LIB bool fi__learn(fi__importer *im, int name);
FI__LIB fi__value fi__literal_like(fi__importer *im, fi__value x, const void *data, bool varies);
/* Cuts a tensor to its trim's length, which is constant. */
FI__LIB void fi__apply_trim(fi__importer *im, fi__meaning *meaning);

/* ---- bookmark.c ---- */

/* Adds to the graph's outputs all that later segments need. */
FI__LIB const fi__sequel *fi__set_bookmark(fi__importer *im);
FI__LIB void fi__resume(fi__importer *im, const fi__sequel *sequel, const char *answers);

/* ---- sequences.c. Only appending works on a sequence whose length is not known. ---- */

FI__LIB bool fi__are_alike(const fi__stretch *a, const fi__stretch *b);
/* That of an element, with the count as a new axis at the stretch's own. */
FI__LIB fi__shape fi__stacked_shape(fi__job *job, const fi__stretch *stretch);
/* The slices of `x` along `axis`, without that axis. There is at least one. */
FI__LIB fi__stretch fi__slices_of(fi__value x, int axis);
FI__LIB fi__sequence fi__extended(fi__job *job, fi__sequence sequence, fi__stretch stretch);
/* The same for one element, which counts as growth. */
FI__LIB fi__sequence fi__appended(fi__job *job, fi__sequence sequence, fi__value x);
FI__LIB int64_t fi__sequence_length(fi__sequence sequence);
/* `position` is an integer scalar. If it is a CONSTANT, it is from 0 and in range. */
FI__LIB fi__value fi__pick_element(fi__graph *g, const fi__stretch *stretch, fi__value position);
/* The element of one name at the position that another holds. NULL if the importer must wait. */
FI__LIB fi__value fi__sequence_element(const fi__onnx_call *call, int sequence, int position);
/* The elements of some stretches joined along `axis`, which is either new or one of their own. */
FI__LIB fi__value fi__join_elements(fi__graph *g, const fi__stretch *stretches, int count, int axis,
                                    bool is_new_axis);

#endif
#line 5 "src/import/bookmark.c"

typedef struct fi__binding {
    int name;
    fi__meaning meaning;
} fi__binding;

typedef struct fi__bookmark {
    int position;
    FI__ARRAY(fi__binding) live;
    fi__values nodes; /* by id, all that the meanings consist of */
} fi__bookmark;

/* ---- Ending a segment ---- */

typedef struct fi__handover {
    fi__importer *im;
    fi__sequel *sequel;
    fi__graph *next;
    fi__table stored; /* a computed value's key, to the INPUT that stands for it */
    int *holders;     /* by slot, how many live sequences share that pile */
    bool *is_asked;   /* by slot */
    int free_slot;    /* none below it is */
} fi__handover;

/* Always the lowest, so that a loop's states alternate between the same few. */
static int fi__take_slot(fi__handover *h) {
    const fi__importer *im = h->im;
    while (h->free_slot < im->script->slot_count && im->is_slot_taken[h->free_slot]) h->free_slot++;
    if (h->free_slot == im->script->slot_count)
        fi__fail(im->job, FI_ERROR_UNSUPPORTED,
                 "sequences hold more than %d separate tensors while the run waits for a value",
                 FI__SEQUENCE_SLOTS / 2);
    return h->free_slot++;
}

static int fi__store_in_slot(fi__handover *h, fi__value x) {
    int slot = fi__take_slot(h);
    fi__add_output(h->im->g, x, slot);
    return slot;
}

/* What stands for `x` in later segments. */
static fi__value fi__hand_over(fi__handover *h, fi__value x, bool becomes_data) {
    fi__job *job = h->im->job;
    if (x->primitive == FI__INPUT || !fi__count(x) || (x->is_constant && !becomes_data))
        return fi__transplant(h->next, x);
    fi__value input = (fi__value)fi__table_get(&h->stored, x->key);
    if (!input) input = fi__slot_value(h->next, fi__store_in_slot(h, x), x->type, &x->shape);
    /* Constants that are equal now are unlikely to stay so. */
    if (!x->is_constant) fi__table_put(job, &job->scratch, &h->stored, x->key, input);
    return input;
}

static void fi__ask(fi__handover *h, int slot, size_t bytes, bool is_height) {
    fi__question question = {slot, bytes, is_height};
    if (!h->is_asked[slot]) FI__PUSH(h->im->job, h->sequel->questions, question);
    h->is_asked[slot] = true;
}

/* Moves the like elements at a sequence's end to a pile, so that it stops looking longer. */
static fi__sequence fi__pile_up(fi__handover *h, fi__sequence sequence) {
    fi__job *job = h->im->job;
    fi__stretch pile = sequence.items[sequence.count - 1];
    int first = sequence.count;
    while (first && !sequence.items[first - 1].pile &&
           fi__are_alike(&sequence.items[first - 1], &pile))
        first--;
    fi__sequence tail = {sequence.items + first, sequence.count - first, 0, false};
    /* A slot has no shape. With no new axis, each element can be written straight into it. */
    h->im->g->shape_dependent = true;
    fi__value rows = fi__join_elements(h->im->g, tail.items, tail.count, 0, !pile.shape.rank);
    h->im->g->shape_dependent = false;
    const fi__stretch *before = first ? &sequence.items[first - 1] : NULL;
    bool is_first = !before || !fi__are_alike(before, &pile) || h->holders[before->pile] > 1;
    pile.value = NULL;
    pile.count = 1;
    pile.axis = 0;
    pile.pile = is_first ? fi__take_slot(h) : before->pile;
    fi__deposit deposit = {fi__store_in_slot(h, rows), pile.pile, fi__sequence_length(tail),
                           (size_t)fi__elements(&pile.shape) * fi_type_size(pile.type), is_first};
    FI__PUSH(job, h->sequel->deposits, deposit);
    sequence.count = first - !is_first;
    sequence = fi__extended(job, sequence, pile);
    sequence.has_grown = false;
    return sequence;
}

static fi__sequence fi__copy_sequence(fi__job *job, fi__arena *arena, fi__sequence sequence) {
    sequence.items = FI__COPY(job, arena, fi__stretch, sequence.items, sequence.count);
    sequence.capacity = sequence.count;
    return sequence;
}

static fi__meaning fi__hand_over_meaning(fi__handover *h, fi__meaning meaning) {
    fi__job *job = h->im->job;
    if (meaning.value) {
        fi__value x = meaning.value = fi__hand_over(h, meaning.value, meaning.becomes_data);
        if (meaning.is_asked) fi__ask(h, x->as.slot, fi__bytes(x), false);
        meaning.follows_shapes &= x->is_constant;
    }
    if (meaning.trim.length) {
        meaning.trim.length = fi__hand_over(h, meaning.trim.length, false);
        fi__ask(h, meaning.trim.length->as.slot, sizeof(int64_t), false);
    }
    if (meaning.becomes_data && meaning.sequence.has_grown)
        meaning.sequence = fi__pile_up(h, meaning.sequence);
    meaning.sequence = fi__copy_sequence(job, &job->scratch, meaning.sequence);
    FI__EACH (fi__stretch, stretch, meaning.sequence) {
        if (stretch->value) stretch->value = fi__hand_over(h, stretch->value, meaning.becomes_data);
        else if (meaning.is_asked) fi__ask(h, stretch->pile, sizeof(int64_t), true);
    }
    meaning.is_asked = meaning.becomes_data = false;
    return meaning;
}

static fi__key fi__mix_value(fi__key key, fi__value x) {
    return x ? fi__mix(fi__mix(key, x->key), x->is_weight) : fi__mix(key, 0);
}

static fi__key fi__mix_binding(fi__key key, const fi__binding *binding) {
    const fi__meaning *meaning = &binding->meaning;
    int facts[] = {binding->name,      meaning->kind,           meaning->follows_shapes,
                   meaning->trim.axis, meaning->sequence.count, meaning->sequence.has_grown};
    key = fi__mix_bytes(key, facts, sizeof facts);
    key = fi__mix_value(fi__mix_value(key, meaning->value), meaning->trim.length);
    FI__EACH (fi__stretch, stretch, meaning->sequence) {
        int64_t form[] = {stretch->count, stretch->axis, stretch->pile, stretch->type};
        key = fi__mix_bytes(fi__mix_value(key, stretch->value), form, sizeof form);
        key =
            fi__mix_bytes(key, stretch->shape.dims, (size_t)stretch->shape.rank * sizeof(int64_t));
    }
    return key;
}

const fi__sequel *fi__set_bookmark(fi__importer *im) {
    fi__job *job = im->job;
    const fi__script *script = im->script;
    fi__sequel *sequel = FI__NEW(job, fi__sequel, 1);
    fi__bookmark *bookmark = FI__NEW(job, fi__bookmark, 1);
    fi__handover h = {im,
                      sequel,
                      fi__graph_create(job),
                      FI__ZERO,
                      FI__NEW(job, int, script->slot_count),
                      FI__NEW(job, bool, script->slot_count),
                      fi__random_slot(script) + 1};
    for (int name = 0; name < script->names->count; name++) {
        const fi__name *life = &script->names->all[name];
        fi__binding binding = {name, im->meanings[name]};
        if (!binding.meaning.kind || life->producer >= im->position ||
            life->last_use < im->position)
            continue;
        FI__PUSH(job, bookmark->live, binding);
        FI__EACH (fi__stretch, stretch, binding.meaning.sequence) h.holders[stretch->pile]++;
    }
    sequel->key = fi__mix(1, (uint64_t)im->position);
    FI__EACH (fi__binding, binding, bookmark->live) {
        binding->meaning = fi__hand_over_meaning(&h, binding->meaning);
        sequel->key = fi__mix_binding(sequel->key, binding);
    }
    FI__EACH (fi__question, question, sequel->questions)
        sequel->key = fi__mix(sequel->key, (uint64_t)question->slot);
    bookmark->position = im->position;
    bookmark->nodes = h.next->nodes;
    sequel->bookmark = bookmark;
    return sequel;
}

/* ---- Keeping it ---- */

/* The step that made the node stays first. */
static const fi__origin *fi__keep_origin(fi__job *job, fi__arena *arena, const fi__origin *origin) {
    if (!origin) return NULL;
    const fi__origin *kept = FI__COPY(job, arena, fi__origin, fi__first_origin(origin), 1);
    fi__ints steps = fi__origin_steps(job, origin);
    for (int i = 0, maker = kept->step; i < steps.count; i++) {
        if (steps.items[i] == maker || (i && steps.items[i] == steps.items[i - 1])) continue;
        fi__origin one = {steps.items[i], NULL, NULL, NULL};
        fi__origin both = {-1, kept, FI__COPY(job, arena, fi__origin, &one, 1), NULL};
        kept = FI__COPY(job, arena, fi__origin, &both, 1);
    }
    return kept;
}

/* A long constant that points into the model has the key of its address, and a literal has not. */
static bool fi__is_borrowed(fi__graph *spare, fi__value constant) {
    return fi__count(constant) > FI_MAX_RANK &&
           fi__constant(spare, constant->type, &constant->shape, constant->data)->key ==
               constant->key;
}

static fi__values fi__keep_nodes(fi__job *job, fi__arena *arena, fi__values nodes) {
    fi__graph *spare = fi__graph_create(job);
    fi__values kept = {FI__KEEP(job, arena, fi__value, nodes.count), nodes.count, nodes.count};
    FI__EACH (fi__value, old, nodes) {
        fi__value node = kept.items[(*old)->id] = FI__COPY(job, arena, fi__node, *old, 1);
        node->inputs = FI__KEEP(job, arena, fi__value, node->input_count);
        for (int i = 0; i < node->input_count; i++)
            node->inputs[i] = kept.items[(*old)->inputs[i]->id];
        node->origin = fi__keep_origin(job, arena, node->origin);
        if (node->primitive == FI__CONSTANT && !fi__is_borrowed(spare, node))
            node->data =
                fi__bytes(node) ? FI__COPY(job, arena, char, node->data, fi__bytes(node)) : "";
    }
    return kept;
}

static void fi__point_into(const fi__values *nodes, fi__value *value) {
    if (*value) *value = nodes->items[(*value)->id];
}

#define FI__KEEP_ITEMS(job, arena, T, array)                                                       \
    ((array).items = FI__COPY(job, arena, T, (array).items, (array).count))

const fi__sequel *fi__keep_sequel(fi__job *job, fi__arena *arena, const fi__sequel *sequel) {
    if (!sequel) return NULL;
    fi__sequel *kept = FI__COPY(job, arena, fi__sequel, sequel, 1);
    fi__bookmark *bookmark = FI__COPY(job, arena, fi__bookmark, sequel->bookmark, 1);
    kept->bookmark = bookmark;
    FI__KEEP_ITEMS(job, arena, fi__deposit, kept->deposits);
    FI__KEEP_ITEMS(job, arena, fi__question, kept->questions);
    FI__KEEP_ITEMS(job, arena, fi__binding, bookmark->live);
    bookmark->nodes = fi__keep_nodes(job, arena, bookmark->nodes);
    FI__EACH (fi__binding, binding, bookmark->live) {
        fi__meaning *meaning = &binding->meaning;
        fi__point_into(&bookmark->nodes, &meaning->value);
        fi__point_into(&bookmark->nodes, &meaning->trim.length);
        meaning->sequence = fi__copy_sequence(job, arena, meaning->sequence);
        FI__EACH (fi__stretch, stretch, meaning->sequence)
            fi__point_into(&bookmark->nodes, &stretch->value);
    }
    return kept;
}

/* ---- Beginning the next ---- */

/* `answers` goes by slot. An answer may differ in the next plan, and so may `meaning` then. */
static fi__value fi__take_over(fi__importer *im, fi__value x, const char *const *answers,
                               fi__meaning *meaning) {
    if (x->primitive == FI__INPUT && answers[x->as.slot]) {
        meaning->follows_shapes = true;
        return fi__literal_like(im, x, answers[x->as.slot], true);
    }
    if (x->primitive == FI__INPUT) im->is_slot_taken[x->as.slot] = true;
    return fi__transplant(im->g, x);
}

/* Once its height is known, a pile is a tensor like any other. */
static void fi__take_over_pile(fi__importer *im, fi__stretch *pile, const char *height) {
    im->is_slot_taken[pile->pile] = true;
    if (!height) return;
    pile->count = fi__read_number(FI_I64, height, 0).integer;
    fi__shape shape = fi__stacked_shape(im->job, pile);
    pile->value = fi__slot_value(im->g, pile->pile, pile->type, &shape);
    pile->pile = 0;
}

void fi__resume(fi__importer *im, const fi__sequel *sequel, const char *answers) {
    fi__job *job = im->job;
    const char **by_slot = FI__NEW(job, const char *, im->script->slot_count);
    FI__EACH (fi__question, question, sequel->questions) {
        by_slot[question->slot] = answers;
        answers += question->bytes;
    }
    im->position = sequel->bookmark->position;
    FI__EACH (fi__binding, binding, sequel->bookmark->live) {
        fi__meaning meaning = binding->meaning;
        if (meaning.value) meaning.value = fi__take_over(im, meaning.value, by_slot, &meaning);
        if (meaning.trim.length) {
            meaning.trim.length = fi__take_over(im, meaning.trim.length, by_slot, &meaning);
            fi__apply_trim(im, &meaning);
        }
        meaning.sequence = fi__copy_sequence(job, &job->scratch, meaning.sequence);
        FI__EACH (fi__stretch, stretch, meaning.sequence) {
            if (stretch->value)
                stretch->value = fi__take_over(im, stretch->value, by_slot, &meaning);
            else fi__take_over_pile(im, stretch, by_slot[stretch->pile]);
        }
        fi__define(im, binding->name, meaning);
    }
}
#line 1 "src/import/codes.c"




#include <math.h>

/* ---- Small floats ---- */

enum { FI__SINGLE_FRACTION_BITS = 23, FI__SINGLE_BIAS = 127, FI__SINGLE_EXPONENT = 0x7f800000 };

typedef struct fi__float_format {
    fi_type type;
    int fraction_bits, bias;
    /* Bit patterns, or 0 for none. A format whose NaN is its sign bit has no negative zero. */
    int sign, nan, infinity;
    double largest;
} fi__float_format;

/* NULL for any other type. */
static const fi__float_format *fi__float_format_of(fi_type type) {
    static const fi__float_format formats[] = {{FI_F8_E4M3FN, 3, 7, 0x80, 0x7f, 0, 448},
                                               {FI_F8_E4M3FNUZ, 3, 8, 0x80, 0x80, 0, 240},
                                               {FI_F8_E5M2, 2, 15, 0x80, 0x7e, 0x7c, 57344},
                                               {FI_F8_E5M2FNUZ, 2, 16, 0x80, 0x80, 0, 57344},
                                               {FI_F4_E2M1, 1, 1, 0x8, 0, 0, 6}};
    for (int i = 0; i < FI__COUNT(formats); i++)
        if (formats[i].type == type) return &formats[i];
    return NULL;
}

static double fi__smallest_normal(const fi__float_format *f) { return ldexp(1, 1 - f->bias); }
static double fi__subnormal_step(const fi__float_format *f) {
    return ldexp(fi__smallest_normal(f), -f->fraction_bits);
}
/* How many more bits of fraction float32 has. */
static int fi__dropped_bits(const fi__float_format *f) {
    return FI__SINGLE_FRACTION_BITS - f->fraction_bits;
}
/* What float32's larger bias adds to a pattern of `f`. */
static int fi__bias_excess(const fi__float_format *f) {
    return (FI__SINGLE_BIAS - f->bias) << f->fraction_bits;
}

static fi__value fi__replaced(fi__graph *g, fi__value x, fi__value condition, double value) {
    return fi__where(g, condition, fi__scalar(g, x->type, value), x);
}

/* The nearest number that `f` holds, still as float32. */
static fi__value fi__round_to_format(fi__graph *g, fi__value x, const fi__float_format *f,
                                     bool saturates) {
    bool overflows = !saturates && f->nan;
    double limit = f->largest * (overflows ? 2 : 1);
    x = fi__clamp(g, x, -limit, limit);
    fi__value bits = fi__bitcast(g, x, FI_I32), is_negative = fi__is_below(g, bits, 0);
    fi__value power =
        fi__bitcast(g, fi__with_scalar(g, FI__AND, bits, FI__SINGLE_EXPONENT), FI_F32);
    power = fi__with_scalar(g, FI__MAX, power, fi__smallest_normal(f));
    /* A sum with this has room for just the bits that `f` keeps. */
    fi__value crowding = fi__times(g, power, ldexp(1, fi__dropped_bits(f)));
    fi__value size = fi__sub(g, fi__add(g, fi__unary(g, FI__ABS, x), crowding), crowding);
    if (overflows)
        size =
            fi__replaced(g, size, fi__is_above(g, size, f->largest), f->infinity ? INFINITY : NAN);
    if (!f->nan) size = fi__where(g, fi__is_above(g, size, 0), size, fi__scalar(g, FI_F32, 0));
    if (f->nan == f->sign)
        is_negative = fi__binary(g, FI__AND, is_negative, fi__is_above(g, size, 0));
    return fi__where(g, is_negative, fi__unary(g, FI__NEG, size), size);
}

/* `x` has been rounded to `f`. */
static fi__value fi__encode_float(fi__graph *g, fi__value x, const fi__float_format *f) {
    fi__value size = fi__unary(g, FI__ABS, x);
    fi__value kept =
        fi__with_scalar(g, FI__SHIFT_RIGHT, fi__bitcast(g, size, FI_I32), fi__dropped_bits(f));
    fi__value code = fi__where(g, fi__is_below(g, size, fi__smallest_normal(f)),
                               fi__cast(g, fi__times(g, size, 1 / fi__subnormal_step(f)), FI_I32),
                               fi__plus(g, kept, -fi__bias_excess(f)));
    if (f->infinity) code = fi__with_scalar(g, FI__MIN, code, f->infinity);
    code = fi__replaced(g, code, fi__is_nan(g, x), f->nan);
    fi__value all_signs = fi__with_scalar(g, FI__SHIFT_RIGHT, fi__bitcast(g, x, FI_I32), 31);
    code = fi__binary(g, FI__OR, code, fi__with_scalar(g, FI__AND, all_signs, f->sign));
    return fi__bitcast(g, fi__cast(g, code, FI_U8), f->type);
}

static fi__value fi__decode_float(fi__graph *g, fi__value x, const fi__float_format *f) {
    fi__value code = fi__cast(g, fi__bitcast(g, x, FI_U8), FI_I32);
    fi__value rank = fi__with_scalar(g, FI__AND, code, f->sign - 1);
    fi__value normal = fi__with_scalar(g, FI__SHIFT_LEFT, fi__plus(g, rank, fi__bias_excess(f)),
                                       fi__dropped_bits(f));
    fi__value size = fi__where(g, fi__is_below(g, rank, 1 << f->fraction_bits),
                               fi__times(g, fi__cast(g, rank, FI_F32), fi__subnormal_step(f)),
                               fi__bitcast(g, normal, FI_F32));
    if (f->nan == f->sign)
        size = fi__replaced(g, size, fi__with_scalar(g, FI__EQUAL, code, f->nan), NAN);
    else if (f->nan) size = fi__replaced(g, size, fi__is_above(g, size, f->largest), NAN);
    if (f->infinity)
        size = fi__replaced(g, size, fi__with_scalar(g, FI__EQUAL, rank, f->infinity), INFINITY);
    fi__value is_negative = fi__cast(g, fi__with_scalar(g, FI__AND, code, f->sign), FI_BOOL);
    return fi__where(g, is_negative, fi__unary(g, FI__NEG, size), size);
}

/* What `x` is the encoding of, or NULL. Equal expressions are one node, so a guess is easily
   checked. */
static fi__value fi__before_encoding(fi__graph *g, fi__value x, const fi__float_format *f) {
    enum { ENCODING_DEPTH = 6 };
    fi__value guess = x;
    for (int i = 0; i < ENCODING_DEPTH && guess->primitive == FI__MAP; i++)
        guess = guess->inputs[0];
    return guess->type == FI_F32 && fi__encode_float(g, guess, f) == x ? guess : NULL;
}

/* ---- Four bits ---- */

static fi__value fi__low_nibble(fi__graph *g, fi__value byte) {
    return fi__with_scalar(g, FI__AND, byte, 0xf);
}

/* Integers wrap. ONNX leaves floats that are out of range undefined, and its tests expect 0. */
static fi__value fi__encode_nibble(fi__graph *g, fi__value x, fi_type type) {
    if (fi__is_float(x->type)) {
        double lowest = type == FI_I4 ? -8 : 0;
        fi__value fits =
            fi__binary(g, FI__AND, fi__is_above(g, x, lowest - 1), fi__is_below(g, x, lowest + 16));
        x = fi__where(g, fits, x, fi__scalar(g, x->type, 0));
    }
    return fi__bitcast(g, fi__low_nibble(g, fi__cast(g, x, FI_I8)), type);
}

static fi__value fi__decode_nibble(fi__graph *g, fi__value x) {
    fi__value y = fi__low_nibble(g, fi__bitcast(g, x, FI_I8));
    if (x->type == FI_I4) y = fi__plus(g, fi__with_scalar(g, FI__XOR, y, 8), -8);
    return fi__cast(g, y, FI_F32);
}

fi__value fi__unpack_nibbles(fi__graph *g, fi_type type, const fi__shape *shape, const void *data) {
    static const uint8_t shifts[] = {0, 4};
    int64_t count = fi__elements(shape);
    fi__shape column = {2, {fi__ceil_div(count, 2), 1}}, pair = {1, {2}};
    fi__value pairs = fi__binary(g, FI__SHIFT_RIGHT, fi__constant(g, FI_U8, &column, data),
                                 fi__constant(g, FI_U8, &pair, shifts));
    fi__value bytes = fi__slice(g, fi__along(g, pairs, 0, 1), 0, 0, count, 1);
    return fi__bitcast(g, fi__low_nibble(g, fi__reshape(g, bytes, shape)), type);
}

/* ---- Any type ---- */

fi__value fi__decoded(fi__graph *g, fi__value x) {
    const fi__float_format *format = fi__float_format_of(x->type);
    if (!format) return fi__is_code(x->type) ? fi__decode_nibble(g, x) : x;
    fi__value known = fi__before_encoding(g, x, format);
    return known ? known : fi__decode_float(g, x, format);
}

fi__value fi__convert(fi__graph *g, fi__value x, fi_type type, bool saturates) {
    if (x->type == type) return x;
    x = fi__decoded(g, x);
    if (!fi__is_code(type)) return fi__cast(g, x, type);
    const fi__float_format *format = fi__float_format_of(type);
    if (!format) return fi__encode_nibble(g, x, type);
    return fi__encode_float(g, fi__round_to_format(g, fi__cast(g, x, FI_F32), format, saturates),
                            format);
}
#line 1 "src/import/control.c"
/* If and the loops. The importer follows the branch that is taken, and goes round a loop as a run
   would, which unrolls it. Once a loop proves long or has to wait for values, the host drives it:
   its counter and states become data, and each segment asks how many iterations follow. */


enum {
    FI__MOST_UNROLLED_ITERATIONS = 64, /* of one loop */
    FI__MOST_UNROLLED_STEPS = 1 << 14, /* of all loops in one segment */
    /* A driven loop with a short body runs a batch of iterations for each wait. */
    FI__MOST_BATCHED_ITERATIONS = 32,
    FI__MOST_BATCHED_STEPS = 1024
};

static fi__value fi__one_of(const fi__onnx_call *call, int name, fi_type type, const char *role) {
    fi__value x = fi__look_up_as(call->importer, name, FI__TENSOR).value;
    FI__REQUIRE(call, fi__count(x) == 1 && x->type == type, "its %s is %s %s, not one %s", role,
                fi__shape_text(call->job, &x->shape), fi_type_name(x->type), fi_type_name(type));
    return x;
}

/* Of a name that has been learnt. */
static int64_t fi__integer_of(fi__importer *im, int name) {
    fi__value x = fi__look_up(im, name).value;
    return fi__read_number(x->type, x->data, 0).integer;
}

static fi__value fi__int64_value(fi__graph *g, int64_t integer) {
    fi__number number;
    number.integer = integer;
    return fi__number_value(g, FI_I64, number);
}

static void fi__forget(fi__importer *im, int name) {
    memset(&im->meanings[name], 0, sizeof(fi__meaning));
}

/* ---- If ---- */

static fi__value fi__import_if(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__step_at_hand(call);
    (void)g;
    fi__one_of(call, step->inputs[0], FI_BOOL, "condition");
    if (fi__learn(im, step->inputs[0]) && !fi__integer_of(im, step->inputs[0]))
        im->next_position = step->otherwise;
    return NULL;
}

static fi__value fi__end_branch(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__step_at_hand(call);
    (void)g;
    for (int i = 0; i < step->input_count; i++)
        fi__define(im, im->script->steps[step->last].outputs[i], fi__look_up(im, step->inputs[i]));
    im->next_position = step->last + 1;
    return NULL;
}

/* ---- Starting a loop ---- */

static int64_t fi__entry_of(const int64_t *list, int i) { return list ? list[i] : 0; }

static int fi__scanned_axis(const fi__onnx_call *call, int source, fi__value x) {
    return fi__resolve_axis(call, fi__entry_of(fi__step_at_hand(call)->loop->source_axes, source),
                            fi__rank(x));
}

/* The common length of the sources. Of a SequenceMap's, tensors are passed whole, and have none. */
static fi__meaning fi__length_of_sources(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__step_at_hand(call);
    const int *sources = step->inputs + step->loop->first_initial + step->loop->state_count;
    int64_t common = 0;
    for (int i = 0; i < step->loop->source_count; i++) {
        if (step->loop->is_map && i && fi__look_up(im, sources[i]).kind == FI__TENSOR) continue;
        fi__meaning source =
            fi__look_up_as(im, sources[i], step->loop->is_map ? FI__SEQUENCE : FI__TENSOR);
        int64_t length = source.value
                             ? fi__dim(source.value, fi__scanned_axis(call, i, source.value))
                             : fi__sequence_length(source.sequence);
        FI__REQUIRE(call, !i || length == common, "its inputs have lengths of %lld and %lld",
                    (long long)common, (long long)length);
        common = length;
    }
    return fi__tensor_meaning(fi__int64_value(g, common), call->shapes_vary);
}

/* Loop's two optional inputs. */
static fi__meaning fi__loop_input(fi__graph *g, const fi__onnx_call *call, int input, fi_type type,
                                  const char *role) {
    const fi__step *step = fi__step_at_hand(call);
    if (!step->loop->is_counted || input >= step->input_count || step->inputs[input] == FI__OMITTED)
        return fi__tensor_meaning(fi__number_value(g, type, fi__reduce_identity(FI__MIN, type)),
                                  false);
    fi__one_of(call, step->inputs[input], type, role);
    fi__learn(call->importer, step->inputs[input]);
    return fi__look_up(call->importer, step->inputs[input]);
}

static fi__value fi__import_loop(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__step_at_hand(call);
    const fi__onnx_loop *loop = step->loop;
    fi__sequence empty = FI__ZERO;
    fi__meaning limit = fi__loop_input(g, call, 0, FI_I64, "trip count");
    fi__meaning condition = fi__loop_input(g, call, 1, FI_BOOL, "condition");
    for (int i = 0; loop->is_map && i < step->input_count; i++)
        if (!call->in[i]) fi__learn(im, step->inputs[i]);
    if (im->is_waiting) return NULL;
    fi__define(im, loop->limit, loop->is_counted ? limit : fi__length_of_sources(g, call));
    fi__define(im, loop->counter, fi__tensor_meaning(fi__int64_value(g, 0), false));
    fi__define(im, loop->condition, fi__tensor_meaning(condition.value, condition.follows_shapes));
    for (int i = 0; i < loop->state_count + loop->collected_count; i++)
        fi__define(im, loop->first_state + i,
                   i < loop->state_count ? fi__look_up(im, step->inputs[loop->first_initial + i])
                                         : fi__sequence_meaning(empty, false));
    im->laps[loop->number].began_at = im->looped_steps;
    im->laps[loop->number].remaining = 0;
    return NULL;
}

/* ---- Between iterations ---- */

/* Ends the segment with a bookmark that later iterations can share. */
static void fi__hand_loop_to_host(fi__graph *g, fi__importer *im, const fi__onnx_loop *loop) {
    fi__shape scalar = FI__ZERO;
    fi__value condition = fi__reshape(g, im->meanings[loop->condition].value, &scalar);
    int began_at = im->laps[loop->number].began_at;
    int batch = began_at && condition->is_constant
                    ? FI__MOST_BATCHED_STEPS / (im->looped_steps - began_at)
                    : 1;
    fi__value left = fi__sub(g, fi__int64_value(g, fi__integer_of(im, loop->limit)),
                             im->meanings[loop->counter].value);
    fi__value allowance =
        fi__clamp(g, left, 0, FI__MAX(FI__MIN(batch, (int)FI__MOST_BATCHED_ITERATIONS), 1));
    if (!condition->is_constant)
        allowance = fi__where(g, condition, allowance, fi__int64_value(g, 0));
    fi__define(im, loop->allowance, fi__tensor_meaning(allowance, false));
    fi__define(im, loop->condition, fi__tensor_meaning(fi__scalar(g, FI_BOOL, 1), true));
    for (int i = 0; i < loop->state_count + loop->collected_count; i++)
        im->meanings[loop->first_state + i].becomes_data = true;
    im->meanings[loop->counter].becomes_data = im->meanings[loop->allowance].becomes_data = true;
    im->meanings[loop->allowance].is_asked = im->is_waiting = true;
}

static bool fi__is_constant_name(fi__importer *im, int name) {
    return im->meanings[name].value->is_constant && fi__learn(im, name);
}

/* How many more iterations may be lowered with no wait: 0 if the loop is over, -1 if none may. */
static int64_t fi__iterations_allowed(fi__importer *im, const fi__onnx_loop *loop) {
    const fi__lap *lap = &im->laps[loop->number];
    if (im->meanings[loop->allowance].kind) return fi__integer_of(im, loop->allowance);
    if (!fi__is_constant_name(im, loop->condition)) return -1;
    if (!fi__integer_of(im, loop->condition)) return 0;
    if (lap->remaining) return lap->remaining;
    if (!fi__is_constant_name(im, loop->counter)) return -1;
    int64_t counter = fi__integer_of(im, loop->counter);
    if (counter >= fi__integer_of(im, loop->limit)) return 0;
    bool is_short =
        counter < FI__MOST_UNROLLED_ITERATIONS && im->looped_steps < FI__MOST_UNROLLED_STEPS;
    return lap->began_at && is_short ? 1 : -1;
}

static fi__value fi__test_loop(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__onnx_loop *loop = fi__step_at_hand(call)->loop;
    int64_t allowed = fi__iterations_allowed(im, loop);
    fi__forget(im, loop->allowance);
    if (allowed < 0) {
        fi__hand_loop_to_host(g, im, loop);
    } else if (allowed) {
        im->laps[loop->number].began_at = im->looped_steps;
        im->laps[loop->number].remaining = allowed - 1;
    } else {
        im->next_position = loop->leave;
    }
    return NULL;
}

/* ---- One iteration ---- */

static fi__value fi__reversed(fi__graph *g, fi__value x, int axis) {
    return fi__slice(g, x, axis, fi__dim(x, axis) - 1, fi__dim(x, axis), -1);
}

/* Its value is NULL if the importer must wait. */
static fi__meaning fi__pick_from_source(fi__graph *g, const fi__onnx_call *call, int i) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__step_at_hand(call);
    fi__meaning source = fi__look_up(im, step->inputs[i]),
                counter = im->meanings[step->loop->counter];
    if (step->loop->is_map && source.value) return source;
    g->shape_dependent = fi__varies(im, &source) || fi__varies(im, &counter);
    if (step->loop->is_map)
        return fi__tensor_meaning(fi__sequence_element(call, step->inputs[i], step->loop->counter),
                                  g->shape_dependent);
    int axis = fi__scanned_axis(call, i, source.value);
    if (fi__entry_of(step->loop->source_directions, i))
        source.value = fi__reversed(g, source.value, axis);
    fi__stretch slices = fi__slices_of(source.value, axis);
    return fi__tensor_meaning(fi__pick_element(g, &slices, counter.value), g->shape_dependent);
}

/* Some bodies declare their counter or their condition as a vector of one. */
static fi__meaning fi__as_declared(fi__graph *g, fi__meaning scalar,
                                   const onnx_value_info *declared) {
    if (declared->type.rank == 1) scalar.value = fi__along(g, scalar.value, 0, 1);
    return scalar;
}

static fi__value fi__enter_body(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__step_at_hand(call);
    const fi__onnx_loop *loop = step->loop;
    const int *states = step->outputs + 2 * loop->is_counted;
    for (int i = 0; i < loop->source_count; i++)
        fi__define(im, states[loop->state_count + i], fi__pick_from_source(g, call, i));
    if (im->is_waiting) return NULL;
    if (loop->is_counted) {
        fi__meaning goes_on = fi__tensor_meaning(fi__scalar(g, FI_BOOL, 1), false);
        fi__define(im, step->outputs[0],
                   fi__as_declared(g, im->meanings[loop->counter], &loop->body->inputs[0]));
        fi__define(im, step->outputs[1], fi__as_declared(g, goes_on, &loop->body->inputs[1]));
    }
    /* The body's names then decide how long each lives. */
    for (int i = 0; i < loop->state_count; i++) {
        fi__define(im, states[i], im->meanings[loop->first_state + i]);
        fi__forget(im, loop->first_state + i);
    }
    return NULL;
}

/* Each counter of a batch is the first plus a constant, which fuses, where a chain would not. */
static fi__value fi__next_counter(fi__graph *g, fi__value counter) {
    fi__number number;
    if (fi__is_uniform(counter, &number)) return fi__int64_value(g, number.integer + 1);
    if (!fi__is_map(counter, FI__ADD)) return fi__plus(g, counter, 1);
    return fi__add(g, counter->inputs[0], fi__next_counter(g, counter->inputs[1]));
}

static void fi__collect_output(const fi__onnx_call *call, fi__meaning *collection, int name) {
    fi__meaning element = fi__look_up_as(call->importer, name, FI__TENSOR);
    fi__sequence *all = &collection->sequence;
    FI__REQUIRE(call,
                fi__step_at_hand(call)->loop->is_map || !all->count ||
                    fi__same_shape(&all->items->shape, &element.value->shape),
                "scan output \"%s\" changes from %s to %s",
                call->importer->script->names->all[name].text,
                fi__shape_text(call->job, &all->items->shape),
                fi__shape_text(call->job, &element.value->shape));
    *all = fi__appended(call->job, *all, element.value);
    collection->follows_shapes |= fi__varies(call->importer, &element);
}

/* Like ONNX Runtime, it heeds the body's condition even if the Loop was given none. */
static fi__value fi__repeat_loop(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__step_at_hand(call);
    const fi__onnx_loop *loop = step->loop;
    const int *results = step->inputs + loop->is_counted;
    if (loop->is_counted) {
        fi__one_of(call, step->inputs[0], FI_BOOL, "body's condition");
        fi__define(im, loop->condition, fi__look_up(im, step->inputs[0]));
    }
    for (int i = 0; i < loop->state_count + loop->collected_count; i++) {
        if (i < loop->state_count)
            fi__define(im, loop->first_state + i, fi__look_up(im, results[i]));
        else fi__collect_output(call, &im->meanings[loop->first_state + i], results[i]);
    }
    im->meanings[loop->counter].value = fi__next_counter(g, im->meanings[loop->counter].value);
    im->next_position = loop->test;
    im->repeats++;
    return NULL;
}

/* ---- Leaving a loop ---- */

/* With no iteration to go by, the body's declaration gives the type and the sizes that it can. */
static fi__value fi__nothing_collected(fi__graph *g, const fi__onnx_call *call, int i) {
    const fi__onnx_loop *loop = fi__step_at_hand(call)->loop;
    const onnx_type *declared =
        loop->body ? &loop->body->outputs[loop->is_counted + loop->state_count + i].type : NULL;
    if (!declared || !fi__type_from_onnx(declared->element_type))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED,
                 "it ran no iteration, and the type of a scan output is not declared");
    int rank = FI__MAX(declared->rank, 0) + 1;
    int axis = declared->rank < 0
                   ? 0
                   : fi__resolve_axis(call, fi__entry_of(loop->collected_axes, i), rank);
    fi__shape shape = FI__ZERO;
    for (int j = 0; j < rank; j++)
        fi__append_dim(g->job, &shape,
                       j == axis ? 0 : FI__MAX(declared->dims[j - (j > axis)].value, 0));
    return fi__constant(g, (fi_type)declared->element_type, &shape, "");
}

static fi__value fi__scan_output(fi__graph *g, const fi__onnx_call *call, int i, fi__sequence all) {
    const fi__onnx_loop *loop = fi__step_at_hand(call)->loop;
    if (!all.count) return fi__nothing_collected(g, call, i);
    int axis =
        fi__resolve_axis(call, fi__entry_of(loop->collected_axes, i), all.items->shape.rank + 1);
    fi__value y = fi__join_elements(g, all.items, all.count, axis, true);
    return fi__entry_of(loop->collected_directions, i) ? fi__reversed(g, y, axis) : y;
}

static fi__value fi__leave_loop(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__step_at_hand(call);
    const fi__onnx_loop *loop = step->loop;
    for (int i = loop->state_count; i < step->output_count; i++)
        fi__learn(im, loop->first_state + i);
    if (im->is_waiting) return NULL;
    bool count_varies = fi__varies(im, &im->meanings[loop->limit]) ||
                        fi__varies(im, &im->meanings[loop->condition]);
    for (int i = 0; i < step->output_count; i++) {
        if (step->outputs[i] == FI__OMITTED) continue;
        fi__meaning result = im->meanings[loop->first_state + i];
        g->shape_dependent = result.follows_shapes = count_varies || fi__varies(im, &result);
        if (i >= loop->state_count && !loop->is_map)
            result =
                fi__tensor_meaning(fi__scan_output(g, call, i - loop->state_count, result.sequence),
                                   result.follows_shapes);
        fi__define(im, step->outputs[i], result);
    }
    return NULL;
}

/* ---- A Slice that moves with a loop's counter ---- */

static bool fi__is_index_list(fi__value x, int count) {
    return fi__rank(x) == 1 && fi__count(x) == count && (x->type == FI_I32 || x->type == FI_I64);
}

/* The axes that a well-formed Slice with computed starts and steps of 1 cuts; else none. */
static fi__ints fi__moving_axes(const fi__onnx_call *call) {
    fi__value x = call->in[0], starts = call->in[1];
    fi__integers listed = fi__known_integers(call, 3, "axes"),
                 steps = fi__known_integers(call, 4, "steps");
    fi__ints axes = fi__resolve_axes(call, listed, fi__rank(x));
    if (!listed.items) axes.count = (int)FI__MIN(axes.count, fi__count(starts));
    bool moves = !starts->is_constant && fi__is_index_list(starts, axes.count) &&
                 fi__is_index_list(call->in[2], axes.count);
    for (int i = 0; i < steps.count; i++) moves &= steps.items[i] == 1;
    if (!moves) axes.count = 0;
    return axes;
}

static fi__value fi__clamped_bounds(fi__graph *g, fi__value bounds, fi__value sizes) {
    bounds = fi__cast(g, bounds, FI_I64);
    bounds = fi__where(g, fi__is_below(g, bounds, 0), fi__add(g, bounds, sizes), bounds);
    return fi__binary(g, FI__MIN, fi__with_scalar(g, FI__MAX, bounds, 0), sizes);
}

/* Asking where a Slice starts would take a plan for each iteration. This asks only how long it is,
   gathers that much, and leaves the Slice to take all of it. */
static fi__value fi__place_slice(fi__graph *g, const fi__onnx_call *call) {
    fi__importer *im = call->importer;
    const fi__step *step = fi__step_at_hand(call);
    fi__ints axes = fi__moving_axes(call);
    for (int i = 0; i < 3; i++) fi__define(im, step->outputs[i], fi__look_up(im, step->inputs[i]));
    if (!axes.count) return NULL;
    fi__value x = call->in[0];
    int64_t dims[FI_MAX_RANK];
    for (int i = 0; i < axes.count; i++) dims[i] = fi__dim(x, axes.items[i]);
    fi__shape list = {1, {axes.count}};
    g->shape_dependent = call->shapes_vary;
    fi__value sizes = fi__literal(g, FI_I64, &list, dims),
              starts = fi__clamped_bounds(g, call->in[1], sizes);
    fi__meaning *lengths = &im->meanings[step->outputs[3]];
    if (!lengths->kind) {
        fi__value spans = fi__sub(g, fi__clamped_bounds(g, call->in[2], sizes), starts);
        *lengths = fi__tensor_meaning(fi__with_scalar(g, FI__MAX, spans, 0), true);
    }
    if (!fi__learn(im, step->outputs[3])) return NULL;
    for (int i = 0; i < axes.count; i++) {
        fi__value offsets =
            fi__iota(g, FI_I64, fi__read_number(FI_I64, lengths->value->data, i).integer);
        fi__value positions = fi__add(g, offsets, fi__slice(g, starts, 0, i, 1, 1));
        x = fi__gather(g, x, fi__along(g, positions, axes.items[i], fi__rank(x)), axes.items[i]);
    }
    call->out[1] = fi__broadcast(g, fi__int64_value(g, 0), &list);
    call->out[2] = lengths->value;
    fi__forget(im, step->outputs[3]);
    return x;
}

/* ---- The rows ---- */

#define FI__PART_ROW(lower)                                                                        \
    { "", lower, FI__TAKES_ANY_VALUE, 1, 0, FI__VARIADIC, FI__VARIADIC, 0, "" }

const fi__operator *fi__row_of_part(fi__part part) {
    static const fi__operator rows[] = {
        FI__PART_ROW(fi__end_branch),
        FI__PART_ROW(fi__import_loop),
        FI__PART_ROW(fi__test_loop),
        FI__PART_ROW(fi__enter_body),
        FI__PART_ROW(fi__repeat_loop),
        FI__PART_ROW(fi__leave_loop),
        {"", fi__place_slice, 0, 1, 3, 5, 4, FI__KNOWN(3) | FI__KNOWN(4), ""},
    };
    return &rows[part];
}

const fi__operator *fi__control_operators(int *count) {
    enum { ANY = FI__TAKES_ANY_VALUE, MANY = FI__VARIADIC };
    static const fi__operator rows[] = {
        {"If", fi__import_if, 0, 1, 1, 1, MANY, 0, "!then_branch:graph !else_branch:graph"},
        {"Loop", fi__import_loop, ANY, 1, 0, MANY, MANY, 0, "!body:graph"},
        {"Scan", fi__import_loop, 0, 8, 0, MANY, MANY, 0,
         "!body:graph !num_scan_inputs:size directions:ints"},
        {"Scan", fi__import_loop, 0, 9, 1, MANY, MANY, 0,
         "!body:graph !num_scan_inputs:size scan_input_axes:ints scan_input_directions:ints "
         "scan_output_axes:ints scan_output_directions:ints"},
        {"SequenceMap", fi__import_loop, ANY, 17, 1, MANY, MANY, 0, "!body:graph"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/flatten.c"
/* Lays a model out as one list of steps, with numbers for names. Functions are inlined, and the
   nodes of subgraphs lie between the steps of the node that holds them. */




/* Calls can multiply a small file. The size counts each node, operand and attribute. */
enum { FI__DEEPEST_NESTING = 100, FI__LARGEST_INLINED_SIZE = 1 << 21 };

/* A graph, or the body of a function in one call. */
typedef struct fi__scope {
    const struct fi__scope *outer;   /* whose names it sees too */
    const struct fi__inlining *call; /* the one that it lies in, or NULL */
    const onnx_node *nodes;
    int node_count, opset;
    const char *prefix; /* for nodes that have no name */
    fi__table numbers;  /* a name's text, to its number */
} fi__scope;

typedef struct fi__inlining {
    const onnx_function *function;
    const onnx_node *node;
    const fi__scope *caller;
    const char *prefix; /* for nodes that have a name */
} fi__inlining;

typedef struct fi__flattener {
    fi__job *job;
    fi__arena *arena;
    fi__table functions;
    FI__ARRAY(fi__step) steps;
    FI__ARRAY(fi__name) names;
    const fi__onnx_loop *loop; /* the innermost that is open */
    int loop_count, depth, open_calls;
    int64_t inlined_size;
} fi__flattener;

/* The ONNX node at hand. */
typedef struct fi__site {
    fi__scope *scope;
    const onnx_node *written; /* as the file has it */
    fi__step step;            /* what its steps have in common */
    fi__ints inputs;
} fi__site;

static void fi__flatten_nodes(fi__flattener *f, fi__scope *scope);

static void fi__count_inlined(fi__flattener *f, int64_t size) {
    if (f->open_calls && (f->inlined_size += size) > FI__LARGEST_INLINED_SIZE)
        fi__fail(f->job, FI_ERROR_UNSUPPORTED,
                 "calls of functions expand to more than %d nodes, operands and attributes",
                 FI__LARGEST_INLINED_SIZE);
}

/* ---- Names ---- */

static int fi__new_name(fi__flattener *f, const char *text, int producer) {
    fi__name name = {text, NULL, false, producer, -1};
    FI__PUSH(f->job, f->names, name);
    return f->names.count - 1;
}

static const int *fi__own_number(const fi__scope *scope, const char *text) {
    return (const int *)fi__table_get(&scope->numbers, fi__mix_string(0, text));
}

static int fi__bind_name(fi__flattener *f, fi__scope *scope, const char *text, int number) {
    fi__job *job = f->job;
    if (!*text) fi__fail(job, FI_ERROR_MODEL, "an input or initializer has no name");
    if (fi__own_number(scope, text))
        fi__fail(job, FI_ERROR_MODEL, "tensor \"%s\" is defined twice", text);
    fi__count_inlined(f, 1);
    fi__table_put(job, &job->scratch, &scope->numbers, fi__mix_string(0, text),
                  FI__COPY(job, &job->scratch, int, &number, 1));
    return number;
}

/* One that the next step writes. */
static int fi__define_name(fi__flattener *f, fi__scope *scope, const char *text) {
    return fi__bind_name(f, scope, text, fi__new_name(f, text, f->steps.count));
}

static const char *fi__node_name(fi__job *job, const fi__scope *scope, const onnx_node *node) {
    if (*node->name && !scope->call) return node->name;
    if (*node->name) return fi__format(job, "%s%.200s", scope->call->prefix, node->name);
    return fi__format(job, "%s%.80s_%d", scope->prefix, node->op_type, (int)(node - scope->nodes));
}

static const char *fi__node_subject(fi__job *job, const char *name, const onnx_node *node) {
    return fi__format(job, "node \"%.300s\" (%.80s)", name, node->op_type);
}

static void fi__fail_if_written_later(fi__job *job, const fi__scope *scope, const char *text) {
    for (const onnx_node *node = scope->nodes; node != scope->nodes + scope->node_count; node++)
        for (int i = 0; i < node->output_count; i++)
            if (fi__equal_strings(node->outputs[i], text))
                fi__fail(job, FI_ERROR_MODEL,
                         "the nodes are not sorted, or form a cycle: it reads \"%.200s\" before %s "
                         "has written it",
                         text, fi__node_subject(job, fi__node_name(job, scope, node), node));
}

/* `role` is for the message. An input that a function's caller leaves out gives FI__OMITTED. */
static int fi__resolve_name(fi__flattener *f, const fi__scope *inner, const char *text,
                            const char *role) {
    for (const fi__scope *scope = inner; scope; scope = scope->outer) {
        const int *number = fi__own_number(scope, text);
        if (number) return *number;
    }
    for (const fi__scope *scope = inner; *text && scope; scope = scope->outer)
        if (scope->node_count) fi__fail_if_written_later(f->job, scope, text);
    fi__fail(f->job, FI_ERROR_MODEL, "nothing defines %s \"%s\"", role, text);
}

static fi__ints fi__resolve_inputs(fi__flattener *f, const fi__scope *scope,
                                   const onnx_node *node) {
    fi__ints inputs = {FI__NEW(f->job, int, node->input_count), node->input_count,
                       node->input_count};
    for (int i = 0; i < inputs.count; i++)
        inputs.items[i] = *node->inputs[i]
                              ? fi__resolve_name(f, scope, node->inputs[i], "its input")
                              : FI__OMITTED;
    return inputs;
}

static fi__ints fi__define_outputs(fi__flattener *f, const fi__site *site) {
    fi__ints outputs = FI__ZERO;
    for (int i = 0; i < site->written->output_count; i++) {
        const char *text = site->written->outputs[i];
        FI__PUSH(f->job, outputs, *text ? fi__define_name(f, site->scope, text) : FI__OMITTED);
    }
    return outputs;
}

/* ---- Attributes ---- */

/* Follows references to the callers of functions, and moves `scope` to where the value is written.
   NULL if no caller gives one and there is no default. */
static const onnx_attribute *fi__attribute_value(const fi__scope **scope,
                                                 const onnx_attribute *attribute) {
    const fi__inlining *call = (*scope)->call;
    if (!attribute || !*attribute->ref_attr_name || !call) return attribute;
    const fi__scope *home = call->caller;
    const onnx_attribute *given =
        fi__attribute_value(&home, onnx_find_attribute(call->node, attribute->ref_attr_name));
    if (!given) return onnx_find_default(call->function, attribute->ref_attr_name);
    *scope = home;
    return given;
}

static const onnx_node *fi__with_values(fi__flattener *f, const fi__scope *scope,
                                        const onnx_node *node) {
    if (!scope->call || !node->attribute_count) return node;
    onnx_node *bound = FI__COPY(f->job, f->arena, onnx_node, node, 1);
    onnx_attribute *attributes = FI__KEEP(f->job, f->arena, onnx_attribute, node->attribute_count);
    bound->attributes = attributes;
    bound->attribute_count = 0;
    for (int i = 0; i < node->attribute_count; i++) {
        const fi__scope *home = scope;
        const onnx_attribute *value = fi__attribute_value(&home, &node->attributes[i]);
        if (!value) continue;
        attributes[bound->attribute_count] = *value;
        attributes[bound->attribute_count++].name = node->attributes[i].name;
    }
    return bound;
}

/* ---- Steps ---- */

static int fi__add_step(fi__flattener *f, const fi__site *site, const fi__operator *part,
                        fi__ints inputs, fi__ints outputs) {
    fi__step step = site->step;
    step.row = part;
    step.is_part = part != NULL;
    step.inputs = FI__COPY(f->job, f->arena, int, inputs.items, inputs.count);
    step.input_count = inputs.count;
    step.outputs = FI__COPY(f->job, f->arena, int, outputs.items, outputs.count);
    step.output_count = outputs.count;
    step.first = step.last = f->steps.count;
    step.loop = f->loop;
    FI__PUSH(f->job, f->steps, step);
    return step.first;
}

/* Makes steps stand or fall together. They are given in order. */
static void fi__tie_steps(fi__flattener *f, const int *steps, int count) {
    for (int i = 0; i < count; i++) {
        f->steps.items[steps[i]].first = steps[0];
        f->steps.items[steps[i]].last = steps[count - 1];
    }
}

/* ---- Graphs ---- */

typedef struct fi__open_graph {
    const onnx_graph *graph;
    fi__scope scope;
    fi__ints supplied; /* positions of its inputs; one with an initializer is a constant */
} fi__open_graph;

static fi__name *fi__define_constant(fi__flattener *f, fi__scope *scope, const char *text) {
    int number = fi__bind_name(f, scope, text, fi__new_name(f, text, -1));
    return &f->names.items[number];
}

static fi__open_graph fi__begin_graph(fi__flattener *f, const onnx_graph *graph,
                                      const fi__scope *outer, int opset, const char *prefix) {
    fi__scope scope = {
        outer,   outer ? outer->call : NULL, graph->nodes, graph->node_count, opset, prefix,
        FI__ZERO};
    fi__open_graph open = {graph, scope, FI__ZERO};
    for (int i = 0; i < graph->initializer_count; i++)
        fi__define_constant(f, &open.scope, graph->initializers[i].name)->initializer =
            &graph->initializers[i];
    for (int i = 0; i < graph->sparse_initializer_count; i++)
        fi__define_constant(f, &open.scope, graph->sparse_initializers[i].values.name)->is_sparse =
            true;
    for (int i = 0; i < graph->input_count; i++)
        if (!fi__own_number(&open.scope, graph->inputs[i].name)) FI__PUSH(f->job, open.supplied, i);
    return open;
}

static fi__open_graph fi__begin_subgraph(fi__flattener *f, const fi__site *site, const char *name,
                                         int input_count) {
    const fi__scope *home = site->scope;
    const onnx_attribute *attribute =
        fi__attribute_value(&home, onnx_find_attribute(site->written, name));
    if (!attribute || attribute->kind != ONNX_ATTRIBUTE_GRAPH || !attribute->count)
        fi__fail(f->job, FI_ERROR_MODEL, "attribute \"%s\" is missing, or is not a graph", name);
    fi__open_graph open = fi__begin_graph(f, attribute->graphs, home, home->opset,
                                          fi__format(f->job, "%.200s/%s/", site->step.name, name));
    if (open.supplied.count != input_count)
        fi__fail(f->job, FI_ERROR_MODEL, "\"%s\" has %d inputs, not %d", name, open.supplied.count,
                 input_count);
    return open;
}

static fi__ints fi__define_graph_inputs(fi__flattener *f, fi__open_graph *open, int producer) {
    fi__ints inputs = FI__ZERO;
    FI__EACH (int, position, open->supplied) {
        const char *text = open->graph->inputs[*position].name;
        FI__PUSH(f->job, inputs,
                 fi__bind_name(f, &open->scope, text, fi__new_name(f, text, producer)));
    }
    return inputs;
}

static int fi__resolve_result(fi__flattener *f, const fi__scope *scope, const char *text) {
    int number = fi__resolve_name(f, scope, text, "output");
    if (number == FI__OMITTED)
        fi__fail(f->job, FI_ERROR_MODEL, "output \"%s\" is an input that was left out", text);
    return number;
}

/* Flattens its nodes, and returns its outputs. */
static fi__ints fi__finish_graph(fi__flattener *f, fi__open_graph *open) {
    fi__ints outputs = FI__ZERO;
    fi__flatten_nodes(f, &open->scope);
    for (int i = 0; i < open->graph->output_count; i++)
        FI__PUSH(f->job, outputs,
                 fi__resolve_result(f, &open->scope, open->graph->outputs[i].name));
    return outputs;
}

/* ---- If ---- */

static fi__ints fi__flatten_branch(fi__flattener *f, const fi__site *site, const char *name) {
    fi__open_graph branch = fi__begin_subgraph(f, site, name, 0);
    if (branch.graph->output_count != site->written->output_count)
        fi__fail(f->job, FI_ERROR_MODEL, "\"%s\" has %d outputs, not %d", name,
                 branch.graph->output_count, site->written->output_count);
    return fi__finish_graph(f, &branch);
}

static void fi__flatten_if(fi__flattener *f, const fi__site *site) {
    const fi__operator *end = fi__row_of_part(FI__END_BRANCH);
    fi__ints none = FI__ZERO;
    int steps[3];
    steps[0] = fi__add_step(f, site, NULL, site->inputs, none);
    steps[1] = fi__add_step(f, site, end, fi__flatten_branch(f, site, "then_branch"), none);
    fi__ints results = fi__flatten_branch(f, site, "else_branch");
    steps[2] = fi__add_step(f, site, end, results, fi__define_outputs(f, site));
    f->steps.items[steps[0]].otherwise = steps[1] + 1;
    fi__tie_steps(f, steps, FI__COUNT(steps));
}

/* ---- Loop, Scan and SequenceMap ---- */

static fi__ints fi__new_names(fi__flattener *f, const fi__site *site, int count, int producer) {
    fi__ints names = {FI__NEW(f->job, int, count), count, count};
    fi__count_inlined(f, count);
    for (int i = 0; i < count; i++) names.items[i] = fi__new_name(f, site->step.name, producer);
    return names;
}

/* Adds the steps before the body. `arguments` are what the last of them writes. */
static fi__onnx_loop *fi__open_loop(fi__flattener *f, const fi__site *site,
                                    const fi__onnx_loop *draft, const fi__operator *start,
                                    fi__ints inputs, fi__ints arguments) {
    fi__onnx_loop *loop = FI__COPY(f->job, f->arena, fi__onnx_loop, draft, 1);
    fi__ints none = FI__ZERO, sources = FI__ZERO;
    for (int i = loop->first_initial; i < inputs.count; i++) {
        if (inputs.items[i] == FI__OMITTED)
            fi__fail(f->job, FI_ERROR_MODEL, "input %d of %d is missing", i + 1, inputs.count);
        if (i >= loop->first_initial + loop->state_count)
            FI__PUSH(f->job, sources, inputs.items[i]);
    }
    loop->outer = f->loop;
    loop->number = f->loop_count++;
    f->loop = loop;
    int first = fi__add_step(f, site, start, inputs, none);
    loop->test = fi__add_step(f, site, fi__row_of_part(FI__TEST_LOOP), none, none);
    int enter = fi__add_step(f, site, fi__row_of_part(FI__ENTER_BODY), sources, arguments);
    FI__EACH (int, argument, arguments) f->names.items[*argument].producer = enter;
    loop->limit = fi__new_name(f, site->step.name, first);
    loop->counter = fi__new_name(f, site->step.name, first);
    loop->condition = fi__new_name(f, site->step.name, first);
    loop->allowance = fi__new_name(f, site->step.name, first);
    loop->first_state = f->names.count;
    fi__new_names(f, site, loop->state_count + loop->collected_count, first);
    return loop;
}

static void fi__close_loop(fi__flattener *f, const fi__site *site, fi__onnx_loop *loop,
                           fi__ints results, fi__ints outputs) {
    fi__ints none = FI__ZERO;
    int value_count = loop->state_count + loop->collected_count;
    if (outputs.count > value_count)
        fi__fail(f->job, FI_ERROR_MODEL, "it has %d outputs, but its body gives %d", outputs.count,
                 value_count);
    int repeat = fi__add_step(f, site, fi__row_of_part(FI__REPEAT_LOOP), results, none);
    loop->leave = fi__add_step(f, site, fi__row_of_part(FI__LEAVE_LOOP), none, outputs);
    FI__EACH (int, output, outputs)
        if (*output != FI__OMITTED) f->names.items[*output].producer = loop->leave;
    for (int name = loop->limit; name < loop->first_state + value_count; name++)
        f->names.items[name].last_use = loop->leave;
    int steps[] = {loop->test - 1, loop->test, loop->test + 1, repeat, loop->leave};
    fi__tie_steps(f, steps, FI__COUNT(steps));
    f->loop = loop->outer;
}

static fi__open_graph fi__begin_body(fi__flattener *f, const fi__site *site, fi__onnx_loop *draft) {
    fi__open_graph body = fi__begin_subgraph(
        f, site, "body", 2 * draft->is_counted + draft->state_count + draft->source_count);
    draft->body = body.graph;
    draft->collected_count = body.graph->output_count - draft->is_counted - draft->state_count;
    if (draft->collected_count < 0)
        fi__fail(f->job, FI_ERROR_MODEL, "\"body\" has %d outputs, and needs at least %d",
                 body.graph->output_count, draft->is_counted + draft->state_count);
    return body;
}

static void fi__lay_out_loop(fi__flattener *f, const fi__site *site, const fi__onnx_loop *draft,
                             fi__open_graph *body) {
    fi__onnx_loop *loop =
        fi__open_loop(f, site, draft, NULL, site->inputs, fi__define_graph_inputs(f, body, -1));
    fi__ints results = fi__finish_graph(f, body);
    fi__close_loop(f, site, loop, results, fi__define_outputs(f, site));
}

static void fi__flatten_loop(fi__flattener *f, const fi__site *site) {
    fi__onnx_loop draft = FI__ZERO;
    draft.is_counted = true;
    draft.first_initial = 2;
    draft.state_count = FI__MAX(site->inputs.count - 2, 0);
    fi__open_graph body = fi__begin_body(f, site, &draft);
    fi__lay_out_loop(f, site, &draft, &body);
}

static void fi__flatten_sequence_map(fi__flattener *f, const fi__site *site) {
    fi__onnx_loop draft = FI__ZERO;
    draft.is_map = true;
    draft.source_count = site->inputs.count;
    fi__open_graph body = fi__begin_body(f, site, &draft);
    fi__lay_out_loop(f, site, &draft, &body);
}

static const int64_t *fi__scan_list(fi__job *job, const fi__site *site, const char *name,
                                    int count) {
    const onnx_attribute *list = onnx_find_attribute(site->step.node, name);
    if (!list) return NULL;
    if (list->kind != ONNX_ATTRIBUTE_INTS || list->count != count)
        fi__fail(job, FI_ERROR_MODEL, "attribute \"%s\" must be a list of %d integers", name,
                 count);
    return list->ints;
}

static const int64_t *fi__scan_directions(fi__job *job, const fi__site *site, const char *name,
                                          int count) {
    const int64_t *directions = fi__scan_list(job, site, name, count);
    for (int i = 0; directions && i < count; i++)
        if (directions[i] != 0 && directions[i] != 1)
            fi__fail(job, FI_ERROR_MODEL, "attribute \"%s\" must hold only 0 and 1", name);
    return directions;
}

/* In opset 8, every tensor has a batch axis first: the scan lies in another, over that axis. */
static void fi__lay_out_batched_scan(fi__flattener *f, const fi__site *site,
                                     const fi__onnx_loop *draft, fi__open_graph *body) {
    fi__onnx_loop batch = FI__ZERO;
    batch.first_initial = 1;
    batch.source_count = draft->state_count + draft->source_count;
    batch.collected_count = draft->state_count + draft->collected_count;
    fi__ints given = fi__new_names(f, site, batch.source_count, -1);
    fi__ints taken = fi__new_names(f, site, batch.collected_count, -1);
    fi__onnx_loop *outer = fi__open_loop(f, site, &batch, NULL, site->inputs, given);
    if (site->inputs.items[0] != FI__OMITTED)
        f->steps.items[outer->test - 1].obstacle = "sequence_lens";
    fi__onnx_loop *inner = fi__open_loop(f, site, draft, fi__row_of_part(FI__START_LOOP), given,
                                         fi__define_graph_inputs(f, body, -1));
    fi__close_loop(f, site, inner, fi__finish_graph(f, body), taken);
    fi__close_loop(f, site, outer, taken, fi__define_outputs(f, site));
}

static void fi__flatten_scan(fi__flattener *f, const fi__site *site) {
    fi__job *job = f->job;
    bool is_batched = site->step.opset < 9;
    int operand_count = site->inputs.count - is_batched;
    const onnx_attribute *sources = onnx_find_attribute(site->step.node, "num_scan_inputs");
    if (!sources || sources->kind != ONNX_ATTRIBUTE_INT || !sources->count ||
        sources->ints[0] < 1 || sources->ints[0] > operand_count)
        fi__fail(job, FI_ERROR_MODEL, "attribute \"num_scan_inputs\" must be from 1 to %d",
                 operand_count);
    fi__onnx_loop draft = FI__ZERO;
    draft.source_count = (int)sources->ints[0];
    draft.state_count = operand_count - draft.source_count;
    fi__open_graph body = fi__begin_body(f, site, &draft);
    draft.source_axes = fi__scan_list(job, site, "scan_input_axes", draft.source_count);
    draft.source_directions = fi__scan_directions(
        job, site, is_batched ? "directions" : "scan_input_directions", draft.source_count);
    draft.collected_axes = fi__scan_list(job, site, "scan_output_axes", draft.collected_count);
    draft.collected_directions =
        fi__scan_directions(job, site, "scan_output_directions", draft.collected_count);
    (is_batched ? fi__lay_out_batched_scan : fi__lay_out_loop)(f, site, &draft, &body);
}

/* In a loop, a step before each Slice gives it new data, starts and ends. See control.c. */
static void fi__place_slice_first(fi__flattener *f, fi__site *site) {
    if (site->inputs.count < 3 || site->inputs.count > 5) return;
    for (int i = 0; i < 3; i++)
        if (site->inputs.items[i] == FI__OMITTED) return;
    fi__ints outputs = fi__new_names(f, site, 4, f->steps.count);
    /* The fourth is for the step itself, which reads it when it is taken up again. */
    fi__name *lengths = &f->names.items[outputs.items[3]];
    lengths->last_use = lengths->producer--;
    int step = fi__add_step(f, site, fi__row_of_part(FI__PLACE_SLICE), site->inputs, outputs);
    f->steps.items[step].last = step + 1;
    memcpy(site->inputs.items, outputs.items, 3 * sizeof(int));
}

/* ---- Functions ---- */

static fi__key fi__function_key(const char *domain, const char *name, const char *overload) {
    return fi__mix_string(fi__mix_string(fi__mix_string(0, domain), name), overload);
}

static int fi__default_opset(fi__job *job, const onnx_opset *opsets, int count, const char *user,
                             int fallback) {
    for (int i = 0; i < count; i++) {
        if (*opsets[i].domain) continue;
        if (opsets[i].version < 1 || opsets[i].version > FI__NEWEST_OPSET)
            fi__fail(job, FI_ERROR_UNSUPPORTED,
                     "%s uses opset %lld, and the newest that is supported is %d", user,
                     (long long)opsets[i].version, FI__NEWEST_OPSET);
        return (int)opsets[i].version;
    }
    return fallback;
}

static void fi__inline_call(fi__flattener *f, const fi__site *site, const onnx_function *function) {
    fi__job *job = f->job;
    const onnx_node *node = site->written;
    for (const fi__inlining *open = site->scope->call; open; open = open->caller->call)
        if (open->function == function)
            fi__fail(job, FI_ERROR_MODEL, "function \"%s\" calls itself", function->name);
    if (node->input_count > function->input_count || node->output_count > function->output_count)
        fi__fail(
            job, FI_ERROR_MODEL, "it has %d inputs and %d outputs, but its function has %d and %d",
            node->input_count, node->output_count, function->input_count, function->output_count);
    fi__inlining call = {function, node, site->scope, fi__format(job, "%.200s/", site->step.name)};
    int opset = fi__default_opset(job, function->opsets, function->opset_count, "its function",
                                  site->step.opset);
    fi__scope scope = {NULL,  &call,       function->nodes, function->node_count,
                       opset, call.prefix, FI__ZERO};
    f->open_calls++;
    for (int i = 0; i < function->input_count; i++)
        fi__bind_name(f, &scope, function->inputs[i],
                      i < node->input_count ? site->inputs.items[i] : FI__OMITTED);
    fi__flatten_nodes(f, &scope);
    f->open_calls--;
    for (int i = 0; i < node->output_count; i++)
        if (*node->outputs[i])
            fi__bind_name(f, site->scope, node->outputs[i],
                          fi__resolve_result(f, &scope, function->outputs[i]));
}

/* ---- The whole model ---- */

static bool fi__is_standard(const onnx_node *node, const char *op_type) {
    return !*node->domain && fi__equal_strings(node->op_type, op_type);
}

static void fi__flatten_node(fi__flattener *f, fi__scope *scope, const onnx_node *node) {
    fi__job *job = f->job;
    fi__site site = {scope, node, FI__ZERO, FI__ZERO};
    site.step.name = fi__keep_string(job, f->arena, fi__node_name(job, scope, node));
    job->subject = site.step.subject =
        fi__keep_string(job, f->arena, fi__node_subject(job, site.step.name, node));
    fi__count_inlined(f,
                      1 + (int64_t)node->attribute_count + node->input_count + node->output_count);
    site.step.node = fi__with_values(f, scope, node);
    site.step.opset = scope->opset;
    site.inputs = fi__resolve_inputs(f, scope, node);
    const onnx_function *function = (const onnx_function *)fi__table_get(
        &f->functions, fi__function_key(node->domain, node->op_type, node->overload));
    if (function) fi__inline_call(f, &site, function);
    else if (fi__is_standard(node, "If")) fi__flatten_if(f, &site);
    else if (fi__is_standard(node, "Loop")) fi__flatten_loop(f, &site);
    else if (fi__is_standard(node, "Scan")) fi__flatten_scan(f, &site);
    else if (fi__is_standard(node, "SequenceMap")) fi__flatten_sequence_map(f, &site);
    else {
        if (f->loop && fi__is_standard(node, "Slice")) fi__place_slice_first(f, &site);
        fi__add_step(f, &site, NULL, site.inputs, fi__define_outputs(f, &site));
    }
}

static void fi__flatten_nodes(fi__flattener *f, fi__scope *scope) {
    const char *outer_subject = f->job->subject;
    if (f->depth++ > FI__DEEPEST_NESTING)
        fi__fail(f->job, FI_ERROR_UNSUPPORTED, "subgraphs and functions nest more than %d deep",
                 FI__DEEPEST_NESTING);
    for (int i = 0; i < scope->node_count; i++) fi__flatten_node(f, scope, &scope->nodes[i]);
    f->depth--;
    f->job->subject = outer_subject;
}

static void fi__note_use(fi__name *name, const fi__step *step, int position) {
    for (const fi__onnx_loop *loop = step->loop; loop; loop = loop->outer)
        if (name->producer < loop->test && position >= loop->test) position = loop->leave - 1;
    name->last_use = FI__MAX(name->last_use, position);
}

static void fi__mark_needed_steps(fi__step *steps, int count, fi__name *names) {
    for (int position = count - 1; position >= 0; position--) {
        fi__step *step = &steps[position];
        if (step->last > position) step->is_needed = steps[step->last].is_needed;
        for (int i = 0; step->last == position && i < step->output_count; i++)
            if (step->outputs[i] != FI__OMITTED && names[step->outputs[i]].last_use >= 0)
                step->is_needed = true;
        for (int i = 0; step->is_needed && i < step->input_count; i++)
            if (step->inputs[i] != FI__OMITTED)
                fi__note_use(&names[step->inputs[i]], step, position);
    }
}

static void fi__note_model_outputs(fi__flattener *f, const onnx_graph *graph, fi__ints outputs) {
    if (!outputs.count) fi__fail(f->job, FI_ERROR_MODEL, "the model has no outputs");
    for (int i = 0; i < outputs.count; i++) {
        fi__name *name = &f->names.items[outputs.items[i]];
        const char *obstacle = fi__initializer_obstacle(f->job, name);
        if (obstacle)
            fi__fail(f->job, FI_ERROR_UNSUPPORTED, "output \"%s\" is %s", graph->outputs[i].name,
                     obstacle);
        name->last_use = f->steps.count;
    }
}

fi__flat_model fi__flatten(fi__job *job, fi__arena *arena, const onnx_model *model) {
    fi__flattener f = FI__ZERO;
    f.job = job;
    f.arena = arena;
    for (int i = 0; i < model->function_count; i++) {
        const onnx_function *function = &model->functions[i];
        fi__key key = fi__function_key(function->domain, function->name, function->overload);
        if (fi__table_get(&f.functions, key))
            fi__fail(job, FI_ERROR_MODEL, "function \"%s\" is defined twice", function->name);
        fi__table_put(job, &job->scratch, &f.functions, key, (void *)function);
    }
    int opset = fi__default_opset(job, model->opsets, model->opset_count, "the model", 0);
    fi__open_graph top = fi__begin_graph(&f, &model->graph, NULL, opset, "");
    fi__names *names = FI__KEEP(job, arena, fi__names, 1);
    names->first_input = f.names.count;
    fi__define_graph_inputs(&f, &top, -1);
    fi__ints outputs = fi__finish_graph(&f, &top);
    fi__note_model_outputs(&f, &model->graph, outputs);
    fi__mark_needed_steps(f.steps.items, f.steps.count, f.names.items);

    names->all = FI__COPY(job, arena, fi__name, f.names.items, f.names.count);
    names->count = f.names.count;
    names->loop_count = f.loop_count;
    names->outputs = FI__COPY(job, arena, int, outputs.items, outputs.count);
    fi__flat_model flat = {FI__COPY(job, arena, fi__step, f.steps.items, f.steps.count),
                           f.steps.count, names, top.supplied};
    return flat;
}
#line 1 "src/import/generators.c"
/* Operators that make tensors from attributes, shapes and counts. */


#include <math.h>

static fi__value fi__import_constant(fi__graph *g, const fi__onnx_call *call) {
    FI__REQUIRE(call, call->node->attribute_count == 1, "it needs exactly one attribute");
    const onnx_attribute *value = call->node->attributes;
    if (value->tensors) return fi__tensor_constant(g, value->tensors);
    fi__shape shape = FI__ZERO;
    if (value->kind == ONNX_ATTRIBUTE_INTS || value->kind == ONNX_ATTRIBUTE_FLOATS)
        fi__append_dim(g->job, &shape, value->count);
    bool is_integer = value->kind == ONNX_ATTRIBUTE_INT || value->kind == ONNX_ATTRIBUTE_INTS;
    const void *data = is_integer ? (const void *)value->ints : (const void *)value->floats;
    return fi__constant(g, is_integer ? FI_I64 : FI_F32, &shape, data ? data : "");
}

static fi__value fi__import_constant_of_shape(fi__graph *g, const fi__onnx_call *call) {
    const onnx_attribute *value = onnx_find_attribute(call->node, "value");
    fi__integers sizes = fi__known_integers(call, 0, "shape");
    fi__shape shape = fi__make_shape(g->job, sizes.count, sizes.items), scalar = FI__ZERO;
    fi__value fill = value ? fi__tensor_constant(g, value->tensors) : fi__scalar(g, FI_F32, 0);
    return fi__broadcast(g, fi__reshape(g, fill, &scalar), &shape);
}

static int64_t fi__clamped_axis(int64_t axis, int rank) {
    return axis < 0 ? FI__MAX(axis + rank, 0) : FI__MIN(axis, rank);
}

static fi__value fi__import_shape(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int64_t start = fi__clamped_axis(fi__int_attribute(call, "start", 0), fi__rank(x));
    int64_t end = fi__clamped_axis(fi__int_attribute(call, "end", FI_MAX_RANK), fi__rank(x));
    fi__shape shape = {1, {FI__MAX(end - start, 0)}};
    fi__depend_on_shape(g, call, x);
    return fi__literal(g, FI_I64, &shape, x->shape.dims + start);
}

static fi__value fi__import_size(fi__graph *g, const fi__onnx_call *call) {
    fi__depend_on_shape(g, call, call->in[0]);
    return fi__scalar(g, FI_I64, (double)fi__count(call->in[0]));
}

/* Counts in unsigned arithmetic, where the distance between any two int64 fits. */
static double fi__integer_range_length(int64_t start, int64_t limit, int64_t delta) {
    if (delta > 0 ? limit <= start : limit >= start) return 0;
    uint64_t distance = (uint64_t)FI__MAX(start, limit) - (uint64_t)FI__MIN(start, limit);
    uint64_t whole_steps = (distance - 1) / (delta > 0 ? (uint64_t)delta : 0 - (uint64_t)delta);
    return (double)whole_steps + 1;
}

static int64_t fi__range_length(const fi__onnx_call *call) {
    fi_type type = fi__is_float(call->in[0]->type) ? FI_F64 : FI_I64;
    fi__number start = fi__known_number(call, 0, type), limit = fi__known_number(call, 1, type);
    fi__number delta = fi__known_number(call, 2, type);
    FI__REQUIRE(call, fi__known_number(call, 2, FI_BOOL).integer, "its delta is 0");
    double length = type == FI_F64
                        ? ceil((limit.real - start.real) / delta.real)
                        : fi__integer_range_length(start.integer, limit.integer, delta.integer);
    FI__REQUIRE(call, length <= (double)FI__MAX_ELEMENTS, "a range of %g elements is too long",
                length);
    return (int64_t)FI__MAX(length, 0);
}

static fi__value fi__import_range(fi__graph *g, const fi__onnx_call *call) {
    fi__value start = call->in[0], delta = call->in[2];
    fi_type stash = fi__int_attribute(call, "stash_type", FI_F32) == FI_F64 ? FI_F64 : FI_F32;
    fi_type type = fi__is_half(start->type) ? stash : start->type;
    fi__value y = fi__iota(g, type, fi__range_length(call));
    if (!fi__is_filled_with(delta, 1)) y = fi__mul(g, y, fi__cast(g, delta, type));
    if (!fi__is_filled_with(start, 0)) y = fi__add(g, y, fi__cast(g, start, type));
    return fi__cast(g, y, start->type);
}

/* For each element of the last two axes of `x`, how far right of diagonal `k` it lies. */
static fi__value fi__diagonal_offsets(fi__graph *g, const fi__onnx_call *call, int64_t k) {
    fi__value x = call->in[0];
    FI__REQUIRE(call, fi__rank(x) >= 2, "its input is %s, not a matrix",
                fi__shape_text(g->job, &x->shape));
    int64_t rows = fi__dim(x, fi__rank(x) - 2), columns = fi__dim(x, fi__rank(x) - 1);
    fi_type type = fi__index_type(rows + columns);
    fi__value diagonal = fi__plus(g, fi__iota_along(g, type, rows, 0, 2),
                                  (double)FI__MAX(FI__MIN(k, columns), -rows));
    return fi__sub(g, fi__iota_along(g, type, columns, 1, 2), diagonal);
}

static fi__value fi__import_eye_like(fi__graph *g, const fi__onnx_call *call) {
    fi__value offsets = fi__diagonal_offsets(g, call, fi__int_attribute(call, "k", 0));
    fi_type type = (fi_type)fi__int_attribute(call, "dtype", call->in[0]->type);
    return fi__cast(g, fi__with_scalar(g, FI__EQUAL, offsets, 0), type);
}

static fi__value fi__import_trilu(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int64_t k = call->in[1] ? fi__known_number(call, 1, FI_I64).integer : 0;
    fi__value offsets = fi__diagonal_offsets(g, call, k);
    fi__value is_dropped = fi__int_attribute(call, "upper", 1) ? fi__is_below(g, offsets, 0)
                                                               : fi__is_above(g, offsets, 0);
    return fi__where(g, is_dropped, fi__scalar(g, x->type, 0), x);
}

static fi__value fi__import_one_hot(fi__graph *g, const fi__onnx_call *call) {
    fi__value indices = fi__cast(g, call->in[0], FI_I64), values = call->in[2];
    FI__REQUIRE(call, fi__rank(values) == 1 && fi__count(values) == 2,
                "it needs exactly two values");
    int64_t depth = fi__known_number(call, 1, FI_I64).integer;
    int rank = fi__rank(indices) + 1, axis = fi__axis_attribute(call, -1, rank);
    fi__shape shape = FI__ZERO;
    for (int i = 0; i < rank; i++)
        fi__append_dim(g->job, &shape, i == axis ? 1 : fi__dim(indices, i - (i > axis)));
    indices = fi__reshape(g, indices, &shape);
    indices =
        fi__where(g, fi__is_below(g, indices, 0), fi__plus(g, indices, (double)depth), indices);
    fi__value is_hot =
        fi__binary(g, FI__EQUAL, indices, fi__iota_along(g, FI_I64, depth, axis, rank));
    return fi__where(g, is_hot, fi__slice(g, values, 0, 1, 1, 1), fi__slice(g, values, 0, 0, 1, 1));
}

const fi__operator *fi__generator_operators(int *count) {
    static const fi__operator rows[] = {
        {"Constant", fi__import_constant, 0, 1, 0, 0, 1, 0,
         "value:tensor value_float:float value_floats:floats value_int:int value_ints:ints"},
        {"ConstantOfShape", fi__import_constant_of_shape, 0, 9, 1, 1, 1, FI__KNOWN(0),
         "value:tensor"},
        {"Shape", fi__import_shape, 0, 1, 1, 1, 1, 0, "start:int end:int"},
        {"Size", fi__import_size, 0, 1, 1, 1, 1, 0, ""},
        {"Range", fi__import_range, 0, 11, 3, 3, 1, FI__KNOWN(0) | FI__KNOWN(1) | FI__KNOWN(2),
         "stash_type=1|10|11|16"},
        {"EyeLike", fi__import_eye_like, 0, 9, 1, 1, 1, 0, "dtype:type k:int"},
        {"Trilu", fi__import_trilu, 0, 14, 1, 2, 1, FI__KNOWN(1), "upper:int"},
        {"OneHot", fi__import_one_hot, 0, 9, 3, 3, 1, FI__KNOWN(1), "axis:int"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/importer.c"
/* Lowers a script for concrete shapes, stopping wherever it needs a value that must be computed. */




/* Known inputs are shapes, axes and the like. The cap keeps planning cheap. */
enum { FI__MOST_KNOWN_ELEMENTS = 1 << 16, FI__KNOWN_INPUT_BITS = 32 };

/* ---- Names ---- */

fi__meaning fi__look_up(fi__importer *im, int name) {
    const onnx_tensor *initializer = im->script->names->all[name].initializer;
    if (!initializer || im->meanings[name].kind) return im->meanings[name];
    /* It is a weight, whatever the step that reads it builds on. */
    bool shape_dependent = im->g->shape_dependent;
    im->g->shape_dependent = false;
    fi__value weight = fi__tensor_constant(im->g, initializer);
    im->g->shape_dependent = shape_dependent;
    return fi__tensor_meaning(weight, false);
}

static const char *fi__kind_text(fi__kind kind) {
    return kind == FI__TENSOR     ? "a tensor"
           : kind == FI__SEQUENCE ? "a sequence"
                                  : "an empty optional";
}

fi__meaning fi__look_up_as(fi__importer *im, int name, fi__kind kind) {
    fi__meaning meaning = fi__look_up(im, name);
    if (meaning.kind != kind)
        fi__fail(im->job, FI_ERROR_MODEL, "\"%s\" is %s, not %s", im->script->names->all[name].text,
                 fi__kind_text(meaning.kind), fi__kind_text(kind));
    return meaning;
}

void fi__define(fi__importer *im, int name, fi__meaning meaning) {
    if (name != FI__OMITTED) im->meanings[name] = meaning;
}

bool fi__varies(const fi__importer *im, const fi__meaning *meaning) {
    fi__value x = meaning->value;
    if (!x) return im->shapes_vary && meaning->follows_shapes;
    /* The graph takes every empty tensor for a weight, even an input. */
    return im->shapes_vary && x->is_constant &&
           (meaning->follows_shapes || !x->is_weight || !fi__count(x));
}

/* ---- What must be known ---- */

fi__value fi__literal_like(fi__importer *im, fi__value x, const void *data, bool varies) {
    bool shape_dependent = im->g->shape_dependent;
    im->g->shape_dependent = varies;
    fi__value literal = fi__literal(im->g, x->type, &x->shape, data);
    im->g->shape_dependent = shape_dependent;
    return literal;
}

bool fi__learn(fi__importer *im, int name) {
    fi__meaning meaning = fi__look_up(im, name);
    fi__value x = meaning.value;
    bool is_known = !x || x->is_constant;
    FI__EACH (fi__stretch, stretch, meaning.sequence) is_known &= !stretch->pile;
    if (!is_known) {
        im->meanings[name].is_asked = im->is_waiting = true;
    } else if (x && x->primitive != FI__CONSTANT) {
        meaning.value =
            fi__literal_like(im, x, fi__evaluate_constant(im->job, x), meaning.follows_shapes);
        fi__define(im, name, meaning);
    }
    return is_known;
}

void fi__apply_trim(fi__importer *im, fi__meaning *meaning) {
    fi__graph *g = im->g;
    fi__trim trim = meaning->trim;
    int64_t length =
        fi__read_number(FI_I64, fi__evaluate_constant(im->job, trim.length), 0).integer;
    if (length < 0 || length > fi__dim(meaning->value, trim.axis))
        fi__fail(im->job, FI_ERROR_INTERNAL, "a computed length of %lld does not fit %s",
                 (long long)length, fi__shape_text(im->job, &meaning->value->shape));
    bool shape_dependent = g->shape_dependent;
    g->shape_dependent = meaning->follows_shapes;
    meaning->value = fi__slice(g, meaning->value, trim.axis, 0, length, 1);
    meaning->trim.length = NULL;
    g->shape_dependent = shape_dependent;
}

/* A segment goes on until a length is needed, so that one wait may bring several. */
static void fi__wait_for_lengths(fi__importer *im, const int *names, int count) {
    for (int i = 0; i < count; i++)
        im->is_waiting |= names[i] != FI__OMITTED && im->meanings[names[i]].trim.length;
}

static void fi__learn_known_inputs(fi__importer *im, const fi__step *step) {
    for (int i = 0; i < FI__MIN(step->input_count, (int)FI__KNOWN_INPUT_BITS); i++) {
        if (!(step->row->known & FI__KNOWN(i)) || step->inputs[i] == FI__OMITTED) continue;
        fi__value x = fi__look_up_as(im, step->inputs[i], FI__TENSOR).value;
        if (fi__rank(x) > 1 || fi__count(x) > FI__MOST_KNOWN_ELEMENTS)
            fi__fail(im->job, FI_ERROR_MODEL, "input \"%s\" is %s, not a scalar or a short list",
                     step->node->inputs[i], fi__shape_text(im->job, &x->shape));
        fi__learn(im, step->inputs[i]);
    }
}

/* ---- One step ---- */

static fi__onnx_call fi__prepare_call(fi__importer *im, const fi__step *step) {
    const fi__operator *row = step->row;
    fi__onnx_call call = FI__ZERO;
    call.job = im->job;
    call.importer = im;
    call.node = step->node;
    call.position =
        (int)((im->position + (int64_t)im->repeats * im->script->step_count) % INT32_MAX);
    call.opset = step->opset;
    call.variant = row->variant;
    call.input_count = step->input_count;
    call.output_count = FI__MIN(step->output_count, row->max_outputs);
    int most_outputs = row->max_outputs == FI__VARIADIC ? call.output_count + 1 : row->max_outputs;
    call.in = FI__NEW(im->job, fi__value,
                      row->max_inputs == FI__VARIADIC ? call.input_count : row->max_inputs);
    call.out = FI__NEW(im->job, fi__value, most_outputs);
    call.trims = FI__NEW(im->job, fi__trim, most_outputs);
    call.shapes_vary = im->shapes_vary;
    for (int i = 0; i < call.input_count; i++) {
        if (step->inputs[i] == FI__OMITTED) continue;
        fi__meaning meaning = row->variant == FI__TAKES_ANY_VALUE
                                  ? fi__look_up(im, step->inputs[i])
                                  : fi__look_up_as(im, step->inputs[i], FI__TENSOR);
        call.in[i] = meaning.value;
        im->g->shape_dependent |= fi__varies(im, &meaning);
    }
    return call;
}

static bool fi__is_input_of(const fi__onnx_call *call, fi__value value) {
    for (int i = 0; i < call->input_count; i++)
        if (call->in[i] == value) return true;
    return false;
}

/* Outputs that a lowering leaves NULL, it has defined itself. */
static void fi__lower_step(fi__importer *im, const fi__step *step) {
    fi__graph *g = im->g;
    fi__onnx_call call = fi__prepare_call(im, step);
    int first_new_id = g->nodes.count;
    g->origin = fi__origin_of_step(im->job, step->first, step->subject);
    call.out[0] = step->row->lower(g, &call);
    for (int i = 0; i < call.output_count; i++) {
        if (step->outputs[i] == FI__OMITTED || !call.out[i]) continue;
        bool lacks_origin = call.out[i]->id < first_new_id || call.out[i]->is_weight;
        if (lacks_origin && !fi__is_input_of(&call, call.out[i]))
            fi__credit(g, call.out[i], g->origin);
        fi__meaning meaning = fi__tensor_meaning(call.out[i], g->shape_dependent);
        meaning.trim = call.trims[i];
        if (meaning.trim.length && meaning.trim.length->is_constant) fi__apply_trim(im, &meaning);
        fi__define(im, step->outputs[i], meaning);
    }
    g->origin = NULL;
    g->shape_dependent = false;
}

static void fi__take_step(fi__importer *im, const fi__step *step) {
    const char *outer_subject = im->job->subject;
    im->job->subject = step->subject;
    im->looped_steps += step->loop != NULL;
    fi__wait_for_lengths(im, step->inputs, step->input_count);
    if (!im->is_waiting) fi__learn_known_inputs(im, step);
    if (!im->is_waiting) fi__lower_step(im, step);
    im->job->subject = outer_subject;
}

/* ---- Segments ---- */

/* Every draw depends on the new state, so none can race with the write over the old one. */
fi__value fi__advanced_random_state(fi__importer *im) {
    fi__shape pair = {1, {2}};
    fi__value old = fi__slot_value(im->g, fi__random_slot(im->script), FI_U64, &pair);
    return im->random_state = fi__add(im->g, old, fi__iota(im->g, FI_U64, 2));
}

static void fi__add_model_outputs(fi__importer *im) {
    const fi__script *script = im->script;
    for (int i = 0; i < script->output_count; i++) {
        const fi_tensor_info *info = &script->outputs[i];
        fi__meaning meaning = fi__look_up(im, script->names->outputs[i]);
        if (!meaning.value)
            fi__fail(im->job, FI_ERROR_UNSUPPORTED,
                     "output \"%s\" is %s: only dense tensors are supported", info->name,
                     fi__kind_text(meaning.kind));
        if (info->type && info->type != meaning.value->type)
            fi__fail(im->job, FI_ERROR_MODEL,
                     "output \"%s\" is declared as %s, but comes out as %s", info->name,
                     fi_type_name(info->type), fi_type_name(meaning.value->type));
        fi__add_output(im->g, meaning.value, script->input_count + i);
    }
}

static fi__segment fi__lower_segment(fi__importer *im) {
    const fi__script *script = im->script;
    while (im->position < script->step_count) {
        const fi__step *step = &script->steps[im->position];
        im->next_position = im->position + 1;
        if (step->is_needed) fi__take_step(im, step);
        if (im->is_waiting) break;
        im->position = im->next_position;
    }
    fi__wait_for_lengths(im, script->names->outputs, script->output_count);
    fi__segment segment = {im->g, NULL};
    if (im->is_waiting) segment.sequel = fi__set_bookmark(im);
    else fi__add_model_outputs(im);
    if (im->random_state) fi__add_output(im->g, im->random_state, fi__random_slot(script));
    return segment;
}

static fi__importer fi__new_importer(fi__job *job, const fi__script *script) {
    fi__importer im = FI__ZERO;
    im.job = job;
    im.script = script;
    im.g = fi__graph_create(job);
    im.meanings = FI__NEW(job, fi__meaning, script->names->count);
    im.is_slot_taken = FI__NEW(job, bool, script->slot_count);
    im.laps = FI__NEW(job, fi__lap, script->names->loop_count);
    return im;
}

fi__segment fi__import_first(fi__job *job, const fi__script *script, const fi_tensor *inputs) {
    fi__importer im = fi__new_importer(job, script);
    im.shapes_vary = script->names->inputs_vary;
    for (int slot = 0; slot < script->input_count; slot++) {
        fi__shape shape = fi__make_shape(job, inputs[slot].rank, inputs[slot].shape);
        fi__value input = fi__slot_value(im.g, slot, inputs[slot].type, &shape);
        fi__define(&im, script->names->first_input + slot, fi__tensor_meaning(input, false));
    }
    return fi__lower_segment(&im);
}

fi__segment fi__import_next(fi__job *job, const fi__script *script, const fi__sequel *sequel,
                            const void *answers) {
    fi__importer im = fi__new_importer(job, script);
    im.shapes_vary = true;
    fi__resume(&im, sequel, (const char *)answers);
    return fi__lower_segment(&im);
}
#line 1 "src/import/interpolation.c"
#line 1 "src/import/interpolation.h"
/* Reading an image between its pixels. Each axis that is interpolated has a tap axis, which runs
   over the pixels that a sample draws on. Tap axes come before all others, and so leave the layout
   alone. The gathers, the weights and the sum over the taps make one kernel. */
#ifndef FI__INTERPOLATION_H
#define FI__INTERPOLATION_H



typedef struct fi__interpolator {
    int radius;     /* 0 for the nearest pixel, 1 for linear and 2 for cubic */
    double cubic_a; /* the free parameter of Keys' kernel */
    double scale;   /* at most 1; less stretches the kernel over more pixels */
} fi__interpolator;

FI__LIB int64_t fi__tap_count(const fi__interpolator *kernel);
/* Of samples at the positions `at`, whose `tap_axis` has size 1. They may lie outside the image. */
FI__LIB fi__value fi__tap_pixels(fi__graph *g, const fi__interpolator *kernel, fi__value at,
                                 int tap_axis, fi_type type);
/* Pixels get no weight outside an axis of `size`, unless that is 0. */
FI__LIB fi__value fi__tap_weights(fi__graph *g, const fi__interpolator *kernel, fi__value at,
                                  int tap_axis, int64_t size, fi_type type);

/* `x` behind `count` more axes of size 1. */
FI__LIB fi__value fi__behind_axes(fi__graph *g, fi__value x, int count);
/* Whether `low` <= x <= `high`. */
static inline fi__value fi__lies_within(fi__graph *g, fi__value x, double low, double high) {
    return fi__binary(g, FI__EQUAL, x, fi__clamp(g, x, low, high));
}
static inline fi__value fi__zero_unless(fi__graph *g, fi__value condition, fi__value x) {
    return fi__where(g, condition, x, fi__scalar(g, x->type, 0));
}
/* Their product, but 0 where the weight is, even for a value that is not finite. */
FI__LIB fi__value fi__weigh(fi__graph *g, fi__value values, fi__value weights);
/* Reduces the first `count` axes, and drops them. */
FI__LIB fi__value fi__reduce_leading(fi__graph *g, fi__op op, fi__value x, int count);

#endif
#line 2 "src/import/interpolation.c"

#include <math.h>

int64_t fi__tap_count(const fi__interpolator *kernel) {
    return kernel->radius ? 2 * (int64_t)ceil(kernel->radius / kernel->scale) : 1;
}

/* The pixel that the taps are counted from. */
static fi__value fi__central_pixel(fi__graph *g, const fi__interpolator *kernel, fi__value at) {
    return fi__unary(g, kernel->radius ? FI__FLOOR : FI__ROUND, at);
}

static fi__value fi__spread_taps(fi__graph *g, const fi__interpolator *kernel, fi__value central,
                                 int tap_axis) {
    int64_t count = fi__tap_count(kernel), earlier = (count - 1) / 2;
    fi__value taps = fi__iota_along(g, central->type, count, tap_axis, fi__rank(central));
    return fi__add(g, central, fi__plus(g, taps, (double)-earlier));
}

fi__value fi__tap_pixels(fi__graph *g, const fi__interpolator *kernel, fi__value at, int tap_axis,
                         fi_type type) {
    double farthest = ldexp(1, 8 * (int)fi_type_size(type) - 2);
    fi__value central = fi__clamp(g, fi__central_pixel(g, kernel, at), -farthest, farthest);
    return fi__spread_taps(g, kernel, fi__cast(g, central, type), tap_axis);
}

/* Keys' kernel at a distance `d` of at most 2, with the root at 1 factored out. */
static fi__value fi__cubic_weight(fi__graph *g, fi__value d, double a) {
    fi__value inner = fi__plus(g, fi__mul(g, fi__plus(g, fi__times(g, d, a + 2), -1), d), -1);
    fi__value outer = fi__times(g, fi__power(g, fi__plus(g, d, -2), 2), a);
    return fi__mul(g, fi__plus(g, d, -1), fi__where(g, fi__is_below(g, d, 1), inner, outer));
}

fi__value fi__tap_weights(fi__graph *g, const fi__interpolator *kernel, fi__value at, int tap_axis,
                          int64_t size, fi_type type) {
    fi__value pixels = fi__spread_taps(g, kernel, fi__central_pixel(g, kernel, at), tap_axis);
    fi__value offset = fi__sub(g, fi__cast(g, at, type), fi__cast(g, pixels, type));
    fi__value distance = fi__times(g, fi__unary(g, FI__ABS, offset), kernel->scale);
    if (kernel->scale < 1) distance = fi__with_scalar(g, FI__MIN, distance, kernel->radius);
    fi__value weights = fi__scalar(g, type, 1);
    if (kernel->radius == 1) weights = fi__sub(g, weights, distance);
    if (kernel->radius == 2) weights = fi__cubic_weight(g, distance, kernel->cubic_a);
    if (!size) return weights;
    return fi__zero_unless(g, fi__lies_within(g, pixels, 0, (double)size - 1), weights);
}

fi__value fi__behind_axes(fi__graph *g, fi__value x, int count) {
    fi__shape shape = FI__ZERO;
    for (int axis = -count; axis < fi__rank(x); axis++)
        fi__append_dim(g->job, &shape, axis < 0 ? 1 : fi__dim(x, axis));
    return fi__reshape(g, x, &shape);
}

fi__value fi__weigh(fi__graph *g, fi__value values, fi__value weights) {
    /* Both uses then read the weights in the same way, which keeps them out of memory. */
    fi__shape shape = fi__broadcast_shapes(g->job, &values->shape, &weights->shape);
    weights = fi__broadcast(g, weights, &shape);
    return fi__where(g, fi__with_scalar(g, FI__EQUAL, weights, 0), fi__scalar(g, values->type, 0),
                     fi__mul(g, values, weights));
}

fi__value fi__reduce_leading(fi__graph *g, fi__op op, fi__value x, int count) {
    unsigned axes = fi__axes_from(0, count);
    return fi__drop_axes(g, fi__reduce(g, op, x, axes), axes);
}
#line 1 "src/import/linear_attention.c"
/* LinearAttention, with a number of nodes that is logarithmic in the length. Within a chunk of
   tokens the recurrence is a few matrix products. A whole chunk maps the state before it to
   keep * state + gain, and composing such maps in pairs gives the state before every chunk.

   Tensors here are [batch and key head, chunk, row, column]. */

#line 1 "src/import/transformers.h"
/* What the operators of sequence models share. Their rows are in transformers.c. */
#ifndef FI__TRANSFORMERS_H
#define FI__TRANSFORMERS_H



/* An input of [batch, position, heads * width], as [batch, heads, position, width]. The attribute
   `heads` says how many there are. */
FI__LIB fi__value fi__split_heads(fi__graph *g, const fi__onnx_call *call, int input,
                                  const char *heads);
/* The reverse. */
FI__LIB fi__value fi__merge_heads(fi__graph *g, fi__value x);
FI__LIB fi__value fi__swap_last_axes(fi__graph *g, fi__value x);
/* Fails unless `x`, which is or comes from an input, has these sizes. */
FI__LIB void fi__require_sizes(const fi__onnx_call *call, int input, fi__value x, int rank,
                               const int64_t *dims);

FI__LIB fi__value fi__import_linear_attention(fi__graph *g, const fi__onnx_call *call);

#endif
#line 8 "src/import/linear_attention.c"

#include <math.h>

enum { FI__PAST_STATE = 3, FI__DECAY, FI__UPDATE_RATE };
enum { FI__CHUNK_TOKENS = 64, FI__FEWEST_TENSOR_CORE_ROWS = 16 };

typedef struct fi__chunks {
    fi__value keys, values;
    fi__value decay; /* its logarithm, summed from the start of the chunk; NULL if there is none */
    fi__value rate;  /* of the delta rule, or NULL */
} fi__chunks;

/* ---- Chunks ---- */

/* `x` with a new axis of size 1 at `axis`. */
static fi__value fi__with_unit_axis(fi__graph *g, fi__value x, int axis) {
    fi__shape shape = FI__ZERO;
    for (int i = 0; i <= fi__rank(x); i++)
        fi__append_dim(g->job, &shape, i == axis ? 1 : fi__dim(x, i - (i > axis)));
    return fi__reshape(g, x, &shape);
}

static fi__value fi__chunk_product(fi__graph *g, fi__value a, fi__value b) {
    /* A step of decoding then reads the state in place, and does not round it. */
    if (fi__dim(a, 2) < FI__FEWEST_TENSOR_CORE_ROWS && fi__dim(a, 3) > 1) {
        fi__value terms = fi__mul(g, fi__with_unit_axis(g, a, 4), fi__with_unit_axis(g, b, 2));
        return fi__drop_axes(g, fi__reduce(g, FI__ADD, terms, 1u << 3), 1u << 3);
    }
    int64_t count = fi__dim(a, 0) * fi__dim(a, 1);
    int64_t left[] = {count, fi__dim(a, 2), fi__dim(a, 3)},
            right[] = {count, fi__dim(b, 2), fi__dim(b, 3)};
    int64_t result[] = {fi__dim(a, 0), fi__dim(a, 1), left[1], right[2]};
    fi__value y = fi__matmul(g, fi__reshape_to(g, a, 3, left), fi__reshape_to(g, b, 3, right));
    return fi__reshape_to(g, y, 4, result);
}

/* From [batch, heads, token, width]. The `sharing` heads of a key head make more rows. */
static fi__value fi__cut_into_chunks(fi__graph *g, fi__value x, int64_t sharing) {
    static const int order[] = {0, 2, 1, 3, 4};
    int64_t tokens = FI__MIN(fi__dim(x, 2), (int64_t)FI__CHUNK_TOKENS),
            count = fi__ceil_div(fi__dim(x, 2), tokens);
    int64_t split[] = {fi__dim(x, 0) * fi__dim(x, 1) / sharing, sharing, count, tokens,
                       fi__dim(x, 3)};
    int64_t merged[] = {split[0], count, sharing * tokens, split[4]};
    x = fi__reshape_to(g, fi__pad_to(g, fi__widened(g, x), 2, count * tokens), 5, split);
    return fi__reshape_to(g, fi__transpose(g, x, order), 4, merged);
}

/* The reverse, to the batch, heads and tokens of `like`. */
static fi__value fi__join_chunks(fi__graph *g, fi__value x, fi__value like, int64_t sharing) {
    static const int order[] = {0, 2, 1, 3, 4};
    int64_t split[] = {fi__dim(x, 0), fi__dim(x, 1), sharing, fi__dim(x, 2) / sharing,
                       fi__dim(x, 3)};
    int64_t merged[] = {fi__dim(like, 0), fi__dim(like, 1), split[1] * split[3], split[4]};
    x = fi__reshape_to(g, fi__transpose(g, fi__reshape_to(g, x, 5, split), order), 4, merged);
    return fi__slice(g, x, 2, 0, fi__dim(like, 2), 1);
}

/* ---- Within a chunk ---- */

/* `x`, which has a row for each token, repeated to as many rows as `like` has. */
static fi__value fi__for_each_row(fi__graph *g, fi__value x, fi__value like) {
    const int64_t counts[] = {1, 1, fi__dim(like, 2) / fi__dim(x, 2), 1};
    return fi__repeat(g, x, counts, false);
}

/* What rows of queries or keys must be to read the state from before the chunk. */
static fi__value fi__decayed_rows(fi__graph *g, const fi__chunks *c, fi__value rows) {
    return c->decay ? fi__mul(g, rows, fi__unary(g, FI__EXP, fi__for_each_row(g, c->decay, rows)))
                    : rows;
}

/* How strongly each row reads what each token wrote, from `lag` tokens before its own on back. */
static fi__value fi__affinities(fi__graph *g, const fi__chunks *c, fi__value rows, int lag) {
    int64_t tokens = fi__dim(c->keys, 2);
    fi__value y, fading = NULL;
    if (c->decay) {
        /* Only differences are safe: the decay of either token alone may be out of range. */
        fi__value own = fi__with_unit_axis(g, fi__for_each_row(g, c->decay, rows), 3);
        fading = fi__unary(g, FI__EXP, fi__sub(g, own, fi__with_unit_axis(g, c->decay, 2)));
    }
    if (fading && fi__dim(fading, 4) > 1) {
        y = fi__mul(g, fi__with_unit_axis(g, rows, 3), fi__with_unit_axis(g, c->keys, 2));
        y = fi__drop_axes(g, fi__reduce(g, FI__ADD, fi__mul(g, y, fading), 1u << 4), 1u << 4);
    } else {
        y = fi__chunk_product(g, rows, fi__swap_last_axes(g, c->keys));
        if (fading) y = fi__mul(g, y, fi__drop_axes(g, fading, 1u << 4));
    }
    fi__value reader = fi__for_each_row(g, fi__iota_along(g, FI_I32, tokens, 2, 4), rows);
    fi__value writer = fi__plus(g, fi__iota(g, FI_I32, tokens), lag);
    return fi__zero_unless(g, fi__binary(g, FI__LESS_EQUAL, writer, reader), y);
}

static fi__value fi__identity_matrix(fi__graph *g, fi_type type, int64_t size) {
    fi__value rows = fi__iota_along(g, FI_I32, size, 0, 2);
    return fi__cast(g, fi__binary(g, FI__EQUAL, rows, fi__iota(g, FI_I32, size)), type);
}

/* The inverse of the identity plus `lower`, which is 0 on and above its diagonal. Each round
   doubles the diagonal blocks that are inverted; a power series would lose everything to
   cancellation. */
static fi__value fi__invert_unit_triangle(fi__graph *g, fi__value lower) {
    int64_t size = fi__dim(lower, 2);
    fi__value inverse = fi__identity_matrix(g, lower->type, size);
    fi__value apart =
        fi__binary(g, FI__XOR, fi__iota_along(g, FI_I32, size, 0, 2), fi__iota(g, FI_I32, size));
    for (int64_t block = 1; block < size; block *= 2) {
        fi__value links = fi__zero_unless(
            g, fi__lies_within(g, apart, (double)block, 2 * (double)block - 1), lower);
        if (block > 1) links = fi__chunk_product(g, fi__chunk_product(g, inverse, links), inverse);
        inverse = fi__sub(g, inverse, links);
    }
    return inverse;
}

/* What the tokens write: `fresh`, less `erased` times the state before the chunk. */
typedef struct fi__writes {
    fi__value fresh, erased;
} fi__writes;

static fi__writes fi__chunk_writes(fi__graph *g, const fi__chunks *c) {
    fi__writes w = {c->values, NULL};
    if (!c->rate) return w;
    w.fresh = fi__mul(g, c->values, c->rate);
    w.erased = fi__mul(g, fi__decayed_rows(g, c, c->keys), c->rate);
    if (fi__dim(c->keys, 2) == 1) return w;
    /* Each token also corrects what the earlier ones wrote. */
    fi__value solver =
        fi__invert_unit_triangle(g, fi__mul(g, fi__affinities(g, c, c->keys, 1), c->rate));
    w.fresh = fi__chunk_product(g, solver, w.fresh);
    w.erased = fi__chunk_product(g, solver, w.erased);
    return w;
}

/* ---- From chunk to chunk ---- */

/* A `keep` of one column stands for a diagonal matrix. */
static fi__value fi__kept_state(fi__graph *g, fi__value keep, fi__value x) {
    return fi__dim(keep, 3) == 1 ? fi__mul(g, keep, x) : fi__chunk_product(g, keep, x);
}

static fi__value fi__every_other_chunk(fi__graph *g, fi__value x, int first) {
    int64_t pairs = fi__ceil_div(fi__dim(x, 1), 2);
    return fi__slice(g, fi__pad_to(g, x, 1, 2 * pairs), 1, first, pairs, 2);
}

static fi__value fi__states_before_chunks(fi__graph *g, fi__value keep, fi__value gain,
                                          fi__value past) {
    if (fi__dim(gain, 1) == 1) return past;
    fi__value first_keep = fi__every_other_chunk(g, keep, 0),
              first_gain = fi__every_other_chunk(g, gain, 0);
    fi__value second_keep = fi__every_other_chunk(g, keep, 1),
              second_gain = fi__every_other_chunk(g, gain, 1);
    fi__value even = fi__states_before_chunks(
        g, fi__kept_state(g, second_keep, first_keep),
        fi__add(g, fi__kept_state(g, second_keep, first_gain), second_gain), past);
    const fi__value pair[] = {even, fi__add(g, fi__kept_state(g, first_keep, even), first_gain)};
    int64_t dims[] = {fi__dim(even, 0), 2 * fi__dim(even, 1), fi__dim(even, 2), fi__dim(even, 3)};
    return fi__slice(g, fi__reshape_to(g, fi__concat(g, pair, 2, 2), 4, dims), 1, 0,
                     fi__dim(gain, 1), 1);
}

static fi__value fi__last_along(fi__graph *g, fi__value x, int axis) {
    return fi__slice(g, x, axis, fi__dim(x, axis) - 1, 1, 1);
}

/* Returns what the queries read, and brings `state` to the end of the sequence. */
static fi__value fi__run_chunks(fi__graph *g, const fi__chunks *c, fi__value queries,
                                fi__value *state) {
    fi__shape one_each = {4, {fi__dim(c->keys, 0), fi__dim(c->keys, 1), 1, 1}};
    fi__value keys = c->keys, fading = fi__broadcast(g, fi__scalar(g, keys->type, 1), &one_each);
    if (c->decay) {
        fi__value total = fi__last_along(g, c->decay, 2);
        keys = fi__mul(g, keys, fi__unary(g, FI__EXP, fi__sub(g, total, c->decay)));
        fading = fi__swap_last_axes(g, fi__unary(g, FI__EXP, total));
    }
    keys = fi__swap_last_axes(g, keys);
    fi__writes w = fi__chunk_writes(g, c);
    fi__value keep = fading;
    if (w.erased)
        keep = fi__sub(g, fi__mul(g, fading, fi__identity_matrix(g, keys->type, fi__dim(keys, 2))),
                       fi__chunk_product(g, keys, w.erased));
    fi__value states =
        fi__states_before_chunks(g, keep, fi__chunk_product(g, keys, w.fresh), *state);
    fi__value written =
        w.erased ? fi__sub(g, w.fresh, fi__chunk_product(g, w.erased, states)) : w.fresh;
    *state =
        fi__add(g, fi__mul(g, fi__last_along(g, fading, 1), fi__last_along(g, states, 1)),
                fi__chunk_product(g, fi__last_along(g, keys, 1), fi__last_along(g, written, 1)));
    return fi__add(g, fi__chunk_product(g, fi__decayed_rows(g, c, queries), states),
                   fi__chunk_product(g, fi__affinities(g, c, queries, 0), written));
}

/* ---- The operator ---- */

/* The decay or the rate, as [batch, key head, token, 1 or width]. NULL if the rule has none. */
static fi__value fi__gate_input(fi__graph *g, const fi__onnx_call *call, int input,
                                fi__value keys) {
    const char *rule = fi__string_attribute(call, "update_rule", "gated_delta");
    bool is_decay = input == FI__DECAY,
         is_wanted = strstr(rule, is_decay ? "gated" : "delta") != NULL;
    fi__value x = call->in[input];
    FI__REQUIRE(call, is_wanted == (x != NULL), "the rule \"%s\" %s \"%s\"", rule,
                is_wanted ? "needs" : "takes no", is_decay ? "decay" : "beta");
    if (!x) return NULL;
    fi__shape shape = keys->shape;
    bool is_shared = !is_decay && fi__rank(x) == 3 && fi__dim(x, 2) == 1;
    x = is_shared ? fi__with_unit_axis(g, x, 1) : fi__split_heads(g, call, input, "kv_num_heads");
    if (!is_decay || fi__dim(x, 3) == 1) shape.dims[3] = 1;
    return fi__broadcast(g, x, &shape);
}

static fi__chunks fi__read_chunks(fi__graph *g, const fi__onnx_call *call, fi__value k,
                                  fi__value v) {
    /* Any less leaves as little of the state, and would swamp the sums. */
    const double strongest_decay = -100;
    fi__value decay = fi__gate_input(g, call, FI__DECAY, k),
              rate = fi__gate_input(g, call, FI__UPDATE_RATE, k);
    fi__chunks c = {fi__cut_into_chunks(g, k, 1), fi__cut_into_chunks(g, v, 1), NULL, NULL};
    if (decay)
        c.decay = fi__scan(
            g, FI__ADD,
            fi__with_scalar(g, FI__MAX, fi__cut_into_chunks(g, decay, 1), strongest_decay), 2);
    if (rate) c.rate = fi__cut_into_chunks(g, rate, 1);
    return c;
}

fi__value fi__import_linear_attention(fi__graph *g, const fi__onnx_call *call) {
    fi__value q = fi__split_heads(g, call, FI__QUERIES, "q_num_heads"),
              past = call->in[FI__PAST_STATE];
    fi__value k = fi__split_heads(g, call, FI__KEYS, "kv_num_heads");
    fi__value v = fi__split_heads(g, call, FI__VALUES, "kv_num_heads");
    int64_t batch = fi__dim(q, 0), heads = fi__dim(k, 1), tokens = fi__dim(q, 2),
            sharing = fi__dim(q, 1) / heads;
    int64_t keys[] = {batch, heads, tokens, fi__dim(q, 3)},
            values[] = {batch, heads, tokens, fi__dim(v, 3)};
    int64_t matrices[] = {batch, heads, keys[3], values[3]};
    FI__REQUIRE(call, fi__dim(q, 1) % heads == 0, "%lld heads of queries cannot share %lld of keys",
                (long long)fi__dim(q, 1), (long long)heads);
    fi__require_sizes(call, FI__KEYS, k, 4, keys);
    fi__require_sizes(call, FI__VALUES, v, 4, values);
    fi__depend_on_shape(g, call, q);
    fi__shape state_shape = fi__make_shape(g->job, 4, matrices);
    if (!past) past = fi__broadcast(g, fi__scalar(g, q->type, 0), &state_shape);
    fi__require_sizes(call, FI__PAST_STATE, past, 4, matrices);
    call->out[1] = past;
    int64_t result[] = {batch, tokens, fi__checked_product(call, fi__dim(q, 1), values[3])};
    fi__shape shape = fi__make_shape(g->job, 3, result);
    if (!fi__count(k) || !fi__count(v)) return fi__broadcast(g, fi__scalar(g, q->type, 0), &shape);

    int64_t one_chunk[] = {batch * heads, 1, keys[3], values[3]};
    double scale = fi__float_attribute(call, "scale", 0);
    fi__chunks c = fi__read_chunks(g, call, k, v);
    fi__value state = fi__reshape_to(g, fi__cast(g, past, c.keys->type), 4, one_chunk);
    fi__value y = fi__run_chunks(g, &c, fi__cut_into_chunks(g, q, sharing), &state);
    call->out[1] = fi__reshape(g, fi__cast(g, state, past->type), &state_shape);
    y = fi__times(g, y, scale != 0 ? scale : 1 / sqrt((double)keys[3]));
    return fi__merge_heads(g, fi__join_chunks(g, fi__cast(g, y, q->type), q, sharing));
}
#line 1 "src/import/losses.c"
/* Classification losses, of scores [N, classes, ...] and labels [N, ...]. */


typedef struct fi__labels {
    fi__value classes;    /* [N, 1, ...], with 0 for those that are ignored */
    fi__value is_ignored; /* or NULL */
} fi__labels;

static fi__labels fi__read_labels(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], given = call->in[1];
    bool fits = fi__is_float(x->type) && fi__rank(x) >= 2 && fi__rank(given) == fi__rank(x) - 1;
    for (int axis = 0; fits && axis < fi__rank(given); axis++)
        fits = fi__dim(given, axis) == fi__dim(x, axis + (axis > 0));
    FI__REQUIRE(call, fits, "labels of %s do not fit %s scores of %s",
                fi__shape_text(g->job, &given->shape), fi_type_name(x->type),
                fi__shape_text(g->job, &x->shape));
    fi__shape shape = x->shape;
    shape.dims[1] = 1;
    fi__labels labels = {fi__reshape(g, given, &shape), NULL};
    if (!onnx_find_attribute(call->node, "ignore_index")) return labels;
    fi__number ignored;
    ignored.integer = fi__int_attribute(call, "ignore_index", 0);
    labels.is_ignored = fi__binary(g, FI__EQUAL, fi__cast(g, labels.classes, FI_I64),
                                   fi__number_value(g, FI_I64, ignored));
    labels.classes = fi__where(g, labels.is_ignored, fi__scalar(g, given->type, 0), labels.classes);
    return labels;
}

static fi__value fi__unless_ignored(fi__graph *g, const fi__labels *labels, fi__value x) {
    return labels->is_ignored ? fi__where(g, labels->is_ignored, fi__scalar(g, x->type, 0), x) : x;
}

static fi__value fi__label_weights(fi__graph *g, const fi__onnx_call *call,
                                   const fi__labels *labels, fi_type type) {
    fi__value x = call->in[0], by_class = call->in[2];
    if (!by_class) return fi__broadcast(g, fi__scalar(g, type, 1), &labels->classes->shape);
    FI__REQUIRE(call, fi__rank(by_class) == 1 && fi__count(by_class) == fi__dim(x, 1),
                "weights of %s do not fit %lld classes", fi__shape_text(g->job, &by_class->shape),
                (long long)fi__dim(x, 1));
    by_class = fi__along(g, by_class, 1, fi__rank(x));
    return fi__cast(g, fi__gather(g, by_class, labels->classes, 1), type);
}

/* From the log-probability of each label. */
static fi__value fi__reduced_loss(fi__graph *g, const fi__onnx_call *call, const fi__labels *labels,
                                  fi__value likelihoods) {
    fi__depend_on_shape(g, call, labels->classes);
    fi__value weights = fi__label_weights(g, call, labels, likelihoods->type);
    fi__value losses = fi__unary(g, FI__NEG, fi__mul(g, likelihoods, weights));
    losses = fi__unless_ignored(g, labels, losses);
    if (fi__attribute_is(call, "reduction", "none"))
        return fi__drop_axes(g, fi__cast(g, losses, call->in[0]->type), 1u << 1);
    unsigned all = fi__axes_from(0, fi__rank(losses));
    fi__value y = fi__reduce(g, FI__ADD, losses, all);
    if (!fi__attribute_is(call, "reduction", "sum"))
        y = fi__div(g, y, fi__reduce(g, FI__ADD, fi__unless_ignored(g, labels, weights), all));
    return fi__drop_axes(g, fi__cast(g, y, call->in[0]->type), all);
}

static fi__value fi__import_likelihood_loss(fi__graph *g, const fi__onnx_call *call) {
    fi__labels labels = fi__read_labels(g, call);
    fi__value likelihoods = fi__gather(g, call->in[0], labels.classes, 1);
    return fi__reduced_loss(g, call, &labels, fi__widened(g, likelihoods));
}

/* Gathering before the subtractions leaves the whole log-softmax to those who ask for it. */
static fi__value fi__import_cross_entropy_loss(fi__graph *g, const fi__onnx_call *call) {
    fi__labels labels = fi__read_labels(g, call);
    fi__value x = fi__widened(g, call->in[0]), peak = fi__reduce(g, FI__MAX, x, 1u << 1);
    fi__value shifted = fi__sub(g, x, peak);
    fi__value log_sum =
        fi__unary(g, FI__LOG, fi__reduce(g, FI__ADD, fi__unary(g, FI__EXP, shifted), 1u << 1));
    call->out[1] = fi__cast(g, fi__sub(g, shifted, log_sum), call->in[0]->type);
    fi__value chosen = fi__sub(g, fi__gather(g, x, labels.classes, 1), peak);
    return fi__reduced_loss(g, call, &labels, fi__sub(g, chosen, log_sum));
}

#define FI__LOSS_ATTRIBUTES "ignore_index:int reduction=none|sum|mean"

const fi__operator *fi__loss_operators(int *count) {
    static const fi__operator rows[] = {
        {"NegativeLogLikelihoodLoss", fi__import_likelihood_loss, 0, 12, 2, 3, 1, 0,
         FI__LOSS_ATTRIBUTES},
        {"SoftmaxCrossEntropyLoss", fi__import_cross_entropy_loss, 0, 12, 2, 3, 2, 0,
         FI__LOSS_ATTRIBUTES},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/ngrams.c"
/* TfIdfVectorizer on integers. Each n-gram of the pool is compared with each window of a row. */


/* How often each of `grams`, [1, grams, 1, n], occurs in the rows of `x` with `gap` elements
   between its own: float32 [rows, grams, 1, 1]. */
static fi__value fi__ngram_matches(fi__graph *g, fi__value x, fi__value grams, int64_t gap) {
    int64_t n = fi__dim(grams, 3);
    fi__shape shape = {4, {fi__dim(x, 0), 1, fi__dim(x, 1) - (n - 1) * (gap + 1), n}};
    fi__view_rule rule = {{0}, {1, 0, 1, gap + 1}, {0, 1, 1, 1}};
    fi__value is_same = fi__binary(g, FI__EQUAL, fi__view(g, x, &shape, &rule), grams);
    fi__value is_match = fi__reduce(g, FI__MIN, fi__cast(g, is_same, FI_F32), 1u << 3);
    return fi__reduce(g, FI__ADD, is_match, 1u << 2);
}

/* The same over every gap that the node allows. */
static fi__value fi__ngram_counts(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                  fi__value grams) {
    int64_t n = fi__dim(grams, 3);
    fi__shape shape = {4, {fi__dim(x, 0), fi__dim(grams, 1), 1, 1}};
    fi__value counts = fi__broadcast(g, fi__scalar(g, FI_F32, 0), &shape);
    if (n < fi__int_attribute(call, "min_gram_length", 1) ||
        n > fi__int_attribute(call, "max_gram_length", 1))
        return counts;
    int64_t widest_gap = n == 1 ? 0 : fi__int_attribute(call, "max_skip_count", 0);
    for (int64_t gap = 0; gap <= widest_gap && (n - 1) * (gap + 1) < fi__dim(x, 1); gap++)
        counts = fi__add(g, counts, fi__ngram_matches(g, x, grams, gap));
    return counts;
}

/* [rows, n-grams], in the pool's order. */
static fi__value fi__pool_counts(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    fi__integers pool = fi__ints_attribute(call, "pool_int64s"),
                 starts = fi__ints_attribute(call, "ngram_counts");
    FI__REQUIRE(call, starts.count > 0, "ngram_counts is empty");
    fi__values pieces = FI__ZERO;
    for (int n = 1; n <= starts.count; n++) {
        int64_t start = starts.items[n - 1], end = n < starts.count ? starts.items[n] : pool.count;
        FI__REQUIRE(call, start <= end && end <= pool.count && (end - start) % n == 0,
                    "ngram_counts does not mark whole %d-grams in a pool of %d", n, pool.count);
        fi__shape shape = {4, {1, (end - start) / n, 1, n}};
        fi__value grams = fi__literal(g, FI_I64, &shape, pool.items + start);
        FI__PUSH(g->job, pieces, fi__ngram_counts(g, call, x, grams));
    }
    return fi__drop_axes(g, fi__concat(g, pieces.items, pieces.count, 1), 3u << 2);
}

/* Adds each column of `counts` to the one that ngram_indexes names. */
static fi__value fi__place_counts(fi__graph *g, const fi__onnx_call *call, fi__value counts) {
    fi__integers places = fi__ints_attribute(call, "ngram_indexes");
    FI__REQUIRE(call, places.count == fi__dim(counts, 1), "ngram_indexes has %d items, not %lld",
                places.count, (long long)fi__dim(counts, 1));
    int64_t dims[] = {0, fi__dim(counts, 0)};
    for (int i = 0; i < places.count; i++) dims[0] = FI__MAX(dims[0], places.items[i] + 1);
    fi__shape shape = fi__make_shape(g->job, 2, dims), column = {2, {places.count, 1}};
    const int swap[] = {1, 0};
    fi__value sums =
        fi__scatter(g, FI__ADD, fi__broadcast(g, fi__scalar(g, FI_F32, 0), &shape),
                    fi__literal(g, FI_I64, &column, places.items), fi__transpose(g, counts, swap));
    return fi__transpose(g, sums, swap);
}

static fi__value fi__import_tf_idf(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int rank = fi__rank(x);
    FI__REQUIRE(call, (x->type == FI_I32 || x->type == FI_I64) && (rank == 1 || rank == 2),
                "the input is %s%s, not a vector or a matrix of int32 or int64",
                fi_type_name(x->type), fi__shape_text(g->job, &x->shape));
    fi__depend_on_shape(g, call, x);
    int64_t dims[] = {rank == 2 ? fi__dim(x, 0) : 1, fi__dim(x, rank - 1)};
    x = fi__reshape_to(g, fi__cast(g, x, FI_I64), 2, dims);
    fi__value y = fi__pool_counts(g, call, x);
    if (fi__attribute_is(call, "mode", "IDF")) y = fi__with_scalar(g, FI__MIN, y, 1);
    const onnx_attribute *weights = onnx_find_attribute(call->node, "weights");
    if (weights && !fi__attribute_is(call, "mode", "TF")) {
        fi__shape shape = {1, {weights->count}};
        y = fi__mul(g, y, fi__literal(g, FI_F32, &shape, weights->floats));
    }
    return fi__drop_axes(g, fi__place_counts(g, call, y), rank == 1);
}

const fi__operator *fi__ngram_operators(int *count) {
    static const fi__operator rows[] = {
        {"TfIdfVectorizer", fi__import_tf_idf, 0, 9, 1, 1, 1, 0,
         "!min_gram_length:size !max_gram_length:size !max_skip_count:int !mode=TF|IDF|TFIDF "
         "!ngram_counts:margins !ngram_indexes:margins !pool_int64s:ints weights:floats"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/normalization.c"
/* Norms. Each widens its input, and narrows only its result. */


static void fi__require_channels(const fi__onnx_call *call) {
    FI__REQUIRE(call, fi__rank(call->in[0]) >= 2, "its input is %s, which has no channel axis",
                fi__shape_text(call->job, &call->in[0]->shape));
}

/* A "stash_type" is the least precision that will do, so only float64 changes anything. */
#define FI__STASH_TYPES "stash_type=1|10|11|16"

static fi_type fi__stash_type(const fi__onnx_call *call) {
    return (fi_type)fi__int_attribute(call, "stash_type", FI_F32);
}

static fi__value fi__stashed_input(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    return fi__stash_type(call) == FI_F64 ? fi__cast(g, x, FI_F64) : fi__widened(g, x);
}

/* An input that holds `count` numbers, as `type`. */
static fi__value fi__norm_parameter(fi__graph *g, const fi__onnx_call *call, int input,
                                    int64_t count, fi_type type) {
    fi__value vector = call->in[input];
    bool may_have_axes = !fi__int_attribute(call, "spatial", 1);
    FI__REQUIRE(call, (fi__rank(vector) == 1 || may_have_axes) && fi__count(vector) == count,
                "input \"%s\" has shape %s, not %lld", call->node->inputs[input],
                fi__shape_text(call->job, &vector->shape), (long long)count);
    return fi__cast(g, fi__along(g, vector, 0, 1), type);
}

static fi__value fi__scale_and_shift(fi__graph *g, fi__value x, fi__value scale, fi__value shift) {
    fi__value scaled = fi__mul(g, x, fi__along(g, scale, 1, fi__rank(x)));
    return fi__add(g, scaled, fi__along(g, shift, 1, fi__rank(x)));
}

/* Applies inputs 1 and 2, the scale and the bias, along axis 1. */
static fi__value fi__channel_affine(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    fi__value scale = fi__norm_parameter(g, call, 1, fi__dim(x, 1), x->type);
    return fi__scale_and_shift(g, x, scale, fi__norm_parameter(g, call, 2, fi__dim(x, 1), x->type));
}

static fi__value fi__inverse_deviation(fi__graph *g, const fi__onnx_call *call,
                                       fi__value variance) {
    return fi__power(g, fi__plus(g, variance, fi__float_attribute(call, "epsilon", 1e-5f)), -0.5);
}

static fi__value fi__inverse_rms(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                 unsigned axes) {
    return fi__inverse_deviation(g, call, fi__mean_over(g, fi__mul(g, x, x), axes));
}

static fi__value fi__standardize(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                 unsigned axes) {
    fi__value centred = fi__sub(g, x, fi__mean_over(g, x, axes));
    return fi__mul(g, centred, fi__inverse_rms(g, call, centred, axes));
}

static void fi__set_running_statistic(fi__graph *g, const fi__onnx_call *call, int output,
                                      fi__value old, fi__value latest) {
    if (output >= call->output_count) return;
    double momentum = fi__float_attribute(call, "momentum", 0.9f);
    fi__value blend = fi__add(g, fi__times(g, old, momentum),
                              fi__times(g, fi__along(g, latest, 0, 1), 1 - momentum));
    call->out[output] = fi__cast(g, blend, call->in[2 + output]->type);
}

/* Training mode is how PyTorch exports a norm by the batch's own statistics, as NFNet's of weights.
 */
static fi__value fi__import_batch_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__require_channels(call);
    /* Unless it is spatial, each element of an image is a channel of its own. */
    int64_t flat[] = {fi__dim(x, 0), fi__span(&x->shape, 1, fi__rank(x))};
    if (!fi__int_attribute(call, "spatial", 1)) x = fi__reshape_to(g, x, 2, flat);
    int64_t channels = fi__dim(x, 1);
    fi_type type = x->type == FI_F64 ? FI_F64 : FI_F32;
    fi__value scale = fi__norm_parameter(g, call, 1, channels, type);
    fi__value bias = fi__norm_parameter(g, call, 2, channels, type);
    fi__value mean = fi__norm_parameter(g, call, 3, channels, type);
    fi__value variance = fi__norm_parameter(g, call, 4, channels, type);
    if (fi__int_attribute(call, "training_mode", 0)) {
        unsigned axes = fi__axes_from(0, fi__rank(x)) & ~2u;
        fi__value wide = fi__cast(g, x, type), centre = fi__mean_over(g, wide, axes);
        fi__value centred = fi__sub(g, wide, centre);
        fi__value spread = fi__mean_over(g, fi__mul(g, centred, centred), axes);
        fi__set_running_statistic(g, call, 1, mean, centre);
        fi__set_running_statistic(g, call, 2, variance, spread);
        fi__value y = fi__mul(g, centred, fi__inverse_deviation(g, call, spread));
        return fi__cast(g, fi__scale_and_shift(g, y, scale, bias), x->type);
    }
    FI__REQUIRE(call, call->output_count == 1, "it has %d outputs, but is not in training mode",
                call->output_count);
    scale = fi__mul(g, scale, fi__inverse_deviation(g, call, variance));
    bias = fi__sub(g, bias, fi__mul(g, mean, scale));
    fi__value y =
        fi__scale_and_shift(g, x, fi__cast(g, scale, x->type), fi__cast(g, bias, x->type));
    return fi__reshape(g, y, &call->in[0]->shape);
}

static fi__value fi__import_instance_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__require_channels(call);
    unsigned axes = fi__axes_from(2, fi__rank(call->in[0]));
    fi__value y = fi__standardize(g, call, fi__widened(g, call->in[0]), axes);
    return fi__cast(g, fi__channel_affine(g, call, y), call->in[0]->type);
}

static fi__value fi__import_group_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__stashed_input(g, call);
    fi__require_channels(call);
    int rank = fi__rank(x);
    int64_t groups = fi__int_attribute(call, "num_groups", 1);
    FI__REQUIRE(call, fi__dim(x, 1) % groups == 0, "%lld channels do not make %lld groups",
                (long long)fi__dim(x, 1), (long long)groups);
    int64_t leading[] = {fi__dim(x, 0), groups, fi__dim(x, 1) / groups};
    fi__shape grouped = fi__make_shape(g->job, 3, leading);
    for (int axis = 2; axis < rank; axis++) fi__append_dim(g->job, &grouped, fi__dim(x, axis));
    fi__value y = fi__standardize(g, call, fi__reshape(g, x, &grouped), fi__axes_from(2, rank + 1));
    /* Before opset 21, scale and bias are given for each group, not for each channel. */
    if (call->opset >= 21) y = fi__reshape(g, y, &x->shape);
    y = fi__reshape(g, fi__channel_affine(g, call, y), &x->shape);
    return fi__cast(g, y, call->in[0]->type);
}

static unsigned fi__trailing_axes(const fi__onnx_call *call) {
    int rank = fi__rank(call->in[0]);
    return fi__axes_from(fi__axis_attribute(call, -1, rank), rank);
}

static fi__value fi__import_layer_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__stashed_input(g, call);
    unsigned axes = fi__trailing_axes(call);
    fi__value mean = fi__mean_over(g, x, axes), centred = fi__sub(g, x, mean);
    fi__value inverse = fi__inverse_rms(g, call, centred, axes);
    call->out[1] = fi__cast(g, mean, fi__stash_type(call));
    call->out[2] = fi__cast(g, inverse, fi__stash_type(call));
    fi__value y = fi__mul(g, fi__mul(g, centred, inverse), fi__cast(g, call->in[1], x->type));
    if (call->in[2]) y = fi__add(g, y, fi__cast(g, call->in[2], x->type));
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_rms_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__stashed_input(g, call), scale = call->in[1];
    fi__value y = fi__mul(g, x, fi__inverse_rms(g, call, x, fi__trailing_axes(call)));
    return fi__cast(g, fi__mul(g, y, fi__cast(g, scale, x->type)), scale->type);
}

static fi__value fi__import_mean_variance_norm(fi__graph *g, const fi__onnx_call *call) {
    static const int64_t all_but_channels[] = {0, 2, 3};
    fi__value x = fi__widened(g, call->in[0]);
    fi__integers listed = fi__ints_attribute(call, "axes"), usual = {all_but_channels, 3};
    unsigned axes =
        fi__axis_mask(fi__resolve_axes(call, listed.items ? listed : usual, fi__rank(x)));
    fi__value centred = fi__sub(g, x, fi__mean_over(g, x, axes));
    fi__value deviation = fi__power(g, fi__mean_over(g, fi__mul(g, centred, centred), axes), 0.5);
    return fi__cast(g, fi__div(g, centred, fi__plus(g, deviation, 1e-9)), call->in[0]->type);
}

static fi__value fi__import_lp_normalization(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    unsigned axes = 1u << fi__axis_attribute(call, -1, fi__rank(x));
    fi__value norm = fi__lp_norm(g, x, axes, (double)fi__int_attribute(call, "p", 2));
    fi__value y = fi__where(g, fi__with_scalar(g, FI__EQUAL, norm, 0), norm, fi__div(g, x, norm));
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_lrn(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    fi__require_channels(call);
    int rank = fi__rank(x);
    int64_t size = fi__int_attribute(call, "size", 1);
    int64_t before[FI_MAX_RANK] = {0, (size - 1) / 2}, after[FI_MAX_RANK] = {0, size / 2};
    fi__value squares = fi__pad(g, fi__mul(g, x, x), before, after, fi__scalar(g, x->type, 0));
    /* One more axis runs over each channel's neighbours. */
    fi__shape shape = x->shape;
    fi__append_dim(g->job, &shape, size);
    fi__view_rule neighbours = fi__identity_view(rank + 1);
    neighbours.source[rank] = 1;
    fi__value energy = fi__mean_over(g, fi__view(g, squares, &shape, &neighbours), 1u << rank);
    energy =
        fi__times(g, fi__reshape(g, energy, &x->shape), fi__float_attribute(call, "alpha", 1e-4f));
    fi__value base = fi__plus(g, energy, fi__float_attribute(call, "bias", 1));
    fi__value y = fi__mul(g, x, fi__power(g, base, -fi__float_attribute(call, "beta", 0.75)));
    return fi__cast(g, y, call->in[0]->type);
}

const fi__operator *fi__normalization_operators(int *count) {
    static const fi__operator rows[] = {
        {"BatchNormalization", fi__import_batch_norm, 0, 7, 5, 5, 1, 0,
         "epsilon:float momentum:float spatial=0|1"},
        {"BatchNormalization", fi__import_batch_norm, 0, 14, 5, 5, 3, 0,
         "epsilon:float momentum:float training_mode=0|1"},
        {"InstanceNormalization", fi__import_instance_norm, 0, 1, 3, 3, 1, 0, "epsilon:float"},
        {"GroupNormalization", fi__import_group_norm, 0, 18, 3, 3, 1, 0,
         "!num_groups:size epsilon:float " FI__STASH_TYPES},
        {"LayerNormalization", fi__import_layer_norm, 0, 1, 2, 3, 3, 0,
         "axis:int epsilon:float " FI__STASH_TYPES},
        {"RMSNormalization", fi__import_rms_norm, 0, 23, 2, 2, 1, 0,
         "axis:int epsilon:float " FI__STASH_TYPES},
        {"MeanVarianceNormalization", fi__import_mean_variance_norm, 0, 9, 1, 1, 1, 0, "axes:ints"},
        {"LpNormalization", fi__import_lp_normalization, 0, 1, 1, 1, 1, 0, "axis:int p=1|2"},
        {"LRN", fi__import_lrn, 0, 1, 1, 1, 1, 0, "!size:size alpha:float beta:float bias:float"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/operator.c"





/* ---- Attributes and known inputs. Loading has checked each attribute's kind. ---- */

int64_t fi__int_attribute(const fi__onnx_call *call, const char *name, int64_t fallback) {
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    return attribute ? attribute->ints[0] : fallback;
}

double fi__float_attribute(const fi__onnx_call *call, const char *name, double fallback) {
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    return attribute ? attribute->floats[0] : fallback;
}

const char *fi__string_attribute(const fi__onnx_call *call, const char *name,
                                 const char *fallback) {
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    return attribute ? attribute->strings[0].data : fallback;
}

bool fi__attribute_is(const fi__onnx_call *call, const char *name, const char *string) {
    return fi__equal_strings(fi__string_attribute(call, name, ""), string);
}

fi__integers fi__ints_attribute(const fi__onnx_call *call, const char *name) {
    static const int64_t nothing = 0;
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    fi__integers list = FI__ZERO;
    if (!attribute) return list;
    list.items = attribute->count ? attribute->ints : &nothing;
    list.count = attribute->count;
    return list;
}

static fi__value fi__sole_input(const fi__onnx_call *call, int input, const char *name) {
    FI__REQUIRE(call, !call->in[input] || !onnx_find_attribute(call->node, name),
                "\"%s\" is both an input and an attribute", name);
    return call->in[input];
}

fi__integers fi__known_integers(const fi__onnx_call *call, int input, const char *name) {
    fi__value x = fi__sole_input(call, input, name);
    if (!x) return fi__ints_attribute(call, name);
    FI__REQUIRE(call, x->type == FI_I32 || x->type == FI_I64, "\"%s\" is %s, not int32 or int64",
                name, fi_type_name(x->type));
    int64_t *items = FI__NEW(call->job, int64_t, fi__count(x));
    fi__integers list = {items, (int)fi__count(x)};
    for (int i = 0; i < list.count; i++) items[i] = fi__read_number(x->type, x->data, i).integer;
    return list;
}

fi__value fi__input_or_attribute(fi__graph *g, const fi__onnx_call *call, int input,
                                 const char *name, fi_type type) {
    const onnx_attribute *attribute = onnx_find_attribute(call->node, name);
    if (fi__sole_input(call, input, name) || !attribute) return call->in[input];
    if (attribute->kind == ONNX_ATTRIBUTE_FLOAT) return fi__scalar(g, type, attribute->floats[0]);
    fi__shape shape = {1, {attribute->count}};
    return fi__cast(g, fi__literal(g, FI_F32, &shape, attribute->floats), type);
}

fi__number fi__known_number(const fi__onnx_call *call, int input, fi_type type) {
    fi__value x = call->in[input];
    FI__REQUIRE(call, fi__count(x) == 1, "input \"%s\" is %s, not a scalar",
                call->node->inputs[input], fi__shape_text(call->job, &x->shape));
    return fi__convert_number(fi__read_number(x->type, x->data, 0), x->type, type);
}

int fi__resolve_axis(const fi__onnx_call *call, int64_t axis, int rank) {
    FI__REQUIRE(call, axis >= -rank && axis < rank, "axis %lld is out of range for rank %d",
                (long long)axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

int fi__axis_attribute(const fi__onnx_call *call, int64_t fallback, int rank) {
    return fi__resolve_axis(call, fi__int_attribute(call, "axis", fallback), rank);
}

fi__ints fi__resolve_axes(const fi__onnx_call *call, fi__integers axes, int rank) {
    fi__ints resolved = FI__ZERO;
    for (int i = 0; i < (axes.items ? axes.count : rank); i++) {
        int axis = axes.items ? fi__resolve_axis(call, axes.items[i], rank) : i;
        FI__REQUIRE(call, !(fi__axis_mask(resolved) >> axis & 1), "axis %d is named twice", axis);
        FI__PUSH(call->job, resolved, axis);
    }
    return resolved;
}

unsigned fi__axis_mask(fi__ints axes) {
    unsigned mask = 0;
    FI__EACH (int, axis, axes) mask |= 1u << *axis;
    return mask;
}

int64_t fi__checked_product(const fi__onnx_call *call, int64_t a, int64_t b) {
    FI__REQUIRE(call, b == 0 || a <= FI__MAX_ELEMENTS / b, "a size of %lld times %lld is too large",
                (long long)a, (long long)b);
    return a * b;
}

void fi__depend_on_shape(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    g->shape_dependent |= call->shapes_vary && !x->is_weight;
}

/* ---- Shared expressions ---- */

fi__value fi__tensor_constant(fi__graph *g, const onnx_tensor *tensor) {
    fi__shape shape = fi__make_shape(g->job, tensor->rank, tensor->dims);
    fi_type type = (fi_type)tensor->element_type;
    if (onnx_element_bits(type) == 4) return fi__unpack_nibbles(g, type, &shape, tensor->data);
    return fi__constant(g, type, &shape, tensor->data);
}

fi__value fi__widened(fi__graph *g, fi__value x) {
    return fi__cast(g, x, x->type == FI_F32 || fi__is_half(x->type) ? FI_F32 : FI_F64);
}

fi__value fi__power(fi__graph *g, fi__value x, double exponent) {
    if (exponent == 1) return x;
    if (exponent == 2) return fi__mul(g, x, x);
    if (exponent == 3) return fi__mul(g, fi__mul(g, x, x), x);
    if (exponent == 0.5) return fi__unary(g, FI__SQRT, x);
    if (exponent == -0.5 || exponent == -1) return fi__reciprocal(g, fi__power(g, x, -exponent));
    return fi__with_scalar(g, FI__POW, x, exponent);
}

fi__value fi__mean_over(fi__graph *g, fi__value x, unsigned axes) {
    double count = 1;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (axes >> axis & 1) count *= (double)fi__dim(x, axis);
    return fi__over(g, fi__reduce(g, FI__ADD, x, axes), count);
}

fi__value fi__lp_norm(fi__graph *g, fi__value x, unsigned axes, double p) {
    fi__value magnitude = p == 2 ? x : fi__unary(g, FI__ABS, x);
    return fi__power(g, fi__reduce(g, FI__ADD, fi__power(g, magnitude, p), axes), 1 / p);
}

fi__value fi__drop_axes(fi__graph *g, fi__value x, unsigned axes) {
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (!(axes >> axis & 1)) shape.dims[shape.rank++] = fi__dim(x, axis);
    return fi__reshape(g, x, &shape);
}

fi__value fi__iota_along(fi__graph *g, fi_type type, int64_t count, int axis, int rank) {
    return fi__along(g, fi__iota(g, type, count), axis, rank);
}

fi__value fi__repeat(fi__graph *g, fi__value x, const int64_t *counts, bool each_element) {
    fi__shape split = FI__ZERO, merged = x->shape;
    fi__view_rule rule = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        if (counts[axis] != 1 && !each_element) fi__append_dim(g->job, &split, counts[axis]);
        fi__append_dim(g->job, &split, fi__dim(x, axis));
        rule.source[split.rank - 1] = axis;
        rule.step[split.rank - 1] = 1;
        if (counts[axis] != 1 && each_element) fi__append_dim(g->job, &split, counts[axis]);
        merged.dims[axis] *= counts[axis];
    }
    return fi__reshape(g, fi__view(g, x, &split, &rule), &merged);
}
#line 1 "src/import/ordering.c"
/* Operators that sort, and those that keep as many elements as the data decide. */


#include <math.h>

static fi__value fi__flattened(fi__graph *g, fi__value x) { return fi__along(g, x, 0, 1); }

/* Whole slices of `x` along `axis`, one for each of `positions`. */
static fi__value fi__slices_at(fi__graph *g, fi__value x, fi__value positions, int axis) {
    return fi__gather(g, x, fi__along(g, positions, axis, fi__rank(x)), axis);
}

/* Moves the elements `by` places along the last axis, and fills the gap with zeros. */
static fi__value fi__shifted_along(fi__graph *g, fi__value x, int64_t by) {
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    before[fi__rank(x) - 1] = by;
    after[fi__rank(x) - 1] = -by;
    return fi__pad(g, x, before, after, fi__scalar(g, x->type, 0));
}

/* Puts each element of `x` at its row-major position in `places`, which has every one once. */
static fi__value fi__permuted(fi__graph *g, fi__value x, fi__value places) {
    fi__value column = fi__along(g, x, 0, 2);
    fi__value blank = fi__broadcast(g, fi__scalar(g, x->type, 0), &column->shape);
    return fi__reshape(g, fi__scatter(g, FI__REPLACE, blank, fi__along(g, places, 0, 2), column),
                       &x->shape);
}

/* A matrix with a row for each line of `x` along `axis`. */
static fi__value fi__lines_along(fi__graph *g, fi__value x, int axis) {
    static const int swap_last_two[] = {0, 2, 1};
    int64_t split[] = {fi__span(&x->shape, 0, axis), fi__dim(x, axis),
                       fi__span(&x->shape, axis + 1, fi__rank(x))};
    int64_t lines[] = {split[0] * split[2], split[1]};
    if (split[2] != 1) x = fi__transpose(g, fi__reshape_to(g, x, 3, split), swap_last_two);
    return fi__reshape_to(g, x, 2, lines);
}

/* The opposite, for a tensor of `shape`. */
static fi__value fi__from_lines(fi__graph *g, fi__value lines, const fi__shape *shape, int axis) {
    static const int swap_last_two[] = {0, 2, 1};
    int64_t split[] = {fi__span(shape, 0, axis), fi__span(shape, axis + 1, shape->rank),
                       shape->dims[axis]};
    if (split[1] != 1) lines = fi__transpose(g, fi__reshape_to(g, lines, 3, split), swap_last_two);
    return fi__reshape(g, lines, shape);
}

/* ---- Compaction ---- */

typedef struct fi__true_positions {
    fi__value positions; /* row-major. The false ones follow, so all are safe to gather by. */
    fi__value count;     /* one int64 */
} fi__true_positions;

static fi__true_positions fi__find_true(fi__graph *g, fi__value mask) {
    int64_t size = fi__count(mask);
    fi__value at = fi__iota(g, fi__index_type(size), size);
    fi__true_positions found = {at, fi__scalar(g, FI_I64, 0)};
    if (!size) return found;
    fi__value so_far = fi__scan(g, FI__ADD, fi__cast(g, fi__flattened(g, mask), at->type), 0);
    /* Reading the mask again would have it stored. */
    fi__value before = fi__shifted_along(g, so_far, 1),
              is_true = fi__binary(g, FI__LESS, before, so_far);
    fi__value from_end = fi__plus(g, fi__sub(g, before, at), (double)size - 1);
    found.positions = fi__permuted(g, at, fi__where(g, is_true, before, from_end));
    found.count = fi__cast(g, fi__slice(g, so_far, 0, size - 1, 1, 1), FI_I64);
    return found;
}

static fi__value fi__trimmed(const fi__onnx_call *call, int output, fi__value longest, int axis,
                             fi__value length) {
    fi__trim trim = {length, axis};
    if (fi__dim(longest, axis)) call->trims[output] = trim;
    return call->out[output] = longest;
}

/* Coordinate `axis` of row-major `positions` in `shape`, as int64. */
static fi__value fi__coordinate_of(fi__graph *g, fi__value positions, const fi__shape *shape,
                                   int axis) {
    fi__value at = fi__over(g, positions, (double)fi__span(shape, axis + 1, shape->rank));
    if (axis) at = fi__with_scalar(g, FI__REM, at, (double)shape->dims[axis]);
    return fi__cast(g, at, FI_I64);
}

static fi__value fi__import_non_zero(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], rows[FI_MAX_RANK];
    fi__true_positions found = fi__find_true(g, fi__cast(g, x, FI_BOOL));
    fi__shape no_rows = {2, {0, 1}};
    for (int axis = 0; axis < fi__rank(x); axis++)
        rows[axis] = fi__along(g, fi__coordinate_of(g, found.positions, &x->shape, axis), 1, 2);
    fi__value y =
        fi__rank(x) ? fi__concat(g, rows, fi__rank(x), 0) : fi__constant(g, FI_I64, &no_rows, "");
    return fi__trimmed(call, 0, y, 1, found.count);
}

/* Compress and Unique flatten their input unless they are given an axis. */
static fi__value fi__input_with_axis(fi__graph *g, const fi__onnx_call *call, int *axis) {
    fi__value x =
        onnx_find_attribute(call->node, "axis") ? call->in[0] : fi__flattened(g, call->in[0]);
    *axis = fi__axis_attribute(call, 0, fi__rank(x));
    return x;
}

static fi__value fi__import_compress(fi__graph *g, const fi__onnx_call *call) {
    int axis;
    fi__value x = fi__input_with_axis(g, call, &axis), mask = call->in[1];
    FI__REQUIRE(call, mask->type == FI_BOOL && fi__rank(mask) == 1,
                "its condition is %s[%s], not a list of bool", fi_type_name(mask->type),
                fi__shape_text(g->job, &mask->shape));
    mask = fi__slice(g, mask, 0, 0, FI__MIN(fi__count(mask), fi__dim(x, axis)), 1);
    fi__true_positions found = fi__find_true(g, mask);
    return fi__trimmed(call, 0, fi__slices_at(g, x, found.positions, axis), axis, found.count);
}

/* ---- TopK ---- */

static fi__value fi__import_top_k(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int axis = fi__axis_attribute(call, -1, fi__rank(x));
    int64_t k = call->opset < 10 ? fi__int_attribute(call, "k", 0)
                                 : fi__known_number(call, 1, FI_I64).integer;
    FI__REQUIRE(call, k >= 0 && k <= fi__dim(x, axis), "K is %lld, but axis %d has size %lld",
                (long long)k, axis, (long long)fi__dim(x, axis));
    fi__shape shape = x->shape;
    shape.dims[axis] = k;
    fi__value order =
        fi__order(g, fi__lines_along(g, x, axis), k, fi__int_attribute(call, "largest", 1) != 0);
    call->out[1] = fi__from_lines(g, order, &shape, axis);
    return fi__gather(g, x, call->out[1], axis);
}

/* ---- Unique ---- */

/* The rows of a matrix, each sorted by itself. */
typedef struct fi__ranking {
    fi__value order;
    fi__value is_new; /* in that order: whether an element differs from the one before */
    fi__value ranks;  /* in the original order: how many distinct values are smaller */
} fi__ranking;

static fi__ranking fi__rank_rows(fi__graph *g, fi__value x) {
    int64_t rows = fi__dim(x, 0), length = fi__dim(x, 1);
    fi__ranking r = {fi__order(g, x, length, false), NULL, NULL};
    fi__value sorted = fi__gather(g, x, r.order, 1), previous = fi__shifted_along(g, sorted, 1);
    fi__value repeats = fi__binary(g, FI__EQUAL, sorted, previous);
    if (fi__is_float(x->type)) repeats = fi__binary(g, FI__OR, repeats, fi__is_nan(g, previous));
    fi__value at = fi__iota_along(g, fi__index_type(length), length, 1, 2);
    r.is_new = fi__binary(g, FI__OR, fi__unary(g, FI__NOT, repeats), fi__is_below(g, at, 1));
    fi__value ranks = fi__plus(g, fi__scan(g, FI__ADD, fi__cast(g, r.is_new, at->type), 1), -1);
    fi__value row_starts = fi__times(g, fi__iota_along(g, FI_I64, rows, 0, 2), (double)length);
    r.ranks = fi__permuted(g, ranks, rows > 1 ? fi__add(g, row_starts, r.order) : r.order);
    return r;
}

/* Ranks the columns of a matrix as words are ranked, in one row. The ranks in two rows make one
   number, so each round halves the rows. */
static fi__ranking fi__rank_columns(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    int64_t length = fi__dim(x, 1);
    fi__ranking r = fi__rank_rows(g, fi__pad_to(g, x, 0, FI__MAX(fi__dim(x, 0), 1)));
    while (fi__dim(r.ranks, 0) > 1) {
        FI__REQUIRE(call, length <= INT32_MAX, "%lld slices are too many", (long long)length);
        int64_t pairs = fi__ceil_div(fi__dim(r.ranks, 0), 2);
        fi__value ranks =
            fi__pad_to(g, fi__cast(g, r.ranks, fi__index_type(length * length)), 0, 2 * pairs);
        fi__value major = fi__times(g, fi__slice(g, ranks, 0, 0, pairs, 2), (double)length);
        r = fi__rank_rows(g, fi__add(g, major, fi__slice(g, ranks, 0, 1, pairs, 2)));
    }
    return r;
}

static fi__value fi__import_unique(fi__graph *g, const fi__onnx_call *call) {
    int axis;
    fi__value x = fi__input_with_axis(g, call, &axis);
    fi__ranking r = fi__rank_columns(g, call, fi__lines_along(g, x, axis));
    fi__true_positions starts = fi__find_true(g, r.is_new);
    int64_t length = fi__dim(x, axis);
    fi__value at = fi__iota(g, FI_I64, length), end = fi__scalar(g, FI_I64, (double)length);
    fi__value begins = fi__cast(g, starts.positions, FI_I64);
    fi__value has_next = fi__binary(g, FI__LESS, fi__plus(g, at, 1), starts.count);
    fi__value counts =
        fi__sub(g, fi__where(g, has_next, fi__shifted_along(g, begins, -1), end), begins);
    fi__value firsts = fi__gather(g, fi__flattened(g, r.order), begins, 0);
    fi__value inverse = fi__cast(g, fi__flattened(g, r.ranks), FI_I64);
    if (!fi__int_attribute(call, "sorted", 1)) {
        fi__value keys = fi__where(g, fi__binary(g, FI__LESS, at, starts.count), firsts, end);
        fi__value order = fi__flattened(g, fi__order(g, fi__along(g, keys, 1, 2), length, false));
        firsts = fi__gather(g, firsts, order, 0);
        counts = fi__gather(g, counts, order, 0);
        inverse = fi__gather(g, fi__permuted(g, at, order), inverse, 0);
    }
    fi__trimmed(call, 1, firsts, 0, starts.count);
    call->out[2] = inverse;
    fi__trimmed(call, 3, counts, 0, starts.count);
    return fi__trimmed(call, 0, fi__slices_at(g, x, firsts, axis), axis, starts.count);
}

/* ---- NonMaxSuppression ---- */

static fi__value fi__box_corners(fi__graph *g, const fi__onnx_call *call, fi__value boxes) {
    fi__value a = fi__slice(g, boxes, 2, 0, 2, 1), b = fi__slice(g, boxes, 2, 2, 2, 1);
    fi__value corners[] = {fi__binary(g, FI__MIN, a, b), fi__binary(g, FI__MAX, a, b)};
    if (fi__int_attribute(call, "center_point_box", 0)) {
        corners[0] = fi__sub(g, a, fi__times(g, b, 0.5));
        corners[1] = fi__add(g, a, fi__times(g, b, 0.5));
    }
    return fi__concat(g, corners, 2, 2);
}

/* As a float32 scalar, or NULL if it is left out or empty. */
static fi__value fi__optional_threshold(fi__graph *g, const fi__onnx_call *call, int input) {
    fi__value x = call->in[input];
    if (!x || !fi__count(x)) return NULL;
    FI__REQUIRE(call, fi__count(x) == 1, "input \"%s\" is %s, not a scalar",
                call->node->inputs[input], fi__shape_text(g->job, &x->shape));
    return fi__cast(g, fi__reshape_to(g, x, 0, NULL), FI_F32);
}

/* For each batch and class, up to `most` boxes and then -1. */
static fi__value fi__kept_boxes(fi__graph *g, const fi__onnx_call *call, int64_t most) {
    fi__value scores = fi__lines_along(g, fi__cast(g, call->in[1], FI_F32), 2);
    fi__value overlap = fi__optional_threshold(g, call, 3),
              floor = fi__optional_threshold(g, call, 4);
    int64_t length = fi__dim(scores, 1);
    fi__shape column = {2, {fi__dim(scores, 0), 1}};
    fi__value count = fi__broadcast(g, fi__scalar(g, FI_I32, (double)length), &column);
    if (floor) {
        fi__value passes = fi__binary(g, FI__LESS, floor, scores);
        count = fi__reduce(g, FI__ADD, fi__cast(g, passes, FI_I32), 1u << 1);
        /* NaN does not pass, and so must not come first. */
        scores = fi__where(g, passes, scores, fi__scalar(g, FI_F32, -INFINITY));
    }
    fi__value inputs[] = {fi__box_corners(g, call, fi__cast(g, call->in[0], FI_F32)),
                          fi__order(g, scores, length, true), count,
                          overlap ? overlap : fi__scalar(g, FI_F32, 0)};
    return fi__suppress(g, inputs, FI__MIN(FI__MAX(most, 0), length));
}

static fi__value fi__import_non_max_suppression(fi__graph *g, const fi__onnx_call *call) {
    fi__value boxes = call->in[0], scores = call->in[1];
    FI__REQUIRE(call,
                fi__rank(boxes) == 3 && fi__rank(scores) == 3 && fi__dim(boxes, 2) == 4 &&
                    fi__dim(boxes, 0) == fi__dim(scores, 0) &&
                    fi__dim(boxes, 1) == fi__dim(scores, 2),
                "boxes of %s do not fit scores of %s", fi__shape_text(g->job, &boxes->shape),
                fi__shape_text(g->job, &scores->shape));
    bool has_most = call->in[2] && fi__count(call->in[2]);
    fi__value kept =
        fi__kept_boxes(g, call, has_most ? fi__known_number(call, 2, FI_I64).integer : 0);
    fi__true_positions found = fi__find_true(g, fi__is_above(g, kept, -1));
    fi__shape places = {3, {fi__dim(scores, 0), fi__dim(scores, 1), fi__dim(kept, 1)}};
    fi__value at = fi__along(g, found.positions, 0, 2);
    fi__value columns[] = {fi__coordinate_of(g, at, &places, 0),
                           fi__coordinate_of(g, at, &places, 1),
                           fi__gather(g, fi__along(g, kept, 0, 2), at, 0)};
    return fi__trimmed(call, 0, fi__concat(g, columns, 3, 1), 0, found.count);
}

const fi__operator *fi__ordering_operators(int *count) {
    static const fi__operator rows[] = {
        {"TopK", fi__import_top_k, 0, 1, 1, 1, 2, 0, "axis:int !k:int"},
        {"TopK", fi__import_top_k, 0, 10, 2, 2, 2, FI__KNOWN(1), "axis:int largest=0|1 sorted=0|1"},
        {"Unique", fi__import_unique, 0, 11, 1, 1, 4, 0, "axis:int sorted=0|1"},
        {"NonZero", fi__import_non_zero, 0, 9, 1, 1, 1, 0, ""},
        {"Compress", fi__import_compress, 0, 9, 2, 2, 1, 0, "axis:int"},
        {"NonMaxSuppression", fi__import_non_max_suppression, 0, 10, 2, 5, 1, FI__KNOWN(2),
         "center_point_box=0|1"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/products.c"
/* Matrix products. Each pair of operands is one MATMUL, of rank 3, between views. */




#include <math.h>

/* ---- MatMul and Gemm ---- */

static fi__value fi__as_matrices(fi__graph *g, fi__value x, int64_t batch, int64_t rows,
                                 int64_t columns) {
    int64_t dims[] = {batch, rows, columns};
    fi__shape shape = fi__make_shape(g->job, 3, dims);
    return fi__reshape(g, x, &shape);
}

/* `x`, a stack of matrices, repeated to fill `batch`. */
static fi__value fi__batched_matrices(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                      fi__value other, fi__shape batch) {
    int64_t count = fi__elements(&batch);
    int64_t rows = fi__dim(x, fi__rank(x) - 2), columns = fi__dim(x, fi__rank(x) - 1);
    fi__append_dim(g->job, &batch, rows);
    fi__append_dim(g->job, &batch, columns);
    if (fi__elements(&batch) != fi__count(x)) {
        fi__depend_on_shape(g, call, other);
        x = fi__broadcast(g, x, &batch);
    }
    return fi__as_matrices(g, x, count, rows, columns);
}

static fi__value fi__import_matmul(fi__graph *g, const fi__onnx_call *call) {
    fi__value a = call->in[0], b = call->in[1];
    FI__REQUIRE(call, fi__rank(a) && fi__rank(b), "an operand is a scalar");
    /* A vector is a row on the left and a column on the right. The result lacks that axis. */
    if (fi__rank(a) == 1) a = fi__along(g, a, 1, 2);
    if (fi__rank(b) == 1) b = fi__along(g, b, 0, 2);
    fi__shape a_batch = fi__make_shape(g->job, fi__rank(a) - 2, a->shape.dims);
    fi__shape b_batch = fi__make_shape(g->job, fi__rank(b) - 2, b->shape.dims);
    int64_t rows = fi__dim(a, a_batch.rank), depth = fi__dim(a, a_batch.rank + 1);
    int64_t columns = fi__dim(b, b_batch.rank + 1);
    FI__REQUIRE(call, depth == fi__dim(b, b_batch.rank), "cannot multiply %s by %s",
                fi__shape_text(g->job, &a->shape), fi__shape_text(g->job, &b->shape));
    fi__shape shape = fi__broadcast_shapes(g->job, &a_batch, &b_batch);
    fi__value left, right;
    if (fi__elements(&b_batch) == 1) {
        left = fi__as_matrices(g, a, 1, fi__elements(&a_batch) * rows, depth);
        right = fi__as_matrices(g, b, 1, depth, columns);
    } else {
        left = fi__batched_matrices(g, call, a, b, shape);
        right = fi__batched_matrices(g, call, b, a, shape);
    }
    if (fi__rank(call->in[0]) > 1) fi__append_dim(g->job, &shape, rows);
    if (fi__rank(call->in[1]) > 1) fi__append_dim(g->job, &shape, columns);
    return fi__reshape(g, fi__matmul(g, left, right), &shape);
}

static fi__value fi__gemm_operand(fi__graph *g, const fi__onnx_call *call, int input,
                                  const char *transposed) {
    static const int swapped[] = {0, 2, 1};
    fi__value x = call->in[input];
    FI__REQUIRE(call, fi__rank(x) == 2, "input \"%s\" is %s, not a matrix",
                call->node->inputs[input], fi__shape_text(g->job, &x->shape));
    x = fi__as_matrices(g, x, 1, fi__dim(x, 0), fi__dim(x, 1));
    return fi__int_attribute(call, transposed, 0) ? fi__transpose(g, x, swapped) : x;
}

static fi__value fi__import_gemm(fi__graph *g, const fi__onnx_call *call) {
    double alpha = fi__float_attribute(call, "alpha", 1),
           beta = fi__float_attribute(call, "beta", 1);
    fi__value a = fi__gemm_operand(g, call, 0, "transA"),
              b = fi__gemm_operand(g, call, 1, "transB");
    if (!fi__is_float(a->type) && (alpha != floor(alpha) || beta != floor(beta)))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED, "integers need a whole alpha and beta");
    fi__value product = fi__drop_axes(g, fi__matmul(g, a, b), 1u << 0);
    fi__value y = fi__times(g, product, alpha), bias = call->in[2];
    if (!bias || beta == 0) return y;
    y = fi__add(g, y, fi__times(g, bias, beta));
    FI__REQUIRE(call, fi__same_shape(&y->shape, &product->shape),
                "cannot add %s to a product of %s", fi__shape_text(g->job, &bias->shape),
                fi__shape_text(g->job, &product->shape));
    return y;
}

/* ---- Einsum ---- */

/* Labels are numbers: first the axes of an ellipsis, aligned at its end, then the letters. */
enum { FI__LABEL_COUNT = FI_MAX_RANK + 2 * 26 };
typedef uint64_t fi__label_set;

typedef struct fi__subscripts {
    int rank, labels[FI_MAX_RANK];
    fi__label_set set;
} fi__subscripts;

typedef struct fi__einsum {
    fi__graph *g;
    const fi__onnx_call *call;
    const char *unread; /* of the equation */
    int64_t sizes[FI__LABEL_COUNT];
    fi__label_set seen, seen_again;
} fi__einsum;

static fi__label_set fi__only_label(int label) { return (fi__label_set)1 << label; }

static void fi__add_label(const fi__einsum *e, fi__subscripts *term, int label) {
    if (term->rank == FI_MAX_RANK)
        fi__fail(e->g->job, FI_ERROR_UNSUPPORTED, "a term of more than %d labels is not supported",
                 FI_MAX_RANK);
    term->labels[term->rank++] = label;
    term->set |= fi__only_label(label);
}

static void fi__add_labels(const fi__einsum *e, fi__subscripts *term, fi__label_set labels) {
    for (int label = 0; label < FI__LABEL_COUNT; label++)
        if (labels & fi__only_label(label)) fi__add_label(e, term, label);
}

static bool fi__skip_token(fi__einsum *e, const char *token) {
    e->unread += strspn(e->unread, " ");
    if (!fi__starts_with(e->unread, token)) return false;
    e->unread += strlen(token);
    return true;
}

static fi__subscripts fi__read_subscripts(fi__einsum *e, fi__label_set ellipsis) {
    static const char letters[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    fi__subscripts term = FI__ZERO;
    for (;;) {
        if (fi__skip_token(e, "...")) fi__add_labels(e, &term, ellipsis);
        else if (!strspn(e->unread, letters)) return term;
        else fi__add_label(e, &term, FI_MAX_RANK + (int)(strchr(letters, *e->unread++) - letters));
    }
}

static fi__subscripts fi__read_operand_subscripts(fi__einsum *e, fi__value x) {
    /* The ellipsis takes the axes that the letters leave. */
    fi__einsum ahead = *e;
    int letters = fi__read_subscripts(&ahead, 0).rank, spare = FI__MAX(fi__rank(x) - letters, 0);
    fi__subscripts term = fi__read_subscripts(e, fi__axes_from(FI_MAX_RANK - spare, FI_MAX_RANK));
    bool fits = term.rank == fi__rank(x);
    for (int axis = 0; axis < term.rank; axis++) {
        int64_t *size = &e->sizes[term.labels[axis]];
        if (!(e->seen & fi__only_label(term.labels[axis])) || *size == 1) *size = fi__dim(x, axis);
        fits &= fi__dim(x, axis) == *size || fi__dim(x, axis) == 1;
        e->seen_again |= e->seen & fi__only_label(term.labels[axis]);
        e->seen |= fi__only_label(term.labels[axis]);
    }
    FI__REQUIRE(e->call, fits, "an input of %s does not fit the equation",
                fi__shape_text(e->g->job, &x->shape));
    return term;
}

static int fi__axis_of_label(const fi__subscripts *term, int label) {
    int axis = 0;
    while (axis < term->rank && term->labels[axis] != label) axis++;
    return axis;
}

static bool fi__repeats_label(const fi__subscripts *term) {
    for (int axis = 0; axis < term->rank; axis++)
        if (fi__axis_of_label(term, term->labels[axis]) != axis) return true;
    return false;
}

/* Keeps one axis for each label. A step along a diagonal is a step along each of its axes. */
static fi__value fi__take_diagonals(const fi__einsum *e, fi__value x, fi__subscripts *term) {
    if (!fi__repeats_label(term)) return x;
    fi__subscripts distinct = FI__ZERO;
    fi__shape shape = FI__ZERO;
    fi__view_rule rule = FI__ZERO;
    for (int axis = 0; axis < term->rank; axis++) {
        int kept = fi__axis_of_label(&distinct, term->labels[axis]);
        if (kept == distinct.rank) {
            fi__add_label(e, &distinct, term->labels[axis]);
            fi__append_dim(e->g->job, &shape, fi__dim(x, axis));
        }
        FI__REQUIRE(e->call, fi__dim(x, axis) == shape.dims[kept],
                    "an input of %s has no such diagonal", fi__shape_text(e->g->job, &x->shape));
        rule.step[kept] += fi__span(&x->shape, axis + 1, term->rank);
    }
    *term = distinct;
    return fi__view(e->g, fi__along(e->g, x, 0, 1), &shape, &rule);
}

static fi__shape fi__labelled_shape(const fi__einsum *e, const fi__subscripts *term) {
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < term->rank; axis++)
        fi__append_dim(e->g->job, &shape, e->sizes[term->labels[axis]]);
    return shape;
}

/* Sums `x` over the labels that `to` lacks, and puts the rest in its order. */
static fi__value fi__relabel(const fi__einsum *e, fi__value x, const fi__subscripts *from,
                             const fi__subscripts *to) {
    int kept = 0, axis_of[FI__LABEL_COUNT] = {0}, order[FI_MAX_RANK] = {0};
    unsigned summed = 0;
    for (int axis = 0; axis < from->rank; axis++) {
        if (to->set & fi__only_label(from->labels[axis])) axis_of[from->labels[axis]] = kept++;
        else summed |= 1u << axis;
    }
    for (int axis = 0; axis < to->rank; axis++) order[axis] = axis_of[to->labels[axis]];
    fi__shape whole = fi__labelled_shape(e, from);
    x = fi__reduce(e->g, FI__ADD, fi__broadcast(e->g, x, &whole), summed);
    return fi__transpose(e->g, fi__drop_axes(e->g, x, summed), order);
}

/* Three sets of labels, one after another, and the size of each set as one axis. */
static fi__subscripts fi__group_labels(const fi__einsum *e, const fi__label_set *groups,
                                       fi__shape *merged) {
    fi__subscripts term = FI__ZERO;
    for (merged->rank = 0; merged->rank < 3; merged->rank++) {
        int first = term.rank;
        fi__add_labels(e, &term, groups[merged->rank]);
        fi__shape shape = fi__labelled_shape(e, &term);
        merged->dims[merged->rank] = fi__span(&shape, first, term.rank);
    }
    return term;
}

static fi__value fi__grouped_matrices(const fi__einsum *e, fi__value x, const fi__subscripts *term,
                                      const fi__label_set *groups) {
    fi__shape merged = FI__ZERO;
    fi__subscripts grouped = fi__group_labels(e, groups, &merged);
    return fi__reshape(e->g, fi__relabel(e, x, term, &grouped), &merged);
}

/* Multiplies `a` by `b`, summing the labels that are not `wanted`. `a_term` becomes the result's.
 */
static fi__value fi__contract(const fi__einsum *e, fi__value a, fi__subscripts *a_term, fi__value b,
                              const fi__subscripts *b_term, fi__label_set wanted) {
    fi__label_set shared = a_term->set & b_term->set, batch = shared & wanted;
    fi__label_set rows = a_term->set & ~shared & wanted, columns = b_term->set & ~shared & wanted;
    fi__label_set left[] = {batch, rows, shared & ~wanted},
                  right[] = {batch, shared & ~wanted, columns};
    a = fi__grouped_matrices(e, a, a_term, left);
    b = fi__grouped_matrices(e, b, b_term, right);
    fi__label_set result[] = {batch, rows, columns};
    fi__shape merged = FI__ZERO;
    *a_term = fi__group_labels(e, result, &merged);
    fi__shape shape = fi__labelled_shape(e, a_term);
    return fi__reshape(e->g, fi__matmul(e->g, a, b), &shape);
}

static fi__value fi__import_einsum(fi__graph *g, const fi__onnx_call *call) {
    fi__einsum e = {g, call, fi__string_attribute(call, "equation", ""), FI__ZERO, 0, 0};
    fi__subscripts *terms = FI__NEW(g->job, fi__subscripts, call->input_count), result = FI__ZERO;
    fi__value *operands = FI__NEW(g->job, fi__value, call->input_count);
    for (int i = 0; i < call->input_count; i++) {
        FI__REQUIRE(call, !i || fi__skip_token(&e, ","), "the equation has no term for input %d",
                    i + 1);
        terms[i] = fi__read_operand_subscripts(&e, call->in[i]);
        operands[i] = fi__take_diagonals(&e, call->in[i], &terms[i]);
    }
    fi__label_set ellipsis = e.seen & fi__axes_from(0, FI_MAX_RANK);
    if (fi__skip_token(&e, "->")) result = fi__read_subscripts(&e, ellipsis);
    else fi__add_labels(&e, &result, ellipsis | (e.seen & ~e.seen_again));
    FI__REQUIRE(call, !*e.unread && !(result.set & ~e.seen) && !fi__repeats_label(&result),
                "the equation is malformed");

    fi__label_set *wanted_after = FI__NEW(g->job, fi__label_set, call->input_count);
    for (int i = call->input_count - 1; i > 0; i--)
        wanted_after[i - 1] = wanted_after[i] | terms[i].set;
    fi__value y = operands[0];
    for (int i = 1; i < call->input_count; i++)
        y = fi__contract(&e, y, &terms[0], operands[i], &terms[i], wanted_after[i] | result.set);
    return fi__relabel(&e, y, &terms[0], &result);
}

/* ---- Det ---- */

/* Elimination is unrolled, and each row costs a few launches. */
enum { FI__LARGEST_DETERMINANT = 256 };

/* In each matrix, the first row whose first element is largest in magnitude. */
static fi__value fi__pivot_rows(fi__graph *g, fi__value x) {
    fi__value sizes = fi__unary(g, FI__ABS, fi__slice(g, x, 2, 0, 1, 1));
    fi__value is_smaller = fi__binary(g, FI__LESS, sizes, fi__reduce(g, FI__MAX, sizes, 1u << 1));
    fi__value rows = fi__where(g, is_smaller, fi__scalar(g, FI_I32, (double)fi__dim(x, 1)),
                               fi__iota_along(g, FI_I32, fi__dim(x, 1), 1, 3));
    return fi__reduce(g, FI__MIN, rows, 1u << 1);
}

/* Returns what is left without the pivot's row and column, and sets the signed pivot. */
static fi__value fi__eliminate_column(fi__graph *g, fi__value x, fi__value *factor) {
    int64_t left = fi__dim(x, 1) - 1;
    fi__value row = fi__pivot_rows(g, x), zero = fi__scalar(g, x->type, 0);
    fi__value firsts = fi__slice(g, x, 2, 0, 1, 1), others = fi__slice(g, x, 2, 1, left, 1);
    fi__value pivot = fi__gather(g, firsts, row, 1);
    *factor = fi__where(g, fi__is_above(g, row, 0), fi__unary(g, FI__NEG, pivot), pivot);
    /* The top row takes the place of the pivot's. */
    fi__value below = fi__plus(g, fi__iota_along(g, FI_I32, left, 1, 3), 1);
    fi__value sources =
        fi__where(g, fi__binary(g, FI__EQUAL, below, row), fi__scalar(g, FI_I32, 0), below);
    fi__value multiples = fi__where(g, fi__binary(g, FI__EQUAL, pivot, zero), zero,
                                    fi__div(g, fi__gather(g, firsts, sources, 1), pivot));
    return fi__sub(g, fi__gather(g, others, sources, 1),
                   fi__mul(g, multiples, fi__gather(g, others, row, 1)));
}

static fi__value fi__import_det(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int rows = fi__rank(x) - 2;
    FI__REQUIRE(call,
                fi__is_float(x->type) && rows >= 0 && fi__dim(x, rows) == fi__dim(x, rows + 1),
                "its input is %s of %s, not square matrices of floats", fi_type_name(x->type),
                fi__shape_text(g->job, &x->shape));
    int64_t size = fi__dim(x, rows);
    if (size > FI__LARGEST_DETERMINANT)
        fi__fail(g->job, FI_ERROR_UNSUPPORTED, "a matrix of more than %d rows is not supported",
                 FI__LARGEST_DETERMINANT);
    fi__depend_on_shape(g, call, x);
    fi__shape batch = fi__make_shape(g->job, rows, x->shape.dims);
    if (!fi__count(x)) return fi__broadcast(g, fi__scalar(g, x->type, 1), &batch);
    fi__value rest = fi__as_matrices(g, fi__widened(g, x), fi__elements(&batch), size, size);
    fi__value product = fi__scalar(g, rest->type, 1), factor;
    while (fi__dim(rest, 1) > 1) {
        rest = fi__eliminate_column(g, rest, &factor);
        product = fi__mul(g, product, factor);
    }
    return fi__reshape(g, fi__cast(g, fi__mul(g, product, rest), x->type), &batch);
}

const fi__operator *fi__product_operators(int *count) {
    static const fi__operator rows[] = {
        {"MatMul", fi__import_matmul, 0, 1, 2, 2, 1, 0, ""},
        {"Gemm", fi__import_gemm, 0, 7, 2, 3, 1, 0, "alpha:float beta:float transA:int transB:int"},
        {"Einsum", fi__import_einsum, 0, 12, 1, FI__VARIADIC, 1, 0, "!equation:string"},
        {"Det", fi__import_det, 0, 11, 1, 1, 1, 0, ""},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/quantization.c"
/* Linear quantisation. A stored level is a count of steps, each as long as the scale, plus the zero
   point. All arithmetic is in floats, which hold such counts exactly. */





#include <math.h>

/* ---- Levels ---- */

typedef struct fi__levels {
    fi_type type;
    double lowest, highest;
} fi__levels;

/* NULL unless `type` is an integer type that values are quantised to. */
static const fi__levels *fi__levels_of(fi_type type) {
    static const fi__levels rows[] = {{FI_U8, 0, UINT8_MAX},   {FI_I8, INT8_MIN, INT8_MAX},
                                      {FI_U16, 0, UINT16_MAX}, {FI_I16, INT16_MIN, INT16_MAX},
                                      {FI_U4, 0, 15},          {FI_I4, -8, 7}};
    for (int i = 0; i < FI__COUNT(rows); i++)
        if (rows[i].type == type) return &rows[i];
    return NULL;
}

static bool fi__is_byte_integer(fi_type type) { return type == FI_U8 || type == FI_I8; }
static bool fi__is_quantized(fi_type type) { return fi__levels_of(type) || fi__is_code(type); }

static fi__value fi__as_number(fi__graph *g, fi__value x, fi_type type) {
    return fi__cast(g, fi__decoded(g, x), type);
}

/* The float type in which to count steps. A half holds all of a byte's, and widening it would end
   a fused epilogue. */
static fi_type fi__counting_type(fi_type real, fi_type quantized) {
    return fi__is_half(real) && fi__is_byte_integer(quantized) ? real : FI_F32;
}

/* The zero point is added last, so that a reader who takes it off again can do without both. */
static fi__value fi__whole_steps(fi__graph *g, fi__value steps, fi__value zero,
                                 const fi__levels *levels) {
    fi__value fewest = fi__sub(g, fi__scalar(g, zero->type, levels->lowest), zero);
    fi__value most = fi__sub(g, fi__scalar(g, zero->type, levels->highest), zero);
    return fi__unary(g, FI__ROUND,
                     fi__binary(g, FI__MIN, fi__binary(g, FI__MAX, steps, fewest), most));
}

static fi__value fi__nearest_level(fi__graph *g, fi__value steps, fi__value zero, fi_type type,
                                   bool saturates) {
    const fi__levels *levels = fi__levels_of(type);
    if (!levels) return fi__convert(g, fi__add(g, steps, zero), type, saturates);
    fi__value level = fi__add(g, fi__whole_steps(g, steps, zero, levels), zero);
    return fi__convert(g, fi__cast(g, level, fi__is_code(type) ? FI_I8 : type), type, saturates);
}

/* If `level` came from fi__nearest_level with this zero point, the steps that went in, or NULL.
   Equal expressions are one node, so a guess is easily checked. */
static fi__value fi__steps_before_rounding(fi__graph *g, fi__value level, fi__value zero) {
    enum { INTEGER_DEPTH = 5, NIBBLE_DEPTH = 7 };
    if (!fi__levels_of(level->type)) return NULL;
    fi__value guess = level;
    for (int left = fi__is_code(level->type) ? NIBBLE_DEPTH : INTEGER_DEPTH; left; left--)
        if (guess->primitive == FI__MAP) guess = guess->inputs[0];
    bool fits = guess->type == zero->type && fi__same_shape(&guess->shape, &level->shape);
    return fits && fi__nearest_level(g, guess, zero, level->type, true) == level ? guess : NULL;
}

/* A level that has just been computed is never turned into an integer and back. */
static fi__value fi__steps_to(fi__graph *g, fi__value level, fi__value zero) {
    fi__value steps = fi__steps_before_rounding(g, level, zero);
    if (steps) return fi__whole_steps(g, steps, zero, fi__levels_of(level->type));
    return fi__sub(g, fi__as_number(g, level, zero->type), zero);
}

/* ---- Scales and zero points ---- */

/* Input `input`, the zero point of `quantized` values, as numbers of `type`. */
static fi__value fi__zero_point(fi__graph *g, const fi__onnx_call *call, int input,
                                fi_type quantized, fi_type type) {
    fi__value zero = call->in[input];
    if (!zero) return fi__scalar(g, type, 0);
    FI__REQUIRE(call, zero->type == quantized, "zero point \"%s\" is %s, not %s",
                call->node->inputs[input], fi_type_name(zero->type), fi_type_name(quantized));
    return fi__as_number(g, zero, type);
}

static fi__value fi__single_parameter(fi__graph *g, const fi__onnx_call *call,
                                      fi__value parameter) {
    FI__REQUIRE(call, fi__count(parameter) == 1, "a scale or zero point is %s, not a scalar",
                fi__shape_text(g->job, &parameter->shape));
    return fi__reshape_to(g, parameter, 0, NULL);
}

/* One number, or one for each position on `axis` of `x`, made to broadcast against `x`. */
static fi__value fi__axis_parameter(fi__graph *g, const fi__onnx_call *call, fi__value parameter,
                                    fi__value x, int64_t axis) {
    if (fi__count(parameter) == 1) return fi__single_parameter(g, call, parameter);
    int along = fi__resolve_axis(call, axis, fi__rank(x));
    FI__REQUIRE(call, fi__rank(parameter) == 1 && fi__count(parameter) == fi__dim(x, along),
                "a scale or zero point of %s does not fit axis %d of %s",
                fi__shape_text(g->job, &parameter->shape), along,
                fi__shape_text(g->job, &x->shape));
    return fi__along(g, parameter, along, fi__rank(x));
}

/* The same for the node's first input, which may also have one number for each block. */
static fi__value fi__spread_parameter(fi__graph *g, const fi__onnx_call *call,
                                      fi__value parameter) {
    fi__value x = call->in[0];
    int64_t block = fi__int_attribute(call, "block_size", 0), repeats[FI_MAX_RANK];
    FI__REQUIRE(call, block >= 0, "its block size is negative");
    if (!block || fi__count(parameter) == 1)
        return fi__axis_parameter(g, call, parameter, x, fi__int_attribute(call, "axis", 1));
    int axis = fi__axis_attribute(call, 1, fi__rank(x));
    block = FI__MIN(block, FI__MAX(fi__dim(x, axis), 1));
    fi__shape blocks = x->shape;
    blocks.dims[axis] = fi__ceil_div(fi__dim(x, axis), block);
    FI__REQUIRE(call, fi__same_shape(&parameter->shape, &blocks),
                "a scale or zero point is %s, but its blocks need %s",
                fi__shape_text(g->job, &parameter->shape), fi__shape_text(g->job, &blocks));
    for (int i = 0; i < FI_MAX_RANK; i++) repeats[i] = i == axis ? block : 1;
    fi__depend_on_shape(g, call, x);
    return fi__slice(g, fi__repeat(g, parameter, repeats, true), axis, 0, fi__dim(x, axis), 1);
}

/* ---- QuantizeLinear and DequantizeLinear ---- */

/* 0 also stands for the fallback. */
static fi_type fi__optional_type(const fi__onnx_call *call, const char *name, fi_type fallback) {
    int64_t type = fi__int_attribute(call, name, 0);
    return type ? (fi_type)type : fallback;
}

static fi__value fi__import_quantize(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], scale = call->in[1];
    fi_type type = fi__optional_type(call, "output_dtype", call->in[2] ? call->in[2]->type : FI_U8);
    FI__REQUIRE(call, fi__is_quantized(type), "cannot quantise to %s", fi_type_name(type));
    fi_type precision = fi__optional_type(call, "precision", scale->type);
    if (!fi__is_float(precision)) precision = FI_F64;
    fi_type counting = fi__counting_type(precision, type);
    fi__value zero = fi__spread_parameter(g, call, fi__zero_point(g, call, 2, type, counting));
    scale = fi__spread_parameter(g, call, fi__cast(g, scale, precision));
    fi__value steps = fi__cast(g, fi__div(g, fi__cast(g, x, precision), scale), counting);
    return fi__nearest_level(g, steps, zero, type, fi__int_attribute(call, "saturate", 1) != 0);
}

static fi__value fi__import_dequantize(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], scale = call->in[1];
    fi_type type = fi__optional_type(call, "output_dtype", scale->type);
    FI__REQUIRE(call, (fi__is_quantized(x->type) || x->type == FI_I32) && fi__is_float(type),
                "cannot dequantise %s to %s", fi_type_name(x->type), fi_type_name(type));
    fi_type counting = scale->type == type ? fi__counting_type(type, x->type) : FI_F32;
    fi__value zero = fi__spread_parameter(g, call, fi__zero_point(g, call, 2, x->type, counting));
    scale = fi__spread_parameter(g, call, fi__cast(g, scale, counting));
    return fi__cast(g, fi__mul(g, fi__steps_to(g, x, zero), scale), type);
}

static fi__value fi__import_dynamic_quantize(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    FI__REQUIRE(call, x->type == FI_F32, "its input is %s, not float32", fi_type_name(x->type));
    unsigned all = fi__axes_from(0, fi__rank(x));
    fi__value low = fi__with_scalar(g, FI__MIN, fi__reduce(g, FI__MIN, x, all), 0);
    fi__value high = fi__with_scalar(g, FI__MAX, fi__reduce(g, FI__MAX, x, all), 0);
    fi__value scale = fi__where(g, fi__binary(g, FI__EQUAL, low, high), fi__scalar(g, FI_F32, 1),
                                fi__over(g, fi__sub(g, high, low), UINT8_MAX));
    fi__value zero = fi__nearest_level(g, fi__div(g, fi__unary(g, FI__NEG, low), scale),
                                       fi__scalar(g, FI_F32, 0), FI_U8, true);
    scale = call->out[1] = fi__drop_axes(g, scale, all);
    zero = call->out[2] = fi__drop_axes(g, zero, all);
    return fi__nearest_level(g, fi__div(g, x, scale), fi__cast(g, zero, FI_F32), FI_U8, true);
}

/* ---- Products. The variant is true for a convolution. ---- */

/* A byte's steps are exact in TF32, float16 and bfloat16 alike, so any mode may multiply them.
   Their sums are exact in float32 up to this. */
#define FI__LARGEST_EXACT_SUM 16777216.0

/* What Conv or MatMul, with this node's attributes, makes of `a` and `b`. */
static fi__value fi__plain_product(fi__graph *g, const fi__onnx_call *call, fi__value a,
                                   fi__value b) {
    int count;
    const fi__operator *row =
        call->variant ? fi__window_operators(&count) : fi__product_operators(&count);
    while (!fi__equal_strings(row->name, call->variant ? "Conv" : "MatMul")) row++;
    fi__value inputs[] = {a, b, NULL};
    fi__onnx_call plain = *call;
    plain.in = inputs;
    plain.input_count = 2;
    plain.variant = row->variant;
    return row->lower(g, &plain);
}

/* A parameter of the left or right operand `x` may vary along the axes that are not summed. */
static fi__value fi__operand_parameter(fi__graph *g, const fi__onnx_call *call, fi__value parameter,
                                       fi__value x, bool is_right) {
    if (fi__count(parameter) == 1 || (call->variant && !is_right) || fi__rank(x) < 2)
        return fi__single_parameter(g, call, parameter);
    if (call->variant) return fi__axis_parameter(g, call, parameter, x, 0);
    if (fi__rank(parameter) == 1)
        return fi__axis_parameter(g, call, parameter, x, is_right ? -1 : -2);
    fi__shape lines = x->shape;
    lines.dims[lines.rank - (is_right ? 2 : 1)] = 1;
    fi__shape joint = fi__broadcast_shapes(g->job, &parameter->shape, &lines);
    FI__REQUIRE(call, fi__same_shape(&joint, &lines), "a scale or zero point of %s does not fit %s",
                fi__shape_text(g->job, &parameter->shape), fi__shape_text(g->job, &x->shape));
    return parameter;
}

static fi__value fi__operand_steps(fi__graph *g, const fi__onnx_call *call, int input,
                                   int zero_input) {
    fi__value x = call->in[input], zero = fi__zero_point(g, call, zero_input, x->type, FI_F32);
    return fi__steps_to(g, x, fi__operand_parameter(g, call, zero, x, input > 0));
}

/* How far from their zero point bytes of `type` can lie. */
static double fi__most_steps(fi_type type, fi__value zero) {
    enum { MOST_INSPECTED = 1 << 14 };
    if (!zero) return type == FI_I8 ? -INT8_MIN : UINT8_MAX;
    if (zero->primitive != FI__CONSTANT || fi__count(zero) > MOST_INSPECTED) return UINT8_MAX;
    int most = 1;
    for (int64_t i = 0, count = fi__count(zero); i < count; i++) {
        int above_lowest = ((const uint8_t *)zero->data)[i] ^ (type == FI_I8 ? 0x80 : 0);
        most = FI__MAX(most, FI__MAX(above_lowest, UINT8_MAX - above_lowest));
    }
    return most;
}

/* Where sums could grow inexact, the right operand is split into digits with a product each. */
static fi__value fi__import_integer_product(fi__graph *g, const fi__onnx_call *call) {
    for (int i = 0; i < 2; i++)
        FI__REQUIRE(call, fi__is_byte_integer(call->in[i]->type), "an operand is %s, not 8-bit",
                    fi_type_name(call->in[i]->type));
    fi__value a = fi__operand_steps(g, call, 0, 2), b = fi__operand_steps(g, call, 1, 3);
    int64_t depth = call->variant ? fi__span(&b->shape, 1, fi__rank(b))
                    : fi__rank(a) ? fi__dim(a, fi__rank(a) - 1)
                                  : 1;
    double largest_digit = FI__LARGEST_EXACT_SUM / (double)FI__MAX(depth, 1) /
                           fi__most_steps(call->in[0]->type, call->in[2]);
    if (largest_digit < 1) {
        fi__value y = fi__plain_product(g, call, fi__cast(g, a, FI_F64), fi__cast(g, b, FI_F64));
        return fi__cast(g, fi__cast(g, y, FI_I64), FI_I32);
    }
    /* Digits of either sign reach only half of their base. */
    int64_t base = (int64_t)2 << ilogb(largest_digit);
    fi__values digits = FI__ZERO;
    for (int64_t reach = (int64_t)fi__most_steps(call->in[1]->type, call->in[3]);
         (double)reach > largest_digit; reach = fi__ceil_div(reach, base)) {
        fi__value higher = fi__unary(g, FI__ROUND, fi__times(g, b, 1 / (double)base));
        FI__PUSH(g->job, digits, fi__sub(g, b, fi__times(g, higher, (double)base)));
        b = higher;
    }
    fi__value y = fi__cast(g, fi__plain_product(g, call, a, b), FI_I32);
    while (digits.count) {
        fi__value lower = fi__plain_product(g, call, a, digits.items[--digits.count]);
        y = fi__add(g, fi__times(g, y, (double)base), fi__cast(g, lower, FI_I32));
    }
    return y;
}

/* The scale in `input`, of the operand before it, made to broadcast against the product `y`. */
static fi__value fi__product_scale(fi__graph *g, const fi__onnx_call *call, int input,
                                   fi__value y) {
    bool is_right = input > 1;
    fi__value other = call->in[is_right ? 0 : 3], scale = fi__cast(g, call->in[input], FI_F32);
    scale = fi__operand_parameter(g, call, scale, call->in[input - 1], is_right);
    if (!fi__rank(scale)) return scale;
    if (call->variant) return fi__along(g, scale, 1, fi__rank(y));
    /* The product with a vector lacks an axis. */
    unsigned summed = 1u << (fi__rank(scale) - (is_right ? 2 : 1));
    return fi__rank(other) == 1 ? fi__drop_axes(g, scale, summed) : scale;
}

/* The result is rounded to 8 bits, so sums need not be exact past 24. */
static fi__value fi__import_linear_product(fi__graph *g, const fi__onnx_call *call) {
    enum { LEFT = 0, RIGHT = 3, RESULT_SCALE = 6, RESULT_ZERO = 7, BIAS = 8 };
    fi_type type = call->in[RESULT_ZERO]->type;
    const fi_type types[] = {call->in[LEFT]->type, call->in[RIGHT]->type, type};
    for (int i = 0; i < FI__COUNT(types); i++)
        FI__REQUIRE(call, fi__is_quantized(types[i]) && onnx_element_bits(types[i]) == 8,
                    "an operand or the result is %s, not 8-bit", fi_type_name(types[i]));
    fi__value a = fi__operand_steps(g, call, LEFT, LEFT + 2);
    fi__value y = fi__plain_product(g, call, a, fi__operand_steps(g, call, RIGHT, RIGHT + 2));
    if (call->variant && call->in[BIAS])
        y = fi__add(g, y, fi__axis_parameter(g, call, fi__cast(g, call->in[BIAS], FI_F32), y, 1));
    fi__value scale = fi__product_scale(g, call, LEFT + 1, y);
    scale = fi__mul(g, scale, fi__product_scale(g, call, RIGHT + 1, y));
    scale = fi__div(g, scale,
                    fi__single_parameter(g, call, fi__cast(g, call->in[RESULT_SCALE], FI_F32)));
    fi__value zero = fi__single_parameter(g, call, fi__as_number(g, call->in[RESULT_ZERO], FI_F32));
    return fi__nearest_level(g, fi__mul(g, y, scale), zero, type, true);
}

#define FI__GRANULARITY_ATTRIBUTES "axis:int block_size:int "
#define FI__QUANTIZED_CONV_ATTRIBUTES                                                              \
    "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations:sizes pads:margins strides:sizes "      \
    "kernel_shape:sizes group:size"

const fi__operator *fi__quantization_operators(int *count) {
    /* Types are listed by number, since "type" would refuse the 0 that stands for the default. */
    static const fi__operator rows[] = {
        {"QuantizeLinear", fi__import_quantize, 0, 10, 2, 3, 1, 0,
         FI__GRANULARITY_ATTRIBUTES "saturate=0|1 precision=0|1|10|11|16 "
                                    "output_dtype=0|2|3|4|5|17|18|19|20|21|22|23"},
        {"DequantizeLinear", fi__import_dequantize, 0, 10, 2, 3, 1, 0,
         FI__GRANULARITY_ATTRIBUTES "output_dtype=0|1|10|16"},
        {"DynamicQuantizeLinear", fi__import_dynamic_quantize, 0, 11, 1, 1, 3, 0, ""},
        {"MatMulInteger", fi__import_integer_product, false, 10, 2, 4, 1, 0, ""},
        {"ConvInteger", fi__import_integer_product, true, 10, 2, 4, 1, 0,
         FI__QUANTIZED_CONV_ATTRIBUTES},
        {"QLinearMatMul", fi__import_linear_product, false, 10, 8, 8, 1, 0, ""},
        {"QLinearConv", fi__import_linear_product, true, 10, 8, 9, 1, 0,
         FI__QUANTIZED_CONV_ATTRIBUTES},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/random.c"
/* Random numbers are ordinary maps: each element is a function of a key and of its own position. */


#include <math.h>

/* Differs with the seed, from node to node, and from run to run. */
static fi__value fi__random_key(fi__graph *g, const fi__onnx_call *call) {
    fi__value state = fi__advanced_random_state(call->importer);
    fi__key node = fi__mix(0, (uint64_t)call->position);
    const onnx_attribute *own_seed = onnx_find_attribute(call->node, "seed");
    if (own_seed) node = fi__mix_bytes(node, own_seed->floats, sizeof(float));
    fi__shape scalar = FI__ZERO;
    fi__value key =
        fi__add(g, fi__literal(g, FI_U64, &scalar, &node), fi__slice(g, state, 0, 1, 1, 1));
    return own_seed ? key : fi__add(g, key, fi__slice(g, state, 0, 0, 1, 1));
}

static fi__value fi__draw_bits(fi__graph *g, const fi__onnx_call *call, int64_t count) {
    return fi__binary(g, FI__RANDOM, fi__random_key(g, call), fi__iota(g, FI_U64, count));
}

/* `count` of the bits, from bit `lowest` up, as a binary fraction. */
static fi__value fi__fraction(fi__graph *g, fi__value bits, int lowest, int count, fi_type type) {
    fi__value kept = fi__with_scalar(g, FI__AND, bits, ldexp(ldexp(1, count) - 1, lowest));
    return fi__times(g, fi__cast(g, kept, type), ldexp(1, -lowest - count));
}

/* With no more bits than `type` holds, so that rounding cannot make 1 of the fraction. */
static fi__value fi__draw_uniform(fi__graph *g, const fi__onnx_call *call, fi__value bits,
                                  fi_type type) {
    int precision = type == FI_F64 ? 53 : type == FI_F32 ? 24 : type == FI_F16 ? 11 : 8;
    double low = fi__float_attribute(call, "low", 0), high = fi__float_attribute(call, "high", 1);
    fi__value fraction = fi__fraction(g, bits, 0, precision, type == FI_F64 ? type : FI_F32);
    return fi__plus(g, fi__times(g, fraction, high - low), low);
}

/* The Box-Muller transform. */
static fi__value fi__draw_normal(fi__graph *g, const fi__onnx_call *call, fi__value bits,
                                 fi_type type) {
    const double turn = 6.283185307179586;
    if (type != FI_F64) type = FI_F32;
    fi__value above_zero = fi__plus(g, fi__fraction(g, bits, 0, 32, type), ldexp(1, -32));
    fi__value radius = fi__unary(g, FI__SQRT, fi__times(g, fi__unary(g, FI__LOG, above_zero), -2));
    fi__value angle = fi__times(g, fi__fraction(g, bits, 32, 31, type), turn);
    fi__value y = fi__mul(g, radius, fi__unary(g, FI__COS, angle));
    return fi__plus(g, fi__times(g, y, fi__float_attribute(call, "scale", 1)),
                    fi__float_attribute(call, "mean", 0));
}

/* The variant is true for the normal distribution. */
static fi__value fi__import_random(fi__graph *g, const fi__onnx_call *call) {
    fi__value like = call->input_count ? call->in[0] : NULL;
    fi__integers sizes = fi__ints_attribute(call, "shape");
    fi__shape shape = like ? like->shape : fi__make_shape(g->job, sizes.count, sizes.items);
    fi_type type = (fi_type)fi__int_attribute(call, "dtype", like ? like->type : FI_F32);
    FI__REQUIRE(call, fi__is_float(type), "it draws floats, not %s", fi_type_name(type));
    fi__value bits = fi__draw_bits(g, call, fi__elements(&shape));
    fi__value y = (call->variant ? fi__draw_normal : fi__draw_uniform)(g, call, bits, type);
    return fi__reshape(g, fi__cast(g, y, type), &shape);
}

/* From 0 up to 1. */
static fi__value fi__random_fractions(fi__graph *g, const fi__onnx_call *call, fi_type type,
                                      const fi__shape *shape) {
    fi__value bits = fi__draw_bits(g, call, fi__elements(shape));
    return fi__reshape(g, fi__draw_uniform(g, call, bits, type), shape);
}

static fi__value fi__import_bernoulli(fi__graph *g, const fi__onnx_call *call) {
    fi_type type = call->in[0]->type;
    FI__REQUIRE(call, fi__is_float(type), "its input is %s, not a float", fi_type_name(type));
    fi__value chance = fi__widened(g, call->in[0]);
    fi__value fraction = fi__random_fractions(g, call, chance->type, &chance->shape);
    return fi__cast(g, fi__binary(g, FI__LESS, fraction, chance),
                    (fi_type)fi__int_attribute(call, "dtype", type));
}

/* Where `totals`, [batch, 1, classes], first exceed `targets`, [batch, samples, 1]. This is a
   binary search with many more branches, since each round is a launch. */
static fi__value fi__first_class_above(fi__graph *g, fi__value totals, fi__value targets) {
    const int64_t branches = 256, classes = fi__dim(totals, 2);
    int64_t stride = 1;
    while (stride * branches < classes) stride *= branches;
    fi__value first = fi__scalar(g, FI_I64, 0);
    for (; stride; stride /= branches) {
        int64_t count = FI__MIN(branches, fi__ceil_div(classes, stride));
        fi__value starts = fi__times(g, fi__iota_along(g, FI_I64, count, 2, 3), (double)stride);
        fi__value lasts = fi__add(g, first, fi__plus(g, starts, (double)stride - 1));
        lasts = fi__with_scalar(g, FI__MIN, lasts, (double)classes - 1);
        fi__value is_passed =
            fi__binary(g, FI__LESS_EQUAL, fi__gather(g, totals, lasts, 2), targets);
        fi__value passed = fi__reduce(g, FI__ADD, fi__cast(g, is_passed, FI_I64), 1u << 2);
        first = fi__add(g, first, fi__times(g, passed, (double)stride));
    }
    return first;
}

static fi__value fi__import_multinomial(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    FI__REQUIRE(call, fi__is_float(x->type) && fi__rank(x) == 2 && fi__dim(x, 1),
                "its input is %s of %s, not rows of floats", fi_type_name(x->type),
                fi__shape_text(g->job, &x->shape));
    int64_t rows[] = {fi__dim(x, 0), 1, fi__dim(x, 1)};
    int64_t draws[] = {rows[0], fi__int_attribute(call, "sample_size", 1), 1};
    x = fi__reshape_to(g, fi__widened(g, x), 3, rows);
    fi__value odds = fi__unary(g, FI__EXP, fi__sub(g, x, fi__reduce(g, FI__MAX, x, 1u << 2)));
    /* In float32, a rare class would be lost beside the total before it. */
    fi__value totals = fi__scan(g, FI__ADD, fi__cast(g, odds, FI_F64), 2);
    fi__shape shape = fi__make_shape(g->job, 3, draws);
    fi__value targets = fi__mul(g, fi__random_fractions(g, call, FI_F64, &shape),
                                fi__slice(g, totals, 2, rows[2] - 1, 1, 1));
    fi__value y = fi__drop_axes(g, fi__first_class_above(g, totals, targets), 1u << 2);
    return fi__cast(g, y, (fi_type)fi__int_attribute(call, "dtype", FI_I32));
}

#define FI__UNIFORM_ATTRIBUTES "dtype:type seed:float low:float high:float"
#define FI__NORMAL_ATTRIBUTES "dtype:type seed:float mean:float scale:float"

const fi__operator *fi__random_operators(int *count) {
    static const fi__operator rows[] = {
        {"RandomUniform", fi__import_random, false, 1, 0, 0, 1, 0,
         "!shape:margins " FI__UNIFORM_ATTRIBUTES},
        {"RandomNormal", fi__import_random, true, 1, 0, 0, 1, 0,
         "!shape:margins " FI__NORMAL_ATTRIBUTES},
        {"RandomUniformLike", fi__import_random, false, 1, 1, 1, 1, 0, FI__UNIFORM_ATTRIBUTES},
        {"RandomNormalLike", fi__import_random, true, 1, 1, 1, 1, 0, FI__NORMAL_ATTRIBUTES},
        {"Bernoulli", fi__import_bernoulli, 0, 15, 1, 1, 1, 0, "dtype:type seed:float"},
        {"Multinomial", fi__import_multinomial, 0, 7, 1, 1, 1, 0,
         "dtype=6|7 sample_size:size seed:float"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/recurrent.c"
/* RNN, GRU and LSTM. One product gives the input's share of every step. Small layers of the usual
   kind then take all their steps in one kernel; any other is unrolled, a product and a map to a
   step, which suits the tensor cores. */




#include <math.h>

enum { FI__X, FI__W, FI__R, FI__B, FI__LENGTHS, FI__FIRST_HIDDEN, FI__FIRST_CELL, FI__PEEPHOLES };

/* Beyond this many products in a step, the tensor cores make up for a launch in each. */
#define FI__MOST_STEP_PRODUCTS (1 << 25)

typedef struct fi__gate_function {
    const char *name;
    int parameters; /* how many of alpha and beta it takes */
    double alpha, beta;
} fi__gate_function;

typedef struct fi__layer {
    fi__graph *g;
    const fi__onnx_call *call;
    int gates;
    int64_t steps, batch, directions, hidden;
    bool is_reversed, is_batch_first;
    fi__gate_function functions[2][3];
    fi__value inputs;      /* [steps, batch, directions, gates * hidden] */
    fi__value weights;     /* [directions, gates * hidden, hidden] */
    fi__value bias;        /* [directions, gates * hidden] */
    fi__value lengths;     /* [batch] */
    fi__value first_state; /* [2, batch, directions, hidden] */
} fi__layer;

/* ---- Activations ---- */

static fi__value fi__apply_gate_function(const fi__layer *layer, const fi__gate_function *f,
                                         fi__value x) {
    fi__graph *g = layer->g;
    if (fi__equal_strings(f->name, "Sigmoid")) return fi__unary(g, FI__SIGMOID, x);
    if (fi__equal_strings(f->name, "Tanh")) return fi__unary(g, FI__TANH, x);
    if (fi__equal_strings(f->name, "Affine"))
        return fi__plus(g, fi__times(g, x, f->alpha), f->beta);
    if (fi__equal_strings(f->name, "ScaledTanh"))
        return fi__times(g, fi__unary(g, FI__TANH, fi__times(g, x, f->beta)), f->alpha);
    /* The others are operators of their own. */
    float parameters[] = {(float)f->alpha, (float)f->beta};
    onnx_attribute attributes[2] = FI__ZERO;
    onnx_node node = FI__ZERO;
    fi__onnx_call call = *layer->call;
    for (int i = 0; i < FI__COUNT(attributes); i++) {
        attributes[i].name = i ? "beta" : "alpha";
        attributes[i].floats = &parameters[i];
    }
    node.attributes = attributes;
    node.attribute_count = f->parameters;
    call.node = &node;
    call.in = &x;
    int count;
    const fi__operator *row = fi__activation_operators(&count);
    while (!fi__equal_strings(row->name, f->name)) row++;
    return row->lower(g, &call);
}

/* Some converters write "sigmoid". */
static bool fi__equal_but_for_case(const char *a, const char *b) {
    while (*a && (*a | ' ') == (*b | ' ') && *b) a++, b++;
    return *a == *b;
}

static fi__gate_function fi__gate_function_named(const fi__onnx_call *call, const char *name) {
    static const fi__gate_function known[] = {{"Sigmoid", 0, 0, 0},
                                              {"Tanh", 0, 0, 0},
                                              {"Relu", 0, 0, 0},
                                              {"Softsign", 0, 0, 0},
                                              {"Softplus", 0, 0, 0},
                                              {"LeakyRelu", 1, 0.01f, 0},
                                              {"ThresholdedRelu", 1, 1, 0},
                                              {"Elu", 1, 1, 0},
                                              {"Affine", 2, 1, 0},
                                              {"ScaledTanh", 2, 1, 1},
                                              {"HardSigmoid", 2, 0.2f, 0.5}};
    for (int i = 0; i < FI__COUNT(known); i++)
        if (fi__equal_but_for_case(known[i].name, name)) return known[i];
    fi__fail(call->job, FI_ERROR_MODEL, "ONNX has no activation \"%.60s\"", name);
}

/* Returns whether they are the defaults. Each takes the next alpha and beta if it has any. */
static bool fi__read_gate_functions(fi__layer *layer) {
    const fi__onnx_call *call = layer->call;
    const onnx_attribute *names = onnx_find_attribute(call->node, "activations");
    const onnx_attribute *lists[] = {onnx_find_attribute(call->node, "activation_alpha"),
                                     onnx_find_attribute(call->node, "activation_beta")};
    int each = FI__MAX(layer->gates - 1, 1), taken[] = {0, 0};
    bool are_defaults = true;
    FI__REQUIRE(call, !names || names->count >= each * layer->directions,
                "it has too few activations");
    for (int i = 0; i < each * layer->directions; i++) {
        const char *usual = each > 1 && i % each == 0 ? "Sigmoid" : "Tanh";
        fi__gate_function *f = &layer->functions[i / each][i % each];
        *f = fi__gate_function_named(call, names ? names->strings[i].data : usual);
        for (int k = 0; k < FI__COUNT(lists); k++)
            if (k < f->parameters && lists[k] && taken[k] < lists[k]->count)
                *(k ? &f->beta : &f->alpha) = lists[k]->floats[taken[k]++];
        are_defaults &= fi__equal_strings(f->name, usual);
    }
    return are_defaults;
}

/* ---- Unrolled steps ---- */

/* One direction at one step. Its tensors are [1, batch, hidden], or a whole number of those wide.
 */
typedef struct fi__cell {
    const fi__layer *layer;
    int direction;
    fi__value weights, bias, input, hidden, memory;
} fi__cell;

static fi__value fi__gate_part(const fi__cell *cell, fi__value x, int gate) {
    int64_t hidden = cell->layer->hidden;
    return fi__slice(cell->layer->g, x, 2, gate * hidden, hidden, 1);
}

static fi__value fi__recurrent_sums(const fi__cell *cell, fi__value hidden) {
    fi__graph *g = cell->layer->g;
    return fi__add(g, fi__matmul(g, hidden, cell->weights), cell->bias);
}

static fi__value fi__open_gate(const fi__cell *cell, int function, fi__value x) {
    const fi__layer *layer = cell->layer;
    double clip = fi__float_attribute(layer->call, "clip", INFINITY);
    if (!isinf(clip)) x = fi__clamp(layer->g, x, -clip, clip);
    return fi__apply_gate_function(layer, &layer->functions[cell->direction][function], x);
}

static fi__value fi__complement(fi__graph *g, fi__value x) {
    return fi__sub(g, fi__scalar(g, x->type, 1), x);
}

static void fi__step_gru(fi__cell *cell) {
    fi__graph *g = cell->layer->g;
    fi__value own = fi__recurrent_sums(cell, cell->hidden), sums = fi__add(g, own, cell->input);
    fi__value update = fi__open_gate(cell, 0, fi__gate_part(cell, sums, 0));
    fi__value reset = fi__open_gate(cell, 0, fi__gate_part(cell, sums, 1));
    fi__value recalled =
        fi__int_attribute(cell->layer->call, "linear_before_reset", 0)
            ? fi__mul(g, reset, fi__gate_part(cell, own, 2))
            : fi__gate_part(cell, fi__recurrent_sums(cell, fi__mul(g, reset, cell->hidden)), 2);
    fi__value fresh =
        fi__open_gate(cell, 1, fi__add(g, recalled, fi__gate_part(cell, cell->input, 2)));
    cell->hidden =
        fi__add(g, fi__mul(g, fi__complement(g, update), fresh), fi__mul(g, update, cell->hidden));
}

static fi__value fi__lstm_gate(const fi__cell *cell, fi__value sums, int gate) {
    fi__graph *g = cell->layer->g;
    fi__value x = fi__gate_part(cell, sums, gate), peepholes = cell->layer->call->in[FI__PEEPHOLES];
    if (peepholes) {
        fi__value own = fi__along(g, fi__slice(g, peepholes, 0, cell->direction, 1, 1), 2, 3);
        x = fi__add(g, x,
                    fi__mul(g, fi__gate_part(cell, fi__cast(g, own, x->type), gate), cell->memory));
    }
    return fi__open_gate(cell, 0, x);
}

static void fi__step_lstm(fi__cell *cell) {
    const fi__layer *layer = cell->layer;
    fi__graph *g = layer->g;
    fi__value sums = fi__add(g, fi__recurrent_sums(cell, cell->hidden), cell->input);
    fi__value input = fi__lstm_gate(cell, sums, 0);
    fi__value forget = fi__int_attribute(layer->call, "input_forget", 0)
                           ? fi__complement(g, input)
                           : fi__lstm_gate(cell, sums, 2);
    fi__value fresh = fi__open_gate(cell, 1, fi__gate_part(cell, sums, 3));
    cell->memory = fi__add(g, fi__mul(g, forget, cell->memory), fi__mul(g, input, fresh));
    cell->hidden = fi__mul(
        g, fi__lstm_gate(cell, sums, 1),
        fi__apply_gate_function(layer, &layer->functions[cell->direction][2], cell->memory));
}

/* Of [any, batch, directions, width]. */
static fi__value fi__cell_rows(const fi__cell *cell, fi__value x, int64_t at) {
    fi__graph *g = cell->layer->g;
    return fi__drop_axes(g, fi__slice(g, fi__slice(g, x, 0, at, 1, 1), 2, cell->direction, 1, 1),
                         1u << 2);
}

/* One direction of what FI__RECURRENCE gives. */
static fi__value fi__unroll_direction(const fi__layer *layer, int direction) {
    static const int swapped[] = {0, 2, 1};
    fi__graph *g = layer->g;
    fi__cell cell = FI__ZERO;
    cell.layer = layer;
    cell.direction = direction;
    cell.weights = fi__transpose(g, fi__slice(g, layer->weights, 0, direction, 1, 1), swapped);
    cell.bias = fi__slice(g, layer->bias, 0, direction, 1, 1);
    cell.hidden = fi__cell_rows(&cell, layer->first_state, 0);
    cell.memory = fi__cell_rows(&cell, layer->first_state, 1);
    fi__value *rows = FI__NEW(g->job, fi__value, layer->steps + 2);
    for (int64_t count = 0; count < layer->steps; count++) {
        int64_t step = direction || layer->is_reversed ? layer->steps - 1 - count : count;
        const fi__cell before = cell;
        cell.input = fi__cell_rows(&cell, layer->inputs, step);
        if (layer->gates == FI__LSTM_GATES) fi__step_lstm(&cell);
        else if (layer->gates == FI__GRU_GATES) fi__step_gru(&cell);
        else
            cell.hidden = fi__open_gate(
                &cell, 0, fi__add(g, fi__recurrent_sums(&cell, cell.hidden), cell.input));
        rows[step] = cell.hidden;
        if (!layer->call->in[FI__LENGTHS]) continue;
        fi__value is_real = fi__is_above(g, fi__along(g, layer->lengths, 1, 3), (double)step);
        rows[step] = fi__where(g, is_real, cell.hidden, fi__scalar(g, cell.hidden->type, 0));
        cell.hidden = fi__where(g, is_real, cell.hidden, before.hidden);
        cell.memory = fi__where(g, is_real, cell.memory, before.memory);
    }
    rows[layer->steps] = cell.hidden;
    rows[layer->steps + 1] = cell.memory;
    int64_t dims[] = {layer->steps + 2, layer->batch, 1, layer->hidden};
    return fi__reshape_to(g, fi__concat(g, rows, (int)dims[0], 0), 4, dims);
}

static fi__value fi__unroll_layer(const fi__layer *layer) {
    const int most_steps = 1 << 16;
    if (layer->steps > most_steps)
        fi__fail(layer->g->job, FI_ERROR_UNSUPPORTED, "a layer of this kind takes at most %d steps",
                 most_steps);
    fi__value both[] = {fi__unroll_direction(layer, 0),
                        layer->directions > 1 ? fi__unroll_direction(layer, 1) : NULL};
    return fi__concat(layer->g, both, (int)layer->directions, 2);
}

/* ---- Operands ---- */

/* An input of the given sizes, widened; zeros if it is left out. A last size of 0 is no axis. */
static fi__value fi__layer_operand(const fi__layer *layer, int input, int64_t a, int64_t b,
                                   int64_t c) {
    const fi__onnx_call *call = layer->call;
    int64_t dims[] = {a, b, c};
    fi__shape shape = fi__make_shape(call->job, c ? 3 : 2, dims);
    fi__value x = call->in[input];
    if (!x) x = fi__broadcast(layer->g, fi__scalar(layer->g, call->in[FI__X]->type, 0), &shape);
    FI__REQUIRE(call, fi__same_shape(&x->shape, &shape), "input \"%s\" is %s, not %s",
                call->node->inputs[input], fi__shape_text(call->job, &x->shape),
                fi__shape_text(call->job, &shape));
    return fi__widened(layer->g, x);
}

/* Sets the weights and the input's share of the sums. */
static void fi__project_inputs(fi__layer *layer, fi__value x) {
    static const int swapped[] = {0, 2, 1};
    fi__graph *g = layer->g;
    int64_t width = layer->gates * layer->hidden, depth = fi__dim(x, 2);
    FI__REQUIRE(layer->call, depth && layer->hidden, "its input or its hidden state has no width");
    int64_t rows[] = {1, layer->steps * layer->batch, depth},
            columns[] = {1, layer->directions * width, depth};
    int64_t sums[] = {layer->steps, layer->batch, layer->directions, width};
    fi__value biases = fi__layer_operand(layer, FI__B, layer->directions, 2 * width, 0);
    fi__value weights = fi__layer_operand(layer, FI__W, layer->directions, width, depth);
    layer->weights = fi__layer_operand(layer, FI__R, layer->directions, width, layer->hidden);
    layer->bias = fi__slice(g, biases, 1, width, width, 1);
    fi__value product =
        fi__matmul(g, fi__reshape_to(g, x, 3, rows),
                   fi__transpose(g, fi__reshape_to(g, weights, 3, columns), swapped));
    layer->inputs = fi__reshape_to(
        g, fi__add(g, product, fi__along(g, fi__slice(g, biases, 1, 0, width, 1), 2, 3)), 4, sums);
    if (layer->gates == FI__LSTM_GATES)
        fi__layer_operand(layer, FI__PEEPHOLES, layer->directions, 3 * layer->hidden, 0);
}

static fi__value fi__swap_leading_axes(fi__graph *g, fi__value x, bool swaps) {
    static const int swapped[] = {1, 0, 2, 3};
    return swaps ? fi__transpose(g, x, swapped) : x;
}

static void fi__read_first_state(fi__layer *layer) {
    const fi__onnx_call *call = layer->call;
    fi__graph *g = layer->g;
    int64_t dims[] = {1, layer->batch, layer->directions, layer->hidden};
    fi__value states[2], lengths = call->in[FI__LENGTHS];
    for (int i = 0; i < FI__COUNT(states); i++) {
        int input = layer->gates == FI__LSTM_GATES ? FI__FIRST_HIDDEN + i : FI__FIRST_HIDDEN;
        fi__value x = fi__layer_operand(layer, input, dims[2 - layer->is_batch_first],
                                        dims[1 + layer->is_batch_first], layer->hidden);
        states[i] = fi__reshape_to(g, fi__swap_leading_axes(g, x, !layer->is_batch_first), 4, dims);
    }
    layer->first_state = fi__concat(g, states, FI__COUNT(states), 0);
    fi__shape list = fi__make_shape(g->job, 1, &layer->batch);
    FI__REQUIRE(call, !lengths || fi__same_shape(&lengths->shape, &list),
                "it needs one length for each of %lld sequences", (long long)layer->batch);
    layer->lengths = lengths ? fi__cast(g, lengths, FI_I64)
                             : fi__broadcast(g, fi__scalar(g, FI_I64, (double)layer->steps), &list);
}

static bool fi__suits_one_kernel(const fi__layer *layer) {
    const fi__onnx_call *call = layer->call;
    bool is_plain =
        layer->gates == FI__LSTM_GATES
            ? !call->in[FI__PEEPHOLES] && !fi__int_attribute(call, "input_forget", 0)
            : layer->gates != FI__GRU_GATES || fi__int_attribute(call, "linear_before_reset", 0);
    return is_plain && !onnx_find_attribute(call->node, "clip") && layer->inputs->type == FI_F32 &&
           fi__count(layer->inputs) && layer->gates * layer->hidden <= FI__MOST_RECURRENT_SUMS &&
           layer->batch <= FI__MOST_STEP_PRODUCTS / fi__count(layer->weights);
}

/* The variant is the number of gates. */
static fi__value fi__import_recurrent(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[FI__X];
    FI__REQUIRE(call, fi__is_float(x->type) && fi__rank(x) == 3 && fi__rank(call->in[FI__R]) == 3,
                "its input and its recurrence weights must be floats with three axes");
    fi__layer layer = FI__ZERO;
    layer.g = g;
    layer.call = call;
    layer.gates = call->variant;
    layer.is_batch_first = fi__int_attribute(call, "layout", 0) != 0;
    layer.is_reversed = fi__attribute_is(call, "direction", "reverse");
    layer.directions = 1 + fi__attribute_is(call, "direction", "bidirectional");
    layer.steps = fi__dim(x, layer.is_batch_first);
    layer.batch = fi__dim(x, !layer.is_batch_first);
    layer.hidden = fi__int_attribute(call, "hidden_size", fi__dim(call->in[FI__R], 2));
    bool has_usual_functions = fi__read_gate_functions(&layer);
    fi__project_inputs(&layer, fi__swap_leading_axes(g, fi__widened(g, x), layer.is_batch_first));
    bool weights_vary = g->shape_dependent;
    fi__depend_on_shape(g, call, x);
    fi__read_first_state(&layer);
    g->shape_dependent = weights_vary;

    const fi__value operands[] = {layer.inputs, layer.weights, layer.bias, layer.first_state,
                                  layer.lengths};
    fi__value all = has_usual_functions && fi__suits_one_kernel(&layer)
                        ? fi__recurrence(g, operands, layer.is_reversed)
                        : fi__unroll_layer(&layer);
    for (int i = 1; i < call->output_count; i++) {
        fi__value last = fi__drop_axes(g, fi__slice(g, all, 0, layer.steps + i - 1, 1, 1), 1u);
        call->out[i] = fi__cast(g, fi__swap_leading_axes(g, last, !layer.is_batch_first), x->type);
    }
    static const int orders[][4] = {{0, 2, 1, 3}, {1, 0, 2, 3}};
    return fi__cast(
        g, fi__transpose(g, fi__slice(g, all, 0, 0, layer.steps, 1), orders[layer.is_batch_first]),
        x->type);
}

#define FI__RECURRENT_ATTRIBUTES                                                                   \
    "activations:strings activation_alpha:floats activation_beta:floats clip:float "               \
    "direction=forward|reverse|bidirectional hidden_size:size layout=0|1"

const fi__operator *fi__recurrent_operators(int *count) {
    static const fi__operator rows[] = {
        {"RNN", fi__import_recurrent, 1, 7, 3, 6, 2, 0, FI__RECURRENT_ATTRIBUTES},
        {"GRU", fi__import_recurrent, FI__GRU_GATES, 7, 3, 6, 2, 0,
         FI__RECURRENT_ATTRIBUTES " linear_before_reset:int"},
        {"LSTM", fi__import_recurrent, FI__LSTM_GATES, 7, 3, 8, 3, 0,
         FI__RECURRENT_ATTRIBUTES " input_forget=0|1"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/reductions.c"
/* Reductions, and the operators that are built on a maximum: ArgMax, Softmax and their kin. */


#include <math.h>

/* ---- Reduce... ---- */

typedef enum fi__statistic {
    FI__STATISTIC_SUM,
    FI__STATISTIC_PRODUCT,
    FI__STATISTIC_MIN,
    FI__STATISTIC_MAX,
    FI__STATISTIC_SUM_SQUARE,
    FI__STATISTIC_L1,
    FI__STATISTIC_L2,
    FI__STATISTIC_MEAN,
    FI__STATISTIC_LOG_SUM,
    FI__STATISTIC_LOG_SUM_EXP
} fi__statistic;

static fi__value fi__log_sum_exp(fi__graph *g, fi__value x, unsigned axes) {
    fi__value peak = fi__reduce(g, FI__MAX, x, axes);
    /* Subtracting an infinite peak from itself would give NaN. */
    fi__value is_finite = fi__is_below(g, fi__unary(g, FI__ABS, peak), INFINITY);
    peak = fi__where(g, is_finite, peak, fi__scalar(g, x->type, 0));
    fi__value sum = fi__reduce(g, FI__ADD, fi__unary(g, FI__EXP, fi__sub(g, x, peak)), axes);
    return fi__add(g, fi__unary(g, FI__LOG, sum), peak);
}

/* The result may be of a wider type than `x`. */
static fi__value fi__statistic_of(fi__graph *g, fi__statistic statistic, fi__value x,
                                  unsigned axes) {
    fi__value exact = fi__is_half(x->type) ? fi__widened(g, x) : x;
    switch (statistic) {
    case FI__STATISTIC_SUM: return fi__reduce(g, FI__ADD, x, axes);
    case FI__STATISTIC_PRODUCT: return fi__reduce(g, FI__MUL, x, axes);
    case FI__STATISTIC_MIN: return fi__reduce(g, FI__MIN, x, axes);
    case FI__STATISTIC_MAX: return fi__reduce(g, FI__MAX, x, axes);
    case FI__STATISTIC_SUM_SQUARE: return fi__reduce(g, FI__ADD, fi__power(g, exact, 2), axes);
    case FI__STATISTIC_L1: return fi__lp_norm(g, x, axes, 1);
    case FI__STATISTIC_L2: return fi__lp_norm(g, fi__widened(g, x), axes, 2);
    case FI__STATISTIC_MEAN: return fi__mean_over(g, fi__widened(g, x), axes);
    case FI__STATISTIC_LOG_SUM:
        return fi__unary(g, FI__LOG, fi__reduce(g, FI__ADD, fi__widened(g, x), axes));
    default: return fi__log_sum_exp(g, fi__widened(g, x), axes);
    }
}

static fi__value fi__apply_keepdims(fi__graph *g, const fi__onnx_call *call, fi__value y,
                                    unsigned axes) {
    return fi__int_attribute(call, "keepdims", 1) ? y : fi__drop_axes(g, y, axes);
}

static fi__value fi__import_reduce(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__integers listed = fi__known_integers(call, 1, "axes");
    unsigned axes =
        fi__int_attribute(call, "noop_with_empty_axes", 0) ? 0 : fi__axes_from(0, fi__rank(x));
    if (listed.count) axes = fi__axis_mask(fi__resolve_axes(call, listed, fi__rank(x)));
    fi__value y = fi__statistic_of(g, (fi__statistic)call->variant, x, axes);
    return fi__apply_keepdims(g, call, fi__cast(g, y, x->type), axes);
}

/* ---- Running sums and products ---- */

static fi__value fi__flipped(fi__graph *g, fi__value x, int axis) {
    return fi__slice(g, x, axis, fi__dim(x, axis) - 1, fi__dim(x, axis), -1);
}

static fi__value fi__import_running_total(fi__graph *g, const fi__onnx_call *call) {
    fi__op op = (fi__op)call->variant;
    fi__value x = call->in[0];
    int axis = fi__resolve_axis(call, fi__known_number(call, 1, FI_I64).integer, fi__rank(x));
    bool is_reversed = fi__int_attribute(call, "reverse", 0) != 0;
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    before[axis] = fi__int_attribute(call, "exclusive", 0);
    after[axis] = -before[axis];
    fi__value y = fi__scan(g, op, is_reversed ? fi__flipped(g, x, axis) : x, axis);
    y = fi__pad(g, y, before, after,
                fi__number_value(g, x->type, fi__reduce_identity(op, x->type)));
    return is_reversed ? fi__flipped(g, y, axis) : y;
}

/* ---- Positions of extremes ---- */

/* Where along `axis` the MIN or MAX of `x` first or last occurs. NaN counts as the extreme. */
static fi__value fi__extreme_position(fi__graph *g, fi__op op, fi__value x, int axis, bool last) {
    int64_t size = fi__dim(x, axis);
    fi__value is_extreme = fi__binary(g, FI__EQUAL, x, fi__reduce(g, op, x, 1u << axis));
    if (fi__is_float(x->type)) is_extreme = fi__binary(g, FI__OR, is_extreme, fi__is_nan(g, x));
    fi__value at = fi__iota_along(g, fi__index_type(size), size, axis, fi__rank(x));
    fi__value far_end = fi__scalar(g, at->type, last ? 0 : (double)size - 1);
    return fi__reduce(g, last ? FI__MAX : FI__MIN, fi__where(g, is_extreme, at, far_end),
                      1u << axis);
}

static fi__value fi__import_arg_extreme(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int axis = fi__axis_attribute(call, 0, fi__rank(x));
    FI__REQUIRE(call, fi__dim(x, axis), "axis %d is empty", axis);
    fi__value at = fi__extreme_position(g, (fi__op)call->variant, x, axis,
                                        fi__int_attribute(call, "select_last_index", 0) != 0);
    return fi__apply_keepdims(g, call, fi__cast(g, at, FI_I64), 1u << axis);
}

/* ---- Softmax ---- */

/* Before opset 13, all the axes from this one on act as one. */
static int fi__softmax_axis(const fi__onnx_call *call) {
    return fi__axis_attribute(call, call->opset < 13 ? 1 : -1, fi__rank(call->in[0]));
}

/* The variant is true for LogSoftmax. */
static fi__value fi__import_softmax(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    int axis = fi__softmax_axis(call);
    unsigned axes = call->opset < 13 ? fi__axes_from(axis, fi__rank(x)) : 1u << axis;
    fi__value shifted = fi__sub(g, x, fi__reduce(g, FI__MAX, x, axes));
    fi__value weights = fi__unary(g, FI__EXP, shifted), sum = fi__reduce(g, FI__ADD, weights, axes);
    fi__value y =
        call->variant ? fi__sub(g, shifted, fi__unary(g, FI__LOG, sum)) : fi__div(g, weights, sum);
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_hardmax(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int axis = fi__softmax_axis(call);
    fi__shape rows = x->shape;
    if (call->opset < 13) {
        rows = fi__make_shape(g->job, axis, x->shape.dims);
        fi__append_dim(g->job, &rows, fi__span(&x->shape, axis, fi__rank(x)));
    }
    fi__value peak = fi__extreme_position(g, FI__MAX, fi__reshape(g, x, &rows), axis, false);
    fi__value at = fi__iota_along(g, peak->type, rows.dims[axis], axis, rows.rank);
    return fi__reshape(g, fi__cast(g, fi__binary(g, FI__EQUAL, at, peak), x->type), &x->shape);
}

/* clang-format off */
#define FI__REDUCE_ROW(name, statistic)                                                            \
    {name, fi__import_reduce, FI__STATISTIC_##statistic, 1, 1, 2, 1, FI__KNOWN(1),                 \
     "axes:ints keepdims=0|1 noop_with_empty_axes=0|1"}
/* clang-format on */
#define FI__ARG_ATTRIBUTES "axis:int keepdims=0|1 select_last_index=0|1"

const fi__operator *fi__reduction_operators(int *count) {
    static const fi__operator rows[] = {
        FI__REDUCE_ROW("ReduceSum", SUM),
        FI__REDUCE_ROW("ReduceProd", PRODUCT),
        FI__REDUCE_ROW("ReduceMin", MIN),
        FI__REDUCE_ROW("ReduceMax", MAX),
        FI__REDUCE_ROW("ReduceSumSquare", SUM_SQUARE),
        FI__REDUCE_ROW("ReduceL1", L1),
        FI__REDUCE_ROW("ReduceL2", L2),
        FI__REDUCE_ROW("ReduceMean", MEAN),
        FI__REDUCE_ROW("ReduceLogSum", LOG_SUM),
        FI__REDUCE_ROW("ReduceLogSumExp", LOG_SUM_EXP),
        {"CumSum", fi__import_running_total, FI__ADD, 11, 2, 2, 1, FI__KNOWN(1),
         "exclusive=0|1 reverse=0|1"},
        {"CumProd", fi__import_running_total, FI__MUL, 26, 2, 2, 1, FI__KNOWN(1),
         "exclusive=0|1 reverse=0|1"},
        {"ArgMin", fi__import_arg_extreme, FI__MIN, 1, 1, 1, 1, 0, FI__ARG_ATTRIBUTES},
        {"ArgMax", fi__import_arg_extreme, FI__MAX, 1, 1, 1, 1, 0, FI__ARG_ATTRIBUTES},
        {"Softmax", fi__import_softmax, false, 1, 1, 1, 1, 0, "axis:int"},
        {"LogSoftmax", fi__import_softmax, true, 1, 1, 1, 1, 0, "axis:int"},
        {"Hardmax", fi__import_hardmax, 0, 1, 1, 1, 1, 0, "axis:int"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/regions.c"
/* Each box is cut into bins, whose size only a run can tell. No primitive loops for a number of
   times that data decide, so each method here does the same work for a bin of any size. */
#line 1 "src/import/regions.h"
/* Pooling over boxes. The rows of these operators are in sampling.c. */
#ifndef FI__REGIONS_H
#define FI__REGIONS_H



FI__LIB fi__value fi__import_roi_align(fi__graph *g, const fi__onnx_call *call);
FI__LIB fi__value fi__import_max_roi_pool(fi__graph *g, const fi__onnx_call *call);

#endif
#line 4 "src/import/regions.c"



/* Tensors have the axes of the result, [box, channel, row, column], perhaps behind others. */
enum { FI__BOX_ROWS = 2, FI__BOX_COLUMNS = 3 };

typedef struct fi__boxes {
    const fi__onnx_call *call;
    fi__value x;
    fi__value corners; /* [box, 4]: x1, y1, x2, y2, in pixels */
    fi__value images;  /* [box, 1, 1, 1]: which of the batch */
    fi__shape result;
} fi__boxes;

static void fi__require_boxes(const fi__onnx_call *call, int width) {
    fi__value x = call->in[0], boxes = call->in[1];
    FI__REQUIRE(call, fi__is_float(x->type) && fi__rank(x) == 4,
                "its input is %s of %s, not images of floats", fi_type_name(x->type),
                fi__shape_text(call->job, &x->shape));
    FI__REQUIRE(call, boxes->type == x->type && fi__rank(boxes) == 2 && fi__dim(boxes, 1) == width,
                "its boxes are %s of %s, not rows of %d %s", fi_type_name(boxes->type),
                fi__shape_text(call->job, &boxes->shape), width, fi_type_name(x->type));
    FI__REQUIRE(call, fi__count(x) || !fi__dim(x, 1) || !fi__count(boxes), "its images are empty");
}

static fi__boxes fi__read_boxes(fi__graph *g, const fi__onnx_call *call, fi__value corners,
                                fi__value images, const int64_t *bins) {
    fi__value x = call->in[0];
    int64_t dims[] = {fi__dim(corners, 0), fi__dim(x, 1), bins[0], bins[1]};
    double scale = fi__float_attribute(call, "spatial_scale", 1);
    fi__depend_on_shape(g, call, x);
    /* Gathering from 0, 1, 2... checks the indices. */
    fi__value batch = fi__iota_along(g, FI_I32, fi__dim(x, 0), 0, 4);
    fi__boxes b = {call, x, fi__times(g, fi__widened(g, corners), scale),
                   fi__gather(g, batch, fi__along(g, images, 0, 4), 0),
                   fi__make_shape(g->job, 4, dims)};
    return b;
}

static fi__value fi__box_edge(fi__graph *g, const fi__boxes *b, int axis, bool is_far) {
    return fi__along(g, fi__slice(g, b->corners, 1, 2 * is_far + (axis == FI__BOX_ROWS), 1, 1), 0,
                     4);
}

/* Reads `planes`, [planes, channel, row, column], at the given coordinates. */
static fi__value fi__read_planes(fi__graph *g, fi__value planes, fi__value plane, fi__value row,
                                 fi__value column) {
    static const int channels_first[] = {1, 0, 2, 3};
    int64_t flat[] = {1, fi__dim(planes, 1), 1, fi__count(planes) / fi__dim(planes, 1)};
    const fi__value coordinates[] = {plane, NULL, row, column};
    fi__value index = fi__cast(g, plane, fi__index_type(flat[3]));
    for (int axis = FI__BOX_ROWS; axis <= FI__BOX_COLUMNS; axis++)
        index = fi__add(g, fi__times(g, index, (double)fi__dim(planes, axis)),
                        fi__cast(g, coordinates[axis], index->type));
    fi__value pixels = fi__reshape_to(g, fi__transpose(g, planes, channels_first), 4, flat);
    return fi__gather(g, fi__behind_axes(g, pixels, fi__rank(index) - 4), index,
                      fi__rank(index) - 1);
}

/* ---- RoiAlign: evenly spaced linear samples ---- */

/* Along one axis. */
typedef struct fi__bins {
    int64_t size; /* of the image */
    fi__value starts, length;
    fi__value samples; /* how many each has, as a float */
} fi__bins;

static fi__bins fi__aligned_bins(fi__graph *g, const fi__boxes *b, int axis) {
    const char *transform = "coordinate_transformation_mode";
    bool is_shifted = b->call->opset < 16
                          ? fi__attribute_is(b->call, transform, "half_pixel")
                          : !fi__attribute_is(b->call, transform, "output_half_pixel");
    fi__value start = fi__plus(g, fi__box_edge(g, b, axis, false), -0.5 * is_shifted);
    fi__value extent =
        fi__sub(g, fi__plus(g, fi__box_edge(g, b, axis, true), -0.5 * is_shifted), start);
    if (!is_shifted) extent = fi__with_scalar(g, FI__MAX, extent, 1);
    int64_t count = b->result.dims[axis], ratio = fi__int_attribute(b->call, "sampling_ratio", 0);
    fi__value length = fi__over(g, extent, (double)count);
    fi__bins bins = {
        fi__dim(b->x, axis),
        fi__add(g, start, fi__mul(g, fi__iota_along(g, start->type, count, axis, 4), length)),
        length, ratio ? fi__scalar(g, start->type, (double)ratio) : fi__unary(g, FI__CEIL, length)};
    return bins;
}

static fi__value fi__sample_position(fi__graph *g, const fi__bins *bins, fi__value sample) {
    fi__value offset = fi__mul(g, fi__plus(g, sample, 0.5), bins->length);
    return fi__add(g, bins->starts, fi__div(g, offset, bins->samples));
}

/* The last sample that is not past `position`, or else the first. */
static fi__value fi__sample_before(fi__graph *g, const fi__bins *bins, fi__value position) {
    fi__value spacing = fi__div(g, bins->length, bins->samples);
    fi__value sample = fi__plus(g, fi__div(g, fi__sub(g, position, bins->starts), spacing), -0.5);
    return fi__with_scalar(g, FI__MAX, fi__unary(g, FI__FLOOR, sample), 0);
}

/* A sample up to one pixel outside the image takes the edge, and any other is 0. */
static fi__value fi__sample_counts(fi__graph *g, const fi__bins *bins, fi__value at) {
    return fi__lies_within(g, at, -1, (double)bins->size);
}

typedef struct fi__bin_taps {
    fi__value pixels, weights;
} fi__bin_taps;

static fi__bin_taps fi__taps_of_samples(fi__graph *g, const fi__bins *bins, fi__value samples,
                                        int tap_axis) {
    static const fi__interpolator linear = {1, 0, 1};
    double last = (double)bins->size - 1;
    fi__value at = fi__sample_position(g, bins, samples), inside = fi__clamp(g, at, 0, last);
    fi__value pixels = fi__tap_pixels(g, &linear, inside, tap_axis, fi__index_type(bins->size));
    fi__value weights = fi__tap_weights(g, &linear, inside, tap_axis, 0, at->type);
    fi__bin_taps taps = {fi__clamp(g, pixels, 0, last),
                         fi__zero_unless(g, fi__sample_counts(g, bins, at), weights)};
    return taps;
}

/* With `ratio` samples each way. As in ONNX, the maximum is that of the weighted pixels. */
static fi__value fi__pool_fixed_samples(fi__graph *g, const fi__boxes *b, fi__op op,
                                        int64_t ratio) {
    fi__bin_taps taps[2];
    for (int i = 0; i < 2; i++) {
        fi__bins bins = fi__aligned_bins(g, b, FI__BOX_ROWS + i);
        fi__value samples = fi__iota_along(g, b->corners->type, ratio, 2 * i, 8);
        taps[i] = fi__taps_of_samples(g, &bins, samples, 2 * i + 1);
    }
    fi__value values = fi__read_planes(g, b->x, b->images, taps[0].pixels, taps[1].pixels);
    fi__value terms =
        fi__weigh(g, fi__widened(g, values), fi__mul(g, taps[0].weights, taps[1].weights));
    fi__value y = fi__reduce_leading(g, op, terms, 4);
    return op == FI__ADD ? fi__over(g, y, (double)ratio * (double)ratio) : y;
}

/* With no sampling ratio, samples are over half a pixel apart. So the maximum is found among as
   many as fit in the image and one on each side, of which the last is repeated if need be. */
static fi__bin_taps fi__taps_of_all_samples(fi__graph *g, const fi__bins *bins) {
    fi_type type = bins->starts->type;
    fi__value first = fi__sample_before(g, bins, fi__scalar(g, type, -2));
    fi__value samples = fi__add(g, first, fi__iota_along(g, type, 2 * bins->size + 8, 0, 6));
    samples = fi__binary(g, FI__MIN, samples, fi__plus(g, bins->samples, -1));
    fi__bin_taps taps = fi__taps_of_samples(g, bins, samples, 1);
    taps.weights = fi__zero_unless(g, fi__is_above(g, bins->samples, 0), taps.weights);
    return taps;
}

/* Weights are not negative, so the maximum can be taken along one axis after the other. */
static fi__value fi__largest_of_all_samples(fi__graph *g, const fi__boxes *b) {
    fi__bins rows = fi__aligned_bins(g, b, FI__BOX_ROWS),
             columns = fi__aligned_bins(g, b, FI__BOX_COLUMNS);
    fi__bin_taps down = fi__taps_of_all_samples(g, &rows),
                 across = fi__taps_of_all_samples(g, &columns);
    fi__value every_row = fi__iota_along(g, down.pixels->type, rows.size, FI__BOX_ROWS, 4);
    fi__value y = fi__widened(g, fi__read_planes(g, b->x, b->images, every_row, across.pixels));
    y = fi__reduce(g, FI__MAX, fi__weigh(g, y, across.weights), fi__axes_from(0, 2));
    y = fi__gather(g, y, down.pixels, 2 + FI__BOX_ROWS);
    return fi__reduce_leading(g, FI__MAX, fi__weigh(g, y, down.weights), 2);
}

/* Each pixel's share in the mean of each bin, as [box, bin, pixel], padded for the tensor cores.
   Samples are over half a pixel apart, so five in a row include all that touch a pixel. */
static fi__value fi__pixel_shares(fi__graph *g, const fi__boxes *b, int axis) {
    fi__bins bins = fi__aligned_bins(g, b, axis);
    fi_type type = bins.starts->type;
    int64_t padded = fi__round_up(bins.size, 8),
            upright[] = {b->result.dims[0], b->result.dims[axis], 1};
    bins.starts = fi__reshape_to(g, bins.starts, 3, upright);
    bins.length = fi__along(g, bins.length, 0, 3);
    bins.samples = fi__along(g, bins.samples, 0, 3);
    fi__value pixels = fi__iota(g, type, padded), one = fi__scalar(g, type, 1);
    fi__value first = fi__sample_before(g, &bins, fi__sub(g, pixels, one));
    fi__value samples = fi__add(g, first, fi__iota_along(g, type, 5, 0, 4));
    fi__value at = fi__sample_position(g, &bins, samples);
    fi__value distance =
        fi__unary(g, FI__ABS, fi__sub(g, fi__clamp(g, at, 0, (double)bins.size - 1), pixels));
    fi__value weights = fi__with_scalar(g, FI__MAX, fi__sub(g, one, distance), 0);
    fi__value counts = fi__binary(g, FI__AND, fi__binary(g, FI__LESS, samples, bins.samples),
                                  fi__sample_counts(g, &bins, at));
    weights = fi__zero_unless(g, counts, fi__div(g, weights, bins.samples));
    return fi__cast(g, fi__reduce_leading(g, FI__ADD, weights, 1), b->x->type);
}

/* `pixels` is [1, image and column, channel and row]. Gives [box, row, column and channel]. */
static fi__value fi__apply_shares(fi__graph *g, fi__value pixels, fi__value down,
                                  fi__value across) {
    static const int swapped[] = {0, 2, 1};
    int64_t boxes = fi__dim(down, 0), height = fi__dim(down, 2), columns = fi__dim(across, 1);
    int64_t stacked[] = {1, boxes * columns, fi__dim(pixels, 1)};
    int64_t by_box[] = {boxes, columns * (fi__dim(pixels, 2) / height), height};
    fi__value strips = fi__matmul(g, fi__reshape_to(g, across, 3, stacked), pixels);
    return fi__matmul(g, down, fi__transpose(g, fi__reshape_to(g, strips, 3, by_box), swapped));
}

/* The mean is linear in the pixels and separable, so it is a product for each axis. */
static fi__value fi__mean_of_all_samples(fi__graph *g, const fi__boxes *b) {
    static const int rows_together[] = {1, 2, 0, 3}, swapped[] = {0, 2, 1},
                     channels_first[] = {0, 3, 1, 2};
    const int64_t most_strip_elements = 1 << 27, most_parts = 64;
    const int64_t *dims = b->result.dims, boxes = dims[0], batch = fi__dim(b->x, 0);
    fi__value down = fi__pixel_shares(g, b, FI__BOX_ROWS),
              across = fi__pixel_shares(g, b, FI__BOX_COLUMNS);
    int64_t height = fi__dim(down, 2), width = fi__dim(across, 2);

    /* The images lie side by side, and a box has no share in the others. */
    int64_t by_image[] = {boxes, dims[3], 1, width};
    fi__value is_own = fi__binary(g, FI__EQUAL, b->images, fi__iota_along(g, FI_I32, batch, 2, 4));
    across = fi__zero_unless(g, is_own, fi__reshape_to(g, across, 4, by_image));
    fi__value x = fi__pad_to(g, fi__pad_to(g, b->x, FI__BOX_ROWS, height), FI__BOX_COLUMNS, width);
    int64_t matrix[] = {1, dims[1] * height, batch * width};
    x = fi__transpose(g, fi__reshape_to(g, fi__transpose(g, x, rows_together), 3, matrix), swapped);

    int64_t strips = fi__checked_product(b->call, boxes * dims[3], matrix[1]);
    int64_t each =
        fi__ceil_div(boxes, FI__MIN(fi__ceil_div(strips, most_strip_elements), most_parts));
    fi__values parts = FI__ZERO;
    for (int64_t first = 0; first < boxes; first += each) {
        int64_t count = FI__MIN(each, boxes - first),
                channels_last[] = {count, dims[2], dims[3], dims[1]};
        fi__value part = fi__apply_shares(g, x, fi__slice(g, down, 0, first, count, 1),
                                          fi__slice(g, across, 0, first, count, 1));
        FI__PUSH(g->job, parts, fi__reshape_to(g, part, 4, channels_last));
    }
    return fi__transpose(g, fi__concat(g, parts.items, parts.count, 0), channels_first);
}

fi__value fi__import_roi_align(fi__graph *g, const fi__onnx_call *call) {
    fi__value corners = call->in[1], images = call->in[2];
    int64_t ratio = fi__int_attribute(call, "sampling_ratio", 0);
    int64_t bins[] = {fi__int_attribute(call, "output_height", 1),
                      fi__int_attribute(call, "output_width", 1)};
    fi__require_boxes(call, 4);
    FI__REQUIRE(call, ratio >= 0, "\"sampling_ratio\" is negative");
    FI__REQUIRE(call, fi__rank(images) == 1 && fi__count(images) == fi__dim(corners, 0),
                "batch indices of %s do not fit %lld boxes", fi__shape_text(g->job, &images->shape),
                (long long)fi__dim(corners, 0));
    fi__boxes b = fi__read_boxes(g, call, corners, images, bins);
    if (!fi__elements(&b.result)) return fi__constant(g, b.x->type, &b.result, "");
    fi__op op = fi__attribute_is(call, "mode", "max") ? FI__MAX : FI__ADD;
    fi__value y = ratio           ? fi__pool_fixed_samples(g, &b, op, ratio)
                  : op == FI__MAX ? fi__largest_of_all_samples(g, &b)
                                  : fi__mean_of_all_samples(g, &b);
    return fi__cast(g, y, b.x->type);
}

/* ---- MaxRoiPool: level `k` of an axis holds the maxima of runs of 4^k pixels, and four runs of
   the right level cover a bin. ---- */

enum { FI__RUNS_IN_A_BIN = 4 };

typedef struct fi__bin_cover {
    fi__value level, starts, is_empty;
} fi__bin_cover;

/* The levels of `x`, one after another along its first axis. */
static fi__value fi__running_maxima(fi__graph *g, fi__value x, int axis) {
    fi__values levels = FI__ZERO;
    int64_t size = fi__dim(x, axis);
    FI__PUSH(g->job, levels, x);
    for (int64_t run = 1; run * FI__RUNS_IN_A_BIN < size; run *= FI__RUNS_IN_A_BIN) {
        fi_type type = fi__index_type(size);
        fi__value starts =
            fi__add(g, fi__iota_along(g, type, size, 1 + axis, 5),
                    fi__times(g, fi__iota_along(g, type, FI__RUNS_IN_A_BIN, 0, 5), (double)run));
        starts = fi__with_scalar(g, FI__MIN, starts, (double)size - 1);
        x = fi__reduce_leading(g, FI__MAX,
                               fi__gather(g, fi__behind_axes(g, x, 1), starts, 1 + axis), 1);
        FI__PUSH(g->job, levels, x);
    }
    return fi__concat(g, levels.items, levels.count, 0);
}

/* Ties go away from 0. */
static fi__value fi__rounded_edge(fi__graph *g, const fi__boxes *b, int axis, bool is_far) {
    fi__value edge = fi__box_edge(g, b, axis, is_far);
    return fi__where(g, fi__is_below(g, edge, 0), fi__unary(g, FI__CEIL, fi__plus(g, edge, -0.5)),
                     fi__unary(g, FI__FLOOR, fi__plus(g, edge, 0.5)));
}

static fi__bin_cover fi__cover_bins(fi__graph *g, const fi__boxes *b, int axis) {
    int64_t size = fi__dim(b->x, axis), count = b->result.dims[axis];
    fi_type type = fi__index_type(size);
    fi__value near = fi__rounded_edge(g, b, axis, false);
    fi__value extent = fi__plus(g, fi__sub(g, fi__rounded_edge(g, b, axis, true), near), 1);
    fi__value length = fi__over(g, fi__with_scalar(g, FI__MAX, extent, 1), (double)count);
    fi__value bin = fi__iota_along(g, near->type, count, axis, 4);
    fi__value start = fi__unary(g, FI__FLOOR, fi__mul(g, bin, length));
    fi__value end = fi__unary(g, FI__CEIL, fi__mul(g, fi__plus(g, bin, 1), length));
    start = fi__cast(g, fi__clamp(g, fi__add(g, near, start), 0, (double)size), type);
    end = fi__cast(g, fi__clamp(g, fi__add(g, near, end), 0, (double)size), type);

    fi__value level = fi__scalar(g, type, 0), run = fi__scalar(g, type, 1);
    for (int64_t longer = FI__RUNS_IN_A_BIN; longer < size; longer *= FI__RUNS_IN_A_BIN) {
        fi__value needs_it = fi__is_above(g, fi__sub(g, end, start), (double)longer);
        level = fi__add(g, level, fi__cast(g, needs_it, type));
        run = fi__where(g, needs_it, fi__scalar(g, type, (double)longer), run);
    }
    fi__value runs = fi__iota_along(g, type, FI__RUNS_IN_A_BIN, axis - FI__BOX_ROWS, 6);
    fi__value starts =
        fi__binary(g, FI__MIN, fi__add(g, start, fi__mul(g, runs, run)), fi__sub(g, end, run));
    fi__bin_cover cover = {level, fi__with_scalar(g, FI__MAX, starts, 0),
                           fi__binary(g, FI__LESS_EQUAL, end, start)};
    return cover;
}

fi__value fi__import_max_roi_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], boxes = call->in[1];
    fi__integers bins = fi__ints_attribute(call, "pooled_shape");
    fi__require_boxes(call, 5);
    FI__REQUIRE(call, bins.count == 2, "\"pooled_shape\" has %d entries, not 2", bins.count);
    fi__boxes b = fi__read_boxes(g, call, fi__slice(g, boxes, 1, 1, 4, 1),
                                 fi__cast(g, fi__slice(g, boxes, 1, 0, 1, 1), FI_I64), bins.items);
    if (!fi__elements(&b.result)) return fi__constant(g, x->type, &b.result, "");
    fi__value tall = fi__running_maxima(g, x, FI__BOX_ROWS);
    fi__bin_cover down = fi__cover_bins(g, &b, FI__BOX_ROWS),
                  across = fi__cover_bins(g, &b, FI__BOX_COLUMNS);
    fi__value plane =
        fi__add(g, fi__times(g, fi__cast(g, across.level, FI_I32), (double)fi__dim(tall, 0)),
                fi__times(g, fi__cast(g, down.level, FI_I32), (double)fi__dim(x, 0)));
    fi__value runs = fi__read_planes(g, fi__running_maxima(g, tall, FI__BOX_COLUMNS),
                                     fi__add(g, plane, b.images), down.starts, across.starts);
    return fi__where(g, fi__binary(g, FI__OR, down.is_empty, across.is_empty),
                     fi__scalar(g, x->type, 0), fi__reduce_leading(g, FI__MAX, runs, 2));
}
#line 1 "src/import/resize.c"
/* Resize and Upsample, as index arithmetic and gathers. Coordinates are worked out in float32, in
   the order that ONNX Runtime uses, so that ties fall on the same pixel. */




#include <math.h>

/* Axes share a kernel up to this many taps in all. With more, a second pass reads less. */
enum { FI__MOST_JOINT_TAPS = 16 };

typedef struct fi__resizing {
    const fi__onnx_call *call;
    const char *transform, *rounding;
    float scales[FI_MAX_RANK];
    int64_t sizes[FI_MAX_RANK];                                 /* of the result */
    fi__value crop_starts[FI_MAX_RANK], crop_ends[FI_MAX_RANK]; /* NULL for a whole axis */
} fi__resizing;

static bool fi__transform_is(const fi__resizing *r, const char *name) {
    return fi__equal_strings(r->transform, name);
}

/* ---- Sizes ---- */

static int64_t fi__scaled_size(const fi__onnx_call *call, float size) {
    FI__REQUIRE(call, size <= (float)FI__MAX_ELEMENTS, "a size of %g is too large", size);
    return (int64_t)size;
}

static void fi__resize_by_scales(fi__resizing *r, fi__ints axes, fi__value scales) {
    const fi__onnx_call *call = r->call;
    FI__REQUIRE(call, scales->type == FI_F32 && fi__count(scales) == axes.count,
                "\"scales\" must hold %d float32 numbers", axes.count);
    for (int i = 0; i < axes.count; i++) {
        int axis = axes.items[i];
        float scale = r->scales[axis] = (float)fi__read_number(FI_F32, scales->data, i).real;
        FI__REQUIRE(call, scale > 0, "a scale of %g is not positive", scale);
        if (scale != 1) r->sizes[axis] = fi__scaled_size(call, scale * (float)r->sizes[axis]);
    }
}

static void fi__resize_to_sizes(fi__resizing *r, fi__ints axes, fi__integers sizes) {
    const fi__onnx_call *call = r->call;
    FI__REQUIRE(call, sizes.count == axes.count, "\"sizes\" has %d entries, not %d", sizes.count,
                axes.count);
    fi__shape wanted = fi__make_shape(call->job, sizes.count, sizes.items);
    float least = INFINITY, most = 0;
    for (int i = 0; i < axes.count; i++) {
        int axis = axes.items[i];
        FI__REQUIRE(call, r->sizes[axis] || !wanted.dims[i], "axis %d is empty", axis);
        r->scales[axis] = r->sizes[axis] ? (float)wanted.dims[i] / (float)r->sizes[axis] : 1;
        r->sizes[axis] = wanted.dims[i];
        least = FI__MIN(least, r->scales[axis]);
        most = FI__MAX(most, r->scales[axis]);
    }
    bool fits_inside = fi__attribute_is(call, "keep_aspect_ratio_policy", "not_larger");
    if (!fits_inside && !fi__attribute_is(call, "keep_aspect_ratio_policy", "not_smaller")) return;
    FI__EACH (int, axis, axes) {
        float scale = r->scales[*axis] = fits_inside ? least : most;
        r->sizes[*axis] = fi__scaled_size(call, roundf(scale * (float)fi__dim(call->in[0], *axis)));
    }
}

static void fi__read_crop(fi__graph *g, fi__resizing *r, fi__ints axes) {
    fi__value roi = r->call->in[1];
    FI__REQUIRE(r->call,
                roi && fi__is_float(roi->type) && fi__rank(roi) == 1 &&
                    fi__count(roi) == 2 * axes.count,
                "\"roi\" must hold %d floats", 2 * axes.count);
    for (int i = 0; i < axes.count; i++) {
        int axis = axes.items[i], end = axes.count + i;
        bool is_whole = roi->primitive == FI__CONSTANT &&
                        fi__read_number(roi->type, roi->data, i).real == 0 &&
                        fi__read_number(roi->type, roi->data, end).real == 1;
        int64_t size = fi__dim(r->call->in[0], axis);
        if (r->sizes[axis] == size && (is_whole || size == 1)) continue;
        r->crop_starts[axis] = fi__cast(g, fi__slice(g, roi, 0, i, 1, 1), FI_F32);
        r->crop_ends[axis] = fi__cast(g, fi__slice(g, roi, 0, end, 1, 1), FI_F32);
    }
}

/* ---- Sampling ---- */

static fi__value fi__cropped_positions(fi__graph *g, const fi__resizing *r, fi__value at,
                                       int axis) {
    double last = (double)fi__dim(r->call->in[0], axis) - 1, steps = (double)r->sizes[axis] - 1;
    fi__value start = r->crop_starts[axis], end = r->crop_ends[axis];
    if (steps == 0) return fi__add(g, at, fi__times(g, fi__add(g, start, end), last / 2));
    fi__value travel = fi__times(g, fi__mul(g, at, fi__sub(g, end, start)), last);
    return fi__add(g, fi__times(g, start, last), fi__over(g, travel, steps));
}

/* Where each coordinate of the result falls in the input. */
static fi__value fi__source_positions(fi__graph *g, const fi__resizing *r, int axis) {
    fi__value x = r->call->in[0];
    float from = (float)fi__dim(x, axis), to = (float)r->sizes[axis], scale = r->scales[axis];
    fi__value at = fi__iota_along(g, FI_F32, r->sizes[axis], axis, fi__rank(x));
    if (r->crop_starts[axis]) return fi__cropped_positions(g, r, at, axis);
    if (fi__transform_is(r, "asymmetric")) return fi__over(g, at, scale);
    if (fi__transform_is(r, "align_corners"))
        return to == 1 ? at : fi__over(g, fi__times(g, at, from - 1), to - 1);
    if (fi__transform_is(r, "pytorch_half_pixel") && to == 1) return at;
    if (fi__transform_is(r, "half_pixel_symmetric")) {
        float offset = from / 2 * (1 - to / (scale * from));
        fi__value centre = fi__over(g, fi__plus(g, fi__cast(g, at, FI_F64), 0.5), scale);
        return fi__cast(g, fi__plus(g, fi__plus(g, centre, offset), -0.5), FI_F32);
    }
    fi__value centre = fi__over(g, fi__plus(g, at, 0.5), scale);
    return fi__transform_is(r, "tf_half_pixel_for_nn") ? centre : fi__plus(g, centre, -0.5);
}

/* `at` holds whole floats. Those outside the input get its edge. */
static fi__value fi__pixels_at(fi__graph *g, fi__value x, fi__value at, int axis) {
    fi__value indices = fi__cast(g, at, fi__index_type(fi__dim(x, axis)));
    return fi__gather(g, x, fi__clamp(g, indices, 0, (double)fi__dim(x, axis) - 1), axis);
}

static fi__value fi__sample_nearest(fi__graph *g, const fi__resizing *r, fi__value x, int axis) {
    fi__value at = fi__source_positions(g, r, axis), below = fi__unary(g, FI__FLOOR, at);
    /* Before opset 11, shrinking rounds up. */
    if (fi__equal_strings(r->rounding, "ceil") || (r->call->opset < 11 && r->scales[axis] < 1))
        return fi__pixels_at(g, x, fi__unary(g, FI__CEIL, at), axis);
    if (fi__equal_strings(r->rounding, "floor")) return fi__pixels_at(g, x, below, axis);
    /* A position this near the middle is a tie that rounding has nudged. */
    double slack = fi__equal_strings(r->rounding, "round_prefer_ceil") ? -1e-6 : 1e-6;
    fi__value is_low = fi__is_below(g, fi__sub(g, at, below), 0.5 + slack);
    return fi__pixels_at(g, x, fi__where(g, is_low, below, fi__plus(g, below, 1)), axis);
}

static fi__interpolator fi__resize_kernel(const fi__resizing *r, int axis) {
    fi__interpolator kernel = {fi__attribute_is(r->call, "mode", "cubic") ? 2 : 1,
                               fi__float_attribute(r->call, "cubic_coeff_a", -0.75), 1};
    if (fi__int_attribute(r->call, "antialias", 0)) kernel.scale = FI__MIN(r->scales[axis], 1);
    return kernel;
}

/* Along all of `axes` at once. */
static fi__value fi__interpolate_axes(fi__graph *g, const fi__resizing *r, fi__value x,
                                      const int *axes, int count) {
    bool excludes_outside = fi__int_attribute(r->call, "exclude_outside", 0) != 0;
    fi__value values = fi__behind_axes(g, x, count), product = NULL;
    for (int i = 0; i < count; i++) {
        fi__interpolator kernel = fi__resize_kernel(r, axes[i]);
        int64_t size = fi__dim(x, axes[i]);
        fi__value at = fi__behind_axes(g, fi__source_positions(g, r, axes[i]), count);
        fi__value pixels = fi__tap_pixels(g, &kernel, at, i, fi__index_type(size));
        values = fi__gather(g, values, fi__clamp(g, pixels, 0, (double)size - 1), count + axes[i]);
        fi__value weights =
            fi__tap_weights(g, &kernel, at, i, excludes_outside ? size : 0, x->type);
        if (excludes_outside || kernel.scale < 1)
            weights = fi__div(g, weights, fi__reduce(g, FI__ADD, weights, 1u << i));
        product = product ? fi__mul(g, product, weights) : weights;
    }
    return fi__reduce_leading(g, FI__ADD, fi__mul(g, values, product), count);
}

/* As in ONNX Runtime, plain linear sampling truncates integers. Other kernels round them. */
static fi__value fi__as_pixel_type(fi__graph *g, const fi__resizing *r, fi__value y) {
    fi_type type = r->call->in[0]->type;
    bool is_plain =
        fi__attribute_is(r->call, "mode", "linear") && !fi__int_attribute(r->call, "antialias", 0);
    if (fi__is_float(type) || is_plain) return fi__cast(g, y, type);
    double lowest = fi__convert_number(fi__reduce_identity(FI__MAX, type), type, FI_F64).real;
    double highest = fi__convert_number(fi__reduce_identity(FI__MIN, type), type, FI_F64).real;
    return fi__cast(g, fi__clamp(g, fi__unary(g, FI__ROUND, y), lowest, highest), type);
}

static fi__value fi__resize_smoothly(fi__graph *g, const fi__resizing *r, fi__ints axes) {
    fi__value x = r->call->in[0], y = fi__widened(g, x);
    /* A product of weights is inexact, and would truncate an even patch to one less. */
    int64_t most_taps = fi__is_float(x->type) ? FI__MOST_JOINT_TAPS : 1;
    for (int first = 0, end = 0; first < axes.count; first = end) {
        for (double taps = 1; end < axes.count; end++) {
            fi__interpolator kernel = fi__resize_kernel(r, axes.items[end]);
            taps *= (double)fi__tap_count(&kernel);
            if (taps > (double)most_taps && end > first) break;
        }
        y = fi__interpolate_axes(g, r, y, axes.items + first, end - first);
    }
    return fi__as_pixel_type(g, r, y);
}

/* Whether nearest sampling merely repeats each pixel of this axis. */
static bool fi__resize_repeats(const fi__resizing *r, int axis) {
    float scale = r->scales[axis];
    if (scale != floorf(scale) || fi__transform_is(r, "align_corners") || r->crop_starts[axis])
        return false;
    if ((double)r->sizes[axis] != scale * (double)fi__dim(r->call->in[0], axis)) return false;
    if (fi__transform_is(r, "asymmetric") || fi__transform_is(r, "tf_half_pixel_for_nn"))
        return fi__equal_strings(r->rounding, "floor");
    return fi__starts_with(r->rounding, "round");
}

static fi__value fi__resize_nearest(fi__graph *g, const fi__resizing *r, fi__ints axes) {
    fi__value y = r->call->in[0];
    int64_t repeats[FI_MAX_RANK];
    for (int axis = 0; axis < FI_MAX_RANK; axis++) repeats[axis] = 1;
    FI__EACH (int, axis, axes) {
        if (fi__resize_repeats(r, *axis)) repeats[*axis] = (int64_t)r->scales[*axis];
        else y = fi__sample_nearest(g, r, y, *axis);
    }
    return fi__repeat(g, y, repeats, true);
}

static fi__value fi__extrapolate(fi__graph *g, const fi__resizing *r, fi__value y, int axis) {
    double last = (double)fi__dim(r->call->in[0], axis) - 1;
    fi__value fill = fi__scalar(g, y->type, fi__float_attribute(r->call, "extrapolation_value", 0));
    return fi__where(g, fi__lies_within(g, fi__source_positions(g, r, axis), 0, last), y, fill);
}

static fi__value fi__resample(fi__graph *g, const fi__resizing *r) {
    fi__value x = r->call->in[0];
    fi__shape shape = fi__make_shape(g->job, fi__rank(x), r->sizes);
    if (!fi__elements(&shape)) return fi__constant(g, x->type, &shape, "");
    bool keeps_shape = fi__same_shape(&shape, &x->shape);
    fi__ints axes = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        bool is_scaled = r->scales[axis] != 1 || r->sizes[axis] != fi__dim(x, axis);
        if (r->crop_starts[axis] || (is_scaled && !keeps_shape)) FI__PUSH(g->job, axes, axis);
    }
    if (!axes.count) return x;
    bool is_nearest =
        fi__equal_strings(fi__string_attribute(r->call, "mode", "nearest"), "nearest");
    fi__value y = is_nearest ? fi__resize_nearest(g, r, axes) : fi__resize_smoothly(g, r, axes);
    FI__EACH (int, axis, axes)
        if (r->crop_starts[*axis]) y = fi__extrapolate(g, r, y, *axis);
    return y;
}

/* ---- Operators ---- */

static fi__resizing fi__unchanged_sizes(const fi__onnx_call *call, const char *transform,
                                        const char *rounding) {
    fi__resizing r = {call, transform, rounding, FI__ZERO, FI__ZERO, FI__ZERO, FI__ZERO};
    for (int axis = 0; axis < fi__rank(call->in[0]); axis++) {
        r.scales[axis] = 1;
        r.sizes[axis] = fi__dim(call->in[0], axis);
    }
    return r;
}

/* Also the Resize of opset 10. */
static fi__value fi__import_upsample(fi__graph *g, const fi__onnx_call *call) {
    fi__resizing r = fi__unchanged_sizes(call, "asymmetric", "floor");
    fi__value scales = fi__input_or_attribute(g, call, 1, "scales", FI_F32);
    fi__integers all = FI__ZERO;
    FI__REQUIRE(call, scales, "\"scales\" is missing");
    fi__resize_by_scales(&r, fi__resolve_axes(call, all, fi__rank(call->in[0])), scales);
    return fi__resample(g, &r);
}

static fi__value fi__import_resize(fi__graph *g, const fi__onnx_call *call) {
    fi__resizing r = fi__unchanged_sizes(
        call, fi__string_attribute(call, "coordinate_transformation_mode", "half_pixel"),
        fi__string_attribute(call, "nearest_mode", "round_prefer_floor"));
    fi__ints axes = fi__resolve_axes(call, fi__ints_attribute(call, "axes"), fi__rank(call->in[0]));
    fi__integers sizes = fi__known_integers(call, 3, "sizes");
    bool has_scales = call->in[2] && fi__count(call->in[2]);
    FI__REQUIRE(call, has_scales != (sizes.count > 0), "it needs either \"scales\" or \"sizes\"");
    if (has_scales) fi__resize_by_scales(&r, axes, call->in[2]);
    else fi__resize_to_sizes(&r, axes, sizes);
    if (fi__transform_is(&r, "tf_crop_and_resize")) fi__read_crop(g, &r, axes);
    return fi__resample(g, &r);
}

const fi__operator *fi__resize_operators(int *count) {
    static const fi__operator rows[] = {
        {"Upsample", fi__import_upsample, 0, 7, 1, 2, 1, FI__KNOWN(1),
         "mode=nearest|linear scales:floats"},
        {"Resize", fi__import_upsample, 0, 10, 2, 2, 1, FI__KNOWN(1), "mode=nearest|linear"},
        {"Resize", fi__import_resize, 0, 11, 1, 4, 1, FI__KNOWN(2) | FI__KNOWN(3),
         "mode=nearest|linear|cubic nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
         "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|"
         "align_corners|asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize "
         "keep_aspect_ratio_policy=stretch|not_larger|not_smaller axes:ints antialias=0|1 "
         "cubic_coeff_a:float exclude_outside=0|1 extrapolation_value:float"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/sampling.c"
/* Operators that read an image where their other inputs say. */


#line 1 "src/import/windows.h"
/* The geometry of a window that slides over the axes after batch and channel. */
#ifndef FI__WINDOWS_H
#define FI__WINDOWS_H



typedef struct fi__sliding {
    int spatial;
    fi__conv_rule rule;
    int64_t taps[FI__MAX_SPATIAL];
    int64_t reach[FI__MAX_SPATIAL];   /* of one window, from its first tap through its last */
    int64_t pad_end[FI__MAX_SPATIAL]; /* the counterpart of rule.pad */
    int64_t extents[FI__MAX_SPATIAL]; /* of the result */
} fi__sliding;

/* From the node's attributes. `filter` is NULL for a pooling. */
FI__LIB fi__sliding fi__forward_sliding(const fi__onnx_call *call, const fi__shape *image,
                                        const fi__shape *filter);
/* Adds `bias`, unless it is NULL, to each channel of `y`. */
FI__LIB fi__value fi__add_channel_bias(fi__graph *g, const fi__onnx_call *call, fi__value y,
                                       fi__value bias);

#endif
#line 5 "src/import/sampling.c"

typedef enum fi__border { FI__ZERO_BORDER, FI__EDGE_BORDER, FI__MIRRORED_BORDER } fi__border;

typedef struct fi__sampler {
    fi__interpolator kernel;
    fi__border border;
    bool aligns_corners; /* the image ends at the centres of its outer pixels, not at their edges */
} fi__sampler;

static fi__value fi__mirrored_pixels(fi__graph *g, const fi__sampler *s, fi__value pixels,
                                     int64_t size) {
    int repeated = !s->aligns_corners || size == 1; /* whether the outer pixel comes twice */
    double period = 2 * (double)(size - 1 + repeated);
    fi__value image = fi__plus(g, fi__unary(g, FI__NEG, pixels), -repeated);
    pixels = fi__with_scalar(g, FI__REM, fi__binary(g, FI__MAX, pixels, image), period);
    image = fi__sub(g, fi__scalar(g, pixels->type, period - repeated), pixels);
    return fi__binary(g, FI__MIN, pixels, image);
}

/* The last `spatial` axes of `x` become one axis of points. Each of `positions` gives one
   coordinate of those, in pixels, and broadcasts to the result. */
static fi__value fi__sample_points(fi__graph *g, const fi__sampler *s, fi__value x, int spatial,
                                   const fi__value *positions) {
    int first = fi__rank(x) - spatial;
    fi__shape flat = fi__make_shape(g->job, first, x->shape.dims);
    fi__append_dim(g->job, &flat, fi__span(&x->shape, first, fi__rank(x)));
    fi_type type = fi__index_type(flat.dims[first]);
    fi__value index = NULL, product = NULL;
    for (int i = 0; i < spatial; i++) {
        int64_t size = fi__dim(x, first + i);
        fi__value at = fi__behind_axes(g, positions[i], spatial);
        fi__value pixels = fi__tap_pixels(g, &s->kernel, at, i, type);
        pixels = s->border == FI__MIRRORED_BORDER ? fi__mirrored_pixels(g, s, pixels, size)
                                                  : fi__clamp(g, pixels, 0, (double)size - 1);
        fi__value weights =
            fi__tap_weights(g, &s->kernel, at, i, s->border == FI__ZERO_BORDER ? size : 0, x->type);
        index = i ? fi__add(g, fi__times(g, index, (double)size), pixels) : pixels;
        product = i ? fi__mul(g, product, weights) : weights;
    }
    fi__value pixels = fi__behind_axes(g, fi__reshape(g, x, &flat), spatial);
    fi__value values = fi__gather(g, pixels, index, spatial + first);
    return fi__reduce_leading(g, FI__ADD, fi__weigh(g, values, product), spatial);
}

/* ---- GridSample and AffineGrid. A grid's coordinates run from -1 to 1, the last axis first. ----
 */

static fi__sampler fi__read_sampler(const fi__onnx_call *call) {
    fi__sampler s = {
        {1, -0.75, 1}, FI__ZERO_BORDER, fi__int_attribute(call, "align_corners", 0) != 0};
    if (fi__attribute_is(call, "mode", "nearest")) s.kernel.radius = 0;
    if (strstr(fi__string_attribute(call, "mode", ""), "cubic")) s.kernel.radius = 2;
    if (fi__attribute_is(call, "padding_mode", "border")) s.border = FI__EDGE_BORDER;
    if (fi__attribute_is(call, "padding_mode", "reflection")) s.border = FI__MIRRORED_BORDER;
    return s;
}

static fi__value fi__grid_to_pixels(fi__graph *g, const fi__sampler *s, fi__value at,
                                    int64_t size) {
    at = fi__times(g, fi__plus(g, at, 1), (double)(size - s->aligns_corners) / 2);
    return s->aligns_corners ? at : fi__plus(g, at, -0.5);
}

static fi__value fi__import_grid_sample(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], grid = call->in[1], positions[FI_MAX_RANK];
    int spatial = fi__rank(x) - 2;
    FI__REQUIRE(call,
                spatial > 0 && fi__is_float(grid->type) && fi__rank(grid) == fi__rank(x) &&
                    fi__dim(grid, 0) == fi__dim(x, 0) && fi__dim(grid, spatial + 1) == spatial,
                "a %s grid of %s does not fit input of %s", fi_type_name(grid->type),
                fi__shape_text(g->job, &grid->shape), fi__shape_text(g->job, &x->shape));
    fi__sampler s = fi__read_sampler(call);
    int64_t points[] = {fi__dim(x, 0), 1, fi__span(&grid->shape, 1, spatial + 1)};
    fi__shape shape = fi__make_shape(g->job, 2, x->shape.dims);
    for (int i = 0; i < spatial; i++) {
        fi__value at = fi__slice(g, grid, spatial + 1, spatial - 1 - i, 1, 1);
        at = fi__widened(g, fi__reshape_to(g, at, 3, points));
        positions[i] = fi__grid_to_pixels(g, &s, at, fi__dim(x, 2 + i));
        fi__append_dim(g->job, &shape, fi__dim(grid, 1 + i));
    }
    fi__value y = fi__sample_points(g, &s, fi__widened(g, x), spatial, positions);
    return fi__reshape(g, fi__cast(g, y, x->type), &shape);
}

/* Sums of products rather than a MATMUL, whose rounded operands would move the points. */
static fi__value fi__import_affine_grid(fi__graph *g, const fi__onnx_call *call) {
    fi__value theta = call->in[0];
    fi__integers sizes = fi__known_integers(call, 1, "size");
    fi__shape image = fi__make_shape(g->job, sizes.count, sizes.items);
    int spatial = image.rank - 2, aligns_corners = (int)fi__int_attribute(call, "align_corners", 0);
    fi__shape expected = {3, {image.dims[0], spatial, spatial + 1}};
    FI__REQUIRE(
        call, spatial > 0 && fi__is_float(theta->type) && fi__same_shape(&theta->shape, &expected),
        "%s matrices of %s do not fit a size of %s", fi_type_name(theta->type),
        fi__shape_text(g->job, &theta->shape), fi__shape_text(g->job, &image));
    fi__shape column = image;
    for (int axis = 1; axis < image.rank; axis++) column.dims[axis] = axis > spatial ? spatial : 1;
    fi__value wide = fi__widened(g, theta);
    fi__value y = fi__reshape(g, fi__slice(g, wide, 2, spatial, 1, 1), &column);
    for (int i = 0; i < spatial; i++) {
        int64_t size = image.dims[2 + i];
        double step = 2 / (double)FI__MAX(size - aligns_corners, 1);
        fi__value at = fi__times(g, fi__iota_along(g, wide->type, size, 1 + i, image.rank), step);
        at = fi__plus(g, at, aligns_corners ? -1 : step / 2 - 1);
        fi__value factors = fi__reshape(g, fi__slice(g, wide, 2, spatial - 1 - i, 1, 1), &column);
        y = fi__add(g, y, fi__mul(g, factors, at));
    }
    return fi__cast(g, y, theta->type);
}

/* ---- DeformConv ---- */

/* Input `input`, with `each` numbers for a tap, as [N, offset group, tap, each, window]. */
static fi__value fi__per_tap_input(fi__graph *g, const fi__onnx_call *call, const fi__sliding *s,
                                   int input, int64_t each) {
    fi__value x = call->in[input], filter = call->in[1];
    int64_t dims[] = {fi__dim(call->in[0], 0), fi__int_attribute(call, "offset_group", 1),
                      fi__span(&filter->shape, 2, fi__rank(filter)), each,
                      fi__span(&x->shape, 2, fi__rank(x))};
    fi__shape split = fi__make_shape(g->job, 5, dims),
              expected = {2, {dims[0], fi__span(&split, 1, 4)}};
    for (int i = 0; i < s->spatial; i++) fi__append_dim(g->job, &expected, s->extents[i]);
    FI__REQUIRE(call, x->type == filter->type && fi__same_shape(&x->shape, &expected),
                "input \"%s\" is %s of %s, not %s of %s", call->node->inputs[input],
                fi_type_name(x->type), fi__shape_text(g->job, &x->shape),
                fi_type_name(filter->type), fi__shape_text(g->job, &expected));
    return fi__widened(g, fi__reshape(g, x, &split));
}

/* [N, offset group, 1, taps and windows] */
static fi__value fi__per_tap_points(fi__graph *g, fi__value x) {
    int64_t dims[] = {fi__dim(x, 0), fi__dim(x, 1), 1, fi__dim(x, 2) * fi__dim(x, 4)};
    return fi__reshape_to(g, x, 4, dims);
}

/* Coordinate `i` of each tap of each window before its offset, as [tap, 1, window]. */
static fi__value fi__regular_positions(fi__graph *g, const fi__sliding *s, int i, fi_type type) {
    int rank = 2 * s->spatial;
    fi__value tap = fi__iota_along(g, type, s->taps[i], i, rank);
    fi__value window = fi__iota_along(g, type, s->extents[i], s->spatial + i, rank);
    fi__value at = fi__add(g, fi__times(g, tap, (double)s->rule.dilation[i]),
                           fi__times(g, window, (double)s->rule.stride[i]));
    fi__shape all = fi__make_shape(g->job, s->spatial, s->taps);
    for (int axis = 0; axis < s->spatial; axis++) fi__append_dim(g->job, &all, s->extents[axis]);
    int64_t dims[] = {fi__span(&all, 0, s->spatial), 1, fi__span(&all, s->spatial, rank)};
    return fi__reshape_to(g, fi__broadcast(g, fi__plus(g, at, (double)-s->rule.pad[i]), &all), 3,
                          dims);
}

/* What the taps meet, as [N, offset group, channel, taps and windows]. */
static fi__value fi__deformed_windows(fi__graph *g, const fi__onnx_call *call,
                                      const fi__sliding *s) {
    static const fi__sampler linear = {{1, 0, 1}, FI__ZERO_BORDER, false};
    fi__value x = call->in[0], positions[FI__MAX_SPATIAL];
    int64_t groups = fi__int_attribute(call, "offset_group", 1);
    FI__REQUIRE(call, fi__dim(x, 1) % groups == 0, "%lld channels do not make %lld offset groups",
                (long long)fi__dim(x, 1), (long long)groups);
    fi__value offsets = fi__per_tap_input(g, call, s, 2, s->spatial);
    fi__shape grouped = {3, {fi__dim(x, 0), groups, fi__dim(x, 1) / groups}};
    for (int i = 0; i < s->spatial; i++) {
        fi__value regular = fi__regular_positions(g, s, i, offsets->type);
        positions[i] =
            fi__per_tap_points(g, fi__add(g, regular, fi__slice(g, offsets, 3, i, 1, 1)));
        fi__append_dim(g->job, &grouped, fi__dim(x, 2 + i));
    }
    fi__value image = fi__reshape(g, fi__widened(g, x), &grouped);
    fi__value y = fi__sample_points(g, &linear, image, s->spatial, positions);
    if (call->in[4]) y = fi__mul(g, y, fi__per_tap_points(g, fi__per_tap_input(g, call, s, 4, 1)));
    return fi__cast(g, y, x->type);
}

/* The samples make an image with a row for each tap, and an ordinary convolution sums its rows. */
static fi__value fi__import_deform_conv(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], filter = call->in[1];
    FI__REQUIRE(call, fi__is_float(x->type) && fi__rank(filter) == fi__rank(x),
                "a filter of %s does not fit %s input of %s",
                fi__shape_text(g->job, &filter->shape), fi_type_name(x->type),
                fi__shape_text(g->job, &x->shape));
    fi__sliding s = fi__forward_sliding(call, &x->shape, &filter->shape);
    int64_t taps = fi__span(&filter->shape, 2, fi__rank(filter));
    int64_t upright[] = {fi__dim(filter, 0), fi__dim(filter, 1), taps, 1};
    fi__shape shape = {2, {fi__dim(x, 0), fi__dim(filter, 0)}};
    for (int i = 0; i < s.spatial; i++) fi__append_dim(g->job, &shape, s.extents[i]);
    int64_t extents[] = {1, fi__span(&shape, 2, shape.rank)};
    int64_t rows[] = {fi__dim(x, 0), fi__dim(x, 1), taps, extents[1]};
    fi__conv_rule rule = {{1, 1}, {1, 1}, FI__ZERO, s.rule.groups, false};
    fi__value windows = fi__reshape_to(g, fi__deformed_windows(g, call, &s), 4, rows);
    fi__value y = fi__conv(g, windows, fi__reshape_to(g, filter, 4, upright), &rule, extents);
    return fi__reshape(g, fi__add_channel_bias(g, call, y, call->in[3]), &shape);
}

const fi__operator *fi__sampling_operators(int *count) {
    static const fi__operator rows[] = {
        {"GridSample", fi__import_grid_sample, 0, 16, 2, 2, 1, 0,
         "align_corners=0|1 padding_mode=zeros|border|reflection "
         "mode=nearest|linear|cubic|bilinear|bicubic"},
        {"AffineGrid", fi__import_affine_grid, 0, 20, 2, 2, 1, FI__KNOWN(1), "align_corners=0|1"},
        {"DeformConv", fi__import_deform_conv, 0, 19, 3, 5, 1, 0,
         "dilations:sizes group:size kernel_shape:sizes offset_group:size pads:margins "
         "strides:sizes"},
        {"RoiAlign", fi__import_roi_align, 0, 10, 3, 3, 1, 0,
         "mode=avg|max output_height:size output_width:size sampling_ratio:int spatial_scale:float "
         "coordinate_transformation_mode=half_pixel|output_half_pixel"},
        {"MaxRoiPool", fi__import_max_roi_pool, 0, 1, 2, 2, 1, 0,
         "!pooled_shape:sizes spatial_scale:float"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/script.c"
/* A script as a whole: its making, the model's interface, and checking inputs against that. */




#include <ctype.h>

/* ---- The interface ---- */

/* An output need not declare its type, and then has FI_NO_TYPE. */
static fi_tensor_info fi__describe_tensor(fi__job *job, const onnx_value_info *declared,
                                          bool is_input) {
    const onnx_type *type = &declared->type;
    fi_tensor_info info = {declared->name, fi__type_from_onnx(type->element_type), type->rank,
                           FI__ZERO, FI__ZERO};
    job->subject = fi__format(job, "%s \"%s\"", is_input ? "input" : "output", declared->name);
    if (type->kind != ONNX_TYPE_TENSOR && type->kind != ONNX_TYPE_UNKNOWN)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "only dense tensors are supported");
    if (is_input && !type->element_type) fi__fail(job, FI_ERROR_MODEL, "it has no type");
    if (type->element_type && !info.type)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "type %s is not supported",
                 onnx_element_name(type->element_type));
    if (type->rank > FI_MAX_RANK)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "it has more than %d axes", FI_MAX_RANK);
    for (int axis = 0; axis < FI_MAX_RANK; axis++) {
        info.shape[axis] = axis < type->rank ? type->dims[axis].value : 0;
        info.symbols[axis] = axis < type->rank ? type->dims[axis].symbol : "";
    }
    job->subject = NULL;
    return info;
}

static void fi__link_symbols(fi__job *job, fi__arena *arena, fi__names *names,
                             const fi_tensor_info *inputs, int count) {
    fi__table first_uses = FI__ZERO;
    names->namesakes = FI__KEEP(job, arena, fi__input_axis, (size_t)count * FI_MAX_RANK);
    for (int i = 0; i < count; i++) {
        names->inputs_vary |= inputs[i].rank < 0;
        for (int axis = 0; axis < inputs[i].rank; axis++) {
            fi__input_axis here = {i, axis}, *namesake = &names->namesakes[i * FI_MAX_RANK + axis];
            fi__key key = fi__mix_string(0, inputs[i].symbols[axis]);
            const fi__input_axis *first = (const fi__input_axis *)fi__table_get(&first_uses, key);
            *namesake = first ? *first : here;
            /* Some converters write "?" for every unknown size, which promises nothing. */
            if (isalpha((unsigned char)inputs[i].symbols[axis][0]))
                fi__table_put(job, &job->scratch, &first_uses, key, namesake);
            names->inputs_vary |= inputs[i].shape[axis] < 0;
        }
    }
}

static void fi__describe_interface(fi__job *job, fi__arena *arena, const onnx_graph *graph,
                                   const fi__flat_model *flat, fi__script *script) {
    fi__ints supplied = flat->supplied;
    fi_tensor_info *inputs = FI__KEEP(job, arena, fi_tensor_info, supplied.count);
    fi_tensor_info *outputs = FI__KEEP(job, arena, fi_tensor_info, graph->output_count);
    for (int i = 0; i < supplied.count; i++)
        inputs[i] = fi__describe_tensor(job, &graph->inputs[supplied.items[i]], true);
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] = fi__describe_tensor(job, &graph->outputs[i], false);
    fi__link_symbols(job, arena, flat->names, inputs, supplied.count);
    script->inputs = inputs;
    script->input_count = supplied.count;
    script->outputs = outputs;
    script->output_count = graph->output_count;
}

/* Whatever a step writes may have to be handed to a later segment, with its length. */
static int fi__count_slots(const fi__script *script) {
    bool has_sequences = script->names->loop_count > 0;
    for (int i = 0; i < script->step_count; i++)
        has_sequences |= strstr(script->steps[i].node->op_type, "Sequence") != NULL;
    return fi__random_slot(script) + 1 + 2 * (script->names->count - script->names->first_input) +
           (has_sequences ? FI__SEQUENCE_SLOTS : 0);
}

const fi__script *fi__script_create(fi__job *job, fi__arena *arena, const onnx_model *model) {
    const char *outer_subject = job->subject;
    fi__flat_model flat = fi__flatten(job, arena, model);
    fi__match_operators(job, flat.names, flat.steps, flat.step_count);
    fi__script *script = FI__KEEP(job, arena, fi__script, 1);
    fi__describe_interface(job, arena, &model->graph, &flat, script);
    job->subject = outer_subject;
    script->steps = flat.steps;
    script->step_count = flat.step_count;
    script->names = flat.names;
    script->slot_count = fi__count_slots(script);
    return script;
}

const char *fi__step_name(const fi__script *script, int step) { return script->steps[step].name; }

const char *fi__step_operator(const fi__script *script, int step) {
    return script->steps[step].node->op_type;
}

/* ---- Checking inputs ---- */

static const char *fi__given_shape_text(fi__job *job, const fi_tensor *tensor) {
    fi__shape shape = {tensor->rank, FI__ZERO};
    memcpy(shape.dims, tensor->shape, sizeof shape.dims);
    return fi__shape_text(job, &shape);
}

static const char *fi__declared_shape_text(fi__job *job, const fi_tensor_info *info) {
    fi__text text = FI__ZERO;
    for (int axis = 0; axis < info->rank; axis++) {
        const char *symbol = *info->symbols[axis] ? info->symbols[axis] : "?";
        if (axis) fi__append(job, &text, ", ");
        if (info->shape[axis] < 0) fi__append(job, &text, "%s", symbol);
        else fi__append(job, &text, "%lld", (long long)info->shape[axis]);
    }
    return info->rank ? fi__format(job, "[%s]", text.items) : "a scalar";
}

static bool fi__is_possible_shape(const fi_tensor *tensor) {
    int64_t room = FI__MAX_ELEMENTS;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] < 0 || tensor->shape[axis] > room) return false;
        room /= FI__MAX(tensor->shape[axis], 1);
    }
    return true;
}

static bool fi__is_declared_shape(const fi_tensor *tensor, const fi_tensor_info *info) {
    if (info->rank >= 0 && tensor->rank != info->rank) return false;
    for (int axis = 0; axis < info->rank; axis++)
        if (info->shape[axis] >= 0 && tensor->shape[axis] != info->shape[axis]) return false;
    return true;
}

static void fi__check_one_input(fi__job *job, const fi_tensor *tensor, const fi_tensor_info *info) {
    if (tensor->type != info->type)
        fi__fail(job, FI_ERROR_INPUT, "input \"%s\" is %s, but the model takes %s", info->name,
                 fi_type_name(tensor->type), fi_type_name(info->type));
    if (tensor->rank < 0 || tensor->rank > FI_MAX_RANK)
        fi__fail(job, FI_ERROR_INPUT, "input \"%s\" has rank %d, which is not from 0 to %d",
                 info->name, tensor->rank, FI_MAX_RANK);
    if (!fi__is_possible_shape(tensor))
        fi__fail(job, FI_ERROR_INPUT, "input \"%s\" has shape %s, which is negative or too large",
                 info->name, fi__given_shape_text(job, tensor));
    if (!fi__is_declared_shape(tensor, info))
        fi__fail(job, FI_ERROR_INPUT, "input \"%s\" has shape %s, but the model takes %s",
                 info->name, fi__given_shape_text(job, tensor), fi__declared_shape_text(job, info));
}

void fi__check_inputs(fi__job *job, const fi__script *script, const fi_tensor *inputs) {
    for (int i = 0; i < script->input_count; i++) {
        const fi_tensor_info *info = &script->inputs[i];
        fi__check_one_input(job, &inputs[i], info);
        for (int axis = 0; axis < info->rank; axis++) {
            fi__input_axis first = script->names->namesakes[i * FI_MAX_RANK + axis];
            int64_t size = inputs[first.input].shape[first.axis];
            if (inputs[i].shape[axis] != size)
                fi__fail(job, FI_ERROR_INPUT,
                         "input \"%s\" has shape %s, but \"%s\" is %lld in input \"%s\"",
                         info->name, fi__given_shape_text(job, &inputs[i]), info->symbols[axis],
                         (long long)size, script->inputs[first.input].name);
        }
    }
}
#line 1 "src/import/selections.c"
/* Operators that cut, join, pad and index. */


static int64_t fi__limit(int64_t value, int64_t low, int64_t high) {
    return FI__MIN(FI__MAX(value, low), high);
}

/* ---- Cutting and joining ---- */

static fi__value fi__slice_between(fi__graph *g, fi__value x, int axis, int64_t start, int64_t end,
                                   int64_t step) {
    int64_t size = fi__dim(x, axis), is_reversed = step < 0;
    if (!size) return x;
    step = fi__limit(step, -size, size);
    start = fi__limit(start < 0 ? start + size : start, 0, size - is_reversed);
    end = fi__limit(end < 0 ? end + size : end, -is_reversed, size - is_reversed);
    int64_t count =
        is_reversed ? fi__ceil_div(start - end, -step) : fi__ceil_div(end - start, step);
    return fi__slice(g, x, axis, start, FI__MAX(count, 0), step);
}

static fi__value fi__import_slice(fi__graph *g, const fi__onnx_call *call) {
    fi__value y = call->in[0];
    fi__integers starts = fi__known_integers(call, 1, "starts"),
                 ends = fi__known_integers(call, 2, "ends");
    fi__integers listed = fi__known_integers(call, 3, "axes"),
                 steps = fi__known_integers(call, 4, "steps");
    fi__ints axes = fi__resolve_axes(call, listed, fi__rank(y));
    if (!listed.items) axes.count = FI__MIN(axes.count, starts.count);
    FI__REQUIRE(call, starts.items && ends.items, "\"starts\" or \"ends\" is missing");
    FI__REQUIRE(call,
                starts.count == axes.count && ends.count == axes.count &&
                    (!steps.items || steps.count == axes.count),
                "\"starts\", \"ends\", \"axes\" and \"steps\" differ in length");
    for (int i = 0; i < axes.count; i++) {
        int64_t step = steps.items ? steps.items[i] : 1;
        FI__REQUIRE(call, step, "a step is 0");
        y = fi__slice_between(g, y, axes.items[i], starts.items[i], ends.items[i], step);
    }
    return y;
}

static fi__value fi__import_split(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int axis = fi__axis_attribute(call, 0, fi__rank(x)), count = call->output_count;
    fi__integers sizes = fi__known_integers(call, 1, "split");
    int64_t parts = sizes.count ? sizes.count : fi__int_attribute(call, "num_outputs", count);
    FI__REQUIRE(call, parts == count, "it has %d outputs for %lld parts", count, (long long)parts);
    int64_t total = fi__dim(x, axis), left = total;
    for (int i = 0; i < count; i++) {
        int64_t size = sizes.count ? sizes.items[i] : FI__MIN(fi__ceil_div(total, count), left);
        FI__REQUIRE(call, size >= 0 && (i == count - 1 ? size == left : size <= left),
                    "the parts do not add up to %lld", (long long)total);
        call->out[i] = fi__slice(g, x, axis, total - left, size, 1);
        left -= size;
    }
    return call->out[0];
}

static fi__value fi__import_concat(fi__graph *g, const fi__onnx_call *call) {
    int axis = fi__axis_attribute(call, 0, fi__rank(call->in[0]));
    return fi__concat(g, call->in, call->input_count, axis);
}

/* ---- Padding ---- */

/* For each coordinate along a padded axis, which one of the `size` original ones it copies. */
static fi__value fi__padding_sources(fi__graph *g, const fi__onnx_call *call, int64_t before,
                                     int64_t size, int64_t after) {
    int64_t padded = before + size + after;
    fi__value at = fi__iota(g, fi__index_type(padded), padded);
    if (size == 1 || fi__attribute_is(call, "mode", "edge"))
        return fi__clamp(g, fi__plus(g, at, (double)-before), 0, (double)size - 1);
    bool wraps = fi__attribute_is(call, "mode", "wrap");
    int64_t period = wraps ? size : 2 * (size - 1);
    at = fi__plus(g, at, (double)(fi__round_up(before, period) - before));
    at = fi__with_scalar(g, FI__REM, at, (double)period);
    if (wraps) return at;
    return fi__binary(g, FI__MIN, at, fi__sub(g, fi__scalar(g, at->type, (double)period), at));
}

static fi__value fi__pad_with_copies(fi__graph *g, const fi__onnx_call *call, fi__value x, int axis,
                                     int64_t before, int64_t after) {
    int64_t size = fi__dim(x, axis) + FI__MIN(before, 0) + FI__MIN(after, 0);
    bool grows = before > 0 || after > 0;
    FI__REQUIRE(call, size >= grows, "nothing is left of axis %d to pad with", axis);
    x = fi__slice(g, x, axis, FI__MAX(-before, 0), size, 1);
    if (!grows) return x;
    fi__value sources = fi__padding_sources(g, call, FI__MAX(before, 0), size, FI__MAX(after, 0));
    return fi__gather(g, x, fi__along(g, sources, axis, fi__rank(x)), axis);
}

static fi__value fi__import_pad(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], fill = fi__input_or_attribute(g, call, 2, "value", x->type);
    fi__integers pads = fi__known_integers(call, 1, "pads");
    fi__ints axes = fi__resolve_axes(call, fi__known_integers(call, 3, "axes"), fi__rank(x));
    FI__REQUIRE(call, pads.count == 2 * axes.count, "\"pads\" has %d entries, not %d", pads.count,
                2 * axes.count);
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    for (int i = 0; i < pads.count; i++) {
        int64_t amount = pads.items[i];
        FI__REQUIRE(call, amount == fi__limit(amount, -FI__MAX_ELEMENTS, FI__MAX_ELEMENTS),
                    "padding of %lld is too large", (long long)amount);
        (i < axes.count ? before : after)[axes.items[i % axes.count]] = amount;
    }
    if (!onnx_find_attribute(call->node, "mode") || fi__attribute_is(call, "mode", "constant"))
        return fi__pad(g, x, before, after,
                       fill && fi__count(fill) ? fill : fi__scalar(g, x->type, 0));
    FI__EACH (int, axis, axes)
        x = fi__pad_with_copies(g, call, x, *axis, before[*axis], after[*axis]);
    return x;
}

static fi__value fi__import_center_crop_pad(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__integers sizes = fi__known_integers(call, 1, "shape");
    fi__shape wanted = fi__make_shape(g->job, sizes.count, sizes.items);
    fi__ints axes = fi__resolve_axes(call, fi__ints_attribute(call, "axes"), fi__rank(x));
    FI__REQUIRE(call, sizes.count == axes.count, "\"shape\" has %d entries, not %d", sizes.count,
                axes.count);
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    for (int i = 0; i < axes.count; i++) {
        int64_t growth = wanted.dims[i] - fi__dim(x, axes.items[i]);
        before[axes.items[i]] = growth / 2;
        after[axes.items[i]] = growth - growth / 2;
    }
    return fi__pad(g, x, before, after, fi__scalar(g, x->type, 0));
}

/* ---- Indexing ---- */

/* Takes whole slices of `x` along `axis`, one for each element of `indices`. */
static fi__value fi__take_slices(fi__graph *g, fi__value x, fi__value indices, int axis) {
    int64_t size = fi__dim(x, axis);
    fi__number index;
    /* An index that is out of range is left for the gather to report. */
    if (fi__count(indices) == 1 && indices->type == FI_I64 && fi__is_uniform(indices, &index) &&
        index.integer >= -size && index.integer < size)
        return fi__slice(g, x, axis, (index.integer + size) % size, 1, 1);
    return fi__gather(g, x, fi__along(g, indices, axis, fi__rank(x)), axis);
}

static fi__value fi__import_gather(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], indices = call->in[1];
    int axis = fi__axis_attribute(call, 0, fi__rank(x));
    fi__shape shape = fi__make_shape(g->job, axis, x->shape.dims);
    for (int i = 0; i < fi__rank(indices); i++) fi__append_dim(g->job, &shape, fi__dim(indices, i));
    for (int i = axis + 1; i < fi__rank(x); i++) fi__append_dim(g->job, &shape, fi__dim(x, i));
    return fi__reshape(g, fi__take_slices(g, x, indices, axis), &shape);
}

static fi__value fi__gather_elements(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    fi__value indices = call->in[1];
    int axis = fi__axis_attribute(call, 0, fi__rank(x));
    for (int other = 0; other < fi__rank(x); other++) {
        if (other == axis) continue;
        FI__REQUIRE(call, fi__dim(indices, other) <= fi__dim(x, other),
                    "indices of %s do not fit data of %s", fi__shape_text(g->job, &indices->shape),
                    fi__shape_text(g->job, &call->in[0]->shape));
        x = fi__slice(g, x, other, 0, fi__dim(indices, other), 1);
    }
    return fi__gather(g, x, indices, axis);
}

static fi__value fi__import_gather_elements(fi__graph *g, const fi__onnx_call *call) {
    return fi__gather_elements(g, call, call->in[0]);
}

static void fi__require_updates(const fi__onnx_call *call, const fi__shape *shape) {
    FI__REQUIRE(call, fi__same_shape(&call->in[2]->shape, shape), "its updates are %s, not %s",
                fi__shape_text(call->job, &call->in[2]->shape), fi__shape_text(call->job, shape));
}

static fi__op fi__scatter_reduction(const fi__onnx_call *call) {
    if (fi__attribute_is(call, "reduction", "add")) return FI__ADD;
    if (fi__attribute_is(call, "reduction", "mul")) return FI__MUL;
    if (fi__attribute_is(call, "reduction", "min")) return FI__MIN;
    return fi__attribute_is(call, "reduction", "max") ? FI__MAX : FI__REPLACE;
}

static fi__value fi__as_column(fi__graph *g, fi__value x) { return fi__along(g, x, 0, 2); }

/* Gathering each element's own position finds where its update goes. */
static fi__value fi__import_scatter_elements(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], indices = call->in[1];
    fi__require_updates(call, &indices->shape);
    fi__value positions =
        fi__reshape(g, fi__iota(g, fi__index_type(fi__count(x)), fi__count(x)), &x->shape);
    fi__value rows = fi__gather_elements(g, call, positions);
    fi__value y = fi__scatter(g, fi__scatter_reduction(call), fi__as_column(g, x),
                              fi__as_column(g, rows), fi__as_column(g, call->in[2]));
    return fi__reshape(g, y, &x->shape);
}

/* Coordinate `i` of each tuple. Exporters join the coordinates just before, which this undoes. */
static fi__value fi__tuple_member(fi__graph *g, fi__value tuples, int i) {
    int last = fi__rank(tuples) - 1;
    if (tuples->primitive != FI__CONCAT || tuples->as.axis != last ||
        tuples->input_count != fi__dim(tuples, last))
        return fi__slice(g, tuples, last, i, 1, 1);
    g->origin = fi__join_origins(g->job, g->origin, tuples->origin);
    return tuples->inputs[i];
}

/* The index tuples of GatherND and ScatterND, which pick rows of data seen as a matrix. */
typedef struct fi__picked_rows {
    fi__value data;  /* [batch, rows, width] */
    fi__value rows;  /* [batch, count, 1] */
    fi__shape shape; /* of what is picked, as ONNX sees it */
} fi__picked_rows;

static fi__picked_rows fi__pick_rows(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], tuples = call->in[1];
    int last = fi__rank(tuples) - 1;
    int64_t batch_axes = fi__int_attribute(call, "batch_dims", 0);
    FI__REQUIRE(
        call,
        batch_axes >= 0 && batch_axes <= last &&
            fi__dim(tuples, last) <= fi__rank(x) - batch_axes &&
            !memcmp(x->shape.dims, tuples->shape.dims, (size_t)batch_axes * sizeof(int64_t)),
        "indices of %s do not fit data of %s", fi__shape_text(g->job, &tuples->shape),
        fi__shape_text(g->job, &x->shape));
    int first = (int)batch_axes, end = first + (int)fi__dim(tuples, last);
    int64_t dims[] = {fi__span(&x->shape, 0, first), fi__span(&x->shape, first, end),
                      fi__span(&x->shape, end, fi__rank(x))};
    fi__shape list = {3, {dims[0], fi__span(&tuples->shape, first, last), 1}};
    fi__picked_rows picked = {fi__reshape_to(g, x, 3, dims),
                              fi__broadcast(g, fi__scalar(g, fi__index_type(dims[1]), 0), &list),
                              fi__make_shape(g->job, last, tuples->shape.dims)};
    for (int axis = first; axis < end; axis++) {
        /* Gathering from 0, 1, 2... checks each coordinate, and counts negative ones from the end.
         */
        fi__value range = fi__iota_along(g, picked.rows->type, fi__dim(x, axis), 1, 3);
        fi__value at = fi__reshape(g, fi__tuple_member(g, tuples, axis - first), &list);
        picked.rows = fi__add(
            g, picked.rows,
            fi__times(g, fi__gather(g, range, at, 1), (double)fi__span(&x->shape, axis + 1, end)));
    }
    for (int axis = end; axis < fi__rank(x); axis++)
        fi__append_dim(g->job, &picked.shape, fi__dim(x, axis));
    return picked;
}

static fi__value fi__import_gather_nd(fi__graph *g, const fi__onnx_call *call) {
    fi__picked_rows picked = fi__pick_rows(g, call);
    return fi__reshape(g, fi__gather(g, picked.data, picked.rows, 1), &picked.shape);
}

static fi__value fi__import_scatter_nd(fi__graph *g, const fi__onnx_call *call) {
    fi__picked_rows picked = fi__pick_rows(g, call);
    fi__value updates = call->in[2];
    fi__require_updates(call, &picked.shape);
    int64_t dims[] = {fi__count(picked.rows), fi__dim(picked.data, 2)};
    fi__value y =
        fi__scatter(g, fi__scatter_reduction(call), fi__drop_axes(g, picked.data, 1),
                    fi__drop_axes(g, picked.rows, 1), fi__reshape_to(g, updates, 2, dims));
    return fi__reshape(g, y, &call->in[0]->shape);
}

static fi__value fi__import_reverse_sequence(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], lengths = call->in[1];
    int batch = (int)fi__int_attribute(call, "batch_axis", 1);
    int time = (int)fi__int_attribute(call, "time_axis", 0);
    FI__REQUIRE(call, batch != time, "\"batch_axis\" and \"time_axis\" are both %d", time);
    FI__REQUIRE(
        call, fi__rank(x) >= 2 && fi__rank(lengths) == 1 && fi__count(lengths) == fi__dim(x, batch),
        "lengths of %s do not fit data of %s", fi__shape_text(g->job, &lengths->shape),
        fi__shape_text(g->job, &x->shape));
    fi__value at = fi__iota_along(g, FI_I64, fi__dim(x, time), time, fi__rank(x));
    fi__value mirrored = fi__sub(g, fi__plus(g, fi__along(g, lengths, batch, fi__rank(x)), -1), at);
    return fi__gather(g, x, fi__where(g, fi__is_below(g, mirrored, 0), at, mirrored), time);
}

const fi__operator *fi__selection_operators(int *count) {
    static const fi__operator rows[] = {
        {"Slice", fi__import_slice, 0, 1, 1, 5, 1, ~FI__KNOWN(0),
         "starts:ints ends:ints axes:ints"},
        {"Split", fi__import_split, 0, 2, 1, 2, FI__VARIADIC, FI__KNOWN(1),
         "axis:int split:ints num_outputs:size"},
        {"Concat", fi__import_concat, 0, 4, 1, FI__VARIADIC, 1, 0, "!axis:int"},
        {"Pad", fi__import_pad, 0, 2, 1, 4, 1, FI__KNOWN(1) | FI__KNOWN(3),
         "mode=constant|edge|reflect|wrap pads:ints value:float"},
        {"CenterCropPad", fi__import_center_crop_pad, 0, 18, 2, 2, 1, FI__KNOWN(1), "axes:ints"},
        {"Gather", fi__import_gather, 0, 1, 2, 2, 1, 0, "axis:int"},
        {"GatherElements", fi__import_gather_elements, 0, 11, 2, 2, 1, 0, "axis:int"},
        {"GatherND", fi__import_gather_nd, 0, 11, 2, 2, 1, 0, "batch_dims:int"},
        {"Scatter", fi__import_scatter_elements, 0, 9, 3, 3, 1, 0, "axis:int"},
        {"ScatterElements", fi__import_scatter_elements, 0, 11, 3, 3, 1, 0,
         "axis:int reduction=none|add|mul|min|max"},
        {"ScatterND", fi__import_scatter_nd, 0, 11, 3, 3, 1, 0, "reduction=none|add|mul|min|max"},
        {"ReverseSequence", fi__import_reverse_sequence, 0, 10, 2, 2, 1, 0,
         "batch_axis=0|1 time_axis=0|1"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/sequences.c"
/* Sequences and optionals. They exist only in the importer: a plan sees nothing but tensors. */


/* ---- Stretches ---- */

bool fi__are_alike(const fi__stretch *a, const fi__stretch *b) {
    return a->type == b->type && fi__same_shape(&a->shape, &b->shape);
}

static fi__stretch fi__lone_element(fi__value x) {
    fi__stretch stretch = {x, 1, 0, 0, x->type, x->shape};
    return stretch;
}

fi__stretch fi__slices_of(fi__value x, int axis) {
    fi__stretch stretch = {x, fi__dim(x, axis), axis, 0, x->type, FI__ZERO};
    for (int i = 0; i < fi__rank(x); i++)
        if (i != axis) stretch.shape.dims[stretch.shape.rank++] = fi__dim(x, i);
    return stretch;
}

static fi__shape fi__with_axis(fi__job *job, const fi__shape *shape, int axis, int64_t size) {
    fi__shape larger = FI__ZERO;
    for (int i = 0; i <= shape->rank; i++)
        fi__append_dim(job, &larger, i == axis ? size : shape->dims[i - (i > axis)]);
    return larger;
}

fi__shape fi__stacked_shape(fi__job *job, const fi__stretch *stretch) {
    return fi__with_axis(job, &stretch->shape, stretch->axis, stretch->count);
}

/* Its elements, numbered along the new axis stretch->axis. */
static fi__value fi__stacked(fi__graph *g, const fi__stretch *stretch) {
    fi__shape shape = fi__stacked_shape(g->job, stretch);
    return fi__reshape(g, stretch->value, &shape);
}

static fi__stretch fi__part_of_stretch(fi__graph *g, fi__stretch stretch, int64_t first,
                                       int64_t count) {
    if (count == stretch.count) return stretch;
    int64_t size = fi__dim(stretch.value, stretch.axis) / stretch.count;
    stretch.value = fi__slice(g, stretch.value, stretch.axis, first * size, count * size, 1);
    stretch.count = count;
    return stretch;
}

fi__value fi__pick_element(fi__graph *g, const fi__stretch *stretch, fi__value position) {
    fi__number known;
    if (fi__is_uniform(position, &known))
        return fi__reshape(g, fi__part_of_stretch(g, *stretch, known.integer, 1).value,
                           &stretch->shape);
    fi__value all = fi__stacked(g, stretch);
    position = fi__along(g, position, stretch->axis, fi__rank(all));
    return fi__reshape(g, fi__gather(g, all, position, stretch->axis), &stretch->shape);
}

static fi__value fi__join_stretch(fi__graph *g, const fi__stretch *stretch, int axis,
                                  bool is_new_axis) {
    fi__shape shape = stretch->shape;
    if (is_new_axis) shape = fi__with_axis(g->job, &shape, axis, stretch->count);
    else shape.dims[axis] *= stretch->count;
    if (stretch->count == 1) return fi__reshape(g, stretch->value, &shape);
    int order[FI_MAX_RANK];
    fi__value all = fi__stacked(g, stretch);
    for (int i = 0; i < fi__rank(all); i++) {
        int own = i - (i > axis);
        order[i] = i == axis ? stretch->axis : own + (own >= stretch->axis);
    }
    return fi__reshape(g, fi__transpose(g, all, order), &shape);
}

fi__value fi__join_elements(fi__graph *g, const fi__stretch *stretches, int count, int axis,
                            bool is_new_axis) {
    fi__value *pieces = FI__NEW(g->job, fi__value, count);
    for (int i = 0; i < count; i++) {
        if (stretches[i].shape.rank != stretches->shape.rank)
            fi__fail(g->job, FI_ERROR_MODEL, "cannot join %s and %s",
                     fi__shape_text(g->job, &stretches->shape),
                     fi__shape_text(g->job, &stretches[i].shape));
        pieces[i] = fi__join_stretch(g, &stretches[i], axis, is_new_axis);
    }
    return fi__concat(g, pieces, count, axis);
}

/* ---- Sequences ---- */

/* In place if no other sequence has taken the room, so that a loop of appends takes linear time. */
fi__sequence fi__extended(fi__job *job, fi__sequence sequence, fi__stretch stretch) {
    if (sequence.count && sequence.items->type != stretch.type)
        fi__fail(job, FI_ERROR_MODEL, "a sequence of %s cannot hold %s",
                 fi_type_name(sequence.items->type), fi_type_name(stretch.type));
    if (sequence.count < sequence.capacity && sequence.items[sequence.count].count)
        sequence.capacity = sequence.count;
    FI__PUSH(job, sequence, stretch);
    return sequence;
}

fi__sequence fi__appended(fi__job *job, fi__sequence sequence, fi__value x) {
    sequence.has_grown = true;
    return fi__extended(job, sequence, fi__lone_element(x));
}

int64_t fi__sequence_length(fi__sequence sequence) {
    int64_t length = 0;
    FI__EACH (fi__stretch, stretch, sequence) length += stretch->count;
    return length;
}

/* `to`, followed by the elements of `from` from `begin` up to `end`. */
static fi__sequence fi__with_elements(fi__graph *g, fi__sequence to, fi__sequence from,
                                      int64_t begin, int64_t end) {
    FI__EACH (fi__stretch, stretch, from) {
        int64_t first = FI__MAX(begin, 0), count = FI__MIN(end, stretch->count) - first;
        if (count > 0)
            to = fi__extended(g->job, to, fi__part_of_stretch(g, *stretch, first, count));
        begin -= stretch->count;
        end -= stretch->count;
    }
    return to;
}

static fi__value fi__position_value(const fi__onnx_call *call, int name) {
    fi__value x = fi__look_up_as(call->importer, name, FI__TENSOR).value;
    FI__REQUIRE(call, fi__count(x) == 1 && (x->type == FI_I32 || x->type == FI_I64),
                "its position is %s %s, not one int32 or int64",
                fi__shape_text(call->job, &x->shape), fi_type_name(x->type));
    return x;
}

/* Of a name that has been learnt. Negative ones count from the end, and `last` is the highest. */
static int64_t fi__known_position(const fi__onnx_call *call, int name, int64_t length,
                                  int64_t last) {
    fi__value x = fi__position_value(call, name);
    int64_t position = fi__read_number(x->type, x->data, 0).integer;
    FI__REQUIRE(call, position >= -length && position <= last,
                "position %lld is out of range for a sequence of %lld", (long long)position,
                (long long)length);
    return position < 0 ? position + length : position;
}

fi__value fi__sequence_element(const fi__onnx_call *call, int name, int position) {
    fi__importer *im = call->importer;
    fi__sequence sequence = fi__look_up_as(im, name, FI__SEQUENCE).sequence, none = FI__ZERO;
    fi__value given = fi__position_value(call, position);
    if (!fi__learn(im, name)) return NULL;
    if (sequence.count == 1 && !given->is_constant)
        return fi__pick_element(im->g, sequence.items, given);
    if (!fi__learn(im, position)) return NULL;
    int64_t length = fi__sequence_length(sequence);
    int64_t at = fi__known_position(call, position, length, length - 1);
    const fi__stretch *element = fi__with_elements(im->g, none, sequence, at, at + 1).items;
    return fi__reshape(im->g, element->value, &element->shape);
}

/* ---- The operators ---- */

static int fi__operand(const fi__onnx_call *call, int input) {
    return input < call->input_count ? fi__step_at_hand(call)->inputs[input] : FI__OMITTED;
}

static fi__sequence fi__given_sequence(const fi__onnx_call *call) {
    return fi__look_up_as(call->importer, fi__operand(call, 0), FI__SEQUENCE).sequence;
}

static fi__value fi__give(const fi__onnx_call *call, fi__meaning meaning) {
    fi__define(call->importer, fi__step_at_hand(call)->outputs[0], meaning);
    return NULL;
}

static fi__value fi__give_sequence(fi__graph *g, const fi__onnx_call *call, fi__sequence sequence) {
    return fi__give(call, fi__sequence_meaning(sequence, g->shape_dependent));
}

static fi__value fi__import_sequence_construct(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence sequence = FI__ZERO;
    for (int i = 0; i < call->input_count; i++)
        sequence = fi__extended(g->job, sequence, fi__lone_element(call->in[i]));
    return fi__give_sequence(g, call, sequence);
}

static fi__value fi__import_sequence_length(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence sequence = fi__given_sequence(call);
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    g->shape_dependent = call->shapes_vary;
    return fi__scalar(g, FI_I64, (double)fi__sequence_length(sequence));
}

static fi__value fi__import_sequence_at(fi__graph *g, const fi__onnx_call *call) {
    (void)g;
    return fi__sequence_element(call, fi__operand(call, 0), fi__operand(call, 1));
}

static fi__value fi__import_sequence_insert(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence old = fi__given_sequence(call), sequence = FI__ZERO;
    fi__value x = fi__look_up_as(call->importer, fi__operand(call, 1), FI__TENSOR).value;
    if (!call->in[2]) return fi__give_sequence(g, call, fi__appended(g->job, old, x));
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    int64_t length = fi__sequence_length(old);
    int64_t at = fi__known_position(call, fi__operand(call, 2), length, length);
    sequence = fi__appended(g->job, fi__with_elements(g, sequence, old, 0, at), x);
    return fi__give_sequence(g, call, fi__with_elements(g, sequence, old, at, length));
}

static fi__value fi__import_sequence_erase(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence old = fi__given_sequence(call), sequence = FI__ZERO;
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    int64_t length = fi__sequence_length(old), at = length - 1;
    FI__REQUIRE(call, length, "its sequence is empty");
    if (call->in[1]) at = fi__known_position(call, fi__operand(call, 1), length, length - 1);
    sequence = fi__with_elements(g, sequence, old, 0, at);
    return fi__give_sequence(g, call, fi__with_elements(g, sequence, old, at + 1, length));
}

/* `count` parts of `size` each, from `start` on. */
static fi__stretch fi__equal_parts(fi__graph *g, fi__value x, int axis, int64_t start,
                                   int64_t count, int64_t size) {
    fi__stretch stretch = {
        fi__slice(g, x, axis, start, count * size, 1), count, axis, 0, x->type, x->shape};
    stretch.shape.dims[axis] = size;
    return stretch;
}

static fi__sequence fi__split_evenly(fi__graph *g, const fi__onnx_call *call, int axis,
                                     int64_t size) {
    fi__sequence parts = FI__ZERO;
    fi__value x = call->in[0];
    FI__REQUIRE(call, size > 0, "its parts have a size of %lld", (long long)size);
    int64_t count = fi__dim(x, axis) / size, rest = fi__dim(x, axis) % size;
    if (count) parts = fi__extended(g->job, parts, fi__equal_parts(g, x, axis, 0, count, size));
    if (rest)
        parts = fi__extended(g->job, parts, fi__equal_parts(g, x, axis, count * size, 1, rest));
    return parts;
}

static fi__sequence fi__split_as_listed(fi__graph *g, const fi__onnx_call *call, int axis,
                                        fi__integers sizes) {
    fi__sequence parts = FI__ZERO;
    int64_t total = fi__dim(call->in[0], axis), start = 0;
    for (int i = 0, count; i < sizes.count; i += count) {
        int64_t size = sizes.items[i];
        for (count = 1; i + count < sizes.count && sizes.items[i + count] == size;) count++;
        FI__REQUIRE(call, size >= 0 && size <= (total - start) / count,
                    "the parts do not add up to %lld", (long long)total);
        parts =
            fi__extended(g->job, parts, fi__equal_parts(g, call->in[0], axis, start, count, size));
        start += count * size;
    }
    FI__REQUIRE(call, start == total, "the parts do not add up to %lld", (long long)total);
    return parts;
}

static fi__value fi__import_split_to_sequence(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], split = call->in[1];
    int axis = fi__axis_attribute(call, 0, fi__rank(x));
    fi__integers sizes = fi__known_integers(call, 1, "split");
    if (split && fi__rank(split))
        return fi__give_sequence(g, call, fi__split_as_listed(g, call, axis, sizes));
    int64_t size = split ? sizes.items[0] : 1;
    fi__sequence parts = fi__split_evenly(g, call, axis, size);
    /* ONNX ignores keepdims if a size is given, but PyTorch gives 1 and ONNX Runtime heeds it. */
    if (size == 1 && parts.count && !fi__int_attribute(call, "keepdims", 1))
        *parts.items = fi__slices_of(x, axis);
    return fi__give_sequence(g, call, parts);
}

static fi__value fi__import_concat_from_sequence(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence sequence = fi__given_sequence(call);
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    FI__REQUIRE(call, sequence.count, "its sequence is empty");
    bool is_new_axis = fi__int_attribute(call, "new_axis", 0);
    int axis = fi__axis_attribute(call, 0, sequence.items->shape.rank + is_new_axis);
    return fi__join_elements(g, sequence.items, sequence.count, axis, is_new_axis);
}

/* Both Optional, which may have no input, and Identity. */
static fi__value fi__import_any_value(fi__graph *g, const fi__onnx_call *call) {
    fi__meaning nothing = fi__tensor_meaning(NULL, false);
    int name = fi__operand(call, 0);
    (void)g;
    nothing.kind = FI__EMPTY_OPTIONAL;
    return fi__give(call, name == FI__OMITTED ? nothing : fi__look_up(call->importer, name));
}

static bool fi__has_element(const fi__onnx_call *call) {
    int name = fi__operand(call, 0);
    return name != FI__OMITTED && fi__look_up(call->importer, name).kind != FI__EMPTY_OPTIONAL;
}

static fi__value fi__import_optional_has_element(fi__graph *g, const fi__onnx_call *call) {
    return fi__scalar(g, FI_BOOL, fi__has_element(call));
}

static fi__value fi__import_optional_get_element(fi__graph *g, const fi__onnx_call *call) {
    FI__REQUIRE(call, fi__has_element(call), "its optional is empty");
    return fi__import_any_value(g, call);
}

const fi__operator *fi__sequence_operators(int *count) {
    enum { ANY = FI__TAKES_ANY_VALUE };
    static const fi__operator rows[] = {
        {"SequenceEmpty", fi__import_sequence_construct, 0, 11, 0, 0, 1, 0, "dtype:type"},
        {"SequenceConstruct", fi__import_sequence_construct, 0, 11, 1, FI__VARIADIC, 1, 0, ""},
        {"SequenceLength", fi__import_sequence_length, ANY, 11, 1, 1, 1, 0, ""},
        {"SequenceAt", fi__import_sequence_at, ANY, 11, 2, 2, 1, 0, ""},
        {"SequenceInsert", fi__import_sequence_insert, ANY, 11, 2, 3, 1, FI__KNOWN(2), ""},
        {"SequenceErase", fi__import_sequence_erase, ANY, 11, 1, 2, 1, FI__KNOWN(1), ""},
        {"SplitToSequence", fi__import_split_to_sequence, 0, 11, 1, 2, 1, FI__KNOWN(1),
         "axis:int keepdims:int"},
        {"ConcatFromSequence", fi__import_concat_from_sequence, ANY, 11, 1, 1, 1, 0,
         "!axis:int new_axis=0|1"},
        {"Identity", fi__import_any_value, ANY, 13, 1, 1, 1, 0, ""},
        {"Optional", fi__import_any_value, ANY, 15, 0, 1, 1, 0, "type:type_proto"},
        {"OptionalHasElement", fi__import_optional_has_element, ANY, 15, 0, 1, 1, 0, ""},
        {"OptionalGetElement", fi__import_optional_get_element, ANY, 15, 1, 1, 1, 0, ""},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/shapes.c"
/* Operators that rearrange or repeat all of their input. */


static fi__value fi__import_identity(fi__graph *g, const fi__onnx_call *call) {
    (void)g;
    return call->in[0];
}

static fi__value fi__import_dropout(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    if (call->in[2] && fi__known_number(call, 2, FI_BOOL).integer)
        fi__fail(g->job, FI_ERROR_UNSUPPORTED, "training mode is not supported");
    if (call->output_count == 1) return x;
    fi__depend_on_shape(g, call, x);
    call->out[1] =
        fi__broadcast(g, fi__scalar(g, call->opset < 10 ? x->type : FI_BOOL, 1), &x->shape);
    return x;
}

static fi__value fi__import_reshape(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__integers sizes = fi__known_integers(call, 1, "shape");
    fi__shape shape = FI__ZERO;
    int inferred = -1;
    for (int axis = 0; axis < sizes.count; axis++) {
        int64_t size = sizes.items[axis];
        if (size == 0 && !fi__int_attribute(call, "allowzero", 0))
            size = fi__dim(x, fi__resolve_axis(call, axis, fi__rank(x)));
        if (size == -1) {
            FI__REQUIRE(call, inferred < 0, "the shape has more than one -1");
            inferred = axis;
            size = 1;
        }
        fi__append_dim(g->job, &shape, size);
    }
    if (inferred >= 0) {
        int64_t others = fi__elements(&shape);
        FI__REQUIRE(call, others && fi__count(x) % others == 0,
                    "cannot reshape %s: the sizes beside -1 hold %lld elements",
                    fi__shape_text(g->job, &x->shape), (long long)others);
        shape.dims[inferred] = fi__count(x) / others;
    }
    return fi__reshape(g, x, &shape);
}

static fi__value fi__import_flatten(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int rank = fi__rank(x);
    int axis =
        fi__int_attribute(call, "axis", 1) == rank ? rank : fi__axis_attribute(call, 1, rank);
    fi__shape shape = {2, {fi__span(&x->shape, 0, axis), fi__span(&x->shape, axis, rank)}};
    return fi__reshape(g, x, &shape);
}

static fi__value fi__import_squeeze(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__integers listed = fi__known_integers(call, 1, "axes");
    unsigned units = 0;
    for (int axis = 0; axis < fi__rank(x); axis++)
        units |= (unsigned)(fi__dim(x, axis) == 1) << axis;
    unsigned axes =
        listed.count ? fi__axis_mask(fi__resolve_axes(call, listed, fi__rank(x))) : units;
    FI__REQUIRE(call, !(axes & ~units), "cannot squeeze an axis of %s whose size is not 1",
                fi__shape_text(g->job, &x->shape));
    return fi__drop_axes(g, x, axes);
}

static fi__value fi__import_unsqueeze(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__integers listed = fi__known_integers(call, 1, "axes");
    FI__REQUIRE(call, listed.items, "\"axes\" is missing");
    if (listed.count > FI_MAX_RANK - fi__rank(x))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED, "the result has more than %d axes", FI_MAX_RANK);
    fi__shape shape = {fi__rank(x) + listed.count, FI__ZERO};
    unsigned added = fi__axis_mask(fi__resolve_axes(call, listed, shape.rank));
    for (int axis = 0, source = 0; axis < shape.rank; axis++)
        shape.dims[axis] = added >> axis & 1 ? 1 : fi__dim(x, source++);
    return fi__reshape(g, x, &shape);
}

static fi__value fi__import_transpose(fi__graph *g, const fi__onnx_call *call) {
    int rank = fi__rank(call->in[0]);
    fi__integers listed = fi__ints_attribute(call, "perm");
    fi__ints order = fi__resolve_axes(call, listed, rank);
    FI__REQUIRE(call, order.count == rank, "\"perm\" has %d entries, not %d", order.count, rank);
    for (int axis = 0; !listed.items && axis < rank; axis++) order.items[axis] = rank - 1 - axis;
    return fi__transpose(g, call->in[0], order.items);
}

static fi__value fi__import_expand(fi__graph *g, const fi__onnx_call *call) {
    fi__integers sizes = fi__known_integers(call, 1, "shape");
    fi__shape shape = fi__make_shape(g->job, sizes.count, sizes.items);
    shape = fi__broadcast_shapes(g->job, &call->in[0]->shape, &shape);
    return fi__broadcast(g, call->in[0], &shape);
}

static fi__value fi__import_tile(fi__graph *g, const fi__onnx_call *call) {
    fi__integers repeats = fi__known_integers(call, 1, "repeats");
    FI__REQUIRE(call, repeats.count == fi__rank(call->in[0]), "\"repeats\" has %d entries, not %d",
                repeats.count, fi__rank(call->in[0]));
    return fi__repeat(g, call->in[0], repeats.items, false);
}

/* ---- Blocks of pixels as channels ---- */

static int64_t fi__block_side(const fi__onnx_call *call) {
    FI__REQUIRE(call, fi__rank(call->in[0]) == 4, "its input is %s, not of rank 4",
                fi__shape_text(call->job, &call->in[0]->shape));
    return fi__int_attribute(call, "blocksize", 1);
}

/* Splits `x` into six axes, reorders them, and merges them into four. */
static fi__value fi__shuffle_blocks(fi__graph *g, fi__value x, const int64_t *split,
                                    const int *order, const int64_t *merged) {
    fi__shape from = fi__make_shape(g->job, 6, split), to = fi__make_shape(g->job, 4, merged);
    return fi__reshape(g, fi__transpose(g, fi__reshape(g, x, &from), order), &to);
}

static fi__value fi__import_depth_to_space(fi__graph *g, const fi__onnx_call *call) {
    static const int from_crd[] = {0, 1, 4, 2, 5, 3}, from_dcr[] = {0, 3, 4, 1, 5, 2};
    fi__value x = call->in[0];
    int64_t side = fi__block_side(call), area = fi__checked_product(call, side, side);
    int64_t n = fi__dim(x, 0), c = fi__dim(x, 1) / area, h = fi__dim(x, 2), w = fi__dim(x, 3);
    FI__REQUIRE(call, c * area == fi__dim(x, 1), "%lld channels do not fill blocks of %lld",
                (long long)fi__dim(x, 1), (long long)area);
    int64_t crd[] = {n, c, side, side, h, w}, dcr[] = {n, side, side, c, h, w};
    int64_t merged[] = {n, c, fi__checked_product(call, h, side),
                        fi__checked_product(call, w, side)};
    if (fi__attribute_is(call, "mode", "CRD"))
        return fi__shuffle_blocks(g, x, crd, from_crd, merged);
    return fi__shuffle_blocks(g, x, dcr, from_dcr, merged);
}

static fi__value fi__import_space_to_depth(fi__graph *g, const fi__onnx_call *call) {
    static const int to_crd[] = {0, 1, 3, 5, 2, 4}, to_dcr[] = {0, 3, 5, 1, 2, 4};
    fi__value x = call->in[0];
    int64_t side = fi__block_side(call), area = fi__checked_product(call, side, side);
    int64_t n = fi__dim(x, 0), c = fi__dim(x, 1), h = fi__dim(x, 2) / side,
            w = fi__dim(x, 3) / side;
    FI__REQUIRE(call, h * side == fi__dim(x, 2) && w * side == fi__dim(x, 3),
                "%s does not divide into blocks of side %lld", fi__shape_text(g->job, &x->shape),
                (long long)side);
    int64_t split[] = {n, c, h, side, w, side},
            merged[] = {n, fi__checked_product(call, c, area), h, w};
    return fi__shuffle_blocks(g, x, split, fi__attribute_is(call, "mode", "CRD") ? to_crd : to_dcr,
                              merged);
}

#define FI__BLOCK_ATTRIBUTES "!blocksize:size mode=DCR|CRD"

const fi__operator *fi__shape_operators(int *count) {
    static const fi__operator rows[] = {
        {"Identity", fi__import_identity, 0, 1, 1, 1, 1, 0, ""},
        {"Dropout", fi__import_dropout, 0, 7, 1, 3, 2, FI__KNOWN(2), "ratio:float seed:int"},
        {"Reshape", fi__import_reshape, 0, 5, 2, 2, 1, FI__KNOWN(1), "allowzero:int"},
        {"Flatten", fi__import_flatten, 0, 1, 1, 1, 1, 0, "axis:int"},
        {"Squeeze", fi__import_squeeze, 0, 1, 1, 2, 1, FI__KNOWN(1), "axes:ints"},
        {"Unsqueeze", fi__import_unsqueeze, 0, 1, 1, 2, 1, FI__KNOWN(1), "axes:ints"},
        {"Transpose", fi__import_transpose, 0, 1, 1, 1, 1, 0, "perm:ints"},
        {"Expand", fi__import_expand, 0, 8, 2, 2, 1, FI__KNOWN(1), ""},
        {"Tile", fi__import_tile, 0, 6, 2, 2, 1, FI__KNOWN(1), ""},
        {"DepthToSpace", fi__import_depth_to_space, 0, 1, 1, 1, 1, 0, FI__BLOCK_ATTRIBUTES},
        {"SpaceToDepth", fi__import_space_to_depth, 0, 1, 1, 1, 1, 0, FI__BLOCK_ATTRIBUTES},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/signal.c"
/* Fourier transforms, window functions and the mel filter bank. Transforms are made of reductions,
   since matrix work would round its operands. */


#include <math.h>

#define FI__TURN 6.283185307179586476925 /* in radians */

/* ---- Complex numbers ---- */

typedef struct fi__complex {
    fi__value real, imaginary; /* the second is NULL for 0 */
} fi__complex;

static fi__complex fi__complex_times(fi__graph *g, fi__complex a, fi__complex b) {
    fi__complex y = {fi__mul(g, a.real, b.real), fi__mul(g, a.real, b.imaginary)};
    if (!a.imaginary) return y;
    y.real = fi__sub(g, y.real, fi__mul(g, a.imaginary, b.imaginary));
    y.imaginary = fi__add(g, y.imaginary, fi__mul(g, a.imaginary, b.real));
    return y;
}

static fi__complex fi__rotation(fi__graph *g, fi__value parts, double turns_per_part) {
    fi__value angle = fi__times(g, parts, FI__TURN * turns_per_part);
    fi__complex y = {fi__unary(g, FI__COS, angle), fi__unary(g, FI__SIN, angle)};
    return y;
}

static fi__complex fi__complex_reshape(fi__graph *g, fi__complex x, int rank, const int64_t *dims) {
    x.real = fi__reshape_to(g, x.real, rank, dims);
    if (x.imaginary) x.imaginary = fi__reshape_to(g, x.imaginary, rank, dims);
    return x;
}

/* ---- Transforms along axis 1 of [outer, length, inner]. `direction` is -1, or 1 to invert. ----
 */

enum { FI__PREFERRED_RADIX = 16, FI__LARGEST_RADIX = 64 };

/* Cuts, or pads with zeros. */
static fi__complex fi__with_length(fi__graph *g, fi__complex x, int64_t length) {
    x.real = fi__pad_to(g, x.real, 1, length);
    if (x.imaginary) x.imaginary = fi__pad_to(g, x.imaginary, 1, length);
    return x;
}

/* 0 if `length` has no factor that is small enough. */
static int64_t fi__next_radix(int64_t length) {
    int64_t radix = 0;
    for (int64_t factor = 2; factor <= (radix ? FI__PREFERRED_RADIX : FI__LARGEST_RADIX); factor++)
        if (length % factor == 0) radix = factor;
    return radix;
}

static bool fi__is_smooth(int64_t length) {
    for (int64_t radix; (radix = fi__next_radix(length));) length /= radix;
    return length == 1;
}

/* [radix, radix] */
static fi__complex fi__fourier_matrix(fi__graph *g, fi_type type, int64_t radix, int direction) {
    fi__shape shape = {2, {radix, radix}};
    fi__value parts[2];
    for (int part = 0; part < 2; part++) {
        fi__number roots[FI__LARGEST_RADIX];
        void *entries = FI__NEW(g->job, double, fi__elements(&shape));
        for (int64_t i = 0; i < radix; i++) {
            double angle = direction * FI__TURN * (double)i / (double)radix;
            roots[i].real = part ? sin(angle) : cos(angle);
        }
        for (int64_t i = 0; i < radix * radix; i++)
            fi__write_number(type, entries, i, roots[i / radix * (i % radix) % radix]);
        parts[part] = fi__literal(g, type, &shape, entries);
    }
    fi__complex matrix = {parts[0], parts[1]};
    return matrix;
}

/* One launch of Stockham's FFT. It leaves transforms that are `radix` times shorter, and puts the
   digit of the frequency that it has found in front of the inner axis. */
static fi__complex fi__fourier_stage(fi__graph *g, fi__complex x, int64_t radix, int direction) {
    fi_type type = x.real->type;
    int64_t outer = fi__dim(x.real, 0), length = fi__dim(x.real, 1), inner = fi__dim(x.real, 2);
    int64_t rest = length / radix;
    int64_t split[] = {outer, radix, rest, 1, inner}, square[] = {1, radix, 1, radix, 1};
    int rank = inner > 1 ? 5 : 4; /* a thread's lanes lie along the last axis */
    fi__complex matrix = fi__fourier_matrix(g, type, radix, direction);
    fi__complex y = fi__complex_times(g, fi__complex_reshape(g, x, rank, split),
                                      fi__complex_reshape(g, matrix, rank, square));
    y.real = fi__reduce(g, FI__ADD, y.real, 1u << 1);
    y.imaginary = fi__reduce(g, FI__ADD, y.imaginary, 1u << 1);
    if (rest > 1) {
        fi__value position = fi__iota_along(g, type, rest, 2, rank);
        fi__value parts = fi__mul(g, position, fi__iota_along(g, type, radix, 3, rank));
        y = fi__complex_times(g, y, fi__rotation(g, parts, direction / (double)length));
    }
    int64_t merged[] = {outer, rest, radix * inner};
    return fi__complex_reshape(g, y, 3, merged);
}

static fi__complex fi__smooth_fourier(fi__graph *g, fi__complex x, int direction) {
    fi__shape shape = x.real->shape;
    for (int64_t radix; (radix = fi__next_radix(fi__dim(x.real, 1)));)
        x = fi__fourier_stage(g, x, radix, direction);
    return fi__complex_reshape(g, x, shape.rank, shape.dims);
}

/* Whole turns are dropped in integers, where the squares are exact. */
static fi__complex fi__chirp(fi__graph *g, fi__value position, int64_t length, fi_type type,
                             int direction) {
    fi__value parts =
        fi__with_scalar(g, FI__REM, fi__mul(g, position, position), 2.0 * (double)length);
    return fi__rotation(g, fi__cast(g, parts, type), direction / (2.0 * (double)length));
}

/* Bluestein's: a transform of any length is a convolution with a chirp, which can be made longer.
 */
static fi__complex fi__chirp_fourier(fi__graph *g, fi__complex x, int direction) {
    fi_type type = x.real->type;
    int64_t length = fi__dim(x.real, 1), padded = 1;
    while (padded < 2 * length - 1) padded *= 2;
    fi__complex chirp =
        fi__chirp(g, fi__iota_along(g, FI_I64, length, 1, 3), length, type, direction);
    fi__value ahead = fi__iota_along(g, FI_I64, padded, 1, 3);
    fi__value distance =
        fi__binary(g, FI__MIN, ahead, fi__sub(g, fi__scalar(g, FI_I64, (double)padded), ahead));
    fi__complex filter =
        fi__smooth_fourier(g, fi__chirp(g, distance, length, type, -direction), -1);
    x = fi__smooth_fourier(g, fi__with_length(g, fi__complex_times(g, x, chirp), padded), -1);
    x = fi__with_length(g, fi__smooth_fourier(g, fi__complex_times(g, x, filter), 1), length);
    chirp.real = fi__times(g, chirp.real, 1 / (double)padded);
    chirp.imaginary = fi__times(g, chirp.imaginary, 1 / (double)padded);
    return fi__complex_times(g, x, chirp);
}

/* The whole spectrum of a real signal of `length`, from its lower half. */
static fi__complex fi__mirrored_spectrum(fi__graph *g, fi__complex x, int64_t length) {
    int64_t mirrored = (length - 1) / 2;
    x = fi__with_length(g, x, length / 2 + 1);
    fi__value real[] = {x.real, fi__slice(g, x.real, 1, mirrored, mirrored, -1)};
    fi__value imaginary[] = {
        x.imaginary, fi__unary(g, FI__NEG, fi__slice(g, x.imaginary, 1, mirrored, mirrored, -1))};
    fi__complex y = {fi__concat(g, real, 2, 1), fi__concat(g, imaginary, 2, 1)};
    return y;
}

/* ---- DFT and STFT ---- */

/* `x` has its parts on its last axis. */
static fi__complex fi__complex_signal(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                      int axis) {
    /* Up to this size, launches take all of the time, and float64 is free. */
    enum { MOST_IN_FLOAT64 = 1024 };
    int last = fi__rank(x) - 1;
    FI__REQUIRE(call, fi__is_float(x->type) && (fi__dim(x, last) == 1 || fi__dim(x, last) == 2),
                "its input is %s of %s, not floats with a last axis of 1 or 2",
                fi_type_name(x->type), fi__shape_text(g->job, &x->shape));
    x = fi__count(x) <= MOST_IN_FLOAT64 ? fi__cast(g, x, FI_F64) : fi__widened(g, x);
    fi__complex y = {fi__slice(g, x, last, 0, 1, 1), NULL};
    if (fi__dim(x, last) == 2) y.imaginary = fi__slice(g, x, last, 1, 1, 1);
    int64_t dims[] = {fi__span(&x->shape, 0, axis), fi__dim(x, axis),
                      fi__span(&x->shape, axis + 1, last)};
    return fi__complex_reshape(g, y, 3, dims);
}

static fi__value fi__transform_axis(fi__graph *g, const fi__onnx_call *call, fi__value x, int axis,
                                    int64_t length, bool is_inverse, bool is_one_sided) {
    FI__REQUIRE(call, length > 0 && length <= FI__MAX_ELEMENTS, "cannot transform a length of %lld",
                (long long)length);
    fi__complex y = fi__complex_signal(g, call, x, axis);
    FI__REQUIRE(call, !is_one_sided || is_inverse == (y.imaginary != NULL),
                "a one-sided transform needs %s input", is_inverse ? "complex" : "real");
    bool gives_real = is_one_sided && is_inverse;
    y = gives_real ? fi__mirrored_spectrum(g, y, length) : fi__with_length(g, y, length);
    y = (fi__is_smooth(length) ? fi__smooth_fourier : fi__chirp_fourier)(g, y, is_inverse ? 1 : -1);
    if (is_one_sided && !is_inverse) y = fi__with_length(g, y, length / 2 + 1);
    /* A length of 1 has no stage to make it complex. */
    if (!y.imaginary)
        y.imaginary = fi__broadcast(g, fi__scalar(g, y.real->type, 0), &y.real->shape);

    fi__shape shape = x->shape;
    shape.dims[axis] = fi__dim(y.real, 1);
    shape.dims[shape.rank - 1] = 1;
    fi__value parts[] = {y.real, y.imaginary};
    for (int i = 0; i < 2; i++) {
        fi__value scaled = fi__times(g, parts[i], is_inverse ? 1 / (double)length : 1);
        parts[i] = fi__reshape(g, fi__cast(g, scaled, x->type), &shape);
    }
    return fi__concat(g, parts, gives_real ? 1 : 2, shape.rank - 1);
}

static int64_t fi__known_length(const fi__onnx_call *call, int input, int64_t fallback) {
    return call->in[input] ? fi__known_number(call, input, FI_I64).integer : fallback;
}

/* The variant is the default axis. */
static fi__value fi__import_dft(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int64_t named = fi__int_attribute(call, "axis", call->variant);
    if (call->input_count > 2) named = fi__known_length(call, 2, named);
    int axis = fi__resolve_axis(call, named, fi__rank(x));
    FI__REQUIRE(call, axis < fi__rank(x) - 1, "the last axis holds parts of complex numbers");
    bool is_inverse = fi__int_attribute(call, "inverse", 0) != 0;
    bool is_one_sided = fi__int_attribute(call, "onesided", 0) != 0;
    int64_t natural = is_inverse && is_one_sided ? 2 * (fi__dim(x, axis) - 1) : fi__dim(x, axis);
    return fi__transform_axis(g, call, x, axis, fi__known_length(call, 1, natural), is_inverse,
                              is_one_sided);
}

static fi__value fi__import_stft(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], window = call->in[2];
    /* PyTorch leaves out the last axis of a real signal. */
    FI__REQUIRE(call, fi__rank(x) == 2 || fi__rank(x) == 3, "its signal is %s, not of rank 3",
                fi__shape_text(g->job, &x->shape));
    int64_t samples = fi__dim(x, 1), step = fi__known_number(call, 1, FI_I64).integer;
    int64_t length = fi__known_length(call, 3, window ? fi__count(window) : samples);
    FI__REQUIRE(call, step > 0 && length > 0 && length <= samples,
                "frames of %lld, %lld apart, do not fit a signal of %lld", (long long)length,
                (long long)step, (long long)samples);
    FI__REQUIRE(call, !window || fi__count(window) == length,
                "a window of %s does not fit frames of %lld",
                fi__shape_text(g->job, &window->shape), (long long)length);
    int64_t dims[] = {fi__dim(x, 0), (samples - length) / step + 1, length,
                      fi__span(&x->shape, 2, fi__rank(x))};
    fi__shape shape = fi__make_shape(g->job, 4, dims);
    fi__view_rule framing = {{0}, {1, step, 1, 1}, {0, 1, 1, 2}};
    fi__value frames = fi__view(g, x, &shape, &framing);
    if (window) frames = fi__mul(g, frames, fi__along(g, window, 2, 4));
    return fi__transform_axis(g, call, frames, 2, length, false,
                              fi__int_attribute(call, "onesided", 1) != 0);
}

/* ---- Windows and filter banks ---- */

enum { FI__HANN, FI__HAMMING, FI__BLACKMAN };

static fi_type fi__generated_type(const fi__onnx_call *call) {
    return (fi_type)fi__int_attribute(call, "output_datatype", FI_F32);
}

static fi__value fi__import_cosine_window(fi__graph *g, const fi__onnx_call *call) {
    static const double harmonics[][3] = {
        {0.5, -0.5, 0}, {25 / 46.0, -21 / 46.0, 0}, {0.42, -0.5, 0.08}};
    const double *weights = harmonics[call->variant];
    fi_type type = fi__generated_type(call);
    int64_t size = fi__known_number(call, 0, FI_I64).integer;
    fi__value position = fi__iota(g, type == FI_F32 || fi__is_half(type) ? FI_F32 : FI_F64, size);
    int64_t period = fi__int_attribute(call, "periodic", 1) ? size : size - 1;
    fi__value y = fi__scalar(g, position->type, weights[0]);
    for (int i = 1; i < 3 && weights[i] != 0; i++) {
        fi__value wave = fi__rotation(g, position, i / (double)FI__MAX(period, 1)).real;
        y = fi__add(g, y, fi__times(g, wave, weights[i]));
    }
    return fi__cast(g, y, type);
}

static fi__value fi__hertz_input(fi__graph *g, const fi__onnx_call *call, int input) {
    return fi__reshape_to(g, fi__cast(g, call->in[input], FI_F64), 0, NULL);
}

static fi__value fi__import_mel_weights(fi__graph *g, const fi__onnx_call *call) {
    /* Pitch is in proportion to log(1 + frequency / corner). */
    const double corner = 700;
    int64_t bands = fi__known_number(call, 0, FI_I64).integer;
    int64_t length = fi__known_number(call, 1, FI_I64).integer;
    FI__REQUIRE(call, length >= 0, "its DFT length is negative");
    fi__value band = fi__iota_along(g, FI_F64, bands, 1, 2);
    fi__value bin = fi__iota_along(g, FI_F64, length / 2 + 1, 0, 2);
    fi__value low = fi__unary(g, FI__LOG1P, fi__over(g, fi__hertz_input(g, call, 3), corner));
    fi__value high = fi__unary(g, FI__LOG1P, fi__over(g, fi__hertz_input(g, call, 4), corner));
    fi__value spacing = fi__over(g, fi__sub(g, high, low), (double)bands + 2);
    fi__value marks[3]; /* the bins in which each triangle starts, peaks and ends */
    for (int i = 0; i < 3; i++) {
        fi__value pitch = fi__add(g, low, fi__mul(g, fi__plus(g, band, i), spacing));
        fi__value scaled =
            fi__times(g, fi__unary(g, FI__EXPM1, pitch), corner * ((double)length + 1));
        marks[i] = fi__unary(g, FI__FLOOR, fi__div(g, scaled, fi__hertz_input(g, call, 2)));
    }
    fi__value foot = fi__where(g, fi__binary(g, FI__LESS, bin, marks[1]), marks[0], marks[2]);
    fi__value distance = fi__unary(g, FI__ABS, fi__sub(g, bin, marks[1]));
    /* A side with no width still has its peak. */
    fi__value width =
        fi__with_scalar(g, FI__MAX, fi__unary(g, FI__ABS, fi__sub(g, foot, marks[1])), 1);
    fi__value height = fi__div(g, fi__sub(g, width, distance), width);
    return fi__cast(g, fi__with_scalar(g, FI__MAX, height, 0), fi__generated_type(call));
}

#define FI__DFT_ATTRIBUTES "inverse=0|1 onesided=0|1"
#define FI__WINDOW_FUNCTION_ATTRIBUTES "output_datatype:type periodic=0|1"

const fi__operator *fi__signal_operators(int *count) {
    static const fi__operator rows[] = {
        {"DFT", fi__import_dft, 1, 17, 1, 2, 1, FI__KNOWN(1), FI__DFT_ATTRIBUTES " axis:int"},
        {"DFT", fi__import_dft, -2, 20, 1, 3, 1, FI__KNOWN(1) | FI__KNOWN(2), FI__DFT_ATTRIBUTES},
        {"STFT", fi__import_stft, 0, 17, 2, 4, 1, FI__KNOWN(1) | FI__KNOWN(3), "onesided=0|1"},
        {"HannWindow", fi__import_cosine_window, FI__HANN, 17, 1, 1, 1, FI__KNOWN(0),
         FI__WINDOW_FUNCTION_ATTRIBUTES},
        {"HammingWindow", fi__import_cosine_window, FI__HAMMING, 17, 1, 1, 1, FI__KNOWN(0),
         FI__WINDOW_FUNCTION_ATTRIBUTES},
        {"BlackmanWindow", fi__import_cosine_window, FI__BLACKMAN, 17, 1, 1, 1, FI__KNOWN(0),
         FI__WINDOW_FUNCTION_ATTRIBUTES},
        {"MelWeightMatrix", fi__import_mel_weights, 0, 17, 5, 5, 1, FI__KNOWN(0) | FI__KNOWN(1),
         "output_datatype:type"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/support.c"
/* Checks nodes against the operator tables. What is malformed fails at once. What is valid but
   beyond us is an obstacle, and all obstacles are reported together. */




#include <ctype.h>

/* ---- Tensors ---- */

fi_type fi__type_from_onnx(int64_t element_type) {
    bool is_ours = element_type >= 0 && element_type < 32 && fi_type_size((fi_type)element_type);
    return is_ours ? (fi_type)element_type : FI_NO_TYPE;
}

static const char *fi__tensor_obstacle(fi__job *job, const onnx_tensor *tensor) {
    if (!tensor->data)
        fi__fail(job, FI_ERROR_FILE, "the data of \"%s\" is in \"%s\", which was not loaded",
                 tensor->name, tensor->location);
    if (!fi__type_from_onnx(tensor->element_type))
        return fi__format(job, "a tensor of type %s", onnx_element_name(tensor->element_type));
    if (tensor->rank > FI_MAX_RANK) return fi__format(job, "a tensor of rank %d", tensor->rank);
    return NULL;
}

const char *fi__initializer_obstacle(fi__job *job, const fi__name *name) {
    if (name->is_sparse) return "a sparse tensor";
    return name->initializer ? fi__tensor_obstacle(job, name->initializer) : NULL;
}

/* ---- Attributes ---- */

/* Whether `text` starts with all of `word`, and one of `ends` or the end of the text follows. */
static bool fi__starts_with_word(const char *text, const char *word, const char *ends) {
    return !word[strcspn(word, ends)] && fi__starts_with(text, word) &&
           strchr(ends, text[strlen(word)]);
}

static const char *fi__next_entry(const char *entry) {
    entry += strcspn(entry, " ");
    return *entry ? entry + 1 : entry;
}

/* What follows `name` in the operator's list of attributes, from the ':' or '=' on, or NULL. */
static const char *fi__attribute_rule(const fi__operator *row, const char *name) {
    for (const char *entry = row->attributes; *entry; entry = fi__next_entry(entry)) {
        entry += *entry == '!';
        if (fi__starts_with_word(entry, name, ":= ")) return entry + strlen(name);
    }
    return NULL;
}

typedef struct fi__attribute_form {
    const char *name, *description;
    onnx_attribute_kind kind;
    int64_t least, most;
} fi__attribute_form;

static const fi__attribute_form *fi__attribute_form_of(const char *rule) {
    static const fi__attribute_form forms[] = {
        {"int", "an integer", ONNX_ATTRIBUTE_INT, INT64_MIN, INT64_MAX},
        {"ints", "a list of integers", ONNX_ATTRIBUTE_INTS, INT64_MIN, INT64_MAX},
        {"size", "a positive size", ONNX_ATTRIBUTE_INT, 1, FI__MAX_ELEMENTS},
        {"sizes", "a list of positive sizes", ONNX_ATTRIBUTE_INTS, 1, FI__MAX_ELEMENTS},
        {"margins", "a list of sizes", ONNX_ATTRIBUTE_INTS, 0, FI__MAX_ELEMENTS},
        {"type", "an element type", ONNX_ATTRIBUTE_INT, 1, INT32_MAX},
        {"float", "a float", ONNX_ATTRIBUTE_FLOAT, 0, 0},
        {"floats", "a list of floats", ONNX_ATTRIBUTE_FLOATS, 0, 0},
        {"tensor", "a tensor", ONNX_ATTRIBUTE_TENSOR, 0, 0},
        {"graph", "a graph", ONNX_ATTRIBUTE_GRAPH, 0, 0},
        {"type_proto", "a type", ONNX_ATTRIBUTE_TYPE, 0, 0},
        {"strings", "a list of strings", ONNX_ATTRIBUTE_STRINGS, 0, 0},
        {"string", "a string", ONNX_ATTRIBUTE_STRING, 0, 0}};
    const char *name = *rule == ':' ? rule + 1 : isdigit((unsigned char)rule[1]) ? "int" : "string";
    const fi__attribute_form *form = forms;
    while (!fi__starts_with_word(name, form->name, " ")) form++;
    return form;
}

static bool fi__has_form(const onnx_attribute *attribute, const fi__attribute_form *form) {
    if (attribute->kind != form->kind || *attribute->ref_attr_name) return false;
    for (int i = 0; attribute->ints && i < attribute->count; i++)
        if (attribute->ints[i] < form->least || attribute->ints[i] > form->most) return false;
    return true;
}

/* `choices` is such as "=a|b". */
static bool fi__is_among(const char *value, const char *choices) {
    for (; *choices && *choices != ' '; choices += 1 + strcspn(choices + 1, "| "))
        if (fi__starts_with_word(choices + 1, value, "| ")) return true;
    return false;
}

static const char *fi__attribute_obstacle(fi__job *job, const fi__operator *row,
                                          const onnx_attribute *attribute) {
    const char *rule = fi__attribute_rule(row, attribute->name);
    if (!rule) return fi__format(job, "attribute %.60s", attribute->name);
    const fi__attribute_form *form = fi__attribute_form_of(rule);
    if (!fi__has_form(attribute, form))
        fi__fail(job, FI_ERROR_MODEL, "attribute \"%s\" must be %s", attribute->name,
                 form->description);
    if (attribute->tensors) return fi__tensor_obstacle(job, attribute->tensors);
    if (fi__equal_strings(form->name, "type") && !fi__type_from_onnx(attribute->ints[0]))
        return fi__format(job, "%s=%s", attribute->name, onnx_element_name(attribute->ints[0]));
    if (*rule != '=') return NULL;
    const char *value = attribute->ints ? fi__format(job, "%lld", (long long)attribute->ints[0])
                                        : attribute->strings[0].data;
    return fi__is_among(value, rule) ? NULL : fi__format(job, "%s=%.60s", attribute->name, value);
}

/* ---- Nodes ---- */

static void fi__check_required_attributes(fi__job *job, const fi__step *step) {
    for (const char *entry = step->row->attributes; *entry; entry = fi__next_entry(entry)) {
        if (*entry != '!') continue;
        const char *name = fi__format(job, "%.*s", (int)strcspn(entry + 1, ":="), entry + 1);
        if (!onnx_find_attribute(step->node, name))
            fi__fail(job, FI_ERROR_MODEL, "attribute \"%s\" is missing", name);
    }
}

static void fi__check_operand_counts(fi__job *job, const fi__step *step) {
    const fi__operator *row = step->row;
    const onnx_node *node = step->node;
    if (node->input_count > row->max_inputs)
        fi__fail(job, FI_ERROR_MODEL, "it has %d inputs, but takes at most %d", node->input_count,
                 row->max_inputs);
    int required = row->min_inputs;
    /* A Loop may leave out its first two, and flattening has checked the rest. */
    if (row->max_inputs == FI__VARIADIC && step->first == step->last)
        required = FI__MAX(required, node->input_count);
    for (int i = 0; i < required; i++)
        if (i >= node->input_count || step->inputs[i] == FI__OMITTED)
            fi__fail(job, FI_ERROR_MODEL, "input %d of %d is missing", i + 1, required);
    for (int i = row->max_outputs; i < node->output_count; i++)
        if (step->outputs[i] != FI__OMITTED)
            fi__fail(job, FI_ERROR_MODEL, "it has %d outputs, but gives at most %d",
                     node->output_count, row->max_outputs);
}

static const char *fi__operand_obstacle(fi__job *job, const fi__names *names,
                                        const fi__step *step) {
    const char *detail = step->obstacle;
    for (int i = 0; !detail && i < step->input_count; i++)
        if (step->inputs[i] != FI__OMITTED)
            detail = fi__initializer_obstacle(job, &names->all[step->inputs[i]]);
    return detail ? fi__format(job, "%s with %s", step->node->op_type, detail) : NULL;
}

/* Such as "StringSplit" or "Pad with mode=mirror", or NULL. */
static const char *fi__step_obstacle(fi__job *job, const fi__names *names, const fi__step *step) {
    const onnx_node *node = step->node;
    if (step->is_part) return fi__operand_obstacle(job, names, step);
    if (*node->domain) return fi__format(job, "%.80s.%.80s", node->domain, node->op_type);
    if (!step->opset) fi__fail(job, FI_ERROR_MODEL, "the model does not say which opset it uses");
    if (!step->row) return fi__format(job, "%.80s", node->op_type);
    if (step->row->since > step->opset)
        return fi__format(job, "%s of opset %d", node->op_type, step->opset);
    for (int i = 0; i < node->attribute_count; i++) {
        const char *detail = fi__attribute_obstacle(job, step->row, &node->attributes[i]);
        if (detail) return fi__format(job, "%s with %s", node->op_type, detail);
    }
    const char *obstacle = fi__operand_obstacle(job, names, step);
    if (obstacle) return obstacle;
    fi__check_required_attributes(job, step);
    fi__check_operand_counts(job, step);
    return NULL;
}

const fi__operator *fi__operator_family(int family, int *count) {
    static const fi__operator *(*const families[])(int *) = {
        fi__arithmetic_operators,    fi__activation_operators, fi__reduction_operators,
        fi__normalization_operators, fi__product_operators,    fi__window_operators,
        fi__generator_operators,     fi__shape_operators,      fi__selection_operators,
        fi__resize_operators,        fi__random_operators,     fi__quantization_operators,
        fi__signal_operators,        fi__sampling_operators,   fi__transformer_operators,
        fi__loss_operators,          fi__ordering_operators,   fi__recurrent_operators,
        fi__sequence_operators,      fi__control_operators,    fi__ngram_operators};
    return family < FI__COUNT(families) ? families[family](count) : NULL;
}

/* By name, the row that covers `opset`, or else the oldest. */
static fi__table fi__operators_by_name(fi__job *job, int opset) {
    fi__table table = FI__ZERO;
    const fi__operator *rows;
    for (int family = 0, count; (rows = fi__operator_family(family, &count)); family++) {
        for (int i = 0; i < count; i++) {
            const fi__operator *row = &rows[i];
            fi__key key = fi__mix_string(0, row->name);
            if (row->since <= opset || !fi__table_get(&table, key))
                fi__table_put(job, &job->scratch, &table, key, (void *)row);
        }
    }
    return table;
}

/* ---- The report ---- */

typedef struct fi__refusal {
    const char *obstacle;
    FI__ARRAY(const char *) nodes;
} fi__refusal;

typedef struct fi__refusals {
    FI__ARRAY(fi__refusal *) list;
    fi__table by_obstacle;
    int node_count;
} fi__refusals;

static void fi__refuse_node(fi__job *job, fi__refusals *all, const char *obstacle,
                            const char *node) {
    fi__key key = fi__mix_string(0, obstacle);
    fi__refusal *refusal = (fi__refusal *)fi__table_get(&all->by_obstacle, key);
    if (!refusal) {
        refusal = FI__NEW(job, fi__refusal, 1);
        refusal->obstacle = obstacle;
        fi__table_put(job, &job->scratch, &all->by_obstacle, key, refusal);
        FI__PUSH(job, all->list, refusal);
    }
    FI__PUSH(job, refusal->nodes, node);
    all->node_count++;
}

/* Such as `StringSplit ("a", "b" and 7 more)`, with at most `limit` names. */
static const char *fi__refusal_text(fi__job *job, const fi__refusal *refusal, int limit) {
    int count = refusal->nodes.count;
    if (!limit) return fi__format(job, "%s (%d)", refusal->obstacle, count);
    fi__text names = FI__ZERO;
    for (int i = 0; i < FI__MIN(count, limit); i++)
        fi__append(job, &names, "%s\"%.300s\"", i ? ", " : "", refusal->nodes.items[i]);
    if (count > limit) fi__append(job, &names, " and %d more", count - limit);
    return fi__format(job, "%s (%s)", refusal->obstacle, names.items);
}

/* To fit the message, it gives up the names of nodes first, and whole operators last. */
static FI__NO_RETURN void fi__report_refusals(fi__job *job, const fi__refusals *all) {
    const size_t room = sizeof job->error->message - sizeof "; and 2147483647 more kinds";
    job->subject = NULL;
    for (int limit = FI__MIN(all->node_count, (int)room);; limit = limit * 7 / 8) {
        fi__text text = FI__ZERO;
        fi__append(job, &text, "%d unsupported node%s:", all->node_count,
                   all->node_count == 1 ? "" : "s");
        int shown = 0;
        for (; shown < all->list.count; shown++) {
            const char *next = fi__refusal_text(job, all->list.items[shown], limit);
            if ((size_t)text.count + strlen("; ") + strlen(next) > room) break;
            fi__append(job, &text, "%s %s", shown ? ";" : "", next);
        }
        if (shown == all->list.count) fi__fail(job, FI_ERROR_UNSUPPORTED, "%s", text.items);
        if (!limit)
            fi__fail(job, FI_ERROR_UNSUPPORTED, "%s; and %d more kinds", text.items,
                     all->list.count - shown);
    }
}

void fi__match_operators(fi__job *job, const fi__names *names, fi__step *steps, int count) {
    const char *outer_subject = job->subject;
    fi__table *rows_by_opset = FI__NEW(job, fi__table, FI__NEWEST_OPSET + 1);
    fi__refusals refusals = FI__ZERO;
    for (fi__step *step = steps; step < steps + count; step++) {
        if (!step->is_needed) continue;
        job->subject = step->subject;
        fi__table *rows = &rows_by_opset[step->opset];
        if (!rows->count) *rows = fi__operators_by_name(job, step->opset);
        if (!step->is_part)
            step->row =
                (const fi__operator *)fi__table_get(rows, fi__mix_string(0, step->node->op_type));
        const char *obstacle = fi__step_obstacle(job, names, step);
        if (obstacle) fi__refuse_node(job, &refusals, obstacle, step->name);
    }
    if (refusals.node_count) fi__report_refusals(job, &refusals);
    job->subject = outer_subject;
}
#line 1 "src/import/transformers.c"
/* The operators of sequence models. Attention is written out as products and a softmax, in the form
   that passes/attention.c makes one kernel of. */





#include <math.h>

/* ---- Heads ---- */

static fi__value fi__swap_heads_and_positions(fi__graph *g, fi__value x) {
    static const int order[] = {0, 2, 1, 3};
    return fi__transpose(g, x, order);
}

fi__value fi__split_heads(fi__graph *g, const fi__onnx_call *call, int input, const char *heads) {
    fi__value x = call->in[input];
    int64_t count = fi__int_attribute(call, heads, 0);
    FI__REQUIRE(
        call, fi__is_float(x->type) && fi__rank(x) == 3 && count > 0 && fi__dim(x, 2) % count == 0,
        "input \"%s\" is %s of %s, which does not hold %s=%lld heads of floats",
        call->node->inputs[input], fi_type_name(x->type), fi__shape_text(g->job, &x->shape), heads,
        (long long)count);
    int64_t dims[] = {fi__dim(x, 0), fi__dim(x, 1), count, fi__dim(x, 2) / count};
    return fi__swap_heads_and_positions(g, fi__reshape_to(g, x, 4, dims));
}

fi__value fi__merge_heads(fi__graph *g, fi__value x) {
    int64_t dims[] = {fi__dim(x, 0), fi__dim(x, 2), fi__dim(x, 1) * fi__dim(x, 3)};
    return fi__reshape_to(g, fi__swap_heads_and_positions(g, x), 3, dims);
}

fi__value fi__swap_last_axes(fi__graph *g, fi__value x) {
    int order[FI_MAX_RANK], rows = fi__rank(x) - 2;
    for (int axis = 0; axis < FI_MAX_RANK; axis++)
        order[axis] = axis + (axis == rows) - (axis == rows + 1);
    return fi__transpose(g, x, order);
}

void fi__require_sizes(const fi__onnx_call *call, int input, fi__value x, int rank,
                       const int64_t *dims) {
    fi__shape expected = fi__make_shape(call->job, rank, dims);
    FI__REQUIRE(call, fi__same_shape(&x->shape, &expected), "input \"%s\" comes to %s, not %s",
                call->node->inputs[input], fi__shape_text(call->job, &x->shape),
                fi__shape_text(call->job, &expected));
}

/* An input as [batch, heads, position, width], which it may be already. */
static fi__value fi__input_by_heads(fi__graph *g, const fi__onnx_call *call, int input,
                                    const char *heads) {
    fi__value x = call->in[input];
    return fi__rank(x) == 4 && fi__is_float(x->type) ? x : fi__split_heads(g, call, input, heads);
}

/* An input with one int64 for each of the batch, along the first of `rank` axes. */
static fi__value fi__batch_positions(fi__graph *g, const fi__onnx_call *call, int input, int rank) {
    fi__value x = call->in[input];
    FI__REQUIRE(call, x->type == FI_I64, "input \"%s\" is %s, not int64", call->node->inputs[input],
                fi_type_name(x->type));
    fi__require_sizes(call, input, x, 1, call->in[0]->shape.dims);
    return fi__along(g, x, 0, rank);
}

/* ---- Attention ---- */

enum { FI__GIVEN_MASK = 3, FI__PAST_KEYS, FI__PAST_VALUES, FI__KEY_COUNTS };

/* Which keys the queries may see. */
typedef struct fi__sight {
    const fi__onnx_call *call;
    fi__shape scores;    /* [batch, heads, query, key] */
    int64_t past;        /* the position of the first query, unless `counts` gives it */
    fi__value counts;    /* of the keys that are not padding, or NULL */
    int64_t left, right; /* how far from its own position a query sees, or -1 for any distance */
} fi__sight;

/* For queries and keys at positions below `size`: a view of a band of ones, which slides by one
   from row to row. */
static fi__value fi__sliding_band(fi__graph *g, const fi__sight *a, fi_type type, int64_t size) {
    int64_t before = a->left < 0 ? 0 : FI__MAX(size - a->left, 0);
    int64_t after = a->right < 0 ? 0 : FI__MAX(size - a->right, 0), dims[] = {size, size};
    fi__shape ones = {1, {2 * size + 1 - before - after}}, square = fi__make_shape(g->job, 2, dims);
    fi__value band = fi__pad(g, fi__broadcast(g, fi__scalar(g, type, 1), &ones), &before, &after,
                             fi__scalar(g, type, 0));
    fi__view_rule rule = {{size}, {-1, 1}, {0, 0}};
    return fi__view(g, band, &square, &rule);
}

/* Part of a weight, which costs no launch. Its size is rounded up, so that a few serve all shapes.
 */
static fi__value fi__keys_in_window(fi__graph *g, const fi__sight *a) {
    const int64_t largest_table = 2048, queries = a->scores.dims[2], keys = a->scores.dims[3];
    bool hides_left = a->left >= 0 && a->left < a->past + queries - 1;
    bool hides_right = a->right >= 0 && a->right < keys - 1 - a->past;
    if (!hides_left && !hides_right) return NULL;
    int64_t size = 64;
    while (size < FI__MAX(a->past + queries, keys)) size *= 2;
    /* The cast writes a small one out in full, since the kernel reads aligned rows faster. */
    fi__value all = fi__sliding_band(g, a, size <= largest_table ? FI_U8 : FI_BOOL, size);
    all = fi__cast(g, all, FI_BOOL);
    fi__depend_on_shape(g, a->call, a->call->in[0]);
    return fi__slice(g, fi__slice(g, all, 0, a->past, queries, 1), 1, 0, keys, 1);
}

/* The same where the last query stands at the last key that is not padding. */
static fi__value fi__counted_keys_in_window(fi__graph *g, const fi__sight *a) {
    int64_t queries = a->scores.dims[2];
    fi__value key = fi__iota_along(g, FI_I64, a->scores.dims[3], 3, 4);
    fi__value query = fi__plus(g, fi__iota_along(g, FI_I64, queries, 2, 4), (double)-queries);
    fi__value end = a->counts;
    if (a->right >= 0 && a->right < queries - 1)
        end = fi__add(g, end,
                      fi__with_scalar(g, FI__MIN, fi__plus(g, query, (double)a->right + 1), 0));
    fi__value visible = fi__binary(g, FI__LESS, key, end);
    if (a->left < 0) return visible;
    fi__value first = fi__add(g, a->counts, fi__plus(g, query, (double)-a->left));
    return fi__binary(g, FI__AND, visible, fi__binary(g, FI__LESS_EQUAL, first, key));
}

/* As bool or as floats. One that is too short hides the remaining keys. */
static fi__value fi__given_mask(fi__graph *g, const fi__sight *a) {
    fi__value mask = a->call->in[FI__GIVEN_MASK];
    if (mask->type != FI_BOOL && !fi__is_float(mask->type)) mask = fi__cast(g, mask, FI_F32);
    int last = fi__rank(mask) - 1;
    if (last >= 0 && (fi__dim(mask, last) != 1 || a->call->opset >= 24)) {
        int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
        after[last] = FI__MAX(a->scores.dims[3] - fi__dim(mask, last), 0);
        mask = fi__pad(g, mask, before, after,
                       fi__scalar(g, mask->type, mask->type == FI_BOOL ? 0 : -INFINITY));
    }
    fi__shape joint = fi__broadcast_shapes(g->job, &mask->shape, &a->scores);
    FI__REQUIRE(a->call, fi__same_shape(&joint, &a->scores),
                "a mask of %s does not fit scores of %s", fi__shape_text(g->job, &mask->shape),
                fi__shape_text(g->job, &a->scores));
    return mask;
}

static fi__value fi__where_visible(fi__graph *g, fi__value mask, fi__value x) {
    return fi__where(g, mask, x, fi__scalar(g, x->type, -INFINITY));
}

/* The kernel takes one mask and one bias. Joining two masks could make a far larger one, so the
   second goes in as a bias. */
static fi__value fi__mask_scores(fi__graph *g, const fi__sight *a, fi__value scores) {
    fi__value window = a->counts ? fi__counted_keys_in_window(g, a) : fi__keys_in_window(g, a);
    fi__depend_on_shape(g, a->call, a->call->in[0]);
    fi__value mask = a->call->in[FI__GIVEN_MASK] ? fi__given_mask(g, a) : NULL;
    if (mask && mask->type == FI_BOOL) {
        if (!window) return fi__where_visible(g, mask, scores);
        mask = fi__where_visible(g, mask, fi__scalar(g, scores->type, 0));
    }
    if (mask) scores = fi__add(g, scores, fi__cast(g, mask, scores->type));
    return window ? fi__where_visible(g, window, scores) : scores;
}

/* "softmax_precision" is the least that will do, so only float64 changes anything. */
static fi__value fi__attention_weights(fi__graph *g, const fi__sight *a, fi__value scores) {
    if (fi__int_attribute(a->call, "softmax_precision", 0) == FI_F64)
        scores = fi__cast(g, scores, FI_F64);
    fi__value odds =
        fi__unary(g, FI__EXP, fi__sub(g, scores, fi__reduce(g, FI__MAX, scores, 1u << 3)));
    fi__value weights = fi__div(g, odds, fi__reduce(g, FI__ADD, odds, 1u << 3));
    bool may_see_nothing = a->call->in[FI__GIVEN_MASK] || a->counts || a->left >= 0;
    return may_see_nothing
               ? fi__where(g, fi__is_nan(g, weights), fi__scalar(g, weights->type, 0), weights)
               : weights;
}

/* The heads of `a` that share a matrix of `b` are more rows of one product, so `b` is not repeated.
 */
static fi__value fi__grouped_product(fi__graph *g, fi__value a, fi__value b) {
    int64_t matrices = fi__dim(b, 0) * fi__dim(b, 1), sharing = fi__dim(a, 1) / fi__dim(b, 1);
    int64_t left[] = {matrices, sharing * fi__dim(a, 2), fi__dim(a, 3)};
    int64_t right[] = {matrices, fi__dim(b, 2), fi__dim(b, 3)};
    int64_t result[] = {fi__dim(a, 0), fi__dim(a, 1), fi__dim(a, 2), fi__dim(b, 3)};
    fi__value y = fi__matmul(g, fi__reshape_to(g, a, 3, left), fi__reshape_to(g, b, 3, right));
    return fi__reshape_to(g, y, 4, result);
}

/* The keys or the values, after those of the past. */
static fi__value fi__cached_heads(fi__graph *g, const fi__onnx_call *call, int input, int past) {
    const fi__value pieces[] = {call->in[past], fi__input_by_heads(g, call, input, "kv_num_heads")};
    if (!pieces[0]) return pieces[1];
    FI__REQUIRE(call, fi__rank(pieces[0]) == 4, "input \"%s\" does not have four axes",
                call->node->inputs[past]);
    return fi__concat(g, pieces, 2, 2);
}

static int64_t fi__window_size(const fi__onnx_call *call, const char *name) {
    int64_t size = fi__int_attribute(call, name, -1);
    FI__REQUIRE(call, size >= -1, "\"%s\" is below -1", name);
    return FI__MIN(size, FI__MAX_ELEMENTS);
}

static fi__sight fi__read_sight(fi__graph *g, const fi__onnx_call *call, fi__value q, fi__value k,
                                fi__value v) {
    fi__value past = call->in[FI__PAST_KEYS];
    int64_t keys[] = {fi__dim(q, 0), fi__dim(k, 1), fi__dim(k, 2), fi__dim(q, 3)};
    int64_t values[] = {keys[0], keys[1], keys[2], fi__dim(v, 3)};
    int64_t scores[] = {keys[0], fi__dim(q, 1), fi__dim(q, 2), keys[2]};
    fi__require_sizes(call, FI__KEYS, k, 4, keys);
    fi__require_sizes(call, FI__VALUES, v, 4, values);
    FI__REQUIRE(call, keys[1] && scores[1] % keys[1] == 0,
                "%lld heads of queries cannot share %lld of keys", (long long)scores[1],
                (long long)keys[1]);
    FI__REQUIRE(call, !past == !call->in[FI__PAST_VALUES] && !(past && call->in[FI__KEY_COUNTS]),
                "past keys and values go together, and without \"nonpad_kv_seqlen\"");
    fi__sight a = {call,
                   fi__make_shape(g->job, 4, scores),
                   past ? fi__dim(past, 2) : 0,
                   call->in[FI__KEY_COUNTS] ? fi__batch_positions(g, call, FI__KEY_COUNTS, 4)
                                            : NULL,
                   fi__window_size(call, "left_window_size"),
                   fi__window_size(call, "right_window_size")};
    if (fi__int_attribute(call, "is_causal", 0)) a.right = 0;
    return a;
}

static fi__value fi__import_attention(fi__graph *g, const fi__onnx_call *call) {
    fi__value q = fi__input_by_heads(g, call, FI__QUERIES, "q_num_heads");
    fi__value k = call->out[1] = fi__cached_heads(g, call, FI__KEYS, FI__PAST_KEYS);
    fi__value v = call->out[2] = fi__cached_heads(g, call, FI__VALUES, FI__PAST_VALUES);
    fi__sight a = fi__read_sight(g, call, q, k, v);
    double scale = fi__float_attribute(call, "scale", 1 / sqrt((double)FI__MAX(fi__dim(q, 3), 1)));
    double cap = fi__float_attribute(call, "softcap", 0);

    fi__value scaled = fi__times(
        g, fi__grouped_product(g, fi__widened(g, q), fi__swap_last_axes(g, fi__widened(g, k))),
        scale);
    fi__value capped =
        cap > 0 ? fi__times(g, fi__unary(g, FI__TANH, fi__over(g, scaled, cap)), cap) : scaled;
    fi__value masked = fi__mask_scores(g, &a, capped);
    fi__value weights = fi__cast(g, fi__attention_weights(g, &a, masked), q->type);
    const fi__value stages[] = {scaled, capped, masked, weights};
    call->out[3] =
        fi__cast(g, stages[fi__int_attribute(call, "qk_matmul_output_mode", 0)], q->type);
    fi__value y = fi__grouped_product(g, weights, fi__cast(g, v, q->type));
    return fi__rank(call->in[0]) == 3 ? fi__merge_heads(g, y) : y;
}

/* ---- RotaryEmbedding ---- */

/* The cosines or the sines, as [batch or 1, position, pair]. */
static fi__value fi__rotation_table(fi__graph *g, const fi__onnx_call *call, int input,
                                    int64_t positions, int64_t pairs) {
    fi__value table = call->in[input], ids = call->in[3];
    if (ids) {
        FI__REQUIRE(call, fi__rank(table) == 2 && fi__rank(ids) == 2,
                    "its positions and its tables must be matrices");
        int64_t column[] = {fi__dim(ids, 0), fi__dim(ids, 1), 1};
        table = fi__gather(g, fi__behind_axes(g, table, 1), fi__reshape_to(g, ids, 3, column), 1);
    }
    int64_t expected[] = {fi__dim(table, 0) == 1 ? 1 : fi__dim(call->in[0], 0), positions, pairs};
    fi__require_sizes(call, input, table, 3, expected);
    return fi__widened(g, table);
}

/* `x` has its positions along axis 1 or 2, and its heads along the other. */
static fi__value fi__rotate_pairs(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                  int position_axis) {
    int member_axis = fi__int_attribute(call, "interleaved", 0) ? 4 : 3,
        pair_axis = 7 - member_axis;
    int64_t positions = fi__dim(x, position_axis), pairs = fi__dim(x, 3) / 2;
    int64_t split[] = {fi__dim(x, 0), fi__dim(x, 1), fi__dim(x, 2), 2, 2},
            spread[] = {1, 1, 1, 1, 1};
    split[pair_axis] = spread[pair_axis] = pairs;
    spread[position_axis] = positions;
    fi__value own = fi__widened(g, fi__reshape_to(g, x, 5, split)), tables[2];
    for (int i = 0; i < 2; i++) {
        fi__value table = fi__rotation_table(g, call, 1 + i, positions, pairs);
        spread[0] = fi__dim(table, 0);
        tables[i] = fi__reshape_to(g, table, 5, spread);
    }
    fi__value signs =
        fi__plus(g, fi__times(g, fi__iota_along(g, own->type, 2, member_axis, 5), 2), -1);
    fi__value turned = fi__mul(g, fi__slice(g, own, member_axis, 1, 2, -1), signs);
    fi__value y = fi__add(g, fi__mul(g, own, tables[0]), fi__mul(g, turned, tables[1]));
    return fi__reshape(g, fi__cast(g, y, x->type), &x->shape);
}

static fi__value fi__import_rotary_embedding(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__input_by_heads(g, call, 0, "num_heads");
    bool is_packed = fi__rank(call->in[0]) == 3;
    if (is_packed) x = fi__swap_heads_and_positions(g, x);
    int64_t width = fi__dim(x, 3), rotated = fi__int_attribute(call, "rotary_embedding_dim", 0);
    if (!rotated) rotated = width;
    FI__REQUIRE(call, rotated >= 0 && rotated <= width && rotated % 2 == 0,
                "cannot rotate %lld of %lld elements in pairs", (long long)rotated,
                (long long)width);
    const fi__value pieces[] = {
        fi__rotate_pairs(g, call, fi__slice(g, x, 3, 0, rotated, 1), is_packed ? 1 : 2),
        fi__slice(g, x, 3, rotated, width - rotated, 1)};
    return fi__reshape(g, fi__concat(g, pieces, 2, 3), &call->in[0]->shape);
}

/* ---- Caches ---- */

static fi__value fi__import_tensor_scatter(fi__graph *g, const fi__onnx_call *call) {
    fi__value cache = call->in[0], update = call->in[1];
    int rank = fi__rank(cache), axis = fi__axis_attribute(call, -2, rank);
    FI__REQUIRE(call, axis > 0, "its axis is that of the batch");
    int64_t batch = fi__dim(cache, 0), room = fi__dim(cache, axis), length = fi__dim(update, axis);
    fi__shape expected = cache->shape;
    expected.dims[axis] = FI__MIN(length, room);
    fi__require_sizes(call, 1, update, rank, expected.dims);

    fi__value at = fi__iota_along(g, FI_I64, length, 2, 3);
    if (call->in[2]) at = fi__add(g, at, fi__batch_positions(g, call, 2, 3));
    if (fi__attribute_is(call, "mode", "circular"))
        at = fi__with_scalar(g, FI__REM, at, (double)room);
    int64_t lines[] = {batch, fi__span(&cache->shape, 1, axis), room};
    int64_t width = fi__span(&cache->shape, axis + 1, rank);
    int64_t old_rows[] = {batch * lines[1] * room, width},
            new_rows[] = {batch * lines[1] * length, width};
    /* Gathering each row's own number checks the positions. */
    fi__value numbers =
        fi__reshape_to(g, fi__iota(g, fi__index_type(old_rows[0]), old_rows[0]), 3, lines);
    fi__value rows = fi__along(g, fi__gather(g, numbers, at, 2), 0, 2);
    fi__value y = fi__scatter(g, FI__REPLACE, fi__reshape_to(g, cache, 2, old_rows), rows,
                              fi__reshape_to(g, update, 2, new_rows));
    return fi__reshape(g, y, &cache->shape);
}

/* `x` after the `count` elements of the past, or as many zeros. */
static fi__value fi__after_past(fi__graph *g, fi__value past, fi__value x, int64_t count) {
    const int64_t before[] = {0, 0, count}, after[] = {0, 0, 0};
    const fi__value pieces[] = {past, x};
    return past ? fi__concat(g, pieces, 2, 2)
                : fi__pad(g, x, before, after, fi__scalar(g, x->type, 0));
}

/* A sum over a view, since a CONV would want the channels last. */
static fi__value fi__import_causal_conv(fi__graph *g, const fi__onnx_call *call) {
    static const int taps_first[] = {2, 1, 0};
    fi__value x = call->in[0], filter = call->in[1], past = call->in[3];
    FI__REQUIRE(call, fi__is_float(x->type) && fi__rank(x) == 3,
                "its input is %s of %s, not sequences of floats", fi_type_name(x->type),
                fi__shape_text(g->job, &x->shape));
    int64_t taps = FI__MAX(fi__dim(filter, 2), 1), length = fi__dim(x, 2);
    int64_t depthwise[] = {fi__dim(x, 1), 1, taps},
            state[] = {fi__dim(x, 0), fi__dim(x, 1), taps - 1};
    fi__require_sizes(call, 1, filter, 3, depthwise);
    if (past) fi__require_sizes(call, 3, past, 3, state);
    /* From the tail alone, so that the whole sequence has one reader and is never copied. */
    int64_t kept = FI__MIN(length, taps - 1);
    fi__value tail = fi__after_past(g, past, fi__slice(g, x, 2, length - kept, kept, 1), taps - 1);
    call->out[1] = fi__slice(g, tail, 2, kept, taps - 1, 1);

    fi__value joined = fi__after_past(g, past, x, taps - 1);
    int64_t dims[] = {taps, fi__dim(x, 0), fi__dim(x, 1), length},
            upright[] = {taps, 1, dims[2], 1};
    fi__shape shape = fi__make_shape(g->job, 4, dims);
    fi__view_rule windows = {FI__ZERO, {1, 1, 1, 1}, {2, 0, 1, 2}};
    filter = fi__reshape_to(g, fi__transpose(g, filter, taps_first), 4, upright);
    fi__value terms =
        fi__mul(g, fi__widened(g, fi__view(g, joined, &shape, &windows)), fi__widened(g, filter));
    fi__value y = fi__cast(g, fi__reduce_leading(g, FI__ADD, terms, 1), x->type);
    y = fi__add_channel_bias(g, call, y, call->in[2]);
    if (!fi__attribute_is(call, "activation", "silu") &&
        !fi__attribute_is(call, "activation", "swish"))
        return y;
    y = fi__widened(g, y);
    return fi__cast(g, fi__mul(g, y, fi__unary(g, FI__SIGMOID, y)), x->type);
}

const fi__operator *fi__transformer_operators(int *count) {
    static const fi__operator rows[] = {
        {"Attention", fi__import_attention, 0, 23, 3, 7, 4, 0,
         "is_causal=0|1 q_num_heads:size kv_num_heads:size scale:float softcap:float "
         "softmax_precision=1|10|11|16 qk_matmul_output_mode=0|1|2|3 left_window_size:int "
         "right_window_size:int"},
        {"RotaryEmbedding", fi__import_rotary_embedding, 0, 23, 3, 4, 1, 0,
         "interleaved=0|1 num_heads:int rotary_embedding_dim:int"},
        {"TensorScatter", fi__import_tensor_scatter, 0, 24, 2, 3, 1, 0,
         "axis:int mode=linear|circular"},
        {"CausalConvWithState", fi__import_causal_conv, 0, 27, 2, 4, 2, 0,
         "activation=none|silu|swish"},
        {"LinearAttention", fi__import_linear_attention, 0, 27, 3, 6, 2, 0,
         "!q_num_heads:size !kv_num_heads:size scale:float chunk_size:int "
         "update_rule=linear|gated|delta|gated_delta"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/windows.c"
/* Convolution and pooling: operators that slide a window over the axes after batch and channel. */




/* ---- Geometry ---- */

/* Element `index` of an attribute that holds `count` of them. */
static int64_t fi__listed_size(const fi__onnx_call *call, const char *name, int index, int count,
                               int64_t fallback) {
    fi__integers list = fi__ints_attribute(call, name);
    FI__REQUIRE(call, !list.count || list.count == count, "\"%s\" has %d entries, not %d", name,
                list.count, count);
    return list.count ? list.items[index] : fallback;
}

static bool fi__pads_to_same(const fi__onnx_call *call) {
    return fi__attribute_is(call, "auto_pad", "SAME_UPPER") ||
           fi__attribute_is(call, "auto_pad", "SAME_LOWER");
}

static void fi__share_padding(const fi__onnx_call *call, fi__sliding *s, int i, int64_t total) {
    total = FI__MAX(total, 0);
    s->rule.pad[i] = (total + !fi__attribute_is(call, "auto_pad", "SAME_UPPER")) / 2;
    s->pad_end[i] = total - s->rule.pad[i];
}

/* All but the extents. `filter` is NULL for a pooling. */
static fi__sliding fi__read_sliding(const fi__onnx_call *call, const fi__shape *image,
                                    const fi__shape *filter) {
    fi__sliding s = FI__ZERO;
    int spatial = s.spatial = image->rank - 2;
    FI__REQUIRE(call, spatial > 0, "its input is %s, which has no spatial axis",
                fi__shape_text(call->job, image));
    if (spatial > FI__MAX_SPATIAL)
        fi__fail(call->job, FI_ERROR_UNSUPPORTED, "it has more than %d spatial axes",
                 FI__MAX_SPATIAL);
    s.rule.groups = fi__int_attribute(call, "group", 1);
    bool is_automatic = fi__pads_to_same(call) || fi__attribute_is(call, "auto_pad", "VALID");
    for (int i = 0; i < spatial; i++) {
        int64_t in_filter = filter ? filter->dims[2 + i] : 0;
        s.taps[i] = fi__listed_size(call, "kernel_shape", i, spatial, in_filter);
        FI__REQUIRE(call, s.taps[i] && (!filter || s.taps[i] == in_filter),
                    "the kernel's shape does not fit its input or its filter");
        s.rule.stride[i] = fi__listed_size(call, "strides", i, spatial, 1);
        s.rule.dilation[i] = fi__listed_size(call, "dilations", i, spatial, 1);
        s.reach[i] = fi__checked_product(call, s.taps[i] - 1, s.rule.dilation[i]) + 1;
        s.rule.pad[i] = fi__listed_size(call, "pads", i, 2 * spatial, 0);
        s.pad_end[i] = fi__listed_size(call, "pads", spatial + i, 2 * spatial, 0);
        FI__REQUIRE(call, !is_automatic || s.rule.pad[i] + s.pad_end[i] == 0,
                    "it has both \"pads\" and \"auto_pad\"");
    }
    return s;
}

fi__sliding fi__forward_sliding(const fi__onnx_call *call, const fi__shape *image,
                                const fi__shape *filter) {
    fi__sliding s = fi__read_sliding(call, image, filter);
    bool rounds_up = fi__int_attribute(call, "ceil_mode", 0) != 0;
    for (int i = 0; i < s.spatial; i++) {
        int64_t size = image->dims[2 + i], stride = s.rule.stride[i];
        if (fi__pads_to_same(call))
            fi__share_padding(call, &s, i, fi__round_up(size, stride) - stride + s.reach[i] - size);
        int64_t padded = s.rule.pad[i] + size + s.pad_end[i];
        int64_t travel = padded - s.reach[i] + (rounds_up ? stride - 1 : 0);
        FI__REQUIRE(call, travel >= 0,
                    "a window of %lld does not fit axis %d, of %lld with padding",
                    (long long)s.reach[i], 2 + i, (long long)padded);
        s.extents[i] = travel / stride + 1;
        /* Rounding up adds no window that would start past the input. */
        if (rounds_up && (s.extents[i] - 1) * stride >= s.rule.pad[i] + size) s.extents[i]--;
    }
    return s;
}

static fi__sliding fi__transposed_sliding(const fi__onnx_call *call, const fi__shape *filter) {
    fi__sliding s = fi__read_sliding(call, &call->in[0]->shape, filter);
    s.rule.transposed = true;
    /* Some exporters put the batch and the channels before the spatial sizes. */
    int listed = fi__ints_attribute(call, "output_shape").count;
    int skipped = listed == s.spatial + 2 ? 2 : 0;
    for (int i = 0; i < s.spatial; i++) {
        int64_t spread = fi__checked_product(call, fi__dim(call->in[0], 2 + i), s.rule.stride[i]);
        int64_t full = spread - s.rule.stride[i] + s.reach[i] +
                       fi__listed_size(call, "output_padding", i, s.spatial, 0);
        int64_t wanted =
            fi__listed_size(call, "output_shape", skipped + i, skipped + s.spatial, spread);
        if (listed || fi__pads_to_same(call)) fi__share_padding(call, &s, i, full - wanted);
        s.extents[i] = listed ? wanted : full - s.rule.pad[i] - s.pad_end[i];
    }
    return s;
}

/* ---- Convolution ---- */

fi__value fi__add_channel_bias(fi__graph *g, const fi__onnx_call *call, fi__value y,
                               fi__value bias) {
    if (!bias) return y;
    FI__REQUIRE(call, fi__count(bias) == fi__dim(y, 1), "a bias of %s does not fit %lld channels",
                fi__shape_text(g->job, &bias->shape), (long long)fi__dim(y, 1));
    return fi__add(g, y, fi__along(g, bias, 1, fi__rank(y)));
}

/* The variant is true for ConvTranspose. */
static fi__value fi__import_conv(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], filter = call->in[1];
    fi__sliding s = call->variant ? fi__transposed_sliding(call, &filter->shape)
                                  : fi__forward_sliding(call, &x->shape, &filter->shape);
    return fi__add_channel_bias(g, call, fi__conv(g, x, filter, &s.rule, s.extents), call->in[2]);
}

/* ---- Pooling ---- */

static unsigned fi__tap_axes(const fi__sliding *s) {
    return fi__axes_from(2 + s->spatial, 2 + 2 * s->spatial);
}

/* Padded with what `op` ignores. */
static fi__value fi__pool_windows(fi__graph *g, const fi__sliding *s, fi__op op, fi__value x) {
    fi__value fill = fi__number_value(g, x->type, fi__reduce_identity(op, x->type));
    return fi__windows(g, x, &s->rule, s->extents, s->taps, fill);
}

static fi__value fi__pool(fi__graph *g, const fi__sliding *s, fi__op op, fi__value x) {
    fi__value pooled = fi__reduce(g, op, fi__pool_windows(g, s, op, x), fi__tap_axes(s));
    return fi__drop_axes(g, pooled, fi__tap_axes(s));
}

/* The index in the whole input of the first maximum of each window. */
static fi__value fi__peak_indices(fi__graph *g, const fi__sliding *s, fi__value x) {
    fi__value values = fi__pool_windows(g, s, FI__MAX, x);
    fi__value indices = fi__reshape(g, fi__iota(g, FI_I64, fi__count(x)), &x->shape);
    fi__value is_peak =
        fi__binary(g, FI__EQUAL, values, fi__reduce(g, FI__MAX, values, fi__tap_axes(s)));
    is_peak = fi__binary(g, FI__OR, is_peak, fi__is_nan(g, values));
    fi__value candidates = fi__where(g, is_peak, fi__pool_windows(g, s, FI__MIN, indices),
                                     fi__scalar(g, FI_I64, (double)fi__count(x)));
    return fi__drop_axes(g, fi__reduce(g, FI__MIN, candidates, fi__tap_axes(s)), fi__tap_axes(s));
}

/* Indices into `x` as they would be with its spatial axes in reverse order. */
static fi__value fi__column_major(fi__graph *g, fi__value x, fi__value indices) {
    fi__shape reversed = x->shape;
    int order[FI_MAX_RANK] = {0, 1};
    for (int axis = 2; axis < fi__rank(x); axis++) {
        order[axis] = fi__rank(x) + 1 - axis;
        reversed.dims[axis] = fi__dim(x, order[axis]);
    }
    fi__value table = fi__reshape(g, fi__iota(g, FI_I64, fi__count(x)), &reversed);
    table = fi__along(g, fi__transpose(g, table, order), 0, fi__rank(x));
    return fi__gather(g, table, fi__with_scalar(g, FI__MIN, indices, (double)fi__count(x) - 1), 0);
}

static fi__value fi__import_max_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__sliding s = fi__forward_sliding(call, &call->in[0]->shape, NULL);
    fi__value y = fi__pool(g, &s, FI__MAX, call->in[0]);
    if (call->output_count == 1) return y;
    call->out[1] = fi__peak_indices(g, &s, call->in[0]);
    if (fi__int_attribute(call, "storage_order", 0))
        call->out[1] = fi__column_major(g, call->in[0], call->out[1]);
    return y;
}

/* How many taps, `dilation` apart, lie in a stretch of `length`, which may be negative. */
static fi__value fi__taps_within(fi__graph *g, fi__value length, int64_t dilation) {
    length = fi__with_scalar(g, FI__MAX, length, 0);
    return fi__over(g, fi__plus(g, length, (double)dilation - 1), (double)dilation);
}

/* How many taps of each window count, along spatial axis `i`. NULL if they all do. */
static fi__value fi__counted_taps(fi__graph *g, const fi__onnx_call *call, const fi__sliding *s,
                                  int i) {
    /* The stretch that counts, measured from the start of the padding. */
    int64_t begin = s->rule.pad[i], end = begin + fi__dim(call->in[0], 2 + i);
    if (fi__int_attribute(call, "count_include_pad", 0)) begin = 0, end += s->pad_end[i];
    int64_t stride = s->rule.stride[i], dilation = s->rule.dilation[i];
    if (!begin && (s->extents[i] - 1) * stride + s->reach[i] <= end) return NULL;
    fi_type type = fi__index_type(end + s->pad_end[i] + stride + dilation + s->reach[i]);
    fi__value window = fi__iota_along(g, type, s->extents[i], 2 + i, 2 + s->spatial);
    fi__value start = fi__times(g, window, (double)stride);
    fi__value early = fi__sub(g, fi__scalar(g, type, (double)begin), start);
    fi__value late = fi__plus(g, start, (double)(s->reach[i] - end));
    fi__value lost =
        fi__add(g, fi__taps_within(g, early, dilation), fi__taps_within(g, late, dilation));
    return fi__sub(g, fi__scalar(g, type, (double)s->taps[i]), lost);
}

static fi__value fi__import_average_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__sliding s = fi__forward_sliding(call, &call->in[0]->shape, NULL);
    fi__value sum = fi__pool(g, &s, FI__ADD, fi__widened(g, call->in[0])), varying = NULL;
    double uniform = 1;
    for (int i = 0; i < s.spatial; i++) {
        fi__value counted = fi__counted_taps(g, call, &s, i);
        if (!counted) {
            uniform *= (double)s.taps[i];
            continue;
        }
        /* A window that holds only padding gives 0. */
        counted = fi__cast(g, fi__with_scalar(g, FI__MAX, counted, 1), sum->type);
        varying = varying ? fi__mul(g, varying, counted) : counted;
    }
    fi__value y =
        varying ? fi__div(g, sum, fi__times(g, varying, uniform)) : fi__over(g, sum, uniform);
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_lp_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__sliding s = fi__forward_sliding(call, &call->in[0]->shape, NULL);
    fi__value windows = fi__pool_windows(g, &s, FI__ADD, fi__widened(g, call->in[0]));
    fi__value y =
        fi__lp_norm(g, windows, fi__tap_axes(&s), (double)fi__int_attribute(call, "p", 2));
    return fi__cast(g, fi__drop_axes(g, y, fi__tap_axes(&s)), call->in[0]->type);
}

static unsigned fi__spatial_axes(fi__value x) { return fi__axes_from(0, fi__rank(x)) & ~3u; }

static fi__value fi__import_global_max_pool(fi__graph *g, const fi__onnx_call *call) {
    return fi__reduce(g, FI__MAX, call->in[0], fi__spatial_axes(call->in[0]));
}

static fi__value fi__import_global_average_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    return fi__cast(g, fi__mean_over(g, fi__widened(g, x), fi__spatial_axes(x)), x->type);
}

static fi__value fi__import_global_lp_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    double p = (double)fi__int_attribute(call, "p", 2);
    return fi__cast(g, fi__lp_norm(g, fi__widened(g, x), fi__spatial_axes(x), p), x->type);
}

/* ---- From windows back to an image ---- */

/* Indices count in the whole result, even with "output_shape", as MaxPool made them. */
static fi__value fi__import_max_unpool(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], indices = call->in[1];
    FI__REQUIRE(call, indices->type == FI_I64 && fi__same_shape(&indices->shape, &x->shape),
                "its indices must be int64, of %s", fi__shape_text(g->job, &x->shape));
    fi__sliding s = fi__transposed_sliding(call, NULL);
    fi__integers listed = fi__known_integers(call, 2, "output_shape");
    FI__REQUIRE(call, !listed.items || listed.count == fi__rank(x),
                "\"output_shape\" has %d entries, not %d", listed.count, fi__rank(x));
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        int64_t implied = axis < 2 ? fi__dim(x, axis) : s.extents[axis - 2];
        fi__append_dim(g->job, &shape, listed.items ? listed.items[axis] : implied);
    }
    FI__REQUIRE(call, fi__elements(&shape) || !fi__count(x), "its result is empty");
    fi__depend_on_shape(g, call, x);
    fi__shape column = {2, {fi__elements(&shape), 1}};
    fi__value zeros = fi__broadcast(g, fi__scalar(g, x->type, 0), &column);
    return fi__reshape(
        g, fi__scatter(g, FI__REPLACE, zeros, fi__along(g, indices, 0, 2), fi__along(g, x, 0, 2)),
        &shape);
}

/* The taps, and their windows, that may meet each pixel of one axis. */
typedef struct fi__meetings {
    fi__value taps, windows, is_real;
} fi__meetings;

/* Axis `i` runs over the meetings of the pixels `at`. */
static fi__meetings fi__find_meetings(fi__graph *g, const fi__sliding *s, int i, fi__value at) {
    double stride = (double)s->rule.stride[i], dilation = (double)s->rule.dilation[i];
    /* Without dilation, only every `stride`th tap can meet a given pixel. */
    int64_t step = dilation == 1 ? s->rule.stride[i] : 1;
    at = fi__plus(g, at, (double)s->rule.pad[i]);
    fi__value taps = fi__iota_along(g, at->type, fi__ceil_div(s->taps[i], step), i, fi__rank(at));
    if (step > 1)
        taps = fi__add(g, fi__times(g, taps, stride), fi__with_scalar(g, FI__REM, at, stride));
    fi__value windows = fi__over(g, fi__sub(g, at, fi__times(g, taps, dilation)), stride);
    fi__meetings m = {fi__with_scalar(g, FI__MIN, taps, (double)s->taps[i] - 1),
                      fi__clamp(g, windows, 0, (double)s->extents[i] - 1), NULL};
    fi__value met = fi__add(g, fi__times(g, m.windows, stride), fi__times(g, taps, dilation));
    m.is_real = fi__binary(g, FI__AND, fi__binary(g, FI__EQUAL, met, at),
                           fi__binary(g, FI__EQUAL, taps, m.taps));
    return m;
}

/* Each pixel gathers what falls on it, so that no two threads add to one place. */
static fi__value fi__sum_windows(fi__graph *g, const fi__sliding *s, fi__value x,
                                 const fi__shape *image) {
    int rank = s->spatial + image->rank;
    int64_t planes[] = {image->dims[0], image->dims[1], 1, 1, 1}, largest = 0;
    for (int i = 0; i < s->spatial; i++)
        largest += s->rule.pad[i] + image->dims[2 + i] + s->pad_end[i] + s->rule.stride[i];
    fi_type type = fi__index_type(FI__MAX(largest, fi__count(x)));
    fi__value tap = NULL, window = NULL, is_real = NULL;
    for (int i = 0; i < s->spatial; i++) {
        fi__value at = fi__iota_along(g, type, image->dims[2 + i], s->spatial + 2 + i, rank);
        fi__meetings m = fi__find_meetings(g, s, i, at);
        tap = i ? fi__add(g, fi__times(g, tap, (double)s->taps[i]), m.taps) : m.taps;
        window = i ? fi__add(g, fi__times(g, window, (double)s->extents[i]), m.windows) : m.windows;
        is_real = i ? fi__binary(g, FI__AND, is_real, m.is_real) : m.is_real;
    }
    planes[image->rank - 1] = fi__dim(x, 1) / image->dims[1] * fi__dim(x, 2);
    fi__value flat = fi__behind_axes(g, fi__reshape_to(g, x, image->rank, planes), s->spatial);
    fi__value index = fi__add(g, fi__times(g, tap, (double)fi__dim(x, 2)), window);
    fi__value terms = fi__zero_unless(g, is_real, fi__gather(g, flat, index, rank - 1));
    return fi__reduce_leading(g, x->type == FI_BOOL ? FI__MAX : FI__ADD, terms, s->spatial);
}

/* Behind a batch and a channel of size 1. */
static fi__shape fi__known_spatial_shape(const fi__onnx_call *call, int input, const char *name) {
    fi__integers sizes = fi__known_integers(call, input, name);
    fi__shape shape = {2, {1, 1}};
    for (int i = 0; i < sizes.count; i++) fi__append_dim(call->job, &shape, sizes.items[i]);
    return shape;
}

static fi__value fi__import_col2im(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__shape image = fi__known_spatial_shape(call, 1, "image_shape");
    fi__shape block = fi__known_spatial_shape(call, 2, "block_shape");
    FI__REQUIRE(call, block.rank == image.rank,
                "\"image_shape\" and \"block_shape\" differ in length");
    fi__sliding s = fi__forward_sliding(call, &image, &block);
    fi__shape windows = fi__make_shape(g->job, s.spatial, s.extents);
    FI__REQUIRE(call,
                fi__rank(x) == 3 && fi__dim(x, 1) % fi__elements(&block) == 0 &&
                    fi__dim(x, 2) == fi__elements(&windows),
                "an input of %s does not hold %lld blocks of %lld",
                fi__shape_text(g->job, &x->shape), (long long)fi__elements(&windows),
                (long long)fi__elements(&block));
    image.dims[0] = fi__dim(x, 0);
    image.dims[1] = fi__dim(x, 1) / fi__elements(&block);
    image = fi__make_shape(g->job, image.rank, image.dims);
    return fi__elements(&image) ? fi__sum_windows(g, &s, x, &image)
                                : fi__constant(g, x->type, &image, "");
}

#define FI__SLIDING_ATTRIBUTES                                                                     \
    "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations:sizes pads:margins strides:sizes "
#define FI__CONV_ATTRIBUTES FI__SLIDING_ATTRIBUTES "kernel_shape:sizes group:size"
#define FI__POOL_ATTRIBUTES FI__SLIDING_ATTRIBUTES "!kernel_shape:sizes ceil_mode=0|1"

const fi__operator *fi__window_operators(int *count) {
    static const fi__operator rows[] = {
        {"Conv", fi__import_conv, false, 1, 2, 3, 1, 0, FI__CONV_ATTRIBUTES},
        {"ConvTranspose", fi__import_conv, true, 1, 2, 3, 1, 0,
         FI__CONV_ATTRIBUTES " output_padding:margins output_shape:sizes"},
        {"MaxPool", fi__import_max_pool, 0, 1, 1, 1, 2, 0,
         FI__POOL_ATTRIBUTES " storage_order=0|1"},
        {"AveragePool", fi__import_average_pool, 0, 1, 1, 1, 1, 0,
         FI__POOL_ATTRIBUTES " count_include_pad=0|1"},
        {"LpPool", fi__import_lp_pool, 0, 2, 1, 1, 1, 0, FI__POOL_ATTRIBUTES " p:size"},
        {"GlobalMaxPool", fi__import_global_max_pool, 0, 1, 1, 1, 1, 0, ""},
        {"GlobalAveragePool", fi__import_global_average_pool, 0, 1, 1, 1, 1, 0, ""},
        {"GlobalLpPool", fi__import_global_lp_pool, 0, 2, 1, 1, 1, 0, "p:size"},
        {"MaxUnpool", fi__import_max_unpool, 0, 9, 2, 3, 1, FI__KNOWN(2),
         "!kernel_shape:sizes pads:margins strides:sizes"},
        {"Col2Im", fi__import_col2im, 0, 18, 3, 3, 1, FI__KNOWN(1) | FI__KNOWN(2),
         "dilations:sizes pads:margins strides:sizes"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/passes/attention.c"
/* Finds matmul, softmax, matmul by walking back from the second product. Whatever has the size of
   the scores must have no user outside that path, since it will never be stored. */
#line 1 "src/passes/passes.h"
/* From an imported graph to a schedule: which values are stored, in what type and layout, and which
   nodes run together. Each pass is linear in the size of the graph. */
#ifndef FI__PASSES_H
#define FI__PASSES_H



/* Tensors with channels last are padded to this many channels, which makes 16 bytes or more. */
#define FI__CHANNEL_ALIGNMENT 8

/* The most elements that one block keeps in registers while it goes over them several times. */
#define FI__LONGEST_HELD_ROW 32768

/* How a value lies in memory, if it is stored at all. */
typedef struct fi__placement {
    fi_type type;
    int inner;      /* the contiguous axis; the others follow in their own order */
    int slot;       /* the output slot that is its home, or -1 */
    fi__value host; /* the concatenation that is its home, or NULL */
    int64_t offset; /* along the axis of `host` */
    bool is_joined; /* a concatenation that its pieces fill in place */
} fi__placement;

/* Nodes that run together: a convolution, a matmul or some reductions of the same rows, and the
   maps and views around that. What it stores is computed in step with the anchor's result or, for
   reductions, their input. A joined concatenation is a group too, which copies in the pieces that
   live elsewhere. */
typedef struct fi__group {
    fi__value anchor;      /* NULL if it is all maps; of reductions, any one of those rows */
    fi__values reductions; /* the last first */
    fi__values stores;     /* the last first */
    int size;
} fi__group;

typedef struct fi__schedule {
    fi__graph *graph;
    fi_precision precision;
    const int *uses;             /* by node id */
    fi__placement *placements;   /* by node id */
    FI__ARRAY(fi__group) groups; /* in running order */
} fi__schedule;

/* `capability` is the GPU's, such as 90. */
FI__LIB fi__schedule fi__run_passes(fi__graph *graph, fi_precision precision, int capability);

static inline bool fi__is_anchor(fi__value x) {
    return fi__is_matrix_work(x) || x->primitive == FI__REDUCE;
}
/* Work that has kernels of its own, with nothing fused after it. */
static inline bool fi__stands_alone(fi__value x) {
    return x->primitive == FI__RECURRENCE || x->primitive == FI__ATTENTION || x->primitive == FI__SCAN ||
           x->primitive == FI__SCATTER || x->primitive == FI__ORDER || x->primitive == FI__SUPPRESS;
}
/* How many of its first inputs the tensor cores read. */
static inline int fi__matrix_operands(fi__value x) {
    return x->primitive == FI__ATTENTION ? 3 : fi__is_matrix_work(x) ? 2 : 0;
}
static inline bool fi__reads_in_step(fi__value node, fi__value input) {
    return (node->primitive == FI__MAP || node->primitive == FI__RESHAPE) &&
           fi__count(input) == fi__count(node);
}
static inline fi__value fi__view_base(fi__value x) {
    while (fi__is_view(x)) x = x->inputs[0];
    return x;
}
static inline bool fi__is_channels_last(int rank, int inner) { return rank > 2 && inner == 1; }

/* ---- Passes that rewrite the graph ---- */

typedef struct fi__rewriter {
    fi__graph *g;
    const fi__graph *old;
    fi__value original; /* in `old`, of the node at hand */
    fi__ints uses;      /* by node id in `g` */
    fi__ints inners;    /* the same; see fi__inner_so_far */
    fi__table notes;    /* for the rule */
} fi__rewriter;

/* Given a node whose inputs are already rewritten, returns it or an equal value. */
typedef fi__value fi__rule(fi__rewriter *r, fi__value node);

/* A new graph without the dead nodes, in which `rule` has seen each of the others. */
FI__LIB fi__graph *fi__rewrite(const fi__graph *old, fi__rule *rule);
FI__LIB bool fi__has_one_use(const fi__rewriter *r, fi__value node);

/* The contiguous axis that the layout pass is likely to choose. */
FI__LIB int fi__inner_so_far(fi__rewriter *r, fi__value node);

/* Matrices that equal sides[0] where column - row is at most `diagonal`, and elsewhere sides[1]. */
typedef struct fi__diagonal_split {
    fi__value sides[2];
    int64_t diagonal;
    const fi__origin *origin; /* of the nodes that were taken apart */
} fi__diagonal_split;

FI__LIB bool fi__split_at_diagonal(fi__graph *g, fi__value x, fi__diagonal_split *split);

FI__LIB fi__value fi__fold(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__recognize_attention(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__split_gates(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__merge_projections(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__split_image_norm(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__remove_strides(fi__rewriter *r, fi__value node);
FI__LIB fi__value fi__split_long_reduction(fi__rewriter *r, fi__value node);

/* ---- Passes that fill in the schedule ---- */

FI__LIB void fi__choose_precision(fi__schedule *s);
FI__LIB void fi__choose_layout(fi__schedule *s);
FI__LIB void fi__join_in_place(fi__schedule *s);
FI__LIB void fi__fuse(fi__schedule *s);

/* The type in which matrix work reads operands of `type`. */
FI__LIB fi_type fi__operand_type(fi_precision precision, fi_type type);

#endif
#line 4 "src/passes/attention.c"

#include <float.h>
#include <math.h>

enum {
    FI__WIDEST_HEAD = 256, /* the sums of wider ones do not fit in registers */
    FI__LONGEST_WALK = 12  /* keeps the pass linear */
};

/* A bias or a mask, and the shape that the scores had when they met it. */
typedef struct fi__score_mask {
    fi__value value;
    fi__shape scores;
} fi__score_mask;

typedef struct fi__attention_match {
    fi__rewriter *r;
    fi__graph *g;
    const fi__origin *origin; /* of all that is absorbed */
    fi__attention_rule rule;
    fi__value inputs[FI__MOST_ATTENTION_INPUTS];
    int64_t heads, queries, keys;
    fi__value path[FI__LONGEST_WALK + 1]; /* from the softmax's input to the first product */
    fi__score_mask bias, mask;
    fi__value row_scaling; /* of the bare scores, which moves to the queries */
} fi__attention_match;

static int64_t fi__common_divisor(int64_t a, int64_t b) {
    return b ? fi__common_divisor(b, a % b) : a;
}

/* Whether `x` has no more users than the `uses` that the match accounts for. */
static bool fi__absorb(fi__attention_match *m, fi__value x, int uses) {
    m->origin = fi__join_origins(m->g->job, m->origin, x->origin);
    return x->id >= m->r->uses.count || m->r->uses.items[x->id] <= uses;
}

static bool fi__is_float_cast(fi__value x) {
    return fi__is_map(x, FI__CAST) && fi__is_float(x->type) && fi__is_float(x->inputs[0]->type);
}

/* If `x` is a tensor times a positive number, that tensor. */
static fi__value fi__match_scaling(fi__value x, double *factor) {
    bool divides = fi__is_map(x, FI__DIV);
    for (int side = 0; side < (divides ? 1 : fi__is_map(x, FI__MUL) ? 2 : 0); side++) {
        fi__number number;
        if (!fi__is_uniform(x->inputs[1 - side], &number) ||
            fi__count(x->inputs[side]) != fi__count(x) || !(number.real > 0) || isinf(number.real))
            continue;
        *factor = divides ? 1 / number.real : number.real;
        return x->inputs[side];
    }
    return NULL;
}

/* `view` of another tensor of the same shape. */
static fi__value fi__same_view_of(fi__graph *g, fi__value view, fi__value x) {
    return view->primitive == FI__VIEW ? fi__view(g, x, &view->shape, &view->as.view)
                                       : fi__reshape(g, x, &view->shape);
}

/* ---- The softmax ---- */

/* The value under reshapes and casts. `uses` are those expected of the uppermost, and are updated.
 */
static fi__value fi__skip_conversions(fi__attention_match *m, fi__value x, int *uses) {
    for (; (x->primitive == FI__RESHAPE || fi__is_float_cast(x)) && fi__absorb(m, x, *uses);
         x = x->inputs[0])
        *uses = 1;
    return x;
}

/* Whether `x` is Where(IsNaN(p), 0, p). */
static bool fi__match_nan_guard(fi__attention_match *m, fi__value x) {
    if (!fi__is_map(x, FI__WHERE) || !fi__is_filled_with(x->inputs[1], 0) ||
        !fi__is_map(x->inputs[0], FI__NOT))
        return false;
    fi__value p = x->inputs[2], is_nan = x->inputs[0], is_number = is_nan->inputs[0];
    return fi__is_map(is_number, FI__EQUAL) && is_number->inputs[0] == p &&
           is_number->inputs[1] == p && fi__count(p) == fi__count(x) && fi__absorb(m, x, 1) &&
           fi__absorb(m, is_nan, 1) && fi__absorb(m, is_number, 1);
}

/* Whether `statistic` is `op` over the keys of `x`, perhaps computed in a wider type. */
static bool fi__match_row_statistic(fi__attention_match *m, fi__value statistic, fi__op op,
                                    fi__value x) {
    int uses = 1, last = fi__rank(x) - 1;
    if (fi__dim(x, last) != m->keys || fi__dim(statistic, last) != 1) return false;
    fi__shape rows = x->shape;
    rows.dims[last] = 1;
    fi__value reduce = fi__skip_conversions(m, statistic, &uses);
    return fi__same_shape(&statistic->shape, &rows) && reduce->primitive == FI__REDUCE &&
           reduce->as.reduce.op == op && reduce->as.reduce.axes == 1u << last &&
           fi__rank(reduce) == fi__rank(x) && fi__absorb(m, reduce, 1) &&
           fi__skip_conversions(m, reduce->inputs[0], &uses) == x;
}

/* If `x` is exponentials divided by their sum, those. */
static fi__value fi__match_normalization(fi__attention_match *m, fi__value x) {
    if (fi__is_map(x, FI__DIV) && fi__is_map(x->inputs[0], FI__EXP))
        return fi__match_row_statistic(m, x->inputs[1], FI__ADD, x->inputs[0]) ? x->inputs[0]
                                                                               : NULL;
    if (!fi__is_map(x, FI__MUL)) return NULL;
    int side = fi__is_map(x->inputs[1], FI__EXP);
    fi__value weights = x->inputs[side], inverse = x->inputs[1 - side];
    bool matches = fi__is_map(weights, FI__EXP) && fi__is_map(inverse, FI__DIV) &&
                   fi__is_filled_with(inverse->inputs[0], 1) &&
                   fi__count(weights) == fi__count(x) && fi__absorb(m, inverse, 1) &&
                   fi__match_row_statistic(m, inverse->inputs[1], FI__ADD, weights);
    return matches ? weights : NULL;
}

/* The scores, if `x` is their softmax. `uses` is how often that reads them. */
static fi__value fi__match_softmax(fi__attention_match *m, fi__value x, int *uses) {
    *uses = 1;
    x = fi__skip_conversions(m, x, uses);
    if (fi__match_nan_guard(m, x)) {
        m->rule.zeroes_nan_rows = true;
        *uses = 3;
        x = fi__skip_conversions(m, x->inputs[2], uses);
    }
    fi__value weights = fi__match_normalization(m, x);
    if (!weights || !fi__absorb(m, x, *uses) || !fi__absorb(m, weights, 2)) return NULL;
    x = weights->inputs[0];
    bool is_shifted = fi__is_map(x, FI__SUB) && fi__absorb(m, x, 1) &&
                      fi__match_row_statistic(m, x->inputs[1], FI__MAX, x->inputs[0]);
    *uses = 1 + is_shifted;
    return is_shifted ? x->inputs[0] : x;
}

/* ---- From the softmax back to the first product ---- */

/* If `x` multiplies or divides whole rows by a tensor, that tensor. */
static fi__value fi__row_factor(fi__value x) {
    for (int side = fi__is_map(x, FI__MUL) ? 0 : fi__is_map(x, FI__DIV) ? 1 : 2; side < 2; side++)
        if (fi__rank(x) && fi__dim(x->inputs[side], fi__rank(x) - 1) == 1 &&
            fi__dim(x, fi__rank(x) - 1) > 1)
            return x->inputs[side];
    return NULL;
}

static bool fi__may_carry_scores(fi__value x, int input) {
    double factor;
    fi__number fill;
    if (fi__count(x->inputs[input]) != fi__count(x)) return false;
    if (fi__is_map(x, FI__WHERE)) return input && fi__is_uniform(x->inputs[3 - input], &fill);
    return x->primitive == FI__RESHAPE || fi__is_float_cast(x) || fi__is_map(x, FI__ADD) ||
           (fi__is_map(x, FI__SUB) && !input) ||
           fi__match_scaling(x, &factor) == x->inputs[input] || fi__row_factor(x);
}

/* Fills in the path from `step` on, and returns the product that ends it. */
static fi__value fi__trace_scores(fi__attention_match *m, fi__value x, int uses, int step) {
    const fi__origin *before = m->origin;
    m->path[step] = x;
    if (fi__absorb(m, x, uses)) {
        if (x->primitive == FI__MATMUL && fi__dim(x, 2) == m->keys) return x;
        for (int i = 0; step < FI__LONGEST_WALK && i < x->input_count; i++) {
            fi__value product =
                fi__may_carry_scores(x, i) ? fi__trace_scores(m, x->inputs[i], 1, step + 1) : NULL;
            if (product) return product;
        }
    }
    m->origin = before;
    return NULL;
}

/* The mask in a form that broadcasts to `scores`. */
static fi__value fi__mask_for(fi__graph *g, const fi__score_mask *mask, const fi__shape *scores) {
    if (fi__same_shape(&mask->scores, scores)) return mask->value;
    return fi__reshape(g, fi__broadcast(g, mask->value, &mask->scores), scores);
}

static void fi__join_mask(fi__graph *g, fi__score_mask *mask, fi__op op, fi__value x,
                          const fi__shape *scores) {
    mask->value = mask->value ? fi__binary(g, op, fi__mask_for(g, mask, scores), x) : x;
    mask->scores = *scores;
}

static void fi__take_bias(fi__attention_match *m, fi__value sum, fi__value scores) {
    fi__graph *g = m->g;
    fi__value x = sum->inputs[sum->inputs[0] == scores];
    double factor = fi__is_map(sum, FI__SUB) ? -m->rule.scale : m->rule.scale;
    if (factor != 1 || m->bias.value) x = fi__cast(g, x, FI_F32);
    if (factor != 1) x = fi__mul(g, x, fi__scalar(g, FI_F32, factor));
    if (!m->bias.value) {
        m->rule.fills_last = m->mask.value != NULL;
    } else {
        m->bias.value = fi__cast(g, m->bias.value, FI_F32);
        /* Of biases on both sides of a mask, the earlier must not reach the fill. */
        if (m->mask.value && !m->rule.fills_last) {
            fi__value mask = fi__mask_for(g, &m->mask, &sum->shape),
                      zero = fi__scalar(g, FI_F32, 0);
            x = m->rule.fills_where ? fi__where(g, mask, zero, x) : fi__where(g, mask, x, zero);
        }
    }
    fi__join_mask(g, &m->bias, FI__ADD, x, &sum->shape);
}

/* Masks can be joined only if they give the same score. */
static bool fi__take_mask(fi__attention_match *m, fi__value where, fi__value scores,
                          bool follows_bias) {
    bool fills_where = where->inputs[2] == scores;
    fi__value x = where->inputs[0];
    fi__number fill = {0};
    fi__is_uniform(where->inputs[fills_where ? 1 : 2], &fill);
    fill.real *= m->rule.scale;
    if (fabs(fill.real) > FLT_MAX) fill.real *= INFINITY;
    for (; fi__is_map(x, FI__NOT); x = x->inputs[0]) {
        m->origin = fi__join_origins(m->g->job, m->origin, x->origin);
        fills_where = !fills_where;
    }
    if (!m->mask.value) m->rule.fill = fill.real, m->rule.fills_where = fills_where;
    else if (fill.real != m->rule.fill || (follows_bias && !isinf(fill.real))) return false;
    if (fills_where != m->rule.fills_where) x = fi__unary(m->g, FI__NOT, x);
    fi__join_mask(m->g, &m->mask, m->rule.fills_where ? FI__OR : FI__AND, x, &where->shape);
    return true;
}

static bool fi__take_path(fi__attention_match *m) {
    bool has_inner_bias = false;
    for (const fi__value *step = m->path; (*step)->primitive != FI__MATMUL; step++) {
        double factor = 1;
        m->g->origin = (*step)->origin;
        if (m->row_scaling && !fi__is_view(*step) && !fi__is_float_cast(*step) &&
            !fi__match_scaling(*step, &factor))
            return false;
        if (!fi__match_scaling(*step, &factor) && fi__row_factor(*step)) m->row_scaling = *step;
        if (m->row_scaling == *step && fi__dim(*step, fi__rank(*step) - 1) != m->keys) return false;
        m->rule.scale *= factor;
        if (fi__is_map(*step, FI__WHERE) && !fi__take_mask(m, step[0], step[1], has_inner_bias))
            return false;
        if (!fi__is_map(*step, FI__ADD) && !fi__is_map(*step, FI__SUB)) continue;
        fi__take_bias(m, step[0], step[1]);
        has_inner_bias = m->mask.value != NULL;
    }
    return true;
}

/* ---- Inputs ---- */

/* Elements `stride` apart in `x` are equal in aligned runs of some length that divides `extent`. */
static int64_t fi__repeats(fi__value x, int64_t stride, int64_t extent, int depth) {
    if (fi__count(fi__view_base(x)) == 1) return extent;
    while (x->primitive == FI__RESHAPE) x = x->inputs[0];
    int axis = 0;
    while (axis < fi__rank(x) && fi__span(&x->shape, axis + 1, fi__rank(x)) != stride) axis++;
    if (axis == fi__rank(x) || depth > FI__LONGEST_WALK) return 1;
    extent = fi__common_divisor(extent, fi__dim(x, axis));
    if (x->primitive == FI__VIEW) {
        fi__value input = x->inputs[0];
        int source = x->as.view.source[axis];
        if (!x->as.view.step[axis]) return extent;
        if (fi__dim(input, source) != fi__dim(x, axis)) return 1;
        return fi__repeats(input, fi__span(&input->shape, source + 1, fi__rank(input)), extent,
                           depth + 1);
    }
    if (x->primitive != FI__MAP) return 1;
    for (int i = 0; i < x->input_count && extent > 1; i++) {
        fi__value input = x->inputs[i];
        if (fi__dim(input, axis) == 1) continue;
        extent =
            fi__repeats(input, fi__span(&input->shape, axis + 1, fi__rank(x)), extent, depth + 2);
    }
    return extent;
}

static int64_t fi__repeats_along(fi__value x, int axis) {
    return fi__repeats(x, fi__span(&x->shape, axis + 1, fi__rank(x)), fi__dim(x, axis), 0);
}

/* Keeps one of each run of equal matrices, such as Expand makes for grouped queries. */
static void fi__set_attention_input(fi__attention_match *m, int input, fi__value x,
                                    int64_t sharing) {
    int64_t repeats = input == FI__QUERIES ? 1 : fi__repeats_along(x, 0);
    m->inputs[input] = fi__slice(m->g, x, 0, 0, fi__dim(x, 0) / repeats, repeats);
    m->rule.sharing[input] = sharing * repeats;
}

/* `x` without a cast that widens it and, if `takes_scales`, the scales among its views. Those go to
   the rule, unless the operand may need them to fit 16 bits. */
static fi__value fi__bare_operand(fi__attention_match *m, fi__value x, bool takes_scales,
                                  int depth) {
    double factor = 1;
    fi__value input = takes_scales ? fi__match_scaling(x, &factor) : NULL;
    bool widens = fi__is_float_cast(x) && fi__is_half(x->inputs[0]->type) && x->type == FI_F32;
    if (fi__is_view(x) || widens) input = x->inputs[0];
    if (!input || factor < 1.0 / FI__WIDEST_HEAD || depth > FI__LONGEST_WALK ||
        !fi__has_one_use(m->r, x))
        return x;
    fi__absorb(m, x, 1);
    m->rule.scale *= factor;
    input = fi__bare_operand(m, input, takes_scales, depth + 1);
    return fi__is_view(x) ? fi__same_view_of(m->g, x, input) : input;
}

static void fi__take_operands(fi__attention_match *m, fi__value first, fi__value second) {
    static const int swapped[] = {0, 2, 1};
    fi__graph *g = m->g;
    int64_t dims[] = {m->heads, m->queries, fi__dim(first->inputs[0], 2)};
    fi__value operands[] = {
        fi__reshape_to(g, fi__bare_operand(m, first->inputs[0], true, 0), 3, dims),
        fi__transpose(g, fi__bare_operand(m, first->inputs[1], true, 0), swapped),
        fi__bare_operand(m, second->inputs[1], false, 0)};
    if (m->row_scaling) {
        fi__value scaling = m->row_scaling, queries = operands[FI__QUERIES];
        fi__shape rows = scaling->shape;
        rows.dims[rows.rank - 1] = dims[2] = 1;
        fi__value factor =
            fi__reshape_to(g, fi__broadcast(g, fi__row_factor(scaling), &rows), 3, dims);
        operands[FI__QUERIES] =
            fi__cast(g, fi__binary(g, scaling->as.op, fi__cast(g, queries, factor->type), factor),
                     queries->type);
    }
    fi_type type = operands[0]->type;
    if (operands[1]->type != type || operands[2]->type != type) type = FI_F32;
    for (int i = 0; i < FI__COUNT(operands); i++)
        fi__set_attention_input(m, i, fi__cast(g, operands[i], type),
                                m->heads / fi__dim(operands[i], 0));
}

/* `map` of `x`, its first input, with the views of `x` taken afterwards. */
static fi__value fi__map_under_views(fi__graph *g, fi__value map, fi__value x) {
    if (fi__is_view(x)) return fi__same_view_of(g, x, fi__map_under_views(g, map, x->inputs[0]));
    g->shape_dependent = false;
    fi__number number;
    fi__value other = map->input_count > 1 && fi__is_uniform(map->inputs[1], &number)
                          ? fi__number_value(g, x->type, number)
                          : NULL;
    fi__value mapped =
        map->as.op == FI__CAST ? fi__cast(g, x, map->type) : fi__map(g, map->as.op, x, other, NULL);
    g->shape_dependent = true;
    return mapped;
}

/* Whether only views, and maps of one tensor, lie between a weight and `x`. */
static bool fi__is_from_weight(fi__value x, int depth) {
    fi__number number;
    if (x->is_weight) return true;
    bool is_unary =
        x->primitive == FI__MAP && fi__count(x->inputs[0]) == fi__count(x) &&
        (x->input_count == 1 || (x->input_count == 2 && fi__is_uniform(x->inputs[1], &number)));
    return (is_unary || fi__is_view(x)) && depth < FI__LONGEST_WALK &&
           fi__is_from_weight(x->inputs[0], depth + 1);
}

/* A mask that is computed from a slice of a weight becomes a slice of one, and costs no launch. */
static fi__value fi__as_view_of_weight(fi__attention_match *m, fi__value x) {
    if (fi__view_base(x)->is_weight) return x;
    fi__value input = fi__as_view_of_weight(m, x->inputs[0]);
    fi__absorb(m, x, 1);
    return fi__is_view(x) ? fi__same_view_of(m->g, x, input) : fi__map_under_views(m->g, x, input);
}

/* The mask's two rows, if it is causal and no other input is. */
static bool fi__split_causal_mask(fi__attention_match *m, int input, fi__value *sides) {
    fi__attention_rule *rule = &m->rule;
    fi__diagonal_split split;
    int rows = fi__rank(sides[0]) - 2;
    if (rule->split || !fi__split_at_diagonal(m->g, sides[0], &split) ||
        fi__repeats_along(split.sides[0], rows) < m->queries ||
        fi__repeats_along(split.sides[1], rows) < m->queries)
        return false;
    memcpy(sides, split.sides, sizeof split.sides);
    m->origin = fi__join_origins(m->g->job, m->origin, split.origin);
    rule->split = input;
    rule->diagonal = (int)FI__MAX(FI__MIN(split.diagonal, m->keys), -m->queries);
    /* A finite score still counts in a row that has no better, as under padding on the left. */
    bool fill_hides = rule->fill == -INFINITY;
    rule->ends_at_diagonal =
        input == rule->mask
            ? fill_hides && fi__is_filled_with(sides[1], rule->fills_where)
            : fi__is_filled_with(sides[1], -INFINITY) && (!rule->fills_last || fill_hides);
    return true;
}

/* Sets an input to the smallest [matrices, query, key] that holds the mask. */
static void fi__set_mask_input(fi__attention_match *m, int input, const fi__score_mask *mask) {
    fi__graph *g = m->g;
    fi__shape scores = mask->scores;
    int rows = scores.rank - 2;
    if (rows < 0 || scores.dims[rows] != m->queries || scores.dims[rows + 1] != m->keys) {
        int64_t dims[] = {m->heads, m->queries, m->keys};
        scores = fi__make_shape(g->job, 3, dims);
        rows = 1;
    }
    fi__value whole = fi__mask_for(g, mask, &scores), sides[] = {whole, whole};
    fi__value x = fi__is_from_weight(whole, 0) ? fi__as_view_of_weight(m, whole) : NULL;
    bool is_split = !x && fi__split_causal_mask(m, input, sides);
    if (is_split) {
        const fi__value both[] = {fi__slice(g, sides[0], rows, 0, 1, 1),
                                  fi__slice(g, sides[1], rows, 0, 1, 1)};
        x = fi__concat(g, both, FI__COUNT(both), rows);
    }
    if (!x) x = whole;
    int first = rows, end = 0; /* the axes of heads along which it varies */
    for (int axis = 0; axis < (is_split ? rows : scores.rank); axis++) {
        if (FI__MIN(fi__repeats_along(sides[0], axis), fi__repeats_along(sides[1], axis)) ==
            fi__dim(whole, axis))
            x = fi__slice(g, x, axis, 0, 1, 1);
        else if (axis < rows) first = FI__MIN(first, axis), end = axis + 1;
    }
    fi__shape filled = x->shape;
    for (int axis = first; axis < end; axis++) filled.dims[axis] = scores.dims[axis];
    int64_t dims[] = {fi__span(&filled, 0, rows), fi__dim(x, rows), fi__dim(x, rows + 1)};
    fi__set_attention_input(m, input, fi__reshape_to(g, fi__broadcast(g, x, &filled), 3, dims),
                            fi__span(&scores, end, rows));
}

/* ---- The result ---- */

/* The only user of `x`, in the old graph: itself if that is an output, and NULL if it has several.
 */
static fi__value fi__sole_user(fi__rewriter *r, fi__value x) {
    fi__job *job = r->g->job;
    fi__value *users = (fi__value *)fi__table_get(&r->notes, 1);
    if (!users) {
        const int *uses = fi__count_uses(r->old);
        users = FI__NEW(job, fi__value, r->old->nodes.count);
        FI__EACH (fi__value, node, r->old->nodes) {
            if (uses[(*node)->id] == 1) users[(*node)->id] = *node;
            for (int i = 0; uses[(*node)->id] && i < (*node)->input_count; i++)
                if (uses[(*node)->inputs[i]->id] == 1) users[(*node)->inputs[i]->id] = *node;
        }
        fi__table_put(job, &job->scratch, &r->notes, 1, users);
    }
    return users[x->id];
}

static fi__value fi__after_reshapes(fi__rewriter *r, fi__value x) {
    for (fi__value user; (user = fi__sole_user(r, x)) && user != x; x = user)
        if (user->primitive != FI__RESHAPE) break;
    return x;
}

/* Where `user`, if it merges heads, puts the axis of queries. Otherwise -1. */
static int fi__merged_query_axis(const fi__attention_match *m, fi__value result, fi__value user) {
    int rows = fi__rank(result) - 2;
    if (!user || user->primitive != FI__VIEW || rows < 0 || fi__count(user) != fi__count(result) ||
        fi__dim(result, rows) != m->queries ||
        fi__dim(result, rows + 1) != fi__dim(m->inputs[FI__VALUES], 2))
        return -1;
    for (int axis = 0; axis < rows; axis++)
        if (user->as.view.source[axis] == rows && user->as.view.step[axis] == 1) return axis;
    return -1;
}

/* The result lies as the transposition that follows would leave it, so that the two cancel. */
static fi__value fi__attend(fi__attention_match *m) {
    fi__value result = fi__after_reshapes(m->r, m->r->original);
    fi__value user = fi__sole_user(m->r, result);
    int query_axis = fi__merged_query_axis(m, result, user), rows = fi__rank(result) - 2;
    int order[FI_MAX_RANK];
    fi__shape stored = result->shape;
    for (int axis = 0; axis < FI_MAX_RANK; axis++) order[axis] = axis;
    m->rule.merged_heads = 1;
    if (query_axis >= 0) {
        m->rule.merged_heads = fi__span(&result->shape, query_axis, rows);
        for (int axis = query_axis; axis <= rows; axis++) {
            order[axis] = axis == rows ? query_axis : axis + 1;
            stored.dims[order[axis]] = fi__dim(result, axis);
        }
    }

    int64_t dims[] = {m->heads * m->queries, fi__dim(m->inputs[FI__VALUES], 2)};
    fi__shape shape = fi__make_shape(m->g->job, 2, dims);
    m->g->origin = m->origin;
    fi__value attention = fi__attention(m->g, m->inputs, &m->rule, &shape);
    m->g->origin = NULL;
    return fi__transpose(m->g, fi__reshape(m->g, attention, &stored), order);
}

static bool fi__fits_attention_kernel(fi__value product, int64_t width) {
    const int64_t most = 1 << 30; /* it counts queries and keys in 32 bits */
    return (product->type == FI_F32 || fi__is_half(product->type)) && !product->is_constant &&
           width <= FI__WIDEST_HEAD && fi__span(&product->shape, 0, 2) < most &&
           fi__dim(product, 2) < most;
}

static fi__value fi__match_attention(fi__attention_match *m, fi__value second) {
    int uses;
    m->keys = fi__dim(second->inputs[0], 2);
    fi__value scores = fi__match_softmax(m, second->inputs[0], &uses);
    fi__value first = scores ? fi__trace_scores(m, scores, uses, 0) : NULL;
    if (!first || !fi__fits_attention_kernel(first, fi__dim(first->inputs[0], 2))) return NULL;
    /* A product may have taken the heads that share their keys as more rows. */
    m->queries = fi__common_divisor(fi__dim(first, 1), fi__dim(second, 1));
    if (fi__rank(scores) > 1 && fi__dim(scores, fi__rank(scores) - 2) > 1)
        m->queries = fi__common_divisor(m->queries, fi__dim(scores, fi__rank(scores) - 2));
    m->heads = fi__count(first) / m->keys / m->queries;

    m->rule.scale = 1;
    m->g->shape_dependent = true; /* the views made here follow the lengths */
    if (!fi__take_path(m)) return NULL;
    m->g->origin = NULL;
    fi__take_operands(m, first, second);
    if (m->rule.scale < FLT_MIN || m->rule.scale > FLT_MAX / 2) return NULL;
    if (m->bias.value) fi__set_mask_input(m, m->rule.bias = FI__VALUES + 1, &m->bias);
    if (m->mask.value)
        fi__set_mask_input(m, m->rule.mask = FI__VALUES + 1 + (m->bias.value != NULL), &m->mask);
    return fi__cast(m->g, fi__reshape(m->g, fi__attend(m), &second->shape), second->type);
}

fi__value fi__recognize_attention(fi__rewriter *r, fi__value node) {
    if (node->primitive != FI__MATMUL || !fi__fits_attention_kernel(node, fi__dim(node, 2)))
        return node;
    fi__attention_match m = FI__ZERO;
    m.r = r;
    m.g = r->g;
    m.origin = node->origin;
    fi__value fused = fi__match_attention(&m, node);
    r->g->origin = fused ? NULL : node->origin;
    return fused ? fused : node;
}
#line 1 "src/passes/concat.c"
/* Makes a concatenation free: its pieces are written straight into slices of it. One whose pieces
   already lie side by side in another is just a name for that stretch. */


enum { FI__MOST_SELECTED_PIECES = 4 };

static bool fi__can_share(const fi__schedule *s, fi__value guest, fi__value host, int64_t offset) {
    const fi__placement *own = &s->placements[guest->id], *hosts = &s->placements[host->id];
    return own->type == hosts->type && own->inner == hosts->inner &&
           (hosts->inner != host->as.axis || offset % FI__CHANNEL_ALIGNMENT == 0);
}

static bool fi__alias_stretch(fi__schedule *s, fi__value concat) {
    fi__placement *own = &s->placements[concat->id];
    const fi__placement *first = &s->placements[concat->inputs[0]->id];
    if (!first->host || first->host->as.axis != concat->as.axis || own->host || own->slot >= 0 ||
        !fi__can_share(s, concat, first->host, first->offset))
        return false;
    int64_t offset = first->offset;
    for (int i = 0; i < concat->input_count; i++) {
        const fi__placement *piece = &s->placements[concat->inputs[i]->id];
        if (piece->host != first->host || piece->offset != offset) return false;
        offset += fi__dim(concat->inputs[i], concat->as.axis);
    }
    own->host = first->host;
    own->offset = first->offset;
    return true;
}

static void fi__host_pieces(fi__schedule *s, fi__value concat) {
    const fi__placement *own = &s->placements[concat->id];
    int64_t offset = 0;
    for (int i = 0; i < concat->input_count; i++) {
        fi__value piece = concat->inputs[i];
        fi__placement *placement = &s->placements[piece->id];
        bool is_movable = piece->input_count && !fi__stands_alone(piece) &&
                          piece->is_weight == concat->is_weight && !placement->host &&
                          placement->slot < 0;
        if (is_movable && (s->uses[piece->id] == 1 || fi__can_share(s, piece, concat, offset))) {
            *placement = *own;
            placement->slot = -1;
            placement->host = concat;
            placement->offset = offset;
            placement->is_joined = false;
        }
        offset += fi__dim(piece, concat->as.axis);
    }
}

/* By node id: whether a kernel that runs anyway can store it at no cost. */
static const bool *fi__find_free_stores(const fi__schedule *s) {
    bool *is_free = FI__NEW(s->graph->job, bool, s->graph->nodes.count);
    FI__EACH (fi__value, each, s->graph->nodes) {
        fi__value node = *each;
        bool is_shared = s->uses[node->id] > 1 && node->input_count && !fi__is_view(node);
        is_free[node->id] = !node->is_constant &&
                            (fi__is_anchor(node) || is_shared || node->primitive == FI__CONCAT);
        for (int i = 0; i < node->input_count; i++)
            is_free[node->id] |= is_free[node->inputs[i]->id] &&
                                 fi__reads_in_step(node, node->inputs[i]) &&
                                 node->inputs[i]->primitive != FI__CONCAT;
    }
    return is_free;
}

/* A few pieces that would each take a launch are better picked inside whatever reads them. */
static bool fi__is_better_selected(fi__value concat, const bool *is_free) {
    for (int i = 0; i < concat->input_count; i++)
        if (is_free[concat->inputs[i]->id]) return false;
    return concat->input_count <= FI__MOST_SELECTED_PIECES;
}

void fi__join_in_place(fi__schedule *s) {
    const bool *is_free = fi__find_free_stores(s);
    /* Backwards, as a concatenation that extends another comes after it. */
    for (int id = s->graph->nodes.count - 1; id >= 0; id--) {
        fi__value node = s->graph->nodes.items[id];
        if (!s->uses[id] || node->primitive != FI__CONCAT) continue;
        if (!fi__alias_stretch(s, node)) {
            if (fi__is_better_selected(node, is_free)) continue;
            fi__host_pieces(s, node);
        }
        s->placements[id].is_joined = true;
    }
}
#line 1 "src/passes/diagonals.c"
/* A causal mask is as large as the scores, but depends on its row only through one comparison of
   row and column. With that comparison settled either way, it is two rows. */



#include <math.h>

enum { FI__MOST_VISITS = 96 }; /* keeps the pass linear */

/* base + the sum of each coordinate times its slope */
typedef struct fi__ramp {
    double base, slopes[FI_MAX_RANK];
} fi__ramp;

typedef struct fi__diagonal_search {
    fi__graph *g;
    fi__diagonal_split *split;
    int visits;
    bool is_found;
} fi__diagonal_search;

static bool fi__find_ramp(fi__diagonal_search *s, fi__value x, fi__ramp *ramp);

static bool fi__find_ramp_of_view(fi__diagonal_search *s, fi__value view, fi__ramp *ramp) {
    fi__value x = view->inputs[0];
    fi__ramp inner;
    if (!fi__find_ramp(s, x, &inner)) return false;
    ramp->base = inner.base;
    for (int axis = 0; view->primitive == FI__VIEW && axis < fi__rank(x); axis++)
        ramp->base += inner.slopes[axis] * (double)view->as.view.start[axis];
    for (int axis = 0, source = 0; axis < fi__rank(view); axis++) {
        if (fi__dim(view, axis) == 1) continue;
        if (view->primitive == FI__VIEW) {
            ramp->slopes[axis] =
                inner.slopes[view->as.view.source[axis]] * (double)view->as.view.step[axis];
            continue;
        }
        while (fi__dim(x, source) == 1) source++;
        if (fi__dim(x, source) != fi__dim(view, axis)) return false;
        ramp->slopes[axis] = inner.slopes[source++];
    }
    return true;
}

/* Of input 0 plus `sign` times input 1. */
static bool fi__find_ramp_of_sum(fi__diagonal_search *s, fi__value map, double sign,
                                 fi__ramp *ramp) {
    fi__ramp other;
    if (!fi__find_ramp(s, map->inputs[0], ramp) || !fi__find_ramp(s, map->inputs[1], &other))
        return false;
    ramp->base += sign * other.base;
    for (int axis = 0; axis < FI_MAX_RANK; axis++) ramp->slopes[axis] += sign * other.slopes[axis];
    return true;
}

/* Only in types that count every position exactly. */
static bool fi__find_ramp(fi__diagonal_search *s, fi__value x, fi__ramp *ramp) {
    const double most_exact = 1 << 22;
    fi__number number;
    memset(ramp, 0, sizeof *ramp);
    if (s->visits++ > FI__MOST_VISITS ||
        (x->type != FI_I64 && x->type != FI_I32 && x->type != FI_F32))
        return false;
    if (fi__is_uniform(x, &number)) {
        ramp->base = fi__convert_number(number, x->type, FI_F64).real;
        return ramp->base == floor(ramp->base) && fabs(ramp->base) < most_exact;
    }
    if (x->primitive == FI__IOTA) {
        ramp->slopes[0] = fi__count(x) > 1;
        return (double)fi__count(x) < most_exact;
    }
    if (fi__is_view(x)) return fi__find_ramp_of_view(s, x, ramp);
    if (fi__is_map(x, FI__CAST)) return fi__find_ramp(s, x->inputs[0], ramp);
    return (fi__is_map(x, FI__ADD) || fi__is_map(x, FI__SUB)) &&
           fi__find_ramp_of_sum(s, x, x->as.op == FI__ADD ? 1 : -1, ramp);
}

static fi__value fi__filled_like(fi__graph *g, fi__value x, fi__number number) {
    return fi__broadcast(g, fi__number_value(g, x->type, number), &x->shape);
}

static bool fi__settle_comparison(fi__diagonal_search *s, fi__value x, fi__value *sides) {
    fi__ramp ramp;
    if ((!fi__is_map(x, FI__LESS) && !fi__is_map(x, FI__LESS_EQUAL)) ||
        !fi__find_ramp_of_sum(s, x, -1, &ramp))
        return false;
    int columns = fi__rank(x) - 1;
    double slope = ramp.slopes[columns];
    for (int axis = 0; axis < columns; axis++)
        if (ramp.slopes[axis] != (axis == columns - 1 ? -slope : 0)) return false;
    /* It holds where slope * (column - row) is at most `most`. */
    int64_t most = (int64_t)-ramp.base - (x->as.op == FI__LESS),
            diagonal = slope > 0 ? most : -most - 1;
    if (fabs(slope) != 1 || (s->is_found && diagonal != s->split->diagonal)) return false;
    s->is_found = true;
    s->split->diagonal = diagonal;
    for (int side = 0; side < 2; side++) {
        fi__number holds;
        holds.integer = side == (slope < 0);
        sides[side] = fi__filled_like(s->g, x, holds);
    }
    return true;
}

/* `x` on other inputs, as a constant if they decide it. */
static fi__value fi__remake_settled(fi__graph *g, fi__value x, const fi__value *inputs) {
    if (x->primitive == FI__VIEW) return fi__view(g, inputs[0], &x->shape, &x->as.view);
    if (x->primitive == FI__RESHAPE) return fi__reshape(g, inputs[0], &x->shape);
    fi__value scalars[3] = {NULL, NULL, NULL};
    int known = 0;
    for (int i = 0; i < x->input_count; i++) {
        fi__number number;
        if (!fi__is_uniform(inputs[i], &number)) continue;
        if (x->as.op == FI__WHERE && i == 0)
            return fi__broadcast(g, inputs[number.integer ? 1 : 2], &x->shape);
        if (x->type == FI_BOOL && x->as.op == (number.integer ? FI__OR : FI__AND))
            return fi__filled_like(g, x, number);
        scalars[i] = fi__number_value(g, inputs[i]->type, number);
        known++;
    }
    if (known < x->input_count || x->as.op == FI__BITCAST) return fi__clone(g, x, inputs);
    fi__value one = x->as.op == FI__CAST ? fi__cast(g, scalars[0], x->type)
                                         : fi__map(g, x->as.op, scalars[0], scalars[1], scalars[2]);
    return fi__filled_like(g, x, fi__read_number(x->type, fi__evaluate_constant(g->job, one), 0));
}

static bool fi__keeps_rows_and_columns(fi__value view) {
    fi__value x = view->inputs[0];
    for (int back = 1; back <= 2; back++) {
        int axis = fi__rank(view) - back, source = fi__rank(x) - back;
        const fi__view_rule *rule = &view->as.view;
        if (source < 0 ||
            (view->primitive == FI__RESHAPE
                 ? fi__dim(view, axis) != fi__dim(x, source)
                 : rule->source[axis] != source || rule->step[axis] != 1 || rule->start[source]))
            return false;
    }
    for (int axis = 0; view->primitive == FI__VIEW && axis < fi__rank(view) - 2; axis++)
        if (view->as.view.step[axis] && view->as.view.source[axis] >= fi__rank(x) - 2) return false;
    return true;
}

/* What cannot be taken apart stands for itself on both sides. */
static void fi__find_sides(fi__diagonal_search *s, fi__value x, fi__value *sides) {
    sides[0] = sides[1] = x;
    bool is_matrix =
        fi__rank(x) >= 2 && fi__dim(x, fi__rank(x) - 2) > 1 && fi__dim(x, fi__rank(x) - 1) > 1;
    if (!is_matrix || s->visits++ > FI__MOST_VISITS ||
        (x->primitive != FI__MAP && !(fi__is_view(x) && fi__keeps_rows_and_columns(x))))
        return;
    const fi__origin **origin = &s->split->origin;
    *origin = fi__join_origins(s->g->job, *origin, x->origin);
    if (fi__settle_comparison(s, x, sides)) return;
    fi__value inputs[2][3] = {{NULL, NULL, NULL}, {NULL, NULL, NULL}};
    for (int i = 0; i < x->input_count; i++) {
        fi__find_sides(s, x->inputs[i], sides);
        inputs[0][i] = sides[0], inputs[1][i] = sides[1];
    }
    for (int side = 0; side < 2; side++) sides[side] = fi__remake_settled(s->g, x, inputs[side]);
}

bool fi__split_at_diagonal(fi__graph *g, fi__value x, fi__diagonal_split *split) {
    fi__diagonal_search search = {g, split, 0, false};
    split->origin = NULL;
    fi__find_sides(&search, x, split->sides);
    return search.is_found;
}
#line 1 "src/passes/fold.c"
/* Folds small constants, drops arithmetic that changes nothing, and moves what surrounds a
   convolution into its weights and padding. Weights stay expressions, for the GPU to compute. */



enum { FI__LARGEST_FOLDED = 64 };

/* Scalars become kernel arguments, and short integer lists are what is left of shape arithmetic. */
static bool fi__is_worth_evaluating(fi__value node) {
    if (!node->input_count || fi__count(node) > (fi__is_float(node->type) ? 1 : FI__LARGEST_FOLDED))
        return false;
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = fi__view_base(node->inputs[i]);
        if (input->primitive != FI__CONSTANT || fi__count(node->inputs[i]) > FI__LARGEST_FOLDED)
            return false;
    }
    return !fi__is_view(node);
}

static fi__value fi__drop_identity(fi__value node) {
    fi__op op = node->as.op;
    if (op != FI__ADD && op != FI__SUB && op != FI__MUL && op != FI__DIV) return node;
    for (int kept = 0; kept < (op == FI__ADD || op == FI__MUL ? 2 : 1); kept++)
        if (fi__is_filled_with(node->inputs[1 - kept], op == FI__MUL || op == FI__DIV) &&
            fi__same_shape(&node->inputs[kept]->shape, &node->shape))
            return node->inputs[kept];
    return node;
}

/* Whether `node` is `op` of a tensor and a weight with one value for each channel. */
static bool fi__split_per_channel(fi__value node, fi__op op, fi__value *tensor, fi__value *weight) {
    if (!fi__is_map(node, op) || fi__rank(node) < 3) return false;
    int side = node->inputs[0]->is_weight;
    *tensor = node->inputs[side];
    *weight = node->inputs[1 - side];
    return (*weight)->is_weight && fi__same_shape(&(*tensor)->shape, &node->shape) &&
           fi__count(*weight) == fi__dim(node, 1) && fi__dim(*weight, 1) == fi__dim(node, 1);
}

/* A convolution and its bias, if any, that nothing else uses. */
typedef struct fi__biased_conv {
    fi__value conv, bias;
} fi__biased_conv;

static bool fi__match_biased_conv(const fi__rewriter *r, fi__value x, fi__biased_conv *found) {
    if (!fi__split_per_channel(x, FI__ADD, &found->conv, &found->bias))
        found->conv = x, found->bias = NULL;
    return found->conv->primitive == FI__CONV && found->conv->inputs[1]->is_weight &&
           fi__has_one_use(r, x) && fi__has_one_use(r, found->conv);
}

static fi__value fi__scale_filter(fi__graph *g, fi__value conv, fi__value scale) {
    fi__value filter = conv->inputs[1];
    if (!conv->as.conv.transposed)
        return fi__mul(g, filter, fi__along(g, scale, 0, fi__rank(filter)));
    int64_t groups = conv->as.conv.groups, outputs = fi__dim(filter, 1);
    int64_t filter_dims[] = {groups, fi__dim(filter, 0) / groups, outputs,
                             fi__span(&filter->shape, 2, fi__rank(filter))};
    int64_t scale_dims[] = {groups, 1, outputs, 1};
    fi__value scaled = fi__mul(g, fi__reshape_to(g, filter, 4, filter_dims),
                               fi__reshape_to(g, scale, 4, scale_dims));
    return fi__reshape(g, scaled, &filter->shape);
}

/* BatchNorm and its like: a scale goes into the filter, and a shift into the bias. */
static fi__value fi__fold_into_weights(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    fi__value x, weight;
    fi__biased_conv found;
    bool scales = fi__split_per_channel(node, FI__MUL, &x, &weight);
    if (!scales && !fi__split_per_channel(node, FI__ADD, &x, &weight)) return node;
    if (!fi__match_biased_conv(r, x, &found) || (!scales && !found.bias)) return node;
    g->origin = fi__join_origins(g->job, g->origin, x->origin);
    if (!scales) return fi__add(g, found.conv, fi__add(g, found.bias, weight));
    fi__value inputs[] = {found.conv->inputs[0], fi__scale_filter(g, found.conv, weight)};
    fi__value conv = fi__clone(g, found.conv, inputs);
    fi__credit(g, conv, found.conv->origin);
    return found.bias ? fi__add(g, conv, fi__mul(g, found.bias, weight)) : conv;
}

static fi__value fi__fold_padding(fi__graph *g, fi__value conv) {
    fi__value padded = conv->inputs[0];
    if (conv->as.conv.transposed || padded->primitive != FI__PAD) return conv;
    fi__value x = padded->inputs[0];
    if (!fi__is_filled_with(padded->inputs[1], 0) || fi__dim(x, 0) != fi__dim(padded, 0) ||
        fi__dim(x, 1) != fi__dim(padded, 1))
        return conv;
    fi__conv_rule rule = conv->as.conv;
    for (int axis = 2; axis < fi__rank(x); axis++) rule.pad[axis - 2] += padded->as.before[axis];
    g->origin = fi__join_origins(g->job, g->origin, padded->origin);
    return fi__conv(g, x, conv->inputs[1], &rule, conv->shape.dims + 2);
}

fi__value fi__fold(fi__rewriter *r, fi__value node) {
    if (fi__is_worth_evaluating(node))
        return fi__literal(r->g, node->type, &node->shape, fi__evaluate_constant(r->g->job, node));
    if (node->primitive == FI__CONV) return fi__fold_padding(r->g, node);
    if (node->primitive != FI__MAP) return node;
    fi__value simpler = fi__drop_identity(node);
    return simpler != node ? simpler : fi__fold_into_weights(r, node);
}
#line 1 "src/passes/fuse.c"
/* Divides the graph into groups. Going backwards, each node learns how its users read it. One that
   is read in one way only is computed where it is read. Any other is stored: by the first group
   that needs it, if that group reads it in step, and otherwise by a new group. */


/* Bounds compile time, the size of a kernel's arguments, and the depth of recursion. */
enum { FI__LARGEST_GROUP = 96 };

/* One way of reading: a function from a group's coordinates to a value's. */
typedef struct fi__reading {
    int group;  /* groups are numbered backwards, so the highest runs first */
    int number; /* 0 if in step with the group: element for element, or row for row */
} fi__reading;

/* Anchors that can share a kernel: one matrix product, or all reductions of equal rows. */
typedef struct fi__kin {
    int claimant; /* the first group to run that holds some of their epilogue, or -1 */
} fi__kin;

typedef struct fi__fusion_facts {
    fi__value latest_anchor; /* the last one that it depends on */
    fi__kin *kin;            /* of that anchor */
    bool is_epilogue;        /* it can be computed in step with that anchor */
    bool needs_memory;       /* some user takes it from memory, whatever it is */
    bool is_read;
    bool is_read_many_ways;
    fi__reading first; /* in the group that runs first; out of step if any there is */
} fi__fusion_facts;

typedef struct fi__fuser {
    fi__schedule *s;
    fi__fusion_facts *facts;
    fi__table kins;
    fi__value *claims; /* by group: an anchor whose epilogue it holds, or NULL */
    int readings;
} fi__fuser;

static fi__kin *fi__kin_of(fi__fuser *f, fi__value anchor) {
    fi__job *job = f->s->graph->job;
    const fi__shape *rows = &anchor->inputs[0]->shape;
    fi__key key = anchor->primitive != FI__REDUCE
                      ? anchor->key
                      : fi__mix_bytes(fi__mix(anchor->as.reduce.axes, anchor->is_weight),
                                      rows->dims, (size_t)rows->rank * sizeof *rows->dims);
    fi__kin *kin = (fi__kin *)fi__table_get(&f->kins, key), unclaimed = {-1};
    if (!kin) kin = FI__COPY(job, &job->scratch, fi__kin, &unclaimed, 1);
    fi__table_put(job, &job->scratch, &f->kins, key, kin);
    return kin;
}

static bool fi__is_broadcast(fi__value view) {
    fi__value x = view->inputs[0];
    for (int axis = 0; axis < fi__rank(view); axis++)
        if (fi__dim(x, axis) > 1 &&
            (view->as.view.source[axis] != axis || view->as.view.step[axis] != 1))
            return false;
    return fi__rank(x) == fi__rank(view);
}

/* Whether `node` spreads a statistic of some rows back over those rows. */
static bool fi__spreads(const fi__fuser *f, fi__value node, fi__value input) {
    const fi__fusion_facts *facts = &f->facts[input->id];
    fi__value reduce = facts->latest_anchor;
    return reduce && facts->is_epilogue && reduce->primitive == FI__REDUCE &&
           node->is_weight == input->is_weight &&
           (node->primitive == FI__MAP ||
            (node->primitive == FI__VIEW && fi__is_broadcast(node))) &&
           fi__same_shape(&input->shape, &reduce->shape) &&
           fi__same_shape(&node->shape, &reduce->inputs[0]->shape);
}

static bool fi__widens(fi__value node) {
    return fi__is_map(node, FI__CAST) &&
           fi_type_size(node->type) > fi_type_size(node->inputs[0]->type);
}

/* Cheap enough to compute again wherever it is read. */
static bool fi__is_cheap(fi__value node) {
    return fi__is_view(node) || node->primitive == FI__PAD || fi__widens(node) ||
           (node->primitive == FI__MAP && node->is_constant && !node->is_weight);
}

/* A view of what is stored anyway needs no memory of its own: tactics read through it. */
static fi__value fi__operand_to_store(const fi__fuser *f, fi__value operand) {
    const fi__placement *placements = f->s->placements;
    fi__value base = fi__view_base(operand);
    bool is_stored_anyway = !base->input_count || base->is_weight || f->s->uses[base->id] > 1 ||
                            f->facts[base->id].is_epilogue || fi__stands_alone(base) ||
                            placements[base->id].is_joined;
    /* Whoever computes it can store a narrower copy as well. */
    bool is_narrower =
        !base->is_weight && placements[operand->id].type != placements[base->id].type;
    return is_stored_anyway && !is_narrower ? base : operand;
}

/* Only cuBLASLt is fast at a batch of products, and a widened result is more to store. */
static bool fi__is_better_left(fi__value node, fi__value anchor) {
    bool is_batched = anchor->primitive == FI__MATMUL && fi__dim(anchor, 0) > 1;
    return node->primitive == FI__MAP && fi__is_matrix_work(anchor) &&
           (is_batched || fi__widens(node));
}

static void fi__find_epilogue(fi__fuser *f, fi__value node) {
    fi__fusion_facts *own = &f->facts[node->id];
    if (fi__is_anchor(node)) {
        own->latest_anchor = node;
        own->kin = fi__kin_of(f, node);
        own->is_epilogue = true;
        return;
    }
    for (int i = 0; i < node->input_count; i++) {
        const fi__fusion_facts *input = &f->facts[node->inputs[i]->id];
        if (node->inputs[i]->is_weight != node->is_weight || !input->latest_anchor) continue;
        if (!own->latest_anchor || input->latest_anchor->id > own->latest_anchor->id)
            own->latest_anchor = input->latest_anchor, own->kin = input->kin;
    }
    bool must_wait = false;
    for (int i = 0; own->kin && i < node->input_count; i++) {
        const fi__fusion_facts *input = &f->facts[node->inputs[i]->id];
        if (input->kin != own->kin) continue;
        bool spreads = fi__spreads(f, node, node->inputs[i]);
        bool follows = input->is_epilogue && fi__reads_in_step(node, node->inputs[i]) &&
                       !fi__is_better_left(node, input->latest_anchor);
        own->is_epilogue |= spreads || (follows && !input->needs_memory);
        /* Other elements of the anchor's result exist only once its kernel has ended. */
        must_wait |= !spreads && !follows && input->latest_anchor == own->latest_anchor;
    }
    own->is_epilogue &= !must_wait;
}

static void fi__gather_facts(fi__fuser *f) {
    const fi__schedule *s = f->s;
    FI__EACH (fi__output, output, s->graph->outputs)
        f->facts[output->value->id].needs_memory = true;
    for (int id = 0; id < s->graph->nodes.count; id++) {
        fi__value node = s->graph->nodes.items[id];
        const fi__placement *placement = &s->placements[id];
        if (!s->uses[id]) continue;
        f->facts[id].needs_memory |=
            placement->host || placement->is_joined || fi__stands_alone(node);

        fi__find_epilogue(f, node);
        for (int i = 0; i < node->input_count; i++) {
            fi__value input = node->inputs[i];
            if (fi__matrix_operands(node))
                f->facts[fi__operand_to_store(f, input)->id].needs_memory = true;
            /* Weights are computed once, not in each run. */
            if (input->is_weight && !node->is_weight)
                f->facts[fi__view_base(input)->id].needs_memory = true;
        }
    }
}

static void fi__note_reading(fi__fusion_facts *facts, fi__reading reading) {
    if (facts->is_read &&
        (reading.group != facts->first.group || reading.number != facts->first.number))
        facts->is_read_many_ways = true;
    if (!facts->is_read || reading.group > facts->first.group ||
        (reading.group == facts->first.group && reading.number))
        facts->first = reading;
    facts->is_read = true;
}

static bool fi__may_claim(const fi__fuser *f, int group, fi__value anchor) {
    fi__value claim = f->claims[group];
    return !claim || f->facts[claim->id].kin == f->facts[anchor->id].kin;
}

static void fi__claim(fi__fuser *f, int group, fi__value anchor) {
    int *claimant = &f->facts[anchor->id].kin->claimant;
    *claimant = FI__MAX(*claimant, group);
    f->claims[group] = anchor;
}

static bool fi__stays_in_step(fi__fuser *f, fi__value node, fi__value input, fi__reading reading) {
    if (input->is_weight != node->is_weight) return false;
    if (node->primitive == FI__REDUCE || fi__reads_in_step(node, input)) return true;
    fi__value reduce = f->facts[input->id].latest_anchor;
    if (reading.number || !fi__spreads(f, node, input) || !fi__may_claim(f, reading.group, reduce))
        return false;
    fi__claim(f, reading.group, reduce);
    return true;
}

static void fi__read_inputs(fi__fuser *f, fi__value node, fi__reading reading, bool many_ways) {
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        fi__reading through = reading;
        if (!fi__stays_in_step(f, node, input, reading)) through.number = ++f->readings;
        fi__note_reading(&f->facts[input->id], through);
        f->facts[input->id].is_read_many_ways |= many_ways;
    }
}

/* Whether the first group that reads `node` may also compute it. */
static bool fi__may_join(const fi__fuser *f, fi__value node, bool is_stored) {
    const fi__fusion_facts *own = &f->facts[node->id];
    if (!own->is_read || fi__stands_alone(node) || f->s->placements[node->id].is_joined)
        return false;
    bool is_free = fi__is_view(node) && !fi__view_base(node)->input_count && !is_stored;
    if (f->s->groups.items[own->first.group].size >= (is_free ? 4 : 1) * FI__LARGEST_GROUP)
        return false;
    if (own->first.number) return !is_stored && (!own->is_epilogue || fi__is_cheap(node));
    return !own->is_epilogue || fi__may_claim(f, own->first.group, own->latest_anchor);
}

/* One that runs before all that read `node`: with other results of its anchor, or else a new one.
 */
static int fi__group_to_store(fi__fuser *f, fi__value node) {
    const fi__fusion_facts *own = &f->facts[node->id];
    int sibling = own->is_epilogue ? own->kin->claimant : -1;
    if (sibling > (own->is_read ? own->first.group : -1) &&
        f->s->groups.items[sibling].size < FI__LARGEST_GROUP)
        return sibling;
    fi__group empty = FI__ZERO;
    FI__PUSH(f->s->graph->job, f->s->groups, empty);

    return f->s->groups.count - 1;
}

static void fi__place_node(fi__fuser *f, fi__value node) {
    fi__job *job = f->s->graph->job;
    const fi__fusion_facts *own = &f->facts[node->id];
    bool is_stored = own->needs_memory || (own->is_read_many_ways && !fi__is_cheap(node));
    fi__reading reading = own->first;
    if (!fi__may_join(f, node, is_stored)) {
        reading.group = fi__group_to_store(f, node);
        reading.number = 0;
        is_stored = true;
    }
    fi__group *group = &f->s->groups.items[reading.group];
    group->size++;
    node->is_stored = is_stored;
    if (is_stored) FI__PUSH(job, group->stores, node);
    if (node->primitive == FI__REDUCE) FI__PUSH(job, group->reductions, node);
    /* A statistic stored beside its rows takes a row kernel, even with no reduction left. */
    bool mixes_sizes = is_stored && fi__count(node) != fi__count(group->stores.items[0]);
    if (fi__is_anchor(node)) group->anchor = node;
    else if (mixes_sizes && !group->anchor) group->anchor = f->claims[reading.group];
    if (own->is_epilogue && !reading.number) fi__claim(f, reading.group, own->latest_anchor);
    fi__read_inputs(f, node, reading, !is_stored && own->is_read_many_ways);
}

void fi__fuse(fi__schedule *s) {
    const fi__values *nodes = &s->graph->nodes;
    fi__fuser f = FI__ZERO;
    f.s = s;
    f.facts = FI__NEW(s->graph->job, fi__fusion_facts, nodes->count);
    f.claims = FI__NEW(s->graph->job, fi__value, nodes->count);
    fi__gather_facts(&f);
    for (int id = nodes->count - 1; id >= 0; id--)
        if (s->uses[id] && nodes->items[id]->input_count) fi__place_node(&f, nodes->items[id]);
    for (int front = 0, back = s->groups.count - 1; front < back; front++, back--) {
        fi__group swapped = s->groups.items[front];
        s->groups.items[front] = s->groups.items[back];
        s->groups.items[back] = swapped;
    }
}
#line 1 "src/passes/layout.c"
/* Chooses each value's contiguous axis. Convolutions want channels last, and other nodes follow
   their inputs, so that a conversion happens only inside a kernel that runs anyway. */


/* The result axis of a reshape along which its input's axis `inner` runs. */
static int fi__inner_after_reshape(fi__value node, int inner) {
    fi__value x = node->inputs[0];
    int64_t stride = fi__span(&x->shape, inner + 1, fi__rank(x));
    for (int axis = 0; stride > 1 && axis < fi__rank(node); axis++)
        if (fi__dim(node, axis) > 1 && fi__span(&node->shape, axis + 1, fi__rank(node)) == stride)
            return axis;
    return fi__rank(node) - 1;
}

static int fi__inner_after_view(fi__value node, int inner) {
    for (int axis = 0; axis < fi__rank(node); axis++)
        if (node->as.view.step[axis] && node->as.view.source[axis] == inner) return axis;
    return fi__rank(node) - 1;
}

static int fi__inherited_inner(const int *inners, fi__value node) {
    int last = fi__rank(node) - 1;
    if (node->primitive == FI__CONV) return 1;
    if (node->primitive == FI__MATMUL || fi__stands_alone(node) || node->is_constant) return last;
    if (node->primitive == FI__RESHAPE)
        return fi__inner_after_reshape(node, inners[node->inputs[0]->id]);
    if (node->primitive == FI__VIEW) return fi__inner_after_view(node, inners[node->inputs[0]->id]);
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        int inner = inners[input->id];
        /* Indices and broadcast operands are too small to have a say. */
        bool is_minor = node->primitive == FI__MAP ? fi__count(input) < fi__count(node)
                                                   : node->primitive == FI__GATHER && i > 0;
        if (!is_minor && inner != fi__rank(input) - 1 && fi__dim(input, inner) > 1) return inner;
    }
    return last;
}

int fi__inner_so_far(fi__rewriter *r, fi__value node) {
    while (r->inners.count <= node->id) {
        int inner = fi__inherited_inner(r->inners.items, r->g->nodes.items[r->inners.count]);
        FI__PUSH(r->g->job, r->inners, inner);
    }
    return r->inners.items[node->id];
}

void fi__choose_layout(fi__schedule *s) {
    int *inners = FI__NEW(s->graph->job, int, s->graph->nodes.count);
    const fi__values *nodes = &s->graph->nodes;
    bool *is_convolved = FI__NEW(s->graph->job, bool, nodes->count);
    FI__EACH (fi__value, node, *nodes)
        if (s->uses[(*node)->id] && (*node)->primitive == FI__CONV)
            is_convolved[(*node)->inputs[0]->id] = true;
    for (int id = 0; id < nodes->count; id++) {
        fi__value node = nodes->items[id];
        fi__placement *placement = &s->placements[id];
        if (!node->input_count || placement->slot >= 0) inners[id] = fi__rank(node) - 1;
        else
            inners[id] =
                is_convolved[id] && !fi__stands_alone(node) ? 1 : fi__inherited_inner(inners, node);
        placement->inner = inners[id];
    }
}
#line 1 "src/passes/norms.c"
/* Norms over images: InstanceNorm, GroupNorm and their spellings. Their rows are too long for one
   block, or cut across the channels-last order. So they become three steps that read the tensor
   twice: moments of each channel over short runs of pixels; a scale and a shift for each channel;
   and x * scale + shift, into which later per-channel arithmetic is folded. */


enum {
    FI__LONGEST_WHOLE_COLUMN = 1024,

    FI__WANTED_MOMENTS = 32768, /* enough to fill a GPU */
    FI__SHORTEST_RUN = 64,
    FI__MOST_COMBINED = 1 << 22,
    FI__LONGEST_FACTOR = 8
};

/* (x - mean) times or over `factor`, a function of the summed squares `squares`. */
typedef struct fi__norm {
    fi__value x, centred, factor, squares;
    int64_t batch, groups, channels, pixels;
} fi__norm;

/* The input of a map that is not a scalar, if there is just one. */
static fi__value fi__only_tensor_input(fi__value node) {
    fi__value found = NULL;
    fi__number number;
    for (int i = 0; node->primitive == FI__MAP && i < node->input_count; i++) {
        if (fi__is_uniform(node->inputs[i], &number)) continue;
        if (found) return NULL;
        found = node->inputs[i];
    }
    return found;
}

static bool fi__is_sum_of(fi__value node, fi__value x, unsigned axes) {
    return node->primitive == FI__REDUCE && node->as.reduce.op == FI__ADD &&
           node->as.reduce.axes == axes && node->inputs[0] == x;
}

static bool fi__match_norm(fi__value node, fi__norm *norm) {
    if ((!fi__is_map(node, FI__MUL) && !fi__is_map(node, FI__DIV)) || node->type != FI_F32 ||
        node->is_constant)
        return false;
    int side = node->as.op == FI__MUL && fi__count(node->inputs[0]) < fi__count(node);
    fi__value centred = norm->centred = node->inputs[side],
              squares = norm->factor = node->inputs[1 - side];
    for (int length = 0; squares && squares->primitive == FI__MAP && length < FI__LONGEST_FACTOR;
         length++)
        squares = fi__only_tensor_input(squares);
    if (!fi__is_map(centred, FI__SUB) || !squares || squares->primitive != FI__REDUCE ||
        fi__rank(node) < 3)
        return false;
    fi__value x = centred->inputs[0], mean = centred->inputs[1], square = squares->inputs[0];
    unsigned axes = squares->as.reduce.axes;
    int64_t length = fi__span(&x->shape, 2, fi__rank(x));
    norm->x = x;
    norm->squares = squares;
    norm->batch = fi__dim(x, 0);
    norm->groups = fi__dim(x, 1);
    return !(axes & 3) && fi__count(squares) * length == fi__count(x) &&
           fi__is_sum_of(squares, square, axes) && fi__is_map(square, FI__MUL) &&
           square->inputs[0] == centred && square->inputs[1] == centred &&
           fi__is_map(mean, FI__DIV) && fi__is_sum_of(mean->inputs[0], x, axes) &&
           fi__is_filled_with(mean->inputs[1], (double)(float)length);
}

/* The tensor as it was before its channels were grouped. */
static fi__value fi__ungrouped(fi__graph *g, fi__value x) {
    bool is_widened = fi__is_map(x, FI__CAST) && x->inputs[0]->primitive == FI__RESHAPE;
    if (x->primitive != FI__RESHAPE && !is_widened) return x;
    fi__value image = is_widened ? x->inputs[0]->inputs[0] : x->inputs[0];
    bool is_grouping = fi__rank(image) >= 3 && fi__dim(image, 0) == fi__dim(x, 0) &&
                       fi__dim(image, 1) % fi__dim(x, 1) == 0;
    return is_grouping ? fi__cast(g, image, x->type) : x;
}

static fi__value fi__scaled(fi__graph *g, fi__value x, double factor) {
    return fi__mul(g, x, fi__scalar(g, x->type, factor));
}

/* For each run of one channel's pixels: [batch, channels, runs, 1]. */
typedef struct fi__moments {
    fi__value counts, means, squares;
} fi__moments;

/* One pass, with each run measured from its own first pixel. That is one of its values, so the
   sums cannot cancel by much, however far the mean is from zero. */
static fi__moments fi__run_moments(fi__graph *g, const fi__norm *norm, fi__value image) {
    int64_t rows = norm->batch * norm->channels, group_size = norm->channels / norm->groups;
    int64_t runs =
        FI__MIN(fi__ceil_div(FI__WANTED_MOMENTS, rows), FI__MOST_COMBINED / (rows * group_size));
    int64_t length = fi__round_up(fi__ceil_div(norm->pixels, FI__MAX(runs, 1)), FI__SHORTEST_RUN);
    length = FI__MIN(length, norm->pixels);
    runs = fi__ceil_div(norm->pixels, length);

    int64_t flat[] = {norm->batch, norm->channels, norm->pixels},
            split[] = {norm->batch, norm->channels, runs, length};
    fi__value x = fi__reshape_to(
        g, fi__pad_to(g, fi__reshape_to(g, image, 3, flat), 2, runs * length), 4, split);
    fi__value first = fi__slice(g, x, 3, 0, 1, 1), offsets = fi__sub(g, x, first);
    fi__moments moments = {fi__scalar(g, FI_F32, (double)length), NULL, NULL};
    if (runs * length > norm->pixels) {
        fi__value start =
            fi__scaled(g, fi__along(g, fi__iota(g, FI_I64, runs), 2, 4), (double)length);
        fi__value left = fi__sub(g, fi__scalar(g, FI_I64, (double)norm->pixels), start);
        fi__value is_real = fi__binary(g, FI__LESS, fi__iota(g, FI_I64, length), left);
        offsets = fi__where(g, is_real, offsets, fi__scalar(g, FI_F32, 0));
        moments.counts = fi__binary(g, FI__MIN, fi__cast(g, left, FI_F32), moments.counts);
    }
    fi__value sum = fi__reduce(g, FI__ADD, offsets, 1 << 3), mean = fi__div(g, sum, moments.counts);
    moments.means = fi__add(g, first, mean);
    moments.squares = fi__sub(g, fi__reduce(g, FI__ADD, fi__mul(g, offsets, offsets), 1 << 3),
                              fi__mul(g, mean, sum));
    return moments;
}

/* [batch, channels, runs, 1] as [batch, channels, the runs of that channel's whole group]. Each
   channel repeats its group's work, which is cheaper than another launch to spread the result. */
static fi__value fi__group_runs(fi__graph *g, const fi__norm *norm, fi__value runs,
                                const fi__shape *shape) {
    int64_t size = norm->channels / norm->groups, count = shape->dims[2];
    int64_t grouped[] = {norm->batch, norm->groups, 1, size, count},
            merged[] = {norm->batch, norm->channels, size, count};
    fi__value once = fi__reshape_to(g, fi__broadcast(g, runs, shape), 5, grouped);
    fi__shape repeated = once->shape;
    repeated.dims[2] = size;
    return fi__reshape_to(g, fi__broadcast(g, once, &repeated), 4, merged);
}

static fi__value fi__rebuild_factor(fi__graph *g, const fi__norm *norm, fi__value factor,
                                    fi__value squares) {
    if (factor == norm->squares) return squares;
    fi__value inputs[3] = {NULL, NULL, NULL};
    fi__number number;
    for (int i = 0; i < factor->input_count; i++) {
        fi__value input = factor->inputs[i];
        inputs[i] = fi__is_uniform(input, &number) ? fi__number_value(g, input->type, number)
                                                   : fi__rebuild_factor(g, norm, input, squares);
    }
    fi__value rebuilt = factor->as.op == FI__CAST
                            ? fi__cast(g, inputs[0], factor->type)
                            : fi__map(g, factor->as.op, inputs[0], inputs[1], inputs[2]);
    fi__credit(g, rebuilt, factor->origin);
    return rebuilt;
}

/* One value for each image and channel, shaped to broadcast over `image`. */
static fi__value fi__per_channel(fi__graph *g, fi__value x, fi__value image) {
    fi__shape shape = image->shape;
    for (int axis = 2; axis < shape.rank; axis++) shape.dims[axis] = 1;
    return fi__reshape(g, x, &shape);
}

static fi__value fi__affine(fi__rewriter *r, fi__value image, fi__value scale, fi__value shift,
                            const fi__shape *shape) {
    fi__graph *g = r->g;
    fi__value y = fi__add(g, fi__mul(g, image, scale), shift);
    fi__table_put(g->job, &g->job->scratch, &r->notes, y->key, y);
    return fi__reshape(g, y, shape);
}

/* Whether one row kernel does better. */
static bool fi__suits_one_block(fi__rewriter *r, const fi__norm *norm, fi__value image) {
    int64_t length = fi__count(image) / fi__count(norm->squares);
    if (fi__inner_so_far(r, image) == 1)
        return fi__dim(image, 1) == norm->groups && length <= FI__LONGEST_WHOLE_COLUMN;
    return length <= FI__LONGEST_HELD_ROW;
}

static fi__value fi__split_norm(fi__rewriter *r, fi__value node, fi__norm *norm) {
    fi__graph *g = r->g;
    fi__value image = fi__ungrouped(g, norm->x), centred = norm->centred;
    if (fi__suits_one_block(r, norm, image)) return node;
    norm->channels = fi__dim(image, 1);
    norm->pixels = fi__span(&image->shape, 2, fi__rank(image));
    const fi__value absorbed[] = {centred, centred->inputs[1], norm->squares,
                                  norm->squares->inputs[0]};
    for (int i = 0; i < FI__COUNT(absorbed); i++)
        g->origin = fi__join_origins(g->job, g->origin, absorbed[i]->origin);

    fi__moments runs = fi__run_moments(g, norm, image);
    const fi__shape *shape = &runs.means->shape;
    const unsigned whole_group = 3 << 2;
    fi__value counts = fi__group_runs(g, norm, runs.counts, shape),
              means = fi__group_runs(g, norm, runs.means, shape);
    double length = (double)fi__span(&norm->x->shape, 2, fi__rank(norm->x));
    fi__value mean =
        fi__scaled(g, fi__reduce(g, FI__ADD, fi__mul(g, means, counts), whole_group), 1 / length);
    fi__value apart = fi__sub(g, means, mean),
              between = fi__mul(g, fi__mul(g, apart, apart), counts);
    fi__value squares = fi__reduce(
        g, FI__ADD, fi__add(g, between, fi__group_runs(g, norm, runs.squares, shape)), whole_group);
    fi__value scale = fi__rebuild_factor(g, norm, norm->factor, squares);
    if (node->as.op == FI__DIV) scale = fi__div(g, fi__scalar(g, FI_F32, 1), scale);
    scale = fi__per_channel(g, scale, image);
    fi__value shift = fi__unary(g, FI__NEG, fi__mul(g, fi__per_channel(g, mean, image), scale));
    return fi__affine(r, image, scale, shift, &node->shape);
}

/* A weight that multiplies, or is added to, one of our affine maps, and is the same for all pixels.
 */
static fi__value fi__fold_into_affine(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    if (!fi__is_map(node, FI__MUL) && !fi__is_map(node, FI__ADD)) return node;
    int side = node->inputs[0]->is_weight;
    fi__value x = node->inputs[side], weight = node->inputs[1 - side];
    fi__value affine = x->primitive == FI__RESHAPE ? x->inputs[0] : x;
    if (!weight->is_weight || !fi__table_get(&r->notes, affine->key) || !fi__has_one_use(r, x) ||
        fi__count(x) != fi__count(node))
        return node;
    fi__value image = affine->inputs[0]->inputs[0], scale = affine->inputs[0]->inputs[1],
              shift = affine->inputs[1];
    int64_t flat[] = {fi__dim(image, 0), fi__dim(image, 1),
                      fi__span(&image->shape, 2, fi__rank(image))};
    for (int axis = 0; axis < fi__rank(node); axis++)
        if (fi__dim(weight, axis) > 1 && fi__span(&node->shape, axis + 1, fi__rank(node)) % flat[2])
            return node;
    weight = fi__per_channel(
        g,
        fi__slice(g, fi__reshape_to(g, fi__broadcast(g, weight, &node->shape), 3, flat), 2, 0, 1,
                  1),
        image);
    g->origin = fi__join_origins(g->job, g->origin, affine->origin);
    if (node->as.op == FI__MUL) scale = fi__mul(g, scale, weight);
    return fi__affine(r, image, scale, fi__binary(g, node->as.op, shift, weight), &node->shape);
}

fi__value fi__split_image_norm(fi__rewriter *r, fi__value node) {
    fi__norm norm = FI__ZERO;
    return fi__match_norm(node, &norm) ? fi__split_norm(r, node, &norm)
                                       : fi__fold_into_affine(r, node);
}
#line 1 "src/passes/passes.c"


static fi__graph *fi__run_rule(const fi__graph *graph, fi__rule *rule, const char *name) {
    fi__graph *rewritten = fi__rewrite(graph, rule);
    fi__verify(rewritten, name);
    return rewritten;
}

/* A slot has no shape, so work that stands alone can write straight into that of its reshape. */
static void fi__drop_closing_reshapes(fi__graph *graph) {
    FI__EACH (fi__output, output, graph->outputs) {
        fi__value reshape = output->value;
        if (reshape->primitive != FI__RESHAPE || !fi__stands_alone(reshape->inputs[0])) continue;
        output->value = reshape->inputs[0];
        fi__credit(graph, output->value, reshape->origin);
    }
}

static fi__schedule fi__start_schedule(fi__graph *graph, fi_precision precision) {
    fi__schedule s = FI__ZERO;
    s.graph = graph;
    s.precision = precision;
    s.uses = fi__count_uses(graph);
    s.placements = FI__NEW(graph->job, fi__placement, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++) s.placements[id].slot = -1;
    /* Any other output is copied to its slot at the end. */
    FI__EACH (fi__output, output, graph->outputs)
        if (output->value->input_count && !output->value->is_weight)
            s.placements[output->value->id].slot = output->slot;
    return s;
}

fi__schedule fi__run_passes(fi__graph *graph, fi_precision precision, int capability) {
    graph = fi__run_rule(graph, fi__fold, "fold");
    if (capability >= 80) graph = fi__run_rule(graph, fi__recognize_attention, "attention");
    graph = fi__run_rule(graph, fi__split_gates, "split gates");
    graph = fi__run_rule(graph, fi__merge_projections, "merge projections");
    graph = fi__run_rule(graph, fi__split_image_norm, "image norms");
    graph = fi__run_rule(graph, fi__remove_strides, "remove strides");
    graph = fi__run_rule(graph, fi__split_long_reduction, "split reductions");
    fi__drop_closing_reshapes(graph);
    fi__schedule s = fi__start_schedule(graph, precision);
    fi__choose_layout(&s);
    fi__choose_precision(&s);
    fi__join_in_place(&s);
    fi__fuse(&s);
    return s;
}
#line 1 "src/passes/precision.c"
/* Chooses the type in which each value would be stored. Arithmetic in a kernel is float32 whatever
   is chosen here, so this pass adds no casts. */


#include <math.h>

enum { FI__LONGEST_NARROW_SUM = 16, FI__LARGE_CONSTANT = 1 << 14 };

typedef struct fi__precision_facts {
    bool after_matrix, before_matrix;
    bool is_operand; /* of matrix work, perhaps through views */
    bool is_more_than_operand;
    bool is_sensitive; /* reaches a function that magnifies rounding, with no matrix work between */
    bool after_dense_product; /* with no other matrix work between */
    /* Reaches a norm of its rows, as a transformer's residual stream does. Those grow large, and
       cost little in float32. */
    bool is_normalized;
    bool is_kept_wide; /* reaches an output or matrix work without being rounded to 16 bits */
    bool is_statistic; /* a long sum or a single number, or computed from one and no larger */
    /* It may be far outside float16: a power, a mask with a huge constant, or matrix work on whole
       numbers. */
    bool is_large;
    bool is_whole; /* holds only whole numbers */
} fi__precision_facts;

fi_type fi__operand_type(fi_precision precision, fi_type type) {
    if (type != FI_F32) return type;
    return precision == FI_PRECISION_FP16   ? FI_F16
           : precision == FI_PRECISION_BF16 ? FI_BF16
                                            : type;
}

/* A product with a fixed matrix, such as a stage of a Fourier transform, that is spelled as a
   reduction to keep it from the tensor cores. */
static bool fi__is_spelled_out_product(fi__value node) {
    if (node->primitive != FI__REDUCE || node->as.reduce.op != FI__ADD) return false;
    fi__value term = node->inputs[0];
    if (fi__is_map(term, FI__ADD) || fi__is_map(term, FI__SUB)) term = term->inputs[0];
    return fi__is_map(term, FI__MUL) && term->inputs[1]->is_constant &&
           fi__count(term->inputs[0]) < fi__count(term);
}

/* Whether `node`, which rounds or takes bits apart, quantises the results of matrix work. Their own
   error already moves what lies near the edge of a level into the next, and storage does no worse.
 */
static bool fi__requantizes(const fi__precision_facts *own, fi__value node) {
    fi__value bounded = node->inputs[0];
    return own->after_matrix && fi__is_map(bounded, FI__MIN) &&
           fi__is_map(bounded->inputs[0], FI__MAX);
}

static bool fi__magnifies_rounding(const fi__precision_facts *own, fi__value node) {
    /* Attention's masks go into an exponential, a scan adds up its errors, and
       rounding makes ties in an order. */
    if (node->primitive != FI__MAP)
        return (fi__stands_alone(node) && node->primitive != FI__SCATTER &&
                node->primitive != FI__RECURRENCE) ||
               fi__is_spelled_out_product(node);
    switch (node->as.op) {
    case FI__ROUND: return !fi__requantizes(own, node);
    case FI__BITCAST: return fi__is_float(node->inputs[0]->type) && !fi__requantizes(own, node);
    case FI__SIN:
    case FI__COS:
    case FI__EXP:
    case FI__FLOOR:
    case FI__CEIL:
    case FI__REM:
    case FI__EQUAL: return true;
    case FI__CAST: return !fi__is_float(node->type);
    default: return false;
    }
}

static bool fi__is_long_sum(fi__value node) {
    if (node->primitive != FI__REDUCE) return node->primitive == FI__SCAN;
    return (node->as.reduce.op == FI__MUL ||
            (node->as.reduce.op == FI__ADD &&
             fi__count(node->inputs[0]) > FI__LONGEST_NARROW_SUM * fi__count(node)));
}

static bool fi__starts_large(fi__value node) {
    fi__number number;
    if (fi__is_float(node->type) && fi__is_uniform(node, &number))
        return isfinite(number.real) && fabs(number.real) > FI__LARGE_CONSTANT;
    return fi__is_map(node, FI__POW) || fi__is_map(node, FI__EXP) ||
           (fi__is_map(node, FI__MUL) && node->inputs[0] == node->inputs[1]);
}

static bool fi__stays_large(fi__value node) {
    return !fi__matrix_operands(node) && !fi__is_map(node, FI__TANH) &&
           !fi__is_map(node, FI__SIGMOID) && !fi__is_map(node, FI__SQRT) &&
           !fi__is_map(node, FI__LOG);
}

static bool fi__is_whole(const fi__precision_facts *facts, fi__value node) {
    fi__number number;
    if (!fi__is_float(node->type) || fi__is_map(node, FI__ROUND)) return true;
    if (fi__is_uniform(node, &number)) return number.real == floor(number.real);
    for (int i = 0; i < node->input_count; i++)
        if (!facts[node->inputs[i]->id].is_whole) return false;
    if (node->primitive != FI__MAP) return node->input_count > 0;
    fi__op op = node->as.op;
    return op == FI__CAST || op == FI__ADD || op == FI__SUB || op == FI__MUL;
}

static void fi__look_back(fi__precision_facts *facts, fi__value node) {
    fi__precision_facts *own = &facts[node->id];
    bool is_matrix = fi__matrix_operands(node) != 0;
    own->after_matrix = is_matrix && !node->is_constant;
    own->after_dense_product =
        node->primitive == FI__MATMUL || (node->primitive == FI__CONV && node->as.conv.groups == 1);
    own->is_statistic =
        fi__is_long_sum(node) || fi__is_spelled_out_product(node) || fi__count(node) == 1;
    own->is_whole = fi__is_whole(facts, node);
    own->is_large = fi__starts_large(node) || (is_matrix && own->is_whole);
    for (int i = 0; i < node->input_count; i++) {
        const fi__precision_facts *input = &facts[node->inputs[i]->id];
        own->after_matrix |= input->after_matrix;
        own->after_dense_product |= input->after_dense_product && !is_matrix;
        own->is_statistic |=
            input->is_statistic && !is_matrix && fi__count(node) <= fi__count(node->inputs[i]);
        own->is_large |= input->is_large && fi__stays_large(node);
    }
}

static bool fi__sums_rows(const fi__schedule *s, fi__value node) {
    return node->primitive == FI__REDUCE && node->as.reduce.op == FI__ADD &&
           node->as.reduce.axes >> s->placements[node->inputs[0]->id].inner == 1;
}

static void fi__look_ahead(const fi__schedule *s, fi__precision_facts *facts, fi__value node) {
    const fi__precision_facts *own = &facts[node->id];
    for (int i = 0; i < node->input_count; i++) {
        bool is_matrix = i < fi__matrix_operands(node);
        fi__precision_facts *input = &facts[node->inputs[i]->id];
        input->is_normalized |=
            !is_matrix && !own->is_operand && (own->is_normalized || fi__sums_rows(s, node));
        input->is_kept_wide |= is_matrix ? !fi__is_half(fi__operand_type(s->precision, node->type))
                                         : own->is_kept_wide;
        input->before_matrix |= is_matrix || own->before_matrix;
        input->is_operand |= is_matrix || (fi__is_view(node) && own->is_operand);
        input->is_more_than_operand |=
            !is_matrix && (!fi__is_view(node) || own->is_more_than_operand);
        input->is_sensitive |=
            !is_matrix && (own->is_sensitive || fi__magnifies_rounding(own, node));
    }
}

static bool fi__is_narrow(const fi__schedule *s, const fi__precision_facts *own, fi__value node) {
    bool is_between = own->after_matrix && own->before_matrix && !own->is_statistic &&
                      !own->is_large && !(own->is_normalized && own->after_dense_product);
    /* What is not between matrix work may have other users that need every bit. */
    bool is_only_operand = own->is_operand && (own->after_matrix || !own->is_more_than_operand);
    return (is_between || is_only_operand) && !own->is_sensitive && node->input_count &&
           s->placements[node->id].slot < 0;
}

/* A model in float16 spells a norm's variance in float16 too, where it easily overflows. */
static bool fi__is_wide(const fi__schedule *s, const fi__precision_facts *own, fi__value node) {
    return fi__is_half(node->type) && own->is_statistic && !own->is_operand && !node->is_constant &&
           (node->primitive == FI__MAP || node->primitive == FI__REDUCE) &&
           s->placements[node->id].slot < 0;
}

/* A cast that an operator makes of its own result, and not one that the model asks for. */
static bool fi__is_implicit_cast(fi__value node) {
    if (!fi__is_map(node, FI__CAST)) return false;
    const fi__origin *origin = fi__first_origin(node->origin);
    return origin && node->inputs[0]->type == FI_F32 &&
           origin == fi__first_origin(node->inputs[0]->origin);
}

void fi__choose_precision(fi__schedule *s) {
    const fi__values *nodes = &s->graph->nodes;
    fi__precision_facts *facts = FI__NEW(s->graph->job, fi__precision_facts, nodes->count);
    for (int id = 0; id < nodes->count; id++) fi__look_back(facts, nodes->items[id]);
    FI__EACH (fi__output, output, s->graph->outputs)
        facts[output->value->id].is_kept_wide = facts[output->value->id].is_more_than_operand =
            true;
    for (int id = nodes->count - 1; id >= 0; id--) {
        fi__value node = nodes->items[id];
        fi__precision_facts *own = &facts[id];
        fi_type type = s->placements[id].type = fi__is_wide(s, own, node) ? FI_F32
                                                : fi__is_narrow(s, own, node)
                                                    ? fi__operand_type(s->precision, node->type)
                                                    : node->type;
        node->is_unrounded = fi__is_wide(s, own, node) && fi__is_implicit_cast(node);
        own->is_kept_wide &= !fi__is_half(node->type);
        node->is_rough = !own->is_kept_wide && !own->is_sensitive && !node->is_constant &&
                         fi__is_float(type) && type != FI_F64;
        if (s->uses[id]) fi__look_ahead(s, facts, node);
    }
}
#line 1 "src/passes/projections.c"
/* A projection is a matmul by a weight, with its bias. Those of one input whose results are only
   viewed, as queries, keys and values are, become one wider product. One whose halves gate each
   other becomes two, so that the gate is the epilogue of the second. */


typedef struct fi__projection {
    fi__value matmul, bias, result;
} fi__projection;

/* Projections of one input, in the old graph. */
typedef struct fi__siblings {
    FI__ARRAY(fi__projection) members;
    fi__value merged; /* in the new graph */
} fi__siblings;

static fi__value fi__without_reshape(fi__value x) {
    return x->primitive == FI__RESHAPE ? x->inputs[0] : x;
}

static bool fi__match_projection(fi__value result, fi__projection *found) {
    fi__value product = fi__without_reshape(result);
    int64_t columns = fi__rank(result) ? fi__dim(result, fi__rank(result) - 1) : 0;
    found->result = result;
    found->bias = NULL;
    if (fi__is_map(product, FI__ADD)) {
        int side = product->inputs[0]->is_weight, last = fi__rank(product) - 1;
        found->bias = product->inputs[1 - side];
        if (!found->bias->is_weight || last < 0 || fi__count(found->bias) != columns ||
            fi__dim(found->bias, last) != columns)
            return false;
        product = fi__without_reshape(product->inputs[side]);
    }
    found->matmul = product;
    return product->primitive == FI__MATMUL && product->inputs[1]->is_weight &&
           !product->is_constant && fi__dim(product, 0) == 1 && fi__dim(product, 2) == columns &&
           fi__count(product) == fi__count(result);
}

/* The ONNX nodes from the matmul to the result. */
static const fi__origin *fi__projection_origin(fi__job *job, const fi__projection *projection) {
    const fi__origin *origin = projection->matmul->origin;
    for (fi__value node = projection->result; node != projection->matmul;
         node = node->inputs[node->inputs[0]->is_weight])
        origin = fi__join_origins(job, origin, node->origin);
    return origin;
}

static fi__value fi__project(fi__graph *g, fi__value x, fi__value weight, fi__value bias) {
    fi__value product = fi__matmul(g, x, weight);
    return bias ? fi__add(g, product, bias) : product;
}

/* ---- Merging ---- */

/* By node id: whether anything but a view reads it, directly or through reshapes. */
static bool *fi__find_computed_with(const fi__graph *old, const int *uses) {
    bool *found = FI__NEW(old->job, bool, old->nodes.count);
    FI__EACH (fi__output, output, old->outputs) found[output->value->id] = true;
    for (int id = old->nodes.count - 1; id >= 0; id--) {
        fi__value node = old->nodes.items[id];
        for (int i = 0; uses[id] && i < node->input_count; i++) {
            bool computes =
                node->primitive == FI__MAP && fi__count(node) == fi__count(node->inputs[i]);
            found[node->inputs[i]->id] |= computes || (node->primitive == FI__RESHAPE && found[id]);
        }
    }
    return found;
}

static bool fi__is_private(const fi__projection *projection, const int *uses) {
    for (fi__value node = projection->result; node != projection->matmul;) {
        node = node->inputs[node->inputs[0]->is_weight];
        if (uses[node->id] > 1) return false;
    }
    return true;
}

/* Notes each mergeable result with its siblings. */
static void fi__find_siblings(fi__rewriter *r) {
    fi__job *job = r->g->job;
    const int *uses = fi__count_uses(r->old);
    const bool *is_computed_with = fi__find_computed_with(r->old, uses);
    fi__table by_input = FI__ZERO, taken = FI__ZERO;
    FI__EACH (fi__value, node, r->old->nodes) {
        fi__projection found;
        if (!uses[(*node)->id] || is_computed_with[(*node)->id] ||
            !fi__match_projection(*node, &found) || !fi__is_private(&found, uses) ||
            fi__table_get(&taken, found.matmul->key) ||
            fi__dim(found.matmul, 2) % FI__CHANNEL_ALIGNMENT)
            continue;
        fi__siblings *siblings =
            (fi__siblings *)fi__table_get(&by_input, found.matmul->inputs[0]->key);
        if (!siblings) siblings = FI__NEW(job, fi__siblings, 1);
        FI__PUSH(job, siblings->members, found);
        fi__table_put(job, &job->scratch, &by_input, found.matmul->inputs[0]->key, siblings);
        fi__table_put(job, &job->scratch, &taken, found.matmul->key, siblings);
        fi__table_put(job, &job->scratch, &r->notes, (*node)->key, siblings);
    }
}

static fi__value fi__merge(fi__graph *g, fi__value x, const fi__siblings *siblings) {
    fi__values weights = FI__ZERO, biases = FI__ZERO;
    bool has_bias = false;
    FI__EACH (fi__projection, member, siblings->members) {
        fi__shape row = fi__make_shape(g->job, 1, &member->matmul->shape.dims[2]);
        fi__value bias = member->bias ? fi__reshape(g, fi__transplant(g, member->bias), &row)
                                      : fi__broadcast(g, fi__scalar(g, x->type, 0), &row);
        FI__PUSH(g->job, weights, fi__transplant(g, member->matmul->inputs[1]));
        FI__PUSH(g->job, biases, bias);
        has_bias |= member->bias != NULL;
        g->origin = fi__join_origins(g->job, g->origin, fi__projection_origin(g->job, member));
    }
    return fi__project(g, x, fi__concat(g, weights.items, weights.count, 2),
                       has_bias ? fi__concat(g, biases.items, biases.count, 0) : NULL);
}

fi__value fi__merge_projections(fi__rewriter *r, fi__value node) {
    if (!r->uses.count) fi__find_siblings(r);
    fi__siblings *siblings = (fi__siblings *)fi__table_get(&r->notes, r->original->key);
    fi__projection own;
    if (!siblings || siblings->members.count < 2 || !fi__match_projection(node, &own)) return node;
    if (!siblings->merged) siblings->merged = fi__merge(r->g, own.matmul->inputs[0], siblings);
    int64_t start = 0;
    for (const fi__projection *member = siblings->members.items; member->result != r->original;
         member++)
        start += fi__dim(member->matmul, 2);
    r->g->origin = NULL; /* the product has it, and the views do none of its work */
    return fi__reshape(r->g, fi__slice(r->g, siblings->merged, 2, start, fi__dim(own.matmul, 2), 1),
                       &node->shape);
}

/* ---- Splitting ---- */

/* Where a view that takes one half of the last axis starts, or -1. */
static int64_t fi__half_taken(fi__graph *g, fi__value view) {
    if (view->primitive != FI__VIEW) return -1;
    fi__value x = view->inputs[0];
    int last = fi__rank(x) - 1;
    if (last < 0 || fi__rank(view) != fi__rank(x) || fi__dim(x, last) != 2 * fi__dim(view, last))
        return -1;
    int64_t start = view->as.view.start[last], half = fi__dim(view, last);
    return start % half == 0 && fi__slice(g, x, last, start, half, 1) == view ? start : -1;
}

fi__value fi__split_gates(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    fi__projection whole;
    int64_t start = fi__half_taken(g, node);
    if (start < 0 || r->uses.items[node->inputs[0]->id] != 2 ||
        !fi__match_projection(node->inputs[0], &whole))
        return node;
    int64_t half = fi__dim(whole.matmul, 2) / 2;
    g->origin = fi__join_origins(g->job, g->origin, fi__projection_origin(g->job, &whole));
    fi__value bias =
        whole.bias ? fi__slice(g, fi__along(g, whole.bias, 0, 1), 0, start, half, 1) : NULL;
    fi__value weight = fi__slice(g, whole.matmul->inputs[1], 2, start, half, 1);
    return fi__reshape(g, fi__project(g, whole.matmul->inputs[0], weight, bias), &node->shape);
}
#line 1 "src/passes/reductions.c"
/* One block computes each result of a reduction, so a few long ones would leave most of the GPU
   idle. They become two reductions: many partial results, and then those. */


enum {
    FI__RESULTS_TO_FILL_A_GPU = 16384,
    FI__BLOCKS_TO_FILL_A_GPU = 256,
    FI__SHORTEST_PART = 256,
    FI__FEWEST_PARTS = 8,
    FI__COLUMNS_IN_A_BLOCK = 32,
    FI__MOST_FOR_ONE_THREAD = 256
};

/* Unsplit, a reduction shares a kernel with what is done to its rows, so that is worth a wait. */
static bool fi__is_better_whole(fi__rewriter *r, fi__value reduce) {
    fi__value x = reduce->inputs[0];
    bool is_along_rows = reduce->as.reduce.axes >> fi__inner_so_far(r, x) & 1;
    int64_t blocks = fi__ceil_div(fi__count(reduce), is_along_rows ? 1 : FI__COLUMNS_IN_A_BLOCK);
    int64_t threads = blocks * (is_along_rows ? 1024 : 256);
    return blocks >= FI__BLOCKS_TO_FILL_A_GPU || fi__count(x) <= threads * FI__MOST_FOR_ONE_THREAD;
}

fi__value fi__split_long_reduction(fi__rewriter *r, fi__value node) {
    if (node->primitive != FI__REDUCE || fi__rank(node) == FI_MAX_RANK ||
        fi__is_better_whole(r, node))
        return node;
    fi__graph *g = r->g;
    fi__value x = node->inputs[0];
    unsigned axes = node->as.reduce.axes;
    int longest = 0;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (axes >> axis & 1 && (!(axes >> longest & 1) || fi__dim(x, axis) > fi__dim(x, longest)))
            longest = axis;

    int64_t size = fi__dim(x, longest), results = fi__count(node);
    int64_t parts =
        FI__MIN(FI__RESULTS_TO_FILL_A_GPU / results, fi__count(x) / results / FI__SHORTEST_PART);
    if (FI__MIN(parts, size) < FI__FEWEST_PARTS) return node;
    /* Whole vectors in each part keep the loads wide. */
    int64_t length = fi__ceil_div(size, parts);
    if (longest == fi__rank(x) - 1) length = fi__round_up(length, FI__CHANNEL_ALIGNMENT);
    parts = fi__ceil_div(size, length);

    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    after[longest] = parts * length - size;
    fi__shape split = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        if (axis == longest) fi__append_dim(g->job, &split, parts);
        fi__append_dim(g->job, &split, axis == longest ? length : fi__dim(x, axis));
    }
    fi__op op = node->as.reduce.op;
    fi_type type = fi__is_half(x->type) ? FI_F32 : x->type;
    fi__value identity = fi__number_value(g, type, fi__reduce_identity(op, type));
    fi__value padded = fi__pad(g, fi__cast(g, x, type), before, after, identity);
    unsigned earlier = axes & ((1u << longest) - 1), within_parts = earlier | (axes ^ earlier) << 1;
    fi__value partial = fi__reduce(g, op, fi__reshape(g, padded, &split), within_parts);
    fi__value total = fi__reduce(g, op, partial, 1u << longest);
    return fi__cast(g, fi__reshape(g, total, &node->shape), node->type);
}
#line 1 "src/passes/rewrite.c"


bool fi__has_one_use(const fi__rewriter *r, fi__value node) {
    return node->id >= r->uses.count || r->uses.items[node->id] <= 1;
}

/* A rule may have ended in a view, which the next view should merge with. */
static fi__value fi__rebuild(fi__graph *g, fi__value node, const fi__value *inputs) {
    if (node->primitive == FI__RESHAPE) return fi__reshape(g, inputs[0], &node->shape);
    if (node->primitive == FI__VIEW) return fi__view(g, inputs[0], &node->shape, &node->as.view);
    return fi__clone(g, node, inputs);
}

fi__graph *fi__rewrite(const fi__graph *old, fi__rule *rule) {
    fi__job *job = old->job;
    const int *old_uses = fi__count_uses(old);
    fi__value *renamed = FI__NEW(job, fi__value, old->nodes.count);

    fi__rewriter r = FI__ZERO;
    r.g = fi__graph_create(job);
    r.old = old;
    for (int id = 0; id < old->nodes.count; id++) {
        if (!old_uses[id]) continue;
        fi__value node = r.original = old->nodes.items[id];
        fi__value *inputs = FI__NEW(job, fi__value, node->input_count);
        for (int i = 0; i < node->input_count; i++) inputs[i] = renamed[node->inputs[i]->id];
        r.g->origin = node->origin;
        r.g->shape_dependent = node->is_constant && !node->is_weight;
        fi__value result = renamed[id] = rule(&r, fi__rebuild(r.g, node, inputs));
        fi__credit(r.g, result, r.g->origin);

        while (r.uses.count < r.g->nodes.count) FI__PUSH(job, r.uses, 0);
        r.uses.items[result->id] += old_uses[id];
        /* A node that gives way to its own input no longer uses it. */
        for (int i = 0; i < node->input_count; i++) r.uses.items[result->id] -= inputs[i] == result;
    }
    r.g->origin = NULL;
    r.g->shape_dependent = false;
    FI__EACH (fi__output, output, old->outputs)
        fi__add_output(r.g, renamed[output->value->id], output->slot);
    return r.g;
}
#line 1 "src/passes/strides.c"
/* Trades a convolution's stride for channels, where that suits the tensor cores. Position
   q * stride + r splits into a coarse position q and a phase r, and the phases become channels. */


/* One step of the tensor cores is this many 16-bit channels deep, however few of them are real. */
enum { FI__CHANNELS_PER_STEP = 16 };

/* [A, B, positions...] as [A, B, coarse, phase, coarse, phase...]. The tensor is first shifted by
   `before`, and cut or padded with zeros to fill `coarse`. */
static fi__value fi__split_phases(fi__graph *g, fi__value x, const int64_t *before,
                                  const int64_t *coarse, const int64_t *stride) {
    int64_t leading[FI_MAX_RANK] = {0}, trailing[FI_MAX_RANK] = {0};
    fi__shape split = fi__make_shape(g->job, 2, x->shape.dims);
    for (int i = 0; i < fi__rank(x) - 2; i++) {
        leading[2 + i] = before ? before[i] : 0;
        trailing[2 + i] = coarse[i] * stride[i] - leading[2 + i] - fi__dim(x, 2 + i);
        fi__append_dim(g->job, &split, coarse[i]);
        fi__append_dim(g->job, &split, stride[i]);
    }
    return fi__reshape(g, fi__pad(g, x, leading, trailing, fi__scalar(g, x->type, 0)), &split);
}

/* The same as [A, phases and B together, coarse...]. */
static fi__value fi__space_to_depth(fi__graph *g, fi__value x, const int64_t *before,
                                    const int64_t *coarse, const int64_t *stride) {
    int spatial = fi__rank(x) - 2, order[FI_MAX_RANK] = {0};
    fi__shape merged = x->shape;
    order[1 + spatial] = 1;
    for (int i = 0; i < spatial; i++) {
        order[1 + i] = 3 + 2 * i;
        order[2 + spatial + i] = 2 + 2 * i;
        merged.dims[1] *= stride[i];
        merged.dims[2 + i] = coarse[i];
    }
    fi__value split = fi__split_phases(g, x, before, coarse, stride);
    return fi__reshape(g, fi__transpose(g, split, order), &merged);
}

/* A strided convolution of a few channels, such as the first of an image network. */
static fi__value fi__unstride_input(fi__graph *g, fi__value conv) {
    const fi__conv_rule *old = &conv->as.conv;
    fi__conv_rule rule = *old;
    fi__value x = conv->inputs[0], filter = conv->inputs[1];
    int64_t taps[FI__MAX_SPATIAL] = {0}, coarse[FI__MAX_SPATIAL] = {0}, channels = fi__dim(x, 1);
    for (int i = 0; i < fi__rank(x) - 2; i++) {
        if (old->dilation[i] != 1 || fi__dim(filter, 2 + i) < old->stride[i]) return conv;
        channels *= old->stride[i];
        taps[i] = fi__ceil_div(fi__dim(filter, 2 + i), old->stride[i]);
        coarse[i] = fi__dim(conv, 2 + i) + taps[i] - 1;
        rule.stride[i] = 1;
        rule.pad[i] = 0;
    }
    if (old->groups != 1 || channels == fi__dim(x, 1) || 2 * fi__dim(x, 1) > FI__CHANNELS_PER_STEP)
        return conv;
    return fi__conv(g, fi__space_to_depth(g, x, old->pad, coarse, old->stride),
                    fi__space_to_depth(g, filter, NULL, taps, old->stride), &rule,
                    conv->shape.dims + 2);
}

/* A transposed filter [in, out per group, taps...] as an ordinary one with outputs ordered by
   group, phase and channel. */
static fi__value fi__phase_filter(fi__graph *g, fi__value filter, const fi__conv_rule *rule,
                                  const int64_t *taps) {
    fi__value phased = fi__space_to_depth(g, filter, NULL, taps, rule->stride);
    int64_t inputs = fi__dim(filter, 0) / rule->groups, outputs = fi__dim(phased, 1);
    int64_t all_taps = fi__span(&phased->shape, 2, fi__rank(phased));
    int64_t grouped[] = {rule->groups, inputs, outputs, all_taps};
    int order[] = {0, 2, 1, 3};
    fi__value flipped =
        fi__slice(g, fi__reshape_to(g, phased, 4, grouped), 3, all_taps - 1, all_taps, -1);
    fi__shape shape = phased->shape;
    shape.dims[0] = rule->groups * outputs;
    shape.dims[1] = inputs;
    return fi__reshape(g, fi__transpose(g, flipped, order), &shape);
}

/* Interleaves the phases of `phased`, and crops the result to that of `conv`. */
static fi__value fi__depth_to_space(fi__graph *g, fi__value phased, fi__value conv) {
    const fi__conv_rule *rule = &conv->as.conv;
    int spatial = fi__rank(conv) - 2, order[FI_MAX_RANK] = {0, 1};
    int64_t split[FI_MAX_RANK] = {fi__dim(conv, 0), rule->groups};
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    fi__shape whole = conv->shape;
    split[2 + spatial] = fi__dim(conv, 1) / rule->groups;
    order[2] = 2 + spatial;
    for (int i = 0; i < spatial; i++) {
        split[2 + i] = rule->stride[i];
        split[3 + spatial + i] = fi__dim(phased, 2 + i);
        order[3 + 2 * i] = 3 + spatial + i;
        order[4 + 2 * i] = 2 + i;
        whole.dims[2 + i] = fi__dim(phased, 2 + i) * rule->stride[i];
        before[2 + i] = -rule->pad[i];
        after[2 + i] = fi__dim(conv, 2 + i) + rule->pad[i] - whole.dims[2 + i];
    }
    fi__value interleaved =
        fi__transpose(g, fi__reshape_to(g, phased, 3 + 2 * spatial, split), order);
    return fi__pad(g, fi__reshape(g, interleaved, &whole), before, after,
                   fi__scalar(g, conv->type, 0));
}

/* A transposed convolution as an ordinary one for each phase of its result, all computed at once.
 */
static fi__value fi__unstride_output(fi__graph *g, fi__value conv) {
    const fi__conv_rule *old = &conv->as.conv;
    fi__conv_rule rule = *old;
    fi__value x = conv->inputs[0], filter = conv->inputs[1];
    int64_t taps[FI__MAX_SPATIAL] = {0}, coarse[FI__MAX_SPATIAL] = {0};
    if (old->groups == fi__dim(x, 1)) return conv; /* depthwise: a direct kernel is better */
    rule.transposed = false;
    for (int i = 0; i < fi__rank(x) - 2; i++) {
        if (old->dilation[i] != 1 && old->stride[i] != 1) return conv;
        taps[i] = fi__ceil_div(fi__dim(filter, 2 + i), old->stride[i]);
        coarse[i] = FI__MAX(fi__ceil_div(fi__dim(conv, 2 + i) + old->pad[i], old->stride[i]), 1);
        rule.stride[i] = 1;
        rule.pad[i] = (taps[i] - 1) * old->dilation[i];
    }
    fi__value phased = fi__conv(g, x, fi__phase_filter(g, filter, old, taps), &rule, coarse);
    return fi__depth_to_space(g, phased, conv);
}

fi__value fi__remove_strides(fi__rewriter *r, fi__value node) {
    if (node->primitive != FI__CONV) return node;
    return node->as.conv.transposed ? fi__unstride_output(r->g, node)
                                    : fi__unstride_input(r->g, node);
}
#line 1 "src/codegen/evaluate.c"
/* From graph values to the expressions of a program. */
#line 1 "src/codegen/program.h"
/* What one thread of a kernel computes, as a list of scalar expressions with no repeats. A thread
   works on a few neighbouring elements at once, its lanes. Coordinates are kept as sums of terms
   with known ranges, so that views cost nothing unless they really need a division. */
#ifndef FI__PROGRAM_H
#define FI__PROGRAM_H

#line 1 "src/codegen/homes.h"
/* Where stored values lie. Buffers get their addresses only when a plan is finished. */
#ifndef FI__HOMES_H
#define FI__HOMES_H



typedef enum fi__storage {
    FI__IN_ARENA,     /* shared with other buffers whose lifetimes do not overlap */
    FI__IN_SLOT,      /* an input or output of the segment, which may be the user's memory */
    FI__IN_WEIGHTS,   /* filled once for the model */
    FI__IN_TABLES,    /* filled once for the plan */
    FI__IN_WORKSPACE, /* cuBLASLt's */
    FI__IN_FAULT      /* see fi__stream */
} fi__storage;

/* Every buffer but a slot starts and ends on a multiple of this. */
#define FI__BUFFER_ALIGNMENT 256
/* What kernels may assume of a slot. */
#define FI__SLOT_ALIGNMENT 16

typedef struct fi__buffer {
    fi__storage storage;
    size_t bytes;
    int slot;
    fi__key key;                     /* of a weight: its expression, type and layout */
    const void *contents;            /* on the host, if it is filled by copying */
    const fi__origin *origin;        /* the ONNX nodes that were computed into a weight */
    struct fi__residence *residence; /* for the plan to fill in */
} fi__buffer;

static inline bool fi__is_filled_once(const fi__buffer *buffer) {
    return buffer->storage == FI__IN_WEIGHTS || buffer->storage == FI__IN_TABLES;
}

typedef struct fi__home {
    fi__buffer *buffer;
    fi_type type;
    int inner;
    bool owns_padding; /* `inner` may be written up to a multiple of FI__CHANNEL_ALIGNMENT */
    int64_t offset, strides[FI_MAX_RANK]; /* in elements */
} fi__home;

/* The values that can be loaded, which grow as groups are lowered. */
typedef struct fi__homes {
    fi__job *job;
    fi__table by_value;
    fi__home fault;
} fi__homes;

/* A dense home in a new buffer, for a weight in FI__IN_WEIGHTS and otherwise in the arena. */
FI__LIB fi__home fi__new_home(fi__job *job, fi__value value, fi_type type, int inner);
FI__LIB fi__home fi__slot_home(fi__job *job, fi__value value, int slot);
FI__LIB const fi__home *fi__fault_home(fi__homes *homes);
/* NULL if the value has to be computed. Inputs and constants always have one. */
FI__LIB const fi__home *fi__home_of(fi__homes *homes, fi__value value);
FI__LIB void fi__settle(fi__homes *homes, fi__value value, const fi__home *home);

#endif
#line 8 "src/codegen/program.h"

typedef struct fi__expression *fi__expr;

typedef struct fi__term {
    fi__expr atom;
    int64_t factor;
} fi__term;

/* offset + the sum of the terms, which are in the order of their atoms. All zeros is 0. */
typedef struct fi__index {
    int64_t offset;
    int count;
    const fi__term *terms;
} fi__index;

typedef struct fi__coordinates {
    fi__index at[FI_MAX_RANK];
} fi__coordinates;

typedef enum fi__form {
    FI__NAMED,     /* a variable of the kernel around the program */
    FI__SUM,       /* `index` */
    FI__QUOTIENT,  /* operand 0 / `number` */
    FI__REMAINDER, /* operand 0 - operand 1 * `number` */
    FI__INSIDE,    /* 0 <= operand 0 < `number` */
    FI__POSITION,  /* operand 0, a gather index, as a safe coordinate below `number` */
    FI__IMMEDIATE, /* `number`, the bits of a `type` */
    FI__COMPUTE,   /* `op`; if `number` is set, a few bits may be traded for speed */
    /* `op` over all the steps of a team, of operand 0; operand 1 is its identity. `number` is the
       phase whose loop takes the steps, or 0 if operand 0 already covers the thread's. */
    FI__TOTAL,
    FI__LOAD, /* element operand 0 + `number` of `home`, or 0 unless operand 1 holds */
    FI__STORE /* the same place and condition; operand 2 is the value */
} fi__form;

/* An expression is computed in the earliest phase that it can be. Odd phases are loops. */
typedef int fi__phase;
enum { FI__BEFORE_ANCHOR, FI__IN_LOOP, FI__AFTER_ANCHOR };

typedef struct fi__expression {
    fi__form form;
    fi_type type; /* FI_NO_TYPE for an index */
    fi__op op;
    fi__expr operands[3];
    fi__index index;
    int64_t number;
    const fi__home *home;
    const char *name;
    bool is_vector; /* one access serves all lanes; operand 0 is the first lane's address */

    int id;
    int64_t low, high; /* of an index, inclusive */
    fi__phase phase;
    bool varies;   /* from lane to lane */
    bool is_fixed; /* known to the compiler once it has unrolled the loops */
    int label;     /* its number in the source; 0 while unused */
} fi__expression;

typedef struct fi__program {
    fi__job *job;
    fi__homes *homes;
    int lanes;
    fi__expr lane;
    fi__expr tail;      /* how many lanes are real, if not all; at least 1 */
    fi__expr is_wanted; /* the condition of every store, or NULL */
    fi__table anchors;  /* their results, which stand for them wherever they are asked for */
    bool is_wide;       /* some index needs 64 bits */
    FI__ARRAY(fi__expr) expressions;
    fi__table by_key, by_place;
    const fi__origin *origin; /* of everything evaluated */
} fi__program;

/* ---- index.c ---- */

FI__LIB fi__program *fi__program_create(fi__homes *homes, int lanes);
/* Adds a copy of `draft`, whose fields from `id` on count only if it is FI__NAMED. */
FI__LIB fi__expr fi__express(fi__program *p, const fi__expression *draft);
FI__LIB fi__expr fi__named_value(fi__program *p, const char *name, fi_type type, fi__phase phase,
                                 bool varies);
/* A variable from 0 up to `extent`. */
FI__LIB fi__index fi__counter(fi__program *p, const char *name, int64_t extent, fi__phase phase,
                              bool is_fixed);

/* A counter for each axis, to learn how addresses depend on them. */
FI__LIB fi__coordinates fi__every_place(fi__program *p, const fi__shape *shape);

FI__LIB int64_t fi__factor_of(fi__index index, fi__expr atom);
FI__LIB fi__index fi__index_of(fi__program *p, fi__expr atom);
FI__LIB fi__expr fi__index_value(fi__program *p, fi__index index);
/* a + factor * b */
FI__LIB fi__index fi__add_scaled(fi__program *p, fi__index a, fi__index b, int64_t factor);
static inline fi__index fi__offset_by(fi__index index, int64_t offset) {
    index.offset += offset;
    return index;
}
/* Rounds down. Returns the quotient. */
FI__LIB fi__index fi__divide(fi__program *p, fi__index index, int64_t divisor,
                             fi__index *remainder);
/* NULL stands for true, here and in every condition. */
FI__LIB fi__expr fi__inside(fi__program *p, fi__index index, int64_t extent);
/* Whether `index` is the lane plus a multiple of the lane count, which goes to `first`. */
FI__LIB bool fi__is_aligned_run(fi__program *p, fi__index index, fi__index *first);
/* The element of `to` that has the same row-major position as `place` in `from`. */
FI__LIB fi__coordinates fi__reshape_place(fi__program *p, const fi__coordinates *place,
                                          const fi__shape *from, const fi__shape *to);

/* An order in which threads cover a shape. */
typedef struct fi__walk {
    fi__shape shape;
    int inner;       /* the fastest axis; the others follow in their own order */
    int lanes;       /* the program's, or 1 */
    bool pads_inner; /* lanes stop at the end of `inner` rather than run on into the next row */
} fi__walk;

FI__LIB int64_t fi__walk_length(const fi__walk *walk);
/* Where the walk is after `steps`. Sets the program's tail if the lanes can overshoot. */
FI__LIB fi__coordinates fi__walk_to(fi__program *p, const fi__walk *walk, fi__index steps);

/* ---- evaluate.c ---- */

FI__LIB fi__expr fi__compute(fi__program *p, fi__op op, fi_type type, fi__expr a, fi__expr b,
                             fi__expr c);
FI__LIB fi__expr fi__both(fi__program *p, fi__expr a, fi__expr b);
FI__LIB fi__expr fi__immediate(fi__program *p, fi_type type, fi__number number);
/* With `by_lane`, each lane keeps a total of its own. */
FI__LIB fi__expr fi__total(fi__program *p, fi__op op, fi_type type, fi__expr term, fi__phase loop,
                           bool by_lane);
FI__LIB void fi__bind_anchor(fi__program *p, fi__value anchor, fi__expr result);
FI__LIB fi__expr fi__load(fi__program *p, const fi__home *home, const fi__coordinates *place,
                          fi__expr condition);
FI__LIB void fi__store(fi__program *p, const fi__home *home, const fi__coordinates *place,
                       fi__expr value);
/* One element of `value`: loaded if it has a home, and otherwise computed from its inputs. Where
   `condition` fails, `place` may be outside it, and the result is arbitrary. */
FI__LIB fi__expr fi__evaluate(fi__program *p, fi__value value, const fi__coordinates *place,
                              fi__expr condition);
/* The same for input 1 of a gather or scatter, as a coordinate below `size`. One that is out of
   range is clamped, and reported as a fault of `user`. */
FI__LIB fi__index fi__evaluate_index(fi__program *p, fi__value user, const fi__coordinates *place,
                                     int64_t size, fi__expr condition);
/* Finds where `value` already lies, if it is stored or is a strided view of what is. */
FI__LIB bool fi__find_alias(fi__homes *homes, fi__value value, fi__home *alias,
                            const fi__origin **views);

#endif
#line 3 "src/codegen/evaluate.c"



static fi__expression fi__draft_op(fi__op op, fi_type type, const fi__expr *operands) {
    fi__expression draft = FI__ZERO;
    draft.form = FI__COMPUTE;
    draft.op = op;
    draft.type = type;
    memcpy(draft.operands, operands, sizeof draft.operands);
    return draft;
}

fi__expr fi__compute(fi__program *p, fi__op op, fi_type type, fi__expr a, fi__expr b, fi__expr c) {
    if (op == FI__WHERE && !a) return b;
    const fi__expr operands[] = {a, b, c};
    fi__expression draft = fi__draft_op(op, type, operands);
    return fi__express(p, &draft);
}

fi__expr fi__both(fi__program *p, fi__expr a, fi__expr b) {
    return a && b ? fi__compute(p, FI__AND, FI_BOOL, a, b, NULL) : a ? a : b;
}

fi__expr fi__immediate(fi__program *p, fi_type type, fi__number number) {
    fi__expression draft = FI__ZERO;
    draft.form = FI__IMMEDIATE;
    draft.type = fi__is_half(type) ? FI_F32 : type;
    fi__write_number(draft.type, &draft.number, 0, number);
    return fi__express(p, &draft);
}

fi__expr fi__total(fi__program *p, fi__op op, fi_type type, fi__expr term, fi__phase loop,
                   bool by_lane) {
    fi__expression draft = FI__ZERO;
    draft.form = FI__TOTAL;
    draft.op = op;
    draft.type = type;
    draft.operands[0] = term;
    draft.operands[1] = fi__immediate(p, type, fi__reduce_identity(op, type));
    draft.number = loop;
    fi__expr total = fi__express(p, &draft);
    total->phase = loop ? loop + 1 : term->phase + FI__AFTER_ANCHOR;
    total->varies = by_lane && p->lanes > 1;
    return total;
}

void fi__bind_anchor(fi__program *p, fi__value anchor, fi__expr result) {
    fi__table_put(p->job, &p->job->scratch, &p->anchors, anchor->key, result);
}

static fi__index fi__address_in(fi__program *p, const fi__home *home,
                                const fi__coordinates *place) {
    fi__index address = FI__ZERO;
    for (int axis = 0; axis < FI_MAX_RANK; axis++)
        address = fi__add_scaled(p, address, place->at[axis], home->strides[axis]);
    return fi__offset_by(address, home->offset);
}

static fi__expr fi__access(fi__program *p, const fi__home *home, const fi__coordinates *place,
                           fi__expr condition, fi__expr stored) {
    fi__index address = fi__address_in(p, home, place), first;
    fi__expression draft = FI__ZERO;
    draft.form = stored ? FI__STORE : FI__LOAD;
    draft.type = home->type;
    draft.home = FI__COPY(p->job, &p->job->scratch, fi__home, home, 1);
    draft.is_vector = p->lanes > 1 && p->lanes * fi_type_size(home->type) >= sizeof(uint32_t) &&
                      !(condition && condition->varies) && fi__is_aligned_run(p, address, &first);
    if (draft.is_vector) address = first;
    /* The offset goes into the pointer, so that all slices of a buffer share one kernel. */
    draft.number = address.offset;
    draft.operands[0] = fi__index_value(p, fi__offset_by(address, -address.offset));
    draft.operands[1] = condition;
    draft.operands[2] = stored;
    return fi__express(p, &draft);
}

fi__expr fi__load(fi__program *p, const fi__home *home, const fi__coordinates *place,
                  fi__expr condition) {
    p->origin = fi__join_origins(p->job, p->origin, home->buffer->origin);
    return fi__access(p, home, place, condition, NULL);
}

void fi__store(fi__program *p, const fi__home *home, const fi__coordinates *place, fi__expr value) {
    fi__access(p, home, place, p->is_wanted, value);
}

/* Where the input of a view or reshape is read. */
static fi__coordinates fi__look_through(fi__program *p, fi__value view,
                                        const fi__coordinates *place) {
    fi__value x = view->inputs[0];
    if (view->primitive == FI__RESHAPE) return fi__reshape_place(p, place, &view->shape, &x->shape);
    const fi__view_rule *rule = &view->as.view;
    fi__coordinates source = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) source.at[axis].offset = rule->start[axis];
    for (int axis = 0; axis < fi__rank(view); axis++) {
        fi__index *at = &source.at[rule->source[axis]];
        *at = fi__add_scaled(p, *at, place->at[axis], rule->step[axis]);
    }
    return source;
}

static fi__coordinates fi__broadcast_place(fi__value input, fi__value user,
                                           const fi__coordinates *place) {
    fi__coordinates source = FI__ZERO;
    for (int axis = 0; axis < fi__rank(user); axis++)
        if (fi__dim(input, axis) == fi__dim(user, axis)) source.at[axis] = place->at[axis];
    return source;
}

static fi__expr fi__evaluate_map(fi__program *p, fi__value map, const fi__coordinates *place,
                                 fi__expr condition) {
    fi__expr operands[3] = {NULL, NULL, NULL};
    for (int i = 0; i < map->input_count; i++) {
        fi__coordinates source = fi__broadcast_place(map->inputs[i], map, place);
        operands[i] = fi__evaluate(p, map->inputs[i], &source, condition);
    }
    if (map->is_unrounded) return operands[0];
    fi__expression draft = fi__draft_op(map->as.op, map->type, operands);
    draft.number = map->is_rough;
    return fi__express(p, &draft);
}

/* `piece` where it covers `place` when put at `corner` of `whole`, and elsewhere `otherwise`. */
static fi__expr fi__overlay(fi__program *p, fi__value whole, fi__value piece, const int64_t *corner,
                            const fi__coordinates *place, fi__expr condition, fi__expr otherwise) {
    fi__coordinates source = *place;
    fi__expr covers = NULL;
    for (int axis = 0; axis < fi__rank(whole); axis++) {
        if (fi__dim(piece, axis) == fi__dim(whole, axis)) continue;
        source.at[axis].offset -= corner[axis];
        covers = fi__both(p, covers, fi__inside(p, source.at[axis], fi__dim(piece, axis)));
    }
    fi__expr inner = fi__evaluate(p, piece, &source, fi__both(p, condition, covers));
    return otherwise ? fi__compute(p, FI__WHERE, whole->type, covers, inner, otherwise) : inner;
}

static fi__expr fi__evaluate_concat(fi__program *p, fi__value concat, const fi__coordinates *place,
                                    fi__expr condition) {
    int64_t corner[FI_MAX_RANK] = {0};
    fi__expr result = NULL;
    for (int i = 0; i < concat->input_count; i++) {
        result = fi__overlay(p, concat, concat->inputs[i], corner, place, condition, result);
        corner[concat->as.axis] += fi__dim(concat->inputs[i], concat->as.axis);
    }
    return result;
}

/* Whether `indices` were just clamped to coordinates below `size`. */
static bool fi__are_clamped(fi__value indices, int64_t size) {
    fi__number low, high;
    indices = fi__view_base(indices);
    return fi__is_map(indices, FI__MIN) && fi__is_map(indices->inputs[0], FI__MAX) &&
           fi__is_uniform(indices->inputs[1], &high) && high.integer < size && high.integer >= 0 &&
           fi__is_uniform(indices->inputs[0]->inputs[1], &low) && low.integer >= 0;
}

static fi__expr fi__whole_number(fi__program *p, fi_type type, int64_t value) {
    fi__number number;
    number.integer = value;
    return fi__immediate(p, type, number);
}

fi__index fi__evaluate_index(fi__program *p, fi__value user, const fi__coordinates *place,
                             int64_t size, fi__expr condition) {
    fi__value indices = user->inputs[1];
    fi__expression draft = FI__ZERO;
    draft.form = FI__POSITION;
    draft.operands[0] = fi__evaluate(p, indices, place, condition);
    draft.number = size;
    if (!fi__are_clamped(indices, size)) {
        const fi__origin *culprit = fi__first_origin(user->origin);
        fi__coordinates only = FI__ZERO;
        fi__expr index = fi__compute(p, FI__CAST, FI_I64, draft.operands[0], NULL, NULL);
        fi__expr is_low =
            fi__compute(p, FI__LESS, FI_BOOL, index, fi__whole_number(p, FI_I64, -size), NULL);
        fi__expr is_high =
            fi__compute(p, FI__LESS_EQUAL, FI_BOOL, fi__whole_number(p, FI_I64, size), index, NULL);
        fi__access(p, fi__fault_home(p->homes), &only,
                   fi__both(p, condition, fi__compute(p, FI__OR, FI_BOOL, is_low, is_high, NULL)),
                   fi__whole_number(p, FI_I32, culprit ? culprit->step + 1 : -1));
    }
    return fi__index_of(p, fi__express(p, &draft));
}

static fi__expr fi__evaluate_gather(fi__program *p, fi__value gather, const fi__coordinates *place,
                                    fi__expr condition) {
    fi__value x = gather->inputs[0];
    fi__coordinates in_indices = fi__broadcast_place(gather->inputs[1], gather, place);
    fi__coordinates source = fi__broadcast_place(x, gather, place);
    source.at[gather->as.axis] =
        fi__evaluate_index(p, gather, &in_indices, fi__dim(x, gather->as.axis), condition);
    return fi__evaluate(p, x, &source, condition);
}

static fi__expr fi__evaluate_anew(fi__program *p, fi__value value, const fi__coordinates *place,
                                  fi__expr condition) {
    fi__number number;
    if (fi__is_uniform(value, &number)) return fi__immediate(p, value->type, number);
    const fi__home *home = fi__home_of(p->homes, value);
    if (home) return fi__load(p, home, place, condition);
    p->origin = fi__join_origins(p->job, p->origin, value->origin);
    fi__expr bound = (fi__expr)fi__table_get(&p->anchors, value->key);
    if (bound) return bound;
    fi__coordinates source = FI__ZERO;
    switch (value->primitive) {
    case FI__IOTA:
        return fi__compute(p, FI__CAST, value->type, fi__index_value(p, place->at[0]), NULL, NULL);
    case FI__MAP: return fi__evaluate_map(p, value, place, condition);
    case FI__RESHAPE:
    case FI__VIEW:
        source = fi__look_through(p, value, place);
        return fi__evaluate(p, value->inputs[0], &source, condition);
    case FI__PAD:
        return fi__overlay(p, value, value->inputs[0], value->as.before, place, condition,
                           fi__evaluate(p, value->inputs[1], &source, NULL));
    case FI__CONCAT: return fi__evaluate_concat(p, value, place, condition);
    case FI__GATHER: return fi__evaluate_gather(p, value, place, condition);
    default:
        fi__fail(p->job, FI_ERROR_INTERNAL, "%s is read before it is stored",
                 fi__node_text(p->job, value));
    }
}

fi__expr fi__evaluate(fi__program *p, fi__value value, const fi__coordinates *place,
                      fi__expr condition) {
    fi__key key = fi__mix(value->key, (uintptr_t)condition);
    for (int axis = 0; axis < fi__rank(value); axis++) {
        const fi__index *at = &place->at[axis];
        key = fi__mix_bytes(fi__mix(key, (uint64_t)at->offset), at->terms,
                            (size_t)at->count * sizeof(fi__term));
    }
    fi__expr result = (fi__expr)fi__table_get(&p->by_place, key);
    if (!result) {
        result = fi__evaluate_anew(p, value, place, condition);
        fi__table_put(p->job, &p->job->scratch, &p->by_place, key, result);
    }
    return result;
}

bool fi__find_alias(fi__homes *homes, fi__value value, fi__home *alias, const fi__origin **views) {
    const fi__home *home = fi__home_of(homes, value);
    *views = NULL;
    if (home) *alias = *home;
    if (home || !fi__is_view(value)) return home != NULL;

    fi__program *p = fi__program_create(homes, 1);
    fi__coordinates place = fi__every_place(p, &value->shape);
    const fi__coordinates counters = place;
    fi__value base = value;
    for (; !(home = fi__home_of(homes, base)) && fi__is_view(base); base = base->inputs[0]) {
        place = fi__look_through(p, base, &place);
        *views = fi__join_origins(p->job, *views, base->origin);
    }
    if (!home) return false;

    fi__index address = fi__index_of(p, fi__index_value(p, fi__address_in(p, home, &place)));
    fi__home found = {home->buffer, home->type, -1, false, address.offset, {0}};
    int matched = 0;
    for (int axis = 0; axis < fi__rank(value) && matched < address.count; axis++)
        if (address.terms[matched].atom == fi__index_value(p, counters.at[axis]))
            found.strides[axis] = address.terms[matched++].factor;
    *alias = found;
    return matched == address.count;
}
#line 1 "src/codegen/homes.c"




fi__home fi__new_home(fi__job *job, fi__value value, fi_type type, int inner) {
    fi__home home = FI__ZERO;
    home.type = type;
    home.inner = inner;
    home.owns_padding = fi__is_channels_last(fi__rank(value), inner);
    int64_t stride = 1;
    if (fi__rank(value)) {
        home.strides[inner] = 1;
        stride = fi__round_up(fi__dim(value, inner), home.owns_padding ? FI__CHANNEL_ALIGNMENT : 1);
    }
    for (int axis = fi__rank(value) - 1; axis >= 0; axis--) {
        if (axis == inner) continue;
        home.strides[axis] = stride;
        stride *= fi__dim(value, axis);
    }
    home.buffer = FI__NEW(job, fi__buffer, 1);
    home.buffer->storage = value->is_weight ? FI__IN_WEIGHTS : FI__IN_ARENA;
    home.buffer->bytes = (size_t)stride * fi_type_size(type);
    home.buffer->key = fi__mix(fi__mix(value->key, type), (uint64_t)inner);
    return home;
}

static fi__home fi__row_major_home(fi__job *job, fi__value value) {
    return fi__new_home(job, value, value->type, fi__rank(value) - 1);
}

fi__home fi__slot_home(fi__job *job, fi__value value, int slot) {
    fi__home home = fi__row_major_home(job, value);
    home.buffer->storage = FI__IN_SLOT;
    home.buffer->slot = slot;
    return home;
}

const fi__home *fi__fault_home(fi__homes *homes) {
    if (!homes->fault.buffer) homes->fault.buffer = FI__NEW(homes->job, fi__buffer, 1);
    homes->fault.type = FI_I32;
    homes->fault.buffer->storage = FI__IN_FAULT;
    homes->fault.buffer->bytes = sizeof(int32_t);
    return &homes->fault;
}

const fi__home *fi__home_of(fi__homes *homes, fi__value value) {
    const fi__home *known = (const fi__home *)fi__table_get(&homes->by_value, value->key);
    if (known || (value->primitive != FI__INPUT && value->primitive != FI__CONSTANT)) return known;
    fi__home home = value->primitive == FI__INPUT ? fi__slot_home(homes->job, value, value->as.slot)
                                                  : fi__row_major_home(homes->job, value);
    if (value->primitive == FI__CONSTANT) {
        home.buffer->storage = value->is_weight ? FI__IN_WEIGHTS : FI__IN_TABLES;
        home.buffer->contents = value->data;
    }
    fi__settle(homes, value, &home);
    return fi__home_of(homes, value);
}

void fi__settle(fi__homes *homes, fi__value value, const fi__home *home) {
    fi__job *job = homes->job;
    fi__table_put(job, &job->scratch, &homes->by_value, value->key,
                  FI__COPY(job, &job->scratch, fi__home, home, 1));
}
#line 1 "src/codegen/index.c"
/* Index arithmetic, simplified as it is built. */


static fi__key fi__expression_key(const fi__expression *e) {
    fi__key key =
        fi__mix(e->form | e->type << 8 | e->op << 16 | e->is_vector << 24, (uint64_t)e->number);
    for (int i = 0; i < 3 && e->operands[0]; i++) key = fi__mix(key, (uintptr_t)e->operands[i]);
    if (e->home) key = fi__mix(key, (uintptr_t)e->home->buffer);
    if (e->name) key = fi__mix(fi__mix_string(key, e->name), (uint64_t)e->phase);
    for (int i = 0; i < e->index.count; i++)
        key = fi__mix(fi__mix(key, (uintptr_t)e->index.terms[i].atom),
                      (uint64_t)e->index.terms[i].factor);
    return fi__mix(key, (uint64_t)e->index.offset);
}

static void fi__inherit(fi__expr e, fi__expr operand) {
    if (!operand) return;
    e->phase = FI__MAX(e->phase, operand->phase);
    e->varies |= operand->varies;
    e->is_fixed &= operand->is_fixed;
}

static void fi__index_range(fi__index index, int64_t *low, int64_t *high) {
    *low = *high = index.offset;
    for (int i = 0; i < index.count; i++) {
        const fi__term *term = &index.terms[i];
        *low += term->factor * (term->factor > 0 ? term->atom->low : term->atom->high);
        *high += term->factor * (term->factor > 0 ? term->atom->high : term->atom->low);
    }
}

fi__expr fi__express(fi__program *p, const fi__expression *draft) {
    fi__key key = fi__expression_key(draft);
    fi__expr e = (fi__expr)fi__table_get(&p->by_key, key);
    if (e) return e;
    e = FI__COPY(p->job, &p->job->scratch, fi__expression, draft, 1);
    e->id = p->expressions.count;
    if (e->form != FI__NAMED) {
        e->varies = e->is_vector;
        e->is_fixed = e->form == FI__QUOTIENT || e->form == FI__REMAINDER || e->index.count;
        for (int i = 0; i < 3; i++) fi__inherit(e, e->operands[i]);
        for (int i = 0; i < e->index.count; i++) fi__inherit(e, e->index.terms[i].atom);
    }
    if (e->form == FI__SUM) fi__index_range(e->index, &e->low, &e->high);
    if (e->form == FI__QUOTIENT) e->high = e->operands[0]->high / e->number;
    if (e->form == FI__REMAINDER || e->form == FI__POSITION) e->high = e->number - 1;
    /* The margin lets a loop counter or a thread number pass the end. */
    p->is_wide |= FI__MAX(e->high, -e->low) > INT32_MAX - (1 << 20);
    FI__PUSH(p->job, p->expressions, e);
    fi__table_put(p->job, &p->job->scratch, &p->by_key, key, e);
    return e;
}

fi__expr fi__named_value(fi__program *p, const char *name, fi_type type, fi__phase phase,
                         bool varies) {
    fi__expression draft = FI__ZERO;
    draft.name = name;
    draft.type = type;
    draft.phase = phase;
    draft.varies = varies;
    return fi__express(p, &draft);
}

fi__index fi__counter(fi__program *p, const char *name, int64_t extent, fi__phase phase,
                      bool is_fixed) {
    fi__expression draft = FI__ZERO;
    draft.name = name;
    draft.phase = phase;
    draft.high = extent - 1;
    draft.is_fixed = is_fixed;
    return fi__index_of(p, fi__express(p, &draft));
}

fi__coordinates fi__every_place(fi__program *p, const fi__shape *shape) {
    static const char *const names[FI_MAX_RANK] = {"0", "1", "2", "3", "4",  "5",
                                                   "6", "7", "8", "9", "10", "11"};
    fi__coordinates place = FI__ZERO;
    for (int axis = 0; axis < shape->rank; axis++)
        place.at[axis] = fi__counter(p, names[axis], shape->dims[axis], FI__BEFORE_ANCHOR, false);
    return place;
}

fi__program *fi__program_create(fi__homes *homes, int lanes) {
    fi__program *p = FI__NEW(homes->job, fi__program, 1);
    p->job = homes->job;
    p->homes = homes;
    p->lanes = lanes;
    p->lane = fi__counter(p, "l", lanes, FI__BEFORE_ANCHOR, true).terms[0].atom;
    p->lane->varies = true;
    return p;
}

fi__index fi__index_of(fi__program *p, fi__expr atom) {
    if (atom->form == FI__SUM) return atom->index;
    fi__term term = {atom, 1};
    fi__index index = {0, 1, FI__COPY(p->job, &p->job->scratch, fi__term, &term, 1)};
    return index;
}

fi__index fi__add_scaled(fi__program *p, fi__index a, fi__index b, int64_t factor) {
    a.offset += factor * b.offset;
    if (!b.count || !factor) return a;
    fi__term *terms = FI__NEW(p->job, fi__term, a.count + b.count);
    fi__index sum = {a.offset, 0, terms};
    int i = 0;
    for (int j = 0; j < b.count; j++) {
        fi__term term = {b.terms[j].atom, factor * b.terms[j].factor};
        while (i < a.count && a.terms[i].atom->id < term.atom->id)
            terms[sum.count++] = a.terms[i++];
        if (i < a.count && a.terms[i].atom == term.atom) term.factor += a.terms[i++].factor;
        if (term.factor) terms[sum.count++] = term;
    }
    while (i < a.count) terms[sum.count++] = a.terms[i++];
    return sum;
}

int64_t fi__factor_of(fi__index index, fi__expr atom) {
    for (int i = 0; i < index.count; i++)
        if (index.terms[i].atom == atom) return index.terms[i].factor;
    return 0;
}

/* x / d * d + x % d is x, which is how contiguous axes collapse. */
static fi__index fi__recombine(fi__program *p, fi__index index) {
    for (int i = index.count - 1; i >= 0; i--) {
        fi__term term = index.terms[i];
        if (term.atom->form != FI__REMAINDER) continue;
        fi__expr dividend = term.atom->operands[0], quotient = term.atom->operands[1];
        if (fi__factor_of(index, quotient) != term.factor * term.atom->number) continue;
        index = fi__add_scaled(p, index, fi__index_of(p, term.atom), -term.factor);
        index =
            fi__add_scaled(p, index, fi__index_of(p, quotient), -term.factor * term.atom->number);
        index = fi__add_scaled(p, index, fi__index_of(p, dividend), term.factor);
        i = index.count;
    }
    return index;
}

fi__expr fi__index_value(fi__program *p, fi__index index) {
    fi__expression draft = FI__ZERO;
    draft.form = FI__SUM;
    draft.index = index = fi__recombine(p, index);
    if (!index.offset && index.count == 1 && index.terms[0].factor == 1) return index.terms[0].atom;
    return fi__express(p, &draft);
}

static int64_t fi__floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

/* index = divisor * result + rest, where the rest has the terms that do not divide, and its lowest
   value is in [0, divisor). */
static fi__index fi__split_multiples(fi__program *p, fi__index index, int64_t divisor,
                                     fi__index *rest) {
    fi__term *terms = FI__NEW(p->job, fi__term, index.count);
    fi__index whole = {0, 0, terms};
    for (int i = 0; i < index.count; i++) {
        if (index.terms[i].factor % divisor) continue;
        terms[whole.count] = index.terms[i];
        terms[whole.count++].factor /= divisor;
    }
    int64_t low, high;
    *rest = fi__add_scaled(p, index, whole, -divisor);
    fi__index_range(*rest, &low, &high);
    whole.offset = fi__floor_div(low, divisor);
    rest->offset -= whole.offset * divisor;
    return whole;
}

bool fi__is_aligned_run(fi__program *p, fi__index index, fi__index *first) {
    index = fi__recombine(p, index);
    if (fi__factor_of(index, p->lane) != 1) return false;
    *first = fi__add_scaled(p, index, fi__index_of(p, p->lane), -1);
    for (int i = 0; i < first->count; i++)
        if (first->terms[i].factor % p->lanes || first->terms[i].atom->varies) return false;
    return first->offset % p->lanes == 0;
}

fi__index fi__divide(fi__program *p, fi__index index, int64_t divisor, fi__index *remainder) {
    fi__index rest, first, whole = fi__split_multiples(p, fi__recombine(p, index), divisor, &rest);
    int64_t low, high;
    fi__index_range(rest, &low, &high);
    if (high < divisor) {
        *remainder = rest;
        return whole;
    }
    /* All lanes have one quotient, and stay a run in the remainder. */
    if (divisor % p->lanes == 0 && fi__is_aligned_run(p, rest, &first)) {
        fi__index vector = fi__split_multiples(p, first, p->lanes, &rest);
        fi__index quotient = fi__divide(p, vector, divisor / p->lanes, &rest);
        *remainder = fi__add_scaled(p, fi__index_of(p, p->lane), rest, p->lanes);
        return fi__add_scaled(p, whole, quotient, 1);
    }
    fi__expression draft = FI__ZERO;
    draft.form = FI__QUOTIENT;
    draft.operands[0] = fi__index_value(p, rest);
    draft.number = divisor;
    draft.operands[1] = fi__express(p, &draft);
    draft.form = FI__REMAINDER;
    *remainder = fi__index_of(p, fi__express(p, &draft));
    return fi__add_scaled(p, whole, fi__index_of(p, draft.operands[1]), 1);
}

fi__expr fi__inside(fi__program *p, fi__index index, int64_t extent) {
    int64_t low, high;
    fi__index first;
    fi__index_range(index, &low, &high);
    if (low >= 0 && high < extent) return NULL;
    if (extent % p->lanes == 0 && fi__is_aligned_run(p, index, &first)) index = first;
    fi__expression draft = FI__ZERO;
    draft.form = FI__INSIDE;
    draft.type = FI_BOOL;
    draft.operands[0] = fi__index_value(p, index);
    draft.number = extent;
    p->is_wide |= extent > INT32_MAX;
    return fi__express(p, &draft);
}

/* Spreads a row-major position over `count` axes. The first of them is not wrapped. */
static void fi__unflatten(fi__program *p, fi__index position, const int64_t *dims, int count,
                          fi__index *at) {
    int first = 0;
    while (first < count - 1 && dims[first] == 1) first++;
    for (int axis = count - 1; axis > first; axis--)
        position = fi__divide(p, position, dims[axis], &at[axis]);
    if (count) at[first] = position;
}

fi__coordinates fi__reshape_place(fi__program *p, const fi__coordinates *place,
                                  const fi__shape *from, const fi__shape *to) {
    if (fi__same_shape(from, to)) return *place;
    /* Each shortest run of axes that both shapes agree on is converted by itself. */
    fi__coordinates result = FI__ZERO;
    for (int source = 0, target = 0; source < from->rank;) {
        fi__index position = FI__ZERO, none = FI__ZERO;
        int64_t taken = 1, given = 1;
        int first_target = target;
        do {
            int64_t size = from->dims[source++];
            if (size > 1)
                position = fi__add_scaled(p, place->at[source - 1],
                                          fi__add_scaled(p, none, position, size), 1);
            for (taken *= size; given < taken;) given *= to->dims[target++];
        } while (given != taken);
        fi__unflatten(p, position, to->dims + first_target, target - first_target,
                      result.at + first_target);
    }
    return result;
}

/* The walk's sizes, slowest first. */
static fi__shape fi__walked_shape(const fi__walk *walk) {
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < walk->shape.rank; axis++)
        if (axis != walk->inner) shape.dims[shape.rank++] = walk->shape.dims[axis];
    if (walk->shape.rank)
        shape.dims[shape.rank++] =
            fi__round_up(walk->shape.dims[walk->inner], walk->pads_inner ? walk->lanes : 1);
    return shape;
}

int64_t fi__walk_length(const fi__walk *walk) {
    fi__shape shape = fi__walked_shape(walk);
    return fi__ceil_div(fi__elements(&shape), walk->lanes);
}

fi__coordinates fi__walk_to(fi__program *p, const fi__walk *walk, fi__index steps) {
    fi__index none = FI__ZERO, lane = walk->lanes > 1 ? fi__index_of(p, p->lane) : none;
    fi__index position = fi__add_scaled(p, lane, steps, walk->lanes);
    fi__shape shape = fi__walked_shape(walk);
    fi__coordinates ordered = FI__ZERO, place = FI__ZERO;
    fi__unflatten(p, position, shape.dims, shape.rank, ordered.at);
    for (int axis = 0; axis < shape.rank; axis++)
        place.at[axis] =
            ordered.at[axis == walk->inner ? shape.rank - 1 : axis - (axis > walk->inner)];

    int64_t end = walk->pads_inner ? walk->shape.dims[walk->inner] : fi__elements(&shape);
    fi__index along = walk->pads_inner ? place.at[walk->inner] : position;
    if (end % walk->lanes)
        p->tail = fi__index_value(p, fi__add_scaled(p, fi__offset_by(lane, end), along, -1));
    return place;
}
#line 1 "src/codegen/source.c"
#line 1 "src/codegen/source.h"
/* From a program to CUDA text and the bytes of its arguments. The text holds only structure; sizes,
   strides, scalars and pointers are arguments, so one kernel serves many shapes. */
#ifndef FI__SOURCE_H
#define FI__SOURCE_H



#define FI__BLOCK_THREADS 256

/* A member of the kernel's one parameter, `Arguments`. */
typedef struct fi__field {
    const char *type, *name; /* with no name, it is called after its position */
    int size, at;            /* bytes */
    uint64_t bits;           /* for a pointer, the offset in `buffer` */
    fi__buffer *buffer;
    bool is_written;
} fi__field;

typedef struct fi__setting {
    const char *name;
    int value;
    fi_type type; /* if set, it is a typedef */
} fi__setting;

typedef enum fi__skeleton {
    FI__PLAIN_SKELETON,   /* a kernel in src/kernels/ that needs only settings and arguments */
    FI__MAP_SKELETON,     /* a thread for each `item` */
    FI__REDUCE_SKELETON,  /* a team of threads for each `item` shares its steps */
    FI__EPILOGUE_SKELETON /* a kernel in src/kernels/ gives `total` at the place `at` */
} fi__skeleton;

typedef struct fi__design {
    fi__program *program;
    fi__skeleton skeleton;
    const char *name; /* of the function; for an epilogue, also of the file that defines it */
    int64_t items;
    fi__op store_op; /* unless it is FI__REPLACE, stores are atomic updates, of one lane */

    int most_threads; /* reductions */
    int64_t steps;
    bool is_unrolled;      /* one thread takes all steps, whose number is built in */
    bool lanes_are_summed; /* lanes lie along the steps, as do neighbouring threads */

    FI__ARRAY(fi__setting) settings;
    FI__ARRAY(fi__field) fields;
    int argument_bytes;
} fi__design;

FI__LIB void fi__set(fi__design *d, const char *name, int64_t value); /* a compile-time constant */
FI__LIB void fi__pass_int(fi__design *d, const char *name, int64_t value);
FI__LIB void fi__pass_long(fi__design *d, const char *name, int64_t value);
FI__LIB void fi__pass_divisor(fi__design *d, const char *name, int64_t divisor);
FI__LIB void fi__pass_pointer(fi__design *d, const char *name, const fi__home *home);
FI__LIB void fi__pass_output(fi__design *d, const char *name, const fi__home *home);
FI__LIB void fi__pass_float(fi__design *d, const char *name, float value);
/* A typedef of the type in which elements of `type` are stored. */
FI__LIB void fi__set_type(fi__design *d, const char *name, fi_type type);
/* Reserves room for a descriptor of the tensor at `home`. It must be the first field. */
FI__LIB void fi__pass_tensor_map(fi__design *d, const char *name, const fi__home *home);

/* The registers that an epilogue's loads fill, for one vector of channels at several pixels. */
FI__LIB int fi__fetched_registers(const fi__program *p, int pixels);

/* Adds the program's own fields, and returns a key that stands for the text. Builds no text. */
FI__LIB fi__key fi__complete_design(fi__design *d);
/* The text of a completed design, in scratch memory. */
FI__LIB const char *fi__design_text(const fi__design *d);

#endif
#line 2 "src/codegen/source.c"



#include <stdarg.h>

/* The same code runs twice: to digest what it would write and collect the arguments, and, for a
   kernel that is new, to write it. So the key and the text cannot disagree. */
typedef struct fi__writer {
    fi__design *d;
    bool is_digest;
    fi__key key;
    fi__text text;
    int next_field;
} fi__writer;

static const char *fi__stored_type(fi_type type) {
    switch (type) {
    case FI_F32: return "float";
    case FI_F64: return "double";
    case FI_F16: return "f16";
    case FI_BF16: return "bf16";
    case FI_I8: return "i8";
    case FI_I16: return "i16";
    case FI_I32: return "i32";
    case FI_I64: return "i64";
    case FI_U8: return "u8";
    case FI_U16: return "u16";
    case FI_U32: return "u32";
    case FI_U64: return "u64";
    case FI_BOOL: return "bool";
    default: return fi__is_code(type) ? "u8" : "Index";
    }
}

static const char *fi__register_type(fi_type type) {
    return fi__stored_type(fi__is_half(type) ? FI_F32 : type);
}

/* ---- Arguments ---- */

static fi__field *fi__add_field(fi__design *d, const char *type, const char *name, int size,
                                uint64_t bits) {
    fi__field field = {type, name, size, (int)fi__round_up(d->argument_bytes, size),
                       bits, NULL, false};
    d->argument_bytes = field.at + size;
    FI__PUSH(d->program->job, d->fields, field);
    return &d->fields.items[d->fields.count - 1];
}

/* For x below 2^31, x / divisor is (x * multiplier / 2^32 + x) >> shift. */
static uint64_t fi__divisor_bits(int64_t divisor) {
    uint64_t shift = 0, d = (uint64_t)divisor;
    while ((uint64_t)1 << shift < d) shift++;
    return (((((uint64_t)1 << shift) - d) << 32) / d + 1) | shift << 32;
}

static uint64_t fi__byte_offset(const fi__home *home, int64_t offset) {
    return (uint64_t)offset * fi_type_size(home->type);
}

void fi__set(fi__design *d, const char *name, int64_t value) {
    fi__setting setting = {name, (int)value, FI_NO_TYPE};
    FI__PUSH(d->program->job, d->settings, setting);
}

void fi__set_type(fi__design *d, const char *name, fi_type type) {
    fi__setting setting = {name, 0, type};
    FI__PUSH(d->program->job, d->settings, setting);
}

void fi__pass_float(fi__design *d, const char *name, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    fi__add_field(d, "float", name, 4, bits);
}

void fi__pass_int(fi__design *d, const char *name, int64_t value) {
    fi__add_field(d, "int", name, 4, (uint64_t)value);
}
void fi__pass_long(fi__design *d, const char *name, int64_t value) {
    fi__add_field(d, "i64", name, 8, (uint64_t)value);
}

void fi__pass_divisor(fi__design *d, const char *name, int64_t divisor) {
    fi__add_field(d, "Divisor", name, 8, fi__divisor_bits(divisor));
}

void fi__pass_pointer(fi__design *d, const char *name, const fi__home *home) {
    fi__add_field(d, "const char *", name, 8, fi__byte_offset(home, home->offset))->buffer =
        home->buffer;
}

void fi__pass_output(fi__design *d, const char *name, const fi__home *home) {
    fi__field *field = fi__add_field(d, "char *", name, 8, fi__byte_offset(home, home->offset));
    field->buffer = home->buffer;
    field->is_written = true;
}

void fi__pass_tensor_map(fi__design *d, const char *name, const fi__home *home) {
    fi__add_field(d, "TensorMap", name, 128, fi__byte_offset(home, home->offset))->buffer =
        home->buffer;
}

/* ---- Text ---- */

static void fi__put_bytes(fi__writer *w, const char *bytes, size_t size) {
    if (w->is_digest) w->key = fi__mix_bytes(w->key, bytes, size);
    else fi__append_bytes(w->d->program->job, &w->text, bytes, size);
}

static void fi__put_string(fi__writer *w, const char *string) {
    fi__put_bytes(w, string, strlen(string));
}

static void fi__put_int(fi__writer *w, int64_t number) {
    if (w->is_digest) w->key = fi__mix(w->key, (uint64_t)number);
    else fi__append(w->d->program->job, &w->text, "%lld", (long long)number);
}

static void fi__put_reference(fi__writer *w, fi__expr e) {
    if (!e || e->form == FI__NAMED) {
        fi__put_string(w, e ? e->name : "true");
        return;
    }
    fi__put_string(w, "v");
    fi__put_int(w, e->label);
    if (e->varies) fi__put_string(w, "[l]");
}

/* In `pattern`, @ takes a string, ~ an int and $ an expression. */
static void fi__put(fi__writer *w, const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    while (*pattern) {
        size_t plain = strcspn(pattern, "@~$");
        fi__put_bytes(w, pattern, plain);
        pattern += plain;
        if (*pattern == '@') fi__put_string(w, va_arg(arguments, const char *));
        if (*pattern == '~') fi__put_int(w, va_arg(arguments, int));
        if (*pattern == '$') fi__put_reference(w, va_arg(arguments, fi__expr));
        if (*pattern) pattern++;
    }
    va_end(arguments);
}

static fi__field *fi__put_argument(fi__writer *w, const char *type, int size, uint64_t bits) {
    if (w->is_digest) fi__add_field(w->d, type, NULL, size, bits);
    fi__put(w, "a.k~", w->next_field);
    return &w->d->fields.items[w->next_field++];
}

static void fi__put_size(fi__writer *w, int64_t size, bool is_fixed) {
    if (is_fixed) fi__put_int(w, size);
    else fi__put_argument(w, "Index", w->d->program->is_wide ? 8 : 4, (uint64_t)size);
}

/* ---- Expressions ---- */

static const char *fi__cast_pattern(fi_type type, fi_type from) {
    if (fi__is_half(type)) return "widen(narrow<@>($))";
    if (!fi__is_float(from) || fi__is_float(type) || type == FI_BOOL) return "@($)";
    /* Negative numbers wrap. Converting to 64 bits is up to eight times slower. */
    return type == FI_I32 || fi_type_size(type) < 4 ? "@(i32($))" : "@(i64($))";
}

/* `$` is the next operand, `#` the suffix of float functions, `@` the type, and `F` that of the
   first operand. */
static const char *fi__op_pattern(fi__op op, fi_type type, const fi__expr *operands,
                                  bool is_rough) {
    bool is_float = fi__is_float(type);
    switch (op) {
    case FI__CAST: return fi__cast_pattern(type, operands[0]->type);
    case FI__BITCAST: return "same_bits<@>(narrow<F>($))";
    case FI__NEG: return "-$";
    case FI__ABS: return is_float ? "fabs#($)" : "magnitude($)";
    case FI__FLOOR: return "floor#($)";
    case FI__CEIL: return "ceil#($)";
    case FI__ROUND: return "rint#($)";
    case FI__ROUND_TF32: return "__uint_as_float(round_to_tf32(__float_as_uint($)))";
    case FI__SQRT: return "sqrt#($)";
    case FI__EXP: return is_rough ? "__expf($)" : "exp#($)";
    case FI__EXPM1: return "expm1#($)";
    case FI__LOG: return "log#($)";
    case FI__LOG1P: return "log1p#($)";
    case FI__SIN: return "sin#($)";
    case FI__COS: return "cos#($)";
    case FI__ASIN: return "asin#($)";
    case FI__ACOS: return "acos#($)";
    case FI__ATAN: return "atan#($)";
    case FI__TANH: return "tanh#($)";
    case FI__SIGMOID: return "sigmoid($)";
    case FI__ERF: return "erf#($)";
    case FI__NOT: return type == FI_BOOL ? "!$" : "~$";
    case FI__ADD: return "$ + $";
    case FI__SUB: return "$ - $";
    case FI__MUL: return "$ * $";
    case FI__DIV:
        if (!is_rough) return is_float ? "$ / $" : "quotient($, $)";
        return operands[1]->form == FI__IMMEDIATE ? "$ * __fdividef(1.0f, $)" : "__fdividef($, $)";
    case FI__REM: return is_float ? "fmod#($, $)" : "leftover($, $)";
    case FI__POW: return "pow#($, $)";
    case FI__MIN: return "minimum($, $)";
    case FI__MAX: return "maximum($, $)";
    case FI__AND: return "$ & $";
    case FI__OR: return "$ | $";
    case FI__XOR: return "$ ^ $";
    case FI__SHIFT_LEFT: return "shift_left($, $)";
    case FI__SHIFT_RIGHT: return "shift_right($, $)";
    case FI__RANDOM: return "random_bits($, $)";
    case FI__EQUAL: return "$ == $";
    case FI__LESS: return "$ < $";
    case FI__LESS_EQUAL: return "$ <= $";
    default: return "$ ? $ : $";
    }
}

static void fi__put_op(fi__writer *w, fi__op op, fi_type type, const fi__expr *operands,
                       bool is_rough) {
    fi_type from = operands[0]->type;
    if (fi__is_half(from) && fi_type_size(type) > 2)
        from = FI_F32; /* it was only stored as a half */
    for (const char *c = fi__op_pattern(op, type, operands, is_rough); *c; c++) {
        if (*c == '$') fi__put_reference(w, *operands++);
        else if (*c == '#') fi__put_string(w, type == FI_F64 ? "" : "f");
        else if (*c == '@') fi__put_string(w, fi__stored_type(type));
        else if (*c == 'F') fi__put_string(w, fi__stored_type(from));
        else fi__put_bytes(w, c, 1);
    }
}

static void fi__put_sum(fi__writer *w, fi__expr sum) {
    for (int i = 0; i < sum->index.count; i++) {
        const fi__term *term = &sum->index.terms[i];
        fi__put(w, term->factor == -1 ? "@-$" : "@$", i ? " + " : "", term->atom);
        if (term->factor == 1 || term->factor == -1) continue;
        fi__put(w, " * ");
        fi__put_size(w, term->factor, term->factor == w->d->program->lanes);
    }
    if (!sum->index.count && !sum->index.offset) fi__put(w, "0");
    if (!sum->index.offset) return;
    fi__put(w, sum->index.count ? " + " : "");
    fi__put_size(w, sum->index.offset, false);
}

static void fi__put_quotient(fi__writer *w, fi__expr e) {
    bool is_plain = e->is_fixed || w->d->program->is_wide;
    fi__put(w, is_plain ? "$ / " : "divide($, ", e->operands[0]);
    if (is_plain) fi__put_size(w, e->number, e->is_fixed);
    else fi__put_argument(w, "Divisor", 8, fi__divisor_bits(e->number)), fi__put(w, ")");
}

/* The lanes that an access may touch. */
static fi__expr fi__tail_of(const fi__program *p, fi__expr access) {
    if (!access->varies || !p->tail) return NULL;
    if (!access->is_vector) return p->tail;
    /* An aligned vector that starts inside one of our buffers also ends inside it. */
    bool may_overshoot = access->form == FI__LOAD ? access->home->buffer->storage != FI__IN_SLOT
                                                  : access->home->owns_padding;
    return may_overshoot ? NULL : p->tail;
}

static void fi__put_access(fi__writer *w, fi__expr e) {
    const char *type = fi__stored_type(e->type);
    bool is_store = e->form == FI__STORE, is_constant = fi__is_filled_once(e->home->buffer);
    if (is_store && w->d->store_op != FI__REPLACE)
        fi__put(w, "update<@, Update::@>(", type, fi__describe_op(w->d->store_op)->name);
    else
        fi__put(w, "@@<@@>(", is_store ? "store" : "load", e->is_vector ? "_lanes" : "", type,
                is_constant && !is_store ? ", CONSTANT" : "");
    fi__field *pointer = fi__put_argument(w, "char *", 8, fi__byte_offset(e->home, e->number));
    pointer->buffer = e->home->buffer;
    pointer->is_written = is_store;
    fi__expr tail = fi__tail_of(w->d->program, e);
    fi__put(w, ", $, $", e->operands[0], e->operands[1]);
    if (e->is_vector) fi__put(w, tail ? ", $" : ", LANES", tail);
    else if (tail) fi__put(w, " && l < $", tail);
    if (is_store) fi__put(w, e->is_vector ? ", [&](int l) { return $; }" : ", $", e->operands[2]);
    fi__put(w, ")");
}

static void fi__put_value(fi__writer *w, fi__expr e) {
    switch (e->form) {
    case FI__SUM: fi__put_sum(w, e); break;
    case FI__QUOTIENT: fi__put_quotient(w, e); break;
    case FI__REMAINDER:
        fi__put(w, "$ - $ * ", e->operands[0], e->operands[1]);
        fi__put_size(w, e->number, e->is_fixed);
        break;
    case FI__INSIDE:
    case FI__POSITION:
        fi__put(w, e->form == FI__INSIDE ? "inside($, " : "position($, ", e->operands[0]);
        fi__put_size(w, e->number, false);
        fi__put(w, ")");
        break;
    case FI__IMMEDIATE:
        fi__put_argument(w, fi__stored_type(e->type), (int)fi_type_size(e->type),
                         (uint64_t)e->number);
        break;
    case FI__TOTAL: fi__put(w, e->varies ? "total~[l]" : "total~[0]", e->label); break;
    case FI__COMPUTE: fi__put_op(w, e->op, e->type, e->operands, e->number != 0); break;
    default: fi__put_access(w, e); break;
    }
}

static void fi__start_total(fi__writer *w, fi__expr total) {
    const char *type = fi__register_type(total->type);
    fi__expression x = FI__ZERO, y = FI__ZERO;
    x.name = "x", y.name = "y";
    const fi__expr pair[] = {&x, &y, NULL};
    fi__put(w, "    const auto join~ = [](@ x, @ y) -> @ { return ", total->label, type, type,
            type);
    fi__put_op(w, total->op, total->type, pair, false);
    fi__put(w, "; };\n    @ total~[LANES]; EACH_LANE(l) total~[l] = $;\n", type, total->label,
            total->label, total->operands[total->number != 0]);
}

static void fi__put_statement(fi__writer *w, fi__expr e, const char *indent) {
    if (e->form == FI__TOTAL && !e->number) fi__start_total(w, e);
    if (e->form == FI__TOTAL && !w->d->is_unrolled)
        fi__put(w, "    team.combine(total~, join~);\n", e->label, e->label);
    bool by_lane = e->varies && !e->is_vector;
    const char *type = fi__register_type(e->type);
    if (e->form == FI__STORE) fi__put(w, by_lane ? "@EACH_LANE(l) " : "@", indent);
    else if (by_lane) fi__put(w, "@@ v~[LANES]; EACH_LANE(l) $ = ", indent, type, e->label, e);
    else fi__put(w, "@const @ v~ = ", indent, e->is_vector ? "auto" : type, e->label);
    fi__put_value(w, e);
    fi__put(w, ";\n");
}

static bool fi__is_fetched(fi__expr e) {
    return e->form == FI__LOAD && e->is_vector && e->phase == FI__BEFORE_ANCHOR;
}

int fi__fetched_registers(const fi__program *p, int pixels) {
    int registers = 0;
    FI__EACH (fi__expr, e, p->expressions) {
        if (!fi__is_fetched(*e)) continue;
        fi__expr address = (*e)->operands[0];
        bool is_per_channel = address->form == FI__SUM && address->index.count == 1;
        registers += p->lanes * (int)fi_type_size((*e)->type) / 4 * (is_per_channel ? 1 : pixels);
    }
    return registers;
}

static void fi__put_phase(fi__writer *w, fi__phase phase, const char *indent, bool takes_fetched) {
    FI__EACH (fi__expr, e, w->d->program->expressions) {
        bool is_held_back = (*e)->form == FI__STORE && w->d->skeleton != FI__REDUCE_SKELETON;
        fi__phase own = is_held_back ? (fi__phase)FI__AFTER_ANCHOR : (*e)->phase;
        if (!(*e)->label || own != phase || (*e)->form == FI__NAMED) continue;
        if (takes_fetched && fi__is_fetched(*e))
            fi__put(w, "@const auto v~ = fetched.v~;\n", indent, (*e)->label, (*e)->label);
        else fi__put_statement(w, *e, indent);
    }
}

/* Numbers the expressions that the stores need. */
static void fi__label_live(fi__design *d) {
    fi__program *p = d->program;

    if (p->tail) p->tail->label = 1;
    for (int id = p->expressions.count - 1; id >= 0; id--) {
        fi__expr e = p->expressions.items[id];
        if (e->form == FI__STORE) e->label = 1;
        for (int i = 0; e->label && i < 3; i++)
            if (e->operands[i]) e->operands[i]->label = 1;
        for (int i = 0; e->label && i < e->index.count; i++) e->index.terms[i].atom->label = 1;
    }
    int count = 0;
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->label && (*e)->form != FI__NAMED) (*e)->label = ++count;
}

/* Weights that wait in registers while a team adds up its row would crowd out other teams. */
static void fi__put_off_weights(const fi__program *p) {
    fi__phase *first_use = FI__NEW(p->job, fi__phase, p->expressions.count);
    for (int id = 0; id < p->expressions.count; id++) first_use[id] = INT32_MAX;
    for (int id = p->expressions.count - 1; id >= 0; id--) {
        fi__expr e = p->expressions.items[id];
        if (!e->label) continue;
        if (e->form == FI__LOAD && fi__is_filled_once(e->home->buffer) && first_use[id] % 2 == 0)
            e->phase = first_use[id];
        for (int i = 0; i < 3; i++) {
            if (!e->operands[i]) continue;
            fi__phase *earliest = &first_use[e->operands[i]->id];
            *earliest = FI__MIN(*earliest, e->form == FI__TOTAL ? e->phase - 1 : e->phase);
        }
    }
}

/* ---- Kernels ---- */

static void fi__put_signature(fi__writer *w) {
    fi__put(
        w,
        "extern \"C\" __global__ __launch_bounds__(~) void @(const __grid_constant__ Arguments a) {\n",
        FI__MAX(w->d->most_threads, FI__BLOCK_THREADS), w->d->name);
}

static void fi__put_map(fi__writer *w) {
    if (w->d->store_op != FI__REPLACE) fi__put(w, "#include \"update.cuh\"\n\n");
    fi__put_signature(w);
    fi__put(w,
            "    const Index item = Index(blockIdx.x) * ~ + threadIdx.x;\n"
            "    await_earlier_kernels();\n"
            "    if (item >= a.items) return;\n",
            FI__BLOCK_THREADS);
    fi__put_phase(w, FI__BEFORE_ANCHOR, "    ", false);
    fi__put_phase(w, FI__AFTER_ANCHOR, "    ", false);
    fi__put(w, "}\n");
}

static bool fi__is_total_of(fi__expr e, fi__phase loop) {
    return e->label && e->form == FI__TOTAL && e->number == loop;
}

static void fi__put_loop(fi__writer *w, fi__phase loop) {
    const fi__design *d = w->d;
    bool has_work = false;
    FI__EACH (fi__expr, e, d->program->expressions) {
        if (fi__is_total_of(*e, loop)) fi__start_total(w, *e);
        has_work |= fi__is_total_of(*e, loop) || ((*e)->label && (*e)->phase == loop);
    }
    if (!has_work) return;
    if (d->is_unrolled)
        fi__put(w, "    UNROLL for (int step = 0; step < ~; step++) {\n", (int)d->steps);
    else
        fi__put(w, "#pragma unroll 4\n"
                   "    for (Index step = team.member; step < a.steps; step += team.size) {\n");
    fi__put_phase(w, loop, "        ", false);
    FI__EACH (fi__expr, e, d->program->expressions)
        if (fi__is_total_of(*e, loop))
            fi__put(w, "        EACH_LANE(l) total~[l] = join~(total~[l], $);\n", (*e)->label,
                    (*e)->label, (*e)->label, (*e)->operands[0]);
    fi__put(w, "    }\n");
}

static void fi__put_reduce(fi__writer *w) {
    fi__phase last = 0;
    FI__EACH (fi__expr, e, w->d->program->expressions) last = FI__MAX(last, (*e)->phase);
    fi__put_signature(w);
    fi__put(w, "    const Team<@> team(a.items);\n    await_earlier_kernels();\n",
            w->d->lanes_are_summed ? "ALONG_ROWS" : "ALONG_COLUMNS");
    for (fi__phase phase = 0; phase <= last; phase++) {
        if (phase % 2) fi__put_loop(w, phase);
        else fi__put_phase(w, phase, "    ", false);
    }
    fi__put(w, "}\n");
}

/* Loads are apart from the rest, so that the kernel can start them early. */
static void fi__put_epilogue(fi__writer *w) {
    const fi__program *p = w->d->program;
    fi__put(w, "struct Fetched {\n");
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->label && fi__is_fetched(*e))
            fi__put(w, "    Packed<@> v~;\n", fi__stored_type((*e)->type), (*e)->label);
    fi__put(w, "};\n\nDEVICE void fetch(const Arguments &a, Place at, Fetched &fetched) {\n");
    if (fi__fetched_registers(p, 1)) fi__put_phase(w, FI__BEFORE_ANCHOR, "    ", false);
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->label && fi__is_fetched(*e))
            fi__put(w, "    fetched.v~ = v~;\n", (*e)->label, (*e)->label);
    fi__put(w, "}\n\nDEVICE void finish(const Arguments &a, Place at, const Fetched &fetched, "
               "const float (&total)[LANES]) {\n");
    fi__put_phase(w, FI__BEFORE_ANCHOR, "    ", true);
    fi__put_phase(w, FI__AFTER_ANCHOR, "    ", true);
    fi__put(w, "}\n\n#include \"@.cuh\"\n", w->d->name);
}

static void fi__put_body(fi__writer *w) {
    if (w->d->skeleton == FI__MAP_SKELETON) fi__put_map(w);
    else if (w->d->skeleton == FI__REDUCE_SKELETON) fi__put_reduce(w);
    else if (w->d->skeleton == FI__EPILOGUE_SKELETON) fi__put_epilogue(w);
    else fi__put(w, "#include \"@.cuh\"\n", w->d->name);
}

static void fi__put_declarations(fi__writer *w) {
    const fi__design *d = w->d;
    fi__put(w, "#include \"ptx.cuh\"\n\ntypedef @ Index;\nconstexpr int LANES = ~;\n",
            d->program->is_wide ? "i64" : "int", d->program->lanes);
    FI__EACH (fi__setting, setting, d->settings) {
        if (setting->type)
            fi__put(w, "typedef @ @;\n", fi__stored_type(setting->type), setting->name);
        else fi__put(w, "constexpr int @ = ~;\n", setting->name, setting->value);
    }
    fi__put(w, "\n#include \"common.cuh\"\n\nstruct Arguments {\n");
    for (int i = 0; i < d->fields.count; i++) {
        const fi__field *field = &d->fields.items[i];
        if (field->name) fi__put(w, "    @ @;\n", field->type, field->name);
        else fi__put(w, "    @ k~;\n", field->type, i);
    }
    fi__put(w, "};\n\n");
}

fi__key fi__complete_design(fi__design *d) {
    fi__program *p = d->program;
    int index_size = p->is_wide ? 8 : 4;
    if (d->items) fi__add_field(d, "Index", "items", index_size, (uint64_t)d->items);
    if (d->steps) fi__add_field(d, "Index", "steps", index_size, (uint64_t)d->steps);
    fi__label_live(d);
    if (d->skeleton == FI__REDUCE_SKELETON) fi__put_off_weights(p);
    fi__writer w = FI__ZERO;
    w.d = d;
    w.is_digest = true;
    w.next_field = d->fields.count;
    fi__put_body(&w);
    fi__put_declarations(&w);
    return w.key;
}

const char *fi__design_text(const fi__design *d) {
    fi__design copy = *d;
    fi__writer w = FI__ZERO;
    w.d = &copy;
    while (w.next_field < d->fields.count && d->fields.items[w.next_field].name) w.next_field++;
    fi__put_declarations(&w);
    fi__put_body(&w);
    return w.text.items;
}
#line 1 "src/cuda/blas.c"
/* cuBLASLt is column-major, so it is given every matrix transposed: its A is our right operand,
   and its B our left. */
#line 1 "src/cuda/blas.h"
/* Matrix products through cuBLASLt, which is large and so is loaded only when one is needed. */
#ifndef FI__BLAS_H
#define FI__BLAS_H

#line 1 "src/cuda/device.h"
/* One GPU, through the driver API and its primary context. */
#ifndef FI__DEVICE_H
#define FI__DEVICE_H


#line 1 "src/cuda/abi.h"
/* The part of CUDA's binary interface that we use. Declaring it here means that building needs no
   toolkit; a test compares it with NVIDIA's headers. */
#ifndef FI__ABI_H
#define FI__ABI_H

#include <stddef.h>
#include <stdint.h>

typedef unsigned long long fi__address; /* on the device */

/* Each is FI__ and NVIDIA's name. */
enum {
    FI__CUDA_ERROR_OUT_OF_MEMORY = 2,
    FI__CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    FI__CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    FI__CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    FI__CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    FI__CU_STREAM_NON_BLOCKING = 1,
    FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
    FI__CU_STREAM_CAPTURE_STATUS_NONE = 0,
    FI__CU_EVENT_RECORD_EXTERNAL = 1,
    FI__CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1,
    FI__CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 = 11,
    FI__CU_TENSOR_MAP_SWIZZLE_32B = 1,
    FI__CU_TENSOR_MAP_SWIZZLE_64B = 2,
    FI__CU_TENSOR_MAP_SWIZZLE_128B = 3,
    FI__CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,

    FI__CUDA_R_32F = 0,
    FI__CUDA_R_64F = 1,
    FI__CUDA_R_16F = 2,
    FI__CUDA_R_16BF = 14,
    FI__CUBLAS_OP_T = 1,
    FI__CUBLAS_COMPUTE_32F = 68,
    FI__CUBLAS_COMPUTE_64F = 70,
    FI__CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
    FI__CUBLASLT_MATMUL_DESC_TRANSA = 3,
    FI__CUBLASLT_MATMUL_DESC_TRANSB = 4,
    FI__CUBLASLT_MATMUL_DESC_EPILOGUE = 7,
    FI__CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
    FI__CUBLASLT_EPILOGUE_DEFAULT = 1,
    FI__CUBLASLT_EPILOGUE_RELU = 2,
    FI__CUBLASLT_EPILOGUE_BIAS = 4,
    FI__CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5,
    FI__CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6,
    FI__CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
    FI__CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
    FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
    FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6,
    FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7,
    FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8,
    FI__CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2
};

typedef struct fi__CUlaunchAttribute {
    int id, gap;
    int value[16];
} fi__CUlaunchAttribute;

typedef struct fi__CUlaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    fi__CUlaunchAttribute *attributes;
    unsigned attribute_count;
} fi__CUlaunchConfig;

typedef struct fi__cublasLtMatmulHeuristicResult_t {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
} fi__cublasLtMatmulHeuristicResult_t;

/* X(exported symbol, parameters). All return an int, which is 0 on success. Handles are void *. */
/* clang-format off */
#define FI__DRIVER_FUNCTIONS(X) \
    X(cuInit, (unsigned flags)) \
    X(cuGetErrorString, (int status, const char **text)) \
    X(cuDeviceGetCount, (int *count)) \
    X(cuDeviceGet, (int *device, int ordinal)) \
    X(cuDeviceGetName, (char *name, int size, int device)) \
    X(cuDeviceGetAttribute, (int *value, int attribute, int device)) \
    X(cuDevicePrimaryCtxRetain, (void **context, int device)) \
    X(cuDevicePrimaryCtxRelease_v2, (int device)) \
    X(cuCtxPushCurrent_v2, (void *context)) \
    X(cuCtxPopCurrent_v2, (void **context)) \
    X(cuMemAlloc_v2, (fi__address *address, size_t size)) \
    X(cuMemFree_v2, (fi__address address)) \
    X(cuMemAllocHost_v2, (void **memory, size_t size)) \
    X(cuMemFreeHost, (void *memory)) \
    X(cuMemcpyHtoDAsync_v2, (fi__address to, const void *from, size_t size, void *stream)) \
    X(cuMemcpyDtoHAsync_v2, (void *to, fi__address from, size_t size, void *stream)) \
    X(cuMemcpyDtoDAsync_v2, (fi__address to, fi__address from, size_t size, void *stream)) \
    X(cuMemsetD32Async, (fi__address to, unsigned word, size_t count, void *stream)) \
    X(cuStreamCreate, (void **stream, unsigned flags)) \
    X(cuStreamDestroy_v2, (void *stream)) \
    X(cuStreamSynchronize, (void *stream)) \
    X(cuStreamIsCapturing, (void *stream, int *status)) \
    X(cuStreamBeginCapture_v2, (void *stream, int mode)) \
    X(cuStreamEndCapture, (void *stream, void **graph)) \
    X(cuGraphInstantiateWithFlags, (void **executable, void *graph, unsigned long long flags)) \
    X(cuGraphLaunch, (void *executable, void *stream)) \
    X(cuGraphExecDestroy, (void *executable)) \
    X(cuGraphDestroy, (void *graph)) \
    X(cuEventCreate, (void **event, unsigned flags)) \
    X(cuEventDestroy_v2, (void *event)) \
    X(cuEventRecordWithFlags, (void *event, void *stream, unsigned flags)) \
    X(cuEventElapsedTime, (float *ms, void *start, void *end)) \
    X(cuModuleLoadData, (void **module, const void *image)) \
    X(cuModuleUnload, (void *module)) \
    X(cuModuleGetFunction, (void **function, void *module, const char *name)) \
    X(cuFuncSetAttribute, (void *function, int attribute, int value)) \
    X(cuLaunchKernelEx, (const fi__CUlaunchConfig *config, void *function, void **parameters, \
                         void **extra)) \
    X(cuTensorMapEncodeTiled, (void *map, int type, uint32_t rank, void *base, \
                               const uint64_t *sizes, const uint64_t *strides, \
                               const uint32_t *box, const uint32_t *steps, int interleave, \
                               int swizzle, int promotion, int fill)) \
    X(cuTensorMapEncodeIm2col, (void *map, int type, uint32_t rank, void *base, \
                                const uint64_t *sizes, const uint64_t *strides, const int *lower, \
                                const int *upper, uint32_t channels, uint32_t pixels, \
                                const uint32_t *steps, int interleave, int swizzle, \
                                int promotion, int fill))

#define FI__NVRTC_FUNCTIONS(X) \
    X(nvrtcVersion, (int *major, int *minor)) \
    X(nvrtcCreateProgram, (void **program, const char *source, const char *name, \
                           int header_count, const char *const *headers, \
                           const char *const *header_names)) \
    X(nvrtcCompileProgram, (void *program, int option_count, const char *const *options)) \
    X(nvrtcGetProgramLogSize, (void *program, size_t *size)) \
    X(nvrtcGetProgramLog, (void *program, char *log)) \
    X(nvrtcGetCUBINSize, (void *program, size_t *size)) \
    X(nvrtcGetCUBIN, (void *program, char *cubin)) \
    X(nvrtcDestroyProgram, (void **program))

#define FI__CUBLASLT_FUNCTIONS(X) \
    X(cublasLtCreate, (void **handle)) \
    X(cublasLtDestroy, (void *handle)) \
    X(cublasLtMatmulDescCreate, (void **operation, int compute_type, int scale_type)) \
    X(cublasLtMatmulDescSetAttribute, (void *operation, int attribute, const void *value, \
                                       size_t size)) \
    X(cublasLtMatmulDescDestroy, (void *operation)) \
    X(cublasLtMatrixLayoutCreate, (void **layout, int type, uint64_t rows, uint64_t columns, \
                                   int64_t leading)) \
    X(cublasLtMatrixLayoutSetAttribute, (void *layout, int attribute, const void *value, \
                                         size_t size)) \
    X(cublasLtMatrixLayoutDestroy, (void *layout)) \
    X(cublasLtMatmulPreferenceCreate, (void **preference)) \
    X(cublasLtMatmulPreferenceSetAttribute, (void *preference, int attribute, const void *value, \
                                             size_t size)) \
    X(cublasLtMatmulPreferenceDestroy, (void *preference)) \
    X(cublasLtMatmulAlgoGetHeuristic, (void *handle, void *operation, void *a, void *b, void *c, \
                                       void *d, void *preference, int wanted, \
                                       fi__cublasLtMatmulHeuristicResult_t *results, int *found)) \
    X(cublasLtMatmul, (void *handle, void *operation, const void *alpha, const void *a, \
                       void *a_layout, const void *b, void *b_layout, const void *beta, \
                       const void *c, void *c_layout, void *d, void *d_layout, \
                       const void *algorithm, void *workspace, size_t workspace_bytes, \
                       void *stream))
/* clang-format on */

#endif
#line 7 "src/cuda/device.h"

#define FI__FUNCTION_POINTER(name, parameters) int(*name) parameters;
#define FI__FUNCTION_NAME(name, parameters) #name,

/* Opens the first of `files` that is there, and fills a struct of function pointers in the order
   of `names`. Both lists end with NULL. `remedy` says what to install. */
FI__LIB void fi__load_library(fi__job *job, const char *const *files, const char *const *names,
                              void *functions, const char *remedy);

/* What plans need to know about a GPU. */
typedef struct fi__target {
    int capability; /* such as 90 */
    int multiprocessors;
    int shared_bytes; /* the most that one block may have */
} fi__target;

/* A typical GPU of an architecture such as "sm_90". */
FI__LIB fi__target fi__target_named(fi__job *job, const char *architecture);

typedef struct fi__device {
    FI__DRIVER_FUNCTIONS(FI__FUNCTION_POINTER)
    int handle;
    void *context; /* NULL until it is open */
    fi__target target;
    char name[256];
} fi__device;

FI__LIB void fi__check_cuda(fi__job *job, const fi__device *device, int status, const char *call);
#define FI__CUDA(job, device, function, ...)                                                       \
    fi__check_cuda(job, device, (device)->function(__VA_ARGS__), #function)

FI__LIB void fi__open_device(fi__job *job, fi__device *device, int ordinal);
FI__LIB void fi__close_device(fi__device *device);
/* Makes the device current on this thread, until `cleanup` is undone. */
FI__LIB void fi__enter_device(fi__job *job, fi__cleanup *cleanup, const fi__device *device);

typedef struct fi__stream {
    const fi__device *device;
    void *handle;
    /* Pinned. A kernel that meets an index out of range sets it to its step plus 1, or to -1. */
    int32_t *fault;
} fi__stream;

FI__LIB bool fi__is_capturing(fi__job *job, const fi__stream *stream);
/* Comes before what CUDA forbids in a capture, which would ruin it. `problem` opens the message. */
FI__LIB void fi__forbid_capture(fi__job *job, const fi__stream *stream, const char *problem);

/* Device memory that is used on one stream. */
typedef struct fi__allocation {
    const fi__stream *stream;
    fi__address address;
    size_t bytes;
} fi__allocation;

/* Grows it to at least `bytes`, losing its contents if it has to. If the device has too little
   memory, it is left empty and the result is false. */
FI__LIB bool fi__try_reserving(fi__job *job, fi__allocation *allocation, size_t bytes);
/* The same, but too little memory fails the job. */
FI__LIB void fi__reserve_device(fi__job *job, fi__allocation *allocation, size_t bytes);
/* Waits for the stream first. */
FI__LIB void fi__free_device(void *allocation);

/* Captures what `issue` puts on `stream`, and returns it as an executable graph. */
FI__LIB void *fi__capture(fi__job *job, const fi__stream *stream,
                          void (*issue)(fi__job *job, const fi__stream *stream, void *data),
                          void *data);

/* A row of events, and graphs that are timed with them, all freed when `cleanup` is undone. */
typedef struct fi__stopwatch {
    const fi__stream *stream;
    FI__ARRAY(void *) events, graphs;
    fi__cleanup cleanup;
} fi__stopwatch;

FI__LIB void fi__start_stopwatch(fi__job *job, fi__stopwatch *watch, const fi__stream *stream,
                                 int events);
/* As fi__capture, but the stopwatch owns the graph. */
FI__LIB void *fi__capture_timed(fi__job *job, fi__stopwatch *watch,
                                void (*issue)(fi__job *job, const fi__stream *stream, void *data),
                                void *data);
FI__LIB void fi__mark_time(fi__job *job, const fi__stopwatch *watch, int event, bool is_captured);
/* From one event to the next. The stream has passed both. */
FI__LIB double fi__lap_ms(fi__job *job, const fi__stopwatch *watch, int event);

#endif
#line 6 "src/cuda/blas.h"

typedef struct fi__blas {
    FI__CUBLASLT_FUNCTIONS(FI__FUNCTION_POINTER)
    void *handle; /* NULL until it is loaded */
} fi__blas;

/* In elements. Rows are `leading` apart, or with `is_transposed` columns are. */
typedef struct fi__matrix_layout {
    int64_t leading, batch_stride;
    bool is_transposed;
    uint32_t alignment; /* of its first element, in bytes */
} fi__matrix_layout;

/* The addresses that a product takes, in order. */
enum {
    FI__GEMM_LEFT,
    FI__GEMM_RIGHT,
    FI__GEMM_ADDEND,
    FI__GEMM_RESULT,
    FI__GEMM_BIAS,
    FI__GEMM_WORKSPACE,
    FI__GEMM_OPERAND_COUNT
};

/* result = relu(left * right + addend + bias), with the last three optional. */
typedef struct fi__gemm {
    fi_type operand_type, result_type;
    int64_t batch, rows, columns, depth;
    fi__matrix_layout layouts[FI__GEMM_RESULT + 1];
    bool allows_tf32, has_addend, has_bias, has_relu;
    size_t workspace_bytes;
    int choice;           /* among cuBLASLt's suggestions, from its first */
    const fi__blas *blas; /* NULL until it is prepared */
    uint64_t algorithm[8];
} fi__gemm;

/* Does nothing the second time. */
FI__LIB void fi__open_blas(fi__job *job, fi__blas *blas);
FI__LIB void fi__prepare_gemm(fi__job *job, fi__blas *blas, fi__gemm *gemm);
FI__LIB void fi__issue_gemm(fi__job *job, const fi__gemm *gemm, const fi__address *operands,
                            void *stream);
FI__LIB void fi__close_blas(fi__blas *blas);

#endif
#line 4 "src/cuda/blas.c"

enum { FI__MOST_SUGGESTIONS = 8 };

static void fi__check_blas(fi__job *job, int status, const char *call) {
    if (status) fi__fail(job, FI_ERROR_CUDA, "%s failed with cuBLAS status %d", call, status);
}

#define FI__BLAS(job, blas, function, ...)                                                         \
    fi__check_blas(job, (blas)->function(__VA_ARGS__), #function)
#define FI__BLAS_SET(job, blas, kind, object, attribute, value)                                    \
    FI__BLAS(job, blas, cublasLt##kind##SetAttribute, object, attribute, &(value), sizeof(value))

void fi__open_blas(fi__job *job, fi__blas *blas) {
    static const char *const files[] = {"libcublasLt.so.13", "libcublasLt.so.12", NULL};
    static const char *const names[] = {FI__CUBLASLT_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    if (blas->handle) return;
    fi__load_library(job, files, names, blas,
                     "install the CUDA Toolkit, and put its libraries on the library path");
    FI__BLAS(job, blas, cublasLtCreate, &blas->handle);
}

void fi__close_blas(fi__blas *blas) {
    if (blas->handle) blas->cublasLtDestroy(blas->handle);
}

/* Descriptors are cheap to make, so none outlives a call. */
typedef struct fi__descriptors {
    const fi__blas *blas;
    void *operation, *preference, *layouts[FI__GEMM_RESULT + 1];
    fi__cleanup cleanup;
} fi__descriptors;

static void fi__drop_descriptors(void *data) {
    const fi__descriptors *d = (const fi__descriptors *)data;
    if (d->operation) d->blas->cublasLtMatmulDescDestroy(d->operation);
    if (d->preference) d->blas->cublasLtMatmulPreferenceDestroy(d->preference);
    for (int i = 0; i < FI__COUNT(d->layouts); i++)
        if (d->layouts[i]) d->blas->cublasLtMatrixLayoutDestroy(d->layouts[i]);
}

static int fi__blas_type(fi_type type) {
    return type == FI_F16    ? FI__CUDA_R_16F
           : type == FI_BF16 ? FI__CUDA_R_16BF
           : type == FI_F64  ? FI__CUDA_R_64F
                             : FI__CUDA_R_32F;
}

static void fi__describe_matrix(fi__job *job, fi__descriptors *d, const fi__gemm *gemm, int which) {
    const fi__matrix_layout *layout = &gemm->layouts[which];
    uint64_t rows = (uint64_t)(which == FI__GEMM_RIGHT ? gemm->depth : gemm->rows);
    uint64_t columns = (uint64_t)(which == FI__GEMM_LEFT ? gemm->depth : gemm->columns);
    int32_t batch = (int32_t)gemm->batch;
    FI__BLAS(job, d->blas, cublasLtMatrixLayoutCreate, &d->layouts[which],
             fi__blas_type(which <= FI__GEMM_RIGHT ? gemm->operand_type : gemm->result_type),
             layout->is_transposed ? rows : columns, layout->is_transposed ? columns : rows,
             layout->leading);
    if (batch == 1) return;
    FI__BLAS_SET(job, d->blas, MatrixLayout, d->layouts[which],
                 FI__CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    FI__BLAS_SET(job, d->blas, MatrixLayout, d->layouts[which],
                 FI__CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, layout->batch_stride);
}

static void fi__describe_gemm(fi__job *job, fi__descriptors *d, const fi__blas *blas,
                              const fi__gemm *gemm, fi__address bias) {
    memset(d, 0, sizeof *d);
    d->blas = blas;
    fi__defer(job, &d->cleanup, fi__drop_descriptors, d);
    bool is_double = gemm->operand_type == FI_F64;
    int compute = is_double           ? FI__CUBLAS_COMPUTE_64F
                  : gemm->allows_tf32 ? FI__CUBLAS_COMPUTE_32F_FAST_TF32
                                      : FI__CUBLAS_COMPUTE_32F;
    int32_t transposed = FI__CUBLAS_OP_T;
    uint32_t epilogue = (gemm->has_bias ? FI__CUBLASLT_EPILOGUE_BIAS : 0) |
                        (gemm->has_relu ? FI__CUBLASLT_EPILOGUE_RELU : 0);
    FI__BLAS(job, blas, cublasLtMatmulDescCreate, &d->operation, compute,
             is_double ? FI__CUDA_R_64F : FI__CUDA_R_32F);
    if (gemm->layouts[FI__GEMM_RIGHT].is_transposed)
        FI__BLAS_SET(job, blas, MatmulDesc, d->operation, FI__CUBLASLT_MATMUL_DESC_TRANSA,
                     transposed);
    if (gemm->layouts[FI__GEMM_LEFT].is_transposed)
        FI__BLAS_SET(job, blas, MatmulDesc, d->operation, FI__CUBLASLT_MATMUL_DESC_TRANSB,
                     transposed);
    if (epilogue)
        FI__BLAS_SET(job, blas, MatmulDesc, d->operation, FI__CUBLASLT_MATMUL_DESC_EPILOGUE,
                     epilogue);
    if (gemm->has_bias)
        FI__BLAS_SET(job, blas, MatmulDesc, d->operation, FI__CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                     bias);
    for (int which = 0; which < FI__COUNT(d->layouts); which++)
        fi__describe_matrix(job, d, gemm, which);
}

void fi__prepare_gemm(fi__job *job, fi__blas *blas, fi__gemm *gemm) {
    static const int alignment_of[] = {FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                                       FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                                       FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                                       FI__CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    const fi__address any_aligned_bias = 256; /* the heuristic looks only at its alignment */
    fi__descriptors d;
    fi__open_blas(job, blas);
    fi__describe_gemm(job, &d, blas, gemm, any_aligned_bias);
    uint64_t workspace = gemm->workspace_bytes;
    uint32_t partial_sums = FI__CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* never in 16 bits */
    FI__BLAS(job, blas, cublasLtMatmulPreferenceCreate, &d.preference);
    FI__BLAS_SET(job, blas, MatmulPreference, d.preference,
                 FI__CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace);
    FI__BLAS_SET(job, blas, MatmulPreference, d.preference,
                 FI__CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, partial_sums);
    for (int which = 0; which < FI__COUNT(alignment_of); which++)
        FI__BLAS_SET(job, blas, MatmulPreference, d.preference, alignment_of[which],
                     gemm->layouts[which].alignment);

    fi__cublasLtMatmulHeuristicResult_t suggestions[FI__MOST_SUGGESTIONS];
    int found = 0;
    FI__BLAS(job, blas, cublasLtMatmulAlgoGetHeuristic, blas->handle, d.operation,
             d.layouts[FI__GEMM_RIGHT], d.layouts[FI__GEMM_LEFT], d.layouts[FI__GEMM_ADDEND],
             d.layouts[FI__GEMM_RESULT], d.preference,
             FI__MIN(gemm->choice + 1, FI__MOST_SUGGESTIONS), suggestions, &found);
    while (found && suggestions[found - 1].state) found--;
    if (!found)
        fi__fail(job, FI_ERROR_UNSUPPORTED,
                 "cuBLASLt cannot multiply %lldx%lld by %lldx%lld in %s on this GPU",
                 (long long)gemm->rows, (long long)gemm->depth, (long long)gemm->depth,
                 (long long)gemm->columns, fi_type_name(gemm->operand_type));
    memcpy(gemm->algorithm, suggestions[found - 1].algorithm, sizeof gemm->algorithm);
    gemm->blas = blas;
    fi__undo(job);
}

void fi__issue_gemm(fi__job *job, const fi__gemm *gemm, const fi__address *operands, void *stream) {
    static const float singles[] = {0, 1};
    static const double doubles[] = {0, 1};
    bool is_double = gemm->operand_type == FI_F64;
    const void *one = is_double ? (const void *)&doubles[1] : &singles[1];
    const void *beta =
        is_double ? (const void *)&doubles[gemm->has_addend] : &singles[gemm->has_addend];
    void *at[FI__GEMM_OPERAND_COUNT];
    memcpy(at, operands, sizeof at);
    fi__descriptors d;
    fi__describe_gemm(job, &d, gemm->blas, gemm, operands[FI__GEMM_BIAS]);
    FI__BLAS(job, gemm->blas, cublasLtMatmul, gemm->blas->handle, d.operation, one,
             at[FI__GEMM_RIGHT], d.layouts[FI__GEMM_RIGHT], at[FI__GEMM_LEFT],
             d.layouts[FI__GEMM_LEFT], beta, at[FI__GEMM_ADDEND], d.layouts[FI__GEMM_ADDEND],
             at[FI__GEMM_RESULT], d.layouts[FI__GEMM_RESULT], gemm->algorithm,
             at[FI__GEMM_WORKSPACE], gemm->workspace_bytes, stream);
    fi__undo(job);
}
#line 1 "src/cuda/cache.c"
#line 1 "src/cuda/cache.h"
/* The disk cache: one checksummed file for each key. It only saves time, so whatever goes wrong
   with it counts as a miss. */
#ifndef FI__CACHE_H
#define FI__CACHE_H



/* The folder that the options ask for, or "" for none. */
FI__LIB const char *fi__cache_folder(fi__job *job);
/* NULL on a miss. The bytes are in scratch memory, and a NUL follows them. */
FI__LIB const char *fi__cache_read(fi__job *job, fi__key key);
FI__LIB void fi__cache_write(fi__job *job, fi__key key, const void *bytes, size_t size);

#endif
#line 2 "src/cuda/cache.c"




#include <stdlib.h>

const char *fi__cache_folder(fi__job *job) {
    const char *chosen =
        job->options->cache_dir ? job->options->cache_dir : getenv("FASTINFER_CACHE_DIR");
    if (chosen) return chosen;
    const char *users = fi__user_cache_folder(job);
    return users ? fi__format(job, "%s/fastinfer", users) : "";
}

static const char *fi__cache_path(fi__job *job, fi__key key) {
    const char *folder = fi__cache_folder(job);
    return *folder ? fi__format(job, "%s/%016llx", folder, (unsigned long long)key) : NULL;
}

const char *fi__cache_read(fi__job *job, fi__key key) {
    const char *path = fi__cache_path(job, key);
    fi__mapping file;
    if (!path || fi__map_file(path, &file)) return NULL;
    fi__cleanup mapped;
    fi__defer(job, &mapped, fi__unmap_file, &file);
    char *payload = NULL;
    if (file.size > sizeof(fi__key)) {
        size_t size = file.size - sizeof(fi__key);
        fi__key checksum = fi__mix_bytes(key, file.bytes, size);
        if (memcmp(&checksum, (const char *)file.bytes + size, sizeof checksum) == 0)
            payload = (char *)memcpy(FI__NEW(job, char, size + 1), file.bytes, size);
    }
    fi__undo(job);
    return payload;
}

void fi__cache_write(fi__job *job, fi__key key, const void *bytes, size_t size) {
    const char *path = fi__cache_path(job, key);
    if (!path) return;
    fi__key checksum = fi__mix_bytes(key, bytes, size);
    char *contents = (char *)memcpy(FI__NEW(job, char, size + sizeof checksum), bytes, size);
    memcpy(contents + size, &checksum, sizeof checksum);
    if (!fi__replace_file(job, path, contents, size + sizeof checksum))
        fi__log(job, "cannot write %s", path);
}
#line 1 "src/cuda/device.c"





#include <stdlib.h>

enum { FI__OLDEST_CAPABILITY = 75 };

void fi__load_library(fi__job *job, const char *const *files, const char *const *names,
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

fi__target fi__target_named(fi__job *job, const char *architecture) {
    char *end = NULL;
    long capability = fi__starts_with(architecture, "sm_") ? strtol(architecture + 3, &end, 10) : 0;
    if (capability < FI__OLDEST_CAPABILITY || capability > 999 ||
        (*end && !fi__equal_strings(end, "a")))
        fi__fail(job, FI_ERROR_ARGUMENT,
                 "\"%s\" is not an architecture: give sm_75 or later, such as sm_90", architecture);
    static const fi__target typical[] = {
        {120, 170, 99 << 10}, {100, 148, 227 << 10}, {90, 132, 227 << 10}, {89, 128, 99 << 10},
        {86, 82, 99 << 10},   {80, 108, 163 << 10},  {75, 40, 64 << 10}};
    const fi__target *nearest = typical;
    while (nearest->capability > capability) nearest++;
    fi__target target = *nearest;
    target.capability = (int)capability;
    return target;
}

static const char *fi__cuda_message(const fi__device *device, int status) {
    const char *text = NULL;
    device->cuGetErrorString(status, &text);
    return text ? text : "unknown error";
}

void fi__check_cuda(fi__job *job, const fi__device *device, int status, const char *call) {
    if (status)
        fi__fail(job, status == FI__CUDA_ERROR_OUT_OF_MEMORY ? FI_ERROR_MEMORY : FI_ERROR_CUDA,
                 "%s failed: %s (CUDA error %d)", call, fi__cuda_message(device, status), status);
}

static int fi__device_attribute(fi__job *job, const fi__device *device, int attribute) {
    int value = 0;
    FI__CUDA(job, device, cuDeviceGetAttribute, &value, attribute, device->handle);
    return value;
}

void fi__open_device(fi__job *job, fi__device *device, int ordinal) {
    static const char *const files[] = {"libcuda.so.1", NULL};
    static const char *const names[] = {FI__DRIVER_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    fi__load_library(job, files, names, device,
                     "a GPU needs an NVIDIA driver for CUDA 12 or later");
    int count = 0, status = device->cuInit(0);
    if (status)
        fi__fail(job, FI_ERROR_NO_GPU, "the NVIDIA driver finds no usable GPU: %s",
                 fi__cuda_message(device, status));
    FI__CUDA(job, device, cuDeviceGetCount, &count);
    if (ordinal >= count)
        fi__fail(job, FI_ERROR_NO_GPU, "there is no GPU %d: the driver sees %d", ordinal, count);
    FI__CUDA(job, device, cuDeviceGet, &device->handle, ordinal);
    FI__CUDA(job, device, cuDeviceGetName, device->name, (int)sizeof device->name, device->handle);
    fi__target *target = &device->target;
    target->capability =
        10 * fi__device_attribute(job, device, FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
        fi__device_attribute(job, device, FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    target->multiprocessors =
        fi__device_attribute(job, device, FI__CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    target->shared_bytes = fi__device_attribute(
        job, device, FI__CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    if (target->capability < FI__OLDEST_CAPABILITY)
        fi__fail(job, FI_ERROR_NO_GPU, "%s is sm_%d, and fastinfer needs sm_%d or later",
                 device->name, target->capability, FI__OLDEST_CAPABILITY);
    FI__CUDA(job, device, cuDevicePrimaryCtxRetain, &device->context, device->handle);
}

void fi__close_device(fi__device *device) {
    if (device->context) device->cuDevicePrimaryCtxRelease_v2(device->handle);
}

static void fi__leave_device(void *device) {
    void *popped;
    ((const fi__device *)device)->cuCtxPopCurrent_v2(&popped);
}

void fi__enter_device(fi__job *job, fi__cleanup *cleanup, const fi__device *device) {
    FI__CUDA(job, device, cuCtxPushCurrent_v2, device->context);
    fi__defer(job, cleanup, fi__leave_device, (void *)device);
}

bool fi__is_capturing(fi__job *job, const fi__stream *stream) {
    int status = FI__CU_STREAM_CAPTURE_STATUS_NONE;
    FI__CUDA(job, stream->device, cuStreamIsCapturing, stream->handle, &status);
    return status != FI__CU_STREAM_CAPTURE_STATUS_NONE;
}

void fi__forbid_capture(fi__job *job, const fi__stream *stream, const char *problem) {
    if (fi__is_capturing(job, stream))
        fi__fail(job, FI_ERROR_ARGUMENT,
                 "%s while the stream is being captured: run these tensors once first, and capture "
                 "only fi_enqueue",
                 problem);
}

/* ---- Memory ---- */

void fi__free_device(void *allocation) {
    fi__allocation *memory = (fi__allocation *)allocation;
    if (!memory->bytes) return;
    memory->stream->device->cuStreamSynchronize(memory->stream->handle);
    memory->stream->device->cuMemFree_v2(memory->address);
    memory->address = memory->bytes = 0;
}

static bool fi__allocate_device(fi__job *job, fi__allocation *allocation, size_t bytes) {
    const fi__device *device = allocation->stream->device;
    int status = device->cuMemAlloc_v2(&allocation->address, bytes);
    if (status == FI__CUDA_ERROR_OUT_OF_MEMORY) return false;
    fi__check_cuda(job, device, status, "cuMemAlloc");
    allocation->bytes = bytes;
    return true;
}

/* Growing waits for the stream and makes graphs stale, so what has to grow takes room to spare. */
bool fi__try_reserving(fi__job *job, fi__allocation *allocation, size_t bytes) {
    if (bytes <= allocation->bytes) return true;
    fi__forbid_capture(job, allocation->stream, "device memory cannot grow");
    size_t ample = allocation->bytes + allocation->bytes / 2;
    fi__free_device(allocation);
    return (ample > bytes && fi__allocate_device(job, allocation, ample)) ||
           fi__allocate_device(job, allocation, bytes);
}

void fi__reserve_device(fi__job *job, fi__allocation *allocation, size_t bytes) {
    if (!fi__try_reserving(job, allocation, bytes))
        fi__fail(job, FI_ERROR_MEMORY, "out of GPU memory, asking for %zu bytes", bytes);
}

/* ---- Graphs and time ---- */

static void fi__abandon_capture(void *data) {
    const fi__stream *stream = (const fi__stream *)data;
    void *graph = NULL;
    stream->device->cuStreamEndCapture(stream->handle, &graph);
    if (graph) stream->device->cuGraphDestroy(graph);
}

void *fi__capture(fi__job *job, const fi__stream *stream,
                  void (*issue)(fi__job *job, const fi__stream *stream, void *data), void *data) {
    const fi__device *device = stream->device;
    void *graph = NULL, *executable = NULL;
    fi__cleanup capturing;
    FI__CUDA(job, device, cuStreamBeginCapture_v2, stream->handle,
             FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    fi__defer(job, &capturing, fi__abandon_capture, (void *)stream);
    issue(job, stream, data);
    fi__dismiss(job);
    FI__CUDA(job, device, cuStreamEndCapture, stream->handle, &graph);
    int status = device->cuGraphInstantiateWithFlags(&executable, graph, 0);
    device->cuGraphDestroy(graph);
    fi__check_cuda(job, device, status, "cuGraphInstantiate");
    return executable;
}

static void fi__drop_stopwatch(void *data) {
    const fi__stopwatch *watch = (const fi__stopwatch *)data;
    const fi__device *device = watch->stream->device;
    device->cuStreamSynchronize(watch->stream->handle);
    FI__EACH (void *, graph, watch->graphs)
        if (*graph) device->cuGraphExecDestroy(*graph);
    FI__EACH (void *, event, watch->events)
        if (*event) device->cuEventDestroy_v2(*event);
}

void fi__start_stopwatch(fi__job *job, fi__stopwatch *watch, const fi__stream *stream, int events) {
    memset(watch, 0, sizeof *watch);
    watch->stream = stream;
    fi__defer(job, &watch->cleanup, fi__drop_stopwatch, watch);
    for (int i = 0; i < events; i++) {
        FI__PUSH(job, watch->events, NULL);
        FI__CUDA(job, stream->device, cuEventCreate, &watch->events.items[i], 0);
    }
}

void *fi__capture_timed(fi__job *job, fi__stopwatch *watch,
                        void (*issue)(fi__job *job, const fi__stream *stream, void *data),
                        void *data) {
    FI__PUSH(job, watch->graphs, NULL);
    return watch->graphs.items[watch->graphs.count - 1] =
               fi__capture(job, watch->stream, issue, data);
}

void fi__mark_time(fi__job *job, const fi__stopwatch *watch, int event, bool is_captured) {
    FI__CUDA(job, watch->stream->device, cuEventRecordWithFlags, watch->events.items[event],
             watch->stream->handle, is_captured ? FI__CU_EVENT_RECORD_EXTERNAL : 0);
}

double fi__lap_ms(fi__job *job, const fi__stopwatch *watch, int event) {
    float ms = 0;
    FI__CUDA(job, watch->stream->device, cuEventElapsedTime, &ms, watch->events.items[event],
             watch->events.items[event + 1]);
    return ms;
}
#line 1 "src/cuda/jit.c"
#line 1 "src/cuda/jit.h"
/* A model's kernels: registered by their design, and compiled only when a launch needs them. */
#ifndef FI__JIT_H
#define FI__JIT_H




typedef struct fi__kernel {
    const char *name, *source;
    void *module, *function; /* NULL until it is loaded */
    bool is_queued;
} fi__kernel;

typedef FI__ARRAY(fi__kernel *) fi__kernel_list;

typedef struct fi__nvrtc {
    FI__NVRTC_FUNCTIONS(FI__FUNCTION_POINTER)
    int version; /* such as 1300; 0 until it is loaded */
} fi__nvrtc;

typedef struct fi__jit {
    fi__arena *arena;
    fi__table by_design;
    fi__nvrtc nvrtc;
} fi__jit;

/* Completes the design. Needs no GPU. */
FI__LIB fi__kernel *fi__kernel_for(fi__jit *jit, fi__design *design);
/* Loads those that are not loaded, from the disk cache or else by compiling on all processors. */
FI__LIB void fi__load_kernels(fi__job *job, fi__jit *jit, const fi__device *device,
                              const fi__kernel_list *kernels);
FI__LIB void fi__unload_kernels(const fi__jit *jit, const fi__device *device);
/* Stands for the version of the library and all of its device source. */
FI__LIB fi__key fi__kernel_library_key(void);

#endif
#line 2 "src/cuda/jit.c"






enum { FI__FILE_COUNT = FI__COUNT(fi__kernel_files) };

fi__kernel *fi__kernel_for(fi__jit *jit, fi__design *design) {
    fi__job *job = design->program->job;
    fi__key key = fi__complete_design(design);
    fi__kernel *kernel = (fi__kernel *)fi__table_get(&jit->by_design, key);
    if (kernel) return kernel;
    kernel = FI__KEEP(job, jit->arena, fi__kernel, 1);
    kernel->name = design->name;
    kernel->source = fi__keep_string(job, jit->arena, fi__design_text(design));
    fi__table_put(job, jit->arena, &jit->by_design, key, kernel);
    return kernel;
}

fi__key fi__kernel_library_key(void) {
    fi__key key = fi__mix_string(0, FI_VERSION);
    for (int i = 0; i < FI__FILE_COUNT; i++)
        for (const char *const *line = fi__kernel_files[i].lines; *line; line++)
            key = fi__mix_string(key, *line);
    return key;
}

static void fi__load_nvrtc(fi__job *job, fi__nvrtc *nvrtc) {
    static const char *const files[] = {"libnvrtc.so.13", "libnvrtc.so.12", NULL};
    static const char *const names[] = {FI__NVRTC_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    if (nvrtc->version) return;
    fi__load_library(job, files, names, nvrtc,
                     "install the CUDA Toolkit, and put its libraries on the library path");
    int major = 0, minor = 0;
    nvrtc->nvrtcVersion(&major, &minor);
    nvrtc->version = 100 * major + minor;
}

typedef struct fi__compilation {
    fi__kernel *kernel;
    fi__key key;
    void *program;
    int status;
} fi__compilation;

typedef struct fi__batch {
    const fi__nvrtc *nvrtc;
    const char *headers[FI__FILE_COUNT], *header_names[FI__FILE_COUNT];
    FI__ARRAY(const char *) options;
    FI__ARRAY(fi__compilation) work;
} fi__batch;

static void fi__prepare_batch(fi__job *job, fi__batch *batch, const fi__target *target) {
    for (int i = 0; i < FI__FILE_COUNT; i++) {
        fi__text text = FI__ZERO;
        for (const char *const *line = fi__kernel_files[i].lines; *line; line++)
            fi__append_bytes(job, &text, *line, strlen(*line));
        batch->headers[i] = text.items;
        batch->header_names[i] = fi__kernel_files[i].name;
    }
    const char *architecture =
        fi__format(job, "-arch=sm_%d%s", target->capability, target->capability == 90 ? "a" : "");
    FI__PUSH(job, batch->options, architecture);
    FI__PUSH(job, batch->options, "-std=c++17");
    if (batch->nvrtc->version >= 1204) FI__PUSH(job, batch->options, "--minimal");
    /* Ours makes its cache redundant. */
    if (batch->nvrtc->version >= 1209) FI__PUSH(job, batch->options, "--no-cache");
}

static void fi__compile_one(void *data, int index) {
    const fi__batch *batch = (const fi__batch *)data;
    fi__compilation *c = &batch->work.items[index];
    c->status =
        batch->nvrtc->nvrtcCreateProgram(&c->program, c->kernel->source, c->kernel->name,
                                         FI__FILE_COUNT, batch->headers, batch->header_names);
    if (!c->status)
        c->status = batch->nvrtc->nvrtcCompileProgram(c->program, batch->options.count,
                                                      batch->options.items);
}

static void fi__drop_batch(void *data) {
    const fi__batch *batch = (const fi__batch *)data;
    FI__EACH (fi__compilation, c, batch->work) {
        c->kernel->is_queued = false;
        if (c->program) batch->nvrtc->nvrtcDestroyProgram(&c->program);
    }
}

static void fi__load_binary(fi__job *job, const fi__device *device, fi__kernel *kernel,
                            const void *binary) {
    void *function = NULL;
    if (!kernel->module) FI__CUDA(job, device, cuModuleLoadData, &kernel->module, binary);
    FI__CUDA(job, device, cuModuleGetFunction, &function, kernel->module, kernel->name);
    FI__CUDA(job, device, cuFuncSetAttribute, function,
             FI__CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device->target.shared_bytes);
    kernel->function = function;
}

static void fi__collect(fi__job *job, const fi__nvrtc *nvrtc, const fi__device *device,
                        const fi__compilation *c) {
    size_t size = 0;
    if (c->status || nvrtc->nvrtcGetCUBINSize(c->program, &size)) {
        if (c->program) nvrtc->nvrtcGetProgramLogSize(c->program, &size);
        char *log = FI__NEW(job, char, size + 1);
        if (size) nvrtc->nvrtcGetProgramLog(c->program, log);
        fi__fail(job, FI_ERROR_CUDA, "NVRTC cannot compile the kernel %s for sm_%d (error %d): %s",
                 c->kernel->name, device->target.capability, c->status, log);
    }
    char *binary = FI__NEW(job, char, size);
    nvrtc->nvrtcGetCUBIN(c->program, binary);
    fi__log(job, "compiled %s %016llx", c->kernel->name, (unsigned long long)c->key);
    fi__load_binary(job, device, c->kernel, binary);
    fi__cache_write(job, c->key, binary, size);
}

void fi__load_kernels(fi__job *job, fi__jit *jit, const fi__device *device,
                      const fi__kernel_list *kernels) {
    fi__batch batch = FI__ZERO;
    fi__cleanup compiling;
    fi__key environment = 0;
    batch.nvrtc = &jit->nvrtc;
    fi__defer(job, &compiling, fi__drop_batch, &batch);
    FI__EACH (fi__kernel *, kernel, *kernels) {
        if ((*kernel)->function || (*kernel)->is_queued) continue;
        if (!environment) {
            fi__load_nvrtc(job, &jit->nvrtc);
            environment = fi__mix(fi__mix(fi__kernel_library_key(), (uint64_t)jit->nvrtc.version),
                                  (uint64_t)device->target.capability);
        }
        fi__compilation c = {*kernel, fi__mix_string(environment, (*kernel)->source), NULL, 0};
        const char *binary = fi__cache_read(job, c.key);
        if (binary) fi__load_binary(job, device, c.kernel, binary);
        else FI__PUSH(job, batch.work, c), c.kernel->is_queued = true;
    }
    if (batch.work.count) {
        fi__prepare_batch(job, &batch, &device->target);
        fi__in_parallel(job, "compiling", batch.work.count, fi__compile_one, &batch);
    }
    FI__EACH (fi__compilation, c, batch.work) fi__collect(job, &jit->nvrtc, device, c);
    fi__undo(job);
}

void fi__unload_kernels(const fi__jit *jit, const fi__device *device) {
    for (size_t i = 0; i < jit->by_design.capacity; i++) {
        const fi__kernel *kernel = (const fi__kernel *)jit->by_design.entries[i].item;
        if (kernel && kernel->module) device->cuModuleUnload(kernel->module);
    }
}
#line 1 "src/cuda/launch.c"
#line 1 "src/cuda/launch.h"
/* One piece of work for a stream: a kernel of ours, or a cuBLASLt product. */
#ifndef FI__LAUNCH_H
#define FI__LAUNCH_H




/* In place of an entry of the table of addresses: the stream's `fault`. */
enum { FI__FAULT_BASE = -1 };

/* An address among a launch's arguments. While planning it is an offset in `buffer`; in a finished
   plan, an offset from entry `base` of the table of addresses that a run supplies. */
typedef struct fi__reference {
    int at; /* bytes into the arguments */
    bool is_written;
    fi__buffer *buffer;
    int base;
    uint64_t offset;
} fi__reference;

/* How the copy engine sees a tensor: channels, width, height and batch. */
typedef struct fi__tensor_map {
    fi_type type;
    uint64_t sizes[4], strides[3]; /* strides in bytes */
    uint32_t box[4];               /* with `gathers_taps`, channels and pixels */
    uint32_t steps[4];
    bool gathers_taps;
    int first_corner[2], last_corner[2]; /* of the windows, from the tensor's own corners */
} fi__tensor_map;

typedef struct fi__launch {
    fi__kernel *kernel;
    fi__gemm *gemm; /* in place of a kernel; the arguments are its operands */
    unsigned blocks, threads[2], shared_bytes;
    char *arguments;
    size_t argument_bytes;
    fi__reference *references;
    int reference_count;
    fi__tensor_map *map; /* if set, the first reference is passed as this */

    const fi__origin *origin; /* only while planning */
    const char *tactic;
    const char *const *candidates;
    int candidate_count;
} fi__launch;

typedef FI__ARRAY(fi__launch) fi__launches;

/* Loads every kernel and prepares every product. */
FI__LIB void fi__prepare_launches(fi__job *job, const fi__device *device, fi__jit *jit,
                                  fi__blas *blas, const fi__launches *launches);
/* With `may_overlap`, a kernel can start while the one before it finishes. */
FI__LIB void fi__issue(fi__job *job, const fi__stream *stream, const fi__launch *launch,
                       const fi__address *bases, bool may_overlap);

#endif
#line 2 "src/cuda/launch.c"

enum { FI__TENSOR_MAP_BYTES = 128, FI__TENSOR_MAP_ALIGNMENT = 64 };

void fi__prepare_launches(fi__job *job, const fi__device *device, fi__jit *jit, fi__blas *blas,
                          const fi__launches *launches) {
    fi__kernel_list kernels = FI__ZERO;
    FI__EACH (fi__launch, launch, *launches) {
        if (launch->gemm) fi__prepare_gemm(job, blas, launch->gemm);
        else FI__PUSH(job, kernels, launch->kernel);
    }
    fi__load_kernels(job, jit, device, &kernels);
}

/* Replaces the address at `argument` with a descriptor of the tensor there. */
static void fi__encode_map(fi__job *job, const fi__device *device, const fi__tensor_map *map,
                           char *argument) {
    char room[FI__TENSOR_MAP_BYTES + FI__TENSOR_MAP_ALIGNMENT];
    char *encoded = room + (0 - (uintptr_t)room) % FI__TENSOR_MAP_ALIGNMENT;
    void *base;
    memcpy(&base, argument, sizeof base);
    /* As TFLOAT32, the engine rounds what the tensor cores would truncate. */
    int type = map->type == FI_F32 ? FI__CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : FI__CU_TENSOR_MAP_DATA_TYPE_UINT16;
    size_t row_bytes = map->box[0] * fi_type_size(map->type);
    int swizzle = row_bytes == 128  ? FI__CU_TENSOR_MAP_SWIZZLE_128B
                  : row_bytes == 64 ? FI__CU_TENSOR_MAP_SWIZZLE_64B
                                    : FI__CU_TENSOR_MAP_SWIZZLE_32B;
    if (map->gathers_taps)
        FI__CUDA(job, device, cuTensorMapEncodeIm2col, encoded, type, 4, base, map->sizes,
                 map->strides, map->first_corner, map->last_corner, map->box[0], map->box[1],
                 map->steps, 0, swizzle, FI__CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
    else
        FI__CUDA(job, device, cuTensorMapEncodeTiled, encoded, type, 4, base, map->sizes,
                 map->strides, map->box, map->steps, 0, swizzle,
                 FI__CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
    memcpy(argument, encoded, FI__TENSOR_MAP_BYTES);
}

void fi__issue(fi__job *job, const fi__stream *stream, const fi__launch *launch,
               const fi__address *bases, bool may_overlap) {
    const fi__device *device = stream->device;
    for (int i = 0; i < launch->reference_count; i++) {
        const fi__reference *reference = &launch->references[i];
        fi__address address = reference->base == FI__FAULT_BASE
                                  ? (uintptr_t)stream->fault
                                  : bases[reference->base] + reference->offset;
        memcpy(launch->arguments + reference->at, &address, sizeof address);
    }
    if (launch->gemm) {
        fi__issue_gemm(job, launch->gemm, (const fi__address *)(void *)launch->arguments,
                       stream->handle);
        return;
    }
    if (launch->map)
        fi__encode_map(job, device, launch->map, launch->arguments + launch->references[0].at);
    fi__CUlaunchAttribute overlap = {
        FI__CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 0, {1}};
    fi__CUlaunchConfig config = {{launch->blocks, 1, 1},
                                 {launch->threads[0], launch->threads[1], 1},
                                 launch->shared_bytes,
                                 stream->handle,
                                 &overlap,
                                 may_overlap && device->target.capability >= 90};
    void *parameters[] = {launch->arguments};
    FI__CUDA(job, device, cuLaunchKernelEx, &config, launch->kernel->function, parameters, NULL);
}
#line 1 "src/tactics/attention.c"
/* The host's side of src/kernels/attention.cuh. */
#line 1 "src/tactics/tile.h"
/* What the tensor-core convolutions share on the host; src/kernels/conv_tile.cuh is the other side.
 */
#ifndef FI__TILE_H
#define FI__TILE_H

#line 1 "src/tactics/tactics.h"
/* From a schedule to launches. A group may have several ways to run, its candidates; a cost model
   orders them, and the caller may overrule it. */
#ifndef FI__TACTICS_H
#define FI__TACTICS_H




typedef struct fi__lowering fi__lowering;
typedef struct fi__candidate fi__candidate;

struct fi__candidate {
    const char *name;
    double microseconds; /* a guess */
    void (*build)(fi__lowering *l, const fi__group *group, const fi__candidate *candidate);
    const void *variant; /* for `build` */
};

typedef struct fi__choices {
    FI__ARRAY(fi__candidate) candidates; /* the cheapest first */
    const char **names;
    fi__key bucket; /* the same for problems that are alike enough to share a choice */
} fi__choices;

struct fi__lowering {
    fi__job *job;
    const fi__schedule *schedule;
    const fi__target *target;
    fi__jit *jit;
    /* Returns the index of the candidate to use. NULL takes the first. */
    int (*choose)(void *chooser, fi__lowering *l, const fi__group *group,
                  const fi__choices *choices);
    void *chooser;

    fi__launches launches; /* the result; those that fill weights are among them */

    fi__graph *g;    /* tactics describe their own copies as further nodes */
    fi__homes homes; /* of what has been computed so far */
    fi__table destinations, choices;
    fi__buffer *workspace;
};

/* Takes a zeroed lowering with the fields before `launches` set. */
FI__LIB void fi__lower(fi__lowering *l);
/* The launches that a candidate would add. */
FI__LIB fi__launches fi__try_candidate(fi__lowering *l, const fi__group *group,
                                       const fi__candidate *candidate);

/* ---- For tactics: lower.c ---- */

/* Where a stored value is to be written. */
FI__LIB const fi__home *fi__destination(fi__lowering *l, fi__value value);
FI__LIB void
fi__propose(fi__lowering *l, fi__choices *choices, const char *name, double microseconds,
            void (*build)(fi__lowering *l, const fi__group *group, const fi__candidate *candidate),
            const void *variant);
/* Completes the design. The result is valid until the next launch is added. */
FI__LIB fi__launch *fi__add_kernel(fi__lowering *l, fi__design *design, const char *tactic,
                                   int64_t blocks);
/* For a kernel in src/kernels/ that needs only settings and arguments. */
FI__LIB fi__design fi__plain_design(fi__lowering *l, const char *name, const fi__origin *origin);
/* Memory that the launches of `node` hand to one another. */
FI__LIB fi__home fi__scratch_home(fi__lowering *l, fi__value node, int64_t bytes);
/* `value`, row-major and aligned for vectors: where it lies, or else a copy. It is stored as
   `type`, if that is given. The views that it is read through are added to `origin`. */
FI__LIB fi__home fi__dense_operand(fi__lowering *l, fi__value value, fi_type type,
                                   const fi__origin **origin);
FI__LIB fi_type fi__matrix_type(const fi__lowering *l, fi__value anchor);
/* The time to move `bytes` through device memory, with the launch. */
FI__LIB double fi__streaming_microseconds(const fi__lowering *l, double bytes);
FI__LIB double fi__multiply_adds(fi__value anchor);

/* ---- map.c ---- */

/* Elements of `type` to a thread. */
static inline int fi__lanes_for(fi_type type) { return fi_type_size(type) <= 2 ? 8 : 4; }
/* Stores those of the group's values that are in step with `shape`, at `place` in it. Where
   `is_inside` fails, there is no such place. */
FI__LIB void fi__store_group(fi__lowering *l, fi__program *p, const fi__group *group,
                             const fi__shape *shape, const fi__coordinates *place,
                             fi__expr is_inside);
/* The group as one elementwise kernel. Its anchor, if it has one, has been computed into `sums`. */
FI__LIB void fi__lower_map(fi__lowering *l, const fi__group *group, const fi__home *sums);
FI__LIB void fi__copy_into(fi__lowering *l, fi__value value, const fi__home *home);
/* Computes `value` into a new buffer: once for the model if it is a weight, else in each run. */
FI__LIB fi__home fi__materialize(fi__lowering *l, fi__value value, fi_type type, int inner);

/* ---- reduce.c ---- */

/* A kernel in which each result of the anchor is a sum over steps. */
typedef struct fi__loop {
    fi__design design;
    fi__coordinates place; /* in the anchor */
    fi__index step;
} fi__loop;

/* With a thread's lanes along the anchor's axis `inner`. */
FI__LIB fi__loop fi__begin_loop(fi__lowering *l, const fi__group *group, int inner, int lanes,
                                const fi__shape *steps);
FI__LIB void fi__end_loop(fi__lowering *l, const fi__group *group, fi__loop *loop, fi__expr term,
                          const char *tactic);
FI__LIB void fi__lower_reduce(fi__lowering *l, const fi__group *group);

/* ---- Work that stands alone. Each fills the node's destination, which is dense and row-major.
 * ---- */

FI__LIB void fi__lower_recurrence(fi__lowering *l, fi__value node);
FI__LIB void fi__lower_attention(fi__lowering *l, fi__value attention);
FI__LIB void fi__lower_order(fi__lowering *l, fi__value order);
FI__LIB void fi__lower_suppress(fi__lowering *l, fi__value suppress);
FI__LIB void fi__lower_scan(fi__lowering *l, fi__value scan);
FI__LIB void fi__lower_scatter(fi__lowering *l, fi__value scatter);

/* ---- The tactics of matrix work. Each proposes its variants that apply. ---- */

FI__LIB void fi__propose_direct(fi__lowering *l, const fi__group *group, fi__choices *choices);
FI__LIB void fi__propose_gemm(fi__lowering *l, const fi__group *group, fi__choices *choices);
FI__LIB void fi__propose_mma(fi__lowering *l, const fi__group *group, fi__choices *choices);
FI__LIB void fi__propose_wgmma(fi__lowering *l, const fi__group *group, fi__choices *choices);

#endif
#line 7 "src/tactics/tile.h"

enum { FI__VECTOR_BYTES = 16, FI__STEP_BYTES = 32, FI__REGISTERS_BESIDE_SUMS = 40 };

/* A convolution in two dimensions. One of a line has a height of 1, and a matmul is one of a line
   with one tap. One of a volume takes its planes as images, and its taps in depth as channels.
   Pairs are x, then y. */
typedef struct fi__planar_conv {
    fi__value x, filter; /* in the axis orders of a convolution */
    fi_type type;
    bool is_volume;
    int64_t batch, groups, outputs, pixels;
    int64_t input[2], result[2], taps[2], stride[2], dilation[2], pad[2];
    int64_t all_taps;
    int64_t channels, channel_bytes; /* of one group */
} fi__planar_conv;

/* Whether the anchor is one, and the tensor cores may compute it. */
FI__LIB bool fi__as_planar_conv(const fi__lowering *l, fi__value anchor, fi__planar_conv *conv);

/* A tile's channels must not straddle two groups. */
static inline bool fi__suits_groups(const fi__planar_conv *conv, int columns) {
    return conv->groups == 1 || conv->outputs / conv->groups % columns == 0;
}

/* The input with its channels contiguous and each pixel aligned. It is copied if it is not so. */
typedef struct fi__planar_input {
    fi__home home;
    int64_t stride_bytes[3]; /* to the next pixel, row and image */
    const fi__origin *views;
} fi__planar_input;

FI__LIB fi__planar_input fi__planar_input_of(fi__lowering *l, const fi__planar_conv *conv);

/* [outputs, input channels padded to a multiple of `bytes`, taps], rounded for the tensor cores. */
FI__LIB fi__value fi__padded_filter(fi__lowering *l, const fi__planar_conv *conv, int64_t bytes);

/* A filter that is no weight is packed in each run, and so is a volume. */
FI__LIB double fi__packing_microseconds(const fi__lowering *l, const fi__planar_conv *conv);

typedef struct fi__tile {
    int rows, columns; /* pixels and channels of a block */
    int warp_rows, warp_columns;
    int threads, occupancy;
    int sum_registers;
} fi__tile;

FI__LIB int fi__spare_registers(const fi__tile *tile);

/* A design with its epilogue. */
FI__LIB fi__design fi__begin_tile(fi__lowering *l, const fi__group *group,
                                  const fi__planar_conv *conv, const fi__tile *tile,
                                  const char *name);
/* Packs `filter`, which is [outputs, vectors in the order of the main loop, a vector's elements],
   and passes it with the other arguments that both kernels have. */
FI__LIB void fi__pass_tile(fi__lowering *l, fi__design *design, const fi__planar_conv *conv,
                           const fi__tile *tile, fi__value filter);

#endif
#line 3 "src/tactics/attention.c"



/* A stack of matrices in memory, as [outer, inner, row, column]. */
typedef struct fi__matrices {
    fi__home home;
    int64_t outer, inner;
    const fi__origin *views;
} fi__matrices;

typedef struct fi__attention_tile {
    int warps, blocks; /* a warp has `blocks` of 16 queries */
    int keys;          /* in a step */
    bool holds_queries;
} fi__attention_tile;

typedef struct fi__attention_problem {
    const fi__attention_rule *rule;
    fi_type type, output_type;
    bool is_exact;
    int64_t heads, queries, keys, width, value_width;
    fi__matrices inputs[FI__MOST_ATTENTION_INPUTS];
} fi__attention_problem;

/* ---- Finding the inputs ---- */

/* Of a home of `x` itself. Axes of size 1 get no stride, and so broadcast. */
static fi__matrices fi__plain_matrices(fi__value x, const fi__home *home, const fi__origin *views) {
    fi__matrices matrices = {*home, fi__dim(x, 0), 1, views};
    for (int axis = 0; axis < 3; axis++)
        matrices.home.strides[axis + 1] = fi__dim(x, axis) > 1 ? home->strides[axis] : 0;
    matrices.home.strides[0] = matrices.home.strides[1];
    return matrices;
}

static bool fi__find_split(fi__lowering *l, fi__value x, int64_t inner, fi__matrices *found) {
    int64_t dims[] = {fi__dim(x, 0) / inner, inner, fi__dim(x, 1), fi__dim(x, 2)};
    found->outer = dims[0];
    found->inner = inner;
    if (fi__dim(x, 0) % inner ||
        !fi__find_alias(&l->homes, fi__reshape_to(l->g, x, 4, dims), &found->home, &found->views))
        return false;
    for (int axis = 0; axis < 4; axis++) found->home.strides[axis] *= dims[axis] > 1;
    return true;
}

/* Heads that were split from a wider row take two strides. They are usually those to be merged. */
static bool fi__find_matrices(fi__lowering *l, fi__value x, int64_t likely, fi__matrices *found) {
    fi__home home;
    const fi__origin *views;
    if (fi__find_alias(&l->homes, x, &home, &views)) {
        *found = fi__plain_matrices(x, &home, views);
        return true;
    }
    if (fi__find_split(l, x, likely, found)) return true;
    for (int64_t inner = 2, count = fi__dim(x, 0); inner * inner <= count; inner++)
        if (count % inner == 0 &&
            (fi__find_split(l, x, inner, found) || fi__find_split(l, x, count / inner, found)))
            return true;
    return false;
}

static bool fi__has_aligned_rows(const fi__home *home) {
    int64_t elements = FI__VECTOR_BYTES / (int64_t)fi_type_size(home->type);
    return home->strides[3] == 1 &&
           (home->offset | home->strides[0] | home->strides[1] | home->strides[2]) % elements == 0;
}

static fi__matrices fi__copied_matrices(fi__lowering *l, fi__value x, fi_type type) {
    int64_t width = fi__round_up(fi__dim(x, 2), FI__VECTOR_BYTES / (int64_t)fi_type_size(type));
    fi__home copy = fi__materialize(l, fi__pad_to(l->g, x, 2, width), type, 2);
    return fi__plain_matrices(x, &copy, NULL);
}

static fi__matrices fi__attention_input(fi__lowering *l, fi__value attention, int input) {
    const uint64_t longest_stride = 1
                                    << 22; /* offsets within a tile are unsigned and 32 bits wide */
    fi__value x = attention->inputs[input];
    fi_type type = input <= FI__VALUES ? fi__matrix_type(l, attention) : x->type;
    fi__matrices found;
    bool serves =
        fi__find_matrices(l, x, attention->as.attention.merged_heads, &found) &&
        (input > FI__VALUES || (found.home.type == type && fi__has_aligned_rows(&found.home) &&
                                (uint64_t)found.home.strides[2] < longest_stride));
    return serves ? found : fi__copied_matrices(l, x, type);
}

/* ---- Choosing the tile ---- */

static int64_t fi__attention_pitch(fi_type type, int64_t width) {
    return (fi__round_up(width, 8) * (int64_t)fi_type_size(type) / FI__VECTOR_BYTES | 1) *
           FI__VECTOR_BYTES;
}

static int fi__tile_queries(const fi__attention_tile *tile) {
    return 16 * tile->blocks * tile->warps;
}

static int64_t fi__attention_shared_bytes(const fi__attention_problem *p,
                                          const fi__attention_tile *tile) {
    int64_t queries = fi__tile_queries(tile), staged = 2 * (int64_t)tile->keys;
    return FI__MAX((queries + staged) * fi__attention_pitch(p->type, p->width) +
                       staged * fi__attention_pitch(p->type, p->value_width),
                   queries * fi__attention_pitch(p->output_type, p->value_width));
}

/* How many rows of a bias or a mask a thread holds. */
static int fi__mask_rows(const fi__attention_problem *p, const fi__attention_tile *tile,
                         int input) {
    return !input                             ? 0
           : input == p->rule->split          ? 2
           : p->inputs[input].home.strides[2] ? 2 * tile->blocks
                                              : 1;
}

/* Those that live through a step. Addresses and fragments in flight need the rest. */
static int64_t fi__attention_registers(const fi__attention_problem *p,
                                       const fi__attention_tile *tile) {
    int64_t query_bytes = fi__round_up(p->width * (int64_t)fi_type_size(p->type), 32);
    int64_t queries = tile->holds_queries ? query_bytes / 8 : 0;
    int64_t masks = fi__mask_rows(p, tile, p->rule->bias) * tile->keys / 4 +
                    fi__mask_rows(p, tile, p->rule->mask) * tile->keys / 8;
    return tile->blocks * ((p->value_width + tile->keys) / 2 + queries) + masks;
}

static bool fi__suits_attention(const fi__lowering *l, const fi__attention_problem *p,
                                const fi__attention_tile *tile) {
    const int64_t most_registers = 176;
    int queries = fi__tile_queries(tile);
    int64_t blocks = p->heads * fi__ceil_div(p->queries, queries);
    /* Two blocks to a warp halve the reading of shared memory, but pay only on a full GPU. */
    bool is_full =
        2 * p->queries > queries && 2 * blocks >= 3 * (int64_t)l->target->multiprocessors;
    return (tile->blocks == 1 || is_full) && !(p->is_exact && tile->holds_queries) &&
           fi__attention_registers(p, tile) <= most_registers &&
           fi__attention_shared_bytes(p, tile) <= l->target->shared_bytes;
}

/* The first that suits. The last of each list takes the widest head on any card, in 99 KiB. */
static const fi__attention_tile *fi__choose_attention_tile(const fi__lowering *l,
                                                           const fi__attention_problem *p) {
    static const fi__attention_tile tiles[][5] = {{{4, 2, 32, true},
                                                   {4, 1, 32, true},
                                                   {4, 1, 32, false},
                                                   {4, 1, 16, false},
                                                   {2, 1, 16, false}},
                                                  {{4, 2, 64, true},
                                                   {4, 1, 64, true},
                                                   {4, 1, 64, false},
                                                   {4, 1, 32, true},
                                                   {4, 1, 32, false}}};
    const fi__attention_tile *list = tiles[fi__is_half(p->type)];
    int chosen = 0;
    while (chosen < FI__COUNT(tiles[0]) - 1 && !fi__suits_attention(l, p, &list[chosen])) chosen++;
    return &list[chosen];
}

/* ---- The launch ---- */

/* A head's offset is a sum of three quotients, each times a step: one for the inner axis, one for
   the outer, and one that returns to the first matrix. */
static void fi__pass_matrices(fi__design *d, const char *name, const fi__matrices *x,
                              int64_t sharing) {
    fi__job *job = d->program->job;
    int64_t outer = x->home.strides[0], inner = x->home.strides[1];
    int64_t periods[] = {1, x->inner, x->inner * x->outer};
    int64_t steps[] = {inner, outer - x->inner * inner, -x->outer * outer};
    for (int i = 0; i < FI__COUNT(steps); i++) {
        fi__pass_divisor(d, fi__format(job, "%s_by%d", name, i), sharing * periods[i]);
        fi__pass_long(d, fi__format(job, "%s_step%d", name, i),
                      steps[i] * (int64_t)fi_type_size(x->home.type));
    }
    fi__pass_long(d, fi__format(job, "%s_stride", name),
                  x->home.strides[2] * (int64_t)fi_type_size(x->home.type));
}

static void fi__pass_attention_input(fi__design *d, const char *name,
                                     const fi__attention_problem *p, int input) {
    const fi__matrices *x = &p->inputs[input];
    fi__pass_pointer(d, name, &x->home);
    fi__pass_matrices(d, name, x, p->rule->sharing[input]);
}

/* The queries, input 0, stand in for one that is absent. */
static void fi__pass_mask(fi__design *d, const char *name, const fi__attention_problem *p,
                          int input) {
    fi__job *job = d->program->job;
    const fi__home *home = &p->inputs[input].home;
    fi__pass_attention_input(d, name, p, input);
    fi__pass_long(d, fi__format(job, "%s_key_stride", name),
                  home->strides[3] * (int64_t)fi_type_size(home->type));
    fi__pass_int(d, fi__format(job, "%s_is_aligned", name), fi__has_aligned_rows(home));
}

static void fi__pass_attention_output(fi__design *d, const fi__attention_problem *p,
                                      const fi__home *home) {
    int64_t merged = p->rule->merged_heads;
    fi__matrices output = {*home, p->heads / merged, merged, NULL};
    output.home.strides[1] = p->value_width;
    output.home.strides[2] = p->value_width * output.inner;
    output.home.strides[0] = output.home.strides[2] * p->queries;
    fi__pass_output(d, "output", home);
    fi__pass_matrices(d, "output", &output, 1);
}

static void fi__set_attention(fi__design *d, const fi__attention_problem *p,
                              const fi__attention_tile *tile) {
    const fi__attention_rule *rule = p->rule;
    fi__set_type(d, "Element", p->type);
    fi__set_type(d, "Bias", rule->bias ? p->inputs[rule->bias].home.type : FI_F32);
    fi__set_type(d, "Output", p->output_type);
    fi__set(d, "WIDTH", p->width);
    fi__set(d, "VALUE_WIDTH", p->value_width);
    fi__set(d, "WARPS", tile->warps);
    fi__set(d, "BLOCKS", tile->blocks);
    fi__set(d, "HOLDS_QUERIES", tile->holds_queries);
    fi__set(d, "IS_EXACT", p->is_exact);
    fi__set(d, "BIAS_ROWS", fi__mask_rows(p, tile, rule->bias));
    fi__set(d, "MASK_ROWS", fi__mask_rows(p, tile, rule->mask));
    fi__set(d, "BIAS_IS_SPLIT", rule->split && rule->split == rule->bias);
    fi__set(d, "MASK_IS_SPLIT", rule->split && rule->split == rule->mask);
    fi__set(d, "MASKS_ARE_DENSE",
            p->inputs[rule->bias].home.strides[3] == 1 &&
                p->inputs[rule->mask].home.strides[3] == 1);
    fi__set(d, "FILLS_WHERE", rule->fills_where);
    fi__set(d, "FILLS_LAST", rule->fills_last);
}

void fi__lower_attention(fi__lowering *l, fi__value attention) {
    const fi__home *output = fi__destination(l, attention);
    fi__value queries = attention->inputs[FI__QUERIES], values = attention->inputs[FI__VALUES];
    fi__attention_problem p = FI__ZERO;
    p.rule = &attention->as.attention;
    p.type = fi__matrix_type(l, attention);
    p.output_type = output->type;
    p.is_exact = p.type == FI_F32 && l->schedule->precision == FI_PRECISION_EXACT;
    p.heads = fi__dim(queries, 0), p.queries = fi__dim(queries, 1), p.width = fi__dim(queries, 2);
    p.keys = fi__dim(values, 1), p.value_width = fi__dim(values, 2);
    const fi__origin *origin = attention->origin;
    for (int i = 0; i < attention->input_count; i++) {
        p.inputs[i] = fi__attention_input(l, attention, i);
        origin = fi__join_origins(l->job, origin, p.inputs[i].views);
        origin = fi__join_origins(l->job, origin, p.inputs[i].home.buffer->origin);
    }
    const fi__attention_tile *tile = fi__choose_attention_tile(l, &p);
    int64_t tiles = fi__ceil_div(p.queries, fi__tile_queries(tile));

    fi__design d = FI__ZERO;
    d.name = "attention";
    d.program = fi__program_create(&l->homes, tile->keys / 4);
    d.program->origin = origin;
    fi__set_attention(&d, &p, tile);
    fi__pass_attention_input(&d, "query", &p, FI__QUERIES);
    fi__pass_attention_input(&d, "key", &p, FI__KEYS);
    fi__pass_attention_input(&d, "value", &p, FI__VALUES);
    fi__pass_mask(&d, "bias", &p, p.rule->bias);
    fi__pass_mask(&d, "mask", &p, p.rule->mask);
    fi__pass_attention_output(&d, &p, output);
    fi__pass_int(&d, "queries", p.queries);
    fi__pass_int(&d, "keys", p.keys);
    fi__pass_int(&d, "diagonal", p.rule->diagonal);
    fi__pass_int(&d, "ends_at_diagonal", p.rule->ends_at_diagonal);
    fi__pass_int(&d, "tiles", tiles);
    fi__pass_divisor(&d, "by_tiles", tiles);
    fi__pass_float(&d, "scale", (float)p.rule->scale);
    fi__pass_float(&d, "fill", (float)p.rule->fill);
    fi__pass_int(&d, "zeroes_nan_rows", p.rule->zeroes_nan_rows);

    const char *tactic = fi__format(l->job, "attention.%dx%d", fi__tile_queries(tile), tile->keys);
    fi__launch *launch = fi__add_kernel(l, &d, tactic, p.heads * tiles);
    launch->threads[0] = 32 * (unsigned)tile->warps;
    launch->shared_bytes = (unsigned)fi__attention_shared_bytes(&p, tile);
}
#line 1 "src/tactics/direct.c"
/* Matrix work as a plain loop for each result, with no tensor cores. It takes any type and any
   convolution, and is the fastest way for depthwise ones. */


/* The taps that can meet one result. Only every `stride`th does in a transposed convolution. */
static int64_t fi__taps_met(fi__value conv, int spatial_axis) {
    const fi__conv_rule *rule = &conv->as.conv;
    int64_t taps = fi__dim(conv->inputs[1], 2 + spatial_axis);
    return rule->transposed && rule->dilation[spatial_axis] == 1
               ? fi__ceil_div(taps, rule->stride[spatial_axis])
               : taps;
}

/* Turns `tap`, which counts the taps met, into a filter coordinate, and finds its input position.
   Returns the condition under which they exist. */
static fi__expr fi__meet(fi__program *p, fi__value conv, int i, fi__index result, fi__index *tap,
                         fi__index *input) {
    const fi__conv_rule *rule = &conv->as.conv;
    int64_t stride = rule->stride[i], dilation = rule->dilation[i];
    fi__index none = FI__ZERO, phase;
    fi__expr exists = NULL;
    if (!rule->transposed) {
        *input =
            fi__add_scaled(p, fi__add_scaled(p, fi__offset_by(none, -rule->pad[i]), result, stride),
                           *tap, dilation);
    } else if (dilation == 1) {
        *input = fi__add_scaled(
            p, fi__divide(p, fi__offset_by(result, rule->pad[i]), stride, &phase), *tap, -1);
        *tap = fi__add_scaled(p, phase, *tap, stride);
        exists = fi__inside(p, *tap, fi__dim(conv->inputs[1], 2 + i));
    } else {
        *input =
            fi__divide(p, fi__add_scaled(p, fi__offset_by(result, rule->pad[i]), *tap, -dilation),
                       stride, &phase);
        exists = fi__inside(p, phase, 1);
    }
    return fi__both(p, exists, fi__inside(p, *input, fi__dim(conv->inputs[0], 2 + i)));
}

/* [outputs, inputs per group, taps...], with outputs contiguous so that lanes load them at once. */
static fi__home fi__direct_filter(fi__lowering *l, fi__value conv) {
    fi__value filter = conv->inputs[1];
    fi__shape shape = filter->shape;
    if (conv->as.conv.transposed) {
        int64_t groups = conv->as.conv.groups;
        int64_t split[] = {groups, shape.dims[0] / groups, shape.dims[1],
                           fi__span(&shape, 2, shape.rank)};
        int order[] = {0, 2, 1, 3};
        shape.dims[0] = fi__dim(conv, 1);
        shape.dims[1] = split[1];
        filter = fi__reshape(
            l->g, fi__transpose(l->g, fi__reshape_to(l->g, filter, 4, split), order), &shape);
    }
    filter = fi__pad_to(l->g, filter, 0, fi__round_up(shape.dims[0], FI__CHANNEL_ALIGNMENT));
    return fi__materialize(l, filter, fi__matrix_type(l, conv), 0);
}

static void fi__build_direct_conv(fi__lowering *l, const fi__group *group,
                                  const fi__candidate *candidate) {
    fi__value conv = group->anchor, x = conv->inputs[0];
    int64_t groups = conv->as.conv.groups;
    fi__home filter = fi__direct_filter(l, conv);
    fi__walk steps = {conv->shape, 1, 1, false};
    steps.shape.dims[0] = 1;
    steps.shape.dims[1] = fi__dim(x, 1) / groups;
    for (int axis = 2; axis < fi__rank(x); axis++)
        steps.shape.dims[axis] = fi__taps_met(conv, axis - 2);
    fi__loop loop = fi__begin_loop(l, group, 1, fi__lanes_for(filter.type), &steps.shape);
    fi__program *p = loop.design.program;

    fi__coordinates tap = fi__walk_to(p, &steps, loop.step), source = loop.place;
    fi__index within_group;
    tap.at[0] = loop.place.at[1];
    source.at[1] = tap.at[1];
    if (groups > 1) {
        fi__index own_group =
            fi__divide(p, loop.place.at[1], fi__dim(conv, 1) / groups, &within_group);
        source.at[1] = fi__add_scaled(p, tap.at[1], own_group, steps.shape.dims[1]);
    }
    fi__expr exists = NULL;
    for (int axis = 2; axis < fi__rank(x); axis++)
        exists = fi__both(
            p, exists,
            fi__meet(p, conv, axis - 2, loop.place.at[axis], &tap.at[axis], &source.at[axis]));
    /* A load that is not wanted gives 0, but a computed input may give anything. */
    fi__expr element = fi__evaluate(p, x, &source, exists);
    if (element->form != FI__LOAD)
        element = fi__compute(p, FI__WHERE, x->type, exists, element,
                              fi__immediate(p, x->type, fi__reduce_identity(FI__ADD, x->type)));
    fi__expr product =
        fi__compute(p, FI__MUL, conv->type, element, fi__load(p, &filter, &tap, exists), NULL);
    fi__end_loop(l, group, &loop, product, candidate->name);
}

static void fi__build_direct_matmul(fi__lowering *l, const fi__group *group,
                                    const fi__candidate *candidate) {
    fi__value matmul = group->anchor, a = matmul->inputs[0], b = matmul->inputs[1];
    fi__shape steps = fi__make_shape(l->job, 1, &a->shape.dims[2]);
    fi__loop loop = fi__begin_loop(l, group, 2, fi__lanes_for(matmul->type), &steps);
    fi__program *p = loop.design.program;
    fi__coordinates in_a = loop.place, in_b = loop.place;
    in_a.at[2] = in_b.at[1] = loop.step;
    fi__expr left = fi__evaluate(p, a, &in_a, NULL), right = fi__evaluate(p, b, &in_b, NULL);
    fi__end_loop(l, group, &loop, fi__compute(p, FI__MUL, matmul->type, left, right, NULL),
                 candidate->name);
}

void fi__propose_direct(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    const double multiply_adds_per_multiprocessor = 30e3; /* in a microsecond */
    fi__value anchor = group->anchor;
    double bytes = (double)(fi__count(anchor) + fi__count(anchor->inputs[0])) *
                   (double)fi_type_size(fi__matrix_type(l, anchor));
    double microseconds =
        fi__streaming_microseconds(l, bytes) +
        fi__multiply_adds(anchor) / (multiply_adds_per_multiprocessor * l->target->multiprocessors);
    bool is_conv = anchor->primitive == FI__CONV;
    if (!is_conv || fi__dim(anchor->inputs[0], 1) > anchor->as.conv.groups) microseconds *= 3;
    fi__propose(l, choices, "direct", microseconds,
                is_conv ? fi__build_direct_conv : fi__build_direct_matmul, NULL);
}
#line 1 "src/tactics/gemm.c"
/* Matrix work through cuBLASLt. A convolution becomes a product for each of its groups, of the
   input's windows, one to a row, by the filter. */


/* Windows are written out this much at a time. */
#define FI__MOST_WINDOW_BYTES ((int64_t)128 << 20)

/* A [batch, rows, columns] tensor that cuBLASLt can address. */
typedef struct fi__matrix {
    fi__home home;
    fi__matrix_layout layout;
} fi__matrix;

typedef struct fi__product {
    fi__gemm gemm;
    fi__matrix matrices[FI__GEMM_RESULT + 1];
    fi__value bias;
    const fi__origin *origin;
} fi__product;

static bool fi__as_matrix(const fi__home *home, const fi__shape *shape, fi__matrix *matrix) {
    for (int transposed = 0; transposed < 2; transposed++) {
        int along = 2 - transposed, across = 1 + transposed;
        int64_t leading = shape->dims[across] > 1 ? home->strides[across] : shape->dims[along];
        if ((shape->dims[along] > 1 && home->strides[along] != 1) || leading < shape->dims[along] ||
            home->strides[0] < 0)
            continue;
        fi__matrix found = {*home, {leading, home->strides[0], transposed != 0, 0}};
        *matrix = found;
        return true;
    }
    return false;
}

static bool fi__find_matrix(fi__homes *homes, fi__value value, fi_type type, fi__matrix *matrix,
                            const fi__origin **views) {
    fi__home alias;
    return fi__find_alias(homes, value, &alias, views) && alias.type == type &&
           fi__as_matrix(&alias, &value->shape, matrix);
}

static void fi__set_operand(fi__lowering *l, fi__product *product, int which, fi__value value) {
    fi__matrix *matrix = &product->matrices[which];
    fi_type type = product->gemm.operand_type;
    const fi__origin *views = NULL;
    bool is_repeated = value->primitive == FI__VIEW && !value->as.view.step[0];
    if (!fi__find_matrix(&l->homes, value, type, matrix, &views)) {
        fi__value once = is_repeated ? fi__slice(l->g, value, 0, 0, 1, 1) : value;
        /* cuBLASLt is fastest with the depth contiguous in both operands. */
        fi__home copy =
            fi__materialize(l, once, type, which == FI__GEMM_RIGHT && value->is_weight ? 1 : 2);
        if (is_repeated) copy.strides[0] = 0;
        fi__as_matrix(&copy, &value->shape, matrix);
        views = NULL;
    }
    product->origin = fi__join_origins(l->job, fi__join_origins(l->job, product->origin, views),
                                       matrix->home.buffer->origin);
}

/* ---- The result ---- */

/* A value that is in step with the anchor, in the shape of the product. */
static fi__value fi__product_view(fi__graph *g, fi__value anchor, fi__value value) {
    if (anchor->primitive == FI__MATMUL) return fi__reshape(g, value, &anchor->shape);
    int64_t groups = anchor->as.conv.groups, pixels = fi__span(&anchor->shape, 2, fi__rank(anchor));
    int64_t split[] = {fi__dim(anchor, 0), groups, fi__dim(anchor, 1) / groups, pixels};
    int64_t merged[] = {groups, split[0] * pixels, split[2]};
    int order[] = {1, 0, 3, 2};
    return fi__reshape_to(g, fi__transpose(g, fi__reshape_to(g, value, 4, split), order), 3,
                          merged);
}

static bool fi__set_result(fi__lowering *l, fi__product *product, fi__value anchor, fi__value value,
                           const fi__home *home) {
    fi__homes only = FI__ZERO;
    const fi__origin *views;
    fi__matrix *result = &product->matrices[FI__GEMM_RESULT];
    only.job = l->job;
    fi__settle(&only, value, home);
    product->gemm.result_type = home->type;
    bool is_found =
        fi__find_matrix(&only, fi__product_view(l->g, anchor, value), home->type, result, &views);
    product->matrices[FI__GEMM_ADDEND] = *result;
    bool has_usual_type = home->type == product->gemm.operand_type || home->type == FI_F32;
    return is_found && has_usual_type && !result->layout.is_transposed;
}

static bool fi__take_summand(fi__lowering *l, fi__product *product, fi__value anchor, fi__value sum,
                             fi__value summand) {
    fi__value view = fi__product_view(l->g, anchor, fi__broadcast(l->g, summand, &sum->shape));
    fi__value base = fi__view_base(summand);
    fi__home alias;
    const fi__origin *views;
    if (!fi__find_alias(&l->homes, view, &alias, &views)) return false;
    product->origin = fi__join_origins(
        l->job, product->origin,
        fi__join_origins(l->job, summand->is_weight ? views : NULL, alias.buffer->origin));
    if (!product->bias && !alias.strides[0] && !alias.strides[1] && alias.strides[2] == 1 &&
        base->is_weight && fi__count(base) == fi__dim(view, 2) && fi__dim(view, 0) == 1 &&
        !alias.offset) {
        product->bias = base;
        return true;
    }
    fi__matrix *addend = &product->matrices[FI__GEMM_ADDEND];
    if (product->gemm.has_addend || alias.type != product->gemm.result_type) return false;
    product->gemm.has_addend = true;
    return fi__as_matrix(&alias, &view->shape, addend) && !addend->layout.is_transposed;
}

/* Whether cuBLASLt's own epilogue does all that the group does after the product. */
static bool fi__match_epilogue(fi__lowering *l, fi__product *product, const fi__group *group) {
    fi__value node = group->stores.items[0], anchor = group->anchor;
    if (group->stores.count > 1 ||
        !fi__set_result(l, product, anchor, node, fi__destination(l, node)))
        return false;
    fi__gemm *gemm = &product->gemm;
    for (bool is_last = true; node != anchor;) {
        if (fi__home_of(&l->homes, node)) return false;
        product->origin = fi__join_origins(l->job, product->origin, node->origin);
        if (node->primitive == FI__RESHAPE) {
            node = node->inputs[0];
            continue;
        }
        if (node->primitive != FI__MAP || node->input_count != 2 || gemm->operand_type == FI_F64)
            return false;
        int side = fi__home_of(&l->homes, fi__view_base(node->inputs[0])) != NULL;
        fi__value other = node->inputs[1 - side];
        if (is_last && node->as.op == FI__MAX && fi__is_filled_with(other, 0))
            gemm->has_relu = true;
        else if (node->as.op != FI__ADD || !fi__take_summand(l, product, anchor, node, other))
            return false;
        node = node->inputs[side];
        is_last = false;
    }
    gemm->has_bias = product->bias != NULL;
    return true;
}

/* ---- Launches ---- */

static void fi__refer(fi__launch *launch, int which, fi__buffer *buffer, int64_t offset) {
    fi__reference reference = {which * (int)sizeof(fi__address), which == FI__GEMM_RESULT, buffer,
                               0, (uint64_t)offset};
    launch->references[launch->reference_count++] = reference;
}

static uint32_t fi__matrix_alignment(const fi__matrix *matrix, int64_t offset) {
    int64_t size = (int64_t)fi_type_size(matrix->home.type);
    int64_t bits =
        offset | matrix->layout.leading * size | matrix->layout.batch_stride * size |
        (matrix->home.buffer->storage == FI__IN_SLOT ? FI__SLOT_ALIGNMENT : FI__BUFFER_ALIGNMENT);
    return (uint32_t)(bits & -bits);
}

/* The left operand holds the rows from `first_row` on. */
static void fi__add_product(fi__lowering *l, const fi__product *product, int64_t first_row,
                            fi__buffer *bias, const char *tactic) {
    fi__launch launch = FI__ZERO;
    launch.gemm = FI__COPY(l->job, &l->job->scratch, fi__gemm, &product->gemm, 1);
    launch.argument_bytes = FI__GEMM_OPERAND_COUNT * sizeof(fi__address);
    launch.arguments = FI__NEW(l->job, char, launch.argument_bytes);
    launch.references = FI__NEW(l->job, fi__reference, FI__GEMM_OPERAND_COUNT);
    launch.origin = product->origin;
    launch.tactic = tactic;
    for (int which = 0; which <= FI__GEMM_RESULT; which++) {
        const fi__matrix *matrix = &product->matrices[which];
        int64_t skipped = which >= FI__GEMM_ADDEND ? first_row * matrix->layout.leading : 0;
        int64_t offset = (matrix->home.offset + skipped) * (int64_t)fi_type_size(matrix->home.type);
        launch.gemm->layouts[which] = matrix->layout;
        launch.gemm->layouts[which].alignment = fi__matrix_alignment(matrix, offset);
        fi__refer(&launch, which, matrix->home.buffer, offset);
    }
    if (bias) fi__refer(&launch, FI__GEMM_BIAS, bias, 0);
    if (!l->workspace) {
        l->workspace = FI__NEW(l->job, fi__buffer, 1);
        l->workspace->storage = FI__IN_WORKSPACE;
        l->workspace->bytes = (size_t)(l->target->capability >= 90 ? 32 : 4) << 20;
    }
    launch.gemm->workspace_bytes = l->workspace->bytes;
    fi__refer(&launch, FI__GEMM_WORKSPACE, l->workspace, 0);
    FI__PUSH(l->job, l->launches, launch);
}

/* [groups, all windows, taps and channels], and the filter to match. */
static void fi__conv_operands(fi__graph *g, fi__value conv, fi__value *windows,
                              fi__value *weights) {
    fi__value x = conv->inputs[0], filter = conv->inputs[1];
    int64_t groups = conv->as.conv.groups, channels = fi__dim(filter, 1),
            outputs = fi__dim(conv, 1) / groups;
    int64_t pixels = fi__span(&conv->shape, 2, fi__rank(conv)),
            taps = fi__span(&filter->shape, 2, fi__rank(filter));
    int64_t window_split[] = {fi__dim(x, 0), groups, channels, pixels, taps},
            filter_split[] = {groups, outputs, channels, taps};
    int64_t left[] = {groups, fi__dim(x, 0) * pixels, taps * channels},
            right[] = {groups, taps * channels, outputs};
    int window_order[] = {1, 0, 3, 4, 2}, filter_order[] = {0, 3, 2, 1};
    fi__value all = fi__windows(g, x, &conv->as.conv, conv->shape.dims + 2, filter->shape.dims + 2,
                                fi__scalar(g, x->type, 0));
    *windows = fi__reshape_to(
        g, fi__transpose(g, fi__reshape_to(g, all, 5, window_split), window_order), 3, left);
    *weights = fi__reshape_to(
        g, fi__transpose(g, fi__reshape_to(g, filter, 4, filter_split), filter_order), 3, right);
    if (taps == 1) return; /* the windows may be the input itself */
    int64_t depth = fi__round_up(left[2], FI__CHANNEL_ALIGNMENT);
    *windows = fi__pad_to(g, *windows, 2, depth);
    *weights = fi__pad_to(g, *weights, 1, depth);
}

static void fi__build_gemm(fi__lowering *l, const fi__group *group,
                           const fi__candidate *candidate) {
    fi__value anchor = group->anchor, left = anchor->inputs[0], right = anchor->inputs[1];
    bool is_conv = anchor->primitive == FI__CONV;
    l->g->origin = anchor->origin;
    if (is_conv) fi__conv_operands(l->g, anchor, &left, &right);
    l->g->origin = NULL;

    fi__product plain = FI__ZERO;
    plain.origin = anchor->origin;
    plain.gemm.operand_type = fi__matrix_type(l, anchor);
    plain.gemm.allows_tf32 = plain.gemm.operand_type == FI_F32 &&
                             l->schedule->precision != FI_PRECISION_EXACT && !anchor->is_weight;
    plain.gemm.batch = fi__dim(left, 0);
    plain.gemm.depth = fi__dim(left, 2);
    plain.gemm.columns = fi__dim(right, 2);
    plain.gemm.choice = *(const int *)candidate->variant;
    fi__set_operand(l, &plain, FI__GEMM_RIGHT, right);

    fi__product product = plain;
    fi__home sums = FI__ZERO, bias = FI__ZERO;
    if (!fi__match_epilogue(l, &product, group)) {
        product = plain;
        /* The epilogue may scale down sums that would overflow 16 bits. */
        sums =
            fi__new_home(l->job, anchor, anchor->type == FI_F64 ? FI_F64 : FI_F32, is_conv ? 1 : 2);
        fi__set_result(l, &product, anchor, anchor, &sums);
    }
    if (product.bias)
        bias = fi__materialize(l, fi__along(l->g, product.bias, 0, 1), product.gemm.result_type, 0);
    int64_t rows = fi__dim(left, 1), rows_at_once = rows;
    if (is_conv && fi__count(left) > fi__count(anchor->inputs[0])) {
        int64_t row_bytes =
            fi__count(left) / rows * (int64_t)fi_type_size(product.gemm.operand_type);
        rows_at_once = fi__round_up(
            fi__ceil_div(rows, fi__ceil_div(rows * row_bytes, FI__MOST_WINDOW_BYTES)), 128);
    }
    for (int64_t first = 0; first < rows; first += rows_at_once) {
        product.gemm.rows = FI__MIN(rows_at_once, rows - first);
        fi__set_operand(l, &product, FI__GEMM_LEFT,
                        fi__slice(l->g, left, 1, first, product.gemm.rows, 1));
        fi__add_product(l, &product, first, bias.buffer, candidate->name);
    }
    if (sums.buffer) fi__lower_map(l, group, &sums);
}

void fi__propose_gemm(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    static const char *const names[] = {"gemm.0", "gemm.1", "gemm.2"};
    static const int suggestions[] = {0, 1, 2};
    const double multiply_adds_per_multiprocessor = 2e6; /* in a microsecond, in 16 bits */
    fi__value anchor = group->anchor, x = anchor->inputs[0], filter = anchor->inputs[1];
    fi_type type = fi__matrix_type(l, anchor);
    bool is_conv = anchor->primitive == FI__CONV;
    if (!fi__is_float(type) || (is_conv && anchor->as.conv.transposed)) return;
    if (type == FI_BF16 && l->target->capability < 80) return;

    double size = (double)fi_type_size(type),
           taps = is_conv ? (double)fi__span(&filter->shape, 2, fi__rank(filter)) : 1;
    double windows = is_conv ? (double)fi__count(anchor) / (double)fi__dim(anchor, 1) *
                                   (double)fi__dim(x, 1) * taps
                             : (double)fi__count(x);
    double microseconds =
        1.5 +
        fi__streaming_microseconds(
            l, size * (windows + (double)(fi__count(anchor) + fi__count(filter)))) +
        fi__multiply_adds(anchor) * size / 2 /
            (multiply_adds_per_multiprocessor * l->target->multiprocessors);
    if (windows != (double)fi__count(x))
        microseconds += fi__streaming_microseconds(l, size * windows);
    fi__product trial = FI__ZERO;
    trial.gemm.operand_type = type;
    if (!fi__match_epilogue(l, &trial, group))
        microseconds +=
            fi__streaming_microseconds(l, 2 * sizeof(float) * (double)fi__count(anchor));
    for (int i = 0; i < FI__COUNT(names); i++)
        fi__propose(l, choices, names[i], microseconds * (1 + 0.2 * i), fi__build_gemm,
                    &suggestions[i]);
}
#line 1 "src/tactics/lower.c"




#include <math.h>
#include <stdlib.h>

const fi__home *fi__destination(fi__lowering *l, fi__value value) {
    fi__home *home = (fi__home *)fi__table_get(&l->destinations, value->key);
    if (home) return home;
    const fi__placement *placement = &l->schedule->placements[value->id];
    home = FI__NEW(l->job, fi__home, 1);
    if (placement->host) {
        int axis = placement->host->as.axis;
        *home = *fi__destination(l, placement->host);
        home->offset += placement->offset * home->strides[axis];
        home->owns_padding &= axis != home->inner;
    } else if (placement->slot >= 0) {
        *home = fi__slot_home(l->job, value, placement->slot);
    } else {
        *home = fi__new_home(l->job, value, placement->type, placement->inner);
    }
    fi__table_put(l->job, &l->job->scratch, &l->destinations, value->key, home);
    return home;
}

fi__launch *fi__add_kernel(fi__lowering *l, fi__design *design, const char *tactic,
                           int64_t blocks) {
    if (blocks > INT32_MAX)
        fi__fail(l->job, FI_ERROR_UNSUPPORTED, "a tensor is too large for one launch");
    fi__launch launch = FI__ZERO;
    launch.kernel = fi__kernel_for(l->jit, design);
    launch.blocks = (unsigned)blocks;
    launch.threads[0] = FI__BLOCK_THREADS;
    launch.threads[1] = 1;
    launch.argument_bytes = (size_t)fi__round_up(design->argument_bytes, 64);
    launch.arguments = FI__NEW(l->job, char, launch.argument_bytes);
    launch.references = FI__NEW(l->job, fi__reference, design->fields.count);
    FI__EACH (fi__field, field, design->fields) {
        fi__reference reference = {field->at, field->is_written, field->buffer, 0, field->bits};
        if (field->buffer) launch.references[launch.reference_count++] = reference;
        else memcpy(launch.arguments + field->at, &field->bits, (size_t)field->size);
    }
    launch.origin = design->program->origin;
    launch.tactic = tactic;
    FI__PUSH(l->job, l->launches, launch);
    return &l->launches.items[l->launches.count - 1];
}

fi__design fi__plain_design(fi__lowering *l, const char *name, const fi__origin *origin) {
    fi__design design = FI__ZERO;
    design.name = name;
    design.program = fi__program_create(&l->homes, 1);
    design.program->origin = origin;
    return design;
}

fi__home fi__scratch_home(fi__lowering *l, fi__value node, int64_t bytes) {
    fi__home home = fi__new_home(l->job, node, FI_U8, 0);
    home.buffer->bytes = (size_t)bytes;
    /* If `node` is a weight, buffers with one key would be one buffer. */
    home.buffer->key = fi__mix(home.buffer->key, (uintptr_t)home.buffer);
    return home;
}

static bool fi__is_dense_and_aligned(const fi__home *home, const fi__shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis] > 1 && home->strides[axis] != fi__span(shape, axis + 1, shape->rank))
            return false;
    return home->offset % fi__lanes_for(home->type) == 0;
}

fi__home fi__dense_operand(fi__lowering *l, fi__value value, fi_type type,
                           const fi__origin **origin) {
    fi__home home;
    const fi__origin *views;
    if (!fi__find_alias(&l->homes, value, &home, &views) || (type && home.type != type) ||
        !fi__is_dense_and_aligned(&home, &value->shape))
        return fi__materialize(l, value, type ? type : value->type, fi__rank(value) - 1);
    *origin = fi__join_origins(l->job, *origin, views);
    return home;
}

/* ---- Choosing ---- */

fi_type fi__matrix_type(const fi__lowering *l, fi__value anchor) {
    /* Weights are computed once, so rounding their operands would gain nothing. */
    return anchor->is_weight ? anchor->type
                             : fi__operand_type(l->schedule->precision, anchor->type);
}

double fi__streaming_microseconds(const fi__lowering *l, double bytes) {
    const double launch = 1.5, bytes_per_multiprocessor = 20e3;
    return launch + bytes / (bytes_per_multiprocessor * l->target->multiprocessors);
}

double fi__multiply_adds(fi__value anchor) {
    fi__value x = anchor->inputs[0], filter = anchor->inputs[1];
    if (anchor->primitive == FI__MATMUL) return (double)fi__count(anchor) * (double)fi__dim(x, 2);
    return (double)fi__count(anchor->as.conv.transposed ? x : anchor) *
           (double)fi__span(&filter->shape, 1, fi__rank(filter));
}

void fi__propose(fi__lowering *l, fi__choices *choices, const char *name, double microseconds,
                 void (*build)(fi__lowering *l, const fi__group *group,
                               const fi__candidate *candidate),
                 const void *variant) {
    fi__candidate candidate = {name, microseconds, build, variant};
    FI__PUSH(l->job, choices->candidates, candidate);
}

static int fi__compare_costs(const void *left, const void *right) {
    const fi__candidate *a = (const fi__candidate *)left, *b = (const fi__candidate *)right;
    return a->microseconds != b->microseconds ? (a->microseconds > b->microseconds ? 1 : -1)
                                              : strcmp(a->name, b->name);
}

static void fi__keep_forced(fi__choices *choices, const char *prefix) {
    int kept = 0;
    FI__EACH (fi__candidate, candidate, choices->candidates)
        if (fi__starts_with(candidate->name, prefix))
            choices->candidates.items[kept++] = *candidate;
    if (kept) choices->candidates.count = kept;
}

/* What decides a group's candidates. With `is_exact` unset, sizes that may vary count only roughly.
 */
static fi__key fi__problem_key(fi__lowering *l, const fi__group *group, bool is_exact) {
    fi__value anchor = group->anchor, x = anchor->inputs[0], filter = anchor->inputs[1];
    const fi__home *home = fi__destination(l, group->stores.items[0]);
    int64_t structure[] = {anchor->primitive,
                           fi__matrix_type(l, anchor),
                           l->schedule->precision,
                           home->type,
                           home->inner,
                           group->size,
                           group->stores.count,
                           filter->is_weight,
                           anchor->is_weight};
    fi__key key = fi__mix_bytes(fi__mix_bytes(0, structure, sizeof structure), &anchor->as,
                                sizeof anchor->as);
    const fi__value shaped[] = {anchor, x, filter};
    for (int i = 0; i < FI__COUNT(shaped); i++) {
        for (int axis = 0; axis < fi__rank(shaped[i]); axis++) {
            int64_t size = fi__dim(shaped[i], axis);
            bool is_fixed = shaped[i]->is_weight || (anchor->primitive == FI__CONV && axis == 1);
            key = fi__mix(
                key, (uint64_t)(is_exact || is_fixed ? size : llround(2 * log2((double)size))));
        }
    }
    return key;
}

static const fi__choices *fi__choices_for(fi__lowering *l, const fi__group *group) {
    fi__key key = fi__problem_key(l, group, true);
    fi__choices *choices = (fi__choices *)fi__table_get(&l->choices, key);
    if (choices) return choices;
    choices = FI__NEW(l->job, fi__choices, 1);
    choices->bucket = fi__problem_key(l, group, false);
    fi__propose_direct(l, group, choices);
    fi__propose_gemm(l, group, choices);
    fi__propose_mma(l, group, choices);
    if (!l->job->options->portable) fi__propose_wgmma(l, group, choices);
    if (l->job->options->tactic) fi__keep_forced(choices, l->job->options->tactic);
    qsort(choices->candidates.items, (size_t)choices->candidates.count, sizeof(fi__candidate),
          fi__compare_costs);
    choices->names = FI__NEW(l->job, const char *, choices->candidates.count);
    for (int i = 0; i < choices->candidates.count; i++)
        choices->names[i] = choices->candidates.items[i].name;
    fi__table_put(l->job, &l->job->scratch, &l->choices, key, choices);
    return choices;
}

fi__launches fi__try_candidate(fi__lowering *l, const fi__group *group,
                               const fi__candidate *candidate) {
    fi__launches real = l->launches, tried = FI__ZERO;
    l->launches = tried;
    candidate->build(l, group, candidate);
    tried = l->launches;
    l->launches = real;
    return tried;
}

static void fi__lower_matrix_work(fi__lowering *l, const fi__group *group) {
    const fi__choices *choices = fi__choices_for(l, group);
    const fi__candidate *chosen =
        &choices->candidates.items[l->choose ? l->choose(l->chooser, l, group, choices) : 0];
    int first = l->launches.count;
    chosen->build(l, group, chosen);
    for (fi__launch *launch = l->launches.items + first;
         launch < l->launches.items + l->launches.count; launch++) {
        if (launch->tactic != chosen->name) continue;
        launch->candidates = choices->names;
        launch->candidate_count = choices->candidates.count;
    }
}

/* ---- The schedule ---- */

static void fi__lower_join(fi__lowering *l, fi__value concat) {
    fi__home slice = *fi__destination(l, concat);
    int axis = concat->as.axis;
    slice.owns_padding &= axis != slice.inner;
    for (int i = 0; i < concat->input_count; i++) {
        fi__value piece = concat->inputs[i];
        const fi__home *home = fi__home_of(&l->homes, piece);
        if (!home || home->buffer != slice.buffer || home->offset != slice.offset) {
            fi__copy_into(l, piece, &slice);
            fi__launch *copy = &l->launches.items[l->launches.count - 1];
            copy->origin = fi__join_origins(l->job, copy->origin, concat->origin);
        }
        slice.offset += fi__dim(piece, axis) * slice.strides[axis];
    }
}

void fi__lower(fi__lowering *l) {
    const fi__schedule *s = l->schedule;
    l->g = s->graph;
    l->homes.job = l->job;
    FI__EACH (fi__group, group, s->groups) {
        fi__value last = group->stores.items[0];
        int first = l->launches.count;
        if (s->placements[last->id].is_joined) fi__lower_join(l, last);
        else if (last->primitive == FI__RECURRENCE) fi__lower_recurrence(l, last);
        else if (last->primitive == FI__ATTENTION) fi__lower_attention(l, last);
        else if (last->primitive == FI__SCAN) fi__lower_scan(l, last);
        else if (last->primitive == FI__SCATTER) fi__lower_scatter(l, last);
        else if (last->primitive == FI__ORDER) fi__lower_order(l, last);
        else if (last->primitive == FI__SUPPRESS) fi__lower_suppress(l, last);
        else if (!group->anchor) fi__lower_map(l, group, NULL);
        else if (group->anchor->primitive == FI__REDUCE) fi__lower_reduce(l, group);
        else fi__lower_matrix_work(l, group);
        /* A copy that only suits an operand to the tactic is part of the anchor's work. */
        for (; group->anchor && first < l->launches.count; first++)
            if (!l->launches.items[first].origin)
                l->launches.items[first].origin = group->anchor->origin;
        FI__EACH (fi__value, stored, group->stores) {
            const fi__home *home = fi__destination(l, *stored);
            const fi__origin *latest =
                l->launches.count ? l->launches.items[l->launches.count - 1].origin : NULL;
            if ((*stored)->is_weight)
                home->buffer->origin = fi__join_origins(l->job, home->buffer->origin, latest);
            fi__settle(&l->homes, *stored, home);
        }
    }
    FI__EACH (fi__output, output, s->graph->outputs) {
        if (s->placements[output->value->id].slot == output->slot || !fi__count(output->value))
            continue;
        fi__home home = fi__slot_home(l->job, output->value, output->slot);
        fi__copy_into(l, output->value, &home);
    }
}
#line 1 "src/tactics/map.c"
/* Elementwise kernels. Threads follow the order in which the result lies in memory. */


enum { FI__SHORTEST_CROSSING = 8 };

/* The axis of `value` along which the largest tensor that it reads is contiguous, or -1. */
static int fi__source_axis(fi__lowering *l, fi__value value) {
    if (value->is_weight) return -1; /* computed once, so not worth another kernel */
    fi__program *p = fi__program_create(&l->homes, 1);
    fi__coordinates place = fi__every_place(p, &value->shape);
    fi__expr largest = NULL;
    fi__evaluate(p, value, &place, NULL);
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->form == FI__LOAD &&
            (!largest || (*e)->home->buffer->bytes > largest->home->buffer->bytes))
            largest = *e;
    for (int axis = 0; largest && axis < fi__rank(value); axis++)
        if (fi__dim(value, axis) >= FI__SHORTEST_CROSSING &&
            fi__factor_of(fi__index_of(p, largest->operands[0]),
                          fi__index_value(p, place.at[axis])) == 1)
            return axis;
    return -1;
}

/* A transposition. Threads write a sector of `inner` and then go along `across`, so that a warp
   reads and writes whole sectors. */
static fi__coordinates fi__walk_across(fi__design *design, const fi__walk *plain, int across) {
    fi__program *p = design->program;
    int64_t length = plain->shape.dims[plain->inner], vectors = fi__ceil_div(length, p->lanes);
    int64_t together = vectors % 2 ? 1 : 2;
    fi__walk others = {plain->shape, plain->inner, 1, false};
    others.shape.dims[across] = 1;
    others.shape.dims[plain->inner] = vectors / together;
    design->items = fi__walk_length(&others) * plain->shape.dims[across] * together;
    fi__index item = fi__counter(p, "item", design->items, FI__BEFORE_ANCHOR, false), within, along;
    item = fi__divide(p, fi__divide(p, item, together, &within), plain->shape.dims[across], &along);
    fi__coordinates place = fi__walk_to(p, &others, item);
    fi__walk row = {fi__make_shape(p->job, 1, &length), 0, p->lanes, true};
    place.at[across] = along;
    place.at[plain->inner] =
        fi__walk_to(p, &row, fi__add_scaled(p, within, place.at[plain->inner], together)).at[0];
    return place;
}

/* `across` is the axis that is contiguous in the source, if it is known. */
static fi__design fi__begin_map(fi__lowering *l, const fi__shape *shape, const fi__home *order,
                                int across, fi__coordinates *place) {
    int lanes = shape->rank ? fi__lanes_for(order->type) : 1;
    fi__walk walk = {*shape, order->inner, lanes, fi__is_channels_last(shape->rank, order->inner)};
    fi__design design = FI__ZERO;
    design.program = fi__program_create(&l->homes, lanes);
    design.skeleton = FI__MAP_SKELETON;
    design.name = "map";
    if (across >= 0 && across != walk.inner && shape->dims[walk.inner] > 2 * lanes) {
        *place = fi__walk_across(&design, &walk, across);
        return design;
    }
    design.items = fi__walk_length(&walk);
    *place =
        fi__walk_to(design.program, &walk,
                    fi__counter(design.program, "item", design.items, FI__BEFORE_ANCHOR, false));
    return design;
}

static void fi__end_map(fi__lowering *l, fi__design *design) {
    fi__add_kernel(l, design, "map", fi__ceil_div(design->items, FI__BLOCK_THREADS));
}

void fi__store_group(fi__lowering *l, fi__program *p, const fi__group *group,
                     const fi__shape *shape, const fi__coordinates *place, fi__expr is_inside) {
    FI__EACH (fi__value, stored, group->stores) {
        if (fi__count(*stored) != fi__elements(shape)) continue;
        fi__coordinates own = fi__reshape_place(p, place, shape, &(*stored)->shape);
        fi__store(p, fi__destination(l, *stored), &own, fi__evaluate(p, *stored, &own, is_inside));
    }
}

void fi__lower_map(fi__lowering *l, const fi__group *group, const fi__home *sums) {
    fi__value leader = sums ? group->anchor : group->stores.items[0];
    fi__coordinates place;
    fi__design design = fi__begin_map(l, &leader->shape, sums ? sums : fi__destination(l, leader),
                                      sums ? -1 : fi__source_axis(l, leader), &place);
    if (sums) fi__bind_anchor(design.program, leader, fi__load(design.program, sums, &place, NULL));
    fi__store_group(l, design.program, group, &leader->shape, &place, NULL);
    fi__end_map(l, &design);
}

void fi__copy_into(fi__lowering *l, fi__value value, const fi__home *home) {
    fi__coordinates place;
    fi__design design = fi__begin_map(l, &value->shape, home, fi__source_axis(l, value), &place);
    fi__store(design.program, home, &place, fi__evaluate(design.program, value, &place, NULL));
    fi__end_map(l, &design);
}

fi__home fi__materialize(fi__lowering *l, fi__value value, fi_type type, int inner) {
    fi__home home = fi__new_home(l->job, value, type, inner);
    fi__copy_into(l, value, &home);
    if (value->is_weight) home.buffer->origin = l->launches.items[l->launches.count - 1].origin;
    return home;
}
#line 1 "src/tactics/mma.c"
/* The host's side of src/kernels/conv_mma.cuh. */




#include <math.h>

typedef struct fi__mma_variant {
    int rows, columns, warps_down, warps_across;
    int depth; /* vectors in a stage */
    int stages, occupancy;
} fi__mma_variant;

static fi__tile fi__mma_tile(const fi__mma_variant *v) {
    int threads = 32 * v->warps_down * v->warps_across;
    fi__tile tile = {
        v->rows, v->columns,   v->rows / v->warps_down,       v->columns / v->warps_across,
        threads, v->occupancy, v->rows * v->columns / threads};
    /* Fragments and the loader's state count as sums do. */
    tile.sum_registers += v->rows / v->warps_down / 4 + 4 * v->rows * v->depth / threads + 16;
    return tile;
}

static int fi__mma_shared_bytes(const fi__mma_variant *v) {
    return v->stages * (v->rows + v->columns) * v->depth * FI__VECTOR_BYTES;
}

static int64_t fi__mma_stage_count(const fi__planar_conv *conv, const fi__mma_variant *v) {
    return fi__ceil_div(conv->all_taps * fi__ceil_div(conv->channel_bytes, FI__VECTOR_BYTES),
                        v->depth);
}

static int64_t fi__mma_blocks(const fi__planar_conv *conv, const fi__mma_variant *v) {
    return fi__ceil_div(conv->pixels, v->rows) * fi__ceil_div(conv->outputs, v->columns);
}

static fi__value fi__mma_filter(fi__lowering *l, const fi__planar_conv *conv, int64_t depth) {
    int order[] = {0, 2, 1};
    fi__value by_tap = fi__transpose(l->g, fi__padded_filter(l, conv, FI__VECTOR_BYTES), order);
    int64_t elements = FI__VECTOR_BYTES / (int64_t)fi_type_size(conv->type);
    int64_t dims[] = {conv->outputs, conv->all_taps * fi__dim(by_tap, 2) / elements, elements};
    return fi__pad_to(l->g, fi__reshape_to(l->g, by_tap, 3, dims), 1, depth);
}

static void fi__build_mma(fi__lowering *l, const fi__group *group, const fi__candidate *candidate) {
    const fi__mma_variant *v = (const fi__mma_variant *)candidate->variant;
    fi__planar_conv conv;
    fi__as_planar_conv(l, group->anchor, &conv);
    fi__tile tile = fi__mma_tile(v);
    fi__planar_input input = fi__planar_input_of(l, &conv);
    int64_t stage_count = fi__mma_stage_count(&conv, v),
            tap_vectors = fi__ceil_div(conv.channel_bytes, FI__VECTOR_BYTES);

    fi__design d = fi__begin_tile(l, group, &conv, &tile, "conv_mma");
    fi__set(&d, "TILE_M", v->rows);
    fi__set(&d, "WARPS_M", v->warps_down);
    fi__set(&d, "WARPS_N", v->warps_across);
    fi__set(&d, "DEPTH", v->depth);
    fi__set(&d, "STAGES", v->stages);
    fi__pass_pointer(&d, "input", &input.home);
    fi__pass_long(&d, "pixel_bytes", input.stride_bytes[0]);
    fi__pass_long(&d, "row_bytes", input.stride_bytes[1]);
    fi__pass_long(&d, "image_bytes", input.stride_bytes[2]);
    fi__pass_int(&d, "input_width", conv.input[0]);
    fi__pass_int(&d, "input_height", conv.input[1]);
    fi__pass_int(&d, "dilation_x", conv.dilation[0]);
    fi__pass_int(&d, "dilation_y", conv.dilation[1]);

    fi__pass_int(&d, "stage_count", stage_count);
    fi__pass_int(&d, "tap_vectors", tap_vectors);
    fi__pass_divisor(&d, "by_tap_vectors", tap_vectors);
    fi__pass_tile(l, &d, &conv, &tile, fi__mma_filter(l, &conv, stage_count * v->depth));

    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, fi__mma_blocks(&conv, v));
    launch->threads[0] = (unsigned)tile.threads;
    launch->shared_bytes = (unsigned)fi__mma_shared_bytes(v);
    launch->origin = fi__join_origins(l->job, launch->origin, input.views);
}

static double fi__mma_microseconds(const fi__lowering *l, const fi__planar_conv *conv,
                                   const fi__mma_variant *v) {
    /* Cycles for one block's stage: the tensor cores, shared memory, and the least that it takes.
     */
    double bytes = v->depth * FI__VECTOR_BYTES, rows = v->rows, columns = v->columns;
    double multiplying = rows * columns * bytes / 2600;
    double reading = (rows * (v->warps_across + 2) + columns * (v->warps_down + 2)) * bytes / 110;
    double busy = fmax(multiplying, reading), latency = 250 + busy;
    double blocks = ceil((double)fi__mma_blocks(conv, v) / l->target->multiprocessors);
    double stages = (double)fi__mma_stage_count(conv, v), storing = rows * columns / 10;
    double cycles = fmax(blocks * (stages * busy + storing),
                         ceil(blocks / v->occupancy) * (stages * latency + storing + 1500));
    double moved =
        (double)conv->pixels *
        ((double)conv->channel_bytes + (double)conv->outputs * (double)fi_type_size(conv->type));
    return fmax(1.5 + cycles / 1700, fi__streaming_microseconds(l, moved));
}

void fi__propose_mma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    static const fi__mma_variant variants[] = {{128, 128, 2, 2, 4, 4, 2}, {256, 64, 4, 1, 4, 3, 2},
                                               {128, 64, 2, 2, 4, 4, 3},  {128, 32, 4, 1, 4, 4, 4},
                                               {256, 16, 4, 1, 4, 3, 3},  {64, 64, 2, 2, 8, 4, 3},
                                               {64, 32, 4, 1, 8, 4, 4},   {32, 32, 2, 2, 8, 6, 4}};
    fi__planar_conv conv;
    if (!fi__as_planar_conv(l, group->anchor, &conv)) return;
    for (const fi__mma_variant *v = variants; v < variants + FI__COUNT(variants); v++) {
        if (fi__mma_shared_bytes(v) > l->target->shared_bytes ||
            !fi__suits_groups(&conv, v->columns) ||
            (v->columns >= 2 * conv.outputs && v->columns > 32))
            continue;
        fi__propose(l, choices, fi__format(l->job, "mma.%dx%d", v->rows, v->columns),
                    fi__mma_microseconds(l, &conv, v) + fi__packing_microseconds(l, &conv),
                    fi__build_mma, v);
    }
}
#line 1 "src/tactics/order.c"
/* A merge sort that drops whatever falls behind the ranks that are wanted: one launch sorts tiles,
   and each further one merges runs. Its time does not depend on the data.

   The first K elements of a row lie in the K stretches of it whose leaders come first. So where K
   is a small part of a large input, only the leaders and then those stretches are sorted. */


enum {
    FI__ENTRIES_HELD = 8, /* by one thread */
    FI__LARGEST_SORTED_TILE = FI__ENTRIES_HELD * FI__BLOCK_THREADS,
    FI__MERGED_RUNS = 4,
    FI__SHORTEST_STRETCH_BITS = 2
};

typedef struct fi__sorter {
    fi__lowering *l;
    fi__value order;
    const fi__origin *origin;
    fi__home input;
    int64_t rows, length, wanted;
    fi_type key;
    bool is_wide;
} fi__sorter;

/* Sorted runs of `kept` entries, `total` in each row. A single run is only positions. */
typedef struct fi__sorted_runs {
    fi__home home;
    int64_t kept, total;
} fi__sorted_runs;

static int64_t fi__entry_bytes(const fi__sorter *s) {
    return s->is_wide || s->key == FI_U64 ? 16 : 8;
}

static fi__home fi__position_list(const fi__sorter *s, int64_t count) {
    return fi__scratch_home(s->l, s->order, s->rows * count * (int64_t)sizeof(int64_t));
}

/* What is left when every `span` of `count` entries become one run. */
static fi__sorted_runs fi__runs_after(const fi__sorter *s, int64_t count, int64_t span,
                                      const fi__home *result) {
    fi__sorted_runs runs = {*result, FI__MIN(s->wanted, span), 0};
    runs.total = count / span * runs.kept + FI__MIN(count % span, runs.kept);
    if (count > span)
        runs.home = fi__scratch_home(s->l, s->order, s->rows * runs.total * fi__entry_bytes(s));
    return runs;
}

/* ---- Arguments ---- */

static void fi__pass_position(fi__design *d, const char *name, int64_t value) {
    if (d->program->is_wide) fi__pass_long(d, name, value);
    else fi__pass_int(d, name, value);
}

static fi__design fi__order_design(const fi__sorter *s, const char *name) {
    fi__design d = fi__plain_design(s->l, name, s->origin);
    d.program->is_wide = s->is_wide;
    fi__set_type(&d, "Key", s->key);
    fi__set(&d, "THREADS", FI__BLOCK_THREADS);
    fi__pass_position(&d, "rows", s->rows);
    return d;
}

static void fi__pass_elements(fi__design *d, const fi__sorter *s) {
    fi__set_type(d, "Input", s->input.type);
    fi__pass_pointer(d, "input", &s->input);
    fi__pass_position(d, "length", s->length);
    fi__pass_position(d, "row_stride", s->input.strides[0]);
    fi__pass_position(d, "stride", s->input.strides[1]);
    fi__pass_int(d, "descends", s->order->as.descends);
}

static void fi__pass_runs(fi__design *d, const fi__sorted_runs *runs) {
    fi__pass_output(d, "output", &runs->home);
    fi__pass_position(d, "kept", runs->kept);
    fi__pass_position(d, "total", runs->total);
}

/* ---- Launches ---- */

static fi__launch *fi__add_order_teams(const fi__sorter *s, fi__design *d, const char *tactic,
                                       int64_t teams_in_row, int64_t members) {
    int64_t teams = FI__BLOCK_THREADS / members;
    fi__launch *launch =
        fi__add_kernel(s->l, d, tactic, fi__ceil_div(s->rows * teams_in_row, teams));
    launch->threads[0] = (unsigned)members;
    launch->threads[1] = (unsigned)teams;
    return launch;
}

static fi__home fi__find_leaders(const fi__sorter *s, int stretch_bits, int64_t stretches) {
    int64_t stretch = (int64_t)1 << stretch_bits;
    int64_t members = FI__MIN(fi__ceil_div(stretch, FI__ENTRIES_HELD), 32);
    fi__home leaders = fi__position_list(s, stretches);
    fi__design d = fi__order_design(s, "order_leaders");
    fi__pass_elements(&d, s);
    fi__pass_output(&d, "output", &leaders);
    fi__pass_position(&d, "stretches", stretches);
    fi__pass_int(&d, "stretch_bits", stretch_bits);
    fi__pass_int(&d, "steps", stretch / members);
    fi__add_order_teams(s, &d, "order.leaders", stretches, members);
    return leaders;
}

static fi__sorted_runs fi__merge_runs(const fi__sorter *s, const fi__sorted_runs *runs,
                                      const fi__home *result) {
    fi__sorted_runs merged = fi__runs_after(s, runs->total, runs->kept * FI__MERGED_RUNS, result);
    int64_t first_step = 1;
    while (2 * first_step <= runs->kept) first_step *= 2;
    fi__design d = fi__order_design(s, "order_merge");
    fi__set(&d, "WAYS", FI__MERGED_RUNS);
    fi__pass_pointer(&d, "input", &runs->home);
    fi__pass_position(&d, "count", runs->total);
    fi__pass_position(&d, "run_length", runs->kept);
    fi__pass_position(&d, "first_step", first_step);
    fi__pass_runs(&d, &merged);
    fi__add_kernel(s->l, &d, "order.merge", fi__ceil_div(s->rows * runs->total, FI__BLOCK_THREADS));
    return merged;
}

/* Sorts `count` elements of each row: with a `list`, the stretches around its positions. */
static void fi__sort_into(const fi__sorter *s, const fi__home *list, int stretch_bits,
                          int64_t count, const fi__home *result) {
    int64_t tile = FI__ENTRIES_HELD;
    while (tile < FI__MIN(count, (int64_t)FI__LARGEST_SORTED_TILE)) tile *= 2;
    fi__sorted_runs runs = fi__runs_after(s, count, tile, result);
    fi__design d = fi__order_design(s, "order_tiles");
    fi__set(&d, "HELD", FI__ENTRIES_HELD);
    fi__pass_elements(&d, s);
    fi__pass_pointer(&d, "list", list ? list : &s->input);
    fi__pass_int(&d, "is_listed", list != NULL);
    fi__pass_int(&d, "stretch_bits", stretch_bits);
    fi__pass_position(&d, "count", count);
    fi__pass_position(&d, "tiles", fi__ceil_div(count, tile));
    fi__pass_runs(&d, &runs);
    fi__add_order_teams(s, &d, "order.tiles", fi__ceil_div(count, tile), tile / FI__ENTRIES_HELD)
        ->shared_bytes = (unsigned)(FI__LARGEST_SORTED_TILE * fi__entry_bytes(s));
    while (runs.total > runs.kept) runs = fi__merge_runs(s, &runs, result);
}

static fi__sorter fi__make_sorter(fi__lowering *l, fi__value order) {
    fi__value x = order->inputs[0];
    fi__sorter s = FI__ZERO;
    s.l = l;
    s.order = order;
    if (!fi__find_alias(&l->homes, x, &s.input, &s.origin)) {
        s.input = fi__materialize(l, x, x->type, 1);
        s.origin = NULL;
    }
    s.origin = fi__join_origins(l->job, order->origin, s.origin);
    s.rows = fi__dim(x, 0);
    s.length = fi__dim(x, 1);
    s.wanted = fi__dim(order, 1);
    s.key = fi_type_size(s.input.type) == 8 ? FI_U64 : FI_U32;
    /* A merge adds up several positions. */
    int64_t stored = (int64_t)(s.input.buffer->bytes / fi_type_size(s.input.type));
    s.is_wide = FI__MAX(stored, fi__count(x)) > INT32_MAX / (2 * FI__MERGED_RUNS);
    return s;
}

void fi__lower_order(fi__lowering *l, fi__value order) {
    fi__sorter s = fi__make_sorter(l, order);
    /* Stretches of about sqrt(length / wanted) make the two sorts equally long. */
    int bits = 0;
    while (s.wanted << 2 * (bits + 1) <= s.length) bits++;
    bool fills_gpu =
        s.rows * s.length > (int64_t)l->target->multiprocessors * FI__LARGEST_SORTED_TILE;
    if (bits < FI__SHORTEST_STRETCH_BITS || !fills_gpu) {
        fi__sort_into(&s, NULL, 0, s.length, fi__destination(l, order));
        return;
    }
    int64_t stretches = fi__ceil_div(s.length, (int64_t)1 << bits);
    fi__home leaders = fi__find_leaders(&s, bits, stretches),
             best = fi__position_list(&s, s.wanted);
    fi__sort_into(&s, &leaders, 0, stretches, &best);
    fi__sort_into(&s, &best, bits, s.wanted << bits, fi__destination(l, order));
}
#line 1 "src/tactics/recurrence.c"
/* The host's side of src/kernels/recurrence.cuh. */


/* [directions, vectors along the hidden state, sums, lanes], so that a warp reads one stretch. */
static fi__home fi__pack_recurrent_weights(fi__lowering *l, fi__value weights, fi_type type) {
    static const int order[] = {0, 2, 1, 3};
    int64_t lanes = fi__lanes_for(type), vectors = fi__ceil_div(fi__dim(weights, 2), lanes);
    int64_t split[] = {fi__dim(weights, 0), fi__dim(weights, 1), vectors, lanes};
    fi__value padded = fi__pad_to(l->g, weights, 2, vectors * lanes);
    return fi__materialize(l, fi__transpose(l->g, fi__reshape_to(l->g, padded, 4, split), order),
                           type, 3);
}

void fi__lower_recurrence(fi__lowering *l, fi__value node) {
    static const char *const names[] = {"inputs", "weights", "bias", "first_state", "lengths"};
    const fi__home *output = fi__destination(l, node);
    int64_t units = fi__dim(node, 3), width = fi__dim(node->inputs[0], 3);
    int64_t threads = fi__round_up(width, 32);
    fi_type weight_type = fi__matrix_type(l, node);
    fi__design d = FI__ZERO;
    fi__program *p = d.program = fi__program_create(&l->homes, fi__lanes_for(weight_type));
    d.name = "recurrence";
    p->is_wide = true;
    p->origin = node->origin;
    for (int i = 0; i < FI__COUNT(names); i++) {
        fi__value x = node->inputs[i];
        fi__home home = i == 1 ? fi__pack_recurrent_weights(l, x, weight_type)
                               : fi__dense_operand(l, x, i ? x->type : FI_NO_TYPE, &p->origin);
        if (!i) fi__set_type(&d, "Input", home.type);
        fi__pass_pointer(&d, names[i], &home);
    }
    fi__set_type(&d, "Weight", weight_type);
    fi__set_type(&d, "Output", output->type);
    fi__set(&d, "GATES", width / units);
    fi__set(&d, "UNITS", units);
    fi__set(&d, "THREADS", threads);
    fi__pass_output(&d, "output", output);
    fi__pass_long(&d, "steps", fi__dim(node, 0) - 2);
    fi__pass_int(&d, "directions", fi__dim(node, 2));
    fi__pass_int(&d, "is_reversed", node->as.is_reversed);
    fi__launch *launch = fi__add_kernel(l, &d, "recurrence", fi__span(&node->shape, 1, 3));
    launch->threads[0] = (unsigned)threads;
    launch->shared_bytes = (unsigned)(3 * (size_t)threads * sizeof(float));
}
#line 1 "src/tactics/reduce.c"
/* Reductions, from pooling to norms. A team of threads shares each row, and lanes lie along
   whichever axis is contiguous in the input. A row that is gone over several times stays in
   registers if it fits, and is otherwise read again in each pass. */


enum {
    FI__LONGEST_UNROLLED = 49, /* a window of 7 by 7 */
    FI__ALWAYS_UNROLLED = 16,
    FI__WIDEST_WINDOW = 7,
    FI__THREADS_PER_MULTIPROCESSOR = 1024,
    FI__WARP_THREADS = 32,
    FI__LARGEST_BLOCK = 1024,
    FI__MOST_HELD_STEPS = 8,
    FI__MOST_HELD_ELEMENTS = FI__LONGEST_HELD_ROW / FI__LARGEST_BLOCK /* by one thread */
};

/* ---- Teams ---- */

static fi__loop fi__start_loop(fi__lowering *l, const fi__walk *items, int lanes, int64_t steps,
                               bool is_unrolled) {
    fi__loop loop = FI__ZERO;
    fi__program *p = loop.design.program = fi__program_create(&l->homes, lanes);
    loop.design.skeleton = FI__REDUCE_SKELETON;
    loop.design.name = "reduce";
    loop.design.items = fi__walk_length(items);
    loop.design.steps = steps;
    loop.design.is_unrolled = is_unrolled;
    loop.place = fi__walk_to(
        p, items, fi__counter(p, "team.item", loop.design.items, FI__BEFORE_ANCHOR, false));
    loop.step = fi__counter(p, "step", steps, FI__IN_LOOP, is_unrolled);
    return loop;
}

/* Few results need teams to fill the GPU, and only a lone thread can unroll its loop. */
static bool fi__unrolls(const fi__lowering *l, int64_t items, const fi__shape *steps) {
    for (int axis = 0; axis < steps->rank; axis++)
        if (steps->dims[axis] > FI__WIDEST_WINDOW) return false;
    bool has_many_items = items >= (int64_t)l->target->multiprocessors * FI__BLOCK_THREADS;
    return fi__elements(steps) <= (has_many_items ? FI__LONGEST_UNROLLED : FI__ALWAYS_UNROLLED);
}

fi__loop fi__begin_loop(fi__lowering *l, const fi__group *group, int inner, int lanes,
                        const fi__shape *steps) {
    const fi__shape *shape = &group->anchor->shape;
    if (shape->dims[inner] % lanes && !fi__is_channels_last(shape->rank, inner)) lanes = 1;
    fi__walk items = {*shape, inner, lanes, true};
    bool is_unrolled = fi__unrolls(l, fi__walk_length(&items), steps);
    return fi__start_loop(l, &items, lanes, fi__elements(steps), is_unrolled);
}

/* A power of two, that leaves each member at least about `steps_each`. */
static int fi__team_size(const fi__lowering *l, const fi__design *d, int64_t steps_each,
                         int64_t block) {
    int64_t wanted_threads = (int64_t)l->target->multiprocessors * FI__THREADS_PER_MULTIPROCESSOR;
    /* Neighbouring threads should read neighbouring memory: 8 vectors of it at least. */
    int64_t least = d->lanes_are_summed ? FI__MAX(FI__WARP_THREADS / d->program->lanes, 8) : 1;
    int64_t most = d->is_unrolled ? 1 : block / (d->lanes_are_summed ? 1 : FI__MIN(d->items, 8));
    int64_t size = 1;
    while (2 * size <= most && size < d->steps &&
           (size < least || (size * d->items < wanted_threads && steps_each * size < d->steps)))
        size *= 2;
    return (int)size;
}

static void fi__launch_teams(fi__lowering *l, const fi__group *group, fi__loop *loop, int team,
                             const char *tactic) {
    fi__design *d = &loop->design;
    fi__program *p = d->program;
    p->is_wanted = fi__named_value(p, "team.speaks", FI_BOOL, FI__BEFORE_ANCHOR, false);
    fi__store_group(l, p, group, &group->anchor->shape, &loop->place, NULL);
    d->most_threads = team > FI__BLOCK_THREADS ? FI__LARGEST_BLOCK : FI__BLOCK_THREADS;
    int teams = FI__MAX(FI__BLOCK_THREADS / team, 1);
    fi__launch *launch = fi__add_kernel(l, d, tactic, fi__ceil_div(d->items, teams));
    launch->threads[0] = (unsigned)(d->lanes_are_summed ? team : teams);
    launch->threads[1] = (unsigned)(d->lanes_are_summed ? teams : team);
    int exchanged = team == 1 ? 0 : team * teams * (d->lanes_are_summed ? 1 : p->lanes);
    launch->shared_bytes = (unsigned)((size_t)exchanged * sizeof(double));
}

void fi__end_loop(fi__lowering *l, const fi__group *group, fi__loop *loop, fi__expr term,
                  const char *tactic) {
    fi__program *p = loop->design.program;
    fi__bind_anchor(p, group->anchor,
                    fi__total(p, FI__ADD, group->anchor->type, term, FI__IN_LOOP, true));
    fi__launch_teams(l, group, loop, fi__team_size(l, &loop->design, 4, FI__BLOCK_THREADS), tactic);
}

/* ---- Rows ---- */

typedef struct fi__rows {
    fi__lowering *l;
    const fi__group *group;
    fi__loop loop;
    fi__walk steps;
} fi__rows;

static fi__coordinates fi__element_at(fi__rows *rows, fi__index step) {
    fi__coordinates place = fi__walk_to(rows->loop.design.program, &rows->steps, step);
    for (int axis = 0; axis < rows->steps.shape.rank; axis++)
        if (rows->steps.shape.dims[axis] == 1) place.at[axis] = rows->loop.place.at[axis];
    return place;
}

static void fi__store_elements(fi__rows *rows, const fi__coordinates *place, fi__expr is_inside) {
    fi__program *p = rows->loop.design.program;
    p->is_wanted = fi__both(
        p, fi__named_value(p, "team.is_real", FI_BOOL, FI__BEFORE_ANCHOR, false), is_inside);
    fi__store_group(rows->l, p, rows->group, &rows->group->anchor->inputs[0]->shape, place,
                    is_inside);
}

static fi__coordinates fi__element_in_loop(fi__rows *rows, fi__phase loop) {
    const fi__design *d = &rows->loop.design;
    return fi__element_at(rows, fi__counter(d->program, "step", d->steps, loop, d->is_unrolled));
}

/* Reductions share a loop unless one needs the total of another. */
static void fi__pass_over_rows(fi__rows *rows) {
    const fi__design *d = &rows->loop.design;
    fi__phase loop = FI__IN_LOOP;
    fi__coordinates place = fi__element_in_loop(rows, loop);
    for (int i = rows->group->reductions.count - 1; i >= 0; i--) {
        fi__value reduce = rows->group->reductions.items[i];
        if (fi__evaluate(d->program, reduce->inputs[0], &place, NULL)->phase > loop)
            place = fi__element_in_loop(rows, loop += 2);
        fi__expr term = fi__evaluate(d->program, reduce->inputs[0], &place, NULL);
        fi__bind_anchor(d->program, reduce,
                        fi__total(d->program, reduce->as.reduce.op, reduce->type, term, loop,
                                  !d->lanes_are_summed));
    }
    place = fi__element_in_loop(rows, loop + 2);
    fi__store_elements(rows, &place, NULL);
}

static void fi__hold_rows(fi__rows *rows, int team, int held) {
    const fi__design *d = &rows->loop.design;
    fi__program *p = d->program;
    fi__coordinates places[FI__MOST_HELD_STEPS];
    fi__expr is_inside[FI__MOST_HELD_STEPS];
    for (int step = 0; step < held; step++) {
        fi__index at = fi__offset_by(fi__counter(p, "team.member", team, FI__BEFORE_ANCHOR, false),
                                     (int64_t)step * team);
        places[step] = fi__element_at(rows, at);
        is_inside[step] = fi__inside(p, at, d->steps);
    }
    for (int i = rows->group->reductions.count - 1; i >= 0; i--) {
        fi__value reduce = rows->group->reductions.items[i];
        fi__op op = reduce->as.reduce.op;
        fi__expr identity = fi__immediate(p, reduce->type, fi__reduce_identity(op, reduce->type)),
                 own = NULL;
        for (int step = 0; step < held; step++) {
            fi__expr term = fi__evaluate(p, reduce->inputs[0], &places[step], is_inside[step]);
            term = fi__compute(p, FI__WHERE, reduce->type, is_inside[step], term, identity);
            own = own ? fi__compute(p, op, reduce->type, own, term, NULL) : term;
        }
        fi__bind_anchor(p, reduce, fi__total(p, op, reduce->type, own, 0, !d->lanes_are_summed));
    }
    for (int step = 0; step < held; step++)
        fi__store_elements(rows, &places[step], is_inside[step]);
}

static void fi__start_rows(fi__rows *rows) {
    fi__value anchor = rows->group->anchor, x = anchor->inputs[0];
    const fi__placement *source = &rows->l->schedule->placements[x->id];
    fi__walk steps = {x->shape, source->inner, 1, false};
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (!(anchor->as.reduce.axes >> axis & 1)) steps.shape.dims[axis] = 1;
    int lanes = fi__lanes_for(source->type);
    int64_t along = steps.shape.dims[source->inner];
    /* A window of a few steps is for one thread, even along the contiguous axis. */
    if (along == 1 || fi__unrolls(rows->l, fi__count(anchor), &steps.shape)) {
        rows->loop = fi__begin_loop(rows->l, rows->group, source->inner, along == 1 ? lanes : 1,
                                    &steps.shape);
    } else {
        fi__walk items = {anchor->shape, source->inner, 1, false};
        steps.lanes = along % lanes ? 1 : lanes;
        rows->loop = fi__start_loop(rows->l, &items, steps.lanes, fi__walk_length(&steps), false);
        rows->loop.design.lanes_are_summed = true;
    }
    rows->steps = steps;
}

void fi__lower_reduce(fi__lowering *l, const fi__group *group) {
    fi__rows rows = FI__ZERO;
    rows.l = l;
    rows.group = group;
    fi__start_rows(&rows);
    const fi__design *d = &rows.loop.design;
    bool is_one_pass = group->reductions.count == 1 &&
                       fi__count(group->stores.items[0]) == fi__count(group->anchor);
    int most_held = FI__MIN(FI__MOST_HELD_ELEMENTS / d->program->lanes, (int)FI__MOST_HELD_STEPS);
    bool is_held =
        !is_one_pass && d->lanes_are_summed && d->steps <= (int64_t)most_held * FI__LARGEST_BLOCK;
    int team =
        fi__team_size(l, d, is_held ? 1 : 4,
                      d->lanes_are_summed && !is_held ? FI__LARGEST_BLOCK : FI__BLOCK_THREADS);
    if (!is_held) {
        /* Short steps keep a row in the cache from one pass to the next. */
        while (!is_one_pass && d->lanes_are_summed && team < FI__LARGEST_BLOCK) team *= 2;
        fi__pass_over_rows(&rows);
    } else {
        while ((int64_t)team * most_held < d->steps) team *= 2;
        fi__hold_rows(&rows, team, (int)fi__ceil_div(d->steps, team));
    }
    fi__launch_teams(l, group, &rows.loop, team, "reduce");
}
#line 1 "src/tactics/scan.c"
/* The host's side of src/kernels/scan.cuh. */


#include <math.h>

/* How the work is dealt out to teams. */
typedef struct fi__scan_shape {
    int64_t rows, length, width;
    int lanes, depth;      /* a thread loads `depth` vectors at once */
    int across, members;   /* a team's threads across the width, and down the length */
    int64_t strips;        /* teams across the width */
    int64_t steps, chunks; /* down the length */
} fi__scan_shape;

static int64_t fi__scan_blocks(const fi__scan_shape *s) {
    return fi__ceil_div(s->rows * s->chunks * s->strips * s->across * s->members,
                        FI__BLOCK_THREADS);
}

static int64_t fi__scan_tiles(const fi__scan_shape *s) {
    return fi__ceil_div(s->steps, (int64_t)s->members * s->depth);
}

static fi__scan_shape fi__shape_scan(const fi__lowering *l, fi__value scan, fi_type type) {
    const int widest_team = 8; /* vectors, which make a cache line */
    const int64_t processors = l->target->multiprocessors;
    fi__scan_shape s = FI__ZERO;
    s.rows = fi__span(&scan->shape, 0, scan->as.scan.axis);
    s.steps = s.length = fi__dim(scan, scan->as.scan.axis);
    s.width = fi__span(&scan->shape, scan->as.scan.axis + 1, fi__rank(scan));
    s.lanes = fi__lanes_for(type);
    s.depth = fi_type_size(type) == 4 ? 4 : 2;
    s.chunks = s.across = s.members = 1;
    /* A row may start in the last lane of a vector. */
    if (s.width == 1)
        s.steps = fi__ceil_div(s.length + (s.length % s.lanes ? s.lanes - 1 : 0), s.lanes);
    while (s.across < widest_team && (int64_t)s.across * s.lanes < s.width) s.across *= 2;
    s.strips = fi__ceil_div(s.width, (int64_t)s.across * s.lanes);
    /* Teams grow until a warp reads one stretch of memory, and then until the GPU is full. */
    while (s.across * s.members < FI__BLOCK_THREADS && fi__scan_tiles(&s) > 1 &&
           ((s.strips == 1 && s.across * s.members < 32) || fi__scan_blocks(&s) < 8 * processors))
        s.members *= 2;
    /* Chunks cost a second read and a launch. Their totals must stay small beside one chunk. */
    if (fi__scan_blocks(&s) < 2 * processors && fi__scan_tiles(&s) > 4) {
        int64_t most =
            FI__MIN(16 * processors / fi__scan_blocks(&s), (int64_t)sqrt((double)s.length / 4));
        s.chunks = fi__ceil_div(fi__scan_tiles(&s), fi__ceil_div(fi__scan_tiles(&s), most));
    }
    return s;
}

/* Integers wrap, so they are summed as unsigned. */
static fi_type fi__scan_sum_type(fi_type type, bool is_long) {
    bool is_wide = fi_type_size(type) == 8;
    if (fi__is_float(type)) return is_wide || is_long ? FI_F64 : FI_F32;
    return is_wide ? FI_U64 : FI_U32;
}

void fi__lower_scan(fi__lowering *l, fi__value scan) {
    fi__value x = scan->inputs[0];
    const fi__origin *origin = scan->origin;
    fi__home input = fi__dense_operand(l, x, FI_NO_TYPE, &origin);
    const fi__home *output = fi__destination(l, scan);
    fi__scan_shape s = fi__shape_scan(l, scan, input.type);
    /* The product of a stretch may overflow float32 although no running product does. */
    bool multiplies = scan->as.scan.op == FI__MUL;
    fi_type sum = fi__scan_sum_type(x->type, multiplies), carry = fi__scan_sum_type(x->type, true);
    fi__home totals =
        fi__scratch_home(l, scan, s.rows * s.chunks * s.width * (int64_t)fi_type_size(carry));

    for (int only_totals = s.chunks > 1; only_totals >= 0; only_totals--) {
        fi__design d = FI__ZERO;
        d.name = "scan";
        d.program = fi__program_create(&l->homes, s.lanes);
        d.program->is_wide = true;
        d.program->origin = origin;
        fi__set_type(&d, "Input", input.type);
        fi__set_type(&d, "Output", output->type);
        fi__set_type(&d, "Sum", sum);
        fi__set_type(&d, "Carry", carry);
        fi__set(&d, "THREADS", FI__BLOCK_THREADS);
        fi__set(&d, "DEPTH", s.depth);
        fi__set(&d, "IS_CONTIGUOUS", s.width == 1);
        fi__set(&d, "MULTIPLIES", multiplies);
        fi__set(&d, "ONLY_TOTALS", only_totals);
        fi__pass_pointer(&d, "input", &input);
        /* A launch names only the buffers that it uses, so that no other takes up memory. */
        fi__pass_output(&d, "output", only_totals ? &totals : output);
        fi__pass_pointer(&d, "totals", s.chunks > 1 ? &totals : &input);
        fi__pass_long(&d, "rows", s.rows);
        fi__pass_long(&d, "length", s.length);
        fi__pass_long(&d, "width", s.width);
        fi__pass_long(&d, "strips", s.strips);
        fi__pass_long(&d, "chunks", s.chunks);
        fi__pass_long(&d, "chunk_steps",
                      fi__ceil_div(fi__scan_tiles(&s), s.chunks) * s.members * s.depth);
        fi__pass_int(&d, "members", s.members);
        fi__launch *launch =
            fi__add_kernel(l, &d, only_totals ? "scan.totals" : "scan", fi__scan_blocks(&s));
        launch->threads[0] = (unsigned)s.across;
        launch->threads[1] = (unsigned)(FI__BLOCK_THREADS / s.across);
        launch->shared_bytes = (unsigned)((size_t)(FI__BLOCK_THREADS * s.depth) *
                                          (s.width == 1 ? 1 : (size_t)s.lanes) * fi_type_size(sum));
    }
}
#line 1 "src/tactics/scatter.c"
/* A copy of the data, and then an elementwise kernel whose stores go where the indices say. */


static void fi__scatter_into(fi__lowering *l, fi__value scatter, const fi__home *home) {
    fi__value updates = scatter->inputs[2];
    fi__copy_into(l, scatter->inputs[0], home);
    fi__launch *copy = &l->launches.items[l->launches.count - 1];
    copy->origin = fi__join_origins(l->job, copy->origin, scatter->origin);

    /* Lanes pay only if they share a row, and so an index. Atomics take one element. */
    int lanes = fi__lanes_for(home->type);
    if (fi__dim(updates, 1) % lanes || scatter->as.op != FI__REPLACE) lanes = 1;
    fi__walk walk = {updates->shape, 1, lanes, false};
    fi__design d = FI__ZERO;
    fi__program *p = d.program = fi__program_create(&l->homes, lanes);
    p->origin = scatter->origin;
    d.skeleton = FI__MAP_SKELETON;
    d.name = "scatter";
    d.store_op = scatter->as.op;
    d.items = fi__walk_length(&walk);
    fi__coordinates row = FI__ZERO,
                    place = fi__walk_to(p, &walk,
                                        fi__counter(p, "item", d.items, FI__BEFORE_ANCHOR, false));
    fi__expr update = fi__evaluate(p, updates, &place, NULL);
    row.at[0] = place.at[0];
    place.at[0] = fi__evaluate_index(p, scatter, &row, fi__dim(scatter, 0), NULL);
    fi__store(p, home, &place, update);
    fi__add_kernel(l, &d, "scatter", fi__ceil_div(d.items, FI__BLOCK_THREADS));
}

void fi__lower_scatter(fi__lowering *l, fi__value scatter) {
    const fi__home *home = fi__destination(l, scatter);
    if (scatter->as.op == FI__REPLACE || fi_type_size(home->type) >= sizeof(int32_t)) {
        fi__scatter_into(l, scatter, home);
        return;
    }
    /* Atomics work on whole words, and a sum of halves should be rounded only once. */
    fi__home wide = fi__new_home(l->job, scatter, fi__is_float(home->type) ? FI_F32 : FI_I32, 1);
    fi__scatter_into(l, scatter, &wide);
    fi__settle(&l->homes, scatter, &wide);
    fi__copy_into(l, scatter, home);
    l->launches.items[l->launches.count - 1].origin = scatter->origin;
}
#line 1 "src/tactics/suppress.c"
/* Non-maximum suppression, a panel of candidates at a time. The whole GPU finds the overlaps of a
   panel, and then a block for each row sweeps through it. Memory is that of one panel's matrix, and
   a row that has run out of candidates or of room costs nothing further. */


enum {
    FI__SWEEP_THREADS = 1024,
    FI__MOST_PANELS = 32,
    FI__MOST_BOXES = FI__MOST_PANELS << 18 /* a panel's bits must fit in shared memory */
};

typedef struct fi__suppressor {
    fi__lowering *l;
    fi__value node;
    const fi__origin *origin;
    int64_t rows, length, panel;
    fi__home inputs[FI__SUPPRESS_INPUTS], triangle, is_covered, kept_counts;
} fi__suppressor;

static fi__design fi__panel_design(const fi__suppressor *s, const char *name, int64_t first) {
    fi__design d = fi__plain_design(s->l, name, s->origin);
    fi__pass_pointer(&d, "order", &s->inputs[FI__CANDIDATES]);
    fi__pass_pointer(&d, "counts", &s->inputs[FI__CANDIDATE_COUNT]);
    fi__pass_output(&d, "kept", fi__destination(s->l, s->node));
    fi__pass_output(&d, "kept_counts", &s->kept_counts);
    fi__pass_output(&d, "triangle", &s->triangle);
    fi__pass_output(&d, "is_covered", &s->is_covered);
    fi__pass_int(&d, "length", s->length);
    fi__pass_int(&d, "most", fi__dim(s->node, 1));
    fi__pass_int(&d, "panel", s->panel);
    fi__pass_int(&d, "first", first);
    return d;
}

static void fi__find_overlaps(const fi__suppressor *s, int64_t first) {
    int64_t words = s->rows * s->panel / 32;
    int64_t blocks_each = fi__ceil_div(4 * (int64_t)s->l->target->multiprocessors, words);
    fi__design d = fi__panel_design(s, "suppress_overlaps", first);
    fi__set(&d, "THREADS", FI__BLOCK_THREADS);
    fi__pass_pointer(&d, "boxes", &s->inputs[FI__BOXES]);
    fi__pass_pointer(&d, "most_overlap", &s->inputs[FI__MOST_OVERLAP]);
    fi__pass_long(&d, "rows_in_batch", s->rows / fi__dim(s->node->inputs[FI__BOXES], 0));
    fi__pass_int(&d, "sharers", blocks_each * FI__BLOCK_THREADS / 32);
    fi__add_kernel(s->l, &d, "suppress.overlaps", words * blocks_each);
}

static void fi__sweep_panel(const fi__suppressor *s, int64_t first) {
    fi__design d = fi__panel_design(s, "suppress_sweep", first);
    fi__set(&d, "THREADS", FI__SWEEP_THREADS);
    fi__launch *launch = fi__add_kernel(s->l, &d, "suppress.sweep", s->rows);
    launch->threads[0] = FI__SWEEP_THREADS;
    launch->shared_bytes = (unsigned)(s->panel / 8);
}

void fi__lower_suppress(fi__lowering *l, fi__value suppress) {
    fi__suppressor s = FI__ZERO;
    s.l = l;
    s.node = suppress;
    s.origin = suppress->origin;
    s.rows = fi__dim(suppress, 0);
    s.length = fi__dim(suppress->inputs[FI__BOXES], 1);
    if (s.length > FI__MOST_BOXES)
        fi__fail(l->job, FI_ERROR_UNSUPPORTED,
                 "suppression among more than %d boxes is not supported", FI__MOST_BOXES);
    s.panel = FI__MIN(fi__round_up(fi__ceil_div(s.length, FI__MOST_PANELS), FI__SWEEP_THREADS),
                      fi__round_up(s.length, 32));
    for (int i = 0; i < FI__SUPPRESS_INPUTS; i++) {
        fi__value input = suppress->inputs[i];
        s.inputs[i] = fi__dense_operand(l, input, input->type, &s.origin);
    }
    s.triangle = fi__scratch_home(l, suppress, s.rows * s.panel * (s.panel / 8));
    s.is_covered = fi__scratch_home(l, suppress, s.rows * s.panel);
    s.kept_counts = fi__scratch_home(l, suppress, s.rows * (int64_t)sizeof(int32_t));
    for (int64_t first = 0; first < s.length; first += s.panel) {
        fi__find_overlaps(&s, first);
        fi__sweep_panel(&s, first);
    }
}
#line 1 "src/tactics/tile.c"


enum { FI__GROUP_MULTIPLE = 16 }; /* channels: a step in 16 bits, and the narrowest tile */

/* [batch and planes, groups and taps in depth and channels, height, width] */
static void fi__stack_planes(fi__graph *g, fi__value anchor, fi__planar_conv *conv) {
    const fi__conv_rule *rule = &anchor->as.conv;
    const fi__conv_rule in_depth = {
        {rule->stride[0], 1}, {rule->dilation[0], 1}, {rule->pad[0]}, 1, false};
    const int64_t *x = conv->x->shape.dims, *filter = conv->filter->shape.dims;
    int64_t planes = fi__dim(anchor, 2), groups = rule->groups, area = x[3] * x[4];
    int64_t flat[] = {x[0], x[1], x[2], area}, extents[] = {planes, area}, taps[] = {filter[2], 1};
    int64_t split[] = {x[0], groups, filter[1], planes, area, filter[2]};
    int64_t images[] = {x[0] * planes, x[1] * filter[2], x[3], x[4]};
    int64_t stacked[] = {filter[0], filter[2] * filter[1], filter[3], filter[4]};
    int order[] = {0, 3, 1, 5, 2, 4}, filter_order[] = {0, 2, 1, 3, 4};

    fi__value windows = fi__windows(g, fi__reshape_to(g, conv->x, 4, flat), &in_depth, extents,
                                    taps, fi__scalar(g, anchor->type, 0));
    conv->x =
        fi__reshape_to(g, fi__transpose(g, fi__reshape_to(g, windows, 6, split), order), 4, images);
    conv->filter = fi__reshape_to(g, fi__transpose(g, conv->filter, filter_order), 4, stacked);
}

/* Joins neighbouring groups until they fill whole steps and tiles, with zeros between them. */
static void fi__widen_groups(fi__graph *g, fi__planar_conv *conv) {
    fi__shape shape = conv->filter->shape;
    int64_t inputs = shape.dims[1], outputs = shape.dims[0] / conv->groups, joined = 1;
    while (joined < conv->groups &&
           (conv->groups % joined || joined * inputs % FI__GROUP_MULTIPLE ||
            joined * outputs % FI__GROUP_MULTIPLE || joined * outputs < 2 * FI__GROUP_MULTIPLE))
        joined++;
    conv->groups /= joined;
    if (joined == 1) return;
    /* Not an iota, which would make the filter no weight. */
    int64_t *positions = FI__NEW(g->job, int64_t, joined);
    for (int64_t i = 0; i < joined; i++) positions[i] = i;
    fi__shape list = fi__make_shape(g->job, 1, &joined);
    fi__value group = fi__literal(g, FI_I64, &list, positions);
    fi__value is_own =
        fi__binary(g, FI__EQUAL, fi__along(g, group, 1, 6), fi__along(g, group, 3, 6));
    int64_t apart[] = {conv->groups, joined, outputs, 1, inputs, fi__span(&shape, 2, shape.rank)};
    shape.dims[1] *= joined;
    conv->filter = fi__reshape(g,
                               fi__where(g, is_own, fi__reshape_to(g, conv->filter, 6, apart),
                                         fi__scalar(g, conv->filter->type, 0)),
                               &shape);
}

bool fi__as_planar_conv(const fi__lowering *l, fi__value anchor, fi__planar_conv *conv) {
    static const fi__conv_rule pointwise = {{1}, {1}, {0}, 1, false};
    static const int channels_second[] = {0, 2, 1}, outputs_first[] = {2, 1, 0};
    bool is_conv = anchor->primitive == FI__CONV;
    const fi__conv_rule *rule = is_conv ? &anchor->as.conv : &pointwise;
    bool is_depthwise = rule->groups > 1 && fi__dim(anchor->inputs[1], 1) == 1;
    if (anchor->is_weight || rule->transposed || is_depthwise ||
        (!is_conv && fi__dim(anchor, 0) > 1))
        return false;
    conv->x = is_conv ? anchor->inputs[0] : fi__transpose(l->g, anchor->inputs[0], channels_second);
    conv->filter =
        is_conv ? anchor->inputs[1] : fi__transpose(l->g, anchor->inputs[1], outputs_first);
    conv->groups = rule->groups;
    conv->is_volume = fi__rank(anchor) == 5;
    if (conv->is_volume) fi__stack_planes(l->g, anchor, conv);
    fi__widen_groups(l->g, conv);
    fi__value x = conv->x, filter = conv->filter;
    conv->type = fi__matrix_type(l, anchor);
    conv->batch = fi__dim(x, 0);
    conv->channels = fi__dim(filter, 1);
    conv->outputs = fi__dim(filter, 0);
    conv->pixels = fi__count(anchor) / FI__MAX(conv->outputs, 1);
    conv->all_taps = fi__span(&filter->shape, 2, fi__rank(filter));
    conv->channel_bytes = conv->channels * (int64_t)fi_type_size(conv->type);
    int64_t largest = FI__MAX(conv->pixels, conv->channel_bytes * conv->all_taps);
    for (int i = 0; i < 2; i++) {
        int axis = fi__rank(x) - 1 - i, in_rule = fi__rank(anchor) - 3 - i;
        bool exists = axis >= 2;
        conv->input[i] = exists ? fi__dim(x, axis) : 1;
        conv->result[i] = exists ? fi__dim(is_conv ? anchor : x, 2 + in_rule) : 1;
        conv->taps[i] = exists ? fi__dim(filter, axis) : 1;
        conv->stride[i] = exists ? rule->stride[in_rule] : 1;
        conv->dilation[i] = exists && conv->taps[i] > 1 ? rule->dilation[in_rule] : 1;
        conv->pad[i] = exists ? rule->pad[in_rule] : 0;
        largest = FI__MAX(largest, conv->input[i] + conv->result[i] * conv->stride[i] +
                                       conv->taps[i] * conv->dilation[i]);
    }
    bool has_tensor_cores = fi__is_half(conv->type) ||
                            (conv->type == FI_F32 && l->schedule->precision != FI_PRECISION_EXACT);
    /* The kernels count pixels, tiles and depth in 32 bits. */
    return has_tensor_cores && l->target->capability >= 80 && largest < (1 << 30) &&
           fi__count(anchor) < (int64_t)1 << 38;
}

static bool fi__is_channels_aligned(const fi__home *home, fi__value x) {
    int64_t size = (int64_t)fi_type_size(home->type);
    for (int axis = 0; axis < fi__rank(x); axis++) {
        int64_t stride = home->strides[axis];
        if (fi__dim(x, axis) > 1 &&
            (axis == 1 ? stride != 1 : stride <= 0 || stride * size % FI__VECTOR_BYTES))
            return false;
    }
    return home->offset * size % FI__VECTOR_BYTES == 0;
}

fi__planar_input fi__planar_input_of(fi__lowering *l, const fi__planar_conv *conv) {
    fi__value x = conv->x;
    fi__planar_input input = FI__ZERO;
    if (!fi__find_alias(&l->homes, x, &input.home, &input.views) || input.home.type != conv->type ||
        !fi__is_channels_aligned(&input.home, x)) {
        input.home = fi__materialize(l, x, conv->type, 1);
        input.views = NULL;
    }
    /* An axis of size 1 has no stride of its own, but the copy engine wants a sensible one. */
    int axes[] = {fi__rank(x) - 1, fi__rank(x) - 2, 0};
    int64_t sizes[] = {conv->input[0], conv->input[1], conv->batch},
            dense = fi__round_up(conv->groups * conv->channel_bytes, FI__VECTOR_BYTES);
    for (int i = 0; i < 3; i++) {
        input.stride_bytes[i] =
            sizes[i] > 1 ? input.home.strides[axes[i]] * (int64_t)fi_type_size(conv->type) : dense;
        dense = input.stride_bytes[i] * sizes[i];
    }
    return input;
}

fi__value fi__padded_filter(fi__lowering *l, const fi__planar_conv *conv, int64_t bytes) {
    int64_t dims[] = {conv->outputs, conv->channels, conv->all_taps};
    fi__value filter = fi__reshape_to(l->g, conv->filter, 3, dims);
    if (conv->type == FI_F32) filter = fi__unary(l->g, FI__ROUND_TF32, filter);
    return fi__pad_to(l->g, filter, 1,
                      fi__round_up(conv->channel_bytes, bytes) / (int64_t)fi_type_size(conv->type));
}

double fi__packing_microseconds(const fi__lowering *l, const fi__planar_conv *conv) {
    double filter = fi__streaming_microseconds(l, 4.0 * (double)fi__bytes(conv->filter));
    double input = fi__streaming_microseconds(l, (double)fi__bytes(conv->x));
    return (conv->filter->is_weight ? 0 : filter) + (conv->is_volume ? input : 0);
}

int fi__spare_registers(const fi__tile *tile) {
    /* Each quarter of a multiprocessor has 512 registers for each lane, to share among its warps.
     */
    int warps = (int)fi__ceil_div(tile->threads / 32 * (int64_t)tile->occupancy, 4);
    return FI__MIN(512 / warps / 8 * 8, 248) - tile->sum_registers - FI__REGISTERS_BESIDE_SUMS;
}

/* Those that functions such as erf need, as the compiler interleaves their lanes. */
static int fi__library_registers(const fi__program *p) {
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->form == FI__COMPUTE && (*e)->op >= FI__EXP && (*e)->op <= FI__ERF)
            return 3 * p->lanes;
    return 0;
}

/* Rows that allow no wide store are best written two channels to a thread, side by side. */
static int fi__tile_lanes(fi__lowering *l, const fi__group *group, const fi__planar_conv *conv,
                          const fi__tile *tile) {
    bool is_ragged = group->anchor->primitive == FI__MATMUL &&
                     conv->outputs % FI__CHANNEL_ALIGNMENT &&
                     !fi__destination(l, group->stores.items[0])->owns_padding;
    return is_ragged ? 2 : FI__MIN(tile->warp_columns / 4, 8);
}

fi__design fi__begin_tile(fi__lowering *l, const fi__group *group, const fi__planar_conv *conv,
                          const fi__tile *tile, const char *name) {
    fi__value anchor = group->anchor;
    fi__design design = FI__ZERO;
    fi__program *p = design.program =
        fi__program_create(&l->homes, fi__tile_lanes(l, group, conv, tile));
    design.skeleton = FI__EPILOGUE_SKELETON;
    design.name = name;
    fi__set_type(&design, "Element", conv->type);

    fi__walk channels = {fi__make_shape(l->job, 1, &conv->outputs), 0, p->lanes, true};
    fi__index vector =
        fi__counter(p, "at.vector", fi__walk_length(&channels), FI__BEFORE_ANCHOR, false);
    fi__coordinates place = FI__ZERO;
    place.at[0] = fi__counter(p, "at.n", conv->batch, FI__BEFORE_ANCHOR, false);
    if (conv->is_volume) place.at[0] = fi__divide(p, place.at[0], fi__dim(anchor, 2), &place.at[2]);
    place.at[2 + conv->is_volume] =
        fi__counter(p, "at.y", conv->result[1], FI__BEFORE_ANCHOR, false);
    bool is_conv = anchor->primitive == FI__CONV;
    place.at[is_conv ? fi__rank(anchor) - 1 : 1] =
        fi__counter(p, "at.x", conv->result[0], FI__BEFORE_ANCHOR, false);
    place.at[is_conv ? 1 : 2] = fi__walk_to(p, &channels, vector).at[0];
    p->is_wanted = fi__named_value(p, "at.is_wanted", FI_BOOL, FI__BEFORE_ANCHOR, false);
    fi__bind_anchor(p, anchor,
                    fi__named_value(p, "total[l]", anchor->type, FI__AFTER_ANCHOR, true));
    fi__store_group(l, p, group, &anchor->shape, &place, NULL);

    int pixels = tile->warp_rows / 8;
    int registers = FI__MAX(fi__fetched_registers(p, pixels), 1);
    int ahead =
        FI__MAX((fi__spare_registers(tile) - fi__library_registers(p)) * pixels / registers, 1);
    fi__set(&design, "FETCH_AHEAD", FI__MIN(ahead, pixels * tile->warp_columns / (4 * p->lanes)));
    fi__set(&design, "FILLS_SLICES", conv->outputs % tile->columns == 0);
    fi__set(&design, "HAS_GROUPS", conv->groups > 1);
    fi__set(&design, "OCCUPANCY", tile->occupancy);
    fi__set(&design, "TILE_N", tile->columns);
    fi__set(&design, "TAPS_X", conv->taps[0]);
    fi__set(&design, "TAPS", conv->all_taps);
    return design;
}

/* The tensor cores give a thread two neighbouring columns out of every eight. Channels are dealt
   to the columns so that those are consecutive channels, which it can store at once. */
static fi__value fi__deal_channels(fi__graph *g, fi__value filter, const fi__tile *tile,
                                   int64_t lanes) {
    int64_t slices = fi__ceil_div(fi__dim(filter, 0), tile->columns);
    int64_t split[] = {slices,
                       tile->columns / (4 * lanes),
                       4,
                       lanes / 2,
                       2,
                       fi__dim(filter, 1),
                       fi__dim(filter, 2)};
    int order[] = {0, 5, 1, 3, 2, 4, 6};
    return fi__transpose(
        g, fi__reshape_to(g, fi__pad_to(g, filter, 0, slices * tile->columns), 7, split), order);
}

void fi__pass_tile(fi__lowering *l, fi__design *design, const fi__planar_conv *conv,
                   const fi__tile *tile, fi__value filter) {
    static const char *const names[][2] = {{"width", "height"},
                                           {"by_width", "by_height"},
                                           {"stride_x", "stride_y"},
                                           {"pad_x", "pad_y"}};
    fi__program *p = design->program;
    fi__value dealt = fi__deal_channels(l->g, filter, tile, p->lanes);
    fi__home packed = fi__materialize(l, dealt, conv->type, fi__rank(dealt) - 1);
    p->origin = fi__join_origins(l->job, p->origin, packed.buffer->origin);
    fi__pass_pointer(design, "filter", &packed);
    fi__pass_int(design, "pixels", conv->pixels);
    fi__pass_int(design, "vectors", fi__ceil_div(conv->outputs, p->lanes));
    fi__pass_int(design, "slices", fi__dim(dealt, 0));
    fi__pass_divisor(design, "by_slices", fi__dim(dealt, 0));
    fi__pass_divisor(design, "by_group_slices", fi__dim(dealt, 0) / conv->groups);
    fi__pass_int(design, "channel_bytes", conv->channel_bytes);
    for (int i = 0; i < 2; i++) {
        fi__pass_int(design, names[0][i], conv->result[i]);
        fi__pass_divisor(design, names[1][i], conv->result[i]);
        fi__pass_int(design, names[2][i], conv->stride[i]);
        fi__pass_int(design, names[3][i], conv->pad[i]);
    }
}
#line 1 "src/tactics/wgmma.c"
/* The host's side of src/kernels/conv_wgmma.cuh. */




#include <math.h>

/* In one ring. Two rings' barriers fit in the reserve. */
#define FI__MOST_STAGES 30

enum {
    FI__RESERVED_BYTES = 2048,      /* to align the stages, and for their barriers */
    FI__SYSTEM_SHARED_BYTES = 1024, /* what each block costs beyond what it asks for */
    FI__MOST_UNROLLED_PRODUCTS = 100,
    FI__LARGEST_BOX = 256
};

typedef struct fi__wgmma_variant {
    bool has_halo;
    int groups, blocks, columns, occupancy, row_bytes;

    /* What follows from those and the convolution. */
    bool is_line, filter_stays;
    int64_t box[2], tiles_along[2], tiles, grid;
    int64_t chunks, last_steps, stage_taps;
    int64_t pixel_pitch, filter_bytes, pixel_stages, filter_stages;
} fi__wgmma_variant;

static int fi__wgmma_rows(const fi__wgmma_variant *v) { return 64 * v->groups * v->blocks; }

static fi__tile fi__wgmma_tile(const fi__wgmma_variant *v) {
    fi__tile tile = {fi__wgmma_rows(v),
                     v->columns,
                     16 * v->blocks,
                     v->columns,
                     128 * v->groups + 64,
                     v->occupancy,
                     v->blocks * v->columns / 2};
    return tile;
}

/* The last window's corner, from the input's last pixel. */
static int64_t fi__last_corner(const fi__planar_conv *conv, int i) {
    return (conv->result[i] - 1) * conv->stride[i] - conv->pad[i] - (conv->input[i] - 1);
}

/* Cuts the result into tiles. False if the copy engine cannot load them. */
static bool fi__cut_tiles(const fi__planar_conv *conv, fi__wgmma_variant *v) {
    v->is_line = conv->result[1] == 1 && conv->taps[1] == 1;
    int64_t width = v->is_line ? fi__wgmma_rows(v) : 8 * v->blocks,
            sides[] = {width, fi__wgmma_rows(v) / width};
    for (int i = 0; i < 2; i++) {
        int64_t reach = (conv->taps[i] - 1) * conv->dilation[i], last = fi__last_corner(conv, i);
        v->box[i] = sides[i] + reach;
        v->tiles_along[i] = fi__ceil_div(conv->result[i], sides[i]);
        bool fits = v->has_halo ? conv->stride[i] == 1 && v->box[i] <= FI__LARGEST_BOX
                                : conv->stride[i] <= 8 && reach < 256 && conv->pad[i] <= 128 &&
                                      last >= -128 && last < 128;
        if (!fits) return false;
    }
    int64_t pixel_tiles = v->has_halo ? conv->batch * v->tiles_along[0] * v->tiles_along[1]
                                      : fi__ceil_div(conv->pixels, fi__wgmma_rows(v));
    v->tiles = pixel_tiles * fi__ceil_div(conv->outputs, v->columns);
    return v->tiles < (1 << 30);
}

static void fi__size_stages(fi__wgmma_variant *v, int64_t stage_taps) {
    v->stage_taps = stage_taps;
    v->filter_bytes = stage_taps * v->columns * v->row_bytes;
    v->pixel_pitch = fi__round_up(
        (v->has_halo ? v->box[0] * v->box[1] : stage_taps * fi__wgmma_rows(v)) * v->row_bytes,
        1024);
}

/* Shares out the shared memory. False if there is too little. */
static bool fi__plan_stages(const fi__target *target, const fi__planar_conv *conv,
                            fi__wgmma_variant *v) {
    int64_t room = (target->shared_bytes + FI__SYSTEM_SHARED_BYTES) / v->occupancy -
                   FI__SYSTEM_SHARED_BYTES - FI__RESERVED_BYTES;
    int64_t steps = fi__ceil_div(conv->channel_bytes, FI__STEP_BYTES),
            chunk_steps = v->row_bytes / FI__STEP_BYTES;
    v->chunks = fi__ceil_div(steps, chunk_steps);
    v->last_steps = steps - (v->chunks - 1) * chunk_steps;

    /* Long stages save barriers, as long as enough of them fit. */
    const int64_t lengths[] = {conv->all_taps, conv->taps[0], 1};
    for (int i = 0; i < FI__COUNT(lengths); i++) {
        fi__size_stages(v, lengths[i]);
        int64_t needed =
            v->has_halo ? 2 * v->pixel_pitch +
                              FI__MIN(3, v->chunks * conv->all_taps / lengths[i]) * v->filter_bytes
                        : 4 * (v->pixel_pitch + v->filter_bytes);
        if (needed <= room && lengths[i] * chunk_steps * v->blocks <= FI__MOST_UNROLLED_PRODUCTS)
            break;
    }
    int64_t slices = fi__ceil_div(conv->outputs, v->columns),
            filter_loads = v->chunks * conv->all_taps / v->stage_taps;
    int64_t least_pixel_stages = v->has_halo ? 2 : 4;
    v->grid = FI__MIN(v->tiles, (int64_t)target->multiprocessors * v->occupancy);
    int64_t rounds = fi__ceil_div(v->tiles, v->grid), whole_slices = v->grid / slices * slices;
    /* A block keeps its filter if all of its tiles have the same slice. */
    v->filter_stays = filter_loads <= FI__MOST_STAGES && whole_slices * rounds >= v->tiles &&
                      filter_loads * v->filter_bytes + least_pixel_stages * v->pixel_pitch <= room;
    if (v->filter_stays) {
        v->grid = whole_slices;
        v->filter_stages = filter_loads;
    } else if (v->has_halo) {
        int64_t pixel_stages =
            3 * v->pixel_pitch + 4 * v->filter_bytes <= room &&
                    v->filter_bytes * filter_loads < 2 * v->chunks * v->pixel_pitch
                ? 3
                : 2;
        v->filter_stages =
            FI__MIN((room - pixel_stages * v->pixel_pitch) / v->filter_bytes, FI__MOST_STAGES);
    } else {
        v->filter_stages = FI__MIN(room / (v->pixel_pitch + v->filter_bytes), FI__MOST_STAGES);
    }
    v->pixel_stages =
        FI__MIN((room - v->filter_stages * v->filter_bytes) / v->pixel_pitch, FI__MOST_STAGES);
    /* A stage is handed back only once the next has arrived, so a ring that turns needs two. */
    if (v->pixel_stages < 2 || (!v->filter_stays && v->filter_stages < 2)) return false;
    /* What is never used is better left for the next kernel to start in. */
    v->pixel_stages = FI__MIN(v->pixel_stages, rounds * (v->has_halo ? v->chunks : filter_loads));
    return true;
}

static fi__value fi__wgmma_filter(fi__lowering *l, const fi__planar_conv *conv,
                                  const fi__wgmma_variant *v) {
    int64_t elements = FI__VECTOR_BYTES / (int64_t)fi_type_size(conv->type),
            vectors = v->row_bytes / FI__VECTOR_BYTES;
    int64_t split[] = {conv->outputs, v->chunks, vectors, elements, conv->all_taps / v->stage_taps,
                       v->stage_taps};
    int64_t merged[] = {conv->outputs, v->chunks * vectors * conv->all_taps, elements};
    int order[] = {0, 1, 4, 2, 5, 3};
    fi__value padded = fi__padded_filter(l, conv, v->row_bytes);
    return fi__reshape_to(l->g, fi__transpose(l->g, fi__reshape_to(l->g, padded, 6, split), order),
                          3, merged);
}

static fi__tensor_map *fi__map_input(fi__job *job, const fi__planar_conv *conv,
                                     const fi__planar_input *input, const fi__wgmma_variant *v) {
    fi__tensor_map *map = FI__NEW(job, fi__tensor_map, 1);
    map->type = conv->type;
    map->gathers_taps = !v->has_halo;
    map->sizes[0] = (uint64_t)(conv->groups * conv->channels);
    map->sizes[3] = (uint64_t)conv->batch;
    map->box[0] = (uint32_t)((size_t)v->row_bytes / fi_type_size(conv->type));
    map->box[3] = map->steps[0] = map->steps[3] = 1;
    for (int i = 0; i < 3; i++) map->strides[i] = (uint64_t)input->stride_bytes[i];
    for (int i = 0; i < 2; i++) {
        map->sizes[1 + i] = (uint64_t)conv->input[i];
        map->box[1 + i] = (uint32_t)(v->has_halo ? v->box[i] : fi__wgmma_rows(v));
        map->steps[1 + i] = (uint32_t)conv->stride[i];
        map->first_corner[i] = (int)-conv->pad[i];
        map->last_corner[i] = (int)fi__last_corner(conv, i);
    }
    return map;
}

static void fi__build_wgmma(fi__lowering *l, const fi__group *group,
                            const fi__candidate *candidate) {
    const fi__wgmma_variant *v = (const fi__wgmma_variant *)candidate->variant;
    fi__planar_conv conv;
    fi__as_planar_conv(l, group->anchor, &conv);
    fi__tile tile = fi__wgmma_tile(v);
    fi__planar_input input = fi__planar_input_of(l, &conv);

    fi__design d = fi__begin_tile(l, group, &conv, &tile, "conv_wgmma");
    fi__set(&d, "HALO", v->has_halo);
    fi__set(&d, "IS_LINE", v->has_halo && v->is_line);
    fi__set(&d, "GROUPS", v->groups);
    fi__set(&d, "BLOCKS", v->blocks);
    fi__set(&d, "ROW_BYTES", v->row_bytes);
    fi__set(&d, "LAST_STEPS", v->last_steps);
    fi__set(&d, "STAGE_TAPS", v->stage_taps);
    fi__set(&d, "DILATION_X", conv.dilation[0]);
    fi__set(&d, "DILATION_Y", conv.dilation[1]);
    fi__pass_tensor_map(&d, "input", &input.home);
    fi__pass_int(&d, "chunks", v->chunks);
    fi__pass_int(&d, "pixel_stages", v->pixel_stages);
    fi__pass_int(&d, "filter_stages", v->filter_stages);
    fi__pass_int(&d, "filter_stays", v->filter_stays);
    fi__pass_int(&d, "filter_is_constant", conv.filter->is_weight);
    fi__pass_int(&d, "tiles", v->tiles);
    fi__pass_int(&d, "tiles_across", v->tiles_along[0]);
    fi__pass_int(&d, "tiles_down", v->tiles_along[1]);
    fi__pass_divisor(&d, "by_tiles_across", v->tiles_along[0]);
    fi__pass_divisor(&d, "by_tiles_down", v->tiles_along[1]);
    fi__pass_tile(l, &d, &conv, &tile, fi__wgmma_filter(l, &conv, v));

    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, v->grid);
    launch->threads[0] = (unsigned)tile.threads;
    launch->shared_bytes = (unsigned)(FI__RESERVED_BYTES + v->pixel_stages * v->pixel_pitch +
                                      v->filter_stages * v->filter_bytes);
    launch->map = fi__map_input(l->job, &conv, &input, v);
    launch->origin = fi__join_origins(l->job, launch->origin, input.views);
}

static double fi__wgmma_microseconds(const fi__lowering *l, const fi__planar_conv *conv,
                                     const fi__wgmma_variant *v) {
    /* Cycles for one tile. A narrow product waits for shared memory, not for the tensor cores. */
    double columns = v->columns, taps = (double)conv->all_taps, chunks = (double)v->chunks;
    double steps = taps * (double)fi__ceil_div(conv->channel_bytes, FI__STEP_BYTES),
           rounds = chunks * taps / (double)v->stage_taps;
    double multiplying = steps * v->groups * v->blocks * fmax(columns / 2, 16 + columns / 4);
    double pixel_rows =
        chunks * (v->has_halo ? (double)(v->box[0] * v->box[1]) : taps * fi__wgmma_rows(v));
    double filter_bytes = steps * FI__STEP_BYTES * columns;
    double tiles = ceil((double)v->tiles / l->target->multiprocessors),
           together = fmin(tiles, v->occupancy);
    double loaded = pixel_rows * fmax(v->row_bytes, 64) +
                    filter_bytes * (v->filter_stays ? together / tiles : 1);
    double loading = loaded / 40, storing = 300 + fi__wgmma_rows(v) * columns / 12;
    double alone = fmax(fmax(multiplying, loading), rounds * 150) + storing;
    double cycles =
        fmax(tiles * fmax(multiplying + loaded / 256, loading), ceil(tiles / together) * alone) +
        storing;
    double moved =
        (double)conv->pixels *
        ((double)conv->channel_bytes + (double)conv->outputs * (double)fi_type_size(conv->type));
    return hypot(1.5 + cycles / 1700, fi__streaming_microseconds(l, moved) / 2);
}

static void fi__propose_wgmma_variant(fi__lowering *l, const fi__planar_conv *conv,
                                      fi__wgmma_variant v, fi__choices *choices) {
    fi__tile tile = fi__wgmma_tile(&v);
    /* With a halo, pixels are found with fewer registers. */
    if (fi__spare_registers(&tile) < (v.has_halo ? -8 : 0) || !fi__suits_groups(conv, v.columns) ||
        !fi__cut_tiles(conv, &v) || !fi__plan_stages(l->target, conv, &v))
        return;
    const char *name =
        fi__format(l->job, "wgmma.%s.%dx%dx%d.g%d.o%d", v.has_halo ? "halo" : "im2col", tile.rows,
                   tile.columns, v.row_bytes, v.groups, v.occupancy);
    fi__propose(l, choices, name,
                fi__wgmma_microseconds(l, conv, &v) + fi__packing_microseconds(l, conv),
                fi__build_wgmma, FI__COPY(l->job, &l->job->scratch, fi__wgmma_variant, &v, 1));
}

void fi__propose_wgmma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    /* Warpgroups, blocks of 64 pixels for each, and thread blocks on a multiprocessor. */
    static const int shapes[][3] = {{1, 1, 1}, {1, 1, 2}, {1, 1, 3}, {1, 2, 2}, {1, 2, 3},
                                    {2, 1, 1}, {2, 1, 2}, {2, 2, 1}, {2, 2, 2}};
    fi__planar_conv conv;
    if (l->target->capability != 90 || !fi__as_planar_conv(l, group->anchor, &conv)) return;
    int widest_row = conv.channel_bytes > 64 ? 128 : conv.channel_bytes > 32 ? 64 : 32;
    int narrowest_row = conv.channel_bytes % 128 == 64 ? 64 : widest_row;
    for (int columns = conv.outputs <= 8 ? 8 : 16;
         columns <= 256 && (columns < 2 * conv.outputs || columns == 8); columns *= 2)
        for (int shape = 0; shape < FI__COUNT(shapes); shape++)
            for (int row_bytes = narrowest_row; row_bytes <= widest_row; row_bytes *= 2)
                for (int has_halo = 0; has_halo <= (conv.all_taps > 1); has_halo++) {
                    fi__wgmma_variant v = FI__ZERO;
                    v.has_halo = has_halo != 0;
                    v.groups = shapes[shape][0];
                    v.blocks = shapes[shape][1];
                    v.occupancy = shapes[shape][2];
                    v.columns = columns;
                    v.row_bytes = row_bytes;
                    fi__propose_wgmma_variant(l, &conv, v, choices);
                }
}
#line 1 "src/plan/memory.c"
#line 1 "src/plan/plan.h"
/* A plan is the flat list of launches that runs one segment at one set of shapes. */
#ifndef FI__PLAN_H
#define FI__PLAN_H




/* What all plans of a model share. The model's lock guards it. */
typedef struct fi__workshop {
    fi__arena *arena;
    const fi__script *script;
    fi__device device;
    fi__jit jit;
    fi__blas blas;
    fi__table weights;            /* a buffer's key, to its fi__address */
    FI__ARRAY(fi__address) slabs; /* the memory that holds them */
    fi__table tuning;             /* a bucket, to the name of the tactic that won */
} fi__workshop;

/* The table of addresses that a run supplies. Slot `s` is entry FI__FIRST_SLOT + s. */
enum { FI__ABSOLUTE, FI__ARENA_BASE, FI__WORKSPACE_BASE, FI__FIRST_SLOT };

typedef struct fi__result {
    int slot;
    fi_type type;
    fi__shape shape;
} fi__result;

/* A set of addresses that the plan has run with. */
typedef struct fi__replay {
    fi__key addresses;
    void *graph; /* NULL until it recurs */
} fi__replay;

typedef struct fi__plan {
    fi__arena memory; /* holds the plan itself */
    fi__launches launches;
    fi__ints *steps; /* by launch: the ONNX nodes that it covers */
    fi__ints bases;  /* those that it uses */
    size_t arena_bytes, workspace_bytes;
    fi__allocation tables;
    FI__ARRAY(fi__result) results;
    const fi__sequel *sequel; /* NULL if the run ends here */
    fi__replay replays[4];
    int next_replay;
} fi__plan;

/* ---- plan.c ---- */

/* Compiles, tunes and computes weights as needed, on `stream`, and waits for it. */
FI__LIB fi__plan *fi__make_plan(fi__job *job, fi__workshop *shop, const fi__stream *stream,
                                const fi__segment *segment);
/* The untuned plan for any GPU. It can be read, but not run. */
FI__LIB fi__plan *fi__sketch_plan(fi__job *job, fi__workshop *shop, const fi__target *target,
                                  const fi__segment *segment);
/* No run of it is in flight. `device` is NULL for a sketch. */
FI__LIB void fi__free_plan(const fi_options *options, const fi__device *device, fi__plan *plan);
/* Puts the plan on `stream`: launch by launch the first time that it meets these addresses, and
   afterwards as a graph, which it captures on `spare`. */
FI__LIB void fi__run_plan(fi__job *job, fi__plan *plan, const fi__stream *stream,
                          const fi__stream *spare, const fi__address *bases);

/* Waits, and fails if a kernel has met an index out of range since the last wait. */
FI__LIB void fi__await_stream(fi__job *job, const fi__workshop *shop, const fi__stream *stream);

/* ---- memory.c ---- */

/* Where a buffer ends up, and from which launch to which it is needed. */
typedef struct fi__residence {
    int base;
    uint64_t offset;
    size_t bytes;
    int first, last;
    bool is_kept, is_needed, is_filled; /* buffers that are filled once */
} fi__residence;

typedef FI__ARRAY(fi__residence *) fi__residences;

FI__LIB fi__residence *fi__new_residence(fi__job *job, const fi__buffer *buffer, int base);
/* Gives each an offset, overlapping only those with disjoint lifetimes. Returns the bytes used. */
FI__LIB size_t fi__pack_residences(fi__job *job, const fi__residences *residences,
                                   int launch_count);
/* Places the buffers of the arena, the slots and the workspace. Returns the size of the arena. */
FI__LIB size_t fi__place_activations(fi__job *job, const fi__launches *launches,
                                     size_t *workspace_bytes);
/* A copy in `arena` whose references go by base, no longer by buffer. */
FI__LIB fi__launch fi__bind_launch(fi__job *job, fi__arena *arena, const fi__launch *launch);

/* ---- weights.c ---- */

/* Moves the launches that fill weights out of `launches`. */
FI__LIB fi__launches fi__split_off_setup(fi__job *job, fi__launches *launches);
/* Finds or fills every weight and table that `launches` read. Prepares them and `setup` together.
 */
FI__LIB void fi__provide_weights(fi__job *job, fi__workshop *shop, const fi__stream *stream,
                                 const fi__launches *setup, const fi__launches *launches,
                                 fi__allocation *tables);

/* ---- tuner.c ---- */

/* Lowers the schedule with the fastest tactics, timing those that it does not know yet. */
FI__LIB fi__launches fi__lower_tuned(fi__job *job, fi__workshop *shop, const fi__stream *stream,
                                     const fi__schedule *schedule);
FI__LIB fi__launches fi__lower_untuned(fi__job *job, fi__workshop *shop, const fi__target *target,
                                       const fi__schedule *schedule);

#endif
#line 2 "src/plan/memory.c"

#include <stdlib.h>

fi__residence *fi__new_residence(fi__job *job, const fi__buffer *buffer, int base) {
    fi__residence *residence = FI__NEW(job, fi__residence, 1);
    residence->base = base;
    residence->bytes = (size_t)fi__round_up((int64_t)buffer->bytes, FI__BUFFER_ALIGNMENT);
    residence->first = -1;
    return residence;
}

static int fi__larger_first(const void *left, const void *right) {
    const fi__residence *a = *(fi__residence *const *)left, *b = *(fi__residence *const *)right;
    return a->bytes != b->bytes ? (a->bytes < b->bytes ? 1 : -1) : a->first - b->first;
}

static int fi__lower_first(const void *left, const void *right) {
    const fi__residence *a = *(fi__residence *const *)left, *b = *(fi__residence *const *)right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* The largest go first, each into the lowest gap that is free for its whole life. */
size_t fi__pack_residences(fi__job *job, const fi__residences *residences, int launch_count) {
    fi__residences *placed_at = FI__NEW(job, fi__residences, launch_count), neighbours = FI__ZERO;
    size_t total = 0;
    if (residences->count)
        qsort(residences->items, (size_t)residences->count, sizeof(fi__residence *),
              fi__larger_first);
    for (int i = 0; i < residences->count; i++) {
        fi__residence *own = residences->items[i];
        neighbours.count = 0;
        for (int launch = own->first; launch <= own->last; launch++) {
            FI__EACH (fi__residence *, other, placed_at[launch])
                if (launch == FI__MAX(own->first, (*other)->first))
                    FI__PUSH(job, neighbours, *other);
            FI__PUSH(job, placed_at[launch], own);
        }
        if (neighbours.count)
            qsort(neighbours.items, (size_t)neighbours.count, sizeof(fi__residence *),
                  fi__lower_first);
        own->offset = 0;
        FI__EACH (fi__residence *, other, neighbours) {
            if ((*other)->offset >= own->offset + own->bytes) break;
            own->offset = FI__MAX(own->offset, (*other)->offset + (*other)->bytes);
        }
        total = FI__MAX(total, (size_t)own->offset + own->bytes);
    }
    return total;
}

size_t fi__place_activations(fi__job *job, const fi__launches *launches, size_t *workspace_bytes) {
    fi__residences in_arena = FI__ZERO;
    for (int at = 0; at < launches->count; at++) {
        const fi__launch *launch = &launches->items[at];
        for (int i = 0; i < launch->reference_count; i++) {
            fi__buffer *buffer = launch->references[i].buffer;
            if (buffer->storage == FI__IN_WORKSPACE) *workspace_bytes = buffer->bytes;
            if (!buffer->residence) {
                int base = buffer->storage == FI__IN_SLOT        ? FI__FIRST_SLOT + buffer->slot
                           : buffer->storage == FI__IN_WORKSPACE ? FI__WORKSPACE_BASE
                           : buffer->storage == FI__IN_FAULT     ? (int)FI__FAULT_BASE
                           : buffer->storage == FI__IN_ARENA     ? FI__ARENA_BASE
                                                                 : FI__ABSOLUTE;
                buffer->residence = fi__new_residence(job, buffer, base);
                buffer->residence->first = at;
                if (base == FI__ARENA_BASE) FI__PUSH(job, in_arena, buffer->residence);
            }
            buffer->residence->last = at;
        }
    }
    return fi__pack_residences(job, &in_arena, launches->count);
}

fi__launch fi__bind_launch(fi__job *job, fi__arena *arena, const fi__launch *launch) {
    fi__launch bound = *launch;
    bound.origin = NULL;
    bound.arguments = FI__COPY(job, arena, char, launch->arguments, launch->argument_bytes);
    bound.references =
        FI__COPY(job, arena, fi__reference, launch->references, launch->reference_count);
    if (launch->gemm) bound.gemm = FI__COPY(job, arena, fi__gemm, launch->gemm, 1);
    if (launch->map) bound.map = FI__COPY(job, arena, fi__tensor_map, launch->map, 1);
    for (fi__reference *reference = bound.references;
         reference < bound.references + bound.reference_count; reference++) {
        reference->base = reference->buffer->residence->base;
        reference->offset += reference->buffer->residence->offset;
        reference->buffer = NULL;
    }
    return bound;
}
#line 1 "src/plan/plan.c"




void fi__free_plan(const fi_options *options, const fi__device *device, fi__plan *plan) {
    for (int i = 0; device && i < FI__COUNT(plan->replays); i++)
        if (plan->replays[i].graph) device->cuGraphExecDestroy(plan->replays[i].graph);
    fi__free_device(&plan->tables);
    fi__arena_free(options, &plan->memory);
}

/* A plan that is freed if the job fails before it is finished. */
typedef struct fi__draft_plan {
    const fi_options *options;
    fi__plan plan;
    fi__cleanup cleanup;
} fi__draft_plan;

static void fi__drop_draft(void *data) {
    fi__draft_plan *draft = (fi__draft_plan *)data;
    fi__free_plan(draft->options, NULL, &draft->plan);
}

static void fi__start_draft(fi__job *job, fi__draft_plan *draft) {
    memset(draft, 0, sizeof *draft);
    draft->options = job->options;
    fi__defer(job, &draft->cleanup, fi__drop_draft, draft);
}

/* Launches of one problem share their list of candidates, and so do the copies. */
static const char *const *fi__keep_names(fi__job *job, fi__arena *arena, fi__table *kept,
                                         const char *const *names, int count) {
    fi__key key = fi__mix(0, (uintptr_t)names);
    const char **copy = (const char **)fi__table_get(kept, key);
    if (copy) return copy;
    copy = FI__KEEP(job, arena, const char *, count);
    for (int i = 0; i < count; i++) copy[i] = fi__keep_string(job, arena, names[i]);
    fi__table_put(job, &job->scratch, kept, key, copy);
    return copy;
}

/* Each once, though a launch may cover several iterations of a loop. */
static fi__ints fi__keep_steps(fi__job *job, fi__arena *arena, const fi__origin *origin) {
    fi__ints steps = fi__origin_steps(job, origin), kept = FI__ZERO;
    for (int i = 0; i < steps.count; i++)
        if (!i || steps.items[i] != steps.items[i - 1])
            FI__PUSH_IN(job, arena, kept, steps.items[i]);
    return kept;
}

static void fi__keep_launches(fi__job *job, fi__plan *plan, const fi__launches *launches) {
    fi__arena *arena = &plan->memory;
    fi__table names = FI__ZERO, bases = FI__ZERO;
    plan->launches.items = FI__KEEP(job, arena, fi__launch, launches->count);
    plan->launches.count = launches->count;
    plan->steps = FI__KEEP(job, arena, fi__ints, launches->count);
    for (int at = 0; at < launches->count; at++) {
        fi__launch *launch = &plan->launches.items[at];
        *launch = fi__bind_launch(job, arena, &launches->items[at]);
        launch->tactic = fi__keep_string(job, arena, launch->tactic);
        launch->candidates =
            fi__keep_names(job, arena, &names, launch->candidates, launch->candidate_count);
        plan->steps[at] = fi__keep_steps(job, arena, launches->items[at].origin);
        for (int i = 0; i < launch->reference_count; i++) {
            int base = launch->references[i].base;
            if (base == FI__FAULT_BASE || fi__table_get(&bases, fi__mix(0, (uint64_t)base)))
                continue;
            fi__table_put(job, &job->scratch, &bases, fi__mix(0, (uint64_t)base), plan);
            FI__PUSH_IN(job, arena, plan->bases, base);
        }
    }
}

static fi__plan *fi__finish_draft(fi__job *job, fi__draft_plan *draft, const fi__segment *segment,
                                  const fi__launches *launches) {
    fi__plan *plan = &draft->plan;
    plan->arena_bytes = fi__place_activations(job, launches, &plan->workspace_bytes);
    fi__keep_launches(job, plan, launches);
    FI__EACH (fi__output, output, segment->graph->outputs) {
        fi__result result = {output->slot, output->value->type, output->value->shape};
        FI__PUSH_IN(job, &plan->memory, plan->results, result);
    }
    plan->sequel = fi__keep_sequel(job, &plan->memory, segment->sequel);
    fi__plan *finished = FI__KEEP(job, &plan->memory, fi__plan, 1);
    *finished = *plan;
    fi__dismiss(job);
    return finished;
}

fi__plan *fi__make_plan(fi__job *job, fi__workshop *shop, const fi__stream *stream,
                        const fi__segment *segment) {
    fi__schedule schedule =
        fi__run_passes(segment->graph, job->options->precision, shop->device.target.capability);
    fi__launches launches = job->options->no_tuning
                                ? fi__lower_untuned(job, shop, &shop->device.target, &schedule)
                                : fi__lower_tuned(job, shop, stream, &schedule);
    fi__launches setup = fi__split_off_setup(job, &launches);
    fi__draft_plan draft;
    fi__start_draft(job, &draft);
    draft.plan.tables.stream = stream;
    fi__provide_weights(job, shop, stream, &setup, &launches, &draft.plan.tables);
    return fi__finish_draft(job, &draft, segment, &launches);
}

fi__plan *fi__sketch_plan(fi__job *job, fi__workshop *shop, const fi__target *target,
                          const fi__segment *segment) {
    fi__schedule schedule =
        fi__run_passes(segment->graph, job->options->precision, target->capability);
    fi__launches launches = fi__lower_untuned(job, shop, target, &schedule);
    fi__split_off_setup(job, &launches);
    fi__draft_plan draft;
    fi__start_draft(job, &draft);
    return fi__finish_draft(job, &draft, segment, &launches);
}

/* ---- Running ---- */

void fi__await_stream(fi__job *job, const fi__workshop *shop, const fi__stream *stream) {
    FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
    int step = *stream->fault - 1;
    if (!*stream->fault) return;
    *stream->fault = 0;
    if (step < 0) fi__fail(job, FI_ERROR_INPUT, "an index is out of range");
    fi__fail(job, FI_ERROR_INPUT, "node \"%.300s\" (%.80s): an index is out of range",
             fi__step_name(shop->script, step), fi__step_operator(shop->script, step));
}

typedef struct fi__bound_plan {
    const fi__plan *plan;
    const fi__address *bases;
} fi__bound_plan;

static void fi__issue_plan(fi__job *job, const fi__stream *stream, void *data) {
    const fi__bound_plan *bound = (const fi__bound_plan *)data;
    const fi__launches *launches = &bound->plan->launches;
    /* What precedes the first launch may be the user's, and is left to finish. */
    for (int at = 0; at < launches->count; at++)
        fi__issue(job, stream, &launches->items[at], bound->bases, at > 0);
}

/* NULL the first time, when the addresses take the place of the oldest set. */
static fi__replay *fi__find_replay(fi__plan *plan, const fi__device *device,
                                   const fi__address *bases) {
    fi__key addresses = 1;
    FI__EACH (int, base, plan->bases) addresses = fi__mix(addresses, bases[*base]);
    for (int i = 0; i < FI__COUNT(plan->replays); i++)
        if (plan->replays[i].addresses == addresses) return &plan->replays[i];
    fi__replay *oldest = &plan->replays[plan->next_replay], fresh = {addresses, NULL};
    plan->next_replay = (plan->next_replay + 1) % FI__COUNT(plan->replays);
    if (oldest->graph) device->cuGraphExecDestroy(oldest->graph);
    *oldest = fresh;
    return NULL;
}

void fi__run_plan(fi__job *job, fi__plan *plan, const fi__stream *stream, const fi__stream *spare,
                  const fi__address *bases) {
    if (!plan->launches.count) return;
    fi__bound_plan bound = {plan, bases};
    /* A graph cannot be launched into the caller's capture. */
    fi__replay *replay =
        fi__is_capturing(job, stream) ? NULL : fi__find_replay(plan, stream->device, bases);
    if (!replay) {
        fi__issue_plan(job, stream, &bound);
        return;
    }
    if (!replay->graph) replay->graph = fi__capture(job, spare, fi__issue_plan, &bound);
    FI__CUDA(job, stream->device, cuGraphLaunch, replay->graph, stream->handle);
}
#line 1 "src/plan/tuner.c"
/* Picks tactics by the clock. One lowering gathers the problems that have no remembered winner,
   so that all their kernels compile at once; they are timed on scratch memory, with no need of
   real weights; a second lowering uses the winners. */





enum { FI__MOST_TRIALS = 8, FI__TIMING_ROUNDS = 3 };
/* Candidates that the cost model puts this far behind its favourite are not timed. */
#define FI__HOPELESS_RATIO 2.5
/* Small and finite, read as any float type. */
#define FI__SCRATCH_PATTERN 0x2e663c29u

typedef struct fi__trial {
    const fi__candidate *candidate;
    fi__launches launches;
    int repeats;
    fi__address bases[FI__FIRST_SLOT];
    double microseconds;
} fi__trial;

typedef struct fi__contest {
    fi__key key;
    fi__value anchor;
    FI__ARRAY(fi__trial) trials;
    const fi__candidate *substitute; /* the likeliest without a trial, if there is one */
    size_t scratch_bytes;
} fi__contest;

typedef struct fi__tuner {
    fi__job *job;
    fi__workshop *shop;
    fi__key environment;
    FI__ARRAY(fi__contest) contests;
    fi__table entered;
} fi__tuner;

static const char *fi__remember(fi__tuner *t, fi__key key, const char *winner) {
    char *kept = (char *)fi__keep_string(t->job, t->shop->arena, winner);
    fi__table_put(t->job, t->shop->arena, &t->shop->tuning, key, kept);
    return kept;
}

static const char *fi__recall(fi__tuner *t, fi__key key) {
    const char *winner = (const char *)fi__table_get(&t->shop->tuning, key);
    if (winner || fi__table_get(&t->entered, key)) return winner;
    winner = fi__cache_read(t->job, key);
    return winner ? fi__remember(t, key, winner) : NULL;
}

/* Returns the scratch memory that the launches need. Their buffers share it as in a real plan,
   except that inputs last throughout, so that every repeat reads the same numbers. */
static size_t fi__bind_to_scratch(fi__job *job, fi__launches *launches) {
    FI__ARRAY(fi__buffer *) buffers = FI__ZERO;
    fi__residences residences = FI__ZERO;
    for (int at = 0; at < launches->count; at++) {
        for (int i = 0; i < launches->items[at].reference_count; i++) {
            const fi__reference *reference = &launches->items[at].references[i];
            fi__buffer *buffer = reference->buffer;
            if (!buffer->residence) {
                buffer->residence = fi__new_residence(job, buffer, FI__ARENA_BASE);
                buffer->residence->first = reference->is_written ? at : 0;
                buffer->residence->last = reference->is_written ? at : launches->count - 1;
                FI__PUSH(job, buffers, buffer);
                FI__PUSH(job, residences, buffer->residence);
            }
            buffer->residence->last = FI__MAX(buffer->residence->last, at);
        }
    }
    size_t bytes = fi__pack_residences(job, &residences, launches->count);
    FI__EACH (fi__launch, launch, *launches) *launch = fi__bind_launch(job, &job->scratch, launch);
    FI__EACH (fi__buffer *, buffer, buffers) (*buffer)->residence = NULL;
    return bytes;
}

/* The cost model is at its worst between one family of tactics and another. */
static bool fi__has_trial_of_family(const fi__contest *contest, const char *name) {
    FI__EACH (fi__trial, trial, contest->trials)
        if (strncmp(trial->candidate->name, name, strcspn(name, ".")) == 0) return true;
    return false;
}

static void fi__enter_contest(fi__tuner *t, fi__key key, fi__lowering *l, const fi__group *group,
                              const fi__choices *choices) {
    const double long_enough = 150; /* microseconds, against the noise of the events */
    const char *forced = t->job->options->tactic;
    double favourite = choices->candidates.items[0].microseconds;
    fi__contest contest = FI__ZERO;
    contest.key = key;
    contest.anchor = group->anchor;
    FI__EACH (fi__candidate, candidate, choices->candidates) {
        bool is_likely = (contest.trials.count < FI__MOST_TRIALS ||
                          !fi__has_trial_of_family(&contest, candidate->name)) &&
                         candidate->microseconds < FI__HOPELESS_RATIO * favourite;
        if (!is_likely && !(forced && fi__starts_with(candidate->name, forced))) {
            if (!contest.substitute) contest.substitute = candidate;
            continue;
        }
        fi__trial trial = FI__ZERO;
        trial.candidate = candidate;
        trial.launches = fi__try_candidate(l, group, candidate);
        trial.repeats = (int)FI__MIN(1 + long_enough / favourite, 16);
        fi__split_off_setup(t->job, &trial.launches);
        size_t bytes = fi__bind_to_scratch(t->job, &trial.launches);
        contest.scratch_bytes = FI__MAX(contest.scratch_bytes, bytes);
        FI__PUSH(t->job, contest.trials, trial);
    }
    fi__table_put(t->job, &t->job->scratch, &t->entered, key, t);
    if (contest.trials.count > 1) FI__PUSH(t->job, t->contests, contest);
}

static int fi__choose_tactic(void *tuner, fi__lowering *l, const fi__group *group,
                             const fi__choices *choices) {
    fi__tuner *t = (fi__tuner *)tuner;
    if (choices->candidates.count == 1 || group->anchor->is_weight) return 0;
    fi__key key = fi__mix(t->environment, choices->bucket);
    const char *winner = fi__recall(t, key);
    if (!winner && !fi__table_get(&t->entered, key)) fi__enter_contest(t, key, l, group, choices);
    for (int i = 0; winner && i < choices->candidates.count; i++)
        if (fi__equal_strings(choices->names[i], winner)) return i;
    return 0;
}

static void fi__issue_trial(fi__job *job, const fi__stream *stream, void *data) {
    const fi__trial *trial = (const fi__trial *)data;
    for (int repeat = 0; repeat < trial->repeats; repeat++)
        FI__EACH (fi__launch, launch, trial->launches)
            fi__issue(job, stream, launch, trial->bases, true);
}

typedef struct fi__rehearsal {
    fi__blas *blas;
    const fi__stream *stream;
    const fi__launch *launch;
    const fi__address *bases;
} fi__rehearsal;

static void fi__rehearse_product(fi__job *job, void *data) {
    const fi__rehearsal *r = (const fi__rehearsal *)data;
    fi__prepare_gemm(job, r->blas, r->launch->gemm);
    fi__issue(job, r->stream, r->launch, r->bases, false);
}

/* Runs each product once, as a job of its own that may fail. cuBLASLt also loads a kernel on first
   use, which could not be captured. */
static bool fi__blas_accepts(fi__tuner *t, const fi__stream *stream, const fi__trial *trial) {
    FI__EACH (fi__launch, launch, trial->launches) {
        if (!launch->gemm) continue;
        fi__rehearsal rehearsal = {&t->shop->blas, stream, launch, trial->bases};
        fi_error error;
        fi__open_blas(t->job, rehearsal.blas);
        if (fi__attempt(t->job->options, &error, fi__rehearse_product, &rehearsal) == FI_OK)
            continue;
        fi__log(t->job, "refused %s: %s", trial->candidate->name, error.message);
        return false;
    }
    return true;
}

/* The trials take turns, so that a change of clock speed falls on all of them. */
static void fi__time_trials(fi__job *job, const fi__stream *stream, const fi__contest *contest) {
    int count = contest->trials.count, laps = FI__TIMING_ROUNDS * count;
    fi__stopwatch watch;
    fi__start_stopwatch(job, &watch, stream, laps + 1);
    FI__EACH (fi__trial, trial, contest->trials)
        fi__capture_timed(job, &watch, fi__issue_trial, trial);
    for (int lap = 0; lap < laps; lap++) {
        fi__mark_time(job, &watch, lap, false);
        FI__CUDA(job, stream->device, cuGraphLaunch, watch.graphs.items[lap % count],
                 stream->handle);
    }
    fi__mark_time(job, &watch, laps, false);
    FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
    for (int lap = 0; lap < laps; lap++) {
        fi__trial *trial = &contest->trials.items[lap % count];
        double microseconds = 1000 * fi__lap_ms(job, &watch, lap) / trial->repeats;
        if (lap < count || microseconds < trial->microseconds) trial->microseconds = microseconds;
    }
    fi__undo(job);
}

static const char *fi__problem_text(fi__job *job, fi__value anchor) {
    return fi__format(job, "%s by %s to %s", fi__shape_text(job, &anchor->inputs[0]->shape),
                      fi__shape_text(job, &anchor->inputs[1]->shape),
                      fi__shape_text(job, &anchor->shape));
}

static void fi__decide(fi__tuner *t, const fi__contest *contest) {
    fi__job *job = t->job;
    const char *problem = fi__problem_text(job, contest->anchor);
    const fi__trial *best = contest->trials.items;
    FI__EACH (fi__trial, trial, contest->trials) {
        fi__log(job, "timed %s: %s %.2f us, guessed %.2f", problem, trial->candidate->name,
                trial->microseconds, trial->candidate->microseconds);
        if (trial->microseconds < best->microseconds) best = trial;
    }
    const char *winner = fi__remember(t, contest->key, best->candidate->name);
    fi__log(job, "tuned %s: %s %.2f us", problem, winner, best->microseconds);
    fi__cache_write(job, contest->key, winner, strlen(winner));
}

static void fi__hold_contest(fi__tuner *t, fi__contest *contest, fi__allocation *scratch) {
    fi__job *job = t->job;
    const fi__stream *stream = scratch->stream;
    /* The cost model's choice stands, and is not remembered: there may be room another time. */
    if (!fi__try_reserving(job, scratch, contest->scratch_bytes)) {
        fi__log(job, "not tuning %s: no room for %zu bytes on the GPU",
                fi__problem_text(job, contest->anchor), contest->scratch_bytes);
        return;
    }
    FI__CUDA(job, stream->device, cuMemsetD32Async, scratch->address, FI__SCRATCH_PATTERN,
             contest->scratch_bytes / 4, stream->handle);
    int accepted = 0;
    FI__EACH (fi__trial, trial, contest->trials) {
        trial->bases[FI__ARENA_BASE] = scratch->address;
        if (fi__blas_accepts(t, stream, trial)) contest->trials.items[accepted++] = *trial;
    }
    contest->trials.count = accepted;
    if (accepted) {
        fi__time_trials(job, stream, contest);
        fi__decide(t, contest);
    } else if (contest->substitute) {
        fi__remember(t, contest->key, contest->substitute->name);
    }
}

static void fi__hold_contests(fi__tuner *t, const fi__stream *stream) {
    fi__job *job = t->job;
    fi__kernel_list kernels = FI__ZERO;
    FI__EACH (fi__contest, contest, t->contests)
        FI__EACH (fi__trial, trial, contest->trials)
            FI__EACH (fi__launch, launch, trial->launches)
                if (launch->kernel) FI__PUSH(job, kernels, launch->kernel);
    fi__load_kernels(job, &t->shop->jit, &t->shop->device, &kernels);

    fi__allocation scratch = {stream, 0, 0};
    fi__cleanup allocated;
    fi__defer(job, &allocated, fi__free_device, &scratch);
    for (int i = 0; i < t->contests.count; i++) {
        fi__progress(job, "tuning", i, t->contests.count);
        fi__hold_contest(t, &t->contests.items[i], &scratch);
    }
    fi__progress(job, "tuning", t->contests.count, t->contests.count);
    fi__undo(job);
}

static fi__launches fi__lower_with(fi__job *job, fi__workshop *shop, const fi__target *target,
                                   const fi__schedule *schedule, fi__tuner *tuner) {
    fi__lowering l = FI__ZERO;
    l.job = job;
    l.schedule = schedule;
    l.target = target;
    l.jit = &shop->jit;
    l.choose = tuner ? fi__choose_tactic : NULL;
    l.chooser = tuner;
    fi__lower(&l);
    return l.launches;
}

fi__launches fi__lower_untuned(fi__job *job, fi__workshop *shop, const fi__target *target,
                               const fi__schedule *schedule) {
    return fi__lower_with(job, shop, target, schedule, NULL);
}

fi__launches fi__lower_tuned(fi__job *job, fi__workshop *shop, const fi__stream *stream,
                             const fi__schedule *schedule) {
    const fi_options *options = job->options;
    fi__tuner t = FI__ZERO;
    t.job = job;
    t.shop = shop;
    t.environment =
        fi__mix_string(fi__mix(fi__kernel_library_key(), options->portable), shop->device.name);
    t.environment = fi__mix_string(t.environment, options->tactic ? options->tactic : "");
    fi__launches launches = fi__lower_with(job, shop, &shop->device.target, schedule, &t);
    if (!t.contests.count) return launches;
    fi__hold_contests(&t, stream);
    return fi__lower_with(job, shop, &shop->device.target, schedule, &t);
}
#line 1 "src/plan/weights.c"
/* Weights are computed on the GPU from the model's own bytes, once, and then found by key. Only
   those that a run reads are kept; what they were made from passes through a temporary arena. */


typedef struct fi__provider {
    fi__job *job;
    fi__workshop *shop;
    const fi__stream *stream;
    fi__table by_key;
    FI__ARRAY(const fi__buffer *) kept; /* those not filled yet */
    fi__address bases[FI__FIRST_SLOT];
} fi__provider;

static bool fi__fills_weight(const fi__reference *reference) {
    return reference->is_written && fi__is_filled_once(reference->buffer);
}

static bool fi__fills_weights(const fi__launch *launch) {
    for (int i = 0; i < launch->reference_count; i++)
        if (fi__fills_weight(&launch->references[i])) return true;
    return false;
}

fi__launches fi__split_off_setup(fi__job *job, fi__launches *launches) {
    fi__launches setup = FI__ZERO;
    int kept = 0;
    FI__EACH (fi__launch, launch, *launches) {
        if (fi__fills_weights(launch)) FI__PUSH(job, setup, *launch);
        else launches->items[kept++] = *launch;
    }
    launches->count = kept;
    return setup;
}

/* Buffers with one key have one residence, which is filled already if the model has that weight. */
static fi__residence *fi__weight_residence(fi__provider *p, fi__buffer *buffer) {
    fi__key key = fi__mix(buffer->key, buffer->storage);
    fi__residence *residence = (fi__residence *)fi__table_get(&p->by_key, key);
    if (!residence) {
        const fi__address *known = (const fi__address *)fi__table_get(&p->shop->weights, key);
        residence = fi__new_residence(p->job, buffer, known ? FI__ABSOLUTE : FI__ARENA_BASE);
        residence->offset = known ? *known : 0;
        residence->is_filled = known != NULL;
        fi__table_put(p->job, &p->job->scratch, &p->by_key, key, residence);
    }
    return buffer->residence = residence;
}

static void fi__keep_what_runs_read(fi__provider *p, const fi__launches *launches) {
    FI__EACH (fi__launch, launch, *launches) {
        for (int i = 0; i < launch->reference_count; i++) {
            fi__buffer *buffer = launch->references[i].buffer;
            if (!fi__is_filled_once(buffer)) continue;
            fi__residence *residence = fi__weight_residence(p, buffer);
            if (!residence->is_filled && !residence->is_kept) FI__PUSH(p->job, p->kept, buffer);
            residence->is_kept = residence->is_needed = true;
        }
    }
}

static fi__launches fi__needed_setup(fi__provider *p, const fi__launches *setup) {
    fi__launches needed = FI__ZERO;
    bool *is_needed = FI__NEW(p->job, bool, setup->count);
    for (int at = setup->count - 1; at >= 0; at--) {
        const fi__launch *launch = &setup->items[at];
        for (int i = 0; i < launch->reference_count; i++) {
            if (!fi__fills_weight(&launch->references[i])) continue;
            const fi__residence *residence = fi__weight_residence(p, launch->references[i].buffer);
            is_needed[at] |= residence->is_needed && !residence->is_filled;
        }
        for (int i = 0; is_needed[at] && i < launch->reference_count; i++)
            if (fi__is_filled_once(launch->references[i].buffer))
                fi__weight_residence(p, launch->references[i].buffer)->is_needed = true;
    }
    for (int at = 0; at < setup->count; at++)
        if (is_needed[at]) FI__PUSH(p->job, needed, setup->items[at]);
    return needed;
}

static void fi__place_kept(fi__provider *p, fi__storage storage, fi__allocation *slab) {
    size_t bytes = 0;
    FI__EACH (const fi__buffer *, buffer, p->kept)
        bytes += (*buffer)->storage == storage ? (*buffer)->residence->bytes : 0;
    fi__reserve_device(p->job, slab, bytes);
    fi__address next = slab->address;
    FI__EACH (const fi__buffer *, buffer, p->kept) {
        if ((*buffer)->storage != storage) continue;
        (*buffer)->residence->base = FI__ABSOLUTE;
        (*buffer)->residence->offset = next;
        next += (*buffer)->residence->bytes;
    }
}

static size_t fi__place_temporaries(fi__job *job, const fi__launches *needed) {
    fi__residences temporaries = FI__ZERO;
    for (int at = 0; at < needed->count; at++) {
        for (int i = 0; i < needed->items[at].reference_count; i++) {
            fi__buffer *buffer = needed->items[at].references[i].buffer;
            if (!buffer->residence)
                buffer->residence = fi__new_residence(
                    job, buffer,
                    buffer->storage == FI__IN_FAULT ? (int)FI__FAULT_BASE : FI__ARENA_BASE);
            fi__residence *residence = buffer->residence;
            if (residence->base != FI__ARENA_BASE) continue;
            if (residence->first < 0) FI__PUSH(job, temporaries, residence), residence->first = at;
            residence->last = at;
        }
    }
    return fi__pack_residences(job, &temporaries, needed->count);
}

static void fi__upload(fi__provider *p, const fi__buffer *buffer) {
    fi__residence *residence = buffer->residence;
    if (!buffer->contents || residence->is_filled) return;
    FI__CUDA(p->job, p->stream->device, cuMemcpyHtoDAsync_v2,
             p->bases[residence->base] + residence->offset, buffer->contents, buffer->bytes,
             p->stream->handle);
    residence->is_filled = true;
}

static void fi__run_setup(fi__provider *p, const fi__launches *needed) {
    fi__job *job = p->job;
    fi__allocation temporary = {p->stream, 0, 0};
    fi__cleanup allocated;
    fi__defer(job, &allocated, fi__free_device, &temporary);
    fi__reserve_device(job, &temporary, fi__place_temporaries(job, needed));
    p->bases[FI__ARENA_BASE] = temporary.address;
    FI__EACH (const fi__buffer *, buffer, p->kept) fi__upload(p, *buffer);
    FI__EACH (fi__launch, launch, *needed) {
        for (int i = 0; i < launch->reference_count; i++)
            fi__upload(p, launch->references[i].buffer);
        fi__launch bound = fi__bind_launch(job, &job->scratch, launch);
        /* These kernels take their inputs for constants, so none may start early. */
        fi__issue(job, p->stream, &bound, p->bases, false);
    }
    fi__await_stream(job, p->shop, p->stream);
    fi__undo(job);
    /* The run's launches have a workspace of their own. */
    FI__EACH (fi__launch, launch, *needed)
        for (int i = 0; i < launch->reference_count; i++)
            if (launch->references[i].buffer->storage == FI__IN_WORKSPACE)
                launch->references[i].buffer->residence = NULL;
}

void fi__provide_weights(fi__job *job, fi__workshop *shop, const fi__stream *stream,
                         const fi__launches *setup, const fi__launches *launches,
                         fi__allocation *tables) {
    fi__provider p = FI__ZERO;
    p.job = job;
    p.shop = shop;
    p.stream = stream;
    fi__keep_what_runs_read(&p, launches);
    fi__launches needed = fi__needed_setup(&p, setup), all = FI__ZERO;
    FI__EACH (fi__launch, launch, *launches) FI__PUSH(job, all, *launch);
    FI__EACH (fi__launch, launch, needed) FI__PUSH(job, all, *launch);
    fi__prepare_launches(job, &shop->device, &shop->jit, &shop->blas, &all);
    if (!p.kept.count) return;

    fi__allocation slab = {stream, 0, 0};
    fi__cleanup allocated;
    fi__defer(job, &allocated, fi__free_device, &slab);
    fi__place_kept(&p, FI__IN_WEIGHTS, &slab);
    fi__place_kept(&p, FI__IN_TABLES, tables);
    fi__run_setup(&p, &needed);
    if (slab.bytes) FI__PUSH_IN(job, shop->arena, shop->slabs, slab.address);
    fi__dismiss(job);
    FI__EACH (const fi__buffer *, buffer, p.kept) {
        fi__address address = (*buffer)->residence->offset;
        if ((*buffer)->storage == FI__IN_WEIGHTS)
            fi__table_put(job, shop->arena, &shop->weights, fi__mix((*buffer)->key, FI__IN_WEIGHTS),
                          FI__COPY(job, shop->arena, fi__address, &address, 1));
    }
}
#line 1 "src/runtime/context.c"
/* Contexts, and the checks and output buffers that every run shares. */
#line 1 "src/runtime/runtime.h"
/* The two objects of the API, and what its entry points share. */
#ifndef FI__RUNTIME_H
#define FI__RUNTIME_H





struct fi_model {
    fi_options options;
    fi__arena memory; /* holds the model itself */
    FI__ARRAY(fi__mapping) files;
    onnx_model *onnx;
    const fi__script *script;
    fi__mutex lock; /* held while planning */
    fi__workshop shop;
};

/* The context's own memory for a slot. */
typedef struct fi__slot {
    fi__allocation device;
    void *host;
    size_t host_bytes;
    int64_t height; /* while it is a pile */
} fi__slot;

typedef struct fi__cached_plan {
    fi__key key;
    fi__plan *plan;
    bool is_first; /* of the segments of a run */
} fi__cached_plan;

struct fi_context {
    fi_model *model;
    fi__arena memory; /* holds the context itself */
    fi__stream stream;
    fi__stream
        own_stream; /* plans are made and captured here; also `stream`, unless the user gave one */
    fi__allocation arena, workspace;
    fi__slot *slots;
    fi__address *bases;
    uint64_t random_state[2];         /* on a GPU, only what its slot starts from */
    FI__ARRAY(fi__cached_plan) plans; /* the most recently used last */
    int latest_plans;                 /* how many of those the last run used */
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
} fi__request;

/* ---- context.c ---- */

/* Runs `work` as a job with the context's options and, if it has one, its GPU current. */
FI__LIB fi_status fi__with_context(fi_context *context, fi_error *error,
                                   void (*work)(fi__job *job, void *data), void *data);
FI__LIB void fi__check_request_inputs(fi__job *job, const fi__request *request, bool needs_data);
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
    double *step_seconds; /* if set, each ONNX node's time is added to it */
} fi__cpu_observer;

/* With no outputs in the request, the last segment is visited but not run. */
FI__LIB void fi__run_on_cpu(fi__job *job, const fi__request *request,
                            const fi__cpu_observer *observer);
/* Does not wait for the last segment. */
FI__LIB void fi__run_on_gpu(fi__job *job, const fi__request *request);

/* Of the plan that follows `sequel`. */
static inline fi__key fi__key_after(const fi__sequel *sequel, const fi__text *answers) {
    return fi__mix_bytes(sequel->key, answers->items, (size_t)answers->count);
}

static inline fi__address fi__address_of(const void *data) { return (uintptr_t)data; }
static inline void *fi__pointer_to(fi__address address) { return (void *)(uintptr_t)address; }

#endif
#line 3 "src/runtime/context.c"

/* Runs `work` with the model's GPU current. */
typedef struct fi__errand {
    const fi_model *model;
    void (*work)(fi__job *job, void *data);
    void *data;
} fi__errand;

static void fi__run_errand(fi__job *job, void *data) {
    const fi__errand *errand = (const fi__errand *)data;
    fi__cleanup entered;
    if (!errand->model) fi__fail(job, FI_ERROR_ARGUMENT, "the model or context is NULL");
    if (!fi__is_on_cpu(errand->model)) fi__enter_device(job, &entered, &errand->model->shop.device);
    errand->work(job, errand->data);
    while (job->cleanups) fi__undo(job);
}

static fi_status fi__with_model(const fi_model *model, fi_error *error,
                                void (*work)(fi__job *job, void *data), void *data) {
    const fi_options defaults = FI__ZERO;
    fi__errand errand = {model, work, data};
    return fi__attempt(model ? &model->options : &defaults, error, fi__run_errand, &errand);
}

fi_status fi__with_context(fi_context *context, fi_error *error,
                           void (*work)(fi__job *job, void *data), void *data) {
    return fi__with_model(context ? context->model : NULL, error, work, data);
}

/* ---- Life ---- */

typedef struct fi__creation {
    fi_model *model;
    fi_context_options options;
    fi_context *context;
} fi__creation;

static void fi__create_context(fi__job *job, void *data) {
    fi__creation *creation = (fi__creation *)data;
    const fi__device *device = &creation->model->shop.device;
    int slot_count = creation->model->script->slot_count;
    fi__arena memory = FI__ZERO;
    fi_context *context = creation->context = FI__KEEP(job, &memory, fi_context, 1);
    context->memory = memory;
    context->model = creation->model;
    context->slots = FI__KEEP(job, &context->memory, fi__slot, slot_count);
    context->bases = FI__KEEP(job, &context->memory, fi__address, FI__FIRST_SLOT + slot_count);
    context->random_state[0] = fi__mix(1, creation->options.seed);
    if (fi__is_on_cpu(context->model)) return;
    context->stream.device = context->own_stream.device = device;
    FI__CUDA(job, device, cuStreamCreate, &context->own_stream.handle, FI__CU_STREAM_NON_BLOCKING);
    void *fault;
    FI__CUDA(job, device, cuMemAllocHost_v2, &fault, sizeof(int32_t));
    context->stream.fault = context->own_stream.fault =
        (int32_t *)memset(fault, 0, sizeof(int32_t));
    context->stream.handle =
        creation->options.stream ? creation->options.stream : context->own_stream.handle;
    context->arena.stream = context->workspace.stream = &context->stream;
    for (int slot = 0; slot < slot_count; slot++)
        context->slots[slot].device.stream = &context->stream;
}

fi_context *fi_context_create(fi_model *model, const fi_context_options *options, fi_error *error) {
    fi__creation creation = {model, FI__ZERO, NULL};
    if (options) creation.options = *options;
    if (fi__with_model(model, error, fi__create_context, &creation) == FI_OK)
        return creation.context;
    fi_context_free(creation.context);
    return NULL;
}

static void fi__release_gpu(fi__job *job, void *data) {
    fi_context *context = (fi_context *)data;
    const fi__device *device = context->stream.device;
    device->cuStreamSynchronize(context->stream.handle);
    FI__EACH (fi__cached_plan, cached, context->plans)
        fi__free_plan(job->options, device, cached->plan);
    for (int slot = 0; slot < context->model->script->slot_count; slot++)
        fi__free_device(&context->slots[slot].device);
    fi__free_device(&context->arena);
    fi__free_device(&context->workspace);
    if (context->stream.fault) device->cuMemFreeHost(context->stream.fault);
    device->cuStreamDestroy_v2(context->own_stream.handle);
}

void fi_context_free(fi_context *context) {
    if (!context) return;
    if (context->own_stream.handle) fi__with_context(context, NULL, fi__release_gpu, context);
    fi__arena_free(&context->model->options, &context->report);
    fi__arena_free(&context->model->options, &context->memory);
}

/* ---- Tensors ---- */

static void fi__check_count(fi__job *job, const char *what, const fi_tensor *tensors, int given,
                            int expected) {
    if (given != expected)
        fi__fail(job, FI_ERROR_INPUT, "the model has %d %s, but %d were given", expected, what,
                 given);
    if (given && !tensors) fi__fail(job, FI_ERROR_ARGUMENT, "the array of %s is NULL", what);
}

static void fi__check_memory(fi__job *job, const fi_model *model, const fi_tensor *tensor,
                             const char *name) {
    if (tensor->memory != FI_MEMORY_HOST &&
        (tensor->memory != FI_MEMORY_DEVICE || fi__is_on_cpu(model)))
        fi__fail(job, FI_ERROR_INPUT, "\"%s\" is in a kind of memory that %s cannot use", name,
                 fi_device_name(model));
}

void fi__check_request_inputs(fi__job *job, const fi__request *request, bool needs_data) {
    const fi_model *model = request->context->model;
    const fi__script *script = model->script;
    fi__check_count(job, "input(s)", request->inputs, request->input_count, script->input_count);
    fi__check_inputs(job, script, request->inputs);
    for (int i = 0; i < script->input_count; i++) {
        const fi_tensor *input = &request->inputs[i];
        fi__check_memory(job, model, input, script->inputs[i].name);
        if (needs_data && !input->data && fi_tensor_bytes(input))
            fi__fail(job, FI_ERROR_INPUT, "input \"%s\" has no data", script->inputs[i].name);
    }
}

bool fi__is_lent(const fi_context *context, const void *data) {
    const fi__script *script = context->model->script;
    for (int i = 0; i < script->output_count; i++) {
        const fi__slot *slot = &context->slots[script->input_count + i];
        if (fi__address_of(data) - slot->device.address < slot->device.bytes ||
            fi__address_of(data) - fi__address_of(slot->host) < slot->host_bytes)
            return true;
    }
    return false;
}

static void *fi__lend(fi__job *job, fi_context *context, fi__slot *slot, fi_memory memory,
                      size_t bytes) {
    bytes = FI__MAX(bytes, 1); /* so that it can be recognised when it comes back */
    if (memory == FI_MEMORY_DEVICE) {
        fi__reserve_device(job, &slot->device, bytes);
        return fi__pointer_to(slot->device.address);
    }
    if (bytes > slot->host_bytes) {
        if (context->stream.device)
            fi__forbid_capture(job, &context->stream, "an output's buffer cannot grow");
        void *larger = fi__allocate_block(job, &context->memory, bytes);
        /* A copy may still be using the old one. */
        if (slot->host && context->stream.device)
            context->stream.device->cuStreamSynchronize(context->stream.handle);
        fi__release_block(job->options, &context->memory, slot->host);
        slot->host = larger;
        slot->host_bytes = bytes;
    }
    return slot->host;
}

void fi__prepare_output(fi__job *job, const fi__request *request, int index, fi_type type,
                        const fi__shape *shape) {
    fi_context *context = request->context;
    const fi__script *script = context->model->script;
    fi_tensor *output = &request->outputs[index];
    size_t bytes = (size_t)fi__elements(shape) * fi_type_size(type);
    size_t room = output->capacity ? output->capacity : fi_tensor_bytes(output);
    if (!output->data)
        output->data = fi__lend(job, context, &context->slots[script->input_count + index],
                                output->memory, bytes);
    else if (bytes > room)
        fi__fail(job, FI_ERROR_INPUT,
                 "output \"%s\" is %s %s and needs %zu bytes, but its buffer has %zu",
                 script->outputs[index].name, fi__shape_text(job, shape), fi_type_name(type), bytes,
                 room);
    else output->capacity = room;
    output->type = type;
    output->rank = shape->rank;
    memcpy(output->shape, shape->dims, sizeof output->shape);
}

/* ---- Running ---- */

static void fi__enqueue_request(fi__job *job, void *data) {
    const fi__request *request = (const fi__request *)data;
    const fi_model *model = request->context->model;
    fi__check_request_inputs(job, request, true);
    fi__check_count(job, "output(s)", request->outputs, request->output_count,
                    model->script->output_count);
    for (int i = 0; i < request->output_count; i++) {
        fi_tensor *output = &request->outputs[i];
        fi__check_memory(job, model, output, model->script->outputs[i].name);
        if (fi__is_lent(request->context, output->data)) output->data = NULL;
    }
    if (fi__is_on_cpu(model)) fi__run_on_cpu(job, request, NULL);
    else fi__run_on_gpu(job, request);
}

static void fi__wait_for_stream(fi__job *job, void *context) {
    const fi__stream *stream = &((const fi_context *)context)->stream;
    if (!stream->device) return;
    fi__forbid_capture(job, stream, "nothing can be waited for");
    fi__await_stream(job, &((const fi_context *)context)->model->shop, stream);
}

fi_status fi_enqueue(fi_context *context, const fi_tensor *inputs, int input_count,
                     fi_tensor *outputs, int output_count, fi_error *error) {
    fi__request request = {context, inputs, input_count, outputs, output_count};
    return fi__with_context(context, error, fi__enqueue_request, &request);
}

fi_status fi_wait(fi_context *context, fi_error *error) {
    return fi__with_context(context, error, fi__wait_for_stream, context);
}

fi_status fi_run(fi_context *context, const fi_tensor *inputs, int input_count, fi_tensor *outputs,
                 int output_count, fi_error *error) {
    fi_status status = fi_enqueue(context, inputs, input_count, outputs, output_count, error);
    /* After a failure too, nothing may go on reading the caller's tensors. */
    fi_status waited = fi_wait(context, status == FI_OK ? error : NULL);
    return status == FI_OK ? waited : status;
}
#line 1 "src/runtime/cpu.c"
/* A run on the CPU reference. It takes the graph as imported, so that it can judge the passes. */




typedef struct fi__host_slot {
    char *data;
    size_t capacity;
    int64_t height; /* while it is a pile */
} fi__host_slot;

/* What outlasts a segment. The rest is freed after each, so that a long loop takes no more. */
typedef struct fi__cpu_run {
    fi__job *job;
    const fi__request *request;
    fi__cpu_observer observer;
    fi__arena memory, sequels[2];
    const void **slots;
    fi__host_slot *own;
    const fi__sequel *sequel; /* of the previous segment; NULL at first */
    fi__text answers;         /* to that */
    fi__table visited;
} fi__cpu_run;

static void fi__end_cpu_run(void *data) {
    fi__cpu_run *run = (fi__cpu_run *)data;
    fi__arena_free(run->job->options, &run->memory);
    for (int i = 0; i < FI__COUNT(run->sequels); i++)
        fi__arena_free(run->job->options, &run->sequels[i]);
}

static void fi__require_data(fi__job *job, const fi__request *request, int slot) {
    if (slot >= request->input_count) return;
    const fi_tensor *input = &request->inputs[slot];
    if (!input->data && fi_tensor_bytes(input))
        fi__fail(job, FI_ERROR_INPUT,
                 "shapes depend on the values of input \"%s\", which has no data",
                 request->context->model->script->inputs[slot].name);
}

static void fi__evaluate_segment(fi__job *job, const fi__request *request, const fi__graph *g,
                                 const void **slots, double *step_seconds) {
    const int *uses = fi__count_uses(g);
    FI__EACH (fi__value, node, g->nodes)
        if (uses[(*node)->id] && (*node)->primitive == FI__INPUT)
            fi__require_data(job, request, (*node)->as.slot);
    double *seconds = step_seconds ? FI__NEW(job, double, g->nodes.count) : NULL;
    fi__evaluate_graph(g, slots, seconds);
    for (int id = 0; seconds && id < g->nodes.count; id++) {
        fi__ints steps = fi__origin_steps(job, g->nodes.items[id]->origin);
        /* The clock is coarse, and a node that ran should still be seen to have. */
        if (steps.count && uses[id]) step_seconds[steps.items[0]] += FI__MAX(seconds[id], 1e-9);
    }
}

/* Keeps the first `at` bytes of the slot, and puts `data` after them. */
static void fi__write_host_slot(fi__cpu_run *run, int slot, size_t at, const void *data,
                                size_t bytes) {
    fi__host_slot *own = &run->own[slot];
    if (!own->data || at + bytes > own->capacity) {
        own->capacity = 2 * at + bytes;
        char *larger = (char *)fi__allocate_block(run->job, &run->memory, own->capacity);
        if (own->data) memcpy(larger, own->data, at);
        fi__release_block(run->job->options, &run->memory, own->data);
        own->data = larger;
    }
    if (bytes) memcpy(own->data + at, data, bytes);
    run->slots[slot] = own->data;
}

static void fi__follow_on_cpu(fi__cpu_run *run, const fi__segment *segment, fi__arena *arena) {
    fi__job *job = run->job;
    FI__EACH (fi__output, output, segment->graph->outputs)
        fi__write_host_slot(run, output->slot, 0, run->slots[output->slot],
                            fi__bytes(output->value));
    FI__EACH (fi__deposit, deposit, segment->sequel->deposits) {
        int64_t *height = &run->own[deposit->pile].height;
        if (deposit->is_first) *height = 0;
        fi__write_host_slot(run, deposit->pile, (size_t)*height * deposit->row_bytes,
                            run->slots[deposit->from], (size_t)deposit->rows * deposit->row_bytes);
        *height += deposit->rows;
    }
    fi__text *answers = &run->answers;
    answers->count = 0;
    FI__EACH (fi__question, question, segment->sequel->questions) {
        fi__require_data(job, run->request, question->slot);
        fi__reserve(job, &run->memory, &answers->items, &answers->capacity,
                    answers->count + (int)question->bytes, 1);
        memcpy(answers->items + answers->count,
               question->is_height ? &run->own[question->slot].height : run->slots[question->slot],
               question->bytes);
        answers->count += (int)question->bytes;
    }
    fi__arena_free(job->options, arena);
    run->sequel = fi__keep_sequel(job, arena, segment->sequel);
}

static void fi__deliver_on_cpu(const fi__cpu_run *run, const fi__graph *g) {
    const fi__request *request = run->request;
    const fi__script *script = request->context->model->script;
    memmove(request->context->random_state, run->slots[fi__random_slot(script)],
            sizeof request->context->random_state);
    for (int i = 0; i < script->output_count; i++) {
        const fi__output *output = &g->outputs.items[i];
        fi__prepare_output(run->job, request, i, output->value->type, &output->value->shape);
        if (fi__bytes(output->value))
            memcpy(request->outputs[i].data, run->slots[output->slot], fi__bytes(output->value));
    }
}

/* Returns whether another follows. Its sequel goes to `arena`, which does not hold the last one. */
static bool fi__run_cpu_segment(fi__cpu_run *run, fi__arena *arena) {
    fi__job *job = run->job;
    const fi__request *request = run->request;
    const fi__script *script = request->context->model->script;
    fi__segment segment = run->sequel
                              ? fi__import_next(job, script, run->sequel, run->answers.items)
                              : fi__import_first(job, script, request->inputs);
    fi__key key = run->sequel ? fi__key_after(run->sequel, &run->answers) : 0;
    if (run->observer.visit && !fi__table_get(&run->visited, key)) {
        fi__table_put(job, &run->memory, &run->visited, key, run);
        run->observer.visit(job, &segment, run->observer.data);
    }
    if (!segment.sequel && !request->outputs) return false;
    fi__evaluate_segment(job, request, segment.graph, run->slots, run->observer.step_seconds);
    if (segment.sequel) fi__follow_on_cpu(run, &segment, arena);
    else fi__deliver_on_cpu(run, segment.graph);
    return segment.sequel != NULL;
}

void fi__run_on_cpu(fi__job *job, const fi__request *request, const fi__cpu_observer *observer) {
    const fi__script *script = request->context->model->script;
    fi__cpu_run run = FI__ZERO;
    run.job = job;
    run.request = request;
    if (observer) run.observer = *observer;
    run.slots = FI__NEW(job, const void *, script->slot_count);
    run.own = FI__NEW(job, fi__host_slot, script->slot_count);
    for (int i = 0; i < script->input_count; i++) run.slots[i] = request->inputs[i].data;
    run.slots[fi__random_slot(script)] = request->context->random_state;
    fi__cleanup started;
    fi__defer(job, &started, fi__end_cpu_run, &run);
    for (bool goes_on = true, is_odd = false; goes_on; is_odd = !is_odd) {
        fi__interlude segment;
        fi__begin_interlude(job, &segment);
        goes_on = fi__run_cpu_segment(&run, &run.sequels[is_odd]);
        fi__undo(job);
    }
    fi__undo(job);
}
#line 1 "src/runtime/gpu.c"
/* A run on the GPU: segment after segment, each with a plan that is looked up or made. */


/* Counted apart, so that a model's many answers cannot crowd out its first segments. */
enum { FI__MOST_FIRST_PLANS = 64, FI__MOST_LATER_PLANS = 512, FI__RECENT_PLANS = 64 };

typedef struct fi__run {
    fi__job *job;
    const fi__request *request;
    fi_context *context;
    fi__key key;              /* of the next plan */
    const fi__sequel *sequel; /* of the previous plan; NULL at first */
    fi__text answers;         /* to that */
} fi__run;

/* ---- Plans ---- */

static fi__plan *fi__plan_anew(fi__run *run) {
    fi__job *job = run->job;
    fi_model *model = run->context->model;
    fi__interlude planning;
    fi__begin_interlude(job, &planning);
    fi__segment segment = run->sequel
                              ? fi__import_next(job, model->script, run->sequel, run->answers.items)
                              : fi__import_first(job, model->script, run->request->inputs);
    fi__cleanup locked;
    fi__lock(job, &locked, &model->lock);
    fi__plan *plan = fi__make_plan(job, &model->shop, &run->context->own_stream, &segment);
    fi__undo(job);
    fi__undo(job);
    return plan;
}

static fi__cached_plan fi__take_plan(fi_context *context, int at) {
    fi__cached_plan cached = context->plans.items[at];
    if (at >= context->plans.count - context->latest_plans) context->latest_plans--;
    context->plans.count--;
    memmove(&context->plans.items[at], &context->plans.items[at + 1],
            (size_t)(context->plans.count - at) * sizeof cached);
    return cached;
}

/* Drops the oldest of a kind, if need be. A run that fills the cache by itself keeps its earliest
   plans for the next run, and its most recent for the loop that it may be in. */
static void fi__make_room_for_plan(fi__job *job, fi_context *context, bool is_first) {
    int count = context->plans.count, kin = 0, victim = 0;
    for (int at = count - 1; at >= 0; at--)
        if (context->plans.items[at].is_first == is_first) kin++, victim = at;
    fi__reserve(job, &context->memory, &context->plans.items, &context->plans.capacity, count + 1,
                sizeof(fi__cached_plan));
    if (kin < (is_first ? FI__MOST_FIRST_PLANS : FI__MOST_LATER_PLANS)) return;
    if (victim >= count - context->latest_plans) victim = count - FI__RECENT_PLANS;
    FI__CUDA(job, context->stream.device, cuStreamSynchronize, context->stream.handle);
    fi__free_plan(job->options, context->stream.device, fi__take_plan(context, victim).plan);
}

static fi__plan *fi__next_plan(fi__run *run) {
    fi_context *context = run->context;
    int at = context->plans.count - 1;
    while (at >= 0 && context->plans.items[at].key != run->key) at--;
    fi__cached_plan cached = {run->key, NULL, !run->sequel};
    if (at >= 0) {
        cached = fi__take_plan(context, at);
    } else {
        fi__forbid_capture(run->job, &context->stream, "a new shape cannot be planned");
        /* Room first, so that a finished plan cannot be lost. */
        fi__make_room_for_plan(run->job, context, cached.is_first);
        cached.plan = fi__plan_anew(run);
    }
    context->plans.items[context->plans.count++] = cached;
    context->latest_plans++;
    return cached.plan;
}

/* ---- Tensors ---- */

/* Kernels can use the caller's memory as it is. */
static bool fi__is_usable(const fi_tensor *tensor) {
    return tensor->memory == FI_MEMORY_DEVICE &&
           fi__address_of(tensor->data) % FI__SLOT_ALIGNMENT == 0;
}

static fi__address fi__use_own_slot(fi__job *job, fi_context *context, int slot, size_t bytes) {
    fi__reserve_device(job, &context->slots[slot].device, bytes);
    return context->bases[FI__FIRST_SLOT + slot] = context->slots[slot].device.address;
}

static void fi__bind_input(fi__job *job, fi_context *context, int slot, const fi_tensor *input) {
    const fi__stream *stream = &context->stream;
    size_t bytes = fi_tensor_bytes(input);
    /* An earlier output is about to be overwritten. */
    if (!bytes || (fi__is_usable(input) && !fi__is_lent(context, input->data))) {
        context->bases[FI__FIRST_SLOT + slot] = fi__address_of(input->data);
        return;
    }
    fi__address own = fi__use_own_slot(job, context, slot, bytes);
    if (input->memory == FI_MEMORY_HOST)
        FI__CUDA(job, stream->device, cuMemcpyHtoDAsync_v2, own, input->data, bytes,
                 stream->handle);
    else
        FI__CUDA(job, stream->device, cuMemcpyDtoDAsync_v2, own, fi__address_of(input->data), bytes,
                 stream->handle);
}

/* Not on the caller's stream, where a capture would start every replay from the seed again. */
static void fi__seed_on_first_use(fi__job *job, fi_context *context, int slot) {
    if (context->slots[slot].device.bytes) return;
    const fi__stream *stream = &context->own_stream;
    fi__address own = fi__use_own_slot(job, context, slot, sizeof context->random_state);
    FI__CUDA(job, stream->device, cuMemcpyHtoDAsync_v2, own, context->random_state,
             sizeof context->random_state, stream->handle);
    FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
}

static void fi__bind_results(fi__run *run, const fi__plan *plan) {
    for (int i = 0; i < plan->results.count; i++) {
        const fi__result *result = &plan->results.items[i];
        int random_slot = fi__random_slot(run->context->model->script);
        if (result->slot == random_slot) fi__seed_on_first_use(run->job, run->context, random_slot);
        bool is_output = result->slot < random_slot;
        if (is_output) fi__prepare_output(run->job, run->request, i, result->type, &result->shape);
        if (is_output && fi__is_usable(&run->request->outputs[i]))
            run->context->bases[FI__FIRST_SLOT + result->slot] =
                fi__address_of(run->request->outputs[i].data);
        else
            fi__use_own_slot(run->job, run->context, result->slot,
                             (size_t)fi__elements(&result->shape) * fi_type_size(result->type));
    }
}

static void fi__deliver(fi__job *job, const fi_context *context, int slot,
                        const fi_tensor *output) {
    const fi__stream *stream = &context->stream;
    fi__address from = context->bases[FI__FIRST_SLOT + slot];
    size_t bytes = fi_tensor_bytes(output);
    if (!bytes || fi__is_usable(output)) return;
    if (output->memory == FI_MEMORY_HOST)
        FI__CUDA(job, stream->device, cuMemcpyDtoHAsync_v2, output->data, from, bytes,
                 stream->handle);
    else
        FI__CUDA(job, stream->device, cuMemcpyDtoDAsync_v2, fi__address_of(output->data), from,
                 bytes, stream->handle);
}

/* ---- Between segments ---- */

static void fi__grow_pile(fi__job *job, fi__allocation *pile, size_t kept, size_t bytes) {
    const fi__stream *stream = pile->stream;
    fi__allocation other = {stream, 0, 0}, old = *pile;
    fi__cleanup allocated;
    fi__defer(job, &allocated, fi__free_device, &other);
    fi__reserve_device(job, &other, bytes + bytes / 2);
    if (kept)
        FI__CUDA(job, stream->device, cuMemcpyDtoDAsync_v2, other.address, old.address, kept,
                 stream->handle);
    *pile = other;
    other = old;
    fi__undo(job);
}

static void fi__deposit_on_gpu(fi__job *job, fi_context *context, const fi__deposit *deposit) {
    fi__slot *pile = &context->slots[deposit->pile];
    if (deposit->is_first) pile->height = 0;
    size_t kept = (size_t)pile->height * deposit->row_bytes;
    size_t added = (size_t)deposit->rows * deposit->row_bytes;
    if (kept + added > pile->device.bytes) fi__grow_pile(job, &pile->device, kept, kept + added);
    context->bases[FI__FIRST_SLOT + deposit->pile] = pile->device.address;
    pile->height += deposit->rows;
    if (added)
        FI__CUDA(job, context->stream.device, cuMemcpyDtoDAsync_v2, pile->device.address + kept,
                 context->bases[FI__FIRST_SLOT + deposit->from], added, context->stream.handle);
}

static void fi__read_answer(fi__run *run, const fi__question *question, void *answer) {
    fi__job *job = run->job;
    const fi__stream *stream = &run->context->stream;
    const fi_tensor *input =
        question->slot < run->request->input_count ? &run->request->inputs[question->slot] : NULL;
    if (question->is_height) {
        memcpy(answer, &run->context->slots[question->slot].height, question->bytes);
    } else if (input && input->memory == FI_MEMORY_HOST) {
        memcpy(answer, input->data, question->bytes);
    } else {
        if (fi__is_capturing(job, stream))
            fi__fail(job, FI_ERROR_UNSUPPORTED,
                     "this run cannot be captured: its shapes, branches or loops depend on values "
                     "on the device");
        FI__CUDA(job, stream->device, cuMemcpyDtoHAsync_v2, answer,
                 run->context->bases[FI__FIRST_SLOT + question->slot], question->bytes,
                 stream->handle);
        fi__await_stream(job, &run->context->model->shop, stream);
    }
}

static void fi__follow_sequel(fi__run *run, const fi__sequel *sequel) {
    fi__job *job = run->job;
    fi__text *answers = &run->answers;
    FI__EACH (fi__deposit, deposit, sequel->deposits)
        fi__deposit_on_gpu(job, run->context, deposit);
    answers->count = 0;
    FI__EACH (fi__question, question, sequel->questions) {
        int at = answers->count;
        answers->count += (int)question->bytes;
        fi__reserve(job, &job->scratch, &answers->items, &answers->capacity, answers->count, 1);
        fi__read_answer(run, question, answers->items + at);
    }
    run->sequel = sequel;
    run->key = fi__key_after(sequel, answers);
}

void fi__run_on_gpu(fi__job *job, const fi__request *request) {
    fi_context *context = request->context;
    fi__run run = FI__ZERO;
    run.job = job;
    run.request = request;
    run.context = context;
    context->latest_plans = 0;
    for (int i = 0; i < request->input_count; i++) {
        const fi_tensor *input = &request->inputs[i];
        run.key = fi__mix_bytes(run.key, input->shape, (size_t)input->rank * sizeof *input->shape);
        fi__bind_input(job, context, i, input);
    }
    for (;;) {
        fi__plan *plan = fi__next_plan(&run);
        fi__bind_results(&run, plan);
        fi__reserve_device(job, &context->arena, plan->arena_bytes);
        fi__reserve_device(job, &context->workspace, plan->workspace_bytes);
        context->bases[FI__ARENA_BASE] = context->arena.address;
        context->bases[FI__WORKSPACE_BASE] = context->workspace.address;
        fi__run_plan(job, plan, &context->stream, &context->own_stream, context->bases);
        if (!plan->sequel) break;
        fi__follow_sequel(&run, plan->sequel);
    }
    for (int i = 0; i < request->output_count; i++)
        fi__deliver(job, context, request->input_count + i, &request->outputs[i]);
}
#line 1 "src/runtime/model.c"




typedef struct fi__loading {
    const char *path; /* NULL if the bytes are given */
    fi__mapping bytes;
    fi_model *model;
} fi__loading;

static fi_model *fi__new_model(fi__job *job) {
    const fi_options *options = job->options;
    if (options->device < FI_DEVICE_CPU)
        fi__fail(job, FI_ERROR_ARGUMENT, "%d is not a device", options->device);
    if ((unsigned)options->precision > FI_PRECISION_BF16)
        fi__fail(job, FI_ERROR_ARGUMENT, "%d is not a precision", (int)options->precision);
    if (!options->allocator.allocate != !options->allocator.release)
        fi__fail(job, FI_ERROR_ARGUMENT, "an allocator needs both of its functions");
    fi__arena memory = FI__ZERO;
    fi_model *model = FI__KEEP(job, &memory, fi_model, 1);
    model->memory = memory;
    model->options = *options;
    model->shop.arena = model->shop.jit.arena = &model->memory;
    fi__mutex_init(&model->lock);
    return model;
}

/* Returns NULL, or why it cannot. */
static const char *fi__map_for_model(fi__job *job, fi_model *model, const char *path,
                                     fi__mapping *mapping) {
    fi__mapping none = FI__ZERO;
    FI__PUSH_IN(job, &model->memory, model->files, none);
    const char *fault = fi__map_file(path, mapping);
    if (!fault) model->files.items[model->files.count - 1] = *mapping;
    return fault;
}

static bool fi__lies_in(fi__job *job, const char *real_path, const char *folder) {
    const char *real_folder = fi__real_path(job, folder);
    return real_folder && (fi__equal_strings(real_folder, "/") ||
                           fi__starts_with(real_path, fi__format(job, "%s/", real_folder)));
}

typedef struct fi__external_request {
    fi__job *job;
    const fi__loading *loader;
} fi__external_request;

/* A link may lead next to where the model really is, as in Hugging Face's cache, but no further. */
static const void *fi__external_file(void *user, const char *location, size_t *size) {
    fi__job *job = ((const fi__external_request *)user)->job;
    const fi__loading *loader = ((const fi__external_request *)user)->loader;
    const char *folder = job->options->data_dir ? job->options->data_dir
                         : loader->path         ? fi__folder_of(job, loader->path)
                                                : NULL;
    if (!folder)
        fi__fail(job, FI_ERROR_FILE, "weights are in the file \"%s\": set data_dir to its folder",
                 location);
    const char *path = fi__format(job, "%s/%s", folder, location), *real = fi__real_path(job, path);
    const char *real_model = loader->path ? fi__real_path(job, loader->path) : NULL;
    if (real && !fi__lies_in(job, real, folder) &&
        !(real_model && fi__lies_in(job, real, fi__folder_of(job, real_model))))
        fi__fail(job, FI_ERROR_FILE, "the weights file \"%s\" leads outside the model's folder",
                 path);
    fi__mapping mapping = FI__ZERO;
    const char *fault = fi__map_for_model(job, loader->model, real ? real : path, &mapping);
    if (fault) fi__fail(job, FI_ERROR_FILE, "cannot read the weights file \"%s\": %s", path, fault);
    *size = mapping.size;
    return mapping.bytes;
}

static void fi__check_onnx(fi__job *job, onnx_result result, const onnx_error *error) {
    if (result != ONNX_OK)
        fi__fail(job, result == ONNX_ERROR_MEMORY ? FI_ERROR_MEMORY : FI_ERROR_MODEL, "%s",
                 error->message);
}

static void fi__load_model(fi__job *job, void *data) {
    fi__loading *loader = (fi__loading *)data;
    if (!loader->path && !loader->bytes.bytes)
        fi__fail(job, FI_ERROR_ARGUMENT, "no model was given");
    fi_model *model = loader->model = fi__new_model(job);
    fi_options *options = &model->options;
    options->tactic = fi__keep_string(job, &model->memory, options->tactic);
    options->cache_dir = fi__keep_string(job, &model->memory, options->cache_dir);
    options->data_dir = NULL;

    job->subject = loader->path;
    const char *fault =
        loader->path ? fi__map_for_model(job, model, loader->path, &loader->bytes) : NULL;
    if (fault) fi__fail(job, FI_ERROR_FILE, "%s", fault);
    onnx_options allocator = {options->allocator.allocate, options->allocator.release,
                              options->allocator.user};
    onnx_error error;
    fi__external_request request = {job, loader};
    fi__check_onnx(
        job, onnx_parse(loader->bytes.bytes, loader->bytes.size, &allocator, &model->onnx, &error),
        &error);
    fi__check_onnx(job, onnx_load_external(model->onnx, fi__external_file, &request, &error),
                   &error);
    model->script = model->shop.script = fi__script_create(job, &model->memory, model->onnx);
    job->subject = NULL;
    if (!fi__is_on_cpu(model)) fi__open_device(job, &model->shop.device, options->device);
}

static fi_model *fi__try_loading(fi__loading *loader, const fi_options *options, fi_error *error) {
    const fi_options defaults = FI__ZERO;
    if (fi__attempt(options ? options : &defaults, error, fi__load_model, loader) == FI_OK)
        return loader->model;
    fi_model_free(loader->model);
    return NULL;
}

fi_model *fi_load_file(const char *path, const fi_options *options, fi_error *error) {
    fi__loading loader = FI__ZERO;
    loader.path = path;
    return fi__try_loading(&loader, options, error);
}

fi_model *fi_load_memory(const void *bytes, size_t size, const fi_options *options,
                         fi_error *error) {
    fi__loading loader = FI__ZERO;
    loader.bytes.bytes = bytes;
    loader.bytes.size = size;
    return fi__try_loading(&loader, options, error);
}

static void fi__clear_workshop(fi__job *job, void *data) {
    fi__workshop *shop = (fi__workshop *)data;
    fi__cleanup entered;
    fi__enter_device(job, &entered, &shop->device);
    fi__close_blas(&shop->blas);
    fi__unload_kernels(&shop->jit, &shop->device);
    FI__EACH (fi__address, slab, shop->slabs) shop->device.cuMemFree_v2(*slab);
    fi__undo(job);
}

void fi_model_free(fi_model *model) {
    if (!model) return;
    if (model->shop.device.context)
        fi__attempt(&model->options, NULL, fi__clear_workshop, &model->shop);
    fi__close_device(&model->shop.device);
    onnx_free(model->onnx);
    FI__EACH (fi__mapping, file, model->files) fi__unmap_file(file);
    fi__mutex_destroy(&model->lock);
    fi__arena_free(&model->options, &model->memory);
}

int fi_input_count(const fi_model *model) { return model->script->input_count; }
int fi_output_count(const fi_model *model) { return model->script->output_count; }

const fi_tensor_info *fi_input_info(const fi_model *model, int index) {
    return index >= 0 && index < fi_input_count(model) ? &model->script->inputs[index] : NULL;
}

const fi_tensor_info *fi_output_info(const fi_model *model, int index) {
    return index >= 0 && index < fi_output_count(model) ? &model->script->outputs[index] : NULL;
}

const char *fi_device_name(const fi_model *model) {
    return fi__is_on_cpu(model) ? "CPU reference" : model->shop.device.name;
}
#line 1 "src/runtime/report.c"
/* What a run consists of, and how long it and its launches take. */




#include <stdlib.h>
#include <time.h>

enum { FI__RUNS_IN_A_BATCH = 8, FI__PROFILE_ROUNDS = 11, FI__OPERATORS_IN_A_NAME = 6 };

typedef FI__ARRAY(double) fi__samples;

typedef struct fi__survey {
    fi__request request;
    fi_report *report;
    FI__ARRAY(fi_launch_info) launches;
    const char *architecture;
    double seconds;
    bool times_launches;
} fi__survey;

static int fi__compare_samples(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double fi__median(const fi__samples *samples) {
    qsort(samples->items, (size_t)samples->count, sizeof(double), fi__compare_samples);
    return samples->items[samples->count / 2];
}

/* ---- Describing ---- */

static const char *fi__launch_name(fi__job *job, const fi__script *script, const fi__ints *steps) {
    fi__text name = FI__ZERO;
    for (int i = 0; i < FI__MIN(steps->count, FI__OPERATORS_IN_A_NAME); i++)
        fi__append(job, &name, "%s%s", i ? "+" : "", fi__step_operator(script, steps->items[i]));
    if (steps->count > FI__OPERATORS_IN_A_NAME) fi__append(job, &name, "+...");
    return steps->count ? name.items : "copy";
}

static fi_launch_info *fi__add_entry(fi__job *job, fi__survey *survey, const fi__ints *steps,
                                     const char *tactic) {
    fi_context *context = survey->request.context;
    const fi__script *script = context->model->script;
    const char **nodes = FI__KEEP(job, &context->report, const char *, steps->count);
    for (int i = 0; i < steps->count; i++) nodes[i] = fi__step_name(script, steps->items[i]);
    fi_launch_info info = FI__ZERO;
    info.name = fi__keep_string(job, &context->report, fi__launch_name(job, script, steps));
    info.tactic = fi__keep_string(job, &context->report, tactic);
    info.source = "";
    info.nodes = nodes;
    info.node_count = steps->count;
    FI__PUSH_IN(job, &context->report, survey->launches, info);
    survey->report->launches = survey->launches.items;
    return &survey->launches.items[survey->report->launch_count++];
}

static void fi__describe_plan(fi__job *job, fi__survey *survey, const fi__plan *plan) {
    fi__arena *arena = &survey->request.context->report;
    for (int at = 0; at < plan->launches.count; at++) {
        const fi__launch *launch = &plan->launches.items[at];
        const char **candidates = FI__KEEP(job, arena, const char *, launch->candidate_count);
        for (int i = 0; i < launch->candidate_count; i++)
            candidates[i] = fi__keep_string(job, arena, launch->candidates[i]);
        fi_launch_info *info = fi__add_entry(job, survey, &plan->steps[at], launch->tactic);
        info->candidates = candidates;
        info->candidate_count = launch->candidate_count;
        if (launch->kernel) info->source = launch->kernel->source;
    }
    survey->report->activation_bytes = FI__MAX(survey->report->activation_bytes, plan->arena_bytes);
}

static void fi__begin_survey(fi__job *job, fi__survey *survey, bool needs_data) {
    if (!survey->report) fi__fail(job, FI_ERROR_ARGUMENT, "the report is NULL");
    memset(survey->report, 0, sizeof *survey->report);
    fi__arena_free(job->options, &survey->request.context->report);
    fi__check_request_inputs(job, &survey->request, needs_data);
}

typedef struct fi__sketch {
    const fi_options *options;
    fi__plan *plan;
} fi__sketch;

static void fi__drop_sketch(void *sketch) {
    fi__free_plan(((fi__sketch *)sketch)->options, NULL, ((fi__sketch *)sketch)->plan);
}

static void fi__describe_segment(fi__job *job, const fi__segment *segment, void *data) {
    fi__survey *survey = (fi__survey *)data;
    fi_model *model = survey->request.context->model;
    fi__target target = fi__target_named(job, survey->architecture ? survey->architecture : "");
    fi__cleanup locked, sketched;
    fi__lock(job, &locked, &model->lock);
    fi__sketch sketch = {job->options, fi__sketch_plan(job, &model->shop, &target, segment)};
    fi__defer(job, &sketched, fi__drop_sketch, &sketch);
    fi__describe_plan(job, survey, sketch.plan);
    fi__undo(job);
    fi__undo(job);
}

static void fi__inspect_request(fi__job *job, void *data) {
    fi__survey *survey = (fi__survey *)data;
    const fi__request *request = &survey->request;
    fi__cpu_observer observer = {fi__describe_segment, survey, NULL};
    fi__begin_survey(job, survey, false);
    for (int i = 0; i < request->input_count; i++)
        if (request->inputs[i].memory != FI_MEMORY_HOST)
            fi__fail(job, FI_ERROR_INPUT,
                     "input \"%s\" is on the device, and fi_inspect takes only host tensors; their "
                     "data may be NULL",
                     request->context->model->script->inputs[i].name);
    fi__run_on_cpu(job, request, &observer);
}

/* ---- Timing ---- */

/* The reference is far too slow to repeat for long, so it runs once. */
static void fi__time_on_cpu(fi__job *job, fi__survey *survey) {
    int step_count = survey->request.context->model->script->step_count;
    fi__cpu_observer observer = {NULL, NULL, FI__NEW(job, double, step_count)};
    clock_t start = clock();
    fi__run_on_cpu(job, &survey->request, &observer);
    survey->report->median_ms = 1000.0 * (double)(clock() - start) / CLOCKS_PER_SEC;
    survey->report->run_count = 1;
    for (int step = 0; step < step_count; step++) {
        fi__ints only = {&step, 1, 1};
        if (observer.step_seconds[step] > 0)
            fi__add_entry(job, survey, &only, "reference")->median_ms =
                survey->times_launches ? 1000 * observer.step_seconds[step] : 0;
    }
}

static void fi__run_into_own_buffers(fi__job *job, const fi__request *request) {
    for (int i = 0; i < request->output_count; i++) request->outputs[i].data = NULL;
    fi__run_on_gpu(job, request);
}

/* Runs are queued in batches, so that the GPU never waits for the host between two events. */
static void fi__time_runs(fi__job *job, fi__survey *survey) {
    const fi__stream *stream = &survey->request.context->stream;
    const double warm_up_ms = FI__MIN(200, 250 * survey->seconds), shortest_ms = 0.005;
    fi__samples samples = FI__ZERO;
    fi__stopwatch watch;
    fi__start_stopwatch(job, &watch, stream, FI__RUNS_IN_A_BATCH + 1);
    for (double elapsed_ms = -warm_up_ms; !samples.count || elapsed_ms < 1000 * survey->seconds;) {
        bool is_warm = elapsed_ms >= 0;
        for (int event = 0; event <= FI__RUNS_IN_A_BATCH; event++) {
            fi__run_into_own_buffers(job, &survey->request);
            fi__mark_time(job, &watch, event, false);
        }
        FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
        for (int lap = 0; lap < FI__RUNS_IN_A_BATCH; lap++) {
            double ms = fi__lap_ms(job, &watch, lap);
            elapsed_ms += FI__MAX(ms, shortest_ms);
            if (is_warm) FI__PUSH(job, samples, ms);
        }
    }
    fi__undo(job);
    survey->report->median_ms = fi__median(&samples);
    survey->report->run_count = samples.count;
}

typedef struct fi__timed_plans {
    const fi_context *context;
    const fi__stopwatch *watch;
} fi__timed_plans;

static void fi__issue_between_events(fi__job *job, const fi__stream *stream, void *data) {
    const fi__timed_plans *timed = (const fi__timed_plans *)data;
    const fi_context *context = timed->context;
    int event = 0;
    fi__mark_time(job, timed->watch, event++, true);
    for (int i = context->plans.count - context->latest_plans; i < context->plans.count; i++) {
        FI__EACH (fi__launch, launch, context->plans.items[i].plan->launches) {
            fi__issue(job, stream, launch, context->bases, false);
            fi__mark_time(job, timed->watch, event++, true);
        }
    }
}

/* Replays each plan of the last run once, with an event after each launch, so that each meets the
   caches as it really does. */
static void fi__time_launches(fi__job *job, fi__survey *survey) {
    const fi_context *context = survey->request.context;
    const fi__stream *stream = &context->own_stream;
    int count = survey->launches.count;
    fi__samples *samples = FI__NEW(job, fi__samples, count);
    fi__stopwatch watch;
    fi__timed_plans timed = {context, &watch};
    fi__start_stopwatch(job, &watch, stream, count + 1);
    void *graph = fi__capture_timed(job, &watch, fi__issue_between_events, &timed);
    for (int round = 0; round < FI__PROFILE_ROUNDS; round++) {
        FI__CUDA(job, stream->device, cuGraphLaunch, graph, stream->handle);
        FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
        for (int at = 0; at < count; at++) FI__PUSH(job, samples[at], fi__lap_ms(job, &watch, at));
    }
    fi__undo(job);
    /* Out of their turn, a loop's plans may have met a counter that is past its end. */
    *stream->fault = 0;
    for (int at = 0; at < count; at++)
        survey->launches.items[at].median_ms = fi__median(&samples[at]);
}

static void fi__time_on_gpu(fi__job *job, fi__survey *survey) {
    fi__request *request = &survey->request;
    const fi_context *context = request->context;
    fi__forbid_capture(job, &context->stream, "runs cannot be timed");
    for (int i = 0; i < request->output_count; i++) request->outputs[i].memory = FI_MEMORY_DEVICE;
    fi__run_into_own_buffers(job, request);
    fi__await_stream(job, &context->model->shop, &context->stream);
    /* That run left the inputs on the device. */
    fi_tensor *resident =
        FI__COPY(job, &job->scratch, fi_tensor, request->inputs, request->input_count);
    for (int i = 0; i < request->input_count; i++) {
        resident[i].memory = FI_MEMORY_DEVICE;
        resident[i].data = fi__pointer_to(context->bases[FI__FIRST_SLOT + i]);
    }
    request->inputs = resident;
    fi__time_runs(job, survey);
    for (int i = context->plans.count - context->latest_plans; i < context->plans.count; i++)
        fi__describe_plan(job, survey, context->plans.items[i].plan);
    if (survey->times_launches) fi__time_launches(job, survey);
}

static void fi__time_request(fi__job *job, void *data) {
    fi__survey *survey = (fi__survey *)data;
    const fi_model *model = survey->request.context->model;
    fi__begin_survey(job, survey, true);
    if (!(survey->seconds >= 0))
        fi__fail(job, FI_ERROR_ARGUMENT, "the duration must be 0 seconds or more");
    survey->request.output_count = model->script->output_count;
    survey->request.outputs = FI__NEW(job, fi_tensor, survey->request.output_count);
    if (fi__is_on_cpu(model)) fi__time_on_cpu(job, survey);
    else fi__time_on_gpu(job, survey);
}

/* ---- The API ---- */

static fi__survey fi__survey_of(fi_context *context, const fi_tensor *inputs, int input_count,
                                double seconds, fi_report *report) {
    fi__survey survey = FI__ZERO;
    survey.request.context = context;
    survey.request.inputs = inputs;
    survey.request.input_count = input_count;
    survey.seconds = seconds;
    survey.report = report;
    return survey;
}

fi_status fi_inspect(fi_context *context, const fi_tensor *inputs, int input_count,
                     const char *architecture, fi_report *report, fi_error *error) {
    fi__survey survey = fi__survey_of(context, inputs, input_count, 0, report);
    survey.architecture = architecture;
    return fi__with_context(context, error, fi__inspect_request, &survey);
}

fi_status fi_benchmark(fi_context *context, const fi_tensor *inputs, int input_count,
                       double seconds, fi_report *report, fi_error *error) {
    fi__survey survey = fi__survey_of(context, inputs, input_count, seconds, report);
    return fi__with_context(context, error, fi__time_request, &survey);
}

fi_status fi_profile(fi_context *context, const fi_tensor *inputs, int input_count, double seconds,
                     fi_report *report, fi_error *error) {
    fi__survey survey = fi__survey_of(context, inputs, input_count, seconds, report);
    survey.times_launches = true;
    return fi__with_context(context, error, fi__time_request, &survey);
}
#endif
