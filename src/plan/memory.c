/* Memory planning: buffers share an arena wherever liveness shows that they can. */
#include "plan/plan.h"

enum { FI__LEAST_PACKING_EFFORT = 1 << 20, FI__EFFORT_PER_LAUNCH = 32 };

fi__assignment *fi__new_assignment(fi__job *job, const fi__buffer *buffer, int base) {
    fi__assignment *assignment = FI__NEW(job, fi__assignment, 1);
    assignment->base = base;
    assignment->bytes = (size_t)fi__round_up((int64_t)buffer->bytes, FI__BUFFER_ALIGNMENT);
    assignment->first = -1;
    return assignment;
}

static int fi__larger_first(const void *left, const void *right) {
    const fi__assignment *a = *(fi__assignment *const *)left, *b = *(fi__assignment *const *)right;
    return a->bytes != b->bytes ? (a->bytes < b->bytes ? 1 : -1) : a->first - b->first;
}

static int fi__lower_first(const void *left, const void *right) {
    const fi__assignment *a = *(fi__assignment *const *)left, *b = *(fi__assignment *const *)right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* What happens at one launch. */
typedef struct fi__moment {
    fi__assignments born, alive, dying;
} fi__moment;

/* First fit: into the lowest gap that is free for its whole life. Returns the effort. */
static int64_t fi__fit_in(fi__job *job, fi__assignment *own, fi__moment *moments,
                          fi__assignments *neighbours) {
    neighbours->count = 0;
    for (int launch = own->first; launch <= own->last; launch++) {
        fi__moment *now = &moments[launch];
        const fi__assignments *met = launch == own->first ? &now->alive : &now->born;
        FI__EACH (fi__assignment *, other, *met) FI__PUSH(job, *neighbours, *other);
        FI__PUSH(job, now->alive, own);
    }
    FI__PUSH(job, moments[own->first].born, own);
    FI__SORT(*neighbours, fi__lower_first);
    own->offset = 0;
    FI__EACH (fi__assignment *, other, *neighbours) {
        if ((*other)->offset >= own->offset + own->bytes) break;
        own->offset = FI__MAX(own->offset, (*other)->offset + (*other)->bytes);
    }
    return own->last - own->first + neighbours->count;
}

static int fi__size_class(const fi__assignment *assignment) {
    int power = 0;
    while ((size_t)1 << power < assignment->bytes) power++;
    return power;
}

/* From `total` on, in linear time: sizes are rounded up to powers of two, and each takes the place
   of a dead one of its size. Returns the new total. */
static size_t fi__pack_loosely(fi__job *job, fi__assignment **rest, int count, int launch_count,
                               size_t total) {
    fi__moment *moments = FI__NEW(job, fi__moment, launch_count);
    fi__assignments vacant[64] = {FI__ZERO};
    for (int i = 0; i < count; i++) {
        FI__PUSH(job, moments[rest[i]->first].born, rest[i]);
        FI__PUSH(job, moments[rest[i]->last].dying, rest[i]);
    }
    for (const fi__moment *now = moments; now < moments + launch_count; now++) {
        FI__EACH (fi__assignment *, own, now->born) {
            int power = fi__size_class(*own);
            if (vacant[power].count) {
                (*own)->offset = vacant[power].items[--vacant[power].count]->offset;
            } else {
                (*own)->offset = total;
                total += (size_t)1 << power;
            }
        }
        FI__EACH (fi__assignment *, own, now->dying) {
            int power = fi__size_class(*own);
            FI__PUSH(job, vacant[power], *own);
        }
    }
    return total;
}

/* The largest go first. Fitting is quadratic in how many are alive at once, so where those are
   thousands the effort runs out, and the smallest are packed loosely. */
size_t fi__pack_assignments(fi__job *job, const fi__assignments *assignments, int launch_count) {
    fi__moment *moments = FI__NEW(job, fi__moment, launch_count);
    fi__assignments neighbours = FI__ZERO;
    int64_t effort = FI__LEAST_PACKING_EFFORT + (int64_t)FI__EFFORT_PER_LAUNCH * launch_count;
    size_t total = 0;
    FI__SORT(*assignments, fi__larger_first);
    for (int i = 0; i < assignments->count; i++) {
        fi__assignment **own = &assignments->items[i];
        if (effort < 0)
            return fi__pack_loosely(job, own, assignments->count - i, launch_count, total);
        effort -= fi__fit_in(job, *own, moments, &neighbours);
        total = FI__MAX(total, (size_t)(*own)->offset + (*own)->bytes);
    }
    return total;
}

static int fi__base_of(const fi__buffer *buffer, bool has_workspace) {
    switch (buffer->storage) {
    case FI__IN_SLOT: return FI__FIRST_SLOT + buffer->slot;
    case FI__IN_WORKSPACE: return has_workspace ? FI__WORKSPACE_BASE : FI__ARENA_BASE;
    case FI__IN_FAULT: return FI__FAULT_BASE;
    case FI__IN_ARENA: return FI__ARENA_BASE;
    default: return FI__ABSOLUTE;
    }
}

size_t fi__place_buffers(fi__job *job, const fi__launches *launches, size_t *workspace_bytes) {
    fi__assignments in_arena = FI__ZERO;
    for (int at = 0; at < launches->count; at++) {
        FI__EACH (fi__reference, reference, launches->items[at].references) {
            fi__buffer *buffer = reference->buffer;
            if (workspace_bytes && buffer->storage == FI__IN_WORKSPACE)
                *workspace_bytes = buffer->bytes;
            if (!buffer->assignment)
                buffer->assignment =
                    fi__new_assignment(job, buffer, fi__base_of(buffer, workspace_bytes != NULL));
            fi__assignment *own = buffer->assignment;
            if (own->base != FI__ARENA_BASE) continue;
            if (own->first < 0) FI__PUSH(job, in_arena, own), own->first = at;
            own->last = at;
        }
    }
    return fi__pack_assignments(job, &in_arena, launches->count);
}

static fi__custom *fi__keep_custom(fi__job *job, fi__arena *arena, const fi__custom *custom) {
    fi__custom *kept = FI__COPY(job, arena, fi__custom, custom, 1);
    fi_custom_call *call = &kept->call;
    call->attributes = FI__COPY(job, arena, fi_attribute, call->attributes, call->attribute_count);
    call->inputs = FI__COPY(job, arena, fi_tensor, call->inputs, call->input_count);
    call->outputs = FI__COPY(job, arena, fi_tensor, call->outputs, call->output_count);
    return kept;
}

fi__launch fi__bind_launch(fi__job *job, fi__arena *arena, const fi__launch *launch) {
    fi__launch bound = *launch;
    bound.origin = NULL;
    bound.arguments = FI__COPY(job, arena, char, launch->arguments, launch->argument_bytes);
    FI__KEEP_ITEMS(job, arena, fi__reference, bound.references);
    if (launch->gemm) bound.gemm = FI__COPY(job, arena, fi__gemm, launch->gemm, 1);
    if (launch->custom) bound.custom = fi__keep_custom(job, arena, launch->custom);
    if (launch->map) bound.map = FI__COPY(job, arena, fi__tensor_map, launch->map, 1);
    FI__EACH (fi__reference, reference, bound.references) {
        reference->base = reference->buffer->assignment->base;
        reference->offset += reference->buffer->assignment->offset;
        reference->buffer = NULL;
    }
    return bound;
}
