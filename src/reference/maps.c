/* The primitives that give each element by itself: maps and indexing. */
#include "reference/node.h"

#include "base/snapshot.h"

/* Writes all of `x` into the larger `node`, with its first element at coordinates `corner`. */
static void fi__paste(fi__value node, void *out, fi__value x, const void *in,
                      const int64_t *corner) {
    int64_t first = fi__element_index(node, corner), count = fi__actual_count(x);
    size_t width = fi_type_size(x->type);
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &x->shape))
        fi__copy_element(width, out, first + fi__element_index(node, p.at), in, p.index);
}

void fi__reference_source(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job, (void)node, (void)in, (void)out;
}

void fi__reference_copy(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job;
    memcpy(out, in[0], fi__actual_bytes(node));
}

void fi__reference_formula(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job, (void)in;
    fi__write_number(node->type, out, 0, fi__integer(node->as.formula.value));
}

void fi__reference_iota(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job, (void)in;
    for (int64_t i = 0; i < fi__actual_dim(node, 0); i++)
        fi__write_number(node->type, out, i,
                         fi__convert_number(fi__integer(i), FI_I64, node->type));
}

static fi__number fi__apply_map(fi__value node, fi_type type, const fi__number *operands) {
    if (node->as.op == FI__CAST) return fi__convert_number(operands[0], type, node->type);
    return fi__is_map_with(node, FI__RETYPES) ? fi__apply_linear_map(node, operands)
                                              : fi__apply_op(node->as.op, type, operands);
}

static void fi__apply_to_each(fi__value node, const void *const *in, void *out) {
    fi_type type = node->inputs[node->input_count - 1]->type;
    int64_t count = fi__actual_count(node);
    fi__number operands[3] = {{0}, {0}, {0}};
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &node->shape)) {
        for (int i = 0; i < node->input_count; i++) {
            fi__value x = node->inputs[i];
            operands[i] = fi__read_number(x->type, in[i], fi__element_index(x, p.at));
        }
        fi__write_number(node->type, out, p.index, fi__apply_map(node, type, operands));
    }
}

void fi__reference_map(fi__job *job, fi__value node, const void *const *in, void *out) {
    if (node->as.op == FI__BITCAST) fi__reference_copy(job, node, in, out);
    else if (node->as.op == FI__CUSTOM) fi__reference_custom(job, node, in, out);
    else fi__apply_to_each(node, in, out);
}

void fi__reference_view(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job;
    const fi__view_rule *rule = &node->as.view;
    int64_t count = fi__actual_count(node), start[FI_MAX_RANK], at[FI_MAX_RANK];
    size_t width = fi_type_size(node->type);
    for (int axis = 0; axis < FI_MAX_RANK; axis++) start[axis] = rule->start[axis].value;
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &node->shape)) {
        memcpy(at, start, sizeof at);
        for (int axis = 0; axis < fi__rank(node); axis++)
            at[rule->source[axis]] += rule->step[axis] * p.at[axis];
        fi__copy_element(width, out, p.index, in[0], fi__element_index(node->inputs[0], at));
    }
}

void fi__reference_pad(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job;
    size_t width = fi_type_size(node->type);
    for (int64_t i = 0, count = fi__actual_count(node); i < count; i++)
        fi__copy_element(width, out, i, in[1], 0);
    int64_t corner[FI_MAX_RANK];
    for (int axis = 0; axis < FI_MAX_RANK; axis++) corner[axis] = node->as.before[axis].value;
    fi__paste(node, out, node->inputs[0], in[0], corner);
}

void fi__reference_concat(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job;
    int64_t corner[FI_MAX_RANK] = {0};
    for (int i = 0; i < node->input_count; i++) {
        fi__paste(node, out, node->inputs[i], in[i], corner);
        corner[node->as.axis] += fi__actual_dim(node->inputs[i], node->as.axis);
    }
}

int64_t fi__checked_index(fi__job *job, fi__number index, int64_t size) {
    if (index.integer == FI__NEGATIVE_INDEX)
        fi__fail(job, FI_ERROR_INPUT, "a negative index is out of range");
    if (index.integer < -size || index.integer >= size)
        fi__fail(job, FI_ERROR_INPUT, "index %lld is out of range for an axis of size %lld",
                 (long long)index.integer, (long long)size);
    return index.integer < 0 ? index.integer + size : index.integer;
}

void fi__reference_update_slice(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__value update = node->inputs[FI__UPDATE], starts = node->inputs[FI__STARTS];
    int axis = node->as.update.axis;
    int64_t count = fi__actual_count(update), room = fi__actual_dim(node, axis), at[FI_MAX_RANK];
    (void)job;
    memcpy(out, in[FI__TARGET], fi__actual_bytes(node));
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &update->shape)) {
        int64_t start =
            fi__read_number(FI_I64, in[FI__STARTS], fi__element_index(starts, p.at)).integer;
        if (start < 0 || start >= room) continue;
        memcpy(at, p.at, sizeof at);
        at[axis] = (start + p.at[axis]) % room;
        fi__copy_element(fi_type_size(node->type), out, fi__element_index(node, at), in[FI__UPDATE],
                         p.index);
    }
}

void fi__reference_gather(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__value x = node->inputs[0], indices = node->inputs[1];
    int64_t count = fi__actual_count(node), size = fi__actual_dim(x, node->as.axis),
            at[FI_MAX_RANK];
    size_t width = fi_type_size(x->type);
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &node->shape)) {
        fi__number index = fi__read_number(indices->type, in[1], fi__element_index(indices, p.at));
        memcpy(at, p.at, sizeof at);
        at[node->as.axis] = fi__checked_index(job, index, size);
        const char *element = (const char *)in[0] + (size_t)fi__element_index(x, at) * width;
        fi__copy_element(width, out, p.index, fi__page_in(job, element, width), 0);
    }
}
