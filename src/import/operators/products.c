/* Matrix products. Each pair of operands is one MATMUL, of rank 3, between views. */
#include "import/operators/operator.h"

#include "base/text.h"

#include <math.h>

/* ---- MatMul and Gemm ---- */

static fi__value fi__as_matrices(fi__graph *g, fi__value x, fi__size batch, fi__size rows,
                                 fi__size columns) {
    fi__size dims[] = {batch, rows, columns};
    return fi__reshape_to(g, x, 3, dims);
}

/* `x`, a stack of matrices, repeated to fill `batch`. */
static fi__value fi__batched_matrices(fi__graph *g, fi__value x, fi__shape batch) {
    fi__size rows = fi__dim(x, fi__rank(x) - 2), columns = fi__dim(x, fi__rank(x) - 1);
    fi__append_dim(g->job, &batch, rows);
    fi__append_dim(g->job, &batch, columns);
    if (fi__is_empty(x) || !fi__surely_equal(fi__elements(&batch), fi__count(x)))
        x = fi__broadcast(g, x, &batch);
    return fi__as_matrices(g, x, fi__span(&x->shape, 0, fi__rank(x) - 2), rows, columns);
}

static fi__value fi__import_matmul(fi__graph *g, const fi__onnx_call *call) {
    fi__value a = call->in[0], b = call->in[1];
    FI__REQUIRE(call, fi__rank(a) && fi__rank(b), "an operand is a scalar");
    /* A vector is a row on the left and a column on the right. The result lacks that axis. */
    if (fi__rank(a) == 1) a = fi__along(g, a, 1, 2);
    if (fi__rank(b) == 1) b = fi__along(g, b, 0, 2);
    fi__shape a_batch = fi__make_shape(g->job, fi__rank(a) - 2, a->shape.dims);
    fi__shape b_batch = fi__make_shape(g->job, fi__rank(b) - 2, b->shape.dims);
    fi__size rows = fi__dim(a, a_batch.rank), depth = fi__dim(a, a_batch.rank + 1);
    fi__size columns = fi__dim(b, b_batch.rank + 1);
    FI__REQUIRE(call, fi__guard_equal(depth, fi__dim(b, b_batch.rank)), "cannot multiply %s by %s",
                fi__dims_text(call, a), fi__dims_text(call, b));
    fi__shape shape = fi__broadcast_shapes(g->job, &a_batch, &b_batch);
    fi__value left, right;
    if (fi__guard_is(fi__elements(&b_batch), 1)) {
        left = fi__as_matrices(g, a, fi__fixed(1), fi__span(&a->shape, 0, fi__rank(a) - 1), depth);
        right = fi__as_matrices(g, b, fi__fixed(1), fi__dim(b, b_batch.rank), columns);
    } else {
        left = fi__batched_matrices(g, a, shape);
        right = fi__batched_matrices(g, b, shape);
    }
    if (fi__rank(call->in[0]) > 1) fi__append_dim(g->job, &shape, rows);
    if (fi__rank(call->in[1]) > 1) fi__append_dim(g->job, &shape, columns);
    return fi__reshape(g, fi__matmul(g, left, right), &shape);
}

static fi__value fi__gemm_operand(fi__graph *g, const fi__onnx_call *call, int input,
                                  const char *transposed) {
    fi__value x = call->in[input];
    if (fi__rank(x) == 1 && input == 0) x = fi__along(g, x, 1, 2);
    FI__REQUIRE(call, fi__rank(x) == 2, "input \"%s\" is %s, not a matrix",
                call->node->inputs[input], fi__dims_text(call, x));
    x = fi__with_rank(g, x, 3);
    return fi__int_attribute(call, transposed, 0) ? fi__swap_last_axes(g, x) : x;
}

static fi__value fi__import_gemm(fi__graph *g, const fi__onnx_call *call) {
    double alpha = fi__float_attribute(call, "alpha", 1),
           beta = fi__float_attribute(call, "beta", 1);
    fi__value a = fi__gemm_operand(g, call, 0, "transA"),
              b = fi__gemm_operand(g, call, 1, "transB");
    if (!fi__is_float(a->type) && (alpha != floor(alpha) || beta != floor(beta)))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED, "integers need a whole alpha and beta");
    fi__value product = fi__drop_axes(g, fi__matmul(g, a, b), 1u << 0);
    fi__value y = fi__times(g, product, alpha), bias = call->in[2];
    if (!bias || beta == 0) return y;
    y = fi__add(g, y, fi__times(g, bias, beta));
    FI__REQUIRE(call, fi__guard_same_shape(&y->shape, &product->shape),
                "cannot add %s to a product of %s", fi__dims_text(call, bias),
                fi__dims_text(call, product));
    return y;
}

/* ---- Einsum ---- */

/* Labels are numbers: first the axes of an ellipsis, aligned at its end, then the letters. */
enum { FI__LABEL_COUNT = FI_MAX_RANK + 2 * 26 };
typedef uint64_t fi__label_set;

typedef struct fi__subscripts {
    int rank, labels[FI_MAX_RANK];
    fi__label_set set;
} fi__subscripts;

typedef struct fi__einsum {
    fi__graph *g;
    const fi__onnx_call *call;
    const char *unread; /* of the equation */
    fi__size sizes[FI__LABEL_COUNT];
    fi__label_set seen, seen_again;
} fi__einsum;

static fi__label_set fi__only_label(int label) { return (fi__label_set)1 << label; }

static void fi__add_label(const fi__einsum *e, fi__subscripts *term, int label) {
    if (term->rank == FI_MAX_RANK)
        fi__fail(e->g->job, FI_ERROR_UNSUPPORTED, "a term of more than %d labels is not supported",
                 FI_MAX_RANK);
    term->labels[term->rank++] = label;
    term->set |= fi__only_label(label);
}

static void fi__add_labels(const fi__einsum *e, fi__subscripts *term, fi__label_set labels) {
    for (int label = 0; label < FI__LABEL_COUNT; label++)
        if (labels & fi__only_label(label)) fi__add_label(e, term, label);
}

static bool fi__skip_token(fi__einsum *e, const char *token) {
    e->unread += strspn(e->unread, " ");
    if (!fi__starts_with(e->unread, token)) return false;
    e->unread += strlen(token);
    return true;
}

static fi__subscripts fi__read_subscripts(fi__einsum *e, fi__label_set ellipsis) {
    static const char letters[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    fi__subscripts term = FI__ZERO;
    for (;;) {
        if (fi__skip_token(e, "...")) fi__add_labels(e, &term, ellipsis);
        else if (!strspn(e->unread, letters)) return term;
        else fi__add_label(e, &term, FI_MAX_RANK + (int)(strchr(letters, *e->unread++) - letters));
    }
}

static fi__subscripts fi__read_operand_subscripts(fi__einsum *e, fi__value x) {
    /* The ellipsis takes the axes that the letters leave. */
    fi__einsum ahead = *e;
    int letters = fi__read_subscripts(&ahead, 0).rank, spare = FI__MAX(fi__rank(x) - letters, 0);
    fi__subscripts term = fi__read_subscripts(e, fi__axes_from(FI_MAX_RANK - spare, FI_MAX_RANK));
    bool fits = term.rank == fi__rank(x);
    for (int axis = 0; axis < term.rank; axis++) {
        fi__size *size = &e->sizes[term.labels[axis]];
        if (!(e->seen & fi__only_label(term.labels[axis])) || fi__guard_is(*size, 1))
            *size = fi__dim(x, axis);
        fits &= fi__is_unit(x, axis) || fi__guard_equal(fi__dim(x, axis), *size);
        e->seen_again |= e->seen & fi__only_label(term.labels[axis]);
        e->seen |= fi__only_label(term.labels[axis]);
    }
    FI__REQUIRE(e->call, fits, "an input of %s does not fit the equation",
                fi__dims_text(e->call, x));
    return term;
}

static int fi__axis_of_label(const fi__subscripts *term, int label) {
    int axis = 0;
    while (axis < term->rank && term->labels[axis] != label) axis++;
    return axis;
}

static bool fi__repeats_label(const fi__subscripts *term) {
    for (int axis = 0; axis < term->rank; axis++)
        if (fi__axis_of_label(term, term->labels[axis]) != axis) return true;
    return false;
}

/* The elements of `x` that lie steps[axis] apart along each axis of `shape`. A view's steps are
   plain numbers, so others take a gather. */
static fi__value fi__strided_elements(fi__graph *g, fi__value x, const fi__shape *shape,
                                      const fi__size *steps) {
    bool are_fixed = true;
    for (int axis = 0; axis < shape->rank; axis++) are_fixed &= fi__is_fixed(steps[axis]);
    if (are_fixed) {
        fi__view_rule rule = FI__ZERO;
        for (int axis = 0; axis < shape->rank; axis++) rule.step[axis] = fi__pin(steps[axis]);
        return fi__view(g, fi__along(g, x, 0, 1), shape, &rule);
    }
    fi__value at = fi__scalar(g, fi__index_type(fi__count(x)), 0);
    for (int axis = 0; axis < shape->rank; axis++) {
        fi__value along = fi__iota_along(g, at->type, shape->dims[axis], axis, shape->rank);
        at = fi__add(g, at, fi__times_size(g, along, steps[axis]));
    }
    return fi__gather(g, fi__along(g, x, 0, shape->rank), at, 0);
}

/* Keeps one axis for each label. A step along a diagonal is a step along each of its axes. */
static fi__value fi__take_diagonals(const fi__einsum *e, fi__value x, fi__subscripts *term) {
    if (!fi__repeats_label(term)) return x;
    fi__subscripts distinct = FI__ZERO;
    fi__shape shape = FI__ZERO;
    fi__size steps[FI_MAX_RANK] = {FI__ZERO};
    for (int axis = 0; axis < term->rank; axis++) {
        int kept = fi__axis_of_label(&distinct, term->labels[axis]);
        if (kept == distinct.rank) {
            fi__add_label(e, &distinct, term->labels[axis]);
            fi__append_dim(e->g->job, &shape, fi__dim(x, axis));
        }
        FI__REQUIRE(e->call, fi__guard_equal(fi__dim(x, axis), shape.dims[kept]),
                    "an input of %s has no such diagonal", fi__dims_text(e->call, x));
        steps[kept] = fi__size_add(steps[kept], fi__span(&x->shape, axis + 1, term->rank));
    }
    *term = distinct;
    return fi__strided_elements(e->g, x, &shape, steps);
}

static fi__shape fi__labelled_shape(const fi__einsum *e, const fi__subscripts *term) {
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < term->rank; axis++)
        fi__append_dim(e->g->job, &shape, e->sizes[term->labels[axis]]);
    return shape;
}

/* Sums `x` over the labels that `to` lacks, and puts the rest in its order. */
static fi__value fi__relabel(const fi__einsum *e, fi__value x, const fi__subscripts *from,
                             const fi__subscripts *to) {
    int kept = 0, axis_of[FI__LABEL_COUNT] = {0}, order[FI_MAX_RANK] = {0};
    unsigned summed = 0;
    for (int axis = 0; axis < from->rank; axis++) {
        if (to->set & fi__only_label(from->labels[axis])) axis_of[from->labels[axis]] = kept++;
        else summed |= 1u << axis;
    }
    for (int axis = 0; axis < to->rank; axis++) order[axis] = axis_of[to->labels[axis]];
    fi__shape whole = fi__labelled_shape(e, from);
    x = fi__reduce(e->g, FI__ADD, fi__broadcast(e->g, x, &whole), summed);
    return fi__transpose(e->g, fi__drop_axes(e->g, x, summed), order);
}

/* Three sets of labels, one after another, and the size of each set as one axis. */
static fi__subscripts fi__group_labels(const fi__einsum *e, const fi__label_set *groups,
                                       fi__shape *merged) {
    fi__subscripts term = FI__ZERO;
    for (merged->rank = 0; merged->rank < 3; merged->rank++) {
        int first = term.rank;
        fi__add_labels(e, &term, groups[merged->rank]);
        fi__shape shape = fi__labelled_shape(e, &term);
        merged->dims[merged->rank] = fi__span(&shape, first, term.rank);
    }
    return term;
}

static fi__value fi__grouped_matrices(const fi__einsum *e, fi__value x, const fi__subscripts *term,
                                      const fi__label_set *groups) {
    fi__shape merged = FI__ZERO;
    fi__subscripts grouped = fi__group_labels(e, groups, &merged);
    return fi__reshape(e->g, fi__relabel(e, x, term, &grouped), &merged);
}

/* `a` times `b`, summed over the labels that are not `wanted`. `a_term` becomes the result's. */
static fi__value fi__contract(const fi__einsum *e, fi__value a, fi__subscripts *a_term, fi__value b,
                              const fi__subscripts *b_term, fi__label_set wanted) {
    fi__label_set shared = a_term->set & b_term->set, batch = shared & wanted;
    fi__label_set rows = a_term->set & ~shared & wanted, columns = b_term->set & ~shared & wanted;
    fi__label_set left[] = {batch, rows, shared & ~wanted},
                  right[] = {batch, shared & ~wanted, columns};
    a = fi__grouped_matrices(e, a, a_term, left);
    b = fi__grouped_matrices(e, b, b_term, right);
    fi__label_set result[] = {batch, rows, columns};
    fi__shape merged = FI__ZERO;
    *a_term = fi__group_labels(e, result, &merged);
    fi__shape shape = fi__labelled_shape(e, a_term);
    return fi__reshape(e->g, fi__matmul(e->g, a, b), &shape);
}

typedef struct fi__pairing {
    int a, b;
    fi__label_set wanted; /* by the other terms, or by the result */
    double elements;
} fi__pairing;

/* Greedy contraction order: of the first few terms, the two with the smallest product. */
static fi__pairing fi__smallest_pairing(const fi__einsum *e, const fi__subscripts *terms, int count,
                                        fi__label_set result) {
    const int few = 16;
    fi__pairing best = FI__ZERO;
    for (int b = 1; b < FI__MIN(count, few); b++) {
        for (int a = 0; a < b; a++) {
            fi__pairing pair = {a, b, result, 1};
            for (int i = 0; i < count; i++)
                if (i != a && i != b) pair.wanted |= terms[i].set;
            for (int label = 0; label < FI__LABEL_COUNT; label++)
                if (pair.wanted & (terms[a].set | terms[b].set) & fi__only_label(label))
                    pair.elements *= (double)fi__guess(e->sizes[label]);
            if (!best.b || pair.elements < best.elements) best = pair;
        }
    }
    return best;
}

static fi__value fi__import_einsum(fi__graph *g, const fi__onnx_call *call) {
    fi__einsum e = {g, call, fi__string_attribute(call, "equation", ""), {FI__ZERO}, 0, 0};
    fi__subscripts *terms = FI__NEW(g->job, fi__subscripts, call->input_count), result = FI__ZERO;
    fi__value *operands = FI__NEW(g->job, fi__value, call->input_count);
    for (int i = 0; i < call->input_count; i++) {
        FI__REQUIRE(call, !i || fi__skip_token(&e, ","), "the equation has no term for input %d",
                    i + 1);
        terms[i] = fi__read_operand_subscripts(&e, call->in[i]);
        operands[i] = fi__take_diagonals(&e, call->in[i], &terms[i]);
    }
    fi__label_set ellipsis = e.seen & fi__axes_from(0, FI_MAX_RANK);
    if (fi__skip_token(&e, "->")) result = fi__read_subscripts(&e, ellipsis);
    else fi__add_labels(&e, &result, ellipsis | (e.seen & ~e.seen_again));
    FI__REQUIRE(call, !*e.unread && !(result.set & ~e.seen) && !fi__repeats_label(&result),
                "the equation is malformed");

    for (int count = call->input_count; count > 1; count--) {
        fi__pairing next = fi__smallest_pairing(&e, terms, count, result.set);
        operands[next.a] = fi__contract(&e, operands[next.a], &terms[next.a], operands[next.b],
                                        &terms[next.b], next.wanted);
        operands[next.b] = operands[count - 1];
        terms[next.b] = terms[count - 1];
    }
    return fi__relabel(&e, operands[0], &terms[0], &result);
}

/* ---- Det ---- */

/* Gaussian elimination with partial pivoting is unrolled, and each row costs a few launches. */
enum { FI__LARGEST_DETERMINANT = 256 };

/* In each matrix, the first row whose first element is largest in magnitude. */
static fi__value fi__pivot_rows(fi__graph *g, fi__value x) {
    fi__value sizes = fi__abs(g, fi__fixed_slice(g, x, 2, 0, 1));
    fi__value is_smaller = fi__binary(g, FI__LESS, sizes, fi__reduce(g, FI__MAX, sizes, 1u << 1));
    fi__value rows = fi__where(g, is_smaller, fi__size_value(g, FI_I32, fi__dim(x, 1)),
                               fi__iota_along(g, FI_I32, fi__dim(x, 1), 1, 3));
    return fi__reduce(g, FI__MIN, rows, 1u << 1);
}

/* Returns what is left without the pivot's row and column, and sets the signed pivot. */
static fi__value fi__eliminate_column(fi__graph *g, fi__value x, fi__value *factor) {
    fi__size left = fi__size_plus(fi__dim(x, 1), -1);
    fi__value row = fi__pivot_rows(g, x), zero = fi__scalar(g, x->type, 0);
    fi__value firsts = fi__fixed_slice(g, x, 2, 0, 1),
              others = fi__slice(g, x, 2, fi__fixed(1), left, 1);
    fi__value pivot = fi__gather(g, firsts, row, 1);
    *factor = fi__where(g, fi__is_above(g, row, 0), fi__neg(g, pivot), pivot);
    /* The top row takes the place of the pivot's. */
    fi__value below = fi__plus(g, fi__iota_along(g, FI_I32, left, 1, 3), 1);
    fi__value sources =
        fi__where(g, fi__binary(g, FI__EQUAL, below, row), fi__scalar(g, FI_I32, 0), below);
    fi__value multiples = fi__where(g, fi__binary(g, FI__EQUAL, pivot, zero), zero,
                                    fi__div(g, fi__gather(g, firsts, sources, 1), pivot));
    return fi__sub(g, fi__gather(g, others, sources, 1),
                   fi__mul(g, multiples, fi__gather(g, others, row, 1)));
}

static fi__value fi__import_det(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    int rows = fi__rank(x) - 2;
    fi__require_floats(call, x,
                       rows >= 0 && fi__guard_equal(fi__dim(x, rows), fi__dim(x, rows + 1)),
                       "square matrices of floats");
    if (fi__guard_above(fi__dim(x, rows), FI__LARGEST_DETERMINANT))
        fi__fail(g->job, FI_ERROR_UNSUPPORTED, "a matrix of more than %d rows is not supported",
                 FI__LARGEST_DETERMINANT);
    fi__shape batch = fi__make_shape(g->job, rows, x->shape.dims);
    if (fi__is_empty(x)) return fi__full(g, x->type, &batch, 1);
    fi__size size = fi__fixed(fi__pin(fi__dim(x, rows)));
    fi__value rest = fi__as_matrices(g, fi__widened(g, x), fi__elements(&batch), size, size);
    fi__value product = fi__scalar(g, rest->type, 1), factor;
    while (!fi__is_unit(rest, 1)) {
        rest = fi__eliminate_column(g, rest, &factor);
        product = fi__mul(g, product, factor);
    }
    return fi__reshape(g, fi__cast(g, fi__mul(g, product, rest), x->type), &batch);
}

static const fi__operator fi__product_rows[] = {
    {"MatMul", fi__import_matmul, 0, 1, 2, 2, 1, 0, ""},
    {"Gemm", fi__import_gemm, 0, 7, 2, 3, 1, 0, "alpha:float beta:float transA:int transB:int"},
    {"Einsum", fi__import_einsum, 0, 12, 1, FI__VARIADIC, 1, 0, "!equation:string"},
    {"Det", fi__import_det, 0, 11, 1, 1, 1, 0, ""},
};
FI__DEFINE_FAMILY(fi__product_operators, fi__product_rows)
