// Runs a grid, one thread at a time, in an order that is legal but unkind. Clusters run last to
// first. Each warp runs all the way to the next barrier before another begins, and the order of
// warps and lanes turns round at each barrier and cluster. A copy by TMA lands only once no thread
// can go on without it.
#include "fiber.h"
#include "threads.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace emulator {

Position position;
Thread *self;
double operations;

namespace {

struct Block {
    Dim index = {};
    char *shared = nullptr;
    std::vector<Thread> threads; // in whole warps

    bool has_ended() const {
        return std::all_of(threads.begin(), threads.end(),
                           [](const Thread &thread) { return thread.state == Thread::DONE; });
    }
};

const Launch *launch;
std::vector<Block> blocks;
std::deque<Fiber> fibers;
std::vector<Fiber *> spare_fibers;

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
    position.block = blocks[thread.rank].index;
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

// Lets `count` threads go on if all that have not returned are at such a barrier.
bool release_together(Thread *first, size_t count, unsigned company) {
    const Thread *waiting = nullptr;
    for (const Thread *thread = first; thread < first + count; thread++) {
        if (thread->state == Thread::DONE && !company) continue;
        if (thread->state != Thread::AT_BARRIER || thread->company != company) return false;
        waiting = thread;
    }
    if (!waiting) return false;
    if (waiting->collective) waiting->collective(first);
    for (Thread *thread = first; thread < first + count; thread++)
        if (thread->state != Thread::DONE) thread->state = Thread::READY;
    return true;
}

bool release_in_block(std::vector<Thread> &threads) {
    bool released = false;
    for (size_t at = 0; at < threads.size(); at++) {
        Thread &thread = threads[at];
        if (thread.state == Thread::AT_PHASE && *thread.phase != thread.awaited_phase)
            thread.state = Thread::READY, released = true;
        unsigned company = thread.company;
        if (thread.state == Thread::AT_BARRIER && company && at % company == 0 &&
            at + company <= threads.size())
            released |= release_together(&thread, company, company);
    }
    return release_together(threads.data(), threads.size(), 0) || released;
}

bool release_cluster() {
    std::vector<Thread *> waiting;
    for (Block &block : blocks)
        for (Thread &thread : block.threads) {
            if (thread.state == Thread::AT_CLUSTER_BARRIER) waiting.push_back(&thread);
            else if (thread.state != Thread::DONE) return false;
        }
    for (Thread *thread : waiting) thread->state = Thread::READY;
    return !waiting.empty();
}

bool release_some() {
    do {
        bool released = false;
        for (Block &block : blocks) released |= release_in_block(block.threads);
        if (released || release_cluster()) return true;
    } while (land_bulk_copy());
    return false;
}

void run_cluster(unsigned thread_count, bool backwards) {
    for (Block &block : blocks) {
        memset(block.shared, POISON, launch->shared_bytes);
        for (unsigned i = 0; i < thread_count; i++) block.threads[i].state = Thread::READY;
    }
    size_t each = blocks[0].threads.size() / WARP, warps = each * blocks.size();
    do {
        for (size_t i = 0; i < warps; i++) {
            size_t warp = backwards ? warps - 1 - i : i;
            run_warp_to_barrier(&blocks[warp / each].threads[warp % each * WARP], backwards);
        }
        backwards = !backwards;
    } while (release_some());
    for (const Block &block : blocks)
        if (!block.has_ended()) fault("threads wait for what will never come");
}

Dim unflatten(size_t index, Dim size) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y),
            unsigned(index / size.x / size.y)};
}

void wait(Thread::State state, Collective collective = nullptr, void *operands = nullptr) {
    self->state = state;
    self->collective = collective;
    self->operands = operands;
    Fiber::yield();
}

void make_blocks(unsigned thread_count) {
    blocks.resize(launch->cluster);
    for (unsigned rank = 0; rank < launch->cluster; rank++) {
        Block &block = blocks[rank];
        void *memory = nullptr;
        if (posix_memalign(&memory, 128, launch->shared_bytes)) fault("no memory for a block");
        block.shared = static_cast<char *>(memory);
        block.threads.resize(size_t(thread_count + WARP - 1) / WARP * WARP);
        for (unsigned i = 0; i < thread_count; i++) {
            block.threads[i].index = unflatten(i, launch->block);
            block.threads[i].rank = rank;
        }
    }
}

} // namespace

double run(const Launch &next) {
    Dim grid = next.grid, block = next.block;
    unsigned thread_count = block.x * block.y * block.z;
    size_t block_count = size_t(grid.x) * grid.y * grid.z;
    __sanitizer_set_death_callback(print_running_thread);
    launch = &next;
    operations = 0;
    position = {{}, {}, block, grid};
    make_blocks(thread_count);
    for (size_t i = block_count / next.cluster; i-- > 0;) {
        for (unsigned rank = 0; rank < next.cluster; rank++)
            blocks[rank].index = unflatten(i * next.cluster + rank, grid);
        run_cluster(thread_count, i % 2);
    }
    for (const Block &each : blocks) free(each.shared);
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

void join_warp(Collective collective, void *operands) {
    wait(Thread::AT_COLLECTIVE, collective, operands);
}

void join_threads(unsigned company, Collective collective, void *operands) {
    self->company = company;
    wait(Thread::AT_BARRIER, collective, operands);
}

void sync_threads(unsigned first_threads) { join_threads(first_threads, nullptr, nullptr); }
void sync_cluster() { wait(Thread::AT_CLUSTER_BARRIER); }

void await_change(const unsigned char *phase, unsigned awaited) {
    if (*phase != awaited) return;
    self->phase = phase;
    self->awaited_phase = awaited;
    wait(Thread::AT_PHASE);
}

char *shared_at(unsigned rank, unsigned address, unsigned bytes) {
    if (address >> RANK_SHIFT) {
        rank = (address >> RANK_SHIFT) - 1;
        if (rank >= blocks.size() || blocks[rank].has_ended())
            fault("block %u of the cluster has ended, or does not exist", rank);
    }
    size_t offset = address % (1u << RANK_SHIFT) - SHARED_BASE;
    if (offset + bytes > launch->shared_bytes)
        fault("shared offset %d overruns %u bytes", int(offset), launch->shared_bytes);
    if (offset % bytes) fault("shared offset %zu is misaligned", offset);
    return blocks[rank].shared + offset;
}

char *shared_memory() {
    // The allocator would make one byte out of none.
    return blocks[self->rank].shared - !launch->shared_bytes;
}

unsigned shared_address(const void *pointer) {
    return SHARED_BASE + unsigned(uintptr_t(pointer) - uintptr_t(blocks[self->rank].shared));
}

char *shared_pointer(unsigned address, unsigned bytes) {
    return shared_at(self->rank, address, bytes);
}

} // namespace emulator
