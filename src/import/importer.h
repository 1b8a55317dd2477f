/* The importer's state, shared by the files that lower steps and the one that keeps its place. */
#ifndef FI__IMPORTER_H
#define FI__IMPORTER_H

#include "import/script.h"

/* Neighbours in a sequence that have one type and shape. Keeping them in one tensor makes the cost
   of planning independent of their number. */
typedef struct fi__stretch {
    fi__value value; /* `count` equal parts along `axis`; NULL while they are in a pile */
    int64_t count;   /* never 0, and 1 for a pile, whose height is not known */
    int axis, pile;
    fi_type type;
    fi__shape shape; /* of each element */
} fi__stretch;

typedef struct fi__sequence {
    fi__stretch *items; /* shared with the sequences that it was made from, and so never changed */
    int count, capacity;
    bool has_grown; /* at its end, since it was last piled up */
} fi__sequence;

/* An optional that has an element is just that element. */
typedef enum fi__kind { FI__UNSET, FI__TENSOR, FI__SEQUENCE, FI__EMPTY_OPTIONAL } fi__kind;

/* What a name stands for. */
typedef struct fi__meaning {
    fi__kind kind;
    fi__value value;
    fi__sequence sequence;
    fi__trim trim; /* waits for its length */
    /* A constant that may differ in the next plan. The graph cannot tell, for a scalar. */
    bool follows_shapes;
    /* Two requests, for when the segment ends. */
    bool is_asked;     /* the next one must know its values, or a sequence's length */
    bool becomes_data; /* the next one must not, so that a loop's iterations look alike */
} fi__meaning;

/* What one segment knows of a loop. */
typedef struct fi__lap {
    int began_at; /* the count of looped steps when this iteration began; 0 if it was earlier */
    int64_t remaining; /* iterations that the loop's limit is known to allow */
} fi__lap;

/* Lowers one segment. */
typedef struct fi__importer {
    fi__job *job;
    const fi__script *script;
    fi__graph *g;
    fi__meaning *meanings;
    bool *is_slot_taken;
    int position, next_position;
    bool is_waiting; /* the segment ends here, and the next one takes the step at hand again */
    bool shapes_vary;
    fi__value random_state; /* NULL until this segment draws */
    fi__lap *laps;
    int looped_steps, repeats;
    fi__traces traces;
} fi__importer;

static inline const fi__step *fi__step_at_hand(const fi__onnx_call *call) {
    return &call->importer->script->steps[call->importer->position];
}

static inline fi__meaning fi__tensor_meaning(fi__value value, bool follows_shapes) {
    fi__meaning meaning = {FI__TENSOR, value, FI__ZERO, FI__ZERO, follows_shapes, false, false};
    return meaning;
}

static inline fi__meaning fi__sequence_meaning(fi__sequence sequence, bool follows_shapes) {
    fi__meaning meaning = {FI__SEQUENCE, NULL, sequence, FI__ZERO, follows_shapes, false, false};
    return meaning;
}

/* ---- importer.c ---- */

FI__LIB const char *fi__kind_text(fi__kind kind); /* such as "a sequence" */
FI__LIB fi__meaning fi__look_up(fi__importer *im, int name);
/* Fails if the name stands for another kind of value. */
FI__LIB fi__meaning fi__look_up_as(fi__importer *im, int name, fi__kind kind);
/* Does nothing if `name` is FI__OMITTED. */
FI__LIB void fi__define(fi__importer *im, int name, fi__meaning meaning);
/* Whether what is built on it may differ in the next plan, and so is no weight. */
FI__LIB bool fi__varies(const fi__importer *im, const fi__meaning *meaning);
/* Makes a short tensor a CONSTANT, or a sequence's length known. If only a run can tell, it asks
   and returns false, and the lowering must return at once, having defined no output. */
FI__LIB bool fi__learn(fi__importer *im, int name);
FI__LIB fi__value fi__literal_like(fi__importer *im, fi__value x, const void *data, bool varies);
/* Cuts a tensor to its trim's length, which is constant. */
FI__LIB void fi__apply_trim(fi__importer *im, fi__meaning *meaning);

/* ---- interface.c ---- */

FI__LIB void fi__define_model_inputs(fi__importer *im, const fi_tensor *inputs);
FI__LIB void fi__add_model_outputs(fi__importer *im);

/* ---- bookmark.c ---- */

/* Adds to the graph's outputs all that later segments need. */
FI__LIB const fi__sequel *fi__set_bookmark(fi__importer *im);
FI__LIB void fi__resume(fi__importer *im, const fi__sequel *sequel, const char *answers);

/* ---- sequences.c. Only appending works on a sequence whose length is not known. ---- */

FI__LIB bool fi__are_alike(const fi__stretch *a, const fi__stretch *b);
/* That of an element, with the count as a new axis at the stretch's own. */
FI__LIB fi__shape fi__stacked_shape(fi__job *job, const fi__stretch *stretch);
/* The slices of `x` along `axis`, without that axis. There is at least one. */
FI__LIB fi__stretch fi__slices_of(fi__value x, int axis);
FI__LIB fi__sequence fi__extended(fi__job *job, fi__sequence sequence, fi__stretch stretch);
/* The same for one element, which counts as growth. */
FI__LIB fi__sequence fi__appended(fi__job *job, fi__sequence sequence, fi__value x);
FI__LIB int64_t fi__sequence_length(fi__sequence sequence);
/* `position` is an integer scalar. If it is a CONSTANT, it is from 0 and in range. */
FI__LIB fi__value fi__pick_element(fi__graph *g, const fi__stretch *stretch, fi__value position);
/* The element of one name at the position that another holds. NULL if the importer must wait. */
FI__LIB fi__value fi__sequence_element(const fi__onnx_call *call, int sequence, int position);
/* The elements of some stretches joined along `axis`, which is either new or one of their own. */
FI__LIB fi__value fi__join_elements(fi__graph *g, const fi__stretch *stretches, int count, int axis,
                                    bool is_new_axis);

#endif
