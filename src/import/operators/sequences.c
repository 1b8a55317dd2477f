/* Sequences and optionals. They exist only in the importer: a plan sees nothing but tensors. */
#include "import/importer.h"

/* ---- Stacks ---- */

static fi__stack fi__lone_element(fi__value x) {
    fi__stack stack = {x, fi__fixed(1), 0, 0, x->type, x->shape, false};
    return stack;
}

fi__stack fi__slices_of(fi__value x, int axis) {
    fi__stack stack = {x, fi__dim(x, axis), axis, 0, x->type, FI__ZERO, false};
    for (int i = 0; i < fi__rank(x); i++)
        if (i != axis) stack.shape.dims[stack.shape.rank++] = fi__dim(x, i);
    return stack;
}

fi__shape fi__stacked_shape(fi__job *job, const fi__stack *stack) {
    return fi__with_axis(job, &stack->shape, stack->axis, stack->count);
}

/* Its elements, numbered along the new axis stack->axis. */
static fi__value fi__stacked(fi__graph *g, const fi__stack *stack) {
    fi__shape shape = fi__stacked_shape(g->job, stack);
    return fi__reshape(g, stack->value, &shape);
}

/* `count` is at least 1. */
static fi__stack fi__part_of_stack(fi__graph *g, fi__stack stack, fi__size first, fi__size count) {
    if (fi__surely_at_most(stack.count, count) || fi__surely_is(stack.count, 1)) return stack;
    bool has_axis = fi__rank(stack.value) == stack.shape.rank;
    fi__size size = has_axis ? stack.shape.dims[stack.axis] : fi__fixed(1);
    stack.value = fi__slice(g, stack.value, stack.axis, fi__size_mul(first, size),
                            fi__size_mul(count, size), 1);
    stack.count = count;
    return stack;
}

static fi__value fi__element_of_stack(fi__graph *g, const fi__stack *stack, fi__size position) {
    return fi__reshape(g, fi__part_of_stack(g, *stack, position, fi__fixed(1)).value,
                       &stack->shape);
}

fi__value fi__pick_element(fi__graph *g, const fi__stack *stack, fi__value position) {
    fi__number known;
    if (fi__is_uniform(position, &known))
        return fi__element_of_stack(g, stack, fi__fixed(known.integer));
    fi__value element = fi__slices_at(g, fi__stacked(g, stack), position, stack->axis);
    return fi__reshape(g, element, &stack->shape);
}

static fi__value fi__join_stack(fi__graph *g, const fi__stack *stack, int axis, bool is_new_axis) {
    fi__shape shape = stack->shape;
    if (is_new_axis) shape = fi__with_axis(g->job, &shape, axis, stack->count);
    else shape.dims[axis] = fi__size_mul(shape.dims[axis], stack->count);
    if (fi__surely_is(stack->count, 1)) return fi__reshape(g, stack->value, &shape);
    int order[FI_MAX_RANK];
    fi__value all = fi__stacked(g, stack);
    for (int i = 0; i < fi__rank(all); i++) {
        int own = i - (i > axis);
        order[i] = i == axis ? stack->axis : own + (own >= stack->axis);
    }
    return fi__reshape(g, fi__transpose(g, all, order), &shape);
}

/* The slice of a vector that holds the elements of `x` in order, or NULL. */
static fi__value fi__underlying_slice(fi__value x) {
    if (x->primitive == FI__RESHAPE) x = x->inputs[0];
    if (x->primitive != FI__VIEW || fi__rank(x) != 1 || fi__rank(x->inputs[0]) != 1) return NULL;
    return x->as.view.step[0] == 1 || fi__is_single(x) ? x : NULL;
}

/* `a` and `b` joined on their first axis, if that takes no copy; else NULL. */
static fi__value fi__adjoined(fi__graph *g, fi__value a, fi__value b) {
    fi__shape shape = a->shape;
    shape.dims[0] = fi__dim(b, 0);
    if (!fi__surely_same_shape(&shape, &b->shape)) return NULL;
    if (fi__surely_is(fi__dim(b, 0), 0)) return a;
    fi__value left = fi__underlying_slice(a), right = fi__underlying_slice(b);
    if (!left || !right || left->inputs[0] != right->inputs[0]) return NULL;
    fi__size start = left->as.view.start[0];
    if (!fi__surely_equal(right->as.view.start[0], fi__size_add(start, fi__count(a)))) return NULL;
    shape.dims[0] = fi__size_add(shape.dims[0], fi__dim(a, 0));
    return fi__reshape(g, fi__slice(g, left->inputs[0], 0, start, fi__elements(&shape), 1), &shape);
}

fi__value fi__join_pieces(fi__graph *g, const fi__value *pieces, int count, int axis) {
    fi__values apart = FI__ZERO;
    for (int i = 0; i < count; i++) {
        fi__value both =
            i && !axis ? fi__adjoined(g, apart.items[apart.count - 1], pieces[i]) : NULL;
        if (both) apart.items[apart.count - 1] = both;
        else FI__PUSH(g->job, apart, pieces[i]);
    }
    return fi__concat(g, apart.items, apart.count, axis);
}

fi__value fi__join_elements(fi__graph *g, const fi__stack *stacks, int count, int axis,
                            bool is_new_axis) {
    fi__value *pieces = FI__NEW(g->job, fi__value, count);
    for (int i = 0; i < count; i++) {
        if (stacks[i].shape.rank != stacks->shape.rank)
            fi__fail(g->job, FI_ERROR_MODEL, "cannot join %s and %s",
                     fi__shape_text(g->job, &stacks->shape),
                     fi__shape_text(g->job, &stacks[i].shape));
        pieces[i] = fi__join_stack(g, &stacks[i], axis, is_new_axis);
    }
    return fi__join_pieces(g, pieces, count, axis);
}

/* ---- Sequences ---- */

/* In place if no other sequence has taken the room, so that a loop of appends takes linear time. */
fi__sequence fi__extended(fi__job *job, fi__sequence sequence, fi__stack stack) {
    if (sequence.count && sequence.items->type != stack.type)
        fi__fail(job, FI_ERROR_MODEL, "a sequence of %s cannot hold %s",
                 fi_type_name(sequence.items->type), fi_type_name(stack.type));
    if (sequence.count < sequence.capacity && sequence.items[sequence.count].type)
        sequence.capacity = sequence.count;
    FI__PUSH(job, sequence, stack);
    if (sequence.count < sequence.capacity) sequence.items[sequence.count].type = FI_NO_TYPE;
    return sequence;
}

fi__sequence fi__appended(fi__job *job, fi__sequence sequence, fi__value x) {
    sequence.has_grown = true;
    return fi__extended(job, sequence, fi__lone_element(x));
}

fi__size fi__sequence_length(fi__sequence sequence) {
    fi__size length = fi__fixed(0);
    FI__EACH (fi__stack, stack, sequence) length = fi__size_add(length, stack->count);
    return length;
}

/* `to`, followed by the elements of `from` from `begin` up to `end`. */
static fi__sequence fi__with_elements(fi__graph *g, fi__sequence to, fi__sequence from,
                                      fi__size begin, fi__size end) {
    FI__EACH (fi__stack, stack, from) {
        fi__size first = fi__size_max(begin, fi__fixed(0));
        fi__size count = fi__size_sub(fi__size_min(end, stack->count), first);
        if (fi__guard_above(count, 0))
            to = fi__extended(g->job, to, fi__part_of_stack(g, *stack, first, count));
        begin = fi__size_sub(begin, stack->count);
        end = fi__size_sub(end, stack->count);
    }
    return to;
}

static fi__value fi__position_value(const fi__onnx_call *call, int name) {
    fi__value x = fi__look_up_as(call->importer, name, FI__TENSOR).value;
    FI__REQUIRE(call, fi__is_single(x) && (x->type == FI_I32 || x->type == FI_I64),
                "its position is %s %s, not one int32 or int64",
                fi__shape_text(call->job, &x->shape), fi_type_name(x->type));
    return x;
}

/* Of a name that has been learnt. Negative ones count from the end, and the end itself is in range
   only for an insertion. */
static fi__size fi__known_position(const fi__onnx_call *call, int name, fi__size length,
                                   bool inserts) {
    fi__position_value(call, name);
    fi__size position = fi__learnt_size(call->importer, name);
    FI__REQUIRE(call,
                fi__guard_at_most(fi__size_times(length, -1), position) &&
                    fi__guard_less(position, fi__size_plus(length, inserts)),
                "position %lld is out of range for a sequence of %lld", (long long)position.value,
                (long long)length.value);
    return fi__guard_below(position, 0) ? fi__size_add(position, length) : position;
}

fi__value fi__sequence_element(const fi__onnx_call *call, int name, int position) {
    fi__importer *im = call->importer;
    fi__sequence sequence = fi__look_up_as(im, name, FI__SEQUENCE).sequence;
    fi__value given = fi__position_value(call, position);
    if (!fi__learn(im, name)) return NULL;
    if (sequence.count == 1 && !given->is_constant)
        return fi__pick_element(im->g, sequence.items, given);
    if (!fi__learn(im, position)) return NULL;
    fi__size at = fi__known_position(call, position, fi__sequence_length(sequence), false);
    const fi__stack *stack = sequence.items;
    while (!fi__guard_less(at, stack->count)) at = fi__size_sub(at, stack++->count);
    return fi__element_of_stack(im->g, stack, at);
}

/* ---- The operators ---- */

static int fi__operand(const fi__onnx_call *call, int input) {
    return input < call->input_count ? fi__current_step(call)->inputs[input] : FI__OMITTED;
}

static fi__sequence fi__given_sequence(const fi__onnx_call *call) {
    return fi__look_up_as(call->importer, fi__operand(call, 0), FI__SEQUENCE).sequence;
}

static fi__value fi__give(const fi__onnx_call *call, fi__binding binding) {
    fi__define(call->importer, fi__current_step(call)->outputs[0], binding);
    return NULL;
}

static fi__value fi__give_sequence(const fi__onnx_call *call, fi__sequence sequence) {
    return fi__give(call, fi__of_sequence(sequence));
}

static fi__value fi__import_sequence_construct(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence sequence = FI__ZERO;
    for (int i = 0; i < call->input_count; i++)
        sequence = fi__extended(g->job, sequence, fi__lone_element(call->in[i]));
    return fi__give_sequence(call, sequence);
}

static fi__value fi__import_sequence_length(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence sequence = fi__given_sequence(call);
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    return fi__size_value(g, FI_I64, fi__sequence_length(sequence));
}

static fi__value fi__import_sequence_at(fi__graph *g, const fi__onnx_call *call) {
    (void)g;
    return fi__sequence_element(call, fi__operand(call, 0), fi__operand(call, 1));
}

static fi__value fi__import_sequence_insert(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence old = fi__given_sequence(call), sequence = FI__ZERO;
    fi__value x = fi__look_up_as(call->importer, fi__operand(call, 1), FI__TENSOR).value;
    if (!call->in[2]) return fi__give_sequence(call, fi__appended(g->job, old, x));
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    fi__size length = fi__sequence_length(old);
    fi__size at = fi__known_position(call, fi__operand(call, 2), length, true);
    sequence = fi__appended(g->job, fi__with_elements(g, sequence, old, fi__fixed(0), at), x);
    return fi__give_sequence(call, fi__with_elements(g, sequence, old, at, length));
}

static fi__value fi__import_sequence_erase(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence old = fi__given_sequence(call), sequence = FI__ZERO;
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    fi__size length = fi__sequence_length(old), at = fi__size_plus(length, -1);
    FI__REQUIRE(call, old.count, "its sequence is empty");
    if (call->in[1]) at = fi__known_position(call, fi__operand(call, 1), length, false);
    sequence = fi__with_elements(g, sequence, old, fi__fixed(0), at);
    return fi__give_sequence(call,
                             fi__with_elements(g, sequence, old, fi__size_plus(at, 1), length));
}

/* `count` parts of `size` each, from `start` on. */
static fi__stack fi__equal_parts(fi__graph *g, fi__value x, int axis, fi__size start,
                                 fi__size count, fi__size size) {
    fi__value parts = fi__slice(g, x, axis, start, fi__size_mul(count, size), 1);
    fi__stack stack = {parts, count, axis, 0, x->type, x->shape, false};
    stack.shape.dims[axis] = size;
    return stack;
}

static fi__sequence fi__split_evenly(fi__graph *g, const fi__onnx_call *call, int axis,
                                     fi__size size) {
    fi__sequence parts = FI__ZERO;
    fi__value x = call->in[0];
    FI__REQUIRE(call, fi__guard_above(size, 0), "its parts have a size of %lld",
                (long long)size.value);
    fi__size count = fi__size_div(fi__dim(x, axis), size), whole = fi__size_mul(count, size);
    fi__size rest = fi__size_mod(fi__dim(x, axis), size);
    if (fi__guard_above(count, 0))
        parts = fi__extended(g->job, parts, fi__equal_parts(g, x, axis, fi__fixed(0), count, size));
    if (fi__guard_above(rest, 0))
        parts = fi__extended(g->job, parts, fi__equal_parts(g, x, axis, whole, fi__fixed(1), rest));
    return parts;
}

static fi__sequence fi__split_as_listed(fi__graph *g, const fi__onnx_call *call, int axis,
                                        fi__sizes sizes) {
    fi__sequence parts = FI__ZERO;
    fi__size total = fi__dim(call->in[0], axis), start = fi__fixed(0);
    for (int i = 0, count; i < sizes.count; i += count) {
        fi__size size = sizes.items[i];
        for (count = 1; i + count < sizes.count && fi__surely_equal(sizes.items[i + count], size);)
            count++;
        fi__size room = fi__size_over(fi__size_sub(total, start), count);
        FI__REQUIRE(call, !fi__guard_below(size, 0) && fi__guard_at_most(size, room),
                    "the parts do not add up to %lld", (long long)total.value);
        parts = fi__extended(g->job, parts,
                             fi__equal_parts(g, call->in[0], axis, start, fi__fixed(count), size));
        start = fi__size_add(start, fi__size_times(size, count));
    }
    FI__REQUIRE(call, fi__guard_equal(start, total), "the parts do not add up to %lld",
                (long long)total.value);
    return parts;
}

static fi__value fi__import_split_to_sequence(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], split = call->in[1];
    int axis = fi__axis_attribute(call, 0, fi__rank(x));
    fi__sizes sizes = fi__known_sizes(call, 1, "split");
    if (split && fi__rank(split))
        return fi__give_sequence(call, fi__split_as_listed(g, call, axis, sizes));
    fi__size size = split ? sizes.items[0] : fi__fixed(1);
    fi__sequence parts = fi__split_evenly(g, call, axis, size);
    /* ONNX ignores keepdims if a size is given, but PyTorch gives 1 and ONNX Runtime heeds it. */
    if (parts.count && !fi__int_attribute(call, "keepdims", 1) && fi__guard_is(size, 1))
        *parts.items = fi__slices_of(x, axis);
    return fi__give_sequence(call, parts);
}

static fi__value fi__import_concat_from_sequence(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence sequence = fi__given_sequence(call);
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    FI__REQUIRE(call, sequence.count, "its sequence is empty");
    bool is_new_axis = fi__int_attribute(call, "new_axis", 0);
    int axis = fi__axis_attribute(call, 0, sequence.items->shape.rank + is_new_axis);
    return fi__join_elements(g, sequence.items, sequence.count, axis, is_new_axis);
}

/* Both Optional, which may have no input, and Identity. */
static fi__value fi__import_any_value(fi__graph *g, const fi__onnx_call *call) {
    fi__binding nothing = fi__of_tensor(NULL);
    int name = fi__operand(call, 0);
    (void)g;
    nothing.kind = FI__EMPTY_OPTIONAL;
    return fi__give(call, name == FI__OMITTED ? nothing : fi__look_up(call->importer, name));
}

static bool fi__has_element(const fi__onnx_call *call) {
    int name = fi__operand(call, 0);
    return name != FI__OMITTED && fi__look_up(call->importer, name).kind != FI__EMPTY_OPTIONAL;
}

static fi__value fi__import_optional_has_element(fi__graph *g, const fi__onnx_call *call) {
    return fi__scalar(g, FI_BOOL, fi__has_element(call));
}

static fi__value fi__import_optional_get_element(fi__graph *g, const fi__onnx_call *call) {
    FI__REQUIRE(call, fi__has_element(call), "its optional is empty");
    return fi__import_any_value(g, call);
}

static const fi__operator fi__sequence_rows[] = {
    {"SequenceEmpty", fi__import_sequence_construct, 0, 11, 0, 0, 1, 0, "dtype:type"},
    {"SequenceConstruct", fi__import_sequence_construct, 0, 11, 1, FI__VARIADIC, 1, 0, ""},
    {"SequenceLength", fi__import_sequence_length, FI__TAKES_ANY_VALUE, 11, 1, 1, 1, 0, ""},
    {"SequenceAt", fi__import_sequence_at, FI__TAKES_ANY_VALUE, 11, 2, 2, 1, 0, ""},
    {"SequenceInsert", fi__import_sequence_insert, FI__TAKES_ANY_VALUE, 11, 2, 3, 1, FI__KNOWN(2),
     ""},
    {"SequenceErase", fi__import_sequence_erase, FI__TAKES_ANY_VALUE, 11, 1, 2, 1, FI__KNOWN(1),
     ""},
    {"SplitToSequence", fi__import_split_to_sequence, 0, 11, 1, 2, 1, FI__KNOWN(1),
     "axis:int keepdims:int"},
    {"ConcatFromSequence", fi__import_concat_from_sequence, FI__TAKES_ANY_VALUE, 11, 1, 1, 1, 0,
     "!axis:int new_axis=0|1"},
    {"Identity", fi__import_any_value, FI__TAKES_ANY_VALUE, 13, 1, 1, 1, 0, ""},
    {"Optional", fi__import_any_value, FI__TAKES_ANY_VALUE, 15, 0, 1, 1, 0, "type:type_proto"},
    {"OptionalHasElement", fi__import_optional_has_element, FI__TAKES_ANY_VALUE, 15, 0, 1, 1, 0,
     ""},
    {"OptionalGetElement", fi__import_optional_get_element, FI__TAKES_ANY_VALUE, 15, 1, 1, 1, 0,
     ""},
};
FI__DEFINE_FAMILY(fi__sequence_operators, fi__sequence_rows)
