/* Random programs on symbolic sizes, against the same programs on plain numbers. Wherever the
   guards pass, every value, every guarded answer and every claim of certainty must hold. Usage:
   size_algebra PROGRAMS. Prints how many points were admitted, and how many tried. */
#include "plan/domain.h"

#include <stdio.h>

enum { VARIABLES = 3, STEPS = 24, POINTS = 60 };

typedef struct trace {
    fi__size sizes[VARIABLES + STEPS];
    fi__interval bounds[VARIABLES + STEPS];
    int64_t divisors[VARIABLES + STEPS];
    bool answers[STEPS], is_sure[STEPS];
} trace;

static int64_t draw(fi__key *state, int64_t count) {
    return (int64_t)((*state = fi__mix(*state, 1)) % (uint64_t)count);
}

static int64_t scramble(const int64_t *x) { return (x[0] ^ x[1]) % 7; }

static fi__size operand(fi__key *state, const trace *t, int made) {
    static const int64_t numbers[] = {-8, -1, 0,  1,         2,         3,        4,
                                      7,  8,  64, INT64_MAX, INT64_MIN, 1ll << 40};
    int64_t number = numbers[draw(state, draw(state, 8) ? 10 : FI__COUNT(numbers))];
    fi__size size = t->sizes[draw(state, made)];
    return draw(state, 3) ? size : fi__fixed(number);
}

static fi__size compute(int kind, fi__size a, fi__size b) {
    static fi__size (*const operations[])(fi__size, fi__size) = {
        fi__size_add, fi__size_sub, fi__size_mul, fi__size_div,
        fi__size_mod, fi__size_min, fi__size_max, fi__size_ceil_div};
    const fi__size both[] = {a, b};
    if (kind < FI__COUNT(operations)) return operations[kind](a, b);
    return kind % 2 ? fi__size_call(scramble, both, 2) : fi__size_round_up(a, 8);
}

static trace run(fi__key state, const fi__size *variables) {
    static bool (*const questions[])(fi__size, fi__size) = {
        fi__surely_equal, fi__surely_at_most, fi__surely_less, fi__surely_multiple,
        fi__guard_equal,  fi__guard_at_most,  fi__guard_less,  fi__guard_multiple};
    trace t = FI__ZERO;
    memcpy(t.sizes, variables, VARIABLES * sizeof *variables);
    for (int step = 0, made = VARIABLES; step < STEPS; step++, made++) {
        fi__size a = operand(&state, &t, made), b = operand(&state, &t, made);
        fi__size result = t.sizes[made] = compute((int)draw(&state, 10), a, b);
        if (!draw(&state, 12)) result = fi__bounded(result);
        t.bounds[made].least = fi__least(result);
        t.bounds[made].most = fi__most(result);
        t.divisors[made] = fi__known_divisor(result);
        int question = (int)draw(&state, 4) + (draw(&state, 8) ? 0 : 4);
        t.answers[step] = questions[question](result, operand(&state, &t, made));
        t.is_sure[step] = t.answers[step] || question >= 4;
    }
    return t;
}

static void expect(fi__job *job, bool holds, const char *what, int seed) {
    if (!holds) fi__fail(job, FI_ERROR_INTERNAL, "%s is wrong in program %d", what, seed);
}

typedef struct tally {
    int seed, admitted;
} tally;

static void compare(fi__job *job, const trace *planned, const int64_t *values, const trace *plain,
                    int seed) {
    for (int i = VARIABLES; i < VARIABLES + STEPS; i++) {
        int64_t value = plain->sizes[i].value, divisor = planned->divisors[i];
        expect(job, fi__value_in(values, planned->sizes[i]) == value, "a value", seed);
        expect(job, value >= planned->bounds[i].least && value <= planned->bounds[i].most,
               "a bound", seed);
        expect(job, divisor ? value % divisor == 0 : !value, "a divisor", seed);
    }
    for (int i = 0; i < STEPS; i++)
        expect(job, !planned->is_sure[i] || planned->answers[i] == plain->answers[i], "an answer",
               seed);
}

static void try_program(fi__job *job, void *data) {
    tally *count = data;
    fi__key state = (fi__key)count->seed, program = fi__mix(state, 2);
    fi__unknown all[VARIABLES] = {FI__ZERO};
    fi__unknowns unknowns = {all, VARIABLES, VARIABLES};
    for (int i = 0; i < VARIABLES; i++) {
        all[i].value = draw(&state, 2 << draw(&state, 8)) - (draw(&state, 8) ? 0 : 20);
        all[i].bounds = fi__bucket_of(all[i].value);
        all[i].twin = -1;
    }
    fi__tape *tape = fi__new_tape(job, &job->scratch);
    trace planned = run(program, fi__declare_unknowns(job, tape, unknowns));
    fi__domain domain = FI__ZERO;
    fi__keep_domain(job, &job->scratch, unknowns, tape, &domain);
    for (int i = 0; i < VARIABLES + STEPS; i++)
        planned.sizes[i] = fi__keep_size(job, &domain.recording, planned.sizes[i]);
    int64_t *values = FI__NEW(job, int64_t, domain.recording.formulas.count + 1);
    for (int point = 0; point < POINTS; point++) {
        int64_t variables[VARIABLES];
        fi__size plain[VARIABLES];
        for (int i = 0; i < VARIABLES; i++) {
            fi__interval bounds = all[i].bounds;
            variables[i] =
                point ? bounds.least + draw(&state, bounds.most - bounds.least + 1) : all[i].value;
            plain[i] = fi__fixed(variables[i]);
        }
        bool is_admitted = fi__admits(&domain, variables, values);
        expect(job, is_admitted || point, "a guard", count->seed);
        if (!is_admitted) continue;
        fi__play(&domain.recording, 0, domain.recording.formulas.count, variables, values);
        trace truth = run(program, plain);
        compare(job, &planned, values, &truth, count->seed);
        count->admitted++;
    }
}

/* What shapes need to be known with no guard. */
static void try_identities(fi__job *job, void *data) {
    (void)data;
    fi__tape *tape = fi__new_tape(job, &job->scratch);
    fi__size b = fi__new_variable(tape, 0, 3, fi__bucket_of(3));
    fi__size t = fi__new_variable(tape, 1, 100, fi__bucket_of(100));
    fi__size rows = fi__size_mul(b, fi__size_plus(t, 1)), half = fi__size_over(t, 2);
    expect(job, fi__surely_is(fi__size_div(fi__size_times(rows, 384), rows), 384), "-1", 0);
    expect(job, fi__surely_at_most(t, fi__size_mul(b, t)), "a product", 0);
    expect(job, fi__surely_at_most(fi__size_mul(b, t), fi__size_mul(b, fi__size_round_up(t, 8))),
           "padding", 0);
    expect(job, fi__surely_equal(fi__size_min(t, fi__fixed(INT64_MAX)), t), "a slice's end", 0);
    expect(job, fi__surely_at_most(fi__size_min(t, fi__fixed(77)), t), "a minimum", 0);
    expect(job, !fi__surely_is(t, 100) && !fi__guards_of(tape).count, "a coincidence", 0);
    fi__guard_equal(fi__size_times(half, 2), t);
    expect(job, fi__surely_multiple(fi__size_mul(b, t), fi__fixed(2)), "a substitution", 0);
}

int main(int argc, char **argv) {
    fi_error error;
    tally count = {0, 0};
    int programs = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 0;
    fi_status status = fi__attempt(NULL, &error, try_identities, NULL);
    for (; status == FI_OK && count.seed < programs; count.seed++)
        status = fi__attempt(NULL, &error, try_program, &count);
    if (status != FI_OK) fprintf(stderr, "%s\n", error.message);
    printf("%d %d\n", count.admitted, programs * POINTS);
    return status != FI_OK;
}
