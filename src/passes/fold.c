/* Folds small constants, drops arithmetic that changes nothing, and moves what surrounds a
   convolution into its weights and padding. Weights stay expressions, for the GPU to compute. */
#include "passes/rewrite.h"
#include "reference/reference.h"

enum { FI__LARGEST_FOLDED = 64 };

static bool fi__is_short_list(fi__value x, int most) {
    return fi__is_fixed(fi__count(x)) && fi__most(fi__count(x)) <= most;
}

/* Whether it is what folding leaves: given numbers, or formulas and a list of those. */
static bool fi__is_folded(fi__value x) {
    if (x->primitive != FI__CONCAT)
        return x->primitive == FI__CONSTANT || x->primitive == FI__FORMULA;
    if (x->is_weight || !fi__is_short_list(x, FI__LARGEST_FOLDED)) return false;
    for (int i = 0; i < x->input_count; i++)
        if (!fi__is_splat(x->inputs[i])) return false;
    return true;
}

/* Scalars become kernel arguments, and short integer lists are what is left of shape arithmetic. */
static bool fi__is_worth_evaluating(fi__value node) {
    bool picks_one =
        node->primitive == FI__VIEW && fi__is_single(node) && !fi__is_float(node->type);
    bool may_be_sizes = !fi__is_float(node->type) && !fi__is_linear_map(node);
    if (!node->input_count || !node->is_constant || (fi__is_view(node) && !picks_one) ||
        !fi__is_short_list(node, may_be_sizes ? FI__LARGEST_FOLDED : 1))
        return false;
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        if (!fi__is_short_list(input, FI__LARGEST_FOLDED) || !fi__is_folded(fi__view_base(input)))
            return false;
    }
    return true;
}

static fi__value fi__drop_identity(fi__value node) {
    fi__op op = node->as.op;
    if (op != FI__ADD && op != FI__SUB && op != FI__MUL && op != FI__DIV) return node;
    for (int kept = 0; kept < (op == FI__ADD || op == FI__MUL ? 2 : 1); kept++)
        if (fi__is_filled_with(node->inputs[1 - kept], op == FI__MUL || op == FI__DIV) &&
            !fi__broadcasts(node, node->inputs[kept]))
            return node->inputs[kept];
    return node;
}

/* Whether `node` is `op` of a tensor and a weight with one value for each channel. */
static bool fi__split_per_channel(fi__value node, fi__op op, fi__value *tensor, fi__value *weight) {
    if (!fi__is_map(node, op) || fi__rank(node) < 3) return false;
    int side = node->inputs[0]->is_weight;
    *tensor = node->inputs[side];
    *weight = node->inputs[1 - side];
    return (*weight)->is_weight && !fi__broadcasts(node, *tensor) &&
           fi__surely_equal(fi__count(*weight), fi__dim(node, 1)) &&
           fi__surely_equal(fi__dim(*weight, 1), fi__dim(node, 1));
}

/* A convolution and its bias, if any, that nothing else uses. */
typedef struct fi__biased_conv {
    fi__value conv, bias;
} fi__biased_conv;

static bool fi__match_biased_conv(const fi__rewriter *r, fi__value x, fi__biased_conv *found) {
    if (!fi__split_per_channel(x, FI__ADD, &found->conv, &found->bias))
        found->conv = x, found->bias = NULL;
    return found->conv->primitive == FI__CONV && found->conv->inputs[1]->is_weight &&
           fi__has_one_use(r, x) && fi__has_one_use(r, found->conv);
}

static fi__value fi__scale_filter(fi__graph *g, fi__value conv, fi__value scale) {
    fi__value filter = conv->inputs[1];
    if (!conv->as.conv.transposed)
        return fi__mul(g, filter, fi__along(g, scale, 0, fi__rank(filter)));
    fi__size groups = fi__fixed(conv->as.conv.groups), outputs = fi__dim(filter, 1);
    fi__size filter_dims[] = {groups, fi__size_div(fi__dim(filter, 0), groups), outputs,
                              fi__stride_of(filter, 1)};
    fi__size scale_dims[] = {groups, fi__fixed(1), outputs, fi__fixed(1)};
    fi__value scaled = fi__mul(g, fi__reshape_to(g, filter, 4, filter_dims),
                               fi__reshape_to(g, scale, 4, scale_dims));
    return fi__reshape(g, scaled, &filter->shape);
}

/* BatchNorm folding, and its like: a scale goes into the filter, and a shift into the bias. */
static fi__value fi__fold_into_weights(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    fi__value x, weight;
    fi__biased_conv found;
    bool scales = fi__split_per_channel(node, FI__MUL, &x, &weight);
    if (!scales && !fi__split_per_channel(node, FI__ADD, &x, &weight)) return node;
    if (!fi__match_biased_conv(r, x, &found) || (!scales && !found.bias)) return node;
    g->origin = fi__join_origins(g->job, g->origin, x->origin);
    if (!scales) return fi__add(g, found.conv, fi__add(g, found.bias, weight));
    fi__value inputs[] = {found.conv->inputs[0], fi__scale_filter(g, found.conv, weight),
                          fi__filter_mask(found.conv)};
    fi__value conv = fi__clone(g, found.conv, inputs);
    fi__credit(g, conv, found.conv->origin);
    return found.bias ? fi__add(g, conv, fi__mul(g, found.bias, weight)) : conv;
}

static fi__value fi__fold_padding(fi__graph *g, fi__value conv) {
    fi__value padded = conv->inputs[0];
    if (conv->as.conv.transposed || padded->primitive != FI__PAD) return conv;
    fi__value x = padded->inputs[0];
    if (!fi__is_filled_with(padded->inputs[1], 0) ||
        !fi__surely_equal(fi__dim(x, 0), fi__dim(padded, 0)) ||
        !fi__surely_equal(fi__dim(x, 1), fi__dim(padded, 1)))
        return conv;
    fi__conv_rule rule = conv->as.conv;
    for (int axis = 2; axis < fi__rank(x); axis++)
        rule.pad[axis - 2] = fi__size_add(rule.pad[axis - 2], padded->as.before[axis]);
    g->origin = fi__join_origins(g->job, g->origin, padded->origin);
    fi__value folded = fi__conv(g, x, conv->inputs[1], &rule, conv->shape.dims + 2);
    return fi__masked_conv(g, folded, fi__filter_mask(conv));
}

/* Whether `piece` is a slice of `x`, from `start` along `axis`. */
static bool fi__is_slice_from(fi__value piece, fi__value x, int axis, fi__size start) {
    if (piece->primitive != FI__VIEW || piece->inputs[0] != x || fi__rank(piece) != fi__rank(x))
        return false;
    for (int at = 0; at < fi__rank(x); at++) {
        bool is_cut = at == axis;
        if (!fi__surely_equal(piece->as.view.start[at], is_cut ? start : fi__fixed(0)) ||
            (!is_cut && !fi__surely_equal(fi__dim(piece, at), fi__dim(x, at))) ||
            (!fi__is_unit(piece, at) &&
             (fi__axis_in_view(piece, at) != at || piece->as.view.step[at] != 1)))
            return false;
    }
    return true;
}

/* A roll, as in shifted windows, is a slice of two copies of the tensor. As views, it reads that in
   one way and not two, and so need not be stored. */
static fi__value fi__fold_roll(fi__graph *g, fi__value concat) {
    int axis = concat->as.axis;
    fi__value tail = concat->inputs[0], head = concat->inputs[concat->input_count - 1];
    if (concat->input_count != 2 || !head->input_count || concat->is_constant ||
        axis == fi__rank(concat) - 1 || fi__rank(concat) == FI_MAX_RANK)
        return concat;
    fi__value x = head->inputs[0];
    fi__size shift = fi__dim(head, axis), length = fi__dim(concat, axis);
    if (!fi__is_slice_from(head, x, axis, fi__fixed(0)) ||
        !fi__is_slice_from(tail, x, axis, shift) || !fi__surely_equal(length, fi__dim(x, axis)))
        return concat;
    fi__shape apart = FI__ZERO, doubled = x->shape;
    for (int at = 0; at < fi__rank(x); at++) {
        if (at == axis) fi__append_dim(g->job, &apart, fi__fixed(1));
        fi__append_dim(g->job, &apart, fi__dim(x, at));
    }
    g->origin =
        fi__join_origins(g->job, g->origin, fi__join_origins(g->job, head->origin, tail->origin));
    fi__value once = fi__reshape(g, x, &apart);
    apart.dims[axis] = fi__fixed(2);
    doubled.dims[axis] = fi__size_times(length, 2);
    return fi__slice(g, fi__reshape(g, fi__broadcast(g, once, &apart), &doubled), axis, shift,
                     length, 1);
}

fi__value fi__fold(fi__rewriter *r, fi__value node) {
    const fi__size *bits =
        fi__is_worth_evaluating(node) ? fi__try_evaluate_sizes(r->g->job, node) : NULL;
    if (bits) return fi__formula_list(r->g, node->type, &node->shape, bits);
    if (node->primitive == FI__CONV) return fi__fold_padding(r->g, node);
    if (node->primitive == FI__CONCAT) return fi__fold_roll(r->g, node);
    if (node->primitive != FI__MAP) return node;
    fi__value simpler = fi__drop_identity(node);
    return simpler != node ? simpler : fi__fold_into_weights(r, node);
}
