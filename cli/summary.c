/* The text and JSON that scripts written for trtexec read. */
#include "profile.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

static void log_as(char level, const char *text) {
    char stamp[32];
    time_t now = time(NULL);
    strftime(stamp, sizeof stamp, "%m/%d/%Y-%H:%M:%S", localtime(&now));
    printf("[%s] [%c] %s\n", stamp, level, terminal_text(text));
}

/* ---- Runs ---- */

typedef enum phase { LATENCY, ENQUEUE, UPLOAD, COMPUTE, DOWNLOAD, PHASE_COUNT } phase;

/* The runs of all streams. Those of one stream follow each other with no gap. */
typedef struct timeline {
    double *ms[PHASE_COUNT], *start_ms;
    int count;
} timeline;

static timeline timeline_of(const fi_report *reports, const cli_flags *flags) {
    timeline t = {{NULL}, NULL, 0};
    for (int stream = 0; stream < flags->streams; stream++) t.count += reports[stream].run_count;
    for (int i = 0; i < PHASE_COUNT; i++) t.ms[i] = NEW(double, t.count);
    t.start_ms = NEW(double, t.count);
    int at = 0;
    for (const fi_report *report = reports; report < reports + flags->streams; report++) {
        double now_ms = 0;
        for (int run = 0; run < report->run_count; run++, at++) {
            t.ms[ENQUEUE][at] = report->enqueue_ms;
            t.ms[UPLOAD][at] = flags->with_transfers ? report->upload_ms : 0;
            t.ms[COMPUTE][at] = report->run_ms[run];
            t.ms[DOWNLOAD][at] = flags->with_transfers ? report->download_ms : 0;
            t.ms[LATENCY][at] = t.ms[UPLOAD][at] + t.ms[COMPUTE][at] + t.ms[DOWNLOAD][at];
            t.start_ms[at] = now_ms;
            now_ms += t.ms[LATENCY][at];
        }
    }
    return t;
}

void export_times(const char *path, const fi_report *reports, const cli_flags *flags) {
    timeline t = timeline_of(reports, flags);
    FILE *file = create_file(path);
    fputc('[', file);
    for (int at = 0; at < t.count; at++) {
        double start = t.start_ms[at], uploaded = start + t.ms[UPLOAD][at];
        double computed = uploaded + t.ms[COMPUTE][at];
        fprintf(file,
                "%s\n {\"startEnqMs\": %.9g, \"endEnqMs\": %.9g, \"startH2dMs\": %.9g, "
                "\"endH2dMs\": %.9g, \"startComputeMs\": %.9g, \"endComputeMs\": %.9g, "
                "\"startD2hMs\": %.9g, \"endD2hMs\": %.9g, \"h2dMs\": %.9g, \"computeMs\": %.9g, "
                "\"d2hMs\": %.9g, \"latencyMs\": %.9g}",
                at ? "," : "", start, start + t.ms[ENQUEUE][at], start, uploaded, uploaded,
                computed, computed, computed + t.ms[DOWNLOAD][at], t.ms[UPLOAD][at],
                t.ms[COMPUTE][at], t.ms[DOWNLOAD][at], t.ms[LATENCY][at]);
    }
    fputs("\n]\n", file);
    close_file(file, path);
}

/* ---- The summary ---- */

static double mean_of(const double *samples, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += samples[i];
    return sum / count;
}

static double relative_deviation(const double *samples, int count) {
    double mean = mean_of(samples, count), squares = 0;
    for (int i = 0; i < count; i++) squares += (samples[i] - mean) * (samples[i] - mean);
    return mean > 0 ? sqrt(squares / count) / mean : 0;
}

static int compare_samples(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Leaves the samples sorted. */
static void log_statistics(const char *title, double *samples, int count, fi_names percentiles) {
    qsort(samples, (size_t)count, sizeof(double), compare_samples);
    const char *text =
        format("%s: min = %g ms, max = %g ms, mean = %g ms, median = %g ms", title, samples[0],
               samples[count - 1], mean_of(samples, count), samples[count / 2]);
    for (int i = 0; i < percentiles.count; i++) {
        double percent = parse_amount("--percentile", percentiles.items[i]);
        int rank = (int)fmax(1, ceil(percent * count / 100));
        text = format("%s, percentile(%g%%) = %g ms", text, percent, samples[rank - 1]);
    }
    log_as('I', text);
}

static void log_averages(const timeline *t, int runs) {
    for (int at = 0; runs <= t->count - at; at += runs)
        log_as('I', format("Average on %d runs - GPU latency: %g ms - Host latency: %g ms "
                           "(enqueue %g ms)",
                           runs, mean_of(t->ms[COMPUTE] + at, runs),
                           mean_of(t->ms[LATENCY] + at, runs), mean_of(t->ms[ENQUEUE] + at, runs)));
}

static void log_warnings(const timeline *t, const fi_report *report) {
    double deviation = relative_deviation(t->ms[COMPUTE], t->count);
    if (is_bound_by_host(report))
        log_as('W', "* Enqueueing takes about as long as computing, so the GPU may be waiting.");
    if (fmax(t->ms[UPLOAD][0], t->ms[DOWNLOAD][0]) > report->median_ms)
        log_as('W', "* A transfer takes longer than the computing, and so bounds the throughput.");
    if (deviation > 0.025)
        log_as('W',
               format("* GPU compute time varies by %s from run to run.", percent_text(deviation)));
}

static double wall_ms(const fi_report *reports, int streams) {
    double first = reports->started_ms, last = reports->ended_ms;
    for (int i = 1; i < streams; i++) {
        first = fmin(first, reports[i].started_ms);
        last = fmax(last, reports[i].ended_ms);
    }
    return last - first;
}

/* Transfers can overlap the computing, so they matter only where they are the slowest stage. */
static double throughput(const fi_report *reports, const cli_flags *flags) {
    double runs = 0;
    for (int i = 0; i < flags->streams; i++) runs += reports[i].queued_runs;
    double transfer_ms = flags->with_transfers ? fmax(reports->upload_ms, reports->download_ms) : 0;
    return 1000 / fmax(wall_ms(reports, flags->streams) / runs, transfer_ms);
}

void print_summary(const fi_report *reports, const cli_flags *flags) {
    static const char *const titles[PHASE_COUNT] = {"Latency", "Enqueue Time", "H2D Latency",
                                                    "GPU Compute Time", "D2H Latency"};
    timeline t = timeline_of(reports, flags);
    if (flags->runs_in_an_average != UNSET) log_averages(&t, flags->runs_in_an_average);
    log_as('I', "=== Performance summary ===");
    log_as('I', format("Throughput: %g qps", throughput(reports, flags)));
    for (int i = 0; i < PHASE_COUNT; i++)
        log_statistics(titles[i], t.ms[i], t.count, flags->percentiles);
    log_as('I', format("Total Host Walltime: %g s", wall_ms(reports, flags->streams) / 1000));
    log_as('I', format("Total GPU Compute Time: %g s",
                       mean_of(t.ms[COMPUTE], t.count) * t.count / 1000));
    log_warnings(&t, reports);
}

/* ---- The profile ---- */

static void log_layer(double ms, int runs, double share, const char *name) {
    log_as('I', format("%11.2f%13.4f%13.4f%10.1f   %s", ms * runs, ms, ms, 100 * share, name));
}

void print_trtexec_profile(const profile *p) {
    const fi_report *report = p->report;
    log_as('I', format("=== Profile (%d iterations ) ===", report->run_count));
    log_as('I', "   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer");
    for (int at = 0; at < report->launch_count; at++)
        log_layer(report->launches[at].median_ms, report->run_count, report->launches[at].share,
                  layer_name(p, at));
    log_layer(p->sum_ms, report->run_count, 1, "Total");
}
