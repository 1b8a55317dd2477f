/* Evaluates a model on the CPU reference after the passes have rewritten it.
   Usage: after_passes MODEL INPUTS OUTPUTS [CAPABILITY [BANNED_TACTIC]]. Each file holds its
   tensors' bytes, one after another. The model has fixed shapes and one segment. It is planned for
   exact precision on sm_90, or with a capability for default precision on that. */
#include "reference/reference.h"
#include "runtime/runtime.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct task {
    const fi_model *model;
    FILE *inputs, *outputs;
    int capability;
} task;

static void evaluate(fi__job *job, void *data) {
    const task *t = data;
    const fi__script *script = t->model->script;
    fi_tensor *inputs = FI__NEW(job, fi_tensor, script->input_count);
    const void **slots = FI__NEW(job, const void *, script->slot_count);
    for (int i = 0; i < script->input_count; i++) {
        inputs[i].type = script->inputs[i].type;
        inputs[i].rank = script->inputs[i].rank;
        memcpy(inputs[i].shape, script->inputs[i].shape, sizeof inputs[i].shape);
        size_t size = fi_tensor_bytes(&inputs[i]);
        char *bytes = FI__NEW(job, char, size);
        if (fread(bytes, 1, size, t->inputs) < size) fi__fail(job, FI_ERROR_FILE, "too few inputs");
        slots[i] = bytes;
    }
    fi__segment segment =
        fi__import_segment(job, script, inputs, script->input_count, NULL, NULL, NULL);
    const fi__card card = fi__typical_card(t->capability ? t->capability : 90);
    fi_precision precision = t->capability ? FI_PRECISION_DEFAULT : FI_PRECISION_EXACT;
    const fi__graph *graph = fi__run_passes(script, segment.graph, precision, &card).graph;
    fi__evaluate_graph(graph, slots, NULL);
    FI__EACH (fi__output, output, graph->outputs)
        fwrite(slots[output->slot], 1, fi__actual_bytes(output->value), t->outputs);
}

int main(int argc, char **argv) {
    fi_options options = {.device = FI_DEVICE_CPU};
    fi_error error = {0};
    task t = {0};
    if (argc < 4) return 2;
    if (argc > 4) t.capability = (int)strtol(argv[4], NULL, 10);
    const fi_tactic_rule rule = {.tactic = argc > 5 ? argv[5] : NULL, .is_banned = true};
    options.tactic_rules = &rule;
    options.tactic_rule_count = argc > 5;
    t.inputs = fopen(argv[2], "rb");
    t.outputs = fopen(argv[3], "wb");
    if (!t.inputs || !t.outputs) return 2;
    fi_model *model = fi_load_file(argv[1], &options, &error);
    t.model = model;
    if (model) fi__attempt(&options, &error, evaluate, &t);
    fi_model_free(model);
    fclose(t.inputs);
    fclose(t.outputs);
    fputs(error.message, stderr);
    return error.status != FI_OK;
}
