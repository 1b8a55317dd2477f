// The stand-in for NVRTC. Its "CUBIN" is a shared object that g++ compiles under the sanitizers.
// Programs share no state, so that threads compile side by side.
#include "device.h"

#include <cstring>
#include <dlfcn.h>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <map>
#include <spawn.h>
#include <sstream>
#include <string>
#include <sys/wait.h>
#include <unistd.h>

FI__NVRTC_FUNCTIONS(DECLARE)
FI__NVRTC_ARCHITECTURE_FUNCTIONS(DECLARE)

namespace {

using Path = std::filesystem::path;
using Command = std::vector<std::string>;

enum { SUCCESS = 0, INVALID_OPTION = 5, COMPILATION = 6, INTERNAL_ERROR = 11 };

struct Program {
    std::map<std::string, std::string> files;
    std::string log, image;
};

const int CAPABILITIES[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};
const char *const SOURCE_NAME = "kernel.cu";
const char *const MODULE_INFO = R"(
static_assert(sizeof(Arguments) <= 4096, "older drivers pass no more than 4096 bytes");
extern "C" __attribute__((visibility("default"))) const emulator::ModuleInfo emulated_module = {
    EMULATED_ARCH, sizeof(Arguments), emulated_launch_bounds,
    [](void *kernel, const void *arguments) {
        ((void (*)(Arguments))kernel)(*(const Arguments *)arguments);
    }};
)";

Program &program_of(void *handle) { return *static_cast<Program *>(handle); }

// The headers and the scheduler that kernels need lie beside this library.
Path own_folder() {
    Dl_info library;
    dladdr(&SOURCE_NAME, &library);
    return std::filesystem::absolute(library.dli_fname).parent_path();
}

std::string contents(const Path &path) {
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

// Returns whether it succeeded. What it prints goes to the file "log".
bool execute(Command command, const Path &folder) {
    std::vector<char *> arguments;
    for (std::string &word : command) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "log", O_WRONLY | O_CREAT, 0600);
    pid_t child;
    int status = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    return status == 0 && waitpid(child, &status, 0) == child && status == 0;
}

// The rest of the option after `prefix`, or null.
const char *after(const char *prefix, const char *option) {
    return strncmp(option, prefix, strlen(prefix)) == 0 ? option + strlen(prefix) : nullptr;
}

Command compiler_command() {
    Command command = {"g++", "-include", own_folder() / "builtins.h"};
    // Integers wrap and pointers alias freely on the GPU. Null pointers fault with no help, and
    // addresses that are formed but never used may lie anywhere. Most kernels take longer to
    // compile than to run, so they are barely optimised, and check addresses by calls.
    std::istringstream flags(
        "-std=c++17 -Og -g1 -pipe -w -fwrapv -fno-strict-aliasing -Wno-narrowing -fno-exceptions "
        "-fno-rtti -fno-math-errno -fPIC -fvisibility=hidden -fno-gnu-unique -shared -nostdinc "
        "-nostdlib -fsanitize=address,undefined -fno-sanitize=null,pointer-overflow,object-size "
        "-fno-sanitize-recover=all -fno-sanitize-address-use-after-scope "
        "--param=asan-instrumentation-with-call-threshold=0 "
        "--param=asan-use-after-return=0 -o image -x c++ kernel.cu -x none");
    for (std::string flag; flags >> flag;) command.push_back(flag);
    command.push_back(own_folder() / "libemulator.so");
    return command;
}

} // namespace

int nvrtcVersion(int *major, int *minor) {
    *major = 13;
    *minor = 0;
    return SUCCESS;
}

int nvrtcGetNumSupportedArchs(int *count) {
    *count = std::size(CAPABILITIES);
    return SUCCESS;
}

int nvrtcGetSupportedArchs(int *capabilities) {
    memcpy(capabilities, CAPABILITIES, sizeof CAPABILITIES);
    return SUCCESS;
}

int nvrtcCreateProgram(void **handle, const char *source, const char *, int header_count,
                       const char *const *headers, const char *const *header_names) {
    auto *program = new Program;
    for (int i = 0; i < header_count; i++) program->files[header_names[i]] = headers[i];
    for (const char *twin : {"ptx.cuh", "hopper.cuh"})
        if (program->files.count(twin)) program->files[twin] = contents(own_folder() / twin);
    program->files[SOURCE_NAME] = source + std::string(MODULE_INFO);
    *handle = program;
    return SUCCESS;
}

// Only the architecture and macros matter here; the real NVRTC is the judge of other options.
int nvrtcCompileProgram(void *handle, int option_count, const char *const *options) {
    Program &program = program_of(handle);
    Command command = compiler_command();
    long architecture = 0;
    for (int i = 0; i < option_count; i++) {
        if (after("-D", options[i])) command.emplace_back(options[i]);
        for (const char *prefix : {"-arch=sm_", "--gpu-architecture=sm_"})
            if (const char *number = after(prefix, options[i]))
                architecture = strtol(number, nullptr, 10);
    }
    if (architecture < 75) {
        program.log = "a CUBIN needs -arch=sm_75 or later";
        return INVALID_OPTION;
    }
    command.push_back("-D__CUDA_ARCH__=" + std::to_string(architecture * 10));
    // A source may redefine the first, to run as another architecture.
    command.push_back("-DEMULATED_ARCH=" + std::to_string(architecture * 10));

    std::string name = std::filesystem::temp_directory_path() / "emulated-kernel-XXXXXX";
    if (!mkdtemp(name.data())) return INTERNAL_ERROR;
    Path folder = name;
    for (const auto &[file, text] : program.files) std::ofstream(folder / file) << text;
    bool compiled = execute(command, folder);
    program.log = contents(folder / "log");
    program.image = contents(folder / "image");
    std::filesystem::remove_all(folder);
    return compiled ? SUCCESS : COMPILATION;
}

int nvrtcGetProgramLogSize(void *program, size_t *size) {
    *size = program_of(program).log.size() + 1;
    return SUCCESS;
}

int nvrtcGetProgramLog(void *program, char *log) {
    const std::string &text = program_of(program).log;
    memcpy(log, text.c_str(), text.size() + 1);
    return SUCCESS;
}

int nvrtcGetCUBINSize(void *program, size_t *size) {
    *size = program_of(program).image.size();
    return SUCCESS;
}

int nvrtcGetCUBIN(void *program, char *cubin) {
    program_of(program).image.copy(cubin, std::string::npos);
    return SUCCESS;
}

int nvrtcDestroyProgram(void **program) {
    delete &program_of(*program);
    *program = nullptr;
    return SUCCESS;
}
