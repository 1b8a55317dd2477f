/* Reductions, and the operators that are built on a maximum: ArgMax, Softmax and their like. */
#include "import/operators/operator.h"

#include <math.h>

/* ---- Reduce... ---- */

typedef enum fi__statistic {
    FI__STATISTIC_SUM,
    FI__STATISTIC_PRODUCT,
    FI__STATISTIC_MIN,
    FI__STATISTIC_MAX,
    FI__STATISTIC_SUM_SQUARE,
    FI__STATISTIC_L1,
    FI__STATISTIC_L2,
    FI__STATISTIC_MEAN,
    FI__STATISTIC_LOG_SUM,
    FI__STATISTIC_LOG_SUM_EXP
} fi__statistic;

static fi__value fi__log_sum_exp(fi__graph *g, fi__value x, unsigned axes) {
    fi__value peak = fi__reduce(g, FI__MAX, x, axes);
    /* Subtracting an infinite peak from itself would give NaN. */
    fi__value is_finite = fi__is_below(g, fi__abs(g, peak), INFINITY);
    peak = fi__where(g, is_finite, peak, fi__scalar(g, x->type, 0));
    fi__value sum = fi__sum_over(g, fi__exp(g, fi__sub(g, x, peak)), axes);
    return fi__add(g, fi__unary(g, FI__LOG, sum), peak);
}

/* The result may be of a wider type than `x`. */
static fi__value fi__statistic_of(fi__graph *g, fi__statistic statistic, fi__value x,
                                  unsigned axes) {
    fi__value exact = fi__is_half(x->type) ? fi__widened(g, x) : x;
    switch (statistic) {
    case FI__STATISTIC_SUM: return fi__sum_over(g, x, axes);
    case FI__STATISTIC_PRODUCT: return fi__reduce(g, FI__MUL, x, axes);
    case FI__STATISTIC_MIN: return fi__reduce(g, FI__MIN, x, axes);
    case FI__STATISTIC_MAX: return fi__reduce(g, FI__MAX, x, axes);
    case FI__STATISTIC_SUM_SQUARE: return fi__sum_over(g, fi__power(g, exact, 2), axes);
    case FI__STATISTIC_L1: return fi__lp_norm(g, x, axes, 1);
    case FI__STATISTIC_L2: return fi__lp_norm(g, fi__widened(g, x), axes, 2);
    case FI__STATISTIC_MEAN: return fi__mean_over(g, fi__widened(g, x), axes);
    case FI__STATISTIC_LOG_SUM:
        return fi__unary(g, FI__LOG, fi__sum_over(g, fi__widened(g, x), axes));
    default: return fi__log_sum_exp(g, fi__widened(g, x), axes);
    }
}

static fi__value fi__apply_keepdims(fi__graph *g, const fi__onnx_call *call, fi__value y,
                                    unsigned axes) {
    return fi__int_attribute(call, "keepdims", 1) ? y : fi__drop_axes(g, y, axes);
}

static fi__value fi__import_reduce(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__integers listed = fi__known_integers(call, 1, "axes");
    unsigned axes =
        fi__int_attribute(call, "noop_with_empty_axes", 0) ? 0 : fi__axes_from(0, fi__rank(x));
    /* As in PyTorch, a scalar answers to axes 0 and -1. */
    if (listed.count) axes = fi__axis_mask(call, listed, FI__MAX(fi__rank(x), 1));
    fi__value y = fi__statistic_of(g, (fi__statistic)call->variant, x, axes);
    return fi__apply_keepdims(g, call, fi__cast(g, y, x->type), axes);
}

/* ---- Cumulative sums and products, which are prefix scans ---- */

static fi__value fi__import_running_total(fi__graph *g, const fi__onnx_call *call) {
    fi__op op = (fi__op)call->variant;
    fi__value x = call->in[0];
    int axis = fi__resolve_axis(call, fi__known_number(call, 1, FI_I64).integer, fi__rank(x));
    bool is_reversed = fi__int_attribute(call, "reverse", 0) != 0;
    int64_t shift = fi__int_attribute(call, "exclusive", 0);
    fi__value y = fi__scan(g, op, is_reversed ? fi__flipped(g, x, axis) : x, axis);
    y = fi__pad_axis(g, y, axis, fi__fixed(shift), fi__fixed(-shift), op == FI__MUL ? 1 : 0);
    return is_reversed ? fi__flipped(g, y, axis) : y;
}

/* ---- Positions of extremes ---- */

/* Where along `axis` the MIN or MAX of `x` first or last occurs. NaN counts as the extreme. */
static fi__value fi__extreme_position(fi__graph *g, fi__op op, fi__value x, int axis, bool last) {
    fi__size size = fi__dim(x, axis);
    fi__value is_extreme = fi__binary(g, FI__EQUAL, x, fi__reduce(g, op, x, 1u << axis));
    if (fi__is_float(x->type)) is_extreme = fi__binary(g, FI__OR, is_extreme, fi__is_nan(g, x));
    fi__value at = fi__iota_along(g, fi__index_type(size), size, axis, fi__rank(x));
    fi__value far_end = fi__size_value(g, at->type, last ? fi__fixed(0) : fi__size_plus(size, -1));
    return fi__reduce(g, last ? FI__MAX : FI__MIN, fi__where(g, is_extreme, at, far_end),
                      1u << axis);
}

static fi__value fi__import_arg_extreme(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int axis = fi__axis_attribute(call, 0, FI__MAX(fi__rank(x), 1));
    if (!fi__rank(x)) return fi__scalar(g, FI_I64, 0);
    FI__REQUIRE(call, fi__guard_above(fi__dim(x, axis), 0), "axis %d is empty", axis);
    fi__value at = fi__extreme_position(g, (fi__op)call->variant, x, axis,
                                        fi__int_attribute(call, "select_last_index", 0) != 0);
    return fi__apply_keepdims(g, call, fi__cast(g, at, FI_I64), 1u << axis);
}

/* ---- Softmax ---- */

/* Before opset 13, all the axes from this one on act as one. */
static int fi__softmax_axis(const fi__onnx_call *call) {
    return fi__axis_attribute(call, call->opset < 13 ? 1 : -1, fi__rank(call->in[0]));
}

/* The variant is true for LogSoftmax. */
static fi__value fi__import_softmax(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    int axis = fi__softmax_axis(call);
    unsigned axes = call->opset < 13 ? fi__axes_from(axis, fi__rank(x)) : 1u << axis;
    fi__value shifted = fi__sub(g, x, fi__reduce(g, FI__MAX, x, axes));
    fi__value weights = fi__exp(g, shifted), sum = fi__sum_over(g, weights, axes);
    fi__value y =
        call->variant ? fi__sub(g, shifted, fi__unary(g, FI__LOG, sum)) : fi__div(g, weights, sum);
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_hardmax(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int axis = fi__softmax_axis(call);
    fi__shape rows = x->shape;
    if (call->opset < 13) {
        rows = fi__make_shape(g->job, axis, x->shape.dims);
        fi__append_dim(g->job, &rows, fi__span(&x->shape, axis, fi__rank(x)));
    }
    fi__value peak = fi__extreme_position(g, FI__MAX, fi__reshape(g, x, &rows), axis, false);
    fi__value at = fi__iota_along(g, peak->type, rows.dims[axis], axis, rows.rank);
    return fi__reshape(g, fi__cast(g, fi__binary(g, FI__EQUAL, at, peak), x->type), &x->shape);
}

/* clang-format off */
#define FI__REDUCE_ROW(name, statistic)                                                            \
    {name, fi__import_reduce, FI__STATISTIC_##statistic, 1, 1, 2, 1, FI__KNOWN(1),                 \
     "axes:ints keepdims=0|1 noop_with_empty_axes=0|1"}
/* clang-format on */
#define FI__ARG_ATTRIBUTES "axis:int keepdims=0|1 select_last_index=0|1"

static const fi__operator fi__reduction_rows[] = {
    FI__REDUCE_ROW("ReduceSum", SUM),
    FI__REDUCE_ROW("ReduceProd", PRODUCT),
    FI__REDUCE_ROW("ReduceMin", MIN),
    FI__REDUCE_ROW("ReduceMax", MAX),
    FI__REDUCE_ROW("ReduceSumSquare", SUM_SQUARE),
    FI__REDUCE_ROW("ReduceL1", L1),
    FI__REDUCE_ROW("ReduceL2", L2),
    FI__REDUCE_ROW("ReduceMean", MEAN),
    FI__REDUCE_ROW("ReduceLogSum", LOG_SUM),
    FI__REDUCE_ROW("ReduceLogSumExp", LOG_SUM_EXP),
    {"CumSum", fi__import_running_total, FI__ADD, 11, 2, 2, 1, FI__KNOWN(1),
     "exclusive=0|1 reverse=0|1"},
    {"CumProd", fi__import_running_total, FI__MUL, 26, 2, 2, 1, FI__KNOWN(1),
     "exclusive=0|1 reverse=0|1"},
    {"ArgMin", fi__import_arg_extreme, FI__MIN, 1, 1, 1, 1, 0, FI__ARG_ATTRIBUTES},
    {"ArgMax", fi__import_arg_extreme, FI__MAX, 1, 1, 1, 1, 0, FI__ARG_ATTRIBUTES},
    {"Softmax", fi__import_softmax, false, 1, 1, 1, 1, 0, "axis:int"},
    {"LogSoftmax", fi__import_softmax, true, 1, 1, 1, 1, 0, "axis:int"},
    {"Hardmax", fi__import_hardmax, 0, 1, 1, 1, 1, 0, "axis:int"},
};
FI__DEFINE_FAMILY(fi__reduction_operators, fi__reduction_rows)
