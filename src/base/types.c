#include "base/types.h"

#include <math.h>

typedef struct fi__type_row {
    fi_type type;
    const char *name;
    size_t size;
    const char *in_kernels;
} fi__type_row;

static const fi__type_row *fi__type_row_of(fi_type type) {
    /* clang-format off */
    static const fi__type_row rows[] = {
        {FI_F32, "float32", 4, "float"}, {FI_F16, "float16", 2, "f16"},
        {FI_BF16, "bfloat16", 2, "bf16"}, {FI_I64, "int64", 8, "i64"}, {FI_I32, "int32", 4, "i32"},
        {FI_I16, "int16", 2, "i16"}, {FI_I8, "int8", 1, "i8"}, {FI_U64, "uint64", 8, "u64"},
        {FI_U32, "uint32", 4, "u32"}, {FI_U16, "uint16", 2, "u16"}, {FI_U8, "uint8", 1, "u8"},
        {FI_BOOL, "bool", 1, "bool"}, {FI_F64, "float64", 8, "double"},
        {FI_F8_E4M3FN, "float8e4m3fn", 1, "u8"}, {FI_F8_E4M3FNUZ, "float8e4m3fnuz", 1, "u8"},
        {FI_F8_E5M2, "float8e5m2", 1, "u8"}, {FI_F8_E5M2FNUZ, "float8e5m2fnuz", 1, "u8"},
        {FI_U4, "uint4", 1, "u8"}, {FI_I4, "int4", 1, "u8"}, {FI_F4_E2M1, "float4e2m1", 1, "u8"},
        {FI_NO_TYPE, "unknown", 0, "Index"}};
    /* clang-format on */
    const fi__type_row *row = rows;
    while (row->size && row->type != type) row++;
    return row;
}

const char *fi_type_name(fi_type type) { return fi__type_row_of(type)->name; }
size_t fi_type_size(fi_type type) { return fi__type_row_of(type)->size; }
const char *fi__stored_type(fi_type type) { return fi__type_row_of(type)->in_kernels; }

size_t fi_tensor_bytes(const fi_tensor *tensor) {
    size_t bytes = fi_type_size(tensor->type);
    for (int axis = 0; axis < FI__MIN(tensor->rank, FI_MAX_RANK); axis++)
        bytes *= (size_t)tensor->shape[axis];
    return bytes;
}

/* float16 and bfloat16 differ only in how many of their bits are fraction. */
static int fi__fraction_bits(fi_type type) { return type == FI_F16 ? 10 : 7; }

static double fi__decode_half(unsigned bits, int fraction_bits) {
    int all_ones = 0x7fff >> fraction_bits, exponent = (int)(bits & 0x7fff) >> fraction_bits;
    unsigned hidden = 1u << fraction_bits, fraction = bits & (hidden - 1);
    double magnitude = exponent == all_ones
                           ? (fraction ? NAN : INFINITY)
                           : ldexp(exponent ? hidden + fraction : fraction,
                                   FI__MAX(exponent, 1) - all_ones / 2 - fraction_bits);
    return bits & 0x8000 ? -magnitude : magnitude;
}

static unsigned fi__encode_half(double value, int fraction_bits) {
    int all_ones = 0x7fff >> fraction_bits, bias = all_ones / 2;
    unsigned sign = signbit(value) ? 0x8000 : 0, infinity = (unsigned)all_ones << fraction_bits;
    if (isnan(value)) return 0x7fff;
    if (value == 0) return sign;
    if (fabs(value) >= ldexp(1, bias + 1)) return sign | infinity;
    int exponent = FI__MAX(ilogb(value), 1 - bias);
    /* The hidden bit, and any carry from rounding, add to the exponent field. */
    unsigned significand = (unsigned)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
    return sign | (((unsigned)(exponent + bias - 1) << fraction_bits) + significand);
}

fi__number fi__read_number(fi_type type, const void *data, int64_t index) {
    size_t size = fi_type_size(type);
    uint64_t bits = 0;
    memcpy(&bits, (const char *)data + (size_t)index * size, size);
    fi__number number;
    number.integer = (int64_t)bits;
    if (type == FI_F32) {
        float single;
        memcpy(&single, &bits, sizeof single);
        number.real = single;
    } else if (fi__is_half(type)) {
        number.real = fi__decode_half((unsigned)bits, fi__fraction_bits(type));
    } else if (fi__is_signed_integer(type)) {
        uint64_t sign = (uint64_t)1 << (8 * size - 1);
        number.integer = (int64_t)((bits ^ sign) - sign);
    } else if (type == FI_BOOL) {
        number.integer = bits != 0;
    }
    return number;
}

void fi__write_number(fi_type type, void *data, int64_t index, fi__number number) {
    size_t size = fi_type_size(type);
    if (type == FI_F32) {
        float single = (float)number.real;
        memcpy(&number, &single, sizeof single);
    } else if (fi__is_half(type)) {
        number.integer = fi__encode_half(number.real, fi__fraction_bits(type));
    }
    memcpy((char *)data + (size_t)index * size, &number, size);
}

static int64_t fi__truncate(double real, fi_type to) {
    const double limit = ldexp(1, 63);
    if (isnan(real)) return 0;
    if (to == FI_U64 && real >= limit) return real >= 2 * limit ? -1 : (int64_t)(uint64_t)real;
    return real >= limit ? INT64_MAX : real < -limit ? INT64_MIN : (int64_t)real;
}

fi__number fi__convert_number(fi__number number, fi_type from, fi_type to) {
    if (to == FI_BOOL) number.integer = fi__is_float(from) ? number.real != 0 : number.integer != 0;
    else if (fi__is_float(from) && !fi__is_float(to))
        number.integer = fi__truncate(number.real, to);
    else if (!fi__is_float(from) && fi__is_float(to))
        number.real = from == FI_U64 ? (double)(uint64_t)number.integer : (double)number.integer;
    uint64_t stored;
    fi__write_number(to, &stored, 0, number);
    return fi__read_number(to, &stored, 0);
}
