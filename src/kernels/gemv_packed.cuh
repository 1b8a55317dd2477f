// The part of gemv.cuh that reads a packed weight.
//
// Settings: those of packed.cuh, and FILLS_TILES if the outputs are a multiple of OUTPUTS.
#pragma once
#include "packed.cuh"

constexpr int PIECE_CODES = 128 / BITS, PIECE_BLOCKS = (PIECE_CODES + BLOCK - 1) / BLOCK;
constexpr int ROW_BLOCKS = (DEPTH + BLOCK - 1) / BLOCK;

DEVICE const char *row_of_weight(const Arguments &a, u32 output) {
    return a.codes + u64(output) * (16 * ROW_VECTORS);
}

DEVICE u64 first_scale_of(u32 output) {
    return u64(output / SCALE_RUN) * (ROW_BLOCKS * SCALE_RUN) + output % SCALE_RUN;
}

// The block's threads share those of a round, in one section.
DEVICE void prefetch_scales(const Arguments &a, u32 first_output, int round) {
    constexpr int CODES = ROUND_VECTORS * PIECE_CODES,
                  RUNS = (SECTION_OUTPUTS + SCALE_RUN - 1) / SCALE_RUN;
    constexpr int LINE_BLOCKS = 128 / (SCALE_RUN * sizeof(Scale));
    constexpr int LINES = (CODES + LINE_BLOCKS * BLOCK - 1) / (LINE_BLOCKS * BLOCK);
#pragma unroll 1
    for (u32 at = THREADS - 1 - thread_number(); at < RUNS * LINES; at += THREADS) {
        const u32 output = (first_output / SCALE_RUN + at / LINES) * SCALE_RUN;
        const u32 block = u32(round) * CODES / BLOCK + at % LINES * LINE_BLOCKS;
        const u64 first = first_scale_of(output) + block * SCALE_RUN;
        if (output >= a.outputs || block >= ROW_BLOCKS) continue;
        prefetch_to_l2((const Scale *)a.scales + first);
        if (HAS_ZERO_POINTS) prefetch_to_l2((const ZeroPoint *)a.zero_points + first);
    }
}

struct Weights {
    uint4 bits[STEPS][OCTETS];
    Scalings<OCTETS> scalings[STEPS][PIECE_BLOCKS];

    // What lies past the weight's ends is zeros. Steps share their addresses where they can.
    DEVICE void load(const Arguments &a, u32 output, u32 first) {
        const uint4 *const codes = (const uint4 *)row_of_weight(a, output) + first;
        const u32 block = first * PIECE_CODES / BLOCK;
        const u64 start = first_scale_of(output) + block * SCALE_RUN;
        UNROLL for (int step = 0; step < STEPS; step++) {
            const bool exists = is_in_row(first + 4 * step);
            UNROLL for (int octet = 0; octet < OCTETS; octet++) bits[step][octet] =
                load_streamed(codes + octet * ROW_VECTORS + 4 * step,
                              exists && (FILLS_TILES || output + octet < a.outputs));
            const u32 skipped = 4 * step * PIECE_CODES;
            const u32 further =
                skipped % BLOCK ? (first * PIECE_CODES + skipped) / BLOCK - block : skipped / BLOCK;
            UNROLL for (int i = 0; i < PIECE_BLOCKS; i++) {
                scalings[step][i] = {};
                if (exists && (FILLS_TILES || output < a.outputs) &&
                    (ROW_BLOCKS % PIECE_BLOCKS == 0 || block + further + i < ROW_BLOCKS))
                    scalings[step][i].load(a.scales, a.zero_points,
                                           start + (further + i) * SCALE_RUN);
            }
        }
    }

    template <bool IS_WOVEN = false>
    DEVICE uint4 vector(const Arguments &a, int step, int part, int octet) const {
        const auto codes = reinterpret<Codes<PIECE_CODES>>(bits[step][octet]);
        const Scaling scaling = scalings[step][part * PIECE_BLOCKS / PARTS][octet];
        const auto word = [&](int i) {
            return IS_WOVEN ? codes.woven(part, i, scaling) : codes.decoded(a, part, i, scaling);
        };
        return {word(0), word(1), word(2), word(3)};
    }
};

#if SPREADS_PARTS

// With a row or two, most of the tensor cores' columns would be idle. So each takes one part of a
// row, and a single load brings the left operand for a whole step. Every part of the weight then
// has sums of its own, of which only its columns count.
struct Sums {
    static constexpr bool IS_WOVEN = DECODES_IN_PAIRS && BITS == 4;
    float sums[PARTS][PAIRS][4] = {};

    DEVICE void add(const Arguments &a, const Weights &weights, int first) {
        const u32 column = quad_number();
        UNROLL for (int step = 0; step < STEPS; step++) {
            uint4 x =
                load_left(a, column / PARTS % ROWS, (first + 4 * step) * PARTS + column % PARTS);
            if (IS_WOVEN) x = weave(x);
            UNROLL for (int part = 0; part < PARTS; part++) {
                Vectors vectors;
                UNROLL for (int octet = 0; octet < OCTETS; octet++) vectors[octet] =
                    weights.vector<IS_WOVEN>(a, step, part, octet);
                multiply_vectors(sums[part], vectors, x);
            }
        }
    }

    // A lane has two columns.
    DEVICE void store(float (&to)[ROWS][OUTPUTS]) const {
        const u32 column = thread_number() % 4 * 2, row = column / PARTS;
        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
            float sum = 0;
            UNROLL for (int part = 0; part < PARTS; part += 2) {
                const float both = sums[part][octet / 2][octet % 2 * 2] +
                                   sums[part + 1][octet / 2][octet % 2 * 2 + 1];
                if (column % PARTS == part) sum = both;
            }
            UNROLL for (int distance = 1; distance < PARTS / 2; distance *= 2) sum +=
                __shfl_xor_sync(~0u, sum, distance);
            if (column % PARTS == 0 && row < ROWS) to[row][own_output(octet)] = sum;
        }
    }
};

#endif
