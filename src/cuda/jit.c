#include "cuda/jit.h"

#include "base/os.h"
#include "base/text.h"
#include "fastinfer_kernels.cuh"

enum { FI__FILE_COUNT = FI__COUNT(fi__kernel_files) };

fi__kernel *fi__register_kernel(fi__job *job, fi__jit *jit, const char *name, const char *source) {
    fi__key text = fi__mix_string(0, source);
    fi__kernel *kernel = (fi__kernel *)fi__table_get(&jit->by_source, text);
    if (kernel) return kernel;
    kernel = FI__KEEP(job, jit->arena, fi__kernel, 1);
    kernel->name = fi__keep_string(job, jit->arena, name);
    kernel->source = fi__keep_string(job, jit->arena, source);
    fi__table_put(job, jit->arena, &jit->by_source, text, kernel);
    return kernel;
}

fi__key fi__library_key(fi__jit *jit) {
    if (jit->library_key) return jit->library_key;
    fi__key key = fi__mix_string(0, FI_VERSION);
    for (int i = 0; i < FI__FILE_COUNT; i++)
        for (const char *const *line = fi__kernel_files[i].lines; *line; line++)
            key = fi__mix_string(key, *line);
    return jit->library_key = key;
}

static bool fi__runs_as_another(const fi__device *device) {
    return device->card.capability != device->real_card.capability;
}

static fi__key fi__binary_key(fi__jit *jit, const fi__device *device, const fi__kernel *kernel) {
    fi__key environment = fi__mix(fi__library_key(jit), (uint64_t)device->card.capability);
    if (fi__runs_as_another(device))
        environment = fi__mix(environment, (uint64_t)device->real_card.capability);
    return fi__mix_string(environment, kernel->source);
}

bool fi__is_compiled(fi__job *job, fi__jit *jit, const fi__device *device, const fi__kernel *kernel,
                     bool looks_on_disk) {
    if (kernel->function) return true;
    fi__key key = fi__binary_key(jit, device, kernel);
    return fi__held_record(&jit->records, FI__KERNEL_RECORD, key) ||
           (looks_on_disk && jit->nvrtc.version &&
            fi__cache_read(job, &jit->records, FI__KERNEL_RECORD, key, jit->nvrtc.version));
}

static void fi__load_nvrtc(fi__job *job, void *data) {
    fi__nvrtc *nvrtc = (fi__nvrtc *)data;
    if (!nvrtc->version) nvrtc->version = fi__load_compiler(job, nvrtc, nvrtc->needs);
}

bool fi__can_compile(const fi__job *job, fi__jit *jit, const fi__device *device) {
    jit->nvrtc.needs.capability = device->real_card.capability;
    return fi__attempt(job->options, NULL, fi__load_nvrtc, &jit->nvrtc) == FI_OK;
}

typedef struct fi__compilation {
    fi__kernel *kernel;
    fi__key key;
    const char *source;
    void *program;
    int status;
} fi__compilation;

struct fi__batch {
    fi__jit *jit;
    const fi__device *device;
    fi__nvrtc nvrtc; /* its own copy, since another may be loaded meanwhile */
    const char *headers[FI__FILE_COUNT], *header_names[FI__FILE_COUNT];
    FI__ARRAY(const char *) options;
    fi__table taken;                   /* the kernels that it has been given */
    FI__ARRAY(fi__compilation *) work; /* the queue's mutex guards the list */
    fi__queue queue;
    fi__cleanup cleanup;
};

static void fi__prepare_batch(fi__job *job, fi__batch *batch) {
    const fi__card *card = &batch->device->real_card;
    batch->nvrtc = batch->jit->nvrtc;
    for (int i = 0; i < FI__FILE_COUNT; i++) {
        fi__text text = FI__ZERO;
        for (const char *const *line = fi__kernel_files[i].lines; *line; line++)
            fi__append_string(job, &text, *line);
        batch->headers[i] = text.items;
        batch->header_names[i] = fi__kernel_files[i].name;
    }
    const char *architecture = fi__format(job, "-arch=sm_%d%s", card->capability,
                                          card->features & FI__ONE_ARCHITECTURE ? "a" : "");
    FI__PUSH(job, batch->options, architecture);
    FI__PUSH(job, batch->options, "-std=c++17");
    if (batch->nvrtc.version >= 1204) FI__PUSH(job, batch->options, "--minimal");
    /* Ours makes its cache redundant. */
    if (batch->nvrtc.version >= 1209) FI__PUSH(job, batch->options, "--no-cache");
}

static void fi__compile_one(void *data, int index) {
    fi__batch *batch = (fi__batch *)data;
    fi__mutex_lock(&batch->queue.mutex);
    fi__compilation *c = batch->work.items[index];
    fi__mutex_unlock(&batch->queue.mutex);
    c->status =
        batch->nvrtc.nvrtcCreateProgram(&c->program, c->source, c->kernel->name, FI__FILE_COUNT,
                                        batch->headers, batch->header_names);
    if (!c->status)
        c->status = batch->nvrtc.nvrtcCompileProgram(c->program, batch->options.count,
                                                     batch->options.items);
}

static void fi__drop_batch(void *data) {
    fi__batch *batch = (fi__batch *)data;
    fi__close_queue(&batch->queue);
    FI__EACH (fi__compilation *, c, batch->work)
        if ((*c)->program) batch->nvrtc.nvrtcDestroyProgram(&(*c)->program);
}

/* Returns the driver's status. It refuses what a much newer NVRTC made, as may be in an engine from
   another machine. */
static int fi__load_binary(fi__job *job, const fi__device *device, fi__kernel *kernel,
                           const void *binary) {
    void *module = kernel->module, *function = NULL;
    int status = module ? 0 : device->cuModuleLoadData(&module, binary);
    if (status) return status;
    kernel->module = module;
    FI__CUDA(job, device, cuModuleGetFunction, &function, module, kernel->name);
    FI__CUDA(job, device, cuFuncSetAttribute, function,
             FI__CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device->card.shared_bytes);
    /* The rest of a multiprocessor's on-chip memory is L1. The driver rounds the share up to one
       that the hardware has, and so to that of the card which this one runs as. */
    int percent = 100 * device->card.shared_bytes / device->real_card.shared_bytes;
    if (kernel->prefers_shared_memory || percent < 100)
        FI__CUDA(job, device, cuFuncSetAttribute, function,
                 FI__CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, percent);
    if (kernel->has_large_clusters)
        FI__CUDA(job, device, cuFuncSetAttribute, function,
                 FI__CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    kernel->function = function;
    return 0;
}

static bool fi__is_bad_image(int status) {
    return status == FI__CUDA_ERROR_INVALID_IMAGE || status == FI__CUDA_ERROR_NO_BINARY_FOR_GPU ||
           status == FI__CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
}

/* False if the kernel is too new for the driver. */
static bool fi__collect(fi__job *job, const fi__batch *batch, const fi__compilation *c) {
    const fi__nvrtc *nvrtc = &batch->nvrtc;
    const fi__device *device = batch->device;
    size_t size = 0;
    if (c->status || nvrtc->nvrtcGetCUBINSize(c->program, &size)) {
        if (c->program) nvrtc->nvrtcGetProgramLogSize(c->program, &size);
        char *log = FI__NEW(job, char, size + 1);
        if (size) nvrtc->nvrtcGetProgramLog(c->program, log);
        fi__fail(job, FI_ERROR_CUDA, "NVRTC cannot compile the kernel %s for sm_%d (error %d): %s",
                 c->kernel->name, device->card.capability, c->status, log);
    }
    char *binary = FI__NEW(job, char, size);
    nvrtc->nvrtcGetCUBIN(c->program, binary);
    fi__log(job, "compiled %s %016llx", c->kernel->name, (unsigned long long)c->key);
    int status = fi__load_binary(job, device, c->kernel, binary);
    if (fi__is_bad_image(status) && nvrtc->version > device->driver_version) return false;
    fi__check_cuda(job, device, status, "cuModuleLoadData");
    fi__record record = {FI__KERNEL_RECORD, c->key, binary, size};
    fi__cache_write(job, &batch->jit->records, record, nvrtc->version);
    return true;
}

fi__batch *fi__open_batch(fi__job *job, fi__jit *jit, const fi__device *device) {
    fi__batch *batch = FI__NEW(job, fi__batch, 1);
    batch->jit = jit;
    batch->device = device;
    jit->nvrtc.needs.capability = device->real_card.capability;
    fi__open_queue(&batch->queue, fi__compile_one, batch);
    fi__defer(job, &batch->cleanup, fi__drop_batch, batch);
    return batch;
}

/* The code must be this GPU's, but the source picks its instructions as it would on the other. */
static const char *fi__source_for(fi__job *job, const fi__device *device,
                                  const fi__kernel *kernel) {
    if (!fi__runs_as_another(device)) return kernel->source;
    return fi__format(job, "#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ %d0\n#line 1\n%s",
                      device->card.capability, kernel->source);
}

static void fi__load_or_queue(fi__job *job, fi__batch *batch, fi__kernel *kernel) {
    fi__jit *jit = batch->jit;
    if (kernel->function || fi__item_at(&batch->taken, (uintptr_t)kernel)) return;
    (void)FI__TOUCH(job, bool, batch->taken, (uintptr_t)kernel);
    fi__compilation c = {kernel, fi__binary_key(jit, batch->device, kernel), NULL, NULL, 0};
    const char *binary = fi__held_record(&jit->records, FI__KERNEL_RECORD, c.key);
    if (binary && !fi__load_binary(job, batch->device, kernel, binary)) return;
    fi__load_nvrtc(job, &jit->nvrtc);
    binary = fi__cache_read(job, &jit->records, FI__KERNEL_RECORD, c.key, jit->nvrtc.version);
    if (binary && !fi__load_binary(job, batch->device, kernel, binary)) return;
    if (!batch->work.count) fi__prepare_batch(job, batch);
    c.source = fi__source_for(job, batch->device, kernel);
    fi__cleanup locked;
    fi__compilation *kept = FI__COPY(job, &job->scratch, fi__compilation, &c, 1);
    fi__lock(job, &locked, &batch->queue.mutex);
    FI__PUSH(job, batch->work, kept);
    fi__undo(job);
}

/* NVRTC parses one program at a time, and then optimises them side by side. So the quick ones are
   parsed while the last of the slow ones finish. */
void fi__add_to_batch(fi__job *job, fi__batch *batch, const fi__kernel_list *kernels) {
    for (int is_quick = 0; is_quick < 2; is_quick++)
        FI__EACH (fi__kernel *, kernel, *kernels)
            if ((*kernel)->is_quick == is_quick) fi__load_or_queue(job, batch, *kernel);
    fi__extend_queue(&batch->queue, batch->work.count);
}

/* A driver usually loads what a slightly newer NVRTC makes, and only trying tells. */
void fi__finish_batch(fi__job *job, fi__batch *batch) {
    fi__nvrtc *nvrtc = &batch->jit->nvrtc;
    fi__kernel_list left = FI__ZERO;
    if (batch->work.count) fi__finish_queue(job, "compiling", &batch->queue);
    FI__EACH (fi__compilation *, c, batch->work)
        if (!(*c)->kernel->function && (left.count || !fi__collect(job, batch, *c)))
            FI__PUSH(job, left, (*c)->kernel);
    fi__undo(job);
    if (!left.count) return;
    if (nvrtc->version == batch->nvrtc.version) {
        nvrtc->needs.refused_version = nvrtc->version;
        nvrtc->version = 0;
    }
    fi__load_kernels(job, batch->jit, batch->device, &left);
}

void fi__load_kernels(fi__job *job, fi__jit *jit, const fi__device *device,
                      const fi__kernel_list *kernels) {
    fi__batch *batch = fi__open_batch(job, jit, device);
    fi__add_to_batch(job, batch, kernels);
    fi__finish_batch(job, batch);
}

void fi__unload_kernels(const fi__jit *jit, const fi__device *device) {
    for (size_t i = 0; i < jit->by_source.capacity; i++) {
        const fi__kernel *kernel = (const fi__kernel *)jit->by_source.entries[i].item;
        if (kernel && kernel->module) device->cuModuleUnload(kernel->module);
    }
}
