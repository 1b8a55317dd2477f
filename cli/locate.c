/* Finds where a difference begins.

   Making an output of a tensor ends a fusion there and stores it in float32, which can hide the
   very overflow that is sought. So the first search exposes nothing: it keeps the later nodes in
   float32, and bisects on where those begin. Tensors are exposed only if float32 is no cure, and
   then a few at a time, since all of a real model's would not fit in memory. */
#include "verify.h"

#include <string.h>

enum { NO_NODE = -1, MOST_CULPRITS = 4, SAMPLES_IN_A_ROUND = 12 };

static const double largest_float16 = 65504;

typedef struct name_list {
    const char **items;
    int count;
} name_list;

static void add_name(name_list *list, const char *name) {
    list->items =
        (const char **)with_room_for_one_more(list->items, list->count, sizeof *list->items);
    list->items[list->count++] = name;
}

static name_list list_of(fi_names names) {
    name_list list = {NULL, 0};
    for (int i = 0; i < names.count; i++) add_name(&list, names.items[i]);
    return list;
}

static fi_names names_of(name_list list) {
    fi_names names = {list.items, list.count};
    return names;
}

static void say(const char *text) { print_wrapped("", 0, text); }

static const char *node_text(const inquiry *q, int index) {
    const fi_node_info *node = fi_node(q->model, index);
    return format("node \"%s\" (%s)", node->name, node->op_type);
}

static int producer_of(const inquiry *q, const char *tensor) {
    for (int index = 0; index < fi_node_count(q->model); index++) {
        fi_names outputs = fi_node(q->model, index)->outputs;
        for (int i = 0; i < outputs.count; i++)
            if (strcmp(outputs.items[i], tensor) == 0) return index;
    }
    return NO_NODE;
}

static const fi_tensor *output_named(const session *s, const char *name) {
    for (int i = 0; i < fi_output_count(s->model); i++)
        if (strcmp(fi_output_info(s->model, i)->name, name) == 0) return &s->outputs[i];
    return NULL;
}

static session *run_with(const inquiry *q, fi_options options) {
    session *s = open_session(q->flags, &options);
    compute(s, q->inputs);
    return s;
}

/* ---- Looking at inner tensors ---- */

/* Tensors inside a subgraph, and sequences, cannot be outputs. */
static bool can_expose(const inquiry *q, const char *tensor) {
    fi_options options;
    memset(&options, 0, sizeof options);
    options.device = FI_DEVICE_CPU;
    options.extra_outputs.items = &tensor;
    options.extra_outputs.count = 1;
    fi_model *model = fi_load_file(q->flags->model, &options, NULL);
    fi_model_free(model);
    return model != NULL;
}

static void add_exposable(const inquiry *q, name_list *list, fi_names tensors) {
    for (int i = 0; i < tensors.count; i++)
        if (*tensors.items[i] && can_expose(q, tensors.items[i])) add_name(list, tensors.items[i]);
}

/* Given outputs say nothing of inner tensors, so those are compared with exact mode's. */
static deviation *probe(const inquiry *q, name_list tensors) {
    fi_options options = q->options, reference_options = q->reference_options;
    options.extra_outputs = reference_options.extra_outputs = names_of(tensors);
    session *s = run_with(q, options), *reference = run_with(q, reference_options);
    deviation *found = NEW(deviation, tensors.count);
    for (int i = 0; i < tensors.count; i++) {
        const fi_tensor *ours = output_named(s, tensors.items[i]);
        const fi_tensor *theirs = output_named(reference, tensors.items[i]);
        if (ours && theirs) found[i] = deviation_of(ours, theirs);
    }
    close_session(reference);
    close_session(s);
    return found;
}

/* ---- By precision ---- */

/* Whether the outputs agree when the nodes in `kept`, and all from `first` on, are in float32. */
static bool is_cured(const inquiry *q, name_list kept, int first) {
    name_list nodes = list_of(names_of(kept));
    for (int i = first; i < fi_node_count(q->model); i++)
        add_name(&nodes, fi_node(q->model, i)->name);
    fi_options options = q->options;
    options.fp32_nodes = names_of(nodes);
    session *s = run_with(q, options);
    bool agrees = true;
    for (int i = 0; agrees && i < fi_output_count(q->model); i++) {
        deviation d = deviation_of(&s->outputs[i], &q->expected[i]);
        agrees = is_tolerable(&d, q->tolerance);
    }
    close_session(s);
    return agrees;
}

/* The first node that cannot leave float32, given that all from `cured` on is a cure. */
static int next_culprit(const inquiry *q, name_list kept, int cured) {
    for (int failed = fi_node_count(q->model); failed - cured > 1;) {
        int middle = (cured + failed) / 2;
        show_status(format("searching nodes %d to %d", cured, failed - 1));
        if (is_cured(q, kept, middle)) cured = middle;
        else failed = middle;
    }
    return cured;
}

static void explain_culprit(const inquiry *q, int index) {
    const fi_node_info *node = fi_node(q->model, index);
    name_list tensors = {NULL, 0};
    add_exposable(q, &tensors, node->inputs);
    int input_count = tensors.count;
    add_exposable(q, &tensors, node->outputs);
    const deviation *found = probe(q, tensors);
    bool may_overflow = q->options.precision == FI_PRECISION_FP16;
    for (int i = 0; i < tensors.count; i++) {
        const char *name = tensors.items[i], *side = i < input_count ? "input" : "output";
        int producer = i < input_count ? producer_of(q, name) : NO_NODE;
        const char *origin =
            producer == NO_NODE ? "" : format(", from %s,", node_text(q, producer));
        if (may_overflow && found[i].largest > largest_float16)
            print_wrapped("-", 2,
                          format("Its %s \"%s\"%s reaches %.3g, and float16 ends at %g.", side,
                                 name, origin, found[i].largest, largest_float16));
        else if (i >= input_count)
            print_wrapped("-", 2, format("Its output \"%s\" %s.", name, deviation_text(&found[i])));
    }
}

static const char *keeping_flag(name_list nodes) {
    name_list words = {NULL, 0};
    for (int i = 0; i < nodes.count; i++) {
        const char *name = nodes.items[i];
        add_name(&words, strchr(name, ',') ? format("'%s'", name) : name);
    }
    return format("--keepFp32=%s", shell_word(joined(names_of(words), ",")));
}

bool blame_precision(const inquiry *q) {
    int count = fi_node_count(q->model);
    name_list kept = list_of(q->options.fp32_nodes);
    bool is_exact =
        q->options.precision == FI_PRECISION_EXACT || q->options.device == FI_DEVICE_CPU;
    if (is_exact || !count || !is_cured(q, kept, 0)) return false;
    for (int round = 0, first = 0; round < MOST_CULPRITS && first < count; round++) {
        int culprit = next_culprit(q, kept, first);
        say(format(round ? "With that in float32, the next to diverge is %s."
                         : "The first to diverge is %s.",
                   node_text(q, culprit)));
        if (!round) explain_culprit(q, culprit);
        fflush(stdout);
        add_name(&kept, fi_node(q->model, culprit)->name);
        first = culprit + 1;
        if (!is_cured(q, kept, count)) continue;
        printf("\nEvery output agrees with:\n  %s\n", terminal_text(keeping_flag(kept)));
        return true;
    }
    putchar('\n');
    say("More nodes than these need float32, so the error is spread over the model. Give a pattern "
        "to --keepFp32, another precision, or a larger --tolerance.");
    return true;
}

/* ---- By tensor ---- */

/* The results of a few nodes evenly spread between `good` and `bad`, and the inputs of `bad`. */
static name_list samples_before(const inquiry *q, int good, int bad) {
    name_list tensors = {NULL, 0};
    int step = (bad - good + SAMPLES_IN_A_ROUND - 1) / SAMPLES_IN_A_ROUND;
    for (int index = good + step; index < bad; index += step)
        add_exposable(q, &tensors, fi_node(q->model, index)->outputs);
    add_exposable(q, &tensors, fi_node(q->model, bad)->inputs);
    return tensors;
}

typedef struct suspect {
    int node;
    const char *tensor;
    deviation found;
} suspect;

/* Moves `bad` to the earliest sample that diverges, and `good` to the last before that. */
static bool narrow(const inquiry *q, int *good, suspect *bad) {
    name_list tensors = samples_before(q, *good, bad->node);
    const deviation *found = probe(q, tensors);
    int before = bad->node;
    for (int i = 0; i < tensors.count; i++) {
        suspect sample = {producer_of(q, tensors.items[i]), tensors.items[i], found[i]};
        if (sample.node < bad->node && !is_tolerable(&found[i], q->tolerance)) *bad = sample;
    }
    if (*good >= bad->node) *good = NO_NODE;
    for (int i = 0; i < tensors.count; i++) {
        int node = producer_of(q, tensors.items[i]);
        if (node > *good && node < bad->node) *good = node;
    }
    return bad->node != before && bad->node != NO_NODE;
}

void find_first_divergence(const inquiry *q, const char *output, deviation found) {
    if (!q->has_reference_model && !found.nans && !has_overflowed(&found)) {
        say("Float32 does no better, so precision is not the cause. Check that the given outputs "
            "come from these inputs; --against=cpu compares inner tensors too.");
        return;
    }
    suspect bad = {producer_of(q, output), output, found};
    for (int good = NO_NODE; bad.node != NO_NODE && narrow(q, &good, &bad);) {
    }
    say(format("The first tensor to diverge is \"%s\", from %s. It %s.", bad.tensor,
               bad.node == NO_NODE ? "the inputs or weights" : node_text(q, bad.node),
               deviation_text(&bad.found)));
    if (has_overflowed(&bad.found))
        say("The model declares it as float16, which ends at 65504. Unless the infinity is meant, "
            "export that part in float32.");
    else if (bad.found.expected_nans)
        say("The NaN is the model's own, with these inputs, and does not come from precision.");
    else say("Float32 is no cure. See whether --noFusion or --banTactic for that node is.");
}
