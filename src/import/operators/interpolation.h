/* Nearest, bilinear and bicubic sampling. Each axis that is interpolated has a tap axis, which runs
   over the pixels that a sample draws on. Tap axes come before all others, and so leave the layout
   alone. The gathers, the weights and the sum over the taps make one kernel. */
#ifndef FI__INTERPOLATION_H
#define FI__INTERPOLATION_H

#include "import/operators/expressions.h"

typedef struct fi__interpolator {
    int radius;        /* 0 for the nearest pixel, 1 for linear and 2 for cubic */
    double cubic_a;    /* the free parameter of Keys' kernel */
    bool is_stretched; /* over more pixels, against aliasing */
    fi__size scale;    /* if so, the bits of a double of at most 1, which divides its width */
} fi__interpolator;

FI__LIB fi__size fi__tap_count(const fi__interpolator *kernel);
/* Of samples at the positions `at`, whose `tap_axis` has size 1. They may lie outside the image. */
FI__LIB fi__value fi__tap_pixels(fi__graph *g, const fi__interpolator *kernel, fi__value at,
                                 int tap_axis, fi_type type);
/* Pixels get no weight outside an axis of `size`, unless that is 0. */
FI__LIB fi__value fi__tap_weights(fi__graph *g, const fi__interpolator *kernel, fi__value at,
                                  int tap_axis, fi__size size, fi_type type);

/* Their product, but 0 where the weight is, even for a value that is not finite. */
FI__LIB fi__value fi__weigh(fi__graph *g, fi__value values, fi__value weights);

#endif
