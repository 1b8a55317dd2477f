/* The two timed commands, bench and profile. */
#include "exports.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static fi_timing timing_of(const cli_flags *flags) {
    fi_timing timing;
    memset(&timing, 0, sizeof timing);
    timing.seconds = flags->seconds;
    timing.runs = flags->iterations;
    timing.warm_up_seconds =
        flags->warm_up_ms == UNSET ? fmin(0.2, flags->seconds / 4) : flags->warm_up_ms / 1000;
    timing.no_graph = flags->no_graph;
    return timing;
}

/* ---- Several streams at once ---- */

typedef struct stream {
    const session *s;
    const fi_tensor *inputs;
    fi_timing timing;
    fi_report *report;
    fi_error error;
    os_thread *thread;
} stream;

static void time_stream(void *data) {
    stream *own = (stream *)data;
    fi_benchmark(own->s->context, own->inputs, fed_count(own->s->model, own->inputs), &own->timing,
                 own->report, &own->error);
}

static fi_report *time_streams(const session *first, const fi_tensor *inputs,
                               const cli_flags *flags) {
    fi_report *reports = NEW(fi_report, flags->streams);
    stream *streams = NEW(stream, flags->streams);
    for (int i = 0; i < flags->streams; i++) {
        session *s = share_session(flags, first);
        compute(s, inputs);
        reset_states(s);
        streams[i].s = s;
        streams[i].inputs = inputs;
        streams[i].timing = timing_of(flags);
        streams[i].report = &reports[i];
    }
    int started = 0;
    while (started < flags->streams &&
           (streams[started].thread = start_thread(time_stream, &streams[started])))
        started++;
    for (int i = 0; i < started; i++) join_thread(streams[i].thread);
    if (started < flags->streams) fail("cannot start %d threads", flags->streams);
    for (int i = 0; i < started; i++) {
        last_error = streams[i].error;
        check(last_error.status);
    }
    return reports;
}

/* ---- The commands ---- */

static bool times_launches(const cli_flags *flags) {
    return flags->command == PROFILE || flags->dump_profile || flags->profile_file ||
           flags->page_file || flags->trace_file;
}

static void print_build(const session *s, const fi_tensor *inputs, double build_seconds) {
    int count = 0;
    const char **shapes = NEW(const char *, all_input_count(s->model));
    for (int i = 0; i < all_input_count(s->model); i++)
        if (inputs[i].type != FI_NO_TYPE)
            shapes[count++] = format("%s:%s", input_info(s->model, i)->name,
                                     shape_text(inputs[i].rank, inputs[i].shape));
    fi_names list = {shapes, count};
    print_field("device", fi_device_name(s->model));
    if (count) print_field("inputs", joined(list, ", "));
    print_field("build", format("%.2f s from loading to the first result", build_seconds));
}

static void print_latency(const profile *p) {
    const fi_report *report = p->report;
    if (p->sum_ms > 0) print_field("launch sum", format("%.4f ms, timed one by one", p->sum_ms));
    if (report->serial_ms > 0)
        print_field("no overlap",
                    format("%.4f ms for a run in which no launch starts early", report->serial_ms));
    print_field("whole run",
                format("%.4f ms, the median of %d", report->median_ms, report->run_count));
}

static void export_with(void (*writer)(FILE *to, const profile *p), const char *path,
                        const profile *p) {
    if (!path) return;
    FILE *file = create_file(path);
    writer(file, p);
    close_file(file, path);
}

static void export_files(const profile *p, const cli_flags *flags, double build_seconds) {
    if (flags->summary_file) export_summary(flags->summary_file, p, build_seconds);
    if (flags->layer_file) export_launches(flags->layer_file, p, times_launches(flags));
    export_with(write_profile, flags->profile_file, p);
    export_with(write_page, flags->page_file, p);
    export_with(write_trace, flags->trace_file, p);
}

/* With no timing the plan is still described, by as few runs as there can be. */
static int finish_untimed(session *s, const fi_tensor *inputs, const cli_flags *flags) {
    if (flags->summary_file || flags->times_file || times_launches(flags) || wants_outputs(flags))
        note("--skipInference leaves no times or outputs to print or write");
    if (!flags->layer_file && !flags->detailed_nodes.count && !flags->source_nodes.count)
        return EXIT_SUCCESS;
    fi_timing least;
    memset(&least, 0, sizeof least);
    fi_report report;
    check(fi_benchmark(s->context, inputs, fed_count(s->model, inputs), &least, &report,
                       &last_error));
    profile p = describe_profile(flags->model, s->model, &report);
    print_details(&p, flags);
    if (flags->layer_file) export_launches(flags->layer_file, &p, false);
    return EXIT_SUCCESS;
}

int measure(const cli_flags *flags) {
    double start = seconds_now();
    fi_options options = options_of(flags);
    session *s = open_session(flags, &options);
    const fi_tensor *inputs = first_run(s, flags);
    double build_seconds = seconds_now() - start;
    reset_states(s); /* so that timing repeats that step, and does not take the next */
    save_build(s, flags);
    if (flags->skip_inference) {
        print_build(s, inputs, build_seconds);
        return finish_untimed(s, inputs, flags);
    }

    show_status("timing");
    fi_timing timing = timing_of(flags);
    fi_report report;
    check((times_launches(flags) ? fi_profile : fi_benchmark)(
        s->context, inputs, fed_count(s->model, inputs), &timing, &report, &last_error));
    const fi_report *streams = flags->streams > 1 ? time_streams(s, inputs, flags) : &report;
    profile p = describe_profile(flags->model, s->model, &report);

    print_details(&p, flags);
    if (flags->command == PROFILE) print_breakdown(&p, flags->top);
    print_build(s, inputs, build_seconds);
    print_plan_totals(&p);
    print_latency(&p);
    print_findings(&p);
    if (flags->command == BENCH || flags->dump_profile) putchar('\n');
    if (flags->command == BENCH) print_summary(streams, flags);
    if (flags->dump_profile) print_trtexec_profile(&p);
    export_files(&p, flags, build_seconds);
    if (flags->times_file) export_times(flags->times_file, streams, flags);

    /* A run after the timing shows the results of the plan as it is replayed. */
    if (wants_outputs(flags)) compute(s, inputs);
    deliver_outputs(s, flags);
    return EXIT_SUCCESS;
}
