// What the scheduler and the instructions know of a running cluster. Without the attribute for
// clusters, that is one block.
#pragma once

#include "device.h"

#include <array>
#include <deque>

namespace emulator {

constexpr unsigned WARP = 32, WARPGROUP = 4 * WARP;
constexpr unsigned SHARED_BASE = 1024; // so that an offset is not mistaken for an address
constexpr unsigned RANK_SHIFT = 24;    // above it, an address holds 1 + the rank of another block

class Fiber;
struct Thread;
using Collective = void (*)(Thread *first);

struct AsyncCopy {
    char *to;
    std::array<char, 16> data;
    unsigned group;
};

struct Thread {
    enum State { DONE, READY, AT_COLLECTIVE, AT_BARRIER, AT_CLUSTER_BARRIER, AT_PHASE };
    State state = DONE;
    Dim index = {};
    unsigned rank = 0; // of its block
    Fiber *fiber = nullptr;
    Collective collective = nullptr;
    void *operands = nullptr;
    unsigned company = 0; // the threads that meet at its barrier, or 0 for all
    const unsigned char *phase = nullptr;
    unsigned awaited_phase = 0;
    std::vector<AsyncCopy> copies;
    unsigned committed_groups = 0;
    std::deque<WarpgroupProduct> products;
    unsigned committed_products = 0;
};

extern Thread *self;
extern double operations;

// Until every lane of the warp has called it. Then one call of `collective` serves them all.
void join_warp(Collective collective, void *operands);
// The same for `company` neighbouring threads.
void join_threads(unsigned company, Collective collective, void *operands);
// Until the byte at `phase` is no longer `awaited`.
void await_change(const unsigned char *phase, unsigned awaited);

template <class Operands> Operands &operands_of(const Thread &lane) {
    if (lane.state == Thread::DONE) fault("an instruction lacks one of its 32 lanes");
    return *static_cast<Operands *>(lane.operands);
}

// `bytes` of shared memory, aligned to as many. Unless the address names a block, it is `rank`'s.
char *shared_at(unsigned rank, unsigned address, unsigned bytes);

// What a register holds, as four steps along the depth. Wider types leave some of them 0.
std::array<float, 4> unpack(Operand type, unsigned bits);
// The sums of 8-bit integers wrap, and each term is exact in a float.
void accumulate(Operand type, void *sums, unsigned index, float term);

// Ends the oldest copy by TMA, if there is one.
bool land_bulk_copy();

} // namespace emulator
