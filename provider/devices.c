/* Tensors on the GPU: their memory, the copies to and from it, and streams. */
#include "provider.h"

fi_gpu *gpu_of(device *d, fi_error *error) {
    error->status = FI_OK;
    lock(&d->factory->lock);
    if (!d->gpu) d->gpu = fi_gpu_open(d->number, error);
    fi_gpu *gpu = d->gpu;
    unlock(&d->factory->lock);
    return gpu;
}

static bool is_on_host(const OrtMemoryDevice *place) {
    return ort.MemoryDevice_GetDeviceType(place) == OrtMemoryInfoDeviceType_CPU ||
           ort.MemoryDevice_GetMemoryType(place) != OrtDeviceMemoryType_DEFAULT;
}

/* NULL unless it is one of our GPUs. */
static device *device_at(factory *f, const OrtMemoryDevice *place) {
    uint32_t number = ort.MemoryDevice_GetDeviceId(place);
    bool is_ours = !is_on_host(place) && ort.MemoryDevice_GetVendorId(place) == NVIDIA &&
                   number < f->device_count && f->devices[number].number != FI_DEVICE_CPU;
    return is_ours ? &f->devices[number] : NULL;
}

OrtStatus *view_tensor(const OrtValue *value, fi_tensor *tensor) {
    int element = 0;
    const int64_t *shape = NULL;
    size_t rank = 0;
    OrtStatus *status =
        ort.GetTensorElementTypeAndShapeDataReference(value, &element, &shape, &rank);
    if (!status) status = ort.GetTensorMutableData((OrtValue *)value, &tensor->data);
    if (status) return status;
    tensor->type = (fi_type)element;
    tensor->rank = (int)rank; /* a run refuses one that is too high */
    for (size_t axis = 0; axis < rank && axis < FI_MAX_RANK; axis++)
        tensor->shape[axis] = shape[axis];
    tensor->memory =
        is_on_host(ort.Value_GetMemoryDevice(value)) ? FI_MEMORY_HOST : FI_MEMORY_DEVICE;
    if (tensor->data || rank > FI_MAX_RANK || !fi_tensor_bytes(tensor)) return NULL;
    return ort.CreateStatus(ORT_FAIL,
                            "fastinfer: out of GPU memory for a tensor of ONNX Runtime's");
}

/* ---- The allocator ---- */

static void *allocate(OrtAllocator *self, size_t bytes) {
    device *d = (device *)self;
    fi_error error;
    fi_gpu *gpu = gpu_of(d, &error);
    void *data = gpu ? fi_gpu_allocate(gpu, bytes, &error) : NULL;
    if (!data) log_line(d->factory->logger, ORT_LOGGING_LEVEL_ERROR, error.message);
    return data;
}

static void release(OrtAllocator *self, void *data) {
    if (data) fi_gpu_free(((device *)self)->gpu, data);
}

static const OrtMemoryInfo *memory_of(const OrtAllocator *self) {
    return ((const device *)self)->memory;
}

/* All sessions on a GPU share its one allocator, which lives as long as the factory. */
static OrtStatus *lend_allocator(OrtEpFactory *self, const OrtMemoryInfo *info,
                                 const OrtKeyValuePairs *options, OrtAllocator **made) {
    device *d = info ? device_at((factory *)self, ort.MemoryInfo_GetMemoryDevice(info)) : NULL;
    (void)options;
    *made = d ? &d->allocator : NULL;
    return NULL;
}

static void keep_allocator(OrtEpFactory *self, OrtAllocator *made) { (void)self, (void)made; }

/* ---- Copies ---- */

static factory *factory_of(const OrtDataTransferImpl *self) {
    return (factory *)((const char *)self - offsetof(factory, transfer));
}

/* The GPU that does the copy, or NULL. */
static device *copier(factory *f, const OrtMemoryDevice *from, const OrtMemoryDevice *to) {
    if (is_on_host(from)) return device_at(f, to);
    return is_on_host(to) || device_at(f, to) ? device_at(f, from) : NULL;
}

static bool can_copy(const OrtDataTransferImpl *self, const OrtMemoryDevice *from,
                     const OrtMemoryDevice *to) {
    return copier(factory_of(self), from, to) != NULL;
}

/* Whatever its type. */
static fi_tensor bytes_of(job *j, const OrtValue *value) {
    fi_tensor tensor = {FI_U8, 1, {0}, NULL, FI_MEMORY_DEVICE, 0, NULL};
    size_t bytes = 0;
    ORT(GetTensorSizeInBytes, value, &bytes);
    ORT(GetTensorMutableData, (OrtValue *)value, &tensor.data);
    tensor.shape[0] = (int64_t)bytes;
    if (is_on_host(ort.Value_GetMemoryDevice(value))) tensor.memory = FI_MEMORY_HOST;
    return tensor;
}

typedef struct copies {
    factory *factory;
    const OrtValue **from;
    OrtValue **to;
    OrtSyncStream **streams;
    size_t count;
} copies;

static device *copier_of(const copies *c, size_t i) {
    return copier(c->factory, ort.Value_GetMemoryDevice(c->from[i]),
                  ort.Value_GetMemoryDevice(c->to[i]));
}

static void *stream_of(const copies *c, size_t i) {
    return c->streams && c->streams[i] ? ort.SyncStream_GetHandle(c->streams[i]) : NULL;
}

/* Neighbours on one GPU and one stream share a wait. */
static void copy_all(job *j, void *data) {
    const copies *c = (const copies *)data;
    fi_tensor *from = NEW(fi_tensor, 2 * c->count), *to = from + c->count;
    for (size_t first = 0, i = 0; i < c->count; i++) {
        from[i] = bytes_of(j, c->from[i]);
        to[i] = bytes_of(j, c->to[i]);
        device *d = copier_of(c, i);
        if (!d || from[i].shape[0] != to[i].shape[0])
            fail(j, ORT_INVALID_ARGUMENT, "cannot copy between these two tensors");
        if (i + 1 < c->count && copier_of(c, i + 1) == d && stream_of(c, i + 1) == stream_of(c, i))
            continue;
        fi_error error;
        fi_gpu *gpu = gpu_of(d, &error);
        if (gpu)
            fi_gpu_copy(gpu, to + first, from + first, (int)(i + 1 - first), stream_of(c, i),
                        &error);
        check(j, status_of(&error));
        first = i + 1;
    }
}

static OrtStatus *copy_tensors(OrtDataTransferImpl *self, const OrtValue **from, OrtValue **to,
                               OrtSyncStream **streams, size_t count) {
    copies c = {factory_of(self), from, to, streams, count};
    return attempt(copy_all, &c);
}

static void keep_transfer(OrtDataTransferImpl *self) { (void)self; }

static OrtStatus *lend_transfer(OrtEpFactory *self, OrtDataTransferImpl **made) {
    factory *f = (factory *)self;
    *made = f->devices->number == FI_DEVICE_CPU ? NULL : &f->transfer;
    return NULL;
}

/* ---- Streams. Runs and copies wait, so there is never anything to notify or flush. ---- */

typedef struct stream {
    OrtSyncStreamImpl base;
    void *handle;
    fi_gpu *owner; /* NULL if it is the caller's */
} stream;

static void keep_notification(OrtSyncNotificationImpl *self) { (void)self; }
static OrtStatus *has_happened(OrtSyncNotificationImpl *self) { return (void)self, NULL; }
static OrtStatus *has_happened_for(OrtSyncNotificationImpl *self, OrtSyncStream *consumer) {
    return (void)self, (void)consumer, NULL;
}

static OrtStatus *lend_notification(OrtSyncStreamImpl *self, OrtSyncNotificationImpl **made) {
    static OrtSyncNotificationImpl past = {ORT_API_VERSION, keep_notification, has_happened,
                                           has_happened_for, has_happened};
    (void)self;
    *made = &past;
    return NULL;
}

static OrtStatus *is_flushed(OrtSyncStreamImpl *self) { return (void)self, NULL; }
static void *handle_of(OrtSyncStreamImpl *self) { return ((stream *)self)->handle; }

static void release_stream(OrtSyncStreamImpl *self) {
    stream *s = (stream *)self;
    if (s->owner) fi_gpu_free_stream(s->owner, s->handle);
    free(s);
}

OrtStatus *create_stream(device *d, void *callers_stream, OrtSyncStreamImpl **made) {
    stream filled = {
        {ORT_API_VERSION, release_stream, handle_of, lend_notification, is_flushed, is_flushed},
        callers_stream,
        NULL};
    stream *s = (stream *)malloc(sizeof *s);
    if (!s) return ort.CreateStatus(ORT_FAIL, "fastinfer: out of memory");
    *s = filled;
    fi_error error;
    if (!s->handle && (s->owner = gpu_of(d, &error)))
        s->handle = fi_gpu_create_stream(s->owner, &error);
    if (s->handle) return *made = &s->base, NULL;
    free(s);
    return status_of(&error);
}

static OrtStatus *create_stream_for_user(OrtEpFactory *self, const OrtMemoryDevice *place,
                                         const OrtKeyValuePairs *options,
                                         OrtSyncStreamImpl **made) {
    device *d = device_at((factory *)self, place);
    (void)options;
    *made = NULL;
    return d ? create_stream(d, NULL, made) : NULL;
}

static bool has_streams(const OrtEpFactory *self) {
    return ((const factory *)self)->devices->number != FI_DEVICE_CPU;
}

void offer_devices(factory *f) {
    const OrtDataTransferImpl transfer = {ORT_API_VERSION, keep_transfer, can_copy, copy_tensors};
    const OrtAllocator allocator = {ORT_API_VERSION, allocate, release,
                                    memory_of,       allocate, {NULL}};
    f->transfer = transfer;
    f->base.CreateAllocator = lend_allocator;
    f->base.ReleaseAllocator = keep_allocator;
    f->base.CreateDataTransfer = lend_transfer;
    f->base.IsStreamAware = has_streams;
    f->base.CreateSyncStreamForDevice = create_stream_for_user;
    for (size_t i = 0; i < f->device_count; i++) f->devices[i].allocator = allocator;
}
