#include "plan/plan.h"

#include <stdlib.h>

fi__residence *fi__new_residence(fi__job *job, const fi__buffer *buffer, int base) {
    fi__residence *residence = FI__NEW(job, fi__residence, 1);
    residence->base = base;
    residence->bytes = (size_t)fi__round_up((int64_t)buffer->bytes, FI__BUFFER_ALIGNMENT);
    residence->first = -1;
    return residence;
}

static int fi__larger_first(const void *left, const void *right) {
    const fi__residence *a = *(fi__residence *const *)left, *b = *(fi__residence *const *)right;
    return a->bytes != b->bytes ? (a->bytes < b->bytes ? 1 : -1) : a->first - b->first;
}

static int fi__lower_first(const void *left, const void *right) {
    const fi__residence *a = *(fi__residence *const *)left, *b = *(fi__residence *const *)right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* The largest go first, each into the lowest gap that is free for its whole life. */
size_t fi__pack_residences(fi__job *job, const fi__residences *residences, int launch_count) {
    fi__residences *placed_at = FI__NEW(job, fi__residences, launch_count), neighbours = FI__ZERO;
    size_t total = 0;
    if (residences->count)
        qsort(residences->items, (size_t)residences->count, sizeof(fi__residence *),
              fi__larger_first);
    for (int i = 0; i < residences->count; i++) {
        fi__residence *own = residences->items[i];
        neighbours.count = 0;
        for (int launch = own->first; launch <= own->last; launch++) {
            FI__EACH (fi__residence *, other, placed_at[launch])
                if (launch == FI__MAX(own->first, (*other)->first))
                    FI__PUSH(job, neighbours, *other);
            FI__PUSH(job, placed_at[launch], own);
        }
        if (neighbours.count)
            qsort(neighbours.items, (size_t)neighbours.count, sizeof(fi__residence *),
                  fi__lower_first);
        own->offset = 0;
        FI__EACH (fi__residence *, other, neighbours) {
            if ((*other)->offset >= own->offset + own->bytes) break;
            own->offset = FI__MAX(own->offset, (*other)->offset + (*other)->bytes);
        }
        total = FI__MAX(total, (size_t)own->offset + own->bytes);
    }
    return total;
}

size_t fi__place_activations(fi__job *job, const fi__launches *launches, size_t *workspace_bytes) {
    fi__residences in_arena = FI__ZERO;
    for (int at = 0; at < launches->count; at++) {
        const fi__launch *launch = &launches->items[at];
        for (int i = 0; i < launch->reference_count; i++) {
            fi__buffer *buffer = launch->references[i].buffer;
            if (buffer->storage == FI__IN_WORKSPACE) *workspace_bytes = buffer->bytes;
            if (!buffer->residence) {
                int base = buffer->storage == FI__IN_SLOT        ? FI__FIRST_SLOT + buffer->slot
                           : buffer->storage == FI__IN_WORKSPACE ? FI__WORKSPACE_BASE
                           : buffer->storage == FI__IN_FAULT     ? (int)FI__FAULT_BASE
                           : buffer->storage == FI__IN_ARENA     ? FI__ARENA_BASE
                                                                 : FI__ABSOLUTE;
                buffer->residence = fi__new_residence(job, buffer, base);
                buffer->residence->first = at;
                if (base == FI__ARENA_BASE) FI__PUSH(job, in_arena, buffer->residence);
            }
            buffer->residence->last = at;
        }
    }
    return fi__pack_residences(job, &in_arena, launches->count);
}

fi__launch fi__bind_launch(fi__job *job, fi__arena *arena, const fi__launch *launch) {
    fi__launch bound = *launch;
    bound.origin = NULL;
    bound.arguments = FI__COPY(job, arena, char, launch->arguments, launch->argument_bytes);
    bound.references =
        FI__COPY(job, arena, fi__reference, launch->references, launch->reference_count);
    if (launch->gemm) bound.gemm = FI__COPY(job, arena, fi__gemm, launch->gemm, 1);
    if (launch->map) bound.map = FI__COPY(job, arena, fi__tensor_map, launch->map, 1);
    for (fi__reference *reference = bound.references;
         reference < bound.references + bound.reference_count; reference++) {
        reference->base = reference->buffer->residence->base;
        reference->offset += reference->buffer->residence->offset;
        reference->buffer = NULL;
    }
    return bound;
}
