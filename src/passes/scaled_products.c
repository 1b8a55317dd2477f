/* Dynamic quantization writes an integer product, and then scales it. That becomes a float product
   of dequantized operands, which the other passes know. */
#include "passes/quantization.h"

typedef struct fi__scaled_product {
    fi__value product;
    fi__value left, right; /* the scales of the operands, perhaps swapped if neither is a weight */
    fi__value bias;        /* floats, or NULL */
    const fi__origin *origin;
} fi__scaled_product;

/* The floats that `x` counts in whole steps of `scale`, viewed as `x` is; or NULL. */
static fi__value fi__counted_bias(fi__graph *g, fi__value x, fi__value scale,
                                  const fi__origin **origin) {
    const fi__op steps[] = {FI__CAST, FI__FLOOR, FI__DIV};
    fi__value counts = x->primitive == FI__RESHAPE ? x->inputs[0] : x, bias = counts;
    *origin = fi__join_origins(g->job, *origin, x->origin);
    for (int i = 0; i < FI__COUNT(steps); bias = bias->inputs[0], i++) {
        if (!fi__is_map(bias, steps[i])) return NULL;
        if (steps[i] == FI__DIV && fi__view_base(bias->inputs[1]) != fi__view_base(scale))
            return NULL;
        *origin = fi__join_origins(g->job, *origin, bias->origin);
    }
    bool suits = bias->is_weight && fi__is_single(scale) &&
                 fi__surely_same_shape(&bias->shape, &counts->shape);
    return suits ? fi__reshape(g, bias, &x->shape) : NULL;
}

static bool fi__split_scales(fi__value factor, fi__scaled_product *p) {
    factor = fi__view_base(factor);
    if (!fi__is_map(factor, FI__MUL)) return false;
    int side = factor->inputs[0]->is_weight;
    p->left = factor->inputs[side], p->right = factor->inputs[1 - side];
    return fi__is_single(p->left) && (p->right->is_weight || fi__is_single(p->right));
}

static bool fi__scales_by_output(fi__value factor, fi__value sums, const fi__scaled_product *p) {
    bool is_conv = p->product->primitive == FI__CONV;
    if (!fi__surely_equal(fi__count(p->right), fi__count(factor))) return false;
    if (fi__is_single(factor)) return true;
    return factor->primitive != FI__VIEW && (!is_conv || sums == p->product) &&
           fi__surely_equal(fi__count(factor), fi__dim(factor, is_conv ? 1 : fi__rank(sums) - 1)) &&
           fi__surely_equal(fi__count(factor), fi__dim(p->product, is_conv ? 1 : 2));
}

/* Older quantizers add the bias to the integers, rounded down. */
static bool fi__match_scaled_product(fi__rewriter *r, fi__value node, fi__scaled_product *p) {
    fi__job *job = r->g->job;
    fi__value cast = node->inputs[0], factor = node->inputs[1];
    if (node->type != FI_F32 || !fi__is_map(cast, FI__CAST) || fi__broadcasts(node, cast) ||
        cast->inputs[0]->type != FI_I32 || !fi__has_one_use(r, cast))
        return false;
    fi__value sums = cast->inputs[0];
    p->origin = fi__join_origins(job, cast->origin, fi__view_base(factor)->origin);
    if (fi__is_map(sums, FI__ADD)) {
        p->origin = fi__join_origins(job, p->origin, sums->origin);
        p->bias = fi__counted_bias(r->g, sums->inputs[1], factor, &p->origin);
        if (!p->bias || !fi__has_one_use(r, sums) || fi__broadcasts(sums, sums->inputs[0]) ||
            fi__must_be_exact(r->schedule, sums))
            return false;
        sums = sums->inputs[0];
    }
    p->product = sums->primitive == FI__RESHAPE ? sums->inputs[0] : sums;
    p->origin = fi__join_origins(job, p->origin, p->product->origin);
    return fi__is_matrix_work(p->product) && fi__has_one_use(r, sums) &&
           fi__has_one_use(r, p->product) && fi__split_scales(factor, p) &&
           fi__scales_by_output(factor, sums, p);
}

static fi__value fi__real_operand(fi__graph *g, const fi__levels *levels) {
    fi__value zero = levels->zero ? fi__cast_parameter(g, levels->zero, FI_F32) : NULL;
    return fi__dequantize(g, levels->stored, levels->scale, zero, FI_F32);
}

/* The product of the floats under two operands that are both dynamically quantized; or NULL. No
   kernel takes a batch of bytes, and attention fuses only without the rounding. */
static fi__value fi__unrounded_product(fi__rewriter *r, fi__scaled_product *p, fi__levels a,
                                       fi__levels b) {
    if (p->bias || fi__must_be_exact(r->schedule, p->product)) return NULL;
    for (int swaps = 0; swaps < 2; swaps++) {
        a.scale = swaps ? p->right : p->left, b.scale = swaps ? p->left : p->right;
        fi__value inputs[] = {fi__before_rounding(r->g, &a, &p->origin), NULL};
        inputs[1] = inputs[0] ? fi__before_rounding(r->g, &b, &p->origin) : NULL;
        if (inputs[1]) return fi__retyped_clone(r->g, p->product, inputs, FI_F32);
    }
    return NULL;
}

/* NULL if its bias is rounded by some other scale, which might be what the model means. */
static fi__value fi__product_by_weight(fi__graph *g, const fi__scaled_product *p, fi__levels a,
                                       fi__levels b) {
    const fi__origin *rounding = NULL;
    a.scale = fi__reshape_to(g, p->left, 0, NULL);
    b.scale =
        fi__along(g, p->right, p->product->primitive == FI__CONV ? 0 : 2, fi__rank(p->product));
    if (p->bias && (p->left->is_constant || !fi__before_rounding(g, &a, &rounding))) return NULL;
    fi__value inputs[] = {fi__real_operand(g, &a), NULL};
    inputs[1] = fi__real_operand(g, &b);
    return fi__retyped_clone(g, p->product, inputs, FI_F32);
}

fi__value fi__scale_operands(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    const fi__origin *own = g->origin;
    fi__scaled_product p = FI__ZERO;
    fi__levels a, b;
    if (!fi__match_scaled_product(r, node, &p) ||
        !fi__match_levels(g, p.product->inputs[0], &a, &p.origin) ||
        !fi__match_levels(g, p.product->inputs[1], &b, &p.origin))
        return node;
    g->origin = NULL; /* its siblings share the left operand */
    fi__value product = p.right->is_weight ? fi__product_by_weight(g, &p, a, b)
                                           : fi__unrounded_product(r, &p, a, b);
    g->origin = product ? fi__join_origins(g->job, own, p.origin) : own;
    if (!product) return node;
    fi__credit(g, product, g->origin);
    fi__value y = fi__reshape(g, product, &node->shape);
    return p.bias ? fi__add(g, y, p.bias) : y;
}
