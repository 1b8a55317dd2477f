// The maps QUANTIZE and DEQUANTIZE, as src/base/grids.c defines them. Conversions between floats
// and integers run at an eighth of the rate of additions, so these do without.
#pragma once
#include "common.cuh"

// A sum with this is whole, and holds a small integer in its low bits.
constexpr float WHOLE_MAKER = 12582912;
constexpr int WHOLE_MAKER_BITS = 0x4b400000;

template <class Stored, int LOWEST, int HIGHEST> struct IntegerGrid {
    static constexpr int MASK = HIGHEST - LOWEST;
    static constexpr bool IS_NIBBLE = MASK == 15;

    static DEVICE Stored stored(int level) { return Stored(IS_NIBBLE ? level & MASK : level); }
    static DEVICE Stored nearest(float steps) {
        return stored(__float_as_uint(fminf(fmaxf(steps, LOWEST), HIGHEST) + WHOLE_MAKER));
    }
    // Ties go to even before the zero point is added.
    static DEVICE Stored nearest(float steps, float zero) {
        const float whole = fminf(fmaxf(steps, LOWEST - zero), HIGHEST - zero) + WHOLE_MAKER;
        return stored(__float_as_uint(whole + zero));
    }
    static DEVICE Stored nearest(double steps, double zero = 0) {
        return nearest(float(rint(steps) + zero));
    }
    static DEVICE float decoded(Stored x, float zero = 0) {
        const int level = IS_NIBBLE ? ((x & MASK) ^ -LOWEST) + LOWEST : x;
        return __uint_as_float(WHOLE_MAKER_BITS + level) - (WHOLE_MAKER + zero);
    }
};

// Of bit patterns, 0 stands for none. A float whose NaN is its sign bit has no negative zero.
template <int FRACTION, int BIAS, int HIGHEST, int SIGN, int NAN_CODE, int INFINITY_CODE = 0>
struct FloatGrid {
    static constexpr int DROPPED = 23 - FRACTION, BIAS_EXCESS = (127 - BIAS) << FRACTION;
    static constexpr float SMALLEST_NORMAL = 2.0f / (1 << BIAS);
    static constexpr float SUBNORMAL_STEP = SMALLEST_NORMAL / (1 << FRACTION);

    static DEVICE u8 nearest(float x) {
        const float size = fminf(fabsf(x), HIGHEST);
        const u32 bits = __float_as_uint(size), sign = __float_as_uint(x) >> 31 ? SIGN : 0;
        const u32 rounded = bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1);
        const u8 code = x != x ? NAN_CODE
                        : size < SMALLEST_NORMAL
                            ? __float_as_uint(size / SUBNORMAL_STEP + WHOLE_MAKER)
                            : (rounded >> DROPPED) - BIAS_EXCESS;
        return code || NAN_CODE != SIGN ? sign | code : 0;
    }
    static DEVICE u8 nearest(float x, float zero) { return nearest(zero != 0 ? x + zero : x); }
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

template <class Grid, class T> DEVICE auto quantize(T x) { return Grid::nearest(x); }
template <class Grid, class T, class... Zero> DEVICE auto quantize(T x, T scale, Zero... zero) {
    return Grid::nearest(x / scale, zero...);
}
template <class Grid> DEVICE auto rough_quantize(float x) { return Grid::nearest(x); }
template <class Grid, class... Zero>
DEVICE auto rough_quantize(float x, float scale, Zero... zero) {
    return Grid::nearest(x * __fdividef(1.0f, scale), zero...);
}

template <class Grid, class T> DEVICE float dequantize(T x) { return Grid::decoded(x); }
template <class Grid, class T, class Scale, class... Zero>
DEVICE auto dequantize(T x, Scale scale, Zero... zero) {
    return Grid::decoded(x, zero...) * scale;
}
