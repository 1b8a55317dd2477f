/* Flash attention: the host's side of attention.cuh, and of the kernels that include it. */
#include "tactics/attention.h"

#include "tactics/tile.h"

enum { FI__MOST_ATTENTION_REGISTERS = 176 };

typedef enum fi__flash_kernel {
    FI__BY_MMA,
    FI__BY_FMA,
    FI__BY_WGMMA,
    FI__PINGPONG
} fi__flash_kernel;

typedef struct fi__attention_tile {
    const char *name; /* with its queries and keys */
    fi__flash_kernel kernel;
    bool holds_queries;    /* in registers */
    int warps, blocks;     /* a warp has `blocks` of 16 queries */
    int keys;              /* in a step */
    int stages, occupancy; /* ping-pong takes more stages where they fit */
} fi__attention_tile;

/* ---- What a tile needs ---- */

static int64_t fi__attention_pitch(fi_type type, int64_t width) {
    return (fi__round_up(width, 8) * (int64_t)fi_type_size(type) / FI__VECTOR_BYTES | 1) *
           FI__VECTOR_BYTES;
}

static int fi__tile_queries(const fi__attention_tile *tile) {
    return 16 * tile->blocks * tile->warps;
}

static bool fi__uses_wgmma(const fi__attention_tile *tile) { return tile->kernel >= FI__BY_WGMMA; }

static int fi__attention_lanes(const fi__attention_tile *tile) {
    return tile->kernel == FI__PINGPONG ? 8 : tile->keys / 4;
}

typedef struct fi__attention_stages {
    int queries, keys;
} fi__attention_stages;

static int64_t fi__attention_shared_bytes(const fi__attention_problem *p,
                                          const fi__attention_tile *tile,
                                          fi__attention_stages stages) {
    const int64_t panel = 128, alignment = 1024, barriers = 512;
    int64_t queries = (int64_t)stages.queries * fi__tile_queries(tile);
    int64_t keys = (int64_t)stages.keys * tile->keys;
    int64_t key_pitch = fi__attention_pitch(p->type, p->width),
            value_pitch = fi__attention_pitch(p->type, p->value_width),
            result_pitch = fi__attention_pitch(p->output->type, p->value_width);
    if (!fi__uses_wgmma(tile))
        return FI__MAX((queries + keys) * key_pitch + keys * value_pitch, queries * result_pitch);
    key_pitch = fi__round_up(2 * p->width, panel),
    value_pitch = fi__round_up(2 * p->value_width, panel);
    int64_t keys_end = alignment + keys * (key_pitch + value_pitch);
    if (tile->kernel == FI__BY_WGMMA)
        return FI__MAX(keys_end + queries * key_pitch, queries * result_pitch);
    result_pitch = fi__round_up(p->value_width * (int64_t)fi_type_size(p->output->type), panel);
    return keys_end + queries * FI__MAX(key_pitch, result_pitch) + barriers;
}

static fi__attention_stages fi__stages_for(const fi__card *card, const fi__attention_problem *p,
                                           const fi__attention_tile *tile) {
    const fi__attention_stages least = {1, tile->stages},
                               more[] = {{2, 384 / tile->keys}, {2, 3}, {2, 2}};
    for (int i = 0; tile->kernel == FI__PINGPONG && i < FI__COUNT(more); i++)
        if (fi__attention_shared_bytes(p, tile, more[i]) <= card->shared_bytes) return more[i];
    return least;
}

/* How many rows of a bias or a mask a thread holds. */
static int fi__mask_rows(const fi__attention_problem *p, const fi__attention_tile *tile,
                         int input) {
    if (!input) return 0;
    if (input == p->rule->split) return 2;
    return fi__surely_is(p->inputs[input].memref.strides[2], 0) ? 1 : 2 * tile->blocks;
}

/* Those in which a step's masks wait. */
static int64_t fi__mask_registers(const fi__attention_problem *p, const fi__attention_tile *tile) {
    int bias_bytes = p->computes_bias ? p->fetched_bias_bytes : (int)sizeof(float);
    int mask_bytes = fi__adds_mask(p->node) ? (int)sizeof(float) : 2;
    return fi__mask_rows(p, tile, p->rule->bias) * tile->keys * bias_bytes / 16 +
           fi__mask_rows(p, tile, p->rule->mask) * tile->keys * mask_bytes / 16;
}

/* The others that live through a step. Addresses and fragments in flight need the rest. */
static int64_t fi__step_registers(const fi__attention_problem *p, const fi__attention_tile *tile) {
    int64_t query_bytes = fi__round_up(p->width * (int64_t)fi_type_size(p->type), 32);
    int64_t queries = tile->holds_queries ? query_bytes / 8 : 0;
    int64_t ranges = p->rule->begins || p->rule->ends ? 4 : 0,
            addresses = p->computes_bias ? 8 * tile->blocks : 0;
    return tile->blocks * ((p->value_width + tile->keys) / 2 + queries + ranges + addresses) +
           (fi__uses_wgmma(tile) ? tile->keys / 4 : 0);
}

static int64_t fi__register_budget(const fi__attention_problem *p, const fi__attention_tile *tile) {
    if (tile->kernel != FI__PINGPONG) return FI__MOST_ATTENTION_REGISTERS;
    return tile->warps == 8 ? 188 : p->rule->begins || p->rule->ends ? 116 : 128;
}

/* Masks need no registers of their own if they may well go unread, or if none could hold them. */
static bool fi__fetches_late(const fi__attention_problem *p, const fi__attention_tile *tile) {
    return (p->rule->unmasked || p->computes_bias) &&
           fi__step_registers(p, tile) + fi__mask_registers(p, tile) >
               FI__MIN(fi__register_budget(p, tile), (int64_t)FI__MOST_ATTENTION_REGISTERS);
}

static int64_t fi__attention_registers(const fi__attention_problem *p,
                                       const fi__attention_tile *tile) {
    return fi__step_registers(p, tile) +
           (fi__fetches_late(p, tile) ? 0 : fi__mask_registers(p, tile));
}

/* Where the softmax saturates, addresses for a second walk of the keys live through the first. */
static int64_t fi__registers_left(const fi__attention_problem *p, const fi__attention_tile *tile) {
    return FI__MOST_ATTENTION_REGISTERS - fi__attention_registers(p, tile) -
           (p->rule->highest_weight > 0 ? 20 : 0);
}

/* With one stage, whether registers are left for the next keys and values too. */
static bool fi__holds_keys(const fi__attention_problem *p, const fi__attention_tile *tile) {
    const int64_t run = 128; /* the bytes of a row that neighbouring threads copy */
    int64_t size = (int64_t)fi_type_size(p->type), rows = FI__MAX(tile->keys, 4 * tile->warps);
    int64_t bytes = fi__round_up(p->width * size, run) + fi__round_up(p->value_width * size, run);
    int64_t registers = rows * bytes / 4 / (32 * (int64_t)tile->warps);
    return tile->stages == 1 && registers <= fi__registers_left(p, tile);
}

/* Whether those addresses take the masks' registers. With two stages, a row of floats still fits.
 */
static bool fi__crowds_out_masks(const fi__attention_problem *p, const fi__attention_tile *tile) {
    if (p->rule->highest_weight == 0) return false;
    if (tile->stages == 1) return !fi__holds_keys(p, tile);
    return fi__registers_left(p, tile) < 0 && fi__mask_registers(p, tile) > tile->keys / 4;
}

static bool fi__fits_attention(const fi__lowering *l, const fi__attention_problem *p,
                               const fi__attention_tile *tile) {
    /* Two blocks on a multiprocessor leave registers only for narrow, unmasked heads. */
    bool is_light = FI__MAX(p->width, p->value_width) <= 64 && !p->rule->bias && !p->rule->mask &&
                    !fi__has_score_features(p->rule);
    return (is_light || tile->occupancy == 1) && !(p->is_exact && tile->holds_queries) &&
           fi__attention_registers(p, tile) <= fi__register_budget(p, tile) &&
           fi__attention_shared_bytes(p, tile, fi__stages_for(l->card, p, tile)) <=
               l->card->shared_bytes;
}

static bool fi__fills_gpu(const fi__card *card, const fi__attention_problem *p,
                          const fi__attention_tile *tile) {
    int64_t heads = fi__guess(p->heads), queries = fi__guess(p->queries);
    int64_t each = fi__tile_queries(tile), enough = 3 * (int64_t)card->multiprocessors;
    if (tile->kernel == FI__BY_WGMMA) return heads * (queries / each) >= enough;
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
    fi__set(d, "RUNS", tile->keys / (4 * d->program->lanes));
    fi__set(d, "HAS_PRODUCER", tile->kernel == FI__PINGPONG);
    fi__set_macro(d, "SCORE_COLUMNS", tile->keys);
    fi__set_macro(d, "SCORE_SUMS", tile->keys / 2);
    fi__set_macro(d, "COMPUTES_BIAS", p->computes_bias);
    fi__set(d, "FETCHES_LATE", fi__fetches_late(p, tile) || fi__crowds_out_masks(p, tile));
    fi__set(d, "OCCUPANCY", tile->occupancy);
    fi__set(d, "IS_EXACT", p->is_exact);
    fi__set(d, "BIAS_ROWS", fi__mask_rows(p, tile, rule->bias));
    fi__set(d, "MASK_ROWS", fi__mask_rows(p, tile, rule->mask));
    fi__set(d, "BIAS_IS_SPLIT", rule->split && rule->split == rule->bias);
    fi__set(d, "MASK_IS_SPLIT", rule->split && rule->split == rule->mask);
    fi__set(d, "MASKS_ARE_DENSE",
            (p->computes_bias || fi__surely_is(p->inputs[rule->bias].memref.strides[3], 1)) &&
                fi__surely_is(p->inputs[rule->mask].memref.strides[3], 1));
    fi__set(d, "FILLS_WHERE", rule->fills_where);
    fi__set(d, "FILLS_LAST", rule->fills_last);
}

/* What it stores may be levels; see passes/attention_results.c. */
static fi__attention_problem fi__flash_problem_of(fi__lowering *l, const fi__group *group) {
    fi__attention_problem p = fi__attention_problem_of(l, group->anchor);
    p.output = fi__destination(l, group->stores.items[0]);
    if (p.computes_bias) p.fetched_bias_bytes = fi__fetched_bias_bytes(l, &p);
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

static void fi__pass_highest_weight(fi__kernel_desc *d, const fi__attention_rule *rule) {
    if (rule->highest_weight == 0) return;
    fi__set_macro(d, "CLAMPS_WEIGHTS", 1);
    fi__pass_float(d, "highest_weight", (float)rule->highest_weight);
}

static void fi__pass_extremes(fi__lowering *l, fi__kernel_desc *d, fi__value extremes) {
    fi__set_macro(d, "FINDS_EXTREMES", extremes != NULL);
    if (!extremes) return;
    d->program->origin = fi__join_origins(l->job, d->program->origin, extremes->origin);
    fi__pass_output(d, "extremes", fi__destination(l, extremes));
}

/* Takes the numbers of heads, of bytes in one's keys and values, and of those that L2 can keep. */
static int64_t fi__heads_in_section(const int64_t *arguments) {
    int64_t most = FI__MAX(arguments[2] / arguments[1], 1);
    return fi__ceil_div(arguments[0], fi__ceil_div(arguments[0], most));
}

/* Of numbers of heads, in all and in a section. */
static int64_t fi__heads_in_last_section(const int64_t *arguments) {
    return (arguments[0] - 1) % arguments[1] + 1;
}

static void fi__pass_sections(const fi__card *card, fi__kernel_desc *d,
                              const fi__attention_problem *p) {
    const fi__size sizes[] = {p->heads, fi__size_times(p->keys, 2 * (p->width + p->value_width)),
                              fi__fixed((int64_t)(0.4 * card->cache_bytes))};
    const fi__size heads[] = {p->heads, fi__size_call(fi__heads_in_section, sizes, 3)};
    fi__pass_int(d, "heads", p->heads);
    fi__pass_int(d, "section", heads[1]);
    fi__pass_divisor(d, "by_section", heads[1]);
    fi__pass_divisor(d, "by_last_section", fi__size_call(fi__heads_in_last_section, heads, 2));
}

static void fi__build_attention(fi__lowering *l, const fi__group *group,
                                const fi__candidate *candidate) {
    static const char *const kernels[] = {"attention_mma", "attention_fma", "attention_wgmma",
                                          "attention_pingpong"};
    const fi__attention_tile *tile = (const fi__attention_tile *)candidate->variant;
    fi__value attention = group->anchor;
    fi__attention_problem p = fi__flash_problem_of(l, group);
    const fi__origin *origin = fi__provide_attention_inputs(l, &p);
    fi__size tiles = fi__size_ceil_over(p.queries, fi__tile_queries(tile));

    fi__size blocks = fi__size_mul(p.heads, tiles);
    fi__attention_stages stages = fi__stages_for(l->card, &p, tile);
    bool is_pingpong = tile->kernel == FI__PINGPONG;

    fi__kernel_desc d = fi__plain_desc(l, kernels[tile->kernel], fi__attention_lanes(tile), origin);
    if (p.computes_bias) fi__compute_bias(l, &d, &p);
    fi__set_attention(&d, &p, tile);
    fi__set(&d, "QUERY_STAGES", stages.queries);
    fi__set(&d, "STAGES", stages.keys);
    fi__pass_attention(&d, &p, tiles);
    fi__pass_highest_weight(&d, p.rule);
    fi__pass_quantizer(&d, group);
    fi__pass_extremes(l, &d, group->extremes);
    if (is_pingpong) {
        fi__pass_sections(l->card, &d, &p);
        blocks = fi__size_min(blocks, fi__fixed(l->card->multiprocessors));
    }

    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, blocks);
    fi__count_flops(l, &launch->work, attention, 1);
    launch->takes_any_data = true;
    launch->threads[0] = fi__fixed(32 * (int64_t)tile->warps + (is_pingpong ? 128 : 0));
    launch->shared_bytes = fi__fixed(fi__attention_shared_bytes(&p, tile, stages));
    /* Ping-pong fills a multiprocessor's registers, and a computed bias is glad of L1. */
    if (!is_pingpong || !p.computes_bias) fi__spread_blocks(l, launch, launch->shared_bytes);
}

/* ---- The variants ---- */

/* Each list is in the order of preference, and of two tiles with one name only one is proposed. The
   first has 128 queries, which halves the traffic in shared memory but pays only on a full GPU. The
   last of all but wgmma's takes the widest head, in 99 KiB or with one stage in 64. */
/* clang-format off */
static const fi__attention_tile fi__wgmma_tiles[] = {
    {"attention.wgmma.128x64", FI__BY_WGMMA, false, 8, 1, 64, 4, 2},
    {"attention.wgmma.64x64",  FI__BY_WGMMA, false, 4, 1, 64, 3, 1}};
static const fi__attention_tile fi__pingpong_tiles[] = {
    {"attention.wgmma.pingpong.128x128", FI__PINGPONG, false,  8, 1, 128, 2, 1},
    {"attention.wgmma.pingpong.128x96",  FI__PINGPONG, false,  8, 1,  96, 2, 1},
    {"attention.wgmma.pingpong.128x64",  FI__PINGPONG, false,  8, 1,  64, 2, 1},
    {"attention.wgmma.pingpong.192x128", FI__PINGPONG, false, 12, 1, 128, 2, 1},
    {"attention.wgmma.pingpong.192x96",  FI__PINGPONG, false, 12, 1,  96, 2, 1},
    {"attention.wgmma.pingpong.192x64",  FI__PINGPONG, false, 12, 1,  64, 2, 1}};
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

/* At half the peak of the tile's instructions. */
static double fi__attending_microseconds(const fi__card *card, const fi__attention_problem *p,
                                         const fi__attention_tile *tile) {
    double each_cycle = tile->kernel == FI__BY_FMA ? card->flops_per_cycle[FI__FLOAT_UNIT]
                        : fi__uses_wgmma(tile)
                            ? card->flops_per_cycle[FI__HALF_UNIT]
                            : card->mma_flops_per_cycle / (fi__is_half(p->type) ? 1 : 2);
    double flops = 2 * fi__multiply_adds(p->node, fi__guess) * fi__share_of_keys(p);
    return flops / (0.5 * each_cycle * card->cycles * card->multiprocessors);
}

/* Each is guessed to be somewhat slower than the one before it, and mma.sync than wgmma. */
static void fi__propose_attention(fi__lowering *l, const fi__group *group, fi__choices *choices,
                                  const fi__attention_tile *tiles, int count) {
    const double step = 0.25;
    const fi__card *card = l->card;
    /* These kernels read no argument table, so each step would need a graph of its own. */
    if (fi__is_decoding(group->anchor)) return;
    fi__attention_problem p = fi__flash_problem_of(l, group);
    bool uses_wgmma = fi__uses_wgmma(tiles);
    double microseconds =
        3 * fi__launch_microseconds(card) + fi__attending_microseconds(card, &p, tiles);
    for (int i = 0, rank = 0, first = !fi__fills_gpu(card, &p, tiles); i < count; i++) {
        const fi__attention_tile *tile = &tiles[(first + i) % count];
        bool is_last_resort = !uses_wgmma && tile == &tiles[count - 1] && !rank;
        if (!fi__candidate_named(choices, tile->name) &&
            (is_last_resort || fi__fits_attention(l, &p, tile)))
            fi__propose(l, choices, tile->name, microseconds * (1 + step * (rank++ + !uses_wgmma)),
                        fi__build_attention, tile);
    }
}

/* In scores, of the busiest multiprocessor. Each tile and each step costs some more keys. */
static double fi__padded_work(const fi__card *card, const fi__attention_problem *p, int queries,
                              int keys) {
    const double of_tile = 96, of_step = 16;
    int64_t tiles = fi__guess(p->heads) * fi__ceil_div(fi__guess(p->queries), queries);
    double steps = (double)fi__ceil_div(fi__guess(p->keys), keys);
    return (double)fi__ceil_div(tiles, card->multiprocessors) * queries *
           (of_tile + steps * (keys + of_step));
}

/* The producer's threads cover at least 32 rows at a time, so narrower heads would overrun a run.
   It goes on to the next tile, and so cannot walk the keys again for weights that saturate. */
static void fi__propose_pingpong(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    const int64_t narrowest = 24, fewest_keys = 129, fewest_queries = 65;
    const fi__card *card = l->card;
    fi__attention_problem p = fi__flash_problem_of(l, group);
    if (FI__MIN(p.width, p.value_width) < narrowest || fi__guess(p.keys) < fewest_keys ||
        fi__guess(p.queries) < fewest_queries || p.rule->highest_weight > 0)
        return;
    double each_score = fi__attending_microseconds(card, &p, fi__pingpong_tiles) /
                        fi__padded_work(card, &p, 64, 64);
    for (int i = 0; i < FI__COUNT(fi__pingpong_tiles); i++) {
        const fi__attention_tile *tile = &fi__pingpong_tiles[i];
        double work = fi__padded_work(card, &p, fi__tile_queries(tile), tile->keys);
        if (fi__fetches_late(&p, tile) && !p.rule->unmasked) work *= 1.3;
        if (fi__fits_attention(l, &p, tile))
            fi__propose(l, choices, tile->name,
                        3 * fi__launch_microseconds(card) + 0.9 * each_score * work,
                        fi__build_attention, tile)
                ->is_unfitted = true;
    }
}

void fi__propose_flash_wgmma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    if (!fi__is_half(fi__matrix_type(l, group->anchor)) || fi__is_decoding(group->anchor)) return;
    fi__propose_attention(l, group, choices, fi__wgmma_tiles, FI__COUNT(fi__wgmma_tiles));
    fi__propose_pingpong(l, group, choices);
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
