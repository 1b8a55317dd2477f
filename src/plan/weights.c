/* Weights are computed on the GPU from the model's own bytes, once, and then found by key. Only
   those that a run reads are kept; what they were made from passes through a temporary arena.
   They last as long as some plan holds them, since a plan that is tied to one size has its own. */
#include "plan/plan.h"

#include "base/snapshot.h"

/* The weights that one plan was the first to need. */
typedef struct fi__slab {
    fi__arena memory; /* holds the slab itself */
    fi__allocation device;
    FI__ARRAY(fi__key) keys;
    int holders;
} fi__slab;

typedef struct fi__weight {
    fi__address address;
    fi__slab *slab;
} fi__weight;

typedef struct fi__provider {
    fi__job *job;
    fi__plan *plan;
    fi__table held; /* the plan's slabs */
    fi__planner *planner;
    const fi__stream *stream;
    fi__table by_key;
    FI__ARRAY(const fi__buffer *) kept; /* those not filled yet */
    fi__address bases[FI__FIRST_SLOT];
    char *staging;     /* for a large model's weights to pass through, or NULL */
    fi__pinned pinned; /* `staging`, unless that is ordinary memory */
} fi__provider;

static bool fi__fills_weight(const fi__reference *reference) {
    return reference->is_written && fi__is_filled_once(reference->buffer);
}

static bool fi__fills_weights(const fi__launch *launch) {
    FI__EACH (fi__reference, reference, launch->references)
        if (fi__fills_weight(reference)) return true;
    return false;
}

fi__launches fi__split_off_setup(fi__job *job, fi__launches *launches) {
    fi__launches setup = FI__ZERO;
    int kept = 0;
    FI__EACH (fi__launch, launch, *launches) {
        if (fi__fills_weights(launch)) FI__PUSH(job, setup, *launch);
        else launches->items[kept++] = *launch;
    }
    launches->count = kept;
    return setup;
}

static void fi__hold_slab(fi__provider *p, fi__slab *slab) {
    bool *is_held = FI__TOUCH(p->job, bool, p->held, (uintptr_t)slab);
    if (*is_held) return;
    FI__PUSH_IN(p->job, &p->plan->memory, p->plan->slabs, slab);
    *is_held = true;
    slab->holders++;
}

size_t fi__unshared_weight_bytes(const fi__plan *plan) {
    size_t bytes = 0;
    FI__EACH (fi__slab *, slab, plan->slabs)
        bytes += (*slab)->holders == 1 ? (*slab)->device.bytes : 0;
    return bytes;
}

void fi__release_weights(fi__plan *plan) {
    fi__planner *planner = plan->planner;
    FI__EACH (fi__slab *, each, plan->slabs) {
        fi__slab *slab = *each;
        if (--slab->holders) continue;
        FI__EACH (fi__key, key, slab->keys) fi__table_remove(&planner->weights, *key);
        fi__free_weights(&planner->pool, &slab->device);
        fi__arena_free(plan->options, &slab->memory);
    }
    plan->slabs.count = 0;
}

/* Buffers with one key share an assignment. It is filled already if the model has that weight. */
static fi__assignment *fi__weight_assignment(fi__provider *p, fi__buffer *buffer) {
    fi__key key = fi__storage_key(buffer);
    fi__assignment *assignment = (fi__assignment *)fi__table_get(&p->by_key, key);
    if (!assignment) {
        const fi__weight *known = (const fi__weight *)fi__table_get(&p->planner->weights, key);
        assignment = fi__new_assignment(p->job, buffer, known ? FI__ABSOLUTE : FI__ARENA_BASE);
        assignment->offset = fi__fixed(known ? (int64_t)known->address : 0);
        if (known) fi__hold_slab(p, known->slab);
        assignment->is_filled = known != NULL;
        fi__table_put(p->job, &p->job->scratch, &p->by_key, key, assignment);
    }
    return buffer->assignment = assignment;
}

static void fi__keep_what_runs_read(fi__provider *p, const fi__launches *launches) {
    FI__EACH (fi__launch, launch, *launches) {
        FI__EACH (fi__reference, reference, launch->references) {
            fi__buffer *buffer = reference->buffer;
            if (!fi__is_filled_once(buffer)) continue;
            fi__assignment *assignment = fi__weight_assignment(p, buffer);
            if (!assignment->is_filled && !assignment->is_kept) FI__PUSH(p->job, p->kept, buffer);
            assignment->is_kept = assignment->is_needed = true;
        }
    }
}

static fi__launches fi__needed_setup(fi__provider *p, const fi__launches *setup) {
    fi__launches needed = FI__ZERO;
    bool *is_needed = FI__NEW(p->job, bool, setup->count);
    for (int at = setup->count - 1; at >= 0; at--) {
        const fi__launch *launch = &setup->items[at];
        FI__EACH (fi__reference, reference, launch->references) {
            if (!fi__fills_weight(reference)) continue;
            const fi__assignment *assignment = fi__weight_assignment(p, reference->buffer);
            is_needed[at] |= assignment->is_needed && !assignment->is_filled;
        }
        FI__EACH (fi__reference, reference, launch->references)
            if (is_needed[at] && fi__is_filled_once(reference->buffer))
                fi__weight_assignment(p, reference->buffer)->is_needed = true;
    }
    for (int at = 0; at < setup->count; at++)
        if (is_needed[at]) FI__PUSH(p->job, needed, setup->items[at]);
    return needed;
}

static size_t fi__kept_bytes(const fi__provider *p) {
    size_t bytes = 0;
    FI__EACH (const fi__buffer *, buffer, p->kept)
        bytes += (size_t)(*buffer)->assignment->most_bytes;
    return bytes;
}

static void fi__place_kept(fi__provider *p, fi__allocation *device) {
    fi__reserve_device(p->job, device, fi__kept_bytes(p));
    int64_t next = (int64_t)device->address;
    FI__EACH (const fi__buffer *, buffer, p->kept) {
        (*buffer)->assignment->base = FI__ABSOLUTE;
        (*buffer)->assignment->offset = fi__fixed(next);
        next += (*buffer)->assignment->most_bytes;
    }
}

static char *fi__idle_staging(fi__provider *p) {
    if (p->staging) {
        FI__CUDA(p->job, p->stream->device, cuStreamSynchronize, p->stream->handle);
        return p->staging;
    }
    p->pinned = fi__take_pinned(p->job, &p->planner->pool, FI__PIECE_BYTES);
    p->staging = (char *)p->pinned.data;
    if (!p->staging)
        p->staging = (char *)fi__allocate_block(p->job, &p->job->scratch, FI__PIECE_BYTES);
    return p->staging;
}

static void fi__return_staging(void *data) {
    const fi__provider *p = (const fi__provider *)data;
    if (p->pinned.data) p->stream->device->cuStreamSynchronize(p->stream->handle);
    fi__return_pinned(&p->planner->pool, p->pinned);
}

static void fi__upload(fi__provider *p, const fi__buffer *buffer) {
    fi__assignment *assignment = buffer->assignment;
    if (!buffer->contents.bytes || assignment->is_filled) return;
    assignment->is_filled = true;
    fi__address to = p->bases[assignment->base] + (fi__address)assignment->offset.value;
    fi__blob rest = buffer->contents;
    bool is_in_memory = fi__stays_in_memory(p->job, rest);
    for (size_t sent = 0; sent < buffer->contents.size;) {
        fi__blob piece = is_in_memory ? rest : fi__copy_piece(p->job, &rest, fi__idle_staging(p));
        FI__CUDA(p->job, p->stream->device, cuMemcpyHtoDAsync_v2, to + sent, piece.bytes,
                 piece.size, p->stream->handle);
        sent += piece.size;
    }
}

static bool fi__run_setup(fi__provider *p, const fi__launches *needed) {
    fi__job *job = p->job;
    fi__allocation temporary = {p->stream, 0, 0};
    fi__cleanup allocated, staged;
    fi__defer(job, &allocated, fi__free_device, &temporary);
    fi__defer(job, &staged, fi__return_staging, p);
    fi__reserve_device(job, &temporary, (size_t)fi__place_buffers(job, needed, NULL).most_bytes);
    p->bases[FI__ARENA_BASE] = temporary.address;
    FI__EACH (const fi__buffer *, buffer, p->kept) fi__upload(p, *buffer);
    bool is_refused = false;
    FI__EACH (fi__launch, launch, *needed) {
        FI__EACH (fi__reference, reference, launch->references) fi__upload(p, reference->buffer);
        fi__launch bound = fi__bind_launch(job, &job->scratch, launch);
        /* These kernels take their inputs for constants, so none may overlap the one before. */
        fi__try_issuing(job, p->stream, &bound, p->bases, NULL, false, &is_refused);
    }
    fi__await_stream(job, p->planner, p->stream);
    fi__undo(job);
    fi__undo(job);
    /* The run's launches have a workspace of their own. */
    FI__EACH (fi__launch, launch, *needed)
        FI__EACH (fi__reference, reference, launch->references)
            if (reference->buffer->storage == FI__IN_WORKSPACE)
                reference->buffer->assignment = NULL;
    return !is_refused;
}

/* The slab takes over `device`, and leaves it empty. */
static void fi__add_slab(fi__provider *p, fi__allocation *device) {
    fi__job *job = p->job;
    fi__arena memory = FI__ZERO;
    FI__RESERVE(job, &p->plan->memory, p->plan->slabs, p->plan->slabs.count + 1);
    fi__slab *slab = FI__KEEP(job, &memory, fi__slab, 1);
    slab->memory = memory;
    slab->holders = 1;
    p->plan->slabs.items[p->plan->slabs.count++] = slab;
    slab->device = fi__count_as_weights(device);
    FI__EACH (const fi__buffer *, buffer, p->kept) {
        fi__weight weight = {(fi__address)(*buffer)->assignment->offset.value, slab};
        FI__PUSH_IN(job, &slab->memory, slab->keys, fi__storage_key(*buffer));
        fi__table_put(job, p->planner->arena, &p->planner->weights, fi__storage_key(*buffer),
                      FI__COPY(job, &slab->memory, fi__weight, &weight, 1));
    }
}

static bool fi__fill_kept(fi__provider *p, const fi__launches *needed) {
    fi__allocation device = {p->stream, 0, 0};
    fi__cleanup allocated;
    fi__defer(p->job, &allocated, fi__free_device, &device);
    fi__place_kept(p, &device);
    bool is_accepted = fi__run_setup(p, needed);
    if (is_accepted) fi__add_slab(p, &device);
    fi__undo(p->job);
    return is_accepted;
}

bool fi__provide_weights(fi__job *job, fi__plan *plan, const fi__stream *stream,
                         const fi__launches *setup, const fi__launches *launches,
                         bool defers_kernels) {
    fi__planner *planner = plan->planner;
    fi__provider p = FI__ZERO;
    p.job = job;
    p.plan = plan;
    p.planner = planner;
    p.stream = stream;
    fi__keep_what_runs_read(&p, launches);
    fi__launches needed = fi__needed_setup(&p, setup);
    /* Both, so that one attempt finds all that cuBLASLt refuses. */
    bool accepts_setup = fi__prepare_products(job, &planner->blas, &needed);
    if (!fi__prepare_products(job, &planner->blas, launches) || !accepts_setup) return false;
    fi__kernel_list first = FI__ZERO, later = FI__ZERO;
    /* Large weights take about as long to fill as the run's kernels to compile. */
    bool overlaps = fi__kept_bytes(&p) > FI__LARGEST_SMALL_SNAPSHOT;
    if (!defers_kernels) fi__list_absent_kernels(job, launches, overlaps ? &later : &first);
    fi__list_absent_kernels(job, &needed, &first);
    fi__load_kernels(job, &planner->jit, &planner->device, &first);
    fi__batch *batch = fi__open_batch(job, &planner->jit, &planner->device);
    fi__add_to_batch(job, batch, &later);
    bool is_accepted = !p.kept.count || fi__fill_kept(&p, &needed);
    fi__finish_batch(job, batch);
    return is_accepted;
}
