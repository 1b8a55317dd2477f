/* Expressions that the operator families share. They know nothing of ONNX nodes. */
#ifndef FI__EXPRESSIONS_H
#define FI__EXPRESSIONS_H

#include "graph/graph.h"

/* ---- Sizes ---- */

static inline fi__size fi__size_clamp(fi__size size, fi__size low, fi__size high) {
    return fi__size_min(fi__size_max(size, low), high);
}
/* A fi__size_call whose bounds follow from those of its arguments. These are never negative, and as
   either grows, the result only rises or only falls. */
FI__LIB fi__size fi__monotone_call(fi__size_function *function, fi__size a, fi__size b);

/* ---- Arithmetic ---- */

#define FI__TURN 6.283185307179586476925 /* in radians */

static inline fi__value fi__abs(fi__graph *g, fi__value x) { return fi__unary(g, FI__ABS, x); }
static inline fi__value fi__neg(fi__graph *g, fi__value x) { return fi__unary(g, FI__NEG, x); }
static inline fi__value fi__exp(fi__graph *g, fi__value x) { return fi__unary(g, FI__EXP, x); }
static inline fi__value fi__log1p(fi__graph *g, fi__value x) { return fi__unary(g, FI__LOG1P, x); }
static inline fi__value fi__sqrt(fi__graph *g, fi__value x) { return fi__unary(g, FI__SQRT, x); }
static inline fi__value fi__with_scalar(fi__graph *g, fi__op op, fi__value x, double value) {
    return fi__binary(g, op, x, fi__scalar(g, x->type, value));
}
static inline fi__value fi__plus(fi__graph *g, fi__value x, double term) {
    return term == 0 ? x : fi__with_scalar(g, FI__ADD, x, term);
}
static inline fi__value fi__times(fi__graph *g, fi__value x, double factor) {
    return factor == 1 ? x : fi__with_scalar(g, FI__MUL, x, factor);
}
static inline fi__value fi__over(fi__graph *g, fi__value x, double divisor) {
    return divisor == 1 ? x : fi__with_scalar(g, FI__DIV, x, divisor);
}
static inline fi__value fi__clamp(fi__graph *g, fi__value x, double low, double high) {
    return fi__with_scalar(g, FI__MIN, fi__with_scalar(g, FI__MAX, x, low), high);
}
static inline fi__value fi__reciprocal(fi__graph *g, fi__value x) {
    return fi__div(g, fi__scalar(g, x->type, 1), x);
}
static inline fi__value fi__is_below(fi__graph *g, fi__value x, double value) {
    return fi__with_scalar(g, FI__LESS, x, value);
}
static inline fi__value fi__is_above(fi__graph *g, fi__value x, double value) {
    return fi__binary(g, FI__LESS, fi__scalar(g, x->type, value), x);
}
static inline fi__value fi__is_equal(fi__graph *g, fi__value x, double value) {
    return fi__with_scalar(g, FI__EQUAL, x, value);
}
static inline fi__value fi__is_nan(fi__graph *g, fi__value x) {
    return fi__unary(g, FI__NOT, fi__binary(g, FI__EQUAL, x, x));
}
/* Whether `low` <= x <= `high`. */
static inline fi__value fi__lies_within(fi__graph *g, fi__value x, double low, double high) {
    return fi__binary(g, FI__EQUAL, x, fi__clamp(g, x, low, high));
}
static inline fi__value fi__zero_unless(fi__graph *g, fi__value condition, fi__value x) {
    return fi__where(g, condition, x, fi__scalar(g, x->type, 0));
}
static inline fi__value fi__masked_fill(fi__graph *g, fi__value x, fi__value mask, double value) {
    return fi__where(g, mask, fi__scalar(g, x->type, value), x);
}
static inline fi__value fi__full(fi__graph *g, fi_type type, const fi__shape *shape, double value) {
    return fi__broadcast(g, fi__scalar(g, type, value), shape);
}

/* The same with sizes, which reach kernels as arguments where they vary. */
static inline fi__value fi__with_size(fi__graph *g, fi__op op, fi__value x, fi__size size) {
    return fi__binary(g, op, x, fi__size_value(g, x->type, size));
}
static inline fi__value fi__plus_size(fi__graph *g, fi__value x, fi__size term) {
    return fi__surely_is(term, 0) ? x : fi__with_size(g, FI__ADD, x, term);
}
static inline fi__value fi__minus_size(fi__graph *g, fi__value x, fi__size term) {
    return fi__plus_size(g, x, fi__size_times(term, -1));
}
static inline fi__value fi__times_size(fi__graph *g, fi__value x, fi__size factor) {
    return fi__surely_is(factor, 1) ? x : fi__with_size(g, FI__MUL, x, factor);
}
static inline fi__value fi__over_size(fi__graph *g, fi__value x, fi__size divisor) {
    return fi__surely_is(divisor, 1) ? x : fi__with_size(g, FI__DIV, x, divisor);
}
static inline fi__value fi__is_below_size(fi__graph *g, fi__value x, fi__size size) {
    return fi__with_size(g, FI__LESS, x, size);
}
/* To the coordinates of an axis of `size`, from 0 to size - 1. */
static inline fi__value fi__clamp_to_axis(fi__graph *g, fi__value x, fi__size size) {
    return fi__with_size(g, FI__MIN, fi__with_scalar(g, FI__MAX, x, 0), fi__size_plus(size, -1));
}
static inline fi__value fi__lies_on_axis(fi__graph *g, fi__value x, fi__size size) {
    return fi__binary(g, FI__EQUAL, x, fi__clamp_to_axis(g, x, size));
}

/* And with a size that holds the bits of a double; see fi__size_call. */
static inline fi__size fi__fixed_real(double real) { return fi__fixed(fi__bits_of(real)); }
static inline bool fi__surely_is_real(fi__size bits, double real) {
    return fi__surely_is(bits, fi__bits_of(real));
}
FI__LIB fi__size fi__ratio(fi__size a, fi__size b); /* a / b, of two integers */
/* As a scalar, cast to `type`. */
FI__LIB fi__value fi__real_value(fi__graph *g, fi_type type, fi__size bits);
static inline fi__value fi__with_real(fi__graph *g, fi__op op, fi__value x, fi__size bits) {
    return fi__binary(g, op, x, fi__real_value(g, x->type, bits));
}
static inline fi__value fi__plus_real(fi__graph *g, fi__value x, fi__size term) {
    return fi__surely_is_real(term, 0) ? x : fi__with_real(g, FI__ADD, x, term);
}
static inline fi__value fi__times_real(fi__graph *g, fi__value x, fi__size factor) {
    return fi__surely_is_real(factor, 1) ? x : fi__with_real(g, FI__MUL, x, factor);
}
static inline fi__value fi__over_real(fi__graph *g, fi__value x, fi__size divisor) {
    return fi__surely_is_real(divisor, 1) ? x : fi__with_real(g, FI__DIV, x, divisor);
}

/* `x` in a type fit for statistics: halves as float32, and integers as float64. */
FI__LIB fi__value fi__widened(fi__graph *g, fi__value x);
/* Uses POW only where products and square roots will not do. */
FI__LIB fi__value fi__power(fi__graph *g, fi__value x, double exponent);

/* ---- Reductions. `axes` has a bit for each. ---- */

static inline unsigned fi__axes_from(int first, int rank) { return (1u << rank) - (1u << first); }
static inline fi__value fi__sum_over(fi__graph *g, fi__value x, unsigned axes) {
    return fi__reduce(g, FI__ADD, x, axes);
}
FI__LIB fi__value fi__mean_over(fi__graph *g, fi__value x, unsigned axes);
FI__LIB fi__value fi__lp_norm(fi__graph *g, fi__value x, unsigned axes, double p);
/* Reduces the first `count` axes, and drops them. */
FI__LIB fi__value fi__reduce_leading(fi__graph *g, fi__op op, fi__value x, int count);

/* ---- Views ---- */

FI__LIB fi__value fi__drop_axes(fi__graph *g, fi__value x, unsigned axes);
/* With a new axis at `axis`, of `size` or else of 1. */
FI__LIB fi__shape fi__with_axis(fi__job *job, const fi__shape *shape, int axis, fi__size size);
FI__LIB fi__value fi__with_unit_axis(fi__graph *g, fi__value x, int axis);
FI__LIB fi__value fi__flipped(fi__graph *g, fi__value x, int axis);
FI__LIB fi__value fi__swap_last_axes(fi__graph *g, fi__value x);
/* The other axes keep their order. */
FI__LIB fi__value fi__move_axis(fi__graph *g, fi__value x, int from, int to);
/* Makes each axis counts[axis] times as long, by repeating each element or else the whole axis. */
FI__LIB fi__value fi__repeat(fi__graph *g, fi__value x, const fi__size *counts, bool each_element);

/* ---- Indices ---- */

/* The cheaper of int32 and int64 that leaves room for sums of a few numbers up to `limit`. */
static inline fi_type fi__index_type(fi__size limit) {
    return fi__most(limit) < 1 << 28 ? FI_I32 : FI_I64;
}
/* 0, 1, 2... along `axis` of a tensor of `rank` axes. */
FI__LIB fi__value fi__iota_along(fi__graph *g, fi_type type, fi__size count, int axis, int rank);
/* Whole slices of `x` along `axis`, one for each of `positions`. */
FI__LIB fi__value fi__slices_at(fi__graph *g, fi__value x, fi__value positions, int axis);
/* `x` with each of `updates` applied at its row-major position. */
FI__LIB fi__value fi__scatter_flat(fi__graph *g, fi__op op, fi__value x, fi__value positions,
                                   fi__value updates);
/* `index` for a gather in which it may not count from the end: the run fails if it is negative. */
FI__LIB fi__value fi__unsigned_index(fi__graph *g, fi__value index);
/* `index` as it is, but the run fails unless 0 <= index < `count`. Nothing counts from the end. */
FI__LIB fi__value fi__index_below(fi__graph *g, fi__value index, fi__size count);

/* ---- Boxes, as [batch, box, 4] ---- */

/* The first two numbers of each box, or the last two. */
static inline fi__value fi__box_half(fi__graph *g, fi__value boxes, int half) {
    return fi__fixed_slice(g, boxes, 2, 2 * (int64_t)half, 2);
}
/* From any two opposite corners, the low one and then the high one. */
FI__LIB fi__value fi__ordered_corners(fi__graph *g, fi__value boxes);
FI__LIB fi__value fi__corners_around(fi__graph *g, fi__value centres, fi__value sizes);

#endif
