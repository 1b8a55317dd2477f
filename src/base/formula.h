/* What formulas and tapes consist of. Only the files behind size.h look inside. */
#ifndef FI__FORMULA_H
#define FI__FORMULA_H

#include "base/size.h"

/* A sum or a product that would be larger becomes a call. */
enum { FI__MOST_MONOMIALS = 24, FI__HIGHEST_DEGREE = 6 };

/* Sizes within this of 0 can be added and subtracted with no overflow. */
#define FI__TAME (((int64_t)1 << 62) - 1)

typedef struct fi__monomial {
    int64_t factor;
    int degree;
    fi__formula *atoms[FI__HIGHEST_DEGREE]; /* by rising key */
} fi__monomial;

/* One that is being worked on. Its terms are in graded lexicographic order, the highest first. */
typedef struct fi__polynomial {
    int count;
    bool is_too_large; /* and so has lost terms */
    fi__monomial terms[FI__MOST_MONOMIALS];
} fi__polynomial;

typedef enum fi__formula_kind {
    FI__POLYNOMIAL,
    FI__VARIABLE_ATOM,
    FI__QUOTIENT_ATOM, /* of its two operands, of which the second is surely positive */
    FI__LESSER_ATOM,
    FI__CALL_ATOM
} fi__formula_kind;

struct fi__formula {
    fi__formula_kind kind;
    int id;    /* its place on the tape, or in a recording */
    int count; /* of terms or operands; of a variable, its number */
    int epoch; /* of the tape, when `simplest` and `bounds` were found */
    fi__monomial *terms;
    fi__size *operands;
    fi__size_function *function; /* of every atom but a variable */
    fi__tape *tape;              /* NULL in a recording */
    fi__key key;
    int64_t value;
    fi__interval known;   /* from its making, and from guards */
    fi__size replacement; /* an atom's, which a guard has made equal to it; or itself */
    fi__size simplest;
    fi__interval bounds;
};

struct fi__tape {
    fi__job *job;
    fi__arena *arena;
    fi__table by_key;
    int epoch; /* it rises whenever more becomes known */
    fi__size_guards guards;
};

static inline fi__size fi__size_of(fi__formula *formula) {
    fi__size size = {formula->value, formula};
    return size;
}

static inline int64_t fi__wrapping_add(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a + (uint64_t)b);
}
static inline int64_t fi__wrapping_mul(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a * (uint64_t)b);
}
static inline int64_t fi__round_down_div(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return fi__wrapping_mul(a, b);
    return a / b - (a % b && (a < 0) != (b < 0));
}
static inline bool fi__is_tame(fi__interval bounds) {
    return bounds.least >= -FI__TAME && bounds.most <= FI__TAME;
}

/* ---- polynomial.c ---- */

FI__LIB void fi__expand(fi__size size, fi__polynomial *p);
FI__LIB void fi__add_monomial(fi__polynomial *p, const fi__monomial *term);
/* p += term * q */
FI__LIB void fi__add_multiple(fi__polynomial *p, const fi__monomial *term, const fi__polynomial *q);
/* False unless `divisor` divides it exactly. */
FI__LIB bool fi__divide_monomial(const fi__monomial *term, const fi__monomial *divisor,
                                 fi__monomial *quotient);
/* The greatest common divisor of `start` and the factors of the terms that have atoms. */
FI__LIB int64_t fi__content(const fi__polynomial *p, int64_t start);
/* The tape's one formula for it, or a plain number. */
FI__LIB fi__size fi__intern_polynomial(const fi__polynomial *p);
/* A copy of `draft`, unless the tape has one with its key. */
FI__LIB fi__formula *fi__intern_formula(fi__tape *tape, const fi__formula *draft);

/* ---- bounds.c ---- */

/* A polynomial as scale * core + offset. Facts are noted on the core, so that they hold for all its
   multiples and shifts. */
typedef struct fi__affine_form {
    fi__formula *core;
    int64_t scale, offset;
} fi__affine_form;

FI__LIB fi__affine_form fi__affine_form_of(fi__formula *formula);
FI__LIB fi__interval fi__bounds_of(fi__size size);
/* Notes what has been guarded, or is true by itself. */
FI__LIB void fi__note_bounds(fi__size size, fi__interval bounds);

/* ---- formula.c ---- */

/* The polynomial with `change` applied to each atom. */
FI__LIB fi__size fi__change_atoms(fi__size size, fi__size (*change)(void *data, fi__formula *atom),
                                  void *data);

#endif
