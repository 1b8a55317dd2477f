/* Which nodes tie a plan to one size. A plan with plain numbers cannot tell, so this follows a run
   in which every size that may vary is a variable. Its last segment is lowered, but never run. */
#include "import/script.h"
#include "runtime/planning.h"
#include "runtime/report.h"

typedef struct fi__pin_search {
    fi__request request;
    const fi__card *card;
    bool *is_pinned;   /* by node */
    fi__table lowered; /* the segments so far, by their outputs */
} fi__pin_search;

static fi__key fi__key_of_outputs(const fi__graph *g) {
    fi__key key = 0;
    FI__EACH (fi__output, output, g->outputs) key = fi__mix(key, output->value->key);
    return key;
}

static void fi__lower_for_pins(fi__job *job, fi__pin_search *search, fi__graph *g) {
    fi_context *context = search->request.context;
    fi__key key = fi__key_of_outputs(g);
    if (fi__table_get(&search->lowered, key)) return;
    fi__table_put(job, &context->report, &search->lowered, key, search);
    fi__cleanup locked;
    fi__lock(job, &locked, &context->model->lock);
    fi__schedule schedule =
        fi__run_passes(context->model->script, g, job->options->precision, search->card);
    fi__lowering lowering =
        fi__untuned_lowering(job, &context->model->planner, search->card, &schedule);
    fi__lower(&lowering);
    fi__undo(job);
}

/* Returns whether another segment follows. */
static bool fi__note_pins(fi__job *job, const fi__site *site, void *data) {
    fi__pin_search *search = (fi__pin_search *)data;
    const fi__script *script = fi__model_at(site)->script;
    fi__scratch_scope scope;
    fi__begin_scratch_scope(job, &scope);
    fi__tape *tape = fi__new_tape(job, &job->scratch);
    fi__segment segment = fi__import_openly(job, site, tape);
    bool goes_on = segment.continuation != NULL;
    fi__lower_for_pins(job, search, segment.graph);
    fi__size_guards guards = fi__guards_of(tape);
    FI__EACH (fi__size_guard, guard, guards)
        if (guard->is_pin && guard->step)
            search->is_pinned[script->steps[guard->step - 1].node_index] = true;
    fi__undo(job);
    return goes_on;
}

static void fi__note_first_pins(fi__job *job, void *data) {
    const fi__request *request = &((fi__pin_search *)data)->request;
    job->snapshot = &request->context->model->snapshot;
    fi__site site = fi__first_site(job, request);
    fi__note_pins(job, &site, data);
}

/* Sizes of 0 and 1 are never variables, and would hide their pins. The first segment needs no data,
   so it is also tried with those a little larger, which the model is free to refuse. */
static void fi__probe_small_axes(fi__job *job, fi__pin_search *search) {
    const fi_tensor *given = search->request.inputs;
    int count = search->request.input_count;
    fi_tensor *larger = FI__COPY(job, &job->scratch, fi_tensor, given, count);
    bool has_any = false;
    for (int i = 0; i < count; i++) {
        const fi_tensor_info *info = &search->request.context->model->script->inputs[i];
        for (int axis = 0; fi__is_given(&given[i]) && axis < given[i].rank; axis++) {
            if (!fi__is_dynamic_axis(info, axis) || given[i].shape[axis] > 1) continue;
            larger[i].shape[axis] = 3;
            has_any = true;
        }
    }
    fi_error refusal;
    search->request.inputs = larger;
    if (has_any &&
        fi__attempt(job->options, &refusal, fi__note_first_pins, search) == FI_ERROR_MEMORY)
        fi__fail(job, refusal.status, "%s", refusal.message);
    search->request.inputs = given;
}

static bool fi__has_open_axis(fi__job *job, const fi__request *request) {
    fi__site site = fi__first_site(job, request);
    return !fi__is_exact(fi__open_unknowns(job, &site));
}

void fi__find_pins(fi__job *job, fi__reporter *reporter, const fi__card *card) {
    fi_context *context = reporter->request.context;
    int node_count = fi_node_count(context->model);
    fi__pin_search search = {reporter->request, card, FI__NEW(job, bool, node_count), FI__ZERO};
    search.request.purpose = FI__FOR_PINS;
    search.request.no_graph = true;
    if (reporter->has_later_segments || fi__has_open_axis(job, &search.request)) {
        fi__cpu_observer observer = {NULL, &search, NULL, fi__note_pins};
        if (reporter->card) fi__follow_on_gpu(job, &search.request, fi__note_pins, &search);
        else fi__run_on_cpu(job, &search.request, &observer);
    }
    fi__probe_small_axes(job, &search);
    int *nodes = FI__KEEP(job, &context->report, int, node_count);
    for (int node = 0; node < node_count; node++)
        if (search.is_pinned[node]) nodes[reporter->report->pinned_node_count++] = node;
    reporter->report->pinned_nodes = nodes;
}
