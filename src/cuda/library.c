#include "cuda/library.h"

#include "base/hash.h"
#include "base/os.h"
#include "base/text.h"

#define FI__FUNCTION_NAME(name, parameters) #name,
#define FI__DRIVER_FILE FI__ON_SYSTEM("libcuda.so.1", "nvcuda.dll")

enum { FI__OLDEST_CUDA = 12, FI__NEWEST_CUDA = 13 };

/* Fills a struct of function pointers in the order of `names`, which ends with NULL. Returns the
   first that the library lacks, or NULL. */
static const char *fi__find_functions(void *library, const char *const *names, void *functions) {
    for (int i = 0; names[i]; i++)
        if (!fi__find_function(library, names[i],
                               (char *)functions + (size_t)i * sizeof(void (*)(void))))
            return names[i];
    return NULL;
}

/* Returns NULL, or why it cannot. */
static const char *fi__bind_functions(fi__job *job, void *library, const char *const *names,
                                      void *functions) {
    const char *path = fi__library_path(job, library);
    const char *lacking = fi__find_functions(library, names, functions);
    if (lacking)
        return fi__format(job, "%s lacks %s: replace it with one from CUDA 12 or 13", path,
                          lacking);
    fi__log(job, "using %s", path);
    return NULL;
}

/* ---- The driver, which only the system supplies ---- */

typedef struct fi__driver {
    void *library;
    int major, minor; /* of the newest CUDA that it runs */
} fi__driver;

static fi__driver fi__open_driver(fi__job *job) {
    void *library = fi__open_library(FI__DRIVER_FILE);
    if (!library)
        FI__FAIL_WITHOUT_GPU(job,
                             "cannot load the NVIDIA driver, " FI__DRIVER_FILE
                             ": install one for CUDA 12 or later (%s)",
                             fi__library_fault(job));
    int version = 0, (*get_version)(int *version);
    if (!fi__find_function(library, "cuDriverGetVersion", &get_version) || get_version(&version))
        FI__FAIL_WITHOUT_GPU(job, "%s is not a working NVIDIA driver: it may be a stub",
                             fi__library_path(job, library));
    fi__driver driver = {library, version / 1000, version % 1000 / 10};
    if (driver.major < FI__OLDEST_CUDA)
        FI__FAIL_WITHOUT_GPU(
            job,
            "the NVIDIA driver is too old: it is for CUDA %d.%d, and fastinfer needs one for "
            "CUDA 12 or later",
            driver.major, driver.minor);
    return driver;
}

int fi__load_driver(fi__job *job, void *functions) {
    static const char *const names[] = {FI__DRIVER_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    fi__driver driver = fi__open_driver(job);
    const char *fault = fi__bind_functions(job, driver.library, names, functions);
    if (fault) FI__FAIL_WITHOUT_GPU(job, "%s", fault);
    return 100 * driver.major + driver.minor;
}

/* ---- The toolkit's libraries ---- */

/* Where they lie under a folder of their own, a toolkit, site-packages/nvidia, site-packages, and a
   Python environment. */
static const char *const fi__library_layouts[] = {
#ifdef _WIN32
    "",
    "bin/",
    "bin/x64/",
    "cu*/bin/",
    "cu*/bin/x86_64/",
    "nvidia/cu*/bin/",
    "nvidia/cu*/bin/x86_64/",
    "Library/bin/",
    "Library/bin/x64/",
    "Lib/site-packages/nvidia/cu*/bin/",
    "Lib/site-packages/nvidia/cu*/bin/x86_64/",
#else
    "",         "lib64/",          "lib/",
    "cu*/lib/", "nvidia/cu*/lib/", "lib/python*/site-packages/nvidia/cu*/lib/",
#endif
};

typedef struct fi__library_search fi__library_search;

typedef struct fi__component {
    const char *title;
    const char *file_start, *file_end; /* CUDA's major version goes between them */
    const char *package;               /* for pip */
    /* If set, it says why one that loads will not do, or returns NULL. */
    const char *(*objection)(const fi__library_search *search, void *library);
} fi__component;

struct fi__library_search {
    fi__job *job;
    const fi__component *component;
    fi__compiler_needs needs;
    fi__paths files;       /* the names that suit the driver, the newest first */
    const char *refusal;   /* of the first file that was found and would not load */
    const char *objection; /* to the first that loaded and would not do */
    fi__table judged;      /* several places may lead to one library */
    void *library;
};

static bool fi__take_library(fi__library_search *search, void *library) {
    fi__job *job = search->job;
    fi__key key = fi__mix(0, (uintptr_t)library);
    if (!library || fi__table_get(&search->judged, key)) return false;
    fi__table_put(job, &job->scratch, &search->judged, key, library);
    const char *objection =
        search->component->objection ? search->component->objection(search, library) : NULL;
    if (!objection) return (search->library = library) != NULL;
    objection = fi__format(job, "%s %s", fi__library_path(job, library), objection);
    fi__log(job, "passing over a library: %s", objection);
    if (!search->objection) search->objection = objection;
    return false;
}

/* `name` is the path of a file that exists, or a bare name for the system to look for. */
static bool fi__try_library(fi__library_search *search, const char *name) {
    void *library = fi__open_library(name);
    if (library) return fi__take_library(search, library);
    fi__job *job = search->job;
    const char *fault = fi__library_fault(job);
    if (!fi__is_absolute(name) && fi__means_missing(fault, name)) return false;
    if (!strstr(fault, name)) fault = fi__format(job, "%s: %s", name, fault);
    fi__log(job, "cannot load %s", fault);
    if (!search->refusal) search->refusal = fault;
    return false;
}

/* What the process has loaded already comes before what the system would find. */
static bool fi__search_by_name(fi__library_search *search) {
    FI__EACH (const char *, file, search->files)
        if (fi__take_library(search, fi__loaded_library(*file))) return true;
    FI__EACH (const char *, file, search->files)
        if (fi__try_library(search, *file)) return true;
    return false;
}

static bool fi__search_folder(fi__library_search *search, const char *folder) {
    fi__job *job = search->job;
    FI__EACH (const char *, file, search->files)
        for (int i = 0; i < FI__COUNT(fi__library_layouts); i++) {
            const char *pattern = fi__format(job, "%s%s", fi__library_layouts[i], *file);
            fi__paths found = fi__find_files(job, folder, pattern);
            FI__EACH (const char *, path, found)
                if (fi__try_library(search, *path)) return true;
        }
    return false;
}

/* A relative entry would run code from whichever folder the program happens to be in. */
static bool fi__search_variable(fi__library_search *search, const char *variable) {
    fi__paths folders = fi__listed_paths(search->job, variable);
    FI__EACH (const char *, folder, folders) {
        if (!fi__is_absolute(*folder))
            fi__log(search->job, "ignoring \"%s\" in %s, as it is relative", *folder, variable);
        else if (fi__search_folder(search, *folder)) return true;
    }
    return false;
}

static bool fi__search_usual_folders(fi__library_search *search) {
    static const char *const patterns[] = {"local/cuda", "local/cuda-*", "lib/*-linux-gnu",
                                           "lib64"};
    for (int i = 0; i < FI__ON_SYSTEM(FI__COUNT(patterns), 0); i++) {
        fi__paths folders = fi__find_files(search->job, "/usr", patterns[i]);
        FI__EACH (const char *, folder, folders)
            if (fi__search_folder(search, *folder)) return true;
    }
    return false;
}

/* The system answers a bare name with the one that is loaded already, even if that will not do. So
   its folders are searched as well. */
static bool fi__search_everywhere(fi__library_search *search) {
    return fi__search_variable(search, "FASTINFER_CUDA_PATH") || fi__search_by_name(search) ||
           fi__search_variable(search, FI__ON_SYSTEM("LD_LIBRARY_PATH", "PATH")) ||
           fi__search_variable(search, "CUDA_HOME") || fi__search_variable(search, "CUDA_PATH") ||
           fi__search_usual_folders(search) || fi__search_variable(search, "VIRTUAL_ENV") ||
           fi__search_variable(search, "CONDA_PREFIX");
}

/* Sets the search's library and returns NULL, or returns why it cannot and what to do. */
static const char *fi__open_component(fi__job *job, const fi__component *component,
                                      fi__library_search *search) {
    search->job = job;
    search->component = component;
    fi__driver driver = fi__open_driver(job);
    int newest = FI__MIN(driver.major, (int)FI__NEWEST_CUDA);
    fi__text wanted = FI__ZERO;
    for (int major = newest; major >= FI__OLDEST_CUDA; major--) {
        const char *file =
            fi__format(job, "%s%d%s", component->file_start, major, component->file_end);
        FI__PUSH(job, search->files, file);
        fi__append(job, &wanted, "%s%s", major < newest ? " or " : "", file);
    }
    if (fi__search_everywhere(search)) return NULL;
    const char *sources = fi__format(
        job,
        "Toolkit or pip's %s%s, or name its folder in FASTINFER_CUDA_PATH, by an absolute path",
        component->package, newest == 12 ? "-cu12" : "");
    if (search->objection)
        return fi__format(
            job,
            "no %s that was found will do: %s. Install the driver's version, from the CUDA %d.%d %s",
            component->title, search->objection, driver.major, driver.minor, sources);
    if (search->refusal)
        return fi__format(job, "cannot load %s from %s", component->title, search->refusal);
    return fi__format(
        job, "cannot find %s (%s, as the driver is for CUDA %d.%d): install the CUDA %d %s",
        component->title, wanted.items, driver.major, driver.minor, newest, sources);
}

/* ---- NVRTC ---- */

static int fi__nvrtc_version(void *nvrtc) {
    int major = 0, minor = 0, (*get_version)(int *major, int *minor);
    if (fi__find_function(nvrtc, "nvrtcVersion", &get_version)) get_version(&major, &minor);
    return 100 * major + minor;
}

/* The GPUs that it compiles for; none if it does not say. */
static fi__ints fi__nvrtc_capabilities(fi__job *job, void *nvrtc) {
    static const char *const names[] = {FI__NVRTC_ARCHITECTURE_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    struct {
        FI__NVRTC_ARCHITECTURE_FUNCTIONS(FI__FUNCTION_POINTER)
    } ask;
    fi__ints capabilities = FI__ZERO;
    if (fi__find_functions(nvrtc, names, &ask)) return capabilities;
    ask.nvrtcGetNumSupportedArchs(&capabilities.count);
    capabilities.items = FI__NEW(job, int, capabilities.count);
    ask.nvrtcGetSupportedArchs(capabilities.items);
    return capabilities;
}

static const char *fi__objection_to_nvrtc(const fi__library_search *search, void *nvrtc) {
    fi__job *job = search->job;
    int version = fi__nvrtc_version(nvrtc);
    if (search->needs.refused_version && version >= search->needs.refused_version)
        return fi__format(job, "is version %d.%d, whose kernels need a newer driver", version / 100,
                          version % 100);
    fi__ints capabilities = fi__nvrtc_capabilities(job, nvrtc);
    FI__EACH (int, capability, capabilities)
        if (*capability == search->needs.capability) return NULL;
    if (!capabilities.count) return NULL;
    return fi__format(job, "is version %d.%d, which cannot compile for this GPU, an sm_%d",
                      version / 100, version % 100, search->needs.capability);
}

/* NVRTC opens this by its bare name, and so may miss the one that lies beside it. */
static void fi__preload_builtins(fi__job *job, void *nvrtc, int version) {
    const char *folder = fi__folder_of(job, fi__library_path(job, nvrtc));
    if (!fi__is_absolute(folder)) return;
    fi__open_library(fi__format(
        job, FI__ON_SYSTEM("%s/libnvrtc-builtins.so.%d.%d", "%s/nvrtc-builtins64_%d%d.dll"), folder,
        version / 100, version % 100));
}

int fi__load_compiler(fi__job *job, void *functions, fi__compiler_needs needs) {
    static const fi__component nvrtc = {"NVRTC", FI__ON_SYSTEM("libnvrtc.so.", "nvrtc64_"),
                                        FI__ON_SYSTEM("", "0_0.dll"), "nvidia-cuda-nvrtc",
                                        fi__objection_to_nvrtc};
    static const char *const names[] = {FI__NVRTC_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    fi__library_search search = FI__ZERO;
    search.needs = needs;
    const char *fault = fi__open_component(job, &nvrtc, &search);
    if (!fault) fault = fi__bind_functions(job, search.library, names, functions);
    if (fault) FI__FAIL_WITHOUT_GPU(job, "%s", fault);
    int version = fi__nvrtc_version(search.library);
    fi__preload_builtins(job, search.library, version);
    return version;
}

/* ---- cuBLASLt ---- */

const char *fi__load_cublaslt(fi__job *job, void *functions, int *version) {
    static const fi__component blas = {"cuBLASLt", FI__ON_SYSTEM("libcublasLt.so.", "cublasLt64_"),
                                       FI__ON_SYSTEM("", ".dll"), "nvidia-cublas", NULL};
    static const char *const names[] = {FI__CUBLASLT_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    fi__library_search search = FI__ZERO;
    const char *fault = fi__open_component(job, &blas, &search);
    if (fault) return fault;
    fi__cublasLtGetVersion *get_version;
    if (fi__find_function(search.library, "cublasLtGetVersion", &get_version))
        *version = (int)get_version();
    return fi__bind_functions(job, search.library, names, functions);
}
