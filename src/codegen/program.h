/* What one thread of a kernel computes, as a list of scalar expressions with no repeats. A thread
   works on a few neighbouring elements at once, its lanes. Coordinates are kept as sums of terms
   with known ranges, so that views cost nothing unless they really need a division. */
#ifndef FI__PROGRAM_H
#define FI__PROGRAM_H

#include "codegen/memrefs.h"

typedef struct fi__expression *fi__expr;

typedef struct fi__term {
    fi__expr atom;
    fi__size factor;
} fi__term;

/* offset + the sum of the terms, which are in the order of their atoms. All zeros is 0. A factor or
   an offset that is a formula may still be 0 or 1 at some sizes. */
typedef struct fi__index {
    fi__size offset;
    int count;
    const fi__term *terms;
} fi__index;

typedef struct fi__coordinates {
    fi__index at[FI_MAX_RANK];
} fi__coordinates;

/* What is rough may trade a few bits for speed. ERF and TANH are cheaper still with 1 added. */
typedef enum fi__accuracy { FI__ACCURATE, FI__ROUGH, FI__ROUGH_PLUS_ONE } fi__accuracy;

typedef enum fi__form {
    FI__NAMED,     /* a variable of the kernel around the program */
    FI__SUM,       /* `index` */
    FI__QUOTIENT,  /* operand 0 / `number` */
    FI__REMAINDER, /* operand 0 - operand 1 * `number` */
    FI__INSIDE,    /* 0 <= operand 0 < `number` */
    FI__POSITION,  /* operand 0, a gather index, as a safe coordinate below `number` */
    FI__IMMEDIATE, /* `number`, the bits of a `type` */
    FI__COMPUTE,   /* `op`; `number` is a fi__accuracy */
    /* `op` over all the steps of a team, of operand 0; operand 1 is its identity. `number` is the
       phase whose loop takes the steps, or 0 if operand 0 already covers the thread's. A map or an
       epilogue has no team: it takes operand 2, and adds up the steps only if that is NaN. */
    FI__TOTAL,
    FI__LOAD, /* element operand 0 + `number` of `memref`, or 0 unless operand 1 holds */
    /* The same place and condition; operand 2 is the value. If `op` is MAX, that only joins the
       thread's extremes, which go to `memref` when it ends. */
    FI__STORE
} fi__form;

/* An expression is computed in the earliest phase that it can be. Odd phases are loops. */
typedef int fi__phase;
enum {
    FI__BEFORE_WAIT = -1, /* for the kernel before */
    FI__BEFORE_ANCHOR,
    FI__IN_LOOP,
    FI__AFTER_ANCHOR
};

typedef struct fi__expression {
    fi__form form;
    fi_type type; /* FI_NO_TYPE for an index */
    fi__op op;
    fi__expr operands[3];
    fi__index index;
    fi__size number;
    const fi__memref *memref;
    const char *name;
    fi__key role;   /* of an immediate */
    bool is_vector; /* one access serves all lanes; operand 0 is the first lane's address */

    int id;
    fi__size low, high; /* of an index, inclusive */
    fi__phase phase;
    bool varies;     /* from lane to lane */
    bool is_fixed;   /* known to the compiler once it has unrolled the loops */
    int label;       /* its number in the source; 0 while unused */
    int first_field; /* of its arguments */
} fi__expression;

typedef struct fi__program {
    fi__job *job;
    fi__arena *memory;
    fi__memrefs *memrefs;
    int lanes;
    fi__expr lane;
    fi__expr tail;      /* how many lanes are real, if not all; at least 1 */
    fi__expr is_wanted; /* the condition of every store, or NULL */
    fi__table anchors;  /* their results, which stand for them wherever they are asked for */
    bool is_wide;       /* some index needs 64 bits */
    FI__ARRAY(fi__expr) expressions;
    fi__table by_key, by_place;
    fi__values computed;      /* and not loaded; one may be there several times */
    const fi__origin *origin; /* of everything evaluated */
} fi__program;

static inline fi__key fi__mix_index(fi__key key, const fi__index *index) {
    for (int i = 0; i < index->count; i++)
        key = fi__mix_size(key + ((fi__key)index->terms[i].atom->id << 32) + 1,
                           index->terms[i].factor);
    return fi__mix_size(key, index->offset);
}

/* Whether it is surely a whole number of vectors. */
static inline bool fi__fills_lanes(fi__size size, int lanes) {
    return fi__surely_multiple(size, fi__fixed(lanes));
}

/* ---- index.c ---- */

FI__LIB fi__program *fi__program_create(fi__memrefs *memrefs, int lanes);
/* Adds a copy of `draft`, whose fields from `id` on count only if it is FI__NAMED. */
FI__LIB fi__expr fi__express(fi__program *p, const fi__expression *draft);
FI__LIB fi__expr fi__named_value(fi__program *p, const char *name, fi_type type, fi__phase phase,
                                 bool varies);
/* A variable from 0 up to `extent`. */
FI__LIB fi__index fi__counter(fi__program *p, const char *name, fi__size extent, fi__phase phase,
                              bool is_fixed);

/* A counter for each axis, to learn how addresses depend on them. */
FI__LIB fi__coordinates fi__every_place(fi__program *p, const fi__shape *shape);

FI__LIB fi__size fi__factor_of(fi__index index, fi__expr atom);
FI__LIB fi__index fi__index_of(fi__program *p, fi__expr atom);
FI__LIB fi__expr fi__index_value(fi__program *p, fi__index index);
/* a + factor * b */
FI__LIB fi__index fi__add_scaled(fi__program *p, fi__index a, fi__index b, fi__size factor);
static inline fi__index fi__add_times(fi__program *p, fi__index a, fi__index b, int64_t factor) {
    return fi__add_scaled(p, a, b, fi__fixed(factor));
}
static inline fi__index fi__offset_by(fi__index index, fi__size offset) {
    index.offset = fi__size_add(index.offset, offset);
    return index;
}
/* Rounds down. Returns the quotient. */
FI__LIB fi__index fi__divide(fi__program *p, fi__index index, fi__size divisor,
                             fi__index *remainder);
/* NULL stands for true, here and in every condition. */
FI__LIB fi__expr fi__inside(fi__program *p, fi__index index, fi__size extent);
/* As a coordinate below `extent`. A negative `index` counts from the end. */
FI__LIB fi__index fi__clamp_below(fi__program *p, fi__index index, fi__size extent);
/* Whether `index` is the lane plus a multiple of the lane count, which goes to `first`. */
FI__LIB bool fi__is_aligned_run(fi__program *p, fi__index index, fi__index *first);
/* The element of `to` that has the same row-major position as `place` in `from`. */
FI__LIB fi__coordinates fi__reshape_place(fi__program *p, const fi__coordinates *place,
                                          const fi__shape *from, const fi__shape *to);

/* An order in which threads cover a shape. */
typedef struct fi__walk {
    fi__shape shape;
    int inner;       /* the fastest axis; the others follow in their own order */
    int lanes;       /* the program's, or 1 */
    bool pads_inner; /* lanes stop at the end of `inner` rather than run on into the next row */
} fi__walk;

FI__LIB fi__size fi__walk_length(const fi__walk *walk);
/* Where the walk is after `steps`. Sets the program's tail if the lanes can overshoot. */
FI__LIB fi__coordinates fi__walk_to(fi__program *p, const fi__walk *walk, fi__index steps);

/* ---- evaluate.c ---- */

/* MUL, as in the terms of a product, also takes 8-bit floats. */
FI__LIB fi__expr fi__compute(fi__program *p, fi__op op, fi_type type, fi__expr a, fi__expr b,
                             fi__expr c);
FI__LIB fi__expr fi__both(fi__program *p, fi__expr a, fi__expr b);
/* Numbers with different roles are different arguments, so that layers in which they happen to be
   equal share a kernel with the rest. */
FI__LIB fi__expr fi__immediate(fi__program *p, fi_type type, fi__number number, fi__key role);
/* `bits` are those of a fi__number. */
FI__LIB fi__expr fi__immediate_of(fi__program *p, fi_type type, fi__size bits, fi__key role);
/* With `by_lane`, each lane keeps a total of its own. */
FI__LIB fi__expr fi__total(fi__program *p, fi__op op, fi_type type, fi__expr term, fi__phase loop,
                           bool by_lane);
FI__LIB void fi__bind_anchor(fi__program *p, fi__value anchor, fi__expr result);
FI__LIB fi__expr fi__load(fi__program *p, const fi__memref *memref, const fi__coordinates *place,
                          fi__expr condition);
FI__LIB void fi__store(fi__program *p, const fi__memref *memref, const fi__coordinates *place,
                       fi__expr value);
/* Makes `value` count in the EXTREMES at `memref`, wherever it is stored. A program has only one.
 */
FI__LIB void fi__join_extremes(fi__program *p, const fi__memref *memref, fi__expr value);
/* Where `user`, at `place`, reads an input that broadcasts. */
FI__LIB fi__coordinates fi__broadcast_place(fi__value input, fi__value user,
                                            const fi__coordinates *place);
/* One element of `value`: loaded if it has a memref, and otherwise computed from its inputs. Where
   `condition` fails, `place` may be outside it, and the result is arbitrary. */
FI__LIB fi__expr fi__evaluate(fi__program *p, fi__value value, const fi__coordinates *place,
                              fi__expr condition);
/* The same for input 1 of a gather or scatter, as a coordinate below `size`. One that is out of
   range is clamped, and reported as a fault of `user`. */
FI__LIB fi__index fi__evaluate_index(fi__program *p, fi__value user, const fi__coordinates *place,
                                     fi__size size, fi__expr condition);
/* Finds where `value` already lies, if it is stored or is a strided view of what is. */
FI__LIB bool fi__find_alias(fi__memrefs *memrefs, fi__value value, fi__memref *alias);

/* ---- packed.c ---- */

FI__LIB fi__expr fi__evaluate_packed(fi__program *p, fi__value packed, const fi__coordinates *place,
                                     fi__expr condition);

/* ---- update_slice.c ---- */

FI__LIB fi__expr fi__evaluate_update(fi__program *p, fi__value node, const fi__coordinates *place,
                                     fi__expr condition);
/* Stores the element of the update at `place` into `memref`, where the target lies. That may be
   padded at the end of the axis, by no more than the update is long. */
FI__LIB void fi__update_in_place(fi__program *p, const fi__memref *memref, fi__value node,
                                 const fi__coordinates *place);

#endif
