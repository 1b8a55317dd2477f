/* Horizontal fusion of groups: short maps of any shapes share a launch, as the rotations of queries
   and keys and the append of values do. One moves up to another if all that it reads is ready. */
#include "passes/passes.h"

/* Bounds how much longer a result stays in memory. */
enum { FI__MOST_GROUPS_PASSED = 8 };

static bool fi__can_go_side_by_side(const fi__schedule *s, const fi__group *group) {
    FI__EACH (fi__value, each, group->stores) {
        fi__value x = fi__written_part(s, *each);
        const fi__placement *placement = &s->placements[(*each)->id];
        if ((*each)->is_weight || (placement->is_joined && x == *each) ||
            placement->inner != fi__rank(x) - 1 ||
            !fi__surely_multiple(fi__count(x), fi__fixed(FI__SIDE_BY_SIDE_LANES)) ||
            fi__guess(fi__count(x)) > FI__MOST_IN_SHORT_MAP)
            return false;
    }
    return !group->anchor;
}

/* By node id: how many groups must have run before it can be computed. */
static const int *fi__count_awaited_groups(const fi__schedule *s) {
    int *awaited = FI__NEW(s->graph->job, int, s->graph->nodes.count);
    int *stored_after = FI__NEW(s->graph->job, int, s->graph->nodes.count);
    for (int at = 0; at < s->groups.count; at++)
        FI__EACH (fi__value, stored, s->groups.items[at].stores)
            stored_after[(*stored)->id] = at + 1;
    FI__EACH (fi__value, node, s->graph->nodes) {
        int *own = &awaited[(*node)->id];
        for (int i = 0; i < (*node)->input_count; i++) {
            int id = (*node)->inputs[i]->id;
            *own = FI__MAX(*own, FI__MAX(awaited[id], stored_after[id]));
        }
    }
    return awaited;
}

static bool fi__can_move_up(const fi__group *group, const fi__group *host, const int *awaited,
                            int place) {
    FI__EACH (fi__value, stored, group->stores)
        if (awaited[(*stored)->id] > place ||
            (*stored)->partition != host->stores.items[0]->partition)
            return false;
    return host->size + group->size <= FI__LARGEST_GROUP;
}

static void fi__move_up(fi__job *job, fi__group *group, fi__group *host) {
    FI__EACH (fi__value, stored, group->stores) FI__PUSH(job, host->stores, *stored);
    host->size += group->size;
    host->origin = fi__join_origins(job, host->origin, group->origin);
    host->mixes_shapes = true;
    group->stores.count = 0;
}

void fi__merge_short_maps(fi__schedule *s) {
    const int *awaited = fi__count_awaited_groups(s);
    fi__group *groups = s->groups.items;
    for (int at = 0, host = -1; at < s->groups.count; at++) {
        if (!fi__can_go_side_by_side(s, &groups[at])) continue;
        if (host >= 0 && at - host <= FI__MOST_GROUPS_PASSED &&
            fi__can_move_up(&groups[at], &groups[host], awaited, host))
            fi__move_up(s->graph->job, &groups[at], &groups[host]);
        else host = at;
    }
    fi__drop_emptied_groups(s);
}
