/* Fuzzes the engine file, which docs/engines.md specifies. */
#include "fuzz.h"

#include <stdlib.h>
#include <string.h>

enum { UNIT = 32, FILE_SIZE_AT = 24 };

/* Mends the size and the checksum, which would otherwise turn away every mutant. */
static void seal(uint8_t *file, uint64_t size) {
    uint64_t sums[4] = {0};
    memcpy(file + FILE_SIZE_AT, &size, sizeof size);
    for (size_t at = 0; at < size - sizeof sums; at += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, file + at, sizeof word);
        for (int i = 0; i < COUNT(sums); i++) sums[i] += i ? sums[i - 1] : word;
    }
    memcpy(file + size - sizeof sums, sums, sizeof sums);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t sealed_size = size - size % UNIT;
    if (sealed_size != size || size < 2 * UNIT) exercise(data, size);
    if (size < 2 * UNIT) return 0;
    uint8_t *sealed = (uint8_t *)memcpy(malloc(sealed_size), data, sealed_size);
    seal(sealed, sealed_size);
    exercise(sealed, sealed_size);
    free(sealed);
    return 0;
}
