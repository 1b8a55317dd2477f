#include "plan/plan.h"

void fi__free_plan(void *data) {
    fi__plan *plan = (fi__plan *)data;
    if (plan->tables.stream) fi__forget_graphs(plan->tables.stream->device, plan);
    fi__free_device(&plan->tables);
    fi__arena_free(plan->options, &plan->memory);
}

/* The plan is freed if the job fails before it dismisses `cleanup`. */
static fi__plan *fi__start_plan(fi__job *job, fi__cleanup *cleanup) {
    fi__arena memory = FI__ZERO;
    fi__plan *plan = FI__KEEP(job, &memory, fi__plan, 1);
    plan->memory = memory;
    plan->options = job->options;
    fi__defer(job, cleanup, fi__free_plan, plan);
    return plan;
}

static fi__plan *fi__finish_plan(fi__job *job, const fi__script *script, fi__plan *plan,
                                 const fi__segment *segment, const fi__launches *launches,
                                 bool has_metadata) {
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
    fi__dismiss(job);
    return plan;
}

fi__plan *fi__make_plan(fi__job *job, fi__planner *planner, const fi__stream *stream,
                        const fi__segment *segment, const fi__schedule *schedule,
                        fi__purpose purpose) {
    fi__cleanup unfinished;
    fi__plan *plan = fi__start_plan(job, &unfinished);
    plan->tables.stream = stream;
    fi__launches launches, setup;
    /* A tactic that cuBLASLt has refused is not proposed again. */
    do {
        launches = fi__lower_tuned(job, planner, stream, schedule, purpose);
        setup = fi__split_off_setup(job, &launches);
    } while (!fi__provide_weights(job, planner, stream, &setup, &launches, &plan->tables));
    return fi__finish_plan(job, planner->script, plan, segment, &launches,
                           fi__needs_metadata(planner, purpose));
}

fi__plan *fi__dry_run_plan(fi__job *job, fi__planner *planner, const fi__card *card,
                           const fi__segment *segment) {
    fi__schedule schedule = fi__run_passes(segment->graph, job->options->precision, card);
    fi__lowering lowering = fi__untuned_lowering(job, planner, card, &schedule);
    fi__launches launches = fi__lower(&lowering);
    fi__split_off_setup(job, &launches);
    fi__cleanup unfinished;
    fi__plan *plan = fi__start_plan(job, &unfinished);
    fi__keep_stages(job, planner->script, &schedule, plan);
    return fi__finish_plan(job, planner->script, plan, segment, &launches, true);
}
