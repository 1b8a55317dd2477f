#include "tactics/tactics.h"

enum { FI__PROGRAM_BUFFER_BYTES = 64 << 10 };

/* `parents` is the destination of its parent, if it has one. */
static const fi__memref *fi__add_destination(fi__lowering *l, fi__value value,
                                             const fi__memref *parents) {
    const fi__placement *placement = &l->schedule->placements[value->id];
    fi__memref *memref = FI__NEW(l->job, fi__memref, 1);
    if (parents) {
        int axis = placement->parent->as.axis;
        *memref = *parents;
        memref->offset += placement->offset * memref->strides[axis];
        memref->owns_padding &= axis != memref->inner;
        memref->value = value;
        memref->reach = fi__count(value);
    } else if (placement->slot >= 0) {
        *memref = fi__slot_memref(l->job, value, placement->slot);
    } else {
        *memref = fi__new_memref(l->job, value, placement->type, placement->inner);
    }
    fi__table_put(l->job, &l->job->scratch, &l->destinations, value->key, memref);
    return memref;
}

/* Concatenations may be nested too deeply for recursion. */
const fi__memref *fi__destination(fi__lowering *l, fi__value value) {
    const fi__memref *memref = NULL;
    fi__values pieces = FI__ZERO;
    while (!(memref = (const fi__memref *)fi__table_get(&l->destinations, value->key))) {
        fi__value parent = l->schedule->placements[value->id].parent;
        if (!parent) {
            memref = fi__add_destination(l, value, NULL);
            break;
        }
        FI__PUSH(l->job, pieces, value);
        value = parent;
    }
    while (pieces.count) memref = fi__add_destination(l, pieces.items[--pieces.count], memref);
    return memref;
}

/* Completes the descriptor. Its text is written only if its structure is new. */
static fi__kernel *fi__kernel_for(fi__lowering *l, fi__kernel_desc *desc) {
    fi__key key = fi__complete_desc(desc);
    fi__kernel *kernel = (fi__kernel *)fi__table_get(&l->jit->by_structure, key);
    if (kernel) return kernel;
    const char *name = fi__kernel_symbol(desc);
    kernel = fi__register_kernel(l->job, l->jit, name, fi__kernel_text(desc, name));
    fi__table_put(l->job, l->jit->arena, &l->jit->by_structure, key, kernel);
    return kernel;
}

fi__launch *fi__add_kernel(fi__lowering *l, fi__kernel_desc *desc, const char *tactic,
                           int64_t blocks) {
    if (blocks > INT32_MAX)
        fi__fail(l->job, FI_ERROR_UNSUPPORTED, "a tensor is too large for one launch");
    fi__launch launch = FI__ZERO;
    launch.kernel = fi__kernel_for(l, desc);
    launch.blocks = (unsigned)blocks;
    launch.threads[0] = FI__BLOCK_THREADS;
    launch.threads[1] = 1;
    launch.argument_bytes = (size_t)fi__round_up(desc->argument_bytes, 64);
    launch.arguments = FI__NEW(l->job, char, launch.argument_bytes);
    FI__ARRAY(fi__reference) references = FI__ZERO;
    FI__EACH (fi__field, field, desc->fields) {
        fi__reference reference = {field->at, field->is_written, field->buffer, 0, field->bits};
        if (field->buffer) FI__PUSH(l->job, references, reference);
        else memcpy(launch.arguments + field->at, &field->bits, (size_t)field->size);
    }
    launch.references = references.items;
    launch.reference_count = references.count;
    launch.origin = desc->program->origin;
    launch.tactic = tactic;
    launch.takes_any_data = desc->skeleton != FI__PLAIN_SKELETON;
    if (l->keeps_metadata) launch.work = fi__work_of(l, desc);
    FI__PUSH(l->job, l->launches, launch);
    return &l->launches.items[l->launches.count - 1];
}

/* Under programmatic dependent launch, blocks land wherever there is room, so a small grid would
   crowd onto the first multiprocessors to come free. Asking for more shared memory limits their
   occupancy, and so keeps each to its share. */
void fi__spread_blocks(const fi__lowering *l, fi__launch *launch, int64_t shared_bytes) {
    const int most_each = 3, granule = 256;
    int each = (int)fi__ceil_div(launch->blocks, l->card->multiprocessors);
    bool overlaps = (l->card->features & FI__HAS_PDL) != 0;
    launch->kernel->prefers_shared_memory = overlaps;
    if (overlaps && each <= most_each)
        shared_bytes = FI__MAX(shared_bytes, fi__shared_bytes_each(l->card, each + 1) + granule);
    launch->shared_bytes = (unsigned)shared_bytes;
}

fi__kernel_desc fi__plain_desc(fi__lowering *l, const char *name, int lanes,
                               const fi__origin *origin) {
    fi__kernel_desc desc = FI__ZERO;
    desc.name = name;
    desc.program = fi__program_create(&l->memrefs, lanes);
    desc.program->origin = origin;
    return desc;
}

fi__memref fi__scratch_memref(fi__lowering *l, fi__value node, int64_t bytes) {
    fi__memref memref = fi__new_memref(l->job, node, FI_U8, 0);
    memref.value = NULL;
    memref.reach = bytes;
    memref.buffer->bytes = (size_t)bytes;
    /* If `node` is a weight, buffers with one key would be one buffer. */
    memref.buffer->key = fi__mix(memref.buffer->key, (uintptr_t)memref.buffer);
    return memref;
}

static bool fi__is_dense_and_aligned(const fi__memref *memref, const fi__shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis] > 1 &&
            memref->strides[axis] != fi__span(shape, axis + 1, shape->rank))
            return false;
    return memref->offset % fi__lanes_for(memref->type) == 0;
}

fi__memref fi__dense_operand(fi__lowering *l, fi__value value, fi_type type,
                             const fi__origin **origin) {
    fi__memref memref;
    const fi__origin *views;
    if (!fi__find_alias(&l->memrefs, value, &memref, &views) || (type && memref.type != type) ||
        !fi__is_dense_and_aligned(&memref, &value->shape))
        return fi__materialize(l, value, type ? type : value->type, fi__rank(value) - 1);
    *origin = fi__join_origins(l->job, *origin, views);
    return memref;
}

/* ---- The schedule ---- */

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
            fi__launch *copy = &l->launches.items[l->launches.count - 1];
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

void fi__lower(fi__lowering *l) {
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
            const fi__origin *latest =
                l->launches.count ? l->launches.items[l->launches.count - 1].origin : NULL;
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
        l->launches.items[l->launches.count - 1].boundary = FI__RESULT_BOUNDARY;
    }
    fi__undo(l->job);
}
