/* Implicit GEMM on mma.sync, or on plain arithmetic: the host's side of src/kernels/conv_mma.cuh.
   mma.c fits a variant to a card and launches it, and mma_variants.c lists them with their costs.
 */
#ifndef FI__MMA_H
#define FI__MMA_H

#include "tactics/tile.h"

/* As in conv_products.cuh. */
typedef enum fi__arithmetic {
    FI__ONE_MMA,
    FI__SHORT_SUMS,
    FI__SPLIT_TF32,
    FI__PLAIN_ARITHMETIC
} fi__arithmetic;

/* The ways to run one form. X(name, splits, is persistent, uses TMA, has short sums, reads planes)
 */
#define FI__MMA_MANNERS(X, form)                                                                   \
    X(form, 1, false, false, false, false)                                                         \
    X(form ".split2", 2, false, false, false, false)                                               \
    X(form ".split4", 4, false, false, false, false)                                               \
    X(form ".split8", 8, false, false, false, false)                                               \
    X(form ".persistent", 1, true, false, false, false)                                            \
    X(form ".tma", 1, true, true, false, false)                                                    \
    X("planes." form, 1, false, false, false, true)                                                \
    X(form ".sum16", 1, false, false, true, false)

typedef struct fi__mma_manner {
    const char *name;
    int splits;
    bool is_persistent, uses_tma, has_short_sums, reads_planes;
} fi__mma_manner;

#define FI__COUNT_MANNER(...) +1
enum { FI__MMA_MANNER_COUNT = 0 FI__MMA_MANNERS(FI__COUNT_MANNER, "") };

typedef struct fi__mma_form {
    fi__mma_manner manners[FI__MMA_MANNER_COUNT];
    bool has_halo;
    int rows, columns, warps_down, warps_across;
    int depth;             /* vectors in a stage */
    int stages, occupancy; /* the most that are of use */
    int most_splits;
} fi__mma_form;

/* A form, as it fits a card and a convolution. */
typedef struct fi__mma_variant {
    const fi__mma_form *form;
    const fi__mma_manner *manner;
    fi__arithmetic arithmetic;
    int stages, occupancy;
    bool is_line, rounds_operands; /* to TF32 */
    int64_t box[2];                /* the pixels in a stage */
    int64_t stage_taps, tap_vectors, stage_count, stage_bytes;
    int64_t most_split_blocks;
    fi__size tiles_along[2], pixel_tiles, tiles;
} fi__mma_variant;

/* Takes a variant with its first three members set. False if it does not suit the convolution. */
FI__LIB bool fi__cut_mma_tiles(const fi__planar_conv *conv, fi__mma_variant *v);
/* Sets its stages and occupancy. False if the card has no room for it. */
FI__LIB bool fi__fit_mma_stages(const fi__card *card, fi__mma_variant *v);
FI__LIB fi__size fi__mma_splits(const fi__mma_variant *v);
FI__LIB void fi__build_mma(fi__lowering *l, const fi__group *group, const fi__candidate *candidate);

#endif
