#include "import/operators/codes.h"

#include "import/operators/expressions.h"

#include <math.h>

/* ---- FP8 and FP4 ---- */

enum { FI__SINGLE_FRACTION_BITS = 23, FI__SINGLE_BIAS = 127, FI__SINGLE_EXPONENT = 0x7f800000 };

typedef struct fi__float_format {
    fi_type type;
    int fraction_bits, bias;
    /* Bit patterns, or 0 for none. A format whose NaN is its sign bit has no negative zero. */
    int sign, nan, infinity;
    double largest;
} fi__float_format;

/* NULL for any other type. */
static const fi__float_format *fi__float_format_of(fi_type type) {
    static const fi__float_format formats[] = {{FI_F8_E4M3FN, 3, 7, 0x80, 0x7f, 0, 448},
                                               {FI_F8_E4M3FNUZ, 3, 8, 0x80, 0x80, 0, 240},
                                               {FI_F8_E5M2, 2, 15, 0x80, 0x7e, 0x7c, 57344},
                                               {FI_F8_E5M2FNUZ, 2, 16, 0x80, 0x80, 0, 57344},
                                               {FI_F4_E2M1, 1, 1, 0x8, 0, 0, 6}};
    for (int i = 0; i < FI__COUNT(formats); i++)
        if (formats[i].type == type) return &formats[i];
    return NULL;
}

static double fi__smallest_normal(const fi__float_format *f) { return ldexp(1, 1 - f->bias); }
static double fi__subnormal_step(const fi__float_format *f) {
    return ldexp(fi__smallest_normal(f), -f->fraction_bits);
}
/* How many more bits of fraction float32 has. */
static int fi__dropped_bits(const fi__float_format *f) {
    return FI__SINGLE_FRACTION_BITS - f->fraction_bits;
}
/* What float32's larger bias adds to a pattern of `f`. */
static int fi__bias_excess(const fi__float_format *f) {
    return (FI__SINGLE_BIAS - f->bias) << f->fraction_bits;
}

/* The nearest number that `f` holds, still as float32. */
static fi__value fi__round_to_format(fi__graph *g, fi__value x, const fi__float_format *f,
                                     bool saturates) {
    bool overflows = !saturates && f->nan;
    double limit = f->largest * (overflows ? 2 : 1);
    x = fi__clamp(g, x, -limit, limit);
    fi__value bits = fi__bitcast(g, x, FI_I32), is_negative = fi__is_below(g, bits, 0);
    fi__value power =
        fi__bitcast(g, fi__with_scalar(g, FI__AND, bits, FI__SINGLE_EXPONENT), FI_F32);
    power = fi__with_scalar(g, FI__MAX, power, fi__smallest_normal(f));
    /* A sum with this has room for just the bits that `f` keeps. */
    fi__value crowding = fi__times(g, power, ldexp(1, fi__dropped_bits(f)));
    fi__value size = fi__sub(g, fi__add(g, fi__abs(g, x), crowding), crowding);
    if (overflows)
        size = fi__masked_fill(g, size, fi__is_above(g, size, f->largest),
                               f->infinity ? INFINITY : NAN);
    if (!f->nan) size = fi__where(g, fi__is_above(g, size, 0), size, fi__scalar(g, FI_F32, 0));
    if (f->nan == f->sign)
        is_negative = fi__binary(g, FI__AND, is_negative, fi__is_above(g, size, 0));
    return fi__where(g, is_negative, fi__neg(g, size), size);
}

/* `x` has been rounded to `f`. */
static fi__value fi__encode_float(fi__graph *g, fi__value x, const fi__float_format *f) {
    fi__value size = fi__abs(g, x);
    fi__value kept =
        fi__with_scalar(g, FI__SHIFT_RIGHT, fi__bitcast(g, size, FI_I32), fi__dropped_bits(f));
    fi__value code = fi__where(g, fi__is_below(g, size, fi__smallest_normal(f)),
                               fi__cast(g, fi__times(g, size, 1 / fi__subnormal_step(f)), FI_I32),
                               fi__plus(g, kept, -fi__bias_excess(f)));
    if (f->infinity) code = fi__with_scalar(g, FI__MIN, code, f->infinity);
    code = fi__masked_fill(g, code, fi__is_nan(g, x), f->nan);
    fi__value all_signs = fi__with_scalar(g, FI__SHIFT_RIGHT, fi__bitcast(g, x, FI_I32), 31);
    code = fi__binary(g, FI__OR, code, fi__with_scalar(g, FI__AND, all_signs, f->sign));
    return fi__bitcast(g, fi__cast(g, code, FI_U8), f->type);
}

static fi__value fi__decode_float(fi__graph *g, fi__value x, const fi__float_format *f) {
    fi__value code = fi__cast(g, fi__bitcast(g, x, FI_U8), FI_I32);
    fi__value rank = fi__with_scalar(g, FI__AND, code, f->sign - 1);
    fi__value normal = fi__with_scalar(g, FI__SHIFT_LEFT, fi__plus(g, rank, fi__bias_excess(f)),
                                       fi__dropped_bits(f));
    fi__value size = fi__where(g, fi__is_below(g, rank, 1 << f->fraction_bits),
                               fi__times(g, fi__cast(g, rank, FI_F32), fi__subnormal_step(f)),
                               fi__bitcast(g, normal, FI_F32));
    if (f->nan == f->sign) size = fi__masked_fill(g, size, fi__is_equal(g, code, f->nan), NAN);
    else if (f->nan) size = fi__masked_fill(g, size, fi__is_above(g, size, f->largest), NAN);
    if (f->infinity) size = fi__masked_fill(g, size, fi__is_equal(g, rank, f->infinity), INFINITY);
    fi__value is_negative = fi__cast(g, fi__with_scalar(g, FI__AND, code, f->sign), FI_BOOL);
    return fi__where(g, is_negative, fi__neg(g, size), size);
}

/* What `x` is the encoding of, or NULL. Equal expressions are one node, so a guess is easily
   checked. */
static fi__value fi__before_encoding(fi__graph *g, fi__value x, const fi__float_format *f) {
    enum { ENCODING_DEPTH = 6 };
    fi__value guess = x;
    for (int i = 0; i < ENCODING_DEPTH && guess->primitive == FI__MAP; i++)
        guess = guess->inputs[0];
    return guess->type == FI_F32 && fi__encode_float(g, guess, f) == x ? guess : NULL;
}

/* ---- INT4 ---- */

static fi__value fi__low_nibble(fi__graph *g, fi__value byte) {
    return fi__with_scalar(g, FI__AND, byte, 0xf);
}

/* Unlike other casts to integers, ONNX has this one round to the nearest. Then it wraps. */
static fi__value fi__encode_nibble(fi__graph *g, fi__value x, fi_type type) {
    if (fi__is_float(x->type)) x = fi__cast(g, fi__unary(g, FI__ROUND, x), FI_I32);
    return fi__bitcast(g, fi__low_nibble(g, fi__cast(g, x, FI_I8)), type);
}

static fi__value fi__decode_nibble(fi__graph *g, fi__value x) {
    fi__value y = fi__low_nibble(g, fi__bitcast(g, x, FI_I8));
    if (x->type == FI_I4) y = fi__plus(g, fi__with_scalar(g, FI__XOR, y, 8), -8);
    return fi__cast(g, y, FI_F32);
}

fi__value fi__unpack_nibbles(fi__graph *g, fi_type type, const fi__shape *shape, const void *data) {
    static const uint8_t shifts[] = {0, 4};
    fi__size count = fi__elements(shape);
    fi__shape column = {2, {fi__size_ceil_over(count, 2), fi__fixed(1)}},
              pair = {1, {fi__fixed(2)}};
    fi__value pairs = fi__binary(g, FI__SHIFT_RIGHT, fi__constant(g, FI_U8, &column, data),
                                 fi__constant(g, FI_U8, &pair, shifts));
    fi__value bytes = fi__slice(g, fi__along(g, pairs, 0, 1), 0, fi__fixed(0), count, 1);
    return fi__bitcast(g, fi__low_nibble(g, fi__reshape(g, bytes, shape)), type);
}

/* ---- Any type ---- */

fi__value fi__decoded(fi__graph *g, fi__value x) {
    const fi__float_format *format = fi__float_format_of(x->type);
    if (!format) return fi__is_code(x->type) ? fi__decode_nibble(g, x) : x;
    fi__value known = fi__before_encoding(g, x, format);
    return known ? known : fi__decode_float(g, x, format);
}

fi__value fi__convert(fi__graph *g, fi__value x, fi_type type, bool saturates) {
    if (x->type == type) return x;
    x = fi__decoded(g, x);
    if (!fi__is_code(type)) return fi__cast(g, x, type);
    const fi__float_format *format = fi__float_format_of(type);
    if (!format) return fi__encode_nibble(g, x, type);
    return fi__encode_float(g, fi__round_to_format(g, fi__cast(g, x, FI_F32), format, saturates),
                            format);
}
