#include "plan/domain.h"

#include "base/text.h"

/* ---- While planning ---- */

const fi__size *fi__declare_unknowns(fi__job *job, fi__tape *tape, fi__unknowns unknowns) {
    const fi__unknown *all = unknowns.items;
    fi__size *sizes = FI__NEW(job, fi__size, unknowns.count + 1);
    for (int i = 0; i < unknowns.count; i++)
        if (fi__is_free(&all[i])) sizes[i] = fi__new_variable(tape, i, all[i].value, all[i].bounds);
    for (int i = 0; i < unknowns.count; i++)
        if (!fi__is_free(&all[i]))
            sizes[i] = all[i].is_tied ? fi__restate(all[i].tie, sizes) : sizes[all[i].twin];
    return sizes;
}

bool fi__find_ties(fi__job *job, fi__arena *arena, fi__unknowns unknowns, const fi__size *sizes) {
    fi__recording recording = {arena, FI__ZERO, FI__ZERO};
    for (int i = 0; i < unknowns.count; i++) {
        fi__unknown *unknown = &unknowns.items[i];
        fi__size size = fi__simplified(sizes[i]);
        if (!fi__is_free(unknown) || fi__is_fixed(size) || size.formula == sizes[i].formula ||
            !fi__is_of_variables(size))
            continue;
        unknown->is_tied = true;
        unknown->tie = fi__keep_size(job, &recording, size);
    }
    return recording.formulas.count > 0;
}

void fi__keep_domain(fi__job *job, fi__arena *arena, fi__unknowns unknowns, const fi__tape *tape,
                     fi__domain *domain) {
    fi__recording *recording = &domain->recording;
    recording->arena = arena;
    domain->unknowns = unknowns;
    FI__KEEP_ITEMS(job, arena, fi__unknown, domain->unknowns);
    FI__EACH (fi__unknown, unknown, domain->unknowns)
        unknown->tie = fi__keep_size(job, recording, unknown->tie);
    domain->ties_end = recording->formulas.count;
    if (tape) domain->guards = fi__guards_of(tape);
    FI__KEEP_ITEMS(job, arena, fi__size_guard, domain->guards);
    FI__EACH (fi__size_guard, guard, domain->guards)
        *guard = fi__keep_guard(job, recording, *guard);
}

/* ---- In a run ---- */

static bool fi__is_within(int64_t value, fi__interval bounds) {
    return value >= bounds.least && value <= bounds.most;
}

void fi__follow_ties(const fi__domain *domain, int64_t *variables, int64_t *values) {
    fi__play(&domain->recording, 0, domain->ties_end, variables, values);
    for (int i = 0; i < domain->unknowns.count; i++) {
        const fi__unknown *unknown = &domain->unknowns.items[i];
        if (unknown->is_tied) variables[i] = fi__value_in(values, unknown->tie);
        else if (unknown->twin >= 0) variables[i] = variables[unknown->twin];
    }
}

bool fi__admits(const fi__domain *domain, const int64_t *variables, int64_t *values) {
    const fi__unknown *all = domain->unknowns.items;
    for (int i = 0; i < domain->unknowns.count; i++)
        if (all[i].twin >= 0 ? variables[i] != variables[all[i].twin]
                             : !all[i].is_tied && !fi__is_within(variables[i], all[i].bounds))
            return false;
    int played = domain->ties_end;
    fi__play(&domain->recording, 0, played, variables, values);
    for (int i = 0; played && i < domain->unknowns.count; i++)
        if (all[i].is_tied && variables[i] != fi__value_in(values, all[i].tie)) return false;
    FI__EACH (fi__size_guard, guard, domain->guards) {
        fi__play(&domain->recording, played, guard->end, variables, values);
        if (!fi__is_within(fi__value_in(values, guard->size), guard->bounds)) return false;
        played = guard->end;
    }
    return true;
}

bool fi__was_planned_with(const fi__domain *domain, const int64_t *variables) {
    for (int i = 0; i < domain->unknowns.count; i++)
        if (variables[i] != domain->unknowns.items[i].value) return false;
    return true;
}

/* ---- As text ---- */

static const char *fi__interval_text(fi__job *job, fi__interval bounds) {
    long long least = bounds.least, most = bounds.most;
    if (least == most) return fi__format(job, "= %lld", least);
    if (least == INT64_MIN) return fi__format(job, "<= %lld", most);
    if (most == INT64_MAX) return fi__format(job, ">= %lld", least);
    return fi__format(job, "in %lld..%lld", least, most);
}

const char *fi__unknowns_text(fi__job *job, fi__unknowns unknowns) {
    fi__text text = FI__ZERO;
    for (int i = 0; i < unknowns.count; i++) {
        const fi__unknown *unknown = &unknowns.items[i];
        if (unknown->twin >= 0 || unknown->bounds.least == unknown->bounds.most) continue;
        fi__append(job, &text, "%ss%d %s%s", text.count ? ", " : "", i,
                   unknown->is_tied ? "= " : "",
                   unknown->is_tied ? fi__formula_text(job, unknown->tie)
                                    : fi__interval_text(job, unknown->bounds));
    }
    return text.count ? text.items : "fixed sizes";
}

const char *fi__guard_text(fi__job *job, const fi__size_guard *guard) {
    return fi__format(job, "%s %s", fi__formula_text(job, guard->size),
                      fi__interval_text(job, guard->bounds));
}
