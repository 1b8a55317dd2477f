/* The operators that can run at capacity, and where each leaves its rows. See capacity.h. A rule
   must hold for every count, 0 and 1 included, so it never compares a size with the capacity. */
#include "import/capacity.h"

#include "base/text.h"
#include "reference/elements.h"

static fi__value fi__lowered_as_usual(const fi__row_call *r) {
    return fi__current_step(r->call)->row->lower(r->g, r->call);
}

/* Lowers the step, whose outputs have their rows along `axis`. */
static fi__value fi__with_rows_at(const fi__row_call *r, int axis) {
    fi__trim trim = {r->count, axis};
    for (int i = 0; i < r->call->output_count; i++) r->call->trims[i] = trim;
    return fi__lowered_as_usual(r);
}

static int fi__first_rank(const fi__row_call *r) { return fi__rank(r->call->in[0]); }

static fi__value fi__count_as_scalar(const fi__row_call *r) {
    return fi__reshape_to(r->g, fi__fence(r->g, r->count), 0, NULL);
}

/* ---- Broadcasting ---- */

/* Whether an operand has its rows `back` axes from its end, or else repeats along that axis. */
static bool fi__lines_up_with_rows(const fi__shape *shape, int place, int back) {
    if (place != FI__NO_ROWS) return shape->rank - place == back;
    return shape->rank < back || fi__surely_is(shape->dims[shape->rank - back], 1);
}

static fi__value fi__broadcast_rows(const fi__row_call *r, const fi__shape *shapes) {
    int rank = 0, back = 0;
    for (int i = 0; i < r->call->input_count; i++) {
        rank = FI__MAX(rank, shapes[i].rank);
        if (r->places[i] != FI__NO_ROWS) back = shapes[i].rank - r->places[i];
    }
    for (int i = 0; i < r->call->input_count; i++)
        if (!fi__lines_up_with_rows(&shapes[i], r->places[i], back)) return NULL;
    return fi__with_rows_at(r, rank - back);
}

static fi__value fi__map_rows(const fi__row_call *r) {
    fi__shape *shapes = FI__NEW(r->g->job, fi__shape, r->call->input_count);
    for (int i = 0; i < r->call->input_count; i++)
        if (r->call->in[i]) shapes[i] = r->call->in[i]->shape;
    return fi__broadcast_rows(r, shapes);
}

static fi__value fi__expand_rows(const fi__row_call *r) {
    fi__sizes sizes = fi__known_sizes(r->call, 1, "shape");
    fi__shape shapes[] = {r->call->in[0]->shape,
                          fi__make_shape(r->g->job, sizes.count, sizes.items)};
    return fi__broadcast_rows(r, shapes);
}

/* ---- Work along other axes ---- */

/* The step works along `axes`, a bit for each, and may drop them. */
static fi__value fi__beside_rows(const fi__row_call *r, unsigned axes, bool keeps_them) {
    int place = r->places[0];
    if (axes >> place & 1) return NULL;
    for (int axis = 0; !keeps_them && axis < r->places[0]; axis++) place -= (int)(axes >> axis & 1);
    return fi__with_rows_at(r, place);
}

static unsigned fi__axis_bit(const fi__row_call *r, int fallback) {
    return 1u << fi__axis_attribute(r->call, fallback, fi__first_rank(r));
}

/* Those of an attribute or of input 1. None stands for all. */
static unsigned fi__listed_axis_bits(const fi__row_call *r) {
    fi__integers axes = fi__known_integers(r->call, 1, "axes");
    return axes.count ? fi__axis_mask(r->call, axes, fi__first_rank(r)) : ~0u;
}

static bool fi__keeps_reduced_axes(const fi__row_call *r) {
    return fi__int_attribute(r->call, "keepdims", 1) != 0;
}

static fi__value fi__reduce_each_row(const fi__row_call *r) {
    return fi__beside_rows(r, fi__listed_axis_bits(r), fi__keeps_reduced_axes(r));
}

static fi__value fi__search_each_row(const fi__row_call *r) {
    return fi__beside_rows(r, fi__axis_bit(r, 0), fi__keeps_reduced_axes(r));
}

static fi__value fi__scan_each_row(const fi__row_call *r) {
    return fi__beside_rows(r, fi__listed_axis_bits(r), true);
}

/* Before opset 13 it takes in the later axes too. */
static fi__value fi__softmax_each_row(const fi__row_call *r) {
    return fi__beside_rows(r, r->call->opset < 13 ? ~(fi__axis_bit(r, 1) - 1) : fi__axis_bit(r, -1),
                           true);
}

static fi__value fi__split_each_row(const fi__row_call *r) {
    return fi__beside_rows(r, fi__axis_bit(r, 0), true);
}

static fi__value fi__concat_each_row(const fi__row_call *r) {
    for (int i = 1; i < r->call->input_count; i++)
        if (r->places[i] != r->places[0]) return NULL;
    return fi__split_each_row(r);
}

static fi__value fi__pad_each_row(const fi__row_call *r) {
    fi__sizes pads = fi__known_sizes(r->call, 1, "pads");
    int rank = fi__first_rank(r), place = r->places[0];
    if (r->call->in[3] || pads.count != 2 * rank || !fi__surely_is(pads.items[place], 0) ||
        !fi__surely_is(pads.items[rank + place], 0))
        return NULL;
    return fi__with_rows_at(r, place);
}

/* Exporters also write rows[:count], which is all of them. */
static fi__value fi__slice_each_row(const fi__row_call *r) {
    if (r->places[0] == FI__NO_ROWS) return NULL;
    fi__sizes starts = fi__known_sizes(r->call, 1, "starts"),
              steps = fi__known_sizes(r->call, 4, "steps");
    fi__integers listed = fi__known_integers(r->call, 3, "axes");
    unsigned axes = listed.items ? fi__axis_mask(r->call, listed, fi__first_rank(r))
                                 : fi__axes_from(0, FI__MIN(starts.count, (int)FI_MAX_RANK));
    if (r->call->input_count < 3 || r->places[2] == FI__NO_ROWS)
        return fi__beside_rows(r, axes, true);
    bool takes_all = axes == 1u << r->places[0] && starts.count == 1 &&
                     fi__surely_is(starts.items[0], 0) &&
                     (!steps.count || fi__surely_is(steps.items[0], 1));
    return takes_all ? fi__with_rows_at(r, r->places[0]) : NULL;
}

/* ---- Moving the axis of the rows ---- */

static fi__value fi__squeeze_rows(const fi__row_call *r) {
    return fi__beside_rows(r, fi__listed_axis_bits(r), false);
}

static fi__value fi__unsqueeze_rows(const fi__row_call *r) {
    fi__integers listed = fi__known_integers(r->call, 1, "axes");
    if (listed.count > FI_MAX_RANK - fi__first_rank(r)) return NULL;
    unsigned added = fi__axis_mask(r->call, listed, fi__first_rank(r) + listed.count);
    int place = r->places[0];
    for (int axis = 0; axis <= place; axis++) place += (int)(added >> axis & 1);
    return fi__with_rows_at(r, place);
}

static fi__value fi__transpose_rows(const fi__row_call *r) {
    fi__integers listed = fi__ints_attribute(r->call, "perm");
    if (!listed.items) return fi__with_rows_at(r, fi__first_rank(r) - 1 - r->places[0]);
    for (int axis = 0; axis < listed.count; axis++)
        if (listed.items[axis] == r->places[0]) return fi__with_rows_at(r, axis);
    return NULL;
}

/* The new shape has -1 or the count, and plain sizes that hold as much on each side of it as there
   was. A count of 0 would mean "as before", so it has to stay on its axis. */
static fi__value fi__reshape_rows(const fi__row_call *r) {
    if (r->call->input_count < 2 || r->places[0] == FI__NO_ROWS) return NULL;
    fi__sizes sizes = fi__known_sizes(r->call, 1, "shape");
    int from = r->places[0], to = r->places[1];
    if (to != FI__NO_ROWS && to != from) return NULL;
    for (int axis = 0; axis < sizes.count; axis++) {
        if (to == FI__NO_ROWS && fi__surely_is(sizes.items[axis], -1)) to = axis;
        if (axis == to) sizes.items[axis] = fi__fixed(1);
        else if (fi__least(sizes.items[axis]) < 1) return NULL;
    }
    if (to == FI__NO_ROWS) return NULL;
    fi__shape before = r->call->in[0]->shape,
              after = fi__make_shape(r->g->job, sizes.count, sizes.items);
    before.dims[from] = fi__fixed(1);
    bool keeps_rows = fi__surely_equal(fi__span(&before, 0, from), fi__span(&after, 0, to)) &&
                      fi__surely_equal(fi__elements(&before), fi__elements(&after));
    return keeps_rows ? fi__with_rows_at(r, to) : NULL;
}

/* ---- From rows to their count, and back ---- */

static fi__value fi__shape_of_rows(const fi__row_call *r) {
    fi__graph *g = r->g;
    int64_t start = fi__int_attribute(r->call, "start", 0);
    if (start < 0) start = FI__MAX(start + fi__first_rank(r), 0);
    fi__value sizes = fi__lowered_as_usual(r), entries = fi__iota(g, FI_I64, fi__count(sizes));
    fi__declare_count(g->job, r->count, r->capacity);
    fi__value is_count = fi__is_equal(g, entries, (double)(r->places[0] - start));
    return fi__where(g, is_count, fi__count_as_scalar(r), sizes);
}

static fi__value fi__fill_rows(const fi__row_call *r) { return fi__with_rows_at(r, r->places[0]); }

static fi__value fi__number_rows(const fi__row_call *r) {
    bool counts_up = fi__surely_is(fi__known_size(r->call, 0), 0) &&
                     fi__surely_is(fi__known_size(r->call, 2), 1);
    return counts_up ? fi__with_rows_at(r, 0) : NULL;
}

/* ---- Indexing. The indices are input 1. ---- */

/* It broadcasts to the indices. */
static fi__value fi__is_true_row(const fi__row_call *r) {
    fi__value rows =
        fi__iota_along(r->g, FI_I64, r->capacity, r->places[1], fi__rank(r->call->in[1]));
    return fi__binary(r->g, FI__LESS, rows, fi__count_as_scalar(r));
}

/* In spare rows they become -1, which is in range, and among rows is itself a spare one. */
static void fi__disarm_spare_indices(const fi__row_call *r) {
    fi__value *indices = &r->call->in[1];
    *indices =
        fi__where(r->g, fi__is_true_row(r), *indices, fi__scalar(r->g, (*indices)->type, -1));
}

static fi__value fi__gather_rows(const fi__row_call *r) {
    int axis = fi__axis_attribute(r->call, 0, fi__first_rank(r)), place = r->places[0];
    if (place == axis || (place != FI__NO_ROWS && r->places[1] != FI__NO_ROWS)) return NULL;
    if (place != FI__NO_ROWS)
        return fi__with_rows_at(r, place < axis ? place : place + fi__rank(r->call->in[1]) - 1);
    fi__disarm_spare_indices(r);
    return fi__with_rows_at(r, axis + r->places[1]);
}

static fi__value fi__gather_in_each_row(const fi__row_call *r) {
    if (r->places[0] != r->places[1]) return NULL;
    fi__disarm_spare_indices(r);
    return fi__beside_rows(r, fi__axis_bit(r, 0), true);
}

static bool fi__has_rows_of_tuples(const fi__row_call *r) {
    return r->places[1] != FI__NO_ROWS && r->places[1] < fi__rank(r->call->in[1]) - 1;
}

static fi__value fi__gather_rows_by_tuples(const fi__row_call *r) {
    if (!fi__has_rows_of_tuples(r) || fi__int_attribute(r->call, "batch_dims", 0)) return NULL;
    fi__disarm_spare_indices(r);
    return fi__with_rows_at(r, r->places[1]);
}

/* The coordinate that picks a row counts from the end of the true rows, and must be among them. */
static fi__value fi__scatter_among_rows(const fi__row_call *r) {
    fi__graph *g = r->g;
    fi__value tuples = r->call->in[1], count = fi__count_as_scalar(r);
    fi__size members = fi__dim(tuples, fi__rank(tuples) - 1);
    if (tuples->type != FI_I64 || fi__least(members) <= r->places[0]) return NULL;
    fi__value row = fi__where(g, fi__is_below(g, tuples, 0), fi__add(g, tuples, count), tuples);
    row = fi__where(g, fi__binary(g, FI__LESS, row, count), row,
                    fi__with_size(g, FI__MAX, row, r->capacity));
    row = fi__masked_fill(g, row, fi__is_below(g, row, 0), (double)FI__NEGATIVE_INDEX);
    fi__value picks_row = fi__is_equal(g, fi__iota(g, FI_I64, members), r->places[0]);
    r->call->in[1] = fi__where(g, picks_row, row, tuples);
    fi__disarm_spare_indices(r);
    return fi__with_rows_at(r, r->places[0]);
}

/* Spare updates go to one more row of the primitive's matrix, which is then cut off. */
static fi__value fi__scatter_true_rows(const fi__row_call *r) {
    fi__graph *g = r->g;
    fi__disarm_spare_indices(r);
    fi__value y = fi__lowered_as_usual(r), scatter = fi__view_base(y);
    fi__shape tuples = r->call->in[1]->shape;
    tuples.dims[tuples.rank - 1] = fi__fixed(1);
    fi__value rows = scatter->inputs[1];
    fi__value is_true = fi__reshape(g, fi__broadcast(g, fi__is_true_row(r), &tuples), &rows->shape);
    fi__size height = fi__dim(scatter, 0);
    rows = fi__where(g, is_true, rows, fi__size_value(g, rows->type, height));
    fi__value longer = fi__pad_to(g, scatter->inputs[0], 0, fi__size_plus(height, 1));
    longer = fi__scatter(g, FI__REPLACE, longer, rows, scatter->inputs[2]);
    return fi__reshape(g, fi__slice(g, longer, 0, fi__fixed(0), height, 1), &y->shape);
}

static fi__value fi__scatter_rows(const fi__row_call *r) {
    if (!fi__has_rows_of_tuples(r) || r->places[2] != r->places[1]) return NULL;
    return r->places[0] == FI__NO_ROWS ? fi__scatter_true_rows(r) : fi__scatter_among_rows(r);
}

/* ---- The table ---- */

#define FI__AT_INPUT(input) (1u << (input))

/* Products of matrices are left out, since their spare rows would cost too much. */
static const fi__row_rule fi__row_rules[] = {
    {"Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr "
     "BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater "
     "GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min "
     "Mish Mod Mul Neg Not Or Pow Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus "
     "Softsign Sqrt Sub Sum Tan Tanh Where Xor",
     FI__ALL_INPUTS, fi__map_rows},
    {"Expand", FI__ALL_INPUTS, fi__expand_rows},
    {"ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
     "ReduceSum ReduceSumSquare",
     FI__AT_INPUT(0), fi__reduce_each_row},
    {"ArgMax ArgMin", FI__AT_INPUT(0), fi__search_each_row},
    {"CumProd CumSum", FI__AT_INPUT(0), fi__scan_each_row},
    {"LogSoftmax Softmax", FI__AT_INPUT(0), fi__softmax_each_row},
    {"Split", FI__AT_INPUT(0), fi__split_each_row},
    {"Concat", FI__ALL_INPUTS, fi__concat_each_row},
    {"Pad", FI__AT_INPUT(0), fi__pad_each_row},
    {"Slice", FI__AT_INPUT(0) | FI__AT_INPUT(2), fi__slice_each_row},
    {"Squeeze", FI__AT_INPUT(0), fi__squeeze_rows},
    {"Unsqueeze", FI__AT_INPUT(0), fi__unsqueeze_rows},
    {"Transpose", FI__AT_INPUT(0), fi__transpose_rows},
    {"Reshape", FI__ALL_INPUTS, fi__reshape_rows},
    {"Shape", FI__AT_INPUT(0), fi__shape_of_rows},
    {"ConstantOfShape", FI__AT_INPUT(0), fi__fill_rows},
    {"Range", FI__AT_INPUT(1), fi__number_rows},
    {"Gather", FI__ALL_INPUTS, fi__gather_rows},
    {"GatherElements", FI__ALL_INPUTS, fi__gather_in_each_row},
    {"GatherND", FI__AT_INPUT(1), fi__gather_rows_by_tuples},
    {"ScatterND", FI__ALL_INPUTS, fi__scatter_rows},
};

static bool fi__lists_operator(const char *list, const char *name) {
    size_t length = strlen(name);
    for (const char *at = strstr(list, name); at; at = strstr(at + 1, name))
        if ((at == list || at[-1] == ' ') && (!at[length] || at[length] == ' ')) return true;
    return false;
}

/* A scatter with a reduction has none, since its spare updates would queue for one row. */
const fi__row_rule *fi__row_rule_of(const fi__step *step) {
    const onnx_attribute *reduction = onnx_find_attribute(step->node, "reduction");
    if (step->custom || step->is_part ||
        (reduction && !fi__equal_strings(reduction->strings[0].data, "none")))
        return NULL;
    for (int i = 0; i < FI__COUNT(fi__row_rules); i++)
        if (fi__lists_operator(fi__row_rules[i].operators, step->row->name))
            return &fi__row_rules[i];
    return NULL;
}

bool fi__absorbs_rows(const fi__row_rule *rule, int input) {
    return rule->lower == fi__scatter_rows && input > 0;
}
