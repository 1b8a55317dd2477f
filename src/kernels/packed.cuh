// Decoding a packed weight, in which an element is (code - zero point) * scale, and a BLOCK of
// neighbours along the depth shares the last two.
//
// The codes lie as files have them, a row for each output with the first in the low bits, so a tied
// embedding gathers from the same bytes. Scales and zero points are [outputs / 16, blocks, 16].
//
// Settings: Element, Scale, ZeroPoint, BITS, BLOCK, HAS_CODEBOOK, HAS_ZERO_POINTS or else the one
// ZERO_POINT, IS_SIGNED if codes are int8 and zero points have 128 added, and SCALES_LAST if the
// kernel scales its sums instead.
#pragma once
#include "common.cuh"

constexpr int SCALE_RUN = 16;
constexpr u32 CODE_MASK = (1 << BITS) - 1, SIGN_BITS = IS_SIGNED ? 0x80808080 : 0;

// Other weights are decoded one by one, in float32.
constexpr bool DECODES_IN_PAIRS = IS_SAME<Element, f16> && (IS_SAME<Scale, f16> || SCALES_LAST) &&
                                  IS_SAME<ZeroPoint, u8> && !HAS_CODEBOOK;

struct Scaling {
    float scale, zero_point;
    u32 scale_pair, whole_zero_point;
};

// Of one block of COUNT neighbouring outputs. Whole words keep a load in flight from being awaited.
template <int COUNT> struct Scalings {
    template <class T> struct Run {
        static constexpr int BYTES = COUNT * sizeof(T);
        typedef typename UnitOf<BYTES>::Type Unit;
        u32 words[(BYTES + 3) / 4];

        DEVICE void load(const char *array, u64 at) {
            const Unit unit = *(const Unit *)((const T *)array + at);
            if constexpr (BYTES < 4) words[0] = unit;
            else memcpy(words, &unit, BYTES);
        }
        DEVICE T operator[](int i) const {
            return reinterpret<T>(typename UnitOf<sizeof(T)>::Type(words[i * sizeof(T) / 4] >>
                                                                   i * sizeof(T) % 4 * 8));
        }
    };
    Run<Scale> scales;
    Run<ZeroPoint> zero_points;

    DEVICE void load(const char *all_scales, const char *all_zero_points, u64 at) {
        scales.load(all_scales, at);
        if (HAS_ZERO_POINTS) zero_points.load(all_zero_points, at);
    }

    // In both of the forms that decoding takes. The compiler drops the other.
    DEVICE Scaling operator[](int i) const {
        const auto zero_point = HAS_ZERO_POINTS ? widen(zero_points[i]) : ZERO_POINT;
        return {SCALES_LAST ? 1.0f : widen(scales[i]), float(zero_point),
                __byte_perm(scales.words[i / 2], 0, i % 2 ? 0x3232 : 0x1010),
                DECODES_IN_PAIRS ? u32(zero_point) : 0};
    }
};

// Elements 0 and 4 of a vector of halves, then 1 and 5, and so on.
DEVICE uint4 weave(uint4 v) {
    return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632),
            __byte_perm(v.y, v.w, 0x5410), __byte_perm(v.y, v.w, 0x7632)};
}

// Integers become floats with no conversion: a code is masked where it lies, and given the exponent
// at which its lowest bit is worth 1. Subtracting that power of two leaves the code.
template <int COUNT> struct Codes {
    static constexpr int VECTOR_CODES = 16 / sizeof(Element), VECTOR_BITS = VECTOR_CODES * BITS;
    u32 words[COUNT * BITS / 32];

    // The bytes that hold two of a vector's codes, as the lowest of each half.
    DEVICE u32 bytes_of(int vector, u32 first, u32 second) const {
        const u32 *own = words + vector * VECTOR_BITS / 32, start = vector * VECTOR_BITS % 32;
        return __byte_perm(own[0] ^ SIGN_BITS, own[VECTOR_BITS > 32] ^ SIGN_BITS,
                           (start + first * BITS) / 8 + (start + second * BITS) / 8 * 0x100);
    }

    DEVICE float element(const Arguments &a, int vector, u32 i, Scaling scaling) const {
        const u32 byte = bytes_of(vector, i, i), shift = i * BITS % 8;
        const u32 power = (127 + 23 - shift) << 23;
        const float code = HAS_CODEBOOK
                               ? __ldg((const float *)a.codebook + (byte >> shift & CODE_MASK))
                               : __uint_as_float(select_bits(CODE_MASK << shift, byte, power)) -
                                     __uint_as_float(power);
        return fmaf(code, scaling.scale, -scaling.zero_point * scaling.scale);
    }

    // From a code in each half of `bits`, at those shifts, in three instructions and one rounding.
    static DEVICE u32 pair(u32 bits, u32 low, u32 high, Scaling scaling) {
        const u32 ones = 1 << low | 0x10000 << high;
        const u32 powers = (15 + 10 - low) << 10 | (15 + 10 - high) << 26;
        const u32 steps = subtract_pairs(select_bits(ones * CODE_MASK, bits, powers),
                                         powers + ones * scaling.whole_zero_point);
        return SCALES_LAST ? steps : multiply_pairs(steps, scaling.scale_pair);
    }

    // Word `i` of that 16-byte vector of Elements. Only `vector` need be a constant.
    template <class T = Element>
    DEVICE u32 decoded(const Arguments &a, int vector, u32 i, Scaling scaling) const {
        if constexpr (IS_SAME<T, float>) return __float_as_uint(element(a, vector, i, scaling));
        else if constexpr (DECODES_IN_PAIRS)
            return pair(bytes_of(vector, 2 * i, 2 * i + 1), 2 * i * BITS % 8,
                        (2 * i + 1) * BITS % 8, scaling);
        else
            return pack_pair(T{}, element(a, vector, 2 * i, scaling),
                             element(a, vector, 2 * i + 1, scaling));
    }

    // The same word after `weave`, for pairs of 4-bit codes, which lie that way already.
    DEVICE u32 woven(int vector, int i, Scaling scaling) const {
        return pair(words[vector] >> i / 2 * 8, i % 2 * 4, i % 2 * 4, scaling);
    }
};
