# Programs that call the disk cache and the library search directly. The linker sends some calls
# through their own __wrap_ functions, which stand in for a failing disk and for another machine.

build/cache_calls: WRAPPED = open write readdir
build/library_calls: WRAPPED = fi__open_library fi__find_files

build/cache_calls build/library_calls build/host_program: \
        build/%: tests/environment/%.c $(SANITIZED_LIBRARY)
	$(CC) $(SANITIZED_CFLAGS) -Isrc $^ $(WRAPPED:%=-Wl,--wrap=%) $(LDLIBS) -o $(DRAFT) && $(PUBLISH)

# The program as each compiler builds the library, unoptimised so as to be quick.
build/fastinfer-by-gcc build/fastinfer-by-clang: build/fastinfer-by-%: build/checksums
	$* -std=c99 -I. $(CLI) $(IMPLEMENTATION) $(LDLIBS) -o $(DRAFT) && $(PUBLISH)
