/* Moves each QUANTIZE up to where its input is computed, so that what is stored has 8 bits: through
   views, concatenations and MaxPool. One that meets its own DEQUANTIZE cancels. */
#include "passes/quantization.h"

/* ---- Signedness. A byte whose zero point is the other type's 0 is that type with its top bit
   flipped. It then needs no correction for a zero point, and is padded with plain zeros. ---- */

static fi_type fi__other_signedness(fi_type type) { return type == FI_I8 ? FI_U8 : FI_I8; }

static bool fi__is_better_flipped(fi_type type, fi__value zero) {
    return fi__is_byte_integer(type) && zero && fi__is_filled_with(zero, -fi__flip_shift(type));
}

/* What `x` is the flip of, or NULL. */
static fi__value fi__unflipped(fi__value x) {
    if (!fi__is_map(x, FI__BITCAST) || !fi__is_byte_integer(x->type)) return NULL;
    fi__value flip = x->inputs[0];
    bool flips = fi__is_map(flip, FI__XOR) && fi__is_byte_integer(flip->type) &&
                 fi__is_single(flip->inputs[1]) &&
                 fi__is_filled_with(flip->inputs[1], -fi__flip_shift(flip->type));
    return flips ? flip->inputs[0] : NULL;
}

/* ---- QUANTIZE ---- */

/* One with a single scale and zero point. */
typedef struct fi__quantizer {
    fi__rewriter *r;
    fi__value scale, zero; /* scalars, or NULL */
    fi_type type;
    bool keeps_order; /* of the levels as they are stored */
} fi__quantizer;

static bool fi__undoes(const fi__quantizer *q, fi__value x) {
    return fi__is_map(x, FI__DEQUANTIZE) && x->inputs[0]->type == q->type && q->keeps_order &&
           (x->type == FI_F32 || (x->type == FI_F16 && fi_type_size(q->type) == 1)) &&
           fi__are_same_parameter(fi__parameter_of(x, FI__SCALE), q->scale) &&
           fi__are_same_parameter(fi__parameter_of(x, FI__ZERO_POINT), q->zero);
}

static bool fi__drops_nothing(fi__value view) {
    return fi__guess(fi__count(view)) >= fi__guess(fi__count(view->inputs[0]));
}

/* Attention takes in the views that merge its heads, if nothing comes between. */
static bool fi__may_merge_heads(fi__value view) {
    fi__value base = fi__view_base(view);
    return base->primitive == FI__MATMUL && !fi__is_unit(base, 0) && !base->inputs[1]->is_weight;
}

static bool fi__has_single_parameters(fi__value map) {
    return map->input_count > FI__SCALE && fi__is_single(map->inputs[FI__SCALE]) &&
           (map->input_count <= FI__ZERO_POINT || fi__is_single(map->inputs[FI__ZERO_POINT]));
}

static fi__value fi__scalar_parameter(fi__graph *g, fi__value map, int which) {
    fi__value parameter = fi__parameter_of(map, which);
    return parameter ? fi__reshape_to(g, parameter, 0, NULL) : NULL;
}

/* The same view of `levels`. A QUANTIZE of attention's result moves down past it. */
static fi__value fi__view_of_levels(fi__graph *g, fi__value view, fi__value levels) {
    if (!fi__is_map(levels, FI__QUANTIZE) || !fi__has_single_parameters(levels) ||
        !levels->inputs[FI__SCALE]->is_constant || !fi__may_merge_heads(levels->inputs[0]))
        return fi__same_view_of(g, view, levels);
    fi__value x = fi__same_view_of(g, view, levels->inputs[0]);
    fi__value scale = fi__scalar_parameter(g, levels, FI__SCALE);
    g->origin = fi__join_origins(g->job, g->origin, levels->origin);
    return fi__quantize(g, x, scale, fi__scalar_parameter(g, levels, FI__ZERO_POINT), levels->type);
}

static bool fi__is_max_pool(fi__value x) {
    return x->primitive == FI__REDUCE && x->as.reduce.op == FI__MAX &&
           x->inputs[0]->primitive == FI__VIEW;
}

/* Levels that start at zero need no Relu before them. */
static bool fi__is_needless_relu(const fi__quantizer *q, fi__value x) {
    return fi__is_map(x, FI__MAX) && fi__is_filled_with(x->inputs[1], 0) &&
           fi__is_single(x->inputs[1]) && q->keeps_order && !q->zero && q->type == FI_U8;
}

/* `x`, if it scales a view by one number, as a view of that. Else NULL. */
static fi__value fi__scaled_before_view(fi__graph *g, fi__value x) {
    if (!fi__is_map(x, FI__MUL) && !fi__is_map(x, FI__DIV)) return NULL;
    fi__value view = x->inputs[0], factor = x->inputs[1];
    if (!fi__is_view(view) || !fi__drops_nothing(view) || !fi__is_single(factor)) return NULL;
    factor = fi__reshape_to(g, factor, 0, NULL);
    return fi__same_view_of(g, view, fi__binary(g, x->as.op, view->inputs[0], factor));
}

/* A piece that others read in its own levels takes a launch to get these. So with several, as in a
   dense block, the whole is better quantized at once. */
static bool fi__moves_into_pieces(const fi__quantizer *q, fi__value concat) {
    int launches = 0;
    bool are_all_same = true;
    for (int i = 0; i < concat->input_count; i++) {
        fi__value piece = concat->inputs[i];
        launches += fi__decodes_levels(piece) && !fi__has_one_use(q->r, piece);
        are_all_same &= fi__undoes(q, piece);
    }
    return launches <= 1 || are_all_same;
}

static fi__value fi__quantize_early(const fi__quantizer *q, fi__value x, int moves);

/* NULL unless it is a known number. */
static fi__value fi__quantized_fill(const fi__quantizer *q, fi__value fill) {
    fi__number number, scale, zero = {0};
    if (!fi__is_uniform(fill, &number) || !fi__is_uniform(q->scale, &scale) ||
        (q->zero && !fi__is_uniform(q->zero, &zero)))
        return NULL;
    number = fi__nearest_level(fi__grid_of(q->type), (float)(number.real / scale.real), zero.real);
    return fi__number_value(q->r->g, q->type, number);
}

/* `x`, which only picks among the elements of its inputs, on their levels. */
static fi__value fi__pick_levels(const fi__quantizer *q, fi__value x, fi__value fill, int moves) {
    fi__graph *g = q->r->g;
    fi__value *inputs = FI__NEW(g->job, fi__value, x->input_count);
    if (x->input_count > 1 && !fill) moves = FI__MAX(moves, FI__MOST_MOVES / 2);
    for (int i = 0; i < x->input_count; i++)
        inputs[i] = i && fill ? fill : fi__quantize_early(q, x->inputs[i], moves);
    const fi__origin *origin = g->origin;
    g->origin = x->origin;
    fi__value picked = fi__is_view(x) ? fi__view_of_levels(g, x, inputs[0])
                                      : fi__retyped_clone(g, x, inputs, q->type);
    g->origin = origin;
    return picked;
}

static fi__value fi__quantize_early(const fi__quantizer *q, fi__value x, int moves) {
    fi__graph *g = q->r->g;
    bool is_private = fi__has_one_use(q->r, x);
    if (fi__undoes(q, x) || fi__is_needless_relu(q, x)) {
        g->origin = fi__join_origins(g->job, g->origin, x->origin);
        if (fi__undoes(q, x)) return x->inputs[0];
        if (moves <= FI__MOST_MOVES) return fi__quantize_early(q, x->inputs[0], moves + 1);
    }
    if (moves++ > FI__MOST_MOVES) return fi__quantize(g, x, q->scale, q->zero, q->type);
    fi__value view = is_private ? fi__scaled_before_view(g, x) : NULL;
    if (view) {
        fi__credit(g, view->inputs[0], x->origin);
        return fi__quantize_early(q, view, moves);
    }
    fi__value fill = x->primitive == FI__PAD ? fi__quantized_fill(q, x->inputs[1]) : NULL;
    bool picks =
        fi__is_view(x)
            ? (fi__drops_nothing(x) && !fi__may_merge_heads(x)) || fi__undoes(q, fi__view_base(x))
            : is_private && (fill || (q->keeps_order && fi__is_max_pool(x)) ||
                             (x->primitive == FI__CONCAT && moves <= FI__MOST_MOVES / 2 &&
                              fi__moves_into_pieces(q, x)));
    return picks ? fi__pick_levels(q, x, fill, moves)
                 : fi__quantize(g, x, q->scale, q->zero, q->type);
}

static fi__value fi__move_quantize(fi__rewriter *r, fi__value node) {
    fi__number scale;
    /* One that follows from its own input's range stays by the kernel that finds that. */
    if (!fi__has_single_parameters(node) || !node->inputs[FI__SCALE]->is_constant) return node;
    fi__quantizer q = {r, fi__scalar_parameter(r->g, node, FI__SCALE), NULL, node->type, false};
    q.zero = fi__scalar_parameter(r->g, node, FI__ZERO_POINT);
    q.keeps_order = !fi__is_code(q.type) && fi__is_uniform(q.scale, &scale) && scale.real > 0;
    bool flips = fi__is_better_flipped(q.type, q.zero);
    if (flips) q.type = fi__other_signedness(q.type), q.zero = NULL;
    fi__value levels = fi__quantize_early(&q, node->inputs[0], 0);
    return flips ? fi__flip_signedness(r->g, levels) : levels;
}

/* ---- DEQUANTIZE ---- */

/* Views come last, so that a pair lies together in the epilogue of what it rounds. */
static fi__value fi__dequantize_early(fi__graph *g, fi__value levels, fi__value scale,
                                      fi__value zero, fi_type type, int moves) {
    fi__value unflipped = fi__unflipped(levels);
    fi__number number = {0};
    if (moves > FI__MOST_MOVES) return fi__dequantize(g, levels, scale, zero, type);
    if (unflipped && (!zero || fi__is_uniform(zero, &number))) {
        double point = zero ? fi__decoded_number(type, number) : 0;
        zero = fi__scalar(g, type, point + fi__flip_shift(levels->type));
        return fi__dequantize_early(g, unflipped, scale, zero, type, moves + 1);
    }
    if (!fi__is_view(levels)) return fi__dequantize(g, levels, scale, zero, type);
    fi__value real = fi__dequantize_early(g, levels->inputs[0], scale, zero, type, moves + 1);
    const fi__origin *origin = g->origin;
    g->origin = levels->origin;
    real = fi__same_view_of(g, levels, real);
    g->origin = origin;
    return real;
}

static fi__value fi__move_dequantize(fi__graph *g, fi__value node) {
    fi__value levels = node->inputs[0], zero = fi__parameter_of(node, FI__ZERO_POINT);
    if (levels->is_weight && fi__is_better_flipped(levels->type, zero) && fi__is_single(zero))
        return fi__dequantize(g, fi__flip_signedness(g, levels), node->inputs[FI__SCALE], NULL,
                              node->type);
    if (levels->is_weight || !fi__has_single_parameters(node)) return node;
    fi__value scale = fi__scalar_parameter(g, node, FI__SCALE);
    zero = fi__scalar_parameter(g, node, FI__ZERO_POINT);
    return fi__dequantize_early(g, levels, scale, zero, node->type, 0);
}

fi__value fi__move_quantizers(fi__rewriter *r, fi__value node) {
    if (fi__decodes_levels(node)) return fi__move_dequantize(r->g, node);
    if (node->is_weight) return node;
    if (fi__is_view(node) && fi__is_map(node->inputs[0], FI__QUANTIZE))
        return fi__view_of_levels(r->g, node, node->inputs[0]);
    if (fi__is_map(node, FI__MUL)) return fi__scale_operands(r, node);
    return fi__is_map(node, FI__QUANTIZE) ? fi__move_quantize(r, node) : node;
}
