/* sessions LIBRARY MODEL SESSIONS THREADS RUNS: makes sessions of a model that negates x into y.
   The threads run each session at once, between tensors on the GPU, with a stream each. */
#include <onnxruntime_c_api.h>

#define CUDA_LOADER_IMPLEMENTATION
#include "../../support/cuda_loader.h"

#include <pthread.h>
#include <string.h>

enum { MOST_THREADS = 16, LENGTHS = 3, LENGTH_STEP = 100 };

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    CHECK(!status);
}

typedef struct client {
    pthread_t thread;
    OrtSession *session;
    OrtAllocator *allocator;
    OrtSyncStream *stream;
    long runs;
    unsigned bits; /* of the latest input; no two runs have the same */
} client;

static OrtValue *new_tensor(const client *c, int64_t length, uintptr_t *address) {
    OrtValue *tensor;
    void *data;
    check(ort->CreateTensorAsOrtValue(c->allocator, &length, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                      &tensor));
    check(ort->GetTensorMutableData(tensor, &data));
    *address = (uintptr_t)data;
    return tensor;
}

static void run_bound(const client *c, const OrtValue *x, const OrtValue *y) {
    OrtRunOptions *options;
    OrtIoBinding *binding;
    check(ort->CreateRunOptions(&options));
    ort->RunOptionsSetSyncStream(options, c->stream);
    check(ort->CreateIoBinding(c->session, &binding));
    check(ort->BindInput(binding, "x", x));
    check(ort->BindOutput(binding, "y", y));
    check(ort->RunWithBinding(c->session, options, binding));
    ort->ReleaseIoBinding(binding);
    ort->ReleaseRunOptions(options);
}

/* Only the stream orders the run after the write of its input. */
static void run_once(client *c, size_t length) {
    void *stream = ort->SyncStream_GetHandle(c->stream);
    unsigned results[LENGTHS * LENGTH_STEP] = {0};
    uintptr_t from, to;
    OrtValue *x = new_tensor(c, (int64_t)length, &from), *y = new_tensor(c, (int64_t)length, &to);
    CUDA(cuMemsetD32Async(from, ++c->bits, length, stream));
    run_bound(c, x, y);
    CUDA(cuMemcpyDtoHAsync_v2(results, to, length * sizeof *results, stream));
    CUDA(cuStreamSynchronize(stream));
    for (size_t i = 0; i < length; i++) CHECK(results[i] == (c->bits | 1u << 31));
    ort->ReleaseValue(x);
    ort->ReleaseValue(y);
}

static void *run_all(void *data) {
    client *c = (client *)data;
    void *popped;
    CUDA(cuCtxPushCurrent_v2(cuda.context));
    for (long i = 0; i < c->runs; i++) run_once(c, (size_t)(1 + i % LENGTHS) * LENGTH_STEP);
    CUDA(cuCtxPopCurrent_v2(&popped));
    return NULL;
}

static void share_session(OrtSession *session, client *clients, long count) {
    for (client *c = clients; c < clients + count; c++) {
        c->session = session;
        CHECK(!pthread_create(&c->thread, NULL, run_all, c));
    }
    for (client *c = clients; c < clients + count; c++) CHECK(!pthread_join(c->thread, NULL));
}

static void serve(OrtEnv *env, const OrtEpDevice *device, const char *model, long sessions,
                  long threads, long runs) {
    const OrtMemoryInfo *memory = ort->EpDevice_MemoryInfo(device, OrtDeviceMemoryType_DEFAULT);
    client clients[MOST_THREADS];
    OrtSessionOptions *options;
    CHECK(threads <= MOST_THREADS);
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, 1));
    check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &device, 1, NULL, NULL, 0));
    for (long i = 0; i < threads; i++) {
        clients[i].runs = runs;
        clients[i].bits = 0x3f800000u + ((unsigned)i << 20);
        check(ort->CreateSyncStreamForEpDevice(device, NULL, &clients[i].stream));
        check(ort->GetSharedAllocator(env, memory, &clients[i].allocator));
    }
    for (long i = 0; i < sessions; i++) {
        OrtSession *session;
        check(ort->CreateSession(env, model, options, &session));
        share_session(session, clients, threads);
        ort->ReleaseSession(session);
    }
    for (long i = 0; i < threads; i++) ort->ReleaseSyncStream(clients[i].stream);
    ort->ReleaseSessionOptions(options);
}

int main(int argc, char **argv) {
    CHECK(argc == 6);
    OrtEnv *env;
    const OrtEpDevice *const *devices;
    size_t count;
    start_cuda();
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "test", &env));
    check(ort->RegisterExecutionProviderLibrary(env, "FastinferExecutionProvider", argv[1]));
    check(ort->GetEpDevices(env, &devices, &count));
    while (strcmp(ort->EpDevice_EpVendor(*devices), "fastinfer") != 0) devices++;
    serve(env, *devices, argv[2], strtol(argv[3], NULL, 10), strtol(argv[4], NULL, 10),
          strtol(argv[5], NULL, 10));
    ort->ReleaseEnv(env);
    stop_cuda();
    return 0;
}
