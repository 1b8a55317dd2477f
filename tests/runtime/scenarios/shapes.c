/* Shapes that change, and getting ready for them. */
#include "scenario.h"

/* The outputs are passed again as they are, though the buffers that they name must grow. */
static void changing_shapes(fi_context *context) {
    pair inputs;
    fi_tensor outputs[2] = {{0}};
    outputs[1].memory = FI_MEMORY_DEVICE;
    for (int turn = 0; turn < 24; turn++) {
        size s = SIZES[(turn < 12 ? turn / 3 : turn) % COUNT(SIZES)];
        SUCCEEDS(fi_run(context, fill(&inputs, s, turn), 2, outputs, 2, &error));
        check_outputs(inputs.tensors, outputs);
    }
}

static void more_shapes_than_plans(fi_context *context) {
    for (int turn = 0; turn < 160; turn++) {
        size s = {1, 2 + turn / 2 % 8, 2 + turn / 16, 3};
        run_and_check(context, s, turn);
    }
    run_and_check(context, SIZES[0], 0);
}

static void creeping_sizes(fi_context *context) {
    for (int turn = 0; turn < 48; turn++) {
        size s = {1, 16 + turn, 16, 3};
        if (turn == 1) fputs("growth begins\n", stderr);
        run_and_check(context, s, turn);
    }
}

static void prepare(fi_context *context, size s) {
    pair inputs;
    fi_tensor *tensors = fill(&inputs, s, 0);
    tensors[0].data = tensors[1].data = NULL;
    SUCCEEDS(fi_prepare(context, tensors, 2, &error));
}

static void prepared_range(fi_context *context) {
    const size smallest = {1, 2, 2, 1}, largest = {1, 12, 12, 40};
    prepare(context, smallest);
    prepare(context, largest);
    fi_footprint before = fi_memory_held(model);
    fputs("serving begins\n", stderr);
    for (int turn = 0; turn < 40; turn++) {
        size s = {1, 2 + turn % 11, 2 + turn * 7 / 3 % 11, 1 + turn};
        run_and_check(context, s, turn);
    }
    fputs("serving ends\n", stderr);
    fi_footprint after = fi_memory_held(model);
    CHECK(!memcmp(&before, &after, sizeof after));

    /* Its plan's accounts are those of another shape. */
    const size served = {1, 3, 4, 2};
    pair inputs;
    fi_report report;
    fi_timing timing = {0};
    SUCCEEDS(fi_profile(context, fill(&inputs, served, 0), 2, &timing, &report, &error));
    CHECK(report.launch_count > 0);
    for (int i = 0; i < report.launch_count; i++) CHECK(report.launches[i].bytes > 0);
    run_and_check(context, SIZES[3], 0);
}

/* A tall picture and a wide one have no large square between them. */
static void preparing_disturbs_nothing(fi_context *unused) {
    (void)unused;
    const size tall = {1, 256, 2, 3}, wide = {1, 2, 256, 3};
    pair inputs;
    void *graph;
    fi_tensor lent[2] = {{0}};
    lent[1].memory = FI_MEMORY_DEVICE;
    fi_context *context = create(model, stream);
    SUCCEEDS(fi_run(context, fill(&inputs, SIZES[2], 0), 2, lent, 2, &error));
    prepare(context, tall);
    fi_footprint before = fi_memory_held(model);
    prepare(context, wide);
    /* A bucket reaches twice as far as its least size. The square would be 128 times as large. */
    CHECK(fi_memory_held(model).pinned_bytes <= 4 * before.pinned_bytes);

    CUDA(cuStreamBeginCapture_v2(stream, FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    SUCCEEDS(fi_enqueue(context, fill(&inputs, wide, 0), 2, lent, 2, &error));
    CUDA(cuStreamEndCapture(stream, &graph));
    CUDA(cuGraphDestroy(graph));
    SUCCEEDS(fi_run(context, inputs.tensors, 2, lent, 2, &error));
    check_outputs(inputs.tensors, lent);
    fi_context_free(context);
}

static void random_numbers_around_a_preparation(fi_context *context) {
    fi_context *on_cpu = create(reference, NULL);
    for (int turn = 0; turn < 3; turn++) {
        pair inputs;
        fi_tensor drawn[2] = {{0}}, expected[2] = {{0}};
        prepare(context, SIZES[turn / 2]);
        SUCCEEDS(fi_run(context, fill(&inputs, SIZES[0], 0), 2, drawn, 2, &error));
        SUCCEEDS(fi_run(on_cpu, inputs.tensors, 2, expected, 2, &error));
        CHECK(!memcmp(drawn->data, expected->data, fi_tensor_bytes(expected)));
    }
    fi_context_free(on_cpu);
}

static void count_tuned(void *count, const char *line) {
    *(int *)count += strncmp(line, "tuned", strlen("tuned")) == 0;
}

/* Reads no values, and so can use the idle driver. */
static void who_tunes(fi_context *unused) {
    (void)unused;
    static const struct {
        int side;
        bool prepares, tunes;
    } turns[] = {{8, false, true}, {12, false, false}, {32, false, false}, {20, false, false},
                 {20, true, true}, {20, true, false},  {2, false, false},  {2, true, true}};
    int tuned = 0;
    fi_options options = {0};
    options.cache_dir = "";
    options.log = count_tuned;
    options.user = &tuned;
    fi_model *tuning = load(options);
    fi_context *context = create(tuning, NULL);
    for (int turn = 0; turn < COUNT(turns); turn++) {
        pair inputs;
        fi_tensor outputs[2] = {{0}};
        size s = {1, turns[turn].side, turns[turn].side, 3};
        tuned = 0;
        if (turns[turn].prepares) prepare(context, s);
        else SUCCEEDS(fi_run(context, fill(&inputs, s, 0), 2, outputs, 2, &error));
        CHECK((tuned > 0) == turns[turn].tunes);
    }
    fi_context_free(context);
    fi_model_free(tuning);
}

const scenario SHAPE_SCENARIOS[] = {
    SCENARIO(changing_shapes),
    SCENARIO(more_shapes_than_plans),
    SCENARIO(creeping_sizes),
    SCENARIO(prepared_range),
    SCENARIO(preparing_disturbs_nothing),
    SCENARIO(random_numbers_around_a_preparation),
    SCENARIO(who_tunes),
    {NULL, NULL},
};
