/* Arithmetic on single elements that follow from sizes. For every size that passes the guards, a
   result has the same bits as the reference's. */
#ifndef FI__ELEMENTS_H
#define FI__ELEMENTS_H

#include "graph/graph.h"

/* What a float is before rounding. It is exact if the denominator is a power of two. Otherwise
   rounding may move it, but never to a whole number or past one. */
typedef struct fi__rational {
    fi__size numerator;
    int64_t denominator; /* positive, or 0 if nothing is known */
} fi__rational;

/* A guard that is put off, since an AND or an OR may make it needless. */
typedef struct fi__open_question {
    bool (*guard)(fi__size left, fi__size right); /* NULL if there is none */
    fi__size left, right;
} fi__open_question;

typedef struct fi__element {
    fi_type type;
    fi__size bits;         /* of its fi__number; see fi__element_bits */
    fi__rational fraction; /* of a float */
    fi__open_question
        comparison; /* of a bool, which is then the opposite of `bits` if this holds */
    /* If set, it is this node's number, which only a run knows: from 0 up to `bits`. */
    fi__value count;
} fi__element;

FI__LIB fi__element fi__make_element(fi_type type, fi__size bits);
/* Whether it is a plain number. */
static inline bool fi__is_known_element(const fi__element *x) {
    return !x->count && !x->comparison.guard && fi__is_fixed(x->bits);
}
/* For a bool, it may record a guard. */
FI__LIB fi__size fi__element_bits(const fi__element *x);
FI__LIB fi__element fi__cast_element(const fi__element *x, fi_type type);
/* Any op but WHERE, with a result of `type`. An op of one operand takes it twice. */
FI__LIB fi__element fi__apply_to_elements(fi__op op, fi_type type, const fi__element *a,
                                          const fi__element *b);

/* ---- symbolic.c ---- */

/* From now on the one int64 of `length`, which is no constant, is an element with a `count`. */
FI__LIB void fi__declare_count(fi__job *job, fi__value length, fi__size capacity);
/* As fi__try_evaluate_sizes, for a value that may also copy declared counts. */
FI__LIB const fi__element *fi__try_evaluate_elements(fi__job *job, fi__value value);

#endif
