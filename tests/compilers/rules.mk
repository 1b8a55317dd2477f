# The program as each compiler builds the library, unoptimised so as to be quick.
build/fastinfer-by-gcc build/fastinfer-by-clang: build/fastinfer-by-%: build/checksums
	$* -std=c99 -I. $(CLI) $(IMPLEMENTATION) $(LDLIBS) -o $(DRAFT) && $(PUBLISH)
