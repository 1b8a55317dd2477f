#include "plan/plan.h"

#include "base/text.h"

void fi__free_plan(const fi_options *options, const fi__device *device, fi__plan *plan) {
    for (int i = 0; device && i < FI__COUNT(plan->replays); i++)
        if (plan->replays[i].graph) device->cuGraphExecDestroy(plan->replays[i].graph);
    fi__free_device(&plan->tables);
    fi__arena_free(options, &plan->memory);
}

/* A plan that is freed if the job fails before it is finished. */
typedef struct fi__draft_plan {
    const fi_options *options;
    fi__plan plan;
    fi__cleanup cleanup;
} fi__draft_plan;

static void fi__drop_draft(void *data) {
    fi__draft_plan *draft = (fi__draft_plan *)data;
    fi__free_plan(draft->options, NULL, &draft->plan);
}

static void fi__start_draft(fi__job *job, fi__draft_plan *draft) {
    memset(draft, 0, sizeof *draft);
    draft->options = job->options;
    fi__defer(job, &draft->cleanup, fi__drop_draft, draft);
}

static void fi__keep_launches(fi__job *job, fi__plan *plan, const fi__launches *launches) {
    fi__arena *arena = &plan->memory;
    fi__table bases = FI__ZERO;
    plan->launches.items = FI__KEEP(job, arena, fi__launch, launches->count);
    plan->launches.count = launches->count;
    for (int at = 0; at < launches->count; at++) {
        fi__launch *launch = &plan->launches.items[at];
        *launch = fi__bind_launch(job, arena, &launches->items[at]);
        for (int i = 0; i < launch->reference_count; i++) {
            int base = launch->references[i].base;
            if (base == FI__FAULT_BASE || fi__table_get(&bases, fi__mix(0, (uint64_t)base)))
                continue;
            fi__table_put(job, &job->scratch, &bases, fi__mix(0, (uint64_t)base), plan);
            FI__PUSH_IN(job, arena, plan->bases, base);
        }
    }
}

static fi__plan *fi__finish_draft(fi__job *job, const fi__script *script, fi__draft_plan *draft,
                                  const fi__segment *segment, const fi__launches *launches) {
    fi__plan *plan = &draft->plan;
    plan->arena_bytes = fi__place_activations(job, launches, &plan->workspace_bytes);
    fi__keep_launches(job, plan, launches);
    fi__keep_accounts(job, script, segment, launches, plan);
    FI__EACH (fi__output, output, segment->graph->outputs) {
        fi__result result = {output->slot, output->value->type, output->value->shape};
        FI__PUSH_IN(job, &plan->memory, plan->results, result);
    }
    plan->sequel = fi__keep_sequel(job, &plan->memory, segment->sequel);
    fi__plan *finished = FI__KEEP(job, &plan->memory, fi__plan, 1);
    *finished = *plan;
    fi__dismiss(job);
    return finished;
}

fi__plan *fi__make_plan(fi__job *job, fi__workshop *shop, const fi__stream *stream,
                        const fi__segment *segment) {
    fi__schedule schedule =
        fi__run_passes(segment->graph, job->options->precision, shop->device.target.capability);
    fi__launches launches = job->options->no_tuning
                                ? fi__lower_untuned(job, shop, &shop->device.target, &schedule)
                                : fi__lower_tuned(job, shop, stream, &schedule);
    fi__launches setup = fi__split_off_setup(job, &launches);
    fi__draft_plan draft;
    fi__start_draft(job, &draft);
    draft.plan.tables.stream = stream;
    fi__provide_weights(job, shop, stream, &setup, &launches, &draft.plan.tables);
    return fi__finish_draft(job, shop->script, &draft, segment, &launches);
}

fi__plan *fi__sketch_plan(fi__job *job, fi__workshop *shop, const fi__target *target,
                          const fi__segment *segment) {
    fi__schedule schedule =
        fi__run_passes(segment->graph, job->options->precision, target->capability);
    fi__launches launches = fi__lower_untuned(job, shop, target, &schedule);
    fi__split_off_setup(job, &launches);
    fi__draft_plan draft;
    fi__start_draft(job, &draft);
    fi__keep_stages(job, shop->script, &schedule, &draft.plan);
    return fi__finish_draft(job, shop->script, &draft, segment, &launches);
}

/* ---- Running ---- */

void fi__await_stream(fi__job *job, const fi__workshop *shop, const fi__stream *stream) {
    FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
    int step = *stream->fault - 1;
    if (!*stream->fault) return;
    *stream->fault = 0;
    if (step < 0) fi__fail(job, FI_ERROR_INPUT, "an index is out of range");
    fi__fail(job, FI_ERROR_INPUT, "node \"%.300s\" (%.80s): an index is out of range",
             fi__step_name(shop->script, step), fi__step_operator(shop->script, step));
}

typedef struct fi__bound_plan {
    const fi__plan *plan;
    const fi__address *bases;
} fi__bound_plan;

static void fi__issue_plan(fi__job *job, const fi__stream *stream, void *data) {
    const fi__bound_plan *bound = (const fi__bound_plan *)data;
    const fi__launches *launches = &bound->plan->launches;
    /* What precedes the first launch may be the user's, and is left to finish. */
    for (int at = 0; at < launches->count; at++)
        fi__issue(job, stream, &launches->items[at], bound->bases, at > 0);
}

/* NULL the first time, when the addresses take the place of the oldest set. */
static fi__replay *fi__find_replay(fi__plan *plan, const fi__device *device,
                                   const fi__address *bases) {
    fi__key addresses = 1;
    FI__EACH (int, base, plan->bases) addresses = fi__mix(addresses, bases[*base]);
    for (int i = 0; i < FI__COUNT(plan->replays); i++)
        if (plan->replays[i].addresses == addresses) return &plan->replays[i];
    fi__replay *oldest = &plan->replays[plan->next_replay], fresh = {addresses, NULL};
    plan->next_replay = (plan->next_replay + 1) % FI__COUNT(plan->replays);
    if (oldest->graph) device->cuGraphExecDestroy(oldest->graph);
    *oldest = fresh;
    return NULL;
}

void fi__run_plan(fi__job *job, fi__plan *plan, const fi__stream *stream, const fi__stream *spare,
                  const fi__address *bases) {
    if (!plan->launches.count) return;
    fi__bound_plan bound = {plan, bases};
    /* A graph cannot be launched into the caller's capture. */
    fi__replay *replay = !spare || fi__is_capturing(job, stream)
                             ? NULL
                             : fi__find_replay(plan, stream->device, bases);
    if (!replay) {
        fi__issue_plan(job, stream, &bound);
        return;
    }
    if (!replay->graph) replay->graph = fi__capture(job, spare, fi__issue_plan, &bound);
    FI__CUDA(job, stream->device, cuGraphLaunch, replay->graph, stream->handle);
}
