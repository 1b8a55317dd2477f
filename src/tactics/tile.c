#include "tactics/tile.h"

enum { FI__GROUP_MULTIPLE = 16 };   /* channels: a step in 16 bits, and the narrowest tile */
enum { FI__MOST_GROUPS = 1 << 16 }; /* widening them is linear in their number */

static fi__value fi__reshape_filter(fi__graph *g, fi__value filter, int rank, const int64_t *dims) {
    fi__shape shape = fi__fixed_shape(g->job, rank, dims);
    return fi__reshape(g, filter, &shape);
}

/* Joins neighbouring groups until they fill whole steps and tiles, with zeros between them. */
static void fi__widen_groups(fi__graph *g, fi__planar_conv *conv) {
    fi__shape shape = conv->filter->shape;
    int64_t inputs = fi__pin(shape.dims[1]), outputs = fi__pin(shape.dims[0]) / conv->groups;
    int64_t taps = fi__pin(fi__span(&shape, 2, shape.rank)), joined = 1;
    int64_t step = FI__MAX(FI__STEP_BYTES / (int)fi_type_size(conv->type), (int)FI__GROUP_MULTIPLE);
    while (joined < conv->groups &&
           (conv->groups % joined || joined * inputs % step ||
            joined * outputs % FI__GROUP_MULTIPLE || joined * outputs < 2 * FI__GROUP_MULTIPLE))
        joined++;
    conv->groups /= joined;
    if (joined == 1) return;
    conv->is_padded = !fi__is_byte_integer(conv->type);
    /* Not an iota, which would make the filter no weight. */
    int64_t *positions = FI__NEW(g->job, int64_t, joined);
    for (int64_t i = 0; i < joined; i++) positions[i] = i;
    fi__shape list = fi__fixed_shape(g->job, 1, &joined);
    fi__value group = fi__literal(g, FI_I64, &list, positions);
    fi__value is_own =
        fi__binary(g, FI__EQUAL, fi__along(g, group, 1, 6), fi__along(g, group, 3, 6));
    int64_t apart[] = {conv->groups, joined, outputs, 1, inputs, taps};
    shape.dims[1] = fi__fixed(inputs * joined);
    conv->filter = fi__reshape(g,
                               fi__where(g, is_own, fi__reshape_filter(g, conv->filter, 6, apart),
                                         fi__scalar(g, conv->filter->type, 0)),
                               &shape);
}

bool fi__suits_tensor_cores(const fi__lowering *l, fi__value anchor) {
    fi_type type = fi__matrix_type(l, anchor);
    if (fi__is_byte_integer(type)) return true;
    if (fi__is_fp8_operand(type)) return l->card->features & FI__HAS_FP8;
    return (fi__is_half(type) || type == FI_F32) && fi__has_mma_for(l->card, type) &&
           !fi__is_exact_float(l, anchor);
}

static bool fi__is_batched_matmul(fi__value anchor) {
    return anchor->primitive == FI__MATMUL && !fi__is_unit(anchor, 0);
}

static bool fi__suits_tiles(fi__value anchor, const fi__conv_rule *rule) {
    bool is_depthwise = rule->groups > 1 && fi__is_unit(anchor->inputs[1], 1);
    bool is_batched = fi__is_batched_matmul(anchor);
    const fi__shape *filter = &anchor->inputs[1]->shape;
    /* A left operand that is a weight would be held once for each image. */
    return !anchor->is_weight && !rule->transposed && !is_depthwise &&
           !(is_batched && anchor->inputs[0]->is_weight) && rule->groups <= FI__MOST_GROUPS &&
           fi__is_fixed(fi__span(filter, is_batched, filter->rank));
}

/* The kernels count pixels, tiles and depth in 32 bits. */
static bool fi__fits_in_32_bits(const fi__planar_conv *conv) {
    double pixels = (double)fi__most(conv->pixels);
    double largest = FI__MAX(pixels, (double)(conv->tap_bytes * conv->all_taps));
    for (int i = 0; i < 2; i++) {
        double reach = (double)fi__most(conv->input[i]) +
                       (double)fi__most(conv->result[i]) * (double)conv->stride[i] +
                       (double)(conv->taps[i] * conv->dilation[i]);
        largest = FI__MAX(largest, reach);
    }
    return largest < 1 << 30 && pixels * (double)conv->outputs < (double)((int64_t)1 << 38);
}

bool fi__as_planar_conv(const fi__lowering *l, fi__value anchor, fi__planar_conv *conv) {
    static const fi__conv_rule pointwise = {{{0, NULL}}, {1}, {1}, 1, false};
    bool is_conv = anchor->primitive == FI__CONV;
    const fi__conv_rule *rule = is_conv ? &anchor->as.conv : &pointwise;
    if (!fi__suits_tiles(anchor, rule)) return false;
    conv->x = is_conv ? anchor->inputs[0] : fi__swap_axes(l->g, anchor->inputs[0], 1, 2);
    conv->is_batched = fi__is_batched_matmul(anchor);
    conv->filter =
        conv->is_batched ? fi__fixed_slice(l->g, anchor->inputs[1], 0, 0, 1) : anchor->inputs[1];
    if (!is_conv) conv->filter = fi__swap_axes(l->g, conv->filter, 0, 2);
    conv->groups = rule->groups;
    conv->type = fi__matrix_type(l, anchor);
    conv->filter_type = fi__right_type(l, anchor);
    conv->is_volume = fi__rank(anchor) == 5;
    conv->is_padded = fi__filter_mask(anchor) != NULL;
    conv->reads_planes = conv->finds_moments = false;
    conv->plane_bytes = 0;
    if (conv->is_volume) fi__stack_planes(l->g, anchor, conv);
    fi__widen_groups(l->g, conv);
    fi__value x = conv->x, filter = conv->filter;
    conv->pixels = conv->batch = fi__dim(x, 0);
    conv->channels = fi__pin(fi__dim(filter, 1));
    conv->outputs = fi__pin(fi__dim(filter, 0));
    conv->all_taps = fi__pin(fi__span(&filter->shape, 2, fi__rank(filter)));
    conv->channel_bytes = conv->channels * (int64_t)fi_type_size(conv->type);
    conv->tap_bytes = fi__round_up(conv->channel_bytes, conv->all_taps > 1 ? FI__STEP_BYTES : 1);
    for (int i = 0; i < 2; i++) {
        int axis = fi__rank(x) - 1 - i, in_rule = fi__rank(anchor) - 3 - i;
        bool exists = axis >= 2;
        conv->input[i] = exists ? fi__dim(x, axis) : fi__fixed(1);
        conv->result[i] = exists ? fi__dim(is_conv ? anchor : x, 2 + in_rule) : fi__fixed(1);
        conv->taps[i] = exists ? fi__pin(fi__dim(filter, axis)) : 1;
        conv->stride[i] = exists ? rule->stride[in_rule] : 1;
        conv->dilation[i] = exists && conv->taps[i] > 1 ? rule->dilation[in_rule] : 1;
        conv->pad[i] = exists ? rule->pad[in_rule] : fi__fixed(0);
        conv->pixels = fi__size_mul(conv->pixels, conv->result[i]);
    }
    return fi__fits_in_32_bits(conv);
}

fi__planar_conv fi__conv_at(const fi__planar_conv *conv, int64_t (*measure)(fi__size size)) {
    fi__planar_conv at = *conv;
    at.pixels = at.batch = fi__fixed(measure(conv->batch));
    for (int i = 0; i < 2; i++) {
        at.result[i] = fi__fixed(measure(conv->result[i]));
        at.pixels = fi__size_mul(at.pixels, at.result[i]);
    }
    return at;
}

static bool fi__is_channels_aligned(const fi__memref *memref, fi__value x) {
    for (int axis = 0; axis < fi__rank(x); axis++) {
        fi__size stride = memref->strides[axis];
        bool suits = axis == 1
                         ? fi__surely_is(stride, 1)
                         : fi__least(stride) > 0 && fi__is_vector_aligned(stride, memref->type);
        if (!suits && !fi__is_unit(x, axis)) return false;
    }
    return fi__is_vector_aligned(memref->offset, memref->type);
}

/* Where it lies, or else a copy. */
static fi__memref fi__with_aligned_channels(fi__lowering *l, fi__value x, fi_type type) {
    fi__memref alias;
    bool suits = fi__find_alias(&l->memrefs, x, &alias) && alias.type == type &&
                 fi__is_channels_aligned(&alias, x);
    return suits ? alias : fi__materialize(l, x, type, 1);
}

fi__planar_input fi__planar_input_of(fi__lowering *l, const fi__planar_conv *conv) {
    fi__value x = conv->x;
    fi__planar_input input = FI__ZERO;
    input.memref = fi__with_aligned_channels(l, x, conv->type);
    /* An axis of size 1 has no stride of its own, but TMA wants a sensible one. */
    int axes[] = {fi__rank(x) - 1, fi__rank(x) - 2, 0};
    fi__size sizes[] = {conv->input[0], conv->input[1], fi__dim(x, 0)};
    fi__size dense = fi__fixed(fi__round_up(conv->groups * conv->channel_bytes, FI__VECTOR_BYTES));
    for (int i = 0; i < 3; i++) {
        input.stride_bytes[i] = fi__surely_is(sizes[i], 1)
                                    ? dense
                                    : fi__in_bytes(input.memref.strides[axes[i]], conv->type);
        dense = fi__size_mul(input.stride_bytes[i], sizes[i]);
    }
    /* A stride longer than the filter skips pixels. */
    for (int i = 0; i < 2; i++) {
        int64_t all = fi__actual(conv->input[i]), met = fi__actual(conv->result[i]) * conv->taps[i];
        input.memref.reach = input.memref.reach / all * FI__MIN(all, met);
    }
    return input;
}

double fi__copying_microseconds(const fi__lowering *l, const fi__planar_conv *conv) {
    double filter_bytes = (double)fi__guess(fi__bytes(conv->filter)),
           input_bytes = (double)fi__guess(fi__bytes(conv->x));
    if (conv->is_batched) filter_bytes *= (double)fi__guess(conv->batch);
    return (conv->filter->is_weight ? 0 : fi__streaming_microseconds(l->card, 4 * filter_bytes)) +
           (conv->is_volume && !conv->reads_planes
                ? fi__streaming_microseconds(l->card, input_bytes)
                : 0);
}

int fi__spare_registers(const fi__tile *tile) {
    /* The warps on each quarter of a multiprocessor share 512 registers for each lane. */
    int warps = (int)fi__ceil_div(tile->threads / 32 * (int64_t)tile->occupancy, 4);
    int registers = tile->registers ? tile->registers : FI__MIN(512 / warps / 8 * 8, 248);
    return registers - tile->sum_registers - FI__REGISTERS_BESIDE_SUMS;
}

/* Those that functions such as erf need, and rounding to levels, as the compiler interleaves their
   lanes. */
static int fi__library_registers(const fi__program *p) {
    int each = 0;
    FI__EACH (fi__expr, e, p->expressions) {
        if ((*e)->form != FI__COMPUTE) continue;
        if (fi__describe_op((*e)->op)->traits & FI__IS_TRANSCENDENTAL) each = 3;
        if ((*e)->op == FI__QUANTIZE) each = FI__MAX(each, 2);
    }
    return each * p->lanes;
}

/* A vector to a thread, so that one store fills whole sectors. Rows that allow no wide store are
   best written a channel to each thread of a warp. */
static int fi__tile_lanes(fi__lowering *l, const fi__group *group, const fi__planar_conv *conv,
                          const fi__tile *tile) {
    const fi__memref *result = fi__destination(l, group->stores.items[0]);
    if (conv->finds_moments) return 8; /* as many as threads share a column */
    bool is_ragged = group->anchor->primitive == FI__MATMUL &&
                     conv->outputs % FI__CHANNEL_ALIGNMENT && !result->owns_padding;
    if (is_ragged && tile->warp_columns >= 32) return 1;
    /* Whole vectors of bytes need room for 16 channels' scales and biases. */
    const int run = 4 * FI__VECTOR_BYTES, room = 64;
    if (fi_type_size(result->type) == 1 && conv->outputs % run == 0 &&
        tile->warp_columns % run == 0 && fi__spare_registers(tile) >= room)
        return FI__VECTOR_BYTES;
    return FI__MIN(tile->warp_columns / 4, fi__lanes_for(result->type));
}

/* Element, FilterElement and Sum. */
static void fi__set_product_types(const fi__lowering *l, fi__kernel_desc *desc, fi__value anchor) {
    fi__set_type(desc, "Element", fi__matrix_type(l, anchor));
    fi__set_type(desc, "FilterElement", fi__right_type(l, anchor));
    fi__set_type(desc, "Sum", fi__is_float(anchor->type) ? FI_F32 : FI_I32);
}

static void fi__bind_total(fi__program *p, fi__value anchor, const char *name) {
    fi__bind_anchor(p, anchor, fi__named_value(p, name, anchor->type, FI__AFTER_ANCHOR, true));
}

/* The group's own epilogue is taken once for each. */
static void fi__bind_halves(fi__program *p, const fi__group *group, fi__coordinates place) {
    fi__value anchor = group->anchor, whole = group->stores.items[0];
    for (int half = 0; half < 2; half++) {
        fi__bind_total(p, anchor, half ? "total[LANES + l]" : "total[l]");
        fi__coordinates own = fi__reshape_place(p, &place, &anchor->shape, &whole->shape);
        fi__bind_anchor(p, group->gate->halves[half], fi__evaluate(p, whole, &own, NULL));
        place.at[2] = fi__offset_by(place.at[2], fi__size_over(fi__dim(anchor, 2), 2));
    }
}

fi__kernel_desc fi__begin_product(fi__lowering *l, const fi__group *group, const char *name,
                                  int lanes, const fi__gate *gate) {
    fi__value anchor = group->anchor;
    fi__kernel_desc d = fi__plain_desc(l, name, lanes, NULL);
    fi__program *p = d.program;
    d.skeleton = FI__EPILOGUE_SKELETON;
    fi__set_product_types(l, &d, anchor);
    fi__pass_int(&d, "rows", fi__dim(anchor, 1));
    fi__pass_int(&d, "outputs", fi__dim(anchor, 2));
    fi__size stored[] = {fi__fixed(1), fi__dim(anchor, 1),
                         fi__size_over(fi__dim(anchor, 2), gate ? 2 : 1)};
    fi__walk outputs = {fi__make_shape(l->job, 1, &stored[2]), 0, p->lanes, true};
    fi__index vector =
        fi__counter(p, "at.vector", fi__walk_length(&outputs), FI__BEFORE_ANCHOR, false);
    fi__coordinates place = FI__ZERO;
    if (!fi__is_unit(anchor, 1))
        place.at[1] = fi__counter(p, "at.x", fi__dim(anchor, 1), FI__BEFORE_ANCHOR, false);
    place.at[2] = fi__walk_to(p, &outputs, vector).at[0];
    p->is_wanted = fi__named_value(p, "at.is_wanted", FI_BOOL, FI__BEFORE_ANCHOR, false);
    fi__shape shape = fi__make_shape(l->job, 3, stored);
    if (gate) fi__bind_halves(p, group, place);
    else fi__bind_total(p, anchor, "total[l]");
    fi__store_group(l, p, gate ? &gate->maps : group, &shape, &place, NULL);
    return d;
}

/* How many turns the epilogue's loads are ahead, and how many of those start before the main loop.
 */
static void fi__set_fetches(fi__kernel_desc *desc, const fi__tile *tile) {
    const fi__program *p = desc->program;
    int pixels = tile->warp_rows / 8, turns = pixels * tile->warp_columns / (4 * p->lanes);
    int registers = FI__MAX(fi__fetched_registers(p, pixels), 1);
    int spare = fi__spare_registers(tile) - fi__library_registers(p);
    int ahead = FI__MIN(FI__MAX((spare + tile->loop_registers) * pixels / registers, 1), turns);
    int early = FI__MIN(FI__MAX(spare * pixels / registers, 0), ahead);
    fi__set(desc, "FETCH_AHEAD", ahead);
    fi__set(desc, "FETCH_EARLY", tile->loop_registers ? early : ahead);
}

fi__kernel_desc fi__begin_tile(fi__lowering *l, const fi__group *group, const fi__planar_conv *conv,
                               const fi__tile *tile, const char *name) {
    fi__value anchor = group->anchor;
    fi__kernel_desc desc = fi__plain_desc(l, name, fi__tile_lanes(l, group, conv, tile), NULL);
    fi__program *p = desc.program;
    desc.skeleton = FI__EPILOGUE_SKELETON;
    fi__set_product_types(l, &desc, anchor);

    fi__walk channels = {fi__fixed_shape(l->job, 1, &conv->outputs), 0, p->lanes, true};
    fi__index vector =
        fi__counter(p, "at.vector", fi__walk_length(&channels), FI__BEFORE_ANCHOR, false);
    fi__coordinates place = FI__ZERO;
    bool is_conv = anchor->primitive == FI__CONV;
    if (is_conv || conv->is_batched)
        place.at[0] = fi__counter(p, "at.n", conv->batch, FI__BEFORE_ANCHOR, false);
    if (conv->is_volume) place.at[0] = fi__divide(p, place.at[0], fi__dim(anchor, 2), &place.at[2]);
    place.at[2 + conv->is_volume] =
        fi__counter(p, "at.y", conv->result[1], FI__BEFORE_ANCHOR, false);
    place.at[is_conv ? fi__rank(anchor) - 1 : 1] =
        fi__counter(p, "at.x", conv->result[0], FI__BEFORE_ANCHOR, false);
    place.at[is_conv ? 1 : 2] = fi__walk_to(p, &channels, vector).at[0];
    p->is_wanted = fi__named_value(p, "at.is_wanted", FI_BOOL, FI__BEFORE_ANCHOR, false);
    fi__expr sum = fi__named_value(p, "total[l]", anchor->type, FI__AFTER_ANCHOR, true);
    fi__bind_anchor(p, anchor,
                    conv->is_padded ? fi__recompute_if_nan(&desc, anchor, &place, sum) : sum);
    fi__store_group(l, p, group, &anchor->shape, &place, NULL);
    if (conv->finds_moments) desc.operand = fi__measured_element(l, p, group, &place);
    fi__set_macro(&desc, "FINDS_MOMENTS", conv->finds_moments);

    fi__set_fetches(&desc, tile);
    fi__set(&desc, "FILLS_SLICES", conv->outputs % tile->columns == 0);
    fi__set(&desc, "IS_PADDED", conv->is_padded);
    fi__set(&desc, "HAS_GROUPS", conv->groups > 1);
    fi__set(&desc, "OCCUPANCY", tile->occupancy);
    fi__set(&desc, "TILE_N", tile->columns);
    fi__set(&desc, "TAPS_X", conv->taps[0]);
    fi__set(&desc, "TAPS", conv->all_taps);
    return desc;
}

/* One that is only repeated is copied once at most. */
static fi__memref fi__batch_of_filters(fi__lowering *l, fi__value matrices, fi_type type) {
    if (matrices->primitive != FI__VIEW || matrices->as.view.step[0])
        return fi__with_aligned_channels(l, matrices, type);
    fi__memref first = fi__plain_weight(l, fi__fixed_slice(l->g, matrices, 0, 0, 1), type);
    first.strides[0] = fi__fixed(0);
    return first;
}

fi__memref fi__plain_filter(fi__lowering *l, fi__value anchor, const fi__planar_conv *conv) {
    if (conv->is_batched) return fi__batch_of_filters(l, anchor->inputs[1], conv->filter_type);
    fi__size channels = fi__fixed(conv->tap_bytes / (int64_t)fi_type_size(conv->type));
    fi__value matrix = anchor->primitive == FI__CONV
                           ? fi__filter_as_matrix(l->g, conv->filter, channels)
                           : anchor->inputs[1];
    return fi__plain_weight(l, matrix, conv->filter_type);
}

/* Takes whether a block keeps its filter, and the sizes of the filter and of the input. */
static int64_t fi__shares_filter(const int64_t *arguments) {
    return !arguments[0] && arguments[1] > arguments[2];
}

/* Takes whether they share the filter, and the numbers of pixel tiles and of slices. */
static int64_t fi__neighbouring_tiles(const int64_t *arguments) {
    return arguments[0] ? arguments[1] : arguments[2];
}

void fi__pass_tile_order(fi__kernel_desc *desc, fi__size filter, fi__size input,
                         fi__size pixel_tiles, int64_t slices, fi__size keeps_filter) {
    const fi__size operands[] = {keeps_filter, filter, input};
    fi__size shares_filter = fi__size_call(fi__shares_filter, operands, FI__COUNT(operands));
    const fi__size tiles[] = {shares_filter, pixel_tiles, fi__fixed(slices)};
    fi__size neighbours = fi__size_call(fi__neighbouring_tiles, tiles, FI__COUNT(tiles));
    fi__pass_int(desc, "shares_filter", shares_filter);
    fi__pass_int(desc, "neighbours", neighbours);
    fi__pass_divisor(desc, "by_neighbours", neighbours);
}

void fi__pass_tile(fi__lowering *l, fi__kernel_desc *desc, const fi__planar_conv *conv,
                   const fi__tile *tile, const fi__memref *filter, fi__size pixel_tiles,
                   fi__size keeps_filter) {
    static const char *const names[][2] = {{"width", "height"},
                                           {"by_width", "by_height"},
                                           {"stride_x", "stride_y"},
                                           {"pad_x", "pad_y"}};
    fi__program *p = desc->program;
    int64_t slices = fi__ceil_div(conv->outputs, tile->columns);
    p->origin = fi__join_origins(l->job, p->origin, filter->buffer->origin);
    p->origin = fi__join_origins(l->job, p->origin, filter->views);
    fi__pass_pointer(desc, "filter", filter);
    fi__pass_int(desc, "pixels", conv->pixels);
    fi__pass_fixed(desc, "vectors", fi__ceil_div(conv->outputs, p->lanes));
    fi__pass_divisor(desc, "by_group_slices", fi__fixed(slices / conv->groups));
    fi__pass_fixed(desc, "channel_bytes", conv->channel_bytes);
    fi__pass_fixed(desc, "tap_bytes", conv->tap_bytes);
    for (int i = 0; i < 2; i++) {
        fi__pass_int(desc, names[0][i], conv->result[i]);
        fi__pass_divisor(desc, names[1][i], conv->result[i]);
        fi__pass_fixed(desc, names[2][i], conv->stride[i]);
        fi__pass_int(desc, names[3][i], conv->pad[i]);
    }
    fi__pass_int(desc, "first_pixel_tile",
                 fi__size_times(fi__size_plus(pixel_tiles, -1), l->sweeps_backwards));
    fi__pass_tile_order(desc, fi__count(conv->filter), fi__count(conv->x), pixel_tiles, slices,
                        keeps_filter);
}
