// Flash attention as FlashAttention-3 schedules it, for sm_90a.
//
// The kernel is persistent and warp-specialized. One warpgroup, the producer, copies queries, keys
// and values into a ring for each, and gives most of its registers to the others. Those take 64
// queries each. They start their products in turn, so the tensor cores serve one while the others
// take their softmax; and each adds one step's values during the softmax of the next.
//
// Settings: QUERY_STAGES, and STAGES of keys and of values.
#include "attention_panels.cuh"
#include "pipeline.cuh"

// A warp stages its results where its queries were.
typedef Panels<VALUE_TILES * 4 * sizeof(Output), 8> ResultPanels;

constexpr int GROUPS = WARPS / 4;
constexpr int PRODUCER_REGISTERS = GROUPS == 2 || HAS_RANGES ? 56 : 32;
constexpr int CONSUMER_REGISTERS = GROUPS == 2 ? 224 : HAS_RANGES ? 152 : 160;
constexpr int QUERY_PITCH =
    KeyPanels::PITCH > ResultPanels::PITCH ? KeyPanels::PITCH : ResultPanels::PITCH;
constexpr int QUERY_BYTES = QUERIES * QUERY_PITCH, KEY_BYTES = KEYS * KeyPanels::PITCH,
              VALUE_BYTES = KEYS * ValuePanels::PITCH;
// Where each part of shared memory starts. The queries come first.
constexpr int KEYS_AT = QUERY_STAGES * QUERY_BYTES, VALUES_AT = KEYS_AT + STAGES * KEY_BYTES;
constexpr int BARRIERS_AT = VALUES_AT + STAGES * VALUE_BYTES;
constexpr int TURNS_AT = BARRIERS_AT + 16 * (QUERY_STAGES + 2 * STAGES);
constexpr int SIGHTS_AT = TURNS_AT + 8 * GROUPS;

typedef Block<KeyPanels, ValuePanels> OwnBlock;

struct Pipeline {
    const u32 shared = aligned_shared_memory();
    Ring<QUERY_BYTES> queries{shared, shared + BARRIERS_AT, QUERY_STAGES};
    Ring<KEY_BYTES> keys{shared + KEYS_AT, queries.barriers + 16 * QUERY_STAGES, STAGES};
    Ring<VALUE_BYTES> values{shared + VALUES_AT, keys.barriers + 16 * STAGES, STAGES};

    // It comes with the queries, and so their barrier has one more arrival.
    DEVICE Sight &sight() const {
        return shared_at<Sight>(shared + SIGHTS_AT + queries.stage * sizeof(Sight));
    }

    DEVICE void init_barriers() const {
        const int at = BARRIERS_AT + 8 * threadIdx.x;
        const int fillers = COPIERS + (HAS_RANGES && threadIdx.x < 2 * QUERY_STAGES);
        if (at < SIGHTS_AT)
            init_barrier(shared + at, at >= TURNS_AT    ? Turns<GROUPS>::ARRIVALS
                                      : threadIdx.x % 2 ? WARPS
                                                        : fillers);
    }
};

// Heads are taken in sections whose keys fit in L2. Within one, the last queries come first, since
// they may have the most keys to attend to.
DEVICE Tile numbered_tile(const Arguments &a, int number) {
    const int first_head = divide(divide(number, a.by_tiles), a.by_section) * a.section;
    const int within = number - first_head * a.tiles;
    const bool is_last = first_head + a.section > a.heads;
    const int tile = divide(within, is_last ? a.by_last_section : a.by_section);
    return {first_head + within - tile * min(a.section, a.heads - first_head),
            (a.tiles - 1 - tile) * QUERIES};
}

// Every other round runs backwards, which evens out tiles that get shorter and shorter.
template <class Role> DEVICE void take_own_tiles(const Arguments &a, Role role) {
#pragma unroll 1
    for (int round = 0, place = blockIdx.x; round + place < a.heads * a.tiles;
         round += gridDim.x, place = gridDim.x - 1 - place)
        role.take(OwnBlock{a, numbered_tile(a, round + place)});
}

struct Producer : Pipeline {
    template <int PITCH, class Copy> static DEVICE void fill(Ring<PITCH> &ring, Copy copy) {
        ring.await_empty();
        copy(ring.data());
        arrive_after_copies(ring.full());
        ring.advance();
    }

    DEVICE void copy_queries(const OwnBlock &block) {
        fill(queries, [&](u32 to) {
            block.copy_queries(to);
            if (HAS_RANGES && threadIdx.x == THREADS) sight() = block.sight, arrive(queries.full());
        });
    }

    // In the order in which they are needed: the values lag a step behind.
    DEVICE void take(OwnBlock block) {
        if constexpr (HAS_RANGES) block.keep_to(find_sight(block.a, block.tile));
#pragma unroll 1
        for (int first = 0; first < block.end + KEYS; first += KEYS) {
            if (first < block.end) fill(keys, [&](u32 to) { block.keys.copy_next(to); });
            if (first) fill(values, [&](u32 to) { block.values.copy_next(to); });
            else copy_queries(block);
        }
    }
};

struct Consumer : Pipeline {
    Turns<GROUPS> turns;

    DEVICE Consumer(int group) : turns{shared + TURNS_AT, group} {}

    template <int PITCH> static DEVICE void hand_back(Ring<PITCH> &ring) {
        arrive_as_warp(ring.empty());
        ring.advance();
    }

    DEVICE void start_scoring(Scores &scores) {
        keys.await_full();
        publish_shared_memory();
        turns.await();
        begin_products();
        score_keys(scores, panel_at(queries.data() + turns.own * 64 * PANEL_BYTES),
                   panel_at(keys.data()));
    }

    // The shuffle tells the compiler that a warp agrees on it.
    static DEVICE bool has_queries(const OwnBlock &block) {
        return __shfl_sync(~0u, block.first_query + block.warp_row, 0) < block.a.queries;
    }

    DEVICE void add_last_values(Totals &totals, const Weights &weights) {
        values.await_full();
        publish_shared_memory();
        begin_products();
        add_values(totals, weights, panel_at(values.data()), true);
        await_products<0>();
        pin(totals);
        hand_back(values);
    }

    DEVICE void take(OwnBlock block) {
        block.load_ranges();
        queries.await_full();
        if constexpr (HAS_RANGES) block.keep_to(sight());
        block.fetch_masks(0);
        const bool is_wanted = has_queries(block);
        Scores scores;
        Totals totals;
        Softmax softmax;
        Weights weights;
        const auto weigh = [&](int first) {
            pin(scores);
            hand_back(keys);
            if (is_wanted) block.weigh(scores, softmax, first);
            pin(scores);
        };

        start_scoring(scores);
        turns.pass_on();
        await_products<0>();
        weigh(0);
        carry_over(weights, scores, totals, softmax);
#pragma unroll 1
        for (int first = KEYS; first < block.end; first += KEYS) {
            values.await_full();
            start_scoring(scores);
            add_values(totals, weights, panel_at(values.data()), true);
            turns.pass_on();
            await_products<1>();
            weigh(first);
            await_products<0>();
            hand_back(values);
            carry_over(weights, scores, totals, softmax);
        }
        add_last_values(totals, weights);
        if (is_wanted) block.store<ResultPanels>(totals, softmax, &shared_at<char>(queries.data()));
        synchronize_warp();
        hand_back(queries);
    }
};

extern "C" __global__
__launch_bounds__(THREADS + COPIERS,
                  1) void attention_pingpong(const __grid_constant__ Arguments a) {
    Pipeline().init_barriers();
    __syncthreads();
    await_earlier_kernels();
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (group == GROUPS) {
        give_up_registers<PRODUCER_REGISTERS>();
        take_own_tiles(a, Producer());
        commit_copies();
        await_copies<0>();
    } else {
        take_registers<CONSUMER_REGISTERS>();
        take_own_tiles(a, Consumer(group));
    }
}
