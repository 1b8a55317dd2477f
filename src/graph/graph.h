/* The graph of primitives. Every rank is known, a node has one result, and nodes never change once
   made. The functions that make nodes check their operands, drop what does nothing, and return the
   existing node when asked for the same one twice: common subexpression elimination. */
#ifndef FI__GRAPH_H
#define FI__GRAPH_H

#include "base/hash.h"
#include "graph/primitives.h"

/* One use of a custom operator, at concrete shapes. The host may be unable to evaluate it, so it
   is never a constant. */
typedef struct fi__custom {
    const fi_custom_operator *definition;
    fi_custom_call call; /* as its `shape` left it */
    const char *body;    /* of the function that an expression makes */
} fi__custom;

/* A node's provenance: a set of ONNX nodes, by position in the model. NULL is empty. */
typedef struct fi__origin {
    int step; /* -1 in a union */
    const struct fi__origin *left, *right;
    const char *subject;            /* of a step's messages */
    const struct fi__origin *first; /* the leftmost step of a union */
} fi__origin;

/* Nodes are fused only within one partition. Most lie in partition 0; the options set others apart,
   and those are stored in their own types. With this bit, matrix work is exact too. */
enum { FI__EXACT_PARTITION = 1 };

typedef struct fi__node *fi__value;
typedef FI__ARRAY(fi__value) fi__values;

typedef struct fi__node {
    int id; /* its position in the graph, after all of its inputs */
    fi__primitive primitive;
    fi_type type;
    fi__shape shape;
    int input_count;
    fi__value *inputs;
    const fi__custom *custom;
    const void *data;    /* of a CONSTANT, or what folding has remembered */
    fi__key key;         /* of the whole expression; a weight has the same key in every plan */
    bool is_constant;    /* depends on no input's values */
    bool is_weight;      /* nor on any size that may vary */
    bool has_formulas;   /* in its own shape or rule */
    bool is_symbolic;    /* it has formulas, or a node under it has */
    bool was_folded;     /* whether or not `data` remembers the result */
    fi__table *formulas; /* the elements that symbolic folding remembers, or NULL */
    int partition;
    const fi__origin *origin;
    fi__value base;            /* of a view or reshape: the first node under it that is neither */
    const char *why_in_floats; /* of quantized matrix work, for profiles; or NULL */

    /* Set by the passes that fill in a schedule. */
    bool is_stored;    /* so a view of it must not be merged with it */
    bool is_unrounded; /* a cast to 16 bits that keeps its float32 value */
    bool is_rough;     /* it is rounded to 16 bits before it matters, so fast math may compute it */

    /* Last, since a node has room only for the member that its primitive uses. */
    fi__primitive_rule as;
} fi__node;

typedef struct fi__output {
    fi__value value;
    int slot;
} fi__output;

/* Lives in the job's scratch memory. */
typedef struct fi__graph {
    fi__job *job;
    fi__values nodes;
    FI__ARRAY(fi__output) outputs;
    fi__table by_key;
    fi__ints step_ends;       /* see fi__mark_step */
    unsigned primitives;      /* a bit for each that its nodes have */
    const fi__origin *origin; /* given to new nodes */
    int partition;            /* the same */
} fi__graph;

/* ---- graph.c: nodes, provenance and walks ---- */

FI__LIB fi__graph *fi__graph_create(fi__job *job, int expected_nodes);
FI__LIB fi__value fi__copy_node(fi__job *job, fi__arena *arena, const fi__node *node);
/* Adds a copy of `draft`, of which the fields from `primitive` to `data` count, and `as`. */
FI__LIB fi__value fi__intern(fi__graph *g, const fi__node *draft);
/* Of a matmul, a convolution or attention, with no regard to masks. It counts with `measure`, which
   is fi__guess for a cost model, and fi__actual for a report. */
FI__LIB double fi__multiply_adds(fi__value anchor, int64_t (*measure)(fi__size size));
/* `node`, perhaps of another graph, on other inputs of the same types and shapes. */
FI__LIB fi__value fi__clone(fi__graph *g, fi__value node, const fi__value *inputs);
/* The same where the inputs' types differ, and so does the result's. */
FI__LIB fi__value fi__retyped_clone(fi__graph *g, fi__value node, const fi__value *inputs,
                                    fi_type type);
/* The whole expression `value`, of another graph, with its origins and its weights as they are. */
FI__LIB fi__value fi__transplant(fi__graph *g, fi__value value);
/* Replaces each size of a draft or a copy, in its shape and its rule. */
FI__LIB void fi__change_sizes(fi__node *node, fi__size (*change)(void *data, fi__size size),
                              void *data);
FI__LIB void fi__add_output(fi__graph *g, fi__value value, int slot);

FI__LIB const fi__origin *fi__origin_of_step(fi__job *job, int step, const char *subject);
/* The step that made a node, before it was credited with others. NULL if there is none. */
FI__LIB const fi__origin *fi__first_origin(const fi__origin *origin);
FI__LIB const fi__origin *fi__join_origins(fi__job *job, const fi__origin *a, const fi__origin *b);
/* Records that `value` also does the work of `origin`. */
FI__LIB void fi__credit(fi__graph *g, fi__value value, const fi__origin *origin);

/* By node id, how often live nodes and outputs use it: 0 for a dead node. */
FI__LIB int *fi__count_uses(const fi__graph *g);
/* `value` and all that it depends on, inputs first, short of the nodes that are done. */
FI__LIB fi__values fi__dependencies(fi__job *job, fi__value value,
                                    bool (*is_done)(fi__value node, const void *data),
                                    const void *data);

static inline int fi__rank(fi__value x) { return x->shape.rank; }
static inline fi__size fi__dim(fi__value x, int axis) { return x->shape.dims[axis]; }
static inline fi__size fi__count(fi__value x) { return fi__elements(&x->shape); }
static inline fi__size fi__bytes(fi__value x) {
    return fi__size_times(fi__count(x), (int64_t)fi_type_size(x->type));
}
/* As fi__actual, and with no use of the tape. */
static inline int64_t fi__actual_dim(fi__value x, int axis) { return x->shape.dims[axis].value; }
static inline int64_t fi__actual_span(const fi__node *x, int begin, int end) {
    int64_t span = 1;
    for (int axis = begin; axis < end; axis++) span *= x->shape.dims[axis].value;
    return span;
}
static inline int64_t fi__actual_count(const fi__node *x) {
    return fi__actual_span(x, 0, x->shape.rank);
}
static inline size_t fi__actual_bytes(const fi__node *x) {
    return (size_t)fi__actual_count(x) * fi_type_size(x->type);
}
/* A node's sizes are guarded to be 0, 1 or more when it is made, so these three are exact. */
static inline bool fi__is_unit(fi__value x, int axis) { return fi__surely_is(fi__dim(x, axis), 1); }
static inline bool fi__is_empty(const fi__node *x) { return !fi__actual_count(x); }
static inline bool fi__is_single(fi__value x) { return fi__actual_count(x) == 1; }
static inline bool fi__is_map(fi__value x, fi__op op) {
    return x->primitive == FI__MAP && x->as.op == op;
}
/* One that a pass may build again from its op alone. */
static inline bool fi__is_own_map(fi__value x) {
    return x->primitive == FI__MAP && x->as.op != FI__CUSTOM;
}
/* Whether its primitive has any of these traits. */
static inline bool fi__has_trait(fi__value x, unsigned traits) {
    return (fi__describe_primitive(x->primitive)->traits & traits) != 0;
}
/* Whether it is a map whose operation has any of these. */
static inline bool fi__is_map_with(fi__value x, unsigned traits) {
    return x->primitive == FI__MAP && (fi__describe_op(x->as.op)->traits & traits);
}
static inline bool fi__is_view(fi__value x) { return fi__has_trait(x, FI__IS_VIEW); }
static inline fi__value fi__view_base(fi__value x) { return x->base ? x->base : x; }
static inline bool fi__is_supplied(fi__value x) { return fi__has_trait(x, FI__IS_SUPPLIED); }
static inline bool fi__is_matrix_work(fi__value x) { return fi__has_trait(x, FI__IS_PRODUCT); }
static inline bool fi__is_anchor(fi__value x) { return fi__has_trait(x, FI__TAKES_EPILOGUE); }
static inline bool fi__stands_alone(fi__value x) { return fi__has_trait(x, FI__STANDS_ALONE); }
static inline int fi__matrix_operands(fi__value x) {
    return fi__describe_primitive(x->primitive)->matrix_operands;
}
static inline bool fi__is_decoding(fi__value x) {
    return x->primitive == FI__ATTENTION && x->as.attention.is_decoding;
}
static inline bool fi__adds_mask(fi__value attention) {
    int mask = attention->as.attention.mask;
    return mask && attention->inputs[mask]->type != FI_BOOL;
}
static inline fi__value fi__filter_mask(fi__value x) {
    return x->primitive == FI__CONV && x->input_count > 2 ? x->inputs[2] : NULL;
}
/* Whether it is a splat: every element is one known number, which goes to `number` if given. That
   of a FORMULA is not known. */
FI__LIB bool fi__is_uniform(fi__value x, fi__number *number);
FI__LIB bool fi__is_filled_with(fi__value x, double value);

/* ---- build.c and leaves.c: the primitives. Axes are never negative here. ---- */

/* A primitive that one operator uses may be built there with these two: make a draft, fill in its
   `as`, and add it. An empty result becomes a constant. */
FI__LIB fi__node fi__draft(fi__primitive primitive, fi_type type, const fi__shape *shape,
                           const fi__value *inputs, int input_count);
FI__LIB fi__value fi__finish(fi__graph *g, const fi__node *draft);

FI__LIB fi__value fi__slot_value(fi__graph *g, int slot, fi_type type, const fi__shape *shape);
/* Borrows `data`, which outlives the model's plans. Unless it is empty, its shape is pinned. */
FI__LIB fi__value fi__constant(fi__graph *g, fi_type type, const fi__shape *shape,
                               const void *data);
/* Copies `data`. */
FI__LIB fi__value fi__literal(fi__graph *g, fi_type type, const fi__shape *shape, const void *data);
FI__LIB fi__value fi__number_value(fi__graph *g, fi_type type, fi__number number);
/* A scalar, whose fi__number has these bits: a CONSTANT if they are fixed, and else a FORMULA. */
FI__LIB fi__value fi__formula_value(fi__graph *g, fi_type type, fi__size bits);
/* The same for a short list: a CONSTANT, or else a CONCAT of such scalars. */
FI__LIB fi__value fi__formula_list(fi__graph *g, fi_type type, const fi__shape *shape,
                                   const fi__size *bits);
/* fi__convert_number, on the bits of a number. */
FI__LIB fi__size fi__convert_bits(fi__size bits, fi_type from, fi_type to);
/* Whether `type` is an integer type that surely holds it, and holds it as the same bits. */
FI__LIB bool fi__surely_fits(fi__size size, fi_type type);
/* A size as a scalar, cast to `type`. */
FI__LIB fi__value fi__size_value(fi__graph *g, fi_type type, fi__size size);
FI__LIB fi__value fi__scalar(fi__graph *g, fi_type type, double value);
FI__LIB fi__value fi__filled(fi__graph *g, fi_type type, const fi__shape *shape, fi__number number);
FI__LIB fi__value fi__iota(fi__graph *g, fi_type type, fi__size count);

/* Operands broadcast as in ONNX; those that `op` does not take are NULL. */
FI__LIB fi__value fi__map(fi__graph *g, fi__op op, fi__value a, fi__value b, fi__value c);
/* `inputs` are those of the call, with NULL for one that is left out. */
FI__LIB fi__value fi__custom_map(fi__graph *g, const fi__custom *custom, const fi__value *inputs);
FI__LIB fi__value fi__call(fi__graph *g, const fi__custom *custom, const fi__value *inputs,
                           int output);
/* The same bits, as another type of the same size. */
FI__LIB fi__value fi__bitcast(fi__graph *g, fi__value x, fi_type type);
FI__LIB fi__value fi__cast(fi__graph *g, fi__value x, fi_type type);
/* What `map` does, of inputs that may have other shapes. */
FI__LIB fi__value fi__same_map_of(fi__graph *g, fi__value map, const fi__value *inputs);
/* What `view` does, of another tensor of the same shape. */
FI__LIB fi__value fi__same_view_of(fi__graph *g, fi__value view, fi__value x);
/* `x` for the graph's current partition to read. Constants need no fence, and stay free to fold. */
FI__LIB fi__value fi__fence(fi__graph *g, fi__value x);

FI__LIB fi__value fi__reshape(fi__graph *g, fi__value x, const fi__shape *shape);
FI__LIB fi__value fi__reshape_to(fi__graph *g, fi__value x, int rank, const fi__size *dims);
FI__LIB fi__value fi__view(fi__graph *g, fi__value x, const fi__shape *shape,
                           const fi__view_rule *rule);
FI__LIB fi__view_rule fi__identity_view(int rank);
/* Result axis `j` is axis order[j] of `x`. */
FI__LIB fi__value fi__transpose(fi__graph *g, fi__value x, const int *order);
FI__LIB fi__value fi__swap_axes(fi__graph *g, fi__value x, int a, int b);
FI__LIB fi__value fi__slice(fi__graph *g, fi__value x, int axis, fi__size start, fi__size count,
                            int64_t step);
static inline fi__value fi__fixed_slice(fi__graph *g, fi__value x, int axis, int64_t start,
                                        int64_t count) {
    return fi__slice(g, x, axis, fi__fixed(start), fi__fixed(count), 1);
}
FI__LIB fi__shape fi__broadcast_shapes(fi__job *job, const fi__shape *a, const fi__shape *b);
FI__LIB fi__value fi__broadcast(fi__graph *g, fi__value x, const fi__shape *shape);
/* `x` behind as many axes of size 1 as make up `rank`. */
FI__LIB fi__value fi__with_rank(fi__graph *g, fi__value x, int rank);
/* A vector as a tensor of `rank` axes, all of size 1 but `axis`. */
FI__LIB fi__value fi__along(fi__graph *g, fi__value vector, int axis, int rank);

/* Negative amounts crop. */
FI__LIB fi__value fi__pad(fi__graph *g, fi__value x, const fi__size *before, const fi__size *after,
                          fi__value fill);
FI__LIB fi__value fi__pad_axis(fi__graph *g, fi__value x, int axis, fi__size before, fi__size after,
                               double fill);
/* With zeros, at the end of `axis`, up to `size`. */
FI__LIB fi__value fi__pad_to(fi__graph *g, fi__value x, int axis, fi__size size);
FI__LIB fi__value fi__concat(fi__graph *g, const fi__value *pieces, int count, int axis);
FI__LIB fi__value fi__gather(fi__graph *g, fi__value x, fi__value indices, int axis);
FI__LIB fi__value fi__update_slice(fi__graph *g, fi__value target, fi__value update,
                                   fi__value starts, fi__update_rule rule);
FI__LIB fi__value fi__scatter(fi__graph *g, fi__op op, fi__value x, fi__value indices,
                              fi__value updates);
/* The first `count` positions for each row. */
FI__LIB fi__value fi__order(fi__graph *g, fi__value x, fi__size count, bool descends);
FI__LIB fi__value fi__suppress(fi__graph *g, const fi__value *inputs, fi__size most);

FI__LIB fi__value fi__scan(fi__graph *g, fi__op op, fi__value x, int axis);
FI__LIB fi__value fi__reduce(fi__graph *g, fi__op op, fi__value x, unsigned axes);
/* What reducing no elements gives. */
FI__LIB fi__number fi__reduce_identity(fi__op op, fi_type type);
FI__LIB fi__value fi__matmul(fi__graph *g, fi__value a, fi__value b);
/* `extents` are the result's spatial sizes. */
FI__LIB fi__value fi__conv(fi__graph *g, fi__value x, fi__value filter, const fi__conv_rule *rule,
                           const fi__size *extents);
/* `conv`, which is not transposed, with a mask for its filter, unless that is NULL. */
FI__LIB fi__value fi__masked_conv(fi__graph *g, fi__value conv, fi__value mask);
/* Of the FI__MOST_ATTENTION_INPUTS, those after the last are NULL. */
FI__LIB fi__value fi__attention(fi__graph *g, const fi__value *inputs,
                                const fi__attention_rule *rule, fi_type type,
                                const fi__shape *shape);
/* What a convolution or a pooling reads: [N, C, extents..., taps...], with `fill` outside `x`. */
FI__LIB fi__value fi__windows(fi__graph *g, fi__value x, const fi__conv_rule *rule,
                              const fi__size *extents, const fi__size *taps, fi__value fill);

static inline fi__value fi__unary(fi__graph *g, fi__op op, fi__value x) {
    return fi__map(g, op, x, NULL, NULL);
}
static inline fi__value fi__binary(fi__graph *g, fi__op op, fi__value a, fi__value b) {
    return fi__map(g, op, a, b, NULL);
}
static inline fi__value fi__add(fi__graph *g, fi__value a, fi__value b) {
    return fi__binary(g, FI__ADD, a, b);
}
static inline fi__value fi__sub(fi__graph *g, fi__value a, fi__value b) {
    return fi__binary(g, FI__SUB, a, b);
}
static inline fi__value fi__mul(fi__graph *g, fi__value a, fi__value b) {
    return fi__binary(g, FI__MUL, a, b);
}
static inline fi__value fi__div(fi__graph *g, fi__value a, fi__value b) {
    return fi__binary(g, FI__DIV, a, b);
}
static inline fi__value fi__where(fi__graph *g, fi__value condition, fi__value a, fi__value b) {
    return fi__map(g, FI__WHERE, condition, a, b);
}

/* ---- numbering.c ---- */

/* Ends a step of building, such as one operator's lowering, and begins the next. */
FI__LIB void fi__mark_step(fi__graph *g);
/* Orders the nodes within each step by the finished graph alone, whatever order made them. */
FI__LIB void fi__renumber(fi__graph *g);

/* ---- print.c, verify.c ---- */

/* Such as "%7 = float32[1x64] ADD %5 %6". */
FI__LIB const char *fi__node_text(fi__job *job, fi__value node);
/* Fails with FI_ERROR_INTERNAL if the graph breaks a rule above. */
FI__LIB void fi__verify(const fi__graph *g, const char *after_pass);

#endif
