#include "import/operators/kv_cache.h"

fi__value fi__step_positions(fi__graph *g, fi__step_start start, fi__size count, int axis,
                             int rank) {
    fi__value offsets = fi__iota_along(g, FI_I64, count, axis, rank);
    return start.by_row ? fi__add(g, offsets, start.by_row)
                        : fi__plus_size(g, offsets, start.common);
}

fi__value fi__checked_starts(fi__graph *g, fi__value starts, fi__size count, fi__size room) {
    /* The message names the position that is out of range: the first, or else the last. */
    fi__size spread = fi__size_plus(count, -1);
    fi__value ends =
        fi__where(g, fi__is_below(g, starts, 0), starts, fi__plus_size(g, starts, spread));
    return fi__minus_size(g, fi__index_below(g, ends, room), spread);
}

fi__kv_write fi__write_at_end(fi__value past, fi__value fresh) {
    fi__size held = past ? fi__dim(past, 2) : fi__fixed(0);
    fi__kv_write write = {2, fi__common_start(held), fi__size_add(held, fi__dim(fresh, 2)),
                          FI__ZERO_TAIL};
    return write;
}

static fi__value fi__write_at_common_start(fi__graph *g, fi__value past, fi__value fresh,
                                           const fi__kv_write *write) {
    int axis = write->axis;
    fi__size start = write->start.common, end = fi__size_add(start, fi__dim(fresh, axis));
    fi__value pieces[] = {fi__slice(g, past, axis, fi__fixed(0), start, 1), fresh, NULL};
    if (write->tail != FI__ZERO_TAIL)
        pieces[2] = fi__slice(g, past, axis, end, fi__size_sub(fi__dim(past, axis), end), 1);
    return fi__pad_to(g, fi__concat(g, pieces, pieces[2] ? 3 : 2, axis), axis, write->length);
}

/* Each position picks its own source. That is one kernel, where a scatter needs a copy first. */
static fi__value fi__write_by_row(fi__graph *g, fi__value past, fi__value fresh,
                                  const fi__kv_write *write) {
    int axis = write->axis;
    fi__size count = fi__dim(fresh, axis), length = write->length;
    fi_type type = fi__index_type(length);
    /* As [batch, position], the shape of an attention mask, this fuses with the mask's sum. */
    fi__value starts = fi__along(g, fi__cast(g, write->start.by_row, type), 0, 2);
    fi__value token = fi__sub(g, fi__iota_along(g, type, length, 1, 2), starts);
    if (write->tail == FI__RING_TAIL)
        token = fi__with_size(g, FI__REM, fi__plus_size(g, token, length), length);
    fi__value is_old = fi__is_below(g, token, 0);
    if (write->tail == FI__ZERO_TAIL) fresh = fi__pad_to(g, fresh, axis, fi__size_plus(count, 1));
    else
        is_old = fi__binary(g, FI__OR, is_old,
                            fi__unary(g, FI__NOT, fi__is_below_size(g, token, count)));
    /* All layers share these two. One follows from the other, so one kernel stores both. */
    fi__value source = fi__masked_fill(g, fi__with_size(g, FI__MIN, token, count), is_old, 0);
    fi__shape spread = write->start.by_row->shape;
    spread.dims[axis] = length;
    return fi__where(g, fi__reshape(g, is_old, &spread), fi__pad_to(g, past, axis, length),
                     fi__gather(g, fresh, fi__reshape(g, source, &spread), axis));
}

fi__value fi__append_to_cache(fi__graph *g, fi__value past, fi__value fresh,
                              const fi__kv_write *write) {
    if (!past) past = fi__fixed_slice(g, fresh, write->axis, 0, 0);
    return write->start.by_row ? fi__write_by_row(g, past, fresh, write)
                               : fi__write_at_common_start(g, past, fresh, write);
}
