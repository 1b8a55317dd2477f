/* Reductions and matrix work, on tensors of 64-bit numbers. */
#include "reference/node.h"

#include "base/grids.h"

static void fi__reference_reduce(fi__value node, const fi__number *in, fi__number *out) {
    fi__value x = node->inputs[0];
    fi__op op = node->as.reduce.op;
    fi__number identity = fi__reduce_identity(op, x->type);
    for (int64_t i = 0, count = fi__actual_count(node); i < count; i++) out[i] = identity;
    int64_t count = fi__actual_count(x);
    for (fi__position p = FI__ZERO; p.index < count; fi__next_position(&p, &x->shape)) {
        fi__number *total = &out[fi__element_index(node, p.at)], operands[] = {*total, in[p.index]};
        *total = fi__apply_op(op, x->type, operands);
    }
}

/* Adds `factor` times `count` numbers to as many sums. */
static inline void fi__add_to_sums(fi_type type, fi__number *sums, int64_t sum_step,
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
    int64_t rows = fi__actual_dim(node, 1), columns = fi__actual_dim(node, 2);
    int64_t depth = fi__actual_dim(node->inputs[0], 2);
    for (int64_t row = 0; row < fi__actual_dim(node, 0) * rows; row++) {
        const fi__number *matrix = b + row / rows * depth * columns;
        for (int64_t k = 0; k < depth; k++)
            fi__add_to_sums(node->type, out + row * columns, 1, matrix + k * columns, 1,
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
static void fi__list_tap_runs(fi__job *job, fi__tap_runs *runs, fi__value node, int axis,
                              fi__tap_run outer) {
    const fi__conv_rule *rule = &node->as.conv;
    int64_t coarse_size = fi__actual_dim(rule->transposed ? node->inputs[0] : node, axis);
    int64_t fine_size = fi__actual_dim(rule->transposed ? node : node->inputs[0], axis);
    int64_t taps = fi__actual_dim(node->inputs[1], axis), stride = rule->stride[axis - 2];
    for (int64_t tap = 0; tap < taps; tap++) {
        int64_t shift = tap * rule->dilation[axis - 2] - rule->pad[axis - 2].value;
        int64_t end = FI__MIN(fi__ceil_div(fine_size - shift, stride), coarse_size);
        for (int64_t at = fi__ceil_div(FI__MAX(-shift, 0), stride); at < end; at++) {
            fi__tap_run run = {outer.tap * taps + tap, outer.coarse * coarse_size + at,
                               outer.fine * fine_size + at * stride + shift, end - at};
            if (axis == fi__rank(node) - 1) {
                FI__PUSH(job, *runs, run);
                break;
            }
            fi__list_tap_runs(job, runs, node, axis + 1, run);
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
            fi__add_to_sums(node->type, out + run->fine, stride, in + run->coarse, 1,
                            taps[run->tap], run->count);
        else
            fi__add_to_sums(node->type, out + run->coarse, 1, in + run->fine, stride,
                            taps[run->tap], run->count);
    }
}

static void fi__reference_conv(fi__job *job, fi__value node, const fi__number *in,
                               const fi__number *filter, const char *mask, fi__number *out) {
    fi__value x = node->inputs[0];
    fi__tap_runs runs = FI__ZERO;
    fi__tap_run whole = FI__ZERO;
    fi__list_tap_runs(job, &runs, node, 2, whole);
    int rank = fi__rank(x);
    int64_t groups = node->as.conv.groups, taps = fi__actual_span(node->inputs[1], 2, rank);
    int64_t sources = fi__actual_dim(x, 1) / groups, in_area = fi__actual_span(x, 2, rank);
    int64_t targets = fi__actual_dim(node, 1) / groups, out_area = fi__actual_span(node, 2, rank);
    for (int64_t group = 0; group < fi__actual_dim(x, 0) * groups; group++) {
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

static fi__number *fi__decode_numbers(fi__job *job, fi__value x, const void *in) {
    int64_t count = fi__actual_count(x);
    fi__number *numbers = FI__NEW(job, fi__number, count);
    for (int64_t i = 0; i < count; i++) numbers[i] = fi__read_number(x->type, in, i);
    for (int64_t i = 0; fi__is_code(x->type) && i < count; i++)
        numbers[i].real = fi__decoded_number(x->type, numbers[i]);
    return numbers;
}

/* Decodes the operands once, so that inner loops meet neither narrow types nor misalignment. */
void fi__reference_sums(fi__job *job, fi__value node, const void *const *in, void *out) {
    fi__scratch_scope decoding;
    fi__begin_scratch_scope(job, &decoding);
    int64_t count = fi__actual_count(node);
    fi__number *sums = FI__NEW(job, fi__number, count);
    const fi__number *a = fi__decode_numbers(job, node->inputs[0], in[0]);
    if (node->primitive == FI__REDUCE) {
        fi__reference_reduce(node, a, sums);
    } else {
        const fi__number *b = fi__decode_numbers(job, node->inputs[1], in[1]);
        const char *mask = fi__filter_mask(node) ? (const char *)in[2] : NULL;
        if (node->primitive == FI__MATMUL) fi__reference_matmul(node, a, b, sums);
        else fi__reference_conv(job, node, a, b, mask, sums);
    }
    for (int64_t i = 0; i < count; i++) fi__write_number(node->type, out, i, sums[i]);
    fi__undo(job);
}
