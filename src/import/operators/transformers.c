/* ONNX's operators of transformers and other sequence models, and the handling of heads. */
#include "import/operators/transformers.h"

#include "import/operators/activations.h"
#include "import/operators/sdpa.h"
#include "import/operators/windows.h"

#include <math.h>

/* ---- Heads ---- */

static fi__value fi__swap_heads_and_positions(fi__graph *g, fi__value x) {
    return fi__swap_axes(g, x, 1, 2);
}

fi__value fi__as_heads(fi__graph *g, const fi__onnx_call *call, int input, fi__value x,
                       const char *heads, fi__size count) {
    FI__REQUIRE(call,
                fi__is_float(x->type) && fi__rank(x) == 3 && fi__guard_above(count, 0) &&
                    fi__guard_multiple(fi__dim(x, 2), count),
                "input \"%s\" is %s of %s, which does not hold %s=%lld heads of floats",
                call->node->inputs[input], fi_type_name(x->type), fi__dims_text(call, x), heads,
                (long long)count.value);
    fi__size dims[] = {fi__dim(x, 0), fi__dim(x, 1), count, fi__size_div(fi__dim(x, 2), count)};
    return fi__swap_heads_and_positions(g, fi__reshape_to(g, x, 4, dims));
}

fi__value fi__split_heads(fi__graph *g, const fi__onnx_call *call, int input, const char *heads) {
    fi__size count = fi__fixed(fi__int_attribute(call, heads, 0));
    return fi__as_heads(g, call, input, call->in[input], heads, count);
}

fi__value fi__input_by_heads(fi__graph *g, const fi__onnx_call *call, int input,
                             const char *heads) {
    fi__value x = call->in[input];
    return fi__rank(x) == 4 && fi__is_float(x->type) ? x : fi__split_heads(g, call, input, heads);
}

fi__value fi__merge_heads(fi__graph *g, fi__value x) {
    fi__size dims[] = {fi__dim(x, 0), fi__dim(x, 2), fi__size_mul(fi__dim(x, 1), fi__dim(x, 3))};
    return fi__reshape_to(g, fi__swap_heads_and_positions(g, x), 3, dims);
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

void fi__require_past(const fi__onnx_call *call, int input, fi__value past, fi__value fresh) {
    if (!past) return;
    FI__REQUIRE(call, fi__rank(past) == 4, "input \"%s\" does not have four axes",
                call->node->inputs[input]);
    fi__size dims[] = {fi__dim(fresh, 0), fi__dim(fresh, 1), fi__dim(past, 2), fi__dim(fresh, 3)};
    fi__require_sizes(call, input, past, 4, dims);
    FI__REQUIRE(call, past->type == fresh->type, "input \"%s\" is %s, not %s",
                call->node->inputs[input], fi_type_name(past->type), fi_type_name(fresh->type));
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

/* As bool or as floats. One that is too short hides the remaining keys. */
static fi__value fi__given_mask(fi__graph *g, const fi__onnx_call *call, const fi__sdpa *a) {
    fi__value mask = call->in[FI__GIVEN_MASK];
    if (mask->type != FI_BOOL && !fi__is_float(mask->type)) mask = fi__cast(g, mask, FI_F32);
    int last = fi__rank(mask) - 1;
    if (last >= 0 && (!fi__is_unit(mask, last) || call->opset >= 24)) {
        fi__size missing = fi__size_sub(fi__dim(a->keys, 2), fi__dim(mask, last));
        if (fi__guard_above(missing, 0))
            mask = fi__pad_axis(g, mask, last, fi__fixed(0), missing,
                                mask->type == FI_BOOL ? 0 : -INFINITY);
    }
    fi__require_mask_fits(call, a, mask);
    return mask;
}

/* The KV cache as this step leaves it: the past keys or values, and then the new ones. */
static fi__value fi__kv_cache(fi__graph *g, const fi__onnx_call *call, int input, int past) {
    fi__value fresh = fi__input_by_heads(g, call, input, "kv_num_heads");
    fi__require_past(call, past, call->in[past], fresh);
    fi__kv_write write = fi__write_at_end(call->in[past], fresh);
    return fi__append_to_cache(g, call->in[past], fresh, &write);
}

static int64_t fi__window_size(const fi__onnx_call *call, const char *name) {
    int64_t size = fi__int_attribute(call, name, -1);
    FI__REQUIRE(call, size >= -1, "\"%s\" is below -1", name);
    return FI__MIN(size, FI__MAX_ELEMENTS);
}

static void fi__read_key_masks(fi__graph *g, const fi__onnx_call *call, fi__sdpa *a) {
    fi__value past = call->in[FI__PAST_KEYS];
    FI__REQUIRE(call, !past == !call->in[FI__PAST_VALUES] && !(past && call->in[FI__KEY_COUNTS]),
                "past keys and values go together, and without \"nonpad_kv_seqlen\"");
    if (past) a->start.common = fi__dim(past, 2);
    if (call->in[FI__KEY_COUNTS]) {
        a->key_counts = fi__batch_positions(g, call, FI__KEY_COUNTS, 4);
        a->start.by_row = fi__minus_size(g, a->key_counts, fi__dim(a->queries, 2));
    }
    a->left = fi__window_size(call, "left_window_size");
    a->right = fi__window_size(call, "right_window_size");
    if (fi__int_attribute(call, "is_causal", 0)) a->right = 0;
    if (call->in[FI__GIVEN_MASK]) a->mask = fi__given_mask(g, call, a);
    a->zeroes_blind_rows = a->mask || a->key_counts || a->left >= 0;
}

static fi__value fi__import_attention(fi__graph *g, const fi__onnx_call *call) {
    fi__value q = fi__input_by_heads(g, call, FI__QUERIES, "q_num_heads");
    fi__value k = call->out[1] = fi__kv_cache(g, call, FI__KEYS, FI__PAST_KEYS);
    fi__value v = call->out[2] = fi__kv_cache(g, call, FI__VALUES, FI__PAST_VALUES);
    fi__sdpa a = fi__plain_sdpa(call, q, k, v);
    fi__read_key_masks(g, call, &a);
    a.scale = fi__float_attribute(call, "scale", a.scale);
    a.cap = fi__float_attribute(call, "softcap", 0);
    /* "softmax_precision" is the least that will do, so only float64 changes anything. */
    a.needs_float64 = fi__int_attribute(call, "softmax_precision", 0) == FI_F64;
    fi__sdpa_results results = fi__lower_sdpa(g, &a);
    call->out[3] =
        fi__cast(g, results.stages[fi__int_attribute(call, "qk_matmul_output_mode", 0)], q->type);
    return fi__rank(call->in[0]) == 3 ? fi__merge_heads(g, results.y) : results.y;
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

    fi__kv_write write = {axis, fi__common_start(fi__fixed(0)), room, FI__KEPT_TAIL};
    fi__value starts = call->in[2] ? fi__batch_positions(g, call, 2, rank) : NULL;
    if (starts && !fi__is_empty(update)) {
        if (fi__attribute_is(call, "mode", "circular")) {
            write.tail = FI__RING_TAIL, length = fi__fixed(1);
            /* Only the start must lie in a ring. A negative one stays so, and fails. */
            starts = fi__binary(g, FI__MIN, starts, fi__with_size(g, FI__REM, starts, room));
        }
        write.start.by_row = fi__checked_starts(g, starts, length, room);
    }
    return fi__append_to_cache(g, cache, update, &write);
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
    return fi__cast(g, fi__swish(g, fi__widened(g, y), 1), x->type);
}

static const fi__operator fi__transformer_rows[] = {
    {"Attention", fi__import_attention, 0, 23, 3, 7, 4, 0,
     "is_causal=0|1 q_num_heads:int kv_num_heads:int scale:float softcap:float "
     "softmax_precision=0|1|10|11|16 qk_matmul_output_mode=0|1|2|3 left_window_size:int "
     "right_window_size:int"},
    {"TensorScatter", fi__import_tensor_scatter, 0, 24, 2, 3, 1, 0,
     "axis:int mode=linear|circular"},
    {"CausalConvWithState", fi__import_causal_conv, 0, 27, 2, 4, 2, 0,
     "activation=none|silu|swish"},
};
FI__DEFINE_FAMILY(fi__transformer_operators, fi__transformer_rows)

static const fi__operator fi__contrib_causal_conv_rows[] = {
    {"CausalConvWithState", fi__import_causal_conv, 0, 1, 2, 4, 2, 0,
     "activation=none|silu|swish ndim=1 dilation=1 channels_last=0 state_window=0"},
};
FI__DEFINE_FAMILY(fi__contrib_causal_conv_operators, fi__contrib_causal_conv_rows)
