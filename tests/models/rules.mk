# Whisper under optimum, with fastinfer's sessions in the place of ONNX Runtime's. Needs espeak-ng.

.PHONY: test-optimum

build/optimum/optimum.txt: tests/models/optimum.txt | $(call python_tools,bench)
	rm -rf $(@D)
	$(PYTHON) -m pip install --no-deps --target $(@D) -r $< && cp $< $@

test-optimum: python/fastinfer/libfastinfer.so build/optimum/optimum.txt
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=build/optimum \
	$(PYTHON) -m pytest tests/models/test_optimum.py $(PYTEST_ARGS)
