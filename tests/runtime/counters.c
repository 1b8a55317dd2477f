/* Counts the basic blocks that a program runs and the bytes that it asks for, and prints both when
   it ends. Unlike time and resident memory, they do not depend on what else the machine does. */
#include <stdio.h>

static unsigned long long blocks, bytes;

/* NOLINTBEGIN(bugprone-reserved-identifier): the compiler and the linker choose these names */
void *__real_malloc(size_t size);

void *__wrap_malloc(size_t size) {
    bytes += size;
    return __real_malloc(size);
}

void __sanitizer_cov_trace_pc(void) { blocks++; }
/* NOLINTEND(bugprone-reserved-identifier) */

__attribute__((destructor)) static void print_counts(void) {
    fprintf(stderr, "\n%llu %llu\n", blocks, bytes);
}
