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

/* How the sizes that may vary count in a key. */
typedef enum fi__size_detail { FI__NO_SIZES, FI__ROUGH_SIZES, FI__EXACT_SIZES } fi__size_detail;

/* Channels, and the widths of heads, hardly ever vary. */
static fi__key fi__mix_extents(fi__key key, fi__value anchor, fi__value x, fi__size_detail detail) {
    int fixed_axis = anchor->primitive == FI__CONV                       ? 1
                     : anchor->primitive == FI__ATTENTION && x != anchor ? 2
                                                                         : -1;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        fi__size size = fi__dim(x, axis);
        if (detail == FI__EXACT_SIZES) key = fi__mix_size(key, size);
        else if (x->is_weight || axis == fixed_axis) key = fi__mix(key, (uint64_t)fi__guess(size));
        else if (detail == FI__ROUGH_SIZES)
            key = fi__mix(key, (uint64_t)llround(2 * log2((double)fi__guess(size))));
    }
    return key;
}

static fi__key fi__mix_rule(fi__key key, fi__value anchor, fi__size_detail detail) {
    if (anchor->primitive == FI__ATTENTION) {
        const fi__attention_rule *rule = &anchor->as.attention;
        const int masks[] = {rule->bias, rule->mask, rule->split, rule->ends_at_diagonal};
        const int features[] = {rule->begins,      rule->ends,
                                rule->sinks,       fi__bends_scores(rule),
                                rule->is_decoding, rule->weights_output != 0};
        if (rule->is_decoding || fi__has_score_features(rule))
            key = fi__mix_bytes(key, features, sizeof features);
        if (rule->highest_weight > 0) key = fi__mix(key, 1);
        for (int i = FI__VALUES + 1; detail == FI__EXACT_SIZES && i < anchor->input_count; i++)
            key = fi__mix_extents(key, anchor, anchor->inputs[i], detail);
        return fi__mix_bytes(key, masks, sizeof masks);
    }
    if (anchor->primitive != FI__CONV) return key;
    const fi__conv_rule *rule = &anchor->as.conv;
    key = fi__mix(fi__mix(key, (uint64_t)rule->groups), (uint64_t)rule->transposed);
    key = fi__mix_bytes(key, rule->stride, sizeof rule->stride);
    /* The rest barely changes which tactic is the fastest. */
    if (detail != FI__EXACT_SIZES) return key;
    key = fi__mix_bytes(key, rule->dilation, sizeof rule->dilation);
    return fi__mix_sizes(key, rule->pad, FI__MAX_SPATIAL);
}

static fi__key fi__prologue_key(const fi__group *group, fi__size_detail detail) {
    const fi__group *prologue = group->prologue;
    if (detail == FI__NO_SIZES) return 0;
    return fi__mix((uint64_t)prologue->size, (uint64_t)prologue->reductions.count);
}

static fi__key fi__mix_packing(fi__key key, fi__value packed) {
    fi__value zeros = packed->inputs[FI__PACKED_ZEROS];
    const int64_t form[] = {packed->as.packing.bits,
                            packed->as.packing.block,
                            packed->type,
                            packed->input_count,
                            zeros->type,
                            fi__is_uniform(zeros, NULL)};
    return fi__mix_bytes(key, form, sizeof form);
}

/* What decides a group's candidates. Views come and go with sizes of 1, so a family does not count
   the group's nodes. */
static fi__key fi__problem_key(fi__lowering *l, const fi__group *group, fi__size_detail detail) {
    fi__value anchor = group->anchor;
    const fi__memref *memref = fi__destination(l, group->stores.items[0]);
    int64_t structure[] = {anchor->primitive,
                           anchor->input_count,
                           fi__matrix_type(l, anchor),
                           fi__precision_of(l->schedule, anchor),
                           memref->type,
                           memref->inner,
                           detail == FI__NO_SIZES ? 0 : group->size,
                           group->stores.count,
                           anchor->inputs[1]->is_weight,
                           anchor->is_weight};
    fi__key key = fi__mix_rule(fi__mix_bytes(0, structure, sizeof structure), anchor, detail);
    if (group->prologue) key = fi__mix(key, fi__prologue_key(group, detail));
    if (group->gate) key = fi__mix(key, true);
    if (group->moments)
        key = fi__mix_extents(key, anchor, fi__run_offsets(&group->moments->sums), detail);
    if (fi__has_byte_operands(anchor)) key = fi__mix(key, anchor->inputs[1]->type);
    if (fi__packed_weight(anchor)) key = fi__mix_packing(key, fi__packed_weight(anchor));
    key = fi__mix_extents(key, anchor, anchor, detail);
    for (int i = 0; i < fi__matrix_operands(anchor); i++)
        key = fi__mix_extents(key, anchor, anchor->inputs[i], detail);
    return key;
}

/* Of a map that writes out a packed weight. Its arithmetic takes about as long as its stores. */
static double fi__unpacking_microseconds(const fi__lowering *l, fi__value anchor) {
    double elements = (double)fi__guess(fi__count(anchor->inputs[1]));
    return fi__streaming_microseconds(
        l->card, 2 * elements * (double)fi_type_size(fi__matrix_type(l, anchor)));
}

/* Only the tuner's clock may prefer those whose guesses rest on no timing. They keep their order.
 */
static void fi__hold_back_unfitted(fi__choices *choices) {
    const double handicap = 1.05;
    double least[2] = {INFINITY, INFINITY};
    FI__EACH (fi__candidate, candidate, choices->candidates)
        least[candidate->is_unfitted] =
            fmin(least[candidate->is_unfitted], candidate->microseconds);
    FI__EACH (fi__candidate, candidate, choices->candidates)
        if (candidate->is_unfitted && isfinite(least[false]))
            candidate->microseconds *= fmax(handicap * least[false] / least[true], 1);
}

static void fi__gather_candidates(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    unsigned features = fi__usable_features(l);
    for (const fi__tactic *tactic = fi__tactics; tactic < fi__tactics + FI__COUNT(fi__tactics);
         tactic++) {
        if (!(tactic->primitives >> group->anchor->primitive & 1) || tactic->features & ~features)
            continue;
        int first = choices->candidates.count;
        tactic->propose(l, group, choices);
        while (first < choices->candidates.count)
            choices->candidates.items[first++].tactic = tactic;
        fi__hold_back_unfitted(choices); /* the next family may set its guesses by these */
    }
    FI__EACH (fi__candidate, candidate, choices->candidates) {
        if (group->prologue && !candidate->runs_prologue)
            candidate->microseconds += fi__launch_microseconds(l->card);
        if (group->gate && !candidate->runs_gate)
            candidate->microseconds += fi__launch_microseconds(l->card);
        if (fi__packed_weight(group->anchor) && !candidate->decodes_weight)
            candidate->microseconds += fi__unpacking_microseconds(l, group->anchor);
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
    fi__gather_candidates(l, group, choices);
    fi__hold_back_unfitted(choices);
    fi__rank_candidates(l->job, choices);
    FI__EACH (int, rule, rules) fi__apply_rule(l, &l->job->options->tactic_rules[*rule], choices);
    choices->chosen = choices->candidates.items;
    if (l->choose) l->choose(l->chooser, l, group, choices);
    fi__table_put(l->job, &l->job->scratch, &l->choices, key, choices);
    return choices;
}

/* What passes between the parts is forgotten afterwards, as another candidate may not store it. */
static void fi__build_candidate(fi__lowering *l, const fi__group *group,
                                const fi__candidate *candidate) {
    const fi__group *before = candidate->runs_prologue ? NULL : group->prologue;
    fi__value operand = before ? before->stores.items[0] : NULL, result = group->stores.items[0];
    if (before) {
        (before->anchor ? fi__lower_reduce : fi__lower_maps)(l, before);
        fi__last_launch(l)->boundary = before->boundary;
        fi__set_memref(&l->memrefs, operand, fi__destination(l, operand));
    }
    candidate->build(l, group, candidate);
    if (before) fi__table_remove(&l->memrefs.by_value, operand->key);
    if (group->moments && !candidate->finds_moments) fi__lower_moments(l, group, NULL, 0);
    if (!group->gate) return;
    if (!candidate->runs_gate) {
        if (!fi__last_launch(l)->boundary) fi__last_launch(l)->boundary = group->boundary;
        fi__set_memref(&l->memrefs, result, fi__destination(l, result));
        fi__lower_maps(l, &group->gate->maps);
        fi__table_remove(&l->memrefs.by_value, result->key);
    }
    fi__last_launch(l)->boundary = group->gate->maps.boundary;
}

fi__launches fi__try_candidate(fi__lowering *l, const fi__group *group,
                               const fi__candidate *candidate) {
    fi__launches real = l->launches, tried = FI__ZERO;
    l->launches = tried;
    fi__build_candidate(l, group, candidate);
    tried = l->launches;
    l->launches = real;
    return tried;
}

/* Of the weights that they refer to and that are not on the GPU. */
static int64_t fi__absent_weight_bytes(const fi__lowering *l, fi__launches launches) {
    int64_t bytes = 0;
    FI__EACH (fi__launch, launch, launches)
        FI__EACH (fi__reference, reference, launch->references)
            if (reference->buffer->storage == FI__IN_WEIGHTS &&
                !fi__table_get(l->weights, fi__storage_key(reference->buffer)))
                bytes += fi__most(reference->buffer->bytes);
    return bytes;
}

void fi__keep_to_resident_weights(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    int64_t least = INT64_MAX;
    int kept = 0;
    FI__EACH (fi__candidate, candidate, choices->candidates) {
        int64_t absent = fi__absent_weight_bytes(l, fi__try_candidate(l, group, candidate));
        if (absent < least) least = absent, kept = 0;
        if (absent == least) choices->candidates.items[kept++] = *candidate;
    }
    choices->candidates.count = kept;
    choices->chosen = choices->candidates.items;
    /* Tuning among these must not pass for tuning among all. */
    FI__EACH (fi__candidate, candidate, choices->candidates)
        choices->bucket = fi__mix_string(choices->bucket, candidate->name);
}

void fi__lower_by_tactic(fi__lowering *l, const fi__group *group) {
    fi__choices *choices = fi__choices_for(l, group);
    choices->uses++;
    const fi__candidate *chosen = choices->chosen;
    int first = l->launches.count;
    fi__build_candidate(l, group, chosen);
    for (fi__launch *launch = l->launches.items + first;
         launch < l->launches.items + l->launches.count; launch++) {
        if (launch->tactic != chosen->name) continue;
        launch->candidates = choices->ranking.items;
        launch->candidate_count = choices->ranking.count;
    }
}
