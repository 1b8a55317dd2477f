/* Records: the kernels and tuning that a model has, as opaque bytes under keys. They come from
   work done, from engine and tuning files, and from the disk cache, which is one checksummed file
   for each key. That only saves time, so whatever goes wrong with it counts as a miss. */
#ifndef FI__CACHE_H
#define FI__CACHE_H

#include "base/hash.h"

typedef enum fi__record_kind { FI__KERNEL_RECORD, FI__TUNING_RECORD } fi__record_kind;

typedef struct fi__record {
    fi__record_kind kind;
    fi__key key;       /* stands for all that decides whether the record applies */
    const char *bytes; /* aligned to 16, and followed by a NUL */
    size_t size;
} fi__record;

typedef struct fi__records {
    fi__arena *arena;
    fi__table by_key;
    int64_t room_on_disk; /* the bytes that may be written before the cache is swept again */
    bool distrusts_disk;  /* and has logged why */
} fi__records;

/* Copies the record, in place of any with its key. */
FI__LIB void fi__hold_record(fi__job *job, fi__records *records, fi__record record);
/* The bytes, or NULL. */
FI__LIB const char *fi__held_record(const fi__records *records, fi__record_kind kind, fi__key key);

/* These two also hold the record. The disk keeps apart what each `maker` made, such as a version
   of NVRTC. Reading gives the bytes, or NULL on a miss. */
FI__LIB const char *fi__cache_read(fi__job *job, fi__records *records, fi__record_kind kind,
                                   fi__key key, int maker);
FI__LIB void fi__cache_write(fi__job *job, fi__records *records, fi__record record, int maker);

#endif
