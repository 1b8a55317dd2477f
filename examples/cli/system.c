#define _POSIX_C_SOURCE 200809L

#include "cli.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

/* ---- Memory ---- */

/* Precedes each allocation. */
typedef union allocation {
    union allocation *previous;
    long double alignment;
} allocation;

static allocation *latest;

void *allocate(size_t count, size_t size) {
    bool fits = count <= (PTRDIFF_MAX - sizeof(allocation)) / size;
    allocation *block = fits ? (allocation *)calloc(1, sizeof(allocation) + count * size) : NULL;
    if (!block) {
        fputs("fastinfer: out of memory\n", stderr);
        quit(EXIT_FAILURE);
    }
    block->previous = latest;
    latest = block;
    return block + 1;
}

void free_allocations(void) {
    while (latest) {
        allocation *block = latest;
        latest = block->previous;
        free(block);
    }
}

static char *format_list(const char *pattern, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t size = (size_t)vsnprintf(NULL, 0, pattern, again) + 1;
    va_end(again);
    char *text = (char *)allocate(size, 1);
    vsnprintf(text, size, pattern, arguments);
    return text;
}

char *format(const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    char *text = format_list(pattern, arguments);
    va_end(arguments);
    return text;
}

/* ---- Messages ---- */

static void note_list(const char *pattern, va_list arguments) {
    fprintf(stderr, "fastinfer: %s\n", terminal_text(format_list(pattern, arguments)));
}

void note(const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    note_list(pattern, arguments);
    va_end(arguments);
}

void fail(const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    note_list(pattern, arguments);
    va_end(arguments);
    quit(EXIT_FAILURE);
}

void fail_usage(const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    note_list(pattern, arguments);
    va_end(arguments);
    note("--help lists the commands and flags");
    quit(EXIT_USAGE);
}

/* ---- Files and time ---- */

char *read_file(const char *path, size_t *size) {
    struct stat status;
    FILE *file = fopen(path, "rb");
    if (!file || fstat(fileno(file), &status)) fail("cannot read %s: %s", path, strerror(errno));
    char *bytes = (char *)allocate((size_t)status.st_size + 1, 1);
    *size = fread(bytes, 1, (size_t)status.st_size, file);
    if (ferror(file)) fail("cannot read %s: %s", path, strerror(errno));
    fclose(file);
    return bytes;
}

FILE *create_file(const char *path) {
    FILE *file = fopen(path, "wb");
    if (!file) fail("cannot write %s: %s", path, strerror(errno));
    return file;
}

void close_file(FILE *file, const char *path) {
    if (ferror(file) || fclose(file)) fail("cannot write %s: %s", path, strerror(errno));
}

void create_folder(const char *path) {
    for (const char *end = path; *end;) {
        end += 1 + strcspn(end + 1, "/");
        const char *folder = format("%.*s", (int)(end - path), path);
        if (mkdir(folder, 0777) && errno != EEXIST)
            fail("cannot create %s: %s", folder, strerror(errno));
    }
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
