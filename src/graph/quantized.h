/* The builders of quantized values: the two maps, products of narrow operands, and packed weights.
 */
#ifndef FI__QUANTIZED_H
#define FI__QUANTIZED_H

#include "base/grids.h"
#include "graph/graph.h"

/* The operands of the maps QUANTIZE and DEQUANTIZE. */
enum { FI__MAPPED, FI__SCALE, FI__ZERO_POINT };

enum { FI__TOP_BIT = 0x80 };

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

/* The same bytes with their top bit flipped, as the other of int8 and uint8. */
FI__LIB fi__value fi__flip_signedness(fi__graph *g, fi__value x);
/* What that adds to a level. */
static inline double fi__flip_shift(fi_type from) {
    return from == FI_I8 ? FI__TOP_BIT : -FI__TOP_BIT;
}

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
/* The PACKED weight that the right operand of matrix work is a view of; or NULL. */
FI__LIB fi__value fi__packed_weight(fi__value anchor);
static inline bool fi__has_signed_codes(fi__value packed) {
    return packed->inputs[FI__PACKED_CODES]->type == FI_I8;
}
/* FI__PACKED_CODES or FI__PACKED_ZEROS. Signed ones rise by 128, to uint8. */
FI__LIB fi__value fi__unsigned_part(fi__graph *g, fi__value packed, int part);

/* The most taps of a filter that a kernel decodes as it reads. */
enum { FI__MOST_PACKED_TAPS = 32 };

/* The filter of `conv`, or with NULL a matmul's weight, as [outputs, depth]. A filter's depth runs
   over taps, and then over channels, which are padded as a filter of bytes has them. */
FI__LIB fi__value fi__as_weight_rows(fi__graph *g, fi__value conv, fi__value operand);
/* The reverse. */
FI__LIB fi__value fi__from_weight_rows(fi__graph *g, fi__value conv, fi__value rows);
/* The anchor's PACKED weight if it has those rows, each of which is one block; or NULL. */
FI__LIB fi__value fi__packed_by_output(fi__graph *g, fi__value anchor);
static inline fi__value fi__if_conv(fi__value x) { return x->primitive == FI__CONV ? x : NULL; }

/* Codes of `bits` along the last axis, from a uint8 each into full bytes, the first in the low
   bits. The last byte is padded with zeros. */
FI__LIB fi__value fi__pack_codes(fi__graph *g, fi__value codes, int bits);
/* The reverse, which keeps `count` of each row. */
FI__LIB fi__value fi__unpack_codes(fi__graph *g, fi__value bytes, int bits, fi__size count);
/* The matrix `levels`, of any grid of 4 or 8 bits, dequantized in blocks along its rows. `zeros`
   may be NULL, and must be for a small float. */
FI__LIB fi__value fi__pack_levels(fi__graph *g, fi__value levels, fi__value scales, fi__value zeros,
                                  int64_t block);

#endif
