// A stack of its own on which a CUDA thread can wait for the others.
#pragma once

#include "kernel.h"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace emulator {

// Switches use the compiler's own setjmp. swapcontext makes a system call each time, and the C
// library's longjmp has AddressSanitizer forget the stack's red zones.
class Fiber {
    static constexpr size_t STACK_BYTES = 512 << 10, GUARD_BYTES = 64 << 10;
    using Registers = void *[5];

    static inline Fiber *running;
    static inline Registers host;
    static inline const void *host_stack;
    static inline size_t host_stack_bytes;

    void (*body)();
    char *stack;
    Registers registers = {};
    bool started = false;

    [[gnu::noinline]] static void jump(Registers to) { __builtin_longjmp(to, 1); }

    static void arrive() {
        __sanitizer_finish_switch_fiber(nullptr, &host_stack, &host_stack_bytes);
    }

    static void repeat_body() {
        for (arrive();; yield()) running->body();
    }

    [[gnu::noinline]] void start() {
        static ucontext_t context;
        started = true;
        getcontext(&context);
        context.uc_stack.ss_sp = stack;
        context.uc_stack.ss_size = STACK_BYTES;
        makecontext(&context, repeat_body, 0);
        setcontext(&context);
    }

  public:
    // Once `body` has returned, the next `resume` calls it anew. Fibers last as long as the
    // process.
    explicit Fiber(void (*body)()) : body(body) {
        void *memory = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED || mprotect(memory, GUARD_BYTES, PROT_NONE))
            fault("no memory for a thread's stack");
        stack = static_cast<char *>(memory) + GUARD_BYTES;
    }

    // Runs the fiber until it yields.
    [[gnu::noinline]] void resume() {
        static void *fake_stack;
        running = this;
        __sanitizer_start_switch_fiber(&fake_stack, stack, STACK_BYTES);
        if (!__builtin_setjmp(host)) started ? jump(registers) : start();
        __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
    }

    // Kernels are compiled to use no fake stack, so there is none to keep.
    [[gnu::noinline]] static void yield() {
        __sanitizer_start_switch_fiber(nullptr, host_stack, host_stack_bytes);
        if (!__builtin_setjmp(running->registers)) jump(host);
        arrive();
    }
};

} // namespace emulator
