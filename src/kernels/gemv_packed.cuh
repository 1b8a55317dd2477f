// For gemv.cuh: 16 bytes of a packed weight's row, with the scales of their blocks.
#pragma once
#include "packed.cuh"

struct Piece {
    static constexpr int CODES = 128 / BITS, PARTS = 8 * sizeof(Element) / BITS;
    static constexpr int BLOCKS = (CODES + BLOCK - 1) / BLOCK,
                         ROW_BLOCKS = (DEPTH + BLOCK - 1) / BLOCK;
    uint4 bits;
    Scaling scalings[BLOCKS];

    static DEVICE const char *row(const Arguments &a, int output) {
        return a.codes + u64(u32(output)) * u32(a.code_bytes);
    }

    // Where that output's first scale lies.
    static DEVICE u64 first_scale(u32 output) {
        return u64(output / SCALE_RUN) * (ROW_BLOCKS * SCALE_RUN) + output % SCALE_RUN;
    }

    DEVICE void load(const Arguments &a, int output, u32 first, int ahead, bool exists) {
        bits = load_streamed((const uint4 *)row(a, output) + first + ahead, exists);
        // Spelled so that the steps of a round share one address where they can.
        const u32 own_block = first * CODES / BLOCK;
        const u32 further = ahead * CODES % BLOCK ? (first + ahead) * CODES / BLOCK - own_block
                                                  : ahead * CODES / BLOCK;
        const u64 start = first_scale(output) + own_block * SCALE_RUN;
        UNROLL for (int i = 0; i < BLOCKS; i++) {
            const bool has_block =
                exists && (ROW_BLOCKS % BLOCKS == 0 || own_block + further + i < ROW_BLOCKS);
            scalings[i] = has_block ? Scaling::from((const Scale *)a.scales + start,
                                                    (const ZeroPoint *)a.zero_points + start,
                                                    (further + i) * SCALE_RUN)
                                    : Scaling{{}, narrow<ZeroPoint>(ZERO_POINT)};
        }
    }

    DEVICE uint4 part(const Arguments &a, int vector) const {
        const auto codes = reinterpret<Codes<CODES>>(bits);
        const auto word = [&](int i) {
            return codes.decoded(a, vector, i, scalings[vector * BLOCKS / PARTS]);
        };
        return {word(0), word(1), word(2), word(3)};
    }

    // A block's threads share those of a tile's outputs.
    static DEVICE void prefetch_scales(const Arguments &a, int tile, u32 thread, int threads) {
        const u64 end =
            first_scale(min((tile + 1) * OUTPUTS, a.outputs) + SCALE_RUN - 1 & -SCALE_RUN);
#pragma unroll 1
        for (u64 at = first_scale(tile * OUTPUTS & -SCALE_RUN) + thread * 32; at < end;
             at += threads * 32) {
            prefetch_to_l2((const Scale *)a.scales + at);
            if (HAS_ZERO_POINTS) prefetch_to_l2((const ZeroPoint *)a.zero_points + at);
        }
    }
};
