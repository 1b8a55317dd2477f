/* ONNX Runtime's MultiHeadAttention, and its Attention, which also projects its input. */
#include "import/operators/sdpa.h"
#include "import/operators/transformers.h"

/* Where an operator has each of the inputs that both take. */
typedef struct fi__multi_head_inputs {
    int padding, bias, past[2], past_length;
} fi__multi_head_inputs;

/* ---- The padding mask ---- */

/* From each row's length. The starts of the rows may follow, or offsets that repeat the lengths. */
static fi__value fi__keys_within_bounds(fi__graph *g, const fi__onnx_call *call, int input,
                                        const fi__shape *scores) {
    fi__value bounds = fi__integer_input(g, call, input);
    fi__size batch = scores->dims[0], count = fi__dim(bounds, 0);
    bool has_more = !fi__guard_equal(count, batch);
    bool has_starts = has_more && fi__guard_equal(count, fi__size_times(batch, 2));
    if (!has_starts && !fi__guard_equal(count, fi__size_plus(fi__size_times(batch, 3), 2)))
        fi__require_sizes(call, input, bounds, 1, &batch);
    /* As [batch, key], the shape of the mask that an optimiser sums, it fuses with that sum. */
    bounds = fi__along(g, bounds, 0, 2);
    fi__value key = fi__iota_along(g, FI_I64, scores->dims[3], 1, 2);
    fi__value seen = fi__binary(g, FI__LESS, key, fi__slice(g, bounds, 0, fi__fixed(0), batch, 1));
    if (!has_starts) return seen;
    fi__value starts = fi__slice(g, bounds, 0, batch, batch, 1);
    return fi__binary(g, FI__AND, seen, fi__binary(g, FI__LESS_EQUAL, starts, key));
}

/* From [batch, key] or [batch, query, key]. */
static fi__value fi__marked_keys(fi__graph *g, const fi__onnx_call *call, int input,
                                 const fi__shape *scores) {
    fi__value marks = fi__integer_input(g, call, input);
    if (fi__rank(marks) == 4)
        fi__fail(g->job, FI_ERROR_UNSUPPORTED,
                 "input \"%s\", a mask of four axes, is not supported", call->node->inputs[input]);
    bool is_by_query = fi__rank(marks) == 3;
    const fi__size *dims = scores->dims;
    fi__size given[] = {dims[0], dims[is_by_query ? 2 : 3], dims[3]};
    fi__require_sizes(call, input, marks, is_by_query ? 3 : 2, given);
    return fi__is_above(g, marks, 0);
}

/* Padding is not hidden outright: its scores gain a finite "mask_filter_value". */
static void fi__add_padding_bias(fi__graph *g, const fi__onnx_call *call, int input, fi__sdpa *a) {
    fi__value mask = call->in[input];
    /* One mark for all of a row's keys changes no weight. */
    if (!mask || (fi__rank(mask) == 2 && fi__is_unit(mask, 1))) return;
    fi__shape scores = fi__scores_shape(g->job, a);
    fi__value seen = fi__rank(mask) == 1 ? fi__keys_within_bounds(g, call, input, &scores)
                                         : fi__marked_keys(g, call, input, &scores);
    fi__value filter = fi__scalar(g, FI_F32, fi__float_attribute(call, "mask_filter_value", -1e4));
    scores.dims[1] = fi__fixed(1);
    if (fi__rank(seen) == 2) scores.dims[2] = fi__fixed(1);
    fi__value bias = fi__reshape(g, fi__masked_fill(g, filter, seen, 0), &scores);
    a->mask = a->mask ? fi__add(g, fi__cast(g, a->mask, FI_F32), bias) : bias;
}

/* ---- What the two share ---- */

/* After the whole past, or else after as much of it as an input says is in use. */
static fi__kv_write fi__multi_head_write(const fi__onnx_call *call, int input, fi__value past,
                                         fi__value fresh) {
    fi__kv_write write = fi__write_at_end(past, fresh);
    if (!past || input < 0) return write;
    FI__REQUIRE(call, call->in[input], "a shared buffer needs \"past_sequence_length\"");
    fi__size used = fi__known_size(call, input), room = fi__dim(past, 2);
    FI__REQUIRE(call,
                !fi__guard_below(used, 0) &&
                    fi__guard_at_most(used, fi__size_sub(room, fi__dim(fresh, 2))),
                "input \"%s\" is %lld, which leaves no room for %lld more in a past of %lld",
                call->node->inputs[input], (long long)used.value,
                (long long)fi__actual_dim(fresh, 2), (long long)room.value);
    write.start.common = used, write.length = room, write.tail = FI__KEPT_TAIL;
    return write;
}

/* `operands` are the new queries, keys and values by heads. `cache` has the past keys and values,
   or NULL, and is left with the present ones. */
static fi__value fi__multi_head_attention(fi__graph *g, const fi__onnx_call *call,
                                          const fi__multi_head_inputs *inputs,
                                          const fi__value *operands, fi__value *cache) {
    fi__value q = operands[FI__QUERIES], seen[2];
    fi__size tokens = fi__dim(q, 2), new_keys = fi__dim(operands[FI__KEYS], 2);
    for (int i = 0; i < 2; i++) {
        fi__value fresh = operands[FI__KEYS + i];
        fi__require_past(call, inputs->past[i], cache[i], fresh);
        fi__kv_write write = fi__multi_head_write(call, inputs->past_length, cache[i], fresh);
        fi__size end = fi__size_add(write.start.common, fi__dim(fresh, 2));
        cache[i] = fi__append_to_cache(g, cache[i], fresh, &write);
        seen[i] = fi__slice(g, cache[i], 2, fi__fixed(0), end, 1);
    }
    fi__sdpa a = fi__contrib_sdpa(call, q, seen[0], seen[1], inputs->bias);
    fi__add_padding_bias(g, call, inputs->padding, &a);
    if (fi__int_attribute(call, "unidirectional", 0) && !fi__is_unit(q, 2)) {
        /* ONNX Runtime's providers disagree on where other queries would stand. */
        FI__REQUIRE(call, fi__guard_equal(tokens, new_keys),
                    "it is \"unidirectional\", but has %lld queries for %lld new keys",
                    (long long)tokens.value, (long long)new_keys.value);
        a.start.common = fi__size_sub(fi__dim(a.keys, 2), tokens);
        a.right = 0;
    }
    return fi__merge_heads(g, fi__lower_sdpa(g, &a).y);
}

static fi__size fi__head_count(const fi__onnx_call *call) {
    return fi__fixed(fi__int_attribute(call, "num_heads", 1));
}

/* ---- MultiHeadAttention ---- */

enum { FI__MHA_PROJECTION_BIAS = 3, FI__MHA_PAST_KEYS = 6, FI__MHA_PAST_LENGTH = 8 };

/* The input that holds an operand: its own, or an earlier one that packs it. */
static int fi__mha_source(const fi__onnx_call *call, int operand) {
    int source = 0;
    while (source < operand && fi__rank(call->in[source]) != 5) {
        FI__REQUIRE(call, call->in[source + 1], "input %d is missing", source + 2);
        source++;
    }
    FI__REQUIRE(call, source == operand || !call->in[operand],
                "input \"%s\" is also packed in \"%s\"", call->node->inputs[operand],
                call->node->inputs[source]);
    return source;
}

/* As [batch, position, hidden], or by heads if it comes so. */
static fi__value fi__unpacked_operand(fi__graph *g, const fi__onnx_call *call, int operand) {
    int source = fi__mha_source(call, operand);
    fi__value x = call->in[source];
    if (fi__rank(x) != 5) return x;
    fi__size packed[] = {fi__dim(x, 0), fi__dim(x, 1), fi__head_count(call), fi__fixed(3 - source),
                         fi__dim(x, 4)};
    fi__size rows[] = {packed[0], packed[1], fi__size_mul(packed[2], packed[4])};
    fi__require_sizes(call, source, x, 5, packed);
    return fi__reshape_to(g, fi__fixed_slice(g, x, 3, operand - source, 1), 3, rows);
}

/* Keys and values that come by heads are a finished cache, which has had its bias. */
static void fi__read_mha_operands(fi__graph *g, const fi__onnx_call *call, fi__value *operands) {
    fi__size starts[4] = {fi__fixed(0)}, heads = fi__head_count(call);
    for (int i = 0; i < 3; i++) {
        fi__value x = operands[i] = fi__unpacked_operand(g, call, i);
        fi__size hidden =
            fi__size_times(fi__last_dim(call, x), fi__rank(x) == 4 ? fi__pin(heads) : 1);
        starts[i + 1] = fi__size_add(starts[i], hidden);
    }
    fi__value bias = fi__vector_input(call, FI__MHA_PROJECTION_BIAS, starts[3]);
    for (int i = 0; i < 3; i++) {
        fi__value x = operands[i];
        if (i != FI__QUERIES && fi__rank(x) == 4) {
            fi__size dims[] = {fi__dim(x, 0), heads, fi__dim(x, 2), fi__dim(x, 3)};
            fi__require_sizes(call, i, x, 4, dims);
            continue;
        }
        fi__size hidden = fi__size_sub(starts[i + 1], starts[i]);
        if (bias) x = fi__add(g, x, fi__slice(g, bias, 0, starts[i], hidden, 1));
        operands[i] = fi__as_heads(g, call, fi__mha_source(call, i), x, "num_heads", heads);
    }
}

static fi__value fi__import_multi_head_attention(fi__graph *g, const fi__onnx_call *call) {
    const fi__multi_head_inputs inputs = {4,
                                          5,
                                          {FI__MHA_PAST_KEYS, FI__MHA_PAST_KEYS + 1},
                                          call->in[FI__MHA_PAST_LENGTH] ? FI__MHA_PAST_LENGTH : -1};
    fi__value operands[3], *cache = call->out + 1;
    for (int i = 0; i < 2; i++) cache[i] = call->in[inputs.past[i]];
    FI__REQUIRE(call, !cache[0] == !cache[1], "past keys and values go together");
    fi__read_mha_operands(g, call, operands);
    return fi__multi_head_attention(g, call, &inputs, operands, cache);
}

/* ---- Attention ---- */

enum { FI__QKV_WEIGHTS = 1, FI__QKV_BIAS, FI__STACKED_PAST = 4, FI__STACKED_PAST_LENGTH = 6 };

static void fi__project_operands(fi__graph *g, const fi__onnx_call *call, fi__value *operands) {
    fi__value x = call->in[0], weights = call->in[FI__QKV_WEIGHTS];
    fi__require_floats(call, x, fi__rank(x) == 3, "sequences of floats");
    fi__integers listed = fi__ints_attribute(call, "qkv_hidden_sizes");
    if (listed.items) fi__require_entries(call, "qkv_hidden_sizes", listed.count, 3);
    fi__size widths[3], dims[] = {fi__dim(x, 2), fi__fixed(0)}, start = fi__fixed(0);
    for (int i = 0; i < 3; i++) {
        widths[i] = listed.items ? fi__fixed(listed.items[i])
                                 : fi__size_over(fi__last_dim(call, weights), 3);
        dims[1] = fi__size_add(dims[1], widths[i]);
    }
    fi__require_sizes(call, FI__QKV_WEIGHTS, weights, 2, dims);
    fi__value all = fi__lower_on(g, *call, fi__product_operators, "MatMul", x, weights);
    if (call->in[FI__QKV_BIAS])
        all = fi__add(g, all, fi__vector_input(call, FI__QKV_BIAS, dims[1]));
    for (int i = 0; i < 3; i++) {
        operands[i] =
            fi__as_heads(g, call, FI__QKV_WEIGHTS, fi__slice(g, all, 2, start, widths[i], 1),
                         "num_heads", fi__head_count(call));
        start = fi__size_add(start, widths[i]);
    }
}

/* Its past and its present are keys and values, stacked on a first axis. */
static fi__value fi__import_projected_attention(fi__graph *g, const fi__onnx_call *call) {
    bool shares_buffer = fi__int_attribute(call, "past_present_share_buffer", 0) != 0;
    const fi__multi_head_inputs inputs = {
        3, 5, {FI__STACKED_PAST, FI__STACKED_PAST}, shares_buffer ? FI__STACKED_PAST_LENGTH : -1};
    fi__value past = call->in[FI__STACKED_PAST], operands[3], cache[] = {NULL, NULL};
    FI__REQUIRE(call, !past || (fi__rank(past) == 5 && fi__guard_is(fi__dim(past, 0), 2)),
                "input \"%s\" is %s, which is not a stack of keys and values",
                call->node->inputs[FI__STACKED_PAST], fi__dims_text(call, past));
    for (int i = 0; past && i < 2; i++)
        cache[i] = fi__drop_axes(g, fi__fixed_slice(g, past, 0, i, 1), 1u << 0);
    fi__project_operands(g, call, operands);
    fi__value y = fi__multi_head_attention(g, call, &inputs, operands, cache);
    for (int i = 0; i < 2; i++) cache[i] = fi__with_unit_axis(g, cache[i], 0);
    if (fi__gives_output(call, 1)) call->out[1] = fi__concat(g, cache, 2, 0);
    return y;
}

#define FI__MULTI_HEAD_ATTRIBUTES                                                                  \
    "!num_heads:size scale:float mask_filter_value:float unidirectional=0|1"

static const fi__operator fi__multi_head_rows[] = {
    {"MultiHeadAttention", fi__import_multi_head_attention, 0, 1, 1, 9, 3,
     FI__KNOWN(FI__MHA_PAST_LENGTH), FI__MULTI_HEAD_ATTRIBUTES},
    {"Attention", fi__import_projected_attention, 0, 1, 2, 7, 2, FI__KNOWN(FI__STACKED_PAST_LENGTH),
     FI__MULTI_HEAD_ATTRIBUTES " qkv_hidden_sizes:sizes past_present_share_buffer=0|1 do_rotary=0 "
                               "rotary_embedding_dim:int"},
};
FI__DEFINE_FAMILY(fi__multi_head_operators, fi__multi_head_rows)
