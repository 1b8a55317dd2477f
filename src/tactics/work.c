/* What a launch has to do at the least: its arithmetic, and the elements that it touches. */
#include "tactics/tactics.h"

#include <math.h>
#include <stdlib.h>

/* A filter as the model has it, before it was padded and arranged for a kernel. */
static fi__value fi__as_given(fi__value x) {
    enum { MOST_STEPS = 16 };
    for (int step = 0; step < MOST_STEPS; step++, x = x->inputs[0])
        if (!fi__has_trait(x, FI__INDEXES) || fi__actual_count(x->inputs[0]) > fi__actual_count(x))
            break;
    return x;
}

/* ---- Arithmetic ---- */

/* The pairs of a query and a key that count, in one head. */
static double fi__attended_pairs(fi__value attention) {
    const fi__attention_rule *rule = &attention->as.attention;
    double queries = (double)fi__dim(attention->inputs[FI__QUERIES], 1).value;
    double keys = (double)fi__dim(attention->inputs[FI__KEYS], 1).value;
    double diagonal = (double)rule->diagonal.value;
    if (!rule->ends_at_diagonal) return queries * keys;
    /* Query `q` sees q + diagonal + 1 keys: none before `first`, and all from `last` on. */
    double first = fmin(fmax(-diagonal, 0), queries);
    double last = fmin(fmax(keys - diagonal, first), queries);
    return (last - first) * ((first + last + 1) / 2 + diagonal) + (queries - last) * keys;
}

double fi__flops(fi__value node) {
    bool is_float = fi__is_float(node->type);
    switch (node->primitive) {
    case FI__MAP:
        return is_float && !fi__is_map_with(node, FI__IS_FREE) ? (double)fi__actual_count(node) : 0;
    case FI__SCAN:
    case FI__REDUCE: return is_float ? (double)fi__actual_count(node->inputs[0]) : 0;
    case FI__MATMUL: return 2 * fi__multiply_adds(node, fi__actual);
    case FI__CONV: /* trading a stride for channels pads the filter */
        return 2 * fi__multiply_adds(node, fi__actual) *
               (double)fi__actual_count(fi__as_given(node->inputs[1])) /
               (double)fi__actual_count(node->inputs[1]);
    case FI__ATTENTION:
        return 2 * fi__attended_pairs(node) * (double)fi__dim(node->inputs[FI__QUERIES], 0).value *
               (double)(fi__dim(node->inputs[FI__QUERIES], 2).value +
                        fi__dim(node->inputs[FI__VALUES], 2).value);
    case FI__RECURRENCE:
        return 2 * (double)fi__span(&node->inputs[0]->shape, 0, 2).value *
               (double)fi__actual_count(node->inputs[1]);
    default: return 0;
    }
}

/* The fastest that the precision allows, whichever the tactic uses. */
static fi__unit fi__unit_for(const fi__lowering *l, fi__value node) {
    if (node->type == FI_F64) return FI__DOUBLE_UNIT;
    if (fi__has_byte_operands(node)) return FI__BYTE_UNIT;
    if (!fi__matrix_operands(node) || !fi__is_float(node->type)) return FI__FLOAT_UNIT;
    if (fi__is_half(fi__matrix_type(l, node))) return FI__HALF_UNIT;
    /* Exact attention and convolutions split their operands for the tensor cores. */
    bool is_exact = fi__precision_of(l->schedule, node) == FI_PRECISION_EXACT;
    return is_exact && node->primitive == FI__MATMUL ? FI__FLOAT_UNIT : FI__TF32_UNIT;
}

void fi__count_flops(const fi__lowering *l, fi__work *work, fi__value node, double fraction) {
    work->flops[fi__unit_for(l, node)] += fi__flops(node) * fraction;
}

/* ---- Memory ---- */

fi_operand_info fi__operand_like(fi__value value, bool is_written) {
    fi_operand_info info = {value->type, fi__rank(value), FI__ZERO, is_written, value->is_weight};
    for (int axis = 0; axis < info.rank; axis++) info.shape[axis] = fi__dim(value, axis).value;
    return info;
}

fi__touched *fi__count_operand(fi__job *job, fi__work *work, const fi__memref *memref,
                               double elements, bool is_written) {
    fi__value value =
        memref->value && memref->value->is_weight ? fi__as_given(memref->value) : memref->value;
    fi__key key = fi__mix(fi__mix((uintptr_t)memref->buffer, (uintptr_t)value), is_written);
    int at = 0;
    while (at < work->operands.count && work->operands.items[at].key != key) at++;
    if (at == work->operands.count) {
        fi__touched fresh = {key, {FI_U8, 1, {memref->reach}, is_written, false}, 0, false};
        if (value) fresh.info = fi__operand_like(value, is_written);
        fresh.info.type = memref->type;
        FI__PUSH(job, work->operands, fresh);
    }
    fi__touched *operand = &work->operands.items[at];
    operand->elements = fmin(operand->elements + elements,
                             value ? (double)fi__actual_count(value) : (double)memref->reach);
    return operand;
}

/* A kernel is given one of its other pointers in place of one that it does not use. */
static bool fi__is_stand_in(const fi__kernel_desc *desc, const fi__field *field) {
    for (const fi__field *other = desc->fields.items; other != field; other++)
        if (other->buffer == field->buffer && fi__surely_equal(other->bits, field->bits))
            return true;
    return false;
}

/* What an expression comes to over the whole launch. For an address, that is how much of a tensor
   a slice, a stride or a gather leaves to be touched. */
typedef struct fi__spread {
    double count; /* of different values */
    bool follows_data;
} fi__spread;

/* Terms are taken from the smallest factor up. One that moves by less than those before it span,
   as a window does, only lengthens their run. */
static double fi__count_sums(fi__job *job, const fi__spread *spreads, fi__index sum) {
    fi__term *terms = FI__COPY(job, &job->scratch, fi__term, sum.terms, sum.count);
    double runs = 1, length = 1, step = 1;
    for (int left = sum.count; left > 0; left--) {
        fi__term *least = terms;
        for (int i = 1; i < left; i++)
            if (llabs(terms[i].factor.value) < llabs(least->factor.value)) least = &terms[i];
        double factor = fabs((double)least->factor.value), count = spreads[least->atom->id].count;
        if (factor < step * length) {
            length += (count - 1) * factor / step;
        } else {
            runs *= length;
            length = count;
            step = factor;
        }
        *least = terms[left - 1];
    }
    return runs * length;
}

static const fi__spread *fi__find_spreads(const fi__program *p) {
    fi__spread *spreads = FI__NEW(p->job, fi__spread, p->expressions.count);
    FI__EACH (fi__expr, each, p->expressions) {
        fi__expr e = *each;
        bool is_access = e->form == FI__LOAD || e->form == FI__STORE;
        fi__spread *own = &spreads[e->id];
        own->count = e->form == FI__NAMED || e->form == FI__TOTAL ? INFINITY
                     : e->form == FI__SUM ? fi__count_sums(p->job, spreads, e->index)
                     : e->is_vector       ? (double)p->lanes
                                          : 1;
        own->follows_data = is_access;
        for (int i = 0; i < (is_access ? 1 : 3); i++) {
            if (!e->operands[i]) continue;
            own->count *= spreads[e->operands[i]->id].count;
            own->follows_data |= spreads[e->operands[i]->id].follows_data;
        }
        for (int i = 0; i < e->index.count; i++)
            own->follows_data |= spreads[e->index.terms[i].atom->id].follows_data;
        if (!e->type)
            own->count = fmin(own->count, (double)e->high.value - (double)e->low.value + 1);
    }
    return spreads;
}

static void fi__count_accesses(fi__work *work, const fi__kernel_desc *desc) {
    const fi__program *p = desc->program;
    const fi__spread *spreads = fi__find_spreads(p);
    FI__EACH (fi__field, field, desc->fields)
        if (field->memref && !fi__is_stand_in(desc, field))
            fi__count_operand(p->job, work, field->memref, (double)field->memref->reach,
                              field->is_written);
    FI__EACH (fi__expr, each, p->expressions) {
        fi__expr e = *each;
        bool is_fallback = e->phase == FI__IN_LOOP && desc->skeleton != FI__REDUCE_SKELETON;
        if (!e->label || !e->memref || e->memref->buffer->storage == FI__IN_FAULT || is_fallback ||
            fi__is_in_shared(e))
            continue;
        double count = spreads[e->id].count;
        if (desc->skeleton == FI__MAP_SKELETON)
            count = fmin(count, (double)desc->items.value * p->lanes);
        fi__count_operand(p->job, work, e->memref, count, e->form == FI__STORE)->is_uncertain |=
            spreads[e->operands[0]->id].follows_data;
    }
}

static fi__work fi__add_work(const fi__lowering *l, fi__work work, const fi__kernel_desc *desc) {
    const fi__program *p = desc->program;
    fi__count_accesses(&work, desc);

    /* Of a value that is only sliced or gathered from, no more than this is computed. */
    double most = (double)desc->items.value * (double)FI__MAX(desc->steps.value, 1) * p->lanes;
    FI__EACH (fi__touched, operand, work.operands) most = fmax(most, operand->elements);
    bool is_map = desc->skeleton == FI__MAP_SKELETON;
    fi__table seen = FI__ZERO;
    work.is_copy = is_map && desc->store_op == FI__REPLACE;
    FI__EACH (fi__value, node, p->computed) {
        /* A map takes the sums of matrix work from an earlier launch. */
        if (fi__table_get(&seen, (*node)->key) || (is_map && fi__is_matrix_work(*node))) continue;
        fi__table_put(l->job, &l->job->scratch, &seen, (*node)->key, *node);
        work.is_copy &= fi__has_trait(*node, FI__MOVES) || fi__is_map_with(*node, FI__ONLY_ROUNDS);
        fi__count_flops(l, &work, *node, fmin(most / (double)fi__actual_count(*node), 1));
    }
    return work;
}

/* A prologue counts once, though every block repeats it. */
fi__work fi__work_of(const fi__lowering *l, const fi__kernel_desc *desc) {
    fi__work none = FI__ZERO, work = fi__add_work(l, none, desc);
    if (!desc->prologue) return work;
    fi__kernel_desc rows = fi__prologue_desc(desc);
    rows.fields.count = 0;
    return fi__add_work(l, work, &rows);
}
