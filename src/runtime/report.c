/* What a run consists of. */
#include "runtime/survey.h"

fi__survey fi__survey_of(fi_context *context, const fi_tensor *inputs, int input_count,
                         fi_report *report) {
    fi__survey survey = FI__ZERO;
    survey.request.context = context;
    survey.request.inputs = inputs;
    survey.request.input_count = input_count;
    survey.request.purpose = FI__FOR_A_REPORT;
    survey.report = report;
    return survey;
}

void fi__begin_survey(fi__job *job, fi__survey *survey, bool needs_data) {
    fi_context *context = survey->request.context;
    int node_count = fi_node_count(context->model);
    if (!survey->report) fi__fail(job, FI_ERROR_ARGUMENT, "the report is NULL");
    memset(survey->report, 0, sizeof *survey->report);
    fi__arena_free(job->options, &context->report);
    fi__check_request_inputs(job, &survey->request, needs_data);
    survey->report->fates = survey->fates = FI__KEEP(job, &context->report, fi_fate, node_count);
    for (int node = 0; node < node_count; node++) survey->fates[node] = FI_FATE_DEAD;
}

fi_launch_info *fi__add_entry(fi__job *job, fi__survey *survey, const fi__ints *nodes,
                              const char *tactic, const fi__work *work) {
    const fi__script *script = survey->request.context->model->script;
    fi__arena *arena = &survey->request.context->report;
    fi_launch_info info = FI__ZERO;
    info.name = fi__keep_string(job, arena, fi__launch_name(job, script, nodes));
    info.tactic = fi__keep_string(job, arena, tactic);
    info.symbol = info.source = info.boundary = "";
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
    fi__weigh_work(work, survey->card, &info);
    /* A model's own types may be faster than the precision that was asked for. */
    if (survey->card && work->flops[FI__HALF_UNIT] > 0)
        survey->report->peak_flops = 1e6 * fi__flop_rate(survey->card, FI__HALF_UNIT);
    FI__PUSH_IN(job, arena, survey->launches, info);
    survey->report->launches = survey->launches.items;
    return &survey->launches.items[survey->report->launch_count++];
}

void fi__add_fates(fi__survey *survey, fi__fates fates) {
    FI__EACH (fi__node_fate, entry, fates) fi__raise_fate(&survey->fates[entry->node], entry->fate);
}

void fi__describe_plan(fi__job *job, fi__survey *survey, const fi__plan *plan, int calls) {
    fi__arena *arena = &survey->request.context->report;
    fi__table candidates = FI__ZERO;
    for (int at = 0; at < plan->launches.count; at++) {
        const fi__launch *launch = &plan->launches.items[at];
        fi_launch_info *info =
            fi__add_entry(job, survey, &plan->nodes[at], launch->tactic, &launch->work);
        info->candidates = fi__keep_candidates(job, arena, &candidates, launch);
        info->candidate_count = launch->candidate_count;
        FI__EACH (int, node, plan->nodes[at]) survey->fates[*node] = FI_FATE_LAUNCHED;
        info->boundary = launch->boundary;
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
    fi__add_fates(survey, plan->fates);
    survey->report->activation_bytes = FI__MAX(survey->report->activation_bytes, plan->arena_bytes);
}

/* ---- Inspecting ---- */

typedef struct fi__inspection {
    fi__survey survey;
    const char *architecture;
    FI__ARRAY(fi__text) graphs; /* by stage: that of each segment, one after another */
    FI__ARRAY(fi_stage_info) stages;
} fi__inspection;

static void fi__add_stages(fi__job *job, fi__inspection *inspection, const fi__plan *plan) {
    fi__arena *arena = &inspection->survey.request.context->report;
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
    inspection->survey.report->stages = inspection->stages.items;
    inspection->survey.report->stage_count = inspection->stages.count;
}

typedef struct fi__sketch {
    const fi_options *options;
    fi__plan *plan;
} fi__sketch;

static void fi__drop_sketch(void *sketch) {
    fi__free_plan(((fi__sketch *)sketch)->options, NULL, ((fi__sketch *)sketch)->plan);
}

static void fi__describe_segment(fi__job *job, const fi__segment *segment, void *data) {
    fi__inspection *inspection = (fi__inspection *)data;
    fi_model *model = inspection->survey.request.context->model;
    fi__card card = fi__card_named(job, inspection->architecture ? inspection->architecture : "");
    fi__cleanup locked, sketched;
    fi__lock(job, &locked, &model->lock);
    fi__sketch sketch = {job->options, fi__sketch_plan(job, &model->planner, &card, segment)};
    fi__defer(job, &sketched, fi__drop_sketch, &sketch);
    fi__describe_plan(job, &inspection->survey, sketch.plan, 1);
    fi__add_stages(job, inspection, sketch.plan);
    fi__undo(job);
    fi__undo(job);
}

static void fi__inspect_request(fi__job *job, void *data) {
    fi__inspection *inspection = (fi__inspection *)data;
    const fi__request *request = &inspection->survey.request;
    fi__cpu_observer observer = {fi__describe_segment, inspection, NULL};
    fi__begin_survey(job, &inspection->survey, false);
    for (int i = 0; i < request->input_count; i++)
        if (fi__is_given(&request->inputs[i]) && request->inputs[i].memory != FI_MEMORY_HOST)
            fi__fail(job, FI_ERROR_INPUT,
                     "input \"%s\" is on the device, and fi_inspect takes only host tensors; their "
                     "data may be NULL",
                     request->context->model->script->inputs[i].name);
    fi__run_on_cpu(job, request, &observer);
}

fi_status fi_inspect(fi_context *context, const fi_tensor *inputs, int input_count,
                     const char *architecture, fi_report *report, fi_error *error) {
    fi__inspection inspection = {fi__survey_of(context, inputs, input_count, report), architecture,
                                 FI__ZERO, FI__ZERO};
    return fi__with_context(context, error, fi__inspect_request, &inspection);
}
