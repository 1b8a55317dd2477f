#ifndef FI__RATIO_H
#define FI__RATIO_H

#include "base/size.h"

static inline int64_t fi__ratio_bits(const int64_t *terms) {
    return fi__bits_of((double)terms[0] / (double)terms[1]);
}

/* The bits of the double a / b. */
static inline fi__size fi__ratio(fi__size a, fi__size b) {
    const fi__size terms[] = {a, b};
    return fi__size_call(fi__ratio_bits, terms, FI__COUNT(terms));
}

#endif
