#include "verify.h"

#include <stdlib.h>
#include <string.h>

static double tolerance_of(const cli_flags *flags, fi_precision precision) {
    if (flags->tolerance != UNSET) return flags->tolerance;
    return precision == FI_PRECISION_BF16 ? 0.08 : precision == FI_PRECISION_EXACT ? 1e-4 : 0.01;
}

/* The reference has none of the controls, since one of those may be at fault. */
static void choose_reference(inquiry *q) {
    const char *against = q->flags->against;
    if (!against) against = q->options.precision == FI_PRECISION_EXACT ? "cpu" : "exact";
    bool on_cpu = strcmp(against, "cpu") == 0;
    q->has_reference_model = on_cpu || strcmp(against, "exact") == 0;
    q->reference_name = on_cpu                   ? "the CPU reference"
                        : q->has_reference_model ? "exact mode"
                                                 : against;
    fi_options *reference = &q->reference_options;
    reference->device = on_cpu ? FI_DEVICE_CPU : q->options.device;
    reference->precision = FI_PRECISION_EXACT;
    reference->no_tuning = true;
    reference->extra_outputs = q->options.extra_outputs;
    reference->state_bindings = q->options.state_bindings;
    reference->state_binding_count = q->options.state_binding_count;
    reference->holds_kv_cache = q->options.holds_kv_cache;
    reference->log = q->options.log;
    reference->progress = q->options.progress;
    if (q->has_reference_model && q->options.device == FI_DEVICE_CPU)
        fail_usage("the CPU reference has one precision, and would be compared with itself: use a "
                   "GPU, or give --against=DIR");
}

static const fi_tensor *expected_outputs(inquiry *q) {
    if (q->has_reference_model) {
        session *reference = open_session(q->flags, &q->reference_options);
        compute(reference, q->inputs);
        return reference->outputs;
    }
    int count = fi_output_count(q->model);
    const char **paths = npy_paths(q->model, fi_output_info, count, q->reference_name);
    fi_tensor *outputs = NEW(fi_tensor, count);
    for (int i = 0; i < count; i++)
        outputs[i] = read_npy(paths[i], fi_output_info(q->model, i)->type);
    return outputs;
}

/* Returns the first output that is not tolerable, or -1. */
static int print_outputs(const inquiry *q, const fi_tensor *outputs) {
    static const column columns[] = {{"", TEXT_COLUMN},
                                     {"relative L2", NUMBER_COLUMN},
                                     {"worst error", NUMBER_COLUMN},
                                     {"not finite", NUMBER_COLUMN},
                                     {"output", NAME_COLUMN}};
    table t = new_table(columns, COUNT(columns));
    int first_bad = -1;
    for (int i = 0; i < fi_output_count(q->model); i++) {
        deviation d = deviation_of(&outputs[i], &q->expected[i]);
        bool is_good = is_tolerable(&d, q->tolerance);
        if (!is_good && first_bad < 0) first_bad = i;
        size_t not_finite = d.nans + d.infinities + d.shared_infinities;
        bool has_figures = !d.misfit && !d.nans && !d.infinities;
        add_row(&t, is_good ? "ok" : "FAIL", has_figures ? format("%.3g", d.relative_l2) : "-",
                has_figures ? format("%.3g", d.worst) : "-", format("%zu", not_finite),
                fi_output_info(q->model, i)->name);
    }
    print_table(&t);
    return first_bad;
}

int verify(const cli_flags *flags) {
    inquiry q;
    memset(&q, 0, sizeof q);
    q.flags = flags;
    q.options = options_of(flags);
    session *s = open_session(flags, &q.options);
    q.options = *fi_model_options(s->model);
    q.options.ignore_saved_options = q.reference_options.ignore_saved_options = true;
    q.tolerance = tolerance_of(flags, q.options.precision);
    choose_reference(&q);
    q.model = s->model;
    q.inputs = first_run(s, flags);
    q.expected = expected_outputs(&q);

    int bad = print_outputs(&q, s->outputs);
    print_field("checked",
                format("%s precision on %s", precision_name(s->model), fi_device_name(s->model)));
    print_field("against", q.reference_name);
    print_field("tolerance", format("%g", q.tolerance));
    if (bad < 0) {
        print_field("verdict", "every output agrees");
        return EXIT_SUCCESS;
    }
    const char *name = fi_output_info(s->model, bad)->name;
    deviation d = deviation_of(&s->outputs[bad], &q.expected[bad]);
    print_field("verdict", format("\"%s\" %s", name, deviation_text(&d)));
    putchar('\n');
    fflush(stdout);
    if (!blame_precision(&q)) find_first_divergence(&q, name, d);
    return EXIT_FAILURE;
}
