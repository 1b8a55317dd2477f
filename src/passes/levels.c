/* Finds the stored levels under a float tensor. What has moved the floats since they were
   dequantized moves the levels instead, and their scales and zero points with them. */
#include "passes/quantization.h"

bool fi__are_same_parameter(fi__value a, fi__value b) {
    if (!a || !b || a == b) return a == b;
    fi__number in_a, in_b;
    if (!fi__is_single(a) || !fi__is_single(b) || a->type != b->type) return false;
    if (fi__is_uniform(a, &in_a) && fi__is_uniform(b, &in_b)) return in_a.integer == in_b.integer;
    return fi__view_base(a) == fi__view_base(b) && fi__is_single(fi__view_base(a));
}

bool fi__is_round_trip(fi__value x) {
    if (!fi__is_map(x, FI__DEQUANTIZE) || !fi__is_map(x->inputs[0], FI__QUANTIZE)) return false;
    for (int which = FI__SCALE; which <= FI__ZERO_POINT; which++)
        if (!fi__are_same_parameter(fi__parameter_of(x, which),
                                    fi__parameter_of(x->inputs[0], which)))
            return false;
    return x->input_count > FI__SCALE && x->inputs[0]->inputs[0]->type == x->type;
}

static bool fi__varies_along(fi__value parameter, unsigned axes) {
    for (int axis = 0; parameter && axis < fi__rank(parameter); axis++)
        if (axes >> axis & 1 && !fi__is_unit(parameter, axis)) return true;
    return false;
}

bool fi__is_alike_along(const fi__levels *levels, unsigned axes) {
    return !fi__varies_along(levels->scale, axes) && !fi__varies_along(levels->zero, axes);
}

/* Whether steps along `axis` of a view leave `parameter`, of its input, the same. */
static bool fi__keeps_parameter(fi__value view, int axis, fi__value parameter) {
    if (view->primitive == FI__VIEW)
        return !view->as.view.step[axis] || fi__is_unit(parameter, view->as.view.source[axis]);
    fi__value x = view->inputs[0];
    for (int own = 0; own < fi__rank(x); own++)
        if (!fi__is_unit(parameter, own) &&
            !fi__surely_multiple(fi__stride_of(view, axis),
                                 fi__span(&x->shape, own, fi__rank(x))) &&
            !fi__surely_multiple(fi__stride_of(x, own),
                                 fi__span(&view->shape, axis, fi__rank(view))))
            return false;
    return true;
}

static fi__value fi__viewed_parameter(fi__graph *g, fi__value view, fi__value parameter) {
    if (!parameter) return NULL;
    if (fi__is_single(parameter))
        return fi__with_rank(g, fi__reshape_to(g, parameter, 0, NULL), fi__rank(view));
    fi__value whole = fi__broadcast(g, parameter, &view->inputs[0]->shape);
    whole = fi__same_view_of(g, view, whole);
    for (int axis = 0; axis < fi__rank(view); axis++)
        if (fi__keeps_parameter(view, axis, parameter))
            whole = fi__fixed_slice(g, whole, axis, 0, 1);
    return whole;
}

static void fi__view_levels(fi__graph *g, fi__value view, fi__levels *levels) {
    levels->stored = fi__same_view_of(g, view, levels->stored);
    levels->scale = fi__viewed_parameter(g, view, levels->scale);
    levels->zero = fi__viewed_parameter(g, view, levels->zero);
}

/* Zero is the zero point. */
static bool fi__pad_levels(fi__graph *g, fi__value pad, fi__levels *levels) {
    fi__value inputs[] = {levels->stored,
                          fi__number_value(g, levels->stored->type, fi__integer(0))};
    fi_type type = levels->stored->type;
    unsigned axes = 0;
    for (int axis = 0; axis < fi__rank(pad); axis++)
        axes |= (unsigned)!fi__surely_equal(fi__dim(pad, axis), fi__dim(inputs[0], axis)) << axis;
    if (!fi__is_filled_with(pad->inputs[1], 0) || !fi__is_alike_along(levels, axes)) return false;
    if (levels->zero) {
        if (!fi__is_single(levels->zero) || !fi__is_byte_integer(type)) return false;
        inputs[1] = fi__cast_parameter(g, fi__reshape_to(g, levels->zero, 0, NULL), type);
    }
    levels->stored = fi__retyped_clone(g, pad, inputs, type);
    return true;
}

static fi__value fi__parameter_in(const fi__levels *levels, int which) {
    return which == FI__SCALE ? levels->scale : levels->zero;
}

static fi__value fi__joined_parameter(fi__graph *g, fi__value concat, const fi__levels *pieces,
                                      int which) {
    int axis = concat->as.axis;
    fi__value first = fi__parameter_in(pieces, which);
    fi__value *parts = FI__NEW(g->job, fi__value, concat->input_count);
    bool are_same = !fi__varies_along(first, 1u << axis);
    fi__shape shape = concat->shape;
    unsigned varying = 0;
    for (int i = 0; i < concat->input_count; i++) {
        parts[i] = fi__parameter_in(&pieces[i], which);
        are_same &= fi__are_same_parameter(parts[i], first);
        for (int own = 0; own < shape.rank; own++)
            varying |= (unsigned)fi__varies_along(parts[i], 1u << own) << own;
    }
    if (are_same) return first;
    for (int own = 0; own < shape.rank; own++)
        if (!(varying >> own & 1)) shape.dims[own] = fi__fixed(1);
    for (int i = 0; i < concat->input_count; i++) {
        if (!parts[i]) parts[i] = fi__scalar(g, FI_F32, which == FI__SCALE);
        shape.dims[axis] = fi__dim(concat->inputs[i], axis);
        parts[i] = fi__broadcast(g, fi__cast_parameter(g, parts[i], FI_F32), &shape);
    }
    return fi__concat(g, parts, concat->input_count, axis);
}

/* The same steps, as the other of int8 and uint8. */
static void fi__flip_levels(fi__graph *g, fi__levels *levels) {
    double shift = fi__flip_shift(levels->stored->type);
    fi__value zero = levels->zero ? fi__cast_parameter(g, levels->zero, FI_F32) : NULL;
    levels->stored = fi__flip_signedness(g, levels->stored);
    levels->zero = zero ? fi__plus(g, zero, shift)
                        : fi__with_rank(g, fi__scalar(g, FI_F32, shift), fi__rank(levels->stored));
}

typedef struct fi__level_search {
    fi__graph *g;
    const fi__origin *origin;
} fi__level_search;

static bool fi__search_levels(fi__level_search *s, fi__value x, fi__levels *levels, int moves);

static bool fi__concat_levels(fi__level_search *s, fi__value concat, fi__levels *levels,
                              int moves) {
    fi__graph *g = s->g;
    fi__levels *pieces = FI__NEW(g->job, fi__levels, concat->input_count);
    fi__value *stored = FI__NEW(g->job, fi__value, concat->input_count);
    for (int i = 0; i < concat->input_count; i++) {
        if (!fi__search_levels(s, concat->inputs[i], &pieces[i], moves)) return false;
        fi_type own = pieces[i].stored->type, first = pieces[0].stored->type;
        if (own != first && fi__is_byte_integer(own) && fi__is_byte_integer(first))
            fi__flip_levels(g, &pieces[i]);
        stored[i] = pieces[i].stored;
        if (stored[i]->type != stored[0]->type) return false;
    }
    levels->stored = fi__concat(g, stored, concat->input_count, concat->as.axis);
    levels->scale = fi__joined_parameter(g, concat, pieces, FI__SCALE);
    levels->zero = fi__joined_parameter(g, concat, pieces, FI__ZERO_POINT);
    return true;
}

/* Such as a filter that BatchNorm has been folded into. */
static bool fi__scale_levels(fi__level_search *s, fi__value product, fi__levels *levels,
                             int moves) {
    fi__value x = product->inputs[0], factor = product->inputs[1];
    if (!product->is_weight || !fi__is_float(x->type) || fi__broadcasts(product, x) ||
        !fi__search_levels(s, x, levels, moves))
        return false;
    levels->scale = levels->scale
                        ? fi__mul(s->g, levels->scale, fi__cast(s->g, factor, levels->scale->type))
                        : factor;
    return true;
}

static bool fi__search_levels(fi__level_search *s, fi__value x, fi__levels *levels, int moves) {
    if (moves++ > FI__MOST_MOVES) return false;
    s->origin = fi__join_origins(s->g->job, s->origin, x->origin);
    if (fi__decodes_levels(x)) {
        levels->stored = x->inputs[0];
        levels->scale = fi__parameter_of(x, FI__SCALE);
        levels->zero = fi__parameter_of(x, FI__ZERO_POINT);
        return fi_type_size(levels->stored->type) == 1 && !fi__broadcasts(x, levels->stored);
    }
    if (fi__is_float_cast(x)) return fi__search_levels(s, x->inputs[0], levels, moves);
    if (fi__is_map(x, FI__MUL)) return fi__scale_levels(s, x, levels, moves);
    /* Only of weights, as a projection's are joined; and only once, since it branches. */
    if (x->primitive == FI__CONCAT)
        return x->is_weight && moves <= FI__MOST_MOVES / 2 &&
               fi__concat_levels(s, x, levels, FI__MOST_MOVES / 2);
    if (!fi__has_trait(x, FI__INDEXES) || !fi__search_levels(s, x->inputs[0], levels, moves))
        return false;
    if (x->primitive == FI__PAD) return fi__pad_levels(s->g, x, levels);
    fi__view_levels(s->g, x, levels);
    return true;
}

bool fi__match_levels(fi__graph *g, fi__value x, fi__levels *levels, const fi__origin **origin) {
    fi__level_search s = {g, *origin};
    if (!fi__search_levels(&s, x, levels, 0)) return false;
    *origin = s.origin;
    return true;
}
