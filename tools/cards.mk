# make check-card  checks every tactic and times the workloads on this GPU, for a table to send us
# make test-cards  the GPU tests with the plans of other cards, on this GPU or else the emulator

CARDS = sm_75 sm_86 sm_120

.PHONY: check-card test-cards $(CARDS:%=test-as-%)

check-card: build/fastinfer $(call python_tools,bench)
	$(PYTHON) -m bench.card $(BENCH_ARGS)

test-cards: $(CARDS:%=test-as-%)

$(CARDS:%=test-as-%): test-as-%: build/fastinfer build/fastinfer-sanitized emulator toolkit \
		$(call python_tools,tests)
	FASTINFER_AS_ARCH=$* $(PYTEST) tests/gpu $(PYTEST_ARGS)
