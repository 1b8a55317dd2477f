#include "base/checksum.h"

static inline fi__checksum fi__sum_word(fi__checksum sum, const char *bytes, size_t size) {
    uint32_t word = 0;
    memcpy(&word, bytes, size);
    sum.a += word;
    sum.b += sum.a;
    sum.c += sum.b;
    sum.d += sum.c;
    return sum;
}

fi__checksum fi__sum_bytes(fi__checksum sum, const void *bytes, size_t size) {
    const char *at = (const char *)bytes;
    for (; size >= 4; size -= 4, at += 4) sum = fi__sum_word(sum, at, 4);
    return size ? fi__sum_word(sum, at, size) : sum;
}

/* Over `n` words, each sum is added to the next n times, and to those above in binomial counts. */
fi__checksum fi__join_checksums(fi__checksum first, fi__checksum second, size_t size) {
    uint64_t n = (size + 3) / 4, pairs = n * (n + 1) / 2, triples = pairs * (n + 2) / 3;
    second.a += first.a;
    second.b += first.b + n * first.a;
    second.c += first.c + n * first.b + pairs * first.a;
    second.d += first.d + n * first.c + pairs * first.b + triples * first.a;
    return second;
}
