/* The timing cache: which tactic is the fastest for a bucket of problems. It is text only where it
   is stored. */
#ifndef FI__TUNING_H
#define FI__TUNING_H

#include "plan/plan.h"

typedef struct fi__tactic_time {
    const char *tactic;
    double microseconds;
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

/* Takes a line off a record: its first word and the rest, in the model's memory. False if there is
   none. */
FI__LIB bool fi__take_line(fi__job *job, fi__planner *planner, const char **text, char *words[2]);

#endif
