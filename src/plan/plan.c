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
    bool has_metadata;
    fi__cleanup cleanup;
} fi__draft_plan;

static void fi__drop_draft(void *data) {
    fi__draft_plan *draft = (fi__draft_plan *)data;
    fi__free_plan(draft->options, NULL, &draft->plan);
}

static void fi__start_draft(fi__job *job, fi__draft_plan *draft, bool has_metadata) {
    memset(draft, 0, sizeof *draft);
    draft->has_metadata = has_metadata;
    draft->options = job->options;
    fi__defer(job, &draft->cleanup, fi__drop_draft, draft);
}

static void fi__keep_launches(fi__job *job, fi__plan *plan, const fi__launches *launches) {
    plan->launches.items = FI__KEEP(job, &plan->memory, fi__launch, launches->count);
    plan->launches.count = launches->count;
    for (int at = 0; at < launches->count; at++)
        plan->launches.items[at] = fi__bind_launch(job, &plan->memory, &launches->items[at]);
}

static fi__plan *fi__finish_draft(fi__job *job, const fi__script *script, fi__draft_plan *draft,
                                  const fi__segment *segment, const fi__launches *launches) {
    fi__plan *plan = &draft->plan;
    plan->arena_bytes = fi__place_buffers(job, launches, &plan->workspace_bytes);
    fi__keep_launches(job, plan, launches);
    fi__find_launch_ranges(job, script, plan);
    if (draft->has_metadata) fi__keep_metadata(job, script, segment, launches, plan);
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
    fi__start_draft(job, &draft, fi__needs_metadata(planner, purpose));
    draft.plan.tables.stream = stream;
    fi__launches launches, setup;
    /* A tactic that cuBLASLt has refused is not proposed again. */
    do {
        launches = fi__lower_tuned(job, planner, stream, schedule, purpose);
        setup = fi__split_off_setup(job, &launches);
    } while (!fi__provide_weights(job, planner, stream, &setup, &launches, &draft.plan.tables));
    return fi__finish_draft(job, planner->script, &draft, segment, &launches);
}

fi__plan *fi__sketch_plan(fi__job *job, fi__planner *planner, const fi__card *card,
                          const fi__segment *segment) {
    fi__schedule schedule = fi__run_passes(segment->graph, job->options->precision, card);
    fi__launches launches = fi__lower_untuned(job, planner, card, &schedule);
    fi__split_off_setup(job, &launches);
    fi__draft_plan draft;
    fi__start_draft(job, &draft, true);
    fi__keep_stages(job, planner->script, &schedule, &draft.plan);
    return fi__finish_draft(job, planner->script, &draft, segment, &launches);
}
