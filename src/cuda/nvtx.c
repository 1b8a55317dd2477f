#include "cuda/nvtx.h"

#include "base/os.h"

/* The numbers of NVTX 3's interface for tools. */
enum {
    FI__NVTX_VERSION = 3,
    FI__NVTX_CALLBACKS_EXPORT = 1,
    FI__NVTX_VERSION_EXPORT = 3,
    FI__NVTX_CORE_MODULE = 1,
    FI__NVTX_LAST_MODULE = 6,
    FI__NVTX_PUSH_RANGE = 9,
    FI__NVTX_POP_RANGE = 11,
    FI__NVTX_LONGEST_MODULE = 16
};

typedef void (*fi__nvtx_function)(void);

/* Global, since a tool is attached to the process, and keeps these addresses. */
static fi__nvtx_function fi__nvtx_functions[FI__NVTX_LAST_MODULE + 1][FI__NVTX_LONGEST_MODULE];
static fi__nvtx_function *fi__nvtx_tables[FI__NVTX_LAST_MODULE + 1][FI__NVTX_LONGEST_MODULE + 1];
static bool fi__nvtx_is_attached;

/* A tool may insist on every module, though only the core is ever called. */
static int fi__nvtx_module(int module, fi__nvtx_function ***table, unsigned *size) {
    static const unsigned sizes[FI__NVTX_LAST_MODULE + 1] = {0, 16, 9, 15, 7, 16, 7};
    if (module < FI__NVTX_CORE_MODULE || module > FI__NVTX_LAST_MODULE) return 0;
    for (unsigned i = 1; i < sizes[module]; i++)
        fi__nvtx_tables[module][i] = &fi__nvtx_functions[module][i];
    if (table) *table = fi__nvtx_tables[module];
    if (size) *size = sizes[module];
    return 1;
}

static void fi__nvtx_note_version(uint32_t version) { (void)version; }

static const void *fi__nvtx_export(uint32_t which) {
    static const struct {
        size_t size;
        int (*find_module)(int module, fi__nvtx_function ***table, unsigned *size);
    } callbacks = {sizeof callbacks, fi__nvtx_module};
    static const struct {
        size_t size;
        uint32_t version, reserved;
        void (*note_version)(uint32_t version);
    } version = {sizeof version, FI__NVTX_VERSION, 0, fi__nvtx_note_version};
    if (which == FI__NVTX_CALLBACKS_EXPORT) return &callbacks;
    return which == FI__NVTX_VERSION_EXPORT ? &version : NULL;
}

static void fi__attach_nvtx_tool(fi__job *job, void *unused) {
    (void)unused;
    const fi__nvtx_function *core = fi__nvtx_functions[FI__NVTX_CORE_MODULE];
    const char *path = fi__variable(job, "NVTX_INJECTION64_PATH");
    void *tool = path && *path ? fi__open_library(path) : NULL;
    int (*attach)(const void *(*find_export)(uint32_t which));
    fi__nvtx_is_attached = tool && fi__find_function(tool, "InitializeInjectionNvtx2", &attach) &&
                           attach(fi__nvtx_export) && core[FI__NVTX_PUSH_RANGE] &&
                           core[FI__NVTX_POP_RANGE];
}

static void fi__look_for_nvtx_tool(void) { fi__attempt(NULL, NULL, fi__attach_nvtx_tool, NULL); }

bool fi__wants_ranges(void) {
    static fi__once once = FI__NOT_YET;
    fi__call_once(&once, fi__look_for_nvtx_tool);
    return fi__nvtx_is_attached;
}

static void fi__end_range(void *unused) {
    (void)unused;
    ((int (*)(void))fi__nvtx_functions[FI__NVTX_CORE_MODULE][FI__NVTX_POP_RANGE])();
}

void fi__begin_range(fi__job *job, fi__cleanup *cleanup, const char *label) {
    ((int (*)(const char *))fi__nvtx_functions[FI__NVTX_CORE_MODULE][FI__NVTX_PUSH_RANGE])(label);
    fi__defer(job, cleanup, fi__end_range, NULL);
}
