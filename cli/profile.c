#include "profile.h"

#include <math.h>
#include <string.h>

/* Parts of operators' names, the costliest kind of work first. */
static const char *const heavy_operators[] = {
    "Conv", "MatMul",  "Gemm",   "Attention", "Einsum", "LSTM",   "GRU",     "RNN",    "FT",
    "Norm", "Softmax", "CumSum", "TopK",      "Pool",   "Resize", "Scatter", "Reduce", "Gather",
};

static int heaviness(const fi_node_info *node) {
    for (int i = 0; i < COUNT(heavy_operators); i++)
        if (strstr(node->op_type, heavy_operators[i])) return COUNT(heavy_operators) - i;
    return 0;
}

/* Of equals it takes the last, since the nodes that prepare weights and indices come first. */
const fi_node_info *main_node(const fi_model *model, const fi_launch_info *launch) {
    const fi_node_info *heaviest = NULL;
    for (int i = 0; i < launch->node_count; i++) {
        const fi_node_info *node = fi_node(model, launch->nodes[i]);
        if (!heaviest || heaviness(node) >= heaviness(heaviest)) heaviest = node;
    }
    return heaviest;
}

double limit_fraction(const fi_launch_info *launch) {
    double limit_ms = fmax(launch->compute_limit_ms, launch->memory_limit_ms);
    return launch->median_ms > 0 ? limit_ms / launch->median_ms : 0;
}

bool is_compute_bound(const fi_launch_info *launch) {
    return launch->compute_limit_ms > launch->memory_limit_ms;
}

bool is_bound_by_host(const fi_report *report) {
    return report->enqueue_ms > 0.8 * report->median_ms;
}

const char *operand_text(const fi_operand_info *operand) {
    return format("%s %s", fi_type_name(operand->type), shape_text(operand->rank, operand->shape));
}

static fi_names names_of(const fi_model *model, const int *nodes, int count) {
    const char **items = NEW(const char *, count);
    for (int i = 0; i < count; i++) items[i] = fi_node(model, nodes[i])->name;
    fi_names names = {items, count};
    return names;
}

fi_names node_names(const fi_model *model, const fi_launch_info *launch) {
    return names_of(model, launch->nodes, launch->node_count);
}

fi_names pinned_names(const profile *p) {
    return names_of(p->model, p->report->pinned_nodes, p->report->pinned_node_count);
}

const char *amount_text(double amount, const char *unit) {
    static const char *const prefixes[] = {"", "k", "M", "G", "T", "P"};
    int i = 0;
    for (; amount >= 999.5 && i < COUNT(prefixes) - 1; i++) amount /= 1000;
    return format("%.3g %s%s", amount, prefixes[i], unit);
}

const char *layer_name(const profile *p, int launch) {
    fi_names nodes = node_names(p->model, &p->report->launches[launch]);
    return nodes.count ? joined(nodes, " + ") : p->labels[launch];
}

const char *percent_text(double fraction) {
    return format("%.*f%%", fraction < 0.0995 ? 1 : 0, 100 * fraction);
}

profile describe_profile(const char *model_path, fi_model *model, const fi_report *report) {
    profile p = {model_path, precision_name(model), model, report, NULL, NULL, 0, NULL, 0};
    p.labels = NEW(const char *, report->launch_count);
    p.modules = NEW(const char *, report->launch_count);
    for (int i = 0; i < report->launch_count; i++) {
        const fi_launch_info *launch = &report->launches[i];
        const fi_node_info *node = main_node(model, launch);
        const char *label = node ? node->name : launch->name, *slash = strrchr(label, '/');
        p.labels[i] = label;
        p.modules[i] = format("%.*s", slash ? (int)(slash - label) : 0, label);
        p.sum_ms += launch->median_ms;
    }
    add_findings(&p);
    return p;
}
