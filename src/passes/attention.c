/* Finds matmul, softmax, matmul for the flash attention kernels, by walking back from the second
   product. What is as large as the scores must have no user outside that path: it is not stored. */
#include "passes/attention.h"

#include <float.h>
#include <math.h>

enum {
    FI__WIDEST_HEAD = 256, /* the sums of wider ones do not fit in registers */
    FI__MOST_DECODED_QUERIES = 8
};

/* ---- Inputs ---- */

/* Under a reshape of the leading axes, so that it cancels the transposition that keys have had. */
static fi__value fi__transposed_matrices(fi__graph *g, fi__value x) {
    fi__value input = x->primitive == FI__RESHAPE ? x->inputs[0] : x;
    int last = fi__rank(input) - 1;
    if (input->primitive != FI__VIEW || last < 1 ||
        !fi__surely_equal(fi__dim(input, last), fi__dim(x, 2)) ||
        !fi__surely_equal(fi__dim(input, last - 1), fi__dim(x, 1)))
        return fi__swap_axes(g, x, 1, 2);
    fi__size dims[] = {fi__dim(x, 0), fi__dim(x, 2), fi__dim(x, 1)};
    return fi__reshape_to(g, fi__swap_axes(g, input, last - 1, last), 3, dims);
}

/* Keeps one of each run of equal matrices, such as Expand makes for grouped-query attention. */
static void fi__set_attention_input(fi__attention_match *m, int input, fi__value x,
                                    fi__size sharing) {
    fi__size repeats = input == FI__QUERIES ? fi__fixed(1) : fi__repeats_along(x, 0);
    m->inputs[input] = fi__first_of_runs(m->g, x, 0, repeats, 0);
    m->rule.sharing[input] = fi__size_mul(sharing, repeats);
}

/* `x` without a cast that widens it and, if `takes_scales`, the scales among its views. Those go to
   the rule, unless the operand may need them to fit 16 bits. */
static fi__value fi__bare_operand(fi__attention_match *m, fi__value x, bool takes_scales,
                                  int depth) {
    double factor = 1;
    fi__value input = takes_scales ? fi__match_scaling(x, &factor) : NULL;
    bool widens = fi__is_float_cast(x) && fi__is_half(x->inputs[0]->type) && x->type == FI_F32;
    if (fi__is_view(x) || widens) input = x->inputs[0];
    if (!input || factor < 1.0 / FI__WIDEST_HEAD || depth > FI__LONGEST_WALK ||
        !fi__has_one_use(m->r, x))
        return x;
    fi__absorb(m, x, 1);
    m->rule.scale *= factor;
    input = fi__bare_operand(m, input, takes_scales, depth + 1);
    return fi__is_view(x) ? fi__same_view_of(m->g, x, input) : input;
}

static void fi__take_operands(fi__attention_match *m, fi__value first) {
    fi__graph *g = m->g;
    fi__size dims[] = {m->heads, m->queries, fi__dim(first->inputs[0], 2)};
    fi__value operands[] = {
        fi__reshape_to(g, fi__bare_operand(m, first->inputs[0], true, 0), 3, dims),
        fi__transposed_matrices(g, fi__bare_operand(m, first->inputs[1], true, 0)),
        fi__bare_operand(m, m->values, false, 0)};
    if (m->row_scaling) {
        fi__value scaling = m->row_scaling, queries = operands[FI__QUERIES];
        fi__shape rows = scaling->shape;
        rows.dims[rows.rank - 1] = dims[2] = fi__fixed(1);
        fi__value factor =
            fi__reshape_to(g, fi__broadcast(g, fi__row_factor(scaling), &rows), 3, dims);
        operands[FI__QUERIES] =
            fi__cast(g, fi__binary(g, scaling->as.op, fi__cast(g, queries, factor->type), factor),
                     queries->type);
    }
    fi_type type = operands[0]->type;
    if (operands[1]->type != type || operands[2]->type != type) type = FI_F32;
    for (int i = 0; i < FI__COUNT(operands); i++)
        fi__set_attention_input(m, i, fi__cast(g, operands[i], type),
                                fi__size_div(m->heads, fi__dim(operands[i], 0)));
}

/* `map` of `x`, its first input, with the views of `x` taken afterwards. */
static fi__value fi__map_under_views(fi__graph *g, fi__value map, fi__value x) {
    if (fi__is_view(x)) return fi__same_view_of(g, x, fi__map_under_views(g, map, x->inputs[0]));
    fi__number number;
    fi__value other = map->input_count > 1 && fi__is_uniform(map->inputs[1], &number)
                          ? fi__number_value(g, x->type, number)
                          : NULL;
    const fi__value inputs[] = {x, other};
    return fi__same_map_of(g, map, inputs);
}

/* Whether only views, and maps of one tensor, lie between a weight and `x`. */
static bool fi__is_from_weight(fi__value x, int depth) {
    if (x->is_weight) return true;
    bool is_unary =
        fi__is_own_map(x) && !fi__broadcasts(x, x->inputs[0]) &&
        (x->input_count == 1 || (x->input_count == 2 && fi__is_uniform(x->inputs[1], NULL)));
    return (is_unary || fi__is_view(x)) && depth < FI__LONGEST_WALK &&
           fi__is_from_weight(x->inputs[0], depth + 1);
}

/* A mask that is computed from a slice of a weight becomes a slice of one, and costs no launch. */
static fi__value fi__as_view_of_weight(fi__attention_match *m, fi__value x) {
    if (fi__view_base(x)->is_weight) return x;
    fi__value input = fi__as_view_of_weight(m, x->inputs[0]);
    fi__absorb(m, x, 1);
    return fi__is_view(x) ? fi__same_view_of(m->g, x, input) : fi__map_under_views(m->g, x, input);
}

static bool fi__are_constant_along(const fi__value *sides, int axis) {
    return fi__is_constant_along(sides[0], axis) && fi__is_constant_along(sides[1], axis);
}

/* The mask's two rows, if it is causal and no other input is. */
static bool fi__split_causal_mask(fi__attention_match *m, int input, fi__value *sides) {
    fi__attention_rule *rule = &m->rule;
    fi__diagonal_split split;
    int rows = fi__rank(sides[0]) - 2;
    if (rule->split || !fi__split_at_diagonal(m->g, sides[0], &split) ||
        !fi__are_constant_along(split.sides, rows))
        return false;
    memcpy(sides, split.sides, sizeof split.sides);
    m->origin = fi__join_origins(m->g->job, m->origin, split.origin);
    rule->split = input;
    rule->diagonal =
        fi__size_max(fi__size_min(split.diagonal, m->keys), fi__size_times(m->queries, -1));
    /* A finite score still counts in a row that has no better, as under padding on the left. */
    bool fill_hides = rule->fill == -INFINITY;
    bool hides = input == rule->mask
                     ? fill_hides && fi__is_filled_with(sides[1], rule->fills_where)
                     : fi__is_filled_with(sides[1], -INFINITY) && (!rule->fills_last || fill_hides);
    rule->ends_at_diagonal = hides && fi__can_hide_keys(m);
    return true;
}

/* A row of each side. Where they are mere numbers, it is a slice of a weight at every length. */
static fi__value fi__two_rows(const fi__attention_match *m, const fi__value *sides, int rows) {
    fi__graph *g = m->g;
    fi__number numbers[2];
    bool are_numbers =
        fi__is_uniform(sides[0], &numbers[0]) && fi__is_uniform(sides[1], &numbers[1]);
    fi__shape longest = FI__ZERO;
    for (int axis = 0; axis <= rows; axis++) fi__append_dim(g->job, &longest, fi__fixed(1));
    fi__append_dim(g->job, &longest, fi__fixed(fi__most(m->keys)));
    fi__value both[2];
    for (int i = 0; i < 2; i++)
        both[i] = are_numbers ? fi__filled(g, sides[i]->type, &longest, numbers[i])
                              : fi__fixed_slice(g, sides[i], rows, 0, 1);
    return fi__slice(g, fi__concat(g, both, 2, rows), rows + 1, fi__fixed(0), m->keys, 1);
}

/* If there is a mask, adds as `input` the smallest [matrices, query, key] that holds it. One that
   is not `of_keys` has one column. */
static void fi__add_mask_input(fi__attention_match *m, int *input, const fi__score_mask *mask,
                               bool of_keys) {
    fi__graph *g = m->g;
    if (!mask->value) return;
    while (m->inputs[*input]) ++*input;
    fi__shape scores = mask->scores;
    int rows = scores.rank - 2;
    if (rows < 0 || !fi__surely_equal(scores.dims[rows], m->queries) ||
        !fi__surely_equal(scores.dims[rows + 1], m->keys)) {
        fi__size dims[] = {m->heads, m->queries, m->keys};
        scores = fi__make_shape(g->job, 3, dims);
        rows = 1;
    }
    fi__value whole = fi__mask_for(g, mask, &scores), sides[] = {whole, whole};
    fi__value x = fi__is_from_weight(whole, 0) ? fi__as_view_of_weight(m, whole) : NULL;
    bool is_split = !x && of_keys && fi__split_causal_mask(m, *input, sides);
    if (is_split) x = fi__two_rows(m, sides, rows);
    if (!x) x = whole;
    if (!of_keys) x = fi__fixed_slice(g, x, rows + 1, 0, 1);
    int first = rows, end = 0; /* the axes of heads along which it varies */
    for (int axis = 0; axis < (is_split ? rows : scores.rank); axis++) {
        if (fi__are_constant_along(sides, axis)) x = fi__fixed_slice(g, x, axis, 0, 1);
        else if (axis < rows) first = FI__MIN(first, axis), end = axis + 1;
    }
    fi__shape filled = x->shape;
    for (int axis = first; axis < end; axis++) filled.dims[axis] = scores.dims[axis];
    fi__size dims[] = {fi__span(&filled, 0, rows), fi__dim(x, rows), fi__dim(x, rows + 1)};
    fi__set_attention_input(m, *input, fi__reshape_to(g, fi__broadcast(g, x, &filled), 3, dims),
                            fi__span(&scores, end, rows));
}

/* ---- A softmax that is an output too ---- */

static fi__value fi__under_reshapes(fi__value x) {
    while (x->primitive == FI__RESHAPE) x = x->inputs[0];
    return x;
}

/* 1 + the index of an output that is a reshape of `x`, of the old graph; or 0. */
static int fi__output_of(fi__rewriter *r, fi__value x) {
    fi__job *job = r->g->job;
    int *outputs = (int *)fi__table_get(&r->notes, 2);
    if (!outputs) {
        outputs = FI__NEW(job, int, r->old->nodes.count);
        for (int i = 0; i < r->old->outputs.count; i++) {
            const fi__output *output = &r->old->outputs.items[i];
            if (fi__next_state_in(r->schedule->script, output->slot) < 0)
                outputs[fi__under_reshapes(output->value)->id] = i + 1;
        }
        fi__table_put(job, &job->scratch, &r->notes, 2, outputs);
    }
    return outputs[fi__under_reshapes(x)->id];
}

static void fi__replace_shown_weights(fi__attention_match *m, fi__value attention) {
    fi__value shown = m->r->old->outputs.items[m->rule.weights_output - 1].value;
    fi__node draft =
        fi__draft(FI__ATTENTION, shown->type, &shown->shape, m->inputs, attention->input_count);
    draft.as.attention = m->rule;
    draft.as.attention.is_weights = true;
    fi__table_put(m->g->job, &m->g->job->scratch, &m->r->outputs, (fi__key)m->rule.weights_output,
                  fi__finish(m->g, &draft));
}

/* ---- A cache that each row updates at its own position ---- */

/* The update of a slice along the keys whose matrices are that input; or NULL. */
static fi__value fi__update_under(const fi__attention_match *m, int input) {
    fi__value x = fi__under_reshapes(m->inputs[input]);
    int rows = fi__rank(x) - 2;
    bool is_update = x->primitive == FI__UPDATE_SLICE && x->as.update.axis == rows &&
                     !x->as.update.wraps && fi__surely_equal(fi__dim(x, rows), m->keys) &&
                     fi__surely_equal(fi__dim(x, rows + 1), fi__dim(m->inputs[input], 2));
    return is_update ? x : NULL;
}

/* Under dependent launch, decoding loads the keys before that position while it still waits. */
static void fi__add_update_starts(fi__attention_match *m) {
    fi__graph *g = m->g;
    fi__value keys = fi__update_under(m, FI__KEYS), values = fi__update_under(m, FI__VALUES);
    if (!m->rule.is_decoding || m->rule.begins || !(m->r->schedule->card->features & FI__HAS_PDL) ||
        !keys || !values || keys->inputs[FI__STARTS] != values->inputs[FI__STARTS] ||
        !fi__surely_same_shape(&keys->shape, &values->shape))
        return;
    fi__value starts = fi__cast(g, keys->inputs[FI__STARTS], FI_I32);
    fi__shape matrices = keys->shape;
    matrices.dims[matrices.rank - 2] = matrices.dims[matrices.rank - 1] = fi__fixed(1);
    if (fi__rank(starts) && !fi__is_unit(starts, fi__rank(starts) - 1)) return;
    fi__size dims[] = {fi__elements(&matrices), fi__fixed(1), fi__fixed(1)};
    while (m->inputs[m->rule.updated]) m->rule.updated++;
    fi__set_attention_input(m, m->rule.updated,
                            fi__reshape_to(g, fi__broadcast(g, starts, &matrices), 3, dims),
                            m->rule.sharing[FI__KEYS]);
}

/* ---- The result ---- */

/* The only user of `x`, in the old graph: itself if it is an output, and NULL if it has more. */
static fi__value fi__sole_user(fi__rewriter *r, fi__value x) {
    fi__job *job = r->g->job;
    fi__value *users = (fi__value *)fi__table_get(&r->notes, 1);
    if (!users) {
        const int *uses = fi__count_uses(r->old);
        users = FI__NEW(job, fi__value, r->old->nodes.count);
        FI__EACH (fi__value, node, r->old->nodes) {
            if (uses[(*node)->id] == 1) users[(*node)->id] = *node;
            for (int i = 0; uses[(*node)->id] && i < (*node)->input_count; i++)
                if (uses[(*node)->inputs[i]->id] == 1) users[(*node)->inputs[i]->id] = *node;
        }
        fi__table_put(job, &job->scratch, &r->notes, 1, users);
    }
    return users[x->id];
}

static fi__value fi__after_reshapes(fi__rewriter *r, fi__value x) {
    for (fi__value user; (user = fi__sole_user(r, x)) && user != x; x = user)
        if (user->primitive != FI__RESHAPE) break;
    return x;
}

/* Where `user`, if it merges heads, puts the axis of queries. Otherwise -1. */
static int fi__merged_query_axis(const fi__attention_match *m, fi__value result, fi__value user) {
    int rows = fi__rank(result) - 2;
    if (!user || user->primitive != FI__VIEW || rows < 0 ||
        !fi__surely_equal(fi__count(user), fi__count(result)) ||
        !fi__surely_equal(fi__dim(result, rows), m->queries) ||
        !fi__surely_equal(fi__dim(result, rows + 1), fi__dim(m->inputs[FI__VALUES], 2)))
        return -1;
    for (int axis = 0; axis < rows; axis++)
        if (user->as.view.source[axis] == rows && user->as.view.step[axis] == 1) return axis;
    return -1;
}

/* The result lies as the transposition that follows would leave it, so that the two cancel. */
static fi__value fi__attend(fi__attention_match *m) {
    fi__value result = fi__after_reshapes(m->r, m->r->original);
    fi__value user = fi__sole_user(m->r, result);
    int query_axis = fi__merged_query_axis(m, result, user), rows = fi__rank(result) - 2;
    int order[FI_MAX_RANK];
    fi__shape stored = result->shape;
    for (int axis = 0; axis < FI_MAX_RANK; axis++) order[axis] = axis;
    m->rule.merged_heads = fi__fixed(1);
    if (query_axis >= 0) {
        m->rule.merged_heads = fi__span(&result->shape, query_axis, rows);
        for (int axis = query_axis; axis <= rows; axis++) {
            order[axis] = axis == rows ? query_axis : axis + 1;
            stored.dims[order[axis]] = fi__dim(result, axis);
        }
    }

    fi__size dims[] = {fi__size_mul(m->heads, m->queries), fi__dim(m->inputs[FI__VALUES], 2)};
    fi__shape shape = fi__make_shape(m->g->job, 2, dims);
    m->g->origin = m->origin;
    fi__value attention = fi__attention(m->g, m->inputs, &m->rule, result->type, &shape);
    if (m->rule.weights_output) fi__replace_shown_weights(m, attention);
    m->g->origin = NULL;
    return fi__transpose(m->g, fi__reshape(m->g, attention, &stored), order);
}

/* ---- The whole ---- */

/* The kernel is compiled for its width, and counts queries and keys in 32 bits. */
static bool fi__fits_attention_kernel(fi__value product, fi__size width) {
    const int64_t most = 1 << 30;
    return (product->type == FI_F32 || fi__is_half(product->type)) && !product->is_constant &&
           fi__is_fixed(width) && fi__most(width) <= FI__WIDEST_HEAD &&
           fi__most(fi__span(&product->shape, 0, 2)) < most && fi__most(fi__dim(product, 2)) < most;
}

/* Returns whether some kernel takes such attention. */
static bool fi__count_queries(fi__attention_match *m, fi__value first, fi__value scores,
                              fi__value second) {
    bool has_rows = fi__rank(scores) > 1;
    fi__size rows = has_rows ? fi__dim(scores, fi__rank(scores) - 2) : fi__fixed(1);
    /* A product may have taken the heads that share their keys as more rows. A tile is glad of
       those, but decoding finds them by itself. */
    m->queries = fi__common_divisor(fi__dim(first, 1), fi__dim(second, 1));
    if (has_rows && (m->is_step || !fi__surely_is(rows, 1)))
        m->queries = fi__common_divisor(m->queries, rows);
    m->heads = fi__size_div(fi__span(&first->shape, 0, 2), m->queries);
    m->rule.is_decoding = m->is_step && fi__most(m->queries) <= FI__MOST_DECODED_QUERIES;
    return m->rule.is_decoding ? m->rule.highest_weight == 0 : !m->rule.weights_output;
}

static bool fi__is_usable_factor(double factor) {
    return factor >= FLT_MIN && factor <= FLT_MAX / 2;
}

static fi__value fi__match_attention(fi__attention_match *m, fi__value second) {
    fi__attention_rule *rule = &m->rule;
    fi__value weights = second->inputs[0];
    m->keys = fi__dim(weights, 2);
    m->values = second->inputs[1];
    m->counted = fi__match_counted_values(m);
    rule->weights_output = m->is_step ? fi__output_of(m->r, m->r->original->inputs[0]) : 0;
    int uses = rule->weights_output ? INT32_MAX : 1;
    if (rule->weights_output) weights = fi__under_reshapes(weights);
    fi__value scores = fi__match_softmax(m, weights, &uses);
    fi__value first = scores ? fi__trace_scores(m, scores, uses, 0) : NULL;
    if (!first || !fi__fits_attention_kernel(first, fi__dim(first->inputs[0], 2)) ||
        !fi__count_queries(m, first, scores, second))
        return NULL;

    rule->scale = 1;
    if (!fi__take_path(m)) return NULL;
    m->g->origin = NULL;
    fi__take_operands(m, first);
    if (!fi__is_usable_factor(rule->scale) ||
        (m->is_capped &&
         !(fi__is_usable_factor(rule->cap) && fi__is_usable_factor(rule->scale / rule->cap))))
        return NULL;
    fi__add_mask_input(m, &rule->bias, &m->bias, true);
    fi__add_mask_input(m, &rule->mask, &m->mask, true);
    fi__bound_mask(m);
    if (m->begins.value) m->begins.value = fi__unary(m->g, FI__NEG, m->begins.value);
    fi__add_mask_input(m, &rule->begins, &m->begins, false);
    fi__add_mask_input(m, &rule->ends, &m->ends, false);
    fi__add_mask_input(m, &rule->unmasked, &m->unmasked, false);
    fi__add_mask_input(m, &rule->sinks, &m->sinks, false);
    fi__add_update_starts(m);
    return fi__reshape(m->g, fi__attend(m), &second->shape);
}

fi__value fi__recognize_attention(fi__rewriter *r, fi__value node) {
    if (node->primitive != FI__MATMUL || !fi__fits_attention_kernel(node, fi__dim(node, 2)))
        return node;
    fi__attention_match m = FI__ZERO;
    m.r = r;
    m.g = r->g;
    m.origin = node->origin;
    m.is_step = fi__runs_in_steps(r->schedule);
    fi__value fused = fi__match_attention(&m, node);
    r->g->origin = fused ? NULL : node->origin;
    return fused ? fused : node;
}
