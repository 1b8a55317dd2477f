// The part of CUDA C++ that the portable kernels may use, for a host compiler. Standard headers
// would take longer to compile than the kernel does, and NVRTC has none either.
#pragma once

#include "kernel.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.

#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __global__
// Follows `extern "C"`, and so can record the bounds before the kernel's declaration resumes.
#define __launch_bounds__(...)                                                                     \
    const long long emulated_launch_bounds[] = {__VA_ARGS__};                                      \
    extern "C" __attribute__((visibility("default")))

#define threadIdx (emulator::position.thread)
#define blockIdx (emulator::position.block)
#define blockDim (emulator::position.block_size)
#define gridDim (emulator::position.grid_size)

using size_t = decltype(sizeof 0);

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

extern "C" void *memcpy(void *to, const void *from, size_t size) noexcept;

inline void __syncthreads() { emulator::sync_threads(); }
inline int __syncthreads_or(int vote) { return emulator::any_in_block(vote); }
inline void *__cvta_shared_to_generic(unsigned address) {
    return emulator::shared_pointer(address, 1);
}

namespace emulator {
inline unsigned lane() {
    return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}
} // namespace emulator

template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
    static_assert(sizeof value <= 8);
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emulator::shuffle(mask, bits, (emulator::lane() & -width) | (lane & (width - 1)));
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flipped) {
    return __shfl_sync(mask, value, emulator::lane() ^ flipped);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) { return emulator::ballot(mask, vote); }

// No other thread runs in between.
template <class T> T atomicAdd(T *to, T term) {
    const T old = *to;
    *to = old + term;
    return old;
}

template <class T> T atomicMax(T *to, T other) {
    const T old = *to;
    if (other > old) *to = other;
    return old;
}

template <class T> T atomicCAS(T *to, T expected, T wanted) {
    const T old = *to;
    if (old == expected) *to = wanted;
    return old;
}

inline int __popc(unsigned bits) {
    int count = 0; // the builtin would call into libgcc, which kernels are not linked with
    for (; bits; bits &= bits - 1) count++;
    return count;
}

// Each of four nibbles picks one of the eight bytes.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    const unsigned long long bytes = low | 1ull * high << 32;
    unsigned picked = 0;
    for (int i = 0; i < 4; i++)
        picked |= unsigned(bytes >> (picks >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return picked;
}

inline float __fmul_rn(float a, float b) { return a * b; }
template <class T> T __ldg(const T *pointer) { return *pointer; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }
inline int abs(int x) { return x < 0 ? -x : x; }

// As in CUDA, the plain name is overloaded for float.
#define UNARY(name)                                                                                \
    extern "C" double name(double) noexcept;                                                       \
    extern "C" float name##f(float) noexcept;                                                      \
    inline float name(float x) { return name##f(x); }
#define BINARY(name)                                                                               \
    extern "C" double name(double, double) noexcept;                                               \
    extern "C" float name##f(float, float) noexcept;                                               \
    inline float name(float x, float y) { return name##f(x, y); }
// clang-format off
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(round) UNARY(rint) UNARY(nearbyint)
UNARY(sqrt) UNARY(cbrt) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10)
UNARY(log1p) UNARY(erf) UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos)
UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(fmod) BINARY(remainder) BINARY(fmin) BINARY(fmax) BINARY(atan2) BINARY(hypot)
BINARY(copysign)
// clang-format on
#undef UNARY
#undef BINARY

                        extern "C" double fma(double, double, double) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
inline float __expf(float x) { return expf(x); }
inline float __fdividef(float x, float y) {
    // It multiplies by a reciprocal that is flushed to zero.
    return fabsf(y) > 0x1p126f ? x * (0 * copysignf(1, y)) : x / y;
}

// NOLINTEND(bugprone-reserved-identifier)
