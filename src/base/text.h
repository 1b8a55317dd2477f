#ifndef FI__TEXT_H
#define FI__TEXT_H

#include "base/job.h"

/* A growing string in scratch memory. `items` is NUL-terminated once anything was appended. */
typedef FI__ARRAY(char) fi__text;

FI__LIB void fi__append_bytes(fi__job *job, fi__text *text, const char *bytes, size_t size);
/* These two are for planning's inner loops, where printf is too slow. */
FI__LIB void fi__append_string(fi__job *job, fi__text *text, const char *string);
FI__LIB void fi__append_integer(fi__job *job, fi__text *text, const char *prefix, int64_t integer);
FI__LIB FI__PRINTF(3) void fi__append(fi__job *job, fi__text *text, const char *format, ...);
FI__LIB FI__PRINTF(2) const char *fi__format(fi__job *job, const char *format, ...);
FI__LIB const char *fi__keep_string(fi__job *job, fi__arena *arena, const char *string);
/* In `pattern`, `*` stands for any run of characters. */
FI__LIB bool fi__matches(const char *string, const char *pattern);

/* isalpha would follow the host's locale. */
static inline bool fi__is_letter(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}
static inline bool fi__equal_strings(const char *a, const char *b) { return strcmp(a, b) == 0; }
static inline bool fi__starts_with(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

#endif
