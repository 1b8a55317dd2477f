/* A segment's host subgraph is the little of it that the host computes too: in a loop, the
   arithmetic of counters and indices. So the host can steer the loop without waiting. */
#ifndef FI__HOST_GRAPH_H
#define FI__HOST_GRAPH_H

#include "graph/graph.h"

/* Gives the bytes of a slot. Unless it `may_wait`, it gives NULL if only the device has them. */
typedef struct fi__slot_reader {
    const void *(*read)(fi__job *job, void *data, int slot, size_t bytes, bool may_wait);
    void *data;
} fi__slot_reader;

/* A loop's condition, as it was when the segment was lowered. It needs the nodes before `end`. */
typedef struct fi__guard {
    int node, end;
    bool holds;
} fi__guard;

typedef struct fi__host_output {
    int slot, node; /* -1 if only the device computes it */
} fi__host_output;

typedef struct fi__host_graph {
    fi__values nodes; /* by id */
    FI__ARRAY(fi__guard) guards;
    FI__ARRAY(fi__host_output) outputs; /* one for each slot that the segment writes */
    int needed_count;                   /* of nodes; the rest are not worth a wait */
} fi__host_graph;

/* What changes as host subgraphs are evaluated. It soon has room for all, and allocates no more. */
typedef struct fi__host_evaluator {
    fi__arena *arena;
    fi__slot_reader reader;
    fi__table results; /* by node id */
} fi__host_evaluator;

/* Evaluates the nodes from `first` up to `end`, with the sizes that `values` gives them. */
FI__LIB void fi__evaluate_on_host(fi__job *job, fi__host_evaluator *e, const fi__host_graph *host,
                                  int first, int end, const int64_t *values);
/* The elements of a node, as last evaluated. There are none if they would have taken a wait. */
FI__LIB fi__blob fi__host_elements(const fi__host_evaluator *e, int id);

#endif
