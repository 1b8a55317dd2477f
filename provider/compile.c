/* Turns each group of claimed nodes into a partition. */
#include "provider.h"

typedef struct compilation {
    provider *provider;
    const OrtGraph *graph;
    const OrtNode *fused;
    bool is_alone;
    partition *made;
    OrtNode **context_node;
} compilation;

/* ---- Options ---- */

static bool matches(const char *pattern, const char *name) {
    const char *star = NULL, *resumed = NULL;
    while (*name) {
        if (*pattern == '*') star = ++pattern, resumed = name;
        else if (*pattern == *name) pattern++, name++;
        else if (star) pattern = star, name = ++resumed;
        else return false;
    }
    return !pattern[strspn(pattern, "*")];
}

/* A name that matches nothing fails a load, and this one may be meant for another partition. */
static fi_names fp32_nodes_in(job *j, const compilation *c) {
    fi_names all = split_at_commas(j, c->provider->settings.fp32_nodes);
    if (c->is_alone || !all.count) return all;
    nodes list = graph_nodes(j, c->graph);
    const char **kept = NEW(const char *, (size_t)all.count);
    fi_names own = {kept, 0};
    for (int i = 0; i < all.count; i++) {
        size_t at = 0;
        while (at < list.count && !matches(all.items[i], node_name(j, list.items[at]))) at++;
        if (at < list.count) kept[own.count++] = all.items[i];
    }
    return own;
}

static void log_verbosely(void *user, const char *line) {
    log_line(((const provider *)user)->logger, ORT_LOGGING_LEVEL_VERBOSE, line);
}

static fi_options options_for(job *j, const compilation *c) {
    fi_options options = c->provider->settings.options;
    int level = ORT_LOGGING_LEVEL_WARNING;
    ORT(Logger_GetLoggingSeverityLevel, c->provider->logger, &level);
    if (level == ORT_LOGGING_LEVEL_VERBOSE) options.log = log_verbosely;
    options.user = c->provider;
    options.fp32_nodes = fp32_nodes_in(j, c);
    return options;
}

/* ---- Loading ---- */

static void load_nodes(job *j, const compilation *c, fi_options options) {
    partition *part = c->made;
    fi_error error;
    write_partition(j, &part->source, c->provider, c->graph, c->fused);
    options.source_path = model_path_of(j, c->graph);
    part->model = fi_load_memory(part->source.bytes, part->source.size, &options, &error);
    check(j, status_of(&error));
}

static int position_of(job *j, values list, const char *name) {
    for (size_t i = 0; i < list.count; i++)
        if (strcmp(value_name(j, list.items[i]), name) == 0) return (int)i;
    return -1;
}

/* An engine's file may have been replaced, so nothing is taken for granted. */
static void connect_tensors(job *j, partition *part, const OrtNode *fused) {
    values inputs = node_inputs(j, fused), outputs = node_outputs(j, fused);
    part->inputs = (int *)lasting(j, (size_t)fi_input_count(part->model), sizeof(int));
    part->outputs = (int *)lasting(j, (size_t)fi_output_count(part->model), sizeof(int));
    for (int i = 0; i < fi_input_count(part->model); i++) {
        const char *name = fi_input_info(part->model, i)->name;
        if ((part->inputs[i] = position_of(j, inputs, name)) < 0)
            fail(j, ORT_INVALID_GRAPH, "the engine needs \"%s\", which its node lacks", name);
    }
    size_t connected = 0;
    for (int i = 0; i < fi_output_count(part->model); i++) {
        const fi_tensor_info *info = fi_output_info(part->model, i);
        if ((part->outputs[i] = position_of(j, outputs, info->name)) < 0) continue;
        if ((int)info->type != type_of(j, outputs.items[part->outputs[i]]).element)
            fail(j, ORT_INVALID_GRAPH, "the engine gives \"%s\" in another type", info->name);
        connected++;
    }
    if (connected != outputs.count)
        fail(j, ORT_INVALID_GRAPH, "the engine lacks an output that its node has");
}

/* ---- Preparing ---- */

/* False if it has a dynamic axis, and is not in the list. */
static bool choose_shape(job *j, const char *list, const fi_tensor_info *info, fi_tensor *tensor) {
    tensor->type = info->type;
    if (find_shape(j, list, info->name, tensor)) return true;
    tensor->rank = info->rank;
    for (int axis = 0; axis < info->rank; axis++)
        if ((tensor->shape[axis] = info->shape[axis]) < 0) return false;
    return info->rank >= 0;
}

static void prepare_if_possible(job *j, const provider *p, partition *part) {
    const settings *s = &p->settings;
    int count = fi_input_count(part->model);
    fi_tensor *smallest = NEW(fi_tensor, (size_t)count), *largest = NEW(fi_tensor, (size_t)count);
    for (int i = 0; i < count; i++) {
        const fi_tensor_info *info = fi_input_info(part->model, i);
        if (!choose_shape(j, s->max_shapes, info, &largest[i])) {
            log_line(p->logger, ORT_LOGGING_LEVEL_WARNING,
                     format(j, "a partition is not compiled ahead, as max_shapes lacks \"%s\"",
                            info->name));
            return;
        }
        smallest[i] = largest[i];
        find_shape(j, s->min_shapes, info->name, &smallest[i]);
    }
    prepare_partition(j, part, s->min_shapes ? smallest : NULL, largest);
}

/* ---- Partitions ---- */

static OrtStatus *create_no_state(OrtNodeComputeInfo *self, OrtNodeComputeContext *node,
                                  void **state) {
    (void)node;
    *state = self;
    return NULL;
}

static void release_no_state(OrtNodeComputeInfo *self, void *state) { (void)self, (void)state; }

static void compile_partition(job *j, void *data) {
    const OrtNodeComputeInfo base = {ORT_API_VERSION, create_no_state, run_partition,
                                     release_no_state};
    compilation *c = (compilation *)data;
    provider *p = c->provider;
    partition *part = c->made = (partition *)lasting(j, 1, sizeof *part);
    part->base = base;
    part->next_seed = p->settings.seed;
    init_mutex(&part->lock);
    fi_options options = options_for(j, c);
    nodes list = graph_nodes(j, c->graph);
    if (is_engine_node(j, list.items[0])) load_engine(j, p, part, c->graph, &options);
    else load_nodes(j, c, options);
    connect_tensors(j, part, c->fused);
    log_line(p->logger, ORT_LOGGING_LEVEL_INFO,
             format(j, "a partition of %d node(s) runs on %s", fi_node_count(part->model),
                    fi_device_name(part->model)));
    if (p->settings.max_shapes || p->settings.saves_engines) prepare_if_possible(j, p, part);
    if (p->settings.saves_engines) *c->context_node = save_engine(j, p, part, c->graph, c->fused);
}

/* ONNX Runtime releases what is in `made` after a failure too. */
OrtStatus *compile_partitions(OrtEp *self, const OrtGraph **graphs, const OrtNode **fused,
                              size_t count, OrtNodeComputeInfo **made, OrtNode **context_nodes) {
    provider *p = (provider *)self;
    OrtStatus *status = NULL;
    p->has_compiled = true;
    warn_of_the_rest(p);
    for (size_t i = 0; i < count && !status; i++) {
        compilation c = {p,    graphs[i],        fused[i], count == 1 && !p->latest_warning,
                         NULL, &context_nodes[i]};
        status = attempt(compile_partition, &c);
        made[i] = (OrtNodeComputeInfo *)c.made;
    }
    return status;
}

void release_partitions(OrtEp *self, OrtNodeComputeInfo **made, size_t count) {
    (void)self;
    for (size_t i = 0; i < count; i++) {
        partition *part = (partition *)made[i];
        free_workers(part);
        fi_model_free(part->model);
        destroy_mutex(&part->lock);
        free(part->source.bytes);
        free(part->inputs);
        free(part->outputs);
        free(part);
    }
}
