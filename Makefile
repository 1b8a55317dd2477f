# make           build/fastinfer, and the generated files whose sources have changed
# make run       profile a small model, on the CPU reference if there is no GPU
# make install   the headers, the shared library, the provider and the program, in PREFIX
# make test      the tests; those that need a GPU are skipped without one
# make test-gpu  the same, but a missing GPU is a failure
# make test-zoo, test-published, test-optimized  models from other libraries; they need PyTorch
# make test-loops  the chat and Whisper examples, on published weights
# make test-libraries  twelve libraries that use ONNX Runtime, moved onto the provider
# make test-provider-abi, test-provider-models  the provider against ONNX Runtime's headers; on many models
# make test-install, make test-ray  each way to install, and the Ray Serve example
# make test-cards, make test-platforms  other cards' plans; Windows and aarch64
# make check-card  check this GPU, for tables to send us
# make memcheck  the convolution tests under compute-sanitizer
# make bench     time the workloads beside PyTorch; needs a GPU
# make bench-serving  measure new shapes, threads and memory, as in a server; needs a GPU
# make bench-decode  time token loops beside a bound and PyTorch; needs a GPU and nvcc
# make bench-python  time what the Python package adds to a call; needs a GPU
# make bench-provider  time what ONNX Runtime and the provider add to a call; needs a GPU
# make lint      every static check; `make format` mends the layout
# make fixtures  export the bundled models again
# make operator-page  write docs/operators.md again
#
# PYTEST_ARGS and BENCH_ARGS pass arguments on. Python tools are installed in .venv, unless
# PYTHON names an interpreter that has them already.

CFLAGS = -std=c99 -O2 -Wall -Wextra
LDLIBS = -lm -ldl -lpthread
SANITIZED_CFLAGS = -std=c99 -O1 -g -Wall -Wextra -fsanitize=address,undefined \
	-fno-sanitize-recover=all -fno-omit-frame-pointer

# A folder may include only from those before it.
FOLDERS = base cuda graph reference import passes codegen launch tactics plan runtime
SOURCES := $(foreach folder,$(FOLDERS),$(sort $(wildcard src/$(folder)/*.c src/$(folder)/*/*.c)))
KERNELS := $(sort $(wildcard src/kernels/*.cuh))
HEADERS = fastinfer.h fastinfer_kernels.cuh onnx_mini.h
IMPLEMENTATION = src/library.c
CLI := $(wildcard cli/*.c)
PAGE_SCRIPTS = common summary flame roofline table launch start
GENERATED = fastinfer.h fastinfer_kernels.cuh cli/page.inc

VERSION := $(shell sed -n 's/^.define FI_VERSION "\(.*\)"/\1/p' src/api.h)
# The API's structs may grow from one minor version to the next.
SONAME = libfastinfer.so.$(basename $(VERSION))

# Files are written under a private name and then renamed, so that several makes can share a tree.
DRAFT = build/$(@F).$$$$
PUBLISH = mv -f $(DRAFT) $@
PUBLISH_IF_CHANGED = if cmp -s $(DRAFT) $@; then rm $(DRAFT); else $(PUBLISH); fi

.PHONY: all run test test-gpu test-zoo test-published test-install test-ray memcheck bench \
	bench-serving bench-decode bench-python fixtures operator-page lint format clean always
.SUFFIXES:

all: build/fastinfer

run: build/fastinfer
	build/fastinfer profile examples/classifier.onnx --device=auto --duration=0.5

clean:
	rm -rf build python/fastinfer/libfastinfer.so python/fastinfer/fastinfer python/*.egg-info
	rm -rf .mypy_cache .pytest_cache .ruff_cache

build/:
	@mkdir -p $@

# ---- The library and the program ----

print_fastinfer.h = LC_ALL=C awk -f tools/join.awk $(SOURCES)
print_fastinfer_kernels.cuh = LC_ALL=C awk -f tools/embed.awk $(KERNELS)
# The profile's page with its style and scripts put in, as one C string for each line.
print_page.inc = { echo '/* Generated from page/ by `make`. */'; cd cli/page && \
	sed -e '/^<style>/r page.css' $(PAGE_SCRIPTS:%=-e '/^<script>/r %.js') page.html | \
	sed -e 's/[\\"?]/\\&/g' -e 's/.*/"&\\n",/'; }

# Contents decide what is out of date here, since a checkout or a copy scrambles times.
$(GENERATED): always | build/
	@($(print_$(@F))) > $(DRAFT) && $(PUBLISH_IF_CHANGED)

build/checksums: cli/page.inc $(CLI) $(wildcard cli/*.h)
build/checksums build/library-checksums: $(HEADERS) $(IMPLEMENTATION) Makefile always
	@cksum $(filter-out always,$^) > $(DRAFT) && $(PUBLISH_IF_CHANGED)

# The slow step, which the program and the shared library have in common.
build/library.o: build/library-checksums
	$(CC) $(CFLAGS) -fPIC -I. -c $(IMPLEMENTATION) -o $(DRAFT) && $(PUBLISH)

build/fastinfer: build/library.o build/checksums
	$(CC) $(CFLAGS) -I. $(CLI) $< $(LDFLAGS) $(LDLIBS) -o $(DRAFT) && $(PUBLISH)

build/libfastinfer.so: build/library.o
	$(CC) $(CFLAGS) -shared -Wl,-soname,$(SONAME) $< $(LDFLAGS) $(LDLIBS) -o $(DRAFT) && $(PUBLISH)

# The library with the execution provider for ONNX Runtime.
build/libfastinfer_onnxruntime.so: $(wildcard provider/*.[ch]) build/library.o
	$(CC) $(CFLAGS) -fPIC -I. -shared $(filter-out %.h,$^) $(LDFLAGS) $(LDLIBS) \
		-o $(DRAFT) && $(PUBLISH)

# Where `pip install -e .` would put them, so that python/ can be imported as it lies.
python/fastinfer/libfastinfer.so: build/libfastinfer_onnxruntime.so
python/fastinfer/fastinfer: build/fastinfer
python/fastinfer/libfastinfer.so python/fastinfer/fastinfer:
	cp $< $(DRAFT) && $(PUBLISH)

# The sanitized program is built from src/ file by file, so that it is quick to rebuild.
SANITIZED_LIBRARY := $(SOURCES:%.c=build/sanitized/%.o) build/sanitized/onnx_mini.o
SANITIZED_CLI := $(CLI:%.c=build/sanitized/%.o)

# With tests/support/arena.c, so that an overrun within an arena shows.
WRAP_ARENA = -Wl,--wrap=fi__allocate,--wrap=fi__duplicate

# Tests start it thousands of times, and at a fixed address it has no relocations to apply.
build/fastinfer-sanitized: $(SANITIZED_LIBRARY) $(SANITIZED_CLI) build/sanitized/tests/support/arena.o
	@echo "link $@"
	@$(CC) $(SANITIZED_CFLAGS) -no-pie $^ $(WRAP_ARENA) $(LDFLAGS) $(LDLIBS) -o $(DRAFT) && $(PUBLISH)

build/sanitized/%.o: %.c | $(GENERATED)
	@echo "compile $< with sanitizers" && mkdir -p $(@D)
	@$(CC) $(SANITIZED_CFLAGS) -Isrc -I. -MMD -MP -MT $@ -MF $(@:.o=.d) -c $< -o $(DRAFT) && $(PUBLISH)

build/sanitized/onnx_mini.o: onnx_mini.h
	@echo "compile $< with sanitizers" && mkdir -p $(@D)
	@$(CC) $(SANITIZED_CFLAGS) -DONNX_MINI_IMPLEMENTATION -x c -c $< -o $(DRAFT) && $(PUBLISH)

-include $(SANITIZED_LIBRARY:.o=.d) $(SANITIZED_CLI:.o=.d)

# ---- Python tools ----

ifeq ($(origin PYTHON),undefined)
PYTHON = .venv/bin/python
python_tools = .venv/$(1).txt
endif

# ONNX Runtime, the tests' oracle, would otherwise report to its makers.
export ORT_DISABLE_TELEMETRY = 1

.venv/bin/python:
	python3 -m venv .venv

# The copy of a requirements file records what has been installed.
.venv/%.txt: %/requirements.txt always | .venv/bin/python
	@cmp -s $< $@ || { .venv/bin/python -m pip install -r $< && install -D -m 644 $< $@; }

# ---- Tests and the benchmark ----

# Tests ask for their own C programs: plain for a real GPU, and otherwise sanitized.
link_with = @mkdir -p build && \
	$(CC) $(1) -Isrc -I. $(filter %.c %.o,$^) $(LDLIBS) -o $(DRAFT) && $(PUBLISH)
LINK = $(call link_with,$(CFLAGS))
LINK_SANITIZED = $(call link_with,$(SANITIZED_CFLAGS) $(WRAPPED:%=-Wl,--wrap=%))
CUDA_LOADER = tests/support/cuda_loader.h src/cuda/abi.h

include $(wildcard tools/*.mk tests/*/rules.mk)

PYTEST = $(PYTHON) -m pytest -n auto --dist=worksteal

test test-gpu memcheck: build/fastinfer build/fastinfer-sanitized emulator $(call python_tools,tests)
test test-gpu: python/fastinfer/libfastinfer.so python/fastinfer/fastinfer
# Each compiles the whole library. Were a test to ask for one, the other workers would wait for it.
test: $(if $(PYTEST_ARGS),,$(addprefix build/,fastinfer-by-gcc fastinfer-by-clang fastinfer-counted \
	serving-threads))

test:
	$(PYTEST) $(PYTEST_ARGS)

test-gpu:
	FASTINFER_REQUIRE_GPU=1 $(PYTEST) $(PYTEST_ARGS)

memcheck:
	FASTINFER_REQUIRE_GPU=1 \
	FASTINFER_TEST_WRAPPER="compute-sanitizer --tool memcheck --error-exitcode 99" \
	$(PYTEST) tests/gpu/test_convolution.py $(PYTEST_ARGS)

bench: build/fastinfer $(call python_tools,bench)
	$(PYTHON) -m bench $(BENCH_ARGS)

build/serving: bench/serving.c build/library.o
	$(CC) $(CFLAGS) -I. $^ $(LDFLAGS) $(LDLIBS) -o $(DRAFT) && $(PUBLISH)

bench-serving: build/serving build/fastinfer build/idle/libcuda.so.1 \
		python/fastinfer/libfastinfer.so $(call python_tools,bench)
	$(PYTHON) -m bench.serving $(BENCH_ARGS)

build/decode-bound: bench/decode/bound.cu | build/
	nvcc -O3 -arch=native $< -o $(DRAFT) && $(PUBLISH)

bench-decode: build/idle/libcuda.so.1 python/fastinfer/libfastinfer.so $(call python_tools,bench)
	$(PYTHON) -m bench.decode $(BENCH_ARGS)

bench-python: python/fastinfer/libfastinfer.so $(call python_tools,bench)
	PYTHONPATH=python $(PYTHON) -m bench.python_overhead $(BENCH_ARGS)

test-zoo: build/fastinfer build/fastinfer-sanitized emulator $(call python_tools,bench)
	$(PYTHON) -m bench.zoo
	$(PYTEST) tests/models/test_zoo.py $(PYTEST_ARGS)

# A model that cannot be fetched fails its own tests, and the others still run.
test-published: build/fastinfer $(call python_tools,bench)
	-$(PYTHON) -m bench.zoo.published
	$(PYTEST) tests/models/test_published.py $(PYTEST_ARGS)

test-install: emulator $(GENERATED) $(call python_tools,tests)
	$(PYTHON) -m pytest tests/packaging/test_install.py $(PYTEST_ARGS)

test-ray: python/fastinfer/libfastinfer.so $(call python_tools,tests/packaging)
	$(PYTHON) -m pytest tests/packaging/test_ray.py $(PYTEST_ARGS)

fixtures: $(call python_tools,bench)
	$(PYTHON) -m bench.fixtures tests/fixtures
	$(PYTHON) examples/write_classifier.py
	$(PYTHON) examples/write_snake.py

operator-page: build/fastinfer-sanitized $(call python_tools,tests)
	PYTHONPATH=tests/support $(PYTHON) tests/operators/operator_page.py > $(DRAFT) && mv -f $(DRAFT) docs/operators.md

# ---- Static checks ----

C_FILES := $(shell find onnx_mini.h src cli provider examples tests bench -name '*.[ch]' -o -name '*.cpp' -o \
	-name '*.hpp' -o -name '*.cu' -o -name '*.cuh')
STRICT_CFLAGS = -std=c99 -pedantic -Wall -Wextra -Wshadow -Werror -Isrc -I.
TIDY = clang-tidy --quiet

# No check regenerates a header, or lint-generated could never fail.
lint: lint-generated lint-layers lint-format lint-python lint-onnx_mini.h \
	$(addprefix lint-,$(filter-out $(IMPLEMENTATION) $(NEED_ONNXRUNTIME),$(filter %.c %.cpp,$(C_FILES))))

lint-generated: always
	@$(foreach header,$(GENERATED),$(print_$(notdir $(header))) | cmp -s - $(header) || \
		{ echo "$(header) is stale: run make, and commit it"; exit 1; };)

lint-layers: always
	@awk -v folders="$(FOLDERS)" -f tools/layers.awk $(filter src/%,$(C_FILES))

lint-format: always
	@clang-format --dry-run --Werror $(C_FILES)

lint-python: $(call python_tools,tests) $(call python_tools,tools) always
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

lint-onnx_mini.h: always
	$(TIDY) onnx_mini.h -- $(STRICT_CFLAGS) -x c -DONNX_MINI_IMPLEMENTATION

$(addprefix lint-,$(filter %.c,$(C_FILES))): lint-%: always
	@$(CC) $(STRICT_CFLAGS) -c $* -o /dev/null
	$(TIDY) $* -- $(STRICT_CFLAGS)

$(addprefix lint-,$(filter %.cpp,$(C_FILES))): lint-%: always
	$(TIDY) $* -- -std=c++17 -Wall -Wextra -Isrc -I.

format: $(call python_tools,tools)
	@clang-format -i $(C_FILES)
	$(PYTHON) -m ruff check --select I --fix
	$(PYTHON) -m ruff format
