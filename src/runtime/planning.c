/* Planning a site, from the script to a plan that the model keeps. */
#include "runtime/planning.h"

static fi__lowered_segment fi__lower_site(fi__job *job, fi__planning *p) {
    const fi__site *site = p->site;
    fi__lowered_segment source = {FI__ZERO, p->unknowns, fi__new_tape(job, &p->memory)};
    p->tape = source.tape;
    const fi__size *sizes = fi__declare_unknowns(job, source.tape, p->unknowns);
    source.segment =
        fi__import_segment(job, fi__model_at(site)->script, site->request->inputs,
                           site->request->input_count, site->continuation, site->known, sizes);
    if (!p->finds_ties) return source;
    p->finds_ties = false;
    /* Again, so that they have no buckets of their own, and all that is made knows of them. */
    return fi__find_ties(job, &p->memory, p->unknowns, sizes) ? fi__lower_site(job, p) : source;
}

static void fi__plan_site(fi__job *job, void *data) {
    fi__planning *p = (fi__planning *)data;
    fi_model *model = fi__model_at(p->site);
    fi__planner *planner = &model->planner;
    const fi__stream *stream = &p->site->request->context->own_stream;
    job->snapshot = &model->snapshot;
    fi__lowered_segment source = fi__lower_site(job, p);
    if (p->only_imports) return;
    p->plan = fi__make_plan(job, planner, stream, &source, p->purpose, p->defers_kernels);
    if (!p->plan->continuation) fi__evict_snapshot(job); /* the weights have reached the GPU */
}

static void fi__end_planning(void *data) {
    fi__planning *p = (fi__planning *)data;
    fi__arena_free(&fi__model_at(p->site)->options, &p->memory);
}

fi_status fi__try_planning(fi__job *job, fi__planning *p) {
    fi__cleanup planning;
    fi__defer(job, &planning, fi__end_planning, p);
    /* Once a file is known to have changed, a second try keeps to the weights on the GPU. */
    if (fi__attempt(job->options, &p->error, fi__plan_site, p) == FI_ERROR_FILE)
        fi__attempt(job->options, &p->error, fi__plan_site, p);
    if (p->domain && !p->plan) fi__keep_domain(job, &job->scratch, p->unknowns, p->tape, p->domain);
    fi__undo(job);
    return p->error.status;
}

/* ---- For a run ---- */

static fi__planning fi__planning_for(const fi__site *site, fi__unknowns unknowns, bool finds_ties) {
    fi__planning p = FI__ZERO;
    p.site = site;
    p.unknowns = unknowns;
    p.purpose = site->request->purpose;
    p.finds_ties = finds_ties;
    return p;
}

static fi__planning fi__plan_or_fail(fi__job *job, fi__planning p) {
    if (fi__try_planning(job, &p) != FI_OK) fi__fail(job, p.error.status, "%s", p.error.message);
    return p;
}

/* With the same domain, but at the site's own sizes. */
static fi__planning fi__planning_again(fi__job *job, const fi__site *site, const fi__plan *plan) {
    fi__unknowns unknowns = plan->domain.unknowns;
    FI__KEEP_ITEMS(job, &job->scratch, fi__unknown, unknowns);
    for (int i = 0; i < site->count; i++) unknowns.items[i].value = site->variables[i];
    return fi__planning_for(site, unknowns, false);
}

/* A refusal that only the check meets is a missing guard, and must not pass for the model's. */
static fi__plan *fi__plan_to_compare(fi__job *job, const fi__site *site, const fi__plan *plan) {
    fi__planning p = fi__planning_again(job, site, plan);
    fi_status status = fi__try_planning(job, &p);
    if (status == FI_ERROR_MODEL || status == FI_ERROR_INPUT || status == FI_ERROR_UNSUPPORTED)
        fi__fail(job, FI_ERROR_INTERNAL, "planning again refuses what a plan serves: %s",
                 p.error.message);
    if (status != FI_OK) fi__fail(job, status, "%s", p.error.message);
    return p.plan;
}

static void fi__check_plan(fi__job *job, const fi__site *site, const fi__plan *plan) {
    fi__cleanup locked, planned;
    fi__lock(job, &locked, &fi__model_at(site)->lock);
    fi__plan *fresh = fi__plan_to_compare(job, site, plan);
    fi__defer(job, &planned, fi__free_plan, fresh);
    fi__compare_plans(job, plan, site->request->context->values.items, fresh);
    fi__undo(job);
    fi__undo(job);
}

/* A loop's conditions may take a wait, and so are asked with no lock held. */
static fi__shared_plan *fi__find_serving_plan(fi__job *job, const fi__site *site) {
    fi__shared_plan *shared;
    for (int skipped = 0; (shared = fi__find_plan(job, site, skipped)); skipped++) {
        fi__cleanup held;
        fi__defer(job, &held, fi__release_plan, shared);
        if (fi__suits_purpose(site, shared) &&
            fi__loops_agree(job, site, shared->plan, site->request->context->values.items)) {
            fi__dismiss(job);
            break;
        }
        fi__undo(job);
    }
    return shared;
}

/* Where an engine is deployed with no compiler, plain numbers may need only kernels that it has. */
static fi__planning fi__plan_anew(fi__job *job, const fi__site *site) {
    fi__planner *planner = &fi__model_at(site)->planner;
    bool is_exact = site->request->purpose == FI__FOR_PREPARATION || fi__had_exact_plan(site);
    fi__planning p = fi__planning_for(site, fi__draft_unknowns(job, site, is_exact), true);
    if (fi__try_planning(job, &p) == FI_ERROR_CUDA &&
        !fi__can_compile(job, &planner->jit, &planner->device))
        return fi__plan_or_fail(
            job, fi__planning_for(site, fi__draft_unknowns(job, site, !is_exact), true));
    if (p.error.status != FI_OK) fi__fail(job, p.error.status, "%s", p.error.message);
    return p;
}

/* Another thread may have made it meanwhile. Shapes that the model refuses are not sightings. */
static fi__shared_plan *fi__find_or_make_plan(fi__job *job, const fi__site *site) {
    fi_model *model = fi__model_at(site);
    fi__cleanup locked;
    fi__lock(job, &locked, &model->lock);
    fi__shared_plan *shared = fi__find_serving_plan(job, site);
    if (!shared) {
        fi__planning p = fi__plan_anew(job, site);
        shared = fi__share_plan(job, site, p.plan, p.purpose);
        fi__cleanup held;
        fi__defer(job, &held, fi__release_plan, shared);
        fi__note_sighting(job, site);
        if (!site->continuation && fi__is_exact(p.unknowns)) fi__note_exact_plan(job, site);
        fi__dismiss(job);
    }
    fi__undo(job);
    return shared;
}

/* A report needs the metadata of its own sizes. */
static fi__shared_plan *fi__plan_for_report(fi__job *job, const fi__site *site,
                                            const fi__plan *plan) {
    fi__cleanup locked;
    fi__lock(job, &locked, &fi__model_at(site)->lock);
    fi__planning p = fi__plan_or_fail(job, fi__planning_again(job, site, plan));
    fi__shared_plan *shared = fi__share_plan(job, site, p.plan, p.purpose);
    fi__undo(job);
    return shared;
}

fi__shared_plan *fi__acquire_plan(fi__job *job, const fi__site *site) {
    fi__shared_plan *shared = fi__find_serving_plan(job, site);
    if (!shared) shared = fi__find_or_make_plan(job, site);
    if (fi__was_planned_with(&shared->plan->domain, site->variables)) return shared;
    fi__cleanup held;
    fi__defer(job, &held, fi__release_plan, shared);
    if (fi__model_at(site)->checks_plans) fi__check_plan(job, site, shared->plan);
    if (site->request->purpose != FI__FOR_A_REPORT) {
        fi__dismiss(job);
        return shared;
    }
    fi__shared_plan *own = fi__plan_for_report(job, site, shared->plan);
    fi__undo(job);
    return own;
}
