// A product of a few rows by a weight, whose time is that of streaming the weight. A block takes
// tiles of OUTPUTS rows of the [outputs, depth] weight in turn, and its WARPS split the depth.
//
// Four lanes read 64 bytes of a weight's row, and the same 64 bytes of a left row. The tensor cores
// take those registers as they are: that permutes the depth, but alike in both operands.
//
// The left rows may be cut into BANDS of ROWS, each with blocks of its own. That loads the weight
// more often, which is done before the wait, and leaves each block less to load after it.
//
// With a gate, the weight has two SECTIONS, and a tile takes the same outputs of each.
//
// Settings: Element, FilterElement, Sum, DEPTH, STEPS
// (loads from each row that a lane has in flight), PARTS (left vectors that one of those meets),
// USES_MMA, OCCUPANCY, IS_PACKED and SPREADS_PARTS (see gemv_packed.cuh), and HAS_PROLOGUE with the
// LEFT_START and LEFT_STRIDE of its result in shared memory.
#include "common.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int VECTOR_ELEMENTS = 16 / sizeof(Element), LEFT_VECTORS = DEPTH / VECTOR_ELEMENTS;
constexpr int ROW_VECTORS = (LEFT_VECTORS + PARTS - 1) / PARTS, ROUND_VECTORS = WARPS * STEPS * 4;
constexpr int ROUNDS = (ROW_VECTORS + ROUND_VECTORS - 1) / ROUND_VECTORS;
constexpr int OCTETS = OUTPUTS / 8,
              PAIRS = (OCTETS + 1) / 2; // a lane reads OCTETS neighbouring rows

constexpr int SECTION_OUTPUTS = OUTPUTS / SECTIONS;

typedef uint4 Vectors[OCTETS];
typedef Sum Partials[WARPS][ROWS][OUTPUTS];

// A block is a team for each row.
DEVICE u32 thread_number() { return (ROWS > 1 ? threadIdx.y * (THREADS / ROWS) : 0) + threadIdx.x; }
DEVICE int first_row() { return blockIdx.x % BANDS * ROWS; }
DEVICE int first_tile() { return blockIdx.x / BANDS; }
DEVICE int next_tile(int tile) { return tile + gridDim.x / BANDS; }
DEVICE int quad_number() { return thread_number() % 32 / 4; }
DEVICE int own_output(int octet) { return quad_number() * OCTETS + octet; }

DEVICE int output_in(const Arguments &a, int tile, u32 at) {
    if (SECTIONS == 1) return tile * OUTPUTS + at;
    return tile * SECTION_OUTPUTS + at % SECTION_OUTPUTS + at / SECTION_OUTPUTS * (a.outputs / 2);
}

DEVICE int first_vector(int round) {
    return round * ROUND_VECTORS + thread_number() / 32 * STEPS * 4 + thread_number() % 4;
}

DEVICE bool is_in_row(int vector) {
    return ROW_VECTORS % ROUND_VECTORS == 0 || vector < ROW_VECTORS;
}

DEVICE int rows_in_band(const Arguments &a) {
    return BANDS > 1 ? min(a.rows - first_row(), ROWS) : a.rows;
}

DEVICE uint4 load_left(const Arguments &a, int row, int vector) {
#if HAS_PROLOGUE
    const char *from = shared_memory() + LEFT_START + row * LEFT_STRIDE;
#else
    const char *from = a.left + (first_row() + row) * (DEPTH * sizeof(Element));
#endif
    const bool exists = row < (ROWS == 1 ? 1 : rows_in_band(a)) &&
                        (LEFT_VECTORS % (PARTS * ROUND_VECTORS) == 0 || vector < LEFT_VECTORS);
    return exists ? ((const uint4 *)from)[vector] : uint4{};
}

#if USES_MMA

DEVICE u32 as_operand(u32 word) {
#if __CUDA_ARCH__ >= 800
    if constexpr (IS_SAME<Element, float>) return round_to_tf32(word);
#endif
    return word;
}

DEVICE void multiply(Sum *sum, u32 w0, u32 w1, u32 w2, u32 w3, u32 x0, u32 x1) {
    const u32 weights[] = {as_operand(w0), as_operand(w1), as_operand(w2), as_operand(w3)};
    mma(FilterElement{}, Element{}, sum, weights, as_operand(x0), as_operand(x1));
}

// The weight is the operand of 16 rows, and the left rows are the 8 columns.
DEVICE void multiply_vectors(Sum (&sums)[PAIRS][4], const Vectors &weights, uint4 x) {
    UNROLL for (int pair = 0; pair < PAIRS; pair++) {
        const uint4 low = weights[2 * pair];
        const uint4 high = OCTETS > 1 ? weights[(2 * pair + 1) % OCTETS] : uint4{};
        multiply(sums[pair], low.x, high.x, low.y, high.y, x.x, x.y);
        multiply(sums[pair], low.z, high.z, low.w, high.w, x.z, x.w);
    }
}

#endif

#if IS_PACKED
#include "gemv_packed.cuh"
#else

DEVICE const char *row_of_weight(const Arguments &a, int output) {
    return a.weight + output * a.weight_stride;
}

DEVICE void prefetch_scales(const Arguments &, int, int) {}

struct Weights {
    Vectors bits[STEPS];

    // Rows past the end repeat the last, and their sums are dropped.
    DEVICE void load(const Arguments &a, int output, int first) {
        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
            const uint4 *from =
                (const uint4 *)row_of_weight(a, min(output + octet, a.outputs - 1)) + first;
            UNROLL for (int step = 0; step < STEPS; step++) bits[step][octet] =
                load_streamed(from + 4 * step, is_in_row(first + 4 * step));
        }
    }

    DEVICE uint4 vector(const Arguments &, int step, int, int octet) const {
        return bits[step][octet];
    }
};

#endif

// The rounds of a block, through all its tiles.
struct Round {
    int tile, number;

    DEVICE Round next() const {
        return number == ROUNDS - 1 ? Round{next_tile(tile), 0} : Round{tile, number + 1};
    }
};

DEVICE void load_weights(const Arguments &a, Round round, Weights &weights) {
    weights.load(a, output_in(a, round.tile, own_output(0)), first_vector(round.number));
}

DEVICE void prefetch_weights(const Arguments &a, Round round) {
    constexpr int LINES = ROUND_VECTORS / 8;
    if (round.tile >= a.tiles) return;
#pragma unroll 1
    for (u32 at = thread_number(); at < OUTPUTS * LINES; at += THREADS) {
        const int output = output_in(a, round.tile, at / LINES);
        const int vector = round.number * ROUND_VECTORS + at % LINES * 8;
        if (output < a.outputs && is_in_row(vector))
            prefetch_to_l2(row_of_weight(a, output) + 16 * vector);
    }
    UNROLL for (int at = 0; at < OUTPUTS; at += SECTION_OUTPUTS)
        prefetch_scales(a, output_in(a, round.tile, at), round.number);
}

// What the block will read first after the wait. Memory may be idle until then, as under attention.
DEVICE void prefetch_rounds(const Arguments &a, Round round) {
#pragma unroll 1
    for (int i = 0; i < a.prefetched_rounds; i++) prefetch_weights(a, round = round.next());
}

// With the number of the left operand's vector that they meet.
template <class Use>
DEVICE void each_vector(const Arguments &a, const Weights &weights, int first, Use use) {
    UNROLL for (int i = 0; i < STEPS * PARTS; i++) {
        Vectors vectors;
        UNROLL for (int octet = 0; octet < OCTETS; octet++) vectors[octet] =
            weights.vector(a, i / PARTS, i % PARTS, octet);
        use(vectors, (first + i / PARTS * 4) * PARTS + i % PARTS);
    }
}

#if USES_MMA && !SPREADS_PARTS

struct Sums {
    static constexpr int COLUMN_TILES = (ROWS + 7) / 8;
    Sum sums[COLUMN_TILES][PAIRS][4] = {};

    DEVICE void add(const Arguments &a, const Weights &weights, int first) {
        each_vector(a, weights, first, [&](const Vectors &vectors, int vector) {
            UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++) multiply_vectors(
                sums[tile], vectors, load_left(a, tile * 8 + quad_number(), vector));
        });
    }

    DEVICE void store(Sum (&to)[ROWS][OUTPUTS]) const {
        UNROLL for (int i = 0; i < 2 * COLUMN_TILES; i++) {
            const int row = i / 2 * 8 + thread_number() % 4 * 2 + i % 2;
            UNROLL for (int octet = 0; octet < OCTETS; octet++) if (row < ROWS)
                to[row][own_output(octet)] = sums[i / 2][octet / 2][octet % 2 * 2 + i % 2];
        }
    }
};

#elif !USES_MMA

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

    // A branch for each row keeps the compiler from loading all of them at once. What is decoded
    // meets every row at once, since there is no room to keep it.
    DEVICE void add(const Arguments &a, const Weights &weights, int first) {
        if (IS_PACKED)
            return each_vector(a, weights, first, [&](const Vectors &vectors, int vector) {
                UNROLL for (int row = 0; row < ROWS; row++)
                    add_step(vectors, row, reinterpret<Vector>(load_left(a, row, vector)));
            });
        UNROLL for (int row = 0; row < ROWS; row++) {
            if (row && row >= rows_in_band(a)) return;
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
            if (thread_number() % 4 == 0) to[i / OCTETS][own_output(i % OCTETS)] = sum;
        }
    }
};

#endif

// The first threads each finish LANES outputs of a row, in every section.
constexpr int TILE_VECTORS = SECTION_OUTPUTS / LANES, FINISHERS = ROWS * TILE_VECTORS;
static_assert(FINISHERS <= THREADS);

DEVICE Place place_in(const Arguments &a, int tile) {
    const int row = first_row() + thread_number() / TILE_VECTORS;
    const int last = (a.outputs / SECTIONS - 1) / LANES;
    const int vector = tile * TILE_VECTORS + thread_number() % TILE_VECTORS;
    return {0, 0, min(row, a.rows - 1), min(vector, last), row < a.rows && vector <= last};
}

// In the order of the warps, so that results repeat bit for bit.
DEVICE void add_partials(const Partials &partials, int section, Sum *total) {
    const u32 row = thread_number() / TILE_VECTORS, vector = thread_number() % TILE_VECTORS;
    const int first = row * OUTPUTS + section * SECTION_OUTPUTS + vector * LANES;
    EACH_LANE (l) total[l] = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        const Packed<Sum> part = load_lanes<Sum>((const char *)partials[warp], first, true, LANES);
        EACH_LANE (l) total[l] += part[l];
    }
}

DEVICE void await_left(const Arguments &a) {
#if HAS_PROLOGUE
    prologue(a, Team<ALONG_ROWS>(a.rows, first_row() + threadIdx.y, THREADS / ROWS),
             shared_memory() + LEFT_START - first_row() * LEFT_STRIDE);
    __syncthreads();
#else
    await_earlier_kernels();
#endif
}

// Loads of the weight are always one round ahead: of the wait for the launch before, and of each
// tile's epilogue. So memory stays busy through both. Decoding takes as long as a load, so L2 is
// asked for a packed weight a round earlier still.
extern "C" __global__
__launch_bounds__(THREADS, OCCUPANCY) void gemv(const __grid_constant__ Arguments given) {
    admit_later_kernel();
    const Round start = {first_tile(), 0};
    Weights weights;
    load_weights(given, start, weights);
    prefetch_rounds(given, start);
    const Arguments a = resolved(given);
    if (BANDS > 1 && first_row() >= a.rows) return;
    await_left(a);
    Extremes extremes;
    // Tiles take turns at two sets of partial sums, so that one barrier is enough for each.
    for (int tile = first_tile(), turn = 0; tile < a.tiles; tile = next_tile(tile), turn ^= 1) {
        const bool finishes = thread_number() < FINISHERS;
        Fetched fetched;
        if (finishes) fetch(a, place_in(a, tile), fetched);
        Sums sums;
#pragma unroll 1
        for (int round = 0; round < ROUNDS; round++) {
            const int first = first_vector(round);
            if (!IS_PACKED || is_in_row(first & -4)) sums.add(a, weights, first);
            const Round next = Round{tile, round}.next();
            if (next.tile < a.tiles) load_weights(a, next, weights);
            if (IS_PACKED && a.prefetches_ahead) prefetch_weights(a, next.next());
        }
        Partials &partials = ((Partials *)shared_memory())[turn];
        sums.store(partials[thread_number() / 32]);
        __syncthreads();
        if (!finishes) continue;
        Sum total[SECTIONS * LANES];
        UNROLL for (int i = 0; i < SECTIONS; i++) add_partials(partials, i, total + i * LANES);
        finish<false>(a, place_in(a, tile), fetched, total, extremes);
    }
    publish(a, extremes);
}
