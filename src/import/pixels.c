/* Float NCHW inputs and outputs that the caller passes as uint8 NHWC. The conversion is a few more
   maps and views, which fuse into the first and last kernels. */
#include "import/script.h"

#include "base/text.h"

#include <math.h>

enum { FI__MOST_PIXEL_CHANNELS = 4 };

static const int fi__channels_first[] = {0, 3, 1, 2}, fi__channels_last[] = {0, 2, 3, 1};

/* ---- The interface ---- */

/* An output may leave its type and its rank to be found. */
static bool fi__may_be_picture(const fi_tensor_info *info) {
    return (!info->type || fi__is_float(info->type)) &&
           (info->rank < 0 || (info->rank == 4 && info->shape[1] <= FI__MOST_PIXEL_CHANNELS));
}

static void fi__check_binding(fi__job *job, const fi_pixel_binding *binding) {
    double sum = binding->scale;
    for (int i = 0; i < FI__MOST_PIXEL_CHANNELS; i++)
        sum += (double)binding->mean[i] + binding->deviation[i];
    if (!isfinite(sum))
        fi__fail(job, FI_ERROR_ARGUMENT, "the pixel binding \"%s\" has a number that is not finite",
                 binding->name);
}

static void fi__describe_as_pixels(fi_tensor_info *info) {
    const fi_tensor_info declared = *info;
    info->type = FI_U8;
    info->rank = 4;
    for (int axis = 0; axis < 4; axis++) {
        info->shape[axis] = declared.rank < 0 ? -1 : declared.shape[fi__channels_last[axis]];
        info->symbols[axis] = declared.symbols[fi__channels_last[axis]];
    }
}

/* Not optional inputs: old files list their filters as such, and a wildcard would match those. */
static bool fi__is_bindable(const fi__script *script, int slot) {
    int output = slot - fi__output_slot(script, 0);
    return slot < script->input_count || (output >= 0 && output < script->own_output_count);
}

const fi__pixel_slot *fi__bind_pixels(fi__job *job, fi__arena *arena, const fi__script *script,
                                      fi_tensor_info *infos) {
    const fi_options *options = job->options;
    int count = fi__random_slot(script);
    fi__pixel_slot *slots = FI__KEEP(job, arena, fi__pixel_slot, count);
    for (int b = 0; b < options->pixel_binding_count; b++) {
        const fi_pixel_binding *binding = &options->pixel_bindings[b];
        bool is_used = false;
        fi__check_binding(job, binding);
        for (int i = 0; i < count; i++) {
            if (!fi__is_bindable(script, i) || !fi__matches(infos[i].name, binding->name) ||
                !fi__may_be_picture(&infos[i]))
                continue;
            fi__pixel_slot slot = {binding, infos[i].type};
            slots[i] = slot;
            is_used = true;
        }
        if (!is_used)
            fi__fail(job, FI_ERROR_ARGUMENT,
                     "the pixel binding \"%s\" matches no input or output that is float NCHW, with "
                     "at most 4 channels",
                     binding->name);
    }
    for (int i = 0; i < count; i++)
        if (slots[i].binding) fi__describe_as_pixels(&infos[i]);
    return slots;
}

/* ---- The conversions ---- */

static void fi__check_picture(fi__job *job, const char *name, fi__value x) {
    if (fi__rank(x) != 4 || !fi__is_float(x->type) ||
        fi__guard_above(fi__dim(x, 1), FI__MOST_PIXEL_CHANNELS))
        fi__fail(job, FI_ERROR_INPUT,
                 "\"%s\" is bound as pixels, but in the model it is %s %s, and not float NCHW with "
                 "at most 4 channels",
                 name, fi__shape_text(job, &x->shape), fi_type_name(x->type));
}

/* Grey and alpha stay where they are. */
static fi__value fi__in_bound_order(fi__graph *g, const fi_pixel_binding *binding, fi__value x) {
    int64_t channels = fi__pin(fi__dim(x, 1));
    if (!binding->is_bgr || channels < 3) return x;
    const fi__value pieces[] = {fi__slice(g, x, 1, fi__fixed(2), fi__fixed(3), -1),
                                fi__fixed_slice(g, x, 1, 3, channels - 3)};
    return fi__concat(g, pieces, channels > 3 ? 2 : 1, 1);
}

static fi__value fi__by_channel(fi__graph *g, const float *numbers, int64_t channels) {
    int64_t dims[] = {1, 1, 1, 1};
    for (int i = 1; i < channels; i++)
        if (numbers[i] != numbers[0]) dims[1] = channels;
    fi__shape shape = fi__fixed_shape(g->job, 4, dims);
    return fi__literal(g, FI_F32, &shape, numbers);
}

/* From bytes to the model's values, or back. */
static fi__value fi__rescale(fi__graph *g, const fi_pixel_binding *binding, fi__value x,
                             bool is_back) {
    double scale = binding->scale != 0 ? binding->scale : 1.0 / 255;
    float factors[FI__MOST_PIXEL_CHANNELS], terms[FI__MOST_PIXEL_CHANNELS];
    for (int i = 0; i < FI__MOST_PIXEL_CHANNELS; i++) {
        double deviation = binding->deviation[i] != 0 ? binding->deviation[i] : 1;
        factors[i] = (float)(is_back ? deviation / scale : scale / deviation);
        terms[i] = (float)(binding->mean[i] / (is_back ? scale : -deviation));
    }
    int64_t channels = fi__pin(fi__dim(x, 1));
    fi__value scaled = fi__mul(g, fi__cast(g, x, FI_F32), fi__by_channel(g, factors, channels));
    return fi__add(g, scaled, fi__by_channel(g, terms, channels));
}

fi__value fi__from_pixels(fi__graph *g, const fi__pixel_slot *slot, const char *name,
                          fi__value pixels) {
    fi__value x = fi__cast(g, fi__transpose(g, pixels, fi__channels_first), FI_F32);
    fi__check_picture(g->job, name, x);
    return fi__cast(g,
                    fi__rescale(g, slot->binding, fi__in_bound_order(g, slot->binding, x), false),
                    slot->type);
}

fi__value fi__to_pixels(fi__graph *g, const fi__pixel_slot *slot, const char *name, fi__value x) {
    fi__check_picture(g->job, name, x);
    fi__value levels = fi__unary(g, FI__ROUND, fi__rescale(g, slot->binding, x, true));
    fi__value bytes = fi__cast(g, fi__clamp(g, levels, 0, 255), FI_U8);
    return fi__transpose(g, fi__in_bound_order(g, slot->binding, bytes), fi__channels_last);
}
