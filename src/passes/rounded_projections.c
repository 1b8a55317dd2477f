/* A quantized file rounds attention's queries, keys and values, each to levels of its own. They
   still come from one product, whose epilogue takes its scales and zero points by column. */
#include "passes/attention.h"

enum { FI__MOST_SIBLINGS = FI__VALUES + 1 };

/* The way from one of attention's operands back to its product. */
typedef struct fi__rounded_projection {
    int operand;
    fi__value matmul, result; /* attention reads a view of the result */
    fi__value slice;          /* in their place, if the file has one product for all */
    int64_t columns;
    /* Biases, factors and round trips, the last first. Merging takes them from the end. */
    fi__value steps[FI__MOST_MOVES];
    int step_count;
    fi__value rounding; /* the step that was taken last, if that is a round trip */
    bool is_rounded;    /* by any step */
    const fi__origin *origin;
} fi__rounded_projection;

typedef struct fi__projection_merger {
    fi__graph *g;
    fi__rounded_projection members[FI__MOST_SIBLINGS];
    int count;
    int axis, rank; /* that of the columns, and that of what has them */
} fi__projection_merger;

/* ---- Matching ---- */

static fi__value fi__bias_of(fi__value sum) { return sum->inputs[!sum->inputs[0]->is_weight]; }

/* What `x` takes a step from, or NULL. */
static fi__value fi__before_step(const fi__rewriter *r, fi__value x) {
    if (fi__is_map(x, FI__ADD))
        return fi__bias_of(x)->is_weight ? x->inputs[x->inputs[0]->is_weight] : NULL;
    bool rounds = fi__is_round_trip(x) && fi__has_one_use(r, x->inputs[0]);
    if (!rounds && !fi__is_map(x, FI__MUL) && !fi__is_map(x, FI__DIV)) return NULL;
    for (int i = 1; i < x->input_count; i++)
        if (!fi__is_uniform(x->inputs[i], NULL)) return NULL;
    return rounds ? x->inputs[0]->inputs[0] : x->inputs[0];
}

static void fi__push_step(fi__job *job, fi__rounded_projection *p, fi__value step) {
    p->steps[p->step_count++] = step;
    if (!fi__is_round_trip(step)) return;
    p->is_rounded = true;
    p->origin = fi__join_origins(job, p->origin, step->inputs[0]->origin);
}

static bool fi__steps_go_by_column(const fi__rounded_projection *p) {
    fi__size columns = fi__dim(p->matmul, 2);
    for (int i = 0; i < p->step_count; i++) {
        fi__value step = p->steps[i];
        if (!fi__surely_equal(fi__count(step), fi__count(p->matmul))) return false;
        if (fi__is_map(step, FI__ADD) &&
            !(fi__surely_equal(fi__count(fi__bias_of(step)), columns) &&
              fi__surely_equal(fi__dim(fi__bias_of(step), fi__rank(step) - 1), columns)))
            return false;
    }
    return true;
}

static bool fi__match_rounded_projection(const fi__rewriter *r, fi__value x,
                                         fi__rounded_projection *p) {
    for (int moves = 0; fi__is_view(x); x = x->inputs[0])
        if (!fi__has_one_use(r, x) || moves++ > FI__MOST_MOVES) return false;
    for (p->result = x; x && fi__has_one_use(r, x) && x->partition == r->g->partition;) {
        p->origin = fi__join_origins(r->g->job, p->origin, x->origin);
        if (fi__applies_weight(x)) {
            p->matmul = x;
            p->columns = fi__most(fi__dim(x, 2));
            return x->type != FI_F64 && fi__is_fixed(fi__dim(x, 2)) &&
                   fi__is_whole_vectors(fi__dim(x, 2)) && fi__steps_go_by_column(p);
        }
        if (p->step_count == FI__MOST_MOVES) break;
        if (x->primitive != FI__RESHAPE) fi__push_step(r->g->job, p, x);
        x = x->primitive == FI__RESHAPE ? x->inputs[0] : fi__before_step(r, x);
    }
    return false;
}

/* Those that project the same input as the keys do. */
static void fi__gather_projections(const fi__rewriter *r, fi__value attention,
                                   fi__projection_merger *m) {
    const int operands[FI__MOST_SIBLINGS] = {FI__QUERIES, FI__KEYS, FI__VALUES};
    fi__rounded_projection keys = FI__ZERO;
    if (!fi__match_rounded_projection(r, attention->inputs[FI__KEYS], &keys) || !keys.is_rounded)
        return;
    for (int i = 0; i < FI__MOST_SIBLINGS; i++) {
        fi__rounded_projection p = FI__ZERO;
        p.operand = operands[i];
        if (fi__match_rounded_projection(r, attention->inputs[p.operand], &p) &&
            p.matmul->inputs[0] == keys.matmul->inputs[0])
            m->members[m->count++] = p;
    }
}

/* ---- Merging ---- */

/* A number for each member's columns. Held once for each long run, it takes an epilogue one
   register, and not one for each lane. */
static fi__value fi__by_member(const fi__projection_merger *m, fi_type type,
                               const double *numbers) {
    fi__graph *g = m->g;
    int64_t run = m->members->columns, runs = 0;
    bool are_same = true;
    for (int i = 1; i < m->count; i++) {
        run = fi__greatest_common_divisor(run, m->members[i].columns);
        are_same &= numbers[i] == numbers[0];
    }
    if (are_same) return fi__scalar(g, type, numbers[0]);
    FI__ARRAY(float) table = FI__ZERO;
    for (int i = 0; i < m->count; i++)
        for (int64_t at = 0; at < m->members[i].columns; at += run, runs++)
            FI__PUSH(g->job, table, (float)numbers[i]);
    fi__shape column = {2, {fi__fixed(runs), fi__fixed(1)}};
    fi__shape all = {2, {fi__fixed(runs), fi__fixed(run)}}, row = {1, {fi__fixed(runs * run)}};
    fi__value held = fi__cast(g, fi__literal(g, FI_F32, &column, table.items), type);
    return fi__along(g, fi__reshape(g, fi__broadcast(g, held, &all), &row), m->axis, m->rank);
}

static double fi__known_input(fi__value map, int which, double otherwise) {
    fi__number number;
    bool is_known = map && which < map->input_count && fi__is_uniform(map->inputs[which], &number);
    return is_known ? number.real : otherwise;
}

/* The member's next step if it is `op`, or else NULL. */
static fi__value fi__pop_step(fi__rounded_projection *p, fi__op op) {
    if (!p->step_count || p->steps[p->step_count - 1]->as.op != op) return NULL;
    fi__value step = p->steps[--p->step_count];
    p->rounding = op == FI__DEQUANTIZE ? step : NULL;
    return step;
}

/* A member that has no such step adds 0, or scales by 1. */
static fi__value fi__merge_arithmetic(fi__projection_merger *m, fi__value x, fi__op op) {
    fi__graph *g = m->g;
    fi__value biases[FI__MOST_SIBLINGS] = {NULL};
    double factors[FI__MOST_SIBLINGS] = {0};
    for (int i = 0; i < m->count; i++) {
        fi__value step = fi__pop_step(&m->members[i], op);
        fi__shape row = {1, {fi__fixed(m->members[i].columns)}};
        if (op != FI__ADD) factors[i] = fi__known_input(step, 1, 1);
        else if (step) biases[i] = fi__reshape(g, fi__bias_of(step), &row);
        else biases[i] = fi__broadcast(g, fi__scalar(g, x->type, 0), &row);
    }
    return fi__binary(g, op, x,
                      op == FI__ADD ? fi__concat(g, biases, m->count, 0)
                                    : fi__by_member(m, x->type, factors));
}

/* A member that has just been rounded loses nothing by the same again, and any other is left as it
   is. NULL if their levels differ in more than signedness. */
static fi__value fi__merge_roundings(fi__projection_merger *m, fi__value x) {
    double scales[FI__MOST_SIBLINGS] = {0}, zeros[FI__MOST_SIBLINGS] = {0};
    double rounds[FI__MOST_SIBLINGS] = {0};
    fi_type type = FI_NO_TYPE;
    bool round_all = true;
    for (int i = 0; i < m->count; i++) {
        fi__pop_step(&m->members[i], FI__DEQUANTIZE);
        fi__value step = m->members[i].rounding;
        scales[i] = fi__known_input(step, FI__SCALE, 1);
        rounds[i] = step != NULL;
        round_all &= step != NULL;
        if (!step) continue;
        fi_type own = step->inputs[0]->type;
        if (!type) type = own;
        if (fi_type_size(own) > 1 ||
            (own != type && !(fi__is_byte_integer(own) && fi__is_byte_integer(type))))
            return NULL;
        zeros[i] = fi__known_input(step, FI__ZERO_POINT, 0) + fi__grid_of(type)->lowest -
                   fi__grid_of(own)->lowest;
    }
    fi__value scale = fi__by_member(m, x->type, scales), zero = fi__by_member(m, x->type, zeros);
    fi__value y =
        fi__dequantize(m->g, fi__quantize(m->g, x, scale, zero, type), scale, zero, x->type);
    if (round_all) return y;
    return fi__where(m->g, fi__cast(m->g, fi__by_member(m, x->type, rounds), FI_BOOL), y, x);
}

/* The step to take next. A rounding waits until it is that of all. NULL at the end. */
static fi__value fi__next_step(const fi__projection_merger *m) {
    fi__value next = NULL;
    for (const fi__rounded_projection *p = m->members; p < m->members + m->count; p++)
        if (p->step_count && (!next || fi__is_map(next, FI__DEQUANTIZE)))
            next = p->steps[p->step_count - 1];
    return next;
}

static fi__value fi__merge_steps(fi__projection_merger *m, fi__value x) {
    for (fi__value step; x && (step = fi__next_step(m));)
        x = fi__is_map(step, FI__DEQUANTIZE) ? fi__merge_roundings(m, x)
                                             : fi__merge_arithmetic(m, x, step->as.op);
    return x;
}

static void fi__build_for_members(const fi__projection_merger *m) {
    m->g->origin = NULL;
    for (int i = 0; i < m->count; i++)
        m->g->origin = fi__join_origins(m->g->job, m->g->origin, m->members[i].origin);
}

static fi__value fi__merged_result(fi__projection_merger *m) {
    fi__graph *g = m->g;
    fi__value weights[FI__MOST_SIBLINGS] = {NULL};
    for (int i = 0; i < m->count; i++) weights[i] = m->members[i].matmul->inputs[1];
    fi__value weight = fi__concat(g, weights, m->count, 2);
    return fi__merge_steps(m, fi__matmul(g, m->members[0].matmul->inputs[0], weight));
}

/* The views that lead from `base` to `view`, of `x` instead. */
static fi__value fi__same_views_of(fi__graph *g, fi__value view, fi__value base, fi__value x) {
    if (view == base) return fi__reshape(g, x, &base->shape);
    x = fi__same_views_of(g, view->inputs[0], base, x);
    g->origin = view->origin;
    return fi__same_view_of(g, view, x);
}

static fi__value fi__merge_for_attention(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    fi__projection_merger m = FI__ZERO;
    m.g = g, m.axis = 2, m.rank = 3;
    fi__gather_projections(r, node, &m);
    if (m.count < 2) return node;
    const fi__origin *own = g->origin;
    fi__build_for_members(&m);
    fi__value merged = fi__merged_result(&m);
    fi__value *inputs =
        FI__COPY(g->job, &g->job->scratch, fi__value, node->inputs, node->input_count);
    int64_t start = 0;
    for (const fi__rounded_projection *p = m.members; merged && p < m.members + m.count; p++) {
        g->origin = NULL; /* the product has it */
        fi__value part = fi__fixed_slice(g, merged, 2, start, p->columns);
        inputs[p->operand] = fi__same_views_of(g, inputs[p->operand], p->result, part);
        start += p->columns;
    }
    g->origin = own;
    return merged ? fi__clone(g, node, inputs) : node;
}

/* ---- Where the file has one product for all three ---- */

static bool fi__match_rounded_slice(const fi__rewriter *r, fi__value x, fi__rounded_projection *p) {
    for (int moves = 0; x && moves < FI__MOST_MOVES && x->partition == r->g->partition; moves++) {
        if (x->primitive == FI__VIEW &&
            fi__guess(fi__count(x)) < fi__guess(fi__count(x->inputs[0]))) {
            p->slice = x;
            return true;
        }
        fi__value before = fi__is_view(x) ? x->inputs[0] : fi__before_step(r, x);
        if (before && !fi__is_view(x)) {
            if (fi__is_map(x, FI__ADD) || !fi__has_one_use(r, x) || fi__broadcasts(x, before))
                break;
            p->origin = fi__join_origins(r->g->job, p->origin, x->origin);
            fi__push_step(r->g->job, p, x);
        }
        x = before;
    }
    return false;
}

/* How many places `slice` reads in a row along `axis` of its input, from `start` on; or 0. */
static int64_t fi__run_of_slice(fi__value slice, int axis, int64_t start) {
    const fi__view_rule *rule = &slice->as.view;
    int64_t length = 1;
    for (int own = 0; own < fi__rank(slice); own++) {
        if (rule->source[own] != axis || !rule->step[own] || fi__is_unit(slice, own)) continue;
        if (rule->step[own] != 1 || length > 1 || !fi__is_fixed(fi__dim(slice, own))) return 0;
        length = fi__most(fi__dim(slice, own));
    }
    return fi__surely_is(rule->start[axis], start) ? length : 0;
}

/* Whether some of the slices divide the merger's axis of `whole` among them. They become the
 * members. */
static bool fi__divide_axis(fi__projection_merger *m, fi__value whole,
                            const fi__rounded_projection *slices) {
    int64_t end = 0;
    m->count = 0;
    for (int turn = 0; turn < FI__MOST_SIBLINGS * FI__MOST_SIBLINGS; turn++) {
        fi__rounded_projection p = slices[turn % FI__MOST_SIBLINGS];
        if (!p.slice || p.slice->inputs[0] != whole) continue;
        end += p.columns = fi__run_of_slice(p.slice, m->axis, end);
        if (p.columns) m->members[m->count++] = p;
    }
    return m->count > 1 && fi__surely_is(fi__dim(whole, m->axis), end);
}

/* The views that lead from the member's slice to `x`, without its steps, and of `whole`. */
static fi__value fi__sliced_again(const fi__rewriter *r, const fi__rounded_projection *p,
                                  fi__value x, fi__value whole) {
    if (!fi__is_view(x)) return fi__sliced_again(r, p, fi__before_step(r, x), whole);
    if (x != p->slice) whole = fi__sliced_again(r, p, x->inputs[0], whole);
    r->g->origin = x->origin;
    return fi__same_view_of(r->g, x, whole);
}

/* Rounding a slice would take a launch, so the whole is rounded where it is computed. */
static fi__value fi__round_before_slicing(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    fi__rounded_projection slices[FI__MOST_SIBLINGS] = FI__ZERO;
    fi__value whole = NULL;
    for (int i = 0; i < FI__MOST_SIBLINGS; i++) {
        slices[i].operand = i;
        if (fi__match_rounded_slice(r, node->inputs[i], &slices[i]) && slices[i].is_rounded)
            whole = slices[i].slice->inputs[0];
    }
    if (!whole) return node;
    fi__projection_merger m = FI__ZERO;
    m.g = g, m.rank = fi__rank(whole);
    while (m.axis < m.rank && !fi__divide_axis(&m, whole, slices)) m.axis++;
    if (m.axis == m.rank) return node;
    const fi__origin *own = g->origin;
    fi__build_for_members(&m);
    fi__value rounded = fi__merge_steps(&m, whole);
    fi__value *inputs =
        FI__COPY(g->job, &g->job->scratch, fi__value, node->inputs, node->input_count);
    for (const fi__rounded_projection *p = m.members; rounded && p < m.members + m.count; p++)
        inputs[p->operand] = fi__sliced_again(r, p, inputs[p->operand], rounded);
    g->origin = own;
    return fi__clone(g, node, inputs);
}

fi__value fi__merge_rounded_projections(fi__rewriter *r, fi__value node) {
    if (node->primitive != FI__ATTENTION) return node;
    return fi__merge_for_attention(r, fi__round_before_slicing(r, node));
}
