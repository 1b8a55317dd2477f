/* Tapes and their variables, and how formulas pass from one tape to another or outlive it. */
#include "base/formula.h"

#include "base/text.h"

fi__tape *fi__new_tape(fi__job *job, fi__arena *arena) {
    fi__tape *tape = FI__KEEP(job, arena, fi__tape, 1);
    tape->job = job;
    tape->arena = arena;
    tape->epoch = 1;
    return tape;
}

fi__size fi__new_variable(fi__tape *tape, int number, int64_t value, fi__interval bounds) {
    fi__formula draft = FI__ZERO;
    draft.kind = FI__VARIABLE_ATOM;
    draft.count = number;
    draft.key = fi__mix(FI__VARIABLE_ATOM, (uint64_t)number);
    draft.value = value;
    draft.known = bounds;
    return fi__simplified(fi__size_of(fi__intern_formula(tape, &draft)));
}

fi__size_guards fi__guards_of(const fi__tape *tape) { return tape->guards; }

/* ---- From one tape to another ---- */

static fi__size fi__carried_atom(void *data, fi__formula *atom) {
    fi__carrier *carrier = (fi__carrier *)data;
    fi__tape *tape = carrier->tape;
    fi__size *variable = (fi__size *)fi__touch_item(tape->job, tape->arena, &carrier->variables,
                                                    atom->key, sizeof(fi__size));
    if (variable->formula) return *variable;
    *variable = fi__new_variable(tape, carrier->atoms.count, atom->value, atom->known);
    FI__PUSH_IN(tape->job, tape->arena, carrier->atoms, fi__size_of(atom));
    return *variable;
}

fi__size fi__carry(fi__carrier *carrier, fi__size size) {
    return fi__change_atoms(fi__simplified(size), fi__carried_atom, carrier);
}

static fi__size fi__restated_atom(void *variables, fi__formula *atom) {
    return ((const fi__size *)variables)[atom->count];
}

fi__size fi__restate(fi__size size, const fi__size *variables) {
    return fi__change_atoms(size, fi__restated_atom, (void *)variables);
}

/* ---- What a formula consists of ---- */

static int fi__part_count(const fi__formula *formula) {
    if (formula->kind == FI__POLYNOMIAL) return formula->count * FI__HIGHEST_DEGREE;
    return formula->kind == FI__VARIABLE_ATOM ? 0 : formula->count;
}

/* Where one of its atoms or operands is named, or NULL if that part is none. */
static fi__formula **fi__part_of(const fi__formula *formula, int part) {
    if (formula->kind != FI__POLYNOMIAL)
        return formula->operands[part].formula ? &formula->operands[part].formula : NULL;
    fi__monomial *term = &formula->terms[part / FI__HIGHEST_DEGREE];
    return part % FI__HIGHEST_DEGREE < term->degree ? &term->atoms[part % FI__HIGHEST_DEGREE]
                                                    : NULL;
}

bool fi__is_of_variables(fi__size size) {
    if (!size.formula || size.formula->kind == FI__VARIABLE_ATOM) return true;
    for (int part = 0; part < fi__part_count(size.formula); part++) {
        fi__formula **atom = fi__part_of(size.formula, part);
        if (atom && (*atom)->kind != FI__VARIABLE_ATOM) return false;
    }
    return size.formula->kind == FI__POLYNOMIAL;
}

static void fi__append_formula(fi__job *job, fi__text *text, fi__size size, int depth) {
    static const char *const names[] = {"", "", "div", "min", "f"}; /* by kind */
    const fi__formula *formula = size.formula;
    if (!formula || formula->kind == FI__VARIABLE_ATOM) {
        fi__append_integer(job, text, formula ? "s" : "", formula ? formula->count : size.value);
        return;
    }
    fi__append(job, text, "%s(%s", names[formula->kind], depth ? "" : "...");
    for (int at = 0; depth && at < formula->count; at++) {
        if (at) fi__append_string(job, text, formula->terms ? " + " : ", ");
        if (!formula->terms) {
            fi__append_formula(job, text, formula->operands[at], depth - 1);
            continue;
        }
        const fi__monomial *term = &formula->terms[at];
        bool shows_factor = term->factor != 1 || !term->degree;
        if (shows_factor) fi__append_integer(job, text, "", term->factor);
        for (int i = 0; i < term->degree; i++) {
            if (i || shows_factor) fi__append_string(job, text, "*");
            fi__append_formula(job, text, fi__size_of(term->atoms[i]), depth - 1);
        }
    }
    fi__append_string(job, text, ")");
}

const char *fi__formula_text(fi__job *job, fi__size size) {
    const int deepest = 5;
    fi__text text = FI__ZERO;
    fi__append_formula(job, &text, size, deepest);
    return text.items;
}

/* ---- Recordings ---- */

static fi__formula *fi__copy_in(const fi__recording *recording, const fi__formula *formula) {
    return (fi__formula *)fi__item_at(&recording->copies, (uintptr_t)formula);
}

static void fi__record_formula(fi__job *job, fi__recording *recording, const fi__formula *formula) {
    fi__arena *arena = recording->arena;
    fi__formula *copy = FI__COPY(job, arena, fi__formula, formula, 1);
    copy->tape = NULL;
    copy->id = recording->formulas.count;
    if (copy->kind == FI__POLYNOMIAL)
        copy->terms = FI__COPY(job, arena, fi__monomial, copy->terms, copy->count);
    else if (copy->kind != FI__VARIABLE_ATOM)
        copy->operands = FI__COPY(job, arena, fi__size, copy->operands, copy->count);
    for (int part = 0; part < fi__part_count(copy); part++) {
        fi__formula **place = fi__part_of(copy, part);
        if (place) *place = fi__copy_in(recording, *place);
    }
    FI__PUSH_IN(job, arena, recording->formulas, copy);
    fi__table_put(job, &job->scratch, &recording->copies, fi__mix(0, (uintptr_t)formula), copy);
}

/* As it is, and not simplified. Chains of atoms may be too long for recursion. */
static fi__size fi__record_size(fi__job *job, fi__recording *recording, fi__size size) {
    FI__ARRAY(fi__formula *) pending = FI__ZERO;
    if (!size.formula) return size;
    if (!fi__copy_in(recording, size.formula)) FI__PUSH(job, pending, size.formula);
    while (pending.count) {
        const fi__formula *formula = pending.items[pending.count - 1];
        int waiting = pending.count;
        for (int part = 0; part < fi__part_count(formula); part++) {
            fi__formula **place = fi__part_of(formula, part);
            if (place && !fi__copy_in(recording, *place)) FI__PUSH(job, pending, *place);
        }
        if (pending.count > waiting) continue;
        if (!fi__copy_in(recording, formula)) fi__record_formula(job, recording, formula);
        pending.count--;
    }
    size.formula = fi__copy_in(recording, size.formula);
    return size;
}

fi__size fi__keep_size(fi__job *job, fi__recording *recording, fi__size size) {
    return fi__record_size(job, recording, fi__simplified(size));
}

fi__size_guard fi__keep_guard(fi__job *job, fi__recording *recording, fi__size_guard guard) {
    guard.size = fi__record_size(job, recording, guard.size);
    guard.end = recording->formulas.count;
    return guard;
}

static int64_t fi__formula_value_in(const fi__formula *formula, const int64_t *variables,
                                    const int64_t *values) {
    if (formula->kind == FI__VARIABLE_ATOM) return variables[formula->count];
    if (formula->kind != FI__POLYNOMIAL) {
        int64_t arguments[FI__MOST_CALL_ARGUMENTS];
        for (int i = 0; i < formula->count; i++)
            arguments[i] = fi__value_in(values, formula->operands[i]);
        return formula->function(arguments);
    }
    int64_t sum = 0;
    for (const fi__monomial *term = formula->terms; term < formula->terms + formula->count;
         term++) {
        int64_t product = term->factor;
        for (int i = 0; i < term->degree; i++)
            product = fi__wrapping_mul(product, values[term->atoms[i]->id]);
        sum = fi__wrapping_add(sum, product);
    }
    return sum;
}

void fi__play(const fi__recording *recording, int first, int end, const int64_t *variables,
              int64_t *values) {
    for (int id = first; id < end; id++)
        values[id] = fi__formula_value_in(recording->formulas.items[id], variables, values);
}

int64_t fi__value_in(const int64_t *values, fi__size size) {
    return values && size.formula ? values[size.formula->id] : size.value;
}

void fi__mark_variables(fi__job *job, const fi__recording *recording, fi__size size,
                        bool *is_used) {
    if (!size.formula) return;
    bool *is_needed = FI__NEW(job, bool, size.formula->id + 1);
    is_needed[size.formula->id] = true;
    for (int id = size.formula->id; id >= 0; id--) {
        const fi__formula *formula = recording->formulas.items[id];
        if (is_needed[id] && formula->kind == FI__VARIABLE_ATOM) is_used[formula->count] = true;
        for (int part = 0; is_needed[id] && part < fi__part_count(formula); part++)
            if (fi__part_of(formula, part)) is_needed[(*fi__part_of(formula, part))->id] = true;
    }
}
