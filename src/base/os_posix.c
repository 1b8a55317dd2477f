#include "base/os.h"

#include "base/text.h"

#ifndef _WIN32

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <utime.h>

/* Strict C hides these, and a feature macro would come too late after the user's own includes. */
#ifndef __cplusplus
extern char *realpath(const char *path, char *resolved);
extern int lstat(const char *path, struct stat *status);
extern int openat(int folder, const char *name, int flags, ...);
extern ssize_t pread(int file, void *to, size_t size, off_t offset);
extern int madvise(void *pages, size_t size, int advice);
extern int clock_gettime(int clock, struct timespec *time);
extern int dlinfo(void *library, int request, void *answer);
#endif
#ifdef O_CLOEXEC
#define FI__CLOSE_ON_EXEC O_CLOEXEC
#else
#define FI__CLOSE_ON_EXEC __O_CLOEXEC
#endif
#ifdef st_mtime
#define FI__WRITTEN_NANOSECONDS st_mtim.tv_nsec
#else
#define FI__WRITTEN_NANOSECONDS st_mtimensec
#endif
enum { FI__SEEK_DATA = 3, FI__MAP_ANONYMOUS = 0x20, FI__MADV_FREE = 8, FI__MADV_HUGEPAGE = 14 };

enum { FI__LONGEST_PATH = 4096 };

/* ---- Paths and the environment ---- */

bool fi__is_absolute(const char *path) { return *path == '/'; }

const char *fi__real_path(fi__job *job, const char *path) {
    return realpath(path, FI__NEW(job, char, FI__LONGEST_PATH));
}

static void fi__close_listing(void *listing) { closedir((DIR *)listing); }

fi__paths fi__list_folder(fi__job *job, const char *folder) {
    fi__paths names = FI__ZERO;
    DIR *listing = opendir(folder);
    if (!listing) return names;
    fi__cleanup opened;
    fi__defer(job, &opened, fi__close_listing, listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        FI__PUSH(job, names, fi__keep_string(job, &job->scratch, entry->d_name));
    fi__undo(job);
    return names;
}

const char *fi__variable(fi__job *job, const char *name) {
    (void)job;
    return getenv(name);
}

const char *fi__user_cache_folder(fi__job *job) {
    const char *chosen = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (chosen && fi__is_absolute(chosen)) return chosen;
    return home && *home ? fi__format(job, "%s/.cache", home) : NULL;
}

/* ---- Files ---- */

bool fi__examine_file(const char *path, fi__file_facts *facts) {
    struct stat status;
    if (lstat(path, &status)) return false;
    facts->is_regular = S_ISREG(status.st_mode);
    facts->size = status.st_size;
    facts->touched = status.st_mtime;
    return true;
}

void fi__touch_file(const char *path) { utime(path, NULL); }
void fi__remove_file(const char *path) { unlink(path); }

static bool fi__is_shared(const struct stat *status) {
    return status->st_mode & (S_IWGRP | S_IWOTH);
}

static const char *fi__privacy_fault(const struct stat *status) {
    if (status->st_uid != geteuid()) return "another user owns it";
    return fi__is_shared(status) ? "other users can write to it" : NULL;
}

const char *fi__choose_private_folder(fi__job *job, const char **folder) {
    struct stat status;
    if (stat(*folder, &status)) return NULL;
    if (!fi__is_shared(&status)) return fi__privacy_fault(&status);
    *folder = fi__format(job, "%s/fastinfer-%lu", *folder, (unsigned long)geteuid());
    if (lstat(*folder, &status)) return NULL;
    /* Another user may have made a link of that name. */
    return S_ISDIR(status.st_mode) ? fi__privacy_fault(&status) : "it is a link or a file";
}

void fi__make_private_folders(fi__job *job, const char *path) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/'))
        mkdir(fi__format(job, "%.*s", (int)(slash - path), path), 0700);
}

/* A named pipe would block. */
#define FI__TO_READ (O_RDONLY | O_NONBLOCK | FI__CLOSE_ON_EXEC)

static const char *fi__describe_file(bool must_be_private, fi__file *file) {
    struct stat status;
    if (fstat((int)file->handle, &status)) return strerror(errno);
    if (!S_ISREG(status.st_mode)) return "it is not a regular file";
    file->size = (size_t)status.st_size;
    file->is_sparse = status.st_blocks < status.st_size / 512;
    file->written =
        (uint64_t)status.st_mtime * 1000000000 + (uint64_t)status.FI__WRITTEN_NANOSECONDS;
    return must_be_private ? fi__privacy_fault(&status) : NULL;
}

/* `descriptor` is what opening has just returned. */
static const char *fi__adopt_descriptor(int descriptor, bool must_be_private, fi__file *file) {
    file->handle = descriptor;
    file->is_open = descriptor >= 0;
    const char *fault = file->is_open ? fi__describe_file(must_be_private, file) : strerror(errno);
    if (fault) fi__close_file(file);
    return fault;
}

const char *fi__open_file(const char *path, fi__file *file) {
    return fi__adopt_descriptor(open(path, FI__TO_READ), false, file);
}

/* Whoever can write above the folder can swap it at any moment, so it is checked while open. */
const char *fi__open_private_file(fi__job *job, const char *path, fi__file *file) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    int folder = open(fi__format(job, "%.*s.", (int)(name - path), path), FI__TO_READ);
    if (folder < 0) return strerror(errno);
    struct stat status;
    const char *fault = fstat(folder, &status) || fi__privacy_fault(&status)
                            ? "its folder is not private"
                            : fi__adopt_descriptor(openat(folder, name, FI__TO_READ), true, file);
    close(folder);
    return fault;
}

void fi__close_file(void *data) {
    fi__file *file = (fi__file *)data;
    if (file->is_open) close((int)file->handle);
    file->is_open = false;
}

const char *fi__read_at(const fi__file *file, size_t offset, void *to, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t got =
            pread((int)file->handle, (char *)to + done, size - done, (off_t)(offset + done));
        if (!got) return FI__CUT_SHORT;
        if (got < 0 && errno != EINTR) return strerror(errno);
        if (got > 0) done += (size_t)got;
    }
    return NULL;
}

bool fi__is_hole(const fi__file *file, size_t offset, size_t size) {
    if (!file->is_sparse) return false;
    off_t data = lseek((int)file->handle, (off_t)offset, FI__SEEK_DATA);
    return data < 0 ? errno == ENXIO : (size_t)data >= offset + size;
}

bool fi__was_written_since_opening(const fi__file *file) {
    fi__file now = *file;
    return fi__describe_file(false, &now) || now.size != file->size || now.written != file->written;
}

/* A new descriptor is the lowest that is free, so its number says how many are taken. */
bool fi__can_stay_open(const fi__file *file) {
    struct rlimit limit;
    return !getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)file->handle < limit.rlim_cur / 2;
}

const char *fi__create_draft(fi__job *job, fi__draft_file *draft) {
    struct stat old;
    bool inherits = !draft->is_private && stat(draft->path, &old) == 0;
    /* Renaming would put a file in the place of a device or a pipe. */
    if (inherits && !S_ISREG(old.st_mode)) return "it is not a regular file";
    /* Writing past this limit raises a signal, which by default ends the process. */
    struct rlimit limit;
    if (!getrlimit(RLIMIT_FSIZE, &limit) && draft->size > limit.rlim_cur) return strerror(EFBIG);
    /* The process and the job's address make the name unique among living writers. */
    draft->name = fi__format(job, "%s.%ld.%p", draft->path, (long)getpid(), (void *)job);
    unlink(draft->name);
    mode_t mode = inherits ? old.st_mode & 0777 : draft->is_private ? 0600 : 0666;
    int descriptor = open(draft->name, O_WRONLY | O_CREAT | O_EXCL | FI__CLOSE_ON_EXEC, mode);
    return fi__adopt_descriptor(descriptor, false, &draft->file);
}

const char *fi__append_to_draft(const fi__draft_file *draft, fi__blob piece) {
    for (size_t done = 0; done < piece.size;) {
        ssize_t written =
            write((int)draft->file.handle, (const char *)piece.bytes + done, piece.size - done);
        if (written < 0 && errno != EINTR) return strerror(errno);
        if (written > 0) done += (size_t)written;
    }
    return NULL;
}

const char *fi__publish_draft(fi__job *job, fi__draft_file *draft) {
    (void)job;
    if (draft->is_durable && fsync((int)draft->file.handle)) return strerror(errno);
    draft->file.is_open = false;
    if (close((int)draft->file.handle) || rename(draft->name, draft->path)) return strerror(errno);
    draft->name = NULL;
    return NULL;
}

static void fi__unlock_folder(void *data) {
    int folder = *(const int *)data;
    if (folder < 0) return;
    flock(folder, LOCK_UN); /* closing is not enough if a forked process has inherited it */
    close(folder);
}

void fi__lock_folder(fi__job *job, fi__cleanup *cleanup, const char *folder) {
    int *file = FI__NEW(job, int, 1);
    *file = open(folder, FI__TO_READ);
    while (*file >= 0 && flock(*file, LOCK_EX) && errno == EINTR) continue;
    fi__defer(job, cleanup, fi__unlock_folder, file);
}

/* ---- Pages ---- */

static void *fi__map_nothing(void *where, size_t size, int flags) {
    return mmap(where, size, PROT_NONE, MAP_PRIVATE | FI__MAP_ANONYMOUS | flags, -1, 0);
}

void *fi__reserve_pages(size_t size) {
    void *pages = fi__map_nothing(NULL, size, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

/* Faults on small pages would take longer than filling them. */
bool fi__commit_pages(void *pages, size_t size) {
    madvise(pages, size, FI__MADV_HUGEPAGE);
    return mprotect(pages, size, PROT_READ | PROT_WRITE) == 0;
}

/* The advice splits the huge pages at either end, of which none would otherwise be freed yet. */
void fi__decommit_pages(void *pages, size_t size) {
    madvise(pages, size, FI__MADV_FREE);
    fi__map_nothing(pages, size, MAP_FIXED);
}

void fi__release_pages(void *pages, size_t size) { munmap(pages, size); }

/* ---- Libraries ---- */

void *fi__open_library(const char *name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }
void *fi__loaded_library(const char *name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD); }

const char *fi__library_fault(fi__job *job) {
    const char *fault = dlerror();
    return fi__keep_string(job, &job->scratch, fault ? fault : "the loader gives no reason");
}

/* If what is missing is a library that it needs, the loader names that one. */
bool fi__means_missing(const char *fault, const char *name) {
    return strstr(fault, name) && strstr(fault, strerror(ENOENT));
}

const char *fi__library_path(fi__job *job, void *library) {
    const int link_map_request = 2;
    const struct {
        uintptr_t base;
        const char *path;
    } *link_map = NULL;
    dlinfo(library, link_map_request, &link_map);
    return fi__keep_string(job, &job->scratch, link_map ? link_map->path : "");
}

bool fi__find_function(void *library, const char *name, void *function) {
    void *symbol = dlsym(library, name);
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

/* ---- Time and threads ---- */

double fi__clock_ms(void) {
    const int monotonic_clock = 1;
    struct timespec now;
    clock_gettime(monotonic_clock, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

void fi__mutex_init(fi__mutex *mutex) { pthread_mutex_init(mutex, NULL); }
void fi__mutex_destroy(fi__mutex *mutex) { pthread_mutex_destroy(mutex); }
void fi__mutex_lock(fi__mutex *mutex) { pthread_mutex_lock(mutex); }
void fi__mutex_unlock(void *mutex) { pthread_mutex_unlock((fi__mutex *)mutex); }
void fi__call_once(fi__once *once, void (*function)(void)) { pthread_once(once, function); }
int fi__processor_count(void) { return (int)sysconf(_SC_NPROCESSORS_ONLN); }

static void *fi__run_thread(void *data) {
    const fi__thread *thread = (const fi__thread *)data;
    thread->work(thread->data);
    return NULL;
}

bool fi__start_thread(fi__thread *thread) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, thread->stack_bytes);
    int fault = pthread_create(&thread->handle, &attributes, fi__run_thread, thread);
    pthread_attr_destroy(&attributes);
    return !fault;
}

void fi__join_thread(const fi__thread *thread) { pthread_join(thread->handle, NULL); }

#endif
