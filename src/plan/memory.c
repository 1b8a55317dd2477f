/* Memory planning: buffers share an arena wherever liveness shows that they can. They are packed
   at their largest sizes. Each then sinks onto those below it, so a smaller shape takes less. */
#include "plan/plan.h"

enum { FI__LEAST_PACKING_EFFORT = 1 << 20, FI__EFFORT_PER_LAUNCH = 32 };

fi__assignment *fi__new_assignment(fi__job *job, const fi__buffer *buffer, int base) {
    fi__assignment *assignment = FI__NEW(job, fi__assignment, 1);
    assignment->base = base;
    assignment->bytes = fi__size_round_up(buffer->bytes, FI__BUFFER_ALIGNMENT);
    assignment->most_bytes =
        fi__round_up(FI__MAX(fi__most(buffer->bytes), 1), FI__BUFFER_ALIGNMENT);
    assignment->first = -1;
    return assignment;
}

static int fi__larger_first(const void *left, const void *right) {
    const fi__assignment *a = *(fi__assignment *const *)left, *b = *(fi__assignment *const *)right;
    return a->most_bytes != b->most_bytes ? (a->most_bytes < b->most_bytes ? 1 : -1)
                                          : a->first - b->first;
}

static int fi__lower_first(const void *left, const void *right) {
    const fi__assignment *a = *(fi__assignment *const *)left, *b = *(fi__assignment *const *)right;
    if (a->most_offset != b->most_offset) return a->most_offset < b->most_offset ? -1 : 1;
    return a->first - b->first;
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
    FI__EACH (fi__assignment *, other, *neighbours) {
        if ((*other)->most_offset >= own->most_offset + own->most_bytes) {
            FI__PUSH(job, (*other)->below, own);
            continue;
        }
        own->most_offset = FI__MAX(own->most_offset, (*other)->most_offset + (*other)->most_bytes);
        FI__PUSH(job, own->below, *other);
    }
    return own->last - own->first + neighbours->count;
}

static int fi__size_class(const fi__assignment *assignment) {
    int power = 0;
    while ((int64_t)1 << power < assignment->most_bytes) power++;
    return power;
}

/* From `total` on, in linear time: sizes are rounded up to powers of two, and each takes the place
   of a dead one of its size. Returns the new total. */
static fi__packing fi__pack_loosely(fi__job *job, fi__assignment **rest, int count,
                                    int launch_count, fi__packing total) {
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
                (*own)->offset = total.bytes;
                total.bytes = fi__size_plus(total.bytes, (int64_t)1 << power);
                total.most_bytes += (int64_t)1 << power;
            }
        }
        FI__EACH (fi__assignment *, own, now->dying) {
            int power = fi__size_class(*own);
            FI__PUSH(job, vacant[power], *own);
        }
    }
    return total;
}

static int64_t fi__higher_end(const int64_t *ends) { return FI__MAX(ends[0], ends[1]); }

/* A call, since proving things of nested maxima would cost more than it saves. */
static fi__size fi__higher_of(fi__size a, fi__size b) {
    const fi__size both[] = {a, b};
    return fi__surely_is(a, 0) || fi__mix_size(0, a) == fi__mix_size(0, b)
               ? b
               : fi__size_call(fi__higher_end, both, 2);
}

/* Where the highest of some buffers ends. One that is alive together with a higher one lies below
   that at any size, and so need not be asked. */
static fi__size fi__top_of(fi__assignment **buffers, int count) {
    fi__size top = fi__fixed(0);
    if (count) qsort(buffers, (size_t)count, sizeof(fi__assignment *), fi__lower_first);
    for (int at = count - 1, first = INT32_MAX, last = -1; at >= 0; at--) {
        const fi__assignment *own = buffers[at];
        if (own->first <= last && own->last >= first) continue;
        top = fi__higher_of(top, fi__size_add(own->offset, own->bytes));
        first = own->first, last = own->last;
    }
    return top;
}

static fi__packing fi__sink(fi__assignment **packed, int count) {
    fi__packing total = FI__ZERO;
    if (count) qsort(packed, (size_t)count, sizeof(fi__assignment *), fi__lower_first);
    for (int i = 0; i < count; i++) {
        fi__assignment *own = packed[i];
        own->offset = fi__top_of(own->below.items, own->below.count);
        total.most_bytes = FI__MAX(total.most_bytes, own->most_offset + own->most_bytes);
    }
    total.bytes = fi__top_of(packed, count);
    return total;
}

/* The largest go first. Fitting is quadratic in how many are alive at once, so where those are
   thousands the effort runs out, and the smallest are packed loosely. */
fi__packing fi__pack_assignments(fi__job *job, const fi__assignments *assignments,
                                 int launch_count) {
    fi__moment *moments = FI__NEW(job, fi__moment, launch_count);
    fi__assignments neighbours = FI__ZERO;
    int64_t effort = FI__LEAST_PACKING_EFFORT + (int64_t)FI__EFFORT_PER_LAUNCH * launch_count;
    int fitted = 0;
    FI__SORT(*assignments, fi__larger_first);
    while (fitted < assignments->count && effort >= 0)
        effort -= fi__fit_in(job, assignments->items[fitted++], moments, &neighbours);
    fi__packing total = fi__sink(assignments->items, fitted);
    if (fitted == assignments->count) return total;
    return fi__pack_loosely(job, assignments->items + fitted, assignments->count - fitted,
                            launch_count, total);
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

fi__packing fi__place_buffers(fi__job *job, const fi__launches *launches, size_t *workspace_bytes) {
    fi__assignments in_arena = FI__ZERO;
    for (int at = 0; at < launches->count; at++) {
        FI__EACH (fi__reference, reference, launches->items[at].references) {
            fi__buffer *buffer = reference->buffer;
            if (workspace_bytes && buffer->storage == FI__IN_WORKSPACE)
                *workspace_bytes = (size_t)fi__most(buffer->bytes);
            if (!buffer->assignment)
                buffer->assignment =
                    fi__new_assignment(job, buffer, fi__base_of(buffer, workspace_bytes != NULL));
            fi__assignment *own = buffer->assignment;
            if (own->base != FI__ARENA_BASE) continue;
            if (own->first < 0) FI__PUSH(job, in_arena, own), own->first = at;
            own->last = at;
            /* Or its offset would change from step to step. */
            if (launches->items->writes_table) own->bytes = fi__fixed(own->most_bytes);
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
    memset(&bound.table_fields, 0, sizeof bound.table_fields);
    bound.arguments = FI__COPY(job, arena, char, launch->arguments, launch->argument_bytes);
    FI__KEEP_ITEMS(job, arena, fi__reference, bound.references);
    FI__KEEP_ITEMS(job, arena, fi__size_argument, bound.size_arguments);
    if (launch->maps.count) FI__KEEP_ITEMS(job, arena, fi__tensor_map, bound.maps);
    if (launch->gemm) bound.gemm = FI__COPY(job, arena, fi__gemm, launch->gemm, 1);
    if (launch->custom) bound.custom = fi__keep_custom(job, arena, launch->custom);
    FI__EACH (fi__reference, reference, bound.references) {
        reference->base = reference->buffer->assignment->base;
        reference->offset = fi__size_add(reference->offset, reference->buffer->assignment->offset);
        reference->buffer = NULL;
    }
    return bound;
}
