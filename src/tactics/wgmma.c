/* Implicit GEMM on TMA and wgmma, with split-K and multicast in thread block clusters: the host's
   side of src/kernels/conv_wgmma.cuh. */
#include "tactics/tile.h"

#include "base/os.h"

#include <math.h>
#include <stdio.h>

/* In one ring. Two rings' barriers fit in the reserve. */
#define FI__MOST_STAGES 30

enum {
    FI__RESERVED_BYTES = 2048, /* to align the stages, and for their barriers */
    FI__MOST_UNROLLED_PRODUCTS = 100
};

typedef struct fi__wgmma_form {
    bool has_halo;
    int groups, blocks, columns, occupancy, row_bytes;
    /* 0, or the teams of `groups` warpgroups that take the loaders' registers. Two play ping-pong.
     */
    int teams;
    int multicast, split_k; /* a cluster's blocks share one load of the filter, or split K */
    bool finds_moments, reads_planes;
    char name[72]; /* such as "wgmma.halo.128x64x128.g2.o1" */
} fi__wgmma_form;

/* The stages of pixels and of the filter, each in a ring. */
typedef struct fi__rings {
    int64_t pixel_stages, filter_stages;
} fi__rings;

/* All that the grid and the rings depend on. It is the arguments of a fi__size_function. */
typedef struct fi__wgmma_demand {
    int64_t tiles; /* the one that may vary; those of a cluster count as one */
    int64_t slices, cluster, is_persistent;
    int64_t resident_blocks;           /* that the GPU holds at once */
    int64_t pixel_loads, filter_loads; /* of one block, for one tile */
    fi__rings staying, turning;        /* as the filter does; zeros where there is no room */
} fi__wgmma_demand;

typedef struct fi__wgmma_grid {
    int64_t blocks;
    bool filter_stays;
    fi__rings rings;
} fi__wgmma_grid;

/* What follows from a form and a convolution. */
typedef struct fi__wgmma_variant {
    const fi__wgmma_form *form;
    bool is_line;
    int64_t box[2];
    fi__size tiles_along[2], pixel_tiles, pixel_clusters, tiles;
    int64_t chunks, last_steps, stage_taps, pixel_pitch, filter_bytes;
    fi__wgmma_demand demand; /* with a guess at its tiles */
} fi__wgmma_variant;

static int fi__wgmma_rows(const fi__wgmma_form *f) { return 64 * f->groups * f->blocks; }

static int fi__cluster_size(const fi__wgmma_form *f) { return f->multicast * f->split_k; }

static fi__tile fi__wgmma_tile(const fi__wgmma_form *f) {
    int consumers = f->groups * FI__MAX(f->teams, 1);
    fi__tile tile = FI__ZERO;
    tile.rows = fi__wgmma_rows(f), tile.warp_rows = 16 * f->blocks;
    tile.columns = tile.warp_columns = f->columns;
    tile.threads = 128 * consumers + (f->teams ? 128 : 64), tile.occupancy = f->occupancy;
    tile.sum_registers = f->blocks * f->columns / 2;
    if (f->teams) tile.registers = consumers == 2 ? 232 : 160;
    return tile;
}

static fi__size fi__plane_area(const fi__planar_conv *conv) {
    return fi__size_mul(conv->result[0], conv->result[1]);
}

/* A tile then lies in one plane, so small planes are better stacked. */
static bool fi__wgmma_can_read_planes(const fi__planar_conv *conv, const fi__wgmma_form *f) {
    return fi__can_read_planes(conv, f->row_bytes) &&
           (f->has_halo || fi__is_longer(fi__plane_area(conv), fi__wgmma_rows(f) - 1));
}

/* Cuts the result into tiles. False if TMA cannot load their halos, or they are too many. */
static bool fi__cut_tiles(const fi__planar_conv *conv, const fi__wgmma_form *f,
                          fi__wgmma_variant *v) {
    v->form = f;
    v->is_line = fi__surely_is(conv->result[1], 1) && conv->taps[1] == 1;
    int64_t width = v->is_line ? fi__wgmma_rows(f) : 8 * f->blocks,
            sides[] = {width, fi__wgmma_rows(f) / width};
    fi__size halos = conv->batch;
    for (int i = 0; i < 2; i++) {
        v->box[i] = sides[i] + (conv->taps[i] - 1) * conv->dilation[i];
        v->tiles_along[i] = fi__size_ceil_over(conv->result[i], sides[i]);
        halos = fi__size_mul(halos, v->tiles_along[i]);
        if (f->has_halo && (conv->stride[i] > 1 || v->box[i] > FI__LARGEST_BOX)) return false;
    }
    v->pixel_tiles = f->has_halo ? halos : fi__size_ceil_over(conv->pixels, fi__wgmma_rows(f));
    if (!f->has_halo && conv->reads_planes) {
        v->tiles_along[0] = fi__size_ceil_over(fi__plane_area(conv), fi__wgmma_rows(f));
        v->pixel_tiles = fi__size_mul(conv->batch, v->tiles_along[0]);
    }
    v->pixel_clusters = fi__size_ceil_over(v->pixel_tiles, f->multicast);
    v->tiles = fi__size_times(v->pixel_clusters, fi__ceil_div(conv->outputs, f->columns));
    return fi__most(v->tiles) * fi__cluster_size(f) < (1 << 30);
}

/* ---- Stages. The kernel's text follows from these, so no size has a say. ---- */

static void fi__size_stages(fi__wgmma_variant *v, int64_t stage_taps) {
    const fi__wgmma_form *f = v->form;
    v->stage_taps = stage_taps;
    v->filter_bytes = stage_taps * f->columns * f->row_bytes;
    v->pixel_pitch = fi__round_up(
        (f->has_halo ? v->box[0] * v->box[1] : stage_taps * fi__wgmma_rows(f)) * f->row_bytes,
        1024);
}

/* The partial sums of one tile, which the blocks of a split-K exchange through shared memory. */
static int64_t fi__exchanged_bytes(const fi__wgmma_form *f) {
    return f->split_k > 1 ? (int64_t)sizeof(float) * fi__wgmma_rows(f) * f->columns : 0;
}

static void fi__cut_depth(const fi__planar_conv *conv, int64_t room, fi__wgmma_variant *v) {
    const fi__wgmma_form *f = v->form;
    int64_t steps = fi__ceil_div(conv->channel_bytes, FI__STEP_BYTES),
            chunk_steps = f->row_bytes / FI__STEP_BYTES;
    v->chunks = fi__ceil_div(steps, chunk_steps);
    v->last_steps = steps - (v->chunks - 1) * chunk_steps;

    /* Long stages save barriers, as long as enough of them fit. */
    const int64_t lengths[] = {conv->all_taps, conv->taps[0], 1};
    for (int i = 0; i < FI__COUNT(lengths); i++) {
        fi__size_stages(v, lengths[i]);
        int64_t needed =
            f->has_halo ? 2 * v->pixel_pitch +
                              FI__MIN(3, v->chunks * conv->all_taps / lengths[i]) * v->filter_bytes
                        : 4 * (v->pixel_pitch + v->filter_bytes);
        if (needed <= room && lengths[i] * chunk_steps * f->blocks <= FI__MOST_UNROLLED_PRODUCTS)
            break;
    }
}

/* The pixels get the room that the filter leaves. */
static fi__rings fi__rings_beside(const fi__wgmma_variant *v, int64_t room, int64_t filter_stages) {
    int64_t pixel_stages = (room - filter_stages * v->filter_bytes) / v->pixel_pitch;
    fi__rings rings = {FI__MIN(pixel_stages, FI__MOST_STAGES), filter_stages};
    return rings;
}

static fi__rings fi__staying_rings(const fi__wgmma_variant *v, int64_t room, int64_t filter_loads) {
    fi__rings rings = fi__rings_beside(v, room, filter_loads), none = FI__ZERO;
    bool fits = fi__cluster_size(v->form) == 1 && filter_loads <= FI__MOST_STAGES &&
                rings.pixel_stages >= (v->form->has_halo ? 2 : 4);
    return fits ? rings : none;
}

static fi__rings fi__turning_rings(const fi__wgmma_variant *v, int64_t room, int64_t filter_loads) {
    bool wants_three_halos = 3 * v->pixel_pitch + 4 * v->filter_bytes <= room &&
                             v->filter_bytes * filter_loads < 2 * v->chunks * v->pixel_pitch;
    int64_t filter_stages =
        v->form->has_halo ? (room - (wants_three_halos ? 3 : 2) * v->pixel_pitch) / v->filter_bytes
                          : room / (v->pixel_pitch + v->filter_bytes);
    fi__rings rings = fi__rings_beside(v, room, FI__MIN(filter_stages, FI__MOST_STAGES));
    fi__rings none = FI__ZERO;
    /* A stage is handed back only once the next has arrived, so a ring that turns needs two. */
    return rings.pixel_stages >= 2 && rings.filter_stages >= 2 ? rings : none;
}

/* ---- The grid, which each run works out for its own number of tiles ---- */

static int64_t fi__full_grid(const fi__wgmma_demand *d) {
    int64_t resident_clusters = d->resident_blocks / d->cluster;
    return (d->is_persistent ? FI__MIN(d->tiles, resident_clusters) : d->tiles) * d->cluster;
}

/* A block can keep its filter if all of its tiles have the same slice. That is free unless the
   blocks that it leaves out make another round. */
static bool fi__stays_for_free(const fi__wgmma_demand *d) {
    int64_t blocks = fi__full_grid(d), rounds = fi__ceil_div(d->tiles, blocks);
    return d->staying.filter_stages && (blocks - blocks % d->slices) * rounds >= d->tiles;
}

static fi__wgmma_grid fi__grid_for(const fi__wgmma_demand *d) {
    fi__wgmma_grid grid = {fi__full_grid(d), fi__stays_for_free(d) || !d->turning.filter_stages,
                           d->turning};
    if (grid.filter_stays) grid.blocks -= grid.blocks % d->slices, grid.rings = d->staying;
    /* What is never used is better left for the next kernel to start in. */
    int64_t rounds = fi__ceil_div(d->tiles * d->cluster, grid.blocks);
    grid.rings.pixel_stages = FI__MIN(grid.rings.pixel_stages, rounds * d->pixel_loads);
    grid.rings.filter_stages = FI__MIN(grid.rings.filter_stages, rounds * d->filter_loads);
    return grid;
}

typedef enum fi__grid_figure {
    FI__GRID_BLOCKS,
    FI__FILTER_STAYS,
    FI__PIXEL_STAGES,
    FI__FILTER_STAGES
} fi__grid_figure;

/* Takes a fi__grid_figure, and then a fi__wgmma_demand. */
static int64_t fi__compute_grid_figure(const int64_t *arguments) {
    fi__wgmma_demand demand;
    memcpy(&demand, arguments + 1, sizeof demand);
    fi__wgmma_grid grid = fi__grid_for(&demand);
    const int64_t figures[] = {grid.blocks, grid.filter_stays, grid.rings.pixel_stages,
                               grid.rings.filter_stages};
    return figures[arguments[0]];
}

/* A call has no bounds but those that it is clamped to. */
static fi__size fi__grid_figure_of(const fi__wgmma_variant *v, fi__grid_figure figure,
                                   int64_t least, int64_t most) {
    int64_t numbers[sizeof v->demand / sizeof(int64_t)];
    fi__size arguments[1 + FI__COUNT(numbers)] = {fi__fixed(figure), v->tiles};
    memcpy(numbers, &v->demand, sizeof numbers);
    for (int i = 1; i < FI__COUNT(numbers); i++) arguments[1 + i] = fi__fixed(numbers[i]);
    fi__size size = fi__size_call(fi__compute_grid_figure, arguments, FI__COUNT(arguments));
    return fi__size_min(fi__size_max(size, fi__fixed(least)), fi__fixed(most));
}

/* Shares out the shared memory among tiles that have been cut. False if there is too little. */
static bool fi__plan_stages(const fi__card *card, const fi__planar_conv *conv,
                            fi__wgmma_variant *v) {
    const fi__wgmma_form *f = v->form;
    int64_t room = fi__shared_bytes_each(card, f->occupancy) - FI__RESERVED_BYTES;
    fi__cut_depth(conv, room, v);
    int64_t tap_groups = conv->all_taps / v->stage_taps,
            own_chunks = fi__ceil_div(v->chunks, f->split_k);
    fi__wgmma_demand *d = &v->demand;
    d->tiles = fi__guess(v->tiles);
    d->slices = fi__ceil_div(conv->outputs, f->columns);
    d->cluster = fi__cluster_size(f);
    /* Where several blocks fit a multiprocessor, fewer clusters may be resident than would seem. */
    d->is_persistent = d->cluster == 1 || f->teams;
    d->resident_blocks = (int64_t)card->multiprocessors * f->occupancy;
    d->filter_loads = own_chunks * tap_groups;
    d->pixel_loads = f->has_halo ? own_chunks : d->filter_loads;
    d->staying = fi__staying_rings(v, room, v->chunks * tap_groups);
    d->turning = fi__turning_rings(v, room, v->chunks * tap_groups);
    /* A filter that stays at one size can at all of them, if need be with another round. */
    return f->split_k <= v->chunks && fi__exchanged_bytes(f) <= room &&
           (d->turning.filter_stages || fi__stays_for_free(d));
}

/* ---- The launch ---- */

/* Returns the bytes that they take. */
static fi__size fi__pass_rings(fi__kernel_desc *d, const fi__wgmma_variant *v) {
    fi__size pixel_stages = fi__grid_figure_of(v, FI__PIXEL_STAGES, 1, FI__MOST_STAGES),
             filter_stages = fi__grid_figure_of(v, FI__FILTER_STAGES, 1, FI__MOST_STAGES);
    fi__size ring_bytes = fi__size_add(fi__size_times(pixel_stages, v->pixel_pitch),
                                       fi__size_times(filter_stages, v->filter_bytes));
    fi__size data_bytes = fi__size_max(ring_bytes, fi__fixed(fi__exchanged_bytes(v->form)));
    fi__pass_int(d, "pixel_stages", pixel_stages);
    fi__pass_int(d, "filter_stages", filter_stages);
    fi__pass_int(d, "data_bytes", data_bytes);
    return data_bytes;
}

static void fi__build_wgmma(fi__lowering *l, const fi__group *group,
                            const fi__candidate *candidate) {
    const fi__wgmma_form *f = (const fi__wgmma_form *)candidate->variant;
    fi__planar_conv conv;
    fi__wgmma_variant fitted = FI__ZERO, *v = &fitted;
    fi__as_planar_conv(l, group->anchor, &conv);
    if (f->reads_planes) conv = fi__reading_planes(l->g, group->anchor, &conv);
    conv.finds_moments = f->finds_moments;
    fi__cut_tiles(&conv, f, v);
    fi__plan_stages(l->card, &conv, v);
    fi__tile tile = fi__wgmma_tile(f);
    fi__planar_input input = fi__planar_input_of(l, &conv);

    fi__kernel_desc d = fi__begin_tile(l, group, &conv, &tile, "conv_wgmma");
    fi__set_macro(&d, "WGMMA_COLUMNS", f->columns);
    fi__set_macro(&d, "WGMMA_SUMS", f->columns / 2);
    fi__set_macro(&d, "HAS_INTEGERS", fi__is_byte_integer(conv.type));
    fi__set_macro(&d, "HAS_FP8", fi__is_fp8_operand(conv.type));
    fi__set(&d, "SHARERS", f->multicast);
    fi__set(&d, "SPLITS", f->split_k);
    fi__set(&d, "HALO", f->has_halo);
    fi__set(&d, "IS_LINE", f->has_halo && v->is_line);
    fi__set(&d, "REALLOCATES", f->teams > 0);
    fi__set(&d, "TEAMS", FI__MAX(f->teams, 1));
    fi__set(&d, "GROUPS", f->groups);
    fi__set(&d, "BLOCKS", f->blocks);
    fi__set(&d, "ROW_BYTES", f->row_bytes);
    fi__set(&d, "LAST_STEPS", v->last_steps);
    fi__set(&d, "STAGE_TAPS", v->stage_taps);
    fi__set(&d, "DILATION_X", conv.dilation[0]);
    fi__set(&d, "DILATION_Y", conv.dilation[1]);
    fi__memref filter = fi__plain_filter(l, group->anchor, &conv);
    fi__pass_tile_maps(&d, &input, &filter);
    fi__pass_planes(&d, group->anchor, &conv);
    fi__memref parts = FI__ZERO;
    if (f->finds_moments) {
        parts = fi__moment_parts(l, group, tile.warp_rows);
        fi__pass_output(&d, "moments", &parts);
    }
    fi__pass_fixed(&d, "chunks", v->chunks);
    fi__size data_bytes = fi__pass_rings(&d, v);
    fi__size filter_stays = fi__grid_figure_of(v, FI__FILTER_STAYS, 0, 1);
    fi__pass_int(&d, "filter_stays", filter_stays);
    fi__pass_fixed(&d, "filter_is_constant", fi__is_filled_once(filter.buffer));
    fi__pass_int(&d, "tiles", v->tiles);
    fi__pass_int(&d, "pixel_tiles", v->pixel_tiles);
    fi__pass_int(&d, "tiles_across", v->tiles_along[0]);
    fi__pass_int(&d, "tiles_down", v->tiles_along[1]);
    fi__pass_divisor(&d, "by_tiles_across", v->tiles_along[0]);
    fi__pass_divisor(&d, "by_tiles_down", v->tiles_along[1]);
    int64_t filter_bytes = (conv.outputs - 1) * fi__least(fi__filter_pitch(&filter));
    /* More would push itself out of L2. */
    bool prefetches =
        fi__is_filled_once(filter.buffer) && (double)filter_bytes <= 0.32 * l->card->cache_bytes;
    fi__size filter_turns = fi__size_sub(fi__fixed(1), filter_stays);
    fi__pass_int(&d, "prefetched_bytes", fi__size_times(filter_turns, prefetches * filter_bytes));
    fi__pass_tile(l, &d, &conv, &tile, &filter, v->pixel_clusters, filter_stays);

    fi__size blocks =
        fi__grid_figure_of(v, FI__GRID_BLOCKS, 1, fi__most(v->tiles) * fi__cluster_size(f));
    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, blocks);
    launch->threads[0] = fi__fixed(tile.threads);
    launch->cluster = fi__cluster_size(f);
    fi__spread_blocks(l, launch, fi__size_plus(data_bytes, FI__RESERVED_BYTES));
    const fi__tile_box stage = {f->has_halo,  {f->has_halo ? v->box[0] : tile.rows, v->box[1]},
                                f->row_bytes, v->stage_taps,
                                f->columns,   d.program->lanes};
    fi__add_tile_maps(l, launch, &conv, &input, &filter, &stage);
    launch->origin = fi__join_origins(l->job, launch->origin, input.memref.views);
    if (f->finds_moments) fi__lower_moments(l, group, &parts, tile.warp_rows);
}

/* ---- The cost model ---- */

/* A cluster lies within one group of multiprocessors, so large ones leave some of them over. */
static bool fi__is_one_wave(const fi__card *card, const fi__wgmma_demand *d, int64_t blocks) {
    return blocks <= (d->cluster > 2 ? card->multiprocessors * 7 / 8 : d->resident_blocks);
}

/* The counts of cycles are fitted to timings on Hopper, the one architecture that has wgmma. */
static double fi__wgmma_microseconds(const fi__lowering *l, const fi__planar_conv *conv,
                                     const fi__wgmma_variant *v) {
    const fi__wgmma_form *f = v->form;
    const fi__tile tile = fi__wgmma_tile(f);
    const fi__wgmma_grid grid = fi__grid_for(&v->demand);
    /* Cycles for one block's tile. A narrow product waits for shared memory, and an epilogue with
       few spare registers waits for its loads. */
    double columns = f->columns, taps = (double)conv->all_taps,
           chunks = (double)fi__ceil_div(v->chunks, f->split_k);
    double steps = taps * FI__MIN((double)fi__ceil_div(conv->channel_bytes, FI__STEP_BYTES),
                                  chunks * f->row_bytes / FI__STEP_BYTES);
    double multiplying = steps * f->groups * f->blocks * FI__MAX(columns / 2, 16.5 + columns / 4);
    double signalling = 235 * chunks * taps / (double)v->stage_taps;
    double storing = 315 + (3.4 + 88.0 / FI__MAX(fi__spare_registers(&tile), 8)) *
                               tile.sum_registers / f->split_k;
    double joining =
        f->split_k > 1 ? 1400 + (double)fi__exchanged_bytes(f) / 30 : 330.0 * (f->multicast - 1);

    /* Cycles for the busiest multiprocessor. */
    double mean_tiles = (double)v->demand.tiles * fi__cluster_size(f) / l->card->multiprocessors;
    double tiles = ceil(mean_tiles), together = FI__MIN(tiles, f->occupancy);
    double pixel_rows = chunks * (f->has_halo ? (double)(v->box[0] * v->box[1]) : taps * tile.rows);
    double pixel_bytes = pixel_rows * FI__MAX(f->row_bytes, 64),
           filter_bytes =
               steps * FI__STEP_BYTES * columns * (grid.filter_stays ? together / tiles : 1);
    double loading = FI__MAX(mean_tiles * (pixel_bytes + filter_bytes / f->multicast) / 59,
                             tiles * (pixel_bytes + filter_bytes) / 65);
    double busy = FI__MAX(tiles * (multiplying + (pixel_bytes + filter_bytes) / 575), loading);
    double overlapped = f->teams == 2 ? FI__MIN(tiles, 2) : together;
    double waiting = ceil(tiles / overlapped) * (FI__MAX(multiplying, signalling) + storing);
    if (f->teams == 2) busy = FI__MAX(busy, tiles * signalling);
    double clock = fi__sustained_cycles(l->card),
           computing = FI__MAX(busy + storing, waiting) / clock;
    double launching = 1.2 * fi__launch_microseconds(l->card);
    double streaming =
        1.2 * fi__streaming_microseconds(l->card, fi__streamed_bytes(conv)) - launching;
    double microseconds =
        launching + sqrt(computing * computing + streaming * streaming) + joining / clock;
    /* Teams take all the registers, so no other kernel can start beside a short one. */
    bool is_short = mean_tiles < 0.7 * f->teams;
    return fi__is_one_wave(l->card, &v->demand, grid.blocks) && !is_short ? microseconds
                                                                          : 1.5 * microseconds;
}

/* ---- The variants ---- */

/* Warpgroups, blocks of 64 pixels for each, thread blocks on a multiprocessor, and teams. */
static const int fi__wgmma_shapes[][4] = {{1, 1, 1, 0}, {1, 1, 2, 0}, {1, 1, 3, 0}, {1, 2, 2, 0},
                                          {1, 2, 3, 0}, {2, 1, 1, 0}, {2, 1, 2, 0}, {2, 2, 1, 0},
                                          {2, 2, 2, 0}, {2, 1, 1, 1}, {2, 2, 1, 1}, {3, 1, 1, 1},
                                          {1, 1, 1, 2}, {1, 2, 1, 2}, {1, 4, 1, 2}};
static const int fi__wgmma_widths[] = {8, 16, 32, 64, 96, 128, 160, 192, 256};
/* Blocks that share a multicast, and blocks of a split-K. */
static const int fi__wgmma_clusters[][2] = {{1, 1}, {2, 1}, {1, 2}, {1, 4}, {1, 8}};

/* Each with each kind of cluster, and last with none but with moments. */
static fi__wgmma_form fi__wgmma_forms[FI__COUNT(fi__wgmma_shapes) * FI__COUNT(fi__wgmma_widths) *
                                      2 * 3 * 2][FI__COUNT(fi__wgmma_clusters) + 1];
static int fi__wgmma_form_count;

static void fi__list_wgmma_form(fi__wgmma_form form) {
    fi__tile tile = fi__wgmma_tile(&form);
    /* With a halo, pixels are found with fewer registers. */
    if (fi__spare_registers(&tile) < (form.has_halo && !form.teams ? -8 : 0)) return;
    if (form.teams && (tile.sum_registers < 64 || form.row_bytes < 64)) return;
    static const char *const schedules[] = {"", ".cooperative", ".pingpong"};
    size_t length = (size_t)snprintf(
        form.name, sizeof form.name, "%swgmma.%s.%dx%dx%d.g%d.o%d%s",
        form.reads_planes ? "planes." : "", form.has_halo ? "halo" : "im2col", tile.rows,
        form.columns, form.row_bytes, form.groups, form.occupancy, schedules[form.teams]);
    for (int i = 0; i < FI__COUNT(fi__wgmma_clusters); i++) {
        form.multicast = fi__wgmma_clusters[i][0], form.split_k = fi__wgmma_clusters[i][1];
        if (i)
            snprintf(form.name + length, sizeof form.name - length, ".%s%d",
                     form.split_k > 1 ? "split" : "share", fi__cluster_size(&form));
        fi__wgmma_forms[fi__wgmma_form_count][i] = form;
    }
    fi__wgmma_form *forms = fi__wgmma_forms[fi__wgmma_form_count++];
    form = *forms;
    form.finds_moments = true;
    snprintf(form.name, sizeof form.name, "wgmma.moments%s%.48s",
             form.reads_planes ? ".planes" : "", strstr(forms->name, "wgmma") + strlen("wgmma"));
    forms[FI__COUNT(fi__wgmma_clusters)] = form;
}

static void fi__list_wgmma_forms(void) {
    fi__wgmma_form form = FI__ZERO;
    for (int at = 0; at < FI__COUNT(fi__wgmma_shapes); at++) {
        form.groups = fi__wgmma_shapes[at][0];
        form.blocks = fi__wgmma_shapes[at][1];
        form.occupancy = fi__wgmma_shapes[at][2];
        form.teams = fi__wgmma_shapes[at][3];
        for (int width = 0; width < FI__COUNT(fi__wgmma_widths); width++) {
            form.columns = fi__wgmma_widths[width];
            for (form.row_bytes = 32; form.row_bytes <= FI__LONGEST_TMA_ROW; form.row_bytes *= 2) {
                for (int kind = 0; kind < 4; kind++) {
                    form.has_halo = kind & 1, form.reads_planes = kind & 2;
                    fi__list_wgmma_form(form);
                }
            }
        }
    }
}

static bool fi__suits_wgmma(const fi__planar_conv *conv, const fi__wgmma_form *form) {
    int widest_row = conv->channel_bytes > 64 ? 128 : conv->channel_bytes > 32 ? 64 : 32;
    int narrowest_row = conv->channel_bytes % 128 == 64 ? 64 : widest_row;
    if (conv->reads_planes && !fi__wgmma_can_read_planes(conv, form)) return false;
    while (conv->reads_planes && conv->plane_bytes % narrowest_row) narrowest_row /= 2;
    bool is_odd_width = (form->columns & (form->columns - 1)) != 0;
    /* Those may leave a sixteenth unused. */
    bool has_width = is_odd_width
                         ? 16 * fi__round_up(conv->outputs, form->columns) <= 17 * conv->outputs
                     : form->columns == 8 ? conv->outputs <= 8
                                          : form->columns < 2 * conv->outputs;
    /* Keeping track of NaNs takes a register, which the widest tiles do not leave. */
    if (conv->is_padded && form->columns * form->blocks >= 256) return false;
    return has_width && form->row_bytes >= narrowest_row && form->row_bytes <= widest_row &&
           (!form->has_halo || conv->all_taps > 1) && fi__suits_groups(conv, form->columns);
}

/* Clusters pay only for deep products on sizeable tiles, and split-K exchanges whole vectors. */
static bool fi__suits_clusters(const fi__planar_conv *conv, const fi__wgmma_form *form) {
    return conv->channel_bytes * conv->all_taps >= 1024 &&
           conv->outputs % FI__CHANNEL_ALIGNMENT == 0 && form->row_bytes == 128 &&
           form->columns >= 32 && form->occupancy <= 2 && form->blocks * form->groups <= 2;
}

/* How many of fi__wgmma_clusters suit it. Teams have no split-K. */
static int fi__cluster_kinds(const fi__planar_conv *conv, const fi__wgmma_form *form) {
    if (form->teams) return conv->channel_bytes * conv->all_taps >= 512 ? 2 : 1;
    return fi__suits_clusters(conv, form) ? FI__COUNT(fi__wgmma_clusters) : 1;
}

/* The forms that read the input as `conv` has it. */
static void fi__propose_wgmma_forms(fi__lowering *l, const fi__planar_conv *conv,
                                    fi__choices *choices) {
    /* Plain numbers, so that hundreds of candidates make no formulas. */
    const fi__planar_conv typical = fi__conv_at(conv, fi__guess),
                          largest = fi__conv_at(conv, fi__most);
    bool gathers_taps = fi__can_gather_taps(conv);
    double copying = fi__copying_microseconds(l, conv);
    for (int i = 0; i < fi__wgmma_form_count; i++) {
        const fi__wgmma_form *plain = fi__wgmma_forms[i];
        if (plain->reads_planes != conv->reads_planes || !(plain->has_halo || gathers_taps) ||
            !fi__suits_wgmma(conv, plain))
            continue;
        int count = fi__cluster_kinds(conv, plain);
        fi__wgmma_variant v;
        for (const fi__wgmma_form *form = plain; form < plain + count; form++)
            if (fi__cut_tiles(&largest, form, &v) && fi__cut_tiles(&typical, form, &v) &&
                fi__plan_stages(l->card, &typical, &v))
                fi__propose(l, choices, form->name,
                            fi__wgmma_microseconds(l, &typical, &v) + copying, fi__build_wgmma,
                            form)
                    ->is_unfitted = form->teams > 0;
    }
}

static void fi__propose_wgmma_reading(fi__lowering *l, const fi__group *group, bool planes,
                                      fi__choices *choices) {
    static fi__once once = FI__NOT_YET;
    fi__planar_conv conv;
    if (!fi__suits_tensor_cores(l, group->anchor) || !fi__as_planar_conv(l, group->anchor, &conv) ||
        conv.is_batched)
        return;
    fi__call_once(&once, fi__list_wgmma_forms);
    if (planes) conv = fi__reading_planes(l->g, group->anchor, &conv);
    if (conv.reads_planes == planes) fi__propose_wgmma_forms(l, &conv, choices);
}

void fi__propose_wgmma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    fi__propose_wgmma_reading(l, group, false, choices);
}

void fi__propose_planes_wgmma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    int first = choices->candidates.count;
    if (fi__rank(group->anchor) == 5) fi__propose_wgmma_reading(l, group, true, choices);
    fi__leave_planes_to_tuner(choices, first);
}

/* Each form so far that suits has a twin. Their speed is not known, so they are guessed to be slow
   enough that only the tuner takes one. */
void fi__propose_wgmma_moments(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    fi__planar_conv stacked;
    if (!group->moments || !fi__as_planar_conv(l, group->anchor, &stacked)) return;
    const fi__planar_conv in_place = fi__reading_planes(l->g, group->anchor, &stacked);
    for (int i = 0, count = choices->candidates.count; i < count; i++) {
        const fi__candidate plain = choices->candidates.items[i];
        const fi__wgmma_form *f = (const fi__wgmma_form *)plain.variant;
        if (plain.build != fi__build_wgmma || fi__cluster_size(f) > 1 || plain.is_unfitted)
            continue;
        if (fi__wgmma_can_read_planes(&stacked, f) != f->reads_planes) continue;
        const fi__planar_conv *conv = f->reads_planes ? &in_place : &stacked;
        const fi__tile tile = fi__wgmma_tile(f);
        fi__wgmma_variant v;
        if (!fi__cut_tiles(conv, f, &v) || !fi__can_find_moments(group, conv, &tile, v.pixel_tiles))
            continue;
        const fi__wgmma_form *twin = f + FI__COUNT(fi__wgmma_clusters);
        /* Reading planes has paid already. Smaller parts are more to add up. */
        double toll = (f->reads_planes ? 1 : 1.5) + 0.1 / f->blocks;
        fi__propose(l, choices, twin->name, toll * plain.microseconds, fi__build_wgmma, twin)
            ->finds_moments = true;
    }
}
