/* One form of a weight that serves every shape, and the gather of a tied embedding. */
#include "tactics/tile.h"

/* The axis of the matrix `table` that is best contiguous: that along which the gather copies. */
static int fi__copied_axis(fi__lowering *l, fi__value gather, fi__value table) {
    fi__memref alias;
    bool picks_columns = fi__find_alias(&l->memrefs, gather->inputs[0], &alias) &&
                         fi__surely_is(alias.strides[gather->as.axis], 1) &&
                         !fi__is_unit(table, 0) && !fi__is_unit(table, 1);
    return picks_columns ? 0 : 1;
}

/* TMA loads whole runs of rows, so there is memory for a few more, which may hold anything. */
static fi__size fi__with_spare_rows(fi__size rows) {
    int64_t most = fi__most(rows), run = 4 * FI__CHANNEL_ALIGNMENT;
    return fi__size_round_up(rows, most > run / 2 ? run : most > run / 4 ? run / 2 : 1);
}

static fi__size fi__plain_bytes(const fi__memref *memref, fi__value matrix, int across) {
    fi__size rows = fi__with_spare_rows(fi__dim(matrix, across));
    return fi__in_bytes(fi__size_mul(rows, memref->strides[across]), memref->type);
}

static fi__memref fi__new_plain_memref(fi__job *job, fi__value matrix, fi_type type, int inner,
                                       int across) {
    fi__memref memref = fi__new_memref(job, matrix, type, inner);
    fi__size bytes = fi__plain_bytes(&memref, matrix, across);
    if (!fi__surely_equal(bytes, memref.buffer->bytes))
        memref.buffer->key = fi__mix_size(memref.buffer->key, bytes);
    memref.buffer->bytes = bytes;
    return memref;
}

static void fi__store_table(fi__lowering *l, fi__value gather) {
    fi__value table = fi__view_base(gather->inputs[0]);
    if (table->primitive != FI__CONSTANT || fi__rank(table) != 2 ||
        fi__table_get(&l->memrefs.by_value, table->key))
        return;
    fi_type type = l->schedule->placements[table->id].type;
    fi__blob contents = fi__memref_of(&l->memrefs, table)->buffer->contents;
    int inner = fi__copied_axis(l, gather, table);
    fi__memref stored = fi__new_plain_memref(l->job, table, type, inner, 1 - inner);
    if (type == table->type && inner == 1) stored.buffer->contents = contents;
    else fi__fill(l, &stored);
    fi__set_memref(&l->memrefs, table, &stored);
}

/* Packed bytes lie where a product of bytes would have them, which another plan may be. */
static void fi__store_byte_codes(fi__lowering *l, fi__value anchor) {
    fi__value packed = fi__packed_by_output(l->g, anchor), conv = fi__if_conv(anchor);
    fi__value codes = packed ? packed->inputs[FI__PACKED_CODES] : NULL;
    if (!codes || packed->as.packing.bits != 8 || fi__table_get(&l->memrefs.by_value, codes->key))
        return;
    fi__value matrix = fi__from_weight_rows(l->g, conv, codes);
    if (conv) {
        fi__size taps = fi__span(&matrix->shape, 2, fi__rank(matrix));
        matrix = fi__filter_as_matrix(l->g, matrix, fi__size_div(fi__dim(codes, 1), taps));
    }
    fi__memref plain = fi__plain_weight(l, matrix, codes->type);
    plain.value = codes;
    plain.strides[0] = plain.strides[2];
    plain.owns_padding = false;
    fi__set_memref(&l->memrefs, codes, &plain);
}

void fi__store_shared_weights(fi__lowering *l) {
    const fi__schedule *s = l->schedule;
    for (int id = 0; id < s->node_count; id++)
        if (s->uses[id] && s->graph->nodes.items[id]->primitive == FI__GATHER)
            fi__store_table(l, s->graph->nodes.items[id]);
    FI__EACH (fi__group, group, s->groups)
        if (group->anchor) fi__store_byte_codes(l, group->anchor);
}

fi__value fi__filter_as_matrix(fi__graph *g, fi__value filter, fi__size channels) {
    fi__size taps = fi__span(&filter->shape, 2, fi__rank(filter));
    fi__size flat[] = {fi__dim(filter, 0), fi__dim(filter, 1), taps};
    fi__size matrix[] = {fi__fixed(1), fi__size_mul(taps, channels), flat[0]};
    fi__value padded = fi__pad_to(g, fi__reshape_to(g, filter, 3, flat), 1, channels);
    return fi__reshape_to(g, fi__swap_axes(g, padded, 0, 2), 3, matrix);
}

static bool fi__is_plain(const fi__memref *alias, fi__value matrix) {
    fi__size outputs = fi__dim(matrix, 2), start = fi__in_bytes(alias->offset, alias->type);
    bool has_room = fi__surely_equal(outputs, fi__with_spare_rows(outputs)) ||
                    fi__surely_at_most(fi__size_add(start, fi__plain_bytes(alias, matrix, 2)),
                                       alias->buffer->bytes);
    return has_room && fi__surely_is(alias->strides[1], 1) &&
           fi__surely_at_most(fi__dim(matrix, 1), alias->strides[2]) &&
           fi__is_vector_aligned(alias->strides[2], alias->type) &&
           fi__is_vector_aligned(alias->offset, alias->type);
}

static bool fi__is_packed(fi__value matrix) {
    while (fi__has_trait(matrix, FI__INDEXES) && !matrix->is_stored) matrix = matrix->inputs[0];
    return matrix->primitive == FI__PACKED;
}

static void fi__decode_for_run(fi__lowering *l, const fi__memref *memref) {
    memref->buffer->storage = FI__IN_ARENA;
    fi__copy_into(l, memref->value, memref);
    fi__last_launch(l)->boundary = "the tactic that reads it cannot decode a packed weight";
}

fi__memref fi__plain_weight(fi__lowering *l, fi__value matrix, fi_type type) {
    fi__memref memref;
    if (fi__find_alias(&l->memrefs, matrix, &memref) && memref.type == type &&
        fi__is_plain(&memref, matrix))
        return memref;
    memref = fi__new_plain_memref(l->job, matrix, type, 1, 2);
    if (fi__is_packed(matrix)) fi__decode_for_run(l, &memref);
    else fi__fill(l, &memref);
    return memref;
}
