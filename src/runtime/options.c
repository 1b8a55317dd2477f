/* A model's own copy of its options, and the checks that they need. */
#include "runtime/runtime.h"

static void fi__check_list(fi__job *job, const void *items, int count, const char *field) {
    if (count < 0 || (count && !items))
        fi__fail(job, FI_ERROR_ARGUMENT, "%s is NULL, or has a negative count", field);
}

static void fi__keep_list(fi__job *job, fi__arena *arena, fi_names *names, const char *field) {
    fi__check_list(job, names->items, names->count, field);
    const char **kept = FI__KEEP(job, arena, const char *, names->count);
    for (int i = 0; i < names->count; i++) {
        if (!names->items[i]) fi__fail(job, FI_ERROR_ARGUMENT, "a name in %s is NULL", field);
        kept[i] = fi__keep_string(job, arena, names->items[i]);
    }
    names->items = kept;
}

static void fi__keep_bindings(fi__job *job, fi__arena *arena, fi_options *options) {
    int count = options->pixel_binding_count;
    fi__check_list(job, options->pixel_bindings, count, "pixel_bindings");
    fi_pixel_binding *kept = FI__COPY(job, arena, fi_pixel_binding, options->pixel_bindings, count);
    for (int i = 0; i < count; i++) {
        if (!kept[i].name) fi__fail(job, FI_ERROR_ARGUMENT, "a pixel binding's name is NULL");
        kept[i].name = fi__keep_string(job, arena, kept[i].name);
    }
    options->pixel_bindings = kept;
}

static void fi__keep_state_bindings(fi__job *job, fi__arena *arena, fi_options *options) {
    int count = options->state_binding_count;
    fi__check_list(job, options->state_bindings, count, "state_bindings");
    fi_state_binding *kept = FI__COPY(job, arena, fi_state_binding, options->state_bindings, count);
    for (int i = 0; i < count; i++) {
        if (!kept[i].input || !kept[i].output)
            fi__fail(job, FI_ERROR_ARGUMENT, "a name in state_bindings is NULL");
        kept[i].input = fi__keep_string(job, arena, kept[i].input);
        kept[i].output = fi__keep_string(job, arena, kept[i].output);
    }
    options->state_bindings = kept;
}

static void fi__keep_operators(fi__job *job, fi__arena *arena, fi_options *options) {
    int count = options->custom_operator_count;
    fi__check_list(job, options->custom_operators, count, "custom_operators");
    fi_custom_operator *kept =
        FI__COPY(job, arena, fi_custom_operator, options->custom_operators, count);
    for (fi_custom_operator *each = kept; each < kept + count; each++) {
        if (!each->name) fi__fail(job, FI_ERROR_ARGUMENT, "a custom operator's name is NULL");
        if (!each->expression == !each->launch)
            fi__fail(job, FI_ERROR_ARGUMENT,
                     "the custom operator %s needs either an expression or a launch", each->name);
        bool is_onnx = !each->domain || fi__equal_strings(each->domain, "ai.onnx");
        each->domain = is_onnx ? "" : fi__keep_string(job, arena, each->domain);
        each->name = fi__keep_string(job, arena, each->name);
        each->expression = fi__keep_string(job, arena, each->expression);
    }
    options->custom_operators = kept;
}

void fi__keep_options(fi__job *job, fi__arena *arena, fi_options *options) {
    int count = options->tactic_rule_count;
    fi__check_list(job, options->tactic_rules, count, "tactic_rules");
    fi_tactic_rule *rules = FI__COPY(job, arena, fi_tactic_rule, options->tactic_rules, count);
    for (int i = 0; i < count; i++) {
        if (!rules[i].tactic) fi__fail(job, FI_ERROR_ARGUMENT, "a rule's tactic is NULL");
        rules[i].tactic = fi__keep_string(job, arena, rules[i].tactic);
        rules[i].node = fi__keep_string(job, arena, rules[i].node);
    }
    options->tactic_rules = rules;
    fi__keep_list(job, arena, &options->unfused_nodes, "unfused_nodes");
    fi__keep_list(job, arena, &options->fp32_nodes, "fp32_nodes");
    fi__keep_list(job, arena, &options->extra_outputs, "extra_outputs");
    fi__keep_bindings(job, arena, options);
    fi__keep_state_bindings(job, arena, options);
    fi__keep_operators(job, arena, options);
    options->cache_dir = fi__keep_string(job, arena, options->cache_dir);
    options->as_architecture = fi__keep_string(job, arena, options->as_architecture);
    options->data_dir = options->source_path = NULL;
}
