/* Where tensors lie, and reports on them. */
#include "scenario.h"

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

static void lent_outputs_that_grow(fi_context *context) {
    pair inputs;
    fi_tensor outputs[2] = {{0}};
    for (int i = 0; i < COUNT(SIZES); i++) {
        SUCCEEDS(fi_run(context, fill(&inputs, SIZES[i], 0), 2, outputs, 2, &error));
        check_outputs(inputs.tensors, outputs);
    }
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

static void new_pointers_in_every_run(fi_context *context) {
    pair inputs;
    device_pair in[8], out[8];
    for (int turn = 0; turn < COUNT(in); turn++) {
        in[turn] = allocate_like(fill(&inputs, SIZES[3], turn), 0);
        out[turn] = allocate_like(inputs.tensors, 0);
        start_upload(&in[turn], inputs.tensors, stream);
        CUDA(cuStreamSynchronize(stream));
        SUCCEEDS(fi_run(context, in[turn].tensors, 2, out[turn].tensors, 2, &error));
        check_outputs(inputs.tensors, out[turn].tensors);
    }
    for (int turn = 0; turn < COUNT(in); turn++) {
        check_guards_and_free(&in[turn]);
        check_guards_and_free(&out[turn]);
    }
}

static void host_memory_marked_as_device(fi_context *context) {
    for (int is_output = 0; is_output < 2; is_output++) {
        pair inputs, outputs;
        fi_error error;
        fill(&inputs, SIZES[0], 0);
        fill(&outputs, SIZES[0], 0);
        (is_output ? &outputs : &inputs)->tensors[1].memory = FI_MEMORY_DEVICE;
        CHECK(fi_run(context, inputs.tensors, 2, outputs.tensors, 2, &error) == FI_ERROR_INPUT);
        CHECK(strstr(error.message, is_output ? "\"projected\" is marked" : "\"rows\" is marked"));
    }
    run_and_check(context, SIZES[0], 0);
}

const scenario TENSOR_SCENARIOS[] = {
    SCENARIO(every_kind_of_memory),
    SCENARIO(empty_tensors),
    SCENARIO(changing_pointers),
    SCENARIO(misaligned_pointers),
    SCENARIO(replay),
    SCENARIO(outputs_as_inputs),
    SCENARIO(small_output_buffers),
    SCENARIO(lent_outputs_that_grow),
    SCENARIO(profile),
    SCENARIO(inspect),
    SCENARIO(new_pointers_in_every_run),
    SCENARIO(host_memory_marked_as_device),
    {NULL, NULL},
};
