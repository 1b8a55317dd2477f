#include "reference/node.h"

#include <math.h>

/* One query of one head. */
typedef struct fi__attending {
    fi__value node;
    const void *const *in;
    int64_t head, query;
} fi__attending;

/* From the head's matrix of an input. Sizes of 1 broadcast. */
static fi__number fi__attended(const fi__attending *at, int input, int64_t row, int64_t column) {
    fi__value x = at->node->inputs[input];
    int64_t matrix = at->head / at->node->as.attention.sharing[input].value % fi__actual_dim(x, 0);
    if (input && input == at->node->as.attention.split)
        row = column - row > at->node->as.attention.diagonal.value;
    int64_t line = matrix * fi__actual_dim(x, 1) + row % fi__actual_dim(x, 1);
    return fi__read_number(x->type, at->in[input],
                           line * fi__actual_dim(x, 2) + column % fi__actual_dim(x, 2));
}

static bool fi__is_in_range(const fi__attending *at, int64_t key) {
    const fi__attention_rule *rule = &at->node->as.attention;
    return (!rule->begins || key >= -fi__attended(at, rule->begins, at->query, 0).integer) &&
           (!rule->ends || key < fi__attended(at, rule->ends, at->query, 0).integer);
}

static float fi__unbiased_score(const fi__attending *at, int64_t key) {
    const fi__attention_rule *rule = &at->node->as.attention;
    double product = 0;
    for (int64_t i = 0; i < fi__actual_dim(at->node->inputs[FI__KEYS], 2); i++)
        product += fi__attended(at, FI__QUERIES, at->query, i).real *
                   fi__attended(at, FI__KEYS, key, i).real;
    product = fi__clamped_score(&rule->clamps[FI__PRODUCT_CLAMP], product * rule->scale);
    return (float)(rule->cap > 0 ? rule->cap * tanh(product / rule->cap) : product);
}

/* In float32, since a mask counts on swallowing the product, and two masks on overflowing. */
static float fi__attention_score(const fi__attending *at, int64_t key) {
    const fi__attention_rule *rule = &at->node->as.attention;
    bool adds_mask = fi__adds_mask(at->node);
    bool fills = rule->mask && !adds_mask &&
                 (fi__attended(at, rule->mask, at->query, key).integer != 0) == rule->fills_where;
    if (fills && rule->fills_last) return (float)rule->fill;
    float score = fills ? (float)rule->fill : fi__unbiased_score(at, key);
    if (rule->bias) score += (float)fi__attended(at, rule->bias, at->query, key).real;
    score = (float)fi__clamped_score(&rule->clamps[FI__BIAS_CLAMP], score);
    if (adds_mask) score += (float)fi__attended(at, rule->mask, at->query, key).real;
    return (float)fi__clamped_score(&rule->clamps[FI__MASK_CLAMP], score);
}

/* Fills in the softmax, and returns whether the row is to be all zeros. */
static bool fi__weigh_keys(const fi__attending *at, double *weights, int64_t keys) {
    const fi__attention_rule *rule = &at->node->as.attention;
    double sink = rule->sinks ? fi__attended(at, rule->sinks, at->query, 0).real : -INFINITY;
    double peak = sink;
    for (int64_t key = 0; key < keys; key++) {
        weights[key] = fi__is_in_range(at, key) ? fi__attention_score(at, key) : -INFINITY;
        peak = fmax(peak, weights[key]);
    }
    double sum = exp(sink - peak);
    for (int64_t key = 0; key < keys; key++) sum += weights[key] = exp(weights[key] - peak);
    const fi__score_clamp clamp = {0, rule->highest_weight};
    for (int64_t key = 0; key < keys; key++)
        weights[key] = fi__clamped_score(&clamp, weights[key] / sum);
    return rule->zeroes_nan_rows && isnan(sum);
}

static double fi__weighted_value(const fi__attending *at, const double *weights, int64_t keys,
                                 int64_t column) {
    double total = 0;
    for (int64_t key = 0; key < keys; key++)
        total += weights[key] *
                 (fi__is_in_range(at, key) ? fi__attended(at, FI__VALUES, key, column).real : 0);
    return total;
}

void fi__reference_attention(fi__job *job, fi__value node, const void *const *in, void *out) {
    const fi__attention_rule *rule = &node->as.attention;
    int64_t queries = fi__actual_dim(node->inputs[FI__QUERIES], 1);
    int64_t keys = fi__actual_dim(node->inputs[FI__VALUES], 1);
    int64_t merged = rule->is_weights ? 1 : rule->merged_heads.value;
    int64_t width = rule->is_weights ? keys : fi__actual_dim(node->inputs[FI__VALUES], 2);
    double *weights = FI__NEW(job, double, keys);
    for (int64_t row = 0, rows = fi__actual_count(node) / width; row < rows; row++) {
        fi__attending at = {node, in, row / merged / queries * merged + row % merged,
                            row / merged % queries};
        bool is_zero = fi__weigh_keys(&at, weights, keys);
        for (int64_t i = 0; i < width; i++) {
            fi__number result = {0};
            if (!is_zero)
                result.real =
                    rule->is_weights ? weights[i] : fi__weighted_value(&at, weights, keys, i);
            fi__write_number(node->type, out, row * width + i, result);
        }
    }
}
