# The libFuzzer targets, under ASan and UBSan. test_fuzz.py runs each briefly.
#
# make fuzz FUZZ_SECONDS=N  each for N seconds; fuzz-import and the like run one
#
# A corpus grows from run to run in build/fuzz/corpus/, and a finding is saved in build/fuzz/. Give
# it to its fuzzer as the only argument to see it again.

FUZZERS = onnx_mini import engine npy
FUZZ_SECONDS = 1200
FUZZ_CC = clang
# Optimising would cost a short run more than it saves.
FUZZ_LEVEL = O0
FUZZ := build/fuzz/$(FUZZ_LEVEL)
FUZZ_CFLAGS = -std=c99 -$(FUZZ_LEVEL) -gline-tables-only -Isrc -I. \
	-fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: fuzz fuzzers fuzz-seeds $(FUZZERS:%=fuzz-%)

fuzz: $(FUZZERS:%=fuzz-%)

fuzzers: $(FUZZERS:%=$(FUZZ)/%)

fuzz-seeds: $(call python_tools,tests)
	PYTHONPATH=tests:tests/support $(PYTHON) -m fuzz.seeds build/fuzz/seeds

$(FUZZERS:%=fuzz-%): fuzz-%: fuzz-seeds optimised-fuzzers
	@mkdir -p build/fuzz/corpus/$*
	build/fuzz/O1/$* -max_total_time=$(FUZZ_SECONDS) -timeout=10 -max_len=4096 -close_fd_mask=2 \
	    -entropic=0 -mutate_depth=2 -print_final_stats=1 -artifact_prefix=build/fuzz/$*- \
	    build/fuzz/corpus/$* build/fuzz/seeds/$*

optimised-fuzzers: always
	@$(MAKE) --no-print-directory fuzzers FUZZ_LEVEL=O1

# Where this makes nothing, the tests of the fuzzers are skipped.
test: fuzzers-if-possible
fuzzers-if-possible: always
	@runtime=$$($(FUZZ_CC) -print-runtime-dir 2>/dev/null); \
	if ls "$$runtime"/libclang_rt.fuzzer* >/dev/null 2>&1; then $(MAKE) --no-print-directory fuzzers; fi

fuzz_objects = $(patsubst %,$(FUZZ)/objects/%.o,$(basename $(1)))
FUZZ_LIBRARY := $(call fuzz_objects,$(SOURCES) onnx_mini.h)
FUZZ_MUTATOR := $(call fuzz_objects,tests/fuzz/mutator.c tests/fuzz/protobuf.c)
FUZZ_EXERCISE := $(call fuzz_objects,tests/fuzz/exercise.c tests/support/arena.c) $(FUZZ_LIBRARY)

$(FUZZ)/onnx_mini: $(FUZZ_MUTATOR) $(call fuzz_objects,onnx_mini.h)
$(FUZZ)/import: $(FUZZ_MUTATOR) $(FUZZ_EXERCISE)
$(FUZZ)/engine: $(FUZZ_EXERCISE)
$(FUZZ)/npy: $(FUZZ_LIBRARY) $(call fuzz_objects,$(addprefix cli/,lookup npy os_posix system tensors text))
$(FUZZ)/import $(FUZZ)/engine: FUZZ_LDFLAGS = $(WRAP_ARENA)
$(FUZZ)/npy: FUZZ_LDFLAGS = -Wl,--wrap=read_file

# Addresses reach the library's tables and so its coverage: they must repeat for a seed to.
$(FUZZERS:%=$(FUZZ)/%): $(FUZZ)/%: $(FUZZ)/objects/tests/fuzz/%.o
	@echo "link $@"
	@$(FUZZ_CC) $(FUZZ_CFLAGS) -fsanitize=fuzzer -no-pie $^ $(FUZZ_LDFLAGS) $(LDLIBS) \
	    -o $(DRAFT) && $(PUBLISH)

# Only the product's coverage guides the search. Tracing comparisons pays only in parsers.
$(FUZZ)/objects/src/%.o: FUZZ_COVERAGE = -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp
$(FUZZ)/objects/cli/%.o: FUZZ_COVERAGE = -fsanitize=fuzzer-no-link

$(FUZZ)/objects/%.o: %.c | $(GENERATED)
	@mkdir -p $(@D)
	@$(FUZZ_CC) $(FUZZ_CFLAGS) $(FUZZ_COVERAGE) \
	    -MMD -MP -MT $@ -MF $(@:.o=.d) -c $< -o $@.$$$$ && mv $@.$$$$ $@

$(FUZZ)/objects/onnx_mini.o: onnx_mini.h
	@mkdir -p $(@D)
	@$(FUZZ_CC) $(FUZZ_CFLAGS) -fsanitize=fuzzer-no-link -DONNX_MINI_IMPLEMENTATION \
	    -DONNX_MINI_BLOCK_SIZE=0 -x c -c $< -o $@.$$$$ && mv $@.$$$$ $@

-include $(wildcard $(addprefix $(FUZZ)/objects/,*/*.d */*/*.d */*/*/*.d))
