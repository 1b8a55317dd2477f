/* Finds where a tensor repeats itself, as keys do that Expand has copied for grouped-query
   attention, and keeps one of each run. */
#include "passes/attention.h"

fi__size fi__common_divisor(fi__size a, fi__size b) {
    int64_t in_a = fi__known_divisor(a), in_b = fi__known_divisor(b);
    int64_t in_both = fi__greatest_common_divisor(in_a, in_b);
    a = fi__size_over(a, in_a), b = fi__size_over(b, in_b);
    if (fi__surely_multiple(a, b)) return fi__size_times(b, in_both);
    return fi__surely_multiple(b, a) ? fi__size_times(a, in_both) : fi__fixed(in_both);
}

/* As below, where a reshape has cut `stride` out of the middle of an axis that is broadcast. */
static fi__size fi__repeats_within_axis(fi__value x, fi__size stride, fi__size extent) {
    for (int axis = 0; x->primitive == FI__VIEW && axis < fi__rank(x); axis++) {
        fi__size own = fi__stride_of(x, axis), span = fi__size_mul(own, fi__dim(x, axis));
        if (!x->as.view.step[axis] && fi__surely_multiple(stride, own) &&
            fi__surely_multiple(span, stride))
            return fi__common_divisor(extent, fi__size_div(span, stride));
    }
    return fi__fixed(1);
}

/* Elements `stride` apart in `x` are equal in aligned runs of some length that divides `extent`. */
static fi__size fi__repeats(fi__value x, fi__size stride, fi__size extent, int depth) {
    if (fi__is_single(fi__view_base(x))) return extent;
    while (x->primitive == FI__RESHAPE) x = x->inputs[0];
    int axis = 0;
    while (axis < fi__rank(x) && !fi__surely_equal(fi__stride_of(x, axis), stride)) axis++;
    if (axis == fi__rank(x)) return fi__repeats_within_axis(x, stride, extent);
    if (depth > FI__LONGEST_WALK) return fi__fixed(1);
    extent = fi__common_divisor(extent, fi__dim(x, axis));
    if (x->primitive == FI__VIEW) {
        fi__value input = x->inputs[0];
        int source = x->as.view.source[axis];
        if (!x->as.view.step[axis]) return extent;
        if (!fi__surely_equal(fi__dim(input, source), fi__dim(x, axis))) return fi__fixed(1);
        return fi__repeats(input, fi__stride_of(input, source), extent, depth + 1);
    }
    if (x->primitive != FI__MAP) return fi__fixed(1);
    for (int i = 0; i < x->input_count && !fi__surely_is(extent, 1); i++) {
        fi__value input = x->inputs[i];
        if (!fi__is_unit(input, axis))
            extent = fi__repeats(input, fi__stride_of(input, axis), extent, depth + 2);
    }
    return extent;
}

fi__size fi__repeats_along(fi__value x, int axis) {
    return fi__repeats(x, fi__stride_of(x, axis), fi__dim(x, axis), 0);
}

fi__value fi__without_repeats(fi__graph *g, fi__value x, int axes) {
    fi__value least = x;
    for (int axis = 0; axis < axes; axis++)
        if (fi__is_constant_along(x, axis)) least = fi__fixed_slice(g, least, axis, 0, 1);
    return least;
}

static fi__value fi__every_nth(fi__graph *g, fi__value x, int axis, const fi__shape *kept,
                               fi__size length) {
    if (fi__is_fixed(length))
        return fi__slice(g, x, axis, fi__fixed(0), kept->dims[axis], fi__pin(length));
    /* A view's step cannot vary. */
    fi__size apart[] = {fi__span(kept, 0, axis + 1), length, fi__stride_of(x, axis)};
    return fi__reshape(g, fi__fixed_slice(g, fi__reshape_to(g, x, 3, apart), 1, 0, 1), kept);
}

int fi__walked_axis(fi__value view, int axis) {
    fi__value x = view->inputs[0];
    const fi__view_rule *rule = &view->as.view;
    if (view->primitive == FI__RESHAPE) {
        for (int own = 0; own < fi__rank(x); own++)
            if (fi__surely_equal(fi__stride_of(x, own), fi__stride_of(view, axis))) return own;
        return -1;
    }
    for (int other = 0; other < fi__rank(view); other++)
        if (other != axis && rule->step[other] && rule->source[other] == rule->source[axis])
            return -1;
    bool walks = rule->step[axis] == 1 && fi__surely_is(rule->start[rule->source[axis]], 0);
    return walks ? rule->source[axis] : -1;
}

/* Where a view made the runs, that is undone, so that the kernel which computes its input can store
   the result too. */
fi__value fi__first_of_runs(fi__graph *g, fi__value x, int axis, fi__size length, int depth) {
    if (fi__surely_is(length, 1)) return x;
    fi__shape kept = x->shape;
    kept.dims[axis] = fi__size_div(kept.dims[axis], length);
    if (!fi__is_view(x) || depth > FI__LONGEST_WALK)
        return fi__every_nth(g, x, axis, &kept, length);
    fi__value input = x->inputs[0];
    if (x->primitive == FI__RESHAPE || x->as.view.step[axis]) {
        int walked = fi__walked_axis(x, axis);
        if (walked < 0 || !fi__surely_multiple(fi__dim(input, walked), length))
            return fi__every_nth(g, x, axis, &kept, length);
        input = fi__first_of_runs(g, input, walked, length, depth + 1);
    }
    fi__value first = x->primitive == FI__RESHAPE ? fi__reshape(g, input, &kept)
                                                  : fi__view(g, input, &kept, &x->as.view);
    if (first != input) fi__credit(g, first, x->origin);
    return first;
}
