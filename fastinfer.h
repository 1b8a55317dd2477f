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
    FI_BF16 = 16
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
   overlap the inputs. On success every output's `type`, `rank` and `shape` are set. */
fi_status fi_run(fi_context *context, const fi_tensor *inputs, int input_count, fi_tensor *outputs,
                 int output_count, fi_error *error);

/* The same without the wait: the work is on the context's stream when this returns. Keep every
   tensor alive, and read no output, until the stream has passed it or fi_wait has returned.

   This call, and no other on the context, may be captured into your own CUDA graph. Run the same
   shapes, in the same kinds of memory, once first: during a capture, a call that would have to
   plan, allocate or wait is refused, and leaves the capture open. A run whose shapes depend on
   values on the device cannot be captured. Your graph points into the context's memory, so launch
   it only while the context lives and has run no new shape since. */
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
static inline bool fi__is_signed_integer(fi_type type) {
    return type == FI_I8 || type == FI_I16 || type == FI_I32 || type == FI_I64;
}

/* One element: `real` for float types, otherwise `integer` (uint64 as its bit pattern). */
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
    FI__SCAN,      /* running sums along `as.axis`, each including its own element */
    /* Input 0, [rows, width], with row indices[i] replaced by row `i` of input 2. The indices are
       input 1, [count, 1], and negative ones count from the end. */
    FI__SCATTER
} fi__primitive;

/* X(name, operands, gives bool). Operands share one type, but for WHERE's first.
   DIV and REM truncate as in C, but integers give 0 for a divisor of 0. ROUND takes ties to even.
   ROUND_TF32 keeps 10 bits of fraction. MIN and MAX pass NaN on. NOT, AND, OR and XOR are bitwise,
   and logical on bool. Integers wrap. RANDOM gives 64 random bits for a uint64 key and counter. */
/* clang-format off */
#define FI__OPS(X) \
    X(CAST, 1, false) X(NEG, 1, false) X(ABS, 1, false) X(FLOOR, 1, false) X(CEIL, 1, false) \
    X(ROUND, 1, false) X(ROUND_TF32, 1, false) X(SQRT, 1, false) X(EXP, 1, false) \
    X(EXPM1, 1, false) X(LOG, 1, false) X(LOG1P, 1, false) X(SIN, 1, false) X(COS, 1, false) \
    X(TANH, 1, false) X(SIGMOID, 1, false) X(ERF, 1, false) X(NOT, 1, false) X(ADD, 2, false) \
    X(SUB, 2, false) X(MUL, 2, false) X(DIV, 2, false) X(REM, 2, false) X(POW, 2, false) \
    X(MIN, 2, false) X(MAX, 2, false) X(AND, 2, false) X(OR, 2, false) X(XOR, 2, false) \
    X(RANDOM, 2, false) X(EQUAL, 2, true) X(LESS, 2, true) X(LESS_EQUAL, 2, true) X(WHERE, 3, false)
/* clang-format on */

#define FI__OP_ENUMERATOR(name, operands, gives_bool) FI__##name,
typedef enum fi__op { FI__OPS(FI__OP_ENUMERATOR) FI__OP_COUNT } fi__op;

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
    int unused;          /* rules are hashed, so they have no padding */
} fi__attention_rule;

/* A set of ONNX nodes, by position in the model. NULL is empty. */
typedef struct fi__origin {
    int step; /* -1 in a union */
    const struct fi__origin *left, *right;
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
        int slot, axis;
        fi__op op;
        fi__view_rule view;
        int64_t before[FI_MAX_RANK];
        fi__reduce_rule reduce;
        fi__conv_rule conv;
        fi__attention_rule attention;
    } as;
    const void *data;
    fi__key key;      /* of the whole expression; a weight has the same key in every plan */
    bool is_constant; /* depends on no input's values */
    bool is_weight;   /* nor on any input's shape */
    const fi__origin *origin;

    /* Set by the passes that fill in a schedule. */
    bool is_stored; /* so a view of it must not be merged with it */
    bool is_rough;  /* it is rounded to 16 bits before it matters, so its last bits may be wrong */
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

FI__LIB const fi__origin *fi__origin_of_step(fi__job *job, int step);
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
FI__LIB fi__value fi__scatter(fi__graph *g, fi__value x, fi__value indices, fi__value updates);

FI__LIB fi__value fi__scan(fi__graph *g, fi__value x, int axis);
FI__LIB fi__value fi__reduce(fi__graph *g, fi__op op, fi__value x, unsigned axes);
/* What reducing no elements gives. */
FI__LIB fi__number fi__reduce_identity(fi__op op, fi_type type);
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
    if (op == FI__NOT || op == FI__AND || op == FI__OR || op == FI__XOR) return !fi__is_float(type);
    if ((op >= FI__FLOOR && op <= FI__ERF) || op == FI__POW) return fi__is_float(type);
    return type != FI_BOOL || op >= FI__MIN;
}

fi__value fi__map(fi__graph *g, fi__op op, fi__value a, fi__value b, fi__value c) {
    const fi__op_info *info = fi__describe_op(op);
    fi__value inputs[] = {a, b, c}, last = c ? c : b ? b : a;
    int count = c ? 3 : b ? 2 : 1;
    if (op == FI__WHERE && a->type != FI_BOOL)
        fi__fail(g->job, FI_ERROR_MODEL, "a condition is %s, not bool", fi_type_name(a->type));
    fi__check_same_type(g, c ? b : a, last);
    if (!fi__op_takes(op, last->type))
        fi__fail(g->job, FI_ERROR_MODEL, "%s does not take %s", info->name,
                 fi_type_name(last->type));
    fi__shape shape = a->shape;
    for (int i = 1; i < count; i++) shape = fi__broadcast_shapes(g->job, &shape, &inputs[i]->shape);
    for (int i = 0; i < count; i++) inputs[i] = fi__with_rank(g, inputs[i], shape.rank);
    fi__node draft =
        fi__draft(FI__MAP, info->gives_bool ? FI_BOOL : last->type, &shape, inputs, count);
    draft.as.op = op;
    return fi__finish(g, &draft);
}

fi__value fi__cast(fi__graph *g, fi__value x, fi_type type) {
    if (x->type == type) return x;
    fi__node draft = fi__draft(FI__MAP, type, &x->shape, &x, 1);
    draft.as.op = FI__CAST;
    return fi__finish(g, &draft);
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

fi__value fi__scatter(fi__graph *g, fi__value x, fi__value indices, fi__value updates) {
    fi__check_same_type(g, x, updates);
    if (!fi__count(updates)) return x;
    fi__value inputs[] = {x, indices, updates};
    fi__node draft = fi__draft(FI__SCATTER, x->type, &x->shape, inputs, 3);
    return fi__finish(g, &draft);
}

/* ---- Reductions and matrix work ---- */

fi__value fi__scan(fi__graph *g, fi__value x, int axis) {
    if (x->type == FI_BOOL) fi__fail(g->job, FI_ERROR_MODEL, "cannot add bool");
    if (fi__dim(x, axis) == 1) return x;
    fi__node draft = fi__draft(FI__SCAN, x->type, &x->shape, &x, 1);
    draft.as.axis = axis;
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
    if (a->type == FI_BOOL) fi__fail(g->job, FI_ERROR_MODEL, "cannot multiply bool");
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
    node->is_stored = node->is_rough = false;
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

const fi__origin *fi__origin_of_step(fi__job *job, int step) {
    fi__origin *origin = FI__NEW(job, fi__origin, 1);
    origin->step = step;
    return origin;
}

const fi__origin *fi__join_origins(fi__job *job, const fi__origin *a, const fi__origin *b) {
    if (!a || !b || a == b) return a ? a : b;
    fi__origin both = {-1, a, b};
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
                                        "MATMUL", "CONV",     "ATTENTION", "SCAN",   "SCATTER"};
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
    static const fi__type_row rows[] = {
        {FI_F32, "float32", 4}, {FI_F16, "float16", 2},    {FI_BF16, "bfloat16", 2},
        {FI_I64, "int64", 8},   {FI_I32, "int32", 4},      {FI_I16, "int16", 2},
        {FI_I8, "int8", 1},     {FI_U64, "uint64", 8},     {FI_U32, "uint32", 4},
        {FI_U16, "uint16", 2},  {FI_U8, "uint8", 1},       {FI_BOOL, "bool", 1},
        {FI_F64, "float64", 8}, {FI_NO_TYPE, "unknown", 0}};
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

FI__LIB void fi__reference_attention(fi__job *job, fi__value node, const void *const *in,
                                     void *out);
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


#line 1 "src/reference/scalar.h"
#ifndef FI__SCALAR_H
#define FI__SCALAR_H



/* Any op but CAST, on operands of `type`. The result is still 64 bits wide: storing it is what
   rounds or wraps it. */
FI__LIB fi__number fi__apply_op(fi__op op, fi_type type, const fi__number *operands);

#endif
#line 5 "src/reference/reference.c"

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
    case FI__MAP: fi__reference_map(node, in, out); break;
    case FI__RESHAPE: memcpy(out, in[0], fi__bytes(node)); break;
    case FI__VIEW: fi__reference_view(node, in, out); break;
    case FI__PAD: fi__reference_pad(node, in, out); break;
    case FI__CONCAT: fi__reference_concat(node, in, out); break;
    case FI__GATHER: fi__reference_gather(job, node, in, out); break;
    case FI__ATTENTION: fi__reference_attention(job, node, in, out); break;
    case FI__SCAN: fi__reference_scan(node, in, out); break;
    case FI__SCATTER: fi__reference_scatter(job, node, in, out); break;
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
        tensors[id] = fi__reference_node(job, node, in);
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
    int64_t length = fi__dim(node, node->as.axis);
    int64_t width = fi__span(&node->shape, node->as.axis + 1, fi__rank(node));
    for (int64_t line = 0, lines = fi__count(node) / length; line < lines; line++) {
        fi__number operands[] = {fi__reduce_identity(FI__ADD, node->type), {0}};
        for (int64_t step = 0; step < length; step++) {
            int64_t at = (line / width * length + step) * width + line % width;
            operands[1] = fi__read_number(node->type, in[0], at);
            operands[0] = fi__apply_op(FI__ADD, node->type, operands);
            fi__write_number(node->type, out, at, operands[0]);
        }
    }
}

void fi__reference_scatter(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__value indices = node->inputs[1];
    size_t row_bytes = (size_t)fi__dim(node, 1) * fi_type_size(node->type);
    memcpy(out, in[0], fi__bytes(node));
    for (int64_t i = 0; i < fi__dim(indices, 0); i++) {
        int64_t row =
            fi__checked_index(job, fi__read_number(indices->type, in[1], i), fi__dim(node, 0));
        memcpy((char *)out + (size_t)row * row_bytes, (const char *)in[2] + (size_t)i * row_bytes,
               row_bytes);
    }
}
#line 1 "src/import/activations.c"
/* Activations that take more than one op. */
#line 1 "src/import/operator.h"
/* What an ONNX operator is to the importer: a row in its family's table, and a lowering. */
#ifndef FI__OPERATOR_H
#define FI__OPERATOR_H




/* One ONNX node, as its lowering sees it. */
typedef struct fi__onnx_call {
    fi__job *job;
    struct fi__importer *importer;
    const onnx_node *node;
    int position; /* of the node in the model */
    int opset, variant;
    fi__value *in;  /* NULL for each optional input that is left out */
    fi__value *out; /* a lowering returns the first, and sets the rest here */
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

static fi__value fi__import_cast(fi__graph *g, const fi__onnx_call *call) {
    return fi__cast(g, call->in[0], (fi_type)fi__int_attribute(call, "to", FI_NO_TYPE));
}

static fi__value fi__import_cast_like(fi__graph *g, const fi__onnx_call *call) {
    return fi__cast(g, call->in[0], call->in[1]->type);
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
    return fi__is_nan(g, call->in[0]);
}

static fi__value fi__import_is_inf(fi__graph *g, const fi__onnx_call *call) {
    /* Nothing equals NaN. */
    double high = fi__int_attribute(call, "detect_positive", 1) ? INFINITY : NAN;
    double low = fi__int_attribute(call, "detect_negative", 1) ? -INFINITY : NAN;
    return fi__binary(g, FI__OR, fi__with_scalar(g, FI__EQUAL, call->in[0], high),
                      fi__with_scalar(g, FI__EQUAL, call->in[0], low));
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

/* These only concern 8-bit floats, which are refused wherever they appear. */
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
        {"Cast", fi__import_cast, 0, 6, 1, 1, 1, 0, "!to:type " FI__FLOAT8_ATTRIBUTES},
        {"CastLike", fi__import_cast_like, 0, 15, 2, 2, 1, 0, FI__FLOAT8_ATTRIBUTES},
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
    fi_type type = fi__is_half(start->type) ? FI_F32 : start->type;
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
         "stash_type=1"},
        {"EyeLike", fi__import_eye_like, 0, 9, 1, 1, 1, 0, "dtype:type k:int"},
        {"Trilu", fi__import_trilu, 0, 14, 1, 2, 1, FI__KNOWN(1), "upper:int"},
        {"OneHot", fi__import_one_hot, 0, 9, 3, 3, 1, FI__KNOWN(1), "axis:int"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/importer.c"
/* Lowers a script for concrete shapes, stopping wherever it needs a value that must be computed. */
#line 1 "src/import/script.h"
/* The insides of a script, shared by the files that make it and the one that lowers it. */
#ifndef FI__SCRIPT_H
#define FI__SCRIPT_H

#line 1 "src/import/import.h"
/* From ONNX to primitives, in two stages. At load, a script resolves names and operators and makes
   every check that needs no shapes. For each new input shape, an importer lowers the script. */
#ifndef FI__IMPORT_H
#define FI__IMPORT_H




typedef struct fi__step fi__step;   /* one ONNX node */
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
/* Both live as long as the script. A node with no name is called such as "Relu_7". */
FI__LIB const char *fi__step_name(const fi__script *script, int step);
FI__LIB const char *fi__step_operator(const fi__script *script, int step);

/* Fails with FI_ERROR_INPUT unless types, ranks and sizes are what the model declares. It does not
   look at `data`. */
FI__LIB void fi__check_inputs(fi__job *job, const fi__script *script, const fi_tensor *inputs);

/* A tensor whose values the importer must know before it can go on, as a Reshape's shape. */
typedef struct fi__question {
    int slot;
    size_t bytes;
} fi__question;

/* A stretch of the model that needs no computed value to fix its shapes. */
typedef struct fi__segment {
    /* Its outputs are the computed tensors that later segments need; in the last segment, exactly
       the model's outputs, in order. The random state follows them if the segment draws. No other
       slot is written twice, or both read and written by one segment. It may hold dead nodes, and
       may have no outputs. */
    fi__graph *graph;
    const fi__question *questions; /* none in the last segment alone */
    int question_count;
} fi__segment;

typedef struct fi__importer fi__importer;

/* Takes checked inputs, and does not look at their `data`. Lives in scratch memory. */
FI__LIB fi__importer *fi__importer_create(fi__job *job, const fi__script *script,
                                          const fi_tensor *inputs);
/* Lowers the next segment. `answers` holds the bytes that the previous segment asked for, one
   question after another with no gaps; it is NULL for the first segment. */
FI__LIB fi__segment fi__import_segment(fi__importer *im, const void *answers);

#endif
#line 6 "src/import/script.h"


enum { FI__OMITTED = -1 }; /* in place of the number of an optional input or output */

struct fi__step {
    const onnx_node *node;
    bool is_needed; /* by an output of the model; other steps have no row, and are skipped */
    const fi__operator *row;
    const char *name;
    const char *subject; /* of its messages */
    int *inputs, *outputs;
};

typedef struct fi__name {
    const char *text;
    const onnx_tensor *initializer;
    bool is_sparse;
    int producer; /* a step, or -1 */
    int last_use; /* a step; step_count for an output of the model; -1 if nothing needs it */
} fi__name;

/* One axis of one of the model's inputs. */
typedef struct fi__input_axis {
    int input, axis;
} fi__input_axis;

struct fi__names {
    fi__name *all; /* by number: initializers, the model's inputs, then what nodes write */
    int count, first_input;
    int *outputs;
    fi__input_axis *namesakes; /* at [input * FI_MAX_RANK + axis], the first axis with its symbol */
    int opset;
    bool inputs_vary;
};

/* ---- support.c: what we can run ---- */

/* Gives each needed step its row, or fails with one message that lists all that have none. */
FI__LIB void fi__match_operators(fi__job *job, const fi__names *names, fi__step *steps, int count);
/* Takes any of ONNX's codes. FI_NO_TYPE if we lack that type. */
FI__LIB fi_type fi__type_from_onnx(int64_t element_type);
/* Why an initializer cannot be used, such as "a string tensor", or NULL. */
FI__LIB const char *fi__initializer_obstacle(fi__job *job, const fi__name *name);

#endif
#line 3 "src/import/importer.c"



/* Known inputs are shapes, axes and the like. The cap keeps planning independent of tensor sizes.
 */
enum { FI__MOST_KNOWN_ELEMENTS = 1 << 16 };

/* What a name stands for. */
typedef struct fi__meaning {
    fi__value value; /* perhaps of an earlier segment's graph; NULL for an untouched initializer */
    /* A constant that may differ in the next plan. The graph cannot tell, for a scalar. */
    bool follows_shapes;
} fi__meaning;

struct fi__importer {
    fi__job *job;
    const fi__script *script;
    fi__graph *g;
    fi__meaning *meanings;
    int next_step, next_slot;
    fi__values asked;       /* the INPUTs that the last segment asked about */
    fi__value *answers;     /* by slot, the literals that replace them */
    fi__value random_state; /* NULL until this segment draws */
    bool shapes_vary;
};

fi__importer *fi__importer_create(fi__job *job, const fi__script *script, const fi_tensor *inputs) {
    fi__importer *im = FI__NEW(job, fi__importer, 1);
    im->job = job;
    im->script = script;
    im->g = fi__graph_create(job);
    im->meanings = FI__NEW(job, fi__meaning, script->names->count);
    im->next_slot = fi__random_slot(script) + 1;
    im->answers = FI__NEW(job, fi__value, script->slot_count);
    im->shapes_vary = script->names->inputs_vary;
    for (int slot = 0; slot < script->input_count; slot++) {
        fi__shape shape = fi__make_shape(job, inputs[slot].rank, inputs[slot].shape);
        im->meanings[script->names->first_input + slot].value =
            fi__slot_value(im->g, slot, inputs[slot].type, &shape);
    }
    return im;
}

/* Brings a name's value into the current graph, so a segment holds only the constants it uses. */
static fi__meaning *fi__look_up(fi__importer *im, int name) {
    fi__meaning *meaning = &im->meanings[name];
    fi__value value = meaning->value;
    if (!value) value = fi__tensor_constant(im->g, im->script->names->all[name].initializer);
    if (value->primitive == FI__INPUT && im->answers[value->as.slot]) {
        value = im->answers[value->as.slot];
        meaning->follows_shapes = true;
    }
    meaning->value = fi__transplant(im->g, value);
    return meaning;
}

/* ---- One step ---- */

static fi__value fi__literal_like(fi__importer *im, fi__value x, const void *data, bool varies) {
    im->g->shape_dependent = varies;
    fi__value literal = fi__literal(im->g, x->type, &x->shape, data);
    im->g->shape_dependent = false;
    return literal;
}

/* Turns the inputs that the step must know into literals. Returns the names that are computed. */
static fi__ints fi__settle_known_inputs(fi__importer *im, const fi__step *step) {
    fi__ints unknown = FI__ZERO;
    for (int i = 0; step->row->known && i < step->node->input_count; i++) {
        if (!(step->row->known & FI__KNOWN(i)) || step->inputs[i] == FI__OMITTED) continue;
        fi__meaning *meaning = fi__look_up(im, step->inputs[i]);
        fi__value x = meaning->value;
        if (fi__rank(x) > 1 || fi__count(x) > FI__MOST_KNOWN_ELEMENTS)
            fi__fail(im->job, FI_ERROR_MODEL, "input \"%s\" is %s, not a scalar or a short list",
                     step->node->inputs[i], fi__shape_text(im->job, &x->shape));
        if (!x->is_constant) FI__PUSH(im->job, unknown, step->inputs[i]);
        else if (x->primitive != FI__CONSTANT)
            meaning->value =
                fi__literal_like(im, x, fi__evaluate_constant(im->job, x), meaning->follows_shapes);
    }
    return unknown;
}

static fi__onnx_call fi__prepare_call(fi__importer *im, const fi__step *step) {
    const fi__operator *row = step->row;
    fi__onnx_call call = FI__ZERO;
    call.job = im->job;
    call.importer = im;
    call.node = step->node;
    call.position = im->next_step;
    call.opset = im->script->names->opset;
    call.variant = row->variant;
    call.input_count = step->node->input_count;
    call.output_count = FI__MIN(step->node->output_count, row->max_outputs);
    call.in = FI__NEW(im->job, fi__value,
                      row->max_inputs == FI__VARIADIC ? call.input_count : row->max_inputs);
    call.out = FI__NEW(im->job, fi__value,
                       row->max_outputs == FI__VARIADIC ? call.output_count : row->max_outputs);
    call.shapes_vary = im->shapes_vary;
    bool follows_shapes = false;
    for (int i = 0; i < call.input_count; i++) {
        if (step->inputs[i] == FI__OMITTED) continue;
        const fi__meaning *meaning = fi__look_up(im, step->inputs[i]);
        fi__value x = call.in[i] = meaning->value;
        follows_shapes |= x->is_constant && (meaning->follows_shapes || !x->is_weight);
    }
    im->g->shape_dependent = follows_shapes && im->shapes_vary;
    return call;
}

static bool fi__is_input_of(const fi__onnx_call *call, fi__value value) {
    for (int i = 0; i < call->input_count; i++)
        if (call->in[i] == value) return true;
    return false;
}

static void fi__lower_step(fi__importer *im, const fi__step *step) {
    fi__graph *g = im->g;
    fi__onnx_call call = fi__prepare_call(im, step);
    int first_new_id = g->nodes.count;
    g->origin = fi__origin_of_step(im->job, im->next_step);
    call.out[0] = step->row->lower(g, &call);
    for (int i = 0; i < call.output_count; i++) {
        if (step->outputs[i] == FI__OMITTED) continue;
        fi__meaning meaning = {call.out[i], g->shape_dependent};
        im->meanings[step->outputs[i]] = meaning;
        bool lacks_origin = call.out[i]->id < first_new_id || call.out[i]->is_weight;
        if (lacks_origin && !fi__is_input_of(&call, call.out[i]))
            fi__credit(g, call.out[i], g->origin);
    }
    g->origin = NULL;
    g->shape_dependent = false;
}

/* ---- Segments ---- */

/* Every draw depends on the new state, so none can race with the write over the old one. */
fi__value fi__advanced_random_state(fi__importer *im) {
    fi__shape pair = {1, {2}};
    fi__value old = fi__slot_value(im->g, fi__random_slot(im->script), FI_U64, &pair);
    return im->random_state = fi__add(im->g, old, fi__iota(im->g, FI_U64, 2));
}

static fi__segment fi__with_random_state(fi__importer *im, fi__segment segment) {
    if (im->random_state)
        fi__add_output(segment.graph, im->random_state, fi__random_slot(im->script));
    im->random_state = NULL;
    return segment;
}

/* Moves on to a fresh graph, in which each computed tensor that is still needed is an INPUT. */
static void fi__carry_live_tensors(fi__importer *im) {
    const fi__names *names = im->script->names;
    fi__graph *next = fi__graph_create(im->job);
    fi__value *carried = FI__NEW(im->job, fi__value, im->g->nodes.count);
    for (int name = 0; name < names->count; name++) {
        fi__value x = im->meanings[name].value;
        if (!x || x->is_constant || x->primitive == FI__INPUT) continue;
        if (names->all[name].last_use < im->next_step) continue;
        if (!carried[x->id]) {
            fi__add_output(im->g, x, im->next_slot);
            carried[x->id] = fi__slot_value(next, im->next_slot++, x->type, &x->shape);
        }
        im->meanings[name].value = carried[x->id];
    }
    im->g = next;
}

static fi__segment fi__end_with_questions(fi__importer *im, fi__ints unknown) {
    fi__question *questions = FI__NEW(im->job, fi__question, unknown.count);
    fi__segment segment = {im->g, questions, 0};
    fi__carry_live_tensors(im);
    FI__EACH (int, name, unknown) {
        fi__value x = im->meanings[*name].value;
        fi__question question = {x->as.slot, fi__bytes(x)};
        questions[segment.question_count++] = question;
        FI__PUSH(im->job, im->asked, x);
    }
    return segment;
}

static void fi__take_answers(fi__importer *im, const char *bytes) {
    FI__EACH (fi__value, x, im->asked) {
        im->answers[(*x)->as.slot] = fi__literal_like(im, *x, bytes, true);
        im->shapes_vary = true;
        bytes += fi__bytes(*x);
    }
    im->asked.count = 0;
}

static fi__segment fi__end_with_outputs(fi__importer *im) {
    const fi__script *script = im->script;
    for (int i = 0; i < script->output_count; i++) {
        const fi_tensor_info *info = &script->outputs[i];
        fi__value x = fi__look_up(im, script->names->outputs[i])->value;
        if (info->type && info->type != x->type)
            fi__fail(im->job, FI_ERROR_MODEL,
                     "output \"%s\" is declared as %s, but comes out as %s", info->name,
                     fi_type_name(info->type), fi_type_name(x->type));
        fi__add_output(im->g, x, script->input_count + i);
    }
    fi__segment segment = {im->g, NULL, 0};
    return segment;
}

fi__segment fi__import_segment(fi__importer *im, const void *answers) {
    const char *outer_subject = im->job->subject;
    fi__take_answers(im, (const char *)answers);
    for (; im->next_step < im->script->step_count; im->next_step++) {
        const fi__step *step = &im->script->steps[im->next_step];
        if (!step->is_needed) continue;
        im->job->subject = step->subject;
        fi__ints unknown = fi__settle_known_inputs(im, step);
        if (!unknown.count) fi__lower_step(im, step);
        im->job->subject = outer_subject;
        if (unknown.count) return fi__with_random_state(im, fi__end_with_questions(im, unknown));
    }
    return fi__with_random_state(im, fi__end_with_outputs(im));
}
#line 1 "src/import/normalization.c"
/* Norms. Each widens its input, and narrows only its result. */


static void fi__require_channels(const fi__onnx_call *call) {
    FI__REQUIRE(call, fi__rank(call->in[0]) >= 2, "its input is %s, which has no channel axis",
                fi__shape_text(call->job, &call->in[0]->shape));
}

/* An input that holds `count` numbers, as `type`. */
static fi__value fi__norm_parameter(fi__graph *g, const fi__onnx_call *call, int input,
                                    int64_t count, fi_type type) {
    fi__value vector = call->in[input];
    FI__REQUIRE(call, fi__rank(vector) == 1 && fi__count(vector) == count,
                "input \"%s\" has shape %s, not %lld", call->node->inputs[input],
                fi__shape_text(call->job, &vector->shape), (long long)count);
    return fi__cast(g, vector, type);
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

static fi__value fi__import_batch_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__require_channels(call);
    int64_t channels = fi__dim(x, 1);
    fi_type type = x->type == FI_F64 ? FI_F64 : FI_F32;
    fi__value scale = fi__norm_parameter(g, call, 1, channels, type);
    fi__value bias = fi__norm_parameter(g, call, 2, channels, type);
    fi__value mean = fi__norm_parameter(g, call, 3, channels, type);
    fi__value variance = fi__norm_parameter(g, call, 4, channels, type);
    scale = fi__mul(g, scale, fi__inverse_deviation(g, call, variance));
    bias = fi__sub(g, bias, fi__mul(g, mean, scale));
    return fi__scale_and_shift(g, x, fi__cast(g, scale, x->type), fi__cast(g, bias, x->type));
}

static fi__value fi__import_instance_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__require_channels(call);
    unsigned axes = fi__axes_from(2, fi__rank(call->in[0]));
    fi__value y = fi__standardize(g, call, fi__widened(g, call->in[0]), axes);
    return fi__cast(g, fi__channel_affine(g, call, y), call->in[0]->type);
}

static fi__value fi__import_group_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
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
    fi__value x = fi__widened(g, call->in[0]);
    unsigned axes = fi__trailing_axes(call);
    fi__value mean = fi__mean_over(g, x, axes), centred = fi__sub(g, x, mean);
    fi__value inverse = fi__inverse_rms(g, call, centred, axes);
    call->out[1] = fi__cast(g, mean, FI_F32);
    call->out[2] = fi__cast(g, inverse, FI_F32);
    fi__value y = fi__mul(g, fi__mul(g, centred, inverse), fi__cast(g, call->in[1], x->type));
    if (call->in[2]) y = fi__add(g, y, fi__cast(g, call->in[2], x->type));
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_rms_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]), scale = call->in[1];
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
         "epsilon:float momentum:float spatial=1 training_mode=0"},
        {"InstanceNormalization", fi__import_instance_norm, 0, 1, 3, 3, 1, 0, "epsilon:float"},
        {"GroupNormalization", fi__import_group_norm, 0, 18, 3, 3, 1, 0,
         "!num_groups:size epsilon:float stash_type=1"},
        {"LayerNormalization", fi__import_layer_norm, 0, 1, 2, 3, 3, 0,
         "axis:int epsilon:float stash_type=1"},
        {"RMSNormalization", fi__import_rms_norm, 0, 23, 2, 2, 1, 0,
         "axis:int epsilon:float stash_type=1"},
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
    return fi__constant(g, (fi_type)tensor->element_type, &shape, tensor->data);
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
    if (term->set & fi__only_label(label) || term->rank == FI_MAX_RANK)
        fi__fail(e->g->job, FI_ERROR_UNSUPPORTED,
                 "a term that repeats a label, or has more than %d, is not supported", FI_MAX_RANK);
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
    }
    FI__REQUIRE(e->call, fits, "an input of %s does not fit the equation",
                fi__shape_text(e->g->job, &x->shape));
    e->seen_again |= e->seen & term.set;
    e->seen |= term.set;
    return term;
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
    for (int i = 0; i < call->input_count; i++) {
        FI__REQUIRE(call, !i || fi__skip_token(&e, ","), "the equation has no term for input %d",
                    i + 1);
        terms[i] = fi__read_operand_subscripts(&e, call->in[i]);
    }
    fi__label_set ellipsis = e.seen & fi__axes_from(0, FI_MAX_RANK);
    if (fi__skip_token(&e, "->")) result = fi__read_subscripts(&e, ellipsis);
    else fi__add_labels(&e, &result, ellipsis | (e.seen & ~e.seen_again));
    FI__REQUIRE(call, !*e.unread && !(result.set & ~e.seen), "the equation is malformed");

    fi__label_set *wanted_after = FI__NEW(g->job, fi__label_set, call->input_count);
    for (int i = call->input_count - 1; i > 0; i--)
        wanted_after[i - 1] = wanted_after[i] | terms[i].set;
    fi__value y = call->in[0];
    for (int i = 1; i < call->input_count; i++)
        y = fi__contract(&e, y, &terms[0], call->in[i], &terms[i], wanted_after[i] | result.set);
    return fi__relabel(&e, y, &terms[0], &result);
}

const fi__operator *fi__product_operators(int *count) {
    static const fi__operator rows[] = {
        {"MatMul", fi__import_matmul, 0, 1, 2, 2, 1, 0, ""},
        {"Gemm", fi__import_gemm, 0, 7, 2, 3, 1, 0, "alpha:float beta:float transA:int transB:int"},
        {"Einsum", fi__import_einsum, 0, 12, 1, FI__VARIADIC, 1, 0, "!equation:string"},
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
    fi__value bits = fi__binary(g, FI__RANDOM, fi__random_key(g, call),
                                fi__iota(g, FI_U64, fi__elements(&shape)));
    fi__value y = (call->variant ? fi__draw_normal : fi__draw_uniform)(g, call, bits, type);
    return fi__reshape(g, fi__cast(g, y, type), &shape);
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

/* ---- Running sums ---- */

static fi__value fi__flipped(fi__graph *g, fi__value x, int axis) {
    return fi__slice(g, x, axis, fi__dim(x, axis) - 1, fi__dim(x, axis), -1);
}

static fi__value fi__import_cumsum(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int axis = fi__resolve_axis(call, fi__known_number(call, 1, FI_I64).integer, fi__rank(x));
    bool is_reversed = fi__int_attribute(call, "reverse", 0) != 0;
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    before[axis] = fi__int_attribute(call, "exclusive", 0);
    after[axis] = -before[axis];
    fi__value y = fi__scan(g, is_reversed ? fi__flipped(g, x, axis) : x, axis);
    y = fi__pad(g, y, before, after, fi__scalar(g, x->type, 0));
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
        {"CumSum", fi__import_cumsum, 0, 11, 2, 2, 1, FI__KNOWN(1), "exclusive=0|1 reverse=0|1"},
        {"ArgMin", fi__import_arg_extreme, FI__MIN, 1, 1, 1, 1, 0, FI__ARG_ATTRIBUTES},
        {"ArgMax", fi__import_arg_extreme, FI__MAX, 1, 1, 1, 1, 0, FI__ARG_ATTRIBUTES},
        {"Softmax", fi__import_softmax, false, 1, 1, 1, 1, 0, "axis:int"},
        {"LogSoftmax", fi__import_softmax, true, 1, 1, 1, 1, 0, "axis:int"},
        {"Hardmax", fi__import_hardmax, 0, 1, 1, 1, 1, 0, "axis:int"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/resize.c"
/* Resize and Upsample: one axis at a time, as index arithmetic and gathers. Coordinates are worked
   out in float32, in the order that ONNX Runtime uses, so that ties fall on the same pixel. */




#include <math.h>

typedef struct fi__resizing {
    const fi__onnx_call *call;
    const char *transform, *rounding;
    float scales[FI_MAX_RANK];
    int64_t sizes[FI_MAX_RANK]; /* of the result */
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

/* ---- Sampling ---- */

/* Where each coordinate of the result falls in the input. */
static fi__value fi__source_positions(fi__graph *g, const fi__resizing *r, fi__value x, int axis) {
    float from = (float)fi__dim(x, axis), to = (float)r->sizes[axis], scale = r->scales[axis];
    fi__value at = fi__iota_along(g, FI_F32, r->sizes[axis], axis, fi__rank(x));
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
    fi__value at = fi__source_positions(g, r, x, axis), below = fi__unary(g, FI__FLOOR, at);
    /* Before opset 11, shrinking rounds up. */
    if (fi__equal_strings(r->rounding, "ceil") || (r->call->opset < 11 && r->scales[axis] < 1))
        return fi__pixels_at(g, x, fi__unary(g, FI__CEIL, at), axis);
    if (fi__equal_strings(r->rounding, "floor")) return fi__pixels_at(g, x, below, axis);
    /* A position this near the middle is a tie that rounding has nudged. */
    double slack = fi__equal_strings(r->rounding, "round_prefer_ceil") ? -1e-6 : 1e-6;
    fi__value is_low = fi__is_below(g, fi__sub(g, at, below), 0.5 + slack);
    return fi__pixels_at(g, x, fi__where(g, is_low, below, fi__plus(g, below, 1)), axis);
}

static fi__value fi__sample_linear(fi__graph *g, const fi__resizing *r, fi__value x, int axis) {
    fi__value at =
        fi__clamp(g, fi__source_positions(g, r, x, axis), 0, (double)fi__dim(x, axis) - 1);
    fi__value below = fi__unary(g, FI__FLOOR, at);
    fi__value share = fi__cast(g, fi__sub(g, at, below), x->type);
    fi__value rest = fi__sub(g, fi__scalar(g, x->type, 1), share);
    fi__value low = fi__mul(g, fi__pixels_at(g, x, below, axis), rest);
    return fi__add(g, low, fi__mul(g, fi__pixels_at(g, x, fi__plus(g, below, 1), axis), share));
}

/* Keys' cubic kernel at distance `d`, which is at most 1 if `is_inner`, and from 1 to 2 if not. */
static fi__value fi__cubic_weight(fi__graph *g, fi__value d, double a, bool is_inner) {
    const double inner[] = {a + 2, -(a + 3), 0, 1}, outer[] = {a, -5 * a, 8 * a, -4 * a};
    const double *coefficients = is_inner ? inner : outer;
    fi__value weight = fi__scalar(g, d->type, coefficients[0]);
    for (int i = 1; i < 4; i++) weight = fi__plus(g, fi__mul(g, weight, d), coefficients[i]);
    return weight;
}

static fi__value fi__sample_cubic(fi__graph *g, const fi__resizing *r, fi__value x, int axis) {
    double a = fi__float_attribute(r->call, "cubic_coeff_a", -0.75);
    bool excludes_outside = fi__int_attribute(r->call, "exclude_outside", 0) != 0;
    fi__value at = fi__source_positions(g, r, x, axis), below = fi__unary(g, FI__FLOOR, at);
    fi__value sum = NULL, total_weight = NULL;
    for (int tap = -1; tap <= 2; tap++) {
        fi__value pixel = fi__plus(g, below, tap);
        fi__value distance = fi__cast(g, fi__unary(g, FI__ABS, fi__sub(g, at, pixel)), x->type);
        fi__value weight = fi__cubic_weight(g, distance, a, tap == 0 || tap == 1);
        if (excludes_outside) {
            fi__value inside = fi__clamp(g, pixel, 0, (double)fi__dim(x, axis) - 1);
            weight =
                fi__mul(g, weight, fi__cast(g, fi__binary(g, FI__EQUAL, pixel, inside), x->type));
            total_weight = sum ? fi__add(g, total_weight, weight) : weight;
        }
        fi__value term = fi__mul(g, fi__pixels_at(g, x, pixel, axis), weight);
        sum = sum ? fi__add(g, sum, term) : term;
    }
    return excludes_outside ? fi__div(g, sum, total_weight) : sum;
}

/* Whether nearest sampling merely repeats each pixel of this axis. */
static bool fi__resize_repeats(const fi__resizing *r, int axis) {
    float scale = r->scales[axis];
    if (scale != floorf(scale) || fi__transform_is(r, "align_corners")) return false;
    if ((double)r->sizes[axis] != scale * (double)fi__dim(r->call->in[0], axis)) return false;
    if (fi__transform_is(r, "asymmetric") || fi__transform_is(r, "tf_half_pixel_for_nn"))
        return fi__equal_strings(r->rounding, "floor");
    return fi__starts_with(r->rounding, "round");
}

static fi__value fi__resample(fi__graph *g, const fi__resizing *r) {
    fi__value x = r->call->in[0];
    fi__shape shape = fi__make_shape(g->job, fi__rank(x), r->sizes);
    if (fi__same_shape(&shape, &x->shape)) return x;
    if (!fi__elements(&shape)) return fi__constant(g, x->type, &shape, "");
    bool is_linear = fi__attribute_is(r->call, "mode", "linear");
    bool is_cubic = fi__attribute_is(r->call, "mode", "cubic");
    if (is_cubic && !fi__is_float(x->type))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED, "cubic mode does not take %s",
                 fi_type_name(x->type));
    fi__value y = is_linear || is_cubic ? fi__widened(g, x) : x;
    int64_t repeats[FI_MAX_RANK];
    for (int axis = 0; axis < fi__rank(x); axis++) {
        repeats[axis] = 1;
        if (r->scales[axis] == 1 && r->sizes[axis] == fi__dim(x, axis)) continue;
        if (is_linear) y = fi__sample_linear(g, r, y, axis);
        else if (is_cubic) y = fi__sample_cubic(g, r, y, axis);
        else if (fi__resize_repeats(r, axis)) repeats[axis] = (int64_t)r->scales[axis];
        else y = fi__sample_nearest(g, r, y, axis);
    }
    return fi__repeat(g, fi__cast(g, y, x->type), repeats, true);
}

/* ---- Operators ---- */

static fi__resizing fi__unchanged_sizes(const fi__onnx_call *call, const char *transform,
                                        const char *rounding) {
    fi__resizing r = {call, transform, rounding, FI__ZERO, FI__ZERO};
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
    return fi__resample(g, &r);
}

const fi__operator *fi__resize_operators(int *count) {
    /* Only tf_crop_and_resize, which is refused, reads input 1 and the extrapolation value. */
    static const fi__operator rows[] = {
        {"Upsample", fi__import_upsample, 0, 7, 1, 2, 1, FI__KNOWN(1),
         "mode=nearest|linear scales:floats"},
        {"Resize", fi__import_upsample, 0, 10, 2, 2, 1, FI__KNOWN(1), "mode=nearest|linear"},
        {"Resize", fi__import_resize, 0, 11, 1, 4, 1, FI__KNOWN(2) | FI__KNOWN(3),
         "mode=nearest|linear|cubic nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
         "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|"
         "align_corners|asymmetric|tf_half_pixel_for_nn "
         "keep_aspect_ratio_policy=stretch|not_larger|not_smaller axes:ints antialias=0 "
         "cubic_coeff_a:float exclude_outside=0|1 extrapolation_value:float"},
    };
    *count = FI__COUNT(rows);
    return rows;
}
#line 1 "src/import/script.c"
/* What is done once, at load: names become numbers, and the model's interface is read. */




#include <ctype.h>

typedef struct fi__loader {
    fi__job *job;
    fi__arena *arena;
    const onnx_graph *graph;
    fi__step *steps;
    fi__names *names;
    fi__table by_text; /* points into names->all, which never moves */
} fi__loader;

/* ---- Names ---- */

static int fi__find_name(const fi__loader *loader, const char *text) {
    fi__name *name = (fi__name *)fi__table_get(&loader->by_text, fi__mix_string(0, text));
    return name ? (int)(name - loader->names->all) : FI__OMITTED;
}

static fi__name *fi__define_name(fi__loader *loader, const char *text, int producer) {
    fi__job *job = loader->job;
    if (!*text) fi__fail(job, FI_ERROR_MODEL, "an input or initializer has no name");
    if (fi__find_name(loader, text) != FI__OMITTED)
        fi__fail(job, FI_ERROR_MODEL, "tensor \"%s\" is defined twice", text);
    fi__name *name = &loader->names->all[loader->names->count++];
    name->text = text;
    name->producer = producer;
    name->last_use = -1;
    fi__table_put(job, &job->scratch, &loader->by_text, fi__mix_string(0, text), name);
    return name;
}

static void fi__reserve_names(fi__loader *loader) {
    const onnx_graph *graph = loader->graph;
    size_t count = (size_t)graph->input_count + (size_t)graph->initializer_count +
                   (size_t)graph->sparse_initializer_count;
    for (int i = 0; i < graph->node_count; i++) count += (size_t)graph->nodes[i].output_count;
    loader->names->all = FI__KEEP(loader->job, loader->arena, fi__name, count);
}

static void fi__define_initializers(fi__loader *loader) {
    const onnx_graph *graph = loader->graph;
    for (int i = 0; i < graph->initializer_count; i++)
        fi__define_name(loader, graph->initializers[i].name, -1)->initializer =
            &graph->initializers[i];
    for (int i = 0; i < graph->sparse_initializer_count; i++)
        fi__define_name(loader, graph->sparse_initializers[i].values.name, -1)->is_sparse = true;
}

/* Returns those that the caller must supply: one with an initializer is a constant. */
static fi__ints fi__define_inputs(fi__loader *loader) {
    fi__ints positions = FI__ZERO;
    int initializer_count = loader->names->count;
    for (int i = 0; i < loader->graph->input_count; i++) {
        const char *text = loader->graph->inputs[i].name;
        int number = fi__find_name(loader, text);
        if (number != FI__OMITTED && number < initializer_count) continue;
        fi__define_name(loader, text, -1);
        FI__PUSH(loader->job, positions, i);
    }
    loader->names->first_input = initializer_count;
    return positions;
}

/* ---- Steps ---- */

static void fi__define_step(fi__loader *loader, int position) {
    fi__job *job = loader->job;
    fi__step *step = &loader->steps[position];
    const onnx_node *node = step->node = &loader->graph->nodes[position];
    step->name = *node->name ? node->name
                             : fi__keep_string(job, loader->arena,
                                               fi__format(job, "%s_%d", node->op_type, position));
    job->subject = step->subject = fi__keep_string(
        job, loader->arena, fi__format(job, "node \"%.300s\" (%.80s)", step->name, node->op_type));
    step->outputs = FI__KEEP(job, loader->arena, int, node->output_count);
    for (int i = 0; i < node->output_count; i++) {
        step->outputs[i] = *node->outputs[i] ? loader->names->count : FI__OMITTED;
        if (*node->outputs[i]) fi__define_name(loader, node->outputs[i], position);
    }
}

static void fi__resolve_step_inputs(fi__loader *loader, int position) {
    fi__job *job = loader->job;
    fi__step *step = &loader->steps[position];
    job->subject = step->subject;
    step->inputs = FI__KEEP(job, loader->arena, int, step->node->input_count);
    for (int i = 0; i < step->node->input_count; i++) {
        const char *text = step->node->inputs[i];
        step->inputs[i] = fi__find_name(loader, text);
        if (!*text) continue;
        if (step->inputs[i] == FI__OMITTED)
            fi__fail(job, FI_ERROR_MODEL, "nothing defines its input \"%s\"", text);
        int producer = loader->names->all[step->inputs[i]].producer;
        if (producer >= position)
            fi__fail(job, FI_ERROR_MODEL,
                     "the nodes are not sorted, or form a cycle: it reads \"%.200s\" before %s "
                     "has written it",
                     text, loader->steps[producer].subject);
    }
}

static void fi__resolve_outputs(fi__loader *loader) {
    const onnx_graph *graph = loader->graph;
    fi__job *job = loader->job;
    if (!graph->output_count) fi__fail(job, FI_ERROR_MODEL, "the model has no outputs");
    loader->names->outputs = FI__KEEP(job, loader->arena, int, graph->output_count);
    for (int i = 0; i < graph->output_count; i++) {
        const char *text = graph->outputs[i].name;
        int number = loader->names->outputs[i] = fi__find_name(loader, text);
        if (number == FI__OMITTED)
            fi__fail(job, FI_ERROR_MODEL, "nothing defines output \"%s\"", text);
        fi__name *name = &loader->names->all[number];
        const char *obstacle = fi__initializer_obstacle(job, name);
        if (obstacle) fi__fail(job, FI_ERROR_UNSUPPORTED, "output \"%s\" is %s", text, obstacle);
        name->last_use = graph->node_count;
    }
}

static void fi__mark_needed_steps(fi__loader *loader) {
    fi__name *names = loader->names->all;
    for (int position = loader->graph->node_count - 1; position >= 0; position--) {
        fi__step *step = &loader->steps[position];
        for (int i = 0; i < step->node->output_count; i++)
            if (step->outputs[i] != FI__OMITTED && names[step->outputs[i]].last_use >= 0)
                step->is_needed = true;
        for (int i = 0; step->is_needed && i < step->node->input_count; i++)
            if (step->inputs[i] != FI__OMITTED && names[step->inputs[i]].last_use < 0)
                names[step->inputs[i]].last_use = position;
    }
}

/* ---- The interface ---- */

static int fi__default_opset(fi__job *job, const onnx_model *model) {
    for (int i = 0; i < model->opset_count; i++) {
        int64_t version = model->opsets[i].version;
        if (*model->opsets[i].domain) continue;
        if (version < 1 || version > FI__NEWEST_OPSET)
            fi__fail(job, FI_ERROR_UNSUPPORTED,
                     "the model uses opset %lld, and the newest that is supported is %d",
                     (long long)version, FI__NEWEST_OPSET);
        return (int)version;
    }
    return 0;
}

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

static void fi__link_symbols(fi__loader *loader, const fi_tensor_info *inputs, int count) {
    fi__job *job = loader->job;
    fi__names *names = loader->names;
    fi__table first_uses = FI__ZERO;
    names->namesakes = FI__KEEP(job, loader->arena, fi__input_axis, (size_t)count * FI_MAX_RANK);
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

static void fi__describe_interface(fi__loader *loader, fi__ints supplied, fi__script *script) {
    fi__job *job = loader->job;
    const onnx_graph *graph = loader->graph;
    fi_tensor_info *inputs = FI__KEEP(job, loader->arena, fi_tensor_info, supplied.count);
    fi_tensor_info *outputs = FI__KEEP(job, loader->arena, fi_tensor_info, graph->output_count);
    for (int i = 0; i < supplied.count; i++)
        inputs[i] = fi__describe_tensor(job, &graph->inputs[supplied.items[i]], true);
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] = fi__describe_tensor(job, &graph->outputs[i], false);
    fi__link_symbols(loader, inputs, supplied.count);
    script->inputs = inputs;
    script->input_count = supplied.count;
    script->outputs = outputs;
    script->output_count = graph->output_count;
}

const fi__script *fi__script_create(fi__job *job, fi__arena *arena, const onnx_model *model) {
    const onnx_graph *graph = &model->graph;
    const char *outer_subject = job->subject;
    fi__step *steps = FI__KEEP(job, arena, fi__step, graph->node_count);
    fi__names *names = FI__KEEP(job, arena, fi__names, 1);
    fi__loader loader = {job, arena, graph, steps, names, FI__ZERO};
    names->opset = fi__default_opset(job, model);

    fi__reserve_names(&loader);
    fi__define_initializers(&loader);
    fi__ints supplied = fi__define_inputs(&loader);
    for (int i = 0; i < graph->node_count; i++) fi__define_step(&loader, i);
    for (int i = 0; i < graph->node_count; i++) fi__resolve_step_inputs(&loader, i);
    job->subject = outer_subject;
    fi__resolve_outputs(&loader);
    fi__mark_needed_steps(&loader);
    fi__match_operators(job, names, steps, graph->node_count);

    fi__script *script = FI__KEEP(job, arena, fi__script, 1);
    fi__describe_interface(&loader, supplied, script);
    job->subject = outer_subject;
    script->steps = steps;
    script->step_count = graph->node_count;
    script->names = names;
    script->slot_count = fi__random_slot(script) + 1;
    /* Whatever a node writes may have to be handed to a later segment. */
    script->slot_count += names->count - names->first_input - script->input_count;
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

static fi__value fi__as_column(fi__graph *g, fi__value x) { return fi__along(g, x, 0, 2); }

/* Gathering each element's own position finds where its update goes. */
static fi__value fi__import_scatter_elements(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], indices = call->in[1];
    fi__require_updates(call, &indices->shape);
    fi__value positions =
        fi__reshape(g, fi__iota(g, fi__index_type(fi__count(x)), fi__count(x)), &x->shape);
    fi__value rows = fi__gather_elements(g, call, positions);
    return fi__reshape(
        g,
        fi__scatter(g, fi__as_column(g, x), fi__as_column(g, rows), fi__as_column(g, call->in[2])),
        &x->shape);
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
    fi__value y = fi__scatter(g, fi__drop_axes(g, picked.data, 1), fi__drop_axes(g, picked.rows, 1),
                              fi__reshape_to(g, updates, 2, dims));
    return fi__reshape(g, y, &call->in[0]->shape);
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
         "axis:int reduction=none"},
        {"ScatterND", fi__import_scatter_nd, 0, 11, 3, 3, 1, 0, "reduction=none"},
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
#line 1 "src/import/support.c"
/* Checks nodes against the operator tables. What is malformed fails at once. What is valid but
   beyond us is an obstacle, and all obstacles are reported together. */




#include <ctype.h>

/* ---- Tensors ---- */

fi_type fi__type_from_onnx(int64_t element_type) {
    bool is_ours =
        element_type >= 0 && element_type <= FI_BF16 && fi_type_size((fi_type)element_type);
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
    if (row->max_inputs == FI__VARIADIC) required = FI__MAX(required, node->input_count);
    for (int i = 0; i < required; i++)
        if (i >= node->input_count || step->inputs[i] == FI__OMITTED)
            fi__fail(job, FI_ERROR_MODEL, "input %d of %d is missing", i + 1, required);
    for (int i = row->max_outputs; i < node->output_count; i++)
        if (step->outputs[i] != FI__OMITTED)
            fi__fail(job, FI_ERROR_MODEL, "it has %d outputs, but gives at most %d",
                     node->output_count, row->max_outputs);
}

/* Such as "TopK" or "Resize with antialias=1", or NULL. */
static const char *fi__step_obstacle(fi__job *job, const fi__names *names, const fi__step *step) {
    const onnx_node *node = step->node;
    if (*node->domain) return fi__format(job, "%.80s.%.80s", node->domain, node->op_type);
    if (!names->opset) fi__fail(job, FI_ERROR_MODEL, "the model does not say which opset it uses");
    if (!step->row) return fi__format(job, "%.80s", node->op_type);
    if (step->row->since > names->opset)
        return fi__format(job, "%s of opset %d", node->op_type, names->opset);
    const char *detail = NULL;
    for (int i = 0; !detail && i < node->attribute_count; i++)
        detail = fi__attribute_obstacle(job, step->row, &node->attributes[i]);
    for (int i = 0; !detail && i < node->input_count; i++)
        if (step->inputs[i] != FI__OMITTED)
            detail = fi__initializer_obstacle(job, &names->all[step->inputs[i]]);
    if (detail) return fi__format(job, "%s with %s", node->op_type, detail);
    fi__check_required_attributes(job, step);
    fi__check_operand_counts(job, step);
    return NULL;
}

/* By name, the row that covers `opset`, or else the oldest. */
static fi__table fi__operators_by_name(fi__job *job, int opset) {
    static const fi__operator *(*const families[])(int *) = {
        fi__arithmetic_operators,    fi__activation_operators, fi__reduction_operators,
        fi__normalization_operators, fi__product_operators,    fi__window_operators,
        fi__generator_operators,     fi__shape_operators,      fi__selection_operators,
        fi__resize_operators,        fi__random_operators};
    fi__table table = FI__ZERO;
    for (int family = 0; family < FI__COUNT(families); family++) {
        int count;
        const fi__operator *rows = families[family](&count);
        for (const fi__operator *row = rows; row < rows + count; row++) {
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

/* Such as `TopK ("a", "b" and 7 more)`, with at most `limit` names. */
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
    fi__table rows = fi__operators_by_name(job, names->opset);
    fi__refusals refusals = FI__ZERO;
    for (fi__step *step = steps; step < steps + count; step++) {
        if (!step->is_needed) continue;
        job->subject = step->subject;
        step->row =
            (const fi__operator *)fi__table_get(&rows, fi__mix_string(0, step->node->op_type));
        const char *obstacle = fi__step_obstacle(job, names, step);
        if (obstacle) fi__refuse_node(job, &refusals, obstacle, step->name);
    }
    if (refusals.node_count) fi__report_refusals(job, &refusals);
    job->subject = outer_subject;
}
#line 1 "src/import/windows.c"
/* Convolution and pooling: operators that slide a window over the axes after batch and channel. */


typedef struct fi__sliding {
    int spatial;
    fi__conv_rule rule;
    int64_t taps[FI__MAX_SPATIAL];
    int64_t reach[FI__MAX_SPATIAL];   /* of one window, from its first tap through its last */
    int64_t pad_end[FI__MAX_SPATIAL]; /* the counterpart of rule.pad */
    int64_t extents[FI__MAX_SPATIAL]; /* of the result */
} fi__sliding;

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
static fi__sliding fi__read_sliding(const fi__onnx_call *call, fi__value filter) {
    fi__sliding s = FI__ZERO;
    int spatial = s.spatial = fi__rank(call->in[0]) - 2;
    FI__REQUIRE(call, spatial > 0, "its input is %s, which has no spatial axis",
                fi__shape_text(call->job, &call->in[0]->shape));
    if (spatial > FI__MAX_SPATIAL)
        fi__fail(call->job, FI_ERROR_UNSUPPORTED, "it has more than %d spatial axes",
                 FI__MAX_SPATIAL);
    s.rule.groups = fi__int_attribute(call, "group", 1);
    bool is_automatic = fi__pads_to_same(call) || fi__attribute_is(call, "auto_pad", "VALID");
    for (int i = 0; i < spatial; i++) {
        int64_t in_filter = filter ? fi__dim(filter, 2 + i) : 0;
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

static fi__sliding fi__forward_sliding(const fi__onnx_call *call, fi__value filter) {
    fi__sliding s = fi__read_sliding(call, filter);
    bool rounds_up = fi__int_attribute(call, "ceil_mode", 0) != 0;
    for (int i = 0; i < s.spatial; i++) {
        int64_t size = fi__dim(call->in[0], 2 + i), stride = s.rule.stride[i];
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

static fi__sliding fi__transposed_sliding(const fi__onnx_call *call, fi__value filter) {
    fi__sliding s = fi__read_sliding(call, filter);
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

/* The variant is true for ConvTranspose. */
static fi__value fi__import_conv(fi__graph *g, const fi__onnx_call *call) {
    fi__value filter = call->in[1], bias = call->in[2];
    fi__sliding s =
        call->variant ? fi__transposed_sliding(call, filter) : fi__forward_sliding(call, filter);
    fi__value y = fi__conv(g, call->in[0], filter, &s.rule, s.extents);
    if (!bias) return y;
    FI__REQUIRE(call, fi__count(bias) == fi__dim(y, 1), "a bias of %s does not fit %lld channels",
                fi__shape_text(g->job, &bias->shape), (long long)fi__dim(y, 1));
    return fi__add(g, y, fi__along(g, bias, 1, fi__rank(y)));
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

static fi__value fi__import_max_pool(fi__graph *g, const fi__onnx_call *call) {
    fi__sliding s = fi__forward_sliding(call, NULL);
    fi__value y = fi__pool(g, &s, FI__MAX, call->in[0]);
    if (call->output_count > 1) call->out[1] = fi__peak_indices(g, &s, call->in[0]);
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
    fi__sliding s = fi__forward_sliding(call, NULL);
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
    fi__sliding s = fi__forward_sliding(call, NULL);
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

#define FI__SLIDING_ATTRIBUTES                                                                     \
    "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations:sizes pads:margins strides:sizes "
#define FI__CONV_ATTRIBUTES FI__SLIDING_ATTRIBUTES "kernel_shape:sizes group:size"
#define FI__POOL_ATTRIBUTES FI__SLIDING_ATTRIBUTES "!kernel_shape:sizes ceil_mode=0|1"

const fi__operator *fi__window_operators(int *count) {
    static const fi__operator rows[] = {
        {"Conv", fi__import_conv, false, 1, 2, 3, 1, 0, FI__CONV_ATTRIBUTES},
        {"ConvTranspose", fi__import_conv, true, 1, 2, 3, 1, 0,
         FI__CONV_ATTRIBUTES " output_padding:margins output_shape:sizes"},
        {"MaxPool", fi__import_max_pool, 0, 1, 1, 1, 2, 0, FI__POOL_ATTRIBUTES " storage_order=0"},
        {"AveragePool", fi__import_average_pool, 0, 1, 1, 1, 1, 0,
         FI__POOL_ATTRIBUTES " count_include_pad=0|1"},
        {"LpPool", fi__import_lp_pool, 0, 2, 1, 1, 1, 0, FI__POOL_ATTRIBUTES " p:size"},
        {"GlobalMaxPool", fi__import_global_max_pool, 0, 1, 1, 1, 1, 0, ""},
        {"GlobalAveragePool", fi__import_global_average_pool, 0, 1, 1, 1, 1, 0, ""},
        {"GlobalLpPool", fi__import_global_lp_pool, 0, 2, 1, 1, 1, 0, "p:size"},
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
    return x->primitive == FI__ATTENTION || x->primitive == FI__SCAN || x->primitive == FI__SCATTER;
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

static bool fi__may_carry_scores(fi__value x, int input) {
    double factor;
    fi__number fill;
    if (fi__count(x->inputs[input]) != fi__count(x)) return false;
    if (fi__is_map(x, FI__WHERE)) return input && fi__is_uniform(x->inputs[3 - input], &fill);
    return x->primitive == FI__RESHAPE || fi__is_float_cast(x) || fi__is_map(x, FI__ADD) ||
           (fi__is_map(x, FI__SUB) && !input) || fi__match_scaling(x, &factor) == x->inputs[input];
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
        fi__match_scaling(*step, &factor);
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

/* `x` without the scales among its views, which go to the rule, or a cast from `type`. */
static fi__value fi__bare_operand(fi__attention_match *m, fi__value x, fi_type type, int depth) {
    double factor = 1;
    fi__value input = fi__match_scaling(x, &factor);
    bool widens = fi__is_float_cast(x) && x->inputs[0]->type == type && fi__is_half(type) &&
                  x->type == FI_F32;
    if (fi__is_view(x) || widens) input = x->inputs[0];
    if (!input || depth > FI__LONGEST_WALK || !fi__has_one_use(m->r, x)) return x;
    fi__absorb(m, x, 1);
    m->rule.scale *= factor;
    input = fi__bare_operand(m, input, type, depth + 1);
    return fi__is_view(x) ? fi__same_view_of(m->g, x, input) : input;
}

static void fi__take_operands(fi__attention_match *m, fi__value first, fi__value second) {
    static const int swapped[] = {0, 2, 1};
    fi__graph *g = m->g;
    int64_t dims[] = {m->heads, m->queries, fi__dim(first->inputs[0], 2)};
    fi__value operands[] = {
        fi__reshape_to(g, fi__bare_operand(m, first->inputs[0], second->type, 0), 3, dims),
        fi__transpose(g, fi__bare_operand(m, first->inputs[1], second->type, 0), swapped),
        second->inputs[1]};
    bool agree = operands[0]->type == second->type && operands[1]->type == second->type;
    for (int i = 0; i < FI__COUNT(operands); i++)
        fi__set_attention_input(m, i, fi__cast(g, operands[i], agree ? second->type : FI_F32),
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
    fi__value whole = fi__mask_for(g, mask, &scores);
    fi__value x = fi__is_from_weight(whole, 0) ? fi__as_view_of_weight(m, whole) : whole;
    int first = rows, end = 0; /* the axes of heads along which it varies */
    for (int axis = 0; axis < scores.rank; axis++) {
        if (fi__repeats_along(whole, axis) == fi__dim(whole, axis))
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
    FI__SHORT_ROW = 8192,
    FI__ROWS_TO_FILL_A_GPU = 256,
    FI__WANTED_MOMENTS = 32768, /* enough to fill a GPU */
    FI__SHORTEST_RUN = 64,
    FI__MOST_COMBINED = 1 << 22,
    FI__LONGEST_FACTOR = 8
};

/* (x - mean) times or over `factor`, a function of the summed squares `squares`. */
typedef struct fi__norm {
    fi__value x, factor, squares;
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
    fi__value centred = node->inputs[0], squares = norm->factor = node->inputs[1];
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
    int64_t rows = fi__count(norm->squares), length = fi__count(image) / rows;
    if (fi__inner_so_far(r, image) == 1)
        return fi__dim(image, 1) == norm->groups && length <= FI__LONGEST_WHOLE_COLUMN;
    return length <= (rows < FI__ROWS_TO_FILL_A_GPU ? (int)FI__SHORT_ROW : FI__LONGEST_HELD_ROW);
}

static fi__value fi__split_norm(fi__rewriter *r, fi__value node, fi__norm *norm) {
    fi__graph *g = r->g;
    fi__value image = fi__ungrouped(g, norm->x), centred = node->inputs[0];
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
    bool after_matmul; /* with no other matrix work between */
    /* Reaches a norm of its rows, as a transformer's residual stream does. Those grow large, and
       cost little in float32. */
    bool is_normalized;
    bool is_kept_wide; /* reaches an output or matrix work without being rounded to 16 bits */
    bool is_statistic; /* a long sum, or computed from one and no larger */
    bool is_large;     /* a power, or a mask with a huge constant: it may be far outside float16 */
} fi__precision_facts;

fi_type fi__operand_type(fi_precision precision, fi_type type) {
    if (type != FI_F32) return type;
    return precision == FI_PRECISION_FP16   ? FI_F16
           : precision == FI_PRECISION_BF16 ? FI_BF16
                                            : type;
}

static bool fi__magnifies_rounding(fi__value node) {
    /* Attention's masks go into an exponential, and a scan adds up its errors. */
    if (node->primitive != FI__MAP)
        return node->primitive == FI__ATTENTION || node->primitive == FI__SCAN;
    switch (node->as.op) {
    case FI__SIN:
    case FI__COS:
    case FI__EXP:
    case FI__FLOOR:
    case FI__CEIL:
    case FI__ROUND:
    case FI__REM:
    case FI__EQUAL: return true;
    case FI__CAST: return !fi__is_float(node->type);
    default: return false;
    }
}

static bool fi__is_long_sum(fi__value node) {
    return node->primitive == FI__REDUCE &&
           (node->as.reduce.op == FI__MUL ||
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

static void fi__look_back(fi__precision_facts *facts, fi__value node) {
    fi__precision_facts *own = &facts[node->id];
    bool is_matrix = fi__matrix_operands(node) != 0;
    own->after_matrix = is_matrix && !node->is_constant;
    own->after_matmul = node->primitive == FI__MATMUL;
    own->is_statistic = fi__is_long_sum(node);
    own->is_large = fi__starts_large(node);
    for (int i = 0; i < node->input_count; i++) {
        const fi__precision_facts *input = &facts[node->inputs[i]->id];
        own->after_matrix |= input->after_matrix;
        own->after_matmul |= input->after_matmul && !is_matrix;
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
        input->is_sensitive |= !is_matrix && (own->is_sensitive || fi__magnifies_rounding(node));
    }
}

static bool fi__is_narrow(const fi__schedule *s, const fi__precision_facts *own, fi__value node) {
    bool is_between = own->after_matrix && own->before_matrix && !own->is_statistic &&
                      !own->is_large && !(own->is_normalized && own->after_matmul);
    /* What is not between matrix work may have other users that need every bit. */
    bool is_only_operand = own->is_operand && (own->after_matrix || !own->is_more_than_operand);
    return (is_between || is_only_operand) && !own->is_sensitive && node->input_count &&
           s->placements[node->id].slot < 0;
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
        fi_type type = s->placements[id].type =
            fi__is_narrow(s, own, node) ? fi__operand_type(s->precision, node->type) : node->type;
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
    FI__SHORTEST_PART = 256,
    FI__FEWEST_PARTS = 8,
    FI__LONGEST_WHOLE_ROW = 1 << 17
};

fi__value fi__split_long_reduction(fi__rewriter *r, fi__value node) {
    if (node->primitive != FI__REDUCE || fi__rank(node) == FI_MAX_RANK) return node;
    fi__graph *g = r->g;
    fi__value x = node->inputs[0];
    unsigned axes = node->as.reduce.axes;
    /* A row of moderate length stays whole, to share a kernel with what is done to it. */
    if (axes == 1u << (fi__rank(x) - 1) && fi__dim(x, fi__rank(x) - 1) <= FI__LONGEST_WHOLE_ROW)
        return node;
    int longest = 0;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (axes >> axis & 1 && (!(axes >> longest & 1) || fi__dim(x, axis) > fi__dim(x, longest)))
            longest = axis;

    int64_t size = fi__dim(x, longest), results = fi__count(node);
    int64_t parts =
        FI__MIN(FI__RESULTS_TO_FILL_A_GPU / results, fi__count(x) / results / FI__SHORTEST_PART);
    if (FI__MIN(parts, size) < FI__FEWEST_PARTS || fi__count(x) < 4 * FI__RESULTS_TO_FILL_A_GPU)
        return node;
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
    FI__IN_ARENA,    /* shared with other buffers whose lifetimes do not overlap */
    FI__IN_SLOT,     /* an input or output of the segment, which may be the user's memory */
    FI__IN_WEIGHTS,  /* filled once for the model */
    FI__IN_TABLES,   /* filled once for the plan */
    FI__IN_WORKSPACE /* cuBLASLt's */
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
} fi__homes;

/* A dense home in a new buffer, for a weight in FI__IN_WEIGHTS and otherwise in the arena. */
FI__LIB fi__home fi__new_home(fi__job *job, fi__value value, fi_type type, int inner);
FI__LIB fi__home fi__slot_home(fi__job *job, fi__value value, int slot);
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

static fi__expr fi__evaluate_gather(fi__program *p, fi__value gather, const fi__coordinates *place,
                                    fi__expr condition) {
    fi__value x = gather->inputs[0], indices = gather->inputs[1];
    fi__coordinates source = fi__broadcast_place(indices, gather, place);
    fi__expression draft = FI__ZERO;
    draft.form = FI__POSITION;
    draft.operands[0] = fi__evaluate(p, indices, &source, condition);
    draft.number = fi__dim(x, gather->as.axis);
    source = fi__broadcast_place(x, gather, place);
    source.at[gather->as.axis] = fi__index_of(p, fi__express(p, &draft));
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
    static const char *const names[FI_MAX_RANK] = {"0", "1", "2", "3", "4",  "5",
                                                   "6", "7", "8", "9", "10", "11"};
    const fi__home *home = fi__home_of(homes, value);
    *views = NULL;
    if (home) *alias = *home;
    if (home || !fi__is_view(value)) return home != NULL;

    fi__program *p = fi__program_create(homes, 1);
    fi__coordinates place = FI__ZERO;
    for (int axis = 0; axis < fi__rank(value); axis++)
        place.at[axis] =
            fi__counter(p, names[axis], fi__dim(value, axis), FI__BEFORE_ANCHOR, false);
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

static int64_t fi__factor_of(fi__index index, fi__expr atom) {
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
    default: return "Index";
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

/* `$` is the next operand, `#` the suffix of float functions, and `@` the type. */
static const char *fi__op_pattern(fi__op op, fi_type type, fi_type from, bool is_rough) {
    bool is_float = fi__is_float(type);
    switch (op) {
    case FI__CAST:
        if (fi__is_half(type)) return "widen(narrow<@>($))";
        return fi__is_float(from) && !is_float && type != FI_BOOL ? "@(i64($))" : "@($)";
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
    case FI__TANH: return "tanh#($)";
    case FI__SIGMOID: return "sigmoid($)";
    case FI__ERF: return "erf#($)";
    case FI__NOT: return type == FI_BOOL ? "!$" : "~$";
    case FI__ADD: return "$ + $";
    case FI__SUB: return "$ - $";
    case FI__MUL: return "$ * $";
    case FI__DIV: return is_rough ? "__fdividef($, $)" : is_float ? "$ / $" : "quotient($, $)";
    case FI__REM: return is_float ? "fmod#($, $)" : "leftover($, $)";
    case FI__POW: return "pow#($, $)";
    case FI__MIN: return "minimum($, $)";
    case FI__MAX: return "maximum($, $)";
    case FI__AND: return "$ & $";
    case FI__OR: return "$ | $";
    case FI__XOR: return "$ ^ $";
    case FI__RANDOM: return "random_bits($, $)";
    case FI__EQUAL: return "$ == $";
    case FI__LESS: return "$ < $";
    case FI__LESS_EQUAL: return "$ <= $";
    default: return "$ ? $ : $";
    }
}

static void fi__put_op(fi__writer *w, fi__op op, fi_type type, const fi__expr *operands,
                       bool is_rough) {
    for (const char *c = fi__op_pattern(op, type, operands[0]->type, is_rough); *c; c++) {
        if (*c == '$') fi__put_reference(w, *operands++);
        else if (*c == '#') fi__put_string(w, type == FI_F64 ? "" : "f");
        else if (*c == '@') fi__put_string(w, fi__stored_type(type));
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
        fi__address address = bases[reference->base] + reference->offset;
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

FI__LIB void fi__lower_attention(fi__lowering *l, fi__value attention);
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

/* A dense convolution in two dimensions. One of a line has a height of 1, and a matmul is one of
   a line with one tap. Pairs are x, then y. */
typedef struct fi__planar_conv {
    fi__value x, filter; /* in the axis orders of a convolution */
    fi_type type;
    int64_t batch, channels, outputs, pixels;
    int64_t input[2], result[2], taps[2], stride[2], dilation[2], pad[2];
    int64_t all_taps, channel_bytes;
} fi__planar_conv;

/* Whether the anchor is one, and the tensor cores may compute it. */
FI__LIB bool fi__as_planar_conv(const fi__lowering *l, fi__value anchor, fi__planar_conv *conv);

/* The input with its channels contiguous and each pixel aligned. It is copied if it is not so. */
typedef struct fi__planar_input {
    fi__home home;
    int64_t stride_bytes[3]; /* to the next pixel, row and image */
    const fi__origin *views;
} fi__planar_input;

FI__LIB fi__planar_input fi__planar_input_of(fi__lowering *l, const fi__planar_conv *conv);

/* [outputs, input channels padded to a multiple of `bytes`, taps], rounded for the tensor cores. */
FI__LIB fi__value fi__padded_filter(fi__lowering *l, const fi__planar_conv *conv, int64_t bytes);

/* A filter that is no weight has to be packed in each run. */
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
    return !input ? 0 : p->inputs[input].home.strides[2] ? 2 * tile->blocks : 1;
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
    return is_found && !result->layout.is_transposed;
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

/* ---- Choosing ---- */

fi_type fi__matrix_type(const fi__lowering *l, fi__value anchor) {
    /* Weights are computed once, so they may as well be exact. */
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
        else if (last->primitive == FI__ATTENTION) fi__lower_attention(l, last);
        else if (last->primitive == FI__SCAN) fi__lower_scan(l, last);
        else if (last->primitive == FI__SCATTER) fi__lower_scatter(l, last);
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


static fi__design fi__begin_map(fi__lowering *l, const fi__shape *shape, const fi__home *order,
                                fi__coordinates *place) {
    int lanes = shape->rank ? fi__lanes_for(order->type) : 1;
    fi__walk walk = {*shape, order->inner, lanes, fi__is_channels_last(shape->rank, order->inner)};
    fi__design design = FI__ZERO;
    design.program = fi__program_create(&l->homes, lanes);
    design.skeleton = FI__MAP_SKELETON;
    design.name = "map";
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
    fi__design design =
        fi__begin_map(l, &leader->shape, sums ? sums : fi__destination(l, leader), &place);
    if (sums) fi__bind_anchor(design.program, leader, fi__load(design.program, sums, &place, NULL));
    fi__store_group(l, design.program, group, &leader->shape, &place, NULL);
    fi__end_map(l, &design);
}

void fi__copy_into(fi__lowering *l, fi__value value, const fi__home *home) {
    fi__coordinates place;
    fi__design design = fi__begin_map(l, &value->shape, home, &place);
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
    fi__pass_int(&d, "channel_bytes", conv.channel_bytes);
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
            (v->columns >= 2 * conv.outputs && v->columns > 32))
            continue;
        fi__propose(l, choices, fi__format(l->job, "mma.%dx%d", v->rows, v->columns),
                    fi__mma_microseconds(l, &conv, v) + fi__packing_microseconds(l, &conv),
                    fi__build_mma, v);
    }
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
    s.rows = fi__span(&scan->shape, 0, scan->as.axis);
    s.steps = s.length = fi__dim(scan, scan->as.axis);
    s.width = fi__span(&scan->shape, scan->as.axis + 1, fi__rank(scan));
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

static bool fi__is_dense_and_aligned(const fi__home *home, const fi__shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis] > 1 && home->strides[axis] != fi__span(shape, axis + 1, shape->rank))
            return false;
    return home->offset % fi__lanes_for(home->type) == 0;
}

/* Integers wrap, so they are summed as unsigned. */
static fi_type fi__scan_sum_type(fi_type type, bool is_carried) {
    bool is_wide = fi_type_size(type) == 8;
    if (fi__is_float(type)) return is_wide || is_carried ? FI_F64 : FI_F32;
    return is_wide ? FI_U64 : FI_U32;
}

void fi__lower_scan(fi__lowering *l, fi__value scan) {
    fi__value x = scan->inputs[0];
    fi__home input;
    const fi__origin *views;
    if (!fi__find_alias(&l->homes, x, &input, &views) ||
        !fi__is_dense_and_aligned(&input, &x->shape)) {
        input = fi__materialize(l, x, x->type, fi__rank(x) - 1);
        views = NULL;
    }
    const fi__home *output = fi__destination(l, scan);
    fi__scan_shape s = fi__shape_scan(l, scan, input.type);
    fi_type sum = fi__scan_sum_type(x->type, false), carry = fi__scan_sum_type(x->type, true);
    fi__home totals = fi__new_home(l->job, scan, carry, 0);
    totals.buffer->bytes = (size_t)(s.rows * s.chunks * s.width) * fi_type_size(carry);
    totals.buffer->key = fi__mix(totals.buffer->key, (uint64_t)s.chunks);

    for (int only_totals = s.chunks > 1; only_totals >= 0; only_totals--) {
        fi__design d = FI__ZERO;
        d.name = "scan";
        d.program = fi__program_create(&l->homes, s.lanes);
        d.program->is_wide = true;
        d.program->origin = fi__join_origins(l->job, scan->origin, views);
        fi__set_type(&d, "Input", input.type);
        fi__set_type(&d, "Output", output->type);
        fi__set_type(&d, "Sum", sum);
        fi__set_type(&d, "Carry", carry);
        fi__set(&d, "THREADS", FI__BLOCK_THREADS);
        fi__set(&d, "DEPTH", s.depth);
        fi__set(&d, "IS_CONTIGUOUS", s.width == 1);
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


void fi__lower_scatter(fi__lowering *l, fi__value scatter) {
    fi__value indices = scatter->inputs[1], updates = scatter->inputs[2];
    const fi__home *home = fi__destination(l, scatter);
    fi__copy_into(l, scatter->inputs[0], home);
    fi__launch *copy = &l->launches.items[l->launches.count - 1];
    copy->origin = fi__join_origins(l->job, copy->origin, scatter->origin);

    /* Lanes pay only if they share a row, and so an index. */
    int lanes = fi__lanes_for(home->type);
    if (fi__dim(updates, 1) % lanes) lanes = 1;
    fi__walk walk = {updates->shape, 1, lanes, false};
    fi__design d = FI__ZERO;
    fi__program *p = d.program = fi__program_create(&l->homes, lanes);
    p->origin = scatter->origin;
    d.skeleton = FI__MAP_SKELETON;
    d.name = "scatter";
    d.items = fi__walk_length(&walk);
    fi__coordinates row = FI__ZERO,
                    place = fi__walk_to(p, &walk,
                                        fi__counter(p, "item", d.items, FI__BEFORE_ANCHOR, false));
    fi__expr update = fi__evaluate(p, updates, &place, NULL);
    row.at[0] = place.at[0];
    fi__expression position = FI__ZERO;
    position.form = FI__POSITION;
    position.operands[0] = fi__evaluate(p, indices, &row, NULL);
    position.number = fi__dim(scatter, 0);
    place.at[0] = fi__index_of(p, fi__express(p, &position));
    fi__store(p, home, &place, update);
    fi__add_kernel(l, &d, "scatter", fi__ceil_div(d.items, FI__BLOCK_THREADS));
}
#line 1 "src/tactics/tile.c"


bool fi__as_planar_conv(const fi__lowering *l, fi__value anchor, fi__planar_conv *conv) {
    static const fi__conv_rule pointwise = {{1}, {1}, {0}, 1, false};
    static const int channels_second[] = {0, 2, 1}, outputs_first[] = {2, 1, 0};
    bool is_conv = anchor->primitive == FI__CONV;
    if (fi__rank(anchor) > 4 || anchor->is_weight || (!is_conv && fi__dim(anchor, 0) > 1))
        return false;
    const fi__conv_rule *rule = is_conv ? &anchor->as.conv : &pointwise;
    fi__value x = conv->x =
        is_conv ? anchor->inputs[0] : fi__transpose(l->g, anchor->inputs[0], channels_second);
    fi__value filter = conv->filter =
        is_conv ? anchor->inputs[1] : fi__transpose(l->g, anchor->inputs[1], outputs_first);
    conv->type = fi__matrix_type(l, anchor);
    conv->batch = fi__dim(x, 0);
    conv->channels = fi__dim(x, 1);
    conv->outputs = fi__dim(filter, 0);
    conv->pixels = fi__count(anchor) / FI__MAX(conv->outputs, 1);
    conv->all_taps = fi__span(&filter->shape, 2, fi__rank(filter));
    conv->channel_bytes = conv->channels * (int64_t)fi_type_size(conv->type);
    int64_t largest = FI__MAX(conv->pixels, conv->channel_bytes * conv->all_taps);
    for (int i = 0; i < 2; i++) {
        int axis = fi__rank(x) - 1 - i;
        bool exists = axis >= 2;
        conv->input[i] = exists ? fi__dim(x, axis) : 1;
        conv->result[i] = exists ? fi__dim(is_conv ? anchor : x, axis) : 1;
        conv->taps[i] = exists ? fi__dim(filter, axis) : 1;
        conv->stride[i] = exists ? rule->stride[axis - 2] : 1;
        conv->dilation[i] = exists && conv->taps[i] > 1 ? rule->dilation[axis - 2] : 1;
        conv->pad[i] = exists ? rule->pad[axis - 2] : 0;
        largest = FI__MAX(largest, conv->input[i] + conv->result[i] * conv->stride[i] +
                                       conv->taps[i] * conv->dilation[i]);
    }
    bool has_tensor_cores = fi__is_half(conv->type) ||
                            (conv->type == FI_F32 && l->schedule->precision != FI_PRECISION_EXACT);
    /* The kernels count pixels, tiles and depth in 32 bits. */
    return has_tensor_cores && l->target->capability >= 80 && rule->groups == 1 &&
           !rule->transposed && largest < (1 << 30) && fi__count(anchor) < (int64_t)1 << 38;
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
            dense = fi__round_up(conv->channel_bytes, FI__VECTOR_BYTES);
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
    return conv->filter->is_weight
               ? 0
               : fi__streaming_microseconds(l, 4.0 * (double)fi__bytes(conv->filter));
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
    place.at[2] = fi__counter(p, "at.y", conv->result[1], FI__BEFORE_ANCHOR, false);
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
    map->sizes[0] = (uint64_t)conv->channels;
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
    if (fi__spare_registers(&tile) < (v.has_halo ? -8 : 0) || !fi__cut_tiles(conv, &v) ||
        !fi__plan_stages(l->target, conv, &v))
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
    FI__ARRAY(fi__question) questions;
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

static void fi__keep_launches(fi__job *job, fi__plan *plan, const fi__launches *launches) {
    fi__arena *arena = &plan->memory;
    fi__table names = FI__ZERO, bases = FI__ZERO;
    plan->launches.items = FI__KEEP(job, arena, fi__launch, launches->count);
    plan->launches.count = launches->count;
    plan->steps = FI__KEEP(job, arena, fi__ints, launches->count);
    for (int at = 0; at < launches->count; at++) {
        fi__launch *launch = &plan->launches.items[at];
        fi__ints *steps = &plan->steps[at];
        *launch = fi__bind_launch(job, arena, &launches->items[at]);
        launch->tactic = fi__keep_string(job, arena, launch->tactic);
        launch->candidates =
            fi__keep_names(job, arena, &names, launch->candidates, launch->candidate_count);
        *steps = fi__origin_steps(job, launches->items[at].origin);
        steps->items = FI__COPY(job, arena, int, steps->items, steps->count);
        for (int i = 0; i < launch->reference_count; i++) {
            int base = launch->references[i].base;
            if (fi__table_get(&bases, fi__mix(0, (uint64_t)base))) continue;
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
    for (int i = 0; i < segment->question_count; i++)
        FI__PUSH_IN(job, &plan->memory, plan->questions, segment->questions[i]);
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

static bool fi__fills_weights(const fi__launch *launch) {
    for (int i = 0; i < launch->reference_count; i++)
        if (launch->references[i].is_written && fi__is_filled_once(launch->references[i].buffer))
            return true;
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
            if (!launch->references[i].is_written) continue;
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
                buffer->residence = fi__new_residence(job, buffer, FI__ARENA_BASE);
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
    FI__CUDA(job, p->stream->device, cuStreamSynchronize, p->stream->handle);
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
} fi__slot;

typedef struct fi__cached_plan {
    fi__key key;
    fi__plan *plan;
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
    /* Sees each segment before it runs, if set. */
    void (*visit)(fi__job *job, const fi__segment *segment, void *data);
    void *data;
    double *step_seconds; /* if set, each ONNX node's time is added to it */
} fi__cpu_observer;

/* With no outputs in the request, the last segment is visited but not run. */
FI__LIB void fi__run_on_cpu(fi__job *job, const fi__request *request,
                            const fi__cpu_observer *observer);
/* Does not wait for the last segment. */
FI__LIB void fi__run_on_gpu(fi__job *job, const fi__request *request);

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
    FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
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

void fi__run_on_cpu(fi__job *job, const fi__request *request, const fi__cpu_observer *observer) {
    const fi__script *script = request->context->model->script;
    const void **slots = FI__NEW(job, const void *, script->slot_count);
    for (int i = 0; i < script->input_count; i++) slots[i] = request->inputs[i].data;
    uint64_t *random_state = request->context->random_state;
    slots[fi__random_slot(script)] = random_state;
    fi__importer *importer = fi__importer_create(job, script, request->inputs);
    fi__segment segment = fi__import_segment(importer, NULL);
    for (;;) {
        if (observer && observer->visit) observer->visit(job, &segment, observer->data);
        if (!segment.question_count && !request->outputs) return;
        fi__evaluate_segment(job, request, segment.graph, slots,
                             observer ? observer->step_seconds : NULL);
        if (!segment.question_count) break;
        fi__text answers = FI__ZERO;
        for (int i = 0; i < segment.question_count; i++) {
            const fi__question *question = &segment.questions[i];
            fi__require_data(job, request, question->slot);
            fi__append_bytes(job, &answers,
                             question->bytes ? (const char *)slots[question->slot] : "",
                             question->bytes);
        }
        segment = fi__import_segment(importer, answers.items);
    }
    memmove(random_state, slots[fi__random_slot(script)], sizeof request->context->random_state);
    for (int i = 0; i < script->output_count; i++) {
        const fi__output *output = &segment.graph->outputs.items[i];
        fi__prepare_output(job, request, i, output->value->type, &output->value->shape);
        if (fi__bytes(output->value))
            memcpy(request->outputs[i].data, slots[output->slot], fi__bytes(output->value));
    }
}
#line 1 "src/runtime/gpu.c"
/* A run on the GPU: segment after segment, each with a plan that is looked up or made. */


enum { FI__MOST_PLANS = 64 };

typedef struct fi__run {
    fi__job *job;
    const fi__request *request;
    fi_context *context;
    fi__key key;               /* of the input shapes, and of all answers so far */
    FI__ARRAY(char *) answers; /* by segment */
    fi__importer *importer;    /* made only if a plan is missing */
    int imported;
} fi__run;

/* ---- Plans ---- */

static fi__plan *fi__plan_anew(fi__run *run) {
    fi_context *context = run->context;
    fi_model *model = context->model;
    fi__forbid_capture(run->job, &context->stream, "a new shape cannot be planned");
    if (!run->importer)
        run->importer = fi__importer_create(run->job, model->script, run->request->inputs);
    fi__segment segment = FI__ZERO;
    for (; run->imported <= run->answers.count; run->imported++)
        segment = fi__import_segment(run->importer,
                                     run->imported ? run->answers.items[run->imported - 1] : NULL);
    fi__cleanup locked;
    fi__lock(run->job, &locked, &model->lock);
    fi__plan *plan = fi__make_plan(run->job, &model->shop, &context->own_stream, &segment);
    fi__undo(run->job);
    return plan;
}

static fi__plan *fi__next_plan(fi__run *run) {
    fi_context *context = run->context;
    int at = context->plans.count - 1;
    while (at >= 0 && context->plans.items[at].key != run->key) at--;
    fi__cached_plan cached = {run->key, NULL};
    if (at >= 0) {
        cached = context->plans.items[at];
        context->plans.count--;
        memmove(&context->plans.items[at], &context->plans.items[at + 1],
                (size_t)(context->plans.count - at) * sizeof cached);
    } else {
        /* Room first, so that a finished plan cannot be lost. */
        fi__reserve(run->job, &context->memory, &context->plans.items, &context->plans.capacity,
                    context->plans.count + 1, sizeof cached);
        cached.plan = fi__plan_anew(run);
    }
    context->plans.items[context->plans.count++] = cached;
    context->latest_plans++;
    return cached.plan;
}

static void fi__drop_old_plans(fi__job *job, fi_context *context) {
    int excess = context->plans.count - FI__MAX(FI__MOST_PLANS, context->latest_plans);
    if (excess <= 0 || fi__is_capturing(job, &context->stream)) return;
    FI__CUDA(job, context->stream.device, cuStreamSynchronize, context->stream.handle);
    for (int i = 0; i < excess; i++)
        fi__free_plan(job->options, context->stream.device, context->plans.items[i].plan);
    context->plans.count -= excess;
    memmove(context->plans.items, context->plans.items + excess,
            (size_t)context->plans.count * sizeof(fi__cached_plan));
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

static void fi__read_answers(fi__run *run, const fi__plan *plan) {
    fi__job *job = run->job;
    const fi__stream *stream = &run->context->stream;
    size_t total = 0;
    FI__EACH (fi__question, question, plan->questions) total += question->bytes;
    char *answers = FI__NEW(job, char, total), *next = answers;
    FI__EACH (fi__question, question, plan->questions) {
        const fi_tensor *input = question->slot < run->request->input_count
                                     ? &run->request->inputs[question->slot]
                                     : NULL;
        if (!question->bytes) continue;
        if (input && input->memory == FI_MEMORY_HOST) {
            memcpy(next, input->data, question->bytes);
        } else {
            if (fi__is_capturing(job, stream))
                fi__fail(job, FI_ERROR_UNSUPPORTED,
                         "this run cannot be captured: its shapes depend on values on the device");
            FI__CUDA(job, stream->device, cuMemcpyDtoHAsync_v2, next,
                     run->context->bases[FI__FIRST_SLOT + question->slot], question->bytes,
                     stream->handle);
            FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
        }
        next += question->bytes;
    }
    run->key = fi__mix_bytes(run->key, answers, total);
    FI__PUSH(job, run->answers, answers);
}

void fi__run_on_gpu(fi__job *job, const fi__request *request) {
    fi_context *context = request->context;
    fi__run run = FI__ZERO;
    run.job = job;
    run.request = request;
    run.context = context;
    fi__drop_old_plans(job, context);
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
        if (!plan->questions.count) break;
        fi__read_answers(&run, plan);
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
    model->script = fi__script_create(job, &model->memory, model->onnx);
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

/* Replays the last run with an event after each launch, so each meets the caches as it really does.
 */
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
    for (int at = 0; at < count; at++)
        survey->launches.items[at].median_ms = fi__median(&samples[at]);
}

static void fi__time_on_gpu(fi__job *job, fi__survey *survey) {
    fi__request *request = &survey->request;
    const fi_context *context = request->context;
    fi__forbid_capture(job, &context->stream, "runs cannot be timed");
    for (int i = 0; i < request->output_count; i++) request->outputs[i].memory = FI_MEMORY_DEVICE;
    fi__run_into_own_buffers(job, request);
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
