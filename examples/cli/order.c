/* Puts nodes in the order of dataflow, which a file need not keep. */
#include "verify.h"

#include <stdlib.h>
#include <string.h>

typedef struct production {
    const char *tensor;
    int node;
} production;

typedef struct ordering {
    const fi_model *model;
    production *productions; /* of the main graph, by name */
    int production_count;
    bool *is_met;
    int *order, count;
} ordering;

static int by_name(const void *a, const void *b) {
    return strcmp(((const production *)a)->tensor, ((const production *)b)->tensor);
}

static void list_productions(ordering *o) {
    for (int index = 0; index < fi_node_count(o->model); index++) {
        const fi_node_info *node = fi_node(o->model, index);
        for (int i = 0; node->parent < 0 && i < node->outputs.count; i++) {
            production made = {node->outputs.items[i], index};
            o->productions = (production *)with_room_for_one_more(o->productions,
                                                                  o->production_count, sizeof made);
            o->productions[o->production_count++] = made;
        }
    }
}

static const production *production_of(const ordering *o, const char *tensor) {
    production wanted = {tensor, 0};
    if (!*tensor) return NULL;
    return (const production *)bsearch(&wanted, o->productions, (size_t)o->production_count,
                                       sizeof wanted, by_name);
}

/* A node of the main graph and its subgraphs stay together, after all that they read. */
static void place(ordering *o, int first) {
    if (o->is_met[first]) return;
    o->is_met[first] = true;
    int end = first + 1;
    while (end < fi_node_count(o->model) && fi_node(o->model, end)->parent >= 0) end++;
    for (int index = first; index < end; index++) {
        fi_names inputs = fi_node(o->model, index)->inputs;
        for (int i = 0; i < inputs.count; i++) {
            const production *source = production_of(o, inputs.items[i]);
            if (source) place(o, source->node);
        }
    }
    for (int index = first; index < end; index++) o->order[o->count++] = index;
}

const int *dataflow_order(const fi_model *model) {
    int count = fi_node_count(model);
    ordering o = {model, NEW(production, 0), 0, NEW(bool, count), NEW(int, count), 0};
    list_productions(&o);
    qsort(o.productions, (size_t)o.production_count, sizeof *o.productions, by_name);
    for (int index = 0; index < count; index++)
        if (fi_node(model, index)->parent < 0) place(&o, index);
    return o.order;
}
