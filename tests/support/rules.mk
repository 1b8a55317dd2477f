build/node_fates: tests/support/node_fates.c $(SANITIZED_LIBRARY)
	$(LINK_SANITIZED)
