#include "import/operators/interpolation.h"

#include <math.h>

/* Of a kernel's radius and scale. */
static int64_t fi__stretched_radius(const int64_t *arguments) {
    double radius = ceil((double)arguments[0] / fi__real_of(arguments[1]));
    return (int64_t)FI__MIN(radius, (double)FI__MAX_ELEMENTS);
}

fi__size fi__tap_count(const fi__interpolator *kernel) {
    fi__size radius = fi__fixed(kernel->radius);
    if (kernel->is_stretched)
        radius = fi__bounded(fi__monotone_call(fi__stretched_radius, radius, kernel->scale));
    return kernel->radius ? fi__size_times(radius, 2) : fi__fixed(1);
}

/* The pixel that the taps are counted from. */
static fi__value fi__central_pixel(fi__graph *g, const fi__interpolator *kernel, fi__value at) {
    return fi__unary(g, kernel->radius ? FI__FLOOR : FI__ROUND, at);
}

static fi__value fi__spread_taps(fi__graph *g, const fi__interpolator *kernel, fi__value central,
                                 int tap_axis) {
    fi__size count = fi__tap_count(kernel), earlier = fi__size_over(fi__size_plus(count, -1), 2);
    fi__value taps = fi__iota_along(g, central->type, count, tap_axis, fi__rank(central));
    return fi__add(g, central, fi__minus_size(g, taps, earlier));
}

fi__value fi__tap_pixels(fi__graph *g, const fi__interpolator *kernel, fi__value at, int tap_axis,
                         fi_type type) {
    double farthest = ldexp(1, 8 * (int)fi_type_size(type) - 2);
    fi__value central = fi__clamp(g, fi__central_pixel(g, kernel, at), -farthest, farthest);
    return fi__spread_taps(g, kernel, fi__cast(g, central, type), tap_axis);
}

/* Keys' kernel at a distance `d` of at most 2, with the root at 1 factored out. */
static fi__value fi__cubic_weight(fi__graph *g, fi__value d, double a) {
    fi__value inner = fi__plus(g, fi__mul(g, fi__plus(g, fi__times(g, d, a + 2), -1), d), -1);
    fi__value outer = fi__times(g, fi__power(g, fi__plus(g, d, -2), 2), a);
    return fi__mul(g, fi__plus(g, d, -1), fi__where(g, fi__is_below(g, d, 1), inner, outer));
}

fi__value fi__tap_weights(fi__graph *g, const fi__interpolator *kernel, fi__value at, int tap_axis,
                          fi__size size, fi_type type) {
    fi__value pixels = fi__spread_taps(g, kernel, fi__central_pixel(g, kernel, at), tap_axis);
    fi__value offset = fi__sub(g, fi__cast(g, at, type), fi__cast(g, pixels, type));
    fi__value distance = fi__abs(g, offset);
    if (kernel->is_stretched)
        distance =
            fi__with_scalar(g, FI__MIN, fi__times_real(g, distance, kernel->scale), kernel->radius);
    fi__value weights = fi__scalar(g, type, 1);
    if (kernel->radius == 1) weights = fi__sub(g, weights, distance);
    if (kernel->radius == 2) weights = fi__cubic_weight(g, distance, kernel->cubic_a);
    if (fi__guard_is(size, 0)) return weights;
    return fi__zero_unless(g, fi__lies_on_axis(g, pixels, size), weights);
}

fi__value fi__weigh(fi__graph *g, fi__value values, fi__value weights) {
    /* Both uses then read the weights in the same way, which keeps them out of memory. */
    fi__shape shape = fi__broadcast_shapes(g->job, &values->shape, &weights->shape);
    weights = fi__broadcast(g, weights, &shape);
    return fi__masked_fill(g, fi__mul(g, values, weights), fi__is_equal(g, weights, 0), 0);
}
