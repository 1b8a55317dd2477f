#include "import/operators/expressions.h"

#include <float.h>
#include <math.h>

/* ---- Sizes ---- */

fi__size fi__monotone_call(fi__size_function *function, fi__size a, fi__size b) {
    fi__size arguments[] = {a, b};
    int64_t least = INT64_MAX, most = INT64_MIN;
    for (int corner = 0; corner < 4; corner++) {
        int64_t ends[2];
        for (int i = 0; i < 2; i++)
            ends[i] =
                corner >> i & 1 ? fi__most(arguments[i]) : FI__MAX(fi__least(arguments[i]), 0);
        int64_t result = function(ends);
        least = FI__MIN(least, result);
        most = FI__MAX(most, result);
    }
    if (least == most) return fi__fixed(least);
    fi__size result = fi__size_call(function, arguments, 2);
    /* Bounds far wider than a bucket would only keep fi__bounded from finding better ones. */
    bool are_useful = most / 16 <= least;
    return are_useful ? fi__size_clamp(result, fi__fixed(least), fi__fixed(most)) : result;
}

/* ---- Arithmetic ---- */

static int64_t fi__ratio_bits(const int64_t *terms) {
    return fi__bits_of((double)terms[0] / (double)terms[1]);
}

fi__size fi__ratio(fi__size a, fi__size b) {
    const fi__size terms[] = {a, b};
    return fi__size_call(fi__ratio_bits, terms, FI__COUNT(terms));
}

fi__value fi__real_value(fi__graph *g, fi_type type, fi__size bits) {
    return fi__formula_value(g, type, fi__convert_bits(bits, FI_F64, type));
}

fi__value fi__widened(fi__graph *g, fi__value x) {
    return fi__cast(g, x, x->type == FI_F32 || fi__is_half(x->type) ? FI_F32 : FI_F64);
}

fi__value fi__power(fi__graph *g, fi__value x, double exponent) {
    if (exponent == 1) return x;
    if (exponent == 2) return fi__mul(g, x, x);
    if (exponent == 3) return fi__mul(g, fi__mul(g, x, x), x);
    if (exponent == 0.5) return fi__sqrt(g, x);
    if (exponent == -0.5 || exponent == -1) return fi__reciprocal(g, fi__power(g, x, -exponent));
    return fi__with_scalar(g, FI__POW, x, exponent);
}

/* ---- Reductions ---- */

fi__value fi__mean_over(fi__graph *g, fi__value x, unsigned axes) {
    fi__size count = fi__fixed(1);
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (axes >> axis & 1) count = fi__size_mul(count, fi__dim(x, axis));
    /* The mean of nothing is 0, as in ONNX Runtime. PyTorch's export of an empty bag needs that. */
    return fi__over_size(g, fi__sum_over(g, x, axes), fi__size_max(count, fi__fixed(1)));
}

/* What to divide `x` by, so that sums of its p-th powers neither overflow nor vanish. It is 1 for
   numbers of ordinary size, whose results then lose nothing. */
static fi__value fi__safe_scale(fi__graph *g, fi__value x, unsigned axes, double p) {
    /* The other half of the exponent's range is room for the sum. */
    double edge = exp2((x->type == FI_F64 ? DBL_MIN_EXP : FLT_MIN_EXP) / (2 * p));
    fi__value peak = fi__reduce(g, FI__MAX, fi__abs(g, x), axes);
    /* Near 0 for a peak near either end of the range. A peak of 0 or infinity is no scale. */
    fi__value margin = fi__binary(g, FI__MIN, peak, fi__reciprocal(g, peak));
    fi__value is_extreme = fi__is_below(g, margin, edge);
    is_extreme = fi__binary(g, FI__AND, is_extreme, fi__is_above(g, margin, 0));
    return fi__where(g, is_extreme, peak, fi__scalar(g, x->type, 1));
}

fi__value fi__lp_norm(fi__graph *g, fi__value x, unsigned axes, double p) {
    fi__value magnitude = p == 2 ? x : fi__abs(g, x);
    /* Squares leave the range only past 1e19, which is not worth another pass over `x`. */
    if (p <= 2) return fi__power(g, fi__sum_over(g, fi__power(g, magnitude, p), axes), 1 / p);
    fi__value scale = fi__safe_scale(g, x, axes, p);
    fi__value sum = fi__sum_over(g, fi__power(g, fi__div(g, magnitude, scale), p), axes);
    return fi__mul(g, fi__power(g, sum, 1 / p), scale);
}

fi__value fi__reduce_leading(fi__graph *g, fi__op op, fi__value x, int count) {
    unsigned axes = fi__axes_from(0, count);
    return fi__drop_axes(g, fi__reduce(g, op, x, axes), axes);
}

/* ---- Views ---- */

fi__value fi__drop_axes(fi__graph *g, fi__value x, unsigned axes) {
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (!(axes >> axis & 1)) shape.dims[shape.rank++] = fi__dim(x, axis);
    return fi__reshape(g, x, &shape);
}

fi__shape fi__with_axis(fi__job *job, const fi__shape *shape, int axis, fi__size size) {
    fi__shape larger = FI__ZERO;
    for (int i = 0; i <= shape->rank; i++)
        fi__append_dim(job, &larger, i == axis ? size : shape->dims[i - (i > axis)]);
    return larger;
}

fi__value fi__with_unit_axis(fi__graph *g, fi__value x, int axis) {
    fi__shape shape = fi__with_axis(g->job, &x->shape, axis, fi__fixed(1));
    return fi__reshape(g, x, &shape);
}

fi__value fi__flipped(fi__graph *g, fi__value x, int axis) {
    return fi__slice(g, x, axis, fi__size_plus(fi__dim(x, axis), -1), fi__dim(x, axis), -1);
}

fi__value fi__swap_last_axes(fi__graph *g, fi__value x) {
    return fi__swap_axes(g, x, fi__rank(x) - 2, fi__rank(x) - 1);
}

fi__value fi__move_axis(fi__graph *g, fi__value x, int from, int to) {
    int order[FI_MAX_RANK];
    for (int axis = 0, other = 0; axis < FI_MAX_RANK; axis++) {
        other += other == from;
        order[axis] = axis == to ? from : other++;
    }
    return fi__transpose(g, x, order);
}

fi__value fi__repeat(fi__graph *g, fi__value x, const fi__size *counts, bool each_element) {
    fi__size now[FI_MAX_RANK] = {FI__ZERO}, later[FI_MAX_RANK] = {FI__ZERO};
    int room = FI__MAX(FI_MAX_RANK - fi__rank(x), 1); /* each repeated axis takes one more */
    for (int axis = 0; axis < fi__rank(x); axis++) {
        room -= !fi__guard_is(counts[axis], 1);
        now[axis] = room < 0 ? fi__fixed(1) : counts[axis];
        later[axis] = room < 0 ? counts[axis] : fi__fixed(1);
    }
    if (room < 0) return fi__repeat(g, fi__repeat(g, x, now, each_element), later, each_element);
    fi__shape split = FI__ZERO, merged = x->shape;
    fi__view_rule rule = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        bool is_repeated = !fi__guard_is(counts[axis], 1);
        if (is_repeated && !each_element) fi__append_dim(g->job, &split, counts[axis]);
        fi__append_dim(g->job, &split, fi__dim(x, axis));
        rule.source[split.rank - 1] = axis;
        rule.step[split.rank - 1] = 1;
        if (is_repeated && each_element) fi__append_dim(g->job, &split, counts[axis]);
        merged.dims[axis] = fi__size_mul(fi__dim(x, axis), counts[axis]);
    }
    return fi__reshape(g, fi__view(g, x, &split, &rule), &merged);
}

/* ---- Indices ---- */

fi__value fi__iota_along(fi__graph *g, fi_type type, fi__size count, int axis, int rank) {
    return fi__along(g, fi__iota(g, type, count), axis, rank);
}

fi__value fi__slices_at(fi__graph *g, fi__value x, fi__value positions, int axis) {
    return fi__gather(g, x, fi__along(g, positions, axis, fi__rank(x)), axis);
}

fi__value fi__scatter_flat(fi__graph *g, fi__op op, fi__value x, fi__value positions,
                           fi__value updates) {
    fi__value rows = fi__along(g, positions, 0, 2), column = fi__along(g, updates, 0, 2);
    return fi__reshape(g, fi__scatter(g, op, fi__along(g, x, 0, 2), rows, column), &x->shape);
}

fi__value fi__unsigned_index(fi__graph *g, fi__value index) {
    fi__value at = fi__cast(g, index, FI_I64);
    return fi__masked_fill(g, at, fi__is_below(g, at, 0), (double)FI__NEGATIVE_INDEX);
}

fi__value fi__index_below(fi__graph *g, fi__value index, fi__size count) {
    fi__value at = fi__unsigned_index(g, fi__rank(index) ? index : fi__along(g, index, 0, 1));
    fi__value range = fi__iota_along(g, index->type, count, 0, fi__rank(at));
    return fi__reshape(g, fi__gather(g, range, at, 0), &index->shape);
}

/* ---- Boxes ---- */

fi__value fi__ordered_corners(fi__graph *g, fi__value boxes) {
    fi__value a = fi__box_half(g, boxes, 0), b = fi__box_half(g, boxes, 1);
    fi__value corners[] = {fi__binary(g, FI__MIN, a, b), fi__binary(g, FI__MAX, a, b)};
    return fi__concat(g, corners, 2, 2);
}

fi__value fi__corners_around(fi__graph *g, fi__value centres, fi__value sizes) {
    fi__value half = fi__times(g, sizes, 0.5);
    fi__value corners[] = {fi__sub(g, centres, half), fi__add(g, centres, half)};
    return fi__concat(g, corners, 2, 2);
}
