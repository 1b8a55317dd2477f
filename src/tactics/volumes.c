/* Convolutions of volumes, for kernels that know two dimensions: see kernels/conv_planes.cuh. */
#include "tactics/tile.h"

#include <math.h>

void fi__stack_planes(fi__graph *g, fi__value anchor, fi__planar_conv *conv) {
    const fi__conv_rule *rule = &anchor->as.conv;
    const fi__conv_rule in_depth = {
        {rule->pad[0]}, {rule->stride[0], 1}, {rule->dilation[0], 1}, 1, false};
    const fi__size *x = conv->x->shape.dims, *filter = conv->filter->shape.dims;
    fi__size planes = fi__dim(anchor, 2), area = fi__size_mul(x[3], x[4]);
    fi__size flat[] = {x[0], x[1], x[2], area}, extents[] = {planes, area};
    fi__size taps[] = {filter[2], fi__fixed(1)};
    fi__size split[] = {x[0], fi__fixed(rule->groups), filter[1], planes, area, filter[2]};
    fi__size images[] = {fi__size_mul(x[0], planes), fi__size_mul(x[1], filter[2]), x[3], x[4]};
    fi__size stacked[] = {filter[0], fi__size_mul(filter[2], filter[1]), filter[3], filter[4]};
    int order[] = {0, 3, 1, 5, 2, 4};

    fi__value windows = fi__windows(g, fi__reshape_to(g, conv->x, 4, flat), &in_depth, extents,
                                    taps, fi__scalar(g, conv->x->type, 0));
    conv->x =
        fi__reshape_to(g, fi__transpose(g, fi__reshape_to(g, windows, 6, split), order), 4, images);
    conv->filter = fi__reshape_to(g, fi__swap_axes(g, conv->filter, 1, 2), 4, stacked);
    double reach = (double)fi__most(planes) * (double)rule->stride[0] +
                   (double)fi__most(filter[2]) * (double)rule->dilation[0] +
                   (double)fi__most(x[0]) * (double)fi__most(x[2]) + (double)fi__most(rule->pad[0]);
    if (rule->groups == 1 && fi__pin(filter[2]) > 1 && reach < 1 << 30)
        conv->plane_bytes = fi__pin(fi__in_bytes(filter[1], conv->type));
}

fi__planar_conv fi__reading_planes(fi__graph *g, fi__value anchor, const fi__planar_conv *stacked) {
    fi__planar_conv conv = *stacked;
    if (!conv.plane_bytes) return conv;
    const fi__size *x = anchor->inputs[0]->shape.dims;
    fi__size images[] = {fi__size_mul(x[0], x[2]), x[1], x[3], x[4]};
    conv.x = fi__reshape_to(g, fi__swap_axes(g, anchor->inputs[0], 1, 2), 4, images);
    conv.reads_planes = true;
    return conv;
}

void fi__leave_planes_to_tuner(fi__choices *choices, int first) {
    fi__candidate *candidates = choices->candidates.items;
    double best = INFINITY;
    for (int i = 0; i < first; i++) best = fmin(best, candidates[i].microseconds);
    for (int i = first; i < choices->candidates.count; i++) candidates[i].microseconds += best;
}

void fi__pass_planes(fi__kernel_desc *desc, fi__value anchor, const fi__planar_conv *conv) {
    const fi__conv_rule *rule = &anchor->as.conv;
    fi__set_macro(desc, "READS_PLANES", conv->reads_planes);
    if (!conv->reads_planes) return;
    fi__pass_int(desc, "planes", fi__dim(anchor, 2));
    fi__pass_divisor(desc, "by_planes", fi__dim(anchor, 2));
    fi__pass_int(desc, "input_planes", fi__dim(anchor->inputs[0], 2));
    fi__pass_int(desc, "input_images", fi__dim(conv->x, 0));
    fi__pass_fixed(desc, "plane_bytes", conv->plane_bytes);
    fi__pass_divisor(desc, "by_plane_bytes", fi__fixed(conv->plane_bytes));
    fi__pass_fixed(desc, "stride_z", rule->stride[0]);
    fi__pass_fixed(desc, "dilation_z", rule->dilation[0]);
    fi__pass_int(desc, "pad_z", rule->pad[0]);
}
