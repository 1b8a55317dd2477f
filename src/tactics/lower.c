/* Lowers a schedule to launches, group by group. */
#include "tactics/tactics.h"

static void fi__lower_join(fi__lowering *l, fi__value concat) {
    fi__memref slice = *fi__destination(l, concat);
    int axis = concat->as.axis;
    slice.owns_padding &= axis != slice.inner;
    for (int i = 0; i < concat->input_count; i++) {
        fi__value piece = concat->inputs[i];
        const fi__memref *memref = fi__memref_of(&l->memrefs, piece);
        if (!memref || memref->buffer != slice.buffer ||
            !fi__surely_equal(memref->offset, slice.offset)) {
            slice.value = piece;
            fi__copy_into(l, piece, &slice);
            fi__launch *copy = fi__last_launch(l);
            copy->origin = fi__join_origins(l->job, copy->origin, concat->origin);
            copy->boundary = "it is copied to its place in a concatenation";
        }
        slice.offset =
            fi__size_add(slice.offset, fi__size_mul(fi__dim(piece, axis), slice.strides[axis]));
    }
}

/* Completes the descriptions of the group's launches, which start at `first`. */
static void fi__describe_launches(fi__lowering *l, const fi__group *group, int first) {
    for (int at = first; at < l->launches.count; at++) {
        fi__launch *launch = &l->launches.items[at];
        /* A copy that only suits an operand to the tactic is part of the anchor's work. */
        if (!launch->origin && group->anchor) launch->origin = group->anchor->origin;
        if (group->anchor && launch->candidates)
            launch->why_in_floats = group->anchor->why_in_floats;
        if (launch->boundary) continue;
        launch->boundary =
            at == l->launches.count - 1 ? group->boundary : "its operator takes several launches";
    }
}

static void fi__free_programs(void *data) {
    fi__memrefs *memrefs = (fi__memrefs *)data;
    fi__arena_free(memrefs->job->options, memrefs->programs);
}

static void fi__lower_group(fi__lowering *l, const fi__group *group) {
#define FI__LOWERING_ROW(name, rule, traits, operands, wide, reference, lowering, steps)           \
    fi__lower_##lowering,
    static void (*const lowerings[])(fi__lowering *,
                                     const fi__group *) = {FI__PRIMITIVES(FI__LOWERING_ROW)};
    fi__value last = group->stores.items[0];
    if (last->primitive == FI__FENCE) {
        fi__set_memref(&l->memrefs, last, fi__memref_of(&l->memrefs, last->inputs[0]));
        return;
    }
    int first = l->launches.count;
    if (last->primitive == FI__CONCAT && l->schedule->placements[last->id].is_joined)
        fi__lower_join(l, last);
    else lowerings[group->anchor ? group->anchor->primitive : FI__MAP](l, group);
    fi__describe_launches(l, group, first);
    if (group->extremes)
        fi__set_memref(&l->memrefs, group->extremes, fi__destination(l, group->extremes));
    FI__EACH (fi__value, scalar, group->scalars)
        fi__set_memref(&l->memrefs, *scalar, fi__destination(l, *scalar));
    for (int i = 0; group->moments && i < group->moments->sums.stores.count; i++) {
        fi__value moment = group->moments->sums.stores.items[i];
        fi__set_memref(&l->memrefs, moment, fi__destination(l, moment));
    }
    if (group->gate) group = &group->gate->maps;
    FI__EACH (fi__value, stored, group->stores) {
        const fi__memref *memref = fi__destination(l, *stored);
        const fi__origin *latest = l->launches.count ? fi__last_launch(l)->origin : NULL;
        if ((*stored)->is_weight)
            memref->buffer->origin = fi__join_origins(l->job, memref->buffer->origin, latest);
        fi__set_memref(&l->memrefs, *stored, memref);
    }
}

static fi__memref fi__output_memref(const fi__lowering *l, const fi__output *output) {
    int state = fi__next_state_in(l->script, output->slot);
    if (state < 0) return fi__slot_memref(l->job, output->value, output->slot);
    return fi__state_memref(l->job, output->value, output->slot, l->script->states[state].sequence,
                            l->schedule->states[state].next_capacity);
}

/* A state that is extended has the buffer of its input, whose rows so need no copy. */
static void fi__find_states(fi__lowering *l) {
    const fi__schedule *s = l->schedule;
    for (int i = 0; i < l->script->state_count; i++) {
        if (!s->state_inputs[i]) continue;
        fi__memref memref =
            fi__state_memref(l->job, s->state_inputs[i], fi__state_slot(l->script, i),
                             l->script->states[i].sequence, s->states[i].capacity);
        fi__set_memref(&l->memrefs, s->state_inputs[i], &memref);
    }
    FI__EACH (fi__output, output, s->graph->outputs) {
        int state = fi__next_state_in(l->script, output->slot);
        if (state < 0 || s->states[state].change == FI__KEPT) continue;
        fi__memref memref = fi__output_memref(l, output);
        if (s->states[state].change == FI__EXTENDED)
            memref.buffer = fi__memref_of(&l->memrefs, s->state_inputs[state])->buffer;
        if (s->placements[output->value->id].slot == memref.buffer->slot)
            fi__table_put(l->job, &l->job->scratch, &l->destinations, output->value->key,
                          FI__COPY(l->job, &l->job->scratch, fi__memref, &memref, 1));
    }
}

/* Copies it to its slot, unless it was computed there. */
static void fi__lower_output(fi__lowering *l, const fi__output *output) {
    fi__value value = output->value;
    int state = fi__next_state_in(l->script, output->slot);
    if (l->schedule->placements[value->id].slot == output->slot || fi__is_empty(value) ||
        (state >= 0 && l->schedule->states[state].change != FI__REPLACED))
        return;
    fi__memref memref = fi__output_memref(l, output);
    fi__copy_into(l, value, &memref);
    fi__last_launch(l)->boundary = FI__RESULT_BOUNDARY;
}

/* What the group before wrote last is still in L2, so matrix work starts from that end. Other
   kernels always go forwards. */
static void fi__choose_direction(fi__lowering *l, const fi__group *group) {
    fi__value anchor = group->anchor;
    bool can_turn = anchor && (anchor->primitive == FI__CONV || anchor->primitive == FI__MATMUL);
    if (group->stores.items[0]->is_weight) return;
    l->sweeps_backwards = can_turn && !l->sweeps_backwards;
}

fi__launches fi__lower(fi__lowering *l) {
    const fi__schedule *s = l->schedule;
    l->g = s->graph;
    l->memrefs.job = l->job;
    FI__RESERVE(l->job, &l->job->scratch, l->launches, s->groups.count);
    fi__table_reserve(l->job, &l->job->scratch, &l->destinations, (size_t)s->groups.count);
    l->memrefs.programs = FI__NEW(l->job, fi__arena, 1);
    fi__cleanup lowered;
    fi__defer(l->job, &lowered, fi__free_programs, &l->memrefs);
    fi__find_states(l);
    fi__place_extremes(l);
    fi__store_shared_weights(l);
    FI__EACH (fi__group, group, s->groups) {
        const fi__origin *first = fi__first_origin(group->origin);
        l->job->step = first ? first->step + 1 : 0;
        fi__choose_direction(l, group);
        fi__lower_group(l, group);
        fi__free_programs(&l->memrefs);
    }
    l->job->step = 0;
    FI__EACH (fi__output, output, s->graph->outputs) fi__lower_output(l, output);
    fi__pass_through_table(l);
    fi__undo(l->job);
    return l->launches;
}
