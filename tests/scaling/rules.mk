# The program for tests/test_scaling.py, which counts its own work; see counters.c.

build/fastinfer-counted: tests/scaling/counters.c build/checksums
	$(CC) $(CFLAGS) -c $< -o build/counters.o
	$(CC) -std=c99 -fsanitize-coverage=trace-pc -I. -r $(IMPLEMENTATION) $(CLI) -o build/counted.o
	$(CC) build/counted.o build/counters.o -Wl,--wrap=malloc $(LDLIBS) -o $(DRAFT) && $(PUBLISH)
