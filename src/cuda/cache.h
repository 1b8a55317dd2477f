/* The disk cache: one checksummed file for each key. It only saves time, so whatever goes wrong
   with it counts as a miss. */
#ifndef FI__CACHE_H
#define FI__CACHE_H

#include "base/hash.h"

/* The folder that the options ask for, or "" for none. */
FI__LIB const char *fi__cache_folder(fi__job *job);
/* NULL on a miss. The bytes are in scratch memory, and a NUL follows them. */
FI__LIB const char *fi__cache_read(fi__job *job, fi__key key);
FI__LIB void fi__cache_write(fi__job *job, fi__key key, const void *bytes, size_t size);

#endif
