/* The geometry of a window that slides over the axes after batch and channel. */
#ifndef FI__WINDOWS_H
#define FI__WINDOWS_H

#include "import/operators/operator.h"

#define FI__SLIDING_ATTRIBUTES                                                                     \
    "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations:sizes strides:sizes "
#define FI__CONV_ATTRIBUTES FI__SLIDING_ATTRIBUTES "pads:offsets kernel_shape:window group:size"

typedef struct fi__sliding {
    int spatial;
    fi__conv_rule rule;
    fi__size taps[FI__MAX_SPATIAL];
    fi__size reach[FI__MAX_SPATIAL];   /* of one window, from its first tap through its last */
    fi__size pad_end[FI__MAX_SPATIAL]; /* the counterpart of rule.pad */
    fi__size extents[FI__MAX_SPATIAL]; /* of the result */
} fi__sliding;

/* Along axis `i`, from the first tap of the first window through the last of the last. */
static inline fi__size fi__swept_length(const fi__sliding *s, int i) {
    return fi__size_add(fi__size_times(fi__size_plus(s->extents[i], -1), s->rule.stride[i]),
                        s->reach[i]);
}
static inline fi__size fi__padded_length(const fi__sliding *s, int i, fi__size size) {
    return fi__size_add(fi__size_add(s->rule.pad[i], size), s->pad_end[i]);
}

/* From the node's attributes. `filter` is NULL for a pooling. */
FI__LIB fi__sliding fi__forward_sliding(const fi__onnx_call *call, const fi__shape *image,
                                        const fi__shape *filter);
/* Adds `bias`, unless it is NULL, to each channel of `y`. */
FI__LIB fi__value fi__add_channel_bias(fi__graph *g, const fi__onnx_call *call, fi__value y,
                                       fi__value bias);

#endif
