/* A run on the CPU reference. It takes the graph as imported, so that it can judge the passes. */
#include "runtime/planning.h"
#include "runtime/state.h"

#include "import/listing.h"
#include "reference/reference.h"

typedef struct fi__host_slot {
    char *data;
    size_t capacity;
} fi__host_slot;

/* What outlasts a segment. The rest is freed after each, so that a long loop takes no more. */
typedef struct fi__cpu_run {
    fi__job *job;
    const fi__request *request;
    fi__cpu_observer observer;
    fi__arena memory, continuations[2];
    const void **slots;
    fi__host_slot *own;
    fi__site site;
    fi__slot_cache cache;
    fi__table visited;
} fi__cpu_run;

static void fi__end_cpu_run(void *data) {
    fi__cpu_run *run = (fi__cpu_run *)data;
    fi__arena_free(run->job->options, &run->memory);
    for (int i = 0; i < FI__COUNT(run->continuations); i++)
        fi__arena_free(run->job->options, &run->continuations[i]);
}

static void fi__require_data(fi__job *job, const fi__request *request, int slot) {
    if (slot >= request->input_count) return;
    const fi_tensor *input = &request->inputs[slot];
    if (!input->data && fi_tensor_bytes(input) &&
        fi__state_in(request->context->model->script, slot) < 0)
        fi__fail(job, FI_ERROR_INPUT,
                 "shapes depend on the values of input \"%s\", which has no data",
                 request->context->model->script->inputs[slot].name);
}

static void fi__evaluate_segment(fi__job *job, const fi__request *request, const fi__graph *g,
                                 const void **slots, double *node_seconds) {
    const int *uses = fi__count_uses(g);
    FI__EACH (fi__value, node, g->nodes)
        if (uses[(*node)->id] && (*node)->primitive == FI__INPUT)
            fi__require_data(job, request, (*node)->as.slot);
    double *seconds = node_seconds ? FI__NEW(job, double, g->nodes.count) : NULL;
    fi__evaluate_graph(g, slots, seconds);
    fi__table listed = FI__ZERO;
    for (int id = 0; seconds && id < g->nodes.count; id++) {
        fi__ints nodes = fi__list_nodes(job, request->context->model->script,
                                        g->nodes.items[id]->origin, &listed);
        /* The clock is coarse, and a node that ran should still be seen to have. */
        if (nodes.count && uses[id]) node_seconds[nodes.items[0]] += FI__MAX(seconds[id], 1e-9);
    }
}

/* Keeps the first `at` bytes of the slot, and puts `data` after them. */
static void fi__write_host_slot(fi__job *job, fi__cpu_run *run, int slot, size_t at,
                                const void *data, size_t bytes) {
    fi__host_slot *own = &run->own[slot];
    if (!own->data || at + bytes > own->capacity) {
        own->capacity = 2 * at + bytes;
        char *larger = (char *)fi__allocate_block(job, &run->memory, own->capacity);
        if (own->data) memcpy(larger, own->data, at);
        fi__release_block(job->options, &run->memory, own->data);
        own->data = larger;
    }
    if (bytes) memcpy(own->data + at, data, bytes);
    run->slots[slot] = own->data;
}

static void fi__fetch_on_cpu(fi__job *job, void *data, int slot, size_t bytes, void *to) {
    const fi__cpu_run *run = (const fi__cpu_run *)data;
    fi__require_data(job, run->request, slot);
    memcpy(to, run->slots[slot], bytes);
}

static void fi__append_on_cpu(fi__job *job, void *data, const fi__buffer_append *append,
                              size_t offset, size_t bytes) {
    fi__cpu_run *run = (fi__cpu_run *)data;
    fi__write_host_slot(job, run, append->append_buffer, offset, run->slots[append->from], bytes);
}

static void fi__continue_on_cpu(fi__cpu_run *run, const fi__segment *segment, fi__arena *arena) {
    fi__job *job = run->job;
    FI__EACH (fi__output, output, segment->graph->outputs)
        fi__write_host_slot(job, run, output->slot, 0, run->slots[output->slot],
                            fi__actual_bytes(output->value));
    run->site = fi__next_site(job, run->request, &run->cache, segment->continuation, NULL);
    fi__arena_free(job->options, arena);
    fi__recording recording = {arena, FI__ZERO, FI__ZERO};
    run->site.continuation = fi__keep_continuation(job, &recording, segment->continuation);
}

static void fi__store_next_state(const fi__cpu_run *run, int state, const fi__output *output) {
    fi_context *context = run->request->context;
    const fi__state_use replaced = {FI__REPLACED, 0, 0};
    fi_tensor next = FI__ZERO;
    if (fi__keeps_state(context->model->script, state, output->value)) return;
    fi__set_tensor_shape(&next, output->value->type, &output->value->shape);
    memcpy(fi__pointer_to(fi__expect_state(run->job, context, state, &replaced, &next)),
           run->slots[output->slot], fi_tensor_bytes(&next));
}

static void fi__allocate_on_cpu(const fi__cpu_run *run, const fi__graph *g) {
    for (int i = 0; i < run->request->output_count; i++) {
        fi__value value = g->outputs.items[i].value;
        fi__set_tensor_shape(&run->request->outputs[i], value->type, &value->shape);
        /* It may be an input, which another output is about to overwrite. */
        int slot = g->outputs.items[i].slot;
        if (fi__actual_bytes(value))
            run->slots[slot] = FI__COPY(run->job, &run->job->scratch, char, run->slots[slot],
                                        fi__actual_bytes(value));
    }
    fi__allocate_outputs(run->job, run->request);
}

static void fi__deliver_on_cpu(const fi__cpu_run *run, const fi__graph *g) {
    const fi__request *request = run->request;
    const fi__script *script = request->context->model->script;
    if (request->context->lacks_outputs) fi__allocate_on_cpu(run, g);
    memmove(request->context->random_state, run->slots[fi__random_slot(script)],
            sizeof request->context->random_state);
    for (int i = 0; i < script->output_count; i++) {
        const fi__output *output = &g->outputs.items[i];
        fi__prepare_output(run->job, request, i, output->value->type, &output->value->shape);
        if (fi__actual_bytes(output->value))
            memcpy(request->outputs[i].data, run->slots[output->slot],
                   fi__actual_bytes(output->value));
    }
    for (int i = 0; i < script->state_count; i++)
        fi__store_next_state(run, i, &g->outputs.items[script->output_count + i]);
}

/* A GPU's context is here only to inspect, and then has zeros or the host's tensors for states. */
static const void *fi__state_on_cpu(fi__job *job, const fi__request *request, int state) {
    fi_context *context = request->context;
    const fi_tensor *input = &request->inputs[fi__state_slot(context->model->script, state)];
    if (fi__is_on_cpu(context->model))
        return fi__pointer_to(fi__lay_out_state(job, context, state, 0));
    return input->data ? input->data : FI__NEW(job, char, fi_tensor_bytes(input));
}

/* Guards tell apart the segments that follow from one key. */
static fi__key fi__key_with_guards(fi__key key, const fi__continuation *continuation) {
    if (!continuation) return key;
    FI__EACH (fi__guard, guard, continuation->host.guards) key = fi__mix(key, guard->holds);
    return key;
}

static fi__segment fi__import_on_cpu(fi__job *job, const fi__site *site) {
    const fi__request *request = site->request;
    if (request->purpose == FI__FOR_PINS)
        return fi__import_openly(job, site, fi__new_tape(job, &job->scratch));
    return fi__import_segment(job, fi__model_at(site)->script, request->inputs,
                              request->input_count, site->continuation, site->known, NULL);
}

/* Returns whether another follows. `arena` takes its continuation, and does not hold the last. */
static bool fi__run_cpu_segment(fi__cpu_run *run, fi__arena *arena) {
    fi__job *job = run->job;
    const fi__request *request = run->request;
    const fi__site *site = &run->site;
    if (run->observer.goes_on && !run->observer.goes_on(job, site, run->observer.data))
        return false;
    fi__segment segment = fi__import_on_cpu(job, site);
    fi__key key = fi__key_with_guards(fi__key_with_variables(site), segment.continuation);
    if (run->observer.visit && !fi__table_get(&run->visited, key)) {
        fi__table_put(job, &run->memory, &run->visited, key, run);
        run->observer.visit(job, &segment, run->observer.data);
    }
    if (!segment.continuation && !request->outputs) return false;
    fi__evaluate_segment(job, request, segment.graph, run->slots, run->observer.node_seconds);
    if (segment.continuation) fi__continue_on_cpu(run, &segment, arena);
    else fi__deliver_on_cpu(run, segment.graph);
    return segment.continuation != NULL;
}

void fi__run_on_cpu(fi__job *job, const fi__request *request, const fi__cpu_observer *observer) {
    const fi__script *script = request->context->model->script;
    job->snapshot = &request->context->model->snapshot;
    fi__cpu_run run = FI__ZERO;
    run.job = job;
    run.request = request;
    if (observer) run.observer = *observer;
    fi__note_shapes(request->context->model, request->inputs);
    run.slots = FI__NEW(job, const void *, script->slot_count);
    run.own = FI__NEW(job, fi__host_slot, script->slot_count);
    for (int i = 0; i < request->input_count; i++) run.slots[i] = request->inputs[i].data;
    if (fi__is_on_cpu(request->context->model)) fi__ready_states(job, request);
    for (int i = 0; i < script->state_count; i++)
        run.slots[fi__state_slot(script, i)] = fi__state_on_cpu(job, request, i);
    run.slots[fi__random_slot(script)] = request->context->random_state;
    fi__slot_access access = {fi__fetch_on_cpu, fi__append_on_cpu, &run};
    fi__start_slot_cache(&run.cache, &run.memory, request, access);
    run.site = fi__first_site(job, request);
    run.site.known = &run.cache.known;
    fi__cleanup started;
    fi__defer(job, &started, fi__end_cpu_run, &run);
    for (bool goes_on = true, is_odd = false; goes_on; is_odd = !is_odd) {
        fi__scratch_scope segment;
        fi__begin_scratch_scope(job, &segment);
        goes_on = fi__run_cpu_segment(&run, &run.continuations[is_odd]);
        fi__undo(job);
    }
    fi__undo(job);
}
