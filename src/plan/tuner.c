/* Picks tactics by the clock. One lowering gathers the problems that have no remembered winner,
   so that all their kernels compile at once; they are timed on scratch memory, with no need of
   real weights; a last lowering uses the winners. */
#include "plan/contest.h"

#include "base/snapshot.h"
#include "base/text.h"
#include "cuda/cache.h"
#include "plan/resident.h"

#include <stdlib.h>

enum { FI__MOST_FINALISTS = 14, FI__LONGEST_TIMED_PLAN = 200, FI__MOST_PLAN_BYTES = 1 << 30 };

/* What a layer takes for one bucket of sizes. */
typedef struct fi__decision {
    fi__problem problem;
    fi__key key, bucket; /* of the decision, and of its verdict */
    const fi__choices *choices;
    const char *verdict, *tactic;
    bool is_borrowed;
} fi__decision;

typedef struct fi__tuner {
    fi__job *job;
    fi__workshop *shop;
    fi__key environment;
    const fi__schedule *schedule;
    FI__ARRAY(fi__contest *) contests;
    fi__table entered, standings; /* by bucket: contests, and verdicts that are not yet final */
    FI__ARRAY(fi__decision) decisions; /* new in the latest lowering */
    bool is_preparation, keeps_accounts;
} fi__tuner;

/* A verdict has a line for each tactic that was timed, the winner's first: its name, a space and
   its nanoseconds. One that holds only for one version of cuBLASLt ends with a line for that. */
#define FI__BLAS_LINE "cuBLASLt "

static const char *fi__remember(fi__tuner *t, fi__key key, const char *verdict) {
    char *kept = (char *)fi__keep_string(t->job, t->shop->arena, verdict);
    fi__table_put(t->job, t->shop->arena, &t->shop->tuning, key, kept);
    return kept;
}

static const char *fi__recall(fi__tuner *t, fi__key key) {
    const char *verdict = (const char *)fi__table_get(&t->shop->tuning, key);
    if (verdict) return verdict;
    if (fi__table_get(&t->entered, key)) return (const char *)fi__table_get(&t->standings, key);
    fi__records *records = &t->shop->jit.records;
    verdict = fi__held_record(records, FI__TUNING_RECORD, key);
    if (!verdict) verdict = fi__cache_read(t->job, records, FI__TUNING_RECORD, key, 0);
    return verdict ? fi__remember(t, key, verdict) : NULL;
}

/* Only a verdict that depends on cuBLASLt's version pays for loading it. With no compiler for the
   trials, as where an engine is deployed, an old verdict is the best there is. */
static bool fi__is_outdated(fi__tuner *t, const char *verdict) {
    const char *line = verdict ? strstr(verdict, FI__BLAS_LINE) : NULL;
    fi__workshop *shop = t->shop;
    return line &&
           strtol(line + strlen(FI__BLAS_LINE), NULL, 10) !=
               fi__blas_version(t->job, &shop->blas) &&
           fi__can_compile(t->job, &shop->jit, &shop->device);
}

static bool fi__is_line_of(const char *line, const char *tactic) {
    return fi__starts_with(line, tactic) && strcspn(line, " ") == strlen(tactic);
}

static void fi__apply_verdict(const char *verdict, fi__choices *choices) {
    const fi__candidate *winner = fi__candidate_named(choices, verdict);
    if (winner) choices->chosen = winner;
    for (const char *line = verdict, *end; (end = strchr(line, '\n')); line = end + 1)
        FI__EACH (fi_candidate_info, listed, choices->listed)
            if (fi__is_line_of(line, listed->tactic))
                listed->ms = 1e-6 * (double)strtoll(line + strlen(listed->tactic), NULL, 10);
}

static void fi__enter_contest(fi__tuner *t, fi__key key, fi__lowering *l, const fi__group *group,
                              const fi__choices *choices) {
    fi__contest *contest = fi__plan_contest(l, group, choices);
    contest->key = key;
    fi__table_put(t->job, &t->job->scratch, &t->entered, key, contest);
    if (contest->trials.count > 1) FI__PUSH(t->job, t->contests, contest);
}

static fi__decision fi__decide_anew(fi__tuner *t, fi__lowering *l, const fi__group *group,
                                    fi__choices *choices, fi__decision decision) {
    bool is_serving = t->shop->is_prepared && !t->is_preparation,
         tunes = !t->job->options->no_tuning;
    /* Even a known winner might need a kernel to be loaded, and weights to be packed. */
    const fi__candidate *precedent =
        is_serving ? fi__ready_precedent(t->shop, decision.problem, choices) : NULL;
    if (!precedent && tunes) decision.verdict = fi__recall(t, decision.bucket);
    if (fi__is_outdated(t, decision.verdict)) {
        decision.bucket = fi__mix(decision.bucket, (uint64_t)t->shop->blas.version);
        decision.verdict = fi__recall(t, decision.bucket);
    } else if (!precedent && !decision.verdict && !t->is_preparation) {
        precedent = fi__near_precedent(t->shop, decision.problem, choices);
    }
    if (precedent) choices->chosen = precedent;
    else if (decision.verdict) fi__apply_verdict(decision.verdict, choices);
    else if (tunes && !is_serving && !fi__table_get(&t->entered, decision.bucket))
        fi__enter_contest(t, decision.bucket, l, group, choices);
    decision.tactic = choices->chosen->name;
    decision.is_borrowed = precedent != NULL;
    return decision;
}

/* So that a shape gives the same bits in every context, whatever has been tuned since. */
static const char *fi__earlier_verdict(void *tuner, const fi__group *group,
                                       const fi__choices *choices) {
    const fi__tuner *t = (const fi__tuner *)tuner;
    if (t->is_preparation || group->anchor->is_weight) return NULL;
    fi__key key = fi__mix(fi__problem_of(t->environment, group, choices).layer, choices->bucket);
    return (const char *)fi__table_get(&t->shop->decisions, key);
}

static void fi__choose_tactic(void *tuner, fi__lowering *l, const fi__group *group,
                              fi__choices *choices) {
    fi__tuner *t = (fi__tuner *)tuner;
    if (choices->candidates.count == 1 || group->anchor->is_weight) return;
    if (fi__files_have_changed(t->job)) fi__keep_to_resident_weights(l, group, choices);
    const char *earlier = fi__earlier_verdict(t, group, choices);
    if (earlier && fi__candidate_named(choices, earlier)) {
        fi__apply_verdict(earlier, choices);
        return;
    }
    fi__decision decision = FI__ZERO;
    decision.problem = fi__problem_of(t->environment, group, choices);
    decision.choices = choices;
    decision.key = fi__mix(decision.problem.layer, choices->bucket);
    decision.bucket = fi__mix(t->environment, choices->bucket);
    decision = fi__decide_anew(t, l, group, choices, decision);
    FI__PUSH(t->job, t->decisions, decision);
}

static void fi__keep_decisions(fi__tuner *t) {
    fi__job *job = t->job;
    fi__workshop *shop = t->shop;
    FI__EACH (fi__decision, decision, t->decisions) {
        if (!decision->is_borrowed)
            fi__add_precedent(job, shop, decision->problem, decision->tactic);
        const char *earlier = (const char *)fi__table_get(&shop->decisions, decision->key);
        if (earlier && !(t->is_preparation && decision->verdict)) continue;
        const char *verdict = decision->verdict
                                  ? decision->verdict
                                  : fi__keep_string(job, shop->arena, decision->tactic);
        fi__table_put(job, shop->arena, &shop->decisions, decision->key, (void *)verdict);
    }
}

static fi__launches fi__lower_with(fi__job *job, fi__workshop *shop, const fi__target *target,
                                   const fi__schedule *schedule, fi__tuner *tuner) {
    fi__lowering l = FI__ZERO;
    l.job = job;
    l.script = shop->script;
    l.schedule = schedule;
    l.target = target;
    l.jit = &shop->jit;
    l.blas = tuner ? &shop->blas : NULL;
    l.weights = tuner ? &shop->weights : NULL;
    l.choose = tuner ? fi__choose_tactic : NULL;
    l.foresee = tuner && !fi__files_have_changed(job) ? fi__earlier_verdict : NULL;
    l.chooser = tuner;
    l.keeps_accounts = !tuner || tuner->keeps_accounts;
    fi__lower(&l);
    return l.launches;
}

fi__launches fi__lower_untuned(fi__job *job, fi__workshop *shop, const fi__target *target,
                               const fi__schedule *schedule) {
    return fi__lower_with(job, shop, target, schedule, NULL);
}

/* ---- Contests ---- */

static fi__launches fi__lower_anew(fi__tuner *t) {
    t->decisions.count = 0;
    return fi__lower_with(t->job, t->shop, &t->shop->device.target, t->schedule, t);
}

static const char *fi__problem_text(fi__job *job, fi__value anchor) {
    return fi__format(job, "%s by %s to %s", fi__shape_text(job, &anchor->inputs[0]->shape),
                      fi__shape_text(job, &anchor->inputs[1]->shape),
                      fi__shape_text(job, &anchor->shape));
}

static const char *fi__verdict(const fi__tuner *t, const fi__contest *contest) {
    fi__job *job = t->job;
    fi__text verdict = FI__ZERO;
    for (int is_loser = 0; is_loser < 2; is_loser++)
        FI__EACH (fi__trial, trial, contest->trials)
            if ((trial->candidate != contest->winner) == is_loser)
                fi__append(job, &verdict, "%s %.0f\n", trial->candidate->name,
                           1000 * trial->microseconds);
    /* Which algorithm gemm.1 stands for is up to each version. */
    int version = t->shop->blas.version;
    if (version == FI__NO_BLAS || fi__starts_with(contest->winner->name, "gemm."))
        fi__append(job, &verdict, FI__BLAS_LINE "%d\n", version);
    return verdict.items;
}

static void fi__declare_winner(fi__tuner *t, fi__contest *contest, const fi__candidate *winner) {
    contest->winner = winner;
    fi__table_put(t->job, &t->job->scratch, &t->standings, contest->key,
                  (void *)fi__verdict(t, contest));
}

static void fi__hold_heat(fi__tuner *t, fi__contest *contest, fi__allocation *scratch) {
    fi__job *job = t->job;
    const char *problem = fi__problem_text(job, contest->anchor);
    /* The cost model's choice stands, and is not remembered: there may be room another time. */
    if (!fi__time_trials(job, t->shop, scratch, &contest->trials)) {
        fi__log(job, "not tuning %s: no room for %zu bytes on the GPU", problem,
                fi__scratch_bytes(&contest->trials));
        return;
    }
    FI__EACH (fi__trial, trial, contest->trials)
        fi__log(job, "timed %s: %s %.2f us, guessed %.2f", problem, trial->candidate->name,
                trial->microseconds, trial->candidate->microseconds);
    if (contest->trials.count) fi__declare_winner(t, contest, contest->trials.items[0].candidate);
}

/* A short kernel's time depends on its neighbours: on whether it finds room to start beside the one
   before, and on what is left in L2. So for a short layer that recurs, the whole plan is timed with
   each of the best. */
static int fi__finalists(const fi__contest *contest) {
    const double least_share = 0.05, longest = 30 /* microseconds */, furthest_behind = 1.4;
    const int fewest_uses = 4, most = FI__MIN(contest->trials.count, FI__MOST_FINALISTS);
    const fi__trial *heats = contest->trials.items;
    if (!contest->winner || contest->uses < fewest_uses || contest->share < least_share ||
        heats->candidate->microseconds > longest)
        return 0;
    int count = 1;
    while (count < most && heats[count].microseconds < furthest_behind * heats->microseconds)
        count++;
    return count;
}

static void fi__hold_final(fi__tuner *t, fi__contest *contest, fi__allocation *scratch) {
    const fi__candidate *winner = contest->winner;
    fi__trials finals = FI__ZERO;
    for (const fi__trial *heat = contest->trials.items; finals.count < fi__finalists(contest);
         heat++) {
        fi__declare_winner(t, contest, heat->candidate);
        FI__PUSH(t->job, finals, fi__make_trial(t->job, heat->candidate, fi__lower_anew(t), 1));
    }
    if (fi__time_trials(t->job, t->shop, scratch, &finals) && finals.count) {
        FI__EACH (fi__trial, trial, finals)
            fi__log(t->job, "timed the plan with %s: %.2f us", trial->candidate->name,
                    trial->microseconds);
        winner = finals.items[0].candidate;
    }
    fi__declare_winner(t, contest, winner);
}

/* A second round lets each layer answer what its neighbours chose in the first. */
static void fi__hold_finals(fi__tuner *t, fi__allocation *scratch) {
    FI__ARRAY(fi__contest *) close = FI__ZERO;
    FI__EACH (fi__contest *, contest, t->contests)
        if (fi__finalists(*contest) > 1) FI__PUSH(t->job, close, *contest);
    if (!close.count) return;
    fi__trial plan = fi__make_trial(t->job, NULL, fi__lower_anew(t), 1);
    if (plan.launches.count > FI__LONGEST_TIMED_PLAN || plan.scratch_bytes > FI__MOST_PLAN_BYTES)
        return;
    for (int round = 0; round < FI__MIN(close.count, 2); round++)
        FI__EACH (fi__contest *, contest, close) fi__hold_final(t, *contest, scratch);
}

static void fi__record_verdict(fi__tuner *t, const fi__contest *contest) {
    const char *verdict = fi__remember(t, contest->key, fi__verdict(t, contest));
    fi__record record = {FI__TUNING_RECORD, contest->key, verdict, strlen(verdict)};
    fi__log(t->job, "tuned %s: %s", fi__problem_text(t->job, contest->anchor),
            contest->winner->name);
    fi__cache_write(t->job, &t->shop->jit.records, record, 0);
}

static double fi__guessed_total(const fi__choices *choices) {
    return choices->uses * choices->candidates.items[0].microseconds;
}

/* Gives each its trials, by its share of the matrix work. Those left with one are called off. */
static void fi__ration_contests(fi__tuner *t) {
    double total = 0;
    FI__EACH (fi__decision, decision, t->decisions) total += fi__guessed_total(decision->choices);
    FI__EACH (fi__decision, decision, t->decisions) {
        fi__contest *contest = (fi__contest *)fi__table_get(&t->entered, decision->bucket);
        if (!contest) continue;
        contest->uses += decision->choices->uses;
        contest->share += fi__guessed_total(decision->choices) / total;
    }
    int kept = 0;
    FI__EACH (fi__contest *, contest, t->contests) {
        fi__ration_trials(*contest);
        if ((*contest)->trials.count > 1) t->contests.items[kept++] = *contest;
    }
    t->contests.count = kept;
}

static void fi__hold_contests(fi__tuner *t, const fi__stream *stream) {
    fi__job *job = t->job;
    fi__kernel_list kernels = FI__ZERO;
    FI__EACH (fi__contest *, contest, t->contests)
        fi__list_kernels(job, &(*contest)->trials, &kernels);
    fi__load_kernels(job, &t->shop->jit, &t->shop->device, &kernels);

    fi__allocation scratch = {stream, 0, 0};
    fi__cleanup allocated;
    fi__defer(job, &allocated, fi__free_device, &scratch);
    for (int i = 0; i < t->contests.count; i++) {
        fi__progress(job, "tuning", i, t->contests.count);
        fi__hold_heat(t, t->contests.items[i], &scratch);
    }
    fi__hold_finals(t, &scratch);
    FI__EACH (fi__contest *, contest, t->contests)
        if ((*contest)->winner) fi__record_verdict(t, *contest);
    fi__progress(job, "tuning", t->contests.count, t->contests.count);
    fi__undo(job);
}

fi__launches fi__lower_tuned(fi__job *job, fi__workshop *shop, const fi__stream *stream,
                             const fi__schedule *schedule, fi__purpose purpose) {
    fi__tuner t = FI__ZERO;
    t.job = job;
    t.shop = shop;
    t.schedule = schedule;
    t.is_preparation = purpose == FI__FOR_PREPARATION;
    t.keeps_accounts = fi__needs_accounts(shop, purpose);
    t.environment = fi__mix_string(fi__mix(fi__library_key(&shop->jit), job->options->portable),
                                   shop->device.name);
    fi__launches launches = fi__lower_anew(&t);
    if (t.contests.count) fi__ration_contests(&t);
    if (t.contests.count) {
        fi__hold_contests(&t, stream);
        launches = fi__lower_anew(&t);
    }
    fi__keep_decisions(&t);
    shop->is_prepared |= t.is_preparation;
    return launches;
}
