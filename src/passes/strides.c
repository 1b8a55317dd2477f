/* Trades a convolution's stride for channels, where that suits the tensor cores. Position
   q * stride + r splits into a coarse position q and a phase r, and the phases become channels. */
#include "passes/rewrite.h"

/* One step of the tensor cores is this many 16-bit channels deep, however few of them are real. */
enum { FI__CHANNELS_PER_STEP = 16 };

/* [A, B, positions...] as [A, phases and B together, coarse...]. The tensor is first shifted by
   `before`, and cut or padded with zeros to fill `coarse`. */
static fi__value fi__space_to_depth(fi__graph *g, fi__value x, const int64_t *before,
                                    const int64_t *coarse, const int64_t *stride) {
    int spatial = fi__rank(x) - 2, order[FI_MAX_RANK] = {0};
    int64_t leading[FI_MAX_RANK] = {0}, trailing[FI_MAX_RANK] = {0};
    fi__shape split = fi__make_shape(g->job, 2, x->shape.dims), merged = x->shape;
    order[1 + spatial] = 1;
    for (int i = 0; i < spatial; i++) {
        leading[2 + i] = before ? before[i] : 0;
        trailing[2 + i] = coarse[i] * stride[i] - leading[2 + i] - fi__dim(x, 2 + i);
        fi__append_dim(g->job, &split, coarse[i]);
        fi__append_dim(g->job, &split, stride[i]); /* so the product below cannot overflow */
        order[1 + i] = 3 + 2 * i;
        order[2 + spatial + i] = 2 + 2 * i;
        merged.dims[1] *= stride[i];
        merged.dims[2 + i] = coarse[i];
    }
    x = fi__reshape(g, fi__pad(g, x, leading, trailing, fi__scalar(g, x->type, 0)), &split);
    return fi__reshape(g, fi__transpose(g, x, order), &merged);
}

/* Which taps of `filter` are its own, once it is padded to `taps` whole strides. Returns NULL if no
   mask is needed: zeros that are added to it, or to the input, would meet only finite numbers. */
static fi__value fi__own_taps(fi__graph *g, fi__value filter, const int64_t *taps,
                              const int64_t *stride) {
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    fi__shape one = filter->shape, padded = filter->shape;
    one.dims[0] = one.dims[1] = 1;
    for (int axis = 2; axis < padded.rank; axis++) {
        padded.dims[axis] = taps[axis - 2] * stride[axis - 2];
        after[axis] = padded.dims[axis] - one.dims[axis];
    }
    if (!fi__is_float(filter->type) ||
        (filter->is_weight && fi__same_shape(&padded, &filter->shape)))
        return NULL;
    fi__value all = fi__broadcast(g, fi__scalar(g, FI_BOOL, 1), &one);
    return fi__broadcast(g, fi__pad(g, all, before, after, fi__scalar(g, FI_BOOL, 0)), &padded);
}

/* A strided convolution of a few channels, such as the first of an image network. */
static fi__value fi__unstride_input(fi__graph *g, fi__value conv) {
    const fi__conv_rule *old = &conv->as.conv;
    fi__conv_rule rule = *old;
    fi__value x = conv->inputs[0], filter = conv->inputs[1];
    int64_t taps[FI__MAX_SPATIAL] = {0}, coarse[FI__MAX_SPATIAL] = {0}, channels = fi__dim(x, 1);
    for (int i = 0; i < fi__rank(x) - 2; i++) {
        if (old->dilation[i] != 1 || fi__dim(filter, 2 + i) < old->stride[i]) return conv;
        channels *= old->stride[i];
        taps[i] = fi__ceil_div(fi__dim(filter, 2 + i), old->stride[i]);
        coarse[i] = fi__dim(conv, 2 + i) + taps[i] - 1;
        rule.stride[i] = 1;
        rule.pad[i] = 0;
    }
    if (old->groups != 1 || channels == fi__dim(x, 1) || 2 * fi__dim(x, 1) > FI__CHANNELS_PER_STEP)
        return conv;
    fi__value deep = fi__space_to_depth(g, x, old->pad, coarse, old->stride);
    fi__value unstrided = fi__conv(g, deep, fi__space_to_depth(g, filter, NULL, taps, old->stride),
                                   &rule, conv->shape.dims + 2);
    fi__value mask = fi__own_taps(g, filter, taps, old->stride);
    if (!mask) return unstrided;
    return fi__masked_conv(g, unstrided, fi__space_to_depth(g, mask, NULL, taps, old->stride));
}

/* A transposed filter [in, out per group, taps...] as an ordinary one with outputs ordered by
   group, phase and channel. */
static fi__value fi__phase_filter(fi__graph *g, fi__value filter, const fi__conv_rule *rule,
                                  const int64_t *taps) {
    fi__value phased = fi__space_to_depth(g, filter, NULL, taps, rule->stride);
    int64_t inputs = fi__dim(filter, 0) / rule->groups, outputs = fi__dim(phased, 1);
    int64_t all_taps = fi__span(&phased->shape, 2, fi__rank(phased));
    int64_t grouped[] = {rule->groups, inputs, outputs, all_taps};
    fi__value flipped =
        fi__slice(g, fi__reshape_to(g, phased, 4, grouped), 3, all_taps - 1, all_taps, -1);
    fi__shape shape = phased->shape;
    shape.dims[0] = rule->groups * outputs;
    shape.dims[1] = inputs;
    return fi__reshape(g, fi__swap_axes(g, flipped, 1, 2), &shape);
}

/* Interleaves the phases of `phased`, and crops the result to that of `conv`. */
static fi__value fi__depth_to_space(fi__graph *g, fi__value phased, fi__value conv) {
    const fi__conv_rule *rule = &conv->as.conv;
    int spatial = fi__rank(conv) - 2, order[FI_MAX_RANK] = {0, 1};
    int64_t split[FI_MAX_RANK] = {fi__dim(conv, 0), rule->groups};
    int64_t before[FI_MAX_RANK] = {0}, after[FI_MAX_RANK] = {0};
    fi__shape whole = conv->shape;
    split[2 + spatial] = fi__dim(conv, 1) / rule->groups;
    order[2] = 2 + spatial;
    for (int i = 0; i < spatial; i++) {
        split[2 + i] = rule->stride[i];
        split[3 + spatial + i] = fi__dim(phased, 2 + i);
        order[3 + 2 * i] = 3 + spatial + i;
        order[4 + 2 * i] = 2 + i;
        whole.dims[2 + i] = fi__dim(phased, 2 + i) * rule->stride[i];
        before[2 + i] = -rule->pad[i];
        after[2 + i] = fi__dim(conv, 2 + i) + rule->pad[i] - whole.dims[2 + i];
    }
    fi__value interleaved =
        fi__transpose(g, fi__reshape_to(g, phased, 3 + 2 * spatial, split), order);
    return fi__pad(g, fi__reshape(g, interleaved, &whole), before, after,
                   fi__scalar(g, conv->type, 0));
}

/* A transposed convolution as an ordinary one for each phase of its result, all at once: a
   sub-pixel convolution. */
static fi__value fi__unstride_output(fi__graph *g, fi__value conv) {
    const fi__conv_rule *old = &conv->as.conv;
    fi__conv_rule rule = *old;
    fi__value x = conv->inputs[0], filter = conv->inputs[1];
    int64_t taps[FI__MAX_SPATIAL] = {0}, coarse[FI__MAX_SPATIAL] = {0};
    bool is_depthwise = old->groups > 1 && old->groups == fi__dim(x, 1);
    if (is_depthwise) return conv; /* a direct kernel is better */
    rule.transposed = false;
    for (int i = 0; i < fi__rank(x) - 2; i++) {
        if (old->dilation[i] != 1 && old->stride[i] != 1) return conv;
        taps[i] = fi__ceil_div(fi__dim(filter, 2 + i), old->stride[i]);
        coarse[i] = FI__MAX(fi__ceil_div(fi__dim(conv, 2 + i) + old->pad[i], old->stride[i]), 1);
        rule.stride[i] = 1;
        rule.pad[i] = (taps[i] - 1) * old->dilation[i];
    }
    fi__value phased = fi__conv(g, x, fi__phase_filter(g, filter, old, taps), &rule, coarse);
    fi__value mask = fi__own_taps(g, filter, taps, old->stride);
    if (mask) phased = fi__masked_conv(g, phased, fi__phase_filter(g, mask, old, taps));
    return fi__depth_to_space(g, phased, conv);
}

fi__value fi__remove_strides(fi__rewriter *r, fi__value node) {
    if (node->primitive != FI__CONV || fi__filter_mask(node)) return node;
    return node->as.conv.transposed ? fi__unstride_output(r->g, node)
                                    : fi__unstride_input(r->g, node);
}
