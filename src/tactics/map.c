/* Elementwise kernels. Threads follow the order in which the result lies in memory. */
#include "tactics/tactics.h"

enum { FI__SHORTEST_CROSSING = 8 };

/* Whether `a` is the larger, once what varies in them is long. */
static bool fi__outgrows(fi__size a, fi__size b) {
    int64_t a_times = fi__known_divisor(a), b_times = fi__known_divisor(b);
    fi__size a_varying = fi__size_over(a, a_times), b_varying = fi__size_over(b, b_times);
    return fi__surely_equal(a_varying, b_varying) ? a_times > b_times
                                                  : fi__surely_multiple(a_varying, b_varying);
}

/* The axis of `value` along which the largest tensor that it reads is contiguous, or -1. */
static int fi__source_axis(fi__lowering *l, fi__value value) {
    if (value->is_weight) return -1; /* computed once, so not worth another kernel */
    fi__program *p = fi__program_create(&l->memrefs, 1);
    fi__coordinates place = fi__every_place(p, &value->shape);
    fi__expr largest = NULL;
    fi__evaluate(p, value, &place, NULL);
    FI__EACH (fi__expr, e, p->expressions)
        if ((*e)->form == FI__LOAD &&
            (!largest || fi__outgrows((*e)->memref->buffer->bytes, largest->memref->buffer->bytes)))
            largest = *e;
    for (int axis = 0; largest && axis < fi__rank(value); axis++) {
        fi__size stride = fi__factor_of(fi__index_of(p, largest->operands[0]),
                                        fi__index_value(p, place.at[axis]));
        if (fi__is_longer(fi__dim(value, axis), FI__SHORTEST_CROSSING - 1) &&
            fi__surely_is(stride, 1))
            return axis;
    }
    return -1;
}

/* A transposition. Threads write a sector of `inner` and then go along `across`, so that a warp
   reads and writes whole sectors. */
static fi__coordinates fi__walk_across(fi__kernel_desc *desc, const fi__walk *plain, int across) {
    fi__program *p = desc->program;
    fi__size length = plain->shape.dims[plain->inner], width = plain->shape.dims[across];
    fi__size vectors = fi__size_ceil_over(length, p->lanes);
    fi__size together = fi__fixed(fi__surely_multiple(vectors, fi__fixed(2)) ? 2 : 1);
    fi__walk others = {plain->shape, plain->inner, 1, false};
    others.shape.dims[across] = fi__fixed(1);
    others.shape.dims[plain->inner] = fi__size_div(vectors, together);
    desc->items = fi__size_mul(fi__walk_length(&others), fi__size_mul(width, together));
    fi__index item = fi__counter(p, "item", desc->items, FI__BEFORE_ANCHOR, false), within, along;
    item = fi__divide(p, fi__divide(p, item, together, &within), width, &along);
    fi__coordinates place = fi__walk_to(p, &others, item);
    fi__walk row = {fi__make_shape(p->job, 1, &length), 0, p->lanes, true};
    place.at[across] = along;
    place.at[plain->inner] =
        fi__walk_to(p, &row, fi__add_scaled(p, within, place.at[plain->inner], together)).at[0];
    return place;
}

/* Where one vector holds a pixel, all that follows from a lane's channel is known to the compiler.
 */
static int fi__map_lanes(const fi__shape *shape, const fi__memref *order) {
    if (!shape->rank) return 1;
    int lanes = fi__lanes_for(order->type), pixel = fi__channel_alignment(order->type);
    fi__size channels = shape->dims[order->inner];
    bool fills_one = fi__is_channels_last(shape->rank, order->inner) && fi__is_fixed(channels) &&
                     fi__pin(channels) > FI__CHANNEL_ALIGNMENT && fi__pin(channels) <= pixel;
    return fills_one ? pixel : lanes;
}

/* `across` is the axis that is contiguous in the source, if it is known. */
static fi__kernel_desc fi__begin_map(fi__lowering *l, const fi__shape *shape,
                                     const fi__memref *order, int across, fi__coordinates *place) {
    int lanes = fi__map_lanes(shape, order);
    fi__walk walk = {*shape, order->inner, lanes, fi__is_channels_last(shape->rank, order->inner)};
    fi__kernel_desc desc = fi__plain_desc(l, "map", lanes, NULL);
    desc.skeleton = FI__MAP_SKELETON;
    if (across >= 0 && across != walk.inner && fi__is_longer(shape->dims[walk.inner], 2 * lanes)) {
        /* Rows of any length start anywhere, so the lanes go where the source has vectors. */
        fi__size length = shape->dims[walk.inner];
        if (!fi__is_fixed(length) && !fi__fills_lanes(length, lanes) && !walk.pads_inner &&
            fi__fills_lanes(shape->dims[across], lanes)) {
            walk.inner = across;
            across = order->inner;
        }
        *place = fi__walk_across(&desc, &walk, across);
        return desc;
    }
    desc.items = fi__walk_length(&walk);
    *place = fi__walk_to(desc.program, &walk,
                         fi__counter(desc.program, "item", desc.items, FI__BEFORE_ANCHOR, false));
    return desc;
}

static void fi__end_map(fi__lowering *l, fi__kernel_desc *desc) {
    fi__add_kernel(l, desc, "map", fi__size_ceil_over(desc->items, FI__BLOCK_THREADS));
}

/* Where the element at `place` of `source` lies in `x`, a reordering of it. One that is cropped
   away is no longer wanted, and takes a place at the edge. */
static fi__coordinates fi__reordered_place(fi__program *p, fi__value source,
                                           const fi__coordinates *place, fi__value x) {
    if (x == source) return *place;
    fi__value input = x->inputs[0];
    fi__coordinates from = fi__reordered_place(p, source, place, input), to = FI__ZERO;
    p->origin = fi__join_origins(p->job, p->origin, x->origin);
    if (x->primitive == FI__RESHAPE) return fi__reshape_place(p, &from, &input->shape, &x->shape);
    for (int axis = 0; axis < fi__rank(input); axis++) {
        int target = fi__axis_in_view(x, axis);
        fi__size extent = target < 0 ? fi__fixed(1) : fi__dim(x, target);
        fi__index at = fi__offset_by(from.at[axis], fi__size_times(x->as.view.start[axis], -1));
        if (!fi__surely_equal(extent, fi__dim(input, axis))) {
            p->is_wanted = fi__both(p, p->is_wanted, fi__inside(p, at, extent));
            at = fi__clamp_below(p, at, extent);
        }
        if (target >= 0) to.at[target] = at;
    }
    return to;
}

static void fi__store_in_step(fi__lowering *l, fi__program *p, const fi__group *group,
                              fi__values stores, const fi__shape *shape,
                              const fi__coordinates *place, fi__expr is_inside) {
    FI__EACH (fi__value, stored, stores) {
        if (!fi__guard_equal(fi__count(*stored), fi__elements(shape))) continue;
        fi__coordinates own = fi__reshape_place(p, place, shape, &(*stored)->shape);
        fi__expr element = fi__evaluate(p, *stored, &own, is_inside);
        fi__store(p, fi__destination(l, *stored), &own, element);
        if (group->extremes && group->extremes->inputs[0] == *stored)
            fi__join_extremes(p, fi__destination(l, group->extremes), element);
    }
}

void fi__store_group(fi__lowering *l, fi__program *p, const fi__group *group,
                     const fi__shape *shape, const fi__coordinates *place, fi__expr is_inside) {
    fi__values plain = group->stores, reordered = group->stores;
    reordered.count = group->reordered_stores;
    plain.items += reordered.count, plain.count -= reordered.count;
    fi__store_in_step(l, p, group, plain, shape, place, is_inside);
    fi__value source = group->unordered, x = group->reordered;
    if (!source || !fi__surely_equal(fi__count(source), fi__elements(shape))) return;
    fi__coordinates from = fi__reshape_place(p, place, shape, &source->shape);
    fi__bind_anchor(p, x, fi__evaluate(p, source, &from, is_inside));
    fi__coordinates to = fi__reordered_place(p, source, &from, x);
    fi__store_in_step(l, p, group, reordered, &x->shape, &to, is_inside);
}

void fi__store_scalars(fi__lowering *l, fi__kernel_desc *desc, const fi__group *group,
                       const char *item) {
    if (!group->scalars.count) return;
    fi__program *p = desc->program;
    const fi__coordinates only = FI__ZERO;
    fi__index number = fi__counter(p, item, desc->items, FI__BEFORE_ANCHOR, false);
    p->is_wanted = fi__both(p, p->is_wanted, fi__inside(p, number, fi__fixed(1)));
    FI__EACH (fi__value, scalar, group->scalars)
        fi__store(p, fi__destination(l, *scalar), &only, fi__evaluate(p, *scalar, &only, NULL));
}

void fi__lower_map(fi__lowering *l, const fi__group *group, const fi__memref *sums) {
    fi__value leader = sums ? group->anchor : group->stores.items[0];
    fi__coordinates place;
    fi__kernel_desc desc =
        fi__begin_map(l, &leader->shape, sums ? sums : fi__destination(l, leader),
                      sums ? -1 : fi__source_axis(l, leader), &place);
    if (sums) {
        fi__expr sum = fi__load(desc.program, sums, &place, NULL);
        if (fi__filter_mask(leader)) sum = fi__recompute_if_nan(&desc, leader, &place, sum);
        fi__bind_anchor(desc.program, leader, sum);
    }
    fi__store_group(l, desc.program, group, &leader->shape, &place, NULL);
    fi__store_scalars(l, &desc, group, "item");
    fi__end_map(l, &desc);
}

/* Of a tensor whose own kernel does not find them. */
void fi__lower_extremes(fi__lowering *l, const fi__group *group) {
    fi__value x = group->anchor->inputs[0];
    const fi__placement *source = &l->schedule->placements[x->id];
    fi__memref order = fi__new_memref(l->job, x, source->type, source->inner);
    fi__coordinates place;
    fi__kernel_desc desc = fi__begin_map(l, &x->shape, &order, -1, &place);
    fi__expr element = fi__evaluate(desc.program, x, &place, NULL);
    fi__join_extremes(desc.program, fi__destination(l, group->anchor), element);
    fi__store_scalars(l, &desc, group, "item");
    fi__end_map(l, &desc);
    fi__last_launch(l)->work.is_copy = false;
}

/* `place` is within the part of it that is written. */
static void fi__write_value(fi__lowering *l, fi__program *p, fi__value value,
                            const fi__coordinates *place) {
    const fi__memref *memref = fi__destination(l, value);
    if (fi__updates_in_place(l->schedule, value)) fi__update_in_place(p, memref, value, place);
    else fi__store(p, memref, place, fi__evaluate(p, value, place, NULL));
}

static void fi__lower_update(fi__lowering *l, fi__value node) {
    fi__coordinates place;
    fi__kernel_desc desc =
        fi__begin_map(l, &node->inputs[FI__UPDATE]->shape, fi__destination(l, node), -1, &place);
    fi__write_value(l, desc.program, node, &place);
    fi__end_map(l, &desc);
}

/* A thread takes one vector of each value, so that the loads for all are in flight together. Past
   the end of a shorter one it repeats the last, and stores nothing. */
static void fi__lower_side_by_side(fi__lowering *l, const fi__group *group) {
    fi__kernel_desc desc = fi__plain_desc(l, "map", FI__SIDE_BY_SIDE_LANES, NULL);
    fi__program *p = desc.program;
    desc.skeleton = FI__MAP_SKELETON;
    FI__EACH (fi__value, stored, group->stores) {
        fi__value written = fi__written_part(l->schedule, *stored);
        desc.items = fi__size_max(desc.items, fi__size_over(fi__count(written), p->lanes));
    }
    fi__index item = fi__counter(p, "item", desc.items, FI__BEFORE_ANCHOR, false);
    FI__EACH (fi__value, stored, group->stores) {
        fi__value written = fi__written_part(l->schedule, *stored);
        fi__walk walk = {written->shape, fi__rank(written) - 1, p->lanes, false};
        fi__size items = fi__size_over(fi__count(written), p->lanes);
        p->is_wanted = fi__inside(p, item, items);
        fi__coordinates place =
            fi__walk_to(p, &walk, p->is_wanted ? fi__clamp_below(p, item, items) : item);
        fi__write_value(l, p, *stored, &place);
    }
    fi__end_map(l, &desc);
}

void fi__lower_maps(fi__lowering *l, const fi__group *group) {
    fi__value last = group->stores.items[0];
    if (group->mixes_shapes) fi__lower_side_by_side(l, group);
    else if (fi__updates_in_place(l->schedule, last)) fi__lower_update(l, last);
    else fi__lower_map(l, group, NULL);
}

void fi__copy_into(fi__lowering *l, fi__value value, const fi__memref *memref) {
    fi__coordinates place;
    fi__kernel_desc desc =
        fi__begin_map(l, &value->shape, memref, fi__source_axis(l, value), &place);
    fi__store(desc.program, memref, &place, fi__evaluate(desc.program, value, &place, NULL));
    fi__end_map(l, &desc);
}

/* The nodes that a kernel would compute `value` from, as far as what is stored. */
static const fi__origin *fi__origin_of_weight(fi__lowering *l, fi__value value, fi__table *seen) {
    if (!value->input_count || fi__table_get(seen, value->key)) return NULL;
    const fi__memref *memref = fi__memref_of(&l->memrefs, value);
    if (memref) return memref->buffer->origin;
    if (value->input_count > 1) fi__table_put(l->job, &l->job->scratch, seen, value->key, value);
    const fi__origin *origin = value->origin;
    for (int i = 0; i < value->input_count; i++)
        origin = fi__join_origins(l->job, origin, fi__origin_of_weight(l, value->inputs[i], seen));
    return origin;
}

void fi__fill(fi__lowering *l, const fi__memref *memref) {
    fi__table seen = FI__ZERO;
    if (memref->value->is_weight) {
        memref->buffer->origin = fi__origin_of_weight(l, memref->value, &seen);
        if (!l->weights || fi__table_get(l->weights, fi__storage_key(memref->buffer))) return;
    }
    fi__copy_into(l, memref->value, memref);
    fi__last_launch(l)->boundary =
        "the tactic that reads it needs it in memory, in this layout and type";
}

fi__memref fi__materialize(fi__lowering *l, fi__value value, fi_type type, int inner) {
    fi__memref memref = fi__new_memref(l->job, value, type, inner);
    fi__fill(l, &memref);
    return memref;
}

static bool fi__is_dense_and_aligned(const fi__memref *memref, const fi__shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (!fi__surely_is(shape->dims[axis], 1) &&
            !fi__surely_equal(memref->strides[axis], fi__span(shape, axis + 1, shape->rank)))
            return false;
    return fi__fills_lanes(memref->offset,
                           fi_type_size(memref->type) == 1 ? 16 : fi__lanes_for(memref->type));
}

fi__memref fi__dense_operand(fi__lowering *l, fi__value value, fi_type type,
                             const fi__origin **origin) {
    fi__memref memref;
    if (!fi__find_alias(&l->memrefs, value, &memref) || (type && memref.type != type) ||
        !fi__is_dense_and_aligned(&memref, &value->shape))
        return fi__materialize(l, value, type ? type : value->type, fi__rank(value) - 1);
    *origin = fi__join_origins(l->job, *origin, memref.views);
    return memref;
}
