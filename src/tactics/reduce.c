/* Reductions, from pooling to norms. A team of threads shares each row, and lanes lie along
   whichever axis is contiguous in the input. A row that is gone over several times stays in
   registers if it fits, and is otherwise read again in each pass.

   A team's size is only part of the launch, so it follows the bucket. What is in the text does not.
 */
#include "tactics/tactics.h"

enum {
    FI__LONGEST_UNROLLED = 49, /* a window of 7 by 7 */
    FI__ALWAYS_UNROLLED = 16,
    FI__WIDEST_WINDOW = 7,
    FI__THREADS_PER_MULTIPROCESSOR = 1024,
    /* Each has all its loads in flight at once, and more would keep the next kernel waiting. */
    FI__HOLDING_THREADS_PER_MULTIPROCESSOR = 256,
    FI__USUAL_ROWS = 2048, /* where their number varies */
    FI__SMALLEST_TEAM = 8,
    FI__WARP_THREADS = 32,
    FI__LARGEST_BLOCK = 1024,
    FI__MOST_HELD_STEPS = 8,
    FI__MOST_HELD_ELEMENTS = FI__LONGEST_HELD_ROW / FI__LARGEST_BLOCK /* by one thread */
};

/* ---- Teams ---- */

static fi__loop fi__start_loop(fi__lowering *l, const fi__walk *items, int lanes, fi__size steps,
                               bool is_unrolled) {
    fi__loop loop = FI__ZERO;
    loop.desc = fi__plain_desc(l, "reduce", lanes, NULL);
    fi__program *p = loop.desc.program;
    loop.desc.skeleton = FI__REDUCE_SKELETON;
    loop.desc.items = fi__walk_length(items);
    loop.desc.most_threads = FI__BLOCK_THREADS;
    loop.desc.steps = steps;
    loop.desc.is_unrolled = is_unrolled;
    loop.place = fi__walk_to(
        p, items, fi__counter(p, "team.item", loop.desc.items, FI__BEFORE_ANCHOR, false));
    loop.step = fi__counter(p, "step", steps, FI__IN_LOOP, is_unrolled);
    return loop;
}

/* Few results need teams to fill the GPU, and only a lone thread can unroll its loop. */
static bool fi__unrolls(const fi__lowering *l, fi__size items, const fi__shape *steps) {
    for (int axis = 0; axis < steps->rank; axis++)
        if (fi__is_longer(steps->dims[axis], FI__WIDEST_WINDOW)) return false;
    bool has_many_items =
        fi__is_longer(items, (int64_t)l->card->multiprocessors * FI__BLOCK_THREADS - 1);
    return !fi__is_longer(fi__elements(steps),
                          has_many_items ? FI__LONGEST_UNROLLED : FI__ALWAYS_UNROLLED);
}

fi__loop fi__begin_loop(fi__lowering *l, const fi__group *group, int inner, int lanes,
                        const fi__shape *steps) {
    const fi__shape *shape = &group->anchor->shape;
    if (!fi__fills_lanes(shape->dims[inner], lanes) && !fi__is_channels_last(shape->rank, inner))
        lanes = 1;
    fi__walk items = {*shape, inner, lanes, true};
    bool is_unrolled = fi__unrolls(l, fi__walk_length(&items), steps);
    return fi__start_loop(l, &items, lanes, fi__elements(steps), is_unrolled);
}

/* A power of two, that leaves each member of a loop a few steps at least. */
static int fi__team_size(const fi__lowering *l, const fi__kernel_desc *d, int64_t items,
                         bool holds_rows, int64_t block) {
    int64_t steps = fi__guess(d->steps), steps_each = holds_rows ? 1 : 4;
    int64_t wanted_threads =
        (int64_t)l->card->multiprocessors *
        (holds_rows ? FI__HOLDING_THREADS_PER_MULTIPROCESSOR : FI__THREADS_PER_MULTIPROCESSOR);
    /* Neighbouring threads should read neighbouring memory: 8 vectors of it at least. */
    int64_t least = d->lanes_are_summed
                        ? FI__MAX(FI__WARP_THREADS / d->program->lanes, (int)FI__SMALLEST_TEAM)
                        : 1;
    int64_t most = d->is_unrolled ? 1 : block / (d->lanes_are_summed ? 1 : FI__MIN(items, 8));
    int64_t size = 1;
    while (2 * size <= most && size < steps &&
           (size < least || (size * items < wanted_threads && steps_each * size < steps)))
        size *= 2;
    return (int)size;
}

static void fi__launch_teams(fi__lowering *l, const fi__group *group, fi__loop *loop, int team,
                             const char *tactic) {
    fi__kernel_desc *d = &loop->desc;
    fi__program *p = d->program;
    p->is_wanted = fi__named_value(p, "team.speaks", FI_BOOL, FI__BEFORE_ANCHOR, false);
    fi__store_group(l, p, group, &group->anchor->shape, &loop->place, NULL);
    fi__store_scalars(l, d, group, "team.item");
    if (team > FI__BLOCK_THREADS) d->most_threads = FI__LARGEST_BLOCK;
    int teams = FI__MAX(FI__BLOCK_THREADS / team, 1);
    fi__launch *launch = fi__add_kernel(l, d, tactic, fi__size_ceil_over(d->items, teams));
    launch->threads[0] = fi__fixed(d->lanes_are_summed ? team : teams);
    launch->threads[1] = fi__fixed(d->lanes_are_summed ? teams : team);
    int exchanged = team == 1 ? 0 : team * teams * (d->lanes_are_summed ? 1 : p->lanes);
    launch->shared_bytes = fi__fixed(exchanged * (int64_t)sizeof(double));
}

void fi__end_loop(fi__lowering *l, const fi__group *group, fi__loop *loop, fi__expr term,
                  const char *tactic) {
    fi__program *p = loop->desc.program;
    fi__bind_anchor(p, group->anchor,
                    fi__total(p, FI__ADD, group->anchor->type, term, FI__IN_LOOP, true));
    int team = fi__team_size(l, &loop->desc, fi__guess(loop->desc.items), false, FI__BLOCK_THREADS);
    fi__launch_teams(l, group, loop, team, tactic);
}

/* ---- Rows ---- */

typedef struct fi__rows {
    fi__lowering *l;
    const fi__group *group;
    fi__loop loop;
    fi__walk steps;
} fi__rows;

static fi__coordinates fi__element_at(fi__rows *rows, fi__index step) {
    fi__coordinates place = fi__walk_to(rows->loop.desc.program, &rows->steps, step);
    for (int axis = 0; axis < rows->steps.shape.rank; axis++)
        if (fi__surely_is(rows->steps.shape.dims[axis], 1))
            place.at[axis] = rows->loop.place.at[axis];
    return place;
}

static void fi__store_elements(fi__rows *rows, const fi__coordinates *place, fi__expr is_inside) {
    fi__program *p = rows->loop.desc.program;
    p->is_wanted = fi__both(
        p, fi__named_value(p, "team.is_real", FI_BOOL, FI__BEFORE_ANCHOR, false), is_inside);
    fi__store_group(rows->l, p, rows->group, &rows->group->anchor->inputs[0]->shape, place,
                    is_inside);
}

static fi__coordinates fi__element_in_loop(fi__rows *rows, fi__phase loop) {
    const fi__kernel_desc *d = &rows->loop.desc;
    return fi__element_at(rows, fi__counter(d->program, "step", d->steps, loop, d->is_unrolled));
}

/* Reductions share a loop unless one needs the total of another. Returns the size of the team. */
static int fi__pass_over_rows(fi__rows *rows, bool is_one_pass) {
    const fi__kernel_desc *d = &rows->loop.desc;
    fi__phase loop = FI__IN_LOOP;
    fi__coordinates place = fi__element_in_loop(rows, loop);
    for (int i = rows->group->reductions.count - 1; i >= 0; i--) {
        fi__value reduce = rows->group->reductions.items[i];
        if (fi__evaluate(d->program, reduce->inputs[0], &place, NULL)->phase > loop)
            place = fi__element_in_loop(rows, loop += 2);
        fi__expr term = fi__evaluate(d->program, reduce->inputs[0], &place, NULL);
        fi__bind_anchor(d->program, reduce,
                        fi__total(d->program, reduce->as.reduce.op, reduce->type, term, loop,
                                  !d->lanes_are_summed));
    }
    place = fi__element_in_loop(rows, loop + 2);
    fi__store_elements(rows, &place, NULL);
    /* Short steps keep a row in the cache from one pass to the next. */
    if (!is_one_pass && d->lanes_are_summed) return FI__LARGEST_BLOCK;
    return fi__team_size(rows->l, d, fi__guess(d->items), false,
                         d->lanes_are_summed ? FI__LARGEST_BLOCK : FI__BLOCK_THREADS);
}

/* `at`, a member's step number `step`, as a coordinate of elements that are touched only if it lies
   in the row. */
static fi__index fi__within_row(fi__rows *rows, fi__index at, int step) {
    const fi__kernel_desc *d = &rows->loop.desc;
    const fi__shape *shape = &rows->steps.shape;
    /* Its range must not follow from the team's size, or which tests are dropped would too. */
    if (!fi__is_fixed(d->steps)) {
        const char *name = fi__format(rows->l->job, "(team.member + %d * team.size)", step);
        return fi__counter(d->program, name, d->steps, FI__BEFORE_ANCHOR, false);
    }
    /* Coordinates past the end would keep reshapes of a row's axes from cancelling. */
    bool has_one_axis = fi__surely_equal(shape->dims[rows->steps.inner], fi__elements(shape));
    return has_one_axis ? at : fi__clamp_below(d->program, at, d->steps);
}

void fi__total_held_steps(fi__program *p, const fi__group *group, const fi__held_steps *held,
                          bool by_lane) {
    for (int i = group->reductions.count - 1; i >= 0; i--) {
        fi__value reduce = group->reductions.items[i];
        fi__op op = reduce->as.reduce.op;
        fi__expr identity =
                     fi__immediate(p, reduce->type, fi__reduce_identity(op, reduce->type), 0),
                 own = NULL;
        for (int step = 0; step < held->count; step++) {
            fi__expr is_inside = held->is_inside[step];
            fi__expr term = fi__evaluate(p, reduce->inputs[0], &held->places[step], is_inside);
            term = fi__compute(p, FI__WHERE, reduce->type, is_inside, term, identity);
            own = own ? fi__compute(p, op, reduce->type, own, term, NULL) : term;
        }
        fi__bind_anchor(p, reduce, fi__total(p, op, reduce->type, own, 0, by_lane));
    }
}

/* Each member of a team holds `most` steps of a row whose length varies, and otherwise as many as
   the row needs. Returns the size of the team. */
static int fi__hold_rows(fi__rows *rows, int most) {
    const fi__kernel_desc *d = &rows->loop.desc;
    fi__program *p = d->program;
    bool is_fixed = fi__is_fixed(d->steps);
    int64_t steps = fi__most(d->steps);
    int64_t items = fi__is_fixed(d->items) ? fi__most(d->items) : (int64_t)FI__USUAL_ROWS;
    int team = is_fixed ? fi__team_size(rows->l, d, items, true, FI__BLOCK_THREADS)
                        : (int)FI__SMALLEST_TEAM;
    while ((int64_t)team * most < steps) team *= 2;
    int held = is_fixed ? (int)fi__ceil_div(steps, team) : most;
    fi__index member = fi__counter(p, "team.member", fi__fixed(team), FI__BEFORE_ANCHOR, false);
    fi__coordinates places[FI__MOST_HELD_STEPS];
    fi__expr is_inside[FI__MOST_HELD_STEPS];
    for (int step = 0; step < held; step++) {
        fi__index at = fi__offset_by(member, fi__fixed((int64_t)step * team));
        is_inside[step] = fi__inside(p, at, d->steps);
        places[step] = fi__element_at(rows, is_inside[step] ? fi__within_row(rows, at, step) : at);
    }
    const fi__held_steps all = {held, places, is_inside};
    fi__total_held_steps(p, rows->group, &all, !d->lanes_are_summed);
    for (int step = 0; step < held; step++)
        fi__store_elements(rows, &places[step], is_inside[step]);
    return team;
}

static void fi__start_rows(fi__rows *rows) {
    fi__value anchor = rows->group->anchor, x = anchor->inputs[0];
    const fi__placement *source = &rows->l->schedule->placements[x->id];
    fi__walk steps = {x->shape, source->inner, 1, false};
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (!(anchor->as.reduce.axes >> axis & 1)) steps.shape.dims[axis] = fi__fixed(1);
    int lanes = fi__lanes_for(source->type);
    fi__size along = steps.shape.dims[source->inner];
    bool crosses_rows = fi__surely_is(along, 1);
    /* A window of a few steps is for one thread, even along the contiguous axis. */
    if (crosses_rows || fi__unrolls(rows->l, fi__count(anchor), &steps.shape)) {
        rows->loop = fi__begin_loop(rows->l, rows->group, source->inner, crosses_rows ? lanes : 1,
                                    &steps.shape);
    } else {
        fi__walk items = {anchor->shape, source->inner, 1, false};
        steps.lanes = fi__fills_lanes(along, lanes) ? lanes : 1;
        rows->loop = fi__start_loop(rows->l, &items, steps.lanes, fi__walk_length(&steps), false);
        rows->loop.desc.lanes_are_summed = true;
    }
    rows->steps = steps;
}

/* Whether its kernel should allow the largest team, for the sake of other buckets. That leaves too
   few registers for held vectors. */
static bool fi__may_outgrow_block(const fi__kernel_desc *d, bool is_held) {
    if (!d->lanes_are_summed || (fi__is_fixed(d->items) && fi__is_fixed(d->steps))) return false;
    return is_held ? d->program->lanes == 1 && !fi__is_fixed(d->steps)
                   : fi__is_longer(d->steps, FI__LARGEST_BLOCK);
}

void fi__lower_reduce(fi__lowering *l, const fi__group *group) {
    fi__rows rows = FI__ZERO;
    rows.l = l;
    rows.group = group;
    fi__start_rows(&rows);
    fi__kernel_desc *d = &rows.loop.desc;
    bool is_one_pass =
        group->reductions.count == 1 &&
        fi__surely_equal(fi__count(group->stores.items[0]), fi__count(group->anchor));
    int most_held = FI__MIN(FI__MOST_HELD_ELEMENTS / d->program->lanes, (int)FI__MOST_HELD_STEPS);
    bool is_held = !is_one_pass && d->lanes_are_summed &&
                   fi__most(d->steps) <= (int64_t)most_held * FI__LARGEST_BLOCK;
    int team = is_held ? fi__hold_rows(&rows, most_held) : fi__pass_over_rows(&rows, is_one_pass);
    if (fi__may_outgrow_block(d, is_held)) d->most_threads = FI__LARGEST_BLOCK;
    fi__launch_teams(l, group, &rows.loop, team, "reduce");
}
