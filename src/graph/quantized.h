/* The builders of quantized values: the two maps, products of narrow operands, and packed weights.
 */
#ifndef FI__QUANTIZED_H
#define FI__QUANTIZED_H

#include "base/grids.h"
#include "graph/graph.h"

/* The operands of the maps QUANTIZE and DEQUANTIZE. */
enum { FI__MAPPED, FI__SCALE, FI__ZERO_POINT };

/* `scale` and `zero` have the type of `x`, and broadcast. NULL stands for 1 and for 0. */
FI__LIB fi__value fi__quantize(fi__graph *g, fi__value x, fi__value scale, fi__value zero,
                               fi_type type);
/* The same, but they have `type`. */
FI__LIB fi__value fi__dequantize(fi__graph *g, fi__value levels, fi__value scale, fi__value zero,
                                 fi_type type);
static inline bool fi__is_linear_map(fi__value x) {
    return fi__is_map(x, FI__QUANTIZE) || fi__is_map(x, FI__DEQUANTIZE);
}
/* FI__SCALE or FI__ZERO_POINT of either map, or NULL. */
static inline fi__value fi__parameter_of(fi__value map, int which) {
    return which < map->input_count ? map->inputs[which] : NULL;
}
/* Whether it makes a stored level into a float, and does not just scale a product's sums. */
static inline bool fi__decodes_levels(fi__value x) {
    return fi__is_map(x, FI__DEQUANTIZE) && fi__grid_of(x->inputs[0]->type);
}

/* fi__cast, but one number stays a number that is known. */
FI__LIB fi__value fi__cast_parameter(fi__graph *g, fi__value parameter, fi_type type);

static inline bool fi__is_fp8_operand(fi_type type) {
    return type == FI_F8_E4M3FN || type == FI_F8_E5M2;
}
/* What `product` does, to other operands of the same shapes. Bytes of either signedness sum to
   int32, and FP8 or float16 to float32. It has no mask. */
FI__LIB fi__value fi__narrow_product(fi__graph *g, fi__value product, fi__value a, fi__value b);
static inline bool fi__has_byte_operands(fi__value x) {
    return fi__is_matrix_work(x) && x->inputs[0]->type != x->type &&
           fi_type_size(x->inputs[0]->type) == 1;
}

/* Of the FI__PACKED_INPUTS, the codebook may be NULL. Scales and zero points may broadcast. */
FI__LIB fi__value fi__packed(fi__graph *g, const fi__value *inputs, fi__packed_rule packing,
                             fi__size depth);
/* The PACKED weight whose transpose is `operand`, [1, depth, outputs]; or NULL. */
FI__LIB fi__value fi__transposed_packed(fi__value operand);
static inline fi__value fi__packed_weight(fi__value anchor) {
    return anchor->primitive == FI__MATMUL ? fi__transposed_packed(anchor->inputs[1]) : NULL;
}
/* Codes of `bits` along the last axis, from a uint8 each into full bytes, the first in the low
   bits. The last byte is padded with zeros. */
FI__LIB fi__value fi__pack_codes(fi__graph *g, fi__value codes, int bits);
/* The reverse, which keeps `count` of each row. */
FI__LIB fi__value fi__unpack_codes(fi__graph *g, fi__value bytes, int bits, fi__size count);
/* uint8 [outputs, depth] */
static inline fi__value fi__unpacked_codes(fi__graph *g, fi__value packed) {
    return fi__unpack_codes(g, packed->inputs[FI__PACKED_CODES], packed->as.packing.bits,
                            fi__dim(packed, 1));
}
/* The matrix `levels`, of any grid of 4 or 8 bits, dequantized in blocks along its rows. `zeros`
   may be NULL, and must be for a small float. */
FI__LIB fi__value fi__pack_levels(fi__graph *g, fi__value levels, fi__value scales, fi__value zeros,
                                  int64_t block);

#endif
