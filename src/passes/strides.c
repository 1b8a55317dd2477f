/* Trades a convolution's stride for channels, where that suits the tensor cores. Position
   q * stride + r splits into a coarse position q and a phase r, and the phases become channels. */
#include "passes/rewrite.h"

/* One step of the tensor cores is this many 16-bit channels deep, however few of them are real. */
enum { FI__CHANNELS_PER_STEP = 16 };
enum { FI__NARROWEST_PATCH = 4, FI__LONGEST_TMA_STRIDE = 8 };

/* [A, B, positions...] as [A, phases and B together, coarse...]. The tensor is first shifted by
   `before`, and cut or padded with zeros to fill `coarse`. */
static fi__value fi__space_to_depth(fi__graph *g, fi__value x, const fi__size *before,
                                    const fi__size *coarse, const int64_t *stride) {
    int spatial = fi__rank(x) - 2, order[FI_MAX_RANK] = {0};
    fi__size leading[FI_MAX_RANK] = FI__ZERO, trailing[FI_MAX_RANK] = FI__ZERO;
    fi__shape split = fi__make_shape(g->job, 2, x->shape.dims), merged = x->shape;
    order[1 + spatial] = 1;
    for (int i = 0; i < spatial; i++) {
        if (before) leading[2 + i] = before[i];
        fi__size end = fi__size_add(leading[2 + i], fi__dim(x, 2 + i));
        trailing[2 + i] = fi__size_sub(fi__size_times(coarse[i], stride[i]), end);
        fi__append_dim(g->job, &split, coarse[i]);
        fi__append_dim(g->job, &split, fi__fixed(stride[i])); /* so no product can overflow */
        order[1 + i] = 3 + 2 * i;
        order[2 + spatial + i] = 2 + 2 * i;
        merged.dims[1] = fi__size_times(merged.dims[1], stride[i]);
        merged.dims[2 + i] = coarse[i];
    }
    x = fi__reshape(g, fi__pad(g, x, leading, trailing, fi__scalar(g, x->type, 0)), &split);
    return fi__reshape(g, fi__transpose(g, x, order), &merged);
}

/* Which taps of `filter` are its own, once it is padded to `taps` whole strides. Returns NULL if no
   mask is needed: zeros that are added to it, or to the input, would meet only finite numbers. */
static fi__value fi__own_taps(fi__graph *g, fi__value filter, const fi__size *taps,
                              const int64_t *stride) {
    fi__size before[FI_MAX_RANK] = FI__ZERO, after[FI_MAX_RANK] = FI__ZERO;
    fi__shape one = filter->shape, padded = filter->shape;
    one.dims[0] = one.dims[1] = fi__fixed(1);
    for (int axis = 2; axis < padded.rank; axis++) {
        padded.dims[axis] = fi__size_times(taps[axis - 2], stride[axis - 2]);
        after[axis] = fi__size_sub(padded.dims[axis], one.dims[axis]);
    }
    if (!fi__is_float(filter->type) ||
        (filter->is_weight && fi__surely_same_shape(&padded, &filter->shape)))
        return NULL;
    fi__value all = fi__broadcast(g, fi__scalar(g, FI_BOOL, 1), &one);
    return fi__broadcast(g, fi__pad(g, all, before, after, fi__scalar(g, FI_BOOL, 0)), &padded);
}

/* A strided convolution of a few channels, such as the first of an image network. */
static fi__value fi__unstride_input(fi__graph *g, fi__value conv) {
    const fi__conv_rule *old = &conv->as.conv;
    fi__conv_rule rule = *old;
    fi__value x = conv->inputs[0], filter = conv->inputs[1];
    fi__size taps[FI__MAX_SPATIAL] = FI__ZERO, coarse[FI__MAX_SPATIAL] = FI__ZERO;
    bool is_strided = false;
    for (int i = 0; i < fi__rank(x) - 2; i++) {
        if (old->dilation[i] != 1 || fi__least(fi__dim(filter, 2 + i)) < old->stride[i])
            return conv;
        is_strided |= old->stride[i] > 1;
        taps[i] = fi__size_ceil_over(fi__dim(filter, 2 + i), old->stride[i]);
        coarse[i] = fi__size_add(fi__dim(conv, 2 + i), fi__size_plus(taps[i], -1));
        rule.stride[i] = 1;
        rule.pad[i] = fi__fixed(0);
    }
    if (old->groups != 1 || !is_strided || fi__guess(fi__dim(x, 1)) > FI__CHANNELS_PER_STEP / 2)
        return conv;
    fi__value deep = fi__space_to_depth(g, x, old->pad, coarse, old->stride);
    fi__value unstrided = fi__conv(g, deep, fi__space_to_depth(g, filter, NULL, taps, old->stride),
                                   &rule, conv->shape.dims + 2);
    fi__value mask = fi__own_taps(g, filter, taps, old->stride);
    if (!mask) return unstrided;
    return fi__masked_conv(g, unstrided, fi__space_to_depth(g, mask, NULL, taps, old->stride));
}

/* Whether its windows are large, and lie side by side. */
static bool fi__cuts_patches(fi__value conv) {
    const fi__conv_rule *rule = &conv->as.conv;
    int spatial = fi__rank(conv) - 2;
    for (int i = 0; i < spatial; i++)
        if (rule->dilation[i] != 1 ||
            !fi__surely_is(fi__dim(conv->inputs[1], 2 + i), rule->stride[i]))
            return false;
    return rule->groups == 1 && rule->stride[spatial - 1] >= FI__NARROWEST_PATCH;
}

/* With its channels last, each row of a patch is contiguous, and so can pass for one pixel. */
static bool fi__has_patch_rows_in_place(fi__rewriter *r, fi__value conv) {
    const fi__conv_rule *rule = &conv->as.conv;
    fi__value x = conv->inputs[0];
    int last = fi__rank(x) - 3;
    return last == 1 && rule->stride[0] <= FI__LONGEST_TMA_STRIDE &&
           fi__surely_is(rule->pad[last], 0) && fi__inner_so_far(r, x) == 1 &&
           fi__is_whole_vectors(fi__dim(x, 1));
}

/* A product of each patch by the filter. Tiles can then split its depth among blocks. */
static fi__value fi__multiply_patches(fi__rewriter *r, fi__value conv) {
    fi__graph *g = r->g;
    fi__conv_rule rule = conv->as.conv;
    fi__value x = conv->inputs[0], filter = conv->inputs[1];
    int spatial = fi__rank(x) - 2, first = fi__has_patch_rows_in_place(r, conv) ? spatial - 1 : 0;
    fi__size before[FI_MAX_RANK] = FI__ZERO, coarse[FI_MAX_RANK] = FI__ZERO,
             taps[FI_MAX_RANK] = FI__ZERO;
    int64_t phases[FI_MAX_RANK] = {1, 1, 1};
    for (int i = 0; i < spatial; i++) {
        coarse[i] = fi__dim(i < first ? x : conv, 2 + i);
        taps[i] = i < first ? fi__dim(filter, 2 + i) : fi__fixed(1);
        if (i < first) continue;
        before[i] = rule.pad[i], phases[i] = rule.stride[i];
        rule.pad[i] = fi__fixed(0), rule.stride[i] = 1;
    }
    fi__value patches = fi__space_to_depth(g, x, before, coarse, phases);
    return fi__conv(g, patches, fi__space_to_depth(g, filter, NULL, taps, phases), &rule,
                    conv->shape.dims + 2);
}

/* A transposed filter [in, out per group, taps...] as an ordinary one with outputs ordered by
   group, phase and channel. */
static fi__value fi__phase_filter(fi__graph *g, fi__value filter, const fi__conv_rule *rule,
                                  const fi__size *taps) {
    fi__value phased = fi__space_to_depth(g, filter, NULL, taps, rule->stride);
    fi__size inputs = fi__size_over(fi__dim(filter, 0), rule->groups), outputs = fi__dim(phased, 1);
    fi__size all_taps = fi__stride_of(phased, 1), last_tap = fi__size_plus(all_taps, -1);
    fi__size grouped[] = {fi__fixed(rule->groups), inputs, outputs, all_taps};
    fi__value flipped =
        fi__slice(g, fi__reshape_to(g, phased, 4, grouped), 3, last_tap, all_taps, -1);
    fi__shape shape = phased->shape;
    shape.dims[0] = fi__size_times(outputs, rule->groups);
    shape.dims[1] = inputs;
    return fi__reshape(g, fi__swap_axes(g, flipped, 1, 2), &shape);
}

/* Interleaves the phases of `phased`, and crops the result to that of `conv`. */
static fi__value fi__depth_to_space(fi__graph *g, fi__value phased, fi__value conv) {
    const fi__conv_rule *rule = &conv->as.conv;
    int spatial = fi__rank(conv) - 2, order[FI_MAX_RANK] = {0, 1};
    fi__size split[FI_MAX_RANK] = {fi__dim(conv, 0), fi__fixed(rule->groups)};
    fi__size before[FI_MAX_RANK] = FI__ZERO, after[FI_MAX_RANK] = FI__ZERO;
    fi__shape whole = conv->shape;
    split[2 + spatial] = fi__size_over(fi__dim(conv, 1), rule->groups);
    order[2] = 2 + spatial;
    for (int i = 0; i < spatial; i++) {
        split[2 + i] = fi__fixed(rule->stride[i]);
        split[3 + spatial + i] = fi__dim(phased, 2 + i);
        order[3 + 2 * i] = 3 + spatial + i;
        order[4 + 2 * i] = 2 + i;
        whole.dims[2 + i] = fi__size_times(fi__dim(phased, 2 + i), rule->stride[i]);
        before[2 + i] = fi__size_times(rule->pad[i], -1);
        after[2 + i] =
            fi__size_sub(fi__size_add(fi__dim(conv, 2 + i), rule->pad[i]), whole.dims[2 + i]);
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
    fi__size taps[FI__MAX_SPATIAL] = FI__ZERO, coarse[FI__MAX_SPATIAL] = FI__ZERO;
    bool is_depthwise = old->groups > 1 && fi__surely_is(fi__dim(x, 1), old->groups);
    if (is_depthwise) return conv; /* a direct kernel is better */
    rule.transposed = false;
    for (int i = 0; i < fi__rank(x) - 2; i++) {
        if (old->dilation[i] != 1 && old->stride[i] != 1) return conv;
        fi__size end = fi__size_add(fi__dim(conv, 2 + i), old->pad[i]);
        taps[i] = fi__size_ceil_over(fi__dim(filter, 2 + i), old->stride[i]);
        coarse[i] = fi__size_max(fi__size_ceil_over(end, old->stride[i]), fi__fixed(1));
        rule.stride[i] = 1;
        rule.pad[i] = fi__size_times(fi__size_plus(taps[i], -1), old->dilation[i]);
    }
    fi__value phased = fi__conv(g, x, fi__phase_filter(g, filter, old, taps), &rule, coarse);
    fi__value mask = fi__own_taps(g, filter, taps, old->stride);
    if (mask) phased = fi__masked_conv(g, phased, fi__phase_filter(g, mask, old, taps));
    return fi__depth_to_space(g, phased, conv);
}

fi__value fi__remove_strides(fi__rewriter *r, fi__value node) {
    if (node->primitive != FI__CONV || fi__filter_mask(node)) return node;
    if (node->as.conv.transposed) return fi__unstride_output(r->g, node);
    fi__value unstrided = fi__unstride_input(r->g, node);
    return unstrided == node && fi__cuts_patches(node) ? fi__multiply_patches(r, node) : unstrided;
}
