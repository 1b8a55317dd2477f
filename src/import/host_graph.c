/* Which values the host can compute, and building and evaluating the host subgraph. */
#include "import/importer.h"

#include "base/snapshot.h"
#include "reference/reference.h"

/* What is computed in each iteration must be tiny. What is only looked up is fetched once. */
enum { FI__MOST_COMPUTED_ON_HOST = 64, FI__MOST_LOOKED_UP_ON_HOST = 1 << 16 };

static bool fi__is_alias(fi__value x) { return fi__has_trait(x, FI__KEEPS_BYTES); }

/* ---- Evaluating ---- */

typedef struct fi__host_result {
    fi__node node; /* with this run's sizes */
    fi__text room;
    const void *elements;
} fi__host_result;

static fi__host_result *fi__host_result_of(const fi__host_evaluator *e, int id) {
    return (fi__host_result *)fi__item_at(&e->results, id);
}

static fi__size fi__size_in_run(void *values, fi__size size) {
    return fi__fixed(fi__value_in((const int64_t *)values, size));
}

static const void *fi__compute_elements(fi__job *job, fi__host_evaluator *e,
                                        fi__host_result *result, bool may_wait) {
    fi__value x = &result->node,
              inputs[FI__MOST_COMPUTED_ON_HOST]; /* no piece of a concat is empty */
    const void *in[FI__MOST_COMPUTED_ON_HOST] = {NULL};
    if (x->primitive == FI__CONSTANT) return x->data;
    if (x->primitive == FI__INPUT)
        return e->reader.read(job, e->reader.data, x->as.slot, fi__actual_bytes(x), may_wait);
    for (int i = 0; i < x->input_count; i++) {
        fi__host_result *input = fi__host_result_of(e, x->inputs[i]->id);
        if (!input->elements) return NULL;
        inputs[i] = &input->node;
        in[i] = input->elements;
    }
    if (fi__is_alias(x)) return in[0];
    FI__RESERVE(job, e->arena, result->room, (int)fi__actual_bytes(x));
    fi__node on_results = *x;
    on_results.inputs = inputs;
    fi__reference_into(job, &on_results, in, result->room.items);
    return result->room.items;
}

void fi__evaluate_on_host(fi__job *job, fi__host_evaluator *e, const fi__host_graph *host,
                          int first, int end, const int64_t *values) {
    for (int id = first; id < end; id++) {
        fi__value x = host->nodes.items[id];
        fi__host_result *result =
            (fi__host_result *)fi__touch_item(job, e->arena, &e->results, id, sizeof *result);
        memcpy(&result->node, x,
               offsetof(fi__node, as) + fi__describe_primitive(x->primitive)->rule_bytes);
        if (x->has_formulas) fi__change_sizes(&result->node, fi__size_in_run, (void *)values);
        result->elements = fi__compute_elements(job, e, result, id < host->needed_count);
    }
}

fi__blob fi__host_elements(const fi__host_evaluator *e, int id) {
    const fi__host_result *result = fi__host_result_of(e, id);
    fi__blob elements = {result->elements, result->elements ? fi__actual_bytes(&result->node) : 0};
    return elements;
}

static bool fi__is_true_on_host(const fi__host_evaluator *e, int id) {
    return *(const char *)fi__host_result_of(e, id)->elements != 0;
}

/* It goes no further than the run would, since a later iteration may index out of range. */
bool fi__passes_guards(fi__job *job, const fi__host_graph *host, fi__run_state *known,
                       const int64_t *values) {
    int done = 0;
    FI__EACH (fi__guard, guard, host->guards) {
        fi__evaluate_on_host(job, &known->host, host, done, guard->end, values);
        if (fi__is_true_on_host(&known->host, guard->node) != guard->holds) return false;
        done = guard->end;
    }
    return true;
}

/* ---- Choosing ---- */

/* Whether it is computed once, in planning. */
static bool fi__is_folded_for_host(fi__value x) { return x->is_constant && !x->is_symbolic; }

/* Floats count only as scalars, or the host would repeat a small model's real work. */
static bool fi__suits_the_host(const fi__script *script, fi__value x) {
    if (fi__is_alias(x)) return true;
    if (fi__has_trait(x, FI__IS_PRODUCT | FI__STANDS_ALONE) || x->custom) return false;
    int64_t size = fi__most(fi__count(x->primitive == FI__REDUCE ? x->inputs[0] : x));
    if (fi__is_folded_for_host(x)) return size <= FI__MOST_LOOKED_UP_ON_HOST;
    if ((fi__is_float(x->type) || fi__is_code(x->type)) && fi__actual_count(x) > 1) return false;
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

static bool fi__needs_no_copying(fi__value x, const void *host_builder) {
    return fi__is_folded_for_host(x) ||
           fi__table_get(&((const fi__host_builder *)host_builder)->copies, x->key);
}

/* Of a constant that is folded, or of a node whose inputs need no copying. */
static fi__value fi__copy_for_host(fi__job *job, fi__host_builder *b, fi__value x) {
    fi__value copy = (fi__value)fi__table_get(&b->copies, x->key);
    if (copy) return copy;
    if (x->primitive == FI__CONSTANT) fi__page_in(job, x->data, fi__actual_bytes(x));
    if (x->primitive != FI__CONSTANT && fi__is_folded_for_host(x)) {
        copy = fi__literal(b->g, x->type, &x->shape, fi__evaluate_constant(job, x));
    } else {
        fi__value *inputs = FI__NEW(job, fi__value, x->input_count);
        for (int i = 0; i < x->input_count; i++)
            inputs[i] = fi__copy_for_host(job, b, x->inputs[i]);
        b->g->origin = fi__first_origin(x->origin);
        copy = fi__clone(b->g, x, inputs);
    }
    fi__table_put(job, &job->scratch, &b->copies, x->key, copy);
    return copy;
}

/* Returns its id in the host subgraph. */
static int fi__compute_on_host(fi__importer *im, fi__value x) {
    fi__host_builder *b = &im->host_builder;
    if (!b->g) b->g = fi__graph_create(im->job, 0);
    fi__values nodes = fi__dependencies(im->job, x, fi__needs_no_copying, b);
    FI__EACH (fi__value, node, nodes) fi__copy_for_host(im->job, b, *node);
    int id = fi__copy_for_host(im->job, b, x)->id;
    b->host.nodes = b->g->nodes;
    return id;
}

bool fi__guard_condition(fi__importer *im, fi__value condition) {
    fi__host_graph *host = &im->host_builder.host;
    fi__host_evaluator *evaluator = &im->host_builder.evaluator;
    evaluator->arena = &im->job->scratch;
    evaluator->reader = im->run->host.reader;
    int done = host->nodes.count;
    fi__guard guard = {fi__compute_on_host(im, condition), 0, false};
    guard.end = host->needed_count = host->nodes.count;
    fi__evaluate_on_host(im->job, evaluator, host, done, guard.end, NULL);
    guard.holds = fi__is_true_on_host(evaluator, guard.node);
    FI__PUSH(im->job, host->guards, guard);
    return guard.holds;
}

fi__host_graph fi__finish_host_graph(fi__importer *im, const fi__table *read_back) {
    fi__host_graph *host = &im->host_builder.host;
    fi__graph *g = im->g;
    bool is_in_loop = fi__is_in_loop(im);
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
        bool is_on_host = is_in_loop &&
                          fi__most(fi__count(output->value)) <= FI__MOST_COMPUTED_ON_HOST &&
                          fi__host_can_compute(im, output->value);
        fi__host_output both = {output->slot,
                                is_on_host ? fi__compute_on_host(im, output->value) : -1};
        FI__PUSH(im->job, host->outputs, both);
    }
    return *host;
}
