// FI__REGIONS. A thread takes some channels of one bin, so a warp reads each pixel as one stretch.
//
// Settings: the types Pixel, Real and Output; POOLING, MOST_CLOSE_SAMPLES and THREADS.
#include "common.cuh"

enum { MEAN_OF_SAMPLES, LARGEST_TERM, LARGEST_PIXEL };
constexpr int TAPS = POOLING == LARGEST_PIXEL ? 1 : 2;

struct Taps {
    Index pixels[2];
    Real weights[2];
};

// One axis of a bin, less the samples that lie further outside the image than another does.
struct Span {
    Real start, length, samples, first;
    Index size;
    int count;

    DEVICE Span(const char *bins, Index bin, Index size_of_axis) : first(0), size(size_of_axis) {
        start = load<Real>(bins, 3 * bin, true);
        length = load<Real>(bins, 3 * bin + 1, true);
        samples = load<Real>(bins, 3 * bin + 2, true);
        const Real spacing = length / samples;
        Real most = MOST_CLOSE_SAMPLES;
        if (length > 0 && spacing >= Real(0.5)) {
            first = minimum(maximum(floor((-2 - start) / spacing - Real(0.5)), first), samples - 1);
            most = (size + 3) / spacing + 3;
        }
        count = samples - first >= 1 ? int(minimum(samples - first, most)) : 0;
    }

    DEVICE Taps taps(int sample) const {
        Real at = start + (first + sample + Real(0.5)) * length / samples;
        if (!(at >= -1 && at <= size)) return {};
        if (POOLING == LARGEST_PIXEL) at += Real(0.5);
        at = minimum(maximum(at, Real(0)), Real(size - 1));
        const Index low = minimum(Index(at), size - 1);
        return {{low, minimum(low + 1, size - 1)}, {1 - (at - low), at - low}};
    }
};

extern "C" __global__ __launch_bounds__(THREADS) void regions(const __grid_constant__ Arguments a) {
    const Index item = Index(blockIdx.x) * THREADS + threadIdx.x;
    if (item >= a.items) return;
    const Index bin = item / a.vectors, vector = item % a.vectors;
    const Index row = bin / a.columns_in_a_box, box = row / a.rows_in_a_box;
    await_earlier_kernels();
    const Span down(a.rows, row, a.height);
    const Span across(a.columns, box * a.columns_in_a_box + bin % a.columns_in_a_box, a.width);
    const Index image = position(load<i32>(a.images, box, true), a.batch);

    Real totals[LANES] = {};
    bool is_first = true;
    for (int i = 0; i < down.count; i++) {
        const Taps y = down.taps(i);
        for (int j = 0; j < across.count; j++) {
            const Taps x = across.taps(j);
            UNROLL for (int tap = 0; tap < TAPS * TAPS; tap++) {
                const Real weight = TAPS == 1 ? 1 : y.weights[tap / 2] * x.weights[tap % 2];
                const Index pixel =
                    (image * a.height + y.pixels[tap / 2]) * a.width + x.pixels[tap % 2];
                const auto values = load_lanes<Pixel>(
                    a.pixels, (pixel * a.vectors + vector) * LANES, weight != 0, LANES);
                EACH_LANE (l) {
                    const Real term = weight * values[l];
                    if (POOLING == MEAN_OF_SAMPLES) totals[l] += term;
                    else totals[l] = is_first ? term : maximum(totals[l], term);
                }
                is_first = false;
            }
        }
    }
    const Real divisor =
        POOLING == MEAN_OF_SAMPLES && !is_first ? down.samples * across.samples : 1;
    EACH_LANE (l) store<Output>(a.output, item * LANES + l, true, totals[l] / divisor);
}
