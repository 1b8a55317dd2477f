/* Choosing a tactic with no trial, from what a layer knows at other sizes. */
#ifndef FI__BORROW_H
#define FI__BORROW_H

#include "plan/known.h"

typedef struct fi__offer {
    const fi__candidate *candidate;
    double microseconds; /* a guess, with a toll for what it needs that the model lacks */
    fi__kernel_list new_kernels;
} fi__offer;

typedef struct fi__offers {
    fi__offer best;
    fi__offer ready; /* the best that needs no new kernel; if there is none, the best */
} fi__offers;

/* What a layer takes for one bucket of sizes. */
typedef struct fi__decision {
    fi__problem problem;
    fi__value anchor;
    fi__key result_key;
    fi__offers offers; /* zeros unless it borrows */
} fi__decision;

typedef FI__ARRAY(fi__decision) fi__decisions;

FI__LIB fi__offers fi__weigh_candidates(fi__lowering *l, const fi__planner *planner,
                                        const fi__group *group, const fi__problem *problem);
/* Of the kernels that the best offers need, those that are worth compiling. `launches` are those of
   the offers that were ready. */
FI__LIB fi__kernel_list fi__worthwhile_kernels(fi__job *job, fi__planner *planner,
                                               const fi__decisions *decisions,
                                               const fi__launches *launches, fi__purpose purpose);

#endif
