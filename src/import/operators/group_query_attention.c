/* ONNX Runtime's GroupQueryAttention: one step of a decoder's attention, with its rotary embedding
   and its KV cache. The length of each row stays on the device. */
#include "import/importer.h"
#include "import/operators/normalization.h"
#include "import/operators/rotary.h"
#include "import/operators/sdpa.h"
#include "import/operators/transformers.h"

enum {
    FI__GQA_PAST_KEYS = 3,
    FI__GQA_PAST_VALUES,
    FI__GQA_LAST_KEYS, /* "seqlens_k": for each row, the position of its last token */
    FI__GQA_TOTAL,     /* of the past tokens and the new, in the longest row or more */
    FI__GQA_COSINES,
    FI__GQA_SINES,
    FI__GQA_POSITIONS,
    FI__GQA_BIAS,
    FI__GQA_SINKS,
    FI__GQA_KEY_SCALE,
    FI__GQA_VALUE_SCALE,
    FI__GQA_QUERY_NORM,
    FI__GQA_KEY_NORM,
    FI__GQA_INPUTS
};

typedef struct fi__gqa_step {
    fi__value q, k, v;    /* of the new tokens, by heads */
    fi__size total, room; /* `room` is the past's length, of which a row may use any part */
    bool is_prompt;       /* all tokens are new, and short rows are padded on the right */
    fi__step_start start;
    fi__value key_counts; /* int64 [batch, 1, 1, 1] */
} fi__gqa_step;

/* ---- Inputs ---- */

static void fi__require_gqa_inputs(const fi__onnx_call *call) {
    static const int pairs[] = {FI__KEYS, FI__GQA_PAST_KEYS, FI__GQA_COSINES, FI__GQA_QUERY_NORM};
    for (int i = 0; i < FI__COUNT(pairs); i++) {
        int given = pairs[i] + !call->in[pairs[i]], other = 2 * pairs[i] + 1 - given;
        FI__REQUIRE(call, !call->in[given] || call->in[other], "input \"%s\" needs input %d too",
                    call->node->inputs[given], other + 1);
    }
    FI__REQUIRE(call, call->in[FI__GQA_LAST_KEYS] && call->in[FI__GQA_TOTAL],
                "it needs \"seqlens_k\" and \"total_sequence_length\"");
    for (int input = FI__GQA_KEY_SCALE; input <= FI__GQA_VALUE_SCALE; input++)
        if (call->in[input])
            fi__fail(call->job, FI_ERROR_UNSUPPORTED,
                     "input \"%s\" is the scale of a quantized KV cache, which is not supported",
                     call->node->inputs[input]);
}

static void fi__read_gqa_operands(fi__graph *g, const fi__onnx_call *call, fi__gqa_step *s) {
    if (call->in[FI__KEYS]) {
        s->q = fi__split_heads(g, call, FI__QUERIES, "num_heads");
        s->k = fi__split_heads(g, call, FI__KEYS, "kv_num_heads");
        s->v = fi__split_heads(g, call, FI__VALUES, "kv_num_heads");
        return;
    }
    int64_t heads = fi__int_attribute(call, "num_heads", 1),
            key_heads = fi__int_attribute(call, "kv_num_heads", 1);
    fi__value packed = fi__as_heads(g, call, FI__QUERIES, call->in[FI__QUERIES],
                                    "num_heads+2*kv_num_heads", fi__fixed(heads + 2 * key_heads));
    s->q = fi__fixed_slice(g, packed, 1, 0, heads);
    s->k = fi__fixed_slice(g, packed, 1, heads, key_heads);
    s->v = fi__fixed_slice(g, packed, 1, heads + key_heads, key_heads);
}

/* A layer that reads the cache of another has no keys of its own. */
static bool fi__borrows_cache(const fi__gqa_step *s) { return fi__guard_is(fi__dim(s->k, 2), 0); }

/* The cache then holds only the latest tokens, from its beginning. */
static bool fi__cache_slides(const fi__onnx_call *call) {
    return fi__int_attribute(call, "sliding_window_cache", 0) != 0;
}

static bool fi__is_held(const fi__onnx_call *call, fi__value x) {
    return x && x->primitive == FI__INPUT && fi__state_in(call->importer->script, x->as.slot) >= 0;
}

/* onnxruntime-genai names the width of a head too, so a state that has no value has none. */
static void fi__widen_unset_past(fi__graph *g, const fi__onnx_call *call, const fi__gqa_step *s) {
    for (int input = FI__GQA_PAST_KEYS; input <= FI__GQA_PAST_VALUES; input++) {
        fi__value past = call->in[input];
        if (past && fi__rank(past) == 4 && fi__guard_is(fi__dim(past, 3), 0) &&
            fi__guard_is(fi__dim(past, 2), 0))
            call->in[input] = fi__fixed_slice(g, s->k, 2, 0, 0);
    }
}

static void fi__read_gqa_sizes(const fi__onnx_call *call, fi__gqa_step *s) {
    fi__value past = call->in[FI__GQA_PAST_KEYS];
    fi__size tokens = fi__dim(s->q, 2);
    fi__size dims[] = {fi__dim(s->q, 0), fi__dim(s->k, 1),
                       fi__borrows_cache(s) ? fi__fixed(0) : tokens, fi__dim(s->q, 3)};
    if (call->in[FI__KEYS]) {
        fi__require_sizes(call, FI__KEYS, s->k, 4, dims);
        fi__require_sizes(call, FI__VALUES, s->v, 4, dims);
    }
    fi__require_past(call, FI__GQA_PAST_KEYS, past, s->k);
    if (past)
        fi__require_sizes(call, FI__GQA_PAST_VALUES, call->in[FI__GQA_PAST_VALUES], 4,
                          past->shape.dims);
    s->room = past ? fi__dim(past, 2) : fi__fixed(0);
    s->total = fi__known_size(call, FI__GQA_TOTAL);
    FI__REQUIRE(call, fi__guard_at_most(tokens, s->total),
                "input \"%s\" is %lld, which is less than the %lld new tokens",
                call->node->inputs[FI__GQA_TOTAL], (long long)s->total.value,
                (long long)tokens.value);
    s->is_prompt = fi__guard_equal(tokens, s->total);
}

/* The run fails if a row is longer than the total, or has more past tokens than the cache. */
static void fi__read_gqa_rows(fi__graph *g, const fi__onnx_call *call, fi__gqa_step *s) {
    fi__value last = fi__integer_input(g, call, FI__GQA_LAST_KEYS);
    if (fi__rank(last) == 2 && fi__is_unit(last, 1)) last = fi__drop_axes(g, last, 1u << 1);
    if (!fi__rank(last)) last = fi__along(g, last, 0, 1);
    fi__require_sizes(call, FI__GQA_LAST_KEYS, last, 1, s->q->shape.dims);
    last = fi__along(g, last, 0, 4);
    fi__size tokens = fi__dim(s->q, 2), longest = s->total;
    if (!fi__cache_slides(call))
        longest = fi__size_min(longest, fi__size_add(s->room, fi__dim(s->k, 2)));
    FI__REQUIRE(call, fi__guard_at_most(tokens, longest),
                "it has no keys, and a past of %lld for %lld queries", (long long)s->room.value,
                (long long)tokens.value);
    if (s->is_prompt) {
        s->key_counts = fi__plus(g, fi__index_below(g, last, longest), 1);
        return;
    }
    /* Only the mask waits for the check, so that all else can fuse with the sum that gives `last`.
     */
    s->start.by_row = fi__minus_size(g, last, fi__size_plus(tokens, -1));
    s->key_counts =
        fi__plus_size(g, fi__checked_starts(g, s->start.by_row, tokens, longest), tokens);
}

/* ---- What happens to queries and keys before they meet ---- */

static fi__value fi__normalize_heads(fi__graph *g, const fi__onnx_call *call, int input,
                                     fi__value x) {
    if (!call->in[input]) return x;
    fi__norm_rule norm = {1u << 3, fi__float_attribute(call, "qk_norm_epsilon", 1e-6f), false,
                          fi__vector_input(call, input, fi__dim(x, 3)), NULL};
    return fi__cast(g, fi__normalize(g, fi__widened(g, x), &norm).y, x->type);
}

static fi__value fi__gqa_positions(fi__graph *g, const fi__onnx_call *call, const fi__gqa_step *s) {
    fi__size tokens = fi__dim(s->q, 2);
    if (!call->in[FI__GQA_POSITIONS])
        return fi__drop_axes(g, fi__step_positions(g, s->start, tokens, 2, 4), 1u << 1);
    /* So the schema has it: of a prompt's positions, only the very first is read. */
    return s->is_prompt ? fi__positions_from_first(g, call, FI__GQA_POSITIONS, tokens)
                        : fi__listed_positions(g, call, FI__GQA_POSITIONS);
}

static void fi__rotate_gqa_operands(fi__graph *g, const fi__onnx_call *call, fi__gqa_step *s) {
    FI__REQUIRE(call, call->in[FI__GQA_COSINES], "\"do_rotary\" needs cosines and sines");
    fi__rope rotation = {FI__GQA_COSINES, fi__gqa_positions(g, call, s),
                         fi__rotated_width(call, FI__GQA_COSINES),
                         fi__int_attribute(call, "rotary_interleaved", 0) != 0};
    s->q = fi__rotate(g, call, s->q, 2, &rotation);
    if (!fi__borrows_cache(s)) s->k = fi__rotate(g, call, s->k, 2, &rotation);
}

/* ---- The cache. Both of these set the outputs, and leave the keys and values to attend to. ----
 */

static void fi__update_whole_cache(fi__graph *g, const fi__onnx_call *call, fi__gqa_step *s) {
    fi__kv_write write = {2, s->start, fi__guard_less(s->total, s->room) ? s->room : s->total,
                          FI__ZERO_TAIL};
    /* As where ONNX Runtime has one buffer for the past and the present. */
    if (s->start.by_row && fi__is_held(call, call->in[FI__GQA_PAST_KEYS]))
        write.tail = FI__KEPT_TAIL;
    if (fi__borrows_cache(s)) write.start.common = s->room, write.start.by_row = NULL;
    fi__value *operands[] = {&s->k, &s->v};
    for (int i = 0; i < 2; i++) {
        call->out[1 + i] =
            fi__append_to_cache(g, call->in[FI__GQA_PAST_KEYS + i], *operands[i], &write);
        *operands[i] = fi__slice(g, call->out[1 + i], 2, fi__fixed(0), s->total, 1);
    }
}

/* From here on, positions count from the oldest token that is kept. */
static void fi__update_sliding_cache(fi__graph *g, const fi__onnx_call *call, fi__gqa_step *s) {
    int64_t window = fi__int_attribute(call, "local_window_size", -1);
    FI__REQUIRE(call, window > 0 && !fi__guard_below(s->room, window),
                "a sliding cache of %lld does not hold a \"local_window_size\" of %lld",
                (long long)s->room.value, (long long)window);
    if (call->in[FI__GQA_BIAS] || fi__borrows_cache(s))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED,
                 "\"sliding_window_cache\" is not supported with a bias, or with no new keys");
    fi__size tokens = fi__dim(s->q, 2);
    if (!s->is_prompt) {
        s->start.by_row = fi__with_size(g, FI__MIN, s->start.by_row, s->room);
        s->key_counts = fi__with_size(g, FI__MIN, s->key_counts, fi__size_add(s->room, tokens));
    }
    fi__kv_write write = {2, s->start, fi__size_add(s->room, tokens), FI__ZERO_TAIL};
    fi__step_start oldest = {
        fi__fixed(0), fi__with_scalar(g, FI__MAX, fi__minus_size(g, s->key_counts, s->room), 0)};
    fi__value kept = fi__step_positions(g, oldest, s->room, 2, 4), *operands[] = {&s->k, &s->v};
    for (int i = 0; i < 2; i++) {
        *operands[i] =
            fi__append_to_cache(g, call->in[FI__GQA_PAST_KEYS + i], *operands[i], &write);
        call->out[1 + i] = fi__gather(g, *operands[i], kept, 2);
    }
}

/* ---- Attention ---- */

static void fi__read_gqa_window(const fi__onnx_call *call, fi__sdpa *a) {
    int64_t window = fi__int_attribute(call, "local_window_size", -1);
    bool is_causal = fi__int_attribute(call, "causal", 1) != 0;
    FI__REQUIRE(call, window == -1 || (window > 0 && is_causal),
                "\"local_window_size\" is %lld, but must be -1, or positive and causal",
                (long long)window);
    if (is_causal) a->right = 0;
    if (window > 0) a->left = FI__MIN(window, FI__MAX_ELEMENTS) - 1; /* it counts the token too */
}

static fi__value fi__gqa_sinks(fi__graph *g, const fi__onnx_call *call, fi__size heads) {
    fi__value sinks = fi__vector_input(call, FI__GQA_SINKS, heads);
    if (!sinks && fi__int_attribute(call, "smooth_softmax", 0) == 1)
        sinks = fi__scalar(g, FI_F32, 0);
    return sinks ? fi__along(g, sinks, 1, 4) : NULL;
}

static fi__value fi__import_group_query_attention(fi__graph *g, const fi__onnx_call *call) {
    fi__gqa_step s = FI__ZERO;
    fi__require_gqa_inputs(call);
    fi__read_gqa_operands(g, call, &s);
    fi__widen_unset_past(g, call, &s);
    fi__read_gqa_sizes(call, &s);
    fi__read_gqa_rows(g, call, &s);
    s.q = fi__normalize_heads(g, call, FI__GQA_QUERY_NORM, s.q);
    s.k = fi__normalize_heads(g, call, FI__GQA_KEY_NORM, s.k);
    if (fi__int_attribute(call, "do_rotary", 0)) fi__rotate_gqa_operands(g, call, &s);
    (fi__cache_slides(call) ? fi__update_sliding_cache : fi__update_whole_cache)(g, call, &s);

    fi__sdpa a = fi__contrib_sdpa(call, s.q, s.k, s.v, FI__GQA_BIAS);
    a.start = s.start;
    a.key_counts = s.key_counts;
    a.cap = fi__float_attribute(call, "softcap", 0);
    a.sinks = fi__gqa_sinks(g, call, fi__dim(s.q, 1));
    fi__read_gqa_window(call, &a);
    return fi__merge_heads(g, fi__lower_sdpa(g, &a).y);
}

static const fi__operator fi__group_query_rows[] = {
    {"GroupQueryAttention", fi__import_group_query_attention, 0, 1, 1, FI__GQA_INPUTS, 3,
     FI__KNOWN(FI__GQA_TOTAL),
     "!num_heads:size !kv_num_heads:size scale:float softcap:float causal=0|1 "
     "local_window_size:int sliding_window_cache=0|1 do_rotary=0|1 rotary_interleaved=0|1 "
     "smooth_softmax=0|1|-1 qk_norm_epsilon:float qk_output=0 k_quant_type=NONE "
     "v_quant_type=NONE kv_cache_bit_width=0"},
};
FI__DEFINE_FAMILY(fi__group_query_operators, fi__group_query_rows)
