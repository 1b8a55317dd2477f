#include "cli.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

double parse_amount(const char *flag, const char *text) {
    char *end;
    double amount = strtod(text, &end);
    if (end == text || *end || !isfinite(amount) || amount < 0)
        fail_usage("%s must be a number, 0 or more, not \"%s\"", flag, text);
    return amount;
}

uint64_t parse_whole(const char *flag, const char *text, uint64_t most) {
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end)
        fail_usage("%s must be a whole number, not \"%s\"", flag, text);
    if (errno || number > most)
        fail_usage("%s must be at most %" PRIu64 ", not %s", flag, most, text);
    return number;
}

/* The length of the quoted name that begins `text`, with its quotes, or 0. */
static size_t quoted_length(const char *text) {
    const char *closer = *text == '\'' ? strchr(text + 1, '\'') : NULL;
    return closer ? (size_t)(closer - text) + 1 : 0;
}

const char *unquoted(const char *text) {
    size_t length = quoted_length(text);
    return length && !text[length] ? format("%.*s", (int)length - 2, text + 1) : text;
}

void append_list(const char *flag, const char *text, fi_names *list) {
    const char **items = NEW(const char *, (size_t)list->count + strlen(text));
    for (int i = 0; i < list->count; i++) items[i] = list->items[i];
    list->items = items;
    for (const char *item = text; *item;) {
        size_t length = quoted_length(item);
        length += strcspn(item + length, ",");
        if (!length) fail_usage("%s has an empty item in \"%s\"", flag, text);
        items[list->count++] = format("%.*s", (int)length, item);
        item += length + (item[length] == ',');
    }
}

pair split_pair(const char *text) {
    size_t length = quoted_length(text);
    const char *colon = length && text[length] == ':' ? text + length : strrchr(text, ':');
    pair parts = {NULL, text};
    if (!colon) return parts;
    parts.name = unquoted(format("%.*s", (int)(colon - text), text));
    parts.value = colon + 1;
    return parts;
}

pair split_file_pair(const char *text) {
    pair parts = split_pair(text);
    if (ON_SYSTEM(true, parts.value - text < 2)) return parts;
    const char *drive = parts.value - 2;
    bool is_drive = isalpha((unsigned char)*drive) && strspn(parts.value, SEPARATORS) &&
                    (drive == text || drive[-1] == ':');
    if (!is_drive) return parts;
    parts.name = drive == text ? NULL : unquoted(format("%.*s", (int)(drive - 1 - text), text));
    parts.value = drive;
    return parts;
}
