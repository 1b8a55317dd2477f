#include "cli.h"

#include <stdlib.h>
#include <string.h>

static fi_model *model;
static fi_context *context;
static fi_error error;

void quit(int status) {
    fi_context_free(context);
    fi_model_free(model);
    free_allocations();
    exit(status);
}

static void check(fi_status status) {
    if (status == FI_OK) return;
    if (status == FI_ERROR_ARGUMENT) fail_usage("%s", error.message);
    note("%s", error.message);
    if (status == FI_ERROR_NO_GPU) note("--device=cpu runs a model with no GPU, slowly");
    quit(EXIT_FAILURE);
}

static void log_line(void *user, const char *line) {
    (void)user;
    note("%s", line);
}

static fi_precision precision_of(const cli_flags *flags) {
    if (flags->fp16) return FI_PRECISION_FP16;
    if (flags->bf16) return FI_PRECISION_BF16;
    return flags->no_tf32 ? FI_PRECISION_EXACT : FI_PRECISION_DEFAULT;
}

/* Opens the model and its context, and returns its inputs. */
static const fi_tensor *load(const cli_flags *flags) {
    fi_options options;
    memset(&options, 0, sizeof options);
    options.device = flags->command == INSPECT ? FI_DEVICE_CPU : flags->device_number;
    options.precision = precision_of(flags);
    options.no_tuning = flags->no_tuning;
    options.portable = flags->portable;
    fi_tactic_rule rule = {flags->tactic, NULL, false};
    options.tactic_rules = &rule;
    options.tactic_rule_count = flags->tactic != NULL;
    options.log = flags->verbose ? log_line : NULL;

    model = fi_load_file(flags->model, &options, &error);
    if (!model && error.status == FI_ERROR_NO_GPU && flags->cpu_if_no_gpu) {
        note("%s", error.message);
        note("there is no GPU to use, so this runs on the CPU reference, which is slow");
        options.device = FI_DEVICE_CPU;
        model = fi_load_file(flags->model, &options, &error);
    }
    fi_context_options context_options = {NULL, flags->seed_number};
    if (model) context = fi_context_create(model, &context_options, &error);
    if (!context) check(error.status);

    if (flags->input_dir) return read_inputs(model, flags->input_dir);
    if (flags->command == RUN && fi_input_count(model)) fail_usage("run needs --inputDir=DIR");
    return generate_inputs(model);
}

static const fi_tensor *compute(const fi_tensor *inputs) {
    int count = fi_output_count(model);
    fi_tensor *outputs = (fi_tensor *)allocate((size_t)count, sizeof(fi_tensor));
    check(fi_run(context, inputs, fi_input_count(model), outputs, count, &error));
    return outputs;
}

static void run(const cli_flags *flags) {
    const fi_tensor *outputs = compute(load(flags));
    write_outputs(model, outputs, flags->output_dir);
}

static void measure(const cli_flags *flags) {
    double start = seconds_now();
    const fi_tensor *inputs = load(flags);
    compute(inputs);
    double build_seconds = seconds_now() - start;

    bool by_launch = flags->command == PROFILE;
    fi_report report;
    fi_timing timing = {flags->seconds, 0, 0, false, NULL, NULL};
    check((by_launch ? fi_profile : fi_benchmark)(context, inputs, fi_input_count(model), &timing,
                                                  &report, &error));
    const char *device = fi_device_name(model);
    if (flags->summary_file) export_summary(flags->summary_file, &report, device, build_seconds);
    if (flags->layer_file) export_launches(flags->layer_file, model, &report, by_launch);
    if (by_launch) print_launches(model, &report, true);
    print_totals(&report);
    print_timing(&report, device, build_seconds);
    /* A run after the timing shows the results of the plan as it is replayed. */
    if (flags->output_dir) write_outputs(model, compute(inputs), flags->output_dir);
}

static void inspect(const cli_flags *flags) {
    const fi_tensor *inputs = load(flags);
    fi_report report;
    check(fi_inspect(context, inputs, fi_input_count(model), flags->architecture, &report, &error));
    if (flags->layer_file) export_launches(flags->layer_file, model, &report, false);
    print_launches(model, &report, false);
    print_totals(&report);
}

int main(int argc, char **argv) {
    cli_flags flags = parse_flags(argc, argv);
    switch (flags.command) {
    case RUN: run(&flags); break;
    case BENCH:
    case PROFILE: measure(&flags); break;
    case INSPECT: inspect(&flags); break;
    }
    close_file(stdout, "standard output");
    quit(EXIT_SUCCESS);
}
