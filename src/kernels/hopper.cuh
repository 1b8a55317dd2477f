// The instructions that came with Hopper: barriers in shared memory, TMA, and on sm_90a only,
// wgmma.
#pragma once
#include "common.cuh"

// ---- Barriers ----

DEVICE void init_barrier(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

DEVICE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Makes this thread's stores visible to TMA and to wgmma.
DEVICE void publish_shared_memory() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int FIRST_THREADS> DEVICE void synchronize() {
    asm volatile("bar.sync 1, %0;" ::"n"(FIRST_THREADS) : "memory");
}

DEVICE void await_phase(u32 barrier, u32 phase) {
    asm volatile(
        "{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra RETRY; }" ::"r"(barrier),
        "r"(phase)
        : "memory");
}

DEVICE void arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The phase ends once `bytes` have been copied as well.
DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// ---- Clusters ----

// Where the block of that rank has what this one has at `address`.
DEVICE u32 in_block(int rank, u32 address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

DEVICE void arrive_in_cluster(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE uint4 load_from_cluster(u32 address) {
    uint4 x;
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address));
    return x;
}

// Its bytes count at a barrier of the same block, as a copy's do.
DEVICE void send_in_cluster(u32 address, float x, u32 barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
            address),
        "f"(x), "r"(barrier)
        : "memory");
}

// Of all threads that have not returned.
DEVICE void synchronize_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same, without waiting for stores to land.
DEVICE void meet_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// ---- TMA, the tensor memory accelerator. What lies outside a tensor arrives as zeros. ----

// On sm_120, a copy that could go to another block is a call into the driver's code.
#if __CUDA_ARCH__ >= 1000 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define TO_OWN_BLOCK ".shared::cta.global"
#else
#define TO_OWN_BLOCK ".shared::cluster.global"
#endif

DEVICE void prefetch_map(const TensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Into L2.
DEVICE void prefetch_bytes(const void *from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

DEVICE void copy_box(u32 to, const TensorMap &map, int channel, int x, int y, int n, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.4d" TO_OWN_BLOCK ".mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                 "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(n), "r"(barrier)
                 : "memory");
}

// Of a filter: see fi__map_filter. It multicasts to several BLOCKS.
template <int BLOCKS>
DEVICE void copy_slabs(u32 to, const TensorMap &map, int channel, int run, int tap, u32 barrier) {
    if (BLOCKS == 1)
        asm volatile("cp.async.bulk.tensor.5d" TO_OWN_BLOCK ".mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, 0, 0, %3, %4}], [%5];" ::"r"(to),
                     "l"(&map), "r"(channel), "r"(run), "r"(tap), "r"(barrier)
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".multicast::cluster [%0], [%1, {%2, 0, 0, %3, %4}], [%5], %6;" ::"r"(to),
                     "l"(&map), "r"(channel), "r"(run), "r"(tap), "r"(barrier),
                     "h"(u16((1 << BLOCKS) - 1))
                     : "memory");
}

// One tap of consecutive windows, the first of which has its corner at `x`, `y`.
DEVICE void copy_tap(u32 to, const TensorMap &map, int channel, int x, int y, int n, u16 across,
                     u16 down, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.4d" TO_OWN_BLOCK ".im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(to),
                 "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(n), "r"(barrier), "h"(across),
                 "h"(down)
                 : "memory");
}

// ---- wgmma ----

// Swizzling repeats every 1024 bytes of the address.
DEVICE u32 aligned_shared_memory() { return (shared_address(shared_memory()) + 1023) & ~1023u; }

// An operand is made of groups of eight rows. Adding bytes / 16 to a descriptor moves its start.
DEVICE u64 descriptor(u32 address, u32 vector_stride, u32 group_stride, int swizzle_bytes) {
    const u64 swizzle = swizzle_bytes == 128  ? 1
                        : swizzle_bytes == 64 ? 2
                        : swizzle_bytes == 32 ? 3
                                              : 0;
    return (address & 0x3ffff) >> 4 | u64(vector_stride >> 4) << 16 | u64(group_stride >> 4) << 32 |
           swizzle << 62;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a register's uses across a wait.
DEVICE void pin(float &sum) { asm volatile("" : "+f"(sum)::"memory"); }
DEVICE void pin(i32 &sum) { asm volatile("" : "+r"(sum)::"memory"); }
DEVICE void pin(u32 &operand) { asm volatile("" : "+r"(operand)::"memory"); }

// The descriptors and the flag are listed as outputs only so that they are operands 0 to 2.
// clang-format off
#define SUMS_4 "%3, %4, %5, %6"
#define SUMS_8 SUMS_4 ", %7, %8, %9, %10"
#define SUMS_12 SUMS_8 ", %11, %12, %13, %14"
#define SUMS_16 SUMS_12 ", %15, %16, %17, %18"
#define SUMS_20 SUMS_16 ", %19, %20, %21, %22"
#define SUMS_24 SUMS_20 ", %23, %24, %25, %26"
#define SUMS_28 SUMS_24 ", %27, %28, %29, %30"
#define SUMS_32 SUMS_28 ", %31, %32, %33, %34"
#define SUMS_48 SUMS_32  \
    ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50"
#define SUMS_64 SUMS_48  \
    ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define SUMS_80 SUMS_64  \
    ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"
#define SUMS_96 SUMS_80  \
    ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define SUMS_128 SUMS_96  \
    ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, " \
    "%115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, " \
    "%129, %130"
#define BIND_4(as, i) as(sums[i]), as(sums[i + 1]), as(sums[i + 2]), as(sums[i + 3])
#define BIND_8(as, i) BIND_4(as, i), BIND_4(as, i + 4)
#define BIND_12(as, i) BIND_8(as, i), BIND_4(as, i + 8)
#define BIND_16(as, i) BIND_8(as, i), BIND_8(as, i + 8)
#define BIND_20(as, i) BIND_16(as, i), BIND_4(as, i + 16)
#define BIND_24(as, i) BIND_16(as, i), BIND_8(as, i + 16)
#define BIND_28(as, i) BIND_16(as, i), BIND_12(as, i + 16)
#define BIND_32(as, i) BIND_16(as, i), BIND_16(as, i + 16)
#define BIND_48(as, i) BIND_32(as, i), BIND_16(as, i + 32)
#define BIND_64(as, i) BIND_32(as, i), BIND_32(as, i + 32)
#define BIND_80(as, i) BIND_64(as, i), BIND_16(as, i + 64)
#define BIND_96(as, i) BIND_64(as, i), BIND_32(as, i + 64)
#define BIND_128(as, i) BIND_64(as, i), BIND_64(as, i + 64)

#define WGMMA_ASM(COUNT, binding, shape, options) \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %2, 0; wgmma.mma_async.sync.aligned.m64" \
                 shape " {" SUMS_##COUNT "}, %0, %1, keep" options "; }" \
                 : "+l"(a), "+l"(b), "+r"(accumulate), BIND_##COUNT(binding, 0))

// sums = a * b, plus sums if `accumulate`, on a tile of 64 by COLUMNS that is 32 bytes deep.
#define WGMMA(COLUMNS, COUNT) \
    template <class A, class B = A> \
    DEVICE void wgmma(float (&sums)[COUNT], u64 a, u64 b, int accumulate) { \
        if constexpr (IS_SAME<A, f16>) \
            WGMMA_ASM(COUNT, "+f", "n" #COLUMNS "k16.f32.f16.f16", ", 1, 1, 0, 0"); \
        else if constexpr (IS_SAME<A, bf16>) \
            WGMMA_ASM(COUNT, "+f", "n" #COLUMNS "k16.f32.bf16.bf16", ", 1, 1, 0, 0"); \
        else WGMMA_ASM(COUNT, "+f", "n" #COLUMNS "k8.f32.tf32.tf32", ", 1, 1"); \
    }

// The same where each operand is of the type `One`, which PTX calls `one`, or else of `other`.
#define BYTE_WGMMA(COUNT, Sum, binding, shape, One, one, other, options) \
    template <class A, class B> DEVICE void wgmma(Sum (&sums)[COUNT], u64 a, u64 b, int accumulate) { \
        if constexpr (IS_SAME<A, One> && IS_SAME<B, One>) \
            WGMMA_ASM(COUNT, binding, shape one one, options); \
        else if constexpr (IS_SAME<A, One>) WGMMA_ASM(COUNT, binding, shape one other, options); \
        else if constexpr (IS_SAME<B, One>) WGMMA_ASM(COUNT, binding, shape other one, options); \
        else WGMMA_ASM(COUNT, binding, shape other other, options); \
    }
#define INTEGER_WGMMA(COLUMNS, COUNT) \
    BYTE_WGMMA(COUNT, i32, "+r", "n" #COLUMNS "k32.s32", i8, ".s8", ".u8", "")
#define FP8_WGMMA(COLUMNS, COUNT) \
    BYTE_WGMMA(COUNT, float, "+f", "n" #COLUMNS "k32.f32", e4m3, ".e4m3", ".e5m2", ", 1, 1")

// NVRTC parses one program at a time, so each kernel defines only those that it needs.
#define DEFINE_WGMMA(COLUMNS, COUNT) WGMMA(COLUMNS, COUNT)
#define DEFINE_INTEGER_WGMMA(COLUMNS, COUNT) INTEGER_WGMMA(COLUMNS, COUNT)
#define DEFINE_FP8_WGMMA(COLUMNS, COUNT) FP8_WGMMA(COLUMNS, COUNT)

// `after` names the four operands that follow the sums.
#define REGISTER_WGMMA_ASM(COUNT, shape, after, options) \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %2, 0; wgmma.mma_async.sync.aligned.m64" \
                 shape " {" SUMS_##COUNT "}, " after ", %1, keep, 1, 1" options "; }" \
                 : "+r"(unused), "+l"(b), "+r"(accumulate), BIND_##COUNT("+f", 0) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

#define REGISTER_WGMMA(name, COLUMNS, COUNT, after, is_by_rows) \
    template <class T> \
    DEVICE void name(float (&sums)[COUNT], const u32 (&a)[4], u64 b, int accumulate) { \
        u32 unused = 0; \
        if constexpr (IS_SAME<T, f16>) \
            REGISTER_WGMMA_ASM(COUNT, "n" #COLUMNS "k16.f32.f16.f16", after, ", " #is_by_rows); \
        else if constexpr (IS_SAME<T, bf16>) \
            REGISTER_WGMMA_ASM(COUNT, "n" #COLUMNS "k16.f32.bf16.bf16", after, ", " #is_by_rows); \
        else REGISTER_WGMMA_ASM(COUNT, "n" #COLUMNS "k8.f32.tf32.tf32", after, ""); \
    }

// Both have `a` in registers, as for mma. In the second, which is only for 16 bits, the rows of `b`
// are contiguous.
#define WGMMA_FROM_REGISTERS(COLUMNS, COUNT, after) \
    REGISTER_WGMMA(wgmma_from_registers, COLUMNS, COUNT, after, 0)
#define WGMMA_BY_ROWS(COLUMNS, COUNT, after) REGISTER_WGMMA(wgmma_by_rows, COLUMNS, COUNT, after, 1)
// clang-format on
