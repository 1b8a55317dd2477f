/* What the kernels that decode a packed weight share: the host's side of src/kernels/packed.cuh. */
#ifndef FI__PACKED_H
#define FI__PACKED_H

#include "tactics/tile.h"

typedef struct fi__decoder {
    fi__value packed, zeros;             /* the second unsigned */
    fi_type type, scale_type, zero_type; /* what it gives, and what it holds for each block */
    int bits, zero_point;                /* the second unless it has several */
    bool has_zero_points, has_codebook;
    bool scales_last; /* the kernel multiplies steps, and scales its sums */
    int64_t outputs, depth, row_bytes;
    int64_t block; /* a power of two */
} fi__decoder;

/* Whether the anchor's weight is packed in a way that those kernels can decode. */
FI__LIB bool fi__as_decoder(const fi__lowering *l, fi__value anchor, fi__decoder *decoder);
/* For a kernel that can. It saves work where an output has one scale. */
static inline void fi__scale_last(fi__decoder *d) { d->scales_last = d->block >= d->depth; }
/* The bytes of scales and zero points for `codes` of a row, from the start of a block or within
 * one. */
FI__LIB int64_t fi__scaling_bytes(const fi__decoder *decoder, int64_t codes);
/* As DECODES_IN_PAIRS. */
FI__LIB bool fi__decodes_in_pairs(const fi__decoder *decoder);
/* Those that one code takes of a thread. */
FI__LIB double fi__decoding_instructions(const fi__decoder *decoder);
/* The settings and the arguments of packed.cuh. */
FI__LIB void fi__pass_packed_weight(fi__lowering *l, fi__kernel_desc *desc,
                                    const fi__decoder *decoder);

static inline double fi__packed_bytes(const fi__decoder *d) {
    return (double)d->outputs * (double)(d->row_bytes + fi__scaling_bytes(d, d->depth));
}

/* ---- packed_windows.c ---- */

/* Whether the kernel can gather the windows of this convolution. */
FI__LIB bool fi__has_packed_windows(const fi__lowering *l, fi__value anchor);
/* As fi__begin_product, with the input and its windows. */
FI__LIB fi__kernel_desc fi__begin_packed_windows(fi__lowering *l, const fi__group *group,
                                                 const fi__decoder *decoder, const char *name,
                                                 int lanes);

#endif
