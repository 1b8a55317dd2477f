/* Known tactics: those that a layer has taken or timed, at any size. Another tactic needs another
   kernel, so a new size borrows one if it can. */
#ifndef FI__KNOWN_H
#define FI__KNOWN_H

#include "plan/tuning.h"

typedef struct fi__known_tactic {
    const char *tactic;
    long size;         /* a logarithm of the work */
    double correction; /* the logarithm of its time over its guess; 0 if it was not timed */
    fi__key bucket;    /* for which the layer takes it, or 0 */
    /* Files keep only such buckets: the plans of single shapes go by results, or else are tuned. */
    bool is_symbolic;
    const fi__tuning_result *result; /* of that bucket, for reports; or NULL */
} fi__known_tactic;

typedef FI__ARRAY(fi__known_tactic) fi__known_tactics;

/* A layer at one bucket of sizes. */
typedef struct fi__problem {
    const fi__choices *choices;
    fi__known_tactics *known; /* the layer's, in the model's memory */
    long size;
    fi__key bucket;
    bool is_symbolic;                /* the plan is, though the layer's own sizes may be fixed */
    const fi__tuning_result *result; /* or NULL */
    /* It is a product of few rows, or attention, in a loop's step. That starts early and finds its
       operands in no cache, so a time taken alone misleads. And it runs so often that the cost
       model's best is always worth compiling. */
    bool is_step;
} fi__problem;

/* It has no result yet. */
FI__LIB fi__problem fi__problem_of(fi__job *job, fi__planner *planner, fi__key environment,
                                   const fi__group *group, const fi__choices *choices,
                                   bool is_symbolic);
/* What the layer has taken for this bucket, if that is a candidate; or NULL. */
FI__LIB const fi__known_tactic *fi__taken_tactic(const fi__problem *problem);
/* Whether its size is not far outside of those that are known. */
FI__LIB bool fi__is_near_known(const fi__problem *problem);
/* Notes the times of its result, and that it takes its chosen candidate. With `overrules`, that is
   in place of an earlier one. */
FI__LIB void fi__learn_tactics(fi__job *job, fi__planner *planner, const fi__problem *problem,
                               bool overrules);
/* Brings their records up to date, for saving. */
FI__LIB void fi__record_known_tactics(fi__job *job, fi__planner *planner);
/* Those of its result, in scratch memory. */
FI__LIB fi__known_tactics fi__timed_tactics(fi__job *job, const fi__problem *problem);

/* Steps of `size`. */
enum { FI__STEPS_TO_DOUBLE = 4 };

#endif
