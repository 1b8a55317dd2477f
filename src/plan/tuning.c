#include "plan/tuning.h"

#include "base/text.h"

#include <math.h>
#include <stdlib.h>

/* ---- Records. Each line is two words. ---- */

/* Takes a line off `text`, with its words in the model's memory. False if there is none. */
static bool fi__take_line(fi__job *job, fi__planner *planner, const char **text, char *words[2]) {
    const char *end = *text ? strchr(*text, '\n') : NULL;
    if (!end) return false;
    words[0] = FI__COPY(job, planner->arena, char, *text, end + 1 - *text);
    words[0][end - *text] = 0;
    words[1] = words[0] + strcspn(words[0], " ");
    if (*words[1]) *words[1]++ = 0;
    *text = end + 1;
    return true;
}

/* ---- Results. A line has a tactic and its nanoseconds, or this word and a version. ---- */

#define FI__BLAS_WORD "cuBLASLt"

const fi__tuning_result *fi__find_result(fi__job *job, fi__planner *planner, fi__key bucket) {
    fi__tuning_result *result = (fi__tuning_result *)fi__table_get(&planner->results, bucket);
    if (result) return result;
    const char *text = fi__held_record(&planner->jit.records, FI__TUNING_RECORD, bucket);
    if (!text) text = fi__cache_read(job, &planner->jit.records, FI__TUNING_RECORD, bucket, 0);
    fi__tuning_result read = FI__ZERO;
    for (char *words[2]; fi__take_line(job, planner, &text, words);) {
        long long number = strtoll(words[1], NULL, 10);
        fi__tactic_time time = {words[0], 1e-3 * (double)number};
        if (fi__equal_strings(words[0], FI__BLAS_WORD)) read.blas_version = (int)number;
        else FI__PUSH_IN(job, planner->arena, read.times, time);
    }
    if (!read.times.count) return NULL;
    result = FI__COPY(job, planner->arena, fi__tuning_result, &read, 1);
    fi__table_put(job, planner->arena, &planner->results, bucket, result);
    return result;
}

void fi__store_result(fi__job *job, fi__planner *planner, fi__key bucket,
                      const fi__tuning_result *result) {
    fi__text text = FI__ZERO;
    fi__tuning_result *kept = FI__COPY(job, planner->arena, fi__tuning_result, result, 1);
    FI__KEEP_ITEMS(job, planner->arena, fi__tactic_time, kept->times);
    fi__table_put(job, planner->arena, &planner->results, bucket, kept);
    FI__EACH (fi__tactic_time, time, result->times)
        fi__append(job, &text, "%s %.0f\n", time->tactic, 1000 * time->microseconds);
    if (result->blas_version) fi__append(job, &text, FI__BLAS_WORD " %d\n", result->blas_version);
    fi__record record = {FI__TUNING_RECORD, bucket, text.items, (size_t)text.count};
    fi__cache_write(job, &planner->jit.records, record, 0);
}

/* ---- Known tactics. A line has a size and a tactic. ---- */

enum {
    FI__STEPS_TO_DOUBLE = 4,                         /* sizes are logarithms of the work */
    FI__NEAR_STEPS = 2 * FI__STEPS_TO_DOUBLE,        /* beyond the known sizes, and still covered */
    FI__STEPS_WORTH_DOUBLE = 4 * FI__STEPS_TO_DOUBLE /* of the cost that the model guesses */
};

typedef struct fi__known_tactic {
    long size;
    const char *tactic;
    bool is_ready; /* a plan of this model has taken it, and not only an engine's */
} fi__known_tactic;

typedef FI__ARRAY(fi__known_tactic) fi__known_tactics;

fi__problem fi__problem_of(fi__key environment, const fi__group *group,
                           const fi__choices *choices) {
    const fi__origin *origin = fi__first_origin(group->anchor->origin);
    fi__problem problem = {
        fi__mix(fi__mix(environment, choices->family), origin ? (uint64_t)origin->step + 1 : 0),
        lround(FI__STEPS_TO_DOUBLE * log2(1 + fi__multiply_adds(group->anchor)))};
    return problem;
}

static fi__known_tactics *fi__known_tactics_of(fi__job *job, fi__planner *planner, fi__key layer) {
    fi__known_tactics *list = (fi__known_tactics *)fi__table_get(&planner->known_tactics, layer);
    if (!list) {
        list = FI__KEEP(job, planner->arena, fi__known_tactics, 1);
        fi__table_put(job, planner->arena, &planner->known_tactics, layer, list);
    }
    const char *text =
        list->count ? NULL : fi__held_record(&planner->jit.records, FI__TUNING_RECORD, layer);
    for (char *words[2]; fi__take_line(job, planner, &text, words);) {
        fi__known_tactic known = {strtol(words[0], NULL, 10), words[1], false};
        FI__PUSH_IN(job, planner->arena, *list, known);
    }
    return list;
}

/* The cost model judges between them, with a bias to the nearer and then the later. */
const fi__candidate *fi__best_known_tactic(fi__job *job, fi__planner *planner, fi__problem problem,
                                           const fi__choices *choices, bool must_be_ready) {
    const fi__known_tactics *list = fi__known_tactics_of(job, planner, problem.layer);
    const fi__candidate *best = NULL;
    double least_cost = INFINITY;
    bool has_smaller = must_be_ready, has_larger = must_be_ready;
    FI__EACH (fi__known_tactic, known, *list) {
        const fi__candidate *candidate = fi__candidate_named(choices, known->tactic);
        if (!candidate || (must_be_ready && !known->is_ready)) continue;
        double steps = (double)known->size - (double)problem.size;
        has_smaller |= steps <= FI__NEAR_STEPS;
        has_larger |= -steps <= FI__NEAR_STEPS;
        double cost = candidate->microseconds * (1 + fabs(steps) / FI__STEPS_WORTH_DOUBLE);
        if (cost <= least_cost) best = candidate, least_cost = cost;
    }
    return has_smaller && has_larger ? best : NULL;
}

void fi__add_known_tactic(fi__job *job, fi__planner *planner, fi__problem problem,
                          const char *tactic) {
    fi__known_tactics *list = fi__known_tactics_of(job, planner, problem.layer);
    FI__EACH (fi__known_tactic, known, *list) {
        if (known->size != problem.size || !fi__equal_strings(known->tactic, tactic)) continue;
        known->is_ready = true;
        return;
    }
    fi__known_tactic fresh = {problem.size, tactic, true};
    FI__PUSH_IN(job, planner->arena, *list, fresh);
}

void fi__record_known_tactics(fi__job *job, fi__planner *planner) {
    for (size_t i = 0; i < planner->known_tactics.capacity; i++) {
        const fi__known_tactics *list =
            (const fi__known_tactics *)planner->known_tactics.entries[i].item;
        fi__key layer = planner->known_tactics.entries[i].key;
        if (!list) continue;
        fi__text text = FI__ZERO;
        FI__EACH (fi__known_tactic, known, *list)
            fi__append(job, &text, "%ld %s\n", known->size, known->tactic);
        const char *held = fi__held_record(&planner->jit.records, FI__TUNING_RECORD, layer);
        fi__record record = {FI__TUNING_RECORD, layer, text.items, (size_t)text.count};
        if (text.count && (!held || !fi__equal_strings(held, text.items)))
            fi__hold_record(job, &planner->jit.records, record);
    }
}
