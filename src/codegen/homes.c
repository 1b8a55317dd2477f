#include "codegen/homes.h"

#include "passes/passes.h"

fi__home fi__new_home(fi__job *job, fi__value value, fi_type type, int inner) {
    fi__home home = FI__ZERO;
    home.type = type;
    home.inner = inner;
    home.value = value;
    home.reach = fi__count(value);
    home.owns_padding = fi__is_channels_last(fi__rank(value), inner);
    int64_t stride = 1;
    if (fi__rank(value)) {
        home.strides[inner] = 1;
        stride = fi__round_up(fi__dim(value, inner), home.owns_padding ? FI__CHANNEL_ALIGNMENT : 1);
    }
    for (int axis = fi__rank(value) - 1; axis >= 0; axis--) {
        if (axis == inner) continue;
        home.strides[axis] = stride;
        stride *= fi__dim(value, axis);
    }
    home.buffer = FI__NEW(job, fi__buffer, 1);
    home.buffer->storage = value->is_weight ? FI__IN_WEIGHTS : FI__IN_ARENA;
    home.buffer->bytes = (size_t)stride * fi_type_size(type);
    home.buffer->key = fi__mix(fi__mix(value->key, type), (uint64_t)inner);
    return home;
}

static fi__home fi__row_major_home(fi__job *job, fi__value value) {
    return fi__new_home(job, value, value->type, fi__rank(value) - 1);
}

fi__home fi__slot_home(fi__job *job, fi__value value, int slot) {
    fi__home home = fi__row_major_home(job, value);
    home.buffer->storage = FI__IN_SLOT;
    home.buffer->slot = slot;
    return home;
}

const fi__home *fi__fault_home(fi__homes *homes) {
    if (!homes->fault.buffer) homes->fault.buffer = FI__NEW(homes->job, fi__buffer, 1);
    homes->fault.type = FI_I32;
    homes->fault.buffer->storage = FI__IN_FAULT;
    homes->fault.buffer->bytes = sizeof(int32_t);
    return &homes->fault;
}

const fi__home *fi__home_of(fi__homes *homes, fi__value value) {
    const fi__home *known = (const fi__home *)fi__table_get(&homes->by_value, value->key);
    if (known || (value->primitive != FI__INPUT && value->primitive != FI__CONSTANT)) return known;
    fi__home home = value->primitive == FI__INPUT ? fi__slot_home(homes->job, value, value->as.slot)
                                                  : fi__row_major_home(homes->job, value);
    if (value->primitive == FI__CONSTANT) {
        home.buffer->storage = value->is_weight ? FI__IN_WEIGHTS : FI__IN_TABLES;
        home.buffer->contents = value->data;
    }
    fi__settle(homes, value, &home);
    return fi__home_of(homes, value);
}

void fi__settle(fi__homes *homes, fi__value value, const fi__home *home) {
    fi__job *job = homes->job;
    fi__table_put(job, &job->scratch, &homes->by_value, value->key,
                  FI__COPY(job, &job->scratch, fi__home, home, 1));
}
