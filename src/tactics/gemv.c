/* Products of a few rows by a weight: the host's side of src/kernels/gemv.cuh. */
#include "tactics/packed.h"

#include <math.h>

enum {
    FI__GEMV_LANES = 4,
    FI__QUAD_BYTES = 4 * FI__VECTOR_BYTES, /* of a row, in one step of a warp */
    FI__MOST_GEMV_LOADS = 16,              /* that a thread has in flight */
    FI__MOST_PACKED_LOADS = 8,             /* the same; decoding needs more warps, and more code */
    FI__MOST_SCALAR_SUMS = 16,             /* of a thread, without tensor cores */
    FI__LOADED_BYTES_PER_CYCLE = 40,       /* by a multiprocessor */
    FI__MOST_GEMV_REGISTERS = 128,
    FI__REGISTER_FILE = 1 << 16
};

typedef struct fi__gemv_variant {
    const char *names[2]; /* without the prologue, and with it */
    int outputs, warps;
    int band_rows; /* the most that a block takes */
} fi__gemv_variant;

/* A variant at one problem. It is all plain numbers, so a bucket has one grid. */
typedef struct fi__gemv {
    const fi__gemv_variant *variant;
    fi_type type;
    bool uses_mma, has_prologue, has_gate;
    fi__decoder decoder; /* its `packed` is NULL for a plain weight */
    int parts;           /* vectors of the left operand that one of the weight meets */
    int rows, bands;     /* the kernel takes up to `bands` of `rows` each */
    int threads, steps;
    int occupancy; /* the blocks whose registers must fit on a multiprocessor */
    int64_t row_bytes, left_bytes, rounds, tiles, blocks;
    int64_t room; /* the blocks that the card holds at once */
    int64_t left_start, left_stride, shared_bytes;
} fi__gemv;

static bool fi__gemv_uses_mma(const fi__lowering *l, fi__value anchor, fi_type type) {
    if (type == FI_F16 || fi__has_byte_operands(anchor)) return true;
    /* One row of float32 is no slower in full precision. */
    bool allows_tf32 =
        !fi__is_unit(anchor, 1) && fi__precision_of(l->schedule, anchor) != FI_PRECISION_EXACT;
    return l->card->features & FI__HAS_MMA && (type == FI_BF16 || allows_tf32);
}

/* Into as few equal shares as it takes for none to be over `most`. Returns a share. */
static int64_t fi__even_share(int64_t total, int64_t most) {
    return fi__ceil_div(total, fi__ceil_div(total, most));
}

static int64_t fi__round_bytes(const fi__gemv *g) {
    return g->variant->outputs * fi__ceil_div(g->row_bytes, g->rounds);
}

/* See Sums in gemv_packed.cuh. */
static bool fi__spreads_parts(const fi__gemv *g) {
    return g->uses_mma && fi__is_half(g->type) && g->parts > 1 && g->rows * g->parts <= 8;
}

/* Those that a step's scales and zero points fill, and that decoding them keeps. */
static int fi__scaling_registers(const fi__decoder *d, int octets) {
    const int for_a_zero_point = 2, for_a_codebook = 6;
    int blocks = (int)fi__ceil_div(8 * FI__VECTOR_BYTES / d->bits, d->block);
    int scales = (int)fi__ceil_div(octets * (int64_t)fi_type_size(d->scale_type), 4);
    return blocks * (scales + d->has_zero_points * for_a_zero_point * octets) +
           d->has_codebook * for_a_codebook * octets;
}

/* A guess, for a thread that has so many steps in flight. */
static int fi__gemv_registers(const fi__group *group, const fi__gemv *g, int steps) {
    const int for_addresses = 32, most_left_vectors = 8;
    int octets = g->variant->outputs / 8, weights = 4 * steps * octets, multiplying;
    if (g->decoder.packed) {
        const int for_decoding = 8;
        int tiles = fi__spreads_parts(g) ? g->parts : 2 * ((g->rows + 7) / 8);
        weights += steps * fi__scaling_registers(&g->decoder, octets);
        multiplying = for_decoding + (g->uses_mma ? 2 * tiles * FI__MAX(octets, 2)
                                                  : (g->rows + 6) * octets + 8 * g->rows);
    } else if (g->uses_mma) {
        int tiles = (g->rows + 7) / 8, left = tiles * (g->has_prologue ? 2 : steps);
        /* A lone octet is paired with zeros. */
        multiplying = 2 * tiles * FI__MAX(octets, 2) + 4 * FI__MIN(left, most_left_vectors) +
                      (octets == 1 ? weights : 0);
    } else {
        /* A weight of 16 bits is held widened too. */
        multiplying =
            g->rows * octets + g->rows / 4 + 4 * steps + (fi__is_half(g->type) ? 2 * weights : 0);
    }
    int before =
        g->has_prologue ? fi__prologue_registers(group, g->threads / g->rows, FI__GEMV_LANES) : 0;
    return for_addresses + weights + FI__MAX(multiplying, before);
}

/* The compiler decodes far ahead, and these ways to decode leave it more than 128 registers hold.
 */
static bool fi__decodes_widely(const fi__gemv *g) {
    const fi__decoder *d = &g->decoder;
    return d->packed &&
           (d->has_codebook || d->zero_type != FI_U8 || d->bits == 2 ||
            d->block * d->bits < 8 * FI__VECTOR_BYTES || (!g->uses_mma && g->rows > 1));
}

static void fi__divide_depth(const fi__group *group, fi__gemv *g) {
    const int most_threads = 1024; /* on a multiprocessor of any card */
    int64_t steps = fi__ceil_div(g->row_bytes, (int64_t)g->variant->warps * FI__QUAD_BYTES);
    int most =
        (g->decoder.packed ? FI__MOST_PACKED_LOADS : FI__MOST_GEMV_LOADS) * 8 / g->variant->outputs;
    while (most > 1 && fi__gemv_registers(group, g, most) > FI__MOST_GEMV_REGISTERS) most--;
    g->steps = (int)fi__even_share(steps, most);
    g->rounds = fi__ceil_div(steps, g->steps);
    int registers = FI__MIN((int)fi__round_up(fi__gemv_registers(group, g, g->steps), 8),
                            (int)FI__MOST_GEMV_REGISTERS);
    if (fi__decodes_widely(g)) registers = 2 * FI__MOST_GEMV_REGISTERS;
    g->occupancy = FI__MIN(FI__REGISTER_FILE / registers, most_threads) / g->threads;
}

/* Blocks that start early crowd onto the first multiprocessors to come free, and memory is
   saturated only if nearly all of them load. So the grid fills the card where it can. */
static void fi__divide_outputs(const fi__card *card, int64_t outputs, fi__gemv *g) {
    int fitting = g->occupancy;
    while (fitting > 1 && fi__shared_bytes_each(card, fitting) < g->shared_bytes) fitting--;
    g->room = fitting * (int64_t)card->multiprocessors / g->bands;
    g->tiles = fi__ceil_div(outputs, g->variant->outputs);
    g->blocks = fi__even_share(g->tiles, FI__MAX(g->room, 1)); /* with none, it is not proposed */
}

static void fi__lay_out_gemv(fi__gemv *g) {
    const int bank_bytes = 128;
    int64_t partials =
        2 * (int64_t)sizeof(float) * g->variant->warps * g->rows * g->variant->outputs;
    /* Teams exchange their totals where the partial sums will be. */
    g->left_start = FI__MAX(partials, g->threads * (int64_t)sizeof(double));
    /* Two neighbouring rows are read at once, and so lie in different banks. */
    g->left_stride = fi__round_up(g->left_bytes, bank_bytes) +
                     (g->parts > 1 ? (int)FI__VECTOR_BYTES : (int)FI__QUAD_BYTES);
    g->shared_bytes = g->has_prologue ? g->left_start + g->rows * g->left_stride : partials;
}

static fi__gemv fi__gemv_of(const fi__lowering *l, const fi__group *group,
                            const fi__gemv_variant *v, bool has_prologue) {
    fi__value anchor = group->anchor;
    fi__gemv g = FI__ZERO;
    g.variant = v;
    g.has_prologue = has_prologue;
    g.has_gate = group->gate && fi__pin(fi__dim(anchor, 2)) % v->outputs == 0;
    g.type = fi__matrix_type(l, anchor);
    g.uses_mma = fi__gemv_uses_mma(l, anchor, g.type);
    g.rows = (int)fi__bucket_of(fi__most(fi__dim(anchor, 1))).most;
    /* A loop keeps its batch, but elsewhere rows vary, and one kernel should serve them all. */
    if (g.uses_mma && !fi__runs_in_steps(l->schedule) && !fi__is_fixed(fi__dim(anchor, 1)))
        g.rows = FI__FEW_ROWS;
    g.bands = (int)fi__ceil_div(g.rows, v->band_rows);
    g.rows /= g.bands;
    g.threads = 32 * v->warps;
    g.row_bytes = g.left_bytes = fi__pin(fi__in_bytes(fi__dim(anchor->inputs[0], 2), g.type));
    g.parts = 1;
    if (fi__as_decoder(l, anchor, &g.decoder)) {
        g.row_bytes = g.decoder.row_bytes;
        g.parts = 8 * (int)fi_type_size(g.type) / g.decoder.bits;
    }
    fi__lay_out_gemv(&g);
    fi__divide_depth(group, &g);
    fi__divide_outputs(l->card, fi__pin(fi__dim(anchor, 2)), &g);
    return g;
}

static double fi__gemv_weight_bytes(const fi__gemv *g) {
    if (g->decoder.packed) return fi__packed_bytes(&g->decoder);
    return (double)g->tiles * g->variant->outputs * (double)g->row_bytes;
}

/* Of a block, after its first. */
static int64_t fi__later_rounds(const fi__gemv *g) {
    return fi__ceil_div(g->tiles, g->blocks) * g->rounds - 1;
}

/* Blocks that start early fetch so many of those to L2. They must last there while the launches
   before them stream their weights. */
static int64_t fi__prefetched_rounds(const fi__card *card, const fi__gemv *g) {
    const double share_of_cache = card->features & FI__HAS_PDL ? 0.18 : 0;
    int64_t fitting =
        (int64_t)(share_of_cache * card->cache_bytes) / (g->blocks * fi__round_bytes(g));
    return FI__MIN(FI__MAX(fitting, g->decoder.packed != NULL), fi__later_rounds(g));
}

/* ---- Building ---- */

static void fi__pass_gemv_weight(fi__lowering *l, fi__kernel_desc *d, fi__value anchor,
                                 const fi__gemv *g) {
    fi__set_macro(d, "IS_PACKED", g->decoder.packed != NULL);
    fi__set_macro(d, "SPREADS_PARTS", fi__spreads_parts(g));
    fi__set(d, "PARTS", g->parts);
    if (g->decoder.packed) {
        fi__set(d, "FILLS_TILES", g->decoder.outputs % g->variant->outputs == 0);
        fi__pass_packed_weight(l, d, &g->decoder);
        return;
    }
    fi__memref weight = fi__plain_weight(l, anchor->inputs[1], fi__right_type(l, anchor));
    fi__pass_pointer(d, "weight", &weight);
    fi__pass_long(d, "weight_stride", fi__filter_pitch(&weight));
    d->program->origin = fi__join_origins(
        l->job, d->program->origin, fi__join_origins(l->job, weight.views, weight.buffer->origin));
}

static void fi__pass_left(fi__lowering *l, fi__kernel_desc *d, const fi__group *group,
                          const fi__gemv *g) {
    fi__set_macro(d, "HAS_PROLOGUE", g->has_prologue);
    if (g->has_prologue) {
        fi__set(d, "LEFT_START", g->left_start);
        fi__set(d, "LEFT_STRIDE", g->left_stride);
        fi__add_prologue(d, group, g->threads / g->rows, g->type,
                         g->left_stride / (int64_t)fi_type_size(g->type));
    } else {
        fi__memref left =
            fi__dense_operand(l, group->anchor->inputs[0], g->type, &d->program->origin);
        fi__pass_pointer(d, "left", &left);
    }
}

static void fi__build_gemv(fi__lowering *l, const fi__group *group,
                           const fi__candidate *candidate) {
    fi__value anchor = group->anchor;
    const fi__gemv_variant *v = (const fi__gemv_variant *)candidate->variant;
    const fi__gemv g = fi__gemv_of(l, group, v, candidate->runs_prologue);
    fi__kernel_desc d =
        fi__begin_product(l, group, "gemv", FI__GEMV_LANES, g.has_gate ? group->gate : NULL);
    d.reads_table = true;
    fi__pass_gemv_weight(l, &d, anchor, &g);
    fi__set(&d, "DEPTH", fi__pin(fi__dim(anchor->inputs[0], 2)));
    fi__set(&d, "ROWS", g.rows);
    fi__set(&d, "BANDS", g.bands);
    fi__set(&d, "OUTPUTS", v->outputs);
    fi__set(&d, "SECTIONS", 1 + g.has_gate);
    fi__set(&d, "WARPS", v->warps);
    fi__set(&d, "STEPS", g.steps);
    fi__set(&d, "OCCUPANCY", g.occupancy);
    fi__set_macro(&d, "USES_MMA", g.uses_mma);
    fi__pass_fixed(&d, "tiles", g.tiles);
    int64_t prefetched = fi__prefetched_rounds(l->card, &g);
    fi__pass_fixed(&d, "prefetched_rounds", prefetched);
    fi__pass_fixed(&d, "prefetches_ahead", prefetched < fi__later_rounds(&g));
    fi__pass_left(l, &d, group, &g);

    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, fi__fixed(g.blocks * g.bands));
    launch->threads[0] = fi__fixed(g.threads / g.rows);
    launch->threads[1] = fi__fixed(g.rows);
    launch->shared_bytes = fi__fixed(g.shared_bytes);
}

/* ---- Proposing ---- */

/* In a step, it is ready while the launch before still runs, and the next if there is room. */
static bool fi__starts_early(const fi__lowering *l) {
    return fi__runs_in_steps(l->schedule) && l->card->features & FI__HAS_PDL;
}

/* What one block's prologue keeps its multiprocessor busy for. */
static double fi__prologue_cycles(const fi__group *group, const fi__gemv *g) {
    const double for_each_element = 0.13;
    double elements = (double)(g->rows * fi__pin(fi__dim(group->anchor->inputs[0], 2)));
    return g->has_prologue ? for_each_element * elements : 0;
}

/* What a block loads of the left operand, for each tile. */
static double fi__gemv_left_bytes(const fi__group *group, const fi__gemv *g) {
    int64_t rows = FI__MIN(fi__guess(fi__dim(group->anchor, 1)), g->rows);
    return g->has_prologue ? 0 : (double)(rows * g->left_bytes);
}

/* Blocks that start early land on the few multiprocessors that have room, and there wait for one
   another's first round of the left operand. A few rows of it come with no more than the latency.
 */
static double fi__crowding_cycles(const fi__card *card, const fi__group *group, const fi__gemv *g) {
    const double share_with_room = 1.0 / 3, free_bytes = 8 << 10;
    double each = (double)(g->blocks * g->bands) / card->multiprocessors;
    double others = fmin(ceil(each / share_with_room), g->occupancy) - ceil(each);
    double bytes = fi__gemv_left_bytes(group, g) / (double)g->rounds;
    return bytes < free_bytes ? 0 : others * bytes / FI__LOADED_BYTES_PER_CYCLE;
}

/* Those of a multiprocessor, to take in a tile's operands and to multiply them. */
static double fi__gemv_tile_cycles(const fi__group *group, const fi__gemv *g) {
    const double scalar_terms_per_cycle = 32;
    double outputs = g->variant->outputs, left_bytes = (double)g->left_bytes;
    double weights = g->bands > 1 ? 0 : outputs * (double)g->row_bytes;
    double terms = g->uses_mma ? 0 : outputs * g->rows * left_bytes / (double)fi_type_size(g->type);
    return fmax((weights + fi__gemv_left_bytes(group, g)) / FI__LOADED_BYTES_PER_CYCLE,
                terms / scalar_terms_per_cycle);
}

/* The same, to decode a tile among so many blocks. Few warps leave the schedulers idle. */
static double fi__gemv_decoding_cycles(const fi__gemv *g, double blocks) {
    const double lanes_per_cycle = 110, for_each_round = 100;
    if (!g->decoder.packed) return 0;
    double warps = blocks * g->variant->warps, rounds = (double)g->rounds;
    double codes = (double)(g->variant->outputs * g->decoder.depth);
    return (codes * fi__decoding_instructions(&g->decoder) + rounds * g->threads * for_each_round) /
           (lanes_per_cycle * warps / (warps + 3));
}

/* Each block's first round, and then the slowest of device memory, a block's chain of rounds, and
   the busiest multiprocessor. */
static double fi__gemv_microseconds(const fi__lowering *l, const fi__group *group,
                                    const fi__gemv *g) {
    const fi__card *card = l->card;
    const double rate = 0.93 * card->memory_rate, epilogue_cycles = 150, saved_by_one_round = 200;
    bool is_prefetched = fi__prefetched_rounds(card, g) == fi__later_rounds(g);
    double round_cycles = is_prefetched || g->decoder.packed ? 500 : 1000;
    if (!g->uses_mma && !g->has_prologue) round_cycles += 200 * (g->rows - 1); /* a load for each */
    double tiles = (double)fi__ceil_div(g->tiles, g->blocks),
           neighbours = (double)fi__ceil_div(g->blocks * g->bands, card->multiprocessors);
    double first = (double)(g->blocks * fi__round_bytes(g)),
           rest = fi__gemv_weight_bytes(g) - first;
    double chain = (tiles * (double)g->rounds - 1) * round_cycles + tiles * epilogue_cycles;
    double decoding = neighbours * tiles * fi__gemv_decoding_cycles(g, neighbours);
    double busy = fmax(neighbours * tiles * fi__gemv_tile_cycles(group, g), decoding);
    double tie_breaker = 0.01 * (chain + busy), unhidden = 0.3 * decoding;
    bool is_early = fi__starts_early(l);
    if (is_early)
        unhidden += fi__crowding_cycles(card, group, g) - !fi__later_rounds(g) * saved_by_one_round;
    double taken = (double)g->blocks / (double)g->room;
    double busy_share = is_early ? fmin((is_prefetched ? 2 : 1.1) * taken, 1) : 1;
    return (is_early ? 0.4 + 0.3 * taken : 1) * fi__launch_microseconds(card) + first / rate +
           fmax(rest / (busy_share * rate), fmax(chain, busy) / card->cycles) +
           (neighbours * fi__prologue_cycles(group, g) + unhidden + tie_breaker) / card->cycles;
}

static bool fi__suits_gemv(const fi__lowering *l, fi__value anchor) {
    const int64_t longest = 1 << 26; /* the kernel counts outputs and a row's bytes in 32 bits */
    fi_type type = fi__matrix_type(l, anchor);
    fi__size depth = fi__dim(anchor->inputs[0], 2);
    fi__decoder decoder;
    if (fi__packed_weight(anchor) && !fi__as_decoder(l, anchor, &decoder)) return false;
    bool has_type = fi__is_half(type) || type == FI_F32 ||
                    (fi__has_byte_operands(anchor) &&
                     (fi__is_byte_integer(type) || l->card->features & FI__HAS_FP8));
    return fi__has_few_rows(anchor) && has_type && fi__is_vector_aligned(depth, type) &&
           fi__most(depth) < longest && fi__most(fi__dim(anchor, 2)) < longest;
}

static bool fi__gemv_fits(const fi__card *card, const fi__group *group, const fi__gemv *g) {
    return g->occupancy && g->shared_bytes <= card->shared_bytes &&
           (g->uses_mma || g->rows * g->variant->outputs / 8 <=
                               FI__MOST_SCALAR_SUMS / (g->decoder.packed ? 2 : 1)) &&
           (!g->has_prologue || fi__suits_prologue(group, g->threads / g->rows, FI__GEMV_LANES));
}

/* Each band loads the weight again, which is free only if all of it arrives before the wait. */
static bool fi__suits_bands(const fi__lowering *l, const fi__gemv *g) {
    return g->variant->band_rows == FI__FEW_ROWS ||
           (g->bands > 1 && fi__starts_early(l) && !fi__later_rounds(g));
}

void fi__propose_gemv(fi__lowering *l, const fi__group *group, fi__choices *choices) {
#define FI__GEMV_VARIANT(bands, outputs, warps, rows)                                              \
    {                                                                                              \
        {"gemv." bands #outputs "x" #warps, "gemv.fused." bands #outputs "x" #warps}, outputs,     \
            warps, rows                                                                            \
    }
    static const fi__gemv_variant variants[] = {
        FI__GEMV_VARIANT("", 8, 8, 16),    FI__GEMV_VARIANT("", 16, 4, 16),
        FI__GEMV_VARIANT("", 16, 8, 16),   FI__GEMV_VARIANT("", 16, 16, 16),
        FI__GEMV_VARIANT("", 32, 8, 16),   FI__GEMV_VARIANT("by8.", 16, 8, 8),
        FI__GEMV_VARIANT("by8.", 32, 8, 8)};
    if (!fi__suits_gemv(l, group->anchor)) return;
    for (int i = 0; i < 2 * FI__COUNT(variants); i += group->prologue ? 1 : 2) {
        const fi__gemv g = fi__gemv_of(l, group, &variants[i / 2], i % 2);
        if (!fi__gemv_fits(l->card, group, &g) || !fi__suits_bands(l, &g)) continue;
        fi__candidate *candidate =
            fi__propose(l, choices, g.variant->names[g.has_prologue],
                        fi__gemv_microseconds(l, group, &g), fi__build_gemv, g.variant);
        candidate->runs_prologue = g.has_prologue;
        candidate->runs_gate = g.has_gate;
        candidate->decodes_weight = true;
    }
}
