#include "cli.h"

#include <stdlib.h>
#include <string.h>

fi_error last_error;

static session *newest;

void check(fi_status status) {
    show_status("");
    if (status == FI_OK) return;
    if (status == FI_ERROR_ARGUMENT) fail_usage("%s", last_error.message);
    note("%s", last_error.message);
    quit(EXIT_FAILURE);
}

/* ---- Options ---- */

static void log_line(void *user, const char *line) {
    (void)user;
    note("%s", line);
}

static void show_progress(void *user, const char *stage, int done, int total) {
    (void)user;
    show_status(format("%s %d of %d", stage, done, total));
}

static fi_precision precision_of(const cli_flags *flags) {
    if (flags->fp16) return FI_PRECISION_FP16;
    if (flags->bf16) return FI_PRECISION_BF16;
    return flags->no_tf32 ? FI_PRECISION_EXACT : FI_PRECISION_DEFAULT;
}

const char *precision_name(const fi_model *model) {
    switch (fi_model_options(model)->precision) {
    case FI_PRECISION_FP16: return "fp16";
    case FI_PRECISION_BF16: return "bf16";
    case FI_PRECISION_EXACT: return "exact";
    default: return "default";
    }
}

static void set_tactic_rules(fi_options *options, fi_names forced, fi_names banned) {
    options->tactic_rule_count = forced.count + banned.count;
    fi_tactic_rule *rules = NEW(fi_tactic_rule, options->tactic_rule_count);
    options->tactic_rules = rules;
    for (int i = 0; i < options->tactic_rule_count; i++) {
        bool is_banned = i >= forced.count;
        const char *text = is_banned ? banned.items[i - forced.count] : forced.items[i];
        pair parts = split_pair(text);
        if (!*parts.value) fail_usage("\"%s\" names no tactic: the form is [NODE:]PREFIX", text);
        fi_tactic_rule rule = {parts.value, parts.name, is_banned};
        rules[i] = rule;
    }
}

fi_options options_of(const cli_flags *flags) {
    fi_options options;
    memset(&options, 0, sizeof options);
    options.device = flags->command == INSPECT ? FI_DEVICE_CPU : flags->device;
    options.precision = precision_of(flags);
    options.no_tuning = flags->no_tuning || flags->optimization_level == 0;
    options.portable = flags->portable;
    options.fp16_sums = flags->fp16_sums;
    options.as_architecture = flags->as_architecture;
    options.ignore_saved_options = flags->reset_options;
    options.unfused_nodes = flags->unfused_nodes;
    options.fp32_nodes = flags->fp32_nodes;
    options.extra_outputs = flags->extra_outputs;
    set_tactic_rules(&options, flags->tactics, flags->banned_tactics);
    bind_states(&options, flags);
    options.log = flags->verbose ? log_line : NULL;
    options.progress = show_progress;
    return options;
}

/* ---- Life ---- */

static fi_model *load(const char *path, fi_options *options) {
    bool may_fall_back = options->device == GPU_OR_ELSE_CPU;
    if (may_fall_back) options->device = 0;
    fi_model *model = fi_load_file(path, options, &last_error);
    if (model || last_error.status != FI_ERROR_NO_GPU || !may_fall_back) return model;
    note("%s", last_error.message);
    note("there is no GPU to use, so this runs on the CPU reference, which is slow");
    options->device = FI_DEVICE_CPU;
    return fi_load_file(path, options, &last_error);
}

/* Random nodes start their numbers again with it. */
static void renew_context(session *s, const cli_flags *flags) {
    fi_context_options options = {NULL, flags->seed};
    fi_context_free(s->context);
    s->context = fi_context_create(s->model, &options, &last_error);
    if (!s->context) check(last_error.status);
}

static session *start_session(const cli_flags *flags, fi_model *model, bool owns_model) {
    if (!model) check(last_error.status);
    session *s = NEW(session, 1);
    s->model = model;
    s->owns_model = owns_model;
    s->older = newest;
    newest = s;
    renew_context(s, flags);
    return s;
}

session *open_session(const cli_flags *flags, fi_options *options) {
    session *s = start_session(flags, load(flags->model, options), true);
    protect_weights(*flags, fi_weights_paths(s->model));
    if (flags->tuning_file && file_exists(flags->tuning_file))
        check(fi_load_tuning(s->model, flags->tuning_file, &last_error));
    return s;
}

session *share_session(const cli_flags *flags, const session *first) {
    return start_session(flags, first->model, false);
}

void close_session(session *s) {
    fi_context_free(s->context);
    if (s->owns_model) fi_model_free(s->model);
    s->context = NULL;
    s->model = NULL;
}

void close_sessions(void) {
    for (; newest; newest = newest->older) close_session(newest);
}

/* ---- Running ---- */

fi_status try_step(session *s, const fi_tensor *inputs) {
    int count = fi_output_count(s->model);
    s->outputs = NEW(fi_tensor, count);
    set_states(s, inputs);
    return fi_run(s->context, inputs, first_state(s->model), s->outputs, count, &last_error);
}

static fi_status try_computing(session *s, const fi_tensor *inputs) {
    reset_states(s);
    return try_step(s, inputs);
}

void compute(session *s, const fi_tensor *inputs) { check(try_computing(s, inputs)); }

static void prepare(session *s, const fi_tensor *inputs, const char *flag, fi_names shapes) {
    const fi_tensor *reshaped = reshaped_inputs(s->model, inputs, flag, shapes);
    fi_status status = fi_prepare(s->context, reshaped, fed_count(s->model, reshaped), &last_error);
    if (status != FI_OK) note("%s does not suit the model", flag);
    check(status);
}

const fi_tensor *first_run(session *s, const cli_flags *flags) {
    input_set inputs = gather_inputs(s->model, flags);
    fi_status status = try_computing(s, inputs.tensors);
    /* A table may have only one row, as for one speaker or one token type. */
    if (status == FI_ERROR_INPUT && zero_made_up_indices(s->model, &inputs)) {
        renew_context(s, flags);
        status = try_computing(s, inputs.tensors);
    }
    check(status);
    if (flags->smallest_shapes.count || flags->largest_shapes.count) {
        reset_states(s);
        prepare(s, inputs.tensors, "--minShapes", flags->smallest_shapes);
        prepare(s, inputs.tensors, "--maxShapes", flags->largest_shapes);
        renew_context(s, flags);
        compute(s, inputs.tensors);
    }
    return inputs.tensors;
}

void save_build(const session *s, const cli_flags *flags) {
    if (flags->saved_engine) check(fi_save_engine(s->model, flags->saved_engine, &last_error));
    if (flags->tuning_file) check(fi_save_tuning(s->model, flags->tuning_file, &last_error));
}
