// A row of flash decoding: where its operands are, and which keys it sees.
#pragma once
#include "decode_softmax.cuh"

#if !ADDS_MASK
typedef bool MaskElement;
#endif

// What a row's masks say of a key.
struct Masks {
    float bias;
    MaskValue mask;
};

struct Row {
    const Arguments &a;
    const int row_in_block;
    const int tile = divide(blockIdx.x, a.by_splits), split = blockIdx.x - tile * a.splits;
    const int group = divide(tile, a.by_tiles);
    const int in_group = (tile - group * a.tiles) * ROWS + row_in_block;
    // A spare row sees no keys and stores nothing, but must still reach the barriers.
    const bool is_real = row_in_block < ROWS && in_group < GROUP * a.queries;
    const int head = group * GROUP + in_group % GROUP, query = is_real ? in_group / GROUP : 0;

    DEVICE i64 first_weight() const { return i64(head * a.queries + query) * a.keys; }
};

// The same for all the rows of a block.
struct Cache : Row {
    const char *const keys = settled(MATRIX(key)), *const values = settled(MATRIX(value));
    const i64 key_stride = KEY_STRIDE ? KEY_STRIDE : a.key_stride;
    const i64 value_stride = VALUE_STRIDE ? VALUE_STRIDE : a.value_stride;
};

// Addresses are ready before the wait, so that loads follow it at once.
struct Operands : Cache {
    const char *const asked = settled(QueryPart::start_in(ROW(query)));
    const char *const biases =
        HAS_BIAS ? settled(BIAS_IS_SPLIT ? MATRIX(bias) : ROW(bias)) : nullptr;
    const char *const masks =
        HAS_MASK ? settled(MASK_IS_SPLIT ? MATRIX(mask) : ROW(mask)) : nullptr;
    const RowInputs inputs{a, head, query};
#if HAS_UPDATED
    const char *const updated_at = settled(MATRIX(updated));
    DEVICE int updated() const { return *(const int *)updated_at; }
#else
    DEVICE int updated() const { return a.keys; }
#endif

    DEVICE KeyRange find_range() const {
        KeyRange range = inputs.key_range();
        if ((BIAS_IS_SPLIT || MASK_IS_SPLIT) && a.ends_at_diagonal)
            range.end = min(range.end, query + a.diagonal + 1);
        if (!is_real) range.end = 0;
        return range;
    }

    template <class T, bool IS_SPLIT> DEVICE auto
    mask_at(const char *row, i64 stride, i64 key_stride, int key, bool is_wanted) const {
        if (IS_SPLIT && key - query > a.diagonal) row += stride;
        return load<T>(row + key * key_stride, 0, is_wanted);
    }

    DEVICE Masks masks_at(int key, bool is_wanted) const {
        return {mask_at<Bias, BIAS_IS_SPLIT>(biases, a.bias_stride, a.bias_key_stride, key,
                                             HAS_BIAS && is_wanted),
                mask_at<MaskElement, MASK_IS_SPLIT>(masks, a.mask_stride, a.mask_key_stride, key,
                                                    HAS_MASK && is_wanted)};
    }

    // In the model's own order and units, so that a finite mask swallows the product as it does
    // there.
    DEVICE float score_of(float product, Masks at) const {
        if (HAS_MASK && !ADDS_MASK && at.mask == FILLS_WHERE)
            return FILLS_LAST ? a.fill : saturated(a, a.fill + at.bias);
        return plus_mask(a, saturated(a, scaled<false>(a, product) + at.bias), at.mask);
    }

    DEVICE void keep_score(int key, float score) const {
        if (STORES_WEIGHTS) ((float *)a.scores)[first_weight() + key] = score;
    }
};
