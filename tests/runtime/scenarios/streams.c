/* Streams, captures, threads and devices. */
#include "scenario.h"

#include <pthread.h>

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

/* The caller's current context is device 0's. */
static void second_device(fi_context *context) {
    fi_model *other_model = load(exact_options(1));
    fi_context *other = create(other_model, NULL);
    for (int turn = 0; turn < 8; turn++) run_and_check(turn % 2 ? context : other, SIZES[0], turn);
    pair inputs;
    fi_error error;
    fi_tensor outputs[2] = {{0}};
    device_pair elsewhere = allocate_like(fill(&inputs, SIZES[0], 0), 0);
    CHECK(fi_run(other, elsewhere.tensors, 2, outputs, 2, &error) == FI_ERROR_INPUT);
    CHECK(strstr(error.message, "on another GPU"));
    check_guards_and_free(&elsewhere);
    fi_context_free(other);
    fi_model_free(other_model);
}

static void *live_a_whole_life(void *unused) {
    fi_model *own = load(exact_options(0));
    fi_context *context = create(own, NULL);
    for (int turn = 0; turn < 6; turn++) run_and_check(context, SIZES[turn / 3], turn);
    fi_context_free(context);
    fi_model_free(own);
    return unused;
}

/* A capture in CUDA's default mode objects to waits and allocations on every thread. */
static void beside_an_unrelated_capture(fi_context *context) {
    const int global_mode = 0;
    void *graph;
    pthread_t other;
    CUDA(cuStreamBeginCapture_v2(stream, global_mode));
    CHECK(pthread_create(&other, NULL, live_a_whole_life, NULL) == 0);
    CHECK(pthread_join(other, NULL) == 0);
    run_and_check(context, SIZES[0], 0);
    int mode = global_mode;
    CUDA(cuThreadExchangeStreamCaptureMode(&mode));
    CHECK(mode == global_mode);
    CUDA(cuStreamEndCapture(stream, &graph));
    CUDA(cuGraphDestroy(graph));
}

const scenario STREAM_SCENARIOS[] = {
    SCENARIO(callers_stream),
    SCENARIO(callers_capture),
    SCENARIO(refusals_during_capture),
    SCENARIO(several_runs_in_flight),
    SCENARIO(weights_shared_between_streams),
    SCENARIO(contexts_on_threads),
    SCENARIO(capture_of_computed_shapes),
    SCENARIO(fresh_random_numbers),
    SCENARIO(second_device),
    SCENARIO(beside_an_unrelated_capture),
    {NULL, NULL},
};
