/* Implicit GEMM on mma.sync, or on plain arithmetic: the host's side of src/kernels/conv_mma.cuh.
 */
#include "tactics/tile.h"

#include <math.h>

/* As in conv_products.cuh. */
typedef enum fi__arithmetic {
    FI__ONE_MMA,
    FI__SHORT_SUMS,
    FI__SPLIT_TF32,
    FI__PLAIN_ARITHMETIC
} fi__arithmetic;

enum { FI__SPLIT_NAMES = 4, FI__FEWEST_STAGES_IN_A_SPLIT = 4 };

typedef struct fi__mma_form {
    const char *names[FI__SPLIT_NAMES + 1]; /* for 1, 2, 4 and 8 splits, and for short sums */
    bool has_halo;
    int rows, columns, warps_down, warps_across;
    int depth;             /* vectors in a stage */
    int stages, occupancy; /* the most that are of use */
    int most_splits;
} fi__mma_form;

/* A form, as it fits a card and a convolution. */
typedef struct fi__mma_variant {
    const fi__mma_form *form;
    fi__arithmetic arithmetic;
    int stages, occupancy, splits;
    bool is_line, rounds_operands;  /* to TF32 */
    int64_t stage_taps, pixel_rows; /* in a stage */
    int64_t stage_count, stage_bytes;
    fi__size tiles_along[2], pixel_tiles, tiles;
} fi__mma_variant;

static int fi__mma_threads(const fi__mma_form *f) { return 32 * f->warps_down * f->warps_across; }

/* ---- Fitting ---- */

/* False if the form does not suit the convolution. */
static bool fi__cut_mma_tiles(const fi__planar_conv *conv, fi__mma_variant *v) {
    const fi__mma_form *f = v->form;
    int64_t vectors = fi__ceil_div(conv->channel_bytes, FI__VECTOR_BYTES);
    v->is_line = f->has_halo && fi__surely_is(conv->result[1], 1) && conv->taps[1] == 1;
    v->rounds_operands = conv->type == FI_F32;
    v->stage_taps = f->has_halo ? conv->all_taps : 1;
    v->stage_count = fi__ceil_div(conv->all_taps / v->stage_taps * vectors, f->depth);
    v->pixel_tiles = f->has_halo ? conv->batch : fi__size_ceil_over(conv->pixels, f->rows);
    v->pixel_rows = f->has_halo ? 1 : f->rows;
    const int64_t width = v->is_line ? f->rows : 16, sides[] = {width, f->rows / width};
    for (int i = 0; i < 2; i++) {
        v->tiles_along[i] =
            f->has_halo ? fi__size_ceil_over(conv->result[i], sides[i]) : fi__fixed(1);
        if (!f->has_halo) continue;
        if (conv->stride[i] > 1 || conv->all_taps == 1) return false;
        v->pixel_rows *= sides[i] + (conv->taps[i] - 1) * conv->dilation[i];
        v->pixel_tiles = fi__size_mul(v->pixel_tiles, v->tiles_along[i]);
    }
    int64_t padded_rows = f->has_halo ? fi__round_up(v->pixel_rows, 8) + 8 / f->depth : f->rows;
    v->stage_bytes = (padded_rows + v->stage_taps * f->columns) * f->depth * FI__VECTOR_BYTES;
    v->tiles = fi__size_times(v->pixel_tiles, fi__ceil_div(conv->outputs, f->columns));
    return fi__most(v->tiles) < 1 << 30 && (!f->has_halo || vectors > f->depth / 2);
}

/* Fragments and the loader's state count as sums do. */
static fi__tile fi__mma_tile(const fi__card *card, const fi__mma_variant *v) {
    const fi__mma_form *f = v->form;
    int threads = fi__mma_threads(f), sums = f->rows * f->columns / threads;
    int warp_rows = f->rows / f->warps_down, fragments = warp_rows / 4;
    int pixels = (int)fi__ceil_div(v->pixel_rows * f->depth, threads);
    int copies = pixels + (int)fi__ceil_div(v->stage_taps * f->columns * f->depth, threads);
    /* For Blackwell, ptxas spills the largest tiles in TF32. */
    int rounding = !v->rounds_operands                       ? 0
                   : card->capability >= 100 && !f->has_halo ? 3 * fragments
                                                             : fragments;
    /* By arithmetic. The compiler overlaps the steps of a stage, if it has several. */
    const int extras[] = {rounding, sums + 24, sums + fragments + (f->depth > 2 ? 24 : 8),
                          fragments + 24};
    int registers = sums + fragments + extras[v->arithmetic] +
                    (f->has_halo ? pixels + 8 : 4 * pixels) +
                    (card->features & FI__HAS_MMA ? 0 : 4 * copies) + 16;
    fi__tile tile = {f->rows, f->columns,   warp_rows, f->columns / f->warps_across,
                     threads, v->occupancy, registers};
    return tile;
}

/* Gives it as many blocks on a multiprocessor as leave each enough stages and registers. Without
   cp.async only one stage is ever in flight, and it needs no room until the last is spent. */
static bool fi__fit_mma_stages(const fi__card *card, fi__mma_variant *v) {
    const fi__mma_form *f = v->form;
    bool is_async = card->features & FI__HAS_MMA;
    for (v->occupancy = f->occupancy; v->occupancy; v->occupancy--) {
        int64_t room = fi__shared_bytes_each(card, v->occupancy) / v->stage_bytes;
        int fewest = !is_async ? 1 : v->occupancy > 2 && !f->has_halo ? 3 : 2;
        v->stages = (int)FI__MIN(room, is_async ? f->stages : 2);
        if (v->stages < fewest) continue;
        fi__tile tile = fi__mma_tile(card, v);
        if (fi__spare_registers(&tile) >= 0) return true;
    }
    return false;
}

/* Where the tiles are many, fewer blocks share each, so that the counters suffice. */
static fi__size fi__mma_splits(const fi__mma_variant *v) {
    if (v->splits == 1) return fi__fixed(1);
    fi__size room = fi__size_div(fi__fixed(FI__ARRIVAL_COUNTERS), v->tiles);
    return fi__size_max(fi__size_min(room, fi__fixed(v->splits)), fi__fixed(1));
}

/* ---- The launch ---- */

static void fi__set_mma(fi__kernel_desc *d, const fi__planar_conv *conv, const fi__mma_variant *v) {
    const fi__mma_form *f = v->form;
    fi__set(d, "TILE_M", f->rows);
    fi__set(d, "WARPS_M", f->warps_down);
    fi__set(d, "WARPS_N", f->warps_across);
    fi__set(d, "DEPTH", f->depth);
    fi__set(d, "STAGES", v->stages);
    fi__set(d, "ARITHMETIC", v->arithmetic);
    fi__set(d, "HAS_SHORT_VECTORS", conv->channel_bytes % FI__VECTOR_BYTES != 0);
    fi__set_macro(d, "IS_SPLIT", v->splits > 1);
    fi__set(d, "HALO", f->has_halo);
    fi__set(d, "IS_LINE", v->is_line);
    fi__set(d, "DILATION_X", f->has_halo ? conv->dilation[0] : 0);
    fi__set(d, "DILATION_Y", f->has_halo ? conv->dilation[1] : 0);
}

static void fi__pass_mma_input(fi__kernel_desc *d, const fi__planar_conv *conv,
                               const fi__planar_input *input, const fi__mma_variant *v) {
    int64_t tap_vectors = fi__ceil_div(conv->channel_bytes, FI__VECTOR_BYTES);
    fi__pass_pointer(d, "input", &input->memref);
    fi__pass_long(d, "pixel_bytes", input->stride_bytes[0]);
    fi__pass_long(d, "row_bytes", input->stride_bytes[1]);
    fi__pass_long(d, "image_bytes", input->stride_bytes[2]);
    fi__pass_int(d, "input_width", conv->input[0]);
    fi__pass_int(d, "input_height", conv->input[1]);
    fi__pass_fixed(d, "dilation_x", conv->dilation[0]);
    fi__pass_fixed(d, "dilation_y", conv->dilation[1]);
    fi__pass_fixed(d, "stage_count", v->stage_count);
    fi__pass_fixed(d, "tap_vectors", tap_vectors);
    fi__pass_divisor(d, "by_tap_vectors", fi__fixed(tap_vectors));
    fi__pass_int(d, "tiles_across", v->tiles_along[0]);
    fi__pass_int(d, "tiles_down", v->tiles_along[1]);
    fi__pass_divisor(d, "by_tiles_across", v->tiles_along[0]);
    fi__pass_divisor(d, "by_tiles_down", v->tiles_along[1]);
}

static void fi__pass_mma_splits(fi__lowering *l, fi__kernel_desc *d, fi__value anchor,
                                const fi__mma_variant *v) {
    int64_t blocks = FI__MIN(fi__most(v->tiles) * v->splits, (int64_t)FI__ARRIVAL_COUNTERS);
    int64_t bytes = blocks * v->form->rows * v->form->columns * (int64_t)sizeof(float);
    const fi__memref partials = fi__scratch_memref(l, anchor, fi__fixed(bytes));
    const fi__size splits = fi__mma_splits(v);
    fi__pass_output(d, "partials", &partials);
    fi__pass_output(d, "counters", fi__arrival_counters(l));
    fi__pass_int(d, "splits", splits);
    fi__pass_divisor(d, "by_splits", splits);
}

static void fi__build_mma(fi__lowering *l, const fi__group *group, const fi__candidate *candidate) {
    fi__mma_variant v = *(const fi__mma_variant *)candidate->variant;
    fi__planar_conv conv;
    fi__as_planar_conv(l, group->anchor, &conv);
    fi__cut_mma_tiles(&conv, &v);
    fi__tile tile = fi__mma_tile(l->card, &v);
    fi__planar_input input = fi__planar_input_of(l, &conv);

    fi__kernel_desc d = fi__begin_tile(l, group, &conv, &tile, "conv_mma");
    fi__set_mma(&d, &conv, &v);
    fi__pass_mma_input(&d, &conv, &input, &v);
    fi__memref filter = fi__plain_filter(l, group->anchor, &conv);
    fi__pass_long(&d, "filter_pitch", fi__filter_pitch(&filter));
    fi__pass_fixed(&d, "outputs", conv.outputs);
    fi__pass_tile(l, &d, &conv, &tile, &filter, v.pixel_tiles, fi__fixed(0));
    if (v.splits > 1) fi__pass_mma_splits(l, &d, group->anchor, &v);

    fi__size blocks = fi__size_mul(v.tiles, fi__mma_splits(&v));
    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, blocks);
    launch->threads[0] = fi__fixed(tile.threads);
    fi__spread_blocks(l, launch, fi__fixed(v.stages * v.stage_bytes));
    launch->origin = fi__join_origins(l->job, launch->origin, input.memref.views);
}

/* ---- The cost model ---- */

/* The products of a row, a column and a byte of depth that a multiprocessor does in a cycle. */
static double fi__mma_rate(const fi__card *card, fi_type type, fi__arithmetic arithmetic) {
    const double *rates = card->flops_per_cycle, share_of_peak = 0.75;
    switch (arithmetic) {
    case FI__SHORT_SUMS: return card->mma_flops_per_cycle * (card->slows_wide_sums ? 1.7 : 0.85);
    case FI__SPLIT_TF32: return card->mma_flops_per_cycle / 3.3;
    case FI__PLAIN_ARITHMETIC:
        return share_of_peak * rates[FI__FLOAT_UNIT] * (double)fi_type_size(type) / 2;
    default: break;
    }
    /* Integers are not slowed where float32 sums are. */
    double speed_up = rates[FI__BYTE_UNIT] / rates[FI__HALF_UNIT];
    return card->mma_flops_per_cycle * (fi__is_byte_integer(type) ? speed_up / 2 : 1);
}

/* Cycles for one block's stage: in arithmetic, or else in shared memory. A copy costs two reads,
   and more if it takes only a sector of each line. */
static double fi__mma_stage_cycles(const fi__card *card, const fi__planar_conv *conv,
                                   const fi__mma_variant *v) {
    const fi__mma_form *f = v->form;
    double bytes = f->depth * FI__VECTOR_BYTES, taps = (double)v->stage_taps;
    double multiplying =
        taps * f->rows * f->columns * bytes / fi__mma_rate(card, conv->type, v->arithmetic);
    double blocks = f->rows / 16.0 / f->warps_down, tall = f->has_halo ? (double)conv->taps[1] : 1;
    double reuse = tall * blocks / (blocks + (tall - 1) * fmin((double)conv->dilation[1], blocks));
    double read = taps * (f->rows * f->warps_across / reuse + f->columns * f->warps_down);
    double written = ((double)v->pixel_rows + taps * f->columns) * (f->depth > 2 ? 2 : 3);
    const double read_costs[] = {1, 1, 2, 3}; /* by arithmetic: some split or broadcast operands */
    double moving = (read * read_costs[v->arithmetic] + written) * bytes / 110;
    /* The two never overlap entirely. */
    return fmax(multiplying + moving / 4, moving);
}

static double fi__mma_microseconds(const fi__lowering *l, const fi__planar_conv *conv,
                                   const fi__mma_variant *v) {
    const fi__card *card = l->card;
    double splits = (double)fi__guess(fi__mma_splits(v)), area = v->form->rows * v->form->columns;
    double busy = fi__mma_stage_cycles(card, conv, v);
    /* Through registers, a stage takes at least as long as a load from L2. */
    double latency = card->features & FI__HAS_MMA ? 250 + busy : fmax(250 + busy, 600);
    double blocks = ceil((double)fi__guess(v->tiles) * splits / card->multiprocessors);
    double stages = ceil((double)v->stage_count / splits),
           storing = area / (v->splits > 1 ? 4 : 10);
    double joining = v->splits > 1 ? 3000 + splits * area / 16 : 0;
    double cycles =
        joining + fmax(blocks * (stages * busy + storing),
                       ceil(blocks / v->occupancy) * (stages * latency + storing + 1500));
    if (splits < v->splits) cycles *= 2; /* it would only repeat a variant with fewer */
    double computing = 1.0294 * cycles / fi__sustained_cycles(card);
    return fmax(fi__launch_microseconds(card) + computing,
                fi__streaming_microseconds(card, fi__streamed_bytes(conv)));
}

/* ---- The variants ---- */

#define FI__MMA_NAMES(name)                                                                        \
    { name, name ".split2", name ".split4", name ".split8", name ".sum16" }

/* clang-format off */
static const fi__mma_form fi__mma_forms[] = {
    {FI__MMA_NAMES("mma.128x128"),         false, 128, 128, 2, 2, 4, 4, 2, 1},
    {FI__MMA_NAMES("mma.256x64"),          false, 256,  64, 4, 1, 4, 3, 2, 1},
    {FI__MMA_NAMES("mma.128x64"),          false, 128,  64, 2, 2, 4, 4, 3, 4},
    {FI__MMA_NAMES("mma.128x32"),          false, 128,  32, 4, 1, 4, 4, 4, 1},
    {FI__MMA_NAMES("mma.256x16"),          false, 256,  16, 4, 1, 4, 3, 3, 1},
    {FI__MMA_NAMES("mma.64x64"),           false,  64,  64, 2, 2, 8, 4, 3, 8},
    {FI__MMA_NAMES("mma.64x32"),           false,  64,  32, 4, 1, 8, 4, 4, 4},
    {FI__MMA_NAMES("mma.32x32"),           false,  32,  32, 2, 2, 8, 6, 4, 4},
    {FI__MMA_NAMES("mma.halo.256x128x32"), true,  256, 128, 4, 2, 2, 3, 1, 1},
    {FI__MMA_NAMES("mma.halo.128x128x32"), true,  128, 128, 2, 4, 2, 3, 1, 4},
    {FI__MMA_NAMES("mma.halo.256x64x32"),  true,  256,  64, 4, 2, 2, 3, 1, 1},
    {FI__MMA_NAMES("mma.halo.128x64x32"),  true,  128,  64, 2, 2, 2, 3, 2, 4},
    {FI__MMA_NAMES("mma.halo.512x32x32"),  true,  512,  32, 8, 1, 2, 3, 1, 1},
    {FI__MMA_NAMES("mma.halo.256x32x32"),  true,  256,  32, 4, 1, 2, 3, 2, 1},
    {FI__MMA_NAMES("mma.halo.256x32x64"),  true,  256,  32, 4, 1, 4, 2, 2, 1},
    {FI__MMA_NAMES("mma.halo.128x32x32"),  true,  128,  32, 4, 1, 2, 3, 3, 1},
    {FI__MMA_NAMES("mma.halo.128x32x64"),  true,  128,  32, 4, 1, 4, 3, 2, 1},
    {FI__MMA_NAMES("mma.halo.64x32x64"),   true,   64,  32, 2, 2, 4, 3, 2, 1},
    {FI__MMA_NAMES("mma.halo.256x16x32"),  true,  256,  16, 4, 1, 2, 3, 3, 1}};
static const fi__mma_form fi__fma_forms[] = {
    {FI__MMA_NAMES("fma.128x128"),         false, 128, 128, 2, 4, 4, 3, 1, 1},
    {FI__MMA_NAMES("fma.128x64"),          false, 128,  64, 2, 2, 4, 3, 3, 4},
    {FI__MMA_NAMES("fma.256x32"),          false, 256,  32, 4, 1, 4, 2, 2, 1},
    {FI__MMA_NAMES("fma.128x32"),          false, 128,  32, 4, 1, 4, 3, 3, 1},
    {FI__MMA_NAMES("fma.256x16"),          false, 256,  16, 4, 1, 4, 2, 2, 1},
    {FI__MMA_NAMES("fma.64x64"),           false,  64,  64, 2, 2, 4, 3, 4, 8},
    {FI__MMA_NAMES("fma.64x32"),           false,  64,  32, 2, 2, 4, 3, 4, 8}};
/* clang-format on */

/* wgmma has halos and splits too, whose guesses were fitted to timings. These must not take their
   trials. */
static double fi__toll_beside_wgmma(const fi__lowering *l, const fi__mma_variant *v) {
    bool has_wgmma = l->card->features & FI__HAS_WGMMA && !l->job->options->portable &&
                     v->arithmetic < FI__SPLIT_TF32;
    return has_wgmma && (v->form->has_halo || v->splits > 1) ? 2 : 1;
}

static void fi__propose_forms(fi__lowering *l, fi__choices *choices, const fi__planar_conv *conv,
                              const fi__mma_form *forms, int count, fi__arithmetic arithmetic) {
    const fi__planar_conv typical = fi__conv_at(conv, fi__guess);
    const double copying = fi__copying_microseconds(l, conv);
    for (const fi__mma_form *f = forms; f < forms + count; f++) {
        fi__mma_variant v = FI__ZERO;
        v.form = f;
        v.arithmetic = arithmetic;
        if (!fi__suits_groups(conv, f->columns) ||
            (f->columns >= 2 * conv->outputs && f->columns > 32) || !fi__cut_mma_tiles(conv, &v) ||
            !fi__fit_mma_stages(l->card, &v))
            continue;
        bool has_short_sums = arithmetic == FI__SHORT_SUMS;
        int64_t most = has_short_sums
                           ? 1
                           : FI__MIN(v.stage_count / FI__FEWEST_STAGES_IN_A_SPLIT, f->most_splits);
        for (int i = 0; (v.splits = 1 << i) <= FI__MAX(most, 1); i++) {
            fi__mma_variant guessed = v;
            fi__cut_mma_tiles(&typical, &guessed);
            double microseconds =
                fi__toll_beside_wgmma(l, &v) * fi__mma_microseconds(l, &typical, &guessed);
            fi__propose(l, choices, f->names[has_short_sums ? FI__SPLIT_NAMES : i],
                        microseconds + copying, fi__build_mma,
                        FI__COPY(l->job, &l->job->scratch, fi__mma_variant, &v, 1));
        }
    }
}

/* Operands narrower than their product are quantized codes, whose sums would overflow. */
static bool fi__allows_short_sums(const fi__lowering *l, fi__value anchor) {
    return l->job->options->fp16_sums &&
           fi__precision_of(l->schedule, anchor) == FI_PRECISION_FP16 &&
           fi__matrix_type(l, anchor) == FI_F16 && anchor->inputs[0]->type == anchor->type;
}

/* Exact matmuls are left to cuBLASLt. */
void fi__propose_mma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    fi__value anchor = group->anchor;
    bool is_split = fi__is_exact_float(l, anchor) && anchor->primitive == FI__CONV &&
                    l->card->features & FI__HAS_MMA;
    fi__planar_conv conv;
    if (!(is_split || fi__suits_tensor_cores(l, anchor)) || !fi__as_planar_conv(l, anchor, &conv))
        return;
    const int count = FI__COUNT(fi__mma_forms);
    fi__propose_forms(l, choices, &conv, fi__mma_forms, count,
                      is_split ? FI__SPLIT_TF32 : FI__ONE_MMA);
    if (fi__allows_short_sums(l, anchor))
        fi__propose_forms(l, choices, &conv, fi__mma_forms, count, FI__SHORT_SUMS);
}

void fi__propose_fma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    fi__value anchor = group->anchor;
    fi_type type = fi__matrix_type(l, anchor);
    fi__planar_conv conv;
    if ((type == FI_BF16 || (type == FI_F32 && anchor->primitive == FI__CONV)) &&
        !fi__suits_tensor_cores(l, anchor) && fi__as_planar_conv(l, anchor, &conv))
        fi__propose_forms(l, choices, &conv, fi__fma_forms, FI__COUNT(fi__fma_forms),
                          FI__PLAIN_ARITHMETIC);
}
