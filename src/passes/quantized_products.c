/* Moves DEQUANTIZE out of the operands of matrix work, and into its epilogue. The product is then
   of bytes. Where that has no kernel it is of steps in float16, which holds them exactly. */
#include "passes/quantization.h"

#include <math.h>

/* Sums of whole numbers are exact in float32 up to this. */
#define FI__LARGEST_EXACT_SUM 16777216.0

/* ---- In floats ---- */

/* Those of a concatenation are written by the kernels that compute its pieces. */
static fi__value fi__half_steps(fi__graph *g, const fi__levels *levels) {
    fi__value zero = levels->zero ? fi__cast_parameter(g, levels->zero, FI_F16) : NULL;
    fi__value x = levels->stored;
    if (x->primitive != FI__CONCAT || x->is_weight || (zero && !fi__is_single(zero)))
        return fi__dequantize(g, x, NULL, zero, FI_F16);
    fi__value *pieces = FI__NEW(g->job, fi__value, x->input_count);
    for (int i = 0; i < x->input_count; i++)
        pieces[i] = fi__dequantize(g, x->inputs[i], NULL, zero, FI_F16);
    fi__value steps = fi__retyped_clone(g, x, pieces, FI_F16);
    fi__credit(g, steps, x->origin);
    return steps;
}

/* How far from their zero point they can lie. */
static double fi__most_steps(const fi__levels *levels) {
    const fi__grid *grid = fi__grid_of(levels->stored->type);
    fi__number zero = {0};
    if (levels->zero && !fi__is_uniform(levels->zero, &zero)) return grid->highest - grid->lowest;
    return fmax(grid->highest - (double)zero.integer, (double)zero.integer - grid->lowest);
}

static fi__value fi__float_sums(fi__graph *g, fi__value product, fi__value a, fi__value b,
                                const char *why) {
    fi__value sums = fi__narrow_product(g, product, a, b);
    sums->why_in_floats = why;
    return sums;
}

/* In int32. Where sums could grow inexact, the right operand is split into digits, with a product
   each. NULL if even digits of one bit are too large. */
static fi__value fi__exact_float_sums(fi__graph *g, fi__value product, const fi__levels *left,
                                      const fi__levels *right, const char *why) {
    fi__value a = fi__half_steps(g, left), b = fi__half_steps(g, right);
    fi__size depth =
        product->primitive == FI__CONV ? fi__span(&b->shape, 1, fi__rank(b)) : fi__dim(a, 2);
    double largest_digit = FI__LARGEST_EXACT_SUM / (double)fi__most(depth) / fi__most_steps(left);
    if (largest_digit < 1) return NULL;
    /* Digits of either sign reach only half of their base. */
    int64_t base = (int64_t)2 << ilogb(largest_digit);
    fi__values digits = FI__ZERO;
    for (int64_t reach = (int64_t)fi__most_steps(right); (double)reach > largest_digit;
         reach = fi__ceil_div(reach, base)) {
        fi__value higher = fi__unary(g, FI__ROUND, fi__times(g, b, 1 / (double)base));
        FI__PUSH(g->job, digits, fi__sub(g, b, fi__times(g, higher, (double)base)));
        b = higher;
    }
    fi__value y = fi__cast(g, fi__float_sums(g, product, a, b, why), FI_I32);
    while (digits.count) {
        fi__value lower = fi__float_sums(g, product, a, digits.items[--digits.count], why);
        lower = fi__cast(g, lower, FI_I32);
        y = fi__add(g, fi__times(g, y, (double)base), lower);
    }
    return y;
}

/* ---- Products ---- */

/* Those that sum the input, for a weight's zero point: over channels, and then over taps. */
static int fi__summing_launches(fi__value product, const fi__levels *weight) {
    fi__value w = weight->stored;
    bool has_taps =
        product->primitive == FI__CONV && !fi__surely_is(fi__span(&w->shape, 2, fi__rank(w)), 1);
    return weight->zero ? 1 + has_taps : 0;
}

static const char *fi__obstacle_to_bytes(const fi__schedule *s, fi__value product,
                                         const fi__levels *a, const fi__levels *b) {
    fi_type left = a->stored->type, right = b->stored->type;
    bool are_integers = fi__is_byte_integer(left) && fi__is_byte_integer(right);
    bool are_fp8 = fi__is_fp8_operand(left) && fi__is_fp8_operand(right);
    if (!are_integers && !are_fp8) return "no kernel multiplies the types of its operands";
    if (product->primitive == FI__CONV && product->as.conv.transposed)
        return "no 8-bit kernel takes such a transposed convolution";
    int launches = fi__summing_launches(product, b);
    if (launches && product->type != FI_I32 &&
        fi__are_floats_faster(s, product, FI_F16, launches, 1))
        return "the sums for its weight's zero point would take longer than 8 bits save";
    return fi__why_in_floats(s, product, left, right);
}

/* Why scales cannot wait until after the sums, or NULL. */
static const char *fi__obstacle_to_moving(fi__value product, const fi__levels *a,
                                          const fi__levels *b) {
    bool is_conv = product->primitive == FI__CONV;
    unsigned outputs = is_conv && !product->as.conv.transposed ? 1u << 0 : 0;
    if (!fi__is_alike_along(a, is_conv ? ~0u : 1u << 2) ||
        !fi__is_alike_along(b, is_conv ? ~outputs : 1u << 1))
        return "its scales or zero points vary along an axis that is summed";
    const fi__levels *both[] = {a, b};
    for (int i = 0; i < 2; i++)
        if (fi__is_small_float(both[i]->stored->type) &&
            (both[i]->zero || fi__filter_mask(product)))
            return "its 8-bit floats have a zero point, or its filter is padded";
    return NULL;
}

/* Of the sums, in float32; or NULL. */
static fi__value fi__joint_scale(fi__graph *g, fi__value product, fi__value left, fi__value right) {
    if (left) left = fi__cast_parameter(g, left, FI_F32);
    if (right) right = fi__cast_parameter(g, right, FI_F32);
    if (right && product->primitive == FI__CONV) right = fi__along(g, right, 1, fi__rank(product));
    if (!left || !right) return left ? left : right;
    fi__number a, b;
    bool are_known = fi__is_uniform(left, &a) && fi__is_uniform(right, &b);
    return are_known ? fi__scalar(g, FI_F32, a.real * b.real) : fi__mul(g, right, left);
}

static fi__value fi__product_of_steps(fi__rewriter *r, fi__value product, const fi__levels *a,
                                      const fi__levels *b) {
    fi__graph *g = r->g;
    const char *why = fi__obstacle_to_bytes(r->schedule, product, a, b);
    fi__value sums = NULL;
    if (why && product->type == FI_I32) {
        sums = fi__exact_float_sums(g, product, a, b, why);
    } else if (why) {
        fi__value left = fi__half_steps(g, a), right = fi__pack_steps(r, product, *b);
        sums = fi__float_sums(g, product, left, right ? right : fi__half_steps(g, b), why);
    }
    if (!sums)
        sums = fi__is_code(a->stored->type)
                   ? fi__narrow_product(g, product, a->stored, b->stored)
                   : fi__sum_steps(g, product, *a, fi__as_if_packed(g, product, *b));
    if (product->type == FI_I32) return sums;
    return fi__dequantize(g, sums, fi__joint_scale(g, product, a->scale, b->scale), NULL,
                          product->type);
}

/* The left operand before it was rounded, if the product is faster without that; or NULL. */
static fi__value fi__unrounded_operand(fi__rewriter *r, fi__value product, const fi__levels *a,
                                       const fi__levels *b, const fi__origin **origin) {
    /* One rounds, and sums too. A dynamic range takes another, or slows the kernel before. */
    const int launches = (a->scale && !a->scale->is_constant) +
                         FI__MAX(fi__summing_launches(product, b), 1),
              bytes = 3;
    if (!fi__is_float(product->type) || !b->stored->is_weight ||
        !fi__are_floats_faster(r->schedule, product, product->type, launches, bytes))
        return NULL;
    fi__value x = fi__before_rounding(r->g, a, origin);
    return x ? fi__cast(r->g, x, product->type) : NULL;
}

/* `weight` is NULL if it stays as it is. */
static fi__value fi__product_of_floats(fi__graph *g, fi__value product, fi__value x,
                                       fi__value weight, const char *why) {
    const fi__value inputs[] = {x, weight ? weight : product->inputs[1], fi__filter_mask(product)};
    fi__value result = fi__clone(g, product, inputs);
    result->why_in_floats = why;
    return result;
}

static fi__value fi__quantize_product(fi__rewriter *r, fi__value product) {
    fi__graph *g = r->g;
    const fi__origin *origin = g->origin;
    fi__levels a, b;
    g->origin = NULL; /* views do none of its work */
    bool has_left = fi__match_levels(g, product->inputs[0], &a, &origin);
    bool has_right = fi__match_levels(g, product->inputs[1], &b, &origin);
    bool has_both = has_left && has_right;
    fi__value x = has_both ? fi__unrounded_operand(r, product, &a, &b, &origin) : NULL;
    const char *why = x          ? "rounding its input would take longer than 8 bits save"
                      : has_both ? fi__obstacle_to_moving(product, &a, &b)
                                 : NULL;
    if (has_both && !why) {
        g->origin = origin;
        return fi__product_of_steps(r, product, &a, &b);
    }
    fi__value packed = fi__pack_weight(r, product);
    if (has_left != has_right && !packed) why = "only one of its operands is quantized to 8 bits";
    g->origin = x ? origin : product->origin;
    return fi__product_of_floats(g, product, x ? x : product->inputs[0], packed, why);
}

/* ---- Tables ---- */

static fi__value fi__picked_parameter(fi__graph *g, fi__value gather, fi__value parameter) {
    if (!parameter || fi__is_unit(parameter, gather->as.axis)) return parameter;
    return fi__gather(g, parameter, gather->inputs[1], gather->as.axis);
}

/* Only what is picked is dequantized. */
static fi__value fi__gather_levels(fi__graph *g, fi__value gather) {
    fi__levels table;
    if (!fi__match_levels(g, gather->inputs[0], &table, &g->origin)) return gather;
    fi__value stored = fi__gather(g, table.stored, gather->inputs[1], gather->as.axis);
    fi__value scale = fi__picked_parameter(g, gather, table.scale);
    return fi__dequantize(g, stored, scale, fi__picked_parameter(g, gather, table.zero),
                          gather->type);
}

/* ---- Requantizing ---- */

/* `x` over `divisor`, which is positive, if that takes no further work in a run; or NULL. */
static fi__value fi__freely_divided(fi__rewriter *r, fi__value x, double divisor, int moves) {
    fi__graph *g = r->g;
    fi__number number;
    if (fi__is_uniform(x, &number) && fi__is_single(x))
        return fi__with_rank(g, fi__scalar(g, x->type, number.real / divisor), fi__rank(x));
    if (x->is_weight) return fi__over(g, x, divisor);
    bool scales = fi__is_map(x, FI__DEQUANTIZE) && x->input_count > FI__SCALE;
    bool passes =
        x->primitive == FI__RESHAPE || fi__is_map(x, FI__ADD) || fi__is_map_with(x, FI__CLAMPS);
    if (moves > FI__MOST_MOVES / 2 || !(scales || passes) ||
        (!fi__has_one_use(r, x) && !fi__decodes_levels(x)))
        return NULL;
    fi__value inputs[3];
    for (int i = 0; i < x->input_count; i++) {
        inputs[i] = x->inputs[i];
        if (scales && i != FI__SCALE) continue;
        inputs[i] = fi__freely_divided(r, inputs[i], divisor, moves + 1);
        if (!inputs[i]) return NULL;
    }
    g->origin = fi__join_origins(g->job, g->origin, x->origin);
    return fi__clone(g, x, inputs);
}

/* The scale of a result joins those that it was made with. Halves would not hold them. */
static fi__value fi__fold_scale(fi__rewriter *r, fi__value quantize) {
    fi__value x = quantize->inputs[0], scale = fi__parameter_of(quantize, FI__SCALE);
    const fi__origin *origin = r->g->origin;
    fi__number number;
    if (r->schedule->precision == FI_PRECISION_EXACT || quantize->partition || x->type != FI_F32 ||
        x->is_weight || !scale || !fi__is_uniform(scale, &number) || !(number.real > 0))
        return quantize;
    fi__value steps = fi__freely_divided(r, x, number.real, 0);
    if (steps)
        return fi__quantize(r->g, steps, NULL, fi__parameter_of(quantize, FI__ZERO_POINT),
                            quantize->type);
    r->g->origin = origin;
    return quantize;
}

fi__value fi__quantize_products(fi__rewriter *r, fi__value node) {
    if (node->is_weight || node->type == FI_F64) return node;
    if (fi__is_matrix_work(node)) return fi__quantize_product(r, node);
    if (node->primitive == FI__GATHER && node->inputs[0]->is_weight)
        return fi__gather_levels(r->g, node);
    return fi__is_map(node, FI__QUANTIZE) ? fi__fold_scale(r, node) : node;
}
