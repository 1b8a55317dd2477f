/* A model's plans, which its contexts share. Prepared ones come first, and stay. Of the others, the
   least recently used make way, so that a model whose plans serve one size each does not grow. */
#include "runtime/planning.h"

enum {
    FI__FEWEST_KEPT_PLANS = 64,
    FI__MOST_KEPT_PLANS = 512,
    FI__MOST_PLAN_MEMORY = 32 << 20,
    FI__MOST_LOGGED_GUARDS = 16
};

static void fi__evaluate_plan(const fi__plan *plan, const fi__site *site) {
    const fi__recording *recording = &plan->domain.recording;
    fi__play(recording, 0, recording->formulas.count, site->variables,
             site->request->context->values.items);
}

fi__shared_plan *fi__find_plan(fi__job *job, const fi__site *site, int skipped) {
    fi_context *context = site->request->context;
    fi__plan_cache *cache = &context->model->plans;
    fi__shared_plan *found = NULL;
    fi__cleanup locked;
    fi__lock(job, &locked, &cache->lock);
    FI__RESERVE(job, &context->memory, context->values, cache->most_formulas + 1);
    FI__EACH (fi__shared_plan *, each, cache->all) {
        fi__shared_plan *shared = *each;
        if (shared->key != site->key || shared->is_withdrawn ||
            shared->plan->domain.unknowns.count != site->count ||
            !fi__admits(&shared->plan->domain, site->variables, context->values.items) || skipped--)
            continue;
        found = shared;
        found->holders++;
        found->last_use = ++cache->clock;
        break;
    }
    fi__undo(job);
    if (found) fi__evaluate_plan(found->plan, site);
    return found;
}

void fi__list_prepared_plans(fi__job *job, const fi__site *site, fi__cover *cover) {
    fi__plan_cache *cache = &fi__model_at(site)->plans;
    fi__cleanup locked;
    fi__lock(job, &locked, &cache->lock);
    FI__EACH (fi__shared_plan *, each, cache->all)
        if ((*each)->key == site->key && (*each)->purpose == FI__FOR_PREPARATION &&
            !(*each)->is_withdrawn && (*each)->plan->continuation)
            FI__PUSH_IN(job, cover->arena, cover->plans, (*each)->plan);
    fi__undo(job);
}

void fi__release_plan(void *data) {
    fi__shared_plan *shared = (fi__shared_plan *)data;
    fi__mutex_lock(&shared->cache->lock);
    shared->holders--;
    shared->last_use = ++shared->cache->clock;
    fi__mutex_unlock(&shared->cache->lock);
}

void fi__withdraw_plan(fi__shared_plan *shared) {
    fi__mutex_lock(&shared->cache->lock);
    shared->is_withdrawn = true;
    fi__mutex_unlock(&shared->cache->lock);
}

/* ---- Adding and evicting ---- */

static bool fi__is_pinned(const fi__plan *plan) {
    FI__EACH (fi__size_guard, guard, plan->domain.guards)
        if (guard->is_pin) return true;
    return false;
}

/* Takes one off the list, or returns NULL if there is room enough. With `sheds`, there is room for
   one pinned plan alone, which holds the weights that they share. */
static fi__plan *fi__take_victim(fi__plan_cache *cache, bool sheds) {
    fi__shared_plan **victim = NULL;
    size_t bytes = 0;
    int count = 0;
    fi__mutex_lock(&cache->lock);
    FI__EACH (fi__shared_plan *, each, cache->all) {
        const fi__plan *plan = (*each)->plan;
        if ((*each)->holders || (*each)->purpose >= FI__FOR_COVERAGE ||
            (sheds && !fi__is_pinned(plan)))
            continue;
        count++;
        bytes += plan->memory.bytes + fi__unshared_weight_bytes(plan);
        if (!victim || (*each)->last_use < (*victim)->last_use) victim = each;
    }
    bool is_full = count > (sheds ? 1 : FI__MOST_KEPT_PLANS) ||
                   (count > FI__FEWEST_KEPT_PLANS && bytes > FI__MOST_PLAN_MEMORY);
    fi__plan *plan = is_full ? (*victim)->plan : NULL;
    if (plan)
        memmove(victim, victim + 1,
                (size_t)(cache->all.items + --cache->all.count - victim) *
                    sizeof(fi__shared_plan *));
    fi__mutex_unlock(&cache->lock);
    return plan;
}

void fi__shed_plans(fi_model *model) {
    fi__mutex_lock(&model->lock);
    for (fi__plan *victim; (victim = fi__take_victim(&model->plans, true));) fi__free_plan(victim);
    fi__mutex_unlock(&model->lock);
}

static void fi__log_plan(fi__job *job, const fi__plan *plan) {
    const fi__domain *domain = &plan->domain;
    if (!job->options->log) return;
    fi__log(job, "planned for %s: %d launches", fi__unknowns_text(job, domain->unknowns),
            plan->launches.count);
    for (int i = 0; i < FI__MIN(domain->guards.count, (int)FI__MOST_LOGGED_GUARDS); i++) {
        const fi__size_guard *guard = &domain->guards.items[i];
        fi__log(job, "  %s %s%s%s", guard->is_pin ? "pin" : "guard", fi__guard_text(job, guard),
                guard->step ? " for " : "",
                guard->step ? fi__step_subject(plan->planner->script, guard->step - 1) : "");
    }
}

/* Of two that serve the same sizes the older stays in front, so that a shape keeps its bits. */
static void fi__insert_plan(fi__job *job, fi__plan_cache *cache, fi__arena *arena,
                            fi__shared_plan *shared) {
    fi__cleanup locked;
    fi__lock(job, &locked, &cache->lock);
    FI__PUSH_IN(job, arena, cache->all, shared);
    fi__shared_plan **at = &cache->all.items[cache->all.count - 1];
    for (; at > cache->all.items && at[-1]->purpose < shared->purpose; at--) at[0] = at[-1];
    *at = shared;
    cache->most_formulas =
        FI__MAX(cache->most_formulas, shared->plan->domain.recording.formulas.count);
    cache->has_later_plans |= shared->plan->continuation != NULL;
    fi__undo(job);
}

fi__shared_plan *fi__share_plan(fi__job *job, const fi__site *site, fi__plan *plan,
                                fi__purpose purpose) {
    fi_context *context = site->request->context;
    fi__plan_cache *cache = &context->model->plans;
    fi__cleanup unshared;
    fi__defer(job, &unshared, fi__free_plan, plan);
    fi__log_plan(job, plan);
    FI__RESERVE(job, &context->memory, context->values, plan->domain.recording.formulas.count + 1);
    fi__shared_plan *shared = FI__KEEP(job, &plan->memory, fi__shared_plan, 1);
    shared->cache = cache;
    shared->key = site->key;
    shared->plan = plan;
    shared->purpose = purpose == FI__FOR_A_REPORT ? FI__FOR_A_RUN
                      : purpose == FI__FOR_RANGE  ? FI__FOR_COVERAGE
                                                  : purpose;
    shared->holders = 1;
    fi__insert_plan(job, cache, &context->model->memory, shared);
    fi__dismiss(job);
    for (fi__plan *victim; (victim = fi__take_victim(cache, false));) fi__free_plan(victim);
    fi__evaluate_plan(plan, site);
    return shared;
}

void fi__free_shared_plans(fi__plan_cache *cache) {
    FI__EACH (fi__shared_plan *, shared, cache->all) fi__free_plan((*shared)->plan);
    cache->all.count = 0;
}
