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

static fi__value fi__write_by_row(fi__graph *g, fi__value past, fi__value fresh,
                                  const fi__kv_write *write) {
    int axis = write->axis;
    fi__value starts = write->start.by_row;
    fi__update_rule rule = {axis, write->tail == FI__RING_TAIL};
    fi__value cache =
        fi__update_slice(g, fi__pad_to(g, past, axis, write->length), fresh, starts, rule);
    if (write->tail != FI__ZERO_TAIL) return cache;
    fi__value positions = fi__iota_along(g, FI_I64, write->length, axis, fi__rank(cache));
    fi__value ends = fi__plus_size(g, starts, fi__dim(fresh, axis));
    return fi__masked_fill(g, cache, fi__binary(g, FI__LESS_EQUAL, ends, positions), 0);
}

fi__value fi__append_to_cache(fi__graph *g, fi__value past, fi__value fresh,
                              const fi__kv_write *write) {
    if (!past) past = fi__fixed_slice(g, fresh, write->axis, 0, 0);
    return write->start.by_row ? fi__write_by_row(g, past, fresh, write)
                               : fi__write_at_common_start(g, past, fresh, write);
}
