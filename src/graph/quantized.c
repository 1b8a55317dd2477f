#include "graph/quantized.h"

/* ---- Maps and products ---- */

static fi__value fi__linear_map(fi__graph *g, fi__op op, fi__value x, fi__value scale,
                                fi__value zero, fi_type type) {
    if (zero && fi__is_filled_with(zero, 0) && fi__is_single(zero)) zero = NULL;
    if (zero && !scale) scale = fi__scalar(g, zero->type, 1);
    fi__value inputs[] = {x, scale, zero};
    int count = zero ? 3 : scale ? 2 : 1;
    fi__shape shape = x->shape;
    for (int i = 1; i < count; i++) shape = fi__broadcast_shapes(g->job, &shape, &inputs[i]->shape);
    for (int i = 0; i < count; i++) inputs[i] = fi__with_rank(g, inputs[i], shape.rank);
    fi__node draft = fi__draft(FI__MAP, type, &shape, inputs, count);
    draft.as.op = op;
    return fi__finish(g, &draft);
}

fi__value fi__quantize(fi__graph *g, fi__value x, fi__value scale, fi__value zero, fi_type type) {
    return fi__linear_map(g, FI__QUANTIZE, x, scale, zero, type);
}

fi__value fi__dequantize(fi__graph *g, fi__value levels, fi__value scale, fi__value zero,
                         fi_type type) {
    return fi__linear_map(g, FI__DEQUANTIZE, levels, scale, zero, type);
}

fi__value fi__cast_parameter(fi__graph *g, fi__value parameter, fi_type type) {
    fi__number number;
    if (!fi__is_uniform(parameter, &number)) return fi__cast(g, parameter, type);
    return fi__filled(g, type, &parameter->shape,
                      fi__convert_number(number, parameter->type, type));
}

fi__value fi__flip_signedness(fi__graph *g, fi__value x) {
    fi__value top = fi__number_value(g, x->type, fi__integer(FI__TOP_BIT));
    return fi__bitcast(g, fi__binary(g, FI__XOR, x, top), x->type == FI_I8 ? FI_U8 : FI_I8);
}

fi__value fi__narrow_product(fi__graph *g, fi__value product, fi__value a, fi__value b) {
    fi__value inputs[] = {a, b};
    fi__node draft = fi__draft(product->primitive, fi__is_byte_integer(a->type) ? FI_I32 : FI_F32,
                               &product->shape, inputs, 2);
    if (product->primitive == FI__CONV) draft.as.conv = product->as.conv;
    return fi__finish(g, &draft);
}

/* ---- Packed weights ---- */

fi__value fi__packed(fi__graph *g, const fi__value *inputs, fi__packed_rule packing,
                     fi__size depth) {
    fi__size outputs = fi__dim(inputs[FI__PACKED_CODES], 0);
    fi__shape shape = {2, {outputs, depth}};
    fi__shape blocks = {2, {outputs, fi__size_ceil_over(depth, packing.block)}};
    fi__size row_bytes = fi__size_ceil_over(depth, 8 / packing.bits);
    fi__value whole[FI__PACKED_INPUTS];
    whole[FI__PACKED_CODES] = fi__slice(g, inputs[FI__PACKED_CODES], 1, fi__fixed(0), row_bytes, 1);
    whole[FI__PACKED_SCALES] = fi__broadcast(g, inputs[FI__PACKED_SCALES], &blocks);
    whole[FI__PACKED_ZEROS] = fi__broadcast(g, inputs[FI__PACKED_ZEROS], &blocks);
    whole[FI__PACKED_CODEBOOK] = inputs[FI__PACKED_CODEBOOK];
    fi__node draft = fi__draft(FI__PACKED, inputs[FI__PACKED_SCALES]->type, &shape, whole,
                               FI__PACKED_INPUTS - !inputs[FI__PACKED_CODEBOOK]);
    draft.as.packing = packing;
    return fi__finish(g, &draft);
}

fi__value fi__transposed_packed(fi__value operand) {
    fi__value view = operand->primitive == FI__RESHAPE ? operand->inputs[0] : operand;
    if (view->primitive != FI__VIEW || !fi__is_unit(operand, 0)) return NULL;
    fi__value x = view->inputs[0], packed = x->primitive == FI__RESHAPE ? x->inputs[0] : x;
    int from = fi__rank(x) - 2, to = fi__rank(view) - 2;
    if (packed->primitive != FI__PACKED || !packed->is_weight || from < 0 || to < 0) return NULL;
    for (int axis = 0; axis < 2; axis++) {
        fi__size size = fi__dim(packed, 1 - axis);
        if (!fi__surely_equal(fi__dim(operand, 1 + axis), size) ||
            !fi__surely_equal(fi__dim(view, to + axis), size) ||
            !fi__surely_equal(fi__dim(x, from + 1 - axis), size))
            return NULL;
        if (!fi__is_unit(view, to + axis) && (view->as.view.step[to + axis] != 1 ||
                                              view->as.view.source[to + axis] != from + 1 - axis))
            return NULL;
    }
    return packed;
}

fi__value fi__packed_weight(fi__value anchor) {
    if (anchor->primitive == FI__MATMUL) return fi__transposed_packed(anchor->inputs[1]);
    fi__value base = anchor->primitive == FI__CONV ? fi__view_base(anchor->inputs[1]) : anchor;
    return base->primitive == FI__PACKED && base->is_weight ? base : NULL;
}

fi__value fi__unsigned_part(fi__graph *g, fi__value packed, int part) {
    fi__value x = packed->inputs[part];
    fi__number number;
    if (!fi__has_signed_codes(packed)) return x;
    return fi__is_uniform(x, &number)
               ? fi__filled(g, FI_U8, &x->shape, fi__integer(number.integer + FI__TOP_BIT))
               : fi__flip_signedness(g, x);
}

/* [outputs, taps, channels] */
static fi__shape fi__padded_filter_shape(fi__value conv) {
    const int64_t step = 32; /* of the tensor cores, in bytes */
    const fi__shape *filter = &conv->inputs[1]->shape;
    fi__shape shape = {3, {filter->dims[0], fi__span(filter, 2, filter->rank), filter->dims[1]}};
    if (!fi__surely_is(shape.dims[1], 1)) shape.dims[2] = fi__size_round_up(shape.dims[2], step);
    return shape;
}

fi__value fi__as_weight_rows(fi__graph *g, fi__value conv, fi__value operand) {
    if (!conv)
        return fi__swap_axes(g, fi__reshape_to(g, operand, 2, operand->shape.dims + 1), 0, 1);
    fi__shape padded = fi__padded_filter_shape(conv);
    const fi__size flat[] = {padded.dims[0], fi__dim(operand, 1), padded.dims[1]};
    const fi__size rows[] = {padded.dims[0], fi__span(&padded, 1, 3)};
    operand = fi__pad_to(g, fi__reshape_to(g, operand, 3, flat), 1, padded.dims[2]);
    return fi__reshape_to(g, fi__swap_axes(g, operand, 1, 2), 2, rows);
}

fi__value fi__from_weight_rows(fi__graph *g, fi__value conv, fi__value rows) {
    if (!conv) return fi__with_rank(g, fi__swap_axes(g, rows, 0, 1), 3);
    const fi__shape padded = fi__padded_filter_shape(conv), *filter = &conv->inputs[1]->shape;
    rows = fi__slice(g, fi__reshape(g, rows, &padded), 2, fi__fixed(0), filter->dims[1], 1);
    return fi__reshape(g, fi__swap_axes(g, rows, 1, 2), filter);
}

fi__value fi__packed_by_output(fi__graph *g, fi__value anchor) {
    fi__value packed = fi__packed_weight(anchor);
    if (!packed || !fi__is_unit(packed->inputs[FI__PACKED_SCALES], 1)) return NULL;
    if (anchor->primitive != FI__CONV) return packed;
    fi__shape padded = fi__padded_filter_shape(anchor);
    bool has_rows = fi__surely_equal(fi__dim(packed, 0), padded.dims[0]) &&
                    fi__surely_equal(fi__count(packed), fi__elements(&padded)) &&
                    fi__from_weight_rows(g, anchor, packed) == anchor->inputs[1];
    return has_rows ? packed : NULL;
}

fi__value fi__pack_codes(fi__graph *g, fi__value codes, int bits) {
    int last = fi__rank(codes) - 1, per_byte = 8 / bits;
    fi__size count = fi__size_ceil_over(fi__dim(codes, last), per_byte);
    codes = fi__pad_to(g, codes, last, fi__size_times(count, per_byte));
    fi__value bytes = fi__slice(g, codes, last, fi__fixed(0), count, per_byte);
    for (int i = 1; i < per_byte; i++) {
        fi__value next = fi__slice(g, codes, last, fi__fixed(i), count, per_byte);
        next = fi__binary(g, FI__SHIFT_LEFT, next, fi__scalar(g, FI_U8, i * bits));
        bytes = fi__binary(g, FI__OR, bytes, next);
    }
    return bytes;
}

fi__value fi__unpack_codes(fi__graph *g, fi__value bytes, int bits, fi__size count) {
    int last = fi__rank(bytes) - 1, per_byte = 8 / bits;
    if (per_byte == 1) return fi__slice(g, bytes, last, fi__fixed(0), count, 1);
    uint8_t shifts[8];
    for (int i = 0; i < per_byte; i++) shifts[i] = (uint8_t)(i * bits);
    fi__shape column = {2, {fi__count(bytes), fi__fixed(1)}}, row = {1, {fi__fixed(per_byte)}};
    fi__shape longer = bytes->shape;
    longer.dims[last] = fi__size_times(longer.dims[last], per_byte);
    fi__value codes = fi__reshape(g, bytes, &column);
    codes = fi__binary(g, FI__SHIFT_RIGHT, codes, fi__literal(g, FI_U8, &row, shifts));
    codes = fi__binary(g, FI__AND, codes, fi__scalar(g, FI_U8, (1 << bits) - 1));
    return fi__slice(g, fi__reshape(g, codes, &longer), last, fi__fixed(0), count, 1);
}

static fi__value fi__codebook_of(fi__graph *g, const fi__grid *grid, fi_type type) {
    float numbers[UINT8_MAX + 1];
    fi__shape shape = {1, {fi__fixed(1 << grid->bits)}};
    for (int code = 0; code < 1 << grid->bits; code++)
        numbers[code] = (float)fi__decoded_number(grid->type, fi__integer(code));
    return fi__cast(g, fi__literal(g, FI_F32, &shape, numbers), type);
}

/* Bytes stay as they are. Narrower codes are unsigned, so a signed level and its zero point both
   rise by half of their range. */
fi__value fi__pack_levels(fi__graph *g, fi__value levels, fi__value scales, fi__value zeros,
                          int64_t block) {
    const fi__grid *grid = fi__grid_of(levels->type);
    fi_type type = levels->type == FI_I8 ? FI_I8 : FI_U8;
    double rise = levels->type == FI_I4 ? -grid->lowest : 0;
    fi__value codes = fi__bitcast(g, levels, type), inputs[FI__PACKED_INPUTS];
    fi__number zero = {0};
    if (rise != 0) codes = fi__binary(g, FI__XOR, codes, fi__scalar(g, FI_U8, rise));
    if (!zeros || fi__is_uniform(zeros, &zero)) zeros = fi__scalar(g, type, zero.real + rise);
    else zeros = fi__cast(g, fi__add(g, zeros, fi__scalar(g, zeros->type, rise)), type);
    inputs[FI__PACKED_CODES] = fi__pack_codes(g, codes, grid->bits);
    inputs[FI__PACKED_SCALES] = scales;
    inputs[FI__PACKED_ZEROS] = zeros;
    inputs[FI__PACKED_CODEBOOK] =
        grid->fraction_bits ? fi__codebook_of(g, grid, scales->type) : NULL;
    fi__packed_rule packing = {grid->bits, (int)block};
    return fi__packed(g, inputs, packing, fi__dim(levels, 1));
}
