/* Compares two exported profiles, A and B. */
#include "layers.h"

#include <stdlib.h>
#include <string.h>

/* One profile's layers in a group. */
typedef struct part {
    int count;
    double ms, longest_ms;
    const layer *longest;
} part;

typedef struct change {
    part a, b;
} change;

typedef struct comparison {
    change *changes; /* the most slowed first, and the most quickened last */
    int count;
    change whole;
} comparison;

static double growth(const change *c) { return c->b.ms - c->a.ms; }
static bool is_matched(const change *c) { return c->a.count && c->b.count; }

static const char *label_of(const change *c) {
    /* A range says more than any one of the layers in it. */
    bool by_b = !c->a.count || (c->b.count && c->b.longest->is_range);
    return (by_b ? c->b.longest : c->a.longest)->label;
}

static int compare_changes(const void *x, const void *y) {
    const change *c = (const change *)x, *d = (const change *)y;
    if (growth(c) == growth(d)) return strcmp(label_of(c), label_of(d));
    return growth(c) < growth(d) ? 1 : -1;
}

static void add_layer(part *p, const layer *l, double ms) {
    p->ms += ms;
    if (p->count++ && ms <= p->longest_ms) return;
    p->longest = l;
    p->longest_ms = ms;
}

static bool has_medians(const layer_list *layers) {
    for (int i = 0; i < layers->count; i++)
        if (layers->items[i].median_ms == UNSET) return false;
    return true;
}

static comparison compare(const layer_list sides[2]) {
    int layer_count = sides[0].count + sides[1].count;
    const int *groups = group_layers(sides);
    /* Older versions of trtexec give only averages, which are then taken on both sides. */
    bool by_median = has_medians(&sides[0]) && has_medians(&sides[1]);
    comparison all;
    memset(&all, 0, sizeof all);
    all.changes = NEW(change, layer_count);
    for (int i = 0; i < layer_count; i++) {
        bool in_a = i < sides[0].count;
        const layer *l = in_a ? &sides[0].items[i] : &sides[1].items[i - sides[0].count];
        double ms = by_median || l->average_ms == UNSET ? l->median_ms : l->average_ms;
        change *c = &all.changes[groups[i]];
        add_layer(in_a ? &c->a : &c->b, l, ms);
        add_layer(in_a ? &all.whole.a : &all.whole.b, l, ms);
    }
    for (int i = 0; i < layer_count; i++)
        if (groups[i] == i) all.changes[all.count++] = all.changes[i];
    qsort(all.changes, (size_t)all.count, sizeof(change), compare_changes);
    return all;
}

/* ---- Printing ---- */

static const char *ms_text(const part *p) { return p->count ? format("%.4f", p->ms) : "-"; }

static const char *ratio_text(const change *c) {
    return c->a.ms > 0 && c->b.count ? format("%.2fx", c->b.ms / c->a.ms) : "-";
}

static const char *what_changed(const change *c) {
    if (!is_matched(c)) return c->a.count ? "only in A" : "only in B";
    const char *before = c->a.longest->tactic, *after = c->b.longest->tactic;
    if (before && after && strcmp(before, after) != 0) return format("now %s", after);
    if (c->a.count == c->b.count) return "";
    return format("%d > %s", c->a.count, counted(c->b.count, "layer", "layers"));
}

/* `step` is 1 for those that got slower, and -1 for those that got faster. */
static void print_changes(const comparison *all, const char *title, int step, int top) {
    const column columns[] = {
        {"change", NUMBER_COLUMN}, {"A ms", NUMBER_COLUMN}, {"B ms", NUMBER_COLUMN},
        {"B/A", NUMBER_COLUMN},    {title, NAME_COLUMN},    {"", TEXT_COLUMN},
    };
    const change *first = step > 0 ? all->changes : all->changes + all->count - 1;
    int count = 0;
    while (count < all->count && step * growth(&first[step * count]) > 1e-9) count++;
    int shown = rows_to_show(count, top);
    table t = new_table(columns, COUNT(columns));
    double rest_ms = 0;
    for (int i = 0; i < count; i++) {
        const change *c = &first[step * i];
        if (i >= shown) rest_ms += growth(c);
        else
            add_row(&t, format("%+.4f", growth(c)), ms_text(&c->a), ms_text(&c->b), ratio_text(c),
                    label_of(c), what_changed(c));
    }
    if (shown < count)
        add_row(&t, format("%+.4f", rest_ms), "", "", "", format("%d more", count - shown), "");
    if (count) print_table(&t);
}

static void print_side(const char *label, const part *p, const char *path) {
    print_field(
        label, format("%.4f ms in %s, from %s", p->ms, counted(p->count, "layer", "layers"), path));
}

static void print_whole(const comparison *all, const cli_flags *flags) {
    int matched = 0;
    for (int i = 0; i < all->count; i++)
        if (is_matched(&all->changes[i]))
            matched += all->changes[i].a.count + all->changes[i].b.count;
    const change *whole = &all->whole;
    print_side("A", &whole->a, flags->profiles[0]);
    print_side("B", &whole->b, flags->profiles[1]);
    print_field("matched", format("%d of %d layers", matched, whole->a.count + whole->b.count));
    print_field("change", format("%+.4f ms, %s", growth(whole), ratio_text(whole)));
    if (!matched) note("the profiles share no node's name: are they of the same model?");
}

/* A layer with no partner is left to the total, since its work was somewhere else before. */
static int judge(const comparison *all, double threshold) {
    double allowed_ms = all->whole.a.ms * threshold / 100 + 1e-9;
    const change *worst = all->changes, *end = all->changes + all->count;
    while (worst < end && !is_matched(worst)) worst++;
    if (worst == end || growth(&all->whole) > allowed_ms) worst = &all->whole;
    if (growth(worst) <= allowed_ms) return EXIT_SUCCESS;
    fflush(stdout);
    note("%s takes %.4f ms more, which is over the threshold of %g%% of A (%.4f ms)",
         worst == &all->whole ? "B" : label_of(worst), growth(worst), threshold, allowed_ms);
    return EXIT_FAILURE;
}

int diff(const cli_flags *flags) {
    layer_list sides[2];
    for (int side = 0; side < 2; side++) sides[side] = read_layers(flags->profiles[side]);
    comparison all = compare(sides);
    print_changes(&all, "slower in B", 1, flags->top);
    print_changes(&all, "faster in B", -1, flags->top);
    print_whole(&all, flags);
    return flags->threshold == UNSET ? EXIT_SUCCESS : judge(&all, flags->threshold);
}
