/* A profile as JSON. */
#include "profile.h"

static void export_strings(FILE *file, const char *key, fi_names strings) {
    fprintf(file, ", \"%s\": [", key);
    for (int i = 0; i < strings.count; i++)
        fprintf(file, "%s%s", i ? ", " : "", json_string(strings.items[i]));
    fputc(']', file);
}

/* What `diff` matches launches by. */
static void export_identity(FILE *file, const profile *p, int at) {
    const fi_launch_info *launch = &p->report->launches[at];
    fprintf(file, ", \"label\": %s, \"tactic\": %s", json_string(p->labels[at]),
            json_string(launch->tactic));
    export_strings(file, "nodes", node_names(p->model, launch));
}

static void export_operands(FILE *file, const fi_launch_info *launch) {
    fputs(", \"operands\": [", file);
    for (int i = 0; i < launch->operand_count; i++) {
        const fi_operand_info *operand = &launch->operands[i];
        const char *use = operand->is_written ? "written" : operand->is_weight ? "weight" : "read";
        fprintf(file, "%s{\"use\": \"%s\", \"type\": \"%s\", \"shape\": \"%s\"}", i ? ", " : "",
                use, fi_type_name(operand->type), shape_text(operand->rank, operand->shape));
    }
    fputc(']', file);
}

static void export_candidates(FILE *file, const fi_launch_info *launch, bool timed) {
    const char **tactics = NEW(const char *, launch->candidate_count);
    const char **times = NEW(const char *, launch->candidate_count);
    for (int i = 0; i < launch->candidate_count; i++) {
        tactics[i] = launch->candidates[i].tactic;
        times[i] = launch->candidates[i].ms > 0 ? json_number(launch->candidates[i].ms) : "null";
    }
    fi_names names = {tactics, launch->candidate_count}, ms = {times, launch->candidate_count};
    export_strings(file, "candidates", names);
    if (timed) fprintf(file, ", \"candidateMs\": [%s]", joined(ms, ", "));
}

void export_launches(const char *path, const profile *p, bool timed) {
    FILE *file = create_file(path);
    fputc('[', file);
    for (int at = 0; at < p->report->launch_count; at++) {
        const fi_launch_info *launch = &p->report->launches[at];
        fprintf(file, "%s\n {\"name\": %s", at ? "," : "", json_string(launch->name));
        export_identity(file, p, at);
        if (timed)
            fprintf(file, ", \"medianMs\": %s, \"limitFraction\": %s",
                    json_number(launch->median_ms), json_number(limit_fraction(launch)));
        fprintf(file, ", \"calls\": %d, \"flops\": %.0f, \"bytes\": %.0f", launch->calls,
                launch->flops, launch->bytes);
        export_operands(file, launch);
        export_candidates(file, launch, timed);
        if (*launch->why_in_floats)
            fprintf(file, ", \"whyInFloats\": %s", json_string(launch->why_in_floats));
        fprintf(file, ", \"boundary\": %s, \"kernel\": %s, \"source\": %s}",
                json_string(launch->boundary), json_string(launch->symbol),
                json_string(launch->source));
    }
    fputs("\n]\n", file);
    close_file(file, path);
}

void write_profile(FILE *file, const profile *p) {
    fprintf(file, "[\n {\"count\": %d}", p->report->run_count);
    for (int at = 0; at < p->report->launch_count; at++) {
        const fi_launch_info *launch = &p->report->launches[at];
        const char *ms = json_number(launch->median_ms);
        fprintf(file,
                ",\n {\"name\": %s, \"timeMs\": %s, \"averageMs\": %s, \"medianMs\": %s, "
                "\"percentage\": %s",
                json_string(layer_name(p, at)),
                json_number(launch->median_ms * p->report->run_count), ms, ms,
                json_number(100 * launch->share));
        export_identity(file, p, at);
        fputc('}', file);
    }
    fputs("\n]\n", file);
}

static void export_waits(FILE *file, const profile *p) {
    fputs(" \"waits\": [", file);
    for (int i = 0; i < p->report->wait_count; i++) {
        const fi_wait_info *wait = &p->report->waits[i];
        fprintf(file, "%s\n  {\"node\": %s, \"calls\": %d", i ? "," : "",
                wait->node < 0 ? "null" : json_string(fi_node(p->model, wait->node)->name),
                wait->calls);
        export_strings(file, "tensors", wait->tensors);
        fputc('}', file);
    }
    fputc(']', file);
}

static void export_timing(FILE *file, const profile *p, double build_seconds) {
    const fi_report *report = p->report;
    fprintf(file, " \"device\": %s,\n", json_string(fi_device_name(p->model)));
    fprintf(file, " \"medianMs\": %s,\n", json_number(report->median_ms));
    if (p->sum_ms > 0)
        fprintf(file, " \"launchSumMs\": %s,\n \"serialMs\": %s,\n", json_number(p->sum_ms),
                json_number(report->serial_ms));
    fprintf(file, " \"runs\": %d,\n", report->run_count);
    fprintf(file, " \"buildSeconds\": %s,\n", json_number(build_seconds));
    fprintf(file, " \"weightBytes\": %zu,\n", fi_memory_held(p->model).weight_bytes);
}

void export_summary(const char *path, const profile *p, double build_seconds) {
    const fi_report *report = p->report;
    FILE *file = create_file(path);
    fputs("{\n", file);
    if (report->run_count) export_timing(file, p, build_seconds);
    fprintf(file, " \"launches\": %d,\n", report->launch_count);
    fprintf(file, " \"activationBytes\": %zu,\n", report->activation_bytes);
    export_waits(file, p);
    if (report->pinned_nodes) export_strings(file, "pinnedNodes", pinned_names(p));
    fputs("\n}\n", file);
    close_file(file, path);
}
