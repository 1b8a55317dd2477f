build/after_passes: tests/passes/after_passes.c $(SANITIZED_LIBRARY)
	$(LINK_SANITIZED)

build/size_algebra: tests/passes/size_algebra.c $(SANITIZED_LIBRARY)
	$(LINK_SANITIZED)
