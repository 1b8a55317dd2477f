/* How long a run and its launches take. */
#include "runtime/report.h"

#include <math.h>
#include <stdlib.h>

enum {
    FI__RUNS_IN_A_BATCH = 8,
    FI__FEWEST_ROUNDS = 3,
    FI__MOST_ROUNDS = 31,
    FI__COPIES_IN_A_ROW = 16
};
/* No launch takes less, with the gap before the next. */
#define FI__SHORTEST_LAUNCH_MS 0.001

typedef FI__ARRAY(double) fi__samples;

typedef struct fi__measurement {
    fi__reporter reporter;
    fi_timing timing;
    bool times_launches;
    fi__samples runs;    /* the report's */
    fi__work *node_work; /* on the CPU, by node; its operands are kept in the report */
} fi__measurement;

static int fi__compare_samples(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double fi__median(fi__job *job, const fi__samples *samples) {
    double *sorted = FI__COPY(job, &job->scratch, double, samples->items, samples->count);
    qsort(sorted, (size_t)samples->count, sizeof(double), fi__compare_samples);
    return (sorted[(samples->count - 1) / 2] + sorted[samples->count / 2]) / 2;
}

/* ---- On the CPU ---- */

static void fi__add_cpu_operands(fi__job *job, fi__arena *arena, fi__work *work,
                                 const fi__value *values, int count, bool is_written) {
    for (int i = 0; i < count; i++) {
        if (!values[i]) continue;
        fi__touched operand = {0, fi__operand_like(values[i], is_written),
                               (double)fi__count(values[i]).value, false};
        FI__PUSH_IN(job, arena, work->operands, operand);
    }
}

/* A node in a loop is described as in its first iteration. */
static void fi__describe_nodes(fi__job *job, const fi__segment *segment, void *data) {
    fi__measurement *m = (fi__measurement *)data;
    fi_context *context = m->reporter.request.context;
    const int *uses = fi__count_uses(segment->graph);
    fi__add_fates(&m->reporter,
                  fi__fates_at_import(job, &job->scratch, context->model->script, segment));
    fi__describe_continuation(job, &m->reporter, segment->continuation, 1);
    FI__EACH (fi__trace, trace, segment->traces) {
        fi__work *work = &m->node_work[trace->node];
        if (work->operands.count) continue;
        fi__add_cpu_operands(job, &context->report, work, trace->inputs, trace->input_count, false);
        fi__add_cpu_operands(job, &context->report, work, trace->outputs, trace->output_count,
                             true);
        for (int id = trace->first_id; id < trace->end_id; id++)
            if (uses[id]) work->flops[FI__FLOAT_UNIT] += fi__flops(segment->graph->nodes.items[id]);
    }
}

/* The reference is far too slow to repeat, so it runs once. */
static void fi__time_on_cpu(fi__job *job, fi__measurement *m) {
    fi__reporter *reporter = &m->reporter;
    fi_context *context = reporter->request.context;
    int node_count = fi_node_count(context->model);
    m->node_work = FI__NEW(job, fi__work, node_count);
    fi__cpu_observer observer = {fi__describe_nodes, m, FI__NEW(job, double, node_count), NULL};
    fi_report *report = reporter->report;
    report->started_ms = fi__clock_ms();
    fi__run_on_cpu(job, &reporter->request, &observer);
    report->ended_ms = fi__clock_ms();
    report->queued_runs = 1;
    FI__PUSH_IN(job, &context->report, m->runs, report->ended_ms - report->started_ms);
    if (m->times_launches) report->serial_ms = m->runs.items[0];
    for (int node = 0; node < node_count; node++) {
        if (!(observer.node_seconds[node] > 0)) continue;
        fi__ints only = {&node, 1, 1};
        reporter->fates[node] = FI_FATE_LAUNCHED;
        fi__add_entry(job, reporter, &only, "reference", &m->node_work[node])->median_ms =
            m->times_launches ? 1000 * observer.node_seconds[node] : 0;
    }
}

/* ---- Whole runs ---- */

static void fi__run_into_own_buffers(fi__job *job, fi__request *request) {
    fi__recall_loans(request);
    fi__run_on_gpu(job, request);
}

/* Runs for `seconds`, and at least `least` times. Runs are queued in batches, each behind one that
   does not count, so that the GPU never waits for the host between two events. */
static void fi__repeat_runs(fi__job *job, fi__request *request, double seconds, int least,
                            fi__samples *device_ms, fi__samples *host_ms) {
    const fi__stream *stream = &request->context->stream;
    fi__stopwatch watch;
    fi__start_stopwatch(job, &watch, stream, FI__RUNS_IN_A_BATCH + 1);
    double left_ms = 1000 * seconds, latest_ms = left_ms + 1;
    while (left_ms > 0 || device_ms->count < least) {
        double wanted = fmax(ceil(left_ms / latest_ms), least - device_ms->count);
        int laps = (int)fmin(fmax(wanted, 1), FI__RUNS_IN_A_BATCH);
        for (int event = 0; event <= laps; event++) {
            double start_ms = fi__clock_ms();
            fi__run_into_own_buffers(job, request);
            /* Later calls may wait for room in the queue. */
            if (!event) FI__PUSH(job, *host_ms, fi__clock_ms() - start_ms);
            fi__mark_time(job, &watch, event, false);
        }
        FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
        for (int lap = 0; lap < laps; lap++) {
            double ms = fi__lap_ms(job, &watch, lap);
            FI__PUSH(job, *device_ms, ms);
            left_ms -= latest_ms = fmax(ms, 5 * FI__SHORTEST_LAUNCH_MS);
        }
    }
    fi__undo(job);
}

static void fi__time_runs(fi__job *job, fi__measurement *m) {
    fi__request *request = &m->reporter.request;
    fi__samples warming = FI__ZERO, device_ms = FI__ZERO, host_ms = FI__ZERO;
    fi__run_into_own_buffers(job, request); /* this one captures the graph */
    fi__repeat_runs(job, request, m->timing.warm_up_seconds, 0, &warming, &host_ms);
    fi__await_stream(job, &request->context->model->planner, &request->context->stream);
    host_ms.count = 0;
    fi_report *report = m->reporter.report;
    report->started_ms = fi__clock_ms();
    fi__repeat_runs(job, request, m->timing.seconds, FI__MAX(m->timing.runs, 1), &device_ms,
                    &host_ms);
    report->ended_ms = fi__clock_ms();
    report->queued_runs = device_ms.count + host_ms.count; /* one leads each batch */
    FI__EACH (double, ms, device_ms) FI__PUSH_IN(job, &request->context->report, m->runs, *ms);
    report->enqueue_ms = fi__median(job, &host_ms);
}

/* Repeats the copies of the last run, whose outputs went to the host. */
static void fi__time_transfers(fi__job *job, const fi__reporter *reporter) {
    const fi__request *request = &reporter->request;
    const fi__stream *stream = &request->context->stream;
    const fi__address *slots = request->context->bases + FI__FIRST_SLOT;
    fi__samples up = FI__ZERO, down = FI__ZERO;
    fi__stopwatch watch;
    fi__start_stopwatch(job, &watch, stream, 3);
    for (int round = 0; round < FI__FEWEST_ROUNDS; round++) {
        bool uploads = false;
        fi__mark_time(job, &watch, 0, false);
        for (int i = 0; i < fi__count_without_states(request); i++) {
            const fi_tensor *input = &request->inputs[i];
            if (!fi__is_given(input) || input->memory != FI_MEMORY_HOST || !fi_tensor_bytes(input))
                continue;
            const void *staged = fi__staging_for(job, request, i, input);
            FI__CUDA(job, stream->device, cuMemcpyHtoDAsync_v2, slots[i],
                     staged ? staged : input->data, fi_tensor_bytes(input), stream->handle);
            uploads = true;
        }
        fi__mark_time(job, &watch, 1, false);
        for (int i = 0; i < request->output_count; i++) fi__deliver(job, request, i);
        fi__mark_time(job, &watch, 2, false);
        FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
        FI__PUSH(job, up, uploads ? fi__lap_ms(job, &watch, 0) : 0);
        FI__PUSH(job, down, fi__lap_ms(job, &watch, 1));
    }
    fi__undo(job);
    reporter->report->upload_ms = fi__median(job, &up);
    reporter->report->download_ms = fi__median(job, &down);
}

/* ---- Launches ---- */

typedef FI__ARRAY(const fi__launch *) fi__launch_list;

/* Launches with no overlap, between events. */
typedef struct fi__serial_replay {
    const fi__launch_list *launches;
    const fi__address *bases;
    const fi__stopwatch *watch;
    int first_event;
    bool marks_each_launch;
} fi__serial_replay;

static void fi__issue_serially(fi__job *job, const fi__stream *stream, void *data) {
    const fi__serial_replay *replay = (const fi__serial_replay *)data;
    int event = replay->first_event;
    fi__mark_time(job, replay->watch, event++, true);
    for (int at = 0; at < replay->launches->count; at++) {
        fi__issue(job, stream, replay->launches->items[at], replay->bases, NULL, false);
        if (replay->marks_each_launch) fi__mark_time(job, replay->watch, event++, true);
    }
    if (!replay->marks_each_launch) fi__mark_time(job, replay->watch, event, true);
}

typedef struct fi__laps {
    fi__samples each; /* with an event after it */
    double whole_ms;  /* with none between */
} fi__laps;

/* The replays with and without events take turns, so that a change of clock speed falls on both. */
static fi__laps fi__time_serially(fi__job *job, const fi_context *context,
                                  const fi__launch_list *launches, int rounds) {
    const fi__stream *stream = &context->own_stream;
    int count = launches->count;
    fi__samples *samples = FI__NEW(job, fi__samples, count), whole = FI__ZERO;
    fi__stopwatch watch;
    fi__serial_replay marked = {launches, context->bases, &watch, 0, true},
                      plain = {launches, context->bases, &watch, count + 1, false};
    fi__start_stopwatch(job, &watch, stream, count + 3);
    void *plain_graph = fi__capture_timed(job, &watch, fi__issue_serially, &plain);
    /* The first of a round does not count: it keeps the GPU busy while the others are queued. */
    void *graphs[] = {plain_graph, plain_graph,
                      fi__capture_timed(job, &watch, fi__issue_serially, &marked)};
    for (int round = 0; round < rounds; round++) {
        for (int i = 0; i < FI__COUNT(graphs); i++)
            FI__CUDA(job, stream->device, cuGraphLaunch, graphs[i], stream->handle);
        FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
        for (int at = 0; at < count; at++) FI__PUSH(job, samples[at], fi__lap_ms(job, &watch, at));
        FI__PUSH(job, whole, fi__lap_ms(job, &watch, plain.first_event));
    }
    fi__undo(job);
    /* Out of its turn, a launch may have met an index that is past its end. */
    *stream->fault = 0;
    fi__laps laps = {FI__ZERO, fi__median(job, &whole)};
    for (int at = 0; at < count; at++) FI__PUSH(job, laps.each, fi__median(job, &samples[at]));
    return laps;
}

/* An event costs as much as a small launch. The cost is measured on a row of copies of the
   shortest, and never taken from the whole replay, which is thus a check on the sum. Out of its
   turn, a launch would find no argument table. */
static double fi__event_ms(fi__job *job, const fi_context *context, const fi__launch_list *launches,
                           const fi__samples *laps, int rounds) {
    int shortest = 0;
    for (int at = 0; at < laps->count; at++)
        if (laps->items[at] < laps->items[shortest] && !launches->items[at]->reads_table)
            shortest = at;
    fi__launch_list row = FI__ZERO;
    while (row.count < FI__COPIES_IN_A_ROW) FI__PUSH(job, row, launches->items[shortest]);
    fi__laps copies = fi__time_serially(job, context, &row, rounds);
    return fmax(fi__median(job, &copies.each) - copies.whole_ms / row.count, 0);
}

/* Launches are timed in their order, so that each meets the caches as it really does. */
static void fi__time_launches(fi__job *job, fi__reporter *reporter, const fi__launch_list *launches,
                              int rounds) {
    const fi_context *context = reporter->request.context;
    fi__laps laps = fi__time_serially(job, context, launches, rounds);
    double event_ms = fi__event_ms(job, context, launches, &laps.each, rounds);
    fi__log(job, "an event costs %.2f us, which is taken off each launch", 1000 * event_ms);
    reporter->report->serial_ms = laps.whole_ms;
    for (int at = 0; at < launches->count; at++) {
        fi_launch_info *info = &reporter->launches.items[at];
        double lap_ms = laps.each.items[at];
        double ms = fmax(lap_ms - event_ms, fmin(lap_ms, FI__SHORTEST_LAUNCH_MS));
        info->median_ms = info->calls * ms;
        reporter->report->serial_ms += (info->calls - 1) * ms;
    }
}

static void fi__time_on_gpu(fi__job *job, fi__measurement *m) {
    static const fi__unit units[] = {FI__TF32_UNIT, FI__FLOAT_UNIT, FI__HALF_UNIT, FI__HALF_UNIT};
    fi__reporter *reporter = &m->reporter;
    fi__request *request = &reporter->request;
    const fi_context *context = request->context;
    fi__forbid_capture(job, &context->stream, "runs cannot be timed");
    reporter->card = &context->stream.device->card;
    reporter->report->peak_flops =
        1e6 * fi__flop_rate(reporter->card, units[job->options->precision]);
    reporter->report->peak_bytes = 1e6 * reporter->card->memory_rate;
    request->no_graph = m->timing.no_graph;
    request->waits = true;
    fi__run_into_own_buffers(job, request);
    fi__await_stream(job, &context->model->planner, &context->stream);
    fi__time_transfers(job, reporter);
    request->waits = false;
    for (int i = 0; i < request->output_count; i++) request->outputs[i].memory = FI_MEMORY_DEVICE;
    /* That run left the inputs on the device. */
    fi_tensor *resident =
        FI__COPY(job, &job->scratch, fi_tensor, request->inputs, request->input_count);
    for (int i = 0; i < fi__count_without_states(request); i++) {
        resident[i].memory = FI_MEMORY_DEVICE;
        resident[i].data = fi__pointer_to(context->bases[FI__FIRST_SLOT + i]);
    }
    const fi_tensor *given = request->inputs;
    request->inputs = resident;
    fi__time_runs(job, m);
    request->inputs = given;
    fi__launch_list launches = FI__ZERO;
    /* Each was planned with the sizes that it runs at. */
    int count = context->instances.count;
    for (int i = count - context->latest_instances; i < count; i++) {
        const fi__cached_instance *cached = context->instances.items[i];
        fi__describe_plan(job, reporter, cached->instance.plan, cached->calls);
        FI__EACH (fi__launch, launch, cached->instance.plan->launches)
            FI__PUSH(job, launches, launch);
    }
    int rounds = FI__MIN(FI__MAX(m->runs.count, (int)FI__FEWEST_ROUNDS), (int)FI__MOST_ROUNDS);
    if (m->times_launches && launches.count) fi__time_launches(job, reporter, &launches, rounds);
}

/* ---- The API ---- */

static void fi__announce_launches(const fi__measurement *m) {
    double total_ms = 0;
    FI__EACH (fi_launch_info, launch, m->reporter.launches) total_ms += launch->median_ms;
    FI__EACH (fi_launch_info, launch, m->reporter.launches)
        launch->share = total_ms > 0 ? launch->median_ms / total_ms : 0;
    FI__EACH (fi_launch_info, launch, m->reporter.launches)
        if (m->timing.on_launch) m->timing.on_launch(m->timing.user, launch);
}

static void fi__time_request(fi__job *job, void *data) {
    fi__measurement *m = (fi__measurement *)data;
    fi__reporter *reporter = &m->reporter;
    const fi_model *model = reporter->request.context->model;
    fi__begin_report(job, reporter, true);
    if (!(m->timing.seconds >= 0 && m->timing.warm_up_seconds >= 0) ||
        isinf(m->timing.seconds + m->timing.warm_up_seconds))
        fi__fail(job, FI_ERROR_ARGUMENT, "the duration and the warm-up must be 0 seconds or more");
    if (m->timing.runs < 0) fi__fail(job, FI_ERROR_ARGUMENT, "the count of runs is negative");
    reporter->request.output_count = model->script->output_count;
    reporter->request.outputs = FI__NEW(job, fi_tensor, reporter->request.output_count);
    if (fi__is_on_cpu(model)) fi__time_on_cpu(job, m);
    else fi__time_on_gpu(job, m);
    reporter->report->run_ms = m->runs.items;
    reporter->report->run_count = m->runs.count;
    reporter->report->median_ms = fi__median(job, &m->runs);
    if (!m->times_launches) return;
    fi__card any_card = fi__typical_card(FI__OLDEST_CAPABILITY);
    fi__find_pins(job, reporter, reporter->card ? reporter->card : &any_card);
    fi__announce_launches(m);
}

static fi_status fi__measure(fi__reporter reporter, const fi_timing *timing, bool times_launches,
                             fi_error *error) {
    const fi_timing defaults = FI__ZERO;
    fi__measurement m = {reporter, timing ? *timing : defaults, times_launches, FI__ZERO, NULL};
    return fi__with_context(reporter.request.context, error, fi__time_request, &m);
}

fi_status fi_benchmark(fi_context *context, const fi_tensor *inputs, int input_count,
                       const fi_timing *timing, fi_report *report, fi_error *error) {
    return fi__measure(fi__new_reporter(context, inputs, input_count, report), timing, false,
                       error);
}

fi_status fi_profile(fi_context *context, const fi_tensor *inputs, int input_count,
                     const fi_timing *timing, fi_report *report, fi_error *error) {
    return fi__measure(fi__new_reporter(context, inputs, input_count, report), timing, true, error);
}
