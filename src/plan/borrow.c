/* Chooses a tactic with no trial: by the cost model, corrected by the layer's times at other sizes,
   and with tolls for the kernels and the packed weights that a candidate would add. */
#include "plan/known.h"

#include <math.h>
#include <stdlib.h>

/* What a candidate must be guessed to win by, over those that the layer has taken. */
#define FI__TOLL_IF_COMPILED 1.03
#define FI__TOLL_TO_COMPILE 1.15
/* Weights stay beside those that are packed in other ways. So many more double a cost. */
#define FI__DOUBLING_WEIGHT_BYTES 64e6
/* What a call of cuBLASLt takes on the host, beyond a launch of ours. A symbolic plan pays that for
   each new shape. */
#define FI__BLAS_HOST_MICROSECONDS 5

typedef struct fi__estimate {
    const fi__candidate *candidate;
    double microseconds;
    bool is_known, is_taken;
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
    return e->microseconds *
           (e->is_taken ? 1 : (e->is_known ? FI__TOLL_IF_COMPILED : FI__TOLL_TO_COMPILE));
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
        e->microseconds = fi__corrected_microseconds(e, problem->size);
        if (problem->is_symbolic && e->candidate->tactic->uses_blas)
            e->microseconds += FI__BLAS_HOST_MICROSECONDS;
    }
    FI__SORT(estimates, fi__compare_estimates);
    return estimates;
}

/* With no tuning, what is on the disk has no say, so that a model's results never depend on it. */
static bool fi__are_compiled(fi__lowering *l, const fi__planner *planner, fi__launches launches) {
    FI__EACH (fi__launch, launch, launches)
        if (launch->kernel && !fi__is_compiled(l->job, l->jit, &planner->device, launch->kernel,
                                               !l->job->options->no_tuning))
            return false;
    return true;
}

static void fi__bid(fi__offer *offer, const fi__estimate *e, double toll) {
    if (offer->candidate && offer->microseconds <= e->microseconds * toll) return;
    offer->candidate = e->candidate;
    offer->microseconds = e->microseconds * toll;
}

fi__offers fi__weigh_candidates(fi__lowering *l, const fi__planner *planner, const fi__group *group,
                                const fi__problem *problem) {
    fi__estimates estimates = fi__estimate_candidates(l->job, problem);
    fi__offers offers = {{NULL, INFINITY}, {NULL, INFINITY}};
    FI__EACH (fi__estimate, e, estimates) {
        /* Building a candidate is slow, so it is done only for one that could lead. */
        if (fi__least_cost(e) > (e->is_known ? offers.ready : offers.best).microseconds) continue;
        fi__launches launches = fi__try_candidate(l, group, e->candidate);
        bool is_compiled = e->is_known && fi__are_compiled(l, planner, launches);
        double packing = (double)fi__absent_weight_bytes(l, launches) / FI__DOUBLING_WEIGHT_BYTES;
        double toll =
            e->is_taken ? 1 : packing + (is_compiled ? FI__TOLL_IF_COMPILED : FI__TOLL_TO_COMPILE);
        fi__bid(&offers.best, e, toll);
        if (is_compiled) fi__bid(&offers.ready, e, toll);
    }
    if (!offers.ready.candidate) offers.ready = offers.best;
    return offers;
}
