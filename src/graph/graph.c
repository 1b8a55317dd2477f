#include "graph/graph.h"

enum { FI__MOST_NODES = 1 << 20 };

fi__graph *fi__graph_create(fi__job *job, int expected_nodes) {
    fi__graph *g = FI__NEW(job, fi__graph, 1);
    g->job = job;
    FI__RESERVE(job, &job->scratch, g->nodes, expected_nodes);
    fi__table_reserve(job, &job->scratch, &g->by_key, (size_t)expected_nodes);
    return g;
}

fi__value fi__copy_node(fi__job *job, fi__arena *arena, const fi__node *node) {
    return (fi__value)fi__duplicate(job, arena, node, 1,
                                    offsetof(fi__node, as) +
                                        fi__describe_primitive(node->primitive)->rule_bytes);
}

static fi__size *fi__rule_sizes(const fi__node *node) { return (fi__size *)(void *)&node->as; }

void fi__change_sizes(fi__node *node, fi__size (*change)(void *data, fi__size size), void *data) {
    for (int axis = 0; axis < node->shape.rank; axis++)
        node->shape.dims[axis] = change(data, node->shape.dims[axis]);
    for (int i = 0; i < fi__rule_size_count(node->primitive); i++)
        fi__rule_sizes(node)[i] = change(data, fi__rule_sizes(node)[i]);
}

static fi__size fi__settled(void *has_formulas, fi__size size) {
    if (size.formula) size = fi__simplified(size);
    *(bool *)has_formulas |= size.formula != NULL;
    return size;
}

/* Broadcasting and emptiness change what a node means, so those are never left open. */
static void fi__guard_small_sizes(const fi__shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (!fi__guard_above(fi__bounded(shape->dims[axis]), 1)) fi__guard_is(shape->dims[axis], 1);
}

static fi__key fi__node_key(const fi__node *node, const fi__value *inputs) {
    fi__key key = (fi__key)node->primitive << 40 | (fi__key)node->type << 48;
    key = fi__mix_sizes(key | (fi__key)node->shape.rank, node->shape.dims, node->shape.rank);
    /* A constant brings the key of its contents. */
    if (node->primitive == FI__CONSTANT) return fi__mix(key, node->key);
    int sizes = fi__rule_size_count(node->primitive);
    size_t rest =
        fi__describe_primitive(node->primitive)->rule_bytes - (size_t)sizes * sizeof(fi__size);
    key = fi__mix_sizes(key, fi__rule_sizes(node), sizes);
    if (node->primitive != FI__RESHAPE)
        key = fi__mix_bytes(key, fi__rule_sizes(node) + sizes, rest);
    if (node->custom) key = fi__mix(key, (uintptr_t)node->custom);
    for (int i = 0; i < node->input_count; i++) key = fi__mix(key, inputs[i]->key);
    return key;
}

static void fi__find_base(fi__value node) {
    node->base = fi__is_view(node) ? fi__view_base(node->inputs[0]) : NULL;
}

static fi__value fi__add_node(fi__graph *g, const fi__node *draft, const fi__value *inputs,
                              fi__key key) {
    fi__job *job = g->job;
    fi__value node = (fi__value)fi__table_get(&g->by_key, key);
    if (node) return node;
    if (g->nodes.count == FI__MOST_NODES)
        fi__fail(job, FI_ERROR_UNSUPPORTED, "the graph grows past %d primitives", FI__MOST_NODES);
    node = fi__copy_node(job, &job->scratch, draft);
    g->primitives |= 1u << node->primitive;
    if (node->primitive != FI__CONSTANT) node->data = NULL;
    node->id = g->nodes.count;
    node->key = key;
    node->was_folded = node->is_stored = node->is_unrounded = node->is_rough = false;
    node->inputs = FI__COPY(job, &job->scratch, fi__value, inputs, draft->input_count);
    fi__find_base(node);
    node->has_formulas = false;
    fi__change_sizes(node, fi__settled, &node->has_formulas);
    node->is_symbolic = node->has_formulas;
    node->formulas = NULL;
    node->is_constant = node->primitive != FI__INPUT && !node->custom;
    node->is_weight = node->is_constant && node->primitive != FI__IOTA && !node->has_formulas;
    for (int i = 0; i < node->input_count; i++) {
        node->is_symbolic |= node->inputs[i]->is_symbolic;
        node->is_constant &= node->inputs[i]->is_constant;
        node->is_weight &= node->inputs[i]->is_weight;
    }
    node->partition = node->input_count && !node->is_weight ? g->partition : 0;
    /* Unrelated ONNX nodes share leaves and weights, so a weight is only credited by name. */
    node->origin = node->input_count && !node->is_weight ? g->origin : NULL;
    /* An operator's closing reshape may end up inside its users, which do none of its work. */
    if (node->primitive == FI__RESHAPE && node->inputs[0]->origin == g->origin) node->origin = NULL;
    FI__PUSH(job, g->nodes, node);
    fi__table_put(job, &job->scratch, &g->by_key, key, node);
    return node;
}

fi__value fi__intern(fi__graph *g, const fi__node *draft) {
    fi__guard_small_sizes(&draft->shape);
    return fi__add_node(g, draft, draft->inputs, fi__node_key(draft, draft->inputs));
}

double fi__multiply_adds(fi__value anchor, int64_t (*measure)(fi__size size)) {
    fi__value x = anchor->inputs[0], filter = anchor->inputs[1];
    double inputs = (double)measure(fi__count(x)), results = (double)measure(fi__count(anchor));
    if (anchor->primitive == FI__MATMUL) return results * (double)measure(fi__dim(x, 2));
    if (anchor->primitive == FI__ATTENTION)
        return (inputs + results) * (double)measure(fi__dim(filter, 1));
    return (anchor->as.conv.transposed ? inputs : results) *
           (double)measure(fi__span(&filter->shape, 1, fi__rank(filter)));
}

fi__value fi__clone(fi__graph *g, fi__value node, const fi__value *inputs) {
    bool is_same = !node->has_formulas; /* which later guards may have made numbers */
    for (int i = 0; i < node->input_count; i++) is_same &= inputs[i]->key == node->inputs[i]->key;
    return fi__add_node(g, node, inputs, is_same ? node->key : fi__node_key(node, inputs));
}

fi__value fi__retyped_clone(fi__graph *g, fi__value node, const fi__value *inputs, fi_type type) {
    fi__value draft = fi__copy_node(g->job, &g->job->scratch, node);
    draft->type = type;
    return fi__add_node(g, draft, inputs, fi__node_key(draft, inputs));
}

static bool fi__has_twin_in(fi__value node, const void *graph) {
    return fi__table_get(&((const fi__graph *)graph)->by_key, node->key) != NULL;
}

fi__value fi__transplant(fi__graph *g, fi__value value) {
    fi__value copy = (fi__value)fi__table_get(&g->by_key, value->key);
    if (copy) return copy;
    fi__values nodes = fi__dependencies(g->job, value, fi__has_twin_in, g);
    FI__EACH (fi__value, node, nodes) {
        int fresh_id = g->nodes.count;
        copy = fi__add_node(g, *node, (*node)->inputs, (*node)->key);
        if (copy->id != fresh_id) continue;
        for (int i = 0; i < copy->input_count; i++)
            copy->inputs[i] = (fi__value)fi__table_get(&g->by_key, copy->inputs[i]->key);
        fi__find_base(copy);
        copy->origin = (*node)->origin;
        copy->partition = (*node)->partition;
        copy->is_weight = (*node)->is_weight;
        copy->has_formulas = (*node)->has_formulas;
        copy->is_symbolic = (*node)->is_symbolic;
    }
    return copy;
}

void fi__add_output(fi__graph *g, fi__value value, int slot) {
    fi__output output = {value, slot};
    FI__PUSH(g->job, g->outputs, output);
}

const fi__origin *fi__origin_of_step(fi__job *job, int step, const char *subject) {
    fi__origin origin = {step, NULL, NULL, subject, NULL};
    return FI__COPY(job, &job->scratch, fi__origin, &origin, 1);
}

const fi__origin *fi__first_origin(const fi__origin *origin) {
    return origin && origin->first ? origin->first : origin;
}

const fi__origin *fi__join_origins(fi__job *job, const fi__origin *a, const fi__origin *b) {
    if (!a || !b || a == b) return a ? a : b;
    fi__origin both = {-1, a, b, NULL, fi__first_origin(a)};
    return FI__COPY(job, &job->scratch, fi__origin, &both, 1);
}

void fi__credit(fi__graph *g, fi__value value, const fi__origin *origin) {
    if (value->primitive == FI__RESHAPE && !value->origin && !value->is_weight)
        value = value->inputs[0];
    if (value->input_count) value->origin = fi__join_origins(g->job, value->origin, origin);
}

int *fi__count_uses(const fi__graph *g) {
    int *uses = FI__NEW(g->job, int, g->nodes.count);
    FI__EACH (fi__output, output, g->outputs) uses[output->value->id]++;
    for (int id = g->nodes.count - 1; id >= 0; id--) {
        fi__value node = g->nodes.items[id];
        for (int i = 0; uses[id] && i < node->input_count; i++) uses[node->inputs[i]->id]++;
    }
    return uses;
}

static int fi__compare_ids(const void *a, const void *b) {
    return (*(const fi__value *)a)->id - (*(const fi__value *)b)->id;
}

fi__values fi__dependencies(fi__job *job, fi__value value,
                            bool (*is_done)(fi__value node, const void *data), const void *data) {
    fi__values found = FI__ZERO;
    fi__table seen = FI__ZERO;
    FI__PUSH(job, found, value);
    for (int next = 0; next < found.count; next++) {
        fi__value node = found.items[next];
        for (int i = 0; i < node->input_count; i++) {
            fi__value input = node->inputs[i];
            fi__key key = fi__mix(0, (uintptr_t)input);
            if (is_done(input, data) || fi__table_get(&seen, key)) continue;
            fi__table_put(job, &job->scratch, &seen, key, input);
            FI__PUSH(job, found, input);
        }
    }
    FI__SORT(found, fi__compare_ids);
    return found;
}

bool fi__is_uniform(fi__value x, fi__number *number) {
    x = fi__view_base(x);
    if (x->primitive != FI__CONSTANT || !fi__is_single(x)) return false;
    if (number) *number = fi__read_number(x->type, x->data, 0);
    return true;
}

bool fi__is_filled_with(fi__value x, double value) {
    fi__number number;
    return fi__is_uniform(x, &number) && fi__convert_number(number, x->type, FI_F64).real == value;
}
