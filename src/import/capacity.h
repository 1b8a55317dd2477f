/* Computing on rows whose count only the device knows, as in y[mask] = f(x[mask]).

   A tensor with a trim holds its rows first, and then spare ones of any values, up to its capacity.
   A step may run on it as it is, with no wait, if its *row rule* shows that for every count the
   first rows of the result are the true ones, and that spare rows neither fault nor are seen. A
   Shape of it is true data, which folding knows to hold the count. So wherever no rule applies, the
   importer can still wait for the count, cut every live tensor, and go on. */
#ifndef FI__CAPACITY_H
#define FI__CAPACITY_H

#include "import/importer.h"

enum { FI__NO_ROWS = -1 };

/* One step at capacity. All of its operands have the same count. */
typedef struct fi__row_call {
    fi__graph *g;
    const fi__onnx_call *call; /* a known input has the capacity in place of the count */
    fi__value count;           /* one int64 */
    fi__size capacity;
    /* By input, the axis of its rows, or for a known input the entry that is the count; or else
       FI__NO_ROWS. */
    int *places;
} fi__row_call;

struct fi__row_rule {
    const char *operators; /* with spaces between */
    unsigned inputs;       /* a bit for each that may have rows, or the count */
    /* Returns the first output, or NULL if the step must wait. */
    fi__value (*lower)(const fi__row_call *r);
};

/* ---- row_rules.c ---- */

FI__LIB const fi__row_rule *fi__row_rule_of(const fi__step *step); /* or NULL */
/* Whether the rows of this input reach none of the step's outputs. */
FI__LIB bool fi__absorbs_rows(const fi__row_rule *rule, int input);

#endif
