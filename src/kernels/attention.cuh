// Attention with an online softmax on mma.sync, for sm_80 and later.
//
// A warp has BLOCKS of 16 queries of one head, and takes the keys 4 * LANES at a time while the
// next ones are copied in. Keys are dealt to the rows of shared memory so that a thread's scores
// belong to LANES neighbouring keys, whose masks it can load at once.
//
// Settings: the types Element, Bias and Output; WIDTH, VALUE_WIDTH, WARPS, BLOCKS, HOLDS_QUERIES
// (in registers), IS_EXACT; BIAS_ROWS and MASK_ROWS (0 if absent, 1 if all queries share it, or
// else a thread's rows); BIAS_IS_SPLIT and MASK_IS_SPLIT, with a row for each side of the
// diagonal; MASKS_ARE_DENSE along the keys; FILLS_WHERE and FILLS_LAST as in
// fi__attention_rule.
#include "common.cuh"

constexpr int THREADS = 32 * WARPS, QUERIES = 16 * BLOCKS * WARPS, KEYS = 4 * LANES;
constexpr int ROWS = 2 * BLOCKS;                   // a thread's queries
constexpr int VALUE_TILES = (VALUE_WIDTH + 7) / 8; // of 8 columns
constexpr bool IS_MASKED = BIAS_ROWS || MASK_ROWS;
constexpr float LOG2_E = 1.44269504f;

DEVICE float negative_infinity() { return __uint_as_float(0xff800000); }

// ---- Shared memory ----

// Rows of COLUMNS elements, padded with zeros to a multiple of 8.
template <class T, int COLUMNS> struct Rows {
    static constexpr int BYTES = COLUMNS * sizeof(T), VECTORS = (COLUMNS + 7) / 8 * sizeof(T) / 2;
    static constexpr int PITCH = (VECTORS | 1) * 16; // odd, so that eight rows cover all the banks

    // Row `r` gets row first + order(r) of `from`, or zeros past its `last`: reading that one
    // again would queue every block at one line of L2. `order` permutes bits.
    template <int COUNT, class Order> static DEVICE void copy(u32 to, const char *from, u32 stride,
                                                              int first, int last, Order order) {
        constexpr int ACROSS = VECTORS > 4 ? 8 : VECTORS > 2 ? 4 : VECTORS, DOWN = THREADS / ACROSS;
        const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS;
        if ((DOWN > COUNT && row >= COUNT) || (ACROSS > VECTORS && column >= VECTORS)) return;
        const char *const corner = from + u64(first) * stride + column * 16;
        UNROLL for (int down = 0; down < COUNT; down += DOWN) {
            const bool exists = order(row) + order(down) <= last - first;
            const char *source = corner + u32(exists ? order(row) + order(down) : 0) * stride;
            UNROLL for (int across = 0; across < VECTORS; across += ACROSS) {
                const int vector = across + column;
                if (across && across + ACROSS > VECTORS && vector >= VECTORS) continue;
                copy_async<false>(to + (down + row) * PITCH + vector * 16, source + across * 16,
                                  !exists       ? 0
                                  : COLUMNS % 8 ? max(min(BYTES - vector * 16, 16), 0)
                                                : 16);
            }
        }
    }
};

typedef Rows<Element, WIDTH> KeyRows; // queries too
typedef Rows<Element, VALUE_WIDTH> ValueRows;
typedef Rows<Output, VALUE_WIDTH> OutputRows;
constexpr int QUERY_BYTES = QUERIES * KeyRows::PITCH, KEY_BYTES = KEYS * KeyRows::PITCH;
constexpr int STAGE_BYTES = KEY_BYTES + KEYS * ValueRows::PITCH;

// The tensor cores give a thread two neighbouring columns out of every eight.
DEVICE int key_in_row(int row) { return row % 8 / 2 * LANES + row / 8 * 2 + row % 2; }

// A thread's part of a warp's matrix, as the tensor cores leave it.
template <int TILES> struct Sums {
    float tiles[BLOCKS][TILES][4] = {};
    DEVICE float &at(int row, int column) {
        return tiles[row / 2][column / 2][row % 2 * 2 + column % 2];
    }
};
typedef Sums<KEYS / 8> Scores;
typedef Sums<VALUE_TILES> Totals;

// Which of its warp's queries a thread's `row` is.
DEVICE int query_in_warp(int row) { return row * 8 + threadIdx.x % 32 / 4; }

// ---- Products ----

// Registers for the tensor cores. An exact product takes each float as the sum of two in TF32.
template <int COUNT> struct Fragments {
    u32 high[COUNT], low[COUNT];

    DEVICE void round() {
        if constexpr (!IS_HALF<Element>) {
            UNROLL for (int i = 0; i < COUNT; i++) {
                const float whole = __uint_as_float(high[i]);
                high[i] = round_to_tf32(high[i]);
                if (IS_EXACT) low[i] = __float_as_uint(whole - __uint_as_float(high[i]));
            }
        }
    }
};

DEVICE Fragments<4> load_fragments(u32 row) {
    Fragments<4> loaded;
    load_matrices(loaded.high, row);
    loaded.round();
    return loaded;
}

// By the pair of `b` that starts at `at`.
template <int COUNT>
DEVICE void multiply(float *sum, const Fragments<4> &a, const Fragments<COUNT> &b, int at) {
    if constexpr (IS_EXACT) {
        // The tensor cores truncate their sums, which would bias a long one.
        float part[4] = {};
        mma(Element{}, part, a.low, b.high[at], b.high[at + 1]);
        mma(Element{}, part, a.high, b.low[at], b.low[at + 1]);
        mma(Element{}, part, a.high, b.high[at], b.high[at + 1]);
        UNROLL for (int i = 0; i < 4; i++) sum[i] += part[i];
    } else {
        mma(Element{}, sum, a.high, b.high[at], b.high[at + 1]);
    }
}

// Unrolled, the parts of exact sums would all be started at once, and spill.
constexpr int STEPS_UNROLLED = IS_EXACT ? 1 : 64;

// A warp's queries, in steps of two vectors.
struct Queries {
    static constexpr int STEPS = (KeyRows::VECTORS + 1) / 2;
    const u32 rows;
    Fragments<4> held[HOLDS_QUERIES ? STEPS : 1][BLOCKS];

    DEVICE Queries(u32 first_row) : rows(first_row) {
        UNROLL for (int i = 0; HOLDS_QUERIES && i < STEPS * BLOCKS; i++)
            held[i / BLOCKS][i % BLOCKS] = load(i / BLOCKS, i % BLOCKS);
    }

    DEVICE Fragments<4> load(int step, int block) const {
        const int lane = threadIdx.x % 32, second = 2 * step + 1 < KeyRows::VECTORS ? lane / 16 : 0;
        return load_fragments(rows + (block * 16 + lane % 16) * KeyRows::PITCH +
                              (2 * step + second) * 16);
    }
};

// These two are templates so that only the branch for their type has to compile.
template <class T> DEVICE void score_keys(Scores &scores, const Queries &queries, u32 keys) {
    const int lane = threadIdx.x % 32;

#pragma unroll STEPS_UNROLLED
    for (int step = 0; step < Queries::STEPS; step++) {
        Fragments<4> left[BLOCKS];
        UNROLL for (int block = 0; block < BLOCKS; block++) left[block] =
            HOLDS_QUERIES ? queries.held[step][block] : queries.load(step, block);
        if (!IS_HALF<T> || 2 * step + 1 < KeyRows::VECTORS) {
            UNROLL for (int tile = 0; tile < KEYS / 8; tile += 2) {
                const int row = (tile + lane / 16) * 8 + lane % 8, vector = 2 * step + lane / 8 % 2;
                const Fragments<4> right =
                    load_fragments(keys + row * KeyRows::PITCH + vector * 16);
                UNROLL for (int i = 0; i < 2 * BLOCKS; i++)
                    multiply(scores.tiles[i / 2][tile + i % 2], left[i / 2], right, i % 2 * 2);
            }
        } else if constexpr (IS_HALF<T>) {
            UNROLL for (int tile = 0; tile < KEYS / 8; tile += 4) {
                u32 right[4];
                load_matrices(right, keys + (tile * 8 + lane) * KeyRows::PITCH + 2 * step * 16);
                UNROLL for (int i = 0; i < 4 * BLOCKS; i++)
                    shallow_mma(T{}, scores.tiles[i / 4][tile + i % 4], left[i / 4].high[0],
                                left[i / 4].high[1], right[i % 4]);
            }
        }
    }
}

template <class T> DEVICE void add_values(Totals &totals, Scores &weights, int values) {
    const int lane = threadIdx.x % 32;
    if constexpr (IS_HALF<T>) {
        UNROLL for (int first = 0; first < KEYS; first += 32) {
            const u32 rows = shared_address(shared_memory()) + values + first * ValueRows::PITCH;
            u32 left[2][BLOCKS][4], right[4];
            UNROLL for (int half = 0; half < 2; half++) {
                UNROLL for (int i = 0; i < 4 * BLOCKS; i++) {
                    const float *pair =
                        weights.tiles[i / 4][first / 8 + half * 2 + i % 4 / 2] + i % 2 * 2;
                    left[half][i / 4][i % 4] = pack_pair(T{}, pair[0], pair[1]);
                }
                UNROLL for (int tile = 0; tile + 1 < VALUE_TILES; tile += 2) {
                    load_transposed_matrices(right, rows +
                                                        (half * 16 + lane % 16) * ValueRows::PITCH +
                                                        (tile + lane / 16) * 16);
                    UNROLL for (int i = 0; i < 2 * BLOCKS; i++)
                        mma(T{}, totals.tiles[i / 2][tile + i % 2], left[half][i / 2],
                            right[i % 2 * 2], right[i % 2 * 2 + 1]);
                }
            }
            if (VALUE_TILES % 2 == 0) continue;
            load_transposed_matrices(right,
                                     rows + lane * ValueRows::PITCH + (VALUE_TILES - 1) * 16);
            UNROLL for (int i = 0; i < 2 * BLOCKS; i++)
                mma(T{}, totals.tiles[i % BLOCKS][VALUE_TILES - 1], left[i / BLOCKS][i % BLOCKS],
                    right[i / BLOCKS * 2], right[i / BLOCKS * 2 + 1]);
        }
    } else {
        // A thread's two weights stand four apart in the depth, and the values are read to match.
        constexpr int PITCH = ValueRows::PITCH / 4;
        const u32 *column =
            (const u32 *)(shared_memory() + values) + lane % 4 * 2 * PITCH + lane / 4;
#pragma unroll STEPS_UNROLLED
        for (int step = 0; step < KEYS / 8; step++, column += 8 * PITCH) {
            Fragments<4> left[BLOCKS];
            UNROLL for (int block = 0; block < BLOCKS; block++) {
                UNROLL for (int i = 0; i < 4; i++) left[block].high[i] =
                    __float_as_uint(weights.tiles[block][0][i % 2 * 2 + i / 2]);
                left[block].round();
                // Registers cannot be indexed in a loop that stays one.
                UNROLL for (int i = 0; i < KEYS / 2 - 4; i++) weights.tiles[block][i / 4][i % 4] =
                    weights.tiles[block][i / 4 + 1][i % 4];
            }
            UNROLL for (int tile = 0; tile < VALUE_TILES; tile++) {
                Fragments<2> right = {{column[tile * 8], column[tile * 8 + PITCH]}};
                right.round();
                UNROLL for (int block = 0; block < BLOCKS; block++)
                    multiply(totals.tiles[block][tile], left[block], right, 0);
            }
        }
    }
}

// ---- Masks and the softmax ----

// A thread's part of a bias or a mask. It is loaded a step ahead, and waits in registers.
template <class T, int COUNT, bool IS_SPLIT> struct Mask {
    const char *const matrix;
    const i64 row_stride, key_stride; // bytes
    const bool is_aligned;
    Packed<T> rows[COUNT ? COUNT : 1];

    DEVICE void load(const Arguments &a, int first_query, int first_key) {
        typedef typename Packed<T>::Unit Unit;
        const int key = first_key + threadIdx.x % 4 * LANES;
        const auto row_at = [&](int row) {
            return COUNT == 1 || IS_SPLIT
                       ? matrix + row * row_stride
                       : matrix + min(first_query + query_in_warp(row), a.queries - 1) * row_stride;
        };
        if (is_aligned && key + LANES <= a.keys) {
            UNROLL for (int row = 0; row < COUNT; row++) {
                UNROLL for (int i = 0; i < Packed<T>::UNITS; i++) {
                    const Unit unit = ((const Unit *)((const T *)row_at(row) + key))[i];
                    memcpy(rows[row].words + i * Packed<T>::UNIT_WORDS, &unit, sizeof unit);
                }
            }
        } else {
            UNROLL for (int row = 0; row < COUNT; row++) {
                const i64 step = MASKS_ARE_DENSE ? sizeof(T) : key_stride;
                const char *from = row_at(row) + key * step;
                rows[row] = {};
                EACH_LANE (l)
                    if (l < a.keys - key) rows[row].set(l, *(const T *)(from + l * step));
            }
        }
    }

    DEVICE auto at(int row, int l, bool is_beyond) const {
        if constexpr (IS_SPLIT) return is_beyond ? rows[1][l] : rows[0][l];
        else return rows[COUNT > 1 ? row : 0][l];
    }
};

typedef Mask<Bias, BIAS_ROWS, BIAS_IS_SPLIT> BiasPart;
typedef Mask<u8, MASK_ROWS, MASK_IS_SPLIT> MaskPart;

// In the model's own order and units: a finite mask must swallow the product exactly as it does
// there, and times log2(e) it would no longer be finite.
DEVICE void mask_scores(Scores &scores, const Arguments &a, const BiasPart &bias,
                        const MaskPart &mask, int first_query, int first_key) {
    UNROLL for (int row = 0; row < ROWS; row++) {
        const int last_lane = first_query + query_in_warp(row) + a.diagonal - first_key -
                              int(threadIdx.x % 4) * LANES;
        EACH_LANE (l) {
            float &score = scores.at(row, l), fill = a.fill;
            score =
                BIAS_ROWS ? fmaf(score, a.scale, bias.at(row, l, l > last_lane)) : score * a.scale;
            if (BIAS_ROWS && !FILLS_LAST) fill += bias.at(row, l, l > last_lane);
            if (MASK_ROWS && (mask.at(row, l, l > last_lane) != 0) == FILLS_WHERE) score = fill;
        }
    }
}

// The four threads that share a row.
template <class Join> DEVICE float across_row(float x, Join join) {
    x = join(x, __shfl_xor_sync(~0u, x, 1));
    return join(x, __shfl_xor_sync(~0u, x, 2));
}

struct Softmax {
    float peaks[ROWS], sums[ROWS] = {}; // the sums are of this thread's keys

    DEVICE Softmax() {
        UNROLL for (int row = 0; row < ROWS; row++) peaks[row] = negative_infinity();
    }

    // Turns scores into weights, relative to the peak so far, and brings the totals into line.
    DEVICE void weigh(Scores &scores, Totals &totals, float scale) {
        const float before = IS_MASKED ? 1 : scale * LOG2_E, after = IS_MASKED ? LOG2_E : 1;
        UNROLL for (int row = 0; row < ROWS; row++) {
            float peak = scores.at(row, 0);
            EACH_LANE (l) peak = l ? fmaxf(peak, scores.at(row, l)) : peak;
            peak = across_row(peak, [](float x, float y) { return fmaxf(x, y); });
            peak = fmaxf(peak * before, peaks[row]);
            // The first keys may all be masked, and later ones not.
            const float shift = peak == negative_infinity() ? 0 : peak;
            const float decay = power_of_two((peaks[row] - shift) * after);
            peaks[row] = peak;
            sums[row] *= decay;
            EACH_LANE (l) {
                float &score = scores.at(row, l);
                sums[row] += score = power_of_two(fmaf(score, before, -shift) * after);
            }
            UNROLL for (int i = 0; i < 2 * VALUE_TILES; i++) totals.at(row, i) *= decay;
        }
    }
};

// ---- The result ----

// Into shared memory, from where whole vectors can be stored.
template <class T>
DEVICE void stage_results(const Arguments &a, Totals &totals, const Softmax &softmax, char *rows) {
    UNROLL for (int row = 0; row < ROWS; row++) {
        const float sum = across_row(softmax.sums[row], [](float x, float y) { return x + y; });
        const float inverse = __fdividef(1, sum);
        const bool is_zero = a.zeroes_nan_rows && !(sum > 0);
        T *to = (T *)(rows + query_in_warp(row) * OutputRows::PITCH) + threadIdx.x % 4 * 2;
        UNROLL for (int tile = 0; tile < VALUE_TILES; tile++) {
            const float x = is_zero ? 0 : totals.at(row, 2 * tile) * inverse,
                        y = is_zero ? 0 : totals.at(row, 2 * tile + 1) * inverse;
            if constexpr (IS_HALF<T>) *(u32 *)(to + tile * 8) = pack_pair(T{}, x, y);
            else *(uint2 *)(to + tile * 8) = {__float_as_uint(x), __float_as_uint(y)};
        }
    }
}

DEVICE void store_results(char *to, i64 stride, int count) {
    typedef UnitOf<OutputRows::BYTES % 16 ? sizeof(Output) : 16>::Type Unit;
    constexpr int UNITS = OutputRows::BYTES / sizeof(Unit);
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count * UNITS; i += THREADS)
        ((Unit *)(to + i / UNITS * stride))[i % UNITS] =
            ((const Unit *)(shared_memory() + i / UNITS * OutputRows::PITCH))[i % UNITS];
}

// Where a head's matrix of a tensor starts; see fi__pass_matrices.
#define MATRIX(x)                                                                                  \
    (a.x + divide(head, a.x##_by0) * a.x##_step0 + divide(head, a.x##_by1) * a.x##_step1 +         \
     divide(head, a.x##_by2) * a.x##_step2)

extern "C" __global__ __launch_bounds__(THREADS,
                                        1) void attention(const __grid_constant__ Arguments a) {
    const int head = divide(blockIdx.x, a.by_tiles);
    // The last queries may have the most keys to attend to, so they start first.
    const int block_query = ((head + 1) * a.tiles - 1 - blockIdx.x) * QUERIES;
    const int end = (BIAS_IS_SPLIT || MASK_IS_SPLIT) && a.ends_at_diagonal
                        ? min(max(block_query + QUERIES + a.diagonal, 1), a.keys)
                        : a.keys;
    const int warp_row = threadIdx.x / 32 * 16 * BLOCKS, warp_query = block_query + warp_row;
    const u32 shared = shared_address(shared_memory());
    const char *const keys = MATRIX(key), *const values = MATRIX(value);
    BiasPart bias{MATRIX(bias), a.bias_stride, a.bias_key_stride, a.bias_is_aligned != 0};
    MaskPart mask{MATRIX(mask), a.mask_stride, a.mask_key_stride, a.mask_is_aligned != 0};
    const auto copy_keys = [&](int stage, int first) {
        const auto order = [](int row) { return key_in_row(row); };
        KeyRows::copy<KEYS>(shared + stage, keys, a.key_stride, first, a.keys - 1, order);
        ValueRows::copy<KEYS>(shared + stage + KEY_BYTES, values, a.value_stride, first, a.keys - 1,
                              order);
        commit_copies();
    };
    const auto load_masks = [&](int first) {
        bias.load(a, warp_query, first);
        mask.load(a, warp_query, first);
    };

    await_earlier_kernels();
    KeyRows::copy<QUERIES>(shared, MATRIX(query), a.query_stride, block_query, a.queries - 1,
                           [](int row) { return row; });
    commit_copies();
    copy_keys(QUERY_BYTES, 0);
    load_masks(0);
    await_copies<1>();
    __syncthreads();
    const Queries queries(shared + warp_row * KeyRows::PITCH);

    Totals totals;
    Softmax softmax;
#pragma unroll 1
    for (int first = 0; first < end; first += KEYS) {
        const int parity = first / KEYS & 1, stage = QUERY_BYTES + parity * STAGE_BYTES;
        const int remaining = a.keys - first;
        await_copies<0>();
        __syncthreads();
        if (end - first > KEYS) copy_keys(QUERY_BYTES + (1 - parity) * STAGE_BYTES, first + KEYS);

        Scores scores;
        score_keys<Element>(scores, queries, shared + stage);
        if constexpr (IS_MASKED) mask_scores(scores, a, bias, mask, warp_query, first);
        if (end - first > KEYS) {
            load_masks(first + KEYS);
        } else if (remaining < KEYS) {
            const int real = remaining - threadIdx.x % 4 * LANES;
            UNROLL for (int i = 0; i < ROWS * LANES; i++) if (i % LANES >= real)
                scores.at(i / LANES, i % LANES) = negative_infinity();
        }
        softmax.weigh(scores, totals, a.scale);
        add_values<Element>(totals, scores, stage + KEY_BYTES);
    }

    __syncthreads();
    stage_results<Output>(a, totals, softmax, shared_memory() + warp_row * OutputRows::PITCH);
    __syncthreads();
    store_results(MATRIX(output) + block_query * a.output_stride, a.output_stride,
                  min(a.queries - block_query, QUERIES));
}
