/* What the fuzzers share, and their contract with libFuzzer. */
#ifndef FUZZ_H
#define FUZZ_H

#include <stddef.h>
#include <stdint.h>

#ifndef COUNT
#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#endif

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

static inline uint32_t draw(uint64_t *state, uint32_t below) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 33) % below;
}

/* Loads a model or an engine, plans it for a GPU and, if it is small, runs it on the CPU. The file
   itself decides the options and the inputs. */
void exercise(const uint8_t *file, size_t size);

#endif
