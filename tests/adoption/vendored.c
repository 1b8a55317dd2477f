/* A user's program. Usage: main MODEL cpu|gpu. It prints the model's output for fixed input. */
#include "fastinfer.h"

#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    static float image[1][3][96][96];
    for (int i = 0; i < 3 * 96 * 96; i++) image[0][i / 96 / 96][i / 96 % 96][i % 96] = i % 7 / 8.0F;

    static fi_options options;
    options.device = strcmp(argv[2], "cpu") == 0 ? FI_DEVICE_CPU : 0;
    options.precision = FI_PRECISION_EXACT;
    options.no_tuning = true;
    fi_tensor in = {FI_F32, 4, {1, 3, 96, 96}, image, FI_MEMORY_HOST, 0, NULL};
    static fi_tensor out;

    fi_error error;
    fi_model *model = fi_load_file(argv[1], &options, &error);
    fi_context *context = model ? fi_context_create(model, NULL, &error) : NULL;
    bool ran = context && fi_run(context, &in, 1, &out, 1, &error) == FI_OK;
    if (ran) {
        for (int i = 0; i < out.shape[1]; i++) printf("%.9g\n", ((const float *)out.data)[i]);
    } else {
        fprintf(stderr, "%s\n", error.message);
    }
    fi_context_free(context);
    fi_model_free(model);
    return !ran;
}
