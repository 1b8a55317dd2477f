/* A causal mask is as large as the scores, but depends on its row only through one comparison of
   row and column. With that comparison decided either way, it is two rows. */
#include "passes/rewrite.h"
#include "reference/reference.h"

#include <math.h>

enum {
    FI__MOST_VISITS = 96,       /* keeps the pass linear */
    FI__LARGEST_EXACT = 1 << 22 /* float32 holds the sum of a few such integers */
};

/* base + the sum of each coordinate times its slope */
typedef struct fi__ramp {
    fi__size base;
    int64_t slopes[FI_MAX_RANK];
} fi__ramp;

typedef struct fi__diagonal_search {
    fi__graph *g;
    fi__diagonal_split *split;
    int visits;
    bool is_found;
} fi__diagonal_search;

static bool fi__find_ramp(fi__diagonal_search *s, fi__value x, fi__ramp *ramp);

static bool fi__find_ramp_of_view(fi__diagonal_search *s, fi__value view, fi__ramp *ramp) {
    fi__value x = view->inputs[0];
    fi__ramp inner;
    if (!fi__find_ramp(s, x, &inner)) return false;
    ramp->base = inner.base;
    for (int axis = 0; view->primitive == FI__VIEW && axis < fi__rank(x); axis++)
        ramp->base =
            fi__size_add(ramp->base, fi__size_times(view->as.view.start[axis], inner.slopes[axis]));
    for (int axis = 0, source = 0; axis < fi__rank(view); axis++) {
        if (fi__is_unit(view, axis)) continue;
        if (view->primitive == FI__VIEW) {
            ramp->slopes[axis] =
                inner.slopes[view->as.view.source[axis]] * view->as.view.step[axis];
            continue;
        }
        while (fi__is_unit(x, source)) source++;
        if (!fi__surely_equal(fi__dim(x, source), fi__dim(view, axis))) return false;
        ramp->slopes[axis] = inner.slopes[source++];
    }
    return true;
}

/* Of input 0 plus `sign` times input 1. */
static bool fi__find_ramp_of_sum(fi__diagonal_search *s, fi__value map, int sign, fi__ramp *ramp) {
    fi__ramp other;
    if (!fi__find_ramp(s, map->inputs[0], ramp) || !fi__find_ramp(s, map->inputs[1], &other))
        return false;
    ramp->base = fi__size_add(ramp->base, fi__size_times(other.base, sign));
    for (int axis = 0; axis < FI_MAX_RANK; axis++) ramp->slopes[axis] += sign * other.slopes[axis];
    return true;
}

/* Only in types that count every position exactly. */
static bool fi__find_ramp(fi__diagonal_search *s, fi__value x, fi__ramp *ramp) {
    fi__number number;
    memset(ramp, 0, sizeof *ramp);
    if (s->visits++ > FI__MOST_VISITS ||
        (x->type != FI_I64 && x->type != FI_I32 && x->type != FI_F32))
        return false;
    if (fi__is_uniform(x, &number)) {
        double real = fi__convert_number(number, x->type, FI_F64).real;
        if (real != floor(real) || fabs(real) >= FI__LARGEST_EXACT) return false;
        ramp->base = fi__fixed((int64_t)real);
        return true;
    }
    if (x->primitive == FI__FORMULA && x->type != FI_F32) {
        ramp->base = x->as.formula;
        return fi__least(ramp->base) > -FI__LARGEST_EXACT &&
               fi__most(ramp->base) < FI__LARGEST_EXACT;
    }
    if (x->primitive == FI__IOTA) {
        ramp->slopes[0] = !fi__is_single(x);
        return fi__most(fi__count(x)) < FI__LARGEST_EXACT;
    }
    if (fi__is_view(x)) return fi__find_ramp_of_view(s, x, ramp);
    if (fi__is_map(x, FI__CAST)) return fi__find_ramp(s, x->inputs[0], ramp);
    return (fi__is_map(x, FI__ADD) || fi__is_map(x, FI__SUB)) &&
           fi__find_ramp_of_sum(s, x, x->as.op == FI__ADD ? 1 : -1, ramp);
}

bool fi__find_column_slope(fi__graph *g, fi__value x, int64_t *slope) {
    fi__diagonal_search search = {g, NULL, 0, false};
    fi__ramp ramp;
    bool is_ramp = fi__find_ramp(&search, x, &ramp);
    *slope = ramp.slopes[fi__rank(x) - 1];
    return is_ramp;
}

static bool fi__decide_comparison(fi__diagonal_search *s, fi__value x, fi__value *sides) {
    fi__ramp ramp;
    if ((!fi__is_map(x, FI__LESS) && !fi__is_map(x, FI__LESS_EQUAL)) ||
        !fi__find_ramp_of_sum(s, x, -1, &ramp))
        return false;
    int columns = fi__rank(x) - 1;
    int64_t slope = ramp.slopes[columns];
    for (int axis = 0; axis < columns; axis++)
        if (ramp.slopes[axis] != (axis == columns - 1 ? -slope : 0)) return false;
    /* It holds where slope * (column - row) is at most `most`. */
    fi__size most = fi__size_sub(fi__fixed(-(x->as.op == FI__LESS)), ramp.base);
    fi__size diagonal = slope > 0 ? most : fi__size_sub(fi__fixed(-1), most);
    if (llabs(slope) != 1 || (s->is_found && !fi__surely_equal(diagonal, s->split->diagonal)))
        return false;
    s->is_found = true;
    s->split->diagonal = diagonal;
    for (int side = 0; side < 2; side++)
        sides[side] = fi__filled(s->g, x->type, &x->shape, fi__integer(side == (slope < 0)));
    return true;
}

/* `x` on other inputs, as a constant if they decide it. */
static fi__value fi__remake_decided(fi__graph *g, fi__value x, const fi__value *inputs, int count) {
    if (fi__is_view(x)) return fi__same_view_of(g, x, inputs[0]);
    fi__value scalars[3] = {NULL, NULL, NULL};
    int known = 0;
    for (int i = 0; i < count; i++) {
        fi__number number;
        if (!fi__is_uniform(inputs[i], &number)) continue;
        if (count == 3 && x->as.op == FI__WHERE && i == 0)
            return fi__broadcast(g, inputs[number.integer ? 1 : 2], &x->shape);
        if (x->type == FI_BOOL && x->as.op == (number.integer ? FI__OR : FI__AND))
            return fi__filled(g, x->type, &x->shape, number);
        scalars[i] = fi__number_value(g, inputs[i]->type, number);
        known++;
    }
    if (known < count) return fi__clone(g, x, inputs);
    const void *result = fi__evaluate_constant(g->job, fi__same_map_of(g, x, scalars));
    return fi__filled(g, x->type, &x->shape, fi__read_number(x->type, result, 0));
}

static bool fi__keeps_rows_and_columns(fi__value view) {
    fi__value x = view->inputs[0];
    for (int back = 1; back <= 2; back++) {
        int axis = fi__rank(view) - back, source = fi__rank(x) - back;
        const fi__view_rule *rule = &view->as.view;
        if (source < 0 || (view->primitive == FI__RESHAPE
                               ? !fi__surely_equal(fi__dim(view, axis), fi__dim(x, source))
                               : rule->source[axis] != source || rule->step[axis] != 1 ||
                                     !fi__surely_is(rule->start[source], 0)))
            return false;
    }
    for (int axis = 0; view->primitive == FI__VIEW && axis < fi__rank(view) - 2; axis++)
        if (view->as.view.step[axis] && view->as.view.source[axis] >= fi__rank(x) - 2) return false;
    return true;
}

/* What cannot be taken apart stands for itself on both sides. */
static void fi__find_sides(fi__diagonal_search *s, fi__value x, fi__value *sides) {
    sides[0] = sides[1] = x;
    bool is_matrix =
        fi__rank(x) >= 2 && !fi__is_unit(x, fi__rank(x) - 2) && !fi__is_unit(x, fi__rank(x) - 1);
    if (!is_matrix || s->visits++ > FI__MOST_VISITS ||
        (!fi__is_own_map(x) && !(fi__is_view(x) && fi__keeps_rows_and_columns(x))))
        return;
    const fi__origin **origin = &s->split->origin;
    *origin = fi__join_origins(s->g->job, *origin, x->origin);
    if (fi__decide_comparison(s, x, sides)) return;
    fi__value inputs[2][3] = {{NULL, NULL, NULL}, {NULL, NULL, NULL}};
    int count = x->input_count;
    for (int i = 0; i < count; i++) {
        fi__find_sides(s, x->inputs[i], sides);
        inputs[0][i] = sides[0], inputs[1][i] = sides[1];
    }
    for (int side = 0; side < 2; side++)
        sides[side] = fi__remake_decided(s->g, x, inputs[side], count);
}

bool fi__split_at_diagonal(fi__graph *g, fi__value x, fi__diagonal_split *split) {
    fi__diagonal_search search = {g, split, 0, false};
    split->origin = NULL;
    fi__find_sides(&search, x, split->sides);
    return search.is_found;
}
