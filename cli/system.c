#define _POSIX_C_SOURCE 200809L

#include "cli.h"

#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* ---- Memory ---- */

/* Precedes each allocation. */
typedef union allocation {
    union allocation *previous;
    long double alignment;
} allocation;

static allocation *latest;
/* The library's callbacks come on each stream's thread. */
static pthread_mutex_t latest_lock = PTHREAD_MUTEX_INITIALIZER;

void *allocate(size_t count, size_t size) {
    bool fits = count <= (PTRDIFF_MAX - sizeof(allocation)) / size;
    allocation *block = fits ? (allocation *)calloc(1, sizeof(allocation) + count * size) : NULL;
    if (!block) {
        fputs("fastinfer: out of memory\n", stderr);
        quit(EXIT_FAILURE);
    }
    pthread_mutex_lock(&latest_lock);
    block->previous = latest;
    latest = block;
    pthread_mutex_unlock(&latest_lock);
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
    flockfile(stderr);
    if ((*text || is_shown) && isatty(STDERR_FILENO))
        fprintf(stderr, "\r\033[K%s%s", *text ? "fastinfer: " : "", terminal_text(text));
    is_shown = *text;
    funlockfile(stderr);
}

int terminal_width(void) {
    enum { NARROWEST = 60, USUAL = 80, WIDEST = 1000 };
    const char *variable = getenv("COLUMNS");
    long width = variable ? strtol(variable, NULL, 10) : 0;
    struct winsize window;
    if (width <= 0 && ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0) width = window.ws_col;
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

/* ---- Files and time ---- */

bool file_exists(const char *path) { return access(path, F_OK) == 0; }

static bool are_one_inode(const char *a, const char *b) {
    struct stat x, y;
    return !stat(a, &x) && !stat(b, &y) && x.st_dev == y.st_dev && x.st_ino == y.st_ino;
}

bool is_same_file(const char *a, const char *b) {
    return are_one_inode(a, b) ||
           (strcmp(basename(format("%s", a)), basename(format("%s", b))) == 0 &&
            are_one_inode(dirname(format("%s", a)), dirname(format("%s", b))));
}

char *read_file(const char *path, size_t *size) {
    struct stat status;
    FILE *file = fopen(path, "rb");
    if (!file || fstat(fileno(file), &status)) fail("cannot read %s: %s", path, strerror(errno));
    char *bytes = NULL;
    *size = 0;
    /* A pipe does not know its size. */
    for (size_t room = (size_t)status.st_size + 1; !bytes || !feof(file); room *= 2) {
        char *larger = NEW(char, room + 1);
        bytes = bytes ? (char *)memcpy(larger, bytes, *size) : larger;
        *size += fread(bytes + *size, 1, room - *size, file);
        if (ferror(file)) fail("cannot read %s: %s", path, strerror(errno));
    }
    fclose(file);
    return bytes;
}

static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

fi_names files_in(const char *folder) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_visible, alphasort);
    if (count < 0) fail("cannot read %s: %s", folder, strerror(errno));
    const char **paths = NEW(const char *, count);
    for (int i = 0; i < count; i++) {
        paths[i] = format("%s/%s", folder, entries[i]->d_name);
        free(entries[i]);
    }
    free((void *)entries);
    fi_names files = {paths, count};
    return files;
}

void check_writable(const char *path) {
    bool is_new = access(path, W_OK) != 0;
    if (is_new && (errno != ENOENT || access(dirname(format("%s", path)), W_OK) != 0))
        fail("cannot write %s: %s", path, strerror(errno));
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
