/* What a run consists of. */
#include "runtime/report.h"
#include "runtime/state.h"

fi__reporter fi__new_reporter(fi_context *context, const fi_tensor *inputs, int input_count,
                              fi_report *report) {
    fi__request request = {context,          inputs, input_count, NULL, 0,
                           FI__FOR_A_REPORT, false,  false,       NULL};
    fi__reporter reporter = {request, report, FI__ZERO, NULL, NULL, FI__ZERO, NULL, false};
    return reporter;
}

void fi__begin_report(fi__job *job, fi__reporter *reporter, bool needs_data) {
    fi_context *context = reporter->request.context;
    int node_count = fi_node_count(context->model);
    if (!reporter->report) fi__fail(job, FI_ERROR_ARGUMENT, "the report is NULL");
    memset(reporter->report, 0, sizeof *reporter->report);
    fi__arena_free(job->options, &context->report);
    fi__admit_inputs(job, &reporter->request, needs_data);
    fi__set_states_aside(job, context, FI__NEW(job, fi__states_aside, 1));
    reporter->report->fates = reporter->fates =
        FI__KEEP(job, &context->report, fi_fate, node_count);
    for (int node = 0; node < node_count; node++) reporter->fates[node] = FI_FATE_DEAD;
    reporter->wait_places = FI__NEW(job, int, node_count + 1);
}

fi_launch_info *fi__add_entry(fi__job *job, fi__reporter *reporter, const fi__ints *nodes,
                              const char *tactic, const fi__work *work) {
    const fi__script *script = reporter->request.context->model->script;
    fi__arena *arena = &reporter->request.context->report;
    fi_launch_info info = FI__ZERO;
    info.name = fi__keep_string(job, arena, fi__launch_name(job, script, nodes));
    info.tactic = fi__keep_string(job, arena, tactic);
    info.symbol = info.source = info.boundary = info.why_in_floats = "";
    info.nodes = FI__COPY(job, arena, int, nodes->items, nodes->count);
    info.node_count = nodes->count;
    fi_operand_info *operands = FI__KEEP(job, arena, fi_operand_info, work->operands.count);
    for (int is_written = 0; is_written < 2; is_written++)
        FI__EACH (fi__touched, operand, work->operands)
            if (operand->info.is_written == is_written)
                operands[info.operand_count++] = operand->info;
    info.operands = operands;
    info.calls = 1;
    info.is_copy = work->is_copy;
    fi__weigh_work(work, reporter->card, &info);
    /* A model's own types may be faster than the precision that was asked for. */
    if (reporter->card && work->flops[FI__HALF_UNIT] > 0)
        reporter->report->peak_flops = 1e6 * fi__flop_rate(reporter->card, FI__HALF_UNIT);
    FI__PUSH_IN(job, arena, reporter->launches, info);
    reporter->report->launches = reporter->launches.items;
    return &reporter->launches.items[reporter->report->launch_count++];
}

void fi__add_fates(fi__reporter *reporter, fi__fates fates) {
    FI__EACH (fi__node_fate, entry, fates)
        fi__raise_fate(&reporter->fates[entry->node], entry->fate);
}

static bool fi__readback_waits(const fi__request *request, const fi__readback *readback) {
    bool is_input = readback->bytes && readback->slot < fi__count_without_states(request);
    return is_input ? request->inputs[readback->slot].memory == FI_MEMORY_DEVICE : readback->waits;
}

void fi__describe_continuation(fi__job *job, fi__reporter *reporter,
                               const fi__continuation *continuation, int calls) {
    if (!continuation) return;
    reporter->has_later_segments = true;
    fi__arena *arena = &reporter->request.context->report;
    FI__ARRAY(const char *) tensors = FI__ZERO;
    FI__EACH (fi__readback, readback, continuation->readbacks)
        if (fi__readback_waits(&reporter->request, readback))
            FI__PUSH(job, tensors, readback->tensor);
    if (!tensors.count) return;
    int *place = &reporter->wait_places[continuation->node + 1];
    if (!*place) {
        FI__KEEP_ITEMS(job, arena, const char *, tensors);
        fi_wait_info wait = {continuation->node, {tensors.items, tensors.count}, 0};
        FI__PUSH_IN(job, arena, reporter->waits, wait);
        reporter->report->waits = reporter->waits.items;
        *place = ++reporter->report->wait_count;
    }
    reporter->waits.items[*place - 1].calls += calls;
}

void fi__describe_plan(fi__job *job, fi__reporter *reporter, const fi__plan *plan, int calls) {
    fi__arena *arena = &reporter->request.context->report;
    fi__table candidates = FI__ZERO;
    for (int at = 0; at < plan->launches.count; at++) {
        const fi__launch *launch = &plan->launches.items[at];
        fi_launch_info *info =
            fi__add_entry(job, reporter, &plan->nodes[at], launch->tactic, &launch->work);
        info->candidates = fi__keep_candidates(job, arena, &candidates, launch);
        info->candidate_count = launch->candidate_count;
        FI__EACH (int, node, plan->nodes[at]) reporter->fates[*node] = FI_FATE_LAUNCHED;
        info->boundary = launch->boundary;
        if (launch->why_in_floats) info->why_in_floats = launch->why_in_floats;
        info->calls = calls;
        info->flops *= calls;
        info->bytes *= calls;
        info->compute_limit_ms *= calls;
        info->memory_limit_ms *= calls;
        if (launch->kernel) {
            info->symbol = launch->kernel->name;
            info->source = launch->kernel->source;
        }
    }
    fi__add_fates(reporter, plan->fates);
    fi__describe_continuation(job, reporter, plan->continuation, calls);
    reporter->report->activation_bytes =
        FI__MAX(reporter->report->activation_bytes, (size_t)plan->arena_bytes.value);
}

/* ---- Inspecting ---- */

typedef struct fi__inspection {
    fi__reporter reporter;
    const char *architecture;
    fi__card card;
    FI__ARRAY(fi__text) graphs; /* by stage: that of each segment, one after another */
    FI__ARRAY(fi_stage_info) stages;
} fi__inspection;

static void fi__add_stages(fi__job *job, fi__inspection *inspection, const fi__plan *plan) {
    fi__arena *arena = &inspection->reporter.request.context->report;
    for (int i = 0; i < plan->stages.count; i++) {
        fi__text empty = FI__ZERO;
        if (i == inspection->stages.count) {
            FI__PUSH_IN(job, arena, inspection->stages, plan->stages.items[i]);
            FI__PUSH_IN(job, arena, inspection->graphs, empty);
        }
        fi__text *graph = &inspection->graphs.items[i];
        int length = (int)strlen(plan->stages.items[i].graph);
        FI__RESERVE(job, arena, *graph, graph->count + length + 1);
        memcpy(graph->items + graph->count, plan->stages.items[i].graph, (size_t)length + 1);
        graph->count += length;
        inspection->stages.items[i].graph = graph->items;
    }
    inspection->reporter.report->stages = inspection->stages.items;
    inspection->reporter.report->stage_count = inspection->stages.count;
}

static void fi__describe_segment(fi__job *job, const fi__segment *segment, void *data) {
    fi__inspection *inspection = (fi__inspection *)data;
    fi_model *model = inspection->reporter.request.context->model;
    fi__cleanup locked, planned;
    fi__lock(job, &locked, &model->lock);
    fi__lowered_segment source = {*segment, FI__ZERO, NULL};
    fi__plan *plan = fi__dry_run_plan(job, &model->planner, &inspection->card, &source);
    fi__defer(job, &planned, fi__free_plan, plan);
    fi__describe_plan(job, &inspection->reporter, plan, 1);
    fi__add_stages(job, inspection, plan);
    fi__undo(job);
    fi__undo(job);
}

static void fi__inspect_request(fi__job *job, void *data) {
    fi__inspection *inspection = (fi__inspection *)data;
    const fi__request *request = &inspection->reporter.request;
    fi__cpu_observer observer = {fi__describe_segment, inspection, NULL, NULL};
    fi__begin_report(job, &inspection->reporter, false);
    for (int i = 0; i < request->input_count; i++)
        if (fi__is_given(&request->inputs[i]) && request->inputs[i].memory != FI_MEMORY_HOST)
            fi__fail(job, FI_ERROR_INPUT,
                     "input \"%s\" is on the device, and fi_inspect takes only host tensors; their "
                     "data may be NULL",
                     request->context->model->script->inputs[i].name);
    inspection->card =
        fi__card_named(job, inspection->architecture ? inspection->architecture : "");
    fi__run_on_cpu(job, request, &observer);
    fi__find_pins(job, &inspection->reporter, &inspection->card);
}

fi_status fi_inspect(fi_context *context, const fi_tensor *inputs, int input_count,
                     const char *architecture, fi_report *report, fi_error *error) {
    fi__inspection inspection;
    memset(&inspection, 0, sizeof inspection);
    inspection.reporter = fi__new_reporter(context, inputs, input_count, report);
    inspection.architecture = architecture;
    return fi__with_context(context, error, fi__inspect_request, &inspection);
}
