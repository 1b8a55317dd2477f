/* Prints the milliseconds that ordinary launches need for the memory traffic of a decoding step:

       decode-bound LAYERS WIDTH KEY_WIDTH INNER VOCABULARY

   It has a decoder's float16 weights and dependencies, in five launches a layer, as one CUDA graph.
   It is no model: it has no norms or activations, and a product that reads as many bytes as a cache
   of 256 tokens stands in for attention. From sm_90 on, a block fetches its weights before it waits
   for the launch ahead of it, so that memory stays busy across launches. */
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int WARPS = 8, LOADS = 8, CACHED_TOKENS = 256, TURNS = 60;
constexpr size_t BLOCK_BYTES = WARPS * LOADS * 32 * sizeof(uint4);

static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    fprintf(stderr, "decode-bound: %s\n", cudaGetErrorString(status));
    exit(EXIT_FAILURE);
}

__device__ float dot8(uint4 packed_weights, uint4 packed_x) {
    const __half2 *w = (const __half2 *)&packed_weights, *x = (const __half2 *)&packed_x;
    __half2 sum = __hmul2(w[0], x[0]);
    for (int i = 1; i < 4; i++) sum = __hfma2(w[i], x[i], sum);
    return __low2float(sum) + __high2float(sum);
}

__global__ void product(const uint4 *weights, const uint4 *x, __half *y) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    int warp = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
    uint4 w[LOADS];
    for (int i = 0; i < LOADS; i++)
        asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(w[i].x), "=r"(w[i].y), "=r"(w[i].z), "=r"(w[i].w)
                     : "l"(weights + ((size_t)warp * LOADS + i) * 32 + lane));
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    float sum = 0;
    for (int i = 0; i < LOADS; i++) sum += dot8(w[i], x[i * 32 + lane]);
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (lane == 0) y[warp] = __float2half(sum * 1e-3f);
}

static std::vector<size_t> blocks_of_each_launch(char **sizes) {
    size_t layers = atol(sizes[0]), width = atol(sizes[1]), keys = atol(sizes[2]),
           inner = atol(sizes[3]), vocabulary = atol(sizes[4]);
    std::vector<size_t> launches;
    for (size_t layer = 0; layer < layers; layer++)
        launches.insert(launches.end(), {width * (width + 2 * keys), CACHED_TOKENS * 2 * keys,
                                         width * width, width * 2 * inner, inner * width});
    launches.push_back(width * vocabulary);
    for (size_t &count : launches) count = (count * sizeof(__half) + BLOCK_BYTES - 1) / BLOCK_BYTES;
    return launches;
}

static char *filled(size_t bytes, int value) {
    char *memory;
    check(cudaMalloc(&memory, bytes));
    check(cudaMemset(memory, value, bytes));
    return memory;
}

static cudaGraphExec_t captured(const std::vector<size_t> &launches, cudaStream_t stream) {
    size_t blocks = 0;
    for (size_t count : launches) blocks += count;
    size_t vector_bytes = BLOCK_BYTES + blocks * WARPS * sizeof(__half);
    char *weights = filled(blocks * BLOCK_BYTES, 0x2b);
    char *from = filled(vector_bytes, 0), *to = filled(vector_bytes, 0);
    int major;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = major >= 9;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (size_t count : launches) {
        cudaLaunchConfig_t config = {dim3(count), dim3(WARPS * 32), 0, stream, &overlap, 1};
        check(cudaLaunchKernelEx(&config, product, (const uint4 *)weights, (const uint4 *)from,
                                 (__half *)to));
        weights += count * BLOCK_BYTES;
        std::swap(from, to);
    }
    cudaGraph_t graph;
    cudaGraphExec_t step;
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&step, graph));
    return step;
}

static float median_ms(cudaGraphExec_t step, cudaStream_t stream) {
    cudaEvent_t start, end;
    check(cudaEventCreate(&start));
    check(cudaEventCreate(&end));
    std::vector<float> times(TURNS);
    for (float &ms : times) {
        check(cudaEventRecord(start, stream));
        check(cudaGraphLaunch(step, stream));
        check(cudaEventRecord(end, stream));
        check(cudaEventSynchronize(end));
        check(cudaEventElapsedTime(&ms, start, end));
    }
    std::sort(times.begin(), times.end());
    return times[TURNS / 2];
}

int main(int count, char **words) {
    if (count != 6) {
        fputs("usage: decode-bound LAYERS WIDTH KEY_WIDTH INNER VOCABULARY\n", stderr);
        return 2;
    }
    cudaStream_t stream;
    check(cudaStreamCreate(&stream));
    printf("%.4g\n", median_ms(captured(blocks_of_each_launch(words + 1), stream), stream));
}
