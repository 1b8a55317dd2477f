// Hopper's barriers in shared memory, TMA and wgmma. A copy spoils its destination at once, and a
// product reads its operands only when it is awaited, so a stage that is reused early shows.
#include "threads.h"

#include <cstring>

namespace emulator {
namespace {

// ---- Barriers ----

struct Barrier {
    unsigned char phase;
    unsigned arrivals : 12, pending : 12;
    int bytes;
};
static_assert(sizeof(Barrier) == 8);

Barrier &barrier_at(unsigned address) {
    auto &barrier = *reinterpret_cast<Barrier *>(shared_pointer(address, sizeof(Barrier)));
    if (barrier.phase > 1) fault("a barrier is used before it is initialised");
    return barrier;
}

void settle(Barrier &barrier) {
    if (barrier.pending || barrier.bytes) return;
    barrier.pending = barrier.arrivals;
    barrier.phase ^= 1;
}

// ---- TMA ----

using Vector = std::array<char, 16>;

struct BulkCopy {
    unsigned barrier; // these addresses name their block
    std::vector<std::pair<unsigned, Vector>> vectors;
};

std::deque<BulkCopy> bulk_copies;

// Spreads the vectors of rows that are `span` bytes long over the banks.
unsigned swizzled(unsigned address, unsigned span) {
    return address ^ (address >> 7) % (span / 16) * 16;
}

void deliver(Delivery delivery, const std::vector<char> &data, unsigned span) {
    if (data.size() % 16) fault("a copy of %zu bytes is not of whole vectors", data.size());
    for (unsigned i = 0; i < delivery.blocks; i++) {
        unsigned rank = delivery.blocks > 1 ? i : self->rank;
        BulkCopy &copy = bulk_copies.emplace_back();
        copy.barrier = in_block(rank, delivery.barrier);
        for (unsigned at = 0; at < data.size(); at += 16) {
            auto &[to, vector] = copy.vectors.emplace_back();
            to = swizzled(delivery.to + at, span);
            memcpy(vector.data(), &data[at], 16);
            memset(shared_at(rank, to, 16), POISON, 16);
        }
    }
    operations++;
}

const TensorMap &map_at(const void *map, Delivery delivery, unsigned rank, bool gathers_taps) {
    const auto &found = *static_cast<const TensorMap *>(map);
    if (found.rank != rank || found.gathers_taps != gathers_taps)
        fault("the tensor map is of another kind");
    if (uintptr_t(map) % 64 || delivery.to % 128) fault("a map or its destination is misaligned");
    return found;
}

// One row of a box, which starts at `at`.
void append_row(std::vector<char> &data, const TensorMap &map, const int *at) {
    const char *row = map.base;
    bool exists = true;
    for (unsigned axis = 1; axis < map.rank; axis++) {
        exists &= unsigned(at[axis]) < map.sizes[axis];
        row += at[axis] * int64_t(map.strides[axis]);
    }
    if (at[0] * map.strides[0] % 16) fault("a box starts within a vector");
    for (int i = at[0]; i < at[0] + map.box[0]; i++) {
        float element = 0;
        if (exists && unsigned(i) < map.sizes[0])
            memcpy(&element, row + i * map.strides[0], map.strides[0]);
        if (map.rounds_to_tf32) element = to_tf32(element);
        const char *bytes = reinterpret_cast<const char *>(&element);
        data.insert(data.end(), bytes, bytes + map.strides[0]);
    }
}

// ---- wgmma ----

using Line = std::array<float, 32>; // one row of `a` or column of `b`, as `unpack` spaces it

struct Matrix {
    unsigned rank, start, vector_stride, group_stride, span;

    Matrix(unsigned rank, uint64_t descriptor)
        : rank(rank), start((descriptor & 0x3fff) << 4),
          vector_stride((descriptor >> 16 & 0x3fff) << 4),
          group_stride((descriptor >> 32 & 0x3fff) << 4),
          span(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16) {}

    const char *at(unsigned row, unsigned byte, unsigned bytes) const {
        unsigned within = span == 16 ? byte / 16 * vector_stride + byte % 16 : byte;
        unsigned address = start + row / 8 * group_stride + row % 8 * span + within;
        return shared_at(rank, swizzled(address, span), bytes);
    }

    Line line(Operand type, unsigned number, bool is_by_rows) const {
        Line steps = {};
        for (size_t word = 0; word < 8; word++) {
            unsigned short halves[2];
            for (unsigned i = 0; i < 2; i++)
                memcpy(&halves[i],
                       is_by_rows ? at(2 * word + i, 2 * number, 2)
                                  : at(number, 4 * word + 2 * i, 2),
                       2);
            memcpy(&steps[4 * word], unpack(type, halves[0] | unsigned(halves[1]) << 16).data(),
                   16);
        }
        return steps;
    }
};

Line line_in_registers(Thread *group, unsigned row) {
    Line steps = {};
    for (size_t word = 0; word < 8; word++) {
        const WarpgroupProduct &own = group[row / 16 * WARP + row % 8 * 4 + word % 4].products[0];
        unsigned bits = own.a_registers[word / 4 * 2 + row / 8 % 2];
        memcpy(&steps[4 * word], unpack(own.a_type, bits).data(), 16);
    }
    return steps;
}

void finish_oldest_product(Thread *group) {
    const WarpgroupProduct first = group->products[0];
    const Matrix a(group->rank, first.a), b(group->rank, first.b);
    std::vector<Line> rows(64), columns(first.columns);
    for (unsigned i = 0; i < rows.size(); i++)
        rows[i] = first.a ? a.line(first.a_type, i, false) : line_in_registers(group, i);
    for (unsigned i = 0; i < first.columns; i++)
        columns[i] = b.line(first.b_type, i, first.is_by_rows);
    for (unsigned thread = 0; thread < WARPGROUP; thread++) {
        const WarpgroupProduct own = group[thread].products.at(0);
        group[thread].products.pop_front();
        if (own.a != first.a || own.b != first.b) fault("a warpgroup disagrees on an operand");
        if (!own.accumulates) memset(own.sums, 0, own.columns / 2 * sizeof(float));
        for (unsigned i = 0; i < own.columns / 2; i++) {
            const Line &row = rows[thread / WARP * 16 + thread % WARP / 4 + i / 2 % 2 * 8];
            const Line &column = columns[i / 4 * 8 + thread % 4 * 2 + i % 2];
            float term = 0;
            for (unsigned step = 0; step < 32; step++) term += row[step] * column[step];
            accumulate(own.a_type, own.sums, i, term);
        }
    }
    operations += first.columns;
}

void finish_products(Thread *group) {
    unsigned pending_groups = operands_of<unsigned>(*group);
    while (!group->products.empty() &&
           group->committed_products - group->products[0].group > pending_groups)
        finish_oldest_product(group);
}

} // namespace

unsigned in_block(unsigned rank, unsigned address) { return (rank + 1) << RANK_SHIFT | address; }

void init_barrier(unsigned barrier, unsigned arrivals) {
    *reinterpret_cast<Barrier *>(shared_pointer(barrier, 8)) = {0, arrivals, arrivals, 0};
}

void arrive(unsigned address, unsigned expected_bytes) {
    Barrier &barrier = barrier_at(address);
    if (!barrier.pending) fault("a barrier has too many arrivals");
    barrier.bytes += int(expected_bytes);
    barrier.pending--;
    settle(barrier);
}

void await_phase(unsigned barrier, unsigned phase) {
    await_change(&barrier_at(barrier).phase, phase);
}

void send_in_cluster(unsigned address, float x, unsigned barrier_address) {
    memcpy(shared_pointer(address, sizeof x), &x, sizeof x);
    Barrier &barrier = barrier_at(barrier_address);
    barrier.bytes -= sizeof x;
    settle(barrier);
}

bool land_bulk_copy() {
    if (bulk_copies.empty()) return false;
    const BulkCopy &copy = bulk_copies.front();
    Barrier &barrier = barrier_at(copy.barrier);
    for (const auto &[to, vector] : copy.vectors)
        memcpy(shared_at((copy.barrier >> RANK_SHIFT) - 1, to, 16), vector.data(), 16);
    barrier.bytes -= int(16 * copy.vectors.size());
    settle(barrier);
    bulk_copies.pop_front();
    return true;
}

void copy_box(Delivery delivery, const void *opaque, const int *corner, unsigned rank) {
    const TensorMap &map = map_at(opaque, delivery, rank, false);
    std::vector<char> data;
    std::vector<int> at(corner, corner + rank);
    for (unsigned axis = 0; axis < rank;) {
        append_row(data, map, at.data());
        for (axis = 1; axis < rank && ++at[axis] == corner[axis] + map.box[axis]; axis++)
            at[axis] = corner[axis];
    }
    deliver(delivery, data, map.swizzle_bytes);
}

void copy_tap(Delivery delivery, const void *opaque, const int *corner, int across, int down) {
    const TensorMap &map = map_at(opaque, delivery, 4, true);
    std::vector<char> data;
    int at[] = {corner[0], corner[1], corner[2], corner[3]};
    for (unsigned pixel = 0; pixel < map.box[1]; pixel++) {
        const int tap[] = {at[0], at[1] + across, at[2] + down, at[3]};
        append_row(data, map, tap);
        int axis = 1;
        for (; axis < 3; axis++) {
            at[axis] += map.steps[axis];
            if (at[axis] < int(map.sizes[axis]) + map.upper[axis - 1]) break;
            at[axis] = map.lower[axis - 1];
        }
        at[3] += axis == 3;
    }
    deliver(delivery, data, map.swizzle_bytes);
}

void start_product(WarpgroupProduct product) {
    product.group = self->committed_products;
    self->products.push_back(product);
}

void commit_products() { self->committed_products++; }

void await_products(unsigned pending_groups) {
    join_threads(WARPGROUP, finish_products, &pending_groups);
}

} // namespace emulator
