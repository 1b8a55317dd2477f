/* Reductions, pooling among them. A team of threads shares each result, and lanes lie along
   whichever axis is contiguous in the input. */
#include "tactics/tactics.h"

enum {
    FI__LONGEST_UNROLLED = 49, /* a window of 7 by 7 */
    FI__WIDEST_WINDOW = 7,
    FI__THREADS_PER_MULTIPROCESSOR = 1024,
    FI__WARP_THREADS = 32
};

static fi__loop fi__start_loop(fi__lowering *l, const fi__walk *items, int lanes, int64_t steps,
                               bool is_unrolled) {
    fi__loop loop = FI__ZERO;
    fi__program *p = loop.design.program = fi__program_create(&l->homes, lanes);
    loop.design.skeleton = FI__REDUCE_SKELETON;
    loop.design.name = "reduce";
    loop.design.items = fi__walk_length(items);
    loop.design.steps = steps;
    loop.design.is_unrolled = is_unrolled;
    loop.place =
        fi__walk_to(p, items, fi__counter(p, "item", loop.design.items, FI__BEFORE_ANCHOR, false));
    loop.step = fi__counter(p, "step", steps, FI__IN_LOOP, is_unrolled);
    return loop;
}

static bool fi__is_small_window(const fi__shape *steps) {
    for (int axis = 0; axis < steps->rank; axis++)
        if (steps->dims[axis] > FI__WIDEST_WINDOW) return false;
    return fi__elements(steps) <= FI__LONGEST_UNROLLED;
}

fi__loop fi__begin_loop(fi__lowering *l, const fi__group *group, int inner, int lanes,
                        const fi__shape *steps) {
    const fi__shape *shape = &group->anchor->shape;
    if (shape->dims[inner] % lanes && !fi__is_channels_last(shape->rank, inner)) lanes = 1;
    fi__walk items = {*shape, inner, lanes, true};
    /* Few results need teams to fill the GPU, and only a lone thread can unroll its loop. */
    bool has_many_items = fi__walk_length(&items) >= l->target->multiprocessors * FI__BLOCK_THREADS;
    bool is_unrolled = fi__is_small_window(steps) && (has_many_items || fi__elements(steps) <= 16);
    return fi__start_loop(l, &items, lanes, fi__elements(steps), is_unrolled);
}

static unsigned fi__team_size(const fi__lowering *l, const fi__design *d) {
    int64_t wanted_threads = (int64_t)l->target->multiprocessors * FI__THREADS_PER_MULTIPROCESSOR;
    /* Neighbouring threads should read neighbouring memory: a whole warp's, or at least 8 lanes'.
     */
    int64_t least = d->lanes_are_summed ? FI__WARP_THREADS : 1;
    int64_t most =
        d->is_unrolled ? 1 : FI__BLOCK_THREADS / (d->lanes_are_summed ? 1 : FI__MIN(d->items, 8));
    int64_t size = 1;
    while (2 * size <= most && size < d->steps &&
           (size < least || (size * d->items < wanted_threads && 4 * size < d->steps)))
        size *= 2;
    return (unsigned)size;
}

void fi__end_loop(fi__lowering *l, const fi__group *group, fi__loop *loop, fi__op op, fi__expr term,
                  const char *tactic) {
    fi__design *d = &loop->design;
    fi__program *p = d->program;
    fi_type type = group->anchor->type;
    d->op = op;
    d->term = term;
    p->anchor = group->anchor;
    p->anchor_result =
        fi__named_value(p, d->lanes_are_summed || p->lanes == 1 ? "total[0]" : "total[l]", type,
                        FI__AFTER_ANCHOR, !d->lanes_are_summed && p->lanes > 1);
    fi__store_group(l, p, group, &group->anchor->shape, &loop->place);
    unsigned team = fi__team_size(l, d), teams = FI__BLOCK_THREADS / team;
    fi__launch *launch = fi__add_kernel(l, d, tactic, fi__ceil_div(d->items, teams));
    launch->threads[0] = d->lanes_are_summed ? team : teams;
    launch->threads[1] = d->lanes_are_summed ? teams : team;
    if (team > 1)
        launch->shared_bytes = (unsigned)(FI__BLOCK_THREADS * (size_t)p->lanes *
                                          FI__MAX(fi_type_size(type), sizeof(float)));
}

void fi__lower_reduce(fi__lowering *l, const fi__group *group) {
    fi__value anchor = group->anchor, x = anchor->inputs[0];
    const fi__placement *source = &l->schedule->placements[x->id];
    unsigned axes = anchor->as.reduce.axes;
    fi__walk steps = {x->shape, source->inner, 1, true};
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (!(axes >> axis & 1)) steps.shape.dims[axis] = 1;

    int lanes = fi__lanes_for(source->type);
    fi__loop loop;
    if (axes >> source->inner & 1 && !fi__is_small_window(&steps.shape)) {
        fi__walk items = {anchor->shape, source->inner, 1, true};
        steps.lanes = lanes;
        steps.pads_inner = fi__is_channels_last(fi__rank(x), source->inner);
        loop = fi__start_loop(l, &items, lanes, fi__walk_length(&steps), false);
        loop.design.lanes_are_summed = true;
    } else {
        loop = fi__begin_loop(l, group, source->inner, axes >> source->inner & 1 ? 1 : lanes,
                              &steps.shape);
    }
    fi__program *p = loop.design.program;
    fi__coordinates place = fi__walk_to(p, &steps, loop.step);
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (!(axes >> axis & 1)) place.at[axis] = loop.place.at[axis];
    fi__end_loop(l, group, &loop, anchor->as.reduce.op, fi__evaluate(p, x, &place, NULL), "reduce");
}
