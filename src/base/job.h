/* Memory and failure. Every API call is one job. A failure anywhere leaves the job at once and
   frees its scratch memory, so no line needs an error check of its own. */
#ifndef FI__JOB_H
#define FI__JOB_H

#include "api.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

/* Marks what crosses files. The joined header makes it static. */
#ifndef FI__LIB
#define FI__LIB
#endif

#ifdef __GNUC__
#define FI__NO_RETURN __attribute__((noreturn))
#else
#define FI__NO_RETURN __declspec(noreturn)
#endif

/* Not on Windows, where the compiler would check for a printf older than C99. */
#if defined(__GNUC__) && !defined(_WIN32)
#define FI__PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#else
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
static inline int64_t fi__greatest_common_divisor(int64_t a, int64_t b) {
    return b ? fi__greatest_common_divisor(b, a % b) : a;
}

typedef struct fi__block fi__block;

/* Allocations that are freed together. All zeros is an empty arena. */
typedef struct fi__arena {
    fi__block *blocks;
    char *next, *end;
    size_t bytes;
} fi__arena;

typedef struct fi__cleanup fi__cleanup;
typedef struct fi__snapshot fi__snapshot;

typedef struct fi__job {
    const fi_options *options;
    fi__arena scratch;
    const char *subject;    /* if set, put before the message of a failure */
    int step;               /* of the script, plus 1, that is being planned; or 0 */
    fi__snapshot *snapshot; /* of the files that it reads, or NULL */
    fi_error *error;
    fi__cleanup *cleanups;
    jmp_buf escape;
} fi__job;

/* Runs `work` as a job. `options` and `error` may be NULL. */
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
typedef struct fi__scratch_scope {
    fi__job *job;
    fi__arena outer;
    fi__cleanup cleanup;
} fi__scratch_scope;

FI__LIB void fi__begin_scratch_scope(fi__job *job, fi__scratch_scope *scope);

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

/* The new room is not zeroed. */
FI__LIB void fi__grow(fi__job *job, fi__arena *arena, void *items_field, int *capacity, int needed,
                      size_t size);

#define FI__RESERVE(job, arena, array, needed)                                                     \
    ((array).items && (needed) <= (array).capacity                                                 \
         ? (void)0                                                                                 \
         : fi__grow(job, arena, &(array).items, &(array).capacity, needed, sizeof *(array).items))

/* `item` must not itself push to the array. */
#define FI__PUSH_IN(job, arena, array, item)                                                       \
    (FI__RESERVE(job, arena, array, (array).count + 1), (array).items[(array).count] = (item),     \
     (void)(array).count++)
#define FI__PUSH(job, array, item) FI__PUSH_IN(job, &(job)->scratch, array, item)
#define FI__EACH(T, item, array)                                                                   \
    for (T *item = (array).items; (item) && (item) != (array).items + (array).count; (item)++)

/* Replaces its items with a copy in `arena`. */
#define FI__KEEP_ITEMS(job, arena, T, array)                                                       \
    ((array).items = FI__COPY(job, arena, T, (array).items, (array).count))
#define FI__SORT(array, compare)                                                                   \
    ((array).count ? qsort((array).items, (size_t)(array).count, sizeof *(array).items, compare)   \
                   : (void)0)

typedef FI__ARRAY(int) fi__ints;

#endif
