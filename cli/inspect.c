/* Describes a model and its untuned plan. */
#include "profile.h"
#include "totals.h"

#include <inttypes.h>
#include <stdlib.h>

/* Such as "1 x frames x 768". */
static const char *declared_text(const fi_tensor_info *info) {
    const char **sizes = NEW(const char *, FI_MAX_RANK);
    for (int axis = 0; axis < info->rank; axis++) {
        const char *symbol = *info->symbols[axis] ? info->symbols[axis] : "?";
        sizes[axis] = info->shape[axis] < 0 ? symbol : format("%" PRId64, info->shape[axis]);
    }
    fi_names names = {sizes, info->rank};
    return info->rank < 0 ? "any" : info->rank ? joined(names, " x ") : "scalar";
}

static void print_tensors(const fi_model *model, const fi_tensor *inputs) {
    static const column columns[] = {{"", TEXT_COLUMN},
                                     {"name", NAME_COLUMN},
                                     {"type", TEXT_COLUMN},
                                     {"declared shape", NAME_COLUMN},
                                     {"planned for", NAME_COLUMN}};
    table t = new_table(columns, COUNT(columns));
    for (int i = 0; i < all_input_count(model); i++) {
        const fi_tensor_info *info = input_info(model, i);
        const char *otherwise = i < first_state(model) ? "its default" : "a first step";
        add_row(&t, input_kind(model, i), info->name, fi_type_name(info->type), declared_text(info),
                inputs[i].type ? shape_text(inputs[i].rank, inputs[i].shape) : otherwise);
    }
    for (int i = 0; i < fi_output_count(model); i++) {
        const fi_tensor_info *info = fi_output_info(model, i);
        add_row(&t, "output", info->name, fi_type_name(info->type), declared_text(info), "");
    }
    print_table(&t);
}

static void print_operators(const fi_model *model) {
    totals all = {NULL, 0};
    for (int i = 0; i < fi_node_count(model); i++)
        add_to_total(&all, fi_node(model, i)->op_type, 1);
    settle_totals(&all);
    const char **texts = NEW(const char *, all.count);
    for (int i = 0; i < all.count; i++)
        texts[i] = format("%s:%d", all.items[i].name, all.items[i].count);
    fi_names list = {texts, all.count};
    print_field("operators", joined(list, " "));
}

static void print_launches(const profile *p) {
    static const column columns[] = {{"#", NUMBER_COLUMN},
                                     {"operators", TEXT_COLUMN},
                                     {"tactic", TEXT_COLUMN},
                                     {"main node", NAME_COLUMN}};
    table t = new_table(columns, COUNT(columns));
    for (int at = 0; at < p->report->launch_count; at++) {
        const fi_launch_info *launch = &p->report->launches[at];
        add_row(&t, format("%d", at), launch->name, launch->tactic, p->labels[at]);
    }
    print_table(&t);
}

static void print_stages(const fi_report *report, fi_names passes) {
    const char **names = NEW(const char *, report->stage_count);
    int printed = 0;
    for (int i = 0; i < report->stage_count; i++) {
        names[i] = report->stages[i].pass;
        if (!any_matches(passes, names[i])) continue;
        printf("---- after %s ----\n", names[i]);
        print_lines(report->stages[i].graph);
        putchar('\n');
        printed++;
    }
    fi_names all = {names, report->stage_count};
    if (passes.count && !printed)
        fail_usage("--dumpGraph names no pass: they are %s", joined(all, ", "));
}

int inspect(const cli_flags *flags) {
    fi_options options = options_of(flags);
    session *s = open_session(flags, &options);
    const fi_tensor *inputs = gather_inputs(s->model, flags).tensors;
    const char *architecture =
        flags->as_architecture ? flags->as_architecture : flags->architecture;
    fi_report report;
    check(fi_inspect(s->context, inputs, fed_count(s->model, inputs), architecture, &report,
                     &last_error));
    profile p = describe_profile(flags->model, s->model, &report);

    print_stages(&report, flags->passes);
    print_details(&p, flags);
    if (!flags->passes.count && !flags->detailed_nodes.count && !flags->source_nodes.count) {
        print_launches(&p);
        print_tensors(s->model, inputs);
        print_operators(s->model);
        print_field("planned for", format("%s, untuned", architecture));
        print_plan_totals(&p);
        print_field("see also", "--dumpLayerInfo, --dumpSource and --dumpGraph");
    }
    if (flags->summary_file) export_summary(flags->summary_file, &p, 0);
    if (flags->layer_file) export_launches(flags->layer_file, &p, false);
    return EXIT_SUCCESS;
}
