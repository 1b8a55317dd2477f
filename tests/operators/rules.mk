build/operator_rows: tests/operators/operator_rows.c $(SANITIZED_LIBRARY)
	$(LINK_SANITIZED)
