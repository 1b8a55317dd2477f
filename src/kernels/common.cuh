// What generated code calls. It defines `Index` and `LANES` first.
#pragma once
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")
#define EACH_LANE(l) UNROLL for (int l = 0; l < LANES; l++)

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;
template <class T> constexpr bool IS_HALF = IS_SAME<T, f16> || IS_SAME<T, bf16>;

template <class To, class From> DEVICE To reinterpret(const From &from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// To an argument's bits; see tactics/argument_table.c.
template <class T> DEVICE void add_entry(T &argument, i64 entry) {
    u64 bits = 0;
    memcpy(&bits, &argument, sizeof argument);
    bits += entry;
    memcpy(&argument, &bits, sizeof argument);
}

// ---- Arithmetic ----

template <class T> DEVICE T widen(T x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

template <class T, class From> DEVICE T narrow(From x) {
    if constexpr (IS_HALF<T>) return T{u16(pack_pair(T{}, float(x), 0.0f))};
    else return T(x);
}

template <class T, class From> DEVICE auto same_bits(From x) {
    static_assert(sizeof(T) == sizeof(From));
    if constexpr (IS_SAME<T, bool>) return x != 0;
    else return widen(reinterpret<T>(x));
}

template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T magnitude(T x) { return x > 0 ? x : T(-x); }
template <class T> DEVICE bool is_minus_one(T x) { return T(-1) < T(1) && x == T(-1); }
template <class T> DEVICE T quotient(T a, T b) {
    return !b ? 0 : is_minus_one(b) ? T(-a) : T(a / b);
}
template <class T> DEVICE T leftover(T a, T b) { return !b || is_minus_one(b) ? 0 : T(a % b); }
template <class T> DEVICE T shift_left(T x, T by) {
    return u64(by) < 8 * sizeof(T) ? T(u64(x) << by) : T(0);
}
template <class T> DEVICE T shift_right(T x, T by) {
    return u64(by) < 8 * sizeof(T) ? T(x >> by) : T(-(x < T(1) && x != 0));
}
template <class T> DEVICE u64 wrapped_u64(T x) { return x > 0 ? u64(x) : u64(i64(x)); }
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// Both look at the first `count` lanes.
template <class T> DEVICE bool has_nan(const T (&x)[LANES], Index count = LANES) {
    bool found = false;
    EACH_LANE (l) found |= l < count && x[l] != x[l];
    return found;
}
template <class T> DEVICE bool is_all_nan(const T (&x)[LANES], Index count) {
    bool is_all = true;
    EACH_LANE (l) is_all &= l >= count || x[l] != x[l];
    return is_all;
}

// For results that are rounded to 16 bits. Both are within 1e-6 of the truth, and 1e-4 of its
// size: near zero, where they would cancel, they are a line.
DEVICE float rough_tanh(float x) {
    const float curve = 1 - __fdividef(2, 1 + power_of_two(x * 2.88539008f));
    return fabsf(x) < 0.01f ? x : curve;
}
// By a minimax fit of its logarithm. `t` is not negative.
DEVICE float rough_erfc(float t) {
    const float tail = (-0.00294415716f * t + 0.0295900401f) * t - 0.148665627f;
    return power_of_two(((tail * t - 0.918509365f) * t - 1.62788901f) * t);
}
DEVICE float rough_erf(float x) {
    return fabsf(x) < 0.01f ? 1.12837917f * x : copysignf(1 - rough_erfc(fabsf(x)), x);
}

// As GELU takes them. Nothing cancels, so they need no line.
DEVICE float rough_erf_plus_one(float x) {
    const float tail = rough_erfc(fabsf(x));
    return x > 0 ? 2 - tail : tail;
}
DEVICE float rough_tanh_plus_one(float x) {
    return __fdividef(2, 1 + power_of_two(x * -2.88539008f));
}

// Philox 4x32 with ten rounds, as in src/reference/scalar.c.
DEVICE u64 random_bits(u64 key, u64 counter) {
    u32 a = u32(counter), b = u32(counter >> 32), c = 0, d = 0, k0 = u32(key), k1 = u32(key >> 32);
    UNROLL for (int round = 0; round < 10; round++, k0 += 0x9e3779b9u, k1 += 0xbb67ae85u) {
        const u64 first = u64(a) * 0xd2511f53u, second = u64(c) * 0xcd9e8d57u;
        a = u32(second >> 32) ^ b ^ k0, b = u32(second), c = u32(first >> 32) ^ d ^ k1,
        d = u32(first);
    }
    return a | u64(b) << 32;
}

// ---- Indices ----

struct alignas(8) Divisor {
    u32 multiplier, shift;
};

// `x` is not negative.
DEVICE int divide(int x, Divisor by) { return int((__umulhi(x, by.multiplier) + x) >> by.shift); }

DEVICE bool inside(Index x, Index extent) {
    return sizeof(Index) == 4 ? u32(x) < u32(extent) : u64(x) < u64(extent);
}

// An index out of range is clamped, since a stray read would poison the whole process.
template <class T> DEVICE Index position(T index, Index extent) {
    const i64 wrapped = index < 0 ? i64(index) + extent : i64(index);
    return Index(wrapped < 0 ? 0 : wrapped >= extent ? extent - 1 : wrapped);
}

// ---- Memory ----

// Loads of what no kernel of the plan writes may be moved and merged freely.
constexpr bool CONSTANT = true;

template <int BYTES> struct UnitOf { typedef uint4 Type; };
template <> struct UnitOf<8> { typedef uint2 Type; };
template <> struct UnitOf<4> { typedef u32 Type; };
template <> struct UnitOf<2> { typedef u16 Type; };
template <> struct UnitOf<1> { typedef u8 Type; };

template <bool IS_CONSTANT, class Unit> DEVICE Unit read(const Unit *from) {
    if constexpr (IS_CONSTANT) return __ldg(from);
    else return *from;
}

template <class T, bool IS_CONSTANT = false>
DEVICE auto load(const char *base, Index at, bool is_wanted) {
    typedef typename UnitOf<sizeof(T)>::Type Unit;
    const Unit bits = is_wanted ? read<IS_CONSTANT>((const Unit *)base + at) : Unit{};
    if constexpr (IS_SAME<T, bool>) return bits != 0;
    else return widen(reinterpret<T>(bits));
}

template <class T, class Value>
DEVICE void store(char *base, Index at, bool is_wanted, Value value) {
    if (is_wanted) ((T *)base)[at] = narrow<T>(value);
}

// All lanes as they lie in memory. Whole words keep a load in flight from costing extra registers.
template <class T> struct Packed {
    static constexpr int SIZE = sizeof(T), BYTES = LANES * SIZE;
    typedef typename UnitOf<BYTES>::Type Unit;
    static constexpr int UNITS = BYTES / sizeof(Unit), UNIT_WORDS = sizeof(Unit) / 4;
    u32 words[BYTES / 4];

    DEVICE auto operator[](int l) const {
        if constexpr (SIZE == 8) return reinterpret<T>(words[2 * l] | u64(words[2 * l + 1]) << 32);
        else {
            const typename UnitOf<SIZE>::Type bits =
                SIZE == 1 ? __byte_perm(words[l / 4], 0, 0x4440 + l % 4)
                          : words[l * SIZE / 4] >> l * SIZE % 4 * 8;
            if constexpr (IS_SAME<T, bool>) return bits != 0;
            else return widen(reinterpret<T>(bits));
        }
    }

    // The lane is still zero.
    DEVICE void set(int l, T value) {
        const auto bits = reinterpret<typename UnitOf<SIZE>::Type>(value);
        if constexpr (SIZE == 8) words[2 * l] = bits.x, words[2 * l + 1] = bits.y;
        else words[l * SIZE / 4] |= u32(bits) << l * SIZE % 4 * 8;
    }
};

// Only the first `count` lanes are touched, if that is fewer than all.
template <class T, bool IS_CONSTANT = false>
DEVICE Packed<T> load_lanes(const char *base, Index at, bool is_wanted, Index count) {
    typedef Packed<T> P;
    P packed = {};
    const T *from = (const T *)base + at;
    if (is_wanted && count >= LANES) {
        UNROLL for (int i = 0; i < P::UNITS; i++) {
            const auto unit = read<IS_CONSTANT>((const typename P::Unit *)from + i);
            memcpy(packed.words + i * P::UNIT_WORDS, &unit, sizeof unit);
        }
    } else if (is_wanted) {
        EACH_LANE (l)
            if (l < count) packed.set(l, from[l]);
    }
    return packed;
}

template <class T>
DEVICE void store_packed(char *base, Index at, bool is_wanted, const Packed<T> &packed) {
    typedef Packed<T> P;
    UNROLL for (int i = 0; i < P::UNITS; i++) {
        typename P::Unit unit;
        memcpy(&unit, packed.words + i * P::UNIT_WORDS, sizeof unit);
        if (is_wanted) ((typename P::Unit *)((T *)base + at))[i] = unit;
    }
}

template <class T, class Lane>
DEVICE void store_lanes(char *base, Index at, bool is_wanted, Index count, Lane value_in) {
    if (count < LANES) {
        EACH_LANE (l) store<T>(base, at + l, is_wanted && l < count, value_in(l));
        return;
    }
    Packed<T> packed = {};
    EACH_LANE (l) {
        if constexpr (!IS_HALF<T>) packed.set(l, T(value_in(l)));
        else if (l % 2) packed.words[l / 2] = pack_pair(T{}, value_in(l - 1), value_in(l));
    }
    store_packed(base, at, is_wanted, packed);
}

// ---- Reductions ----

// Which way neighbouring threads lie: along one item's steps, or across items.
constexpr bool ALONG_ROWS = true, ALONG_COLUMNS = false;

// The threads of a block that share an item. Both of the block's sizes are powers of two.
template <bool IS_ROW> struct Team {
    const int member = IS_ROW ? threadIdx.x : threadIdx.y, size;

    // Spare teams repeat the last item, since they must still reach the barriers.
    const bool is_real, speaks;
    const Index item;

    DEVICE Team(Index items)
        : Team(items, IS_ROW ? Index(blockIdx.x) * blockDim.y + threadIdx.y
                             : Index(blockIdx.x) * blockDim.x + threadIdx.x) {}
    DEVICE Team(Index items, Index number, int size = IS_ROW ? blockDim.x : blockDim.y)
        : size(size), is_real(number < items), speaks(is_real && member == 0),
          item(is_real ? number : items - 1) {}

    // Gives every member the total, summed in a fixed order so that results repeat bit for bit.
    template <class T, class Join> DEVICE void combine(T (&total)[LANES], Join join) const {
        constexpr int KEPT = IS_ROW ? 1 : LANES;
        const int nearest = IS_ROW ? 1 : blockDim.x, span = nearest * size;
        EACH_LANE (l)
            if (l >= KEPT) total[0] = join(total[0], total[l]);
        UNROLL for (int distance = 1; distance < 32; distance *= 2) {
            if (distance < nearest || distance >= span) continue;
            UNROLL for (int l = 0; l < KEPT; l++) total[l] =
                join(total[l], T(__shfl_xor_sync(~0u, +total[l], distance)));
        }
        const int gap = max(nearest, 32), threads = blockDim.x * blockDim.y;
        if (span <= gap) return;
        const int thread = threadIdx.y * blockDim.x + threadIdx.x, first = thread & ~(span - gap);
        T *exchange = (T *)shared_memory();
        UNROLL for (int l = 0; l < KEPT; l++) exchange[l * threads + thread] = total[l];
        __syncthreads();
        UNROLL for (int l = 0; l < KEPT; l++) total[l] = exchange[l * threads + first];
        for (int other = first + gap; other < first + span; other += gap) {
            UNROLL for (int l = 0; l < KEPT; l++) total[l] =
                join(total[l], exchange[l * threads + other]);
        }
        __syncthreads();
    }
};

// A thread's share of the primitive EXTREMES. Positive floats are ordered as their bits are, and
// negative ones lie above them if the bits are unsigned. A NaN is beyond both.
struct Extremes {
    static constexpr u32 SIGN = 0x80000000, ROWS = 8, ROW_BYTES = 256; // see fi__place_extremes
    u32 below = SIGN;
    int above = 0;

    DEVICE void join(float x, bool is_wanted) {
        const u32 bits = __float_as_uint(x);
        if (is_wanted) below = maximum(below, bits), above = maximum(above, int(bits));
    }

    // For a whole warp. Its first two threads each update a column. The order does not matter.
    DEVICE void publish(char *rows) const {
        const u32 thread = threadIdx.y * blockDim.x + threadIdx.x, column = thread % 2;
        const u32 own = column ? above : below - SIGN, other = column ? below - SIGN : above;
        u32 reach = maximum(own, __shfl_xor_sync(~0u, other, 1));
        UNROLL for (int distance = 2; distance < 32; distance *= 2) reach =
            maximum(reach, __shfl_xor_sync(~0u, reach, distance));
        char *row = rows + (blockIdx.x + thread / 32) % ROWS * ROW_BYTES;
        if (thread % 32 < 2) atomicMax((u32 *)row + column, reach);
    }
};

// ---- Convolutions ----

// Only operands of 8 bits may differ in type.
template <class T, class Sum> DEVICE void mma(T, T, Sum *sum, const u32 (&a)[4], u32 b0, u32 b1) {
    mma(T{}, sum, a, b0, b1);
}

// An epilogue's first lane. It always lies inside the result; one that is not wanted stores
// nothing.
struct Place {
    int n, y, x, vector;
    bool is_wanted;
};

struct alignas(64) TensorMap {
    u64 opaque[16];
};
