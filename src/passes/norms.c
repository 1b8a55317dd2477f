/* Norms over images: InstanceNorm, GroupNorm and their spellings. Their rows are too long for one
   block, or cut across the channels-last order. So they become three steps that read the tensor
   twice: moments of each channel over short runs of pixels; a scale and a shift for each channel;
   and x * scale + shift, into which later per-channel arithmetic is folded. Small groups are only
   reshaped for one row kernel. */
#include "passes/rewrite.h"

enum {
    FI__LONGEST_WHOLE_COLUMN = 1024,
    FI__WANTED_MOMENTS = 128 * FI__BLOCKS_TO_FILL_A_GPU,
    FI__SHORTEST_RUN = 64,
    FI__MOST_COMBINED = 1 << 22,
    FI__LONGEST_FACTOR = 8,
    FI__WHOLE_GROUP = 3 << 2 /* the axes of a group's channels, and of their pixels or runs */
};

/* (x - mean) times or over `factor`, a function of the summed squares `squares`. */
typedef struct fi__norm {
    fi__value x, centred, factor, squares;
    fi__size batch, groups, channels, pixels;
} fi__norm;

/* The input of a map that is not a scalar, if there is just one. */
static fi__value fi__only_tensor_input(fi__value node) {
    fi__value found = NULL;
    for (int i = 0; node->primitive == FI__MAP && i < node->input_count; i++) {
        if (fi__is_splat(node->inputs[i])) continue;
        if (found) return NULL;
        found = node->inputs[i];
    }
    return found;
}

static bool fi__is_sum_of(fi__value node, fi__value x, unsigned axes) {
    return node->primitive == FI__REDUCE && node->as.reduce.op == FI__ADD &&
           node->as.reduce.axes == axes && node->inputs[0] == x;
}

static bool fi__is_filled_with_size(fi__graph *g, fi__value x, fi__size size) {
    if (fi__is_fixed(size)) return fi__is_filled_with(x, (double)(float)fi__pin(size));
    fi__value given = fi__view_base(x), wanted = fi__size_value(g, x->type, size);
    return given->primitive == FI__FORMULA &&
           fi__surely_equal(given->as.formula, wanted->as.formula);
}

static bool fi__match_norm(fi__graph *g, fi__value node, fi__norm *norm) {
    if ((!fi__is_map(node, FI__MUL) && !fi__is_map(node, FI__DIV)) || node->type != FI_F32 ||
        node->is_constant)
        return false;
    int side = node->as.op == FI__MUL && fi__broadcasts(node, node->inputs[0]);
    fi__value centred = norm->centred = node->inputs[side],
              squares = norm->factor = node->inputs[1 - side];
    for (int length = 0; squares && fi__is_own_map(squares) && length < FI__LONGEST_FACTOR;
         length++)
        squares = fi__only_tensor_input(squares);
    if (!fi__is_map(centred, FI__SUB) || !squares || squares->primitive != FI__REDUCE ||
        fi__rank(node) < 3)
        return false;
    fi__value x = centred->inputs[0], mean = centred->inputs[1], square = squares->inputs[0];
    unsigned axes = squares->as.reduce.axes;
    norm->x = x;
    norm->squares = squares;
    norm->batch = fi__dim(x, 0);
    norm->groups = fi__dim(x, 1);
    return !(axes & 3) && fi__surely_is(fi__stride_of(squares, 1), 1) &&
           fi__is_sum_of(squares, square, axes) && fi__is_map(square, FI__MUL) &&
           square->inputs[0] == centred && square->inputs[1] == centred &&
           fi__is_map(mean, FI__DIV) && fi__is_sum_of(mean->inputs[0], x, axes) &&
           fi__is_filled_with_size(g, mean->inputs[1], fi__stride_of(x, 1));
}

/* The tensor as it was before its channels were grouped. */
static fi__value fi__ungrouped(fi__graph *g, fi__value x) {
    bool is_widened = fi__is_map(x, FI__CAST) && x->inputs[0]->primitive == FI__RESHAPE;
    if (x->primitive != FI__RESHAPE && !is_widened) return x;
    fi__value image = is_widened ? x->inputs[0]->inputs[0] : x->inputs[0];
    bool is_grouping = fi__rank(image) >= 3 && fi__surely_equal(fi__dim(image, 0), fi__dim(x, 0)) &&
                       fi__surely_multiple(fi__dim(image, 1), fi__dim(x, 1));
    return is_grouping ? fi__cast(g, image, x->type) : x;
}

static fi__value fi__scaled(fi__graph *g, fi__value x, double factor) {
    return fi__mul(g, x, fi__scalar(g, x->type, factor));
}

static fi__value fi__average(fi__graph *g, fi__value sum, fi__size terms) {
    return fi__is_fixed(terms) ? fi__scaled(g, sum, 1 / (double)fi__pin(terms))
                               : fi__div(g, sum, fi__size_value(g, sum->type, terms));
}

static fi__size fi__group_channels(const fi__norm *norm) {
    return fi__size_div(norm->channels, norm->groups);
}

/* It is the number of runs that varies, and either all sizes have one or none has. */
static int64_t fi__run_length(const fi__norm *norm) {
    int64_t rows = fi__guess(fi__size_mul(norm->batch, norm->channels));
    int64_t runs = FI__MIN(fi__ceil_div(FI__WANTED_MOMENTS, rows),
                           FI__MOST_COMBINED / rows / fi__guess(fi__group_channels(norm)));
    int64_t length =
        fi__round_up(fi__ceil_div(fi__guess(norm->pixels), FI__MAX(runs, 1)), FI__SHORTEST_RUN);
    return length < fi__least(norm->pixels) ? length : fi__most(norm->pixels);
}

/* For each run of one channel's pixels: [batch, channels, runs, 1]. */
typedef struct fi__moments {
    fi__value counts, means, squares;
} fi__moments;

static fi__value fi__sum_runs(fi__graph *g, fi__value x) {
    if (fi__is_unit(x, 3)) return x;
    fi__node draft = fi__draft(FI__REDUCE, x->type, &x->shape, &x, 1);
    const fi__reduce_rule rule = {FI__ADD, 1 << 3, true};
    draft.as.reduce = rule;
    draft.shape.dims[3] = fi__fixed(1);
    return fi__finish(g, &draft);
}

/* One pass, with each run measured from its own first pixel. That is one of its values, so the
   sums cannot cancel by much, however far the mean is from zero. */
static fi__moments fi__run_moments(fi__graph *g, const fi__norm *norm, fi__value image) {
    int64_t length = fi__run_length(norm);
    fi__size runs = fi__size_ceil_over(norm->pixels, length), padded = fi__size_times(runs, length);
    fi__size flat[] = {norm->batch, norm->channels, norm->pixels},
             split[] = {norm->batch, norm->channels, runs, fi__fixed(length)};
    fi__value x =
        fi__reshape_to(g, fi__pad_to(g, fi__reshape_to(g, image, 3, flat), 2, padded), 4, split);
    fi__value first = fi__fixed_slice(g, x, 3, 0, 1), offsets = fi__sub(g, x, first);
    fi__moments moments = {fi__scalar(g, FI_F32, (double)length), NULL, NULL};
    if (!fi__surely_equal(padded, norm->pixels)) {
        const fi__origin *origin = g->origin;
        g->origin = NULL; /* other norms share these */
        fi__value start =
            fi__scaled(g, fi__along(g, fi__iota(g, FI_I64, runs), 2, 4), (double)length);
        fi__value left = fi__sub(g, fi__size_value(g, FI_I64, norm->pixels), start);
        fi__value is_real = fi__binary(g, FI__LESS, fi__iota(g, FI_I64, fi__fixed(length)), left);
        moments.counts = fi__binary(g, FI__MIN, fi__cast(g, left, FI_F32), moments.counts);
        g->origin = origin;
        offsets = fi__where(g, is_real, offsets, fi__scalar(g, FI_F32, 0));
    }
    fi__value sum = fi__sum_runs(g, offsets), mean = fi__div(g, sum, moments.counts);
    moments.means = fi__add(g, first, mean);
    moments.squares =
        fi__sub(g, fi__sum_runs(g, fi__mul(g, offsets, offsets)), fi__mul(g, mean, sum));
    return moments;
}

/* [batch, channels, runs, 1] as [batch, channels, the runs of that channel's whole group]. Each
   channel repeats its group's work, which is cheaper than another launch to spread the result. */
static fi__value fi__group_runs(fi__graph *g, const fi__norm *norm, fi__value runs,
                                const fi__shape *shape) {
    fi__size size = fi__group_channels(norm), count = shape->dims[2];
    fi__size grouped[] = {norm->batch, norm->groups, fi__fixed(1), size, count},
             merged[] = {norm->batch, norm->channels, size, count};
    fi__value once = fi__reshape_to(g, fi__broadcast(g, runs, shape), 5, grouped);
    fi__shape repeated = once->shape;
    repeated.dims[2] = size;
    return fi__reshape_to(g, fi__broadcast(g, once, &repeated), 4, merged);
}

static fi__value fi__scalar_of(fi__graph *g, fi__value splat) {
    fi__number number;
    return fi__is_uniform(splat, &number) ? fi__number_value(g, splat->type, number)
                                          : fi__view_base(splat);
}

static fi__value fi__rebuild_factor(fi__graph *g, const fi__norm *norm, fi__value factor,
                                    fi__value squares) {
    if (factor == norm->squares) return squares;
    fi__value inputs[3] = {NULL, NULL, NULL};
    for (int i = 0; i < factor->input_count; i++) {
        fi__value input = factor->inputs[i];
        inputs[i] = fi__is_splat(input) ? fi__scalar_of(g, input)
                                        : fi__rebuild_factor(g, norm, input, squares);
    }
    fi__value rebuilt = fi__same_map_of(g, factor, inputs);
    fi__credit(g, rebuilt, factor->origin);
    return rebuilt;
}

/* One value for each image and channel, shaped to broadcast over `image`. */
static fi__value fi__per_channel(fi__graph *g, fi__value x, fi__value image) {
    fi__shape shape = image->shape;
    for (int axis = 2; axis < shape.rank; axis++) shape.dims[axis] = fi__fixed(1);
    return fi__reshape(g, x, &shape);
}

static fi__value fi__affine(fi__rewriter *r, fi__value image, fi__value scale, fi__value shift,
                            const fi__shape *shape) {
    fi__graph *g = r->g;
    fi__value y = fi__add(g, fi__mul(g, image, scale), shift);
    fi__table_put(g->job, &g->job->scratch, &r->notes, y->key, y);
    return fi__reshape(g, y, shape);
}

/* Whether one row kernel does better. */
static bool fi__suits_one_block(fi__rewriter *r, const fi__norm *norm, fi__value image) {
    fi__size length = fi__stride_of(norm->x, 1);
    if (fi__inner_so_far(r, image) != 1) return fi__most(length) <= FI__LONGEST_HELD_ROW;
    return fi__surely_equal(fi__dim(image, 1), norm->groups) &&
           fi__guess(length) <= FI__LONGEST_WHOLE_COLUMN;
}

/* Whether a block can hold a group whose channels lie last, and read it in whole vectors. */
static bool fi__suits_held_groups(fi__rewriter *r, const fi__norm *norm, fi__value image) {
    return fi__inner_so_far(r, image) == 1 && fi__is_whole_vectors(fi__group_channels(norm)) &&
           fi__most(fi__stride_of(norm->x, 1)) <= FI__LONGEST_HELD_ROW;
}

/* The same norm with a group's channels as an axis of their own, which a row kernel can follow. */
static fi__value fi__hold_groups(fi__graph *g, fi__value node, const fi__norm *norm,
                                 fi__value image) {
    fi__size dims[] = {norm->batch, norm->groups, fi__group_channels(norm), norm->pixels};
    const fi__origin *origin = g->origin;
    g->origin = NULL; /* whoever stores the image may store it in this shape */
    fi__value x = fi__reshape_to(g, image, 4, dims);
    g->origin = origin;
    fi__value sum = fi__reduce(g, FI__ADD, x, FI__WHOLE_GROUP);
    fi__value centred = fi__sub(g, x, fi__average(g, sum, fi__stride_of(x, 1)));
    fi__value squares = fi__reduce(g, FI__ADD, fi__mul(g, centred, centred), FI__WHOLE_GROUP);
    fi__value factor = fi__rebuild_factor(g, norm, norm->factor, squares);
    return fi__reshape(g, fi__binary(g, node->as.op, centred, factor), &node->shape);
}

static fi__value fi__split_norm(fi__rewriter *r, fi__value node, fi__norm *norm) {
    fi__graph *g = r->g;
    fi__value image = fi__ungrouped(g, norm->x), centred = norm->centred;
    if (fi__suits_one_block(r, norm, image)) return node;
    norm->channels = fi__dim(image, 1);
    norm->pixels = fi__stride_of(image, 1);
    const fi__value absorbed[] = {centred, centred->inputs[1], norm->squares,
                                  norm->squares->inputs[0]};
    for (int i = 0; i < FI__COUNT(absorbed); i++)
        g->origin = fi__join_origins(g->job, g->origin, absorbed[i]->origin);
    if (fi__suits_held_groups(r, norm, image)) return fi__hold_groups(g, node, norm, image);

    fi__moments runs = fi__run_moments(g, norm, image);
    const fi__shape *shape = &runs.means->shape;
    fi__value counts = fi__group_runs(g, norm, runs.counts, shape),
              means = fi__group_runs(g, norm, runs.means, shape);
    fi__value sum = fi__reduce(g, FI__ADD, fi__mul(g, means, counts), FI__WHOLE_GROUP);
    fi__value mean = fi__average(g, sum, fi__stride_of(norm->x, 1));
    fi__value apart = fi__sub(g, means, mean),
              between = fi__mul(g, fi__mul(g, apart, apart), counts);
    fi__value squares =
        fi__reduce(g, FI__ADD, fi__add(g, between, fi__group_runs(g, norm, runs.squares, shape)),
                   FI__WHOLE_GROUP);
    fi__value scale = fi__rebuild_factor(g, norm, norm->factor, squares);
    if (node->as.op == FI__DIV) scale = fi__div(g, fi__scalar(g, FI_F32, 1), scale);
    scale = fi__per_channel(g, scale, image);
    fi__value shift = fi__unary(g, FI__NEG, fi__mul(g, fi__per_channel(g, mean, image), scale));
    return fi__affine(r, image, scale, shift, &node->shape);
}

/* A weight that multiplies, or is added to, one of our affine maps, and is equal for all pixels. */
static fi__value fi__fold_into_affine(fi__rewriter *r, fi__value node) {
    fi__graph *g = r->g;
    if (!fi__is_map(node, FI__MUL) && !fi__is_map(node, FI__ADD)) return node;
    int side = node->inputs[0]->is_weight;
    fi__value x = node->inputs[side], weight = node->inputs[1 - side];
    fi__value affine = x->primitive == FI__RESHAPE ? x->inputs[0] : x;
    if (!weight->is_weight || !fi__table_get(&r->notes, affine->key) || !fi__has_one_use(r, x) ||
        fi__broadcasts(node, x))
        return node;
    fi__value image = affine->inputs[0]->inputs[0], scale = affine->inputs[0]->inputs[1],
              shift = affine->inputs[1];
    fi__size flat[] = {fi__dim(image, 0), fi__dim(image, 1), fi__stride_of(image, 1)};
    for (int axis = 0; axis < fi__rank(node); axis++)
        if (!fi__is_unit(weight, axis) && !fi__surely_multiple(fi__stride_of(node, axis), flat[2]))
            return node;
    weight = fi__reshape_to(g, fi__broadcast(g, weight, &node->shape), 3, flat);
    weight = fi__per_channel(g, fi__fixed_slice(g, weight, 2, 0, 1), image);
    g->origin = fi__join_origins(g->job, g->origin, affine->origin);
    if (node->as.op == FI__MUL) scale = fi__mul(g, scale, weight);
    return fi__affine(r, image, scale, fi__binary(g, node->as.op, shift, weight), &node->shape);
}

fi__value fi__split_image_norm(fi__rewriter *r, fi__value node) {
    fi__norm norm = FI__ZERO;
    return fi__match_norm(r->g, node, &norm) ? fi__split_norm(r, node, &norm)
                                             : fi__fold_into_affine(r, node);
}
