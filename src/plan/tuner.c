/* Picks tactics by the clock. One lowering gathers the problems that have no remembered winner,
   so that all their kernels compile at once; they are timed on scratch memory, with no need of
   real weights; a second lowering uses the winners. */
#include "plan/plan.h"

#include "base/text.h"
#include "cuda/cache.h"

#include <stdlib.h>

enum { FI__MOST_TRIALS = 6, FI__TIMING_ROUNDS = 3 };
/* Candidates that the cost model puts this far behind its favourite are not timed. */
#define FI__HOPELESS_RATIO 2.5
/* Small and finite, read as any float type. */
#define FI__SCRATCH_PATTERN 0x2e663c29u

typedef struct fi__trial {
    const fi__candidate *candidate;
    fi__launches launches;
    int repeats;
    fi__address bases[FI__FIRST_SLOT];
    double microseconds;
} fi__trial;

typedef struct fi__contest {
    fi__key key;
    fi__value anchor;
    FI__ARRAY(fi__trial) trials;
    const fi__candidate *substitute; /* the likeliest without a trial, if there is one */
    size_t scratch_bytes;
} fi__contest;

/* What a layer takes for one bucket of sizes. */
typedef struct fi__decision {
    fi__problem problem;
    fi__key key;
    const char *verdict, *tactic;
    bool is_borrowed;
} fi__decision;

typedef struct fi__tuner {
    fi__job *job;
    fi__workshop *shop;
    fi__key environment;
    FI__ARRAY(fi__contest) contests;
    fi__table entered;
    FI__ARRAY(fi__decision) decisions; /* new in the latest lowering */
    bool is_preparation, keeps_accounts;
} fi__tuner;

/* A verdict has a line for each tactic that was timed, the winner's first: its name, a space and
   its nanoseconds. */
static const char *fi__remember(fi__tuner *t, fi__key key, const char *verdict) {
    char *kept = (char *)fi__keep_string(t->job, t->shop->arena, verdict);
    fi__table_put(t->job, t->shop->arena, &t->shop->tuning, key, kept);
    return kept;
}

static const char *fi__recall(fi__tuner *t, fi__key key) {
    const char *verdict = (const char *)fi__table_get(&t->shop->tuning, key);
    if (verdict || fi__table_get(&t->entered, key)) return verdict;
    fi__records *records = &t->shop->jit.records;
    verdict = fi__held_record(records, FI__TUNING_RECORD, key);
    if (!verdict) verdict = fi__cache_read(t->job, records, FI__TUNING_RECORD, key, 0);
    return verdict ? fi__remember(t, key, verdict) : NULL;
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

/* Returns the scratch memory that the launches need. Their buffers share it as in a real plan,
   except that inputs last throughout, so that every repeat reads the same numbers. */
static size_t fi__bind_to_scratch(fi__job *job, fi__launches *launches) {
    FI__ARRAY(fi__buffer *) buffers = FI__ZERO;
    fi__residences residences = FI__ZERO;
    for (int at = 0; at < launches->count; at++) {
        for (int i = 0; i < launches->items[at].reference_count; i++) {
            const fi__reference *reference = &launches->items[at].references[i];
            fi__buffer *buffer = reference->buffer;
            if (!buffer->residence) {
                buffer->residence = fi__new_residence(job, buffer, FI__ARENA_BASE);
                buffer->residence->first = reference->is_written ? at : 0;
                buffer->residence->last = reference->is_written ? at : launches->count - 1;
                FI__PUSH(job, buffers, buffer);
                FI__PUSH(job, residences, buffer->residence);
            }
            buffer->residence->last = FI__MAX(buffer->residence->last, at);
        }
    }
    size_t bytes = fi__pack_residences(job, &residences, launches->count);
    FI__EACH (fi__launch, launch, *launches) *launch = fi__bind_launch(job, &job->scratch, launch);
    FI__EACH (fi__buffer *, buffer, buffers) (*buffer)->residence = NULL;
    return bytes;
}

/* The cost model is at its worst between one family of tactics and another. */
static bool fi__has_trial_of_family(const fi__contest *contest, const char *name) {
    FI__EACH (fi__trial, trial, contest->trials)
        if (strncmp(trial->candidate->name, name, strcspn(name, ".")) == 0) return true;
    return false;
}

static void fi__enter_contest(fi__tuner *t, fi__key key, fi__lowering *l, const fi__group *group,
                              const fi__choices *choices) {
    const double long_enough = 150; /* microseconds, against the noise of the events */
    double favourite = choices->candidates.items[0].microseconds;
    fi__contest contest = FI__ZERO;
    contest.key = key;
    contest.anchor = group->anchor;
    FI__EACH (fi__candidate, candidate, choices->candidates) {
        bool is_likely = (contest.trials.count < FI__MOST_TRIALS ||
                          !fi__has_trial_of_family(&contest, candidate->name)) &&
                         candidate->microseconds < FI__HOPELESS_RATIO * favourite;
        if (!is_likely && !choices->is_forced) {
            if (!contest.substitute) contest.substitute = candidate;
            continue;
        }
        fi__trial trial = FI__ZERO;
        trial.candidate = candidate;
        trial.launches = fi__try_candidate(l, group, candidate);
        trial.repeats = (int)FI__MIN(1 + long_enough / favourite, 16);
        fi__split_off_setup(t->job, &trial.launches);
        size_t bytes = fi__bind_to_scratch(t->job, &trial.launches);
        contest.scratch_bytes = FI__MAX(contest.scratch_bytes, bytes);
        FI__PUSH(t->job, contest.trials, trial);
    }
    fi__table_put(t->job, &t->job->scratch, &t->entered, key, t);
    if (contest.trials.count > 1) FI__PUSH(t->job, t->contests, contest);
}

static fi__decision fi__decide_anew(fi__tuner *t, fi__lowering *l, const fi__group *group,
                                    fi__choices *choices, fi__decision decision) {
    fi__key bucket = fi__mix(t->environment, choices->bucket);
    bool is_serving = t->shop->is_prepared && !t->is_preparation,
         tunes = !t->job->options->no_tuning;
    /* Even a known winner might need a kernel to be loaded, and weights to be packed. */
    const fi__candidate *precedent =
        is_serving ? fi__ready_precedent(t->shop, decision.problem, choices) : NULL;
    if (!precedent && tunes) decision.verdict = fi__recall(t, bucket);
    if (!precedent && !decision.verdict && !t->is_preparation)
        precedent = fi__near_precedent(t->shop, decision.problem, choices);
    if (precedent) choices->chosen = precedent;
    else if (decision.verdict) fi__apply_verdict(decision.verdict, choices);
    else if (tunes && !is_serving && !fi__table_get(&t->entered, bucket))
        fi__enter_contest(t, bucket, l, group, choices);
    decision.tactic = choices->chosen->name;
    decision.is_borrowed = precedent != NULL;
    return decision;
}

static void fi__choose_tactic(void *tuner, fi__lowering *l, const fi__group *group,
                              fi__choices *choices) {
    fi__tuner *t = (fi__tuner *)tuner;
    if (choices->candidates.count == 1 || group->anchor->is_weight) return;
    fi__decision decision = FI__ZERO;
    decision.problem = fi__problem_of(t->environment, group, choices);
    decision.key = fi__mix(decision.problem.layer, choices->bucket);
    /* So that a shape gives the same bits in every context, whatever has been tuned since. */
    const char *earlier = (const char *)fi__table_get(&t->shop->decisions, decision.key);
    if (earlier && !t->is_preparation && fi__candidate_named(choices, earlier)) {
        fi__apply_verdict(earlier, choices);
        return;
    }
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

static void fi__issue_trial(fi__job *job, const fi__stream *stream, void *data) {
    const fi__trial *trial = (const fi__trial *)data;
    for (int repeat = 0; repeat < trial->repeats; repeat++)
        FI__EACH (fi__launch, launch, trial->launches)
            fi__issue(job, stream, launch, trial->bases, true);
}

typedef struct fi__rehearsal {
    fi__blas *blas;
    const fi__stream *stream;
    const fi__launch *launch;
    const fi__address *bases;
} fi__rehearsal;

static void fi__rehearse_product(fi__job *job, void *data) {
    const fi__rehearsal *r = (const fi__rehearsal *)data;
    fi__prepare_gemm(job, r->blas, r->launch->gemm);
    fi__issue(job, r->stream, r->launch, r->bases, false);
}

/* Runs each product once, as a job of its own that may fail. cuBLASLt also loads a kernel on first
   use, which could not be captured. */
static bool fi__blas_accepts(fi__tuner *t, const fi__stream *stream, const fi__trial *trial) {
    FI__EACH (fi__launch, launch, trial->launches) {
        if (!launch->gemm) continue;
        fi__rehearsal rehearsal = {&t->shop->blas, stream, launch, trial->bases};
        fi_error error;
        fi__open_blas(t->job, rehearsal.blas);
        if (fi__attempt(t->job->options, &error, fi__rehearse_product, &rehearsal) == FI_OK)
            continue;
        fi__log(t->job, "refused %s: %s", trial->candidate->name, error.message);
        return false;
    }
    return true;
}

/* The trials take turns, so that a change of clock speed falls on all of them. */
static void fi__time_trials(fi__job *job, const fi__stream *stream, const fi__contest *contest) {
    int count = contest->trials.count, laps = FI__TIMING_ROUNDS * count;
    fi__stopwatch watch;
    fi__start_stopwatch(job, &watch, stream, laps + 1);
    FI__EACH (fi__trial, trial, contest->trials)
        fi__capture_timed(job, &watch, fi__issue_trial, trial);
    for (int lap = 0; lap < laps; lap++) {
        fi__mark_time(job, &watch, lap, false);
        FI__CUDA(job, stream->device, cuGraphLaunch, watch.graphs.items[lap % count],
                 stream->handle);
    }
    fi__mark_time(job, &watch, laps, false);
    FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
    for (int lap = 0; lap < laps; lap++) {
        fi__trial *trial = &contest->trials.items[lap % count];
        double microseconds = 1000 * fi__lap_ms(job, &watch, lap) / trial->repeats;
        if (lap < count || microseconds < trial->microseconds) trial->microseconds = microseconds;
    }
    fi__undo(job);
}

static const char *fi__problem_text(fi__job *job, fi__value anchor) {
    return fi__format(job, "%s by %s to %s", fi__shape_text(job, &anchor->inputs[0]->shape),
                      fi__shape_text(job, &anchor->inputs[1]->shape),
                      fi__shape_text(job, &anchor->shape));
}

static void fi__append_trial(fi__job *job, fi__text *verdict, const fi__trial *trial) {
    fi__append(job, verdict, "%s %.0f\n", trial->candidate->name, 1000 * trial->microseconds);
}

static void fi__decide(fi__tuner *t, const fi__contest *contest) {
    fi__job *job = t->job;
    const char *problem = fi__problem_text(job, contest->anchor);
    const fi__trial *best = contest->trials.items;
    FI__EACH (fi__trial, trial, contest->trials) {
        fi__log(job, "timed %s: %s %.2f us, guessed %.2f", problem, trial->candidate->name,
                trial->microseconds, trial->candidate->microseconds);
        if (trial->microseconds < best->microseconds) best = trial;
    }
    fi__log(job, "tuned %s: %s %.2f us", problem, best->candidate->name, best->microseconds);
    fi__text verdict = FI__ZERO;
    fi__append_trial(job, &verdict, best);
    FI__EACH (fi__trial, trial, contest->trials)
        if (trial != best) fi__append_trial(job, &verdict, trial);
    fi__remember(t, contest->key, verdict.items);
    fi__record record = {FI__TUNING_RECORD, contest->key, verdict.items, (size_t)verdict.count};
    fi__cache_write(job, &t->shop->jit.records, record, 0);
}

static void fi__hold_contest(fi__tuner *t, fi__contest *contest, fi__allocation *scratch) {
    fi__job *job = t->job;
    const fi__stream *stream = scratch->stream;
    /* The cost model's choice stands, and is not remembered: there may be room another time. */
    if (!fi__try_reserving(job, scratch, contest->scratch_bytes)) {
        fi__log(job, "not tuning %s: no room for %zu bytes on the GPU",
                fi__problem_text(job, contest->anchor), contest->scratch_bytes);
        return;
    }
    FI__CUDA(job, stream->device, cuMemsetD32Async, scratch->address, FI__SCRATCH_PATTERN,
             contest->scratch_bytes / 4, stream->handle);
    int accepted = 0;
    FI__EACH (fi__trial, trial, contest->trials) {
        trial->bases[FI__ARENA_BASE] = scratch->address;
        if (fi__blas_accepts(t, stream, trial)) contest->trials.items[accepted++] = *trial;
    }
    contest->trials.count = accepted;
    if (accepted) {
        fi__time_trials(job, stream, contest);
        fi__decide(t, contest);
    } else if (contest->substitute) {
        fi__remember(t, contest->key, contest->substitute->name);
    }
}

static void fi__hold_contests(fi__tuner *t, const fi__stream *stream) {
    fi__job *job = t->job;
    fi__kernel_list kernels = FI__ZERO;
    FI__EACH (fi__contest, contest, t->contests)
        FI__EACH (fi__trial, trial, contest->trials)
            FI__EACH (fi__launch, launch, trial->launches)
                if (launch->kernel) FI__PUSH(job, kernels, launch->kernel);
    fi__load_kernels(job, &t->shop->jit, &t->shop->device, &kernels);

    fi__allocation scratch = {stream, 0, 0};
    fi__cleanup allocated;
    fi__defer(job, &allocated, fi__free_device, &scratch);
    for (int i = 0; i < t->contests.count; i++) {
        fi__progress(job, "tuning", i, t->contests.count);
        fi__hold_contest(t, &t->contests.items[i], &scratch);
    }
    fi__progress(job, "tuning", t->contests.count, t->contests.count);
    fi__undo(job);
}

static fi__launches fi__lower_with(fi__job *job, fi__workshop *shop, const fi__target *target,
                                   const fi__schedule *schedule, fi__tuner *tuner) {
    fi__lowering l = FI__ZERO;
    l.job = job;
    l.script = shop->script;
    l.schedule = schedule;
    l.target = target;
    l.jit = &shop->jit;
    l.weights = tuner ? &shop->weights : NULL;
    l.choose = tuner ? fi__choose_tactic : NULL;
    l.chooser = tuner;
    l.keeps_accounts = !tuner || tuner->keeps_accounts;
    fi__lower(&l);
    return l.launches;
}

fi__launches fi__lower_untuned(fi__job *job, fi__workshop *shop, const fi__target *target,
                               const fi__schedule *schedule) {
    return fi__lower_with(job, shop, target, schedule, NULL);
}

fi__launches fi__lower_tuned(fi__job *job, fi__workshop *shop, const fi__stream *stream,
                             const fi__schedule *schedule, fi__purpose purpose) {
    fi__tuner t = FI__ZERO;
    t.job = job;
    t.shop = shop;
    t.is_preparation = purpose == FI__FOR_PREPARATION;
    t.keeps_accounts = fi__needs_accounts(shop, purpose);
    t.environment = fi__mix_string(fi__mix(fi__library_key(&shop->jit), job->options->portable),
                                   shop->device.name);
    fi__launches launches = fi__lower_with(job, shop, &shop->device.target, schedule, &t);
    if (t.contests.count) {
        fi__hold_contests(&t, stream);
        t.decisions.count = 0;
        launches = fi__lower_with(job, shop, &shop->device.target, schedule, &t);
    }
    fi__keep_decisions(&t);
    shop->is_prepared |= t.is_preparation;
    return launches;
}
