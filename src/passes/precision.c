/* Mixed precision: chooses the type in which each value would be stored. Arithmetic in a kernel is
   float32 whatever is chosen here, so this pass adds no casts. */
#include "passes/passes.h"

#include <math.h>

enum {
    FI__LONGEST_NARROW_SUM = 16,
    FI__LARGE_CONSTANT = 1 << 14,
    FI__SMALLEST_NARROW_TABLE = 1 << 10
};

typedef struct fi__precision_facts {
    bool after_matrix, before_matrix;
    bool is_operand; /* of matrix work, perhaps through views and a QUANTIZE */
    bool is_more_than_operand;
    bool is_table;         /* a gather picks from it, perhaps through views */
    bool is_computed_with; /* by anything but those and matrix work */
    bool is_sensitive; /* reaches a function that magnifies rounding, with no matrix work between */
    /* Reaches attention's bias, with no matrix work between, and so may be a huge mask. */
    bool is_bias;
    /* Reaches a logarithm or a phase, which tell apart numbers far too small for float16. */
    bool needs_range;
    /* The bins of a Fourier transform, or an exponential times a sine, as a vocoder makes them. */
    bool is_spectrum;
    bool is_exponential;      /* or a clamp or a view of one */
    bool after_dense_product; /* with no other matrix work between */
    /* Reaches a norm of its rows, as a transformer's residual stream does. Those grow large, and
       cost little in float32. */
    bool is_normalized;
    bool is_kept_wide; /* reaches an output or matrix work without being rounded to 16 bits */
    bool is_statistic; /* a long sum or a single number, or computed from one and no larger */
    /* It may be far outside float16: a power, a mask with a huge constant, or matrix work on whole
       numbers. */
    bool is_large;
    bool is_whole;     /* holds only whole numbers */
    bool is_parameter; /* a scale or a zero point, or on the way to one from a tensor's range */
} fi__precision_facts;

fi_type fi__operand_type(fi_precision precision, fi_type type) {
    if (type != FI_F32) return type;
    return precision == FI_PRECISION_FP16   ? FI_F16
           : precision == FI_PRECISION_BF16 ? FI_BF16
                                            : type;
}

/* A product with a fixed matrix, such as a stage of a Fourier transform, that is spelled as a
   reduction to keep it from the tensor cores. */
static bool fi__is_spelled_out_product(fi__value node) {
    if (node->primitive != FI__REDUCE || node->as.reduce.op != FI__ADD) return false;
    fi__value term = node->inputs[0];
    if (fi__is_map(term, FI__ADD) || fi__is_map(term, FI__SUB)) term = term->inputs[0];
    return fi__is_map(term, FI__MUL) && term->inputs[1]->is_constant &&
           fi__broadcasts(term, term->inputs[0]);
}

static bool fi__is_bias(fi__value node, int input) {
    return node->primitive == FI__ATTENTION && input &&
           (input == node->as.attention.bias ||
            (input == node->as.attention.mask && fi__adds_mask(node)));
}

static bool fi__magnifies_rounding(const fi__precision_facts *own, fi__value node, int input) {
    if (fi__is_bias(node, input)) return false;
    if (node->primitive != FI__MAP)
        return fi__describe_primitive(node->primitive)->wide_inputs >> FI__MIN(input, 31) & 1 ||
               fi__is_spelled_out_product(node);
    switch (node->as.op) {
    /* The error of matrix work already moves what lies near the edge of a level into the next, and
       storage is no worse. */
    case FI__QUANTIZE: return !own->after_matrix;
    case FI__ROUND: return true;
    case FI__BITCAST: return fi__is_float(node->inputs[0]->type);
    case FI__CAST: return !fi__is_float(node->type);
    default: return fi__is_map_with(node, FI__MAGNIFIES);
    }
}

static bool fi__is_long_sum(fi__value node) {
    if (node->primitive != FI__REDUCE) return node->primitive == FI__SCAN;
    fi__size terms = fi__size_div(fi__count(node->inputs[0]), fi__count(node));
    return node->as.reduce.op == FI__MUL ||
           (node->as.reduce.op == FI__ADD && fi__most(terms) > FI__LONGEST_NARROW_SUM);
}

static bool fi__starts_large(fi__value node) {
    fi__number number;
    if (fi__is_float(node->type) && fi__is_uniform(node, &number))
        return isfinite(number.real) && fabs(number.real) > FI__LARGE_CONSTANT;
    if (node->primitive == FI__FORMULA) return fi__is_float(node->type); /* for all we know */
    return fi__is_map(node, FI__POW) || fi__is_map(node, FI__EXP) ||
           (fi__is_map(node, FI__MUL) && node->inputs[0] == node->inputs[1]);
}

/* What divides by a size, as a mean does, is no larger for it. */
static bool fi__passes_magnitude_on(fi__value node, int input) {
    bool is_divisor = fi__is_map(node, FI__DIV) && input == 1;
    return !fi__is_map_with(node, FI__SHRINKS) && !fi__is_linear_map(node) &&
           !(is_divisor && fi__view_base(node->inputs[input])->primitive == FI__FORMULA);
}

/* Whether the inputs of `node` need their range. It goes back as far as the operands of the nearest
   matrix work, such as a bank of mel filters. */
static bool fi__passes_range_back(const fi__precision_facts *own, fi__value node) {
    return fi__is_map_with(node, FI__NEEDS_RANGE) ||
           (own->needs_range && fi__is_float(node->type) && !fi__matrix_operands(node) &&
            !fi__is_map_with(node, FI__IS_EXPONENTIAL));
}

static bool fi__is_exponential(const fi__precision_facts *facts, fi__value node) {
    bool keeps = fi__is_view(node) || fi__is_map_with(node, FI__CLAMPS);
    return keeps ? facts[node->inputs[0]->id].is_exponential
                 : fi__is_map(node, FI__EXP) && !node->is_constant;
}

static bool fi__is_spectrum(const fi__precision_facts *facts, fi__value node) {
    if (fi__is_spelled_out_product(node)) return true;
    bool normalizes = fi__is_map(node, FI__DIV) && !node->inputs[1]->is_constant;
    if (fi__matrix_operands(node) || !fi__is_float(node->type) ||
        fi__is_map_with(node, FI__IS_BOUNDED) || normalizes)
        return false;
    for (int i = 0; i < node->input_count; i++) {
        const fi__precision_facts *input = &facts[node->inputs[i]->id];
        if (input->is_spectrum || (fi__is_map(node, FI__MUL) && input->is_exponential &&
                                   fi__is_map_with(node->inputs[1 - i], FI__IS_WAVE)))
            return true;
    }
    return false;
}

static bool fi__has_wide_operands(const fi__precision_facts *facts, fi__value node) {
    return fi__is_matrix_work(node) && node->inputs[0]->type == node->type &&
           (facts[node->id].needs_range || facts[node->inputs[0]->id].is_spectrum ||
            facts[node->inputs[1]->id].is_spectrum);
}

static bool fi__is_whole(const fi__precision_facts *facts, fi__value node) {
    fi__number number;
    if (!fi__is_float(node->type) || fi__is_map(node, FI__ROUND)) return true;
    if (fi__is_uniform(node, &number)) return number.real == floor(number.real);
    for (int i = 0; i < node->input_count; i++)
        if (!facts[node->inputs[i]->id].is_whole) return false;
    if (node->primitive != FI__MAP) return node->input_count > 0;
    return fi__is_map_with(node, FI__KEEPS_WHOLE);
}

static void fi__look_back(fi__precision_facts *facts, fi__value node) {
    fi__precision_facts *own = &facts[node->id];
    bool is_matrix = fi__matrix_operands(node) != 0;
    bool sums_steps = fi__is_matrix_work(node) && node->inputs[0]->type != node->type;
    own->after_matrix = is_matrix && !node->is_constant;
    own->after_dense_product =
        node->primitive == FI__MATMUL || (node->primitive == FI__CONV && node->as.conv.groups == 1);
    own->is_statistic =
        fi__is_long_sum(node) || fi__is_spelled_out_product(node) || fi__is_single(node);
    own->is_whole = fi__is_whole(facts, node);
    own->is_exponential = fi__is_exponential(facts, node);
    own->is_spectrum = !node->is_constant && fi__is_spectrum(facts, node);
    own->is_large = fi__starts_large(node) || (is_matrix && (own->is_whole || sums_steps));
    for (int i = 0; i < node->input_count; i++) {
        const fi__precision_facts *input = &facts[node->inputs[i]->id];
        own->after_matrix |= input->after_matrix;
        own->after_dense_product |= input->after_dense_product && !is_matrix;
        own->is_statistic |= input->is_statistic && !is_matrix &&
                             fi__guess(fi__count(node)) <= fi__guess(fi__count(node->inputs[i]));
        own->is_large |= input->is_large && !is_matrix && fi__passes_magnitude_on(node, i);
    }
}

static bool fi__sums_rows(const fi__schedule *s, fi__value node) {
    return node->primitive == FI__REDUCE && node->as.reduce.op == FI__ADD &&
           node->as.reduce.axes >> s->placements[node->inputs[0]->id].inner == 1;
}

/* A product by a weight, perhaps with a bias and views. */
static bool fi__is_projected(fi__value node) {
    fi__value x = fi__view_base(node);
    if (fi__is_map(x, FI__ADD) && (x->inputs[0]->is_weight || x->inputs[1]->is_weight))
        x = fi__view_base(x->inputs[x->inputs[0]->is_weight]);
    return fi__applies_weight(x);
}

/* Queries and keys may have norms, but are no residual stream. */
static bool fi__is_split_into_heads(fi__value node) {
    return fi__splits_rows(node) && fi__is_projected(node);
}

/* Scales may be far too small for float16. */
static bool fi__reads_parameter(const fi__precision_facts *own, fi__value node, int input) {
    if (fi__is_linear_map(node)) return input > 0;
    return own->is_parameter && !fi__matrix_operands(node) && node->primitive != FI__EXTREMES &&
           (node->primitive != FI__REDUCE || node->inputs[0]->primitive == FI__REDUCE);
}

static void fi__look_ahead(const fi__schedule *s, fi__precision_facts *facts, fi__value node) {
    const fi__precision_facts *own = &facts[node->id];
    for (int i = 0; i < node->input_count; i++) {
        bool is_matrix = i < fi__matrix_operands(node);
        fi__precision_facts *input = &facts[node->inputs[i]->id];
        input->before_matrix |= is_matrix || own->before_matrix;
        input->is_parameter |= fi__reads_parameter(own, node, i);
        input->is_more_than_operand |=
            !is_matrix && (!fi__is_view(node) || own->is_more_than_operand);
        /* A tensor's range reaches all that follows, and asks nothing of its precision. */
        if (own->is_parameter && (node->primitive == FI__REDUCE || node->primitive == FI__EXTREMES))
            continue;
        input->is_normalized |=
            !is_matrix && !own->is_operand && (own->is_normalized || fi__sums_rows(s, node));
        input->is_kept_wide |=
            is_matrix ? !fi__is_half(fi__operand_type(fi__precision_of(s, node), node->type))
                      : own->is_kept_wide;
        input->is_bias |= fi__is_bias(node, i) || (own->is_bias && !fi__matrix_operands(node));
        input->needs_range |= fi__passes_range_back(own, node);
        bool restates = fi__is_view(node) || (fi__is_map(node, FI__QUANTIZE) && i == FI__MAPPED);
        input->is_operand |= is_matrix || (restates && own->is_operand);
        bool picks = node->primitive == FI__GATHER && i == 0;
        input->is_table |= picks || (fi__is_view(node) && own->is_table);
        input->is_computed_with |= fi__is_view(node) ? own->is_computed_with : !is_matrix && !picks;
        input->is_sensitive |= is_matrix ? s->placements[node->id].has_wide_operands
                                         : own->is_sensitive || input->needs_range ||
                                               fi__magnifies_rounding(own, node, i);
    }
}

static bool fi__is_narrow(const fi__schedule *s, const fi__precision_facts *own, fi__value node) {
    bool is_between = own->after_matrix && own->before_matrix && !own->is_statistic &&
                      !own->is_large && !(own->is_normalized && own->after_dense_product);
    /* What is not between matrix work may have other users that need every bit. */
    bool is_only_operand = own->is_operand && (own->after_matrix || !own->is_more_than_operand);
    /* A product in a bias, as for relative positions, is no more exact than the scores are. */
    bool may_be_mask = own->is_bias && !fi__is_matrix_work(fi__view_base(node));
    return (is_between || is_only_operand) && !may_be_mask && !own->is_parameter &&
           !own->is_sensitive && !own->is_spectrum && node->input_count &&
           !fi__has_trait(node, FI__KEEPS_TYPE) && s->placements[node->id].slot < 0;
}

/* An embedding is rounded as other weights are, and so one that is tied is the product's weight. */
static bool fi__is_narrow_table(const fi__precision_facts *own, fi__value node) {
    return node->primitive == FI__CONSTANT && own->is_table && !own->is_computed_with &&
           own->before_matrix && (own->is_operand || !own->is_kept_wide) && !own->is_sensitive &&
           !own->is_bias && fi__most(fi__count(node)) >= FI__SMALLEST_NARROW_TABLE;
}

/* A model in float16 spells a norm's variance in float16 too, where it easily overflows. */
static bool fi__is_wide(const fi__schedule *s, const fi__precision_facts *own, fi__value node) {
    return fi__is_half(node->type) && own->is_statistic && !own->is_operand && !node->is_constant &&
           (node->primitive == FI__MAP || node->primitive == FI__REDUCE) &&
           s->placements[node->id].slot < 0;
}

/* A cast that an operator makes of its own result, and not one that the model asks for. */
static bool fi__is_implicit_cast(fi__value node) {
    if (!fi__is_map(node, FI__CAST)) return false;
    const fi__origin *origin = fi__first_origin(node->origin);
    return origin && node->inputs[0]->type == FI_F32 &&
           origin == fi__first_origin(node->inputs[0]->origin);
}

/* Overrules the choice where the options have set nodes apart. */
static void fi__widen_partitions(fi__schedule *s) {
    const fi__values *nodes = &s->graph->nodes;
    bool *is_read_wide = FI__NEW(s->graph->job, bool, nodes->count);
    for (int id = nodes->count - 1; id >= 0; id--) {
        fi__value node = nodes->items[id];
        bool is_fence = node->primitive == FI__FENCE;
        if (!s->uses[id] || !(node->partition || is_fence || is_read_wide[id])) continue;
        s->placements[id].type = node->type;
        node->is_rough = false;
        /* Constants cross into a partition with no fence. */
        for (int i = 0; i < node->input_count; i++)
            is_read_wide[node->inputs[i]->id] |= is_fence || node->inputs[i]->is_constant;
    }
}

void fi__choose_precision(fi__schedule *s) {
    const fi__values *nodes = &s->graph->nodes;
    fi__precision_facts *facts = FI__NEW(s->graph->job, fi__precision_facts, nodes->count);
    for (int id = 0; id < nodes->count; id++) fi__look_back(facts, nodes->items[id]);
    FI__EACH (fi__output, output, s->graph->outputs)
        facts[output->value->id].is_kept_wide = facts[output->value->id].is_more_than_operand =
            true;
    for (int id = nodes->count - 1; id >= 0; id--) {
        fi__value node = nodes->items[id];
        fi__precision_facts *own = &facts[id];
        fi_type type = node->type;
        own->is_normalized &= !fi__is_split_into_heads(node);
        if (fi__is_wide(s, own, node)) type = FI_F32;
        else if (fi__is_narrow(s, own, node) || fi__is_narrow_table(own, node))
            type = fi__operand_type(s->precision, type);
        s->placements[id].type = type;
        s->placements[id].has_wide_operands = fi__has_wide_operands(facts, node);
        node->is_unrounded = fi__is_wide(s, own, node) && fi__is_implicit_cast(node);
        bool is_coarse = fi__is_map(node, FI__QUANTIZE) && fi_type_size(type) == 1 &&
                         own->after_matrix && s->precision != FI_PRECISION_EXACT;
        own->is_kept_wide &= !fi__is_half(node->type) && !is_coarse;
        node->is_rough = !own->is_kept_wide && !own->is_sensitive && !node->is_constant &&
                         !own->is_parameter && fi__is_float(type) && type != FI_F64;
        if (is_coarse) node->is_rough = node->inputs[0]->type != FI_F64;
        if (s->uses[id]) fi__look_ahead(s, facts, node);
    }
    fi__widen_partitions(s);
}
