# make test-platforms  cross-builds for Windows and aarch64, and runs them under Wine and QEMU

.PHONY: test-platforms
test-platforms: build/fastinfer build/idle/libcuda.so.1 $(call python_tools,tests)
	$(PYTHON) -m pytest tests/platforms $(PYTEST_ARGS)
