.PHONY: test-provider-abi test-provider-models test-libraries bench-provider

# A folder with ONNX Runtime 1.24's headers and C library. By default it comes from conda-forge.
ONNXRUNTIME_PREFIX ?= build/onnxruntime
# These include its headers, so `make lint` cannot compile them.
NEED_ONNXRUNTIME = examples/onnxruntime.c tests/provider/native/sessions.c

build/onnxruntime:
	micromamba create --yes --prefix $(CURDIR)/$@ --channel conda-forge --override-channels \
	    'onnxruntime-cpp=1.24.2=*cpu'

test-provider-abi: build/libfastinfer_onnxruntime.so emulator $(call python_tools,tests) \
		| $(ONNXRUNTIME_PREFIX)
	$(TIDY) $(NEED_ONNXRUNTIME) -- $(STRICT_CFLAGS) \
	    -isystem "$$(dirname "$$(find $(ONNXRUNTIME_PREFIX) -name onnxruntime_c_api.h)")"
	ONNXRUNTIME_PREFIX=$(ONNXRUNTIME_PREFIX) \
	$(PYTHON) -m pytest tests/provider/native/against_headers.py $(PYTEST_ARGS)

# The variable lets ONNX Runtime load node tests of an opset that it has not released.
test-provider-models: python/fastinfer/libfastinfer.so $(call python_tools,bench)
	$(PYTHON) -m bench.zoo
	ALLOW_RELEASED_ONNX_OPSET_ONLY=0 \
	$(PYTHON) -m pytest tests/models/test_provider_models.py $(PYTEST_ARGS)

build/libraries/libraries.txt: tests/models/libraries.txt | $(call python_tools,bench)
	rm -rf $(@D)
	$(PYTHON) -m pip install --no-deps --target $(@D) -r $< && cp $< $@

# Needs espeak-ng. The variables keep ultralytics from installing packages and reporting its use.
test-libraries: python/fastinfer/libfastinfer.so build/optimum/optimum.txt \
		build/libraries/libraries.txt
	YOLO_OFFLINE=true YOLO_AUTOINSTALL=false YOLO_CONFIG_DIR=$(CURDIR)/build \
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=build/optimum:build/libraries \
	$(PYTHON) -m pytest tests/models/test_libraries.py $(PYTEST_ARGS)

bench-provider: python/fastinfer/libfastinfer.so $(call python_tools,bench)
	PYTHONPATH=python $(PYTHON) -m bench.provider $(BENCH_ARGS)
