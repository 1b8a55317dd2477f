/* Optional inputs. The model has two: "gain", which is {2} unless given, and "layout", which is
   {-1, 8}. Its outputs are the rows times the gain, reshaped to the layout, and the gain itself. */
#include "scenario.h"

enum { GAIN = 2, LAYOUT, ALL_INPUTS };

static float gains[8] = {3, 4, 5, 6, 7, 8, 9, 10};
static int64_t halves[2] = {-1, 4};

/* `gain_count` is 0 for the default. What is not given holds rubbish. */
static void choose(fi_tensor *inputs, pair *p, int gain_count, bool has_layout) {
    fi_tensor gain = {FI_F32, 1, {gain_count}, gains, FI_MEMORY_HOST, 0, NULL};
    fi_tensor layout = {FI_I64, 1, {2}, halves, FI_MEMORY_HOST, 0, NULL};
    memcpy(inputs, fill(p, SIZES[0], (unsigned)gain_count), sizeof p->tensors);
    memset(inputs + GAIN, 0x7f, 2 * sizeof *inputs);
    inputs[GAIN].type = inputs[LAYOUT].type = FI_NO_TYPE;
    if (gain_count) inputs[GAIN] = gain;
    if (has_layout) inputs[LAYOUT] = layout;
}

static void check_run(fi_context *context, int gain_count, bool has_layout, int count, bool waits) {
    pair p;
    fi_tensor inputs[ALL_INPUTS], outputs[2] = {{0}};
    choose(inputs, &p, gain_count, has_layout);
    SUCCEEDS((waits ? fi_run : fi_enqueue)(context, inputs, count, outputs, 2, &error));
    SUCCEEDS(fi_wait(context, &error));
    const float *scaled = outputs[0].data, *gain = outputs[1].data;
    CHECK(outputs[0].shape[1] == (has_layout ? 4 : 8));
    CHECK(outputs[1].shape[0] == (gain_count ? gain_count : 1));
    for (int i = 0; i < 8 * SIZES[0].m; i++) {
        float factor = gain_count ? gains[i % gain_count] : 2;
        CHECK(scaled[i] == p.floats[1][i] * factor && gain[i % outputs[1].shape[0]] == factor);
    }
}

static void alternate(fi_context *context) {
    for (int turn = 0; turn < 3; turn++) {
        gains[0]++;
        check_run(context, 0, false, GAIN, true);
        check_run(context, 1, false, LAYOUT, true);
        check_run(context, 0, true, ALL_INPUTS, turn != 1);
        check_run(context, 8, true, ALL_INPUTS, turn != 1);
        check_run(context, 0, false, ALL_INPUTS, true);
    }
}

static void report(fi_context *context) {
    pair p;
    fi_report made;
    fi_tensor inputs[ALL_INPUTS];
    for (int gain_count = 0; gain_count <= 8; gain_count += 8) {
        choose(inputs, &p, gain_count, !gain_count);
        SUCCEEDS(fi_prepare(context, inputs, ALL_INPUTS, &error));
        SUCCEEDS(fi_benchmark(context, inputs, ALL_INPUTS, NULL, &made, &error));
        SUCCEEDS(fi_profile(context, inputs, ALL_INPUTS, NULL, &made, &error));
        CHECK(made.launch_count > 0);
        SUCCEEDS(fi_inspect(context, inputs, ALL_INPUTS, "sm_90", &made, &error));
        CHECK(made.launch_count > 0);
    }
}

static void refuse(fi_context *context) {
    pair p;
    fi_error error;
    fi_tensor inputs[ALL_INPUTS + 1], outputs[2] = {{0}};
    choose(inputs, &p, 1, true);
    CHECK(fi_run(context, inputs, ALL_INPUTS + 1, outputs, 2, &error) == FI_ERROR_INPUT);
    CHECK(strstr(error.message, "2 input(s) and 2 optional, but 5 were given"));
    inputs[GAIN].type = FI_I32;
    CHECK(fi_run(context, inputs, ALL_INPUTS, outputs, 2, &error) == FI_ERROR_INPUT);
    CHECK(strstr(error.message, "\"gain\" is int32"));
    inputs[1].type = FI_NO_TYPE;
    CHECK(fi_run(context, inputs, GAIN, outputs, 2, &error) == FI_ERROR_INPUT);
    CHECK(strstr(error.message, "\"rows\""));
}

static void optional_inputs(fi_context *context) {
    CHECK(fi_input_count(model) == 2 && fi_optional_input_count(model) == 2);
    CHECK(!strcmp(fi_optional_input_info(model, 1)->name, "layout"));
    CHECK(fi_optional_input_info(model, 0)->shape[0] == -1 && !fi_optional_input_info(model, 2));
    fi_context *contexts[] = {context, create(reference, NULL)};
    for (int i = 0; i < COUNT(contexts); i++) {
        alternate(contexts[i]);
        report(contexts[i]);
        refuse(contexts[i]);
        check_run(contexts[i], 0, false, GAIN, true);
    }
    fi_context_free(contexts[1]);
}

const scenario OPTIONAL_SCENARIOS[] = {SCENARIO(optional_inputs), {NULL, NULL}};
