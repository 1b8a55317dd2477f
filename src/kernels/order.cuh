// What the kernels of src/tactics/order.c share.
#pragma once

// An element and where it lies in its row. No two of a row are equal, so any sort is stable.
struct alignas(sizeof(Key) + sizeof(Index) > 8 ? 16 : 8) Entry {
    Key key;
    Index position;

    DEVICE bool operator<(const Entry &other) const {
        if constexpr (sizeof(Entry) == 8)
            return (u64(key) << 32 | u32(position)) < (u64(other.key) << 32 | u32(other.position));
        else return (key < other.key) | ((key == other.key) & (position < other.position));
    }

    DEVICE Entry in_lane_xor(int flipped) const {
        return {__shfl_xor_sync(~0u, key, flipped), __shfl_xor_sync(~0u, position, flipped)};
    }
};

constexpr Key LAST_KEY = ~Key(0), SIGN_BIT = ~(LAST_KEY >> 1);
constexpr Index LAST_POSITION = Index(~u64(0) >> (65 - 8 * sizeof(Index)));

// An unsigned number that rises with `x`.
template <class T> DEVICE Key key_of(T x) {
    if constexpr (IS_SAME<T, float> || IS_SAME<T, double>) {
        const Key bits = reinterpret<Key>(x);
        return x != x ? LAST_KEY : x < 0 ? ~bits : bits | SIGN_BIT;
    } else return T(-1) < T(0) ? Key(x) ^ SIGN_BIT : Key(x);
}

// Positions past the end of the row come after all others. With no branch here, a thread's loads
// can all be in flight at once.
template <class Element, class A> DEVICE Entry entry_at(const A &a, Index row, Index position) {
    const Index at = row * a.row_stride + min(position, a.length - 1) * a.stride;
    const Key key = key_of(load<Element>(a.input, at, true)) ^ -Key(a.descends);
    return {key | -Key(position >= a.length), position};
}

// A launch leaves sorted runs of `kept` entries, `total` in each row; so the last may be shorter.
// Of the one run that the last launch leaves, positions are enough.
template <class A>
DEVICE void put_in_run(const A &a, Index row, Index run, Index rank, Entry entry) {
    const Index at = run * a.kept + rank;
    if (rank >= a.kept || at >= a.total) return;
    if (a.is_last) ((i64 *)a.output)[row * a.total + at] = entry.position;
    else ((Entry *)a.output)[row * a.total + at] = entry;
}
