/* The linker puts these in place of the arena's own, whose shared blocks would hide an overrun from
   AddressSanitizer. */
#include "base/job.h"

void *__wrap_fi__allocate(fi__job *job, fi__arena *arena, size_t count, size_t size) {
    size_t bytes = size && count > SIZE_MAX / size ? SIZE_MAX : count * size;
    return memset(fi__allocate_block(job, arena, bytes), 0, bytes);
}

void *__wrap_fi__duplicate(fi__job *job, fi__arena *arena, const void *items, size_t count,
                           size_t size) {
    void *copy = __wrap_fi__allocate(job, arena, count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}
