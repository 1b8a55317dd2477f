#include "cuda/device.h"

#include <stdio.h>

static const char *fi__cuda_message(const fi__device *device, int status) {
    const char *text = NULL;
    device->cuGetErrorString(status, &text);
    return text ? text : "unknown error";
}

void fi__check_cuda(fi__job *job, const fi__device *device, int status, const char *call) {
    if (status)
        fi__fail(job, status == FI__CUDA_ERROR_OUT_OF_MEMORY ? FI_ERROR_MEMORY : FI_ERROR_CUDA,
                 "%s failed: %s (CUDA error %d)", call, fi__cuda_message(device, status), status);
}

static int fi__device_attribute(fi__job *job, const fi__device *device, int attribute) {
    int value = 0;
    FI__CUDA(job, device, cuDeviceGetAttribute, &value, attribute, device->handle);
    return value;
}

#define FI__ATTRIBUTE(name) fi__device_attribute(job, device, FI__CU_DEVICE_ATTRIBUTE_##name)

/* No attribute tells what its instructions are, or how much each cycle does. */
static fi__card fi__card_of(fi__job *job, const fi__device *device) {
    fi__card card = fi__typical_card(10 * FI__ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR) +
                                     FI__ATTRIBUTE(COMPUTE_CAPABILITY_MINOR));
    card.multiprocessors = FI__ATTRIBUTE(MULTIPROCESSOR_COUNT);
    card.shared_bytes = FI__ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    card.cache_bytes = FI__ATTRIBUTE(L2_CACHE_SIZE);
    /* Clocks are in kHz, and memory moves a bus's width twice in each cycle. A card that shares the
       host's memory may not tell. */
    double cycles = 1e-3 * FI__ATTRIBUTE(CLOCK_RATE);
    double bits = 2e-3 * FI__ATTRIBUTE(MEMORY_CLOCK_RATE) * FI__ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH);
    if (cycles > 0) card.cycles = cycles;
    if (bits > 0) card.memory_rate = bits / 8;
    fi__correct_card(&card, device->name);
    return card;
}

int fi__count_devices(fi__job *job, fi__device *device) {
    device->driver_version = fi__load_driver(job, device);
    int count = 0, status = device->cuInit(0);
    if (status)
        FI__FAIL_WITHOUT_GPU(job, "the NVIDIA driver finds no usable GPU: %s",
                             fi__cuda_message(device, status));
    FI__CUDA(job, device, cuDeviceGetCount, &count);
    return count;
}

void fi__open_device(fi__job *job, fi__device *device, int ordinal) {
    int count = fi__count_devices(job, device);
    if (ordinal >= count)
        FI__FAIL_WITHOUT_GPU(job, "there is no GPU %d: the driver sees %d", ordinal, count);
    FI__CUDA(job, device, cuDeviceGet, &device->handle, ordinal);
    FI__CUDA(job, device, cuDeviceGetName, device->name, (int)sizeof device->name, device->handle);
    device->real_card = device->card = fi__card_of(job, device);
    if (device->card.capability < FI__OLDEST_CAPABILITY)
        FI__FAIL_WITHOUT_GPU(job, "%s is sm_%d, and fastinfer needs sm_%d or later", device->name,
                             device->card.capability, FI__OLDEST_CAPABILITY);
    FI__CUDA(job, device, cuDevicePrimaryCtxRetain, &device->context, device->handle);
}

void fi__run_as(fi__job *job, fi__device *device, const char *architecture) {
    const fi__card other = fi__card_named(job, architecture);
    if (other.capability == device->card.capability) return;
    fi__narrow_card(job, &device->card, &other);
    size_t length = strlen(device->name);
    snprintf(device->name + length, sizeof device->name - length, " as sm_%d", other.capability);
}

void fi__close_device(fi__device *device) {
    if (device->context) device->cuDevicePrimaryCtxRelease_v2(device->handle);
}

static void fi__leave_device(void *data) {
    fi__device_scope *scope = (fi__device_scope *)data;
    void *popped;
    scope->device->cuThreadExchangeStreamCaptureMode(&scope->capture_mode);
    scope->device->cuCtxPopCurrent_v2(&popped);
}

void fi__enter_device(fi__job *job, fi__device_scope *scope, const fi__device *device) {
    FI__CUDA(job, device, cuCtxPushCurrent_v2, device->context);
    /* Otherwise our waits and allocations would ruin a capture of some unrelated stream. */
    scope->device = device;
    scope->capture_mode = FI__CU_STREAM_CAPTURE_MODE_RELAXED;
    device->cuThreadExchangeStreamCaptureMode(&scope->capture_mode);
    fi__defer(job, &scope->cleanup, fi__leave_device, scope);
}

bool fi__is_capturing(fi__job *job, const fi__stream *stream) {
    int status = FI__CU_STREAM_CAPTURE_STATUS_NONE;
    FI__CUDA(job, stream->device, cuStreamIsCapturing, stream->handle, &status);
    return status != FI__CU_STREAM_CAPTURE_STATUS_NONE;
}

void fi__forbid_capture(fi__job *job, const fi__stream *stream, const char *problem) {
    if (fi__is_capturing(job, stream))
        fi__fail(job, FI_ERROR_ARGUMENT,
                 "%s while the stream is being captured: run these tensors once first, and capture "
                 "only fi_enqueue",
                 problem);
}

/* ---- Graphs and time ---- */

static void fi__abandon_capture(void *data) {
    const fi__stream *stream = (const fi__stream *)data;
    void *graph = NULL;
    stream->device->cuStreamEndCapture(stream->handle, &graph);
    if (graph) stream->device->cuGraphDestroy(graph);
}

void *fi__capture(fi__job *job, const fi__stream *stream, fi__issuer *issue, void *data) {
    const fi__device *device = stream->device;
    void *graph = NULL, *executable = NULL;
    fi__cleanup capturing;
    FI__CUDA(job, device, cuStreamBeginCapture_v2, stream->handle,
             FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    fi__defer(job, &capturing, fi__abandon_capture, (void *)stream);
    issue(job, stream, data);
    fi__dismiss(job);
    FI__CUDA(job, device, cuStreamEndCapture, stream->handle, &graph);
    int status = device->cuGraphInstantiateWithFlags(&executable, graph, 0);
    device->cuGraphDestroy(graph);
    fi__check_cuda(job, device, status, "cuGraphInstantiate");
    return executable;
}

static void fi__drop_stopwatch(void *data) {
    const fi__stopwatch *watch = (const fi__stopwatch *)data;
    const fi__device *device = watch->stream->device;
    device->cuStreamSynchronize(watch->stream->handle);
    FI__EACH (void *, graph, watch->graphs)
        if (*graph) device->cuGraphExecDestroy(*graph);
    FI__EACH (void *, event, watch->events)
        if (*event) device->cuEventDestroy_v2(*event);
}

void fi__start_stopwatch(fi__job *job, fi__stopwatch *watch, const fi__stream *stream, int events) {
    memset(watch, 0, sizeof *watch);
    watch->stream = stream;
    fi__defer(job, &watch->cleanup, fi__drop_stopwatch, watch);
    for (int i = 0; i < events; i++) {
        FI__PUSH(job, watch->events, NULL);
        FI__CUDA(job, stream->device, cuEventCreate, &watch->events.items[i], 0);
    }
}

void *fi__capture_timed(fi__job *job, fi__stopwatch *watch, fi__issuer *issue, void *data) {
    FI__PUSH(job, watch->graphs, NULL);
    return watch->graphs.items[watch->graphs.count - 1] =
               fi__capture(job, watch->stream, issue, data);
}

void fi__mark_time(fi__job *job, const fi__stopwatch *watch, int event, bool is_captured) {
    FI__CUDA(job, watch->stream->device, cuEventRecordWithFlags, watch->events.items[event],
             watch->stream->handle, is_captured ? FI__CU_EVENT_RECORD_EXTERNAL : 0);
}

double fi__lap_ms(fi__job *job, const fi__stopwatch *watch, int event) {
    float ms = 0;
    FI__CUDA(job, watch->stream->device, cuEventElapsedTime, &ms, watch->events.items[event],
             watch->events.items[event + 1]);
    return ms;
}
