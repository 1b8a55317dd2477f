#include "tactics/tactics.h"

#include "base/text.h"

#include <math.h>
#include <stdlib.h>

enum { FI__DESK_BYTES = 64 << 10 };

/* `hosts` is the destination of its host, if it has one. */
static const fi__home *fi__add_destination(fi__lowering *l, fi__value value,
                                           const fi__home *hosts) {
    const fi__placement *placement = &l->schedule->placements[value->id];
    fi__home *home = FI__NEW(l->job, fi__home, 1);
    if (hosts) {
        int axis = placement->host->as.axis;
        *home = *hosts;
        home->offset += placement->offset * home->strides[axis];
        home->owns_padding &= axis != home->inner;
        home->value = value;
        home->reach = fi__count(value);
    } else if (placement->slot >= 0) {
        *home = fi__slot_home(l->job, value, placement->slot);
    } else {
        *home = fi__new_home(l->job, value, placement->type, placement->inner);
    }
    fi__table_put(l->job, &l->job->scratch, &l->destinations, value->key, home);
    return home;
}

/* Concatenations may be nested too deeply for recursion. */
const fi__home *fi__destination(fi__lowering *l, fi__value value) {
    const fi__home *home = NULL;
    fi__values guests = FI__ZERO;
    while (!(home = (const fi__home *)fi__table_get(&l->destinations, value->key))) {
        fi__value host = l->schedule->placements[value->id].host;
        if (!host) {
            home = fi__add_destination(l, value, NULL);
            break;
        }
        FI__PUSH(l->job, guests, value);
        value = host;
    }
    while (guests.count) home = fi__add_destination(l, guests.items[--guests.count], home);
    return home;
}

fi__launch *fi__add_kernel(fi__lowering *l, fi__design *design, const char *tactic,
                           int64_t blocks) {
    if (blocks > INT32_MAX)
        fi__fail(l->job, FI_ERROR_UNSUPPORTED, "a tensor is too large for one launch");
    fi__launch launch = FI__ZERO;
    launch.kernel = fi__kernel_for(l->jit, design);
    launch.blocks = (unsigned)blocks;
    launch.threads[0] = FI__BLOCK_THREADS;
    launch.threads[1] = 1;
    launch.argument_bytes = (size_t)fi__round_up(design->argument_bytes, 64);
    launch.arguments = FI__NEW(l->job, char, launch.argument_bytes);
    FI__ARRAY(fi__reference) references = FI__ZERO;
    FI__EACH (fi__field, field, design->fields) {
        fi__reference reference = {field->at, field->is_written, field->buffer, 0, field->bits};
        if (field->buffer) FI__PUSH(l->job, references, reference);
        else memcpy(launch.arguments + field->at, &field->bits, (size_t)field->size);
    }
    launch.references = references.items;
    launch.reference_count = references.count;
    launch.origin = design->program->origin;
    launch.tactic = tactic;
    launch.takes_any_data = design->skeleton != FI__PLAIN_SKELETON;
    if (l->keeps_accounts) launch.work = fi__work_of(l, design);
    FI__PUSH(l->job, l->launches, launch);
    return &l->launches.items[l->launches.count - 1];
}

/* A kernel that starts early lands wherever there is room, so a small grid would crowd onto the
   first multiprocessors to come free. Asking for more shared memory keeps each to its share. */
void fi__spread_blocks(const fi__lowering *l, fi__launch *launch, int64_t shared_bytes) {
    const int most_each = 3, granule = 256;
    int each = (int)fi__ceil_div(launch->blocks, l->target->multiprocessors);
    launch->kernel->forgoes_cache = fi__overlaps_kernels(l->target);
    if (fi__overlaps_kernels(l->target) && each <= most_each)
        shared_bytes = FI__MAX(shared_bytes, fi__shared_bytes_each(l->target, each + 1) + granule);
    launch->shared_bytes = (unsigned)shared_bytes;
}

fi__design fi__plain_design(fi__lowering *l, const char *name, int lanes,
                            const fi__origin *origin) {
    fi__design design = FI__ZERO;
    design.name = name;
    design.program = fi__program_create(&l->homes, lanes);
    design.program->origin = origin;
    return design;
}

fi__home fi__scratch_home(fi__lowering *l, fi__value node, int64_t bytes) {
    fi__home home = fi__new_home(l->job, node, FI_U8, 0);
    home.value = NULL;
    home.reach = bytes;
    home.buffer->bytes = (size_t)bytes;
    /* If `node` is a weight, buffers with one key would be one buffer. */
    home.buffer->key = fi__mix(home.buffer->key, (uintptr_t)home.buffer);
    return home;
}

static bool fi__is_dense_and_aligned(const fi__home *home, const fi__shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis] > 1 && home->strides[axis] != fi__span(shape, axis + 1, shape->rank))
            return false;
    return home->offset % fi__lanes_for(home->type) == 0;
}

fi__home fi__dense_operand(fi__lowering *l, fi__value value, fi_type type,
                           const fi__origin **origin) {
    fi__home home;
    const fi__origin *views;
    if (!fi__find_alias(&l->homes, value, &home, &views) || (type && home.type != type) ||
        !fi__is_dense_and_aligned(&home, &value->shape))
        return fi__materialize(l, value, type ? type : value->type, fi__rank(value) - 1);
    *origin = fi__join_origins(l->job, *origin, views);
    return home;
}

/* ---- Choosing ---- */

fi_type fi__matrix_type(const fi__lowering *l, fi__value anchor) {
    /* Weights are computed once, so rounding their operands would gain nothing. */
    return anchor->is_weight
               ? anchor->type
               : fi__operand_type(fi__precision_of(l->schedule, anchor), anchor->type);
}

double fi__streaming_microseconds(const fi__lowering *l, double bytes) {
    const double launch = 1.5, bytes_per_multiprocessor = 20e3;
    return launch + bytes / (bytes_per_multiprocessor * l->target->multiprocessors);
}

void fi__propose(fi__lowering *l, fi__choices *choices, const char *name, double microseconds,
                 void (*build)(fi__lowering *l, const fi__group *group,
                               const fi__candidate *candidate),
                 const void *variant) {
    fi__candidate candidate = {name, microseconds, build, variant};
    FI__PUSH(l->job, choices->candidates, candidate);
}

static int fi__compare_costs(const void *left, const void *right) {
    const fi__candidate *a = (const fi__candidate *)left, *b = (const fi__candidate *)right;
    return a->microseconds != b->microseconds ? (a->microseconds > b->microseconds ? 1 : -1)
                                              : strcmp(a->name, b->name);
}

static void fi__rank_candidates(fi__job *job, fi__choices *choices) {
    qsort(choices->candidates.items, (size_t)choices->candidates.count, sizeof(fi__candidate),
          fi__compare_costs);
    FI__EACH (fi__candidate, candidate, choices->candidates) {
        fi_candidate_info untimed = {candidate->name, 0};
        FI__PUSH(job, choices->listed, untimed);
    }
}

const fi__candidate *fi__candidate_named(const fi__choices *choices, const char *text) {
    size_t length = strcspn(text, " \n");
    FI__EACH (fi__candidate, candidate, choices->candidates)
        if (strncmp(candidate->name, text, length) == 0 && !candidate->name[length])
            return candidate;
    return NULL;
}

/* How the sizes that may vary count in a key. */
typedef enum fi__size_detail { FI__NO_SIZES, FI__ROUGH_SIZES, FI__EXACT_SIZES } fi__size_detail;

/* What decides a group's candidates. */
static fi__key fi__problem_key(fi__lowering *l, const fi__group *group, fi__size_detail detail) {
    fi__value anchor = group->anchor, x = anchor->inputs[0], filter = anchor->inputs[1];
    const fi__home *home = fi__destination(l, group->stores.items[0]);
    int64_t structure[] = {anchor->primitive,
                           fi__matrix_type(l, anchor),
                           fi__precision_of(l->schedule, anchor),
                           home->type,
                           home->inner,
                           group->size,
                           group->stores.count,
                           filter->is_weight,
                           anchor->is_weight};
    fi__key key = fi__mix_bytes(0, structure, sizeof structure);
    if (anchor->primitive == FI__CONV) {
        fi__conv_rule rule = anchor->as.conv;
        /* These barely change which tactic is the fastest. */
        for (int i = 0; detail != FI__EXACT_SIZES && i < FI__MAX_SPATIAL; i++)
            rule.pad[i] = rule.dilation[i] = 0;
        key = fi__mix_bytes(key, &rule, sizeof rule);
    }
    const fi__value shaped[] = {anchor, x, filter};
    for (int i = 0; i < FI__COUNT(shaped); i++) {
        for (int axis = 0; axis < fi__rank(shaped[i]); axis++) {
            int64_t size = fi__dim(shaped[i], axis);
            bool is_fixed = shaped[i]->is_weight || (anchor->primitive == FI__CONV && axis == 1);
            if (is_fixed || detail == FI__EXACT_SIZES) key = fi__mix(key, (uint64_t)size);
            else if (detail == FI__ROUGH_SIZES)
                key = fi__mix(key, (uint64_t)llround(2 * log2((double)size)));
        }
    }
    return key;
}

static bool fi__seeks(const fi__choices *choices, const char *family) {
    return !choices->sought || fi__starts_with(choices->sought, family);
}

static void fi__gather_candidates(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    choices->candidates.count = 0;
    if (fi__seeks(choices, "direct")) fi__propose_direct(l, group, choices);
    if (fi__seeks(choices, "gemm.")) fi__propose_gemm(l, group, choices);
    if (fi__seeks(choices, "mma.")) fi__propose_mma(l, group, choices);
    if (fi__seeks(choices, "wgmma.") && !l->job->options->portable)
        fi__propose_wgmma(l, group, choices);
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
    if (l->foresee && !l->keeps_accounts && !rules.count)
        choices->sought = l->foresee(l->chooser, group, choices);
    fi__gather_candidates(l, group, choices);
    if (choices->sought && !fi__candidate_named(choices, choices->sought)) {
        choices->sought = NULL;
        fi__gather_candidates(l, group, choices);
    }
    if (l->keeps_accounts) fi__rank_candidates(l->job, choices);
    FI__EACH (int, rule, rules) fi__apply_rule(l, &l->job->options->tactic_rules[*rule], choices);
    choices->chosen = choices->candidates.items;
    FI__EACH (fi__candidate, candidate, choices->candidates)
        if (fi__compare_costs(candidate, choices->chosen) < 0) choices->chosen = candidate;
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

static void fi__lower_matrix_work(fi__lowering *l, const fi__group *group) {
    fi__choices *choices = fi__choices_for(l, group);
    choices->uses++;
    const fi__candidate *chosen = choices->chosen;
    int first = l->launches.count;
    chosen->build(l, group, chosen);
    for (fi__launch *launch = l->launches.items + first;
         launch < l->launches.items + l->launches.count; launch++) {
        if (launch->tactic != chosen->name) continue;
        launch->candidates = choices->listed.items;
        launch->candidate_count = choices->listed.count;
    }
}

/* ---- The schedule ---- */

static void fi__lower_join(fi__lowering *l, fi__value concat) {
    fi__home slice = *fi__destination(l, concat);
    int axis = concat->as.axis;
    slice.owns_padding &= axis != slice.inner;
    for (int i = 0; i < concat->input_count; i++) {
        fi__value piece = concat->inputs[i];
        const fi__home *home = fi__home_of(&l->homes, piece);
        if (!home || home->buffer != slice.buffer || home->offset != slice.offset) {
            slice.value = piece;
            fi__copy_into(l, piece, &slice);
            fi__launch *copy = &l->launches.items[l->launches.count - 1];
            copy->origin = fi__join_origins(l->job, copy->origin, concat->origin);
            copy->boundary = "it is copied to its place in a concatenation";
        }
        slice.offset += fi__dim(piece, axis) * slice.strides[axis];
    }
}

/* Completes the descriptions of the group's launches, which start at `first`. */
static void fi__describe_launches(fi__lowering *l, const fi__group *group, int first) {
    for (int at = first; at < l->launches.count; at++) {
        fi__launch *launch = &l->launches.items[at];
        /* A copy that only suits an operand to the tactic is part of the anchor's work. */
        if (!launch->origin && group->anchor) launch->origin = group->anchor->origin;
        if (launch->boundary) continue;
        launch->boundary =
            at == l->launches.count - 1 ? group->boundary : "its operator takes several launches";
    }
}

static void fi__free_programs(void *data) {
    fi__homes *homes = (fi__homes *)data;
    fi__arena_free(homes->job->options, homes->programs);
}

/* Every group's programs start in the same memory, which stays in the processor's cache. */
static void fi__restart_programs(fi__homes *homes, char *desk) {
    fi__free_programs(homes);
    homes->programs->next = desk;
    homes->programs->end = desk + FI__DESK_BYTES;
}

void fi__lower(fi__lowering *l) {
    const fi__schedule *s = l->schedule;
    l->g = s->graph;
    l->homes.job = l->job;
    FI__RESERVE(l->job, &l->job->scratch, l->launches, s->groups.count);
    fi__table_reserve(l->job, &l->job->scratch, &l->destinations, (size_t)s->groups.count);
    l->homes.programs = FI__NEW(l->job, fi__arena, 1);
    char *desk = FI__NEW(l->job, char, FI__DESK_BYTES);
    fi__cleanup lowered;
    fi__defer(l->job, &lowered, fi__free_programs, &l->homes);
    FI__EACH (fi__group, group, s->groups) {
        fi__restart_programs(&l->homes, desk);
        fi__value last = group->stores.items[0];
        if (last->primitive == FI__FENCE) {
            fi__settle(&l->homes, last, fi__home_of(&l->homes, last->inputs[0]));
            continue;
        }
        int first = l->launches.count;
        if (s->placements[last->id].is_joined) fi__lower_join(l, last);
        else if (last->primitive == FI__RECURRENCE) fi__lower_recurrence(l, last);
        else if (last->primitive == FI__ATTENTION) fi__lower_attention(l, last);
        else if (last->primitive == FI__SCAN) fi__lower_scan(l, last);
        else if (last->primitive == FI__SCATTER) fi__lower_scatter(l, last);
        else if (last->primitive == FI__ORDER) fi__lower_order(l, last);
        else if (last->primitive == FI__SUPPRESS) fi__lower_suppress(l, last);
        else if (last->primitive == FI__REGIONS) fi__lower_regions(l, last);
        else if (last->primitive == FI__CALL) fi__lower_call(l, last);
        else if (!group->anchor) fi__lower_map(l, group, NULL);
        else if (group->anchor->primitive == FI__REDUCE) fi__lower_reduce(l, group);
        else fi__lower_matrix_work(l, group);
        fi__describe_launches(l, group, first);
        FI__EACH (fi__value, stored, group->stores) {
            const fi__home *home = fi__destination(l, *stored);
            const fi__origin *latest =
                l->launches.count ? l->launches.items[l->launches.count - 1].origin : NULL;
            if ((*stored)->is_weight)
                home->buffer->origin = fi__join_origins(l->job, home->buffer->origin, latest);
            fi__settle(&l->homes, *stored, home);
        }
    }
    FI__EACH (fi__output, output, s->graph->outputs) {
        if (s->placements[output->value->id].slot == output->slot || !fi__count(output->value))
            continue;
        fi__home home = fi__slot_home(l->job, output->value, output->slot);
        fi__copy_into(l, output->value, &home);
        l->launches.items[l->launches.count - 1].boundary = FI__RESULT_BOUNDARY;
    }
    fi__undo(l->job);
}
