/* Which values the host can compute, and building and evaluating the host subgraph. */
#include "import/importer.h"

#include "base/snapshot.h"
#include "reference/reference.h"

/* What is computed in each iteration must be tiny. What is only looked up is fetched once. */
enum { FI__MOST_COMPUTED_ON_HOST = 64, FI__MOST_LOOKED_UP_ON_HOST = 1 << 16 };

static bool fi__is_alias(fi__value x) { return fi__has_trait(x, FI__KEEPS_BYTES); }

/* ---- Evaluating ---- */

static const void *fi__host_elements(fi__job *job, const fi__host_graph *host, int id,
                                     const fi__slot_reader *reader) {
    const fi__host_node *node = &host->nodes.items[id];
    fi__value x = node->value;
    if (x->primitive == FI__CONSTANT) return x->data;
    if (x->primitive == FI__INPUT)
        return reader->read(job, reader->data, x->as.slot, fi__bytes(x), id < host->needed_count);
    const void *in[FI__MOST_COMPUTED_ON_HOST] = {NULL}; /* no piece of a concat is empty */
    for (int i = 0; i < x->input_count; i++) {
        in[i] = host->nodes.items[x->inputs[i]->id].elements;
        if (!in[i]) return NULL;
    }
    if (fi__is_alias(x)) return in[0];
    fi__reference_into(job, x, in, node->room);
    return node->room;
}

void fi__evaluate_on_host(fi__job *job, const fi__host_graph *host, int first, int end,
                          const fi__slot_reader *reader) {
    for (int id = first; id < end; id++)
        host->nodes.items[id].elements = fi__host_elements(job, host, id, reader);
}

static bool fi__is_true_on_host(const fi__host_graph *host, int id) {
    return *(const char *)host->nodes.items[id].elements != 0;
}

/* It goes no further than the run would, since a later iteration may index out of range. */
bool fi__passes_guards(fi__job *job, const fi__host_graph *host, const fi__slot_reader *reader) {
    int done = 0;
    FI__EACH (fi__guard, guard, host->guards) {
        fi__evaluate_on_host(job, host, done, guard->end, reader);
        if (fi__is_true_on_host(host, guard->node) != guard->holds) return false;
        done = guard->end;
    }
    return true;
}

/* ---- Choosing ---- */

/* Floats count only as scalars, or the host would repeat a small model's real work. */
static bool fi__suits_the_host(const fi__script *script, fi__value x) {
    if (fi__is_alias(x)) return true;
    if (fi__has_trait(x, FI__IS_PRODUCT | FI__STANDS_ALONE) || x->custom) return false;
    int64_t size = fi__count(x->primitive == FI__REDUCE ? x->inputs[0] : x);
    if (x->is_constant) return size <= FI__MOST_LOOKED_UP_ON_HOST;
    if ((fi__is_float(x->type) || fi__is_code(x->type)) && fi__count(x) > 1) return false;
    if (x->primitive != FI__INPUT) return size <= FI__MOST_COMPUTED_ON_HOST;
    return size <= FI__MOST_LOOKED_UP_ON_HOST && x->as.slot != fi__random_slot(script);
}

bool fi__host_can_compute(fi__importer *im, fi__value x) {
    fi__host_builder *b = &im->host_builder;
    while (b->is_computable.count <= x->id) {
        fi__value node = im->g->nodes.items[b->is_computable.count];
        bool can = fi__suits_the_host(im->script, node);
        for (int i = 0; i < node->input_count; i++)
            can &= b->is_computable.items[node->inputs[i]->id];
        FI__PUSH(im->job, b->is_computable, can);
    }
    return b->is_computable.items[x->id];
}

/* ---- Building ---- */

fi__host_node fi__host_node_for(fi__job *job, fi__arena *arena, fi__value x) {
    fi__host_node node = {x, NULL, NULL};
    if (x->input_count && !fi__is_alias(x)) node.room = FI__KEEP(job, arena, char, fi__bytes(x));
    return node;
}

static bool fi__needs_no_copying(fi__value x, const void *host_builder) {
    return x->is_constant ||
           fi__table_get(&((const fi__host_builder *)host_builder)->copies, x->key);
}

/* Of a constant, which is folded, or of a node whose inputs need no copying. */
static fi__value fi__copy_for_host(fi__job *job, fi__host_builder *b, fi__value x) {
    fi__value copy = (fi__value)fi__table_get(&b->copies, x->key);
    if (copy) return copy;
    if (x->primitive == FI__CONSTANT) fi__page_in(job, x->data, fi__bytes(x));
    if (x->is_constant && x->primitive != FI__CONSTANT) {
        copy = fi__literal(b->g, x->type, &x->shape, fi__evaluate_constant(job, x));
    } else {
        fi__value *inputs = FI__NEW(job, fi__value, x->input_count);
        for (int i = 0; i < x->input_count; i++)
            inputs[i] = fi__copy_for_host(job, b, x->inputs[i]);
        b->g->origin = fi__first_origin(x->origin);
        copy = fi__clone(b->g, x, inputs);
    }
    fi__table_put(job, &job->scratch, &b->copies, x->key, copy);
    if (copy->id == b->host.nodes.count)
        FI__PUSH(job, b->host.nodes, fi__host_node_for(job, &job->scratch, copy));
    return copy;
}

/* Returns its id in the host subgraph. */
static int fi__compute_on_host(fi__importer *im, fi__value x) {
    fi__host_builder *b = &im->host_builder;
    if (!b->g) b->g = fi__graph_create(im->job, 0);
    fi__values nodes = fi__dependencies(im->job, x, fi__needs_no_copying, b);
    FI__EACH (fi__value, node, nodes) fi__copy_for_host(im->job, b, *node);
    return fi__copy_for_host(im->job, b, x)->id;
}

bool fi__guard_condition(fi__importer *im, fi__value condition) {
    fi__host_graph *host = &im->host_builder.host;
    int done = host->nodes.count;
    fi__guard guard = {fi__compute_on_host(im, condition), 0, false};
    guard.end = host->needed_count = host->nodes.count;
    fi__evaluate_on_host(im->job, host, done, guard.end, &im->run->reader);
    guard.holds = fi__is_true_on_host(host, guard.node);
    FI__PUSH(im->job, host->guards, guard);
    return guard.holds;
}

fi__host_graph fi__finish_host_graph(fi__importer *im, const fi__table *read_back) {
    fi__host_graph *host = &im->host_builder.host;
    fi__graph *g = im->g;
    bool is_in_loop = im->position < im->script->step_count && im->script->steps[im->position].loop;
    int kept = 0;
    /* What is read back is a constant from then on, so the device has no use for it. */
    FI__EACH (fi__output, output, g->outputs) {
        if (is_in_loop && fi__item_at(read_back, output->slot) &&
            fi__host_can_compute(im, output->value)) {
            fi__host_output host_only = {output->slot, fi__compute_on_host(im, output->value)};
            FI__PUSH(im->job, host->outputs, host_only);
        } else {
            g->outputs.items[kept++] = *output;
        }
    }
    g->outputs.count = kept;
    host->needed_count = host->nodes.count;
    FI__EACH (fi__output, output, g->outputs) {
        bool is_on_host = is_in_loop && fi__count(output->value) <= FI__MOST_COMPUTED_ON_HOST &&
                          fi__host_can_compute(im, output->value);
        fi__host_output both = {output->slot,
                                is_on_host ? fi__compute_on_host(im, output->value) : -1};
        FI__PUSH(im->job, host->outputs, both);
    }
    return *host;
}
