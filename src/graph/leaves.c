/* The primitives with no inputs: slots, constants, formulas and iota. */
#include "graph/graph.h"

fi__value fi__slot_value(fi__graph *g, int slot, fi_type type, const fi__shape *shape) {
    fi__node draft = fi__draft(FI__INPUT, type, shape, NULL, 0);
    draft.as.slot = slot;
    return fi__finish(g, &draft);
}

/* ---- Constants ---- */

/* Given elements fit only one shape, unless there are none. */
static fi__node fi__constant_draft(fi_type type, const fi__shape *shape) {
    fi__node draft = fi__draft(FI__CONSTANT, type, shape, NULL, 0);
    if (fi__is_empty(&draft)) return draft;
    for (int axis = 0; axis < shape->rank; axis++)
        draft.shape.dims[axis] = fi__fixed(fi__pin(shape->dims[axis]));
    return draft;
}

fi__value fi__constant(fi__graph *g, fi_type type, const fi__shape *shape, const void *data) {
    fi__node draft = fi__constant_draft(type, shape);
    draft.data = data;
    /* Exporters repeat small constants, and what is built on them should be seen as repeated. */
    draft.key = fi__actual_count(&draft) <= FI_MAX_RANK
                    ? fi__mix_bytes(0, data, fi__actual_bytes(&draft))
                    : fi__mix(1, (uintptr_t)data);
    return fi__intern(g, &draft);
}

fi__value fi__literal(fi__graph *g, fi_type type, const fi__shape *shape, const void *data) {
    fi__node draft = fi__constant_draft(type, shape);
    size_t bytes = fi__actual_bytes(&draft);
    draft.data = FI__COPY(g->job, &g->job->scratch, char, data, bytes);
    draft.key = fi__mix_bytes(0, draft.data, bytes);
    return fi__intern(g, &draft);
}

fi__value fi__number_value(fi__graph *g, fi_type type, fi__number number) {
    fi__shape scalar = FI__ZERO;
    uint64_t stored = 0;
    fi__write_number(type, &stored, 0, number);
    return fi__literal(g, type, &scalar, &stored);
}

fi__value fi__scalar(fi__graph *g, fi_type type, double value) {
    fi__number number = {value};
    return fi__number_value(g, type, fi__convert_number(number, FI_F64, type));
}

fi__value fi__filled(fi__graph *g, fi_type type, const fi__shape *shape, fi__number number) {
    return fi__broadcast(g, fi__number_value(g, type, number), shape);
}

/* ---- What follows from sizes ---- */

fi__value fi__iota(fi__graph *g, fi_type type, fi__size count) {
    fi__shape shape = fi__make_shape(g->job, 1, &count);
    fi__node draft = fi__draft(FI__IOTA, type, &shape, NULL, 0);
    return fi__finish(g, &draft);
}

fi__value fi__formula_value(fi__graph *g, fi_type type, fi__size bits) {
    if (fi__is_fixed(bits)) return fi__number_value(g, type, fi__integer(fi__pin(bits)));
    fi__shape scalar = FI__ZERO;
    fi__node draft = fi__draft(FI__FORMULA, type, &scalar, NULL, 0);
    draft.as.formula = bits;
    return fi__intern(g, &draft);
}

static fi__value fi__fixed_list(fi__graph *g, fi_type type, const fi__shape *shape,
                                const fi__size *bits, int count) {
    void *data = fi__allocate(g->job, &g->job->scratch, (size_t)count, fi_type_size(type));
    for (int i = 0; i < count; i++) fi__write_number(type, data, i, fi__integer(fi__pin(bits[i])));
    return fi__literal(g, type, shape, data);
}

fi__value fi__formula_list(fi__graph *g, fi_type type, const fi__shape *shape,
                           const fi__size *bits) {
    int count = (int)fi__pin(fi__elements(shape)), fixed = 0;
    while (fixed < count && fi__is_fixed(bits[fixed])) fixed++;
    if (fixed == count) return fi__fixed_list(g, type, shape, bits, count);
    fi__value *pieces = FI__NEW(g->job, fi__value, count);
    for (int i = 0; i < count; i++)
        pieces[i] = fi__with_rank(g, fi__formula_value(g, type, bits[i]), 1);
    return fi__reshape(g, fi__concat(g, pieces, count, 0), shape);
}

bool fi__surely_fits(fi__size size, fi_type type) {
    if (fi__is_float(type) || fi__is_code(type)) return false;
    int64_t largest = type == FI_U64 ? INT64_MAX : fi__reduce_identity(FI__MIN, type).integer;
    return fi__least(size) >= fi__reduce_identity(FI__MAX, type).integer &&
           fi__most(size) <= largest;
}

static int64_t fi__bits_after_cast(const int64_t *arguments) {
    fi_type from = (fi_type)arguments[1], to = (fi_type)arguments[2];
    return fi__convert_number(fi__integer(arguments[0]), from, to).integer;
}

fi__size fi__convert_bits(fi__size bits, fi_type from, fi_type to) {
    if (!fi__is_float(from) && fi__surely_fits(bits, to)) return bits;
    fi__size arguments[] = {bits, fi__fixed(from), fi__fixed(to)};
    return fi__size_call(fi__bits_after_cast, arguments, FI__COUNT(arguments));
}

fi__value fi__size_value(fi__graph *g, fi_type type, fi__size size) {
    return fi__formula_value(g, type, fi__convert_bits(size, FI_I64, type));
}
