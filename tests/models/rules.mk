# optimum and onnxruntime-genai each get a folder, since they need different versions of transformers.

.PHONY: test-optimized test-loops test-quantized

build/optimum/optimum.txt: tests/models/optimum.txt
build/genai/genai.txt: tests/models/genai.txt
build/audio/audio.txt: tests/models/audio.txt
build/optimum/optimum.txt build/genai/genai.txt build/audio/audio.txt: | $(call python_tools,bench)
	rm -rf $(@D)
	$(PYTHON) -m pip install --no-deps --target $(@D) -r $< && cp $< $@

# Published models as ONNX Runtime's tools rewrite them. One that cannot be made fails its own tests.
test-optimized: build/fastinfer build/optimum/optimum.txt build/genai/genai.txt
	-PYTHONPATH=build/optimum $(PYTHON) -m bench.zoo.optimized
	$(PYTHON) -m pytest tests/models/test_optimized.py $(PYTEST_ARGS)

# The chat and the transcriber on real weights, and bench-decode at a tiny size. Needs espeak-ng.
test-loops: python/fastinfer/libfastinfer.so build/idle/libcuda.so.1 build/optimum/optimum.txt \
		build/genai/genai.txt build/audio/audio.txt
	-PYTHONPATH=build/optimum $(PYTHON) -m bench.zoo.optimized smollm smollm_genai distilgpt2
	PYTHONPATH=build/audio \
	$(PYTHON) -m pytest $(patsubst %,tests/models/test_%.py,loops held_logits decode_bench) $(PYTEST_ARGS)

# Published quantized models, and a language model that onnxruntime-genai's builder makes 4-bit.
test-quantized: build/fastinfer python/fastinfer/libfastinfer.so build/genai/genai.txt \
		build/audio/audio.txt
	-$(PYTHON) -m bench.zoo.quantized
	PYTHONPATH=build/audio $(PYTHON) -m pytest tests/models/test_quantized.py $(PYTEST_ARGS)
