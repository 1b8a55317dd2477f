/* What the tensor-core convolutions share: the host's side of src/kernels/conv_tile.cuh. */
#ifndef FI__TILE_H
#define FI__TILE_H

#include "tactics/tactics.h"

enum { FI__VECTOR_BYTES = 16, FI__STEP_BYTES = 32, FI__REGISTERS_BESIDE_SUMS = 40 };

static inline fi__size fi__in_bytes(fi__size elements, fi_type type) {
    return fi__size_times(elements, (int64_t)fi_type_size(type));
}

static inline bool fi__is_vector_aligned(fi__size elements, fi_type type) {
    return fi__known_divisor(fi__in_bytes(elements, type)) % FI__VECTOR_BYTES == 0;
}

/* A convolution in two dimensions. One of a line has a height of 1, and a matmul is one of a line
   with one tap. One of a volume takes its planes as images, and its taps in depth as channels.
   Pairs are x, then y. Kernels bake in the filter's shape, so that is made of plain numbers. */
typedef struct fi__planar_conv {
    fi__value x, filter; /* in the axis orders of a convolution */
    fi_type type, filter_type;
    bool is_volume;
    bool finds_moments;
    bool reads_planes; /* `x` is a volume's own planes, and not a copy with their taps stacked */
    bool is_batched;   /* a matmul with a right operand for each image; `filter` is the first */
    bool is_padded;    /* the filter holds zeros that are no terms of the sums */
    fi__size batch, pixels, input[2], result[2], pad[2];
    int64_t groups, outputs, taps[2], stride[2], dilation[2];
    int64_t all_taps;
    int64_t channels, channel_bytes; /* of one group */
    int64_t plane_bytes;             /* of one tap in depth, if planes can be read; or 0 */
    int64_t tap_bytes;               /* of the filter, from one tap to the next */
} fi__planar_conv;

static inline bool fi__is_exact_float(const fi__lowering *l, fi__value anchor) {
    return fi__matrix_type(l, anchor) == FI_F32 &&
           fi__precision_of(l->schedule, anchor) == FI_PRECISION_EXACT;
}

/* Whether this card's take the anchor's operands as they are, at its precision. */
FI__LIB bool fi__suits_tensor_cores(const fi__lowering *l, fi__value anchor);
/* Whether the anchor is one, in a form that tiles can compute. */
FI__LIB bool fi__as_planar_conv(const fi__lowering *l, fi__value anchor, fi__planar_conv *conv);

/* Gives a volume's input [batch and planes, groups and taps in depth and channels, height, width],
   and its filter to match. */
FI__LIB void fi__stack_planes(fi__graph *g, fi__value anchor, fi__planar_conv *conv);
/* Whether a kernel that loads so many bytes of channels at a time can do without that copy. */
static inline bool fi__can_read_planes(const fi__planar_conv *conv, int bytes) {
    return conv->plane_bytes && conv->plane_bytes % bytes == 0;
}
/* The convolution as such a kernel sees it. */
FI__LIB fi__planar_conv fi__reading_planes(fi__graph *g, fi__value anchor,
                                           const fi__planar_conv *stacked);
/* Their speed is not known, so the candidates from `first` on are guessed to be behind the rest. */
FI__LIB void fi__leave_planes_to_tuner(fi__choices *choices, int first);
FI__LIB void fi__pass_planes(fi__kernel_desc *desc, fi__value anchor, const fi__planar_conv *conv);

/* With its result at one size of those that the plan serves, such as fi__guess gives. */
FI__LIB fi__planar_conv fi__conv_at(const fi__planar_conv *conv, int64_t (*measure)(fi__size size));

/* Of the input and the result. With few pixels, streaming the filter is what takes the time. */
static inline double fi__streamed_bytes(const fi__planar_conv *conv) {
    double pixels = (double)fi__guess(conv->pixels), outputs = (double)conv->outputs;
    double filter = outputs * (double)(conv->all_taps * conv->channel_bytes);
    double read = (double)(conv->reads_planes ? conv->plane_bytes : conv->channel_bytes);
    return pixels * (read + outputs * (double)fi_type_size(conv->type)) +
           (pixels <= FI__FEW_ROWS ? filter : 0);
}

/* A tile's channels must not straddle two groups. */
static inline bool fi__suits_groups(const fi__planar_conv *conv, int columns) {
    return conv->groups == 1 || conv->outputs / conv->groups % columns == 0;
}

/* The input with its channels contiguous and each pixel aligned. It is copied if it is not so. */
typedef struct fi__planar_input {
    fi__memref memref;
    fi__size stride_bytes[3]; /* to the next pixel, row and image */
} fi__planar_input;

FI__LIB fi__planar_input fi__planar_input_of(fi__lowering *l, const fi__planar_conv *conv);

/* A filter that is no weight is copied in each run, and so is a volume that is stacked. */
FI__LIB double fi__copying_microseconds(const fi__lowering *l, const fi__planar_conv *conv);

typedef struct fi__tile {
    int rows, columns; /* pixels and channels of a block */
    int warp_rows, warp_columns;
    int threads, occupancy;
    int sum_registers;  /* with all else that the main loop needs */
    int loop_registers; /* of those, what the epilogue may have once that is over */
    int registers;      /* of a thread that has sums; or 0, if all threads have as many */
} fi__tile;

FI__LIB int fi__spare_registers(const fi__tile *tile);

/* The descriptor of a matmul that is not batched, with its types, its epilogue, and the arguments
   `rows` and `outputs`. With the group's `gate`, `total` has the lanes of both halves. */
FI__LIB fi__kernel_desc fi__begin_product(fi__lowering *l, const fi__group *group, const char *name,
                                          int lanes, const fi__gate *gate);
/* The same for a convolution's tiles. */
FI__LIB fi__kernel_desc fi__begin_tile(fi__lowering *l, const fi__group *group,
                                       const fi__planar_conv *conv, const fi__tile *tile,
                                       const char *name);
FI__LIB fi__memref fi__plain_filter(fi__lowering *l, fi__value anchor, const fi__planar_conv *conv);

/* Whether a kernel with so many such tiles can leave the parts of the group's `moments`. */
FI__LIB bool fi__can_find_moments(const fi__group *group, const fi__planar_conv *conv,
                                  const fi__tile *tile, fi__size pixel_tiles);
FI__LIB fi__expr fi__measured_element(fi__lowering *l, fi__program *p, const fi__group *group,
                                      const fi__coordinates *place);
FI__LIB fi__memref fi__moment_parts(fi__lowering *l, const fi__group *group, int part_pixels);

/* From one output of a plain filter to the next. */
static inline fi__size fi__filter_pitch(const fi__memref *filter) {
    return fi__in_bytes(filter->strides[2], filter->type);
}

/* Which tiles are neighbours, for operands of these sizes. */
FI__LIB void fi__pass_tile_order(fi__kernel_desc *desc, fi__size filter, fi__size input,
                                 fi__size pixel_tiles, int64_t slices, fi__size keeps_filter);
/* Passes the filter, and the other arguments that both kernels have. Each slice of the filter meets
   `pixel_tiles`. Where `keeps_filter` is 1, all of a block's tiles have one slice. */
FI__LIB void fi__pass_tile(fi__lowering *l, fi__kernel_desc *desc, const fi__planar_conv *conv,
                           const fi__tile *tile, const fi__memref *filter, fi__size pixel_tiles,
                           fi__size keeps_filter);

/* ---- tile_maps.c ---- */

enum { FI__LARGEST_BOX = 256, FI__LONGEST_TMA_ROW = 128 /* bytes that it can swizzle */ };

/* What TMA brings for one stage. */
typedef struct fi__tile_box {
    bool has_halo;
    int64_t pixels[2]; /* without a halo, the first is all of them */
    int row_bytes;
    int64_t taps;
    int columns, lanes;
} fi__tile_box;

/* Whether its im2col mode can load the windows. */
FI__LIB bool fi__can_gather_taps(const fi__planar_conv *conv);
/* The fields `input` and `filter_map`, which must be the first. */
FI__LIB void fi__pass_tile_maps(fi__kernel_desc *desc, const fi__planar_input *input,
                                const fi__memref *filter);
FI__LIB void fi__add_tile_maps(fi__lowering *l, fi__launch *launch, const fi__planar_conv *conv,
                               const fi__planar_input *input, const fi__memref *filter,
                               const fi__tile_box *stage);

#endif
