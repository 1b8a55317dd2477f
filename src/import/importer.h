/* The importer's state, shared by the files that lower steps and that end segments. */
#ifndef FI__IMPORTER_H
#define FI__IMPORTER_H

#include "import/script.h"

/* Neighbours in a sequence that have one type and shape. Keeping them in one tensor makes the cost
   of planning independent of their number. */
typedef struct fi__stack {
    fi__value value; /* `count` equal parts along `axis`; NULL while they are in an append buffer */
    fi__size count;  /* never 0, and 1 for an append buffer, whose contents only the run knows */
    int axis, append_buffer;
    fi_type type;
    fi__shape shape; /* of each element */
    bool is_ragged;  /* an append buffer that may hold several shapes, and so has none */
} fi__stack;

typedef struct fi__sequence {
    fi__stack *items; /* shared with the sequences that it was made from, and so never changed */
    int count, capacity;
    bool has_grown; /* at its end, since it was last moved to an append buffer */
} fi__sequence;

/* An optional that has an element is just that element. */
typedef enum fi__kind { FI__UNSET, FI__TENSOR, FI__SEQUENCE, FI__EMPTY_OPTIONAL } fi__kind;

/* The symbolic value that a name stands for. */
typedef struct fi__binding {
    int name; /* set once it is in the table; first, to be sorted by */
    fi__kind kind;
    fi__value value;
    fi__sequence sequence;
    fi__trim trim; /* a data-dependent size that has yet to be read back */
    /* Two requests, for when the segment ends. */
    bool needs_readback; /* the next one must know its values, or a sequence's length */
    bool becomes_data;   /* the next one must not, so that a loop's iterations look alike */
} fi__binding;

/* What one segment knows of a loop. */
typedef struct fi__loop_progress {
    int begun;       /* iterations */
    bool is_guarded; /* the host must check their number in each run */
} fi__loop_progress;

/* Builds the segment's host subgraph. */
typedef struct fi__host_builder {
    FI__ARRAY(bool) is_computable; /* by id in the segment's graph, as far as has been asked */
    fi__graph *g;
    fi__table copies; /* a key in the segment's graph, to its value in `g` */
    fi__host_graph host;
    fi__host_evaluator evaluator;
} fi__host_builder;

/* A size that may vary, and how often spills name it. With no holder, its place is free. */
typedef struct fi__spilled_size {
    fi__size size;
    int holders;
} fi__spilled_size;

/* What a checkpoint says of the spills that have not been reloaded. */
typedef struct fi__spilled {
    fi__key key; /* the sum of theirs; 0 if there are none */
    FI__ARRAY(fi__spilled_size) sizes;
} fi__spilled;

/* Lowers one segment. Its tables are sparse, so that a short segment of a long script is cheap. */
typedef struct fi__importer {
    fi__job *job;
    const fi__script *script;
    fi__graph *g;
    fi__table bindings;    /* by name */
    fi__table taken_slots; /* those that it reads */
    int position, next_position;
    bool is_waiting; /* the segment ends here, and the next one takes the current step again */
    fi__value random_state; /* NULL until this segment draws */
    fi__table loops;        /* their progress, by their test step */
    int looped_steps, repeats;
    const fi__run_state *run; /* NULL in the first segment, which only shapes decide */
    fi__spilled spilled;
    fi__host_builder host_builder;
    fi__traces traces;
} fi__importer;

static inline const fi__step *fi__current_step(const fi__onnx_call *call) {
    return &call->importer->script->steps[call->importer->position];
}

static inline fi__binding fi__of_tensor(fi__value value) {
    fi__binding binding = {0, FI__TENSOR, value, FI__ZERO, FI__ZERO, false, false};
    return binding;
}

static inline fi__binding fi__of_sequence(fi__sequence items) {
    fi__binding binding = {0, FI__SEQUENCE, NULL, items, FI__ZERO, false, false};
    return binding;
}

static inline bool fi__is_in_loop(const fi__importer *im) {
    return im->position < im->script->step_count && im->script->steps[im->position].loop;
}

/* Whether its elements become variables when they are read back. For any others, such as a
   condition, each value has a plan of its own. */
static inline bool fi__may_hold_sizes(fi__value x) {
    if (fi__is_float(x->type)) return fi__is_single(x);
    return (x->type == FI_I64 || x->type == FI_I32) && fi__actual_count(x) <= FI_MAX_RANK;
}

/* ---- bindings.c ---- */

FI__LIB const char *fi__kind_text(fi__kind kind); /* such as "a sequence" */
/* To be changed in place. An initializer's is unset. */
FI__LIB fi__binding *fi__binding_of(fi__importer *im, int name);
FI__LIB fi__binding fi__look_up(fi__importer *im, int name);
/* Fails if the name stands for another kind of value. */
FI__LIB fi__binding fi__look_up_as(fi__importer *im, int name, fi__kind kind);
/* Does nothing if `name` is FI__OMITTED. */
FI__LIB void fi__define(fi__importer *im, int name, fi__binding binding);
/* The bits of the elements of a scalar constant, or of a short list of integers. NULL for any other
   tensor, and where it would take a pin. */
FI__LIB const fi__size *fi__short_elements(fi__importer *im, fi__value x);
/* Arithmetic on sizes as its results, each a number or a formula. Any other `x` stays as it is. */
FI__LIB fi__value fi__fold_sizes(fi__importer *im, fi__value x);
/* Makes a short tensor a constant, or a sequence's length known. If that takes a readback, it
   returns false, and the lowering must return at once, having defined no output. */
FI__LIB bool fi__learn(fi__importer *im, int name);
/* The first element of an integer or a bool that has been learnt. */
FI__LIB fi__size fi__learnt_size(fi__importer *im, int name);
/* Cuts a tensor to its trim's length, unless that has yet to be read back. */
FI__LIB void fi__apply_trim(fi__importer *im, fi__binding *binding);

/* ---- interface.c ---- */

typedef struct fi__given_inputs {
    const fi__script *script;
    const fi_tensor *inputs;
    int count;
    fi_error *error;
} fi__given_inputs;

/* A cleanup for a fi__given_inputs: adds to a shape error how they depart from the declarations. */
FI__LIB void fi__blame_inputs(void *data);
FI__LIB void fi__define_model_inputs(fi__importer *im, const fi_tensor *inputs, int count,
                                     const fi__size *variables);
FI__LIB void fi__add_model_outputs(fi__importer *im);

/* ---- capacity.c ---- */

/* The lowering of a step with a row rule. Its operands may have trims, and it may wait. */
FI__LIB fi__value fi__lower_at_capacity(fi__graph *g, const fi__onnx_call *call);

/* ---- control.c ---- */

/* (a + 1) + 1 as a + 2, for integers. Each counter of a batch of iterations is then the first plus
   a constant, which fuses, where a chain would not. */
FI__LIB fi__value fi__merge_increments(fi__graph *g, fi__value x);

/* ---- host_graph.c ---- */

/* Whether the host can compute it cheaply, from constants and from slots that it may fetch. */
FI__LIB bool fi__host_can_compute(fi__importer *im, fi__value x);
/* Evaluates a condition on the host, and adds a guard: the segment serves only runs that agree. */
FI__LIB bool fi__guard_condition(fi__importer *im, fi__value condition);
/* Takes from the graph the outputs that the host alone needs. `read_back` goes by slot. */
FI__LIB fi__host_graph fi__finish_host_graph(fi__importer *im, const fi__table *read_back);

/* ---- append_buffers.c ---- */

/* Its place among the stacks, or -1. */
FI__LIB int fi__last_append_buffer(fi__sequence sequence);
/* The elements one after another, of a sequence with no append buffer. It lists their `shapes`. */
FI__LIB fi__value fi__pack_elements(fi__graph *g, fi__sequence loose, fi__shape_runs *shapes);
/* `sequence`, followed by the buffer's elements. Their `shapes` are now known. */
FI__LIB fi__sequence fi__unpack_append_buffer(fi__graph *g, fi__sequence sequence,
                                              const fi__stack *append_buffer,
                                              fi__shape_runs shapes);

/* ---- lookahead.c ---- */

/* If the segment ends in a wait, marks the live names that would take another. */
FI__LIB void fi__ask_for_later_sizes(const fi__importer *im, fi__binding *live, int count);

/* ---- spills.c ---- */

/* Adds a live binding to the continuation's spills, if it is a plain, long-lived tensor. */
FI__LIB bool fi__try_spill(fi__importer *im, const fi__binding *binding,
                           fi__continuation *continuation);
/* Defines a live name again if it was spilled. */
FI__LIB void fi__reload(fi__importer *im, int name);

/* ---- checkpoint.c ---- */

/* Adds to the graph's outputs all that later segments need. */
FI__LIB const fi__continuation *fi__set_checkpoint(fi__importer *im);

/* ---- resume.c ---- */

FI__LIB void fi__resume(fi__importer *im, const fi__continuation *continuation,
                        const fi__run_state *known, const fi__size *variables);

/* ---- sequences.c. Only appending works on a sequence whose length is not known. ---- */

/* That of an element, with the count as a new axis at the stack's own. */
FI__LIB fi__shape fi__stacked_shape(fi__job *job, const fi__stack *stack);
/* The slices of `x` along `axis`, without that axis. There is at least one. */
FI__LIB fi__stack fi__slices_of(fi__value x, int axis);
FI__LIB fi__sequence fi__extended(fi__job *job, fi__sequence sequence, fi__stack stack);
/* The same for one element, which counts as growth. */
FI__LIB fi__sequence fi__appended(fi__job *job, fi__sequence sequence, fi__value x);
FI__LIB fi__size fi__sequence_length(fi__sequence sequence);
/* `position` is an integer scalar. If it is a CONSTANT, it is from 0 and in range. */
FI__LIB fi__value fi__pick_element(fi__graph *g, const fi__stack *stack, fi__value position);
/* The element of one name at the position that another holds. NULL if the importer must wait. */
FI__LIB fi__value fi__sequence_element(const fi__onnx_call *call, int sequence, int position);
/* A concat, in which pieces that lie one after another in a vector are a single view of it. */
FI__LIB fi__value fi__join_pieces(fi__graph *g, const fi__value *pieces, int count, int axis);
/* The elements of some stacks joined along `axis`, which is either new or one of their own. */
FI__LIB fi__value fi__join_elements(fi__graph *g, const fi__stack *stacks, int count, int axis,
                                    bool is_new_axis);

#endif
