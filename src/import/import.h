/* From ONNX to primitives, in two stages. At load, a script resolves names and operators and makes
   every check that needs no shapes. For each new input shape, an importer lowers the script. */
#ifndef FI__IMPORT_H
#define FI__IMPORT_H

#include "graph/graph.h"
#include "onnx_mini.h"

typedef struct fi__step fi__step;   /* one ONNX node */
typedef struct fi__names fi__names; /* the model's tensors */

/* Tensors enter and leave graphs through numbered slots: first the model's inputs, then its
   outputs, then the random state, then whatever one segment hands to a later one. */
typedef struct fi__script {
    const fi_tensor_info *inputs, *outputs; /* an input with an initialiser is not among them */
    int input_count, output_count, slot_count, step_count;
    const fi__step *steps;
    const fi__names *names;
} fi__script;

/* The random state outlives a run. It is two uint64: a digest of the seed, and a count that each
   segment with random nodes raises before it draws. */
static inline int fi__random_slot(const fi__script *script) {
    return script->input_count + script->output_count;
}

/* Everything is kept in `arena`, and may point into `model`. */
FI__LIB const fi__script *fi__script_create(fi__job *job, fi__arena *arena,
                                            const onnx_model *model);
/* Both live as long as the script. A node with no name is called such as "Relu_7". */
FI__LIB const char *fi__step_name(const fi__script *script, int step);
FI__LIB const char *fi__step_operator(const fi__script *script, int step);

/* Fails with FI_ERROR_INPUT unless types, ranks and sizes are what the model declares. It does not
   look at `data`. */
FI__LIB void fi__check_inputs(fi__job *job, const fi__script *script, const fi_tensor *inputs);

/* A tensor whose values the importer must know before it can go on, as a Reshape's shape. */
typedef struct fi__question {
    int slot;
    size_t bytes;
} fi__question;

/* A stretch of the model that needs no computed value to fix its shapes. */
typedef struct fi__segment {
    /* Its outputs are the computed tensors that later segments need; in the last segment, exactly
       the model's outputs, in order. The random state follows them if the segment draws. No other
       slot is written twice, or both read and written by one segment. It may hold dead nodes, and
       may have no outputs. */
    fi__graph *graph;
    const fi__question *questions; /* none in the last segment alone */
    int question_count;
} fi__segment;

typedef struct fi__importer fi__importer;

/* Takes checked inputs, and does not look at their `data`. Lives in scratch memory. */
FI__LIB fi__importer *fi__importer_create(fi__job *job, const fi__script *script,
                                          const fi_tensor *inputs);
/* Lowers the next segment. `answers` holds the bytes that the previous segment asked for, one
   question after another with no gaps; it is NULL for the first segment. */
FI__LIB fi__segment fi__import_segment(fi__importer *im, const void *answers);

#endif
