/* Classification losses, of scores [N, classes, ...] and labels [N, ...]. */
#include "import/operators/operator.h"

typedef struct fi__labels {
    fi__value classes;    /* [N, 1, ...], with 0 for those that are ignored */
    fi__value is_ignored; /* or NULL */
} fi__labels;

static fi__labels fi__read_labels(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0], given = call->in[1];
    bool fits = fi__is_float(x->type) && fi__rank(x) >= 2 && fi__rank(given) == fi__rank(x) - 1;
    for (int axis = 0; fits && axis < fi__rank(given); axis++)
        fits = fi__guard_equal(fi__dim(given, axis), fi__dim(x, axis + (axis > 0)));
    FI__REQUIRE(call, fits, "labels of %s do not fit %s scores of %s", fi__dims_text(call, given),
                fi_type_name(x->type), fi__dims_text(call, x));
    fi__shape shape = x->shape;
    shape.dims[1] = fi__fixed(1);
    fi__labels labels = {fi__reshape(g, given, &shape), NULL};
    if (!onnx_find_attribute(call->node, "ignore_index")) return labels;
    fi__number ignored = fi__integer(fi__int_attribute(call, "ignore_index", 0));
    labels.is_ignored = fi__binary(g, FI__EQUAL, fi__cast(g, labels.classes, FI_I64),
                                   fi__number_value(g, FI_I64, ignored));
    labels.classes = fi__masked_fill(g, labels.classes, labels.is_ignored, 0);
    return labels;
}

static fi__value fi__unless_ignored(fi__graph *g, const fi__labels *labels, fi__value x) {
    return labels->is_ignored ? fi__masked_fill(g, x, labels->is_ignored, 0) : x;
}

static fi__value fi__label_weights(fi__graph *g, const fi__onnx_call *call,
                                   const fi__labels *labels, fi_type type) {
    fi__value x = call->in[0], by_class = call->in[2];
    if (!by_class) return fi__full(g, type, &labels->classes->shape, 1);
    FI__REQUIRE(call,
                fi__rank(by_class) == 1 && fi__guard_equal(fi__count(by_class), fi__dim(x, 1)),
                "weights of %s do not fit %lld classes", fi__dims_text(call, by_class),
                (long long)fi__actual_dim(x, 1));
    by_class = fi__along(g, by_class, 1, fi__rank(x));
    return fi__cast(g, fi__gather(g, by_class, labels->classes, 1), type);
}

/* From the log-probability of each label. */
static fi__value fi__reduced_loss(fi__graph *g, const fi__onnx_call *call, const fi__labels *labels,
                                  fi__value likelihoods) {
    fi__value weights = fi__label_weights(g, call, labels, likelihoods->type);
    fi__value losses = fi__neg(g, fi__mul(g, likelihoods, weights));
    losses = fi__unless_ignored(g, labels, losses);
    if (fi__attribute_is(call, "reduction", "none"))
        return fi__drop_axes(g, fi__cast(g, losses, call->in[0]->type), 1u << 1);
    unsigned all = fi__axes_from(0, fi__rank(losses));
    fi__value y = fi__sum_over(g, losses, all);
    if (!fi__attribute_is(call, "reduction", "sum"))
        y = fi__div(g, y, fi__sum_over(g, fi__unless_ignored(g, labels, weights), all));
    return fi__drop_axes(g, fi__cast(g, y, call->in[0]->type), all);
}

static fi__value fi__import_likelihood_loss(fi__graph *g, const fi__onnx_call *call) {
    fi__labels labels = fi__read_labels(g, call);
    fi__value likelihoods = fi__gather(g, call->in[0], labels.classes, 1);
    return fi__reduced_loss(g, call, &labels, fi__widened(g, likelihoods));
}

/* Gathering before the subtractions leaves the whole log-softmax to those who ask for it. */
static fi__value fi__import_cross_entropy_loss(fi__graph *g, const fi__onnx_call *call) {
    fi__labels labels = fi__read_labels(g, call);
    fi__value x = fi__widened(g, call->in[0]), peak = fi__reduce(g, FI__MAX, x, 1u << 1);
    fi__value shifted = fi__sub(g, x, peak);
    fi__value log_sum = fi__unary(g, FI__LOG, fi__sum_over(g, fi__exp(g, shifted), 1u << 1));
    call->out[1] = fi__cast(g, fi__sub(g, shifted, log_sum), call->in[0]->type);
    fi__value chosen = fi__sub(g, fi__gather(g, x, labels.classes, 1), peak);
    return fi__reduced_loss(g, call, &labels, fi__sub(g, chosen, log_sum));
}

#define FI__LOSS_ATTRIBUTES "ignore_index:int reduction=none|sum|mean"

static const fi__operator fi__loss_rows[] = {
    {"NegativeLogLikelihoodLoss", fi__import_likelihood_loss, 0, 12, 2, 3, 1, 0,
     FI__LOSS_ATTRIBUTES},
    {"SoftmaxCrossEntropyLoss", fi__import_cross_entropy_loss, 0, 12, 2, 3, 2, 0,
     FI__LOSS_ATTRIBUTES},
};
FI__DEFINE_FAMILY(fi__loss_operators, fi__loss_rows)
