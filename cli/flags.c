/* Reads the command line by the flag table. */
#include "flag_table.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { HIGHEST_OPTIMIZATION_LEVEL = 5, MOST_STREAMS = 256 };

/* ---- One flag ---- */

static int smaller(int a, int b) { return a < b ? a : b; }

/* The characters to add, drop or change, whatever their case. */
static int edit_distance(const char *a, const char *b) {
    int length = (int)strlen(b), *row = NEW(int, length + 1);
    for (int j = 0; j <= length; j++) row[j] = j;
    for (; *a; a++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= length; j++) {
            bool differs = tolower((unsigned char)*a) != tolower((unsigned char)b[j - 1]);
            int best = smaller(diagonal + differs, smaller(row[j], row[j - 1]) + 1);
            diagonal = row[j];
            row[j] = best;
        }
    }
    return row[length];
}

static const flag_row *find_flag(const char *name) {
    const char *hint = "";
    int nearest = 1 + (int)strlen(name) / 3;
    for (const flag_row *flag = flag_table; flag->name; flag++) {
        if (flag->kind == HEADING) continue;
        if (strcmp(name, flag->name) == 0) return flag;
        int distance = edit_distance(name, flag->name);
        if (distance >= nearest) continue;
        nearest = distance;
        hint = format(": did you mean %s?", flag->name);
    }
    fail_usage("unknown flag %s%s", name, hint);
}

static int parse_device(const char *text) {
    if (strcmp(text, "cpu") == 0) return FI_DEVICE_CPU;
    if (strcmp(text, "auto") == 0) return GPU_OR_ELSE_CPU;
    return (int)parse_whole("--device, if it is not cpu or auto,", text, INT_MAX);
}

static void append_names(const char *flag, const char *text, fi_names *list) {
    append_list(flag, text, list);
    const char **names = NEW(const char *, list->count);
    for (int i = 0; i < list->count; i++) names[i] = unquoted(list->items[i]);
    list->items = names;
}

static void *field_of(cli_flags *flags, const flag_row *flag) {
    return (char *)flags + flag->field;
}

static void store(cli_flags *flags, const flag_row *flag, const char *value) {
    void *field = field_of(flags, flag);
    switch (flag->kind) {
    case SWITCH_FLAG: *(bool *)field = true; break;
    case TEXT_FLAG:
    case EXPORT_FLAG: *(const char **)field = value; break;
    case LIST_FLAG: append_names(flag->name, value, (fi_names *)field); break;
    case PAIRS_FLAG: append_list(flag->name, value, (fi_names *)field); break;
    case AMOUNT_FLAG: *(double *)field = parse_amount(flag->name, value); break;
    case COUNT_FLAG: *(int *)field = (int)parse_whole(flag->name, value, INT_MAX); break;
    case SEED_FLAG: *(uint64_t *)field = parse_whole(flag->name, value, UINT64_MAX); break;
    case DEVICE_FLAG: *(int *)field = parse_device(value); break;
    default: break;
    }
}

/* `rest` is what follows the flag's name. */
static void set_flag(cli_flags *flags, const flag_row *flag, const char *rest) {
    if (flag->kind == REFUSED_FLAG) fail_usage("%s is not supported: %s", flag->name, flag->help);
    if (flag->kind == IGNORED_FLAG) note("%s has no effect: %s", flag->name, flag->help);
    else if (!*flag->value && *rest) fail_usage("%s takes no value", flag->name);
    else if (!*rest && *flag->value != '=') store(flags, flag, "*");
    else if (strlen(rest) > 1) store(flags, flag, rest + 1);
    else fail_usage("%s needs a value: %s%s", flag->name, flag->name, flag->value);
}

static void set_default(cli_flags *flags, const flag_row *flag) {
    if (default_of(flag)) store(flags, flag, default_of(flag));
    else if (flag->kind == AMOUNT_FLAG) *(double *)field_of(flags, flag) = UNSET;
    else if (flag->kind == COUNT_FLAG) *(int *)field_of(flags, flag) = UNSET;
}

/* ---- The whole line ---- */

typedef struct command_line {
    const char **operands;
    int operand_count;
    const flag_row **flags;
    int flag_count;
} command_line;

static bool has_flag(const command_line *line, const flag_row *flag) {
    for (int i = 0; i < line->flag_count; i++)
        if (line->flags[i] == flag) return true;
    return false;
}

static command_line read_arguments(cli_flags *flags, int argc, char **argv) {
    command_line line = {NEW(const char *, argc), 0, NEW(const flag_row *, argc), 0};
    for (int i = 1; i < argc; i++) {
        const char *argument = strcmp(argv[i], "-h") == 0 ? "--help" : argv[i];
        if (*argument != '-') {
            line.operands[line.operand_count++] = argument;
            continue;
        }
        int length = (int)strcspn(argument, "=");
        const flag_row *flag = find_flag(format("%.*s", length, argument));
        if (flag->kind == RENAMED_FLAG) {
            note("%s is taken as %s", flag->name, flag->help);
            flag = find_flag(flag->help);
        }
        line.flags[line.flag_count++] = flag;
        set_flag(flags, flag, argument + length);
    }
    for (const flag_row *flag = flag_table; flag->name; flag++)
        if (!has_flag(&line, flag)) set_default(flags, flag);
    return line;
}

/* Returns NULL if the line names no command. */
static const command_row *take_command(command_line *line) {
    if (!line->operand_count) return NULL;
    const char *word = line->operands[0];
    for (const command_row *row = command_table; row->name; row++) {
        if (strcmp(word, row->name) != 0) continue;
        line->operands++;
        line->operand_count--;
        return row;
    }
    if (!strpbrk(word, "./") && !file_exists(word))
        fail_usage("unknown command \"%s\": the commands are %s", word, command_names(ANY));
    return NULL;
}

static void take_profiles(cli_flags *flags, const command_line *line) {
    if (line->operand_count != COUNT(flags->profiles))
        fail_usage("diff needs two files from --exportProfile");
    memcpy(flags->profiles, line->operands, sizeof flags->profiles);
}

static void take_model(cli_flags *flags, const command_line *line) {
    if (flags->model && flags->engine) fail_usage("give --onnx or --loadEngine, not both");
    if (flags->engine) flags->model = flags->engine;
    for (int i = 0; i < line->operand_count; i++) {
        if (flags->model)
            fail_usage("unexpected argument \"%s\" beside the model", line->operands[i]);
        flags->model = line->operands[i];
    }
    if (!flags->model) fail_usage("%s needs a model", command_names(flags->command));
}

static void check_flag(cli_flags *flags, const flag_row *flag) {
    if (!(flag->commands & flags->command))
        fail_usage("%s is not a flag of %s, but of %s", flag->name, command_names(flags->command),
                   command_names(flag->commands));
}

/* These faults would otherwise show only after the build and the timing, or never. */
static void check_export(cli_flags *flags, const command_line *line, const flag_row *flag) {
    const char *path = *(const char **)field_of(flags, flag);
    bool renews_engine = flags->engine && path == flags->saved_engine;
    if (is_same_file(path, flags->model) && !renews_engine)
        fail_usage("%s would overwrite the model, %s", flag->name, flags->model);
    for (int i = 0; i < line->flag_count && !matches("/dev/*", path); i++) {
        const flag_row *other = line->flags[i];
        if (other == flag || other->kind != EXPORT_FLAG) continue;
        if (is_same_file(path, *(const char **)field_of(flags, other)))
            fail_usage("%s and %s would both write %s", flag->name, other->name, path);
    }
    check_writable(path);
}

void protect_weights(cli_flags flags, fi_names paths) {
    for (const flag_row *flag = flag_table; flag->name; flag++) {
        const char *path =
            flag->kind == EXPORT_FLAG ? *(const char **)field_of(&flags, flag) : NULL;
        for (int i = 0; path && i < paths.count; i++)
            if (is_same_file(path, paths.items[i]))
                fail_usage("%s would overwrite the model's weights, %s", flag->name, path);
    }
}

static void check_values(const cli_flags *flags, const command_line *line) {
    static const pair opposites[] = {
        {"--fp16", "--bf16"},
        {"--useCudaGraph", "--noCudaGraph"},
        {"--noDataTransfers", "--includeDataTransfers"},
    };
    for (int i = 0; i < COUNT(opposites); i++)
        if (has_flag(line, find_flag(opposites[i].name)) &&
            has_flag(line, find_flag(opposites[i].value)))
            fail_usage("give %s or %s, not both", opposites[i].name, opposites[i].value);
    if (flags->optimization_level > HIGHEST_OPTIMIZATION_LEVEL)
        fail_usage("--builderOptimizationLevel must be from 0 to %d", HIGHEST_OPTIMIZATION_LEVEL);
    if (flags->streams < 1 || flags->streams > MOST_STREAMS)
        fail_usage("--infStreams must be from 1 to %d", MOST_STREAMS);
    if (flags->steps == 0) fail_usage("--steps must be 1 or more");
    if (flags->runs_in_an_average == 0) fail_usage("--avgRuns must be 1 or more");
    for (int i = 0; i < flags->percentiles.count; i++)
        if (parse_amount("--percentile", flags->percentiles.items[i]) > 100)
            fail_usage("--percentile must be from 0 to 100");
    if (flags->command == RUN && !wants_outputs(flags) && !flags->state_dir)
        fail_usage("run needs --outputDir=DIR, --exportOutput=FILE or --dumpOutput");
}

cli_flags parse_flags(int argc, char **argv) {
    cli_flags flags;
    memset(&flags, 0, sizeof flags);
    if (argc < 2) fail_usage("give a command (%s) and a model", command_names(ANY));
    command_line line = read_arguments(&flags, argc, argv);
    const command_row *command = take_command(&line);
    if (flags.help || flags.version) {
        if (flags.help) print_help(command ? (int)command->command : (int)ANY);
        else puts("fastinfer " FI_VERSION);
        close_file(stdout, "standard output");
        quit(EXIT_SUCCESS);
    }

    flags.command = command ? command->command : BENCH;
    if (flags.command == DIFF) take_profiles(&flags, &line);
    else take_model(&flags, &line);
    for (int i = 0; i < line.flag_count; i++) check_flag(&flags, line.flags[i]);
    check_values(&flags, &line);
    for (int i = 0; i < line.flag_count; i++)
        if (line.flags[i]->kind == EXPORT_FLAG) check_export(&flags, &line, line.flags[i]);
    return flags;
}
