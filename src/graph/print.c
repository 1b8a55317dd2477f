/* Inspecting prints every node after every pass, so this does without printf, which is slow. */
#include "base/text.h"
#include "graph/graph.h"

static void fi__print_shape(fi__job *job, fi__text *text, const fi__shape *shape) {
    if (!shape->rank) fi__append_string(job, text, "scalar");
    for (int axis = 0; axis < shape->rank; axis++)
        fi__append_integer(job, text, axis ? "x" : "", shape->dims[axis]);
}

const char *fi__shape_text(fi__job *job, const fi__shape *shape) {
    fi__text text = FI__ZERO;
    fi__print_shape(job, &text, shape);
    return text.items;
}

const char *fi__node_text(fi__job *job, fi__value node) {
    static const char *const names[] = {
        "INPUT",  "CONSTANT", "IOTA",   "MAP",      "RESHAPE", "VIEW",      "PAD",
        "CONCAT", "GATHER",   "REDUCE", "MATMUL",   "CONV",    "ATTENTION", "RECURRENCE",
        "SCAN",   "SCATTER",  "ORDER",  "SUPPRESS", "REGIONS", "CALL",      "FENCE"};
    const int usual_length = 64;
    fi__text text = {FI__NEW(job, char, usual_length), 0, usual_length};
    fi__append_integer(job, &text, "%", node->id);
    fi__append_string(job, &text, " = ");
    fi__append_string(job, &text, fi_type_name(node->type));
    fi__append_string(job, &text, "[");
    fi__print_shape(job, &text, &node->shape);
    fi__append_string(job, &text, "] ");
    fi__append_string(job, &text,
                      node->primitive == FI__MAP ? fi__describe_op(node->as.op)->name
                                                 : names[node->primitive]);
    for (int i = 0; i < node->input_count; i++)
        fi__append_integer(job, &text, " %", node->inputs[i]->id);
    return text.items;
}
