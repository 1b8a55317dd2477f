/* Flash attention: the host's side of attention_mma.cuh, attention_wgmma.cuh and attention_fma.cuh.
 */
#include "tactics/attention.h"

#include "tactics/tile.h"

enum { FI__MOST_ATTENTION_REGISTERS = 176 };

typedef enum fi__instruction { FI__BY_MMA, FI__BY_WGMMA, FI__BY_FMA } fi__instruction;

typedef struct fi__attention_tile {
    const char *name; /* with its queries and keys */
    fi__instruction instruction;
    bool holds_queries; /* in registers */
    int warps, blocks;  /* a warp has `blocks` of 16 queries */
    int keys;           /* in a step */
    int stages, occupancy;
} fi__attention_tile;

/* ---- What a tile needs ---- */

static int64_t fi__attention_pitch(fi_type type, int64_t width) {
    return (fi__round_up(width, 8) * (int64_t)fi_type_size(type) / FI__VECTOR_BYTES | 1) *
           FI__VECTOR_BYTES;
}

static int fi__tile_queries(const fi__attention_tile *tile) {
    return 16 * tile->blocks * tile->warps;
}

static int64_t fi__attention_shared_bytes(const fi__attention_problem *p,
                                          const fi__attention_tile *tile) {
    const int64_t panel = 128, alignment = 1024;
    int64_t queries = fi__tile_queries(tile), staged = (int64_t)tile->stages * tile->keys;
    int64_t operands = tile->instruction == FI__BY_WGMMA
                           ? alignment + (queries + staged) * fi__round_up(2 * p->width, panel) +
                                 staged * fi__round_up(2 * p->value_width, panel)
                           : (queries + staged) * fi__attention_pitch(p->type, p->width) +
                                 staged * fi__attention_pitch(p->type, p->value_width);
    return FI__MAX(operands, queries * fi__attention_pitch(p->output->type, p->value_width));
}

/* How many rows of a bias or a mask a thread holds. */
static int fi__mask_rows(const fi__attention_problem *p, const fi__attention_tile *tile,
                         int input) {
    if (!input) return 0;
    if (input == p->rule->split) return 2;
    return fi__surely_is(p->inputs[input].memref.strides[2], 0) ? 1 : 2 * tile->blocks;
}

/* Those that live through a step. Addresses and fragments in flight need the rest. */
static int64_t fi__attention_registers(const fi__attention_problem *p,
                                       const fi__attention_tile *tile) {
    int64_t query_bytes = fi__round_up(p->width * (int64_t)fi_type_size(p->type), 32);
    int64_t queries = tile->holds_queries ? query_bytes / 8 : 0;
    int64_t masks = fi__mask_rows(p, tile, p->rule->bias) * tile->keys / 4 +
                    fi__mask_rows(p, tile, p->rule->mask) * tile->keys / 8;
    int64_t ranges = p->rule->begins || p->rule->ends ? 4 : 0;
    return tile->blocks * ((p->value_width + tile->keys) / 2 + queries + ranges) + masks +
           (tile->instruction == FI__BY_WGMMA ? tile->keys / 4 : 0);
}

/* With one stage, whether registers are left for the next keys and values too. */
static bool fi__holds_keys(const fi__attention_problem *p, const fi__attention_tile *tile) {
    const int64_t run = 128; /* the bytes of a row that neighbouring threads copy */
    int64_t size = (int64_t)fi_type_size(p->type), rows = FI__MAX(tile->keys, 4 * tile->warps);
    int64_t bytes = fi__round_up(p->width * size, run) + fi__round_up(p->value_width * size, run);
    int64_t registers = rows * bytes / 4 / (32 * (int64_t)tile->warps);
    return tile->stages == 1 &&
           fi__attention_registers(p, tile) + registers <= FI__MOST_ATTENTION_REGISTERS;
}

static bool fi__fits_attention(const fi__lowering *l, const fi__attention_problem *p,
                               const fi__attention_tile *tile) {
    /* Two blocks on a multiprocessor leave registers only for narrow, unmasked heads. */
    bool is_light = FI__MAX(p->width, p->value_width) <= 64 && !p->rule->bias && !p->rule->mask &&
                    !fi__has_score_features(p->rule);
    return (is_light || tile->occupancy == 1) && !(p->is_exact && tile->holds_queries) &&
           fi__attention_registers(p, tile) <= FI__MOST_ATTENTION_REGISTERS &&
           fi__attention_shared_bytes(p, tile) <= l->card->shared_bytes;
}

static bool fi__fills_gpu(const fi__card *card, const fi__attention_problem *p,
                          const fi__attention_tile *tile) {
    int64_t heads = fi__guess(p->heads), queries = fi__guess(p->queries);
    int64_t each = fi__tile_queries(tile), enough = 3 * (int64_t)card->multiprocessors;
    if (tile->instruction == FI__BY_WGMMA) return heads * (queries / each) >= enough;
    return 2 * queries > each && 2 * heads * fi__ceil_div(queries, each) >= enough;
}

/* ---- The launch ---- */

static void fi__set_attention(fi__kernel_desc *d, const fi__attention_problem *p,
                              const fi__attention_tile *tile) {
    const fi__attention_rule *rule = p->rule;
    fi__set_type(d, "Element", p->type);
    fi__set_type(d, "Bias", rule->bias ? p->inputs[rule->bias].memref.type : FI_F32);
    fi__set_type(d, "Output", p->output->type);
    fi__set(d, "WIDTH", p->width);
    fi__set(d, "VALUE_WIDTH", p->value_width);
    fi__set(d, "WARPS", tile->warps);
    fi__set(d, "BLOCKS", tile->blocks);
    fi__set(d, "HOLDS_QUERIES", tile->holds_queries);
    fi__set(d, "HOLDS_KEYS", fi__holds_keys(p, tile));
    fi__set(d, "STAGES", tile->stages);
    fi__set(d, "OCCUPANCY", tile->occupancy);
    fi__set(d, "IS_EXACT", p->is_exact);
    fi__set(d, "BIAS_ROWS", fi__mask_rows(p, tile, rule->bias));
    fi__set(d, "MASK_ROWS", fi__mask_rows(p, tile, rule->mask));
    fi__set(d, "BIAS_IS_SPLIT", rule->split && rule->split == rule->bias);
    fi__set(d, "MASK_IS_SPLIT", rule->split && rule->split == rule->mask);
    fi__set(d, "MASKS_ARE_DENSE",
            fi__surely_is(p->inputs[rule->bias].memref.strides[3], 1) &&
                fi__surely_is(p->inputs[rule->mask].memref.strides[3], 1));
    fi__set(d, "FILLS_WHERE", rule->fills_where);
    fi__set(d, "FILLS_LAST", rule->fills_last);
}

/* What it stores may be levels; see passes/attention_results.c. */
static fi__attention_problem fi__flash_problem_of(fi__lowering *l, const fi__group *group) {
    fi__attention_problem p = fi__attention_problem_of(l, group->anchor);
    p.output = fi__destination(l, group->stores.items[0]);
    return p;
}

static float fi__known_parameter(fi__value quantize, int which, double otherwise) {
    fi__value parameter = fi__parameter_of(quantize, which);
    fi__number number;
    return (float)(parameter && fi__is_uniform(parameter, &number) ? number.real : otherwise);
}

static void fi__pass_quantizer(fi__kernel_desc *d, const fi__group *group) {
    fi__value quantize = fi__view_base(group->stores.items[0]);
    fi__set_macro(d, "QUANTIZES", quantize != group->anchor);
    if (quantize == group->anchor) return;
    d->program->origin = fi__join_origins(d->program->job, d->program->origin, group->origin);
    fi__pass_float(d, "output_scale", fi__known_parameter(quantize, FI__SCALE, 1));
    fi__pass_float(d, "output_zero", fi__known_parameter(quantize, FI__ZERO_POINT, 0));
}

static void fi__pass_extremes(fi__lowering *l, fi__kernel_desc *d, fi__value extremes) {
    fi__set_macro(d, "FINDS_EXTREMES", extremes != NULL);
    if (!extremes) return;
    d->program->origin = fi__join_origins(l->job, d->program->origin, extremes->origin);
    fi__pass_output(d, "extremes", fi__destination(l, extremes));
}

static void fi__build_attention(fi__lowering *l, const fi__group *group,
                                const fi__candidate *candidate) {
    static const char *const kernels[] = {"attention_mma", "attention_wgmma", "attention_fma"};
    const fi__attention_tile *tile = (const fi__attention_tile *)candidate->variant;
    fi__value attention = group->anchor;
    fi__attention_problem p = fi__flash_problem_of(l, group);
    const fi__origin *origin = fi__provide_attention_inputs(l, &p);
    fi__size tiles = fi__size_ceil_over(p.queries, fi__tile_queries(tile));

    fi__kernel_desc d = fi__plain_desc(l, kernels[tile->instruction], tile->keys / 4, origin);
    fi__set_attention(&d, &p, tile);
    fi__pass_attention(&d, &p, tiles);
    fi__pass_quantizer(&d, group);
    fi__pass_extremes(l, &d, group->extremes);

    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, fi__size_mul(p.heads, tiles));
    fi__count_flops(l, &launch->work, attention, 1);
    launch->takes_any_data = true;
    launch->threads[0] = fi__fixed(32 * (int64_t)tile->warps);
    fi__spread_blocks(l, launch, fi__fixed(fi__attention_shared_bytes(&p, tile)));
}

/* ---- The variants ---- */

/* Each list is in the order of preference, and of two tiles with one name only one is proposed. The
   first has 128 queries, which halves the traffic in shared memory but pays only on a full GPU. The
   last of all but wgmma's takes the widest head, in 99 KiB or with one stage in 64. */
/* clang-format off */
static const fi__attention_tile fi__wgmma_tiles[] = {
    {"attention.wgmma.128x64", FI__BY_WGMMA, false, 8, 1, 64, 4, 2},
    {"attention.wgmma.64x64",  FI__BY_WGMMA, false, 4, 1, 64, 3, 1}};
static const fi__attention_tile fi__half_tiles[] = {
    {"attention.mma.128x64",   FI__BY_MMA,   true,  4, 2, 64, 2, 1},
    {"attention.mma.64x64",    FI__BY_MMA,   true,  4, 1, 64, 2, 1},
    {"attention.mma.64x64",    FI__BY_MMA,   false, 4, 1, 64, 2, 1},
    {"attention.mma.64x32",    FI__BY_MMA,   true,  4, 1, 32, 2, 1},
    {"attention.mma.64x32",    FI__BY_MMA,   false, 4, 1, 32, 2, 1}};
static const fi__attention_tile fi__float_tiles[] = {
    {"attention.mma.128x32",   FI__BY_MMA,   true,  4, 2, 32, 2, 1},
    {"attention.mma.64x32",    FI__BY_MMA,   true,  4, 1, 32, 2, 1},
    {"attention.mma.64x32",    FI__BY_MMA,   false, 4, 1, 32, 2, 1},
    {"attention.mma.64x16",    FI__BY_MMA,   false, 4, 1, 16, 2, 1},
    {"attention.mma.32x16",    FI__BY_MMA,   false, 2, 1, 16, 2, 1}};
static const fi__attention_tile fi__turing_tiles[] = {
    {"attention.mma.128x32",   FI__BY_MMA,   true,  4, 2, 32, 1, 1},
    {"attention.mma.64x64",    FI__BY_MMA,   true,  4, 1, 64, 1, 1},
    {"attention.mma.64x32",    FI__BY_MMA,   true,  4, 1, 32, 1, 1},
    {"attention.mma.64x32",    FI__BY_MMA,   false, 4, 1, 32, 1, 1},
    {"attention.mma.32x32",    FI__BY_MMA,   false, 2, 1, 32, 1, 1}};
static const fi__attention_tile fi__fma_tiles[] = {
    {"attention.fma.128x32",   FI__BY_FMA,   false, 4, 2, 32, 1, 1},
    {"attention.fma.64x32",    FI__BY_FMA,   false, 4, 1, 32, 1, 1},
    {"attention.fma.64x16",    FI__BY_FMA,   false, 4, 1, 16, 1, 1},
    {"attention.fma.32x16",    FI__BY_FMA,   false, 2, 1, 16, 1, 1},
    {"attention.fma.16x16",    FI__BY_FMA,   false, 1, 1, 16, 1, 1}};
/* clang-format on */

/* Roughly, of those that a query sees. */
static double fi__share_of_keys(const fi__attention_problem *p) {
    double seen = (double)fi__guess(p->rule->diagonal) + (double)(fi__guess(p->queries) + 1) / 2;
    double share = FI__MAX(seen, 1) / (double)fi__guess(p->keys);
    return p->rule->ends_at_diagonal ? FI__MIN(share, 1) : 1;
}

/* Each is guessed to be somewhat slower than the one before it, and mma.sync than wgmma. */
static void fi__propose_attention(fi__lowering *l, const fi__group *group, fi__choices *choices,
                                  const fi__attention_tile *tiles, int count) {
    const double share_of_peak = 0.5, step = 0.25;
    const fi__card *card = l->card;
    /* These kernels read no argument table, so each step would need a graph of its own. */
    if (fi__is_decoding(group->anchor)) return;
    fi__attention_problem p = fi__flash_problem_of(l, group);
    bool uses_wgmma = tiles->instruction == FI__BY_WGMMA;
    double each_cycle = tiles->instruction == FI__BY_FMA ? card->flops_per_cycle[FI__FLOAT_UNIT]
                        : uses_wgmma                     ? card->flops_per_cycle[FI__HALF_UNIT]
                                     : card->mma_flops_per_cycle / (fi__is_half(p.type) ? 1 : 2);
    double rate = share_of_peak * each_cycle * card->cycles * card->multiprocessors;
    double flops = 2 * fi__multiply_adds(group->anchor, fi__guess) * fi__share_of_keys(&p);
    double microseconds = 3 * fi__launch_microseconds(card) + flops / rate;
    for (int i = 0, rank = 0, first = !fi__fills_gpu(card, &p, tiles); i < count; i++) {
        const fi__attention_tile *tile = &tiles[(first + i) % count];
        bool is_last_resort = !uses_wgmma && tile == &tiles[count - 1] && !rank;
        if (!fi__candidate_named(choices, tile->name) &&
            (is_last_resort || fi__fits_attention(l, &p, tile)))
            fi__propose(l, choices, tile->name, microseconds * (1 + step * (rank++ + !uses_wgmma)),
                        fi__build_attention, tile);
    }
}

void fi__propose_flash_wgmma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    if (fi__is_half(fi__matrix_type(l, group->anchor)))
        fi__propose_attention(l, group, choices, fi__wgmma_tiles, FI__COUNT(fi__wgmma_tiles));
}

void fi__propose_flash_mma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    fi_type type = fi__matrix_type(l, group->anchor);
    if (!fi__has_mma_for(l->card, type)) return;
    if (!(l->card->features & FI__HAS_MMA))
        fi__propose_attention(l, group, choices, fi__turing_tiles, FI__COUNT(fi__turing_tiles));
    else if (fi__is_half(type))
        fi__propose_attention(l, group, choices, fi__half_tiles, FI__COUNT(fi__half_tiles));
    else fi__propose_attention(l, group, choices, fi__float_tiles, FI__COUNT(fi__float_tiles));
}

void fi__propose_flash_fma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    if (!fi__has_mma_for(l->card, fi__matrix_type(l, group->anchor)))
        fi__propose_attention(l, group, choices, fi__fma_tiles, FI__COUNT(fi__fma_tiles));
}

void fi__lower_attention(fi__lowering *l, const fi__group *group) {
    if (!group->anchor->as.attention.is_weights) fi__lower_by_tactic(l, group);
}
