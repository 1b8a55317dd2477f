#include "base/text.h"
#include "graph/graph.h"

const char *fi__node_text(fi__job *job, fi__value node) {
    static const char *const names[] = {"INPUT",   "CONSTANT", "IOTA",      "MAP",        "RESHAPE",
                                        "VIEW",    "PAD",      "CONCAT",    "GATHER",     "REDUCE",
                                        "MATMUL",  "CONV",     "ATTENTION", "RECURRENCE", "SCAN",
                                        "SCATTER", "ORDER",    "SUPPRESS",  "REGIONS",    "FENCE"};
    fi__text text = FI__ZERO;
    fi__append(job, &text, "%%%d = %s[%s] %s", node->id, fi_type_name(node->type),
               fi__shape_text(job, &node->shape),
               node->primitive == FI__MAP ? fi__describe_op(node->as.op)->name
                                          : names[node->primitive]);
    for (int i = 0; i < node->input_count; i++)
        fi__append(job, &text, " %%%d", node->inputs[i]->id);
    return text.items;
}
