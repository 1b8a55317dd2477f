/* A copy of the data, and then an elementwise kernel whose stores go where the indices say. */
#include "tactics/tactics.h"

static void fi__scatter_into(fi__lowering *l, fi__value scatter, const fi__memref *memref) {
    fi__value updates = scatter->inputs[2];
    fi__copy_into(l, scatter->inputs[0], memref);
    fi__launch *copy = fi__last_launch(l);
    copy->origin = fi__join_origins(l->job, copy->origin, scatter->origin);

    /* Lanes pay only if they share a row, and so an index. Atomics take one element. */
    int lanes = fi__lanes_for(memref->type);
    if (!fi__surely_multiple(fi__dim(updates, 1), fi__fixed(lanes)) ||
        scatter->as.op != FI__REPLACE)
        lanes = 1;
    fi__walk walk = {updates->shape, 1, lanes, false};
    fi__kernel_desc d = fi__plain_desc(l, "scatter", lanes, scatter->origin);
    fi__program *p = d.program;
    d.skeleton = FI__MAP_SKELETON;
    d.store_op = scatter->as.op;
    d.items = fi__walk_length(&walk);
    fi__coordinates row = FI__ZERO,
                    place = fi__walk_to(p, &walk,
                                        fi__counter(p, "item", d.items, FI__BEFORE_ANCHOR, false));
    fi__expr update = fi__evaluate(p, updates, &place, NULL);
    row.at[0] = place.at[0];
    place.at[0] = fi__evaluate_index(p, scatter, &row, fi__dim(scatter, 0), NULL);
    fi__store(p, memref, &place, update);
    fi__add_kernel(l, &d, "scatter", fi__size_ceil_over(d.items, FI__BLOCK_THREADS));
}

void fi__lower_scatter(fi__lowering *l, const fi__group *group) {
    fi__value scatter = group->anchor;
    const fi__memref *memref = fi__destination(l, scatter);
    if (scatter->as.op == FI__REPLACE || fi_type_size(memref->type) >= sizeof(int32_t)) {
        fi__scatter_into(l, scatter, memref);
        return;
    }
    /* Atomics work on whole words, and a sum of halves should be rounded only once. */
    fi__memref wide =
        fi__new_memref(l->job, scatter, fi__is_float(memref->type) ? FI_F32 : FI_I32, 1);
    fi__scatter_into(l, scatter, &wide);
    fi__set_memref(&l->memrefs, scatter, &wide);
    fi__copy_into(l, scatter, memref);
    fi__last_launch(l)->origin = scatter->origin;
}
