/* Usage: library_calls MACHINE [LIBRARY...]. Opens each LIBRARY, as a host program might, and then
   finds cuBLASLt, and NVRTC for $EMULATOR_CAPABILITY, and prints the log. The toolkit that is
   really installed stays hidden: MACHINE/system stands for the system's search path, and
   MACHINE/usr for /usr. */
#include "base/os.h"
#include "base/text.h"
#include "cuda/library.h"

#include <stdio.h>
#include <stdlib.h>

void *__real_fi__open_library(const char *name);
fi__paths __real_fi__find_files(fi__job *job, const char *folder, const char *pattern);

static const char *machine;

void *__wrap_fi__open_library(const char *name) {
    if (strchr(name, '/') || fi__starts_with(name, "libcuda."))
        return __real_fi__open_library(name);
    char path[4096];
    snprintf(path, sizeof path, "%s/system/%s", machine, name);
    return __real_fi__open_library(path);
}

fi__paths __wrap_fi__find_files(fi__job *job, const char *folder, const char *pattern) {
    if (fi__starts_with(folder, "/usr")) folder = fi__format(job, "%s%s", machine, folder);
    return __real_fi__find_files(job, folder, pattern);
}

static void print_line(void *user, const char *line) {
    (void)user;
    puts(line);
}

static void load_libraries(fi__job *job, void *unused) {
    (void)unused;
    struct {
        FI__NVRTC_FUNCTIONS(FI__FUNCTION_POINTER)
    } nvrtc;
    struct {
        FI__CUBLASLT_FUNCTIONS(FI__FUNCTION_POINTER)
    } blas;
    const char *capability = getenv("EMULATOR_CAPABILITY");
    fi__compiler_needs needs = {capability ? (int)strtol(capability, NULL, 10) : 80, 0};
    fi__load_compiler(job, &nvrtc, needs);
    int version;
    const char *fault = fi__load_cublaslt(job, &blas, &version);
    if (fault) fi__fail(job, FI_ERROR_NO_GPU, "%s", fault);
    if (nvrtc.nvrtcCompileProgram(NULL, 0, NULL)) fi__log(job, "NVRTC misses its builtins");
}

int main(int argc, char **argv) {
    machine = argv[1];
    for (int i = 2; i < argc; i++)
        if (!fi__open_library(argv[i])) return 2;
    const fi_options options = {.log = print_line};
    fi_error error;
    if (fi__attempt(&options, &error, load_libraries, NULL) != FI_OK) puts(error.message);
    return error.status != FI_OK;
}
