/* RNN, GRU and LSTM as one persistent kernel: the host's side of src/kernels/recurrence.cuh. */
#include "passes/quantization.h"
#include "tactics/tactics.h"

/* [directions, vectors along the hidden state, sums, lanes], so that a warp reads one stretch. */
static fi__memref fi__pack_recurrent_weights(fi__lowering *l, fi__value weights, fi_type type) {
    int64_t lanes = fi__lanes_for(type);
    fi__size vectors = fi__size_ceil_over(fi__dim(weights, 2), lanes);
    fi__size split[] = {fi__dim(weights, 0), fi__dim(weights, 1), vectors, fi__fixed(lanes)};
    fi__value padded = fi__pad_to(l->g, weights, 2, fi__size_times(vectors, lanes));
    padded = fi__reshape_to(l->g, padded, 4, split);
    return fi__materialize(l, fi__swap_axes(l->g, padded, 1, 2), type, 3);
}

/* Weights that were quantized to bytes, as a PACKED with a row and a block for each sum; or NULL.
 */
static fi__value fi__recurrent_codes(fi__graph *g, fi__value weights) {
    fi__size rows[] = {fi__fixed(1), fi__span(&weights->shape, 0, 2), fi__dim(weights, 2)};
    fi__value operand =
        fi__packed_operand(g, fi__swap_axes(g, fi__reshape_to(g, weights, 3, rows), 1, 2));
    fi__value packed = operand ? fi__transposed_packed(operand) : NULL;
    return packed && packed->as.packing.bits == 8 && packed->input_count == FI__PACKED_CODEBOOK &&
                   fi__is_unit(packed->inputs[FI__PACKED_SCALES], 1) &&
                   fi__is_byte_integer(packed->inputs[FI__PACKED_ZEROS]->type)
               ? packed
               : NULL;
}

static void fi__pass_decoding(fi__lowering *l, fi__kernel_desc *d, fi__value packed) {
    const fi__origin **origin = &d->program->origin;
    *origin = fi__join_origins(l->job, *origin, packed->origin);
    fi__memref scales = fi__dense_operand(l, packed->inputs[FI__PACKED_SCALES], FI_F32, origin);
    fi__memref zeros =
        fi__dense_operand(l, fi__unsigned_part(l->g, packed, FI__PACKED_ZEROS), FI_U8, origin);
    fi__pass_pointer(d, "scales", &scales);
    fi__pass_pointer(d, "zero_points", &zeros);
}

void fi__lower_recurrence(fi__lowering *l, const fi__group *group) {
    fi__value node = group->anchor;
    static const char *const names[] = {"inputs", "weights", "bias", "first_state", "lengths"};
    const fi__memref *output = fi__destination(l, node);
    int64_t units = fi__pin(fi__dim(node, 3)), width = fi__pin(fi__dim(node->inputs[0], 3));
    int64_t threads = fi__round_up(width, 32);
    fi__value weights = node->inputs[1], packed = fi__recurrent_codes(l->g, weights);
    if (packed)
        weights =
            fi__reshape(l->g, fi__unsigned_part(l->g, packed, FI__PACKED_CODES), &weights->shape);
    fi_type weight_type = packed ? FI_U8 : fi__matrix_type(l, node);
    fi__kernel_desc d = fi__plain_desc(l, "recurrence", fi__lanes_for(weight_type), node->origin);
    fi__program *p = d.program;
    p->is_wide = true;
    for (int i = 0; i < FI__COUNT(names); i++) {
        fi__value x = node->inputs[i];
        fi__memref memref = i == 1 ? fi__pack_recurrent_weights(l, weights, weight_type)
                                   : fi__dense_operand(l, x, i ? x->type : FI_NO_TYPE, &p->origin);
        if (!i) fi__set_type(&d, "Input", memref.type);
        fi__pass_pointer(&d, names[i], &memref);
    }
    if (packed) fi__pass_decoding(l, &d, packed);
    fi__set_macro(&d, "HAS_CODES", packed != NULL);
    fi__set_type(&d, "Weight", weight_type);
    fi__set_type(&d, "Output", output->type);
    fi__set(&d, "GATES", width / units);
    fi__set(&d, "UNITS", units);
    fi__set(&d, "THREADS", threads);
    fi__pass_output(&d, "output", output);
    fi__pass_long(&d, "steps", fi__size_plus(fi__dim(node, 0), -2));
    fi__pass_int(&d, "directions", fi__dim(node, 2));
    fi__pass_fixed(&d, "is_reversed", node->as.is_reversed);
    fi__launch *launch = fi__add_kernel(l, &d, "recurrence", fi__span(&node->shape, 1, 3));
    fi__count_flops(l, &launch->work, node, 1);
    launch->threads[0] = fi__fixed(threads);
    launch->forbids_overlap = true;
    launch->shared_bytes = fi__fixed(3 * threads * (int64_t)sizeof(float));
}
