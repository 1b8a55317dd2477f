/* Choosing among the tactics that can run a group. */
#include "tactics/tactics.h"

#include <math.h>

#define FI__TACTIC_ROW(...) {__VA_ARGS__},
static const fi__tactic fi__tactics[] = {FI__TACTICS(FI__TACTIC_ROW)};

static int fi__compare_costs(const void *left, const void *right) {
    const fi__candidate *a = (const fi__candidate *)left, *b = (const fi__candidate *)right;
    return a->microseconds != b->microseconds ? (a->microseconds > b->microseconds ? 1 : -1)
                                              : strcmp(a->name, b->name);
}

static void fi__rank_candidates(fi__job *job, fi__choices *choices) {
    FI__SORT(choices->candidates, fi__compare_costs);
    FI__EACH (fi__candidate, candidate, choices->candidates) {
        fi_candidate_info untimed = {candidate->name, 0};
        FI__PUSH(job, choices->ranking, untimed);
    }
}

static void fi__choose_cheapest(fi__choices *choices) {
    choices->chosen = choices->candidates.items;
    FI__EACH (fi__candidate, candidate, choices->candidates)
        if (fi__compare_costs(candidate, choices->chosen) < 0) choices->chosen = candidate;
}

/* How the sizes that may vary count in a key. */
typedef enum fi__size_detail { FI__NO_SIZES, FI__ROUGH_SIZES, FI__EXACT_SIZES } fi__size_detail;

/* Channels, and the widths of heads, never vary. */
static fi__key fi__mix_extents(fi__key key, fi__value anchor, fi__value x, fi__size_detail detail) {
    int fixed_axis = anchor->primitive == FI__CONV                       ? 1
                     : anchor->primitive == FI__ATTENTION && x != anchor ? 2
                                                                         : -1;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        int64_t size = fi__dim(x, axis);
        if (x->is_weight || axis == fixed_axis || detail == FI__EXACT_SIZES)
            key = fi__mix(key, (uint64_t)size);
        else if (detail == FI__ROUGH_SIZES)
            key = fi__mix(key, (uint64_t)llround(2 * log2((double)size)));
    }
    return key;
}

static fi__key fi__mix_rule(fi__key key, fi__value anchor, fi__size_detail detail) {
    if (anchor->primitive == FI__ATTENTION) {
        const fi__attention_rule *rule = &anchor->as.attention;
        const int masks[] = {rule->bias, rule->mask, rule->split, rule->ends_at_diagonal};
        for (int i = FI__VALUES + 1; detail == FI__EXACT_SIZES && i < anchor->input_count; i++)
            key = fi__mix_extents(key, anchor, anchor->inputs[i], detail);
        return fi__mix_bytes(key, masks, sizeof masks);
    }
    if (anchor->primitive != FI__CONV) return key;
    fi__conv_rule rule = anchor->as.conv;
    /* These barely change which tactic is the fastest. */
    for (int i = 0; detail != FI__EXACT_SIZES && i < FI__MAX_SPATIAL; i++)
        rule.pad[i] = rule.dilation[i] = 0;
    return fi__mix_bytes(key, &rule, sizeof rule);
}

/* What decides a group's candidates. */
static fi__key fi__problem_key(fi__lowering *l, const fi__group *group, fi__size_detail detail) {
    fi__value anchor = group->anchor;
    const fi__memref *memref = fi__destination(l, group->stores.items[0]);
    int64_t structure[] = {anchor->primitive,
                           anchor->input_count,
                           fi__matrix_type(l, anchor),
                           fi__precision_of(l->schedule, anchor),
                           memref->type,
                           memref->inner,
                           group->size,
                           group->stores.count,
                           anchor->inputs[1]->is_weight,
                           anchor->is_weight};
    fi__key key = fi__mix_rule(fi__mix_bytes(0, structure, sizeof structure), anchor, detail);
    key = fi__mix_extents(key, anchor, anchor, detail);
    for (int i = 0; i < fi__matrix_operands(anchor); i++)
        key = fi__mix_extents(key, anchor, anchor->inputs[i], detail);
    return key;
}

static void fi__gather_candidates(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    unsigned features = l->card->features;
    if (l->job->options->portable) features &= ~(unsigned)FI__ONE_ARCHITECTURE;
    choices->candidates.count = 0;
    for (const fi__tactic *tactic = fi__tactics; tactic < fi__tactics + FI__COUNT(fi__tactics);
         tactic++) {
        if (!(tactic->primitives >> group->anchor->primitive & 1) || tactic->features & ~features ||
            (choices->cached && !fi__starts_with(choices->cached, tactic->family)))
            continue;
        int first = choices->candidates.count;
        tactic->propose(l, group, choices);
        while (first < choices->candidates.count)
            choices->candidates.items[first++].tactic = tactic;
    }
}

static fi__choices *fi__choices_for(fi__lowering *l, const fi__group *group) {
    fi__key key = fi__problem_key(l, group, FI__EXACT_SIZES);
    fi__ints rules = fi__rules_for(l, group);
    FI__EACH (int, rule, rules) key = fi__mix(key, (uint64_t)*rule);
    fi__choices *choices = (fi__choices *)fi__table_get(&l->choices, key);
    if (choices) return choices;
    choices = FI__NEW(l->job, fi__choices, 1);
    choices->family = fi__problem_key(l, group, FI__NO_SIZES);
    choices->bucket = fi__problem_key(l, group, FI__ROUGH_SIZES);
    /* Costing hundreds of candidates would be much of a new size's planning. */
    if (l->cached_tactic && !l->keeps_metadata && !rules.count)
        choices->cached = l->cached_tactic(l->chooser, group, choices);
    fi__gather_candidates(l, group, choices);
    if (choices->cached && !fi__candidate_named(choices, choices->cached)) {
        choices->cached = NULL;
        fi__gather_candidates(l, group, choices);
    }
    if (l->keeps_metadata) fi__rank_candidates(l->job, choices);
    FI__EACH (int, rule, rules) fi__apply_rule(l, &l->job->options->tactic_rules[*rule], choices);
    fi__choose_cheapest(choices);
    if (l->choose) l->choose(l->chooser, l, group, choices);
    fi__table_put(l->job, &l->job->scratch, &l->choices, key, choices);
    return choices;
}

fi__launches fi__try_candidate(fi__lowering *l, const fi__group *group,
                               const fi__candidate *candidate) {
    fi__launches real = l->launches, tried = FI__ZERO;
    l->launches = tried;
    candidate->build(l, group, candidate);
    tried = l->launches;
    l->launches = real;
    return tried;
}

static size_t fi__absent_weight_bytes(fi__lowering *l, fi__launches launches) {
    size_t bytes = 0;
    FI__EACH (fi__launch, launch, launches)
        FI__EACH (fi__reference, reference, launch->references)
            if (reference->buffer->storage == FI__IN_WEIGHTS &&
                !fi__table_get(l->weights, fi__storage_key(reference->buffer)))
                bytes += reference->buffer->bytes;
    return bytes;
}

void fi__keep_to_resident_weights(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    size_t least = SIZE_MAX;
    int kept = 0;
    FI__EACH (fi__candidate, candidate, choices->candidates) {
        size_t absent = fi__absent_weight_bytes(l, fi__try_candidate(l, group, candidate));
        if (absent < least) least = absent, kept = 0;
        if (absent == least) choices->candidates.items[kept++] = *candidate;
    }
    choices->candidates.count = kept;
    fi__choose_cheapest(choices);
    /* Tuning among these must not pass for tuning among all. */
    FI__EACH (fi__candidate, candidate, choices->candidates)
        choices->bucket = fi__mix_string(choices->bucket, candidate->name);
}

void fi__lower_by_tactic(fi__lowering *l, const fi__group *group) {
    fi__choices *choices = fi__choices_for(l, group);
    choices->uses++;
    const fi__candidate *chosen = choices->chosen;
    int first = l->launches.count;
    chosen->build(l, group, chosen);
    for (fi__launch *launch = l->launches.items + first;
         launch < l->launches.items + l->launches.count; launch++) {
        if (launch->tactic != chosen->name) continue;
        launch->candidates = choices->ranking.items;
        launch->candidate_count = choices->ranking.count;
    }
}
