/* Matrix work as a plain loop for each result, with no tensor cores. It takes any type and any
   convolution, and is the fastest way for depthwise ones. */
#include "tactics/tactics.h"

/* [outputs, inputs per group, taps...], with outputs contiguous so that lanes load them at once. */
static fi__memref fi__direct_filter(fi__lowering *l, fi__value conv) {
    fi__value filter = conv->inputs[1];
    fi__shape shape = filter->shape;
    if (conv->as.conv.transposed) {
        int64_t groups = conv->as.conv.groups;
        fi__size split[] = {fi__fixed(groups), fi__size_over(shape.dims[0], groups), shape.dims[1],
                            fi__span(&shape, 2, shape.rank)};
        shape.dims[0] = fi__dim(conv, 1);
        shape.dims[1] = split[1];
        filter = fi__swap_axes(l->g, fi__reshape_to(l->g, filter, 4, split), 1, 2);
        filter = fi__reshape(l->g, filter, &shape);
    }
    filter = fi__pad_to(l->g, filter, 0, fi__size_round_up(shape.dims[0], FI__CHANNEL_ALIGNMENT));
    return fi__materialize(l, filter, fi__right_type(l, conv), 0);
}

static void fi__build_direct_conv(fi__lowering *l, const fi__group *group,
                                  const fi__candidate *candidate) {
    fi__value conv = group->anchor;
    bool is_plain = !fi__packed_weight(conv);
    fi__memref filter = FI__ZERO;
    if (is_plain) filter = fi__direct_filter(l, conv);
    fi__walk steps = fi__conv_steps(conv);
    fi__loop loop =
        fi__begin_loop(l, group, 1, fi__lanes_for(fi__right_type(l, conv)), &steps.shape);
    fi__expr term =
        fi__conv_term(loop.desc.program, conv, is_plain ? &filter : NULL, &loop.place, loop.step);
    fi__end_loop(l, group, &loop, term, candidate->name);
}

static void fi__build_direct_matmul(fi__lowering *l, const fi__group *group,
                                    const fi__candidate *candidate) {
    fi__value matmul = group->anchor, a = matmul->inputs[0], b = matmul->inputs[1];
    bool is_plain = fi__applies_weight(matmul) && !fi__packed_weight(matmul);
    fi__memref weight = FI__ZERO;
    if (is_plain) weight = fi__plain_weight(l, b, fi__right_type(l, matmul));
    fi__shape steps = fi__make_shape(l->job, 1, &a->shape.dims[2]);
    fi__loop loop = fi__begin_loop(l, group, 2, fi__lanes_for(matmul->type), &steps);
    fi__program *p = loop.desc.program;
    fi__coordinates in_a = loop.place, in_b = loop.place;
    in_a.at[2] = in_b.at[1] = loop.step;
    fi__expr left = fi__evaluate(p, a, &in_a, NULL);
    fi__expr right = is_plain ? fi__load(p, &weight, &in_b, NULL) : fi__evaluate(p, b, &in_b, NULL);
    fi__end_loop(l, group, &loop, fi__compute(p, FI__MUL, matmul->type, left, right, NULL),
                 candidate->name);
}

void fi__propose_direct(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    const double share_of_peak = 0.11837;
    fi__value anchor = group->anchor;
    double bytes =
        (double)(fi__guess(fi__count(anchor)) + fi__guess(fi__count(anchor->inputs[0]))) *
        (double)fi_type_size(fi__matrix_type(l, anchor));
    fi__unit unit = anchor->type == FI_F64 ? FI__DOUBLE_UNIT : FI__FLOAT_UNIT;
    double microseconds =
        fi__streaming_microseconds(l->card, bytes) +
        2 * fi__multiply_adds(anchor, fi__guess) / (share_of_peak * fi__flop_rate(l->card, unit));
    bool is_conv = anchor->primitive == FI__CONV;
    if (!is_conv || fi__guess(fi__dim(anchor->inputs[0], 1)) > anchor->as.conv.groups)
        microseconds *= 3;
    /* One thread walks the whole depth. */
    double depth = fi__multiply_adds(anchor, fi__guess) / (double)fi__guess(fi__count(anchor));
    microseconds += 20 * depth / l->card->cycles;
    fi__propose(l, choices, "direct", microseconds,
                is_conv ? fi__build_direct_conv : fi__build_direct_matmul, NULL)
        ->decodes_weight = true;
}
