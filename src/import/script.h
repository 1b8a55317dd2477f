/* The insides of a script, shared by the files that make it and the one that lowers it. */
#ifndef FI__SCRIPT_H
#define FI__SCRIPT_H

#include "import/import.h"
#include "import/operator.h"

enum { FI__OMITTED = -1 }; /* in place of the number of an optional input or output */

struct fi__step {
    const onnx_node *node;
    bool is_needed; /* by an output of the model; other steps have no row, and are skipped */
    const fi__operator *row;
    const char *name;
    const char *subject; /* of its messages */
    int *inputs, *outputs;
};

typedef struct fi__name {
    const char *text;
    const onnx_tensor *initializer;
    bool is_sparse;
    int producer; /* a step, or -1 */
    int last_use; /* a step; step_count for an output of the model; -1 if nothing needs it */
} fi__name;

/* One axis of one of the model's inputs. */
typedef struct fi__input_axis {
    int input, axis;
} fi__input_axis;

struct fi__names {
    fi__name *all; /* by number: initializers, the model's inputs, then what nodes write */
    int count, first_input;
    int *outputs;
    fi__input_axis *namesakes; /* at [input * FI_MAX_RANK + axis], the first axis with its symbol */
    int opset;
    bool inputs_vary;
};

/* ---- support.c: what we can run ---- */

/* Gives each needed step its row, or fails with one message that lists all that have none. */
FI__LIB void fi__match_operators(fi__job *job, const fi__names *names, fi__step *steps, int count);
/* Takes any of ONNX's codes. FI_NO_TYPE if we lack that type. */
FI__LIB fi_type fi__type_from_onnx(int64_t element_type);
/* Why an initializer cannot be used, such as "a string tensor", or NULL. */
FI__LIB const char *fi__initializer_obstacle(fi__job *job, const fi__name *name);

#endif
