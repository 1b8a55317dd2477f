/* Lays a model out as one list of steps, with numbers for names. Functions are inlined, and the
   nodes of subgraphs lie between the steps of the node that holds them. */
#include "import/scope.h"

/* Calls can multiply a small file. The size counts each node, operand and attribute. */
enum { FI__DEEPEST_NESTING = 100, FI__LARGEST_INLINED_SIZE = 1 << 21 };

typedef struct fi__flattener {
    fi__job *job;
    fi__arena *arena;
    fi__table functions, opsets;
    fi__sorter sorter;
    fi__densifier densifier;
    FI__ARRAY(fi__step) steps;
    FI__ARRAY(fi__name) names;
    FI__ARRAY(fi_node_info) nodes;
    int parent;                /* of the next node */
    fi__tensor_names tensors;  /* of the outermost graph */
    const fi__onnx_loop *loop; /* the innermost that is open */
    int depth, open_calls;
    int64_t inlined_size;
} fi__flattener;

/* The ONNX node at hand. */
typedef struct fi__call_site {
    fi__scope *scope;
    const onnx_node *written; /* as the file has it */
    fi__step step;            /* what its steps have in common */
    fi__ints inputs;
} fi__call_site;

static void fi__flatten_nodes(fi__flattener *f, fi__scope *scope);

static void fi__count_inlined(fi__flattener *f, int64_t size) {
    if (f->open_calls && (f->inlined_size += size) > FI__LARGEST_INLINED_SIZE)
        fi__fail(f->job, FI_ERROR_UNSUPPORTED,
                 "calls of functions expand to more than %d nodes, operands and attributes",
                 FI__LARGEST_INLINED_SIZE);
}

/* ---- Names ---- */

static int fi__new_name(fi__flattener *f, const char *text, int producer) {
    fi__name name = {text, NULL, producer, -1, 0};
    FI__PUSH(f->job, f->names, name);
    return f->names.count - 1;
}

static int fi__bind_name(fi__flattener *f, fi__scope *scope, const char *text, int number) {
    fi__job *job = f->job;
    if (!*text) fi__fail(job, FI_ERROR_MODEL, "an input has no name");
    if (fi__own_number(scope, text))
        fi__fail(job, FI_ERROR_MODEL, "tensor \"%s\" is defined twice", text);
    fi__count_inlined(f, 1);
    fi__tensor_name tensor = {text, number};
    if (!scope->outer && !scope->call) FI__PUSH(job, f->tensors, tensor);
    fi__table_put(job, &job->scratch, &scope->numbers, fi__mix_string(0, text),
                  FI__COPY(job, &job->scratch, int, &number, 1));
    return number;
}

static int fi__define_name(fi__flattener *f, fi__scope *scope, const char *text, int producer) {
    return fi__bind_name(f, scope, text, fi__new_name(f, text, producer));
}

/* `role` is for the message. An input that a function's caller leaves out gives FI__OMITTED. */
static int fi__resolve_name(fi__flattener *f, const fi__scope *scope, const char *text,
                            const char *role) {
    const int *number = fi__visible_number(scope, text);
    if (!number) fi__fail(f->job, FI_ERROR_MODEL, "nothing defines %s \"%s\"", role, text);
    return *number;
}

/* Tools that merge graphs write a shared weight twice. If the two differ, the file has no one
   meaning: ONNX Runtime takes the last of small ones, and the first of large ones. */
static bool fi__repeats_weight(fi__flattener *f, const fi__scope *scope, const char *text,
                               const onnx_tensor *tensor) {
    const int *number = fi__own_number(scope, text);
    if (!number || *number == FI__OMITTED) return false;
    const onnx_tensor *first = fi__stored_tensor(f->job, &f->names.items[*number], f->steps.items);
    if (first && !fi__are_equal_tensors(f->job, first, tensor))
        fi__fail(f->job, FI_ERROR_MODEL, "tensor \"%s\" is defined twice, with different values",
                 text);
    return first != NULL;
}

static fi__ints fi__resolve_inputs(fi__flattener *f, const fi__scope *scope,
                                   const onnx_node *node) {
    fi__ints inputs = {FI__NEW(f->job, int, node->input_count), node->input_count,
                       node->input_count};
    for (int i = 0; i < inputs.count; i++)
        inputs.items[i] = *node->inputs[i]
                              ? fi__resolve_name(f, scope, node->inputs[i], "its input")
                              : FI__OMITTED;
    return inputs;
}

/* The next step writes them. */
static fi__ints fi__define_outputs(fi__flattener *f, const fi__call_site *site) {
    fi__ints outputs = FI__ZERO;
    for (int i = 0; i < site->written->output_count; i++) {
        const char *text = site->written->outputs[i];
        FI__PUSH(f->job, outputs,
                 *text ? fi__define_name(f, site->scope, text, f->steps.count) : FI__OMITTED);
    }
    return outputs;
}

/* ---- Attributes ---- */

/* Follows references to the callers of functions, and moves `scope` to where the value is written.
   NULL if no caller gives one and there is no default. */
static const onnx_attribute *fi__attribute_value(const fi__scope **scope,
                                                 const onnx_attribute *attribute) {
    const fi__inlining *call = (*scope)->call;
    if (!attribute || !*attribute->ref_attr_name || !call) return attribute;
    const fi__scope *home = call->caller;
    const onnx_attribute *given =
        fi__attribute_value(&home, onnx_find_attribute(call->node, attribute->ref_attr_name));
    if (!given) return onnx_find_default(call->function, attribute->ref_attr_name);
    *scope = home;
    return given;
}

static const onnx_node *fi__with_values(fi__flattener *f, const fi__scope *scope,
                                        const onnx_node *node) {
    if (!scope->call || !node->attribute_count) return node;
    onnx_node *bound = FI__COPY(f->job, f->arena, onnx_node, node, 1);
    onnx_attribute *attributes = FI__KEEP(f->job, f->arena, onnx_attribute, node->attribute_count);
    bound->attributes = attributes;
    bound->attribute_count = 0;
    for (int i = 0; i < node->attribute_count; i++) {
        const fi__scope *home = scope;
        const onnx_attribute *value = fi__attribute_value(&home, &node->attributes[i]);
        if (!value) continue;
        attributes[bound->attribute_count] = *value;
        attributes[bound->attribute_count++].name = node->attributes[i].name;
    }
    return bound;
}

/* ---- Steps ---- */

static int fi__add_step(fi__flattener *f, const fi__call_site *site, const fi__operator *part,
                        fi__ints inputs, fi__ints outputs) {
    fi__step step = site->step;
    step.row = part;
    step.is_part = part != NULL;
    step.inputs = FI__COPY(f->job, f->arena, int, inputs.items, inputs.count);
    step.input_count = inputs.count;
    step.outputs = FI__COPY(f->job, f->arena, int, outputs.items, outputs.count);
    step.output_count = outputs.count;
    step.first = step.last = f->steps.count;
    step.loop = f->loop;
    FI__PUSH(f->job, f->steps, step);
    return step.first;
}

/* Makes steps stand or fall together. They are given in order. */
static void fi__tie_steps(fi__flattener *f, const int *steps, int count) {
    for (int i = 0; i < count; i++) {
        f->steps.items[steps[i]].first = steps[0];
        f->steps.items[steps[i]].last = steps[count - 1];
    }
}

/* ---- Graphs ---- */

typedef struct fi__open_graph {
    const onnx_graph *graph;
    fi__scope scope;
    fi__ints supplied; /* positions of its inputs; one with an initializer is a constant */
} fi__open_graph;

static void fi__define_initializer(fi__flattener *f, fi__scope *scope, const onnx_tensor *tensor) {
    if (!*tensor->name || fi__repeats_weight(f, scope, tensor->name, tensor)) return;
    int number = fi__define_name(f, scope, tensor->name, -1);
    f->names.items[number].initializer = tensor;
}

static fi__open_graph fi__begin_graph(fi__flattener *f, const onnx_graph *graph,
                                      const fi__scope *outer, int opset, const char *prefix) {
    fi__scope scope = {
        outer,   outer ? outer->call : NULL, graph->nodes, graph->node_count, opset, prefix,
        FI__ZERO};
    fi__open_graph open = {graph, scope, FI__ZERO};
    for (int i = 0; i < graph->initializer_count; i++)
        fi__define_initializer(f, &open.scope, &graph->initializers[i]);
    for (int i = 0; i < graph->sparse_initializer_count; i++)
        fi__define_initializer(f, &open.scope,
                               fi__densify(&f->densifier, &graph->sparse_initializers[i]));
    for (int i = 0; i < graph->input_count; i++)
        if (!fi__own_number(&open.scope, graph->inputs[i].name)) FI__PUSH(f->job, open.supplied, i);
    return open;
}

static fi__open_graph fi__begin_subgraph(fi__flattener *f, const fi__call_site *site,
                                         const char *name, int input_count) {
    const fi__scope *home = site->scope;
    const onnx_attribute *attribute =
        fi__attribute_value(&home, onnx_find_attribute(site->written, name));
    if (!attribute || attribute->kind != ONNX_ATTRIBUTE_GRAPH || !attribute->count)
        fi__fail(f->job, FI_ERROR_MODEL, "attribute \"%s\" is missing, or is not a graph", name);
    fi__open_graph open = fi__begin_graph(f, attribute->graphs, home, home->opset,
                                          fi__format(f->job, "%.200s/%s/", site->step.name, name));
    if (open.supplied.count != input_count)
        fi__fail(f->job, FI_ERROR_MODEL, "\"%s\" has %d inputs, not %d", name, open.supplied.count,
                 input_count);
    return open;
}

static fi__ints fi__define_graph_inputs(fi__flattener *f, fi__open_graph *open, int producer) {
    fi__ints inputs = FI__ZERO;
    FI__EACH (int, position, open->supplied) {
        const char *text = open->graph->inputs[*position].name;
        FI__PUSH(f->job, inputs, fi__define_name(f, &open->scope, text, producer));
    }
    return inputs;
}

static int fi__resolve_result(fi__flattener *f, const fi__scope *scope, const char *text) {
    int number = fi__resolve_name(f, scope, text, "output");
    if (number == FI__OMITTED)
        fi__fail(f->job, FI_ERROR_MODEL, "output \"%s\" is an input that was left out", text);
    return number;
}

/* Flattens its nodes, and returns its outputs. */
static fi__ints fi__finish_graph(fi__flattener *f, fi__open_graph *open) {
    fi__ints outputs = FI__ZERO;
    fi__flatten_nodes(f, &open->scope);
    for (int i = 0; i < open->graph->output_count; i++)
        FI__PUSH(f->job, outputs,
                 fi__resolve_result(f, &open->scope, open->graph->outputs[i].name));
    return outputs;
}

/* ---- If ---- */

static fi__ints fi__flatten_branch(fi__flattener *f, const fi__call_site *site, const char *name) {
    fi__open_graph branch = fi__begin_subgraph(f, site, name, 0);
    if (branch.graph->output_count != site->written->output_count)
        fi__fail(f->job, FI_ERROR_MODEL, "\"%s\" has %d outputs, not %d", name,
                 branch.graph->output_count, site->written->output_count);
    return fi__finish_graph(f, &branch);
}

static void fi__flatten_if(fi__flattener *f, const fi__call_site *site) {
    const fi__operator *end = fi__row_of_part(FI__END_BRANCH);
    fi__ints none = FI__ZERO;
    int steps[3];
    steps[0] = fi__add_step(f, site, NULL, site->inputs, none);
    steps[1] = fi__add_step(f, site, end, fi__flatten_branch(f, site, "then_branch"), none);
    fi__ints results = fi__flatten_branch(f, site, "else_branch");
    steps[2] = fi__add_step(f, site, end, results, fi__define_outputs(f, site));
    f->steps.items[steps[0]].otherwise = steps[1] + 1;
    fi__tie_steps(f, steps, FI__COUNT(steps));
}

/* ---- Loop, Scan and SequenceMap ---- */

static fi__ints fi__new_names(fi__flattener *f, const fi__call_site *site, int count,
                              int producer) {
    fi__ints names = {FI__NEW(f->job, int, count), count, count};
    fi__count_inlined(f, count);
    for (int i = 0; i < count; i++) names.items[i] = fi__new_name(f, site->step.name, producer);
    return names;
}

/* Adds the steps before the body. `arguments` are what the last of them writes. */
static fi__onnx_loop *fi__open_loop(fi__flattener *f, const fi__call_site *site,
                                    const fi__onnx_loop *draft, const fi__operator *start,
                                    fi__ints inputs, fi__ints arguments) {
    fi__onnx_loop *loop = FI__COPY(f->job, f->arena, fi__onnx_loop, draft, 1);
    fi__ints none = FI__ZERO, sources = FI__ZERO;
    for (int i = loop->first_initial; i < inputs.count; i++) {
        if (inputs.items[i] == FI__OMITTED)
            fi__fail(f->job, FI_ERROR_MODEL, "input %d of %d is missing", i + 1, inputs.count);
        if (i >= loop->first_initial + loop->state_count)
            FI__PUSH(f->job, sources, inputs.items[i]);
    }
    loop->outer = f->loop;
    f->loop = loop;
    int first = fi__add_step(f, site, start, inputs, none);
    loop->test = fi__add_step(f, site, fi__row_of_part(FI__TEST_LOOP), none, none);
    int enter = fi__add_step(f, site, fi__row_of_part(FI__ENTER_BODY), sources, arguments);
    FI__EACH (int, argument, arguments) f->names.items[*argument].producer = enter;
    loop->limit = fi__new_name(f, site->step.name, first);
    loop->counter = fi__new_name(f, site->step.name, first);
    loop->condition = fi__new_name(f, site->step.name, first);
    loop->first_state = f->names.count;
    fi__new_names(f, site, loop->state_count + loop->collected_count, first);
    return loop;
}

static void fi__close_loop(fi__flattener *f, const fi__call_site *site, fi__onnx_loop *loop,
                           fi__ints results, fi__ints outputs) {
    fi__ints none = FI__ZERO;
    int value_count = loop->state_count + loop->collected_count;
    if (outputs.count > value_count)
        fi__fail(f->job, FI_ERROR_MODEL, "it has %d outputs, but its body gives %d", outputs.count,
                 value_count);
    int repeat = fi__add_step(f, site, fi__row_of_part(FI__REPEAT_LOOP), results, none);
    loop->leave = fi__add_step(f, site, fi__row_of_part(FI__LEAVE_LOOP), none, outputs);
    FI__EACH (int, output, outputs)
        if (*output != FI__OMITTED) f->names.items[*output].producer = loop->leave;
    for (int name = loop->limit; name < loop->first_state + value_count; name++)
        f->names.items[name].last_use = loop->leave;
    int steps[] = {loop->test - 1, loop->test, loop->test + 1, repeat, loop->leave};
    fi__tie_steps(f, steps, FI__COUNT(steps));
    f->loop = loop->outer;
}

static fi__open_graph fi__begin_body(fi__flattener *f, const fi__call_site *site,
                                     fi__onnx_loop *draft) {
    fi__open_graph body = fi__begin_subgraph(
        f, site, "body", 2 * draft->is_counted + draft->state_count + draft->source_count);
    draft->body = body.graph;
    draft->collected_count = body.graph->output_count - draft->is_counted - draft->state_count;
    if (draft->collected_count < 0)
        fi__fail(f->job, FI_ERROR_MODEL, "\"body\" has %d outputs, and needs at least %d",
                 body.graph->output_count, draft->is_counted + draft->state_count);
    return body;
}

static void fi__lay_out_loop(fi__flattener *f, const fi__call_site *site,
                             const fi__onnx_loop *draft, fi__open_graph *body) {
    fi__onnx_loop *loop =
        fi__open_loop(f, site, draft, NULL, site->inputs, fi__define_graph_inputs(f, body, -1));
    fi__ints results = fi__finish_graph(f, body);
    fi__close_loop(f, site, loop, results, fi__define_outputs(f, site));
}

/* A Loop, or else a SequenceMap. */
static void fi__flatten_loop(fi__flattener *f, const fi__call_site *site, bool is_map) {
    fi__onnx_loop draft = FI__ZERO;
    draft.is_map = is_map;
    draft.is_counted = !is_map;
    draft.first_initial = is_map ? 0 : 2;
    if (is_map) draft.source_count = site->inputs.count;
    else draft.state_count = FI__MAX(site->inputs.count - 2, 0);
    fi__open_graph body = fi__begin_body(f, site, &draft);
    fi__lay_out_loop(f, site, &draft, &body);
}

static const int64_t *fi__scan_list(fi__job *job, const fi__call_site *site, const char *name,
                                    int count) {
    const onnx_attribute *list = onnx_find_attribute(site->step.node, name);
    if (!list) return NULL;
    if (list->kind != ONNX_ATTRIBUTE_INTS || list->count != count)
        fi__fail(job, FI_ERROR_MODEL, "attribute \"%s\" must be a list of %d integers", name,
                 count);
    return list->ints;
}

static const int64_t *fi__scan_directions(fi__job *job, const fi__call_site *site, const char *name,
                                          int count) {
    const int64_t *directions = fi__scan_list(job, site, name, count);
    for (int i = 0; directions && i < count; i++)
        if (directions[i] != 0 && directions[i] != 1)
            fi__fail(job, FI_ERROR_MODEL, "attribute \"%s\" must hold only 0 and 1", name);
    return directions;
}

/* In opset 8, every tensor has a batch axis first: the scan lies in another, over that axis. */
static void fi__lay_out_batched_scan(fi__flattener *f, const fi__call_site *site,
                                     const fi__onnx_loop *draft, fi__open_graph *body) {
    fi__onnx_loop batch = FI__ZERO;
    batch.first_initial = 1;
    batch.source_count = draft->state_count + draft->source_count;
    batch.collected_count = draft->state_count + draft->collected_count;
    fi__ints given = fi__new_names(f, site, batch.source_count, -1);
    fi__ints taken = fi__new_names(f, site, batch.collected_count, -1);
    fi__onnx_loop *outer = fi__open_loop(f, site, &batch, NULL, site->inputs, given);
    if (site->inputs.items[0] != FI__OMITTED)
        f->steps.items[outer->test - 1].obstacle = "sequence_lens";
    fi__onnx_loop *inner = fi__open_loop(f, site, draft, fi__row_of_part(FI__START_LOOP), given,
                                         fi__define_graph_inputs(f, body, -1));
    fi__close_loop(f, site, inner, fi__finish_graph(f, body), taken);
    fi__close_loop(f, site, outer, taken, fi__define_outputs(f, site));
}

static void fi__flatten_scan(fi__flattener *f, const fi__call_site *site) {
    fi__job *job = f->job;
    bool is_batched = site->step.opset < 9;
    int operand_count = site->inputs.count - is_batched;
    const onnx_attribute *sources = onnx_find_attribute(site->step.node, "num_scan_inputs");
    if (!sources || sources->kind != ONNX_ATTRIBUTE_INT || !sources->count ||
        sources->ints[0] < 1 || sources->ints[0] > operand_count)
        fi__fail(job, FI_ERROR_MODEL, "attribute \"num_scan_inputs\" must be from 1 to %d",
                 operand_count);
    fi__onnx_loop draft = FI__ZERO;
    draft.source_count = (int)sources->ints[0];
    draft.state_count = operand_count - draft.source_count;
    fi__open_graph body = fi__begin_body(f, site, &draft);
    draft.source_axes = fi__scan_list(job, site, "scan_input_axes", draft.source_count);
    draft.source_directions = fi__scan_directions(
        job, site, is_batched ? "directions" : "scan_input_directions", draft.source_count);
    draft.collected_axes = fi__scan_list(job, site, "scan_output_axes", draft.collected_count);
    draft.collected_directions =
        fi__scan_directions(job, site, "scan_output_directions", draft.collected_count);
    (is_batched ? fi__lay_out_batched_scan : fi__lay_out_loop)(f, site, &draft, &body);
}

/* In a loop, a step before each Slice gives it new data, starts and ends. See control.c. */
static void fi__place_slice_first(fi__flattener *f, fi__call_site *site) {
    if (site->inputs.count < 3 || site->inputs.count > 5) return;
    for (int i = 0; i < 3; i++)
        if (site->inputs.items[i] == FI__OMITTED) return;
    fi__ints outputs = fi__new_names(f, site, 4, f->steps.count);
    /* The fourth is for the step itself, which reads it when it is taken up again. */
    fi__name *lengths = &f->names.items[outputs.items[3]];
    lengths->last_use = lengths->producer--;
    int step = fi__add_step(f, site, fi__row_of_part(FI__PLACE_SLICE), site->inputs, outputs);
    f->steps.items[step].last = step + 1;
    memcpy(site->inputs.items, outputs.items, 3 * sizeof(int));
}

/* ---- Functions ---- */

static fi__key fi__function_key(const char *domain, const char *name, const char *overload) {
    return fi__mix_string(fi__mix_string(fi__mix_string(0, domain), name), overload);
}

/* `function` is NULL for the model's own. Of several imports of a domain, the highest binds. */
static void fi__index_opsets(fi__flattener *f, const onnx_function *function,
                             const onnx_opset *opsets, int count) {
    for (int i = 0; i < count; i++) {
        fi__key key = fi__mix_string((uintptr_t)function, opsets[i].domain);
        const onnx_opset *other = (const onnx_opset *)fi__table_get(&f->opsets, key);
        if (!other || opsets[i].version > other->version)
            fi__table_put(f->job, &f->job->scratch, &f->opsets, key, (void *)&opsets[i]);
    }
}

/* As the innermost function that imports the domain has it, or else the model; or NULL. */
static const onnx_opset *fi__imported_opset(const fi__flattener *f, const fi__inlining *call,
                                            const char *domain) {
    fi__key key = fi__mix_string(call ? (uintptr_t)call->function : 0, domain);
    const onnx_opset *own = (const onnx_opset *)fi__table_get(&f->opsets, key);
    return own || !call ? own : fi__imported_opset(f, call->caller->call, domain);
}

/* A domain that nothing imports is at its newest, as in ONNX Runtime. */
static int fi__domain_opset(const fi__flattener *f, const fi__scope *scope, const char *domain) {
    if (!*domain || !scope->opset) return scope->opset;
    const onnx_opset *opset = fi__imported_opset(f, scope->call, domain);
    return opset ? (int)FI__MIN(FI__MAX(opset->version, 1), INT32_MAX) : INT32_MAX;
}

static int fi__default_opset(const fi__flattener *f, const fi__inlining *call, int fallback) {
    const onnx_opset *highest = fi__imported_opset(f, call, "");
    if (highest && (highest->version < 1 || highest->version > FI__NEWEST_OPSET))
        fi__fail(f->job, FI_ERROR_UNSUPPORTED,
                 "%s uses opset %lld, and the newest that is supported is %d",
                 call ? "its function" : "the model", (long long)highest->version,
                 FI__NEWEST_OPSET);
    return highest ? (int)highest->version : fallback;
}

static void fi__inline_call(fi__flattener *f, const fi__call_site *site,
                            const onnx_function *function) {
    fi__job *job = f->job;
    const onnx_node *node = site->written;
    for (const fi__inlining *open = site->scope->call; open; open = open->caller->call)
        if (open->function == function)
            fi__fail(job, FI_ERROR_MODEL, "function \"%s\" calls itself", function->name);
    if (node->input_count > function->input_count || node->output_count > function->output_count)
        fi__fail(
            job, FI_ERROR_MODEL, "it has %d inputs and %d outputs, but its function has %d and %d",
            node->input_count, node->output_count, function->input_count, function->output_count);
    fi__inlining call = {function, node, site->scope, fi__format(job, "%.200s/", site->step.name)};
    int opset = fi__default_opset(f, &call, site->scope->opset);
    fi__scope scope = {NULL,  &call,       function->nodes, function->node_count,
                       opset, call.prefix, FI__ZERO};
    f->open_calls++;
    for (int i = 0; i < function->input_count; i++)
        fi__bind_name(f, &scope, function->inputs[i],
                      i < node->input_count ? site->inputs.items[i] : FI__OMITTED);
    fi__flatten_nodes(f, &scope);
    f->open_calls--;
    for (int i = 0; i < node->output_count; i++)
        if (*node->outputs[i])
            fi__bind_name(f, site->scope, node->outputs[i],
                          fi__resolve_result(f, &scope, function->outputs[i]));
}

/* ---- The whole model ---- */

static bool fi__is_standard(const onnx_node *node, const char *op_type) {
    return !*node->domain && fi__equal_strings(node->op_type, op_type);
}

/* A Constant needs no step if its name is taken: by an equal weight, or by an input of the model,
   whose default it then is. */
static bool fi__absorb_constant(fi__flattener *f, const fi__call_site *site) {
    const onnx_node *node = site->step.node;
    const fi__scope *scope = site->scope;
    const int *number = node->output_count == 1 ? fi__own_number(scope, node->outputs[0]) : NULL;
    const onnx_tensor *value = number ? fi__tensor_of_constant(f->job, f->arena, node) : NULL;
    if (!value) return false;
    if (fi__repeats_weight(f, scope, node->outputs[0], value)) return true;
    if (scope->outer || scope->call) return false;
    fi__name *name = &f->names.items[*number];
    bool is_input = name->producer < 0 && fi__equal_strings(name->text, node->outputs[0]);
    if (is_input) name->initializer = value;
    return is_input;
}

static void fi__flatten_node(fi__flattener *f, fi__scope *scope, const onnx_node *node) {
    fi__job *job = f->job;
    fi__call_site site = {scope, node, FI__ZERO, FI__ZERO};
    site.step.name = fi__keep_string(job, f->arena, fi__node_name(job, scope, node));
    job->subject = site.step.subject =
        fi__keep_string(job, f->arena, fi__node_subject(job, site.step.name, node));
    fi__count_inlined(f,
                      1 + (int64_t)node->attribute_count + node->input_count + node->output_count);
    site.step.node = fi__with_dense_value(&f->densifier, fi__with_values(f, scope, node));
    site.step.opset = fi__domain_opset(f, scope, node->domain);
    site.inputs = fi__resolve_inputs(f, scope, node);
    const onnx_function *function = (const onnx_function *)fi__table_get(
        &f->functions, fi__function_key(node->domain, node->op_type, node->overload));
    fi_node_info info = {site.step.name,
                         node->op_type,
                         {node->inputs, node->input_count},
                         {node->outputs, node->output_count},
                         f->parent};
    site.step.node_index = f->nodes.count;
    if (!function) {
        FI__PUSH(job, f->nodes, info);
        f->parent = site.step.node_index;
    }
    if (function) fi__inline_call(f, &site, function);
    else if (fi__is_standard(node, "If")) fi__flatten_if(f, &site);
    else if (fi__is_standard(node, "Loop")) fi__flatten_loop(f, &site, false);
    else if (fi__is_standard(node, "Scan")) fi__flatten_scan(f, &site);
    else if (fi__is_standard(node, "SequenceMap")) fi__flatten_loop(f, &site, true);
    else if (!fi__absorb_constant(f, &site)) {
        if (f->loop && fi__is_standard(node, "Slice")) fi__place_slice_first(f, &site);
        fi__add_step(f, &site, NULL, site.inputs, fi__define_outputs(f, &site));
    }
    f->parent = info.parent;
}

static void fi__flatten_nodes(fi__flattener *f, fi__scope *scope) {
    const char *outer_subject = f->job->subject;
    if (f->depth++ > FI__DEEPEST_NESTING)
        fi__fail(f->job, FI_ERROR_UNSUPPORTED, "subgraphs and functions nest more than %d deep",
                 FI__DEEPEST_NESTING);
    const int *order = fi__sort_nodes(&f->sorter, scope);
    for (int i = 0; i < scope->node_count; i++) fi__flatten_node(f, scope, &scope->nodes[order[i]]);
    f->depth--;
    f->job->subject = outer_subject;
}

/* Liveness: what a loop reads from outside lives until the loop ends. */
static void fi__note_use(fi__name *name, const fi__step *step, int position) {
    for (const fi__onnx_loop *loop = step->loop; loop; loop = loop->outer)
        if (name->producer < loop->test && position >= loop->test) position = loop->leave - 1;
    name->last_use = FI__MAX(name->last_use, position);
}

/* Dead code elimination. */
static void fi__mark_needed_steps(fi__step *steps, int count, fi__name *names) {
    for (int position = count - 1; position >= 0; position--) {
        fi__step *step = &steps[position];
        if (step->last > position) step->is_needed = steps[step->last].is_needed;
        for (int i = 0; step->last == position && i < step->output_count; i++)
            if (step->outputs[i] != FI__OMITTED && names[step->outputs[i]].last_use >= 0)
                step->is_needed = true;
        for (int i = 0; step->is_needed && i < step->input_count; i++)
            if (step->inputs[i] != FI__OMITTED)
                fi__note_use(&names[step->inputs[i]], step, position);
    }
}

void fi__require_outputs(fi__job *job, fi__flat_model *flat, const fi__tensor_names *outputs) {
    FI__EACH (fi__tensor_name, output, *outputs) {
        fi__name *name = &flat->names->all[output->number];
        const char *obstacle = fi__tensor_obstacle(job, name->initializer);
        if (obstacle)
            fi__fail(job, FI_ERROR_UNSUPPORTED, "output \"%s\" is %s", output->text, obstacle);
        name->last_use = flat->script->step_count;
    }
    fi__mark_needed_steps(flat->steps, flat->script->step_count, flat->names->all);
}

/* The required ones, and then those that a run may leave out. */
static void fi__list_model_inputs(fi__job *job, fi__arena *arena, const fi__open_graph *top,
                                  fi__flat_model *flat) {
    fi__ints numbers = FI__ZERO;
    bool *is_listed = FI__NEW(job, bool, flat->names->count);
    for (int lists_optional = 0; lists_optional < 2; lists_optional++) {
        flat->script->input_count = numbers.count;
        for (int i = 0; i < top->graph->input_count; i++) {
            const onnx_value_info *input = &top->graph->inputs[i];
            int number = *fi__own_number(&top->scope, input->name);
            const fi__name *name = &flat->names->all[number];
            bool is_optional = name->initializer || input->type.kind == ONNX_TYPE_OPTIONAL;
            if (is_optional != lists_optional || is_listed[number]) continue;
            /* No node can read such a default, and no caller could give a tensor of its type. */
            if (fi__tensor_obstacle(job, name->initializer)) continue;
            is_listed[number] = true;
            FI__PUSH(job, flat->inputs, i);
            FI__PUSH(job, numbers, number);
        }
    }
    flat->script->optional_input_count = numbers.count - flat->script->input_count;
    flat->names->inputs = FI__COPY(job, arena, int, numbers.items, numbers.count);
}

fi__flat_model fi__flatten(fi__job *job, fi__arena *arena, const onnx_model *model) {
    fi__flattener f = FI__ZERO;
    f.parent = -1;
    f.job = f.sorter.job = f.densifier.job = job;
    f.arena = f.densifier.arena = arena;
    /* Of functions with one name the last counts, as in ONNX Runtime. */
    for (int i = 0; i < model->function_count; i++) {
        const onnx_function *function = &model->functions[i];
        fi__key key = fi__function_key(function->domain, function->name, function->overload);
        fi__table_put(job, &job->scratch, &f.functions, key, (void *)function);
        fi__index_opsets(&f, function, function->opsets, function->opset_count);
    }
    fi__index_opsets(&f, NULL, model->opsets, model->opset_count);
    /* A model that imports only other domains gets the newest, as in ONNX Runtime. */
    int opset = fi__default_opset(&f, NULL, model->opset_count ? FI__NEWEST_OPSET : 0);
    fi__open_graph top = fi__begin_graph(&f, &model->graph, NULL, opset, "");
    fi__flat_model flat = FI__ZERO;
    fi__script *script = flat.script = FI__KEEP(job, arena, fi__script, 1);
    fi__names *names = flat.names = FI__KEEP(job, arena, fi__names, 1);
    script->names = names;
    names->first_input = f.names.count;
    fi__define_graph_inputs(&f, &top, -1);
    fi__ints outputs = fi__finish_graph(&f, &top);
    if (!outputs.count) fi__fail(job, FI_ERROR_MODEL, "the model has no outputs");

    names->all = FI__COPY(job, arena, fi__name, f.names.items, f.names.count);
    names->count = f.names.count;
    names->outputs = FI__COPY(job, arena, int, outputs.items, outputs.count);
    script->steps = flat.steps = FI__COPY(job, arena, fi__step, f.steps.items, f.steps.count);
    script->step_count = f.steps.count;
    script->nodes = FI__COPY(job, arena, fi_node_info, f.nodes.items, f.nodes.count);
    script->node_count = f.nodes.count;
    flat.tensors = f.tensors;
    fi__list_model_inputs(job, arena, &top, &flat);
    fi__tensor_names own = FI__ZERO;
    for (int i = 0; i < outputs.count; i++) {
        fi__tensor_name output = {model->graph.outputs[i].name, outputs.items[i]};
        FI__PUSH(job, own, output);
    }
    fi__require_outputs(job, &flat, &own);
    return flat;
}
