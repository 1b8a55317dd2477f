/* What a context holds from one run to the next. */
#ifndef FI__STATE_H
#define FI__STATE_H

#include "runtime/runtime.h"

/* On the CPU reference, the allocations are the host's. */
typedef struct fi__state {
    fi_tensor form; /* its type and shape; FI_NO_TYPE until it has a value */
    /* Its sequence axis is stored as if it were this long. 0 is as long as it is. */
    int64_t capacity;
    fi__allocation front, back; /* what replaces the front is written to the back */
    bool was_kept;              /* by the latest run */
    bool is_provisional;        /* it has no value, and holds zeros for the run that is under way */

    /* What a run has made of it, which counts only once the run has succeeded. */
    fi__state_change change;
    fi_tensor next;
    int64_t next_capacity;
} fi__state;

/* ---- state_memory.c ---- */

/* A tensor in memory, with room along one axis. */
typedef struct fi__stored_state {
    fi__address address;
    fi_memory memory;
    int64_t capacity; /* as in fi__state */
} fi__stored_state;

FI__LIB size_t fi__state_bytes(const fi_tensor *form, int axis, int64_t capacity);
/* What it held is lost if it has to grow. */
FI__LIB void fi__reserve_state(fi__job *job, fi_context *context, fi__allocation *memory,
                               size_t bytes);
FI__LIB void fi__free_state(fi_context *context, fi__allocation *memory);
FI__LIB fi__stored_state fi__stored_in(const fi_context *context, const fi__allocation *memory,
                                       int64_t capacity);
/* `runs` runs of `bytes`, whose starts are the two pitches apart. */
FI__LIB void fi__copy_runs(fi__job *job, const fi_context *context, fi__stored_state to,
                           size_t to_pitch, fi__stored_state from, size_t from_pitch, size_t bytes,
                           size_t runs);
FI__LIB void fi__copy_state(fi__job *job, const fi_context *context, const fi_tensor *form,
                            int axis, fi__stored_state to, fi__stored_state from);
/* With no data, `value` stands for zeros. A failure leaves the state as it was. */
FI__LIB void fi__fill_state(fi__job *job, fi_context *context, int state, const fi_tensor *value);
FI__LIB void fi__swap_state_sides(fi__state *state);

/* ---- state.c: in a run ---- */

/* Gives a request an input for every slot. A state that it does not give has its present shape. */
FI__LIB void fi__add_state_inputs(fi__job *job, fi__request *request);
/* Gives each state the value that the request starts from. */
FI__LIB void fi__ready_states(fi__job *job, const fi__request *request);
/* Moves it, if need be, so that it has that capacity. Returns where it lies. */
FI__LIB fi__address fi__lay_out_state(fi__job *job, fi_context *context, int state,
                                      int64_t capacity);
/* Notes how a run changes it. If that replaces it, returns where the run is to write. */
FI__LIB fi__address fi__expect_state(fi__job *job, fi_context *context, int state,
                                     const fi__state_use *use, const fi_tensor *next);
/* Makes those changes, and with `succeeded` false forgets them. */
FI__LIB void fi__settle_states(fi_context *context, bool succeeded);

/* Until its cleanup is undone, the context has other states, which start with no value. */
typedef struct fi__states_aside {
    fi_context *context;
    fi__state *states;
    fi__cleanup cleanup;
} fi__states_aside;

FI__LIB void fi__set_states_aside(fi__job *job, fi_context *context, fi__states_aside *aside);
/* With `keeps_values`, only their backs. */
FI__LIB void fi__free_states(fi_context *context, bool keeps_values);

#endif
