# The upscaler as the tests ask for it: plain for a real GPU, and otherwise sanitized.

build/upscale: examples/upscale/upscale.c build/library.o
	$(CC) $(CFLAGS) -I. $^ -lstb -lexif $(LDLIBS) -o $(DRAFT) && $(PUBLISH)

build/upscale-sanitized: examples/upscale/upscale.c $(SANITIZED_LIBRARY)
	$(CC) $(SANITIZED_CFLAGS) -I. $^ -lstb -lexif $(LDLIBS) -o $(DRAFT) && $(PUBLISH)
