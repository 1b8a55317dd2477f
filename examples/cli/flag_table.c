#include "flag_table.h"

#include <string.h>

const command_row command_table[] = {
    {"bench", "MODEL", BENCH, "time whole runs, as trtexec does; the default command"},
    {"profile", "MODEL", PROFILE, "show where the time goes, by launch, operator and module"},
    {"diff", "A.json B.json", DIFF, "show which layers got slower or faster"},
    {"verify", "MODEL", VERIFY, "check the outputs, and find where an error comes from"},
    {"inspect", "MODEL", INSPECT, "describe a model and its plan, with no GPU"},
    {"run", "MODEL", RUN, "compute the outputs"},
    {NULL, NULL, BENCH, NULL},
};

#define FIELD(name) offsetof(cli_flags, name)
#define SECTION(title)                                                                             \
    { "", "", HEADING, 0, 0, title }
#define IGNORE(name, reason)                                                                       \
    { name, "", IGNORED_FLAG, WITH_MODEL, 0, reason }
#define REFUSE(name, reason)                                                                       \
    { name, "", REFUSED_FLAG, WITH_MODEL, 0, reason }

#define ANY_SHAPE "a model takes any shape that it declares"
#define BY_NEED "memory is taken as it is needed"
#define ONE_WAIT "runs are timed by events on the GPU, however the host waits"
#define QUANTISE "export a quantised model, or give --fp16"
#define OWN_FORMATS "inputs and outputs keep the model's types and layout"
#define NO_PLUGINS "TensorRT's plugins cannot be loaded"

const flag_row flag_table[] = {
    SECTION("Model and inputs"),
    {"--onnx", "=FILE", TEXT_FLAG, WITH_MODEL, FIELD(model), "the model, in place of MODEL"},
    {"--loadEngine", "=FILE", TEXT_FLAG, WITH_MODEL, FIELD(engine),
     "an engine from --saveEngine, in place of MODEL"},
    {"--shapes", "=NAME:SHAPE,...", PAIRS_FLAG, WITH_MODEL, FIELD(shapes),
     "the shapes of inputs, such as phone:1x898x768,ds:1"},
    {"--optShapes", "=NAME:SHAPE,...", PAIRS_FLAG, WITH_MODEL, FIELD(usual_shapes),
     "the shapes of inputs that no other flag settles"},
    {"--minShapes", "=NAME:SHAPE,...", PAIRS_FLAG, WITH_MODEL, FIELD(smallest_shapes),
     "also build for shapes down to these; they are no limit"},
    {"--maxShapes", "=NAME:SHAPE,...", PAIRS_FLAG, WITH_MODEL, FIELD(largest_shapes),
     "also build for shapes up to these; they are no limit"},
    {"--inputDir", "=DIR", TEXT_FLAG, WITH_MODEL, FIELD(input_dir),
     "read DIR/<input name>.npy; all commands but run can make inputs up"},
    {"--loadInputs", "=NAME:FILE,...", PAIRS_FLAG, WITH_MODEL, FIELD(input_files),
     "read these inputs from .npy files or raw bytes"},
    {"--seed", "=N", SEED_FLAG, WITH_MODEL, FIELD(seed), "the seed of the model's random nodes"},

    SECTION("Building"),
    {"--device", "=N|cpu|auto", DEVICE_FLAG, WITH_MODEL, FIELD(device),
     "GPU N, the CPU reference, or the CPU only if there is no GPU"},
    {"--arch", "=sm_NN", TEXT_FLAG, INSPECT, FIELD(architecture), "the GPU to plan for"},
    {"--fp16", "", SWITCH_FLAG, WITH_MODEL, FIELD(fp16), "do matrix work in float16"},
    {"--bf16", "", SWITCH_FLAG, WITH_MODEL, FIELD(bf16), "do matrix work in bfloat16"},
    {"--noTF32", "", SWITCH_FLAG, WITH_MODEL, FIELD(no_tf32),
     "exact mode: do float32 matrix work at full precision"},
    {"--noTuning", "", SWITCH_FLAG, WITH_MODEL, FIELD(no_tuning),
     "take the likeliest tactics, and time none"},
    {"--builderOptimizationLevel", "=N", COUNT_FLAG, WITH_MODEL, FIELD(optimization_level),
     "0 is --noTuning; 1 to 5 all tune in full"},
    {"--timingCacheFile", "=FILE", EXPORT_FLAG, RUN | TIMED, FIELD(tuning_file),
     "take tuning from this file, and add to it"},
    {"--saveEngine", "=FILE", EXPORT_FLAG, RUN | TIMED, FIELD(saved_engine),
     "write the model, its kernels and its tuning as one file"},
    {"--resetOptions", "", SWITCH_FLAG, WITH_MODEL, FIELD(reset_options),
     "take no precision or control from the engine"},
    {"--buildOnly", "", SWITCH_FLAG, BENCH, FIELD(skip_inference), "build, and time nothing"},
    {"--skipInference", "", SWITCH_FLAG, BENCH, FIELD(skip_inference), "build, and time nothing"},

    SECTION("Control"),
    {"--noFusion", "[=NODES]", LIST_FLAG, WITH_MODEL, FIELD(unfused_nodes),
     "run each node by itself, with float32 before and after"},
    {"--keepFp32", "=NODES", LIST_FLAG, WITH_MODEL, FIELD(fp32_nodes),
     "these nodes read, compute and store float32"},
    {"--extraOutputs", "=TENSORS", LIST_FLAG, WITH_MODEL, FIELD(extra_outputs),
     "make outputs of these tensors too"},
    {"--tactic", "=[NODE:]PREFIX,...", PAIRS_FLAG, WITH_MODEL, FIELD(tactics),
     "use only these tactics where they apply"},
    {"--banTactic", "=[NODE:]PREFIX,...", PAIRS_FLAG, WITH_MODEL, FIELD(banned_tactics),
     "use these tactics only where there is no other"},
    {"--portable", "", SWITCH_FLAG, WITH_MODEL, FIELD(portable),
     "use no tactic that needs one particular GPU"},

    SECTION("Timing"),
    {"--duration", "=SECONDS", AMOUNT_FLAG, TIMED, FIELD(seconds), "time for at least this long"},
    {"--iterations", "=N", COUNT_FLAG, TIMED, FIELD(iterations), "time at least this many runs"},
    {"--warmUp", "=MS", AMOUNT_FLAG, TIMED, FIELD(warm_up_ms),
     "run this long first; by default 200, or a quarter of the duration if that is less"},
    {"--useCudaGraph", "", USUAL_FLAG, TIMED, 0, "replay a CUDA graph, as by default"},
    {"--noCudaGraph", "", SWITCH_FLAG, TIMED, FIELD(no_graph), "launch kernels one by one"},
    {"--noDataTransfers", "", USUAL_FLAG, TIMED, 0,
     "keep inputs and outputs on the GPU, as by default"},
    {"--includeDataTransfers", "", SWITCH_FLAG, BENCH, FIELD(with_transfers),
     "add copies to and from the GPU to the latency"},
    {"--separateProfileRun", "", USUAL_FLAG, TIMED, 0,
     "time launches apart from whole runs, as always"},
    {"--infStreams", "=N", COUNT_FLAG, BENCH, FIELD(streams), "time N streams at once"},
    {"--avgRuns", "=N", COUNT_FLAG, BENCH, FIELD(runs_in_an_average),
     "print the average of each N runs"},
    {"--percentile", "=P,...", LIST_FLAG, BENCH, FIELD(percentiles),
     "the percentiles in the summary"},

    SECTION("Comparing"),
    {"--against", "=exact|cpu|DIR", TEXT_FLAG, VERIFY, FIELD(against),
     "exact mode, the CPU reference, or DIR/<output name>.npy; by default exact, or cpu with "
     "--noTF32"},
    {"--tolerance", "=ERROR", AMOUNT_FLAG, VERIFY, FIELD(tolerance),
     "the largest relative L2 error; by default 0.01, or 0.08 with --bf16, or 0.0001 with --noTF32"},
    {"--threshold", "=PERCENT", AMOUNT_FLAG, DIFF, FIELD(threshold),
     "exit with 1 if all layers, or any one, add more than this to A's time"},

    SECTION("Printing"),
    {"--top", "=N", COUNT_FLAG, PROFILE | DIFF, FIELD(top), "the rows in a table; 0 for all"},
    {"--dumpLayerInfo", "[=NODES]", LIST_FLAG, TIMED | INSPECT, FIELD(detailed_nodes),
     "each launch's nodes, operands and tactics, and why its fusion ends"},
    {"--dumpSource", "[=NODES]", LIST_FLAG, TIMED | INSPECT, FIELD(source_nodes),
     "each launch's CUDA source"},
    {"--dumpGraph", "[=PASSES]", LIST_FLAG, INSPECT, FIELD(passes), "the graph after each pass"},
    {"--dumpProfile", "", SWITCH_FLAG, TIMED, FIELD(dump_profile),
     "each launch's time, as trtexec prints it"},
    {"--dumpOutput", "", SWITCH_FLAG, RUN | BENCH, FIELD(dump_output), "the outputs' values"},
    {"--verbose", "", SWITCH_FLAG, WITH_MODEL, FIELD(verbose),
     "what is compiled, timed and chosen"},
    {"--help", "", SWITCH_FLAG, ANY, FIELD(help), "this text; after a command, only its flags"},
    {"--version", "", SWITCH_FLAG, ANY, FIELD(version), "the version"},

    SECTION("Files to write"),
    {"--outputDir", "=DIR", TEXT_FLAG, RUN | BENCH, FIELD(output_dir), "DIR/<output name>.npy"},
    {"--exportOutput", "=FILE", EXPORT_FLAG, RUN | BENCH, FIELD(output_file),
     "the outputs, as trtexec's JSON"},
    {"--exportSummary", "=FILE", EXPORT_FLAG, TIMED, FIELD(summary_file), "the totals, as JSON"},
    {"--exportTimes", "=FILE", EXPORT_FLAG, BENCH, FIELD(times_file),
     "each run's times, as trtexec's JSON"},
    {"--exportLayerInfo", "=FILE", EXPORT_FLAG, TIMED | INSPECT, FIELD(layer_file),
     "the launches, as JSON"},
    {"--exportProfile", "=FILE", EXPORT_FLAG, TIMED, FIELD(profile_file),
     "each launch's time, as trtexec's JSON, for diff"},
    {"--exportHtml", "=FILE", EXPORT_FLAG, TIMED, FIELD(page_file),
     "the profile, as one page with a flame graph, a roofline and each kernel's source"},
    {"--exportTrace", "=FILE", EXPORT_FLAG, TIMED, FIELD(trace_file),
     "the profile, for Perfetto or chrome://tracing"},

    SECTION("Flags of trtexec that have no effect"),
    IGNORE("--explicitBatch", ANY_SHAPE),
    IGNORE("--memPoolSize", BY_NEED),
    IGNORE("--workspace", BY_NEED),
    IGNORE("--useSpinWait", ONE_WAIT),
    IGNORE("--noSpinWait", ONE_WAIT),
    IGNORE("--threads", "each stream has its own thread"),
    IGNORE("--stronglyTyped", "types are the model's unless you give --fp16 or --bf16"),
    IGNORE("--tacticSources", "--tactic and --banTactic choose tactics"),
    IGNORE("--avgTiming", "the tuner repeats each timing as it needs to"),
    IGNORE("--noBuilderCache", "an empty FASTINFER_CACHE_DIR turns the cache off"),
    IGNORE("--profilingVerbosity", "launches are always described in full"),

    SECTION("Flags of trtexec that are refused"),
    REFUSE("--int8", QUANTISE),
    REFUSE("--int4", QUANTISE),
    REFUSE("--fp8", QUANTISE),
    REFUSE("--best", QUANTISE),
    REFUSE("--calib", QUANTISE),
    REFUSE("--inputIOFormats", OWN_FORMATS),
    REFUSE("--outputIOFormats", OWN_FORMATS),
    REFUSE("--plugins", NO_PLUGINS),
    REFUSE("--staticPlugins", NO_PLUGINS),
    REFUSE("--useDLACore", "only GPUs are used"),
    REFUSE("--layerPrecisions", "--keepFp32=NODES keeps nodes in float32"),
    REFUSE("--loadRefOutputs", "verify --against=DIR compares outputs"),
    {NULL, NULL, HEADING, 0, 0, NULL},
};

const char *default_of(const flag_row *flag) {
    static const pair defaults[] = {
        {"--seed", "0"},        {"--device", "0"},
        {"--arch", "sm_90"},    {"--duration", "1"},
        {"--iterations", "10"}, {"--infStreams", "1"},
        {"--top", "20"},        {"--percentile", "90,95,99"},
    };
    for (int i = 0; i < COUNT(defaults); i++)
        if (strcmp(defaults[i].name, flag->name) == 0) return defaults[i].value;
    return NULL;
}

const char *command_names(int commands) {
    const char *names = "";
    for (const command_row *row = command_table; row->name; row++)
        if (commands & row->command) names = format("%s%s%s", names, *names ? ", " : "", row->name);
    return names;
}

/* ---- Help ---- */

enum { COMMAND_HELP_AT = 22, FLAG_HELP_AT = 26 };

/* `commands` are those that the reader asks about. */
static const char *flag_help(const flag_row *flag, int commands) {
    const char *help = flag->help;
    if (default_of(flag)) help = format("%s; by default %s", help, default_of(flag));
    if (commands == ANY && (flag->commands & WITH_MODEL) != WITH_MODEL)
        help = format("%s (%s)", help, command_names(flag->commands));
    return help;
}

static void print_flags(int commands) {
    const char *heading = NULL, *lead = " ";
    for (const flag_row *flag = flag_table; flag->name; flag++) {
        if (flag->kind == HEADING) heading = flag->help;
        if (!(flag->commands & commands)) continue;
        if (heading) printf("\n%s:\n", heading);
        heading = NULL;
        lead = format("%s %s%s", lead, flag->name, flag->value);
        if (flag[1].name && strcmp(flag[1].help, flag->help) == 0) continue;
        print_wrapped(lead, FLAG_HELP_AT, flag_help(flag, commands));
        lead = " ";
    }
}

void print_help(int commands) {
    puts("usage: fastinfer [COMMAND] MODEL [FLAG...]\n");
    for (const command_row *row = command_table; row->name; row++)
        if (commands & row->command)
            print_wrapped(format("  %s %s", row->name, row->operands), COMMAND_HELP_AT, row->help);
    print_flags(commands);
    putchar('\n');
    print_wrapped("", 0,
                  "NODES and TENSORS are ONNX names with commas between them, and * stands for any "
                  "characters. In file names, characters outside A-Za-z0-9._- become _. The exit "
                  "status is 0 on success, 1 for a bad model or input or a failed comparison, and "
                  "2 for bad usage.");
}
