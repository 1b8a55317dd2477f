// The GPU's narrow floats.
#include "kernel.h"

#include <cmath>

namespace emulator {

unsigned short to_f16(float value) {
    if (std::isnan(value)) return 0x7fff;
    unsigned sign = std::signbit(value) ? 0x8000 : 0;
    float size = std::fabs(value);
    if (size >= 65520) return sign | 0x7c00;
    if (size < 0x1p-14f) return sign | unsigned(std::rint(size * 0x1p24f));
    auto bits = bit_cast<unsigned>(size * 0x1p-112f); // moves the exponent's bias from 127 to 15
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

float from_f16(unsigned short bits) {
    unsigned magnitude = bits & 0x7fff;
    float size = magnitude < 0x400    ? float(magnitude) * 0x1p-24f
                 : magnitude < 0x7c00 ? bit_cast<float>(magnitude << 13) * 0x1p112f
                                      : bit_cast<float>(magnitude << 13 | 0x7f800000);
    return bit_cast<float>(bit_cast<unsigned>(size) | unsigned(bits & 0x8000) << 16);
}

unsigned short to_bf16(float value) {
    auto bits = bit_cast<unsigned>(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float from_bf16(unsigned short bits) { return bit_cast<float>(unsigned(bits) << 16); }

float from_byte(Operand type, unsigned char bits) {
    if (type == Operand::I8) return static_cast<signed char>(bits);
    if (type == Operand::U8) return bits;
    if (type == Operand::E5M2) return from_f16(bits << 8);
    if ((bits & 0x7f) == 0x7f) return NAN;
    return from_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 0x1p8f; // from a bias of 15 to 7
}

// It saturates.
unsigned char to_fp8(Operand type, float value) {
    if (std::isnan(value)) return 0x7f;
    unsigned char code = 0;
    for (; std::isfinite(from_byte(type, code + 1)); code++) {
        float middle = (from_byte(type, code) + from_byte(type, code + 1)) / 2;
        if (std::fabs(value) < middle || (std::fabs(value) == middle && code % 2 == 0)) break;
    }
    return code | (std::signbit(value) ? 0x80 : 0);
}

// Ties go away from zero.
float to_tf32(float value) {
    if (std::isnan(value)) return NAN;
    return bit_cast<float>((bit_cast<unsigned>(value) + 0x1000) & ~0x1fffu);
}

} // namespace emulator
