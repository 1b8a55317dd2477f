/* Takes zero points off after a product of bytes, in exact integers:
       sum (a - za)(b - zb) = sum ab - za sum (b - zb) - zb sum a.
   A convolution's sums go over the taps that meet its input, so the second term is smaller at the
   borders. It comes from a short table, by how many taps miss at each end of each axis. */
#include "passes/quantization.h"

enum { FI__MOST_BORDER_CASES = 256 };

typedef struct fi__borders {
    int64_t taps[FI__MAX_SPATIAL];                           /* 0 for an axis that it lacks */
    int64_t before[FI__MAX_SPATIAL], after[FI__MAX_SPATIAL]; /* 1 + the most taps that miss */
    int64_t cases;                                           /* 0 if there are too many */
} fi__borders;

/* How far the window at position 0 reaches beyond the end of the input. */
static fi__size fi__first_overhang(fi__value conv, int i) {
    fi__size gaps = fi__size_plus(fi__dim(conv->inputs[1], 2 + i), -1);
    fi__size reach = fi__size_plus(fi__size_times(gaps, conv->as.conv.dilation[i]), 1);
    return fi__size_sub(reach, fi__size_add(conv->as.conv.pad[i], fi__dim(conv->inputs[0], 2 + i)));
}

static fi__size fi__last_overhang(fi__value conv, int i) {
    fi__size gaps = fi__size_plus(fi__dim(conv, 2 + i), -1);
    return fi__size_add(fi__first_overhang(conv, i), fi__size_times(gaps, conv->as.conv.stride[i]));
}

static int64_t fi__border_cases(fi__size overhang, int64_t dilation, int64_t taps) {
    return 1 + FI__MIN(fi__ceil_div(FI__MAX(fi__most(overhang), 0), dilation), taps);
}

static fi__borders fi__borders_of(fi__value conv) {
    const fi__conv_rule *rule = &conv->as.conv;
    fi__borders borders = FI__ZERO;
    borders.cases = fi__is_fixed(fi__count(conv->inputs[1]));
    for (int i = 0; i < fi__rank(conv) - 2; i++) {
        fi__size overhang = fi__last_overhang(conv, i);
        borders.taps[i] = fi__most(fi__dim(conv->inputs[1], 2 + i));
        borders.before[i] = fi__border_cases(rule->pad[i], rule->dilation[i], borders.taps[i]);
        borders.after[i] = fi__border_cases(overhang, rule->dilation[i], borders.taps[i]);
        double cases = (double)borders.cases * (double)borders.before[i] * (double)borders.after[i];
        borders.cases = cases > FI__MOST_BORDER_CASES ? 0 : (int64_t)cases;
    }
    return borders;
}

static bool fi__tap_meets(const fi__borders *borders, int64_t which, int64_t tap) {
    for (int i = FI__MAX_SPATIAL - 1; i >= 0; i--) {
        if (!borders->taps[i]) continue;
        int64_t after = which % borders->after[i], own = tap % borders->taps[i];
        int64_t before = which / borders->after[i] % borders->before[i];
        if (own < before || own >= borders->taps[i] - after) return false;
        which /= borders->after[i] * borders->before[i], tap /= borders->taps[i];
    }
    return true;
}

/* int32 [cases, 1, taps]: 1 for each tap that meets the input. */
static fi__value fi__meeting_taps(fi__graph *g, const fi__borders *borders, int64_t all_taps) {
    int32_t *meets = FI__NEW(g->job, int32_t, borders->cases * all_taps);
    for (int64_t at = 0; at < borders->cases * all_taps; at++)
        meets[at] = fi__tap_meets(borders, at / all_taps, at % all_taps);
    const int64_t dims[] = {borders->cases, 1, all_taps};
    fi__shape shape = fi__fixed_shape(g->job, 3, dims);
    return fi__literal(g, FI_I32, &shape, meets);
}

/* `which` with a further digit: the taps that miss where a window overhangs so far. */
static fi__value fi__with_missed_taps(fi__graph *g, fi__value which, fi__value overhang,
                                      int64_t dilation, int64_t cases) {
    if (cases == 1) return which;
    fi__value missed = fi__over(g, fi__plus(g, overhang, (double)(dilation - 1)), (double)dilation);
    missed = fi__clamp(g, missed, 0, (double)(cases - 1));
    return which ? fi__add(g, fi__times(g, which, (double)cases), missed) : missed;
}

/* The row of the table for each position of the result. */
static fi__value fi__border_case(fi__graph *g, fi__value conv, const fi__borders *borders) {
    const fi__conv_rule *rule = &conv->as.conv;
    fi__value which = NULL;
    for (int i = 0; i < fi__rank(conv) - 2; i++) {
        fi__value travel = fi__iota_along(g, FI_I32, fi__dim(conv, 2 + i), 2 + i, fi__rank(conv));
        travel = fi__times(g, travel, (double)rule->stride[i]);
        fi__value before = fi__plus_size(g, fi__neg(g, travel), rule->pad[i]);
        fi__value after = fi__plus_size(g, travel, fi__first_overhang(conv, i));
        which = fi__with_missed_taps(g, which, before, rule->dilation[i], borders->before[i]);
        which = fi__with_missed_taps(g, which, after, rule->dilation[i], borders->after[i]);
    }
    return which ? fi__clamp_to_axis(g, which, fi__fixed(borders->cases)) : NULL;
}

/* `factor` times the sums of `steps`, a filter, over the taps that meet the input. */
static fi__value fi__filter_sums(fi__graph *g, fi__value conv, fi__value steps, fi__value factor,
                                 const fi__borders *borders) {
    int rank = fi__rank(conv);
    if (borders->cases <= 1) {
        fi__value sums = fi__sum_over(g, steps, fi__axes_from(1, rank));
        return fi__mul(g, fi__along(g, sums, 1, rank), factor);
    }
    fi__size dims[] = {fi__fixed(1), fi__dim(steps, 0), fi__span(&steps->shape, 2, rank)};
    fi__value by_tap = fi__reshape_to(g, fi__sum_over(g, steps, 1u << 1), 3, dims);
    fi__value meets = fi__meeting_taps(g, borders, fi__most(dims[2]));
    fi__value table = fi__sum_over(g, fi__mul(g, by_tap, meets), 1u << 2);
    fi__shape shape = conv->shape;
    for (int axis = 2; axis < rank; axis++) shape.dims[axis] = fi__fixed(1);
    shape.dims[0] = fi__fixed(borders->cases);
    table = fi__mul(g, fi__reshape(g, table, &shape), factor);
    return fi__gather(g, table, fi__border_case(g, conv, borders), 0);
}

/* Of the levels in each window, for each output of its group. */
static fi__value fi__window_sums(fi__graph *g, fi__value conv, fi__value levels) {
    int rank = fi__rank(conv);
    fi__size groups = fi__fixed(conv->as.conv.groups), repeats[FI_MAX_RANK];
    fi__shape by_group = levels->shape;
    by_group.dims[1] = groups;
    fi__shape split = fi__with_axis(g->job, &by_group, 2, fi__dim(conv->inputs[1], 1));
    fi__value sums = fi__sum_over(g, fi__cast(g, fi__reshape(g, levels, &split), FI_I32), 1u << 2);
    sums = fi__reshape(g, sums, &by_group);
    sums = fi__windows(g, sums, &conv->as.conv, conv->shape.dims + 2,
                       conv->inputs[1]->shape.dims + 2, fi__scalar(g, FI_I32, 0));
    unsigned taps = fi__axes_from(rank, fi__rank(sums));
    sums = fi__drop_axes(g, fi__sum_over(g, sums, taps), taps);
    if (conv->as.conv.groups == 1) return sums;
    for (int axis = 0; axis < rank; axis++) repeats[axis] = fi__fixed(1);
    repeats[1] = fi__size_div(fi__dim(conv, 1), groups);
    return fi__repeat(g, sums, repeats, true);
}

/* The same convolution, of its input padded with zeros, whose level is the zero point. */
static fi__value fi__conv_of_padded(fi__graph *g, fi__value conv, fi__levels *a) {
    fi__conv_rule rule = conv->as.conv;
    fi__size before[FI_MAX_RANK] = FI__ZERO, after[FI_MAX_RANK] = FI__ZERO;
    for (int i = 0; i < fi__rank(conv) - 2; i++) {
        after[2 + i] = fi__size_max(fi__last_overhang(conv, i), fi__fixed(0));
        before[2 + i] = rule.pad[i];
        rule.pad[i] = fi__fixed(0);
    }
    a->stored =
        fi__pad(g, a->stored, before, after, fi__cast_parameter(g, a->zero, a->stored->type));
    fi__value x = fi__pad(g, conv->inputs[0], before, after, fi__scalar(g, conv->type, 0));
    return fi__conv(g, x, conv->inputs[1], &rule, conv->shape.dims + 2);
}

/* The last term. */
static fi__value fi__input_sums(fi__graph *g, fi__value product, fi__value levels, fi__value zero) {
    bool is_conv = product->primitive == FI__CONV;
    fi__value sums = is_conv ? fi__window_sums(g, product, levels)
                             : fi__sum_over(g, fi__cast(g, levels, FI_I32), 1u << 2);
    return fi__mul(g, sums, is_conv ? fi__along(g, zero, 1, fi__rank(product)) : zero);
}

fi__value fi__sum_steps(fi__graph *g, fi__value product, fi__levels a, fi__levels b) {
    bool is_conv = product->primitive == FI__CONV;
    fi__borders borders = FI__ZERO;
    if (a.zero) a.zero = fi__cast_parameter(g, a.zero, FI_I32);
    if (b.zero) b.zero = fi__cast_parameter(g, b.zero, FI_I32);
    if (is_conv && a.zero) {
        borders = fi__borders_of(product);
        if (!borders.cases) product = fi__conv_of_padded(g, product, &a);
    }
    fi__value of_input = b.zero ? fi__input_sums(g, product, a.stored, b.zero) : NULL;
    /* What follows two anchors is the epilogue of the later, which must be the product. */
    fi__mark_step(g);
    fi__value sums = fi__narrow_product(g, product, a.stored, b.stored);
    if (a.zero) {
        fi__value steps = fi__cast(g, b.stored, FI_I32);
        if (b.zero) steps = fi__sub(g, steps, b.zero);
        fi__value of_weight = is_conv ? fi__filter_sums(g, product, steps, a.zero, &borders)
                                      : fi__mul(g, fi__sum_over(g, steps, 1u << 1), a.zero);
        sums = fi__sub(g, sums, of_weight);
    }
    return of_input ? fi__sub(g, sums, of_input) : sums;
}
