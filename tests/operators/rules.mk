build/contrib_operators: WRAPPED = fi__operator_family
build/contrib_operators: $(SANITIZED_CLI)

build/contrib_operators build/operator_rows: build/%: tests/operators/%.c $(SANITIZED_LIBRARY)
	$(LINK_SANITIZED)
