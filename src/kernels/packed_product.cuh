// A product of many rows by a packed weight. The weight is the tensor cores' first operand, which
// they take from registers, so each code is decoded once and goes no further. The sums are
// therefore transposed: a thread has LANES neighbouring outputs, for two of every eight rows.
//
// A block computes ROWS rows by the outputs of its WARPS. There are SPLITS sets of those, each of
// which takes its own 128 bytes of a stage's depth.
//
// Settings: those of packed.cuh, ROWS, WARPS, SPLITS, STAGES, STAGE_BYTES, FETCH_AHEAD, OCCUPANCY,
// FETCHES_EARLY if the epilogue's first loads have registers during the main loop,
// and the macros WGMMA_ROWS, which is ROWS or else 0 for mma.sync, HAS_WINDOWS and USES_TMA.
#include "copies.cuh"
#include "packed.cuh"

constexpr int SET_THREADS = 32 * WARPS, THREADS = SET_THREADS * SPLITS;
constexpr int BLOCKS = LANES / 2, OUTPUTS = 16 * BLOCKS * WARPS;
// A set takes its part of a stage in two turns, each of two of the tensor cores' steps.
constexpr int VECTOR_CODES = 16 / sizeof(Element), TURN_CODES = 4 * VECTOR_CODES;
constexpr int STAGE_CODES = SPLITS * 2 * TURN_CODES;
constexpr int CODE_VECTORS = STAGE_CODES * BITS / 128;
constexpr int STAGE_BLOCKS = (STAGE_CODES + BLOCK - 1) / BLOCK;

// A stage holds a swizzled panel of the left operand for each set, and then the weight's parts.
constexpr int PANEL_BYTES = ROWS * 128, CODES_START = SPLITS * PANEL_BYTES;
constexpr int SCALES_START = CODES_START + CODE_VECTORS * OUTPUTS * 16;
constexpr int ZERO_POINTS_START = SCALES_START + STAGE_BLOCKS * OUTPUTS * sizeof(Scale);

typedef float Sums[BLOCKS][ROWS / 2];
typedef u32 Fragments[2][BLOCKS][4];

DEVICE u32 own_set() { return SPLITS > 1 ? __shfl_sync(~0u, threadIdx.x / SET_THREADS, 0) : 0; }
DEVICE u32 first_own_output() { return threadIdx.x % SET_THREADS / 4 * LANES; }
DEVICE u32 swizzled(u32 row, u32 vector) { return row * 128 + (vector ^ row) % 8 * 16; }

// The eight outputs that a warp reads together are neighbours here, and so lie in different banks.
// Their order is swizzled so that the eight vectors which are copied together do too.
DEVICE u32 place_of_codes(u32 output, u32 byte) {
    constexpr int OWN_VECTORS = LANES * CODE_VECTORS, APART = OWN_VECTORS < 8 ? 8 / OWN_VECTORS : 1;
    const u32 lane = output % LANES, vector = byte / 16;
    const u32 column = output / LANES ^ (lane * CODE_VECTORS + vector) * APART % 8;
    return CODES_START + (vector * OUTPUTS + lane * (OUTPUTS / LANES) + column) * 16 + byte % 16;
}

DEVICE void round_operand(u32 (&words)[4]) {
#if __CUDA_ARCH__ >= 800
    UNROLL for (int i = 0; i < 4 * IS_SAME<Element, float>; i++) words[i] = round_to_tf32(words[i]);
#endif
}

#if WGMMA_ROWS

#include "hopper.cuh"

// clang-format off
#if WGMMA_ROWS == 64
WGMMA_FROM_REGISTERS(64, 32, "{%35, %36, %37, %38}")
#elif WGMMA_ROWS == 128
WGMMA_FROM_REGISTERS(128, 64, "{%67, %68, %69, %70}")
#else
WGMMA_FROM_REGISTERS(256, 128, "{%131, %132, %133, %134}")
#endif
// clang-format on

DEVICE u32 first_stage() { return aligned_shared_memory(); }

// It returns once the turn before is done.
DEVICE void multiply(Sums &sums, Fragments &weights, u32 panel, int turn) {
    UNROLL for (int i = 0; i < 8 * BLOCKS; i++) pin(weights[i % 2][i / 8][i / 2 % 4]);
    const u64 left = descriptor(panel, 16, 8 * 128, 128) + 4 * turn;
    begin_products();
    UNROLL for (int i = 0; i < 2 * BLOCKS; i++) wgmma_from_registers<Element>(
        sums[i % BLOCKS], weights[i / BLOCKS][i % BLOCKS], left + i / BLOCKS * 2, true);
    commit_products();
    await_products<1>();
}

DEVICE void settle(Sums &sums) {
    await_products<0>();
    UNROLL for (int i = 0; i < BLOCKS * ROWS / 2; i++) pin(sums[i % BLOCKS][i / BLOCKS]);
}

#else

DEVICE u32 first_stage() { return shared_address(shared_memory()); }
DEVICE void settle(Sums &) {}

DEVICE void take_step(Sums &sums, u32 (&weights)[BLOCKS][4], u32 panel, int step) {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (int row = 0; row < ROWS; row += 16) {
        u32 left[4];
        load_matrices(left, panel + row * 128 +
                                swizzled(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
        round_operand(left);
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            mma(Element{}, sums[block] + row / 2, weights[block], left[0], left[1]);
            mma(Element{}, sums[block] + row / 2 + 4, weights[block], left[2], left[3]);
        }
    }
}

DEVICE void multiply(Sums &sums, Fragments &weights, u32 panel, int turn) {
    UNROLL for (int step = 0; step < 2; step++)
        take_step(sums, weights[step], panel, 2 * turn + step);
}

#endif

// A thread's share of copying LINES lines of an array, VECTORS of each at a time. Lines past the
// last repeat it, and vectors past the end of a line are zeros.
template <int LINES, int VECTORS> struct Copier {
    static constexpr int AT_ONCE = THREADS / VECTORS, COUNT = (LINES + AT_ONCE - 1) / AT_ONCE;
    typedef Copies<COUNT, false, true> Pending;
    const char *from;
    u32 offsets[COUNT];
    int room;

    static DEVICE u32 line(int i) { return i * AT_ONCE + threadIdx.x / VECTORS; }
    static DEVICE u32 vector() { return threadIdx.x % VECTORS; }

    DEVICE Copier(const char *array, u32 pitch, int bytes, int first_line, int lines)
        : from(array + u64(first_line) * pitch), room(bytes - 16 * vector()) {
        UNROLL for (int i = 0; i < COUNT; i++) offsets[i] =
            min(int(line(i)), lines - 1 - first_line) * pitch + 16 * vector();
    }

    template <class To> DEVICE Pending copy(u32 first_byte, To place_of) const {
        Pending copies;
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (LINES % AT_ONCE == 0 || line(i) < LINES)
                copies.template start<false>(i, place_of(line(i), vector()),
                                             from + first_byte + offsets[i],
                                             int(first_byte) < room ? 16 : 0, true);
        }
        return copies;
    }
};

template <class T> struct ScalingCopier : Copier<OUTPUTS / SCALE_RUN, STAGE_BLOCKS * sizeof(T)> {
    static constexpr int BLOCK_BYTES = SCALE_RUN * sizeof(T);

    DEVICE ScalingCopier(const Arguments &a, const char *array, int first_output)
        : ScalingCopier::Copier(array, a.blocks * BLOCK_BYTES, a.blocks * BLOCK_BYTES,
                                first_output / SCALE_RUN, (a.outputs + SCALE_RUN - 1) / SCALE_RUN) {
    }

    DEVICE auto load(u32 stage, u32 to) const {
        return this->copy(stage * STAGE_CODES / BLOCK * BLOCK_BYTES, [&](u32 run, u32 vector) {
            return to + run * STAGE_BLOCKS * BLOCK_BYTES + 16 * vector;
        });
    }
};

#if HAS_WINDOWS
#include "packed_windows.cuh"
#endif

#if USES_TMA

// One thread asks for the left operand's panels. Each place for a stage has a barrier.
struct Left {
    const Arguments &a;
    const int first_row;

    struct Pending {
        DEVICE void land() {}
    };

    static DEVICE u32 barrier(u32 stage) {
        return first_stage() + STAGES * STAGE_BYTES + stage % STAGES * 8;
    }

    DEVICE void prepare() const {
        if (threadIdx.x) return;
        prefetch_map(a.left);
        UNROLL for (int stage = 0; stage < STAGES; stage++) init_barrier(barrier(stage), 1);
        publish_shared_memory();
    }

    DEVICE Pending load(int stage, u32 to) const {
        if (threadIdx.x || stage >= a.stage_count) return {};
        arrive_expecting(barrier(stage), SPLITS * PANEL_BYTES);
        UNROLL for (int set = 0; set < SPLITS; set++)
            copy_box(to + set * PANEL_BYTES, a.left, stage * STAGE_CODES + set * 2 * TURN_CODES,
                     first_row, 0, 0, barrier(stage));
        return {};
    }

    DEVICE void publish() const {}
    DEVICE void await(u32 stage) const { await_phase(barrier(stage), stage / STAGES % 2); }
};

#else

// All threads copy them, along with the weight.
struct Left {
#if HAS_WINDOWS
    const WindowCopier<ROWS, 8 * SPLITS> copier;
    DEVICE Left(const Arguments &a, int first_row) : copier{a, first_row} {}
#else
    const Copier<ROWS, 8 * SPLITS> copier;
    DEVICE Left(const Arguments &a, int first_row)
        : copier{a.left, u32(a.left_bytes), a.left_bytes, first_row, a.rows} {}
#endif
    typedef decltype(copier)::Pending Pending;

    DEVICE void prepare() const {}

    DEVICE Pending load(u32 stage, u32 to) const {
        return copier.copy(stage * SPLITS * 128, [&](u32 row, u32 vector) {
            return to + vector / 8 * PANEL_BYTES + swizzled(row, vector);
        });
    }

    DEVICE void publish() const {
#if WGMMA_ROWS
        publish_shared_memory();
#endif
    }
    DEVICE void await(u32) const {}
};

#endif

struct Tile {
    const Arguments &a;
    // Tiles that share the larger operand are neighbours, so that it crosses device memory once.
    const int slow = divide(blockIdx.x, a.by_neighbours), fast = blockIdx.x - slow * a.neighbours;
    const int first_row = (a.shares_filter ? fast : slow) * ROWS;
    const int first_output = (a.shares_filter ? slow : fast) * OUTPUTS;
    const Left left{a, first_row};
    const Copier<OUTPUTS, CODE_VECTORS> codes{a.codes, u32(a.code_bytes), a.code_bytes,
                                              first_output, a.outputs};
    const ScalingCopier<Scale> scales{a, a.scales, first_output};
    const ScalingCopier<ZeroPoint> zero_points{a, a.zero_points, first_output};

    struct PendingWeight {
        decltype(Tile::codes)::Pending codes;
        decltype(Tile::scales)::Pending scales;
        decltype(Tile::zero_points)::Pending zero_points;

        DEVICE void land() { codes.land(), scales.land(), zero_points.land(); }
    };

    DEVICE PendingWeight load_weight(u32 stage, u32 to) const {
        PendingWeight copies;
        copies.codes = codes.copy(stage * CODE_VECTORS * 16, [&](u32 output, u32 vector) {
            return to + place_of_codes(output, 16 * vector);
        });
        if (!SCALES_LAST) copies.scales = scales.load(stage, to + SCALES_START);
        if (HAS_ZERO_POINTS) copies.zero_points = zero_points.load(stage, to + ZERO_POINTS_START);
        return copies;
    }

    DEVICE Place place(int item) const {
        const int row = first_row + item / 2 * 8 + threadIdx.x % 4 * 2 + item % 2;
        const int vector = (first_output + first_own_output()) / LANES,
                  last = (a.outputs - 1) / LANES;
        return {0, 0, min(row, a.rows - 1), min(vector, last), row < a.rows && vector <= last};
    }
};

// A thread's share of one turn: the same word of four vectors, for each of its outputs.
DEVICE void decode(const Arguments &a, Fragments &weights, u32 stage, u32 set, int turn) {
    constexpr int READ = TURN_CODES * BITS < 128 ? TURN_CODES : 128 / BITS,
                  READS = TURN_CODES / READ;
    typedef typename UnitOf<sizeof(Codes<READ>)>::Type Unit;
    const char *const shared = &shared_at<char>(stage);
    const u32 first = first_own_output(), start = set * 2 * TURN_CODES;
    Unit units[READS][LANES];
    UNROLL for (int i = 0; i < READS; i++) EACH_LANE (l) units[i][l] =
        *(const Unit *)(shared + place_of_codes(first + l,
                                                (start + turn * TURN_CODES + i * READ) * BITS / 8));
    UNROLL for (int vector = 0; vector < 4; vector++) {
        const u32 code = vector * VECTOR_CODES,
                  block = start / BLOCK + (turn * TURN_CODES + code) / BLOCK;
        Scalings<LANES> scalings;
        scalings.load(shared + SCALES_START, shared + ZERO_POINTS_START,
                      (first / SCALE_RUN * STAGE_BLOCKS + block) * SCALE_RUN + first % SCALE_RUN);
        EACH_LANE (l)
            weights[vector / 2][l / 2][vector % 2 * 2 + l % 2] =
                reinterpret<Codes<READ>>(units[code / READ][l])
                    .decoded(a, code % READ / VECTOR_CODES, threadIdx.x % 4, scalings[l]);
    }
    constexpr bool ARE_WHOLE = SCALES_LAST && IS_SAME<ZeroPoint, u8> && !HAS_CODEBOOK;
    UNROLL for (int i = 0; i < 2 * BLOCKS * !ARE_WHOLE; i++) round_operand(weights[i % 2][i / 2]);
}

// Into the first set's, in a fixed order.
DEVICE void join_sets(Sums &sums, u32 set) {
    constexpr int COUNT = BLOCKS * ROWS / 2;
    float *const laid = (float *)shared_memory() + threadIdx.x % SET_THREADS;
    __syncthreads();
    UNROLL for (int i = 0; i < COUNT; i++) if (set) laid[((set - 1) * COUNT + i) * SET_THREADS] =
        sums[i % BLOCKS][i / BLOCKS];
    __syncthreads();
    UNROLL for (int i = 0; i < (SPLITS - 1) * COUNT; i++) if (!set)
        sums[i % BLOCKS][i % COUNT / BLOCKS] += laid[i * SET_THREADS];
}

struct Epilogue {
    static constexpr int ITEMS = ROWS / 4;
    const Tile &tile;
    Fetched fetched[FETCH_AHEAD];
    Scalings<LANES>::Run<Scale> scales;

    DEVICE void start() {
        if (SCALES_LAST) scales.load(tile.a.scales, tile.place(0).vector * LANES);
        UNROLL for (int item = 0; item < FETCH_AHEAD; item++)
            fetch(tile.a, tile.place(item), fetched[item]);
    }

    DEVICE void store(const Sums &sums) {
        Extremes extremes;
        UNROLL for (int item = 0; item < ITEMS; item++) {
            Fetched &own = fetched[item % FETCH_AHEAD];
            float total[LANES];
            EACH_LANE (l) total[l] = sums[l / 2][item / 2 * 4 + l % 2 * 2 + item % 2];
            EACH_LANE (l) total[l] *= SCALES_LAST ? widen(scales[l]) : 1.0f;
            finish<false>(tile.a, tile.place(item), own, total, extremes);
            if (item + FETCH_AHEAD < ITEMS) fetch(tile.a, tile.place(item + FETCH_AHEAD), own);
        }
        publish(tile.a, extremes);
    }
};

// Decoding runs a turn ahead of multiplying. The block meets just after a stage's first turn has
// started, so the tensor cores are busy while it waits and while it asks for a later stage. On
// Turing it asks earlier, since the loads wait in registers and need no room until they land.
extern "C" __global__
__launch_bounds__(THREADS, OCCUPANCY) void packed_product(const __grid_constant__ Arguments a) {
    const Tile tile{a};
    const u32 first = first_stage(), last = first + (STAGES - 1) * STAGE_BYTES, set = own_set();
    tile.left.prepare();
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++)
        tile.load_weight(stage, first + stage * STAGE_BYTES).land();
    await_earlier_kernels();
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) {
        tile.left.load(stage, first + stage * STAGE_BYTES).land();
        commit_copies();
    }
    Epilogue epilogue{tile};
    if (FETCHES_EARLY && !set) epilogue.start();
    await_copies<STAGES - 2>();
    tile.left.publish();
    __syncthreads();

    Sums sums = {};
    settle(sums);
    Fragments even, odd;
    decode(a, even, first, set, 0);
    u32 ready = first, spent = last;
#pragma unroll 1
    for (int stage = 0; stage < a.stage_count; stage++) {
        Tile::PendingWeight weight;
        Left::Pending left;
        const auto load = [&] {
            weight = tile.load_weight(stage + STAGES - 1, spent);
            left = tile.left.load(stage + STAGES - 1, spent);
        };
        if (!HAS_COPY_ASYNC) load();
        tile.left.await(stage);
        multiply(sums, even, ready + set * PANEL_BYTES, 0);
        await_copies<STAGES - 3>();
        tile.left.publish();
        __syncthreads();
        decode(a, odd, ready, set, 1);
        if (HAS_COPY_ASYNC) load();
        commit_copies();
        multiply(sums, odd, ready + set * PANEL_BYTES, 1);
        weight.land(), left.land();
        spent = ready;
        ready = ready == last ? first : ready + STAGE_BYTES;
        decode(a, even, ready, set, 0);
    }
    settle(sums);
    await_copies<0>();
    if (SPLITS > 1) join_sets(sums, set);
    if (set) return;
    if (!FETCHES_EARLY) epilogue.start();
    epilogue.store(sums);
}
