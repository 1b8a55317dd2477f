/* Flash attention: the host's side of src/kernels/attention*.cuh. */
#include "tactics/tile.h"

enum { FI__MOST_ATTENTION_REGISTERS = 176 };

/* A stack of matrices in memory, as [outer, inner, row, column]. */
typedef struct fi__matrices {
    fi__memref memref;
    fi__size outer, inner;
} fi__matrices;

typedef struct fi__attention_tile {
    const char *name;               /* with its queries and keys */
    bool uses_wgmma, holds_queries; /* the latter in registers */
    int warps, blocks;              /* a warp has `blocks` of 16 queries */
    int keys;                       /* in a step */
    int stages, occupancy;
} fi__attention_tile;

typedef struct fi__attention_problem {
    const fi__attention_rule *rule;
    fi_type type, output_type;
    bool is_exact;
    fi__size heads, queries, keys;
    int64_t width, value_width; /* every kernel bakes them in */
    fi__matrices inputs[FI__MOST_ATTENTION_INPUTS];
} fi__attention_problem;

/* ---- Finding the inputs ---- */

/* Of a memref of `x` itself. Axes of size 1 get no stride, and so broadcast. */
static fi__matrices fi__plain_matrices(fi__value x, const fi__memref *memref) {
    fi__matrices matrices = {*memref, fi__dim(x, 0), fi__fixed(1)};
    for (int axis = 0; axis < 3; axis++)
        matrices.memref.strides[axis + 1] =
            fi__is_unit(x, axis) ? fi__fixed(0) : memref->strides[axis];
    matrices.memref.strides[0] = matrices.memref.strides[1];
    return matrices;
}

static bool fi__find_split(fi__lowering *l, fi__value x, fi__size inner, fi__matrices *found) {
    if (!fi__surely_multiple(fi__dim(x, 0), inner)) return false;
    fi__size dims[] = {fi__size_div(fi__dim(x, 0), inner), inner, fi__dim(x, 1), fi__dim(x, 2)};
    fi__value split = fi__reshape_to(l->g, x, 4, dims);
    if (!fi__find_alias(&l->memrefs, split, &found->memref)) return false;
    found->outer = dims[0];
    found->inner = inner;
    for (int axis = 0; axis < 4; axis++)
        if (fi__is_unit(split, axis)) found->memref.strides[axis] = fi__fixed(0);
    return true;
}

/* With `factor` as the inner axis, or else as the outer. */
static bool fi__find_split_by(fi__lowering *l, fi__value x, int64_t factor, fi__matrices *found) {
    return factor > 1 && (fi__find_split(l, x, fi__fixed(factor), found) ||
                          fi__find_split(l, x, fi__size_over(fi__dim(x, 0), factor), found));
}

/* Heads that were split from a wider row take two strides. They are usually those to be merged. */
static bool fi__find_matrices(fi__lowering *l, fi__value x, fi__size likely, fi__matrices *found) {
    fi__memref memref;
    if (fi__find_alias(&l->memrefs, x, &memref)) {
        *found = fi__plain_matrices(x, &memref);
        return true;
    }
    if (fi__find_split(l, x, likely, found)) return true;
    int64_t known = fi__known_divisor(fi__dim(x, 0));
    for (int64_t factor = 1; factor * factor <= known; factor++)
        if (known % factor == 0 && (fi__find_split_by(l, x, factor, found) ||
                                    fi__find_split_by(l, x, known / factor, found)))
            return true;
    return false;
}

static bool fi__has_aligned_rows(const fi__memref *memref) {
    for (int axis = 0; axis < 3; axis++)
        if (!fi__is_vector_aligned(memref->strides[axis], memref->type)) return false;
    return fi__surely_is(memref->strides[3], 1) &&
           fi__is_vector_aligned(memref->offset, memref->type);
}

/* The same at one size. Takes a vector's elements, the offset and the four strides. */
static int64_t fi__rows_are_aligned(const int64_t *arguments) {
    const int64_t *strides = arguments + 2;
    return strides[3] == 1 &&
           (arguments[1] | strides[0] | strides[1] | strides[2]) % arguments[0] == 0;
}

static int64_t fi__vector_elements(fi_type type) {
    return FI__VECTOR_BYTES / (int64_t)fi_type_size(type);
}

static fi__matrices fi__copied_matrices(fi__lowering *l, fi__value x, fi_type type) {
    fi__size width = fi__size_round_up(fi__dim(x, 2), fi__vector_elements(type));
    fi__memref copy = fi__materialize(l, fi__pad_to(l->g, x, 2, width), type, 2);
    return fi__plain_matrices(x, &copy);
}

/* Offsets within a tile have 32 bits. */
static bool fi__is_short_stride(fi__size stride) {
    return fi__least(stride) >= 0 && fi__most(stride) < 1 << 22;
}

/* One that must be copied first has no buffer. */
static fi__matrices fi__attention_input(fi__lowering *l, fi__value attention, int input) {
    fi__value x = attention->inputs[input];
    fi_type type = input <= FI__VALUES ? fi__matrix_type(l, attention) : x->type;
    fi__matrices found, absent = FI__ZERO;
    bool serves =
        fi__find_matrices(l, x, attention->as.attention.merged_heads, &found) &&
        (input > FI__VALUES || (found.memref.type == type && fi__has_aligned_rows(&found.memref) &&
                                fi__is_short_stride(found.memref.strides[2])));
    absent.memref.type = type;
    absent.memref.strides[2] = fi__fixed(!fi__is_unit(x, 1));
    return serves ? found : absent;
}

static fi__attention_problem fi__attention_problem_of(fi__lowering *l, fi__value attention) {
    fi__value queries = attention->inputs[FI__QUERIES], values = attention->inputs[FI__VALUES];
    fi__attention_problem p = FI__ZERO;
    p.rule = &attention->as.attention;
    p.type = fi__matrix_type(l, attention);
    p.output_type = fi__destination(l, attention)->type;
    p.is_exact = p.type == FI_F32 && fi__precision_of(l->schedule, attention) == FI_PRECISION_EXACT;
    p.heads = fi__dim(queries, 0), p.queries = fi__dim(queries, 1), p.keys = fi__dim(values, 1);
    p.width = fi__pin(fi__dim(queries, 2)), p.value_width = fi__pin(fi__dim(values, 2));
    for (int i = 0; i < attention->input_count; i++)
        p.inputs[i] = fi__attention_input(l, attention, i);
    return p;
}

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
    int64_t operands = tile->uses_wgmma
                           ? alignment + (queries + staged) * fi__round_up(2 * p->width, panel) +
                                 staged * fi__round_up(2 * p->value_width, panel)
                           : (queries + staged) * fi__attention_pitch(p->type, p->width) +
                                 staged * fi__attention_pitch(p->type, p->value_width);
    return FI__MAX(operands, queries * fi__attention_pitch(p->output_type, p->value_width));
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
    return tile->blocks * ((p->value_width + tile->keys) / 2 + queries) + masks +
           (tile->uses_wgmma ? tile->keys / 4 : 0);
}

static bool fi__fits_attention(const fi__lowering *l, const fi__attention_problem *p,
                               const fi__attention_tile *tile) {
    /* Two blocks on a multiprocessor leave registers only for narrow, unmasked heads. */
    bool is_light = FI__MAX(p->width, p->value_width) <= 64 && !p->rule->bias && !p->rule->mask;
    return (is_light || tile->occupancy == 1) && !(p->is_exact && tile->holds_queries) &&
           fi__attention_registers(p, tile) <= FI__MOST_ATTENTION_REGISTERS &&
           fi__attention_shared_bytes(p, tile) <= l->card->shared_bytes;
}

static bool fi__fills_gpu(const fi__card *card, const fi__attention_problem *p,
                          const fi__attention_tile *tile) {
    int64_t heads = fi__guess(p->heads), queries = fi__guess(p->queries);
    int64_t each = fi__tile_queries(tile), enough = 3 * (int64_t)card->multiprocessors;
    if (tile->uses_wgmma) return heads * (queries / each) >= enough;
    return 2 * queries > each && 2 * heads * fi__ceil_div(queries, each) >= enough;
}

/* ---- The launch ---- */

/* A head's offset is a sum of three quotients, each times a step: one for the inner axis, one for
   the outer, and one that returns to the first matrix. */
static void fi__pass_matrices(fi__kernel_desc *d, const char *name, const fi__matrices *x,
                              fi__size sharing) {
    static const char *const names[][2] = {
        {"_by0", "_step0"}, {"_by1", "_step1"}, {"_by2", "_step2"}};
    fi__size outer = x->memref.strides[0], inner = x->memref.strides[1];
    fi__size periods[] = {fi__fixed(1), x->inner, fi__size_mul(x->inner, x->outer)};
    fi__size steps[] = {inner, fi__size_sub(outer, fi__size_mul(x->inner, inner)),
                        fi__size_times(fi__size_mul(x->outer, outer), -1)};
    d->prefix = name;
    for (int i = 0; i < FI__COUNT(steps); i++) {
        fi__pass_divisor(d, names[i][0], fi__size_mul(sharing, periods[i]));
        fi__pass_long(d, names[i][1], fi__in_bytes(steps[i], x->memref.type));
    }
    fi__pass_long(d, "_stride", fi__in_bytes(x->memref.strides[2], x->memref.type));
    d->prefix = NULL;
}

static void fi__pass_attention_input(fi__kernel_desc *d, const char *name,
                                     const fi__attention_problem *p, int input) {
    const fi__matrices *x = &p->inputs[input];
    fi__pass_pointer(d, name, &x->memref);
    fi__pass_matrices(d, name, x, p->rule->sharing[input]);
}

/* The queries, input 0, stand in for one that is absent. */
static void fi__pass_mask(fi__kernel_desc *d, const char *name, const fi__attention_problem *p,
                          int input) {
    const fi__memref *memref = &p->inputs[input].memref;
    fi__size layout[6] = {fi__fixed(fi__vector_elements(memref->type)), memref->offset};
    memcpy(layout + 2, memref->strides, 4 * sizeof *layout);
    fi__pass_attention_input(d, name, p, input);
    d->prefix = name;
    fi__pass_long(d, "_key_stride", fi__in_bytes(memref->strides[3], memref->type));
    fi__pass_int(d, "_is_aligned", fi__size_call(fi__rows_are_aligned, layout, FI__COUNT(layout)));
    d->prefix = NULL;
}

static void fi__pass_attention_output(fi__kernel_desc *d, const fi__attention_problem *p,
                                      const fi__memref *memref) {
    fi__size merged = p->rule->merged_heads;
    fi__matrices output = {*memref, fi__size_div(p->heads, merged), merged};
    output.memref.strides[1] = fi__fixed(p->value_width);
    output.memref.strides[2] = fi__size_times(merged, p->value_width);
    output.memref.strides[0] = fi__size_mul(output.memref.strides[2], p->queries);
    fi__pass_output(d, "output", memref);
    fi__pass_matrices(d, "output", &output, fi__fixed(1));
}

static void fi__set_attention(fi__kernel_desc *d, const fi__attention_problem *p,
                              const fi__attention_tile *tile) {
    const fi__attention_rule *rule = p->rule;
    fi__set_type(d, "Element", p->type);
    fi__set_type(d, "Bias", rule->bias ? p->inputs[rule->bias].memref.type : FI_F32);
    fi__set_type(d, "Output", p->output_type);
    fi__set(d, "WIDTH", p->width);
    fi__set(d, "VALUE_WIDTH", p->value_width);
    fi__set(d, "WARPS", tile->warps);
    fi__set(d, "BLOCKS", tile->blocks);
    fi__set(d, "HOLDS_QUERIES", tile->holds_queries);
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

static void fi__build_attention(fi__lowering *l, const fi__group *group,
                                const fi__candidate *candidate) {
    const fi__attention_tile *tile = (const fi__attention_tile *)candidate->variant;
    fi__value attention = group->anchor;
    const fi__memref *output = fi__destination(l, attention);
    fi__attention_problem p = fi__attention_problem_of(l, attention);
    const fi__origin *origin = attention->origin;
    for (int i = 0; i < attention->input_count; i++) {
        if (!p.inputs[i].memref.buffer)
            p.inputs[i] = fi__copied_matrices(l, attention->inputs[i], p.inputs[i].memref.type);
        origin = fi__join_origins(l->job, origin, p.inputs[i].memref.views);
        origin = fi__join_origins(l->job, origin, p.inputs[i].memref.buffer->origin);
    }
    /* Keys that no query sees are never loaded. */
    int64_t keys = fi__actual(p.keys), seen = fi__actual(p.queries) + fi__actual(p.rule->diagonal);
    for (int i = FI__KEYS; p.rule->ends_at_diagonal && i <= FI__VALUES; i++)
        p.inputs[i].memref.reach = p.inputs[i].memref.reach / keys * FI__MIN(seen, keys);
    fi__size tiles = fi__size_ceil_over(p.queries, fi__tile_queries(tile));

    fi__kernel_desc d = fi__plain_desc(l, tile->uses_wgmma ? "attention_wgmma" : "attention_mma",
                                       tile->keys / 4, origin);
    fi__set_attention(&d, &p, tile);
    fi__pass_attention_input(&d, "query", &p, FI__QUERIES);
    fi__pass_attention_input(&d, "key", &p, FI__KEYS);
    fi__pass_attention_input(&d, "value", &p, FI__VALUES);
    fi__pass_mask(&d, "bias", &p, p.rule->bias);
    fi__pass_mask(&d, "mask", &p, p.rule->mask);
    fi__pass_attention_output(&d, &p, output);
    fi__pass_int(&d, "queries", p.queries);
    fi__pass_int(&d, "keys", p.keys);
    fi__pass_int(&d, "diagonal", p.rule->diagonal);
    fi__pass_fixed(&d, "ends_at_diagonal", p.rule->ends_at_diagonal);
    fi__pass_int(&d, "tiles", tiles);
    fi__pass_divisor(&d, "by_tiles", tiles);
    fi__pass_float(&d, "scale", (float)p.rule->scale);
    fi__pass_float(&d, "fill", (float)p.rule->fill);
    fi__pass_fixed(&d, "zeroes_nan_rows", p.rule->zeroes_nan_rows);

    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, fi__size_mul(p.heads, tiles));
    fi__count_flops(l, &launch->work, attention, 1);
    launch->takes_any_data = true;
    launch->threads[0] = fi__fixed(32 * (int64_t)tile->warps);
    fi__spread_blocks(l, launch, fi__fixed(fi__attention_shared_bytes(&p, tile)));
}

/* ---- The variants ---- */

/* Each list is in the order of preference, and of two tiles with one name only one is proposed. The
   first has 128 queries, which halves the traffic in shared memory but pays only on a full GPU. The
   last on mma.sync takes the widest head on any card, in 99 KiB. */
/* clang-format off */
static const fi__attention_tile fi__wgmma_tiles[] = {
    {"attention.wgmma.128x64", true,  false, 8, 1, 64, 4, 2},
    {"attention.wgmma.64x64",  true,  false, 4, 1, 64, 3, 1}};
static const fi__attention_tile fi__half_tiles[] = {
    {"attention.mma.128x64",   false, true,  4, 2, 64, 2, 1},
    {"attention.mma.64x64",    false, true,  4, 1, 64, 2, 1},
    {"attention.mma.64x64",    false, false, 4, 1, 64, 2, 1},
    {"attention.mma.64x32",    false, true,  4, 1, 32, 2, 1},
    {"attention.mma.64x32",    false, false, 4, 1, 32, 2, 1}};
static const fi__attention_tile fi__float_tiles[] = {
    {"attention.mma.128x32",   false, true,  4, 2, 32, 2, 1},
    {"attention.mma.64x32",    false, true,  4, 1, 32, 2, 1},
    {"attention.mma.64x32",    false, false, 4, 1, 32, 2, 1},
    {"attention.mma.64x16",    false, false, 4, 1, 16, 2, 1},
    {"attention.mma.32x16",    false, false, 2, 1, 16, 2, 1}};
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
    fi__attention_problem p = fi__attention_problem_of(l, group->anchor);
    bool uses_wgmma = tiles->uses_wgmma;
    double each_cycle =
        uses_wgmma ? card->flops_per_cycle[FI__HALF_UNIT] : card->mma_flops_per_cycle;
    double rate = share_of_peak * each_cycle * card->cycles * card->multiprocessors;
    double flops = 2 * fi__multiply_adds(group->anchor, fi__guess) * fi__share_of_keys(&p);
    double microseconds =
        3 * fi__launch_microseconds(card) + (fi__is_half(p.type) ? 1 : 2) * flops / rate;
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
    if (fi__is_half(fi__matrix_type(l, group->anchor)))
        fi__propose_attention(l, group, choices, fi__half_tiles, FI__COUNT(fi__half_tiles));
    else fi__propose_attention(l, group, choices, fi__float_tiles, FI__COUNT(fi__float_tiles));
}
