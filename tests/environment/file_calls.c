/* Keeps a model alive while a test changes its files: file_calls MODEL DEVICE PRECISION NO_TUNING,
   of which the last three are numbers. The model takes one float matrix with a fixed width. Each
   line of the standard input is a command:

       run ROWS FILE   runs on 1/8, 2/8... 7/8, 1/8..., and writes the first output's bytes
       save 0 FILE     saves an engine

   The answer to each, and to loading, is a line with the status and the message. */
#include "api.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static fi_error error;

static void run(fi_context *context, const fi_tensor_info *info, long rows, const char *path) {
    fi_tensor in = {.type = FI_F32, .rank = 2, .shape = {rows, info->shape[1]}}, out = {0};
    float *x = in.data = malloc(fi_tensor_bytes(&in));
    for (int64_t i = 0; i < rows * info->shape[1]; i++) x[i] = (float)(i % 7 + 1) / 8;
    fi_status status = fi_run(context, &in, 1, &out, 1, &error);
    free(x);
    if (status != FI_OK) return;
    FILE *file = fopen(path, "wb");
    if (!file || !fwrite(out.data, fi_tensor_bytes(&out), 1, file) || fclose(file)) abort();
}

static void answer(void) {
    printf("%d %s\n", (int)error.status, error.message);
    fflush(stdout);
}

int main(int argc, char **argv) {
    if (argc != 5) return EXIT_FAILURE;
    fi_options options = {.device = (int)strtol(argv[2], NULL, 10),
                          .precision = (fi_precision)strtol(argv[3], NULL, 10),
                          .no_tuning = strtol(argv[4], NULL, 10) != 0};
    fi_model *model = fi_load_file(argv[1], &options, &error);
    fi_context *context = model ? fi_context_create(model, NULL, &error) : NULL;
    answer();
    for (char line[4096], *path; context && fgets(line, sizeof line, stdin); answer()) {
        line[strcspn(line, "\n")] = '\0';
        long rows = strtol(strchr(line, ' '), &path, 10);
        if (line[0] == 'r') run(context, fi_input_info(model, 0), rows, path + 1);
        else fi_save_engine(model, path + 1, &error);
    }
    fi_context_free(context);
    fi_model_free(model);
    return EXIT_SUCCESS;
}
