#include "plan/trials.h"

#include "base/text.h"

enum {
    FI__MOST_TRIALS = 14,
    FI__TRIALS_TO_SHARE = 64, /* among a plan's tasks */
    FI__TIMING_ROUNDS = 3,
    FI__MOST_EXTRA_BYTES = 256 << 20 /* of a trial, over the leanest of its task */
};
/* Candidates that the cost model puts this far behind its favourite are not timed. */
#define FI__HOPELESS_RATIO 2.25
#define FI__UNFITTED_RATIO 1.3
#define FI__NEGLIGIBLE_SHARE 0.004
/* Small and finite, read as any float type. */
#define FI__SCRATCH_PATTERN 0x2e663c29u

/* ---- Making trials ---- */

/* Returns the scratch memory that the launches need. Their buffers share it as in a real plan,
   except that inputs last throughout, so that every repeat reads the same numbers. The arrival
   counters lie just before it. */
static size_t fi__bind_to_scratch(fi__job *job, fi__launches *launches) {
    FI__ARRAY(fi__buffer *) buffers = FI__ZERO;
    fi__assignments assignments = FI__ZERO;
    for (int at = 0; at < launches->count; at++) {
        FI__EACH (fi__reference, reference, launches->items[at].references) {
            fi__buffer *buffer = reference->buffer;
            if (!buffer->assignment) {
                buffer->assignment = fi__new_assignment(job, buffer, FI__ARENA_BASE);
                buffer->assignment->first = reference->is_written ? at : 0;
                buffer->assignment->last = reference->is_written ? at : launches->count - 1;
                FI__PUSH(job, buffers, buffer);
                if (buffer->holds_counters)
                    buffer->assignment->offset = fi__fixed(-FI__COUNTER_BYTES);
                else FI__PUSH(job, assignments, buffer->assignment);
            }
            buffer->assignment->last = FI__MAX(buffer->assignment->last, at);
        }
    }
    fi__packing packing = fi__pack_assignments(job, &assignments, launches->count);
    FI__EACH (fi__launch, launch, *launches) *launch = fi__bind_launch(job, &job->scratch, launch);
    FI__EACH (fi__buffer *, buffer, buffers) (*buffer)->assignment = NULL;
    return (size_t)fi__actual(packing.bytes);
}

fi__trial fi__make_trial(fi__job *job, const fi__candidate *candidate, fi__launches launches,
                         int repeats) {
    fi__trial trial = FI__ZERO;
    trial.candidate = candidate;
    trial.repeats = repeats;
    fi__split_off_setup(job, &launches);
    FI__EACH (fi__launch, launch, launches)
        if (launch->takes_any_data) FI__PUSH(job, trial.launches, *launch);
    trial.scratch_bytes = fi__bind_to_scratch(job, &trial.launches);
    return trial;
}

/* Guesses are at their worst between one cost model and another, so each has a trial. Unfitted
   candidates have a few places of their own, and take none of the others'. */
static bool fi__deserves_trial(const fi__tuning_task *task, const fi__candidate *candidate,
                               int places) {
    const fi__trials *kept = &task->trials;
    if (task->choices->is_forced || !kept->count) return true;
    double ratio = candidate->microseconds / kept->items[0].candidate->microseconds;
    if (!places || ratio >= FI__HOPELESS_RATIO) return false;
    int taken = 0;
    bool is_new_model = true;
    FI__EACH (fi__trial, trial, *kept) {
        if (trial->candidate->is_unfitted != candidate->is_unfitted) continue;
        taken++;
        is_new_model &=
            !fi__equal_strings(trial->candidate->tactic->cost_model, candidate->tactic->cost_model);
    }
    if (candidate->is_unfitted) return taken < places / 3 && ratio < FI__UNFITTED_RATIO;
    return is_new_model || taken < places;
}

int fi__symbolic_trials_to_share(int layers) { return FI__MAX(24, 60 - 2 * layers); }

static int fi__places_for(double share, int symbolic_trials) {
    int places = (int)(share * (symbolic_trials ? symbolic_trials : FI__TRIALS_TO_SHARE));
    if (symbolic_trials) return places ? FI__MIN(1 + places, FI__MOST_TRIALS) : 0;
    return share < FI__NEGLIGIBLE_SHARE ? 0 : FI__MIN(2 + places, FI__MOST_TRIALS);
}

void fi__ration_trials(fi__job *job, fi__tuning_task *task, int symbolic_trials) {
    int places = fi__places_for(task->share, symbolic_trials);
    FI__EACH (fi__candidate, candidate, task->choices->candidates) {
        fi__trial trial = FI__ZERO;
        trial.candidate = candidate;
        if (fi__deserves_trial(task, candidate, places)) FI__PUSH(job, task->trials, trial);
    }
}

/* What a winner takes here, the plan takes for good, and a small card may not have it. */
static void fi__drop_wasteful_trials(fi__trials *trials) {
    size_t least = SIZE_MAX;
    int kept = 0;
    FI__EACH (fi__trial, trial, *trials) least = FI__MIN(least, trial->scratch_bytes);
    FI__EACH (fi__trial, trial, *trials)
        if (trial->scratch_bytes - least <= FI__MOST_EXTRA_BYTES) trials->items[kept++] = *trial;
    trials->count = kept;
}

void fi__build_trials(fi__lowering *l, const fi__group *group, fi__tuning_task *task) {
    const double long_enough = 150; /* microseconds, against the noise of the events */
    int repeats = (int)FI__MIN(1 + long_enough / task->choices->candidates.items->microseconds, 16);
    FI__EACH (fi__trial, trial, task->trials)
        *trial = fi__make_trial(l->job, trial->candidate,
                                fi__try_candidate(l, group, trial->candidate), repeats);
    if (!task->choices->is_forced) fi__drop_wasteful_trials(&task->trials);
    task->is_built = true;
}

void fi__list_kernels(fi__job *job, const fi__trials *trials, fi__kernel_list *kernels) {
    FI__EACH (fi__trial, trial, *trials) fi__list_absent_kernels(job, &trial->launches, kernels);
}

size_t fi__scratch_bytes(const fi__trials *trials) {
    size_t bytes = 0;
    FI__EACH (fi__trial, trial, *trials) bytes = FI__MAX(bytes, trial->scratch_bytes);
    return FI__COUNTER_BYTES + bytes;
}

/* ---- Timing ---- */

static void fi__issue_trial(fi__job *job, const fi__stream *stream, void *data) {
    const fi__trial *trial = (const fi__trial *)data;
    for (int repeat = 0; repeat < trial->repeats; repeat++)
        FI__EACH (fi__launch, launch, trial->launches)
            fi__issue(job, stream, launch, trial->bases, NULL,
                      launch == trial->launches.items || fi__may_be_overlapped(launch - 1));
}

/* Runs each product once, since cuBLASLt loads a kernel on first use, which cannot be captured. */
static bool fi__blas_accepts(fi__job *job, fi__blas *blas, const fi__stream *stream,
                             const fi__trial *trial) {
    bool is_refused = false;
    FI__EACH (fi__launch, launch, trial->launches) {
        if (!launch->gemm) continue;
        if (!fi__prepare_gemm(job, blas, launch->gemm)) return false;
        fi__try_issuing(job, stream, launch, trial->bases, NULL, false, &is_refused);
    }
    return !is_refused;
}

/* A trial finds its weight in L2, and a run does not. Under dependent launch our kernels ask for it
   while the one before still runs, but cuBLASLt's then wait for device memory. */
static double fi__hidden_microseconds(const fi__card *card, const fi__trial *trial) {
    return trial->candidate->tactic->uses_blas && card->features & FI__HAS_PDL ? 1 : 0;
}

/* The trials take turns, so that a change of clock speed falls on all of them. */
static void fi__time_in_turns(fi__job *job, const fi__stream *stream, const fi__trials *trials) {
    int count = trials->count, laps = FI__TIMING_ROUNDS * count;
    fi__stopwatch watch;
    fi__start_stopwatch(job, &watch, stream, laps + 1);
    FI__EACH (fi__trial, trial, *trials) fi__capture_timed(job, &watch, fi__issue_trial, trial);
    for (int lap = 0; lap < laps; lap++) {
        fi__mark_time(job, &watch, lap, false);
        FI__CUDA(job, stream->device, cuGraphLaunch, watch.graphs.items[lap % count],
                 stream->handle);
    }
    fi__mark_time(job, &watch, laps, false);
    FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
    for (int lap = 0; lap < laps; lap++) {
        fi__trial *trial = &trials->items[lap % count];
        double microseconds = 1000 * fi__lap_ms(job, &watch, lap) / trial->repeats +
                              fi__hidden_microseconds(&stream->device->card, trial);
        if (lap < count || microseconds < trial->microseconds) trial->microseconds = microseconds;
    }
    fi__undo(job);
}

static int fi__compare_trials(const void *left, const void *right) {
    const fi__trial *a = (const fi__trial *)left, *b = (const fi__trial *)right;
    if (a->microseconds != b->microseconds) return a->microseconds > b->microseconds ? 1 : -1;
    return (a->candidate > b->candidate) - (a->candidate < b->candidate);
}

bool fi__time_trials(fi__job *job, fi__planner *planner, fi__allocation *scratch,
                     fi__trials *trials) {
    const fi__stream *stream = scratch->stream;
    size_t bytes = fi__scratch_bytes(trials);
    if (!fi__try_reserving(job, scratch, bytes)) return false;
    fi__kernel_list kernels = FI__ZERO;
    fi__list_kernels(job, trials, &kernels);
    fi__load_kernels(job, &planner->jit, &planner->device, &kernels);
    FI__CUDA(job, stream->device, cuMemsetD32Async, scratch->address, FI__SCRATCH_PATTERN,
             bytes / 4, stream->handle);
    FI__CUDA(job, stream->device, cuMemsetD32Async, scratch->address, 0, FI__ARRIVAL_COUNTERS,
             stream->handle);
    int accepted = 0;
    FI__EACH (fi__trial, trial, *trials) {
        trial->bases[FI__ARENA_BASE] = scratch->address + FI__COUNTER_BYTES;
        if (fi__blas_accepts(job, &planner->blas, stream, trial))
            trials->items[accepted++] = *trial;
    }
    trials->count = accepted;
    if (accepted) fi__time_in_turns(job, stream, trials);
    FI__SORT(*trials, fi__compare_trials);
    return true;
}
