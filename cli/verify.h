/* Comparing a model's results with a reference's, and tracing a difference to its start. */
#ifndef VERIFY_H
#define VERIFY_H

#include "cli.h"

/* ---- errors.c: one tensor against its reference ---- */

typedef struct deviation {
    const char *misfit;        /* how its type or shape differs, or NULL */
    double relative_l2, worst; /* over the elements that are finite in both */
    double largest;            /* the reference's largest finite magnitude */
    size_t nans, expected_nans;
    size_t infinities; /* where only one of the two has it */
    size_t shared_infinities;
    bool is_float16; /* in the reference too, so the two overflow alike */
} deviation;

deviation deviation_of(const fi_tensor *actual, const fi_tensor *expected);
bool has_overflowed(const deviation *d);
bool is_tolerable(const deviation *d, double tolerance);
const char *deviation_text(const deviation *d); /* such as "has 3 NaNs" */

/* ---- verify.c ---- */

typedef struct inquiry {
    const cli_flags *flags;
    fi_options options, reference_options;
    bool has_reference_model; /* and not only given outputs */
    const char *reference_name;
    double tolerance;
    const fi_model *model;
    const fi_tensor *inputs;
    const fi_tensor *expected; /* one for each output of `model` */
} inquiry;

/* ---- locate.c: each prints what it finds. ---- */

bool blame_precision(const inquiry *q); /* false if float32 is no cure */
void find_first_divergence(const inquiry *q, const char *output, deviation found);

#endif
