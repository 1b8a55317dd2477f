// The host twin of src/kernels/ptx.cuh, which describes each wrapper.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};
enum class e4m3 : u8;
enum class e5m2 : u8;

namespace emulator {
constexpr Operand operand(f16) { return Operand::F16; }
constexpr Operand operand(bf16) { return Operand::BF16; }
constexpr Operand operand(float) { return Operand::TF32; }
constexpr Operand operand(i8) { return Operand::I8; }
constexpr Operand operand(u8) { return Operand::U8; }
constexpr Operand operand(e4m3) { return Operand::E4M3; }
constexpr Operand operand(e5m2) { return Operand::E5M2; }
} // namespace emulator

#define DEVICE inline

DEVICE char *shared_memory() { return emulator::shared_memory(); }
DEVICE u32 shared_address(const void *pointer) { return emulator::shared_address(pointer); }

DEVICE void synchronize_warp() { __shfl_sync(~0u, 0, 0); }

// Emulated kernels never overlap.
DEVICE void admit_later_kernel() {}
DEVICE void await_earlier_kernels(bool = true) {}

template <class T> DEVICE T *settled(T *pointer) { return pointer; }
DEVICE u32 settled(u32 number) { return number; }

DEVICE bool arrives_last(u32 *counter, u32 count) {
    const u32 earlier = *counter;
    *counter = earlier >= count - 1 ? 0 : earlier + 1;
    return earlier == count - 1;
}

DEVICE u32 pack_pair(f16, float low, float high) {
    return emulator::to_f16(low) | u32(emulator::to_f16(high)) << 16;
}

DEVICE u32 pack_pair(bf16, float low, float high) {
    return emulator::to_bf16(low) | u32(emulator::to_bf16(high)) << 16;
}

constexpr bool PACKS_BYTES = __CUDA_ARCH__ >= 860, PACKS_FP8 = __CUDA_ARCH__ >= 890;

DEVICE u32 pack_bytes(float first, float second, float third, float fourth) {
    const auto byte = [](float x) { return u32(fminf(fmaxf(rintf(x), 0), 255)); };
    return byte(first) | byte(second) << 8 | byte(third) << 16 | byte(fourth) << 24;
}

template <int FRACTION> DEVICE u16 pack_fp8(float low, float high) {
    static_assert(PACKS_FP8 || !FRACTION);
    const auto type = FRACTION == 3 ? emulator::Operand::E4M3 : emulator::Operand::E5M2;
    return emulator::to_fp8(type, low) | emulator::to_fp8(type, high) << 8;
}

DEVICE float widen(f16 x) { return emulator::from_f16(x.bits); }
DEVICE u32 subtract_pairs(u32 a, u32 b) {
    const auto at = [](u32 pair, int i) { return emulator::from_f16(pair >> 16 * i); };
    return pack_pair(f16{}, at(a, 0) - at(b, 0), at(a, 1) - at(b, 1));
}
DEVICE u32 multiply_pairs(u32 a, u32 b) {
    const auto at = [](u32 pair, int i) { return emulator::from_f16(pair >> 16 * i); };
    return pack_pair(f16{}, at(a, 0) * at(b, 0), at(a, 1) * at(b, 1));
}
DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) { return (ones & mask) | (zeros & ~mask); }
DEVICE float maximum(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float minimum(float a, float b) { return a < b || a != a ? a : b; }
DEVICE float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }

DEVICE uint4 load_streamed(const uint4 *from, bool exists) { return exists ? *from : uint4{}; }
DEVICE uint4 load_current(const void *from, bool exists) {
    return load_streamed((const uint4 *)from, exists);
}
enum Caching { IN_L2, IN_L1, LINE_IN_L2 };
// It reads, so that the sanitizer checks the address.
DEVICE void prefetch_to_l2(const void *line) { (void)*(const volatile char *)line; }

#define SHALLOW_MMA(Element, type)                                                                 \
    DEVICE void shallow_mma(Element, float *sum, u32 a0, u32 a1, u32 b) {                          \
        const u32 a[] = {a0, a1, 0, 0};                                                            \
        emulator::mma(emulator::Operand::type, emulator::Operand::type, sum, a, b, 0);             \
    }
SHALLOW_MMA(f16, F16)

#define BYTE_MMA(Sum, A, B)                                                                        \
    DEVICE void mma(A, B, Sum *sum, const u32(&a)[4], u32 b0, u32 b1) {                            \
        emulator::mma(emulator::operand(A{}), emulator::operand(B{}), sum, a, b0, b1);             \
    }
BYTE_MMA(i32, i8, i8)
BYTE_MMA(i32, i8, u8)
BYTE_MMA(i32, u8, i8)
BYTE_MMA(i32, u8, u8)

#if __CUDA_ARCH__ >= 890
BYTE_MMA(float, e4m3, e4m3)
BYTE_MMA(float, e4m3, e5m2)
BYTE_MMA(float, e5m2, e4m3)
BYTE_MMA(float, e5m2, e5m2)
#endif

DEVICE void load_matrices(u32 (&to)[4], u32 row) { emulator::load_matrices(to, row, false); }
DEVICE void load_transposed_matrices(u32 (&to)[4], u32 row) {
    emulator::load_matrices(to, row, true);
}

#if __CUDA_ARCH__ >= 800

SHALLOW_MMA(bf16, BF16)

template <Caching, bool MAY_BE_SHORT>
DEVICE void copy_async(u32 to, const void *from, u32 bytes, bool is_wanted) {
    if (!is_wanted) return;
    if (bytes > 16 || (!MAY_BE_SHORT && bytes % 16) || u64(from) % 16)
        emulator::fault("misaligned or oversized copy of %u bytes from %p", bytes, from);
    char data[16] = {};
    if (bytes) memcpy(data, from, bytes);
    emulator::copy_async(to, data);
}

DEVICE void commit_copies() { emulator::commit_copies(); }
template <int PENDING> DEVICE void await_copies() { emulator::await_copies(PENDING); }
DEVICE void arrive_after_copies(u32 barrier) {
    commit_copies(), await_copies<0>();
    emulator::arrive(barrier, 0);
}
template <int COUNT> DEVICE void give_up_registers() {}
template <int COUNT> DEVICE void take_registers() {}
DEVICE u32 round_to_tf32(u32 bits) {
    return __float_as_uint(emulator::to_tf32(__uint_as_float(bits)));
}

#define MMA(Element, type)                                                                         \
    DEVICE void mma(Element, float *sum, const u32(&a)[4], u32 b0, u32 b1) {                       \
        emulator::mma(emulator::Operand::type, emulator::Operand::type, sum, a, b0, b1);           \
    }
MMA(f16, F16)
MMA(bf16, BF16)
MMA(float, TF32)

#else

// What is not wanted is NaN in every float type.
DEVICE uint4 load_leading(const void *from, int bytes) {
    if (!bytes) return {};
    if (bytes < 0 || bytes > 16 || u64(from) % 16)
        emulator::fault("misaligned or oversized load of %d bytes from %p", bytes, from);
    uint4 v = {~0u, ~0u, ~0u, ~0u};
    memcpy(&v, from, bytes);
    return v;
}

DEVICE void commit_copies() {}
template <int PENDING> DEVICE void await_copies() {}

DEVICE void mma(f16, float *sum, const u32 (&a)[4], u32 b0, u32 b1) {
    shallow_mma(f16{}, sum, a[0], a[1], b0);
    shallow_mma(f16{}, sum, a[2], a[3], b1);
}

#endif

// Each instruction rounds once, to nearest even.
DEVICE void mma_in_halves(f16, u32 *sum, const u32 (&a)[4], u32 b0, u32 b1) {
    for (int half = 0; half < (__CUDA_ARCH__ >= 800 ? 1 : 2); half++) {
        float wide[4];
        for (int i = 0; i < 4; i++) wide[i] = emulator::from_f16(sum[i / 2] >> i % 2 * 16);
        if (__CUDA_ARCH__ >= 800) mma(f16{}, wide, a, b0, b1);
        else shallow_mma(f16{}, wide, a[2 * half], a[2 * half + 1], half ? b1 : b0);
        for (int i = 0; i < 2; i++) sum[i] = pack_pair(f16{}, wide[2 * i], wide[2 * i + 1]);
    }
}
