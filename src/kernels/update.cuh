// Stores that join a value to what is there, atomically, for types of 4 and 8 bytes.
#pragma once

enum class Update { ADD, MUL, MIN, MAX };

template <Update HOW, class T> DEVICE T updated(T old, T value) {
    return HOW == Update::MUL   ? old * value
           : HOW == Update::MIN ? minimum(old, value)
                                : maximum(old, value);
}

template <Update HOW, class Bits, class T> DEVICE void update_bits(Bits *to, T value) {
    for (Bits seen = *(volatile Bits *)to, expected;;) {
        const Bits wanted = reinterpret<Bits>(updated<HOW>(reinterpret<T>(seen), value));
        // Most updates of a crowded minimum or maximum change nothing, and need not queue.
        if (wanted == seen) return;
        seen = atomicCAS(to, expected = seen, wanted);
        if (seen == expected) return;
    }
}

template <class T, Update HOW, class Value>
DEVICE void update(char *base, Index at, bool is_wanted, Value value) {
    if (!is_wanted) return;
    if constexpr (HOW == Update::ADD && IS_SAME<T, i64>) atomicAdd((u64 *)base + at, u64(value));
    else if constexpr (HOW == Update::ADD) atomicAdd((T *)base + at, T(value));
    else if constexpr (sizeof(T) == 8) update_bits<HOW>((u64 *)base + at, T(value));
    else update_bits<HOW>((u32 *)base + at, T(value));
}
