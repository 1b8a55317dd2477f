/* Append buffers: how a sequence that a long loop grows leaves the importer, and comes back. */
#include "import/importer.h"

int fi__last_append_buffer(fi__sequence sequence) {
    int at = sequence.count - 1;
    while (at >= 0 && !sequence.items[at].append_buffer) at--;
    return at;
}

fi__value fi__pack_elements(fi__graph *g, fi__sequence loose, fi__shape_runs *shapes) {
    fi__values pieces = FI__ZERO;
    for (int first = 0, count; first < loose.count; first += count) {
        const fi__stack *head = &loose.items[first];
        fi__shape_run run = {head->count, head->shape.rank, {0}};
        memcpy(run.dims, head->shape.dims, (size_t)run.rank * sizeof *run.dims);
        for (count = 1;
             first + count < loose.count && fi__same_shape(&head->shape, &head[count].shape);
             count++)
            run.count += head[count].count;
        FI__PUSH(g->job, *shapes, run);
        /* A slot has no shape. With no new axis, each element can be written straight into it. */
        fi__value piece = fi__join_elements(g, head, count, 0, !run.rank);
        if (count == loose.count) return piece;
        FI__PUSH(g->job, pieces, fi__along(g, piece, 0, 1));
    }
    return fi__join_pieces(g, pieces.items, pieces.count, 0);
}

fi__sequence fi__unpack_append_buffer(fi__graph *g, fi__sequence sequence,
                                      const fi__stack *append_buffer, fi__blob listed) {
    fi__job *job = g->job;
    fi__shape_runs shapes = {(fi__shape_run *)listed.bytes,
                             (int)(listed.size / sizeof(fi__shape_run)), 0};
    int64_t total = 0, start = 0;
    FI__EACH (fi__shape_run, run, shapes) {
        fi__shape shape = fi__make_shape(job, (int)run->rank, run->dims);
        total += run->count * fi__elements(&shape);
    }
    fi__shape flat = fi__make_shape(job, 1, &total);
    FI__EACH (fi__shape_run, run, shapes) {
        fi__stack stack = {NULL, run->count, 0, 0, append_buffer->type, FI__ZERO};
        stack.shape = fi__make_shape(job, (int)run->rank, run->dims);
        fi__shape stacked = fi__stacked_shape(job, &stack);
        stack.value = fi__slot_value(g, append_buffer->append_buffer, append_buffer->type,
                                     shapes.count > 1 ? &flat : &stacked);
        if (shapes.count > 1)
            stack.value = fi__reshape(
                g, fi__slice(g, stack.value, 0, start, fi__elements(&stacked), 1), &stacked);
        start += fi__elements(&stacked);
        sequence = fi__extended(job, sequence, stack);
    }
    return sequence;
}
