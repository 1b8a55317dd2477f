/* Where the time goes: by launch, by operator and by module. */
#include "profile.h"
#include "totals.h"

#include <stdlib.h>
#include <string.h>

static const char *ms_text(double ms) { return format("%.4f", ms); }

static const char *share_text(const profile *p, double ms) {
    return format("%.1f%%", p->sum_ms > 0 ? 100 * ms / p->sum_ms : 0);
}

/* ---- Launches ---- */

static int compare_times(const void *a, const void *b) {
    const fi_launch_info *x = *(const fi_launch_info *const *)a;
    const fi_launch_info *y = *(const fi_launch_info *const *)b;
    return x->median_ms == y->median_ms ? (int)(x - y) : x->median_ms < y->median_ms ? 1 : -1;
}

static const char *limit_text(const profile *p, int at) {
    const fi_launch_info *launch = &p->report->launches[at];
    if (limit_fraction(launch) <= 0) return "-";
    bool is_flagged = false;
    for (int i = 0; i < p->finding_count; i++) is_flagged |= p->findings[i].launch == at;
    return format("%s%s%c", is_flagged ? "!" : "", percent_text(limit_fraction(launch)),
                  is_compute_bound(launch) ? 'c' : 'm');
}

static void print_launches(const profile *p, int top) {
    static const column columns[] = {
        {"ms", NUMBER_COLUMN},      {"share", NUMBER_COLUMN}, {"limit", NUMBER_COLUMN},
        {"operators", TEXT_COLUMN}, {"tactic", TEXT_COLUMN},  {"main node", NAME_COLUMN},
    };
    int count = p->report->launch_count, shown = rows_to_show(count, top);
    const fi_launch_info **order = NEW(const fi_launch_info *, count);
    for (int i = 0; i < count; i++) order[i] = &p->report->launches[i];
    qsort(order, (size_t)count, sizeof *order, compare_times);

    table t = new_table(columns, COUNT(columns));
    double rest_ms = 0;
    for (int i = 0; i < shown; i++) {
        int at = (int)(order[i] - p->report->launches);
        add_row(&t, ms_text(order[i]->median_ms), share_text(p, order[i]->median_ms),
                limit_text(p, at), order[i]->name, order[i]->tactic, p->labels[at]);
    }
    for (int i = shown; i < count; i++) rest_ms += order[i]->median_ms;
    if (shown < count)
        add_row(&t, ms_text(rest_ms), share_text(p, rest_ms), "", format("%d more", count - shown),
                "", "(--top=0 shows all)");
    print_table(&t);
    if (p->report->peak_bytes > 0)
        puts("limit: the part of peak compute (c) or memory (m) reached\n");
}

/* ---- Totals ---- */

static void print_totals(const profile *p, const char *title, const totals *all, int top) {
    const column columns[] = {{"ms", NUMBER_COLUMN},
                              {"share", NUMBER_COLUMN},
                              {"launches", NUMBER_COLUMN},
                              {title, NAME_COLUMN}};
    table t = new_table(columns, COUNT(columns));
    for (int i = 0; i < rows_to_show(all->count, top); i++) {
        const total *row = &all->items[i];
        add_row(&t, ms_text(row->amount), share_text(p, row->amount), format("%d", row->count),
                row->name);
    }
    if (all->count) print_table(&t);
}

static totals by_operator(const profile *p) {
    totals all = {NULL, 0};
    for (int at = 0; at < p->report->launch_count; at++) {
        const fi_launch_info *launch = &p->report->launches[at];
        const fi_node_info *node = main_node(p->model, launch);
        add_to_total(&all, node && !launch->is_copy ? node->op_type : "(copy)", launch->median_ms);
    }
    settle_totals(&all);
    return all;
}

/* Whether a module inside `outer` holds all of its launches, and so says more. */
static bool is_mere_wrapper(const totals *all, const total *outer) {
    size_t length = strlen(outer->name);
    for (const total *inner = all->items; inner < all->items + all->count; inner++)
        if (inner->count == outer->count && strncmp(inner->name, outer->name, length) == 0 &&
            inner->name[length] == '/')
            return true;
    return false;
}

/* A launch counts in its module and in each that holds it. */
static totals by_module(const profile *p, int top) {
    totals all = {NULL, 0}, kept = {NULL, 0};
    for (int at = 0; at < p->report->launch_count; at++) {
        const char *path = p->modules[at];
        for (const char *end = path; *end;) {
            end += 1 + strcspn(end + 1, "/");
            add_to_total(&all, format("%.*s", (int)(end - path), path),
                         p->report->launches[at].median_ms);
        }
    }
    settle_totals(&all);
    kept.items = NEW(total, all.count);
    for (int i = 0; i < all.count && kept.count < rows_to_show(all.count, top); i++)
        if (!is_mere_wrapper(&all, &all.items[i])) kept.items[kept.count++] = all.items[i];
    return kept;
}

void print_breakdown(const profile *p, int top) {
    totals operators = by_operator(p), modules = by_module(p, (top + 1) / 2);
    print_launches(p, top);
    print_totals(p, "main operator", &operators, (top + 1) / 2);
    print_totals(p, "module, with those inside it", &modules, (top + 1) / 2);
}

void print_findings(const profile *p) {
    if (p->finding_count) putchar('\n');
    for (int i = 0; i < p->finding_count; i++) print_wrapped("!", 2, p->findings[i].text);
}
