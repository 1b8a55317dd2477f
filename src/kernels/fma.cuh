// Matrix products in float32 arithmetic, for exact mode and for types that a card's tensor cores
// lack. Sums lie as the tensor cores leave them, so that the same code can take them from there.
#pragma once
#include "copies.cuh"

template <class T> DEVICE float element_of(const uint4 &vector, int i) {
    const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
    if constexpr (IS_HALF<T>) return widen(T{u16(words[i / 2] >> i % 2 * 16)});
    else return __uint_as_float(words[i]);
}

// One vector's depth of a warp's product. `left` and `right` give the shared address of that
// vector in a row or a column of the warp, and `sum` takes a thread's own row and column.
template <class T, int ROWS, int COLUMNS, class Left, class Right, class Sum>
DEVICE void multiply_vectors(Left left, Right right, Sum sum) {
    const int lane = threadIdx.x % 32;
    uint4 rows[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) rows[row] =
        shared_at<uint4>(left(row * 8 + lane / 4));
    UNROLL for (int column = 0; column < COLUMNS; column++) {
        const uint4 other = shared_at<uint4>(right(column / 2 * 8 + lane % 4 * 2 + column % 2));
        UNROLL for (int i = 0; i < int(sizeof other / sizeof(T)); i++) {
            UNROLL for (int row = 0; row < ROWS; row++) sum(row, column) =
                fmaf(element_of<T>(rows[row], i), element_of<T>(other, i), sum(row, column));
        }
    }
}
