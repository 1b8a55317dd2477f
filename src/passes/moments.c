/* An image norm first reads its whole input, for the moments of short runs of pixels. The
   convolution that computes that input may add them up on its way. */
#include "passes/passes.h"

/* The group's store of which `sums` takes those moments and nothing else; or NULL. */
static fi__value fi__measured_store(const fi__group *group, const fi__group *sums) {
    if (sums->reductions.count != 2 || sums->anchor != sums->reductions.items[1] ||
        sums->extremes || sums->scalars.count ||
        !sums->reductions.items[0]->as.reduce.is_over_any_runs ||
        !sums->reductions.items[1]->as.reduce.is_over_any_runs)
        return NULL;
    fi__value offsets = fi__run_offsets(sums);
    if (!fi__is_map(offsets, FI__SUB)) return NULL; /* the last run is short */
    fi__value x = offsets->inputs[0];
    while (!x->is_stored && (x->primitive == FI__RESHAPE || fi__is_map(x, FI__CAST)))
        x = x->inputs[0];
    FI__EACH (fi__value, stored, sums->stores)
        if (!fi__surely_equal(fi__count(*stored), fi__count(sums->anchor))) return NULL;
    FI__EACH (fi__value, stored, group->stores)
        if (*stored == x) return x;
    return NULL;
}

/* A kernel adds plain squares, which cancel in float32 no worse than 16 bits have rounded. A tensor
   that stays in L2 costs little to read again. */
static bool fi__repays_moments(const fi__schedule *s, fi__value conv, fi__value x) {
    fi__size count = fi__count(x);
    return fi__surely_same_shape(&x->shape, &conv->shape) && fi__is_fixed(count) &&
           fi__is_half(s->placements[x->id].type) &&
           2 * (double)fi__most(count) >= s->card->cache_bytes / 4;
}

void fi__attach_moments(fi__schedule *s) {
    fi__job *job = s->graph->job;
    for (int i = 0; i + 1 < s->groups.count; i++) {
        fi__group *group = &s->groups.items[i];
        if (!group->anchor || group->anchor->primitive != FI__CONV || group->anchor->is_weight ||
            group->reordered || group->extremes)
            continue;
        fi__value x = fi__measured_store(group, &group[1]);
        if (!x || !fi__repays_moments(s, group->anchor, x)) continue;
        fi__moment_sums moments = {group[1], x};
        group->moments = FI__COPY(job, &job->scratch, fi__moment_sums, &moments, 1);
        group[1].stores.count = 0;
    }
    fi__drop_emptied_groups(s);
}
