/* From ONNX to primitives, in two stages. At load, a script resolves names and operators and makes
   every check that needs no shapes. For each new plan, an importer lowers the script with symbolic
   sizes. */
#ifndef FI__IMPORT_H
#define FI__IMPORT_H

#include "base/os.h"
#include "base/text.h"
#include "import/host_graph.h"
#include "onnx_mini.h"

typedef struct fi__step fi__step;   /* one ONNX node, or a part of one that has subgraphs */
typedef struct fi__names fi__names; /* the model's tensors */

/* A state's axes, as the model declares them; -1 if it has no such axis. */
typedef struct fi__state_axes {
    int batch, sequence;   /* it grows along the latter */
    int input, input_axis; /* which has the size of its batch */
    bool is_settled;       /* its length varies, but no run adds to it */
} fi__state_axes;

/* Tensors enter and leave graphs through numbered slots: first the model's required inputs, then
   its optional ones, its states, its outputs, the next values of its states, the random state, and
   what one segment hands to a later one. */
typedef struct fi__script {
    const fi_tensor_info *inputs, *outputs; /* each in the order of their slots */
    int input_count, optional_input_count, state_count, output_count, slot_count, step_count;
    const fi__state_axes *states;
    bool runs_in_steps;        /* as a loop of short runs, and is planned for that */
    const int *input_ordinals; /* by slot, that which it would have with no states */
    int first_spill_slot;      /* from here on, each name has one */
    const fi_node_info *nodes;
    const int *partitions; /* by node */
    int node_count;
    int own_output_count; /* the options ask for the rest */
    const fi__step *steps;
    const fi__names *names;
} fi__script;

static inline int fi__state_slot(const fi__script *script, int state) {
    return script->input_count + script->optional_input_count + state;
}

/* Required and optional ones, and states. */
static inline int fi__input_slot_count(const fi__script *script) {
    return fi__state_slot(script, script->state_count);
}

static inline int fi__output_slot_count(const fi__script *script) {
    return script->output_count + script->state_count;
}

static inline int fi__output_slot(const fi__script *script, int output) {
    return fi__input_slot_count(script) + output;
}

/* The state that a slot holds, and that whose next value it takes; or -1. */
static inline int fi__state_in(const fi__script *script, int slot) {
    int state = slot - fi__state_slot(script, 0);
    return state >= 0 && state < script->state_count ? state : -1;
}
static inline int fi__next_state_in(const fi__script *script, int slot) {
    return fi__state_in(script, slot - fi__output_slot_count(script));
}

/* An input or an output, whose address may differ in each run. */
static inline bool fi__is_callers_slot(const fi__script *script, int slot) {
    return slot >= 0 && slot < fi__output_slot(script, script->output_count) &&
           fi__state_in(script, slot) < 0;
}

/* A decoder with a branch for its first step gives empty tensors for the cross-attention cache. */
static inline bool fi__keeps_state(const fi__script *script, int state, fi__value next) {
    return fi__is_empty(next) ||
           (next->primitive == FI__INPUT && next->as.slot == fi__state_slot(script, state));
}

/* An optional input that is not given keeps its default, and its other fields mean nothing. */
static inline bool fi__is_given(const fi_tensor *input) { return input->type != FI_NO_TYPE; }

/* The random state outlives a run. It is two uint64: a digest of the seed, and a count that each
   segment with random nodes raises before it draws. */
static inline int fi__random_slot(const fi__script *script) {
    return fi__output_slot(script, fi__output_slot_count(script));
}

/* Everything is kept in `arena`, and may point into `model`. */
FI__LIB const fi__script *fi__script_create(fi__job *job, fi__arena *arena,
                                            const onnx_model *model);
/* Such as `node "a" (Relu)`. A node with no name is called such as "Relu_7", or in a subgraph
   "Loop_2/body/Relu_7". In a function, every name starts with that of the call. */
FI__LIB const char *fi__step_subject(const fi__script *script, int step);
/* The names of the first few of `nodes`, on one line, in scratch memory. */
FI__LIB const char *fi__node_list(fi__job *job, const fi__script *script, const fi__ints *nodes);

/* Whether the pattern matches its name, or that of a node that holds it. */
FI__LIB bool fi__names_node(const fi__script *script, const char *pattern, int node);
/* By node, whether a pattern names it. One that matches none fails, and `purpose` ends that
   message. */
FI__LIB bool *fi__nodes_matching(fi__job *job, const fi__script *script, fi_names patterns,
                                 const char *purpose);

/* Fails with FI_ERROR_INPUT unless types, ranks and sizes are what the model declares. It does not
   look at `data`. */
FI__LIB void fi__check_inputs(fi__job *job, const fi__script *script, const fi_tensor *inputs,
                              int count);
FI__LIB void fi__check_input(fi__job *job, const fi_tensor *tensor, const fi_tensor_info *info);
/* Fails unless the state's input would take it. */
FI__LIB void fi__check_next_state(fi__job *job, const fi__script *script, int state,
                                  const fi_tensor *next);

/* Consecutive elements of one shape, as in run-length encoding. */
typedef struct fi__shape_run {
    fi__size count;
    fi__shape shape;
} fi__shape_run;

typedef FI__ARRAY(fi__shape_run) fi__shape_runs;

/* An append buffer is a slot in which a long loop collects tensors, one after another. Only the run
   knows their number and shapes, so the same plan can serve every iteration. An append copies some
   from another slot to its end. */
typedef struct fi__buffer_append {
    int from, append_buffer;
    fi__size bytes;
    fi__shape_runs shapes;
    bool starts_anew; /* the buffer is emptied first */
} fi__buffer_append;

/* What the host must fetch before the importer can go on: the elements of a tensor, such as a
   Reshape's shape, or the fi__shape_run items that describe an append buffer. Where all of a
   buffer's elements have one shape, their count is its one variable. */
typedef struct fi__readback {
    int slot;
    fi_type type;
    size_t bytes;       /* of a tensor, which is never empty; 0 for an append buffer */
    int variable_count; /* of its elements, if those are variables of the next segment; or 0 */
    const char *tensor; /* its name in the model, for reports */
    bool waits;         /* the GPU computes it, and the host does not */
} fi__readback;

/* A number, or else a place among the checkpoint's spilled sizes. */
typedef struct fi__spilled_number {
    int64_t value, place; /* `place` counts from 1 */
} fi__spilled_number;

/* A tensor that the run remembers, so that checkpoints need not list it. See spills.c. */
typedef struct fi__spill {
    int name, slot; /* -1 for a short constant, which is in `elements` */
    fi_type type;
    int rank;
    fi__spilled_number dims[FI_MAX_RANK], elements[FI_MAX_RANK];
} fi__spill;

/* What the run tells the importer, after the first segment. */
typedef struct fi__run_state {
    FI__ARRAY(fi__blob) values;   /* one for each readback */
    FI__ARRAY(int64_t) variables; /* the elements of those that are variables */
    fi__host_evaluator host;      /* for guards */
    fi__table spills;             /* by name, the latest record of each */
} fi__run_state;

/* What follows a segment: the run evaluates the host subgraph, then does the appends, and then the
   readbacks. A segment that has guards is never the last. No run changes it. */
typedef struct fi__continuation {
    int node; /* in the script's `nodes`, the one that waits; -1 if only the model's outputs do */
    fi__host_graph host;
    FI__ARRAY(fi__buffer_append) appends;
    FI__ARRAY(fi__readback) readbacks;
    FI__ARRAY(fi__spill) spills;
    fi__sizes carried; /* the first variables of the next segment; its readbacks give the rest */
    const struct fi__checkpoint *checkpoint; /* all that the importer needs to go on */
    fi__key key; /* equal keys, readback values, variables and guards lead to equal segments */
} fi__continuation;

/* Whether the current run's loop conditions are those that the segment was lowered for. Its sizes
   must pass the segment's other guards, and `values` are those of its recording; see fi__value_in.
 */
FI__LIB bool fi__passes_guards(fi__job *job, const fi__host_graph *host, fi__run_state *known,
                               const int64_t *values);

/* What one step read and made. Omitted tensors, sequences and optionals are NULL. */
typedef struct fi__trace {
    int node;
    const fi__value *inputs, *outputs;
    int input_count, output_count;
    int first_id, end_id; /* of the primitives that it added */
} fi__trace;

typedef FI__ARRAY(fi__trace) fi__traces;

/* A part of a run whose shapes and branches need no computed value. Between two lies what PyTorch
   calls a graph break. */
typedef struct fi__segment {
    /* Its outputs are the tensors that later segments need; in the last segment, exactly the
       model's outputs and next states, in order. The random state follows them if the segment
       draws. No other slot is both read and written by one segment. It may hold dead nodes, and may
       have no outputs. */
    fi__graph *graph;
    const fi__continuation *continuation; /* NULL in the last segment */
    fi__traces traces;
    fi__table on_host; /* by key, the nodes that its host subgraph computes */
} fi__segment;

/* The first segment of a run if `continuation` is NULL, and otherwise the next. It lives in scratch
   memory, and points into the continuation. The inputs are checked ones, whose `data` is ignored.
   A shape error also says where they depart from what the model declares. The `variables` of the
   first segment are the axes of all inputs that are given. NULL stands for plain numbers. */
FI__LIB fi__segment fi__import_segment(fi__job *job, const fi__script *script,
                                       const fi_tensor *inputs, int count,
                                       const fi__continuation *continuation,
                                       const fi__run_state *known, const fi__size *variables);
/* A copy that points into nothing but the recording's arena and the model. NULL is allowed. The
   sizes that a run needs go into the recording. */
FI__LIB const fi__continuation *fi__keep_continuation(fi__job *job, fi__recording *recording,
                                                      const fi__continuation *continuation);

#endif
