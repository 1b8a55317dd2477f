/* The layers of exported profiles, ours or trtexec's, and which of two profiles' belong together.
 */
#ifndef LAYERS_H
#define LAYERS_H

#include "cli.h"

typedef struct layer {
    const char *label;  /* its main node */
    const char *tactic; /* or NULL */
    const char **nodes;
    int node_count;
    bool is_range;                /* it stands for every node from its first to its last */
    double median_ms, average_ms; /* one of them may be UNSET */
} layer;

typedef struct layer_list {
    layer *items;
    int count;
} layer_list;

/* ---- layers.c ---- */

layer_list read_layers(const char *path);

/* ---- matching.c ---- */

/* Numbers the layers of both profiles in a row, and gives each the lowest number in its group.
   A group is the layers that do the same ONNX nodes' work, however those are fused. */
int *group_layers(const layer_list sides[2]);

#endif
