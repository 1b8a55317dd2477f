# make test-cards  the GPU tests with the plans of other cards, on this GPU or else the emulator

CARDS = sm_75 sm_86 sm_120

.PHONY: test-cards $(CARDS:%=test-as-%)
test-cards: $(CARDS:%=test-as-%)

$(CARDS:%=test-as-%): test-as-%: build/fastinfer build/fastinfer-sanitized emulator toolkit \
		$(call python_tools,tests)
	FASTINFER_AS_ARCH=$* $(PYTEST) tests/gpu $(PYTEST_ARGS)
