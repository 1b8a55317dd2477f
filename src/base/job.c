#include "base/job.h"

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
    static const fi_options defaults = FI__ZERO;
    fi_error unwanted;
    fi__job job = FI__ZERO;
    job.options = options = options ? options : &defaults;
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

static void fi__end_scratch_scope(void *data) {
    const fi__scratch_scope *scope = (const fi__scratch_scope *)data;
    fi__arena_free(scope->job->options, &scope->job->scratch);
    scope->job->scratch = scope->outer;
}

void fi__begin_scratch_scope(fi__job *job, fi__scratch_scope *scope) {
    scope->job = job;
    scope->outer = job->scratch;
    memset(&job->scratch, 0, sizeof job->scratch);
    fi__defer(job, &scope->cleanup, fi__end_scratch_scope, scope);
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

static void *fi__allocate_anyhow(fi__job *job, fi__arena *arena, size_t count, size_t size) {
    if (size && count > SIZE_MAX / 4 / size)
        fi__fail(job, FI_ERROR_MEMORY, "out of host memory, asking for %zu items", count);
    size_t bytes = (count * size + FI__ALIGNMENT - 1) / FI__ALIGNMENT * FI__ALIGNMENT;
    size_t block_size =
        FI__MIN(FI__SMALLEST_BLOCK + arena->bytes, (size_t)FI__LARGEST_SHARED_BLOCK);
    arena->bytes += bytes;
    if (!arena->next || bytes > (size_t)(arena->end - arena->next)) {
        if (bytes > block_size / 2) return fi__allocate_block(job, arena, bytes);
        arena->next = (char *)fi__allocate_block(job, arena, block_size);
        arena->end = arena->next + block_size;
    }
    arena->next += bytes;
    return arena->next - bytes;
}

/* Planning allocates so often that the usual case is worth inlining. */
static inline void *fi__allocate_raw(fi__job *job, fi__arena *arena, size_t count, size_t size) {
    size_t bytes = (count * size + FI__ALIGNMENT - 1) / FI__ALIGNMENT * FI__ALIGNMENT;
    if ((count | size) >= 1 << 15 || bytes >= (uintptr_t)arena->end - (uintptr_t)arena->next)
        return fi__allocate_anyhow(job, arena, count, size);
    arena->bytes += bytes;
    arena->next += bytes;
    return arena->next - bytes;
}

void *fi__allocate(fi__job *job, fi__arena *arena, size_t count, size_t size) {
    return memset(fi__allocate_raw(job, arena, count, size), 0, count * size);
}

void *fi__duplicate(fi__job *job, fi__arena *arena, const void *items, size_t count, size_t size) {
    void *copy = fi__allocate_raw(job, arena, count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

void fi__grow(fi__job *job, fi__arena *arena, void *items_field, int *capacity, int needed,
              size_t size) {
    if (needed > INT_MAX / 2) fi__fail(job, FI_ERROR_MEMORY, "a list is too long");
    int grown = FI__MAX(needed, FI__MAX(4, 2 * *capacity));
    void *old, *items = fi__allocate_raw(job, arena, (size_t)grown, size);
    memcpy(&old, items_field, sizeof old);
    if (*capacity) memcpy(items, old, (size_t)*capacity * size);
    memcpy(items_field, &items, sizeof items);
    *capacity = grown;
}
