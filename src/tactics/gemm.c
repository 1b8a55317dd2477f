/* Matrix work through cuBLASLt. A convolution becomes a product for each of its groups, of the
   input's windows, one to a row (im2col), by the filter. */
#include "tactics/tile.h"

/* Windows are written out this much at a time. */
#define FI__MOST_WINDOW_BYTES ((int64_t)128 << 20)

/* A [batch, rows, columns] tensor that cuBLASLt can address. */
typedef struct fi__matrix {
    fi__memref memref;
    fi__matrix_layout layout;
} fi__matrix;

typedef struct fi__product {
    fi__gemm gemm;
    fi__matrix matrices[FI__GEMM_RESULT + 1];
    fi__value anchor, bias;
    const fi__origin *origin;
} fi__product;

typedef struct fi__gemm_variant {
    int choice;
    fi__key tactic;
} fi__gemm_variant;

static bool fi__as_matrix(const fi__memref *memref, const fi__shape *shape, fi__matrix *matrix) {
    for (int transposed = 0; transposed < 2; transposed++) {
        int along = 2 - transposed, across = 1 + transposed;
        fi__size length = shape->dims[along];
        fi__size leading = fi__surely_is(shape->dims[across], 1) ? length : memref->strides[across];
        bool is_dense = fi__surely_is(length, 1) || fi__surely_is(memref->strides[along], 1);
        if (!is_dense || !fi__surely_at_most(length, leading) || fi__least(memref->strides[0]) < 0)
            continue;
        fi__matrix found = {*memref, {leading, memref->strides[0], transposed != 0, 0}};
        *matrix = found;
        return true;
    }
    return false;
}

static bool fi__find_matrix(fi__memrefs *memrefs, fi__value value, fi_type type,
                            fi__matrix *matrix) {
    fi__memref alias;
    return fi__find_alias(memrefs, value, &alias) && alias.type == type &&
           fi__as_matrix(&alias, &value->shape, matrix);
}

/* Operands of 8 bits must have their depth contiguous, in whole vectors. */
static bool fi__suits_bytes(const fi__matrix *matrix, int which) {
    fi_type type = matrix->memref.type;
    return matrix->layout.is_transposed == (which == FI__GEMM_RIGHT) &&
           fi__is_vector_aligned(matrix->memref.offset, type) &&
           fi__is_vector_aligned(matrix->layout.leading, type) &&
           fi__is_vector_aligned(matrix->layout.batch_stride, type);
}

static void fi__set_operand(fi__lowering *l, fi__product *product, int which, fi__value value) {
    fi__matrix *matrix = &product->matrices[which];
    const fi__memref *stored = &matrix->memref;
    fi_type type = which == FI__GEMM_RIGHT ? product->gemm.right_type : product->gemm.operand_type;
    bool is_repeated = value->primitive == FI__VIEW && !value->as.view.step[0];
    bool has_bytes = fi__has_byte_operands(product->anchor);
    if (which == FI__GEMM_RIGHT && value->is_weight && fi__is_unit(value, 0)) {
        fi__memref plain = fi__plain_weight(l, value, type);
        fi__as_matrix(&plain, &value->shape, matrix);
    } else if (!fi__find_matrix(&l->memrefs, value, type, matrix) ||
               (has_bytes && !fi__suits_bytes(matrix, which))) {
        fi__value once = is_repeated ? fi__fixed_slice(l->g, value, 0, 0, 1) : value;
        /* cuBLASLt is fastest with the depth contiguous in both operands. */
        fi__memref copy = fi__materialize(
            l, once, type, which == FI__GEMM_RIGHT && (value->is_weight || has_bytes) ? 1 : 2);
        if (is_repeated) copy.strides[0] = fi__fixed(0);
        matrix->memref = copy;
        fi__as_matrix(&copy, &value->shape, matrix);
    }
    product->origin = fi__join_origins(
        l->job, fi__join_origins(l->job, product->origin, stored->views), stored->buffer->origin);
}

/* ---- The result ---- */

/* A value that is in step with the anchor, in the shape of the product. */
static fi__value fi__product_view(fi__graph *g, fi__value anchor, fi__value value) {
    if (anchor->primitive == FI__MATMUL) return fi__reshape(g, value, &anchor->shape);
    fi__size groups = fi__fixed(anchor->as.conv.groups),
             pixels = fi__span(&anchor->shape, 2, fi__rank(anchor));
    fi__size split[] = {fi__dim(anchor, 0), groups, fi__size_div(fi__dim(anchor, 1), groups),
                        pixels};
    fi__size merged[] = {groups, fi__size_mul(split[0], pixels), split[2]};
    int order[] = {1, 0, 3, 2};
    return fi__reshape_to(g, fi__transpose(g, fi__reshape_to(g, value, 4, split), order), 3,
                          merged);
}

static bool fi__set_result(fi__lowering *l, fi__product *product, fi__value anchor, fi__value value,
                           const fi__memref *memref) {
    fi__memrefs only = FI__ZERO;
    fi__matrix *result = &product->matrices[FI__GEMM_RESULT];
    only.job = l->job;
    only.programs = l->memrefs.programs;
    fi__set_memref(&only, value, memref);
    product->gemm.result_type = memref->type;
    bool is_found =
        fi__find_matrix(&only, fi__product_view(l->g, anchor, value), memref->type, result);
    product->matrices[FI__GEMM_ADDEND] = *result;
    bool has_usual_type = memref->type == product->gemm.operand_type || memref->type == FI_F32;
    return is_found && has_usual_type && !result->layout.is_transposed;
}

/* Sends the result to a new buffer, for a kernel of ours to finish. That may scale down sums that
   would overflow 16 bits. */
static fi__memref fi__set_sums(fi__lowering *l, fi__product *product) {
    fi__value anchor = product->anchor;
    bool is_conv = anchor->primitive == FI__CONV;
    fi_type type = product->gemm.result_type = fi__is_half(anchor->type) ? FI_F32 : anchor->type;
    fi__memref sums = fi__new_memref(l->job, anchor, type, is_conv ? 1 : 2);
    fi__matrix result = {sums, {sums.strides[1], sums.strides[0], false, 0}};
    if (is_conv) {
        result.layout.leading = sums.strides[fi__rank(anchor) - 1];
        result.layout.batch_stride =
            anchor->as.conv.groups > 1 ? product->gemm.columns : fi__fixed(0);
    }
    product->matrices[FI__GEMM_ADDEND] = product->matrices[FI__GEMM_RESULT] = result;
    return sums;
}

/* Whether the alias, of `view`, is a whole weight that every row repeats. */
static bool fi__suits_blas_bias(const fi__memref *alias, fi__value view, fi__value base) {
    return fi__surely_is(alias->strides[0], 0) && fi__surely_is(alias->strides[1], 0) &&
           fi__surely_is(alias->strides[2], 1) && fi__surely_is(alias->offset, 0) &&
           base->is_weight && fi__surely_equal(fi__count(base), fi__dim(view, 2)) &&
           fi__is_unit(view, 0);
}

static bool fi__take_summand(fi__lowering *l, fi__product *product, fi__value anchor, fi__value sum,
                             fi__value summand) {
    fi__value view = fi__product_view(l->g, anchor, fi__broadcast(l->g, summand, &sum->shape));
    fi__value base = fi__view_base(summand);
    fi__memref alias;
    if (!fi__find_alias(&l->memrefs, view, &alias)) return false;
    product->origin = fi__join_origins(
        l->job, product->origin,
        fi__join_origins(l->job, summand->is_weight ? alias.views : NULL, alias.buffer->origin));
    if (!product->bias && fi__suits_blas_bias(&alias, view, base)) {
        product->bias = base;
        return true;
    }
    fi__matrix *addend = &product->matrices[FI__GEMM_ADDEND];
    if (product->gemm.has_addend || alias.type != product->gemm.result_type) return false;
    product->gemm.has_addend = true;
    return fi__as_matrix(&alias, &view->shape, addend) && !addend->layout.is_transposed;
}

/* Whether cuBLASLt's own epilogue does all that the group does after the product. */
static bool fi__match_epilogue(fi__lowering *l, fi__product *product, const fi__group *group) {
    fi__value node = group->stores.items[0], anchor = group->anchor;
    if (group->stores.count > 1 || group->extremes || group->reordered || fi__filter_mask(anchor) ||
        fi__has_byte_operands(anchor) ||
        !fi__set_result(l, product, anchor, node, fi__destination(l, node)))
        return false;
    fi__gemm *gemm = &product->gemm;
    for (bool is_last = true; node != anchor;) {
        if (fi__memref_of(&l->memrefs, node)) return false;
        product->origin = fi__join_origins(l->job, product->origin, node->origin);
        if (node->primitive == FI__RESHAPE) {
            node = node->inputs[0];
            continue;
        }
        if (node->primitive != FI__MAP || node->input_count != 2 || gemm->operand_type == FI_F64)
            return false;
        int side = fi__memref_of(&l->memrefs, fi__view_base(node->inputs[0])) != NULL;
        fi__value other = node->inputs[1 - side];
        if (is_last && node->as.op == FI__MAX && fi__is_filled_with(other, 0))
            gemm->has_relu = true;
        else if (node->as.op != FI__ADD || !fi__take_summand(l, product, anchor, node, other))
            return false;
        node = node->inputs[side];
        is_last = false;
    }
    gemm->has_bias = product->bias != NULL;
    return true;
}

/* ---- Launches ---- */

static void fi__refer(fi__lowering *l, fi__launch *launch, int which, fi__buffer *buffer,
                      fi__size offset) {
    fi__reference reference = {which * (int)sizeof(fi__address), which == FI__GEMM_RESULT, buffer,
                               0, offset};
    FI__PUSH(l->job, launch->references, reference);
}

static uint32_t fi__matrix_alignment(const fi__matrix *matrix, fi__size offset) {
    int64_t elements = fi__known_divisor(offset) | fi__known_divisor(matrix->layout.leading) |
                       fi__known_divisor(matrix->layout.batch_stride);
    int64_t bits =
        elements * (int64_t)fi_type_size(matrix->memref.type) |
        (matrix->memref.buffer->storage == FI__IN_SLOT ? FI__SLOT_ALIGNMENT : FI__BUFFER_ALIGNMENT);
    return (uint32_t)(bits & -bits);
}

static fi__work fi__product_work(const fi__lowering *l, const fi__product *product,
                                 const fi__memref *bias) {
    const fi__gemm *gemm = &product->gemm;
    double batch = (double)fi__actual(gemm->batch), rows = batch * (double)fi__actual(gemm->rows);
    double depth = (double)fi__actual(gemm->depth), columns = (double)fi__actual(gemm->columns);
    double results = rows * columns;
    const double elements[] = {rows * depth, batch * depth * columns, results, results};
    fi__work work = FI__ZERO;
    for (int which = 0; which <= FI__GEMM_RESULT; which++) {
        const fi__memref *memref = &product->matrices[which].memref;
        if (which != FI__GEMM_ADDEND || gemm->has_addend)
            fi__count_operand(l->job, &work, memref,
                              FI__MIN(elements[which], (double)memref->reach),
                              which == FI__GEMM_RESULT);
    }
    if (bias->buffer) fi__count_operand(l->job, &work, bias, (double)bias->reach, false);
    fi__count_flops(l, &work, product->anchor,
                    results / (double)fi__actual(fi__count(product->anchor)));
    work.flops[FI__FLOAT_UNIT] += results * (gemm->has_addend + gemm->has_bias + gemm->has_relu);
    return work;
}

/* The left operand holds the rows from `first_row` on. */
static void fi__add_product(fi__lowering *l, const fi__product *product, fi__size first_row,
                            const fi__memref *bias, const char *tactic) {
    fi__launch launch = FI__ZERO;
    launch.gemm = FI__COPY(l->job, &l->job->scratch, fi__gemm, &product->gemm, 1);
    launch.argument_bytes = FI__GEMM_OPERAND_COUNT * sizeof(fi__address);
    launch.arguments = FI__NEW(l->job, char, launch.argument_bytes);
    launch.origin = product->origin;
    launch.tactic = tactic;
    launch.takes_any_data = true;
    launch.work = fi__product_work(l, product, bias);
    for (int which = 0; which <= FI__GEMM_RESULT; which++) {
        const fi__matrix *matrix = &product->matrices[which];
        fi__size offset = matrix->memref.offset;
        if (which >= FI__GEMM_ADDEND)
            offset = fi__size_add(offset, fi__size_mul(first_row, matrix->layout.leading));
        launch.gemm->layouts[which] = matrix->layout;
        launch.gemm->layouts[which].alignment = fi__matrix_alignment(matrix, offset);
        fi__refer(l, &launch, which, matrix->memref.buffer,
                  fi__in_bytes(offset, matrix->memref.type));
    }
    launch.gemm->typical = fi__typical_gemm_sizes(launch.gemm);
    if (bias->buffer) fi__refer(l, &launch, FI__GEMM_BIAS, bias->buffer, fi__fixed(0));
    if (!l->workspace) {
        l->workspace = FI__NEW(l->job, fi__buffer, 1);
        l->workspace->storage = FI__IN_WORKSPACE;
        l->workspace->bytes = fi__fixed((int64_t)fi__blas_workspace_bytes(l->card));
    }
    launch.gemm->workspace_bytes = fi__blas_workspace_bytes(l->card);
    fi__refer(l, &launch, FI__GEMM_WORKSPACE, l->workspace, fi__fixed(0));
    FI__PUSH(l->job, l->launches, launch);
}

/* [groups, all windows, taps and channels], and the filter to match. */
static void fi__conv_operands(fi__graph *g, fi__value conv, fi__value *windows,
                              fi__value *weights) {
    fi__value x = conv->inputs[0], filter = conv->inputs[1];
    fi__size groups = fi__fixed(conv->as.conv.groups), channels = fi__dim(filter, 1),
             outputs = fi__size_div(fi__dim(conv, 1), groups);
    fi__size pixels = fi__span(&conv->shape, 2, fi__rank(conv)),
             taps = fi__span(&filter->shape, 2, fi__rank(filter));
    fi__size rows = fi__size_mul(fi__dim(x, 0), pixels), depth = fi__size_mul(taps, channels);
    fi__size window_split[] = {fi__dim(x, 0), groups, channels, pixels, taps};
    fi__size left[] = {groups, rows, depth}, by_group[] = {depth, groups, outputs};
    int window_order[] = {1, 0, 3, 4, 2};
    fi__value all = fi__windows(g, x, &conv->as.conv, conv->shape.dims + 2, filter->shape.dims + 2,
                                fi__scalar(g, x->type, 0));
    *windows = fi__reshape_to(
        g, fi__transpose(g, fi__reshape_to(g, all, 5, window_split), window_order), 3, left);
    *weights = fi__filter_as_matrix(g, filter, channels);
    if (conv->as.conv.groups > 1)
        *weights = fi__swap_axes(g, fi__reshape_to(g, *weights, 3, by_group), 0, 1);
    if (fi__surely_is(taps, 1)) return; /* the windows may be the input itself */
    depth = fi__size_round_up(depth, FI__CHANNEL_ALIGNMENT);
    *windows = fi__pad_to(g, *windows, 2, depth);
    *weights = fi__pad_to(g, *weights, 1, depth);
}

/* How many rows of the left operand one product takes. */
static fi__size fi__rows_at_once(fi__value anchor, fi__value left, fi_type type) {
    fi__size rows = fi__dim(left, 1), count = fi__count(left);
    if (anchor->primitive != FI__CONV ||
        fi__guess(count) <= fi__guess(fi__count(anchor->inputs[0])))
        return rows;
    int64_t chunks = fi__ceil_div(fi__most(fi__in_bytes(count, type)), FI__MOST_WINDOW_BYTES);
    return chunks == 1 ? rows : fi__size_round_up(fi__size_ceil_over(rows, chunks), 128);
}

/* cuBLASLt has no bfloat16 on Turing, so there the operands are widened. */
static bool fi__widens_operands(const fi__lowering *l, fi__value anchor) {
    return fi__matrix_type(l, anchor) == FI_BF16 && !fi__has_mma_for(l->card, FI_BF16);
}

static void fi__build_gemm(fi__lowering *l, const fi__group *group,
                           const fi__candidate *candidate) {
    fi__value anchor = group->anchor, left = anchor->inputs[0], right = anchor->inputs[1];
    bool is_conv = anchor->primitive == FI__CONV;
    l->g->origin = anchor->origin;
    if (is_conv) fi__conv_operands(l->g, anchor, &left, &right);
    l->g->origin = NULL;

    fi__product plain = FI__ZERO;
    plain.anchor = anchor;
    plain.origin = anchor->origin;
    bool widens = fi__widens_operands(l, anchor);
    plain.gemm.operand_type = widens ? FI_F32 : fi__matrix_type(l, anchor);
    plain.gemm.right_type = widens ? FI_F32 : fi__right_type(l, anchor);
    plain.gemm.allows_tf32 = plain.gemm.operand_type == FI_F32 &&
                             fi__suits_tensor_cores(l, anchor) && !anchor->is_weight;
    plain.gemm.batch = fi__dim(left, 0);
    plain.gemm.depth = fi__dim(left, 2);
    plain.gemm.columns = fi__dim(right, 2);
    const fi__gemm_variant *variant = (const fi__gemm_variant *)candidate->variant;
    plain.gemm.choice = variant->choice;
    plain.gemm.tactic = variant->tactic;
    fi__set_operand(l, &plain, FI__GEMM_RIGHT, right);

    fi__product product = plain;
    fi__memref sums = FI__ZERO, bias = FI__ZERO;
    if (!fi__match_epilogue(l, &product, group)) {
        product = plain;
        sums = fi__set_sums(l, &product);
    }
    if (product.bias)
        bias = fi__materialize(l, fi__along(l->g, product.bias, 0, 1), product.gemm.result_type, 0);
    fi__size rows = fi__dim(left, 1),
             step = fi__rows_at_once(anchor, left, plain.gemm.operand_type);
    for (fi__size first = FI__ZERO; fi__guard_less(first, rows);
         first = fi__size_add(first, step)) {
        fi__size rest = fi__size_sub(rows, first);
        product.gemm.rows = fi__guard_less(step, rest) ? step : rest;
        fi__set_operand(l, &product, FI__GEMM_LEFT,
                        fi__slice(l->g, left, 1, first, product.gemm.rows, 1));
        fi__add_product(l, &product, first, &bias, candidate->name);
        fi__last_launch(l)->boundary =
            sums.buffer ? "cuBLASLt's epilogue cannot do what follows the product"
                        : group->boundary;
    }
    if (sums.buffer) fi__lower_map(l, group, &sums);
}

/* The elements of the left operand: of a convolution, all of its windows. */
static double fi__window_elements(fi__value anchor, int64_t (*measure)(fi__size size)) {
    fi__value x = anchor->inputs[0], filter = anchor->inputs[1];
    if (anchor->primitive != FI__CONV) return (double)measure(fi__count(x));
    fi__size pixels = fi__span(&anchor->shape, 2, fi__rank(anchor));
    return (double)measure(fi__size_mul(fi__span(&x->shape, 0, 2), pixels)) *
           (double)measure(fi__span(&filter->shape, 2, fi__rank(filter)));
}

/* cuBLASLt has no unsigned operands, nor two in E5M2, and wants rows of whole vectors. */
static bool fi__takes_bytes(const fi__card *card, fi__value anchor) {
    fi__value right = anchor->inputs[1];
    fi_type a = anchor->inputs[0]->type, b = right->type;
    bool is_conv = anchor->primitive == FI__CONV;
    fi__size depth = fi__span(&right->shape, 1, is_conv ? fi__rank(right) : 2);
    fi__size outputs =
        is_conv ? fi__size_over(fi__dim(right, 0), anchor->as.conv.groups) : fi__dim(right, 2);
    bool has_types = fi__is_fp8_operand(a)
                         ? card->features & FI__HAS_FP8 && (a != FI_F8_E5M2 || a != b)
                         : a == FI_I8 && b == FI_I8;
    return has_types && fi__is_vector_aligned(depth, a) &&
           fi__is_vector_aligned(outputs, anchor->type);
}

void fi__propose_gemm(fi__lowering *l, const fi__group *group, fi__choices *choices) {
    static const char *const names[] = {"gemm.0", "gemm.1", "gemm.2"};
    const double share_of_peak = 0.4932;
    const double most_chunks = 4096; /* each takes launches of its own */
    fi__value anchor = group->anchor, x = anchor->inputs[0], filter = anchor->inputs[1];
    bool widens = fi__widens_operands(l, anchor);
    fi_type type = widens ? FI_F32 : fi__matrix_type(l, anchor);
    bool is_conv = anchor->primitive == FI__CONV;
    double size = (double)fi_type_size(type);
    bool has_bytes = fi__has_byte_operands(anchor);
    if (has_bytes ? !fi__takes_bytes(l->card, anchor) : !fi__is_float(type)) return;
    if (is_conv && anchor->as.conv.transposed) return;
    /* Tiles take such a weight as it is held. */
    if (widens && filter->is_weight && (is_conv || fi__is_unit(anchor, 0))) return;
    if (is_conv &&
        size * fi__window_elements(anchor, fi__most) > most_chunks * FI__MOST_WINDOW_BYTES)
        return;

    double windows = fi__window_elements(anchor, fi__guess),
           results = (double)fi__guess(fi__count(anchor));
    fi__unit unit = has_bytes                           ? FI__BYTE_UNIT
                    : fi__is_half(type)                 ? FI__HALF_UNIT
                    : type == FI_F64                    ? FI__DOUBLE_UNIT
                    : fi__suits_tensor_cores(l, anchor) ? FI__TF32_UNIT
                                                        : FI__FLOAT_UNIT;
    double microseconds =
        fi__launch_microseconds(l->card) +
        fi__streaming_microseconds(
            l->card, size * (windows + results + (double)fi__guess(fi__count(filter)))) +
        2 * fi__multiply_adds(anchor, fi__guess) / (share_of_peak * fi__flop_rate(l->card, unit));
    if (windows != (double)fi__guess(fi__count(x)))
        microseconds += fi__streaming_microseconds(l->card, size * windows);
    fi__product trial = FI__ZERO;
    trial.gemm.operand_type = type;
    if (!fi__match_epilogue(l, &trial, group))
        microseconds += fi__streaming_microseconds(l->card, 2 * sizeof(float) * results);
    for (int i = 0; i < FI__COUNT(names); i++) {
        fi__gemm_variant variant = {i, fi__mix(choices->bucket, (uint64_t)i)};
        if (fi__has_refused(l->blas, variant.tactic)) continue;
        fi__propose(l, choices, names[i], microseconds * (1 + 0.2 * i), fi__build_gemm,
                    FI__COPY(l->job, &l->job->scratch, fi__gemm_variant, &variant, 1));
    }
}
