// The state behind the stand-ins: handles, memory, streams and the clock.
#include "device.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <utility>

namespace emulator {
namespace {

struct Device {
    std::mutex lock;
    const char *call = "";
    std::set<Handle *> handles;
    std::map<uintptr_t, size_t> allocations;
    std::map<uintptr_t, int> owners;
    std::map<int, unsigned long long> context_ids;
    size_t allocated = 0;
    double clock = 0;

    ~Device() {
        call = "exit";
        if (!handles.empty()) fault("a %s has leaked", (*handles.begin())->kind);
        if (allocated) fault("%zu bytes of device memory have leaked", allocated);
    }
} state;

std::vector<Stream *> streams() {
    std::vector<Stream *> found;
    for (Handle *handle : state.handles)
        if (auto *stream = dynamic_cast<Stream *>(handle)) found.push_back(stream);
    return found;
}

int run_on_legacy_stream(const Work &work) {
    for (Stream *stream : streams()) {
        if (!stream->blocking) continue;
        if (stream->capture != Stream::IDLE) {
            stream->capture = Stream::INVALIDATED;
            return refuse(CAPTURE_IMPLICIT, "the legacy stream would wait for a capturing one");
        }
        stream->finish();
    }
    state.clock += work();
    return SUCCESS;
}

} // namespace

long long setting(const char *variable, long long otherwise) {
    const char *text = getenv(variable);
    return text ? strtoll(text, nullptr, 10) : otherwise;
}

bool is_tracing() {
    static const bool tracing = setting("EMULATOR_TRACE", 0);
    return tracing;
}

Call::Call(const char *function) : lock(state.lock) {
    state.call = function;
    if (is_tracing()) fprintf(stderr, "call %s\n", function);
}

int refuse(int status, const char *reason) {
    fprintf(stderr, "emulator: %s returns %d: %s\n", state.call, status, reason);
    return status;
}

void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "emulator: fault in %s: ", state.call);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    print_running_thread();
    abort();
}

Handle::Handle(const char *kind) : kind(kind), device(current_device()) {
    state.handles.insert(this);
}

Handle::~Handle() { state.handles.erase(this); }

bool is_alive(const void *handle) {
    return state.handles.count(static_cast<Handle *>(const_cast<void *>(handle)));
}

unsigned long long &context_id(int device) { return state.context_ids[device]; }

std::vector<int> &context_stack() {
    thread_local std::vector<int> stack;
    return stack;
}

void *allocate(size_t size) {
    static const size_t limit = setting("EMULATOR_MEMORY", 4LL << 30);
    void *memory = nullptr;
    if (size > limit - state.allocated || posix_memalign(&memory, 256, size)) return nullptr;
    state.allocations[uintptr_t(memory)] = size;
    state.owners[uintptr_t(memory)] = current_device();
    state.allocated += size;
    return memset(memory, POISON, size);
}

bool release(void *memory) {
    auto allocation = state.allocations.extract(uintptr_t(memory));
    if (!allocation) return false;
    state.owners.erase(allocation.key());
    state.allocated -= allocation.mapped();
    free(memory);
    return true;
}

bool is_device_memory(const void *start, size_t size) {
    auto after = state.allocations.upper_bound(uintptr_t(start));
    if (after == state.allocations.begin()) return false;
    auto [base, length] = *--after;
    return size <= length && uintptr_t(start) - base <= length - size;
}

int device_of(const void *memory) {
    return is_device_memory(memory, 1)
               ? std::prev(state.owners.upper_bound(uintptr_t(memory)))->second
               : -1;
}

void Stream::finish() {
    for (const Work &work : std::exchange(pending, {})) state.clock += work();
}

int enqueue(void *handle, Work work) {
    if (is_legacy(handle)) return run_on_legacy_stream(work);
    auto &stream = get<Stream>(handle);
    REQUIRE(stream.device == current_device(), INVALID_HANDLE, "the stream is another device's");
    REQUIRE(stream.capture != Stream::INVALIDATED, CAPTURE_INVALIDATED, "the capture has failed");
    (stream.capture == Stream::IDLE ? stream.pending : stream.captured).push_back(std::move(work));
    return SUCCESS;
}

void finish_all_streams() {
    for (Stream *stream : streams()) stream->finish();
}

CaptureMode &threads_capture_mode() {
    thread_local CaptureMode mode = GLOBAL;
    return mode;
}

bool break_captures() {
    if (threads_capture_mode() == RELAXED) return false;
    bool broken = false;
    for (Stream *stream : streams()) {
        if (stream->capture == Stream::IDLE || stream->mode == RELAXED) continue;
        bool both_are_global = stream->mode == GLOBAL && threads_capture_mode() == GLOBAL;
        if (stream->capturer != std::this_thread::get_id() && !both_are_global) continue;
        stream->capture = Stream::INVALIDATED;
        broken = true;
    }
    return broken;
}

double now() { return state.clock; }

} // namespace emulator
