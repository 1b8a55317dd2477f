/* One block computes each result of a reduction, so a few long ones would leave most of the GPU
   idle. They become two-pass reductions: many partial results, and then those. */
#include "passes/rewrite.h"

enum {
    FI__RESULTS_TO_FILL_A_GPU = 64 * FI__BLOCKS_TO_FILL_A_GPU,
    FI__SHORTEST_PART = 256,
    FI__FEWEST_PARTS = 8,
    FI__COLUMNS_IN_A_BLOCK = 32,
    FI__MOST_FOR_ONE_THREAD = 256
};

/* Unsplit, a reduction shares a kernel with what is done to its rows, so that is worth a wait. */
static bool fi__is_better_whole(fi__rewriter *r, fi__value reduce) {
    fi__value x = reduce->inputs[0];
    bool is_along_rows = reduce->as.reduce.axes >> fi__inner_so_far(r, x) & 1;
    int64_t blocks = fi__ceil_div(fi__count(reduce), is_along_rows ? 1 : FI__COLUMNS_IN_A_BLOCK);
    int64_t threads = blocks * (is_along_rows ? 1024 : 256);
    return blocks >= FI__BLOCKS_TO_FILL_A_GPU || fi__count(x) <= threads * FI__MOST_FOR_ONE_THREAD;
}

fi__value fi__split_long_reduction(fi__rewriter *r, fi__value node) {
    if (node->primitive != FI__REDUCE || fi__rank(node) == FI_MAX_RANK ||
        fi__is_better_whole(r, node))
        return node;
    fi__graph *g = r->g;
    fi__value x = node->inputs[0];
    unsigned axes = node->as.reduce.axes;
    int longest = 0;
    for (int axis = 0; axis < fi__rank(x); axis++)
        if (axes >> axis & 1 && (!(axes >> longest & 1) || fi__dim(x, axis) > fi__dim(x, longest)))
            longest = axis;

    int64_t size = fi__dim(x, longest), results = fi__count(node);
    int64_t parts =
        FI__MIN(FI__RESULTS_TO_FILL_A_GPU / results, fi__count(x) / results / FI__SHORTEST_PART);
    if (FI__MIN(parts, size) < FI__FEWEST_PARTS) return node;
    /* Whole vectors in each part keep the loads wide. */
    int64_t length = fi__ceil_div(size, parts);
    if (longest == fi__rank(x) - 1) length = fi__round_up(length, FI__CHANNEL_ALIGNMENT);
    parts = fi__ceil_div(size, length);

    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    after[longest] = parts * length - size;
    fi__shape split = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        if (axis == longest) fi__append_dim(g->job, &split, parts);
        fi__append_dim(g->job, &split, axis == longest ? length : fi__dim(x, axis));
    }
    fi__op op = node->as.reduce.op;
    fi_type type = fi__is_half(x->type) ? FI_F32 : x->type;
    fi__value identity = fi__number_value(g, type, fi__reduce_identity(op, type));
    fi__value padded = fi__pad(g, fi__cast(g, x, type), before, after, identity);
    unsigned earlier = axes & ((1u << longest) - 1), within_parts = earlier | (axes ^ earlier) << 1;
    fi__value partial = fi__reduce(g, op, fi__reshape(g, padded, &split), within_parts);
    fi__value total = fi__reduce(g, op, partial, 1u << longest);
    return fi__cast(g, fi__reshape(g, total, &node->shape), node->type);
}
