// A product of a few rows by a weight, whose time is that of streaming the weight. A block takes
// tiles of OUTPUTS rows of the [outputs, depth] weight in turn, and its WARPS split the depth.
//
// Four lanes read 64 bytes of a weight's row, and the same 64 bytes of a left row. The tensor cores
// take those registers as they are: that permutes the depth, but alike in both operands.
//
// Settings: Element, FilterElement, Sum, DEPTH, ROWS (the most that the left operand has), STEPS
// (loads from each row that a lane has in flight), USES_MMA, OCCUPANCY, IS_PACKED with those of
// packed.cuh, and HAS_PROLOGUE with the LEFT_START and LEFT_STRIDE of its result in shared memory.
#include "common.cuh"

#if IS_PACKED
#include "gemv_packed.cuh"
#else

// What a lane loads at once from a row of the weight. It gives PARTS vectors of operands.
struct Piece {
    static constexpr int PARTS = 1;
    uint4 bits;

    static DEVICE const char *row(const Arguments &a, int output) {
        return a.weight + output * a.weight_stride;
    }
    DEVICE void load(const Arguments &a, int output, int first, int ahead, bool exists) {
        bits = load_streamed((const uint4 *)row(a, output) + first + ahead, exists);
    }
    DEVICE uint4 part(const Arguments &, int) const { return bits; }
    static DEVICE void prefetch_scales(const Arguments &, int, u32, int) {}
};

#endif

constexpr int THREADS = 32 * WARPS, PARTS = Piece::PARTS;
constexpr int VECTOR_ELEMENTS = 16 / sizeof(Element), LEFT_VECTORS = DEPTH / VECTOR_ELEMENTS;
constexpr int ROW_VECTORS = (LEFT_VECTORS + PARTS - 1) / PARTS, ROUND_VECTORS = WARPS * STEPS * 4;
constexpr int ROUNDS = (ROW_VECTORS + ROUND_VECTORS - 1) / ROUND_VECTORS;
constexpr int OCTETS = OUTPUTS / 8; // a lane reads one row of each eight

struct Weights {
    Piece at[STEPS][OCTETS];
};
typedef Sum Partials[WARPS][ROWS][OUTPUTS];

// A block is a team for each row.
DEVICE u32 thread_number() { return (ROWS > 1 ? threadIdx.y * (THREADS / ROWS) : 0) + threadIdx.x; }
DEVICE int quad_number() { return thread_number() % 32 / 4; }

DEVICE int first_vector(int round) {
    return round * ROUND_VECTORS + thread_number() / 32 * STEPS * 4 + thread_number() % 4;
}

DEVICE bool is_in_row(int vector) {
    return ROW_VECTORS % ROUND_VECTORS == 0 || vector < ROW_VECTORS;
}

// Rows past the end repeat the last, and their sums are dropped.
DEVICE void load_weights(const Arguments &a, int tile, int round, Weights &weights) {
    const int first = first_vector(round);
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        const int output = min(tile * OUTPUTS + octet * 8 + quad_number(), a.outputs - 1);
        UNROLL for (int step = 0; step < STEPS; step++) weights.at[step][octet].load(
            a, output, first, 4 * step, is_in_row(first + 4 * step));
    }
}

// What the block will read after the wait. Memory may be idle until then, as under attention.
DEVICE void prefetch_weights(const Arguments &a) {
    constexpr int LINE_BYTES = 128, ROW_LINES = (ROW_VECTORS * 16 + LINE_BYTES - 1) / LINE_BYTES;
    constexpr int LOADED_LINES = ROUND_VECTORS * 16 / LINE_BYTES;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
#pragma unroll 1
        for (u32 at = thread_number(); at < OUTPUTS * ROW_LINES; at += THREADS) {
            const int output = tile * OUTPUTS + at / ROW_LINES, line = at % ROW_LINES;
            if (output < a.outputs && (tile >= gridDim.x || line >= LOADED_LINES))
                prefetch_to_l2(Piece::row(a, output) + line * LINE_BYTES);
        }
        Piece::prefetch_scales(a, tile, thread_number(), THREADS);
    }
}

DEVICE uint4 load_left(const Arguments &a, int row, int vector) {
#if HAS_PROLOGUE
    const char *from = shared_memory() + LEFT_START + row * LEFT_STRIDE;
#else
    const char *from = a.left + row * (DEPTH * sizeof(Element));
#endif
    const bool exists = row < (ROWS == 1 ? 1 : a.rows) &&
                        (LEFT_VECTORS % (PARTS * ROUND_VECTORS) == 0 || vector < LEFT_VECTORS);
    return exists ? ((const uint4 *)from)[vector] : uint4{};
}

typedef uint4 Vectors[OCTETS];

// With the number of the left operand's vector that they meet.
template <class Use>
DEVICE void each_vector(const Arguments &a, const Weights &weights, int first, Use use) {
    UNROLL for (int i = 0; i < STEPS * PARTS; i++) {
        Vectors vectors;
        UNROLL for (int octet = 0; octet < OCTETS; octet++) vectors[octet] =
            weights.at[i / PARTS][octet].part(a, i % PARTS);
        use(vectors, (first + i / PARTS * 4) * PARTS + i % PARTS);
    }
}

#if USES_MMA

// The weight is the operand of 16 rows, and the left rows are the 8 columns.
struct Sums {
    static constexpr int PAIRS = (OCTETS + 1) / 2, COLUMN_TILES = (ROWS + 7) / 8;
    Sum sums[PAIRS][COLUMN_TILES][4] = {};

    static DEVICE u32 bits(u32 word) {
#if __CUDA_ARCH__ >= 800
        if constexpr (IS_SAME<Element, float>) return round_to_tf32(word);
#endif
        return word;
    }

    static DEVICE void multiply(Sum *sum, u32 w0, u32 w1, u32 w2, u32 w3, u32 x0, u32 x1) {
        mma(FilterElement{}, Element{}, sum, {bits(w0), bits(w1), bits(w2), bits(w3)}, bits(x0),
            bits(x1));
    }

    DEVICE void add_step(const Vectors &weights, int tile, uint4 x) {
        UNROLL for (int pair = 0; pair < PAIRS; pair++) {
            const uint4 low = weights[2 * pair];
            const uint4 high = OCTETS > 1 ? weights[(2 * pair + 1) % OCTETS] : uint4{};
            multiply(sums[pair][tile], low.x, high.x, low.y, high.y, x.x, x.y);
            multiply(sums[pair][tile], low.z, high.z, low.w, high.w, x.z, x.w);
        }
    }

    DEVICE void add(const Arguments &a, const Weights &weights, int first) {
        each_vector(a, weights, first, [&](const Vectors &vectors, int vector) {
            UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++)
                add_step(vectors, tile, load_left(a, tile * 8 + quad_number(), vector));
        });
    }

    DEVICE void store(Sum (&to)[ROWS][OUTPUTS]) const {
        UNROLL for (int i = 0; i < 2 * COLUMN_TILES; i++) {
            const int row = i / 2 * 8 + thread_number() % 4 * 2 + i % 2;
            UNROLL for (int octet = 0; octet < OCTETS; octet++) if (row < ROWS)
                to[row][octet * 8 + quad_number()] = sums[octet / 2][i / 2][octet % 2 * 2 + i % 2];
        }
    }
};

#else

struct Sums {
    float sums[ROWS][OCTETS] = {};

    struct Vector {
        Element at[VECTOR_ELEMENTS];
    };

    DEVICE void add_step(const Vectors &weights, int row, Vector x) {
        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
            const Vector weight = reinterpret<Vector>(weights[octet]);
            UNROLL for (int i = 0; i < VECTOR_ELEMENTS; i++) sums[row][octet] =
                fmaf(widen(weight.at[i]), widen(x.at[i]), sums[row][octet]);
        }
    }

    // A branch for each row keeps the compiler from loading all of them at once.
    DEVICE void add(const Arguments &a, const Weights &weights, int first) {
        UNROLL for (int row = 0; row < ROWS; row++) {
            if (row && row >= a.rows) return;
            each_vector(a, weights, first, [&](const Vectors &vectors, int vector) {
                add_step(vectors, row, reinterpret<Vector>(load_left(a, row, vector)));
            });
        }
    }

    DEVICE void store(Sum (&to)[ROWS][OUTPUTS]) const {
        UNROLL for (int i = 0; i < ROWS * OCTETS; i++) {
            float sum = sums[i / OCTETS][i % OCTETS];
            sum += __shfl_xor_sync(~0u, sum, 1);
            sum += __shfl_xor_sync(~0u, sum, 2);
            if (thread_number() % 4 == 0) to[i / OCTETS][i % OCTETS * 8 + quad_number()] = sum;
        }
    }
};

#endif

// The first threads each finish LANES outputs of a row.
constexpr int TILE_VECTORS = OUTPUTS / LANES, FINISHERS = ROWS * TILE_VECTORS;
static_assert(FINISHERS <= THREADS);

DEVICE Place place_in(const Arguments &a, int tile) {
    const int row = thread_number() / TILE_VECTORS, last = (a.outputs - 1) / LANES;
    const int vector = tile * TILE_VECTORS + thread_number() % TILE_VECTORS;
    return {0, 0, min(row, a.rows - 1), min(vector, last), row < a.rows && vector <= last};
}

// In the order of the warps, so that results repeat bit for bit.
DEVICE void add_partials(const Partials &partials, Sum (&total)[LANES]) {
    EACH_LANE (l) total[l] = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        const Packed<Sum> part =
            load_lanes<Sum>((const char *)partials[warp], thread_number() * LANES, true, LANES);
        EACH_LANE (l) total[l] += part[l];
    }
}

DEVICE void await_left(const Arguments &a) {
#if HAS_PROLOGUE
    prologue(a, Team<ALONG_ROWS>(a.rows, threadIdx.y, THREADS / ROWS),
             shared_memory() + LEFT_START);
    __syncthreads();
#else
    await_earlier_kernels();
#endif
}

// Loads of the weight are always one round ahead: of the wait for the launch before, and of each
// tile's epilogue. So memory stays busy through both.
extern "C" __global__
__launch_bounds__(THREADS, OCCUPANCY) void gemv(const __grid_constant__ Arguments given) {
    admit_later_kernel();
    Weights weights;
    load_weights(given, blockIdx.x, 0, weights);
    if (given.prefetches) prefetch_weights(given);
    const Arguments a = resolved(given);
    await_left(a);
    // Tiles take turns at two sets of partial sums, so that one barrier is enough for each.
    for (int tile = blockIdx.x, turn = 0; tile < a.tiles; tile += gridDim.x, turn ^= 1) {
        const bool finishes = thread_number() < FINISHERS;
        Fetched fetched;
        if (finishes) fetch(a, place_in(a, tile), fetched);
        Sums sums;
#pragma unroll 1
        for (int round = 0; round < ROUNDS; round++) {
            // Decoding takes long enough that the next loads should not wait for it.
            const Weights ready = weights;
            if (!IS_PACKED) sums.add(a, ready, first_vector(round));
            const bool is_last = round == ROUNDS - 1;
            const int next = is_last ? tile + gridDim.x : tile;
            if (next < a.tiles) load_weights(a, next, is_last ? 0 : round + 1, weights);
            if (IS_PACKED) sums.add(a, ready, first_vector(round));
        }
        Partials &partials = ((Partials *)shared_memory())[turn];
        sums.store(partials[thread_number() / 32]);
        __syncthreads();
        if (!finishes) continue;
        Sum total[LANES];
        add_partials(partials, total);
        finish<false>(a, place_in(a, tile), fetched, total);
    }
}
