/* QUANTIZE, DEQUANTIZE and packed weights. */
#include "reference/node.h"

#include "graph/quantized.h"

static double fi__rounded_to(fi_type type, double real) {
    fi__number number = {real};
    return type == FI_F32 ? (float)real : fi__convert_number(number, FI_F64, type).real;
}

fi__number fi__apply_linear_map(fi__value map, const fi__number *operands) {
    double numbers[] = {0, 1, 0};
    for (int i = 0; i < map->input_count; i++)
        numbers[i] = fi__decoded_number(map->inputs[i]->type, operands[i]);
    if (map->as.op == FI__QUANTIZE) {
        double steps = numbers[FI__MAPPED] / numbers[FI__SCALE];
        return fi__nearest_level(fi__grid_of(map->type),
                                 fi__rounded_to(map->inputs[0]->type, steps),
                                 numbers[FI__ZERO_POINT]);
    }
    double steps = numbers[FI__MAPPED] - numbers[FI__ZERO_POINT];
    fi__number real = {(map->type == FI_F64 ? steps : (float)steps) * numbers[FI__SCALE]};
    return fi__convert_number(real, FI_F64, map->type);
}

static double fi__packed_part(fi__value node, const void *const *in, int part, int64_t index) {
    fi_type type = node->inputs[part]->type;
    return fi__decoded_number(type, fi__read_number(type, in[part], index));
}

void fi__reference_packed(fi__job *job, fi__value node, const void *const *in, void *out) {
    (void)job;
    int bits = node->as.packing.bits, block = node->as.packing.block;
    int64_t depth = fi__actual_dim(node, 1), blocks = fi__ceil_div(depth, block);
    double levels[UINT8_MAX + 1];
    for (int code = 0; code < 1 << bits; code++)
        levels[code] = node->input_count > FI__PACKED_CODEBOOK
                           ? fi__packed_part(node, in, FI__PACKED_CODEBOOK, code)
                       : fi__has_signed_codes(node) ? (int8_t)code
                                                    : code;
    for (int64_t at = 0; at < fi__actual_dim(node, 0) * blocks; at++) {
        int64_t row = at / blocks, first = at % blocks * block;
        const uint8_t *codes = (const uint8_t *)in[FI__PACKED_CODES] +
                               row * fi__actual_dim(node->inputs[FI__PACKED_CODES], 1);
        double scale = fi__packed_part(node, in, FI__PACKED_SCALES, at);
        double zero = fi__packed_part(node, in, FI__PACKED_ZEROS, at);
        for (int64_t k = first; k < FI__MIN(first + block, depth); k++) {
            int code = codes[k * bits / 8] >> k * bits % 8 & ((1 << bits) - 1);
            fi__number real = {(levels[code] - zero) * scale};
            fi__write_number(node->type, out, row * depth + k, real);
        }
    }
}
