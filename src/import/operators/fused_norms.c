/* ONNX Runtime's norms, each fused with the sum before it or the activation after. */
#include "import/operators/activations.h"
#include "import/operators/normalization.h"

/* ---- LayerNorm and RMSNorm ---- */

/* Over the last axis of `x`, with the input `scale`, and if it centres the next as its bias. */
static fi__normalized fi__normalize_rows(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                         int scale, bool centres) {
    fi__size width = fi__last_dim(call, x);
    fi__norm_rule norm = {1u << (fi__rank(x) - 1), fi__float_attribute(call, "epsilon", 1e-12f),
                          centres, fi__vector_input(call, scale, width),
                          centres ? fi__vector_input(call, scale + 1, width) : NULL};
    fi__normalized n = fi__normalize(g, fi__widened(g, x), &norm);
    n.y = fi__cast(g, n.y, x->type);
    return n;
}

/* `x` plus `skip`, which comes from an input and may broadcast. */
static fi__value fi__add_skip(fi__graph *g, const fi__onnx_call *call, int input, fi__value x,
                              fi__value skip) {
    fi__value sum = fi__add(g, x, skip);
    FI__REQUIRE(call, fi__guard_same_shape(&sum->shape, &x->shape),
                "input \"%s\" is %s, which is larger than the %s that it is added to",
                call->node->inputs[input], fi__dims_text(call, call->in[input]),
                fi__dims_text(call, x));
    return sum;
}

/* The variant is true if it centres. The bias goes on first, as the epilogue of a product. */
static fi__value fi__import_skip_layer_norm(fi__graph *g, const fi__onnx_call *call) {
    bool centres = call->variant != 0;
    fi__value x = call->in[0], bias = fi__vector_input(call, 3 + centres, fi__last_dim(call, x));
    fi__value sum = fi__add_skip(g, call, 1, bias ? fi__add(g, x, bias) : x, call->in[1]);
    fi__normalized n = fi__normalize_rows(g, call, sum, 2, centres);
    call->out[1] =
        centres ? fi__cast(g, n.mean, FI_F32) : fi__full(g, FI_F32, &n.inverse->shape, 0);
    call->out[2] = fi__cast(g, n.inverse, FI_F32);
    call->out[3] = sum;
    return n.y;
}

/* Over each run of a row that is as long as the scale. */
static fi__value fi__import_gated_rms_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], gate = call->in[2];
    fi__size row = fi__last_dim(call, x), width = fi__count(call->in[1]);
    FI__REQUIRE(call, fi__guard_above(width, 0) && fi__guard_multiple(row, width),
                "a scale of %s does not divide rows of %lld", fi__dims_text(call, call->in[1]),
                (long long)row.value);
    fi__require_sizes(call, 2, gate, fi__rank(x), x->shape.dims);
    fi__size runs[] = {fi__size_div(fi__count(x), width), width};
    fi__norm_rule norm = {1u << 1, fi__float_attribute(call, "epsilon", 1e-5f), false,
                          fi__vector_input(call, 1, width), NULL};
    fi__value y = fi__normalize(g, fi__widened(g, fi__reshape_to(g, x, 2, runs)), &norm).y;
    y = fi__mul(g, y, fi__swish(g, fi__widened(g, fi__reshape_to(g, gate, 2, runs)), 1));
    return fi__reshape(g, fi__cast(g, y, x->type), &x->shape);
}

/* ---- BERT's embeddings ---- */

enum {
    FI__WORD_IDS,
    FI__SEGMENT_IDS,
    FI__WORD_TABLE,
    FI__POSITION_TABLE,
    FI__SEGMENT_TABLE,
    FI__EMBEDDING_SCALE,
    FI__TOKEN_MASK = 7,
    FI__POSITION_IDS
};

/* An input of [batch, position]. Positions alone may be common to the batch. */
static fi__value fi__token_input(fi__graph *g, const fi__onnx_call *call, int input) {
    fi__value x = fi__integer_input(g, call, input), words = call->in[FI__WORD_IDS];
    bool is_common = input == FI__POSITION_IDS && fi__rank(x) == 2 && fi__is_unit(x, 0);
    fi__size dims[] = {is_common ? fi__fixed(1) : fi__dim(words, 0), fi__dim(words, 1)};
    fi__require_sizes(call, input, x, 2, dims);
    return x;
}

/* The rows of the input `table` for the input `ids`, or without that its first rows in order. */
static fi__value fi__embed_tokens(fi__graph *g, const fi__onnx_call *call, int table, int ids) {
    fi__value rows = call->in[table];
    fi__size width = fi__last_dim(call, call->in[FI__WORD_TABLE]);
    fi__size dims[] = {fi__dim(rows, 0), width}, tokens = fi__dim(call->in[FI__WORD_IDS], 1);
    fi__require_sizes(call, table, rows, 2, dims);
    rows = fi__with_rank(g, rows, 3);
    if (call->in[ids]) {
        fi__value at = fi__unsigned_index(g, fi__token_input(g, call, ids));
        return fi__gather(g, rows, fi__with_unit_axis(g, at, 2), 1);
    }
    FI__REQUIRE(call, fi__guard_at_most(tokens, dims[0]),
                "input \"%s\" has %lld rows, too few for %lld tokens", call->node->inputs[table],
                (long long)dims[0].value, (long long)tokens.value);
    return fi__slice(g, rows, 1, fi__fixed(0), tokens, 1);
}

/* How many tokens of each row the mask keeps, or with no mask zeros. */
static fi__value fi__kept_token_counts(fi__graph *g, const fi__onnx_call *call) {
    fi__shape batch = fi__make_shape(g->job, 1, call->in[FI__WORD_IDS]->shape.dims);
    if (!call->in[FI__TOKEN_MASK]) return fi__full(g, FI_I32, &batch, 0);
    fi__value is_kept = fi__is_equal(g, fi__token_input(g, call, FI__TOKEN_MASK), 1);
    return fi__reshape(g, fi__sum_over(g, fi__cast(g, is_kept, FI_I32), 1u << 1), &batch);
}

static fi__value fi__import_embed_layer_norm(fi__graph *g, const fi__onnx_call *call) {
    const fi__value *in = call->in;
    FI__REQUIRE(call, in[FI__WORD_TABLE] && in[FI__POSITION_TABLE] && in[FI__EMBEDDING_SCALE],
                "it needs embeddings of words and of positions, and a scale");
    FI__REQUIRE(call, !in[FI__SEGMENT_IDS] == !in[FI__SEGMENT_TABLE],
                "segment ids and their embeddings go together");
    FI__REQUIRE(call, fi__rank(in[FI__WORD_IDS]) == 2, "input \"%s\" is %s, not a matrix",
                call->node->inputs[FI__WORD_IDS], fi__dims_text(call, in[FI__WORD_IDS]));
    fi__value sum = fi__embed_tokens(g, call, FI__WORD_TABLE, FI__WORD_IDS);
    sum = fi__add(g, sum, fi__embed_tokens(g, call, FI__POSITION_TABLE, FI__POSITION_IDS));
    if (in[FI__SEGMENT_IDS])
        sum = fi__add(g, sum, fi__embed_tokens(g, call, FI__SEGMENT_TABLE, FI__SEGMENT_IDS));
    call->out[1] = fi__kept_token_counts(g, call);
    call->out[2] = sum;
    return fi__normalize_rows(g, call, sum, FI__EMBEDDING_SCALE, true).y;
}

/* ---- GroupNorm ---- */

static int fi__channel_axis(const fi__onnx_call *call) {
    fi__require_floats(call, call->in[0], fi__rank(call->in[0]) == 4, "images of floats");
    return fi__int_attribute(call, "channels_last", 1) ? 3 : 1;
}

/* With its channels on axis 1 throughout, as in the model that was optimised. */
static fi__value fi__activated_group_norm(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    fi__value y =
        fi__group_norm(g, call, fi__widened(g, x), fi__int_attribute(call, "groups", 1), false);
    if (fi__int_attribute(call, "activation", 0)) y = fi__swish(g, y, 1);
    return fi__move_axis(g, fi__cast(g, y, x->type), 1, fi__channel_axis(call));
}

static fi__value fi__import_contrib_group_norm(fi__graph *g, const fi__onnx_call *call) {
    return fi__activated_group_norm(g, call,
                                    fi__move_axis(g, call->in[0], fi__channel_axis(call), 1));
}

static fi__value fi__import_skip_group_norm(fi__graph *g, const fi__onnx_call *call) {
    int axis = fi__channel_axis(call);
    fi__value x = fi__move_axis(g, call->in[0], axis, 1), skip = call->in[3];
    fi__value bias = fi__vector_input(call, 4, fi__dim(x, 1));
    if (bias) x = fi__add(g, x, fi__along(g, bias, 1, 4));
    if (fi__rank(skip) == 4) {
        skip = fi__move_axis(g, skip, axis, 1);
    } else {
        fi__require_sizes(call, 3, skip, 2, x->shape.dims);
        skip = fi__with_unit_axis(g, fi__with_unit_axis(g, skip, 2), 3);
    }
    fi__value sum = fi__add_skip(g, call, 3, x, skip);
    call->out[1] = fi__move_axis(g, sum, 1, axis);
    return fi__activated_group_norm(g, call, sum);
}

#define FI__GROUP_NORM_ATTRIBUTES "!groups:size !activation=0|1 channels_last=0|1 epsilon:float"

static const fi__operator fi__fused_norm_rows[] = {
    {"SkipLayerNormalization", fi__import_skip_layer_norm, true, 1, 3, 5, 4, 0, "epsilon:float"},
    {"SkipSimplifiedLayerNormalization", fi__import_skip_layer_norm, false, 1, 3, 4, 4, 0,
     "epsilon:float"},
    {"GatedRMSNorm", fi__import_gated_rms_norm, 0, 1, 3, 3, 1, 0, "epsilon:float"},
    {"EmbedLayerNormalization", fi__import_embed_layer_norm, 0, 1, 1, 9, 3, 0,
     "epsilon:float mask_index_type=0|1"},
    {"GroupNorm", fi__import_contrib_group_norm, 0, 1, 3, 3, 1, 0, FI__GROUP_NORM_ATTRIBUTES},
    {"SkipGroupNorm", fi__import_skip_group_norm, 0, 1, 4, 5, 2, 0, FI__GROUP_NORM_ATTRIBUTES},
};
FI__DEFINE_FAMILY(fi__fused_norm_operators, fi__fused_norm_rows)
