// All steps of a recurrent layer. A block follows one sequence in one direction, with a thread for
// each sum. The weights stay in the cache from step to step, and the state in shared memory.
//
// Settings: the types Input, Weight and Output; GATES, UNITS and THREADS; and HAS_CODES if the
// weights are bytes, with a scale and a zero point for each sum.
#include "common.cuh"

constexpr int WIDTH = GATES * UNITS, VECTORS = (UNITS + LANES - 1) / LANES;

struct alignas(16) Exchange {
    float hidden[VECTORS * LANES], inputs[WIDTH], sums[WIDTH];

    DEVICE float total(int gate) const {
        return inputs[gate * UNITS + threadIdx.x] + sums[gate * UNITS + threadIdx.x];
    }

    DEVICE void update_unit(float &own, float &memory) const {
        if constexpr (GATES == 4) {
            memory = sigmoid(total(2)) * memory + sigmoid(total(0)) * tanhf(total(3));
            own = sigmoid(total(1)) * tanhf(memory);
        } else if constexpr (GATES == 3) {
            const int last = (GATES - 1) * UNITS + threadIdx.x;
            const float fresh = tanhf(inputs[last] + sigmoid(total(1)) * sums[last]);
            own = fresh + sigmoid(total(0)) * (own - fresh);
        } else {
            own = tanhf(total(0));
        }
    }
};

// A float whose low byte is a code exceeds this by that code. A conversion would be much slower.
constexpr u32 CODE_CARRIER = 0x4b000000;

DEVICE float steps_of(float weight, u32) { return weight; }
DEVICE float steps_of(u8 code, u32 zero) {
    return __uint_as_float(CODE_CARRIER | code) - __uint_as_float(CODE_CARRIER | zero);
}

extern "C" __global__
__launch_bounds__(THREADS) void recurrence(const __grid_constant__ Arguments a) {
    Exchange &exchange = *(Exchange *)shared_memory();
    const int thread = threadIdx.x, direction = blockIdx.x % a.directions;
    const bool has_sum = thread < WIDTH, has_unit = thread < UNITS;
    const auto at = [&](Index row, int width) {
        return (row * gridDim.x + blockIdx.x) * width + thread;
    };
    await_earlier_kernels();
    const Index length = min(load<i64>(a.lengths, blockIdx.x / a.directions, true), a.steps);
    const float bias = load<float>(a.bias, direction * WIDTH + thread, has_sum);
#if HAS_CODES
    const float scale = load<float>(a.scales, direction * WIDTH + thread, has_sum);
    const u32 zero = load<u8>(a.zero_points, direction * WIDTH + thread, has_sum);
#else
    const float scale = 1;
    const u32 zero = 0;
#endif
    float own = load<float>(a.first_state, at(0, UNITS), has_unit);
    float memory = load<float>(a.first_state, at(1, UNITS), has_unit);
    if (thread < VECTORS * LANES) exchange.hidden[thread] = own;

    for (Index count = 0; count < length; count++) {
        const Index step = direction || a.is_reversed ? length - 1 - count : count;
        const float input = load<Input>(a.inputs, at(step, WIDTH), has_sum);
        __syncthreads();
        if (has_sum) {
            const char *weights =
                a.weights + (direction * VECTORS * WIDTH + thread) * sizeof(Packed<Weight>);
            float sum = 0;
#pragma unroll 8
            for (int vector = 0; vector < VECTORS; vector++) {
                const auto row = load_lanes<Weight>(weights, vector * WIDTH * LANES, true, LANES);
                EACH_LANE (l) sum += steps_of(row[l], zero) * exchange.hidden[vector * LANES + l];
            }
            exchange.inputs[thread] = input;
            exchange.sums[thread] = sum * scale + bias;
        }
        __syncthreads();
        if (!has_unit) continue;
        exchange.update_unit(own, memory);
        exchange.hidden[thread] = own;
        store<Output>(a.output, at(step, UNITS), true, own);
    }
    for (Index step = max(length, Index(0)); step < a.steps; step++)
        store<Output>(a.output, at(step, UNITS), has_unit, 0.0f);
    store<Output>(a.output, at(a.steps, UNITS), has_unit, own);
    store<Output>(a.output, at(a.steps + 1, UNITS), has_unit, memory);
}
