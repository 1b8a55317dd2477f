#include "plan/plan.h"

void fi__free_plan(const fi_options *options, const fi__device *device, fi__plan *plan) {
    fi__forget_graphs(device, plan);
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

static fi__plan *fi__finish_draft(fi__job *job, const fi__script *script, fi__draft_plan *draft,
                                  const fi__segment *segment, const fi__launches *launches,
                                  bool has_metadata) {
    fi__plan *plan = &draft->plan;
    plan->arena_bytes = fi__place_buffers(job, launches, &plan->workspace_bytes);
    plan->launches.items = FI__KEEP(job, &plan->memory, fi__launch, launches->count);
    FI__EACH (fi__launch, launch, *launches)
        plan->launches.items[plan->launches.count++] = fi__bind_launch(job, &plan->memory, launch);
    fi__find_launch_ranges(job, script, plan);
    if (has_metadata) fi__keep_metadata(job, script, segment, launches, plan);
    FI__EACH (fi__output, output, segment->graph->outputs) {
        fi__result result = {output->slot, output->value->type, output->value->shape};
        FI__PUSH_IN(job, &plan->memory, plan->results, result);
    }
    plan->continuation = fi__keep_continuation(job, &plan->memory, segment->continuation);
    fi__plan *finished = FI__KEEP(job, &plan->memory, fi__plan, 1);
    *finished = *plan;
    fi__dismiss(job);
    return finished;
}

fi__plan *fi__make_plan(fi__job *job, fi__planner *planner, const fi__stream *stream,
                        const fi__segment *segment, const fi__schedule *schedule,
                        fi__purpose purpose) {
    fi__draft_plan draft;
    fi__start_draft(job, &draft);
    draft.plan.tables.stream = stream;
    fi__launches launches, setup;
    /* A tactic that cuBLASLt has refused is not proposed again. */
    do {
        launches = fi__lower_tuned(job, planner, stream, schedule, purpose);
        setup = fi__split_off_setup(job, &launches);
    } while (!fi__provide_weights(job, planner, stream, &setup, &launches, &draft.plan.tables));
    return fi__finish_draft(job, planner->script, &draft, segment, &launches,
                            fi__needs_metadata(planner, purpose));
}

fi__plan *fi__sketch_plan(fi__job *job, fi__planner *planner, const fi__card *card,
                          const fi__segment *segment) {
    fi__schedule schedule = fi__run_passes(segment->graph, job->options->precision, card);
    fi__lowering lowering = fi__untuned_lowering(job, planner, card, &schedule);
    fi__launches launches = fi__lower(&lowering);
    fi__split_off_setup(job, &launches);
    fi__draft_plan draft;
    fi__start_draft(job, &draft);
    fi__keep_stages(job, planner->script, &schedule, &draft.plan);
    return fi__finish_draft(job, planner->script, &draft, segment, &launches, true);
}
