/* A model's files as they were when it was loaded, whatever has happened to them since.

   Each file has a range of addresses, so that a tensor is a pointer wherever its bytes are. Loading
   reads every chunk once, and notes its checksum. A small snapshot then keeps all of them in
   memory. A large one keeps those that are paged in, and reads the others again when they are
   needed: one whose checksum differs fails the job with FI_ERROR_FILE. Files are not mapped, since
   a mapping shows later writes, and raises a signal when its file is cut short.

   These functions use `job->snapshot`, and take addresses outside of it for ordinary memory. */
#ifndef FI__SNAPSHOT_H
#define FI__SNAPSHOT_H

#include "base/checksum.h"
#include "base/os.h"

enum {
    FI__CHUNK_BYTES = 64 << 10,
    FI__PIECE_BYTES = 32 << 20,
    FI__LARGEST_SMALL_SNAPSHOT = 256 << 20
};

typedef struct fi__snapshot_file fi__snapshot_file;

struct fi__snapshot {
    fi__arena *arena;
    FI__ARRAY(fi__snapshot_file *) files; /* by falling address */
    size_t bytes;
    bool is_whole; /* all of it stays in memory */
    fi__mutex lock;
    bool is_evicted, has_changed;
};

/* ---- Taking one ---- */

FI__LIB void fi__init_snapshot(fi__snapshot *snapshot, fi__arena *arena);
/* Gives the file's addresses, which are not to be read yet. Returns NULL, or why it cannot. */
FI__LIB const char *fi__add_to_snapshot(fi__job *job, const char *path, fi__blob *contents);
/* No more files will be added. */
FI__LIB void fi__finish_snapshot(fi__job *job);
FI__LIB void fi__free_snapshot(void *snapshot);

/* ---- Reading. Any thread may, once it is finished. ---- */

/* Makes the bytes readable for as long as the snapshot lives. Returns `bytes`. */
FI__LIB const void *fi__page_in(fi__job *job, const void *bytes, size_t size);
/* The same, but only until fi__evict_snapshot. */
FI__LIB void fi__page_in_evictable(fi__job *job, fi__blob blob);
/* Whether the bytes are readable, and stay so. */
FI__LIB bool fi__stays_in_memory(fi__job *job, fi__blob blob);
/* Takes a piece off the front of `rest`, which is not paged in, and gives a copy of it that lies in
   `buffer`, of FI__PIECE_BYTES. */
FI__LIB fi__blob fi__copy_piece(fi__job *job, fi__blob *rest, char *buffer);
/* Of bytes that start where their file does. */
FI__LIB fi__checksum fi__checksum_of(fi__job *job, fi__blob start);

/* Frees all but what fi__page_in has made readable. Only the first call does anything. */
FI__LIB void fi__evict_snapshot(fi__job *job);
/* Whether a job has failed because a file no longer holds what was loaded. */
FI__LIB bool fi__files_have_changed(fi__job *job);

#endif
