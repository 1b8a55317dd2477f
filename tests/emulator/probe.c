/* Drives CUDA directly, to test the emulator.

   probe KERNEL PTX_HEADER DATA GRID BLOCK SHARED  runs a kernel on the bytes of the file DATA
   probe rules                                     breaks the driver's rules, and expects refusals
   probe leak                                      exits with a stream alive */
#define CUDA_LOADER_IMPLEMENTATION
#include "../support/cuda_loader.h"

#include <string.h>

enum { FILE_LIMIT = 1 << 20 };

static size_t read_file(const char *path, char *bytes) {
    FILE *file = fopen(path, "rb");
    CHECK(file);
    size_t size = fread(bytes, 1, FILE_LIMIT - 1, file);
    CHECK(feof(file) && fclose(file) == 0);
    return size;
}

static void *load_module(const char *source, const char *header) {
    static char image[FILE_LIMIT];
    char architecture[32];
    const char *header_name = "ptx.cuh", *options[] = {architecture, "--std=c++17"};
    int major, minor;
    void *program, *module;
    size_t size;
    load_nvrtc();
    CUDA(cuDeviceGetAttribute(&major, FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
    CUDA(cuDeviceGetAttribute(&minor, FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0));
    snprintf(architecture, sizeof architecture, "-arch=sm_%d%d", major, minor);
    CUDA(nvrtcCreateProgram(&program, source, "probe.cu", 1, &header, &header_name));
    if (cuda.nvrtcCompileProgram(program, 2, options)) {
        CUDA(nvrtcGetProgramLog(program, image));
        fputs(image, stderr);
        abort();
    }
    CUDA(nvrtcGetCUBINSize(program, &size));
    CHECK(size <= sizeof image);
    CUDA(nvrtcGetCUBIN(program, image));
    CUDA(nvrtcDestroyProgram(&program));
    CUDA(cuModuleLoadData(&module, image));
    return module;
}

static int run_kernel(char **words) {
    static char source[FILE_LIMIT], header[FILE_LIMIT], data[FILE_LIMIT];
    read_file(words[0], source);
    read_file(words[1], header);
    size_t size = read_file(words[2], data);
    fi__CUlaunchConfig config = {{1, 1, 1}, {1, 1, 1}, 0, NULL, NULL, 0};
    config.grid[0] = strtoul(words[3], NULL, 10);
    config.block[0] = strtoul(words[4], NULL, 10);
    config.shared_bytes = strtoul(words[5], NULL, 10);

    fi__address buffer;
    void *module = load_module(source, header), *kernel, *parameters[] = {&buffer};
    CUDA(cuModuleGetFunction(&kernel, module, "probe"));
    CUDA(cuMemAlloc_v2(&buffer, size));
    CUDA(cuMemcpyHtoDAsync_v2(buffer, data, size, NULL));
    int refused = cuda.cuLaunchKernelEx(&config, kernel, parameters, NULL) != 0;
    CUDA(cuMemcpyDtoHAsync_v2(data, buffer, size, NULL));
    CUDA(cuStreamSynchronize(NULL));
    CUDA(cuMemFree_v2(buffer));
    CUDA(cuModuleUnload(module));

    FILE *file = fopen(words[2], "wb");
    CHECK(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
    return refused;
}

static void break_rules(void) {
    fi__address buffer, refused;
    void *stream, *graph, *executable;
    unsigned word = 0;
    CHECK(cuda.cuMemAlloc_v2(&refused, 0) == 1);
    CUDA(cuCtxPopCurrent_v2(NULL));
    CHECK(cuda.cuMemAlloc_v2(&refused, 4) == 201);
    CUDA(cuCtxPushCurrent_v2(cuda.context));
    CUDA(cuMemAlloc_v2(&buffer, 4));
    CUDA(cuStreamCreate(&stream, FI__CU_STREAM_NON_BLOCKING));
    CHECK(cuda.cuMemsetD32Async(buffer, 0, 2, stream) == 1);

    /* New memory is poisoned, captured work does not run, and a copy needs its wait. */
    CUDA(cuStreamBeginCapture_v2(stream, FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    CUDA(cuMemsetD32Async(buffer, 7, 1, stream));
    CUDA(cuStreamEndCapture(stream, &graph));
    CUDA(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CUDA(cuGraphDestroy(graph));
    CUDA(cuMemcpyDtoHAsync_v2(&word, buffer, 4, stream));
    CHECK(word == 0);
    CUDA(cuStreamSynchronize(stream));
    CHECK(word == 0xffffffff);
    CUDA(cuGraphLaunch(executable, stream));
    CUDA(cuMemcpyDtoHAsync_v2(&word, buffer, 4, stream));
    CUDA(cuStreamSynchronize(stream));
    CHECK(word == 7);

    CUDA(cuStreamBeginCapture_v2(stream, FI__CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    CHECK(cuda.cuGraphLaunch(executable, stream) == 900);
    CHECK(cuda.cuMemAlloc_v2(&refused, 4) == 900);
    CHECK(cuda.cuStreamSynchronize(stream) == 900);
    CHECK(cuda.cuStreamEndCapture(stream, &graph) == 901 && !graph);

    CUDA(cuGraphExecDestroy(executable));
    CUDA(cuStreamDestroy_v2(stream));
    CUDA(cuMemFree_v2(buffer));
}

int main(int count, char **words) {
    void *stream;
    int status = 0;
    CHECK(count == 2 || count == 7);
    start_cuda();
    if (count == 7) status = run_kernel(words + 1);
    else if (strcmp(words[1], "rules") == 0) break_rules();
    else CUDA(cuStreamCreate(&stream, 0));
    stop_cuda();
    return status;
}
