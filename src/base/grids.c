#include "base/grids.h"

#include <math.h>

const fi__grid *fi__grid_of(fi_type type) {
    static const fi__grid grids[] = {{FI_U8, 8, 0, UINT8_MAX, 0, 0, 0, 0},
                                     {FI_I8, 8, INT8_MIN, INT8_MAX, 0, 0, 0, 0},
                                     {FI_U16, 16, 0, UINT16_MAX, 0, 0, 0, 0},
                                     {FI_I16, 16, INT16_MIN, INT16_MAX, 0, 0, 0, 0},
                                     {FI_U4, 4, 0, 15, 0, 0, 0, 0},
                                     {FI_I4, 4, -8, 7, 0, 0, 0, 0},
                                     {FI_F8_E4M3FN, 8, -448, 448, 3, 7, 0x7f, 0},
                                     {FI_F8_E4M3FNUZ, 8, -240, 240, 3, 8, 0x80, 0},
                                     {FI_F8_E5M2, 8, -57344, 57344, 2, 15, 0x7e, 0x7c},
                                     {FI_F8_E5M2FNUZ, 8, -57344, 57344, 2, 16, 0x80, 0},
                                     {FI_F4_E2M1, 4, -6, 6, 1, 1, 0, 0}};
    for (int i = 0; i < FI__COUNT(grids); i++)
        if (grids[i].type == type) return &grids[i];
    return NULL;
}

static int fi__sign_bit(const fi__grid *grid) { return 1 << (grid->bits - 1); }

static int fi__encode_small_float(const fi__grid *grid, double x) {
    int sign = signbit(x) ? fi__sign_bit(grid) : 0, lowest_exponent = 1 - grid->bias;
    if (isnan(x)) return sign | grid->nan;
    double size = fmin(fabs(x), grid->highest);
    int exponent = size > 0 ? FI__MAX(ilogb(size), lowest_exponent) : lowest_exponent;
    /* The hidden bit, and any carry from rounding, add to the exponent field. */
    int code = ((exponent - lowest_exponent) << grid->fraction_bits) +
               (int)nearbyint(ldexp(size, grid->fraction_bits - exponent));
    return code || grid->nan != fi__sign_bit(grid) ? sign | code : 0;
}

static double fi__decode_small_float(const fi__grid *grid, int code) {
    int sign = fi__sign_bit(grid), rank = code & (sign - 1), hidden = 1 << grid->fraction_bits;
    int exponent = rank / hidden;
    double size = ldexp(exponent ? hidden + rank % hidden : rank,
                        FI__MAX(exponent, 1) - grid->bias - grid->fraction_bits);
    if (size > grid->highest) size = rank == grid->infinity ? INFINITY : NAN;
    if (code == sign && grid->nan == sign) size = NAN;
    return code & sign ? -size : size;
}

fi__number fi__nearest_level(const fi__grid *grid, double steps, double zero) {
    if (grid->fraction_bits) /* adding 0 would take the sign off -0 */
        return fi__integer(fi__encode_small_float(grid, zero != 0 ? steps + zero : steps));
    int64_t level = (int64_t)fmin(fmax(nearbyint(steps) + zero, grid->lowest), grid->highest);
    return fi__integer(grid->bits == 4 ? level & 0xf : level);
}

double fi__decoded_number(fi_type type, fi__number stored) {
    if (!fi__is_code(type)) return fi__convert_number(stored, type, FI_F64).real;
    const fi__grid *grid = fi__grid_of(type);
    int code = (int)stored.integer & (2 * fi__sign_bit(grid) - 1);
    if (grid->fraction_bits) return fi__decode_small_float(grid, code);
    return code > grid->highest ? code - 2 * fi__sign_bit(grid) : code;
}
