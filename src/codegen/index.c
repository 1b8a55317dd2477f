/* Index arithmetic, simplified as it is built. */
#include "codegen/program.h"

enum { FI__USUAL_EXPRESSIONS = 32 };

static fi__key fi__expression_key(const fi__expression *e) {
    fi__key key =
        fi__mix(e->form | e->type << 8 | e->op << 16 | e->is_vector << 24, (uint64_t)e->number) ^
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

/* Padding puts coordinates outside a tensor, so its size does not bound their addresses. */
static int64_t fi__index_product(const fi__program *p, int64_t a, int64_t b) {
    const double limit = (double)((int64_t)1 << 56), product = (double)a * (double)b;
    if (product > limit || product < -limit)
        fi__fail(p->job, FI_ERROR_UNSUPPORTED, "a tensor is too large to be addressed");
    return a * b;
}

static void fi__index_range(const fi__program *p, fi__index index, int64_t *low, int64_t *high) {
    *low = *high = index.offset;
    for (int i = 0; i < index.count; i++) {
        const fi__term *term = &index.terms[i];
        *low += fi__index_product(p, term->factor,
                                  term->factor > 0 ? term->atom->low : term->atom->high);
        *high += fi__index_product(p, term->factor,
                                   term->factor > 0 ? term->atom->high : term->atom->low);
    }
}

fi__expr fi__express(fi__program *p, const fi__expression *draft) {
    fi__key key = fi__expression_key(draft);
    fi__expr e = (fi__expr)fi__table_get(&p->by_key, key);
    if (e) return e;
    e = FI__COPY(p->job, p->memory, fi__expression, draft, 1);
    e->id = p->expressions.count;
    if (e->form != FI__NAMED) {
        e->varies = e->is_vector;
        e->is_fixed = e->form == FI__QUOTIENT || e->form == FI__REMAINDER || e->index.count;
        for (int i = 0; i < 3; i++) fi__inherit(e, e->operands[i]);
        for (int i = 0; i < e->index.count; i++) fi__inherit(e, e->index.terms[i].atom);
    }
    if (e->form == FI__SUM) fi__index_range(p, e->index, &e->low, &e->high);
    if (e->form == FI__QUOTIENT) e->high = e->operands[0]->high / e->number;
    if (e->form == FI__REMAINDER || e->form == FI__POSITION) e->high = e->number - 1;
    /* The margin lets a loop counter or a thread number pass the end. */
    p->is_wide |= FI__MAX(e->high, -e->low) > INT32_MAX - (1 << 20);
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

fi__index fi__counter(fi__program *p, const char *name, int64_t extent, fi__phase phase,
                      bool is_fixed) {
    fi__expression draft = FI__ZERO;
    draft.name = name;
    draft.phase = phase;
    draft.high = extent - 1;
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
    p->lane = fi__counter(p, "l", lanes, FI__BEFORE_ANCHOR, true).terms[0].atom;
    p->lane->varies = true;
    return p;
}

fi__index fi__index_of(fi__program *p, fi__expr atom) {
    if (atom->form == FI__SUM) return atom->index;
    fi__term term = {atom, 1};
    fi__index index = {0, 1, FI__COPY(p->job, p->memory, fi__term, &term, 1)};
    return index;
}

fi__index fi__add_scaled(fi__program *p, fi__index a, fi__index b, int64_t factor) {
    a.offset += fi__index_product(p, factor, b.offset);
    if (!b.count || !factor) return a;
    fi__term *terms = FI__KEEP(p->job, p->memory, fi__term, a.count + b.count);
    fi__index sum = {a.offset, 0, terms};
    int i = 0;
    for (int j = 0; j < b.count; j++) {
        fi__term term = {b.terms[j].atom, fi__index_product(p, factor, b.terms[j].factor)};
        while (i < a.count && a.terms[i].atom->id < term.atom->id)
            terms[sum.count++] = a.terms[i++];
        if (i < a.count && a.terms[i].atom == term.atom) term.factor += a.terms[i++].factor;
        if (term.factor) terms[sum.count++] = term;
    }
    while (i < a.count) terms[sum.count++] = a.terms[i++];
    return sum;
}

int64_t fi__factor_of(fi__index index, fi__expr atom) {
    for (int i = 0; i < index.count; i++)
        if (index.terms[i].atom == atom) return index.terms[i].factor;
    return 0;
}

/* x / d * d + x % d is x, which is how contiguous axes collapse. */
static fi__index fi__recombine(fi__program *p, fi__index index) {
    for (int i = index.count - 1; i >= 0; i--) {
        fi__term term = index.terms[i];
        if (term.atom->form != FI__REMAINDER) continue;
        fi__expr dividend = term.atom->operands[0], quotient = term.atom->operands[1];
        if (fi__factor_of(index, quotient) != term.factor * term.atom->number) continue;
        index = fi__add_scaled(p, index, fi__index_of(p, term.atom), -term.factor);
        index =
            fi__add_scaled(p, index, fi__index_of(p, quotient), -term.factor * term.atom->number);
        index = fi__add_scaled(p, index, fi__index_of(p, dividend), term.factor);
        i = index.count;
    }
    return index;
}

fi__expr fi__index_value(fi__program *p, fi__index index) {
    fi__expression draft = FI__ZERO;
    draft.form = FI__SUM;
    draft.index = index = fi__recombine(p, index);
    if (!index.offset && index.count == 1 && index.terms[0].factor == 1) return index.terms[0].atom;
    return fi__express(p, &draft);
}

static int64_t fi__floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

/* index = divisor * result + rest, where the rest has the terms that do not divide, and its lowest
   value is in [0, divisor). */
static fi__index fi__split_multiples(fi__program *p, fi__index index, int64_t divisor,
                                     fi__index *rest) {
    fi__term *terms = FI__KEEP(p->job, p->memory, fi__term, index.count);
    fi__index whole = {0, 0, terms};
    for (int i = 0; i < index.count; i++) {
        if (index.terms[i].factor % divisor) continue;
        terms[whole.count] = index.terms[i];
        terms[whole.count++].factor /= divisor;
    }
    int64_t low, high;
    *rest = fi__add_scaled(p, index, whole, -divisor);
    fi__index_range(p, *rest, &low, &high);
    whole.offset = fi__floor_div(low, divisor);
    rest->offset -= whole.offset * divisor;
    return whole;
}

bool fi__is_aligned_run(fi__program *p, fi__index index, fi__index *first) {
    index = fi__recombine(p, index);
    if (fi__factor_of(index, p->lane) != 1) return false;
    *first = fi__add_scaled(p, index, fi__index_of(p, p->lane), -1);
    for (int i = 0; i < first->count; i++)
        if (first->terms[i].factor % p->lanes || first->terms[i].atom->varies) return false;
    return first->offset % p->lanes == 0;
}

fi__index fi__divide(fi__program *p, fi__index index, int64_t divisor, fi__index *remainder) {
    fi__index rest, first, whole = fi__split_multiples(p, fi__recombine(p, index), divisor, &rest);
    int64_t low, high;
    fi__index_range(p, rest, &low, &high);
    if (high < divisor) {
        *remainder = rest;
        return whole;
    }
    /* All lanes have one quotient, and stay a run in the remainder. */
    if (divisor % p->lanes == 0 && fi__is_aligned_run(p, rest, &first)) {
        fi__index vector = fi__split_multiples(p, first, p->lanes, &rest);
        fi__index quotient = fi__divide(p, vector, divisor / p->lanes, &rest);
        *remainder = fi__add_scaled(p, fi__index_of(p, p->lane), rest, p->lanes);
        return fi__add_scaled(p, whole, quotient, 1);
    }
    fi__expression draft = FI__ZERO;
    draft.form = FI__QUOTIENT;
    draft.operands[0] = fi__index_value(p, rest);
    draft.number = divisor;
    draft.operands[1] = fi__express(p, &draft);
    draft.form = FI__REMAINDER;
    *remainder = fi__index_of(p, fi__express(p, &draft));
    return fi__add_scaled(p, whole, fi__index_of(p, draft.operands[1]), 1);
}

fi__expr fi__inside(fi__program *p, fi__index index, int64_t extent) {
    int64_t low, high;
    fi__index_range(p, index, &low, &high);
    return low >= 0 && high < extent ? NULL : fi__test_inside(p, index, extent);
}

fi__expr fi__test_inside(fi__program *p, fi__index index, int64_t extent) {
    fi__index first;
    if (extent % p->lanes == 0 && fi__is_aligned_run(p, index, &first)) index = first;
    fi__expression draft = FI__ZERO;
    draft.form = FI__INSIDE;
    draft.type = FI_BOOL;
    draft.operands[0] = fi__index_value(p, index);
    draft.number = extent;
    p->is_wide |= extent > INT32_MAX;
    return fi__express(p, &draft);
}

fi__index fi__clamp_below(fi__program *p, fi__index index, int64_t extent) {
    fi__expression draft = FI__ZERO;
    draft.form = FI__POSITION;
    draft.operands[0] = fi__index_value(p, index);
    draft.number = extent;
    return fi__index_of(p, fi__express(p, &draft));
}

/* Spreads a row-major position over `count` axes. The first of them is not wrapped. */
static void fi__unflatten(fi__program *p, fi__index position, const int64_t *dims, int count,
                          fi__index *at) {
    int first = 0;
    while (first < count - 1 && dims[first] == 1) first++;
    for (int axis = count - 1; axis > first; axis--)
        position = fi__divide(p, position, dims[axis], &at[axis]);
    if (count) at[first] = position;
}

fi__coordinates fi__reshape_place(fi__program *p, const fi__coordinates *place,
                                  const fi__shape *from, const fi__shape *to) {
    if (fi__same_shape(from, to)) return *place;
    /* Each shortest run of axes that both shapes agree on is converted by itself. */
    fi__coordinates result = FI__ZERO;
    for (int source = 0, target = 0; source < from->rank;) {
        fi__index position = FI__ZERO, none = FI__ZERO;
        int64_t taken = 1, given = 1;
        int first_target = target;
        do {
            int64_t size = from->dims[source++];
            if (size > 1)
                position = fi__add_scaled(p, place->at[source - 1],
                                          fi__add_scaled(p, none, position, size), 1);
            for (taken *= size; given < taken;) given *= to->dims[target++];
        } while (given != taken);
        fi__unflatten(p, position, to->dims + first_target, target - first_target,
                      result.at + first_target);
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
            fi__round_up(walk->shape.dims[walk->inner], walk->pads_inner ? walk->lanes : 1);
    return shape;
}

int64_t fi__walk_length(const fi__walk *walk) {
    fi__shape shape = fi__walked_shape(walk);
    return fi__ceil_div(fi__elements(&shape), walk->lanes);
}

fi__coordinates fi__walk_to(fi__program *p, const fi__walk *walk, fi__index steps) {
    fi__index none = FI__ZERO, lane = walk->lanes > 1 ? fi__index_of(p, p->lane) : none;
    fi__index position = fi__add_scaled(p, lane, steps, walk->lanes);
    fi__shape shape = fi__walked_shape(walk);
    fi__coordinates ordered = FI__ZERO, place = FI__ZERO;
    fi__unflatten(p, position, shape.dims, shape.rank, ordered.at);
    for (int axis = 0; axis < shape.rank; axis++)
        place.at[axis] =
            ordered.at[axis == walk->inner ? shape.rank - 1 : axis - (axis > walk->inner)];

    int64_t end = walk->pads_inner ? walk->shape.dims[walk->inner] : fi__elements(&shape);
    fi__index along = walk->pads_inner ? place.at[walk->inner] : position;
    if (end % walk->lanes)
        p->tail = fi__index_value(p, fi__add_scaled(p, fi__offset_by(lane, end), along, -1));
    return place;
}
