/* sessions LIBRARY MODEL COUNT: makes that many sessions of a model that negates x into y, and runs
   each on a stream of the caller's, between tensors on the GPU. */
#include <onnxruntime_c_api.h>

#define CUDA_LOADER_IMPLEMENTATION
#include "../../support/cuda_loader.h"

#include <string.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    CHECK(!status);
}

/* Only the stream orders the run after the write of its input. */
static void run_on(OrtSession *session, OrtSyncStream *stream, OrtValue *x, OrtValue *y,
                   unsigned bits) {
    void *from, *to, *handle = ort->SyncStream_GetHandle(stream);
    unsigned result = 0;
    OrtRunOptions *options;
    OrtIoBinding *binding;
    check(ort->GetTensorMutableData(x, &from));
    check(ort->GetTensorMutableData(y, &to));
    check(ort->CreateRunOptions(&options));
    ort->RunOptionsSetSyncStream(options, stream);
    check(ort->CreateIoBinding(session, &binding));
    check(ort->BindInput(binding, "x", x));
    check(ort->BindOutput(binding, "y", y));
    CUDA(cuMemsetD32Async((uintptr_t)from, bits, 1, handle));
    check(ort->RunWithBinding(session, options, binding));
    CUDA(cuMemcpyDtoHAsync_v2(&result, (uintptr_t)to, sizeof result, handle));
    CUDA(cuStreamSynchronize(handle));
    CHECK(result == (bits | 1u << 31));
    ort->ReleaseIoBinding(binding);
    ort->ReleaseRunOptions(options);
}

static void serve(OrtEnv *env, const OrtEpDevice *device, const char *model, long count) {
    const int64_t one = 1;
    OrtSessionOptions *options;
    OrtAllocator *allocator;
    OrtSyncStream *stream;
    OrtValue *tensors[2];
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, 1));
    check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &device, 1, NULL, NULL, 0));
    check(ort->CreateSyncStreamForEpDevice(device, NULL, &stream));
    check(ort->GetSharedAllocator(
        env, ort->EpDevice_MemoryInfo(device, OrtDeviceMemoryType_DEFAULT), &allocator));
    for (int i = 0; i < 2; i++)
        check(ort->CreateTensorAsOrtValue(allocator, &one, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                          &tensors[i]));
    for (long i = 0; i < count; i++) {
        OrtSession *session;
        check(ort->CreateSession(env, model, options, &session));
        run_on(session, stream, tensors[0], tensors[1], 0x3f800000u + (unsigned)i);
        ort->ReleaseSession(session);
    }
    for (int i = 0; i < 2; i++) ort->ReleaseValue(tensors[i]);
    ort->ReleaseSyncStream(stream);
    ort->ReleaseSessionOptions(options);
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    OrtEnv *env;
    const OrtEpDevice *const *devices;
    size_t count;
    start_cuda();
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "test", &env));
    check(ort->RegisterExecutionProviderLibrary(env, "FastinferExecutionProvider", argv[1]));
    check(ort->GetEpDevices(env, &devices, &count));
    while (strcmp(ort->EpDevice_EpVendor(*devices), "fastinfer") != 0) devices++;
    serve(env, *devices, argv[2], strtol(argv[3], NULL, 10));
    ort->ReleaseEnv(env);
    stop_cuda();
    return 0;
}
