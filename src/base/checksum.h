/* Fletcher's checksum of the fourth order, which keeps up with reading gigabytes of weights. */
#ifndef FI__CHECKSUM_H
#define FI__CHECKSUM_H

#include "base/job.h"

/* All zeros is that of no bytes, and of any number of zero bytes. */
typedef struct fi__checksum {
    uint64_t a, b, c, d;
} fi__checksum;

/* Goes on from `sum`. It takes words of four bytes, and pads the last with zeros. */
FI__LIB fi__checksum fi__sum_bytes(fi__checksum sum, const void *bytes, size_t size);
/* That of two runs of bytes in a row, of which the second is `size` long, and at most 4 MiB. */
FI__LIB fi__checksum fi__join_checksums(fi__checksum first, fi__checksum second, size_t size);

#endif
