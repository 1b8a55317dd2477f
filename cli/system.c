#include "cli.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* ---- Memory ---- */

/* Precedes each allocation. */
typedef union allocation {
    union allocation *previous;
    long double alignment;
} allocation;

static allocation
    *latest; /* under the lock, as the library's callbacks come on each stream's thread */

void *allocate(size_t count, size_t size) {
    bool fits = count <= (PTRDIFF_MAX - sizeof(allocation)) / size;
    allocation *block = fits ? (allocation *)calloc(1, sizeof(allocation) + count * size) : NULL;
    if (!block) {
        fputs("fastinfer: out of memory\n", stderr);
        quit(EXIT_FAILURE);
    }
    lock_program();
    block->previous = latest;
    latest = block;
    unlock_program();
    return block + 1;
}

void *with_room_for_one_more(void *items, int count, size_t size) {
    if (count & (count - 1)) return items; /* its room is a power of two */
    void *larger = allocate(count ? 2 * (size_t)count : 1, size);
    return count ? memcpy(larger, items, (size_t)count * size) : larger;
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

void show_status(const char *text) {
    static bool is_shown;
    const char *line = *text ? format("fastinfer: %s", terminal_text(text)) : "";
    lock_program();
    if ((*text || is_shown) && shows_status()) fprintf(stderr, "\r\033[K%s", line);
    is_shown = *text;
    unlock_program();
}

int terminal_width(void) {
    enum { NARROWEST = 60, USUAL = 80, WIDEST = 1000 };
    const char *variable = getenv("COLUMNS");
    long width = variable ? strtol(variable, NULL, 10) : 0;
    if (width <= 0) width = terminal_columns();
    return width <= 0          ? USUAL
           : width < NARROWEST ? NARROWEST
           : width > WIDEST    ? WIDEST
                               : (int)width;
}

static void note_list(const char *pattern, va_list arguments) {
    show_status("");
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

/* ---- Files ---- */

static const char *last_part(const char *path) {
    const char *part = path + strlen(path);
    while (part > path && !strchr(SEPARATORS, part[-1])) part--;
    return part;
}

static const char *folder_of(const char *path) {
    return format("%.*s.", (int)(last_part(path) - path), path);
}

const char *comparable_path(const char *path) {
    char *copy = format("%s", path);
    for (char *at = copy; *at; at++) *at = ON_SYSTEM(*at, (char)tolower((unsigned char)*at));
    return copy;
}

bool is_same_file(const char *a, const char *b) {
    return are_one_file(a, b) ||
           (strcmp(comparable_path(last_part(a)), comparable_path(last_part(b))) == 0 &&
            are_one_file(folder_of(a), folder_of(b)));
}

char *read_file(const char *path, size_t *size) {
    FILE *file = open_file(path, "rb");
    if (!file) fail("cannot read %s: %s", path, strerror(errno));
    char *bytes = NULL;
    *size = 0;
    /* A pipe does not know its size. */
    for (size_t room = file_size(file) + 1; !bytes || !feof(file); room *= 2) {
        char *larger = NEW(char, room + 1);
        bytes = bytes ? (char *)memcpy(larger, bytes, *size) : larger;
        *size += fread(bytes + *size, 1, room - *size, file);
        if (ferror(file)) fail("cannot read %s: %s", path, strerror(errno));
    }
    fclose(file);
    return bytes;
}

typedef struct file_list {
    const char *folder, **paths;
    int count;
} file_list;

static void add_if_visible(void *data, const char *name) {
    file_list *list = (file_list *)data;
    if (*name == '.') return;
    list->paths =
        (const char **)with_room_for_one_more(list->paths, list->count, sizeof *list->paths);
    list->paths[list->count++] = format("%s/%s", list->folder, name);
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

fi_names files_in(const char *folder) {
    file_list list = {folder, NULL, 0};
    if (!list_folder(folder, add_if_visible, &list))
        fail("cannot read %s: %s", folder, strerror(errno));
    if (list.count)
        qsort((void *)list.paths, (size_t)list.count, sizeof *list.paths, compare_paths);
    fi_names files = {list.paths, list.count};
    return files;
}

void check_writable(const char *path) {
    if (!is_writable(path) && (errno != ENOENT || !is_writable(folder_of(path))))
        fail("cannot write %s: %s", path, strerror(errno));
}

FILE *create_file(const char *path) {
    FILE *file = open_file(path, "wb");
    if (!file) fail("cannot write %s: %s", path, strerror(errno));
    return file;
}

void close_file(FILE *file, const char *path) {
    if (ferror(file) || fclose(file)) fail("cannot write %s: %s", path, strerror(errno));
}

/* On Windows a parent that cannot be made may be a server's name, so only the last counts. */
void create_folder(const char *path) {
    for (const char *end = path; *end;) {
        end += 1 + strcspn(end + 1, SEPARATORS);
        const char *folder = format("%.*s", (int)(end - path), path);
        if (!make_folder(folder) && (!*end || ON_SYSTEM(true, false)))
            fail("cannot create %s: %s", folder, strerror(errno));
    }
}
