/* Lowers a schedule to launches, group by group. */
#include "tactics/tactics.h"

enum { FI__PROGRAM_BUFFER_BYTES = 64 << 10 };

static void fi__lower_join(fi__lowering *l, fi__value concat) {
    fi__memref slice = *fi__destination(l, concat);
    int axis = concat->as.axis;
    slice.owns_padding &= axis != slice.inner;
    for (int i = 0; i < concat->input_count; i++) {
        fi__value piece = concat->inputs[i];
        const fi__memref *memref = fi__memref_of(&l->memrefs, piece);
        if (!memref || memref->buffer != slice.buffer || memref->offset != slice.offset) {
            slice.value = piece;
            fi__copy_into(l, piece, &slice);
            fi__launch *copy = fi__last_launch(l);
            copy->origin = fi__join_origins(l->job, copy->origin, concat->origin);
            copy->boundary = "it is copied to its place in a concatenation";
        }
        slice.offset += fi__dim(piece, axis) * slice.strides[axis];
    }
}

/* Completes the descriptions of the group's launches, which start at `first`. */
static void fi__describe_launches(fi__lowering *l, const fi__group *group, int first) {
    for (int at = first; at < l->launches.count; at++) {
        fi__launch *launch = &l->launches.items[at];
        /* A copy that only suits an operand to the tactic is part of the anchor's work. */
        if (!launch->origin && group->anchor) launch->origin = group->anchor->origin;
        if (launch->boundary) continue;
        launch->boundary =
            at == l->launches.count - 1 ? group->boundary : "its operator takes several launches";
    }
}

static void fi__free_programs(void *data) {
    fi__memrefs *memrefs = (fi__memrefs *)data;
    fi__arena_free(memrefs->job->options, memrefs->programs);
}

/* Every group's programs start in the same memory, which stays in the processor's cache. */
static void fi__restart_programs(fi__memrefs *memrefs, char *buffer) {
    fi__free_programs(memrefs);
    memrefs->programs->next = buffer;
    memrefs->programs->end = buffer + FI__PROGRAM_BUFFER_BYTES;
}

fi__launches fi__lower(fi__lowering *l) {
#define FI__LOWERING_ROW(name, rule, traits, operands, wide, reference, lowering, steps)           \
    fi__lower_##lowering,
    static void (*const lowerings[])(fi__lowering *,
                                     const fi__group *) = {FI__PRIMITIVES(FI__LOWERING_ROW)};
    const fi__schedule *s = l->schedule;
    l->g = s->graph;
    l->memrefs.job = l->job;
    FI__RESERVE(l->job, &l->job->scratch, l->launches, s->groups.count);
    fi__table_reserve(l->job, &l->job->scratch, &l->destinations, (size_t)s->groups.count);
    l->memrefs.programs = FI__NEW(l->job, fi__arena, 1);
    char *buffer = FI__NEW(l->job, char, FI__PROGRAM_BUFFER_BYTES);
    fi__cleanup lowered;
    fi__defer(l->job, &lowered, fi__free_programs, &l->memrefs);
    FI__EACH (fi__group, group, s->groups) {
        fi__restart_programs(&l->memrefs, buffer);
        fi__value last = group->stores.items[0];
        if (last->primitive == FI__FENCE) {
            fi__set_memref(&l->memrefs, last, fi__memref_of(&l->memrefs, last->inputs[0]));
            continue;
        }
        int first = l->launches.count;
        if (s->placements[last->id].is_joined) fi__lower_join(l, last);
        else lowerings[group->anchor ? group->anchor->primitive : FI__MAP](l, group);
        fi__describe_launches(l, group, first);
        FI__EACH (fi__value, stored, group->stores) {
            const fi__memref *memref = fi__destination(l, *stored);
            const fi__origin *latest = l->launches.count ? fi__last_launch(l)->origin : NULL;
            if ((*stored)->is_weight)
                memref->buffer->origin = fi__join_origins(l->job, memref->buffer->origin, latest);
            fi__set_memref(&l->memrefs, *stored, memref);
        }
    }
    FI__EACH (fi__output, output, s->graph->outputs) {
        if (s->placements[output->value->id].slot == output->slot || !fi__count(output->value))
            continue;
        fi__memref memref = fi__slot_memref(l->job, output->value, output->slot);
        fi__copy_into(l, output->value, &memref);
        fi__last_launch(l)->boundary = FI__RESULT_BOUNDARY;
    }
    fi__undo(l->job);
    return l->launches;
}
