/* State. The model appends twice its input, of batch x 2 x new x 4, to a KV cache, and gives the
   sum of that cache along its length. */
#include "scenario.h"

enum { HEADS = 2, WIDTH = 4, MOST_ROWS = 3, MOST_LENGTH = 520 };

/* A context, and what its cache should hold. The numbers are whole, so their sums are exact. */
typedef struct loop {
    fi_context *context;
    int batch, length, drawn;
    float cache[MOST_ROWS * HEADS][MOST_LENGTH][WIDTH];
    float floats[MOST_ROWS * HEADS * MOST_LENGTH * WIDTH];
} loop;

static fi_tensor tensor_of(int batch, int length, float *data) {
    fi_tensor tensor = {FI_F32, 4, {batch, HEADS, length, WIDTH}, data, FI_MEMORY_HOST, 0, NULL};
    return tensor;
}

/* Draws new numbers, and notes that the cache is to gain them, times `factor`. */
static fi_tensor extend(loop *l, int count, float factor) {
    float *next = l->floats;
    for (int row = 0; row < l->batch * HEADS; row++)
        for (int at = 0; at < count * WIDTH; at++, next++) {
            *next = (float)(l->drawn++ % 61);
            l->cache[row][l->length + at / WIDTH][at % WIDTH] = factor * *next;
        }
    l->length += count;
    return tensor_of(l->batch, count, l->floats);
}

static void step(loop *l, int count, bool waits) {
    fi_tensor x = extend(l, count, 2), sums = {0};
    SUCCEEDS((waits ? fi_run : fi_enqueue)(l->context, &x, 1, &sums, 1, &error));
    SUCCEEDS(fi_wait(l->context, &error));
    for (int i = 0; i < l->batch * HEADS * WIDTH; i++) {
        float sum = 0;
        for (int at = 0; at < l->length; at++) sum += l->cache[i / WIDTH][at][i % WIDTH];
        CHECK(((const float *)sums.data)[i] == sum);
    }
}

/* The buffer is just large enough, so that an overrun shows. */
static void check_cache(const loop *l) {
    fi_tensor held = {0};
    SUCCEEDS(fi_get_state(l->context, 0, &held, &error));
    CHECK(held.type == FI_F32 && held.shape[0] == l->batch && held.shape[2] == l->length);
    size_t row_bytes = (size_t)l->length * sizeof l->cache[0][0];
    held.data = malloc(fi_tensor_bytes(&held));
    SUCCEEDS(fi_get_state(l->context, 0, &held, &error));
    for (int row = 0; row < l->batch * HEADS; row++)
        CHECK(!memcmp((char *)held.data + row * row_bytes, l->cache[row], row_bytes));
    free(held.data);
}

static void grow_and_cut_back(loop *l) {
    step(l, 510, true);
    for (int i = 0; i < 4; i++) step(l, 1, i % 2); /* past 512, where the cache moves */
    check_cache(l);
    SUCCEEDS(fi_truncate_state(l->context, l->length = 300, &error));
    SUCCEEDS(fi_trim(l->context, &error));
    step(l, 1, true);
    check_cache(l);
}

/* From two rows to three. */
static void branch_out(loop *l) {
    const int32_t rows[MOST_ROWS] = {1, 1, 0};
    SUCCEEDS(fi_reorder_state(l->context, rows, l->batch = MOST_ROWS, &error));
    memcpy(l->cache + 2 * HEADS, l->cache, HEADS * sizeof *l->cache);
    memcpy(l->cache, l->cache + HEADS, HEADS * sizeof *l->cache);
    step(l, 1, true);
    check_cache(l);
}

static void leave_alone(loop *l) {
    fi_tensor inputs[] = {tensor_of(l->batch, 1, l->floats), tensor_of(l->batch, 300, l->floats)};
    fi_report report;
    for (int count = 1; count <= COUNT(inputs); count++) {
        SUCCEEDS(fi_benchmark(l->context, inputs, count, NULL, &report, &error));
        SUCCEEDS(fi_inspect(l->context, inputs, count, "sm_90", &report, &error));
    }
    check_cache(l);
}

static void refuse(loop *l) {
    fi_tensor inputs[] = {tensor_of(l->batch, 1, l->floats), tensor_of(l->batch, 1, l->floats)};
    fi_tensor output = {0}, other_batch = tensor_of(l->batch - 1, 1, l->floats);
    fi_context *context = l->context;
    CHECK(fi_run(context, inputs, 2, &output, 1, NULL) == FI_ERROR_INPUT);
    CHECK(fi_run(context, &other_batch, 1, &output, 1, NULL) != FI_OK);
    CHECK(fi_truncate_state(context, l->length + 1, NULL) == FI_ERROR_ARGUMENT);
    CHECK(fi_truncate_state(context, -1, NULL) == FI_ERROR_ARGUMENT);
    CHECK(fi_reorder_state(context, (int32_t[]){0, l->batch}, 2, NULL) == FI_ERROR_ARGUMENT);
    CHECK(fi_reorder_state(context, NULL, 1, NULL) == FI_ERROR_ARGUMENT);
    CHECK(fi_get_state(context, 1, &output, NULL) == FI_ERROR_ARGUMENT);
    CHECK(fi_get_state(context, 0, NULL, NULL) == FI_ERROR_ARGUMENT);
    CHECK(fi_get_state(context, 0, inputs, NULL) == FI_ERROR_INPUT);
    inputs->type = FI_I32;
    CHECK(fi_set_state(context, 0, inputs, NULL) == FI_ERROR_INPUT);
    check_cache(l);
}

static void set_and_reset(loop *l) {
    l->length = 0;
    fi_tensor value = extend(l, 300, 1), held = {0};
    SUCCEEDS(fi_set_state(l->context, 0, &value, &error));
    step(l, 1, true);
    check_cache(l);
    SUCCEEDS(fi_reset_state(l->context, &error));
    SUCCEEDS(fi_get_state(l->context, 0, &held, &error));
    CHECK(held.type == FI_NO_TYPE);
    l->batch = 2, l->length = 0;
    step(l, 510, true);
}

static void read_on_the_device(loop *l) {
    fi_tensor held = tensor_of(l->batch, l->length, NULL);
    fi__address address;
    CUDA(cuMemAlloc_v2(&address, fi_tensor_bytes(&held)));
    held.data = (void *)(uintptr_t)address;
    held.memory = FI_MEMORY_DEVICE;
    SUCCEEDS(fi_get_state(l->context, 0, &held, &error));
    step(l, 1, true);
    SUCCEEDS(fi_set_state(l->context, 0, &held, &error));
    CUDA(cuMemFree_v2(address));
    l->length--;
    check_cache(l);
}

static void held_state(fi_context *stateless) {
    CHECK(fi_reset_state(stateless, NULL) == FI_ERROR_ARGUMENT);
    for (int device = FI_DEVICE_CPU; device <= 0; device++) {
        fi_options options = exact_options(device);
        options.holds_kv_cache = true;
        fi_model *holder = load(options);
        CHECK(fi_input_count(holder) == 1 && fi_output_count(holder) == 1);
        CHECK(fi_state_count(holder) == 1 && !fi_state_info(holder, 1));
        static loop l;
        l.context = create(holder, NULL), l.batch = 2, l.length = 0;
        grow_and_cut_back(&l);
        branch_out(&l);
        leave_alone(&l);
        refuse(&l);
        set_and_reset(&l);
        if (device != FI_DEVICE_CPU) read_on_the_device(&l);
        fi_context_free(l.context);
        fi_model_free(holder);
    }
}

const scenario STATE_SCENARIOS[] = {SCENARIO(held_state), {NULL, NULL}};
