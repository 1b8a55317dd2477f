#include "plan/known.h"

#include "base/text.h"

#include <math.h>
#include <stdlib.h>

/* ---- Records. A line has a tactic, a size, the correction in thousandths, and a bucket. ---- */

static fi__known_tactics *fi__known_tactics_of(fi__job *job, fi__planner *planner, fi__key layer) {
    fi__known_tactics *list = (fi__known_tactics *)fi__table_get(&planner->known_tactics, layer);
    if (!list) {
        list = FI__KEEP(job, planner->arena, fi__known_tactics, 1);
        fi__table_put(job, planner->arena, &planner->known_tactics, layer, list);
    }
    const char *text =
        list->count ? NULL : fi__held_record(&planner->jit.records, FI__TUNING_RECORD, layer);
    for (char *words[2]; fi__take_line(job, planner, &text, words);) {
        fi__known_tactic known = {words[0], strtol(words[1], &words[1], 10), 0, 0, true, NULL};
        known.correction = 1e-3 * (double)strtol(words[1], &words[1], 10);
        known.bucket = strtoull(words[1], NULL, 16);
        FI__PUSH_IN(job, planner->arena, *list, known);
    }
    return list;
}

/* Of the first `count`. */
static bool fi__is_listed_already(const fi__known_tactics *list, int count,
                                  const fi__known_tactic *known) {
    for (const fi__known_tactic *other = list->items; count--; other++)
        if (other->size == known->size && fi__equal_strings(other->tactic, known->tactic) &&
            (other->correction != 0 || known->correction == 0))
            return true;
    return false;
}

static fi__text fi__known_tactics_text(fi__job *job, const fi__known_tactics *list) {
    fi__text text = FI__ZERO;
    FI__EACH (fi__known_tactic, known, *list) {
        fi__key bucket = known->is_symbolic ? known->bucket : 0;
        if (bucket || !fi__is_listed_already(list, (int)(known - list->items), known))
            fi__append(job, &text, "%s %ld %ld %llx\n", known->tactic, known->size,
                       lround(1000 * known->correction), (unsigned long long)bucket);
    }
    return text;
}

void fi__record_known_tactics(fi__job *job, fi__planner *planner) {
    for (size_t i = 0; i < planner->known_tactics.capacity; i++) {
        const fi__entry *layer = &planner->known_tactics.entries[i];
        if (!layer->item) continue;
        fi__text text = fi__known_tactics_text(job, (const fi__known_tactics *)layer->item);
        const char *held = fi__held_record(&planner->jit.records, FI__TUNING_RECORD, layer->key);
        fi__record record = {FI__TUNING_RECORD, layer->key, text.items, (size_t)text.count};
        if (text.count && (!held || !fi__equal_strings(held, text.items)))
            fi__hold_record(job, &planner->jit.records, record);
    }
}

/* ---- Problems ---- */

fi__problem fi__problem_of(fi__job *job, fi__planner *planner, fi__key environment,
                           const fi__group *group, const fi__choices *choices, bool is_symbolic) {
    const fi__origin *origin = fi__first_origin(group->anchor->origin);
    fi__key layer =
        fi__mix(fi__mix(environment, choices->family), origin ? (uint64_t)origin->step + 1 : 0);
    long size = lround(FI__STEPS_TO_DOUBLE * log2(1 + fi__multiply_adds(group->anchor, fi__guess)));
    fi__key bucket = fi__mix(fi__mix(choices->bucket, is_symbolic), job->options->no_tuning);
    fi__problem problem = {
        choices, fi__known_tactics_of(job, planner, layer), size, bucket, is_symbolic, NULL, false};
    return problem;
}

const fi__known_tactic *fi__taken_tactic(const fi__problem *problem) {
    FI__EACH (fi__known_tactic, known, *problem->known)
        if (known->bucket == problem->bucket &&
            fi__candidate_named(problem->choices, known->tactic))
            return known;
    return NULL;
}

bool fi__is_near_known(const fi__problem *problem) {
    const int reach = 2 * FI__STEPS_TO_DOUBLE;
    bool has_smaller = false, has_larger = false;
    FI__EACH (fi__known_tactic, known, *problem->known) {
        if (!fi__candidate_named(problem->choices, known->tactic)) continue;
        has_smaller |= known->size <= problem->size + reach;
        has_larger |= known->size >= problem->size - reach;
    }
    return has_smaller && has_larger;
}

/* The winner may have won within a plan, and so counts as the fastest. The corrections add up to 0,
   so that they do not tell against the candidates that have none. */
fi__known_tactics fi__timed_tactics(fi__job *job, const fi__problem *problem) {
    fi__known_tactics timed = FI__ZERO;
    if (!problem->result) return timed;
    const fi__tactic_time *winner = problem->result->times.items;
    double fastest = INFINITY, sum = 0;
    FI__EACH (fi__tactic_time, time, problem->result->times)
        fastest = FI__MIN(fastest, time->microseconds);
    FI__EACH (fi__tactic_time, time, problem->result->times) {
        const fi__candidate *candidate = fi__candidate_named(problem->choices, time->tactic);
        if (!candidate || !(fastest > 0)) continue;
        double ratio = (time == winner ? fastest : time->microseconds) / candidate->microseconds;
        fi__known_tactic known = {candidate->name, problem->size, log(ratio), 0, false, NULL};
        sum += known.correction;
        FI__PUSH(job, timed, known);
    }
    FI__EACH (fi__known_tactic, known, timed) known->correction -= sum / timed.count;
    return timed;
}

void fi__learn_tactics(fi__job *job, fi__planner *planner, const fi__problem *problem,
                       bool overrules) {
    fi__known_tactics *list = problem->known, timed = fi__timed_tactics(job, problem);
    FI__EACH (fi__known_tactic, known, timed)
        if (!fi__is_listed_already(list, list->count, known))
            FI__PUSH_IN(job, planner->arena, *list, *known);
    fi__known_tactic taken = {problem->choices->chosen->name, problem->size,  0, problem->bucket,
                              problem->is_symbolic,           problem->result};
    const fi__known_tactic *earlier = fi__taken_tactic(problem);
    if (!earlier) FI__PUSH_IN(job, planner->arena, *list, taken);
    else if (overrules) list->items[earlier - list->items] = taken;
}
