#include "tactics/mma.h"

#include <math.h>

enum { FI__FEWEST_STAGES_IN_A_SPLIT = 4 };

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
    double written = ((double)(v->box[0] * v->box[1]) + taps * f->columns) * (f->depth > 2 ? 2 : 3);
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
    double waves = ceil(blocks / v->occupancy), stages = ceil((double)v->stage_count / splits);
    double storing = area / (v->manner->splits > 1 ? 4 : 10);
    double joining = v->manner->splits > 1 ? 3000 + splits * area / 16 : 0;
    double cycles = joining + fmax(blocks * (stages * busy + storing),
                                   waves * (stages * latency + storing + 1500));
    double computing = 1.0294 * cycles / fi__sustained_cycles(card);
    /* The last term orders those that wait for memory. */
    double microseconds =
        fmax(fi__launch_microseconds(card) + computing,
             fi__streaming_microseconds(card, fi__streamed_bytes(conv)) + 0.01 * computing);
    bool repeats_another = splits < v->manner->splits ||
                           (v->manner->is_persistent && !v->manner->uses_tma && waves == 1);
    return repeats_another ? 2.5 * microseconds : microseconds;
}

/* ---- The variants ---- */

#define FI__MMA_MANNER(...) {__VA_ARGS__},
#define FI__MMA_NAMES(form)                                                                        \
    { FI__MMA_MANNERS(FI__MMA_MANNER, form) }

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

/* wgmma has all that these have, and its guesses were fitted to more timings. They must not take
   its trials. */
static double fi__toll_beside_wgmma(const fi__lowering *l, const fi__planar_conv *conv,
                                    const fi__mma_variant *v) {
    bool has_wgmma = fi__usable_features(l) & FI__HAS_WGMMA && v->arithmetic < FI__SPLIT_TF32;
    return has_wgmma && (v->form->has_halo || v->manner != v->form->manners || conv->is_batched)
               ? 2
               : 1;
}

/* TMA would round the operands of exact mode, and wgmma makes better use of it. */
static bool fi__allows_manner(const fi__lowering *l, const fi__mma_variant *v) {
    unsigned loads = fi__usable_features(l) & (FI__HAS_TMA | FI__HAS_WGMMA);
    return v->manner->has_short_sums == (v->arithmetic == FI__SHORT_SUMS) &&
           v->manner->splits <= v->form->most_splits &&
           (!v->manner->uses_tma || (loads == FI__HAS_TMA && v->arithmetic == FI__ONE_MMA));
}

static void fi__propose_variant(fi__lowering *l, fi__choices *choices, const fi__planar_conv *conv,
                                fi__mma_variant v) {
    /* Plain numbers, so that hundreds of candidates make no formulas. */
    const fi__planar_conv typical = fi__conv_at(conv, fi__guess),
                          largest = fi__conv_at(conv, fi__most);
    if (!fi__allows_manner(l, &v) || !fi__cut_mma_tiles(&largest, &v) ||
        !fi__fit_mma_stages(l->card, &v) ||
        (v.manner->splits > 1 && v.manner->splits * FI__FEWEST_STAGES_IN_A_SPLIT > v.stage_count))
        return;
    fi__cut_mma_tiles(&typical, &v);
    double microseconds =
        fi__toll_beside_wgmma(l, conv, &v) * fi__mma_microseconds(l, &typical, &v);
    fi__propose(l, choices, v.manner->name, microseconds + fi__copying_microseconds(l, conv),
                fi__build_mma, FI__COPY(l->job, &l->job->scratch, fi__mma_variant, &v, 1))
        ->is_unfitted = v.manner->is_persistent || conv->is_batched;
}

static void fi__propose_forms(fi__lowering *l, fi__choices *choices, const fi__planar_conv *conv,
                              const fi__mma_form *forms, int count, fi__arithmetic arithmetic) {
    fi__mma_variant v = FI__ZERO;
    v.arithmetic = arithmetic;
    for (v.form = forms; v.form < forms + count; v.form++) {
        int columns = v.form->columns;
        if (!fi__suits_groups(conv, columns) || (columns >= 2 * conv->outputs && columns > 32))
            continue;
        /* Only a tile with a halo lies in one plane. */
        if (conv->reads_planes && !v.form->has_halo) continue;
        for (v.manner = v.form->manners; v.manner < v.form->manners + FI__MMA_MANNER_COUNT;
             v.manner++)
            if (v.manner->reads_planes == conv->reads_planes)
                fi__propose_variant(l, choices, conv, v);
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

void fi__propose_planes_mma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    int first = choices->candidates.count;
    fi__planar_conv conv;
    if (fi__rank(group->anchor) != 5 || !fi__suits_tensor_cores(l, group->anchor) ||
        !fi__as_planar_conv(l, group->anchor, &conv) ||
        !fi__can_read_planes(&conv, FI__VECTOR_BYTES))
        return;
    conv = fi__reading_planes(l->g, group->anchor, &conv);
    fi__propose_forms(l, choices, &conv, fi__mma_forms, FI__COUNT(fi__mma_forms), FI__ONE_MMA);
    fi__leave_planes_to_tuner(choices, first);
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
