/* fi_gpu: device memory, copies and streams for a program that has no CUDA of its own. */
#include "runtime/runtime.h"

enum { FI__SMALLEST_BLOCK_BYTES = 512, FI__SPARE_BYTES = 256 << 20 };

struct fi_gpu {
    fi__arena memory; /* holds the fi_gpu itself */
    fi__device device;
    fi__memory_pool pool;
    fi__stream stream;
    fi__mutex lock;
    FI__ARRAY(fi__allocation) used;  /* by rising address */
    FI__ARRAY(fi__allocation) spare; /* the oldest first; it has room for all that are used */
};

typedef struct fi__gpu_call {
    fi_gpu *gpu;
    void (*work)(fi__job *job, struct fi__gpu_call *call);
    void *pointer; /* memory or a stream, which is given or returned */
    size_t bytes;
    const fi_tensor *to, *from;
    int number; /* of a device, or of tensors */
} fi__gpu_call;

static void fi__run_gpu_call(fi__job *job, void *data) {
    fi__gpu_call *call = (fi__gpu_call *)data;
    fi__device_scope scope;
    if (!call->gpu) fi__fail(job, FI_ERROR_ARGUMENT, "the GPU is NULL");
    fi__enter_device(job, &scope, &call->gpu->device);
    call->work(job, call);
    fi__undo(job);
}

static fi__gpu_call fi__gpu_call_of(fi_gpu *gpu, void (*work)(fi__job *job, fi__gpu_call *call),
                                    void *pointer) {
    fi__gpu_call call = {gpu, work, pointer, 0, NULL, NULL, 0};
    return call;
}

/* ---- Memory ---- */

/* Four sizes to each power of two, so that a tensor which grows seldom needs a new one. */
static size_t fi__block_bytes(size_t bytes) {
    size_t step = FI__SMALLEST_BLOCK_BYTES;
    while (step < bytes / 8) step *= 2;
    return bytes > SIZE_MAX - step ? bytes : FI__MAX((bytes + step - 1) / step, 1) * step;
}

static int fi__place_among_used(const fi_gpu *gpu, fi__address address) {
    int low = 0, high = gpu->used.count;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (gpu->used.items[middle].address < address) low = middle + 1;
        else high = middle;
    }
    return low;
}

static fi__allocation fi__take_block(fi__allocation *blocks, int *count, int at) {
    fi__allocation block = blocks[at];
    memmove(&blocks[at], &blocks[at + 1], (size_t)(--*count - at) * sizeof block);
    return block;
}

/* The lowest, so that addresses recur in whatever order they were freed; or -1. */
static int fi__find_spare(const fi_gpu *gpu, size_t bytes) {
    const fi__allocation *spare = gpu->spare.items;
    int best = -1;
    for (int at = 0; at < gpu->spare.count; at++)
        if (spare[at].bytes == bytes && (best < 0 || spare[at].address < spare[best].address))
            best = at;
    return best;
}

static void fi__shed_spare(fi_gpu *gpu, size_t kept) {
    size_t bytes = 0;
    FI__EACH (fi__allocation, block, gpu->spare) bytes += block->bytes;
    while (bytes > kept) {
        fi__allocation oldest = fi__take_block(gpu->spare.items, &gpu->spare.count, 0);
        bytes -= oldest.bytes;
        fi__free_device(&oldest);
    }
}

static fi__allocation fi__new_block(fi__job *job, fi_gpu *gpu, size_t bytes) {
    fi__allocation block = {&gpu->stream, 0, 0};
    fi__shed_spare(gpu, FI__SPARE_BYTES);
    if (fi__try_reserving(job, &block, bytes)) return block;
    fi__shed_spare(gpu, 0);
    fi__reserve_device(job, &block, bytes);
    return block;
}

static void fi__allocate_on_gpu(fi__job *job, fi__gpu_call *call) {
    fi_gpu *gpu = call->gpu;
    fi__cleanup locked;
    fi__lock(job, &locked, &gpu->lock);
    FI__RESERVE(job, &gpu->memory, gpu->used, gpu->used.count + 1);
    FI__RESERVE(job, &gpu->memory, gpu->spare, gpu->used.count + gpu->spare.count + 1);
    size_t bytes = fi__block_bytes(call->bytes);
    int at = fi__find_spare(gpu, bytes);
    fi__allocation block = at < 0 ? fi__new_block(job, gpu, bytes)
                                  : fi__take_block(gpu->spare.items, &gpu->spare.count, at);
    at = fi__place_among_used(gpu, block.address);
    fi__allocation *place = &gpu->used.items[at];
    memmove(place + 1, place, (size_t)(gpu->used.count++ - at) * sizeof block);
    *place = block;
    call->pointer = fi__pointer_to(block.address);
    fi__undo(job);
}

void *fi_gpu_allocate(fi_gpu *gpu, size_t bytes, fi_error *error) {
    fi__gpu_call call = fi__gpu_call_of(gpu, fi__allocate_on_gpu, NULL);
    call.bytes = bytes;
    fi__attempt(NULL, error, fi__run_gpu_call, &call);
    return call.pointer;
}

void fi_gpu_free(fi_gpu *gpu, void *data) {
    if (!gpu || !data) return;
    fi__mutex_lock(&gpu->lock);
    int at = fi__place_among_used(gpu, fi__address_of(data));
    if (at < gpu->used.count && gpu->used.items[at].address == fi__address_of(data))
        gpu->spare.items[gpu->spare.count++] =
            fi__take_block(gpu->used.items, &gpu->used.count, at);
    fi__mutex_unlock(&gpu->lock);
}

static void fi__trim_gpu(fi__job *job, fi__gpu_call *call) {
    fi__cleanup locked;
    fi__lock(job, &locked, &call->gpu->lock);
    fi__shed_spare(call->gpu, 0);
    fi__undo(job);
}

void fi_gpu_trim(fi_gpu *gpu) {
    fi__gpu_call call = fi__gpu_call_of(gpu, fi__trim_gpu, NULL);
    fi__attempt(NULL, NULL, fi__run_gpu_call, &call);
}

/* ---- Copies and streams ---- */

static void fi__start_copy(fi__job *job, const fi__device *device, const fi_tensor *to,
                           const fi_tensor *from, void *stream) {
    size_t bytes = fi_tensor_bytes(from);
    fi__address target = fi__address_of(to->data), source = fi__address_of(from->data);
    if (!bytes) return;
    if (!target || !source) fi__fail(job, FI_ERROR_ARGUMENT, "a tensor to copy has no data");
    if (from->memory == FI_MEMORY_HOST && to->memory == FI_MEMORY_HOST)
        memmove(to->data, from->data, bytes);
    else if (from->memory == FI_MEMORY_HOST)
        FI__CUDA(job, device, cuMemcpyHtoDAsync_v2, target, from->data, bytes, stream);
    else if (to->memory == FI_MEMORY_HOST)
        FI__CUDA(job, device, cuMemcpyDtoHAsync_v2, to->data, source, bytes, stream);
    else FI__CUDA(job, device, cuMemcpyDtoDAsync_v2, target, source, bytes, stream);
}

static void fi__abandon_copies(void *data) {
    const fi__gpu_call *call = (const fi__gpu_call *)data;
    call->gpu->device.cuStreamSynchronize(call->pointer);
}

static void fi__copy_tensors(fi__job *job, fi__gpu_call *call) {
    if (call->number && (!call->to || !call->from))
        fi__fail(job, FI_ERROR_ARGUMENT, "an array of tensors is NULL");
    fi__stream stream = call->gpu->stream;
    stream.handle = call->pointer;
    fi__forbid_capture(job, &stream, "a copy cannot be waited for");
    fi__cleanup started;
    fi__defer(job, &started, fi__abandon_copies, call);
    for (int i = 0; i < call->number; i++)
        fi__start_copy(job, stream.device, &call->to[i], &call->from[i], stream.handle);
    fi__dismiss(job);
    FI__CUDA(job, stream.device, cuStreamSynchronize, stream.handle);
}

fi_status fi_gpu_copy(fi_gpu *gpu, const fi_tensor *to, const fi_tensor *from, int count,
                      void *stream, fi_error *error) {
    fi__gpu_call call = {gpu, fi__copy_tensors, stream, 0, to, from, count};
    return fi__attempt(NULL, error, fi__run_gpu_call, &call);
}

static void fi__create_stream(fi__job *job, fi__gpu_call *call) {
    FI__CUDA(job, &call->gpu->device, cuStreamCreate, &call->pointer, 0);
}

void *fi_gpu_create_stream(fi_gpu *gpu, fi_error *error) {
    fi__gpu_call call = fi__gpu_call_of(gpu, fi__create_stream, NULL);
    return fi__attempt(NULL, error, fi__run_gpu_call, &call) == FI_OK ? call.pointer : NULL;
}

static void fi__destroy_stream(fi__job *job, fi__gpu_call *call) {
    FI__CUDA(job, &call->gpu->device, cuStreamDestroy_v2, call->pointer);
}

void fi_gpu_free_stream(fi_gpu *gpu, void *stream) {
    fi__gpu_call call = fi__gpu_call_of(gpu, fi__destroy_stream, stream);
    if (stream) fi__attempt(NULL, NULL, fi__run_gpu_call, &call);
}

/* ---- Opening and closing ---- */

static void fi__count_gpus(fi__job *job, void *count) {
    *(int *)count = fi__count_devices(job, FI__NEW(job, fi__device, 1));
    if (!*(int *)count) FI__FAIL_WITHOUT_GPU(job, "%s", "the NVIDIA driver sees no GPU");
}

int fi_gpu_count(fi_error *error) {
    int count = 0;
    fi__attempt(NULL, error, fi__count_gpus, &count);
    return count;
}

static void fi__open_gpu(fi__job *job, void *data) {
    fi__gpu_call *call = (fi__gpu_call *)data;
    if (call->number < 0) fi__fail(job, FI_ERROR_ARGUMENT, "%d is not a GPU", call->number);
    fi__arena memory = FI__ZERO;
    fi_gpu *gpu = call->gpu = FI__KEEP(job, &memory, fi_gpu, 1);
    gpu->memory = memory;
    fi__mutex_init(&gpu->lock);
    fi__device_scope scope;
    fi__open_device(job, &gpu->device, call->number);
    fi__enter_device(job, &scope, &gpu->device);
    fi__open_pool(job, &gpu->pool, &gpu->device);
    gpu->stream.device = &gpu->device;
    gpu->stream.pool = &gpu->pool;
    FI__CUDA(job, &gpu->device, cuStreamCreate, &gpu->stream.handle, FI__CU_STREAM_NON_BLOCKING);
    fi__undo(job);
}

fi_gpu *fi_gpu_open(int device, fi_error *error) {
    fi__gpu_call call = {NULL, NULL, NULL, 0, NULL, NULL, device};
    if (fi__attempt(NULL, error, fi__open_gpu, &call) == FI_OK) return call.gpu;
    fi_gpu_close(call.gpu);
    return NULL;
}

static void fi__clear_gpu(fi__job *job, fi__gpu_call *call) {
    fi_gpu *gpu = call->gpu;
    fi__trim_gpu(job, call);
    if (gpu->stream.handle) gpu->device.cuStreamDestroy_v2(gpu->stream.handle);
    fi__close_pool(&gpu->pool);
}

void fi_gpu_close(fi_gpu *gpu) {
    if (!gpu) return;
    fi__gpu_call call = fi__gpu_call_of(gpu, fi__clear_gpu, NULL);
    if (gpu->device.context) fi__attempt(NULL, NULL, fi__run_gpu_call, &call);
    fi__close_device(&gpu->device);
    fi__mutex_destroy(&gpu->lock);
    const fi_options defaults = FI__ZERO;
    fi__arena_free(&defaults, &gpu->memory);
}
