/* Symbolic folding: the elements of a constant expression as formulas. Each is computed only when
   it is asked for, so no guard is recorded for the sake of another, and is then remembered. */
#include "reference/reference.h"

#include "base/snapshot.h"
#include "graph/quantized.h"
#include "reference/elements.h"
#include "reference/node.h"

/* Of one node. More is no arithmetic on sizes, and is folded whole. */
enum { FI__MOST_FORMULAS = 256 };

typedef struct fi__wanted_element {
    fi__value node;
    fi__size index; /* row-major */
} fi__wanted_element;

/* Chains may be too long to recurse on, so what an element lacks is stacked on top of it. */
typedef struct fi__folder {
    fi__job *job;
    FI__ARRAY(fi__wanted_element) wanted;
    bool may_guard; /* if not, it only tries */
    bool gives_up;  /* on the element at the top, which is then remembered as one with no type */
} fi__folder;

typedef struct fi__whereabouts {
    fi__size at[FI_MAX_RANK];
} fi__whereabouts;

static bool fi__has_few_elements(fi__value x) {
    return fi__actual_count(x) <= FI__MOST_FORMULAS && fi__is_fixed(fi__count(x));
}

static fi__whereabouts fi__locate_element(fi__value x, fi__size index) {
    fi__whereabouts c = FI__ZERO;
    for (int axis = fi__rank(x) - 1; axis > 0; axis--) {
        c.at[axis] = fi__size_mod(index, fi__dim(x, axis));
        index = fi__size_div(index, fi__dim(x, axis));
    }
    if (fi__rank(x)) c.at[0] = index;
    return c;
}

static const fi__element *fi__keep_element(const fi__folder *f, fi__element element) {
    return FI__COPY(f->job, &f->job->scratch, fi__element, &element, 1);
}

static fi__size fi__stored_bits(fi__job *job, fi__value x, const void *data, int64_t index) {
    size_t width = fi_type_size(x->type);
    const void *stored = fi__page_in(job, (const char *)data + (size_t)index * width, width);
    return fi__fixed(fi__read_number(x->type, stored, 0).integer);
}

static const fi__element *fi__folded_element(const fi__folder *f, fi__value x, fi__size index) {
    fi__size bits = fi__stored_bits(f->job, x, fi__fold_whole(f->job, x), fi__pin(index));
    return fi__keep_element(f, fi__make_element(x->type, bits));
}

static const fi__element *fi__give_up(fi__folder *f) {
    f->gives_up = true;
    return NULL;
}

static const fi__element *fi__pinned_element(fi__folder *f, fi__value x, fi__size index) {
    return f->may_guard ? fi__folded_element(f, x, index) : fi__give_up(f);
}

static bool fi__folds_as_less(fi__folder *f, fi__size a, fi__size b) {
    if (f->may_guard) return fi__guard_less(a, b);
    bool is_less = fi__surely_less(a, b);
    f->gives_up |= !is_less && !fi__surely_at_most(b, a);
    return is_less;
}

static const fi__element *fi__remembered_element(const fi__folder *f, fi__value x, fi__size index) {
    const fi__element *element =
        x->formulas ? (const fi__element *)fi__table_get(x->formulas, fi__mix_size(0, index))
                    : NULL;
    return element && (element->type != FI_NO_TYPE || !f->may_guard) ? element : NULL;
}

/* NULL if it has yet to be computed. The caller then returns NULL, and is tried again after. */
static const fi__element *fi__want(fi__folder *f, fi__value x, fi__size index) {
    const fi__element *element = fi__remembered_element(f, x, index);
    fi__wanted_element wanted = {x, index};
    if (!element) FI__PUSH(f->job, f->wanted, wanted);
    if (!element || f->may_guard) return element;
    bool is_open = element->type == FI_BOOL && !fi__is_known_element(element);
    return is_open || element->type == FI_NO_TYPE ? fi__give_up(f) : element;
}

/* Sizes of 1 broadcast. */
static const fi__element *fi__want_at(fi__folder *f, fi__value x, const fi__whereabouts *c) {
    fi__size index = fi__fixed(0);
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (!fi__is_unit(x, axis))
            index = fi__size_add(fi__size_mul(index, fi__dim(x, axis)), c->at[axis]);
    return fi__want(f, x, index);
}

/* ---- Each primitive ---- */

/* Exporters look for -1 in a shape, and that is all that can be said of a count. */
static const fi__element *fi__element_from_count(fi__folder *f, fi__op op, const fi__element *a,
                                                 const fi__element *b) {
    if (op != FI__EQUAL || fi__most((a->count ? b : a)->bits) >= 0) return fi__give_up(f);
    return fi__keep_element(f, fi__make_element(FI_BOOL, fi__fixed(0)));
}

static const fi__element *fi__element_of_map(fi__folder *f, fi__value x, fi__whereabouts c) {
    const fi__element *a = fi__want_at(f, x->inputs[0], &c);
    if (x->as.op == FI__WHERE)
        return a ? fi__want_at(f, x->inputs[fi__guard_is(fi__element_bits(a), 0) ? 2 : 1], &c)
                 : NULL;
    const fi__element *b = x->input_count > 1 ? fi__want_at(f, x->inputs[1], &c) : a;
    if (!a || !b) return NULL;
    if (a->count || b->count) return fi__element_from_count(f, x->as.op, a, b);
    return fi__keep_element(f, fi__apply_to_elements(x->as.op, x->type, a, b));
}

static const fi__element *fi__element_of_view(fi__folder *f, fi__value x, fi__whereabouts c) {
    const fi__view_rule *rule = &x->as.view;
    fi__whereabouts source;
    memcpy(source.at, rule->start, sizeof source.at);
    for (int axis = 0; axis < fi__rank(x); axis++) {
        fi__size *at = &source.at[rule->source[axis]];
        *at = fi__size_add(*at, fi__size_times(c.at[axis], rule->step[axis]));
    }
    return fi__want_at(f, x->inputs[0], &source);
}

static bool fi__is_on_axis(fi__folder *f, fi__size at, fi__value x, int axis) {
    return !fi__folds_as_less(f, at, fi__fixed(0)) && fi__folds_as_less(f, at, fi__dim(x, axis));
}

static const fi__element *fi__element_of_pad(fi__folder *f, fi__value x, fi__whereabouts c) {
    for (int axis = 0; axis < fi__rank(x); axis++) {
        c.at[axis] = fi__size_sub(c.at[axis], x->as.before[axis]);
        if (!fi__is_on_axis(f, c.at[axis], x->inputs[0], axis))
            return fi__want(f, x->inputs[1], fi__fixed(0));
    }
    return fi__want_at(f, x->inputs[0], &c);
}

static const fi__element *fi__element_of_concat(fi__folder *f, fi__value x, fi__whereabouts c) {
    int axis = x->as.axis, piece = 0;
    while (piece < x->input_count - 1 &&
           !fi__folds_as_less(f, c.at[axis], fi__dim(x->inputs[piece], axis)))
        c.at[axis] = fi__size_sub(c.at[axis], fi__dim(x->inputs[piece++], axis));
    return fi__want_at(f, x->inputs[piece], &c);
}

static const fi__element *fi__element_of_gather(fi__folder *f, fi__value x, fi__size index) {
    fi__whereabouts c = fi__locate_element(x, index);
    const fi__element *picked = fi__want_at(f, x->inputs[1], &c);
    if (!picked) return NULL;
    if (picked->count) return fi__give_up(f);
    int axis = x->as.axis;
    c.at[axis] = picked->bits;
    if (fi__folds_as_less(f, picked->bits, fi__fixed(0)))
        c.at[axis] = fi__size_add(picked->bits, fi__dim(x->inputs[0], axis));
    /* The reference says what is wrong with an index. */
    return fi__is_on_axis(f, c.at[axis], x->inputs[0], axis) ? fi__want_at(f, x->inputs[0], &c)
                                                             : fi__pinned_element(f, x, index);
}

/* In the reference's order, and with floats rounded only at the end. */
static fi__element fi__total_of_elements(fi__value x, const fi__element **terms, int count) {
    fi__op op = x->as.reduce.op;
    fi_type wide = fi__is_float(x->type) ? FI_F64 : x->type;
    fi__element total = fi__make_element(wide, fi__fixed(fi__reduce_identity(op, wide).integer));
    for (int i = 0; i < count; i++) {
        fi__element term = fi__cast_element(terms[i], wide);
        total = fi__apply_to_elements(op, wide, &total, &term);
    }
    return fi__cast_element(&total, x->type);
}

static const fi__element *fi__element_of_reduce(fi__folder *f, fi__value x, fi__size index) {
    fi__node row = fi__draft(FI__INPUT, x->type, &x->shape, NULL, 0);
    for (int axis = 0; axis < fi__rank(x); axis++)
        row.shape.dims[axis] =
            x->as.reduce.axes >> axis & 1 ? fi__dim(x->inputs[0], axis) : fi__fixed(1);
    if (!fi__has_few_elements(&row)) return fi__pinned_element(f, x, index);
    const fi__element *terms[FI__MOST_FORMULAS];
    fi__whereabouts first = fi__locate_element(x, index);
    int count = (int)fi__actual_count(&row), lacking = 0;
    for (int i = 0; i < count; i++) {
        fi__whereabouts c = fi__locate_element(&row, fi__fixed(i));
        for (int axis = 0; axis < fi__rank(x); axis++)
            c.at[axis] = fi__size_add(c.at[axis], first.at[axis]);
        terms[i] = fi__want_at(f, x->inputs[0], &c);
        if (terms[i] && terms[i]->count) return fi__give_up(f);
        lacking += !terms[i];
    }
    return lacking ? NULL : fi__keep_element(f, fi__total_of_elements(x, terms, count));
}

static const fi__element *fi__element_of_iota(const fi__folder *f, fi__value x, fi__size index) {
    fi__element element = fi__make_element(FI_I64, index);
    return fi__keep_element(f, fi__cast_element(&element, x->type));
}

static bool fi__is_at_hand(fi__value x) { return x->primitive == FI__CONSTANT || x->data; }

/* Whether the reference gives it with no pin. A folder that only tries allows one short step. */
static bool fi__folds_plainly(const fi__folder *f, fi__value x) {
    if (x->is_symbolic || !x->is_constant) return false;
    if (f->may_guard || fi__is_at_hand(x)) return true;
    for (int i = 0; i < x->input_count; i++) {
        fi__value input = x->inputs[i];
        if (input->primitive == FI__RESHAPE && fi__is_single(input)) input = input->inputs[0];
        if (!fi__is_at_hand(input) || fi__actual_count(input) > FI__MOST_FORMULAS) return false;
    }
    return fi__actual_count(x) <= FI__MOST_FORMULAS;
}

static const fi__element *fi__compute_element(fi__folder *f, fi__value x, fi__size index) {
    if (x->primitive == FI__FORMULA)
        return fi__keep_element(f, fi__make_element(x->type, x->as.formula));
    if (x->primitive == FI__IOTA) return fi__element_of_iota(f, x, index);
    if (fi__is_fixed(index) && fi__folds_plainly(f, x)) return fi__folded_element(f, x, index);
    if (x->custom || fi__is_linear_map(x) || x->formulas->count >= FI__MOST_FORMULAS)
        return fi__pinned_element(f, x, index);
    switch (x->primitive) {
    case FI__FENCE:
    case FI__RESHAPE: return fi__want(f, x->inputs[0], index);
    case FI__MAP: return fi__element_of_map(f, x, fi__locate_element(x, index));
    case FI__VIEW: return fi__element_of_view(f, x, fi__locate_element(x, index));
    case FI__PAD: return fi__element_of_pad(f, x, fi__locate_element(x, index));
    case FI__CONCAT: return fi__element_of_concat(f, x, fi__locate_element(x, index));
    case FI__GATHER: return fi__element_of_gather(f, x, index);
    case FI__REDUCE: return fi__element_of_reduce(f, x, index);
    default: return fi__pinned_element(f, x, index);
    }
}

/* ---- Whole values ---- */

static void fi__remember_element(fi__job *job, fi__value x, fi__size index,
                                 const fi__element *element) {
    fi__table_put(job, &job->scratch, x->formulas, fi__mix_size(0, index), (void *)element);
}

/* NULL if the folder gives up. */
static const fi__element *fi__fold_element(fi__folder *f, fi__value value, int64_t index) {
    fi__want(f, value, fi__fixed(index));
    while (f->wanted.count) {
        int depth = f->wanted.count;
        fi__wanted_element top = f->wanted.items[depth - 1];
        if (!top.node->formulas) top.node->formulas = FI__NEW(f->job, fi__table, 1);
        f->gives_up = false;
        const fi__element *element = fi__remembered_element(f, top.node, top.index);
        if (!element) element = fi__compute_element(f, top.node, top.index);
        if (f->gives_up) element = fi__keep_element(f, fi__make_element(FI_NO_TYPE, fi__fixed(0)));
        if (!element) continue;
        fi__remember_element(f->job, top.node, top.index, element);
        f->wanted.count = depth - 1;
    }
    return fi__want(f, value, fi__fixed(index));
}

/* Pins its count. */
static bool fi__folds_to_formulas(fi__value value) {
    return value->is_symbolic && fi__pin(fi__count(value)) <= FI__MOST_FORMULAS &&
           !fi__is_empty(value);
}

const fi__size *fi__evaluate_sizes(fi__job *job, fi__value value) {
    const void *data = fi__folds_to_formulas(value) ? NULL : fi__fold_whole(job, value);
    int64_t count = fi__actual_count(value);
    fi__size *sizes = FI__NEW(job, fi__size, count);
    fi__folder f = {job, FI__ZERO, true, false};
    for (int64_t i = 0; i < count; i++)
        sizes[i] = data ? fi__stored_bits(job, value, data, i)
                        : fi__simplified(fi__element_bits(fi__fold_element(&f, value, i)));
    return sizes;
}

/* Pinning a result ties down less than pinning all that it follows from. */
const void *fi__evaluate_constant(fi__job *job, fi__value value) {
    if (value->data || !fi__folds_to_formulas(value)) return fi__fold_whole(job, value);
    const fi__size *sizes = fi__evaluate_sizes(job, value);
    void *data = FI__NEW(job, char, fi__actual_bytes(value));
    for (int64_t i = 0; i < fi__actual_count(value); i++)
        fi__write_number(value->type, data, i, fi__integer(fi__pin(sizes[i])));
    return data;
}

void fi__declare_count(fi__job *job, fi__value length, fi__size capacity) {
    fi__element count = fi__make_element(FI_I64, capacity);
    count.count = length;
    length->formulas = FI__NEW(job, fi__table, 1);
    fi__remember_element(job, length, fi__fixed(0),
                         FI__COPY(job, &job->scratch, fi__element, &count, 1));
}

const fi__element *fi__try_evaluate_elements(fi__job *job, fi__value value) {
    if (!fi__has_few_elements(value)) return NULL;
    fi__element *elements = FI__NEW(job, fi__element, fi__actual_count(value));
    fi__folder f = {job, FI__ZERO, false, false};
    for (int64_t i = 0; i < fi__actual_count(value); i++) {
        const fi__element *element = fi__fold_element(&f, value, i);
        if (!element) return NULL;
        elements[i] = *element;
    }
    return elements;
}

const fi__size *fi__try_evaluate_sizes(fi__job *job, fi__value value) {
    fi__folder trying = {job, FI__ZERO, false, false};
    if (!value->is_constant || !fi__has_few_elements(value)) return NULL;
    if (fi__folds_plainly(&trying, value)) return fi__evaluate_sizes(job, value);
    const fi__element *elements = fi__try_evaluate_elements(job, value);
    if (!elements) return NULL;
    fi__size *sizes = FI__NEW(job, fi__size, fi__actual_count(value));
    for (int64_t i = 0; i < fi__actual_count(value); i++)
        sizes[i] = fi__simplified(elements[i].bits);
    return sizes;
}
