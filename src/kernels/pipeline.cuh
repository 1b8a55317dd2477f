// How the warps of a warp-specialized kernel hand work to one another, for sm_90a.
#pragma once
#include "hopper.cuh"

// Stages of shared memory, each with one barrier that says "full" and one that says "empty".
template <int PITCH> struct Ring {
    u32 first, barriers;
    int count, stage = 0;
    u32 phase = 0;

    DEVICE u32 data() const { return first + stage * PITCH; }
    DEVICE u32 full() const { return barriers + 16 * stage; }
    DEVICE u32 empty() const { return full() + 8; }
    DEVICE void advance() {
        if (++stage == count) stage = 0, phase ^= 1;
    }
    DEVICE void skip(int stages) {
#pragma unroll 1
        for (stage += stages; stage >= count; stage -= count) phase ^= 1;
    }
    DEVICE void await_full() const { await_phase(full(), phase); }
    DEVICE void await_empty() const { await_phase(empty(), phase ^ 1); }
    DEVICE void refill(u32 bytes) const {
        await_empty();
        arrive_expecting(full(), bytes);
    }
};

DEVICE void arrive_as_warp(u32 barrier) {
    if (threadIdx.x % 32 == 0) arrive(barrier);
}

// Ping-pong: COUNT warpgroups start their products in turn, so that each has the tensor cores while
// the others are at other work. Each has a barrier, at which the warps of the one before arrive.
template <int COUNT> struct Turns {
    static constexpr int ARRIVALS = 4;
    const u32 barriers;
    const int own;
    u32 phase = own == 0;

    DEVICE void await() {
        await_phase(barriers + 8 * own, phase);
        phase ^= 1;
    }
    DEVICE void pass_on() const { arrive_as_warp(barriers + 8 * (own + 1 == COUNT ? 0 : own + 1)); }
};
