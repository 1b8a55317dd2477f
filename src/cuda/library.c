#include "cuda/library.h"

#include "base/os.h"
#include "base/text.h"

#define FI__FUNCTION_NAME(name, parameters) #name,
#define FI__DRIVER_FILE FI__ON_SYSTEM("libcuda.so.1", "nvcuda.dll")

enum { FI__OLDEST_CUDA = 12, FI__NEWEST_CUDA = 13 };

/* Fills a struct of function pointers in the order of `names`, which ends with NULL. */
static void fi__bind_functions(fi__job *job, void *library, const char *const *names,
                               void *functions) {
    const char *path = fi__library_path(job, library);
    for (int i = 0; names[i]; i++)
        if (!fi__find_function(library, names[i],
                               (char *)functions + (size_t)i * sizeof(void (*)(void))))
            fi__fail(job, FI_ERROR_NO_GPU, "%s lacks %s: replace it with one from CUDA 12 or 13",
                     path, names[i]);
    fi__log(job, "using %s", path);
}

/* ---- The driver, which only the system supplies ---- */

typedef struct fi__driver {
    void *library;
    int major, minor; /* of the newest CUDA that it runs */
} fi__driver;

static fi__driver fi__open_driver(fi__job *job) {
    void *library = fi__open_library(FI__DRIVER_FILE);
    if (!library)
        fi__fail(job, FI_ERROR_NO_GPU,
                 "cannot load the NVIDIA driver, " FI__DRIVER_FILE
                 ": install one for CUDA 12 or later (%s)",
                 fi__library_fault(job));
    int version = 0, (*get_version)(int *version);
    if (!fi__find_function(library, "cuDriverGetVersion", &get_version) || get_version(&version))
        fi__fail(job, FI_ERROR_NO_GPU, "%s is not a working NVIDIA driver: it may be a stub",
                 fi__library_path(job, library));
    fi__driver driver = {library, version / 1000, version % 1000 / 10};
    if (driver.major < FI__OLDEST_CUDA)
        fi__fail(job, FI_ERROR_NO_GPU,
                 "the NVIDIA driver is too old: it is for CUDA %d.%d, and fastinfer needs one for "
                 "CUDA 12 or later",
                 driver.major, driver.minor);
    return driver;
}

void fi__load_driver(fi__job *job, void *functions) {
    static const char *const names[] = {FI__DRIVER_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    fi__bind_functions(job, fi__open_driver(job).library, names, functions);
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

typedef struct fi__library_search {
    fi__job *job;
    fi__paths files;     /* the names that suit the driver, the newest first */
    const char *refusal; /* of the first file that was found and would not load */
    void *library;
} fi__library_search;

/* `name` is the path of a file that exists, or a bare name for the system to look for. */
static bool fi__try_library(fi__library_search *search, const char *name) {
    if ((search->library = fi__open_library(name))) return true;
    fi__job *job = search->job;
    const char *fault = fi__library_fault(job);
    if (!fi__is_absolute(name) && fi__means_missing(fault, name)) return false;
    if (!strstr(fault, name)) fault = fi__format(job, "%s: %s", name, fault);
    fi__log(job, "cannot load %s", fault);
    if (!search->refusal) search->refusal = fault;
    return false;
}

static bool fi__search_process(fi__library_search *search) {
    FI__EACH (const char *, file, search->files)
        if ((search->library = fi__loaded_library(*file))) return true;
    return false;
}

static bool fi__search_system(fi__library_search *search) {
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

static bool fi__search_everywhere(fi__library_search *search) {
    return fi__search_process(search) || fi__search_variable(search, "FASTINFER_CUDA_PATH") ||
           fi__search_system(search) || FI__ON_SYSTEM(false, fi__search_variable(search, "PATH")) ||
           fi__search_variable(search, "CUDA_HOME") || fi__search_variable(search, "CUDA_PATH") ||
           FI__ON_SYSTEM(fi__search_folder(search, "/usr/local/cuda"), false) ||
           fi__search_variable(search, "VIRTUAL_ENV") ||
           fi__search_variable(search, "CONDA_PREFIX");
}

typedef struct fi__component {
    const char *title;
    const char *file_start, *file_end; /* CUDA's major version goes between them */
    const char *package;               /* for pip */
} fi__component;

static void *fi__open_component(fi__job *job, const fi__component *component) {
    fi__driver driver = fi__open_driver(job);
    int newest = FI__MIN(driver.major, (int)FI__NEWEST_CUDA);
    fi__library_search search = {job, FI__ZERO, NULL, NULL};
    fi__text wanted = FI__ZERO;
    for (int major = newest; major >= FI__OLDEST_CUDA; major--) {
        const char *file =
            fi__format(job, "%s%d%s", component->file_start, major, component->file_end);
        FI__PUSH(job, search.files, file);
        fi__append(job, &wanted, "%s%s", major < newest ? " or " : "", file);
    }
    if (fi__search_everywhere(&search)) return search.library;
    if (search.refusal)
        fi__fail(job, FI_ERROR_NO_GPU, "cannot load %s from %s", component->title, search.refusal);
    fi__fail(job, FI_ERROR_NO_GPU,
             "cannot find %s (%s, as the driver is for CUDA %d.%d): install the CUDA %d Toolkit or "
             "pip's %s%s, or name its folder in FASTINFER_CUDA_PATH, by an absolute path",
             component->title, wanted.items, driver.major, driver.minor, newest, component->package,
             newest == 12 ? "-cu12" : "");
}

/* NVRTC opens this by its bare name, and so may miss the one that lies beside it. */
static void fi__preload_builtins(fi__job *job, void *nvrtc) {
    int major = 0, minor = 0, (*get_version)(int *major, int *minor);
    if (fi__find_function(nvrtc, "nvrtcVersion", &get_version)) get_version(&major, &minor);
    const char *folder = fi__folder_of(job, fi__library_path(job, nvrtc));
    if (!fi__is_absolute(folder)) return;
    fi__open_library(fi__format(
        job, FI__ON_SYSTEM("%s/libnvrtc-builtins.so.%d.%d", "%s/nvrtc-builtins64_%d%d.dll"), folder,
        major, minor));
}

void fi__load_compiler(fi__job *job, void *functions) {
    static const fi__component nvrtc = {"NVRTC", FI__ON_SYSTEM("libnvrtc.so.", "nvrtc64_"),
                                        FI__ON_SYSTEM("", "0_0.dll"), "nvidia-cuda-nvrtc"};
    static const char *const names[] = {FI__NVRTC_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    void *library = fi__open_component(job, &nvrtc);
    fi__bind_functions(job, library, names, functions);
    fi__preload_builtins(job, library);
}

void fi__load_cublaslt(fi__job *job, void *functions) {
    static const fi__component blas = {"cuBLASLt", FI__ON_SYSTEM("libcublasLt.so.", "cublasLt64_"),
                                       FI__ON_SYSTEM("", ".dll"), "nvidia-cublas"};
    static const char *const names[] = {FI__CUBLASLT_FUNCTIONS(FI__FUNCTION_NAME) NULL};
    fi__bind_functions(job, fi__open_component(job, &blas), names, functions);
}
