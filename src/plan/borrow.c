/* A candidate's cost is the cost model's guess, corrected by the layer's times at other sizes, with
   a toll for the kernels that it would add. */
#include "plan/borrow.h"

#include <math.h>
#include <stdlib.h>

/* What a candidate must be guessed to win by, over those that the layer has taken. */
#define FI__TOLL_IF_COMPILED 1.03
#define FI__TOLL_TO_COMPILE 1.15
/* What one must win by in a step, if it slows the launches after it. */
#define FI__TOLL_TO_DISTURB 1.5
/* What a call of cuBLASLt takes on the host, beyond a launch of ours. A symbolic plan pays that for
   each new shape. */
#define FI__BLAS_HOST_MICROSECONDS 9

/* So many of the candidates that a layer does not know are looked at, in case another layer has
   had their kernels compiled. */
#define FI__MOST_STRANGERS 4

/* ---- Estimates ---- */

typedef struct fi__estimate {
    const fi__candidate *candidate;
    double microseconds;
    bool is_known, is_taken;       /* one that is taken pays no toll */
    const fi__known_tactic *timed; /* at the nearest size, or NULL */
} fi__estimate;

typedef FI__ARRAY(fi__estimate) fi__estimates;

static void fi__consider_known(const fi__table *by_name, const fi__known_tactics *list, long size) {
    FI__EACH (fi__known_tactic, known, *list) {
        fi__estimate *e = (fi__estimate *)fi__table_get(by_name, fi__mix_string(0, known->tactic));
        if (!e) continue;
        e->is_known = true;
        e->is_taken |= known->bucket != 0;
        if (known->correction != 0 &&
            (!e->timed || labs(known->size - size) <= labs(e->timed->size - size)))
            e->timed = known;
    }
}

/* A time tells the less, the farther its size is: half, at four times the work. */
static double fi__corrected_microseconds(const fi__estimate *e, long size) {
    if (!e->timed) return e->candidate->microseconds;
    double distance = (double)labs(e->timed->size - size) / (2 * FI__STEPS_TO_DOUBLE);
    return e->candidate->microseconds * exp(e->timed->correction / (1 + distance));
}

/* With the least toll that it can have. */
static double fi__least_cost(const fi__estimate *e) {
    return e->microseconds * (e->is_taken ? 1 : FI__TOLL_IF_COMPILED);
}

static int fi__compare_estimates(const void *left, const void *right) {
    const fi__estimate *a = (const fi__estimate *)left, *b = (const fi__estimate *)right;
    if (fi__least_cost(a) != fi__least_cost(b))
        return fi__least_cost(a) > fi__least_cost(b) ? 1 : -1;
    return (a->candidate > b->candidate) - (a->candidate < b->candidate);
}

/* The cheapest first. */
static fi__estimates fi__estimate_candidates(fi__job *job, const fi__problem *problem) {
    fi__estimates estimates = FI__ZERO;
    fi__table by_name = FI__ZERO;
    FI__EACH (fi__candidate, candidate, problem->choices->candidates) {
        fi__estimate estimate = {candidate, 0, false, false, NULL};
        FI__PUSH(job, estimates, estimate);
    }
    FI__EACH (fi__estimate, e, estimates)
        fi__table_put(job, &job->scratch, &by_name, fi__mix_string(0, e->candidate->name), e);
    fi__known_tactics timed_here = fi__timed_tactics(job, problem);
    fi__consider_known(&by_name, problem->known, problem->size);
    fi__consider_known(&by_name, &timed_here, problem->size);
    FI__EACH (fi__estimate, e, estimates) {
        if (problem->is_step) e->timed = NULL, e->is_taken = true;
        e->microseconds = fi__corrected_microseconds(e, problem->size);
        if (problem->is_symbolic && e->candidate->tactic->uses_blas)
            e->microseconds += FI__BLAS_HOST_MICROSECONDS;
    }
    FI__SORT(estimates, fi__compare_estimates);
    return estimates;
}

/* ---- Offers ---- */

/* With no tuning, what is on the disk has no say, so that a model's results never depend on it. */
static fi__kernel_list fi__new_kernels(fi__lowering *l, const fi__planner *planner,
                                       const fi__estimate *e, fi__launches launches) {
    bool looks_on_disk = e->is_known && !l->job->options->no_tuning;
    fi__kernel_list kernels = FI__ZERO;
    FI__EACH (fi__launch, launch, launches)
        if (launch->kernel && !launch->kernel->is_wanted &&
            !fi__is_compiled(l->job, l->jit, &planner->device, launch->kernel, looks_on_disk))
            FI__PUSH(l->job, kernels, launch->kernel);
    return kernels;
}

/* A tile leaves L1 small on each multiprocessor until that is next idle, which in a step may be
   never. Products that stream their weights through L1 then take half as long again. */
static bool fi__disturbs_step(fi__launches launches) {
    FI__EACH (fi__launch, launch, launches)
        if (launch->gemm || (launch->kernel && launch->kernel->prefers_shared_memory)) return true;
    return false;
}

static fi__offer fi__make_offer(fi__lowering *l, const fi__planner *planner, const fi__group *group,
                                const fi__estimate *e, bool is_step) {
    fi__launches launches = fi__try_candidate(l, group, e->candidate);
    fi__offer offer = {e->candidate, e->microseconds, fi__new_kernels(l, planner, e, launches)};
    if (is_step && fi__disturbs_step(launches)) offer.microseconds *= FI__TOLL_TO_DISTURB;
    if (e->is_taken) return offer;
    /* The kernels that fill weights are few and small, so they take no toll. */
    fi__split_off_setup(l->job, &launches);
    bool is_compiled = !fi__new_kernels(l, planner, e, launches).count;
    offer.microseconds *= is_compiled ? FI__TOLL_IF_COMPILED : FI__TOLL_TO_COMPILE;
    return offer;
}

/* Tolls, and cuBLASLt's time on the host, would undo the handicap of an unfitted guess. Such a
   candidate leads the list only if it has no other kind of rival. */
static bool fi__is_left_to_tuner(const fi__problem *problem, const fi__estimate *e) {
    return e->candidate->is_unfitted && (!e->is_known || problem->is_step) &&
           !problem->choices->candidates.items[0].is_unfitted;
}

fi__offers fi__weigh_candidates(fi__lowering *l, const fi__planner *planner, const fi__group *group,
                                const fi__problem *problem) {
    fi__estimates estimates = fi__estimate_candidates(l->job, problem);
    fi__offers offers = FI__ZERO;
    offers.best.microseconds = offers.ready.microseconds = INFINITY;
    int strangers = 0;
    FI__EACH (fi__estimate, e, estimates) {
        if (fi__is_left_to_tuner(problem, e)) continue;
        /* Building a candidate is slow, so it is done only for one that could lead. */
        if (fi__least_cost(e) >= offers.ready.microseconds) break;
        if (!e->is_known && strangers++ >= FI__MOST_STRANGERS &&
            e->microseconds * FI__TOLL_TO_COMPILE >= offers.best.microseconds)
            continue;
        fi__offer offer = fi__make_offer(l, planner, group, e, problem->is_step);
        if (offer.microseconds < offers.best.microseconds) offers.best = offer;
        if (offer.microseconds < offers.ready.microseconds && !offer.new_kernels.count)
            offers.ready = offer;
    }
    if (!offers.ready.candidate) offers.ready = offers.best;
    return offers;
}

/* ---- Waiting for the compiler ---- */

/* Those that fill weights may never be needed. */
static bool fi__must_compile(fi__job *job, fi__planner *planner, fi__launches launches) {
    FI__KEEP_ITEMS(job, &job->scratch, fi__launch, launches);
    fi__split_off_setup(job, &launches);
    FI__EACH (fi__launch, launch, launches)
        if (launch->kernel &&
            !fi__is_compiled(job, &planner->jit, &planner->device, launch->kernel, false))
            return true;
    return false;
}

static double fi__gain_of(const fi__decision *decision) {
    const fi__offers *offers = &decision->offers;
    return decision->problem.choices->uses *
           (offers->ready.microseconds - offers->best.microseconds);
}

/* What all layers would gain from each kernel, by its address. */
static fi__table fi__gains_by_kernel(fi__job *job, const fi__decisions *decisions) {
    fi__table gains = FI__ZERO;
    FI__EACH (fi__decision, decision, *decisions)
        FI__EACH (fi__kernel *, kernel, decision->offers.best.new_kernels)
            *FI__TOUCH(job, double, gains, (uintptr_t)*kernel) += fi__gain_of(decision);
    return gains;
}

static bool fi__repays_kernels(const fi__decision *decision, const fi__table *gains, double price) {
    FI__EACH (fi__kernel *, kernel, decision->offers.best.new_kernels)
        if (*(const double *)fi__item_at(gains, (uintptr_t)*kernel) < price) return false;
    return fi__gain_of(decision) > 0;
}

static double fi__guessed_plan_microseconds(const fi__card *card, const fi__decisions *decisions,
                                            const fi__launches *launches) {
    double total = launches->count * fi__launch_microseconds(card);
    FI__EACH (fi__decision, decision, *decisions)
        total += decision->problem.choices->uses * decision->offers.ready.microseconds;
    return total;
}

/* Each new kernel must save a share of the plan's time. Kernels compile side by side, so one wait
   serves all: a run takes them if it waits anyway, or if together they save much. */
fi__kernel_list fi__worthwhile_kernels(fi__job *job, fi__planner *planner,
                                       const fi__decisions *decisions, const fi__launches *launches,
                                       fi__purpose purpose) {
    const double least_for_each = 0.003, least_for_a_wait = 0.12;
    fi__kernel_list kernels = FI__ZERO, none = FI__ZERO;
    fi__table gains = fi__gains_by_kernel(job, decisions);
    double gain = 0,
           total = fi__guessed_plan_microseconds(&planner->device.card, decisions, launches);
    bool is_step = false;
    FI__EACH (fi__decision, decision, *decisions) {
        /* A step names even those with no gain, or the next lowering could settle for less. */
        bool wants = decision->problem.is_step
                         ? decision->offers.best.new_kernels.count > 0
                         : fi__repays_kernels(decision, &gains, least_for_each * total);
        if (!wants) continue;
        is_step |= decision->problem.is_step;
        gain += fi__gain_of(decision);
        FI__EACH (fi__kernel *, kernel, decision->offers.best.new_kernels)
            FI__PUSH(job, kernels, *kernel);
    }
    if (!kernels.count) return none;
    bool may_wait = purpose >= FI__FOR_COVERAGE ||
                    ((is_step || gain > least_for_a_wait * total) && !planner->is_prepared) ||
                    fi__must_compile(job, planner, *launches);
    return may_wait && fi__can_compile(job, &planner->jit, &planner->device) ? kernels : none;
}
