/* Counter-based random numbers: each is an elementwise function of a key and its own position. */
#include "import/operators/operator.h"

#include <math.h>

/* Differs with the seed, from node to node, and from run to run. */
static fi__value fi__random_key(fi__graph *g, const fi__onnx_call *call) {
    fi__value state = fi__advanced_random_state(call->importer);
    fi__key node = fi__mix(0, (uint64_t)call->position);
    const onnx_attribute *own_seed = onnx_find_attribute(call->node, "seed");
    if (own_seed)
        node = own_seed->ints ? fi__mix(node, (uint64_t)own_seed->ints[0])
                              : fi__mix_bytes(node, own_seed->floats, sizeof(float));
    fi__shape scalar = FI__ZERO;
    fi__value key =
        fi__add(g, fi__literal(g, FI_U64, &scalar, &node), fi__fixed_slice(g, state, 0, 1, 1));
    return own_seed ? key : fi__add(g, key, fi__fixed_slice(g, state, 0, 0, 1));
}

static fi__value fi__draw_bits(fi__graph *g, const fi__onnx_call *call, fi__size count) {
    return fi__binary(g, FI__RANDOM, fi__random_key(g, call), fi__iota(g, FI_U64, count));
}

/* `count` of the bits, from bit `lowest` up, as a binary fraction. */
static fi__value fi__fraction(fi__graph *g, fi__value bits, int lowest, int count, fi_type type) {
    fi__value kept = fi__with_scalar(g, FI__AND, bits, ldexp(ldexp(1, count) - 1, lowest));
    return fi__times(g, fi__cast(g, kept, type), ldexp(1, -lowest - count));
}

/* With no more bits than `type` holds, so that rounding cannot make 1 of the fraction. */
static fi__value fi__draw_uniform(fi__graph *g, const fi__onnx_call *call, fi__value bits,
                                  fi_type type) {
    int precision = type == FI_F64 ? 53 : type == FI_F32 ? 24 : type == FI_F16 ? 11 : 8;
    double low = fi__float_attribute(call, "low", 0), high = fi__float_attribute(call, "high", 1);
    fi__value fraction = fi__fraction(g, bits, 0, precision, type == FI_F64 ? type : FI_F32);
    return fi__plus(g, fi__times(g, fraction, high - low), low);
}

/* The Box-Muller transform. */
static fi__value fi__draw_normal(fi__graph *g, const fi__onnx_call *call, fi__value bits,
                                 fi_type type) {
    if (type != FI_F64) type = FI_F32;
    fi__value above_zero = fi__plus(g, fi__fraction(g, bits, 0, 32, type), ldexp(1, -32));
    fi__value radius = fi__sqrt(g, fi__times(g, fi__unary(g, FI__LOG, above_zero), -2));
    fi__value angle = fi__times(g, fi__fraction(g, bits, 32, 31, type), FI__TURN);
    fi__value y = fi__mul(g, radius, fi__unary(g, FI__COS, angle));
    return fi__plus(g, fi__times(g, y, fi__float_attribute(call, "scale", 1)),
                    fi__float_attribute(call, "mean", 0));
}

/* The variant is true for the normal distribution. */
static fi__value fi__import_random(fi__graph *g, const fi__onnx_call *call) {
    fi__value like = call->input_count ? call->in[0] : NULL;
    fi__integers sizes = fi__ints_attribute(call, "shape");
    fi__shape shape = like ? like->shape : fi__fixed_shape(g->job, sizes.count, sizes.items);
    fi_type type = fi__type_attribute(call, "dtype", like ? like->type : FI_F32);
    FI__REQUIRE(call, fi__is_float(type), "it draws floats, not %s", fi_type_name(type));
    fi__value bits = fi__draw_bits(g, call, fi__elements(&shape));
    fi__value y = (call->variant ? fi__draw_normal : fi__draw_uniform)(g, call, bits, type);
    return fi__reshape(g, fi__cast(g, y, type), &shape);
}

/* From 0 up to 1. */
static fi__value fi__random_fractions(fi__graph *g, const fi__onnx_call *call, fi_type type,
                                      const fi__shape *shape) {
    fi__value bits = fi__draw_bits(g, call, fi__elements(shape));
    return fi__reshape(g, fi__draw_uniform(g, call, bits, type), shape);
}

static fi__value fi__import_bernoulli(fi__graph *g, const fi__onnx_call *call) {
    fi_type type = call->in[0]->type;
    FI__REQUIRE(call, fi__is_float(type), "its input is %s, not a float", fi_type_name(type));
    fi__value chance = fi__widened(g, call->in[0]);
    fi__value fraction = fi__random_fractions(g, call, chance->type, &chance->shape);
    return fi__cast(g, fi__binary(g, FI__LESS, fraction, chance),
                    fi__type_attribute(call, "dtype", type));
}

static fi__value fi__dropout_ratio(fi__graph *g, const fi__onnx_call *call, fi_type type) {
    fi__value ratio = call->in[1];
    if (!ratio) return fi__scalar(g, type, fi__float_attribute(call, "ratio", 0.5));
    if (ratio->primitive == FI__CONSTANT) {
        double known = fi__known_number(call, 1, FI_F64).real;
        FI__REQUIRE(call, known >= 0 && known < 1, "its ratio is %g, not from 0 up to 1", known);
    }
    return fi__cast(g, fi__reshape_to(g, ratio, 0, NULL), type);
}

static fi__value fi__drop_at_random(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = fi__widened(g, call->in[0]), ratio = fi__dropout_ratio(g, call, x->type);
    fi__value fraction = fi__random_fractions(g, call, x->type, &x->shape);
    call->out[1] = fi__binary(g, FI__LESS_EQUAL, ratio, fraction);
    fi__value kept = fi__mul(g, x, fi__cast(g, call->out[1], x->type));
    fi__value y = fi__div(g, kept, fi__sub(g, fi__scalar(g, x->type, 1), ratio));
    return fi__cast(g, y, call->in[0]->type);
}

static fi__value fi__import_dropout(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    if (call->in[2] && fi__known_number(call, 2, FI_BOOL).integer)
        return fi__drop_at_random(g, call);
    if (call->output_count == 1) return x;
    call->out[1] = fi__full(g, call->opset < 10 ? x->type : FI_BOOL, &x->shape, 1);
    return x;
}

/* Where `totals`, [batch, 1, classes], first exceed `targets`, [batch, samples, 1]. This is a
   binary search with many more branches, since each round is a launch. */
static fi__value fi__first_class_above(fi__graph *g, fi__value totals, fi__value targets) {
    const int64_t branches = 256, most = fi__most(fi__dim(totals, 2));
    int64_t stride = 1;
    while (stride * branches < most) stride *= branches;
    fi__value first = fi__scalar(g, FI_I64, 0);
    for (; stride; stride /= branches) {
        fi__size count = fi__fixed(FI__MIN(branches, fi__ceil_div(most, stride)));
        fi__value starts = fi__times(g, fi__iota_along(g, FI_I64, count, 2, 3), (double)stride);
        fi__value lasts = fi__add(g, first, fi__plus(g, starts, (double)stride - 1));
        lasts = fi__with_size(g, FI__MIN, lasts, fi__size_plus(fi__dim(totals, 2), -1));
        fi__value is_passed =
            fi__binary(g, FI__LESS_EQUAL, fi__gather(g, totals, lasts, 2), targets);
        fi__value passed = fi__sum_over(g, fi__cast(g, is_passed, FI_I64), 1u << 2);
        first = fi__add(g, first, fi__times(g, passed, (double)stride));
    }
    return first;
}

static fi__value fi__import_multinomial(fi__graph *g, const fi__onnx_call *call) {
    fi__value x = call->in[0];
    fi__require_floats(call, x, fi__rank(x) == 2 && fi__guard_above(fi__dim(x, 1), 0),
                       "rows of floats");
    fi__size one = fi__fixed(1), rows[] = {fi__dim(x, 0), one, fi__dim(x, 1)};
    fi__size draws[] = {rows[0], fi__fixed(fi__int_attribute(call, "sample_size", 1)), one};
    x = fi__reshape_to(g, fi__widened(g, x), 3, rows);
    fi__value odds = fi__exp(g, fi__sub(g, x, fi__reduce(g, FI__MAX, x, 1u << 2)));
    /* In float32, a rare class would be lost beside the total before it. */
    fi__value totals = fi__scan(g, FI__ADD, fi__cast(g, odds, FI_F64), 2);
    fi__shape shape = fi__make_shape(g->job, 3, draws);
    fi__value targets = fi__mul(g, fi__random_fractions(g, call, FI_F64, &shape),
                                fi__slice(g, totals, 2, fi__size_plus(rows[2], -1), one, 1));
    fi__value y = fi__drop_axes(g, fi__first_class_above(g, totals, targets), 1u << 2);
    return fi__cast(g, y, fi__type_attribute(call, "dtype", FI_I32));
}

#define FI__UNIFORM_ATTRIBUTES "dtype:type seed:float low:float high:float"
#define FI__NORMAL_ATTRIBUTES "dtype:type seed:float mean:float scale:float"

static const fi__operator fi__random_rows[] = {
    {"RandomUniform", fi__import_random, false, 1, 0, 0, 1, 0,
     "!shape:margins " FI__UNIFORM_ATTRIBUTES},
    {"RandomNormal", fi__import_random, true, 1, 0, 0, 1, 0,
     "!shape:margins " FI__NORMAL_ATTRIBUTES},
    {"RandomUniformLike", fi__import_random, false, 1, 1, 1, 1, 0, FI__UNIFORM_ATTRIBUTES},
    {"RandomNormalLike", fi__import_random, true, 1, 1, 1, 1, 0, FI__NORMAL_ATTRIBUTES},
    {"Bernoulli", fi__import_bernoulli, 0, 15, 1, 1, 1, 0, "dtype:type seed:float"},
    {"Dropout", fi__import_dropout, 0, 7, 1, 3, 2, FI__KNOWN(2), "ratio:float seed:int"},
    {"Multinomial", fi__import_multinomial, 0, 7, 1, 1, 1, 0,
     "dtype=6|7 sample_size:size seed:float"},
};
FI__DEFINE_FAMILY(fi__random_operators, fi__random_rows)
