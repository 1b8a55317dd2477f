#include "base/os.h"

#include "base/text.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* Strict C hides it, and a feature macro would come too late after the user's own includes. */
#ifndef __cplusplus
extern char *realpath(const char *path, char *resolved);
extern int clock_gettime(int clock, struct timespec *time);
#endif

enum { FI__LONGEST_PATH = 4096, FI__MOST_THREADS = 64, FI__THREAD_STACK_BYTES = 64 << 20 };

static const char *fi__map_descriptor(int file, fi__mapping *mapping) {
    struct stat status;
    if (fstat(file, &status)) return strerror(errno);
    if (!S_ISREG(status.st_mode)) return "it is not a regular file";
    size_t size = (size_t)status.st_size;
    const void *bytes = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0) : "";
    if (bytes == MAP_FAILED) return strerror(errno);
    mapping->bytes = bytes;
    mapping->size = size;
    return NULL;
}

const char *fi__map_file(const char *path, fi__mapping *mapping) {
    int file = open(path, O_RDONLY | O_NONBLOCK); /* a named pipe would block */
    if (file < 0) return strerror(errno);
    const char *fault = fi__map_descriptor(file, mapping);
    close(file);
    return fault;
}

void fi__unmap_file(void *mapping) {
    const fi__mapping *mapped = (const fi__mapping *)mapping;
    if (mapped->size) munmap((void *)mapped->bytes, mapped->size);
}

const char *fi__real_path(fi__job *job, const char *path) {
    return realpath(path, FI__NEW(job, char, FI__LONGEST_PATH));
}

const char *fi__folder_of(fi__job *job, const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? fi__format(job, "%.*s", (int)FI__MAX(slash - path, 1), path) : ".";
}

const char *fi__user_cache_folder(fi__job *job) {
    const char *chosen = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (chosen && *chosen == '/') return chosen;
    return home && *home ? fi__format(job, "%s/.cache", home) : NULL;
}

void fi__make_private_folders(fi__job *job, const char *path) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/'))
        mkdir(fi__format(job, "%.*s", (int)(slash - path), path), 0700);
}

static bool fi__write_piece(int file, fi__mapping piece) {
    for (size_t done = 0; done < piece.size;) {
        ssize_t written = write(file, (const char *)piece.bytes + done, piece.size - done);
        if (written < 0 && errno != EINTR) return false;
        if (written > 0) done += (size_t)written;
    }
    return true;
}

const char *fi__replace_file(fi__job *job, const char *path, const fi__mapping *pieces, int count,
                             bool is_durable) {
    struct stat old;
    bool exists = stat(path, &old) == 0;
    /* Renaming would put a file in the place of a device or a pipe. */
    if (exists && !S_ISREG(old.st_mode)) return "it is not a regular file";
    /* The process and the job's address make the name unique among writers. */
    const char *draft = fi__format(job, "%s.%ld.%p", path, (long)getpid(), (void *)job);
    int file = open(draft, O_WRONLY | O_CREAT | O_TRUNC, exists ? old.st_mode & 0777 : 0666);
    if (file < 0) return strerror(errno);
    int fault = 0;
    for (int i = 0; i < count && !fault; i++)
        if (!fi__write_piece(file, pieces[i])) fault = errno;
    if (!fault && is_durable && fsync(file)) fault = errno;
    if (close(file) && !fault) fault = errno;
    if (!fault && rename(draft, path)) fault = errno;
    if (fault) remove(draft);
    return fault ? strerror(fault) : NULL;
}

static void fi__unlock_folder(void *data) {
    int folder = *(const int *)data;
    if (folder < 0) return;
    flock(folder, LOCK_UN); /* closing is not enough if a child process has inherited it */
    close(folder);
}

void fi__lock_folder(fi__job *job, fi__cleanup *cleanup, const char *folder) {
    int *file = FI__NEW(job, int, 1);
    *file = open(folder, O_RDONLY | O_NONBLOCK);
    while (*file >= 0 && flock(*file, LOCK_EX) && errno == EINTR) continue;
    fi__defer(job, cleanup, fi__unlock_folder, file);
}

double fi__clock_ms(void) {
    const int monotonic_clock = 1;
    struct timespec now;
    clock_gettime(monotonic_clock, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

void *fi__open_library(const char *name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }

bool fi__find_function(void *library, const char *name, void *function) {
    void *symbol = dlsym(library, name);
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

void fi__mutex_init(fi__mutex *mutex) { pthread_mutex_init(mutex, NULL); }
void fi__mutex_destroy(fi__mutex *mutex) { pthread_mutex_destroy(mutex); }
void fi__mutex_lock(fi__mutex *mutex) { pthread_mutex_lock(mutex); }
void fi__mutex_unlock(void *mutex) { pthread_mutex_unlock((fi__mutex *)mutex); }

void fi__lock(fi__job *job, fi__cleanup *cleanup, fi__mutex *mutex) {
    fi__mutex_lock(mutex);
    fi__defer(job, cleanup, fi__mutex_unlock, mutex);
}

typedef struct fi__queue {
    void (*work)(void *data, int index);
    void *data;
    int next, count;
    fi__mutex mutex;
} fi__queue;

/* Returns the index that it did, or -1 if none was left. */
static int fi__work_once(fi__queue *queue) {
    pthread_mutex_lock(&queue->mutex);
    int index = queue->next < queue->count ? queue->next++ : -1;
    pthread_mutex_unlock(&queue->mutex);
    if (index >= 0) queue->work(queue->data, index);
    return index;
}

static void *fi__work_until_done(void *queue) {
    while (fi__work_once((fi__queue *)queue) >= 0) continue;
    return NULL;
}

void fi__in_parallel(const fi__job *job, const char *stage, int count,
                     void (*work)(void *data, int index), void *data) {
    fi__queue queue = {work, data, 0, count, PTHREAD_MUTEX_INITIALIZER};
    pthread_t helpers[FI__MOST_THREADS];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, FI__THREAD_STACK_BYTES); /* compilers recurse deeply */
    long processors = sysconf(_SC_NPROCESSORS_ONLN);
    int started = 0, wanted = (int)FI__MIN(FI__MIN(processors, count), FI__COUNT(helpers)) - 1;
    while (started < wanted &&
           !pthread_create(&helpers[started], &attributes, fi__work_until_done, &queue))
        started++;
    for (int index; (index = fi__work_once(&queue)) >= 0;) fi__progress(job, stage, index, count);
    while (started) pthread_join(helpers[--started], NULL);
    pthread_attr_destroy(&attributes);
    fi__progress(job, stage, count, count);
}
