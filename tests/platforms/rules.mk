# make test-platforms  cross-builds for Windows and aarch64, and runs them under Wine and QEMU

.PHONY: test-platforms
test-platforms: build/fastinfer python/fastinfer/libfastinfer.so $(call python_tools,tests)
	$(PYTHON) -m pytest tests/platforms $(PYTEST_ARGS)
