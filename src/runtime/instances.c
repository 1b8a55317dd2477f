/* A context's instances: the sizes that it has lately run each plan at, with their CUDA graphs. */
#include "runtime/planning.h"

/* They are kept LRU. Those that start a run have a limit of their own, so that those for many
   readback values cannot evict them. */
enum { FI__MOST_ENTRY_INSTANCES = 64, FI__MOST_LATER_INSTANCES = 512, FI__RECENT_INSTANCES = 64 };

/* ---- Their memory ---- */

static void fi__add_spare_instance(fi_context *context, fi__cached_instance *cached) {
    cached->next_spare = context->spare_instances;
    context->spare_instances = cached;
}

/* Its values lie after it. */
static fi__cached_instance *fi__allocate_instance(fi__job *job, fi_context *context, int room) {
    fi__cached_instance *cached = (fi__cached_instance *)fi__allocate_block(
        job, &context->memory, sizeof *cached + (size_t)room * sizeof(int64_t));
    memset(cached, 0, sizeof *cached);
    cached->room = room;
    cached->instance.values = (int64_t *)(void *)(cached + 1);
    return cached;
}

static fi__cached_instance *fi__take_spare_instance(fi__job *job, fi_context *context, int room) {
    fi__cached_instance *cached = context->spare_instances;
    if (cached) context->spare_instances = cached->next_spare;
    if (cached && cached->room >= room) return cached;
    fi__release_block(job->options, &context->memory, cached);
    return fi__allocate_instance(job, context, room);
}

void fi__free_spare_instances(fi_context *context) {
    for (fi__cached_instance *cached; (cached = context->spare_instances);) {
        context->spare_instances = cached->next_spare;
        fi__release_block(&context->model->options, &context->memory, cached);
    }
}

void fi__reserve_instances(fi__job *job, fi_context *context) {
    fi__plan_cache *cache = &context->model->plans;
    fi__mutex_lock(&cache->lock);
    int room = cache->most_formulas;
    int count = FI__MOST_ENTRY_INSTANCES + (cache->has_later_plans ? FI__MOST_LATER_INSTANCES : 0);
    fi__mutex_unlock(&cache->lock);
    FI__RESERVE(job, &context->memory, context->values, room + 1);
    FI__RESERVE(job, &context->memory, context->instances, count + 1);
    fi__drop_instances(context, 0);
    fi__free_spare_instances(context);
    while (count--) fi__add_spare_instance(context, fi__allocate_instance(job, context, room));
}

/* ---- The list ---- */

static fi__cached_instance *fi__take_instance(fi_context *context, int at) {
    fi__cached_instance **place = &context->instances.items[at], *cached = *place;
    if (at >= context->instances.count - context->latest_instances) context->latest_instances--;
    memmove(place, place + 1,
            (size_t)(--context->instances.count - at) * sizeof(fi__cached_instance *));
    return cached;
}

static void fi__drop_instance(fi_context *context, int at) {
    fi__cached_instance *cached = fi__take_instance(context, at);
    fi__forget_graphs(context->stream.device, &cached->instance);
    fi__release_plan(cached->shared);
    fi__add_spare_instance(context, cached);
}

void fi__drop_instances(fi_context *context, int first) {
    while (context->instances.count > first)
        fi__drop_instance(context, context->instances.count - 1);
}

/* A plan that the context lets go may be freed with its weights, so its runs must have ended. */
static void fi__evict_instance(fi__job *job, fi_context *context, int at) {
    const fi__shared_plan *shared = context->instances.items[at]->shared;
    int holds = shared->purpose >= FI__FOR_COVERAGE;
    FI__EACH (fi__cached_instance *, other, context->instances) holds += (*other)->shared == shared;
    if (holds == 1)
        FI__CUDA(job, context->stream.device, cuStreamSynchronize, context->stream.handle);
    fi__drop_instance(context, at);
}

/* Drops the oldest of a kind, if need be. A run that fills the list by itself keeps its earliest
   for the next run, and its most recent for the loop that it may be in. */
static void fi__make_room_for_instance(fi__job *job, fi_context *context, bool is_entry) {
    int count = context->instances.count, of_its_kind = 0, victim = 0;
    for (int at = count - 1; at >= 0; at--)
        if (context->instances.items[at]->is_entry == is_entry) of_its_kind++, victim = at;
    FI__RESERVE(job, &context->memory, context->instances, count + 1);
    if (of_its_kind < (is_entry ? FI__MOST_ENTRY_INSTANCES : FI__MOST_LATER_INSTANCES)) return;
    if (victim >= count - context->latest_instances) victim = count - FI__RECENT_INSTANCES;
    fi__evict_instance(job, context, victim);
}

/* From the step before, which then goes. */
static void fi__inherit_graphs(fi_context *context, fi__instance *heir) {
    if (!fi__has_argument_table(heir->plan)) return;
    for (int at = context->instances.count - context->latest_instances - 1; at >= 0; at--) {
        fi__instance *other = &context->instances.items[at]->instance;
        if (!fi__share_graphs(heir, other)) continue;
        memcpy(heir->replays, other->replays, sizeof heir->replays);
        memset(other->replays, 0, sizeof other->replays);
        fi__drop_instance(context, at);
        return;
    }
}

static fi__cached_instance *fi__new_instance(fi__job *job, const fi__site *site, fi__key key) {
    fi_context *context = site->request->context;
    fi__forbid_capture(job, &context->stream, "a new shape cannot be planned");
    fi__make_room_for_instance(job, context, !site->continuation);
    fi__shared_plan *shared = fi__acquire_plan(job, site);
    int count = shared->plan->domain.recording.formulas.count;
    fi__cleanup held;
    fi__defer(job, &held, fi__release_plan, shared);
    fi__cached_instance *cached = fi__take_spare_instance(job, context, count);
    fi__dismiss(job);
    if (!site->continuation && site->request->purpose != FI__FOR_PINS)
        fi__note_shapes(context->model, site->request->inputs);
    cached->key = key;
    cached->shared = shared;
    cached->is_entry = !site->continuation;
    cached->calls = 1;
    cached->instance.plan = shared->plan;
    memcpy(cached->instance.values, context->values.items, (size_t)count * sizeof(int64_t));
    fi__inherit_graphs(context, &cached->instance);
    return cached;
}

static int fi__find_instance(fi__job *job, const fi__site *site, fi__key key) {
    const fi_context *context = site->request->context;
    int at = context->instances.count - 1;
    for (; at >= 0; at--) {
        const fi__cached_instance *cached = context->instances.items[at];
        if (cached->key == key &&
            fi__loops_agree(job, site, cached->instance.plan, cached->instance.values))
            break;
    }
    return at;
}

fi__cached_instance *fi__instance_for(fi__job *job, const fi__site *site) {
    fi_context *context = site->request->context;
    fi__key key = fi__key_with_variables(site);
    int at = fi__find_instance(job, site, key);
    fi__cached_instance *cached = at < 0 ? NULL : context->instances.items[at];
    bool lacks_metadata = cached && site->request->purpose == FI__FOR_A_REPORT &&
                          !fi__was_planned_with(&cached->instance.plan->domain, site->variables);
    if (cached && !lacks_metadata && fi__suits_purpose(site, cached->shared)) {
        bool recurs = at >= context->instances.count - context->latest_instances;
        cached->calls = recurs ? cached->calls + 1 : 1;
        fi__take_instance(context, at);
    } else {
        if (cached) fi__evict_instance(job, context, at);
        cached = fi__new_instance(job, site, key);
    }
    context->instances.items[context->instances.count++] = cached;
    context->latest_instances++;
    return cached;
}
