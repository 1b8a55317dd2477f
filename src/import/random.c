/* Random numbers are ordinary maps: each element is a function of a key and of its own position. */
#include "import/operator.h"

#include <math.h>

/* Differs with the seed, from node to node, and from run to run. */
static fi__value fi__random_key(fi__graph *g, const fi__onnx_call *call) {
    fi__value state = fi__advanced_random_state(call->importer);
    fi__key node = fi__mix(0, (uint64_t)call->position);
    const onnx_attribute *own_seed = onnx_find_attribute(call->node, "seed");
    if (own_seed) node = fi__mix_bytes(node, own_seed->floats, sizeof(float));
    fi__shape scalar = FI__ZERO;
    fi__value key =
        fi__add(g, fi__literal(g, FI_U64, &scalar, &node), fi__slice(g, state, 0, 1, 1, 1));
    return own_seed ? key : fi__add(g, key, fi__slice(g, state, 0, 0, 1, 1));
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
    const double turn = 6.283185307179586;
    if (type != FI_F64) type = FI_F32;
    fi__value above_zero = fi__plus(g, fi__fraction(g, bits, 0, 32, type), ldexp(1, -32));
    fi__value radius = fi__unary(g, FI__SQRT, fi__times(g, fi__unary(g, FI__LOG, above_zero), -2));
    fi__value angle = fi__times(g, fi__fraction(g, bits, 32, 31, type), turn);
    fi__value y = fi__mul(g, radius, fi__unary(g, FI__COS, angle));
    return fi__plus(g, fi__times(g, y, fi__float_attribute(call, "scale", 1)),
                    fi__float_attribute(call, "mean", 0));
}

/* The variant is true for the normal distribution. */
static fi__value fi__import_random(fi__graph *g, const fi__onnx_call *call) {
    fi__value like = call->input_count ? call->in[0] : NULL;
    fi__integers sizes = fi__ints_attribute(call, "shape");
    fi__shape shape = like ? like->shape : fi__make_shape(g->job, sizes.count, sizes.items);
    fi_type type = (fi_type)fi__int_attribute(call, "dtype", like ? like->type : FI_F32);
    FI__REQUIRE(call, fi__is_float(type), "it draws floats, not %s", fi_type_name(type));
    fi__value bits = fi__binary(g, FI__RANDOM, fi__random_key(g, call),
                                fi__iota(g, FI_U64, fi__elements(&shape)));
    fi__value y = (call->variant ? fi__draw_normal : fi__draw_uniform)(g, call, bits, type);
    return fi__reshape(g, fi__cast(g, y, type), &shape);
}

#define FI__UNIFORM_ATTRIBUTES "dtype:type seed:float low:float high:float"
#define FI__NORMAL_ATTRIBUTES "dtype:type seed:float mean:float scale:float"

const fi__operator *fi__random_operators(int *count) {
    static const fi__operator rows[] = {
        {"RandomUniform", fi__import_random, false, 1, 0, 0, 1, 0,
         "!shape:margins " FI__UNIFORM_ATTRIBUTES},
        {"RandomNormal", fi__import_random, true, 1, 0, 0, 1, 0,
         "!shape:margins " FI__NORMAL_ATTRIBUTES},
        {"RandomUniformLike", fi__import_random, false, 1, 1, 1, 1, 0, FI__UNIFORM_ATTRIBUTES},
        {"RandomNormalLike", fi__import_random, true, 1, 1, 1, 1, 0, FI__NORMAL_ATTRIBUTES},
    };
    *count = FI__COUNT(rows);
    return rows;
}
