/* Sequences and optionals. They exist only in the importer: a plan sees nothing but tensors. */
#include "import/importer.h"

/* ---- Stacks ---- */

static fi__stack fi__lone_element(fi__value x) {
    fi__stack stack = {x, 1, 0, 0, x->type, x->shape};
    return stack;
}

fi__stack fi__slices_of(fi__value x, int axis) {
    fi__stack stack = {x, fi__dim(x, axis), axis, 0, x->type, FI__ZERO};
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

static fi__stack fi__part_of_stack(fi__graph *g, fi__stack stack, int64_t first, int64_t count) {
    if (count == stack.count) return stack;
    int64_t size = fi__dim(stack.value, stack.axis) / stack.count;
    stack.value = fi__slice(g, stack.value, stack.axis, first * size, count * size, 1);
    stack.count = count;
    return stack;
}

fi__value fi__pick_element(fi__graph *g, const fi__stack *stack, fi__value position) {
    fi__number known;
    if (fi__is_uniform(position, &known))
        return fi__reshape(g, fi__part_of_stack(g, *stack, known.integer, 1).value, &stack->shape);
    fi__value element = fi__slices_at(g, fi__stacked(g, stack), position, stack->axis);
    return fi__reshape(g, element, &stack->shape);
}

static fi__value fi__join_stack(fi__graph *g, const fi__stack *stack, int axis, bool is_new_axis) {
    fi__shape shape = stack->shape;
    if (is_new_axis) shape = fi__with_axis(g->job, &shape, axis, stack->count);
    else shape.dims[axis] *= stack->count;
    if (stack->count == 1) return fi__reshape(g, stack->value, &shape);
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
    return x->as.view.step[0] == 1 || fi__count(x) == 1 ? x : NULL;
}

/* `a` and `b` joined on their first axis, if that takes no copy; else NULL. */
static fi__value fi__adjoined(fi__graph *g, fi__value a, fi__value b) {
    fi__shape shape = a->shape;
    shape.dims[0] = fi__dim(b, 0);
    if (!fi__same_shape(&shape, &b->shape)) return NULL;
    if (!fi__dim(b, 0)) return a;
    fi__value left = fi__underlying_slice(a), right = fi__underlying_slice(b);
    if (!left || !right || left->inputs[0] != right->inputs[0]) return NULL;
    int64_t start = left->as.view.start[0];
    if (right->as.view.start[0] != start + fi__count(a)) return NULL;
    shape.dims[0] += fi__dim(a, 0);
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
    if (sequence.count < sequence.capacity && sequence.items[sequence.count].count)
        sequence.capacity = sequence.count;
    FI__PUSH(job, sequence, stack);
    if (sequence.count < sequence.capacity) sequence.items[sequence.count].count = 0;
    return sequence;
}

fi__sequence fi__appended(fi__job *job, fi__sequence sequence, fi__value x) {
    sequence.has_grown = true;
    return fi__extended(job, sequence, fi__lone_element(x));
}

int64_t fi__sequence_length(fi__sequence sequence) {
    int64_t length = 0;
    FI__EACH (fi__stack, stack, sequence) length += stack->count;
    return length;
}

/* `to`, followed by the elements of `from` from `begin` up to `end`. */
static fi__sequence fi__with_elements(fi__graph *g, fi__sequence to, fi__sequence from,
                                      int64_t begin, int64_t end) {
    FI__EACH (fi__stack, stack, from) {
        int64_t first = FI__MAX(begin, 0), count = FI__MIN(end, stack->count) - first;
        if (count > 0) to = fi__extended(g->job, to, fi__part_of_stack(g, *stack, first, count));
        begin -= stack->count;
        end -= stack->count;
    }
    return to;
}

static fi__value fi__position_value(const fi__onnx_call *call, int name) {
    fi__value x = fi__look_up_as(call->importer, name, FI__TENSOR).value;
    FI__REQUIRE(call, fi__count(x) == 1 && (x->type == FI_I32 || x->type == FI_I64),
                "its position is %s %s, not one int32 or int64",
                fi__shape_text(call->job, &x->shape), fi_type_name(x->type));
    return x;
}

/* Of a name that has been learnt. Negative ones count from the end, and `last` is the highest. */
static int64_t fi__known_position(const fi__onnx_call *call, int name, int64_t length,
                                  int64_t last) {
    fi__value x = fi__position_value(call, name);
    int64_t position = fi__read_number(x->type, x->data, 0).integer;
    FI__REQUIRE(call, position >= -length && position <= last,
                "position %lld is out of range for a sequence of %lld", (long long)position,
                (long long)length);
    return position < 0 ? position + length : position;
}

fi__value fi__sequence_element(const fi__onnx_call *call, int name, int position) {
    fi__importer *im = call->importer;
    fi__sequence sequence = fi__look_up_as(im, name, FI__SEQUENCE).sequence, none = FI__ZERO;
    fi__value given = fi__position_value(call, position);
    if (!fi__learn(im, name)) return NULL;
    if (sequence.count == 1 && !given->is_constant)
        return fi__pick_element(im->g, sequence.items, given);
    if (!fi__learn(im, position)) return NULL;
    int64_t length = fi__sequence_length(sequence);
    int64_t at = fi__known_position(call, position, length, length - 1);
    const fi__stack *element = fi__with_elements(im->g, none, sequence, at, at + 1).items;
    return fi__reshape(im->g, element->value, &element->shape);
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

static fi__value fi__give_sequence(fi__graph *g, const fi__onnx_call *call, fi__sequence sequence) {
    return fi__give(call, fi__of_sequence(sequence, g->shape_dependent));
}

static fi__value fi__import_sequence_construct(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence sequence = FI__ZERO;
    for (int i = 0; i < call->input_count; i++)
        sequence = fi__extended(g->job, sequence, fi__lone_element(call->in[i]));
    return fi__give_sequence(g, call, sequence);
}

static fi__value fi__import_sequence_length(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence sequence = fi__given_sequence(call);
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    g->shape_dependent = call->shapes_vary;
    return fi__scalar(g, FI_I64, (double)fi__sequence_length(sequence));
}

static fi__value fi__import_sequence_at(fi__graph *g, const fi__onnx_call *call) {
    (void)g;
    return fi__sequence_element(call, fi__operand(call, 0), fi__operand(call, 1));
}

static fi__value fi__import_sequence_insert(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence old = fi__given_sequence(call), sequence = FI__ZERO;
    fi__value x = fi__look_up_as(call->importer, fi__operand(call, 1), FI__TENSOR).value;
    if (!call->in[2]) return fi__give_sequence(g, call, fi__appended(g->job, old, x));
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    int64_t length = fi__sequence_length(old);
    int64_t at = fi__known_position(call, fi__operand(call, 2), length, length);
    sequence = fi__appended(g->job, fi__with_elements(g, sequence, old, 0, at), x);
    return fi__give_sequence(g, call, fi__with_elements(g, sequence, old, at, length));
}

static fi__value fi__import_sequence_erase(fi__graph *g, const fi__onnx_call *call) {
    fi__sequence old = fi__given_sequence(call), sequence = FI__ZERO;
    if (!fi__learn(call->importer, fi__operand(call, 0))) return NULL;
    int64_t length = fi__sequence_length(old), at = length - 1;
    FI__REQUIRE(call, length, "its sequence is empty");
    if (call->in[1]) at = fi__known_position(call, fi__operand(call, 1), length, length - 1);
    sequence = fi__with_elements(g, sequence, old, 0, at);
    return fi__give_sequence(g, call, fi__with_elements(g, sequence, old, at + 1, length));
}

/* `count` parts of `size` each, from `start` on. */
static fi__stack fi__equal_parts(fi__graph *g, fi__value x, int axis, int64_t start, int64_t count,
                                 int64_t size) {
    fi__stack stack = {
        fi__slice(g, x, axis, start, count * size, 1), count, axis, 0, x->type, x->shape};
    stack.shape.dims[axis] = size;
    return stack;
}

static fi__sequence fi__split_evenly(fi__graph *g, const fi__onnx_call *call, int axis,
                                     int64_t size) {
    fi__sequence parts = FI__ZERO;
    fi__value x = call->in[0];
    FI__REQUIRE(call, size > 0, "its parts have a size of %lld", (long long)size);
    int64_t count = fi__dim(x, axis) / size, rest = fi__dim(x, axis) % size;
    if (count) parts = fi__extended(g->job, parts, fi__equal_parts(g, x, axis, 0, count, size));
    if (rest)
        parts = fi__extended(g->job, parts, fi__equal_parts(g, x, axis, count * size, 1, rest));
    return parts;
}

static fi__sequence fi__split_as_listed(fi__graph *g, const fi__onnx_call *call, int axis,
                                        fi__integers sizes) {
    fi__sequence parts = FI__ZERO;
    int64_t total = fi__dim(call->in[0], axis), start = 0;
    for (int i = 0, count; i < sizes.count; i += count) {
        int64_t size = sizes.items[i];
        for (count = 1; i + count < sizes.count && sizes.items[i + count] == size;) count++;
        FI__REQUIRE(call, size >= 0 && size <= (total - start) / count,
                    "the parts do not add up to %lld", (long long)total);
        parts =
            fi__extended(g->job, parts, fi__equal_parts(g, call->in[0], axis, start, count, size));
        start += count * size;
    }
    FI__REQUIRE(call, start == total, "the parts do not add up to %lld", (long long)total);
    return parts;
}

static fi__value fi__import_split_to_sequence(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], split = call->in[1];
    int axis = fi__axis_attribute(call, 0, fi__rank(x));
    fi__integers sizes = fi__known_integers(call, 1, "split");
    if (split && fi__rank(split))
        return fi__give_sequence(g, call, fi__split_as_listed(g, call, axis, sizes));
    int64_t size = split ? sizes.items[0] : 1;
    fi__sequence parts = fi__split_evenly(g, call, axis, size);
    /* ONNX ignores keepdims if a size is given, but PyTorch gives 1 and ONNX Runtime heeds it. */
    if (size == 1 && parts.count && !fi__int_attribute(call, "keepdims", 1))
        *parts.items = fi__slices_of(x, axis);
    return fi__give_sequence(g, call, parts);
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
    fi__binding nothing = fi__of_tensor(NULL, false);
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
