/* Index arithmetic, simplified as it is built. It goes by what is sure of the sizes, and takes a
   general form elsewhere, so it records no guard. */
#include "codegen/program.h"

#include <math.h>

enum { FI__USUAL_EXPRESSIONS = 32 };

static fi__key fi__expression_key(const fi__expression *e) {
    fi__key key =
        fi__mix_size(e->form | e->type << 8 | e->op << 16 | e->is_vector << 24, e->number) ^
        e->role;
    for (int i = 0; i < 3; i++)
        if (e->operands[i]) key = fi__mix(key, (uint64_t)e->operands[i]->id << 2 | (uint64_t)i);
    if (e->memref) key = fi__mix(key, (uintptr_t)e->memref->buffer);
    if (e->name) key = fi__mix(fi__mix_string(key, e->name), (uint64_t)e->phase);
    return e->form == FI__SUM ? fi__mix_index(key, &e->index) : key;
}

static void fi__inherit(fi__expr e, fi__expr operand) {
    if (!operand) return;
    e->phase = FI__MAX(e->phase, operand->phase);
    e->varies |= operand->varies;
    e->is_fixed &= operand->is_fixed;
}

/* The largest that it can have. */
static double fi__most_magnitude(fi__size size) {
    return fmax(-(double)fi__least(size), (double)fi__most(size));
}

/* Padding puts coordinates outside a tensor, so its size does not bound their addresses. */
static fi__size fi__index_product(const fi__program *p, fi__size a, fi__size b) {
    const double limit = (double)((int64_t)1 << 56);
    if (fi__most_magnitude(a) * fi__most_magnitude(b) > limit &&
        fabs((double)fi__pin(a) * (double)fi__pin(b)) > limit)
        fi__fail(p->job, FI_ERROR_UNSUPPORTED, "a tensor is too large to be addressed");
    return fi__size_mul(a, b);
}

static void fi__index_range(const fi__program *p, fi__index index, fi__size *low, fi__size *high) {
    *low = *high = index.offset;
    for (int i = 0; i < index.count; i++) {
        const fi__term *term = &index.terms[i];
        fi__size first = fi__index_product(p, term->factor, term->atom->low);
        fi__size last = fi__index_product(p, term->factor, term->atom->high);
        bool rises = fi__least(term->factor) >= 0;
        *low = fi__size_add(*low, rises ? first : fi__size_min(first, last));
        *high = fi__size_add(*high, rises ? last : fi__size_max(first, last));
    }
}

/* Between a formula and a number the bucket would decide, and so each would need its own kernel. */
static bool fi__stays_below(fi__size high, fi__size limit) {
    bool are_alike = fi__is_fixed(high) == fi__is_fixed(limit) || fi__surely_is(high, 0);
    return are_alike && fi__surely_less(high, limit);
}

/* The last of b * t places has the quotient b - 1, which is simpler than (b * t - 1) / t. */
static fi__size fi__highest_quotient(fi__size high, fi__size divisor) {
    fi__size end = fi__size_plus(high, 1);
    return fi__surely_multiple(end, divisor) ? fi__size_plus(fi__size_div(end, divisor), -1)
                                             : fi__size_div(high, divisor);
}

fi__expr fi__express(fi__program *p, const fi__expression *draft) {
    fi__key key = fi__expression_key(draft);
    fi__expr e = (fi__expr)fi__table_get(&p->by_key, key);
    if (e) return e;
    e = FI__COPY(p->job, p->memory, fi__expression, draft, 1);
    e->id = p->expressions.count;
    if (e->form != FI__NAMED) {
        e->varies = e->is_vector;
        bool divides = e->form == FI__QUOTIENT || e->form == FI__REMAINDER;
        e->is_fixed = divides ? fi__is_fixed(e->number) : e->index.count != 0;
        for (int i = 0; i < 3; i++) fi__inherit(e, e->operands[i]);
        for (int i = 0; i < e->index.count; i++) fi__inherit(e, e->index.terms[i].atom);
    }
    if (e->form == FI__SUM) fi__index_range(p, e->index, &e->low, &e->high);
    if (e->form == FI__QUOTIENT) e->high = fi__highest_quotient(e->operands[0]->high, e->number);
    if (e->form == FI__REMAINDER || e->form == FI__POSITION) e->high = fi__size_plus(e->number, -1);
    /* The margin lets a loop counter or a thread number pass the end. */
    p->is_wide |=
        fmax(fi__most_magnitude(e->low), fi__most_magnitude(e->high)) > INT32_MAX - (1 << 20);
    FI__PUSH_IN(p->job, p->memory, p->expressions, e);
    fi__table_put(p->job, p->memory, &p->by_key, key, e);
    return e;
}

fi__expr fi__named_value(fi__program *p, const char *name, fi_type type, fi__phase phase,
                         bool varies) {
    fi__expression draft = FI__ZERO;
    draft.name = name;
    draft.type = type;
    draft.phase = phase;
    draft.varies = varies;
    return fi__express(p, &draft);
}

fi__index fi__counter(fi__program *p, const char *name, fi__size extent, fi__phase phase,
                      bool is_fixed) {
    fi__expression draft = FI__ZERO;
    draft.name = name;
    draft.phase = phase;
    draft.high = fi__size_plus(extent, -1);
    draft.is_fixed = is_fixed;
    return fi__index_of(p, fi__express(p, &draft));
}

fi__coordinates fi__every_place(fi__program *p, const fi__shape *shape) {
    static const char *const names[FI_MAX_RANK] = {"0", "1", "2", "3", "4",  "5",
                                                   "6", "7", "8", "9", "10", "11"};
    fi__coordinates place = FI__ZERO;
    for (int axis = 0; axis < shape->rank; axis++)
        place.at[axis] = fi__counter(p, names[axis], shape->dims[axis], FI__BEFORE_ANCHOR, false);
    return place;
}

fi__program *fi__program_create(fi__memrefs *memrefs, int lanes) {
    fi__program *p = FI__KEEP(memrefs->job, memrefs->programs, fi__program, 1);
    p->job = memrefs->job;
    p->memory = memrefs->programs;
    p->memrefs = memrefs;
    p->lanes = lanes;
    FI__RESERVE(p->job, p->memory, p->expressions, FI__USUAL_EXPRESSIONS);
    fi__table_reserve(p->job, p->memory, &p->by_key, FI__USUAL_EXPRESSIONS);
    p->lane = fi__counter(p, "l", fi__fixed(lanes), FI__BEFORE_ANCHOR, true).terms[0].atom;
    p->lane->varies = true;
    return p;
}

fi__index fi__index_of(fi__program *p, fi__expr atom) {
    if (atom->form == FI__SUM) return atom->index;
    fi__term term = {atom, fi__fixed(1)};
    fi__index index = {fi__fixed(0), 1, FI__COPY(p->job, p->memory, fi__term, &term, 1)};
    return index;
}

fi__index fi__add_scaled(fi__program *p, fi__index a, fi__index b, fi__size factor) {
    if (fi__surely_is(factor, 0)) return a;
    a = fi__offset_by(a, fi__index_product(p, factor, b.offset));
    if (!b.count) return a;
    fi__term *terms = FI__KEEP(p->job, p->memory, fi__term, a.count + b.count);
    fi__index sum = {a.offset, 0, terms};
    int i = 0;
    for (int j = 0; j < b.count; j++) {
        fi__term term = {b.terms[j].atom, fi__index_product(p, factor, b.terms[j].factor)};
        while (i < a.count && a.terms[i].atom->id < term.atom->id)
            terms[sum.count++] = a.terms[i++];
        if (i < a.count && a.terms[i].atom == term.atom)
            term.factor = fi__size_add(term.factor, a.terms[i++].factor);
        if (!fi__surely_is(term.factor, 0)) terms[sum.count++] = term;
    }
    while (i < a.count) terms[sum.count++] = a.terms[i++];
    return sum;
}

static fi__index fi__subtract_scaled(fi__program *p, fi__index a, fi__index b, fi__size factor) {
    return fi__add_scaled(p, a, b, fi__size_times(factor, -1));
}

fi__size fi__factor_of(fi__index index, fi__expr atom) {
    for (int i = 0; i < index.count; i++)
        if (index.terms[i].atom == atom) return index.terms[i].factor;
    return fi__fixed(0);
}

/* x / d * d + x % d is x, which is how contiguous axes collapse. */
static fi__index fi__recombine(fi__program *p, fi__index index) {
    for (int i = index.count - 1; i >= 0; i--) {
        fi__term term = index.terms[i];
        if (term.atom->form != FI__REMAINDER) continue;
        fi__expr dividend = term.atom->operands[0], quotient = term.atom->operands[1];
        fi__size stride = fi__size_mul(term.factor, term.atom->number);
        if (!fi__surely_equal(fi__factor_of(index, quotient), stride)) continue;
        index = fi__subtract_scaled(p, index, fi__index_of(p, term.atom), term.factor);
        index = fi__subtract_scaled(p, index, fi__index_of(p, quotient), stride);
        index = fi__add_scaled(p, index, fi__index_of(p, dividend), term.factor);
        i = index.count;
    }
    return index;
}

fi__expr fi__index_value(fi__program *p, fi__index index) {
    fi__expression draft = FI__ZERO;
    draft.form = FI__SUM;
    draft.index = index = fi__recombine(p, index);
    bool is_atom = fi__surely_is(index.offset, 0) && index.count == 1 &&
                   fi__surely_is(index.terms[0].factor, 1);
    return is_atom ? index.terms[0].atom : fi__express(p, &draft);
}

/* index = divisor * result + rest, where the rest has the terms that may not divide, and is never
   negative. */
static fi__index fi__split_multiples(fi__program *p, fi__index index, fi__size divisor,
                                     fi__index *rest) {
    fi__term *terms = FI__KEEP(p->job, p->memory, fi__term, index.count);
    fi__index whole = {fi__fixed(0), 0, terms};
    for (int i = 0; i < index.count; i++) {
        fi__term term = index.terms[i];
        if (!fi__surely_multiple(term.factor, divisor)) continue;
        term.factor = fi__size_div(term.factor, divisor);
        terms[whole.count++] = term;
    }
    fi__size low, high;
    *rest = fi__subtract_scaled(p, index, whole, divisor);
    fi__index_range(p, *rest, &low, &high);
    /* A quotient of formulas that is not exact would be 0 in some buckets, and change the text. */
    bool are_plain = fi__is_fixed(low) && fi__is_fixed(divisor);
    if (are_plain || fi__least(low) < 0 || fi__surely_multiple(low, divisor))
        whole.offset = fi__size_div(low, divisor);
    rest->offset = fi__size_sub(rest->offset, fi__size_mul(whole.offset, divisor));
    return whole;
}

bool fi__is_aligned_run(fi__program *p, fi__index index, fi__index *first) {
    index = fi__recombine(p, index);
    if (!fi__surely_is(fi__factor_of(index, p->lane), 1)) return false;
    *first = fi__add_times(p, index, fi__index_of(p, p->lane), -1);
    for (int i = 0; i < first->count; i++)
        if (!fi__fills_lanes(first->terms[i].factor, p->lanes) || first->terms[i].atom->varies)
            return false;
    return fi__fills_lanes(first->offset, p->lanes);
}

fi__index fi__divide(fi__program *p, fi__index index, fi__size divisor, fi__index *remainder) {
    fi__index rest, first, whole = fi__split_multiples(p, fi__recombine(p, index), divisor, &rest);
    fi__size low, high;
    fi__index_range(p, rest, &low, &high);
    if (fi__stays_below(high, divisor)) {
        *remainder = rest;
        return whole;
    }
    /* All lanes have one quotient, and stay a run in the remainder. */
    if (fi__fills_lanes(divisor, p->lanes) && fi__is_aligned_run(p, rest, &first)) {
        fi__index vector = fi__split_multiples(p, first, fi__fixed(p->lanes), &rest);
        fi__index quotient = fi__divide(p, vector, fi__size_over(divisor, p->lanes), &rest);
        *remainder = fi__add_times(p, fi__index_of(p, p->lane), rest, p->lanes);
        return fi__add_times(p, whole, quotient, 1);
    }
    fi__expression draft = FI__ZERO;
    draft.form = FI__QUOTIENT;
    draft.operands[0] = fi__index_value(p, rest);
    draft.number = divisor;
    draft.operands[1] = fi__express(p, &draft);
    draft.form = FI__REMAINDER;
    *remainder = fi__index_of(p, fi__express(p, &draft));
    return fi__add_times(p, whole, fi__index_of(p, draft.operands[1]), 1);
}

fi__expr fi__inside(fi__program *p, fi__index index, fi__size extent) {
    fi__size low, high;
    fi__index first;
    fi__index_range(p, index, &low, &high);
    if (fi__least(low) >= 0 && fi__stays_below(high, extent)) return NULL;
    if (fi__fills_lanes(extent, p->lanes) && fi__is_aligned_run(p, index, &first)) index = first;
    fi__expression draft = FI__ZERO;
    draft.form = FI__INSIDE;
    draft.type = FI_BOOL;
    draft.operands[0] = fi__index_value(p, index);
    draft.number = extent;
    p->is_wide |= fi__most(extent) > INT32_MAX;
    return fi__express(p, &draft);
}

fi__index fi__clamp_below(fi__program *p, fi__index index, fi__size extent) {
    fi__expression draft = FI__ZERO;
    draft.form = FI__POSITION;
    draft.operands[0] = fi__index_value(p, index);
    draft.number = extent;
    return fi__index_of(p, fi__express(p, &draft));
}

/* Spreads a row-major position over `count` axes. The first of them is not wrapped. */
static void fi__unflatten(fi__program *p, fi__index position, const fi__size *dims, int count,
                          fi__index *at) {
    int first = 0;
    while (first < count - 1 && fi__surely_is(dims[first], 1)) first++;
    for (int axis = count - 1; axis > first; axis--)
        position = fi__divide(p, position, dims[axis], &at[axis]);
    if (count) at[first] = position;
}

/* The end of the fewest axes from `begin` on that surely hold `elements`, or -1. */
static int fi__end_of_run(const fi__shape *shape, int begin, fi__size elements) {
    fi__size held = fi__fixed(1);
    int end = begin;
    for (; !fi__surely_equal(held, elements); end++) {
        if (end == shape->rank) return -1;
        held = fi__size_mul(held, shape->dims[end]);
    }
    return end;
}

fi__coordinates fi__reshape_place(fi__program *p, const fi__coordinates *place,
                                  const fi__shape *from, const fi__shape *to) {
    if (fi__surely_same_shape(from, to)) return *place;
    /* Each shortest run of axes that both shapes agree on is converted by itself. */
    fi__coordinates result = FI__ZERO;
    for (int source = 0, target = 0, end; source < from->rank; target = end) {
        fi__index position = FI__ZERO;
        fi__size taken = fi__fixed(1);
        do {
            fi__size size = from->dims[source];
            if (!fi__surely_is(size, 1))
                position = fi__add_scaled(p, place->at[source], position, size);
            taken = fi__size_mul(taken, size);
            end = fi__end_of_run(to, target, taken);
        } while (++source < from->rank && end < 0);
        if (end < 0) end = to->rank;
        fi__unflatten(p, position, to->dims + target, end - target, result.at + target);
    }
    return result;
}

/* The walk's sizes, slowest first. */
static fi__shape fi__walked_shape(const fi__walk *walk) {
    fi__shape shape = FI__ZERO;
    for (int axis = 0; axis < walk->shape.rank; axis++)
        if (axis != walk->inner) shape.dims[shape.rank++] = walk->shape.dims[axis];
    if (walk->shape.rank)
        shape.dims[shape.rank++] =
            fi__size_round_up(walk->shape.dims[walk->inner], walk->pads_inner ? walk->lanes : 1);
    return shape;
}

fi__size fi__walk_length(const fi__walk *walk) {
    fi__shape shape = fi__walked_shape(walk);
    return fi__size_ceil_over(fi__elements(&shape), walk->lanes);
}

fi__coordinates fi__walk_to(fi__program *p, const fi__walk *walk, fi__index steps) {
    fi__index none = FI__ZERO, lane = walk->lanes > 1 ? fi__index_of(p, p->lane) : none;
    fi__index position = fi__add_times(p, lane, steps, walk->lanes);
    fi__shape shape = fi__walked_shape(walk);
    fi__coordinates ordered = FI__ZERO, place = FI__ZERO;
    fi__unflatten(p, position, shape.dims, shape.rank, ordered.at);
    for (int axis = 0; axis < shape.rank; axis++)
        place.at[axis] =
            ordered.at[axis == walk->inner ? shape.rank - 1 : axis - (axis > walk->inner)];

    fi__size end = walk->pads_inner ? walk->shape.dims[walk->inner] : fi__elements(&shape);
    fi__index along = walk->pads_inner ? place.at[walk->inner] : position;
    if (!fi__fills_lanes(end, walk->lanes))
        p->tail = fi__index_value(p, fi__add_times(p, fi__offset_by(lane, end), along, -1));
    return place;
}
