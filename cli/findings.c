/* What a profile has to say, in plain sentences. */
#include "profile.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_FINDINGS = 5, FINDINGS_OF_THE_WHOLE = 5 };

/* Less than this share of the time is not worth a reader's attention. */
static const double notable_share = 0.05;
/* Good kernels reach half of their limit or more. */
static const double poor_fraction = 0.25;
/* A launch this short is mostly the cost of starting it, and is far from any limit. */
static const double short_launch_ms = 0.006;

typedef struct weighed_finding {
    finding found;
    double stake; /* the share of the time that it could save */
} weighed_finding;

typedef struct survey {
    const profile *p;
    weighed_finding *items;
    int count;
} survey;

typedef struct tally {
    int count, longest;
    double share;
} tally;

static void add(survey *s, int launch, double stake, const char *text) {
    weighed_finding item = {{text, launch}, stake};
    if (stake >= notable_share) s->items[s->count++] = item;
}

static tally tally_launches(const profile *p, bool (*counts)(const fi_launch_info *launch)) {
    const fi_launch_info *launches = p->report->launches;
    tally total = {0, NO_LAUNCH, 0};
    for (int at = 0; at < p->report->launch_count; at++) {
        if (!counts(&launches[at])) continue;
        if (!total.count++ || launches[at].share > launches[total.longest].share)
            total.longest = at;
        total.share += launches[at].share;
    }
    return total;
}

/* ---- Launches ---- */

/* The share of the run that would go if the launch were merely not poor. */
static double waste(const fi_launch_info *launch) {
    double fraction = limit_fraction(launch);
    if (fraction <= 0) return 0;
    double kept =
        fmax(fraction / poor_fraction, short_launch_ms * launch->calls / launch->median_ms);
    return launch->share * fmax(0, 1 - kept);
}

/* Names a tactic that the tuner found faster or, failing that, one that it was never offered. */
static const char *rival_text(const fi_launch_info *launch) {
    const fi_candidate_info *fastest = NULL;
    for (int i = 0; i < launch->candidate_count; i++) {
        const fi_candidate_info *candidate = &launch->candidates[i];
        if (candidate->ms > 0 && (!fastest || candidate->ms < fastest->ms)) fastest = candidate;
    }
    if (!launch->candidate_count) return "";
    const fi_candidate_info *rival = fastest ? fastest : launch->candidates;
    if (strcmp(rival->tactic, launch->tactic) == 0) return "";
    return fastest ? format(" The tuner timed %s at %.3g ms.", rival->tactic, rival->ms)
                   : format(" The cost model prefers %s.", rival->tactic);
}

static void find_slow_launch(survey *s, int at) {
    const fi_launch_info *launch = &s->p->report->launches[at];
    add(s, at, waste(launch),
        format("%s (%s, as %s) takes %s of the time, and reaches only %s of the %s limit.%s",
               s->p->labels[at], launch->name, launch->tactic, percent_text(launch->share),
               percent_text(limit_fraction(launch)),
               is_compute_bound(launch) ? "compute" : "memory", rival_text(launch)));
}

static bool is_slow_but_minor(const fi_launch_info *launch) {
    return waste(launch) > 0 && waste(launch) < notable_share;
}

/* It comes after every launch that is notable by itself, which is easier to mend. */
static void find_minor_slow_launches(survey *s) {
    tally slow = tally_launches(s->p, is_slow_but_minor);
    if (slow.share < 4 * notable_share) return;
    add(s, NO_LAUNCH, notable_share,
        format("%d smaller launches reach less than %s of their limit, and together take %s of the "
               "time. The longest is %s.",
               slow.count, percent_text(poor_fraction), percent_text(slow.share),
               s->p->labels[slow.longest]));
}

static bool is_copy(const fi_launch_info *launch) { return launch->is_copy; }

static void find_copies(survey *s) {
    tally copies = tally_launches(s->p, is_copy);
    if (!copies.count) return;
    add(s, copies.longest, copies.share,
        format(
            "%s of the time only changes the layout or type of tensors, in %s. The longest is %s.",
            percent_text(copies.share), counted(copies.count, "launch", "launches"),
            s->p->labels[copies.longest]));
}

/* ---- The whole run ---- */

static bool is_short(const fi_launch_info *launch) {
    return launch->median_ms < short_launch_ms * launch->calls;
}

static void find_launch_overhead(survey *s) {
    tally brief = tally_launches(s->p, is_short);
    if (brief.share < 0.5 || brief.count < 2) return;
    add(s, NO_LAUNCH, brief.share / 2,
        format("The run is bound by launches: %d of %d last under %g us, and make up %s of the "
               "time. A larger batch would add little to them.",
               brief.count, s->p->report->launch_count, 1000 * short_launch_ms,
               percent_text(brief.share)));
}

static void find_host_overhead(survey *s) {
    const fi_report *report = s->p->report;
    if (!is_bound_by_host(report)) return;
    add(s, NO_LAUNCH, fmax(notable_share, 1 - s->p->sum_ms / report->median_ms),
        format("The host takes %.3g ms to enqueue a run of %.3g ms, so the GPU may wait for it.",
               report->enqueue_ms, report->median_ms));
}

static void find_transfers(survey *s) {
    const fi_report *report = s->p->report;
    double copy_ms = report->upload_ms + report->download_ms;
    if (copy_ms <= report->median_ms) return;
    add(s, NO_LAUNCH, copy_ms / (copy_ms + report->median_ms),
        format(
            "With tensors on the host, the run is bound by transfers: they take %.3g ms, and the "
            "run itself %.3g ms. Keep tensors on the GPU, or make them smaller.",
            copy_ms, report->median_ms));
}

static int compare_stakes(const void *a, const void *b) {
    const weighed_finding *x = (const weighed_finding *)a, *y = (const weighed_finding *)b;
    if (x->stake != y->stake) return x->stake < y->stake ? 1 : -1;
    return strcmp(x->found.text, y->found.text);
}

void add_findings(profile *p) {
    /* Untimed plans and the CPU reference have no limits to be judged by. */
    if (p->sum_ms <= 0 || p->report->peak_bytes <= 0) return;
    survey s = {p, NEW(weighed_finding, p->report->launch_count + FINDINGS_OF_THE_WHOLE), 0};
    for (int at = 0; at < p->report->launch_count; at++) find_slow_launch(&s, at);
    find_minor_slow_launches(&s);
    find_copies(&s);
    find_launch_overhead(&s);
    find_host_overhead(&s);
    find_transfers(&s);
    qsort(s.items, (size_t)s.count, sizeof(weighed_finding), compare_stakes);

    finding *findings = NEW(finding, MOST_FINDINGS);
    p->findings = findings;
    /* The iterations of an unrolled loop all have the same to say. */
    for (int i = 0; i < s.count && p->finding_count < MOST_FINDINGS; i++)
        if (!i || strcmp(s.items[i].found.text, s.items[i - 1].found.text) != 0)
            findings[p->finding_count++] = s.items[i].found;
}
