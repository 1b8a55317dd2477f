/* What autotuning has learnt, or its timing cache. It is text only where it is stored. */
#ifndef FI__TUNING_H
#define FI__TUNING_H

#include "plan/plan.h"

/* ---- Results: which tactic is the fastest for a bucket of problems ---- */

typedef struct fi__tactic_time {
    const char *tactic;
    double microseconds; /* 0 if it was not timed */
} fi__tactic_time;

typedef struct fi__tuning_result {
    FI__ARRAY(fi__tactic_time) times; /* the winner's first */
    int blas_version;                 /* the only one for which it holds, or 0 for any */
} fi__tuning_result;

/* From the model's memory, its files or the disk cache; or NULL. */
FI__LIB const fi__tuning_result *fi__find_result(fi__job *job, fi__planner *planner,
                                                 fi__key bucket);
/* Keeps a copy for the model, and in the disk cache. */
FI__LIB void fi__store_result(fi__job *job, fi__planner *planner, fi__key bucket,
                              const fi__tuning_result *result);

/* ---- Known tactics: those that a layer has taken at other sizes. Their kernels are compiled and
   their weights packed, so a new size that takes one costs only its planning. ---- */

typedef struct fi__problem {
    fi__key layer; /* the same at every size */
    long size;
} fi__problem;

FI__LIB fi__problem fi__problem_of(fi__key environment, const fi__group *group,
                                   const fi__choices *choices);
/* Or NULL. With `must_be_ready`, one that this model's plans have taken, at whatever size.
   Otherwise an engine's count too, but only if the size is not far outside of theirs. */
FI__LIB const fi__candidate *fi__best_known_tactic(fi__job *job, fi__planner *planner,
                                                   fi__problem problem, const fi__choices *choices,
                                                   bool must_be_ready);
FI__LIB void fi__add_known_tactic(fi__job *job, fi__planner *planner, fi__problem problem,
                                  const char *tactic);
/* Brings their records up to date, for saving. */
FI__LIB void fi__record_known_tactics(fi__job *job, fi__planner *planner);

#endif
