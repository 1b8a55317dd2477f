/* The host's cache of slots, which it keeps from one segment of a run to the next. */
#ifndef FI__SLOT_CACHE_H
#define FI__SLOT_CACHE_H

#include "import/import.h"

/* The device's part. */
typedef struct fi__slot_access {
    void (*fetch)(fi__job *job, void *data, int slot, size_t bytes, void *to); /* it waits */
    void (*append)(fi__job *job, void *data, const fi__buffer_append *append, size_t offset,
                   size_t bytes);
    void *data;
} fi__slot_access;

/* All zeros is ready to start. It may serve run after run, and then soon allocates no more. */
typedef struct fi__slot_cache {
    fi__arena *arena;
    const struct fi__request *request;
    fi__slot_access access;
    fi__table slots;
    uint64_t run_number;
    fi__run_state known; /* for the latest continuation */
} fi__slot_cache;

FI__LIB void fi__start_slot_cache(fi__slot_cache *cache, fi__arena *arena,
                                  const struct fi__request *request, fi__slot_access access);
/* Does what follows a segment that has been started, and returns the key of the next, which says
   nothing of its variables. `values` are those of the segment's recording; see fi__value_in. */
FI__LIB fi__key fi__run_continuation(fi__job *job, fi__slot_cache *cache,
                                     const fi__continuation *continuation, const int64_t *values);

#endif
