/* Runs classifier.onnx on fastinfer, through ONNX Runtime's API alone.

       cc examples/onnxruntime.c -I$ORT/include -L$ORT/lib -lonnxruntime -o onnxruntime
       ./onnxruntime $PWD/build/libfastinfer_onnxruntime.so examples/classifier.onnx */
#include <onnxruntime_c_api.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (!status) return;
    fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    exit(1);
}

static const OrtEpDevice *first_device_of(const OrtEnv *env, const char *provider) {
    const OrtEpDevice *const *devices;
    size_t count;
    check(ort->GetEpDevices(env, &devices, &count));
    for (size_t i = 0; i < count; i++)
        if (strcmp(ort->EpDevice_EpName(devices[i]), provider) == 0) return devices[i];
    return NULL;
}

static OrtSession *open_session(OrtEnv *env, const char *library, const char *model) {
    const char *provider = "FastinferExecutionProvider", *key = "precision", *value = "fp16";
    check(ort->RegisterExecutionProviderLibrary(env, provider, library));
    const OrtEpDevice *device = first_device_of(env, provider);
    OrtSessionOptions *options;
    OrtSession *session;
    check(ort->CreateSessionOptions(&options));
    check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &device, 1, &key, &value, 1));
    check(ort->CreateSession(env, model, options, &session));
    ort->ReleaseSessionOptions(options);
    return session;
}

static void classify_a_grey_picture(OrtSession *session) {
    const char *input_name = "image", *output_name = "logits";
    const int64_t shape[] = {1, 3, 96, 96};
    OrtAllocator *allocator;
    OrtValue *image, *logits = NULL;
    float *numbers;
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->CreateTensorAsOrtValue(allocator, shape, 4, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                      &image));
    check(ort->GetTensorMutableData(image, (void **)&numbers));
    for (int i = 0; i < 3 * 96 * 96; i++) numbers[i] = 0.5f;
    check(ort->Run(session, NULL, &input_name, (const OrtValue *const *)&image, 1, &output_name, 1,
                   &logits));
    check(ort->GetTensorMutableData(logits, (void **)&numbers));
    for (int i = 0; i < 10; i++) printf("%g\n", numbers[i]);
    ort->ReleaseValue(logits);
    ort->ReleaseValue(image);
}

int main(int argc, char **argv) {
    if (argc != 3) return fprintf(stderr, "usage: %s LIBRARY MODEL\n", argv[0]), 2;
    OrtEnv *env;
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
    OrtSession *session = open_session(env, argv[1], argv[2]);
    classify_a_grey_picture(session);
    ort->ReleaseSession(session);
    ort->ReleaseEnv(env);
    return 0;
}
