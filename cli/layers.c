#include "layers.h"

#include "json.h"

#include <math.h>
#include <string.h>

static void add_node(layer *l, const char *name) {
    l->nodes = (const char **)with_room_for_one_more(l->nodes, l->node_count, sizeof *l->nodes);
    l->nodes[l->node_count++] = name;
}

/* ---- TensorRT's names ---- */

static int count_of(const char *text, char c) {
    int count = 0;
    for (; *text; text++) count += *text == c;
    return count;
}

/* Takes off the ends of PWN(...), which is a fusion of pointwise nodes. */
static void add_piece(layer *l, const char *start, size_t length) {
    char *name = format("%.*s", (int)length, start);
    while (strncmp(name, "PWN(", 4) == 0) name += 4;
    for (int open = count_of(name, '(') - count_of(name, ')'); open < 0 && matches("*)", name);
         open++)
        name[strlen(name) - 1] = 0;
    if (*name) add_node(l, name);
}

static void add_pieces(layer *l, const char *text, const char *const *separators, int count) {
    const char *start = text;
    for (const char *at = text; *at; at++) {
        for (int i = 0; i < count; i++) {
            if (at < start || strncmp(at, separators[i], strlen(separators[i])) != 0) continue;
            add_piece(l, start, (size_t)(at - start));
            start = at + strlen(separators[i]);
        }
    }
    add_piece(l, start, strlen(start));
}

/* A kernel of the Myelin compiler is called "/q/MatMul+/k/MatMul_myl0_4", or names no node. */
static bool cut_myelin_suffix(char *name) {
    char *suffix = strstr(name, "_myl");
    if (!suffix || suffix <= name + 1 || suffix[4 + strspn(suffix + 4, "0123456789_")])
        return false;
    *suffix = 0;
    return true;
}

static void parse_layer_name(layer *l, const char *whole) {
    static const char *const fusions[] = {" + ", " || ", ", ", "+"}, *const range[] = {"..."};
    static const char foreign[] = "{ForeignNode[";
    char *name = format("%s", whole);
    /* A layout copy is charged to the layer that needs it. */
    if (matches("Reformatting CopyNode for * to *", name)) name = strstr(name, " to ") + 4;
    l->is_range = matches("{ForeignNode[*]}", name);
    if (l->is_range) {
        l->label = format("%s", name);
        name[strlen(name) - 2] = 0;
        add_pieces(l, name + strlen(foreign), range, COUNT(range));
        return;
    }
    bool has_bare_plus = cut_myelin_suffix(name);
    add_pieces(l, name, fusions, COUNT(fusions) - !has_bare_plus);
    l->label = l->node_count ? l->nodes[0] : whole;
    /* Weights and helper layers, which are no ONNX nodes, may come first. */
    for (int i = l->node_count - 1; i >= 0; i--)
        if (!matches("(Unnamed Layer*", l->nodes[i]) && !matches("*.weight", l->nodes[i]))
            l->label = l->nodes[i];
}

/* ---- Entries ---- */

/* NULL if it is absent or null. */
static const json *member(const char *path, const json *entry, const char *key, json_kind kind) {
    static const char *const kind_names[] = {"", "a number", "a string", "an array"};
    const json *value = json_member(entry, key);
    if (!value || value->kind == JSON_WORD) return NULL;
    if (value->kind != kind)
        fail("%s, line %d: \"%s\" is not %s", path, value->line, key, kind_names[kind]);
    return value;
}

static double time_member(const char *path, const json *entry, const char *key) {
    const json *value = member(path, entry, key, JSON_NUMBER);
    if (value && (!isfinite(value->number) || value->number < 0))
        fail("%s, line %d: \"%s\" is %g, which is no time", path, value->line, key, value->number);
    return value ? value->number : (double)UNSET;
}

static layer read_layer(const char *path, const json *entry) {
    const json *name = member(path, entry, "name", JSON_STRING);
    const json *label = member(path, entry, "label", JSON_STRING);
    const json *tactic = member(path, entry, "tactic", JSON_STRING);
    const json *nodes = member(path, entry, "nodes", JSON_ARRAY);
    layer l = {NULL, tactic ? tactic->text : NULL, NULL, 0, false, 0, 0};
    l.median_ms = time_member(path, entry, "medianMs");
    l.average_ms = time_member(path, entry, "averageMs");
    if (!name || (l.median_ms == UNSET && l.average_ms == UNSET))
        fail("%s, line %d: a layer needs \"name\", and \"medianMs\" or \"averageMs\", as "
             "--exportProfile writes them",
             path, entry->line);
    if (!nodes) parse_layer_name(&l, name->text);
    for (const json *node = nodes ? nodes->first : NULL; node; node = node->next) {
        if (node->kind != JSON_STRING) fail("%s, line %d: a node is no string", path, node->line);
        add_node(&l, node->text);
    }
    if (label) l.label = label->text;
    if (!l.label) l.label = l.node_count ? l.nodes[0] : name->text;
    return l;
}

layer_list read_layers(const char *path) {
    const json *file = read_json(path);
    if (file->kind != JSON_ARRAY) fail("%s is no array of layers, as --exportProfile writes", path);
    layer_list layers = {NULL, 0};
    for (const json *entry = file->first; entry; entry = entry->next) {
        if (json_member(entry, "count") && !json_member(entry, "name")) continue;
        layers.items = (layer *)with_room_for_one_more(layers.items, layers.count, sizeof(layer));
        layers.items[layers.count++] = read_layer(path, entry);
    }
    if (!layers.count) fail("%s has no layers", path);
    return layers;
}
