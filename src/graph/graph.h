/* The graph of primitives. Shapes are concrete, a node has one result, and nodes never change once
   made. The functions that make nodes check their operands, drop what does nothing, and return the
   existing node when asked for the same one twice. */
#ifndef FI__GRAPH_H
#define FI__GRAPH_H

#include "base/hash.h"
#include "graph/types.h"

typedef enum fi__primitive {
    FI__INPUT,    /* the tensor in slot `as.slot` */
    FI__CONSTANT, /* `data`, row-major on the host and perhaps unaligned */
    FI__IOTA,     /* 0, 1, 2... along its one axis */
    FI__MAP,      /* `as.op` on each element; inputs have its rank, and sizes of 1 broadcast */
    FI__RESHAPE,  /* the same elements in row-major order */
    FI__VIEW,     /* see fi__view_rule */
    FI__PAD,      /* input 0, `as.before` elements in, surrounded by input 1, a scalar */
    FI__CONCAT,   /* its inputs, joined on `as.axis` */
    /* Input 0, with its coordinate on `as.axis` taken from input 1; negative ones count from the
       end. Both have the result's rank, and sizes of 1 broadcast. */
    FI__GATHER,
    FI__REDUCE, /* see fi__reduce_rule; reduced axes stay, with size 1 */
    FI__MATMUL, /* [batch, M, K] by [batch, K, N] */
    /* Input and filter in ONNX's axis orders; see fi__conv_rule. A third input is a mask of the
       filter's shape. Where it is false the filter is 0, and a NaN or an infinity in the input adds
       nothing either. */
    FI__CONV,
    FI__ATTENTION, /* see fi__attention_rule */
    /* A layer of RNN, GRU or LSTM cells with their default activations, in float32. Inputs: the
       sums from the layer's input, [steps, batch, directions, gates * units]; weights and bias of
       the hidden state's sums, [directions, gates * units, units] and without the last axis; the
       first hidden state and memory, [2, batch, directions, units]; and int64 lengths, [batch]. The
       result is the hidden state at each step, 0 past the length, followed by the last state. A
       second direction runs backwards, and so does the first if `as.is_reversed`. */
    FI__RECURRENCE,
    FI__SCAN, /* see fi__scan_rule */
    /* Input 0, [rows, width], with row `i` of input 2 joined to row indices[i] by `as.op`: ADD,
       MUL, MIN, MAX or FI__REPLACE. The indices are input 1, [count, 1], and negative ones count
       from the end. */
    FI__SCATTER,
    /* For each row of a matrix, the int64 positions of its first elements in rising order, or with
       `as.descends` in falling order. NaN is the largest, and ties go to the lower position. */
    FI__ORDER,
    FI__SUPPRESS, /* see FI__BOXES */
    FI__REGIONS,  /* see FI__PIXELS */
    /* Output `as.output` of `custom`. Its inputs are those of the call that are not
       empty, or else a scalar that nothing reads. */
    FI__CALL,
    /* Its input, as realm `as.realm` reads it. No pass sees through it, and the input is stored. */
    FI__FENCE
} fi__primitive;

/* X(name, operands, gives bool). Operands share one type, but for WHERE's first.
   DIV and REM truncate as in C, but integers give 0 for a divisor of 0. ROUND takes ties to even.
   ROUND_TF32 keeps 10 bits of fraction. MIN and MAX pass NaN on. NOT, AND, OR and XOR are bitwise,
   and logical on bool. Integers wrap. Shifts are as ONNX's BitShift. RANDOM gives 64 random bits
   for a uint64 key and counter. CUSTOM is the expression of `custom`, with up to
   three operands of any types. */
/* clang-format off */
#define FI__OPS(X) \
    X(CAST, 1, false) X(BITCAST, 1, false) X(NEG, 1, false) X(ABS, 1, false) X(FLOOR, 1, false) X(CEIL, 1, false) \
    X(ROUND, 1, false) X(ROUND_TF32, 1, false) X(SQRT, 1, false) X(EXP, 1, false) \
    X(EXPM1, 1, false) X(LOG, 1, false) X(LOG1P, 1, false) X(SIN, 1, false) X(COS, 1, false) \
    X(ASIN, 1, false) X(ACOS, 1, false) X(ATAN, 1, false) \
    X(TANH, 1, false) X(SIGMOID, 1, false) X(ERF, 1, false) X(NOT, 1, false) X(ADD, 2, false) \
    X(SUB, 2, false) X(MUL, 2, false) X(DIV, 2, false) X(REM, 2, false) X(POW, 2, false) \
    X(MIN, 2, false) X(MAX, 2, false) X(AND, 2, false) X(OR, 2, false) X(XOR, 2, false) \
    X(SHIFT_LEFT, 2, false) X(SHIFT_RIGHT, 2, false) \
    X(RANDOM, 2, false) X(EQUAL, 2, true) X(LESS, 2, true) X(LESS_EQUAL, 2, true) X(WHERE, 3, false) \
    X(CUSTOM, 3, false)
/* clang-format on */

#define FI__OP_ENUMERATOR(name, operands, gives_bool) FI__##name,
typedef enum fi__op { FI__OPS(FI__OP_ENUMERATOR) FI__OP_COUNT } fi__op;
/* In place of an op that joins an old value and a new one. */
#define FI__REPLACE FI__CAST

typedef struct fi__op_info {
    const char *name;
    int operands;
    bool gives_bool;
} fi__op_info;

FI__LIB const fi__op_info *fi__describe_op(fi__op op);

/* Transposes, slices, flips, broadcasts and sliding windows. Input coordinate `a` is start[a] plus
   step[j] times result coordinate `j`, for every `j` whose source[j] is `a`. A step of 0 repeats.
 */
typedef struct fi__view_rule {
    int64_t start[FI_MAX_RANK];
    int64_t step[FI_MAX_RANK];
    int source[FI_MAX_RANK];
} fi__view_rule;

typedef struct fi__reduce_rule {
    fi__op op;     /* ADD, MUL, MIN or MAX */
    unsigned axes; /* one bit for each */
} fi__reduce_rule;

/* Running totals, each including its own element. */
typedef struct fi__scan_rule {
    fi__op op; /* ADD or MUL */
    int axis;
} fi__scan_rule;

/* The inputs of SUPPRESS. Each row goes through its candidates in order, and keeps those whose
   intersection over union with every box of their class kept so far does not pass the threshold.
   The result, int64 [rows, most], lists the boxes kept and then -1. The rows are divided evenly
   among the batch. */
enum {
    FI__BOXES,           /* float32 [batch, boxes, 4]: the low corner, then the high one */
    FI__CANDIDATES,      /* int64 [rows, boxes]: an ORDER */
    FI__CANDIDATE_COUNT, /* int32 [rows, 1]: how many of them take part */
    FI__MOST_OVERLAP,    /* float32, a scalar */
    FI__BOX_CLASSES,     /* int32 [batch, boxes], or a scalar if all have one class */
    FI__SUPPRESS_INPUTS
};

/* The inputs of REGIONS, whose result is [boxes, rows, columns, channels]. Along each axis a bin
   has a start, a length and a number of samples; sample `k` lies at start + (k + 0.5) * length /
   samples. Up to one pixel outside the image a sample takes the edge, and beyond that it is 0. So
   is a bin with none. */
enum {
    FI__PIXELS,      /* [batch, height, width, channels] */
    FI__IMAGES,      /* int32 [boxes]: which of the batch, in range */
    FI__ROW_BINS,    /* float32 or float64 [boxes, rows, 3] */
    FI__COLUMN_BINS, /* the same, [boxes, columns, 3] */
    FI__REGIONS_INPUTS,
    FI__MOST_CLOSE_SAMPLES = 4096 /* along an axis, if they are under half a pixel apart */
};

typedef enum fi__pooling {
    FI__MEAN_OF_SAMPLES, /* each interpolated linearly */
    FI__LARGEST_TERM,    /* of those interpolations, a pixel times its weight, as ONNX has it */
    FI__LARGEST_PIXEL    /* of those nearest to the samples */
} fi__pooling;

/* Given to a GATHER in place of an index that may not count from the end. */
#define FI__NEGATIVE_INDEX INT64_MIN

#define FI__MAX_SPATIAL 3

/* Result position `o` and tap `k` meet input position o * stride + k * dilation - pad, and what
   lies outside the input is 0. Transposed, the input and the result swap roles in that rule. The
   result's shape implies the padding at the far end. Unused entries are 0. */
typedef struct fi__conv_rule {
    int64_t stride[FI__MAX_SPATIAL], dilation[FI__MAX_SPATIAL], pad[FI__MAX_SPATIAL];
    int64_t groups;
    int64_t transposed;
} fi__conv_rule;

enum { FI__QUERIES, FI__KEYS, FI__VALUES, FI__MOST_ATTENTION_INPUTS = 5 };

/* For each head, softmax(scores) times values. A score is scale * query . key, or `fill` where the
   mask says so, plus the bias. The heads of a whole batch are numbered together.

   Queries, keys and values are [matrices, position, width]. The bias and the mask, which follow
   them if they exist, are [matrices, query or 1, key or 1]. Head `h` reads matrix
   h / sharing % matrices of each input, and has queries of its own. Whatever its shape, the result
   holds [heads / merged_heads, query, merged_heads, width]. */
typedef struct fi__attention_rule {
    double scale, fill; /* the scale is positive */
    int64_t sharing[FI__MOST_ATTENTION_INPUTS], merged_heads;
    int bias, mask;      /* which input each is, or 0 */
    int fills_where;     /* the value of the mask that selects `fill` */
    int fills_last;      /* `fill` replaces the bias too */
    int zeroes_nan_rows; /* a row whose softmax is NaN gives 0 */
    /* The bias or the mask, or 0, that has just two rows: the first serves where key - query is at
       most `diagonal`. */
    int split;
    int diagonal;
    int ends_at_diagonal; /* every score beyond it is -infinity */
} fi__attention_rule;

enum { FI__GRU_GATES = 3, FI__LSTM_GATES = 4, FI__MOST_RECURRENT_SUMS = 1024 };

/* One use of a custom operator, at concrete shapes. The host may be unable to evaluate it, so it
   is never a constant. */
typedef struct fi__custom {
    const fi_custom_operator *definition;
    fi_custom_call call; /* as its `shape` left it */
    const char *body;    /* of the function that an expression makes */
} fi__custom;

/* A set of ONNX nodes, by position in the model. NULL is empty. */
typedef struct fi__origin {
    int step; /* -1 in a union */
    const struct fi__origin *left, *right;
    const char *subject;            /* of a step's messages */
    const struct fi__origin *first; /* the leftmost step of a union */
} fi__origin;

/* Nodes are fused only within one realm. Most lie in realm 0; the options set others apart, and
   those are stored in their own types. With this bit, matrix work is exact too. */
enum { FI__EXACT_REALM = 1 };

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
    const void *data; /* of a CONSTANT, or what folding has remembered */
    fi__key key;      /* of the whole expression; a weight has the same key in every plan */
    bool is_constant; /* depends on no input's values */
    bool is_weight;   /* nor on any input's shape */
    bool was_folded;  /* whether or not `data` remembers the result */
    int realm;
    const fi__origin *origin;
    fi__value base; /* of a view or reshape: the first node under it that is neither */

    /* Set by the passes that fill in a schedule. */
    bool is_stored;    /* so a view of it must not be merged with it */
    bool is_unrounded; /* a cast to 16 bits that keeps its float32 value */
    bool is_rough; /* it is rounded to 16 bits before it matters, so its last bits may be wrong */

    /* Last, since a node has room only for the member that its primitive uses. */
    union {
        int slot, axis, descends, realm, output;
        bool is_reversed;
        fi__op op;
        fi__pooling pooling;
        fi__view_rule view;
        int64_t before[FI_MAX_RANK];
        fi__reduce_rule reduce;
        fi__scan_rule scan;
        fi__conv_rule conv;
        fi__attention_rule attention;
    } as;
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
    int realm;                /* the same */
    bool shape_dependent;     /* while set, new nodes are not weights */
} fi__graph;

/* ---- graph.c: nodes, provenance and walks ---- */

FI__LIB fi__graph *fi__graph_create(fi__job *job, int expected_nodes);
FI__LIB fi__value fi__copy_node(fi__job *job, fi__arena *arena, const fi__node *node);
/* Adds a copy of `draft`, of which the fields from `primitive` to `data` count, and `as`. */
FI__LIB fi__value fi__intern(fi__graph *g, const fi__node *draft);
/* Of a matmul, a convolution or attention, with no regard to masks. */
FI__LIB double fi__multiply_adds(fi__value anchor);
/* `node`, perhaps of another graph, on other inputs of the same types and shapes. */
FI__LIB fi__value fi__clone(fi__graph *g, fi__value node, const fi__value *inputs);
/* The whole expression `value`, of another graph, with its origins and its weights as they are. */
FI__LIB fi__value fi__transplant(fi__graph *g, fi__value value);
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
static inline int64_t fi__dim(fi__value x, int axis) { return x->shape.dims[axis]; }
static inline int64_t fi__count(fi__value x) { return fi__elements(&x->shape); }
static inline size_t fi__bytes(fi__value x) { return (size_t)fi__count(x) * fi_type_size(x->type); }
static inline bool fi__is_map(fi__value x, fi__op op) {
    return x->primitive == FI__MAP && x->as.op == op;
}
/* One that a pass may build again from its op alone. */
static inline bool fi__is_own_map(fi__value x) {
    return x->primitive == FI__MAP && x->as.op != FI__CUSTOM;
}
static inline bool fi__is_view(fi__value x) {
    return x->primitive == FI__VIEW || x->primitive == FI__RESHAPE;
}
static inline bool fi__is_matrix_work(fi__value x) {
    return x->primitive == FI__CONV || x->primitive == FI__MATMUL;
}
static inline fi__value fi__filter_mask(fi__value x) {
    return x->primitive == FI__CONV && x->input_count > 2 ? x->inputs[2] : NULL;
}
/* Whether every element is one known number, which then goes to `number`. */
FI__LIB bool fi__is_uniform(fi__value x, fi__number *number);
FI__LIB bool fi__is_filled_with(fi__value x, double value);

/* ---- build.c: the primitives. Axes are never negative here. ---- */

FI__LIB fi__value fi__slot_value(fi__graph *g, int slot, fi_type type, const fi__shape *shape);
/* Borrows `data`, which outlives the model's plans. */
FI__LIB fi__value fi__constant(fi__graph *g, fi_type type, const fi__shape *shape,
                               const void *data);
/* Copies `data`. */
FI__LIB fi__value fi__literal(fi__graph *g, fi_type type, const fi__shape *shape, const void *data);
FI__LIB fi__value fi__number_value(fi__graph *g, fi_type type, fi__number number);
FI__LIB fi__value fi__scalar(fi__graph *g, fi_type type, double value);
FI__LIB fi__value fi__iota(fi__graph *g, fi_type type, int64_t count);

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
/* `x` for the graph's current realm to read. Constants need no fence, and stay free to fold. */
FI__LIB fi__value fi__fence(fi__graph *g, fi__value x);

FI__LIB fi__value fi__reshape(fi__graph *g, fi__value x, const fi__shape *shape);
FI__LIB fi__value fi__reshape_to(fi__graph *g, fi__value x, int rank, const int64_t *dims);
FI__LIB fi__value fi__view(fi__graph *g, fi__value x, const fi__shape *shape,
                           const fi__view_rule *rule);
FI__LIB fi__view_rule fi__identity_view(int rank);
/* Result axis `j` is axis order[j] of `x`. */
FI__LIB fi__value fi__transpose(fi__graph *g, fi__value x, const int *order);
FI__LIB fi__value fi__slice(fi__graph *g, fi__value x, int axis, int64_t start, int64_t count,
                            int64_t step);
FI__LIB fi__shape fi__broadcast_shapes(fi__job *job, const fi__shape *a, const fi__shape *b);
FI__LIB fi__value fi__broadcast(fi__graph *g, fi__value x, const fi__shape *shape);
/* A vector as a tensor of `rank` axes, all of size 1 but `axis`. */
FI__LIB fi__value fi__along(fi__graph *g, fi__value vector, int axis, int rank);

/* Negative amounts crop. */
FI__LIB fi__value fi__pad(fi__graph *g, fi__value x, const int64_t *before, const int64_t *after,
                          fi__value fill);
/* With zeros, at the end of `axis`, up to `size`. */
FI__LIB fi__value fi__pad_to(fi__graph *g, fi__value x, int axis, int64_t size);
FI__LIB fi__value fi__concat(fi__graph *g, const fi__value *pieces, int count, int axis);
FI__LIB fi__value fi__gather(fi__graph *g, fi__value x, fi__value indices, int axis);
FI__LIB fi__value fi__scatter(fi__graph *g, fi__op op, fi__value x, fi__value indices,
                              fi__value updates);
/* The first `count` positions for each row. */
FI__LIB fi__value fi__order(fi__graph *g, fi__value x, int64_t count, bool descends);
FI__LIB fi__value fi__suppress(fi__graph *g, const fi__value *inputs, int64_t most);

FI__LIB fi__value fi__scan(fi__graph *g, fi__op op, fi__value x, int axis);
FI__LIB fi__value fi__reduce(fi__graph *g, fi__op op, fi__value x, unsigned axes);
/* What reducing no elements gives. */
FI__LIB fi__number fi__reduce_identity(fi__op op, fi_type type);
FI__LIB fi__value fi__regions(fi__graph *g, const fi__value *inputs, fi__pooling pooling);
FI__LIB fi__value fi__recurrence(fi__graph *g, const fi__value *inputs, bool is_reversed);
FI__LIB fi__value fi__matmul(fi__graph *g, fi__value a, fi__value b);
/* `extents` are the result's spatial sizes. */
FI__LIB fi__value fi__conv(fi__graph *g, fi__value x, fi__value filter, const fi__conv_rule *rule,
                           const int64_t *extents);
/* `conv`, which is not transposed, with a mask for its filter. */
FI__LIB fi__value fi__masked_conv(fi__graph *g, fi__value conv, fi__value mask);
FI__LIB fi__value fi__attention(fi__graph *g, const fi__value *inputs,
                                const fi__attention_rule *rule, const fi__shape *shape);
/* What a convolution or a pooling reads: [N, C, extents..., taps...], with `fill` outside `x`. */
FI__LIB fi__value fi__windows(fi__graph *g, fi__value x, const fi__conv_rule *rule,
                              const int64_t *extents, const int64_t *taps, fi__value fill);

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
