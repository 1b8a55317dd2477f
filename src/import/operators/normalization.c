/* BatchNorm, LayerNorm and their like. Each widens its input, and narrows only its result. */
#include "import/operators/normalization.h"

#include "import/operators/windows.h"

static void fi__require_channels(const fi__onnx_call *call) {
    FI__REQUIRE(call, fi__rank(call->in[0]) >= 2, "its input is %s, which has no channel axis",
                fi__dims_text(call, call->in[0]));
}

/* A "stash_type" is the least precision that will do, so only float64 changes anything. */
#define FI__STASH_TYPES "stash_type=0|1|10|11|16"

static fi_type fi__stash_type(const fi__onnx_call *call) {
    return fi__type_attribute(call, "stash_type", FI_F32);
}

static fi__value fi__stashed_input(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    return fi__stash_type(call) == FI_F64 ? fi__cast(g, x, FI_F64) : fi__widened(g, x);
}

/* An input that holds `count` numbers, as `type`. */
static fi__value fi__norm_parameter(fi__graph *g, const fi__onnx_call *call, int input,
                                    fi__size count, fi_type type) {
    fi__value vector = call->in[input];
    FI__REQUIRE(call, fi__guard_equal(fi__count(vector), count),
                "input \"%s\" has shape %s, not %lld", call->node->inputs[input],
                fi__dims_text(call, vector), (long long)count.value);
    return fi__cast(g, fi__along(g, vector, 0, 1), type);
}

static fi__value fi__scale_and_shift(fi__graph *g, fi__value x, fi__value scale, fi__value shift) {
    fi__value scaled = fi__mul(g, x, fi__along(g, scale, 1, fi__rank(x)));
    return fi__add(g, scaled, fi__along(g, shift, 1, fi__rank(x)));
}

/* Applies inputs 1 and 2, the scale and the bias, along axis 1. */
static fi__value fi__channel_affine(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    fi__value scale = fi__norm_parameter(g, call, 1, fi__dim(x, 1), x->type);
    return fi__scale_and_shift(g, x, scale, fi__norm_parameter(g, call, 2, fi__dim(x, 1), x->type));
}

static double fi__epsilon(const fi__onnx_call *call) {
    return fi__float_attribute(call, "epsilon", 1e-5f);
}

static fi__value fi__inverse_deviation(fi__graph *g, fi__value variance, double epsilon) {
    return fi__power(g, fi__plus(g, variance, epsilon), -0.5);
}

fi__normalized fi__normalize(fi__graph *g, fi__value x, const fi__norm_rule *norm) {
    fi__normalized n = FI__ZERO;
    if (norm->centres) {
        n.mean = fi__mean_over(g, x, norm->axes);
        x = fi__sub(g, x, n.mean);
    }
    fi__value variance = fi__mean_over(g, fi__mul(g, x, x), norm->axes);
    n.inverse = fi__inverse_deviation(g, variance, norm->epsilon);
    n.y = fi__mul(g, x, n.inverse);
    if (norm->scale) n.y = fi__mul(g, n.y, fi__cast(g, norm->scale, x->type));
    if (norm->bias) n.y = fi__add(g, n.y, fi__cast(g, norm->bias, x->type));
    return n;
}

static fi__value fi__standardize(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                 unsigned axes) {
    fi__norm_rule norm = {axes, fi__epsilon(call), true, NULL, NULL};
    return fi__normalize(g, x, &norm).y;
}

static void fi__set_running_statistic(fi__graph *g, const fi__onnx_call *call, int output,
                                      fi__value latest) {
    if (output >= call->output_count) return;
    fi__value old = fi__norm_parameter(g, call, 2 + output, fi__count(latest), latest->type);
    double momentum = fi__float_attribute(call, "momentum", 0.9f);
    fi__value blend = fi__add(g, fi__times(g, old, momentum),
                              fi__times(g, fi__along(g, latest, 0, 1), 1 - momentum));
    call->out[output] = fi__cast(g, blend, call->in[2 + output]->type);
}

/* With its channels on axis 1. A vector has just one, and unless the norm is spatial, each element
   of an image is a channel of its own. */
static fi__value fi__batch_norm_input(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    if (fi__rank(x) == 1) return fi__with_unit_axis(g, x, 1);
    fi__require_channels(call);
    fi__size flat[] = {fi__dim(x, 0), fi__span(&x->shape, 1, fi__rank(x))};
    return fi__int_attribute(call, "spatial", 1) ? x : fi__reshape_to(g, x, 2, flat);
}

/* Before opset 14, asking for statistics is what turns training mode on. */
static bool fi__is_training(const fi__onnx_call *call) {
    bool gives_statistics = false;
    for (int i = 1; i < call->output_count; i++) gives_statistics |= *call->node->outputs[i] != 0;
    bool is_training =
        fi__int_attribute(call, "training_mode", call->opset < 14 && gives_statistics) != 0;
    FI__REQUIRE(call, is_training || !gives_statistics,
                "it has %d outputs, but is not in training mode", call->output_count);
    return is_training;
}

/* Training mode uses the batch's own statistics. PyTorch exports weight standardization so. */
static fi__value fi__standardize_batch(fi__graph *g, const fi__onnx_call *call, fi__value x) {
    unsigned axes = fi__axes_from(0, fi__rank(x)) & ~2u;
    fi__value mean = fi__mean_over(g, x, axes), centred = fi__sub(g, x, mean);
    fi__value variance = fi__mean_over(g, fi__mul(g, centred, centred), axes);
    fi__value inverse = fi__inverse_deviation(g, variance, fi__epsilon(call));
    fi__set_running_statistic(g, call, 1, mean);
    fi__set_running_statistic(g, call, 2, variance);
    if (call->output_count > 3) {
        /* As in ONNX Runtime and cuDNN, the "saved variance" is the inverse of the deviation. */
        call->out[3] = fi__cast(g, fi__along(g, mean, 0, 1), call->in[0]->type);
        call->out[4] = fi__cast(g, fi__along(g, inverse, 0, 1), call->in[0]->type);
    }
    return fi__mul(g, centred, inverse);
}

static fi__value fi__apply_known_statistics(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                            fi_type type) {
    fi__size channels = fi__dim(x, 1);
    fi__value scale = fi__norm_parameter(g, call, 1, channels, type);
    fi__value bias = fi__norm_parameter(g, call, 2, channels, type);
    fi__value mean = fi__norm_parameter(g, call, 3, channels, type);
    fi__value variance = fi__norm_parameter(g, call, 4, channels, type);
    scale = fi__mul(g, scale, fi__inverse_deviation(g, variance, fi__epsilon(call)));
    bias = fi__sub(g, bias, fi__mul(g, mean, scale));
    return fi__scale_and_shift(g, x, fi__cast(g, scale, x->type), fi__cast(g, bias, x->type));
}

static fi__value fi__import_batch_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__batch_norm_input(g, call);
    fi_type type = x->type == FI_F64 ? FI_F64 : FI_F32;
    fi__value y =
        fi__is_training(call)
            ? fi__channel_affine(g, call, fi__standardize_batch(g, call, fi__cast(g, x, type)))
            : fi__apply_known_statistics(g, call, x, type);
    return fi__reshape(g, fi__cast(g, y, x->type), &call->in[0]->shape);
}

static fi__value fi__import_instance_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__require_channels(call);
    unsigned axes = fi__axes_from(2, fi__rank(call->in[0]));
    fi__value y = fi__standardize(g, call, fi__widened(g, call->in[0]), axes);
    return fi__cast(g, fi__channel_affine(g, call, y), call->in[0]->type);
}

fi__value fi__group_norm(fi__graph *g, const fi__onnx_call *call, fi__value x, int64_t count,
                         bool scales_groups) {
    int rank = fi__rank(x);
    fi__size groups = fi__fixed(count);
    FI__REQUIRE(call, fi__guard_multiple(fi__dim(x, 1), groups),
                "%lld channels do not make %lld groups", (long long)fi__dim(x, 1).value,
                (long long)groups.value);
    fi__size leading[] = {fi__dim(x, 0), groups, fi__size_div(fi__dim(x, 1), groups)};
    fi__shape grouped = fi__make_shape(g->job, 3, leading);
    for (int axis = 2; axis < rank; axis++) fi__append_dim(g->job, &grouped, fi__dim(x, axis));
    fi__value y = fi__standardize(g, call, fi__reshape(g, x, &grouped), fi__axes_from(2, rank + 1));
    if (!scales_groups) y = fi__reshape(g, y, &x->shape);
    return fi__reshape(g, fi__channel_affine(g, call, y), &x->shape);
}

static fi__value fi__import_group_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__require_channels(call);
    fi__value y = fi__group_norm(g, call, fi__stashed_input(g, call),
                                 fi__int_attribute(call, "num_groups", 1), call->opset < 21);
    return fi__cast(g, y, call->in[0]->type);
}

static unsigned fi__trailing_axes(const fi__onnx_call *call) {
    int rank = fi__rank(call->in[0]);
    return fi__axes_from(fi__axis_attribute(call, -1, rank), rank);
}

static fi__value fi__import_layer_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__norm_rule norm = {fi__trailing_axes(call), fi__epsilon(call), true, call->in[1],
                          call->in[2]};
    fi__normalized n = fi__normalize(g, fi__stashed_input(g, call), &norm);
    call->out[1] = fi__cast(g, n.mean, fi__stash_type(call));
    call->out[2] = fi__cast(g, n.inverse, fi__stash_type(call));
    return fi__cast(g, n.y, call->in[0]->type);
}

static fi__value fi__import_rms_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__norm_rule norm = {fi__trailing_axes(call), fi__epsilon(call), false, call->in[1], NULL};
    fi__normalized n = fi__normalize(g, fi__stashed_input(g, call), &norm);
    if (call->output_count > 1) call->out[1] = fi__cast(g, n.inverse, fi__stash_type(call));
    return fi__cast(g, n.y, norm.scale->type);
}

/* By default, the axes of a batch of images other than the channels. */
static unsigned fi__mean_variance_axes(const fi__onnx_call *call) {
    int rank = fi__rank(call->in[0]);
    fi__integers listed = fi__ints_attribute(call, "axes");
    if (listed.items) return fi__axis_mask(call, listed, rank);
    unsigned axes = fi__axes_from(0, FI__MIN(rank, 4));
    return fi__int_attribute(call, "across_channels", 0) ? axes : axes & ~2u;
}

static fi__value fi__import_mean_variance_norm(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    unsigned axes = fi__mean_variance_axes(call);
    fi__value centred = fi__sub(g, x, fi__mean_over(g, x, axes));
    if (!fi__int_attribute(call, "normalize_variance", 1))
        return fi__cast(g, centred, call->in[0]->type);
    fi__value deviation = fi__power(g, fi__mean_over(g, fi__mul(g, centred, centred), axes), 0.5);
    return fi__cast(g, fi__div(g, centred, fi__plus(g, deviation, 1e-9)), call->in[0]->type);
}

static fi__value fi__import_lp_normalization(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    unsigned axes = 1u << fi__axis_attribute(call, -1, fi__rank(x));
    fi__value norm = fi__lp_norm(g, x, axes, (double)fi__int_attribute(call, "p", 2));
    fi__value y = fi__where(g, fi__is_equal(g, norm, 0), norm, fi__div(g, x, norm));
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_lrn(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]);
    fi__require_channels(call);
    int rank = fi__rank(x);
    int64_t size = fi__int_attribute(call, "size", 1);
    int64_t farthest = FI__MAX(fi__most(fi__dim(x, 1)) - 1, 0); /* neighbour that any channel has */
    int64_t before = FI__MIN((size - 1) / 2, farthest), after = FI__MIN(size / 2, farthest);
    fi__value squares =
        fi__pad_axis(g, fi__mul(g, x, x), 1, fi__fixed(before), fi__fixed(after), 0);
    /* One more axis runs over each channel's neighbours. */
    fi__shape shape = x->shape;
    fi__append_dim(g->job, &shape, fi__fixed(before + 1 + after));
    fi__view_rule neighbours = fi__identity_view(rank + 1);
    neighbours.source[rank] = 1;
    fi__value sum = fi__sum_over(g, fi__view(g, squares, &shape, &neighbours), 1u << rank);
    fi__value energy = fi__over(g, sum, (double)size);
    energy =
        fi__times(g, fi__reshape(g, energy, &x->shape), fi__float_attribute(call, "alpha", 1e-4f));
    fi__value base = fi__plus(g, energy, fi__float_attribute(call, "bias", 1));
    fi__value y = fi__mul(g, x, fi__power(g, base, -fi__float_attribute(call, "beta", 0.75)));
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_image_scaler(fi__graph *g, const fi__onnx_call *call) {
    fi__require_channels(call);
    fi__value y = fi__times(g, call->in[0], fi__float_attribute(call, "scale", 1));
    return fi__add_channel_bias(g, call, y, fi__floats_attribute(g, call, "bias", y->type));
}

static const fi__operator fi__normalization_rows[] = {
    {"BatchNormalization", fi__import_batch_norm, 0, 7, 5, 5, 5, 0,
     "epsilon:float momentum:float spatial=0|1"},
    {"BatchNormalization", fi__import_batch_norm, 0, 14, 5, 5, 3, 0,
     "epsilon:float momentum:float training_mode=0|1"},
    {"InstanceNormalization", fi__import_instance_norm, 0, 1, 3, 3, 1, 0, "epsilon:float"},
    {"GroupNormalization", fi__import_group_norm, 0, 18, 3, 3, 1, 0,
     "!num_groups:size epsilon:float " FI__STASH_TYPES},
    {"LayerNormalization", fi__import_layer_norm, 0, 1, 2, 3, 3, 0,
     "axis:int epsilon:float " FI__STASH_TYPES},
    {"RMSNormalization", fi__import_rms_norm, 0, 23, 2, 2, 1, 0,
     "axis:int epsilon:float " FI__STASH_TYPES},
    /* ONNX Runtime's own name for RMSNorm, which its optimiser writes in the default domain. */
    {"SimplifiedLayerNormalization", fi__import_rms_norm, 0, 1, 2, 2, 2, 0,
     "axis:int epsilon:float " FI__STASH_TYPES},
    {"MeanVarianceNormalization", fi__import_mean_variance_norm, 0, 1, 1, 1, 1, 0,
     "across_channels=0|1 normalize_variance=0|1"},
    {"MeanVarianceNormalization", fi__import_mean_variance_norm, 0, 9, 1, 1, 1, 0, "axes:ints"},
    {"LpNormalization", fi__import_lp_normalization, 0, 1, 1, 1, 1, 0, "axis:int p=1|2"},
    {"LRN", fi__import_lrn, 0, 1, 1, 1, 1, 0, "!size:size alpha:float beta:float bias:float"},
    /* ONNX has retired this. */
    {"ImageScaler", fi__import_image_scaler, 0, 1, 1, 1, 1, 0, "bias:floats scale:float"},
};
FI__DEFINE_FAMILY(fi__normalization_operators, fi__normalization_rows)
