/* Append buffers: how a sequence that a long loop grows leaves the importer, and comes back. */
#include "import/importer.h"

static bool fi__are_alike(const fi__stretch *a, const fi__stretch *b) {
    return a->type == b->type && fi__same_shape(&a->shape, &b->shape);
}

int fi__last_append_buffer(fi__sequence sequence) {
    int at = sequence.count - 1;
    while (at >= 0 && !sequence.items[at].append_buffer) at--;
    return at;
}

fi__value fi__pack_tiers(fi__graph *g, fi__sequence loose, fi__tiers *tiers) {
    fi__values pieces = FI__ZERO;
    for (int first = 0, count; first < loose.count; first += count) {
        const fi__stretch *model = &loose.items[first];
        fi__tier tier = {model->count, model->shape.rank, {0}};
        memcpy(tier.dims, model->shape.dims, (size_t)tier.rank * sizeof *tier.dims);
        for (count = 1; first + count < loose.count && fi__are_alike(model, model + count); count++)
            tier.count += model[count].count;
        FI__PUSH(g->job, *tiers, tier);
        /* A slot has no shape. With no new axis, each element can be written straight into it. */
        fi__value piece = fi__join_elements(g, model, count, 0, !tier.rank);
        if (count == loose.count) return piece;
        FI__PUSH(g->job, pieces, fi__along(g, piece, 0, 1));
    }
    return fi__join_pieces(g, pieces.items, pieces.count, 0);
}

static fi__tiers fi__read_tiers(fi__job *job, const char *answer) {
    fi__tiers tiers = FI__ZERO;
    int64_t count;
    memcpy(&count, answer, sizeof count);
    tiers.items = FI__COPY(job, &job->scratch, fi__tier, answer + sizeof count, count);
    tiers.count = tiers.capacity = (int)count;
    return tiers;
}

size_t fi__answer_bytes(const fi__question *question, const char *answer) {
    int64_t count;
    if (!question->is_of_append_buffer) return question->bytes;
    memcpy(&count, answer, sizeof count);
    return sizeof count + (size_t)count * sizeof(fi__tier);
}

fi__sequence fi__unpack_append_buffer(fi__graph *g, fi__sequence sequence,
                                      const fi__stretch *append_buffer, const char *answer) {
    fi__job *job = g->job;
    fi__tiers tiers = fi__read_tiers(job, answer);
    int64_t total = 0, start = 0;
    FI__EACH (fi__tier, tier, tiers) {
        fi__shape shape = fi__make_shape(job, (int)tier->rank, tier->dims);
        total += tier->count * fi__elements(&shape);
    }
    fi__shape flat = fi__make_shape(job, 1, &total);
    FI__EACH (fi__tier, tier, tiers) {
        fi__stretch stretch = {NULL, tier->count, 0, 0, append_buffer->type, FI__ZERO};
        stretch.shape = fi__make_shape(job, (int)tier->rank, tier->dims);
        fi__shape stacked = fi__stacked_shape(job, &stretch);
        stretch.value = fi__slot_value(g, append_buffer->append_buffer, append_buffer->type,
                                       tiers.count > 1 ? &flat : &stacked);
        if (tiers.count > 1)
            stretch.value = fi__reshape(
                g, fi__slice(g, stretch.value, 0, start, fi__elements(&stacked), 1), &stacked);
        start += fi__elements(&stacked);
        sequence = fi__extended(job, sequence, stretch);
    }
    return sequence;
}
