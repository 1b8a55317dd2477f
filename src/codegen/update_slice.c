/* UPDATE_SLICE, element by element for its readers, or as a store of the update alone. Positions
   are int64 until they are known to be in range, since a start may be any number. */
#include "codegen/program.h"

static fi__expr fi__position_op(fi__program *p, fi__op op, fi__expr a, fi__expr b) {
    return fi__compute(p, op, op == FI__ADD || op == FI__SUB ? FI_I64 : FI_BOOL, a, b, NULL);
}

static fi__expr fi__as_position(fi__program *p, fi__index index) {
    return fi__compute(p, FI__CAST, FI_I64, fi__index_value(p, index), NULL, NULL);
}

static fi__expr fi__lies_below(fi__program *p, fi__expr position, fi__size end, fi__key role) {
    fi__expr zero = fi__immediate(p, FI_I64, fi__integer(0), 0);
    fi__expr is_below =
        fi__position_op(p, FI__LESS, position, fi__immediate_of(p, FI_I64, end, role));
    return fi__both(p, fi__position_op(p, FI__LESS_EQUAL, zero, position), is_below);
}

static fi__expr fi__start_at(fi__program *p, fi__value node, const fi__coordinates *place,
                             fi__expr condition) {
    fi__coordinates row = fi__broadcast_place(node->inputs[FI__STARTS], node, place);
    fi__index first = FI__ZERO;
    row.at[node->as.update.axis] = first;
    return fi__evaluate(p, node->inputs[FI__STARTS], &row, condition);
}

/* Whether the update covers `position` of the target. `source` is then the one within it. */
static fi__expr fi__is_updated(fi__program *p, fi__value node, fi__expr start, fi__index position,
                               fi__expr *source) {
    int axis = node->as.update.axis;
    *source = fi__position_op(p, FI__SUB, fi__as_position(p, position), start);
    if (node->as.update.wraps) {
        fi__expr room = fi__immediate_of(p, FI_I64, fi__dim(node, axis), node->key);
        fi__expr around = fi__position_op(p, FI__ADD, *source, room);
        *source = fi__compute(p, FI__WHERE, FI_I64, fi__position_op(p, FI__LESS, around, room),
                              around, *source);
    }
    return fi__lies_below(p, *source, fi__dim(node->inputs[FI__UPDATE], axis), node->key + 1);
}

fi__expr fi__evaluate_update(fi__program *p, fi__value node, const fi__coordinates *place,
                             fi__expr condition) {
    fi__value update = node->inputs[FI__UPDATE];
    int axis = node->as.update.axis;
    fi__expr start = fi__start_at(p, node, place, condition), source;
    fi__expr is_updated = fi__is_updated(p, node, start, place->at[axis], &source);
    fi__coordinates within = *place;
    within.at[axis] = fi__clamp_below(p, fi__index_of(p, source), fi__dim(update, axis));
    fi__expr fresh = fi__evaluate(p, update, &within, fi__both(p, condition, is_updated));
    return fi__compute(p, FI__WHERE, node->type, is_updated, fresh,
                       fi__evaluate(p, node->inputs[FI__TARGET], place, condition));
}

/* Each thread takes one of the last positions, and fills it unless it is old or updated. */
static void fi__pad_in_place(fi__program *p, const fi__memref *memref, fi__value node,
                             fi__expr start, fi__coordinates place) {
    fi__value pad = node->inputs[FI__TARGET];
    int axis = node->as.update.axis;
    fi__size room = fi__dim(node, axis), old = fi__dim(pad->inputs[0], axis);
    fi__index *position = &place.at[axis];
    *position =
        fi__offset_by(*position, fi__size_sub(room, fi__dim(node->inputs[FI__UPDATE], axis)));
    fi__expr source, is_updated = fi__is_updated(p, node, start, *position, &source);
    fi__expr is_new =
        fi__inside(p, fi__offset_by(*position, fi__size_times(old, -1)), fi__size_sub(room, old));
    fi__expr is_left = fi__compute(p, FI__NOT, FI_BOOL, is_updated, NULL, NULL);
    p->is_wanted = fi__both(p, p->is_wanted, fi__both(p, is_new, is_left));
    fi__store(p, memref, &place, fi__evaluate(p, pad->inputs[1], &place, NULL));
}

void fi__update_in_place(fi__program *p, const fi__memref *memref, fi__value node,
                         const fi__coordinates *place) {
    fi__value update = node->inputs[FI__UPDATE];
    int axis = node->as.update.axis;
    fi__size room = fi__dim(node, axis);
    fi__size spare = fi__size_plus(fi__size_sub(room, fi__dim(update, axis)), 1);
    fi__expr start = fi__start_at(p, node, place, NULL), is_wanted = p->is_wanted;
    p->origin = fi__join_origins(p->job, p->origin, node->origin);

    /* Counted from the end, what passes it is at the beginning. */
    fi__index from_end = fi__offset_by(place->at[axis], fi__size_times(room, -1));
    fi__expr position = fi__position_op(p, FI__ADD, start, fi__as_position(p, from_end));
    fi__coordinates target = *place;
    target.at[axis] = fi__clamp_below(p, fi__index_of(p, position), room);
    /* A row whose start fails the run is left as it was. */
    p->is_wanted =
        fi__both(p, is_wanted,
                 fi__lies_below(p, start, node->as.update.wraps ? room : spare, node->key + 2));
    fi__store(p, memref, &target, fi__evaluate(p, update, place, NULL));

    if (node->inputs[FI__TARGET]->primitive == FI__PAD)
        fi__pad_in_place(p, memref, node, start, *place);
    p->is_wanted = is_wanted;
}
