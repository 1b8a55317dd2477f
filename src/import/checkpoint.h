/* Where one segment ends and the next begins. A checkpoint holds the current step and the binding
   of each live name, in terms of slots, constants and numbered variables alone. It says nothing of
   how the importer got there, so a loop comes back to checkpoints, and to plans, that it has met
   before. */
#ifndef FI__CHECKPOINT_H
#define FI__CHECKPOINT_H

#include "import/importer.h"

typedef struct fi__checkpoint {
    int position;
    fi__spilled spilled;
    FI__ARRAY(fi__binding) live;
    fi__values nodes; /* by id, all that the bindings consist of */
} fi__checkpoint;

/* ---- transfer.c: from one segment's sizes to another's ---- */

typedef struct fi__transfer {
    fi__graph *to;
    fi__size (*change)(void *data, fi__size size);
    void *data;
    fi__table copies; /* by the key of the original */
} fi__transfer;

/* The whole expression, with its origins. Weights keep their keys. */
FI__LIB fi__value fi__transfer_value(fi__transfer *t, fi__value x);
FI__LIB void fi__transfer_shape(const fi__transfer *t, fi__shape *shape);
/* All but its value. */
FI__LIB void fi__transfer_stack(const fi__transfer *t, fi__stack *stack);
/* Gives a copy in `arena`. */
FI__LIB fi__spilled fi__transfer_spilled(fi__job *job, fi__arena *arena, const fi__transfer *t,
                                         fi__spilled spilled);

#endif
