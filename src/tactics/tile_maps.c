/* How TMA sees the operands of a convolution. */
#include "tactics/tile.h"

/* The last window's corner, from the input's last pixel. */
static fi__size fi__last_corner(const fi__planar_conv *conv, int i) {
    fi__size last_start = fi__size_times(fi__size_plus(conv->result[i], -1), conv->stride[i]);
    return fi__size_sub(fi__size_sub(last_start, conv->pad[i]), fi__size_plus(conv->input[i], -1));
}

bool fi__can_gather_taps(const fi__planar_conv *conv) {
    for (int i = 0; i < 2; i++) {
        fi__size last = fi__last_corner(conv, i);
        if (conv->stride[i] > 8 || (conv->taps[i] - 1) * conv->dilation[i] >= 256 ||
            fi__most(conv->pad[i]) > 128 || fi__least(last) < -128 || fi__most(last) >= 128)
            return false;
    }
    return true;
}

/* Channels, width, height and batch. */
static fi__tensor_map fi__map_input(const fi__planar_conv *conv, const fi__planar_input *input,
                                    const fi__tile_box *stage) {
    fi__tensor_map whole = FI__ZERO, *map = &whole;
    map->rank = 4;
    map->type = conv->type;
    map->gathers_taps = !stage->has_halo;
    map->sizes[0] =
        conv->reads_planes ? fi__dim(conv->x, 1) : fi__fixed(conv->groups * conv->channels);
    map->sizes[3] = fi__dim(conv->x, 0);
    map->box[0] = (uint32_t)((size_t)stage->row_bytes / fi_type_size(conv->type));
    map->box[3] = map->steps[0] = map->steps[3] = 1;
    for (int i = 0; i < 3; i++) map->strides[i] = input->stride_bytes[i];
    for (int i = 0; i < 2; i++) {
        map->sizes[1 + i] = conv->input[i];
        map->box[1 + i] = (uint32_t)stage->pixels[stage->has_halo ? i : 0];
        map->steps[1 + i] = (uint32_t)conv->stride[i];
        map->first_corner[i] = fi__size_times(conv->pad[i], -1);
        map->last_corner[i] = fi__last_corner(conv, i);
    }
    return whole;
}

/* Channels; then the outputs as three axes, whose order deals them to the columns; and taps. One
   copy so brings a whole stage. Each takes about 0.1 us to issue, however small it is. */
static fi__tensor_map fi__map_filter(const fi__planar_conv *conv, const fi__memref *filter,
                                     const fi__tile_box *stage) {
    const int64_t size = (int64_t)fi_type_size(conv->type), lanes = stage->lanes;
    const int64_t run = lanes > 2 ? 4 * lanes : 1, dealt = lanes > 2 ? lanes / 2 : 1;
    const int64_t sizes[] = {conv->tap_bytes / size, run / dealt, dealt,
                             fi__ceil_div(conv->outputs, run), conv->all_taps};
    const int64_t box[] = {stage->row_bytes / size, run / dealt, dealt, stage->columns / run,
                           stage->taps};
    const fi__size pitch = fi__filter_pitch(filter);
    const fi__size strides[] = {fi__size_times(pitch, dealt), pitch, fi__size_times(pitch, run),
                                conv->all_taps > 1 ? fi__fixed(conv->tap_bytes) : pitch};
    fi__tensor_map map = FI__ZERO;
    map.type = conv->type;
    map.rank = FI__COUNT(sizes);
    for (int i = 0; i < map.rank; i++) {
        map.sizes[i] = fi__fixed(sizes[i]);
        map.box[i] = (uint32_t)box[i];
        map.steps[i] = 1;
        if (i) map.strides[i - 1] = strides[i - 1];
    }
    return map;
}

void fi__pass_tile_maps(fi__kernel_desc *desc, const fi__planar_input *input,
                        const fi__memref *filter) {
    fi__pass_tensor_map(desc, "input", &input->memref);
    fi__pass_tensor_map(desc, "filter_map", filter);
}

void fi__add_tile_maps(fi__lowering *l, fi__launch *launch, const fi__planar_conv *conv,
                       const fi__planar_input *input, const fi__memref *filter,
                       const fi__tile_box *stage) {
    FI__PUSH(l->job, launch->maps, fi__map_input(conv, input, stage));
    FI__PUSH(l->job, launch->maps, fi__map_filter(conv, filter, stage));
}
