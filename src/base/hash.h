/* Keys and tables. A key is a 64-bit digest, and stands for what it was made from. */
#ifndef FI__HASH_H
#define FI__HASH_H

#include "base/job.h"

typedef uint64_t fi__key;

static inline fi__key fi__mix(fi__key key, uint64_t word) {
    uint64_t x = (key ^ (key >> 29)) * 0x9e3779b97f4a7c15u + word + 0x632be59bd9b4e019u;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93u;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93u;
    return x ^ (x >> 32);
}

FI__LIB fi__key fi__mix_bytes(fi__key key, const void *bytes, size_t size);

static inline fi__key fi__mix_string(fi__key key, const char *string) {
    return fi__mix_bytes(key, string, strlen(string));
}

typedef struct fi__entry {
    fi__key key;
    void *item; /* NULL in a free entry */
} fi__entry;

/* Keys to pointers. All zeros is empty. */
typedef struct fi__table {
    fi__entry *entries;
    size_t count, capacity;
} fi__table;

FI__LIB void *fi__table_get(const fi__table *table, fi__key key); /* NULL if absent */
/* Makes room for `count` items in all. */
FI__LIB void fi__table_reserve(fi__job *job, fi__arena *arena, fi__table *table, size_t count);
/* Adds or replaces. `item` is not NULL. */
FI__LIB void fi__table_put(fi__job *job, fi__arena *arena, fi__table *table, fi__key key,
                           void *item);

FI__LIB void fi__table_remove(fi__table *table, fi__key key); /* if it is there */

/* A table as a sparse array. NULL if nothing is at `index`. */
static inline void *fi__item_at(const fi__table *table, uint64_t index) {
    return fi__table_get(table, fi__mix(0, index));
}
/* The same, but what is missing is added, as `size` bytes of zeros. */
FI__LIB void *fi__touch_item(fi__job *job, fi__arena *arena, fi__table *table, uint64_t index,
                             size_t size);
#define FI__TOUCH(job, T, table, index)                                                            \
    ((T *)fi__touch_item(job, &(job)->scratch, &(table), index, sizeof(T)))

#endif
