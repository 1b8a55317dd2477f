/* What a run consists of, and how long it and its launches take. */
#include "runtime/runtime.h"

#include "base/text.h"

#include <stdlib.h>
#include <time.h>

enum { FI__RUNS_IN_A_BATCH = 8, FI__PROFILE_ROUNDS = 11, FI__OPERATORS_IN_A_NAME = 6 };

typedef FI__ARRAY(double) fi__samples;

typedef struct fi__survey {
    fi__request request;
    fi_report *report;
    FI__ARRAY(fi_launch_info) launches;
    const char *architecture;
    double seconds;
    bool times_launches;
} fi__survey;

static int fi__compare_samples(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double fi__median(const fi__samples *samples) {
    qsort(samples->items, (size_t)samples->count, sizeof(double), fi__compare_samples);
    return samples->items[samples->count / 2];
}

/* ---- Describing ---- */

static const char *fi__launch_name(fi__job *job, const fi__script *script, const fi__ints *steps) {
    fi__text name = FI__ZERO;
    for (int i = 0; i < FI__MIN(steps->count, FI__OPERATORS_IN_A_NAME); i++)
        fi__append(job, &name, "%s%s", i ? "+" : "", script->nodes[steps->items[i]].op_type);
    if (steps->count > FI__OPERATORS_IN_A_NAME) fi__append(job, &name, "+...");
    return steps->count ? name.items : "copy";
}

static fi_launch_info *fi__add_entry(fi__job *job, fi__survey *survey, const fi__ints *steps,
                                     const char *tactic) {
    fi_context *context = survey->request.context;
    const fi__script *script = context->model->script;
    const int *nodes = FI__COPY(job, &context->report, int, steps->items, steps->count);
    fi_launch_info info = FI__ZERO;
    info.name = fi__keep_string(job, &context->report, fi__launch_name(job, script, steps));
    info.tactic = fi__keep_string(job, &context->report, tactic);
    info.source = info.symbol = info.boundary = "";
    info.nodes = nodes;
    info.node_count = steps->count;
    FI__PUSH_IN(job, &context->report, survey->launches, info);
    survey->report->launches = survey->launches.items;
    return &survey->launches.items[survey->report->launch_count++];
}

static void fi__describe_plan(fi__job *job, fi__survey *survey, const fi__plan *plan) {
    fi__arena *arena = &survey->request.context->report;
    for (int at = 0; at < plan->launches.count; at++) {
        const fi__launch *launch = &plan->launches.items[at];
        fi_candidate_info *candidates =
            FI__KEEP(job, arena, fi_candidate_info, launch->candidate_count);
        for (int i = 0; i < launch->candidate_count; i++)
            candidates[i].tactic = fi__keep_string(job, arena, launch->candidates[i]);
        fi_launch_info *info = fi__add_entry(job, survey, &plan->nodes[at], launch->tactic);
        info->candidates = candidates;
        info->candidate_count = launch->candidate_count;
        if (launch->kernel) info->source = launch->kernel->source;
    }
    survey->report->activation_bytes = FI__MAX(survey->report->activation_bytes, plan->arena_bytes);
}

static void fi__begin_survey(fi__job *job, fi__survey *survey, bool needs_data) {
    if (!survey->report) fi__fail(job, FI_ERROR_ARGUMENT, "the report is NULL");
    memset(survey->report, 0, sizeof *survey->report);
    fi__arena_free(job->options, &survey->request.context->report);
    fi__check_request_inputs(job, &survey->request, needs_data);
}

typedef struct fi__sketch {
    const fi_options *options;
    fi__plan *plan;
} fi__sketch;

static void fi__drop_sketch(void *sketch) {
    fi__free_plan(((fi__sketch *)sketch)->options, NULL, ((fi__sketch *)sketch)->plan);
}

static void fi__describe_segment(fi__job *job, const fi__segment *segment, void *data) {
    fi__survey *survey = (fi__survey *)data;
    fi_model *model = survey->request.context->model;
    fi__target target = fi__target_named(job, survey->architecture ? survey->architecture : "");
    fi__cleanup locked, sketched;
    fi__lock(job, &locked, &model->lock);
    fi__sketch sketch = {job->options, fi__sketch_plan(job, &model->shop, &target, segment)};
    fi__defer(job, &sketched, fi__drop_sketch, &sketch);
    fi__describe_plan(job, survey, sketch.plan);
    fi__undo(job);
    fi__undo(job);
}

static void fi__inspect_request(fi__job *job, void *data) {
    fi__survey *survey = (fi__survey *)data;
    const fi__request *request = &survey->request;
    fi__cpu_observer observer = {fi__describe_segment, survey, NULL};
    fi__begin_survey(job, survey, false);
    for (int i = 0; i < request->input_count; i++)
        if (request->inputs[i].memory != FI_MEMORY_HOST)
            fi__fail(job, FI_ERROR_INPUT,
                     "input \"%s\" is on the device, and fi_inspect takes only host tensors; their "
                     "data may be NULL",
                     request->context->model->script->inputs[i].name);
    fi__run_on_cpu(job, request, &observer);
}

/* ---- Timing ---- */

/* The reference is far too slow to repeat for long, so it runs once. */
static void fi__time_on_cpu(fi__job *job, fi__survey *survey) {
    int step_count = survey->request.context->model->script->node_count;
    fi__cpu_observer observer = {NULL, NULL, FI__NEW(job, double, step_count)};
    clock_t start = clock();
    fi__run_on_cpu(job, &survey->request, &observer);
    survey->report->median_ms = 1000.0 * (double)(clock() - start) / CLOCKS_PER_SEC;
    survey->report->run_count = 1;
    for (int step = 0; step < step_count; step++) {
        fi__ints only = {&step, 1, 1};
        if (observer.step_seconds[step] > 0)
            fi__add_entry(job, survey, &only, "reference")->median_ms =
                survey->times_launches ? 1000 * observer.step_seconds[step] : 0;
    }
}

static void fi__run_into_own_buffers(fi__job *job, const fi__request *request) {
    for (int i = 0; i < request->output_count; i++) request->outputs[i].data = NULL;
    fi__run_on_gpu(job, request);
}

/* Runs are queued in batches, so that the GPU never waits for the host between two events. */
static void fi__time_runs(fi__job *job, fi__survey *survey) {
    const fi__stream *stream = &survey->request.context->stream;
    const double warm_up_ms = FI__MIN(200, 250 * survey->seconds), shortest_ms = 0.005;
    fi__samples samples = FI__ZERO;
    fi__stopwatch watch;
    fi__start_stopwatch(job, &watch, stream, FI__RUNS_IN_A_BATCH + 1);
    for (double elapsed_ms = -warm_up_ms; !samples.count || elapsed_ms < 1000 * survey->seconds;) {
        bool is_warm = elapsed_ms >= 0;
        for (int event = 0; event <= FI__RUNS_IN_A_BATCH; event++) {
            fi__run_into_own_buffers(job, &survey->request);
            fi__mark_time(job, &watch, event, false);
        }
        FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
        for (int lap = 0; lap < FI__RUNS_IN_A_BATCH; lap++) {
            double ms = fi__lap_ms(job, &watch, lap);
            elapsed_ms += FI__MAX(ms, shortest_ms);
            if (is_warm) FI__PUSH(job, samples, ms);
        }
    }
    fi__undo(job);
    survey->report->median_ms = fi__median(&samples);
    survey->report->run_count = samples.count;
}

typedef struct fi__timed_plans {
    const fi_context *context;
    const fi__stopwatch *watch;
} fi__timed_plans;

static void fi__issue_between_events(fi__job *job, const fi__stream *stream, void *data) {
    const fi__timed_plans *timed = (const fi__timed_plans *)data;
    const fi_context *context = timed->context;
    int event = 0;
    fi__mark_time(job, timed->watch, event++, true);
    for (int i = context->plans.count - context->latest_plans; i < context->plans.count; i++) {
        FI__EACH (fi__launch, launch, context->plans.items[i].plan->launches) {
            fi__issue(job, stream, launch, context->bases, false);
            fi__mark_time(job, timed->watch, event++, true);
        }
    }
}

/* Replays each plan of the last run once, with an event after each launch, so that each meets the
   caches as it really does. */
static void fi__time_launches(fi__job *job, fi__survey *survey) {
    const fi_context *context = survey->request.context;
    const fi__stream *stream = &context->own_stream;
    int count = survey->launches.count;
    fi__samples *samples = FI__NEW(job, fi__samples, count);
    fi__stopwatch watch;
    fi__timed_plans timed = {context, &watch};
    fi__start_stopwatch(job, &watch, stream, count + 1);
    void *graph = fi__capture_timed(job, &watch, fi__issue_between_events, &timed);
    for (int round = 0; round < FI__PROFILE_ROUNDS; round++) {
        FI__CUDA(job, stream->device, cuGraphLaunch, graph, stream->handle);
        FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
        for (int at = 0; at < count; at++) FI__PUSH(job, samples[at], fi__lap_ms(job, &watch, at));
    }
    fi__undo(job);
    /* Out of their turn, a loop's plans may have met a counter that is past its end. */
    *stream->fault = 0;
    for (int at = 0; at < count; at++)
        survey->launches.items[at].median_ms = fi__median(&samples[at]);
}

static void fi__time_on_gpu(fi__job *job, fi__survey *survey) {
    fi__request *request = &survey->request;
    const fi_context *context = request->context;
    fi__forbid_capture(job, &context->stream, "runs cannot be timed");
    for (int i = 0; i < request->output_count; i++) request->outputs[i].memory = FI_MEMORY_DEVICE;
    fi__run_into_own_buffers(job, request);
    fi__await_stream(job, &context->model->shop, &context->stream);
    /* That run left the inputs on the device. */
    fi_tensor *resident =
        FI__COPY(job, &job->scratch, fi_tensor, request->inputs, request->input_count);
    for (int i = 0; i < request->input_count; i++) {
        resident[i].memory = FI_MEMORY_DEVICE;
        resident[i].data = fi__pointer_to(context->bases[FI__FIRST_SLOT + i]);
    }
    request->inputs = resident;
    fi__time_runs(job, survey);
    for (int i = context->plans.count - context->latest_plans; i < context->plans.count; i++)
        fi__describe_plan(job, survey, context->plans.items[i].plan);
    if (survey->times_launches) fi__time_launches(job, survey);
}

static void fi__time_request(fi__job *job, void *data) {
    fi__survey *survey = (fi__survey *)data;
    const fi_model *model = survey->request.context->model;
    fi__begin_survey(job, survey, true);
    if (!(survey->seconds >= 0))
        fi__fail(job, FI_ERROR_ARGUMENT, "the duration must be 0 seconds or more");
    survey->request.output_count = model->script->output_count;
    survey->request.outputs = FI__NEW(job, fi_tensor, survey->request.output_count);
    if (fi__is_on_cpu(model)) fi__time_on_cpu(job, survey);
    else fi__time_on_gpu(job, survey);
}

/* ---- The API ---- */

static fi__survey fi__survey_of(fi_context *context, const fi_tensor *inputs, int input_count,
                                const fi_timing *timing, fi_report *report) {
    fi__survey survey = FI__ZERO;
    survey.request.context = context;
    survey.request.inputs = inputs;
    survey.request.input_count = input_count;
    survey.seconds = timing ? timing->seconds : 0;
    survey.report = report;
    return survey;
}

fi_status fi_inspect(fi_context *context, const fi_tensor *inputs, int input_count,
                     const char *architecture, fi_report *report, fi_error *error) {
    fi__survey survey = fi__survey_of(context, inputs, input_count, NULL, report);
    survey.architecture = architecture;
    return fi__with_context(context, error, fi__inspect_request, &survey);
}

fi_status fi_benchmark(fi_context *context, const fi_tensor *inputs, int input_count,
                       const fi_timing *timing, fi_report *report, fi_error *error) {
    fi__survey survey = fi__survey_of(context, inputs, input_count, timing, report);
    return fi__with_context(context, error, fi__time_request, &survey);
}

fi_status fi_profile(fi_context *context, const fi_tensor *inputs, int input_count,
                     const fi_timing *timing, fi_report *report, fi_error *error) {
    fi__survey survey = fi__survey_of(context, inputs, input_count, timing, report);
    survey.times_launches = true;
    return fi__with_context(context, error, fi__time_request, &survey);
}
