// The host twin of src/kernels/hopper.cuh, which describes each wrapper.
#pragma once
#include "common.cuh"

using emulator::await_phase, emulator::commit_products, emulator::in_block, emulator::init_barrier;
using emulator::send_in_cluster;

// Every store is seen at once.
DEVICE void publish_barriers() {}
DEVICE void publish_shared_memory() {}

template <int FIRST_THREADS> DEVICE void synchronize() { emulator::sync_threads(FIRST_THREADS); }
DEVICE void arrive(u32 barrier) { emulator::arrive(barrier, 0); }
DEVICE void arrive_expecting(u32 barrier, u32 bytes) { emulator::arrive(barrier, bytes); }
DEVICE void arrive_in_cluster(u32 barrier) { emulator::arrive(barrier, 0); }

DEVICE uint4 load_from_cluster(u32 address) {
    return *(const uint4 *)emulator::shared_pointer(address, sizeof(uint4));
}

DEVICE void synchronize_cluster() { emulator::sync_cluster(); }
DEVICE void meet_cluster() { emulator::sync_cluster(); }

DEVICE void prefetch_map(const TensorMap &) {}

DEVICE void prefetch_bytes(const void *from, u32 bytes) {
    if ((u64(from) | bytes) % 16) emulator::fault("a prefetch of %u bytes is misaligned", bytes);
    prefetch_to_l2((const char *)from + bytes - 1);
}

DEVICE void copy_box(u32 to, const TensorMap &map, int channel, int x, int y, int n, u32 barrier) {
    const int corner[] = {channel, x, y, n};
    emulator::copy_box({to, barrier, 1}, &map, corner, 4);
}

template <int BLOCKS>
DEVICE void copy_slabs(u32 to, const TensorMap &map, int channel, int run, int tap, u32 barrier) {
    const int corner[] = {channel, 0, 0, run, tap};
    emulator::copy_box({to, barrier, BLOCKS}, &map, corner, 5);
}

DEVICE void copy_tap(u32 to, const TensorMap &map, int channel, int x, int y, int n, u16 across,
                     u16 down, u32 barrier) {
    const int corner[] = {channel, x, y, n};
    emulator::copy_tap({to, barrier, 1}, &map, corner, across, down);
}

DEVICE u32 aligned_shared_memory() { return (shared_address(shared_memory()) + 1023) & ~1023u; }

DEVICE u64 descriptor(u32 address, u32 vector_stride, u32 group_stride, int swizzle_bytes) {
    const u64 swizzle = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : swizzle_bytes ? 3 : 0;
    return (address & 0x3ffff) >> 4 | u64(vector_stride >> 4) << 16 | u64(group_stride >> 4) << 32 |
           swizzle << 62;
}

DEVICE void begin_products() {}
template <int PENDING> DEVICE void await_products() { emulator::await_products(PENDING); }
template <class T> DEVICE void pin(T &) {}

template <class A, class B = A, class Sum, int COUNT>
DEVICE void wgmma(Sum (&sums)[COUNT], u64 a, u64 b, int accumulate) {
    emulator::start_product(
        {emulator::operand(A{}), emulator::operand(B{}), sums, 2 * COUNT, accumulate != 0, a, b});
}

template <class T, bool IS_BY_ROWS = false, int COUNT>
DEVICE void wgmma_from_registers(float (&sums)[COUNT], const u32 (&a)[4], u64 b, int accumulate) {
    const emulator::Operand type = emulator::operand(T{});
    emulator::start_product(
        {type, type, sums, 2 * COUNT, accumulate != 0, 0, b, IS_BY_ROWS, {a[0], a[1], a[2], a[3]}});
}

template <class T, int COUNT>
DEVICE void wgmma_by_rows(float (&sums)[COUNT], const u32 (&a)[4], u64 b, int accumulate) {
    wgmma_from_registers<T, true>(sums, a, b, accumulate);
}

#define DEFINE_WGMMA(COLUMNS, COUNT)
#define DEFINE_INTEGER_WGMMA(COLUMNS, COUNT)
#define DEFINE_FP8_WGMMA(COLUMNS, COUNT)
#define WGMMA_FROM_REGISTERS(COLUMNS, COUNT, after)
#define WGMMA_BY_ROWS(COLUMNS, COUNT, after)
