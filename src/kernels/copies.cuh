// Copies of 16-byte vectors from device memory to shared memory.
//
// With cp.async they are under way once started. Turing has none, so there they wait in registers,
// up to COUNT at a time, until `land` stores them. Either way `await_copies` and a barrier follow.
#pragma once
#include "common.cuh"

constexpr bool HAS_COPY_ASYNC = __CUDA_ARCH__ >= 800;

template <class T> DEVICE T &shared_at(u32 address) {
    return *(T *)(shared_memory() + (address - shared_address(shared_memory())));
}

// `bytes` is 16 or, for zeros, 0. With MAY_BE_SHORT it may lie between, and zeros fill the rest.
// With FETCHES_LINES, L2 gets the rest of each line for later copies. They are numbered from 0, in
// loops that unroll.
template <int COUNT, bool MAY_BE_SHORT, bool FETCHES_LINES = false> struct Copies {
#if __CUDA_ARCH__ >= 800
    template <bool REUSED>
    DEVICE void start(int, u32 to, const char *from, int bytes, bool is_wanted) {
        constexpr Caching CACHING = REUSED ? IN_L1 : FETCHES_LINES ? LINE_IN_L2 : IN_L2;
        copy_async<CACHING, MAY_BE_SHORT>(to, from, bytes, is_wanted);
    }

    DEVICE void land() {}
#else
    uint4 vectors[COUNT];
    u32 places[COUNT];
    int lengths[COUNT];
    bool are_held[COUNT] = {};

    template <bool REUSED>
    DEVICE void start(int number, u32 to, const char *from, int bytes, bool is_wanted) {
        const int i = number % COUNT;
        land(i);
        vectors[i] = FETCHES_LINES && !REUSED && !MAY_BE_SHORT
                         ? load_streamed((const uint4 *)from, is_wanted && bytes)
                         : load_leading(from, is_wanted ? bytes : 0);
        places[i] = to, lengths[i] = bytes, are_held[i] = is_wanted;
    }

    static DEVICE u32 leading(u32 word, int bytes) {
        return !MAY_BE_SHORT || bytes >= 4 ? word : word & (1u << 8 * max(bytes, 0)) - 1;
    }

    DEVICE void land(int i) {
        if (are_held[i])
            shared_at<uint4>(places[i]) = {
                leading(vectors[i].x, lengths[i]), leading(vectors[i].y, lengths[i] - 4),
                leading(vectors[i].z, lengths[i] - 8), leading(vectors[i].w, lengths[i] - 12)};
    }

    DEVICE void land() { UNROLL for (int i = 0; i < COUNT; i++) land(i); }
#endif
};
