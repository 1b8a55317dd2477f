#include "tactics/attention.h"

#include "tactics/tile.h"

#include <math.h>

/* ---- Finding the inputs ---- */

/* Of a memref of `x` itself. Axes of size 1 get no stride, and so broadcast. */
static fi__matrices fi__plain_matrices(fi__value x, const fi__memref *memref) {
    fi__matrices matrices = {*memref, fi__dim(x, 0), fi__fixed(1)};
    for (int axis = 0; axis < 3; axis++)
        matrices.memref.strides[axis + 1] =
            fi__is_unit(x, axis) ? fi__fixed(0) : memref->strides[axis];
    matrices.memref.strides[0] = matrices.memref.strides[1];
    return matrices;
}

static bool fi__find_split(fi__lowering *l, fi__value x, fi__size inner, fi__matrices *found) {
    if (!fi__surely_multiple(fi__dim(x, 0), inner)) return false;
    fi__size dims[] = {fi__size_div(fi__dim(x, 0), inner), inner, fi__dim(x, 1), fi__dim(x, 2)};
    fi__value split = fi__reshape_to(l->g, x, 4, dims);
    if (!fi__find_alias(&l->memrefs, split, &found->memref)) return false;
    found->outer = dims[0];
    found->inner = inner;
    for (int axis = 0; axis < 4; axis++)
        if (fi__is_unit(split, axis)) found->memref.strides[axis] = fi__fixed(0);
    return true;
}

/* With `factor` as the inner axis, or else as the outer. */
static bool fi__find_split_by(fi__lowering *l, fi__value x, int64_t factor, fi__matrices *found) {
    return factor > 1 && (fi__find_split(l, x, fi__fixed(factor), found) ||
                          fi__find_split(l, x, fi__size_over(fi__dim(x, 0), factor), found));
}

/* Heads that were split from a wider row take two strides. They are usually those to be merged. */
static bool fi__find_matrices(fi__lowering *l, fi__value x, fi__size likely, fi__matrices *found) {
    fi__memref memref;
    if (fi__find_alias(&l->memrefs, x, &memref)) {
        *found = fi__plain_matrices(x, &memref);
        return true;
    }
    if (fi__find_split(l, x, likely, found)) return true;
    int64_t known = fi__known_divisor(fi__dim(x, 0));
    for (int64_t factor = 1; factor * factor <= known; factor++)
        if (known % factor == 0 && (fi__find_split_by(l, x, factor, found) ||
                                    fi__find_split_by(l, x, known / factor, found)))
            return true;
    return false;
}

static bool fi__has_aligned_rows(const fi__memref *memref) {
    for (int axis = 0; axis < 3; axis++)
        if (!fi__is_vector_aligned(memref->strides[axis], memref->type)) return false;
    return fi__surely_is(memref->strides[3], 1) &&
           fi__is_vector_aligned(memref->offset, memref->type);
}

/* The same at one size. Takes a vector's elements, the offset and the four strides. */
static int64_t fi__rows_are_aligned(const int64_t *arguments) {
    const int64_t *strides = arguments + 2;
    return strides[3] == 1 &&
           (arguments[1] | strides[0] | strides[1] | strides[2]) % arguments[0] == 0;
}

static int64_t fi__vector_elements(fi_type type) {
    return FI__VECTOR_BYTES / (int64_t)fi_type_size(type);
}

static fi__matrices fi__copied_matrices(fi__lowering *l, fi__value attention, int input,
                                        fi_type type) {
    fi__value x = attention->inputs[input];
    int64_t least = fi__is_decoding(attention) ? FI__DECODING_ALIGNMENT : 1;
    fi__size width = fi__size_round_up(fi__dim(x, 2), FI__MAX(fi__vector_elements(type), least));
    fi__memref copy = fi__materialize(l, fi__pad_to(l->g, x, 2, width), type, 2);
    return fi__plain_matrices(x, &copy);
}

/* Offsets within a tile have 32 bits. */
static bool fi__is_short_stride(fi__size stride) {
    return fi__least(stride) >= 0 && fi__most(stride) < 1 << 22;
}

static bool fi__serves_as_operand(fi__value attention, fi__value x, const fi__memref *memref,
                                  fi_type type) {
    bool suits = fi__is_decoding(attention)
                     ? fi__surely_multiple(fi__dim(x, 2), fi__fixed(FI__DECODING_ALIGNMENT))
                     : memref->type == type;
    return suits && fi__has_aligned_rows(memref) && fi__is_short_stride(memref->strides[2]);
}

/* Rows of a weight can be padded to whole vectors once and for all. */
static bool fi__serves_as_mask(fi__value attention, fi__value x, const fi__memref *memref) {
    const int64_t fewest_keys = 128;
    return !x->is_weight || fi__is_decoding(attention) || !fi__is_fixed(fi__count(x)) ||
           fi__most(fi__dim(x, 2)) < fewest_keys || fi__has_aligned_rows(memref);
}

static fi__matrices fi__attention_input(fi__lowering *l, fi__value attention, int input) {
    fi__value x = attention->inputs[input];
    fi_type type = input <= FI__VALUES ? fi__matrix_type(l, attention) : x->type;
    fi__matrices found, absent = FI__ZERO;
    bool serves = fi__find_matrices(l, x, attention->as.attention.merged_heads, &found) &&
                  (input > FI__VALUES ? fi__serves_as_mask(attention, x, &found.memref)
                                      : fi__serves_as_operand(attention, x, &found.memref, type));
    absent.memref.type = type;
    absent.memref.strides[2] = fi__fixed(!fi__is_unit(x, 1));
    return serves ? found : absent;
}

fi__attention_problem fi__attention_problem_of(fi__lowering *l, fi__value attention) {
    fi__value queries = attention->inputs[FI__QUERIES], values = attention->inputs[FI__VALUES];
    fi__attention_problem p = FI__ZERO;
    p.node = attention;
    p.rule = &attention->as.attention;
    p.type = fi__matrix_type(l, attention);
    p.output = fi__destination(l, attention);
    p.is_exact = p.type == FI_F32 && fi__precision_of(l->schedule, attention) == FI_PRECISION_EXACT;
    p.heads = fi__dim(queries, 0), p.queries = fi__dim(queries, 1), p.keys = fi__dim(values, 1);
    p.width = fi__pin(fi__dim(queries, 2)), p.value_width = fi__pin(fi__dim(values, 2));
    for (int i = 0; i < attention->input_count; i++)
        p.inputs[i] = fi__attention_input(l, attention, i);
    fi__value bias = attention->inputs[p.rule->bias];
    p.computes_bias = !p.inputs[p.rule->bias].memref.buffer && !fi__view_base(bias)->is_stored &&
                      fi__parts_of_bias(l->schedule, attention).maps.count;
    return p;
}

const fi__origin *fi__provide_attention_inputs(fi__lowering *l, fi__attention_problem *p) {
    const fi__origin *origin = p->node->origin;
    for (int i = 0; i < p->node->input_count; i++) {
        fi__matrices *x = &p->inputs[i];
        if (p->computes_bias && i == p->rule->bias) continue;
        if (!x->memref.buffer) *x = fi__copied_matrices(l, p->node, i, x->memref.type);
        origin = fi__join_origins(l->job, origin, x->memref.views);
        origin = fi__join_origins(l->job, origin, x->memref.buffer->origin);
    }
    /* Keys that no query sees are never loaded. */
    int64_t keys = fi__actual(p->keys);
    int64_t seen = fi__actual(p->queries) + fi__actual(p->rule->diagonal);
    for (int i = FI__KEYS; p->rule->ends_at_diagonal && i <= FI__VALUES; i++)
        p->inputs[i].memref.reach = p->inputs[i].memref.reach / keys * FI__MIN(seen, keys);
    return origin;
}

/* ---- Passing them ---- */

/* A head's offset is a sum of three quotients, each times a step: one for the inner axis, one for
   the outer, and one that returns to the first matrix. */
static void fi__pass_matrices(fi__kernel_desc *d, const char *name, const fi__matrices *x,
                              fi__size sharing) {
    static const char *const names[][2] = {
        {"_by0", "_step0"}, {"_by1", "_step1"}, {"_by2", "_step2"}};
    fi__size outer = x->memref.strides[0], inner = x->memref.strides[1];
    fi__size periods[] = {fi__fixed(1), x->inner, fi__size_mul(x->inner, x->outer)};
    fi__size steps[] = {inner, fi__size_sub(outer, fi__size_mul(x->inner, inner)),
                        fi__size_times(fi__size_mul(x->outer, outer), -1)};
    d->prefix = name;
    for (int i = 0; i < FI__COUNT(steps); i++) {
        fi__pass_divisor(d, names[i][0], fi__size_mul(sharing, periods[i]));
        fi__pass_long(d, names[i][1], fi__in_bytes(steps[i], x->memref.type));
    }
    fi__pass_long(d, "_stride", fi__in_bytes(x->memref.strides[2], x->memref.type));
    d->prefix = NULL;
}

static void fi__pass_attention_input(fi__kernel_desc *d, const char *name,
                                     const fi__attention_problem *p, int input) {
    const fi__matrices *x = &p->inputs[input];
    fi__pass_pointer(d, name, &x->memref);
    fi__pass_matrices(d, name, x, p->rule->sharing[input]);
}

/* The queries, input 0, stand in for one that is absent. */
static void fi__pass_mask(fi__kernel_desc *d, const char *name, const fi__attention_problem *p,
                          int input) {
    const fi__memref *memref = &p->inputs[input].memref;
    fi__size layout[6] = {fi__fixed(fi__vector_elements(memref->type)), memref->offset};
    memcpy(layout + 2, memref->strides, 4 * sizeof *layout);
    fi__pass_attention_input(d, name, p, input);
    d->prefix = name;
    fi__pass_long(d, "_key_stride", fi__in_bytes(memref->strides[3], memref->type));
    fi__pass_int(d, "_is_aligned", fi__size_call(fi__rows_are_aligned, layout, FI__COUNT(layout)));
    d->prefix = NULL;
}

static void fi__pass_attention_output(fi__kernel_desc *d, const fi__attention_problem *p) {
    fi__size merged = p->rule->merged_heads;
    fi__matrices output = {*p->output, fi__size_div(p->heads, merged), merged};
    output.memref.strides[1] = fi__fixed(p->value_width);
    output.memref.strides[2] = fi__size_times(merged, p->value_width);
    output.memref.strides[0] = fi__size_mul(output.memref.strides[2], p->queries);
    fi__pass_output(d, "output", p->output);
    fi__pass_matrices(d, "output", &output, fi__fixed(1));
}

/* A kernel has neither the code nor the arguments of a feature that it lacks. */
static void fi__pass_row_input(fi__kernel_desc *d, const char *macro, const char *name,
                               const fi__attention_problem *p, int input) {
    if (!input) return;
    fi__set_macro(d, macro, 1);
    fi__pass_attention_input(d, name, p, input);
}

/* The kernel clamps a product before it scales it. */
static void fi__pass_clamp(fi__kernel_desc *d, const char *macro, const char *name,
                           const fi__attention_rule *rule, int which) {
    const fi__score_clamp *clamp = &rule->clamps[which];
    double scale = which == FI__PRODUCT_CLAMP ? rule->scale : 1;
    fi__set_macro(d, macro, 1);
    d->prefix = name;
    fi__pass_float(d, "_least", (float)(fi__clamped_score(clamp, -INFINITY) / scale));
    fi__pass_float(d, "_most", (float)(fi__clamped_score(clamp, INFINITY) / scale));
    d->prefix = NULL;
}

static void fi__pass_score_features(fi__kernel_desc *d, const fi__attention_problem *p) {
    const fi__attention_rule *rule = p->rule;
    fi__pass_row_input(d, "HAS_BEGINS", "begin", p, rule->begins);
    fi__pass_row_input(d, "HAS_ENDS", "end", p, rule->ends);
    fi__pass_row_input(d, "HAS_UNMASKED", "unmasked", p, rule->unmasked);
    fi__pass_row_input(d, "HAS_SINKS", "sink", p, rule->sinks);
    fi__pass_row_input(d, "HAS_UPDATED", "updated", p, rule->updated);
    if (fi__has_clamp(rule, FI__PRODUCT_CLAMP))
        fi__pass_clamp(d, "CLAMPS_PRODUCT", "product", rule, FI__PRODUCT_CLAMP);
    if (fi__has_clamp(rule, FI__BIAS_CLAMP))
        fi__pass_clamp(d, "CLAMPS_BIAS", "bias", rule, FI__BIAS_CLAMP);
    if (fi__adds_mask(p->node)) {
        fi__pass_clamp(d, "ADDS_MASK", "mask", rule, FI__MASK_CLAMP);
        fi__set_type(d, "MaskElement", p->inputs[rule->mask].memref.type);
    }
    if (rule->cap == 0) return;
    fi__set_macro(d, "HAS_CAP", 1);
    fi__pass_float(d, "cap", (float)rule->cap);
    fi__pass_float(d, "scale_over_cap", (float)(rule->scale / rule->cap));
}

void fi__pass_attention(fi__kernel_desc *d, const fi__attention_problem *p, fi__size tiles) {
    fi__pass_attention_input(d, "query", p, FI__QUERIES);
    fi__pass_attention_input(d, "key", p, FI__KEYS);
    fi__pass_attention_input(d, "value", p, FI__VALUES);
    if (!p->computes_bias) fi__pass_mask(d, "bias", p, p->rule->bias);
    fi__pass_mask(d, "mask", p, p->rule->mask);
    fi__pass_attention_output(d, p);
    fi__pass_int(d, "queries", p->queries);
    fi__pass_int(d, "keys", p->keys);
    fi__pass_int(d, "diagonal", p->rule->diagonal);
    fi__pass_fixed(d, "ends_at_diagonal", p->rule->ends_at_diagonal);
    fi__pass_int(d, "tiles", tiles);
    fi__pass_divisor(d, "by_tiles", tiles);
    fi__pass_float(d, "scale", (float)p->rule->scale);
    fi__pass_float(d, "fill", (float)p->rule->fill);
    fi__pass_fixed(d, "zeroes_nan_rows", p->rule->zeroes_nan_rows);
    fi__pass_score_features(d, p);
}
