/* The primitives that every operator is lowered to: their table, and their rules. A rule holds a
   node's attributes, such as the strides of a convolution. */
#ifndef FI__PRIMITIVES_H
#define FI__PRIMITIVES_H

#include "base/shape.h"
#include "graph/operations.h"

/* One that neither takes an epilogue nor stands alone is computed inside whatever reads it. */
enum {
    FI__IS_SUPPLIED = 1 << 0,    /* its elements are given, and not computed */
    FI__MOVES = 1 << 1,          /* it copies elements to places that no value decides */
    FI__INDEXES = 1 << 2,        /* it reads one tensor, at coordinates that follow from its own */
    FI__IS_VIEW = 1 << 3,        /* it only changes how its input is addressed */
    FI__KEEPS_BYTES = 1 << 4,    /* row-major, it is its input */
    FI__TAKES_EPILOGUE = 1 << 5, /* it is an anchor: the maps after it are fused into its kernel */
    FI__IS_PRODUCT = 1 << 6,
    FI__STANDS_ALONE = 1 << 7, /* it has kernels of its own, with nothing fused after them */
    FI__KEEPS_TYPE = 1 << 8    /* it is stored in its own type in the 16-bit modes too */
};

#define FI__ALL_INPUTS (~0u)

/* X(name, rule, traits, matrix operands, wide inputs, reference, lowering, steps)
     rule             The member of fi__primitive_rule that it uses.
     matrix operands  How many of its first inputs the tensor cores read.
     wide inputs      A bit for each other input that stays in float32 in the 16-bit modes.
     reference        fi__reference_THIS computes it on the CPU,
     lowering         and fi__lower_THIS adds its launches. The table declares both.
     steps            The rounds of the inner loops of node `x`, which bound constant folding. */
/* clang-format off */
#define FI__PRIMITIVES(X) \
    /* The tensor in slot `as.slot`. */ \
    X(INPUT, slot, FI__IS_SUPPLIED, 0, 0, source, maps, 0) \
    /* `data`, row-major on the host and perhaps unaligned. */ \
    X(CONSTANT, none, FI__IS_SUPPLIED, 0, 0, source, maps, 0) \
    /* A scalar that follows from sizes. The value of `as.formula` is the bits of its fi__number. */ \
    X(FORMULA, formula, 0, 0, 0, formula, maps, 0) \
    /* 0, 1, 2... along its one axis. */ \
    X(IOTA, none, 0, 0, 0, iota, maps, 0) \
    /* `as.op` on each element; inputs have its rank, and sizes of 1 broadcast. */ \
    X(MAP, op, 0, 0, 0, map, maps, 0) \
    /* The same elements in row-major order. */ \
    X(RESHAPE, none, FI__MOVES | FI__INDEXES | FI__IS_VIEW | FI__KEEPS_BYTES, 0, 0, copy, maps, 0) \
    /* See fi__view_rule. */ \
    X(VIEW, view, FI__MOVES | FI__INDEXES | FI__IS_VIEW, 0, 0, view, maps, 0) \
    /* Input 0, `as.before` elements in, surrounded by input 1, a scalar. */ \
    X(PAD, before, FI__MOVES | FI__INDEXES, 0, 0, pad, maps, 0) \
    /* Its inputs, joined on `as.axis`. */ \
    X(CONCAT, axis, FI__MOVES, 0, 0, concat, maps, 0) \
    /* Input 0, with its coordinate on `as.axis` taken from input 1; negative ones count from the \
       end. Both have the result's rank, and sizes of 1 broadcast. */ \
    X(GATHER, axis, 0, 0, 0, gather, maps, 0) \
    /* See fi__update_rule. */ \
    X(UPDATE_SLICE, update, 0, 0, 0, update_slice, maps, 0) \
    /* A matrix that is decoded wherever it is read, and never stored; see fi__packed_rule. */ \
    X(PACKED, packing, 0, 0, 0, packed, maps, 0) \
    /* See fi__reduce_rule. Reduced axes stay, with size 1. */ \
    X(REDUCE, reduce, FI__TAKES_EPILOGUE, 0, 0, sums, reduce, 0) \
    /* [batch, M, K] by [batch, K, N]. Its operands, and a convolution's, may be narrower than its \
       sums; see fi__narrow_product. */ \
    X(MATMUL, none, FI__TAKES_EPILOGUE | FI__IS_PRODUCT, 2, 0, sums, by_tactic, \
      fi__multiply_adds(x, fi__actual)) \
    /* Input and filter in ONNX's axis orders; see fi__conv_rule. A third input is a mask of the \
       filter's shape. Where it is false the filter is 0, and a NaN or an infinity in the input adds \
       nothing either. */ \
    X(CONV, conv, FI__TAKES_EPILOGUE | FI__IS_PRODUCT, 2, 0, sums, by_tactic, \
      fi__multiply_adds(x, fi__actual)) \
    /* See fi__attention_rule. Its masks go into an exponential. */ \
    X(ATTENTION, attention, FI__STANDS_ALONE, 3, FI__ALL_INPUTS, attention, attention, \
      fi__multiply_adds(x, fi__actual)) \
    /* A layer of RNN, GRU or LSTM cells with their default activations, in float32. Inputs: the \
       sums from the layer's input, [steps, batch, directions, gates * units]; weights and bias of \
       the hidden state's sums, [directions, gates * units, units] and without the last axis; the \
       first hidden state and memory, [2, batch, directions, units]; and int64 lengths, [batch]. The \
       result is the hidden state at each step, 0 past the length, followed by the last state. A \
       second direction runs backwards, and so does the first if `as.is_reversed`. */ \
    X(RECURRENCE, is_reversed, FI__STANDS_ALONE, 0, 0, recurrence, recurrence, \
      fi__times_dim(x->inputs[0], x, 3)) \
    /* See fi__scan_rule. It adds up the errors of its input. */ \
    X(SCAN, scan, FI__STANDS_ALONE, 0, FI__ALL_INPUTS, scan, scan, 0) \
    /* How far its input reaches below zero, and above it: the greatest in each column of \
       [FI__EXTREME_ROWS, 2]. A NaN reaches one or both. */ \
    X(EXTREMES, none, FI__STANDS_ALONE | FI__KEEPS_TYPE, 0, 0, extremes, extremes, 0) \
    /* Input 0, [rows, width], with row `i` of input 2 joined to row indices[i] by `as.op`: ADD, \
       MUL, MIN, MAX or FI__REPLACE. The indices are input 1, [count, 1], and negative ones count \
       from the end. */ \
    X(SCATTER, op, FI__STANDS_ALONE, 0, 0, scatter, scatter, 0) \
    /* For each row of a matrix, the int64 positions of its first elements in rising order, or with \
       `as.descends` in falling order. NaN is the largest, and ties go to the lower position. */ \
    X(ORDER, descends, FI__STANDS_ALONE, 0, FI__ALL_INPUTS, order, order, 0) \
    /* Non-maximum suppression; see FI__BOXES. */ \
    X(SUPPRESS, none, FI__STANDS_ALONE, 0, FI__ALL_INPUTS, suppress, suppress, \
      fi__times_dim(x, x->inputs[FI__CANDIDATES], 1)) \
    /* Pooling over regions of interest; see FI__PIXELS. */ \
    X(REGIONS, pooling, FI__STANDS_ALONE, 0, ~(1u << FI__PIXELS), regions, regions, \
      fi__times_dim(x, x->inputs[FI__PIXELS], 1) * (double)fi__actual_dim(x->inputs[FI__PIXELS], 2)) \
    /* Output `as.output` of `custom`. Its inputs are those of the call that are not empty, or else \
       a scalar that nothing reads. */ \
    X(CALL, output, FI__STANDS_ALONE | FI__KEEPS_TYPE, 0, FI__ALL_INPUTS, custom, call, 0) \
    /* An optimization barrier: its input, which is stored, as partition `as.partition` reads it. */ \
    X(FENCE, partition, FI__STANDS_ALONE | FI__KEEPS_BYTES, 0, FI__ALL_INPUTS, copy, maps, 0)
/* clang-format on */

#define FI__PRIMITIVE_ENUMERATOR(name, ...) FI__##name,
typedef enum fi__primitive {
    FI__PRIMITIVES(FI__PRIMITIVE_ENUMERATOR) FI__PRIMITIVE_COUNT
} fi__primitive;

/* Graphs and tactics keep sets of primitives in the 32 bits of an `unsigned`. */
typedef char fi__primitives_fit_in_a_set[FI__PRIMITIVE_COUNT <= 32 ? 1 : -1];

/* Atomic updates of one address queue, so they are spread over several. */
enum { FI__EXTREME_ROWS = 8 };

/* Transposes, slices, flips, broadcasts and sliding windows. Input coordinate `a` is start[a] plus
   step[j] times result coordinate `j`, for every `j` whose source[j] is `a`. Step 0 repeats. */
typedef struct fi__view_rule {
    fi__size start[FI_MAX_RANK];
    int64_t step[FI_MAX_RANK];
    int source[FI_MAX_RANK];
} fi__view_rule;

/* The target, with the update written over it along `axis`; on the other axes they are alike. The
   starts are int64, broadcast, and are 1 long on `axis`. Where the update does not fit from its
   start on, the result is arbitrary, so a graph checks them. */
typedef struct fi__update_rule {
    int axis;
    int wraps; /* what passes the end goes on at the beginning, so only the start has to fit */
} fi__update_rule;

enum { FI__TARGET, FI__UPDATE, FI__STARTS, FI__UPDATE_INPUTS };

/* Floats [outputs, depth], quantized in blocks along their rows. Each is (code - zero) * scale, or
   with a codebook (codebook[code] - zero) * scale. The last block of a row may be short. */
typedef struct fi__packed_rule {
    int bits;  /* 2, 4 or 8 */
    int block; /* how many codes share a scale */
} fi__packed_rule;

enum {
    FI__PACKED_CODES,    /* uint8 [outputs, bytes of a row], the first in the low bits; or int8 */
    FI__PACKED_SCALES,   /* [outputs, blocks], of the result's type */
    FI__PACKED_ZEROS,    /* the same, or of the codes' type */
    FI__PACKED_CODEBOOK, /* [2 to the power of bits], of the result's type; may be left out */
    FI__PACKED_INPUTS
};

typedef struct fi__reduce_rule {
    fi__op op;     /* ADD, MUL, MIN or MAX */
    unsigned axes; /* one bit for each */
    /* It is a moment of [images, channels, runs, pixels], and it does not matter which of a
       channel's pixels each run has. */
    int is_over_any_runs;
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
    fi__size pad[FI__MAX_SPATIAL];
    int64_t stride[FI__MAX_SPATIAL], dilation[FI__MAX_SPATIAL];
    int64_t groups;
    int64_t transposed;
} fi__conv_rule;

enum { FI__QUERIES, FI__KEYS, FI__VALUES, FI__MOST_ATTENTION_INPUTS = 8 };

/* Where a quantized file's levels end. It does nothing if the two are equal. */
typedef struct fi__score_clamp {
    double least, most;
} fi__score_clamp;

/* What is clamped: a scaled product, a score with its bias, and that with a mask of floats. */
enum { FI__PRODUCT_CLAMP, FI__BIAS_CLAMP, FI__MASK_CLAMP, FI__SCORE_CLAMPS };

/* For each head, softmax(scores) times values. A score is scale * query . key, capped, or `fill`
   where the mask says so, plus the bias. A mask of float32 is instead added after the bias, which
   must then have a clamp. The heads of a whole batch are numbered together.

   Queries, keys and values are [matrices, position, width]. The bias and the mask, which follow
   them if they exist, are [matrices, query or 1, key or 1], and the inputs after those are
   [matrices, query or 1, 1]. Head `h` reads matrix h / sharing % matrices of each input, and has
   queries of its own. Whatever its shape, the result holds
   [heads / merged_heads, query, merged_heads, width]. */
typedef struct fi__attention_rule {
    fi__size sharing[FI__MOST_ATTENTION_INPUTS], merged_heads, diagonal;
    double scale, fill; /* the scale is positive */
    double cap;         /* unless it is 0, a scaled product `x` becomes cap * tanh(x / cap) */
    fi__score_clamp clamps[FI__SCORE_CLAMPS];
    double highest_weight; /* unless it is 0, the softmax saturates there, and sums to less */
    /* Unless it is 0, 1 + the index of the graph's output that is the softmax. That is a node on
       the same inputs with `is_weights` set, which nothing reads, and the other's kernel fills it.
     */
    int weights_output;
    int bias, mask; /* which input each is, or 0 */
    /* The same for the int32 bounds of the keys that a query sees. The keys and values from a
       head's last end on may hold anything. Begins are negated, so that the tuner's scratch data,
       which is positive, hides no keys. */
    int begins, ends;
    /* And for a hint, in bool: within its bounds, neither bias nor mask changes a query's scores.
     */
    int unmasked;
    int sinks; /* and for the float32 score of one more key, whose value is 0 */
    /* And for a hint, in int32: where the update of a slice starts that gives the keys and values.
     */
    int updated;
    int fills_where;     /* the value of the mask that selects `fill` */
    int fills_last;      /* `fill` replaces the bias too */
    int zeroes_nan_rows; /* a row whose softmax is NaN gives 0 */
    /* The bias or the mask, or 0, that has just two rows: the first serves where key - query is at
       most `diagonal`. */
    int split;
    int ends_at_diagonal; /* every score beyond it is -infinity */
    int is_decoding; /* it has few queries, and a kernel that reads operands of any stored type */
    int is_weights;  /* the result is the softmax, [heads, query, key] */
} fi__attention_rule;

static inline bool fi__has_clamp(const fi__attention_rule *rule, int which) {
    return rule->clamps[which].least < rule->clamps[which].most;
}
static inline double fi__clamped_score(const fi__score_clamp *clamp, double x) {
    if (clamp->least == clamp->most) return x;
    return x < clamp->least ? clamp->least : x > clamp->most ? clamp->most : x;
}
static inline bool fi__bends_scores(const fi__attention_rule *rule) {
    return rule->cap > 0 || fi__has_clamp(rule, FI__PRODUCT_CLAMP) ||
           fi__has_clamp(rule, FI__BIAS_CLAMP);
}
static inline bool fi__has_score_features(const fi__attention_rule *rule) {
    return fi__bends_scores(rule) || rule->begins || rule->ends || rule->sinks ||
           rule->highest_weight > 0;
}

enum { FI__GRU_GATES = 3, FI__LSTM_GATES = 4, FI__MOST_RECURRENT_SUMS = 1024 };

/* A rule's sizes come first in it; see fi__rule_size_count. */
typedef union fi__primitive_rule {
    int none, slot, axis, descends, partition, output;
    bool is_reversed;
    fi__op op;
    fi__pooling pooling;
    fi__view_rule view;
    fi__size formula, before[FI_MAX_RANK];
    fi__update_rule update;
    fi__packed_rule packing;
    fi__reduce_rule reduce;
    fi__scan_rule scan;
    fi__conv_rule conv;
    fi__attention_rule attention;
} fi__primitive_rule;

static inline int fi__rule_size_count(fi__primitive primitive) {
    switch (primitive) {
    case FI__FORMULA: return 1;
    case FI__VIEW:
    case FI__PAD: return FI_MAX_RANK;
    case FI__CONV: return FI__MAX_SPATIAL;
    case FI__ATTENTION: return FI__MOST_ATTENTION_INPUTS + 2;
    default: return 0;
    }
}

typedef struct fi__primitive_info {
    const char *name;
    size_t rule_bytes;
    unsigned traits;
    int matrix_operands;
    unsigned wide_inputs;
} fi__primitive_info;

static inline const fi__primitive_info *fi__describe_primitive(fi__primitive primitive) {
#define FI__PRIMITIVE_ROW(name, rule, traits, operands, wide, ...)                                 \
    {#name, sizeof((fi__primitive_rule *)0)->rule, traits, operands, wide},
    static const fi__primitive_info rows[] = {FI__PRIMITIVES(FI__PRIMITIVE_ROW)};
    return &rows[primitive];
}

#endif
