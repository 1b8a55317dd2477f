#include "graph/quantized.h"

#include <math.h>

#define FI__SHAPE_OF(g, x) fi__shape_text((g)->job, &(x)->shape)

fi__node fi__draft(fi__primitive primitive, fi_type type, const fi__shape *shape,
                   const fi__value *inputs, int input_count) {
    fi__node draft;
    memset(&draft, 0, sizeof draft); /* padding is hashed too */
    draft.primitive = primitive;
    draft.type = type;
    draft.shape = *shape;
    draft.inputs = (fi__value *)inputs;
    draft.input_count = input_count;
    return draft;
}

/* An empty result needs nothing computed, so no primitive ever sees one. Either way, interning
   guards which sizes are 0. */
fi__value fi__finish(fi__graph *g, const fi__node *draft) {
    if (!fi__is_empty(draft)) return fi__intern(g, draft);
    return fi__constant(g, draft->type, &draft->shape, "");
}

static void fi__check_same_type(fi__graph *g, fi__value a, fi__value b) {
    if (a->type != b->type)
        fi__fail(g->job, FI_ERROR_MODEL, "operands have different types, %s and %s",
                 fi_type_name(a->type), fi_type_name(b->type));
}

/* ---- Maps ---- */

fi__value fi__with_rank(fi__graph *g, fi__value x, int rank) {
    if (fi__rank(x) == rank) return x;
    fi__shape shape = FI__ZERO;
    for (int axis = fi__rank(x) - rank; axis < fi__rank(x); axis++)
        fi__append_dim(g->job, &shape, axis < 0 ? fi__fixed(1) : fi__dim(x, axis));
    return fi__reshape(g, x, &shape);
}

fi__shape fi__broadcast_shapes(fi__job *job, const fi__shape *a, const fi__shape *b) {
    fi__size dims[FI_MAX_RANK];
    int rank = FI__MAX(a->rank, b->rank);
    for (int back = rank; back > 0; back--) {
        fi__size in_a = back <= a->rank ? a->dims[a->rank - back] : fi__fixed(1);
        fi__size in_b = back <= b->rank ? b->dims[b->rank - back] : fi__fixed(1);
        bool a_repeats = fi__guard_is(in_a, 1);
        if (!a_repeats && !fi__guard_is(in_b, 1) && !fi__guard_equal(in_a, in_b))
            fi__fail(job, FI_ERROR_MODEL, "shapes %s and %s do not broadcast",
                     fi__shape_text(job, a), fi__shape_text(job, b));
        dims[rank - back] = a_repeats ? in_b : in_a;
    }
    return fi__make_shape(job, rank, dims);
}

static bool fi__op_takes(fi__op op, fi_type type) {
    unsigned kind = fi__is_code(type)    ? FI__CODES
                    : fi__is_float(type) ? FI__FLOATS
                    : type == FI_BOOL    ? FI__BOOLS
                                         : FI__INTEGERS;
    return (fi__describe_op(op)->takes & kind) != 0;
}

static void fi__check_op_takes(fi__graph *g, fi__op op, fi_type type) {
    if (!fi__op_takes(op, type))
        fi__fail(g->job, FI_ERROR_MODEL, "%s does not take %s", fi__describe_op(op)->name,
                 fi_type_name(type));
}

fi__value fi__map(fi__graph *g, fi__op op, fi__value a, fi__value b, fi__value c) {
    fi__value inputs[] = {a, b, c}, last = c ? c : b ? b : a;
    int count = c ? 3 : b ? 2 : 1;
    if (op == FI__WHERE && a->type != FI_BOOL)
        fi__fail(g->job, FI_ERROR_MODEL, "a condition is %s, not bool", fi_type_name(a->type));
    fi__check_same_type(g, c ? b : a, last);
    fi__check_op_takes(g, op, last->type);
    fi__shape shape = a->shape;
    for (int i = 1; i < count; i++) shape = fi__broadcast_shapes(g->job, &shape, &inputs[i]->shape);
    for (int i = 0; i < count; i++) inputs[i] = fi__with_rank(g, inputs[i], shape.rank);
    fi_type type = fi__describe_op(op)->traits & FI__COMPARES ? FI_BOOL : last->type;
    fi__node draft = fi__draft(FI__MAP, type, &shape, inputs, count);
    draft.as.op = op;
    return fi__finish(g, &draft);
}

fi__value fi__custom_map(fi__graph *g, const fi__custom *custom, const fi__value *inputs) {
    fi__values aligned = FI__ZERO;
    fi__shape shape = FI__ZERO; /* the call holds only the sizes at hand */
    for (int i = 0; i < custom->call.input_count; i++) {
        fi__check_op_takes(g, FI__CUSTOM, inputs[i]->type);
        fi__value x = fi__with_rank(g, inputs[i], custom->call.outputs->rank);
        FI__PUSH(g->job, aligned, x);
        shape = fi__broadcast_shapes(g->job, &shape, &x->shape);
    }
    fi__node draft =
        fi__draft(FI__MAP, custom->call.outputs->type, &shape, aligned.items, aligned.count);
    draft.custom = custom;
    fi__check_op_takes(g, FI__CUSTOM, draft.type);
    draft.as.op = FI__CUSTOM;
    return fi__finish(g, &draft);
}

fi__value fi__call(fi__graph *g, const fi__custom *custom, const fi__value *inputs, int output) {
    fi__values present = FI__ZERO;
    for (int i = 0; i < custom->call.input_count; i++)
        if (inputs[i] && !fi__is_empty(inputs[i])) FI__PUSH(g->job, present, inputs[i]);
    if (!present.count) FI__PUSH(g->job, present, fi__scalar(g, FI_F32, 0));
    const fi_tensor *result = &custom->call.outputs[output];
    fi__shape shape = fi__fixed_shape(g->job, result->rank, result->shape);
    fi__node draft = fi__draft(FI__CALL, result->type, &shape, present.items, present.count);
    draft.custom = custom;
    draft.as.output = output;
    return fi__finish(g, &draft);
}

static fi__value fi__retype(fi__graph *g, fi__op op, fi__value x, fi_type type) {
    if (x->type == type) return x;
    bool is_possible = op == FI__CAST ? !fi__is_code(x->type) && !fi__is_code(type)
                                      : fi_type_size(x->type) == fi_type_size(type);
    if (!is_possible)
        fi__fail(g->job, FI_ERROR_MODEL, "cannot take %s as %s", fi_type_name(x->type),
                 fi_type_name(type));
    fi__node draft = fi__draft(FI__MAP, type, &x->shape, &x, 1);
    draft.as.op = op;
    return fi__finish(g, &draft);
}

fi__value fi__bitcast(fi__graph *g, fi__value x, fi_type type) {
    return fi__retype(g, FI__BITCAST, x, type);
}

fi__value fi__cast(fi__graph *g, fi__value x, fi_type type) {
    return fi__retype(g, FI__CAST, x, type);
}

fi__value fi__same_map_of(fi__graph *g, fi__value map, const fi__value *inputs) {
    fi__op op = map->as.op;
    fi__value b = map->input_count > 1 ? inputs[1] : NULL;
    fi__value c = map->input_count > 2 ? inputs[2] : NULL;
    if (op == FI__QUANTIZE) return fi__quantize(g, inputs[0], b, c, map->type);
    if (op == FI__DEQUANTIZE) return fi__dequantize(g, inputs[0], b, c, map->type);
    if (fi__is_map_with(map, FI__RETYPES)) return fi__retype(g, op, inputs[0], map->type);
    return fi__map(g, op, inputs[0], b, c);
}

fi__value fi__same_view_of(fi__graph *g, fi__value view, fi__value x) {
    return view->primitive == FI__VIEW ? fi__view(g, x, &view->shape, &view->as.view)
                                       : fi__reshape(g, x, &view->shape);
}

fi__value fi__fence(fi__graph *g, fi__value x) {
    if (x->is_constant || x->partition == g->partition) return x;
    fi__node draft = fi__draft(FI__FENCE, x->type, &x->shape, &x, 1);
    draft.as.partition = g->partition;
    return fi__finish(g, &draft);
}

/* ---- Views ---- */

/* `result` takes the place of two views, of which `inner` was the first. */
static fi__value fi__merged_view(fi__graph *g, fi__value inner, fi__value result) {
    if (result != inner->inputs[0]) fi__credit(g, result, inner->origin);
    return result;
}

fi__value fi__reshape(fi__graph *g, fi__value x, const fi__shape *shape) {
    if (!fi__guard_equal(fi__elements(shape), fi__count(x)))
        fi__fail(g->job, FI_ERROR_MODEL, "cannot reshape %s to %s", FI__SHAPE_OF(g, x),
                 fi__shape_text(g->job, shape));
    if (fi__surely_same_shape(&x->shape, shape)) return x;
    if (x->primitive == FI__RESHAPE && !x->is_stored)
        return fi__merged_view(g, x, fi__reshape(g, x->inputs[0], shape));
    fi__node draft = fi__draft(FI__RESHAPE, x->type, shape, &x, 1);
    return fi__finish(g, &draft);
}

fi__value fi__reshape_to(fi__graph *g, fi__value x, int rank, const fi__size *dims) {
    fi__shape shape = fi__make_shape(g->job, rank, dims);
    return fi__reshape(g, x, &shape);
}

fi__view_rule fi__identity_view(int rank) {
    fi__view_rule rule = FI__ZERO;
    for (int axis = 0; axis < rank; axis++) rule.source[axis] = axis, rule.step[axis] = 1;
    return rule;
}

static fi__view_rule fi__compose_views(fi__value inner, const fi__view_rule *outer, int rank) {
    const fi__view_rule *first = &inner->as.view;
    fi__view_rule rule = FI__ZERO;
    memcpy(rule.start, first->start, sizeof rule.start);
    for (int axis = 0; axis < fi__rank(inner); axis++) {
        fi__size *start = &rule.start[first->source[axis]];
        *start = fi__size_add(*start, fi__size_times(outer->start[axis], first->step[axis]));
    }
    for (int axis = 0; axis < rank; axis++) {
        rule.source[axis] = first->source[outer->source[axis]];
        rule.step[axis] = first->step[outer->source[axis]] * outer->step[axis];
    }
    return rule;
}

fi__value fi__view(fi__graph *g, fi__value x, const fi__shape *shape, const fi__view_rule *rule) {
    fi__node draft = fi__draft(FI__VIEW, x->type, shape, &x, 1);
    fi__view_rule *normal = &draft.as.view;
    bool is_identity = true;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (fi__guard_is(shape->dims[axis], 1)) continue;
        normal->step[axis] = rule->step[axis];
        normal->source[axis] = rule->step[axis] ? rule->source[axis] : 0;
        is_identity &= rule->step[axis] == 1 && rule->source[axis] == axis;
    }
    for (int axis = 0; axis < fi__rank(x); axis++) {
        normal->start[axis] = rule->start[axis];
        is_identity &= fi__surely_is(rule->start[axis], 0);
    }
    if (is_identity && fi__surely_same_shape(shape, &x->shape)) return x;
    if (x->primitive != FI__VIEW || x->is_stored || fi__is_empty(&draft))
        return fi__finish(g, &draft);
    fi__view_rule both = fi__compose_views(x, normal, shape->rank);
    return fi__merged_view(g, x, fi__view(g, x->inputs[0], shape, &both));
}

fi__value fi__transpose(fi__graph *g, fi__value x, const int *order) {
    fi__shape shape = x->shape;
    fi__view_rule rule = fi__identity_view(shape.rank);
    for (int axis = 0; axis < shape.rank; axis++) {
        rule.source[axis] = order[axis];
        shape.dims[axis] = fi__dim(x, order[axis]);
    }
    return fi__view(g, x, &shape, &rule);
}

fi__value fi__swap_axes(fi__graph *g, fi__value x, int a, int b) {
    int order[FI_MAX_RANK];
    for (int axis = 0; axis < FI_MAX_RANK; axis++)
        order[axis] = axis == a ? b : axis == b ? a : axis;
    return fi__transpose(g, x, order);
}

fi__value fi__slice(fi__graph *g, fi__value x, int axis, fi__size start, fi__size count,
                    int64_t step) {
    fi__shape shape = x->shape;
    fi__view_rule rule = fi__identity_view(shape.rank);
    shape.dims[axis] = fi__bounded(count);
    rule.start[axis] = start;
    rule.step[axis] = step;
    return fi__view(g, x, &shape, &rule);
}

fi__value fi__broadcast(fi__graph *g, fi__value x, const fi__shape *shape) {
    fi__shape joint = fi__broadcast_shapes(g->job, &x->shape, shape);
    if (!fi__guard_same_shape(&joint, shape))
        fi__fail(g->job, FI_ERROR_MODEL, "cannot broadcast %s to %s", FI__SHAPE_OF(g, x),
                 fi__shape_text(g->job, shape));
    fi__view_rule rule = FI__ZERO;
    for (int axis = 0, added = shape->rank - fi__rank(x); axis < fi__rank(x); axis++) {
        rule.source[added + axis] = axis;
        rule.step[added + axis] = !fi__is_unit(x, axis);
    }
    return fi__view(g, x, shape, &rule);
}

fi__value fi__along(fi__graph *g, fi__value vector, int axis, int rank) {
    fi__shape shape = FI__ZERO;
    for (int i = 0; i < rank; i++)
        fi__append_dim(g->job, &shape, i == axis ? fi__count(vector) : fi__fixed(1));
    return fi__reshape(g, vector, &shape);
}

/* ---- Selections ---- */

static bool fi__is_huge_padding(fi__size amount) {
    return fi__guard_above(amount, FI__MAX_ELEMENTS) || fi__guard_below(amount, -FI__MAX_ELEMENTS);
}

static fi__size fi__positive_part(fi__size size) { return fi__size_max(size, fi__fixed(0)); }

/* Takes off what is negative in the two amounts. */
static fi__value fi__crop_axis(fi__graph *g, fi__value x, int axis, fi__size before,
                               fi__size after) {
    if (fi__least(before) >= 0 && fi__least(after) >= 0) return x;
    fi__size start = fi__positive_part(fi__size_times(before, -1));
    fi__size end = fi__size_add(fi__dim(x, axis), fi__size_min(after, fi__fixed(0)));
    return fi__slice(g, x, axis, start, fi__positive_part(fi__size_sub(end, start)), 1);
}

fi__value fi__pad(fi__graph *g, fi__value x, const fi__size *before, const fi__size *after,
                  fi__value fill) {
    fi__shape shape = FI__ZERO, scalar = FI__ZERO;
    fi__check_same_type(g, x, fill);
    for (int axis = 0; axis < fi__rank(x); axis++) {
        if (fi__is_huge_padding(before[axis]) || fi__is_huge_padding(after[axis]))
            fi__fail(g->job, FI_ERROR_MODEL, "the padding of axis %d is too large", axis);
        fi__size growth = fi__size_add(before[axis], after[axis]);
        fi__append_dim(g->job, &shape, fi__size_add(fi__dim(x, axis), growth));
        x = fi__crop_axis(g, x, axis, before[axis], after[axis]);
    }
    if (fi__surely_same_shape(&shape, &x->shape)) return x;
    fi__value inputs[] = {x, fi__reshape(g, fill, &scalar)};
    if (fi__is_empty(x)) return fi__broadcast(g, inputs[1], &shape);
    fi__node draft = fi__draft(FI__PAD, x->type, &shape, inputs, 2);
    for (int axis = 0; axis < shape.rank; axis++)
        draft.as.before[axis] = fi__positive_part(before[axis]);
    return fi__finish(g, &draft);
}

fi__value fi__pad_axis(fi__graph *g, fi__value x, int axis, fi__size before, fi__size after,
                       double fill) {
    fi__size befores[FI_MAX_RANK] = FI__ZERO, afters[FI_MAX_RANK] = FI__ZERO;
    befores[axis] = before, afters[axis] = after;
    return fi__pad(g, x, befores, afters, fi__scalar(g, x->type, fill));
}

fi__value fi__pad_to(fi__graph *g, fi__value x, int axis, fi__size size) {
    return fi__pad_axis(g, x, axis, fi__fixed(0), fi__size_sub(size, fi__dim(x, axis)), 0);
}

fi__value fi__concat(fi__graph *g, const fi__value *pieces, int count, int axis) {
    fi__values kept = FI__ZERO;
    fi__shape shape = pieces[0]->shape;
    shape.dims[axis] = fi__fixed(0);
    for (int i = 0; i < count; i++) {
        fi__shape expected = shape;
        expected.dims[axis] = fi__dim(pieces[i], axis);
        fi__check_same_type(g, pieces[0], pieces[i]);
        if (!fi__guard_same_shape(&expected, &pieces[i]->shape))
            fi__fail(g->job, FI_ERROR_MODEL, "cannot join %s and %s on axis %d",
                     FI__SHAPE_OF(g, pieces[0]), FI__SHAPE_OF(g, pieces[i]), axis);
        expected.dims[axis] = fi__size_add(expected.dims[axis], shape.dims[axis]);
        shape = fi__make_shape(g->job, expected.rank, expected.dims);
        if (!fi__is_empty(pieces[i])) FI__PUSH(g->job, kept, pieces[i]);
    }
    if (kept.count == 1) return kept.items[0];
    fi__node draft = fi__draft(FI__CONCAT, pieces[0]->type, &shape, kept.items, kept.count);
    draft.as.axis = axis;
    return fi__finish(g, &draft);
}

fi__value fi__gather(fi__graph *g, fi__value x, fi__value indices, int axis) {
    if (indices->type != FI_I32 && indices->type != FI_I64)
        fi__fail(g->job, FI_ERROR_MODEL, "indices are %s, not int32 or int64",
                 fi_type_name(indices->type));
    if (fi__rank(x) != fi__rank(indices))
        fi__fail(g->job, FI_ERROR_MODEL, "indices of %s do not fit data of %s",
                 FI__SHAPE_OF(g, indices), FI__SHAPE_OF(g, x));
    fi__shape others = x->shape;
    others.dims[axis] = fi__fixed(1);
    fi__shape shape = fi__broadcast_shapes(g->job, &others, &indices->shape);
    fi__value inputs[] = {x, indices};
    fi__node draft = fi__draft(FI__GATHER, x->type, &shape, inputs, 2);
    if (fi__is_empty(x) && !fi__is_empty(&draft))
        fi__fail(g->job, FI_ERROR_MODEL, "cannot gather from an empty axis");
    draft.as.axis = axis;
    return fi__finish(g, &draft);
}

fi__value fi__update_slice(fi__graph *g, fi__value target, fi__value update, fi__value starts,
                           fi__update_rule rule) {
    fi__check_same_type(g, target, update);
    if (fi__is_empty(update)) return target;
    fi__value inputs[] = {target, update, starts};
    fi__node draft =
        fi__draft(FI__UPDATE_SLICE, target->type, &target->shape, inputs, FI__UPDATE_INPUTS);
    draft.as.update = rule;
    return fi__finish(g, &draft);
}

fi__value fi__scatter(fi__graph *g, fi__op op, fi__value x, fi__value indices, fi__value updates) {
    fi__check_same_type(g, x, updates);
    if (x->type == FI_BOOL) op = op == FI__ADD ? FI__MAX : op == FI__MUL ? FI__MIN : op;
    if (op != FI__REPLACE) fi__check_op_takes(g, op, x->type);
    if (fi__is_empty(updates)) return x;
    fi__value inputs[] = {x, indices, updates};
    fi__node draft = fi__draft(FI__SCATTER, x->type, &x->shape, inputs, 3);
    draft.as.op = op;
    return fi__finish(g, &draft);
}

fi__value fi__order(fi__graph *g, fi__value x, fi__size count, bool descends) {
    fi__check_op_takes(g, FI__LESS, x->type);
    fi__shape shape = {2, {fi__dim(x, 0), fi__bounded(count)}};
    fi__node draft = fi__draft(FI__ORDER, FI_I64, &shape, &x, 1);
    draft.as.descends = descends;
    return fi__finish(g, &draft);
}

fi__value fi__suppress(fi__graph *g, const fi__value *inputs, fi__size most) {
    fi__shape shape = {2, {fi__dim(inputs[FI__CANDIDATES], 0), fi__bounded(most)}};
    fi__node draft = fi__draft(FI__SUPPRESS, FI_I64, &shape, inputs, FI__SUPPRESS_INPUTS);
    return fi__finish(g, &draft);
}

/* ---- Reductions and matrix work ---- */

fi__value fi__scan(fi__graph *g, fi__op op, fi__value x, int axis) {
    fi__check_op_takes(g, op, x->type);
    if (fi__is_unit(x, axis)) return x;
    fi__node draft = fi__draft(FI__SCAN, x->type, &x->shape, &x, 1);
    draft.as.scan.op = op;
    draft.as.scan.axis = axis;
    return fi__finish(g, &draft);
}

fi__number fi__reduce_identity(fi__op op, fi_type type) {
    fi__number number;
    if (fi__is_float(type)) {
        number.real = op == FI__MAX   ? -INFINITY
                      : op == FI__MIN ? INFINITY
                                      : (double)(op == FI__MUL);
        return number;
    }
    bool is_signed = fi__is_signed_integer(type);
    int value_bits = type == FI_BOOL ? 1 : 8 * (int)fi_type_size(type) - is_signed;
    int64_t largest = (int64_t)(UINT64_MAX >> (64 - value_bits));
    number.integer = op == FI__MIN                ? largest
                     : op == FI__MAX && is_signed ? ~largest
                                                  : op == FI__MUL;
    return number;
}

fi__value fi__reduce(fi__graph *g, fi__op op, fi__value x, unsigned axes) {
    if (!fi__op_takes(op, x->type)) fi__fail(g->job, FI_ERROR_MODEL, "cannot add or multiply bool");
    fi__node draft = fi__draft(FI__REDUCE, x->type, &x->shape, &x, 1);
    draft.as.reduce.op = op;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        if (!(axes >> axis & 1) || fi__is_unit(x, axis)) continue;
        draft.as.reduce.axes |= 1u << axis;
        draft.shape.dims[axis] = fi__fixed(1);
    }
    if (!draft.as.reduce.axes) return x;
    if (fi__is_empty(x))
        return fi__filled(g, x->type, &draft.shape, fi__reduce_identity(op, x->type));
    return fi__finish(g, &draft);
}

static fi__value fi__finish_product(fi__graph *g, const fi__node *draft) {
    fi__value a = draft->inputs[0], b = draft->inputs[1];
    fi__check_same_type(g, a, b);
    if (a->type == FI_BOOL || fi__is_code(a->type))
        fi__fail(g->job, FI_ERROR_MODEL, "cannot multiply %s", fi_type_name(a->type));
    if (!fi__is_empty(a) && !fi__is_empty(b)) return fi__finish(g, draft);
    return fi__filled(g, a->type, &draft->shape, fi__reduce_identity(FI__ADD, a->type));
}

fi__value fi__matmul(fi__graph *g, fi__value a, fi__value b) {
    if (!fi__guard_equal(fi__dim(a, 0), fi__dim(b, 0)) ||
        !fi__guard_equal(fi__dim(a, 2), fi__dim(b, 1)))
        fi__fail(g->job, FI_ERROR_MODEL, "cannot multiply %s by %s", FI__SHAPE_OF(g, a),
                 FI__SHAPE_OF(g, b));
    /* With nothing to sum, rounding the operands for the tensor cores would be pure loss. */
    if (fi__is_unit(a, 2)) return fi__mul(g, a, b);
    fi__size dims[] = {fi__dim(a, 0), fi__dim(a, 1), fi__dim(b, 2)};
    fi__shape shape = fi__make_shape(g->job, 3, dims);
    fi__value inputs[] = {a, b};
    fi__node draft = fi__draft(FI__MATMUL, a->type, &shape, inputs, 2);
    return fi__finish_product(g, &draft);
}

static bool fi__filter_fits(fi__value filter, fi__value x, const fi__conv_rule *rule) {
    if (fi__rank(filter) != fi__rank(x) || rule->groups < 1) return false;
    fi__size channels =
        rule->transposed ? fi__dim(filter, 0) : fi__size_times(fi__dim(filter, 1), rule->groups);
    return fi__guard_multiple(fi__dim(filter, 0), fi__fixed(rule->groups)) &&
           fi__guard_equal(fi__dim(x, 1), channels);
}

fi__value fi__conv(fi__graph *g, fi__value x, fi__value filter, const fi__conv_rule *rule,
                   const fi__size *extents) {
    int64_t groups = rule->groups;
    if (!fi__filter_fits(filter, x, rule))
        fi__fail(g->job, FI_ERROR_MODEL, "a filter of %s in %lld group(s) does not fit input of %s",
                 FI__SHAPE_OF(g, filter), (long long)groups, FI__SHAPE_OF(g, x));
    fi__size leading[] = {fi__dim(x, 0), rule->transposed
                                             ? fi__size_times(fi__dim(filter, 1), groups)
                                             : fi__dim(filter, 0)};
    fi__shape shape = fi__make_shape(g->job, 2, leading);
    for (int i = 0; i < fi__rank(x) - 2; i++) fi__append_dim(g->job, &shape, extents[i]);
    fi__value inputs[] = {x, filter};
    fi__node draft = fi__draft(FI__CONV, x->type, &shape, inputs, 2);
    draft.as.conv = *rule;
    return fi__finish_product(g, &draft);
}

fi__value fi__masked_conv(fi__graph *g, fi__value conv, fi__value mask) {
    if (!mask) return conv;
    fi__value inputs[] = {conv->inputs[0], conv->inputs[1], mask};
    fi__node draft = fi__draft(FI__CONV, conv->type, &conv->shape, inputs, 3);
    draft.as.conv = conv->as.conv;
    return fi__finish(g, &draft);
}

fi__value fi__attention(fi__graph *g, const fi__value *inputs, const fi__attention_rule *rule,
                        fi_type type, const fi__shape *shape) {
    fi__check_same_type(g, inputs[FI__QUERIES], inputs[FI__KEYS]);
    fi__check_same_type(g, inputs[FI__QUERIES], inputs[FI__VALUES]);
    int count = FI__VALUES + 1;
    while (count < FI__MOST_ATTENTION_INPUTS && inputs[count]) count++;
    fi__node draft = fi__draft(FI__ATTENTION, type, shape, inputs, count);
    draft.as.attention = *rule;
    return fi__finish(g, &draft);
}

fi__value fi__windows(fi__graph *g, fi__value x, const fi__conv_rule *rule, const fi__size *extents,
                      const fi__size *taps, fi__value fill) {
    int spatial = fi__rank(x) - 2;
    fi__size before[FI_MAX_RANK] = FI__ZERO, after[FI_MAX_RANK] = FI__ZERO;
    fi__shape shape = fi__make_shape(g->job, 2, x->shape.dims);
    fi__view_rule view = fi__identity_view(fi__rank(x));
    for (int i = 0; i < spatial; i++) {
        fi__size last_start = fi__size_times(fi__size_plus(extents[i], -1), rule->stride[i]);
        fi__size last_tap = fi__size_times(fi__size_plus(taps[i], -1), rule->dilation[i]);
        fi__size reach = fi__size_plus(fi__size_add(last_start, last_tap), 1);
        fi__size covered = fi__size_add(rule->pad[i], fi__dim(x, 2 + i));
        before[2 + i] = rule->pad[i];
        after[2 + i] = fi__positive_part(fi__size_sub(reach, covered));
        view.step[2 + i] = rule->stride[i];
        view.step[2 + spatial + i] = rule->dilation[i];
        view.source[2 + spatial + i] = 2 + i;
        fi__append_dim(g->job, &shape, extents[i]);
    }
    for (int i = 0; i < spatial; i++) fi__append_dim(g->job, &shape, taps[i]);
    return fi__view(g, fi__pad(g, x, before, after, fill), &shape, &view);
}
