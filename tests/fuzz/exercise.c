#include "fuzz.h"

#include "base/hash.h"
#include "base/types.h"

#include <sanitizer/common_interface_defs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A valid model may loop for ever or fill any memory. It is stopped by refusing it more. */
enum { MOST_BYTES = 6 << 20, MOST_BYTES_AT_ONCE = 1 << 20, MOST_INPUT_BYTES = 1 << 16 };
enum { MOST_WORK = 1 << 17 }; /* operations and bytes, in a model that is run */
enum { STEPS = 4 };           /* of one that holds state */

static void *allocate_from_budget(void *spent, size_t size) {
    if (size > MOST_BYTES_AT_ONCE || (*(size_t *)spent += size) > MOST_BYTES) return NULL;
    return malloc(size);
}

static void release(void *spent, void *memory) {
    (void)spent;
    free(memory);
}

/* Any refusal is right that gives a reason, and does not blame the library. */
static bool succeeded(const fi_error *error) {
    if (error->status == FI_ERROR_INTERNAL || !error->status != !*error->message) {
        __sanitizer_report_error_summary(error->message);
        abort();
    }
    return error->status == FI_OK;
}

/* Mostly small numbers, which make good sizes and indices. */
static void fill(fi_tensor *input, size_t count, uint64_t *random) {
    static const double extremes[] = {-1, -3, 0.5, 1e-40, 3e9, -1e19, 1e19, 1.0 / 0.0, 0.0 / 0.0};
    bool is_extreme = draw(random, 4) == 0;
    input->data = malloc(count * fi_type_size(input->type));
    for (size_t i = 0; i < count; i++) {
        fi__number number = {is_extreme ? extremes[draw(random, COUNT(extremes))]
                                        : draw(random, 3)};
        fi__write_number(input->type, input->data, (int64_t)i,
                         fi__convert_number(number, FI_F64, input->type));
    }
}

/* A large one has no data, and can only be planned. */
static fi_tensor made_up_input(const fi_model *model, int index, int64_t varying_size,
                               uint64_t *random) {
    const fi_tensor_info *info = fi_input_info(model, index);
    fi_tensor input = {info->type, 0, {0}, NULL, FI_MEMORY_HOST, 0, NULL};
    input.rank = fi_saved_shape(model, index, input.shape);
    if (input.rank < 0) {
        input.rank = info->rank < 0 ? (int)draw(random, 5) : info->rank;
        for (int axis = 0; axis < input.rank; axis++)
            input.shape[axis] =
                axis < info->rank && info->shape[axis] >= 0 ? info->shape[axis] : varying_size;
    }
    double count = 1;
    for (int axis = 0; axis < input.rank; axis++) count *= (double)(uint64_t)input.shape[axis];
    if (count * (double)fi_type_size(input.type) <= MOST_INPUT_BYTES)
        fill(&input, (size_t)count, random);
    return input;
}

static bool is_small(const fi_report *report) {
    double work = 0;
    for (int i = 0; i < report->launch_count; i++)
        work += report->launches[i].flops + report->launches[i].bytes;
    return work <= MOST_WORK;
}

static void copy_state(fi_context *context, int from, int to) {
    fi_error error;
    fi_tensor value = {0};
    fi_get_state(context, from, &value, &error);
    if (!succeeded(&error) || fi_tensor_bytes(&value) > MOST_INPUT_BYTES) return;
    value.data = malloc(fi_tensor_bytes(&value));
    fi_get_state(context, from, &value, &error);
    if (succeeded(&error)) fi_set_state(context, to, &value, &error);
    succeeded(&error);
    free(value.data);
}

static void change_states(fi_context *context, uint32_t count, uint64_t *random) {
    fi_error error = {FI_OK, ""};
    int32_t rows[3];
    for (int i = 0; i < COUNT(rows); i++) rows[i] = (int32_t)draw(random, 3);
    int from = (int)draw(random, count);
    switch (draw(random, 8)) {
    case 0: fi_reset_state(context, &error); break;
    case 1: fi_truncate_state(context, draw(random, 4), &error); break;
    case 2: fi_reorder_state(context, rows, 1 + (int)draw(random, COUNT(rows)), &error); break;
    case 3: copy_state(context, from, (int)draw(random, count)); break;
    default: break;
    }
    succeeded(&error);
}

static void plan_and_run(fi_model *model, fi_context *context, uint64_t *random) {
    static const char *const architectures[] = {"sm_75", "sm_80", "sm_90"};
    int input_count = fi_input_count(model), output_count = fi_output_count(model);
    fi_tensor *tensors = (fi_tensor *)calloc((size_t)input_count + output_count, sizeof *tensors);
    int64_t varying_size = draw(random, 5);
    for (int i = 0; i < input_count; i++)
        tensors[i] = made_up_input(model, i, varying_size, random);
    fi_error error;
    fi_report report;
    for (int step = 0; step < (fi_state_count(model) ? STEPS : 1); step++) {
        fi_inspect(context, tensors, input_count, architectures[draw(random, COUNT(architectures))],
                   &report, &error);
        if (!succeeded(&error) || !is_small(&report)) break;
        fi_run(context, tensors, input_count, tensors + input_count, output_count, &error);
        succeeded(&error);
        if (fi_state_count(model)) change_states(context, (uint32_t)fi_state_count(model), random);
    }
    for (int i = 0; i < input_count; i++) free(tensors[i].data);
    free(tensors);
}

static bool names_a_cache(const uint8_t *file, size_t size) {
    static const char name[] = "present";
    for (size_t at = 0; at + strlen(name) <= size; at++)
        if (!memcmp(file + at, name, strlen(name))) return true;
    return false;
}

void exercise(const uint8_t *file, size_t size) {
    uint64_t random = fi__mix_bytes(0, file, size);
    size_t spent = 0;
    fi_options options = {.device = FI_DEVICE_CPU,
                          .precision = (fi_precision)draw(&random, FI_PRECISION_BF16 + 1),
                          .holds_kv_cache = names_a_cache(file, size) && draw(&random, 4),
                          .cache_dir = "",
                          .allocator = {allocate_from_budget, release, &spent}};
    fi_error error;
    fi_model *model = fi_load_memory(file, size, &options, &error);
    fi_context *context = model ? fi_context_create(model, NULL, &error) : NULL;
    if (succeeded(&error)) plan_and_run(model, context, &random);
    fi_context_free(context);
    fi_model_free(model);
}
