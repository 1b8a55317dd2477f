#include "plan/plan.h"

void fi__free_plan(void *data) {
    fi__plan *plan = (fi__plan *)data;
    fi__release_weights(plan);
    fi__arena_free(plan->options, &plan->memory);
}

/* The plan is freed if the job fails before it dismisses `cleanup`. */
static fi__plan *fi__start_plan(fi__job *job, fi__planner *planner, fi__cleanup *cleanup) {
    fi__arena memory = FI__ZERO;
    fi__plan *plan = FI__KEEP(job, &memory, fi__plan, 1);
    plan->memory = memory;
    plan->options = job->options;
    plan->planner = planner;
    fi__defer(job, cleanup, fi__free_plan, plan);
    return plan;
}

static void fi__keep_results(fi__job *job, fi__plan *plan, const fi__graph *graph) {
    fi__recording *recording = &plan->domain.recording;
    FI__EACH (fi__output, output, graph->outputs) {
        fi__value x = output->value;
        fi__result result = {output->slot, x->type, x->shape, fi__most(fi__bytes(x))};
        for (int axis = 0; axis < fi__rank(x); axis++)
            result.shape.dims[axis] = fi__keep_size(job, recording, fi__dim(x, axis));
        FI__PUSH_IN(job, &plan->memory, plan->results, result);
    }
}

static fi__plan *fi__finish_plan(fi__job *job, fi__plan *plan, const fi__lowered_segment *source,
                                 const fi__schedule *schedule, const fi__launches *launches) {
    const fi__script *script = plan->planner->script;
    fi__recording *recording = &plan->domain.recording;
    fi__packing arena = fi__place_buffers(job, launches, &plan->workspace_bytes);
    fi__keep_domain(job, &plan->memory, source->unknowns, source->tape, &plan->domain);
    plan->arena_bytes = fi__keep_size(job, recording, arena.bytes);
    plan->most_arena_bytes = arena.most_bytes;
    plan->launches.items = FI__KEEP(job, &plan->memory, fi__launch, launches->count);
    FI__EACH (fi__launch, launch, *launches) {
        fi__launch *kept = &plan->launches.items[plan->launches.count++];
        *kept = fi__bind_launch(job, &plan->memory, launch);
        fi__keep_launch_sizes(job, recording, kept);
    }
    fi__find_launch_ranges(job, script, plan);
    fi__keep_metadata(job, script, &source->segment, launches, plan);
    fi__keep_results(job, plan, source->segment.graph);
    plan->states =
        FI__COPY(job, &plan->memory, fi__state_use, schedule->states, script->state_count);
    plan->continuation = fi__keep_continuation(job, recording, source->segment.continuation);
    fi__dismiss(job);
    return plan;
}

fi__plan *fi__make_plan(fi__job *job, fi__planner *planner, const fi__stream *stream,
                        const fi__lowered_segment *source, fi__purpose purpose,
                        bool defers_kernels) {
    fi__schedule schedule = fi__run_passes(planner->script, source->segment.graph,
                                           job->options->precision, &planner->device.card);
    fi__cleanup unfinished;
    fi__plan *plan = fi__start_plan(job, planner, &unfinished);
    fi__launches launches, setup;
    /* A tactic that cuBLASLt has refused is not proposed again. */
    do {
        launches = fi__lower_tuned(job, planner, stream, &schedule, purpose);
        setup = fi__split_off_setup(job, &launches);
    } while (!fi__provide_weights(job, plan, stream, &setup, &launches, defers_kernels));
    return fi__finish_plan(job, plan, source, &schedule, &launches);
}

fi__plan *fi__dry_run_plan(fi__job *job, fi__planner *planner, const fi__card *card,
                           const fi__lowered_segment *source) {
    fi__schedule schedule =
        fi__run_passes(planner->script, source->segment.graph, job->options->precision, card);
    fi__lowering lowering = fi__untuned_lowering(job, planner, card, &schedule);
    fi__launches launches = fi__lower(&lowering);
    fi__split_off_setup(job, &launches);
    fi__cleanup unfinished;
    fi__plan *plan = fi__start_plan(job, planner, &unfinished);
    fi__keep_stages(job, planner->script, &schedule, plan);
    return fi__finish_plan(job, plan, source, &schedule, &launches);
}
