/* A convolution of an image whose pixels are repeated, as after nearest upsampling, meets each
   pixel with several taps. Polyphase decomposition makes it a smaller convolution for each phase of
   its result (even rows and odd columns, say), with those taps summed: 4/9 of the work for a 3x3
   filter on a doubled image, and no large input. Concatenations interleave the phases in place. */
#include "passes/quantization.h"

enum {
    FI__MOST_PHASES = 4,
    FI__FEWEST_PHASE_PIXELS = 2048 /* with fewer, reading the filters outlasts using them */
};

/* Phases are numbered in row-major order. */
typedef struct fi__phases {
    int64_t repeats[FI__MAX_SPATIAL];
    int count;
    fi__value values[FI__MOST_PHASES];
} fi__phases;

/* The image that `x` repeats, or NULL. */
static fi__value fi__unrepeated(fi__graph *g, fi__value x, fi__phases *phases) {
    if (x->primitive != FI__RESHAPE || x->inputs[0]->primitive != FI__VIEW) return NULL;
    fi__value view = x->inputs[0];
    fi__view_rule rule = view->as.view;
    fi__shape shape = x->shape;
    int at = 0;
    for (int axis = 0; axis < fi__rank(x); axis++, at++) {
        if (at >= fi__rank(view)) return NULL;
        shape.dims[axis] = fi__dim(view, at);
        rule.source[axis] = rule.source[at];
        rule.step[axis] = rule.step[at];
        int64_t repeats = fi__guess(fi__size_div(fi__dim(x, axis), shape.dims[axis]));
        if (!fi__surely_equal(fi__size_times(shape.dims[axis], repeats), fi__dim(x, axis)))
            return NULL;
        if (axis >= 2) phases->repeats[axis - 2] = repeats;
        if (repeats == 1) continue;
        if (axis < 2 || ++at == fi__rank(view) || !fi__surely_is(fi__dim(view, at), repeats) ||
            rule.step[at] || phases->count * repeats > FI__MOST_PHASES)
            return NULL;
        phases->count *= (int)repeats;
    }
    return phases->count > 1 ? fi__view(g, view->inputs[0], &shape, &rule) : NULL;
}

/* Sums runs of `length` taps along `axis`, of which the first run lacks `missing`. */
static fi__value fi__sum_taps(fi__graph *g, fi__value filter, int axis, int64_t length,
                              int64_t missing) {
    fi__size taps = fi__size_plus(fi__dim(filter, axis), missing);
    fi__size runs = fi__size_ceil_over(taps, length);
    fi__size after = fi__size_sub(fi__size_times(runs, length), taps);
    fi__value padded = fi__pad_axis(g, filter, axis, fi__fixed(missing), after, 0);
    fi__value sum = fi__slice(g, padded, axis, fi__fixed(0), runs, length);
    for (int64_t i = 1; i < length; i++)
        sum = fi__add(g, sum, fi__slice(g, padded, axis, fi__fixed(i), runs, length));
    return sum;
}

static fi__value fi__convolve_phase(fi__graph *g, fi__value conv, fi__value image,
                                    const fi__phases *phases, int64_t number) {
    fi__conv_rule rule = conv->as.conv;
    fi__value filter = conv->inputs[1];
    fi__size extents[FI__MAX_SPATIAL] = FI__ZERO;
    for (int i = FI__MAX_SPATIAL - 1; i >= 0; i--) {
        if (2 + i >= fi__rank(conv)) continue;
        int64_t repeats = phases->repeats[i], first_tap = number % repeats - fi__pin(rule.pad[i]);
        int64_t pad = fi__ceil_div(FI__MAX(-first_tap, 0), repeats);
        filter = fi__sum_taps(g, filter, 2 + i, repeats, first_tap + pad * repeats);
        rule.pad[i] = fi__fixed(pad);
        extents[i] = fi__size_over(fi__dim(conv, 2 + i), repeats);
        number /= repeats;
    }
    return fi__conv(g, image, filter, &rule, extents);
}

/* Notes the result's phases, for the maps that follow. */
static fi__value fi__interleave(fi__rewriter *r, const fi__phases *phases, const fi__shape *shape) {
    fi__graph *g = r->g;
    fi__value pieces[FI__MOST_PHASES] = {NULL};
    fi__shape apart = fi__make_shape(g->job, 2, shape->dims);
    for (int axis = 2; axis < shape->rank; axis++) {
        fi__append_dim(g->job, &apart, fi__size_over(shape->dims[axis], phases->repeats[axis - 2]));
        fi__append_dim(g->job, &apart, fi__fixed(1));
    }
    int count = phases->count;
    for (int i = 0; i < count; i++) pieces[i] = fi__reshape(g, phases->values[i], &apart);
    for (int axis = shape->rank - 1; axis >= 2; axis--) {
        int repeats = (int)phases->repeats[axis - 2];
        for (int first = 0; first < count; first += repeats)
            pieces[first / repeats] = fi__concat(g, pieces + first, repeats, 2 * axis - 1);
        count /= repeats;
    }
    fi__value whole = fi__reshape(g, pieces[0], shape);
    fi__table_put(g->job, &g->job->scratch, &r->notes, whole->key,
                  FI__COPY(g->job, &g->job->scratch, fi__phases, phases, 1));
    return whole;
}

/* Sums of taps would no longer be levels. */
static bool fi__multiplies_levels(fi__graph *g, fi__value conv) {
    const fi__origin *origin = NULL;
    fi__levels levels;
    return fi__match_levels(g, conv->inputs[0], &levels, &origin) &&
           fi__match_levels(g, conv->inputs[1], &levels, &origin);
}

static fi__value fi__split_convolution(fi__rewriter *r, fi__value conv) {
    const fi__conv_rule *rule = &conv->as.conv;
    fi__value x = conv->inputs[0], filter = conv->inputs[1];
    fi__phases phases = {{1, 1, 1}, 1, {NULL}};
    bool is_plain = !rule->transposed && rule->groups == 1 && filter->is_weight &&
                    !fi__filter_mask(conv) && fi__is_float(conv->type) && !conv->is_constant;
    fi__value image = is_plain ? fi__unrepeated(r->g, x, &phases) : NULL;
    if (!image || fi__multiplies_levels(r->g, conv)) return conv;
    fi__size pixels = fi__size_mul(fi__dim(image, 0), fi__stride_of(image, 1));
    if (fi__guess(pixels) < FI__FEWEST_PHASE_PIXELS) return conv;
    for (int i = 0; i < fi__rank(conv) - 2; i++)
        if (rule->stride[i] != 1 || rule->dilation[i] != 1 || !fi__is_fixed(rule->pad[i]) ||
            !fi__surely_multiple(fi__dim(conv, 2 + i), fi__fixed(phases.repeats[i])) ||
            fi__least(fi__dim(filter, 2 + i)) < phases.repeats[i])
            return conv;
    fi__job *job = r->g->job;
    r->g->origin =
        fi__join_origins(job, r->g->origin, fi__join_origins(job, x->origin, x->inputs[0]->origin));
    for (int i = 0; i < phases.count; i++)
        phases.values[i] = fi__convolve_phase(r->g, conv, image, &phases, i);
    return fi__interleave(r, &phases, &conv->shape);
}

/* A bias or an activation is applied to each phase, and so becomes its epilogue. */
static fi__value fi__map_phases(fi__rewriter *r, fi__value map) {
    const fi__phases *inputs[3] = {NULL, NULL, NULL}, *some = NULL;
    for (int i = 0; i < map->input_count; i++) {
        fi__value x = map->inputs[i];
        inputs[i] = (const fi__phases *)fi__table_get(&r->notes, x->key);
        bool suits =
            inputs[i]
                ? !fi__broadcasts(map, x) &&
                      (!some || !memcmp(some->repeats, inputs[i]->repeats, sizeof some->repeats))
                : (x->is_weight || fi__is_splat(x)) && fi__surely_is(fi__stride_of(x, 1), 1);
        if (!suits) return map;
        if (inputs[i]) some = inputs[i];
    }
    if (!some) return map;
    fi__phases mapped = *some;
    for (int phase = 0; phase < mapped.count; phase++) {
        fi__value operands[3] = {NULL, NULL, NULL};
        for (int i = 0; i < map->input_count; i++)
            operands[i] = inputs[i] ? inputs[i]->values[phase] : map->inputs[i];
        mapped.values[phase] = fi__same_map_of(r->g, map, operands);
    }
    return fi__interleave(r, &mapped, &map->shape);
}

fi__value fi__split_upsampled_conv(fi__rewriter *r, fi__value node) {
    if (node->primitive == FI__CONV) return fi__split_convolution(r, node);
    bool may_follow = r->notes.count && fi__is_own_map(node) && !fi__is_map_with(node, FI__RETYPES);
    return may_follow ? fi__map_phases(r, node) : node;
}
