/* Which nodes the provider takes, and how they are grouped into partitions. */
#include "provider.h"

enum { MOST_NAMED_NODES = 20 };
/* Before this version a fused node lacks the values that its subgraphs capture. There ONNX Runtime
   runs each If and loop, and we take what is inside. */
enum { FIRST_TO_FUSE_CAPTURES = 12700 };
/* Before this one, partitions that are claimed in different calls get the same name. */
enum { FIRST_TO_CLAIM_TWICE = 12404 };

typedef struct candidate {
    const OrtNode *node;
    values reads, writes;
    struct candidate **producers; /* of each of `reads`, or NULL */
    const char *obstacle;         /* why it is left to ONNX Runtime; NULL if we take it */
    bool is_taken;                /* by a provider, earlier on */
    bool is_engine;
    /* How many times the work before it leaves a partition. Ours of one level form a partition,
       since no path between two of them leads through another provider's node. */
    size_t level;
} candidate;

typedef struct claim {
    provider *provider;
    const OrtGraph *graph;
    OrtEpGraphSupportInfo *claims;
    candidate *all;
    size_t count;
} claim;

static bool is_fusable(const candidate *c) { return !c->obstacle && !c->is_taken && !c->is_engine; }

static bool share_partition(const candidate *a, const candidate *b) {
    return a && is_fusable(a) && is_fusable(b) && a->level == b->level;
}

/* ---- One node ---- */

static void check_types(job *j, values list) {
    for (size_t i = 0; i < list.count; i++) {
        if (!list.items[i]) continue;
        value_type type = type_of(j, list.items[i]);
        bool is_dense = type.kind == ONNX_TYPE_TENSOR || type.kind == ONNX_TYPE_SEQUENCE;
        bool fits = is_dense ? fi_type_size((fi_type)type.element) || is_constant(j, list.items[i])
                             : type.kind == ONNX_TYPE_UNKNOWN || type.kind == ONNX_TYPE_OPTIONAL;
        if (!fits || type.rank > FI_MAX_RANK)
            fail(j, ORT_NOT_IMPLEMENTED, "the %s of \"%.200s\" is not supported",
                 fits ? "rank" : "type", value_name(j, list.items[i]));
    }
}

/* Of a weight that AddInitializer replaces, a provider is given the model's own values. */
static void check_weights(job *j, const settings *s, values reads) {
    for (size_t i = 0; i < reads.count; i++) {
        const char *name = value_name(j, reads.items[i]);
        if (!is_surely_computed(reads.items[i]) && is_replaced(j, s, name))
            fail(j, ORT_NOT_IMPLEMENTED,
                 "a provider cannot see \"%.200s\" of AddInitializer: use AddExternalInitializers",
                 name);
    }
}

static void check_operands(job *j, const settings *s, nodes list) {
    for (size_t i = 0; i < list.count; i++) {
        values reads = node_reads(j, list.items[i]);
        check_weights(j, s, reads);
        check_types(j, reads);
        check_types(j, node_outputs(j, list.items[i]));
        subgraphs inner = node_subgraphs(j, list.items[i]);
        if (inner.count && ort.version < FIRST_TO_FUSE_CAPTURES)
            fail(j, ORT_NOT_IMPLEMENTED, "taking control flow needs ONNX Runtime 1.27");
        for (size_t at = 0; at < inner.count; at++)
            check_operands(j, s, graph_nodes(j, inner.items[at]));
    }
}

typedef struct question {
    const claim *claim;
    nodes some;
    message outline;
} question;

static void ask_fastinfer(job *j, void *data) {
    question *q = (question *)data;
    fi_error error;
    check_operands(j, &q->claim->provider->settings, q->some);
    write_outline(j, &q->outline, q->claim->graph, q->some);
    if (fi_check_support(q->outline.bytes, q->outline.size, NULL, &error))
        check(j, status_of(&error));
}

static void release_status(void *status) { ort.ReleaseStatus((OrtStatus *)status); }

static const char *obstacle_among(job *j, const claim *c, nodes some) {
    question q = {c, some, {NULL, 0, 0}};
    OrtStatus *refusal = attempt(ask_fastinfer, &q);
    free(q.outline.bytes);
    if (!refusal) return NULL;
    defer(j, release_status, refusal);
    const char *text = ort.GetErrorMessage(refusal), prefix[] = "fastinfer: ";
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : text;
}

/* ---- The graph ---- */

static void link_producers(job *j, const claim *c) {
    size_t ids = 0;
    for (size_t i = 0; i < c->count; i++)
        if (node_id(j, c->all[i].node) >= ids) ids = node_id(j, c->all[i].node) + 1;
    candidate **by_id = NEW(candidate *, ids);
    for (candidate *each = c->all; each < c->all + c->count; each++) {
        by_id[node_id(j, each->node)] = each;
        each->producers = NEW(candidate *, each->reads.count);
        for (size_t i = 0; i < each->reads.count; i++) {
            const OrtNode *producer = NULL;
            ORT(ValueInfo_GetValueProducer, each->reads.items[i], &producer, NULL);
            if (producer) each->producers[i] = by_id[node_id(j, producer)];
        }
    }
}

static void list_candidates(job *j, claim *c) {
    nodes list = graph_nodes(j, c->graph);
    bool are_all_supported = list.count && !obstacle_among(j, c, list);
    c->all = NEW(candidate, c->count = list.count);
    for (size_t i = 0; i < list.count; i++) {
        candidate *each = &c->all[i];
        const char *owner = NULL;
        nodes one = {&list.items[i], 1};
        each->node = list.items[i];
        each->reads = node_reads(j, each->node);
        each->writes = node_outputs(j, each->node);
        ORT(Node_GetEpName, each->node, &owner);
        each->is_taken = owner && *owner;
        each->is_engine = !each->is_taken && is_engine_node(j, each->node);
        if (is_fusable(each) && !are_all_supported) each->obstacle = obstacle_among(j, c, one);
    }
    link_producers(j, c);
}

static void assign_levels(const claim *c) {
    for (candidate *each = c->all; each < c->all + c->count; each++) {
        each->level = 0;
        for (size_t i = 0; i < each->reads.count; i++) {
            const candidate *producer = each->producers[i];
            size_t level =
                producer ? producer->level + (is_fusable(producer) && !is_fusable(each)) : 0;
            if (level > each->level) each->level = level;
        }
    }
}

/* A model of ours takes and gives only tensors, and holds 4-bit ones unpacked. */
static bool can_cross_edge(job *j, const OrtValueInfo *value) {
    value_type type = type_of(j, value);
    return is_constant(j, value) || (type.kind == ONNX_TYPE_TENSOR && type.element < FI_U4);
}

static bool is_graph_output(job *j, const OrtValueInfo *value) {
    bool answer = false;
    if (value) ORT(ValueInfo_IsGraphOutput, value, &answer);
    return answer;
}

static bool give_up(job *j, candidate *c, const OrtValueInfo *value) {
    if (!c || !is_fusable(c)) return false;
    c->obstacle = format(j, "\"%.200s\" is of a type that cannot enter or leave a partition",
                         value_name(j, value));
    return true;
}

/* Returns whether it has given up any node, which moves the edges. */
static bool clear_edges(job *j, const claim *c) {
    bool has_changed = false;
    for (candidate *each = c->all; each < c->all + c->count; each++) {
        for (size_t i = 0; i < each->writes.count; i++)
            if (is_graph_output(j, each->writes.items[i]) &&
                !can_cross_edge(j, each->writes.items[i]))
                has_changed |= give_up(j, each, each->writes.items[i]);
        for (size_t i = 0; i < each->reads.count; i++) {
            const OrtValueInfo *value = each->reads.items[i];
            if (share_partition(each->producers[i], each) || can_cross_edge(j, value)) continue;
            has_changed |= give_up(j, each->producers[i], value);
            has_changed |= give_up(j, each, value);
        }
    }
    return has_changed;
}

/* By level, whether anything reads what that partition makes. */
static bool *find_live_levels(job *j, const claim *c) {
    bool *is_live = NEW(bool, c->count);
    for (const candidate *each = c->all; each < c->all + c->count; each++) {
        for (size_t i = 0; is_fusable(each) && i < each->writes.count; i++)
            is_live[each->level] |= is_graph_output(j, each->writes.items[i]);
        for (size_t i = 0; i < each->reads.count; i++) {
            const candidate *producer = each->producers[i];
            if (producer && is_fusable(producer) && !share_partition(producer, each))
                is_live[producer->level] = true;
        }
    }
    return is_live;
}

static void claim_partitions(job *j, const claim *c) {
    const OrtNodeFusionOptions options = {ORT_API_VERSION, true};
    const OrtNode **members = NEW(const OrtNode *, c->count);
    const bool *is_live = find_live_levels(j, c);
    for (size_t level = 0; level < c->count; level++) {
        size_t count = 0;
        for (size_t i = 0; is_live[level] && i < c->count; i++)
            if (is_fusable(&c->all[i]) && c->all[i].level == level)
                members[count++] = c->all[i].node;
        if (count) ORT(EpGraphSupportInfo_AddNodesToFuse, c->claims, members, count, &options);
    }
    for (const candidate *each = c->all; each < c->all + c->count; each++)
        if (each->is_engine)
            ORT(EpGraphSupportInfo_AddNodesToFuse, c->claims, &each->node, 1, &options);
}

/* ONNX Runtime asks about a graph several times, and inlines the functions that were left. So only
   the claim that it acts on is worth a warning. */
static void note_the_rest(job *j, const claim *c) {
    const char *list = "";
    int count = 0;
    for (const candidate *each = c->all; each < c->all + c->count; each++) {
        if (!each->obstacle || count++ >= MOST_NAMED_NODES) continue;
        const char *name = node_name(j, each->node), *op_type = node_operator(j, each->node);
        if (!*name && each->writes.count) name = value_name(j, each->writes.items[0]);
        list = format(j, "%s%s%s \"%.200s\" (%s)", list, *list ? "; " : "", op_type, name,
                      each->obstacle);
    }
    if (count > MOST_NAMED_NODES)
        list = format(j, "%s; and %d more", list, count - MOST_NAMED_NODES);
    const char *line = format(j, "%d node(s) are left to ONNX Runtime: %s", count, list);
    char *kept = count ? lasting_string(j, line) : NULL;
    free(c->provider->pending_warning);
    c->provider->pending_warning = kept;
}

void warn_of_the_rest(provider *p) {
    lock(&p->device->factory->lock);
    char *line = p->pending_warning;
    bool is_new = line && !(p->latest_warning && strcmp(p->latest_warning, line) == 0);
    if (line) {
        free(p->latest_warning);
        p->latest_warning = line;
        p->pending_warning = NULL;
    }
    unlock(&p->device->factory->lock);
    if (is_new) log_line(p->logger, ORT_LOGGING_LEVEL_WARNING, line);
}

static void note_model_inputs(job *j, provider *p, const OrtGraph *graph) {
    if (p->model_inputs) return;
    values inputs = graph_inputs(j, graph);
    p->model_inputs = (char **)lasting(j, inputs.count, sizeof(char *));
    for (size_t i = 0; i < inputs.count; p->model_input_count = ++i)
        p->model_inputs[i] = lasting_string(j, value_name(j, inputs.items[i]));
}

/* It asks about a subgraph before the node that holds it, which cannot be taken whole once its
   body has been. */
static bool is_taken_with_parent(job *j, const claim *c, const OrtNode *parent) {
    nodes one = {&parent, 1};
    return !obstacle_among(j, c, one);
}

static void claim_graph(job *j, void *data) {
    claim *c = (claim *)data;
    const OrtNode *parent = NULL;
    ORT(Graph_GetParentNode, c->graph, &parent);
    if (ort.version < FIRST_TO_CLAIM_TWICE && (parent || c->provider->has_compiled)) return;
    if (!parent) note_model_inputs(j, c->provider, c->graph);
    else if (is_taken_with_parent(j, c, parent)) return;
    list_candidates(j, c);
    do assign_levels(c);
    while (clear_edges(j, c));
    claim_partitions(j, c);
    note_the_rest(j, c);
}

OrtStatus *claim_nodes(OrtEp *self, const OrtGraph *graph, OrtEpGraphSupportInfo *claims) {
    claim c = {(provider *)self, graph, claims, NULL, 0};
    return attempt(claim_graph, &c);
}
