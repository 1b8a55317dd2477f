/* LinearAttention (gated, or with the delta rule) in its chunkwise parallel form. Within a chunk of
   tokens the recurrence is a few matrix products. A chunk maps the state to keep * state + gain,
   and a parallel prefix scan of those maps gives the state before each, in O(log length) nodes.

   Tensors here are [batch and key head, chunk, row, column]. */
#include "import/operators/activations.h"
#include "import/operators/transformers.h"

#include <math.h>

enum { FI__PAST_STATE = 3, FI__DECAY, FI__UPDATE_RATE };
enum { FI__CHUNK_TOKENS = 64, FI__FEWEST_TENSOR_CORE_ROWS = 16 };

typedef struct fi__chunks {
    int64_t tokens; /* in each; the last is filled up with tokens that change nothing */
    fi__value keys, values;
    fi__value decay; /* its logarithm, summed from the start of the chunk; NULL if there is none */
    fi__value rate;  /* of the delta rule, or NULL */
} fi__chunks;

/* ---- Chunks ---- */

static fi__value fi__chunk_product(fi__graph *g, fi__value a, fi__value b) {
    /* A step of decoding then reads the state in place, and does not round it. */
    if (fi__guess(fi__dim(a, 2)) < FI__FEWEST_TENSOR_CORE_ROWS && !fi__is_unit(a, 3)) {
        fi__value terms = fi__mul(g, fi__with_unit_axis(g, a, 4), fi__with_unit_axis(g, b, 2));
        return fi__drop_axes(g, fi__sum_over(g, terms, 1u << 3), 1u << 3);
    }
    return fi__grouped_product(g, a, b);
}

/* From [batch, heads, token, width]. The `sharing` heads of a key head make more rows. */
static fi__value fi__cut_into_chunks(fi__graph *g, fi__value x, int64_t tokens, int64_t sharing) {
    fi__size count = fi__size_ceil_over(fi__dim(x, 2), tokens);
    fi__size split[] = {fi__size_over(fi__span(&x->shape, 0, 2), sharing), fi__fixed(sharing),
                        count, fi__fixed(tokens), fi__dim(x, 3)};
    fi__size merged[] = {split[0], count, fi__fixed(sharing * tokens), split[4]};
    x = fi__pad_to(g, fi__widened(g, x), 2, fi__size_times(count, tokens));
    x = fi__reshape_to(g, x, 5, split);
    return fi__reshape_to(g, fi__swap_axes(g, x, 1, 2), 4, merged);
}

/* The reverse, to the batch, heads and tokens of `like`. */
static fi__value fi__join_chunks(fi__graph *g, fi__value x, fi__value like, int64_t sharing) {
    fi__size split[] = {fi__dim(x, 0), fi__dim(x, 1), fi__fixed(sharing),
                        fi__size_over(fi__dim(x, 2), sharing), fi__dim(x, 3)};
    fi__size merged[] = {fi__dim(like, 0), fi__dim(like, 1), fi__size_mul(split[1], split[3]),
                         split[4]};
    x = fi__reshape_to(g, fi__swap_axes(g, fi__reshape_to(g, x, 5, split), 1, 2), 4, merged);
    return fi__slice(g, x, 2, fi__fixed(0), fi__dim(like, 2), 1);
}

/* ---- Within a chunk ---- */

/* `x`, which has a row for each token, repeated to as many rows as `like` has. */
static fi__value fi__for_each_row(fi__graph *g, fi__value x, fi__value like) {
    const fi__size one = fi__fixed(1);
    const fi__size counts[] = {one, one, fi__size_div(fi__dim(like, 2), fi__dim(x, 2)), one};
    return fi__repeat(g, x, counts, false);
}

static fi__value fi__finite_part(fi__graph *g, fi__value x) {
    return fi__zero_unless(g, fi__is_below(g, fi__abs(g, x), INFINITY), x);
}

/* 0 in each column of `x` before its first NaN or infinity, and NaN from there on. */
static fi__value fi__nan_from_first_fault(fi__graph *g, fi__value x) {
    return fi__scan(g, FI__ADD, fi__sub(g, x, x), 2);
}

/* For a `lower` that is 0 where a token would read a later one. Those zeros must not meet a NaN. */
static fi__value fi__causal_product(fi__graph *g, fi__value lower, fi__value x) {
    if (fi__is_unit(x, 2)) return fi__chunk_product(g, lower, x);
    fi__value y = fi__chunk_product(g, lower, fi__finite_part(g, x));
    return fi__add(g, y, fi__for_each_row(g, fi__nan_from_first_fault(g, x), y));
}

/* What rows of queries or keys must be to read the state from before the chunk. */
static fi__value fi__decayed_rows(fi__graph *g, const fi__chunks *c, fi__value rows) {
    return c->decay ? fi__mul(g, rows, fi__exp(g, fi__for_each_row(g, c->decay, rows))) : rows;
}

/* Rows times keys, with the decay between them. A row sees only tokens at least `lag` before it. */
static fi__value fi__chunk_scores(fi__graph *g, const fi__chunks *c, fi__value rows, int lag) {
    fi__size tokens = fi__fixed(c->tokens);
    fi__value y, fading = NULL;
    if (c->decay) {
        /* Only differences are safe: the decay of either token alone may be out of range. */
        fi__value own = fi__with_unit_axis(g, fi__for_each_row(g, c->decay, rows), 3);
        fading = fi__exp(g, fi__sub(g, own, fi__with_unit_axis(g, c->decay, 2)));
    }
    if (fading && !fi__is_unit(fading, 4)) {
        y = fi__mul(g, fi__with_unit_axis(g, rows, 3), fi__with_unit_axis(g, c->keys, 2));
        y = fi__drop_axes(g, fi__sum_over(g, fi__mul(g, y, fading), 1u << 4), 1u << 4);
    } else {
        y = fi__chunk_product(g, rows, fi__swap_last_axes(g, c->keys));
        if (fading) y = fi__mul(g, y, fi__drop_axes(g, fading, 1u << 4));
    }
    fi__value reader = fi__for_each_row(g, fi__iota_along(g, FI_I32, tokens, 2, 4), rows);
    fi__value writer = fi__plus(g, fi__iota(g, FI_I32, tokens), lag);
    return fi__zero_unless(g, fi__binary(g, FI__LESS_EQUAL, writer, reader), y);
}

static fi__value fi__identity_matrix(fi__graph *g, fi_type type, fi__size size) {
    fi__value rows = fi__iota_along(g, FI_I32, size, 0, 2);
    return fi__cast(g, fi__binary(g, FI__EQUAL, rows, fi__iota(g, FI_I32, size)), type);
}

/* The inverse of the identity plus `lower`, which is 0 on and above its diagonal. Each round
   doubles the diagonal blocks that are inverted; a power series would lose everything to
   cancellation. */
static fi__value fi__invert_unit_triangle(fi__graph *g, fi__value lower) {
    fi__size size = fi__dim(lower, 2);
    fi__value inverse = fi__identity_matrix(g, lower->type, size);
    fi__value apart =
        fi__binary(g, FI__XOR, fi__iota_along(g, FI_I32, size, 0, 2), fi__iota(g, FI_I32, size));
    for (int64_t block = 1; block < fi__most(size); block *= 2) {
        fi__value links = fi__zero_unless(
            g, fi__lies_within(g, apart, (double)block, 2 * (double)block - 1), lower);
        if (block > 1) links = fi__chunk_product(g, fi__chunk_product(g, inverse, links), inverse);
        inverse = fi__sub(g, inverse, links);
    }
    return inverse;
}

/* What the tokens write: `fresh`, less `erased` times the state before the chunk. */
typedef struct fi__writes {
    fi__value fresh, erased;
} fi__writes;

static fi__writes fi__chunk_writes(fi__graph *g, const fi__chunks *c) {
    fi__writes w = {c->values, NULL};
    if (!c->rate) return w;
    w.fresh = fi__mul(g, c->values, c->rate);
    w.erased = fi__mul(g, fi__decayed_rows(g, c, c->keys), c->rate);
    if (c->tokens == 1) return w;
    /* Each token also corrects what the earlier ones wrote. */
    fi__value links = fi__mul(g, fi__chunk_scores(g, c, c->keys, 1), c->rate);
    fi__value solver = fi__invert_unit_triangle(g, fi__finite_part(g, links));
    solver = fi__add(g, solver, fi__nan_from_first_fault(g, links));
    w.fresh = fi__causal_product(g, solver, w.fresh);
    w.erased = fi__causal_product(g, solver, w.erased);
    return w;
}

/* ---- From chunk to chunk ---- */

/* A `keep` of one column stands for a diagonal matrix. */
static fi__value fi__kept_state(fi__graph *g, fi__value keep, fi__value x) {
    return fi__is_unit(keep, 3) ? fi__mul(g, keep, x) : fi__chunk_product(g, keep, x);
}

static fi__value fi__every_other_chunk(fi__graph *g, fi__value x, int first) {
    fi__size pairs = fi__size_ceil_over(fi__dim(x, 1), 2);
    return fi__slice(g, fi__pad_to(g, x, 1, fi__size_times(pairs, 2)), 1, fi__fixed(first), pairs,
                     2);
}

static fi__value fi__states_before_chunks(fi__graph *g, fi__value keep, fi__value gain,
                                          fi__value past) {
    if (fi__is_unit(gain, 1)) return past;
    fi__value first_keep = fi__every_other_chunk(g, keep, 0),
              first_gain = fi__every_other_chunk(g, gain, 0);
    fi__value second_keep = fi__every_other_chunk(g, keep, 1),
              second_gain = fi__every_other_chunk(g, gain, 1);
    fi__value even = fi__states_before_chunks(
        g, fi__kept_state(g, second_keep, first_keep),
        fi__add(g, fi__kept_state(g, second_keep, first_gain), second_gain), past);
    const fi__value pair[] = {even, fi__add(g, fi__kept_state(g, first_keep, even), first_gain)};
    fi__shape shape = even->shape;
    shape.dims[1] = fi__size_times(shape.dims[1], 2);
    fi__value states = fi__reshape(g, fi__concat(g, pair, 2, 2), &shape);
    return fi__slice(g, states, 1, fi__fixed(0), fi__dim(gain, 1), 1);
}

static fi__value fi__last_along(fi__graph *g, fi__value x, int axis) {
    return fi__slice(g, x, axis, fi__size_plus(fi__dim(x, axis), -1), fi__fixed(1), 1);
}

/* Returns what the queries read, and brings `state` to the end of the sequence. */
static fi__value fi__run_chunks(fi__graph *g, const fi__chunks *c, fi__value queries,
                                fi__value *state) {
    fi__shape one_each = {4,
                          {fi__dim(c->keys, 0), fi__dim(c->keys, 1), fi__fixed(1), fi__fixed(1)}};
    fi__value keys = c->keys, fading = fi__full(g, keys->type, &one_each, 1);
    if (c->decay) {
        fi__value total = fi__last_along(g, c->decay, 2);
        keys = fi__mul(g, keys, fi__exp(g, fi__sub(g, total, c->decay)));
        fading = fi__swap_last_axes(g, fi__exp(g, total));
    }
    keys = fi__swap_last_axes(g, keys);
    fi__writes w = fi__chunk_writes(g, c);
    fi__value keep = fading;
    if (w.erased)
        keep = fi__sub(g, fi__mul(g, fading, fi__identity_matrix(g, keys->type, fi__dim(keys, 2))),
                       fi__chunk_product(g, keys, w.erased));
    fi__value states =
        fi__states_before_chunks(g, keep, fi__chunk_product(g, keys, w.fresh), *state);
    fi__value written =
        w.erased ? fi__sub(g, w.fresh, fi__chunk_product(g, w.erased, states)) : w.fresh;
    *state =
        fi__add(g, fi__mul(g, fi__last_along(g, fading, 1), fi__last_along(g, states, 1)),
                fi__chunk_product(g, fi__last_along(g, keys, 1), fi__last_along(g, written, 1)));
    return fi__add(g, fi__chunk_product(g, fi__decayed_rows(g, c, queries), states),
                   fi__causal_product(g, fi__chunk_scores(g, c, queries, 0), written));
}

/* ---- The operator ---- */

/* The decay or the rate, as [batch, key head, token, 1 or width]. NULL if the rule has none. */
static fi__value fi__gate_input(fi__graph *g, const fi__onnx_call *call, int input,
                                fi__value keys) {
    const char *rule = fi__string_attribute(call, "update_rule", "gated_delta");
    bool is_decay = input == FI__DECAY,
         is_wanted = strstr(rule, is_decay ? "gated" : "delta") != NULL;
    fi__value x = call->in[input];
    FI__REQUIRE(call, is_wanted == (x != NULL), "the rule \"%s\" %s \"%s\"", rule,
                is_wanted ? "needs" : "takes no", is_decay ? "decay" : "beta");
    if (!x) return NULL;
    fi__shape shape = keys->shape;
    bool is_shared = !is_decay && fi__rank(x) == 3 && fi__is_unit(x, 2);
    x = is_shared ? fi__with_unit_axis(g, x, 1) : fi__split_heads(g, call, input, "kv_num_heads");
    if (!is_decay || fi__is_unit(x, 3)) shape.dims[3] = fi__fixed(1);
    return fi__broadcast(g, x, &shape);
}

static fi__chunks fi__read_chunks(fi__graph *g, const fi__onnx_call *call, fi__value k,
                                  fi__value v) {
    /* Any less leaves as little of the state, and would swamp the sums. */
    const double strongest_decay = -100;
    fi__value decay = fi__gate_input(g, call, FI__DECAY, k),
              rate = fi__gate_input(g, call, FI__UPDATE_RATE, k);
    int64_t tokens = FI__MIN(fi__most(fi__dim(k, 2)), (int64_t)FI__CHUNK_TOKENS);
    fi__chunks c = {tokens, fi__cut_into_chunks(g, k, tokens, 1),
                    fi__cut_into_chunks(g, v, tokens, 1), NULL, NULL};
    if (decay) {
        decay = fi__cut_into_chunks(g, decay, tokens, 1);
        c.decay = fi__scan(g, FI__ADD, fi__with_scalar(g, FI__MAX, decay, strongest_decay), 2);
    }
    if (rate) c.rate = fi__cut_into_chunks(g, rate, tokens, 1);
    return c;
}

static fi__value fi__linear_attention(fi__graph *g, const fi__onnx_call *call, fi__value q,
                                      fi__value k) {
    fi__value past = call->in[FI__PAST_STATE];
    fi__value v = fi__split_heads(g, call, FI__VALUES, "kv_num_heads");
    fi__size batch = fi__dim(q, 0), heads = fi__dim(k, 1), tokens = fi__dim(q, 2);
    fi__size keys[] = {batch, heads, tokens, fi__dim(q, 3)};
    fi__size values[] = {batch, heads, tokens, fi__dim(v, 3)};
    fi__size matrices[] = {batch, heads, keys[3], values[3]};
    FI__REQUIRE(call, fi__guard_multiple(fi__dim(q, 1), heads),
                "%lld heads of queries cannot share %lld of keys", (long long)fi__actual_dim(q, 1),
                (long long)heads.value);
    fi__require_sizes(call, FI__KEYS, k, 4, keys);
    fi__require_sizes(call, FI__VALUES, v, 4, values);
    fi__shape state_shape = fi__make_shape(g->job, 4, matrices);
    if (!past) past = fi__full(g, q->type, &state_shape, 0);
    fi__require_sizes(call, FI__PAST_STATE, past, 4, matrices);
    call->out[1] = past;
    fi__size result[] = {batch, tokens, fi__checked_product(call, fi__dim(q, 1), values[3])};
    fi__shape shape = fi__make_shape(g->job, 3, result);
    if (fi__is_empty(k) || fi__is_empty(v)) return fi__full(g, q->type, &shape, 0);

    fi__size one_chunk[] = {fi__size_mul(batch, heads), fi__fixed(1), keys[3], values[3]};
    int64_t sharing = fi__pin(fi__size_div(fi__dim(q, 1), heads));
    double scale = fi__float_attribute(call, "scale", 0);
    fi__chunks c = fi__read_chunks(g, call, k, v);
    fi__value state = fi__reshape_to(g, fi__cast(g, past, c.keys->type), 4, one_chunk);
    fi__value y = fi__run_chunks(g, &c, fi__cut_into_chunks(g, q, c.tokens, sharing), &state);
    call->out[1] = fi__reshape(g, fi__cast(g, state, past->type), &state_shape);
    y = fi__times(g, y, scale != 0 ? scale : 1 / sqrt((double)fi__pin(keys[3])));
    return fi__merge_heads(g, fi__join_chunks(g, fi__cast(g, y, q->type), q, sharing));
}

static fi__value fi__import_linear_attention(fi__graph *g, const fi__onnx_call *call) {
    fi__value q = fi__split_heads(g, call, FI__QUERIES, "q_num_heads");
    return fi__linear_attention(g, call, q, fi__split_heads(g, call, FI__KEYS, "kv_num_heads"));
}

/* `x` with each head repeated to make `heads`, if it has a fraction of those. */
static fi__value fi__with_repeated_heads(fi__graph *g, fi__value x, fi__size heads) {
    if (!fi__guard_multiple(heads, fi__dim(x, 1))) return x;
    fi__size one = fi__fixed(1), counts[] = {one, fi__size_div(heads, fi__dim(x, 1)), one, one};
    return fi__repeat(g, x, counts, true);
}

/* In ONNX Runtime's, several heads of values may share their queries and their keys. */
static fi__value fi__import_contrib_linear_attention(fi__graph *g, const fi__onnx_call *call) {
    fi__value q = fi__split_heads(g, call, FI__QUERIES, "q_num_heads"), k = call->in[FI__KEYS];
    fi__size heads = fi__fixed(fi__int_attribute(call, "kv_num_heads", 1));
    k = fi__as_heads(g, call, FI__KEYS, k, "its width over a query's",
                     fi__size_div(fi__last_dim(call, k), fi__dim(q, 3)));
    k = fi__with_repeated_heads(g, k, heads);
    FI__REQUIRE(call, fi__guard_equal(fi__dim(k, 1), heads),
                "%lld heads of values cannot share %lld of keys", (long long)heads.value,
                (long long)fi__actual_dim(k, 1));
    return fi__linear_attention(g, call, fi__with_repeated_heads(g, q, heads), k);
}

/* The decay and the update rate of a gated DeltaNet, from their projections. */
static fi__value fi__import_linear_attention_gate(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], rate = call->in[3];
    fi__size heads = fi__last_dim(call, x);
    FI__REQUIRE(call, rate || !fi__gives_output(call, 1), "output \"beta\" needs input \"b\"");
    if (rate) {
        fi__require_sizes(call, 3, rate, fi__rank(x), x->shape.dims);
        call->out[1] = fi__unary(g, FI__SIGMOID, rate);
    }
    fi__value step = fi__add(g, fi__widened(g, x), fi__vector_input(call, 1, heads));
    fi__value decay = fi__mul(g, fi__softplus(g, step), fi__vector_input(call, 2, heads));
    return fi__cast(g, decay, x->type);
}

#define FI__LINEAR_ATTENTION_ATTRIBUTES                                                            \
    "!q_num_heads:size !kv_num_heads:size scale:float chunk_size:int "                             \
    "update_rule=linear|gated|delta|gated_delta"

static const fi__operator fi__linear_attention_rows[] = {
    {"LinearAttention", fi__import_linear_attention, 0, 27, 3, 6, 2, 0,
     FI__LINEAR_ATTENTION_ATTRIBUTES},
};
FI__DEFINE_FAMILY(fi__linear_attention_operators, fi__linear_attention_rows)

static const fi__operator fi__contrib_linear_attention_rows[] = {
    {"LinearAttention", fi__import_contrib_linear_attention, 0, 1, 3, 6, 2, 0,
     FI__LINEAR_ATTENTION_ATTRIBUTES " state_window=0"},
    {"LinearAttentionGate", fi__import_linear_attention_gate, 0, 1, 3, 4, 2, 0, ""},
};
FI__DEFINE_FAMILY(fi__contrib_linear_attention_operators, fi__contrib_linear_attention_rows)
