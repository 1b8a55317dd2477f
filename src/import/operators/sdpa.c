/* Attention is written out as products and a softmax, in the form that passes/attention.c fuses
   into one kernel. */
#include "import/operators/sdpa.h"

#include "import/importer.h"
#include "import/operators/transformers.h"

#include <math.h>

/* ---- Operands ---- */

fi__sdpa fi__plain_sdpa(const fi__onnx_call *call, fi__value queries, fi__value keys,
                        fi__value values) {
    fi__size heads = fi__dim(queries, 1), key_heads = fi__dim(keys, 1);
    fi__size dims[] = {fi__dim(queries, 0), key_heads, fi__dim(keys, 2), fi__dim(queries, 3)};
    /* An operator may pack its keys with the queries, or its values with the keys. */
    int key_input = call->in[FI__KEYS] ? FI__KEYS : FI__QUERIES;
    fi__require_sizes(call, key_input, keys, 4, dims);
    dims[3] = fi__dim(values, 3);
    fi__require_sizes(call, call->in[FI__VALUES] ? FI__VALUES : key_input, values, 4, dims);
    FI__REQUIRE(call, fi__guard_above(key_heads, 0) && fi__guard_multiple(heads, key_heads),
                "%lld heads of queries cannot share %lld of keys", (long long)heads.value,
                (long long)key_heads.value);
    int64_t width = fi__pin(fi__dim(queries, 3));
    fi__sdpa a = FI__ZERO;
    a.queries = queries, a.keys = keys, a.values = values;
    a.scale = 1 / sqrt((double)FI__MAX(width, 1));
    a.left = a.right = FI__ANY_DISTANCE;
    a.is_step = call->importer->script->runs_in_steps;
    return a;
}

fi__sdpa fi__contrib_sdpa(const fi__onnx_call *call, fi__value queries, fi__value keys,
                          fi__value values, int bias) {
    fi__sdpa a = fi__plain_sdpa(call, queries, keys, values);
    double scale = fi__float_attribute(call, "scale", 0);
    if (scale != 0) a.scale = scale;
    a.mask = call->in[bias];
    if (!a.mask) return a;
    FI__REQUIRE(call, fi__is_float(a.mask->type) && fi__rank(a.mask) == 4,
                "input \"%s\" is %s of %s, not a bias of floats with four axes",
                call->node->inputs[bias], fi_type_name(a.mask->type), fi__dims_text(call, a.mask));
    fi__require_mask_fits(call, &a, a.mask);
    return a;
}

fi__shape fi__scores_shape(fi__job *job, const fi__sdpa *a) {
    fi__size dims[] = {fi__dim(a->queries, 0), fi__dim(a->queries, 1), fi__dim(a->queries, 2),
                       fi__dim(a->keys, 2)};
    return fi__make_shape(job, 4, dims);
}

void fi__require_mask_fits(const fi__onnx_call *call, const fi__sdpa *a, fi__value mask) {
    fi__shape scores = fi__scores_shape(call->job, a);
    fi__shape joint = fi__broadcast_shapes(call->job, &mask->shape, &scores);
    FI__REQUIRE(call, fi__guard_same_shape(&joint, &scores),
                "a mask of %s does not fit scores of %s", fi__dims_text(call, mask),
                fi__shape_text(call->job, &scores));
}

/* ---- Which keys the queries see: the causal mask, the sliding window and the padding ---- */

/* For queries and keys at positions below `size`: a view of a band of ones, which slides by one
   from row to row. */
static fi__value fi__sliding_band(fi__graph *g, const fi__sdpa *a, fi_type type, int64_t size) {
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
static fi__value fi__keys_in_window(fi__graph *g, const fi__sdpa *a) {
    const int64_t largest_table = 2048;
    fi__size queries = fi__dim(a->queries, 2), keys = fi__dim(a->keys, 2), past = a->start.common;
    int64_t query_end = fi__most(fi__size_add(past, queries));
    bool hides_left = a->left >= 0 && a->left < query_end - 1;
    bool hides_right = a->right >= 0 && a->right < fi__most(fi__size_sub(keys, past)) - 1;
    if (!hides_left && !hides_right) return NULL;
    int64_t size = 64;
    while (size < FI__MAX(query_end, fi__most(keys))) size *= 2;
    /* The cast writes a small one out in full, since the kernel reads aligned rows faster. */
    fi__value all = fi__sliding_band(g, a, size <= largest_table ? FI_U8 : FI_BOOL, size);
    all = fi__cast(g, all, FI_BOOL);
    return fi__slice(g, fi__slice(g, all, 0, past, queries, 1), 1, fi__fixed(0), keys, 1);
}

static fi__value fi__key_positions(fi__graph *g, const fi__sdpa *a) {
    return fi__iota_along(g, FI_I64, fi__dim(a->keys, 2), 3, 4);
}

static fi__value fi__counted_keys(fi__graph *g, const fi__sdpa *a) {
    return fi__binary(g, FI__LESS, fi__key_positions(g, a), a->key_counts);
}

/* The same as comparisons of positions, from which the kernel learns which keys not to read. */
static fi__value fi__compared_keys_in_window(fi__graph *g, const fi__sdpa *a) {
    fi__size queries = fi__dim(a->queries, 2), keys = fi__dim(a->keys, 2);
    fi__value key = fi__key_positions(g, a), query = fi__step_positions(g, a->start, queries, 2, 4);
    fi__value visible = a->key_counts ? fi__counted_keys(g, a) : fi__scalar(g, FI_BOOL, 1);
    fi__size ahead = a->key_counts ? queries : fi__size_sub(keys, a->start.common);
    if (a->right >= 0 && a->right < fi__most(ahead) - 1) {
        fi__value last = fi__plus(g, query, (double)a->right);
        visible = fi__binary(g, FI__AND, visible, fi__binary(g, FI__LESS_EQUAL, key, last));
    }
    if (a->left < 0) return visible;
    /* A query that is padding keeps the window of the last key, so that it sees something. */
    if (a->key_counts) query = fi__binary(g, FI__MIN, query, fi__plus(g, a->key_counts, -1));
    fi__value first = fi__plus(g, query, (double)-a->left);
    return fi__binary(g, FI__AND, visible, fi__binary(g, FI__LESS_EQUAL, first, key));
}

/* A weight of 0 would not keep out a NaN in a cache's unused room. Fusion drops this again. */
static fi__value fi__counted_values(fi__graph *g, const fi__sdpa *a, fi__value values) {
    if (!a->key_counts) return values;
    fi__size dims[] = {fi__dim(a->key_counts, 0), fi__fixed(1), fi__dim(values, 2), fi__fixed(1)};
    return fi__zero_unless(g, fi__reshape_to(g, fi__counted_keys(g, a), 4, dims), values);
}

static fi__value fi__where_visible(fi__graph *g, fi__value mask, fi__value x) {
    return fi__where(g, mask, x, fi__scalar(g, x->type, -INFINITY));
}

enum { FI__SHORT_TRIANGLE = 128 }; /* queries, whose causal mask hides no whole tile */

/* The kernel takes one mask and one bias. Joining two masks could make a far larger one, so the
   second goes in as a bias. */
static fi__value fi__mask_scores(fi__graph *g, const fi__sdpa *a, fi__value scores) {
    bool is_long_triangle = a->left < 0 && a->right >= 0 && !a->start.by_row &&
                            fi__least(fi__dim(a->queries, 2)) > FI__SHORT_TRIANGLE;
    bool skips_keys = a->key_counts || (a->is_step && a->left >= 0) || is_long_triangle;
    fi__value window = skips_keys ? fi__compared_keys_in_window(g, a) : fi__keys_in_window(g, a);
    fi__value mask = a->mask;
    if (mask && mask->type == FI_BOOL) {
        if (!window) return fi__where_visible(g, mask, scores);
        mask = fi__where_visible(g, mask, fi__scalar(g, scores->type, 0));
    }
    if (mask) scores = fi__add(g, scores, fi__cast(g, mask, scores->type));
    return window ? fi__where_visible(g, window, scores) : scores;
}

/* ---- From scores to the result ---- */

static fi__value fi__with_sinks(fi__graph *g, const fi__sdpa *a, fi__value scores) {
    fi__shape column = scores->shape;
    column.dims[3] = fi__fixed(1);
    fi__value pieces[] = {scores, fi__broadcast(g, fi__cast(g, a->sinks, scores->type), &column)};
    return fi__concat(g, pieces, 2, 3);
}

static fi__value fi__attention_weights(fi__graph *g, const fi__sdpa *a, fi__value scores) {
    if (a->needs_float64) scores = fi__cast(g, scores, FI_F64);
    if (a->sinks) scores = fi__with_sinks(g, a, scores);
    fi__value odds = fi__exp(g, fi__sub(g, scores, fi__reduce(g, FI__MAX, scores, 1u << 3)));
    fi__value weights = fi__div(g, odds, fi__sum_over(g, odds, 1u << 3));
    if (a->sinks) weights = fi__slice(g, weights, 3, fi__fixed(0), fi__dim(a->keys, 2), 1);
    return a->zeroes_blind_rows ? fi__masked_fill(g, weights, fi__is_nan(g, weights), 0) : weights;
}

static fi__value fi__soft_capped(fi__graph *g, fi__value scores, double cap) {
    return cap > 0 ? fi__times(g, fi__unary(g, FI__TANH, fi__over(g, scores, cap)), cap) : scores;
}

fi__sdpa_results fi__lower_sdpa(fi__graph *g, const fi__sdpa *a) {
    fi_type type = a->queries->type;
    fi__value keys = fi__swap_last_axes(g, fi__widened(g, a->keys));
    fi__value scaled =
        fi__times(g, fi__grouped_product(g, fi__widened(g, a->queries), keys), a->scale);
    fi__value capped = fi__soft_capped(g, scaled, a->cap), masked = fi__mask_scores(g, a, capped);
    fi__value weights = fi__cast(g, fi__attention_weights(g, a, masked), type);
    fi__value values = fi__counted_values(g, a, fi__cast(g, a->values, type));
    fi__sdpa_results results = {fi__grouped_product(g, weights, values),
                                {scaled, capped, masked, weights}};
    return results;
}
