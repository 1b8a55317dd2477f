#include "plan/resident.h"

static size_t fi__absent_weight_bytes(fi__lowering *l, fi__launches launches) {
    size_t bytes = 0;
    FI__EACH (fi__launch, launch, launches) {
        for (int i = 0; i < launch->reference_count; i++) {
            const fi__buffer *buffer = launch->references[i].buffer;
            if (buffer->storage == FI__IN_WEIGHTS &&
                !fi__table_get(l->weights, fi__storage_key(buffer)))
                bytes += buffer->bytes;
        }
    }
    return bytes;
}

void fi__keep_to_resident_weights(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    size_t least = SIZE_MAX;
    int kept = 0;
    FI__EACH (fi__candidate, candidate, choices->candidates) {
        size_t absent = fi__absent_weight_bytes(l, fi__try_candidate(l, group, candidate));
        if (absent < least) least = absent, kept = 0;
        if (absent == least) choices->candidates.items[kept++] = *candidate;
    }
    choices->candidates.count = kept;
    choices->chosen = choices->candidates.items;
    FI__EACH (fi__candidate, candidate, choices->candidates) {
        if (candidate->microseconds < choices->chosen->microseconds) choices->chosen = candidate;
        /* Tuning among these must not pass for one among all. */
        choices->bucket = fi__mix_string(choices->bucket, candidate->name);
    }
}
