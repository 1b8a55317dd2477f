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
#define QUANTIZE "export a quantized model, or give --fp16"
#define OWN_FORMATS "inputs and outputs keep the model's types and layout"
#define NO_PLUGINS "TensorRT's plugins cannot be loaded"
#define ON_GPU "weights stay on the GPU"
#define NO_PAUSE "runs follow each other with no pause"
#define KEEP_FP32 "--keepFp32=NODES keeps nodes in float32"
#define NO_CALIBRATION "nothing is calibrated"
#define TACTICS "--tactic and --banTactic choose tactics"
#define REPEATS "the tuner repeats each timing as it needs to"
#define NO_CACHE "an empty FASTINFER_CACHE_DIR turns the cache off"
#define IN_FULL "launches are always described in full"
#define WITH_WEIGHTS "an engine holds its weights; for others, build it again"
#define WITH_ONNX "an engine holds its model, and compiles what another GPU or version needs"
#define TENSORRT_ONLY "it sets up TensorRT's own runtime"
#define NO_DLA "only GPUs are used"
#define EXTRA_OUTPUTS "--extraOutputs makes outputs of inner tensors"
#define COMPARE "verify --against=DIR compares outputs, within --tolerance"
#define ONLY_ONNX "it is for Caffe and UFF models: convert yours to ONNX"
#define NO_SAFETY "there is no runtime that is certified for safety"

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

    SECTION("State"),
    {"--kvCache", "", SWITCH_FLAG, WITH_MODEL, FIELD(kv_cache),
     "hold past_key_values* and present* as state; shapes and files give what it starts from"},
    {"--state", "=INPUT:OUTPUT,...", PAIRS_FLAG, WITH_MODEL, FIELD(states),
     "hold each of these pairs as state; a * in both stands for the same text"},
    {"--steps", "=N", COUNT_FLAG, RUN, FIELD(steps),
     "run N times, with DIR/0, DIR/1 and so on for each step's inputs and outputs"},

    SECTION("Building"),
    {"--device", "=N|cpu|auto", DEVICE_FLAG, WITH_MODEL, FIELD(device),
     "GPU N, the CPU reference, or the CPU only if there is no GPU"},
    {"--arch", "=sm_NN", TEXT_FLAG, INSPECT, FIELD(architecture), "the GPU to plan for"},
    {"--asArch", "=sm_NN", TEXT_FLAG, WITH_MODEL, FIELD(as_architecture),
     "run that architecture's plan on this GPU"},
    {"--fp16", "", SWITCH_FLAG, WITH_MODEL, FIELD(fp16), "do matrix work in float16"},
    {"--fp16Sums", "", SWITCH_FLAG, WITH_MODEL, FIELD(fp16_sums),
     "with --fp16, tactics may also add short runs of products in float16"},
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
     "take no precision, control or state from the engine"},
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
    {"--streams", "=N", RENAMED_FLAG, BENCH, 0, "--infStreams"},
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
    {"--stateDir", "=DIR", TEXT_FLAG, RUN, FIELD(state_dir),
     "DIR/<state name>.npy, after the last step"},
    {"--exportOutput", "=FILE", EXPORT_FLAG, RUN | BENCH, FIELD(output_file),
     "the outputs, as trtexec's JSON"},
    {"--exportSummary", "=FILE", EXPORT_FLAG, TIMED | INSPECT, FIELD(summary_file),
     "the totals, as JSON"},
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
    IGNORE("--maxBatch", ANY_SHAPE),
    IGNORE("--profile", ANY_SHAPE),
    IGNORE("--useProfile", ANY_SHAPE),
    IGNORE("--dumpOptimizationProfile", ANY_SHAPE),
    IGNORE("--memPoolSize", BY_NEED),
    IGNORE("--workspace", BY_NEED),
    IGNORE("--allocationStrategy", BY_NEED),
    IGNORE("--useManagedMemory", BY_NEED),
    IGNORE("--monitorMemory", BY_NEED),
    IGNORE("--allowWeightStreaming", ON_GPU),
    IGNORE("--weightStreamingBudget", ON_GPU),
    IGNORE("--useSpinWait", ONE_WAIT),
    IGNORE("--noSpinWait", ONE_WAIT),
    IGNORE("--sleepTime", NO_PAUSE),
    IGNORE("--idleTime", NO_PAUSE),
    IGNORE("--threads", "each stream has its own thread"),
    IGNORE("--maxAuxStreams", "a run uses one stream"),
    IGNORE("--exposeDMA", "transfers are timed apart from runs"),
    IGNORE("--timeDeserialize", "the time of the build includes loading"),
    IGNORE("--stronglyTyped", "types are the model's unless you give --fp16 or --bf16"),
    IGNORE("--precisionConstraints", KEEP_FP32),
    IGNORE("--strictTypes", KEEP_FP32),
    IGNORE("--directIO", OWN_FORMATS),
    IGNORE("--sparsity", "weights are used as they are, by dense kernels"),
    IGNORE("--calibProfile", NO_CALIBRATION),
    IGNORE("--minShapesCalib", NO_CALIBRATION),
    IGNORE("--optShapesCalib", NO_CALIBRATION),
    IGNORE("--maxShapesCalib", NO_CALIBRATION),
    IGNORE("--tacticSources", TACTICS),
    IGNORE("--maxTactics", TACTICS),
    IGNORE("--heuristic", TACTICS),
    IGNORE("--tilingOptimizationLevel", TACTICS),
    IGNORE("--l2LimitForTiling", TACTICS),
    IGNORE("--persistentCacheRatio", TACTICS),
    IGNORE("--decomposableAttentions", TACTICS),
    IGNORE("--distributiveIndependence", TACTICS),
    IGNORE("--avgTiming", REPEATS),
    IGNORE("--minTiming", REPEATS),
    IGNORE("--noBuilderCache", NO_CACHE),
    IGNORE("--noCompilationCache", NO_CACHE),
    IGNORE("--errorOnTimingCacheMiss", "--noTuning times nothing"),
    IGNORE("--profilingVerbosity", IN_FULL),
    IGNORE("--nvtxMode", IN_FULL),
    IGNORE("--refit", WITH_WEIGHTS),
    IGNORE("--timeRefit", WITH_WEIGHTS),
    IGNORE("--dumpRefit", WITH_WEIGHTS),
    IGNORE("--stripWeights", WITH_WEIGHTS),
    IGNORE("--stripAllWeights", WITH_WEIGHTS),
    IGNORE("--weightless", WITH_WEIGHTS),
    IGNORE("--versionCompatible", WITH_ONNX),
    IGNORE("--vc", WITH_ONNX),
    IGNORE("--hardwareCompatibilityLevel", WITH_ONNX),
    IGNORE("--runtimePlatform", WITH_ONNX),
    IGNORE("--useRuntime", TENSORRT_ONLY),
    IGNORE("--leanDLLPath", TENSORRT_ONLY),
    IGNORE("--excludeLeanRuntime", TENSORRT_ONLY),
    IGNORE("--tempdir", TENSORRT_ONLY),
    IGNORE("--tempfileControls", TENSORRT_ONLY),
    IGNORE("--asyncFileReader", TENSORRT_ONLY),
    IGNORE("--preview", TENSORRT_ONLY),
    IGNORE("--pluginInstanceNorm", NO_PLUGINS),
    IGNORE("--pi", NO_PLUGINS),
    IGNORE("--nativeInstanceNorm", NO_PLUGINS),
    IGNORE("--ni", NO_PLUGINS),
    IGNORE("--ignoreParsedPluginLibs", NO_PLUGINS),
    IGNORE("--enablePluginOverride", NO_PLUGINS),
    IGNORE("--allowGPUFallback", NO_DLA),
    IGNORE("--layerDeviceTypes", NO_DLA),
    IGNORE("--adjustForDLA", NO_DLA),
    IGNORE("--reportCapabilityDLA", NO_DLA),
    IGNORE("--uint8AsymmetricQuantizationDLA", NO_DLA),
    IGNORE("--markDebug", EXTRA_OUTPUTS),
    IGNORE("--markUnfusedTensorsAsDebugTensors", EXTRA_OUTPUTS),
    IGNORE("--dumpKernelText", "--dumpSource prints kernels"),
    IGNORE("--cpuOnly", "inspect plans with no GPU"),

    SECTION("Flags of trtexec that are refused"),
    REFUSE("--int8", QUANTIZE),
    REFUSE("--int4", QUANTIZE),
    REFUSE("--fp8", QUANTIZE),
    REFUSE("--best", QUANTIZE),
    REFUSE("--calib", QUANTIZE),
    REFUSE("--inputIOFormats", OWN_FORMATS),
    REFUSE("--outputIOFormats", OWN_FORMATS),
    REFUSE("--plugins", NO_PLUGINS),
    REFUSE("--staticPlugins", NO_PLUGINS),
    REFUSE("--dynamicPlugins", NO_PLUGINS),
    REFUSE("--safetyPlugins", NO_PLUGINS),
    REFUSE("--setPluginsToSerialize", NO_PLUGINS),
    REFUSE("--useDLACore", NO_DLA),
    REFUSE("--buildDLAStandalone", NO_DLA),
    REFUSE("--layerPrecisions", KEEP_FP32),
    REFUSE("--layerOutputTypes", KEEP_FP32),
    REFUSE("--loadRefOutputs", COMPARE),
    REFUSE("--refPair", COMPARE),
    REFUSE("--atol", COMPARE),
    REFUSE("--rtol", COMPARE),
    REFUSE("--accuracyThreshold", COMPARE),
    REFUSE("--accuracyAlgorithm", COMPARE),
    REFUSE("--uff", ONLY_ONNX),
    REFUSE("--uffInput", ONLY_ONNX),
    REFUSE("--uffNHWC", ONLY_ONNX),
    REFUSE("--deploy", ONLY_ONNX),
    REFUSE("--model", ONLY_ONNX),
    REFUSE("--output", ONLY_ONNX),
    REFUSE("--batch", "--shapes gives the size of a batch"),
    REFUSE("--safe", NO_SAFETY),
    REFUSE("--consistency", NO_SAFETY),
    REFUSE("--restricted", NO_SAFETY),
    REFUSE("--remoteAutoTuningConfig", NO_SAFETY),
    REFUSE("--refitFromOnnx", WITH_WEIGHTS),
    REFUSE("--saveDebugTensors", EXTRA_OUTPUTS),
    REFUSE("--saveAllDebugTensors", EXTRA_OUTPUTS),
    REFUSE("--dumpRawBindingsToFile", "--outputDir writes the outputs"),
    REFUSE("--getPlanVersionOnly", "TensorRT's engines cannot be read"),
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
    if (flag->kind == RENAMED_FLAG) help = format("the older name of %s", help);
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
        if (!flag[1].name || strcmp(flag[1].help, flag->help) != 0)
            print_wrapped(lead, FLAG_HELP_AT, flag_help(flag, commands));
        else if (text_width(format("%s %s", lead, flag[1].name)) > terminal_width()) puts(lead);
        else continue;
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
