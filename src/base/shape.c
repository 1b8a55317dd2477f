#include "base/shape.h"

static void fi__push_dim(fi__job *job, fi__shape *shape, fi__size size) {
    if (shape->rank == FI_MAX_RANK)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "a tensor has more than %d axes", FI_MAX_RANK);
    if (size.formula) size = fi__bounded(size);
    if (fi__guard_below(size, 0))
        fi__fail(job, FI_ERROR_MODEL, "a size is negative: %lld", (long long)size.value);
    shape->dims[shape->rank++] = size;
}

/* Empty axes count as 1, so that no partial product of the sizes can overflow. */
static bool fi__may_be_too_large(const fi__shape *shape) {
    double elements = 1; /* exact up to the limit */
    for (int axis = 0; axis < shape->rank; axis++)
        elements *= (double)FI__MAX(fi__most(shape->dims[axis]), 1);
    return elements > (double)FI__MAX_ELEMENTS;
}

static void fi__check_elements(fi__job *job, const fi__shape *shape) {
    if (!fi__may_be_too_large(shape)) return;
    for (int axis = 0; axis < shape->rank; axis++) fi__pin(shape->dims[axis]);
    if (fi__may_be_too_large(shape))
        fi__fail(job, FI_ERROR_MODEL, "a tensor of %s is too large", fi__shape_text(job, shape));
}

void fi__append_dim(fi__job *job, fi__shape *shape, fi__size size) {
    fi__push_dim(job, shape, size);
    fi__check_elements(job, shape);
}

fi__shape fi__make_shape(fi__job *job, int rank, const fi__size *dims) {
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < rank; axis++) fi__push_dim(job, &shape, dims[axis]);
    fi__check_elements(job, &shape);
    return shape;
}

fi__shape fi__fixed_shape(fi__job *job, int rank, const int64_t *dims) {
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < rank; axis++) fi__push_dim(job, &shape, fi__fixed(dims[axis]));
    fi__check_elements(job, &shape);
    return shape;
}

fi__size fi__span(const fi__shape *shape, int begin, int end) {
    fi__size symbolic = fi__fixed(1);
    int64_t plain = 1;
    for (int axis = begin; axis < end; axis++) {
        if (shape->dims[axis].formula) symbolic = fi__size_mul(symbolic, shape->dims[axis]);
        else plain *= shape->dims[axis].value;
    }
    return fi__size_times(symbolic, plain);
}

bool fi__guard_same_shape(const fi__shape *a, const fi__shape *b) {
    if (a->rank != b->rank) return false;
    /* One axis that surely differs needs no guard on the others. */
    for (int axis = 0; axis < a->rank; axis++)
        if (a->dims[axis].value != b->dims[axis].value &&
            (fi__surely_less(a->dims[axis], b->dims[axis]) ||
             fi__surely_less(b->dims[axis], a->dims[axis])))
            return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (!fi__guard_equal(a->dims[axis], b->dims[axis])) return false;
    return true;
}

bool fi__surely_same_shape(const fi__shape *a, const fi__shape *b) {
    for (int axis = 0; axis < a->rank; axis++)
        if (!fi__surely_equal(a->dims[axis], b->dims[axis])) return false;
    return a->rank == b->rank;
}

void fi__set_tensor_shape(fi_tensor *tensor, fi_type type, const fi__shape *shape) {
    tensor->type = type;
    tensor->rank = shape->rank;
    for (int axis = 0; axis < FI_MAX_RANK; axis++) tensor->shape[axis] = shape->dims[axis].value;
}

void fi__append_shape(fi__job *job, fi__text *text, const fi__shape *shape) {
    if (!shape->rank) fi__append_string(job, text, "scalar");
    for (int axis = 0; axis < shape->rank; axis++)
        fi__append_integer(job, text, axis ? "x" : "", shape->dims[axis].value);
}

const char *fi__shape_text(fi__job *job, const fi__shape *shape) {
    fi__text text = FI__ZERO;
    fi__append_shape(job, &text, shape);
    return text.items;
}
