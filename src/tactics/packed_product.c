/* Products of many rows by a packed weight: the host's side of src/kernels/packed_product.cuh. */
#include "tactics/packed.h"

#include <math.h>

enum {
    FI__PANEL_ROW_BYTES = 128,
    FI__SWIZZLE_BYTES = 1024, /* wgmma's stages start on a multiple of this */
    FI__BARRIER_BYTES = 64,   /* after them, for TMA */
    FI__FEWEST_PACKED_STAGES = 3,
    FI__MOST_PACKED_STAGES = 6
};

typedef struct fi__packed_variant {
    const char *name;
    bool uses_wgmma;
    int rows, warps, lanes, splits, occupancy;
} fi__packed_variant;

/* A variant at one weight. */
typedef struct fi__packed_tile {
    const fi__packed_variant *variant;
    fi__decoder decoder;
    int outputs, threads, occupancy;
    int64_t stage_codes, stage_count, stage_bytes, stages, shared_bytes;
} fi__packed_tile;

/* False if too few stages fit, or a stage has less than a vector of a row's codes. */
static bool fi__fit_packed_tile(const fi__card *card, const fi__packed_variant *v,
                                fi__packed_tile *t) {
    const fi__decoder *d = &t->decoder;
    t->variant = v;
    t->outputs = 8 * v->lanes * v->warps;
    t->threads = 32 * v->warps * v->splits;
    t->stage_codes = v->splits * FI__PANEL_ROW_BYTES / (int)fi_type_size(d->type);
    t->stage_count = fi__ceil_div(d->depth, t->stage_codes);
    int64_t code_bytes = t->stage_codes * d->bits / 8;
    int64_t spare = v->uses_wgmma ? FI__SWIZZLE_BYTES + FI__BARRIER_BYTES : 0;
    t->stage_bytes =
        fi__round_up(v->splits * v->rows * FI__PANEL_ROW_BYTES +
                         t->outputs * (code_bytes + fi__scaling_bytes(d, t->stage_codes)),
                     v->uses_wgmma ? FI__SWIZZLE_BYTES : FI__PANEL_ROW_BYTES);
    for (t->occupancy = v->occupancy;; t->occupancy--) {
        int64_t fitting = (fi__shared_bytes_each(card, t->occupancy) - spare) / t->stage_bytes;
        int64_t useful = FI__MAX(t->stage_count + 1, (int)FI__FEWEST_PACKED_STAGES);
        t->stages = FI__MIN(FI__MIN(fitting, useful), (int)FI__MOST_PACKED_STAGES);
        if (t->occupancy == 1 || t->stages >= FI__FEWEST_PACKED_STAGES) break;
    }
    t->shared_bytes = spare + t->stages * t->stage_bytes;
    return t->stages >= FI__FEWEST_PACKED_STAGES && code_bytes >= FI__VECTOR_BYTES;
}

/* Of a convolution, its pixels. */
static fi__size fi__packed_rows(fi__value anchor) {
    if (anchor->primitive == FI__MATMUL) return fi__dim(anchor, 1);
    return fi__size_mul(fi__dim(anchor, 0), fi__span(&anchor->shape, 2, fi__rank(anchor)));
}

static fi__size fi__row_tiles(fi__value anchor, const fi__packed_tile *t) {
    return fi__size_ceil_over(fi__packed_rows(anchor), t->variant->rows);
}

static int64_t fi__packed_slices(const fi__packed_tile *t) {
    return fi__ceil_div(t->decoder.outputs, t->outputs);
}

/* Small tiles have, and a short product would otherwise end by waiting for its epilogue's loads. */
static bool fi__has_spare_registers(const fi__packed_tile *t) {
    const int most_sums = 32;
    return t->variant->uses_wgmma && t->variant->rows * t->variant->lanes / 4 <= most_sums;
}

/* The epilogue has the registers that the fragments had. */
static int fi__packed_fetch_ahead(const fi__program *p, const fi__packed_variant *v) {
    const int spare = 32, most = 8;
    int fitting = spare / FI__MAX(fi__fetched_registers(p, 1), 1);
    return FI__MAX(FI__MIN(FI__MIN(fitting, most), v->rows / 4), 1);
}

/* Of a row. */
static int64_t fi__left_bytes(const fi__decoder *d) {
    return fi__round_up(d->depth * (int64_t)fi_type_size(d->type), FI__VECTOR_BYTES);
}

static fi__kernel_desc fi__begin_packed_matmul(fi__lowering *l, const fi__group *group,
                                               const fi__packed_tile *t) {
    const fi__decoder *decoder = &t->decoder;
    fi__kernel_desc d = fi__begin_product(l, group, "packed_product", t->variant->lanes, NULL);
    int64_t size = (int64_t)fi_type_size(decoder->type);
    int64_t left_bytes = fi__left_bytes(decoder);
    fi__value padded = fi__pad_to(l->g, group->anchor->inputs[0], 2, fi__fixed(left_bytes / size));
    fi__memref left = fi__dense_operand(l, padded, decoder->type, &d.program->origin);
    (t->variant->uses_wgmma ? fi__pass_tensor_map : fi__pass_pointer)(&d, "left", &left);
    fi__pass_fixed(&d, "left_bytes", left_bytes);
    return d;
}

/* The depth and the rows, and two axes of one place that copy_box expects. */
static fi__tensor_map fi__map_left(fi__value anchor, const fi__packed_tile *t) {
    int64_t size = (int64_t)fi_type_size(t->decoder.type);
    fi__tensor_map map = FI__ZERO;
    map.type = t->decoder.type;
    map.rank = 4;
    for (int i = 0; i < map.rank; i++) {
        map.sizes[i] = fi__fixed(1);
        map.box[i] = map.steps[i] = 1;
        if (i) map.strides[i - 1] = fi__fixed(fi__left_bytes(&t->decoder));
    }
    map.sizes[0] = fi__fixed(t->decoder.depth), map.sizes[1] = fi__packed_rows(anchor);
    map.box[0] = (uint32_t)(FI__PANEL_ROW_BYTES / size), map.box[1] = (uint32_t)t->variant->rows;
    return map;
}

static void fi__build_packed(fi__lowering *l, const fi__group *group,
                             const fi__candidate *candidate) {
    const fi__packed_variant *v = (const fi__packed_variant *)candidate->variant;
    fi__value anchor = group->anchor;
    fi__packed_tile t;
    fi__as_decoder(l, anchor, &t.decoder);
    fi__scale_last(&t.decoder);
    fi__fit_packed_tile(l->card, v, &t);
    bool is_conv = anchor->primitive == FI__CONV, uses_tma = v->uses_wgmma && !is_conv;
    fi__kernel_desc d =
        is_conv ? fi__begin_packed_windows(l, group, &t.decoder, "packed_product", v->lanes)
                : fi__begin_packed_matmul(l, group, &t);
    fi__set_macro(&d, "USES_TMA", uses_tma);
    fi__set_macro(&d, "HAS_WINDOWS", is_conv);
    fi__pass_packed_weight(l, &d, &t.decoder);
    fi__set_macro(&d, "WGMMA_ROWS", v->uses_wgmma ? v->rows : 0);
    fi__set(&d, "ROWS", v->rows);
    fi__set(&d, "WARPS", v->warps);
    fi__set(&d, "SPLITS", v->splits);
    fi__set(&d, "STAGES", t.stages);
    fi__set(&d, "STAGE_BYTES", t.stage_bytes);
    fi__set(&d, "FETCH_AHEAD", fi__packed_fetch_ahead(d.program, v));
    fi__set(&d, "FETCHES_EARLY", fi__has_spare_registers(&t));
    fi__set(&d, "OCCUPANCY", t.occupancy);

    fi__pass_fixed(&d, "stage_count", t.stage_count);
    fi__size row_tiles = fi__row_tiles(anchor, &t);
    fi__pass_tile_order(&d, fi__fixed(t.decoder.outputs * t.decoder.row_bytes),
                        fi__in_bytes(fi__count(anchor->inputs[0]), t.decoder.type), row_tiles,
                        fi__packed_slices(&t), fi__fixed(0));

    fi__launch *launch =
        fi__add_kernel(l, &d, candidate->name, fi__size_times(row_tiles, fi__packed_slices(&t)));
    launch->threads[0] = fi__fixed(t.threads);
    if (uses_tma) FI__PUSH(l->job, launch->maps, fi__map_left(anchor, &t));
    fi__spread_blocks(l, launch, fi__fixed(t.shared_bytes));
}

/* Those of a multiprocessor for one block's stage: on the tensor cores, to issue, or to load. */
static double fi__packed_stage_cycles(const fi__card *card, const fi__packed_tile *t) {
    const fi__packed_variant *v = t->variant;
    const double schedulers = 4, for_each_warp = 90, bytes_per_cycle = 50, share_of_peak = 0.9;
    double codes = (double)(t->outputs * t->stage_codes);
    double flops = codes * v->rows * (double)fi_type_size(t->decoder.type);
    double rate = v->uses_wgmma ? card->flops_per_cycle[FI__HALF_UNIT] : card->mma_flops_per_cycle;
    double products = v->uses_wgmma ? 0 : flops / 4096 * (1 + 1.0 / v->lanes);
    double instructions = codes / 32 * fi__decoding_instructions(&t->decoder) + products +
                          for_each_warp * t->threads / 32;
    double multiplying = flops / rate, issuing = instructions / schedulers;
    /* Warpgroups decode at the same time, which only the longest products hide in part. */
    double busy = v->uses_wgmma ? multiplying + issuing * v->splits * 128 / FI__MAX(v->rows, 128)
                                : fmax(multiplying, issuing) / share_of_peak;
    return fmax(busy, (double)t->stage_bytes / bytes_per_cycle);
}

static double fi__packed_microseconds(const fi__card *card, fi__value anchor,
                                      const fi__packed_tile *t) {
    double rows = (double)fi__guess(fi__packed_rows(anchor)), stages = (double)t->stage_count;
    double tiles = ceil(rows / t->variant->rows) * (double)fi__packed_slices(t);
    double each = ceil(tiles / card->multiprocessors), busy = fi__packed_stage_cycles(card, t);
    /* A lone warp on a scheduler cannot hide its own waits. */
    double waiting = t->variant->uses_wgmma ? 0 : t->threads > 128 ? 200 : 350;
    double storing = t->variant->rows * t->outputs / 8.0;
    double cycles = fmax(each * (stages * busy + storing),
                         ceil(each / t->occupancy) * (stages * (busy + waiting) + storing + 1500));
    double elements =
        (double)(fi__guess(fi__count(anchor->inputs[0])) + fi__guess(fi__count(anchor)));
    double bytes = fi__packed_bytes(&t->decoder) + elements * (double)fi_type_size(t->decoder.type);
    return fmax(fi__launch_microseconds(card) + cycles / fi__sustained_cycles(card),
                fi__streaming_microseconds(card, bytes) + 0.01 * cycles / card->cycles);
}

/* Beside so many sums, mma.sync has them only for the shortest way to decode and few windows, and
 * none for Turing's copies. */
static bool fi__leaves_registers(const fi__card *card, fi__value anchor, const fi__decoder *decoder,
                                 const fi__packed_variant *v) {
    if (v->uses_wgmma || v->rows * v->lanes <= 256) return true;
    return fi__decodes_in_pairs(decoder) && card->features & FI__HAS_MMA &&
           (anchor->primitive != FI__CONV || v->warps > 4);
}

/* On many rows, small tiles of mma.sync have taken over half as long again as they are guessed to.
   Convolutions have not been timed in this kernel, so only the tuner's clock should choose it. */
static double fi__toll_on_hopper(const fi__lowering *l, fi__value anchor, bool uses_wgmma) {
    bool is_doubted =
        anchor->primitive == FI__CONV || (!uses_wgmma && fi__guess(fi__packed_rows(anchor)) > 64);
    return is_doubted && l->card->features & FI__HAS_WGMMA ? 1.6 : 1;
}

static void fi__propose_packed(fi__lowering *l, const fi__group *group, fi__choices *choices,
                               bool uses_wgmma) {
    static const fi__packed_variant variants[] = {
        {"packed.mma.128x256", false, 128, 8, 4, 1, 1},
        {"packed.mma.128x128", false, 128, 4, 4, 1, 2},
        {"packed.mma.64x256", false, 64, 8, 4, 1, 1},
        {"packed.mma.64x128", false, 64, 4, 4, 1, 2},
        {"packed.mma.64x64.split2", false, 64, 4, 2, 2, 1},
        {"packed.mma.32x64.split4", false, 32, 2, 4, 4, 1},
        {"packed.mma.32x32.split4", false, 32, 2, 2, 4, 2},
        {"packed.mma.16x32.split4", false, 16, 2, 2, 4, 2},
        {"packed.wgmma.128x256", true, 128, 8, 4, 1, 1},
        {"packed.wgmma.256x128", true, 256, 8, 2, 1, 1},
        {"packed.wgmma.128x128", true, 128, 8, 2, 1, 1},
        {"packed.wgmma.128x128.split2", true, 128, 4, 4, 2, 1},
        {"packed.wgmma.128x64.split2", true, 128, 4, 2, 2, 1},
        {"packed.wgmma.64x128", true, 64, 8, 2, 1, 2},
        {"packed.wgmma.64x64.split2", true, 64, 4, 2, 2, 2}};
    fi__value anchor = group->anchor;
    fi__packed_tile t;
    if (!fi__as_decoder(l, anchor, &t.decoder) || fi__most(fi__packed_rows(anchor)) >= 1 << 30 ||
        (anchor->primitive == FI__CONV && !fi__has_packed_windows(l, anchor)))
        return;
    fi__scale_last(&t.decoder);
    /* wgmma would truncate a left operand of float32 that TMA has not rounded. */
    bool allows_tf32 = !(uses_wgmma && anchor->primitive == FI__CONV) &&
                       fi__precision_of(l->schedule, anchor) != FI_PRECISION_EXACT;
    if ((!fi__is_half(t.decoder.type) && !allows_tf32) || !fi__has_mma_for(l->card, t.decoder.type))
        return;
    for (const fi__packed_variant *v = variants; v < variants + FI__COUNT(variants); v++) {
        if (!fi__leaves_registers(l->card, anchor, &t.decoder, v)) continue;
        if (v->uses_wgmma != uses_wgmma || !fi__fit_packed_tile(l->card, v, &t)) continue;
        fi__propose(l, choices, v->name,
                    fi__toll_on_hopper(l, anchor, uses_wgmma) *
                        fi__packed_microseconds(l->card, anchor, &t),
                    fi__build_packed, v)
            ->decodes_weight = true;
    }
}

void fi__propose_packed_mma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    fi__propose_packed(l, group, choices, false);
}

void fi__propose_packed_wgmma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    fi__propose_packed(l, group, choices, true);
}
