/* Recognises what happens to attention's scores between the first product and the softmax: scales,
   a soft cap, biases, masks, and the saturation of levels. */
#include "passes/attention.h"

#include <float.h>
#include <math.h>

fi__value fi__match_scaling(fi__value x, double *factor) {
    bool divides = fi__is_map(x, FI__DIV);
    for (int side = 0; side < (divides ? 1 : fi__is_map(x, FI__MUL) ? 2 : 0); side++) {
        fi__number number;
        if (!fi__is_uniform(x->inputs[1 - side], &number) || fi__broadcasts(x, x->inputs[side]) ||
            !(number.real > 0) || isinf(number.real))
            continue;
        *factor = divides ? 1 / number.real : number.real;
        return x->inputs[side];
    }
    return NULL;
}

/* ---- Values that are zeroed past a count, so that unused room may hold anything ---- */

fi__value fi__match_counted_values(const fi__attention_match *m) {
    fi__value where = m->values->primitive == FI__RESHAPE ? m->values->inputs[0] : m->values;
    if (!fi__is_map(where, FI__WHERE) || fi__rank(where) != 4 ||
        !fi__is_filled_with(where->inputs[2], 0) || fi__broadcasts(where, where->inputs[1]) ||
        !fi__surely_equal(fi__dim(where, 3), fi__dim(m->values, 2)))
        return NULL;
    fi__value rows = where->inputs[0];
    if (rows->primitive != FI__RESHAPE || fi__rank(rows->inputs[0]) != 4) return NULL;
    fi__size one = fi__fixed(1);
    fi__shape down = {4, {fi__dim(rows, 0), one, m->keys, one}};
    fi__shape across = {4, {fi__dim(rows, 0), one, one, m->keys}};
    bool matches = fi__surely_same_shape(&rows->shape, &down) &&
                   fi__surely_same_shape(&rows->inputs[0]->shape, &across);
    return matches ? rows->inputs[0] : NULL;
}

/* The same comparison ends the keys of `scores`, so the kernel does not read those values. */
static void fi__unzero_values(fi__attention_match *m, const fi__shape *scores) {
    fi__value where = fi__view_base(m->values);
    if (!fi__surely_equal(fi__dim(where, 0), scores->dims[0])) return;
    fi__absorb(m, where, 1);
    m->values = fi__reshape(m->g, where->inputs[1], &m->values->shape);
    m->counted = NULL;
}

/* ---- From the softmax back to the first product ---- */

fi__value fi__row_factor(fi__value x) {
    for (int side = fi__is_map(x, FI__MUL) ? 0 : fi__is_map(x, FI__DIV) ? 1 : 2; side < 2; side++)
        if (fi__rank(x) && fi__is_unit(x->inputs[side], fi__rank(x) - 1) &&
            !fi__is_unit(x, fi__rank(x) - 1))
            return x->inputs[side];
    return NULL;
}

static bool fi__may_carry_scores(const fi__attention_match *m, fi__value x, int input) {
    double factor;
    if (!fi__reads_in_step(x, x->inputs[input])) return false;
    if (fi__drops_rounding(m, x) || fi__is_map(x, FI__QUANTIZE)) return !input;
    if (fi__is_map(x, FI__WHERE)) return input && fi__is_uniform(x->inputs[3 - input], NULL);
    return x->primitive == FI__RESHAPE || fi__is_float_cast(x) || fi__is_map(x, FI__ADD) ||
           fi__is_map(x, FI__TANH) || (fi__is_map(x, FI__SUB) && !input) || fi__row_factor(x) ||
           fi__match_scaling(x, &factor) == x->inputs[input];
}

fi__value fi__trace_scores(fi__attention_match *m, fi__value x, int uses, int step) {
    const fi__origin *before = m->origin;
    m->path[step] = x;
    if (fi__absorb(m, x, uses)) {
        if (x->primitive == FI__MATMUL && fi__surely_equal(fi__dim(x, 2), m->keys)) return x;
        for (int i = 0; step < FI__LONGEST_WALK && i < x->input_count; i++) {
            fi__value product = fi__may_carry_scores(m, x, i)
                                    ? fi__trace_scores(m, x->inputs[i], 1, step + 1)
                                    : NULL;
            m->is_capped |= product && fi__is_map(x, FI__TANH);
            if (product) return product;
        }
    }
    m->origin = before;
    return NULL;
}

fi__value fi__mask_for(fi__graph *g, const fi__score_mask *mask, const fi__shape *scores) {
    if (fi__surely_same_shape(&mask->scores, scores)) return mask->value;
    return fi__reshape(g, fi__broadcast(g, mask->value, &mask->scores), scores);
}

/* In the shape with more axes, which may show repeats that the other hides: shifted windows have a
   mask for each window of a picture, but a bias for each head. */
static void fi__join_mask(fi__graph *g, fi__score_mask *mask, fi__op op, fi__value x,
                          const fi__shape *scores) {
    if (mask->value && mask->scores.rank > scores->rank) {
        const fi__score_mask own = {x, *scores};
        x = fi__without_repeats(g, fi__mask_for(g, &own, &mask->scores), mask->scores.rank);
        mask->value = fi__binary(g, op, mask->value, x);
        return;
    }
    mask->value = mask->value ? fi__binary(g, op, fi__mask_for(g, mask, scores), x) : x;
    mask->scores = *scores;
}

/* Bounds cost a launch, so they are taken only where they keep keys from being read that a
   diagonal would not. The forms with caps and sinks have no cheaper mask to lose. */
static bool fi__are_worth_taking(const fi__attention_match *m, const fi__key_ranges *ranges) {
    if (!ranges->begins && !ranges->ends) return false;
    return ranges->holds_sought || m->is_capped || m->sinks.value ||
           (m->is_step && (ranges->begins || !ranges->ends->is_constant));
}

/* Of a mask that makes scores -infinity. If it bounds the keys, it becomes the rest, which is true
   where a key is seen, or NULL. */
static bool fi__take_ranges(fi__attention_match *m, fi__value *mask, bool hides_where,
                            const fi__shape *scores) {
    bool may_gain = m->is_step || m->counted || m->is_capped || m->sinks.value;
    if (!may_gain || !fi__can_hide_keys(m) || !scores->rank ||
        (m->mask.value && m->rule.fill != -INFINITY) ||
        !fi__surely_equal(scores->dims[scores->rank - 1], m->keys))
        return false;
    fi__key_ranges ranges = fi__find_key_ranges(m->g, *mask, hides_where, m->counted);
    if (!fi__are_worth_taking(m, &ranges)) return false;
    if (ranges.begins) fi__join_mask(m->g, &m->begins, FI__MAX, ranges.begins, scores);
    if (ranges.ends) fi__join_mask(m->g, &m->ends, FI__MIN, ranges.ends, scores);
    if (ranges.holds_sought) fi__unzero_values(m, scores);
    m->origin = fi__join_origins(m->g->job, m->origin, ranges.origin);
    *mask = ranges.rest;
    return true;
}

/* What is left of a bias such as Where(mask, 0, -infinity) once its bounds are taken, or NULL. */
static fi__value fi__bias_within_ranges(fi__attention_match *m, fi__value x,
                                        const fi__shape *scores) {
    fi__value where = fi__is_float_cast(x) ? x->inputs[0] : x;
    if (!fi__is_map(where, FI__WHERE)) return x;
    bool hides_where = fi__is_filled_with(where->inputs[1], -INFINITY);
    fi__value mask = where->inputs[0];
    if (!fi__is_filled_with(where->inputs[1 + hides_where], 0) ||
        !fi__is_filled_with(where->inputs[2 - hides_where], -INFINITY) ||
        !fi__take_ranges(m, &mask, hides_where, scores))
        return x;
    m->origin = fi__join_origins(m->g->job, m->origin,
                                 fi__join_origins(m->g->job, x->origin, where->origin));
    return mask ? fi__where(m->g, mask, fi__scalar(m->g, x->type, 0),
                            fi__scalar(m->g, x->type, -INFINITY))
                : NULL;
}

static void fi__take_bias(fi__attention_match *m, fi__value sum, fi__value scores) {
    fi__graph *g = m->g;
    fi__value x = sum->inputs[sum->inputs[0] == scores];
    if (fi__is_map(sum, FI__ADD) && !(x = fi__bias_within_ranges(m, x, &sum->shape))) return;
    double factor = fi__is_map(sum, FI__SUB) ? -m->rule.scale : m->rule.scale;
    if (factor != 1 || m->bias.value) x = fi__cast(g, x, FI_F32);
    if (factor != 1) x = fi__mul(g, x, fi__scalar(g, FI_F32, factor));
    if (!m->bias.value) {
        m->rule.fills_last = m->mask.value != NULL;
    } else {
        m->bias.value = fi__cast(g, m->bias.value, FI_F32);
        /* Of biases on both sides of a mask, the earlier must not reach the fill. */
        if (m->mask.value && !m->rule.fills_last) {
            fi__value mask = fi__mask_for(g, &m->mask, &sum->shape),
                      zero = fi__scalar(g, FI_F32, 0);
            x = m->rule.fills_where ? fi__where(g, mask, zero, x) : fi__where(g, mask, x, zero);
        }
    }
    fi__join_mask(g, &m->bias, FI__ADD, x, &sum->shape);
}

/* Masks can be joined only if they give the same score. */
static bool fi__take_mask(fi__attention_match *m, fi__value where, fi__value scores,
                          bool follows_bias) {
    bool fills_where = where->inputs[2] == scores;
    fi__value x = where->inputs[0];
    fi__number fill = {0};
    fi__is_uniform(where->inputs[fills_where ? 1 : 2], &fill);
    fill.real *= m->rule.scale;
    if (fabs(fill.real) > FLT_MAX) fill.real *= INFINITY;
    fill.real = fi__clamped_score(&m->clamp, fill.real);
    for (int depth = 0; depth < FI__LONGEST_WALK && fi__is_map(x, FI__NOT);
         depth++, x = x->inputs[0]) {
        m->origin = fi__join_origins(m->g->job, m->origin, x->origin);
        fills_where = !fills_where;
    }
    if (fill.real == -INFINITY && fi__take_ranges(m, &x, fills_where, &where->shape))
        fills_where = false;
    if (!x) return true;
    if (!m->mask.value) m->rule.fill = fill.real, m->rule.fills_where = fills_where;
    else if (m->mask.value->type != FI_BOOL || fill.real != m->rule.fill ||
             (follows_bias && !(isinf(fill.real) && fi__can_hide_keys(m))))
        return false;
    if (fills_where != m->rule.fills_where) x = fi__unary(m->g, FI__NOT, x);
    fi__join_mask(m->g, &m->mask, m->rule.fills_where ? FI__OR : FI__AND, x, &where->shape);
    return true;
}

/* ---- Levels. Scores are not rounded to them, but do saturate: a quantizer leaves the work of a
   Relu or a Clip to that. Each function returns whether the kernels can do the same. ---- */

static bool fi__is_clamping(const fi__attention_match *m) { return m->clamp.least < m->clamp.most; }

static bool fi__take_levels(fi__attention_match *m, fi__value round_trip) {
    fi__level_range range;
    if (m->row_scaling || !fi__range_of_round_trip(round_trip, &range)) return false;
    if (isinf(range.step)) return true; /* as calibrated on masks whose sum overflows */
    /* Levels that span a mask are so coarse that all true scores may round to the highest. */
    fi__score_clamp own = {
        fi__clamped_score(&m->clamp, range.lowest * m->rule.scale),
        fi__clamped_score(&m->clamp, (range.highest + range.step / 2) * m->rule.scale)};
    m->clamp = own;
    return fi__is_clamping(m);
}

static double fi__before_cap(double score, double cap) {
    return cap * atanh(fmin(fmax(score / cap, -1), 1));
}

static bool fi__take_cap(fi__attention_match *m) {
    m->rule.cap = m->rule.scale;
    if (!fi__is_clamping(m)) return true;
    m->clamp.least = fi__before_cap(m->clamp.least, m->rule.cap);
    m->clamp.most = fi__before_cap(m->clamp.most, m->rule.cap);
    return fi__is_clamping(m);
}

/* Of the bias that is taken next. It cannot join a later one, which becomes a mask of floats. */
static bool fi__take_bias_clamp(fi__attention_match *m) {
    const fi__score_clamp no_clamp = FI__ZERO;
    fi__attention_rule *rule = &m->rule;
    if (!fi__is_clamping(m)) return true;
    if (m->bias.value) {
        if (m->mask.value) return false;
        m->mask = m->bias;
        m->mask.value = fi__cast(m->g, m->bias.value, FI_F32);
        m->bias.value = NULL;
        rule->clamps[FI__MASK_CLAMP] = rule->clamps[FI__BIAS_CLAMP];
    }
    rule->clamps[FI__BIAS_CLAMP] = m->clamp;
    m->clamp = no_clamp;
    return true;
}

/* ---- The whole path ---- */

bool fi__take_path(fi__attention_match *m) {
    bool has_inner_bias = false;
    for (const fi__value *step = m->path; (*step)->primitive != FI__MATMUL; step++) {
        double factor = 1;
        bool converts = fi__is_view(*step) || fi__is_map_with(*step, FI__RETYPES);
        bool scales_rows = fi__row_factor(*step) != NULL;
        bool scales_all = fi__match_scaling(*step, &factor) != NULL;
        m->g->origin = (*step)->origin;
        if ((m->row_scaling || m->rule.cap > 0) && !converts && !scales_all) return false;
        if (scales_rows && !scales_all) m->row_scaling = *step;
        if (m->row_scaling == *step &&
            !fi__surely_equal(fi__dim(*step, fi__rank(*step) - 1), m->keys))
            return false;
        if (fi__is_round_trip(*step) && !fi__take_levels(m, *step)) return false;
        m->rule.scale *= factor;
        if (fi__is_map(*step, FI__TANH) && !fi__take_cap(m)) return false;
        if (fi__is_map(*step, FI__WHERE) && !fi__take_mask(m, step[0], step[1], has_inner_bias))
            return false;
        if (!fi__is_map(*step, FI__ADD) && !fi__is_map(*step, FI__SUB)) continue;
        if (!fi__take_bias_clamp(m)) return false;
        fi__take_bias(m, step[0], step[1]);
        has_inner_bias = m->mask.value != NULL;
    }
    m->rule.clamps[FI__PRODUCT_CLAMP] = m->clamp;
    return true;
}
