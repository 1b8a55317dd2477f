/* Inspecting prints every node after every pass, so this does without printf, which is slow. */
#include "base/text.h"
#include "graph/graph.h"

static void fi__print_string(fi__job *job, fi__text *text, const char *string) {
    fi__append_bytes(job, text, string, strlen(string));
}

static void fi__print_integer(fi__job *job, fi__text *text, const char *prefix, int64_t integer) {
    char digits[24], *end = digits + sizeof digits, *first = end;
    uint64_t rest = integer < 0 ? 0 - (uint64_t)integer : (uint64_t)integer;
    for (; rest || first == end; rest /= 10) *--first = (char)('0' + rest % 10);
    if (integer < 0) *--first = '-';
    fi__print_string(job, text, prefix);
    fi__append_bytes(job, text, first, (size_t)(end - first));
}

static void fi__print_shape(fi__job *job, fi__text *text, const fi__shape *shape) {
    if (!shape->rank) fi__print_string(job, text, "scalar");
    for (int axis = 0; axis < shape->rank; axis++)
        fi__print_integer(job, text, axis ? "x" : "", shape->dims[axis]);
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
    fi__print_integer(job, &text, "%", node->id);
    fi__print_string(job, &text, " = ");
    fi__print_string(job, &text, fi_type_name(node->type));
    fi__print_string(job, &text, "[");
    fi__print_shape(job, &text, &node->shape);
    fi__print_string(job, &text, "] ");
    fi__print_string(job, &text,
                     node->primitive == FI__MAP ? fi__describe_op(node->as.op)->name
                                                : names[node->primitive]);
    for (int i = 0; i < node->input_count; i++)
        fi__print_integer(job, &text, " %", node->inputs[i]->id);
    return text.items;
}
