/* A convolution as a product by a packed weight: the host's side of
   src/kernels/packed_windows.cuh. */
#include "tactics/packed.h"

bool fi__has_packed_windows(const fi__lowering *l, fi__value anchor) {
    fi__planar_conv conv;
    if (!fi__as_planar_conv(l, anchor, &conv)) return false;
    /* The kernel counts 2^32 vectors, and the input may lie in a far wider concatenation. */
    return conv.groups == 1 && !conv.is_padded && !conv.is_volume &&
           conv.all_taps <= FI__MOST_PACKED_TAPS && fi__most(fi__count(conv.x)) <= INT32_MAX / 4;
}

static fi__kernel_desc fi__begin_windows(fi__lowering *l, const fi__group *group,
                                         const fi__planar_conv *conv, const char *name, int lanes) {
    fi__value anchor = group->anchor;
    fi__kernel_desc d = fi__plain_desc(l, name, lanes, NULL);
    fi__program *p = d.program;
    d.skeleton = FI__EPILOGUE_SKELETON;
    fi__set_type(&d, "Element", conv->type);
    fi__pass_int(&d, "rows", conv->pixels);
    fi__pass_fixed(&d, "outputs", conv->outputs);
    fi__walk pixels = {anchor->shape, fi__rank(anchor) - 1, 1, false};
    fi__walk outputs = {fi__fixed_shape(l->job, 1, &conv->outputs), 0, p->lanes, true};
    pixels.shape.dims[1] = fi__fixed(1);
    fi__index vector =
        fi__counter(p, "at.vector", fi__walk_length(&outputs), FI__BEFORE_ANCHOR, false);
    fi__coordinates place =
        fi__walk_to(p, &pixels, fi__counter(p, "at.x", conv->pixels, FI__BEFORE_ANCHOR, false));
    place.at[1] = fi__walk_to(p, &outputs, vector).at[0];
    p->is_wanted = fi__named_value(p, "at.is_wanted", FI_BOOL, FI__BEFORE_ANCHOR, false);
    fi__bind_anchor(p, anchor,
                    fi__named_value(p, "total[l]", anchor->type, FI__AFTER_ANCHOR, true));
    fi__store_group(l, p, group, &anchor->shape, &place, NULL);
    return d;
}

static void fi__pass_window(fi__kernel_desc *d, const fi__planar_conv *conv) {
    static const char *const names[][2] = {
        {"width", "height"},      {"by_width", "by_height"}, {"input_width", "input_height"},
        {"stride_x", "stride_y"}, {"pad_x", "pad_y"},        {"dilation_x", "dilation_y"}};
    for (int i = 0; i < 2; i++) {
        fi__pass_int(d, names[0][i], conv->result[i]);
        fi__pass_divisor(d, names[1][i], conv->result[i]);
        fi__pass_int(d, names[2][i], conv->input[i]);
        fi__pass_fixed(d, names[3][i], conv->stride[i]);
        fi__pass_int(d, names[4][i], conv->pad[i]);
        fi__pass_fixed(d, names[5][i], conv->dilation[i]);
    }
    fi__set(d, "TAPS", conv->all_taps);
    fi__set(d, "TAPS_X", conv->taps[0]);
}

fi__kernel_desc fi__begin_packed_windows(fi__lowering *l, const fi__group *group,
                                         const fi__decoder *decoder, const char *name, int lanes) {
    static const char *const strides[] = {"pixel_vectors", "row_vectors", "image_vectors"};
    fi__planar_conv conv;
    fi__as_planar_conv(l, group->anchor, &conv);
    fi__planar_input input = fi__planar_input_of(l, &conv);
    fi__kernel_desc d = fi__begin_windows(l, group, &conv, name, lanes);
    int64_t tap_bytes = decoder->depth / conv.all_taps * (int64_t)fi_type_size(conv.type);
    fi__size tap_vectors = fi__fixed(fi__ceil_div(tap_bytes, FI__VECTOR_BYTES));
    d.program->origin = fi__join_origins(l->job, d.program->origin, input.memref.views);
    fi__pass_window(&d, &conv);
    fi__pass_pointer(&d, "left", &input.memref);
    for (int i = 0; i < FI__COUNT(strides); i++)
        fi__pass_long(&d, strides[i], fi__size_over(input.stride_bytes[i], FI__VECTOR_BYTES));
    fi__pass_fixed(&d, "channel_bytes", conv.channel_bytes);
    fi__pass_int(&d, "tap_vectors", tap_vectors);
    fi__pass_divisor(&d, "by_tap_vectors", tap_vectors);
    fi__set(&d, "HAS_SHORT_VECTORS", conv.channel_bytes % FI__VECTOR_BYTES != 0);
    return d;
}
