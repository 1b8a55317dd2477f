/* Symbolic sizes. Planning works with real numbers, and records on a tape how each follows from a
   few variables, such as the sizes of the inputs, and which guards its decisions rest on. The plan
   then serves every value of the variables that passes the guards.

   A formula is a polynomial in one normal form, so that (b * t * 384) / (t * b) is plainly 384. Its
   atoms are variables, and whatever no polynomial can say, such as a rounded quotient. */
#ifndef FI__SIZE_H
#define FI__SIZE_H

#include "base/hash.h"

typedef struct fi__formula fi__formula;
typedef struct fi__tape fi__tape;

/* All zeros is 0. `value` is for messages, reports and the CPU reference: nothing else in a plan
   may follow from it, since no guard would record that. */
typedef struct fi__size {
    int64_t value;
    fi__formula *formula; /* NULL for a plain number */
} fi__size;

typedef FI__ARRAY(fi__size) fi__sizes;

static inline fi__size fi__fixed(int64_t value) {
    fi__size size = {value, NULL};
    return size;
}

static inline int64_t fi__actual(fi__size size) { return size.value; }

/* ---- formula.c: arithmetic. It records no guard, and wraps where int64 overflows. ---- */

FI__LIB fi__size fi__size_add(fi__size a, fi__size b);
FI__LIB fi__size fi__size_sub(fi__size a, fi__size b);
FI__LIB fi__size fi__size_mul(fi__size a, fi__size b);
FI__LIB fi__size fi__size_div(fi__size a, fi__size b); /* rounds down; 0 if `b` is */
FI__LIB fi__size fi__size_mod(fi__size a, fi__size b); /* what that leaves */
FI__LIB fi__size fi__size_min(fi__size a, fi__size b);
FI__LIB fi__size fi__size_max(fi__size a, fi__size b);

static inline fi__size fi__size_plus(fi__size a, int64_t n) {
    return fi__size_add(a, fi__fixed(n));
}
static inline fi__size fi__size_times(fi__size a, int64_t n) {
    return fi__size_mul(a, fi__fixed(n));
}
static inline fi__size fi__size_over(fi__size a, int64_t n) {
    return fi__size_div(a, fi__fixed(n));
}
static inline fi__size fi__size_ceil_div(fi__size a, fi__size b) {
    return fi__size_div(fi__size_add(a, fi__size_plus(b, -1)), b);
}
static inline fi__size fi__size_ceil_over(fi__size a, int64_t n) {
    return fi__size_ceil_div(a, fi__fixed(n));
}
static inline fi__size fi__size_round_up(fi__size a, int64_t n) {
    return fi__size_times(fi__size_ceil_over(a, n), n);
}

enum { FI__MOST_CALL_ARGUMENTS = 24 };

/* A pure function. A run calls it only with arguments that pass the guards recorded before. */
typedef int64_t fi__size_function(const int64_t *arguments);

/* For arithmetic that is clearer in plain C, or that needs floats. Its branches need no guards, but
   nothing can be proved of its result, and its bounds are unknown. */
FI__LIB fi__size fi__size_call(fi__size_function *function, const fi__size *arguments, int count);

/* A size may also hold the bits of a double, which only calls can compute with. */
static inline int64_t fi__bits_of(double real) {
    int64_t bits;
    memcpy(&bits, &real, sizeof bits);
    return bits;
}
static inline double fi__real_of(int64_t bits) {
    double real;
    memcpy(&real, &bits, sizeof real);
    return real;
}

/* As the guards so far allow: a plain number if they leave it one value. */
FI__LIB fi__size fi__simplified(fi__size size);
/* Mixes in a number's value, or else the formula. Equal keys mean surely equal sizes. */
FI__LIB fi__key fi__mix_size(fi__key key, fi__size size);
FI__LIB fi__key fi__mix_sizes(fi__key key, const fi__size *sizes, int count);

/* ---- bounds.c: what is certain, for every size that the plan serves. These record no guard, and
   false means only "not known", so the code that follows false must be right in any case. ---- */

FI__LIB int64_t fi__least(fi__size size);
FI__LIB int64_t fi__most(fi__size size);
FI__LIB bool fi__surely_equal(fi__size a, fi__size b);
FI__LIB bool fi__surely_at_most(fi__size a, fi__size b);
FI__LIB bool fi__surely_less(fi__size a, fi__size b);
FI__LIB bool fi__surely_multiple(fi__size a, fi__size b);
/* The largest number that is known to divide it; 0 for 0. */
FI__LIB int64_t fi__known_divisor(fi__size size);

static inline bool fi__is_fixed(fi__size size) {
    return !size.formula || !fi__simplified(size).formula;
}
static inline bool fi__surely_is(fi__size a, int64_t n) { return a.value == n && fi__is_fixed(a); }
/* For choices that only change speed, such as a tile. It is the middle of the bounds, and not the
   value, so that a plan is the same whichever of its sizes it is made for. */
static inline int64_t fi__guess(fi__size size) {
    if (!size.formula) return size.value;
    int64_t least = fi__least(size);
    return least + (int64_t)(((uint64_t)fi__most(size) - (uint64_t)least + 1) / 2);
}

/* ---- guards.c: exact answers. Where one is not certain, the plan from then on serves only sizes
   that give the same answer, and what is certain grows by that. ---- */

FI__LIB bool fi__guard_equal(fi__size a, fi__size b);
FI__LIB bool fi__guard_at_most(fi__size a, fi__size b);

static inline bool fi__guard_less(fi__size a, fi__size b) { return !fi__guard_at_most(b, a); }
static inline bool fi__guard_is(fi__size a, int64_t n) {
    return a.formula ? fi__guard_equal(a, fi__fixed(n)) : a.value == n;
}
static inline bool fi__guard_above(fi__size a, int64_t n) {
    return a.formula ? !fi__guard_at_most(a, fi__fixed(n)) : a.value > n;
}
static inline bool fi__guard_below(fi__size a, int64_t n) {
    return a.formula ? !fi__guard_at_most(fi__fixed(n), a) : a.value < n;
}
static inline bool fi__guard_multiple(fi__size a, fi__size b) {
    return fi__guard_is(fi__size_mod(a, b), 0);
}
/* Ties the plan to this one value, and notes `job->step` as the cause. */
FI__LIB int64_t fi__pin(fi__size size);

/* Inclusive. */
typedef struct fi__interval {
    int64_t least, most;
} fi__interval;

static inline fi__interval fi__any_size(void) {
    fi__interval all = {INT64_MIN, INT64_MAX};
    return all;
}

typedef struct fi__size_guard {
    fi__size size;
    fi__interval bounds; /* that it must lie in */
    int step;            /* `job->step` when it was recorded */
    bool is_pin;
    int end; /* of a kept one: it needs the recording's formulas up to here */
} fi__size_guard;

typedef FI__ARRAY(fi__size_guard) fi__size_guards;

/* The sizes that share a plan with `value`: 2 to 4, 5 to 8, 9 to 16 and so on, and their negatives.
   -1, 0 and 1 change what an operator means, so each is alone. */
FI__LIB fi__interval fi__bucket_of(int64_t value);
/* Guards that it stays in its bucket, if its bounds are of no use, as after a call. */
FI__LIB fi__size fi__bounded(fi__size size);

/* ---- tape.c ---- */

/* It lives in `arena`, and so do its formulas. */
FI__LIB fi__tape *fi__new_tape(fi__job *job, fi__arena *arena);
/* Variable `number`, of those that a run supplies. */
FI__LIB fi__size fi__new_variable(fi__tape *tape, int number, int64_t value, fi__interval bounds);
FI__LIB fi__size_guards fi__guards_of(const fi__tape *tape);
/* Such as "(2*s0 + div(s1, 8))", where s0 is variable 0. In scratch memory. */
FI__LIB const char *fi__formula_text(fi__job *job, fi__size size);

/* Carries sizes from one segment to the next, whose tape is another. */
typedef struct fi__carrier {
    fi__tape *tape;  /* a new one, on which no guard may be recorded */
    fi__sizes atoms; /* by variable of `tape`, what it stands for in the old */
    fi__table variables;
} fi__carrier;

/* `size` in the carrier's variables, which are numbered as they are met. So its key says nothing of
   how the old tape came by it. */
FI__LIB fi__size fi__carry(fi__carrier *carrier, fi__size size);
/* Whether it is a polynomial of variables alone. */
FI__LIB bool fi__is_of_variables(fi__size size);
/* Such a one, perhaps kept, with `variables` in their places. */
FI__LIB fi__size fi__restate(fi__size size, const fi__size *variables);

/* Formulas that outlive their tape, in an order in which they can be evaluated. Set `arena`. */
typedef struct fi__recording {
    fi__arena *arena;
    FI__ARRAY(fi__formula *) formulas;
    fi__table copies; /* in scratch memory */
} fi__recording;

/* The result is only for fi__restate and fi__value_in. */
FI__LIB fi__size fi__keep_size(fi__job *job, fi__recording *recording, fi__size size);
FI__LIB fi__size_guard fi__keep_guard(fi__job *job, fi__recording *recording, fi__size_guard guard);
/* Computes the `values` of its formulas from `first` up to `end`. */
FI__LIB void fi__play(const fi__recording *recording, int first, int end, const int64_t *variables,
                      int64_t *values);
/* Sets `is_used` for each variable that a kept size follows from. */
FI__LIB void fi__mark_variables(fi__job *job, const fi__recording *recording, fi__size size,
                                bool *is_used);
/* Of a kept size, among the values of its recording. With no `values`, that which it was planned
   with; any size will then do. */
FI__LIB int64_t fi__value_in(const int64_t *values, fi__size size);

#endif
