/* A run on the CPU reference. It takes the graph as imported, so that it can judge the passes. */
#include "runtime/runtime.h"

#include "base/text.h"
#include "reference/reference.h"

static void fi__require_data(fi__job *job, const fi__request *request, int slot) {
    if (slot >= request->input_count) return;
    const fi_tensor *input = &request->inputs[slot];
    if (!input->data && fi_tensor_bytes(input))
        fi__fail(job, FI_ERROR_INPUT,
                 "shapes depend on the values of input \"%s\", which has no data",
                 request->context->model->script->inputs[slot].name);
}

static void fi__evaluate_segment(fi__job *job, const fi__request *request, const fi__graph *g,
                                 const void **slots, double *step_seconds) {
    const int *uses = fi__count_uses(g);
    FI__EACH (fi__value, node, g->nodes)
        if (uses[(*node)->id] && (*node)->primitive == FI__INPUT)
            fi__require_data(job, request, (*node)->as.slot);
    double *seconds = step_seconds ? FI__NEW(job, double, g->nodes.count) : NULL;
    fi__evaluate_graph(g, slots, seconds);
    for (int id = 0; seconds && id < g->nodes.count; id++) {
        fi__ints steps = fi__origin_steps(job, g->nodes.items[id]->origin);
        /* The clock is coarse, and a node that ran should still be seen to have. */
        if (steps.count && uses[id]) step_seconds[steps.items[0]] += FI__MAX(seconds[id], 1e-9);
    }
}

void fi__run_on_cpu(fi__job *job, const fi__request *request, const fi__cpu_observer *observer) {
    const fi__script *script = request->context->model->script;
    const void **slots = FI__NEW(job, const void *, script->slot_count);
    for (int i = 0; i < script->input_count; i++) slots[i] = request->inputs[i].data;
    uint64_t *random_state = request->context->random_state;
    slots[fi__random_slot(script)] = random_state;
    fi__importer *importer = fi__importer_create(job, script, request->inputs);
    fi__segment segment = fi__import_segment(importer, NULL);
    for (;;) {
        if (observer && observer->visit) observer->visit(job, &segment, observer->data);
        if (!segment.question_count && !request->outputs) return;
        fi__evaluate_segment(job, request, segment.graph, slots,
                             observer ? observer->step_seconds : NULL);
        if (!segment.question_count) break;
        fi__text answers = FI__ZERO;
        for (int i = 0; i < segment.question_count; i++) {
            const fi__question *question = &segment.questions[i];
            fi__require_data(job, request, question->slot);
            fi__append_bytes(job, &answers,
                             question->bytes ? (const char *)slots[question->slot] : "",
                             question->bytes);
        }
        segment = fi__import_segment(importer, answers.items);
    }
    memmove(random_state, slots[fi__random_slot(script)], sizeof request->context->random_state);
    for (int i = 0; i < script->output_count; i++) {
        const fi__output *output = &segment.graph->outputs.items[i];
        fi__prepare_output(job, request, i, output->value->type, &output->value->shape);
        if (fi__bytes(output->value))
            memcpy(request->outputs[i].data, slots[output->slot], fi__bytes(output->value));
    }
}
