/* What the tactics of attention share: where its operands lie, and how kernels are told. */
#ifndef FI__ATTENTION_TACTICS_H
#define FI__ATTENTION_TACTICS_H

#include "tactics/tactics.h"

/* The decoding kernel takes operands whose widths are multiples of this. */
enum { FI__DECODING_ALIGNMENT = 8 };

/* A stack of matrices in memory, as [outer, inner, row, column]. */
typedef struct fi__matrices {
    fi__memref memref;
    fi__size outer, inner;
} fi__matrices;

typedef struct fi__attention_problem {
    fi__value node;
    const fi__attention_rule *rule;
    const fi__memref *output;
    fi_type type;
    bool is_exact;
    bool computes_bias;     /* which then lies nowhere */
    int fetched_bias_bytes; /* what that reads in vectors, for each score */
    fi__size heads, queries, keys;
    int64_t width, value_width; /* every kernel bakes them in */
    fi__matrices inputs[FI__MOST_ATTENTION_INPUTS];
} fi__attention_problem;

/* An input that must be copied first has no buffer, but has the type of its copy. */
FI__LIB fi__attention_problem fi__attention_problem_of(fi__lowering *l, fi__value attention);
/* Makes those copies. Returns the origin of all that the kernel does. */
FI__LIB const fi__origin *fi__provide_attention_inputs(fi__lowering *l, fi__attention_problem *p);
/* The arguments that every attention kernel takes, and the macros of attention_scores.cuh. */
FI__LIB void fi__pass_attention(fi__kernel_desc *d, const fi__attention_problem *p, fi__size tiles);

/* ---- attention_bias.c ---- */

FI__LIB int fi__fetched_bias_bytes(fi__lowering *l, const fi__attention_problem *p);
/* Makes the bias the descriptor's operand: at head `n`, query `x` and a `vector` of keys. */
FI__LIB void fi__compute_bias(fi__lowering *l, fi__kernel_desc *d, const fi__attention_problem *p);

#endif
