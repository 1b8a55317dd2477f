/* Checks what the builders take on trust, and what would otherwise be a stray read on the GPU.
   It checks the sizes at hand, and records no guard. */
#include "graph/quantized.h"

static bool fi__view_stays_inside(fi__value node) {
    const fi__view_rule *rule = &node->as.view;
    fi__value x = node->inputs[0];
    for (int source = 0; source < fi__rank(x); source++) {
        int64_t low = rule->start[source].value, high = low;
        for (int axis = 0; axis < fi__rank(node); axis++) {
            int64_t reach = rule->source[axis] == source
                                ? rule->step[axis] * (fi__actual_dim(node, axis) - 1)
                                : 0;
            low += FI__MIN(reach, 0);
            high += FI__MAX(reach, 0);
        }
        if (low < 0 || high >= fi__actual_dim(x, source)) return false;
    }
    return true;
}

static bool fi__broadcasts_to(fi__value input, fi__value node) {
    for (int axis = 0; axis < fi__rank(node); axis++)
        if (fi__actual_dim(input, axis) != 1 &&
            fi__actual_dim(input, axis) != fi__actual_dim(node, axis))
            return false;
    return fi__rank(input) == fi__rank(node);
}

static bool fi__operands_suit(fi__value product) {
    fi_type a = product->inputs[0]->type, b = product->inputs[1]->type;
    if (a == b && a == product->type) return true;
    if (product->type == FI_I32) return fi__is_byte_integer(a) && fi__is_byte_integer(b);
    return product->type == FI_F32 &&
           ((a == FI_F16 && b == FI_F16) || (fi__is_fp8_operand(a) && fi__is_fp8_operand(b)));
}

static bool fi__parts_suit(fi__value packed) {
    const fi__packed_rule *rule = &packed->as.packing;
    int64_t depth = fi__actual_dim(packed, 1);
    for (int part = 0; part < FI__PACKED_CODEBOOK; part++) {
        fi__value x = packed->inputs[part];
        int64_t width =
            fi__ceil_div(depth, part == FI__PACKED_CODES ? 8 / rule->bits : rule->block);
        if (fi__rank(x) != 2 || fi__actual_dim(x, 0) != fi__actual_dim(packed, 0) ||
            fi__actual_dim(x, 1) != width)
            return false;
    }
    if (packed->inputs[FI__PACKED_CODES]->type == FI_U8) return true;
    return packed->inputs[FI__PACKED_CODES]->type == FI_I8 && rule->bits == 8 &&
           packed->inputs[FI__PACKED_ZEROS]->type == FI_I8;
}

static const char *fi__broken_rule(const fi__graph *g, fi__value node) {
    for (int i = 0; i < node->input_count; i++) {
        fi__value input = node->inputs[i];
        if (input->id >= node->id || g->nodes.items[input->id] != input)
            return "has an input that does not come before it";
        if (!fi__actual_count(input)) return "has an empty input";
        if (node->primitive == FI__MAP && !fi__broadcasts_to(input, node))
            return "has an input that does not broadcast";
    }
    if (node->primitive == FI__RESHAPE &&
        fi__actual_count(node) != fi__actual_count(node->inputs[0]))
        return "changes the number of elements";
    if (node->primitive == FI__VIEW && !fi__view_stays_inside(node))
        return "reads outside its input";
    if (fi__is_matrix_work(node) && !fi__operands_suit(node))
        return "has operands of the wrong types";
    if (node->primitive == FI__PACKED && !fi__parts_suit(node))
        return "has a part that does not fit";
    return NULL;
}

void fi__verify(const fi__graph *g, const char *after_pass) {
    FI__EACH (fi__value, node, g->nodes) {
        const char *fault = fi__broken_rule(g, *node);
        if (fault)
            fi__fail(g->job, FI_ERROR_INTERNAL, "after the pass \"%s\", %s %s", after_pass,
                     fi__node_text(g->job, *node), fault);
    }
}
