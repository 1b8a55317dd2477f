/* Custom operators. MODEL.custom computes with them what MODEL does without. */
#include "scenario.h"

#include <math.h>

static const fi_attribute *attribute(const fi_custom_call *call, const char *name) {
    int at = 0;
    while (strcmp(call->attributes[at].name, name) != 0) CHECK(++at < call->attribute_count);
    return &call->attributes[at];
}

static const char *compute_gate(const fi_custom_call *call) {
    const float *x0 = (const float *)call->inputs[0].data,
                *x1 = (const float *)call->inputs[1].data;
    float alpha = *attribute(call, "alpha")->floats, shift = (float)*attribute(call, "shift")->ints;
    for (size_t i = 0; i < fi_tensor_bytes(call->outputs) / sizeof(float); i++)
        ((float *)call->outputs->data)[i] = x1[i] * tanhf(alpha * x0[i]) + shift;
    return NULL;
}

/* The first and the second half of the elements, as vectors. */
static const char *shape_halves(fi_custom_call *call) {
    CHECK(call->input_count == 3 && call->inputs[1].type == FI_NO_TYPE && !call->inputs->data);
    CHECK(*(const int64_t *)call->inputs[2].data == 2);
    call->workspace_bytes = fi_tensor_bytes(call->inputs);
    CHECK(strcmp(attribute(call, "mode")->string, "even") == 0);
    if (call->inputs->shape[0] == 13) return "13 rows are unlucky";
    for (int i = 0; i < 2; i++) {
        call->outputs[i].rank = 1;
        call->outputs[i].shape[0] = call->inputs->shape[0] * call->inputs->shape[1] / 2;
    }
    return NULL;
}

static void copy(const fi_custom_call *call, void *to, const void *from, size_t bytes) {
    if (call->inputs->memory == FI_MEMORY_HOST) memcpy(to, from, bytes);
    else CUDA(cuMemcpyDtoDAsync_v2((uintptr_t)to, (uintptr_t)from, bytes, call->stream));
}

static const char *copy_halves(const fi_custom_call *call) {
    size_t bytes = fi_tensor_bytes(call->outputs);
    if (call->inputs->shape[0] == 14) return "14 rows are no better";
    ++*(int *)call->user;
    copy(call, call->workspace, call->inputs->data, 2 * bytes);
    for (size_t i = 0; i < 2; i++)
        copy(call, call->outputs[i].data, (char *)call->workspace + i * bytes, bytes);
    return NULL;
}

static int copies;

static const fi_custom_operator GATE = {
    "test", "Gate", NULL, "x1 * tanhf(alpha * x0) + shift // a comment", NULL, compute_gate, NULL};
static const fi_custom_operator HALVES = {"test",      "Halves",    shape_halves, NULL,
                                          copy_halves, copy_halves, &copies};

static fi_model *load_custom(int device, fi_custom_operator gate, fi_error *error) {
    char path[4096];
    snprintf(path, sizeof path, "%s.custom", model_path);
    const fi_custom_operator operators[] = {gate, HALVES};
    fi_options options = exact_options(device);
    options.custom_operators = operators;
    options.custom_operator_count = COUNT(operators);
    return fi_load_file(path, &options, error);
}

static void check_failure(fi_context *context, size s, const char *node, const char *reason) {
    pair inputs;
    fi_error error;
    fi_tensor outputs[2] = {{0}};
    CHECK(fi_run(context, fill(&inputs, s, 0), 2, outputs, 2, &error) != FI_OK);
    CHECK(strstr(error.message, node) && strstr(error.message, reason));
}

static void custom_operators(fi_context *unused) {
    (void)unused;
    const size unlucky = {1, 2, 2, 13}, no_better = {1, 2, 2, 14}, empty = {1, 2, 2, 0};
    for (int device = FI_DEVICE_CPU; device <= 0; device++) {
        fi_model *custom;
        SUCCEEDS(!(custom = load_custom(device, GATE, &error)));
        fi_context *context = create(custom, NULL);
        check_failure(context, unlucky, "\"halves\"", "13 rows are unlucky");
        check_failure(context, no_better, "\"halves\"", "14 rows are no better");
        run_and_check(context, empty, 0);
        copies = 0;
        for (int turn = 0; turn < 8; turn++) run_and_check(context, SIZES[turn / 4], turn);
        /* For each shape, once directly and once into a graph. */
        CHECK(device == FI_DEVICE_CPU || copies == 4);
        /* The expression ties no plan to a size, so these share one. */
        for (int turn = 0; turn < 4; turn++) {
            size s = {1, 5 + turn, 8 - turn, 3};
            run_and_check(context, s, turn);
        }
        fi_context_free(context);
        fi_model_free(custom);
    }
}

static void custom_operators_in_a_profile(fi_context *unused) {
    (void)unused;
    pair inputs;
    fi_report report;
    fi_model *custom;
    SUCCEEDS(!(custom = load_custom(0, GATE, &error)));
    fi_context *context = create(custom, NULL);
    SUCCEEDS(fi_profile(context, fill(&inputs, SIZES[1], 0), 2, NULL, &report, &error));
    for (const fi_launch_info *each = report.launches; each < report.launches + report.launch_count;
         each++)
        printf("launch %s by %s%s\n", each->name, each->tactic,
               each->median_ms > 0 ? "" : ", untimed");
    fi_context_free(context);
    fi_model_free(custom);
}

static void faulty_custom_operators(fi_context *unused) {
    (void)unused;
    fi_error error;
    fi_custom_operator gate = GATE;
    gate.launch = copy_halves;
    CHECK(!load_custom(0, gate, &error) &&
          strstr(error.message, "either an expression or a launch"));
    gate = GATE;
    gate.domain = "other";
    CHECK(!load_custom(0, gate, &error) && strstr(error.message, "test.Gate"));
    for (int device = FI_DEVICE_CPU; device <= 0; device++) {
        gate = GATE;
        gate.expression = "x0 * undeclared";
        gate.reference = NULL;
        fi_model *custom = load_custom(device, gate, &error);
        fi_context *context = create(custom, NULL);
        if (device == FI_DEVICE_CPU) check_failure(context, SIZES[0], "\"gate\"", "no reference");
        else check_failure(context, SIZES[0], "custom", "undeclared");
        fi_context_free(context);
        fi_model_free(custom);
    }
}

const scenario CUSTOM_SCENARIOS[] = {
    SCENARIO(custom_operators),
    SCENARIO(custom_operators_in_a_profile),
    SCENARIO(faulty_custom_operators),
    {NULL, NULL},
};
