/* The shortest program: scores a blank picture on the first GPU. From the repository's root:

       nvcc -I. -DFASTINFER_IMPLEMENTATION examples/hello.c -o hello
       ./hello
*/
#include "fastinfer.h"

#include <stdio.h>

int main(void) {
    static float image[1][3][96][96];
    fi_tensor in = {.type = FI_F32, .rank = 4, .shape = {1, 3, 96, 96}, .data = image}, out = {0};
    fi_error error;
    fi_model *model = fi_load_file("examples/classifier.onnx", NULL, &error);
    fi_context *context = model ? fi_context_create(model, NULL, &error) : NULL;
    if (context && fi_run(context, &in, 1, &out, 1, &error) == FI_OK)
        for (int i = 0; i < out.shape[1]; i++) printf("%g\n", ((float *)out.data)[i]);
    else fprintf(stderr, "%s\n", error.message);
    fi_context_free(context);
    fi_model_free(model);
    return error.status != FI_OK;
}
