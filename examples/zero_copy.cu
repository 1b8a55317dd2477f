/* A model between two kernels of your own, on your stream and in your buffers. No frame leaves the
   GPU: the host gets only the verdicts, at the end. From the repository's root:

       nvcc -I. -DFASTINFER_IMPLEMENTATION examples/zero_copy.cu -o zero_copy
       ./zero_copy
*/
#include "fastinfer.h"

#include <cstdio>
#include <cstdlib>

constexpr int FRAMES = 8, CHANNELS = 3, SIDE = 96, CLASSES = 10;

struct Verdict {
    int label;
    float probability;
};

/* Stands for a decoder or a renderer. Each frame has waves of its own length and height. */
__global__ void draw(float *image, int frame) {
    int x = threadIdx.x, y = blockIdx.x, channel = blockIdx.y;
    image[(channel * SIDE + y) * SIDE + x] = frame * sinf(float(x + channel * y) / (frame + 1));
}

__global__ void judge(const float *logits, Verdict *verdict) {
    int best = 0;
    for (int i = 1; i < CLASSES; i++)
        if (logits[i] > logits[best]) best = i;
    float total = 0;
    for (int i = 0; i < CLASSES; i++) total += expf(logits[i] - logits[best]);
    *verdict = {best, 1 / total};
}

static void fail(const char *message) {
    fprintf(stderr, "zero_copy: %s\n", message);
    exit(1);
}

static void check(cudaError_t status) {
    if (status != cudaSuccess) fail(cudaGetErrorString(status));
}

int main() {
    cudaStream_t stream;
    float *image, *logits;
    Verdict *verdicts;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaMalloc(&image, CHANNELS * SIDE * SIDE * sizeof *image));
    check(cudaMalloc(&logits, CLASSES * sizeof *logits));
    check(cudaMallocHost(&verdicts, FRAMES * sizeof *verdicts)); /* kernels can write here */

    fi_error error;
    fi_context_options options = {};
    options.stream = stream;
    fi_model *model = fi_load_file("examples/classifier.onnx", nullptr, &error);
    fi_context *context = model ? fi_context_create(model, &options, &error) : nullptr;
    if (!context) fail(error.message);

    fi_tensor in = {FI_F32, 4, {1, CHANNELS, SIDE, SIDE}, image, FI_MEMORY_DEVICE};
    fi_tensor out = {FI_F32, 2, {1, CLASSES}, logits, FI_MEMORY_DEVICE};
    /* The stream keeps the order, so all frames share the buffers and the host need not wait. */
    for (int frame = 0; frame < FRAMES; frame++) {
        draw<<<dim3(SIDE, CHANNELS), SIDE, 0, stream>>>(image, frame);
        if (fi_enqueue(context, &in, 1, &out, 1, &error) != FI_OK) fail(error.message);
        judge<<<1, 1, 0, stream>>>(logits, &verdicts[frame]);
        check(cudaGetLastError());
    }
    check(cudaStreamSynchronize(stream));
    /* Faults that only the GPU can find, such as an index out of range, are reported here. */
    if (fi_wait(context, &error) != FI_OK) fail(error.message);

    for (int frame = 0; frame < FRAMES; frame++)
        printf("frame %d: class %d, probability %.4f\n", frame, verdicts[frame].label,
               verdicts[frame].probability);

    fi_context_free(context);
    fi_model_free(model);
    check(cudaFreeHost(verdicts));
    check(cudaFree(logits));
    check(cudaFree(image));
    check(cudaStreamDestroy(stream));
}
