/* The Trace Event Format. Launches are timed one by one, so their medians are laid end to end. */
#include "exports.h"

#include <math.h>
#include <string.h>

enum { RUN_TRACK = 1, MODULE_TRACK, LAUNCH_TRACK };

/* In whole nanoseconds, so that rounding cannot make neighbours overlap. */
static double microseconds(double ms) { return round(1e6 * ms) / 1e3; }

/* Leaves the event's object open. */
static void begin_event(FILE *to, char phase, int track, double at, const char *name) {
    fprintf(to, ",\n{\"ph\": \"%c\", \"pid\": 1, \"tid\": %d, \"ts\": %.3f, \"name\": %s", phase,
            track, at, json_string(name));
}

static void name_track(FILE *to, int track, const char *name) {
    begin_event(to, 'M', track, 0, "thread_name");
    fprintf(to, ", \"args\": {\"name\": \"%s\"}}", name);
}

static const char *first_part(const char *path) { return path + strspn(path, "/"); }
static const char *next_part(const char *part) { return first_part(part + strcspn(part, "/")); }

/* Ends the modules that `next` lies outside of, and begins those that are new in it. */
static void change_module(FILE *to, double at, const char *last, const char *next) {
    for (last = first_part(last), next = first_part(next); *last; next = next_part(next)) {
        size_t length = strcspn(last, "/");
        if (length != strcspn(next, "/") || memcmp(last, next, length) != 0) break;
        last = next_part(last);
    }
    for (; *last; last = next_part(last))
        fprintf(to, ",\n{\"ph\": \"E\", \"pid\": 1, \"tid\": %d, \"ts\": %.3f}", MODULE_TRACK, at);
    for (; *next; next = next_part(next)) {
        begin_event(to, 'B', MODULE_TRACK, at, format("%.*s", (int)strcspn(next, "/"), next));
        fputc('}', to);
    }
}

static void write_arguments(FILE *to, const profile *p, const fi_launch_info *launch) {
    fprintf(to, "\"operators\": %s, \"tactic\": %s, \"kernel\": %s, \"boundary\": %s",
            json_string(launch->name), json_string(launch->tactic), json_string(launch->symbol),
            json_string(launch->boundary));
    fprintf(to, ", \"flops\": %.0f, \"bytes\": %.0f, \"percentOfLimit\": %.1f, \"nodes\": [",
            launch->flops, launch->bytes, 100 * limit_fraction(launch));
    for (int i = 0; i < launch->node_count; i++)
        fprintf(to, "%s%s", i ? ", " : "", json_string(fi_node(p->model, launch->nodes[i])->name));
    fputs("], \"operands\": [", to);
    for (int i = 0; i < launch->operand_count; i++)
        fprintf(to, "%s\"%s %s\"", i ? ", " : "",
                launch->operands[i].is_written ? "writes" : "reads",
                operand_text(&launch->operands[i]));
    fputc(']', to);
}

void write_trace(FILE *to, const profile *p) {
    const fi_report *report = p->report;
    fputs("{\"displayTimeUnit\": \"ms\", \"traceEvents\": [\n", to);
    fprintf(to, "{\"ph\": \"M\", \"pid\": 1, \"name\": \"process_name\", \"args\": {\"name\": %s}}",
            json_string(format("%s on %s", p->model_path, fi_device_name(p->model))));
    name_track(to, RUN_TRACK, "Whole run");
    name_track(to, MODULE_TRACK, "Modules");
    name_track(to, LAUNCH_TRACK, "Launches, timed one by one");
    begin_event(to, 'X', RUN_TRACK, 0, format("median of %d runs", report->run_count));
    fprintf(to, ", \"dur\": %.3f}", microseconds(report->median_ms));

    const char *module = "";
    double at = 0;
    for (int i = 0; i < report->launch_count; i++) {
        const fi_launch_info *launch = &report->launches[i];
        change_module(to, at, module, p->modules[i]);
        module = p->modules[i];
        begin_event(to, 'X', LAUNCH_TRACK, at, p->labels[i]);
        fprintf(to, ", \"dur\": %.3f, \"args\": {", microseconds(launch->median_ms));
        write_arguments(to, p, launch);
        fputs("}}", to);
        at += microseconds(launch->median_ms);
    }
    change_module(to, at, module, "");
    fputs("\n]}\n", to);
}
