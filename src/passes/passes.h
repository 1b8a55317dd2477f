/* From an imported graph to a schedule: which values are stored, in what type and layout, and which
   nodes run together. Each pass is linear in the size of the graph, and records no guard for the
   sake of a pattern: what is not sure to match is left as it is. */
#ifndef FI__PASSES_H
#define FI__PASSES_H

#include "cuda/card.h"
#include "graph/quantized.h"
#include "import/import.h"

/* Tensors with channels last are padded to this many channels, and bytes to twice as many. That
 * makes 16 bytes or more. */
#define FI__CHANNEL_ALIGNMENT 8

static inline bool fi__is_whole_vectors(fi__size channels) {
    return fi__surely_multiple(channels, fi__fixed(FI__CHANNEL_ALIGNMENT));
}

static inline int fi__channel_alignment(fi_type type) {
    return fi_type_size(type) == 1 && type != FI_BOOL ? 2 * FI__CHANNEL_ALIGNMENT
                                                      : FI__CHANNEL_ALIGNMENT;
}

/* The most elements that one block keeps in registers while it goes over them several times. */
#define FI__LONGEST_HELD_ROW 32768

/* A map of so many elements takes no longer than its launch. */
#define FI__MOST_IN_SHORT_MAP (1 << 17)

/* Short maps of different shapes share a launch only if each fills vectors of this many. */
#define FI__SIDE_BY_SIDE_LANES 4

/* Of a group's nodes. It bounds compile time, a kernel's arguments, and the depth of recursion. */
#define FI__LARGEST_GROUP 96

/* With so few rows, a product's time is that of reading its weight. */
#define FI__FEW_ROWS 16

#define FI__RESULT_BOUNDARY "it is an output, or is kept while the host reads a computed value"

/* How a value lies in memory, if it is stored at all. */
typedef struct fi__placement {
    fi_type type;
    int inner;              /* the contiguous axis; the others follow in their own order */
    int slot;               /* the output slot that it lies in, or -1 */
    fi__value parent;       /* the concatenation that it lies in, or NULL */
    fi__size offset;        /* along the axis of `parent` */
    bool is_joined;         /* a concatenation, or a state's update, that is filled in place */
    bool has_wide_operands; /* matrix work that reads float32 in the 16-bit modes too */
} fi__placement;

/* Nodes that run together: a convolution, a matmul or some reductions of the same rows, and the
   maps and views around that. What it stores is computed in step with the anchor's result or, for
   reductions, their input. A joined concatenation is a group too, which copies in the pieces that
   live elsewhere. */
typedef struct fi__group {
    /* NULL if it is all maps. Of reductions, any one of those rows. Work that stands alone is the
       anchor of a group that holds nothing else. */
    fi__value anchor;
    fi__values reductions; /* the last first */
    fi__values stores;     /* the last first */
    int size;
    const fi__origin *origin; /* of its nodes */
    const char *boundary;     /* why its last result is stored, and not fused into its reader */
    /* Of a product: the group whose only result is its left operand, which nothing else reads. That
       is not in the schedule, since a tactic may run the two as one launch. Or NULL. */
    const struct fi__group *prologue;
    const struct fi__gate *gate; /* of a product, and not in the schedule either; or NULL */
    const struct fi__moment_sums *moments; /* of a convolution, and the same; or NULL */
    bool mixes_shapes;                     /* it is short maps side by side */
    fi__value extremes; /* of one of its stores, which its kernel finds on the way; or NULL */
    fi__values scalars; /* that all threads of a map or a reduction compute, and the first stores */
    /* A result of the anchor, and views of it in another order, or NULL. The first few stores are
       in step with those. */
    fi__value unordered, reordered;
    int reordered_stores;
} fi__group;

/* Maps that are all that reads a product's only result. They take the two halves of its rows
   element for element, as SwiGLU does. */
typedef struct fi__gate {
    fi__group maps;
    fi__value halves[2]; /* views of that result */
} fi__gate;

/* The first step of an image norm, and the store that it reads. */
typedef struct fi__moment_sums {
    fi__group sums;
    fi__value image;
} fi__moment_sums;

/* What the first of its two reductions adds up. The second adds up their squares. */
static inline fi__value fi__run_offsets(const fi__group *sums) {
    return sums->reductions.items[1]->inputs[0];
}

typedef struct fi__stage {
    const char *pass;
    const fi__graph *graph; /* after it */
} fi__stage;

typedef enum fi__state_change { FI__KEPT, FI__EXTENDED, FI__REPLACED } fi__state_change;

/* What a segment does with a state. A capacity is the room along its sequence axis, and is 0 if it
   has no such axis, or the segment does not touch it. */
typedef struct fi__state_use {
    fi__state_change change; /* it is extended where it lies */
    int64_t capacity, next_capacity;
} fi__state_use;

typedef struct fi__schedule {
    const fi__script *script;
    const fi__card *card;
    fi__graph *graph;
    fi_precision precision;
    int node_count;  /* lowering adds others to the graph, which the next two do not cover */
    const int *uses; /* by node id */
    fi__placement *placements;   /* by node id */
    FI__ARRAY(fi__group) groups; /* in running order */
    FI__ARRAY(fi__stage) stages;
    fi__state_use *states;
    fi__value *state_inputs; /* by state; NULL if it is not read */
} fi__schedule;

FI__LIB fi__schedule fi__run_passes(const fi__script *script, fi__graph *graph,
                                    fi_precision precision, const fi__card *card);

static inline bool fi__runs_in_steps(const fi__schedule *s) { return s->script->runs_in_steps; }

static inline bool fi__updates_in_place(const fi__schedule *s, fi__value x) {
    return x->primitive == FI__UPDATE_SLICE && s->placements[x->id].is_joined;
}
/* The part of a stored value that its group writes. */
static inline fi__value fi__written_part(const fi__schedule *s, fi__value x) {
    return fi__updates_in_place(s, x) ? x->inputs[FI__UPDATE] : x;
}

/* Whether a map repeats this input along some axis. */
static inline bool fi__broadcasts(fi__value map, fi__value input) {
    for (int axis = 0; axis < fi__rank(map); axis++)
        if (fi__is_unit(input, axis) && !fi__is_unit(map, axis)) return true;
    return false;
}
/* Whether each element of `node` needs only that of `input` at the same row-major position. */
static inline bool fi__reads_in_step(fi__value node, fi__value input) {
    return node->primitive == FI__RESHAPE ||
           (node->primitive == FI__MAP && !fi__broadcasts(node, input));
}
/* The first axis of a view that runs along `axis` of its input, or -1. */
static inline int fi__axis_in_view(fi__value view, int axis) {
    for (int at = 0; at < fi__rank(view); at++)
        if (view->as.view.step[at] && view->as.view.source[at] == axis) return at;
    return -1;
}
/* Whether it is a view of one half of the last axis. */
FI__LIB bool fi__is_half_of_row(fi__value view);
/* Whether it is a reshape that cuts the last axis into pieces, such as attention's heads. */
static inline bool fi__splits_rows(fi__value x) {
    if (x->primitive != FI__RESHAPE || !fi__rank(x) || !fi__rank(x->inputs[0])) return false;
    fi__size piece = fi__dim(x, fi__rank(x) - 1),
             row = fi__dim(x->inputs[0], fi__rank(x->inputs[0]) - 1);
    return !fi__surely_is(piece, 1) && fi__surely_less(piece, row);
}
/* Whether all its elements are one number, which may follow from sizes. */
static inline bool fi__is_splat(fi__value x) {
    return fi__is_uniform(x, NULL) || fi__view_base(x)->primitive == FI__FORMULA;
}
/* Whether it multiplies the rows of each run by one matrix of weights. */
static inline bool fi__applies_weight(fi__value x) {
    return x->primitive == FI__MATMUL && fi__is_unit(x, 0) && x->inputs[1]->is_weight &&
           !x->is_weight;
}
static inline bool fi__has_few_rows(fi__value x) {
    return fi__applies_weight(x) && fi__most(fi__dim(x, 1)) <= FI__FEW_ROWS;
}
static inline bool fi__is_channels_last(int rank, int inner) { return rank > 2 && inner == 1; }

/* ---- Passes that fill in the schedule ---- */

FI__LIB void fi__place_states(fi__schedule *s);
FI__LIB void fi__choose_precision(fi__schedule *s);
FI__LIB void fi__choose_layout(fi__schedule *s);
/* Whether no strides would describe these few views, if what lies under them were stored. */
FI__LIB bool fi__scrambles(const fi__schedule *s, fi__value view);
FI__LIB void fi__join_in_place(fi__schedule *s);
FI__LIB void fi__fuse(fi__schedule *s);
FI__LIB void fi__hoist_constants(fi__schedule *s);
FI__LIB void fi__attach_reorders(fi__schedule *s);
FI__LIB void fi__attach_moments(fi__schedule *s);
FI__LIB void fi__attach_gates(fi__schedule *s);
FI__LIB void fi__attach_prologues(fi__schedule *s);
FI__LIB void fi__merge_short_maps(fi__schedule *s);
FI__LIB void fi__attach_extremes(fi__schedule *s);

/* The maps that attention computes in place of reading its bias, if any, and what they read. */
typedef struct fi__bias_parts {
    fi__values maps, operands;
} fi__bias_parts;

FI__LIB fi__bias_parts fi__parts_of_bias(const fi__schedule *s, fi__value attention);

/* Those whose stores another group has taken over. */
static inline void fi__drop_emptied_groups(fi__schedule *s) {
    int kept = 0;
    FI__EACH (fi__group, group, s->groups)
        if (group->stores.count) s->groups.items[kept++] = *group;
    s->groups.count = kept;
}

/* The type in which matrix work reads operands of `type`. */
FI__LIB fi_type fi__operand_type(fi_precision precision, fi_type type);

static inline fi_precision fi__precision_of(const fi__schedule *s, fi__value node) {
    if (node->partition & FI__EXACT_PARTITION || s->precision == FI_PRECISION_EXACT)
        return FI_PRECISION_EXACT;
    return s->placements[node->id].has_wide_operands ? FI_PRECISION_DEFAULT : s->precision;
}

#endif
