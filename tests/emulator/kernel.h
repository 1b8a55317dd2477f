// What a compiled kernel and the scheduler know of each other. Every kernel includes this, so it
// includes nothing.
#pragma once

namespace emulator {

struct Dim {
    unsigned x, y, z;
};

// The running thread's built-in variables.
struct Position {
    Dim thread, block, block_size, grid_size;
};
extern Position position;

// Each module exports one, as `emulated_module`.
struct ModuleInfo {
    int architecture; // as __CUDA_ARCH__
    unsigned argument_bytes;
    const long long *launch_bounds;
    void (*call)(void *kernel, const void *arguments);
};

// Reports what would be undefined on a GPU, and aborts.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char *format, ...);

void sync_threads();
unsigned long long shuffle(unsigned mask, unsigned long long bits, unsigned source_lane);
unsigned ballot(unsigned mask, bool vote);

char *shared_memory();
unsigned shared_address(const void *pointer);
void copy_async(unsigned to, const void *sixteen_bytes);
void commit_copies();
void await_copies(unsigned pending_groups);

enum class Operand { F16, BF16, TF32 };
void load_matrices(unsigned *to, unsigned row, bool transposed);
void mma(Operand type, float *sum, const unsigned *a, unsigned b0, unsigned b1);

unsigned short to_f16(float value);
unsigned short to_bf16(float value);
float to_tf32(float value);
float from_f16(unsigned short bits);
float from_bf16(unsigned short bits);

template <class To, class From> To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    return __builtin_bit_cast(To, from);
}

} // namespace emulator
