/* Usage: host_program STEP... Acts as a program whose surroundings change while it runs. A step is
   NAME=VALUE, to set a variable; a library, to load as PyTorch would; or a model with fixed shapes,
   to load and run with cuBLASLt where that applies. At the end, each model runs again. */
#define _POSIX_C_SOURCE 200809L /* NOLINT(bugprone-reserved-identifier) */
#include "api.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static fi_error error;

static void check(bool has_succeeded) {
    if (has_succeeded) return;
    puts(error.message);
    fflush(stdout);
    _Exit(1);
}

static void print_line(void *user, const char *line) {
    (void)user;
    puts(line);
}

static void run(fi_model *model) {
    const fi_tensor_info *info = fi_input_info(model, 0);
    fi_tensor zeros = {.type = info->type, .rank = info->rank};
    memcpy(zeros.shape, info->shape, (size_t)info->rank * sizeof *zeros.shape);
    fi_context *context = fi_context_create(model, NULL, &error);
    check(context && fi_prepare(context, &zeros, 1, &error) == FI_OK);
    fi_context_free(context);
}

int main(int argc, char **argv) {
    const fi_tactic_rule rule = {.tactic = "gemm"};
    const fi_options options = {
        .no_tuning = true, .tactic_rules = &rule, .tactic_rule_count = 1, .log = print_line};
    fi_model *models[8];
    int count = 0;
    for (char **step = argv + 1; step < argv + argc; step++) {
        char *value = strchr(*step, '=');
        if (value) {
            *value = 0;
            setenv(*step, value + 1, 1);
        } else if (strstr(*step, ".onnx")) {
            check((models[count] = fi_load_file(*step, &options, &error)));
            run(models[count++]);
        } else {
            check(dlopen(*step, RTLD_NOW | RTLD_GLOBAL));
        }
    }
    for (int i = 0; i < count; i++) run(models[i]);
    for (int i = 0; i < count; i++) fi_model_free(models[i]);
    return 0;
}
