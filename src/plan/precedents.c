/* A layer's precedents are the tactics that it has taken at other sizes. Their kernels are compiled
   and their weights packed, so a new size that follows one costs only its planning.

   The list has a line for each: the size, a space and the tactic. The model keeps those of its own
   plans, and a record adds those that came with an engine. */
#include "plan/plan.h"

#include "base/text.h"

#include <math.h>
#include <stdlib.h>

enum {
    FI__STEPS_TO_DOUBLE = 4,                         /* sizes are logarithms of the work */
    FI__NEAR_STEPS = 2 * FI__STEPS_TO_DOUBLE,        /* beyond the precedents, and still covered */
    FI__STEPS_WORTH_DOUBLE = 4 * FI__STEPS_TO_DOUBLE /* of the cost that the model guesses */
};

fi__problem fi__problem_of(fi__key environment, const fi__group *group,
                           const fi__choices *choices) {
    const fi__origin *origin = fi__first_origin(group->anchor->origin);
    fi__problem problem = {
        fi__mix(fi__mix(environment, choices->family), origin ? (uint64_t)origin->step + 1 : 0),
        lround(FI__STEPS_TO_DOUBLE * log2(1 + fi__multiply_adds(group->anchor)))};
    return problem;
}

static const char *fi__own_precedents(const fi__workshop *shop, fi__key layer) {
    const char *list = (const char *)fi__table_get(&shop->precedents, layer);
    return list ? list : "";
}

static const char *fi__all_precedents(const fi__workshop *shop, fi__key layer) {
    const char *list = fi__held_record(&shop->jit.records, FI__TUNING_RECORD, layer);
    return list ? list : "";
}

/* The cost model judges between precedents, with a bias to the nearer and then the later. */
static const fi__candidate *fi__best_precedent(const char *list, long size, long reach,
                                               const fi__choices *choices) {
    const fi__candidate *best = NULL;
    double least_cost = INFINITY;
    bool has_smaller = false, has_larger = false;
    for (const char *line = list, *end; (end = strchr(line, '\n')); line = end + 1) {
        char *tactic;
        double steps = (double)strtol(line, &tactic, 10) - (double)size;
        const fi__candidate *candidate = fi__candidate_named(choices, tactic + (*tactic == ' '));
        if (!candidate) continue;
        has_smaller |= steps <= (double)reach;
        has_larger |= -steps <= (double)reach;
        double cost = candidate->microseconds * (1 + fabs(steps) / FI__STEPS_WORTH_DOUBLE);
        if (cost <= least_cost) best = candidate, least_cost = cost;
    }
    return has_smaller && has_larger ? best : NULL;
}

const fi__candidate *fi__ready_precedent(const fi__workshop *shop, fi__problem problem,
                                         const fi__choices *choices) {
    return fi__best_precedent(fi__own_precedents(shop, problem.layer), problem.size, INT32_MAX,
                              choices);
}

const fi__candidate *fi__near_precedent(const fi__workshop *shop, fi__problem problem,
                                        const fi__choices *choices) {
    return fi__best_precedent(fi__all_precedents(shop, problem.layer), problem.size, FI__NEAR_STEPS,
                              choices);
}

/* NULL if the list has the line already. */
static const char *fi__list_with(fi__job *job, const char *list, const char *line) {
    return strstr(fi__format(job, "\n%s", list), fi__format(job, "\n%s", line))
               ? NULL
               : fi__format(job, "%s%s", list, line);
}

void fi__add_precedent(fi__job *job, fi__workshop *shop, fi__problem problem, const char *tactic) {
    const char *line = fi__format(job, "%ld %s\n", problem.size, tactic);
    const char *own = fi__list_with(job, fi__own_precedents(shop, problem.layer), line);
    const char *all = fi__list_with(job, fi__all_precedents(shop, problem.layer), line);
    if (own)
        fi__table_put(job, shop->arena, &shop->precedents, problem.layer,
                      (void *)fi__keep_string(job, shop->arena, own));
    if (!all) return;
    fi__record record = {FI__TUNING_RECORD, problem.layer, all, strlen(all)};
    fi__hold_record(job, &shop->jit.records, record);
}
