#include "cli.h"

#include <math.h>
#include <string.h>

/* ---- For people ---- */

enum { WIDEST_COLUMN = 32 };

static int widen(int width, const char *text) {
    int length = (int)strlen(text);
    return length > width && length <= WIDEST_COLUMN ? length : width;
}

void print_launches(const fi_model *model, const fi_report *report, bool timed) {
    int name_width = widen(0, "launch"), tactic_width = widen(0, "tactic");
    double total_ms = 0;
    for (int i = 0; i < report->launch_count; i++) {
        name_width = widen(name_width, report->launches[i].name);
        tactic_width = widen(tactic_width, report->launches[i].tactic);
        total_ms += report->launches[i].median_ms;
    }

    if (timed) printf("%10s %6s  ", "ms", "share");
    printf("%-*s  %-*s  nodes\n", name_width, "launch", tactic_width, "tactic");
    for (int i = 0; i < report->launch_count; i++) {
        const fi_launch_info *launch = &report->launches[i];
        double share = total_ms > 0 ? launch->median_ms / total_ms : 0;
        if (timed) printf("%10.4f %5.1f%%  ", launch->median_ms, 100 * share);
        printf("%-*s  %-*s ", name_width, terminal_text(launch->name), tactic_width,
               launch->tactic);
        for (int node = 0; node < launch->node_count; node++)
            printf(" %s", terminal_text(fi_node(model, launch->nodes[node])->name));
        putchar('\n');
    }
    if (timed) printf("%10.4f %6s  in all, timed one by one\n", total_ms, "");
    putchar('\n');
}

void print_totals(const fi_report *report) {
    printf("launches     %d\n", report->launch_count);
    printf("activations  %.2f MiB\n", (double)report->activation_bytes / (1 << 20));
}

void print_timing(const fi_report *report, const char *device, double build_seconds) {
    printf("device       %s\n", terminal_text(device));
    printf("build        %.2f s from loading to the first result\n", build_seconds);
    printf("whole run    %.4f ms, the median of %d\n", report->median_ms, report->run_count);
}

/* ---- For programs ---- */

static const char *json_number(double number) {
    if (!isfinite(number)) fail("a measured time is not a finite number");
    return format("%.6g", number);
}

static void export_strings(FILE *file, const char *key, const char *const *strings, int count) {
    fprintf(file, ", \"%s\": [", key);
    for (int i = 0; i < count; i++) fprintf(file, "%s%s", i ? ", " : "", json_string(strings[i]));
    fputc(']', file);
}

void export_launches(const char *path, const fi_model *model, const fi_report *report, bool timed) {
    FILE *file = create_file(path);
    fputc('[', file);
    for (int i = 0; i < report->launch_count; i++) {
        const fi_launch_info *launch = &report->launches[i];
        fprintf(file, "%s\n {\"name\": %s, \"tactic\": %s", i ? "," : "", json_string(launch->name),
                json_string(launch->tactic));
        if (timed) fprintf(file, ", \"medianMs\": %s", json_number(launch->median_ms));
        const char **names = (const char **)allocate(
            (size_t)launch->node_count + (size_t)launch->candidate_count, sizeof *names);
        for (int n = 0; n < launch->node_count; n++)
            names[n] = fi_node(model, launch->nodes[n])->name;
        export_strings(file, "nodes", names, launch->node_count);
        for (int n = 0; n < launch->candidate_count; n++) names[n] = launch->candidates[n].tactic;
        export_strings(file, "candidates", names, launch->candidate_count);
        fprintf(file, ", \"source\": %s}", json_string(launch->source));
    }
    fputs("\n]\n", file);
    close_file(file, path);
}

void export_summary(const char *path, const fi_report *report, const char *device,
                    double build_seconds) {
    FILE *file = create_file(path);
    fprintf(file, "{\n \"device\": %s,\n", json_string(device));
    fprintf(file, " \"medianMs\": %s,\n", json_number(report->median_ms));
    fprintf(file, " \"runs\": %d,\n", report->run_count);
    fprintf(file, " \"buildSeconds\": %s,\n", json_number(build_seconds));
    fprintf(file, " \"launches\": %d,\n", report->launch_count);
    fprintf(file, " \"activationBytes\": %zu\n}\n", report->activation_bytes);
    close_file(file, path);
}
