/* Inspecting prints every node after every pass, so this does without printf, which is slow. */
#include "base/text.h"
#include "graph/graph.h"

const char *fi__node_text(fi__job *job, fi__value node) {
    const int usual_length = 64;
    fi__text text = {FI__NEW(job, char, usual_length), 0, usual_length};
    fi__append_integer(job, &text, "%", node->id);
    fi__append_string(job, &text, " = ");
    fi__append_string(job, &text, fi_type_name(node->type));
    fi__append_string(job, &text, "[");
    fi__append_shape(job, &text, &node->shape);
    fi__append_string(job, &text, "] ");
    fi__append_string(job, &text,
                      node->primitive == FI__MAP ? fi__describe_op(node->as.op)->name
                                                 : fi__describe_primitive(node->primitive)->name);
    for (int i = 0; i < node->input_count; i++)
        fi__append_integer(job, &text, " %", node->inputs[i]->id);
    return text.items;
}
