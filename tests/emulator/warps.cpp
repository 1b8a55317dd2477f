// The instructions that a warp executes together, and asynchronous copies. Such a copy spoils its
// destination at once and lands only when awaited.
#include "threads.h"

#include <cstring>

namespace emulator {
namespace {

struct Shuffle {
    unsigned long long given, taken;
    unsigned source;
};

void shuffle_warp(Thread *warp) {
    for (unsigned lane = 0; lane < WARP; lane++) {
        if (warp[lane].state == Thread::DONE) continue;
        auto &mine = operands_of<Shuffle>(warp[lane]);
        const Thread &source = warp[mine.source];
        mine.taken = source.state == Thread::DONE ? ~0ull : operands_of<Shuffle>(source).given;
    }
}

struct Ballot {
    bool vote;
    unsigned votes;
};

void count_warp_votes(Thread *warp) {
    unsigned votes = 0;
    for (unsigned lane = 0; lane < WARP; lane++)
        votes |= unsigned(operands_of<Ballot>(warp[lane]).vote) << lane;
    for (unsigned lane = 0; lane < WARP; lane++) operands_of<Ballot>(warp[lane]).votes = votes;
}

struct MatrixLoad {
    unsigned *to;
    const char *row;
};

void load_warp_matrices(Thread *warp) {
    for (size_t lane = 0; lane < WARP; lane++)
        for (size_t matrix = 0; matrix < 4; matrix++) {
            const char *row = operands_of<MatrixLoad>(warp[8 * matrix + lane / 4]).row;
            memcpy(operands_of<MatrixLoad>(warp[lane]).to + matrix, row + lane % 4 * 4, 4);
        }
}

void load_transposed_warp_matrices(Thread *warp) {
    for (size_t lane = 0; lane < WARP; lane++) {
        char *to = reinterpret_cast<char *>(operands_of<MatrixLoad>(warp[lane]).to);
        for (size_t half = 0; half < 8; half++) {
            const Thread &source = warp[half / 2 * 8 + lane % 4 * 2 + half % 2];
            memcpy(to + 2 * half, operands_of<MatrixLoad>(source).row + lane / 4 * 2, 2);
        }
    }
}

struct Fragments {
    Operand a_type, b_type;
    void *sum;
    const unsigned *a;
    unsigned b[2];
};

void multiply_warp_fragments(Thread *warp) {
    float a[16][32], b[32][8], product[16][8] = {};
    for (unsigned lane = 0; lane < WARP; lane++) {
        const auto &mine = operands_of<Fragments>(warp[lane]);
        unsigned line = lane / 4, depth = lane % 4 * 4;
        for (unsigned i = 0; i < 4; i++)
            memcpy(&a[line + i % 2 * 8][depth + i / 2 * 16], unpack(mine.a_type, mine.a[i]).data(),
                   16);
        for (unsigned i = 0; i < 2; i++) {
            auto steps = unpack(mine.b_type, mine.b[i]);
            for (unsigned step = 0; step < 4; step++) b[depth + i * 16 + step][line] = steps[step];
        }
    }
    // Wider operands leave zeros at the end of each word's four steps.
    const Operand type = operands_of<Fragments>(warp[0]).a_type;
    const unsigned steps = type == Operand::TF32                           ? 1
                           : type == Operand::F16 || type == Operand::BF16 ? 2
                                                                           : 4;
    for (unsigned word = 0; word < 32; word += 4)
        for (unsigned depth = word; depth < word + steps; depth++)
            for (unsigned row = 0; row < 16; row++)
                for (unsigned column = 0; column < 8; column++)
                    product[row][column] += a[row][depth] * b[depth][column];
    for (unsigned lane = 0; lane < WARP; lane++) {
        const auto &mine = operands_of<Fragments>(warp[lane]);
        for (unsigned i = 0; i < 4; i++)
            accumulate(mine.a_type, mine.sum, i,
                       product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
    }
}

char *shared_vector(unsigned address) { return shared_at(self->rank, address, 16); }

} // namespace

std::array<float, 4> unpack(Operand type, unsigned bits) {
    // The hardware drops the low bits of TF32.
    if (type == Operand::TF32) return {bit_cast<float>(bits & ~0x1fffu)};
    if (type == Operand::F16) return {from_f16(bits & 0xffff), from_f16(bits >> 16)};
    if (type == Operand::BF16) return {from_bf16(bits & 0xffff), from_bf16(bits >> 16)};
    std::array<float, 4> steps = {};
    for (unsigned i = 0; i < 4; i++) steps[i] = from_byte(type, bits >> 8 * i & 0xff);
    return steps;
}

void accumulate(Operand type, void *sums, unsigned index, float term) {
    if (type == Operand::I8 || type == Operand::U8)
        static_cast<unsigned *>(sums)[index] += unsigned(int(term));
    else static_cast<float *>(sums)[index] += term;
}

unsigned long long shuffle(unsigned mask, unsigned long long bits, unsigned source_lane) {
    if (mask != ~0u) fault("only shuffles with a full mask are emulated");
    Shuffle operands = {bits, 0, source_lane % WARP};
    join_warp(shuffle_warp, &operands);
    return operands.taken;
}

unsigned ballot(unsigned mask, bool vote) {
    if (mask != ~0u) fault("only ballots with a full mask are emulated");
    Ballot operands = {vote, 0};
    join_warp(count_warp_votes, &operands);
    return operands.votes;
}

bool any_in_block(bool vote) {
    const Collective share_votes = [](Thread *threads) {
        const Dim size = position.block_size;
        const unsigned count = size.x * size.y * size.z;
        bool any = false;
        for (unsigned i = 0; i < count; i++) any |= operands_of<bool>(threads[i]);
        for (unsigned i = 0; i < count; i++) operands_of<bool>(threads[i]) = any;
    };
    join_threads(0, share_votes, &vote);
    return vote;
}

void copy_async(unsigned to, const void *sixteen_bytes) {
    AsyncCopy copy = {shared_vector(to), {}, self->committed_groups};
    memcpy(copy.data.data(), sixteen_bytes, 16);
    memset(copy.to, POISON, 16);
    self->copies.push_back(copy);
    operations++;
}

void commit_copies() { self->committed_groups++; }

void await_copies(unsigned pending_groups) {
    auto &copies = self->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && self->committed_groups - copy->group > pending_groups; ++copy)
        memcpy(copy->to, copy->data.data(), 16);
    copies.erase(copies.begin(), copy);
}

void load_matrices(unsigned *to, unsigned row, bool transposed) {
    MatrixLoad operands = {to, shared_vector(row)};
    join_warp(transposed ? load_transposed_warp_matrices : load_warp_matrices, &operands);
}

void mma(Operand a_type, Operand b_type, void *sum, const unsigned *a, unsigned b0, unsigned b1) {
    Fragments operands = {a_type, b_type, sum, a, {b0, b1}};
    join_warp(multiply_warp_fragments, &operands);
}

} // namespace emulator
