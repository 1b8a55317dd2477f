/* A tuning task is one problem to autotune. Its trials time its candidates on scratch memory. */
#ifndef FI__TRIALS_H
#define FI__TRIALS_H

#include "plan/tuning.h"

typedef struct fi__trial {
    const fi__candidate *candidate;
    fi__launches launches;
    int repeats;
    size_t scratch_bytes;
    fi__address bases[FI__FIRST_SLOT];
    double microseconds;
} fi__trial;

typedef FI__ARRAY(fi__trial) fi__trials;

typedef struct fi__tuning_task {
    fi__key key;
    fi__value anchor;
    const fi__choices *choices;
    bool is_built;
    int uses;     /* in the plan */
    double share; /* of the matrix work whose tactics are being chosen */
    fi__trials trials;
    const fi__candidate *winner; /* NULL until it has been timed */
    fi__tuning_result result;
} fi__tuning_task;

/* It leaves out the launches that fill weights, and those that need real data. */
FI__LIB fi__trial fi__make_trial(fi__job *job, const fi__candidate *candidate,
                                 fi__launches launches, int repeats);
/* Those of a symbolic plan. The rest of its range needs kernels too, the more for more layers. */
FI__LIB int fi__symbolic_trials_to_share(int layers);
/* Gives it as many trials as its share is worth, since each costs a compilation. `symbolic_trials`
   is 0 for an exact plan. */
FI__LIB void fi__ration_trials(fi__job *job, fi__tuning_task *task, int symbolic_trials);
/* Gives them their launches, in a later lowering that has come to the task's group. */
FI__LIB void fi__build_trials(fi__lowering *l, const fi__group *group, fi__tuning_task *task);
FI__LIB void fi__list_kernels(fi__job *job, const fi__trials *trials, fi__kernel_list *kernels);
FI__LIB size_t fi__scratch_bytes(const fi__trials *trials);
/* Puts the fastest first, and drops those that cuBLASLt refuses. False if there is no room. */
FI__LIB bool fi__time_trials(fi__job *job, fi__planner *planner, fi__allocation *scratch,
                             fi__trials *trials);

#endif
