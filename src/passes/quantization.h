/* What the passes on quantized graphs share. */
#ifndef FI__QUANTIZATION_PASS_H
#define FI__QUANTIZATION_PASS_H

#include "graph/quantized.h"
#include "import/operators/expressions.h"
#include "passes/rewrite.h"

enum { FI__MOST_MOVES = 12 }; /* that a quantizer is followed through; it keeps the passes linear */

static inline bool fi__must_be_exact(const fi__schedule *s, fi__value x) {
    return s->precision == FI_PRECISION_EXACT || x->partition & FI__EXACT_PARTITION;
}

/* ---- levels.c ---- */

/* A tensor as (stored - zero) * scale. Both parameters have its rank and broadcast, or are NULL.
 * Their float type may be another than its own. */
typedef struct fi__levels {
    fi__value stored, scale, zero;
} fi__levels;

/* Whether `x` is a DEQUANTIZE of up to 8 bits, perhaps moved about or scaled since. The nodes that
   are taken apart join `origin`. */
FI__LIB bool fi__match_levels(fi__graph *g, fi__value x, fi__levels *levels,
                              const fi__origin **origin);
/* Whether neither parameter varies along any of these. */
FI__LIB bool fi__is_alike_along(const fi__levels *levels, unsigned axes);
/* Either may be NULL. Ranks may differ. */
FI__LIB bool fi__are_same_parameter(fi__value a, fi__value b);
/* Whether `x` is a DEQUANTIZE of a QUANTIZE with the same parameters, and so only rounds. */
FI__LIB bool fi__is_round_trip(fi__value x);

/* ---- unrounding.c ---- */

/* The float32 tensor that was rounded to `levels`, moved as they are, if it cannot saturate; or
   NULL. The nodes that are taken apart join `origin`. */
FI__LIB fi__value fi__before_rounding(fi__graph *g, const fi__levels *levels,
                                      const fi__origin **origin);

typedef struct fi__level_range {
    double lowest, highest, step;
} fi__level_range;

/* False unless it is known. */
FI__LIB bool fi__range_of_round_trip(fi__value round_trip, fi__level_range *range);

/* ---- scaled_products.c ---- */

/* A rule for a MUL. */
FI__LIB fi__value fi__scale_operands(fi__rewriter *r, fi__value node);

/* ---- zero_points.c ---- */

/* The int32 sums of `product` for the steps of `a` and `b`, from a product of their bytes. */
FI__LIB fi__value fi__sum_steps(fi__graph *g, fi__value product, fi__levels a, fi__levels b);

/* ---- packing.c ---- */

/* The right operand of a matmul as the transpose of one PACKED weight, or NULL. */
FI__LIB fi__value fi__packed_operand(fi__graph *g, fi__value x);
/* The same for a matmul or a convolution. A filter's rows are those of fi__as_weight_rows. */
FI__LIB fi__value fi__pack_weight(fi__rewriter *r, fi__value product);
/* The same for the steps of its weight, in float16. */
FI__LIB fi__value fi__pack_steps(fi__rewriter *r, fi__value product, fi__levels weight);
/* Plans for other shapes may pack the same bytes. Spelled as there, they are held once for all. */
FI__LIB fi__levels fi__as_if_packed(fi__graph *g, fi__value product, fi__levels weight);

/* ---- attention_results.c ---- */

/* Such a group of attention stores reshapes of a QUANTIZE, and not its anchor. */
FI__LIB void fi__quantize_attention_results(fi__schedule *s);

/* ---- byte_kernels.c ---- */

/* NULL if `product` is fast on operands of these types, and otherwise what a profile says of it. */
FI__LIB const char *fi__why_in_floats(const fi__schedule *s, fi__value product, fi_type left,
                                      fi_type right);
/* Whether `product` is faster in floats of `type` than in bytes that need so many more launches,
   which move so many bytes for each element of its input. */
FI__LIB bool fi__are_floats_faster(const fi__schedule *s, fi__value product, fi_type type,
                                   int launches, int bytes);

#endif
