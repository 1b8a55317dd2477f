/* How a run comes by its plans: from the context's instances, the model's plans, or the planner. */
#ifndef FI__PLANNING_H
#define FI__PLANNING_H

#include "runtime/runtime.h"

/* Where a run stands: before a segment, with the numbers that it starts from. Those of the first
   are the axes of the inputs. Those of a later one are carried over, and then read back. */
typedef struct fi__site {
    const fi__request *request;
    const fi__continuation *continuation; /* of the previous segment; NULL at first */
    fi__key key;                          /* of all but the variables */
    fi__run_state *known;
    int64_t *variables;
    int count;
} fi__site;

static inline fi_model *fi__model_at(const fi__site *site) { return site->request->context->model; }
static inline int fi__carried_count(const fi__site *site) {
    return site->continuation ? site->continuation->carried.count : 0;
}
static inline fi__key fi__key_with_variables(const fi__site *site) {
    return fi__mix_bytes(site->key, site->variables, (size_t)site->count * sizeof(int64_t));
}

static inline bool fi__is_dynamic_axis(const fi_tensor_info *info, int axis) {
    return axis >= info->rank || info->shape[axis] < 0;
}

/* Whether the run's loop conditions are those that a plan with these values was made for. */
static inline bool fi__loops_agree(fi__job *job, const fi__site *site, const fi__plan *plan,
                                   const int64_t *values) {
    return !site->continuation || !plan->continuation ||
           fi__passes_guards(job, &plan->continuation->host, site->known, values);
}

/* A preparation wants a plan of its own, since a run's may have taken another size's tactics. */
static inline bool fi__suits_purpose(const fi__site *site, const fi__shared_plan *shared) {
    const fi__request *request = site->request;
    if (request->covering && !site->continuation) return shared->plan == request->covering->entry;
    if (request->purpose == FI__FOR_RANGE) return shared->purpose >= FI__FOR_COVERAGE;
    return request->purpose != FI__FOR_PREPARATION || shared->purpose == FI__FOR_PREPARATION;
}

/* ---- sites.c. The variables lie in the context, until the next site is made. ---- */

FI__LIB fi__site fi__first_site(fi__job *job, const fi__request *request);
/* Does what follows a segment that has been started. `values` are those of its recording. */
FI__LIB fi__site fi__next_site(fi__job *job, const fi__request *request, fi__slot_cache *cache,
                               const fi__continuation *continuation, const int64_t *values);

/* The next five need the model's lock. */

/* That of a variable which is not carried. */
FI__LIB fi__sightings *fi__sightings_at(fi__job *job, const fi__site *site, int variable);
FI__LIB void fi__note_sighting(fi__job *job, const fi__site *site);
/* A shape that has had a plan to itself gets one again, also from an engine. */
FI__LIB void fi__note_exact_plan(fi__job *job, const fi__site *site);
FI__LIB bool fi__had_exact_plan(const fi__site *site);
/* A variable is a plain number until it has been seen with two values, as under PyTorch's automatic
   dynamic shapes, so a model that meets one shape pays nothing for the others. From then on its
   bounds are its bucket. With `is_exact`, all that are not carried are plain numbers. */
FI__LIB fi__unknowns fi__draft_unknowns(fi__job *job, const fi__site *site, bool is_exact);

/* With all that may vary in its bucket, whatever has been seen. */
FI__LIB fi__unknowns fi__open_unknowns(fi__job *job, const fi__site *site);
/* The site's segment, with those on `tape`. */
FI__LIB fi__segment fi__import_openly(fi__job *job, const fi__site *site, fi__tape *tape);

/* ---- planning.c ---- */

typedef struct fi__planning {
    const fi__site *site;
    fi__unknowns unknowns;
    fi__purpose purpose;
    bool finds_ties; /* and adds them to `unknowns` */
    bool only_imports;
    bool defers_kernels; /* see fi__make_plan */
    /* If it is set and no plan comes of this, it gets the domain in which planning goes the same
       way, in the job's scratch memory. */
    fi__domain *domain;

    fi__plan *plan; /* the result */
    fi_error error;
    fi__arena memory;
    fi__tape *tape;
} fi__planning;

/* The caller holds the model's lock. A failure is left in `error`. */
FI__LIB fi_status fi__try_planning(fi__job *job, fi__planning *planning);
/* One that serves the site: the model's, or else a new one. The context's `values` are then those
   of its recording. */
FI__LIB fi__shared_plan *fi__acquire_plan(fi__job *job, const fi__site *site);

/* ---- plan_cache.c ---- */

/* The first that admits the site's variables, after `skipped` others that do; or NULL. It fills in
   the context's `values`. */
FI__LIB fi__shared_plan *fi__find_plan(fi__job *job, const fi__site *site, int skipped);
/* Takes over a new plan of the site, and evicts what that crowds out. Needs the model's lock. */
FI__LIB fi__shared_plan *fi__share_plan(fi__job *job, const fi__site *site, fi__plan *plan,
                                        fi__purpose purpose);
/* Both of those hold the plan, until this. Takes a fi__shared_plan, of which no run is in flight.
 */
FI__LIB void fi__release_plan(void *shared);
/* No later search finds it. */
FI__LIB void fi__withdraw_plan(fi__shared_plan *shared);
/* Adds the site's plans for prepared shapes, if they lead to later segments. */
FI__LIB void fi__list_prepared_plans(fi__job *job, const fi__site *site, fi__cover *cover);
/* Frees the plans that serve one size each and that no context holds, with their own weights. */
FI__LIB void fi__shed_plans(fi_model *model);
FI__LIB void fi__free_shared_plans(fi__plan_cache *cache);

/* ---- instances.c ---- */

/* The one that runs the site's segment, which becomes the context's most recent. */
FI__LIB fi__cached_instance *fi__instance_for(fi__job *job, const fi__site *site);
/* Those from `first` on. The stream must be idle. */
FI__LIB void fi__drop_instances(fi_context *context, int first);
FI__LIB void fi__free_spare_instances(fi_context *context);
/* So that no new shape of the model's present plans takes memory from the host. */
FI__LIB void fi__reserve_instances(fi__job *job, fi_context *context);

/* ---- coverage.c ---- */

enum { FI__MOST_COVERING_PLANS = 2048, FI__MOST_COVERED_POINTS = 1 << 25 };

/* Makes the plans that, with those made before, serve every size in the site's prepared range, and
   adds them all to `covering`. */
FI__LIB void fi__cover_range(fi__job *job, const fi__site *site, fi__cover *covering);

#endif
