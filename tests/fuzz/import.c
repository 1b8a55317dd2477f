/* Fuzzes all that follows decoding: import, passes, code generation and the CPU reference. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    exercise(data, size);
    return 0;
}
