#include "codegen/memrefs.h"

#include "passes/passes.h"

fi__memref fi__new_memref(fi__job *job, fi__value value, fi_type type, int inner) {
    fi__memref memref = FI__ZERO;
    memref.type = type;
    memref.inner = inner;
    memref.value = value;
    memref.reach = fi__actual(fi__count(value));
    memref.owns_padding = fi__is_channels_last(fi__rank(value), inner);
    fi__size stride = fi__fixed(1);
    if (fi__rank(value)) {
        memref.strides[inner] = stride;
        stride = fi__size_round_up(fi__dim(value, inner),
                                   memref.owns_padding ? fi__channel_alignment(type) : 1);
    }
    for (int axis = fi__rank(value) - 1; axis >= 0; axis--) {
        if (axis == inner) continue;
        memref.strides[axis] = stride;
        stride = fi__size_mul(stride, fi__dim(value, axis));
    }
    memref.buffer = FI__NEW(job, fi__buffer, 1);
    memref.buffer->storage = value->is_weight ? FI__IN_WEIGHTS : FI__IN_ARENA;
    memref.buffer->bytes = fi__size_times(stride, (int64_t)fi_type_size(type));
    memref.buffer->key = fi__mix(fi__mix(value->key, type), (uint64_t)inner);
    return memref;
}

fi__memref fi__slot_memref(fi__job *job, fi__value value, int slot) {
    fi__memref memref = fi__new_memref(job, value, value->type, fi__rank(value) - 1);
    memref.buffer->storage = FI__IN_SLOT;
    memref.buffer->slot = slot;
    return memref;
}

fi__memref fi__state_memref(fi__job *job, fi__value value, int slot, int axis, int64_t capacity) {
    fi__memref memref = fi__slot_memref(job, value, slot);
    if (!capacity) return memref;
    fi__size stride = fi__size_times(memref.strides[axis], capacity);
    while (axis--) {
        memref.strides[axis] = stride;
        stride = fi__size_mul(stride, fi__dim(value, axis));
    }
    memref.buffer->bytes = fi__size_times(stride, (int64_t)fi_type_size(value->type));
    return memref;
}

const fi__memref *fi__fault_memref(fi__memrefs *memrefs) {
    if (!memrefs->fault.buffer) memrefs->fault.buffer = FI__NEW(memrefs->job, fi__buffer, 1);
    memrefs->fault.type = FI_I32;
    memrefs->fault.buffer->storage = FI__IN_FAULT;
    memrefs->fault.buffer->bytes = fi__fixed(sizeof(int32_t));
    return &memrefs->fault;
}

const fi__memref *fi__memref_of(fi__memrefs *memrefs, fi__value value) {
    const fi__memref *known = (const fi__memref *)fi__table_get(&memrefs->by_value, value->key);
    if (known || !fi__is_supplied(value)) return known;
    fi__memref memref = fi__new_memref(memrefs->job, value, value->type, fi__rank(value) - 1);
    if (value->primitive == FI__INPUT) {
        memref.buffer->storage = FI__IN_SLOT, memref.buffer->slot = value->as.slot;
    } else {
        fi__blob contents = {value->data, (size_t)fi__actual(memref.buffer->bytes)};
        memref.buffer->contents = contents;
    }
    fi__set_memref(memrefs, value, &memref);
    return fi__memref_of(memrefs, value);
}

void fi__set_memref(fi__memrefs *memrefs, fi__value value, const fi__memref *memref) {
    fi__job *job = memrefs->job;
    fi__table_put(job, &job->scratch, &memrefs->by_value, value->key,
                  FI__COPY(job, &job->scratch, fi__memref, memref, 1));
}
