SCENARIOS := $(wildcard tests/runtime/scenarios/*.[ch]) $(CUDA_LOADER)

build/scenarios: $(SCENARIOS) build/library.o
	$(LINK)

build/scenarios-sanitized: $(SCENARIOS) $(SANITIZED_LIBRARY)
	$(LINK_SANITIZED)

build/engine_calls: tests/runtime/engine_calls.c $(SANITIZED_LIBRARY)
	$(LINK_SANITIZED)

build/serving-threads: bench/serving.c build/library-checksums
	$(CC) -std=c99 -g -fsanitize=thread -I. $< $(IMPLEMENTATION) $(LDLIBS) -o $(DRAFT) && $(PUBLISH)

# The program for test_scaling.py, which counts its own work; see counters.c.
build/fastinfer-counted: tests/runtime/counters.c build/checksums
	$(CC) $(CFLAGS) -c $< -o build/counters.o
	$(CC) -std=c99 -fsanitize-coverage=trace-pc -I. -r $(IMPLEMENTATION) $(CLI) -o build/counted.o
	$(CC) build/counted.o build/counters.o -Wl,--wrap=malloc $(LDLIBS) -o $(DRAFT) && $(PUBLISH)
