/* One element of a packed weight, decoded where it is read. */
#include "codegen/program.h"

static fi__expr fi__code_at(fi__program *p, fi__value packed, const fi__coordinates *place,
                            fi__expr condition) {
    int bits = packed->as.packing.bits;
    fi__coordinates source = *place;
    fi__index within, none = FI__ZERO;
    source.at[1] = fi__divide(p, place->at[1], fi__fixed(8 / bits), &within);
    fi__expr byte = fi__evaluate(p, packed->inputs[FI__PACKED_CODES], &source, condition);
    if (bits == 8) return byte;
    fi__expr shift = fi__index_value(p, fi__add_times(p, none, within, bits));
    shift = fi__compute(p, FI__CAST, FI_U8, shift, NULL, NULL);
    byte = fi__compute(p, FI__SHIFT_RIGHT, FI_U8, byte, shift, NULL);
    fi__expr mask = fi__immediate(p, FI_U8, fi__integer((1 << bits) - 1), 0);
    return fi__compute(p, FI__AND, FI_U8, byte, mask, NULL);
}

fi__expr fi__evaluate_packed(fi__program *p, fi__value packed, const fi__coordinates *place,
                             fi__expr condition) {
    fi_type type = packed->type == FI_F64 ? FI_F64 : FI_F32;
    fi__expr level = fi__code_at(p, packed, place, condition);
    fi__coordinates block = *place, entry = FI__ZERO;
    fi__index within;
    if (packed->input_count > FI__PACKED_CODEBOOK) {
        fi__value codebook = packed->inputs[FI__PACKED_CODEBOOK];
        entry.at[0] = fi__clamp_below(p, fi__index_of(p, level), fi__count(codebook));
        level = fi__evaluate(p, codebook, &entry, condition);
    }
    block.at[1] = fi__divide(p, place->at[1], fi__fixed(packed->as.packing.block), &within);
    fi__expr zero = fi__evaluate(p, packed->inputs[FI__PACKED_ZEROS], &block, condition);
    fi__expr scale = fi__evaluate(p, packed->inputs[FI__PACKED_SCALES], &block, condition);
    level = fi__compute(p, FI__DEQUANTIZE, type, level, NULL, NULL);
    zero = fi__compute(p, FI__DEQUANTIZE, type, zero, NULL, NULL);
    level = fi__compute(p, FI__SUB, type, level, zero, NULL);
    return fi__compute(p, FI__MUL, packed->type, level, scale, NULL);
}
