/* Where a node stands, shared by the file that flattens nodes and the one that sorts them. */
#ifndef FI__SCOPE_H
#define FI__SCOPE_H

#include "base/text.h"
#include "import/script.h"

/* A graph, or the body of a function in one call. */
typedef struct fi__scope {
    const struct fi__scope *outer;   /* whose names it sees too */
    const struct fi__inlining *call; /* the one that it lies in, or NULL */
    const onnx_node *nodes;
    int node_count, opset;
    const char *prefix; /* for nodes that have no name */
    fi__table numbers;  /* a name's text, to its number */
} fi__scope;

typedef struct fi__inlining {
    const onnx_function *function;
    const onnx_node *node;
    const fi__scope *caller;
    const char *prefix; /* for nodes that have a name */
} fi__inlining;

/* Both are NULL for a name that has not been defined so far. */
static inline const int *fi__own_number(const fi__scope *scope, const char *text) {
    return (const int *)fi__table_get(&scope->numbers, fi__mix_string(0, text));
}

static inline const int *fi__visible_number(const fi__scope *scope, const char *text) {
    const int *number = NULL;
    for (; scope && !number; scope = scope->outer) number = fi__own_number(scope, text);
    return number;
}

static inline const char *fi__node_name(fi__job *job, const fi__scope *scope,
                                        const onnx_node *node) {
    if (*node->name && !scope->call) return node->name;
    if (*node->name) return fi__format(job, "%s%.200s", scope->call->prefix, node->name);
    return fi__format(job, "%s%.80s_%d", scope->prefix, node->op_type, (int)(node - scope->nodes));
}

static inline const char *fi__node_subject(fi__job *job, const char *name, const onnx_node *node) {
    return fi__format(job, "node \"%.300s\" (%.80s)", name, node->op_type);
}

/* What is known of a model's graphs, by their addresses, since calls repeat them. */
typedef struct fi__sorter {
    fi__job *job;
    fi__table captures, orders;
} fi__sorter;

/* The positions of the scope's nodes, in an order in which they can run: the file's, except that a
   node moves to just before the first that needs it. Fails if they form a cycle. */
FI__LIB const int *fi__sort_nodes(fi__sorter *sorter, const fi__scope *scope);

#endif
