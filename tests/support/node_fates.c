/* Prints what becomes of each node, as the number of an fi_fate: node_fates MODEL SHAPE...

   The plan is for sm_90 in float16. There is a shape such as 1x3x8 for each input, which is zeros.
 */
#include "../../src/api.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_INPUTS = 16 };

static fi_tensor zeros(fi_type type, char *shape) {
    fi_tensor tensor = {0};
    tensor.type = type;
    for (; *shape && tensor.rank < FI_MAX_RANK; shape += *shape == 'x')
        tensor.shape[tensor.rank++] = strtoll(shape, &shape, 10);
    tensor.data = calloc(fi_tensor_bytes(&tensor) + 1, 1);
    return tensor;
}

int main(int count, char **words) {
    fi_error error;
    fi_report report;
    fi_tensor inputs[MOST_INPUTS];
    fi_options options = {0};
    options.device = FI_DEVICE_CPU;
    options.precision = FI_PRECISION_FP16;
    if (count < 2 || count - 2 > MOST_INPUTS) return 2;
    fi_model *model = fi_load_file(words[1], &options, &error);
    fi_context *context = model ? fi_context_create(model, NULL, &error) : NULL;
    int given = context ? count - 2 : 0;
    for (int i = 0; i < given; i++) inputs[i] = zeros(fi_input_info(model, i)->type, words[2 + i]);
    if (context && fi_inspect(context, inputs, given, "sm_90", &report, &error) == FI_OK)
        for (int node = 0; node < fi_node_count(model); node++)
            printf("%d %s\n", (int)report.fates[node], fi_node(model, node)->name);
    else fprintf(stderr, "%s\n", error.message);
    for (int i = 0; i < given; i++) free(inputs[i].data);
    fi_context_free(context);
    fi_model_free(model);
    return error.status != FI_OK;
}
