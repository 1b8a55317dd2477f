// The hardware under the portable kernels: all of their inline PTX, one named wrapper for each
// instruction. Kernels include no NVIDIA header, so that none has to be deployed.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

// 16-bit floats are only stored; arithmetic is float.
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};
// 8-bit floats, as the tensor cores' operands.
enum class e4m3 : u8;
enum class e5m2 : u8;

#define DEVICE __device__ __forceinline__

// Aligned to 16 bytes at least.
DEVICE char *shared_memory() {
    extern __shared__ __align__(128) char dynamic_shared[];
    return dynamic_shared;
}

DEVICE u32 shared_address(const void *pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Lets the next kernel start, once every block has said so.
DEVICE void admit_later_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Under programmatic dependent launch, a kernel may start while those before it still run. It calls
// this before it touches any tensor but a weight, and thereby admits the next at the latest.
DEVICE void await_earlier_kernels(bool admits = true) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    if (admits) admit_later_kernel();
}

// Each thread of a warpgroup keeps COUNT registers, or waits until it can have as many. sm_90a
// only.
template <int COUNT> DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void synchronize_warp() { __syncwarp(); }

// Has an address computed by here, and not where it is first used or at each use.
template <class T> DEVICE T *settled(T *pointer) {
    asm volatile("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

DEVICE u32 settled(u32 number) {
    asm volatile("" : "+r"(number));
    return number;
}

// Whether the caller is the last of `count` to arrive at a counter that starts at 0. If so, it sees
// all that the others wrote before they arrived, and the counter is 0 again.
DEVICE bool arrives_last(u32 *counter, u32 count) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
    return earlier == count - 1;
}

// Rounds both to nearest even; `low` goes in the low half.
DEVICE u32 pack_pair(f16, float low, float high) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}

DEVICE u32 pack_pair(bf16, float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
#else
    auto rounded = [](float x) {
        u32 bits = __float_as_uint(x);
        return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
#endif
}

// Whether the next two are fast. The second does not exist otherwise.
constexpr bool PACKS_BYTES = __CUDA_ARCH__ >= 860, PACKS_FP8 = __CUDA_ARCH__ >= 890;

// Rounds each to nearest even, and saturates it to a uint8. NaN gives 0.
DEVICE u32 pack_bytes(float first, float second, float third, float fourth) {
    u32 bytes;
    asm("{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;"
        "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat.u8.s32.b32 %0, d, c, 0;"
        "cvt.pack.sat.u8.s32.b32 %0, b, a, %0; }"
        : "=r"(bytes)
        : "f"(first), "f"(second), "f"(third), "f"(fourth));
    return bytes;
}

// The same for two 8-bit floats with so many bits of fraction. NaN gives 0x7f.
template <int FRACTION> DEVICE u16 pack_fp8(float low, float high) {
    u16 pair;
    if constexpr (FRACTION == 3)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
}

DEVICE float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

// Both work on two float16s at once. Their rounding is spelled out so that they are never fused.
DEVICE u32 subtract_pairs(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 multiply_pairs(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// One instruction, where the compiler would take one for each constant.
DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
    asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(ones) : "r"(mask), "r"(zeros));
    return ones;
}

// Both give NaN if either operand is NaN.
DEVICE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
}

DEVICE float minimum(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a < b || a != a ? a : b;
#endif
}

// Within two units in the last place. A subnormal result is 0.
DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Returns 16 bytes, or else zeros. It is no ld.nc, since ptxas moves those to after
// await_earlier_kernels.
#define LOAD_IF(exists, from, caching)                                                             \
    uint4 v = {};                                                                                  \
    asm volatile("{ .reg .pred exists; setp.ne.b32 exists, %5, 0;"                                 \
                 "@exists ld.global" caching ".v4.u32 {%0, %1, %2, %3}, [%4]; }"                   \
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)                                      \
                 : "l"(from), "r"(int(exists)));                                                   \
    return v

// Of a weight that is read only once, and so is not kept in L1.
DEVICE uint4 load_streamed(const uint4 *from, bool exists) {
    LOAD_IF(exists, from, ".L1::no_allocate.L2::128B");
}

// Of what a kernel that still runs may write: each call asks L2 again.
DEVICE uint4 load_current(const void *from, bool exists) { LOAD_IF(exists, from, ".cg"); }

// Where a copy leaves what it has read. With the last, L2 also fetches the rest of the line.
enum Caching { IN_L2, IN_L1, LINE_IN_L2 };

DEVICE void prefetch_to_l2(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// sum += a * b on a 16x8 tile, 8 halves deep.
#define SHALLOW_MMA(Element, instruction)                                                          \
    DEVICE void shallow_mma(Element, float *sum, u32 a0, u32 a1, u32 b) {                          \
        asm(instruction " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                     \
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                               \
            : "r"(a0), "r"(a1), "r"(b));                                                           \
    }
SHALLOW_MMA(f16, "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32")

// sum += a * b on a 16x8 tile, 32 bytes deep. `binding` is that of the sums' registers.
#define MMA_ASM(instruction, binding)                                                              \
    asm(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
        : binding(sum[0]), binding(sum[1]), binding(sum[2]), binding(sum[3])                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

#if __CUDA_ARCH__ >= 800
#define INTEGER_MMA_ASM(types) MMA_ASM("mma.sync.aligned.m16n8k32.row.col.s32" types ".s32", "+r")
#else
#define INTEGER_MMA_ASM(types)                                                                     \
    for (int i = 0; i < 4; i++)                                                                    \
    asm("mma.sync.aligned.m8n8k16.row.col.s32" types ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};"        \
        : "+r"(sum[i % 2 * 2]), "+r"(sum[i % 2 * 2 + 1])                                           \
        : "r"(a[i]), "r"(i < 2 ? b0 : b1))
#endif

#define INTEGER_MMA(A, B, types)                                                                   \
    DEVICE void mma(A, B, i32 *sum, const u32(&a)[4], u32 b0, u32 b1) { INTEGER_MMA_ASM(types); }
INTEGER_MMA(i8, i8, ".s8.s8")
INTEGER_MMA(i8, u8, ".s8.u8")
INTEGER_MMA(u8, i8, ".u8.s8")
INTEGER_MMA(u8, u8, ".u8.u8")

#if __CUDA_ARCH__ >= 890
#define FP8_MMA(A, B)                                                                              \
    DEVICE void mma(A, B, float *sum, const u32(&a)[4], u32 b0, u32 b1) {                          \
        MMA_ASM("mma.sync.aligned.m16n8k32.row.col.f32." #A "." #B ".f32", "+f");                  \
    }
FP8_MMA(e4m3, e4m3)
FP8_MMA(e4m3, e5m2)
FP8_MMA(e5m2, e4m3)
FP8_MMA(e5m2, e5m2)
#endif

// Four 8x8 matrices of 16-bit elements. Lane `l` names row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

DEVICE void load_transposed_matrices(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

#if __CUDA_ARCH__ >= 800

SHALLOW_MMA(bf16, "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32")

#define COPY_ASYNC(cache, size)                                                                    \
    asm volatile(                                                                                  \
        "{ .reg .pred absent, wanted; setp.eq.b32 absent, %2, 0; setp.ne.b32 wanted, %3, 0;"       \
        "@wanted cp.async." cache " [%0], [%1], 16, " size "; }" ::"r"(to),                        \
        "l"(from), "r"(bytes), "r"(int(is_wanted))                                                 \
        : "memory")

// Starts to copy `bytes` and fills the rest of 16 with zeros. They are all or none, unless it
// MAY_BE_SHORT. Both addresses are aligned to 16. With a branch in place of `is_wanted`, the
// compiler would work out each copy's addresses from the start.
template <Caching CACHING, bool MAY_BE_SHORT>
DEVICE void copy_async(u32 to, const void *from, u32 bytes, bool is_wanted) {
    if constexpr (MAY_BE_SHORT && CACHING == IN_L1) COPY_ASYNC("ca.shared.global", "%2");
    else if constexpr (MAY_BE_SHORT) COPY_ASYNC("cg.shared.global", "%2");
    else if constexpr (CACHING == IN_L1) COPY_ASYNC("ca.shared.global", "absent");
    else if constexpr (CACHING == IN_L2) COPY_ASYNC("cg.shared.global", "absent");
    else COPY_ASYNC("cg.shared.global.L2::128B", "absent");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until no more than PENDING of this thread's committed groups are unfinished.
template <int PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// One of the arrivals that a barrier in shared memory counts, once this thread's copies have
// landed.
DEVICE void arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// The tensor cores would otherwise drop the low bits, which biases every sum.
DEVICE u32 round_to_tf32(u32 bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}

// 16 halves deep, or 8 floats as TF32.
#define MMA(Element, instruction)                                                                  \
    DEVICE void mma(Element, float *sum, const u32(&a)[4], u32 b0, u32 b1) {                       \
        MMA_ASM(instruction, "+f");                                                                \
    }
MMA(f16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
MMA(bf16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(float, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")

// The same with sums in float16, as two pairs.
DEVICE void mma_in_halves(f16, u32 *sum, const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
        : "+r"(sum[0]), "+r"(sum[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#else

// A vector of which the first `bytes` are wanted, or with none zeros. The rest may be anything: an
// aligned vector lies within one page.
DEVICE uint4 load_leading(const void *from, int bytes) {
    uint4 v = {};
    asm volatile("{ .reg .pred exists; setp.ne.b32 exists, %5, 0;"
                 "@exists ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
                 : "l"(from), "r"(bytes));
    return v;
}

// Copies pass through registers, and are over once they are stored; see copies.cuh.
DEVICE void commit_copies() {}
template <int PENDING> DEVICE void await_copies() {}

DEVICE void mma(f16, float *sum, const u32 (&a)[4], u32 b0, u32 b1) {
    shallow_mma(f16{}, sum, a[0], a[1], b0);
    shallow_mma(f16{}, sum, a[2], a[3], b1);
}

DEVICE void mma_in_halves(f16, u32 *sum, const u32 (&a)[4], u32 b0, u32 b1) {
    for (int i = 0; i < 4; i += 2)
        asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
            : "+r"(sum[0]), "+r"(sum[1])
            : "r"(a[i]), "r"(a[i + 1]), "r"(i ? b1 : b0));
}

#endif
