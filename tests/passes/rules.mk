build/after_passes: tests/passes/after_passes.c $(SANITIZED_LIBRARY)
	$(LINK_SANITIZED)
