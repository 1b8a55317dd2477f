/* What every lowering builds with: the places of results, and launches of kernels. */
#include "tactics/tactics.h"

/* `parents` is the destination of its parent, if it has one. */
static const fi__memref *fi__add_destination(fi__lowering *l, fi__value value,
                                             const fi__memref *parents) {
    const fi__placement *placement = &l->schedule->placements[value->id];
    fi__memref *memref = FI__NEW(l->job, fi__memref, 1);
    if (parents) {
        int axis = placement->parent->as.axis;
        *memref = *parents;
        memref->offset =
            fi__size_add(memref->offset, fi__size_mul(placement->offset, memref->strides[axis]));
        memref->owns_padding &= axis != memref->inner;
        memref->value = value;
        memref->reach = fi__actual(fi__count(value));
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
    kernel->is_quick = desc->skeleton == FI__MAP_SKELETON;
    fi__table_put(l->job, l->jit->arena, &l->jit->by_structure, key, kernel);
    return kernel;
}

static void fi__add_argument(fi__job *job, fi__launch *launch, const fi__field *field) {
    if (field->buffer) {
        fi__reference reference = {field->at, field->is_written, field->buffer, 0, field->bits};
        FI__PUSH(job, launch->references, reference);
    } else if (fi__is_fixed(field->bits)) {
        int64_t bits = fi__pin(field->bits);
        memcpy(launch->arguments + field->at, &bits, (size_t)field->size);
    } else {
        fi__size_argument argument = {field->at, field->size, field->bits};
        FI__PUSH(job, launch->size_arguments, argument);
    }
}

fi__launch *fi__add_kernel(fi__lowering *l, fi__kernel_desc *desc, const char *tactic,
                           fi__size blocks) {
    if (fi__guard_above(blocks, INT32_MAX))
        fi__fail(l->job, FI_ERROR_UNSUPPORTED, "a tensor is too large for one launch");
    if (desc->skeleton == FI__MAP_SKELETON || desc->skeleton == FI__REDUCE_SKELETON)
        desc->reads_table = fi__runs_in_steps(l->schedule);
    fi__launch launch = FI__ZERO;
    launch.kernel = fi__kernel_for(l, desc);
    launch.blocks = blocks;
    launch.threads[0] = fi__fixed(FI__BLOCK_THREADS);
    launch.threads[1] = fi__fixed(1);
    launch.argument_bytes = (size_t)fi__round_up(desc->argument_bytes, 64);
    launch.arguments = FI__NEW(l->job, char, launch.argument_bytes);
    FI__EACH (fi__field, field, desc->fields) fi__add_argument(l->job, &launch, field);
    FI__EACH (fi__field, field, desc->fields) {
        if (desc->reads_table && fi__runs_in_steps(l->schedule) && fi__is_varying(field))
            FI__PUSH(l->job, launch.table_fields, field->at);
        launch.table_at = field->at;
    }
    launch.allows_spare_blocks = desc->skeleton == FI__MAP_SKELETON;
    launch.origin = desc->program->origin;
    launch.tactic = tactic;
    launch.takes_any_data = desc->skeleton != FI__PLAIN_SKELETON;
    launch.work = fi__work_of(l, desc);
    FI__PUSH(l->job, l->launches, launch);
    return fi__last_launch(l);
}

enum { FI__MOST_SPREAD_BLOCKS = 3 }; /* on a multiprocessor */

/* Of a number of blocks on each multiprocessor, and the bytes that allow no more than 1, 2... */
static int64_t fi__spreading_bytes(const int64_t *arguments) {
    return arguments[0] <= FI__MOST_SPREAD_BLOCKS ? arguments[arguments[0]] : 0;
}

/* Under programmatic dependent launch, blocks land wherever there is room, so a small grid would
   crowd onto the first multiprocessors to come free. Asking for more shared memory limits their
   occupancy, and so keeps each to its share. */
void fi__spread_blocks(const fi__lowering *l, fi__launch *launch, fi__size shared_bytes) {
    const int granule = 256;
    launch->shared_bytes = shared_bytes;
    launch->kernel->prefers_shared_memory = (l->card->features & FI__HAS_PDL) != 0;
    if (!launch->kernel->prefers_shared_memory) return;
    fi__size arguments[1 + FI__MOST_SPREAD_BLOCKS];
    arguments[0] = fi__size_ceil_over(launch->blocks, l->card->multiprocessors);
    for (int each = 1; each <= FI__MOST_SPREAD_BLOCKS; each++)
        arguments[each] = fi__fixed(fi__shared_bytes_each(l->card, each + 1) + granule);
    fi__size spreading = fi__size_call(fi__spreading_bytes, arguments, 1 + FI__MOST_SPREAD_BLOCKS);
    launch->shared_bytes = fi__size_max(shared_bytes, spreading);
}

fi__kernel_desc fi__plain_desc(fi__lowering *l, const char *name, int lanes,
                               const fi__origin *origin) {
    fi__kernel_desc desc = FI__ZERO;
    desc.name = name;
    desc.program = fi__program_create(&l->memrefs, lanes);
    desc.program->origin = origin;
    return desc;
}

fi__memref fi__scratch_memref(fi__lowering *l, fi__value node, fi__size bytes) {
    fi__memref memref = fi__new_memref(l->job, node, FI_U8, 0);
    memref.value = NULL;
    memref.reach = fi__actual(bytes);
    memref.buffer->bytes = bytes;
    /* If `node` is a weight, buffers with one key would be one buffer. */
    memref.buffer->key = fi__mix(memref.buffer->key, (uintptr_t)memref.buffer);
    return memref;
}
