#include "tactics/mma.h"

/* ---- Fitting ---- */

/* TMA fills no row from two taps or two groups. It loads a filter's rows in whole runs, and a tile
   that is half empty may have longer ones than the weight has spare rows for. */
static bool fi__suits_tma(const fi__planar_conv *conv, const fi__mma_variant *v) {
    int row_bytes = v->form->depth * FI__VECTOR_BYTES;
    return row_bytes <= FI__LONGEST_TMA_ROW && v->box[0] <= FI__LARGEST_BOX &&
           v->box[1] <= FI__LARGEST_BOX && !conv->is_batched &&
           v->form->columns < 2 * conv->outputs &&
           (v->form->has_halo || fi__can_gather_taps(conv)) &&
           (conv->groups == 1 || conv->channel_bytes % row_bytes == 0);
}

static void fi__cut_mma_pixels(const fi__planar_conv *conv, fi__mma_variant *v) {
    const fi__mma_form *f = v->form;
    bool is_run = !f->has_halo && !conv->is_batched;
    v->is_line = !is_run && fi__surely_is(conv->result[1], 1) && conv->taps[1] == 1;
    v->pixel_tiles = is_run ? fi__size_ceil_over(conv->pixels, f->rows) : conv->batch;
    const int64_t width = v->is_line || is_run ? f->rows : 16, sides[] = {width, f->rows / width};
    for (int i = 0; i < 2; i++) {
        v->box[i] = sides[i] + (f->has_halo ? (conv->taps[i] - 1) * conv->dilation[i] : 0);
        v->tiles_along[i] = is_run ? fi__fixed(1) : fi__size_ceil_over(conv->result[i], sides[i]);
        v->pixel_tiles = fi__size_mul(v->pixel_tiles, v->tiles_along[i]);
    }
    v->tiles = fi__size_times(v->pixel_tiles, fi__ceil_div(conv->outputs, f->columns));
}

/* Their partial sums add to the plan's working memory, so they are kept to 1 MiB, or to a quarter
   of a large filter. The counters must suffice too. */
static int64_t fi__most_split_blocks(const fi__planar_conv *conv, const fi__mma_form *f) {
    int64_t bytes = FI__MAX(1 << 20, conv->outputs * conv->all_taps * conv->channel_bytes / 4);
    return FI__MIN(bytes / ((int64_t)sizeof(float) * f->rows * f->columns),
                   (int64_t)FI__ARRIVAL_COUNTERS);
}

bool fi__cut_mma_tiles(const fi__planar_conv *conv, fi__mma_variant *v) {
    const fi__mma_form *f = v->form;
    bool uses_tma = v->manner->uses_tma;
    int64_t vectors = fi__ceil_div(conv->channel_bytes, FI__VECTOR_BYTES);
    if (f->has_halo && (conv->stride[0] > 1 || conv->stride[1] > 1 || conv->all_taps == 1 ||
                        vectors <= f->depth / 2))
        return false;
    fi__cut_mma_pixels(conv, v);
    v->most_split_blocks = fi__most_split_blocks(conv, f);
    v->rounds_operands = conv->type == FI_F32;
    v->stage_taps = f->has_halo ? conv->all_taps : 1;
    v->tap_vectors = uses_tma ? fi__round_up(vectors, f->depth) : vectors;
    v->stage_count = fi__ceil_div(conv->all_taps / v->stage_taps * v->tap_vectors, f->depth);
    int64_t pixel_rows =
        fi__round_up(v->box[0] * v->box[1], 8) + (f->has_halo && !uses_tma ? 8 / f->depth : 0);
    v->stage_bytes = (pixel_rows + v->stage_taps * f->columns) * f->depth * FI__VECTOR_BYTES;
    return fi__most(v->tiles) < 1 << 30 && (!uses_tma || fi__suits_tma(conv, v));
}

/* For TMA's barriers, and to align the stages for its swizzle. */
static int fi__mma_reserve(const fi__mma_variant *v) {
    return v->manner->uses_tma ? 8 * v->form->depth * FI__VECTOR_BYTES : 0;
}

/* Fragments and the loader's state count as sums do. */
static fi__tile fi__mma_tile(const fi__card *card, const fi__mma_variant *v) {
    const fi__mma_form *f = v->form;
    int threads = 32 * f->warps_down * f->warps_across, sums = f->rows * f->columns / threads;
    int warp_rows = f->rows / f->warps_down, fragments = warp_rows / 4;
    int pixels = (int)fi__ceil_div(v->box[0] * v->box[1] * f->depth, threads);
    int copies = pixels + (int)fi__ceil_div(v->stage_taps * f->columns * f->depth, threads);
    int rounding = v->rounds_operands ? fragments : 0;
    int others = card->capability >= 100 ? 40 : 16; /* ptxas takes more for Blackwell */
    /* By arithmetic. The compiler overlaps the steps of a stage, if it has several. */
    const int extras[] = {rounding, sums + 24, sums + fragments + (f->depth > 2 ? 24 : 8),
                          fragments + 24};
    int loader = v->manner->uses_tma ? 8 : f->has_halo ? pixels + 8 : 4 * pixels;
    int loop = fragments + extras[v->arithmetic] + (card->features & FI__HAS_MMA ? 0 : 4 * copies);
    /* A persistent block keeps its loader through the epilogue. */
    int kept = v->manner->is_persistent ? loader + (v->manner->uses_tma ? 16 : 28) : 0;
    if (!kept) loop += loader;
    fi__tile tile = {f->rows,
                     f->columns,
                     warp_rows,
                     f->columns / f->warps_across,
                     threads,
                     v->occupancy,
                     sums + loop + kept + others,
                     loop / 2, /* the rest go to addresses */
                     0};
    return tile;
}

/* Gives it as many blocks on a multiprocessor as leave each enough stages and registers. Without
   cp.async only one stage is ever in flight, and it needs no room until the last is spent. */
bool fi__fit_mma_stages(const fi__card *card, fi__mma_variant *v) {
    const fi__mma_form *f = v->form;
    bool is_async = card->features & FI__HAS_MMA;
    for (v->occupancy = f->occupancy; v->occupancy; v->occupancy--) {
        int64_t room =
            (fi__shared_bytes_each(card, v->occupancy) - fi__mma_reserve(v)) / v->stage_bytes;
        int fewest = !is_async ? 1 : v->occupancy > 2 && !f->has_halo ? 3 : 2;
        v->stages = (int)FI__MIN(room, is_async ? f->stages : 2);
        if (v->stages < fewest) continue;
        fi__tile tile = fi__mma_tile(card, v);
        if (fi__spare_registers(&tile) >= 0) return true;
    }
    return false;
}

/* Where the tiles are many, fewer blocks share each. */
fi__size fi__mma_splits(const fi__mma_variant *v) {
    if (v->manner->splits == 1) return fi__fixed(1);
    fi__size room = fi__size_div(fi__fixed(v->most_split_blocks), v->tiles);
    return fi__size_max(fi__size_min(room, fi__fixed(v->manner->splits)), fi__fixed(1));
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
    fi__set_macro(d, "IS_SPLIT", v->manner->splits > 1);
    fi__set_macro(d, "USES_TMA", v->manner->uses_tma);
    fi__set(d, "IS_PERSISTENT", v->manner->is_persistent);
    fi__set(d, "IS_BATCHED", conv->is_batched);
    fi__set(d, "HALO", f->has_halo);
    fi__set(d, "IS_LINE", v->is_line);
    fi__set(d, "DILATION_X", f->has_halo ? conv->dilation[0] : 0);
    fi__set(d, "DILATION_Y", f->has_halo ? conv->dilation[1] : 0);
}

static void fi__pass_mma_operands(fi__kernel_desc *d, const fi__planar_conv *conv,
                                  const fi__planar_input *input, const fi__memref *filter) {
    fi__pass_pointer(d, "input", &input->memref);
    fi__pass_long(d, "pixel_bytes", input->stride_bytes[0]);
    fi__pass_long(d, "row_bytes", input->stride_bytes[1]);
    fi__pass_long(d, "image_bytes", input->stride_bytes[2]);
    fi__pass_int(d, "input_width", conv->input[0]);
    fi__pass_int(d, "input_height", conv->input[1]);
    fi__pass_long(d, "filter_pitch", fi__filter_pitch(filter));
    fi__pass_long(d, "filter_bytes",
                  fi__in_bytes(conv->is_batched ? filter->strides[0] : fi__fixed(0), filter->type));
    fi__pass_fixed(d, "outputs", conv->outputs);
}

static void fi__pass_mma_tiles(fi__kernel_desc *d, const fi__planar_conv *conv,
                               const fi__mma_variant *v) {
    fi__pass_fixed(d, "dilation_x", conv->dilation[0]);
    fi__pass_fixed(d, "dilation_y", conv->dilation[1]);
    fi__pass_fixed(d, "stage_count", v->stage_count);
    fi__pass_fixed(d, "tap_vectors", v->tap_vectors);
    fi__pass_divisor(d, "by_tap_vectors", fi__fixed(v->tap_vectors));
    fi__pass_int(d, "tiles", v->tiles);
    fi__pass_int(d, "tiles_across", v->tiles_along[0]);
    fi__pass_int(d, "tiles_down", v->tiles_along[1]);
    fi__pass_divisor(d, "by_tiles_across", v->tiles_along[0]);
    fi__pass_divisor(d, "by_tiles_down", v->tiles_along[1]);
}

static void fi__pass_mma_splits(fi__lowering *l, fi__kernel_desc *d, fi__value anchor,
                                const fi__mma_variant *v) {
    int64_t blocks = FI__MIN(fi__most(v->tiles) * v->manner->splits, v->most_split_blocks);
    int64_t bytes = blocks * v->form->rows * v->form->columns * (int64_t)sizeof(float);
    const fi__memref partials = fi__scratch_memref(l, anchor, fi__fixed(bytes));
    const fi__size splits = fi__mma_splits(v);
    fi__pass_output(d, "partials", &partials);
    fi__pass_output(d, "counters", fi__arrival_counters(l));
    fi__pass_int(d, "splits", splits);
    fi__pass_divisor(d, "by_splits", splits);
}

static fi__size fi__mma_blocks(const fi__card *card, const fi__mma_variant *v) {
    fi__size resident = fi__fixed((int64_t)card->multiprocessors * v->occupancy);
    return v->manner->is_persistent ? fi__size_min(v->tiles, resident)
                                    : fi__size_mul(v->tiles, fi__mma_splits(v));
}

void fi__build_mma(fi__lowering *l, const fi__group *group, const fi__candidate *candidate) {
    fi__mma_variant v = *(const fi__mma_variant *)candidate->variant;
    fi__planar_conv conv;
    fi__as_planar_conv(l, group->anchor, &conv);
    if (v.manner->reads_planes) conv = fi__reading_planes(l->g, group->anchor, &conv);
    fi__cut_mma_tiles(&conv, &v);
    fi__tile tile = fi__mma_tile(l->card, &v);
    fi__planar_input input = fi__planar_input_of(l, &conv);

    fi__kernel_desc d = fi__begin_tile(l, group, &conv, &tile, "conv_mma");
    fi__set_mma(&d, &conv, &v);
    fi__memref filter = fi__plain_filter(l, group->anchor, &conv);
    if (v.manner->uses_tma) fi__pass_tile_maps(&d, &input, &filter);
    else fi__pass_mma_operands(&d, &conv, &input, &filter);
    fi__pass_planes(&d, group->anchor, &conv);
    fi__pass_mma_tiles(&d, &conv, &v);
    fi__pass_tile(l, &d, &conv, &tile, &filter, v.pixel_tiles, fi__fixed(0));
    if (v.manner->splits > 1) fi__pass_mma_splits(l, &d, group->anchor, &v);

    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, fi__mma_blocks(l->card, &v));
    launch->threads[0] = fi__fixed(tile.threads);
    fi__spread_blocks(l, launch, fi__fixed(v.stages * v.stage_bytes + fi__mma_reserve(&v)));
    launch->origin = fi__join_origins(l->job, launch->origin, input.memref.views);
    if (!v.manner->uses_tma) return;
    const fi__tile_box stage = {
        v.form->has_halo, {v.box[0], v.box[1]}, v.form->depth * FI__VECTOR_BYTES,
        v.stage_taps,     tile.columns,         d.program->lanes};
    fi__add_tile_maps(l, launch, &conv, &input, &filter, &stage);
}
