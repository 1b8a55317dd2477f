/* Autotuning: picks tactics by the clock. One lowering gathers the problems that have no result
   yet, so that all their kernels compile at once; they are timed on scratch memory, with no need of
   real weights; a last lowering uses the winners. */
#include "plan/trials.h"

#include "base/snapshot.h"
#include "base/text.h"

enum { FI__MOST_PLAN_TRIALS = 14, FI__LONGEST_TIMED_PLAN = 200, FI__MOST_PLAN_BYTES = 1 << 30 };

/* What a layer takes for one bucket of sizes. */
typedef struct fi__decision {
    fi__problem problem;
    fi__key key, bucket; /* of the decision, and of its result */
    const fi__choices *choices;
    const fi__tuning_result *result; /* or NULL */
    const char *tactic;
    bool is_borrowed; /* from another size */
} fi__decision;

typedef struct fi__tuner {
    fi__job *job;
    fi__planner *planner;
    fi__key environment;
    const fi__schedule *schedule;
    FI__ARRAY(fi__tuning_task *) tasks;
    fi__table tasks_by_bucket;
    FI__ARRAY(fi__decision) decisions; /* new in the latest lowering */
    bool is_preparation, keeps_metadata;
} fi__tuner;

/* While a task runs, that is its result so far. */
static const fi__tuning_result *fi__result_for(fi__tuner *t, fi__key bucket) {
    const fi__tuning_task *task =
        (const fi__tuning_task *)fi__table_get(&t->tasks_by_bucket, bucket);
    if (!task || fi__table_get(&t->planner->results, bucket))
        return fi__find_result(t->job, t->planner, bucket);
    return task->winner ? &task->result : NULL;
}

/* Only a result that depends on cuBLASLt's version pays for loading it. With no compiler for the
   trials, as where an engine is deployed, an old result is the best there is. */
static bool fi__is_outdated(fi__tuner *t, const fi__tuning_result *result) {
    fi__planner *planner = t->planner;
    return result && result->blas_version &&
           result->blas_version != fi__blas_version(t->job, &planner->blas) &&
           fi__can_compile(t->job, &planner->jit, &planner->device);
}

static void fi__apply_result(const fi__tuning_result *result, fi__choices *choices) {
    const fi__candidate *winner = fi__candidate_named(choices, result->times.items->tactic);
    if (winner) choices->chosen = winner;
    FI__EACH (fi__tactic_time, time, result->times)
        FI__EACH (fi_candidate_info, info, choices->ranking)
            if (fi__equal_strings(info->tactic, time->tactic)) info->ms = 1e-3 * time->microseconds;
}

static void fi__add_task(fi__tuner *t, fi__key key, fi__lowering *l, const fi__group *group,
                         const fi__choices *choices) {
    fi__tuning_task *task = fi__make_task(l, group, choices);
    task->key = key;
    fi__table_put(t->job, &t->job->scratch, &t->tasks_by_bucket, key, task);
    if (task->trials.count > 1) FI__PUSH(t->job, t->tasks, task);
}

static fi__decision fi__decide_anew(fi__tuner *t, fi__lowering *l, const fi__group *group,
                                    fi__choices *choices, fi__decision decision) {
    bool is_serving = t->planner->is_prepared && !t->is_preparation,
         tunes = !t->job->options->no_tuning;
    /* Even a known winner might need a kernel to be loaded, and weights to be packed. */
    const fi__candidate *known =
        is_serving ? fi__best_known_tactic(t->job, t->planner, decision.problem, choices, true)
                   : NULL;
    if (!known && tunes) decision.result = fi__result_for(t, decision.bucket);
    if (fi__is_outdated(t, decision.result)) {
        decision.bucket = fi__mix(decision.bucket, (uint64_t)t->planner->blas.version);
        decision.result = fi__result_for(t, decision.bucket);
    } else if (!known && !decision.result && !t->is_preparation) {
        known = fi__best_known_tactic(t->job, t->planner, decision.problem, choices, false);
    }
    if (known) choices->chosen = known;
    else if (decision.result) fi__apply_result(decision.result, choices);
    else if (tunes && !is_serving && !fi__table_get(&t->tasks_by_bucket, decision.bucket))
        fi__add_task(t, decision.bucket, l, group, choices);
    decision.tactic = choices->chosen->name;
    decision.is_borrowed = known != NULL;
    return decision;
}

/* So that a shape gives the same bits in every context, whatever has been tuned since. */
static const fi__tuning_result *fi__earlier_result(const fi__tuner *t, const fi__group *group,
                                                   const fi__choices *choices) {
    if (t->is_preparation || group->anchor->is_weight) return NULL;
    fi__key key = fi__mix(fi__problem_of(t->environment, group, choices).layer, choices->bucket);
    return (const fi__tuning_result *)fi__table_get(&t->planner->decisions, key);
}

static const char *fi__earlier_tactic(void *tuner, const fi__group *group,
                                      const fi__choices *choices) {
    const fi__tuning_result *earlier = fi__earlier_result((const fi__tuner *)tuner, group, choices);
    return earlier ? earlier->times.items->tactic : NULL;
}

static void fi__choose_tactic(void *tuner, fi__lowering *l, const fi__group *group,
                              fi__choices *choices) {
    fi__tuner *t = (fi__tuner *)tuner;
    if (choices->candidates.count == 1 || group->anchor->is_weight) return;
    if (fi__files_have_changed(t->job)) fi__keep_to_resident_weights(l, group, choices);
    const fi__tuning_result *earlier = fi__earlier_result(t, group, choices);
    if (earlier && fi__candidate_named(choices, earlier->times.items->tactic)) {
        fi__apply_result(earlier, choices);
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

static const fi__tuning_result *fi__untimed_result(fi__job *job, fi__arena *arena,
                                                   const char *tactic) {
    fi__tactic_time only = {tactic, 0};
    fi__tuning_result result = {{FI__COPY(job, arena, fi__tactic_time, &only, 1), 1, 1}, 0};
    return FI__COPY(job, arena, fi__tuning_result, &result, 1);
}

static void fi__keep_decisions(fi__tuner *t) {
    fi__job *job = t->job;
    fi__planner *planner = t->planner;
    FI__EACH (fi__decision, decision, t->decisions) {
        if (!decision->is_borrowed)
            fi__add_known_tactic(job, planner, decision->problem, decision->tactic);
        if (fi__table_get(&planner->decisions, decision->key) &&
            !(t->is_preparation && decision->result))
            continue;
        const fi__tuning_result *result =
            decision->result ? decision->result
                             : fi__untimed_result(job, planner->arena, decision->tactic);
        fi__table_put(job, planner->arena, &planner->decisions, decision->key, (void *)result);
    }
}

fi__lowering fi__untuned_lowering(fi__job *job, fi__planner *planner, const fi__card *card,
                                  const fi__schedule *schedule) {
    fi__lowering l = FI__ZERO;
    l.job = job;
    l.script = planner->script;
    l.schedule = schedule;
    l.card = card;
    l.jit = &planner->jit;
    l.keeps_metadata = true;
    return l;
}

static fi__launches fi__lower_anew(fi__tuner *t) {
    fi__planner *planner = t->planner;
    fi__lowering l = fi__untuned_lowering(t->job, planner, &planner->device.card, t->schedule);
    l.blas = &planner->blas;
    l.weights = &planner->weights;
    l.choose = fi__choose_tactic;
    l.cached_tactic = fi__files_have_changed(t->job) ? NULL : fi__earlier_tactic;
    l.chooser = t;
    l.keeps_metadata = t->keeps_metadata;
    t->decisions.count = 0;
    return fi__lower(&l);
}

/* ---- Tuning tasks ---- */

static const char *fi__problem_text(fi__job *job, fi__value anchor) {
    return fi__format(job, "%s by %s to %s", fi__shape_text(job, &anchor->inputs[0]->shape),
                      fi__shape_text(job, &anchor->inputs[1]->shape),
                      fi__shape_text(job, &anchor->shape));
}

static void fi__set_winner(fi__tuner *t, fi__tuning_task *task, const fi__candidate *winner) {
    task->winner = winner;
    task->result.times.count = 0;
    for (int is_loser = 0; is_loser < 2; is_loser++) {
        FI__EACH (fi__trial, trial, task->trials) {
            fi__tactic_time time = {trial->candidate->name, trial->microseconds};
            if ((trial->candidate != winner) == is_loser)
                FI__PUSH(t->job, task->result.times, time);
        }
    }
    /* Which algorithm one of cuBLASLt's tactics stands for is up to each version. */
    int version = t->planner->blas.version;
    bool depends = version == FI__NO_BLAS || winner->tactic->uses_blas;
    task->result.blas_version = depends ? version : 0;
}

static void fi__time_alone(fi__tuner *t, fi__tuning_task *task, fi__allocation *scratch) {
    fi__job *job = t->job;
    const char *problem = fi__problem_text(job, task->anchor);
    /* The cost model's choice stands, and is not remembered: there may be room another time. */
    if (!fi__time_trials(job, t->planner, scratch, &task->trials)) {
        fi__log(job, "not tuning %s: no room for %zu bytes on the GPU", problem,
                fi__scratch_bytes(&task->trials));
        return;
    }
    FI__EACH (fi__trial, trial, task->trials)
        fi__log(job, "timed %s: %s %.2f us, guessed %.2f", problem, trial->candidate->name,
                trial->microseconds, trial->candidate->microseconds);
    if (task->trials.count) fi__set_winner(t, task, task->trials.items[0].candidate);
}

/* A short kernel's time depends on its neighbours: on whether it finds room to start beside the one
   before, and on what is left in L2. So for a short layer that recurs, the whole plan is timed with
   each of the best. Returns how many those are. */
static int fi__plan_trial_count(const fi__tuning_task *task) {
    const double least_share = 0.05, longest = 30 /* microseconds */, furthest_behind = 1.4;
    const int fewest_uses = 4, most = FI__MIN(task->trials.count, FI__MOST_PLAN_TRIALS);
    const fi__trial *trials = task->trials.items;
    if (!task->winner || task->uses < fewest_uses || task->share < least_share ||
        trials->candidate->microseconds > longest)
        return 0;
    int count = 1;
    while (count < most && trials[count].microseconds < furthest_behind * trials->microseconds)
        count++;
    return count;
}

static void fi__time_in_plan(fi__tuner *t, fi__tuning_task *task, fi__allocation *scratch) {
    const fi__candidate *winner = task->winner;
    fi__trials plans = FI__ZERO;
    for (const fi__trial *alone = task->trials.items; plans.count < fi__plan_trial_count(task);
         alone++) {
        fi__set_winner(t, task, alone->candidate);
        FI__PUSH(t->job, plans, fi__make_trial(t->job, alone->candidate, fi__lower_anew(t), 1));
    }
    if (fi__time_trials(t->job, t->planner, scratch, &plans) && plans.count) {
        FI__EACH (fi__trial, trial, plans)
            fi__log(t->job, "timed the plan with %s: %.2f us", trial->candidate->name,
                    trial->microseconds);
        winner = plans.items[0].candidate;
    }
    fi__set_winner(t, task, winner);
}

/* A second round lets each layer answer what its neighbours chose in the first. */
static void fi__refine_in_plan(fi__tuner *t, fi__allocation *scratch) {
    FI__ARRAY(fi__tuning_task *) close = FI__ZERO;
    FI__EACH (fi__tuning_task *, task, t->tasks)
        if (fi__plan_trial_count(*task) > 1) FI__PUSH(t->job, close, *task);
    if (!close.count) return;
    fi__trial plan = fi__make_trial(t->job, NULL, fi__lower_anew(t), 1);
    if (plan.launches.count > FI__LONGEST_TIMED_PLAN || plan.scratch_bytes > FI__MOST_PLAN_BYTES)
        return;
    for (int round = 0; round < FI__MIN(close.count, 2); round++)
        FI__EACH (fi__tuning_task *, task, close) fi__time_in_plan(t, *task, scratch);
}

static void fi__finish_task(fi__tuner *t, const fi__tuning_task *task) {
    if (!task->winner) return;
    fi__log(t->job, "tuned %s: %s", fi__problem_text(t->job, task->anchor), task->winner->name);
    fi__store_result(t->job, t->planner, task->key, &task->result);
}

static double fi__guessed_total(const fi__choices *choices) {
    return choices->uses * choices->candidates.items[0].microseconds;
}

/* Gives each its trials, by its share of the matrix work. Those left with one are called off. */
static void fi__ration_tasks(fi__tuner *t) {
    double total = 0;
    FI__EACH (fi__decision, decision, t->decisions) total += fi__guessed_total(decision->choices);
    FI__EACH (fi__decision, decision, t->decisions) {
        fi__tuning_task *task =
            (fi__tuning_task *)fi__table_get(&t->tasks_by_bucket, decision->bucket);
        if (!task) continue;
        task->uses += decision->choices->uses;
        task->share += fi__guessed_total(decision->choices) / total;
    }
    int kept = 0;
    FI__EACH (fi__tuning_task *, task, t->tasks) {
        fi__ration_trials(*task);
        if ((*task)->trials.count > 1) t->tasks.items[kept++] = *task;
    }
    t->tasks.count = kept;
}

static void fi__run_tasks(fi__tuner *t, const fi__stream *stream) {
    fi__job *job = t->job;
    fi__kernel_list kernels = FI__ZERO;
    FI__EACH (fi__tuning_task *, task, t->tasks) fi__list_kernels(job, &(*task)->trials, &kernels);
    fi__load_kernels(job, &t->planner->jit, &t->planner->device, &kernels);

    fi__allocation scratch = {stream, 0, 0};
    fi__cleanup allocated;
    fi__defer(job, &allocated, fi__free_device, &scratch);
    for (int i = 0; i < t->tasks.count; i++) {
        fi__progress(job, "tuning", i, t->tasks.count);
        fi__time_alone(t, t->tasks.items[i], &scratch);
    }
    fi__refine_in_plan(t, &scratch);
    FI__EACH (fi__tuning_task *, task, t->tasks) fi__finish_task(t, *task);
    fi__progress(job, "tuning", t->tasks.count, t->tasks.count);
    fi__undo(job);
}

fi__launches fi__lower_tuned(fi__job *job, fi__planner *planner, const fi__stream *stream,
                             const fi__schedule *schedule, fi__purpose purpose) {
    fi__tuner t = FI__ZERO;
    t.job = job;
    t.planner = planner;
    t.schedule = schedule;
    t.is_preparation = purpose == FI__FOR_PREPARATION;
    t.keeps_metadata = fi__needs_metadata(planner, purpose);
    t.environment = fi__mix_string(fi__mix(fi__library_key(&planner->jit), job->options->portable),
                                   planner->device.name);
    fi__launches launches = fi__lower_anew(&t);
    if (t.tasks.count) fi__ration_tasks(&t);
    if (t.tasks.count) {
        fi__run_tasks(&t, stream);
        launches = fi__lower_anew(&t);
    }
    fi__keep_decisions(&t);
    planner->is_prepared |= t.is_preparation;
    return launches;
}
