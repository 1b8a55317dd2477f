#define _POSIX_C_SOURCE 200809L

#include "cli.h"

#ifndef _WIN32

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

char **start_program(int *argc, char **argv) {
    (void)argc;
    return argv;
}

bool shows_status(void) { return isatty(STDERR_FILENO); }

int terminal_columns(void) {
    struct winsize window;
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 ? window.ws_col : 0;
}

/* ---- Files ---- */

FILE *open_file(const char *path, const char *mode) { return fopen(path, mode); }

size_t file_size(FILE *file) {
    struct stat status;
    return fstat(fileno(file), &status) ? 0 : (size_t)status.st_size;
}

bool file_exists(const char *path) { return access(path, F_OK) == 0; }
bool is_writable(const char *path) { return access(path, W_OK) == 0; }

bool are_one_file(const char *a, const char *b) {
    struct stat x, y;
    return !stat(a, &x) && !stat(b, &y) && x.st_dev == y.st_dev && x.st_ino == y.st_ino;
}

bool make_folder(const char *path) { return !mkdir(path, 0777) || errno == EEXIST; }

bool list_folder(const char *folder, void (*take)(void *data, const char *name), void *data) {
    DIR *listing = opendir(folder);
    if (!listing) return false;
    for (const struct dirent *entry; (entry = readdir(listing));) take(data, entry->d_name);
    closedir(listing);
    return true;
}

/* ---- Time and threads ---- */

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static pthread_mutex_t program_lock = PTHREAD_MUTEX_INITIALIZER;

void lock_program(void) { pthread_mutex_lock(&program_lock); }
void unlock_program(void) { pthread_mutex_unlock(&program_lock); }

struct os_thread {
    void (*work)(void *data);
    void *data;
    pthread_t handle;
};

static void *run_thread(void *data) {
    const os_thread *thread = (const os_thread *)data;
    thread->work(thread->data);
    return NULL;
}

os_thread *start_thread(void (*work)(void *data), void *data) {
    os_thread *thread = NEW(os_thread, 1);
    thread->work = work;
    thread->data = data;
    return pthread_create(&thread->handle, NULL, run_thread, thread) ? NULL : thread;
}

void join_thread(os_thread *thread) { pthread_join(thread->handle, NULL); }

#endif
