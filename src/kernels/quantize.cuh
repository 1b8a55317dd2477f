// The maps QUANTIZE and DEQUANTIZE, as src/base/grids.c defines them. Conversions between floats
// and integers run at an eighth of the rate of additions, so these mostly do without.
#pragma once
#include "common.cuh"

// A sum with this is whole, and holds a small integer in its low bits.
constexpr float WHOLE_MAKER = 12582912;

// What QUANTIZE gives. Each of its uses has a shorter way than through the stored bits.
template <class Grid> struct Level {
    float steps, zero;
    bool has_zero;

    DEVICE auto stored() const { return Grid::nearest(*this); }
};

template <class Stored, int LOWEST, int HIGHEST> struct IntegerGrid {
    static constexpr int MASK = HIGHEST - LOWEST;
    static constexpr bool IS_NIBBLE = MASK == 15, PACKS_FOUR = MASK == 255 && PACKS_BYTES;

    // Ties go to even before the zero point is added.
    static DEVICE float whole_steps(Level<IntegerGrid> x) {
        return fminf(fmaxf(x.steps, LOWEST - x.zero), HIGHEST - x.zero) + WHOLE_MAKER;
    }
    static DEVICE Stored nearest(Level<IntegerGrid> x) {
        const int level = __float_as_uint(x.has_zero ? whole_steps(x) + x.zero : whole_steps(x));
        return Stored(IS_NIBBLE ? level & MASK : level);
    }
    // Counted from the lowest, which is also what NaN gives.
    template <class At> static DEVICE u32 four_nearest(At at) {
        const auto rank = [&](int i) {
            const Level<IntegerGrid> x = at(i);
            return x.has_zero || LOWEST ? (x.steps + WHOLE_MAKER) + (x.zero - LOWEST - WHOLE_MAKER)
                                        : x.steps;
        };
        return pack_bytes(rank(0), rank(1), rank(2), rank(3)) ^ 0x01010101u * -LOWEST;
    }
    // One conversion for each element runs beside the rest, on a unit that is otherwise idle.
    static DEVICE float decoded(Stored x, float zero = 0) {
        return (IS_NIBBLE ? float(((x & MASK) ^ -LOWEST) + LOWEST) : float(x)) - zero;
    }
    static DEVICE float decoded(Level<IntegerGrid> x, float zero = 0) {
        return whole_steps(x) - (WHOLE_MAKER + zero - x.zero);
    }
};

// Of bit patterns, 0 stands for none. A float whose NaN is its sign bit has no negative zero.
template <int FRACTION, int BIAS, int HIGHEST, int SIGN, int NAN_CODE, int INFINITY_CODE = 0>
struct FloatGrid {
    static constexpr bool PACKS_FOUR = SIGN == 0x80 && NAN_CODE != SIGN && PACKS_FP8;
    static constexpr int DROPPED = 23 - FRACTION, BIAS_EXCESS = (127 - BIAS) << FRACTION;
    static constexpr float SMALLEST_NORMAL = 2.0f / (1 << BIAS);
    static constexpr float SUBNORMAL_STEP = SMALLEST_NORMAL / (1 << FRACTION);

    static DEVICE float value_of(Level<FloatGrid> x) {
        return x.has_zero && x.zero != 0 ? x.steps + x.zero : x.steps;
    }
    template <class At> static DEVICE u32 four_nearest(At at) {
        const auto two = [&](int i) {
            return pack_fp8<FRACTION>(value_of(at(i)), value_of(at(i + 1)));
        };
        return two(0) | u32(two(2)) << 16;
    }
    static DEVICE u8 nearest(Level<FloatGrid> level) {
        const float x = value_of(level);
        const float size = fminf(fabsf(x), HIGHEST);
        const u32 bits = __float_as_uint(size), sign = __float_as_uint(x) >> 31 ? SIGN : 0;
        const u32 rounded = bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1);
        const u8 code = x != x ? NAN_CODE
                        : size < SMALLEST_NORMAL
                            ? __float_as_uint(size / SUBNORMAL_STEP + WHOLE_MAKER)
                            : (rounded >> DROPPED) - BIAS_EXCESS;
        return code || NAN_CODE != SIGN ? sign | code : 0;
    }
    static DEVICE float decoded(Level<FloatGrid> x, float zero = 0) {
        return decoded(nearest(x), zero);
    }
    static DEVICE float decoded(u8 code, float zero = 0) {
        const int rank = code & (SIGN - 1);
        float size = rank >> FRACTION ? __uint_as_float((rank + BIAS_EXCESS) << DROPPED)
                                      : rank * SUBNORMAL_STEP;
        if (size > HIGHEST || (NAN_CODE == SIGN && code == SIGN))
            size =
                __uint_as_float(INFINITY_CODE && rank == INFINITY_CODE ? 0x7f800000 : 0x7fc00000);
        return (code & SIGN ? -size : size) - zero;
    }
};

// By the names of their types.
namespace grid {
typedef IntegerGrid<u8, 0, 255> uint8;
typedef IntegerGrid<i8, -128, 127> int8;
typedef IntegerGrid<u16, 0, 65535> uint16;
typedef IntegerGrid<i16, -32768, 32767> int16;
typedef IntegerGrid<u8, 0, 15> uint4;
typedef IntegerGrid<u8, -8, 7> int4;
typedef FloatGrid<3, 7, 448, 0x80, 0x7f> float8e4m3fn;
typedef FloatGrid<3, 8, 240, 0x80, 0x80> float8e4m3fnuz;
typedef FloatGrid<2, 15, 57344, 0x80, 0x7e, 0x7c> float8e5m2;
typedef FloatGrid<2, 16, 57344, 0x80, 0x80> float8e5m2fnuz;
typedef FloatGrid<1, 1, 6, 0x8, 0> float4e2m1;
struct none {
    template <class T> static DEVICE float decoded(T x, float zero = 0) { return float(x) - zero; }
};
} // namespace grid

template <class Grid> DEVICE Level<Grid> level_of(float steps) { return {steps, 0, false}; }
template <class Grid> DEVICE Level<Grid> level_of(float steps, float zero) {
    return {steps, zero, true};
}
template <class Grid> DEVICE Level<Grid> level_of(double steps, double zero = 0) {
    return level_of<Grid>(float(rint(steps) + zero));
}

// x / scale, wherever that could be a level. It has no branch, and lanes share the reciprocal.
DEVICE float steps_in(float x, float scale) {
    const float size = fabsf(scale), gain = size < 0x1p-60f  ? 0x1p64f
                                            : size > 0x1p60f ? 0x1p-64f
                                                             : 1;
    const float divisor = scale * gain, inverse = 1 / divisor, rough = x * gain * inverse;
    const float steps = fmaf(fmaf(-rough, divisor, x * gain), inverse, rough);
    return scale != 1 && fabsf(rough) < 0x1p24f && rough != 0 ? steps : rough;
}
DEVICE double steps_in(double x, double scale) { return x / scale; }

template <class Grid, class T> DEVICE auto quantize(T x) { return level_of<Grid>(x); }
template <class Grid, class T, class... Zero> DEVICE auto quantize(T x, T scale, Zero... zero) {
    return level_of<Grid>(steps_in(x, scale), zero...);
}
template <class Grid> DEVICE auto rough_quantize(float x) { return level_of<Grid>(x); }
template <class Grid, class... Zero>
DEVICE auto rough_quantize(float x, float scale, Zero... zero) {
    return level_of<Grid>(x * __fdividef(1.0f, scale), zero...);
}

template <class Grid> DEVICE Grid grid_of(Level<Grid>);

DEVICE grid::uint8 grid_of(u8);
DEVICE grid::int8 grid_of(i8);
DEVICE grid::float8e4m3fn grid_of(e4m3);
DEVICE grid::float8e5m2 grid_of(e5m2);

// The stored bits of both, roughly.
template <class T> DEVICE u16 two_levels(float low, float high, float scale, float zero) {
    typedef decltype(grid_of(T{})) Grid;
    const auto at = [&](int i) { return rough_quantize<Grid>(i % 2 ? high : low, scale, zero); };
    if constexpr (Grid::PACKS_FOUR) return Grid::four_nearest(at);
    else return u8(at(0).stored()) | u8(at(1).stored()) << 8;
}

// As store_lanes.
template <class T, class Lane>
DEVICE void store_levels(char *base, Index at, bool is_wanted, Index count, Lane level_in) {
    typedef decltype(grid_of(level_in(0))) Grid;
    if constexpr (Grid::PACKS_FOUR) {
        if (count >= LANES) {
            Packed<T> packed;
            UNROLL for (int i = 0; i < LANES / 4; i++) packed.words[i] =
                Grid::four_nearest([&](int l) { return level_in(4 * i + l); });
            return store_packed(base, at, is_wanted, packed);
        }
    }
    store_lanes<T>(base, at, is_wanted, count, [&](int l) { return level_in(l).stored(); });
}

template <class Grid, class T> DEVICE float dequantize(T x) { return Grid::decoded(x); }
template <class Grid, class T, class Scale, class... Zero>
DEVICE auto dequantize(T x, Scale scale, Zero... zero) {
    return Grid::decoded(x, zero...) * scale;
}
