/* From ONNX to primitives, in two stages. At load, a script resolves names and operators and makes
   every check that needs no shapes. For each new input shape, an importer lowers the script. */
#ifndef FI__IMPORT_H
#define FI__IMPORT_H

#include "base/text.h"
#include "import/shadow.h"
#include "onnx_mini.h"

typedef struct fi__step fi__step;   /* one ONNX node, or a part of one that has subgraphs */
typedef struct fi__names fi__names; /* the model's tensors */

/* Tensors enter and leave graphs through numbered slots: first the model's required inputs, then
   its optional ones, its outputs, the random state, and whatever one segment hands to a later one.
 */
typedef struct fi__script {
    const fi_tensor_info *inputs, *outputs; /* the optional inputs follow the others */
    int input_count, optional_input_count, output_count, slot_count, step_count;
    const fi_node_info *nodes;
    const int *partitions; /* by node */
    int node_count;
    int own_output_count; /* the options ask for the rest */
    bool inputs_vary;     /* the required ones, in shape, from run to run */
    const fi__step *steps;
    const fi__names *names;
} fi__script;

/* Required and optional ones. */
static inline int fi__input_slot_count(const fi__script *script) {
    return script->input_count + script->optional_input_count;
}

static inline int fi__output_slot(const fi__script *script, int output) {
    return fi__input_slot_count(script) + output;
}

/* An optional input that is not given keeps its default, and its other fields mean nothing. */
static inline bool fi__is_given(const fi_tensor *input) { return input->type != FI_NO_TYPE; }

/* The random state outlives a run. It is two uint64: a digest of the seed, and a count that each
   segment with random nodes raises before it draws. */
static inline int fi__random_slot(const fi__script *script) {
    return fi__output_slot(script, script->output_count);
}

/* Everything is kept in `arena`, and may point into `model`. */
FI__LIB const fi__script *fi__script_create(fi__job *job, fi__arena *arena,
                                            const onnx_model *model);
/* Both live as long as the script. A node with no name is called such as "Relu_7", or in a subgraph
   "Loop_2/body/Relu_7". In a function, every name starts with that of the call. */
FI__LIB const char *fi__step_name(const fi__script *script, int step);
FI__LIB const char *fi__step_operator(const fi__script *script, int step);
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

/* Elements in a row that have one shape. It has no padding, so that it can be hashed. */
typedef struct fi__tier {
    int64_t count, rank, dims[FI_MAX_RANK];
} fi__tier;

typedef FI__ARRAY(fi__tier) fi__tiers;

/* An append buffer is a slot in which a long loop collects tensors, one after another. Only the run
   knows their number and shapes, so the same plan can serve every iteration. A deposit copies some
   from a slot to the append buffer's end. */
typedef struct fi__deposit {
    int from, append_buffer;
    size_t bytes;
    fi__tiers tiers;
    bool is_first; /* the append buffer starts anew */
} fi__deposit;

/* What the importer must know before it can go on: the values of a tensor, such as a Reshape's
   shape, or what is in an append buffer, as an int64 count and that many tiers. */
typedef struct fi__question {
    int slot;
    size_t bytes; /* of a tensor */
    bool is_of_append_buffer;
} fi__question;

typedef struct fi__answers {
    fi__text bytes;         /* for one question after another, with no gaps */
    fi__slot_reader reader; /* for guards */
} fi__answers;

/* What follows a segment: the run evaluates the shadow, makes the deposits, and then answers the
   questions. A segment that has guards is never the last. */
typedef struct fi__continuation {
    fi__shadow shadow;
    FI__ARRAY(fi__deposit) deposits;
    FI__ARRAY(fi__question) questions;
    const struct fi__checkpoint *checkpoint; /* all that the importer needs to go on */
    fi__key key; /* equal keys, answers and guards lead to equal segments */
} fi__continuation;

/* What one step read and made. Omitted tensors, sequences and optionals are NULL. */
typedef struct fi__trace {
    int node;
    const fi__value *inputs, *outputs;
    int input_count, output_count;
    int first_id, end_id; /* of the primitives that it added */
} fi__trace;

typedef FI__ARRAY(fi__trace) fi__traces;

/* A stretch of a run that needs no computed value to fix its shapes and its course. */
typedef struct fi__segment {
    /* Its outputs are the tensors that later segments need; in the last segment, exactly the
       model's outputs, in order. The random state follows them if the segment draws. No other slot
       is both read and written by one segment. It may hold dead nodes, and may have no outputs. */
    fi__graph *graph;
    const fi__continuation *continuation; /* NULL in the last segment */
    fi__traces traces;
    fi__table followed; /* by key, the nodes that its shadow computes */
} fi__segment;

/* Segments live in scratch memory. The first takes a checked tensor for each input slot, and
 * ignores their `data`. */
FI__LIB fi__segment fi__import_first(fi__job *job, const fi__script *script,
                                     const fi_tensor *inputs);
/* The segment points into the continuation. */
FI__LIB fi__segment fi__import_next(fi__job *job, const fi__script *script,
                                    const fi__continuation *continuation,
                                    const fi__answers *answers);
/* The first segment of a run if `continuation` is NULL, and otherwise the next. A shape error also
   says where the run's inputs depart from what the model declares. */
FI__LIB fi__segment fi__import_segment(fi__job *job, const fi__script *script,
                                       const fi_tensor *inputs, int count,
                                       const fi__continuation *continuation,
                                       const fi__answers *answers);
/* A copy that points into nothing but `arena` and the model. NULL is allowed. */
FI__LIB const fi__continuation *fi__keep_continuation(fi__job *job, fi__arena *arena,
                                                      const fi__continuation *continuation);

#endif
