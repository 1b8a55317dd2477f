/* Fuzzes the command line's .npy reader. */
#include "cli/cli.h"

#include "fuzz.h"

#include <sanitizer/asan_interface.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

static const uint8_t *file;
static size_t fuzzed_size;
static jmp_buf refusal;

/* The linker puts this in place of read_file, so that there is no slack after the last byte. */
const uint8_t *__wrap_read_file(const char *path, size_t *size) {
    (void)path;
    *size = fuzzed_size;
    return file;
}

void quit(int status) { longjmp(refusal, status); }

static void read_as(fi_type declared) {
    if (setjmp(refusal)) return;
    fi_tensor tensor = read_npy("fuzzed.npy", declared);
    if (!fi_type_size(tensor.type) || tensor.rank < 0 || tensor.rank > FI_MAX_RANK ||
        __asan_region_is_poisoned(tensor.data, fi_tensor_bytes(&tensor)))
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    file = data;
    fuzzed_size = size;
    read_as(size % 2 ? FI_F32 : FI_F8_E4M3FN);
    free_allocations();
    return 0;
}
