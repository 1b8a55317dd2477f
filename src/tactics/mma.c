/* Implicit GEMM on mma.sync: the host's side of src/kernels/conv_mma.cuh. */
#include "tactics/tile.h"

#include <math.h>

typedef struct fi__mma_variant {
    const char *name;
    int rows, columns, warps_down, warps_across;
    int depth; /* vectors in a stage */
    int stages, occupancy;
} fi__mma_variant;

static fi__tile fi__mma_tile(const fi__mma_variant *v) {
    int threads = 32 * v->warps_down * v->warps_across;
    fi__tile tile = {
        v->rows, v->columns,   v->rows / v->warps_down,       v->columns / v->warps_across,
        threads, v->occupancy, v->rows * v->columns / threads};
    /* Fragments and the loader's state count as sums do. */
    tile.sum_registers += v->rows / v->warps_down / 4 + 4 * v->rows * v->depth / threads + 16;
    return tile;
}

static int fi__mma_shared_bytes(const fi__mma_variant *v) {
    return v->stages * (v->rows + v->columns) * v->depth * FI__VECTOR_BYTES;
}

static int64_t fi__mma_stage_count(const fi__planar_conv *conv, const fi__mma_variant *v) {
    return fi__ceil_div(conv->all_taps * fi__ceil_div(conv->channel_bytes, FI__VECTOR_BYTES),
                        v->depth);
}

static fi__size fi__mma_blocks(const fi__planar_conv *conv, const fi__mma_variant *v) {
    return fi__size_times(fi__size_ceil_over(conv->pixels, v->rows),
                          fi__ceil_div(conv->outputs, v->columns));
}

static void fi__build_mma(fi__lowering *l, const fi__group *group, const fi__candidate *candidate) {
    const fi__mma_variant *v = (const fi__mma_variant *)candidate->variant;
    fi__planar_conv conv;
    fi__as_planar_conv(l, group->anchor, &conv);
    fi__tile tile = fi__mma_tile(v);
    fi__planar_input input = fi__planar_input_of(l, &conv);
    int64_t stage_count = fi__mma_stage_count(&conv, v),
            tap_vectors = fi__ceil_div(conv.channel_bytes, FI__VECTOR_BYTES);

    fi__kernel_desc d = fi__begin_tile(l, group, &conv, &tile, "conv_mma");
    fi__set(&d, "TILE_M", v->rows);
    fi__set(&d, "WARPS_M", v->warps_down);
    fi__set(&d, "WARPS_N", v->warps_across);
    fi__set(&d, "DEPTH", v->depth);
    fi__set(&d, "STAGES", v->stages);
    fi__pass_pointer(&d, "input", &input.memref);
    fi__pass_long(&d, "pixel_bytes", input.stride_bytes[0]);
    fi__pass_long(&d, "row_bytes", input.stride_bytes[1]);
    fi__pass_long(&d, "image_bytes", input.stride_bytes[2]);
    fi__pass_int(&d, "input_width", conv.input[0]);
    fi__pass_int(&d, "input_height", conv.input[1]);
    fi__pass_fixed(&d, "dilation_x", conv.dilation[0]);
    fi__pass_fixed(&d, "dilation_y", conv.dilation[1]);

    fi__pass_fixed(&d, "stage_count", stage_count);
    fi__pass_fixed(&d, "tap_vectors", tap_vectors);
    fi__pass_divisor(&d, "by_tap_vectors", fi__fixed(tap_vectors));
    fi__memref filter = fi__plain_filter(l, group->anchor, &conv);
    fi__pass_long(&d, "filter_pitch", fi__filter_pitch(&filter));
    fi__pass_fixed(&d, "outputs", conv.outputs);
    fi__pass_tile(l, &d, &conv, &tile, &filter, fi__size_ceil_over(conv.pixels, v->rows),
                  fi__fixed(0));

    fi__launch *launch = fi__add_kernel(l, &d, candidate->name, fi__mma_blocks(&conv, v));
    launch->threads[0] = fi__fixed(tile.threads);
    fi__spread_blocks(l, launch, fi__fixed(fi__mma_shared_bytes(v)));
    launch->origin = fi__join_origins(l->job, launch->origin, input.memref.views);
}

/* As if of 16-bit operands. Integers are not slowed where float32 sums are. */
static double fi__mma_rate(const fi__card *card, fi_type type) {
    double speed_up = card->flops_per_cycle[FI__BYTE_UNIT] / card->flops_per_cycle[FI__HALF_UNIT];
    return card->mma_flops_per_cycle * (fi__is_byte_integer(type) ? speed_up / 2 : 1);
}

static double fi__mma_microseconds(const fi__lowering *l, const fi__planar_conv *conv,
                                   const fi__mma_variant *v) {
    /* Cycles for one block's stage: on the tensor cores, in shared memory, and at the least. */
    double bytes = v->depth * FI__VECTOR_BYTES, rows = v->rows, columns = v->columns;
    double multiplying = rows * columns * bytes / fi__mma_rate(l->card, conv->type);
    double reading = (rows * (v->warps_across + 2) + columns * (v->warps_down + 2)) * bytes / 110;
    double busy = fmax(multiplying, reading), latency = 250 + busy;
    double blocks = ceil((double)fi__guess(fi__mma_blocks(conv, v)) / l->card->multiprocessors);
    double stages = (double)fi__mma_stage_count(conv, v), storing = rows * columns / 10;
    int occupancy = v->occupancy;
    while (occupancy > 1 && fi__shared_bytes_each(l->card, occupancy) < fi__mma_shared_bytes(v))
        occupancy--;
    double cycles = fmax(blocks * (stages * busy + storing),
                         ceil(blocks / occupancy) * (stages * latency + storing + 1500));
    double computing = 1.0294 * cycles / fi__sustained_cycles(l->card);
    return fmax(fi__launch_microseconds(l->card) + computing,
                fi__streaming_microseconds(l->card, fi__streamed_bytes(conv)));
}

void fi__propose_mma(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    static const fi__mma_variant variants[] = {
        {"mma.128x128", 128, 128, 2, 2, 4, 4, 2}, {"mma.256x64", 256, 64, 4, 1, 4, 3, 2},
        {"mma.128x64", 128, 64, 2, 2, 4, 4, 3},   {"mma.128x32", 128, 32, 4, 1, 4, 4, 4},
        {"mma.256x16", 256, 16, 4, 1, 4, 3, 3},   {"mma.64x64", 64, 64, 2, 2, 8, 4, 3},
        {"mma.64x32", 64, 32, 4, 1, 8, 4, 4},     {"mma.32x32", 32, 32, 2, 2, 8, 6, 4}};
    fi__planar_conv conv;
    if (!fi__as_planar_conv(l, group->anchor, &conv)) return;
    const fi__planar_conv typical = fi__conv_at(&conv, fi__guess);
    double packing = fi__packing_microseconds(l, &conv);
    for (const fi__mma_variant *v = variants; v < variants + FI__COUNT(variants); v++) {
        if (fi__mma_shared_bytes(v) > l->card->shared_bytes ||
            !fi__suits_groups(&conv, v->columns) ||
            (v->columns >= 2 * conv.outputs && v->columns > 32))
            continue;
        fi__propose(l, choices, v->name, fi__mma_microseconds(l, &typical, v) + packing,
                    fi__build_mma, v);
    }
}
