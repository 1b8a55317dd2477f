/* Failures, scratch memory and the log. */
#include "provider.h"

#include <stdarg.h>
#include <stdio.h>

typedef struct cleanup {
    struct cleanup *earlier;
    void (*undo)(void *data);
    void *data;
} cleanup;

/* Apart from its caller, whose variables longjmp would leave undefined. */
static void run_job(job *j, void (*work)(job *j, void *data), void *data) {
    if (!setjmp(j->escape)) work(j, data);
}

OrtStatus *attempt(void (*work)(job *j, void *data), void *data) {
    job j;
    j.cleanups = NULL;
    j.status = NULL;
    run_job(&j, work, data);
    for (cleanup *latest; (latest = j.cleanups); free(latest)) {
        j.cleanups = latest->earlier;
        latest->undo(latest->data);
    }
    return j.status;
}

void check(job *j, OrtStatus *status) {
    if (!status) return;
    j->status = status;
    longjmp(j->escape, 1);
}

void fail(job *j, int code, const char *format, ...) {
    char text[2048] = "fastinfer: ";
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, sizeof text - used, format, arguments);
    va_end(arguments);
    j->status = ort.CreateStatus(code, text);
    longjmp(j->escape, 1);
}

/* Never ORT_EP_FAIL, on which Python's session would move to the CPU for good. */
OrtStatus *status_of(const fi_error *error) {
    char text[sizeof error->message + sizeof "fastinfer: "];
    if (error->status == FI_OK) return NULL;
    snprintf(text, sizeof text, "fastinfer: %s", error->message);
    switch (error->status) {
    case FI_ERROR_ARGUMENT:
    case FI_ERROR_INPUT: return ort.CreateStatus(ORT_INVALID_ARGUMENT, text);
    case FI_ERROR_UNSUPPORTED: return ort.CreateStatus(ORT_NOT_IMPLEMENTED, text);
    default: return ort.CreateStatus(ORT_FAIL, text);
    }
}

void defer(job *j, void (*undo)(void *data), void *data) {
    cleanup *latest = (cleanup *)malloc(sizeof *latest), filled = {j->cleanups, undo, data};
    if (!latest) {
        undo(data);
        fail(j, ORT_FAIL, "out of memory");
    }
    *latest = filled;
    j->cleanups = latest;
}

void release_value(void *value) { ort.ReleaseValue((OrtValue *)value); }

void *lasting(job *j, size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) fail(j, ORT_FAIL, "out of memory");
    return memory;
}

void *scratch(job *j, size_t count, size_t size) {
    void *memory = lasting(j, count, size);
    defer(j, free, memory);
    return memory;
}

char *lasting_string(job *j, const char *text) {
    size_t size = strlen(text) + 1;
    return (char *)memcpy(lasting(j, size, 1), text, size);
}

char *format(job *j, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = NEW(char, size);
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

void log_line(const OrtLogger *logger, int level, const char *line) {
    static const ort_char no_file[1];
    ort.ReleaseStatus(ort.Logger_LogMessage(logger, level, line, no_file, 0, "fastinfer"));
}
