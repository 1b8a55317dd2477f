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
        fi__shape_run run = {head->count, head->shape};
        for (count = 1;
             first + count < loose.count && fi__surely_same_shape(&head->shape, &head[count].shape);
             count++)
            run.count = fi__size_add(run.count, head[count].count);
        FI__PUSH(g->job, *shapes, run);
        /* A slot has no shape. With no new axis, each element can be written straight into it. */
        fi__value piece = fi__join_elements(g, head, count, 0, !run.shape.rank);
        if (count == loose.count) return piece;
        FI__PUSH(g->job, pieces, fi__along(g, piece, 0, 1));
    }
    return fi__join_pieces(g, pieces.items, pieces.count, 0);
}

fi__sequence fi__unpack_append_buffer(fi__graph *g, fi__sequence sequence,
                                      const fi__stack *append_buffer, fi__shape_runs shapes) {
    fi__size total = fi__fixed(0), start = total;
    FI__EACH (fi__shape_run, run, shapes)
        total = fi__size_add(total, fi__size_mul(run->count, fi__elements(&run->shape)));
    fi__shape flat = fi__make_shape(g->job, 1, &total);
    FI__EACH (fi__shape_run, run, shapes) {
        fi__stack stack = {NULL, run->count, 0, 0, append_buffer->type, run->shape, false};
        fi__shape stacked = fi__stacked_shape(g->job, &stack);
        stack.value = fi__slot_value(g, append_buffer->append_buffer, append_buffer->type,
                                     shapes.count > 1 ? &flat : &stacked);
        if (shapes.count > 1)
            stack.value = fi__reshape(
                g, fi__slice(g, stack.value, 0, start, fi__elements(&stacked), 1), &stacked);
        start = fi__size_add(start, fi__elements(&stacked));
        sequence = fi__extended(g->job, sequence, stack);
    }
    return sequence;
}
