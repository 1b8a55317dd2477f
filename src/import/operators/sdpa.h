/* Scaled dot-product attention, with every feature that any attention operator asks for. */
#ifndef FI__SDPA_H
#define FI__SDPA_H

#include "import/operators/kv_cache.h"
#include "import/operators/operator.h"

enum { FI__ANY_DISTANCE = -1 };

/* A score is scaled, capped and then masked. Fields that are zero or NULL do nothing, but for the
   operands, the scale and the window. */
typedef struct fi__sdpa {
    fi__value queries, keys, values; /* [batch, heads, position, width] */
    double scale, cap;
    fi__value mask;       /* bool, true where a key is seen, or else a bias; it fits the scores */
    fi__step_start start; /* where the first query stands among the keys */
    /* Of the keys that are not padding: int64 [batch, 1, 1, 1]. None lies past the last query.
       The keys and values after them may hold anything. */
    fi__value key_counts;
    int64_t left, right; /* how far from its own position a query sees */
    fi__value sinks;     /* [1, heads or 1, 1, 1]: the score of a key that has no value */
    bool is_step; /* of a loop that holds state, where a window may be a small part of the keys */
    bool needs_float64;     /* in the softmax */
    bool zeroes_blind_rows; /* a query that sees no key gives 0, and not NaN */
} fi__sdpa;

typedef struct fi__sdpa_results {
    fi__value y;         /* [batch, heads, query, width] */
    fi__value stages[4]; /* the scores scaled, capped and masked, and then the weights */
} fi__sdpa_results;

/* Checks that the operands fit each other. Every query sees every key, at the usual scale. */
FI__LIB fi__sdpa fi__plain_sdpa(const fi__onnx_call *call, fi__value queries, fi__value keys,
                                fi__value values);
/* The same with what ONNX Runtime's operators share: a "scale" of which 0 is the usual one, and the
   input `bias`, of [batch or 1, heads or 1, query, key]. */
FI__LIB fi__sdpa fi__contrib_sdpa(const fi__onnx_call *call, fi__value queries, fi__value keys,
                                  fi__value values, int bias);
/* [batch, heads, query, key] */
FI__LIB fi__shape fi__scores_shape(fi__job *job, const fi__sdpa *a);
/* Fails unless `mask` broadcasts to the scores. */
FI__LIB void fi__require_mask_fits(const fi__onnx_call *call, const fi__sdpa *a, fi__value mask);
FI__LIB fi__sdpa_results fi__lower_sdpa(fi__graph *g, const fi__sdpa *a);

#endif
