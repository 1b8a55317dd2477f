/* Running a plan. A CUDA graph freezes sizes and addresses, so there is one for each set of those
   that recurs. */
#include "plan/plan.h"

static bool fi__follows_caller(const fi__script *script, const fi__launch *launch) {
    FI__EACH (fi__reference, reference, launch->references)
        if (fi__is_callers_slot(script, reference->base - FI__FIRST_SLOT)) return true;
    return launch->writes_table;
}

static void fi__list_frozen_sizes(fi__job *job, fi__plan *plan, const fi__launch_range *range) {
    fi__table seen = FI__ZERO;
    for (int at = range->first; at < range->end; at++) {
        fi__size_places places = fi__sizes_in_launch(job, &plan->launches.items[at]);
        FI__EACH (fi__size *, size, places) {
            if (fi__is_fixed(**size)) continue;
            bool *is_seen = FI__TOUCH(job, bool, seen, fi__mix_size(0, **size));
            if (!*is_seen) FI__PUSH_IN(job, &plan->memory, plan->frozen_sizes, **size);
            *is_seen = true;
        }
    }
}

static void fi__list_bases(fi__job *job, fi__plan *plan, fi__launch_range *range) {
    fi__table seen = FI__ZERO;
    for (int at = range->first; at < range->end; at++) {
        FI__EACH (fi__reference, reference, plan->launches.items[at].references) {
            if (reference->base == FI__FAULT_BASE || fi__item_at(&seen, reference->base)) continue;
            (void)FI__TOUCH(job, bool, seen, reference->base);
            FI__PUSH_IN(job, &plan->memory, range->bases, reference->base);
        }
    }
}

void fi__find_launch_ranges(fi__job *job, const fi__script *script, fi__plan *plan) {
    fi__launch_range *interior = &plan->ranges[FI__INTERIOR_RANGE];
    plan->ranges[FI__WHOLE_RANGE].end = plan->launches.count;
    for (int first = 0, end = 1; end <= plan->launches.count; end++) {
        if (fi__follows_caller(script, &plan->launches.items[end - 1])) first = end;
        if (end - first <= interior->end - interior->first) continue;
        interior->first = first;
        interior->end = end;
    }
    for (int i = 0; i < FI__RANGE_COUNT; i++) fi__list_bases(job, plan, &plan->ranges[i]);
    if (fi__has_argument_table(plan)) fi__list_frozen_sizes(job, plan, interior);
}

bool fi__share_graphs(const fi__instance *a, const fi__instance *b) {
    if (a->plan != b->plan || !fi__has_argument_table(a->plan)) return false;
    FI__EACH (fi__size, size, a->plan->frozen_sizes)
        if (fi__value_in(a->values, *size) != fi__value_in(b->values, *size)) return false;
    return true;
}

static void fi__forget_replay(const fi__device *device, fi__replay *replay) {
    if (replay->graph) device->cuGraphExecDestroy(replay->graph);
    replay->graph = NULL;
}

void fi__forget_graphs(const fi__device *device, fi__instance *instance) {
    for (int range = 0; range < FI__RANGE_COUNT; range++)
        for (int i = 0; i < FI__COUNT(instance->replays->items); i++)
            fi__forget_replay(device, &instance->replays[range].items[i]);
    memset(instance->replays, 0, sizeof instance->replays);
}

typedef struct fi__bound_launches {
    const fi__launch *items;
    const fi__address *bases;
    const int64_t *values;
    int first, end;
    bool *is_refused;
} fi__bound_launches;

static void fi__issue_launches(fi__job *job, const fi__stream *stream, void *data) {
    const fi__bound_launches *bound = (const fi__bound_launches *)data;
    /* What precedes the first launch may be the user's work, and is left to finish. */
    for (int at = bound->first; at < bound->end; at++)
        fi__try_issuing(job, stream, &bound->items[at], bound->bases, bound->values,
                        at > bound->first && fi__may_be_overlapped(&bound->items[at - 1]),
                        bound->is_refused);
}

/* NULL the first time, when the addresses take the place of the oldest set. */
static fi__replay *fi__find_replay(fi__replays *replays, const fi__launch_range *range,
                                   const fi__device *device, const fi__address *bases) {
    fi__key addresses = 1;
    FI__EACH (int, base, range->bases) addresses = fi__mix(addresses, bases[*base]);
    for (int i = 0; i < FI__COUNT(replays->items); i++)
        if (replays->items[i].addresses == addresses) return &replays->items[i];
    fi__replay *oldest = &replays->items[replays->oldest];
    replays->oldest = (replays->oldest + 1) % FI__COUNT(replays->items);
    fi__forget_replay(device, oldest);
    oldest->addresses = addresses;
    return NULL;
}

bool fi__run_instance(fi__job *job, fi__instance *instance, const fi__stream *stream,
                      const fi__stream *spare, const fi__address *bases) {
    const fi__launches *launches = &instance->plan->launches;
    const fi__launch_range *ranges = instance->plan->ranges;
    bool is_refused = false;
    fi__bound_launches rest = {launches->items, bases,      instance->values, 0,
                               launches->count, &is_refused};
    /* A graph cannot be launched into the caller's capture. */
    bool may_replay = spare && rest.end && !fi__is_capturing(job, stream);
    for (int i = fi__has_argument_table(instance->plan);
         may_replay && i < FI__RANGE_COUNT && ranges[i].end; i++) {
        fi__replay *replay =
            fi__find_replay(&instance->replays[i], &ranges[i], stream->device, bases);
        if (!replay) continue;
        fi__bound_launches before = rest, within = rest;
        before.end = within.first = ranges[i].first;
        within.end = rest.first = ranges[i].end;
        if (!replay->graph) replay->graph = fi__capture(job, spare, fi__issue_launches, &within);
        fi__issue_launches(job, stream, &before);
        if (is_refused) return false;
        FI__CUDA(job, stream->device, cuGraphLaunch, replay->graph, stream->handle);
        break;
    }
    fi__issue_launches(job, stream, &rest);
    return !is_refused;
}

void fi__await_stream(fi__job *job, const fi__planner *planner, const fi__stream *stream) {
    FI__CUDA(job, stream->device, cuStreamSynchronize, stream->handle);
    int step = *stream->fault - 1;
    if (!*stream->fault) return;
    *stream->fault = 0;
    if (step < 0) fi__fail(job, FI_ERROR_INPUT, "an index is out of range");
    fi__fail(job, FI_ERROR_INPUT, "%s: an index is out of range",
             fi__step_subject(planner->script, step));
}
