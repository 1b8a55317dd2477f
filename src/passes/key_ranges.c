/* A mask that compares a key's position with something of the query's own, such as its row's length
   or the start of its sliding window, says which keys need not be read at all. */
#include "passes/attention.h"

enum {
    FI__MOST_RANGE_VISITS = 64, /* keeps the pass linear */
    FI__FARTHEST_KEY = 1 << 29  /* beyond any ramp, and twice it still fits int32 */
};

typedef struct fi__range_search {
    fi__graph *g;
    fi__value sought;
    const fi__origin *origin;
    int visits;
} fi__range_search;

static bool fi__keeps_columns(fi__value view) {
    fi__value x = view->inputs[0];
    int last = fi__rank(view) - 1, source = fi__rank(x) - 1;
    return source >= 0 && fi__surely_equal(fi__dim(view, last), fi__dim(x, source)) &&
           fi__walked_axis(view, last) == source;
}

/* How much it rises from each key to the next. */
static bool fi__find_key_slope(fi__graph *g, fi__value x, int64_t *slope) {
    *slope = 0;
    return fi__is_constant_along(x, fi__rank(x) - 1) || fi__find_column_slope(g, x, slope);
}

static fi__value fi__at_first_key(fi__graph *g, fi__value x) {
    x = fi__fixed_slice(g, x, fi__rank(x) - 1, 0, 1);
    x = fi__binary(g, FI__MIN, x, fi__scalar(g, x->type, FI__FARTHEST_KEY));
    return fi__cast(g, fi__binary(g, FI__MAX, x, fi__scalar(g, x->type, -FI__FARTHEST_KEY)),
                    FI_I32);
}

static fi__key_ranges fi__ranges_of_comparison(fi__graph *g, fi__value x, bool is_negated) {
    fi__key_ranges ranges = FI__ZERO;
    fi__value low = x->inputs[is_negated], high = x->inputs[!is_negated];
    int admits_equal = (x->as.op == FI__LESS_EQUAL) != is_negated;
    int64_t slopes[2];
    if ((low->type != FI_I64 && low->type != FI_I32) || !fi__find_key_slope(g, low, &slopes[0]) ||
        !fi__find_key_slope(g, high, &slopes[1]) || llabs(slopes[0] - slopes[1]) != 1)
        return ranges;
    low = fi__at_first_key(g, low), high = fi__at_first_key(g, high);
    if (slopes[0] > slopes[1])
        ranges.ends = fi__add(g, fi__sub(g, high, low), fi__scalar(g, FI_I32, admits_equal));
    else ranges.begins = fi__add(g, fi__sub(g, low, high), fi__scalar(g, FI_I32, !admits_equal));
    return ranges;
}

static fi__value fi__join_either(fi__graph *g, fi__op op, fi__value a, fi__value b) {
    return a && b ? fi__binary(g, op, a, b) : a ? a : b;
}

static fi__key_ranges fi__intersect_ranges(fi__graph *g, fi__key_ranges a, fi__key_ranges b) {
    a.begins = fi__join_either(g, FI__MAX, a.begins, b.begins);
    a.ends = fi__join_either(g, FI__MIN, a.ends, b.ends);
    a.rest = fi__join_either(g, FI__AND, a.rest, b.rest);
    a.holds_sought |= b.holds_sought;
    return a;
}

/* `x`, if any, stands for the input of `view`, to which it broadcasts. */
static fi__value fi__through_view(fi__graph *g, fi__value view, fi__value x) {
    return x ? fi__same_view_of(g, view, fi__broadcast(g, x, &view->inputs[0]->shape)) : NULL;
}

static fi__value fi__bound_through_view(fi__graph *g, fi__value view, fi__value bound) {
    bound = fi__through_view(g, view, bound);
    return bound ? fi__fixed_slice(g, bound, fi__rank(bound) - 1, 0, 1) : NULL;
}

static fi__key_ranges fi__ranges_in(fi__range_search *s, fi__value x, bool is_negated);

static fi__key_ranges fi__ranges_of_parts(fi__range_search *s, fi__value x, bool is_negated) {
    fi__key_ranges ranges = FI__ZERO;
    if (fi__is_map(x, FI__NOT)) return fi__ranges_in(s, x->inputs[0], !is_negated);
    if (fi__is_map(x, FI__LESS) || fi__is_map(x, FI__LESS_EQUAL)) {
        ranges = fi__ranges_of_comparison(s->g, x, is_negated);
        ranges.holds_sought = x == s->sought && ranges.ends && !is_negated;
    } else if (fi__is_map(x, is_negated ? FI__OR : FI__AND)) {
        ranges = fi__ranges_in(s, x->inputs[0], is_negated);
        ranges = fi__intersect_ranges(s->g, ranges, fi__ranges_in(s, x->inputs[1], is_negated));
    } else if (fi__is_view(x) && fi__keeps_columns(x)) {
        fi__key_ranges inner = fi__ranges_in(s, x->inputs[0], is_negated);
        ranges.begins = fi__bound_through_view(s->g, x, inner.begins);
        ranges.ends = fi__bound_through_view(s->g, x, inner.ends);
        ranges.rest = fi__through_view(s->g, x, inner.rest);
    }
    return ranges;
}

static fi__key_ranges fi__ranges_in(fi__range_search *s, fi__value x, bool is_negated) {
    fi__key_ranges ranges = FI__ZERO;
    if (fi__is_filled_with(x, !is_negated)) return ranges;
    if (s->visits++ < FI__MOST_RANGE_VISITS && fi__rank(x) && !fi__is_unit(x, fi__rank(x) - 1))
        ranges = fi__ranges_of_parts(s, x, is_negated);
    if (ranges.begins || ranges.ends) s->origin = fi__join_origins(s->g->job, s->origin, x->origin);
    else ranges.rest = is_negated ? fi__unary(s->g, FI__NOT, x) : x;
    return ranges;
}

fi__key_ranges fi__find_key_ranges(fi__graph *g, fi__value mask, bool hides_where,
                                   fi__value sought) {
    fi__range_search search = {g, sought, NULL, 0};
    fi__key_ranges ranges = fi__ranges_in(&search, mask, hides_where);
    ranges.origin = search.origin;
    return ranges;
}
