# The stand-ins for CUDA's libraries; see device.h. They check their own bounds and are optimised,
# and only the kernels that they compile are instrumented.

EMULATOR := build/emulator
EMULATOR_CORE := $(patsubst %,tests/emulator/%.cpp,device hopper numbers scheduler warps)
EMULATOR_HEADERS := $(wildcard tests/emulator/*.h) src/cuda/abi.h
EMULATOR_COMPILE := g++ -std=c++17 -O2 -g1 -Wall -Wextra -Werror -fPIC -shared -Wl,-z,nodelete

.PHONY: emulator
emulator: $(addprefix $(EMULATOR)/,libcuda.so.1 libnvrtc.so.13 libcublasLt.so.13 \
                                   builtins.h hopper.cuh kernel.h ptx.cuh)

# Fibers switch stacks behind the back of any shadow stack.
$(EMULATOR)/libemulator.so: $(EMULATOR_CORE) $(EMULATOR_HEADERS)
	@mkdir -p $(@D)
	$(EMULATOR_COMPILE) -fcf-protection=none -fno-semantic-interposition -Wl,-soname,$(@F) \
	    $(EMULATOR_CORE) -o $@.$$$$ && mv $@.$$$$ $@

$(EMULATOR)/libcuda.so.1: tests/emulator/driver.cpp
$(EMULATOR)/libnvrtc.so.13: tests/emulator/nvrtc.cpp
$(EMULATOR)/libcublasLt.so.13: tests/emulator/cublaslt.cpp
$(EMULATOR)/libcuda.so.1 $(EMULATOR)/libnvrtc.so.13 $(EMULATOR)/libcublasLt.so.13: \
        $(EMULATOR)/libemulator.so tests/emulator/exports.map
	$(EMULATOR_COMPILE) -Wl,-soname,$(@F),--version-script=tests/emulator/exports.map \
	    $(filter %.cpp,$^) $(EMULATOR)/libemulator.so -o $@.$$$$ && mv $@.$$$$ $@

$(addprefix $(EMULATOR)/,builtins.h hopper.cuh kernel.h ptx.cuh): $(EMULATOR)/%: tests/emulator/%
	@mkdir -p $(@D)
	cp $< $@

# The idle driver; see idle.c. One file serves under all three names.
build/idle/libcuda.so.1: tests/emulator/idle.c src/cuda/abi.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -fPIC -DDEFAULTS -c $< -o $(@D)/defaults.o
	$(CC) $(CFLAGS) -fPIC -shared $< $(@D)/defaults.o -o $(DRAFT) && $(PUBLISH)
	ln -sf $(@F) $(@D)/libnvrtc.so.13 && ln -sf $(@F) $(@D)/libcublasLt.so.13

# The program that test_emulator.py runs its kernels with.
build/probe build/probe-sanitized: tests/emulator/probe.c $(CUDA_LOADER)
build/probe:
	$(LINK)
build/probe-sanitized:
	$(LINK_SANITIZED)
