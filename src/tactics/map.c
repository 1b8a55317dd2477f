/* Elementwise kernels. Threads follow the order in which the result lies in memory. */
#include "tactics/tactics.h"

static fi__design fi__begin_map(fi__lowering *l, const fi__shape *shape, const fi__home *order,
                                fi__coordinates *place) {
    int lanes = shape->rank ? fi__lanes_for(order->type) : 1;
    fi__walk walk = {*shape, order->inner, lanes, fi__is_channels_last(shape->rank, order->inner)};
    fi__design design = FI__ZERO;
    design.program = fi__program_create(&l->homes, lanes);
    design.skeleton = FI__MAP_SKELETON;
    design.name = "map";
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
    fi__design design =
        fi__begin_map(l, &leader->shape, sums ? sums : fi__destination(l, leader), &place);
    if (sums) fi__bind_anchor(design.program, leader, fi__load(design.program, sums, &place, NULL));
    fi__store_group(l, design.program, group, &leader->shape, &place, NULL);
    fi__end_map(l, &design);
}

void fi__copy_into(fi__lowering *l, fi__value value, const fi__home *home) {
    fi__coordinates place;
    fi__design design = fi__begin_map(l, &value->shape, home, &place);
    fi__store(design.program, home, &place, fi__evaluate(design.program, value, &place, NULL));
    fi__end_map(l, &design);
}

fi__home fi__materialize(fi__lowering *l, fi__value value, fi_type type, int inner) {
    fi__home home = fi__new_home(l->job, value, type, inner);
    fi__copy_into(l, value, &home);
    if (value->is_weight) home.buffer->origin = l->launches.items[l->launches.count - 1].origin;
    return home;
}
