// A GPU on the CPU, for tests. Stand-ins for libcuda, NVRTC and cuBLASLt share this state, and are
// found through LD_LIBRARY_PATH by a program built with AddressSanitizer.
//
// A call that CUDA would refuse prints why and returns CUDA's status. What CUDA leaves undefined,
// and a handle still alive at exit, aborts. Work waits on its stream for as long as it legally can,
// so that a missing wait shows. Nothing here is evidence about a real GPU's behaviour or speed.
//
// docs/testing.md lists the variables that set it up, such as EMULATOR_CAPABILITY.
#pragma once

#include "../../src/cuda/abi.h"
#include "kernel.h"

#include <functional>
#include <mutex>
#include <thread>
#include <vector>

// Applied to a list in abi.h, it makes the compiler hold a stand-in to those signatures.
#define DECLARE(name, parameters) extern "C" int name parameters;

#define REQUIRE(condition, status, reason)                                                         \
    if (!(condition)) return emulator::refuse(status, reason)

namespace emulator {

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_IMPLICIT = 906,
    CAPTURE_WRONG_THREAD = 908
};

constexpr int MULTIPROCESSORS = 4;
constexpr int POISON = 0xff; // repeated, it is a NaN of every float type

long long setting(const char *variable, long long otherwise);
bool is_tracing();

// Held for the length of a call: the device does one thing at a time.
class Call {
    std::lock_guard<std::mutex> lock;

  public:
    explicit Call(const char *function);
};

int refuse(int status, const char *reason);

// ---- Handles ----

struct Handle {
    const char *kind;
    int device; // whose context was current at its creation, or -1
    explicit Handle(const char *kind);
    Handle(const Handle &) = delete;
    virtual ~Handle();
};

bool is_alive(const void *handle);

template <class T> T &get(void *handle) {
    T *object = is_alive(handle) ? dynamic_cast<T *>(static_cast<Handle *>(handle)) : nullptr;
    if (!object) fault("%p is destroyed, or is no handle of the right kind", handle);
    return *object;
}

template <class T> int destroy(void *handle) {
    delete &get<T>(handle);
    return SUCCESS;
}

// Of the latest primary context on a device.
unsigned long long &context_id(int device);
// The devices whose contexts this thread has pushed.
std::vector<int> &context_stack();
inline int current_device() { return context_stack().empty() ? -1 : context_stack().back(); }

// ---- Memory ----

void *allocate(size_t size); // null if it does not fit
bool release(void *memory);
bool is_device_memory(const void *start, size_t size);
int device_of(const void *memory); // whose context allocated it, or -1

// ---- Streams ----

// Returns the nanoseconds that it took by the device's clock, which is about as slow as emulation.
using Work = std::function<double()>;

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };
CaptureMode &threads_capture_mode();

struct Stream : Handle {
    bool blocking = true; // whether it is ordered with the legacy stream
    std::vector<Work> pending, captured;
    enum { IDLE, CAPTURING, INVALIDATED } capture = IDLE;
    CaptureMode mode = GLOBAL;
    std::thread::id capturer;

    Stream() : Handle("stream") {}
    void finish();
};

inline bool is_legacy(void *stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }
inline bool is_capturing(void *stream) {
    return !is_legacy(stream) && get<Stream>(stream).capture != Stream::IDLE;
}

int enqueue(void *stream, Work work);
void finish_all_streams();
// For calls that a capture forbids: invalidates those that object, and says if there were any.
bool break_captures();
double now();

// ---- Kernels ----

struct Launch {
    const char *name;
    void *kernel;
    const ModuleInfo *module;
    const void *arguments;
    Dim grid, block;
    unsigned shared_bytes, cluster;
};

// What the driver writes into a CUtensorMap.
struct TensorMap {
    const char *base;
    uint32_t sizes[5];
    uint64_t strides[5]; // in bytes, from the element's size on
    uint16_t box[5], steps[5];
    int16_t lower[2], upper[2]; // the corners of im2col, whose box is channels and pixels
    uint8_t rank, swizzle_bytes;
    bool gathers_taps, rounds_to_tf32;
};
static_assert(sizeof(TensorMap) <= 128);

double run(const Launch &launch);
void print_running_thread();

} // namespace emulator
