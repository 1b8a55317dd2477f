/* All that the library asks of the operating system. */
#ifndef FI__OS_H
#define FI__OS_H

#include "base/job.h"

#include <pthread.h>

typedef struct fi__mapping {
    const void *bytes;
    size_t size;
} fi__mapping;

/* Maps a regular file. Returns NULL, or why it cannot. */
FI__LIB const char *fi__map_file(const char *path, fi__mapping *mapping);
FI__LIB void fi__unmap_file(void *mapping);
/* With every link followed, or NULL if there is no such file. */
FI__LIB const char *fi__real_path(fi__job *job, const char *path);
FI__LIB const char *fi__folder_of(fi__job *job, const char *path);
FI__LIB const char *fi__user_cache_folder(fi__job *job); /* NULL if there is none */
/* Makes the missing folders on the way to a file, private to the user. */
FI__LIB void fi__make_private_folders(fi__job *job, const char *path);
/* Readers see the old file or the whole new one; if `is_durable`, also after a loss of power.
   Returns NULL, or why it cannot. */
FI__LIB const char *fi__replace_file(fi__job *job, const char *path, const fi__mapping *pieces,
                                     int count, bool is_durable);
/* Keeps out others who call this, until `cleanup` is undone, where the file system allows. */
FI__LIB void fi__lock_folder(fi__job *job, fi__cleanup *cleanup, const char *folder);

FI__LIB double fi__clock_ms(void); /* steady, from an arbitrary start */

/* NULL if it is not there. It stays loaded. */
FI__LIB void *fi__open_library(const char *name);
/* Sets the function pointer at `function`, to NULL if the symbol is missing. */
FI__LIB bool fi__find_function(void *library, const char *name, void *function);

typedef pthread_mutex_t fi__mutex;
FI__LIB void fi__mutex_init(fi__mutex *mutex);
FI__LIB void fi__mutex_destroy(fi__mutex *mutex);
FI__LIB void fi__mutex_lock(fi__mutex *mutex);
FI__LIB void fi__mutex_unlock(void *mutex);
/* Held until `cleanup` is undone. */
FI__LIB void fi__lock(fi__job *job, fi__cleanup *cleanup, fi__mutex *mutex);

/* Calls `work` for each index below `count`, on all processors. `work` must not use the job. */
FI__LIB void fi__in_parallel(const fi__job *job, const char *stage, int count,
                             void (*work)(void *data, int index), void *data);

#endif
