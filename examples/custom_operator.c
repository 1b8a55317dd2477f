/* A custom operator as one CUDA expression: the Snake activation of audio models. The profile shows
   it inside the kernel of the convolution before it. From the repository's root:

       nvcc -I. -DFASTINFER_IMPLEMENTATION examples/custom_operator.c -o custom_operator
       ./custom_operator
*/
#include "fastinfer.h"

#include <stdio.h>

enum { SAMPLES = 64 };

static fi_status show(fi_context *context, fi_error *error) {
    float ramp[SAMPLES];
    for (int i = 0; i < SAMPLES; i++) ramp[i] = (float)i / SAMPLES;
    fi_tensor in = {.type = FI_F32, .rank = 3, .shape = {1, 1, SAMPLES}, .data = ramp}, out = {0};
    if (fi_run(context, &in, 1, &out, 1, error) != FI_OK) return error->status;
    for (int i = 0; i < SAMPLES; i += SAMPLES / 4) printf("%g\n", ((float *)out.data)[i]);

    fi_report report;
    if (fi_profile(context, &in, 1, NULL, &report, error) != FI_OK) return error->status;
    for (int i = 0; i < report.launch_count; i++)
        printf("%s takes %.4f ms\n", report.launches[i].name, report.launches[i].median_ms);
    return FI_OK;
}

int main(void) {
    /* `alpha` is an attribute of the model's node. */
    fi_custom_operator snake = {.domain = "example",
                                .name = "Snake",
                                .expression = "x0 + powf(sinf(alpha * x0), 2) / alpha"};
    fi_options options = {.custom_operators = &snake, .custom_operator_count = 1};
    fi_error error;
    fi_model *model = fi_load_file("examples/snake.onnx", &options, &error);
    fi_context *context = model ? fi_context_create(model, NULL, &error) : NULL;
    if (!context || show(context, &error) != FI_OK) fprintf(stderr, "%s\n", error.message);
    fi_context_free(context);
    fi_model_free(model);
    return error.status != FI_OK;
}
