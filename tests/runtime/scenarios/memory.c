/* Limits, shortages, and giving memory back. */
#include "scenario.h"

/* The device has less memory than the large image takes. */
static void device_memory_runs_out(fi_context *context) {
    pair inputs;
    fi_error error;
    fi_tensor outputs[2] = {{0}};
    for (int turn = 0; turn < 4; turn++) run_and_check(context, SIZES[0], turn);
    fi_tensor *image = fill(&inputs, SIZES[0], 0);
    image->shape[2] = image->shape[3] = 2048;
    CHECK((image->data = calloc(1, fi_tensor_bytes(image))));
    CHECK(fi_run(context, inputs.tensors, 2, outputs, 2, &error) == FI_ERROR_MEMORY);
    free(image->data);
    for (int turn = 0; turn < 4; turn++) run_and_check(context, SIZES[0], turn);
}

/* The second image fits on the device, but not with half of the first to spare. */
static void no_room_to_spare(fi_context *context) {
    for (int width = 1024; width <= 1025; width++) {
        pair inputs;
        fi_tensor outputs[2] = {{0}}, *image = fill(&inputs, SIZES[0], 0);
        image->shape[2] = 64;
        image->shape[3] = width;
        CHECK((image->data = calloc(1, fi_tensor_bytes(image))));
        SUCCEEDS(fi_run(context, inputs.tensors, 2, outputs, 2, &error));
        CHECK(outputs[0].shape[3] == width);
        free(image->data);
    }
}

/* Refuses one allocation: the one at which the count reaches 0. */
static void *allocate_but_one(void *countdown, size_t bytes) {
    return (*(int *)countdown)-- == 0 ? NULL : malloc(bytes);
}

static void release(void *user, void *memory) {
    (void)user;
    free(memory);
}

static size_t device_bytes(fi_model *of) {
    fi_footprint held = fi_memory_held(of);
    return held.weight_bytes + held.working_bytes;
}

static void trimming(fi_context *context) {
    pair inputs, own;
    fi_tensor lent[2] = {{0}};
    lent[1].memory = FI_MEMORY_DEVICE;
    CHECK(device_bytes(model) == 0);
    size_t idle_pinned_bytes = fi_memory_held(model).pinned_bytes;
    SUCCEEDS(fi_run(context, fill(&inputs, SIZES[3], 0), 2, lent, 2, &error));
    fi_footprint busy = fi_memory_held(model);
    CHECK(busy.weight_bytes && busy.working_bytes && busy.pinned_bytes > idle_pinned_bytes);

    SUCCEEDS(fi_trim(context, &error));
    CHECK(fi_memory_held(model).working_bytes == fi_tensor_bytes(&lent[1]));
    check_outputs(inputs.tensors, lent);
    SUCCEEDS(fi_run(context, fill(&inputs, SIZES[1], 1), 2, lent, 2, &error));
    check_outputs(inputs.tensors, lent);

    SUCCEEDS(fi_run(context, inputs.tensors, 2, fill(&own, SIZES[1], 0), 2, &error));
    SUCCEEDS(fi_trim(context, &error));
    fi_footprint idle = fi_memory_held(model);
    CHECK(idle.weight_bytes >= busy.weight_bytes && idle.working_bytes == 0);
    CHECK(idle.pinned_bytes == idle_pinned_bytes);
    run_and_check(context, SIZES[0], 2);
}

/* Either shape fits under the limit, but not in what the other has left behind. */
static void memory_limit(fi_context *unlimited) {
    const size large_image = {1, 32, 32, 1}, many_rows = {1, 1, 1, 512}, both = {1, 32, 32, 512};
    run_and_check(unlimited, many_rows, 0);
    SUCCEEDS(fi_trim(unlimited, &error));
    run_and_check(unlimited, large_image, 0);
    fi_options options = exact_options(0);
    options.memory_limit = device_bytes(model) + 1024;
    fi_model *limited = load(options);
    fi_context *context = create(limited, NULL);
    for (int turn = 0; turn < 6; turn++) {
        pair inputs;
        fi_error error;
        fi_tensor outputs[2] = {{0}};
        run_and_check(context, turn % 2 ? large_image : many_rows, turn);
        CHECK(device_bytes(limited) <= options.memory_limit);
        if (turn < 4) continue;
        CHECK(fi_run(context, fill(&inputs, both, 0), 2, outputs, 2, &error) == FI_ERROR_MEMORY);
        CHECK(strstr(error.message, "exceed the limit"));
        CHECK(fi_memory_held(limited).working_bytes == 0);
    }
    fi_context_free(context);
    fi_model_free(limited);
}

static void contexts_come_and_go(fi_context *context) {
    run_and_check(context, SIZES[0], 0);
    size_t pinned_bytes = 0;
    fputs("serving begins\n", stderr);
    for (int turn = 0; turn < 4; turn++) {
        fi_context *passing = create(model, NULL);
        for (int i = 0; i < COUNT(SIZES); i++) run_and_check(passing, SIZES[i], turn);
        fi_context_free(passing);
        if (!turn) pinned_bytes = fi_memory_held(model).pinned_bytes;
        CHECK(fi_memory_held(model).pinned_bytes == pinned_bytes);
    }
    fputs("serving ends\n", stderr);
}

/* ---- One allocation is refused ---- */

static bool is_idle(void) { return strcmp(fi_device_name(model), "Idle") == 0; }

enum { PREPARE, RUN, RUN_AGAIN, RUN_ANOTHER, PROFILE, INSPECT, SAVE, TRIM, RUN_LAST, CALL_COUNT };

static fi_status make_call(int call, fi_model *own, fi_context *context) {
    pair inputs;
    fi_report report;
    char path[4096];
    fi_tensor outputs[2] = {{0}}, *tensors = fill(&inputs, SIZES[call == RUN_ANOTHER], call);
    snprintf(path, sizeof path, "%s.engine", model_path);
    switch (call) {
    case PREPARE: return fi_prepare(context, tensors, 2, NULL);
    case PROFILE: return fi_profile(context, tensors, 2, NULL, &report, NULL);
    case INSPECT: return fi_inspect(context, tensors, 2, "sm_90", &report, NULL);
    case SAVE: return fi_save_engine(own, path, NULL);
    case TRIM: return fi_trim(context, NULL);
    default: break;
    }
    fi_status status = fi_run(context, tensors, 2, outputs, 2, NULL);
    if (status == FI_OK && !is_idle()) check_outputs(tensors, outputs);
    return status;
}

/* At most one call fails, and it succeeds when it is made again. The idle driver makes it cheap to
   compile and tune each time. */
static void live_through_a_refusal(fi_allocator allocator) {
    fi_error error;
    fi_options options = exact_options(0);
    options.allocator = allocator;
    options.no_tuning = !is_idle();
    options.cache_dir = is_idle() ? "" : NULL;
    fi_model *own = fi_load_file(model_path, &options, &error);
    fi_context *context = own ? fi_context_create(own, NULL, &error) : NULL;
    CHECK(context || error.status == FI_ERROR_MEMORY);
    for (int call = 0, failures = 0; context && call < CALL_COUNT; call++) {
        fi_status status = make_call(call, own, context);
        if (status == FI_OK) continue;
        CHECK(status == FI_ERROR_MEMORY && ++failures == 1);
        CHECK(make_call(call, own, context) == FI_OK);
    }
    fi_context_free(context);
    CHECK(!own || fi_memory_held(own).working_bytes == 0);
    fi_model_free(own);
}

static void host_allocations_fail_in_turn(fi_context *unused) {
    (void)unused;
    for (int refused = 0, countdown = -1; countdown < 0; refused++) {
        fi_allocator allocator = {allocate_but_one, release, &countdown};
        countdown = refused;
        live_through_a_refusal(allocator);
    }
}

static void a_device_allocation_fails(fi_context *unused) {
    (void)unused;
    fi_allocator usual = {0};
    live_through_a_refusal(usual);
}

const scenario MEMORY_SCENARIOS[] = {
    SCENARIO(device_memory_runs_out),
    SCENARIO(no_room_to_spare),
    SCENARIO(trimming),
    SCENARIO(memory_limit),
    SCENARIO(contexts_come_and_go),
    SCENARIO(host_allocations_fail_in_turn),
    SCENARIO(a_device_allocation_fails),
    {NULL, NULL},
};
