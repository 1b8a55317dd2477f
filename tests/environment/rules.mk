# Programs that call the disk cache and the library search directly. The linker sends some calls
# through their own __wrap_ functions, which stand in for a failing disk and for another machine.

build/cache_calls: WRAPPED = open write readdir
build/library_calls: WRAPPED = fi__open_library fi__find_files

$(addprefix build/,cache_calls file_calls host_program library_calls locale_host): \
        build/%: tests/environment/%.c $(SANITIZED_LIBRARY)
	$(LINK_SANITIZED)
