/* The insides of a script, shared by the files that make it and those that lower it. A script is
   one flat list of steps: functions are inlined, and subgraphs lie between steps that jump. */
#ifndef FI__SCRIPT_H
#define FI__SCRIPT_H

#include "import/import.h"
#include "import/operators/operator.h"

enum { FI__OMITTED = -1 }; /* in place of the number of an optional input or output */

/* The variant of a row whose inputs may be sequences or optionals. */
#define FI__TAKES_ANY_VALUE INT32_MIN

static inline bool fi__must_know(const fi__operator *row, int input) {
    return input < 32 && (row->known & FI__KNOWN(input));
}

/* Slots beyond two for each name, for the tensors of sequences that outlast a segment. */
enum { FI__SEQUENCE_SLOTS = 8192 };

/* Loop, Scan and SequenceMap are each laid out as: start, test, enter, the body, repeat, leave. */
typedef struct fi__onnx_loop {
    const struct fi__onnx_loop *outer;
    const onnx_graph *body; /* for what it declares; NULL for the batch of a Scan of opset 8 */
    int test, leave;        /* steps */
    bool is_counted; /* a Loop: its body takes a counter and a condition, and gives the latter */
    bool is_map;     /* a SequenceMap: it picks from sequences, and collects sequences */
    /* Of the start's inputs, those from `first_initial` on are the states and then the sources,
       from which each iteration picks. The body gives the states, and then what is collected. */
    int first_initial, state_count, source_count, collected_count;
    /* By source and by what is collected. NULL stands for all zeros. */
    const int64_t *source_axes, *source_directions, *collected_axes, *collected_directions;
    /* Names of its own. The states and then the collections follow one another. */
    int limit, counter, condition, first_state;
} fi__onnx_loop;

typedef struct fi__row_rule fi__row_rule;

struct fi__step {
    const onnx_node *node; /* with no attribute that refers to a function's caller */
    int node_index;        /* in the script's `nodes` */
    bool is_needed;        /* by an output of the model; other steps are skipped */
    bool is_part;          /* not its node's main step, so its row and operands are our own */
    const fi__operator *row;
    const fi__row_rule *row_rule;     /* if it may run at capacity; see capacity.h */
    const fi_custom_operator *custom; /* or NULL */
    int opset;                        /* of its node's domain */
    const char *name;
    const char *subject;  /* of its messages */
    const char *obstacle; /* one that its row cannot express, or NULL */
    int *inputs, *outputs;
    int input_count, output_count;
    int first, last;           /* of its node's steps */
    int otherwise;             /* where an If goes if its condition is false */
    const fi__onnx_loop *loop; /* the innermost that it lies in, or is a step of */
};

typedef struct fi__name {
    const char *text;
    const onnx_tensor *initializer;
    int producer; /* a step, or -1 */
    /* A step; step_count for an output of the model; -1 if nothing needs it. What a loop reads from
       outside is used until the loop ends. */
    int last_use;
    int last_use_as_size; /* the same for a known input, or arithmetic on the way to one; or 0 */
} fi__name;

/* One axis of one of the model's inputs. */
typedef struct fi__input_axis {
    int input, axis;
} fi__input_axis;

typedef struct fi__pixel_slot {
    const fi_pixel_binding *binding; /* NULL if the tensor is passed as it is */
    fi_type type;                    /* that the model declares */
} fi__pixel_slot;

struct fi__names {
    fi__name *all; /* by number: initializers, the model's inputs, then the rest */
    int count, first_input;
    const int *inputs, *outputs;
    const fi__input_axis
        *symbol_axes; /* at [input * FI_MAX_RANK + axis], the first axis with its symbol */
    const fi__pixel_slot *pixels; /* by slot */
};

/* ---- flatten.c ---- */

typedef struct fi__tensor_name {
    const char *text;
    int number;
} fi__tensor_name;

typedef FI__ARRAY(fi__tensor_name) fi__tensor_names;

typedef struct fi__flat_model {
    fi__script *script; /* with its steps, nodes and names, and the counts of its inputs */
    fi__step *steps;    /* the script's; only parts have their rows yet */
    fi__names *names;
    fi__ints inputs;          /* by slot, their positions among the graph's; in scratch memory */
    fi__tensor_names tensors; /* of the outermost graph, in order; in scratch memory */
} fi__flat_model;

FI__LIB fi__flat_model fi__flatten(fi__job *job, fi__arena *arena, const onnx_model *model);
/* Marks the steps that these outputs of the model need. */
FI__LIB void fi__require_outputs(fi__job *job, fi__flat_model *flat,
                                 const fi__tensor_names *outputs);

/* ---- constants.c ---- */

/* Makes each of a model's sparse tensors dense once, in `arena`. */
typedef struct fi__densifier {
    fi__job *job;
    fi__arena *arena;
    fi__table made;
    uint64_t excess_bytes;
} fi__densifier;

FI__LIB const onnx_tensor *fi__densify(fi__densifier *d, const onnx_sparse_tensor *sparse);
/* The node itself, unless it is a Constant with a sparse value. */
FI__LIB const onnx_node *fi__with_dense_value(fi__densifier *d, const onnx_node *node);
/* The value of a Constant, and of a name that is an initializer or a Constant's; otherwise NULL. */
FI__LIB const onnx_tensor *fi__tensor_of_constant(fi__job *job, fi__arena *arena,
                                                  const onnx_node *node);
FI__LIB const onnx_tensor *fi__stored_tensor(fi__job *job, const fi__name *name,
                                             const fi__step *steps);
/* Bit for bit. Strings, which no node can read, are not compared. */
FI__LIB bool fi__are_equal_tensors(fi__job *job, const onnx_tensor *a, const onnx_tensor *b);

/* ---- declarations.c ---- */

/* Gives the script its inputs and outputs. */
FI__LIB void fi__describe_interface(fi__job *job, fi__arena *arena, const onnx_graph *graph,
                                    const fi__flat_model *flat, const fi__tensor_names *extras);

/* ---- options.c ---- */

FI__LIB const int *fi__assign_partitions(fi__job *job, fi__arena *arena, const fi__script *script);
/* Returns those that it adds. */
FI__LIB fi__tensor_names fi__add_extra_outputs(fi__job *job, fi__arena *arena, fi__flat_model *flat,
                                               const onnx_graph *graph);

/* ---- lookahead.c ---- */

FI__LIB void fi__note_uses_as_sizes(fi__names *names, const fi__step *steps, int count);

/* ---- custom.c ---- */

FI__LIB const fi_custom_operator *fi__custom_operator_of(const fi_options *options,
                                                         const onnx_node *node);
/* What the node has that its operator cannot take, or NULL. */
FI__LIB const char *fi__custom_obstacle(fi__job *job, const fi__step *step);
FI__LIB const fi__operator *fi__custom_row(void);

/* ---- pixels.c ---- */

/* `infos` goes by slot. Changes those that the options bind. */
FI__LIB const fi__pixel_slot *fi__bind_pixels(fi__job *job, fi__arena *arena,
                                              const fi__script *script, fi_tensor_info *infos);
FI__LIB fi__value fi__from_pixels(fi__graph *g, const fi__pixel_slot *slot, const char *name,
                                  fi__value pixels);
FI__LIB fi__value fi__to_pixels(fi__graph *g, const fi__pixel_slot *slot, const char *name,
                                fi__value x);

/* ---- states.c ---- */

/* `infos` goes by slot. Moves the inputs and outputs that the options bind. */
FI__LIB void fi__bind_states(fi__job *job, fi__arena *arena, const fi__flat_model *flat,
                             fi_tensor_info *infos);

/* ---- control.c ---- */

typedef enum fi__part {
    FI__END_BRANCH,
    FI__START_LOOP,
    FI__TEST_LOOP,
    FI__ENTER_BODY,
    FI__REPEAT_LOOP,
    FI__LEAVE_LOOP,
    FI__PLACE_SLICE
} fi__part;

FI__LIB const fi__operator *fi__row_of_part(fi__part part);

/* ---- capacity.c ---- */

FI__LIB void fi__assign_row_rules(fi__job *job, const fi__names *names, fi__step *steps, int count);

/* ---- support.c: what we can run ---- */

/* Fails at the first node that no script could hold. */
FI__LIB void fi__check_support(fi__job *job, const onnx_model *model);
/* Gives each needed step its row, or fails with one message that lists all that have none. */
FI__LIB void fi__match_operators(fi__job *job, const fi__names *names, fi__step *steps, int count);

#endif
