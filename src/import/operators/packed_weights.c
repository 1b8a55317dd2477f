/* ONNX Runtime's operators on weights of 2, 4 or 8 bits, in blocks. Each reads a PACKED matrix. */
#include "import/operators/quantization.h"

#include "base/snapshot.h"

typedef struct fi__blocked_matrix {
    fi__size outputs, depth;
    fi__packed_rule packing;
    fi__value parts[FI__PACKED_INPUTS];
} fi__blocked_matrix;

static fi__size fi__blocks_in_row(const fi__blocked_matrix *m) {
    return fi__size_ceil_over(m->depth, m->packing.block);
}

static fi__packed_rule fi__read_packing(const fi__onnx_call *call) {
    int64_t block = fi__int_attribute(call, "block_size", 128);
    FI__REQUIRE(call, block >= 8 && block <= INT32_MAX && !(block & (block - 1)),
                "its \"block_size\", %lld, is not a power of two from 8 on", (long long)block);
    fi__packed_rule packing = {(int)fi__int_attribute(call, "bits", 4), (int)block};
    return packing;
}

/* An input as a matrix, whatever its own shape. */
static fi__value fi__matrix_input(fi__graph *g, const fi__onnx_call *call, int input, fi_type type,
                                  fi__size rows, fi__size columns) {
    fi__value x = call->in[input];
    const fi__size dims[] = {rows, columns};
    FI__REQUIRE(call, x->type == type, "input \"%s\" is %s, not %s", call->node->inputs[input],
                fi_type_name(x->type), fi_type_name(type));
    FI__REQUIRE(call, fi__guard_equal(fi__count(x), fi__checked_product(call, rows, columns)),
                "input \"%s\" is %s, which does not make %lld rows of %lld",
                call->node->inputs[input], fi__dims_text(call, x), (long long)rows.value,
                (long long)columns.value);
    return fi__reshape_to(g, x, 2, dims);
}

/* Those of uint8 are packed as the codes are, with whole bytes for each row. */
static fi__value fi__block_zeros(fi__graph *g, const fi__onnx_call *call, int input,
                                 const fi__blocked_matrix *m) {
    fi__value given = call->in[input];
    fi__size blocks = fi__blocks_in_row(m);
    int bits = m->packing.bits;
    if (!given) return fi__scalar(g, FI_U8, 1 << (bits - 1));
    if (fi__is_float(given->type))
        return fi__cast(g, fi__matrix_input(g, call, input, given->type, m->outputs, blocks),
                        m->parts[FI__PACKED_SCALES]->type);
    fi__size bytes = fi__size_ceil_over(blocks, 8 / bits);
    return fi__unpack_codes(g, fi__matrix_input(g, call, input, FI_U8, m->outputs, bytes), bits,
                            blocks);
}

static fi__value fi__weight_of(fi__graph *g, const fi__blocked_matrix *m) {
    return fi__packed(g, m->parts, m->packing, m->depth);
}

static fi__blocked_matrix fi__matrix_of_sizes(const fi__onnx_call *call) {
    fi__blocked_matrix m = FI__ZERO;
    m.outputs = fi__fixed(fi__int_attribute(call, "N", 0));
    m.depth = fi__fixed(fi__int_attribute(call, "K", 0));
    m.packing = fi__read_packing(call);
    fi__checked_product(call, m.outputs, fi__size_round_up(m.depth, m.packing.block));
    fi__last_dim(call, call->in[0]);
    return m;
}

static fi__value fi__times_weight(fi__graph *g, const fi__onnx_call *call, fi__value x,
                                  fi__value weight) {
    return fi__lower_on(g, *call, fi__product_operators, "MatMul", x, weight);
}

/* ---- MatMulNBits ---- */

/* The columns, in the order of their groups. NULL unless those are known, and then make blocks. */
static const int32_t *fi__columns_by_group(fi__job *job, fi__value groups, int64_t block,
                                           bool *is_sorted) {
    if (groups->primitive != FI__CONSTANT) return NULL;
    int64_t depth = fi__actual_count(groups), blocks = fi__ceil_div(depth, block);
    const void *data = fi__page_in(job, groups->data, fi__actual_bytes(groups));
    int32_t *columns = FI__NEW(job, int32_t, depth), *filled = FI__NEW(job, int32_t, blocks);
    for (int64_t k = 0; k < depth; k++) {
        int64_t group = fi__read_number(FI_I32, data, k).integer;
        if (group < 0 || group >= blocks)
            fi__fail(job, FI_ERROR_MODEL, "\"g_idx\" holds %lld, but there are %lld groups",
                     (long long)group, (long long)blocks);
        int64_t at = group * block + filled[group];
        if (filled[group]++ == block || at >= depth) return NULL;
        columns[at] = (int32_t)k;
        *is_sorted &= at == k;
    }
    return columns;
}

/* GPTQ may give each column to any group. Returns `x`, with its columns in the weight's order. */
static fi__value fi__regroup(fi__graph *g, const fi__onnx_call *call, int input, fi__value x,
                             fi__blocked_matrix *m) {
    fi__value groups = fi__vector_input(call, input, m->depth), *parts = m->parts;
    FI__REQUIRE(call, groups->type == FI_I32, "\"g_idx\" is %s, not int32",
                fi_type_name(groups->type));
    bool is_sorted = true;
    const int32_t *columns = fi__columns_by_group(g->job, groups, m->packing.block, &is_sorted);
    if (columns && is_sorted) return x;
    if (!columns) {
        for (int part = FI__PACKED_SCALES; part <= FI__PACKED_ZEROS; part++)
            if (fi__rank(parts[part])) parts[part] = fi__slices_at(g, parts[part], groups, 1);
        m->packing.block = 1;
        return x;
    }
    fi__value order = fi__literal(g, FI_I32, &groups->shape, columns);
    fi__value codes = fi__unpack_codes(g, parts[FI__PACKED_CODES], m->packing.bits, m->depth);
    parts[FI__PACKED_CODES] = fi__pack_codes(g, fi__slices_at(g, codes, order, 1), m->packing.bits);
    return fi__slices_at(g, x, order, fi__rank(x) - 1);
}

/* Activations stay floats, whatever "accuracy_level" allows. */
static fi__value fi__import_matmul_n_bits(fi__graph *g, const fi__onnx_call *call) {
    enum { CODES = 1, SCALES, ZEROS, GROUPS, BIAS };
    fi__value x = call->in[0];
    fi__blocked_matrix m = fi__matrix_of_sizes(call);
    FI__REQUIRE(call, fi__guard_equal(fi__last_dim(call, x), m.depth),
                "its input is %s, but \"K\" is %lld", fi__dims_text(call, x),
                (long long)m.depth.value);
    fi__size blocks = fi__blocks_in_row(&m);
    fi__size bytes = fi__size_times(blocks, m.packing.block / (8 / m.packing.bits));
    m.parts[FI__PACKED_CODES] = fi__matrix_input(g, call, CODES, FI_U8, m.outputs, bytes);
    m.parts[FI__PACKED_SCALES] = fi__matrix_input(g, call, SCALES, x->type, m.outputs, blocks);
    m.parts[FI__PACKED_ZEROS] = fi__block_zeros(g, call, ZEROS, &m);
    if (call->in[GROUPS]) x = fi__regroup(g, call, GROUPS, x, &m);
    fi__value y = fi__times_weight(g, call, x, fi__swap_last_axes(g, fi__weight_of(g, &m)));
    return call->in[BIAS] ? fi__add(g, y, fi__vector_input(call, BIAS, m.outputs)) : y;
}

/* ---- MatMulBnb4 ---- */

/* The FP4 and the NormalFloat of bitsandbytes (Dettmers et al., 2023). */
static fi__value fi__bnb_codebook(fi__graph *g, const fi__onnx_call *call) {
    static const float codebooks[2][16] = {
        {0, 1 / 192.f, 2 / 3.f, 1, 1 / 3.f, 1 / 2.f, 1 / 6.f, 1 / 4.f, 0, -1 / 192.f, -2 / 3.f, -1,
         -1 / 3.f, -1 / 2.f, -1 / 6.f, -1 / 4.f},
        {-1, -0.696192801f, -0.525073051f, -0.394917488f, -0.284441382f, -0.18477343f,
         -0.0910500363f, 0, 0.0795802996f, 0.160930201f, 0.246112302f, 0.337915242f, 0.440709829f,
         0.562617004f, 0.722956836f, 1}};
    fi__shape shape = {1, {fi__fixed(FI__COUNT(codebooks[0]))}};
    const float *entries = codebooks[fi__int_attribute(call, "quant_type", 1)];
    return fi__cast(g, fi__literal(g, FI_F32, &shape, entries), call->in[0]->type);
}

/* The first `rows` times `columns` elements of the single row `x`. */
static fi__value fi__fold_row(fi__graph *g, fi__value x, fi__size rows, fi__size columns) {
    const fi__size dims[] = {rows, columns};
    return fi__reshape_to(g, fi__slice(g, x, 1, fi__fixed(0), fi__size_mul(rows, columns), 1), 2,
                          dims);
}

/* Its first code is in the high bits. Its blocks run on from row to row, so they are cut into the
   longest pieces that do not. */
static fi__value fi__import_matmul_bnb4(fi__graph *g, const fi__onnx_call *call) {
    fi__blocked_matrix m = fi__matrix_of_sizes(call);
    fi__size one = fi__fixed(1), count = fi__size_mul(m.outputs, m.depth);
    fi__value bytes = fi__matrix_input(g, call, 1, FI_U8, one, fi__size_ceil_over(count, 2));
    fi__value scales = fi__matrix_input(g, call, 2, call->in[0]->type, one,
                                        fi__size_ceil_over(count, m.packing.block));
    int piece = (int)fi__greatest_common_divisor(m.packing.block, m.depth.value);
    const fi__size repeats[] = {one, fi__fixed(m.packing.block / piece)};
    m.packing.block = piece;
    fi__value low = fi__with_scalar(g, FI__SHIFT_RIGHT, bytes, 4);
    bytes = fi__binary(g, FI__OR, low, fi__with_scalar(g, FI__SHIFT_LEFT, bytes, 4));
    fi__value codes = fi__fold_row(g, fi__unpack_codes(g, bytes, 4, count), m.outputs, m.depth);
    m.parts[FI__PACKED_CODES] = fi__pack_codes(g, codes, 4);
    m.parts[FI__PACKED_SCALES] =
        fi__fold_row(g, fi__repeat(g, scales, repeats, true), m.outputs, fi__blocks_in_row(&m));
    m.parts[FI__PACKED_ZEROS] = fi__scalar(g, FI_U8, 0);
    m.parts[FI__PACKED_CODEBOOK] = fi__bnb_codebook(g, call);
    fi__value weight = fi__weight_of(g, &m);
    if (fi__int_attribute(call, "transB", 1)) weight = fi__swap_last_axes(g, weight);
    return fi__times_weight(g, call, call->in[0], weight);
}

/* ---- GatherBlockQuantized ---- */

/* An input that has the table's shape but for `length` on `axis`, with a row for each such run. */
static fi__value fi__runs_along(fi__graph *g, const fi__onnx_call *call, int input, fi__value x,
                                int axis, fi__size length) {
    fi__shape shape = call->in[0]->shape;
    shape.dims[axis] = fi__fixed(1);
    const fi__size dims[] = {fi__elements(&shape), length};
    shape.dims[axis] = length;
    fi__require_sizes(call, input, x, shape.rank, shape.dims);
    return fi__reshape_to(g, fi__move_axis(g, x, axis, shape.rank - 1), 2, dims);
}

/* With a row for each run along `axis`. */
static fi__value fi__packed_table(fi__graph *g, const fi__onnx_call *call, int axis) {
    enum { SCALES = 2, ZEROS };
    fi__value table = call->in[0], zeros = call->in[ZEROS];
    fi__blocked_matrix m = FI__ZERO;
    m.packing = fi__read_packing(call);
    bool is_bytes = table->type == FI_U8;
    FI__REQUIRE(
        call, is_bytes || ((table->type == FI_I4 || table->type == FI_U4) && m.packing.bits == 4),
        "a table of %s does not hold codes of %d bits", fi_type_name(table->type), m.packing.bits);
    FI__REQUIRE(call, !is_bytes || m.packing.bits == 8 || axis == fi__rank(table) - 1,
                "packed bytes must be quantized along their last axis");
    FI__REQUIRE(call, fi__is_float(call->in[SCALES]->type), "its scales are %s, not floats",
                fi_type_name(call->in[SCALES]->type));
    fi__value rows = fi__runs_along(g, call, 0, table, axis, fi__dim(table, axis));
    m.outputs = fi__dim(rows, 0);
    m.depth = fi__size_times(fi__dim(rows, 1), is_bytes ? 8 / m.packing.bits : 1);
    fi__size blocks = fi__blocks_in_row(&m);
    fi__value scales = fi__runs_along(g, call, SCALES, call->in[SCALES], axis, blocks);
    if (!is_bytes) {
        zeros = fi__zero_point(g, call, ZEROS, table->type, scales->type);
        if (zeros) zeros = fi__runs_along(g, call, ZEROS, zeros, axis, blocks);
        return fi__pack_levels(g, rows, scales, zeros, m.packing.block);
    }
    if (zeros) {
        fi__size bytes = fi__size_ceil_over(blocks, 8 / m.packing.bits);
        FI__REQUIRE(call, zeros->type == FI_U8, "its zero points are %s, not uint8",
                    fi_type_name(zeros->type));
        zeros = fi__runs_along(g, call, ZEROS, zeros, axis, bytes);
        zeros = fi__unpack_codes(g, zeros, m.packing.bits, blocks);
    }
    m.parts[FI__PACKED_CODES] = rows;
    m.parts[FI__PACKED_SCALES] = scales;
    m.parts[FI__PACKED_ZEROS] = zeros ? zeros : fi__scalar(g, FI_U8, 1 << (m.packing.bits - 1));
    return fi__weight_of(g, &m);
}

static fi__value fi__import_gather_block_quantized(fi__graph *g, const fi__onnx_call *call) {
    fi__value table = call->in[0], indices = call->in[1];
    int rank = fi__rank(table);
    int quantized = fi__resolve_axis(call, fi__int_attribute(call, "quantize_axis", 1), rank);
    int axis = fi__resolve_axis(call, fi__int_attribute(call, "gather_axis", 0), rank);
    fi__value rows = fi__packed_table(g, call, quantized);
    fi__shape shape = FI__ZERO;
    for (int i = 0; i < rank; i++)
        if (i != quantized) fi__append_dim(g->job, &shape, fi__dim(table, i));
    fi__append_dim(g->job, &shape, fi__dim(rows, 1));
    table = fi__move_axis(g, fi__reshape(g, rows, &shape), rank - 1, quantized);
    shape = fi__make_shape(g->job, axis, table->shape.dims);
    for (int i = 0; i < fi__rank(indices); i++) fi__append_dim(g->job, &shape, fi__dim(indices, i));
    for (int i = axis + 1; i < rank; i++) fi__append_dim(g->job, &shape, fi__dim(table, i));
    return fi__reshape(g, fi__slices_at(g, table, indices, axis), &shape);
}

#define FI__MATRIX_ATTRIBUTES "!K:size !N:size !block_size:size "

/* A "weight_prepacked" is in a layout that is private to ONNX Runtime. */
static const fi__operator fi__packed_weight_rows[] = {
    {"MatMulNBits", fi__import_matmul_n_bits, 0, 1, 3, 6, 1, 0,
     FI__MATRIX_ATTRIBUTES "bits=2|4|8 accuracy_level=0|1|2|3|4 weight_prepacked=0"},
    {"MatMulBnb4", fi__import_matmul_bnb4, 0, 1, 3, 3, 1, 0,
     FI__MATRIX_ATTRIBUTES "!quant_type=0|1 transB=0|1 training_mode=0"},
    {"GatherBlockQuantized", fi__import_gather_block_quantized, 0, 1, 3, 4, 1, 0,
     "bits=2|4|8 block_size:size quantize_axis:int gather_axis:int"},
};
FI__DEFINE_FAMILY(fi__packed_weight_operators, fi__packed_weight_rows)
