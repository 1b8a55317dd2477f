/* Keeps a matmul's quantized weight packed, also once projections have been merged or split. */
#include "passes/quantization.h"

static fi__value fi__find_packed(fi__graph *g, fi__value x, int moves);

/* [1, depth, outputs] as [outputs, depth] */
static fi__value fi__as_rows(fi__graph *g, fi__value x) {
    return x ? fi__swap_axes(g, fi__drop_axes(g, x, 1u << 0), 0, 1) : NULL;
}

/* Each output's weights are one block. */
static fi__value fi__pack_by_output(fi__graph *g, fi__value x) {
    fi__levels levels;
    const fi__origin *origin = NULL;
    if (!fi__match_levels(g, x, &levels, &origin) || !levels.scale ||
        !fi__is_alike_along(&levels, 1u << 1) || fi__most(fi__dim(x, 1)) > INT32_MAX ||
        (levels.zero && fi__is_small_float(levels.stored->type)))
        return NULL;
    fi__value stored = fi__as_rows(g, levels.stored);
    fi__value scales = fi__as_rows(g, fi__cast_parameter(g, levels.scale, x->type));
    fi__value packed =
        fi__pack_levels(g, stored, scales, fi__as_rows(g, levels.zero), fi__most(fi__dim(x, 1)));
    fi__credit(g, packed, origin);
    return packed;
}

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
    if (!packed) packed = fi__pack_by_output(g, x);
    if (packed || !moves) return packed;
    if (x->primitive == FI__CONCAT && x->as.axis == 2) return fi__join_packed(g, x);
    fi__value whole = fi__slices_outputs(x) ? fi__find_packed(g, x->inputs[0], moves - 1) : NULL;
    return whole ? fi__slice_packed(g, x, whole) : NULL;
}

fi__value fi__packed_operand(fi__graph *g, fi__value x) {
    if (!x->is_weight || !fi__is_unit(x, 0) || !fi__is_float(x->type)) return NULL;
    if (fi__transposed_packed(x)) return x;
    fi__value packed = fi__find_packed(g, x, 2);
    return packed ? fi__with_rank(g, fi__swap_axes(g, packed, 0, 1), 3) : NULL;
}
