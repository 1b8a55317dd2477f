/* A group that runs inside the product that reads it. In every block, a team of threads takes each
   row of the left operand as a row kernel would, and leaves it in shared memory. */
#include "tactics/tactics.h"

/* Of a thread's vectors. Those of a row that is reduced must fit in registers beside a weight. */
enum { FI__MOST_PROLOGUE_STEPS = 16, FI__MOST_REDUCED_STEPS = 8 };

static int64_t fi__prologue_steps(const fi__group *group, int team, int lanes) {
    return fi__ceil_div(fi__pin(fi__dim(group->anchor->inputs[0], 2)), (int64_t)team * lanes);
}

bool fi__suits_prologue(const fi__group *group, int team, int lanes) {
    const int most_nodes = 2 * FI__LARGEST_GROUP; /* that are spelled out, for all the steps */
    const fi__group *prologue = group->prologue;
    int64_t steps = fi__prologue_steps(group, team, lanes);
    return steps * prologue->size <= most_nodes &&
           steps <= (prologue->anchor ? FI__MOST_REDUCED_STEPS : FI__MOST_PROLOGUE_STEPS);
}

/* A row that is reduced is held with its scale. A map can take its steps a few at a time. */
int fi__prologue_registers(const fi__group *group, int team, int lanes) {
    int steps = (int)FI__MIN(fi__prologue_steps(group, team, lanes), (int)FI__MOST_REDUCED_STEPS);
    return steps * lanes * (group->prologue->anchor ? 2 : 1);
}

static fi__memref fi__shared_rows(fi__job *job, fi__value left, fi_type type, int64_t stride) {
    fi__memref rows = fi__new_memref(job, left, type, 2);
    rows.buffer->storage = FI__IN_SHARED;
    rows.strides[1] = fi__fixed(stride);
    return rows;
}

/* Where a member's step lies in the left operand. One past the row's end repeats its last vector.
 */
static fi__coordinates fi__prologue_place(fi__program *p, fi__value left, int team, int step,
                                          fi__expr *is_inside) {
    fi__size vectors = fi__size_over(fi__dim(left, 2), p->lanes);
    fi__index at =
        fi__offset_by(fi__counter(p, "team.member", fi__fixed(team), FI__BEFORE_ANCHOR, false),
                      fi__fixed((int64_t)step * team));
    *is_inside = fi__inside(p, at, vectors);
    fi__coordinates place = FI__ZERO;
    if (!fi__is_unit(left, 1))
        place.at[1] = fi__counter(p, "team.item", fi__dim(left, 1), FI__BEFORE_ANCHOR, false);
    place.at[2] = fi__add_times(p, fi__index_of(p, p->lane),
                                *is_inside ? fi__clamp_below(p, at, vectors) : at, p->lanes);
    return place;
}

void fi__add_prologue(fi__kernel_desc *desc, const fi__group *group, int team, fi_type type,
                      int64_t stride) {
    fi__program *p = fi__program_create(desc->program->memrefs, desc->program->lanes);
    fi__value left = group->anchor->inputs[0], reduce = group->prologue->anchor;
    const fi__shape *walked = reduce ? &reduce->inputs[0]->shape : &left->shape;
    fi__coordinates places[FI__MOST_PROLOGUE_STEPS], in_walked[FI__MOST_PROLOGUE_STEPS];
    fi__expr is_inside[FI__MOST_PROLOGUE_STEPS];
    const fi__held_steps held = {(int)fi__prologue_steps(group, team, p->lanes), in_walked,
                                 is_inside};
    for (int step = 0; step < held.count; step++) {
        places[step] = fi__prologue_place(p, left, team, step, &is_inside[step]);
        in_walked[step] = fi__reshape_place(p, &places[step], &left->shape, walked);
    }
    fi__total_held_steps(p, group->prologue, &held, false);
    /* A spare team stores the last row again. A branch around each store would keep the compiler
       from computing some steps while it loads others. */
    fi__memref rows = fi__shared_rows(p->job, left, type, stride);
    for (int step = 0; step < held.count; step++) {
        p->is_wanted = is_inside[step];
        fi__store(p, &rows, &places[step], fi__evaluate(p, left, &places[step], is_inside[step]));
    }
    desc->prologue = p;
    desc->program->origin = fi__join_origins(p->job, p->origin, desc->program->origin);
}
