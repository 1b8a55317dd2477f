#include "base/text.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>

static char *fi__extend(fi__job *job, fi__text *text, size_t size) {
    if (size >= (size_t)(INT_MAX - text->count)) fi__fail(job, FI_ERROR_MEMORY, "text is too long");
    FI__RESERVE(job, &job->scratch, *text, text->count + (int)size + 1);
    text->count += (int)size;
    text->items[text->count] = 0;
    return text->items + text->count - size;
}

void fi__append_bytes(fi__job *job, fi__text *text, const char *bytes, size_t size) {
    memcpy(fi__extend(job, text, size), bytes, size);
}

void fi__append_string(fi__job *job, fi__text *text, const char *string) {
    fi__append_bytes(job, text, string, strlen(string));
}

void fi__append_integer(fi__job *job, fi__text *text, const char *prefix, int64_t integer) {
    char digits[24], *end = digits + sizeof digits, *first = end;
    uint64_t rest = integer < 0 ? 0 - (uint64_t)integer : (uint64_t)integer;
    for (; rest || first == end; rest /= 10) *--first = (char)('0' + rest % 10);
    if (integer < 0) *--first = '-';
    fi__append_string(job, text, prefix);
    fi__append_bytes(job, text, first, (size_t)(end - first));
}

/* Most text is short, and is then formatted only once. */
static void fi__append_list(fi__job *job, fi__text *text, const char *format, va_list arguments) {
    char brief[256];
    va_list first;
    va_copy(first, arguments);
    size_t size = (size_t)vsnprintf(brief, sizeof brief, format, first);
    va_end(first);
    if (size < sizeof brief) fi__append_bytes(job, text, brief, size);
    else vsnprintf(fi__extend(job, text, size), size + 1, format, arguments);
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

bool fi__matches(const char *string, const char *pattern) {
    const char *after_star = NULL, *skipped_to = string;
    while (*string) {
        if (*pattern == '*') after_star = ++pattern, skipped_to = string;
        else if (*pattern == *string) pattern++, string++;
        else if (after_star) pattern = after_star, string = ++skipped_to;
        else return false;
    }
    return !pattern[strspn(pattern, "*")];
}
