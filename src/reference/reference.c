#include "reference/reference.h"

#include "base/snapshot.h"
#include "reference/primitives.h"
#include "reference/scalar.h"

#include <time.h>

/* ---- Walking over tensors ---- */

/* A place in a row-major tensor. All zeros is its first element. */
typedef struct fi__position {
    int64_t index, at[FI_MAX_RANK];
} fi__position;

static void fi__next_position(fi__position *p, const fi__shape *shape) {
    p->index++;
    for (int axis = shape->rank - 1; axis >= 0 && ++p->at[axis] == shape->dims[axis]; axis--)
        p->at[axis] = 0;
}

/* The index of the element at coordinates `at`. Sizes of 1 broadcast. */
static int64_t fi__element_index(fi__value x, const int64_t *at) {
    int64_t index = 0;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (fi__dim(x, axis) != 1) index = index * fi__dim(x, axis) + at[axis];
    return index;
}

static void fi__copy_element(fi_type type, void *to, int64_t to_index, const void *from,
                             int64_t from_index) {
    size_t size = fi_type_size(type);
    memcpy((char *)to + (size_t)to_index * size, (const char *)from + (size_t)from_index * size,
           size);
}

/* Writes all of `x` into the larger `node`, with its first element at coordinates `corner`. */
static void fi__paste(fi__value node, void *out, fi__value x, const void *in,
                      const int64_t *corner) {
    int64_t first = fi__element_index(node, corner), count = fi__count(x);
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &x->shape))
        fi__copy_element(x->type, out, first + fi__element_index(node, p.at), in, p.index);
}

void *fi__broadcast_copy(fi__job *job, fi__value x, const void *in, const fi__shape *shape) {
    int64_t count = fi__elements(shape);
    void *copy = fi__allocate(job, &job->scratch, (size_t)count, fi_type_size(x->type));
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, shape))
        fi__copy_element(x->type, copy, p.index, in, fi__element_index(x, p.at));
    return copy;
}

/* ---- Maps and selections ---- */

static void fi__reference_iota(fi__value node, void *out) {
    fi__number index;
    for (index.integer = 0; index.integer < fi__dim(node, 0); index.integer++)
        fi__write_number(node->type, out, index.integer,
                         fi__convert_number(index, FI_I64, node->type));
}

static void fi__reference_map(fi__value node, const void *const *in, void *out) {
    fi_type type = node->inputs[node->input_count - 1]->type;
    int64_t count = fi__count(node);
    fi__number operands[3] = {{0}, {0}, {0}};
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &node->shape)) {
        for (int i = 0; i < node->input_count; i++) {
            fi__value x = node->inputs[i];
            operands[i] = fi__read_number(x->type, in[i], fi__element_index(x, p.at));
        }
        fi__write_number(node->type, out, p.index,
                         node->as.op == FI__CAST ? fi__convert_number(operands[0], type, node->type)
                                                 : fi__apply_op(node->as.op, type, operands));
    }
}

static void fi__reference_view(fi__value node, const void *const *in, void *out) {
    const fi__view_rule *rule = &node->as.view;
    int64_t count = fi__count(node), at[FI_MAX_RANK];
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &node->shape)) {
        memcpy(at, rule->start, sizeof at);
        for (int axis = 0; axis < fi__rank(node); axis++)
            at[rule->source[axis]] += rule->step[axis] * p.at[axis];
        fi__copy_element(node->type, out, p.index, in[0], fi__element_index(node->inputs[0], at));
    }
}

static void fi__reference_pad(fi__value node, const void *const *in, void *out) {
    for (int64_t i = 0, count = fi__count(node); i < count; i++)
        fi__copy_element(node->type, out, i, in[1], 0);
    fi__paste(node, out, node->inputs[0], in[0], node->as.before);
}

static void fi__reference_concat(fi__value node, const void *const *in, void *out) {
    int64_t corner[FI_MAX_RANK] = {0};
    for (int i = 0; i < node->input_count; i++) {
        fi__paste(node, out, node->inputs[i], in[i], corner);
        corner[node->as.axis] += fi__dim(node->inputs[i], node->as.axis);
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

static void fi__reference_gather(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__value x = node->inputs[0], indices = node->inputs[1];
    int64_t count = fi__count(node), size = fi__dim(x, node->as.axis), at[FI_MAX_RANK];
    size_t width = fi_type_size(x->type);
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &node->shape)) {
        fi__number index = fi__read_number(indices->type, in[1], fi__element_index(indices, p.at));
        memcpy(at, p.at, sizeof at);
        at[node->as.axis] = fi__checked_index(job, index, size);
        const char *element = (const char *)in[0] + (size_t)fi__element_index(x, at) * width;
        fi__copy_element(node->type, out, p.index, fi__fetch(job, element, width), 0);
    }
}

/* ---- Reductions and matrix work, on tensors of 64-bit numbers ---- */

static void fi__reference_reduce(fi__value node, const fi__number *in, fi__number *out) {
    fi__value x = node->inputs[0];
    fi__op op = node->as.reduce.op;
    fi__number identity = fi__reduce_identity(op, x->type);
    for (int64_t i = 0, count = fi__count(node); i < count; i++) out[i] = identity;
    int64_t count = fi__count(x);
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &x->shape)) {
        fi__number *total = &out[fi__element_index(node, p.at)], operands[] = {*total, in[p.index]};
        *total = fi__apply_op(op, x->type, operands);
    }
}

/* Adds `factor` times `count` numbers to as many sums. */
static inline void fi__add_multiple(fi_type type, fi__number *sums, int64_t sum_step,
                                    const fi__number *in, int64_t in_step, fi__number factor,
                                    int64_t count) {
    if (fi__is_float(type)) {
        for (int64_t i = 0; i < count; i++)
            sums[i * sum_step].real += factor.real * in[i * in_step].real;
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        uint64_t product = (uint64_t)factor.integer * (uint64_t)in[i * in_step].integer;
        sums[i * sum_step].integer = (int64_t)((uint64_t)sums[i * sum_step].integer + product);
    }
}

static void fi__reference_matmul(fi__value node, const fi__number *a, const fi__number *b,
                                 fi__number *out) {
    int64_t rows = fi__dim(node, 1), columns = fi__dim(node, 2);
    int64_t depth = fi__dim(node->inputs[0], 2);
    for (int64_t row = 0; row < fi__dim(node, 0) * rows; row++) {
        const fi__number *matrix = b + row / rows * depth * columns;
        for (int64_t k = 0; k < depth; k++)
            fi__add_multiple(node->type, out + row * columns, 1, matrix + k * columns, 1,
                             a[row * depth + k], columns);
    }
}

/* A convolution links a coarse grid (its result) to a fine one (its input), or the other way round
   if transposed. Under one tap, `count` neighbours in a coarse row meet points of a fine row. */
typedef struct fi__tap_run {
    int64_t tap, coarse, fine, count; /* the first three are indices within one channel */
} fi__tap_run;

typedef FI__ARRAY(fi__tap_run) fi__tap_runs;

/* Lists the runs from `axis` inwards. `outer` has the indices of the axes before it. */
static void fi__list_tap_runs(fi__job *job, fi__arena *arena, fi__tap_runs *runs, fi__value node,
                              int axis, fi__tap_run outer) {
    const fi__conv_rule *rule = &node->as.conv;
    int64_t coarse_size = fi__dim(rule->transposed ? node->inputs[0] : node, axis);
    int64_t fine_size = fi__dim(rule->transposed ? node : node->inputs[0], axis);
    int64_t taps = fi__dim(node->inputs[1], axis), stride = rule->stride[axis - 2];
    for (int64_t tap = 0; tap < taps; tap++) {
        int64_t shift = tap * rule->dilation[axis - 2] - rule->pad[axis - 2];
        int64_t end = FI__MIN(fi__ceil_div(fine_size - shift, stride), coarse_size);
        for (int64_t at = fi__ceil_div(FI__MAX(-shift, 0), stride); at < end; at++) {
            fi__tap_run run = {outer.tap * taps + tap, outer.coarse * coarse_size + at,
                               outer.fine * fine_size + at * stride + shift, end - at};
            if (axis == fi__rank(node) - 1) {
                FI__PUSH_IN(job, arena, *runs, run);
                break;
            }
            fi__list_tap_runs(job, arena, runs, node, axis + 1, run);
        }
    }
}

/* Adds what one channel of the input gives to one channel of the result. */
static void fi__convolve_channel(fi__value node, const fi__tap_runs *runs, const fi__number *in,
                                 const fi__number *taps, const char *mask, fi__number *out) {
    int64_t stride = node->as.conv.stride[fi__rank(node) - 3];
    FI__EACH (fi__tap_run, run, *runs) {
        if (mask && !mask[run->tap]) continue;
        if (node->as.conv.transposed)
            fi__add_multiple(node->type, out + run->fine, stride, in + run->coarse, 1,
                             taps[run->tap], run->count);
        else
            fi__add_multiple(node->type, out + run->coarse, 1, in + run->fine, stride,
                             taps[run->tap], run->count);
    }
}

static void fi__reference_conv(fi__job *job, fi__arena *arena, fi__value node, const fi__number *in,
                               const fi__number *filter, const char *mask, fi__number *out) {
    fi__value x = node->inputs[0];
    fi__tap_runs runs = FI__ZERO;
    fi__tap_run whole = FI__ZERO;
    fi__list_tap_runs(job, arena, &runs, node, 2, whole);
    int rank = fi__rank(x);
    int64_t groups = node->as.conv.groups, taps = fi__span(&node->inputs[1]->shape, 2, rank);
    int64_t sources = fi__dim(x, 1) / groups, in_area = fi__span(&x->shape, 2, rank);
    int64_t targets = fi__dim(node, 1) / groups, out_area = fi__span(&node->shape, 2, rank);
    for (int64_t group = 0; group < fi__dim(x, 0) * groups; group++) {
        int64_t bank = group % groups * sources * targets * taps;
        for (int64_t to = 0; to < targets; to++) {
            for (int64_t from = 0; from < sources; from++) {
                int64_t pair = node->as.conv.transposed ? from * targets + to : to * sources + from;
                int64_t first = bank + pair * taps;
                fi__convolve_channel(node, &runs, in + (group * sources + from) * in_area,
                                     filter + first, mask ? mask + first : NULL,
                                     out + (group * targets + to) * out_area);
            }
        }
    }
}

/* Memory that lasts for one node. */
typedef struct fi__workbench {
    const fi_options *options;
    fi__arena arena;
} fi__workbench;

static void fi__clear_workbench(void *data) {
    fi__workbench *bench = (fi__workbench *)data;
    fi__arena_free(bench->options, &bench->arena);
}

static fi__number *fi__decode_numbers(fi__job *job, fi__arena *arena, fi__value x, const void *in) {
    int64_t count = fi__count(x);
    fi__number *numbers = FI__KEEP(job, arena, fi__number, count);
    for (int64_t i = 0; i < count; i++) numbers[i] = fi__read_number(x->type, in, i);
    return numbers;
}

/* Decodes the operands once, so that inner loops meet neither narrow types nor misalignment. */
static void fi__reference_decoded(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__workbench bench = {job->options, FI__ZERO};
    fi__cleanup cleanup;
    fi__defer(job, &cleanup, fi__clear_workbench, &bench);
    int64_t count = fi__count(node);
    fi__number *sums = FI__KEEP(job, &bench.arena, fi__number, count);
    const fi__number *a = fi__decode_numbers(job, &bench.arena, node->inputs[0], in[0]);
    if (node->primitive == FI__REDUCE) {
        fi__reference_reduce(node, a, sums);
    } else {
        const fi__number *b = fi__decode_numbers(job, &bench.arena, node->inputs[1], in[1]);
        const char *mask = fi__filter_mask(node) ? (const char *)in[2] : NULL;
        if (node->primitive == FI__MATMUL) fi__reference_matmul(node, a, b, sums);
        else fi__reference_conv(job, &bench.arena, node, a, b, mask, sums);
    }
    for (int64_t i = 0; i < count; i++) fi__write_number(node->type, out, i, sums[i]);
    fi__undo(job);
}

/* ---- Graphs ---- */

static bool fi__is_supplied(fi__value node) {
    return node->primitive == FI__INPUT || node->primitive == FI__CONSTANT;
}

void fi__reference_into(fi__job *job, fi__value node, const void *const *in, void *out) {
    const char *outer_subject = job->subject;
    if (node->origin) job->subject = fi__first_origin(node->origin)->subject;
    /* A gather fetches only what it picks, since its table may be gigabytes long. */
    for (int i = node->primitive == FI__GATHER; i < node->input_count; i++)
        fi__fetch(job, in[i], fi__bytes(node->inputs[i]));
    switch (node->primitive) {
    case FI__INPUT:
    case FI__CONSTANT: break;
    case FI__IOTA: fi__reference_iota(node, out); break;
    case FI__MAP:
        if (node->as.op == FI__BITCAST) memcpy(out, in[0], fi__bytes(node));
        else if (node->as.op == FI__CUSTOM) fi__reference_custom(job, node, in, out);
        else fi__reference_map(node, in, out);
        break;
    case FI__CALL: fi__reference_custom(job, node, in, out); break;
    case FI__FENCE:
    case FI__RESHAPE: memcpy(out, in[0], fi__bytes(node)); break;
    case FI__VIEW: fi__reference_view(node, in, out); break;
    case FI__PAD: fi__reference_pad(node, in, out); break;
    case FI__CONCAT: fi__reference_concat(node, in, out); break;
    case FI__GATHER: fi__reference_gather(job, node, in, out); break;
    case FI__RECURRENCE: fi__reference_recurrence(node, in, out); break;
    case FI__ATTENTION: fi__reference_attention(job, node, in, out); break;
    case FI__SCAN: fi__reference_scan(node, in, out); break;
    case FI__SCATTER: fi__reference_scatter(job, node, in, out); break;
    case FI__ORDER: fi__reference_order(job, node, in, out); break;
    case FI__REGIONS: fi__reference_regions(job, node, in, out); break;
    case FI__SUPPRESS: fi__reference_suppress(node, in, out); break;
    case FI__REDUCE:
    case FI__MATMUL:
    case FI__CONV: fi__reference_decoded(job, node, in, out); break;
    }
    job->subject = outer_subject;
}

const void *fi__reference_node(fi__job *job, fi__value node, const void *const *in) {
    void *out = fi__allocate_block(job, &job->scratch, fi__bytes(node));
    fi__reference_into(job, node, in, out);
    return out;
}

static void fi__drop_use(fi__job *job, fi__value node, int *uses, const void **tensors) {
    if (!--uses[node->id] && !fi__is_supplied(node))
        fi__release_block(job->options, &job->scratch, (void *)tensors[node->id]);
}

void fi__evaluate_graph(const fi__graph *g, const void **slots, double *seconds) {
    fi__job *job = g->job;
    int *uses = fi__count_uses(g);
    const void **tensors = FI__NEW(job, const void *, g->nodes.count);
    for (int id = 0; id < g->nodes.count; id++) {
        fi__value node = g->nodes.items[id];
        if (!uses[id]) continue;
        if (fi__is_supplied(node)) {
            tensors[id] = node->primitive == FI__INPUT ? slots[node->as.slot] : node->data;
            continue;
        }
        const void **in = FI__NEW(job, const void *, node->input_count);
        for (int i = 0; i < node->input_count; i++) in[i] = tensors[node->inputs[i]->id];
        clock_t start = seconds ? clock() : 0;
        tensors[id] = fi__reference_node(job, node, in);
        if (seconds) seconds[id] += (double)(clock() - start) / CLOCKS_PER_SEC;
        for (int i = 0; i < node->input_count; i++)
            fi__drop_use(job, node->inputs[i], uses, tensors);
    }
    FI__EACH (fi__output, output, g->outputs) {
        fi__value node = output->value;
        const void *result = fi__fetch(job, tensors[node->id], fi__bytes(node));
        slots[output->slot] = FI__COPY(job, &job->scratch, char, result, fi__bytes(node));
        fi__drop_use(job, node, uses, tensors);
    }
}
