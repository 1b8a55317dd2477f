/* What `inspect` and the timed commands both say of a plan and its launches. */
#include "profile.h"

#include <string.h>

static const char *node_text(const profile *p, int index) {
    const fi_node_info *node = fi_node(p->model, index);
    return format("%s (%s)", node->name, node->op_type);
}

static void print_waits_and_pins(const profile *p) {
    const fi_report *report = p->report;
    if (!report->wait_count) print_field("host waits", "none");
    for (int i = 0; i < report->wait_count; i++) {
        const fi_wait_info *wait = &report->waits[i];
        print_field(i ? "" : "host waits",
                    format("%s needs %s from the GPU%s",
                           wait->node < 0 ? "an output's shape" : node_text(p, wait->node),
                           joined(wait->tensors, ", "),
                           wait->calls > 1 ? format(", %d times", wait->calls) : ""));
    }
    if (!report->pinned_nodes) return;
    if (!report->pinned_node_count) print_field("pins", "none");
    for (int i = 0; i < report->pinned_node_count; i++)
        print_field(i ? "" : "pins",
                    format("%s ties the plan to one size", node_text(p, report->pinned_nodes[i])));
}

void print_plan_totals(const profile *p) {
    const fi_report *report = p->report;
    int fates[FI_FATE_DEAD + 1] = {0};
    double flops = 0, bytes = 0;
    for (int i = 0; i < fi_node_count(p->model); i++) fates[report->fates[i]]++;
    for (int at = 0; at < report->launch_count; at++) {
        flops += report->launches[at].flops;
        bytes += report->launches[at].bytes;
    }
    print_field("precision", p->precision);
    print_field("nodes",
                format("%d: %d launched, %d folded, %s, %d dead", fi_node_count(p->model),
                       fates[FI_FATE_LAUNCHED], fates[FI_FATE_FOLDED],
                       counted(fates[FI_FATE_VIEW], "view", "views"), fates[FI_FATE_DEAD]));
    print_field("launches", format("%d", report->launch_count));
    if (bytes > 0)
        print_field("work", format("%s, with %s read and written", amount_text(flops, "FLOP"),
                                   amount_text(bytes, "B")));
    print_field("activations", format("%.2f MiB", (double)report->activation_bytes / (1 << 20)));
    print_waits_and_pins(p);
}

/* ---- One launch ---- */

static void print_list(const char *label, const char **items, int count) {
    fi_names list = {items, count};
    if (count) print_field(label, joined(list, ", "));
}

static void print_operands(const fi_launch_info *launch, const char *label, bool written) {
    const char **texts = NEW(const char *, launch->operand_count);
    int count = 0;
    for (int i = 0; i < launch->operand_count; i++) {
        const fi_operand_info *operand = &launch->operands[i];
        if (operand->is_written != written) continue;
        texts[count++] = format("%s%s", operand_text(operand), operand->is_weight ? " weight" : "");
    }
    print_list(label, texts, count);
}

/* The whole list may be long, so it has the timed ones or else the likeliest few. */
static void print_rivals(const fi_launch_info *launch) {
    enum { FEW = 4 };
    const char **texts = NEW(const char *, launch->candidate_count + 1);
    int count = 0, hidden = 0;
    for (int i = 0; i < launch->candidate_count; i++) {
        const fi_candidate_info *rival = &launch->candidates[i];
        if (rival->ms > 0) texts[count++] = format("%s (%.4f ms)", rival->tactic, rival->ms);
        else if (i < FEW) texts[count++] = rival->tactic;
        else hidden++;
    }
    if (hidden) texts[count++] = format("and %d more", hidden);
    if (launch->candidate_count > 1) print_list("  among", texts, count);
}

static void print_launch(const profile *p, int at) {
    const fi_launch_info *launch = &p->report->launches[at];
    fi_names nodes = node_names(p->model, launch);
    print_field(format("launch %d", at), launch->name);
    if (nodes.count) print_field("  nodes", joined(nodes, ", "));
    print_operands(launch, "  reads", false);
    print_operands(launch, "  writes", true);
    print_field("  tactic", launch->tactic);
    print_rivals(launch);
    if (*launch->why_in_floats) print_field("  floats", launch->why_in_floats);
    if (launch->calls > 1) print_field("  calls", format("%d in a run, added up", launch->calls));
    if (*launch->symbol) print_field("  kernel", launch->symbol);
    if (launch->bytes > 0)
        print_field("  work", format("%s, %s", amount_text(launch->flops, "FLOP"),
                                     amount_text(launch->bytes, "B")));
    if (launch->median_ms > 0) print_field("  time", format("%.4f ms", launch->median_ms));
    if (limit_fraction(launch) > 0)
        print_field("  reaches", format("%s of the %s limit", percent_text(limit_fraction(launch)),
                                        is_compute_bound(launch) ? "compute" : "memory"));
    if (*launch->boundary) print_field("  ends", launch->boundary);
    putchar('\n');
}

/* A launch with no node goes by its label. */
static bool is_chosen(const profile *p, int at, fi_names patterns) {
    const fi_launch_info *launch = &p->report->launches[at];
    for (int i = 0; i < launch->node_count; i++)
        for (int node = launch->nodes[i]; node >= 0; node = fi_node(p->model, node)->parent)
            if (any_matches(patterns, fi_node(p->model, node)->name)) return true;
    return any_matches(patterns, p->labels[at]);
}

static void check_choice(const profile *p, fi_names patterns) {
    for (int i = 0; i < patterns.count; i++) {
        fi_names one = {&patterns.items[i], 1};
        int at = 0;
        while (at < p->report->launch_count && !is_chosen(p, at, one)) at++;
        if (at == p->report->launch_count)
            note("no launch has a node that matches \"%s\"", patterns.items[i]);
    }
}

/* Only a tactic's family can be checked at load, since its variants depend on the shapes. */
static void check_forced_tactics(const profile *p) {
    const fi_options *options = fi_model_options(p->model);
    for (int i = 0; i < options->tactic_rule_count; i++) {
        const fi_tactic_rule *rule = &options->tactic_rules[i];
        const char *pattern = format("%s*", rule->tactic);
        fi_names nodes = {&rule->node, 1};
        bool is_met = rule->is_banned;
        for (int at = 0; at < p->report->launch_count && !is_met; at++)
            is_met = matches(pattern, p->report->launches[at].tactic) &&
                     (!rule->node || is_chosen(p, at, nodes));
        if (!is_met)
            note("no launch of \"%s\" runs as %s; --dumpLayerInfo lists the tactics that it may",
                 rule->node ? rule->node : p->model_path, rule->tactic);
    }
}

void print_details(const profile *p, const cli_flags *flags) {
    check_forced_tactics(p);
    check_choice(p, flags->detailed_nodes);
    check_choice(p, flags->source_nodes);
    for (int at = 0; at < p->report->launch_count; at++) {
        const char *source = p->report->launches[at].source;
        bool with_source = is_chosen(p, at, flags->source_nodes);
        if (with_source || is_chosen(p, at, flags->detailed_nodes)) print_launch(p, at);
        if (!with_source) continue;
        print_lines(*source ? source : "// There is no CUDA source for this launch.");
        putchar('\n');
    }
}
