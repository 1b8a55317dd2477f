#include "cuda/memory.h"

enum {
    FI__SMALLEST_PINNED_BYTES = 4096,
    FI__LARGEST_PINNED_BYTES = 256 << 20 /* the system cannot page it out */
};

void fi__open_pool(fi__job *job, fi__memory_pool *pool, const fi__device *device) {
    pool->device = device;
    pool->limit = job->options->memory_limit ? job->options->memory_limit : SIZE_MAX;
    fi__mutex_init(&pool->lock);
    fi__CUmemPoolProps properties = FI__ZERO;
    properties.allocation_type = FI__CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location_type = FI__CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location = device->handle;
    /* Some GPUs have no pools, and a limit on the address space may forbid one. */
    void *handle = NULL;
    if (device->cuMemPoolCreate(&handle, &properties)) return;
    pool->handle = handle;
    FI__CUDA(job, device, cuStreamCreate, &pool->stream, FI__CU_STREAM_NON_BLOCKING);
}

void fi__close_pool(fi__memory_pool *pool) {
    if (!pool->device) return;
    fi__free_spare_pinned(pool);
    if (pool->stream) pool->device->cuStreamDestroy_v2(pool->stream);
    if (pool->handle) pool->device->cuMemPoolDestroy(pool->handle);
    fi__mutex_destroy(&pool->lock);
}

/* `total` is a field of `held`. */
static void fi__add_to_held(fi__memory_pool *pool, size_t *total, int64_t bytes) {
    fi__mutex_lock(&pool->lock);
    *total += (size_t)bytes;
    fi__mutex_unlock(&pool->lock);
}

/* ---- On the device ---- */

static bool fi__claim_room(fi__memory_pool *pool, size_t bytes) {
    fi__mutex_lock(&pool->lock);
    bool fits = bytes <= pool->limit - pool->held.weight_bytes - pool->held.working_bytes;
    if (fits) pool->held.working_bytes += bytes;
    fi__mutex_unlock(&pool->lock);
    return fits;
}

fi__allocation fi__count_as_weights(fi__allocation *allocation) {
    fi__allocation weights = {NULL, allocation->address, allocation->bytes};
    fi__memory_pool *pool = allocation->stream->pool;
    fi__mutex_lock(&pool->lock);
    pool->held.working_bytes -= allocation->bytes;
    pool->held.weight_bytes += allocation->bytes;
    fi__mutex_unlock(&pool->lock);
    allocation->address = allocation->bytes = 0;
    return weights;
}

static void fi__free_address(const fi__memory_pool *pool, fi__address address) {
    if (!pool->stream) {
        pool->device->cuMemFree_v2(address);
        return;
    }
    pool->device->cuMemFreeAsync(address, pool->stream);
    pool->device->cuStreamSynchronize(pool->stream); /* only then can other programs have it */
}

void fi__free_weights(fi__memory_pool *pool, const fi__allocation *weights) {
    fi__free_address(pool, weights->address);
    fi__add_to_held(pool, &pool->held.weight_bytes, -(int64_t)weights->bytes);
}

void fi__free_device(void *allocation) {
    fi__allocation *memory = (fi__allocation *)allocation;
    if (!memory->bytes) return;
    memory->stream->device->cuStreamSynchronize(memory->stream->handle);
    fi__memory_pool *pool = memory->stream->pool;
    fi__free_address(pool, memory->address);
    fi__add_to_held(pool, &pool->held.working_bytes, -(int64_t)memory->bytes);
    memory->address = memory->bytes = 0;
}

static bool fi__allocate_device(fi__job *job, fi__allocation *allocation, size_t bytes) {
    fi__memory_pool *pool = allocation->stream->pool;
    const fi__device *device = pool->device;
    if (!fi__claim_room(pool, bytes)) return false;
    fi__address address = 0;
    int status = pool->stream
                     ? device->cuMemAllocFromPoolAsync(&address, bytes, pool->handle, pool->stream)
                     : device->cuMemAlloc_v2(&address, bytes);
    if (status) fi__add_to_held(pool, &pool->held.working_bytes, -(int64_t)bytes);
    if (status == FI__CUDA_ERROR_OUT_OF_MEMORY) return false;
    fi__check_cuda(job, device, status, "cuMemAlloc");
    allocation->address = address;
    allocation->bytes = bytes;
    /* After this, every stream may use it. */
    if (pool->stream) FI__CUDA(job, device, cuStreamSynchronize, pool->stream);
    return true;
}

/* Growing waits for the stream and makes graphs stale, so what has to grow takes room to spare. */
bool fi__try_reserving(fi__job *job, fi__allocation *allocation, size_t bytes) {
    if (bytes <= allocation->bytes) return true;
    fi__forbid_capture(job, allocation->stream, "device memory cannot grow");
    size_t ample = allocation->bytes + allocation->bytes / 2;
    fi__free_device(allocation);
    return (ample > bytes && fi__allocate_device(job, allocation, ample)) ||
           fi__allocate_device(job, allocation, bytes);
}

void fi__reserve_device(fi__job *job, fi__allocation *allocation, size_t bytes) {
    if (fi__try_reserving(job, allocation, bytes)) return;
    fi__memory_pool *pool = allocation->stream->pool;
    fi__mutex_lock(&pool->lock);
    size_t held = pool->held.weight_bytes + pool->held.working_bytes;
    fi__mutex_unlock(&pool->lock);
    if (bytes > pool->limit - held)
        fi__fail(job, FI_ERROR_MEMORY,
                 "%zu bytes of GPU memory, with the %zu that are held, exceed the limit of %zu",
                 bytes, held, pool->limit);
    fi__fail(job, FI_ERROR_MEMORY, "out of GPU memory, asking for %zu bytes", bytes);
}

/* ---- Pinned ---- */

static fi__pinned fi__take_spare(fi__memory_pool *pool, size_t least, size_t most) {
    fi__mutex_lock(&pool->lock);
    fi__pinned *link = &pool->spare;
    while (link->data && (link->bytes < least || link->bytes > most))
        link = (fi__pinned *)link->data;
    fi__pinned taken = *link;
    if (taken.data) *link = *(const fi__pinned *)taken.data;
    fi__mutex_unlock(&pool->lock);
    return taken;
}

/* Sizes are powers of two, so that what one context outgrows fits another. */
fi__pinned fi__take_pinned(fi__job *job, fi__memory_pool *pool, size_t bytes) {
    fi__pinned none = FI__ZERO;
    if (bytes > FI__LARGEST_PINNED_BYTES) return none;
    size_t size = FI__SMALLEST_PINNED_BYTES;
    while (size < bytes) size *= 2;
    fi__pinned taken = fi__take_spare(pool, size, size);
    if (taken.data) return taken;
    int status = pool->device->cuMemAllocHost_v2(&taken.data, size);
    if (status == FI__CUDA_ERROR_OUT_OF_MEMORY) return none;
    fi__check_cuda(job, pool->device, status, "cuMemAllocHost");
    taken.bytes = size;
    fi__add_to_held(pool, &pool->held.pinned_bytes, (int64_t)size);
    return taken;
}

void fi__return_pinned(fi__memory_pool *pool, fi__pinned pinned) {
    if (!pinned.data) return;
    fi__mutex_lock(&pool->lock);
    *(fi__pinned *)pinned.data = pool->spare;
    pool->spare = pinned;
    fi__mutex_unlock(&pool->lock);
}

void fi__free_spare_pinned(fi__memory_pool *pool) {
    for (fi__pinned spare; (spare = fi__take_spare(pool, 0, SIZE_MAX)).data;) {
        pool->device->cuMemFreeHost(spare.data);
        fi__add_to_held(pool, &pool->held.pinned_bytes, -(int64_t)spare.bytes);
    }
}

fi__pointer_kind fi__pointer_kind_of(fi__job *job, const fi__device *device, const void *data) {
    int attributes[] = {FI__CU_POINTER_ATTRIBUTE_MEMORY_TYPE, FI__CU_POINTER_ATTRIBUTE_IS_MANAGED,
                        FI__CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    int type = 0, is_managed = 0, ordinal = 0;
    void *answers[] = {&type, &is_managed, &ordinal};
    FI__CUDA(job, device, cuPointerGetAttributes, FI__COUNT(attributes), attributes, answers,
             (uintptr_t)data);
    if (type == FI__CU_MEMORYTYPE_DEVICE && !is_managed && ordinal != device->handle)
        return FI__ON_ANOTHER_GPU;
    return type ? FI__ACCESSIBLE : FI__UNKNOWN_TO_CUDA;
}
