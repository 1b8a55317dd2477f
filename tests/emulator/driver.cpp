// The stand-in for libcuda.
#include "device.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <elf.h>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

FI__DRIVER_FUNCTIONS(DECLARE)

#define ENTER_CONTEXT()                                                                            \
    Call call(__func__);                                                                           \
    REQUIRE(current_device() >= 0, INVALID_CONTEXT, "no context is current")

using namespace emulator;

namespace {

constexpr unsigned DEFAULT_SHARED_BYTES = 48 << 10;
// Half of what the shortest launch takes, so that a profile which ignores it is far out.
constexpr double EVENT_NANOSECONDS = 10e3;

struct Context : Handle {
    int retains = 0;
    Context() : Handle("context") {}
};

struct Pool : Handle {
    Pool() : Handle("memory pool") {}
};

struct Graph : Handle {
    std::vector<Work> nodes;
    Graph() : Handle("graph") {}
};

struct Executable : Handle {
    std::vector<Work> nodes;
    Executable() : Handle("graph executable") {}
};

struct Event : Handle {
    std::optional<double> time;
    void *stream = nullptr; // of its latest record
    Event() : Handle("event") {}
};

// A module has one kernel, so its handle serves for that function too.
struct Module : Handle {
    int file = memfd_create("kernel", MFD_CLOEXEC);
    void *library = nullptr, *kernel = nullptr;
    const ModuleInfo *info = nullptr;
    std::string name;
    unsigned shared_limit = DEFAULT_SHARED_BYTES;

    Module() : Handle("module") {}
    ~Module() override {
        if (library) dlclose(library);
        close(file);
    }
};

bool initialized;
std::map<int, Context *> contexts;
std::map<const char *, size_t> pinned;

int device_count() { return int(setting("EMULATOR_DEVICES", 1)); }
int capability() { return int(setting("EMULATOR_CAPABILITY", 80)); }
int driver_version() { return int(setting("EMULATOR_DRIVER_VERSION", 13000)); }
bool has_pools() { return setting("EMULATOR_POOLS", 1); }
bool is_device(int device) { return initialized && device >= 0 && device < device_count(); }

int shared_bytes_per_block() {
    switch (capability()) {
    case 75: return 64 << 10;
    case 80:
    case 87: return 163 << 10;
    case 90:
    case 100: return 227 << 10;
    default: return 99 << 10;
    }
}

char *pointer(fi__address address) { return bit_cast<char *>(address); }

bool is_pinned(const void *memory) {
    auto after = pinned.upper_bound(static_cast<const char *>(memory));
    if (after == pinned.begin()) return false;
    --after;
    return size_t(static_cast<const char *>(memory) - after->first) < after->second;
}

// Counts an allocation, and says whether it is the one to refuse.
bool is_refused() {
    static long long countdown = setting("EMULATOR_REFUSAL", -1);
    if (countdown-- != 0) return false;
    fputs("emulator: refusing an allocation\n", stderr);
    return true;
}

int allocate_on_device(fi__address *address, size_t size) {
    REQUIRE(!break_captures(), CAPTURE_UNSUPPORTED, "a capture forbids it");
    REQUIRE(size > 0, INVALID_VALUE, "the size is 0");
    void *memory = is_refused() ? nullptr : allocate(size);
    if (!memory) return OUT_OF_MEMORY;
    *address = bit_cast<fi__address>(memory);
    return SUCCESS;
}

Work copying(void *to, const void *from, size_t size) {
    return [=] {
        memcpy(to, from, size);
        return 2e3 + double(size);
    };
}

// The section headers come last.
size_t image_size(const void *image) {
    Elf64_Ehdr header;
    memcpy(&header, image, sizeof header);
    return header.e_shoff + size_t(header.e_shnum) * header.e_shentsize;
}

} // namespace

// ---- Devices and contexts ----

int cuDriverGetVersion(int *version) {
    *version = driver_version();
    return SUCCESS;
}

int cuInit(unsigned flags) {
    Call call(__func__);
    REQUIRE(flags == 0, INVALID_VALUE, "the flags must be 0");
    initialized = device_count() > 0;
    return initialized ? SUCCESS : NO_DEVICE;
}

int cuGetErrorString(int status, const char **text) {
    *text = status == OUT_OF_MEMORY ? "out of memory"
            : status == NO_DEVICE   ? "no CUDA device"
                                    : "refused by the emulator";
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    Call call(__func__);
    REQUIRE(initialized, NOT_INITIALIZED, "cuInit has not succeeded");
    *count = device_count();
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    Call call(__func__);
    REQUIRE(is_device(ordinal), INVALID_DEVICE, "no such device");
    *device = ordinal;
    return SUCCESS;
}

int cuDeviceGetName(char *name, int size, int device) {
    Call call(__func__);
    REQUIRE(is_device(device), INVALID_DEVICE, "no such device");
    const char *given = getenv("EMULATOR_NAME");
    if (given) snprintf(name, size, "%s", given);
    else snprintf(name, size, "Emulated sm_%d", capability());
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    Call call(__func__);
    REQUIRE(is_device(device), INVALID_DEVICE, "no such device");
    const std::map<int, int> attributes = {
        {FI__CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, MULTIPROCESSORS},
        {FI__CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 100'000},
        {FI__CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 200'000},
        {FI__CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 128},
        {FI__CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 64 << 10},
        {FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, capability() / 10},
        {FI__CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, capability() % 10},
        {FI__CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared_bytes_per_block()}};
    REQUIRE(attributes.count(attribute), INVALID_VALUE, "the attribute is not emulated");
    *value = attributes.at(attribute);
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    Call call(__func__);
    REQUIRE(is_device(device), INVALID_DEVICE, "no such device");
    Context *&primary = contexts[device];
    if (!primary) {
        static unsigned long long created;
        primary = new Context;
        context_id(device) = ++created;
    }
    primary->device = device;
    primary->retains++;
    *context = primary;
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    Call call(__func__);
    REQUIRE(contexts.count(device), INVALID_CONTEXT, "the context is not retained");
    if (--contexts[device]->retains == 0) delete contexts.extract(device).mapped();
    return SUCCESS;
}

int cuCtxGetId(void *context, unsigned long long *id) {
    Call call(__func__);
    *id = context_id(get<Context>(context).device);
    return SUCCESS;
}

int cuCtxPushCurrent_v2(void *context) {
    Call call(__func__);
    context_stack().push_back(get<Context>(context).device);
    return SUCCESS;
}

int cuCtxPopCurrent_v2(void **context) {
    ENTER_CONTEXT();
    auto popped = contexts.find(current_device());
    if (context) *context = popped == contexts.end() ? nullptr : popped->second;
    context_stack().pop_back();
    return SUCCESS;
}

// ---- Memory ----

int cuMemAlloc_v2(fi__address *address, size_t size) {
    ENTER_CONTEXT();
    return allocate_on_device(address, size);
}

int cuMemPoolCreate(void **pool, const fi__CUmemPoolProps *properties) {
    ENTER_CONTEXT();
    REQUIRE(has_pools(), NOT_SUPPORTED, "the device has no pools");
    REQUIRE(properties->location == current_device(), INVALID_VALUE, "that is another device");
    *pool = new Pool;
    return SUCCESS;
}

int cuMemPoolDestroy(void *pool) {
    ENTER_CONTEXT();
    return destroy<Pool>(pool);
}

int cuMemAllocFromPoolAsync(fi__address *address, size_t size, void *pool, void *stream) {
    ENTER_CONTEXT();
    REQUIRE(get<Pool>(pool).device == current_device(), INVALID_VALUE, "that is another device");
    REQUIRE(!is_capturing(stream), NOT_SUPPORTED, "allocation in a graph is not emulated");
    return allocate_on_device(address, size);
}

// No other stream is waited for, so work there that still needs the memory finds it gone.
int cuMemFreeAsync(fi__address address, void *stream) {
    ENTER_CONTEXT();
    return enqueue(stream, [address] {
        if (!release(pointer(address))) fault("%#llx is no allocation", address);
        return 0.0;
    });
}

int cuMemFree_v2(fi__address address) {
    ENTER_CONTEXT();
    REQUIRE(!break_captures(), CAPTURE_UNSUPPORTED, "a capture forbids it");
    finish_all_streams();
    if (address && !release(pointer(address))) fault("%#llx is no allocation", address);
    return SUCCESS;
}

int cuMemAllocHost_v2(void **memory, size_t size) {
    ENTER_CONTEXT();
    REQUIRE(!break_captures(), CAPTURE_UNSUPPORTED, "a capture forbids it");
    if (is_refused()) return OUT_OF_MEMORY;
    *memory = memset(malloc(size), POISON, size);
    pinned[static_cast<char *>(*memory)] = size;
    return SUCCESS;
}

int cuMemFreeHost(void *memory) {
    ENTER_CONTEXT();
    finish_all_streams();
    if (!pinned.erase(static_cast<char *>(memory))) fault("%p is not pinned", memory);
    free(memory);
    return SUCCESS;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **answers, fi__address address) {
    ENTER_CONTEXT();
    enum { UNKNOWN, HOST, DEVICE };
    const char *memory = pointer(address);
    const std::map<int, int> known = {
        {FI__CU_POINTER_ATTRIBUTE_MEMORY_TYPE, is_device_memory(memory, 1) ? DEVICE
                                               : is_pinned(memory)         ? HOST
                                                                           : UNKNOWN},
        {FI__CU_POINTER_ATTRIBUTE_IS_MANAGED, 0},
        {FI__CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, device_of(memory)}};
    for (unsigned i = 0; i < count; i++) *static_cast<int *>(answers[i]) = known.at(attributes[i]);
    return SUCCESS;
}

// A pageable source is read at once, unless a graph keeps its address. A pinned one is read late.
int cuMemcpyHtoDAsync_v2(fi__address to, const void *from, size_t size, void *stream) {
    ENTER_CONTEXT();
    if (!size) return SUCCESS;
    REQUIRE(is_device_memory(pointer(to), size), INVALID_VALUE, "the target is not allocated");
    if (is_device_memory(from, 1)) fault("the source is on the device");
    if (is_capturing(stream) || is_pinned(from))
        return enqueue(stream, copying(pointer(to), from, size));
    return enqueue(stream, [to, staged = std::string(static_cast<const char *>(from), size)] {
        return copying(pointer(to), staged.data(), staged.size())();
    });
}

// The target is written late, as pinned memory is.
int cuMemcpyDtoHAsync_v2(void *to, fi__address from, size_t size, void *stream) {
    ENTER_CONTEXT();
    if (!size) return SUCCESS;
    REQUIRE(is_device_memory(pointer(from), size), INVALID_VALUE, "the source is not allocated");
    if (is_device_memory(to, 1)) fault("the target is on the device");
    return enqueue(stream, copying(to, pointer(from), size));
}

int cuMemcpyDtoDAsync_v2(fi__address to, fi__address from, size_t size, void *stream) {
    ENTER_CONTEXT();
    if (!size) return SUCCESS;
    REQUIRE(is_device_memory(pointer(from), size), INVALID_VALUE, "the source is not allocated");
    REQUIRE(is_device_memory(pointer(to), size), INVALID_VALUE, "the target is not allocated");
    return enqueue(stream, copying(pointer(to), pointer(from), size));
}

int cuMemcpy2DAsync_v2(const fi__CUDA_MEMCPY2D *copy, void *stream) {
    const fi__CUDA_MEMCPY2D_side &from = copy->from, &to = copy->to;
    if (from.x || from.y || to.x || to.y) fault("a copy's corner is not emulated");
    REQUIRE(copy->bytes <= std::min(from.pitch, to.pitch), INVALID_VALUE, "a pitch is too short");
    int status = SUCCESS;
    for (size_t row = 0; row < copy->rows && !status; row++) {
        const size_t read = row * from.pitch, written = row * to.pitch;
        if (from.memory_type == FI__CU_MEMORYTYPE_HOST)
            status = cuMemcpyHtoDAsync_v2(
                to.device + written, static_cast<char *>(from.host) + read, copy->bytes, stream);
        else if (to.memory_type == FI__CU_MEMORYTYPE_HOST)
            status = cuMemcpyDtoHAsync_v2(static_cast<char *>(to.host) + written,
                                          from.device + read, copy->bytes, stream);
        else
            status =
                cuMemcpyDtoDAsync_v2(to.device + written, from.device + read, copy->bytes, stream);
    }
    return status;
}

int cuMemsetD32Async(fi__address to, unsigned word, size_t count, void *stream) {
    ENTER_CONTEXT();
    if (!count) return SUCCESS;
    REQUIRE(to % 4 == 0, INVALID_VALUE, "the target is misaligned");
    REQUIRE(is_device_memory(pointer(to), 4 * count), INVALID_VALUE, "the target is not allocated");
    return enqueue(stream, [=] {
        if (!is_device_memory(pointer(to), 4 * count)) fault("a memset's target has been freed");
        std::fill_n(bit_cast<unsigned *>(to), count, word);
        return 2e3 + double(count);
    });
}

// ---- Streams and graphs ----

int cuStreamCreate(void **stream, unsigned flags) {
    ENTER_CONTEXT();
    auto *created = new Stream;
    created->blocking = !(flags & FI__CU_STREAM_NON_BLOCKING);
    *stream = created;
    return SUCCESS;
}

int cuStreamDestroy_v2(void *stream) {
    ENTER_CONTEXT();
    get<Stream>(stream).finish();
    return destroy<Stream>(stream);
}

int cuStreamSynchronize(void *stream) {
    ENTER_CONTEXT();
    REQUIRE(!break_captures(), CAPTURE_UNSUPPORTED, "a capture forbids it");
    if (is_legacy(stream)) return enqueue(stream, [] { return 0.0; });
    if (is_capturing(stream)) {
        get<Stream>(stream).capture = Stream::INVALIDATED;
        return refuse(CAPTURE_UNSUPPORTED, "the stream is capturing");
    }
    get<Stream>(stream).finish();
    return SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    Call call(__func__);
    *mode = std::exchange(threads_capture_mode(), CaptureMode(*mode));
    return SUCCESS;
}

int cuStreamIsCapturing(void *stream, int *status) {
    ENTER_CONTEXT();
    *status = is_legacy(stream) ? Stream::IDLE : get<Stream>(stream).capture;
    return SUCCESS;
}

int cuStreamBeginCapture_v2(void *handle, int mode) {
    ENTER_CONTEXT();
    REQUIRE(!is_legacy(handle), CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
    REQUIRE(!is_capturing(handle), ILLEGAL_STATE, "the stream is already capturing");
    auto &stream = get<Stream>(handle);
    stream.capture = Stream::CAPTURING;
    stream.mode = CaptureMode(mode);
    stream.capturer = std::this_thread::get_id();
    return SUCCESS;
}

int cuStreamEndCapture(void *handle, void **graph) {
    ENTER_CONTEXT();
    REQUIRE(is_capturing(handle), ILLEGAL_STATE, "the stream is not capturing");
    auto &stream = get<Stream>(handle);
    REQUIRE(stream.mode == RELAXED || stream.capturer == std::this_thread::get_id(),
            CAPTURE_WRONG_THREAD, "another thread began the capture");
    std::vector<Work> nodes;
    nodes.swap(stream.captured);
    bool valid = stream.capture == Stream::CAPTURING;
    stream.capture = Stream::IDLE;
    *graph = nullptr;
    REQUIRE(valid, CAPTURE_INVALIDATED, "the capture has failed");
    auto *captured = new Graph;
    captured->nodes = nodes;
    *graph = captured;
    return SUCCESS;
}

int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags) {
    ENTER_CONTEXT();
    REQUIRE(flags == 0, INVALID_VALUE, "the flags are not emulated");
    auto *instance = new Executable;
    instance->nodes = get<Graph>(graph).nodes;
    *executable = instance;
    return SUCCESS;
}

int cuGraphLaunch(void *executable, void *stream) {
    ENTER_CONTEXT();
    REQUIRE(!is_capturing(stream), CAPTURE_UNSUPPORTED, "the stream is capturing");
    for (const Work &node : get<Executable>(executable).nodes)
        if (int status = enqueue(stream, node)) return status;
    return SUCCESS;
}

int cuGraphExecDestroy(void *executable) {
    ENTER_CONTEXT();
    return destroy<Executable>(executable);
}

int cuGraphDestroy(void *graph) {
    ENTER_CONTEXT();
    return destroy<Graph>(graph);
}

// ---- Events ----

int cuEventCreate(void **event, unsigned flags) {
    ENTER_CONTEXT();
    REQUIRE(flags == 0, INVALID_VALUE, "the flags are not emulated");
    *event = new Event;
    return SUCCESS;
}

int cuEventDestroy_v2(void *event) {
    ENTER_CONTEXT();
    finish_all_streams();
    return destroy<Event>(event);
}

int cuEventRecordWithFlags(void *event, void *stream, unsigned flags) {
    ENTER_CONTEXT();
    bool external = flags & FI__CU_EVENT_RECORD_EXTERNAL;
    REQUIRE(!external || is_capturing(stream), ILLEGAL_STATE, "an external record needs a capture");
    get<Event>(event).time.reset();
    get<Event>(event).stream = stream;
    // A captured record that is not external only orders nodes, and never takes the time.
    if (is_capturing(stream) && !external) return SUCCESS;
    return enqueue(stream, [event] {
        get<Event>(event).time = now();
        return EVENT_NANOSECONDS;
    });
}

// Whichever of the two streams is waited for first does what the event's has pending by now.
int cuStreamWaitEvent(void *stream, void *event, unsigned flags) {
    ENTER_CONTEXT();
    REQUIRE(flags == 0 && !is_capturing(stream), NOT_SUPPORTED, "that is not emulated");
    void *earlier = get<Event>(event).stream;
    if (is_legacy(earlier) || !is_alive(earlier)) return SUCCESS;
    auto shared = std::make_shared<std::vector<Work>>(std::move(get<Stream>(earlier).pending));
    Work catching_up = [shared] {
        double nanoseconds = 0;
        for (const Work &work : std::exchange(*shared, {})) nanoseconds += work();
        return nanoseconds;
    };
    get<Stream>(earlier).pending = {catching_up};
    return enqueue(stream, catching_up);
}

int cuEventElapsedTime(float *ms, void *start, void *end) {
    ENTER_CONTEXT();
    auto from = get<Event>(start).time, to = get<Event>(end).time;
    REQUIRE(from && to, NOT_READY, "an event has not been recorded and waited for");
    *ms = float((*to - *from) / 1e6);
    return SUCCESS;
}

// ---- Kernels ----

int cuModuleLoadData(void **handle, const void *image) {
    ENTER_CONTEXT();
    REQUIRE(memcmp(image, ELFMAG, SELFMAG) == 0, INVALID_IMAGE, "the image is no ELF file");
    auto module = std::make_unique<Module>();
    size_t size = image_size(image);
    if (write(module->file, image, size) != ssize_t(size)) fault("cannot store the image");
    std::string path = "/proc/self/fd/" + std::to_string(module->file);
    module->library = dlopen(path.c_str(), RTLD_NOW);
    REQUIRE(module->library, INVALID_IMAGE, dlerror());
    module->info = static_cast<const ModuleInfo *>(dlsym(module->library, "emulated_module"));
    REQUIRE(module->info, INVALID_IMAGE, "the image is not from the NVRTC stand-in");
    int target = module->info->architecture / 10;
    REQUIRE(target / 10 == capability() / 10 && target <= capability(), NO_BINARY_FOR_GPU,
            "the image is for another architecture");
    *handle = module.release();
    return SUCCESS;
}

int cuModuleUnload(void *module) {
    ENTER_CONTEXT();
    finish_all_streams();
    return destroy<Module>(module);
}

int cuModuleGetFunction(void **function, void *handle, const char *name) {
    ENTER_CONTEXT();
    auto &module = get<Module>(handle);
    void *kernel = dlsym(module.library, name);
    REQUIRE(kernel, NOT_FOUND, "the module has no such kernel");
    module.kernel = kernel;
    module.name = name;
    *function = handle;
    return SUCCESS;
}

int cuFuncSetAttribute(void *function, int attribute, int value) {
    ENTER_CONTEXT();
    if (attribute == FI__CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        REQUIRE(value >= -1 && value <= 100, INVALID_VALUE, "the carveout is no percentage");
        return SUCCESS;
    }
    REQUIRE(attribute == FI__CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE,
            "the attribute is not emulated");
    REQUIRE(value >= 0 && value <= shared_bytes_per_block(), INVALID_VALUE,
            "the device has less shared memory");
    get<Module>(function).shared_limit = value;
    return SUCCESS;
}

int cuLaunchKernelEx(const fi__CUlaunchConfig *config, void *function, void **parameters,
                     void **extra) {
    ENTER_CONTEXT();
    const auto &module = get<Module>(function);
    Dim grid = {config->grid[0], config->grid[1], config->grid[2]};
    Dim block = {config->block[0], config->block[1], config->block[2]};
    double threads = double(block.x) * block.y * block.z;
    REQUIRE(module.device == current_device(), INVALID_HANDLE, "the kernel is another device's");
    REQUIRE(grid.x && grid.y && grid.z && threads > 0, INVALID_VALUE, "the launch is empty");
    REQUIRE(grid.x < 1u << 31 && grid.y <= 65535 && grid.z <= 65535, INVALID_VALUE,
            "the grid is too large");
    REQUIRE(threads <= 1024 && block.z <= 64, INVALID_VALUE, "the block is too large");
    REQUIRE(threads <= double(module.info->launch_bounds[0]), INVALID_VALUE,
            "the block exceeds the launch bounds");
    REQUIRE(config->shared_bytes <= module.shared_limit, INVALID_VALUE,
            "the shared memory exceeds the kernel's attribute");
    REQUIRE(parameters && !extra, INVALID_VALUE, "only `parameters` is emulated");
    bool is_early = false;
    unsigned cluster = 1;
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const fi__CUlaunchAttribute &attribute = config->attributes[i];
        if (attribute.id == FI__CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
            cluster = attribute.value[0];
            REQUIRE(capability() >= 90, NOT_SUPPORTED, "clusters need capability 9.0");
            REQUIRE(cluster && cluster <= 8 && grid.x % cluster == 0, INVALID_VALUE,
                    "the grid is not made of whole clusters of up to 8");
            continue;
        }
        REQUIRE(attribute.id == FI__CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                INVALID_VALUE, "the attribute is not emulated");
        REQUIRE(!attribute.value[0] || capability() >= 90, NOT_SUPPORTED,
                "dependent launch needs capability 9.0");
        is_early = attribute.value[0];
    }
    if (is_early && is_capturing(config->stream) && driver_version() < 12030) {
        get<Stream>(config->stream).capture = Stream::INVALIDATED;
        return refuse(CAPTURE_UNSUPPORTED, "a programmatic edge needs a driver for CUDA 12.3");
    }
    Launch launch = {module.name.c_str(),  module.kernel, module.info, nullptr, grid, block,
                     config->shared_bytes, cluster};
    if (is_tracing())
        fprintf(stderr, "launch %s: %u blocks, %u shared bytes%s\n", module.name.c_str(), grid.x,
                config->shared_bytes, is_early ? ", early" : "");
    struct alignas(128) Line {
        char bytes[128];
    };
    std::vector<Line> arguments(module.info->argument_bytes / sizeof(Line) + 1);
    memcpy(arguments.data(), parameters[0], module.info->argument_bytes);
    return enqueue(config->stream, [=]() mutable {
        if (!is_alive(function)) fault("a graph's kernel has been unloaded");
        launch.arguments = arguments.data();
        return run(launch);
    });
}

// What the two kinds of map share.
static int describe_tensor(TensorMap &map, int type, uint32_t rank, void *base,
                           const uint64_t *sizes, const uint64_t *strides, const uint32_t *steps,
                           int swizzle) {
    REQUIRE(capability() >= 90, NOT_SUPPORTED, "tensor maps need capability 9.0");
    REQUIRE(rank && rank <= 5 && uintptr_t(base) % 16 == 0, INVALID_VALUE,
            "the rank is wrong, or the tensor is misaligned");
    map.base = static_cast<const char *>(base);
    map.rank = rank;
    map.rounds_to_tf32 = type == FI__CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    map.strides[0] = map.rounds_to_tf32 ? 4 : type == FI__CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 1;
    map.swizzle_bytes = 16 << swizzle;
    REQUIRE(map.box[0] * map.strides[0] == map.swizzle_bytes, INVALID_VALUE,
            "only boxes as wide as their swizzling are emulated");
    for (uint32_t i = 0; i < rank; i++) {
        REQUIRE(sizes[i] && sizes[i] <= UINT32_MAX && steps[i] && steps[i] <= 8, INVALID_VALUE,
                "a size or a step is out of range");
        REQUIRE(!i || strides[i - 1] % 16 == 0, INVALID_VALUE, "a stride is misaligned");
        map.sizes[i] = sizes[i];
        map.steps[i] = steps[i];
        if (i) map.strides[i] = strides[i - 1];
    }
    return SUCCESS;
}

int cuTensorMapEncodeTiled(void *to, int type, uint32_t rank, void *base, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int,
                           int swizzle, int, int) {
    Call call(__func__);
    TensorMap &map = *new (to) TensorMap{};
    for (uint32_t i = 0; i < std::min(rank, 5u); i++) {
        REQUIRE(box[i] && box[i] <= 256, INVALID_VALUE, "the box is out of range");
        REQUIRE(steps[i] == 1, INVALID_VALUE, "a box with steps is not emulated");
        map.box[i] = box[i];
    }
    return describe_tensor(map, type, rank, base, sizes, strides, steps, swizzle);
}

int cuTensorMapEncodeIm2col(void *to, int type, uint32_t rank, void *base, const uint64_t *sizes,
                            const uint64_t *strides, const int *lower, const int *upper,
                            uint32_t channels, uint32_t pixels, const uint32_t *steps, int,
                            int swizzle, int, int) {
    Call call(__func__);
    REQUIRE(rank == 4, INVALID_VALUE, "only images are emulated");
    REQUIRE(channels <= 256 && pixels <= 1024, INVALID_VALUE, "the box is out of range");
    TensorMap &map = *new (to) TensorMap{};
    map.gathers_taps = true;
    map.box[0] = channels;
    map.box[1] = pixels;
    for (int i = 0; i < 2; i++) {
        REQUIRE(std::min(lower[i], upper[i]) >= -128 && std::max(lower[i], upper[i]) < 128,
                INVALID_VALUE, "a corner is out of range");
        map.lower[i] = int16_t(lower[i]);
        map.upper[i] = int16_t(upper[i]);
    }
    return describe_tensor(map, type, rank, base, sizes, strides, steps, swizzle);
}
