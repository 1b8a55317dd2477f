/* EPContext nodes. In a compiled model each partition is one, which holds or names an engine. */
#include "provider.h"

static const char *attribute_of(job *j, const OrtNode *node, const char *name, int kind,
                                size_t *bytes) {
    attributes all = node_attributes(j, node);
    for (size_t i = 0; i < all.count; i++)
        if (all.items[i].kind == kind && strcmp(all.items[i].name, name) == 0)
            return read_attribute(j, &all.items[i], bytes);
    return NULL;
}

bool is_engine_node(job *j, const OrtNode *node) {
    size_t bytes;
    if (strcmp(node_operator(j, node), "EPContext") != 0) return false;
    const char *source = attribute_of(j, node, "source", ORT_OP_ATTR_STRING, &bytes);
    return source && strcmp(source, PROVIDER_NAME) == 0;
}

static const char *file_name_in(const char *path) {
    const char *name = path;
    for (; *path; path++)
        if (strchr(PATH_SEPARATORS, *path)) name = path + 1;
    return name;
}

/* ---- Loading ---- */

/* A model may name no file outside its folder. */
static const char *engine_path(job *j, const provider *p, const OrtGraph *graph, const char *name) {
    const char *model = model_path_of(j, graph);
    if (!*model) model = p->settings.context_path;
    if (file_name_in(name) != name)
        fail(j, ORT_INVALID_GRAPH, "the engine \"%s\" must lie beside its model", name);
    if (!*model)
        fail(j, ORT_NO_SUCHFILE,
             "the engine \"%s\" lies beside the model's file: set ep.context_file_path to that",
             name);
    return format(j, "%.*s%s", (int)(file_name_in(model) - model), model, name);
}

void load_engine(job *j, const provider *p, partition *part, const OrtGraph *graph,
                 const fi_options *options) {
    const OrtNode *node = graph_nodes(j, graph).items[0];
    size_t bytes;
    const int64_t *is_embedded =
        (const int64_t *)attribute_of(j, node, "embed_mode", ORT_OP_ATTR_INT, &bytes);
    const char *engine = attribute_of(j, node, "ep_cache_context", ORT_OP_ATTR_STRING, &bytes);
    if (!engine) fail(j, ORT_INVALID_GRAPH, "node \"%s\" has no engine", node_name(j, node));
    fi_error error;
    if (is_embedded && !*is_embedded) {
        part->model = fi_load_file(engine_path(j, p, graph, engine), options, &error);
    } else {
        part->source.bytes = (char *)memcpy(lasting(j, bytes, 1), engine, bytes);
        part->model = fi_load_memory(part->source.bytes, bytes, options, &error);
    }
    check(j, status_of(&error));
}

/* ---- Saving ---- */

/* For model_ctx.onnx, such as model_ctx_fastinfer_0.engine. */
static const char *new_engine_path(job *j, provider *p, const OrtGraph *graph) {
    const char *given = p->settings.context_path, *model = *given ? given : model_path_of(j, graph);
    if (!*model)
        fail(j, ORT_INVALID_ARGUMENT,
             "engines need a folder: set ep.context_file_path, or embed them");
    const char *dot = strrchr(file_name_in(model), '.');
    int stem = (int)(dot ? (size_t)(dot - model) : strlen(model));
    return format(j, "%.*s%s_fastinfer_%d.engine", stem, model, *given ? "" : "_ctx",
                  p->engine_count++);
}

static const char **names_of(job *j, values list) {
    const char **names = NEW(const char *, list.count);
    for (size_t i = 0; i < list.count; i++) names[i] = value_name(j, list.items[i]);
    return names;
}

enum { ATTRIBUTE_COUNT = 4 };

/* CreateNode takes over those that it uses, and leaves NULL in their place. */
static void release_attributes(void *data) {
    for (int i = 0; i < ATTRIBUTE_COUNT; i++) ort.ReleaseOpAttr(((OrtOpAttr **)data)[i]);
}

static OrtNode *engine_node(job *j, const settings *s, const OrtNode *fused, const char *engine,
                            size_t bytes) {
    const int64_t is_embedded = s->embeds_engines;
    OrtOpAttr **all = NEW(OrtOpAttr *, ATTRIBUTE_COUNT);
    defer(j, release_attributes, all);
    ORT(CreateOpAttr, "ep_cache_context", engine, (int)bytes, ORT_OP_ATTR_STRING, &all[0]);
    ORT(CreateOpAttr, "embed_mode", &is_embedded, 1, ORT_OP_ATTR_INT, &all[1]);
    ORT(CreateOpAttr, "source", PROVIDER_NAME, (int)strlen(PROVIDER_NAME), ORT_OP_ATTR_STRING,
        &all[2]);
    ORT(CreateOpAttr, "ep_sdk_version", FI_VERSION, (int)strlen(FI_VERSION), ORT_OP_ATTR_STRING,
        &all[3]);
    values inputs = node_inputs(j, fused), outputs = node_outputs(j, fused);
    const char **input_names = names_of(j, inputs), **output_names = names_of(j, outputs);
    OrtNode *node = NULL;
    ORT(CreateNode, "EPContext", "com.microsoft", node_name(j, fused), input_names, inputs.count,
        output_names, outputs.count, all, ATTRIBUTE_COUNT, &node);
    return node;
}

OrtNode *save_engine(job *j, provider *p, const partition *part, const OrtGraph *graph,
                     const OrtNode *fused) {
    const char *path =
        p->settings.embeds_engines ? temporary_file(j) : new_engine_path(j, p, graph);
    fi_error error;
    fi_save_engine(part->model, path, &error);
    check(j, status_of(&error));
    const char *engine = file_name_in(path);
    size_t bytes = strlen(engine);
    if (p->settings.embeds_engines && !(engine = read_file(j, path, &bytes)))
        fail(j, ORT_INVALID_ARGUMENT, "an engine of 2 GiB or more cannot be embedded");
    return engine_node(j, &p->settings, fused, engine, bytes);
}
