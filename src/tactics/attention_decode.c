/* Flash decoding: the host's side of src/kernels/attention_decode.cuh, which explains the terms. */
#include "tactics/attention.h"
#include "tactics/tile.h"

#include <math.h>

enum {
    FI__MOST_DECODING_ROWS = 8,  /* in a block */
    FI__PORTABLE_CLUSTER = 8,    /* the most that every card with clusters allows */
    FI__TILE_KEYS = 16,          /* on the tensor cores */
    FI__L2_BYTES_PER_CYCLE = 32, /* to a multiprocessor */
    FI__MOST_KEY_SPLITS = 64,    /* one block merges them all */
    FI__VECTORS_IN_FLIGHT = 8,   /* of keys, for each thread; and as many of values */
    FI__RESIDENT_WARPS = 16      /* what a multiprocessor's registers then hold */
};

typedef struct fi__decoding_variant {
    const char *name;
    int warps; /* in a block, unless it has more rows than that */
    /* Otherwise a block has one row. All its warps then go along the keys, so that a short cache
       needs no merge between blocks, which would be a third of its time. */
    bool shares_keys;
    int cluster; /* the blocks that split the keys, and merge in shared memory; or 1 */
    int vectors; /* of keys, that a thread has in flight on the tensor cores; or 0 without those */
} fi__decoding_variant;

static const fi__decoding_variant fi__decoding_variants[] = {
    {"attention.decode.group.w4", 4, true, 1, 0},
    {"attention.decode.group.w8", 8, true, 1, 0},
    {"attention.decode.head.w8", 8, false, 1, 0},
    {"attention.decode.head.w16", 16, false, 1, 0},
    {"attention.decode.cluster", 4, false, FI__PORTABLE_CLUSTER, 0},
    {"attention.decode.mma.w8", 8, true, 1, 12},
    {"attention.decode.mma.cluster4", 8, true, 4, 4},
    {"attention.decode.mma.cluster8", 8, true, FI__PORTABLE_CLUSTER, 12},
    {"attention.decode.mma.cluster16", 4, true, 2 * FI__PORTABLE_CLUSTER, 12}};

/* All but `tiles` hold for the whole bucket. */
typedef struct fi__decoding_layout {
    bool uses_mma;
    int64_t width, value_width;
    int64_t lanes, team, depth, slices, step;
    int64_t group, rows, splits, cluster;
    fi__size groups, tiles; /* a group has `tiles` of `rows` */
} fi__decoding_layout;

static int64_t fi__operand_bytes(const fi__attention_problem *p, int input) {
    return (int64_t)fi_type_size(p->inputs[input].memref.type);
}

/* The most neighbouring heads that surely read the same keys and values. */
static int64_t fi__heads_in_group(const fi__attention_problem *p) {
    int64_t group = fi__known_divisor(p->heads);
    for (int i = FI__KEYS; i <= FI__VALUES; i++)
        group = fi__greatest_common_divisor(group, fi__known_divisor(p->rule->sharing[i]));
    return group;
}

static void fi__lay_out_teams(const fi__attention_problem *p, const fi__decoding_variant *variant,
                              fi__decoding_layout *out) {
    out->width = fi__round_up(p->width, FI__DECODING_ALIGNMENT);
    out->value_width = fi__round_up(p->value_width, FI__DECODING_ALIGNMENT);
    out->lanes = FI__VECTOR_BYTES /
                 FI__MAX(fi__operand_bytes(p, FI__KEYS), fi__operand_bytes(p, FI__VALUES));
    int64_t vectors = FI__MAX(out->width, out->value_width) / out->lanes;
    if (out->uses_mma) {
        out->team = 4;
        out->depth = FI__MAX(variant->vectors / (2 * fi__ceil_div(vectors, out->team)), 1);
        return;
    }
    for (out->team = 1; out->team < FI__MIN(vectors, 32);) out->team *= 2;
    out->depth = FI__MIN(out->team, FI__VECTORS_IN_FLIGHT / fi__ceil_div(vectors, out->team));
}

static int64_t fi__partial_bytes(const fi__decoding_layout *layout) {
    return layout->value_width * (int64_t)sizeof(float) + FI__VECTOR_BYTES;
}

/* A guess, for each thread. */
static int64_t fi__decoding_registers(const fi__decoding_layout *layout) {
    const int64_t beside_tiles = 24;
    if (!layout->uses_mma) return 128;
    return beside_tiles + (layout->width + layout->value_width) * (layout->depth + 1) / 3;
}

/* Those of the busiest multiprocessor's instructions, for its share of so many keys. */
static double fi__walking_cycles(const fi__decoding_layout *layout, int64_t keys, int64_t turns) {
    const double each_warp_step = 100, each_tile_column = 2;
    const int64_t warps = layout->rows * layout->slices, schedulers = 4;
    if (!layout->uses_mma)
        return each_warp_step * (double)(warps * turns * keys) / (double)layout->step;
    /* A lone warp leaves half of its scheduler's cycles idle. */
    return each_tile_column * (double)(layout->width * fi__ceil_div(keys, warps * FI__TILE_KEYS) *
                                       FI__MAX(fi__ceil_div(turns * warps, schedulers), 2));
}

static double fi__merging_cycles(const fi__decoding_layout *layout, int64_t splits) {
    const double each_part = 20, in_cluster = 300, in_memory = 2200;
    double parts = (double)(layout->slices * (layout->uses_mma ? layout->rows : 1));
    if (splits == 1) return each_part * parts;
    if (layout->cluster > 1) return each_part * (parts + (double)splits) + in_cluster;
    return each_part * parts + in_memory +
           (double)(splits * layout->rows * fi__partial_bytes(layout)) / FI__L2_BYTES_PER_CYCLE;
}

/* The busiest multiprocessor waits for memory once a step, and then is held back by its
   instructions or by its share of L2. The registers that the grid takes keep the launches around
   it from starting early. The cycles are fitted to whole steps on an H100. */
static double fi__decoding_microseconds(const fi__card *card, const fi__attention_problem *p,
                                        const fi__decoding_layout *layout) {
    const double latency = 700, for_all_registers = 1500, register_file = 1 << 16;
    int64_t keys = fi__guess(p->keys), warps = layout->rows * layout->slices;
    int64_t splits = layout->cluster > 1 || layout->uses_mma
                         ? layout->splits
                         : FI__MIN(layout->splits, fi__ceil_div(keys, layout->step));
    int64_t blocks = fi__guess(fi__size_mul(layout->groups, layout->tiles)) * splits;
    int64_t turns = fi__ceil_div(blocks, card->multiprocessors),
            own_keys = fi__ceil_div(keys, splits);
    double taken = (double)(blocks * warps * 32 * fi__decoding_registers(layout)) /
                   (register_file * card->multiprocessors);
    double key_bytes = (double)(layout->width * fi__operand_bytes(p, FI__KEYS) +
                                layout->value_width * fi__operand_bytes(p, FI__VALUES));
    double cycles = latency * (double)fi__ceil_div(own_keys, layout->step) * ceil(taken) +
                    fmax(fi__walking_cycles(layout, own_keys, turns),
                         key_bytes * (double)(turns * own_keys) / FI__L2_BYTES_PER_CYCLE) +
                    fi__merging_cycles(layout, splits) + for_all_registers * taken;
    return fi__streaming_microseconds(card, (double)fi__guess(layout->groups) * (double)keys *
                                                key_bytes) +
           cycles / card->cycles;
}

/* As many as fit on the GPU at once, unless merging them would cost more than it saves. */
static void fi__choose_splits(const fi__card *card, const fi__attention_problem *p,
                              fi__decoding_layout *layout) {
    int64_t tiles = fi__most(fi__size_mul(layout->groups, layout->tiles));
    int64_t room = card->multiprocessors * (FI__RESIDENT_WARPS / (layout->rows * layout->slices));
    int64_t steps = fi__ceil_div(fi__most(p->keys), layout->step);
    fi__decoding_layout split = *layout;
    layout->splits = 1;
    split.splits = FI__MIN(FI__MIN(room / tiles, steps), (int64_t)FI__MOST_KEY_SPLITS);
    if (split.splits > 1 && tiles <= FI__ARRIVAL_COUNTERS &&
        fi__decoding_microseconds(card, p, &split) < fi__decoding_microseconds(card, p, layout))
        *layout = split;
}

static fi__decoding_layout fi__lay_out_decoding(const fi__card *card,
                                                const fi__attention_problem *p,
                                                const fi__decoding_variant *variant) {
    fi__decoding_layout out = FI__ZERO;
    out.uses_mma = variant->vectors > 0;
    fi__lay_out_teams(p, variant, &out);
    out.group = fi__heads_in_group(p);
    out.groups = fi__size_over(p->heads, out.group);
    /* Rows do not follow the number of queries, so that all its buckets have one kernel. */
    int64_t parts = fi__ceil_div(out.group, FI__MOST_DECODING_ROWS);
    out.rows = variant->shares_keys ? fi__ceil_div(out.group, parts) : 1;
    out.tiles = fi__size_ceil_over(fi__size_times(p->queries, out.group), out.rows);
    out.slices = FI__MAX(variant->warps / out.rows, 1);
    out.step = out.slices * (out.uses_mma ? out.rows * FI__TILE_KEYS : 32 / out.team) * out.depth;
    out.splits = out.cluster = variant->cluster;
    if (out.cluster == 1) fi__choose_splits(card, p, &out);
    return out;
}

/* ---- The launch ---- */

/* The output stands in for what the kernel does not use. */
static void fi__pass_weights(fi__lowering *l, fi__kernel_desc *d, const fi__attention_problem *p) {
    int64_t output = p->rule->weights_output;
    fi__value weights = output ? l->g->outputs.items[output - 1].value : NULL;
    fi__memref scores = *p->output, shown = *p->output;
    if (weights) {
        shown = *fi__destination(l, weights);
        scores = fi__scratch_memref(l, p->node,
                                    fi__size_times(fi__count(weights), (int64_t)sizeof(float)));
    }
    fi__set(d, "STORES_WEIGHTS", weights != NULL);
    fi__set_type(d, "Weight", shown.type);
    fi__pass_output(d, "scores", &scores);
    fi__pass_output(d, "weights", &shown);
}

static void fi__pass_splits(fi__lowering *l, fi__kernel_desc *d, const fi__attention_problem *p,
                            const fi__decoding_layout *layout, fi__size blocks) {
    bool counts_arrivals = layout->splits > layout->cluster;
    fi__memref partials = fi__scratch_memref(
        l, p->node,
        fi__size_times(blocks, counts_arrivals ? layout->rows * fi__partial_bytes(layout) : 0));
    partials.reach = 0; /* it stays in L2 */
    fi__pass_int(d, "groups", layout->groups);
    fi__pass_fixed(d, "splits", layout->splits);
    fi__pass_divisor(d, "by_splits", fi__fixed(layout->splits));
    fi__pass_output(d, "partials", &partials);
    fi__pass_output(d, "counters", counts_arrivals ? fi__arrival_counters(l) : &partials);
}

/* With that in its text, a step's loads need one address. A single key has no stride, and takes the
   usual one so as to share its kernel. */
static int64_t fi__built_in_stride(const fi__attention_problem *p, int input) {
    fi__size stride = fi__surely_is(p->keys, 1) ? fi__dim(p->node->inputs[input], 2)
                                                : p->inputs[input].memref.strides[2];
    return fi__is_fixed(stride) ? fi__pin(stride) * fi__operand_bytes(p, input) : 0;
}

/* How many leading rows of that input are a state's from before this run, unless the rule's
   `updated` says fewer. */
static fi__size fi__held_keys(fi__lowering *l, const fi__attention_problem *p, int input) {
    const fi__memref *memref = &p->inputs[input].memref;
    fi__value x = fi__view_base(p->node->inputs[input]);
    int state =
        memref->buffer->storage == FI__IN_SLOT ? fi__state_in(l->script, memref->buffer->slot) : -1;
    if (state < 0) return fi__fixed(0);
    if (x->primitive == FI__INPUT) return p->keys;
    int axis = x->primitive == FI__CONCAT                             ? x->as.axis
               : x->primitive == FI__UPDATE_SLICE && p->rule->updated ? x->as.update.axis
                                                                      : -1;
    bool walks_axis = axis >= 0 && fi__surely_is(memref->offset, 0) &&
                      fi__surely_equal(p->keys, fi__dim(x, axis)) &&
                      fi__surely_equal(memref->strides[2], fi__destination(l, x)->strides[axis]);
    return walks_axis ? fi__dim(l->schedule->state_inputs[state], axis) : fi__fixed(0);
}

static void fi__pass_held_keys(fi__lowering *l, fi__kernel_desc *d,
                               const fi__attention_problem *p) {
    fi__size of_keys = fi__held_keys(l, p, FI__KEYS);
    fi__size held = fi__size_min(of_keys, fi__held_keys(l, p, FI__VALUES));
    fi__set(d, "LOADS_EARLY",
            l->card->features & FI__HAS_PDL && !p->rule->begins && !fi__surely_is(held, 0));
    fi__pass_int(d, "held_keys", held);
}

static void fi__set_decoding(fi__kernel_desc *d, const fi__attention_problem *p,
                             const fi__decoding_layout *layout) {
    const fi__attention_rule *rule = p->rule;
    fi__set_type(d, "Query", p->inputs[FI__QUERIES].memref.type);
    fi__set_type(d, "Key", p->inputs[FI__KEYS].memref.type);
    fi__set_type(d, "Value", p->inputs[FI__VALUES].memref.type);
    fi__set_type(d, "Bias", rule->bias ? p->inputs[rule->bias].memref.type : FI_F32);
    fi__set_type(d, "Output", p->output->type);
    fi__set(d, "WIDTH", layout->width);
    fi__set(d, "VALUE_WIDTH", layout->value_width);
    fi__set(d, "OUTPUT_WIDTH", p->value_width);
    fi__set(d, "KEY_STRIDE", fi__built_in_stride(p, FI__KEYS));
    fi__set(d, "VALUE_STRIDE", fi__built_in_stride(p, FI__VALUES));
    fi__set_macro(d, "USES_MMA", layout->uses_mma);
    fi__set_macro(d, "CLUSTER", layout->cluster);
    fi__set(d, "TEAM", layout->team);
    fi__set(d, "DEPTH", layout->depth);
    fi__set(d, "SLICES", layout->slices);
    fi__set(d, "ROWS", layout->rows);
    fi__set(d, "GROUP", layout->group);
    fi__set(d, "HAS_BIAS", rule->bias != 0);
    fi__set(d, "HAS_MASK", rule->mask != 0);
    fi__set(d, "BIAS_IS_SPLIT", rule->split && rule->split == rule->bias);
    fi__set(d, "MASK_IS_SPLIT", rule->split && rule->split == rule->mask);
    fi__set(d, "FILLS_WHERE", rule->fills_where);
    fi__set(d, "FILLS_LAST", rule->fills_last);
}

static void fi__build_decoding(fi__lowering *l, const fi__group *group,
                               const fi__candidate *candidate) {
    fi__attention_problem p = fi__attention_problem_of(l, group->anchor);
    const fi__origin *origin = fi__provide_attention_inputs(l, &p);
    fi__decoding_layout layout =
        fi__lay_out_decoding(l->card, &p, (const fi__decoding_variant *)candidate->variant);
    fi__size blocks = fi__size_times(fi__size_mul(layout.groups, layout.tiles), layout.splits);
    int64_t warps = layout.rows * layout.slices;

    fi__kernel_desc d = fi__plain_desc(l, "attention_decode", (int)layout.lanes, origin);
    d.reads_table = true;
    fi__set_decoding(&d, &p, &layout);
    fi__pass_attention(&d, &p, layout.tiles);
    fi__pass_held_keys(l, &d, &p);
    fi__pass_splits(l, &d, &p, &layout, blocks);
    fi__pass_weights(l, &d, &p);

    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, blocks);
    fi__count_flops(l, &launch->work, p.node, 1);
    launch->takes_any_data = launch->allows_spare_blocks = true;
    launch->threads[0] = fi__fixed(32 * warps);
    launch->cluster = (int)layout.cluster;
    launch->kernel->has_large_clusters = layout.cluster > FI__PORTABLE_CLUSTER;
    launch->shared_bytes = fi__fixed((warps * (layout.uses_mma ? layout.rows : 1) +
                                      fi__round_up(layout.rows, layout.cluster) + 1) *
                                     fi__partial_bytes(&layout));
}

/* ---- The variants ---- */

/* A cluster lies within one of up to eight groups of multiprocessors, which come in pairs. */
static int fi__largest_cluster(const fi__lowering *l, const fi__attention_problem *p) {
    const int groups = 8, large = 2 * FI__PORTABLE_CLUSTER;
    if (!(fi__usable_features(l) & FI__HAS_WGMMA)) return 1;
    /* Not every group has room for a large one, and they would wait for one another. */
    bool are_few = fi__most(p->heads) <= groups / 2 * fi__heads_in_group(p);
    return are_few && l->card->multiprocessors > groups * (large - 2) ? large
                                                                      : FI__PORTABLE_CLUSTER;
}

static bool fi__can_decode_on_tensor_cores(const fi__lowering *l, const fi__attention_problem *p) {
    const int widest = 128; /* that registers hold */
    return fi__is_half(p->type) && fi__has_mma_for(l->card, p->type) &&
           p->inputs[FI__KEYS].memref.type == p->type &&
           p->inputs[FI__VALUES].memref.type == p->type &&
           FI__MAX(p->width, p->value_width) <= widest;
}

void fi__propose_flash_decode(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    if (!fi__is_decoding(group->anchor)) return;
    fi__attention_problem p = fi__attention_problem_of(l, group->anchor);
    for (int i = 0; i < FI__COUNT(fi__decoding_variants); i++) {
        const fi__decoding_variant *variant = &fi__decoding_variants[i];
        if (variant->cluster > fi__largest_cluster(l, &p)) continue;
        if ((variant->vectors > 0) != fi__can_decode_on_tensor_cores(l, &p)) continue;
        fi__decoding_layout layout = fi__lay_out_decoding(l->card, &p, variant);
        fi__propose(l, choices, variant->name, fi__decoding_microseconds(l->card, &p, &layout),
                    fi__build_decoding, variant);
    }
}
