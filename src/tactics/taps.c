/* The terms of a convolution's sums, as expressions. */
#include "tactics/tactics.h"

/* The taps that can meet one result. Only every `stride`th does in a transposed convolution. */
static fi__size fi__taps_met(fi__value conv, int spatial_axis) {
    const fi__conv_rule *rule = &conv->as.conv;
    fi__size taps = fi__dim(conv->inputs[1], 2 + spatial_axis);
    return rule->transposed && rule->dilation[spatial_axis] == 1
               ? fi__size_ceil_over(taps, rule->stride[spatial_axis])
               : taps;
}

/* Turns `tap`, which counts the taps met, into a filter coordinate, and finds its input position.
   Returns the condition under which they exist. */
static fi__expr fi__meet(fi__program *p, fi__value conv, int i, fi__index result, fi__index *tap,
                         fi__index *input) {
    const fi__conv_rule *rule = &conv->as.conv;
    fi__size stride = fi__fixed(rule->stride[i]), pad = rule->pad[i];
    int64_t dilation = rule->dilation[i];
    fi__index none = FI__ZERO, phase;
    fi__expr exists = NULL;
    if (!rule->transposed) {
        fi__index corner =
            fi__add_scaled(p, fi__offset_by(none, fi__size_times(pad, -1)), result, stride);
        *input = fi__add_times(p, corner, *tap, dilation);
    } else if (dilation == 1) {
        *input =
            fi__add_times(p, fi__divide(p, fi__offset_by(result, pad), stride, &phase), *tap, -1);
        *tap = fi__add_scaled(p, phase, *tap, stride);
        exists = fi__inside(p, *tap, fi__dim(conv->inputs[1], 2 + i));
    } else {
        *input = fi__divide(p, fi__add_times(p, fi__offset_by(result, pad), *tap, -dilation),
                            stride, &phase);
        exists = fi__inside(p, phase, fi__fixed(1));
    }
    return fi__both(p, exists, fi__inside(p, *input, fi__dim(conv->inputs[0], 2 + i)));
}

fi__walk fi__conv_steps(fi__value conv) {
    fi__walk steps = {conv->shape, 1, 1, false};
    steps.shape.dims[0] = fi__fixed(1);
    steps.shape.dims[1] = fi__size_over(fi__dim(conv->inputs[0], 1), conv->as.conv.groups);
    for (int axis = 2; axis < fi__rank(conv); axis++)
        steps.shape.dims[axis] = fi__taps_met(conv, axis - 2);
    return steps;
}

fi__expr fi__conv_term(fi__program *p, fi__value conv, const fi__memref *filter,
                       const fi__coordinates *place, fi__index step) {
    fi__value x = conv->inputs[0], mask = fi__filter_mask(conv);
    int64_t groups = conv->as.conv.groups;
    fi__walk steps = fi__conv_steps(conv);
    fi__coordinates tap = fi__walk_to(p, &steps, step), source = *place;
    fi__index within_group;
    tap.at[0] = place->at[1];
    source.at[1] = tap.at[1];
    if (groups > 1) {
        fi__index own_group =
            fi__divide(p, place->at[1], fi__size_over(fi__dim(conv, 1), groups), &within_group);
        source.at[1] = fi__add_scaled(p, tap.at[1], own_group, steps.shape.dims[1]);
    }
    fi__expr exists = NULL;
    for (int axis = 2; axis < fi__rank(x); axis++)
        exists =
            fi__both(p, exists,
                     fi__meet(p, conv, axis - 2, place->at[axis], &tap.at[axis], &source.at[axis]));
    /* A load that is not wanted gives 0, but a computed input may give anything. */
    fi__expr element = fi__evaluate(p, x, &source, exists);
    fi__expr zero = fi__immediate(p, x->type, fi__reduce_identity(FI__ADD, x->type), 0);
    if (element->form != FI__LOAD)
        element = fi__compute(p, FI__WHERE, x->type, exists, element, zero);
    if (mask)
        element =
            fi__compute(p, FI__WHERE, x->type, fi__evaluate(p, mask, &tap, NULL), element, zero);
    fi__expr weight =
        filter ? fi__load(p, filter, &tap, exists) : fi__evaluate(p, conv->inputs[1], &tap, exists);
    return fi__compute(p, FI__MUL, conv->type, element, weight, NULL);
}

fi__expr fi__recompute_if_nan(fi__kernel_desc *desc, fi__value conv, const fi__coordinates *place,
                              fi__expr sum) {
    fi__program *p = desc->program;
    fi__walk steps = fi__conv_steps(conv);
    desc->steps = fi__walk_length(&steps);
    fi__index step = fi__counter(p, "step", desc->steps, FI__IN_LOOP, false);
    fi__expr term = fi__conv_term(p, conv, NULL, place, step);
    fi__expr total = fi__total(p, FI__ADD, conv->type, term, FI__IN_LOOP, true);
    total->operands[2] = sum;
    return total;
}
