/* Elementwise kernels. Threads follow the order in which the result lies in memory. */
#include "tactics/tactics.h"

enum { FI__SHORTEST_CROSSING = 8 };

/* The axis of `value` along which the largest tensor that it reads is contiguous, or -1. */
static int fi__source_axis(fi__lowering *l, fi__value value) {
    if (value->is_weight) return -1; /* computed once, so not worth another kernel */
    fi__program *p = fi__program_create(&l->homes, 1);
    fi__coordinates place = fi__every_place(p, &value->shape);
    fi__expr largest = NULL;
    fi__evaluate(p, value, &place, NULL);
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->form == FI__LOAD &&
            (!largest || (*e)->home->buffer->bytes > largest->home->buffer->bytes))
            largest = *e;
    for (int axis = 0; largest && axis < fi__rank(value); axis++)
        if (fi__dim(value, axis) >= FI__SHORTEST_CROSSING &&
            fi__factor_of(fi__index_of(p, largest->operands[0]),
                          fi__index_value(p, place.at[axis])) == 1)
            return axis;
    return -1;
}

/* A transposition. Threads write a sector of `inner` and then go along `across`, so that a warp
   reads and writes whole sectors. */
static fi__coordinates fi__walk_across(fi__design *design, const fi__walk *plain, int across) {
    fi__program *p = design->program;
    int64_t length = plain->shape.dims[plain->inner], vectors = fi__ceil_div(length, p->lanes);
    int64_t together = vectors % 2 ? 1 : 2;
    fi__walk others = {plain->shape, plain->inner, 1, false};
    others.shape.dims[across] = 1;
    others.shape.dims[plain->inner] = vectors / together;
    design->items = fi__walk_length(&others) * plain->shape.dims[across] * together;
    fi__index item = fi__counter(p, "item", design->items, FI__BEFORE_ANCHOR, false), within, along;
    item = fi__divide(p, fi__divide(p, item, together, &within), plain->shape.dims[across], &along);
    fi__coordinates place = fi__walk_to(p, &others, item);
    fi__walk row = {fi__make_shape(p->job, 1, &length), 0, p->lanes, true};
    place.at[across] = along;
    place.at[plain->inner] =
        fi__walk_to(p, &row, fi__add_scaled(p, within, place.at[plain->inner], together)).at[0];
    return place;
}

/* `across` is the axis that is contiguous in the source, if it is known. */
static fi__design fi__begin_map(fi__lowering *l, const fi__shape *shape, const fi__home *order,
                                int across, fi__coordinates *place) {
    int lanes = shape->rank ? fi__lanes_for(order->type) : 1;
    fi__walk walk = {*shape, order->inner, lanes, fi__is_channels_last(shape->rank, order->inner)};
    fi__design design = FI__ZERO;
    design.program = fi__program_create(&l->homes, lanes);
    design.skeleton = FI__MAP_SKELETON;
    design.name = "map";
    if (across >= 0 && across != walk.inner && shape->dims[walk.inner] > 2 * lanes) {
        *place = fi__walk_across(&design, &walk, across);
        return design;
    }
    design.items = fi__walk_length(&walk);
    *place =
        fi__walk_to(design.program, &walk,
                    fi__counter(design.program, "item", design.items, FI__BEFORE_ANCHOR, false));
    return design;
}

static void fi__end_map(fi__lowering *l, fi__design *design) {
    fi__add_kernel(l, design, "map", fi__ceil_div(design->items, FI__BLOCK_THREADS));
}

void fi__store_group(fi__lowering *l, fi__program *p, const fi__group *group,
                     const fi__shape *shape, const fi__coordinates *place, fi__expr is_inside) {
    FI__EACH (fi__value, stored, group->stores) {
        if (fi__count(*stored) != fi__elements(shape)) continue;
        fi__coordinates own = fi__reshape_place(p, place, shape, &(*stored)->shape);
        fi__store(p, fi__destination(l, *stored), &own, fi__evaluate(p, *stored, &own, is_inside));
    }
}

void fi__lower_map(fi__lowering *l, const fi__group *group, const fi__home *sums) {
    fi__value leader = sums ? group->anchor : group->stores.items[0];
    fi__coordinates place;
    fi__design design = fi__begin_map(l, &leader->shape, sums ? sums : fi__destination(l, leader),
                                      sums ? -1 : fi__source_axis(l, leader), &place);
    if (sums) {
        fi__expr sum = fi__load(design.program, sums, &place, NULL);
        if (fi__filter_mask(leader)) sum = fi__recompute_if_nan(&design, leader, &place, sum);
        fi__bind_anchor(design.program, leader, sum);
    }
    fi__store_group(l, design.program, group, &leader->shape, &place, NULL);
    fi__end_map(l, &design);
}

void fi__lower_maps(fi__lowering *l, const fi__group *group) { fi__lower_map(l, group, NULL); }

void fi__copy_into(fi__lowering *l, fi__value value, const fi__home *home) {
    fi__coordinates place;
    fi__design design = fi__begin_map(l, &value->shape, home, fi__source_axis(l, value), &place);
    fi__store(design.program, home, &place, fi__evaluate(design.program, value, &place, NULL));
    fi__end_map(l, &design);
}

/* The nodes that a kernel would compute `value` from, as far as what is stored. */
static const fi__origin *fi__origin_of_weight(fi__lowering *l, fi__value value, fi__table *seen) {
    if (!value->input_count || fi__table_get(seen, value->key)) return NULL;
    const fi__home *home = fi__home_of(&l->homes, value);
    if (home) return home->buffer->origin;
    if (value->input_count > 1) fi__table_put(l->job, &l->job->scratch, seen, value->key, value);
    const fi__origin *origin = value->origin;
    for (int i = 0; i < value->input_count; i++)
        origin = fi__join_origins(l->job, origin, fi__origin_of_weight(l, value->inputs[i], seen));
    return origin;
}

bool fi__is_resident(fi__lowering *l, const fi__home *home) {
    fi__table seen = FI__ZERO;
    if (!home->value->is_weight) return false;
    home->buffer->origin = fi__origin_of_weight(l, home->value, &seen);
    return !l->weights || fi__table_get(l->weights, fi__storage_key(home->buffer));
}

void fi__copy_for_tactic(fi__lowering *l, const fi__home *home) {
    fi__copy_into(l, home->value, home);
    l->launches.items[l->launches.count - 1].boundary =
        "the tactic that reads it needs it in memory, in this layout and type";
}

fi__home fi__materialize(fi__lowering *l, fi__value value, fi_type type, int inner) {
    fi__home home = fi__new_home(l->job, value, type, inner);
    if (!fi__is_resident(l, &home)) fi__copy_for_tactic(l, &home);
    return home;
}
