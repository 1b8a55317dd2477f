/* Finds the maps of a bias that attention computes for itself, so that nothing as large as the
   scores is stored for it: a table of relative positions under a mask, say, or a term for each row
   of an image plus one for each column. */
#include "passes/passes.h"

enum {
    FI__FEWEST_KEYS_TO_COMPUTE = 128, /* a bias of fewer stays in L2, and costs little */
    FI__MOST_BIAS_NODES = 8           /* each is an instruction or more for every score */
};

static bool fi__is_part_of_bias(fi__value x, fi__size count) {
    bool is_cheap = x->primitive == FI__GATHER ||
                    (x->primitive == FI__MAP && !x->custom && x->as.op != FI__REM &&
                     !fi__is_map_with(x, FI__IS_TRANSCENDENTAL));
    return is_cheap && fi__is_float(x->type) && !x->is_weight &&
           fi__surely_equal(fi__count(x), count);
}

static void fi__walk_bias(fi__job *job, fi__bias_parts *parts, fi__value x, fi__size count) {
    x = fi__view_base(x);
    if (parts->maps.count > FI__MOST_BIAS_NODES || fi__is_splat(x)) return;
    if (!fi__is_part_of_bias(x, count)) {
        FI__PUSH(job, parts->operands, x);
        return;
    }
    FI__PUSH(job, parts->maps, x);
    for (int i = 0; i < x->input_count; i++) {
        if (x->primitive == FI__GATHER) FI__PUSH(job, parts->operands, fi__view_base(x->inputs[i]));
        else fi__walk_bias(job, parts, x->inputs[i], count);
    }
}

/* Whether it would be as well to read the bias itself. */
static bool fi__reads_as_much(const fi__bias_parts *parts, fi__value bias) {
    FI__EACH (fi__value, operand, parts->operands)
        if (fi__guess(fi__bytes(*operand)) >= fi__guess(fi__bytes(bias))) return true;
    return false;
}

fi__bias_parts fi__parts_of_bias(const fi__schedule *s, fi__value attention) {
    const fi__attention_rule *rule = &attention->as.attention;
    fi__bias_parts none = FI__ZERO, parts = FI__ZERO;
    fi__value bias = attention->inputs[rule->bias], whole = fi__view_base(bias);
    if (!rule->bias || rule->bias == rule->split || rule->is_decoding || fi__is_unit(bias, 1) ||
        fi__guess(fi__dim(bias, 2)) < FI__FEWEST_KEYS_TO_COMPUTE)
        return none;
    fi__walk_bias(s->graph->job, &parts, bias, fi__count(whole));
    /* What several heads or layers read is computed again by each. */
    bool is_shared =
        s->uses[bias->id] > 1 || s->uses[whole->id] > 1 ||
        !fi__surely_equal(fi__dim(bias, 0), fi__dim(attention->inputs[FI__QUERIES], 0));
    bool pays = parts.maps.count && parts.maps.count <= FI__MOST_BIAS_NODES &&
                !(is_shared && fi__reads_as_much(&parts, whole));
    return pays ? parts : none;
}
