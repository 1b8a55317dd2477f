/* The types that tensors are quantized to. Each is a grid of numbers, which are its levels. */
#ifndef FI__GRIDS_H
#define FI__GRIDS_H

#include "base/types.h"

typedef struct fi__grid {
    fi_type type;
    int bits;
    double lowest, highest;
    int fraction_bits, bias; /* 0 for integers */
    /* Bit patterns, or 0 for none. A float whose NaN is its sign bit has no negative zero. */
    int nan, infinity;
} fi__grid;

/* NULL for any other type. */
FI__LIB const fi__grid *fi__grid_of(fi_type type);
static inline bool fi__is_small_float(fi_type type) {
    return fi__is_code(type) && fi__grid_of(type)->fraction_bits;
}
static inline bool fi__is_byte_integer(fi_type type) { return type == FI_U8 || type == FI_I8; }

/* The level nearest to `steps`, with ties to even, plus `zero`; saturated, and as it is stored. A
   small float adds `zero` before it rounds. NaN gives an integer's lowest level. */
FI__LIB fi__number fi__nearest_level(const fi__grid *grid, double steps, double zero);
/* What a stored number of any type stands for. */
FI__LIB double fi__decoded_number(fi_type type, fi__number stored);

#endif
