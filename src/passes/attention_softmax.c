/* Recognises the softmax of attention, however it is spelled. */
#include "passes/attention.h"

#include <math.h>

/* The value under reshapes and casts. `uses`, those expected of the uppermost, is updated. */
static fi__value fi__skip_conversions(fi__attention_match *m, fi__value x, int *uses) {
    while ((x->primitive == FI__RESHAPE || fi__is_float_cast(x)) && fi__absorb(m, x, *uses))
        x = x->inputs[0], *uses = 1;
    return x;
}

/* The softmax is not rounded to its levels, but saturates where they end. False if that is unknown.
   Levels that are meant to reach 1 may end a step short, as with a scale of 1 / 256. */
static bool fi__take_weight_levels(fi__attention_match *m, fi__value round_trip) {
    double *highest = &m->rule.highest_weight;
    fi__level_range range;
    if (!fi__range_of_round_trip(round_trip, &range) || range.highest <= 0) return false;
    if (range.highest + fmin(range.step, 1.0 / 256) < 1)
        *highest = *highest > 0 ? fmin(*highest, range.highest) : range.highest;
    return true;
}

/* Skips the conversions of the softmax's result, and its rounding too. */
static fi__value fi__skip_rounding(fi__attention_match *m, fi__value x, int *uses) {
    for (;; x = x->inputs[0]->inputs[0], *uses = 1) {
        x = fi__skip_conversions(m, x, uses);
        if (!fi__drops_rounding(m, x) || !fi__absorb(m, x, *uses) ||
            !fi__absorb(m, x->inputs[0], 1) || !fi__take_weight_levels(m, x))
            return x;
    }
}

/* Whether `x` is Where(IsNaN(p), 0, p). */
static bool fi__match_nan_guard(fi__attention_match *m, fi__value x, int uses) {
    if (!fi__is_map(x, FI__WHERE) || !fi__is_filled_with(x->inputs[1], 0) ||
        !fi__is_map(x->inputs[0], FI__NOT))
        return false;
    fi__value p = x->inputs[2], is_nan = x->inputs[0], is_number = is_nan->inputs[0];
    return fi__is_map(is_number, FI__EQUAL) && is_number->inputs[0] == p &&
           is_number->inputs[1] == p && !fi__broadcasts(x, p) && fi__absorb(m, x, uses) &&
           fi__absorb(m, is_nan, 1) && fi__absorb(m, is_number, 1);
}

/* Whether `statistic` is `op` over the keys of `x`, perhaps computed in a wider type. */
static bool fi__match_row_statistic(fi__attention_match *m, fi__value statistic, fi__op op,
                                    fi__value x) {
    int uses = 1, last = fi__rank(x) - 1;
    if (!fi__surely_equal(fi__dim(x, last), m->columns) || !fi__is_unit(statistic, last))
        return false;
    fi__shape rows = x->shape;
    rows.dims[last] = fi__fixed(1);
    fi__value reduce = fi__skip_conversions(m, statistic, &uses);
    return fi__surely_same_shape(&statistic->shape, &rows) && reduce->primitive == FI__REDUCE &&
           reduce->as.reduce.op == op && reduce->as.reduce.axes == 1u << last &&
           fi__rank(reduce) == fi__rank(x) && fi__absorb(m, reduce, 1) &&
           fi__skip_conversions(m, reduce->inputs[0], &uses) == x;
}

/* If `x` is exponentials divided by their sum, those. */
static fi__value fi__match_normalization(fi__attention_match *m, fi__value x) {
    if (fi__is_map(x, FI__DIV) && fi__is_map(x->inputs[0], FI__EXP))
        return fi__match_row_statistic(m, x->inputs[1], FI__ADD, x->inputs[0]) ? x->inputs[0]
                                                                               : NULL;
    if (!fi__is_map(x, FI__MUL)) return NULL;
    int side = fi__is_map(x->inputs[1], FI__EXP);
    fi__value weights = x->inputs[side], inverse = x->inputs[1 - side];
    bool matches = fi__is_map(weights, FI__EXP) && fi__is_map(inverse, FI__DIV) &&
                   fi__is_filled_with(inverse->inputs[0], 1) && !fi__broadcasts(x, weights) &&
                   fi__absorb(m, inverse, 1) &&
                   fi__match_row_statistic(m, inverse->inputs[1], FI__ADD, weights);
    return matches ? weights : NULL;
}

/* `x` without the subtraction of its rows' peaks, if it has that. */
static fi__value fi__skip_shift(fi__attention_match *m, fi__value x, int *uses) {
    if (!fi__is_map(x, FI__SUB) || !fi__absorb(m, x, *uses) ||
        !fi__match_row_statistic(m, x->inputs[1], FI__MAX, x->inputs[0]))
        return x;
    *uses = 2;
    return x->inputs[0];
}

/* Whether `x` is all of its input but the last column. */
static bool fi__drops_last_column(const fi__attention_match *m, fi__value x) {
    int last = fi__rank(x) - 1;
    if (x->primitive != FI__VIEW || last < 0 || fi__rank(x->inputs[0]) != fi__rank(x)) return false;
    fi__shape longer = x->shape;
    longer.dims[last] = fi__size_plus(m->keys, 1);
    for (int axis = 0; axis <= last; axis++)
        if (fi__is_unit(x, axis) ? !fi__surely_is(x->as.view.start[axis], 0)
                                 : fi__walked_axis(x, axis) != axis)
            return false;
    return fi__surely_equal(fi__dim(x, last), m->keys) &&
           fi__surely_same_shape(&longer, &x->inputs[0]->shape);
}

/* The scores, if `x` is those with a column of sinks after them. Models shift that once more. */
static fi__value fi__match_sinks(fi__attention_match *m, fi__value x, int *uses) {
    x = fi__skip_shift(m, fi__skip_conversions(m, x, uses), uses);
    x = fi__skip_conversions(m, x, uses);
    int last = fi__rank(x) - 1;
    if (x->primitive != FI__CONCAT || x->as.axis != last || x->input_count != 2 ||
        !fi__surely_equal(fi__dim(x->inputs[0], last), m->keys) ||
        !fi__is_unit(x->inputs[1], last) || !fi__absorb(m, x, *uses))
        return NULL;
    m->sinks.value = fi__cast(m->g, x->inputs[1], FI_F32);
    m->sinks.scores = x->inputs[0]->shape;
    *uses = 1;
    return x->inputs[0];
}

fi__value fi__match_softmax(fi__attention_match *m, fi__value x, int *uses) {
    x = fi__skip_rounding(m, x, uses);
    if (fi__match_nan_guard(m, x, *uses)) {
        m->rule.zeroes_nan_rows = true;
        *uses = 3;
        x = fi__skip_rounding(m, x->inputs[2], uses);
    }
    bool has_sinks = fi__drops_last_column(m, x) && fi__absorb(m, x, *uses);
    if (has_sinks) {
        *uses = 1;
        x = fi__skip_rounding(m, x->inputs[0], uses);
    }
    m->columns = fi__size_plus(m->keys, has_sinks);
    fi__value weights = fi__match_normalization(m, x);
    if (!weights || !fi__absorb(m, x, *uses) || !fi__absorb(m, weights, 2)) return NULL;
    *uses = 1;
    x = fi__skip_shift(m, weights->inputs[0], uses);
    return has_sinks ? fi__match_sinks(m, x, uses) : x;
}
