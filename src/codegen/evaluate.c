/* From graph values to the expressions of a program. */
#include "codegen/program.h"

#include "graph/quantized.h"

static fi__expression fi__draft_op(fi__op op, fi_type type, const fi__expr *operands) {
    fi__expression draft = FI__ZERO;
    draft.form = FI__COMPUTE;
    draft.op = op;
    draft.type = type;
    memcpy(draft.operands, operands, sizeof draft.operands);
    return draft;
}

fi__expr fi__compute(fi__program *p, fi__op op, fi_type type, fi__expr a, fi__expr b, fi__expr c) {
    if (op == FI__WHERE && !a) return b;
    fi__expr operands[] = {a, b, c};
    for (int i = 0; op == FI__MUL && i < 2; i++)
        if (fi__is_code(operands[i]->type))
            operands[i] = fi__compute(p, FI__DEQUANTIZE, type, operands[i], NULL, NULL);
    fi__expression draft = fi__draft_op(op, type, operands);
    return fi__express(p, &draft);
}

fi__expr fi__both(fi__program *p, fi__expr a, fi__expr b) {
    return a && b ? fi__compute(p, FI__AND, FI_BOOL, a, b, NULL) : a ? a : b;
}

/* Of a type, and the bits of a fi__number. */
static int64_t fi__immediate_bits(const int64_t *arguments) {
    int64_t bits = 0;
    fi__write_number((fi_type)arguments[0], &bits, 0, fi__integer(arguments[1]));
    return bits;
}

fi__expr fi__immediate_of(fi__program *p, fi_type type, fi__size bits, fi__key role) {
    fi__expression draft = FI__ZERO;
    draft.form = FI__IMMEDIATE;
    draft.role = role;
    draft.type = fi__is_half(type) ? FI_F32 : type;
    const fi__size arguments[] = {fi__fixed(draft.type), bits};
    draft.number = type == FI_I64 ? bits : fi__size_call(fi__immediate_bits, arguments, 2);
    return fi__express(p, &draft);
}

fi__expr fi__immediate(fi__program *p, fi_type type, fi__number number, fi__key role) {
    return fi__immediate_of(p, type, fi__fixed(number.integer), role);
}

/* Whether all its elements are one number, perhaps a formula, whose bits go to `bits`. */
static bool fi__is_immediate(fi__value value, fi__size *bits) {
    fi__value base = fi__view_base(value);
    fi__number number;
    if (base->primitive == FI__FORMULA) *bits = base->as.formula;
    else if (fi__is_uniform(value, &number)) *bits = fi__fixed(number.integer);
    else return false;
    return true;
}

fi__expr fi__total(fi__program *p, fi__op op, fi_type type, fi__expr term, fi__phase loop,
                   bool by_lane) {
    const fi__expr operands[3] = {term, fi__immediate(p, type, fi__reduce_identity(op, type), 0)};
    fi__expression draft = fi__draft_op(op, type, operands);
    draft.form = FI__TOTAL;
    draft.number = fi__fixed(loop);
    fi__expr total = fi__express(p, &draft);
    total->phase = loop ? loop + 1 : term->phase + FI__AFTER_ANCHOR;
    total->varies = by_lane && p->lanes > 1;
    return total;
}

void fi__bind_anchor(fi__program *p, fi__value anchor, fi__expr result) {
    fi__table_put(p->job, p->memory, &p->anchors, anchor->key, result);
}

static fi__index fi__address_in(fi__program *p, const fi__memref *memref,
                                const fi__coordinates *place) {
    fi__index address = FI__ZERO;
    for (int axis = 0; axis < FI_MAX_RANK; axis++)
        address = fi__add_scaled(p, address, place->at[axis], memref->strides[axis]);
    return fi__offset_by(address, memref->offset);
}

static fi__expr fi__access(fi__program *p, const fi__memref *memref, const fi__coordinates *place,
                           fi__expr condition, fi__expr stored) {
    fi__index address = fi__address_in(p, memref, place), first;
    fi__expression draft = FI__ZERO;
    draft.form = stored ? FI__STORE : FI__LOAD;
    draft.type = memref->type;
    draft.memref = FI__COPY(p->job, p->memory, fi__memref, memref, 1);
    draft.is_vector = p->lanes > 1 && p->lanes * fi_type_size(memref->type) >= sizeof(uint32_t) &&
                      !(condition && condition->varies) && fi__is_aligned_run(p, address, &first);
    if (draft.is_vector) address = first;
    /* The offset goes into the pointer, so that all slices of a buffer share one kernel. */
    draft.number = address.offset;
    address.offset = fi__fixed(0);
    draft.operands[0] = fi__index_value(p, address);
    draft.operands[1] = condition;
    draft.operands[2] = stored;
    return fi__express(p, &draft);
}

fi__expr fi__load(fi__program *p, const fi__memref *memref, const fi__coordinates *place,
                  fi__expr condition) {
    p->origin = fi__join_origins(p->job, p->origin, memref->buffer->origin);
    return fi__access(p, memref, place, condition, NULL);
}

void fi__store(fi__program *p, const fi__memref *memref, const fi__coordinates *place,
               fi__expr value) {
    fi__access(p, memref, place, p->is_wanted, value);
}

void fi__join_extremes(fi__program *p, const fi__memref *memref, fi__expr value) {
    const fi__index first = FI__ZERO;
    const fi__expr operands[] = {fi__index_value(p, first), p->is_wanted, value};
    fi__expression draft = fi__draft_op(FI__MAX, memref->type, operands);
    draft.form = FI__STORE;
    draft.memref = memref;
    draft.number = memref->offset;
    fi__express(p, &draft);
    p->origin = fi__join_origins(p->job, p->origin, memref->value->origin);
}

/* Where the input of a view or reshape is read. */
static fi__coordinates fi__look_through(fi__program *p, fi__value view,
                                        const fi__coordinates *place) {
    fi__value x = view->inputs[0];
    if (view->primitive == FI__RESHAPE) return fi__reshape_place(p, place, &view->shape, &x->shape);
    const fi__view_rule *rule = &view->as.view;
    fi__coordinates source = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) source.at[axis].offset = rule->start[axis];
    for (int axis = 0; axis < fi__rank(view); axis++) {
        fi__index *at = &source.at[rule->source[axis]];
        *at = fi__add_times(p, *at, place->at[axis], rule->step[axis]);
    }
    return source;
}

fi__coordinates fi__broadcast_place(fi__value input, fi__value user, const fi__coordinates *place) {
    fi__coordinates source = FI__ZERO;
    for (int axis = 0; axis < fi__rank(user); axis++)
        if (!fi__is_unit(input, axis) || fi__is_unit(user, axis)) source.at[axis] = place->at[axis];
    return source;
}

/* It only holds the place before a zero point, and as an argument would cost a multiplication. */
static bool fi__has_unit_scale(fi__value map) {
    return fi__is_linear_map(map) && map->input_count > FI__ZERO_POINT &&
           map->inputs[FI__SCALE]->type != FI_F64 && fi__is_filled_with(map->inputs[FI__SCALE], 1);
}

static bool fi__is_rough_curve(fi__expr e) {
    return e->form == FI__COMPUTE && (e->op == FI__ERF || e->op == FI__TANH) &&
           fi__surely_is(e->number, FI__ROUGH);
}

/* The expression of `map` if that adds 1 to a rough curve, as GELU does; or NULL. */
static fi__expr fi__curve_plus_one(fi__program *p, fi__value map, const fi__expr *operands) {
    for (int side = 0; map->as.op == FI__ADD && side < 2; side++) {
        fi__expr curve = operands[side];
        if (!curve || !fi__is_rough_curve(curve) || !fi__is_filled_with(map->inputs[1 - side], 1))
            continue;
        fi__expression draft = fi__draft_op(curve->op, map->type, curve->operands);
        draft.number = fi__fixed(FI__ROUGH_PLUS_ONE);
        return fi__express(p, &draft);
    }
    return NULL;
}

static fi__expr fi__evaluate_map(fi__program *p, fi__value map, const fi__coordinates *place,
                                 fi__expr condition) {
    fi__expr operands[3] = {NULL, NULL, NULL};
    for (int i = 0; i < map->input_count; i++) {
        fi__value input = map->inputs[i];
        fi__size bits;
        if (fi__is_immediate(input, &bits)) {
            operands[i] = fi__immediate_of(p, input->type, bits, fi__mix(map->key, (uint64_t)i));
        } else {
            fi__coordinates source = fi__broadcast_place(input, map, place);
            operands[i] = fi__evaluate(p, input, &source, condition);
        }
    }
    if (map->is_unrounded) return operands[0];
    fi__expr raised = fi__curve_plus_one(p, map, operands);
    if (raised) return raised;
    bool is_unscaled = fi__has_unit_scale(map);
    if (is_unscaled)
        operands[FI__SCALE] = fi__named_value(p, "1.0f", FI_F32, FI__BEFORE_ANCHOR, false);
    fi__expression draft = fi__draft_op(map->as.op, map->type, operands);
    draft.number = fi__fixed(map->is_rough && !is_unscaled);
    if (map->custom) draft.name = map->custom->body;
    return fi__express(p, &draft);
}

/* `piece` where it covers `place` when put at `corner` of `whole`, and elsewhere `otherwise`. */
static fi__expr fi__overlay(fi__program *p, fi__value whole, fi__value piece,
                            const fi__size *corner, const fi__coordinates *place,
                            fi__expr condition, fi__expr otherwise) {
    fi__coordinates source = *place;
    fi__expr covers = NULL;
    for (int axis = 0; axis < fi__rank(whole); axis++) {
        if (fi__surely_equal(fi__dim(piece, axis), fi__dim(whole, axis))) continue;
        source.at[axis].offset = fi__size_sub(source.at[axis].offset, corner[axis]);
        covers = fi__both(p, covers, fi__inside(p, source.at[axis], fi__dim(piece, axis)));
    }
    fi__expr inner = fi__evaluate(p, piece, &source, fi__both(p, condition, covers));
    return otherwise ? fi__compute(p, FI__WHERE, whole->type, covers, inner, otherwise) : inner;
}

/* A load that is not wanted gives zeros, which saves a MaxPool of bytes half of its work. */
static fi__expr fi__evaluate_pad(fi__program *p, fi__value pad, const fi__coordinates *place,
                                 fi__expr condition) {
    fi__value x = pad->inputs[0], fill = pad->inputs[1];
    bool is_free = fi__is_byte_integer(x->type) && fi__is_filled_with(fill, 0) && !x->is_constant &&
                   fi__memref_of(p->memrefs, x);
    return fi__overlay(p, pad, x, pad->as.before, place, condition,
                       is_free ? NULL : fi__evaluate(p, fill, place, NULL));
}

static fi__expr fi__evaluate_concat(fi__program *p, fi__value concat, const fi__coordinates *place,
                                    fi__expr condition) {
    int axis = concat->as.axis;
    fi__size corner[FI_MAX_RANK] = FI__ZERO;
    fi__expr result = NULL;
    for (int i = 0; i < concat->input_count; i++) {
        result = fi__overlay(p, concat, concat->inputs[i], corner, place, condition, result);
        corner[axis] = fi__size_add(corner[axis], fi__dim(concat->inputs[i], axis));
    }
    return result;
}

/* Whether `indices` were just clamped to coordinates below `size`. */
static bool fi__are_clamped(fi__value indices, fi__size size) {
    fi__size low, high;
    indices = fi__view_base(indices);
    return fi__is_map(indices, FI__MIN) && fi__is_map(indices->inputs[0], FI__MAX) &&
           fi__is_immediate(indices->inputs[1], &high) && fi__surely_less(high, size) &&
           fi__least(high) >= 0 && fi__is_immediate(indices->inputs[0]->inputs[1], &low) &&
           fi__least(low) >= 0;
}

fi__index fi__evaluate_index(fi__program *p, fi__value user, const fi__coordinates *place,
                             fi__size size, fi__expr condition) {
    fi__value indices = user->inputs[1];
    fi__expr given = fi__evaluate(p, indices, place, condition);
    if (!fi__are_clamped(indices, size)) {
        const fi__origin *culprit = fi__first_origin(user->origin);
        fi__coordinates only = FI__ZERO;
        fi__expr index = fi__compute(p, FI__CAST, FI_I64, given, NULL, NULL);
        fi__expr lowest = fi__immediate_of(p, FI_I64, fi__size_times(size, -1), user->key);
        fi__expr is_low = fi__compute(p, FI__LESS, FI_BOOL, index, lowest, NULL);
        fi__expr end = fi__immediate_of(p, FI_I64, size, user->key);
        fi__expr is_high = fi__compute(p, FI__LESS_EQUAL, FI_BOOL, end, index, NULL);
        fi__expr fault =
            fi__immediate(p, FI_I32, fi__integer(culprit ? culprit->step + 1 : -1), user->key);
        fi__expr is_outside = fi__compute(p, FI__OR, FI_BOOL, is_low, is_high, NULL);
        fi__access(p, fi__fault_memref(p->memrefs), &only, fi__both(p, condition, is_outside),
                   fault);
    }
    return fi__clamp_below(p, fi__index_of(p, given), size);
}

static fi__expr fi__evaluate_gather(fi__program *p, fi__value gather, const fi__coordinates *place,
                                    fi__expr condition) {
    fi__value x = gather->inputs[0];
    fi__coordinates in_indices = fi__broadcast_place(gather->inputs[1], gather, place);
    fi__coordinates source = fi__broadcast_place(x, gather, place);
    source.at[gather->as.axis] =
        fi__evaluate_index(p, gather, &in_indices, fi__dim(x, gather->as.axis), condition);
    return fi__evaluate(p, x, &source, condition);
}

static fi__expr fi__evaluate_anew(fi__program *p, fi__value value, const fi__coordinates *place,
                                  fi__expr condition) {
    fi__size bits;
    if (fi__is_immediate(value, &bits)) return fi__immediate_of(p, value->type, bits, value->key);
    const fi__memref *memref = fi__memref_of(p->memrefs, value);
    if (memref) return fi__load(p, memref, place, condition);
    p->origin = fi__join_origins(p->job, p->origin, value->origin);
    FI__PUSH_IN(p->job, p->memory, p->computed, value);
    fi__expr bound = (fi__expr)fi__table_get(&p->anchors, value->key);
    if (bound) return bound;
    fi__coordinates source;
    switch (value->primitive) {
    case FI__IOTA:
        return fi__compute(p, FI__CAST, value->type, fi__index_value(p, place->at[0]), NULL, NULL);
    case FI__MAP: return fi__evaluate_map(p, value, place, condition);
    case FI__RESHAPE:
    case FI__VIEW:
        source = fi__look_through(p, value, place);
        return fi__evaluate(p, value->inputs[0], &source, condition);
    case FI__PAD: return fi__evaluate_pad(p, value, place, condition);
    case FI__CONCAT: return fi__evaluate_concat(p, value, place, condition);
    case FI__GATHER: return fi__evaluate_gather(p, value, place, condition);
    case FI__PACKED: return fi__evaluate_packed(p, value, place, condition);
    case FI__UPDATE_SLICE: return fi__evaluate_update(p, value, place, condition);
    default:
        fi__fail(p->job, FI_ERROR_INTERNAL, "%s is read before it is stored",
                 fi__node_text(p->job, value));
    }
}

fi__expr fi__evaluate(fi__program *p, fi__value value, const fi__coordinates *place,
                      fi__expr condition) {
    fi__key key = fi__mix(value->key, (uintptr_t)condition);
    for (int axis = 0; axis < fi__rank(value); axis++) key = fi__mix_index(key, &place->at[axis]);
    fi__expr result = (fi__expr)fi__table_get(&p->by_place, key);
    if (!result) {
        result = fi__evaluate_anew(p, value, place, condition);
        fi__table_put(p->job, p->memory, &p->by_place, key, result);
    }
    return result;
}

bool fi__find_alias(fi__memrefs *memrefs, fi__value value, fi__memref *alias) {
    const fi__memref *memref = fi__memref_of(memrefs, value);
    if (memref) *alias = *memref;
    if (memref || !fi__is_view(value)) return memref != NULL;

    fi__program *p = fi__program_create(memrefs, 1);
    fi__coordinates place = fi__every_place(p, &value->shape);
    const fi__coordinates counters = place;
    fi__value base = value;
    const fi__origin *views = NULL;
    for (; !(memref = fi__memref_of(memrefs, base)) && fi__is_view(base); base = base->inputs[0]) {
        place = fi__look_through(p, base, &place);
        views = fi__join_origins(p->job, views, base->origin);
    }
    if (!memref) return false;

    fi__index address = fi__index_of(p, fi__index_value(p, fi__address_in(p, memref, &place)));
    fi__memref found = FI__ZERO;
    found.buffer = memref->buffer;
    found.type = memref->type;
    found.inner = -1;
    found.offset = address.offset;
    found.value = memref->value;
    found.reach = 1;
    found.views = views;
    int matched = 0;
    for (int axis = 0; axis < fi__rank(value) && matched < address.count; axis++) {
        if (address.terms[matched].atom != fi__index_value(p, counters.at[axis])) continue;
        found.strides[axis] = address.terms[matched++].factor;
        found.reach *= fi__actual(fi__dim(value, axis));
    }
    *alias = found;
    return matched == address.count;
}
