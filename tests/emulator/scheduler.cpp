// Runs a grid, one thread at a time, in an order that is legal but unkind. Blocks run last to
// first. Each warp runs all the way to the next barrier before another begins, and the order of
// warps and lanes turns round at each barrier and block. An asynchronous copy spoils its
// destination at once and lands only when awaited.
#include "device.h"
#include "fiber.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>

namespace emulator {

Position position;

namespace {

constexpr unsigned WARP = 32;
constexpr unsigned SHARED_BASE = 1024; // so that an offset is not mistaken for an address

struct Thread;
using Collective = void (*)(Thread *warp);

struct AsyncCopy {
    char *to;
    std::array<char, 16> data;
    unsigned group;
};

struct Thread {
    enum { DONE, READY, AT_BARRIER, AT_COLLECTIVE } state = DONE;
    Dim index = {};
    Fiber *fiber = nullptr;
    Collective collective = nullptr;
    void *operands = nullptr;
    std::vector<AsyncCopy> copies;
    unsigned committed_groups = 0;
};

const Launch *launch;
char *shared;
std::array<Thread, 1024> threads;
Thread *self;
std::deque<Fiber> fibers;
std::vector<Fiber *> spare_fibers;
double operations;

// ---- Scheduling ----

void run_thread() {
    launch->module->call(launch->kernel, launch->arguments);
    commit_copies();
    await_copies(0);
    self->state = Thread::DONE;
}

// A thread has a fiber only while it is unfinished: a kernel with no barrier reuses one hot stack.
void step(Thread &thread) {
    if (!thread.fiber) {
        if (spare_fibers.empty()) spare_fibers.push_back(&fibers.emplace_back(run_thread));
        thread.fiber = spare_fibers.back();
        spare_fibers.pop_back();
    }
    self = &thread;
    position.thread = thread.index;
    thread.fiber->resume();
    operations++;
    if (thread.state != Thread::DONE) return;
    spare_fibers.push_back(thread.fiber);
    thread.fiber = nullptr;
}

void run_warp_to_barrier(Thread *warp, bool backwards) {
    for (;;) {
        Collective collective = nullptr;
        for (unsigned i = 0; i < WARP; i++) {
            Thread &lane = warp[backwards ? WARP - 1 - i : i];
            if (lane.state == Thread::READY) step(lane);
            if (lane.state == Thread::AT_COLLECTIVE) collective = lane.collective;
        }
        if (!collective) return;
        for (Thread *lane = warp; lane < warp + WARP; lane++) {
            if (lane->state == Thread::DONE) continue;
            if (lane->state != Thread::AT_COLLECTIVE || lane->collective != collective)
                fault("a warp diverges at an instruction that needs all of its lanes");
            lane->state = Thread::READY;
        }
        collective(warp);
    }
}

void run_block(unsigned thread_count, bool backwards) {
    unsigned warps = (thread_count + WARP - 1) / WARP;
    memset(shared, POISON, launch->shared_bytes);
    for (unsigned i = 0; i < thread_count; i++) threads[i].state = Thread::READY;
    for (bool waiting = true; waiting; backwards = !backwards) {
        for (size_t i = 0; i < warps; i++)
            run_warp_to_barrier(&threads[WARP * (backwards ? warps - 1 - i : i)], backwards);
        waiting = false;
        for (unsigned i = 0; i < thread_count; i++) {
            if (threads[i].state != Thread::AT_BARRIER) continue;
            threads[i].state = Thread::READY;
            waiting = true;
        }
    }
}

Dim unflatten(size_t index, Dim size) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y),
            unsigned(index / size.x / size.y)};
}

// ---- Instructions that a warp executes together ----

void join_warp(Collective collective, void *operands) {
    self->state = Thread::AT_COLLECTIVE;
    self->collective = collective;
    self->operands = operands;
    Fiber::yield();
}

template <class Operands> Operands &operands_of(const Thread &lane) {
    if (lane.state == Thread::DONE) fault("an instruction lacks one of its 32 lanes");
    return *static_cast<Operands *>(lane.operands);
}

char *shared_vector(unsigned address) {
    size_t offset = address - SHARED_BASE;
    if (offset + 16 > launch->shared_bytes)
        fault("shared offset %d overruns %u bytes", int(offset), launch->shared_bytes);
    if (offset % 16) fault("shared offset %zu is misaligned", offset);
    return shared + offset;
}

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
    Operand type;
    float *sum;
    const unsigned *a;
    unsigned b[2];
};

// A register is two steps along the depth. TF32 fills one, and the hardware drops its low bits.
std::array<float, 2> unpack(Operand type, unsigned bits) {
    if (type == Operand::TF32) return {bit_cast<float>(bits & ~0x1fffu), 0};
    auto widen = type == Operand::F16 ? from_f16 : from_bf16;
    return {widen(bits & 0xffff), widen(bits >> 16)};
}

void multiply_warp_fragments(Thread *warp) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (unsigned lane = 0; lane < WARP; lane++) {
        const auto &mine = operands_of<Fragments>(warp[lane]);
        unsigned line = lane / 4, depth = lane % 4 * 2;
        for (unsigned i = 0; i < 4; i++)
            memcpy(&a[line + i % 2 * 8][depth + i / 2 * 8], unpack(mine.type, mine.a[i]).data(), 8);
        for (unsigned i = 0; i < 2; i++) {
            auto [low, high] = unpack(mine.type, mine.b[i]);
            b[depth + i * 8][line] = low;
            b[depth + i * 8 + 1][line] = high;
        }
    }
    for (unsigned row = 0; row < 16; row++)
        for (unsigned depth = 0; depth < 16; depth++)
            for (unsigned column = 0; column < 8; column++)
                product[row][column] += a[row][depth] * b[depth][column];
    for (unsigned lane = 0; lane < WARP; lane++)
        for (unsigned i = 0; i < 4; i++)
            operands_of<Fragments>(warp[lane]).sum[i] +=
                product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

} // namespace

double run(const Launch &next) {
    Dim grid = next.grid, block = next.block;
    unsigned thread_count = block.x * block.y * block.z;
    size_t block_count = size_t(grid.x) * grid.y * grid.z;
    void *memory = nullptr;
    if (posix_memalign(&memory, 128, next.shared_bytes)) fault("no memory for a block");
    __sanitizer_set_death_callback(print_running_thread);
    launch = &next;
    shared = static_cast<char *>(memory);
    operations = 0;
    position = {{}, {}, block, grid};
    for (unsigned i = 0; i < thread_count; i++) threads[i].index = unflatten(i, block);
    for (size_t i = block_count; i-- > 0;) {
        position.block = unflatten(i, grid);
        run_block(thread_count, i % 2);
    }
    free(memory);
    launch = nullptr;
    size_t waves = (block_count + MULTIPROCESSORS - 1) / MULTIPROCESSORS;
    return 20e3 + 400 * double(waves) * operations / double(block_count);
}

void print_running_thread() {
    if (!launch) return;
    auto [thread, block, block_size, grid_size] = position;
    fprintf(stderr, "emulator: in %s, thread %u,%u,%u of %ux%ux%u, block %u,%u,%u of %ux%ux%u\n",
            launch->name, thread.x, thread.y, thread.z, block_size.x, block_size.y, block_size.z,
            block.x, block.y, block.z, grid_size.x, grid_size.y, grid_size.z);
}

void sync_threads() {
    self->state = Thread::AT_BARRIER;
    Fiber::yield();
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

char *shared_memory() {
    // The allocator would make one byte out of none.
    return launch->shared_bytes ? shared : shared - 1;
}

unsigned shared_address(const void *pointer) {
    return SHARED_BASE + unsigned(uintptr_t(pointer) - uintptr_t(shared));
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

void mma(Operand type, float *sum, const unsigned *a, unsigned b0, unsigned b1) {
    Fragments operands = {type, sum, a, {b0, b1}};
    join_warp(multiply_warp_fragments, &operands);
}

} // namespace emulator
