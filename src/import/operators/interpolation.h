/* Nearest, bilinear and bicubic sampling. Each axis that is interpolated has a tap axis, which runs
   over the pixels that a sample draws on. Tap axes come before all others, and so leave the layout
   alone. The gathers, the weights and the sum over the taps make one kernel. */
#ifndef FI__INTERPOLATION_H
#define FI__INTERPOLATION_H

#include "import/operators/expressions.h"

typedef struct fi__interpolator {
    int radius;     /* 0 for the nearest pixel, 1 for linear and 2 for cubic */
    double cubic_a; /* the free parameter of Keys' kernel */
    double scale;   /* at most 1; less stretches the kernel over more pixels */
} fi__interpolator;

FI__LIB int64_t fi__tap_count(const fi__interpolator *kernel);
/* Of samples at the positions `at`, whose `tap_axis` has size 1. They may lie outside the image. */
FI__LIB fi__value fi__tap_pixels(fi__graph *g, const fi__interpolator *kernel, fi__value at,
                                 int tap_axis, fi_type type);
/* Pixels get no weight outside an axis of `size`, unless that is 0. */
FI__LIB fi__value fi__tap_weights(fi__graph *g, const fi__interpolator *kernel, fi__value at,
                                  int tap_axis, int64_t size, fi_type type);

/* Their product, but 0 where the weight is, even for a value that is not finite. */
FI__LIB fi__value fi__weigh(fi__graph *g, fi__value values, fi__value weights);

#endif
