/* Keeps the quantized weight of a product of floats packed, also once projections have been merged
   or split. */
#include "passes/quantization.h"

#include <math.h>

static fi__value fi__find_packed(fi__graph *g, fi__value x, int moves);

/* ---- With one block for each output ---- */

static fi__value fi__as_column(fi__graph *g, fi__value parameter) {
    if (!parameter) return NULL;
    const fi__size column[] = {fi__count(parameter), fi__fixed(1)};
    return fi__reshape_to(g, parameter, 2, column);
}

/* `conv` is NULL for a matmul's weight. */
static fi__value fi__pack_rows(fi__graph *g, fi__value conv, const fi__levels *levels,
                               fi_type type) {
    if (!fi__is_alike_along(levels, conv ? ~1u : 1u << 1) ||
        (levels->zero && fi__is_small_float(levels->stored->type)))
        return NULL;
    fi__value rows = fi__as_weight_rows(g, conv, levels->stored);
    int64_t depth = fi__most(fi__dim(rows, 1));
    if (depth > INT32_MAX) return NULL;
    fi__value scales = levels->scale ? fi__as_column(g, fi__cast_parameter(g, levels->scale, type))
                                     : fi__scalar(g, type, 1);
    return fi__pack_levels(g, rows, scales, fi__as_column(g, levels->zero), depth);
}

static fi__value fi__pack_by_output(fi__graph *g, fi__value conv, fi__value x) {
    fi__levels levels;
    const fi__origin *origin = NULL;
    if (!fi__match_levels(g, x, &levels, &origin)) return NULL;
    fi__value packed = fi__pack_rows(g, conv, &levels, x->type);
    if (packed) fi__credit(g, packed, origin);
    return packed;
}

/* ---- Matmuls ---- */

static bool fi__are_packed_alike(fi__value a, fi__value b) {
    return a->as.packing.bits == b->as.packing.bits && a->as.packing.block == b->as.packing.block &&
           a->inputs[FI__PACKED_ZEROS]->type == b->inputs[FI__PACKED_ZEROS]->type &&
           fi__parameter_of(a, FI__PACKED_CODEBOOK) == fi__parameter_of(b, FI__PACKED_CODEBOOK);
}

/* One number stays one number. */
static fi__value fi__joined_part(fi__graph *g, const fi__value *pieces, int count, int part) {
    fi__value *parts = FI__NEW(g->job, fi__value, count);
    fi__value first = fi__view_base(pieces[0]->inputs[part]);
    bool is_one_number = part != FI__PACKED_CODES && fi__is_single(first);
    for (int i = 0; i < count; i++) {
        parts[i] = pieces[i]->inputs[part];
        is_one_number &= fi__view_base(parts[i]) == first;
    }
    return is_one_number ? fi__reshape_to(g, first, 0, NULL) : fi__concat(g, parts, count, 0);
}

static fi__value fi__join_packed(fi__graph *g, fi__value concat) {
    fi__value *pieces = FI__NEW(g->job, fi__value, concat->input_count), inputs[FI__PACKED_INPUTS];
    for (int i = 0; i < concat->input_count; i++) {
        pieces[i] = fi__find_packed(g, concat->inputs[i], 0);
        if (!pieces[i] || !fi__are_packed_alike(pieces[0], pieces[i])) return NULL;
    }
    for (int part = 0; part < FI__PACKED_CODEBOOK; part++)
        inputs[part] = fi__joined_part(g, pieces, concat->input_count, part);
    inputs[FI__PACKED_CODEBOOK] = fi__parameter_of(pieces[0], FI__PACKED_CODEBOOK);
    fi__value packed = fi__packed(g, inputs, pieces[0]->as.packing, fi__dim(concat, 1));
    for (int i = 0; i < concat->input_count; i++) fi__credit(g, packed, pieces[i]->origin);
    return packed;
}

static bool fi__slices_outputs(fi__value x) {
    if (x->primitive != FI__VIEW || fi__rank(x->inputs[0]) != 3 || !fi__is_unit(x->inputs[0], 0))
        return false;
    const fi__view_rule *rule = &x->as.view;
    return rule->source[1] == 1 && rule->step[1] == 1 && rule->source[2] == 2 && rule->step[2] &&
           fi__surely_equal(fi__dim(x, 1), fi__dim(x->inputs[0], 1));
}

static fi__value fi__slice_packed(fi__graph *g, fi__value slice, fi__value whole) {
    fi__value inputs[FI__PACKED_INPUTS];
    for (int part = 0; part < FI__PACKED_CODEBOOK; part++)
        inputs[part] = fi__slice(g, whole->inputs[part], 0, slice->as.view.start[2],
                                 fi__dim(slice, 2), slice->as.view.step[2]);
    inputs[FI__PACKED_CODEBOOK] = fi__parameter_of(whole, FI__PACKED_CODEBOOK);
    fi__value packed = fi__packed(g, inputs, whole->as.packing, fi__dim(whole, 1));
    fi__credit(g, packed, whole->origin);
    return packed;
}

static fi__value fi__find_packed(fi__graph *g, fi__value x, int moves) {
    fi__value packed = fi__transposed_packed(x);
    if (!packed) packed = fi__pack_by_output(g, NULL, x);
    if (packed || !moves) return packed;
    if (x->primitive == FI__CONCAT && x->as.axis == 2) return fi__join_packed(g, x);
    fi__value whole = fi__slices_outputs(x) ? fi__find_packed(g, x->inputs[0], moves - 1) : NULL;
    return whole ? fi__slice_packed(g, x, whole) : NULL;
}

fi__value fi__packed_operand(fi__graph *g, fi__value x) {
    if (!x->is_weight || !fi__is_unit(x, 0) || !fi__is_float(x->type)) return NULL;
    if (fi__transposed_packed(x)) return x;
    fi__value packed = fi__find_packed(g, x, 2);
    return packed ? fi__from_weight_rows(g, NULL, packed) : NULL;
}

/* ---- Convolutions ---- */

/* The kernels for floats are the faster on small filters. So the smallest are held in floats, as
   many as add little to the graph's weights. */
static int64_t fi__smallest_packed_filter(fi__rewriter *r) {
    const double spare_share = 0.06;
    const int64_t negligible = 1024;
    int64_t *smallest = FI__TOUCH(r->g->job, int64_t, r->notes, 0);
    if (*smallest) return *smallest;
    double spare = 0, bytes_by_size[64] = {0};
    FI__EACH (fi__value, node, r->old->nodes) {
        if ((*node)->primitive == FI__CONSTANT)
            spare += spare_share * (double)fi__most(fi__bytes(*node));
        if ((*node)->primitive != FI__CONV || !(*node)->inputs[1]->is_weight) continue;
        double count = (double)fi__most(fi__count((*node)->inputs[1]));
        fi_type type = fi__operand_type(r->schedule->precision, (*node)->type);
        bytes_by_size[ilogb(count)] += count * ((double)fi_type_size(type) - 1);
    }
    int size = 0;
    while (size < 62 && (spare -= bytes_by_size[size]) >= 0) size++;
    return *smallest = FI__MAX((int64_t)1 << size, negligible);
}

static bool fi__can_pack_filter(fi__value conv) {
    fi__value filter = conv->inputs[1];
    return filter->is_weight && !conv->as.conv.transposed && conv->as.conv.groups == 1 &&
           !fi__filter_mask(conv) && fi__rank(conv) <= 4 && fi__is_fixed(fi__count(filter)) &&
           fi__most(fi__span(&filter->shape, 2, fi__rank(filter))) <= FI__MOST_PACKED_TAPS;
}

/* ---- Either ---- */

static bool fi__can_pack(fi__value product) {
    return product->primitive == FI__CONV ? fi__can_pack_filter(product)
                                          : fi__applies_weight(product);
}

static bool fi__is_worth_packing(fi__rewriter *r, fi__value product) {
    return fi__can_pack(product) &&
           (product->primitive != FI__CONV ||
            fi__most(fi__count(product->inputs[1])) >= fi__smallest_packed_filter(r));
}

fi__levels fi__as_if_packed(fi__graph *g, fi__value product, fi__levels weight) {
    fi__value conv = fi__if_conv(product);
    if (fi__can_pack(product))
        weight.stored = fi__from_weight_rows(g, conv, fi__as_weight_rows(g, conv, weight.stored));
    return weight;
}

fi__value fi__pack_weight(fi__rewriter *r, fi__value product) {
    fi__value weight = product->inputs[1];
    if (!fi__is_float(weight->type) || !fi__is_worth_packing(r, product)) return NULL;
    if (product->primitive != FI__CONV) return fi__packed_operand(r->g, weight);
    fi__value packed = fi__pack_by_output(r->g, product, weight);
    return packed ? fi__from_weight_rows(r->g, product, packed) : NULL;
}

fi__value fi__pack_steps(fi__rewriter *r, fi__value product, fi__levels weight) {
    fi__value conv = fi__if_conv(product);
    weight.scale = NULL;
    fi__value packed =
        fi__is_worth_packing(r, product) ? fi__pack_rows(r->g, conv, &weight, FI_F16) : NULL;
    return packed ? fi__from_weight_rows(r->g, conv, packed) : NULL;
}
