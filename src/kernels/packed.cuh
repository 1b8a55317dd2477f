// Decoding a packed weight, in which an element is (code - zero point) * scale, and a BLOCK of
// neighbours along the depth shares the last two.
//
// The codes lie as files have them, a row for each output with the first in the low bits, so a tied
// embedding gathers from the same bytes. Scales and zero points are [outputs / 16, blocks, 16].
//
// Settings: Element, Scale, ZeroPoint, BITS, BLOCK, HAS_CODEBOOK, and HAS_ZERO_POINTS or else the
// one ZERO_POINT.
#pragma once
#include "common.cuh"

constexpr int SCALE_RUN = 16;
constexpr u32 CODE_MASK = (1 << BITS) - 1;

struct Scaling {
    Scale scale;
    ZeroPoint zero_point;

    static DEVICE Scaling from(const void *scales, const void *zero_points, int at) {
        return {((const Scale *)scales)[at], HAS_ZERO_POINTS ? ((const ZeroPoint *)zero_points)[at]
                                                             : narrow<ZeroPoint>(ZERO_POINT)};
    }
};

// Integers become floats with no conversion: a code is masked where it lies, and given the exponent
// at which its lowest bit is worth 1. Subtracting that power of two leaves the code.
template <int COUNT> struct Codes {
    static constexpr int VECTOR_CODES = 16 / sizeof(Element), VECTOR_BITS = VECTOR_CODES * BITS;
    u32 words[COUNT * BITS / 32];

    // The bytes that hold two of a vector's codes, as the lowest of each half.
    DEVICE u32 bytes_of(int vector, u32 first, u32 second) const {
        const u32 *own = words + vector * VECTOR_BITS / 32, start = vector * VECTOR_BITS % 32;
        return __byte_perm(own[0], own[VECTOR_BITS > 32],
                           (start + first * BITS) / 8 + (start + second * BITS) / 8 * 0x100);
    }

    DEVICE float element(const Arguments &a, int vector, u32 i, Scaling scaling) const {
        const u32 byte = bytes_of(vector, i, i), shift = i * BITS % 8;
        const u32 power = (127 + 23 - shift) << 23;
        const float code = HAS_CODEBOOK
                               ? __ldg((const float *)a.codebook + (byte >> shift & CODE_MASK))
                               : __uint_as_float(select_bits(CODE_MASK << shift, byte, power)) -
                                     __uint_as_float(power);
        const float scale = widen(scaling.scale);
        return fmaf(code, scale, -float(widen(scaling.zero_point)) * scale);
    }

    // In four instructions, and with one rounding.
    DEVICE u32 pair(int vector, u32 i, u32 scale, u32 zero_point) const {
        const u32 low = 2 * i * BITS % 8, high = (2 * i + 1) * BITS % 8;
        const u32 ones = 1 << low | 0x10000 << high;
        const u32 powers = (15 + 10 - low) << 10 | (15 + 10 - high) << 26;
        const u32 codes = select_bits(ones * CODE_MASK, bytes_of(vector, 2 * i, 2 * i + 1), powers);
        return multiply_pairs(subtract_pairs(codes, powers + ones * zero_point),
                              __byte_perm(scale, 0, 0x1010));
    }

    // Word `i` of that 16-byte vector of Elements. Only `vector` need be a constant.
    DEVICE u32 decoded(const Arguments &a, int vector, u32 i, Scaling scaling) const {
        if constexpr (IS_SAME<Element, float>)
            return __float_as_uint(element(a, vector, i, scaling));
        else if constexpr (IS_SAME<Element, f16> && IS_SAME<Scale, f16> && IS_SAME<ZeroPoint, u8> &&
                           !HAS_CODEBOOK)
            return pair(vector, i, reinterpret<u16>(scaling.scale), scaling.zero_point);
        else
            return pack_pair(Element{}, element(a, vector, 2 * i, scaling),
                             element(a, vector, 2 * i + 1, scaling));
    }
};
