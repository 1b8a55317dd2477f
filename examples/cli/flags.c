#include "cli.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { TIMED = BENCH | PROFILE, ANY = RUN | BENCH | PROFILE | INSPECT };

static const struct command_row {
    const char *name;
    cli_command command;
    const char *help;
} command_table[] = {
    {"run", RUN, "compute the outputs"},
    {"bench", BENCH, "time whole runs"},
    {"profile", PROFILE, "time each launch, and name the ONNX nodes in it"},
    {"inspect", INSPECT, "list the launches planned for a GPU, without needing one"},
};

#define FIELD(name) offsetof(cli_flags, name)

static const struct flag_row {
    const char *name;
    const char *value; /* "" for a switch, whose field is a bool; other fields are strings */
    size_t field;
    int allowed_in, required_in;
    const char *help;
} flag_table[] = {
    {"--inputDir", "=DIR", FIELD(input_dir), ANY, 0,
     "read DIR/<input name>.npy; all commands but run can do with seeded values"},
    {"--outputDir", "=DIR", FIELD(output_dir), RUN | BENCH, RUN, "write DIR/<output name>.npy"},
    {"--device", "=N|cpu|auto", FIELD(device), ANY, 0,
     "GPU N (default 0), the CPU reference, or the CPU if there is no GPU"},
    {"--arch", "=sm_NN", FIELD(architecture), INSPECT, INSPECT, "the GPU to plan for"},
    {"--fp16", "", FIELD(fp16), ANY, 0, "do matrix work in float16"},
    {"--bf16", "", FIELD(bf16), ANY, 0, "do matrix work in bfloat16"},
    {"--noTF32", "", FIELD(no_tf32), ANY, 0, "do float32 matrix work at full precision"},
    {"--noTuning", "", FIELD(no_tuning), ANY, 0, "take the likeliest tactics, and time none"},
    {"--portable", "", FIELD(portable), ANY, 0, "use no tactic that needs one particular GPU"},
    {"--tactic", "=PREFIX", FIELD(tactic), ANY, 0, "use only these tactics where they apply"},
    {"--seed", "=N", FIELD(seed), ANY, 0, "the seed of the model's random nodes, by default 0"},
    {"--duration", "=SECONDS", FIELD(duration), TIMED, 0, "how long to time, by default 1"},
    {"--exportSummary", "=FILE", FIELD(summary_file), TIMED, 0, "write the totals as JSON"},
    {"--exportLayerInfo", "=FILE", FIELD(layer_file), TIMED | INSPECT, 0,
     "write the launches as JSON"},
    {"--verbose", "", FIELD(verbose), ANY, 0, "say what is compiled, timed and chosen"},
    {"--help", "", FIELD(help), ANY, 0, "print this text"},
    {"--version", "", FIELD(version), ANY, 0, "print the version"},
};

/* Such as "bench, profile". */
static const char *command_names(int commands) {
    const char *names = "";
    for (int i = 0; i < COUNT(command_table); i++)
        if (commands & command_table[i].command)
            names = format("%s%s%s", names, *names ? ", " : "", command_table[i].name);
    return names;
}

static void print_help(void) {
    puts("usage: fastinfer COMMAND MODEL.onnx [FLAG...]\n\ncommands:");
    for (int i = 0; i < COUNT(command_table); i++)
        printf("  %-9s%s\n", command_table[i].name, command_table[i].help);
    puts("\nflags:");
    for (int i = 0; i < COUNT(flag_table); i++) {
        const struct flag_row *flag = &flag_table[i];
        printf("  %-24s%s", format("%s%s", flag->name, flag->value), flag->help);
        if (flag->allowed_in != ANY) printf(" (%s)", command_names(flag->allowed_in));
        if (flag->required_in) printf("; %s needs it", command_names(flag->required_in));
        putchar('\n');
    }
    puts("\nIn file names, characters outside A-Za-z0-9._- become _.\n"
         "The exit status is 0 on success, 1 for a bad model or input, and 2 for bad usage.");
}

static cli_command find_command(const char *name) {
    for (int i = 0; i < COUNT(command_table); i++)
        if (strcmp(name, command_table[i].name) == 0) return command_table[i].command;
    fail_usage("unknown command \"%s\"", name);
}

/* Returns the flag's row number. */
static int set_flag(cli_flags *flags, const char *argument) {
    const char *name = format("%.*s", (int)strcspn(argument, "="), argument);
    const char *value = argument + strlen(name);
    for (int i = 0; i < COUNT(flag_table); i++) {
        const struct flag_row *flag = &flag_table[i];
        if (strcmp(name, flag->name) != 0) continue;
        void *field = (char *)flags + flag->field;
        if (*flag->value) {
            if (strlen(value) < 2) fail_usage("%s needs a value: %s%s", name, name, flag->value);
            *(const char **)field = value + 1;
        } else {
            if (*value) fail_usage("%s takes no value", name);
            *(bool *)field = true;
        }
        return i;
    }
    fail_usage("unknown flag %s", name);
}

static void check_flag(const struct flag_row *flag, bool given, cli_command command) {
    if (given && !(flag->allowed_in & command))
        fail_usage("%s is not a flag of %s", flag->name, command_names(command));
    if (!given && (flag->required_in & command))
        fail_usage("%s needs %s%s", command_names(command), flag->name, flag->value);
}

static int parse_device(const char *text) {
    if (strcmp(text, "cpu") == 0) return FI_DEVICE_CPU;
    char *end;
    long number = strtol(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || number > INT_MAX)
        fail_usage("--device must be a GPU's number, cpu or auto, not \"%s\"", text);
    return (int)number;
}

static double parse_seconds(const char *text) {
    char *end;
    double seconds = strtod(text, &end);
    if (*end || !isfinite(seconds) || seconds < 0)
        fail_usage("--duration must be a number of seconds, not \"%s\"", text);
    return seconds;
}

static uint64_t parse_seed(const char *text) {
    char *end;
    errno = 0;
    uint64_t seed = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || errno)
        fail_usage("--seed must be a whole number below 2^64, not \"%s\"", text);
    return seed;
}

cli_flags parse_flags(int argc, char **argv) {
    cli_flags flags;
    memset(&flags, 0, sizeof flags);
    bool given[COUNT(flag_table)] = {false};
    for (int i = 1; i < argc; i++) {
        if (argv[i][0] == '-') given[set_flag(&flags, argv[i])] = true;
        else if (!flags.command) flags.command = find_command(argv[i]);
        else if (!flags.model) flags.model = argv[i];
        else fail_usage("unexpected argument \"%s\" after the model", argv[i]);
    }
    if (flags.help || flags.version) {
        if (flags.help) print_help();
        else puts("fastinfer " FI_VERSION);
        close_file(stdout, "standard output");
        quit(EXIT_SUCCESS);
    }

    if (!flags.command) fail_usage("give a command: %s", command_names(ANY));
    if (!flags.model) fail_usage("%s needs a model", command_names(flags.command));
    for (int i = 0; i < COUNT(flag_table); i++) check_flag(&flag_table[i], given[i], flags.command);
    if (flags.fp16 && flags.bf16) fail_usage("give --fp16 or --bf16, not both");

    flags.cpu_if_no_gpu = flags.device && strcmp(flags.device, "auto") == 0;
    if (flags.device && !flags.cpu_if_no_gpu) flags.device_number = parse_device(flags.device);
    flags.seconds = flags.duration ? parse_seconds(flags.duration) : 1;
    flags.seed_number = flags.seed ? parse_seed(flags.seed) : 0;
    return flags;
}
