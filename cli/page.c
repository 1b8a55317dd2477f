/* The page is the files of page/, with the profile as JSON. Its scripts do all the drawing. */
#include "exports.h"

#include <string.h>

static const char *const page_lines[] = {
#include "page.inc"
};

/* With no `<`, nothing in a string can end the script element that holds it. */
static void put_string(FILE *to, const char *before, const char *text) {
    fputs(before, to);
    for (const char *c = json_string(text); *c; c++)
        if (*c == '<') fputs("\\u003c", to);
        else fputc(*c, to);
}

static const char *separator(int index) { return index ? "," : ""; }

static void put_summary(FILE *to, const profile *p) {
    const fi_report *report = p->report;
    put_string(to, "\"version\":", FI_VERSION);
    put_string(to, ",\"model\":", p->model_path);
    put_string(to, ",\"device\":", fi_device_name(p->model));
    put_string(to, ",\"precision\":", p->precision);
    fprintf(to, ",\"ms\":%g,\"runs\":%d,\"uploadMs\":%g,\"downloadMs\":%g", report->median_ms,
            report->run_count, report->upload_ms, report->download_ms);
    fprintf(to, ",\"activationBytes\":%zu,\"peakFlops\":%g,\"peakBytes\":%g,\"findings\":[",
            report->activation_bytes, report->peak_flops, report->peak_bytes);
    for (int i = 0; i < p->finding_count; i++) {
        fprintf(to, "%s\n{\"launch\":%d", separator(i), p->findings[i].launch);
        put_string(to, ",\"text\":", p->findings[i].text);
        fputc('}', to);
    }
    fputc(']', to);
}

static void put_nodes(FILE *to, const profile *p) {
    static const char *const fates[] = {"launched", "folded", "view", "dead"};
    fputs(",\"nodes\":[", to);
    for (int i = 0; i < fi_node_count(p->model); i++) {
        fprintf(to, "%s\n{\"fate\":\"%s\"", separator(i), fates[p->report->fates[i]]);
        put_string(to, ",\"operator\":", fi_node(p->model, i)->op_type);
        put_string(to, ",\"name\":", fi_node(p->model, i)->name);
        fputc('}', to);
    }
    fputc(']', to);
}

/* Writes each distinct source once, and returns the place of each launch's among them. */
static const int *put_sources(FILE *to, const fi_report *report) {
    int *places = (int *)allocate((size_t)report->launch_count, sizeof(int)), count = 0;
    const char **written = (const char **)allocate((size_t)report->launch_count, sizeof(char *));
    fputs(",\"sources\":[", to);
    for (int i = 0; i < report->launch_count; i++) {
        const char *source = report->launches[i].source;
        while (places[i] < count && strcmp(written[places[i]], source) != 0) places[i]++;
        if (places[i] < count) continue;
        put_string(to, count ? ",\n" : "\n", source);
        written[count++] = source;
    }
    fputc(']', to);
    return places;
}

static void put_indices(FILE *to, const char *key, const int *items, int count) {
    fprintf(to, ",\"%s\":[", key);
    for (int i = 0; i < count; i++) fprintf(to, "%s%d", separator(i), items[i]);
    fputc(']', to);
}

static void put_waits(FILE *to, const fi_report *report) {
    fputs(",\"waits\":[", to);
    for (int i = 0; i < report->wait_count; i++) {
        const fi_wait_info *wait = &report->waits[i];
        fprintf(to, "%s\n{\"node\":%d,\"calls\":%d", separator(i), wait->node, wait->calls);
        put_string(to, ",\"tensors\":", joined(wait->tensors, ", "));
        fputc('}', to);
    }
    fputc(']', to);
}

static void put_lists(FILE *to, const fi_launch_info *launch) {
    put_indices(to, "nodes", launch->nodes, launch->node_count);
    fputs(",\"operands\":[", to);
    for (int i = 0; i < launch->operand_count; i++) {
        const fi_operand_info *operand = &launch->operands[i];
        const char *read = operand->is_weight ? "weight" : "input";
        fprintf(to, "%s{\"role\":\"%s\",\"type\":\"%s\",\"shape\":\"%s\"}", separator(i),
                operand->is_written ? "output" : read, fi_type_name(operand->type),
                shape_text(operand->rank, operand->shape));
    }
    fputs("],\"candidates\":[", to);
    for (int i = 0; i < launch->candidate_count; i++) {
        fprintf(to, "%s{\"ms\":%g", separator(i), launch->candidates[i].ms);
        put_string(to, ",\"tactic\":", launch->candidates[i].tactic);
        fputc('}', to);
    }
    fputc(']', to);
}

static void put_launch(FILE *to, const profile *p, int index) {
    const fi_launch_info *launch = &p->report->launches[index];
    const fi_node_info *node = main_node(p->model, launch);
    put_string(to, ",\"label\":", p->labels[index]);
    put_string(to, ",\"module\":", p->modules[index]);
    put_string(to, ",\"kind\":", launch->is_copy ? "copy" : node ? node->op_type : launch->name);
    put_string(to, ",\"operators\":", launch->name);
    put_string(to, ",\"tactic\":", launch->tactic);
    put_string(to, ",\"symbol\":", launch->symbol);
    put_string(to, ",\"boundary\":", launch->boundary);
    put_string(to, ",\"whyInFloats\":", launch->why_in_floats);
    fprintf(to, ",\"ms\":%g,\"flops\":%g,\"bytes\":%g,\"fraction\":%g,\"bound\":\"%s\"",
            launch->median_ms, launch->flops, launch->bytes, limit_fraction(launch),
            is_compute_bound(launch) ? "compute" : "memory");
    put_lists(to, launch);
}

static void put_profile(FILE *to, const profile *p) {
    fputc('{', to);
    put_summary(to, p);
    put_nodes(to, p);
    put_waits(to, p->report);
    put_indices(to, "pins", p->report->pinned_nodes, p->report->pinned_node_count);
    const int *sources = put_sources(to, p->report);
    fputs(",\"launches\":[", to);
    for (int i = 0; i < p->report->launch_count; i++) {
        fprintf(to, "%s\n{\"source\":%d", separator(i), sources[i]);
        put_launch(to, p, i);
        fputc('}', to);
    }
    fputs("]}\n", to);
}

void write_page(FILE *to, const profile *p) {
    for (int i = 0; i < COUNT(page_lines); i++) {
        fputs(page_lines[i], to);
        if (strstr(page_lines[i], "<script id=\"profile\"")) put_profile(to, p);
    }
}
