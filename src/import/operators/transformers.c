/* The operators of transformers and other sequence models. Scaled dot-product attention is written
   out as products and a softmax, in the form that passes/attention.c fuses into one kernel. */
#include "import/operators/transformers.h"

#include "import/operators/windows.h"

#include <math.h>

/* ---- Heads ---- */

static fi__value fi__swap_heads_and_positions(fi__graph *g, fi__value x) {
    return fi__swap_axes(g, x, 1, 2);
}

fi__value fi__split_heads(fi__graph *g, const fi__onnx_call *call, int input, const char *heads) {
    fi__value x = call->in[input];
    fi__size count = fi__fixed(fi__int_attribute(call, heads, 0));
    FI__REQUIRE(call,
                fi__is_float(x->type) && fi__rank(x) == 3 && fi__guard_above(count, 0) &&
                    fi__guard_multiple(fi__dim(x, 2), count),
                "input \"%s\" is %s of %s, which does not hold %s=%lld heads of floats",
                call->node->inputs[input], fi_type_name(x->type), fi__dims_text(call, x), heads,
                (long long)count.value);
    fi__size dims[] = {fi__dim(x, 0), fi__dim(x, 1), count, fi__size_div(fi__dim(x, 2), count)};
    return fi__swap_heads_and_positions(g, fi__reshape_to(g, x, 4, dims));
}

fi__value fi__merge_heads(fi__graph *g, fi__value x) {
    fi__size dims[] = {fi__dim(x, 0), fi__dim(x, 2), fi__size_mul(fi__dim(x, 1), fi__dim(x, 3))};
    return fi__reshape_to(g, fi__swap_heads_and_positions(g, x), 3, dims);
}

void fi__require_sizes(const fi__onnx_call *call, int input, fi__value x, int rank,
                       const fi__size *dims) {
    fi__shape expected = fi__make_shape(call->job, rank, dims);
    FI__REQUIRE(call, fi__guard_same_shape(&x->shape, &expected),
                "input \"%s\" comes to %s, not %s", call->node->inputs[input],
                fi__dims_text(call, x), fi__shape_text(call->job, &expected));
}

/* An input as [batch, heads, position, width], which it may be already. */
static fi__value fi__input_by_heads(fi__graph *g, const fi__onnx_call *call, int input,
                                    const char *heads) {
    fi__value x = call->in[input];
    return fi__rank(x) == 4 && fi__is_float(x->type) ? x : fi__split_heads(g, call, input, heads);
}

/* An input with one int64 for each of the batch, along the first of `rank` axes. */
static fi__value fi__batch_positions(fi__graph *g, const fi__onnx_call *call, int input, int rank) {
    fi__value x = call->in[input];
    FI__REQUIRE(call, x->type == FI_I64, "input \"%s\" is %s, not int64", call->node->inputs[input],
                fi_type_name(x->type));
    fi__require_sizes(call, input, x, 1, call->in[0]->shape.dims);
    return fi__along(g, x, 0, rank);
}

/* ---- Attention ---- */

enum { FI__GIVEN_MASK = 3, FI__PAST_KEYS, FI__PAST_VALUES, FI__KEY_COUNTS };

/* Which keys the queries may see: the causal mask, the sliding window and the padding. */
typedef struct fi__key_mask {
    const fi__onnx_call *call;
    fi__shape scores;    /* [batch, heads, query, key] */
    fi__size past;       /* the position of the first query, unless `counts` gives it */
    fi__value counts;    /* of the keys that are not padding, or NULL */
    int64_t left, right; /* how far from its own position a query sees, or -1 for any distance */
} fi__key_mask;

/* For queries and keys at positions below `size`: a view of a band of ones, which slides by one
   from row to row. */
static fi__value fi__sliding_band(fi__graph *g, const fi__key_mask *a, fi_type type, int64_t size) {
    int64_t before = a->left < 0 ? 0 : FI__MAX(size - a->left, 0);
    int64_t after = a->right < 0 ? 0 : FI__MAX(size - a->right, 0), dims[] = {size, size};
    fi__shape ones = {1, {fi__fixed(2 * size + 1 - before - after)}};
    fi__shape square = fi__fixed_shape(g->job, 2, dims);
    fi__value band =
        fi__pad_axis(g, fi__full(g, type, &ones, 1), 0, fi__fixed(before), fi__fixed(after), 0);
    fi__view_rule rule = {{fi__fixed(size)}, {-1, 1}, {0, 0}};
    return fi__view(g, band, &square, &rule);
}

/* A slice of a constant mask, so it costs no launch. A few sizes of those serve all shapes. */
static fi__value fi__keys_in_window(fi__graph *g, const fi__key_mask *a) {
    const int64_t largest_table = 2048;
    fi__size queries = a->scores.dims[2], keys = a->scores.dims[3];
    int64_t query_end = fi__most(fi__size_add(a->past, queries));
    bool hides_left = a->left >= 0 && a->left < query_end - 1;
    bool hides_right = a->right >= 0 && a->right < fi__most(fi__size_sub(keys, a->past)) - 1;
    if (!hides_left && !hides_right) return NULL;
    int64_t size = 64;
    while (size < FI__MAX(query_end, fi__most(keys))) size *= 2;
    /* The cast writes a small one out in full, since the kernel reads aligned rows faster. */
    fi__value all = fi__sliding_band(g, a, size <= largest_table ? FI_U8 : FI_BOOL, size);
    all = fi__cast(g, all, FI_BOOL);
    return fi__slice(g, fi__slice(g, all, 0, a->past, queries, 1), 1, fi__fixed(0), keys, 1);
}

/* The same where the last query stands at the last key that is not padding. */
static fi__value fi__counted_keys_in_window(fi__graph *g, const fi__key_mask *a) {
    fi__size queries = a->scores.dims[2];
    fi__value key = fi__iota_along(g, FI_I64, a->scores.dims[3], 3, 4);
    fi__value query = fi__minus_size(g, fi__iota_along(g, FI_I64, queries, 2, 4), queries);
    fi__value end = a->counts;
    if (a->right >= 0 && a->right < fi__most(queries) - 1)
        end = fi__add(g, end,
                      fi__with_scalar(g, FI__MIN, fi__plus(g, query, (double)a->right + 1), 0));
    fi__value visible = fi__binary(g, FI__LESS, key, end);
    if (a->left < 0) return visible;
    fi__value first = fi__add(g, a->counts, fi__plus(g, query, (double)-a->left));
    return fi__binary(g, FI__AND, visible, fi__binary(g, FI__LESS_EQUAL, first, key));
}

/* As bool or as floats. One that is too short hides the remaining keys. */
static fi__value fi__given_mask(fi__graph *g, const fi__key_mask *a) {
    fi__value mask = a->call->in[FI__GIVEN_MASK];
    if (mask->type != FI_BOOL && !fi__is_float(mask->type)) mask = fi__cast(g, mask, FI_F32);
    int last = fi__rank(mask) - 1;
    if (last >= 0 && (!fi__is_unit(mask, last) || a->call->opset >= 24)) {
        fi__size missing = fi__size_sub(a->scores.dims[3], fi__dim(mask, last));
        if (fi__guard_above(missing, 0))
            mask = fi__pad_axis(g, mask, last, fi__fixed(0), missing,
                                mask->type == FI_BOOL ? 0 : -INFINITY);
    }
    fi__shape joint = fi__broadcast_shapes(g->job, &mask->shape, &a->scores);
    FI__REQUIRE(a->call, fi__guard_same_shape(&joint, &a->scores),
                "a mask of %s does not fit scores of %s", fi__dims_text(a->call, mask),
                fi__shape_text(g->job, &a->scores));
    return mask;
}

static fi__value fi__where_visible(fi__graph *g, fi__value mask, fi__value x) {
    return fi__where(g, mask, x, fi__scalar(g, x->type, -INFINITY));
}

/* The kernel takes one mask and one bias. Joining two masks could make a far larger one, so the
   second goes in as a bias. */
static fi__value fi__mask_scores(fi__graph *g, const fi__key_mask *a, fi__value scores) {
    fi__value window = a->counts ? fi__counted_keys_in_window(g, a) : fi__keys_in_window(g, a);
    fi__value mask = a->call->in[FI__GIVEN_MASK] ? fi__given_mask(g, a) : NULL;
    if (mask && mask->type == FI_BOOL) {
        if (!window) return fi__where_visible(g, mask, scores);
        mask = fi__where_visible(g, mask, fi__scalar(g, scores->type, 0));
    }
    if (mask) scores = fi__add(g, scores, fi__cast(g, mask, scores->type));
    return window ? fi__where_visible(g, window, scores) : scores;
}

/* "softmax_precision" is the least that will do, so only float64 changes anything. */
static fi__value fi__attention_weights(fi__graph *g, const fi__key_mask *a, fi__value scores) {
    if (fi__int_attribute(a->call, "softmax_precision", 0) == FI_F64)
        scores = fi__cast(g, scores, FI_F64);
    fi__value odds = fi__exp(g, fi__sub(g, scores, fi__reduce(g, FI__MAX, scores, 1u << 3)));
    fi__value weights = fi__div(g, odds, fi__sum_over(g, odds, 1u << 3));
    bool may_see_nothing = a->call->in[FI__GIVEN_MASK] || a->counts || a->left >= 0;
    return may_see_nothing ? fi__masked_fill(g, weights, fi__is_nan(g, weights), 0) : weights;
}

fi__value fi__grouped_product(fi__graph *g, fi__value a, fi__value b) {
    fi__size matrices = fi__span(&b->shape, 0, 2),
             sharing = fi__size_div(fi__dim(a, 1), fi__dim(b, 1));
    fi__size left[] = {matrices, fi__size_mul(sharing, fi__dim(a, 2)), fi__dim(a, 3)};
    fi__size right[] = {matrices, fi__dim(b, 2), fi__dim(b, 3)};
    fi__size result[] = {fi__dim(a, 0), fi__dim(a, 1), fi__dim(a, 2), fi__dim(b, 3)};
    fi__value y = fi__matmul(g, fi__reshape_to(g, a, 3, left), fi__reshape_to(g, b, 3, right));
    return fi__reshape_to(g, y, 4, result);
}

/* The KV cache as this step leaves it: the past keys or values, and then the new ones. */
static fi__value fi__kv_cache(fi__graph *g, const fi__onnx_call *call, int input, int past) {
    const fi__value pieces[] = {call->in[past], fi__input_by_heads(g, call, input, "kv_num_heads")};
    if (!pieces[0]) return pieces[1];
    FI__REQUIRE(call, fi__rank(pieces[0]) == 4, "input \"%s\" does not have four axes",
                call->node->inputs[past]);
    return fi__concat(g, pieces, 2, 2);
}

static int64_t fi__window_size(const fi__onnx_call *call, const char *name) {
    int64_t size = fi__int_attribute(call, name, -1);
    FI__REQUIRE(call, size >= -1, "\"%s\" is below -1", name);
    return FI__MIN(size, FI__MAX_ELEMENTS);
}

static fi__key_mask fi__read_key_mask(fi__graph *g, const fi__onnx_call *call, fi__value q,
                                      fi__value k, fi__value v) {
    fi__value past = call->in[FI__PAST_KEYS];
    fi__size keys[] = {fi__dim(q, 0), fi__dim(k, 1), fi__dim(k, 2), fi__dim(q, 3)};
    fi__size values[] = {keys[0], keys[1], keys[2], fi__dim(v, 3)};
    fi__size scores[] = {keys[0], fi__dim(q, 1), fi__dim(q, 2), keys[2]};
    fi__require_sizes(call, FI__KEYS, k, 4, keys);
    fi__require_sizes(call, FI__VALUES, v, 4, values);
    FI__REQUIRE(call, fi__guard_above(keys[1], 0) && fi__guard_multiple(scores[1], keys[1]),
                "%lld heads of queries cannot share %lld of keys", (long long)scores[1].value,
                (long long)keys[1].value);
    FI__REQUIRE(call, !past == !call->in[FI__PAST_VALUES] && !(past && call->in[FI__KEY_COUNTS]),
                "past keys and values go together, and without \"nonpad_kv_seqlen\"");
    fi__key_mask a = {call,
                      fi__make_shape(g->job, 4, scores),
                      past ? fi__dim(past, 2) : fi__fixed(0),
                      call->in[FI__KEY_COUNTS] ? fi__batch_positions(g, call, FI__KEY_COUNTS, 4)
                                               : NULL,
                      fi__window_size(call, "left_window_size"),
                      fi__window_size(call, "right_window_size")};
    if (fi__int_attribute(call, "is_causal", 0)) a.right = 0;
    return a;
}

static fi__value fi__import_attention(fi__graph *g, const fi__onnx_call *call) {
    fi__value q = fi__input_by_heads(g, call, FI__QUERIES, "q_num_heads");
    fi__value k = call->out[1] = fi__kv_cache(g, call, FI__KEYS, FI__PAST_KEYS);
    fi__value v = call->out[2] = fi__kv_cache(g, call, FI__VALUES, FI__PAST_VALUES);
    fi__key_mask a = fi__read_key_mask(g, call, q, k, v);
    int64_t width = fi__pin(fi__dim(q, 3));
    double scale = fi__float_attribute(call, "scale", 1 / sqrt((double)FI__MAX(width, 1)));
    double cap = fi__float_attribute(call, "softcap", 0);

    fi__value scaled = fi__times(
        g, fi__grouped_product(g, fi__widened(g, q), fi__swap_last_axes(g, fi__widened(g, k))),
        scale);
    fi__value capped =
        cap > 0 ? fi__times(g, fi__unary(g, FI__TANH, fi__over(g, scaled, cap)), cap) : scaled;
    fi__value masked = fi__mask_scores(g, &a, capped);
    fi__value weights = fi__cast(g, fi__attention_weights(g, &a, masked), q->type);
    const fi__value stages[] = {scaled, capped, masked, weights};
    call->out[3] =
        fi__cast(g, stages[fi__int_attribute(call, "qk_matmul_output_mode", 0)], q->type);
    fi__value y = fi__grouped_product(g, weights, fi__cast(g, v, q->type));
    return fi__rank(call->in[0]) == 3 ? fi__merge_heads(g, y) : y;
}

/* ---- Rotary position embedding (RoPE) ---- */

/* The cosines or the sines, as [batch or 1, position, pair]. */
static fi__value fi__rotation_table(fi__graph *g, const fi__onnx_call *call, int input,
                                    fi__size positions, fi__size pairs) {
    fi__value table = call->in[input], ids = call->in[3];
    if (ids) {
        FI__REQUIRE(call, fi__rank(table) == 2 && fi__rank(ids) == 2,
                    "its positions and its tables must be matrices");
        ids = fi__index_below(g, ids, fi__dim(table, 0));
        fi__size column[] = {fi__dim(ids, 0), fi__dim(ids, 1), fi__fixed(1)};
        table = fi__gather(g, fi__with_rank(g, table, 3), fi__reshape_to(g, ids, 3, column), 1);
    }
    fi__size expected[] = {fi__is_unit(table, 0) ? fi__fixed(1) : fi__dim(call->in[0], 0),
                           positions, pairs};
    fi__require_sizes(call, input, table, 3, expected);
    return fi__widened(g, table);
}

/* `x` has its positions along axis 1 or 2, and its heads along the other. */
static fi__value fi__rotate_pairs(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                  int position_axis) {
    int member_axis = fi__int_attribute(call, "interleaved", 0) ? 4 : 3,
        pair_axis = 7 - member_axis;
    fi__size positions = fi__dim(x, position_axis), pairs = fi__size_over(fi__dim(x, 3), 2);
    fi__size one = fi__fixed(1), two = fi__fixed(2), spread[] = {one, one, one, one, one};
    fi__size split[] = {fi__dim(x, 0), fi__dim(x, 1), fi__dim(x, 2), two, two};
    split[pair_axis] = spread[pair_axis] = pairs;
    spread[position_axis] = positions;
    fi__value own = fi__widened(g, fi__reshape_to(g, x, 5, split)), tables[2];
    for (int i = 0; i < 2; i++) {
        fi__value table = fi__rotation_table(g, call, 1 + i, positions, pairs);
        spread[0] = fi__dim(table, 0);
        tables[i] = fi__reshape_to(g, table, 5, spread);
    }
    fi__value signs =
        fi__plus(g, fi__times(g, fi__iota_along(g, own->type, two, member_axis, 5), 2), -1);
    fi__value turned = fi__mul(g, fi__slice(g, own, member_axis, one, two, -1), signs);
    fi__value y = fi__add(g, fi__mul(g, own, tables[0]), fi__mul(g, turned, tables[1]));
    return fi__reshape(g, fi__cast(g, y, x->type), &x->shape);
}

static fi__value fi__import_rotary_embedding(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__input_by_heads(g, call, 0, "num_heads");
    bool is_packed = fi__rank(call->in[0]) == 3;
    if (is_packed) x = fi__swap_heads_and_positions(g, x);
    int64_t width = fi__pin(fi__dim(x, 3)),
            rotated = fi__int_attribute(call, "rotary_embedding_dim", 0);
    if (!rotated) rotated = width;
    FI__REQUIRE(call, rotated >= 0 && rotated <= width && rotated % 2 == 0,
                "cannot rotate %lld of %lld elements in pairs", (long long)rotated,
                (long long)width);
    const fi__value pieces[] = {
        fi__rotate_pairs(g, call, fi__fixed_slice(g, x, 3, 0, rotated), is_packed ? 1 : 2),
        fi__fixed_slice(g, x, 3, rotated, width - rotated)};
    return fi__reshape(g, fi__concat(g, pieces, 2, 3), &call->in[0]->shape);
}

/* ---- A KV cache of fixed size, and the state of a causal convolution ---- */

static fi__value fi__import_tensor_scatter(fi__graph *g, const fi__onnx_call *call) {
    fi__value cache = call->in[0], update = call->in[1];
    int rank = fi__rank(cache), axis = fi__axis_attribute(call, -2, rank);
    FI__REQUIRE(call, axis > 0, "its axis is that of the batch");
    fi__size room = fi__dim(cache, axis), length = fi__dim(update, axis);
    fi__shape expected = cache->shape;
    expected.dims[axis] = fi__guard_at_most(length, room) ? length : room;
    fi__require_sizes(call, 1, update, rank, expected.dims);

    fi__value at = fi__iota_along(g, FI_I64, length, 2, 3);
    if (call->in[2]) at = fi__add(g, at, fi__batch_positions(g, call, 2, 3));
    if (fi__attribute_is(call, "mode", "circular")) at = fi__with_size(g, FI__REM, at, room);
    fi__size lines[] = {fi__dim(cache, 0), fi__span(&cache->shape, 1, axis), room};
    fi__size width = fi__span(&cache->shape, axis + 1, rank);
    fi__size old_rows[] = {fi__span(&cache->shape, 0, axis + 1), width};
    fi__size new_rows[] = {fi__span(&update->shape, 0, axis + 1), width};
    at = fi__index_below(g, at, room);
    fi__value numbers =
        fi__reshape_to(g, fi__iota(g, fi__index_type(old_rows[0]), old_rows[0]), 3, lines);
    fi__value rows = fi__along(g, fi__gather(g, numbers, at, 2), 0, 2);
    fi__value y = fi__scatter(g, FI__REPLACE, fi__reshape_to(g, cache, 2, old_rows), rows,
                              fi__reshape_to(g, update, 2, new_rows));
    return fi__reshape(g, y, &cache->shape);
}

/* `x` after the `count` elements of the past, or as many zeros. */
static fi__value fi__after_past(fi__graph *g, fi__value past, fi__value x, fi__size count) {
    const fi__value pieces[] = {past, x};
    return past ? fi__concat(g, pieces, 2, 2) : fi__pad_axis(g, x, 2, count, fi__fixed(0), 0);
}

/* A sum over a view, since a CONV would want the channels last. */
static fi__value fi__import_causal_conv(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], filter = call->in[1], past = call->in[3];
    fi__require_floats(call, x, fi__rank(x) == 3, "sequences of floats");
    fi__size one = fi__fixed(1), taps = fi__size_max(fi__dim(filter, 2), one);
    fi__size length = fi__dim(x, 2), history = fi__size_plus(taps, -1);
    fi__size depthwise[] = {fi__dim(x, 1), one, taps},
             state[] = {fi__dim(x, 0), fi__dim(x, 1), history};
    fi__require_sizes(call, 1, filter, 3, depthwise);
    if (past) fi__require_sizes(call, 3, past, 3, state);
    /* From the tail alone, so that the whole sequence has one reader and is never copied. */
    fi__size kept = fi__size_min(length, history);
    fi__value tail =
        fi__after_past(g, past, fi__slice(g, x, 2, fi__size_sub(length, kept), kept, 1), history);
    call->out[1] = fi__slice(g, tail, 2, kept, history, 1);

    fi__value joined = fi__after_past(g, past, x, history);
    fi__size dims[] = {taps, fi__dim(x, 0), fi__dim(x, 1), length};
    fi__size upright[] = {taps, one, fi__dim(filter, 0), one};
    fi__shape shape = fi__make_shape(g->job, 4, dims);
    fi__view_rule windows = {{fi__fixed(0)}, {1, 1, 1, 1}, {2, 0, 1, 2}};
    filter = fi__reshape_to(g, fi__swap_axes(g, filter, 0, 2), 4, upright);
    fi__value terms =
        fi__mul(g, fi__widened(g, fi__view(g, joined, &shape, &windows)), fi__widened(g, filter));
    fi__value y = fi__cast(g, fi__reduce_leading(g, FI__ADD, terms, 1), x->type);
    y = fi__add_channel_bias(g, call, y, call->in[2]);
    if (!fi__attribute_is(call, "activation", "silu") &&
        !fi__attribute_is(call, "activation", "swish"))
        return y;
    y = fi__widened(g, y);
    return fi__cast(g, fi__mul(g, y, fi__unary(g, FI__SIGMOID, y)), x->type);
}

static const fi__operator fi__transformer_rows[] = {
    {"Attention", fi__import_attention, 0, 23, 3, 7, 4, 0,
     "is_causal=0|1 q_num_heads:int kv_num_heads:int scale:float softcap:float "
     "softmax_precision=0|1|10|11|16 qk_matmul_output_mode=0|1|2|3 left_window_size:int "
     "right_window_size:int"},
    {"RotaryEmbedding", fi__import_rotary_embedding, 0, 23, 3, 4, 1, 0,
     "interleaved=0|1 num_heads:int rotary_embedding_dim:int"},
    {"TensorScatter", fi__import_tensor_scatter, 0, 24, 2, 3, 1, 0,
     "axis:int mode=linear|circular"},
    {"CausalConvWithState", fi__import_causal_conv, 0, 27, 2, 4, 2, 0,
     "activation=none|silu|swish"},
};
FI__DEFINE_FAMILY(fi__transformer_operators, fi__transformer_rows)
