/* What a profile has to say, in plain sentences. */
#include "profile.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_FINDINGS = 5 };

/* Less than this share of the time is not worth a reader's attention. */
static const double notable_share = 0.05;
/* Good kernels reach half of their limit or more. */
static const double poor_fraction = 0.25;
/* What a kernel that does nothing takes. */
static const double launch_floor_ms = 0.003;

typedef struct weighed_finding {
    finding found;
    double stake_ms; /* the time that it could save */
} weighed_finding;

typedef struct survey {
    const profile *p;
    weighed_finding *items;
    int count;
} survey;

static void add(survey *s, int launch, double stake_ms, const char *text) {
    weighed_finding item = {{text, launch}, stake_ms};
    if (stake_ms >= notable_share * s->p->sum_ms) s->items[s->count++] = item;
}

static const char *rival_text(const fi_launch_info *launch) {
    const fi_candidate_info *fastest = NULL;
    for (int i = 0; i < launch->candidate_count; i++) {
        const fi_candidate_info *candidate = &launch->candidates[i];
        if (candidate->ms > 0 && (!fastest || candidate->ms < fastest->ms)) fastest = candidate;
    }
    if (fastest && fastest->ms < launch->median_ms / 2)
        return format(" The tuner timed %s at %.3g ms.", fastest->tactic, fastest->ms);
    return "";
}

static void find_slow_launch(survey *s, int at) {
    const fi_launch_info *launch = &s->p->report->launches[at];
    double fraction = limit_fraction(launch);
    if (fraction <= 0 || fraction >= poor_fraction) return;
    double good_ms = fmax(launch->median_ms * fraction / poor_fraction, 2 * launch_floor_ms);
    add(s, at, launch->median_ms - good_ms,
        format(
            "%s (%s, as %s) takes %.0f%% of the time, and reaches only %.2g%% of the %s limit.%s",
            s->p->labels[at], launch->name, launch->tactic, 100 * launch->share, 100 * fraction,
            is_compute_bound(launch) ? "compute" : "memory", rival_text(launch)));
}

static int compare_stakes(const void *a, const void *b) {
    const weighed_finding *x = (const weighed_finding *)a, *y = (const weighed_finding *)b;
    if (x->stake_ms != y->stake_ms) return x->stake_ms < y->stake_ms ? 1 : -1;
    return x->found.launch - y->found.launch;
}

void add_findings(profile *p) {
    survey s = {p, NULL, 0};
    s.items = (weighed_finding *)allocate((size_t)p->report->launch_count + MOST_FINDINGS,
                                          sizeof(weighed_finding));
    for (int at = 0; at < p->report->launch_count; at++) find_slow_launch(&s, at);
    qsort(s.items, (size_t)s.count, sizeof(weighed_finding), compare_stakes);

    finding *findings = (finding *)allocate(MOST_FINDINGS, sizeof(finding));
    p->findings = findings;
    p->finding_count = s.count < MOST_FINDINGS ? s.count : MOST_FINDINGS;
    for (int i = 0; i < p->finding_count; i++) findings[i] = s.items[i].found;
}
