/* A program that takes its locale from the environment: locale_host MODEL TUNING_FILE. It runs the
   model on ones, and prints its decimal point and then all that the library has made. */
#include "api.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static fi_error error;

static void check(bool succeeded) {
    if (succeeded) return;
    fprintf(stderr, "%s\n", error.message);
    exit(EXIT_FAILURE);
}

static void print_report(const fi_report *report) {
    for (int i = 0; i < report->stage_count; i++) puts(report->stages[i].graph);
    for (int i = 0; i < report->launch_count; i++) {
        const fi_launch_info *launch = &report->launches[i];
        printf("%s %s\n%s\n", launch->tactic, launch->symbol, launch->source);
        for (int c = 0; c < launch->candidate_count; c++)
            printf("candidate %s %.0f\n", launch->candidates[c].tactic,
                   1e6 * launch->candidates[c].ms);
    }
}

int main(int argc, char **argv) {
    check(argc == 3);
    setlocale(LC_NUMERIC, "");
    puts(localeconv()->decimal_point);

    fi_model *model = fi_load_file(argv[1], NULL, &error);
    fi_context *context = model ? fi_context_create(model, NULL, &error) : NULL;
    check(context && fi_load_tuning(model, argv[2], &error) == FI_OK);
    const fi_tensor_info *info = fi_input_info(model, 0);
    fi_tensor input = {.type = FI_F32, .rank = info->rank}, output = {0};
    memcpy(input.shape, info->shape, sizeof input.shape);
    float *ones = input.data = malloc(fi_tensor_bytes(&input));
    for (size_t i = 0; i < fi_tensor_bytes(&input) / sizeof *ones; i++) ones[i] = 1;

    check(fi_run(context, &input, 1, &output, 1, &error) == FI_OK);
    printf("result %.0f\n", 1000 * *(const float *)output.data);
    fi_report report;
    const fi_timing once = {.runs = 1};
    check(fi_profile(context, &input, 1, &once, &report, &error) == FI_OK);
    print_report(&report);
    check(fi_inspect(context, &input, 1, "sm_90", &report, &error) == FI_OK);
    print_report(&report);
    check(fi_save_tuning(model, argv[2], &error) == FI_OK);

    free(ones);
    fi_context_free(context);
    fi_model_free(model);
    return EXIT_SUCCESS;
}
