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

void sync_threads(unsigned first_threads = 0); // by default all
void sync_cluster();
unsigned long long shuffle(unsigned mask, unsigned long long bits, unsigned source_lane);
unsigned ballot(unsigned mask, bool vote);
bool any_in_block(bool vote);

char *shared_memory();
unsigned shared_address(const void *pointer);
char *shared_pointer(unsigned address, unsigned bytes);
void copy_async(unsigned to, const void *sixteen_bytes);
void commit_copies();
void await_copies(unsigned pending_groups);

enum class Operand { F16, BF16, TF32, I8, U8, E4M3, E5M2 };
void load_matrices(unsigned *to, unsigned row, bool transposed);
void mma(Operand a_type, Operand b_type, void *sum, const unsigned *a, unsigned b0, unsigned b1);

unsigned in_block(unsigned rank, unsigned address);
void init_barrier(unsigned barrier, unsigned arrivals);
void arrive(unsigned barrier, unsigned expected_bytes);
void await_phase(unsigned barrier, unsigned phase);
void send_in_cluster(unsigned address, float x, unsigned barrier);

// With several `blocks`, it is a multicast.
struct Delivery {
    unsigned to, barrier, blocks;
};
void copy_box(Delivery delivery, const void *map, const int *corner, unsigned rank);
void copy_tap(Delivery delivery, const void *map, const int *corner, int across, int down);

// One thread's part in a wgmma.
struct WarpgroupProduct {
    Operand a_type, b_type;
    void *sums;
    unsigned columns;
    bool accumulates;
    unsigned long long a, b; // descriptors; the first is 0 if that operand is in registers
    bool is_by_rows;         // the rows of `b` are contiguous
    unsigned a_registers[4];
    unsigned group;
};
void start_product(WarpgroupProduct product);
void commit_products();
void await_products(unsigned pending_groups);

unsigned short to_f16(float value);
unsigned short to_bf16(float value);
unsigned char to_fp8(Operand type, float value);
float to_tf32(float value);
float from_f16(unsigned short bits);
float from_bf16(unsigned short bits);
float from_byte(Operand type, unsigned char bits);

template <class To, class From> To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    return __builtin_bit_cast(To, from);
}

} // namespace emulator
