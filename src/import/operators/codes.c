#include "import/operators/codes.h"

#include "import/operators/expressions.h"

fi__value fi__decoded(fi__graph *g, fi__value x) {
    return fi__is_code(x->type) ? fi__dequantize(g, x, NULL, NULL, FI_F32) : x;
}

/* Half of a number rounds as that number would in a wider range, and so shows an overflow. */
static fi__value fi__unsaturated(fi__graph *g, fi__value x, fi_type type) {
    const fi__grid *grid = fi__grid_of(type);
    fi__value nearest = fi__quantize(g, x, NULL, NULL, type);
    if (!grid->nan) return nearest;
    fi__value half = fi__quantize(g, fi__times(g, fi__abs(g, x), 0.5), NULL, NULL, type);
    fi__value overflows = fi__is_above(g, fi__decoded(g, half), grid->highest / 2);
    fi__value sign = fi__with_scalar(g, FI__AND, fi__bitcast(g, nearest, FI_U8), 0x80);
    fi__value beyond =
        fi__with_scalar(g, FI__OR, sign, grid->infinity ? grid->infinity : grid->nan);
    return fi__where(g, overflows, fi__bitcast(g, beyond, type), nearest);
}

/* Unlike other casts to integers, ONNX has this one round to the nearest. Then it wraps. */
static fi__value fi__encode_nibble(fi__graph *g, fi__value x, fi_type type) {
    if (fi__is_float(x->type)) x = fi__cast(g, fi__unary(g, FI__ROUND, x), FI_I32);
    return fi__bitcast(g, fi__with_scalar(g, FI__AND, fi__cast(g, x, FI_I8), 0xf), type);
}

fi__value fi__convert(fi__graph *g, fi__value x, fi_type type, bool saturates) {
    if (x->type == type) return x;
    x = fi__decoded(g, x);
    if (!fi__is_code(type)) return fi__cast(g, x, type);
    if (!fi__is_small_float(type)) return fi__encode_nibble(g, x, type);
    x = fi__cast(g, x, FI_F32);
    return saturates ? fi__quantize(g, x, NULL, NULL, type) : fi__unsaturated(g, x, type);
}

fi__value fi__unpack_nibbles(fi__graph *g, fi_type type, const fi__shape *shape, const void *data) {
    fi__size count = fi__elements(shape);
    fi__shape bytes = {1, {fi__size_ceil_over(count, 2)}};
    fi__value codes = fi__unpack_codes(g, fi__constant(g, FI_U8, &bytes, data), 4, count);
    return fi__bitcast(g, fi__reshape(g, codes, shape), type);
}
