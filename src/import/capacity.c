/* Which steps run at capacity, and what their rules share. See capacity.h. */
#include "import/capacity.h"

#include "base/text.h"
#include "reference/elements.h"

/* Beyond this, spare rows may cost more than the wait does. */
enum { FI__MOST_ELEMENTS_AT_CAPACITY = 1 << 20 };

/* ---- The script ---- */

static bool fi__selects_by_mask(const fi__step *step) {
    return step->is_needed && (fi__equal_strings(step->node->op_type, "NonZero") ||
                               fi__equal_strings(step->node->op_type, "Compress"));
}

static bool fi__is_marked(const bool *marks, int name) {
    return name != FI__OMITTED && marks[name];
}

/* By name, whether its rows would reach an output of the model, or a step with no rule. */
static bool *fi__find_escapes(fi__job *job, const fi__names *names, const fi__step *steps,
                              int count) {
    bool *escapes = FI__NEW(job, bool, names->count);
    for (int name = 0; name < names->count; name++)
        escapes[name] = names->all[name].last_use == count;
    for (int at = count - 1; at >= 0; at--) {
        const fi__step *step = &steps[at];
        if (!step->is_needed) continue;
        const fi__row_rule *rule = fi__row_rule_of(step);
        bool result_escapes = false;
        for (int i = 0; i < step->output_count; i++)
            result_escapes |= fi__is_marked(escapes, step->outputs[i]);
        for (int i = 0; i < step->input_count; i++)
            if (step->inputs[i] != FI__OMITTED)
                escapes[step->inputs[i]] |= !rule || (result_escapes && !fi__absorbs_rows(rule, i));
    }
    return escapes;
}

/* Work at capacity is wasted on a count that must be read back in the end. */
void fi__assign_row_rules(fi__job *job, const fi__names *names, fi__step *steps, int count) {
    int first = 0;
    while (first < count && !fi__selects_by_mask(&steps[first])) first++;
    if (first == count) return;
    const bool *escapes = fi__find_escapes(job, names, steps, count);
    bool *has_rows = FI__NEW(job, bool, names->count);
    for (fi__step *step = steps + first; step < steps + count; step++) {
        bool gives_rows = fi__selects_by_mask(step);
        for (int i = 0; step->is_needed && i < step->input_count; i++) {
            if (!fi__is_marked(has_rows, step->inputs[i])) continue;
            step->row_rule = fi__row_rule_of(step);
            gives_rows |= !fi__absorbs_rows(step->row_rule, i);
        }
        for (int i = 0; gives_rows && i < step->output_count; i++)
            if (step->outputs[i] != FI__OMITTED)
                has_rows[step->outputs[i]] = !escapes[step->outputs[i]];
    }
}

/* ---- One step ---- */

/* Returns false if another count is there already, or the rule takes none at this input. */
static bool fi__place_count(fi__row_call *r, int input, int place, fi__value count,
                            fi__size capacity) {
    unsigned allowed = fi__current_step(r->call)->row_rule->inputs;
    bool fits = !r->count || (r->count == count && fi__surely_equal(r->capacity, capacity));
    fits &= r->places[input] == FI__NO_ROWS && (allowed >> FI__MIN(input, 31) & 1);
    r->count = count;
    r->capacity = capacity;
    r->places[input] = place;
    return fits;
}

/* Returns false if a known input holds more that only the run knows than the one count. */
static bool fi__put_capacity_for_count(fi__row_call *r, int input) {
    fi__value x = r->call->in[input];
    const fi__element *elements = fi__try_evaluate_elements(r->g->job, x);
    if (!elements) return false;
    fi__size *sizes = FI__NEW(r->g->job, fi__size, fi__actual_count(x));
    for (int i = 0; i < fi__actual_count(x); i++) {
        sizes[i] = elements[i].bits;
        if (elements[i].count && !fi__place_count(r, input, i, elements[i].count, sizes[i]))
            return false;
    }
    r->call->in[input] = fi__formula_list(r->g, x->type, &x->shape, sizes);
    return true;
}

/* Returns false if the step must wait. */
static bool fi__find_rows(fi__row_call *r) {
    const fi__step *step = fi__current_step(r->call);
    bool fits = true, has_empty_operand = false;
    for (int i = 0; i < r->call->input_count; i++) {
        fi__value x = r->call->in[i];
        r->places[i] = FI__NO_ROWS;
        if (!x) continue;
        fi__trim trim = fi__look_up(r->call->importer, step->inputs[i]).trim;
        if (fi__must_know(step->row, i)) {
            fits &= !trim.length && (x->is_constant || fi__put_capacity_for_count(r, i));
            continue;
        }
        if (trim.length)
            fits &= fi__place_count(r, i, trim.axis, trim.length, fi__dim(x, trim.axis));
        has_empty_operand |= fi__is_empty(x);
    }
    return fits && !(r->count && has_empty_operand);
}

/* A part of a shape that holds no count is a constant again. */
static fi__value fi__without_count(fi__graph *g, fi__value x) {
    if (x->is_constant || fi__actual_count(x) > FI_MAX_RANK) return x;
    const fi__element *elements = fi__try_evaluate_elements(g->job, x);
    fi__size sizes[FI_MAX_RANK];
    for (int i = 0; i < fi__actual_count(x); i++) {
        if (!elements || elements[i].count) return x;
        sizes[i] = elements[i].bits;
    }
    return fi__formula_list(g, x->type, &x->shape, sizes);
}

static bool fi__is_worth_its_capacity(const fi__onnx_call *call) {
    for (int i = 0; i < call->output_count; i++)
        if (call->trims[i].length &&
            fi__most(fi__count(call->out[i])) > FI__MOST_ELEMENTS_AT_CAPACITY)
            return false;
    return true;
}

static void fi__wait_for_counts(const fi__onnx_call *call) {
    const fi__step *step = fi__current_step(call);
    for (int i = 0; i < call->output_count; i++) call->out[i] = NULL;
    for (int i = 0; i < call->input_count; i++)
        if (call->in[i] && fi__must_know(step->row, i)) fi__learn(call->importer, step->inputs[i]);
    call->importer->is_waiting = true;
}

fi__value fi__lower_at_capacity(fi__graph *g, const fi__onnx_call *call) {
    const fi__step *step = fi__current_step(call);
    fi__row_call r = {g, call, NULL, FI__ZERO, FI__NEW(g->job, int, call->input_count)};
    if (fi__find_rows(&r))
        call->out[0] = r.count ? step->row_rule->lower(&r) : step->row->lower(g, call);
    if (call->out[0] && fi__is_worth_its_capacity(call))
        return call->trims[0].length ? call->out[0] : fi__without_count(g, call->out[0]);
    fi__wait_for_counts(call);
    return NULL;
}
