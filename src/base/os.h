/* All that the library asks of the operating system. os_posix.c and os_windows.c each supply it,
   and os.c has what they share. Paths are UTF-8, and may use `/` on any system. */
#ifndef FI__OS_H
#define FI__OS_H

#include "base/job.h"

#ifdef _WIN32
#define FI__ON_SYSTEM(posix, windows) windows
typedef void *fi__mutex, *fi__once, *fi__thread_handle;
#else
#include <pthread.h>
#define FI__ON_SYSTEM(posix, windows) posix
typedef pthread_mutex_t fi__mutex;
typedef pthread_once_t fi__once;
typedef pthread_t fi__thread_handle;
#endif

/* ---- Paths and the environment ---- */

typedef FI__ARRAY(const char *) fi__paths;

FI__LIB bool fi__is_absolute(const char *path);
/* With every link followed and `/` between its parts, or NULL if there is no such file. */
FI__LIB const char *fi__real_path(fi__job *job, const char *path);
FI__LIB const char *fi__folder_of(fi__job *job, const char *path);
/* The names in a folder; none if it cannot be read. */
FI__LIB fi__paths fi__list_folder(fi__job *job, const char *folder);
/* The paths under `folder` that match `pattern`, each part of which may hold `*`. */
FI__LIB fi__paths fi__find_files(fi__job *job, const char *folder, const char *pattern);

FI__LIB const char *fi__variable(fi__job *job, const char *name); /* NULL if it is not set */
/* The entries of a variable that is written as PATH is, less the empty ones. */
FI__LIB fi__paths fi__listed_paths(fi__job *job, const char *variable);
FI__LIB const char *fi__user_cache_folder(fi__job *job); /* NULL if there is none */

/* ---- Files. Those that return a string give NULL, or why they cannot. ---- */

typedef struct fi__blob {
    const void *bytes;
    size_t size;
} fi__blob;

#define FI__CUT_SHORT "it has been cut short"

typedef struct fi__file_facts {
    bool is_regular; /* a link is not */
    int64_t size;
    int64_t touched; /* when it was last written or touched, as time() counts */
} fi__file_facts;

FI__LIB bool fi__examine_file(const char *path, fi__file_facts *facts); /* false if there is none */
FI__LIB void fi__touch_file(const char *path);
FI__LIB void fi__remove_file(const char *path);

typedef struct fi__file {
    intptr_t handle;
    bool is_open, is_sparse;
    size_t size;      /* when it was opened */
    uint64_t written; /* the same; in the finest unit that the system has */
} fi__file;

/* Opens a regular file to read. */
FI__LIB const char *fi__open_file(const char *path, fi__file *file);
FI__LIB void fi__close_file(void *file); /* if it is open */
/* All `size` bytes or a fault. Threads may share the file. */
FI__LIB const char *fi__read_at(const fi__file *file, size_t offset, void *to, size_t size);
/* Whether the bytes are known to be zeros, without reading them. */
FI__LIB bool fi__is_hole(const fi__file *file, size_t offset, size_t size);
/* As far as its size and time show. */
FI__LIB bool fi__was_written_since_opening(const fi__file *file);
/* Whether the process has descriptors to spare. */
FI__LIB bool fi__can_stay_open(const fi__file *file);

/* A file that is written beside `path`, and then takes its place. So readers see the old file or
   the whole new one; if `is_durable`, also after a loss of power. */
typedef struct fi__draft_file {
    const char *path;
    size_t size; /* that it will have */
    bool is_private, is_durable;
    /* The caller sets only the fields above. */
    const char *name;
    fi__file file;
} fi__draft_file;

FI__LIB const char *fi__create_draft(fi__job *job, fi__draft_file *draft);
FI__LIB const char *fi__append_to_draft(const fi__draft_file *draft, fi__blob piece);
FI__LIB const char *fi__publish_draft(fi__job *job, fi__draft_file *draft);
/* Ends any draft that was created, and removes it unless it was published. */
FI__LIB void fi__discard_draft(void *draft);
/* Whether a name is that of a draft, such as a writer leaves if it is killed. */
FI__LIB bool fi__is_draft_of(const char *name, const char *file);
/* Keeps out others who call this, until `cleanup` is undone, where the file system allows. */
FI__LIB void fi__lock_folder(fi__job *job, fi__cleanup *cleanup, const char *folder);

/* What is private is made for the user alone, and is refused if another user could have changed
   it. Windows leaves both to the permissions that a folder inherits. */
FI__LIB void fi__make_private_folders(fi__job *job, const char *path); /* on the way to a file */
/* Where others can write to `*folder`, it becomes one of the user's own inside that. Either may be
   missing. */
FI__LIB const char *fi__choose_private_folder(fi__job *job, const char **folder);
FI__LIB const char *fi__open_private_file(fi__job *job, const char *path, fi__file *file);
/* Reads all of it into a block of scratch memory. */
FI__LIB const char *fi__read_private_file(fi__job *job, const char *path, fi__blob *contents);
FI__LIB const char *fi__replace_private_file(fi__job *job, const char *path, const fi__blob *pieces,
                                             int count);

/* ---- Addresses that have memory only where it is asked for, in multiples of 64 KiB ---- */

FI__LIB void *fi__reserve_pages(size_t size);            /* NULL if it fails */
FI__LIB bool fi__commit_pages(void *pages, size_t size); /* new ones are zeros */
FI__LIB void fi__decommit_pages(void *pages, size_t size);
FI__LIB void fi__release_pages(void *pages, size_t size); /* all that were reserved together */

/* ---- Libraries. They stay loaded. ---- */

/* By its absolute path, or by its name on the system's search path. NULL if that fails. */
FI__LIB void *fi__open_library(const char *name);
FI__LIB const char *fi__library_fault(fi__job *job); /* why it has just failed */
/* Whether that fault only says that there is no such library. */
FI__LIB bool fi__means_missing(const char *fault, const char *name);
FI__LIB void *fi__loaded_library(const char *name); /* NULL unless the process has it already */
FI__LIB const char *fi__library_path(fi__job *job, void *library);
/* Sets the function pointer at `function`, to NULL if the symbol is missing. */
FI__LIB bool fi__find_function(void *library, const char *name, void *function);

/* ---- Time and threads ---- */

FI__LIB double fi__clock_ms(void); /* steady, from an arbitrary start */

#define FI__UNLOCKED                                                                               \
    FI__ON_SYSTEM(PTHREAD_MUTEX_INITIALIZER, NULL) /* as fi__mutex_init leaves one */
FI__LIB void fi__mutex_init(fi__mutex *mutex);
FI__LIB void fi__mutex_destroy(fi__mutex *mutex);
FI__LIB void fi__mutex_lock(fi__mutex *mutex);
FI__LIB void fi__mutex_unlock(void *mutex);
/* Held until `cleanup` is undone. */
FI__LIB void fi__lock(fi__job *job, fi__cleanup *cleanup, fi__mutex *mutex);

#define FI__NOT_YET FI__ON_SYSTEM(PTHREAD_ONCE_INIT, NULL) /* what a fi__once starts as */
FI__LIB void fi__call_once(fi__once *once, void (*function)(void));

typedef struct fi__thread {
    void (*work)(void *data);
    void *data;
    size_t stack_bytes;
    fi__thread_handle handle;
} fi__thread;

FI__LIB int fi__processor_count(void);
FI__LIB bool fi__start_thread(fi__thread *thread); /* which stays in place until it is joined */
FI__LIB void fi__join_thread(const fi__thread *thread);

enum { FI__MOST_THREADS = 64 };

typedef struct fi__worker {
    struct fi__queue *queue; /* NULL unless its thread has to be joined */
    fi__thread thread;
    bool has_ended;
} fi__worker;

/* Calls `work` for each index that it is given, on threads that end when none is left. `work` must
   not use the job. */
typedef struct fi__queue {
    void (*work)(void *data, int index);
    void *data;
    int next, count;
    fi__mutex mutex;
    fi__worker workers[FI__MOST_THREADS];
} fi__queue;

FI__LIB void fi__open_queue(fi__queue *queue, void (*work)(void *data, int index), void *data);
/* Starts on the indices below `count`, on all processors but the caller's. */
FI__LIB void fi__extend_queue(fi__queue *queue, int count);
/* Helps until all are done. Progress is reported unless `stage` is NULL. */
FI__LIB void fi__finish_queue(const fi__job *job, const char *stage, fi__queue *queue);
/* Drops the indices that have not been started, and waits for the others. */
FI__LIB void fi__close_queue(fi__queue *queue);
/* All four. */
FI__LIB void fi__in_parallel(const fi__job *job, const char *stage, int count,
                             void (*work)(void *data, int index), void *data);

#endif
