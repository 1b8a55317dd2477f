/* One form of a weight that serves every number of rows, and the gather of a tied embedding. */
#include "tactics/tile.h"

/* The axis of the matrix `table` that is best contiguous: that along which the gather copies. */
static int fi__copied_axis(fi__lowering *l, fi__value gather, fi__value table) {
    fi__memref alias;
    bool picks_columns = fi__find_alias(&l->memrefs, gather->inputs[0], &alias) &&
                         fi__surely_is(alias.strides[gather->as.axis], 1) &&
                         !fi__is_unit(table, 0) && !fi__is_unit(table, 1);
    return picks_columns ? 0 : 1;
}

void fi__store_tables(fi__lowering *l) {
    const fi__schedule *s = l->schedule;
    for (int id = 0; id < s->node_count; id++) {
        fi__value gather = s->graph->nodes.items[id];
        if (!s->uses[id] || gather->primitive != FI__GATHER) continue;
        fi__value table = fi__view_base(gather->inputs[0]);
        if (table->primitive != FI__CONSTANT || fi__rank(table) != 2 ||
            !fi__memref_of(&l->memrefs, table)->buffer->contents)
            continue;
        fi_type type = s->placements[table->id].type;
        int inner = fi__copied_axis(l, gather, table);
        if (type == table->type && inner == 1) continue;
        fi__memref stored = fi__materialize(l, table, type, inner);
        fi__set_memref(&l->memrefs, table, &stored);
    }
}

fi__memref fi__plain_weight(fi__lowering *l, fi__value matmul) {
    fi__value weight = matmul->inputs[1];
    fi_type type = fi__matrix_type(l, matmul);
    fi__memref alias;
    bool is_plain = fi__find_alias(&l->memrefs, weight, &alias) && alias.type == type &&
                    fi__surely_is(alias.strides[1], 1) &&
                    fi__surely_at_most(fi__dim(weight, 1), alias.strides[2]) &&
                    fi__is_vector_aligned(alias.strides[2], type) &&
                    fi__is_vector_aligned(alias.offset, type);
    return is_plain ? alias : fi__materialize(l, weight, type, 1);
}
