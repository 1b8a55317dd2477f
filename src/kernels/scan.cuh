// Running sums down the middle axis of [rows, length, width]. A team of threads walks down one
// chunk of the length, a tile at a time, and its members take neighbouring steps so that accesses
// coalesce. With several chunks, a first launch (ONLY_TOTALS) adds up each, and in the second a
// team starts from the totals before its own. The order of additions is fixed.
//
// With a width of 1 (IS_CONTIGUOUS), a step is a vector along the length. Otherwise it is one
// element of the length, and lanes and threadIdx.x lie across the width.
//
// With MULTIPLIES, read "product" for "sum".

constexpr int COLUMNS = IS_CONTIGUOUS ? 1 : LANES; // the separate sums of a thread

template <class T> DEVICE T join(T a, T b) { return MULTIPLIES ? a * b : a + b; }

template <class T, int COUNT> struct Sums {
    T items[COUNT];

    DEVICE Sums() { UNROLL for (int i = 0; i < COUNT; i++) items[i] = MULTIPLIES ? 1 : 0; }
    DEVICE T operator[](int i) const { return items[i]; }
    DEVICE T add(int i, T term) { return items[i] = join(items[i], term); }
};

// Turns each member's `total` into the team's, and adds those of earlier members to `before`.
template <class T, int COUNT>
DEVICE void scan_team(Sums<T, COUNT> &total, Sums<T, COUNT> &before, int members) {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    T *exchange = (T *)shared_memory(), other[COUNT];
    for (int distance = blockDim.x; distance < int(blockDim.x) * members; distance *= 2) {
        if (distance < 32) {
            UNROLL for (int i = 0; i < COUNT; i++) other[i] =
                __shfl_xor_sync(~0u, total[i], distance);
        } else {
            UNROLL for (int i = 0; i < COUNT; i++) exchange[i * THREADS + thread] = total[i];
            __syncthreads();
            UNROLL for (int i = 0; i < COUNT; i++) other[i] =
                exchange[i * THREADS + (thread ^ distance)];
            __syncthreads();
        }
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (thread & distance) before.add(i, other[i]);
            total.add(i, other[i]);
        }
    }
}

// The lanes from `first` up to `end` of the vector at element `at`.
struct Stretch {
    Index at;
    int first, end;

    DEVICE bool has(int l) const { return l >= first && l < end; }
    DEVICE bool is_whole() const { return first <= 0 && end >= LANES && !(at & (LANES - 1)); }

    DEVICE Packed<Input> load_from(const char *base) const {
        if (is_whole()) return load_lanes<Input>(base, at, true, LANES);
        Packed<Input> packed = {};
        EACH_LANE (l) {
            if (has(l)) packed.set(l, ((const Input *)base)[at + l]);
            else if (MULTIPLIES) packed.set(l, narrow<Input>(1));
        }
        return packed;
    }

    template <class Lane> DEVICE void store_to(char *base, Lane value_in) const {
        if (is_whole()) store_lanes<Output>(base, at, true, LANES, value_in);
        else
            EACH_LANE (l) store<Output>(base, at + l, has(l), value_in(l));
    }
};

extern "C" __global__ __launch_bounds__(THREADS) void scan(const __grid_constant__ Arguments a) {
    const int member = threadIdx.y & (a.members - 1);
    const Index team = (Index(blockIdx.x) * blockDim.y + threadIdx.y) / a.members;
    const Index column = (team % a.strips * blockDim.x + threadIdx.x) * COLUMNS;
    const Index chunk = team / a.strips % a.chunks, row = team / a.strips / a.chunks;
    // Spare threads have no columns, but must still reach the barriers.
    const int columns = row < a.rows ? int(min(a.width - column, Index(COLUMNS))) : 0;
    const Index start = row * a.length * a.width + column;
    const auto stretch_at = [&](Index step) -> Stretch {
        step += chunk * a.chunk_steps;
        if (!IS_CONTIGUOUS) return {start + step * a.width, 0, step < a.length ? columns : 0};
        // Vectors stay aligned wherever the row starts.
        const Index along = step * LANES - (start & (LANES - 1));
        const Index left = columns ? max(a.length - along, Index(0)) : 0;
        return {start + along, along < 0 ? int(-along) : 0, int(min(left, Index(LANES)))};
    };
    const Index first_total = row * a.chunks * a.width + column;
    Sums<Carry, COLUMNS> carry;
    await_earlier_kernels();

    if (!ONLY_TOTALS && a.chunks > 1) {
        for (Index earlier = member; earlier < chunk; earlier += a.members)
            UNROLL for (int c = 0; c < COLUMNS; c++) carry.add(
                c, load<Carry>(a.totals, first_total + earlier * a.width + c, c < columns));
        Sums<Carry, COLUMNS> unused;
        scan_team(carry, unused, a.members);
    }

    for (Index step = member; step < a.chunk_steps; step += DEPTH * a.members) {
        Packed<Input> loaded[DEPTH];
        UNROLL for (int d = 0; d < DEPTH; d++) loaded[d] =
            stretch_at(step + d * a.members).load_from(a.input);
        Sums<Sum, DEPTH * COLUMNS> total, before;
        UNROLL for (int d = 0; d < DEPTH; d++) {
            EACH_LANE (l) total.add(d * COLUMNS + l % COLUMNS, loaded[d][l]);
        }
        scan_team(total, before, a.members);
        UNROLL for (int d = 0; d < DEPTH; d++) {
            Carry result[LANES];
            EACH_LANE (l) {
                const Sum running = before.add(d * COLUMNS + l % COLUMNS, loaded[d][l]);
                result[l] = join<Carry>(carry[l % COLUMNS], running);
            }
            if (!ONLY_TOTALS)
                stretch_at(step + d * a.members).store_to(a.output, [&](int l) {
                    return result[l];
                });
            UNROLL for (int c = 0; c < COLUMNS; c++) carry.add(c, total[d * COLUMNS + c]);
        }
    }

    if (!ONLY_TOTALS || member) return;
    UNROLL for (int c = 0; c < COLUMNS; c++)
        store<Carry>(a.output, first_total + chunk * a.width + c, c < columns, carry[c]);
}
