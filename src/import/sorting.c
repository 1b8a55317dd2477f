/* A topological sort. ONNX asks files to list nodes in order, but some converters do not. */
#include "import/scope.h"

enum { FI__MOST_LINKS_SHOWN = 5 };

typedef FI__ARRAY(const char *) fi__reads;

/* Names, to the first of the nodes that writes each. */
static fi__table fi__writers_of(fi__job *job, const onnx_node *nodes, int count) {
    fi__table writers = FI__ZERO;
    fi__table_reserve(job, &job->scratch, &writers, (size_t)count);
    for (int at = count - 1; at >= 0; at--)
        for (int i = 0; i < nodes[at].output_count; i++)
            fi__table_put(job, &job->scratch, &writers, fi__mix_string(0, nodes[at].outputs[i]),
                          (void *)&nodes[at]);
    return writers;
}

/* ---- What a node reads ---- */

static const fi__reads *fi__captures_of(fi__sorter *s, const onnx_graph *graph);

/* Its inputs, and what its subgraphs take from outside. */
static void fi__add_reads(fi__sorter *s, const onnx_node *node, fi__reads *reads) {
    for (int i = 0; i < node->input_count; i++)
        if (*node->inputs[i]) FI__PUSH(s->job, *reads, node->inputs[i]);
    for (int i = 0; i < node->attribute_count; i++) {
        const onnx_attribute *attribute = &node->attributes[i];
        for (int at = 0; attribute->graphs && at < attribute->count; at++) {
            const fi__reads *captures = fi__captures_of(s, &attribute->graphs[at]);
            FI__EACH (const char *, text, *captures) FI__PUSH(s->job, *reads, *text);
        }
    }
}

/* Returns whether it was not there before. */
static bool fi__add_name(fi__job *job, fi__table *names, const char *text) {
    fi__key key = fi__mix_string(0, text);
    if (fi__table_get(names, key)) return false;
    fi__table_put(job, &job->scratch, names, key, names);
    return true;
}

/* The names that a subgraph reads and does not define, once each. */
static const fi__reads *fi__captures_of(fi__sorter *s, const onnx_graph *graph) {
    fi__job *job = s->job;
    fi__reads *captures = (fi__reads *)fi__item_at(&s->captures, (uintptr_t)graph),
              reads = FI__ZERO;
    if (captures) return captures;
    fi__table known = fi__writers_of(job, graph->nodes, graph->node_count);
    for (int i = 0; i < graph->input_count; i++) fi__add_name(job, &known, graph->inputs[i].name);
    for (int i = 0; i < graph->initializer_count; i++)
        fi__add_name(job, &known, graph->initializers[i].name);
    for (int i = 0; i < graph->sparse_initializer_count; i++)
        fi__add_name(job, &known, graph->sparse_initializers[i].values.name);
    for (int i = 0; i < graph->node_count; i++) fi__add_reads(s, &graph->nodes[i], &reads);
    for (int i = 0; i < graph->output_count; i++) FI__PUSH(job, reads, graph->outputs[i].name);
    captures = FI__TOUCH(job, fi__reads, s->captures, (uintptr_t)graph);
    FI__EACH (const char *, text, reads)
        if (fi__add_name(job, &known, *text)) FI__PUSH(job, *captures, *text);
    return captures;
}

/* ---- A depth-first search, with a stack of its own ---- */

typedef enum fi__sort_state { FI__UNSEEN, FI__ON_THE_PATH, FI__PLACED } fi__sort_state;

/* A node that waits for its writers. Its reads are the last in the search's. */
typedef struct fi__waiting_node {
    int node, first_read, next_read;
} fi__waiting_node;

typedef struct fi__node_search {
    fi__sorter *sorter;
    const fi__scope *scope;
    fi__table writers;
    fi__sort_state *states;
    FI__ARRAY(fi__waiting_node) path;
    fi__reads reads;
    fi__ints order;
} fi__node_search;

static const char *fi__searched_node_text(const fi__node_search *s, int at) {
    fi__job *job = s->sorter->job;
    const onnx_node *node = &s->scope->nodes[at];
    return fi__node_subject(job, fi__node_name(job, s->scope, node), node);
}

/* The path leads from node `start` back to it. */
static FI__NO_RETURN void fi__report_cycle(const fi__node_search *s, int start) {
    fi__job *job = s->sorter->job;
    FI__ARRAY(fi__waiting_node) cycle = FI__ZERO;
    FI__EACH (fi__waiting_node, link, s->path)
        if (cycle.count || link->node == start) FI__PUSH(job, cycle, *link);
    const fi__waiting_node *links = cycle.items;
    int count = cycle.count;
    fi__text text = FI__ZERO;
    for (int i = 0; i < FI__MIN(count, (int)FI__MOST_LINKS_SHOWN); i++)
        fi__append(job, &text, "%s reads \"%.200s\" from %s", i ? ", which" : "",
                   s->reads.items[links[i].next_read - 1],
                   fi__searched_node_text(s, links[(i + 1) % count].node));
    if (count > FI__MOST_LINKS_SHOWN) fi__append(job, &text, ", and so on through %d nodes", count);
    fi__fail(job, FI_ERROR_MODEL, "the nodes form a cycle: %s%s", fi__searched_node_text(s, start),
             text.items);
}

static void fi__require_node(fi__node_search *s, int node) {
    if (s->states[node] == FI__ON_THE_PATH) fi__report_cycle(s, node);
    if (s->states[node] == FI__PLACED) return;
    fi__waiting_node waiting = {node, s->reads.count, s->reads.count};
    FI__PUSH(s->sorter->job, s->path, waiting);
    s->states[node] = FI__ON_THE_PATH;
    fi__add_reads(s->sorter, &s->scope->nodes[node], &s->reads);
}

/* Follows one read of the last node on the path, or places that node if none is left. */
static void fi__advance_search(fi__node_search *s) {
    fi__waiting_node *last = &s->path.items[s->path.count - 1];
    if (last->next_read == s->reads.count) {
        FI__PUSH(s->sorter->job, s->order, last->node);
        s->states[last->node] = FI__PLACED;
        s->reads.count = last->first_read;
        s->path.count--;
        return;
    }
    const char *text = s->reads.items[last->next_read++];
    const onnx_node *writer =
        (const onnx_node *)fi__table_get(&s->writers, fi__mix_string(0, text));
    /* A name that means something already need not wait for a node that reuses it. */
    if (writer && !fi__visible_number(s->scope, text))
        fi__require_node(s, (int)(writer - s->scope->nodes));
}

const int *fi__sort_nodes(fi__sorter *sorter, const fi__scope *scope) {
    fi__job *job = sorter->job;
    fi__key key = fi__mix(0, (uintptr_t)scope->nodes);
    const int *order = (const int *)fi__table_get(&sorter->orders, key);
    if (order || !scope->node_count) return order;
    fi__node_search s = FI__ZERO;
    s.sorter = sorter;
    s.scope = scope;
    s.writers = fi__writers_of(job, scope->nodes, scope->node_count);
    s.states = FI__NEW(job, fi__sort_state, scope->node_count);
    for (int node = 0; node < scope->node_count; node++)
        for (fi__require_node(&s, node); s.path.count;) fi__advance_search(&s);
    fi__table_put(job, &job->scratch, &sorter->orders, key, s.order.items);
    return s.order.items;
}
