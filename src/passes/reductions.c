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
    int64_t results = fi__guess(fi__count(reduce));
    int64_t blocks = fi__ceil_div(results, is_along_rows ? 1 : FI__COLUMNS_IN_A_BLOCK);
    int64_t threads = blocks * (is_along_rows ? 1024 : 256);
    return blocks >= FI__BLOCKS_TO_FILL_A_GPU ||
           fi__guess(fi__count(x)) <= threads * FI__MOST_FOR_ONE_THREAD;
}

static int fi__longest_reduced_axis(fi__value reduce) {
    int longest = 0;
    int64_t most = 0;
    for (int axis = 0; axis < fi__rank(reduce); axis++) {
        int64_t size = fi__guess(fi__dim(reduce->inputs[0], axis));
        if (reduce->as.reduce.axes >> axis & 1 && size > most) longest = axis, most = size;
    }
    return longest;
}

/* Of each part of `axis`, or 0 if there would be too few. It is their number that varies. */
static int64_t fi__part_length(fi__value reduce, int axis) {
    fi__value x = reduce->inputs[0];
    int64_t size = fi__guess(fi__dim(x, axis)), results = fi__guess(fi__count(reduce));
    int64_t terms = fi__guess(fi__count(x)) / results;
    int64_t parts = FI__MIN(FI__RESULTS_TO_FILL_A_GPU / results, terms / FI__SHORTEST_PART);
    if (FI__MIN(parts, size) < FI__FEWEST_PARTS) return 0;
    /* Whole vectors in each part keep the loads wide. */
    int64_t length = fi__ceil_div(size, parts);
    return axis == fi__rank(x) - 1 ? fi__round_up(length, FI__CHANNEL_ALIGNMENT) : length;
}

fi__value fi__split_long_reduction(fi__rewriter *r, fi__value node) {
    if (node->primitive != FI__REDUCE || fi__rank(node) == FI_MAX_RANK ||
        fi__is_better_whole(r, node))
        return node;
    fi__graph *g = r->g;
    fi__value x = node->inputs[0];
    unsigned axes = node->as.reduce.axes;
    int longest = fi__longest_reduced_axis(node);
    int64_t length = fi__part_length(node, longest);
    if (!length) return node;

    fi__size parts = fi__size_ceil_over(fi__dim(x, longest), length);
    fi__size before[FI_MAX_RANK] = FI__ZERO, after[FI_MAX_RANK] = FI__ZERO;
    after[longest] = fi__size_sub(fi__size_times(parts, length), fi__dim(x, longest));
    fi__shape split = FI__ZERO;
    for (int axis = 0; axis < fi__rank(x); axis++) {
        if (axis == longest) fi__append_dim(g->job, &split, parts);
        fi__append_dim(g->job, &split, axis == longest ? fi__fixed(length) : fi__dim(x, axis));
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
