#include "tactics/packed.h"

enum {
    FI__SCALE_RUN = 16,          /* outputs whose scales are neighbours */
    FI__SHORTEST_BLOCK = 16,     /* a step of the tensor cores */
    FI__DEEPEST_PACKED = 1 << 20 /* the kernels count the bytes of a tile's rows in 32 bits */
};

/* Scales of 8-bit codes are too small for float16. */
bool fi__decodes_in_pairs(const fi__decoder *d) {
    return d->type == FI_F16 && d->zero_type == FI_U8 && !d->has_codebook &&
           (d->packed->type == FI_F16 || d->bits < 8 || d->scales_last);
}

static void fi__find_zero_points(fi__decoder *d) {
    fi__value zeros = d->zeros;
    fi__number number;
    d->has_zero_points = !fi__is_uniform(zeros, &number);
    if (!d->has_zero_points) {
        double zero = fi__is_float(zeros->type) ? number.real : (double)number.integer;
        d->zero_point = zero >= 0 && zero < 1 << d->bits ? (int)zero : 0;
        d->has_zero_points = d->zero_point != zero;
    }
    d->zero_type = d->has_zero_points ? zeros->type : FI_U8;
}

bool fi__as_decoder(const fi__lowering *l, fi__value anchor, fi__decoder *d) {
    memset(d, 0, sizeof *d);
    bool is_conv = anchor->primitive == FI__CONV;
    d->packed = is_conv ? fi__packed_by_output(l->g, anchor) : fi__packed_weight(anchor);
    if (!d->packed || (!is_conv && !fi__applies_weight(anchor))) return false;
    d->zeros = fi__unsigned_part(l->g, d->packed, FI__PACKED_ZEROS);
    d->type = fi__matrix_type(l, anchor);
    d->bits = (int)d->packed->as.packing.bits;
    d->has_codebook = d->packed->input_count > FI__PACKED_CODEBOOK;
    d->outputs = fi__pin(fi__dim(d->packed, 0));
    d->depth = fi__pin(fi__dim(d->packed, 1));
    d->row_bytes = fi__round_up(fi__ceil_div(d->depth * d->bits, 8), FI__VECTOR_BYTES);
    d->block = d->packed->as.packing.block;
    if (d->block >= d->depth) d->block = FI__DEEPEST_PACKED;
    fi__find_zero_points(d);
    d->scale_type = fi__decodes_in_pairs(d) ? FI_F16 : d->packed->type;
    return d->block >= FI__SHORTEST_BLOCK && !(d->block & (d->block - 1)) &&
           d->depth <= FI__DEEPEST_PACKED && d->outputs < 1 << 26;
}

int64_t fi__scaling_bytes(const fi__decoder *d, int64_t codes) {
    size_t each = fi_type_size(d->scale_type) + d->has_zero_points * fi_type_size(d->zero_type);
    return fi__ceil_div(codes, d->block) * (int64_t)each;
}

double fi__decoding_instructions(const fi__decoder *d) {
    return fi__decodes_in_pairs(d) ? 2 : d->has_codebook ? 7 : 4.3;
}

/* [outputs / run, blocks, run], so that a warp reads its outputs' at once. */
static fi__memref fi__in_runs(fi__lowering *l, fi__value each_block, fi_type type) {
    fi__size runs = fi__size_ceil_over(fi__dim(each_block, 0), FI__SCALE_RUN);
    fi__size split[] = {runs, fi__fixed(FI__SCALE_RUN), fi__dim(each_block, 1)};
    fi__value padded = fi__pad_to(l->g, each_block, 0, fi__size_times(runs, FI__SCALE_RUN));
    fi__value turned = fi__swap_axes(l->g, fi__reshape_to(l->g, padded, 3, split), 1, 2);
    return fi__materialize(l, turned, type, 2);
}

static void fi__pass_part(fi__kernel_desc *desc, const char *name, const fi__memref *part) {
    fi__program *p = desc->program;
    p->origin = fi__join_origins(p->job, p->origin, part->buffer->origin);
    fi__pass_pointer(desc, name, part);
}

/* What pads a row may be anything, since the left operand is zero there. */
static fi__memref fi__rows_of_codes(fi__lowering *l, const fi__decoder *d,
                                    const fi__origin **origin) {
    fi__value codes = d->packed->inputs[FI__PACKED_CODES];
    const fi__memref *stored = fi__memref_of(&l->memrefs, codes);
    if (stored && fi__surely_is(stored->strides[0], d->row_bytes) &&
        fi__surely_is(stored->strides[1], 1) && fi__is_vector_aligned(stored->offset, FI_U8))
        return *stored;
    return fi__dense_operand(l, fi__pad_to(l->g, codes, 1, fi__fixed(d->row_bytes)), codes->type,
                             origin);
}

void fi__pass_packed_weight(fi__lowering *l, fi__kernel_desc *desc, const fi__decoder *d) {
    const fi__value *parts = d->packed->inputs;
    const fi__origin **origin = &desc->program->origin;
    *origin = fi__join_origins(l->job, *origin, d->packed->origin);
    fi__memref codes = fi__rows_of_codes(l, d, origin);
    fi__memref scales = fi__in_runs(l, parts[FI__PACKED_SCALES], d->scale_type);
    fi__memref zero_points = scales, codebook = scales;
    if (d->has_zero_points) zero_points = fi__in_runs(l, d->zeros, d->zero_type);
    if (d->has_codebook)
        codebook = fi__dense_operand(l, parts[FI__PACKED_CODEBOOK], FI_F32, origin);
    fi__set_type(desc, "Scale", d->scale_type);
    fi__set_type(desc, "ZeroPoint", d->zero_type);
    fi__set(desc, "BITS", d->bits);
    fi__set(desc, "BLOCK", d->block);
    fi__set(desc, "IS_SIGNED", fi__has_signed_codes(d->packed));
    fi__set(desc, "SCALES_LAST", d->scales_last);
    fi__set(desc, "HAS_CODEBOOK", d->has_codebook);
    fi__set(desc, "HAS_ZERO_POINTS", d->has_zero_points);
    fi__set(desc, "ZERO_POINT", d->zero_point);
    fi__pass_part(desc, "codes", &codes);
    fi__pass_part(desc, "scales", &scales);
    fi__pass_part(desc, "zero_points", &zero_points);
    fi__pass_part(desc, "codebook", &codebook);
    fi__pass_fixed(desc, "code_bytes", d->row_bytes);
    fi__pass_fixed(desc, "blocks", fi__ceil_div(d->depth, d->block));
}
