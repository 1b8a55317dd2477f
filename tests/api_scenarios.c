/* Uses the C API as an application would: api_scenarios SCENARIO MODEL.

   The model takes an image of n x 4 x h x w and rows of m x 8, and gives two outputs of the same
   shapes. The same model on the CPU says what they should be. */
#include "../src/api.h"
#include "cuda_loader.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define SUCCEEDS(call)                                                                             \
    do {                                                                                           \
        fi_error error;                                                                            \
        if ((call) != FI_OK) fprintf(stderr, "%s\n", error.message);                               \
        CHECK(error.status == FI_OK && !error.message[0]);                                         \
    } while (0)

enum { MOST_FLOATS = 4096, GUARD_WORDS = 8, GUARD = 0x7fc0beef };

typedef struct size {
    int n, h, w, m;
} size;

static const size SIZES[] = {{1, 5, 7, 3}, {2, 9, 4, 17}, {1, 1, 1, 1}, {3, 16, 16, 64}};

/* A pair of tensors with storage of their own on the host. */
typedef struct pair {
    fi_tensor tensors[2];
    float floats[2][MOST_FLOATS];
} pair;

static const char *model_path;
static fi_model *model, *reference;
static void *stream;

/* ---- Helpers ---- */

static fi_options exact_options(int device) {
    fi_options options = {0};
    options.device = device;
    options.precision = FI_PRECISION_EXACT;
    options.no_tuning = true;
    return options;
}

static fi_model *load(fi_options options) {
    fi_model *loaded;
    SUCCEEDS(!(loaded = fi_load_file(model_path, &options, &error)));
    return loaded;
}

static fi_context *create(fi_model *owner, void *callers_stream) {
    fi_context_options options = {callers_stream, 0};
    fi_context *context;
    SUCCEEDS(!(context = fi_context_create(owner, &options, &error)));
    return context;
}

static fi_tensor *fill(pair *p, size s, unsigned seed) {
    fi_tensor image = {FI_F32, 4, {s.n, 4, s.h, s.w}, p->floats[0], FI_MEMORY_HOST, 0};
    fi_tensor rows = {FI_F32, 2, {s.m, 8}, p->floats[1], FI_MEMORY_HOST, 0};
    p->tensors[0] = image;
    p->tensors[1] = rows;
    for (int i = 0; i < 2 * MOST_FLOATS; i++) {
        seed = seed * 1664525u + 1013904223u;
        p->floats[i % 2][i / 2] = (float)(seed >> 8) / (1 << 23) - 1;
    }
    return p->tensors;
}

static fi__address address_of(const fi_tensor *tensor) { return (uintptr_t)tensor->data; }

static fi_tensor *fetch(pair *to, const fi_tensor *from) {
    for (int i = 0; i < 2; i++) {
        size_t bytes = fi_tensor_bytes(&from[i]);
        CHECK(bytes <= sizeof to->floats[i]);
        if (from[i].memory == FI_MEMORY_HOST) {
            memcpy(to->floats[i], from[i].data, bytes);
        } else {
            CUDA(cuMemcpyDtoHAsync_v2(to->floats[i], address_of(&from[i]), bytes, stream));
            CUDA(cuStreamSynchronize(stream));
        }
        to->tensors[i] = from[i];
        to->tensors[i].data = to->floats[i];
        to->tensors[i].memory = FI_MEMORY_HOST;
    }
    return to->tensors;
}

static void check_outputs(const fi_tensor *host_inputs, const fi_tensor *outputs) {
    pair actual;
    fi_tensor expected[2] = {{0}};
    fi_context *context = create(reference, NULL);
    SUCCEEDS(fi_run(context, host_inputs, 2, expected, 2, &error));
    fetch(&actual, outputs);
    for (int i = 0; i < 2; i++) {
        const float *wanted = (const float *)expected[i].data;
        CHECK(outputs[i].type == FI_F32 && outputs[i].rank == expected[i].rank);
        CHECK(!memcmp(outputs[i].shape, expected[i].shape, expected[i].rank * sizeof(int64_t)));
        for (size_t at = 0; at < fi_tensor_bytes(&expected[i]) / sizeof(float); at++)
            CHECK(fabsf(actual.floats[i][at] - wanted[at]) <= 1e-5f * (1 + fabsf(wanted[at])));
    }
    fi_context_free(context);
}

static void run_and_check(fi_context *context, size s, unsigned seed) {
    pair inputs;
    fi_tensor outputs[2] = {{0}};
    SUCCEEDS(fi_run(context, fill(&inputs, s, seed), 2, outputs, 2, &error));
    check_outputs(inputs.tensors, outputs);
}

/* A pair on the device, `skew` floats past an aligned address, between guard words. */
typedef struct device_pair {
    fi_tensor tensors[2];
    fi__address allocations[2];
} device_pair;

static device_pair allocate_like(const fi_tensor *host, int skew) {
    device_pair p;
    for (int i = 0; i < 2; i++) {
        size_t words = fi_tensor_bytes(&host[i]) / 4 + skew + 2 * GUARD_WORDS;
        CUDA(cuMemAlloc_v2(&p.allocations[i], 4 * words));
        CUDA(cuMemsetD32Async(p.allocations[i], GUARD, words, stream));
        p.tensors[i] = host[i];
        p.tensors[i].data = (void *)(uintptr_t)(p.allocations[i] + 4 * (GUARD_WORDS + skew));
        p.tensors[i].memory = FI_MEMORY_DEVICE;
    }
    CUDA(cuStreamSynchronize(stream));
    return p;
}

static void start_upload(const device_pair *to, const fi_tensor *from, void *on) {
    for (int i = 0; i < 2; i++)
        CUDA(cuMemcpyHtoDAsync_v2(address_of(&to->tensors[i]), from[i].data,
                                  fi_tensor_bytes(&from[i]), on));
}

static void check_guards_and_free(const device_pair *p) {
    for (int i = 0; i < 2; i++) {
        unsigned guards[2 * GUARD_WORDS];
        size_t bytes = sizeof guards / 2;
        fi__address start = address_of(&p->tensors[i]);
        fi__address end = start + fi_tensor_bytes(&p->tensors[i]);
        CUDA(cuMemcpyDtoHAsync_v2(guards, start - bytes, bytes, stream));
        CUDA(cuMemcpyDtoHAsync_v2(guards + GUARD_WORDS, end, bytes, stream));
        CUDA(cuStreamSynchronize(stream));
        for (int at = 0; at < COUNT(guards); at++) CHECK(guards[at] == GUARD);
        CUDA(cuMemFree_v2(p->allocations[i]));
    }
}

/* ---- Scenarios ---- */

static void every_kind_of_memory(fi_context *context) {
    pair inputs, host_outputs;
    device_pair device_inputs = allocate_like(fill(&inputs, SIZES[1], 0), 0);
    device_pair device_outputs = allocate_like(inputs.tensors, 0);
    for (unsigned turn = 0; turn < 32; turn++) {
        fi_tensor in[2], out[2], choices[4] = {{0}};
        start_upload(&device_inputs, fill(&inputs, SIZES[1], turn), stream);
        CUDA(cuStreamSynchronize(stream));
        fill(&host_outputs, SIZES[1], 99);
        choices[1].memory = FI_MEMORY_DEVICE;
        for (unsigned i = 0; i < 2; i++) {
            choices[2] = host_outputs.tensors[i];
            choices[3] = device_outputs.tensors[i];
            in[i] = turn >> i & 1 ? device_inputs.tensors[i] : inputs.tensors[i];
            out[i] = choices[(turn / 4 + i * (turn / 16)) % 4];
        }
        fi_tensor asked[2] = {out[0], out[1]};
        SUCCEEDS(fi_run(context, in, 2, out, 2, &error));
        for (int i = 0; i < 2; i++)
            CHECK(out[i].memory == asked[i].memory &&
                  (!asked[i].data || out[i].data == asked[i].data));
        check_outputs(inputs.tensors, out);
    }
    check_guards_and_free(&device_inputs);
    check_guards_and_free(&device_outputs);
}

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

static void empty_tensors(fi_context *context) {
    const size empty[] = {{0, 5, 7, 3}, {1, 5, 7, 0}, {0, 5, 7, 0}};
    for (int turn = 0; turn < 9; turn++) run_and_check(context, empty[turn / 3], turn);
}

static void cycle_pointers(fi_context *context, const int skews[3]) {
    pair inputs;
    device_pair in[3], out[3];
    fill(&inputs, SIZES[3], 0);
    for (int i = 0; i < 3; i++) {
        in[i] = allocate_like(inputs.tensors, skews[i]);
        out[i] = allocate_like(inputs.tensors, skews[i]);
    }
    for (int turn = 0; turn < 27; turn++) {
        int reads = turn < 9 ? turn / 3 : turn % 3, writes = turn / 3 % 3;
        start_upload(&in[reads], fill(&inputs, SIZES[3], turn), stream);
        CUDA(cuStreamSynchronize(stream));
        SUCCEEDS(fi_run(context, in[reads].tensors, 2, out[writes].tensors, 2, &error));
        check_outputs(inputs.tensors, out[writes].tensors);
    }
    for (int i = 0; i < 3; i++) {
        check_guards_and_free(&in[i]);
        check_guards_and_free(&out[i]);
    }
}

static void changing_pointers(fi_context *context) { cycle_pointers(context, (int[]){0, 0, 0}); }
static void misaligned_pointers(fi_context *context) { cycle_pointers(context, (int[]){0, 1, 2}); }

static void replay(fi_context *context) {
    pair inputs, first, later;
    fi_tensor outputs[2] = {{0}};
    fill(&inputs, SIZES[3], 0);
    for (int turn = 0; turn < 8; turn++) {
        if (turn == 4) fputs("steady state begins\n", stderr);
        SUCCEEDS(fi_run(context, inputs.tensors, 2, outputs, 2, &error));
        fetch(turn ? &later : &first, outputs);
        for (int i = 0; turn && i < 2; i++)
            CHECK(!memcmp(first.tensors[i].data, later.tensors[i].data,
                          fi_tensor_bytes(&outputs[i])));
    }
    fputs("steady state ends\n", stderr);
    check_outputs(inputs.tensors, outputs);
}

static void outputs_as_inputs(fi_context *context) {
    for (int on_device = 0; on_device < 2; on_device++) {
        pair inputs;
        fi_tensor outputs[2] = {{0}};
        outputs[0].memory = outputs[1].memory = on_device ? FI_MEMORY_DEVICE : FI_MEMORY_HOST;
        SUCCEEDS(fi_run(context, fill(&inputs, SIZES[3], 0), 2, outputs, 2, &error));
        for (int turn = 0; turn < 6; turn++) {
            fi_tensor fed_back[2] = {outputs[0], outputs[1]};
            fetch(&inputs, fed_back);
            SUCCEEDS(fi_run(context, fed_back, 2, outputs, 2, &error));
            check_outputs(inputs.tensors, outputs);
        }
    }
}

static void small_output_buffers(fi_context *context) {
    pair inputs, small;
    fill(&inputs, SIZES[1], 0);
    device_pair on_device = allocate_like(fill(&small, SIZES[0], 0), 0);
    for (int turn = 0; turn < 4; turn++) {
        fi_error error;
        fi_tensor outputs[2] = {{0}};
        outputs[1] = turn % 2 ? on_device.tensors[1] : small.tensors[1];
        if (turn / 2) outputs[1].capacity = fi_tensor_bytes(&outputs[1]);
        CHECK(fi_run(context, inputs.tensors, 2, outputs, 2, &error) == error.status);
        CHECK(error.status == FI_ERROR_INPUT || error.status == FI_ERROR_ARGUMENT);
        CHECK(strstr(error.message, fi_output_info(model, 1)->name));
    }
    check_guards_and_free(&on_device);

    /* A capacity overrules the shape. */
    for (int i = 0; i < 2; i++) small.tensors[i].capacity = sizeof small.floats[i];
    SUCCEEDS(fi_run(context, inputs.tensors, 2, small.tensors, 2, &error));
    check_outputs(inputs.tensors, small.tensors);
}

/* Nothing waits between the upload, the run and the download: only the stream orders them. */
static void callers_stream(fi_context *unused) {
    (void)unused;
    void *const legacy_stream = (void *)1;
    for (int legacy = 0; legacy < 2; legacy++) {
        pair inputs, results;
        void *on = legacy ? legacy_stream : stream;
        fi_context *context = create(model, on);
        device_pair in = allocate_like(fill(&inputs, SIZES[1], 0), 0);
        device_pair out = allocate_like(fill(&results, SIZES[1], 0), 0);
        for (int turn = 0; turn < 4; turn++) {
            start_upload(&in, fill(&inputs, SIZES[1], turn), on);
            SUCCEEDS(fi_enqueue(context, in.tensors, 2, out.tensors, 2, &error));
            for (int i = 0; i < 2; i++)
                CUDA(cuMemcpyDtoHAsync_v2(results.floats[i], address_of(&out.tensors[i]),
                                          fi_tensor_bytes(&out.tensors[i]), on));
            CUDA(cuStreamSynchronize(on));
            check_outputs(inputs.tensors, results.tensors);
        }
        fi_context_free(context);
        check_guards_and_free(&in);
        check_guards_and_free(&out);
    }
}

/* The capture comes before, at and after the run on which the library would make its own graph. */
static void callers_capture(fi_context *unused) {
    (void)unused;
    for (int warm_ups = 1; warm_ups <= 4; warm_ups++) {
        pair inputs;
        void *graph, *executable;
        fi_context *context = create(model, stream);
        device_pair in = allocate_like(fill(&inputs, SIZES[1], 0), 0);
        device_pair out = allocate_like(inputs.tensors, 0);
        for (int turn = 0; turn < warm_ups; turn++)
            SUCCEEDS(fi_run(context, in.tensors, 2, out.tensors, 2, &error));
        CUDA(cuStreamBeginCapture_v2(stream, FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        SUCCEEDS(fi_enqueue(context, in.tensors, 2, out.tensors, 2, &error));
        CUDA(cuStreamEndCapture(stream, &graph));
        CUDA(cuGraphInstantiateWithFlags(&executable, graph, 0));
        for (int turn = 0; turn < 2; turn++) {
            start_upload(&in, fill(&inputs, SIZES[1], turn), stream);
            CUDA(cuGraphLaunch(executable, stream));
            check_outputs(inputs.tensors, out.tensors);
        }
        CUDA(cuGraphExecDestroy(executable));
        CUDA(cuGraphDestroy(graph));
        fi_context_free(context);
        check_guards_and_free(&in);
        check_guards_and_free(&out);
    }
}

static void check_refused_in_capture(fi_status status, const fi_error *error, const char *reason) {
    CHECK(status == FI_ERROR_ARGUMENT && strstr(error->message, reason));
    CHECK(strstr(error->message, "captured") && strstr(error->message, "once first"));
}

/* The capture outlives each refusal, and then records a run that needs nothing new. */
static void refusals_during_capture(fi_context *unused) {
    (void)unused;
    pair inputs;
    fi_error refusal;
    fi_report report;
    void *graph, *executable;
    fi_context *context = create(model, stream);
    device_pair other = allocate_like(fill(&inputs, SIZES[0], 0), 0);
    device_pair in = allocate_like(fill(&inputs, SIZES[1], 0), 0);
    device_pair out = allocate_like(inputs.tensors, 0);
    fi_tensor lent[2] = {{0}};
    SUCCEEDS(fi_run(context, in.tensors, 2, out.tensors, 2, &error));

    CUDA(cuStreamBeginCapture_v2(stream, FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    check_refused_in_capture(fi_enqueue(context, other.tensors, 2, out.tensors, 2, &refusal),
                             &refusal, "planned");
    check_refused_in_capture(fi_enqueue(context, inputs.tensors, 2, out.tensors, 2, &refusal),
                             &refusal, "device memory");
    check_refused_in_capture(fi_enqueue(context, in.tensors, 2, lent, 2, &refusal), &refusal,
                             "output's buffer");
    check_refused_in_capture(fi_run(context, in.tensors, 2, out.tensors, 2, &refusal), &refusal,
                             "waited");
    check_refused_in_capture(fi_trim(context, &refusal), &refusal, "given back");
    check_refused_in_capture(fi_wait(context, &refusal), &refusal, "waited");
    check_refused_in_capture(fi_benchmark(context, in.tensors, 2, NULL, &report, &refusal),
                             &refusal, "timed");
    SUCCEEDS(fi_enqueue(context, in.tensors, 2, out.tensors, 2, &error));
    CUDA(cuStreamEndCapture(stream, &graph));

    CUDA(cuGraphInstantiateWithFlags(&executable, graph, 0));
    start_upload(&in, inputs.tensors, stream);
    CUDA(cuGraphLaunch(executable, stream));
    check_outputs(inputs.tensors, out.tensors);
    CUDA(cuGraphExecDestroy(executable));
    CUDA(cuGraphDestroy(graph));
    fi_context_free(context);
    check_guards_and_free(&other);
    check_guards_and_free(&in);
    check_guards_and_free(&out);
}

static void several_runs_in_flight(fi_context *context) {
    static pair inputs[6], outputs[6];
    for (int turn = 0; turn < COUNT(inputs); turn++) {
        size s = SIZES[turn < 4 ? 0 : 3];
        SUCCEEDS(fi_enqueue(context, fill(&inputs[turn], s, turn), 2, fill(&outputs[turn], s, 99),
                            2, &error));
    }
    SUCCEEDS(fi_wait(context, &error));
    for (int turn = 0; turn < COUNT(inputs); turn++)
        check_outputs(inputs[turn].tensors, outputs[turn].tensors);
}

/* The first context prepares the weights, and nobody waits for its stream. */
static void weights_shared_between_streams(fi_context *context) {
    pair inputs, outputs;
    fi_context *second = create(model, NULL);
    SUCCEEDS(
        fi_enqueue(context, fill(&inputs, SIZES[0], 0), 2, fill(&outputs, SIZES[0], 0), 2, &error));
    run_and_check(second, SIZES[0], 1);
    SUCCEEDS(fi_wait(context, &error));
    check_outputs(inputs.tensors, outputs.tensors);
    fi_context_free(second);
}

/* The thread has no CUDA context of its own, and must be left with none. */
static void *use_a_context(void *first_size) {
    void *popped = NULL;
    fi_context *context = create(model, NULL);
    for (int turn = 0; turn < 16; turn++)
        run_and_check(context, SIZES[(*(int *)first_size + turn / 4) % COUNT(SIZES)], turn);
    fi_context_free(context);
    CHECK(cuda.cuCtxPopCurrent_v2(&popped) != 0 || !popped);
    return NULL;
}

static void contexts_on_threads(fi_context *unused) {
    (void)unused;
    pthread_t threads[3];
    int first_sizes[] = {0, 0, 1};
    for (int i = 0; i < COUNT(threads); i++)
        CHECK(pthread_create(&threads[i], NULL, use_a_context, &first_sizes[i]) == 0);
    for (int i = 0; i < COUNT(threads); i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

static void add_share(void *total, const fi_launch_info *launch) {
    *(double *)total += launch->share;
}

static void profile(fi_context *context) {
    pair inputs;
    fi_report report;
    double shares = 0;
    fi_timing timing = {0.01, 0, 0, false, add_share, &shares};
    SUCCEEDS(fi_profile(context, fill(&inputs, SIZES[0], 0), 2, &timing, &report, &error));
    CHECK(report.launch_count > 0 && report.run_count > 0 && report.median_ms > 0);
    for (int i = 0; i < report.launch_count; i++) CHECK(report.launches[i].median_ms > 0);
    CHECK(shares > 0.999 && shares < 1.001);
    run_and_check(context, SIZES[0], 1);
}

static void inspect(fi_context *context) {
    pair inputs;
    fi_report report;
    fi_error refusal;
    fi_tensor *tensors = fill(&inputs, SIZES[0], 0);
    tensors[0].data = tensors[1].data = NULL;
    SUCCEEDS(fi_inspect(context, tensors, 2, "sm_90", &report, &error));
    CHECK(report.launch_count > 0);
    tensors[1].memory = FI_MEMORY_DEVICE;
    CHECK(fi_inspect(context, tensors, 2, "sm_90", &report, &refusal) == FI_ERROR_INPUT);
    CHECK(strstr(refusal.message, "\"rows\" is on the device"));
}

/* ---- Scenarios with models of their own ---- */

/* A computed value decides a shape, so a run has to wait for it. */
static void capture_of_computed_shapes(fi_context *unused) {
    (void)unused;
    pair inputs, outputs;
    fi_error refusal;
    void *graph;
    fi_context *context = create(model, stream);
    fill(&inputs, SIZES[0], 0);
    SUCCEEDS(fi_run(context, inputs.tensors, 2, fill(&outputs, SIZES[0], 0), 2, &error));
    CUDA(cuStreamBeginCapture_v2(stream, FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    CHECK(fi_enqueue(context, inputs.tensors, 2, outputs.tensors, 2, &refusal) ==
          FI_ERROR_UNSUPPORTED);
    CHECK(strstr(refusal.message, "cannot be captured"));
    CUDA(cuStreamEndCapture(stream, &graph));
    CUDA(cuGraphDestroy(graph));
    run_and_check(context, SIZES[0], 1);
    fi_context_free(context);
}

/* The model draws uniform numbers. Runs are launched directly, then from the library's graph, then
   from the caller's. Each must draw anew, and just what the CPU draws in that run. */
static void fresh_random_numbers(fi_context *unused) {
    (void)unused;
    enum { OWN_RUNS = 4, RUNS = 7 };
    static pair inputs, drawn[RUNS];
    void *graph = NULL, *executable = NULL;
    fi_context *context = create(model, stream), *on_cpu = create(reference, NULL);
    device_pair in = allocate_like(fill(&inputs, SIZES[1], 0), 0);
    device_pair out = allocate_like(inputs.tensors, 0);
    for (int turn = 0; turn < RUNS; turn++) {
        if (turn == OWN_RUNS)
            CUDA(cuStreamBeginCapture_v2(stream, FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        if (turn <= OWN_RUNS) SUCCEEDS(fi_enqueue(context, in.tensors, 2, out.tensors, 2, &error));
        if (turn == OWN_RUNS) {
            CUDA(cuStreamEndCapture(stream, &graph));
            CUDA(cuGraphInstantiateWithFlags(&executable, graph, 0));
        }
        if (turn >= OWN_RUNS) CUDA(cuGraphLaunch(executable, stream));
        fetch(&drawn[turn], out.tensors);

        fi_tensor expected[2] = {{0}};
        SUCCEEDS(fi_run(on_cpu, inputs.tensors, 2, expected, 2, &error));
        for (int i = 0; i < 2; i++) {
            CHECK(!memcmp(drawn[turn].tensors[i].data, expected[i].data,
                          fi_tensor_bytes(&expected[i])));
            for (int earlier = 0; earlier < turn; earlier++)
                CHECK(drawn[earlier].floats[i][0] != drawn[turn].floats[i][0]);
        }
    }
    CUDA(cuGraphExecDestroy(executable));
    CUDA(cuGraphDestroy(graph));
    fi_context_free(on_cpu);
    fi_context_free(context);
    check_guards_and_free(&in);
    check_guards_and_free(&out);
}

/* ---- Scenarios for the emulator ---- */

static void creeping_sizes(fi_context *context) {
    for (int turn = 0; turn < 48; turn++) {
        size s = {1, 16 + turn, 16, 3};
        if (turn == 1) fputs("growth begins\n", stderr);
        run_and_check(context, s, turn);
    }
}

/* The caller's current context is device 0's. */
static void second_device(fi_context *context) {
    fi_model *other_model = load(exact_options(1));
    fi_context *other = create(other_model, NULL);
    for (int turn = 0; turn < 8; turn++) run_and_check(turn % 2 ? context : other, SIZES[0], turn);
    fi_context_free(other);
    fi_model_free(other_model);
}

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

static void host_memory_runs_out(fi_context *warm) {
    pair inputs;
    run_and_check(warm, SIZES[0], 0);
    for (int refused = 0, countdown = -1; countdown < 0; refused++) {
        fi_error error;
        fi_options options = exact_options(0);
        fi_allocator allocator = {allocate_but_one, release, &countdown};
        options.allocator = allocator;
        countdown = refused;
        fi_model *limited = fi_load_file(model_path, &options, &error);
        fi_context *context = limited ? fi_context_create(limited, NULL, &error) : NULL;
        CHECK(context || error.status == FI_ERROR_MEMORY);
        for (int turn = 0; context && turn < 4; turn++) {
            fi_tensor outputs[2] = {{0}};
            bool was_refused = countdown < 0;
            if (fi_run(context, fill(&inputs, SIZES[0], turn), 2, outputs, 2, &error) == FI_OK)
                check_outputs(inputs.tensors, outputs);
            else CHECK(error.status == FI_ERROR_MEMORY && !was_refused);
        }
        fi_context_free(context);
        fi_model_free(limited);
    }
}

#define SCENARIO(name)                                                                             \
    { #name, name }

static const struct {
    const char *name;
    void (*run)(fi_context *context);
} SCENARIOS[] = {
    SCENARIO(every_kind_of_memory),
    SCENARIO(changing_shapes),
    SCENARIO(more_shapes_than_plans),
    SCENARIO(empty_tensors),
    SCENARIO(changing_pointers),
    SCENARIO(misaligned_pointers),
    SCENARIO(replay),
    SCENARIO(outputs_as_inputs),
    SCENARIO(small_output_buffers),
    SCENARIO(callers_stream),
    SCENARIO(callers_capture),
    SCENARIO(refusals_during_capture),
    SCENARIO(several_runs_in_flight),
    SCENARIO(weights_shared_between_streams),
    SCENARIO(contexts_on_threads),
    SCENARIO(profile),
    SCENARIO(inspect),
    SCENARIO(capture_of_computed_shapes),
    SCENARIO(fresh_random_numbers),
    SCENARIO(creeping_sizes),
    SCENARIO(no_room_to_spare),
    SCENARIO(second_device),
    SCENARIO(device_memory_runs_out),
    SCENARIO(host_memory_runs_out),
};

int main(int count, char **words) {
    CHECK(count == 3);
    int chosen = 0;
    while (strcmp(SCENARIOS[chosen].name, words[1]) != 0) CHECK(++chosen < COUNT(SCENARIOS));
    model_path = words[2];
    start_cuda();
    CUDA(cuStreamCreate(&stream, FI__CU_STREAM_NON_BLOCKING));
    model = load(exact_options(0));
    reference = load(exact_options(FI_DEVICE_CPU));
    fi_context *context = create(model, NULL);
    SCENARIOS[chosen].run(context);
    fi_context_free(context);
    fi_model_free(reference);
    fi_model_free(model);
    CUDA(cuStreamDestroy_v2(stream));
    stop_cuda();
    return 0;
}
