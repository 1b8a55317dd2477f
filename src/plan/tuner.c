/* Autotuning: picks tactics by the clock. One lowering gathers the problems that have no result
   yet, and a second builds their trials, whose kernels all compile at once. They are timed on
   scratch memory, with no need of real weights, and a last lowering uses the winners. Sizes that
   vary are timed only for the top of a prepared range: elsewhere they borrow. */
#include "plan/borrow.h"
#include "plan/trials.h"

#include "base/snapshot.h"
#include "base/text.h"

enum {
    FI__MOST_PLAN_TRIALS = 14,
    FI__MOST_TIMED_LAUNCHES = 2800, /* in all the plans that are timed for one layer */
    FI__MOST_PLAN_BYTES = 1 << 30
};

typedef struct fi__tuner {
    fi__job *job;
    fi__planner *planner;
    fi__key environment;
    const fi__schedule *schedule;
    bool is_symbolic;
    fi__purpose purpose;
    bool overrules; /* it prepares a shape, which gets tactics of its own */
    bool may_tune;  /* unless the options forbid it */
    FI__ARRAY(fi__tuning_task *) tasks;
    fi__table tasks_by_bucket;
    fi__decisions decisions; /* new in the latest lowering */
    fi__table borrowed;      /* of those: a layer and a bucket, to the candidate */
    fi__kernel_list wanted;  /* those that the latest lowering has marked so */
} fi__tuner;

/* ---- Choosing ---- */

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

/* False if no candidate has that name. */
static bool fi__take_tactic(fi__choices *choices, const char *name) {
    const fi__candidate *candidate = fi__candidate_named(choices, name);
    if (candidate) choices->chosen = candidate;
    return candidate != NULL;
}

static void fi__show_times(fi__choices *choices, const fi__tuning_result *result) {
    if (!result) return;
    FI__EACH (fi__tactic_time, time, result->times)
        FI__EACH (fi_candidate_info, info, choices->ranking)
            if (fi__equal_strings(info->tactic, time->tactic)) info->ms = 1e-3 * time->microseconds;
}

/* The first lowering adds the task. The next builds its trials, once they have been rationed. */
static void fi__tend_task(fi__tuner *t, fi__key key, fi__lowering *l, const fi__group *group,
                          const fi__choices *choices) {
    fi__tuning_task *task = (fi__tuning_task *)fi__table_get(&t->tasks_by_bucket, key);
    if (task) {
        if (task->trials.count > 1 && !task->is_built) fi__build_trials(l, group, task);
        return;
    }
    task = FI__NEW(t->job, fi__tuning_task, 1);
    task->key = key;
    task->anchor = group->anchor;
    task->choices = choices;
    fi__table_put(t->job, &t->job->scratch, &t->tasks_by_bucket, key, task);
    FI__PUSH(t->job, t->tasks, task);
}

static bool fi__has_fixed_sizes(fi__value anchor) {
    for (int i = 0; i < fi__matrix_operands(anchor); i++)
        if (!fi__is_fixed(fi__count(anchor->inputs[i]))) return false;
    return fi__is_fixed(fi__count(anchor));
}

/* Gives the problem its result, or a task if it deserves one. */
static void fi__seek_result(fi__tuner *t, fi__lowering *l, const fi__group *group, bool is_near,
                            fi__decision *decision) {
    fi__problem *problem = &decision->problem;
    problem->result = fi__result_for(t, decision->result_key);
    bool is_outdated = fi__is_outdated(t, problem->result);
    if (is_outdated) {
        decision->result_key = fi__mix(decision->result_key, (uint64_t)t->planner->blas.version);
        problem->result = fi__result_for(t, decision->result_key);
    }
    if (!problem->result && t->may_tune && (is_outdated || !is_near) &&
        (t->purpose == FI__FOR_RANGE || fi__has_fixed_sizes(group->anchor)))
        fi__tend_task(t, decision->result_key, l, group, problem->choices);
}

static void fi__want_kernels(fi__tuner *t, const fi__kernel_list *kernels) {
    FI__EACH (fi__kernel *, kernel, *kernels) {
        (*kernel)->is_wanted = true;
        FI__PUSH(t->job, t->wanted, *kernel);
    }
}

/* Problems of one layer and bucket take one tactic, as they will once it has been learnt. */
static void fi__borrow_tactic(fi__tuner *t, fi__lowering *l, const fi__group *group,
                              fi__choices *choices, fi__decision *decision) {
    const fi__problem *problem = &decision->problem;
    fi__key key = fi__mix(problem->bucket, (uintptr_t)problem->known);
    const fi__candidate *twin = (const fi__candidate *)fi__table_get(&t->borrowed, key);
    if (twin && fi__take_tactic(choices, twin->name)) return;
    decision->offers = fi__weigh_candidates(l, t->planner, group, problem);
    choices->chosen = decision->offers.ready.candidate;
    fi__want_kernels(t, &decision->offers.ready.new_kernels);
    if (!twin) fi__table_put(t->job, &t->job->scratch, &t->borrowed, key, (void *)choices->chosen);
}

static void fi__decide_anew(fi__tuner *t, fi__lowering *l, const fi__group *group,
                            fi__choices *choices, const fi__problem *problem) {
    fi__decision decision = FI__ZERO;
    decision.problem = *problem;
    decision.anchor = group->anchor;
    decision.result_key = fi__mix(t->environment, problem->bucket);
    bool is_near = !t->overrules && fi__is_near_known(problem);
    if (!t->job->options->no_tuning && !problem->is_step)
        fi__seek_result(t, l, group, is_near, &decision);
    const fi__tuning_result *result = decision.problem.result;
    /* Once a model is prepared, even a winner must give way to what is ready. */
    if (t->is_symbolic || (problem->known->count && !t->may_tune) || (is_near && !result))
        fi__borrow_tactic(t, l, group, choices, &decision);
    else if (result) fi__take_tactic(choices, result->times.items->tactic);
    fi__show_times(choices, result);
    FI__PUSH(t->job, t->decisions, decision);
}

/* A layer keeps to its tactic for a bucket, so that a shape gives the same bits whenever it is
   planned. Only a preparation overrules that, and never for symbolic plans. */
static void fi__choose_tactic(void *tuner, fi__lowering *l, const fi__group *group,
                              fi__choices *choices) {
    fi__tuner *t = (fi__tuner *)tuner;
    if (choices->candidates.count == 1 || group->anchor->is_weight) return;
    if (fi__files_have_changed(t->job)) fi__keep_to_resident_weights(l, group, choices);
    fi__problem problem =
        fi__problem_of(t->job, t->planner, t->environment, group, choices, t->is_symbolic);
    problem.is_step = fi__runs_in_steps(t->schedule) && !choices->is_forced &&
                      (fi__has_few_rows(group->anchor) || fi__is_decoding(group->anchor));
    const fi__known_tactic *taken = t->overrules ? NULL : fi__taken_tactic(&problem);
    if (!taken) {
        fi__decide_anew(t, l, group, choices, &problem);
        return;
    }
    fi__take_tactic(choices, taken->tactic);
    fi__show_times(choices, taken->result);
}

fi__lowering fi__untuned_lowering(fi__job *job, fi__planner *planner, const fi__card *card,
                                  const fi__schedule *schedule) {
    fi__lowering l = FI__ZERO;
    l.job = job;
    l.script = planner->script;
    l.schedule = schedule;
    l.card = card;
    l.jit = &planner->jit;
    return l;
}

static fi__launches fi__lower_anew(fi__tuner *t) {
    fi__planner *planner = t->planner;
    fi__lowering l = fi__untuned_lowering(t->job, planner, &planner->device.card, t->schedule);
    l.blas = &planner->blas;
    l.weights = &planner->weights;
    l.choose = fi__choose_tactic;
    l.chooser = t;
    t->decisions.count = 0;
    memset(&t->borrowed, 0, sizeof t->borrowed);
    fi__launches launches = fi__lower(&l);
    while (t->wanted.count) t->wanted.items[--t->wanted.count]->is_wanted = false;
    return launches;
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
    if (!task->is_built) return; /* the model's files changed between two lowerings */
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
static int fi__plan_trial_count(const fi__tuning_task *task, int allowed) {
    const double least_share = 0.05, longest = 30 /* microseconds */, furthest_behind = 1.4;
    const int fewest_uses = 4, most = FI__MIN(task->trials.count, allowed);
    const fi__trial *trials = task->trials.items;
    if (!task->winner || task->uses < fewest_uses || task->share < least_share ||
        trials->candidate->microseconds > longest)
        return 0;
    int count = 1;
    while (count < most && trials[count].microseconds < furthest_behind * trials->microseconds)
        count++;
    return count;
}

static void fi__time_in_plan(fi__tuner *t, fi__tuning_task *task, int count,
                             fi__allocation *scratch) {
    const fi__candidate *winner = task->winner;
    fi__trials plans = FI__ZERO;
    for (const fi__trial *alone = task->trials.items; plans.count < count; alone++) {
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
        if (fi__plan_trial_count(*task, FI__MOST_PLAN_TRIALS) > 1) FI__PUSH(t->job, close, *task);
    if (!close.count) return;
    fi__trial plan = fi__make_trial(t->job, NULL, fi__lower_anew(t), 1);
    const int fewest = 6;
    int allowed = FI__MIN(FI__MOST_TIMED_LAUNCHES / plan.launches.count, (int)FI__MOST_PLAN_TRIALS);
    if (allowed < fewest || plan.scratch_bytes > FI__MOST_PLAN_BYTES) return;
    for (int round = 0; round < FI__MIN(close.count, 2); round++)
        FI__EACH (fi__tuning_task *, task, close)
            fi__time_in_plan(t, *task, fi__plan_trial_count(*task, allowed), scratch);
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
    FI__EACH (fi__decision, decision, t->decisions)
        total += fi__guessed_total(decision->problem.choices);
    FI__EACH (fi__decision, decision, t->decisions) {
        fi__tuning_task *task =
            (fi__tuning_task *)fi__table_get(&t->tasks_by_bucket, decision->result_key);
        if (!task) continue;
        task->uses += decision->problem.choices->uses;
        task->share += fi__guessed_total(decision->problem.choices) / total;
    }
    int kept = 0,
        symbolic_trials = t->is_symbolic ? fi__symbolic_trials_to_share(t->decisions.count) : 0;
    FI__EACH (fi__tuning_task *, task, t->tasks) {
        fi__ration_trials(t->job, *task, symbolic_trials);
        if ((*task)->trials.count > 1) t->tasks.items[kept++] = *task;
    }
    t->tasks.count = kept;
}

/* The kernels that have no rivals are compiled with the trials. */
static void fi__run_tasks(fi__tuner *t, const fi__stream *stream) {
    fi__job *job = t->job;
    fi__kernel_list kernels = FI__ZERO;
    fi__launches launches = fi__lower_anew(t);
    fi__split_off_setup(job, &launches);
    FI__EACH (fi__launch, launch, launches)
        if (launch->kernel && !launch->candidate_count) FI__PUSH(job, kernels, launch->kernel);
    FI__EACH (fi__tuning_task *, task, t->tasks) fi__list_kernels(job, &(*task)->trials, &kernels);
    fi__load_kernels(job, &t->planner->jit, &t->planner->device, &kernels);

    fi__allocation scratch = {stream, 0, 0};
    fi__cleanup allocated;
    fi__defer(job, &allocated, fi__free_device, &scratch);
    for (int i = 0; i < t->tasks.count; i++) {
        fi__progress(job, "tuning", i, t->tasks.count);
        fi__time_alone(t, t->tasks.items[i], &scratch);
    }
    if (!t->is_symbolic) fi__refine_in_plan(t, &scratch);
    FI__EACH (fi__tuning_task *, task, t->tasks) fi__finish_task(t, *task);
    fi__progress(job, "tuning", t->tasks.count, t->tasks.count);
    fi__undo(job);
}

/* ---- The whole ---- */

static void fi__keep_decisions(fi__tuner *t) {
    FI__EACH (fi__decision, decision, t->decisions) {
        fi__learn_tactics(t->job, t->planner, &decision->problem, t->overrules);
        if (decision->offers.best.candidate)
            fi__log(t->job, "chose with no trial for %s: %s",
                    fi__problem_text(t->job, decision->anchor),
                    decision->problem.choices->chosen->name);
    }
}

static bool fi__is_symbolic_schedule(const fi__schedule *schedule) {
    FI__EACH (fi__value, node, schedule->graph->nodes)
        if ((*node)->has_formulas) return true;
    return false;
}

fi__launches fi__lower_tuned(fi__job *job, fi__planner *planner, const fi__stream *stream,
                             const fi__schedule *schedule, fi__purpose purpose) {
    bool is_preparation = purpose >= FI__FOR_RANGE;
    fi__tuner t = FI__ZERO;
    t.job = job;
    t.planner = planner;
    unsigned kinds = job->options->portable + 2u * job->options->fp16_sums; /* of tactics */
    t.environment =
        fi__mix_string(fi__mix(fi__library_key(&planner->jit), kinds), planner->device.name);
    t.schedule = schedule;
    t.is_symbolic = fi__is_symbolic_schedule(schedule);
    t.purpose = purpose;
    t.overrules = is_preparation && !t.is_symbolic;
    t.may_tune = is_preparation || (purpose != FI__FOR_COVERAGE && !planner->is_prepared);
    fi__launches launches = fi__lower_anew(&t);
    if (t.tasks.count) fi__ration_tasks(&t);
    if (t.tasks.count) {
        fi__run_tasks(&t, stream);
        launches = fi__lower_anew(&t);
    }
    if (t.is_symbolic) {
        fi__kernel_list better =
            fi__worthwhile_kernels(job, planner, &t.decisions, &launches, purpose);
        fi__want_kernels(&t, &better);
        if (better.count) launches = fi__lower_anew(&t);
    }
    FI__EACH (fi__launch, launch, launches)
        if (launch->kernel) launch->kernel->is_wanted = true;
    fi__keep_decisions(&t);
    planner->is_prepared |= is_preparation;
    return launches;
}
